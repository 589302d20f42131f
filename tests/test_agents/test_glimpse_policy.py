"""The glimpse policy's compiled distribution, against torch's distributions and autograd."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import property_test
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical

from agents import GlimpseEvidentialPolicy
from agents.glimpse.kernels import DEVIATION_RANGE, MIN_DEVIATION
from agents.glimpse.policy import FORCED_LOGIT
from agents.glimpse.state import FORCED_STOP_INDEX, UNCERTAINTY_INDEX
from agents.policies.distribution import NormalInverseGamma
from attn_env.env.glimpse.actions import ActionCodec

FEATURE_COUNT, PROFILE_COUNT = 4, 2


def build_policy(seed, choice_counts, batch_size):
    """Return a policy with random weights, and random observations for it."""
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    size = FEATURE_COUNT + PROFILE_COUNT * choice_counts[0]
    spaces = Box(-10, 10, (size,)), ActionCodec("box", *choice_counts, 0).space
    policy = GlimpseEvidentialPolicy(
        *spaces,
        lambda _: 0.0,
        choice_counts=choice_counts,
        profile_count=PROFILE_COUNT,
        net_arch=[],
    )
    for parameter in policy.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    observations = torch.randn(batch_size, size)
    observations[:, UNCERTAINTY_INDEX] = torch.rand(batch_size) ** 2
    observations[:, FORCED_STOP_INDEX] = torch.randint(-1, 2, (batch_size,))
    return policy, observations


def build_reference(policy, observations):
    """Return the values, each column's categorical distribution, and the position's components."""
    counts = policy.choice_counts
    outputs = policy.head(observations[:, :FEATURE_COUNT]).double()
    values, spread, *logits = outputs.split([1, 1, *(n for n in counts if n > 1), 2], dim=1)
    forced = FORCED_LOGIT * observations[:, FORCED_STOP_INDEX]
    logits[-1] = logits[-1] + torch.stack([-forced, forced], dim=1)
    if counts[0] > 1:
        profiles = observations[:, FEATURE_COUNT:].unflatten(1, (PROFILE_COUNT, -1)).mT
        hidden = (profiles @ policy.filters[:, :-1].T + policy.filters[:, -1]).relu()
        logits[0] = logits[0] + hidden @ policy.pointer
    components = NormalInverseGamma.from_uncertainty(
        ((torch.arange(counts[0]) + 0.5) / counts[0]).double().logit(),
        observations[:, UNCERTAINTY_INDEX, None].double(),
        (MIN_DEVIATION + DEVIATION_RANGE * spread.sigmoid()) * 4 / counts[0],
    )
    return values, [Categorical(logits=column) for column in logits], components.to_student_t()


@property_test
@given(st.integers(0, 2**31), st.integers(1, 40), st.integers(1, 3), st.integers(1, 3))
def test_outputs_and_gradients_match_autograd(seed, positions, widths, modalities):
    policy, observations = build_policy(seed, [positions, widths, modalities], 16)
    actions, _, sampled_log_probs = policy(observations)
    values, columns, components = build_reference(policy, observations)
    terms = [
        (column.logits + components.log_prob(action[:, None].double())).logsumexp(1)
        if index == 0 and positions > 1
        else column.log_prob(action)
        for index, (column, action) in enumerate(zip(columns, actions.T, strict=True))
    ]
    log_probs = terms[-1] + (1 - actions[:, -1]) * sum(terms[:-1])
    expected = values, log_probs, sum(column.entropy() for column in columns)
    actual = policy.evaluate_actions(observations, actions)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_dtype=False)
    assert torch.equal(sampled_log_probs, actual[1])
    weights = [torch.randn_like(output) for output in actual]
    gradients = [
        torch.autograd.grad(outputs, [*policy.parameters()], weights, materialize_grads=True)
        for outputs in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)


@torch.no_grad()
def test_samples_follow_the_density_and_decode_to_their_choices():
    policy, observation = build_policy(0, [4, 2, 3], 1)
    observation[0, [UNCERTAINTY_INDEX, FORCED_STOP_INDEX]] = torch.tensor([0.8, 0.0])
    _, columns, components = build_reference(policy, observation)
    actions = policy(observation.expand(40_000, -1))[0].numpy()
    decoded = ActionCodec("box", 4, 2, 3, 0).decode(policy.unscale_action(actions))
    np.testing.assert_array_equal(decoded[1:4], actions[:, 1:].T)
    for choices, column in zip(decoded[1:4], columns[1:], strict=True):
        assert np.bincount(choices) / 40_000 == pytest.approx(column.probs[0].numpy(), abs=0.01)
    for low, high in ((-3.0, -2.0), (-1.2, -1.0), (0.3, 0.7)):
        grid = torch.linspace(low, high, 200, dtype=torch.float64)
        density = components.log_prob(grid[:, None]).exp() @ columns[0].probs[0]
        frequency = np.mean((low < actions[:, 0]) & (actions[:, 0] < high))
        assert frequency == pytest.approx(torch.trapezoid(density, grid).item(), abs=0.006)
    greedy = policy.predict(observation.numpy(), deterministic=True)[0]
    expected = [[column.probs.argmax().item()] for column in columns]
    np.testing.assert_array_equal(ActionCodec("box", 4, 2, 3, 0).decode(greedy)[:4], expected)


def test_forced_stops_and_reads_are_obeyed():
    policy, observations = build_policy(0, [3, 1, 1], 300)
    forced, stops = observations[:, FORCED_STOP_INDEX], policy(observations)[0][:, -1]
    assert [set(stops[forced == value].tolist()) for value in (-1, 0, 1)] == [{0}, {0, 1}, {1}]
