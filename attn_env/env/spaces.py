"""The observation and action spaces, and the mapping between actions and window starts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from numpy.typing import ArrayLike
from torch import Tensor

from ..backbone.episodes import Episodes
from ..errors import InputError
from .batch import quantize_actions


class Observation(NamedTuple):
    """The fields of a batch of observations, in the order of the flat vector."""

    state: Tensor  # (batch, H), in [-1, 1]
    uncertainty: Tensor  # (batch, 1), nu ** -0.5, in (0, 1]
    progress: Tensor  # (batch, 1), glimpses taken divided by T
    salience: Tensor  # (batch, starts), standardised
    coverage: Tensor  # (batch, starts), in [0, 1]
    window_uncertainty: Tensor  # (batch, starts), standardised; (batch, 0) without that option

    @classmethod
    def from_episodes(cls, episodes: Episodes, window_uncertainty: bool = False) -> Observation:
        """Return the current observation of ``episodes``, with or without that last field."""
        uncertainty = episodes.backbone.compute_uncertainty(episodes.state).unsqueeze(1)
        progress = len(episodes.glimpses) / episodes.backbone.spec.settings.steps
        return cls(
            episodes.state,
            uncertainty,
            torch.full_like(uncertainty, progress),
            episodes.encoded.standardized_salience,
            episodes.compute_coverage(),
            episodes.window_uncertainty if window_uncertainty else uncertainty[:, :0],
        )

    def stack_profiles(self) -> Tensor:
        """Return salience, coverage and any novelty, shape (profiles, batch, starts)."""
        if not self.window_uncertainty.shape[1]:
            return torch.stack([self.salience, self.coverage])
        return torch.stack([self.salience, self.coverage, self.compute_novelty()])

    def compute_novelty(self) -> Tensor:
        """Return each window's positive uncertainty times its uncovered fraction, (batch, starts).

        It is 0 before the first glimpse, which is thus left to the most informative window.
        """
        return self.window_uncertainty.relu() * (1 - self.coverage) * (self.progress > 0)

    def flatten(self) -> Tensor:
        """Concatenate the fields into shape (batch, observation size)."""
        return torch.cat(self, dim=-1)


@dataclass(frozen=True)
class Layout:
    """The sizes that determine each field's position in a flat observation.

    :param width: H, the dimension of the state
    :param starts: the number of window starts in a tile
    :param window_uncertainty: whether the observation ends with each window's uncertainty
    """

    width: int
    starts: int
    window_uncertainty: bool = False

    @property
    def profile_count(self) -> int:
        """The number of fields that have a value per start."""
        return 3 if self.window_uncertainty else 2

    @property
    def _sizes(self) -> list[int]:
        uncertainty_size = self.starts if self.window_uncertainty else 0
        return [self.width, 1, 1, self.starts, self.starts, uncertainty_size]

    def build_space(self) -> Box:
        """Return the space of the full observation."""
        bound = math.sqrt(self.starts) + 1  # n standardised values lie within sqrt(n).
        low = np.repeat([-1, 0, 0, -bound, 0, -bound], self._sizes).astype(np.float32)
        high = np.repeat([1, 1, 1, bound, 1, bound], self._sizes).astype(np.float32)
        return Box(low, high)

    def build_state_space(self) -> Box:
        """Return the space of the state alone."""
        return Box(-1.0, 1.0, (self.width,), np.float32)

    @classmethod
    def of_space(cls, space: Space) -> Layout:
        """Infer the layout from the bounds of ``space``, the full observation space of an env."""
        if isinstance(space, Box) and len(space.shape) == 1:
            for standardized_count in (1, 2):
                start_count = int((space.high > 1).sum()) // standardized_count
                width = space.shape[0] - 2 - (standardized_count + 1) * start_count
                layout = cls(width, start_count, window_uncertainty=standardized_count == 2)
                if start_count and width > 0 and layout.build_space() == space:
                    return layout
        raise InputError(f"This needs an attention env's full observation, not {space}.")

    def split(self, observations: Tensor) -> Observation:
        """Split flat ``observations`` (batch, observation size) into named views."""
        return Observation(*observations.split(self._sizes, dim=-1))


def build_action_space(window_count: int) -> Box:
    """Return the action space of a glimpse of ``window_count`` windows."""
    return Box(-1.0, 1.0, (window_count,), np.float32)


def parse_actions(actions: ArrayLike, episodes: Episodes) -> Tensor:
    """Validate ``actions`` (episodes, windows), and return their starts on the episodes' device."""
    actions, spec = np.asarray(actions, dtype=np.float32), episodes.backbone.spec
    expected_shape = (episodes.state.shape[0], spec.settings.windows)
    if actions.shape != expected_shape:
        raise InputError(f"Expected actions of shape {expected_shape}, not {actions.shape}.")
    if math.isnan(actions.max()):
        raise InputError("An action is NaN.")
    starts = quantize_actions(actions, spec.lengths.start_count)
    return torch.from_numpy(starts).to(episodes.state.device)
