"""Figures of a mixture model and its findings, in the units of the data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attn_env.data.lengths import TOKEN_SUFFIX
from attn_env.data.study import Recording
from attn_env.figures import COLOURS, save_figure, use_style
from attn_env.figures.traces import draw_traces
from attn_env.report.figures.mixture import make_up_figure, portraits_figure

from .findings import EXAMPLES_PER_PATTERN, MixtureFindings
from .fitted import FittedMixture

MAX_SLICES, MAX_BARS, MAX_VIEWS, MAX_EXAMPLE_PATTERNS = 45, 10, 8, 6
POSITIVE_COLOUR, NEGATIVE_COLOUR = COLOURS[4], COLOURS[1]
WEIGHT_COLORMAP = LinearSegmentedColormap.from_list(
    "weight", [NEGATIVE_COLOUR, "#F4F4F4", POSITIVE_COLOUR]
)
STATE_COLORMAP = ListedColormap(["0.95", "0.8"])


def save_model_figures(fitted: FittedMixture, directory: Path, verdict: str) -> None:
    """Save the figures of the patterns, the states and the ELBO in ``directory``."""
    for name, selected in (("patterns", True), ("other-patterns", False)):
        if (fitted.scorer.selected == selected).any():
            save_figure(patterns_figure(fitted, verdict, selected), directory / f"{name}.png")
    states = make_up_figure(fitted.build_state_table(), fitted.build_pattern_table(), verdict)
    save_figure(states, directory / "states.png")
    save_figure(plot_convergence(fitted), directory / "convergence.png")


def save_recording_figures(findings: MixtureFindings, directory: Path, verdict: str) -> None:
    """Save ``timeline.png`` and ``examples.png`` in ``directory``, if they have any content."""
    if findings.select_examples():
        save_figure(timeline_figure(findings, verdict), directory / "timeline.png")
        if findings.fitted.scorer.selected.any():
            save_figure(plot_examples(findings, verdict), directory / "examples.png")


@use_style()
def plot_examples(findings: MixtureFindings, verdict: str = "") -> Figure:
    """Plot the patterns that move the scores most, each beside its most typical slices.

    :param findings: the result of ``SM2MRSClassifier.explain``
    :param verdict: text to add to the title
    """
    fitted, examples = findings.fitted, findings.build_example_table()
    patterns = fitted.build_pattern_table().with_row_index()
    influence = np.linalg.norm(fitted.scorer.weights, axis=0) * findings.shares.std(axis=0)
    patterns = patterns[np.argsort(-influence, kind="stable")]
    patterns = patterns.filter("selected", pl.col("pattern").is_in(examples["pattern"].to_list()))
    rows = patterns.head(MAX_EXAMPLE_PATTERNS).rows(named=True)
    figure = Figure(figsize=(14, 0.8 + 2.4 * len(rows)), layout="constrained")
    recordings = dict(zip(findings.study.names, findings.study, strict=True))
    subfigures = figure.subfigures(max(len(rows), 1), squeeze=False).ravel()
    for subfigure, pattern in zip(subfigures, rows, strict=False):
        heading = f"{pattern['pattern']} favours {pattern['favours']}"
        if pattern["selection_frequency"] is not None:
            heading += f", selected in {pattern['selection_frequency']:.0%} of inner folds"
        subfigure.suptitle(f"{heading}\n{pattern['description'][:200]}", x=0.01, ha="left", size=9)
        grid = subfigure.add_gridspec(1, 1 + EXAMPLES_PER_PATTERN)
        if summary := fitted.summaries[pattern["index"]]:
            summary.draw(subfigure.add_subplot(grid[0]))
        view = fitted.pattern_keys[pattern["index"]][0]
        slices = examples.filter(pattern=pattern["pattern"]).select("recording", "start", "end")
        for column, (name, start, end) in enumerate(slices.rows(), 1):
            axes = subfigure.add_subplot(grid[column])
            padding = fitted.spec.get_context_seconds(view)
            draw_traces(axes, _select_view(recordings[name], view), start - padding, end + padding)
            axes.axvspan(start, end, color="0.92", zorder=0)
            axes.set_title(name[-40:], loc="left", fontsize=8)
            axes.tick_params(labelsize=6)
    figure.suptitle(
        f"Patterns and their most typical slices (grey)\n{verdict}", wrap=True, size=9.5
    )
    return figure


def _select_view(recording: Recording, view: str) -> Recording:
    """Return ``recording`` with only the modality that ``view`` describes."""
    if view.endswith(TOKEN_SUFFIX):
        return replace(recording, streams={})
    streams = {m: stream for m, stream in recording.streams.items() if view.startswith(f"{m}.")}
    return replace(recording, streams=streams, tokens={})


def patterns_figure(fitted: FittedMixture, verdict: str = "", selected: bool = True) -> Figure:
    """Plot patterns, in descending order of weight.

    :param fitted: the ``fitted_`` attribute of an ``SM2MRSClassifier``
    :param verdict: text to add to the title
    :param selected: plot the selected patterns if True, and the others if False
    """
    subject = "The selected patterns" if selected else "The patterns that were not selected"
    title = f"{subject}, in slices of {fitted.spec.slice_seconds:g} s\n{verdict}"
    patterns = fitted.build_pattern_table().filter(selected=selected)
    return portraits_figure(patterns, fitted.build_summary_table(), title)


@use_style()
def plot_convergence(fitted: FittedMixture) -> Figure:
    """Plot the ELBO of each initialization of ``fitted`` after each unsupervised sweep."""
    best, *others = fitted.history.elbos
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, elbos in enumerate(others):
        label = "other initializations" if index == 0 else None
        axes.plot(range(1, len(elbos) + 1), elbos, ".-", color="0.7", label=label)
    axes.plot(range(1, len(best) + 1), best, ".-", color=COLOURS[0], label="best initialization")
    outcome = "Converged" if fitted.history.converged else "Not converged"
    title = f"{outcome} after {len(best)} sweeps"
    if fitted.spec.simulated:
        title += " (simulated)"
    axes.set(title=title, xlabel="unsupervised sweep", ylabel="ELBO (nats)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


@use_style()
def timeline_figure(
    findings: MixtureFindings, verdict: str = "", recordings: Sequence[int] | None = None
) -> Figure:
    """Plot the first slices of some recordings, and the contributions to their scores.

    :param findings: the result of ``SM2MRSClassifier.explain``
    :param verdict: text to add to the title
    :param recordings: indices into ``findings.study``; by default the first of each class
    """
    requested = findings.select_examples() if recordings is None else recordings
    indices = [index for index in requested if findings.posterior.slices.counts[index]]
    lane_count = 1 + min(len(findings.posterior.phi), MAX_VIEWS)
    height = 1 + len(indices) * (2.6 + 0.25 * lane_count)
    figure = Figure(figsize=(13, height), layout="constrained")
    height_ratios = (1.8, 0.25 * lane_count) * max(len(indices), 1)
    grid = figure.add_gridspec(
        len(height_ratios), 2, width_ratios=(4, 1), height_ratios=height_ratios
    )
    for row, index in enumerate(indices):
        predicted, runner_up = np.argsort(-findings.scores[index], kind="stable")[:2]
        trace_axes = figure.add_subplot(grid[2 * row, 0])
        slice_axes = figure.add_subplot(grid[2 * row + 1, 0], sharex=trace_axes)
        start, end = _draw_slices(slice_axes, findings, index, predicted, runner_up)
        draw_traces(trace_axes, findings.study[index], start, end)
        slice_axes.set_xlabel(trace_axes.get_xlabel())
        trace_axes.set_xlabel("")
        trace_axes.tick_params(labelbottom=False)
        trace_axes.set_title(findings.format_heading(index), loc="left")
        bar_axes = figure.add_subplot(grid[2 * row : 2 * row + 2, 1])
        _draw_contributions(bar_axes, findings, index, predicted, runner_up)
    figure.suptitle(
        "Each slice's state and patterns. Blue favours the predicted class, and orange the "
        f"runner-up.\n{verdict}",
        wrap=True,
        fontsize=9.5,
    )
    return figure


def _draw_slices(
    axes: Axes, findings: MixtureFindings, index: int, predicted: int, runner_up: int
) -> tuple[float, float]:
    """Draw a lane of states and one of patterns per view; return the time range in seconds."""
    posterior, fitted = findings.posterior, findings.fitted
    starts, seconds = posterior.slices.starts, fitted.spec.slice_seconds
    slices = np.flatnonzero(posterior.slices.recording_indices == index)
    slices = slices[starts[slices] < starts[slices[0]] + MAX_SLICES * seconds]
    weights = fitted.scorer.weights[predicted] - fitted.scorer.weights[runner_up]
    colour_values = 0.5 + 0.5 * weights / (np.abs(weights).max() or 1.0)
    states = posterior.gamma[:, slices].argmax(axis=0)
    state_changes = np.cumsum(np.diff(states, prepend=0) != 0)
    lanes = {"state": (slices, states, STATE_COLORMAP(state_changes % 2))}
    views = sorted(fitted.mixture.columns.items(), key=lambda item: -np.abs(weights[item[1]]).max())
    for view, columns in views[:MAX_VIEWS]:
        observed = slices[posterior.statistics[view].observed[slices]]
        patterns = posterior.phi[view][:, observed].argmax(axis=0)
        lanes[view] = (observed, patterns, WEIGHT_COLORMAP(colour_values[columns][patterns]))
    for lane, (lane_slices, numbers, colours) in enumerate(lanes.values()):
        spans = [(start, seconds) for start in starts[lane_slices]]
        axes.broken_barh(spans, (-lane - 0.45, 0.9), facecolors=colours, edgecolor="white")
        for centre, number in zip(starts[lane_slices] + seconds / 2, numbers, strict=True):
            text = axes.text(centre, -lane, number + 1, ha="center", va="center", size=7)
            text.set_in_layout(False)
    axes.set_yticks(-np.arange(len(lanes)), [name[-30:] for name in lanes])
    axes.spines[["top", "right"]].set_visible(False)
    return starts[slices[0]], starts[slices[-1]] + seconds


def _draw_contributions(
    axes: Axes, findings: MixtureFindings, index: int, predicted: int, runner_up: int
) -> None:
    """Draw the largest contributions to the margin of ``predicted`` over ``runner_up``."""
    fitted, scorer = findings.fitted, findings.fitted.scorer
    margins = (
        findings.contributions[index, :, predicted] - findings.contributions[index, :, runner_up]
    )
    names = [name[-40:] for name in findings.contribution_names]
    means = np.where(scorer.mean_shares > 0, scorer.mean_shares, fitted.prevalence)
    for row, pattern in enumerate(np.flatnonzero(scorer.selected), 1):
        names[row] += f" ({findings.shares[index, pattern]:.0%}, mean {means[pattern]:.0%})"
    largest, remaining = np.split(1 + np.argsort(-np.abs(margins[1:])), [MAX_BARS])
    bars = {names[row]: margins[row] for row in largest}
    if len(remaining):
        bars[f"{len(remaining)} more"] = margins[remaining].sum()
    bars[names[0]] = margins[0]
    positions = -np.arange(len(bars))
    colours = [POSITIVE_COLOUR if value > 0 else NEGATIVE_COLOUR for value in bars.values()]
    axes.barh(positions, list(bars.values()), color=colours)
    axes.set_yticks(positions, list(bars), fontsize=7)
    axes.axvline(0, color="black", linewidth=0.8)
    first, second = (str(findings.classes[target])[:14] for target in (predicted, runner_up))
    axes.set(
        xlabel=f"margin of {first}\nover {second}: {sum(bars.values()):.2f}",
        ylim=(-MAX_BARS - 1.6, 0.6),
    )
    axes.spines[["top", "right"]].set_visible(False)
