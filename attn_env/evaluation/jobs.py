"""A job is one fit of one model on one fold. The store keeps its result for ``--resume``."""

import json
import re
import shutil
import threading
import traceback
import warnings
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import polars as pl
from pydantic import BaseModel
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from ..data.input_profile import OK
from ..data.splits import Fold
from ..data.study import Study
from ..errors import AttnEnvError, InputError
from ..models.findings import Findings
from ..storage.files import write_atomically
from .candidates import Candidate
from .fitting import fit_model, score_model
from .provenance import hash_json

JOBS_DIRECTORY, METADATA_FILE = "jobs", "job.json"
# A Dask worker runs jobs in threads, which would share the global torch generator.
_JOB_LOCK = threading.Lock()


class Purpose(StrEnum):
    """Why a job is run. The values are part of the stored job keys."""

    SCORE = "score"
    PERMUTED_LABELS = "dealt"
    UNSEEN_UNITS = "unseen"
    PERMUTATION_TEST = "permutation"


class Runnable(Protocol):
    """A picklable unit of work that an executor runs and a :class:`JobStore` keeps."""

    @property
    def key(self) -> str:
        """The name of its directory in the store."""

    def compute(self) -> tuple[dict[str, pl.DataFrame], JobMetadata]:
        """Return its tables by name, and its metadata."""


@dataclass(frozen=True, eq=False)
class Job:
    """The inputs of one fit.

    :param subset: the name of the subset that ``study`` is
    :param repeat: the repeat of the cross-validation, from 1
    :param labels: replacements for the labels of ``study``, shape (recordings,)
    :param permutation: the scheme and index of ``labels`` in a permutation test
    :param fractions: the initial fractions of each test recording to score as well
    """

    candidate: Candidate
    subset: str
    study: Study
    fold: Fold
    repeat: int
    seed: int
    purpose: Purpose = Purpose.SCORE
    labels: np.ndarray | None = None
    permutation: tuple[str, int] | None = None
    fractions: tuple[float, ...] = ()

    @cached_property
    def key(self) -> str:
        """The name of its directory. It changes with any setting, default or test recording."""
        inputs = [self.candidate.name, self.candidate.export_parameters(), self.subset, self.seed]
        inputs += [self.fold.name, self.fold.test.tolist(), self.purpose, self.permutation]
        name = re.sub(r"[^a-z0-9]+", "-", self.candidate.name.lower())[:40]
        return f"{name}-{hash_json(inputs)[:16]}"

    def compute(self) -> tuple[dict[str, pl.DataFrame], JobMetadata]:
        """Fit the model on the fold, and score it."""
        study = self.study.relabel(self.labels)
        model = clone(self.candidate.estimator)
        if "seed" in model.get_params():
            model.set_params(seed=self.seed)
        seconds = fit_model(model, study, self.fold)
        findings, partial = score_model(model, study[self.fold.test], self.fractions)
        tables = {"predictions": _build_predictions(findings)}
        metadata = JobMetadata(
            fit_seconds=round(seconds, 2),
            scores=findings.score_kind,
            caveats=findings.list_caveats(),
            software=self.candidate.software,
        )
        if self.purpose == Purpose.SCORE:
            metadata.checks = {
                name: asdict(c) for name, c in findings.compute_checks().items() if c
            }
            if attention := getattr(findings, "attention", None):
                metadata.checks["lengths"] = attention.binned.lengths.model_dump()
            tables |= findings.build_tables() | {"learning": model.get_learning_curves()}
        if partial:
            tables["partial"] = pl.concat(
                _build_predictions(partial_findings).with_columns(share=fraction)
                for fraction, partial_findings in partial.items()
            )
        return tables, metadata


class JobMetadata(BaseModel):
    """The contents of ``job.json``.

    :param checks: scores against ground truth other than labels, such as the hit rate
    :param software: ``Candidate.software`` when it ran; None in a job of attn-env 0.1.0
    """

    fit_seconds: float
    scores: Literal["probabilities", "margins"]
    caveats: list[str]
    checks: dict[str, Any] = {}
    software: str | None = None


@dataclass(frozen=True)
class JobResult:
    """The tables and metadata of a finished job, or the ``error`` of a failed one."""

    key: str
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    metadata: JobMetadata | None = None
    error: str = ""


def run_job(job: Runnable) -> JobResult:
    """Run ``job`` on one thread. An exception is returned, so that the other jobs continue."""
    with _JOB_LOCK, threadpool_limits(1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            tables, metadata = job.compute()
        except AttnEnvError as error:
            return JobResult(job.key, error=str(error))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return JobResult(job.key, error=f"{error!r}, at {frame.filename}:{frame.lineno}")
    metadata.caveats += dict.fromkeys(str(warning.message) for warning in caught)
    return JobResult(job.key, tables, metadata)


def _build_predictions(findings: Findings) -> pl.DataFrame:
    return findings.build_predictions().with_columns(pl.selectors.numeric().cast(pl.Float64))


@dataclass(frozen=True)
class JobStore:
    """One directory of JSON and Parquet per finished job, each written atomically."""

    run_directory: Path

    def __contains__(self, key: str) -> bool:
        return (self._get_directory(key) / METADATA_FILE).is_file()

    def add(self, result: JobResult) -> None:
        """Store a successful ``result``, replacing an earlier one with its key."""
        assert result.metadata is not None
        self.remove(result.key)
        with write_atomically(self._get_directory(result.key)) as staged:
            staged.mkdir()
            for name, table in result.tables.items():
                # On a full disk polars raises ComputeError, and Python raises OSError.
                table.write_parquet(buffer := BytesIO())
                (staged / f"{name}.parquet").write_bytes(buffer.getvalue())
            text = json.dumps(result.metadata.model_dump(), indent=1, default=float)
            (staged / METADATA_FILE).write_text(text + "\n")

    def remove(self, key: str) -> None:
        """Delete the job ``key``, if it is stored."""
        if (directory := self._get_directory(key)).is_dir():
            (directory / METADATA_FILE).unlink(missing_ok=True)  # First, as it marks completeness.
            shutil.rmtree(directory)

    def list_tables(self, key: str) -> list[str]:
        """Return the names of the tables of the job ``key``."""
        return sorted(path.stem for path in self._get_directory(key).glob("*.parquet"))

    def read_metadata(self, key: str) -> JobMetadata:
        """Return the metadata of the job ``key``."""
        path = self._get_directory(key) / METADATA_FILE
        try:
            return JobMetadata.model_validate(json.loads(path.read_bytes()))
        except ValueError as error:
            raise _build_damage_error(path) from error

    def read_table(self, key: str, name: str) -> pl.DataFrame:
        """Return the table ``name`` of the job ``key``. Predictions are not masked."""
        path = self._get_directory(key) / f"{name}.parquet"
        try:
            table = pl.read_parquet(path.read_bytes())
        except (pl.exceptions.PolarsError, FileNotFoundError) as error:
            raise _build_damage_error(path) from error
        if name == "predictions" and "status" not in table.columns:
            return table.with_columns(status=pl.lit(OK))  # attn-env 0.1.0 scored every recording.
        return table

    def _get_directory(self, key: str) -> Path:
        return self.run_directory / JOBS_DIRECTORY / key


def _build_damage_error(path: Path) -> InputError:
    return InputError(f"{path} is damaged. Delete its directory, and --resume reruns that job.")
