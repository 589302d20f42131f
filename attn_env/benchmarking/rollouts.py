"""Score any policy on an env's held-out episodes, with its wrappers and recurrent state."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, Protocol, runtime_checkable

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    unwrap_vec_normalize,
)

from ..backbone.runtime import use_exact_kernels, use_threads
from ..env.glimpse.actions import ACTION_KINDS
from ..env.inference import Policy, Predictor
from ..env.registration import make_core, resolve_env
from ..env.sb3 import AttentionVecEnv, VecDiscreteActions
from ..errors import InputError
from .results import Score
from .tiles import EPISODE_COUNT, build_episode_generators, sample_tiles, score_tile_episodes

BOUNDS_TOLERANCE = 1e-3
FINAL_INFO_KEYS = ("label", "answer", "participant", "total_cost", "fraction_read")
# The arguments that change an env's spaces but not its episodes. The registered ones come first.
GLIMPSE_VARIANTS: list[dict[str, Any]] = [{}] + [
    {"accumulate": accumulate, "actions": kind}
    for accumulate, kind in product((False, True), ACTION_KINDS)
]
TILE_VARIANTS: list[dict[str, Any]] = [{}, {"observation": "state"}, {"window_uncertainty": True}]

EnvWrapper = Callable[[gymnasium.Env], gymnasium.Env]
VecWrapper = Callable[[VecEnv], VecEnv]
# The `info` of each step of one episode.
EpisodeInfos = list[dict[str, Any]]


@runtime_checkable
class Estimator(Protocol):
    """A scikit-learn estimator. It has ``predict``, but it is not a policy."""

    def fit(self, X: Any, y: Any) -> Any: ...


def score_policy(
    policy: Policy,
    env_id: str,
    seed: int = 0,
    env_arguments: Mapping[str, Any] | None = None,
    env_wrapper: EnvWrapper | None = None,
    vec_env_wrapper: VecWrapper | None = None,
) -> Score:
    """Score the deterministic actions of ``policy``; :func:`attn_env.benchmark` has the details.

    A glimpse env runs each held-out recording once, and any other the episodes of ``seed``.
    """
    if isinstance(policy, Estimator) or not (isinstance(policy, Predictor) or callable(policy)):
        raise InputError(
            f"A {type(policy).__name__} is not a policy. Of a classifier that was fitted on the "
            "task's shipped backbone, pass policy_."
        )
    resolved, arguments = resolve_env(env_id), {**(env_arguments or {}), "split": "held-out"}
    if env_wrapper is not None:
        env = gymnasium.make(resolved.id, **arguments)
        core = _align_window_uncertainty(env.unwrapped.core, env_id, arguments)  # type: ignore[attr-defined]
        base: VecEnv = DummyVecEnv([partial(env_wrapper, env)])
        venv = (vec_env_wrapper or _copy_wrappers(policy)[0])(base)
    elif vec_env_wrapper is not None:
        core = _align_window_uncertainty(make_core(env_id, **arguments), env_id, arguments)
        base = AttentionVecEnv(len(core.data) if resolved.is_glimpse else EPISODE_COUNT, core)
        venv = vec_env_wrapper(base)
    else:
        base, venv = _build_matching_env(policy, env_id, arguments)
        core = base.core  # type: ignore[attr-defined]
    _validate_spaces(policy, venv)
    if (normalizer := unwrap_vec_normalize(venv)) is not None:
        normalizer.training = False

    with use_threads(1), use_exact_kernels(), torch.no_grad():
        starts = _select_episodes(base, core, seed, resolved.is_glimpse)
        episodes = [infos for _ in starts for infos in _run_episodes(policy, venv)]
    if resolved.is_glimpse:
        columns = (np.array([infos[-1][key] for infos in episodes]) for key in FINAL_INFO_KEYS)
        return Score.from_episodes(*columns)
    windows = np.array([[info["window_starts"] for info in infos] for infos in episodes])
    is_correct = np.array([infos[-1]["is_success"] for infos in episodes])
    return score_tile_episodes(core.task, sample_tiles(core.task, seed), windows, is_correct)


def _select_episodes(base: Any, core: Any, seed: int, is_glimpse: bool) -> Iterator[None]:
    """Fix the episodes of the next reset of ``base``, and yield, until all have been selected."""
    generators = [] if is_glimpse else build_episode_generators(seed)
    for start in range(0, len(core.data) if is_glimpse else EPISODE_COUNT, base.num_envs):
        if is_glimpse:
            base.set_options([{"recording": start + slot} for slot in range(base.num_envs)])
        elif isinstance(base, DummyVecEnv):
            base.envs[0].unwrapped.np_random = generators[start]
        else:
            base.generators = generators
        yield


def _run_episodes(policy: Policy, venv: VecEnv) -> list[EpisodeInfos]:
    """Reset ``venv``, and return each slot's first episode."""
    observations: Any = venv.reset()
    episodes: list[EpisodeInfos] = [[] for _ in range(venv.num_envs)]
    state, is_start = None, np.ones(venv.num_envs, dtype=bool)
    is_running = is_start.copy()
    while is_running.any():
        if isinstance(policy, Predictor):
            actions, state = policy.predict(observations, state, is_start, deterministic=True)
        else:
            actions = policy(observations)
        observations, _, is_start, infos = venv.step(np.asarray(actions))
        for slot in np.flatnonzero(is_running):
            episodes[slot].append(infos[slot])
        is_running &= ~is_start
    return episodes


def _build_matching_env(
    policy: Policy, env_id: str, arguments: Mapping[str, Any]
) -> tuple[VecEnv, VecEnv]:
    """Return the variant of the env that has the spaces of ``policy``, bare and wrapped."""
    is_glimpse = resolve_env(env_id).is_glimpse
    wrap, observation_space = _copy_wrappers(policy)
    action_space = getattr(policy, "action_space", None)
    closest = None
    for variant in GLIMPSE_VARIANTS if is_glimpse else TILE_VARIANTS:
        core = make_core(env_id, **variant | dict(arguments))
        closest = closest or (core, variant)
        if observation_space in (None, core.observation_space):
            closest = core, variant
            if not is_glimpse or action_space in (None, core.action_space):
                break
    assert closest is not None
    core = _align_window_uncertainty(closest[0], env_id, closest[1] | dict(arguments))
    base = AttentionVecEnv(len(core.data) if is_glimpse else EPISODE_COUNT, core)
    if observation_space not in (None, core.observation_space):
        raise _build_space_error("observation", observation_space, core.observation_space)
    needs_conversion = not is_glimpse and isinstance(action_space, Discrete)
    return base, wrap(VecDiscreteActions(base) if needs_conversion else base)


def _align_window_uncertainty(core: Any, env_id: str, arguments: Mapping[str, Any]) -> Any:
    """Give a held-out ``core`` the window uncertainty that the training env has fitted."""
    if (resolve_env(env_id).arguments | dict(arguments)).get("window_uncertainty"):
        training = make_core(env_id, **{**arguments, "split": "train"})
        core.backbone.leverage = training.backbone.leverage
    return core


def _copy_wrappers(policy: Any) -> tuple[VecWrapper, gymnasium.Space | None]:
    """Return the normalisation and frame stacking of a model's env, and the space inside them."""
    wrappers: list[VecEnvWrapper] = []
    env = policy.get_env() if isinstance(policy, BaseAlgorithm) else None
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize | VecFrameStack):
            wrappers.insert(0, env)
        env = env.venv

    def wrap(venv: VecEnv) -> VecEnv:
        for wrapper in wrappers:
            if isinstance(wrapper, VecFrameStack):
                stacker = wrapper.stacked_obs
                order = "first" if stacker.channels_first else "last"
                venv = VecFrameStack(venv, stacker.n_stack, order)
            else:
                normalizer: Any = copy.deepcopy(wrapper)  # Its pickled state omits the env.
                normalizer.set_venv(venv)
                venv = normalizer
        return venv

    return wrap, getattr(wrappers[0].venv if wrappers else policy, "observation_space", None)


def _validate_spaces(policy: Any, venv: VecEnv) -> None:
    """Raise if ``policy`` declares other spaces than ``venv``, or lacks its normalisation."""
    for kind in ("observation", "action"):
        actual, expected = getattr(policy, f"{kind}_space", None), getattr(venv, f"{kind}_space")
        if actual not in (None, expected):
            raise _build_space_error(kind, actual, expected)
    is_normalized = unwrap_vec_normalize(venv) is not None
    if isinstance(policy, BaseAlgorithm) and not is_normalized and _was_normalized(policy):
        raise InputError(
            f"This {type(policy).__name__} model was trained under VecNormalize or another "
            "observation wrapper, but has no VecNormalize env. Load it with "
            "env=VecNormalize.load(path, venv), or pass vec_env_wrapper=. With norm_obs=False, "
            "pass model.policy."
        )


def _build_space_error(kind: str, actual: Any, expected: Any) -> InputError:
    actual, expected = (
        f"a Box of shape {space.shape} in [{space.low.min():g}, {space.high.max():g}]"
        if isinstance(space, Box)
        else space
        for space in (actual, expected)
    )
    return InputError(
        f"The policy's {kind} space is {actual}, but the env's is {expected}. Pass the env "
        "arguments that it was trained with, and its wrappers as env_wrapper= or vec_env_wrapper=."
    )


def _was_normalized(model: BaseAlgorithm) -> bool:
    """Detect a model that was trained under ``VecNormalize``.

    SB3 saves the last observation with a model, but not the statistics. An on-policy model also
    has ``_last_original_obs``, if and only if it was trained under ``VecNormalize``. For other
    models, the evidence is a last observation outside the bounds of the observation space.
    """
    if isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None:
        return True
    space = model.observation_space
    if model._last_obs is None or not isinstance(space, Box):
        return False
    observations = np.asarray(model._last_obs)
    excess = np.abs(observations - observations.clip(space.low, space.high))
    return bool(excess.max() > BOUNDS_TOLERANCE)
