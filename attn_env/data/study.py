"""The in-memory representation of a study, which every reader returns and every model accepts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..formatting import format_count, format_names, suggest_name

SIMULATED = {"source": "simulated"}
SCREEN = "share of screen"
UNDECLARED_AXIS = "undeclared"
# With fewer distinct values than this, a numeric label is always accepted as classes.
MIN_CONTINUOUS_LABEL_VALUES = 5


def _validate_times(time: ArrayLike, channels: Sequence[str]) -> np.ndarray:
    time = np.asarray(time, dtype=np.float64)
    is_ascending = time.ndim == 1 and np.count_nonzero(time[1:] >= time[:-1]) >= time.size - 1
    if not is_ascending or (time.size and not -np.inf < time[0] <= time[-1] < np.inf):
        raise InputError(
            f"The times of {format_names(channels)} must be a 1-D array of finite numbers in "
            "ascending order."
        )
    return time


@dataclass(frozen=True, eq=False)
class Stream:
    """One numeric modality of one recording, with its own timestamps.

    :param time: seconds, ascending, shape (samples,)
    :param values: shape (samples, channels); NaN is a missing value
    :param channels: the name of each column of ``values``
    :param lost: the number of further samples that are entirely missing and have no row
    :param units: the unit of each channel for which it is known
    :param axes: for ``x`` and ``y``, the direction in the source file as its study.toml declares
        it, or ``undeclared``; empty for other sources. ``values`` always point right and up.
    """

    time: np.ndarray
    values: np.ndarray
    channels: tuple[str, ...]
    lost: int = 0
    units: Mapping[str, str] = field(default_factory=dict)
    axes: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "time", _validate_times(self.time, self.channels))
        object.__setattr__(self, "values", np.asarray(self.values, dtype=np.float64))
        object.__setattr__(self, "channels", tuple(self.channels))
        object.__setattr__(self, "lost", int(self.lost))
        expected_shape = (self.time.size, len(self.channels))
        if self.values.shape != expected_shape:
            raise InputError(
                f"{self.time.size} times and the channels {format_names(self.channels)} need "
                f"values of shape {expected_shape}, not {self.values.shape}."
            )
        if np.count_nonzero(np.isinf(self.values)):
            raise InputError(
                f"The values of {format_names(self.channels)} contain infinity; use NaN for a "
                "missing value."
            )

    def drop_missing_rows(self) -> Stream:
        """Return a copy without the rows in which every channel is NaN; ``lost`` counts them."""
        is_missing = np.isnan(self.values)
        if not is_missing.any():
            return self
        keep = ~is_missing.all(axis=1)
        lost = self.lost + len(keep) - int(keep.sum())
        return replace(self, time=self.time[keep], values=self.values[keep], lost=lost)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Words or categories of one modality of one recording, with their own timestamps.

    :param time: seconds, ascending, shape (tokens,)
    :param words: one string for each time; a time without a word has no entry
    """

    time: np.ndarray
    words: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "time", _validate_times(self.time, ["token"]))
        object.__setattr__(self, "words", np.asarray(self.words, dtype=object))
        if self.words.shape != self.time.shape:
            raise InputError(
                f"{self.time.size} times need one token each, not shape {self.words.shape}."
            )
        if not all(issubclass(kind, str) for kind in set(map(type, self.words.tolist()))):
            non_strings = [word for word in set(self.words) if not isinstance(word, str)]
            raise InputError(f"Tokens must be text, and {format_names(non_strings)} are not.")


class Pattern(NamedTuple):
    """The known location of a pattern, in the recording's seconds; ``end`` is exclusive."""

    start: float
    end: float
    kind: str = ""


@dataclass(frozen=True, eq=False)
class Recording:
    """One participant performing one task.

    :param name: unique within its study
    :param streams: the numeric modalities, by name
    :param participant: who was recorded, if known
    :param label: its class, or None
    :param meta: further attributes, such as the stimulus or the site
    :param patterns: known pattern locations; they are used for scoring, never for training
    :param tokens: the modalities of words or categories; one may share its name with a stream
    :param hold_out_by: the unit that a test set must not share with training: ``participant``,
        ``recording`` where recordings are independent of each other, or a key of ``meta``
    """

    name: str
    streams: Mapping[str, Stream]
    participant: str | None = None
    label: Any = None
    meta: Mapping[str, str] = field(default_factory=dict)
    patterns: tuple[Pattern, ...] = ()
    tokens: Mapping[str, Tokens] = field(default_factory=dict)
    hold_out_by: str = "participant"

    def __repr__(self) -> str:
        return f"Recording({self.name!r}, participant={self.participant!r}, label={self.label!r})"

    @property
    def is_empty(self) -> bool:
        """Whether every value is missing and there is no token."""
        is_all_nan = all(np.isnan(stream.values).all() for stream in self.streams.values())
        return is_all_nan and not any(len(tokens.time) for tokens in self.tokens.values())

    @property
    def group(self) -> str | None:
        """Its value of ``hold_out_by``."""
        attributes = {**self.meta, "participant": self.participant, "recording": self.name}
        return attributes.get(self.hold_out_by)


@dataclass(frozen=True)
class LeftOut:
    """Input that a reader excluded from the study for one reason.

    :param count: the number of excluded items
    :param unit: what is counted, such as ``file``, ``row`` or ``column``
    :param reason: why they were excluded
    :param locations: their names, or file names with line numbers
    :param is_routine: whether no data is lost by it, as with empty rows
    """

    count: int
    unit: str
    reason: str
    locations: Sequence[str] = ()
    is_routine: bool = False

    @classmethod
    def from_names(cls, names: Sequence[str], unit: str, reason: str) -> list[LeftOut]:
        """Return one entry for ``names``, or an empty list if there are no names."""
        return [cls(len(names), unit, reason, names)] if names else []


def merge_left_out(entries: Iterable[LeftOut]) -> tuple[LeftOut, ...]:
    """Combine the ``entries`` that have the same unit and reason."""
    by_cause: dict[tuple[str, str], list[LeftOut]] = {}
    for entry in entries:
        by_cause.setdefault((entry.unit, entry.reason), []).append(entry)
    return tuple(
        replace(
            group[0],
            count=sum(entry.count for entry in group),
            locations=[location for entry in group for location in entry.locations],
        )
        for group in by_cause.values()
    )


class Study(Sequence[Recording]):
    """A sequence of recordings. It is indexed like an array, so it serves as scikit-learn's X.

    :param recordings: of any lengths
    :param left_out: the input that the reader excluded; by default that of ``recordings``, if it
        is a study
    """

    def __init__(self, recordings: Iterable[Recording], left_out: Sequence[LeftOut] = ()) -> None:
        self._recordings = tuple(recordings)
        self.left_out: Sequence[LeftOut] = left_out or getattr(recordings, "left_out", ())
        for recording in self._recordings:
            if not isinstance(recording, Recording):
                raise InputError(
                    f"A study is made of Recording objects, not {type(recording).__name__}. "
                    "Read one with attn_env.load_study, or see docs/tutorials/own-study.md."
                )

    def __len__(self) -> int:
        return len(self._recordings)

    def __iter__(self) -> Iterator[Recording]:
        return iter(self._recordings)

    @overload
    def __getitem__(self, index: int) -> Recording: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Study: ...
    def __getitem__(self, index: Any) -> Recording | Study:
        if isinstance(index, int | np.integer):
            return self._recordings[index]
        return Study(self._recordings[i] for i in np.arange(len(self))[index])

    def __repr__(self) -> str:
        return f"Study({len(self)} recordings, channels={self.channels})"

    @property
    def names(self) -> list[str]:
        """The name of each recording."""
        return [recording.name for recording in self]

    @property
    def left_out_summary(self) -> str:
        """One line with the totals of ``left_out``; empty if all its entries are routine."""
        totals: Counter[str] = Counter()
        for entry in self.left_out:
            if not entry.is_routine:
                totals[entry.unit] += entry.count
        if not totals:
            return ""
        amounts = ", ".join(format_count(count, unit) for unit, count in totals.items())
        return f"Left out: {amounts}. attn-env check says which, and why."

    @property
    def labels(self) -> np.ndarray:
        """The label of each recording, shape (recordings,); raises if one has none."""
        if unlabelled := [recording.name for recording in self if recording.label is None]:
            raise InputError(f"Training needs labels, and {format_names(unlabelled)} have none.")
        return np.array([recording.label for recording in self])

    @property
    def hold_out_by(self) -> str:
        """The unit of ``groups``: ``participant``, ``recording`` or a key of ``meta``."""
        units = {recording.hold_out_by for recording in self} or {"participant"}
        if len(units) > 1:
            raise InputError(
                f"The recordings differ in hold_out_by ({format_names(sorted(units))}): pick one."
            )
        return units.pop()

    @property
    def has_groups(self) -> bool:
        """Whether every recording has a group, which confidence intervals require."""
        return all(recording.group is not None for recording in self)

    @property
    def groups(self) -> np.ndarray:
        """The group of each recording, or its name if no recording has a group."""
        unit = self.hold_out_by
        ungrouped = [recording.name for recording in self if recording.group is None]
        if 0 < len(ungrouped) < len(self):
            raise InputError(f"{format_names(ungrouped)} name no {unit}, though others do.")
        return np.array(ungrouped or [str(recording.group) for recording in self])

    @property
    def channels(self) -> dict[str, tuple[str, ...]]:
        """The channels of each numeric modality, in order of first appearance."""
        names: dict[str, dict[str, None]] = {}
        for recording in self:
            for modality, stream in recording.streams.items():
                names.setdefault(modality, {}).update(dict.fromkeys(stream.channels))
        return {modality: tuple(channels) for modality, channels in names.items()}

    @property
    def token_modalities(self) -> tuple[str, ...]:
        """The names of the token modalities, in order of first appearance."""
        return tuple(dict.fromkeys(modality for recording in self for modality in recording.tokens))

    @property
    def simulated(self) -> bool:
        """Whether any recording comes from a simulator."""
        return any(SIMULATED.items() <= recording.meta.items() for recording in self)

    def get_units(self, modality: str) -> dict[str, str]:
        """Return the known unit of each channel of ``modality``; raise if one has two units."""
        first_seen: dict[str, tuple[str, str]] = {}
        for recording in self:
            stream = recording.streams.get(modality)
            for channel, unit in stream.units.items() if stream else ():
                first_unit, first_name = first_seen.setdefault(channel, (unit, recording.name))
                if unit.casefold() != first_unit.casefold():
                    raise InputError(
                        f"The channel {modality}.{channel} is in {first_unit!r} in recording "
                        f"{first_name!r} and in {unit!r} in recording {recording.name!r}. "
                        "Convert it to one unit."
                    )
        return {channel: unit for channel, (unit, _) in first_seen.items()}

    def held_out_by(self, unit: str) -> Study:
        """Return a copy grouped by ``unit``: ``participant``, ``recording`` or a meta key."""
        study = Study((replace(recording, hold_out_by=unit) for recording in self), self.left_out)
        if ungrouped := [recording.name for recording in study if recording.group is None]:
            raise InputError(f"To hold out by {unit!r}, {format_names(ungrouped)} must name one.")
        return study

    def relabel(self, y: ArrayLike | None = None, groups: ArrayLike | None = None) -> Study:
        """Return a copy with other labels or participants.

        :param y: the new labels, shape (recordings,); None keeps the labels
        :param groups: the new participants, shape (recordings,); None keeps the groups
        """
        recordings = list(self)
        for attribute, argument, dtype in (("label", y, None), ("participant", groups, str)):
            if argument is None:
                continue
            values = np.asarray(argument, dtype=dtype)
            if values.shape != (len(self),):
                raise InputError(
                    f"{len(self)} recordings need one {attribute} each, not shape {values.shape}."
                )
            recordings = [
                replace(recording, **{attribute: value})
                for recording, value in zip(recordings, values.tolist(), strict=True)
            ]
        study = Study(recordings, self.left_out)
        return study if groups is None else study.held_out_by("participant")


def validate_class_labels(study: Study) -> np.ndarray:
    """Return the classes of ``study`` in ascending order; raise unless it has two or more.

    A numeric label is refused as continuous if at least half of its values occur only once.
    Fractional values are counted once per participant. Integers are counted once per recording,
    because they may identify the participant.
    """
    labels = study.labels
    classes, counts = np.unique(labels, return_counts=True)
    if len(classes) < 2:
        raise InputError(
            f"Training needs two classes or more; all labels are {format_names(classes)}."
        )
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        unlabelled = study[np.isnan(labels)].names
        raise InputError(f"Labels must be classes, but that of {format_names(unlabelled)} is NaN.")
    numbers = parse_numeric_labels(classes)
    if numbers is None or len(classes) < MIN_CONTINUOUS_LABEL_VALUES:
        return classes
    if (numbers != numbers.round()).any():
        pairs = {(recording.label, recording.participant or recording.name) for recording in study}
        counts = np.array(list(Counter(label for label, _ in pairs).values()))
    if 2 * np.sum(counts == 1) >= len(classes):
        raise InputError(
            f"Labels must be classes, but the label is a number with {len(classes):,} distinct "
            f"values ({format_names(classes, 3)}). Regression is not supported: divide the "
            "values into classes, such as low and high."
        )
    return classes


def parse_numeric_labels(labels: np.ndarray) -> np.ndarray | None:
    """Return ``labels`` as floats, allowing a decimal comma, or None if one is not a number."""
    try:
        return np.array([float(str(label).replace(",", ".")) for label in labels])
    except ValueError:
        return None


def normalize_meta_key(name: str) -> str:
    """Return the key of ``Recording.meta`` for a column ``name`` such as ``meta.Site``."""
    return name.lower().removeprefix("meta.")


def validate_meta_keys(study: Study, keys: Iterable[str]) -> None:
    """Raise unless each of ``keys`` is in the ``meta`` of some recording of ``study``."""
    known = {key: None for recording in study for key in recording.meta}
    for key in keys:
        if key not in known:
            raise InputError(
                f"No recording has the meta column {key!r}; {suggest_name(key, known)}"
            )
