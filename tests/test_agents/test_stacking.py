"""The weights and the calibration of the evidence sources."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from agents.stacking import compute_t_values, fit_stack


def simulate_logits(rng, effects, unit_count, recordings_per_unit=1, unit_std=0.0):
    """Return two-class logits (recordings, sources, 2), targets and units."""
    units = np.arange(unit_count).repeat(recordings_per_unit)
    targets = units % 2
    margins = np.outer(2 * targets - 1, effects) + rng.normal(size=(len(units), len(effects)))
    margins += rng.normal(0, unit_std, (unit_count, len(effects)))[units]
    return margins[..., None] * [-1, 1], targets, units


def predict_probabilities(stack, logits):
    return softmax(stack.slopes @ (logits - stack.centres) + stack.bias, axis=1)


def test_large_sample_matches_logistic_regression():
    logits, targets, units = simulate_logits(np.random.default_rng(0), [1.0, 0.7], 4000)
    stack = fit_stack(logits, targets, units, np.array(["a", "b"]))
    oracle = LogisticRegression(C=1e6).fit(logits[..., 1], targets)
    expected = oracle.predict_proba(logits[..., 1])
    np.testing.assert_allclose(predict_probabilities(stack, logits), expected, atol=0.01)


def test_uninformative_and_inverted_sources_get_no_weight():
    data = simulate_logits(np.random.default_rng(1), [1.0, 0.0, -1.0], 20, 10)
    assert fit_stack(*data, np.arange(3)).shares.tolist() == pytest.approx([1, 0, 0])


def test_participant_identity_is_not_mistaken_for_evidence():
    rng = np.random.default_rng(2)
    deviations = []
    for _ in range(100):
        logits, targets, units = simulate_logits(rng, [0.0] * 5, 12, 20, unit_std=3)
        stack = fit_stack(logits, targets, units, np.arange(5))
        deviations.append(np.abs(predict_probabilities(stack, logits) - 0.5).mean())
    assert np.mean(np.equal(deviations, 0)) > 0.7
    assert np.mean(deviations) < 0.03


def test_probabilities_are_invariant_to_a_source_scale_and_offset():
    logits, targets, units = simulate_logits(np.random.default_rng(3), [1.0, 0.8], 40)
    rescaled = logits * np.array([[100], [0.1]]) + [-7, 7]
    expected, actual = (
        predict_probabilities(fit_stack(values, targets, units, np.arange(2)), values)
        for values in (logits, rescaled)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_screening_is_a_two_sample_t_test_for_two_classes():
    logits, targets, units = simulate_logits(np.random.default_rng(4), [0.5], 30)
    values = logits[:, 0, 1]
    expected = stats.ttest_ind(values[targets == 1], values[targets == 0]).statistic
    assert compute_t_values(logits, targets, units) == pytest.approx([expected])


@pytest.mark.parametrize("unit_count", [0, 2])
def test_too_few_units_give_zero_weights(unit_count):
    stack = fit_stack(*simulate_logits(np.random.default_rng(5), [9.0], unit_count), np.zeros(1))
    assert stack.slopes.tolist() == [0]
    assert stack.bias.tolist() == [0, 0]
