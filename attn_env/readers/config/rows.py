"""Filter the rows of a source's tables, and group them by recording."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...data.study import LeftOut
from ..tables import TableColumns
from .columns import ColumnMapping
from .rules import format_conditions

MIN_CONTIGUOUS_FRACTION = 0.8
BLOCK_COLUMNS = 2


def sort_by_keys(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Sort the ascending ``rows`` stably by ``keys``, which may be overwritten.

    A key and a row must fit in 63 bits. Sorting them packed is several times as fast as argsort.
    """
    row_bits = int(rows[-1]).bit_length()
    packed = keys.astype(np.int64, copy=False)
    packed <<= row_bits
    packed |= rows
    packed.sort()
    packed &= (1 << row_bits) - 1
    return packed


@dataclass(frozen=True)
class RowGroups:
    """Row indices by group: group ``i`` is ``rows[bounds[i]:bounds[i + 1]]``.

    :param is_identity: whether ``rows`` is every row in table order, so no copy is needed
    """

    rows: np.ndarray
    bounds: np.ndarray
    is_identity: bool = False

    @classmethod
    def from_keys(cls, keys: Sequence[np.ndarray], mask: np.ndarray) -> RowGroups:
        """Group the rows of ``mask`` by the integer codes in ``keys``, keeping their order."""
        group: np.ndarray = np.zeros(len(mask), dtype=np.uint8)
        group_count = 1
        for codes in keys:
            code_count = int(codes.max()) + 1
            group_count *= code_count
            group = group.astype(np.min_scalar_type(group_count)) * code_count + codes
            if group_count > len(mask):
                distinct, group = np.unique(group, return_inverse=True)
                group_count = len(distinct)
        rows = np.arange(len(mask), dtype=np.int32)
        if not (is_identity := bool(mask.all())):
            rows, group = rows[mask], group[mask]
        if not len(rows):
            return cls(rows, np.zeros(1, int))
        is_start = np.r_[True, group[1:] != group[:-1]]
        run_count = np.count_nonzero(is_start)
        if run_count > group_count or len(np.unique(group[is_start])) < run_count:
            sizes = np.bincount(group)
            return cls(
                sort_by_keys(rows, group).astype(np.int32), np.r_[0, sizes[sizes > 0].cumsum()]
            )
        return cls(rows, np.r_[np.flatnonzero(is_start), len(rows)], is_identity)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def is_interleaved(self) -> bool:
        """Whether the rows of different groups are mixed in the table."""
        contiguous_count = np.count_nonzero(np.diff(self.rows) == 1)
        return bool(contiguous_count < MIN_CONTIGUOUS_FRACTION * (len(self.rows) - len(self)))

    def iter_slices(self) -> Iterator[slice]:
        """Yield each group's slice of ``rows``."""
        return (slice(start, end) for start, end in pairwise(self.bounds.tolist()))

    def get_group_index(self, positions: np.ndarray | int) -> np.ndarray:
        """Return the group of each position in ``rows``."""
        return np.searchsorted(self.bounds, positions, side="right") - 1

    def take_column(self, column: np.ndarray) -> np.ndarray:
        """Return ``column[rows]``."""
        return column if self.is_identity else column.take(self.rows, axis=0)

    def take_matrix(self, values: np.ndarray) -> np.ndarray:
        """Return ``values[rows]``. A wide matrix is reordered in place, to halve the memory."""
        if self.is_identity or values.ndim == 1 or values.shape[1] <= BLOCK_COLUMNS:
            return self.take_column(values)
        for block in np.split(values, range(BLOCK_COLUMNS, values.shape[1], BLOCK_COLUMNS), axis=1):
            records = block.view(f"V{block[0].nbytes}")[:, 0]
            records[: len(self.rows)] = records[self.rows]
        return values[: len(self.rows)]

    def count_rows(self, mask: np.ndarray) -> np.ndarray:
        """Return the number of rows of ``mask`` in each group."""
        if mask.all():
            return np.diff(self.bounds)
        return np.diff(np.searchsorted(np.flatnonzero(self.take_column(mask)), self.bounds))

    def filter_rows(self, mask: np.ndarray) -> RowGroups:
        """Return the same groups, possibly empty, with only the rows of ``mask``."""
        if mask.all() or (keep := self.take_column(mask)).all():
            return self
        positions = np.flatnonzero(keep)
        return RowGroups(self.rows.take(positions), np.searchsorted(positions, self.bounds))

    def sort_by_time(self, time: np.ndarray) -> tuple[RowGroups, np.ndarray]:
        """Return the groups and ``time``, shape (rows,), with each group sorted stably by it."""
        level_bits = min(52, 62 - len(self).bit_length() - len(time).bit_length())
        levels = time - time.min()
        levels /= levels.max()
        levels *= 2**level_bits - 1
        keys = np.repeat(np.arange(len(self)) << level_bits, np.diff(self.bounds))
        np.add(keys, levels, out=keys, dtype=np.int64, casting="unsafe")
        order = sort_by_keys(np.arange(len(time), dtype=np.int32), keys)
        rows, time = self.rows.take(order), time.take(order, out=levels, mode="clip")
        del keys, order  # Memory peaks here.
        # Distinct times on one level are still in table order.
        for index in self.find_groups_with(time[1:] < time[:-1]):
            group = slice(*self.bounds[index : index + 2])
            order = np.argsort(time[group], kind="stable")
            rows[group], time[group] = rows[group][order], time[group][order]
        return RowGroups(rows, self.bounds), time

    def find_groups_with(self, step_mask: np.ndarray) -> np.ndarray:
        """Return the groups in which ``step_mask``, shape (rows - 1,), holds for adjacent rows."""
        filled = np.flatnonzero(np.diff(self.bounds))
        mask = np.r_[step_mask, False]
        mask[self.bounds[filled + 1] - 1] = False
        return filled[np.logical_or.reduceat(mask, self.bounds[filled])]

    def split_at(self, mask: np.ndarray) -> RowGroups:
        """Return the groups with a new one starting at each row of ``mask``."""
        bounds = np.union1d(self.bounds, np.flatnonzero(self.take_column(mask)))
        return RowGroups(self.rows, bounds, self.is_identity)


class RowSelection:
    """The result of a source's row filters and markers.

    :param name_codes: by column index, the codes of each fact that names recordings; 0 is empty
    :ivar is_kept: the mask of the rows that are used
    :ivar recordings: the rows of each recording before any split, including filtered rows
    :ivar is_marker: the mask of the rows that begin a part of a split recording
    :ivar precedes_marker: the mask of the rows before their recording's first marker
    """

    def __init__(
        self, mapping: ColumnMapping, cells: TableColumns, name_codes: dict[int, np.ndarray]
    ) -> None:
        self._mapping, self._cells = mapping, cells
        self.left_out: list[LeftOut] = []
        is_filled = self._find_filled_rows()
        self.is_kept = is_filled.copy()
        self._apply_filters()
        self.recordings = self._group_rows(name_codes, is_filled)
        self.is_marker, self.precedes_marker = np.zeros((2, len(cells)), dtype=bool)
        if mapping.source.split_at_marker:
            self._find_markers()
        cells.validate_rows(self.is_kept)

    def report_rows(self, mask: np.ndarray, reason: str, is_routine: bool = False) -> None:
        """Add the rows of ``mask`` to ``left_out``."""
        if count := int(np.count_nonzero(mask)):
            locations = self._cells.locator.format_spans(mask)
            self.left_out.append(LeftOut(count, "row", reason, locations, is_routine))

    def _find_filled_rows(self) -> np.ndarray:
        is_filled = ~self._cells.is_blank
        if self._mapping.clock is None and not self._mapping.facts and not is_filled.all():
            # In a file of samples only, an empty row before the last sample is a lost sample.
            for file_mask in np.split(is_filled, self._cells.locator.bounds[1:-1]):
                file_mask[: np.flatnonzero(file_mask)[-1]] = True
        self.report_rows(~is_filled, "empty in every column that is read", is_routine=True)
        return is_filled

    def _apply_filters(self) -> None:
        source = self._mapping.source
        for conditions, keeps_matches in ((source.keep, True), (source.drop, False)):
            for column, match in conditions.items():
                is_match = self._mapping.match_rows(self._cells, {column: match})
                is_dropped = self.is_kept & (is_match != keeps_matches)
                self.report_rows(is_dropped, format_conditions({column: match}, keeps_matches))
                self.is_kept &= ~is_dropped

    def _group_rows(self, name_codes: dict[int, np.ndarray], mask: np.ndarray) -> RowGroups:
        """Group the rows of ``mask`` by file and name. Only filtered rows may lack a name."""
        locator = self._cells.locator
        for column, codes in name_codes.items():
            mask &= codes > 0
            for row in np.flatnonzero(self.is_kept & ~mask)[:1]:
                raise locator.build_error(row, column, "the cell is empty")
        files = np.arange(len(locator.tables), dtype=np.min_scalar_type(len(locator.tables)))
        file_codes = np.repeat(files, np.diff(locator.bounds))
        return RowGroups.from_keys([file_codes, *name_codes.values()], mask)

    def _find_markers(self) -> None:
        conditions = self._mapping.source.split_at_marker
        self.is_marker = self._mapping.match_rows(self._cells, conditions)
        for group in self.recordings.iter_slices():
            rows = self.recordings.rows[group]
            self.precedes_marker[rows] = ~np.logical_or.accumulate(self.is_marker[rows])
        reason = f"before any row where {format_conditions(conditions)}"
        self.report_rows(self.precedes_marker & self.is_kept, reason)
        self.is_kept &= ~self.precedes_marker
