"""Inference: run a policy or another window selector on every tile of a study, without labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import polars as pl
import torch
from gymnasium.spaces import Discrete
from scipy.special import softmax
from torch import Tensor

from ..backbone.episodes import Episodes, WindowSelector
from ..backbone.network import Backbone
from ..backbone.spec import BackboneSpec
from ..data.study import Study
from ..data.tiles import BinnedStudy, Tiles
from ..errors import InputError
from .batch import convert_discrete_actions
from .spaces import Layout, Observation, build_action_space, parse_actions

BATCH_SIZE = 128


@runtime_checkable
class Predictor(Protocol):
    """The interface of SB3's models and policies, as ``evaluate_policy`` requires it."""

    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, Any]: ...


# The function maps full observations (batch, observation size) to actions (batch, windows).
Policy = Predictor | Callable[[np.ndarray], np.ndarray]


class PolicySelector:
    """A window selector that takes a policy's deterministic actions.

    If the policy has an ``observation_space`` or an ``action_space``, it must be one of the env's.

    :param policy: an SB3 model or policy, or a function from observations to actions
    :param normalize: applied to the observations before the policy receives them
    """

    def __init__(
        self, policy: Policy, normalize: Callable[[np.ndarray], Any] | None = None
    ) -> None:
        self._policy = policy
        self._normalize = normalize
        self._recurrent_state = None
        self._is_state_only = False
        self._is_discrete = False
        self._has_window_uncertainty = False

    def __call__(self, episodes: Episodes) -> Tensor:
        spec = episodes.backbone.spec
        is_first_glimpse = not episodes.glimpses
        if is_first_glimpse:
            self._match_spaces(spec)
            self._recurrent_state = None
        observation = Observation.from_episodes(episodes, self._has_window_uncertainty)
        inputs = (observation.state if self._is_state_only else observation.flatten()).cpu().numpy()
        if self._normalize is not None:
            inputs = self._normalize(inputs)

        if isinstance(self._policy, Predictor):
            episode_starts = np.full(len(inputs), is_first_glimpse)
            actions, self._recurrent_state = self._policy.predict(
                inputs, self._recurrent_state, episode_starts, deterministic=True
            )
        else:
            actions = self._policy(inputs)
        if self._is_discrete:
            box = build_action_space(spec.settings.windows)
            actions = convert_discrete_actions(actions, spec.lengths.start_count, box)
        return parse_actions(actions, episodes)

    def _match_spaces(self, spec: BackboneSpec) -> None:
        """Determine which of the env's spaces the policy declares; raise if it declares others."""
        layout = Layout(spec.settings.width, spec.lengths.start_count)
        full_space, state_space = layout.build_space(), layout.build_state_space()
        observation_space = getattr(self._policy, "observation_space", None)
        extended_space = replace(layout, window_uncertainty=True).build_space()
        if observation_space not in (None, full_space, extended_space, state_space):
            raise InputError(
                f"The policy's observation space, of shape {observation_space.shape}, differs in "
                f"shape or bounds from the env's full observation {full_space.shape} and from its "
                f"state {state_space.shape}. If it was trained for this env under a wrapper, pass "
                "a function that transforms the observations and calls the policy."
            )
        box, discrete = build_action_space(spec.settings.windows), Discrete(layout.starts)
        action_space = getattr(self._policy, "action_space", None)
        if action_space not in (None, box, discrete):
            raise InputError(
                f"The policy's action space is {action_space}, but the env's is {box} or "
                f"{discrete}. If it was trained for this env under a wrapper, pass a function "
                "that calls the policy and transforms its actions."
            )
        self._has_window_uncertainty = observation_space == extended_space
        self._is_state_only = observation_space == state_space
        self._is_discrete = action_space == discrete


@dataclass(frozen=True)
class Attention:
    """The selected windows and the backbone's outputs for every tile of a study."""

    study: Study
    binned: BinnedStudy
    tiles: Tiles
    classes: np.ndarray
    class_priors: list[float]
    logits: np.ndarray  # (tiles, classes), the classifier's after the last glimpse
    window_logits: np.ndarray  # (tiles, classes), the window head's mean over the attended bins
    starts: np.ndarray  # (tiles, steps, windows)
    salience: np.ndarray  # (tiles, starts)
    valid_starts: np.ndarray  # (tiles, starts), the action mask
    bin_counts: np.ndarray  # (tiles,), the number of bins with data
    attended_features: np.ndarray  # (tiles, features), the mean d_att; d if nothing is read

    @cached_property
    def recording_probabilities(self) -> np.ndarray:
        """Mean class probabilities, (recordings, classes); the priors for an empty recording."""
        probabilities = self.average_by_recording(softmax(self.logits, axis=1))
        is_empty = np.bincount(self.tiles.recording, self.bin_counts, len(self.study)) == 0
        probabilities[is_empty] = self.class_priors
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def compute_recording_embeddings(self) -> np.ndarray:
        """Return the mean attended features, (recordings, features)."""
        return self.average_by_recording(self.attended_features)

    def average_by_recording(self, per_tile: np.ndarray) -> np.ndarray:
        """Average ``per_tile`` (tiles, k) weighted by ``bin_counts``; NaN without data."""
        return self.binned.average_tiles(self.tiles, per_tile, self.bin_counts.astype(np.float64))

    def build_windows_table(self) -> pl.DataFrame:
        """Return one row per attended window, with the columns of ``windows.csv``."""
        tile_count, step_count, window_count = self.starts.shape
        starts = self.starts.reshape(tile_count, step_count * window_count)
        start, end = self.binned.get_window_times(self.tiles, starts, self.binned.lengths.window)
        tile, step, window = np.indices(self.starts.shape).reshape(3, -1)
        recording_index = self.tiles.recording[tile]
        names = pl.Series(self.study.names, dtype=pl.String)
        participants = pl.Series(
            [recording.participant for recording in self.study], dtype=pl.String
        )
        return pl.DataFrame(
            {
                "recording": names.gather(recording_index),
                "participant": participants.gather(recording_index),
                "tile": tile - np.searchsorted(self.tiles.recording, recording_index) + 1,
                "step": step + 1,
                "window": window + 1,
                "start": start.ravel().round(9),
                "end": end.ravel().round(9),
                "score": np.take_along_axis(self.salience, starts, axis=1).ravel(),
            }
        )


@torch.inference_mode()
def compute_attention(
    backbone: Backbone, selector: WindowSelector, study: Study, binned: BinnedStudy | None = None
) -> Attention:
    """Run one episode on each tile of a study, with tiles half a tile apart.

    :param backbone: the trained network
    :param selector: selects the windows
    :param study: the recordings; labels are not read
    :param binned: ``backbone.spec.prepare(study)``, if the caller has already computed it
    """
    spec = backbone.spec
    binned = binned or spec.prepare(study)
    tiles = binned.make_tiles()
    # Without any tile, one tile of padding gives the outputs' shapes.
    inputs = tiles or Tiles(*np.zeros((3, 1), dtype=int))
    batches = [
        _run_batch(backbone, selector, binned.gather_values(inputs[start : start + BATCH_SIZE]))
        for start in range(0, len(inputs), BATCH_SIZE)
    ]
    outputs = {
        name: np.concatenate([batch[name] for batch in batches])[: len(tiles)]
        for name in batches[0]
    }
    return Attention(study, binned, tiles, np.array(spec.classes), spec.class_shares, **outputs)


def _run_batch(
    backbone: Backbone, selector: WindowSelector, values: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the per-tile fields of :class:`Attention` for ``values`` (tiles, bins, columns)."""
    episodes = Episodes.from_tiles(backbone, values)
    episodes.finish(selector)
    encoded = episodes.encoded
    weights = episodes.attention_weights.mean(1, keepdim=True)
    if episodes.glimpses:
        starts = torch.stack(episodes.glimpses, dim=1)
        features = torch.bmm(weights, encoded.features)[:, 0]
    else:
        starts = torch.zeros(len(values), 0, 1, dtype=torch.long)
        features = encoded.pooled
    outputs = {
        "logits": episodes.compute_logits(),
        "window_logits": torch.bmm(weights, encoded.bin_logits)[:, 0],
        "starts": starts,
        "salience": encoded.salience,
        "valid_starts": encoded.valid_starts,
        "bin_counts": encoded.mask.sum(1),
        "attended_features": features,
    }
    return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
