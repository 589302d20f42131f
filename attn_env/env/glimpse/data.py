"""Recordings packed into arrays, so that reading a glimpse is one copy of consecutive rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, PositiveFloat

from ...data.grouping import compute_group_means
from ...data.lengths import Lengths, compute_sampling_steps
from ...data.study import Recording, Stream, Study, validate_class_labels
from ...data.wrappers import ClipOutliers, Pipeline, SelectChannels, TokenChannels, Whiten
from ...data.wrappers.base import build_grid, validate_bin_count, validate_sampling_step
from ...errors import InputError
from ...formatting import format_names
from ...options import validate_settings
from .observations import MAX_VALUE
from .rules import Rules

ANY_MODALITY = -1
# A longer interval without a sample is removed from the grid.
MAX_GAP_BINS = 32
# The default rules of a study. The limits keep a step's cost independent of its length.
WINDOWS_PER_RECORDING, BUDGET_FRACTION, FULL_VIEW_COST = 20, 0.2, 0.1
MAX_DEFAULT_WIDTH, MAX_DEFAULT_GLIMPSES, MAX_DEFAULT_POSITIONS = 32, 8, 64


@dataclass(frozen=True, eq=False)
class GlimpseData:
    """R recordings on a regular grid. A row is one bin; splits of one pool share the rows.

    :param channels: the channels of each modality, in the order of the columns
    :param classes: the class labels
    :param values: float32, (rows, channels); 0 where the modality has no data
    :param mask: whether each modality has data, (rows, modalities)
    :param time: each bin's start in its recording's seconds, (rows,)
    :param bin_seconds: the duration of a bin
    :param names: each recording's name, (R,)
    :param participants: its participant, or whichever unit is held out, (R,)
    :param targets: its class index, or -1 without a label, (R,)
    :param first: its first row, (R,)
    :param length: its number of bins, (R,)
    :param locations: its known informative spans, (R, spans, 3): the first bin, the exclusive last
        bin and the modality's index or ``ANY_MODALITY``. Rows of zeros are padding.
    :param simulated: whether the recordings come from a simulator
    :param defaults: the default values of the env's arguments, such as ``width`` and ``cost``
    :param count_oracle_glimpses: returns the number of glimpses, (R,), after which the oracle
        stops; by default it reads each location
    :param preprocessing: the transform that produced it from a study, if any
    """

    channels: Mapping[str, tuple[str, ...]]
    classes: tuple[Any, ...]
    values: np.ndarray
    mask: np.ndarray
    time: np.ndarray
    bin_seconds: float
    names: np.ndarray
    participants: np.ndarray
    targets: np.ndarray
    first: np.ndarray
    length: np.ndarray
    locations: np.ndarray
    simulated: bool
    defaults: Mapping[str, Any] = field(default_factory=dict)
    count_oracle_glimpses: Callable[[GlimpseData, Rules], np.ndarray] | None = None
    preprocessing: Preprocessing | None = None

    @classmethod
    def from_simulation(
        cls,
        values: np.ndarray,
        targets: np.ndarray,
        channels: Mapping[str, tuple[str, ...]],
        locations: np.ndarray,
        recordings_per_participant: int = 1,
        **fields: Any,
    ) -> Self:
        """Pack simulated recordings of equal length, at 10 bins a second and without scaling.

        :param values: (R, bins, channels); NaN is a missing value
        :param targets: 0 for class A and 1 for class B, (R,)
        :param channels: the channels of each modality
        :param locations: the informative spans, (R, spans, 3)
        :param recordings_per_participant: the number of consecutive recordings of a participant
        :param fields: ``defaults`` and ``count_oracle_glimpses``
        """
        count, length, channel_count = values.shape
        indices, numbers = np.divmod(np.arange(count), recordings_per_participant)
        participants = np.array([f"simulated-{index + 1}" for index in indices.tolist()], object)
        return cls(
            channels,
            ("A", "B"),
            *_separate_mask(values.reshape(-1, channel_count), channels),
            time=np.tile(np.arange(length) / 10, count),
            bin_seconds=0.1,
            names=participants + "/" + (numbers + 1).astype(str).astype(object),
            participants=participants,
            targets=targets,
            first=np.arange(count) * length,
            length=np.full(count, length),
            locations=locations,
            simulated=True,
            **fields,
        )

    def __len__(self) -> int:
        return len(self.first)

    @property
    def modality_bounds(self) -> np.ndarray:
        """The first column of each modality, and then the number of columns."""
        return _compute_modality_bounds(self.channels)

    def select(self, indices: np.ndarray) -> GlimpseData:
        """Return the recordings ``indices``, without copying their rows."""
        fields = ("names", "participants", "targets", "first", "length", "locations")
        return replace(self, **{name: getattr(self, name)[indices] for name in fields})

    def gather_recordings(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (R, bins, channels) and masks (R, bins, modalities), padded with 0."""
        bins = np.arange(self.length.max())
        is_inside = bins < self.length[:, None]
        rows = np.where(is_inside, self.first[:, None] + bins, 0)
        return self.values[rows] * is_inside[..., None], self.mask[rows] & is_inside[..., None]

    def get_recording(self, index: int) -> Recording:
        """Return the bins of the recording ``index``, with NaN for missing values."""
        rows = slice(self.first[index], self.first[index] + self.length[index])
        blocks = np.split(self.values[rows], self.modality_bounds[1:-1], axis=1)
        streams = {
            modality: Stream(self.time[rows], np.where(mask[:, None], block, np.nan), channels)
            for (modality, channels), block, mask in zip(
                self.channels.items(), blocks, self.mask[rows].T, strict=True
            )
        }
        return Recording(self.names[index], streams, self.participants[index])


class Preprocessing(BaseModel, frozen=True):
    """Standardises each channel, and averages the samples of each bin.

    Unlike ``Resample`` it never interpolates, so a bin depends on its own samples only.

    :param pipeline: the fitted wrappers, none of which mixes samples
    :param bin_seconds: the duration of a bin
    :param steps: each modality's sampling step in training, in seconds
    :param classes: the class labels
    :param median_length: the median number of bins of the training recordings
    """

    pipeline: Pipeline
    bin_seconds: PositiveFloat
    steps: dict[str, float]
    classes: tuple[Any, ...]
    median_length: int = 1

    @classmethod
    def fit(cls, study: Study, bin_seconds: float | None = None) -> Preprocessing:
        """Fit on the training ``study``; ``bin_seconds`` defaults to the rule of ``Lengths``."""
        classes = validate_class_labels(study).tolist()
        standardize = partial(Whiten.fit, keep_axes="")  # Every name ends in the empty suffix.
        fitters = [SelectChannels.fit, ClipOutliers.fit, standardize, TokenChannels.fit]
        pipeline, scaled = Pipeline.fit_transform(study, fitters)  # type: ignore[arg-type]
        fitted = validate_settings(
            cls,
            pipeline=pipeline,
            bin_seconds=Lengths.from_study(study, bin_seconds).bin_seconds,
            steps=compute_sampling_steps(study),
            classes=classes,
        )
        lengths = [len(fitted._build_grid(recording)) for recording in scaled]
        return fitted.model_copy(update={"median_length": int(np.median(lengths))})

    @property
    def defaults(self) -> dict[str, Any]:
        """The default rules: a budget of about a fifth of the median recording."""
        length = self.median_length
        width = min(max(length // WINDOWS_PER_RECORDING, 1), MAX_DEFAULT_WIDTH)
        glimpse_count = max(int(BUDGET_FRACTION * length / width), 1)
        return {
            "width": width,
            "positions": min(length - width + 1, MAX_DEFAULT_POSITIONS),
            "max_glimpses": min(glimpse_count, MAX_DEFAULT_GLIMPSES),
            "cost": FULL_VIEW_COST / length,
        }

    def pack(self, study: Study) -> GlimpseData:
        """Transform ``study``, whose recordings need no labels."""
        labels = {recording.label for recording in study} - {None, *self.classes}
        if labels:
            raise InputError(
                f"The labels {format_names(labels)} are not among the training classes "
                f"{format_names(self.classes, 20)}."
            )
        validate_sampling_step(study, max(self.bin_seconds, min(self.steps.values())))
        scaled = self.pipeline.transform(study)
        grids = [self._build_grid(recording) for recording in scaled]
        values = np.concatenate(list(map(self._average_bins, scaled, grids, strict=True)))
        length = np.array([len(grid) for grid in grids])
        locations = np.zeros((len(study), max(len(r.patterns) for r in study), 3), np.int64)
        for spans, recording, grid in zip(locations, study, grids, strict=True):
            for span, pattern in zip(spans, sorted(recording.patterns), strict=False):
                start, end = np.searchsorted(grid + self.bin_seconds / 2, pattern[:2])
                span[:] = start, max(end, start + 1), ANY_MODALITY
        class_indices = {label: index for index, label in enumerate(self.classes)}
        return GlimpseData(
            scaled.channels,
            self.classes,
            *_separate_mask(values, scaled.channels),
            time=np.concatenate(grids),
            bin_seconds=self.bin_seconds,
            names=np.array(study.names, object),
            participants=study.groups.astype(object),
            targets=np.array([class_indices.get(recording.label, -1) for recording in study]),
            first=np.cumsum(length) - length,
            length=length,
            locations=locations,
            simulated=study.simulated,
            defaults=self.defaults,
            preprocessing=self,
        )

    def _build_grid(self, recording: Recording) -> np.ndarray:
        """Return each bin's start time. It depends on the timestamps, and not on the values."""
        streams = recording.streams.items()
        times = np.sort(np.concatenate([s.time + self._get_offset(name) for name, s in streams]))
        if not len(times):
            return np.zeros(1)
        max_gap = MAX_GAP_BINS * max(self.bin_seconds, min(self.steps.values()))
        starts = np.flatnonzero(np.diff(times, prepend=-np.inf) > max_gap)
        origins = times[starts] - min(self._get_offset(name) for name, _ in streams)
        durations = times[np.append(starts[1:], 0) - 1] - origins
        bin_counts = (durations / self.bin_seconds).astype(np.int64) + 1
        validate_bin_count(recording.name, int(bin_counts.sum()), self.bin_seconds)
        return build_grid(origins, bin_counts, self.bin_seconds)[0]

    def _average_bins(self, recording: Recording, grid: np.ndarray) -> np.ndarray:
        """Return the mean of each channel in each bin of ``grid``, or NaN without a sample."""
        blocks = []
        for modality, stream in recording.streams.items():
            bins = np.searchsorted(grid[1:], stream.time + self._get_offset(modality), "right")
            blocks.append(compute_group_means(stream.values, bins, len(grid)))
        return np.hstack(blocks, dtype=np.float32)

    def _get_offset(self, modality: str) -> float:
        """Return the seconds from a sample's time to its midpoint, which determines its bin."""
        return min(self.steps.get(modality, np.inf), self.bin_seconds) / 2


def _compute_modality_bounds(channels: Mapping[str, tuple[str, ...]]) -> np.ndarray:
    return np.cumsum([0, *map(len, channels.values())])


def _separate_mask(
    values: np.ndarray, channels: Mapping[str, tuple[str, ...]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``values`` clipped and with 0 for NaN, and each modality's mask.

    The channels of a modality must be missing together, as they are after ``Whiten``.
    """
    is_missing = np.isnan(values)
    filled = np.ascontiguousarray(values, np.float32).clip(-MAX_VALUE, MAX_VALUE)
    filled[is_missing] = 0
    return filled, np.ascontiguousarray(~is_missing[:, _compute_modality_bounds(channels)[:-1]])
