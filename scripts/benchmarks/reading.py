"""`load_study`, which also checks and sorts, beside `pandas.read_csv` alone."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas
import polars as pl

from attn_env import load_study

from ..experiments.tables import EXAMPLES
from .timing import HEADER, Table, format_row, time_workloads

CHANNELS = ("gaze.x", "gaze.y", "touch.x", "touch.y")
ROWS_PER_RECORDING = 5000
SIZES = {
    "plain": (1_000, 100_000, 1_000_000, 5_000_000),
    "decimal commas": (1_000_000,),
    "shuffled, with gaps": (100_000, 1_000_000),
}


def write_table(path: Path, rows: int, form: str) -> dict[str, Any]:
    """Write a long table, and return what pandas must be told to read it."""
    rng = np.random.default_rng(0)
    recording = pl.int_range(rows) // ROWS_PER_RECORDING
    table = pl.select(
        recording=pl.format("r{}", recording),
        participant=pl.format("p{}", recording // 4),
        label=pl.format("class{}", recording // 4 % 2),
        time=pl.int_range(rows) % ROWS_PER_RECORDING / 100,
    ).with_columns(pl.Series(channel, rng.normal(size=rows)) for channel in CHANNELS)
    if form == "shuffled, with gaps":
        lost = pl.Series(rng.random(rows) < 0.1)
        table = table.with_columns(pl.when(~lost).then(pl.col("gaze.x", "gaze.y")))
        table = table.sample(fraction=1, shuffle=True, seed=0)
    european = form == "decimal commas"
    table.write_csv(path, separator=",;"[european], decimal_comma=european, float_precision=4)
    return {"sep": ";", "decimal": ","} if european else {}


def compare_with_pandas(
    name: str, data: str | Path, files: list[Path], **options: Any
) -> list[str]:
    def read_with_pandas() -> object:
        return [pandas.read_csv(file, **options) for file in files]

    rounds = 3 if sum(file.stat().st_size for file in files) > 10**8 else 5
    ours, peer_cost = time_workloads(
        lambda: partial(load_study, data), lambda: read_with_pandas, rounds=rounds
    )
    return format_row(name, ours, "pandas", peer_cost)


def build_table() -> Table:
    yield HEADER
    # A process for each task, since Polars keeps the memory that it has freed.
    executor = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with TemporaryDirectory() as directory, executor:
        path = Path(directory, "table.csv")
        for form, sizes in SIZES.items():
            for rows in sizes:
                options = executor.submit(write_table, path, rows, form).result()
                name = f"{rows:,} rows, {form}"
                yield executor.submit(compare_with_pandas, name, path, [path], **options).result()
        data = Path(os.environ["ATTN_ENV_DATA"])
        yield executor.submit(
            compare_with_pandas, "Maze", "maze", sorted(data.glob("maze/*/*/*.csv"))
        ).result()
        for name, files in (("cilia", "*.gz"), ("sarcasm", "*.csv")):
            arguments = EXAMPLES / f"{name}.toml", sorted((data / name).glob(files))
            yield executor.submit(compare_with_pandas, name.title(), *arguments).result()
