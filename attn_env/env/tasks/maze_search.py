"""MazeSearch-v0: find a class-specific gesture among decoys, in 30 seconds of a simulated maze."""

from functools import lru_cache

import numpy as np

from ...simulators.maze import CLASS_GESTURES, DECOY_GESTURES, Gesture
from ...simulators.signals import (
    GAZE_CHANNELS,
    TOUCH_CHANNELS,
    Ball,
    ParticipantParameters,
    simulate_gaze,
    simulate_touch,
    validate_arguments,
    validate_range,
)
from ..glimpse.data import GlimpseData
from ..glimpse.rules import Rules

CHANNELS = {"gaze": GAZE_CHANNELS, "touch": TOUCH_CHANNELS}
COLUMNS = {"gaze": slice(0, 4), "touch": slice(4, 7)}
SECONDS, WIDTH = 30, 10
RECORDINGS_PER_PARTICIPANT = 16
# Loops are enlarged to exceed the fixations' motion, and decoys to be more salient than patterns.
AMPLITUDES = {"gaze": 2.0, "touch": 1.0}
DECOY_AMPLITUDE = 3.0
CHANNEL_SCALES = np.array([0.25] * 6 + [0.1], np.float32)


@lru_cache(maxsize=1)
def simulate_maze_search(
    seed: int = 0,
    patterns: int = 4,
    decoys: int = 6,
    effect_size: float = 1.0,
    participants: int = 400,
) -> GlimpseData:
    """Simulate gaze and touch, with at most one gesture in each second.

    A pattern moves one modality: alternately a press and a loop of the gaze, whose direction in
    time is the class. A decoy moves both, as a jolt of the tablet would, in either class.

    :param seed: determines every recording
    :param patterns: the number of class-specific gestures in a recording
    :param decoys: the number of decoys in a recording
    :param effect_size: scales the patterns
    :param participants: the number of participants. Each has one background, and 16 recordings
        that add gestures of a random class to it.
    """
    validate_arguments(
        seed, effect_size, participants=participants, recordings=RECORDINGS_PER_PARTICIPANT
    )
    validate_range("patterns", patterns, 1, SECONDS)
    validate_range("decoys", decoys, 0, SECONDS - patterns)
    rng = np.random.default_rng(seed)
    backgrounds = np.array([_simulate_background(rng) for _ in range(participants)], np.float32)
    values = backgrounds.repeat(RECORDINGS_PER_PARTICIPANT, axis=0)
    count = len(values)
    windows = values.reshape(count, SECONDS, WIDTH, -1)
    targets = rng.permutation(count) % 2
    slots = rng.permuted(np.tile(np.arange(SECONDS), (count, 1)), axis=1)
    modalities = 1 - np.arange(patterns) % 2
    for target, gestures in enumerate(CLASS_GESTURES.values()):
        rows = np.flatnonzero(targets == target)
        for index, modality in enumerate(modalities):
            amplitude = effect_size * AMPLITUDES[gestures[modality].modality]
            _add_gesture(windows, rows, slots[rows, index], gestures[modality], amplitude, rng)
    for decoy_slots in slots.T[patterns : patterns + decoys]:
        for gesture in DECOY_GESTURES:
            _add_gesture(windows, np.arange(count), decoy_slots, gesture, DECOY_AMPLITUDE, rng)
    values -= 0.5
    values /= CHANNEL_SCALES
    starts = WIDTH * slots[:, :patterns]
    return GlimpseData.from_simulation(
        values,
        targets,
        CHANNELS,
        np.stack(np.broadcast_arrays(starts, starts + WIDTH, modalities), axis=-1),
        RECORDINGS_PER_PARTICIPANT,
        defaults={"width": WIDTH, "positions": SECONDS, "max_glimpses": 3, "cost": 0.002},
        count_oracle_glimpses=_count_oracle_glimpses,
    )


def _count_oracle_glimpses(data: GlimpseData, _rules: Rules) -> np.ndarray:
    """The oracle reads the first press only, which suffices."""
    return np.ones(len(data), np.int64)


def _simulate_background(rng: np.random.Generator) -> np.ndarray:
    parameters, time = ParticipantParameters.sample(rng), np.arange(SECONDS * WIDTH) / WIDTH
    ball = Ball(int(rng.integers(1, 13)), parameters.seconds_per_cell, rng)
    simulators = (simulate_gaze, simulate_touch)
    return np.hstack([simulate(time, ball, parameters, rng) for simulate in simulators])


def _add_gesture(
    windows: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    gesture: Gesture,
    amplitude: float,
    rng: np.random.Generator,
) -> None:
    """Add ``gesture`` in place, to the second ``slots`` of each of the recordings ``rows``."""
    duration = rng.uniform(0.8, 1.0, (len(rows), 1))
    elapsed = (np.arange(WIDTH) + 0.5) / WIDTH - rng.uniform(0, 1 - duration)
    phase = 2 * np.pi * (elapsed / duration).clip(0, 1)
    heading = rng.uniform(0, 2 * np.pi, len(rows)).repeat(WIDTH)
    offsets = gesture.compute_offsets(phase.ravel(), heading).reshape(len(rows), WIDTH, -1)
    amplitudes = amplitude * rng.uniform(0.8, 1.2, (len(rows), 1, 1))
    windows[rows, slots, :, COLUMNS[gesture.modality]] += amplitudes * offsets
