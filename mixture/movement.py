"""The views of movement: each slice's speed, direction and turning at three time scales."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import batched, combinations
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, PositiveFloat

from attn_env.data.lengths import compute_sampling_steps
from attn_env.data.study import Recording, Study
from attn_env.data.wrappers import EyeOffsets, find_heatmap_pairs, stack_values
from attn_env.features.kinematics import (
    Trajectory,
    compute_signed_areas,
    compute_speeds,
    compute_turning_angles,
    find_pauses,
)

MOVEMENT_SUFFIXES = (".speed", ".direction", ".turning")
SCALE_FACTORS = (1, 3, 9)
# The shortest time scale, about the duration of a saccade, unless samples or slices rule it out.
BASE_SCALE_SECONDS = 0.03
MIN_POINTS_PER_SLICE, MAX_POINTS_PER_SLICE = 4, 128
CHANNELS_PER_PATH, MAX_PATHS_PER_MODALITY = 3, 8
POINTS_PER_BATCH = 2**14
MAX_FIT_RECORDINGS = 50
# Of the mean speed. A lower speed is the rounding error of a constant path, and has no direction.
ROUNDING_SPEED_FRACTION = 1e-6


class MovementPath(BaseModel, frozen=True, extra="forbid"):
    """Up to three channels of a modality that move as one point.

    :param modality: the stream to read
    :param channels: the names of the axes; several lists, such as both eyes', are averaged
    :param units: each axis's unit, or an empty string
    :param divisors: each axis's standard deviation, or ones if the axes share a unit
    :param step: the sampling step, in seconds
    :param scales: the time scales, in seconds
    :param mean_speeds: the mean training speed at each scale, which defines a pause
    """

    modality: str
    channels: list[tuple[str, ...]]
    units: list[str]
    divisors: list[PositiveFloat]
    step: PositiveFloat
    scales: list[PositiveFloat]
    mean_speeds: list[float] = []

    @classmethod
    def fit(
        cls,
        study: Study,
        modality: str,
        channels: list[tuple[str, ...]],
        step: float,
        slice_seconds: float,
    ) -> Self:
        """Choose the time scales for ``slice_seconds``, and measure the training ``study``."""
        axes, units = channels[0], study.get_units(modality)
        divisors = np.ones(len(axes))
        if len(axes) > 1 and find_heatmap_pairs(axes) != [(0, 1)]:
            columns = [study.channels[modality].index(axis) for axis in axes]
            divisors = np.nanstd(stack_values(study, modality)[:, columns], axis=0)
        base = min(BASE_SCALE_SECONDS, slice_seconds / MIN_POINTS_PER_SLICE)
        base = max(base, step, slice_seconds / MAX_POINTS_PER_SLICE)
        path = cls(
            modality=modality,
            channels=channels,
            units=[units.get(axis, "") for axis in axes],
            divisors=np.where(divisors > 0, divisors, 1).tolist(),
            step=step,
            scales=[base * factor for factor in SCALE_FACTORS],
        )
        speeds = []
        for recording in study[:: math.ceil(len(study) / MAX_FIT_RECORDINGS)]:
            time = recording.streams[modality].time
            time = time[:: 1 + len(time) // POINTS_PER_BATCH]
            outgoing = path._compute_velocities(path._build_trajectory(recording), time)[1]
            speeds.append(compute_speeds(outgoing))
        mean_speeds = np.nan_to_num(_compute_mean(np.hstack(speeds), axis=1))
        return path.model_copy(update={"mean_speeds": mean_speeds.tolist()})

    def describe_columns(self) -> list[dict[str, str]]:
        """Return each column's unit by its name, for each view of ``MOVEMENT_SUFFIXES``."""
        axes, rates = self.channels[0], [f"{unit or 'units'}/s" for unit in self.units]
        rate = rates[0] if set(self.divisors) == {1} else "SD/s"
        speed = {"speed": rate, "paused": "%", "turn angle": "degrees"}
        direction = {
            f"{axis} velocity {side}": unit
            for side in ("in", "out")
            for axis, unit in zip(axes, rates, strict=True)
        }
        turning = {
            f"turn from {first} to {second}": rate for first, second in combinations(axes, 2)
        }
        turning |= {f"{axis} jumps": unit for axis, unit in zip(axes, rates, strict=True)}
        return [
            {f"{name} at {scale:.3g} s": view[name] for scale in self.scales for name in view}
            for view in (speed, direction, turning)
        ]

    def compute_views(
        self, study: Study, grids: Sequence[np.ndarray], slice_seconds: float
    ) -> Iterator[list[np.ndarray]]:
        """Yield batches of the views of ``MOVEMENT_SUFFIXES``, each of shape (slices, columns).

        :param study: the recordings; a batch may span several
        :param grids: for each recording, the start of each slice in seconds, shape (slices,)
        :param slice_seconds: the length of a slice
        """
        point_count = max(1, round(slice_seconds / self.scales[0]))
        offsets = np.arange(point_count) * slice_seconds / point_count
        batch_size = POINTS_PER_BATCH // point_count
        pending, slice_count = [], 0
        for recording, starts in zip(study, grids, strict=True):
            trajectory = self._build_trajectory(recording)
            for first in range(0, len(starts), batch_size):
                time = offsets[:, None] + starts[first : first + batch_size]
                pending.append(self._compute_velocities(trajectory, time))
                slice_count += time.shape[1]
                if slice_count >= batch_size:
                    yield self._summarize_velocities(*np.concatenate(pending, axis=3))
                    pending, slice_count = [], 0
        if pending:
            yield self._summarize_velocities(*np.concatenate(pending, axis=3))

    def _build_trajectory(self, recording: Recording) -> Trajectory:
        stream = recording.streams[self.modality]
        columns = [[stream.channels.index(name) for name in axes] for axes in self.channels]
        values = _compute_mean(stream.values[:, columns], axis=1)
        return Trajectory(stream.time, values / self.divisors, self.step)

    def _compute_velocities(self, trajectory: Trajectory, time: np.ndarray) -> np.ndarray:
        """Return the incoming and outgoing velocities, shape (2, scales, *time.shape, axes)."""
        return np.stack([trajectory.compute_velocities(time, scale) for scale in self.scales], 1)

    def _summarize_velocities(self, incoming: np.ndarray, outgoing: np.ndarray) -> list[np.ndarray]:
        """Reduce (scales, points, slices, axes) to each view's (slices, columns)."""
        incoming_speeds, speeds = compute_speeds(incoming), compute_speeds(outgoing)
        mean_speeds = np.reshape(self.mean_speeds, (-1, 1, 1))
        pauses = find_pauses(speeds, mean_speeds)
        # A turn is weighted by the slower of its sides, so the noise of a pause does not count.
        slower, faster = np.minimum(incoming_speeds, speeds), np.maximum(incoming_speeds, speeds)
        slower[slower < ROUNDING_SPEED_FRACTION * mean_speeds] = 0
        angles = np.where(slower == 0, 0, slower * compute_turning_angles(incoming, outgoing))
        speed = _compute_mean(np.stack([speeds, 100 * pauses, angles, slower], axis=-1), axis=1)
        speed[..., 2] /= np.where(speed[..., 3] > 0, speed[..., 3], np.nan)
        direction = _compute_mean(np.concatenate([incoming, outgoing], axis=-1), axis=1)
        # Both statistics of the turning view change sign when time is reversed.
        areas = compute_signed_areas(incoming, outgoing)
        turns = _compute_mean(2 * areas / np.maximum(faster, 1e-300)[..., None], axis=1)
        both = np.concatenate([incoming, outgoing], axis=1)
        jumps = np.cbrt(_compute_mean(both * both * both, axis=1)) * self.divisors
        views = [
            speed[..., :3],
            direction * np.tile(self.divisors, 2),
            np.concatenate([turns, jumps], axis=-1),
        ]
        return [np.hstack(list(view)) for view in views]


def fit_paths(study: Study, slice_seconds: float, skip: Collection[str]) -> dict[str, MovementPath]:
    """Divide the channels of each modality into paths, and fit them; return them by name.

    :param study: the training recordings, all with the same channels
    :param slice_seconds: the length of a slice
    :param skip: modalities that get no path
    """
    paths, steps = {}, compute_sampling_steps(study)
    binocular = EyeOffsets.fit(study).lines
    for modality, channels in study.channels.items():
        if modality in skip or modality not in steps:
            continue
        pairs = [(channels[x], channels[y]) for x, y in find_heatmap_pairs(channels)]
        others = sorted(set(channels).difference(*pairs), key=_build_natural_sort_key)
        groups: list[Any] = [pairs] if modality in binocular else [[pair] for pair in pairs]
        groups += [[axes] for axes in batched(others, CHANNELS_PER_PATH, strict=False)]
        for group in groups[:: math.ceil(len(groups) / MAX_PATHS_PER_MODALITY)]:
            name = modality if len(groups) == 1 else f"{modality}.{'+'.join(group[0])}"
            paths[name] = MovementPath.fit(study, modality, group, steps[modality], slice_seconds)
    return paths


def _build_natural_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name) + name


def _compute_mean(values: np.ndarray, axis: int) -> np.ndarray:
    """Return ``np.nanmean`` without its warning about an all-NaN input."""
    is_present = ~np.isnan(values)
    counts = is_present.sum(axis)
    return np.where(is_present, values, 0).sum(axis) / np.where(counts, counts, np.nan)
