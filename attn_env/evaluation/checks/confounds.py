"""Tests of whether a single measure of a recording, such as its duration, predicts the label."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from ...data.study import Study
from ...stats import SIGNIFICANCE_LEVEL

NEAR_PERFECT_ACCURACY = 0.9
# With thousands of groups, a difference too small to help any model is still significant.
MIN_ACCURACY_GAIN = 0.05


class ConfoundTest(NamedTuple):
    """How well one measure predicts the label.

    :param accuracy: the leave-one-group-out balanced accuracy
    :param chance: the balanced accuracy of guessing
    :param p: of the Kruskal-Wallis test, with one value for each group in each class
    """

    accuracy: float
    chance: float
    p: float

    def is_significant(self, test_count: int) -> bool:
        """Return whether to report the measure, with a Bonferroni correction for ``test_count``.

        A near-perfect accuracy is exempt from the correction, which few groups could never pass.
        """
        level = SIGNIFICANCE_LEVEL
        if self.accuracy < NEAR_PERFECT_ACCURACY:
            level /= test_count
        return self.p < level and self.accuracy >= self.chance + MIN_ACCURACY_GAIN


def run_confound_test(
    values: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> ConfoundTest | None:
    """Test one measure; return None unless each class has two groups with a value.

    :param values: the measure of each recording, or NaN, shape (recordings,)
    :param labels: shape (recordings,)
    :param groups: the independent unit of each recording, shape (recordings,)
    """
    is_present = ~np.isnan(values)
    classes, targets = np.unique(labels[is_present], return_inverse=True)
    if len(classes) < 2:
        return None
    chance = 1 / len(classes)
    # A cell is one group's recordings of one class.
    group_indices = np.unique(groups[is_present], return_inverse=True)[1]
    cells, cell_indices = np.unique(group_indices * len(classes) + targets, return_inverse=True)
    cell_groups, cell_targets = np.divmod(cells, len(classes))
    class_sizes = np.bincount(cell_targets)
    if class_sizes.min() < 2:
        return None
    cell_means = np.bincount(cell_indices, values[is_present]) / np.bincount(cell_indices)
    # Values that differ only by the rounding of timestamps must tie.
    rounded = [float(f"{mean:.4g}") for mean in cell_means]
    # Importing scipy.stats for these ranks and this test would double the time of `check`.
    _, levels, tie_counts = np.unique(rounded, return_inverse=True, return_counts=True)
    ranks = (tie_counts.cumsum() - tie_counts / 2)[levels]
    ranks -= ranks.mean()
    if not ranks.any():
        return ConfoundTest(chance, chance, 1.0)
    class_sums = np.bincount(cell_targets, ranks)
    p = chdtrc(len(classes) - 1, (class_sums**2 / class_sizes).sum() / ranks.var(ddof=1))

    # Predict for each cell the class whose mean rank over the other groups is nearest.
    group_ranks, group_sizes = np.zeros((2, cell_groups.max() + 1, len(classes)))
    group_ranks[cell_groups, cell_targets] = ranks
    group_sizes[cell_groups, cell_targets] = 1
    rank_sums = class_sums - group_ranks[cell_groups]
    mean_ranks = rank_sums / (class_sizes - group_sizes[cell_groups])
    is_correct = np.abs(mean_ranks - ranks[:, None]).argmin(axis=1) == cell_targets
    accuracy = np.mean(np.bincount(cell_targets, is_correct) / class_sizes)
    return ConfoundTest(float(accuracy), chance, float(p))


def find_label_determining_keys(study: Study) -> list[str]:
    """Return the ``meta`` keys whose values each have one label and span several groups."""
    labels: defaultdict[str, defaultdict[str, set]] = defaultdict(lambda: defaultdict(set))
    groups: defaultdict[str, defaultdict[str, set]] = defaultdict(lambda: defaultdict(set))
    labelled = [recording for recording in study if recording.label is not None]
    for recording in labelled:
        for key, value in recording.meta.items():
            labels[key][value].add(recording.label)
            groups[key][value].add(recording.group or recording.name)
    class_count = len({recording.label for recording in labelled})
    return [
        key
        for key, labels_by_value in labels.items()
        if len(labels_by_value) > class_count > 1
        and all(len(value_labels) == 1 for value_labels in labels_by_value.values())
        and np.median([len(value_groups) for value_groups in groups[key].values()]) > 1
    ]
