"""What the simulators share: argument checks, and the label-independent gaze and touch signals."""

import math
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Self

import numpy as np

from ..errors import InputError

MAX_RECORDINGS = 100_000
GAZE_RATE = 30.0
TOUCH_RATE = 20.0
GAZE_CHANNELS = ("right_x", "right_y", "left_x", "left_y")
TOUCH_CHANNELS = ("x", "y", "depth")
MAZE_SIZE = 6
SCREEN_MARGIN = 0.15
SACCADE_SECONDS = 0.04
BLINKS_PER_SECOND = 0.25
PRESS_DEPTH = 0.15


def validate_arguments(seed: int, effect_size: float = 0.0, **counts: int) -> None:
    """Raise for a negative ``seed`` or ``effect_size``, or too few or too many recordings.

    :param counts: the named sizes whose product is the number of recordings
    """
    if min(counts.values()) < 1 or math.prod(map(int, counts.values())) > MAX_RECORDINGS:
        raise InputError(f"{' times '.join(counts)} must be from 1 to {MAX_RECORDINGS:,}.")
    if not 0 <= effect_size < math.inf:
        raise InputError(f"effect_size must be 0 or more, not {effect_size}.")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}.")


def validate_range(name: str, value: float, low: float, high: float) -> None:
    """Raise unless ``value`` is from ``low`` to ``high``, and an integer if ``low`` is one."""
    number_type, noun = (Integral, "an integer") if isinstance(low, int) else (Real, "a number")
    if not (isinstance(value, number_type) and low <= value <= high):
        raise InputError(f"{name} must be {noun} from {low} to {high}, not {value!r}.")


def format_participant_name(index: int) -> str:
    """Return the name of the simulated participant with this 0-based ``index``."""
    return f"simulated-{index + 1:02}"


@dataclass(frozen=True)
class ParticipantParameters:
    """The random effects of one simulated participant. Distances are fractions of the screen."""

    calibration_offset: np.ndarray
    seconds_per_cell: float
    fixation_seconds: float
    distraction_probability: float
    tracker_noise: float
    mean_depth: float

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Self:
        """Sample one participant from ``rng``."""
        return cls(
            calibration_offset=np.tile(rng.normal(0, 0.03, 2), 2) + rng.normal(0, 0.012, 4),
            seconds_per_cell=rng.uniform(0.5, 0.9),
            fixation_seconds=rng.uniform(0.25, 0.45),
            distraction_probability=rng.uniform(0.03, 0.12),
            tracker_noise=rng.uniform(0.003, 0.008),
            mean_depth=rng.normal(0.5, 0.08),
        )


@cache
def generate_route(level: int) -> np.ndarray:
    """Return the screen positions of a depth-first traversal of the maze of ``level``."""
    rng = np.random.default_rng(level)
    start = (int(rng.integers(MAZE_SIZE)), int(rng.integers(MAZE_SIZE)))
    stack, route, visited = [start], [start], {start}
    while stack:
        x, y = stack[-1]
        unvisited = [
            cell
            for cell in ((x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1))
            if cell not in visited and min(cell) >= 0 and max(cell) < MAZE_SIZE
        ]
        if unvisited:
            stack.append(unvisited[rng.integers(len(unvisited))])
            visited.add(stack[-1])
        else:
            stack.pop()
        route += stack[-1:]
    return SCREEN_MARGIN + np.array(route) * (1 - 2 * SCREEN_MARGIN) / (MAZE_SIZE - 1)


class Ball:
    """A ball that follows the route of ``level`` at a random speed, and pauses at some cells."""

    def __init__(self, level: int, seconds_per_cell: float, rng: np.random.Generator) -> None:
        self._waypoints = np.repeat(generate_route(level), 2, axis=0)
        cell_count = len(self._waypoints) // 2
        pauses = rng.exponential(0.5, cell_count) * (rng.random(cell_count) < 0.25)
        moves = seconds_per_cell * rng.lognormal(0, 0.25, cell_count)
        self._times = np.cumsum(np.column_stack([moves, pauses]).ravel()) - moves[0]

    def get_positions(self, time: np.ndarray) -> np.ndarray:
        """Return the screen position at each ``time``, shape (times, 2)."""
        return np.column_stack([np.interp(time, self._times, axis) for axis in self._waypoints.T])


def sample_timestamps(seconds: float, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Return jittered timestamps at ``rate`` Hz for ``seconds``, with 5% of them dropped."""
    ticks = np.arange(int(seconds * rate))
    time = (ticks + rng.uniform(0, 0.4, len(ticks))) / rate
    return time[rng.random(len(ticks)) > 0.05].round(4)


def simulate_gaze(
    time: np.ndarray, ball: Ball, participant: ParticipantParameters, rng: np.random.Generator
) -> np.ndarray:
    """Return GAZE_CHANNELS at ``time``: fixations ahead of ``ball`` or elsewhere, and blinks."""
    fixation_count = int(3 * time[-1] / participant.fixation_seconds) + 2
    durations = SACCADE_SECONDS + rng.gamma(4, participant.fixation_seconds / 4, fixation_count)
    onsets = np.cumsum(durations) - durations
    targets = ball.get_positions(onsets + 0.25) + rng.normal(0, 0.015, (fixation_count, 2))
    is_distracted = rng.random(fixation_count) < participant.distraction_probability
    targets[is_distracted] = rng.uniform(0.05, 0.95, (is_distracted.sum(), 2))

    knots = np.column_stack([onsets, onsets + durations - SACCADE_SECONDS]).ravel()
    position = [np.interp(time, knots, np.repeat(axis, 2)) for axis in targets.T]
    values = np.column_stack(position * 2) + participant.calibration_offset
    values += rng.normal(0, participant.tracker_noise, values.shape)

    blink_onsets = rng.uniform(0, time[-1], rng.poisson(BLINKS_PER_SECOND * time[-1]))
    blink_durations = rng.uniform(0.1, 0.45, len(blink_onsets))
    elapsed = time[:, None] - blink_onsets
    values[((elapsed >= 0) & (elapsed < blink_durations)).any(axis=1)] = np.nan
    return values


def simulate_touch(
    time: np.ndarray, ball: Ball, participant: ParticipantParameters, rng: np.random.Generator
) -> np.ndarray:
    """Return TOUCH_CHANNELS at ``time``: the position of ``ball``, and a drifting depth."""
    knots = np.arange(0, time[-1] + 1, 0.6)
    depth = participant.mean_depth + np.interp(time, knots, rng.normal(0, 0.04, len(knots)))
    return np.column_stack([ball.get_positions(time), depth]) + rng.normal(0, 0.004, (len(time), 3))
