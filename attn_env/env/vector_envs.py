"""The Gymnasium vector envs, which step one batched core."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ..errors import InputError
from .batch import (
    METADATA,
    BatchInfo,
    Core,
    reseed_generators,
    reset_slots,
    select_rows,
    spawn_generators,
)
from .registration import DEFAULT_TASK, STUDY_TASK, make_core

if TYPE_CHECKING:
    from .task import Task


class AttentionVectorEnv(VectorEnv):
    """A batch of any of the envs that steps one core, for ``make_vec``.

    ## Spaces and rewards

    Those of the single env, with a leading axis of size ``num_envs``.

    ## Starting state

    After ``reset(seed=seed)``, slot i has the episodes of a single env seeded ``seed + i``.

    ## Episode end

    The slots of a :class:`GlimpseEnv` end independently, those of an :class:`AttentionEnv`
    together.

    ## Arguments

    :param num_envs: the number of slots
    :param autoreset_mode: when finished episodes are reset; see ``gymnasium.vector.AutoresetMode``
    :param task: an env id, which may be ``module:Id``, a ``Task`` or a ``Core``
    :param arguments: those of :class:`AttentionEnv` or :class:`GlimpseEnv`
    """

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        task: str | Task | Core = DEFAULT_TASK,
        **arguments: Any,
    ) -> None:
        self._generators = spawn_generators(num_envs)
        self._autoreset_mode = AutoresetMode(autoreset_mode)
        self.core = make_core(task, **arguments)
        self.metadata = {**METADATA, "autoreset_mode": self._autoreset_mode}
        self.num_envs = int(num_envs)
        self.render_mode = self.core.render_mode
        self.single_observation_space = self.core.observation_space
        self.single_action_space = self.core.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode in every slot, or in those of Gymnasium's option ``reset_mask``.

        :param seed: the first slot's seed, or one seed (or None) per slot
        :param options: those of the single env; they apply to each slot, and not to autoresets
        """
        mask = np.ones(self.num_envs, dtype=bool)
        if isinstance(options, dict) and "reset_mask" in options:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask"))
            if (mask.shape, mask.dtype) != ((self.num_envs,), bool) or not mask.any():
                raise InputError(f"reset_mask must be {self.num_envs} booleans, not all False.")
        selection = self.core.parse_reset_options(options)
        if isinstance(seed, int | Integral):
            first_seed = int(seed)
            super().reset(seed=first_seed)
            seed = range(first_seed, first_seed + self.num_envs)
        slots = np.flatnonzero(mask)
        if seed is not None:
            seeded = reseed_generators(self._generators, seed)
            for slot in slots:
                self._generators[slot] = seeded[slot]
        _, info = reset_slots(self.core, self._generators, slots, selection)
        return self.core.observations, self._merge_info({}, info, slots)

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Apply one action per slot."""
        truncated, was_done = np.zeros(self.num_envs, dtype=bool), self.core.done
        if self._autoreset_mode is AutoresetMode.NEXT_STEP and was_done.all():
            observations, start_info = self.reset()
            return observations, np.zeros(self.num_envs), truncated.copy(), truncated, start_info
        observations, rewards, terminated, step_info, final_info = self.core.step(actions)
        ended = terminated.nonzero()[0]
        info: dict[str, Any] = {}
        if self._autoreset_mode is AutoresetMode.SAME_STEP:
            resetting, stepped = ended, ~terminated
            if len(ended):
                final = self._merge_info({}, select_rows(step_info | final_info, ended), ended)
                self._merge_info(
                    info, {"final_obs": np.fromiter(observations[ended], object)}, ended
                )
                info |= {"final_info": final, "_final_info": terminated.copy()}
        else:
            resetting, stepped = was_done.nonzero()[0], ~was_done
            self._merge_info(info, select_rows(final_info, ended), ended)
        slots = stepped.nonzero()[0]
        self._merge_info(info, select_rows(step_info, slots), slots)
        if len(resetting) and self._autoreset_mode is not AutoresetMode.DISABLED:
            observations[resetting], reset_info = reset_slots(
                self.core, self._generators, resetting
            )
            self._merge_info(info, reset_info, resetting)
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        """Return one frame per slot, or None without a ``render_mode``."""
        if self.render_mode is None:
            return None
        return tuple(self.core.render(slot) for slot in range(self.num_envs))

    def _merge_info(
        self, info: dict[str, Any], rows: BatchInfo, slots: np.ndarray
    ) -> dict[str, Any]:
        """Write ``rows`` into the ``slots`` of ``info``, with Gymnasium's ``_key`` masks."""
        for key, values in rows.items() if len(slots) else ():
            if key not in info:
                allocate = np.empty if values.dtype == object else np.zeros  # None, or 0.
                info[key] = allocate((self.num_envs, *values.shape[1:]), values.dtype)
                info[f"_{key}"] = np.zeros(self.num_envs, dtype=bool)
            info[key][slots], info[f"_{key}"][slots] = values, True
        return info


class GlimpseVectorEnv(AttentionVectorEnv):
    """The vector entry point of :class:`GlimpseEnv`, whose ``arguments`` it takes."""

    def __init__(self, num_envs: int = 1, **arguments: Any) -> None:
        super().__init__(num_envs, task=STUDY_TASK, **arguments)
