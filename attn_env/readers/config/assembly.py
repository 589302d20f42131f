"""Split tables into the parts of recordings, and join the parts and their facts into a study."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.study import LeftOut, Recording, Stream, Study, Tokens, merge_left_out
from ...errors import InputError
from ...formatting import suggest_name
from ..tables import RowLocator, Table, TableColumns
from .columns import META_PREFIX, ColumnMapping
from .files import compile_pattern
from .metadata import (
    MetadataValue,
    RecordingMetadata,
    SheetJoin,
    ValueNormalizer,
    find_ambiguous_values,
)
from .rows import RowSelection
from .schema import BUILTIN_FACTS, PLACEHOLDER, Source, StudyConfig
from .streams import StreamBuilder, get_channel_units
from .timing import RowClock

NON_META_FACTS = ("recording", "participant", "label")


class SourceTable(NamedTuple):
    """An opened file, the settings to read it with, and the facts of the whole file."""

    source: Source
    table: Table
    facts: dict[str, str]


@dataclass
class RecordingPart:
    """The data of one recording in one file.

    :param names: the value of each fact that names the recording
    :param number: its position in a split recording, from 1; 0 before the first marker
    :param origin: the wall-clock microsecond of its time 0, if any
    """

    names: dict[str, str]
    table: Table
    number: int
    metadata: list[MetadataValue]
    origin: float | None
    has_rows: bool
    streams: dict[str, Stream] = field(default_factory=dict)
    tokens: dict[str, Tokens] = field(default_factory=dict)


class RecordingSplitter:
    """Splits tables of one layout into ``parts``.

    :param file_facts: for each table, the facts of the whole file
    :param name_by: the facts that name a recording
    """

    def __init__(
        self,
        mapping: ColumnMapping,
        file_facts: dict[Table, dict[str, str]],
        name_by: Sequence[str],
        normalizer: ValueNormalizer,
    ) -> None:
        self._mapping, self._file_facts, self._name_by = mapping, file_facts, name_by
        self._cells = cells = TableColumns(list(file_facts), mapping.request)
        self._fact_columns = {
            fact: normalizer.encode_column(fact, cells.texts[column])
            for fact, column in mapping.facts.items()
        }
        self._selection = RowSelection(
            mapping,
            cells,
            {mapping.facts[f]: self._fact_columns[f][0] for f in name_by if f in mapping.facts},
        )
        self._clock = RowClock(mapping, cells, self._selection)
        parts = self._create_parts()
        self._add_column_facts(parts)
        self._fact_columns.clear()  # Memory peaks while the streams are built.
        for column in mapping.fact_only_columns:
            del cells.texts[column]
        builder = StreamBuilder(
            mapping,
            cells,
            self._selection,
            self._clock,
            lambda i: "/".join(parts[i].names.values()),
        )
        for modality in mapping.modalities:
            names = {table: _format_modality(modality, f) for table, f in file_facts.items()}
            for part, stream in zip(parts, builder.streams.get(modality, ()), strict=False):
                part.streams[names[part.table]] = stream
            for part, tokens in zip(parts, builder.tokens.get(modality, ()), strict=False):
                part.tokens[names[part.table]] = tokens
        self.parts = [part for part in parts if part.number]
        self.left_out = self._selection.left_out + builder.left_out

    def _create_parts(self) -> list[RecordingPart]:
        groups, locator, source = self._clock.groups, self._cells.locator, self._mapping.source
        first_rows = groups.rows[groups.bounds[:-1]]
        recordings = self._selection.recordings.get_group_index(groups.bounds[:-1])
        first_groups = np.searchsorted(recordings, recordings)
        is_split = np.bincount(recordings)[recordings] > 1
        has_part_zero = self._selection.precedes_marker[first_rows[first_groups]] & is_split
        numbers = np.arange(len(groups)) - first_groups + 1 - has_part_zero
        table_indices = locator.get_table_index(first_rows).tolist()
        row_counts = groups.count_rows(self._selection.is_kept).tolist()
        metadata_facts = {*source.file_facts} - source.modality_facts - {"file"}
        parts = []
        for index, row in enumerate(first_rows.tolist()):
            table = locator.tables[table_indices[index]]
            file_facts = self._file_facts[table]
            facts = file_facts | {f: v[codes[row]] for f, (codes, v) in self._fact_columns.items()}
            names = {fact: facts[fact] for fact in self._name_by if fact in facts}
            # Without an optional column that names recordings, the file name keeps them distinct.
            if len(names) < len(self._name_by):
                names = {"file": file_facts["file"]} | names
            metadata = [
                MetadataValue(fact, value, locator, row)
                for fact, value in file_facts.items()
                if fact in metadata_facts
            ]
            origin, has_rows = table.origin or self._clock.origins.get(index), row_counts[index] > 0
            parts.append(
                RecordingPart(names, table, int(numbers[index]), metadata, origin, has_rows)
            )
        return parts

    def _add_column_facts(self, parts: list[RecordingPart]) -> None:
        """Add to each part the distinct values of each fact column, with their first rows."""
        groups = self._clock.groups.filter_rows(self._selection.is_kept)
        starts = groups.bounds[:-1][np.diff(groups.bounds) > 0]
        for fact, (row_codes, values) in self._fact_columns.items():
            positions = starts
            if fact not in self._name_by:
                codes = groups.take_column(row_codes)
                is_start = np.r_[False, codes[1:] != codes[:-1]]
                is_start[starts] = True
                positions = np.flatnonzero(is_start)
                pairs = groups.get_group_index(positions) * len(values) + codes[positions]
                positions = np.sort(positions[np.unique(pairs, return_index=True)[1]])
            indices, rows = groups.get_group_index(positions), groups.rows[positions]
            locator, column = self._cells.locator, self._mapping.facts[fact]
            for index, row, code in np.transpose([indices, rows, row_codes[rows]]).tolist():
                parts[index].metadata.append(
                    MetadataValue(fact, values[code], locator, row, column)
                )


def _format_modality(name: str, facts: dict[str, str]) -> str:
    """Substitute a file's ``facts`` into a modality's name, such as ``gaze_{eye}``."""
    if "{" not in name:
        return name
    return PLACEHOLDER.sub(lambda match: facts.get(match[1].lower(), match[0]).lower(), name)


class StudyBuilder:
    """Collects the tables of each source of ``config``, and builds the study.

    :param root: the directory of the sheets
    :param origin: the name of the config in error messages
    """

    def __init__(self, config: StudyConfig, root: Path, origin: str) -> None:
        self._config, self._origin, self._name_by = config, origin, config.naming_facts
        self._normalizer = ValueNormalizer(config)
        self.sheets = [SheetJoin(sheet, root, self._normalizer) for sheet in config.sheet]
        self.left_out: list[LeftOut] = []
        self._unused_columns: dict[tuple[str, str], None] = {}
        self._units: dict[Hashable, tuple[str, str]] = {}
        self._parts: dict[tuple[str, ...], dict[Table, list[RecordingPart]]] = {}
        self._known_facts = {fact for sheet in config.sheet for fact in sheet.facts}
        for pattern in config.parse.values():
            self._known_facts.update(compile_pattern(pattern).groupindex)

    def add_source(self, tables: Iterable[SourceTable]) -> None:
        """Read the ``tables`` of one source."""
        layouts: dict[Hashable, tuple[Source, dict[Table, dict[str, str]]]] = {}
        for source, table, facts in tables:
            facts = {
                fact: self._normalizer.recode_value(fact, value, int(fact not in BUILTIN_FACTS))
                for fact, value in facts.items()
            }
            for fact in self._name_by:
                if facts.get(fact) == "":
                    raise InputError(f"{table.name} has no {fact} to be named by.")
            key = table.layout, source.rate, source.offset, source.from_zero
            layouts.setdefault(key, (source, {}))[1][table] = facts
            self.left_out += table.get_left_out()
        header_units: dict[Hashable, tuple[str, str]] = {}
        for source, file_facts in layouts.values():
            mapping = ColumnMapping(source, next(iter(file_facts)))
            self._validate_units(mapping, file_facts, header_units)
            splitter = RecordingSplitter(mapping, file_facts, self._name_by, self._normalizer)
            self.left_out += splitter.left_out
            self._unused_columns |= dict.fromkeys(mapping.list_unused_columns())
            self._known_facts |= {*source.file_facts, *mapping.facts}
            for part in splitter.parts:
                name = tuple(starmap(self._normalizer.get_key, part.names.items()))
                self._parts.setdefault(name, {}).setdefault(part.table, []).append(part)

    def _validate_units(
        self,
        mapping: ColumnMapping,
        file_facts: dict[Table, dict[str, str]],
        header_units: dict[Hashable, tuple[str, str]],
    ) -> None:
        """Raise if a channel's header units differ in a source, or its final units in the study."""
        for modality_name, modality in mapping.modalities.items():
            names = {_format_modality(modality_name, f): t.name for t, f in file_facts.items()}
            for channel, unit in get_channel_units(mapping, modality).items():
                header_unit = mapping.table.get_unit(modality.channels[channel])
                for name, file in names.items():
                    _record_unit(header_units, f"{name}.{channel}", header_unit, file)
                    _record_unit(self._units, f"{name}.{channel}", unit, file)

    def build_study(self, labelled: bool, allow_ambiguous: bool = False) -> Study:
        """Return the recordings in order of name.

        :param labelled: whether every recording must have a label
        :param allow_ambiguous: whether to accept names such as ``7`` and ``007`` as distinct
        """
        self._validate_fact_names(labelled)
        joined = [(name, parts, self._parse_facts(parts)) for name, parts in self._join_parts()]
        entries: dict[str, tuple[RecordingMetadata, list[RecordingPart]]] = {}
        for name, parts, values in joined:
            metadata = RecordingMetadata(name, self._normalizer)
            for value in values:
                metadata.add_value(value)
            for sheet in self.sheets:
                sheet.add_facts(metadata)
            if reason := self._get_drop_reason(metadata, parts):
                self.left_out += LeftOut.from_names([name], "recording", reason)
            elif name in entries:
                raise InputError(f"{parts[0].table.name}: two recordings are both named {name!r}.")
            else:
                entries[name] = metadata, parts
        if not entries:
            first = next(entry for entry in self.left_out if not entry.is_routine)
            raise InputError(
                f"Every recording was left out. {first.locations[0][:200]}: {first.reason}."
            )
        if not allow_ambiguous:
            self._validate_unambiguous([metadata for metadata, _ in entries.values()])
        if labelled:
            self._validate_labelled(entries)
        recordings = [self._build_recording(name, *entries[name]) for name in sorted(entries)]
        left_out = self.left_out + self._normalizer.list_merged_spellings()
        left_out += [entry for sheet in self.sheets for entry in sheet.list_unmatched_rows()]
        left_out += [LeftOut(1, "column", why, [name], True) for name, why in self._unused_columns]
        return Study(recordings, merge_left_out(left_out))

    def _validate_fact_names(self, labelled: bool) -> None:
        config = self._config
        uses = [("drop", fact) for fact in config.drop]
        uses += [("parse", fact) for fact in config.parse if fact not in self._name_by]
        uses += [("the key of a sheet", fact) for sheet in config.sheet for fact in sheet.key]
        if labelled:
            uses += [("recode", fact) for fact in config.recode if fact not in BUILTIN_FACTS]
            uses += [("compare_as", fact) for fact in config.compare_as]
            if config.hold_out_by not in ("participant", "recording"):
                uses.append(("hold_out_by", config.hold_out_by))
        for setting, fact in uses:
            if fact not in self._known_facts:
                hint = suggest_name(fact, sorted(self._known_facts))
                cause = f"{setting} names {fact!r}, which is no fact of the study"
                raise InputError(f"{self._origin}: {cause}; {hint}")

    def _join_parts(self) -> Iterator[tuple[str, list[RecordingPart]]]:
        """Yield each recording's name and parts. Split recordings end in #1, #2 and so on."""
        for files in self._parts.values():
            first, *others = files.values()
            name = "/".join(starmap(self._normalizer.get_spelling, first[0].names.items()))
            for other in others:
                if len(other) != len(first):
                    raise InputError(
                        f"{first[0].table.name} has recording {name!r} in {len(first)} parts and "
                        f"{other[0].table.name} in {len(other)}, so they cannot be joined."
                    )
            for parts in zip(*files.values(), strict=True):
                yield f"{name}#{parts[0].number}" if len(first) > 1 else name, list(parts)

    def _parse_facts(self, parts: list[RecordingPart]) -> list[MetadataValue]:
        """Return the facts of ``parts``, and those that ``parse`` extracts from them."""
        values = [value for part in parts for value in part.metadata]
        for fact, pattern in self._config.parse.items():
            texts = parts[0].names | {value.fact: value.value for value in values if value.value}
            match = compile_pattern(pattern).fullmatch(texts.get(fact, ""))
            for new_fact, text in match.groupdict().items() if match else ():
                text = self._normalizer.recode_value(new_fact, text, count=1)
                values.append(MetadataValue(new_fact, text, RowLocator([parts[0].table], [1]), 0))
        return values

    def _get_drop_reason(self, metadata: RecordingMetadata, parts: list[RecordingPart]) -> str:
        if not any(part.has_rows for part in parts):
            return "all its rows were left out"
        for fact, match in self._config.drop.items():
            if match.match_text(metadata.get_value(fact)):
                return f"its {fact} is {match}"
        return ""

    def _validate_unambiguous(self, all_metadata: list[RecordingMetadata]) -> None:
        for fact in dict.fromkeys(["participant", "label", self._config.hold_out_by]):
            if fact in self._config.compare_as:
                continue
            values = {
                self._normalizer.get_spelling(fact, metadata[fact].value): metadata[fact]
                for metadata in reversed(all_metadata)
                if metadata.get_value(fact)
            }
            if ambiguity := find_ambiguous_values(fact, values):
                value = next(value for text, value in values.items() if repr(text) in ambiguity)
                raise InputError(
                    f"{value.format_location()}: {ambiguity}. At the top of a study.toml (for a "
                    f'long table, with preset = "long-table"), set compare_as.{fact} = "number" '
                    f'to merge equal numbers and treat NA as empty, or "text" to keep the values '
                    f"as written, or rename them with recode.{fact}."
                )

    def _validate_labelled(
        self, entries: dict[str, tuple[RecordingMetadata, list[RecordingPart]]]
    ) -> None:
        units = {"participant", self._config.hold_out_by} & self._known_facts
        for fact in ("label", *sorted(units)):
            names = [
                name for name, (metadata, _) in entries.items() if not metadata.get_value(fact)
            ]
            if not names:
                continue
            metadata, parts = entries[min(names)]
            location = metadata[fact].format_location() if fact in metadata else parts[0].table.name
            cause = f"recording {min(names)!r} has no {fact}"
            if participant := metadata.get_value("participant"):
                cause += f" (participant {participant!r})"
            if len(names) > 1:
                cause += f", nor have {len(names) - 1} more"
            for sheet in self.sheets:
                if fact in sheet.settings.facts and fact not in metadata:
                    cause += f": {sheet.describe_mismatch(metadata)}"
            if fact not in self._known_facts:
                cause = "the header lacks 'label', and no sheet or part of a file's name gives one"
            raise InputError(f"{location}: {cause}.")

    def _build_recording(
        self, name: str, metadata: RecordingMetadata, parts: list[RecordingPart]
    ) -> Recording:
        facts = {
            fact: self._normalizer.get_spelling(fact, entry.value)
            for fact, entry in metadata.items()
            if entry.value
        }
        streams: dict = {}
        tokens: dict = {}
        origins = [part.origin for part in parts if part.origin is not None]
        for part in parts:
            delay = 0 if part.origin is None else (part.origin - min(origins)) / 1e6
            for joined, modalities in ((streams, part.streams), (tokens, part.tokens)):
                for modality, data in modalities.items():
                    if modality in joined:
                        first = next(p for p in parts if modality in {*p.streams, *p.tokens})
                        raise InputError(
                            f"{first.table.name} and {part.table.name} both give {modality} for "
                            f"recording {name!r}. Name the part of their paths that differs, as "
                            "in {session}, or add it to name_by."
                        )
                    joined[modality] = replace(data, time=data.time + delay) if delay else data
        return Recording(
            name,
            streams,
            facts.get("participant"),
            facts.get("label"),
            {f.removeprefix(META_PREFIX): v for f, v in facts.items() if f not in NON_META_FACTS},
            tokens=tokens,
            hold_out_by=self._config.hold_out_by,
        )


def _record_unit(
    units: dict[Hashable, tuple[str, str]], channel: str, unit: str, file: str
) -> None:
    """Store the first ``unit`` and ``file`` of ``channel``; raise if it has another unit."""
    if not unit:
        return
    first_unit, first_file = units.setdefault(channel, (unit, file))
    if len({re.sub(r"pixels?", "px", text.casefold()) for text in (unit, first_unit)}) > 1:
        raise InputError(
            f"{channel} is in {first_unit!r} in {first_file} and in {unit!r} in {file}. Export "
            "all files in one unit, or give each unit its own [[source]] and convert it with "
            "screen. If the two are one unit, give both sources the same units."
        )
