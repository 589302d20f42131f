"""A trained DTS-ERA agent of a glimpse env, and its stored form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Space
from stable_baselines3.common.policies import BasePolicy

from attn_env.backbone.network import export_weights, load_weights
from attn_env.errors import InputError
from attn_env.storage.bundle import GLIMPSE_AGENT_NAME, Bundle, wrap_load_errors

from ..settings import AgentSettings
from .recipes import GlimpseFactory
from .settings import GLIMPSE_SETTINGS
from .state import GlimpseSpec, StateEncoder

POLICY_PREFIX = "policy."


@dataclass(eq=False)
class GlimpseAgent:
    """A recurrent policy on a glimpse env's raw observations, which gives its own answer.

    It has SB3's ``predict``, so ``evaluate_policy`` and ``attn_env.benchmark`` take it.

    :param encoder: the classifier and the source of uncertainty
    :param policy: the SB3 policy on the encoded observations
    :param settings: the settings of its training
    :param training: JSON values that describe the training, such as ``timesteps``
    """

    encoder: StateEncoder
    policy: BasePolicy
    settings: AgentSettings
    training: dict[str, Any]

    def __post_init__(self) -> None:
        kind = GlimpseFactory(self.settings).action_kind
        self._codec = self.encoder.spec.build_policy_codec(kind)

    @property
    def observation_space(self) -> Space:
        """The observation space of the env that it was trained on."""
        return self.encoder.raw_space

    @property
    def action_space(self) -> Space:
        """The action space of that env."""
        return self.encoder.spec.codec.space

    def predict(
        self,
        observation: np.ndarray,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, Any]:
        """Return the actions, and the state to pass with the next observations.

        :param observation: one raw observation, or a batch of them
        :param state: the previous result; None at the start of the episodes
        :param episode_start: ignored, since an observation shows whether its episode starts
        :param deterministic: whether to take the most probable action instead of sampling one
        """
        raw = np.asarray(observation, dtype=np.float32)
        if raw.shape[-1:] != self.observation_space.shape:
            raise InputError(
                f"The agent takes observations of shape {self.observation_space.shape}, not "
                f"{raw.shape}. Give the env the arguments that it was trained with."
            )
        memory, policy_state = state or (None, None)
        step = self.encoder(np.atleast_2d(raw), memory)
        encoded, policy_state = self.policy.predict(
            step.observations, policy_state, step.counts == 0, deterministic
        )
        actions = self.encoder.add_answers(self._codec.decode(encoded), step)
        return actions if raw.ndim > 1 else actions[0], (step.memory, policy_state)

    def save(self, directory: str | Path) -> None:
        """Store the agent in a new ``directory``, as JSON and safetensors."""
        settings = {
            "agent": self.settings.model_dump(include=GLIMPSE_SETTINGS),
            "env": self.encoder.spec.model_dump(mode="json"),
            "training": self.training,
        }
        arrays = export_weights(self.encoder) | export_weights(self.policy, POLICY_PREFIX)
        Bundle(GLIMPSE_AGENT_NAME, settings, arrays).save(directory)

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Load an agent from its ``directory`` or from its run's. No stored code is run."""
        bundle = Bundle.load(directory, is_glimpse_agent=True)
        with wrap_load_errors(directory), torch.random.fork_rng(devices=[]):
            settings = AgentSettings.model_validate(bundle.settings["agent"])
            spec = GlimpseSpec.model_validate(bundle.settings["env"])
            encoder = StateEncoder(spec, settings.width, settings.uncertainty)
            factory, training = GlimpseFactory(settings), bundle.settings["training"]
            actions = spec.build_policy_codec(factory.action_kind).space
            policy = factory.create_policy(
                encoder.observation_space, actions, training["policy_kwargs"]
            )
            load_weights(encoder, bundle.arrays)
            load_weights(policy, bundle.arrays, POLICY_PREFIX)
        return cls(encoder, policy, settings, training)
