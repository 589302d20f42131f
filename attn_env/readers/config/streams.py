"""Build each recording's streams and tokens: mark missing values, and normalise the axes."""

from collections import ChainMap, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...data.study import SCREEN, UNDECLARED_AXIS, LeftOut, Stream, Tokens
from ..tables import TableColumns, TextColumn
from .columns import ColumnMapping, ModalityColumns, match_numbers
from .rows import RowGroups, RowSelection
from .rules import Match, Modality, format_conditions, get_axis, parse_number
from .timing import RowClock

SORT_THREAD_COUNT = 2

# A modality's name, and whether its numbers are meant or its tokens.
type StreamKey = tuple[str, bool]
# Sorted rows, with their times and their values or words.
type Samples = tuple[RowGroups, np.ndarray, np.ndarray]


class StreamBuilder:
    """Converts the columns of each modality to one stream, or tokens, for each row group.

    :param get_name: maps a group's index to its recording's name, for error messages
    """

    def __init__(
        self,
        mapping: ColumnMapping,
        cells: TableColumns,
        selection: RowSelection,
        clock: RowClock,
        get_name: Callable[[int], str],
    ) -> None:
        self._mapping, self._cells, self._clock, self._get_name = mapping, cells, clock, get_name
        self.streams: dict[str, list[Stream]] = {}
        self.tokens: dict[str, list[Tokens]] = {}
        self.left_out: list[LeftOut] = []

        masks, values = dict.fromkeys(mapping.modalities, selection.is_kept), {}
        for name, (settings, channels, _) in mapping.modalities.items():
            if settings.keep and mapping.is_rule_active(settings, settings.keep):
                masks[name] = selection.is_kept & mapping.match_rows(cells, settings.keep)
            if channels:
                values[name, True] = self._clean_values(name, masks[name])
        is_unused = selection.is_kept & ~np.any([*masks.values()], axis=0)
        selection.report_rows(is_unused, "no modality keeps it")
        observed = {name: masks[name] & _find_observed_rows(v) for (name, _), v in values.items()}
        sample_masks, lost_counts = {}, {}
        for name, (settings, channels, token) in mapping.modalities.items():
            if channels and mapping.is_long_table and not settings.margin:
                sample_masks[name, True] = observed[name]
                lost_counts[name] = clock.groups.count_rows(
                    _find_lost_rows(name, masks[name], observed)
                )
            elif channels:
                sample_masks[name, True] = observed[name] | (masks[name] & ~np.isnan(clock.time))
                lost_counts[name] = np.zeros(len(clock.groups), dtype=int)
            if token is not None:
                text = cells.texts[token]
                sample_masks[name, False] = masks[name] & _find_words(text, settings)
                values[name, False] = np.array(text.values, dtype=object)[text.codes]
        for (name, is_numeric), samples in self._sort_samples(sample_masks, values):
            if is_numeric:
                self.streams[name] = self._build_streams(name, samples, lost_counts[name])
            else:
                groups, time, words = samples
                self.tokens[name] = [Tokens(time[g], words[g]) for g in groups.iter_slices()]

    def _sort_samples(
        self, masks: dict[StreamKey, np.ndarray], values: dict[StreamKey, np.ndarray]
    ) -> list[tuple[StreamKey, Samples]]:
        """Select the rows of each of ``values`` by its mask and sort them, emptying ``values``.

        Modalities with equal masks are sorted once, and share their times.
        """
        keys_by_mask = defaultdict(list)
        for key, mask in masks.items():
            keys_by_mask[np.packbits(mask).tobytes()].append(key)

        def sort_modalities(keys: list[StreamKey]) -> dict[StreamKey, Samples]:
            has_numbers = any(is_numeric for _, is_numeric in keys)
            groups, time = self._clock.sort_rows(masks[keys[0]], self._get_name, has_numbers)
            return {key: (groups, time, groups.take_matrix(values.pop(key))) for key in keys}

        with ThreadPoolExecutor(SORT_THREAD_COUNT) as pool:
            map_groups = pool.map if len(keys_by_mask) > 1 else map
            samples = ChainMap(*map_groups(sort_modalities, keys_by_mask.values()))
        return [(key, samples[key]) for key in masks]

    def _clean_values(self, name: str, mask: np.ndarray) -> np.ndarray:
        """Apply ``missing``, ``range``, ``lost``, ``screen`` and the axis settings, in place."""
        mapping, values = self._mapping, self._cells.numbers.pop(("modality", name))
        settings, indices, _ = mapping.modalities[name]
        columns = dict(zip(indices, values.T, strict=True))

        def mark_missing(channels: list[str], is_lost: np.ndarray, reason: str) -> None:
            count = 0
            for column in (columns[channel] for channel in channels if channel in columns):
                count += int(np.count_nonzero(is_lost & mask & ~np.isnan(column)))
                column[is_lost] = np.nan
            self._report_values(count, name, reason)

        codes = Match(one_of=[c for c in map(parse_number, settings.missing) if not np.isnan(c)])
        for channel, column in columns.items():
            if codes.one_of:
                mark_missing([channel], match_numbers(column, codes), f"the value is {codes}")
            if valid := settings.range.get(channel):
                mark_missing([channel], ~match_numbers(column, valid), f"{channel} is not {valid}")
        for rule in settings.lost:
            if mapping.is_rule_active(settings, conditions := rule.when or rule.unless):
                is_lost = mapping.match_rows(self._cells, conditions) == bool(rule.when)
                reason = format_conditions(conditions, negate=not rule.when)
                mark_missing(rule.channels or list(columns), is_lost, reason)

        if (is_infinite := np.isinf(values)).any():
            for row, index in np.argwhere(is_infinite & mask[:, None])[:1]:
                cause = f"'{values[row, index]}' is infinite"
                raise self._cells.locator.build_error(row, [*indices.values()][index], cause)
        _normalize_axes(settings, columns)
        return values

    def _report_values(self, count: int, name: str, reason: str) -> None:
        if count:
            self.left_out.append(LeftOut(count, "value", f"now missing in {name}, since {reason}"))

    def _build_streams(self, name: str, samples: Samples, lost_counts: np.ndarray) -> list[Stream]:
        modality = self._mapping.modalities[name]
        settings, channels = modality.settings, tuple(modality.channels)
        groups, time, values = samples
        if margin := settings.margin:
            count = sum(_dilate_missing(time[g], values[g], margin) for g in groups.iter_slices())
            self._report_values(count, name, f"a missing value lies within {margin:g} s")
        units = {}
        for channel, unit in get_channel_units(self._mapping, modality).items():
            if unit != SCREEN and get_axis(channel) in settings.flipped_axes:
                unit = f"{unit}, negated" if unit else "negated"
            if unit:
                units[channel] = unit
        axes = {
            axis: direction or UNDECLARED_AXIS
            for axis, direction in (("x", settings.x_axis), ("y", settings.y_axis))
            if axis in map(get_axis, channels) and (direction or not self._mapping.is_long_table)
        }
        return [
            Stream(time[group], values[group], channels, lost_count, units, axes)
            for group, lost_count in zip(groups.iter_slices(), lost_counts.tolist(), strict=True)
        ]


def get_channel_units(mapping: ColumnMapping, modality: ModalityColumns) -> dict[str, str]:
    """Return each channel's unit after scaling: from the config, else the header, else ``""``."""
    units = {}
    for channel, column in modality.channels.items():
        if modality.settings.screen and get_axis(channel) in ("x", "y"):
            units[channel] = SCREEN
        else:
            units[channel] = modality.settings.units.get(channel, mapping.table.get_unit(column))
    return units


def _normalize_axes(settings: Modality, columns: dict[str, np.ndarray]) -> None:
    """Divide the coordinates by ``screen`` and make them point right and up, in place."""
    sizes = dict(zip("xy", settings.screen or (), strict=False))
    for channel, column in columns.items():
        if (axis := get_axis(channel)) in sizes:
            column /= sizes[axis]
        if axis in settings.flipped_axes:
            np.subtract(1.0 if sizes else 0.0, column, out=column)


def _dilate_missing(time: np.ndarray, values: np.ndarray, margin: float) -> int:
    """Set the values within ``margin`` seconds of a NaN to NaN, in place; return their count."""
    count = 0
    for column in values.T:
        lost_times = time[np.isnan(column)]
        first = np.searchsorted(lost_times, time - margin)
        is_near = np.searchsorted(lost_times, time + margin, "right") > first
        count += int(np.count_nonzero(is_near)) - len(lost_times)
        column[is_near] = np.nan
    return count


def _find_words(text: TextColumn, settings: Modality) -> np.ndarray:
    """Return the mask of the rows whose cell is neither empty nor a missing-value code."""
    codes = {"", *(code.casefold() for code in settings.missing if isinstance(code, str))}
    return np.array([word.casefold() not in codes for word in text.values])[text.codes]


def _find_observed_rows(values: np.ndarray) -> np.ndarray:
    is_observed = ~np.isnan(values[:, 0])
    for column in values.T[1:]:
        if is_observed.all():
            break
        is_observed |= ~np.isnan(column)
    return is_observed


def _find_lost_rows(name: str, mask: np.ndarray, observed: dict[str, np.ndarray]) -> np.ndarray:
    """Return a long table's rows in which a modality is empty, except those of another clock.

    Modalities that share no row have separate clocks. Empty rows count for the more frequent one.
    """
    is_observed = observed[name]
    is_lost = mask & ~is_observed
    is_empty = ~np.any(list(observed.values()), axis=0)
    for other in observed.values():
        if is_lost.any() and other.any() and not (is_observed & other).any():
            is_lost &= ~other
            if other.sum() > is_observed.sum():
                is_lost &= ~is_empty
    return is_lost
