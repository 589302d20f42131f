"""Figures of a mixture model's patterns, states and contributions, from its tables."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from ...figures import use_style
from ...figures.components import SUMMARY_ADAPTER
from ...patterns.matching import VIEW
from ..pattern_text import truncate
from .layout import (
    PADDING_INCHES,
    SMALL_FONT_SIZE,
    TEXT_GREY,
    WIDTH_INCHES,
    Margins,
    add_legend,
    add_title,
    assign_styles,
    create_labelled_rows,
    create_panels,
)

MAX_PANELS = 72
MAX_PANELS_AT_PAGE_WIDTH = 16
PAGE_COLUMNS, WIDE_COLUMNS = 3, 6
PANEL_HEIGHT_INCHES = 1.5
MAX_VIEWS, MAX_STATE_ROWS = 16, 20
MAX_CONTRIBUTION_CLASSES, MAX_CONTRIBUTIONS = 8, 20
WEIGHT_COLUMNS = pl.col(r"^weight\..*$")


def sort_by_weight(patterns: pl.DataFrame) -> pl.DataFrame:
    """Sort rows of ``patterns.csv`` by the norm of their class weights, in descending order."""
    squared_norm = pl.sum_horizontal(WEIGHT_COLUMNS**2)
    return patterns.sort(squared_norm, descending=True, maintain_order=True)


@use_style()
def portraits_figure(patterns: pl.DataFrame, portraits: pl.DataFrame, title: str = "") -> Figure:
    """Plot the summary of each pattern in the data's units, in descending order of weight.

    :param patterns: one fit's rows of ``patterns.csv`` to draw
    :param portraits: that fit's rows of ``portraits.csv``
    :param title: the text above the panels
    """
    drawn = (
        sort_by_weight(patterns)
        .head(MAX_PANELS)
        .with_columns(weight=pl.max_horizontal(WEIGHT_COLUMNS))
        .join(portraits, "pattern", maintain_order="left")
    )
    if len(drawn) < len(patterns):
        title += f"\nThe first {len(drawn)} of {len(patterns)}"
    column_count = PAGE_COLUMNS if len(drawn) <= MAX_PANELS_AT_PAGE_WIDTH else WIDE_COLUMNS
    width = WIDTH_INCHES * column_count / PAGE_COLUMNS
    margins = Margins(left=0.6, right=0.15, top=0.55, bottom=0.4)
    figure, panels = create_panels(len(drawn), column_count, PANEL_HEIGHT_INCHES, margins, width)
    for axes, pattern in zip(panels, drawn.iter_rows(named=True), strict=True):
        view, _, number = pattern["pattern"].rpartition(" ")
        heading = f"{truncate(view, 22)} {number}: {pattern['share']:.0%} of slices"
        if pattern["favours"]:
            heading += f"\nweight {pattern['weight']:.2g} for {truncate(pattern['favours'], 18)}"
        if (frequency := pattern.get("selection_frequency")) is not None:
            heading += f"\nselected in {frequency:.0%} of inner folds"
        axes.set_title(heading, loc="left", x=-0.25, fontsize=SMALL_FONT_SIZE)
        axes.tick_params(labelsize=SMALL_FONT_SIZE)
        if pattern["portrait"]:
            SUMMARY_ADAPTER.validate_json(pattern["portrait"]).draw(axes)
        else:
            axes.set_axis_off()
            axes.text(0.5, 0.5, "empty", ha="center")
    return add_title(figure, title)


@use_style()
def make_up_figure(states: pl.DataFrame, patterns: pl.DataFrame, verdict: str = "") -> Figure:
    """Plot each state's mixing weights over the patterns, in a panel for each view.

    :param states: one fit's rows of ``states.csv``
    :param patterns: that fit's rows of ``patterns.csv``
    :param verdict: text to add to the title
    """
    selected = set(patterns.filter("selected")["pattern"])
    views = states.with_columns(view=VIEW).partition_by("view")
    if len(views) > MAX_VIEWS:
        views, verdict = (
            views[:MAX_VIEWS],
            f"The first {MAX_VIEWS} of {len(views)} views\n{verdict}",
        )
    state_count = states["state"].n_unique()
    panel_inches = max(0.19 * min(state_count, MAX_STATE_ROWS), 0.6)
    figure, panels = create_panels(len(views), 1, panel_inches, Margins(right=0.85, bottom=0.3))
    max_percent = 100 * max(view["share"].to_numpy().max() for view in views)
    for axes, view in zip(panels, views, strict=True):
        percent = 100 * view["share"].to_numpy().reshape(state_count, -1)
        image = axes.imshow(percent, cmap="Blues", vmin=0, vmax=max_percent, aspect="auto")
        names = view["pattern"][: percent.shape[1]]
        labels = [f"{i}*" if name in selected else str(i) for i, name in enumerate(names, 1)]
        # Hundreds of ticks would take longer than all other figures of the mixture.
        axes.set(xticks=[], yticks=[])
        below = offset_copy(axes.get_xaxis_transform(), figure, y=-PADDING_INCHES)
        for index, label in enumerate(labels):
            axes.text(index, 0, label, ha="center", va="top", transform=below)
        left = offset_copy(axes.get_yaxis_transform(), figure, x=-PADDING_INCHES)
        for index in range(state_count):
            axes.text(0, index, f"state {index + 1}", ha="right", va="center", transform=left)
        axes.set_title(f"Patterns of {truncate(view['view'][0], 60)}", loc="left")
    figure.colorbar(image, cax=panels[0].inset_axes((1.02, 0, 0.02, 1)), label="% of slices")
    return add_title(figure, f"Each state's mixing weights (* is selected)\n{verdict}")


@use_style()
def contributions_figure(contributions: pl.DataFrame, predictions: pl.DataFrame) -> Figure:
    """Plot each pattern's mean contribution to the margin of a recording's true class.

    :param contributions: one fit's rows of ``contributions.csv``
    :param predictions: that fit's rows of ``predictions.csv``, for the labels
    """
    score_columns = [name for name in contributions.columns if name.startswith("score.")]
    classes = [name.removeprefix("score.") for name in score_columns]
    labels = predictions.select("recording", "label")
    rows = contributions.join(labels, "recording", maintain_order="left")
    names, pattern_indices = np.unique(rows["pattern"].to_numpy(), return_inverse=True)
    scores = rows.select(score_columns).to_numpy()
    tested_classes = [label for label in classes if label in rows["label"]]
    styles = assign_styles(tested_classes[:MAX_CONTRIBUTION_CLASSES])
    means = []
    for label in styles:
        mask, column = (rows["label"] == label).to_numpy(), classes.index(label)
        margins = scores[mask, column] - np.delete(scores[mask], column, axis=1).mean(axis=1)
        indices = pattern_indices[mask]
        means.append(np.bincount(indices, margins) / np.bincount(indices))
    order = np.argsort(-np.abs(means).max(axis=0), kind="stable")[:MAX_CONTRIBUTIONS]

    figure, (axes,) = create_labelled_rows([truncate(name, 26) for name in names[order]], 0.22)
    for mean, (colour, marker) in zip(means, styles.values(), strict=True):
        axes.plot(mean[order], range(len(order)), marker, color=colour, alpha=0.85)
    axes.axvline(0, color=TEXT_GREY, linewidth=0.8)
    axes.grid(axis="y", color="0.93")
    axes.set_xlabel("mean contribution to the true class's margin (positive supports it)")
    add_legend(figure, styles)
    return figure
