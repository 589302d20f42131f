"""The long table format: one row per sample, one ``modality.channel`` column per channel."""

import gzip
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from ..data.study import Pattern, Recording, Study
from ..errors import InputError
from ..storage.files import escape_formulas, validate_unused_path, write_atomically
from .config import FIXED_COLUMNS, LONG_TABLE, META_PREFIX, read_table
from .tables import RecordTable, TableFormat, format_path, open_table

HOLD_OUT_KEY = "hold_out_by"
# These are read back as another file type, and cannot be written.
UNWRITABLE_SUFFIXES = (".xlsx", ".xlsm", ".wav", ".ts", ".toml")


def get_patterns_path(table_path: Path) -> Path:
    """Return the path of the known patterns of the long table at ``table_path``."""
    return table_path.with_suffix(".patterns.csv")


def is_long_table(path: Path) -> bool:
    """Return whether the header of ``path`` has ``recording`` and a name such as ``gaze.x``."""
    try:
        table = open_table(path, TableFormat(FIXED_COLUMNS))
    except InputError:
        return False
    return table.find_column("recording") is not None and any("." in n for n in table.columns)


def read_long_table(path: str | Path, labelled: bool = True, encoding: str | None = None) -> Study:
    """Read a long table (docs/reference/data.md) as a study whose recordings are sorted by name.

    :param path: the table; known patterns are read from the ``.patterns.csv`` file beside it
    :param labelled: whether every recording must have a label
    :param encoding: a Python codec name; by default UTF-8, UTF-16 or Windows-1252
    """
    path = Path(path)
    settings = {"preset": LONG_TABLE} | ({"encoding": encoding} if encoding else {})
    study = apply_hold_out_column(read_table(path, settings, labelled))
    if not get_patterns_path(path).exists():
        return study
    patterns = _read_patterns(get_patterns_path(path), study.names, encoding)
    recordings = (replace(r, patterns=tuple(p)) for r, p in zip(study, patterns, strict=True))
    return Study(recordings, study.left_out)


def apply_hold_out_column(study: Study) -> Study:
    """Return ``study`` held out by the unit that its ``meta.hold_out_by`` column names, if any."""
    units = {r.meta[HOLD_OUT_KEY].lower() for r in study if HOLD_OUT_KEY in r.meta}
    if not units:
        return study
    if len(units) > 1:
        raise InputError(f"meta.{HOLD_OUT_KEY} must have one value; got {sorted(units)}.")
    recordings = (
        replace(r, meta={key: value for key, value in r.meta.items() if key != HOLD_OUT_KEY})
        for r in study
    )
    return Study(recordings, study.left_out).held_out_by(units.pop())


def write_long_table(study: Study, path: str | Path) -> None:
    """Write ``study`` as a long table, with its known patterns beside it. Nothing is overwritten.

    :param study: the recordings to write
    :param path: a ``.parquet``, ``.pq``, ``.tsv`` or CSV file; text is gzipped for ``.gz``
    """
    path = Path(path)
    if path.suffix.lower() in UNWRITABLE_SUFFIXES:
        raise InputError(
            f"{format_path(path)}: a long table is written as .csv, .tsv, .gz or .parquet, "
            f"not {path.suffix}."
        )
    validate_unused_path(path)
    validate_unused_path(get_patterns_path(path))
    _write_frame(pl.concat(map(_build_rows, study), how="diagonal"), path)
    if patterns := [(r.name, *pattern) for r in study for pattern in r.patterns]:
        frame = pl.DataFrame(patterns, ["recording", *Pattern._fields], orient="row")
        _write_frame(frame, get_patterns_path(path))


def _write_frame(frame: pl.DataFrame, path: Path) -> None:
    name = path.name.lower()
    with (
        write_atomically(path) as staged,
        gzip.open(staged, "wb") if name.endswith(".gz") else staged.open("wb") as file,
    ):
        if name.endswith((".parquet", ".pq")):
            escape_formulas(frame).write_parquet(file)  # type: ignore[arg-type]
        else:
            separator = "\t" if name.endswith((".tsv", ".tsv.gz")) else ","
            escape_formulas(frame).write_csv(file, separator=separator)  # type: ignore[arg-type]


def _read_patterns(path: Path, names: list[str], encoding: str | None) -> list[list[Pattern]]:
    patterns: list[list[Pattern]] = [[] for _ in names]
    records = RecordTable(
        path, ["recording"], optional=["kind"], numbers=["start", "end"], encoding=encoding
    )
    for row, cells, index in records.iter_by_recording(names):
        if not -np.inf < cells["start"] < cells["end"] < np.inf:
            raise records.build_error(row, "end", "a pattern needs a start and a later end")
        patterns[index].append(Pattern(cells["start"], cells["end"], cells.get("kind", "")))
    return patterns


def _build_rows(recording: Recording) -> pl.DataFrame:
    """Return the rows of ``recording``. Modalities with the same timestamps share rows."""
    by_clock: dict[bytes, dict[str, np.ndarray | pl.Series]] = {}
    for modality, stream in recording.streams.items():
        columns = by_clock.setdefault(stream.time.tobytes(), {"time": stream.time})
        for channel, values in zip(stream.channels, stream.values.T, strict=True):
            columns[f"{modality}.{channel}"] = values
    for modality, tokens in recording.tokens.items():
        columns = by_clock.setdefault(tokens.time.tobytes(), {"time": tokens.time})
        columns[f"{modality}.token"] = pl.Series(tokens.words.tolist(), dtype=pl.String)
    samples = pl.concat(map(pl.DataFrame, by_clock.values()), how="diagonal").fill_nan(None)
    if samples.is_empty():
        samples = samples.clear(1)  # One blank row keeps an empty recording in the study.
    metadata = {
        "recording": recording.name,
        "participant": recording.participant,
        "label": recording.label,
        **{META_PREFIX + key: value for key, value in recording.meta.items()},
    }
    if recording.hold_out_by != "participant":
        metadata[META_PREFIX + HOLD_OUT_KEY] = recording.hold_out_by
    constants = [pl.lit(str(v)).alias(key) for key, v in metadata.items() if v is not None]
    return samples.sort("time", maintain_order=True).select(*constants, pl.all())
