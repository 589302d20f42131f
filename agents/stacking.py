"""Weights and calibration of the evidence sources, from their out-of-fold logits."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.special import log_softmax

from attn_env.data.grouping import compute_group_means

# The score is scaled by max(1 - p / MAX_P_VALUE, 0) ** 2, where p is that of the best source.
MAX_P_VALUE = 0.05
# A source is kept if its t statistic is at least this fraction of the best source's.
MIN_RELATIVE_T = 0.5
# The prior precisions of the standardised weights' sum, and of their deviation from equal shares.
TOTAL_PRECISION, EQUALITY_PRECISION = 0.05, 0.3
BIAS_PRECISION = 1.0
# The members' mean is more accurate than the single members that the regression sees, most of all
# with few units. So the score is multiplied by 1 + AVERAGING_GAIN / (units per class).
AVERAGING_GAIN = 1.5


class Stack(NamedTuple):
    """The linear score ``bias + sum(slopes[s] * (logits[s] - centres[s]))``.

    :param slopes: non-negative, shape (sources,)
    :param centres: each source's class-balanced mean logits, shape (sources, classes)
    :param bias: shape (classes,); it excludes the class priors
    :param shares: the standardised weights divided by their sum, shape (sources,)
    """

    slopes: np.ndarray
    centres: np.ndarray
    bias: np.ndarray
    shares: np.ndarray


def fit_stack(
    logits: np.ndarray,
    targets: np.ndarray,
    units: np.ndarray,
    families: np.ndarray,
    sufficient_t: float = np.inf,
) -> Stack:
    """Fit a non-negative logistic regression on the sources that generalise.

    Each class has the same total weight, and so has each of a class's units.

    :param logits: out-of-fold logits, centred over classes, shape (recordings, sources, classes)
    :param targets: class indices, shape (recordings,)
    :param units: an identifier of each recording's pair of participant and class
    :param families: each source's family; the prior gives each family the same total weight
    :param sufficient_t: a t statistic that keeps a source whatever the best one's is
    """
    source_count, class_count = logits.shape[1:]
    unit_count, sample_weights = len(set(units)), _compute_sample_weights(targets, units)
    centres = np.tensordot(sample_weights, logits, 1)
    centred = logits - centres
    scales = np.sqrt(sample_weights @ np.square(centred).sum(axis=2)) + 1e-9
    standardized = centred / scales[:, None]

    weights, bias = np.zeros(source_count), np.zeros(class_count)
    t_values = compute_t_values(standardized, targets, units)
    is_kept = t_values >= min(MIN_RELATIVE_T * t_values.max(), sufficient_t)
    p_value = stats.t.sf(t_values.max(), max(unit_count - 2, 1))
    credibility = max(1 - p_value / MAX_P_VALUE, 0.0) ** 2
    if credibility:
        family_sizes = (families[is_kept, None] == families[is_kept]).sum(axis=1)
        weights[is_kept], bias = _fit_logistic(
            standardized[:, is_kept], targets, unit_count * sample_weights, 1 / family_sizes
        )
    shares = weights / max(weights.sum(), 1e-12)
    factor = credibility * (1 + AVERAGING_GAIN * class_count / max(unit_count, 1))
    return Stack(factor * weights / scales, centres, factor * bias, shares)


def compute_t_values(logits: np.ndarray, targets: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return the t statistic over units of each source's margin for the true class, (sources,).

    The parameters are those of :func:`fit_stack`. With fewer than three units, the result is 0.
    """
    unit_names, unit_indices = np.unique(units, return_inverse=True)
    if len(unit_names) < 3:
        return np.zeros(logits.shape[1])
    centred = logits - np.tensordot(_compute_sample_weights(targets, units), logits, 1)
    margins = compute_group_means(centred[np.arange(len(targets)), :, targets], unit_indices)
    # Centring the logits uses one more degree of freedom.
    return margins.mean(axis=0) / (margins.std(axis=0, ddof=2) / np.sqrt(len(margins)) + 1e-9)


def _compute_sample_weights(targets: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1, equal between classes and between a class's units."""
    _, unit_indices, unit_sizes = np.unique(units, return_inverse=True, return_counts=True)
    weights = 1 / unit_sizes[unit_indices]
    weights /= np.bincount(targets, weights)[targets]
    return weights / max(weights.sum(), 1)


def _fit_logistic(
    logits: np.ndarray, targets: np.ndarray, counts: np.ndarray, prior_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (sources,) and the bias (classes,) at the mode of the posterior.

    :param counts: each recording's weight in the likelihood, shape (recordings,)
    :param prior_weights: the proportions towards which the weights shrink, shape (sources,)
    """
    source_count, class_count = logits.shape[1:]
    indicators = np.eye(class_count)[targets]
    counts, prior_shares = counts[:, None], prior_weights / prior_weights.sum()
    # The quadratic form of the prior: the deviations from those shares, and the total weight.
    precision = EQUALITY_PRECISION * (np.diag(1 / prior_shares) - 1) + TOTAL_PRECISION

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = np.split(parameters, [source_count])
        log_probabilities = log_softmax(weights @ logits + bias, axis=1)
        residuals = counts * (np.exp(log_probabilities) - indicators)
        weight_penalty = precision @ weights
        bias_penalty = BIAS_PRECISION * class_count * bias
        loss = -(counts * indicators * log_probabilities).sum()
        loss += (weights @ weight_penalty + bias @ bias_penalty) / 2
        weight_gradient = np.einsum("rsc,rc->s", logits, residuals) + weight_penalty
        return loss, np.concatenate([weight_gradient, residuals.sum(axis=0) + bias_penalty])

    bounds = [(0, None)] * source_count + [(None, None)] * class_count
    result = optimize.minimize(
        compute_loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds
    )
    weights, bias = np.split(result.x, [source_count])
    return weights, bias
