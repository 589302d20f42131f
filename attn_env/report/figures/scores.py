"""Figures of models: scores, ROC, calibration, completion and learning curves, and embeddings."""

from itertools import batched
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from sklearn.metrics import roc_curve

from ...figures import use_style
from ..pattern_text import truncate
from ..run import are_probabilities, get_classes, prefer_probabilities
from .layout import (
    PALETTE,
    SMALL_FONT_SIZE,
    TEXT_GREY,
    Margins,
    Style,
    add_legend,
    assign_styles,
    create_labelled_rows,
    create_panels,
    format_tick,
    get_arrays,
    remove_ticks,
)

SCORE_COLUMNS = ("balanced_accuracy", "balanced_accuracy_low", "balanced_accuracy_high")
MAX_MODELS = 40
MAX_MODELS_WITH_BANDS = 3
MAX_CURVES, MAX_CURVE_COLUMNS = 16, 4
MAX_FITS = 5
FALSE_POSITIVE_RATES = np.linspace(0, 1, 401)
MAX_LEGEND_CLASSES = 8
# The number of distinct combinations of colour and marker.
MAX_PARTICIPANTS = 88
MAX_PANEL_INCHES = 2.2
MAX_LARGE_MARKERS = 100


@use_style()
def scores_figure(scores: pl.DataFrame) -> Figure:
    """Plot each model's balanced accuracy with its interval, in a panel for each level.

    :param scores: one subset's rows of ``scores.csv``
    """
    models = scores["model"].unique(maintain_order=True).to_list()[:MAX_MODELS]
    levels = scores.filter(pl.col("model").is_in(models)).partition_by("level")
    labels = [truncate(model, 36) for model in models]
    figure, panels = create_labelled_rows(labels, 0.28, len(levels))
    for axes, level in zip(panels, levels, strict=True):
        y = [models.index(model) for model in level["model"]]
        score, low, high = get_arrays(level, *SCORE_COLUMNS)
        axes.axvline(level["chance"][0], color=TEXT_GREY, linestyle="--", linewidth=1)
        axes.hlines(y, low, high, color=PALETTE[0], linewidth=2)
        axes.plot(score, y, "o", color=PALETTE[0], clip_on=False)
        axes.set(xlim=(0, 1), xlabel="balanced accuracy (dashed: chance)")
        axes.set_title(f"Per {truncate(level['level'][0])}", loc="left")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


@use_style()
def plot_intervals(table: pl.DataFrame, column: str, label: str) -> Figure:
    """Plot fractions with their intervals, with a marker for each ``series`` in each ``row``.

    :param table: the columns ``row``, ``series``, ``column``, ``<column>_low``, ``<column>_high``,
        and optionally ``chance`` and a ``note`` to print beside each interval
    :param column: the name of the fractions
    :param label: the label of their axis
    """
    rows = table["row"].unique(maintain_order=True).to_list()
    styles = assign_styles(table["series"].unique(maintain_order=True))
    labels = [truncate(row, 36) for row in rows]
    figure, (axes,) = create_labelled_rows(labels, 0.15 * (len(styles) + 1), outer_right=0.7)
    for index, (name, (colour, marker)) in enumerate(styles.items()):
        series = table.filter(series=name)
        offset = (index + 1) / (len(styles) + 1) - 0.5
        y = np.array([rows.index(row) for row in series["row"]]) + offset
        value, low, high = get_arrays(series, column, f"{column}_low", f"{column}_high")
        axes.hlines(y, low, high, color=colour, linewidth=1.5)
        axes.plot(value, y, marker, color=colour, markersize=5, clip_on=False)
        for note_y, note in zip(y, series.get_column("note", default=[]), strict=False):
            axes.text(1.02, note_y, note, va="center", fontsize=SMALL_FONT_SIZE)
    if "chance" in table and table["chance"].n_unique() == 1:
        axes.axvline(table["chance"][0], color=TEXT_GREY, linestyle="--", linewidth=1)
        label += " (dashed: chance)"
    axes.set(xlim=(0, 1), xlabel=label)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, styles)
    return figure


@use_style()
def plot_roc_and_calibration(predictions: pl.DataFrame, calibration: pl.DataFrame) -> Figure:
    """Plot each model's ROC curve, and beside it the calibration of those with probabilities.

    :param predictions: one subset's rows of an evaluation's ``predictions.csv``
    :param calibration: one level's rows of its ``calibration.csv``; it may be empty
    """
    tables = predictions.partition_by("model")[: len(PALETTE)]
    styles = assign_styles(table["model"][0] for table in tables)
    figure, panels = create_panels(2, 2, 2.7, Margins(left=0.8, right=0.4))
    for table, (model, (colour, marker)) in zip(tables, styles.items(), strict=True):
        style: dict[str, Any] = {
            "color": colour,
            "marker": marker,
            "markersize": 4,
            "clip_on": False,
        }
        panels[0].plot(FALSE_POSITIVE_RATES, compute_roc_curve(table), markevery=0.2, **style)
        if len(bins := calibration.filter(model=model)):
            columns = ("confidence", "accuracy", "accuracy_low", "accuracy_high")
            confidence, accuracy, low, high = get_arrays(bins, *columns)
            panels[1].vlines(confidence, low, high, color=colour, linewidth=1, alpha=0.5)
            panels[1].plot(confidence, accuracy, **style)
    panels[0].set(title="ROC", xlabel="1 - specificity", ylabel="sensitivity")
    panels[1].set(title="Calibration", xlabel="highest probability", ylabel="accuracy")
    for axes in panels:
        axes.plot([0, 1], [0, 1], color=TEXT_GREY, linestyle="--", linewidth=1)
        axes.set(xlim=(0, 1), ylim=(0, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    add_legend(figure, styles)
    return figure


def compute_roc_curve(predictions: pl.DataFrame) -> np.ndarray:
    """Return one model's sensitivity at ``FALSE_POSITIVE_RATES``; NaN if it is undefined.

    As for the AUC of ``scores.csv``, scores are compared only within a fit, and each fit is
    weighted by its pairs of a positive and a negative recording. With two classes the first is
    positive; with more, their one-against-the-rest curves are averaged.
    """
    predictions = prefer_probabilities(predictions)
    classes, has_probabilities = get_classes(predictions), are_probabilities(predictions)
    fits = predictions.drop_nulls("predicted").partition_by("repeat", "fold")
    class_curves = []
    for index, label in enumerate(classes[:1] if len(classes) == 2 else classes):
        curves, pair_counts = [], []
        for fit in fits:
            scores = get_arrays(fit, *(f"score.{name}" for name in classes))
            rivals = 0 if has_probabilities else np.delete(scores, index, axis=0).max(axis=0)
            is_positive = (fit["label"] == label).to_numpy()
            if pair_count := is_positive.sum() * (~is_positive).sum():
                false_rates, true_rates, _ = roc_curve(is_positive, scores[index] - rivals)
                curves.append(np.interp(FALSE_POSITIVE_RATES, false_rates, true_rates))
                pair_counts.append(pair_count)
        if curves:
            class_curves.append(np.average(curves, axis=0, weights=pair_counts))
    return np.mean(class_curves, axis=0) if class_curves else FALSE_POSITIVE_RATES * np.nan


@use_style()
def completion_figure(completion: pl.DataFrame) -> Figure:
    """Plot each model's balanced accuracy against the fraction of each recording that it read.

    :param completion: one subset's rows of ``completion.csv``, with the column ``model``
    """
    tables = completion.partition_by("model")[:MAX_MODELS]
    styles = assign_styles(table["model"][0] for table in tables)
    figure, (axes,) = create_panels(1, 1, 2.2, Margins(top=0.1))
    for table, (colour, marker) in zip(tables, styles.values(), strict=True):
        share, score, low, high = get_arrays(table, "share", *SCORE_COLUMNS)
        axes.plot(share, score, marker=marker, color=colour, clip_on=False)
        if len(tables) <= MAX_MODELS_WITH_BANDS:
            axes.fill_between(share, low, high, color=colour, alpha=0.1, linewidth=0)
    axes.axhline(completion["chance"][0], color=TEXT_GREY, linestyle="--", linewidth=1)
    axes.set(ylim=(0, 1), xticks=share, ylabel="balanced accuracy")
    axes.set_xlabel("first part of each recording (dashed: chance)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    add_legend(figure, styles)
    return figure


@use_style()
def learning_figure(learning: pl.DataFrame) -> Figure:
    """Plot a panel for each model and curve, with a line for each fit.

    :param learning: rows of ``learning.csv``
    """
    curve_columns = [name for name in ("model", "curve") if name in learning]
    fit_columns = [name for name in ("subset", "repeat", "fold") if name in learning]
    curves = list(learning.partition_by(curve_columns, as_dict=True).items())[:MAX_CURVES]
    column_count = min(max(len(curves), 2), MAX_CURVE_COLUMNS)
    figure, panels = create_panels(len(curves), column_count, 1.2, Margins(left=0.6, top=0.45))
    for axes, (names, curve) in zip(panels, curves, strict=True):
        for fit in curve.partition_by([*curve_columns, *fit_columns]):
            axes.plot(fit["step"], fit["value"], color=PALETTE[0], linewidth=1, alpha=0.7)
        axes.set_title("\n".join(truncate(name, 21) for name in names), loc="left", fontsize=9)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(3))
        axes.yaxis.set_major_formatter(format_tick)
    return figure


@use_style()
def embedding_figure(embedding: pl.DataFrame, predictions: pl.DataFrame) -> Figure:
    """Plot held-out recordings in two principal components, by class and by unnamed participant.

    Each fit has a separate embedding space, and therefore a separate panel.

    :param embedding: one model's rows of ``embedding.csv``
    :param predictions: its rows of ``predictions.csv``, for the labels
    """
    labels = predictions.select("recording", "label").unique("recording")
    embedding = embedding.join(labels, "recording", maintain_order="left")
    fit_columns = [name for name in ("repeat", "fold") if name in embedding]
    fits = embedding.partition_by(fit_columns)[:MAX_FITS] if fit_columns else [embedding]
    class_styles = assign_styles(sorted(labels["label"].unique()))
    titles = {"label": "By class"}
    if embedding["participant"].is_not_null().all():
        titles["participant"] = "By participant"

    column_count = len(fits) if len(fits) > 1 else len(titles)
    margins = Margins(left=0.3, right=0.1, bottom=0.3)
    panel_inches = min(MAX_PANEL_INCHES, margins.compute_panel_width(column_count))
    figure, panels = create_panels(len(titles) * len(fits), column_count, panel_inches, margins)
    rows = batched(panels, len(fits), strict=True)
    for row, (column, title) in zip(rows, titles.items(), strict=True):
        for number, (axes, fit) in enumerate(zip(row, fits, strict=True), 1):
            # The order of the markers must not reveal the order of the names.
            fit = fit.sort("pc1")
            styles = class_styles
            if column == "participant":
                styles = assign_styles(fit[column].unique(maintain_order=True)[:MAX_PARTICIPANTS])
            _draw_components(axes, fit, column, styles)
            axes.set_title(f"{title}, fit {number}" if len(fits) > 1 else title, fontsize=9)
    add_legend(figure, dict(list(class_styles.items())[:MAX_LEGEND_CLASSES]))
    return figure


def _draw_components(axes: Axes, fit: pl.DataFrame, column: str, styles: dict[str, Style]) -> None:
    points = fit.select("pc1", "pc2").to_numpy()
    size = 4.5 if len(fit) <= MAX_LARGE_MARKERS else 2.5
    for name, (colour, marker) in styles.items():
        x, y = points[(fit[column] == name).to_numpy()].T
        axes.plot(x, y, marker, color=colour, markersize=size, markeredgewidth=0, alpha=0.8)
    remove_ticks(axes)
    # The components are scaled so that their variances are the fractions explained.
    first_variance, second_variance = np.var(points, axis=0)
    axes.set_xlabel(f"PC1 ({first_variance:.0%})", fontsize=SMALL_FONT_SIZE)
    axes.set_ylabel(f"PC2 ({second_variance:.0%})", fontsize=SMALL_FONT_SIZE)
