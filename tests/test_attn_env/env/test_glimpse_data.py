"""The glimpse envs' splits, preprocessing and argument validation."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from helpers import make_recording, map_streams

from attn_env import InputError, Study, simulate_maze, simulate_narration, study_from_arrays
from attn_env.env.glimpse.data import Preprocessing
from attn_env.env.registration import make_core
from attn_env.env.tasks.loading import load_glimpse_data

DISJOINT_SPLITS = ("train", "validation", "held-out")


@pytest.mark.parametrize("source", ["study", "cue-chain", "maze-search"])
def test_splits_partition_the_participants(small_study, source):
    data = small_study if source == "study" else source
    train, validation, held_out, training_side, everything = (
        set(load_glimpse_data(data, split=split).participants)
        for split in (*DISJOINT_SPLITS, "train+validation", "all")
    )
    assert len(train) + len(validation) + len(held_out) == len(everything)
    assert (train | validation, training_side | held_out) == (training_side, everything)
    assert min(len(train), len(validation), len(held_out)) >= 2


def test_held_out_recordings_do_not_affect_the_preprocessing(small_study):
    held_out = load_glimpse_data(small_study, split="held-out")
    changed = map_streams(small_study, lambda s: replace(s, time=2 * s.time, values=9 * s.values))
    study = Study(
        other if recording.name in held_out.names else recording
        for recording, other in zip(small_study, changed, strict=True)
    )
    for split in DISJOINT_SPLITS:
        assert load_glimpse_data(study, split=split).preprocessing == held_out.preprocessing
    assert load_glimpse_data(study, split="all").preprocessing != held_out.preprocessing


def test_test_data_is_held_out_whole(small_study):
    train, test = small_study[:12], small_study[12:]
    assert load_glimpse_data(train, test, "held-out").names.tolist() == test.names
    assert load_glimpse_data(train, test, "train+validation").names.tolist() == train.names
    with pytest.warns(UserWarning, match="share the participant 'simulated-06'"):
        load_glimpse_data(train, small_study[11:], "held-out")
    with pytest.raises(InputError, match="test_data: The labels 'C' are not among"):
        load_glimpse_data(train, test.relabel(["C"] * 4), "held-out")


def test_bins_are_standardized_means_and_long_gaps_are_removed():
    time = np.concatenate([np.arange(8), 1000 + np.arange(4)])
    values = np.array([0, 2, 4, np.nan, np.nan, np.nan, 1, 1, 3, 5, 2, 2])
    study = Study(make_recording(time, values, name, label=name) for name in "ab")
    data = load_glimpse_data(study, split="all", bin_seconds=2)
    expected = (np.array([1, 4, np.nan, 1, 4, 2]) - np.nanmean(values)) / np.nanstd(values)
    stream = data.get_recording(1).streams["m"]
    np.testing.assert_allclose(stream.values[:, 0], expected, atol=1e-3)
    assert stream.time.tolist() == [0, 2, 4, 6, 1000, 1002]


def test_stored_preprocessing_packs_tokens_and_unlabelled_or_empty_recordings():
    study = simulate_narration(12).study
    data = load_glimpse_data(study, split="all")
    restored = Preprocessing.model_validate_json(data.preprocessing.model_dump_json())
    empty = replace(study[0], streams={}, tokens={}, label=None)
    packed = restored.pack(Study([*study, empty]))
    assert any(modality.endswith(".token") for modality in packed.channels)
    np.testing.assert_array_equal(packed.values[:-1], data.values)
    assert (packed.targets[-1], packed.length[-1], packed.mask[-1].any()) == (-1, 1, False)


def test_oracle_reads_the_patterns_of_a_study(small_study):
    core = make_core("Glimpse-v0", data=small_study, split="all", width=10, max_glimpses=5)
    core.start(np.arange(len(small_study)))
    while not core.done.all():
        info = core.apply(core.get_oracle_actions()).info
        np.testing.assert_array_equal(info["hit"], info["window_start"] >= 0)
    assert core.glimpse_counts.tolist() == [len(recording.patterns) for recording in small_study]
    unmarked = Study(replace(recording, patterns=()) for recording in small_study)
    assert not make_core("Glimpse-v0", data=unmarked).has_oracle


def test_default_sizes_do_not_grow_with_long_recordings():
    def get_sizes(length):
        values = np.random.default_rng(0).normal(size=(2, length))
        core = make_core("Glimpse-v0", data=study_from_arrays(values, [0, 1]), split="all")
        core.start([0])
        return core.layout, sum(array.nbytes for array in core.get_state().values())

    assert get_sizes(2000) == get_sizes(100_000)


def test_simulator_receives_seed_and_difficulty():
    difficulty = {"participants": 4, "recordings": 1}
    actual = load_glimpse_data(simulate_maze, split="all", data_seed=3, difficulty=difficulty)
    expected = load_glimpse_data(simulate_maze(seed=3, **difficulty), split="all")
    np.testing.assert_array_equal(actual.values, expected.values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": None}, "needs data"),
        ({"split": "test"}, "split must be one of"),
        ({"width": 0}, "widths=0"),
        ({"cost": float("nan")}, "cost=nan"),
        ({"min_glimpses": 9}, "min_glimpses=9 exceeds max_glimpses=4"),
        ({"causal": True, "preview": True}, "a preview shows the future"),
        ({"modality_costs": {"gaze": 1}}, "with the keys 'cue'"),
        ({"actions": "dict"}, "actions must be one of"),
        ({"difficulty": {"lenght": 2}}, "takes 'seed', 'chain_length'"),
        ({"difficulty": {"chain_length": 13}}, "chain_length must be an integer from 2 to 12"),
        ({"data": "maze-sim", "difficulty": {"noise": 1}}, "only if data is a simulator"),
        ({"test_data": "maze-sim"}, "only if data is a study"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        gym.make("CueChain-v0", **arguments)
