"""The registered tasks, their shipped backbones and their simulators."""

import json
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import run_python
from stable_baselines3.common.env_checker import check_env as check_sb3_env

from attn_env import AttentionVecEnv, Backbone, simulate_cued, simulate_rare
from attn_env.backbone.episodes import Episodes
from attn_env.backbone.settings import BackboneSettings
from attn_env.env.registration import TASKS
from attn_env.env.task import make_task
from attn_env.simulators import trials

TRIAL_TASKS = ["CueAttn-v0", "RareAttn-v0"]


@pytest.mark.parametrize("env_id", TRIAL_TASKS)
def test_env_checkers_pass_without_warnings(env_id):
    env = gym.make(f"attn_env:{env_id}", split="held-out")
    check_env(env.unwrapped, skip_render_check=True)
    check_sb3_env(env)
    assert gym.make_vec(env_id, 2, split="held-out").single_action_space.shape == (1,)


@pytest.mark.parametrize("env_id", TASKS)
def test_shipped_backbone_has_task_settings_and_excludes_held_out_split(env_id):
    task = make_task(env_id, split="held-out")
    assert task.backbone.spec.settings == BackboneSettings(**TASKS[env_id].settings)
    assert not task.backbone.spec.find_training_recordings(task.study)


@pytest.mark.parametrize("env_id", TRIAL_TASKS)
@torch.no_grad()
def test_logits_depend_only_on_attended_bins(env_id):
    backbone = Backbone.load(TASKS[env_id].backbone)
    tiles = torch.randn(3, 60, 14, generator=torch.Generator().manual_seed(0))
    attended = [*range(5, 15), *range(30, 40)]
    tiles[1, attended] = tiles[0, attended]
    tiles[2, attended[:-1]] = tiles[0, attended[:-1]]
    episodes = Episodes.from_tiles(backbone, tiles)
    episodes.take_glimpses(torch.tensor([[[5], [30]]]).expand(3, -1, -1))
    first, same_windows, one_bin_differs = episodes.compute_logits()
    torch.testing.assert_close(same_windows, first)
    assert not torch.allclose(one_bin_differs, first, atol=1e-3)


def test_cued_trial_has_two_shakes_per_class_and_cue_indexes_the_true_one(monkeypatch):
    shakes = []
    monkeypatch.setattr(
        trials, "_add_oscillation", lambda _, start, sign, rng: shakes.append((start, sign))
    )
    study = simulate_cued(participants=4, trials=50)
    for recording, trial_shakes in zip(study, np.reshape(shakes, (-1, 4, 2)), strict=True):
        starts, signs = trial_shakes[trial_shakes[:, 0].argsort()].T
        assert sorted(signs) == [-1, -1, 1, 1]
        assert np.diff([0, *starts]).min() >= 1
        cued = int(recording.streams["touch"].values[0, 0] * 4)
        assert recording.patterns[0].start == starts[cued]
        assert signs[cued] == {"A": 1, "B": -1}[recording.label]


def test_rare_pattern_frequency_is_one_tenth():
    kinds = Counter(recording.patterns[0].kind for recording in simulate_rare(20, 30))
    assert kinds["rare"] == pytest.approx(60, abs=20)
    assert kinds["common"] == 600 - kinds["rare"]


def test_bonus_is_bounded_lower_after_training_and_higher_on_shifted_input():
    env = AttentionVecEnv(200, split="held-out", bonus_weight=0.5)
    env.seed(0)
    env.reset()
    sampler, backbone = env.core.task.sampler, env.core.backbone
    tiles = sampler.binned.gather_values(env.core.tiles)
    with torch.no_grad():
        in_distribution, shifted, extreme = (
            backbone.compute_uncertainty(Episodes.from_tiles(backbone, values).state)
            for values in (tiles, tiles + 3, tiles * 1e6)
        )
        untrained = Backbone(backbone.spec)
        initial = untrained.compute_uncertainty(Episodes.from_tiles(untrained, tiles).state)
    assert initial.min() > 0.99 > 10 * in_distribution.mean()
    assert shifted.mean() > 2 * in_distribution.mean()
    assert 0 < extreme.min() <= extreme.max() <= 1
    bonuses = [[info["bonus"] for info in env.step(np.zeros((200, 2)))[3]] for _ in range(5)]
    assert 0 < np.min(bonuses) < np.sum(bonuses, axis=0).max() <= 0.5


@pytest.mark.parametrize("env_id", TASKS)
def test_v0_rollouts_match_first_release(env_id):
    """The fixture was recorded with the first release. A change of behaviour needs a new id."""
    expected_episodes = json.loads(Path(__file__).with_name("v0_rollouts.json").read_text())[env_id]
    env, rng = gym.make(env_id), np.random.default_rng(0)
    for seed, expected in zip([7, None, None], expected_episodes, strict=True):
        _, info = env.reset(seed=seed)
        assert info["recording"] == expected["recording"]
        assert info["tile_start"] == pytest.approx(expected["tile_start"], abs=1e-4)
        for expected_reward in expected["rewards"]:
            observation, reward, terminated, *_ = env.step(
                rng.uniform(-1, 1, env.action_space.shape)
            )
            assert reward == pytest.approx(expected_reward, abs=1e-3)
        assert terminated
        np.testing.assert_allclose(observation[::8], expected["final_observation"], atol=1e-3)


def test_help_and_glimpse_envs_do_not_import_torch():
    script = """
import atexit, sys
import gymnasium, attn_env
from attn_env.commands.cli import main
atexit.register(lambda: print(gymnasium.spec("CueAttn-v0").id, "torch" in sys.modules))
env = gymnasium.make_vec("CueChain-v0", 2)
env.reset()
env.step(env.action_space.sample())
main(["--help"])
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr
    assert process.stdout.endswith("CueAttn-v0 False\n")
