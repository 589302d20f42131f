"""Train a named algorithm on an env id of either family, as ``attn-env benchmark`` does."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import polars as pl

from attn_env.backbone.runtime import use_seed, use_threads
from attn_env.benchmarking.rollouts import score_policy
from attn_env.env.registration import make_core, resolve_env
from attn_env.options import validate_settings

from .glimpse.recipes import GlimpseFactory
from .glimpse.settings import GLIMPSE_PRESET, GLIMPSE_TIMESTEPS
from .glimpse.training import train_glimpse_agent
from .settings import ENV_PRESETS, AgentSettings
from .training.curves import LearningCurves, Scorer
from .training.factory import ENV_SETTINGS, AgentFactory
from .training.learning import learn_policy

TILE_TIMESTEPS = 120_000


def get_default_timesteps(env_id: str) -> int:
    """Return the number of env steps that every algorithm gets on ``env_id`` by default."""
    return GLIMPSE_TIMESTEPS if resolve_env(env_id).is_glimpse else TILE_TIMESTEPS


def validate_policy_training(env_id: str, algo: str, policy: str | None = None) -> None:
    """Raise if ``algo`` cannot train ``policy`` on ``env_id``."""
    _build_factory(env_id, _build_settings(env_id, algo=algo, policy=policy))


def train_policy(
    env_id: str,
    algo: str = "ppo",
    seed: int = 0,
    timesteps: int | None = None,
    policy: str | None = None,
    env_arguments: Mapping[str, Any] | None = None,
    evaluate: Scorer | None = None,
    **settings: Any,
) -> tuple[Any, pl.DataFrame]:
    """Return a trained policy that ``attn_env.benchmark`` can score, and its learning curves.

    On a glimpse env it is a ``GlimpseAgent``. On any other it is the SB3 model, trained on the
    env's frozen backbone. The curves are rows of ``curve, step, value``.

    :param env_id: an id, which may be ``module:Id``
    :param algo: a name in ``ALGORITHMS``, or ``module:Class``
    :param seed: the seed of the weights, the episodes and the exploration
    :param timesteps: the total number of env steps; None for the env's default
    :param policy: ``evidential`` or ``mlp``; None for the algorithm's default
    :param env_arguments: further arguments of the env
    :param evaluate: returns the values of the held-out curves by name, given the policy; by
        default, the benchmark's measures. They never affect training.
    :param settings: further parameters, named as in ``DTSERAClassifier``
    """
    arguments, timesteps = dict(env_arguments or {}), timesteps or get_default_timesteps(env_id)
    agent_settings = _build_settings(
        env_id, algo=algo, policy=policy, seed=seed, timesteps=timesteps, **settings
    )
    evaluate = evaluate or (lambda model: score_policy(model, env_id, seed, arguments).measures)
    resolved = resolve_env(env_id)
    if resolved.is_glimpse:
        return train_glimpse_agent(env_id, agent_settings, arguments, evaluate)

    overrides = {k: v for k, v in (resolved.arguments | arguments).items() if k in ENV_SETTINGS}
    factory = _build_factory(env_id, agent_settings.model_copy(update=overrides))
    task = make_core(env_id, **arguments).task
    with use_threads(agent_settings.threads), use_seed(seed, task.backbone.device):
        model = factory.build_model(task)
        curves = LearningCurves(timesteps, partial(evaluate, model))
        learn_policy(model, timesteps, [curves], None)
    return model, curves.build_table()


def _build_settings(env_id: str, **values: Any) -> AgentSettings:
    resolved = resolve_env(env_id)
    tile_preset = ENV_PRESETS.get(resolved.arguments.get("task", ""), {})
    preset = GLIMPSE_PRESET if resolved.is_glimpse else tile_preset
    return validate_settings(AgentSettings, **preset | values)


def _build_factory(env_id: str, settings: AgentSettings) -> AgentFactory:
    if resolve_env(env_id).is_glimpse:
        return GlimpseFactory.for_training(settings)
    factory = AgentFactory.for_training(settings, is_frozen=True)
    factory.validate_training()
    return factory
