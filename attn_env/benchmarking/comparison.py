"""Score a policy on several tasks and seeds, beside the controls and upper bounds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import joblib

from ..backbone.network import export_weights
from ..env.inference import Policy
from ..env.registration import TASKS, make_core, resolve_env
from ..errors import InputError, prefix_errors
from .controls import score_controls
from .results import Benchmark, Score
from .rollouts import EnvWrapper, VecWrapper, score_policy

# The controls' scores by task checksum and seed, since each call compares with the same ones.
_CONTROL_SCORES: dict[tuple[str, int], dict[str, Score]] = {}


class TaskIdentity(NamedTuple):
    """A checksum of an env's data, rules and backbone, and whether that data is simulated."""

    checksum: str
    simulated: bool


def benchmark(
    policy: Policy | None = None,
    tasks: str | Iterable[str] = tuple(TASKS),
    seeds: Iterable[int] = (0, 1, 2),
    *,
    train: Callable[[str, int], Policy] | None = None,
    env_wrapper: EnvWrapper | None = None,
    vec_env_wrapper: VecWrapper | None = None,
    **env_arguments: Any,
) -> Benchmark:
    """Score a policy on episodes of held-out participants, beside controls and upper bounds.

    :param policy: anything with SB3's ``predict``, whose recurrent state is carried through an
        episode, or a function from a batch of observations to a batch of actions. A model's
        ``VecNormalize`` and ``VecFrameStack`` are applied. A bare ``model.policy`` has neither.
    :param tasks: one env id, or several; an id may be ``module:Id``
    :param seeds: each seeds the controls. On an env over tiles, it also samples the episodes.
    :param train: in place of ``policy``, a function that returns one for an env id and a seed,
        so that the intervals include the variance of training
    :param env_wrapper: applies the policy's Gymnasium wrappers to one env
    :param vec_env_wrapper: applies its SB3 wrappers to a ``VecEnv``, in place of the model's own
    :param env_arguments: arguments of each env, such as ``data`` or ``cost``
    """
    if (policy is None) == (train is None):
        raise InputError("Give either a policy, or train= to make one for each task and seed.")
    env_ids = [tasks] if isinstance(tasks, str) else list(tasks)
    env_ids = [env_id.removeprefix("attn_env:") for env_id in env_ids]
    validate_distinct("tasks", env_ids)
    seeds = parse_seeds(seeds)
    identities = {env_id: identify_task(env_id, env_arguments) for env_id in env_ids}
    scores = {}
    for env_id, (checksum, _) in identities.items():
        for seed in seeds:
            trained: Any = policy if train is None else train(env_id, seed)
            with prefix_errors(env_id):
                scores[env_id, "policy", seed] = score_policy(
                    trained, env_id, seed, env_arguments, env_wrapper, vec_env_wrapper
                )
            if (checksum, seed) not in _CONTROL_SCORES:
                _CONTROL_SCORES[checksum, seed] = score_controls(env_id, seed, env_arguments).scores
            for name, score in _CONTROL_SCORES[checksum, seed].items():
                scores[env_id, name, seed] = score
    return Benchmark.from_scores(scores, {key: task.simulated for key, task in identities.items()})


def identify_task(env_id: str, env_arguments: Mapping[str, Any]) -> TaskIdentity:
    """Build both sides of the env, which raises for invalid arguments or data, and hash them."""
    if "split" in env_arguments:
        raise InputError("split cannot be set: the benchmark scores the held-out split.")
    is_glimpse, parts, simulated = resolve_env(env_id).is_glimpse, [], True
    for split in ("train+validation" if is_glimpse else "train", "held-out"):
        core = make_core(env_id, **env_arguments, split=split)
        if is_glimpse:
            data = core.data
            parts += [core.rules.model_dump(), data.values, data.mask, data.first, data.length]
            parts += [data.targets, data.participants.tolist(), data.locations]
        else:
            data, sampler = core.task.study, core.task.sampler
            parts += [export_weights(core.backbone), core.backbone.spec.model_dump_json()]
            parts += [sampler.binned.values, sampler.targets, data.groups]
            parts += [recording.patterns for recording in data]
        simulated &= data.simulated
    return TaskIdentity(joblib.hash(parts), bool(simulated))


def parse_seeds(seeds: Iterable[int]) -> list[int]:
    """Return ``seeds`` as a list; raise unless they are distinct non-negative integers."""
    if isinstance(seeds, Iterable):
        seeds = list(seeds)
        if all(isinstance(seed, Integral) and seed >= 0 for seed in seeds):
            validate_distinct("seeds", seeds)
            return [int(seed) for seed in seeds]
    raise InputError(f"seeds must be a list of non-negative integers, not {seeds!r}.")


def validate_distinct(name: str, values: Sequence[Any]) -> None:
    """Raise if the argument ``name`` has no ``values``, or has one of them twice."""
    if not values or len(set(values)) < len(values):
        raise InputError(f"{name} must be non-empty and without duplicates, not {list(values)}.")
