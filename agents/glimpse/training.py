"""Train DTS-ERA on a glimpse env: the classifier on random glimpses, then both together."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from stable_baselines3.common.callbacks import BaseCallback

from attn_env.backbone.glimpse_training import BATCH_SIZE, GlimpseTrainer
from attn_env.backbone.runtime import use_seed, use_threads
from attn_env.env.sb3 import AttentionVecEnv
from attn_env.errors import InputError
from attn_env.models import build_curve_table
from attn_env.options import merge_settings

from ..settings import AgentSettings
from ..training.curves import LearningCurves, Scorer
from ..training.factory import summarize_training
from ..training.learning import learn_policy
from .agent import GlimpseAgent
from .recipes import GlimpseFactory
from .settings import GLIMPSE_TIMESTEPS
from .state import GlimpseSpec, StateEncoder
from .wrapper import DTSStateWrapper

WARMUP_FRACTION = 0.3
# While reading is not yet useful, its cost would teach the policy to stop at once.
COST_RAMP_FRACTION = 0.3
CPU = torch.device("cpu")


def train_glimpse_agent(
    env_id: str,
    settings: AgentSettings,
    env_arguments: Mapping[str, Any],
    score_held_out: Scorer | None = None,
    *,
    pretrained: GlimpseAgent | None = None,
    tensorboard: str | Path | None = None,
    on_progress: Callable[[float], object] = lambda fraction: None,
) -> tuple[GlimpseAgent, pl.DataFrame]:
    """Return the trained agent, and its learning curves as rows of ``curve, step, value``.

    :param env_id: a glimpse env. All of its data that is not held out is trained on.
    :param settings: the agent's settings
    :param env_arguments: further arguments of the env
    :param score_held_out: scores the agent for the held-out curves, which never affect training
    :param pretrained: an agent of the same data, whose classifier to use frozen; None trains one
    :param tensorboard: the directory for TensorBoard logs; None for no logs
    :param on_progress: called with the completed fraction
    """
    factory = GlimpseFactory.for_training(settings)
    settings, timesteps = factory.settings, settings.timesteps or GLIMPSE_TIMESTEPS
    venv = AttentionVecEnv(factory.env_count, env_id, split="train+validation", **env_arguments)
    data_hash = _hash_data(venv.core.data)
    if pretrained:
        _validate_pretrained(pretrained, settings, data_hash)
    with use_threads(settings.threads), use_seed(settings.seed, CPU):
        encoder = StateEncoder(
            GlimpseSpec.from_core(venv.core), settings.width, settings.uncertainty
        )
        env = DTSStateWrapper(venv, encoder, factory.action_kind, settings.bonus_weight)
        if factory.policy_name == "evidential":
            sizes = {"policy_kwargs": encoder.policy_kwargs}
            factory.hyperparameters = merge_settings(factory.hyperparameters, sizes)
        build_model = partial(factory.create_model, env, encoder.spec.max_glimpses + 1, CPU)
        if settings.hyperparameters:
            factory.dry_run(build_model, CPU)

        trainer = None
        if pretrained is None:
            trainer = GlimpseTrainer(encoder.classifier, settings.seed, settings.updates)
            _warm_up_classifier(trainer, env, settings.seed)
        else:
            encoder.classifier.load_state_dict(pretrained.encoder.classifier.state_dict())
        model = build_model()
        agent = GlimpseAgent(encoder, model.policy, settings, {})
        curves = LearningCurves(timesteps, score_held_out and partial(score_held_out, agent))
        callbacks = [ScheduleCallback(env, trainer, timesteps, on_progress), curves]
        learn_policy(model, timesteps, callbacks, tensorboard)
    agent.training = {"policy": factory.policy_name, "data_sha256": data_hash}
    agent.training |= summarize_training(model)
    losses = build_curve_table(trainer.curves if trainer else {})
    return agent, pl.concat([curves.build_table(), losses])


def _hash_data(data: Any) -> str:
    digest = hashlib.sha256()
    for array in (data.names.astype(str), data.targets, data.length, data.values):
        digest.update(np.ascontiguousarray(array))
    return digest.hexdigest()


def _validate_pretrained(pretrained: GlimpseAgent, settings: AgentSettings, data_hash: str) -> None:
    if pretrained.training["data_sha256"] != data_hash:
        raise InputError(
            "The backbone's classifier was trained on other recordings than this env's training "
            "split, so it may have seen the held-out ones. Use the same data, or omit backbone."
        )
    if settings.width != pretrained.settings.width or settings.updates:
        raise InputError(
            f"The backbone's classifier is frozen: use width={pretrained.settings.width}, and omit "
            "updates."
        )


def _warm_up_classifier(trainer: GlimpseTrainer, env: DTSStateWrapper, seed: int) -> None:
    rng = np.random.default_rng([seed, 3])
    env.seed(int(rng.integers(2**31)))
    env.reset()
    update_count = round(WARMUP_FRACTION * trainer.total_updates)
    trainer.train_on_new_episodes(partial(env.collect_random_episodes, rng=rng), update_count)


class ScheduleCallback(BaseCallback):
    """Between rollouts, raises the weight of the cost and trains the classifier on their episodes.

    :param env: the algorithm's env
    :param trainer: the classifier's trainer, whose remaining updates are spread evenly; or None
    :param timesteps: the algorithm's total number of env steps
    :param on_progress: called with the completed fraction
    """

    def __init__(
        self,
        env: DTSStateWrapper,
        trainer: GlimpseTrainer | None,
        timesteps: int,
        on_progress: Callable[[float], object],
    ) -> None:
        super().__init__()
        self.env, self.trainer, self.timesteps = env, trainer, timesteps
        self.on_progress = on_progress
        self._update_count = trainer.total_updates - trainer.completed_updates if trainer else 0
        env.finished, env.cost_weight = [] if trainer else None, 0.0

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        progress, trainer = min(self.model.num_timesteps / self.timesteps, 1), self.trainer
        self.env.cost_weight = min(progress / COST_RAMP_FRACTION, 1)
        if trainer and self.env.count_finished() >= (BATCH_SIZE if progress < 1 else 1):
            later_updates = round((1 - progress) * self._update_count)
            trainer.episodes = self.env.take_finished()
            trainer.train(trainer.total_updates - later_updates - trainer.completed_updates)
        self.on_progress(progress)
