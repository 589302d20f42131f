"""The evidential distribution, against SciPy and numerical integration."""

import numpy as np
import pytest
import torch
from helpers import property_test
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from agents.policies.distribution import EvidentialDistribution, NormalInverseGamma
from attn_env.env.batch import quantize_actions
from attn_env.env.spaces import Layout

LAYOUT = Layout(width=3, starts=7)


def make_nig(*parameters):
    return NormalInverseGamma(*torch.tensor(parameters, dtype=torch.float64))


def test_density_entropy_and_variances_match_known_values():
    one, other = make_nig(0.5, 2, 3, 1.5), make_nig(0.5, 0.5, 3, 0.75)
    for same_density in (one, other):
        assert same_density.log_prob(torch.tensor(1.2)) == pytest.approx(-1.178332, abs=1e-6)
        assert same_density.entropy() == pytest.approx(1.447880, abs=1e-6)
    assert (one.aleatoric, one.epistemic, other.epistemic) == (0.75, 0.375, 0.75)

    def compute_kl_integrand(x):
        log_density = one.log_prob(torch.tensor(x, dtype=torch.float64)).item()
        return np.exp(log_density) * (log_density - stats.t.logpdf(x, 4))

    assert integrate.quad(compute_kl_integrand, -np.inf, np.inf)[0] == pytest.approx(
        0.126916, abs=1e-6
    )


@property_test
@given(st.floats(-2, 2), st.floats(1, 500), st.floats(2, 50), st.floats(0.1, 2), st.floats(-3, 3))
def test_density_matches_numerical_marginalisation(gamma, nu, alpha, spread, value):
    beta = (alpha - 1) * spread**2
    variances = np.geomspace(1e-4, 1e5, 4000)
    gaussians = stats.norm.pdf(value, gamma, np.sqrt(variances * (1 + 1 / nu)))
    weights = stats.invgamma.pdf(variances, alpha, scale=beta) * variances
    expected = np.log(np.trapezoid(gaussians * weights, np.log(variances)))
    actual = make_nig(gamma, nu, alpha, beta).log_prob(torch.tensor(value, dtype=torch.float64))
    assert actual == pytest.approx(expected, abs=1e-5)


def make_observation(uncertainty, rows=1):
    flat = torch.linspace(0, 1, 19).repeat(rows, 1)
    flat[:, 3] = uncertainty
    return flat


@pytest.fixture
def build_mixture():
    torch.manual_seed(0)
    distribution = EvidentialDistribution()
    head = distribution.proba_distribution_net(LAYOUT, window_count=2)
    torch.nn.init.normal_(head.locate.weight, std=3)
    return lambda observations: (distribution.proba_distribution(*head(observations)), head)


@torch.no_grad()
def test_log_prob_and_samples_match_scipy_mixture(build_mixture):
    distribution, _ = build_mixture(make_observation(0.5, rows=5000))
    actions, weights = distribution.sample(), distribution.log_weights[0].exp().numpy()
    nig = distribution.components
    assert (nig.nu[0].item(), nig.alpha[0].item()) == (4, 4)
    expected = 0
    for window, column in enumerate(actions.T.numpy()):
        scale = np.sqrt(nig.beta[0, window].item() * 5 / 16)
        parts, mix = stats.t(8, nig.gamma.numpy(), scale), weights[window]
        expected += np.log(parts.pdf(column[:, None]) @ mix)
        assert stats.kstest(column, lambda x, p=parts, m=mix: p.cdf(x[:, None]) @ m).pvalue > 0.01
    np.testing.assert_allclose(distribution.log_prob(actions), expected, atol=1e-4)
    assert quantize_actions((distribution.mode()[0] / 2).tanh().numpy(), 7).tolist() == list(
        weights.argmax(1)
    )


@pytest.mark.parametrize("uncertainty", [0, 1e-9, 1])
@pytest.mark.parametrize("bias", [-1e4, 1e4])
def test_values_and_gradients_are_finite_at_extremes(build_mixture, uncertainty, bias):
    head = build_mixture(make_observation(1))[1]
    torch.nn.init.constant_(head.spread.bias, bias)
    log_prob = build_mixture(make_observation(uncertainty))[0].log_prob(torch.tensor([[1e6, -1e6]]))
    gradients = torch.autograd.grad(log_prob, list(head.parameters()))
    assert all(tensor.isfinite().all() for tensor in (log_prob, *gradients))


@torch.no_grad()
def test_entropy_is_joint_entropy_and_bounds_mixture_entropy(build_mixture):
    distribution, _ = build_mixture(make_observation(0.5, rows=5000))
    weights, scales = distribution.log_weights[0].exp(), distribution.components.scale[0, :, 0]
    expected = stats.entropy(weights, axis=1).sum() + stats.t.entropy(8, scale=scales).sum()
    assert distribution.entropy()[0] == pytest.approx(expected, abs=1e-4)
    assert -distribution.log_prob(distribution.sample()).mean() < expected
