"""The score of one policy, and the table of scores over tasks, policies and seeds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from scipy import stats

from ..stats.accuracy import Accuracy, compute_accuracy, compute_balancing_weights

# Increment it on any change to the tasks, the episodes, the controls or the measures.
VERSION = 1
GLIMPSE_CONTROLS = ("no-glimpse", "random", "evenly-spaced", "best-fixed", "greedy")
CONTROLS = (*GLIMPSE_CONTROLS, "most salient")
UPPER_BOUNDS = ("oracle", "full-view")
BASELINES = (*CONTROLS, *UPPER_BOUNDS)
MIN_GAP = 0.05
KEY_COLUMNS = ("task", "player", "seed")
INTERVAL_COLUMNS = ("accuracy_low", "accuracy_high")


@dataclass(frozen=True)
class Score:
    """The held-out score of one policy.

    :param accuracy: its balanced accuracy, with the interval over participants
    :param measures: every measure by name, starting with ``accuracy``
    """

    accuracy: Accuracy
    measures: dict[str, float]

    @classmethod
    def from_episodes(
        cls,
        labels: np.ndarray,
        answers: np.ndarray,
        participants: np.ndarray,
        costs: np.ndarray,
        fractions_read: np.ndarray,
    ) -> Self:
        """Score glimpse episodes, weighting the classes equally. Each array is (episodes,)."""
        accuracy = compute_accuracy(labels, answers, participants)
        weights = compute_balancing_weights(labels)
        cost = float(weights @ costs)
        measures = {
            "accuracy": accuracy.balanced_accuracy,
            "cost": cost,
            "return": accuracy.balanced_accuracy - cost,
            "fraction_read": float(weights @ fractions_read),
        }
        return cls(accuracy, measures)

    def to_row(self) -> dict[str, Any]:
        """Return the measures, followed by the limits of the accuracy's interval."""
        limits = self.accuracy.interval or (None, None)
        return self.measures | dict(zip(INTERVAL_COLUMNS, limits, strict=True))


@dataclass(frozen=True)
class Benchmark:
    """The result of :func:`attn_env.benchmark`. ``str`` formats it as Markdown tables.

    :param table: a row per task, player and seed, with a column per measure. ``accuracy_low``
        and ``accuracy_high`` are the accuracy's 95% interval over participants.
    :param simulated: whether each task's data is simulated
    :param version: the version of the benchmark
    """

    table: pl.DataFrame
    simulated: Mapping[str, bool]
    version: int = VERSION

    @classmethod
    def from_scores(
        cls, scores: Mapping[tuple[str, str, int], Score], simulated: Mapping[str, bool]
    ) -> Self:
        """Tabulate ``scores``, whose keys are (task, player, seed)."""
        rows = [
            dict(zip(KEY_COLUMNS, key, strict=True)) | score.to_row()
            for key, score in scores.items()
        ]
        return cls(pl.DataFrame(rows, infer_schema_length=None), simulated)

    @cached_property
    def scores(self) -> pl.DataFrame:
        """The columns task, player, measure, seed and value."""
        return (
            self.table.drop(INTERVAL_COLUMNS)
            .with_row_index()
            .unpivot(index=["index", *KEY_COLUMNS], variable_name="measure")
            .drop_nulls("value")
            .sort("index", maintain_order=True)
            .select("task", "player", "measure", "seed", "value")
        )

    def summary(self) -> pl.DataFrame:
        """Return each score's ``mean`` over seeds, and its 95% interval, ``low`` to ``high``."""
        return summarize_over_seeds(self.scores, ["task", "player", "measure"], "value")

    def get_mean(self, task: str, measure: str = "accuracy", player: str = "policy") -> float:
        """Return the mean over seeds of ``measure``, for ``player`` on ``task``."""
        return self.summary().filter(task=task, measure=measure, player=player)["mean"].item()

    def gap_closed(self, task: str, player: str = "policy") -> float | None:
        """Return the score of ``player``, scaled so that the best control is 0 and the bound 1.

        The score is the return on a glimpse env, and otherwise the accuracy. The bound is the
        oracle, or without one ``full-view``. The result is None if the bound exceeds the best
        control by less than 0.05, since it would then be noise.
        """
        control, bound = self.find_references(task)
        if control is None or bound is None:
            return None
        measure = self.get_objective(task)
        score, low, high = (self.get_mean(task, measure, name) for name in (player, control, bound))
        return (score - low) / (high - low) if high - low >= MIN_GAP else None

    def get_objective(self, task: str) -> str:
        """Return the measure that ranks the players of ``task``: its return, or its accuracy."""
        return "return" if "return" in self.scores.filter(task=task)["measure"] else "accuracy"

    def find_references(self, task: str) -> tuple[str | None, str | None]:
        """Return the names of the best control and of the upper bound; None for a missing one."""
        rows = self.summary().filter(task=task, measure=self.get_objective(task))
        ranking = rows.sort("mean", descending=True, maintain_order=True)["player"]
        control = next((name for name in ranking if name in CONTROLS), None)
        return control, next((name for name in UPPER_BOUNDS if name in ranking), None)

    def __str__(self) -> str:
        seed_count = self.table["seed"].n_unique()
        scope = f"means and 95% intervals over {seed_count} seeds" if seed_count > 1 else "one seed"
        sections = [f"Benchmark {self.version}: {scope}"]
        for (task,), rows in self.summary().group_by("task", maintain_order=True):
            sections += [self._format_table(task, rows), *self._describe_gaps(task, rows["player"])]
        return "\n\n".join(sections)

    def _format_table(self, task: str, summary: pl.DataFrame) -> str:
        title = f"{task} (simulated)" if self.simulated[task] else task
        measures = summary["measure"].unique(maintain_order=True)
        table = [[title, *measures, "accuracy over participants"], ["---"] * (len(measures) + 2)]
        for (player,), rows in summary.group_by("player", maintain_order=True):
            cells = [format_mean_interval(*row) for row in rows["mean", "low", "high"].rows()]
            limits = self.table.filter(task=task, player=player)[INTERVAL_COLUMNS].mean().row(0)
            table.append([player, *cells, "{:.2f} to {:.2f}".format(*limits)])
        return "\n".join(f"| {' | '.join(row)} |" for row in table)

    def _describe_gaps(self, task: str, players: pl.Series) -> Iterable[str]:
        bound = "the oracle" if "oracle" in players else "full-view"
        for player in players.unique(maintain_order=True):
            if player not in BASELINES and (fraction := self.gap_closed(task, player)) is not None:
                subject = "The policy" if player == "policy" else player
                yield f"{subject} closes {fraction:.0%} of the best control's gap to {bound}."


def summarize_over_seeds(table: pl.DataFrame, keys: Sequence[str], column: str) -> pl.DataFrame:
    """Return ``keys``, with the ``mean``, ``low`` and ``high`` of ``column`` over their rows."""
    groups = table.group_by(keys, maintain_order=True).agg(column)
    intervals = [compute_mean_interval(values) for values in groups[column].to_list()]
    schema = dict.fromkeys(("mean", "low", "high"), pl.Float64)
    return groups.drop(column).hstack(pl.DataFrame(intervals, schema, orient="row"))


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    """Return the mean of ``values`` and its 95% t interval; the limits are None for one value."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean, None, None
    # Scaling afterwards keeps the interval defined when all values are equal.
    quantile = stats.t.ppf(0.975, len(values) - 1)
    half_width = float(quantile * np.std(values, ddof=1) / np.sqrt(len(values)))
    return mean, mean - half_width, mean + half_width


def format_mean_interval(mean: float, low: float | None, high: float | None) -> str:
    """Format the result of :func:`compute_mean_interval` as ``0.500 ± 0.012``."""
    return f"{mean:.3f}" if high is None else f"{mean:.3f} ± {high - mean:.3f}"
