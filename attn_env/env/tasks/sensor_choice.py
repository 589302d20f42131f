"""SensorChoice-v0: a cheap hint tells which of several costly sensors shows the class."""

from functools import lru_cache

import numpy as np

from ...simulators.signals import validate_arguments, validate_range
from ..glimpse.data import GlimpseData

WIDTH, WINDOWS = 4, 4
# The cost of one glimpse.
HINT_COST, MIN_SENSOR_COST, MAX_SENSOR_COST = 0.02, 0.08, 0.14


@lru_cache(maxsize=1)
def simulate_sensor_choice(
    seed: int = 0, sensors: int = 4, noise: float = 0.5, recordings: int = 20_000
) -> GlimpseData:
    """Simulate sensors with a noisy level of 1 or -1: the class in one, and random in the others.

    The modality ``hint`` has a channel per sensor, whose level is 2 for the informative one.

    :param seed: determines every recording
    :param sensors: the number of sensors
    :param noise: the standard deviation of the noise
    :param recordings: the number of recordings
    """
    validate_arguments(seed, recordings=recordings)
    validate_range("sensors", sensors, 2, 16)
    validate_range("noise", noise, 0.0, 10.0)
    rng = np.random.default_rng(seed)
    targets, informative = rng.permutation(recordings) % 2, rng.integers(sensors, size=recordings)
    signs = rng.choice([-1, 1], (recordings, sensors))
    signs[np.arange(recordings), informative] = 1 - 2 * targets
    levels = np.hstack([2 * np.eye(sensors)[informative], signs], dtype=np.float32)
    shape = (recordings, WINDOWS * WIDTH, 2 * sensors)
    names = tuple(f"sensor{number}" for number in range(1, sensors + 1))
    costs = np.linspace(MIN_SENSOR_COST, MAX_SENSOR_COST, sensors).tolist()
    return GlimpseData.from_simulation(
        levels[:, None] + noise * rng.standard_normal(shape, np.float32),
        targets,
        {"hint": names} | dict.fromkeys(names, ("level",)),
        np.stack(np.broadcast_arrays(0, WINDOWS * WIDTH, informative[:, None] + 1), axis=-1),
        defaults={
            "width": WIDTH,
            "positions": WINDOWS,
            "max_glimpses": 3,
            "cost": 1 / WIDTH,
            "modality_costs": {"hint": HINT_COST} | dict(zip(names, costs, strict=True)),
        },
    )
