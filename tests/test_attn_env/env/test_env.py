from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import crop_study
from stable_baselines3.common.env_checker import check_env as check_sb3_env

from attn_env import AttentionVecEnv, Backbone, InputError, Study, load_study, pretrain
from attn_env.data.splits import select_split
from attn_env.env.batch import quantize_actions
from attn_env.env.spaces import Layout
from attn_env.env.task import make_task

ENV_ID = "attn_env:MazeAttn-v0"


def run_episode(env, seed, actions):
    steps = [env.reset(seed=seed)] + [env.step(action) for action in actions]
    return np.array([step[0] for step in steps]), [step[-1] for step in steps]


@pytest.fixture
def actions():
    return np.random.default_rng(0).uniform(-1, 1, (5, 2)).astype(np.float32)


@pytest.mark.parametrize("observation", ["full", "state"])
def test_env_checkers_pass_without_warnings(observation):
    env = gym.make(ENV_ID, render_mode="rgb_array", observation=observation)
    check_env(env.unwrapped)
    check_sb3_env(env, skip_render_check=False)


@pytest.mark.parametrize(("action", "start"), [(-50, 0), (0, 25), (50, 50)])
def test_actions_map_to_expected_starts(action, start):
    assert quantize_actions(np.tanh(action / 2), 51) == start


def test_action_intervals_have_equal_width():
    counts = np.bincount(quantize_actions(np.linspace(-1, 1, 51_000), 51))
    assert counts.tolist() == pytest.approx([1000] * 51, abs=1)


@pytest.mark.parametrize("seconds", [0.3, 2.0])
def test_every_action_is_valid_on_short_recordings(small_study, seconds):
    env = gym.make(ENV_ID, data=crop_study(small_study, 0, seconds), split="all")
    observations, infos = run_episode(
        env, 0, [[-1, 1], [0, 0.5], [7, -7], [1, 1], [-np.inf, np.inf]]
    )
    assert all(observation in env.observation_space for observation in observations)
    last = max(info["window_starts"].max() for info in infos[1:])
    assert last == max(env.unwrapped.core.tiles.length[0] - 10, 0)


def test_observation_is_independent_of_label(small_study, actions):
    swapped = Study(replace(r, label="AB"[r.label == "A"], patterns=()) for r in small_study)
    envs = [gym.make(ENV_ID, data=study, split="all") for study in (small_study, swapped)]
    (original, original_infos), (relabelled, relabelled_infos) = (
        run_episode(env, 3, actions) for env in envs
    )
    np.testing.assert_array_equal(original, relabelled)
    assert original_infos[-1]["is_success"] != relabelled_infos[-1]["is_success"]
    assert original_infos[1]["gain"] == pytest.approx(-relabelled_infos[1]["gain"], abs=1e-6)


def test_reward_matches_reference_implementation():
    env = gym.make(ENV_ID, bonus_weight=0.3)
    layout, core = Layout.of_space(env.observation_space), env.unwrapped.core
    _, info = env.reset(seed=1)
    assert info["simulated"]
    target = "AB".index(core.task.study[core.task.study.names.index(info["recording"])].label)
    logits = (core.episodes.encoded.bin_logits[0] - core.backbone.median_logits).numpy()
    true_class = np.exp(logits[:, target]) / np.exp(logits).sum(1)
    window_means, covered = (
        np.array([true_class[start : start + 10].mean() for start in range(51)]),
        set(),
    )
    for step, starts in enumerate([(5, 40), (10, 10), (5, 40), (0, 50), (25, 30)], 1):
        observation, reward, terminated, truncated, info = env.step(
            (np.array(starts) + 0.5) / 25.5 - 1
        )
        windows = {start: set(range(start, start + 10)) for start in starts}
        gains = [
            (window_means[s] - window_means.mean()) * len(windows[s] - covered) / 10 for s in starts
        ]
        covered = covered.union(*windows.values())
        fields = layout.split(torch.tensor(observation[None]))
        is_correct = step == 5 and core.backbone.classifier(fields.state).argmax() == target
        bonus = 0.3 * core.backbone.evidence(fields.state).item() ** -0.5 / 5
        terms = [float(is_correct), np.mean(gains), bonus]
        assert [info["correctness"], info["gain"], info["bonus"]] == pytest.approx(terms, abs=1e-5)
        assert (reward, fields.progress.item()) == pytest.approx((sum(terms), step / 5), abs=1e-5)
        assert (terminated, truncated) == (step == 5, False)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(np.zeros(2))


def test_rollouts_do_not_affect_later_episodes(actions):
    env = gym.make(ENV_ID)
    first, _ = run_episode(env, 5, actions)
    run_episode(env, 6, actions)
    np.testing.assert_array_equal(run_episode(env, 5, actions)[0], first)


def test_shipped_backbone_rewards_salient_windows_on_held_out_split():
    env = AttentionVecEnv(400, split="held-out")
    env.seed(0)
    layout, observations, gains = Layout.of_space(env.observation_space), env.reset(), []
    for _ in range(5):
        best = layout.split(torch.tensor(observations)).salience.argmax(1, keepdim=True)
        observations, _, _, infos = env.step(((best + 0.5) / 25.5 - 1).expand(-1, 2).numpy())
        gains.append(np.mean([info["gain"] for info in infos]))
    assert gains[0] > 0.1
    assert np.mean([info["is_success"] for info in infos]) > 0.7
    assert (
        env.core.backbone.spec.find_training_recordings(load_study())
        == select_split(load_study(), "train").names
    )


def test_custom_data_requires_a_backbone_that_excludes_the_held_out_split(small_study, tmp_path):
    study = Study(replace(recording, meta={}) for recording in small_study)
    with pytest.raises(InputError, match="pretrain"):
        gym.make(ENV_ID, data=study)
    pretrain(study, width=4, updates=2).save(tmp_path / "backbone")
    backbone = Backbone.load(tmp_path / "backbone")
    trained = gym.make(ENV_ID, data=study, backbone=tmp_path / "backbone").unwrapped.core.task.study
    held_out = gym.make(ENV_ID, data=study, backbone=backbone, split="held-out")
    assert not set(trained.groups) & set(held_out.unwrapped.core.task.study.groups)
    assert held_out.reset(seed=0)[1]["simulated"] is False
    with pytest.raises(InputError, match="not held out"):
        gym.make(ENV_ID, data=study, backbone=pretrain(study, "all", updates=1), split="held-out")


def test_render_shades_the_attended_window():
    env = gym.make(ENV_ID, render_mode="rgb_array")
    env.reset(seed=0)
    before = env.render().astype(int)
    env.step(np.ones(2))
    changed = (env.render() != before)[60:340].any(axis=(0, 2)).nonzero()[0]
    assert before.shape == (400, 800, 3)
    assert changed.min() > 650
    assert len(changed) > 80


@pytest.mark.parametrize("action", [[np.nan, 0], [0, 0, 0]])
def test_malformed_action_is_rejected(action):
    env = gym.make(ENV_ID).unwrapped
    env.reset(seed=0)
    with pytest.raises(InputError, match="action"):
        env.step(np.array(action))


def test_task_instance_excludes_data_arguments():
    with pytest.raises(InputError, match="cannot be set when task is a Task instance"):
        AttentionVecEnv(task=make_task(), split="held-out")
