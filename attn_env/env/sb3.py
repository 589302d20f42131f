"""The Stable-Baselines3 adapters: a ``VecEnv``, a discrete-action wrapper and a callback."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from ..errors import InputError
from .batch import (
    METADATA,
    Core,
    convert_discrete_actions,
    reseed_generators,
    reset_slots,
    select_rows,
    spawn_generators,
    split_info,
)
from .registration import DEFAULT_TASK, make_core
from .task import Task


class AttentionVecEnv(VecEnv):
    """A batch of any of the envs for SB3, which steps one core.

    ## Spaces and rewards

    Those of ``AttentionEnv`` or ``GlimpseEnv``, in :mod:`attn_env.env.gymnasium_envs`.

    ## Starting state

    After ``seed(seed)``, slot i has the episodes of a single env seeded ``seed + i``.
    ``set_options({"recording": name})``, or a list of such dictionaries with one per slot, fixes
    the recordings of the next ``reset``.

    ## Episode end

    A slot is reset in the step that ends its episode. All slots share one core, which
    ``get_attr``, ``set_attr`` and ``env_method`` address.

    ## Arguments

    :param num_envs: the number of slots
    :param task: an env id, which may be ``module:Id``, a ``Task`` or a ``Core``
    :param arguments: those of the single env
    """

    def __init__(
        self, num_envs: int = 1, task: str | Task | Core = DEFAULT_TASK, **arguments: Any
    ) -> None:
        self.generators = spawn_generators(num_envs)
        self.core = make_core(task, **arguments)
        super().__init__(int(num_envs), self.core.observation_space, self.core.action_space)
        self.metadata = {**METADATA, **self.metadata}

    def reset(self) -> np.ndarray:
        options = self._options
        self._reset_options()  # Also on an error, so that invalid options are not applied again.
        if len(options) != self.num_envs:
            raise InputError(
                f"Expected reset options for {self.num_envs} slots, not {len(options)}."
            )
        selections = [self.core.parse_reset_options(slot_options) for slot_options in options]
        self.generators = reseed_generators(self.generators, self._seeds)
        self._reset_seeds()
        observations, info = self.core.reset(self.generators, selections)
        self.reset_infos = split_info(info)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, info, final_info = self.core.step(self._actions)
        infos = split_info(info | {"TimeLimit.truncated": np.zeros(self.num_envs, dtype=bool)})
        if len(ended := terminated.nonzero()[0]):
            final = select_rows(final_info | {"terminal_observation": observations}, ended)
            observations[ended], reset_info = reset_slots(self.core, self.generators, ended)
            self.reset_infos = list(self.reset_infos)
            for slot, last, first in zip(
                ended.tolist(), split_info(final), split_info(reset_info), strict=True
            ):
                infos[slot] |= last
                self.reset_infos[slot] = first
        return observations, rewards.astype(np.float32), terminated, infos

    def close(self) -> None:
        """Do nothing: the env holds no external resource."""

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [self.core.render(slot) for slot in range(self.num_envs)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self.core, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError(f"indices={indices!r} must select every slot: they share one core.")
        setattr(self.core, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        result = getattr(self.core, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class VecDiscreteActions(VecEnvWrapper):
    """Changes the action space to ``Discrete(n)``: one start, for all windows of a glimpse.

    :param venv: a ``VecEnv`` of attention envs, such as :class:`AttentionVecEnv`
    """

    def __init__(self, venv: VecEnv) -> None:
        self.start_count = venv.get_attr("start_count", 0)[0]
        super().__init__(venv, action_space=Discrete(self.start_count))

    def reset(self) -> Any:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        space = self.venv.action_space
        self.venv.step_async(convert_discrete_actions(actions, self.start_count, space))

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


class AttentionCurves(BaseCallback):
    """Logs reward terms, hit rates and uncertainties, for any SB3 algorithm and ``VecEnv``.

    Each value is the mean over the steps since SB3 last dumped its log. If the policy has a method
    ``uncertainties(observations)`` that returns tensors by name, each of them is logged too.
    """

    def _on_training_start(self) -> None:
        self._reward_names = self.training_env.get_attr("reward_names", 0)[0]
        self._sums_and_counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._is_first_glimpse = np.ones(self.training_env.num_envs, dtype=bool)

    def _on_step(self) -> bool:
        if self._sums_and_counts.keys().isdisjoint(
            self.logger.name_to_value
        ):  # The log was dumped.
            self._sums_and_counts.clear()
        for key, values in (self._collect_env_values() | self._collect_policy_values()).items():
            if values:
                self._sums_and_counts[key] += sum(values), len(values)
                total, count = self._sums_and_counts[key]
                self.logger.record(key, float(total / count))
        self._is_first_glimpse = self.locals["dones"].copy()
        return True

    def _collect_env_values(self) -> dict[str, list[float]]:
        infos = self.locals["infos"]
        hits = {
            slot: info["hit"]
            for slot, info in enumerate(infos)
            if info["has_pattern"] and info.get("window_start") != -1  # An answer reads nothing.
        }
        rewards = {f"reward/{name}": [info[name] for info in infos] for name in self._reward_names}
        return rewards | {
            "attention/hit_rate": [hits[slot] for slot in hits if self._is_first_glimpse[slot]],
            "attention/hit_rate_all_looks": list(hits.values()),
            "attention/edge_share": [info["at_edge"] for info in infos if "at_edge" in info],
            "uncertainty/state": [info["uncertainty"] for info in infos if "uncertainty" in info],
        }

    @torch.no_grad()
    def _collect_policy_values(self) -> dict[str, list[float]]:
        compute_uncertainties = getattr(self.model.policy, "uncertainties", None)
        if compute_uncertainties is None:
            return {}
        observations = torch.as_tensor(self.model._last_obs, device=self.model.device)
        return {
            f"uncertainty/{name}": values.flatten().tolist()
            for name, values in compute_uncertainties(observations).items()
        }
