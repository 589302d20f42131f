"""A fixed budget of attended bins per recording, and the accuracy from those bins alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..data.tiles import BinnedStudy, Tiles
from ..env.inference import Attention

# The budget is a tenth of a recording or one window, whichever is longer, up to a fifth.
BUDGET_DIVISOR, MAX_BUDGET_DIVISOR = 10, 5
RANDOM_DRAW_COUNT = 3

# Maps a mask of bins, (bins,), to class scores from those bins alone, (recordings, classes).
WindowClassifier = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Sufficiency:
    """Balanced accuracies when only some windows are visible. Fields are keys of ``metrics.json``.

    :param budget: the mean fraction of a recording that each selection covers
    """

    agent: float
    random: float
    most_salient: float
    budget: float

    def __str__(self) -> str:
        return (
            f"{self.agent:.1%} balanced accuracy from the agent's first windows alone, which "
            f"cover {self.budget:.0%} of a recording (random windows {self.random:.1%}, most "
            f"salient {self.most_salient:.1%})"
        )


def select_attended_bins(attention: Attention) -> np.ndarray:
    """Return a mask of the agent's bins within the budget, shape (bins,).

    Windows are taken in the order of their glimpse, and within a glimpse by salience.
    """
    tiles, steps, _ = np.indices(attention.starts.shape).reshape(3, -1)
    starts = attention.starts.ravel()
    order = np.lexsort((-attention.salience[tiles, starts], steps))
    return _fill_budgets(attention.binned, attention.tiles[tiles[order]], starts[order])


def select_salient_bins(binned: BinnedStudy, salience: np.ndarray) -> np.ndarray:
    """Return a mask of the tiles' windows with the most ``salience`` (bins,), within the budget."""
    tiles, lengths = binned.make_tiles(), binned.lengths
    bins = np.arange(lengths.tile)
    rows = np.where(bins < tiles.length[:, None], tiles.first[:, None] + bins, -1)
    sums = sliding_window_view(np.append(salience, 0)[rows], lengths.window, axis=1).sum(axis=2)
    order = np.argsort(-sums.max(axis=1), kind="stable")
    return _fill_budgets(binned, tiles[order], sums.argmax(axis=1)[order])


def compute_sufficiency(attention: Attention, classify: WindowClassifier) -> Sufficiency | None:
    """Compare the agent's windows with controls that cover as many bins of each recording.

    :param attention: the agent's pass over a labelled study
    :param classify: the model's classifier of selected bins
    :return: None if the model selects no windows, or fewer than two classes are labelled
    """
    binned = attention.binned
    indices = {label: index for index, label in enumerate(attention.classes.tolist())}
    targets = np.array([indices.get(recording.label, -1) for recording in attention.study])
    is_counted = (targets >= 0) & (binned.bin_counts > 0)
    targets = targets[is_counted]
    if not attention.starts.size or len(set(targets)) < 2:
        return None

    def compute_accuracy(is_visible: np.ndarray) -> float:
        is_correct = classify(is_visible)[is_counted].argmax(axis=1) == targets
        return float(np.mean([is_correct[targets == target].mean() for target in set(targets)]))

    is_attended = select_attended_bins(attention)
    recordings = np.repeat(np.arange(binned.recording_count), binned.bin_counts)
    budgets = np.bincount(recordings[is_attended], minlength=binned.recording_count)
    tiles, starts = attention.valid_starts.nonzero()

    def score_order(order: np.ndarray) -> float:
        return compute_accuracy(
            _fill_budgets(binned, attention.tiles[tiles[order]], starts[order], budgets)
        )

    rng = np.random.default_rng(0)
    draws = [score_order(rng.permutation(len(tiles))) for _ in range(RANDOM_DRAW_COUNT)]
    return Sufficiency(
        agent=compute_accuracy(is_attended),
        random=float(np.mean(draws)),
        most_salient=score_order(np.argsort(-attention.salience[tiles, starts], kind="stable")),
        budget=float(np.mean(budgets[is_counted] / binned.bin_counts[is_counted])),
    )


def _fill_budgets(
    binned: BinnedStudy, tiles: Tiles, starts: np.ndarray, budgets: np.ndarray | None = None
) -> np.ndarray:
    """Mark windows in order until each recording has ``budgets`` bins; the last is trimmed.

    :param tiles: each window's tile
    :param starts: each window's first bin within its tile, shape (windows,)
    :param budgets: shape (recordings,); None for the rule beside ``BUDGET_DIVISOR``
    """
    window, first_rows, lengths = binned.lengths.window, tiles.first, tiles.length
    if budgets is None:
        budgets = np.maximum(binned.bin_counts // BUDGET_DIVISOR, window)
        budgets = np.minimum(budgets, binned.bin_counts // MAX_BUDGET_DIVISOR)
    ranks = np.full(len(binned.time), np.inf)
    for offset in range(window):
        is_inside = starts + offset < lengths
        distance_from_centre = abs(offset - (window - 1) / 2) / window
        rows = (first_rows + starts + offset)[is_inside]
        np.minimum.at(ranks, rows, np.flatnonzero(is_inside) + distance_from_centre)
    recordings = np.repeat(np.arange(binned.recording_count), binned.bin_counts)
    recording_starts = np.cumsum(binned.bin_counts) - binned.bin_counts
    is_within_budget = np.arange(len(ranks)) < (recording_starts + budgets)[recordings]
    is_selected = np.zeros(len(ranks), dtype=bool)
    is_selected[np.lexsort((ranks, recordings))[is_within_budget]] = True
    return is_selected & np.isfinite(ranks)
