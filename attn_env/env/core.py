"""The dynamics of the envs over tiles, for a batch of episodes that end together."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.error import ResetNeeded
from torch import Tensor

from ..backbone.episodes import Episodes
from ..backbone.runtime import select_device
from ..data.tiles import Tiles
from ..errors import InputError, NonFiniteError
from .batch import BatchInfo, StepResult, validate_render_mode, validate_reset_options
from .rewards import Look, RewardTerm, compute_correctness, resolve_reward_terms
from .sampling import EpisodeBatch, EpisodeSampler
from .spaces import Layout, Observation, build_action_space, parse_actions
from .task import Task


class AttentionCore:
    """Samples tiles, applies glimpses and computes rewards. It implements ``Core``.

    :class:`~attn_env.env.gymnasium_envs.AttentionEnv` documents the parameters.
    """

    def __init__(
        self,
        task: Task,
        *,
        rewards: Iterable[str | RewardTerm],
        bonus_weight: float,
        observation: str,
        window_uncertainty: bool,
        device: str | torch.device | None,
        encode_ahead: bool,
        render_mode: str | None,
    ) -> None:
        spec = task.backbone.spec
        if observation not in ("full", "state"):
            raise InputError(f"observation must be 'full' or 'state', not {observation!r}.")
        if not math.isfinite(bonus_weight):
            raise InputError(f"bonus_weight must be finite, not {bonus_weight}.")
        if (reads := spec.settings.reads) != "windows":
            raise InputError(f"A backbone with reads={reads!r} has no windows to choose.")
        self._terms = resolve_reward_terms(rewards)
        self.reward_names = tuple(self._terms)
        self.task = task
        self.backbone = task.backbone
        if device is not None:
            self.backbone.to(select_device(device, spec.settings.width))
        self.bonus_weight = float(bonus_weight)
        self.render_mode = validate_render_mode(render_mode)
        self.start_count = spec.lengths.start_count

        self._has_window_uncertainty = bool(window_uncertainty)
        if window_uncertainty and self.backbone.leverage is None:
            task.fit_window_uncertainty()
        layout = Layout(spec.settings.width, self.start_count, self._has_window_uncertainty)
        self._is_state_only = observation == "state"
        if self._is_state_only:
            self.observation_space = layout.build_state_space()
        else:
            self.observation_space = layout.build_space()
        self.action_space = build_action_space(spec.settings.windows)

        self._recording_names = np.array(task.study.names, dtype=object)
        self._is_simulated = task.study.simulated
        self._sampler = EpisodeSampler(task, encode_ahead)
        self._episodes: Episodes | None = None
        self._batch: EpisodeBatch
        self._observation: Observation
        self._slot_indices: np.ndarray
        self.tiles: Tiles
        # The tiles and window starts, (tiles, steps, windows), of the last completed episodes.
        self.finished: tuple[Tiles, Tensor]

    @property
    def episodes(self) -> Episodes:
        """The current episodes."""
        if self._episodes is None:
            raise ResetNeeded("Call reset first.")
        return self._episodes

    @property
    def done(self) -> np.ndarray:
        """Whether each slot's episode has ended, (episodes,); the same for all."""
        is_done = self.episodes.done
        return np.full(len(self.tiles), is_done)

    @property
    def observations(self) -> np.ndarray:
        """A copy of the current observations, (episodes, observation size)."""
        if self._is_state_only:
            return self._observation.state.clone().cpu().numpy()
        return self._observation.flatten().cpu().numpy()

    def parse_reset_options(self, options: Mapping[str, Any] | None) -> int | None:
        """Validate one slot's ``options``, and return the index of the recording they select."""
        name = validate_reset_options(options, ["recording"]).get("recording")
        return None if name is None else self._sampler.find_recording(name)

    def reset(
        self,
        generators: Sequence[np.random.Generator],
        selections: Sequence[int | None] = (),
        slots: np.ndarray | None = None,
    ) -> tuple[np.ndarray, BatchInfo]:
        """Sample a tile with each generator. See ``Core.reset``; ``slots`` must be None."""
        if slots is not None:
            raise InputError("reset_mask must select every slot: they are reset together.")
        with torch.inference_mode():
            batch = self._sampler.sample_episodes(generators, selections)
            observations = self._start_episodes(batch)
        return observations, {
            "recording": self._recording_names[self.tiles.recording],
            "tile_start": self.task.sampler.binned.time[self.tiles.first],
            "simulated": np.full(len(self.tiles), self._is_simulated),
        }

    @torch.inference_mode()
    def restart(self) -> np.ndarray:
        """Encode the current tiles again and restart their episodes, after a backbone update."""
        return self._start_episodes(EpisodeBatch.from_tiles(self.task, self.tiles))

    def step(self, actions: np.ndarray) -> StepResult:
        """Take one glimpse in every episode; ``actions`` has shape (episodes, windows)."""
        episodes, batch, before = self.episodes, self._batch, self._observation
        if episodes.done:
            raise ResetNeeded("The episode has ended; call reset.")
        with torch.inference_mode():
            episodes.take_glimpse(parse_actions(actions, episodes))
            after = Observation.from_episodes(episodes, self._has_window_uncertainty)
            self._observation = after
            glimpse = Look(
                episodes, episodes.glimpses[-1], before, after, batch.truth, self.bonus_weight
            )
            info, rewards = self._compute_rewards(glimpse)
            final_info: BatchInfo = {}
            if episodes.done:
                final_info["is_success"] = compute_correctness(glimpse).cpu().numpy() > 0
                self.finished = self.tiles, torch.stack(episodes.glimpses, dim=1)

        info["window_starts"] = starts = glimpse.starts.cpu().numpy().copy()
        info["has_pattern"] = batch.has_pattern.copy()
        flag_counts = batch.window_flags[self._slot_indices, starts].sum(1)
        info["hit"], info["at_edge"] = flag_counts.T / starts.shape[1]
        info["uncertainty"] = after.uncertainty.cpu().numpy()[:, 0].astype(np.float64)
        return StepResult(self.observations, rewards, self.done, info, final_info)

    def render(self, slot: int) -> np.ndarray | None:
        """Return the episode in ``slot`` as an RGB image, or None without a ``render_mode``."""
        if self.render_mode is None:
            return None
        from .rendering import Span, render_episode  # Imports matplotlib.

        spans, binned, study = [], self.task.sampler.binned, self.task.study
        for step, starts in enumerate(self.episodes.glimpses, 1):
            distinct = np.unique(starts[slot].cpu())[None]
            times = binned.get_window_times(
                self.tiles[slot : slot + 1], distinct, binned.lengths.window
            )
            spans += [Span(start, end, step) for start, end in np.vstack(times).T]
        start, end = (times[slot] for times in binned.get_tile_times(self.tiles))
        recording, step_count = study[self.tiles.recording[slot]], self.backbone.spec.settings.steps
        return render_episode(recording, study.simulated, (start, end), spans, step_count)

    def _compute_rewards(self, glimpse: Look) -> tuple[BatchInfo, np.ndarray]:
        """Return each term's rewards, (episodes,), and their sum."""
        rewards = np.empty((len(self._terms), len(self._slot_indices)))
        for index, (name, term) in enumerate(self._terms.items()):
            values = torch.as_tensor(term(glimpse)).cpu().numpy()
            if values.shape != rewards.shape[1:]:
                raise InputError(
                    f"The reward term {name!r} must return one number for each of "
                    f"{len(self.tiles)} episodes, not shape {values.shape}."
                )
            rewards[index] = values
        if not (is_finite := np.isfinite(rewards)).all():
            name = self.reward_names[is_finite.all(axis=1).argmin()]
            raise NonFiniteError(f"The reward term {name!r} is not finite.")
        return dict(zip(self._terms, rewards, strict=True)), rewards.sum(axis=0)

    def _start_episodes(self, batch: EpisodeBatch) -> np.ndarray:
        self._batch = batch
        self.tiles = batch.tiles
        self._observation = batch.observation
        self._slot_indices = np.arange(len(batch.tiles))[:, None]
        self._episodes = Episodes(self.backbone, batch.encoded)
        if self._has_window_uncertainty:
            profile = self._episodes.window_uncertainty
            self._observation = self._observation._replace(window_uncertainty=profile)
        return self.observations
