"""The terms that sum to the env's reward."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ..backbone.episodes import Episodes
from ..backbone.network import Backbone, EncodedTiles, average_valid_starts, sum_windows
from ..errors import InputError
from ..registry import Registry
from .spaces import Observation

RESERVED_INFO_KEYS = (
    "window_starts",
    "has_pattern",
    "hit",
    "at_edge",
    "uncertainty",
    "is_success",
    "episode",
)


class GroundTruth(NamedTuple):
    """Label-dependent values of a batch of episodes: visible to rewards, hidden from the agent."""

    targets: Tensor  # (tiles,), class indices
    window_gains: Tensor  # (tiles, starts), true-class probability relative to the tile's mean

    @classmethod
    def from_targets(cls, backbone: Backbone, encoded: EncodedTiles, targets: Tensor) -> Self:
        """Compute the window gains of ``encoded`` for the class indices ``targets`` (tiles,).

        The softmax is taken per bin. Taken per window, it would saturate on any overlap with a
        pattern, and reward the pattern's edge as much as its centre.
        """
        logits = encoded.bin_logits.permute(2, 0, 1) - backbone.median_logits[:, None, None]
        tile_indices = torch.arange(len(targets), device=targets.device)
        above_chance = logits.softmax(0)[targets, tile_indices] - 1 / len(logits)
        window = backbone.spec.lengths.window
        window_means = sum_windows(above_chance * encoded.mask, window) / window
        return cls(targets, window_means - average_valid_starts(window_means, encoded.valid_starts))


class Look(NamedTuple):
    """The glimpse that was just taken in every episode of a batch: a reward term's argument."""

    episodes: Episodes
    starts: Tensor  # (tiles, windows)
    before: Observation
    after: Observation
    truth: GroundTruth
    bonus_weight: float


class RewardTerm(Protocol):
    """A function from a glimpse to each episode's reward, (tiles,), without side effects."""

    __name__: str

    def __call__(self, glimpse: Look, /) -> Tensor: ...


def compute_correctness(glimpse: Look) -> Tensor:
    """Return 1 after the last glimpse if the classifier is correct, and otherwise 0."""
    if not glimpse.episodes.done:
        return torch.zeros_like(glimpse.truth.targets)
    return (glimpse.episodes.compute_logits().argmax(-1) == glimpse.truth.targets).float()


def compute_gain(glimpse: Look) -> Tensor:
    """Return the selected windows' mean gain, each weighted by its uncovered fraction."""
    gains = glimpse.truth.window_gains
    uncovered_gains = gains.addcmul(gains, glimpse.before.coverage, value=-1)
    return uncovered_gains.gather(1, glimpse.starts).mean(1)


def compute_bonus(glimpse: Look) -> Tensor:
    """Return ``bonus_weight`` / T times the new state's uncertainty.

    If the env observes the windows' uncertainty, the selected windows' mean novelty replaces it.
    """
    weight = glimpse.bonus_weight / glimpse.episodes.backbone.spec.settings.steps
    before = glimpse.before
    if not before.window_uncertainty.shape[1]:
        return glimpse.after.uncertainty.view(-1) * weight
    return before.compute_novelty().gather(1, glimpse.starts).mean(1) * weight


REWARDS = Registry[RewardTerm](
    "reward term",
    "attn_env.rewards",
    {"correctness": compute_correctness, "gain": compute_gain, "bonus": compute_bonus},
)


def resolve_reward_terms(rewards: Iterable[str | RewardTerm]) -> dict[str, RewardTerm]:
    """Map each of ``rewards`` to its key in ``info``: the registered or the function's name."""
    if isinstance(rewards, str):
        raise InputError(f"rewards must be a list of terms, such as [{rewards!r}].")
    terms: dict[str, RewardTerm] = {}
    for term in rewards:
        name = term if isinstance(term, str) else getattr(term, "__name__", type(term).__name__)
        if name in terms or name in RESERVED_INFO_KEYS:
            raise InputError(f"The reward term {name!r} needs a name that is not yet in info.")
        terms[name] = REWARDS[term] if isinstance(term, str) else term
    return terms
