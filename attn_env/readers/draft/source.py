"""Write the ``[[source]]`` of a group of files, with what is uncertain as candidates."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import tomli_w

from ...formatting import format_count, format_names
from ..config.files import compile_pattern
from ..config.formats import EYELINK, ROW_COLUMN
from ..config.rules import UNDECIDED
from ..config.schema import LONG_TABLE, PLACEHOLDER, load_presets
from . import columns, paths
from .columns import ClockCandidate, filter_columns, slugify
from .paths import PathField
from .survey import MISSING_TEXTS, FileGroup

# The fact of a path's class names where the other facts repeat between classes.
CLASS_FACT = "group"
COMPARED_SIBLING_SETS = 3
MIN_OVERLAP_FRACTION = 0.9


class SourceDraft:
    """The ``[[source]]`` of a group of files.

    :ivar participant_candidates: the path fields of which any may be the participant
    """

    def __init__(self, group: FileGroup) -> None:
        self.group = group
        self._preset = load_presets().get(group.preset or "", {})
        self._pattern = []
        if "files" not in self._preset:
            self._pattern = paths.infer_pattern(group.names, group.sensor)
        self._fields = list(dict.fromkeys(f for f in self._pattern if isinstance(f, PathField)))
        self._column_facts: dict[str, list[str]] = {f: [] for f in self._preset.get("facts", ())}
        # SMI's Point of Regard layout holds several participants and stimuli.
        is_open_ended = group.preset == "smi" and "participant" in group.header
        if group.preset in (None, LONG_TABLE) or is_open_ended:
            self._column_facts = columns.infer_facts(group)
        if group.list_columns:
            self._column_facts["row"] = [ROW_COLUMN]
        self._sensor_field: PathField | None = None
        self._has_unix_time = False
        self.participant_candidates: list[PathField] = []

    @property
    def path_facts(self) -> set[str]:
        preset_facts = PLACEHOLDER.findall(self._preset.get("files", ""))
        return {*preset_facts, *(field.fact for field in self._fields if field.fact)}

    @property
    def facts(self) -> set[str]:
        return self.path_facts | self._column_facts.keys()

    @property
    def has_rate(self) -> bool:
        return bool(self.group.table and self.group.table.rate)

    @cached_property
    def clocks(self) -> tuple[list[ClockCandidate], bool]:
        """The columns that may be the clock, best first, and whether the clock is certain."""
        if self.group.preset or self.has_rate:
            return [], True
        return columns.find_clock_candidates(self.group)

    def find_fact(self, values: set[str], default: str) -> str | None:
        """Return the fact that has mostly ``values``, naming an unassigned field ``default``."""
        for field in self._fields:
            if 2 * len(values.intersection(field.values)) > len(field.values):
                field.fact = field.fact or default
                return field.fact
        if (names := self._column_facts.get(default)) is None:
            return default if default in self.path_facts else None
        for preview in self.group.previews if names else ():
            if any(preview.get_distinct_values(n) & values for n in names if n in preview.texts):
                return default
        return None if names else default

    def assign_path_facts(self, has_label: bool) -> None:
        """Give every field of the file pattern a fact, and record what the paths leave open."""
        free = [field for field in self._fields if not field.fact]
        for field in free:
            if not has_label and paths.is_label_field(field, self._fields):
                is_repeated = paths.list_siblings(field, self._fields)
                field.fact, has_label = CLASS_FACT if is_repeated else "label", True
        free = [field for field in free if not field.fact]
        if len(free) + ("participant" in self.facts) > 1:
            nameless = [field for field in free if not field.has_prefix(f"{paths.PERSON}|s")]
            self._sensor_field = next(filter(self._may_be_sensor, nameless[-1:]), None)
        others = [field for field in free if field is not self._sensor_field]
        if "participant" not in self.path_facts:
            rivals = [field for field in others if field.is_word]
            if participant := paths.find_participant_field(others, rivals):
                participant.fact = "participant"
        if "participant" not in self.facts and len(others) > 1:
            repeated = (field for field in others if len(field.values) < len(field.cells))
            self.participant_candidates = list(repeated)
        free = [field for field in free if not field.fact]
        for number, field in enumerate(free, 1):
            field.fact = "name" if number == len(free) else f"part{number}"

    def _may_be_sensor(self, field: PathField) -> bool:
        """Return whether the files that differ only in ``field`` cover the same times."""
        candidates, is_certain = self.clocks
        if (is_certain and not candidates) or len(field.values) == len(field.cells):
            return False
        # Beside a sensor's name, only the side of the body is likely to be part of it.
        is_name = field.is_word and (not self.group.sensor or "left" in field.values)
        verdicts = []
        for indices in paths.list_siblings(field, self._fields)[:COMPARED_SIBLING_SETS]:
            files = (self.group.select_file(self.group.names[index]) for index in indices[:2])
            spans = [_get_time_span(file, candidates[0] if is_certain else None) for file in files]
            starts, ends = zip(*spans, strict=True)
            overlap, duration = min(ends) - max(starts), max(ends) - min(starts)
            self._has_unix_time = min(starts) > columns.EPOCH_SECONDS[0]
            if self._has_unix_time:
                verdicts.append(overlap > 0)
            else:
                verdicts.append(is_name and overlap >= MIN_OVERLAP_FRACTION * duration)
        return bool(verdicts) and all(verdicts)

    def format_lines(self, modalities: set[str], empty_files: list[str]) -> Iterator[str]:
        """Yield the TOML lines.

        :param modalities: the modality names in use, to which this source's are added
        :param empty_files: the paths to exclude if the pattern matches them
        """
        group = self.group
        count = format_count(len(group.names), "file")
        yield from ("", format_comment(f"{count}: {format_names(group.names, 2)}"), "[[source]]")
        if pattern := "".join(map(str, self._pattern)):
            yield format_setting("files", pattern)
            if excluded := list(filter(compile_pattern(pattern).fullmatch, empty_files)):
                yield format_setting("exclude", excluded, "Empty.")
        if group.preset:
            yield from self._format_preset()
        elif group.inferred_settings or not self.has_rate:
            yield from self._format_columns(modalities)

    def _format_preset(self) -> Iterator[str]:
        group, table = self.group, self.group.table
        yield format_setting("preset", group.preset)
        if group.preset != LONG_TABLE:
            yield from self._format_facts()
        if group.preset == EYELINK:
            marker = {"message": "TRIALID *"}
            yield format_comment(format_setting("split_at_marker", marker, "One per trial."))
        if table and "time" in self._preset and "time_unit" not in self._preset:
            column = table.columns[table.get_column_index(self._preset["time"])]
            if column in group.numbers:
                yield from _format_time_unit(columns.build_clock_candidate(group, column))

    def _format_facts(self) -> Iterator[str]:
        for fact, names in self._column_facts.items():
            if fact in self.path_facts or fact in self._preset.get("facts", ()):
                continue
            yield "facts." + format_choice(fact, names, len(names) == 1)

    def _format_columns(self, modalities: set[str]) -> Iterator[str]:
        group = self.group
        for setting, value in group.inferred_settings.items():
            yield format_setting(setting, value)
        yield from self._format_facts()
        excluded = {name for names in self._column_facts.values() for name in names}
        identifiers = (
            [] if self.has_rate or group.list_columns else columns.find_identifier_columns(group)
        )
        identifiers = [name for name in identifiers if name not in excluded]
        excluded.update(identifiers)
        if identifiers and "participant" not in self.facts:
            yield "facts." + format_choice("participant", identifiers, is_certain=False)
            identifiers.pop(0)
        for name in identifiers:
            line = "facts." + format_setting(slugify(name), name, "A recording for each value.")
            yield line if "columns" in group.inferred_settings else format_comment(line)
        excluded.update(columns.find_date_columns(group))
        candidates, is_certain = self.clocks
        if not self.has_rate:
            yield from _format_clock(group, candidates, is_certain)
        if is_certain:
            excluded.update(c.column for c in candidates if c.setting == "time")
        if field := self._sensor_field:
            yield format_comment(f"The files {format_names(field.values)} cover one period.")
            if self._has_unix_time and "participant" in self.facts:
                yield format_setting("modality_by", field.fact)
            else:
                note = f'Write "{field.fact}" if they are sensors of one recording, or else delete.'
                yield format_setting("modality_by", UNDECIDED, note)
        for names in group.devices[1:]:
            yield format_comment(f"Not read: the lists {format_names(names)} need a [[source]].")
        yield from self._format_modalities(excluded, modalities)

    def _format_modalities(self, excluded: set[str], modalities: set[str]) -> Iterator[str]:
        group = self.group
        device_column = columns.find_device_column(group)
        channels = columns.infer_modalities(group, excluded | {device_column or ""})
        unused = channels.pop("unused")
        sensor, first_list = group.sensor, next(iter(group.list_columns), "")
        # A list of objects is named after its device, and a list of numbers as in mouse.x.
        sensor = sensor or (
            first_list.rpartition(".")[0] if first_list in group.texts else first_list
        )
        tokens = filter_columns(group.texts.keys() - group.numbers.keys(), columns.TOKEN)
        for device in sorted(group.get_distinct_values(device_column)) if device_column else [""]:
            for index, kind in enumerate(kind for kind in channels if channels[kind]):
                name = sensor if sensor and index == 0 else kind
                name = slugify(f"{name} {device}")
                name += str(len(modalities) + 1) if name in modalities else ""
                modalities.add(name)
                yield from ("", f"[source.modalities.{format_key(name)}]")
                if device_column:
                    yield format_setting("keep", {device_column: device})
                if tokens and index == 0:
                    yield format_setting("token", min(tokens))
                yield from _format_channels(group, channels[kind])
        for channel, column in unused.items():
            yield format_comment(f"channels.{format_setting(channel, column, 'Not read.')}")


def _get_time_span(file: FileGroup, clock: ClockCandidate | None) -> tuple[float, float]:
    """Return the first and last previewed time of ``file``, or else its range of row numbers."""
    times = file.numbers.get(clock.column) if clock and clock.setting == "time" else None
    if times is None:
        times = np.array([0, max(map(len, file.texts.values()), default=0)])
    return times.min(), times.max()


def _format_channels(group: FileGroup, channels: dict[str, str]) -> Iterator[str]:
    codes: set[str] = set()
    is_optional = False
    for preview in group.previews:
        for column in channels.values():
            if column in preview.texts:
                cells = preview.texts[column].str.to_lowercase()
                codes.update(cells.filter(cells.is_in(MISSING_TEXTS)).unique())
            elif preview.header != group.header or column not in group.texts:
                is_optional = True
    if is_optional:
        yield format_setting("optional", True, "Some files lack a channel.")
    line = format_setting("missing", sorted(codes) or [-1], "Codes for lost samples.")
    yield line if codes else format_comment(line)
    for channel, column in channels.items():
        yield "channels." + format_setting(channel, column)


def _format_clock(
    group: FileGroup, candidates: list[ClockCandidate], is_certain: bool
) -> Iterator[str]:
    if is_certain:
        clock, *others = candidates
        note = f"Also a clock: {format_names(c.column for c in others)}." if others else ""
        yield format_setting(clock.setting, clock.column, note)
        yield from _format_time_unit(clock)
        if group.texts[clock.column].str.contains(r"^\d\d?:").any():
            if dates := columns.find_date_columns(group):
                yield format_setting("date", dates[0])
            elif days := filter_columns(group.texts, "day"):
                yield "facts." + format_setting("day", days[0], "The clock has no date.")
        return
    yield format_comment("The files do not prove a clock. Uncomment the right one:")
    for clock in candidates:
        for line in (format_setting(clock.setting, clock.column), *_format_time_unit(clock)):
            yield line if line.startswith("#") else format_comment(line)
    yield format_comment("rate = 60  # Rows per second.")


def _format_time_unit(clock: ClockCandidate) -> Iterator[str]:
    if len(clock.units) > 1:
        yield format_comment(f"{clock.column!r} states no unit. Uncomment the right one:")
    for unit, step in zip(filter(None, clock.units), clock.steps, strict=False):
        line = format_setting("time_unit", unit, f"A row every {step:.3g} s.")
        yield format_comment(line) if len(clock.units) > 1 else line


def format_choice(key: str, candidates: list[str], is_certain: bool) -> str:
    """Return a setting of the first candidate, or one that is refused until it is edited."""
    if is_certain:
        return format_setting(key, candidates[0])
    return format_setting(key, UNDECIDED, f"Candidates: {format_names(candidates, 20)}.")


def format_key(key: str) -> str:
    """Return ``key``, quoted if TOML requires it."""
    return tomli_w.dumps({key: 0}).rpartition(" = ")[0]


def format_setting(key: str, value: Any, note: str = "") -> str:
    """Return one line of TOML, with ``note`` as its comment."""
    text = f"{format_key(key)} = {_format_value(value)}"
    return f"{text}  {format_comment(note)}" if note else text


def _format_value(value: Any) -> str:
    """Return ``value`` on one line, where tomli_w writes several for a list or a table."""
    if isinstance(value, dict):
        return f"{{ {', '.join(format_setting(*item) for item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip("\n")


def format_comment(text: str) -> str:
    """Return a TOML comment, escaping line breaks such as those in a file's name."""
    return "# " + "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
