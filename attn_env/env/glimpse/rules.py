"""The validated settings of a glimpse env's episodes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from ...errors import InputError
from ...formatting import format_names
from ...options import validate_settings

MAX_COUNT = 10_000
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Cost = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Rules(BaseModel, frozen=True, extra="forbid"):
    """What a glimpse reads, costs and shows. ``GlimpseEnv`` documents the fields."""

    widths: tuple[Count, ...] = Field(min_length=1)
    positions: Count
    max_glimpses: Count
    min_glimpses: int = Field(default=0, ge=0)
    cost: Cost
    modality_costs: tuple[Cost, ...]
    choose_modality: bool = False
    causal: bool = False
    preview: bool = False
    accumulate: bool = False
    hit_reward: float = Field(default=0.0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.min_glimpses > self.max_glimpses:
            raise ValueError(
                f"min_glimpses={self.min_glimpses} exceeds max_glimpses={self.max_glimpses}"
            )
        if self.causal and self.preview:
            raise ValueError("causal=True needs preview=False, since a preview shows the future")
        return self


def resolve_rules(modalities: Sequence[str], defaults: Mapping[str, Any], **settings: Any) -> Rules:
    """Validate the env's arguments.

    :param modalities: the names of the data's modalities
    :param defaults: the data's values for the settings that are None
    :param settings: the fields of :class:`Rules`, with ``width`` in place of ``widths``
    """
    settings = {**defaults, **{key: value for key, value in settings.items() if value is not None}}
    costs = settings.pop("modality_costs", dict.fromkeys(modalities, 1 / len(modalities)))
    if not isinstance(costs, Mapping) or set(costs) != set(modalities):
        raise InputError(
            f"modality_costs must be a dict with the keys {format_names(modalities, 20)}, not "
            f"{costs!r}."
        )
    return validate_settings(
        Rules,
        widths=np.atleast_1d(settings.pop("width")).tolist(),
        modality_costs=[costs[modality] for modality in modalities],
        **settings,
    )
