"""Resolution of the envs' ``task``, ``data``, ``backbone`` and ``split`` arguments."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from ..backbone.episodes import Episodes, RandomSelector
from ..backbone.evidence import UNCERTAINTIES, Uncertainty
from ..backbone.network import Backbone
from ..data.splits import select_split
from ..data.study import Recording, Study
from ..data.tiles import KnownPatterns, TileSampler
from ..errors import InputError
from ..formatting import format_names
from ..sources import load_study
from .registration import DEFAULT_TASK, get_task_spec

LEVERAGE_BIN_COUNT = 30_000
# A replaced source of uncertainty counts this many batches, drawn from the states of so many tiles.
UNCERTAINTY_UPDATE_COUNT, UNCERTAINTY_TILE_COUNT = 500, 512


class Recordings(Protocol):
    """A data source: an iterable of labelled recordings. The env iterates over it once."""

    def __iter__(self) -> Iterator[Recording]: ...


@dataclass(frozen=True)
class Task:
    """A labelled study, a backbone, and a sampler of the tiles preprocessed for that backbone."""

    study: Study
    backbone: Backbone
    sampler: TileSampler

    @classmethod
    def from_study(cls, study: Study, backbone: Backbone) -> Task:
        """Preprocess ``study`` for ``backbone``."""
        spec = backbone.spec
        return cls(study, backbone, TileSampler(spec.prepare(study), spec.encode_labels(study)))

    def fit_window_uncertainty(self) -> None:
        """Fit the backbone's window uncertainty to a fixed sample of this task's tiles."""
        binned = self.sampler.binned
        tile_count = min(LEVERAGE_BIN_COUNT, 4 * len(binned.time)) // binned.lengths.tile + 1
        tiles = self.sampler.sample_tiles(np.random.default_rng(0).random((tile_count, 2)))
        self.backbone.fit_leverage(binned.gather_values(tiles))

    @torch.no_grad()
    def replace_uncertainty(
        self, uncertainty: str | Callable[[int], Uncertainty], training: Task
    ) -> Task:
        """Return a task whose backbone shares this one's weights, with another uncertainty.

        :param uncertainty: a registered name, or a constructor that takes the state's dimension
        :param training: the task on whose tiles the new source counts states, after random glimpses
        """
        backbone = copy.copy(self.backbone)
        backbone._modules = dict(backbone._modules)
        settings, rng = backbone.spec.settings, np.random.default_rng(0)
        tiles = training.sampler.sample_tiles(rng.random((UNCERTAINTY_TILE_COUNT, 2)))
        episodes = Episodes.from_tiles(backbone, training.sampler.binned.gather_values(tiles))
        episodes.finish(RandomSelector())
        states = torch.stack(episodes.states, dim=1)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            build = UNCERTAINTIES[uncertainty] if isinstance(uncertainty, str) else uncertainty
            backbone.evidence = build(settings.width)
            backbone.to(backbone.device)
            for rows in rng.integers(len(tiles), size=(UNCERTAINTY_UPDATE_COUNT, settings.batch)):
                backbone.evidence.count(states[rows].flatten(0, 1))
        return replace(self, backbone=backbone.train(backbone.training))

    @cached_property
    def patterns(self) -> KnownPatterns:
        """The study's annotated patterns, in bins."""
        return KnownPatterns(self.study, self.sampler.binned)


def make_task(
    task: Task | str = DEFAULT_TASK,
    data: Recordings | str | Path | None = None,
    backbone: Backbone | str | Path | None = None,
    split: str = "train",
    uncertainty: str | Callable[[int], Uncertainty] | None = None,
) -> Task:
    """Build a registered task, optionally with other data or another backbone.

    :param task: an env id, or a ``Task``, which is returned unchanged
    :param data: replaces the task's simulated study
    :param backbone: replaces the shipped backbone; a ``Backbone``, or its or a run's directory
    :param split: the participants to use: "train", "held-out" or "all"
    :param uncertainty: replaces the backbone's source of uncertainty; it is never fitted to the
        held-out split
    """
    if uncertainty is not None:
        data = data if data is None or isinstance(data, str | Path) else load_study(data)
        result = make_task(task, data, backbone, split)
        training = make_task(task, data, backbone) if split == "held-out" else result
        return result.replace_uncertainty(uncertainty, training)
    if isinstance(task, Task):
        if data is not None or backbone is not None or split != "train":
            raise InputError("data, backbone and split cannot be set when task is a Task instance.")
        return task

    spec = get_task_spec(task)
    if backbone is None and data in (None, spec.data):
        study, sampler = _load_default_data(task, split)
        return Task(study, Backbone.load(spec.backbone), sampler)

    study = select_split(load_study(spec.data if data is None else data), split)
    if backbone is None and not study.simulated:
        raise InputError(
            "The shipped backbone was trained on simulated data only. With other data, also pass "
            "backbone=attn_env.pretrain(data), or the directory of a saved backbone."
        )
    if not isinstance(backbone, Backbone):
        backbone = Backbone.load(backbone or spec.backbone)
    if split == "held-out" and (leaked := backbone.spec.find_training_recordings(study)):
        raise InputError(
            f"The recordings {format_names(leaked)} are not held out: this backbone was trained "
            "on them. Use attn_env.pretrain(data), or pass unseen recordings with split='all'."
        )
    return Task.from_study(study, backbone)


@cache
def _load_default_data(env_id: str, split: str) -> tuple[Study, TileSampler]:
    """Share the data between envs. The backbone is not shared, since a user may train it."""
    task = make_task(env_id, backbone=get_task_spec(env_id).backbone, split=split)
    return task.study, task.sampler
