"""The learning curves of a policy, and algorithms that are named as ``module:Class``."""

import sys

import numpy as np
import pytest
from stable_baselines3 import A2C, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.envs import IdentityEnv

from agents import REINFORCE
from agents.settings import AgentSettings
from agents.training.curves import LearningCurves
from agents.training.factory import AgentFactory, find_base_algorithm
from agents.training.trainer import TrainingOutputs, train
from attn_env import InputError
from attn_env.backbone.network import export_weights

SETTINGS = AgentSettings(width=4, overview=0, updates=4, envs=8, timesteps=120)


def test_episode_return_is_the_mean_of_the_episodes_since_the_previous_point():
    curves = LearningCurves(60, None)
    model = A2C("MlpPolicy", IdentityEnv(2, ep_length=4), n_steps=30, seed=0).learn(60, curves)
    returns = np.array([episode["r"] for episode in model.ep_info_buffer])
    assert curves.build_table().rows() == [
        ("episode return", 30, pytest.approx(returns[:7].mean())),
        ("episode return", 60, pytest.approx(returns[7:].mean())),
    ]


@pytest.mark.parametrize("changes", [{}, {"algo": "recurrent-ppo"}, {"policy": "paper"}])
def test_held_out_curve_leaves_the_weights_unchanged(changes, small_study):
    settings = SETTINGS.model_copy(update=changes)
    held_out = small_study[4:8].relabel([*small_study.labels[4:7], "unknown"])
    plain, monitored = (
        train(small_study[:4], settings, None, TrainingOutputs(held_out=study))
        for study in (None, held_out)
    )
    for get_module in (lambda run: run.task.backbone, lambda run: run.model.policy):
        np.testing.assert_equal(*(export_weights(get_module(run)) for run in (plain, monitored)))
    assert set(plain.policy_curves["curve"]) == {"episode return"}
    accuracy = monitored.policy_curves.filter(curve="held-out accuracy")
    assert accuracy["step"].to_list() == [0, 40, 80, 120]


def test_imported_algorithm_trains_and_is_stored_under_its_base(small_study, tmp_path, monkeypatch):
    source = "from stable_baselines3 import A2C\nclass Mine(A2C): ..."
    (tmp_path / "my_algorithm.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    settings = SETTINGS.model_copy(update={"algo": "my_algorithm:Mine"})
    with pytest.raises(InputError, match="no algorithm 'my_algorithm:Mine'"):
        AgentFactory(settings)  # This is how a stored model is loaded.
    assert "my_algorithm" not in sys.modules
    trainer = train(small_study[:4], settings, None, TrainingOutputs())
    assert (type(trainer.model).__name__, trainer.settings.algo) == ("Mine", "a2c")


def test_base_algorithm_is_the_nearest_built_in_one():
    assert find_base_algorithm(type("Mine", (SAC,), {})) == "sac"
    assert find_base_algorithm(REINFORCE) == "reinforce"
    with pytest.raises(InputError, match="with a Recipe"):
        find_base_algorithm(BaseAlgorithm)


@pytest.mark.parametrize(
    ("algo", "message"), [("absent:Mine", "cannot be imported"), ("json:loads", "not the class")]
)
def test_invalid_algorithm_reference_is_rejected(algo, message):
    with pytest.raises(InputError, match=message):
        AgentFactory.for_training(SETTINGS.model_copy(update={"algo": algo}))
