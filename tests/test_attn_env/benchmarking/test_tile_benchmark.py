from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, RescaleAction, TransformAction
from scipy import stats
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import VecNormalize

from agents.policy_training import train_policy
from attn_env import AttentionVecEnv, InputError, VecDiscreteActions, benchmark
from attn_env.benchmarking.results import VERSION
from attn_env.benchmarking.rollouts import score_policy
from attn_env.benchmarking.tiles import EPISODE_COUNT

CUE = "CueAttn-v0"


def select_middle(observations):
    return np.zeros((len(observations), 1))


def test_trained_agent_solves_cue_task_while_controls_stay_at_chance():
    model, _ = train_policy(CUE, seed=100, timesteps=35_000, evaluate=lambda model: {})
    result = benchmark(model, CUE, seeds=[0])
    assert result.gap_closed(CUE) > 0.5
    assert result.get_mean(CUE, player="oracle") > 0.95
    for control in ("random", "most salient", "greedy"):
        assert result.get_mean(CUE, player=control) == pytest.approx(0.5, abs=0.07)
    assert "±" not in str(result)


def test_version_1_reproduces_published_control_scores():
    result = benchmark(select_middle, [CUE, "RareAttn-v0"], seeds=[0])
    actual = result.scores.filter(measure="accuracy").remove(player="policy")["value"].to_list()
    expected = [0.487, 0.497, 0.487, 0.992, 0.718, 0.923, 0.904, 0.955]
    assert (result.version, actual) == (1, pytest.approx(expected, abs=0.03))


def test_scores_match_env_rollouts_and_scipy_interval():
    calls = []
    result = benchmark(tasks=CUE, train=lambda *arguments: calls.append(arguments) or select_middle)
    assert calls == [(CUE, 0), (CUE, 1), (CUE, 2)]

    env = AttentionVecEnv(EPISODE_COUNT, task=CUE, split="held-out")
    env.generators = [np.random.default_rng([0, VERSION])] * EPISODE_COUNT
    observations = env.reset()
    is_class_a = env.core.task.sampler.targets[env.core.tiles.recording] == 0
    first, last = (env.step(select_middle(observations))[3] for _ in range(2))
    is_correct = np.array([info["is_success"] for info in last])
    hits = [info["hit"] for info in first + last if info["has_pattern"]]
    expected = [
        (is_correct[is_class_a].mean() + is_correct[~is_class_a].mean()) / 2,
        np.mean(hits),
        np.mean(hits),
    ]
    assert result.scores.filter(player="policy", seed=0)["value"].to_list() == pytest.approx(
        expected
    )

    values = result.scores.filter(player="random", measure="accuracy")["value"]
    row = result.summary().filter(player="random", measure="accuracy")
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert row.select("low", "high").row(0) == pytest.approx(tuple(interval))


def test_invalid_arguments_are_rejected(small_model):
    with pytest.raises(InputError, match="either a policy"):
        benchmark()
    with pytest.raises(InputError, match="seeds must be non-empty and without duplicates"):
        benchmark(select_middle, CUE, seeds=[1, 1])
    with pytest.raises(InputError, match="pass policy_"):
        benchmark(small_model, CUE)
    with pytest.raises(InputError, match=r"CueAttn-v0: Expected actions of shape \(2000, 1\)"):
        benchmark(lambda observations: observations[:, :2], CUE)
    with pytest.raises(InputError, match="CueAttn-v0: The policy's action space"):
        benchmark(PPO("MlpPolicy", "attn_env:MazeAttn-v0"), CUE)
    with pytest.raises(InputError, match="The policy's observation space"):
        benchmark(small_model.policy_, CUE)
    with pytest.raises(InputError, match="A str is not a policy"):
        benchmark("model.zip", CUE)
    with pytest.raises(InputError, match="seeds must be a list of non-negative integers"):
        benchmark(select_middle, CUE, seeds=[0.5])


def get_policy_scores(policy, **wrappers):
    return score_policy(policy, CUE, **wrappers).measures


@pytest.fixture
def _use_few_episodes(monkeypatch):
    for module in ("tiles", "rollouts"):
        monkeypatch.setattr(f"attn_env.benchmarking.{module}.EPISODE_COUNT", 100)


@pytest.mark.usefixtures("_use_few_episodes")
def test_gymnasium_wrapper_gets_the_same_episodes_as_a_batch():
    def select_by_salience(observations):
        return np.tanh(observations[:, -60:-59])

    rescale = partial(RescaleAction, min_action=np.float32(0), max_action=np.float32(2))
    actual = get_policy_scores(lambda x: select_by_salience(x) + 1, env_wrapper=rescale)
    assert actual == get_policy_scores(select_by_salience)


@pytest.mark.usefixtures("_use_few_episodes")
def test_window_uncertainty_is_that_of_the_training_env():
    training = AttentionVecEnv(1, CUE, window_uncertainty=True)
    expected = AttentionVecEnv(100, CUE, split="held-out")
    expected.core.backbone.leverage = training.core.backbone.leverage
    expected = AttentionVecEnv(100, expected.core.task, window_uncertainty=True)
    expected.generators, batches = [np.random.default_rng([0, VERSION])] * 100, []

    def record(observations):
        batches.append(observations)
        return select_middle(observations)

    record.observation_space = training.observation_space
    get_policy_scores(record)
    np.testing.assert_allclose(batches[0], expected.reset(), atol=1e-4)


def test_numpy_seeds_give_identical_scores():
    expected = benchmark(select_middle, CUE, seeds=[0]).scores
    assert benchmark(select_middle, CUE, seeds=np.arange(1)).scores.equals(expected)


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (
            partial(RescaleAction, min_action=np.float32(0), max_action=np.float32(1)),
            "action space",
        ),
        (lambda env: TransformAction(env, float, gym.spaces.Discrete(5)), "action space"),
        (NormalizeObservation, "observation space"),
    ],
)
def test_policy_with_other_spaces_is_rejected(wrapper, message):
    model = PPO("MlpPolicy", wrapper(gym.make(CUE)))
    for policy in (model, model.policy):
        with pytest.raises(InputError, match=f"The policy's {message}"):
            score_policy(policy, CUE)


@pytest.mark.usefixtures("_use_few_episodes")
@pytest.mark.parametrize("observation", ["full", "state"])
def test_vec_normalize_statistics_are_applied_or_required(tmp_path, observation):
    env = VecNormalize(AttentionVecEnv(64, task=CUE, observation=observation))
    size = env.observation_space.shape[0]
    model = PPO("MlpPolicy", env, n_steps=4, batch_size=256, n_epochs=1, seed=0).learn(256)
    model.policy.action_net.weight.data.mul_(300)  # Makes the actions depend on the input.
    sample_count = env.obs_rms.count
    expected = get_policy_scores(
        lambda x: model.predict(env.normalize_obs(x[:, :size]), deterministic=True)[0]
    )
    assert get_policy_scores(model) == expected != get_policy_scores(model.policy)
    assert env.obs_rms.count == sample_count

    model.save(tmp_path / "model")
    assert get_policy_scores(PPO.load(tmp_path / "model", env)) == expected
    for unnormalized_env in (None, env.venv):
        with pytest.raises(InputError, match="has no VecNormalize env"):
            benchmark(PPO.load(tmp_path / "model", unnormalized_env), CUE)


@pytest.mark.usefixtures("_use_few_episodes")
@pytest.mark.parametrize("norm_obs", [False, True])
def test_loaded_off_policy_model_is_rejected_only_if_observations_were_normalized(
    tmp_path, norm_obs
):
    env = VecDiscreteActions(AttentionVecEnv(4, task=CUE))
    model = DQN("MlpPolicy", VecNormalize(env, norm_obs=norm_obs), buffer_size=50, seed=0)
    model.learn(16).save(tmp_path / "model")
    loaded = DQN.load(tmp_path / "model")
    if norm_obs:
        with pytest.raises(InputError, match="has no VecNormalize env"):
            benchmark(loaded, CUE)
    else:
        assert get_policy_scores(loaded) == get_policy_scores(model.policy)
