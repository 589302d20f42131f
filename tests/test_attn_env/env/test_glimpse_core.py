"""The rules of a glimpse env's episodes, against a slow reference, and what they never reveal."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from attn_env import InputError, Pattern, Study, study_from_arrays
from attn_env.env.glimpse.actions import ACTION_KINDS, ActionCodec, Actions
from attn_env.env.glimpse.core import GlimpseCore
from attn_env.env.registration import GLIMPSE_TASKS, make_core

ENV_ID = "attn_env:Glimpse-v0"
MODALITY_COSTS = {"a": 2.0, "b": 0.5}


@pytest.fixture(scope="module")
def study():
    """Twelve recordings of 2 to 35 samples in three classes, with missing values and a pattern."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(3, length)) for length in range(2, 38, 3)]
    for array in arrays[1:]:
        array[2, rng.random(array.shape[1]) < 0.2] = np.nan
    study = study_from_arrays(arrays, np.arange(12) % 3, channels=["a.x", "a.y", "b.z"])
    return Study(replace(recording, patterns=(Pattern(8, 12),)) for recording in study)


def sample_actions(core, rng, stop_probability=0.2):
    columns = rng.integers(core.codec.choice_counts, size=(len(core.done), 5)).T
    return Actions(*columns)._replace(stop=rng.random(len(core.done)) < stop_probability)


def iter_reference_steps(core, index, actions):
    """Yield each step's fields, reward and termination, by the documented rules."""
    rules, (values, mask) = core.rules, core.data.gather_recordings()
    length, max_width = core.data.length[index], max(rules.widths)
    glimpses, cursor = [], 0
    coverage = np.zeros((2 if rules.choose_modality else 1, rules.positions))

    def get_window(position, width):
        start = int(position * max(length - width, 0) / (rules.positions - 1) + 0.5)
        return range(start, min(start + width, length))

    for position, width_index, modality, stop, answer in actions:
        is_exhausted = len(glimpses) == rules.max_glimpses or cursor == length
        if is_exhausted or (stop and len(glimpses) >= rules.min_glimpses):
            yield None, float(answer == core.data.targets[index]), True
            return
        width = rules.widths[width_index]
        start = max(get_window(position, width).start, cursor)
        bins = range(start, min(start + width, length))
        cursor = bins.stop if rules.causal else 0
        is_read = np.arange(2) == modality if rules.choose_modality else np.ones(2, bool)
        padding = ((0, max_width - len(bins)), (0, 0))
        glimpse = {
            "values": np.pad(values[index, bins] * is_read[[0, 0, 1]], padding),
            "mask": np.pad(mask[index, bins] & is_read, padding),
            "position": min(2 * start / max(length - width, 1) - 1, 1),
            "width": width / max_width,
            "modality": is_read,
        }
        glimpses.insert(0, glimpse)
        windows = [set(get_window(cell, max_width)) for cell in range(rules.positions)]
        overlaps = [len(window & set(bins)) / len(window) for window in windows]
        coverage[modality] = np.maximum(coverage[modality], overlaps)
        empty = {key: np.zeros_like(value) for key, value in glimpse.items()}
        history = (glimpses + [empty] * rules.max_glimpses)[: core.layout.history]
        fields = {key: [entry[key] for entry in history] for key in glimpse}
        budget = 1 if cursor == length else len(glimpses) / rules.max_glimpses
        cost = rules.cost * len(bins) * (is_read @ list(MODALITY_COSTS.values()))
        yield fields | {"coverage": coverage.copy(), "budget": [budget]}, -cost, False


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("choose_modality", [False, True])
@pytest.mark.parametrize("accumulate", [False, True])
def test_steps_match_reference_implementation(study, causal, choose_modality, accumulate):
    flags = {"causal": causal, "choose_modality": choose_modality, "accumulate": accumulate}
    sizes = {"width": (4, 3), "positions": 7, "max_glimpses": 4, "min_glimpses": 1, "cost": 0.01}
    core = make_core(
        ENV_ID, data=study, split="all", modality_costs=MODALITY_COSTS, **flags, **sizes
    )
    rng, recordings, actions, results = np.random.default_rng(1), np.arange(36) % 12, [], []
    assert not core.start(recordings).any()
    while not core.done.all():
        actions.append(sample_actions(core, rng))
        results.append(core.apply(actions[-1]))
    for slot, index in enumerate(recordings):
        steps = list(iter_reference_steps(core, index, [a.stack()[slot] for a in actions]))
        for result, (fields, reward, terminated) in zip(results, steps, strict=False):
            assert result.observations[slot] in core.observation_space
            assert (result.rewards[slot], result.terminated[slot]) == (
                pytest.approx(reward),
                terminated,
            )
            actual = core.layout.split(result.observations[slot])._asdict()
            for key, expected in (fields or {}).items():
                np.testing.assert_allclose(actual[key], expected, atol=1e-6, err_msg=key)
        final = results[len(steps) - 1].final_info
        assert final["total_cost"][slot] == pytest.approx(-sum(step[1] for step in steps[:-1]))
        assert (final["label"][slot], final["glimpse_count"][slot]) == (index % 3, len(steps) - 1)
        assert not any(r.rewards[slot] or r.terminated[slot] for r in results[len(steps) :])
    with pytest.raises(gym.error.ResetNeeded):
        core.apply(actions[0])


@pytest.mark.parametrize("env_id", GLIMPSE_TASKS)
def test_nothing_before_the_last_step_depends_on_the_label(env_id):
    core = make_core(env_id, split="held-out", accumulate=True)
    swapped = GlimpseCore(replace(core.data, targets=1 - core.data.targets), core.rules)
    rng = np.random.default_rng(0)
    np.testing.assert_array_equal(core.start(np.arange(200)), swapped.start(np.arange(200)))
    while not core.done.all():
        actions = sample_actions(core, rng)
        first, second = core.apply(actions), swapped.apply(actions)
        np.testing.assert_array_equal(first.observations, second.observations)
        np.testing.assert_array_equal(first.rewards != second.rewards, first.terminated)
        for key in first.info.keys() - {"correctness"}:
            np.testing.assert_array_equal(first.info[key], second.info[key])
        assert not first.info["correctness"][~first.terminated].any()
        if first.final_info:
            np.testing.assert_array_equal(first.final_info["label"] >= 0, first.terminated)


@pytest.mark.parametrize("replacement", [50.0, np.nan])
def test_observations_do_not_depend_on_unread_samples(study, replacement):
    """The read bins include missing ones, which interpolation would fill from unread neighbours."""

    def run_episode(recording):
        env = gym.make(
            ENV_ID,
            data=study,
            test_data=[recording],
            split="held-out",
            width=5,
            positions=7,
            choose_modality=True,
            accumulate=True,
            max_glimpses=2,
        )
        return [env.reset(seed=0)[0], *(env.step(a)[0] for a in ([1, 1, 0, 0], [4, 0, 0, 0]))]

    def replace_samples(is_replaced):
        streams = {
            name: replace(s, values=np.where(is_replaced(name)[:, None], replacement, s.values))
            for name, s in original.streams.items()
        }
        return replace(original, streams=streams)

    original, read = study[-1], {"b": range(5, 10), "a": range(20, 25)}
    original.streams["b"].values[[5, 9]] = np.nan
    expected = run_episode(original)
    unread_changed = replace_samples(lambda name: ~np.isin(np.arange(35), read[name]))
    np.testing.assert_array_equal(run_episode(unread_changed), expected)
    read_changed = replace_samples(lambda _: np.arange(35) == 24)
    assert not np.array_equal(run_episode(read_changed), expected)


def test_preview_is_standardized_motion_energy(study):
    core = make_core(ENV_ID, data=study, split="all", preview=True, width=5, positions=7)
    recording, expected = core.data.get_recording(11), []
    for stream in recording.streams.values():
        changes = np.abs(np.diff(stream.values.reshape(7, 5, -1), axis=1)).sum(axis=2)
        energy = np.nansum(changes, axis=1) / np.maximum((changes >= 0).sum(axis=1), 1)
        expected.append((energy - energy.mean()) / energy.std())
    np.testing.assert_allclose(core.layout.split(core.start([11])[0]).preview, expected, atol=1e-5)


def test_start_option_equals_a_cropped_recording(study):
    arguments = {"data": study, "split": "held-out", "preview": True, "width": 3, "positions": 5}
    streams = {
        m: replace(s, time=s.time[9:], values=s.values[9:]) for m, s in study[-1].streams.items()
    }
    whole = gym.make(ENV_ID, test_data=study, **arguments)
    cropped = gym.make(ENV_ID, test_data=[replace(study[-1], streams=streams)], **arguments)
    observation, info = whole.reset(options={"recording": study.names[-1], "start": 9.0})
    assert info == {"recording": study.names[-1], "simulated": False}
    np.testing.assert_array_equal(observation, cropped.reset()[0])
    actual, expected = whole.step([0, 0, 0]), cropped.step([0, 0, 0])
    np.testing.assert_array_equal(actual[0], expected[0])
    assert actual[4] == expected[4] | {"window_start": 9}
    assert actual[4]["hit"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recordng": "1"}, "Unknown reset option 'recordng'"),
        ({"recording": "absent"}, "no recording 'absent'"),
        ({"recording": 12}, "an index from 0 to 11"),
        ({"start": 1}, "needs the option 'recording'"),
        ({"recording": 0, "start": 2}, "at most 1 seconds"),
        ({"recording": 0, "start": np.nan}, "not nan"),
    ],
)
def test_invalid_reset_options_are_rejected(study, options, message):
    with pytest.raises(InputError, match=message):
        gym.make(ENV_ID, data=study, split="all").reset(options=options)


def test_state_restores_an_episode_repeatedly(study):
    env = gym.make(ENV_ID, data=study, split="all", accumulate=True, max_glimpses=3).unwrapped
    env.reset(options={"recording": 11, "start": 3})
    observation, state = env.step([2, 0, 0])[0], env.get_state()
    expected = [env.step(action) for action in ([5, 0, 0], [0, 1, 2])]
    for seed in range(2):
        env.reset(seed=seed)
        np.testing.assert_array_equal(env.set_state(state), observation)
        np.testing.assert_equal([env.step(action) for action in ([5, 0, 0], [0, 1, 2])], expected)
    sizes = {"width": 1, "positions": env.core.rules.positions, "max_glimpses": 3}
    for arguments in ({"split": "all"}, {"split": "held-out", "accumulate": True}):
        with pytest.raises(InputError, match="other data or other arguments"):
            make_core(ENV_ID, data=study, **sizes, **arguments).set_state(state)


def test_hit_reward_is_paid_once_per_window(study):
    env = gym.make(
        ENV_ID,
        data=study,
        split="all",
        width=5,
        positions=7,
        cost=0,
        hit_reward=0.5,
        max_glimpses=3,
    )
    env.reset(options={"recording": 11})
    steps = [env.step([position, 0, 0]) for position in (0, 2, 2)]
    assert [(step[1], step[4]["hit"]) for step in steps] == [(0, False), (0.5, True), (0, True)]


def test_classes_are_sampled_equally_often(study):
    core = make_core(ENV_ID, data=study[[0, 1, 3, 6, 9]], split="all")
    core.reset([np.random.default_rng(0)] * 8000)
    frequencies = np.bincount(core.recordings) / 8000
    assert frequencies == pytest.approx([1 / 8, 1 / 2, 1 / 8, 1 / 8, 1 / 8], abs=0.02)


@pytest.mark.parametrize("kind", ACTION_KINDS)
@pytest.mark.parametrize("counts", [(7, 2, 3, 4), (1, 1, 1, 2), (5, 1, 2, 0)])
def test_decoding_inverts_encoding(kind, counts):
    codec = ActionCodec(kind, *counts)
    actions = Actions(*np.random.default_rng(0).integers(codec.choice_counts, size=(200, 5)).T)
    encoded = codec.encode(actions)
    assert all(action in codec.space for action in encoded)
    actual, expected, stops = codec.decode(encoded).stack(), actions.stack(), actions.stop == 1
    np.testing.assert_array_equal(actual[~stops, :4], expected[~stops, :4])
    np.testing.assert_array_equal(actual[stops, 3:], expected[stops, 3:])


def test_discrete_read_without_budget_is_a_wrong_answer(study):
    core = make_core(ENV_ID, data=study, split="all", actions="discrete", max_glimpses=1)
    core.start(np.arange(12))
    core.step(np.zeros(12, int))
    result = core.step(np.zeros(12, int))
    assert result.terminated.all()
    assert not result.rewards.any()


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        ("multi-discrete", [12, 0, 0]),
        ("multi-discrete", [-1, 0, 0]),
        ("multi-discrete", [0.5, 0, 0]),
        ("multi-discrete", [0, 0]),
        ("box", [0, 0, np.nan, 0]),
        ("discrete", 14),
    ],
)
def test_malformed_action_is_rejected(kind, action):
    env = gym.make("CueChain-v0", actions=kind).unwrapped
    env.reset(seed=0)
    with pytest.raises(InputError, match="action"):
        env.step(action)
