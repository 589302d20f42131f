"""The base of the training commands: read, split, fit, save, and score on the held-out side."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import InputError, prefix_errors

if TYPE_CHECKING:
    from ..data.study import Study
    from ..evaluation.training import TrainingRun
    from ..models import Model


@dataclass
class Train(ABC):
    """The options and steps that ``train-agent`` and ``train-mixture`` share."""

    data: str = "maze-sim"
    """A simulator such as maze-sim, the real maze, a long table, a study.toml or a .ts file."""
    split: str = "participants"
    """participants, recordings, none, authors (Maze only), or a CSV of fold,recording."""
    fold: str | None = None
    """The fold to test on: 1 to 5, or its name in the split; the first by default."""
    hold_out_by: str | None = None
    """The unit to hold out instead of participants: a meta column, or recording."""
    confirm_time_unit: bool = False
    """Accept a clock so slow that it seems to be in milliseconds."""
    out: Path | None = None
    """The directory to create; by default a new one under runs/."""
    resume: Path | None = None
    """An interrupted run whose model is saved, to score that model and write the report."""

    name: ClassVar[str]

    @abstractmethod
    def build_model(self) -> Model:
        """Return the unfitted model. It has the parameter ``seed``."""

    @abstractmethod
    def summarize_training(self, model: Any, seconds: float) -> dict[str, Any]:
        """Print how the fit went, and return its entries for ``metrics.json``."""

    def load_data(self) -> tuple[Study, str | None]:
        """Return the study, and the ``study.toml`` with which ``predict`` reads files, if any."""
        from ..sources import export_reader_config, load_study

        return load_study(self.data), export_reader_config(self.data)

    def open_run(self) -> AbstractContextManager[Path]:
        """Return a context that claims the new or resumed run directory."""
        from ..evaluation.run_directory import claim_run_directory

        return claim_run_directory(self.resume or self.out, self.name, bool(self.resume))

    def run(self) -> None:
        """Run the command."""
        from ..evaluation.run_directory import MODEL_DIRECTORY
        from ..evaluation.schema import METRICS_FILE
        from ..evaluation.training import TrainingRun
        from ..report.writing import report_new_run

        if self.resume and self.out:
            raise InputError("--resume continues in the run's own directory, so it takes no --out.")
        with self.open_run() as directory:
            if (directory / METRICS_FILE).exists():
                raise InputError(
                    f"{directory} has finished training; attn-env predict can use it, and "
                    "attn-env report writes its report."
                )
            try:
                if (directory / MODEL_DIRECTORY).exists():
                    run = TrainingRun.load(directory)
                else:
                    run = self._fit_and_save(directory)
                print(run.finish(), flush=True)
                page = report_new_run(directory, run.study)
            except KeyboardInterrupt as error:
                if (directory / MODEL_DIRECTORY).exists():
                    error.add_note(f"The model is saved. To finish: attn-env report {directory}")
                raise
        file_names = [page.name, *(path.name for path in sorted(directory.glob("*.png")))]
        print(f"Saved in {directory}; see {', '.join(file_names)}")

    def _fit_and_save(self, directory: Path) -> TrainingRun:
        from ..data.study import normalize_meta_key
        from ..evaluation.checks import check_study, validate_findings
        from ..evaluation.fitting import fit_model
        from ..evaluation.provenance import compute_checksum
        from ..evaluation.summary import describe_fold, describe_study
        from ..evaluation.training import TrainingRun, TrainingState, select_training_fold
        from ..sources import NOTES, SOURCES

        model = self.build_model()
        if self.resume and "checkpoints" not in model.get_params():
            raise InputError(f"{directory} has no saved model to resume from. Start a new run.")
        study, reader_config = self.load_data()
        with prefix_errors(self.data):
            if self.hold_out_by:
                study = study.held_out_by(normalize_meta_key(self.hold_out_by))
            fold = select_training_fold(model, study, self.split, self.fold)
            data_findings = check_study(study)
            validate_findings(data_findings, self.confirm_time_unit)
        print(f"Data: {self.data}, {describe_study(study)}")
        if study.left_out_summary:
            print(f"  {study.left_out_summary}")
        print(f"Split: {self.split}, fold {fold.name}; {describe_fold(study, fold)}", flush=True)
        if self.data in NOTES and not fold.find_shared_groups(study):
            print(NOTES[self.data], flush=True)

        if "held_out" in model.get_params() and len(fold.test):
            model.set_params(held_out=study[fold.test])  # It is logged, and never fitted on.
        with prefix_errors(self.data):
            seconds = fit_model(model, study, fold)
        metrics = {
            "data": self.data,
            "hold_out_by": study.hold_out_by if self.hold_out_by else None,
            "checksum": compute_checksum(study),
            "simulated": study.simulated,
            "model": model.to_bundle().name,
            "split": self.split,
            "fold": fold.name,
            **self.summarize_training(model, seconds),
            "fit_seconds": round(seconds, 1),
        }
        source = self.data if self.data in SOURCES else str(Path(self.data).absolute())
        state = TrainingState(source=source, test_indices=fold.test.tolist(), metrics=metrics)
        run = TrainingRun(directory, model, study, data_findings, state)
        run.save_model(reader_config)
        return run
