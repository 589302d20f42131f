"""Custom encoders, uncertainty estimators, reward terms and data sources."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from attn_env import AttentionVecEnv, Backbone, InputError, pretrain
from attn_env.env.registration import TASKS
from attn_env.env.spaces import Layout
from attn_env.errors import NonFiniteError
from attn_env.parts import ENCODERS, REWARDS, UNCERTAINTIES

ENV_ID = "attn_env:MazeAttn-v0"


class DropoutEncoder(nn.Module):
    """An encoder that has dropout and does not mask its output."""

    def __init__(self, channels, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * channels, width), nn.Dropout(0.5))

    def forward(self, values, mask):
        return (self.layers(values.nan_to_num()),) * 2


class BatchCounter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("batch_count", torch.tensor(-2.0))

    def forward(self, states):
        return self.batch_count.expand(len(states))

    def count(self, states):
        self.batch_count += 1


def test_custom_encoder_is_stored_by_name_and_deterministic_in_inference(small_study, tmp_path):
    ENCODERS.register("dropout", DropoutEncoder)
    trained = pretrain(small_study, width=4, updates=2, encoder="dropout")
    trained.save(tmp_path)
    tiles = torch.randn(1, 60, 14)
    tiles[:, 30:] = torch.nan
    for backbone in (trained, Backbone.load(tmp_path)):
        assert isinstance(backbone.encoders[0], DropoutEncoder)
        torch.testing.assert_close(
            backbone.encode(tiles).pooled, trained.encode(tiles[:, :30]).pooled
        )
    del ENCODERS._registered["dropout"]
    with pytest.raises(InputError, match="no encoder 'dropout'; there are 'dts', 'pointwise'"):
        Backbone.load(tmp_path)


def test_encoder_with_wrong_output_shape_is_rejected(small_study):
    ENCODERS.register("wide", lambda channels, width: DropoutEncoder(channels, width + 1))
    with pytest.raises(InputError, match=r"'wide' must return .* \(64, 60, 4\), not \(64, 60, 5\)"):
        pretrain(small_study, width=4, updates=1, encoder="wide")


@pytest.mark.parametrize(("updates", "uncertainty"), [(1, 1.0), (6, 0.5)])
def test_custom_uncertainty_sets_observation_and_bounded_bonus(
    small_study, tmp_path, updates, uncertainty
):
    UNCERTAINTIES.register("batch_count", BatchCounter)
    pretrain(small_study, width=4, updates=updates, uncertainty="batch_count").save(tmp_path)
    env = gym.make(ENV_ID, data=small_study, backbone=tmp_path, bonus_weight=1)
    env.reset(seed=0)
    observation, *_, info = env.step(np.zeros(2))
    fields = Layout.of_space(env.observation_space).split(torch.tensor(observation))
    assert [fields.uncertainty.item(), 5 * info["bonus"]] == pytest.approx([uncertainty] * 2)


def test_uncertainty_is_replaced_without_changing_the_backbone():
    backbone = Backbone.load(TASKS["MazeAttn-v0"].backbone)
    original, replaced = (
        AttentionVecEnv(4, backbone=backbone, uncertainty=source) for source in (None, BatchCounter)
    )
    for env in (original, replaced):
        env.seed(0)
    expected, actual = original.reset(), replaced.reset()
    assert actual[:, 32] == pytest.approx(498**-0.5)  # After 500 batches.
    assert (expected[:, 32] != actual[:, 32]).all()
    np.testing.assert_array_equal(np.delete(actual, 32, axis=1), np.delete(expected, 32, axis=1))
    assert replaced.step(np.zeros((4, 2)))[3][0]["bonus"] == pytest.approx(0.1 / 5 * 498**-0.5)
    assert not isinstance(backbone.evidence, BatchCounter)


def test_replaced_uncertainty_is_fitted_to_the_training_split():
    train, held_out = (
        AttentionVecEnv(split=split, uncertainty="counted").core.backbone.evidence.state_dict()
        for split in ("train", "held-out")
    )
    torch.testing.assert_close(held_out, train, rtol=0, atol=0)


def test_reward_is_sum_of_custom_terms():
    def compute_mean_start(glimpse):
        return glimpse.starts.float().mean(1)

    REWARDS.register("constant", lambda glimpse: torch.full((len(glimpse.starts),), 0.25))
    env = AttentionVecEnv(2, rewards=[compute_mean_start, "constant"])
    env.reset()
    for _ in range(5):
        _, rewards, _, infos = env.step(np.array([[-1, 1], [1, 1]]))
    assert rewards.tolist() == [25.25, 50.25]
    assert (infos[0]["compute_mean_start"], infos[0]["constant"]) == (25, 0.25)
    assert isinstance(infos[0]["is_success"], bool)
    assert "gain" not in infos[0]


@pytest.mark.parametrize(
    ("rewards", "error", "message"),
    [
        ("gain", InputError, "a list of terms"),
        (["gain", "gain"], InputError, "needs a name"),
        ([lambda glimpse: glimpse.starts], InputError, r"one number for each of 1 episodes"),
        ([lambda glimpse: glimpse.starts[:, 0] / 0], NonFiniteError, "'<lambda>' is not finite"),
    ],
)
def test_invalid_reward_terms_are_rejected(rewards, error, message):
    def run_step():
        env = gym.make(ENV_ID, rewards=rewards)
        env.reset()
        env.step(np.zeros(2))

    with pytest.raises(error, match=message):
        run_step()


def test_any_iterable_of_recordings_is_accepted_as_data(small_study):
    class RecordingSource:
        def __iter__(self):
            yield from small_study[:3]

    env = gym.make(ENV_ID, data=RecordingSource(), split="all")
    assert {env.reset(seed=seed)[1]["recording"] for seed in range(30)} == set(
        small_study.names[:3]
    )
