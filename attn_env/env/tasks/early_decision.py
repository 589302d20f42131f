"""EarlyDecision-v0: noisy evidence starts at an unknown time, and waiting for it has a cost."""

from functools import lru_cache, partial

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.special import ndtri

from ...errors import InputError
from ...simulators.signals import validate_arguments, validate_range
from ..glimpse.data import GlimpseData
from ..glimpse.rules import Rules

WIDTH = 4
# The dynamic program's grid of log-likelihood ratios, and its quadrature of a normal variable.
GRID = np.linspace(-12, 12, 49)
NORMAL_QUANTILES = ndtri((np.arange(32) + 0.5) / 32)


@lru_cache(maxsize=1)
def simulate_early_decision(
    seed: int = 0, windows: int = 12, effect_size: float = 1.5, recordings: int = 20_000
) -> GlimpseData:
    """Simulate standard normal noise whose mean shifts, up or down by class, at a random window.

    :param seed: determines every recording
    :param windows: the number of windows in a recording; the onset is uniform over them
    :param effect_size: the size of the shift
    :param recordings: the number of recordings
    """
    validate_arguments(seed, effect_size, recordings=recordings)
    validate_range("windows", windows, 1, 100)
    rng, length = np.random.default_rng(seed), windows * WIDTH
    targets = rng.permutation(recordings) % 2
    onsets = WIDTH * rng.integers(windows, size=(recordings, 1))
    means = effect_size * (1 - 2 * targets[:, None]) * (np.arange(length) >= onsets)
    return GlimpseData.from_simulation(
        rng.normal(means)[..., None],
        targets,
        {"evidence": ("level",)},
        np.stack(np.broadcast_arrays(onsets, length, 0), axis=-1),
        defaults={"width": WIDTH, "positions": 1, "max_glimpses": windows, "cost": 0.04 / WIDTH},
        count_oracle_glimpses=partial(compute_stopping_times, effect_size=effect_size),
    )


def compute_stopping_times(data: GlimpseData, rules: Rules, effect_size: float) -> np.ndarray:
    """Return the number of windows after which the Bayes-optimal rule answers, (recordings,).

    The rule uses the windows read so far only. Its state is each class's Shiryaev-Roberts
    statistic: the log of the summed likelihood ratios of the past onsets against no onset.
    """
    if (rules.widths, rules.positions, rules.causal) != ((WIDTH,), 1, True):
        raise InputError(f"The optimal stopping rule needs width={WIDTH}, positions=1 and causal.")
    scores = data.gather_recordings()[0].reshape(len(data), -1, WIDTH).sum(axis=2) / WIDTH**0.5
    window_count, shift = scores.shape[1], effect_size * WIDTH**0.5
    horizon, cost = min(rules.max_glimpses, window_count), rules.cost * WIDTH
    cost *= rules.modality_costs[0]

    def compute_gain(statistics: np.ndarray, step: int, later_values: np.ndarray) -> np.ndarray:
        """Return the expected return of one more window minus that of answering."""
        weights = np.concatenate([np.exp(statistics) + 1, np.ones_like(statistics[:1])])
        weights[2] = 2 * (window_count - step - 1)
        samples = np.array([shift, -shift, 0])[:, None, None] + NORMAL_QUANTILES
        updated = _update_statistics(statistics[:, None, :, None], samples, shift)
        expected = _interpolate(later_values, updated).mean(axis=-1)
        continuation = (weights * expected).sum(axis=0) / weights.sum(axis=0)
        return continuation - cost - _compute_accuracy(statistics, window_count - step)

    nodes = np.stack(np.meshgrid(GRID, GRID, indexing="ij")).reshape(2, -1)
    gains = np.zeros((horizon + 1, len(GRID) ** 2))
    for step in reversed(range(horizon)):
        values = _compute_accuracy(nodes, window_count - step - 1) + gains[step + 1].clip(min=0)
        gains[step] = compute_gain(nodes, step, values)

    statistics, counts = np.full((2, len(data)), GRID[0]), np.zeros(len(data), np.int64)
    for step in range(horizon):
        continues = (_interpolate(gains[step], statistics) > 0) | (step < rules.min_glimpses)
        counts += continues & (counts == step)
        statistics = _update_statistics(statistics, scores[:, step], shift)
    return counts


def _update_statistics(statistics: np.ndarray, scores: np.ndarray, shift: float) -> np.ndarray:
    """Add a window whose standardised sum is ``scores`` to both classes' ``statistics``."""
    signs = np.array([1, -1]).reshape(2, *[1] * (statistics.ndim - 1))
    return np.logaddexp(statistics, 0) + signs * shift * scores - shift**2 / 2


def _compute_accuracy(statistics: np.ndarray, remaining_windows: int) -> np.ndarray:
    """Return the posterior probability of the more probable class."""
    weights = np.exp(statistics) + remaining_windows
    return weights.max(axis=0) / weights.sum(axis=0)


def _interpolate(table: np.ndarray, statistics: np.ndarray) -> np.ndarray:
    coordinates = (statistics - GRID[0]) / (GRID[1] - GRID[0])
    return map_coordinates(table.reshape(len(GRID), -1), coordinates, order=1, mode="nearest")
