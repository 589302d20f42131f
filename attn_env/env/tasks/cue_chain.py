"""CueChain-v0: follow cues from the start of a recording to the window that shows its class."""

from functools import lru_cache

import numpy as np

from ...simulators.signals import validate_arguments, validate_range
from ..glimpse.data import GlimpseData

CHANNELS = {"cue": ("position", "sine", "cosine", "class")}
WIDTH = 4
CLASS_AMPLITUDE = 2.0


@lru_cache(maxsize=1)
def simulate_cue_chain(
    seed: int = 0,
    chain_length: int = 3,
    windows: int = 12,
    noise: float = 0.1,
    recordings: int = 20_000,
) -> GlimpseData:
    """Simulate noise with a chain of cues, which starts in the first window.

    Each cue gives the next one's position twice: as a level from -1 to 1, and as the sine and
    cosine of an angle. The last holds the class as its sign.

    :param seed: determines every recording
    :param chain_length: the number of cues; the default budget is one glimpse more
    :param windows: the number of windows in a recording
    :param noise: the standard deviation of the noise
    :param recordings: the number of recordings
    """
    validate_arguments(seed, recordings=recordings)
    validate_range("windows", windows, 2, 100)
    validate_range("chain_length", chain_length, 2, windows)
    validate_range("noise", noise, 0.0, 10.0)
    rng = np.random.default_rng(seed)
    targets = rng.permutation(recordings) % 2
    chain = np.tile(np.arange(windows), (recordings, 1))
    chain[:, 1:] = rng.permuted(chain[:, 1:], axis=1)
    chain, rows = chain[:, :chain_length], np.arange(recordings)

    levels = np.zeros((recordings, windows, 4), np.float32)
    fractions = (chain[:, 1:] + 0.5) / windows
    pointers = [2 * fractions - 1, np.sin(2 * np.pi * fractions), np.cos(2 * np.pi * fractions)]
    levels[rows[:, None], chain[:, :-1], :3] = np.stack(pointers, axis=-1)
    levels[rows, chain[:, -1], 3] = CLASS_AMPLITUDE * (1 - 2 * targets)
    values = levels.repeat(WIDTH, axis=1)
    values += noise * rng.standard_normal(values.shape, np.float32)
    return GlimpseData.from_simulation(
        values,
        targets,
        CHANNELS,
        np.stack([WIDTH * chain, WIDTH * (chain + 1), np.zeros_like(chain)], axis=-1),
        defaults={
            "width": WIDTH,
            "positions": windows,
            "max_glimpses": chain_length + 1,
            "cost": 0.03 / WIDTH,
        },
    )
