"""The built-in tasks, the registration of others, and the resolution of an env's id.

``import attn_env`` imports this module, so it must not import torch.
"""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

from ..errors import InputError
from ..formatting import format_names, suggest_name

if TYPE_CHECKING:
    from ..data.study import Study


@dataclass(frozen=True)
class TaskSpec:
    """A built-in task over tiles.

    :param data: the name of its simulated study
    :param settings: the shipped backbone's settings that differ from the defaults
    """

    data: str
    settings: Mapping[str, Any]

    # Whether a backbone trained on `data` would fail, so that agents need the shipped one.
    needs_shipped_backbone: ClassVar[bool] = False

    @property
    def backbone(self) -> Path:
        """The directory of the shipped backbone."""
        return Path(__file__).parent / f"{self.data.replace('-', '_')}_backbone"

    def load_pretraining_study(self) -> Study:
        """Return the recordings that the shipped backbone was trained on."""
        from ..data.splits import select_split
        from ..sources import load_study

        return select_split(load_study(self.data), "train")


class CueTaskSpec(TaskSpec):
    """The cue task, in which the distractors make every single window uninformative."""

    needs_shipped_backbone = True

    def load_pretraining_study(self) -> Study:
        """Return trials of other participants, without distractors."""
        from ..simulators.trials import simulate_cued

        return simulate_cued(distractors=False, seed=1)


# Six-second trials, two glimpses, and a classifier that receives the attended bins only.
TRIAL_SETTINGS = {
    "encoder": "pointwise",
    "pooled": False,
    "steps": 2,
    "windows": 1,
    "bin_seconds": 0.1,
    "tile": 60,
    "window": 10,
}
DEFAULT_TASK = "MazeAttn-v0"
TASKS = {
    DEFAULT_TASK: TaskSpec("maze-sim", {}),
    "CueAttn-v0": CueTaskSpec("cue-sim", TRIAL_SETTINGS | {"recall_weight": 1.0}),
    "RareAttn-v0": TaskSpec("rare-sim", TRIAL_SETTINGS),
}
STUDY_TASK = "Glimpse-v0"
# The arguments of each simulated glimpse task. Its simulator supplies the sizes and the cost.
GLIMPSE_TASKS: dict[str, dict[str, Any]] = {
    "MazeSearch-v0": {"data": "maze-search", "preview": True},
    "CueChain-v0": {"data": "cue-chain"},
    "SensorChoice-v0": {"data": "sensor-choice", "choose_modality": True},
    "EarlyDecision-v0": {"data": "early-decision", "causal": True},
}
ADAPTER_MODULE = "attn_env.env.gymnasium_envs"


class ResolvedEnv(NamedTuple):
    """A registered env: its id without a module, its registered arguments, and its family."""

    id: str
    arguments: dict[str, Any]
    is_glimpse: bool


def get_task_spec(env_id: str) -> TaskSpec:
    """Return the task registered as ``env_id``, which may have the prefix ``attn_env:``."""
    if (spec := TASKS.get(env_id.removeprefix("attn_env:"))) is None:
        raise InputError(f"There is no env {env_id!r}; there are {format_names(TASKS)}.")
    return spec


def register_task(id: str, data: Any, **env_arguments: Any) -> None:
    """Register a task with Gymnasium, for ``make``, ``make_vec``, ``AttentionVecEnv`` and commands.

    Another process finds it as ``module:id``, if importing that module registers it.

    :param id: such as ``MyTask-v0``
    :param data: a path or name as for ``--data``, a ``Study``, or a function from a seed to one
    :param env_arguments: the arguments of ``GlimpseEnv``, or with ``backbone`` of ``AttentionEnv``
    """
    if id in (*TASKS, *GLIMPSE_TASKS, STUDY_TASK):
        raise InputError(f"{id!r} is a built-in env; choose another id.")
    family = "Attention" if "backbone" in env_arguments else "Glimpse"
    _validate_arguments(id, load_env_creator(f"{ADAPTER_MODULE}:{family}Env"), env_arguments)
    _register(id, family, {"data": data, **env_arguments})


def register_envs() -> None:
    """Register the built-in envs with Gymnasium."""
    for env_id in TASKS:
        _register(env_id, "Attention", {"task": env_id})
    for env_id, arguments in GLIMPSE_TASKS.items():
        _register(env_id, "Glimpse", arguments)
    _register(STUDY_TASK, "Glimpse", {})


def resolve_env(env_id: str) -> ResolvedEnv:
    """Look up ``Id`` or ``module:Id`` in Gymnasium's registry; raise unless it is one of our envs.

    The module is imported, also from the working directory.
    """
    module, _, name = env_id.rpartition(":")
    if module:
        if module != "attn_env" and (directory := str(Path.cwd())) not in sys.path:
            sys.path.append(directory)
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            raise InputError(f"The env {env_id!r} cannot be imported: {error}.") from error
    if (spec := gymnasium.registry.get(name)) is None:
        names = [key for key, spec in gymnasium.registry.items() if _is_adapter(spec.entry_point)]
        raise InputError(
            f"There is no env {name!r}; {suggest_name(name, names)} An env that your own module "
            "registers is named module:Id."
        )
    env_class = _load_env_class(name)
    if not _is_adapter(env_class) or spec.additional_wrappers or spec.max_episode_steps:
        raise InputError(
            f"{name!r} must be registered by attn_env.register_task, or on GlimpseEnv or "
            f"AttentionEnv of {ADAPTER_MODULE}, without wrappers or max_episode_steps: a batch "
            "runs their core alone."
        )
    return ResolvedEnv(name, dict(spec.kwargs), env_class.is_glimpse)


def make_core(task: Any, **arguments: Any) -> Any:
    """Return the batched core of an env.

    :param task: an id as for :func:`resolve_env`, a ``Task``, or a ``Core``, which is returned
    :param arguments: override the registered arguments
    """
    if hasattr(task, "step"):
        if arguments:
            raise InputError(f"{format_names(arguments)} cannot be set when task is a core.")
        return task
    if not isinstance(task, str):
        task, arguments = DEFAULT_TASK, {"task": task, **arguments}
    resolved = resolve_env(task)
    env_class, arguments = _load_env_class(resolved.id), resolved.arguments | arguments
    _validate_arguments(resolved.id, env_class, arguments)
    return env_class(**arguments).core


def _register(env_id: str, family: str, arguments: dict[str, Any]) -> None:
    gymnasium.register(
        env_id,
        entry_point=f"{ADAPTER_MODULE}:{family}Env",
        vector_entry_point=f"attn_env.env.vector_envs:{family}VectorEnv",
        kwargs=arguments,
    )


def _is_adapter(entry_point: Any) -> bool:
    """Return whether ``entry_point`` names one of our env classes, or inherits its dynamics."""
    if isinstance(entry_point, str):
        return entry_point in (f"{ADAPTER_MODULE}:AttentionEnv", f"{ADAPTER_MODULE}:GlimpseEnv")
    methods = [getattr(entry_point, name, None) for name in ("reset", "step")]
    return all(getattr(method, "__module__", None) == ADAPTER_MODULE for method in methods)


def _load_env_class(env_id: str) -> Any:
    entry_point = gymnasium.registry[env_id].entry_point
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _validate_arguments(env_id: str, env_class: Any, arguments: Mapping[str, Any]) -> None:
    signature = inspect.signature(env_class)
    try:
        signature.bind_partial(**arguments)
    except TypeError as error:
        name = next(name for name in arguments if name not in signature.parameters)
        raise InputError(
            f"{env_id} has no argument {name!r}; {suggest_name(name, signature.parameters)}"
        ) from error
