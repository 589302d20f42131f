"""Validate an agent's settings, and build its SB3 model or policy from them."""

import inspect
import json
import pkgutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Discrete, Space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from attn_env.backbone.runtime import use_seed
from attn_env.backbone.spec import BackboneSpec
from attn_env.env.rewards import resolve_reward_terms
from attn_env.env.sb3 import AttentionVecEnv, VecDiscreteActions
from attn_env.env.spaces import Layout, build_action_space
from attn_env.env.task import Task
from attn_env.errors import InputError
from attn_env.formatting import format_names
from attn_env.options import merge_settings

from .. import algorithms
from ..algorithms import ALGORITHMS, Algorithm
from ..policies.on_policy import VecPolicyBonus
from ..settings import AgentSettings

# Arguments of an SB3 algorithm that are derived from other settings.
RESERVED_ARGUMENTS = (
    "policy",
    "env",
    "seed",
    "device",
    "verbose",
    "tensorboard_log",
    "_init_setup_model",
)
# Without an entropy bonus, a steered policy can collapse onto one start before it has explored.
STEERING_ENT_COEF = 0.03
SCORED_EPISODE_COUNT = 128
# The settings that are also arguments of the envs over tiles.
ENV_SETTINGS = ("rewards", "bonus_weight", "observation", "window_uncertainty")
# Arguments whose value may be a class name: the module to search, and the required base class.
CLASS_ARGUMENTS = {
    "activation_fn": (torch.nn, torch.nn.Module),
    "optimizer_class": (torch.optim, torch.optim.Optimizer),
}


class AgentFactory:
    """Builds the algorithm and policy that ``settings`` name.

    :param settings: the user's settings, which override the algorithm's recipe
    :param is_frozen: whether the backbone is pretrained and must not be updated
    """

    @classmethod
    def for_training(cls, settings: AgentSettings, is_frozen: bool = False) -> Self:
        """Return a factory that also accepts ``algo="module:Class"``, and imports that module.

        Its ``settings``, which a model stores, then name the built-in algorithm whose recipes the
        class inherits. The constructor only looks up names, so loading a model imports nothing.
        """
        if ":" not in settings.algo:
            return cls(settings, is_frozen)
        algorithm_class = import_algorithm(settings.algo)
        base_name = find_base_algorithm(algorithm_class)
        factory = cls(settings.model_copy(update={"algo": base_name}), is_frozen)
        factory.algorithm_class = algorithm_class
        return factory

    def __init__(self, settings: AgentSettings, is_frozen: bool = False) -> None:
        self.settings, self.is_frozen = settings, is_frozen
        self.algorithm = self.get_algorithm(settings.algo)
        self.policy_name = settings.policy or next(iter(self.algorithm.recipes))
        if self.policy_name not in self.algorithm.recipes:
            raise InputError(self._describe_unsupported_policy())
        self.recipe = recipe = self.algorithm.recipes[self.policy_name]
        self.algorithm_class = import_class(self.algorithm.cls)
        self.is_on_policy = issubclass(self.algorithm_class, OnPolicyAlgorithm)
        self.env_count = settings.envs or recipe.envs
        default_joint_share = 0.0 if is_frozen else recipe.joint_share
        self.joint_share = _apply_default(settings.joint_share, default_joint_share)
        self.has_window_uncertainty = bool(settings.window_uncertainty)
        if settings.window_uncertainty is None:
            self.has_window_uncertainty = self.policy_name == "evidential"
        overrides = settings.hyperparameters or {}
        self.hyperparameters = merge_settings(recipe.hyperparameters, overrides)
        if self.policy_name == "evidential" and settings.steering:
            steering_defaults = {
                "policy_kwargs": {"steering": settings.steering},
                "ent_coef": STEERING_ENT_COEF,
            }
            self.hyperparameters = merge_settings(steering_defaults, self.hyperparameters)

    def get_algorithm(self, name: str) -> Algorithm:
        """Return the algorithm ``name``, with its recipes for this kind of env."""
        return ALGORITHMS[name]

    def build_env(self, task: Task, env_count: int) -> VecEnv:
        """Return a new env of ``task``. A ``VecPolicyBonus`` still needs its ``policy``."""
        settings = self.settings
        has_policy_bonus = self.policy_name == "paper" and "bonus" in settings.rewards
        env: Any = AttentionVecEnv(
            env_count,
            task=task,
            rewards=settings.rewards,
            observation=settings.observation,
            window_uncertainty=self.has_window_uncertainty,
            encode_ahead=False,  # It changes the rounding, so a resumed run would not be exact.
            bonus_weight=0.0 if has_policy_bonus else settings.bonus_weight,
        )
        if has_policy_bonus:
            env = VecPolicyBonus(env, settings.bonus_weight)
        return VecDiscreteActions(env) if self.algorithm.discrete else env

    def build_model(self, task: Task) -> BaseAlgorithm:
        """Return an untrained SB3 model on a new env of ``task``, with logging disabled."""
        env = self.build_env(task, self.env_count)
        model = self.create_model(env, task.backbone.spec.settings.steps, task.backbone.device)
        if isinstance(env, VecPolicyBonus):
            env.policy = model.policy  # type: ignore[assignment]
        return model

    def create_model(self, env: VecEnv, rollout_length: int, device: torch.device) -> BaseAlgorithm:
        """Return an untrained SB3 model on ``env``; ``rollout_length`` is a default, in steps."""
        arguments = self._build_arguments(rollout_length, env.action_space.shape)
        model = self.algorithm_class(
            self._get_policy_class(), env, seed=self.settings.seed, device=device, **arguments
        )
        model.set_logger(Logger(folder=None, output_formats=[]))
        return model

    def score_policy(self, policy: Any, task: Task) -> dict[str, float]:
        """Return the accuracy and return of deterministic actions on fixed episodes of ``task``.

        Classes are sampled uniformly, so the accuracy is balanced. It is the state's, on one tile.
        """
        env: Any = self.build_env(task, SCORED_EPISODE_COUNT)
        env.policy = policy
        env.seed(0)
        observations, state, mean_return = env.reset(), None, 0.0
        for _ in range(task.backbone.spec.settings.steps):
            actions, state = policy.predict(observations, state, deterministic=True)
            observations, rewards, _, infos = env.step(actions)
            mean_return += rewards.mean()
        return {"accuracy": np.mean([info["is_success"] for info in infos]), "return": mean_return}

    def build_policy(self, spec: BackboneSpec, policy_kwargs: Mapping[str, Any]) -> BasePolicy:
        """Return an untrained policy without an optimizer.

        :param spec: the backbone whose observations it reads
        :param policy_kwargs: the arguments that :func:`summarize_training` recorded
        """
        layout = Layout(spec.settings.width, spec.lengths.start_count, self.has_window_uncertainty)
        is_full = self.settings.observation == "full"
        observation_box = layout.build_space() if is_full else layout.build_state_space()
        is_discrete = self.algorithm.discrete
        actions = (
            Discrete(layout.starts) if is_discrete else build_action_space(spec.settings.windows)
        )
        return self.create_policy(observation_box, actions, policy_kwargs)

    def create_policy(
        self, observations: Space, actions: Space, policy_kwargs: Mapping[str, Any]
    ) -> BasePolicy:
        """Return an untrained policy for the given spaces, without an optimizer."""
        arguments = {**self.hyperparameters.get("policy_kwargs", {}), **policy_kwargs}
        arguments = {name: value for name, value in arguments.items() if "optimizer" not in name}
        arguments = _resolve_class_names(arguments) | {"optimizer_class": _skip_optimizer}
        with torch.random.fork_rng(devices=[]):
            return self._get_policy_class()(observations, actions, lambda _: 0.0, **arguments)

    def validate_training(self) -> None:
        """Raise if the settings cannot be trained. Loading a stored policy skips these checks."""
        settings = self.settings
        resolve_reward_terms(settings.rewards)
        if self.policy_name == "evidential" and settings.observation != "full":
            raise InputError(
                "The evidential policy needs the full observation. The policies 'mlp' and 'paper' "
                "work with observation='state'."
            )
        if self.joint_share and self.is_frozen:
            raise InputError("A pretrained backbone stays frozen; omit joint_share.")
        if self.joint_share and not self.is_on_policy:
            raise InputError(
                f"{settings.algo} would replay states that an older backbone encoded, so it needs "
                "a frozen one. Omit joint_share, or use an on-policy algorithm such as ppo or a2c."
            )
        self._validate_hyperparameter_names()
        n_steps = self.hyperparameters.get("n_steps", settings.steps)
        if self.joint_share and (not isinstance(n_steps, int) or n_steps % settings.steps):
            raise InputError(
                f"n_steps={n_steps!r}: the backbone is updated between whole episodes, so use a "
                f"multiple of {settings.steps}, or freeze it with joint_share=0."
            )

    def dry_run(self, build_model: Callable[[], BaseAlgorithm], device: torch.device) -> None:
        """Run one rollout and update, so that an invalid hyperparameter fails before training."""
        with use_seed(0, device):
            try:
                model: Any = build_model().learn(1)
                if not self.is_on_policy:
                    model.train(gradient_steps=1, batch_size=model.batch_size)
            except InputError:
                raise
            except Exception as error:
                settings, first_line = self.settings, str(error).partition("\n")[0]
                raise InputError(
                    f"{settings.algo} cannot train with {settings.hyperparameters}: "
                    f"{type(error).__name__}: {first_line}"
                ) from error

    def _validate_hyperparameter_names(self) -> None:
        parameters = inspect.signature(self.algorithm_class).parameters
        has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name in self.settings.hyperparameters or ():
            if name in RESERVED_ARGUMENTS:
                raise InputError(f"{name} is not a hyperparameter; other settings determine it.")
            if name not in parameters and not has_kwargs:
                valid_names = [other for other in parameters if other not in RESERVED_ARGUMENTS]
                closest = get_close_matches(name, valid_names, len(valid_names), cutoff=0)
                raise InputError(
                    f"{self.settings.algo} has no hyperparameter {name!r}; it has "
                    f"{format_names(closest)}."
                )

    def _build_arguments(self, episode_length: int, action_shape: Any) -> dict[str, Any]:
        """Return the algorithm's keyword arguments. A rollout defaults to one episode per env."""
        settings, recipe = self.settings, self.recipe
        initial_rate = _apply_default(settings.policy_learning_rate, recipe.learning_rate)
        arguments: dict[str, Any] = {
            "learning_rate": lambda remaining: initial_rate * (0.1 + 0.9 * max(remaining, 0)),
            "gamma": _apply_default(settings.discount, recipe.discount),
            "n_steps" if self.is_on_policy else "train_freq": episode_length,
            **_resolve_class_names(self.hyperparameters),
        }
        if recipe.minibatches:
            rollout_size = self.env_count * arguments["n_steps"]
            arguments.setdefault("batch_size", max(2, rollout_size // recipe.minibatches))
        if isinstance(sigma := arguments.get("action_noise"), int | float):
            zeros = np.zeros(action_shape)
            arguments["action_noise"] = NormalActionNoise(zeros, zeros + sigma)
        return arguments

    def _get_policy_class(self) -> type[BasePolicy]:
        policy = self.recipe.policy
        aliases = import_class(self.algorithm.cls).policy_aliases
        return aliases.get(policy) or import_class(policy)

    def _describe_unsupported_policy(self) -> str:
        policy = self.policy_name
        message = (
            f"{self.settings.algo} cannot train the policy {policy!r}; it trains "
            f"{format_names(self.algorithm.recipes)}."
        )
        supported = [
            name for name in ALGORITHMS.built_in if policy in self.get_algorithm(name).recipes
        ]
        if supported:
            message += f" The {policy} policy works with {format_names(supported, len(supported))}."
        return message


def import_algorithm(reference: str) -> type[BaseAlgorithm]:
    """Import the class ``module:Class``; the working directory is searched last."""
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)
    try:
        algorithm_class = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"algo={reference!r} cannot be imported: {error}.") from error
    if not (isinstance(algorithm_class, type) and issubclass(algorithm_class, BaseAlgorithm)):
        raise InputError(f"algo={reference!r} is not the class of an SB3 algorithm.")
    return algorithm_class


def find_base_algorithm(algorithm_class: type) -> str:
    """Return the name of the nearest built-in algorithm that ``algorithm_class`` extends.

    Other on-policy classes get REINFORCE's recipes, which set only arguments that they all have.
    """
    names = {entry.cls: name for name, entry in ALGORITHMS.built_in.items()}
    for base in algorithm_class.__mro__:
        if name := names.get(f"{base.__module__.partition('.')[0]}:{base.__name__}"):
            return name
    if issubclass(algorithm_class, OnPolicyAlgorithm):
        return "reinforce"
    raise InputError(
        f"{algorithm_class.__name__} extends neither a built-in algorithm nor OnPolicyAlgorithm, "
        "so it has no default hyperparameters. Add it to agents.ALGORITHMS with a Recipe."
    )


def summarize_training(model: Any) -> dict[str, Any]:
    """Return the effective settings of an SB3 ``model``, omitting values that are not JSON."""
    policy_kwargs = {"use_sde": True} if model.use_sde else {}
    for name, value in model.policy_kwargs.items():
        with suppress(TypeError):
            policy_kwargs[name] = json.loads(json.dumps(value))
    return {
        "algorithm_class": type(model).__name__,
        "timesteps": model.num_timesteps,
        "envs": model.n_envs,
        "discount": model.gamma,
        "policy_learning_rate": model.lr_schedule(1),
        "policy_kwargs": policy_kwargs,
    }


def _skip_optimizer(*_: Any, **__: Any) -> None:
    """Replace an optimizer class. Creating torch's first optimizer imports its slow compiler."""


def _apply_default(value: float | None, default: float) -> float:
    return default if value is None else value


def import_class(reference: type | str) -> Any:
    """Resolve a recipe's ``module:name``. Stored models and config files never supply one."""
    if not isinstance(reference, str):
        return reference
    module_name, class_name = reference.split(":")
    try:
        return getattr(import_module(module_name, algorithms.__package__), class_name)
    except ModuleNotFoundError as error:
        if error.name != "sb3_contrib":
            raise
        built_in = ALGORITHMS.built_in.items()
        available = [name for name, entry in built_in if "sb3_contrib" not in str(entry.cls)]
        raise InputError(
            f"{class_name} needs sb3-contrib: pip install sb3-contrib. Without it there are "
            f"{format_names(available, len(available))}."
        ) from error


def _resolve_class_names(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of ``arguments`` with torch activation and optimizer names as classes."""
    resolved = {
        key: _resolve_class_names(value) if isinstance(value, Mapping) else value
        for key, value in arguments.items()
    }
    for key, (module, base_class) in CLASS_ARGUMENTS.items():
        if isinstance(name := resolved.get(key), str):
            candidate = getattr(module, name, None)
            if not (isinstance(candidate, type) and issubclass(candidate, base_class)):
                raise InputError(f"{key}={name!r} is not a class in {module.__name__}.")
            resolved[key] = candidate
    return resolved
