"""A simulated Maze study, with the true locations of its class-specific patterns.

Each class's gestures are the other's reversed in time. They have the same positions and speeds,
so only the order of samples distinguishes the classes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..data.study import SCREEN, SIMULATED, Pattern, Recording, Stream, Study
from .signals import (
    GAZE_CHANNELS,
    GAZE_RATE,
    PRESS_DEPTH,
    TOUCH_CHANNELS,
    TOUCH_RATE,
    Ball,
    ParticipantParameters,
    format_participant_name,
    sample_timestamps,
    simulate_gaze,
    simulate_touch,
    validate_arguments,
)

SLOT_SECONDS = 5.0
GAZE_RADIUS = 0.08

Heading = float | np.ndarray  # One angle, or one for each sample.


class Gesture(NamedTuple):
    """A short movement that is added to one modality.

    :param kind: its name
    :param modality: ``gaze`` or ``touch``
    :param compute_offsets: maps the phase, 0 to 2 pi over the gesture, and a random heading to
        offsets of shape (samples, channels)
    """

    kind: str
    modality: str
    compute_offsets: Callable[[np.ndarray, Heading], np.ndarray]


def _rotate_gaze(path: np.ndarray, heading: Heading) -> np.ndarray:
    """Scale and rotate a ``path`` of complex numbers, and return it for both eyes."""
    points = GAZE_RADIUS * path * np.exp(1j * heading)
    return np.column_stack([points.real, points.imag] * 2)


def _compute_loop(phase: np.ndarray, heading: Heading, sign: int) -> np.ndarray:
    return _rotate_gaze(1 - np.cos(phase) + 1j * (sign * np.sin(phase)), heading)


def _compute_sweep(phase: np.ndarray, heading: Heading) -> np.ndarray:
    return _rotate_gaze(1.4 * np.sin(phase) + 0j, heading)


def _compute_press(phase: np.ndarray, _heading: Heading, sign: int) -> np.ndarray:
    return np.outer(sign * np.sin(phase), [0, 0, PRESS_DEPTH])


def _compute_bump(phase: np.ndarray, heading: Heading) -> np.ndarray:
    return np.outer(np.sign(np.cos(heading)) * np.sin(phase / 2), [0, 0, PRESS_DEPTH])


CLASS_GESTURES = {
    "A": (
        Gesture("clockwise loop", "gaze", partial(_compute_loop, sign=1)),
        Gesture("press then lift", "touch", partial(_compute_press, sign=1)),
    ),
    "B": (
        Gesture("anticlockwise loop", "gaze", partial(_compute_loop, sign=-1)),
        Gesture("lift then press", "touch", partial(_compute_press, sign=-1)),
    ),
}
DECOY_GESTURES = (Gesture("sweep", "gaze", _compute_sweep), Gesture("bump", "touch", _compute_bump))


def simulate_maze(
    participants: int = 60, recordings: int = 4, effect_size: float = 1.0, seed: int = 0
) -> Study:
    """Simulate the gaze and touch of participants of classes A and B who paint mazes.

    :param participants: the number of participants, alternately of each class
    :param recordings: the number of recordings per participant
    :param effect_size: scales the classes' patterns; at 0 the classes do not differ
    :param seed: determines every recording
    """
    validate_arguments(seed, effect_size, participants=participants, recordings=recordings)
    result = []
    for index in range(participants):
        rng = np.random.default_rng([seed, index])
        parameters = ParticipantParameters.sample(rng)
        participant, label = format_participant_name(index), "AB"[index % 2]
        for level in range(1, recordings + 1):
            streams = _simulate_background(level, parameters, rng)
            patterns = _add_gestures(streams, label, effect_size, rng)
            name = f"{participant}/{level}"
            result.append(Recording(name, streams, participant, label, dict(SIMULATED), patterns))
    return Study(result)


def _simulate_background(
    level: int, parameters: ParticipantParameters, rng: np.random.Generator
) -> dict[str, Stream]:
    seconds = rng.uniform(30, 50)
    ball = Ball(level, parameters.seconds_per_cell, rng)
    gaze_time = sample_timestamps(seconds, GAZE_RATE, rng)
    touch_time = sample_timestamps(seconds, TOUCH_RATE, rng)
    gaze = simulate_gaze(gaze_time, ball, parameters, rng)
    touch = simulate_touch(touch_time, ball, parameters, rng)
    return {
        "gaze": Stream(gaze_time, gaze, GAZE_CHANNELS, units=dict.fromkeys(GAZE_CHANNELS, SCREEN)),
        "touch": Stream(touch_time, touch, TOUCH_CHANNELS, units={"x": SCREEN, "y": SCREEN}),
    }


def _add_gestures(
    streams: dict[str, Stream], label: str, effect_size: float, rng: np.random.Generator
) -> tuple[Pattern, ...]:
    """Add one gesture to each slot, in place: patterns to a random half, decoys to the rest."""
    slot_count = int(streams["gaze"].time[-1] / SLOT_SECONDS)
    patterns = []
    for slot, is_pattern in enumerate(rng.permutation(slot_count) % 2 == 0):
        gesture = (CLASS_GESTURES[label] if is_pattern else DECOY_GESTURES)[rng.integers(2)]
        seconds = rng.uniform(0.8, 1.2)
        start = slot * SLOT_SECONDS + rng.uniform(0, SLOT_SECONDS - seconds)
        amplitude = rng.uniform(0.8, 1.2) * (effect_size if is_pattern else 1.0)
        stream = streams[gesture.modality]
        rows = slice(*np.searchsorted(stream.time, [start, start + seconds]))
        phase = 2 * np.pi * (stream.time[rows] - start) / seconds
        stream.values[rows] += amplitude * gesture.compute_offsets(phase, rng.uniform(0, 2 * np.pi))
        if is_pattern and effect_size > 0:
            patterns.append(Pattern(start, start + seconds, gesture.kind))
    return tuple(patterns)
