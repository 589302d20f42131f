"""Choose the terms, the cost, the penalty and the calibration in folds of the training data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from attn_env.data.splits import DEFAULT_FOLD_COUNT, split_groups

from ..emissions import Values
from ..scoring import WordScorer
from ..settings import MixtureSettings
from .classifier import (
    ClassifierConfig,
    LinearScorer,
    ProgressCallback,
    compute_balanced_costs,
    scale_progress,
)

MIN_GROUPS_TO_TUNE, MIN_GROUPS_TO_CALIBRATE = 4, 2
# In units of the cost at which a share that is pure noise starts to get a weight.
COST_GRID, DEFAULT_COST = 2.0 ** np.arange(-3, 6, 2), 2.0
# As fractions of lambda_max. Infinity is the candidate that selects no pattern.
PENALTY_GRID = np.array([np.inf, 0.9, 0.72, 0.56, 0.42, 0.3, 0.2, 0.12, 0.07, 0.035])
DEFAULT_PENALTY = 0.25
KEPT_FRACTION_GRID = (0.25, 0.5, 1.0)
MAX_CLASSES_FOR_DEFAULT_PENALTY, MAX_CLASSES_FOR_LASSO = 4, 8
PENALTY_DECAY, MAX_PENALTY_DECAYS = 0.85, 12
# Of the loss. A block of features that gains less at the current cost is not tried at the others.
MIN_RELATIVE_GAIN = 0.001
WORD_PENALTY_GRID = (1.0, 4.0, 16.0)
# Of the standard deviation of the calibrated logits.
CALIBRATION_BOUNDS = (0.01, 30.0)


class Validation(NamedTuple):
    """The out-of-fold result of one candidate.

    :param losses: each group's part of the balanced Brier score, shape (groups,)
    :param scale: the factor that turns the scores into calibrated logits
    :param selected: whether each fold selected each feature, shape (folds, features)
    """

    losses: np.ndarray
    scale: float
    selected: np.ndarray


class InnerFolds:
    """Stratified folds of whole groups; ``folds`` is empty if the median class has only one.

    :param targets: the class indices, shape (recordings,)
    :param groups: the units that the folds hold out, shape (recordings,)
    :param class_count: the number of classes
    :param seed: the seed of the assignment to folds
    """

    def __init__(
        self, targets: np.ndarray, groups: np.ndarray, class_count: int, seed: int
    ) -> None:
        self.targets, self.class_count = targets, class_count
        self._groups = np.unique(groups, return_inverse=True)[1]
        self._one_hot = np.eye(class_count)[targets]
        self._costs = compute_balanced_costs(targets, 1.0)
        group_counts = np.array([len(set(self._groups[targets == c])) for c in range(class_count)])
        median_count = np.quantile(group_counts, 0.5, method="lower")
        self.can_tune = median_count >= MIN_GROUPS_TO_TUNE
        self.folds = []
        if median_count >= MIN_GROUPS_TO_CALIBRATE:
            # A few rare classes among many must not limit the number of folds.
            is_rare = group_counts[targets] < min(median_count, DEFAULT_FOLD_COUNT)
            strata = np.where(is_rare, group_counts.argmax(), targets)
            self.folds = split_groups(strata, self._groups, seed)

    def validate_config(
        self, config: ClassifierConfig, features: np.ndarray, select: bool = True
    ) -> Validation:
        """Cross-validate ``config`` on ``features`` (recordings, features); see ``fit_scorer``."""
        scores, selected = np.zeros_like(self._one_hot), []
        for train, test in self.folds:
            # The loss is a sum over recordings, so the penalty scales with their number.
            penalty = config.penalty * len(train) / len(features)
            fold_config = replace(config, penalty=penalty, approximate=True)
            scorer = fold_config.fit_scorer(features[train], self.targets[train], select)
            selected.append(scorer.selected)
            if scorer.selected.any():
                scores[test] = scorer.compute_scores(features[test])
        return Validation(*self.calibrate_scores(scores), np.array(selected))

    def calibrate_scores(self, scores: np.ndarray) -> tuple[np.ndarray, float]:
        """Return ``Validation``'s losses and scale for out-of-fold ``scores``.

        The scale minimizes the class-balanced log loss. As in Platt scaling, the targets are
        smoothed, here by one pseudo-group of each class, so that it is finite.
        """
        smoothing = self.class_count / (self._groups.max() + 1 + self.class_count)
        smoothed = (1 - smoothing / self.class_count) * self._one_hot
        smoothed += smoothing / self.class_count**2

        def compute_log_loss(log_scale: float) -> float:
            log_probabilities = log_softmax(np.exp(log_scale) * scores, axis=1)
            return float(-self._costs @ np.vecdot(smoothed, log_probabilities))

        bounds = np.log(np.divide(CALIBRATION_BOUNDS, scores.std() or 1.0))
        scale = float(np.exp(minimize_scalar(compute_log_loss, bounds=bounds).x))
        errors = ((softmax(scale * scores, axis=1) - self._one_hot) ** 2).sum(axis=1)
        return np.bincount(self._groups, self._costs * errors) / len(errors), scale

    def fit_word_scorer(self, counts: Values) -> tuple[WordScorer, np.ndarray]:
        """Return a scorer of the word ``counts`` (recordings, words), and out-of-fold scores."""

        def fit_rows(rows: np.ndarray | slice, penalty: float) -> WordScorer:
            return WordScorer.fit(counts[rows], self._one_hot[rows], self._costs[rows], penalty)

        scores = {penalty: np.zeros_like(self._one_hot) for penalty in WORD_PENALTY_GRID}
        for penalty, held_out in scores.items():
            for train, test in self.folds:
                held_out[test] = fit_rows(train, penalty).compute_scores(counts[test])
        best = min(scores, key=lambda penalty: self.calibrate_scores(scores[penalty])[0].sum())
        return fit_rows(slice(None), best), scores[best]


@dataclass(frozen=True)
class TunedClassifier:
    """The outcome of tuning.

    :param config: the cost and penalty
    :param blocks: the indices of the blocks of features that it reads
    :param validation: its out-of-fold result; None without inner folds
    :param min_selected: the smallest number of features that a tuned penalty selected in a fold
    """

    config: ClassifierConfig
    blocks: list[int]
    validation: Validation | None
    min_selected: int = 0

    def fit_scorer(
        self, features: np.ndarray, targets: np.ndarray, on_progress: ProgressCallback
    ) -> tuple[ClassifierConfig, LinearScorer]:
        """Fit, lowering the penalty until it selects half of ``min_selected`` features.

        The tuned penalty can be so close to the one that selects nothing that the fit on all
        recordings selects far fewer features than any inner fold did.
        """
        config = self.config
        scorer = config.fit_scorer(features, targets, True, scale_progress(on_progress, 0, 0.8))
        for index in range(MAX_PENALTY_DECAYS):
            if scorer.selected.sum() >= self.min_selected / 2:
                break
            config = replace(config, penalty=PENALTY_DECAY * config.penalty)
            progress = scale_progress(on_progress, 1 - 0.2 / 2**index, 1 - 0.1 / 2**index)
            scorer = config.fit_scorer(features, targets, True, progress)
        return config, scorer


def tune_classifier(
    blocks: Sequence[np.ndarray],
    folds: InnerFolds,
    settings: MixtureSettings,
    on_progress: ProgressCallback,
) -> TunedClassifier:
    """Choose the blocks of features, then the cost and penalty that are None in ``settings``.

    If ``folds`` cannot tune, only the first block is used, with data-scaled defaults.

    :param blocks: each of shape (recordings, features); one after the first is added only if it
        lowers the loss at the current cost, and by more than a standard error at its best cost
    :param folds: the inner folds and the targets
    :param settings: the parameters of the estimator
    :param on_progress: called with the completed fraction
    """
    share_scale = max(float(np.sqrt(blocks[0].var(axis=0).mean())), 1e-3)
    cost_unit = np.sqrt(settings.sparsity / len(folds.targets)) / share_scale
    config = ClassifierConfig(
        settings, folds.class_count, settings.cost or DEFAULT_COST * cost_unit
    )
    features, kept = blocks[0], [0]
    if folds.can_tune:
        costs = [settings.cost] if settings.cost else cost_unit * COST_GRID
        candidates = [replace(config, cost=float(cost)) for cost in costs]
        progress = scale_progress(on_progress, 0, 0.2)
        config, best = _choose_candidate(candidates, features, folds, False, progress)
        for index, block in enumerate(blocks[1:], 1):
            if not block.size:
                continue
            extended = np.hstack([features, block])
            edges = 0.2 + 0.3 * np.array([index - 1, index]) / (len(blocks) - 1)
            result = folds.validate_config(config, extended, select=False)
            if result.losses.sum() > (1 - MIN_RELATIVE_GAIN) * best.losses.sum():
                on_progress(edges[1])
                continue
            progress = scale_progress(on_progress, *edges)
            candidate, result = _choose_candidate(candidates, extended, folds, False, progress)
            if _apply_one_standard_error_rule([best, result]):
                features, kept, config, best = extended, [*kept, index], candidate, result

    if config.uses_lasso:
        classifier = config.build_classifier(features, folds.targets)
        lambda_max = classifier.compute_lambda_max(config.is_grouped)
        if settings.penalty is None and folds.can_tune:
            progress = scale_progress(on_progress, 0.5, 1)
            config, result = _tune_selection(config, lambda_max, features, folds, progress)
            return TunedClassifier(config, kept, result, int(result.selected.sum(axis=1).min()))
        # With many classes, a penalty far below lambda_max already selects no pattern.
        divisor = max(1, folds.class_count / MAX_CLASSES_FOR_DEFAULT_PENALTY) ** 2
        config = replace(config, penalty=settings.penalty or DEFAULT_PENALTY * lambda_max / divisor)
    return TunedClassifier(
        config, kept, folds.validate_config(config, features) if folds.folds else None
    )


def _tune_selection(
    config: ClassifierConfig,
    lambda_max: float,
    features: np.ndarray,
    folds: InnerFolds,
    on_progress: ProgressCallback,
) -> tuple[ClassifierConfig, Validation]:
    """Choose between no feature, the lasso's features, and a fraction with the largest weights.

    The lasso keeps one of several correlated features. That suits a few strong patterns, and is
    unstable where many weak ones carry the same signal.
    """
    has_many_classes = folds.class_count > MAX_CLASSES_FOR_LASSO
    fractions = PENALTY_GRID[::3] if has_many_classes else PENALTY_GRID
    lassos = [replace(config, penalty=lambda_max * fraction) for fraction in fractions]
    if not config.is_grouped:
        return _choose_candidate(lassos, features, folds, True, on_progress)
    candidates = [replace(config, kept_fraction=fraction) for fraction in KEPT_FRACTION_GRID]
    ranked_fraction = 0.5 if has_many_classes else 0.2
    progress = scale_progress(on_progress, 0, ranked_fraction)
    ranked, ranked_result = _choose_candidate(candidates, features, folds, True, progress)
    empty_result = folds.validate_config(lassos[0], features)
    beats_chance = _apply_one_standard_error_rule([empty_result, ranked_result]) == 1
    # With many classes, most features matter to some class, and the lasso path is most of a fit.
    if beats_chance and has_many_classes:
        return ranked, ranked_result
    progress = scale_progress(on_progress, ranked_fraction, 1)
    lasso, lasso_result = _choose_candidate(lassos, features, folds, True, progress)
    if beats_chance and ranked_result.losses.sum() < lasso_result.losses.sum():
        return ranked, ranked_result
    # The penalty that admits every informative feature usually admits a few weak false ones too.
    pruned = replace(lasso, prunes=True)
    pruned_result = folds.validate_config(pruned, features)
    if _apply_one_standard_error_rule([pruned_result, lasso_result]) == 0:
        return pruned, pruned_result
    return lasso, lasso_result


def _choose_candidate(
    candidates: Sequence[ClassifierConfig],
    features: np.ndarray,
    folds: InnerFolds,
    select: bool,
    on_progress: ProgressCallback,
) -> tuple[ClassifierConfig, Validation]:
    """Apply the one-standard-error rule to ``candidates``, of which the simplest comes first."""
    results = []
    for candidate in candidates:
        results.append(folds.validate_config(candidate, features, select))
        on_progress(len(results) / len(candidates))
    index = _apply_one_standard_error_rule(results)
    return candidates[index], results[index]


def _apply_one_standard_error_rule(results: Sequence[Validation]) -> int:
    """Return the index of the first result within one paired standard error of the best."""
    losses = np.array([result.losses for result in results])
    excess = losses - losses[losses.sum(axis=1).argmin()]
    standard_errors = excess.std(axis=1, ddof=1) * np.sqrt(excess.shape[1])
    return int(np.argmax(excess.sum(axis=1) <= standard_errors))
