"""The episodes, measures and controls of the envs over tiles."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..backbone.episodes import (
    Episodes,
    RandomSelector,
    WindowSelector,
    select_greedy,
    select_most_salient,
)
from ..backbone.runtime import use_exact_kernels, use_threads
from ..data.tiles import Tiles
from ..env.task import Task
from ..stats.accuracy import compute_accuracy
from .results import VERSION, Score

EPISODE_COUNT = 2000
# Just enough to move the oracle on to a tile's second pattern.
ORACLE_COVERAGE_PENALTY = 0.25


def build_episode_generators(seed: int) -> list[np.random.Generator]:
    """Return the generator of each episode of ``seed``. A reset draws two numbers from it."""
    streams = (np.random.PCG64([seed, VERSION]) for _ in range(EPISODE_COUNT))
    return [np.random.Generator(stream.advance(2 * i)) for i, stream in enumerate(streams)]


def sample_tiles(task: Task, seed: int) -> Tiles:
    """Return the tiles that an env samples with :func:`build_episode_generators`."""
    uniforms = np.random.default_rng([seed, VERSION]).random((EPISODE_COUNT, 2))
    return task.sampler.sample_tiles(uniforms)


def score_tile_episodes(
    task: Task, tiles: Tiles, starts: np.ndarray, is_correct: np.ndarray
) -> Score:
    """Score the window ``starts`` (tiles, steps, windows) and the answers ``is_correct``."""
    labels, groups = task.sampler.targets[tiles.recording], task.study.groups[tiles.recording]
    accuracy = compute_accuracy(labels, np.where(is_correct, labels, -1), groups)
    measures = {"accuracy": accuracy.balanced_accuracy}
    patterns = task.patterns.find_in_tiles(tiles)
    if patterns.has_pattern.any():
        hits = np.take_along_axis(patterns.compute_hits()[:, None], starts, axis=2)
        measures["hit rate"] = float(hits[patterns.has_pattern].mean())
        recalls = patterns.compute_recall_by_kind(starts)
        measures |= {f"found: {kind}": recall for kind, recall in recalls.items()}
    return Score(accuracy, measures)


@torch.no_grad()
def score_tile_controls(task: Task, seed: int) -> dict[str, Score]:
    """Score the controls, and the oracle if patterns are known, on the episodes of ``seed``."""
    tiles = sample_tiles(task, seed)
    selectors: dict[str, WindowSelector] = {
        "random": RandomSelector(seed),
        "most salient": select_most_salient,
        "greedy": select_greedy,
    }
    if (patterns := task.patterns.find_in_tiles(tiles)).has_pattern.any():
        coverage = torch.as_tensor(patterns.compute_max_coverage(), device=task.backbone.device)
        selectors["oracle"] = partial(_select_known_patterns, coverage)
    scores = {}
    with use_threads(1), use_exact_kernels():
        encoded = task.backbone.encode(task.sampler.binned.gather_values(tiles))
        for name, selector in selectors.items():
            episodes = Episodes(task.backbone, encoded)
            episodes.finish(selector)
            starts = torch.stack(episodes.glimpses, dim=1).cpu().numpy()
            predicted = episodes.compute_logits().argmax(-1).cpu().numpy()
            is_correct = predicted == task.sampler.targets[tiles.recording]
            scores[name] = score_tile_episodes(task, tiles, starts, is_correct)
    return scores


def _select_known_patterns(pattern_coverage: Tensor, episodes: Episodes) -> Tensor:
    """Select as the oracle, which knows ``pattern_coverage`` (tiles, starts) but not the class."""
    penalty = ORACLE_COVERAGE_PENALTY * episodes.compute_coverage()
    return episodes.select_best_window(pattern_coverage - penalty)
