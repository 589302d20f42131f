"""The figures of a benchmark run: held-out learning curves, and accuracy against cost."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..figures import COLOURS, use_style
from .results import BASELINES, INTERVAL_COLUMNS, UPPER_BOUNDS, Benchmark, summarize_over_seeds

PANEL_INCHES = 4.2, 3.2
MAX_COLUMNS = 2
BASELINE_STYLES = {
    "no-glimpse": ("0.6", "x"),
    "random": ("0.6", "s"),
    "evenly-spaced": ("#9C8465", "D"),
    "best-fixed": ("0.3", "^"),
    "greedy": ("#7D8F69", "v"),
    "full-view": ("black", "P"),
    "oracle": ("black", "*"),
}


@use_style()
def draw_learning_curves(curves: pl.DataFrame, result: Benchmark) -> Figure:
    """Draw a panel per task, with each algorithm's curve beside the best control and the bound.

    :param curves: the columns task, policy, step and accuracy, and on a glimpse env return
    :param result: the final scores
    """
    styles, titles = _assign_styles(curves["policy"]), curves["task"].unique(maintain_order=True)
    figure, panels = _create_panels(titles, result.simulated)
    for task, axes in panels.items():
        measure = result.get_objective(task)
        summary = summarize_over_seeds(curves.filter(task=task), ["policy", "step"], measure)
        for (policy,), rows in summary.sort("step").group_by("policy", maintain_order=True):
            axes.plot(rows["step"], rows["mean"], color=styles[policy][0], label=policy)
        for name, line_style in zip(result.find_references(task), (":", "--"), strict=True):
            if name is not None:
                label = name if name in UPPER_BOUNDS else "best control"
                level = result.get_mean(task, measure, name)
                axes.axhline(level, color="black", linestyle=line_style, linewidth=1, label=label)
        axes.set_ylim(axes.get_ylim())  # With few seeds, a band would otherwise set the scale.
        for (policy,), rows in summary.sort("step").drop_nulls().group_by("policy"):
            axes.fill_between(
                *rows["step", "low", "high"], color=styles[policy][0], alpha=0.15, lw=0
            )
        axes.set(xlabel="env steps", ylabel=f"held-out {measure}")
        axes.locator_params("x", nbins=5)
    return _add_legend(figure, "Bands: 95% intervals over seeds.")


@use_style()
def draw_accuracy_against(
    column: str, scores: pl.DataFrame, budgets: pl.DataFrame, simulated: Mapping[str, bool]
) -> Figure:
    """Draw a panel per glimpse env. A line joins a policy's swept settings or a control's budgets.

    :param column: ``cost`` or ``fraction_read``
    :param scores: a row per task, policy and seed, with its ``env``
    :param budgets: the same for each number of ``glimpses`` of each control
    :param simulated: whether each task's data is simulated
    """
    scores = scores.drop_nulls(column)
    styles = _assign_styles(scores["policy"])
    is_simulated = {env: simulated[task] for env, task in scores["env", "task"].rows()}
    figure, panels = _create_panels(is_simulated, is_simulated)
    for (env, policy), rows in scores.group_by("env", "policy", maintain_order=True):
        axes, (colour, marker) = panels[env], styles[policy]
        means = rows.group_by("task", maintain_order=True).agg(pl.mean(column, *INTERVAL_COLUMNS))
        points = summarize_over_seeds(rows, ["task"], "accuracy").join(means, "task").sort(column)
        axes.vlines(*points[column, *INTERVAL_COLUMNS], color=colour, linewidth=0.7)
        limits = points.drop_nulls()[column, "low", "high"]
        axes.vlines(*limits, color=colour, linewidth=4, alpha=0.35)
        axes.plot(*points[column, "mean"], color=colour, marker=marker, lw=1, label=policy)
        if len(points) == 1:
            curve = budgets.filter(env=env, policy=policy).group_by("glimpses")
            curve_points = curve.agg(pl.mean(column, "accuracy")).sort("glimpses")
            axes.plot(*curve_points[column, "accuracy"], color=colour, linewidth=0.7, zorder=1)
    for axes in panels.values():
        # On a linear axis, full-view would squeeze the other policies into a corner.
        axes.set_xscale("function", functions=tuple(partial(_raise_magnitude, p) for p in (0.5, 2)))
        axes.set(xlabel=f"{column.replace('_', ' ')} (square-root scale)", ylabel="accuracy")
        right = np.sqrt(axes.dataLim.x1) or 1.0
        axes.set_xlim(*_raise_magnitude(2, np.array([-0.04, 1.04]) * right))
        axes.set_xticks([float(f"{tick:.1g}") for tick in np.linspace(0, right, 6)[:-1] ** 2])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylim(max(axes.get_ylim()[0], 0), min(axes.get_ylim()[1], 1.02))
    return _add_legend(figure, "95% intervals: thick over seeds, thin over participants.")


def _raise_magnitude(exponent: float, values: Any) -> Any:
    return np.sign(values) * np.abs(values) ** exponent


def _assign_styles(policies: pl.Series) -> dict[str, tuple[str, str]]:
    """Return each policy's colour and marker."""
    algorithms = [name for name in policies.unique(maintain_order=True) if name not in BASELINES]
    colours = COLOURS[:-1]  # Black is for the upper bounds.
    styles = {name: (colours[i % len(colours)], "o") for i, name in enumerate(algorithms)}
    return styles | BASELINE_STYLES


def _create_panels(
    titles: Iterable[str], simulated: Mapping[str, bool]
) -> tuple[Figure, dict[str, Axes]]:
    titles = list(titles)
    column_count = min(len(titles), MAX_COLUMNS)
    row_count = -(-len(titles) // column_count)
    size = PANEL_INCHES[0] * column_count + 1.5, PANEL_INCHES[1] * row_count + 0.3
    figure, panels = Figure(figsize=size, layout="constrained"), {}
    for number, title in enumerate(titles, 1):
        panels[title] = figure.add_subplot(row_count, column_count, number)
        panels[title].set_title(f"{title} (simulated)" if simulated[title] else title)
    return figure, panels


def _add_legend(figure: Figure, caption: str) -> Figure:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.get_lines()}
    labelled = [line for label, line in lines.items() if not str(label).startswith("_")]
    figure.legend(handles=labelled, loc="outside right center", frameon=False)
    figure.supxlabel(caption, fontsize="medium")
    return figure
