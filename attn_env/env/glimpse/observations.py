"""The layout of the glimpse envs' flat observation."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

# Values are clipped to this magnitude, since an observation space needs finite bounds.
MAX_VALUE = 10.0


class GlimpseObservation(NamedTuple):
    """Views of the fields of observations, with H glimpses, the newest first.

    W is the largest width, C the number of channels, M of modalities and P of positions.
    """

    values: Any  # (..., H, W, C); 0 where the mask is 0
    mask: Any  # (..., H, W, M); 1 where a modality was read and has data
    position: Any  # (..., H); from -1 at the start of the recording to 1 at its end
    width: Any  # (..., H); a fraction of W, and 0 for a glimpse that was not taken yet
    modality: Any  # (..., H, M); 1 for each modality that was read
    coverage: Any  # (..., M or 1, P); the largest fraction of each window that one glimpse read
    budget: Any  # (..., 1); the fraction used: at 1 the next step answers
    preview: Any  # (..., M or 0, P); each window's motion energy, standardised per recording


@dataclass(frozen=True)
class GlimpseLayout:
    """The sizes that determine each field's indices in a flat observation.

    :param history: H, the number of glimpses that it holds
    :param width: W, the largest width in bins
    :param channel_count: C
    :param modality_count: M
    :param position_count: P
    :param coverage_rows: M if the agent chooses the modality, and otherwise 1
    :param preview_rows: M with a preview, and otherwise 0
    """

    history: int
    width: int
    channel_count: int
    modality_count: int
    position_count: int
    coverage_rows: int
    preview_rows: int

    @property
    def glimpse_size(self) -> int:
        """The number of values of one glimpse, from ``values`` to ``modality``."""
        return self.width * (self.channel_count + self.modality_count) + 2 + self.modality_count

    @property
    def budget_index(self) -> int:
        """The index of ``budget``. The preview follows it."""
        return self.history * self.glimpse_size + self.coverage_rows * self.position_count

    @property
    def size(self) -> int:
        """The number of values of an observation."""
        return self.budget_index + 1 + self.preview_rows * self.position_count

    def build_space(self) -> Box:
        """Return the observation space."""
        bounds = np.zeros((2, self.size), np.float32)
        bounds[1] = 1
        fields = self.split(bounds)
        for field, limit in (
            (fields.values, MAX_VALUE),
            (fields.position, 1),
            (fields.preview, math.sqrt(self.position_count)),  # The bound of a standardised value.
        ):
            field[0], field[1] = -limit, limit
        return Box(*bounds)

    def split(self, observations: Any) -> GlimpseObservation:
        """Split ``observations`` (..., size), an array or a tensor, into named views."""
        batch, coverage_index = observations.shape[:-1], self.history * self.glimpse_size
        glimpses = observations[..., :coverage_index].reshape(
            *batch, self.history, self.glimpse_size
        )
        mask_index = self.width * self.channel_count
        position_index = mask_index + self.width * self.modality_count
        window_shape = (*batch, self.history, self.width)
        coverage = observations[..., coverage_index : self.budget_index]
        preview = observations[..., self.budget_index + 1 :]
        return GlimpseObservation(
            glimpses[..., :mask_index].reshape(*window_shape, self.channel_count),
            glimpses[..., mask_index:position_index].reshape(*window_shape, self.modality_count),
            glimpses[..., position_index],
            glimpses[..., position_index + 1],
            glimpses[..., position_index + 2 :],
            coverage.reshape(*batch, self.coverage_rows, self.position_count),
            observations[..., self.budget_index : self.budget_index + 1],
            preview.reshape(*batch, self.preview_rows, self.position_count),
        )
