"""The wrapper that makes a glimpse env DTS-ERA's: a state, an answer and an epistemic bonus."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from attn_env.backbone.glimpse_classifier import GlimpseEpisodes
from attn_env.env.glimpse.actions import Actions

from .state import CONFIDENCE_INDEX, UNCERTAINTY_INDEX, EncodedStep, StateEncoder

DEFAULT_BONUS_WEIGHT = 0.1
COUNTING_INTERVAL = 4


class DTSStateWrapper(VecEnvWrapper):
    """Replaces a glimpse env's observation by the DTS state, and answers with the classifier.

    A glimpse earns the env's reward, plus ``bonus_weight`` / T times the new state's uncertainty.
    It also earns the change in the classifier's confidence, which the last step takes back: that
    speeds up learning, reveals no label, and leaves the return of an episode unchanged.

    :param venv: a ``VecEnv`` of glimpse envs
    :param encoder: the classifier and the source of uncertainty
    :param actions: the kind of the action space: "box", "multi-discrete" or "discrete"
    :param bonus_weight: lambda, the weight of the epistemic bonus
    :param training: whether the source of uncertainty counts the states that are reached
    :ivar cost_weight: the factor of the env's rewards before the last step
    :ivar finished: a list to which finished episodes are appended, or None to keep none
    """

    def __init__(
        self,
        venv: VecEnv,
        encoder: StateEncoder,
        actions: str = "box",
        bonus_weight: float = DEFAULT_BONUS_WEIGHT,
        training: bool = True,
    ) -> None:
        self.encoder, self.bonus_weight, self.training = encoder, bonus_weight, training
        self.policy_kwargs = encoder.policy_kwargs
        self.cost_weight = 1.0
        self.finished: list[GlimpseEpisodes] | None = None
        self._codec = encoder.spec.build_policy_codec(actions)
        self._step_count = 0
        super().__init__(venv, encoder.observation_space, self._codec.space)

    def reset(self) -> np.ndarray:
        raw: Any = self.venv.reset()
        self._step: EncodedStep = self.encoder(raw, None)
        # Row 0 receives the empty glimpse with which an episode starts.
        shape = (self.num_envs, self.encoder.spec.max_glimpses + 1)
        self._values = np.zeros(shape + self._step.values.shape[1:], np.float32)
        self._positions = np.zeros(shape, np.float32)
        return self._step.observations

    def step_async(self, actions: np.ndarray) -> None:
        self._submit_actions(self._codec.decode(actions))

    def step_wait(self) -> VecEnvStepReturn:
        raw, rewards, dones, infos = self.venv.step_wait()
        before = self._step
        self._step = after = self.encoder(raw, before.memory)
        self._step_count += 1
        if self.training and self._step_count % COUNTING_INTERVAL == 0:
            self.encoder.evidence.count(after.states)

        # The last step reads nothing, so its observation is the previous one.
        ended = np.flatnonzero(dones)
        for slot in ended.tolist():
            infos[slot]["terminal_observation"] = before.observations[slot]
        if self.finished is not None:
            labels = np.array([infos[slot]["label"] for slot in ended.tolist()], dtype=np.int64)
            glimpses = self._values[ended, 1:], self._positions[ended, 1:]
            self.finished.append(GlimpseEpisodes(*glimpses, before.counts[ended], labels))
        rows = np.arange(self.num_envs), after.counts
        self._values[rows], self._positions[rows] = after.values, after.positions

        weight = self.bonus_weight / self.encoder.spec.max_glimpses
        read_rewards = (
            self.cost_weight * rewards + weight * after.observations[:, UNCERTAINTY_INDEX]
        )
        shaping = _compute_potential(after) - _compute_potential(before)
        return after.observations, np.where(dones, rewards, read_rewards) + shaping, dones, infos

    def take_finished(self) -> GlimpseEpisodes:
        """Return the episodes in ``finished``, and empty that list."""
        batches, self.finished = self.finished or [], []
        return GlimpseEpisodes(*map(np.concatenate, zip(*batches, strict=True)))

    def count_finished(self) -> int:
        """Return the number of episodes in ``finished``."""
        return sum(len(batch.counts) for batch in self.finished or ())

    def collect_random_episodes(self, count: int, rng: np.random.Generator) -> GlimpseEpisodes:
        """Return at least ``count`` episodes that spend the whole budget on uniform glimpses."""
        self.finished, zeros = [], np.zeros(self.num_envs, dtype=np.int64)
        choice_counts = np.array(self.policy_kwargs["choice_counts"])[:, None]
        while self.count_finished() < count:
            position, width, modality = rng.integers(choice_counts, size=(3, self.num_envs))
            self._submit_actions(Actions(position, width, modality, zeros, zeros))
            self.step_wait()
        return self.take_finished()

    def _submit_actions(self, actions: Actions) -> None:
        self.venv.step_async(self.encoder.add_answers(actions, self._step))


def _compute_potential(step: EncodedStep) -> np.ndarray:
    """Return the classifier's confidence, or 0 before the first glimpse and so after the last."""
    return step.observations[:, CONFIDENCE_INDEX] * (step.counts > 0)
