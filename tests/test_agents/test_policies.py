"""The evidential policies inside stock Stable-Baselines3 algorithms."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import RescaleAction
from helpers import property_test
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib import TQC
from scipy import stats
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import VecNormalize

from agents import EvidentialPolicy, EvidentialSACPolicy, EvidentialTQCPolicy
from agents.policies.distribution import EvidentialDistribution, NormalInverseGamma
from agents.policies.off_policy import EvidentialActor, WindowCriticMixin
from attn_env import AttentionVecEnv, InputError
from attn_env.env.batch import dequantize_actions
from attn_env.env.spaces import Layout, build_action_space

LAYOUT = Layout(width=3, starts=7)

BRIEF_AGENTS = {
    "ppo": partial(PPO, EvidentialPolicy, n_steps=10, batch_size=10, n_epochs=1),
    "sac": partial(SAC, EvidentialSACPolicy, buffer_size=40, learning_starts=5, batch_size=4),
    "tqc": partial(TQC, EvidentialTQCPolicy, buffer_size=40, learning_starts=5, batch_size=4),
}
ENV_ID = "attn_env:MazeAttn-v0"


class ActionRecorder(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def action(self, action):
        self.actions.append(action)
        return action


def measure_first_gain(model):
    env = AttentionVecEnv(300, split="held-out")
    env.seed(0)
    infos = env.step(model.predict(env.reset())[0])[3]
    return np.mean([info["gain"] for info in infos])


def test_stock_ppo_learns_to_attend_to_patterns():
    settings = {"n_steps": 5, "batch_size": 320, "n_epochs": 4, "gamma": 0.5, "seed": 0}
    model = PPO(EvidentialPolicy, AttentionVecEnv(128), 0.02, device="cpu", **settings)
    assert abs(measure_first_gain(model)) < 0.03
    assert measure_first_gain(model.learn(20_000)) > 0.1


def test_buffer_stores_raw_actions_and_env_receives_squashed_ones():
    env = ActionRecorder(gym.make(ENV_ID))
    model = PPO(EvidentialPolicy, env, n_steps=40, batch_size=40, seed=0, device="cpu").learn(40)
    raw = model.rollout_buffer.actions
    assert np.abs(raw).max() > 1
    np.testing.assert_allclose(env.actions, 2 / (1 + np.exp(-raw.reshape(40, 2))) - 1, atol=1e-6)


def test_on_policy_weights_train_and_round_trip(tmp_path):
    model = PPO(EvidentialPolicy, AttentionVecEnv(8), n_steps=5, batch_size=40, device="cpu")
    before = [weight.clone() for weight in model.policy.parameters()]
    model.learn(40).save(tmp_path / "ppo.zip")
    assert not any(map(torch.equal, before, model.policy.parameters(), strict=True))
    model.policy.save(tmp_path / "policy.pt")
    observations = model.env.reset()
    for loaded in (PPO.load(tmp_path / "ppo.zip"), EvidentialPolicy.load(tmp_path / "policy.pt")):
        expected = model.predict(observations, deterministic=True)[0]
        np.testing.assert_array_equal(loaded.predict(observations, deterministic=True)[0], expected)


def test_sde_and_state_observation_are_rejected():
    with pytest.raises(InputError, match="use_sde"):
        PPO(EvidentialPolicy, gym.make(ENV_ID), use_sde=True)
    with pytest.raises(InputError, match="full observation"):
        PPO(EvidentialPolicy, gym.make(ENV_ID, observation="state"))


@property_test
@given(st.floats(2.5, 50), st.floats(-30, 30))
def test_approximate_cdf_is_close_to_scipy(alpha, value):
    components = NormalInverseGamma(*torch.tensor([0.5, 2.0, alpha, alpha], dtype=torch.float64))
    expected = stats.t.cdf(value, 2 * alpha, 0.5, components.scale.item())
    assert components.approximate_cdf(torch.tensor(value)) == pytest.approx(expected, abs=2e-3)


def test_reparameterised_gradients_match_quadrature():
    torch.manual_seed(0)
    logits = torch.tensor([0.5, -0.5, 0.0, 1.0], requires_grad=True)
    beta = torch.tensor(0.5, requires_grad=True)
    components = NormalInverseGamma(torch.linspace(-1.5, 1.5, 4), *torch.tensor([4.0, 4.0]), beta)

    def build_mixture(rows):
        return EvidentialDistribution().proba_distribution(logits.expand(rows, 1, -1), components)

    def compute_reward(actions):
        return torch.sin(2 * actions) + torch.exp(-((actions - 0.5) ** 2))

    grid = torch.linspace(-12, 12, 4001)
    exact = torch.trapezoid(
        build_mixture(len(grid)).log_prob(grid[:, None]).exp() * compute_reward(grid), grid
    )
    sampled = compute_reward(build_mixture(200_000).rsample()).mean()
    expected, actual = (torch.autograd.grad(value, [logits, beta]) for value in (exact, sampled))
    assert expected[0].abs().max() > 0.1
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


@torch.no_grad()
def test_actor_log_prob_is_density_of_squashed_actions():
    torch.manual_seed(0)
    actor = EvidentialActor(LAYOUT.build_space(), build_action_space(1), steering=0)
    torch.nn.init.normal_(actor.head.locate.weight, std=2)
    actions, log_prob = actor.action_log_prob(torch.linspace(0, 1, 19).expand(100_000, -1))
    # Weighting samples by the inverse of their density measures any interval's length.
    for low, high in ((-0.8, -0.3), (0, 0.2), (0.4, 0.85)):
        inside = (low < actions[:, 0]) & (actions[:, 0] < high)
        assert (inside / log_prob.exp()).mean() == pytest.approx(high - low, rel=0.03)


def test_critic_reads_salience_and_coverage_at_selected_windows():
    class IdentityCritic:
        def forward(self, features, actions):
            return features

    class Critic(WindowCriticMixin, IdentityCritic):
        pass

    observations, starts = torch.randn(2, 19), np.array([[0, 3], [6, 1]])
    features = Critic(layout=LAYOUT).forward(
        observations, torch.tensor(dequantize_actions(starts, 7))
    )
    for row, selected, actual in zip(observations, starts, features, strict=True):
        torch.testing.assert_close(
            actual, torch.cat([row[:5], row[5 + selected], row[12 + selected]])
        )


@pytest.mark.parametrize(
    ("algo", "policy"), [(SAC, EvidentialSACPolicy), (TQC, EvidentialTQCPolicy)]
)
def test_off_policy_weights_train_and_round_trip(algo, policy, tmp_path):
    layers = {"steering": 4, "net_arch": [8]}
    model = algo(
        policy, AttentionVecEnv(8), buffer_size=80, learning_starts=8, policy_kwargs=layers
    )
    before = [weight.clone() for weight in model.policy.parameters()]
    model.learn(40).save(tmp_path / "model.zip")
    assert not any(map(torch.equal, before, model.policy.parameters(), strict=True))
    model.policy.save(tmp_path / "policy.pt")
    observations = model.env.reset()
    expected = model.predict(observations, deterministic=True)[0]
    for loaded in (algo.load(tmp_path / "model.zip"), policy.load(tmp_path / "policy.pt")):
        np.testing.assert_array_equal(loaded.predict(observations, deterministic=True)[0], expected)


def test_wrong_evidential_policy_error_names_the_right_one():
    with pytest.raises(InputError, match="SAC takes EvidentialSACPolicy"):
        SAC(EvidentialPolicy, AttentionVecEnv(1), buffer_size=8)
    with pytest.raises(InputError, match="use_sde"):
        SAC(EvidentialSACPolicy, AttentionVecEnv(1), buffer_size=8, use_sde=True)


@pytest.mark.parametrize("algo", BRIEF_AGENTS)
def test_rescaled_action_space_gives_the_env_the_same_actions(algo):
    def collect_actions(wrap):
        recorder = ActionRecorder(gym.make(ENV_ID))
        model = BRIEF_AGENTS[algo](wrap(recorder), seed=0, device="cpu").learn(20)
        model.env.step(model.predict(model.env.reset(), deterministic=True)[0])
        return recorder.actions

    low, high = np.float32([0, -10]), np.float32([1, 30])
    rescaled = collect_actions(lambda env: RescaleAction(env, low, high))
    np.testing.assert_allclose(rescaled, collect_actions(lambda env: env), atol=1e-3)


@pytest.mark.parametrize("env_count", [1, 4])
@pytest.mark.parametrize("algo", BRIEF_AGENTS)
def test_normalised_observations_raise_and_normalised_rewards_train(algo, env_count):
    build_agent = partial(BRIEF_AGENTS[algo], seed=0, device="cpu")
    normalised = VecNormalize(AttentionVecEnv(env_count))
    with pytest.raises(InputError, match="norm_obs=False"):
        build_agent(normalised).learn(20)
    model = build_agent(VecNormalize(AttentionVecEnv(env_count), norm_obs=False)).learn(20)
    assert model.num_timesteps >= 20
    with pytest.raises(InputError, match="norm_obs=False"):
        model.predict(normalised.reset())
