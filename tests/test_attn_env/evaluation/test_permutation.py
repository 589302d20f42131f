"""The permutation test of the fast ridge."""

from dataclasses import replace

import numpy as np
import pytest
from evaluation_helpers import make_level_study
from sklearn.linear_model import Ridge

from attn_env import Study
from attn_env.evaluation import auditing
from attn_env.evaluation.auditing import compute_ridge_p_value
from attn_env.evaluation.subsets import group_by_independent_unit
from attn_env.models.reference.ridge import LeaveGroupOutRidge
from attn_env.simulators.offsets import simulate_offsets


@pytest.mark.parametrize("feature_count", [3, 40])
def test_leave_group_out_equals_refit_without_group(feature_count):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(6), [1, 3, 3, 4, 4, 6]))
    x, y = rng.normal(size=(21, feature_count)), rng.normal(size=(21, 2))
    weights, expected = 1 / np.bincount(groups)[groups], np.empty_like(y)
    for group in range(6):
        train = groups != group
        fitted = Ridge(0.3).fit(x[train], y[train], weights[train])
        expected[~train] = fitted.predict(x[~train]) - np.average(y[train], 0, weights[train])
    actual = LeaveGroupOutRidge(x, groups, 0.3).predict_centred(y)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_single_label_participants_are_the_unit_whatever_is_held_out():
    study = make_level_study().held_out_by("recording")
    assert group_by_independent_unit(study).hold_out_by == "participant"
    assert group_by_independent_unit(study.relabel(list("ab" * 8))).hold_out_by == "recording"


@pytest.mark.parametrize(
    "design",
    [{}, {"rare_share": 0.2}, {"labelled": "recordings"}, {"labelled": "sittings"}],
    ids=["equal", "80:20", "within", "sittings"],
)
def test_participant_offsets_alone_are_rarely_significant(design):
    """scripts/experiments/audit_results.py measures this on a hundred larger studies."""
    studies = {seed: simulate_offsets(10, 4, seed=seed, **design) for seed in range(100, 112)}
    p_values = np.array([compute_ridge_p_value(s, 99, seed) for seed, s in studies.items()])
    assert np.sum(p_values <= 0.05) <= 2
    assert p_values.mean() > 0.3


def test_participant_offsets_are_significant_if_recordings_are_the_unit():
    study = Study(replace(r, participant=r.name) for r in simulate_offsets(10, 6, seed=100))
    assert compute_ridge_p_value(study, 99, 0) == 0.01


@pytest.mark.parametrize(("labelled", "effect_size"), [("participants", 3), ("recordings", 1)])
def test_real_effect_is_significant(labelled, effect_size):
    study = simulate_offsets(12, 4, labelled=labelled, effect_size=effect_size, seed=100)
    assert compute_ridge_p_value(study, 199, 0) <= 0.02


def test_p_value_is_independent_of_batch_size(monkeypatch):
    study = simulate_offsets(10, 2, seed=100)
    expected = compute_ridge_p_value(study, 99, 0)
    monkeypatch.setattr(auditing, "MAX_BATCH_VALUES", 7 * 40)
    assert compute_ridge_p_value(study, 99, 0) == expected
