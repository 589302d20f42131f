"""A benchmark run: envs by algorithms by seeds as resumable jobs, and the files that it writes."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from ..evaluation.jobs import JobMetadata, JobStore
from ..evaluation.provenance import get_versions, hash_json, hash_source
from ..figures import save_figure
from ..storage.files import write_csv
from .comparison import TaskIdentity
from .controls import score_controls
from .figures import draw_accuracy_against, draw_learning_curves
from .results import Benchmark
from .rollouts import score_policy

LEADING_COLUMNS = ("env", "policy", "seed", "step", "glimpses", "accuracy", "cost", "return")
TABLE_NAMES = ("scores", "curves", "budgets")
FIGURE_NAMES = ("learning_curves", "accuracy_cost", "accuracy_fraction_read")

# Takes env_id, algo, seed, timesteps and env_arguments. It returns the trained policy, and its
# learning curves as rows of `curve, step, value`.
Trainer = Callable[[str, str, int, int, Mapping[str, Any]], tuple[Any, pl.DataFrame]]


class BenchmarkTask(NamedTuple):
    """An env with its arguments.

    :param env_id: the id as given, which may be ``module:Id``
    :param setting: the swept argument as ``name=value``, or None
    :param arguments: all further arguments of the env
    :param identity: the checksum of its data and rules
    """

    env_id: str
    setting: str | None
    arguments: Mapping[str, Any]
    identity: TaskIdentity

    @property
    def name(self) -> str:
        """Its title in tables and figures."""
        return f"{self.env_id} {self.setting}" if self.setting else self.env_id


class Training(NamedTuple):
    """An algorithm's name, its number of env steps, and the function that trains it."""

    algo: str
    timesteps: int
    train: Trainer


@dataclass(frozen=True, eq=False)
class BenchmarkJob:
    """One seed of one task: a ``training`` and its score, or with None all of the controls."""

    task: BenchmarkTask
    seed: int
    training: Training | None = None

    @property
    def label(self) -> str:
        """What it runs: an algorithm's name, or ``controls``."""
        return self.training.algo if self.training else "controls"

    @cached_property
    def key(self) -> str:
        """The name of its directory. It changes with the data, the arguments and the steps."""
        task, timesteps = self.task, self.training and self.training.timesteps
        inputs = [task.env_id, task.arguments, task.identity, self.label, timesteps, self.seed]
        name = re.sub(r"[^a-z0-9]+", "-", f"{task.env_id} {self.label}".lower())[:60]
        return f"{name}-{hash_json(inputs)[:16]}"

    @cached_property
    def software(self) -> str:
        """A checksum of the library versions, and of the source of each package that it runs."""
        modules = ["attn_env", self.task.env_id.rpartition(":")[0]]
        if self.training:
            modules += [self.training.train.__module__, self.training.algo.rpartition(":")[0]]
        sources = [hash_source(module.partition(".")[0]) for module in modules if module]
        return hash_json([get_versions(), sources])

    def compute(self) -> tuple[dict[str, pl.DataFrame], JobMetadata]:
        """Return the table ``scores``, and ``curves`` or on a glimpse env ``budgets``."""
        env_id, arguments, start = self.task.env_id, self.task.arguments, time.perf_counter()
        if self.training is None:
            scores, budgets = score_controls(env_id, self.seed, arguments)
            tables = {"budgets": budgets} if len(budgets) else {}
        else:
            algo, timesteps, train = self.training
            policy, curves = train(env_id, algo, self.seed, timesteps, arguments)
            scores = {algo: score_policy(policy, env_id, self.seed, arguments)}
            tables = {"curves": _pivot_curves(curves).with_columns(policy=pl.lit(algo))}
        rows = [{"policy": name} | score.to_row() for name, score in scores.items()]
        metadata = JobMetadata(
            fit_seconds=round(time.perf_counter() - start, 2),
            scores="probabilities",
            caveats=[],
            software=self.software,
        )
        return tables | {"scores": pl.DataFrame(rows)}, metadata


def _pivot_curves(curves: pl.DataFrame) -> pl.DataFrame:
    """Return a row per step, with a column for each held-out measure and ``training_return``."""
    names = pl.col("curve").replace("episode return", "held-out training_return")
    held_out = curves.with_columns(names).filter(pl.col("curve").str.starts_with("held-out "))
    table = held_out.with_columns(pl.col("curve").str.strip_prefix("held-out "))
    return table.pivot("curve", index="step", values="value", aggregate_function="last").sort(
        "step"
    )


def find_pending_jobs(jobs: Sequence[BenchmarkJob], store: JobStore) -> list[BenchmarkJob]:
    """Return the jobs that are not stored, or that other software has run."""
    return [
        job
        for job in jobs
        if job.key not in store or store.read_metadata(job.key).software != job.software
    ]


def write_results(jobs: Sequence[BenchmarkJob], store: JobStore) -> Benchmark:
    """Replace the run's tables and figures by those of the finished ``jobs``."""
    directory = store.run_directory
    parts: dict[str, list[pl.DataFrame]] = {name: [] for name in TABLE_NAMES}
    for job in jobs:
        keys = {"task": job.task.name, "env": job.task.env_id, "setting": job.task.setting}
        columns = [pl.lit(value, pl.String).alias(key) for key, value in keys.items()]
        for name in store.list_tables(job.key):
            table = store.read_table(job.key, name)
            parts[name].append(table.with_columns(*columns, seed=pl.lit(job.seed, pl.Int64)))
    tables = {name: pl.concat(rows, how="diagonal_relaxed") for name, rows in parts.items() if rows}
    simulated = {job.task.name: job.task.identity.simulated for job in jobs}
    scores = tables["scores"].drop("env", "setting").rename({"policy": "player"})
    result = Benchmark(scores, simulated)

    figures = {}
    if "curves" in tables:
        figures["learning_curves"] = draw_learning_curves(tables["curves"], result)
    if "budgets" in tables:
        for column in ("cost", "fraction_read"):
            figures[f"accuracy_{column}"] = draw_accuracy_against(
                column, tables["scores"], tables["budgets"], simulated
            )
    for path in _list_output_paths(directory):
        path.unlink(missing_ok=True)
    for name, table in tables.items():
        write_csv(_arrange_columns(table, simulated), directory / f"{name}.csv")
    for name, figure in figures.items():
        save_figure(figure, directory / f"{name}.png")
    return result


def _list_output_paths(directory: Path) -> list[Path]:
    tables = [directory / f"{name}.csv" for name in TABLE_NAMES]
    return tables + [directory / f"{name}.png" for name in FIGURE_NAMES]


def _arrange_columns(table: pl.DataFrame, simulated: Mapping[str, bool]) -> pl.DataFrame:
    """Put the common columns first. Over tiles, the cost is 0 and the return is the accuracy."""
    cost = pl.coalesce(pl.selectors.by_name("cost", require_all=False), 0.0)
    table = table.with_columns(cost=cost, simulated=pl.col("task").replace_strict(simulated))
    table = table.with_columns((pl.col("accuracy") - pl.col("cost")).alias("return")).drop("task")
    leading = [name for name in LEADING_COLUMNS if name in table.columns]
    return table.select(*leading, pl.exclude(leading)).with_columns(pl.col(pl.Float64).round(9))
