"""Parsing a column of cells as text, numbers or clock times."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from ...errors import InputError

MICROSECONDS_PER_DAY = 86_400e6
MISSING_CODES = ("", "na", "n/a", "#n/a", "nan", "null")
# A number whose comma cannot be a thousands separator, in a syntax shared by re and Polars.
DECIMAL_COMMA_PATTERN = (
    r'^[\s"]*[+-]?((0\d*|\d{4,})?,\d+|\d+,(\d\d?|\d{4,})|\d*,\d+[eE][+-]?\d+)[\s"]*$'
)
DATE_PATTERN = (
    r"^(\d+[-./ ]\w+[-./ ]\d{2,4}|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d)([ T]00:00:00[.0]*)?$"
)
CLOCK_SAMPLE_SIZE = 20
_TIME_FORMATS = ("%H:%M:%S%.f", "%I:%M:%S%.f %p")
_DATE_FORMATS = (
    "%Y-%m-%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%Y/%m/%d",
    "%d %b %Y",
    "%d-%b-%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%Y%m%d",
)
_CLOCK_FORMATS = (
    *_TIME_FORMATS,
    *(f"%Y-%m-%d{join}%H:%M:%S%.f{zone}" for join in "T " for zone in ("", "%#z")),
    *(f"{date} {time}" for date in _DATE_FORMATS for time in _TIME_FORMATS),
)


class ParsedColumn(NamedTuple):
    """A column's values, NaN where missing or invalid, and the indices of the invalid cells."""

    values: np.ndarray
    invalid_rows: np.ndarray = np.empty(0, dtype=np.int64)


def convert_to_text(cells: pl.Series) -> pl.Series:
    """Cast to text. 7.0 becomes ``7``, since a dataframe stores integers with gaps as floats."""
    if cells.dtype == pl.String:
        return cells
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if cells.dtype == pl.Duration:
        return convert_to_text(cells.dt.total_seconds(fractional=True))
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary):
        texts = [None if cell is None else str(cell) for cell in cells.to_list()]
        return pl.Series(texts, dtype=pl.String)
    return cells.dt.to_string() if cells.dtype.is_temporal() else cells.cast(pl.String)


def parse_numbers(cells: pl.Series, missing_codes: Collection[str] = ()) -> ParsedColumn:
    """Parse numbers that may have surrounding spaces, a decimal comma or a typographic minus.

    :param missing_codes: lower-case texts that mean a missing value, besides ``MISSING_CODES``
    """
    if cells.dtype == pl.Float64:  # Filling is three times as fast as converting the nulls.
        return ParsedColumn((cells.fill_null(np.nan) if cells.has_nulls() else cells).to_numpy())
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return ParsedColumn(cells.cast(pl.Float64).to_numpy())
    text = convert_to_text(cells)
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return ParsedColumn(numbers.to_numpy())
    rows = (numbers.is_null() & text.is_not_null()).arg_true()
    text = text.gather(rows).str.strip_chars()
    retried = text.str.replace_many([",", "\N{MINUS SIGN}"], [".", "-"])
    numbers = numbers.scatter(rows, retried.cast(pl.Float64, strict=False))
    invalid = _find_invalid_rows(text, numbers.gather(rows), missing_codes)
    return ParsedColumn(numbers.to_numpy(), rows.to_numpy().astype(np.int64)[invalid])


def is_clock_column(cells: pl.Series) -> bool:
    """Return whether most of the first non-empty cells resemble ``12:30:05``."""
    if cells.dtype.is_numeric():
        return False
    sample = convert_to_text(cells.drop_nulls().head(CLOCK_SAMPLE_SIZE))
    return 2 * sum(":" in text for text in sample if text) > len(sample)


def join_date_and_time(dates: pl.Series, times: pl.Series) -> pl.Series:
    """Return ``date time`` for each row. A date may be stored as a timestamp at midnight."""
    date_text = convert_to_text(dates).str.strip_chars().str.replace(r"[ T]00:00:00[.0]*$", "")
    joined = date_text + " " + convert_to_text(times).str.strip_chars()
    # Without its date, a time would silently be counted from another origin.
    return joined.scatter((date_text == "").arg_true(), None)


def parse_clock_times(cells: pl.Series, time_format: str | None) -> ParsedColumn:
    """Parse microseconds since midnight or, with a date, since 1970.

    :param time_format: a strftime format; by default each cell may have any supported format
    """
    text = convert_to_text(cells).str.strip_chars()
    if time_format is None:
        values = pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
        completed = _complete_clock_times(text)
        for clock_format in _CLOCK_FORMATS:
            if values.null_count() > text.null_count():
                rows = values.is_null().arg_true()
                values.scatter(rows, _parse_microseconds(completed.gather(rows), clock_format))
    elif time_format.startswith("%M"):  # Polars parses no time without an hour.
        values = _parse_microseconds("0:" + text, f"%H:{time_format}")
    else:
        values = _parse_microseconds(text, time_format)
    return ParsedColumn(values.to_numpy(), _find_invalid_rows(text, values))


def has_ambiguous_dates(cells: pl.Series) -> bool:
    """Return whether any date, such as 01/02/2026, is valid with day and month swapped."""
    pattern = r"^\s*(0?\d|1[0-2])[-/](0?\d|1[0-2])[-/]"
    return bool(convert_to_text(cells).str.contains(pattern).any())


def _complete_clock_times(text: pl.Series) -> pl.Series:
    """Rewrite two-part times as ``H:M:S``. Ambiguous ones are left as they are, and fail later."""
    text = text.str.replace(r"(:\d\d),", "${1}.")
    two_part = text.filter(text.str.count_matches(":", literal=True) == 1)
    if two_part.is_empty():
        return text
    if two_part.str.contains(r"^\d\d?:\d\d\.\d+$").any():  # Only seconds have a fraction.
        return text.str.replace(r"^(\d\d?:\d\d(\.\d+)?)$", "0:${1}")
    leading_parts = two_part.str.extract(r"^(\d\d?):\d\d$").drop_nulls().cast(pl.Int8)
    if len(leading_parts) and (leading_parts[0] == 0 or (leading_parts > 23).any()):
        return text
    return text.str.replace(r"^([^:]*\d:\d\d)(\s*[AaPp][Mm])?$", "${1}:00${2}")


def _parse_microseconds(text: pl.Series, clock_format: str) -> pl.Series:
    try:
        if any(directive in clock_format for directive in ("%d", "%F", "%j", "%e")):
            dates = text.str.to_datetime(clock_format, time_unit="us", strict=False, cache=False)
            return dates.to_physical().cast(pl.Float64)
        times = text.str.to_time(clock_format, strict=False, cache=False)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"time_format {clock_format!r} is invalid: {error}") from error
    return (times.to_physical() // 1000).cast(pl.Float64)


def _find_invalid_rows(
    text: pl.Series, values: pl.Series, missing_codes: Collection[str] = ()
) -> np.ndarray:
    """Return the indices at which ``text`` gave no value and is not a missing-value code."""
    rows = (values.is_null() & text.is_not_null()).arg_true()
    is_missing = text.gather(rows).str.to_lowercase().is_in([*MISSING_CODES, *missing_codes])
    return rows.filter(~is_missing).to_numpy().astype(np.int64)
