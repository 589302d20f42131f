import numpy as np
import pytest
from helpers import property_test
from hypothesis import given
from hypothesis import strategies as st
from mixture_helpers import make_random_posterior
from scipy import sparse, special, stats
from sklearn.metrics import adjusted_rand_score

from mixture.distributions import apply_softmax
from mixture.emissions import Bernoulli, Categorical, DiagonalGaussian, FixedGaussian, Poisson
from mixture.inference import VariationalPosterior, infer_posterior, run_sweep
from mixture.priors import make_prior
from mixture.slices import MAX_CHAIN_LENGTH, Chains

LENGTHS = [1, 12, 30, 7, 1, 25]


def make_views(seed):
    """Return a view of each family, with missing values, missing slices and a missing recording."""
    rng, count = np.random.default_rng(seed), sum(LENGTHS)
    state = (np.cumsum(rng.random(count) < 0.2) % 3)[:, None]

    def add_missing_values(values):
        is_missing = (rng.random(values.shape) < 0.1) | (rng.random((count, 1)) < 0.1)
        is_missing[1:13] = True
        return np.where(is_missing, np.nan, values)

    return {
        "fixed": (FixedGaussian(), add_missing_values(rng.normal(state, 1, (count, 2)))),
        "diagonal": (DiagonalGaussian(), add_missing_values(rng.normal(0, 1 + state, (count, 2)))),
        "counts": (Poisson(), add_missing_values(rng.poisson(1 + 2 * state, (count, 2)))),
        "events": (Bernoulli(), add_missing_values(rng.random((count, 3)) < 0.2 + 0.3 * state)),
        "words": (Categorical(), sparse.csr_array(rng.poisson(0.2 + (np.arange(6) % 3 == state)))),
    }


@pytest.mark.parametrize("prior", ["none", "markov", "gru"])
@pytest.mark.parametrize("seed", range(3))
def test_elbo_is_monotonic(prior, seed):
    posterior = make_random_posterior(make_views(seed), LENGTHS, prior, seed=seed)
    posterior.mixture.view_weights = {"fixed": 1 / (1 + seed), "words": 1 / (1 + 4 * seed)}
    elbos = np.array([run_sweep(posterior) for _ in range(25)])
    assert np.diff(elbos).min() > -1e-8
    assert elbos[-1] > elbos[0] + 10


def test_view_weight_of_two_equals_a_duplicated_view():
    view = make_views(0)["fixed"]
    weighted = make_random_posterior({"a": view}, LENGTHS, "markov")
    weighted.mixture.view_weights = {"a": 2.0}
    duplicated = make_random_posterior({"a": view, "b": view}, LENGTHS, "markov")
    duplicated.gamma = weighted.gamma.copy()
    duplicated.phi["b"], duplicated.totals["b"] = weighted.phi["a"].copy(), weighted.totals["a"]
    for _ in range(3):
        assert run_sweep(weighted) == pytest.approx(run_sweep(duplicated))
    np.testing.assert_allclose(weighted.gamma, duplicated.gamma, atol=1e-9)


def compute_dirichlet_terms(concentrations):
    """Return E[ln theta], and the KL divergence from a flat prior via SciPy's entropy."""
    divergence = sum(
        -stats.dirichlet(row).entropy() - special.gammaln(len(row)) for row in concentrations
    )
    digammas = special.digamma(concentrations)
    return digammas - special.digamma(concentrations.sum(axis=1))[:, None], divergence


def test_markov_elbo_and_logit_offsets_match_per_slice_oracle():
    rng, lengths = np.random.default_rng(0), [4, 1, 6]
    x = np.where(np.arange(11) == 2, np.nan, rng.normal(0, 2, 11))
    posterior = make_random_posterior({"v": (FixedGaussian(), x[:, None])}, lengths, "markov")
    elbo = run_sweep(posterior)
    recording = np.repeat(np.arange(3), lengths)

    def compute_expected_terms():
        view = posterior.mixture.views["v"]
        mean, variance = (part[:, 0] for part in view.rho)
        density = stats.norm(mean).logpdf(x[:, None]) - variance / 2
        mean_divergence = ((variance + mean**2 - 1 - np.log(variance)) / 2).sum()
        log_theta, theta_divergence = compute_dirichlet_terms(view.omega)
        return density, log_theta, mean_divergence + theta_divergence

    density, log_theta, divergence = compute_expected_terms()
    log_transitions, transition_divergence = compute_dirichlet_terms(posterior.mixture.prior.counts)
    gamma, phi, oracle = (
        posterior.gamma.T.copy(),
        posterior.phi["v"].T,
        -divergence - transition_divergence,
    )
    for t in range(11):
        is_first = t == 0 or recording[t] != recording[t - 1]
        oracle += gamma[t] @ (
            log_transitions[-1] if is_first else gamma[t - 1] @ log_transitions[:-1]
        )
        oracle += stats.entropy(gamma[t])
        if not np.isnan(x[t]):
            oracle += phi[t] @ (density[t] + gamma[t] @ log_theta) + stats.entropy(phi[t])
    assert elbo == pytest.approx(oracle)

    margin_gradient = rng.normal(0, 5, (3, 3))
    run_sweep(posterior, margin_gradient)
    density, log_theta, _ = compute_expected_terms()
    offsets = (margin_gradient / np.array([3, 1, 6])[:, None])[recording]
    expected_phi = special.softmax(density + gamma @ log_theta + offsets, axis=1)
    np.testing.assert_allclose(posterior.phi["v"].T, np.nan_to_num(expected_phi), atol=1e-9)


@pytest.mark.parametrize("name", ["markov", "gru"])
def test_prior_gradient_matches_finite_differences(name):
    rng, chains = np.random.default_rng(0), Chains([5, 1, 3])
    prior, gamma = make_prior(name, 3, 8, 0), rng.dirichlet(np.full(3, 0.3), 9).T
    prior.update_parameters(gamma, chains, None)
    prior.freeze_parameters(prior.get_arrays())
    log_prior, gradient = prior.differentiate_log_prior(gamma, chains)
    for index in np.ndindex(gamma.shape):
        perturbed = gamma.copy()
        perturbed[index] += 1e-7
        change = prior.compute_log_prior(perturbed, chains).sum() - log_prior.sum()
        assert change / 1e-7 == pytest.approx(gradient[index], abs=1e-4)


def test_gru_recovers_second_order_dependence_unlike_markov():
    rng, lengths = np.random.default_rng(0), [32] * 60
    truth = ((np.arange(32) + rng.integers(4, size=(60, 1))) // 2 % 2).ravel()
    values, rand_indices = rng.normal(2.5 * truth, 1)[:, None], {}
    for prior in ("markov", "gru"):
        posterior = make_random_posterior({"v": (FixedGaussian(), values)}, lengths, prior, 2, 2)
        initial = 0.05 + 0.9 * np.array([values[:, 0] < 1.25, values[:, 0] >= 1.25])
        parts = make_prior(prior, 2, 32, 0), posterior.slices, posterior.statistics
        posterior = VariationalPosterior.from_initial_values(*parts, initial.copy(), {"v": initial})
        for _ in range(40):
            run_sweep(posterior)
        states = infer_posterior(posterior.mixture, posterior.slices).gamma
        rand_indices[prior] = adjusted_rand_score(truth, states.argmax(axis=0))
    assert rand_indices["gru"] > 0.9 > 0.7 > rand_indices["markov"]


def test_missing_view_gets_expected_shares_given_states():
    posterior = make_random_posterior(make_views(0), LENGTHS, "markov")
    run_sweep(posterior)
    shares, omega = posterior.compute_shares(), posterior.mixture.views["fixed"].omega
    expected = posterior.gamma[:, 1:13].mean(axis=1) @ (omega / omega.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(shares[1, :3], expected)
    np.testing.assert_allclose(shares.reshape(6, 5, 3).sum(axis=2), 1)


def test_sweep_is_invariant_to_block_size(monkeypatch):
    single_block = make_random_posterior(make_views(0), LENGTHS, "markov")
    monkeypatch.setattr("mixture.emissions.emission.BLOCK_SIZE", 5)
    many_blocks = make_random_posterior(make_views(0), LENGTHS, "markov")
    for _ in range(3):
        assert run_sweep(many_blocks) == pytest.approx(run_sweep(single_block), rel=1e-10)


@property_test
@given(st.integers(0, 999), st.sampled_from([0.01, 3.0, 1e4]), st.integers(1, 40))
def test_softmax_matches_scipy(seed, scale, rows):
    rng = np.random.default_rng(seed)
    logits, mask = rng.normal(0, scale, (rows, 700)), rng.random(700) < 0.9
    probabilities = logits.copy()
    assert apply_softmax(probabilities, mask) == pytest.approx(
        special.logsumexp(logits, 0) @ mask, rel=1e-11
    )
    np.testing.assert_allclose(probabilities, special.softmax(logits, 0) * mask, atol=1e-12)


@property_test
@given(st.lists(st.integers(1, 500), min_size=1, max_size=6))
def test_chains_are_bounded_and_respect_segments(segment_lengths):
    chains = Chains.from_segments(np.array(segment_lengths))
    assert 1 <= chains.lengths.min() <= chains.lengths.max() <= MAX_CHAIN_LENGTH
    assert set(np.cumsum(segment_lengths)) <= set(np.cumsum(chains.lengths))
    assert chains.lengths.sum() == sum(segment_lengths)
