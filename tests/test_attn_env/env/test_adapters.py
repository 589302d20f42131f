import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv

from attn_env import AttentionVecEnv, InputError
from attn_env.env.vector_envs import AttentionVectorEnv

ENV_ID = "attn_env:MazeAttn-v0"
ENVS = [
    (ENV_ID, {}),
    ("SensorChoice-v0", {"accumulate": True, "difficulty": {"recordings": 100}}),
    ("EarlyDecision-v0", {"actions": "box", "difficulty": {"recordings": 100}}),
    ("CueChain-v0", {"actions": "discrete", "difficulty": {"recordings": 100}}),
]
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (14, 3, 2)).astype(np.float32)


def assert_nested_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_nested_close([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list | tuple) or getattr(expected, "dtype", None) == np.dtype(object):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_nested_close(actual_item, expected_item)
    elif expected is None or isinstance(expected, str):
        assert actual == expected
    else:
        np.testing.assert_allclose(actual, expected, atol=5e-5)


def sample_actions(space, step_count=30):
    """Return actions for three slots; those of a glimpse env end episodes at different steps."""
    space.seed(0)
    return np.array([[space.sample() for _ in range(3)] for _ in range(step_count)])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("env_id", "arguments"), ENVS)
def test_vector_env_matches_single_envs_across_autoresets(mode, env_id, arguments):
    actual = gym.make_vec(env_id, 3, autoreset_mode=mode, **arguments)
    expected = gym.make_vec(env_id, 3, "sync", {"autoreset_mode": mode}, **arguments)
    assert isinstance(actual, AttentionVectorEnv)
    assert_nested_close(actual.reset(seed=4), expected.reset(seed=4))
    ended_counts = set()
    for step, actions in enumerate(sample_actions(actual.single_action_space)):
        result = actual.step(actions)
        assert_nested_close(result, expected.step(actions))
        ended_counts.add(result[2].sum())
        if mode is AutoresetMode.DISABLED and result[2].any():
            seed = step if step % 2 else None
            resets = [
                e.reset(seed=seed, options={"reset_mask": result[2]}) for e in (actual, expected)
            ]
            assert_nested_close(*resets)
    assert bool(ended_counts & {1, 2}) == (env_id != ENV_ID)
    assert_nested_close(actual.reset(), expected.reset())


@pytest.mark.parametrize(("env_id", "arguments"), ENVS)
def test_sb3_env_matches_single_envs_across_autoresets(env_id, arguments):
    actual = AttentionVecEnv(3, env_id, **arguments)
    expected = DummyVecEnv([lambda: gym.make(env_id, **arguments)] * 3)
    assert actual.seed(4) == expected.seed(4)
    assert_nested_close(actual.reset(), expected.reset())
    for actions in sample_actions(actual.action_space):
        assert_nested_close(actual.step(actions), expected.step(actions))
        assert_nested_close(actual.reset_infos, expected.reset_infos)


def test_batched_envs_render_every_slot():
    vector = gym.make_vec(ENV_ID, 2, render_mode="rgb_array")
    sb3 = AttentionVecEnv(2, render_mode="rgb_array")
    vector.reset(seed=0)
    sb3.seed(0)
    sb3.reset()
    np.testing.assert_array_equal(vector.render(), sb3.get_images())
    assert not np.array_equal(*vector.render())


def test_batched_envs_match_single_envs_with_recording_option():
    batched, singles = AttentionVecEnv(3), DummyVecEnv([lambda: gym.make(ENV_ID)] * 3)
    names = batched.core.task.study.names
    for env in (batched, singles):
        env.seed(4)
        env.set_options([{"recording": names[5]}, {}, {"recording": names[0]}])
    assert_nested_close(batched.reset(), singles.reset())
    assert [info["recording"] for info in batched.reset_infos[::2]] == [names[5], names[0]]
    for actions in ACTIONS:
        assert_nested_close(batched.step(actions), singles.step(actions))
    assert_nested_close(batched.reset(), singles.reset())

    options = {"recording": names[5]}
    actual = gym.make_vec(ENV_ID, 3).reset(seed=4, options=options)
    assert_nested_close(actual, gym.make_vec(ENV_ID, 3, "sync").reset(seed=4, options=options))
    assert actual[1]["recording"].tolist() == [names[5]] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recordng": "a"}, "Unknown reset option 'recordng'"),
        ({"recording": "absent"}, "no recording 'absent'"),
        ({"recording": 3}, "must be a name"),
        ("recording", "must be a dict"),
    ],
)
def test_every_adapter_rejects_invalid_reset_options(options, message):
    for env in (gym.make(ENV_ID), gym.make_vec(ENV_ID, 2)):
        with pytest.raises(InputError, match=message):
            env.reset(options=options)
    sb3_env = AttentionVecEnv(2)
    sb3_env.set_options([{}, options])
    with pytest.raises(InputError, match=message):
        sb3_env.reset()
    assert sb3_env.reset().shape == (2, 136)


def test_vector_env_accepts_empty_options_and_only_a_full_reset_mask():
    env = gym.make_vec(ENV_ID, 2)
    expected = env.reset(seed=1)
    for options in ({}, {"reset_mask": np.array([True, True])}):
        assert_nested_close(env.reset(seed=1, options=options), expected)
    with pytest.raises(InputError, match="reset_mask must select every slot"):
        env.reset(options={"reset_mask": np.array([True, False])})


def test_every_adapter_accepts_numpy_integers_and_torch_device():
    seed, count, device = np.int64(4), np.int32(2), torch.device("cpu")
    expected = gym.make_vec(ENV_ID, 2).reset(seed=4)[0]
    assert_nested_close(gym.make(ENV_ID, device=device).reset(seed=seed)[0], expected[0])
    assert_nested_close(gym.make_vec(ENV_ID, count, device=device).reset(seed=seed)[0], expected)
    sb3_env = AttentionVecEnv(count, device=device)
    sb3_env.seed(seed)
    assert_nested_close(sb3_env.reset(), expected)


@pytest.mark.parametrize("env_class", [AttentionVectorEnv, AttentionVecEnv])
def test_batched_envs_validate_their_arguments(env_class):
    with pytest.raises(InputError, match="no argument 'bonus_wieght'; did you mean 'bonus_weight'"):
        env_class(bonus_wieght=1)
    with pytest.raises(InputError, match="num_envs must be a positive integer, not 0"):
        env_class(0)
