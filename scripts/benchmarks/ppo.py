"""Steps of PPO's `learn`: the evidential policy on MazeSearch-v0, and MlpPolicy on Pendulum.

Ours includes the DTS wrapper, which encodes every glimpse and counts states; the classifier's
weights stay fixed.
"""

from functools import partial
from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from agents import DTSStateWrapper, GlimpseEvidentialPolicy
from agents.glimpse.state import GlimpseSpec, StateEncoder
from attn_env import AttentionVecEnv

from .timing import HEADER, Table, Workload, format_row, time_workloads

ENVS = 256
ROUND_COUNT = 5
SETTINGS: dict[str, dict[str, Any]] = {
    "16 steps, 3 epochs of 4 batches (default)": {"n_steps": 16, "n_epochs": 3, "batch_size": 1024},
    "5 steps, 2 epochs of 2 batches": {"n_steps": 5, "n_epochs": 2, "batch_size": 640},
    "40 steps, 4 epochs of 4 batches": {"n_steps": 40, "n_epochs": 4, "batch_size": 2560},
    "10 steps, 10 epochs of 40 batches": {"n_steps": 10, "n_epochs": 10, "batch_size": 64},
}


def build_rollout(is_evidential: bool, settings: dict[str, Any]) -> Workload:
    """Return a workload of one rollout and its update."""
    build_model: Any = partial(PPO, seed=0, device="cpu", **settings)
    if is_evidential:
        venv = AttentionVecEnv(ENVS, "MazeSearch-v0")
        env = DTSStateWrapper(venv, StateEncoder(GlimpseSpec.from_core(venv.core)))
        model = build_model(GlimpseEvidentialPolicy, env, policy_kwargs=env.policy_kwargs)
    else:
        model = build_model("MlpPolicy", make_vec_env("Pendulum-v1", ENVS))
    return lambda: model.learn(1, log_interval=2**31, reset_num_timesteps=False)


def build_table() -> Table:
    yield HEADER
    build_rollout(True, {"n_steps": 1, "n_epochs": 1})()  # Imports, simulates and compiles.
    for name, settings in SETTINGS.items():
        ours, peer_cost = time_workloads(
            *(partial(build_rollout, each, settings) for each in (True, False)), rounds=ROUND_COUNT
        )
        yield format_row(
            f"{ENVS} envs, {name}", ours, "Pendulum", peer_cost, ENVS * settings["n_steps"]
        )
