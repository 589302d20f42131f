"""Mean-field variational EM for the two-level mixture.

Slice t has a state h_t from the state prior. In each view it has a pattern z_t ~ theta[h_t] and
an observation x_t ~ emission(rho[z_t]). The variational factors are

- local, updated by the E-step: q(h_t) = gamma_t and q(z_t) = phi_t;
- global, updated by the M-step: q(theta) = Dirichlet(omega), q(rho) and the state prior.

The objective multiplies all terms of a view by its weight, as in a power likelihood. A weight
cancels in the view's own updates, and scales its evidence about the state.

``run_sweep`` updates each factor once, and ``infer_posterior`` runs the E-step alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import entr

from .distributions import apply_softmax, compute_expected_log, dirichlet_divergence
from .emissions import Arrays, Emission, SufficientStatistics, Values
from .priors import StatePrior
from .priors.markov import LogPrior
from .slices import Chains, Slices

OMEGA_PRIOR = 1.0
STEP_SIZES = (1.0, 0.5, 0.25, 0.125)
# A chain is skipped if no entry of its gamma would change by more, which saves GRU passes.
GAMMA_TOLERANCE = 1e-3
PREDICTION_ITERATIONS = 10


@dataclass(frozen=True)
class ViewParameters:
    """The global factors of one view.

    :param emission: the family and its prior
    :param rho: the parameters of q(rho), each of shape (patterns, dimensions)
    :param omega: the Dirichlet parameters of q(theta), shape (states, patterns)
    """

    emission: Emission
    rho: Arrays
    omega: np.ndarray

    @property
    def pattern_count(self) -> int:
        return self.omega.shape[1]

    @property
    def means(self) -> np.ndarray:
        """Each pattern's expected observation, shape (patterns, dimensions)."""
        return self.emission.mean(self.rho)

    @property
    def mixing_weights(self) -> np.ndarray:
        """E[theta], shape (states, patterns)."""
        return self.omega / self.omega.sum(axis=1, keepdims=True)

    def compute_divergence(self) -> float:
        """Return KL(theta) + KL(rho)."""
        theta_divergence = dirichlet_divergence(self.omega, OMEGA_PRIOR).sum()
        return float(theta_divergence + self.emission.divergence(self.rho).sum())


@dataclass
class Mixture:
    """All global factors: the state prior, and the parameters of each view.

    :param view_weights: the weight in the objective of each view for which it is not 1
    """

    prior: StatePrior
    views: dict[str, ViewParameters]
    view_weights: Mapping[str, float] = field(default_factory=dict)

    @property
    def columns(self) -> dict[str, slice]:
        """Each view's range of indices among the patterns of all views."""
        columns, start = {}, 0
        for view, parameters in self.views.items():
            columns[view] = slice(start, start + parameters.pattern_count)
            start += parameters.pattern_count
        return columns

    def compute_divergence(self) -> float:
        """Return the weighted KL divergence of all global factors from their priors."""
        return self.prior.compute_divergence() + sum(
            self.view_weights.get(view, 1.0) * parameters.compute_divergence()
            for view, parameters in self.views.items()
        )


@dataclass
class VariationalPosterior:
    """The local factors of a set of slices, with the mixture and data that they refer to.

    :param mixture: the global factors
    :param slices: the data
    :param statistics: each view's sufficient statistics of ``slices``
    :param gamma: the state probabilities, shape (states, slices)
    :param phi: each view's pattern probabilities, shape (patterns, slices); a missing observation
        has all zeros, and so drops out of every sum
    :param totals: in training, each view's ``phi @ statistics``, shape (patterns, columns)
    :param log_prior: in training, the sum of U after the last update of ``gamma``
    """

    mixture: Mixture
    slices: Slices
    statistics: Mapping[str, SufficientStatistics]
    gamma: np.ndarray
    phi: dict[str, np.ndarray]
    totals: dict[str, np.ndarray] = field(default_factory=dict)
    log_prior: float | None = None

    @classmethod
    def from_initial_values(
        cls,
        prior: StatePrior,
        slices: Slices,
        statistics: Mapping[str, SufficientStatistics],
        gamma: np.ndarray,
        phi: dict[str, np.ndarray],
        view_weights: Mapping[str, float] | None = None,
    ) -> Self:
        """Return a posterior to train. The first M-step creates the parameters of its views."""
        totals = {view: statistics[view].compute_totals(phi[view]) for view in statistics}
        return cls(Mixture(prior, {}, view_weights or {}), slices, statistics, gamma, phi, totals)

    @cached_property
    def observed_counts(self) -> dict[str, np.ndarray]:
        """T: each view's number of observed slices in each recording, shape (recordings,)."""
        return {
            view: self.slices.sum_per_recording(statistics.observed)
            for view, statistics in self.statistics.items()
        }

    def compute_shares(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Return zbar, each recording's mean phi, shape (recordings, patterns of all views).

        A view that a recording lacks gets the mean of gamma . E[theta]. A recording without
        slices gets NaN.

        :param weights: a factor for each slice's probabilities, shape (slices,)
        """

        def sum_weighted(columns: np.ndarray) -> np.ndarray:
            return self.slices.sum_per_recording(columns if weights is None else columns * weights)

        slice_counts = np.where(self.slices.counts, self.slices.counts, np.nan)
        mean_gamma = sum_weighted(self.gamma) / slice_counts
        blocks = []
        for view, parameters in self.mixture.views.items():
            counts = self.observed_counts[view]
            mean_phi = sum_weighted(self.phi[view]) / np.maximum(counts, 1)
            blocks.append(np.where(counts > 0, mean_phi, parameters.mixing_weights.T @ mean_gamma))
        return np.ascontiguousarray(np.vstack(blocks).T)

    def compute_log_densities(self, view: str) -> np.ndarray:
        """Return ell without the base measure, shape (patterns, slices); 0 where missing."""
        statistics = self.statistics[view]
        coefficients = statistics.compute_coefficients(self.mixture.views[view].rho)
        blocks = statistics.map_blocks(lambda _, block: coefficients @ block.T)
        return np.hstack([np.empty((len(coefficients), 0)), *blocks])

    def compute_recording_elbos(self) -> np.ndarray:
        """Return each recording's unweighted ELBO without the global KL terms, (recordings,)."""
        slices = self.slices
        terms = entr(self.gamma).sum(axis=0)
        for view, parameters in self.mixture.views.items():
            phi, log_theta = self.phi[view], compute_expected_log(parameters.omega)
            logits = self.compute_log_densities(view) + log_theta.T @ self.gamma
            terms += (phi * logits + entr(phi)).sum(axis=0) + self.statistics[view].log_bases
        if len(slices):
            log_priors = self.mixture.prior.compute_log_prior(self.gamma, slices.chains)
            terms[slices.chains.first_indices] += log_priors
        return slices.sum_per_recording(terms)


def run_sweep(
    posterior: VariationalPosterior,
    margin_gradient: np.ndarray | None = None,
    update_states: bool = True,
) -> float:
    """Update every factor of ``posterior`` once, in place, and return the ELBO.

    ELBO = U + gamma . e + phi . ell + entropy(gamma) + entropy(phi) - KL(theta) - KL(rho).

    :param margin_gradient: in a supervised sweep, A mu of shape (recordings, patterns of all
        views); the result then includes its term, and may decrease
    :param update_states: if False, gamma and the state prior are fixed, and the result omits U
        and the entropy of gamma
    """
    mixture, chains = posterior.mixture, posterior.slices.chains
    # Observation level: the M-step for rho and theta, then the E-step for phi.
    for view, statistics in posterior.statistics.items():
        mixture.views[view] = estimate_view_parameters(
            statistics, posterior.totals[view], posterior.gamma, posterior.phi[view]
        )
    evidence, elbo = update_phi(posterior, margin_gradient, update_totals=True)

    # State level: the M-step for the state prior, then the E-step for gamma.
    if update_states and mixture.prior.state_count > 1:
        log_prior = mixture.prior.update_parameters(posterior.gamma, chains, posterior.log_prior)
        elbo -= float(np.vdot(posterior.gamma, evidence))  # Replaced by the new gamma's term.
        elbo += update_gamma(posterior, evidence, log_prior)
    return elbo - mixture.compute_divergence()


def infer_posterior(mixture: Mixture, slices: Slices) -> VariationalPosterior:
    """Run the E-step on ``slices`` with the parameters of ``mixture`` fixed.

    A recording's result depends on no label and no other recording.
    """
    views, prior = mixture.views, mixture.prior
    posterior = VariationalPosterior(
        mixture,
        slices,
        {view: SufficientStatistics(views[view].emission, slices.values[view]) for view in views},
        gamma=np.full((prior.state_count, len(slices)), 1 / prior.state_count),
        phi={view: np.empty((views[view].pattern_count, len(slices))) for view in views},
    )
    evidence, _ = update_phi(posterior)
    # From a uniform gamma the prior would dominate the first update, and could fix a wrong state.
    posterior.gamma = _compute_softmax(evidence.copy())
    if prior.state_count > 1 and len(slices):
        for _ in range(PREDICTION_ITERATIONS):
            log_prior = prior.differentiate_log_prior(posterior.gamma, slices.chains)
            update_gamma(posterior, evidence, log_prior)
            evidence, _ = update_phi(posterior)
    return posterior


def estimate_view_parameters(
    statistics: SufficientStatistics, totals: np.ndarray, gamma: np.ndarray, phi: np.ndarray
) -> ViewParameters:
    """M-step: return the conjugate update of q(rho), and omega = o0 + sum_t gamma_t phi_t'.

    :param statistics: the view's sufficient statistics
    :param totals: ``phi @ statistics``, shape (patterns, columns)
    :param gamma: shape (states, slices)
    :param phi: shape (patterns, slices)
    """
    # With one state, the product gamma phi' equals the count column of totals.
    has_counts = len(gamma) == 1 and statistics.has_single_count
    counts = totals[:, :1].T if has_counts else gamma @ phi.T
    rho = statistics.compute_posterior(totals)
    return ViewParameters(statistics.emission, rho, OMEGA_PRIOR + counts)


def update_phi(
    posterior: VariationalPosterior,
    margin_gradient: np.ndarray | None = None,
    update_totals: bool = False,
) -> tuple[np.ndarray, float]:
    """E-step: set phi_t = softmax(ell_t + gamma_t . E[ln theta] + logit offset) in every view.

    :param margin_gradient: A mu, shape (recordings, patterns of all views); the logit offset is
        A mu / T, or 0 if this is None
    :param update_totals: also refresh ``posterior.totals`` for the next M-step
    :return: the evidence e = E[ln theta] phi summed over views, shape (states, slices), and the
        ELBO terms gamma . e + phi . ell + entropy(phi)
    """
    evidence, elbo = np.zeros_like(posterior.gamma), 0.0
    for view, columns in posterior.mixture.columns.items():
        offsets = None
        if margin_gradient is not None:
            offsets = margin_gradient[:, columns].T / np.maximum(posterior.observed_counts[view], 1)
        elbo += _update_view_phi(posterior, view, offsets, evidence, update_totals)
    return evidence, elbo


def _update_view_phi(
    posterior: VariationalPosterior,
    view: str,
    logit_offsets: np.ndarray | None,
    evidence: np.ndarray,
    update_totals: bool,
) -> float:
    """Update one view's phi block by block, add to ``evidence``, and return its ELBO terms."""
    statistics, parameters = posterior.statistics[view], posterior.mixture.views[view]
    coefficients = statistics.compute_coefficients(parameters.rho)
    log_theta = compute_expected_log(parameters.omega)
    weight = posterior.mixture.view_weights.get(view, 1.0)
    # With one state, E[ln theta] is a constant that the count column can add.
    is_single_level = len(log_theta) == 1 and statistics.has_single_count
    if is_single_level:
        coefficients[:, 0] += log_theta[0]

    def update_block(span: slice, block: Values) -> tuple[float, np.ndarray | float]:
        phi = np.ascontiguousarray(coefficients @ block.T)
        if not is_single_level:
            phi += log_theta.T @ posterior.gamma[:, span]
        if logit_offsets is not None:
            phi += logit_offsets.take(posterior.slices.recording_indices[span], axis=1)
        log_normalizer = apply_softmax(phi, statistics.observed[span])
        posterior.phi[view][:, span] = phi
        if not is_single_level:
            evidence[:, span] += weight * log_theta @ phi
        return log_normalizer, phi @ block if update_totals else 0.0

    elbo, totals = statistics.log_base, np.zeros_like(coefficients)
    for log_normalizer, block_totals in statistics.map_blocks(update_block):
        elbo += log_normalizer
        totals += block_totals
    if update_totals:
        posterior.totals[view] = totals
    return weight * elbo


def update_gamma(
    posterior: VariationalPosterior, evidence: np.ndarray, log_prior: LogPrior
) -> float:
    """E-step: move each chain's gamma towards softmax(e + dU/dgamma), by a backtracking search.

    A chain takes the first of ``STEP_SIZES`` that does not decrease its objective,
    U + gamma . e + entropy(gamma).

    :param evidence: e, shape (states, slices)
    :param log_prior: U and its gradient at the current gamma
    :return: the sum of the objectives
    """
    gamma, chains, prior = posterior.gamma, posterior.slices.chains, posterior.mixture.prior
    values = log_prior.values.copy()
    objectives = values + _sum_evidence_and_entropy(gamma, evidence, chains)
    direction = _compute_softmax(log_prior.gradient + evidence)
    direction -= gamma
    max_changes = np.maximum.reduceat(np.abs(direction).max(axis=0), chains.first_indices)
    pending = np.flatnonzero(max_changes > GAMMA_TOLERANCE)
    for step_size in STEP_SIZES:
        if not len(pending):
            break
        subset, indices = chains.select_chains(pending)
        new_gamma = gamma.take(indices, axis=1) + step_size * direction.take(indices, axis=1)
        new_values = prior.compute_log_prior(new_gamma, subset)
        new_objectives = new_values + _sum_evidence_and_entropy(
            new_gamma, evidence.take(indices, axis=1), subset
        )
        is_accepted = new_objectives >= objectives[pending]
        accepted_slices = np.repeat(is_accepted, subset.lengths)
        for row, new_row in zip(gamma, new_gamma, strict=True):
            row[indices[accepted_slices]] = new_row[accepted_slices]
        objectives[pending[is_accepted]] = new_objectives[is_accepted]
        values[pending[is_accepted]] = new_values[is_accepted]
        pending = pending[~is_accepted]
    posterior.log_prior = float(values.sum())
    return float(objectives.sum())


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Overwrite ``logits`` (states, slices) with the softmax of each column, and return it."""
    apply_softmax(logits, np.ones(logits.shape[1], dtype=bool))
    return logits


def _sum_evidence_and_entropy(
    gamma: np.ndarray, evidence: np.ndarray, chains: Chains
) -> np.ndarray:
    """Return gamma . e + entropy(gamma) of each chain, shape (chains,)."""
    return chains.sum_per_chain(np.einsum("jt,jt->t", gamma, evidence - np.log(gamma + 1e-300)))
