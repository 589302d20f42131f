"""Training with unmodified Stable-Baselines3, without the `agents` package."""

from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, run_python
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger

from attn_env import (
    AttentionCurves,
    AttentionVecEnv,
    DiscreteActions,
    InputError,
    VecDiscreteActions,
)

ENV_ID = "attn_env:MazeAttn-v0"
TRAINING_SCRIPT = """
import sys
import attn_env
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

attn_env.register_task("Own-v0", "cue-chain", difficulty={"recordings": 50}, min_glimpses=4)

if __name__ == "__main__":
    options = {"start_method": "fork"}  # A spawned worker would import torch again.
    envs = make_vec_env("Own-v0", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs=options)
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1).learn(64, attn_env.AttentionCurves())
    print(evaluate_policy(model, envs, 2, return_episode_rewards=True)[1])
    envs.close()
    assert "agents" not in sys.modules
"""


def test_ppo_trains_on_a_registered_task_in_a_subprocess(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    process = run_python(tmp_path / "train.py")
    assert (process.returncode, process.stdout) == (0, "[5, 5]\n"), process.stderr


def test_rl_zoo_trains_with_shipped_config(tmp_path):
    if not find_spec("rl_zoo3"):
        pytest.skip("rl-zoo3 is not installed")
    options = "-m rl_zoo3.train --algo ppo --env MazeAttn-v0 --gym-packages attn_env -n 640"
    process = run_python(
        *options.split(), "--conf-file", ROOT / "attn_env/zoo/ppo.yml", cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    (path,) = tmp_path.rglob("MazeAttn-v0.zip")
    model = PPO.load(path)
    assert (model.num_timesteps, model.n_envs, model.n_steps, model.gamma) == (640, 8, 80, 0.3)


def test_discrete_action_equals_window_start():
    single, batched = DiscreteActions(gym.make(ENV_ID)), VecDiscreteActions(AttentionVecEnv(51))
    batched.reset()
    for start, info in enumerate(batched.step(np.arange(51))[3]):
        single.reset()
        assert single.step(start)[4]["window_starts"].tolist() == [start, start]
        assert info["window_starts"].tolist() == [start, start]
    for invalid_action in (-1, 51, 0.5):
        with pytest.raises(InputError, match="an integer from 0 to 50"):
            single.step(invalid_action)


def test_dqn_trains_with_discrete_actions():
    model = DQN("MlpPolicy", DiscreteActions(gym.make(ENV_ID)), buffer_size=50, learning_starts=10)
    initial_weights = model.policy.parameters_to_vector()
    assert model.learn(30)._n_updates > 0
    assert model.action_space == gym.spaces.Discrete(51)
    assert not np.array_equal(model.policy.parameters_to_vector(), initial_weights)


def test_hit_and_edge_info_match_reference_implementation():
    env = AttentionVecEnv(60)
    env.seed(0)
    env.reset()
    study, actions = env.core.task.study, np.random.default_rng(0).uniform(-1.2, 1.2, (60, 2))
    for reset_info, info in zip(env.reset_infos, env.step(actions)[3], strict=True):
        tile_start, recording = (
            reset_info["tile_start"],
            study[study.names.index(reset_info["recording"])],
        )
        patterns = [
            (a, b) for a, b, _ in recording.patterns if tile_start <= a and b <= tile_start + 6
        ]
        hits = [
            any(min(start + 1, b) - max(start, a) >= (b - a) / 2 for a, b in patterns)
            for start in tile_start + info["window_starts"] / 10
        ]
        assert (info["has_pattern"], info["hit"]) == (bool(patterns), np.mean(hits))
        assert info["at_edge"] == np.isin(info["window_starts"], (0, 50)).mean()


def test_logged_values_are_means_per_rollout():
    log_entries, infos = [], []

    class RecordingWriter(KVWriter):
        def write(self, values, *_):
            log_entries.append(dict(values))

    class InfoCollector(BaseCallback):
        def _on_step(self):
            infos.append(self.locals["infos"])
            return True

    model = PPO("MlpPolicy", AttentionVecEnv(32), n_steps=5, batch_size=160, n_epochs=1, seed=0)
    model.set_logger(Logger(None, [RecordingWriter()]))
    model.learn(320, [AttentionCurves(), InfoCollector()])
    for log_entry, rollout in zip(log_entries, np.reshape(infos, (2, 160)), strict=True):
        expected = {
            "reward/gain": [info["gain"] for info in rollout],
            "attention/edge_share": [info["at_edge"] for info in rollout],
            "attention/hit_rate": [info["hit"] for info in rollout[:32] if info["has_pattern"]],
            "attention/hit_rate_all_looks": [i["hit"] for i in rollout if i["has_pattern"]],
        }
        for name, values in expected.items():
            assert log_entry[name] == pytest.approx(np.mean(values))
