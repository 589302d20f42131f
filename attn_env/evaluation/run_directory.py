"""Exclusive use of a run directory, and the files that every kind of run writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import InputError, validate_path_encoding
from ..models.findings import Findings, mask_unscored
from ..storage.bundle import wrap_load_errors
from ..storage.files import write_table
from .provenance import get_versions
from .schema import METRICS_FILE, RUN_FORMAT_VERSION, read_run

LOCK_FILE = ".lock"
MODEL_DIRECTORY, VERDICT_FILE = "model", "verdict.json"


@contextmanager
def claim_run_directory(directory: Path | None, name: str, resume: bool = False) -> Iterator[Path]:
    """Create and lock a run directory before the work starts. It is removed if left empty.

    The operating system releases the lock when the process dies, so a killed run can be resumed.

    :param directory: by default a new one under ``runs/``
    :param name: the command, with which that default name starts
    :param resume: whether ``directory`` holds a run to continue; otherwise it must be empty
    """
    directory = directory or _create_default_directory(name)
    validate_path_encoding(directory)
    if resume and not directory.is_dir():
        raise InputError(f"{directory} is not a run of {name}: there is no such directory.")
    exists_error = InputError(
        f"{directory} already exists and is never overwritten. Choose another name."
    )
    if directory.is_file():
        raise exists_error
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / LOCK_FILE
    try:
        acquired_lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{directory} is in use by another attn-env command.") from None
    try:
        with acquired_lock:
            try:
                if not resume and any(path != lock_path for path in directory.iterdir()):
                    raise exists_error
                yield directory
            finally:
                # Safe while the lock is held: filelock rejects a lock on an unlinked file.
                with suppress(OSError):
                    lock_path.unlink()
    finally:
        with suppress(OSError):
            directory.rmdir()


@contextmanager
def add_resume_hint(directory: Path, command: str) -> Iterator[None]:
    """Add to any exception how ``command`` continues the run in ``directory``."""
    hint = f"Finished jobs are kept. To continue: attn-env {command} --resume {directory}"
    try:
        yield
    except OSError as error:
        raise OSError(f"Cannot write {directory}: {error}. {hint}") from error
    except BaseException as error:
        error.add_note(hint)
        raise


def _create_default_directory(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in count(1))
    while True:
        with suppress(FileExistsError):
            (directory := next(candidates)).mkdir(parents=True)
            return directory


def write_json(value: Any, path: Path) -> None:
    """Write ``value`` to ``path`` atomically, replacing an existing file."""
    staged = path.with_name(f".partial-{path.name}")
    try:
        staged.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", "utf-8")
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write_tables(directory: Path, findings: Findings) -> None:
    """Write ``predictions.csv`` and the tables specific to the model."""
    tables = {"predictions": mask_unscored(findings.build_predictions()), **findings.build_tables()}
    for name, table in tables.items():
        write_table(table, directory, name)


def write_metrics(directory: Path, metrics: dict[str, Any]) -> None:
    """Write ``metrics.json``. It is written last, so it marks a finished run."""
    record = {"format_version": RUN_FORMAT_VERSION, **metrics, "versions": get_versions()}
    write_json(record, directory / METRICS_FILE)


def locate_model(path: str | Path) -> tuple[Path, Path | None]:
    """Return the directory of a model, and that of its finished run if it is inside one.

    :param path: a training run, its ``model`` directory, or a copy of that directory
    """
    directory = Path(path).resolve()
    if (directory / MODEL_DIRECTORY).is_dir():
        directory /= MODEL_DIRECTORY
    is_in_run = directory.name == MODEL_DIRECTORY and (directory.parent / METRICS_FILE).is_file()
    return directory, directory.parent if is_in_run else None


def read_model_verdict(path: str | Path) -> str:
    """Return the held-out verdict of the model at ``path``, or "" if it was saved without one."""
    model_directory, run_directory = locate_model(path)
    if (verdict_path := model_directory / VERDICT_FILE).is_file():
        with wrap_load_errors(verdict_path):
            return str(json.loads(verdict_path.read_bytes())["verdict"])
    # attn-env 0.1.0 stored the verdict in the run alone.
    return next(iter(read_run(run_directory).subsets.values())).verdict if run_directory else ""
