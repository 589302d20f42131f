"""Resolution of the glimpse envs' ``data``, ``test_data`` and ``split`` arguments."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...data.splits import make_inner_folds, make_random_folds, split_groups
from ...data.study import Study
from ...errors import InputError, prefix_errors
from ...formatting import format_names
from ...sources import Data, load_study, run_simulator
from ..glimpse.data import GlimpseData, Preprocessing
from .cue_chain import simulate_cue_chain
from .early_decision import simulate_early_decision
from .maze_search import simulate_maze_search
from .sensor_choice import simulate_sensor_choice

SIMULATORS: dict[str, Callable[..., GlimpseData]] = {
    "maze-search": simulate_maze_search,
    "cue-chain": simulate_cue_chain,
    "sensor-choice": simulate_sensor_choice,
    "early-decision": simulate_early_decision,
}
SPLITS = ("train", "validation", "train+validation", "held-out", "all")

GlimpseSource = Data | GlimpseData | Callable[..., Data | GlimpseData]


def load_glimpse_data(
    data: GlimpseSource,
    test_data: Data | None = None,
    split: str = "train",
    data_seed: int = 0,
    difficulty: Mapping[str, Any] | None = None,
    bin_seconds: float | None = None,
) -> GlimpseData:
    """Return one split of ``data``. ``GlimpseEnv`` documents the parameters."""
    if split not in SPLITS:
        raise InputError(f"split must be one of {format_names(SPLITS)}, not {split!r}.")
    if isinstance(data, str):
        data = SIMULATORS.get(data, data)
    if callable(data):
        data = run_simulator(data, data_seed, difficulty or {})
    elif difficulty:
        raise InputError("difficulty applies only if data is a simulator: a function of a seed.")
    if not isinstance(data, GlimpseData):
        return _pack_split(load_study(data), test_data, split, bin_seconds)
    if test_data is not None or bin_seconds is not None:
        raise InputError("test_data and bin_seconds apply only if data is a study.")
    if split == "all":
        return data
    training_side, held_out = _split_participants(data)
    if split in ("train", "validation"):
        return _split_participants(training_side)[split == "validation"]
    return held_out if split == "held-out" else training_side


def _split_participants(data: GlimpseData) -> tuple[GlimpseData, GlimpseData]:
    train, test = split_groups(data.targets, data.participants.astype(str), seed=0)[0]
    return data.select(train), data.select(test)


def _pack_split(
    study: Study, test_data: Data | None, split: str, bin_seconds: float | None
) -> GlimpseData:
    """Fit the preprocessing to the recordings that are not held out, and pack ``split``."""
    if split == "all":
        if test_data is not None:
            raise InputError("split='all' holds nothing out, so test_data must be None.")
        return Preprocessing.fit(study, bin_seconds).pack(study)
    if test_data is None:
        training_side, held_out = (study[indices] for indices in make_random_folds(study)[0])
    else:
        training_side = study
    preprocessing = Preprocessing.fit(training_side, bin_seconds)
    if split == "train+validation":
        return preprocessing.pack(training_side)
    if split != "held-out":
        indices = make_inner_folds(training_side, seed=0)[0][split == "validation"]
        return preprocessing.pack(training_side[indices])
    if test_data is None:
        return preprocessing.pack(held_out)
    with prefix_errors("test_data"):
        held_out = load_study(test_data)
        packed = preprocessing.pack(held_out.relabel(held_out.labels))
    shared = np.intersect1d(study.groups, held_out.groups)
    if len(shared) and study.has_groups and study.hold_out_by != "recording":
        warnings.warn(
            f"data and test_data share the {study.hold_out_by} {format_names(shared)}, so "
            "held-out scores are optimistic.",
            stacklevel=4,
        )
    return packed
