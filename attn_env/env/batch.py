"""The interface between a batched core and its adapters, and the helpers that both use."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Space
from numpy.typing import ArrayLike

from ..errors import InputError
from ..formatting import format_names

METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 2}

# Each key's values, with one row per slot.
BatchInfo = dict[str, np.ndarray]


class StepResult(NamedTuple):
    """The result of one step in every slot of a batch."""

    observations: np.ndarray  # (slots, observation size)
    rewards: np.ndarray  # (slots,)
    terminated: np.ndarray  # (slots,), whether the episode ended in this step
    info: BatchInfo
    final_info: BatchInfo  # valid where `terminated`; empty if no episode ended


class Core(Protocol):
    """The dynamics of a batch of episodes. The adapters add seeding and automatic resets."""

    @property
    def observation_space(self) -> Space: ...

    @property
    def action_space(self) -> Space: ...

    @property
    def render_mode(self) -> str | None: ...

    @property
    def done(self) -> np.ndarray:
        """Whether each slot's episode has ended, (slots,)."""

    @property
    def observations(self) -> np.ndarray:
        """A copy of the current observations, (slots, observation size)."""

    def parse_reset_options(self, options: Mapping[str, Any] | None) -> Any:
        """Validate one slot's ``options``, and return its selection, or None for no selection."""

    def reset(
        self,
        generators: Sequence[np.random.Generator],
        selections: Sequence[Any] = (),
        slots: np.ndarray | None = None,
    ) -> tuple[np.ndarray, BatchInfo]:
        """Start one episode per generator, and return the observations and info of those only.

        :param generators: each slot's generator, so that its episodes depend on its seed only
        :param selections: each slot's result of ``parse_reset_options``, if there are options
        :param slots: the indices of the slots to reset; None starts a new batch
        """

    def step(self, actions: np.ndarray) -> StepResult:
        """Apply one action per slot. A slot whose episode has ended ignores its action."""

    def render(self, slot: int) -> np.ndarray | None:
        """Return the episode in ``slot`` as an RGB image, or None without a ``render_mode``."""


def validate_render_mode(render_mode: str | None) -> str | None:
    """Return ``render_mode``; raise unless the cores support it."""
    if render_mode not in (None, "rgb_array"):
        raise InputError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
    return render_mode


def validate_reset_options(
    options: Mapping[str, Any] | None, names: Sequence[str]
) -> Mapping[str, Any]:
    """Return ``options``, or an empty mapping for None; raise for a key outside ``names``."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise InputError(f"The reset options must be a dict or None, not {options!r}.")
    if unknown := [key for key in options if key not in names]:
        raise InputError(
            f"Unknown reset option {format_names(unknown)}; this env takes {format_names(names)}."
        )
    return options


def split_info(info: BatchInfo) -> list[dict[str, Any]]:
    """Convert ``info`` to one dictionary per slot, of Python scalars and copied arrays."""
    columns = [column.tolist() if column.ndim == 1 else column.copy() for column in info.values()]
    rows = zip(*columns, strict=True)
    return list(map(dict, map(zip, repeat(tuple(info)), rows)))


def select_rows(info: BatchInfo, slots: np.ndarray) -> BatchInfo:
    """Return the rows ``slots`` of each column of ``info``."""
    return {key: column[slots] for key, column in info.items()}


def reset_slots(
    core: Core,
    generators: Sequence[np.random.Generator],
    slots: np.ndarray,
    selection: Any = None,
) -> tuple[np.ndarray, BatchInfo]:
    """Reset the ``slots`` (indices) of ``core``, each with its own one of ``generators``."""
    return core.reset(
        [generators[slot] for slot in slots.tolist()],
        () if selection is None else [selection] * len(slots),
        None if len(slots) == len(generators) else slots,
    )


def spawn_generators(num_envs: int) -> list[np.random.Generator]:
    """Validate ``num_envs``, and return an unseeded generator for each slot."""
    if not isinstance(num_envs, Integral) or num_envs < 1:
        raise InputError(f"num_envs must be a positive integer, not {num_envs!r}.")
    return np.random.default_rng().spawn(int(num_envs))


def reseed_generators(
    generators: Sequence[np.random.Generator], seeds: Sequence[int | None]
) -> list[np.random.Generator]:
    """Replace each generator whose seed is not None, seeding it as ``gymnasium.Env`` does."""
    if len(seeds) != len(generators):
        raise InputError(f"Expected {len(generators)} seeds, one per slot; got {len(seeds)}.")
    return [
        rng if seed is None else np.random.default_rng(seed)
        for rng, seed in zip(generators, seeds, strict=True)
    ]


def quantize_actions(actions: np.ndarray, choice_count: int | np.ndarray) -> np.ndarray:
    """Clip ``actions`` to [-1, 1], and quantise them into ``choice_count`` equal intervals."""
    positions = (np.maximum(actions, -1) + 1) * (choice_count / 2)
    return np.minimum(positions, choice_count - 1).astype(np.int64)


def dequantize_actions(indices: np.ndarray, choice_count: int | np.ndarray) -> np.ndarray:
    """Return the midpoint of the interval of [-1, 1] that selects each of ``indices``."""
    return ((indices + 0.5) / (choice_count / 2) - 1).astype(np.float32)


def validate_discrete_actions(actions: np.ndarray, choice_count: int | np.ndarray) -> np.ndarray:
    """Return ``actions``; raise unless they are integers from 0 to ``choice_count`` - 1."""
    if actions.dtype.kind not in "iub" or (actions.astype(np.uint64) >= choice_count).any():
        raise InputError(
            f"An action must be an integer from 0 to {choice_count - 1}, not {actions}."
        )
    return actions


def convert_discrete_actions(actions: ArrayLike, start_count: int, space: Space) -> np.ndarray:
    """Convert integer ``actions`` (...) to actions of the Box ``space``, (..., windows)."""
    starts = validate_discrete_actions(np.asarray(actions), start_count)
    return np.repeat(dequantize_actions(starts, start_count)[..., None], space.shape or 1, axis=-1)
