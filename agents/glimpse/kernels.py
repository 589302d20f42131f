"""The glimpse policy's action distribution and its gradients, as compiled loops.

In torch it takes dozens of small operations, whose overhead would dominate a PPO update. An
action has one column per choice; ``bounds`` delimits each column's logits. The position is the
first column, if it has several choices, and stopping is the last.
"""

import math

import numpy as np
from numba import njit

from ..policies.distribution import MAX_EVIDENCE_FOR_ALPHA

# The standard deviation of a component, in units of the distance between the central anchors.
MIN_DEVIATION, DEVIATION_RANGE = 0.1, 0.4
ZERO = np.float32(0)
# Reassociation lets sums vectorise. Unlike full fastmath, it preserves NaN.
compile_kernel = njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})


@compile_kernel
def _apply_filter(weights: np.ndarray, profiles: np.ndarray, hidden: np.ndarray) -> None:
    """Set ``hidden`` (cells,) to one filter's linear output. Its last weight is the bias."""
    hidden[:] = weights[-1]
    for row in range(len(profiles)):
        weight, profile = weights[row], profiles[row]
        for cell in range(len(hidden)):
            hidden[cell] += weight * profile[cell]


@compile_kernel
def compute_pointer_logits(
    profiles: np.ndarray, filters: np.ndarray, pointer: np.ndarray
) -> np.ndarray:
    """Apply a network with one ReLU layer to each cell: a position of a sample.

    :param profiles: shape (profiles, cells)
    :param filters: shape (filters, profiles + 1)
    :param pointer: the output weights, shape (filters,)
    """
    logits, hidden = np.zeros_like(profiles[0]), np.empty_like(profiles[0])
    for index, weight in enumerate(pointer):
        _apply_filter(filters[index], profiles, hidden)
        for cell in range(len(hidden)):
            logits[cell] += weight * max(hidden[cell], ZERO)
    return logits


@compile_kernel
def compute_pointer_gradients(
    gradients: np.ndarray, profiles: np.ndarray, filters: np.ndarray, pointer: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of ``filters`` and ``pointer``, given the logits' ``gradients``."""
    hidden, sums = np.empty_like(gradients), np.zeros_like(filters)
    for index in range(len(filters)):
        _apply_filter(filters[index], profiles, hidden)
        total = ZERO
        for cell in range(len(hidden)):
            hidden[cell] = gradients[cell] * np.float32(hidden[cell] > ZERO)
            total += hidden[cell]
        sums[index, -1] = total
        for row in range(len(profiles)):
            total, profile = ZERO, profiles[row]
            for cell in range(len(hidden)):
                total += hidden[cell] * profile[cell]
            sums[index, row] = total
    return sums * pointer.reshape(-1, 1), (sums * filters).sum(axis=1)


@compile_kernel
def compute_components(
    spreads: np.ndarray, uncertainties: np.ndarray, position_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Student-t's alpha and scale, and the derivative of the log scale in ``spreads``.

    They equal those of ``NormalInverseGamma.from_uncertainty``. Each array is (batch,).
    """
    inverse_nu = np.maximum(uncertainties.astype(np.float64), 1e-4) ** 2
    alphas = 2 + np.minimum(1 / inverse_nu, MAX_EVIDENCE_FOR_ALPHA) / 2
    fractions = 1 / (1 + np.exp(-spreads))
    deviations = MIN_DEVIATION + DEVIATION_RANGE * fractions
    scales = deviations * (4 / position_count) * np.sqrt((1 - 1 / alphas) * (1 + inverse_nu))
    return alphas, scales, DEVIATION_RANGE * fractions * (1 - fractions) / deviations


@compile_kernel
def _evaluate_mixture(
    weights: np.ndarray, anchors: np.ndarray, action: float, alpha: float, scale: float
) -> tuple[float, float]:
    """Return the log density at ``action``, and its derivative in the log scale.

    The mixture ``weights`` are replaced by each component's posterior probability.
    """
    dispersion, exponent = 2 * alpha * scale**2, alpha + 0.5
    total, slope = 1e-30, 0.0
    for index, anchor in enumerate(anchors):
        base = np.float32(1 + (action - anchor) ** 2 / dispersion)
        weights[index] *= base ** np.float32(-exponent)
        total += weights[index]
        slope += weights[index] * (1 - 1 / base)
    weights /= total
    log_peak = math.lgamma(exponent) - math.lgamma(alpha) - math.log(math.pi * dispersion) / 2
    return log_peak + math.log(total), 2 * exponent * slope / total - 1


@compile_kernel
def evaluate_distribution(
    logits: np.ndarray,
    bounds: np.ndarray,
    anchors: np.ndarray,
    components: tuple[np.ndarray, np.ndarray, np.ndarray],
    actions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log probabilities and entropies, (2, batch), and their Jacobians.

    The Jacobians, (2, batch, 1 + choices), are in the spread and then the logits. The entropy is
    that of the discrete choices. In a step that stops, the other choices have no effect, so they
    are left out of its probability.
    """
    alphas, scales, scale_slopes = components
    results = np.zeros((2, len(logits)), np.float32)
    jacobians = np.zeros((2, len(logits), 1 + logits.shape[1]), np.float32)
    for sample in range(len(logits)):
        for column in range(len(bounds) - 1):
            first, last = bounds[column], bounds[column + 1]
            scores, action = logits[sample, first:last], actions[sample, column]
            slopes = jacobians[0, sample, 1 + first : 1 + last]
            entropy_slopes = jacobians[1, sample, 1 + first : 1 + last]
            weights, peak, total, mean = entropy_slopes, scores.max(), ZERO, ZERO
            for index, score in enumerate(scores):
                weights[index] = math.exp(score - peak)
                total += weights[index]
                mean += weights[index] * score
            weights /= total
            mean /= total
            log_total = peak + math.log(total)
            results[1, sample] += log_total - mean

            if column == len(bounds) - 2 or not actions[sample, -1]:
                if column == 0 and len(anchors) > 1:
                    slopes += weights
                    log_prob, slope = _evaluate_mixture(
                        slopes, anchors, action, alphas[sample], scales[sample]
                    )
                    jacobians[0, sample, 0] = slope * scale_slopes[sample]
                else:
                    choice = min(max(int(action), 0), len(scores) - 1)
                    log_prob, slopes[choice] = scores[choice] - log_total, 1
                results[0, sample] += log_prob
                slopes -= weights
            for index, score in enumerate(scores):
                entropy_slopes[index] *= mean - score
    return results, jacobians
