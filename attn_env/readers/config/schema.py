"""The schema of a ``study.toml``, and its parsing; see docs/reference/study-toml.md."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)
import os
import re
import tomllib
from functools import cache
from pathlib import Path
from string import Template
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ...errors import InputError
from ...formatting import suggest_name
from ..tables import read_text
from .rules import (
    Column,
    Conditions,
    Fact,
    Finite,
    Match,
    Modality,
    OneOrMore,
    Positive,
    Settings,
    Text,
    validate_decided,
    wrap_in_list,
)

CONFIG_NAME = "study.toml"
PRESET_DIRECTORY = Path(__file__).with_name("presets")
LONG_TABLE = "long-table"
MAX_CONFIG_BYTES = 2**20
TICKS_PER_SECOND = {
    "s": 1.0,
    "ms": 1e3,
    "us": 1e6,
    "ns": 1e9,
    "min": 1 / 60,
    "h": 1 / 3600,
    "day": 1 / 86_400,
}
PLACEHOLDER = re.compile(r"\{(\w+)\}")
BUILTIN_FACTS = ("file", "directory")


class FileList(Settings, frozen=True):
    """A table that lists a source's files and their facts."""

    table: Text
    path: Text
    facts: dict[Fact, Text] = {}
    sheet: Text | None = None
    encoding: Text | None = None


class Source(Settings, frozen=True):
    """Files of one format."""

    files: Text | None = None
    listed_in: FileList | None = None
    exclude: OneOrMore[Text] = []
    preset: Text | None = None

    columns: list[str] = []
    optional_columns: OneOrMore[Text] = []
    sidecar: bool = False
    skip_lines: Annotated[int, Field(ge=0, lt=200)] = 0
    header_rows: Annotated[int, Field(ge=1, lt=200)] = 1
    units_row: bool | None = None
    separator: Annotated[str, Field(pattern=r"^[\t !#-/:-~]$")] | None = None
    decimal: Literal[","] | None = None
    quotes: bool = True
    encoding: Text | None = None
    sheet: Text | None = None

    facts: dict[Fact, Column] = {}
    keep: Conditions = {}
    drop: Conditions = {}
    split_at_marker: Conditions = {}
    split_at_clock_reset: bool = False

    time: Column | None = None
    date: Column | None = None
    duration: Column | None = None
    rate: Positive | None = None
    rate_line: Annotated[int, Field(ge=1, lt=200)] | None = None
    start_line: Annotated[int, Field(ge=1, lt=200)] | None = None
    time_unit: Literal["s", "ms", "us", "ns", "min", "h", "day"] | None = None
    time_format: Text | None = None
    allow_repeated_times: bool = False
    from_zero: bool = False
    offset: Finite = 0

    modality_by: Text | None = None
    modalities: dict[Text, Modality] = {}

    @field_validator("modalities")
    @classmethod
    def _apply_modality_by(cls, modalities: dict, info: ValidationInfo) -> dict:
        if fact := info.data.get("modality_by"):
            return {f"{name}_{{{fact}}}": modality for name, modality in modalities.items()}
        return modalities

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("preset", LONG_TABLE) == LONG_TABLE:
            return values
        name = values["preset"]
        if not isinstance(name, str) or name not in load_presets():
            hint = suggest_name(str(name), [*load_presets(), LONG_TABLE])
            raise ValueError(f"there is no preset {name!r}; {hint}")
        preset = dict(load_presets()[name])
        path_facts = PLACEHOLDER.findall(str(values.get("files", "")).lower())
        preset["facts"] = {f: c for f, c in preset.get("facts", {}).items() if f not in path_facts}
        settings = _override_preset(preset, values)
        if "time_unit" not in values:
            settings.pop("time_unit", None)  # ColumnMapping uses it if the header has no unit.
        if values.get("exclude"):
            settings["exclude"] = [*preset.get("exclude", []), *wrap_in_list(values["exclude"])]
        return settings

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        clocks = [name for name in ("time", "duration", "rate") if getattr(self, name)]
        if len(clocks) > 1:
            raise ValueError(f"give only one of {' and '.join(clocks)}")
        for setting in ("split_at_clock_reset", "date"):
            if getattr(self, setting) and (self.duration or self.rate):
                raise ValueError(f"{setting} needs a time column")
        for name, modality in self.modalities.items():
            if self.preset != LONG_TABLE and not modality.channels and not modality.token:
                raise ValueError(f"the modality {name!r} needs channels or a token")
            if "." in name or name == "meta":
                raise ValueError(f"a modality cannot be named {name!r}")
        if duplicates := self.facts.keys() & set(self.file_facts):
            raise ValueError(f"{min(duplicates)!r} is both a column and a part of the files' names")
        if unknown := self.modality_facts - set(self.file_facts):
            raise ValueError(f"a modality's name has {{{min(unknown)}}}, and files does not")
        return self

    @property
    def file_facts(self) -> list[str]:
        """The facts that come from a file's path, or from its row of ``listed_in``."""
        if self.listed_in:
            return list(self.listed_in.facts)
        return list(dict.fromkeys(PLACEHOLDER.findall((self.files or "").lower())))

    @property
    def modality_facts(self) -> set[str]:
        """The file facts that are part of a modality's name."""
        return {fact.lower() for name in self.modalities for fact in PLACEHOLDER.findall(name)}

    @property
    def naming_facts(self) -> list[str]:
        """The facts that can identify a recording."""
        facts = [*self.file_facts, *self.facts]
        if self.preset == LONG_TABLE:
            facts.append("recording")
        return [fact for fact in dict.fromkeys(facts) if fact not in self.modality_facts]


class FactSheet(Settings, frozen=True):
    """A table that adds facts, such as labels, to the recordings that match its ``key``."""

    file: Text
    key: Annotated[dict[Fact, Text], Field(min_length=1)]
    facts: Annotated[dict[Fact, Text], Field(min_length=1)]
    sheet: Text | None = None
    encoding: Text | None = None


class StudyConfig(Settings, frozen=True):
    """The top level of a ``study.toml``."""

    root: Text = "."
    name_by: OneOrMore[Fact] = []
    hold_out_by: Fact = "participant"
    drop: dict[Fact, Match] = {}
    parse: dict[Annotated[Fact, AfterValidator(validate_decided)], Text] = {}
    recode: dict[Fact, dict[Annotated[str, Field(min_length=1)], str]] = {}
    compare_as: dict[Fact, Literal["text", "number"]] = {}
    source: Annotated[OneOrMore[Source], Field(min_length=1)]
    sheet: OneOrMore[FactSheet] = []

    @model_validator(mode="after")
    def _validate_naming_facts(self) -> Self:
        for number, source in enumerate(self.source, 1):
            known = [*source.naming_facts, *BUILTIN_FACTS]
            for fact in self.name_by:
                if fact not in known:
                    hint = suggest_name(fact, known)
                    raise ValueError(f"name_by has {fact!r}, which source {number} lacks; {hint}")
        if len(self.source) > 1 and self.naming_facts == ["file"]:
            raise ValueError("the sources share no fact, such as {participant}, to be joined by")
        return self

    @property
    def naming_facts(self) -> list[str]:
        """The facts whose values, joined by ``/``, are a recording's name."""
        first, *others = self.source
        shared = [
            fact
            for fact in first.naming_facts
            if fact != "label" and all(fact in other.naming_facts for other in others)
        ]
        if first.listed_in and not first.facts and not others and "recording" not in shared:
            shared = []
        return self.name_by or shared or ["file"]


@cache
def load_presets() -> dict[str, dict[str, Any]]:
    """Return the source settings of each preset, by name."""
    paths = sorted(PRESET_DIRECTORY.glob("*.toml"))
    return {path.stem: tomllib.loads(path.read_text("utf-8")) for path in paths}


def _override_preset(preset: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge ``overrides`` into ``preset`` recursively; the value ``false`` deletes a key."""
    merged = dict(preset)
    for key, value in overrides.items():
        if value is False and key in preset:
            del merged[key]
        elif isinstance(value, dict) and isinstance(preset.get(key), dict):
            merged[key] = _override_preset(preset[key], value)
        else:
            merged[key] = value
    return merged


def read_toml(path: Path) -> tuple[dict[str, Any], str]:
    """Return the unvalidated settings in a config file, and its text."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB for a config.")
    text = read_text(path)
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if not settings:
        raise InputError(f"{path} is empty.")
    return settings, text


def load_config(path: Path) -> tuple[StudyConfig, Path]:
    """Return the validated config at ``path``, and the directory that its paths start from."""
    settings, text = read_toml(path)
    config = validate_config(settings, str(path), text)
    for number, source in enumerate(config.source, 1):
        if bool(source.files) == bool(source.listed_in):
            raise InputError(f"{path}: source {number} needs either files or listed_in.")
    try:
        root = Template(config.root).substitute(os.environ)
    except KeyError as error:
        raise InputError(f"{path}: root needs the variable {error}, which is not set.") from error
    except ValueError as error:
        raise InputError(f"{path}: in root, write a dollar sign as $$.") from error
    return config, path.parent / os.path.expanduser(root)  # noqa: PTH111 (never raises)


def validate_config(settings: dict[str, Any], origin: str, text: str = "") -> StudyConfig:
    """Validate ``settings``. An error names ``origin``, the key and its line in ``text``."""
    try:
        return StudyConfig.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        path = [step for step in first["loc"] if step != "[key]"]
        key = next((step for step in reversed(path) if isinstance(step, str)), "")
        if unknown := re.match(r"'(\w+)' is not a setting", cause):
            key = unknown[1]
        if first["type"] == "missing":
            cause, key = "this setting is needed", ""
        elif first["type"] != "value_error":
            cause = f"{cause[0].lower()}{cause[1:]}, not {first['input']!r}"
        if not cause.endswith((".", "?")):
            cause += "."
        steps = [str(step + 1) if isinstance(step, int) else step for step in path]
        location = filter(None, [origin, _locate_key(key, text), ".".join(steps)])
        raise InputError(f"{', '.join(location)}: {cause}") from error


def _locate_key(key: str, text: str) -> str:
    """Return ``line N`` if exactly one line of ``text`` sets ``key``, and otherwise ``""``."""
    assignment = re.compile(rf"^[^#]*(?<![\w-]){re.escape(key)}[\"']?\s*[=\]]")
    numbers = [n for n, line in enumerate(text.split("\n"), 1) if assignment.search(line)]
    return f"line {numbers[0]}" if key and len(numbers) == 1 else ""
