"""The non-learning rules of the glimpse envs, and the rollouts that collect their glimpses."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backbone.glimpse_classifier import GlimpseEpisodes
from ..env.glimpse.actions import Actions
from ..env.glimpse.core import GlimpseCore

# It exceeds any difference between two previews, so that unread positions come first.
COVERAGE_PENALTY = 1000.0


class Rollout(NamedTuple):
    """Finished episodes, with each one's cost and fraction read, (episodes,)."""

    episodes: GlimpseEpisodes
    costs: np.ndarray
    fractions_read: np.ndarray


# The indices of a position, a width and a modality; each is (episodes,), or a scalar for all.
Read = tuple[np.ndarray | int, np.ndarray | int, np.ndarray | int]
# Returns the read of a step, given the core, that step and each episode's number of glimpses.
Rule = Callable[[GlimpseCore, int, np.ndarray], Read]


def build_rules(core: GlimpseCore, rng: np.random.Generator) -> dict[str, list[Rule]]:
    """Return the variants of each control whose rule needs no labels."""
    widths, layout = range(core.codec.width_count), core.layout
    rules: dict[str, list[Rule]] = {
        "random": [partial(select_random, rng, width) for width in widths],
        "evenly-spaced": [partial(select_evenly_spaced, width) for width in widths],
    }
    if row_count := layout.preview_rows:
        weights = np.unique(np.vstack([np.ones(row_count), np.eye(row_count)]), axis=0)
        rules["greedy"] = [
            partial(select_greedy, row, width) for row in weights for width in widths
        ]
    return rules


def select_random(
    rng: np.random.Generator, width: int, core: GlimpseCore, step: int, counts: np.ndarray
) -> Read:
    """Select a random modality and an unread position; if causal, one in each equal part."""
    modality = rng.integers(core.codec.modality_count, size=len(counts))
    if core.rules.causal:
        fractions = np.minimum(step + rng.random(len(counts)), counts - 1e-9) / counts
        return (fractions * core.rules.positions).astype(np.int64), width, modality
    coverage = core.layout.split(core.observations).coverage[np.arange(len(counts)), modality]
    return (rng.random(coverage.shape) - COVERAGE_PENALTY * coverage).argmax(1), width, modality


def select_evenly_spaced(width: int, core: GlimpseCore, step: int, counts: np.ndarray) -> Read:
    """Select the middle of each of ``counts`` equal parts, and the modalities in turn."""
    fractions = np.minimum(step + 0.5, counts - 0.5) / counts
    positions = (fractions * core.rules.positions).astype(np.int64)
    return positions, width, step % core.codec.modality_count


def select_greedy(
    weights: np.ndarray, width: int, core: GlimpseCore, _step: int, counts: np.ndarray
) -> Read:
    """Select the unread window with the largest preview, under the modalities' ``weights``."""
    observation = core.layout.split(core.observations)
    if core.rules.choose_modality:
        scores = np.where(weights[:, None] > 0, observation.preview, -np.inf)
    else:
        scores = (weights @ observation.preview)[:, None]
    best = (scores - COVERAGE_PENALTY * observation.coverage).reshape(len(counts), -1).argmax(1)
    modality, position = np.divmod(best, core.rules.positions)
    return position, width, modality


def select_fixed(reads: list[Read], core: GlimpseCore, step: int, counts: np.ndarray) -> Read:
    """Select the first ``counts`` of ``reads``; if causal, in the order of their positions."""
    table = np.array(reads)
    indices = np.full(len(counts), min(step, len(reads) - 1))
    if core.rules.causal:
        is_unused = np.arange(len(reads)) >= counts[:, None]
        indices = np.where(is_unused, np.inf, table[:, 0]).argsort(kind="stable")[:, indices[0]]
    position, width, modality = table[indices].T
    return position, width, modality


def read_by_rule(
    rule: Rule, counts: np.ndarray | int, core: GlimpseCore, recordings: np.ndarray
) -> Rollout:
    """Take ``counts`` glimpses of each of ``recordings``, selected by ``rule``."""
    counts = np.broadcast_to(counts, recordings.shape)

    def get_actions(step: int) -> Actions:
        return Actions(*rule(core, step, counts), step >= counts, 0)  # type: ignore[arg-type]

    return _run_episodes(core, recordings, get_actions)


def read_known_locations(core: GlimpseCore, recordings: np.ndarray) -> Rollout:
    """Take the glimpses of the task's oracle."""
    return _run_episodes(core, recordings, lambda _step: core.get_oracle_actions())


def read_everything(rng: np.random.Generator, core: GlimpseCore, recordings: np.ndarray) -> Rollout:
    """Cover each of ``recordings`` with the widest glimpses, whatever the budget.

    They are in random order, so that the classifier's loss on prefixes favours no position.
    """
    data, width = core.data, core.layout.width
    lengths = data.length[recordings, None]
    counts = -(-lengths // width)
    steps = np.arange(counts.max())
    order = (rng.random((len(recordings), len(steps))) + (steps >= counts)).argsort(axis=1)
    starts = np.minimum(order * width, np.maximum(lengths - width, 0))
    bins = starts[..., None] + np.arange(width)
    is_inside = bins < lengths[..., None]
    rows = data.first[recordings, None, None] + bins * is_inside
    values = _mask_values(core, data.values[rows], data.mask[rows] & is_inside[..., None])
    positions = (starts / np.maximum(lengths - width, 1)).astype(np.float32)
    episodes = GlimpseEpisodes(values, positions, counts[:, 0], data.targets[recordings])
    return Rollout(episodes, core.compute_full_cost()[recordings], np.ones(len(recordings)))


def _run_episodes(
    core: GlimpseCore, recordings: np.ndarray, get_actions: Callable[[int], Actions]
) -> Rollout:
    """Step ``core`` itself, so that a control has an agent's rules and costs."""
    layout, shape = core.layout, (len(recordings), core.rules.max_glimpses)
    values = np.zeros((*shape, layout.width, layout.channel_count), np.float32)
    positions, totals = np.zeros(shape, np.float32), np.zeros((2, len(recordings)))
    core.start(recordings)
    for step in range(shape[1] + 1):
        result = core.apply(get_actions(step))
        for total, key in zip(totals, ("total_cost", "fraction_read"), strict=True):
            np.copyto(total, result.final_info.get(key, 0), where=result.terminated)
        if core.done.all():
            break
        glimpse = layout.split(result.observations)
        values[:, step] = _mask_values(core, glimpse.values[:, 0], glimpse.mask[:, 0] > 0)
        positions[:, step] = (glimpse.position[:, 0] + 1) / 2
    labels = core.data.targets[recordings]
    return Rollout(GlimpseEpisodes(values, positions, core.glimpse_counts, labels), *totals)


def _mask_values(core: GlimpseCore, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return ``values`` (..., channels) with NaN where ``mask`` (..., modalities) is False."""
    is_known = mask.repeat(np.diff(core.data.modality_bounds), axis=-1)
    return np.where(is_known, values, np.float32("nan"))
