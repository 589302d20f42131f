"""Reading the requested columns of tables into arrays, a batch at a time to bound memory."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from ...errors import InputError
from .parsing import (
    DECIMAL_COMMA_PATTERN,
    convert_to_text,
    has_ambiguous_dates,
    is_clock_column,
    join_date_and_time,
    parse_clock_times,
    parse_numbers,
)
from .table import Batch, RowLocator, Table, normalize_cell

SAMPLE_SIZE = 1000
MAX_SLOT_COUNT = 2**16
AMBIGUOUS_COMMA = (
    "has a comma that may mark decimals or thousands; save with one decimal mark and no "
    'thousands separator, or set decimal = "," in a study.toml'
)
UNKNOWN_CLOCK_FORMAT = (
    "is not a time such as 12:30:05.25 or 2026-01-31 12:30:05.25, or is ambiguous; "
    'set time_format in a study.toml, as in "%H:%M" or "%M:%S"'
)


@dataclass(frozen=True)
class ColumnRequest:
    """The indices of the columns to read, and how to parse them.

    :param numeric_groups: groups of columns, each of which becomes one matrix
    :param text_columns: the columns to read as text
    :param time_column: a numeric column that may hold clock times
    :param time_format: the strftime format of ``time_column``
    :param missing_codes: for a numeric column, further lower-case texts that mean no value
    :param lenient_columns: numeric columns in which any text means no value
    :param any_decimal_mark: whether commas and points are both known to be decimal marks
    :param require_names: whether a value in an unnamed column is invalid, except row numbers
    :param date_column: a column of dates to prepend to ``time_column``
    """

    numeric_groups: Mapping[Hashable, Sequence[int]] = field(default_factory=dict)
    text_columns: Collection[int] = ()
    time_column: int | None = None
    time_format: str | None = None
    missing_codes: Mapping[int, Collection[str]] = field(default_factory=dict)
    lenient_columns: Collection[int] = ()
    any_decimal_mark: bool = False
    require_names: bool = False
    date_column: int | None = None


class TextColumn(NamedTuple):
    """A dictionary-encoded column: row ``i`` holds ``values[codes[i]]``, and code 0 is empty.

    :param counts: the number of rows that hold each value
    """

    codes: np.ndarray
    values: list[str]
    counts: Counter[str]


class _TextEncoder:
    """Builds a :class:`TextColumn` from batches. Cells are compared by their 64-bit hashes."""

    def __init__(self) -> None:
        self._codes_by_text: dict[str | None, int] = {"": 0}
        self._runs: list[tuple[np.ndarray, np.ndarray | None]] = []

    def append(self, cells: pl.Series) -> None:
        if cells.is_empty():
            return
        texts = convert_to_text(cells)
        hashes = texts.hash().to_numpy().view(np.int64)
        is_start = np.r_[True, hashes[1:] != hashes[:-1]]
        # Encoding each run of equal cells once is faster, unless the rows are shuffled.
        if 4 * np.count_nonzero(is_start) < len(texts):
            starts = np.flatnonzero(is_start)
            codes = self._encode_texts(texts[starts], hashes[starts])
            self._runs.append((codes, np.diff(starts, append=len(texts))))
        else:
            self._runs.append((self._encode_texts(texts, hashes), None))

    def _encode_texts(self, texts: pl.Series, hashes: np.ndarray) -> np.ndarray:
        """Look up one cell for each slot of a hash table, and the cells that collide with it."""
        known = self._codes_by_text
        slot_rows = np.full(min(MAX_SLOT_COUNT, 2 ** len(texts).bit_length()), -1, dtype=np.int32)
        slots = hashes & (len(slot_rows) - 1)
        slot_rows[slots] = np.arange(len(texts), dtype=np.int32)
        collisions = np.flatnonzero(hashes.take(slot_rows).take(slots) != hashes)
        rows = np.r_[slot_rows[slot_rows >= 0], collisions]
        row_codes = [known.setdefault(text, len(known)) for text in texts[rows].to_list()]
        codes = np.zeros(len(texts), dtype=np.min_scalar_type(len(known)))
        codes[rows] = row_codes
        all_codes = codes.take(slot_rows).take(slots)
        all_codes[collisions] = codes[collisions]
        return all_codes

    def build_column(self) -> TextColumn:
        texts = [normalize_cell(text or "") for text in self._codes_by_text]
        values, new_codes = np.unique(np.array(texts, dtype=object), return_inverse=True)
        new_codes = new_codes.astype(np.min_scalar_type(len(values)))
        runs = [(new_codes.take(codes), lengths) for codes, lengths in self._runs]
        counts = sum(np.bincount(codes, lengths, len(values)) for codes, lengths in runs)
        counter = Counter(dict(zip(values, np.asarray(counts, int).tolist(), strict=True)))
        codes = np.concatenate([c if n is None else c.repeat(n) for c, n in runs])
        return TextColumn(codes, values.tolist(), +counter)


class _InvalidCells(NamedTuple):
    rows: np.ndarray
    column: int
    texts: pl.Series
    cause: str


class TableColumns:
    """The requested columns of ``tables``, which share one layout, concatenated.

    :ivar numbers: for each numeric group, a matrix of shape (rows, columns of the group)
    :ivar texts: the text columns by index
    :ivar is_blank: whether all requested cells of a row are empty, shape (rows,)
    :ivar is_clock_time: whether the time column held clock times, which are now microseconds
    :ivar has_ambiguous_dates: whether a date is also valid with day and month swapped
    """

    def __init__(self, tables: Sequence[Table], request: ColumnRequest) -> None:
        self._request = request
        self._column_names = tables[0].columns
        self._invalid_cells: list[_InvalidCells] = []
        self._first_commas: list[tuple[Table, _InvalidCells]] = []
        self._tables_with_points: set[Table] = set()
        self._tables_with_decimal_commas = {table for table in tables if table.decimal_comma}
        is_declared_clock = request.time_format or request.date_column is not None
        self.is_clock_time = True if is_declared_clock else None
        self.has_ambiguous_dates = False

        numeric_columns = {column for group in request.numeric_groups.values() for column in group}
        float_columns = numeric_columns - {*request.text_columns}
        if is_declared_clock:
            float_columns -= {request.time_column}
        self.numbers = {key: np.empty((0, len(g))) for key, g in request.numeric_groups.items()}
        encoders = {column: _TextEncoder() for column in request.text_columns}
        row_counts = dict.fromkeys(tables, 0)
        blank_masks = [np.zeros(0, dtype=bool)]
        start = 0
        for batch in type(tables[0]).iter_batches(tables, float_columns):
            values = self._parse_batch(batch, sorted(numeric_columns), start)
            for key, group in request.numeric_groups.items():
                # A matrix grows by reallocation, so it never exists twice.
                matrix = self.numbers[key]
                matrix.resize((start + len(batch.frame), len(group)), refcheck=False)
                np.stack([values[column] for column in group], axis=1, out=matrix[start:])
            for column, encoder in encoders.items():
                encoder.append(batch.frame.to_series(column))
            blank_masks.append(_find_blank_rows(batch.frame, values, request.text_columns))
            for table, row_count in batch.row_counts:
                row_counts[table] += row_count
            start += len(batch.frame)

        self.locator = RowLocator(tables, list(row_counts.values()))
        self.is_blank = np.concatenate(blank_masks)
        masks = np.split(self.is_blank, self.locator.bounds[1:-1])
        for table, mask in zip(tables, masks, strict=True):
            if mask.all():
                raise InputError(f"{table.name} has a header and no rows.")
        self.texts = {column: encoder.build_column() for column, encoder in encoders.items()}

    def __len__(self) -> int:
        return len(self.is_blank)

    def validate_rows(self, mask: np.ndarray) -> None:
        """Raise for the first invalid or ambiguous cell in the rows of ``mask``, shape (rows,)."""
        unambiguous = self._tables_with_decimal_commas - self._tables_with_points
        commas = [cells for table, cells in self._first_commas if table not in unambiguous]
        candidates = [
            (cells.rows[index], cells, int(index))
            for cells in self._invalid_cells + commas
            for index in np.flatnonzero(mask[cells.rows])[:1]
        ]
        if candidates:
            row, cells, index = min(candidates, key=lambda candidate: candidate[0])
            text = normalize_cell(cells.texts[index])[:40]
            raise self.locator.build_error(row, cells.column, f"{text!r} {cells.cause}")

    def _parse_batch(self, batch: Batch, columns: list[int], start: int) -> dict[int, np.ndarray]:
        """Return the values of the numeric ``columns`` of a batch whose first row is ``start``."""
        request = self._request
        if request.time_column is not None and self.is_clock_time is None:
            self.is_clock_time = is_clock_column(batch.frame.to_series(request.time_column))
        values, written_numbers = {}, {}
        for column in columns:
            cells = batch.frame.to_series(column)
            if column == request.time_column and self.is_clock_time:
                if request.date_column is not None:
                    cells = join_date_and_time(batch.frame.to_series(request.date_column), cells)
                values[column], rows = parse_clock_times(cells, request.time_format)
                if request.time_format:
                    cause = f"is not a time such as {request.time_format}"
                else:
                    cause = UNKNOWN_CLOCK_FORMAT
                    self.has_ambiguous_dates |= has_ambiguous_dates(cells)
            else:
                values[column], rows = parse_numbers(cells, request.missing_codes.get(column, ()))
                cause = "is not a number"
                written_numbers[column] = cells
            if rows.size and column not in request.lenient_columns:
                texts = convert_to_text(cells).gather(rows)
                self._invalid_cells.append(_InvalidCells(start + rows, column, texts, cause))
        if not request.any_decimal_mark:
            self._record_decimal_marks(batch, written_numbers, values, start)
        if request.require_names:
            self._record_unnamed_values(batch.frame, start)
        return values

    def _record_decimal_marks(
        self, batch: Batch, cells: dict[int, pl.Series], values: dict[int, np.ndarray], start: int
    ) -> None:
        """Commas are decimal marks if one cannot mark thousands and no number has a point."""

        def find_rows(pattern: str, column: int) -> np.ndarray:
            matches = cells[column].str.contains(pattern).fill_null(False).to_numpy()
            return np.flatnonzero(matches & ~np.isnan(values[column]))

        def find_first_rows(rows: np.ndarray) -> dict[Table, int]:
            indices, positions = np.unique(np.searchsorted(ends, rows, "right"), return_index=True)
            return {tables[i]: int(rows[p]) for i, p in zip(indices, positions, strict=True)}

        columns = [column for column in cells if cells[column].dtype == pl.String]
        comma_rows = {column: find_rows(",", column) for column in columns}
        if not any(rows.size for rows in comma_rows.values()):
            return
        tables, row_counts = zip(*batch.row_counts, strict=True)
        ends = np.cumsum(row_counts)
        for column in columns:
            self._tables_with_points.update(find_first_rows(find_rows(r"\.", column)))
            if not self._tables_with_decimal_commas.issuperset(tables):
                rows = find_rows(DECIMAL_COMMA_PATTERN, column)
                self._tables_with_decimal_commas.update(find_first_rows(rows))
            for table, row in find_first_rows(comma_rows[column]).items():
                text = pl.Series([cells[column][row]])
                comma = _InvalidCells(np.array([start + row]), column, text, AMBIGUOUS_COMMA)
                self._first_commas.append((table, comma))

    def _record_unnamed_values(self, frame: pl.DataFrame, start: int) -> None:
        for column in (index for index, name in enumerate(self._column_names) if not name):
            cells = convert_to_text(frame.to_series(column))
            # pandas and R write row numbers in an unnamed first column.
            sample = cells.head(SAMPLE_SIZE).drop_nulls()
            if column == 0 and (start or sample.is_unique().all()):
                continue
            rows = (cells.str.strip_chars() != "").arg_true().head(1)
            self._invalid_cells.append(
                _InvalidCells(start + rows.to_numpy(), column, cells.gather(rows), "has no header")
            )


def _find_blank_rows(
    frame: pl.DataFrame, values: dict[int, np.ndarray], text_columns: Collection[int]
) -> np.ndarray:
    """Return the mask of rows whose cells in ``values`` and ``text_columns`` are all empty."""
    is_blank = np.ones(len(frame), dtype=bool)
    for column_values in values.values():
        if is_blank.any():
            is_blank &= np.isnan(column_values)
    for column in [*values, *text_columns]:
        if not (rows := np.flatnonzero(is_blank)).size:
            break
        cells = frame.to_series(column).gather(rows)
        if cells.dtype == pl.String:
            cells = cells.str.strip_chars().replace("", None)
        is_blank[rows] = cells.is_null().to_numpy()
    return is_blank
