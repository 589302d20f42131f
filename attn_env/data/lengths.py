"""The rules that derive the default bin, tile, window and slice lengths from the data."""

import math
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from ..errors import InputError
from ..options import validate_settings
from .study import Recording, Study

DEFAULT_BIN_SECONDS = 0.1
BINS_PER_RECORDING = 300
DEFAULT_TILE_BINS = 60
# Recordings up to this length are single trials, and one tile covers TRIAL_QUANTILE of them.
MAX_TRIAL_BINS = 160
TRIAL_QUANTILE = 0.8
WINDOWS_PER_TILE = 6
MAX_TILE_BINS = 2000
BINS_PER_SLICE = 20
# A recording that is shorter than MIN_SLICES full slices gets at least SLICES_PER_TRIAL short ones.
MIN_SLICES, SLICES_PER_TRIAL = 15, 32
# Days of slow samples, such as actigraphy at a row a minute, get longer slices.
MIN_SLOW_STEP_SECONDS, STEPS_PER_SLOW_SLICE, MIN_SLOW_SLICES = 5.0, 60, 48
# A dot cannot occur in a long table's modality names, so derived names never collide with them.
TOKEN_SUFFIX = ".token"


def get_sample_times(recording: Recording) -> dict[str, np.ndarray]:
    """Return the times of the values of each stream and ``<modality>.token`` that has any."""
    times = {name: stream.drop_missing_rows().time for name, stream in recording.streams.items()}
    times |= {name + TOKEN_SUFFIX: tokens.time for name, tokens in recording.tokens.items()}
    return {name: time for name, time in times.items() if len(time)}


def compute_sampling_steps(study: Study, min_count: int = 1) -> dict[str, float]:
    """Return the median seconds between samples of each modality.

    :param study: the recordings whose intervals are pooled
    :param min_count: modalities with fewer non-zero intervals are omitted
    """
    intervals: dict[str, list[np.ndarray]] = {}
    for recording in study:
        for modality, time in get_sample_times(recording).items():
            differences = time[1:] - time[:-1]
            intervals.setdefault(modality, []).append(differences[differences > 0])
    pooled = {modality: np.concatenate(parts) for modality, parts in intervals.items()}
    # Rounding removes the floating-point error of subtracting timestamps.
    return {
        modality: float(f"{np.median(steps):.5g}")
        for modality, steps in pooled.items()
        if len(steps) >= min_count
    }


def _compute_step_and_durations(study: Study) -> tuple[float, list[float]]:
    """Return the fastest modality's step, and the seconds of data in each non-empty recording."""
    steps = compute_sampling_steps(study)
    if not steps:
        raise InputError("No training recording has values at two different times.")
    durations = []
    for recording in study:
        # Samples times step excludes gaps, unlike the difference of timestamps.
        times = get_sample_times(recording)
        durations.append(max((len(times[m]) * steps.get(m, 0.0) for m in times), default=0.0))
    return min(steps.values()), [seconds for seconds in durations if seconds]


def compute_default_slice_seconds(study: Study) -> float:
    """Return the mixture's slice length for ``study``, by the rule in docs/guides/mixture.md."""
    if not compute_sampling_steps(study):
        return BINS_PER_SLICE * DEFAULT_BIN_SECONDS  # A single sample is one slice at any length.
    step, durations = _compute_step_and_durations(study)
    duration = float(np.median(durations))
    max_seconds = BINS_PER_SLICE * max(step, DEFAULT_BIN_SECONDS)
    if step >= MIN_SLOW_STEP_SECONDS and duration >= MIN_SLOW_SLICES * STEPS_PER_SLOW_SLICE * step:
        return STEPS_PER_SLOW_SLICE * step
    if duration >= MIN_SLICES * max_seconds:
        return max_seconds
    return float(f"{step * max(1, int(duration / SLICES_PER_TRIAL / step)):.9g}")


class Lengths(BaseModel, frozen=True):
    """The temporal resolution of a model.

    :param bin_seconds: the width of a bin
    :param tile: the number of bins in a tile (N)
    :param window: the number of bins in a window (W)
    """

    bin_seconds: float = Field(gt=0, allow_inf_nan=False)
    tile: int = Field(ge=1, le=MAX_TILE_BINS)
    window: int = Field(ge=1)

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        if self.window > self.tile:
            raise ValueError(f"A window of {self.window} bins exceeds the tile of {self.tile}")
        return self

    @property
    def start_count(self) -> int:
        """The number of bins of a tile at which a window can start."""
        return self.tile - self.window + 1

    @property
    def window_seconds(self) -> float:
        """The duration of a window."""
        return self.window * self.bin_seconds

    def __str__(self) -> str:
        return (
            f"bins of {self.bin_seconds:g} s, tiles of {self.tile * self.bin_seconds:g} s "
            f"(N={self.tile}), windows of {self.window_seconds:g} s (W={self.window})"
        )

    @classmethod
    def from_study(
        cls,
        study: Study,
        bin_seconds: float | None = None,
        tile: int | None = None,
        window: int | None = None,
    ) -> Lengths:
        """Derive each length that is None from ``study``. The rule is in docs/reference/data.md.

        :param study: the training recordings
        :param bin_seconds: the width of a bin
        :param tile: the number of bins in a tile
        :param window: the number of bins in a window
        """
        step, durations = _compute_step_and_durations(study)
        duration = float(np.median(durations))
        if bin_seconds is None:
            bin_seconds = max(step, DEFAULT_BIN_SECONDS)
            if duration < BINS_PER_RECORDING * DEFAULT_BIN_SECONDS:
                bin_seconds = step * max(1, int(duration / BINS_PER_RECORDING / step))
        if tile is None:
            tile = DEFAULT_TILE_BINS
            if bin_seconds > 0 and duration / bin_seconds <= MAX_TRIAL_BINS:
                trial_seconds = np.quantile(durations, TRIAL_QUANTILE)
                tile = min(MAX_TRIAL_BINS, max(1, round(trial_seconds / bin_seconds)))
            tile = max(tile, 2 * (window or 0))
        if window is None:
            window = math.ceil(tile / WINDOWS_PER_TILE)
        return validate_settings(cls, bin_seconds=bin_seconds, tile=tile, window=window)
