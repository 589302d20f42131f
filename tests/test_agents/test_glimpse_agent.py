"""DTS-ERA on the glimpse envs: its state, wrapper, policy, training and stored form."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from agents import (
    ALGORITHMS,
    Algorithm,
    DTSStateWrapper,
    GlimpseAgent,
    Recipe,
    train_policy,
)
from agents.glimpse.recipes import RECIPES
from agents.glimpse.state import (
    CONFIDENCE_INDEX,
    UNCERTAINTY_INDEX,
    GlimpseSpec,
    StateEncoder,
)
from attn_env import AttentionVecEnv, InputError, load_model
from attn_env.backbone.network import export_weights
from attn_env.benchmarking.rollouts import score_policy
from attn_env.env.registration import make_core
from attn_env.errors import NonFiniteError
from attn_env.parts import UNCERTAINTIES

ENV_ID = "SensorChoice-v0"
SMALL = {"difficulty": {"recordings": 400}}
# Every component of an action has several choices, and some stops are ignored.
RICH = SMALL | {"width": (2, 4), "preview": True, "min_glimpses": 1}
PAIRS = [(algo, policy) for algo, recipes in RECIPES.items() for policy in recipes]
REPLAY = {"learning_starts": 64, "gradient_steps": 1, "batch_size": 16}


class ConstantEvidence(torch.nn.Module):
    def __init__(self, width):
        super().__init__()

    def forward(self, states):
        return torch.full((len(states),), 4.0)

    def count(self, states):
        pass


def train_briefly(algo="ppo", policy=None, arguments=RICH, **settings):
    is_off_policy = algo in ("sac", "td3", "ddpg", "dqn", "tqc")
    defaults = {"updates": 2, "envs": 32, "timesteps": 512, "evaluate": lambda agent: {}}
    defaults["hyperparameters"] = REPLAY if is_off_policy else None
    return train_policy(ENV_ID, algo, policy=policy, env_arguments=arguments, **defaults | settings)


def build_wrapper(venv, **options):
    torch.manual_seed(0)
    encoder = StateEncoder(GlimpseSpec.from_core(make_core(ENV_ID, **RICH)), width=8)
    venv.seed(0)
    return DTSStateWrapper(venv, encoder, **options)


def step_randomly(env, step_count):
    """Return the observations before each step, and that step's results."""
    env.action_space.seed(0)
    observations, steps = env.reset(), []
    for _ in range(step_count):
        result = env.step(np.array([env.action_space.sample() for _ in range(env.num_envs)]))
        steps.append((observations, *result))
        observations = result[0]
    return steps


def test_incremental_state_matches_the_classifier_on_whole_episodes():
    env = build_wrapper(AttentionVecEnv(8, ENV_ID, **RICH))
    env.finished = []
    final_infos = [
        infos[slot] for *_, dones, infos in step_randomly(env, 20) for slot in dones.nonzero()[0]
    ]
    episodes = env.take_finished()
    probabilities = env.encoder.classifier.predict_proba(episodes)
    assert set(episodes.counts) == {1, 2, 3}
    expected = {"answer": probabilities.argmax(1), "label": episodes.labels}
    for key, column in (expected | {"glimpse_count": episodes.counts}).items():
        assert [info[key] for info in final_infos] == column.tolist()
    confidences = [info["terminal_observation"][CONFIDENCE_INDEX] for info in final_infos]
    np.testing.assert_allclose(confidences, probabilities.max(1), atol=1e-6)


def test_return_is_correctness_minus_cost_plus_bonus():
    env = build_wrapper(AttentionVecEnv(8, ENV_ID, **RICH), bonus_weight=0.6)
    returns, bonuses = np.zeros((2, 8))
    for _, observations, rewards, dones, infos in step_randomly(env, 20):
        returns += rewards
        bonuses += 0.6 / 3 * observations[:, UNCERTAINTY_INDEX] * ~dones
        for slot in dones.nonzero()[0]:
            expected = infos[slot]["is_success"] - infos[slot]["total_cost"] + bonuses[slot]
            assert bonuses[slot] > 0
            assert returns[slot] == pytest.approx(expected, abs=1e-5)
        returns[dones] = bonuses[dones] = 0


def test_labels_affect_only_the_last_reward_and_any_vec_env_agrees():
    relabelled = AttentionVecEnv(4, ENV_ID, **RICH)
    assert relabelled.core._cumulative.size  # Fixes the sampling before the labels change.
    relabelled.core.data.targets[:] = 1 - relabelled.core.data.targets
    stock = make_vec_env(partial(gym.make, ENV_ID, **RICH), 4)
    runs = [step_randomly(build_wrapper(venv), 12) for venv in (relabelled, stock)]
    for (_, observations, rewards, dones, _), expected in zip(*runs, strict=True):
        np.testing.assert_array_equal(observations, expected[1])
        np.testing.assert_allclose(abs(rewards - expected[2]), dones, atol=1e-6)


@pytest.mark.parametrize(("algo", "policy"), PAIRS)
def test_each_algorithm_and_policy_trains_and_round_trips(algo, policy, tmp_path):
    agent, _ = train_briefly(algo, policy)
    agent.save(tmp_path / "agent")
    loaded = GlimpseAgent.load(tmp_path / "agent")
    assert (loaded.training["timesteps"], loaded.training["policy"]) == (512, policy)
    np.testing.assert_equal(export_weights(loaded.policy), export_weights(agent.policy))
    assert score_policy(loaded, ENV_ID, 0, RICH) == score_policy(agent, ENV_ID, 0, RICH)


def test_stored_agent_scores_as_it_did_when_it_was_saved():
    agent = GlimpseAgent.load(ROOT / "tests" / "stored" / "format-3-glimpse-agent")
    measures = score_policy(agent, "MazeSearch-v0").measures
    assert (measures["accuracy"], measures["cost"]) == pytest.approx((0.9291, 0.0375), abs=2e-3)


def test_every_built_in_algorithm_has_a_glimpse_recipe():
    assert RECIPES.keys() == ALGORITHMS.built_in.keys()


def test_default_agent_learns_to_follow_the_hint():
    arguments = {"difficulty": {"recordings": 3000}}
    agent, curves = train_policy(ENV_ID, timesteps=90_000, env_arguments=arguments, updates=300)
    returns = curves.filter(curve="held-out return")["value"]
    # The best fixed reads return about 0.55, and the oracle 0.89.
    assert returns[0] < 0.55
    assert returns[-1] > 0.8
    assert curves.filter(curve="episode return")["value"][-1] > 0.7

    env = gym.make(ENV_ID, split="held-out", **arguments)
    observation, state, is_done = env.reset(seed=0)[0], None, False
    while not is_done:
        action, state = agent.predict(observation, state)
        observation, _, is_done, _, info = env.step(action)
    assert (info["glimpse_count"], info["is_success"]) == (2, True)


def test_training_is_reproducible_and_ignores_the_held_out_scores():
    plain, monitored = (train_briefly(**options)[0] for options in ({}, {"evaluate": None}))
    for name in ("encoder", "policy"):
        np.testing.assert_equal(*(export_weights(getattr(a, name)) for a in (plain, monitored)))


def test_registered_algorithm_and_uncertainty_are_used(tmp_path):
    class CustomA2C(A2C):
        pass

    recipe = Recipe(hyperparameters={"gamma": 0.5})
    ALGORITHMS.register("custom-a2c", Algorithm(CustomA2C, {"mlp": recipe}))
    UNCERTAINTIES.register("constant", ConstantEvidence)
    train_briefly("custom-a2c", uncertainty="constant")[0].save(tmp_path / "agent")
    agent = GlimpseAgent.load(tmp_path / "agent")
    assert (agent.training["algorithm_class"], agent.training["discount"]) == ("CustomA2C", 0.5)
    step = agent.encoder(make_core(ENV_ID, **RICH).start(np.arange(2)), None)
    assert step.observations[:, UNCERTAINTY_INDEX].tolist() == [0.5, 0.5]
    with pytest.raises(InputError, match="takes observations of shape"):
        agent.predict(np.zeros(3))
    with pytest.raises(InputError, match=r"GlimpseAgent\.load"):
        load_model(tmp_path / "agent")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "sac", "policy": "evidential"}, "works with 'ppo', 'a2c', 'reinforce'"),
        ({"steps": 3}, "no use for 'steps'"),
        ({"hyperparameters": {"n_epochs": "many"}}, "ppo cannot train with .*many"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        train_briefly(**settings)


@pytest.mark.parametrize("policy", ["evidential", "mlp"])
def test_divergence_raises_non_finite_error(policy):
    with pytest.raises(NonFiniteError, match="is not finite"):
        train_briefly(policy=policy, policy_learning_rate=1e30)


def test_train_policy_returns_the_sb3_model_on_an_env_over_tiles():
    model, curves = train_policy("CueAttn-v0", "a2c", timesteps=16, envs=8)
    accuracy = curves.filter(curve="held-out accuracy")["value"][-1]
    assert accuracy == score_policy(model, "CueAttn-v0").measures["accuracy"]
    assert (model.num_timesteps, model.policy.steering) == (16, 64)
