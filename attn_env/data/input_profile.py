"""What a model's training input looked like, and which new recordings are too unlike it to score.

The limits are wide on purpose: they catch a wrong unit, clock or file, and never an unusual person.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from .lengths import get_sample_times
from .study import UNDECLARED_AXIS, Recording, Stream, Study

OK = "ok"
EMPTY = "empty"
STATUS_DESCRIPTIONS = {
    EMPTY: "no values",
    "unit_mismatch": "a channel declared in another unit than in training",
    "axis_undeclared": "no declared direction for an axis that was flipped in training",
    "rate_mismatch": "a sampling rate far from the training rates",
    "too_short": "far shorter than the training recordings",
    "constant": "constant, or nearly so",
    "missing_channel": "no values in a channel that the training recordings have",
    "out_of_range": "values far outside the training range",
}
# These statuses indicate a fault in how a whole batch was exported or read.
MISMATCH_STATUSES = ("unit_mismatch", "axis_undeclared", "rate_mismatch", "out_of_range")

# A missing channel or a constant modality is accepted if this fraction of training had it too.
MIN_TRAINING_FRACTION = 0.01
# Limits start from this quantile over the training recordings, or from its complement.
TAIL_QUANTILE = 0.05
# The accepted range is the training range, widened on each side by this multiple of its width. Few
# participants show little of the population's range, so the margin grows as 1 / participants**2.
RANGE_MARGIN, SMALL_STUDY_MARGIN = 2, 40
MAX_SCALE_RATIO = 20
MAX_RATE_RATIO = 15
MAX_DURATION_RATIO = 10
MIN_RATE_SAMPLES = 5
FLIPPED_DIRECTIONS = ("left", "down")


class Rejection(NamedTuple):
    """Why a recording cannot be scored: a key of ``STATUS_DESCRIPTIONS``, and the values."""

    status: str
    detail: str


class ChannelProfile(BaseModel, frozen=True, extra="forbid"):
    """The accepted values of one channel.

    :param low: with ``high``, the training range, without the extreme 1% of samples and recordings
    :param min_magnitude: the limit below which the largest absolute value is on another scale
    :param min_spread: the limit below which the peak-to-peak range counts as constant
    :param is_required: whether a recording must have values in this channel
    :param unit: the declared unit, if any
    """

    low: float
    high: float
    min_magnitude: float = 0
    min_spread: float = 0
    is_required: bool = False
    unit: str = ""


class ModalityProfile(BaseModel, frozen=True, extra="forbid"):
    """The accepted channels of one numeric modality.

    :param may_be_constant: whether all channels are constant in some training recordings
    :param flipped_axes: the axes that pointed left or down in the training files
    """

    channels: dict[str, ChannelProfile]
    may_be_constant: bool = True
    flipped_axes: tuple[str, ...] = ()


class InputProfile(BaseModel, frozen=True, extra="forbid"):
    """The limits within which a fitted model scores a recording.

    :param steps: the shortest and longest median sampling step of each clock in training, in
        seconds; token modalities are named ``<modality>.token``
    :param range_margin: the multiple of a channel's range by which it is widened on each side
    :param min_seconds: the shortest accepted time from the first value to the last
    :param may_be_constant: whether most training recordings are constant, as tabular data is
    """

    modalities: dict[str, ModalityProfile] = {}
    steps: dict[str, tuple[float, float]] = {}
    range_margin: float = RANGE_MARGIN
    min_seconds: float = 0
    may_be_constant: bool = False

    @classmethod
    def fit(cls, study: Study) -> Self:
        """Measure the limits on the non-empty training recordings ``study``."""
        steps: dict[str, list[float]] = {}
        durations = []
        for recording in study:
            clocks = get_sample_times(recording)
            durations.append(_measure_duration(clocks))
            for name, step in _measure_steps(clocks).items():
                steps.setdefault(name, []).append(step)
        positive_durations = [seconds for seconds in durations if seconds > 0]
        is_tabular = len(positive_durations) < len(study) / 2
        person_count = len({recording.participant or recording.name for recording in study})
        return cls(
            modalities={m: _fit_modality(study, m, names) for m, names in study.channels.items()},
            steps={name: _compute_tails(values) for name, values in steps.items()},
            range_margin=RANGE_MARGIN + SMALL_STUDY_MARGIN / person_count**2,
            min_seconds=(
                0 if is_tabular else _compute_tails(positive_durations)[0] / MAX_DURATION_RATIO
            ),
            may_be_constant=bool(np.mean([_is_constant(r) for r in study]) > 0.5),
        )

    @classmethod
    def from_pipeline(cls, pipeline: Mapping[str, Any]) -> Self:
        """Derive the limits from the clipping bounds and sampling steps of a stored pipeline."""
        stages = {stage["kind"]: stage for stage in pipeline["steps"]}
        modalities = {}
        for modality, bounds in stages.get("clip-outliers", {}).get("bounds", {}).items():
            names = stages["select-channels"]["channels"][modality]
            channels = {}
            for name, (low, high) in zip(names, bounds, strict=True):
                # The bounds are pooled over recordings, so they overstate a quiet one's scale.
                magnitude = max(abs(low), abs(high)) / (10 * MAX_SCALE_RATIO)
                channels[name] = ChannelProfile(low=low, high=high, min_magnitude=magnitude)
            modalities[modality] = ModalityProfile(channels=channels)
        steps = stages.get("resample", {}).get("steps", {})
        return cls(
            modalities=modalities,
            steps={name: (step, step) for name, step in steps.items() if name in modalities},
        )

    def find_rejection(self, recording: Recording) -> Rejection | None:
        """Return the first reason why ``recording`` cannot be scored, or None if it can."""
        return next(self._iter_rejections(recording), None)

    def _iter_rejections(self, recording: Recording) -> Iterator[Rejection]:
        clocks = get_sample_times(recording)
        if not clocks:
            yield Rejection(EMPTY, "every value is missing")
        for modality, stream in recording.streams.items():
            if modality in self.modalities:
                yield from _check_declarations(modality, stream, self.modalities[modality])
        yield from self._check_clocks(clocks)
        if _is_constant(recording) and not self.may_be_constant:
            yield Rejection("constant", "no channel changes")
        for modality, profile in self.modalities.items():
            columns = _get_columns(recording, modality)
            yield from _check_values(modality, columns, profile, self.range_margin)

    def _check_clocks(self, clocks: dict[str, np.ndarray]) -> Iterator[Rejection]:
        for name, step in _measure_steps(clocks).items():
            shortest, longest = self.steps.get(name, (step, step))
            if not shortest / MAX_RATE_RATIO <= step <= longest * MAX_RATE_RATIO:
                yield Rejection(
                    "rate_mismatch",
                    f"{name} is sampled at {1 / step:.3g} Hz, and was at {1 / longest:.3g} to "
                    f"{1 / shortest:.3g} Hz in training",
                )
        if (seconds := _measure_duration(clocks)) < self.min_seconds:
            yield Rejection(
                "too_short",
                f"it lasts {seconds:.3g} s, and the minimum is {self.min_seconds:.3g} s",
            )


def _fit_modality(study: Study, modality: str, names: tuple[str, ...]) -> ModalityProfile:
    columns = [_get_columns(recording, modality) for recording in study]
    streams = [r.streams[modality] for r in study if modality in r.streams]
    units = {name: unit for stream in streams for name, unit in stream.units.items()}
    channels = {}
    for name in names:
        if observed := [by_name[name] for by_name in columns if name in by_name]:
            is_required = 1 - len(observed) / len(study) < MIN_TRAINING_FRACTION
            channels[name] = _fit_channel(observed, is_required, units.get(name, ""))
    is_constant = [not any(map(np.ptp, by_name.values())) for by_name in columns if by_name]
    flipped = {a for s in streams for a, to in s.axes.items() if to in FLIPPED_DIRECTIONS}
    return ModalityProfile(
        channels=channels,
        may_be_constant=sum(is_constant) >= MIN_TRAINING_FRACTION * len(is_constant),
        flipped_axes=tuple(sorted(flipped)),
    )


def _fit_channel(columns: list[np.ndarray], is_required: bool, unit: str) -> ChannelProfile:
    """Profile a channel from its observed values in each recording that has any."""
    order_statistics = []
    for column in columns:
        tail_count = len(column) // 100
        order_statistics.append(np.sort(column)[[0, tail_count, -1 - tail_count, -1]])
    minima, lows, highs, maxima = np.transpose(order_statistics)
    low, high = np.quantile(lows, 0.01, method="lower"), np.quantile(highs, 0.99, method="higher")
    if low == high:  # A channel of rare events.
        low, high = minima.min(), maxima.max()
    return ChannelProfile(
        low=low,
        high=high,
        min_magnitude=_compute_tails(np.maximum(-minima, maxima))[0] / MAX_SCALE_RATIO,
        min_spread=_compute_tails(maxima - minima)[0] / MAX_SCALE_RATIO,
        is_required=is_required,
        unit=unit,
    )


def _check_declarations(
    modality: str, stream: Stream, profile: ModalityProfile
) -> Iterator[Rejection]:
    for name, channel in profile.channels.items():
        unit = stream.units.get(name)
        if unit and channel.unit and unit.casefold() != channel.unit.casefold():
            yield Rejection(
                "unit_mismatch",
                f"{modality}.{name} is in {unit!r}, and was in {channel.unit!r} in training",
            )
    for axis in profile.flipped_axes:
        if stream.axes.get(axis) == UNDECLARED_AXIS:
            yield Rejection(
                "axis_undeclared",
                f"the training files of {modality} set {axis}_axis; set it for these files too",
            )


def _check_values(
    modality: str, columns: dict[str, np.ndarray], profile: ModalityProfile, range_margin: float
) -> Iterator[Rejection]:
    for name, channel in profile.channels.items():
        if channel.is_required and name not in columns:
            yield Rejection("missing_channel", f"{modality}.{name} has no values")
    observed = [(n, columns[n], channel) for n, channel in profile.channels.items() if n in columns]
    is_low_scale, is_low_spread = [], []
    for name, column, channel in observed:
        if channel.low == channel.high:  # It was constant in training, so models ignore it.
            continue
        minimum, maximum = column.min(), column.max()
        margin = range_margin * (channel.high - channel.low)
        is_outside = (column < channel.low - margin) | (column > channel.high + margin)
        rejection = Rejection(
            "out_of_range",
            f"{modality}.{name} spans {minimum:.4g} to {maximum:.4g}, and spanned "
            f"{channel.low:.4g} to {channel.high:.4g} in training",
        )
        if is_outside.mean() > 0.5:
            yield rejection
        is_low_scale.append(minimum < maximum and max(-minimum, maximum) < channel.min_magnitude)
        is_low_spread.append(maximum - minimum <= channel.min_spread)
    if is_low_scale and all(is_low_scale):
        yield rejection
    if is_low_spread and all(is_low_spread) and not profile.may_be_constant:
        yield Rejection("constant", f"no channel of {modality} varies as in training")


def _get_columns(recording: Recording, modality: str) -> dict[str, np.ndarray]:
    """Return the observed values of each channel of ``modality`` that has any."""
    if (stream := recording.streams.get(modality)) is None:
        return {}
    columns = (column[~np.isnan(column)] for column in stream.values.T)
    return {name: c for name, c in zip(stream.channels, columns, strict=True) if len(c)}


def _measure_duration(clocks: dict[str, np.ndarray]) -> float:
    return max((float(time[-1] - time[0]) for time in clocks.values()), default=0.0)


def _measure_steps(clocks: dict[str, np.ndarray]) -> dict[str, float]:
    """Return the median positive step of each clock that has enough samples to estimate it."""
    medians = {}
    for name, time in clocks.items():
        steps = time[1:] - time[:-1]
        steps = np.sort(steps[steps > 0])
        if len(steps) >= MIN_RATE_SAMPLES:
            medians[name] = float(steps[len(steps) // 2])
    return medians


def _is_constant(recording: Recording) -> bool:
    """Return whether the recording has no tokens, and no channel with two different values."""
    if any(len(tokens.time) for tokens in recording.tokens.values()):
        return False
    return not any(
        (np.fmax.reduce(stream.values) > np.fmin.reduce(stream.values)).any()
        for stream in recording.streams.values()
        if len(stream.time)
    )


def _compute_tails(values: list[float] | np.ndarray) -> tuple[float, float]:
    low = np.quantile(values, TAIL_QUANTILE, method="lower")
    return float(low), float(np.quantile(values, 1 - TAIL_QUANTILE, method="higher"))
