"""``attn-env evaluate``."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

import tyro

from ..errors import InputError
from ..evaluation.protocol import AuditOptions, MeasureOptions, SplitOptions, SubsetOptions
from ..formatting import format_count
from ..options import parse_assignments, parse_sweeps

MAX_PRINTED_FAILURES = 10


@dataclass
class ModelOptions:
    """The models to compare, and their settings."""

    models: tuple[str, ...] = ()
    """Registered names; by default dts-era and sm2-mrs. The audit adds fast-ridge and confounds."""
    set: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE ...")] = ()
    """Settings of every model that has them, or of one, such as width=16 sm2-mrs.states=3."""
    sweep: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=A,B,C ...")] = ()
    """Values to try, one setting at a time, such as width=16,32,64 steps=1,5."""


@dataclass
class WorkerOptions:
    """Where the jobs run."""

    jobs: int | None = None
    """The number of local processes; -1 for one per core. By default up to 5, as cores and memory
    allow."""
    scheduler: str | None = None
    """The address of a Dask scheduler to use instead."""


@dataclass
class Evaluate:
    """Test whether the classes differ, and compare models on the same held-out folds."""

    data: str | None = None
    """maze-sim (the default), the real maze, a long table, a study.toml or a .ts file."""
    test: str | None = None
    """Data to test on instead of folds."""
    confirm_time_unit: bool = False
    """Accept a clock so slow that it seems to be in milliseconds."""
    out: Path | None = None
    """The directory to create; by default a new one under runs/."""
    resume: Path | None = None
    """A run to continue, or to extend with --models, --repeats or --subsets."""
    model: tyro.conf.OmitArgPrefixes[ModelOptions] = field(default_factory=ModelOptions)
    split: tyro.conf.OmitArgPrefixes[SplitOptions] = field(default_factory=SplitOptions)
    subset: tyro.conf.OmitArgPrefixes[SubsetOptions] = field(default_factory=SubsetOptions)
    audit: tyro.conf.OmitArgPrefixes[AuditOptions] = field(default_factory=AuditOptions)
    measure: tyro.conf.OmitArgPrefixes[MeasureOptions] = field(default_factory=MeasureOptions)
    worker: tyro.conf.OmitArgPrefixes[WorkerOptions] = field(default_factory=WorkerOptions)

    def defaults(self) -> Self:
        """Return the values that the flags override: the protocol of the resumed run."""
        if self.resume is None:
            return type(self)()
        from ..evaluation.outputs import EvaluationConfig

        protocol = EvaluationConfig.load(self.resume).protocol.model_dump()
        return type(self)(
            split=SplitOptions.model_validate(protocol, extra="ignore"),
            subset=SubsetOptions.model_validate(protocol, extra="ignore"),
            audit=AuditOptions.model_validate(protocol, extra="ignore"),
            measure=MeasureOptions.model_validate(protocol, extra="ignore"),
        )

    def run(self) -> None:
        """Run the command."""
        from ..evaluation.evaluate import evaluate
        from ..report.writing import report_new_run

        evaluation = evaluate(
            self.data,
            self.model.models,
            test=self.test,
            settings=parse_assignments(self.model.set, "width=16"),
            sweep=parse_sweeps(self.model.sweep, "width=16,32"),
            out=self.out,
            resume=self.resume,
            jobs=self.worker.jobs,
            scheduler=self.worker.scheduler,
            confirm_time_unit=self.confirm_time_unit,
            verbose=True,
            **self.split.model_dump(),
            **self.subset.model_dump(),
            **self.audit.model_dump(),
            **self.measure.model_dump(),
        )
        directory = evaluation.folder
        page = report_new_run(directory, evaluation.results[0].subset.counted)
        print(f"Saved in {directory}; see {page.name}")
        if failures := evaluation.failures:
            causes = list(dict.fromkeys(f"  {job.model}: {job.error}" for job in failures))
            raise InputError(
                f"{format_count(len(failures), 'job')} failed, and the scores that need them are "
                f"omitted. To retry: attn-env evaluate --resume {directory}\n"
                + "\n".join(causes[:MAX_PRINTED_FAILURES])
            )
