"""Run an SB3 algorithm's ``learn``, with its log and with checks for divergence."""

import re
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from attn_env.backbone.runtime import require_finite
from attn_env.errors import InputError

# SB3's logger keys, in the order in which a non-finite value propagates.
LOSS_KEYS = {
    "critic loss": "train/critic_loss",
    "actor loss": "train/actor_loss",
    "policy loss": "train/policy_gradient_loss",
    "policy's loss": "train/policy_loss",
    "value loss": "train/value_loss",
    "entropy loss": "train/entropy_loss",
    "loss": "train/loss",
}


def learn_policy(
    model: BaseAlgorithm,
    timesteps: int,
    callbacks: Sequence[BaseCallback],
    tensorboard: str | Path | None,
) -> None:
    """Train ``model``; raise ``NonFiniteError`` once a loss or a weight is not finite.

    :param timesteps: the total number of env steps, including those already taken
    :param callbacks: called in order, after the check for divergence
    :param tensorboard: the directory for TensorBoard logs; None for no logs
    """
    log_interval = 2**31
    if tensorboard is not None:
        model.set_logger(configure(str(tensorboard), ["tensorboard"]))
        # On-policy algorithms count log_interval in rollouts, and the others in episodes.
        log_interval = 1 if isinstance(model, OnPolicyAlgorithm) else model.n_envs
    remaining_timesteps = timesteps - model.num_timesteps
    callbacks = [_DivergenceCallback(), *callbacks]
    with closing(model.logger):
        try:
            model.learn(remaining_timesteps, callbacks, log_interval, reset_num_timesteps=False)
        except ValueError as error:
            # torch.distributions or the env can raise on a NaN before the callback runs.
            _validate_finite_policy(model)
            if re.search("found invalid values|is NaN", str(error)):
                require_finite({"policy's output": torch.nan})
            raise


def validate_tensorboard() -> None:
    """Raise unless TensorBoard is installed."""
    if not find_spec("tensorboard"):
        raise InputError("The option tensorboard needs TensorBoard: pip install tensorboard.")


class _DivergenceCallback(BaseCallback):
    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        _validate_finite_policy(self.model)

    def _on_training_end(self) -> None:
        _validate_finite_policy(self.model)


def _validate_finite_policy(model: BaseAlgorithm) -> None:
    logged = model.logger.name_to_value
    require_finite({name: logged[key] for name, key in LOSS_KEYS.items() if key in logged})
    weights = torch.nn.utils.parameters_to_vector(model.policy.parameters())
    require_finite({"policy's weight vector": weights})
