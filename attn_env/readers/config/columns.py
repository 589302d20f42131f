"""Map a source's settings to the column indices of one table layout."""

import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...formatting import format_names, suggest_name
from ..tables import DATE_PATTERN, ColumnRequest, Table, TableColumns, normalize_column_name
from .rules import Conditions, Match, Modality
from .schema import LONG_TABLE, TICKS_PER_SECOND, Source, load_presets

FIXED_COLUMNS = ("recording", "participant", "label", "time")
META_PREFIX = "meta."
CLOCK = "clock"
DATE_PREVIEW_ROWS = 20
TIME_UNIT_SPELLINGS = {
    "s": r"s|secs?|seconds?",
    "ms": r"ms|msecs?|millis|milliseconds?",
    "us": r"[uμµ](s|secs?)|micros|microseconds?",
    "ns": r"ns|nsecs?|nanos|nanoseconds?",
    "min": r"mins?|minutes?",
    "h": r"h|hrs?|hours?",
    "day": r"days?",
}


def normalize_time_unit(text: str) -> str | None:
    """Return the ``time_unit`` that ``text`` spells, such as ``us`` for ``µs``, or None."""
    for unit, regex in TIME_UNIT_SPELLINGS.items():
        if re.fullmatch(regex, text.strip(), re.I):
            return unit
    return None


def match_numbers(values: np.ndarray, match: Match) -> np.ndarray:
    """Return the mask of the ``values`` that satisfy ``match``."""
    if match.one_of is not None:
        return np.isin(values, [value for value in match.one_of if not isinstance(value, str)])
    return (values >= match.min) & (values <= match.max)


class ModalityColumns(NamedTuple):
    """A modality's settings, and the column indices of its channels and its token."""

    settings: Modality
    channels: dict[str, int]
    token: int | None


class ColumnMapping:
    """The column indices of the clock, the facts and the modalities of ``source`` in ``table``.

    :ivar request: the columns to read
    :ivar fact_only_columns: the text columns that no modality or condition needs
    """

    def __init__(self, source: Source, table: Table) -> None:
        self.table = table
        self.is_long_table = source.preset == LONG_TABLE
        if self.is_long_table:
            source = _apply_long_table_header(source, table)
        self.source = source = _drop_absent_optional_columns(source, table)
        self.rate = source.rate or table.rate
        clock = source.time or source.duration
        self.clock = table.get_column_index(*clock) if clock else None
        if self.clock is None and self.rate is None:
            raise InputError(
                f"{table.name}: its source needs a time column, a duration or a rate. "
                "Set time, duration or rate."
            )
        self.facts = {fact: table.get_column_index(*names) for fact, names in source.facts.items()}
        self._absent_columns: list[str] = []
        modalities = source.modalities
        if table.rate and not modalities:
            modalities = {"sound": Modality(channels={name: [name] for name in table.columns})}
        self.modalities: dict[str, ModalityColumns] = {}
        for name, settings in modalities.items():
            modality = self._map_modality(settings)
            if modality.channels or modality.token is not None:
                self.modalities[name] = modality
        if not self.modalities:
            raise InputError(f"{table.name}: its source names no modality that the file has.")
        self.request = self._build_request()

    def get_ticks_per_second(self) -> float:
        """Return the scale of a numeric clock; raise if its unit is unknown or contradicted."""
        index = self.clock or 0
        column, unit = self.table.columns[index], self.source.time_unit
        declared = normalize_time_unit(self.table.get_unit(index))
        evidence = f"the column {column!r} is in {declared!r}"
        preset = load_presets().get(self.source.preset or "", {})
        preset_clock = self.table.find_column(*np.atleast_1d(preset.get("time", [])).tolist())
        if declared is None and "time_unit" in preset and preset_clock == index:
            declared = preset["time_unit"]
            evidence = f"preset {self.source.preset!r} defines {column!r} in {declared!r}"
        if unit and declared and unit != declared:
            raise InputError(f"{self.table.name}: time_unit is {unit!r}, and {evidence}.")
        if known := unit or declared:
            return TICKS_PER_SECOND[known]
        if self.is_long_table and normalize_column_name(column) == "time":
            return 1.0
        choices = format_names(TICKS_PER_SECOND, len(TICKS_PER_SECOND))
        raise InputError(f"{self.table.name}: set time_unit for {column!r}: {choices}.")

    def match_rows(self, cells: TableColumns, conditions: Conditions) -> np.ndarray:
        """Return the mask of the rows that meet all ``conditions``."""
        mask = np.ones(len(cells), dtype=bool)
        for column, match in conditions.items():
            index = self.table.get_column_index(column)
            if match.is_numeric:
                mask &= match_numbers(cells.numbers[index][:, 0], match)
            else:
                text = cells.texts[index]
                mask &= np.array([match.match_text(value) for value in text.values])[text.codes]
        return mask

    def is_rule_active(self, modality: Modality, conditions: Conditions) -> bool:
        """Return False for a rule whose column is both optional and absent."""
        return not any(
            modality.optional or column in self.source.optional_columns
            for column in conditions
            if self.table.find_column(column) is None
        )

    def list_unused_columns(self) -> list[tuple[str, str]]:
        """Return the name of each column that is not read, with the reason."""
        request = self.request
        used = {request.date_column, *request.text_columns}
        used.update(*request.numeric_groups.values())
        names = [name for i, name in enumerate(self.table.columns) if name and i not in used]
        absent = [(name, "optional, and not in every file") for name in self._absent_columns]
        return [(name, "not named in the config") for name in names] + absent

    def _map_modality(self, modality: Modality) -> ModalityColumns:
        def find_index(names: list[str]) -> int | None:
            if not modality.optional:
                return self.table.get_column_index(*names)
            if (index := self.table.find_column(*names)) is None:
                self._absent_columns.append(names[0])
            return index

        columns = modality.channels
        are_absent = (self.table.find_column(*names) is None for names in columns.values())
        if modality.fallback_channels and all(are_absent):
            columns = modality.fallback_channels
        indices = {channel: find_index(names) for channel, names in columns.items()}
        channels = {channel: index for channel, index in indices.items() if index is not None}
        token = find_index(modality.token) if modality.token else None
        return ModalityColumns(modality, channels, token)

    def _iter_conditions(self) -> Iterator[tuple[str, Match]]:
        for conditions in (self.source.keep, self.source.drop, self.source.split_at_marker):
            yield from conditions.items()
        for settings, _, _ in self.modalities.values():
            for conditions in (settings.keep, *(r.when or r.unless for r in settings.lost)):
                if self.is_rule_active(settings, conditions):
                    yield from conditions.items()

    def _find_date_column(self) -> int | None:
        """Return the ``date`` column or, for times of day, a column of dates named ``Date``."""
        source, table = self.source, self.table
        if source.date:
            return table.get_column_index(*source.date)
        allows_dates = source.time_format is None or "%d" in source.time_format
        if not source.time or not allows_dates or (index := table.find_column("date")) is None:
            return None
        preview = table.read_preview(DATE_PREVIEW_ROWS)
        regexes = {self.clock or 0: r"^\d\d?:\d\d", index: DATE_PATTERN}
        for column, regex in regexes.items():
            if not preview or not preview[table.columns[column]].str.contains(regex).any():
                return None
        return index

    def _build_request(self) -> ColumnRequest:
        groups: dict[Hashable, list[int]] = {} if self.clock is None else {CLOCK: [self.clock]}
        text_columns = set()
        missing_codes: dict[int, list[str]] = {}
        for name, (settings, channels, token) in self.modalities.items():
            if channels:
                groups["modality", name] = list(channels.values())
            if token is not None:
                text_columns.add(token)
            codes = [code.lower() for code in settings.missing if isinstance(code, str)]
            missing_codes |= dict.fromkeys(channels.values(), codes)
        strict_columns = {column for group in groups.values() for column in group}
        lenient_columns = set()
        for name, match in self._iter_conditions():
            column = self.table.get_column_index(name)
            if match.is_numeric:
                groups[column] = [column]
                lenient_columns.add(column)
            else:
                text_columns.add(column)
        self.fact_only_columns = set(self.facts.values()) - text_columns
        return ColumnRequest(
            numeric_groups=groups,
            text_columns=sorted(text_columns | self.fact_only_columns),
            time_column=self.clock if self.source.time else None,
            date_column=self._find_date_column(),
            time_format=self.source.time_format,
            missing_codes=missing_codes,
            lenient_columns=lenient_columns - strict_columns,
            any_decimal_mark=self.source.decimal == ",",
            require_names=self.is_long_table,
        )


def _drop_absent_optional_columns(source: Source, table: Table) -> Source:
    """Return ``source`` without the facts and filters on absent ``optional_columns``."""
    absent = {name for name in source.optional_columns if table.find_column(name) is None}
    return source.model_copy(
        update={
            "facts": {f: names for f, names in source.facts.items() if not absent >= set(names)},
            "keep": {name: match for name, match in source.keep.items() if name not in absent},
            "drop": {name: match for name, match in source.drop.items() if name not in absent},
        }
    )


def _apply_long_table_header(source: Source, table: Table) -> Source:
    """Return ``source`` with the facts, clock and modalities that a long table's header names."""
    table.get_column_index("recording")
    facts: dict[str, list[str]] = {}
    channels: dict[str, dict[str, list[str]]] = {}
    clock: dict[str, object] = {"rate": 1.0}
    for column in filter(None, map(normalize_column_name, table.columns)):
        modality, _, channel = column.partition(".")
        if column == "time":
            clock = {"time": [column]}
        elif column in FIXED_COLUMNS:
            facts[column] = [column]
        elif column.startswith(META_PREFIX):
            facts[column if channel in (*FIXED_COLUMNS, "file") else channel] = [column]
        elif modality and channel:
            channels.setdefault(modality, {})[channel] = [column]
        else:
            # Skipping a misspelt participant or time column would silently change the result.
            raise InputError(
                f"{table.name}: the column {column!r} is none of {format_names(FIXED_COLUMNS)}. "
                "Name a channel as in gaze.x and a fact about a recording as in meta.age, or "
                "declare the columns in a study.toml, which attn-env check drafts."
            )
    if not channels:
        raise InputError(f"{table.name} has no channel column, named as in gaze.x.")
    for name in source.modalities.keys() - channels.keys():
        raise InputError(f"{table.name} has no modality {name!r}; {suggest_name(name, channels)}")
    modalities = {}
    for name, columns in channels.items():
        update = {"token": columns.pop("token", None), "channels": columns}
        modalities[name] = source.modalities.get(name, Modality()).model_copy(update=update)
        if error := modalities[name].find_channel_error():
            raise InputError(f"{table.name}, modality {name!r}: {error}")
    if source.time or source.duration or source.rate:
        clock = {}
    return source.model_copy(
        update={"facts": facts | source.facts, "modalities": modalities, **clock}
    )
