"""The value types of a ``study.toml``, its conditions on cells, and a modality's settings."""

import math
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from ...formatting import suggest_name

UNDECIDED = "?"


def wrap_in_list(value: Any) -> list:
    """Return a list as it is, and any other ``value`` as a list of one."""
    return value if isinstance(value, list) else [value]


def validate_decided(text: str) -> str:
    """Return ``text``; raise if it is the placeholder of a draft."""
    if text == UNDECIDED:
        raise ValueError(f'replace "{UNDECIDED}" by one of the candidates, or delete the setting')
    return text


type OneOrMore[T] = Annotated[list[T], BeforeValidator(wrap_in_list)]
Text = Annotated[str, Field(min_length=1), AfterValidator(validate_decided)]
# Alternative column names; the first one that a file has is used.
Column = Annotated[OneOrMore[Text], Field(min_length=1)]
Fact = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]


def parse_number(text: str | float) -> float:
    """Return ``text`` as a float, or NaN if it is not numeric."""
    try:
        return float(str(text).replace(",", "."))
    except ValueError:
        return math.nan


def compile_wildcards(patterns: list[str]) -> re.Pattern[str]:
    """Return a regex for casefolded text that matches any of ``patterns``; ``*`` is any text."""
    regexes = [".*".join(map(re.escape, text.strip().casefold().split("*"))) for text in patterns]
    return re.compile("|".join(regexes) if regexes else "(?!)", re.S)


def get_axis(channel: str) -> str:
    """Return the last word of a channel's name, which is ``x`` or ``y`` for a coordinate."""
    return re.split(r"[\W_]", channel.lower())[-1]


class Settings(BaseModel, frozen=True, defer_build=True):
    """A table of settings. Unknown keys are refused, since a misspelt one would be ignored."""

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        values = cls._expand_shorthand(values)
        if not isinstance(values, dict):
            raise ValueError("this should be a table of settings")
        for key in values.keys() - cls.model_fields.keys():
            hint = suggest_name(key, cls.model_fields)
            raise ValueError(f"{key!r} is not a setting here; {hint}")
        return values

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        return values


class Match(Settings, frozen=True):
    """A predicate on a cell: one of a list of values, or a number within bounds."""

    one_of: list[str | float] | None = None
    min: float = -math.inf
    max: float = math.inf

    @classmethod
    def _expand_shorthand(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return values
        return {"one_of": [str(v) if isinstance(v, bool) else v for v in wrap_in_list(values)]}

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if not self.min <= self.max:
            raise ValueError("min must not exceed max")
        return self

    @property
    def is_numeric(self) -> bool:
        return not any(isinstance(value, str) for value in self.one_of or ())

    def match_text(self, text: str) -> bool:
        """Test ``text``, ignoring letter case and the formatting of numbers."""
        number = parse_number(text)
        if self.one_of is None:
            return self.min <= number <= self.max
        return number in self.one_of or bool(self._regex.fullmatch(text.casefold()))

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return compile_wildcards([value for value in self.one_of or () if isinstance(value, str)])

    def __str__(self) -> str:
        if self.one_of is not None:
            return " or ".join(repr(v) if isinstance(v, str) else f"{v:g}" for v in self.one_of)
        if math.isinf(self.min):
            return f"{self.max:g} or less"
        if math.isinf(self.max):
            return f"{self.min:g} or more"
        return f"within {self.min:g} to {self.max:g}"


Conditions = dict[Text, Match]


def format_conditions(conditions: Conditions, negate: bool = False) -> str:
    """Describe the rows that meet all ``conditions`` or, with ``negate``, all other rows."""
    verb, conjunction = ("is not", " or ") if negate else ("is", " and ")
    return conjunction.join(f"{column} {verb} {match}" for column, match in conditions.items())


class LossRule(Settings, frozen=True):
    """A rule that marks samples as missing."""

    channels: OneOrMore[Text] = []
    when: Conditions = {}
    unless: Conditions = {}

    @model_validator(mode="after")
    def _validate_conditions(self) -> Self:
        if bool(self.when) == bool(self.unless):
            raise ValueError("give either when or unless")
        return self


class Modality(Settings, frozen=True):
    """The channels and tokens of one modality, and how to clean them."""

    channels: dict[Text, Column] = {}
    fallback_channels: dict[Text, Column] = {}
    token: Column | None = None
    optional: bool = False
    keep: Conditions = {}
    missing: OneOrMore[str | float] = []
    range: dict[Text, Match] = {}
    lost: OneOrMore[LossRule] = []
    margin: Annotated[Finite, Field(ge=0)] = 0
    units: dict[Text, Text] = {}
    screen: tuple[Positive, Positive] | None = None
    x_axis: Literal["right", "left"] | None = None
    y_axis: Literal["up", "down"] | None = None

    @field_validator("channels", mode="before")
    @classmethod
    def _name_channels(cls, value: Any) -> Any:
        if isinstance(value, list):
            return {str(column).strip().lower(): column for column in value}
        return value

    @model_validator(mode="after")
    def _validate_channels(self) -> Self:
        if "token" in self.channels:
            raise ValueError("a channel cannot be named token; set token beside channels")
        if self.channels and (error := self.find_channel_error()):
            raise ValueError(error)
        return self

    def find_channel_error(self) -> str | None:
        """Return an error message if a setting refers to an undefined channel."""
        channels = self.channels | self.fallback_channels
        lost_channels = (name for rule in self.lost for name in rule.channels)
        for name in [*self.range, *self.units, *lost_channels]:
            if name not in channels:
                return f"it has no channel {name!r}; {suggest_name(name, channels)}"
        for axis in "xy":
            if (self.screen or axis in self.flipped_axes) and axis not in map(get_axis, channels):
                return f"no channel is named {axis}, or as in left_{axis}."
        return None

    @property
    def flipped_axes(self) -> list[str]:
        """The axes that point left or down."""
        directions = {"x": self.x_axis, "y": self.y_axis}
        return [axis for axis, direction in directions.items() if direction in ("left", "down")]
