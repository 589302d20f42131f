from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FlattenObservation, FrameStackObservation
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from attn_env import AttentionVecEnv, InputError, benchmark
from attn_env.benchmarking.results import Benchmark
from attn_env.benchmarking.rollouts import score_policy
from attn_env.env.registration import make_core

ENV = "CueChain-v0"
ARGUMENTS = {"difficulty": {"recordings": 200}}


def score_one_by_one(model, transform=lambda history: history[-1], **arguments):
    """Return the accuracy, the cost and the return, from a plain loop over a single env."""
    env, outcomes = gym.make(ENV, split="held-out", **ARGUMENTS, **arguments), []
    for name in env.unwrapped.core.data.names:
        history, state, total, is_done = [env.reset(options={"recording": name})[0]], None, 0, False
        while not is_done:
            action, state = model.predict(transform(history), state, deterministic=True)
            observation, reward, is_done, _, info = env.step(action)
            history, total = [*history, observation], total + reward
        outcomes.append((info["label"], info["is_success"], info["total_cost"], total))
    table = np.array(outcomes)
    return np.mean([table[table[:, 0] == label, 1:].mean(0) for label in (0, 1)], axis=0)


def get_scores(policy, **wrappers):
    measures = score_policy(policy, ENV, 0, ARGUMENTS, **wrappers).measures
    return [measures[name] for name in ("accuracy", "cost", "return")]


def amplify_actions(model):
    """Make an untrained model's actions depend on its input."""
    model.policy.action_net.weight.data.mul_(300)
    return model


@pytest.mark.parametrize(
    ("algorithm", "arguments"),
    [(DQN, {"actions": "discrete"}), (SAC, {"actions": "box", "accumulate": True})],
)
def test_env_variant_is_inferred_from_spaces(algorithm, arguments):
    env = AttentionVecEnv(2, ENV, **ARGUMENTS, **arguments)
    model = algorithm("MlpPolicy", env, buffer_size=10, seed=0)
    assert get_scores(model) == pytest.approx(score_one_by_one(model, **arguments))


def test_recurrent_state_is_carried_through_each_episode():
    contrib = pytest.importorskip("sb3_contrib")
    env, options = AttentionVecEnv(2, ENV, **ARGUMENTS), {"lstm_hidden_size": 8}
    model = contrib.RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=options, seed=1)
    amplify_actions(model).policy.lstm_actor.weight_hh_l0.data.mul_(10)
    expected = score_one_by_one(model)
    assert get_scores(model) == pytest.approx(expected)
    assert get_scores(lambda x: model.predict(x, deterministic=True)[0]) != pytest.approx(expected)


def test_frame_stack_and_normalization_are_applied_without_updating_statistics(tmp_path):
    env = VecNormalize(VecFrameStack(AttentionVecEnv(8, ENV, **ARGUMENTS), 2))
    model = amplify_actions(PPO("MlpPolicy", env, n_steps=8, n_epochs=1, seed=1).learn(64))
    sample_count = env.obs_rms.count

    def transform(history):
        return env.normalize_obs(np.concatenate([0 * history[0], *history][-2:]))

    expected = pytest.approx(score_one_by_one(model, transform))
    assert get_scores(model) == expected
    assert (env.obs_rms.count, env.training) == (sample_count, True)

    env.save(tmp_path / "statistics")
    load = partial(VecNormalize.load, tmp_path / "statistics")
    assert get_scores(model.policy, vec_env_wrapper=lambda e: load(VecFrameStack(e, 2))) == expected
    with pytest.raises(InputError, match=r"observation space is .* vec_env_wrapper="):
        get_scores(model.policy)


def test_gymnasium_wrappers_are_applied():
    def wrap(env):
        return FlattenObservation(FrameStackObservation(env, 2))

    def stack_frames(history):
        return np.concatenate([history[0], *history][-2:])

    model = amplify_actions(PPO("MlpPolicy", wrap(gym.make(ENV, **ARGUMENTS)), seed=1))
    expected = score_one_by_one(model, stack_frames)
    assert get_scores(model, env_wrapper=wrap) == pytest.approx(expected)


def test_policy_that_follows_the_cues_closes_the_gap(monkeypatch):
    monkeypatch.setattr("attn_env.backbone.glimpse_training.UPDATE_COUNT", 48)
    monkeypatch.setattr("attn_env.benchmarking.comparison._CONTROL_SCORES", {})
    layout = make_core(ENV, **ARGUMENTS).layout

    def follow_cues(observations):
        parts = layout.split(observations)
        pointer, *_, evidence = parts.values[:, 0].mean(axis=1).T
        position = np.where(parts.budget[:, 0] > 0, ((pointer + 1) * 6).clip(0, 11), 0)
        return np.column_stack([position, np.abs(evidence) > 1, evidence < 0]).astype(int)

    result = benchmark(follow_cues, ENV, seeds=[0], difficulty={"recordings": 200, "noise": 0.01})
    assert result.get_mean(ENV, "return") == pytest.approx(1 - 3 * 0.03)
    returns = dict(result.table["player", "return"].rows())
    control = max(returns[name] for name in ("no-glimpse", "random", "evenly-spaced", "best-fixed"))
    expected = (returns["policy"] - control) / (returns["oracle"] - control)
    assert result.gap_closed(ENV) == pytest.approx(expected)
    assert expected > 0.99
    assert f"{ENV} (simulated)" in str(result)
    assert "simulated" not in str(Benchmark(result.table, {ENV: False}))
    with pytest.raises(InputError, match="split cannot be set"):
        benchmark(follow_cues, ENV, split="train")
