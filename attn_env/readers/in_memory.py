"""Building a study from arrays or a dataframe."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..data.study import Recording, Stream, Study
from ..errors import InputError, prefix_errors
from .config import LONG_TABLE, read_table, validate_names
from .long_table import apply_hold_out_column
from .tables import FrameTable


def study_from_frame(frame: Any, labelled: bool = True, **settings: Any) -> Study:
    """Read a dataframe as a long table, or as ``settings`` describe it.

    :param frame: a Polars or pandas dataframe with one row per sample
    :param labelled: whether every recording must have a label
    :param settings: those of a source and of a whole study, in docs/reference/study-toml.md
        such as ``name_by``, ``hold_out_by`` and ``sheet``. Unless they name channels or a preset,
        the columns are those of a long table.
    """
    modalities = settings.get("modalities", {}).values()
    if not any("channels" in modality or "token" in modality for modality in modalities):
        settings.setdefault("preset", LONG_TABLE)
    study = read_table(FrameTable(frame), settings, labelled)
    return study if "hold_out_by" in settings else apply_hold_out_column(study)


def study_from_arrays(
    X: Iterable[ArrayLike],
    y: ArrayLike | None = None,
    participants: ArrayLike | None = None,
    rate: float = 1.0,
    channels: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
) -> Study:
    """Build a study of evenly sampled recordings, in which NaN is a missing value.

    :param X: as in aeon: shape (recordings, channels, samples), a list of (channels, samples)
        of any lengths, or (recordings, samples) for one channel
    :param y: the labels, shape (recordings,)
    :param participants: the participant of each recording, shape (recordings,)
    :param rate: samples per second
    :param channels: a name such as ``gaze.x`` for each; ``series.1`` and so on by default
    :param names: the recordings' names; their numbers, from 1, by default
    """
    try:
        arrays = [np.atleast_2d(np.asarray(series, dtype=np.float64)) for series in X]
    except (TypeError, ValueError) as error:
        raise InputError(f"X must hold an array of numbers for each recording: {error}.") from error
    if not arrays:
        raise InputError("X must hold at least 1 recording.")
    if not 0 < rate < np.inf:
        raise InputError(f"rate must be positive and finite; got {rate}.")
    names = format_ordinals(len(arrays)) if names is None else [str(name) for name in names]
    if len(names) != len(arrays) or len(set(names)) != len(names):
        raise InputError(f"names must hold {len(arrays)} different names, one per recording.")
    if channels is None:
        channels = [f"series.{ordinal}" for ordinal in format_ordinals(len(arrays[0]))]
    modalities = _group_channels(channels)
    recordings = []
    for name, array in zip(names, arrays, strict=True):
        if array.ndim != 2 or len(array) != len(channels):
            raise InputError(
                f"Recording {name!r} has shape {array.shape}, not ({len(channels)}, samples). "
                "Channels come first."
            )
        time = np.arange(array.shape[1]) / rate
        with prefix_errors(f"Recording {name!r}"):
            streams = {
                modality: Stream(time, array[list(indices.values())].T.copy(), tuple(indices))
                for modality, indices in modalities.items()
            }
        recordings.append(Recording(name, streams))
    for values, attribute in ((y, "label"), (participants, "participant")):
        for name, value in zip(names, () if values is None else np.ravel(values), strict=False):
            if value is None or value != value:
                raise InputError(f"Recording {name!r} has no {attribute}.")
    study = Study(recordings).relabel(y, participants)
    validate_names(study)
    return study


def format_ordinals(count: int) -> list[str]:
    """Return the numbers 1 to ``count``, zero-padded so that they sort as text."""
    return [str(index + 1).zfill(len(str(count))) for index in range(count)]


def _group_channels(channels: Sequence[str]) -> dict[str, dict[str, int]]:
    """Map each modality to its channels' names and their indices in ``channels``."""
    modalities: dict[str, dict[str, int]] = {}
    for index, name in enumerate(channels):
        modality, _, channel = name.partition(".")
        if not modality or not channel or channel in modalities.get(modality, ()):
            raise InputError(f"channels must hold unique names, as in gaze.x; got {name!r}.")
        modalities.setdefault(modality, {})[channel] = index
    return modalities
