"""A recording's participant, label and other facts: their sources, spellings and conflicts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.study import LeftOut, Recording
from ...errors import InputError
from ...formatting import format_names
from ..tables import RecordTable, RowLocator, TextColumn
from .rules import compile_wildcards, parse_number
from .schema import FactSheet, StudyConfig

SHEET_ROW = "sheet row"
MISSING_MARKERS = {"na", "n/a", "#n/a", "nan", "<na>"}
# These are plausible class names, unless all other labels are numbers.
NUMERIC_MISSING_MARKERS = {"null", "none", "-", ".", "?"}
CONFUSABLE_ENCODINGS = ("utf-8", "cp1250", "cp1254", "cp1257", "iso8859-2", "mac-roman")
_NUMBER = re.compile(r"(?:(?<=[^\W\d_])[-_ ])?(\d+)(?:[.,](\d+))?")


class MetadataValue(NamedTuple):
    """A fact's value, possibly empty, and the cell it is from; a file if ``column`` is None."""

    fact: str
    value: str
    locator: RowLocator
    row: int
    column: int | None = None

    def format_location(self) -> str:
        if self.column is None:
            return self.locator.tables[int(self.locator.get_table_index(self.row))].name
        return self.locator.format_location(self.row, self.column)


def normalize_numbers(text: str) -> str:
    """Casefold ``text`` and strip the padding of its numbers: ``P-007.0`` becomes ``p7``."""

    def strip_padding(match: re.Match[str]) -> str:
        integer, fraction = match[1].lstrip("0") or "0", (match[2] or "").rstrip("0")
        return f"{integer}.{fraction}" if fraction else integer

    return _NUMBER.sub(strip_padding, text.casefold())


class ValueNormalizer:
    """Applies ``recode`` and ``compare_as``, and picks one spelling for values that are equal."""

    def __init__(self, config: StudyConfig) -> None:
        self._compare_as = config.compare_as
        self._recodings = {
            fact: [(compile_wildcards([old]), new.strip()) for old, new in table.items()]
            for fact, table in config.recode.items()
        }
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._spellings: dict[str, dict[str, str]] = {}
        # Each is called several times per recording, with few distinct values.
        self.get_key, self.get_spelling = cache(self._compute_key), cache(self._find_spelling)

    def recode_value(self, fact: str, value: str, count: int = 0) -> str:
        """Return ``value`` after ``recode``, and add ``count`` uses of that spelling."""
        for regex, replacement in self._recodings.get(fact, ()) if value else ():
            if regex.fullmatch(value.casefold()):
                value = replacement
                break
        if self._compare_as.get(fact) == "number" and value.casefold() in MISSING_MARKERS:
            return ""
        if count and value:
            self._counts[fact][value] += count
        return value

    def _compute_key(self, fact: str, value: str) -> str:
        """Return the form in which recoded values of ``fact`` are compared."""
        if self._compare_as.get(fact) == "number":
            return normalize_numbers(value)
        return value.casefold()

    def encode_column(self, fact: str, column: TextColumn) -> tuple[np.ndarray, list[str]]:
        """Return each row's code, which equal values share, and each code's recoded value."""
        values = [self.recode_value(fact, text, column.counts[text]) for text in column.values]
        first_codes: dict[str, int] = {}
        codes = [first_codes.setdefault(self.get_key(fact, v), i) for i, v in enumerate(values)]
        if len(first_codes) == len(values):
            return column.codes, values
        return np.array(codes, dtype=column.codes.dtype)[column.codes], values

    def _find_spelling(self, fact: str, value: str) -> str:
        """Return the most frequent spelling of ``value``. Call it after all values are counted."""
        if fact not in self._spellings:
            ranked = sorted(self._counts[fact].items(), key=lambda item: (-item[1], item[0]))
            self._spellings[fact] = {self.get_key(fact, text): text for text, _ in reversed(ranked)}
        return self._spellings[fact].get(self.get_key(fact, value), value)

    def list_merged_spellings(self) -> list[LeftOut]:
        """Report the values that were replaced by another spelling."""
        merged = [
            f"{fact} {value!r} as {spelling!r}"
            for fact, counts in self._counts.items()
            for value in sorted(counts)
            if (spelling := self.get_spelling(fact, value)) != value
        ]
        reason = "merged with a name that differs only in letter case, or by compare_as"
        return LeftOut.from_names(merged, "spelling", reason)


class RecordingMetadata(dict[str, MetadataValue]):
    """The facts of the recording ``name``."""

    def __init__(self, name: str, normalizer: ValueNormalizer) -> None:
        self._name, self._normalizer = name, normalizer

    def add_value(self, new: MetadataValue) -> None:
        """Store ``new``; raise if the fact already has a different non-empty value."""
        old = self.get(new.fact)
        if old is None or (new.value and not old.value):
            self[new.fact] = new
        elif new.value and self._normalizer.get_key(new.fact, new.value) != self.get_key(new.fact):
            raise InputError(
                f"{new.format_location()}: recording {self._name!r} has both {old.value!r} and "
                f"{new.value!r}; a recording takes one {new.fact}. "
                f"The first is from {old.format_location()}. If these are two recordings, list "
                f"{new.fact} in name_by."
            )

    def get_value(self, fact: str) -> str:
        return self[fact].value if fact in self else ""

    def get_key(self, fact: str) -> str:
        return self._normalizer.get_key(fact, self.get_value(fact))


class SheetJoin:
    """Joins a ``[[sheet]]``, such as labels by participant, to the recordings."""

    def __init__(self, settings: FactSheet, root: Path, normalizer: ValueNormalizer) -> None:
        self.settings, self.path = settings, root / settings.file
        table = RecordTable(
            self.path,
            list(settings.key.values()),
            list(settings.facts.values()),
            sheet=settings.sheet,
            encoding=settings.encoding,
        )
        self._values: dict[tuple[str, ...], list[MetadataValue]] = {}
        for row, cells in table:
            key = tuple(
                normalizer.get_key(fact, normalizer.recode_value(fact, cells[column]))
                for fact, column in settings.key.items()
            )
            for fact, column in settings.facts.items():
                text = normalizer.recode_value(fact, cells[column], count=1)
                value = MetadataValue(fact, text, table.locator, row, table.column_indices[column])
                self._values.setdefault(key, []).append(value)
        self._unmatched_keys = dict.fromkeys(self._values)

    def add_facts(self, metadata: RecordingMetadata) -> None:
        """Add the facts of the rows that match ``metadata`` to it."""
        key = tuple(map(metadata.get_key, self.settings.key))
        self._unmatched_keys.pop(key, None)
        for value in self._values.get(key, ()):
            metadata.add_value(value)

    def describe_mismatch(self, metadata: RecordingMetadata) -> str:
        """Explain why no row matches ``metadata``."""
        key = " and ".join(f"{fact} {metadata.get_value(fact)!r}" for fact in self.settings.key)
        message = f"{self.path} has no row for {key}"
        if self._unmatched_keys:
            unmatched = format_names(map("/".join, self._unmatched_keys))
            message += f" (its unmatched rows are {unmatched})"
        return message

    def list_unmatched_rows(self) -> list[LeftOut]:
        locations = []
        for key in self._unmatched_keys:
            first = self._values[key][0]
            locations.append(f"{first.locator.format_location(first.row)} ({'/'.join(key)})")
        return LeftOut.from_names(locations, SHEET_ROW, "no recording matches it")


def find_ambiguous_values(fact: str, values: Iterable[str]) -> str | None:
    """Describe two ``values`` that may be one, or a label that may be missing; else return None."""
    values = sorted(distinct := set(values))
    spellings: dict[str, str] = {}
    for value in values:
        other = spellings.setdefault(normalize_numbers(value), value)
        if other != value:
            return f"the {fact} values {other!r} and {value!r} may be the same {fact}"
        if original := next((t for t in _list_decodings(value) if t in distinct), None):
            return f"the {fact} value {value!r} may be {original!r}, read in the wrong encoding"
    if fact != "label":
        return None
    non_numeric = [value for value in values if np.isnan(parse_number(value))]
    markers = MISSING_MARKERS
    if len(non_numeric) == 1 and len(values) > 2:
        markers = markers | NUMERIC_MISSING_MARKERS
    for value in non_numeric:
        if value.casefold() in markers:
            return f"the label {value!r} may stand for a missing label"
    return None


def _list_decodings(value: str) -> list[str]:
    """Return the other texts that become ``value`` when they are read as Windows-1252."""
    if value.isascii():
        return []
    content = value.encode("cp1252", "replace")
    return sorted({content.decode(codec, "replace") for codec in CONFUSABLE_ENCODINGS} - {value})


def validate_names(recordings: Iterable[Recording]) -> None:
    """Raise if text participants or labels are ambiguous, as ``7`` and ``007``, or ``NA``, are."""
    recordings = list(recordings)
    for fact in ("participant", "label"):
        values = (getattr(recording, fact) for recording in recordings)
        if ambiguity := find_ambiguous_values(fact, (v for v in values if isinstance(v, str))):
            raise InputError(f"In this study, {ambiguity}. Give each {fact} one unambiguous name.")
