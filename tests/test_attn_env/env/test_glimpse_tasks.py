"""The four simulated glimpse tasks, their oracles, and the recurrent-attention example."""

import runpy
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import ROOT
from scipy.special import logsumexp
from scipy.stats import norm
from stable_baselines3.common.env_checker import check_env as check_sb3_env

from attn_env import register_task
from attn_env.env.glimpse.actions import ACTION_KINDS
from attn_env.env.registration import GLIMPSE_TASKS, make_core
from attn_env.env.tasks.early_decision import compute_stopping_times

# Each task's evidence for class A in one glimpse, (episodes, bins, channels), of its oracle.
EVIDENCE = {
    "MazeSearch-v0": lambda values: values[:, :5, 6].sum(1) - values[:, 5:, 6].sum(1),
    "CueChain-v0": lambda values: values[..., 3].sum(1),
    "SensorChoice-v0": lambda values: values[..., 4:].sum((1, 2)),
    "EarlyDecision-v0": lambda values: values.sum((1, 2)),
}


@pytest.mark.parametrize("actions", ACTION_KINDS)
@pytest.mark.parametrize("env_id", [*GLIMPSE_TASKS, "Glimpse-v0"])
def test_env_checkers_pass_without_warnings(env_id, actions, small_study):
    arguments = {} if env_id in GLIMPSE_TASKS else {"data": small_study[:12], "width": (5, 20)}
    env = gym.make(env_id, actions=actions, accumulate=actions == "box", **arguments)
    check_env(env.unwrapped, skip_render_check=(env_id, actions) != ("SensorChoice-v0", "box"))
    check_sb3_env(env)


def run_oracle(env_id):
    """Return the core after its oracle's episodes, and their mean return."""
    core, returns = make_core(env_id, split="validation"), 0
    observations = core.start(np.arange(len(core.data)))
    while not core.done.all():
        answers = EVIDENCE[env_id](core.layout.split(observations).values[:, 0]) < 0
        observations, rewards, *_ = core.apply(core.get_oracle_actions()._replace(answer=answers))
        returns += rewards
    return core, returns.mean()


@pytest.mark.parametrize(
    ("env_id", "expected"), list(zip(GLIMPSE_TASKS, [0.98, 0.91, 0.89, 0.72], strict=True))
)
def test_oracle_reaches_its_return(env_id, expected):
    """The tasks are fixed: another difficulty or cost needs a new id."""
    assert run_oracle(env_id)[1] == pytest.approx(expected, abs=0.01)


def test_maze_preview_is_highest_at_decoys_and_does_not_predict_the_class():
    core = make_core("MazeSearch-v0")
    previews = core.layout.split(core.start(np.arange(len(core.data)))).preview
    positions = core.data.locations[..., 0] // 10
    assert (previews.sum(axis=1).argmax(axis=1)[:, None] == positions).any(axis=1).mean() < 0.05
    at_patterns = np.take_along_axis(previews, positions[:, None], axis=2)
    assert at_patterns[:, 1, 0].mean() > 0.5 < at_patterns[:, 0, 1].mean()
    first, second = (at_patterns[core.data.targets == target] for target in (0, 1))
    assert np.abs(first.mean(axis=0) - second.mean(axis=0)).max() < 0.1


@pytest.mark.parametrize("env_id", ["CueChain-v0", "SensorChoice-v0"])
def test_observations_suffice_to_find_the_class(env_id):
    core = make_core(env_id, split="validation")
    core.start(np.arange(len(core.data)))
    actions = core.get_oracle_actions()._replace(position=0, modality=0, stop=0)
    for _ in range(3 if env_id == "CueChain-v0" else 2):
        values = core.layout.split(core.apply(actions).observations).values[:, 0]
        levels = values.mean(axis=1)
        if env_id == "CueChain-v0":
            turns = np.arctan2(levels[:, 1], levels[:, 2]) / (2 * np.pi) % 1
            actions = actions._replace(position=(12 * turns).astype(int) % 12)
        else:
            actions = actions._replace(modality=1 + levels[:, :4].argmax(axis=1))
    assert np.mean((EVIDENCE[env_id](values) < 0) == core.data.targets) > 0.99


def test_stopping_rule_beats_every_threshold_and_fixed_time():
    core = make_core("EarlyDecision-v0", split="all")
    windows = core.data.gather_recordings()[0].reshape(-1, 12, 4)
    # The posterior after each number of windows, by enumerating the onset and the class.
    ratios = [(norm.logpdf(windows, mean) - norm.logpdf(windows)).sum(2) for mean in (1.5, -1.5)]
    ratios = np.array(ratios)
    evidence = [
        logsumexp([ratios[..., onset:count].sum(axis=2) for onset in range(12)], axis=0)
        for count in range(13)
    ]
    confidence = np.exp(np.max(evidence, axis=1) - logsumexp(evidence, axis=1))

    def compute_return(counts):
        return np.mean(confidence[counts, np.arange(len(windows))] - 0.04 * counts)

    optimal = compute_return(compute_stopping_times(core.data, core.rules, 1.5))
    is_last = np.arange(13)[:, None] == 12
    thresholds = np.arange(0.6, 1, 0.02)
    best = max(compute_return(((confidence > t) | is_last).argmax(axis=0)) for t in thresholds)
    assert best - 0.001 < optimal < best + 0.02
    assert optimal > max(map(compute_return, range(13))) + 0.15


def test_stopping_rule_ignores_later_windows():
    core = make_core("EarlyDecision-v0", split="validation")
    counts = compute_stopping_times(core.data, core.rules, 1.5)
    values = core.data.values.copy()
    for first, count in zip(core.data.first, counts, strict=True):
        values[first + 4 * count : first + 48] = 5
    changed = replace(core.data, values=values)
    np.testing.assert_array_equal(compute_stopping_times(changed, core.rules, 1.5), counts)


def test_render_shades_the_last_window():
    env = gym.make("CueChain-v0", render_mode="rgb_array")
    env.reset(seed=0)
    before = env.render()
    env.step([11, 0, 0])
    changed = (env.render() != before)[60:340].any(axis=(0, 2)).nonzero()[0]
    assert changed.min() > 720
    assert len(changed) > 40


def test_recurrent_attention_example_follows_the_cues():
    """Here two glimpses that ignore the cue are correct at most 0.5 + 0.5 * 2 / 5 = 0.7."""
    example = runpy.run_path(ROOT / "examples" / "ram.py")
    register_task(
        "ShortChain-v0", "cue-chain", difficulty={"chain_length": 2, "windows": 6}, max_glimpses=2
    )
    try:
        scores = example["train_agent"](example["Arguments"]("ShortChain-v0", updates=250))
    finally:
        del gym.registry["ShortChain-v0"]
    assert scores["accuracy"] > 0.9
