"""Users' tasks, in every adapter and in other processes."""

import sys

import gymnasium as gym
import numpy as np
import pytest

from attn_env import AttentionVecEnv, InputError, register_task
from attn_env.env.gymnasium_envs import GlimpseEnv
from attn_env.env.registration import TASKS, make_core, resolve_env

TASK_MODULE = """
import numpy as np
import attn_env

def simulate(seed):
    values = np.random.default_rng(seed).normal(size=(20, 30))
    return attn_env.study_from_arrays(values, np.arange(20) % 2)

attn_env.register_task("FromModule-v0", data=simulate, width=3, max_glimpses=2)
"""


class NarrowEnv(GlimpseEnv):
    def __init__(self, **arguments):
        super().__init__("cue-chain", width=2, **arguments)


class OverridingEnv(NarrowEnv):
    def step(self, action):
        return super().step(action)


@pytest.fixture(autouse=True)
def restore_registry():
    built_in = set(gym.registry)
    yield
    for env_id in set(gym.registry) - built_in:
        del gym.registry[env_id]


def assert_adapters_agree(env_id):
    expected = gym.make(env_id).reset(seed=3)[0]
    np.testing.assert_allclose(gym.make_vec(env_id, 2).reset(seed=3)[0][0], expected, atol=1e-5)
    sb3_env = AttentionVecEnv(2, env_id)
    sb3_env.seed(3)
    np.testing.assert_allclose(sb3_env.reset()[0], expected, atol=1e-5)


def test_registered_study_keeps_its_arguments_unless_overridden(small_study):
    register_task("Own-v0", data=small_study, width=7, cost=0.5)
    assert_adapters_agree("Own-v0")
    rules = make_core("Own-v0", cost=0.25).rules
    assert (rules.widths, rules.cost, resolve_env("Own-v0").is_glimpse) == ((7,), 0.25, True)


def test_task_with_a_backbone_is_an_env_over_tiles(small_study):
    backbone = TASKS["MazeAttn-v0"].backbone
    register_task("Own-v0", lambda _: small_study, backbone=backbone, split="all")
    assert_adapters_agree("Own-v0")
    assert not resolve_env("Own-v0").is_glimpse
    assert make_core("Own-v0").task.study.names == small_study.names


@pytest.mark.parametrize(
    ("entry_point", "arguments"),
    [
        ("attn_env.env.gymnasium_envs:GlimpseEnv", {"data": "cue-chain", "width": 2}),
        ("attn_env.env.gymnasium_envs:AttentionEnv", {"observation": "state"}),
        (NarrowEnv, {}),
    ],
)
def test_task_registered_with_gymnasium_is_accepted(entry_point, arguments):
    gym.register("Direct-v0", entry_point, kwargs=arguments)
    assert_adapters_agree("Direct-v0")


def test_module_is_imported_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "own_tasks.py").write_text(TASK_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    assert resolve_env("own_tasks:FromModule-v0").id == "FromModule-v0"
    assert_adapters_agree("own_tasks:FromModule-v0")
    # A new process receives the task in its spec.
    envs = gym.make_vec("FromModule-v0", 1, "async", vector_kwargs={"context": "spawn"})
    try:
        actual = envs.reset(seed=3)[1]["recording"][0]
    finally:
        envs.close()
    assert actual == gym.make("FromModule-v0").reset(seed=3)[1]["recording"]


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("CueChian-v0", "did you mean 'CueChain-v0'"),
        ("absent_module:Own-v0", "cannot be imported: No module named 'absent_module'"),
        ("CartPole-v1", "must be registered by attn_env.register_task"),
        ("Overriding-v0", "a batch runs their core alone"),
    ],
)
def test_other_envs_are_rejected(env_id, message, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    gym.register("Overriding-v0", OverridingEnv)
    with pytest.raises(InputError, match=message):
        AttentionVecEnv(2, env_id)


def test_invalid_registration_is_rejected():
    with pytest.raises(InputError, match="built-in env"):
        register_task("CueChain-v0", "maze-sim")
    with pytest.raises(InputError, match="no argument 'widht'; did you mean 'width'"):
        register_task("Own-v0", "maze-sim", widht=3)
