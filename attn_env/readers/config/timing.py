"""Compute each row's time in seconds, validate the clock, and sort each recording by it."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from ..tables import MICROSECONDS_PER_DAY, TableColumns
from .columns import CLOCK, ColumnMapping
from .rows import RowGroups, RowSelection

MICROSECONDS_PER_HOUR = MICROSECONDS_PER_DAY / 24
# The longest backward step of a clock without dates that counts as a late row, and the longest
# gap that a minutes-and-seconds clock is assumed to span when it wraps.
MAX_WRAP_MICROSECONDS = 300e6
MIN_MIDNIGHT_STEP = 22 * MICROSECONDS_PER_HOUR
# In a shuffled table, 1/2 of the steps are negative and 1/6 follow another negative step.
MIN_SHUFFLED_FRACTION, MIN_CONSECUTIVE_FRACTION = 0.25, 0.04
MIN_OVERLAP_ROWS = 3
# A restart is among the largest negative steps; the small ones are late rows.
MAX_RESTART_CANDIDATES = 10
MAX_GAP_DAYS = 100
MIN_STEP_SECONDS, MAX_STEP_SECONDS = 2e-6, 3600
MAX_EPOCH_SECONDS = 1e11
# The years 1980 to 2080 in spreadsheet serial days, and a step too small for seconds there.
SERIAL_DAYS, MAX_SERIAL_STEP = (29_221, 65_746), 1e-4
MAX_SAMPLED_STEPS = 10_000
MIN_REPEATED_ROWS = 10


class RowClock:
    """The time of each row of the tables of one layout.

    :ivar groups: the rows of each recording, after splitting at markers and clock resets
    :ivar time: seconds, shape (rows,)
    :ivar origins: for each group timed by a wall clock, the microsecond of its time 0
    """

    def __init__(
        self, mapping: ColumnMapping, cells: TableColumns, selection: RowSelection
    ) -> None:
        self._mapping, self._cells, self._is_kept = mapping, cells, selection.is_kept
        source = mapping.source
        self.groups = selection.recordings
        if source.split_at_marker:
            self.groups = self.groups.split_at(selection.is_marker)
        self.origins: dict[int, float] = {}
        if mapping.clock is None:
            self.time = _accumulate_steps(self._find_sample_rows(), self.groups)
            self.time /= mapping.rate
        else:
            self.time = cells.numbers[CLOCK][:, 0]
            self._validate_rows(np.isinf(self.time), "the value is infinite")
            if source.duration:
                self._validate_rows(~(self.time >= 0), "it needs a duration of 0 or more")
                self.time = _accumulate_steps(np.nan_to_num(self.time, posinf=0), self.groups)
            else:
                self._normalize_time_column()
            self.time /= 1e6 if cells.is_clock_time else mapping.get_ticks_per_second()
        if source.offset:
            self.time += source.offset

    def sort_rows(
        self, mask: np.ndarray, get_name: Callable[[int], str], are_samples: bool
    ) -> tuple[RowGroups, np.ndarray]:
        """Return the groups with only the rows of ``mask``, sorted by time, and those times.

        :param get_name: maps a group's index to its recording's name, for error messages
        :param are_samples: whether the rows are numeric samples, which need distinct times
        """
        groups = self.groups.filter_rows(mask)
        time = groups.take_column(self.time)
        for position in np.flatnonzero(np.isnan(time))[:1]:
            raise self._build_error(groups.rows[position], "the row has values and no time")
        if (suspects := groups.find_groups_with(time[1:] < time[:-1])).size:
            sorted_groups, sorted_time = groups.sort_by_time(time)
            if shuffled := is_shuffled(time, groups.bounds, self.groups.is_interleaved):
                is_repeat = sorted_time[1:] == sorted_time[:-1]
                suspects = np.intersect1d(suspects, groups.find_groups_with(is_repeat))
            for index in suspects.tolist():
                start, end = groups.bounds[index : index + 2]
                if (restart := find_restart(time[start:end], shuffled)) is not None:
                    raise self._build_error(
                        groups.rows[start + restart],
                        f"the clock of recording {get_name(index)!r} starts again; give each run "
                        "its own name, or set split_at_clock_reset in a study.toml",
                    )
            groups, time = sorted_groups, sorted_time
        source = self._mapping.source
        fault = find_implausible_time(time, groups.bounds)
        if not fault and are_samples and source.time and not source.allow_repeated_times:
            fault = find_repeated_times(time, groups.bounds)
        if fault:
            name = get_name(int(groups.get_group_index(fault[0])))
            raise self._build_error(groups.rows[fault[0]], f"in recording {name!r}, {fault[1]}")
        return groups, time

    def _build_error(self, row: int, cause: str) -> Exception:
        return self._cells.locator.build_error(row, self._mapping.clock, cause)

    def _validate_rows(self, is_invalid: np.ndarray, cause: str) -> None:
        for row in np.flatnonzero(is_invalid & self._is_kept)[:1]:
            raise self._build_error(row, cause)

    def _find_sample_rows(self) -> np.ndarray:
        """Return the rows that advance a fixed-rate clock, which includes filtered samples."""
        mask = self._is_kept.copy()
        for name, modality in self._mapping.modalities.items():
            if modality.channels and not mask.all():
                mask |= ~np.isnan(self._cells.numbers["modality", name]).all(axis=1)
        return mask

    def _iter_timed_rows(self) -> Iterator[np.ndarray]:
        groups = self.groups.filter_rows(self._is_kept & ~np.isnan(self.time))
        return (groups.rows[group] for group in groups.iter_slices())

    def _normalize_time_column(self) -> None:
        source = self._mapping.source
        if self._cells.is_clock_time:
            for rows in self._iter_timed_rows():
                days = self.time[rows] // MICROSECONDS_PER_DAY
                if not rows.size or np.ptp(days):
                    continue
                if days[0] == 0:
                    self._unwrap_clock(rows)
                elif self._mapping.request.date_column is not None:
                    # The column may hold the session's date, which does not advance at midnight.
                    steps = np.diff(self.time[rows], prepend=self.time[rows[0]])
                    if np.count_nonzero(steps < 0) == 1 and steps.min() < -MIN_MIDNIGHT_STEP:
                        self.time[rows[steps.argmin() :]] += MICROSECONDS_PER_DAY
        if source.split_at_clock_reset:
            is_start = np.zeros(len(self.time), dtype=bool)
            for rows in self._iter_timed_rows():
                is_start[rows[find_resets(self.time[rows])]] = True
            self.groups = self.groups.split_at(is_start)
        if self._cells.is_clock_time or source.from_zero:
            self._subtract_start_times()

    def _unwrap_clock(self, rows: np.ndarray) -> None:
        """Continue a clock without dates past midnight, or past 59:59 if it has no hours."""
        source, time = self._mapping.source, self.time[rows]
        has_hours = not source.time_format or not source.time_format.startswith("%M")
        period = MICROSECONDS_PER_DAY if has_hours else MICROSECONDS_PER_HOUR
        steps = np.diff(time, prepend=time[0])
        wraps = -np.round(steps / period)
        if not has_hours:
            wraps[np.abs(steps + wraps * period) > MAX_WRAP_MICROSECONDS] = 0
        self.time[rows] = time = time + np.cumsum(wraps) * period
        steps += wraps * period
        bounds = np.array([0, len(time)])
        if source.split_at_clock_reset or is_shuffled(time, bounds, self.groups.is_interleaved):
            return
        if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):  # Descending row order.
            steps = -steps
        for position in np.flatnonzero(steps < -MAX_WRAP_MICROSECONDS)[:1]:
            raise self._build_error(
                rows[position],
                "the clock goes back, or skips over 12 hours, and has no date. In a study.toml, "
                'set date to a column of dates, time_format = "%M:%S%.f" for a clock that wraps '
                "at 59:59, or split_at_clock_reset if the clock starts again",
            )

    def _subtract_start_times(self) -> None:
        for index, rows in enumerate(self._iter_timed_rows()):
            if not rows.size:
                continue
            first, last = self.time[rows].min(), self.time[rows].max()
            spans_dates = first // MICROSECONDS_PER_DAY != last // MICROSECONDS_PER_DAY
            if self._cells.has_ambiguous_dates and spans_dates:
                raise self._build_error(
                    rows[self.time[rows].argmax()],
                    "the recording spans two dates, and the day may come before or after the "
                    "month; set time_format in a study.toml",
                )
            if not self._mapping.source.from_zero:
                if 0 <= first < MICROSECONDS_PER_HOUR:  # A stopwatch already counts from zero.
                    continue
                self.origins[index] = first
            self.time[rows] -= first


def _accumulate_steps(steps: np.ndarray, groups: RowGroups) -> np.ndarray:
    """Return, for each row, the sum of ``steps`` over the earlier rows of its group."""
    time, grouped_steps = np.full(len(steps), np.nan), groups.take_column(steps)
    totals = np.zeros(len(groups.rows))
    for start, end in pairwise(groups.bounds.tolist()):
        np.add.accumulate(grouped_steps[start : end - 1], dtype=float, out=totals[start + 1 : end])
    time[groups.rows] = totals
    return time


def is_shuffled(time: np.ndarray, bounds: np.ndarray, is_interleaved: bool) -> bool:
    """Return whether the clocks ``time[bounds[i]:bounds[i + 1]]`` are in random order.

    :param is_interleaved: whether the rows of different clocks are mixed in their table
    """
    counts = np.zeros((2, 2), dtype=int)
    for direction, steps in enumerate((time[1:] < time[:-1], time[1:] > time[:-1])):
        steps[bounds[(bounds > 0) & (bounds < len(time))] - 1] = False
        counts[direction] = np.count_nonzero(steps), np.count_nonzero(steps[1:] & steps[:-1])
    reversals, consecutive_reversals = counts.min(axis=0)
    step_count = counts[:, 0].sum()
    # A clock with many short runs also reverses often, but never twice in succession.
    has_consecutive = consecutive_reversals > MIN_CONSECUTIVE_FRACTION * step_count
    reverses_often = reversals > MIN_SHUFFLED_FRACTION * step_count
    return bool(reverses_often and (is_interleaved or has_consecutive))


def find_restart(clock: np.ndarray, shuffled: bool) -> int | None:
    """Return the index at which ``clock`` starts to cover the same times again, or None."""
    if shuffled:
        ascending = np.sort(clock)
        repeats = ascending[1:][ascending[1:] == ascending[:-1]]
        if len(repeats) < max(MIN_OVERLAP_ROWS - 1, MIN_SHUFFLED_FRACTION * len(clock)):
            return None
        return int(np.flatnonzero(clock == repeats[0])[1])
    steps = np.diff(clock)
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):  # Descending row order.
        restart = find_restart(clock[::-1], shuffled)
        return None if restart is None else len(clock) - restart
    order, backward = np.argsort(clock, kind="stable"), np.flatnonzero(steps < 0)
    for index in backward[np.argsort(steps[backward])[:MAX_RESTART_CANDIDATES]] + 1:
        # One late row causes up to 3 alternations between the rows before and after the index.
        if index >= MIN_OVERLAP_ROWS and clock[index] < clock[1]:
            min_alternations = 2
        elif index >= MIN_OVERLAP_ROWS and clock[index] < clock[index - MIN_OVERLAP_ROWS]:
            min_alternations = 4
        else:
            min_alternations = 5
        is_after = order >= index
        if np.count_nonzero(is_after[1:] != is_after[:-1]) >= min_alternations:
            return int(index)
    return None


def find_resets(clock: np.ndarray) -> list[int]:
    """Return the indices at which ``clock`` goes back to its start, or for more than one row."""
    starts = [0]
    for index in (np.flatnonzero(clock[1:] < clock[:-1]) + 1).tolist():
        start = starts[-1]
        is_near_start = index - start >= MIN_OVERLAP_ROWS and clock[index] < clock[start + 1]
        stays_back = index + 1 < len(clock) and clock[index + 1] < clock[index - 1]
        if clock[index] <= clock[start] or is_near_start or stays_back:
            starts.append(index)
    return starts[1:]


def find_implausible_time(time: np.ndarray, bounds: np.ndarray) -> tuple[int, str] | None:
    """Return an index and a cause if a sorted clock ``time[bounds[i]:bounds[i + 1]]`` is faulty."""
    starts, ends = bounds[:-1][np.diff(bounds) > 1], bounds[1:][np.diff(bounds) > 1]
    if not starts.size:
        return None
    indices = np.arange(1, len(time), max(1, len(time) // MAX_SAMPLED_STEPS))
    is_start = np.zeros(len(time) + 1, dtype=bool)
    is_start[bounds] = True
    indices = indices[~is_start[indices] & (time[indices] > time[indices - 1])]
    if len(indices) >= MIN_OVERLAP_ROWS:
        steps = time[indices] - time[indices - 1]
        median = np.argpartition(steps, middle := (len(steps) - 1) // 2)[middle]
        index, step = int(indices[median]), steps[median]
        if step < MAX_SERIAL_STEP and SERIAL_DAYS[0] < time[index] < SERIAL_DAYS[1]:
            return index, "the times look like a spreadsheet's days; a study.toml can set that unit"
        if not MIN_STEP_SECONDS <= step <= MAX_STEP_SECONDS:
            return index, (
                f"samples are typically {step:.3g} s apart, outside the limits of two "
                "microseconds and an hour; is the time unit right? A study.toml can set it"
            )
        for index in starts[time[starts] > MAX_EPOCH_SECONDS][:1].tolist():
            return index, (
                f"the time is {time[index]:.3g} s, which is a Unix time in a smaller unit; "
                "set time_unit in a study.toml"
            )
    for group in np.flatnonzero(time[ends - 1] - time[starts] > MAX_GAP_DAYS * 86_400):
        gap_days = np.diff(time[starts[group] : ends[group]]) / 86_400
        if gap_days[gap := gap_days.argmax()] > MAX_GAP_DAYS:
            outlier = gap + 1 if gap >= len(gap_days) // 2 else gap
            return int(starts[group] + outlier), (
                f"this time lies {gap_days[gap]:,.0f} days from the rest, over the limit of "
                f"{MAX_GAP_DAYS}; is it a stray timestamp?"
            )
    return None


def find_repeated_times(time: np.ndarray, bounds: np.ndarray) -> tuple[int, str] | None:
    """Return an index and a cause if the clock is too coarse to distinguish the samples."""
    is_repeat = time[1:] == time[:-1]
    if np.count_nonzero(is_repeat) < MIN_REPEATED_ROWS:
        return None
    is_repeat[bounds[(bounds > 0) & (bounds < len(time))] - 1] = False
    rows_per_time = len(time) / (len(time) - np.count_nonzero(is_repeat))
    # Trackers that stamp 2,000 Hz in milliseconds write two rows for each time.
    has_whole_seconds = not (np.diff(time[: bounds[1]]) % 1).any()
    if rows_per_time < (1.5 if has_whole_seconds else 2.5):
        return None
    return int(is_repeat.argmax()) + 1, (
        f"{rows_per_time:.3g} rows share each timestamp. In a study.toml, set time to a finer "
        "clock, replace it by rate, add the facts that tell the rows apart, or set "
        "allow_repeated_times to keep them"
    )
