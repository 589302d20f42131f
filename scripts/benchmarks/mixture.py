"""SM²-MRS's sweeps and margin step. Ours use threads as a fit does; the peers have all."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.mixture import BayesianGaussianMixture
from threadpoolctl import threadpool_limits

from mixture.emissions import DiagonalGaussian, SufficientStatistics
from mixture.inference import VariationalPosterior, run_sweep
from mixture.initialization import ViewClusterer, initialize_gamma
from mixture.margin.problem import MarginProblem, solve_with_cvxpy
from mixture.margin.solver import solve_margin_step
from mixture.priors import make_prior
from mixture.settings import MixtureSettings
from mixture.slices import Chains, Slices

from .timing import HEADER, Cost, Table, Workload, format_row, time_workloads

DIMENSION_COUNT, PATTERN_COUNT, STATE_COUNT, CHAIN_LENGTH = 15, 20, 5, 50
SWEEP_COUNT, ROUND_COUNT = 7, 3
VIEW = "random.values"


def sample_slices(count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample slices from persistent states with overlapping patterns, (count, dimensions)."""
    states, per_state = (
        np.cumsum(rng.random(count) < 0.2) % STATE_COUNT,
        PATTERN_COUNT // STATE_COUNT,
    )
    state_patterns = states * per_state + rng.integers(per_state, size=count)
    is_noise = rng.random(count) < 0.2
    patterns = np.where(is_noise, rng.integers(PATTERN_COUNT, size=count), state_patterns)
    means = rng.normal(size=(PATTERN_COUNT, DIMENSION_COUNT))
    return means[patterns] + rng.normal(size=(count, DIMENSION_COUNT))


def initialize_posterior(values: np.ndarray, prior_name: str) -> VariationalPosterior:
    rng, lengths = np.random.default_rng(0), np.full(len(values) // CHAIN_LENGTH, CHAIN_LENGTH)
    slices = Slices({VIEW: values}, lengths, np.zeros(len(values)), Chains(lengths))
    prior = make_prior(prior_name, STATE_COUNT, MixtureSettings().width, 0)
    phi = ViewClusterer(VIEW, slices, PATTERN_COUNT, 2).initialize_phi(rng)
    gamma = initialize_gamma([phi], slices.chains, prior.state_count, rng)
    statistics = {VIEW: SufficientStatistics(DiagonalGaussian(), values)}
    return VariationalPosterior.from_initial_values(prior, slices, statistics, gamma, {VIEW: phi})


def time_iteration(fit: Callable[[int], object]) -> Cost:
    """Return a peer's time for one more iteration, which excludes its set-up."""
    with warnings.catch_warnings(action="ignore"):
        long, short = time_workloads(lambda: partial(fit, 4), lambda: partial(fit, 1), rounds=2)
    return Cost([(long.seconds - short.seconds) / 3], long.memory)


def time_sweep(values: np.ndarray, prior_name: str) -> Cost:
    def build_sweep() -> Workload:
        return partial(run_sweep, initialize_posterior(values, prior_name))

    with threadpool_limits(1):
        return time_workloads(build_sweep, rounds=ROUND_COUNT)[0]


def build_gru_passes(values: np.ndarray) -> Workload:
    """Return a workload of only the passes that SWEEP_COUNT sweeps make through the GRU."""
    posterior = initialize_posterior(values, "gru")
    gru: Any = posterior.mixture.prior.gru  # type: ignore[attr-defined]
    run_sweep(posterior)
    passes: list[tuple[torch.Size, bool, bool]] = []
    hook = gru.register_forward_pre_hook(
        lambda _, x: passes.append((x[0].shape, torch.is_grad_enabled(), x[0].requires_grad))
    )
    for _ in range(SWEEP_COUNT):
        run_sweep(posterior)
    hook.remove()
    inputs = [
        (torch.rand(shape, requires_grad=requires_grad), has_backward)
        for shape, has_backward, requires_grad in passes
    ]

    def replay_passes() -> None:
        for x, has_backward in inputs:
            with torch.set_grad_enabled(has_backward):
                output = gru(x)[0]
            if has_backward:
                torch.autograd.grad(output, [x] if x.requires_grad else [*gru.parameters()], output)

    return replay_passes


def build_gru_sweeps(values: np.ndarray) -> Workload:
    """Return a workload of the sweeps whose passes :func:`build_gru_passes` replays."""
    initial = initialize_posterior(values, "gru")
    run_sweep(initial)

    def run_sweeps() -> None:
        posterior = copy.deepcopy(initial)
        for _ in range(SWEEP_COUNT):
            run_sweep(posterior)

    return run_sweeps


def measure_sweeps(count: int) -> Table:
    from hmmlearn.hmm import GaussianHMM

    values = sample_slices(count, np.random.default_rng(0))
    options = {"n_components": PATTERN_COUNT, "covariance_type": "diag", "random_state": 0}

    def fit_bayesian_mixture(iterations: int) -> None:
        settings = {"max_iter": iterations, "tol": 0, "init_params": "random_from_data"}
        BayesianGaussianMixture(**options, **settings).fit(values)

    def fit_hmm(iterations: int) -> None:
        model = GaussianHMM(
            **options, n_iter=iterations, tol=-np.inf, init_params="stc", implementation="scaling"
        )
        model.means_ = values[:PATTERN_COUNT]
        model.fit(values, np.full(count // CHAIN_LENGTH, CHAIN_LENGTH))

    size = f"{count:,} slices"
    peer = "`BayesianGaussianMixture`", time_iteration(fit_bayesian_mixture)
    yield format_row(f"Single-level sweep, {size}", time_sweep(values, "none"), *peer)
    peer = "hmmlearn's `GaussianHMM`", time_iteration(fit_hmm)
    yield format_row(f"Markov sweep, {size}", time_sweep(values, "markov"), *peer)
    with threadpool_limits(1):
        factories = partial(build_gru_sweeps, values), partial(build_gru_passes, values)
        sweeps, passes = time_workloads(*factories, rounds=ROUND_COUNT if count < 50_000 else 1)
    yield format_row(f"{SWEEP_COUNT} GRU sweeps, {size}", sweeps, "their GRU passes alone", passes)


def measure_margin_steps(count: int, pattern_count: int, class_count: int) -> Table:
    """Time a cold and a warm margin step; from 10 classes cvxpy is too slow to compare."""
    rng = np.random.default_rng(0)
    targets = rng.integers(class_count, size=count)
    shares = rng.gamma(rng.gamma(6, 1 / 6, (class_count, pattern_count))[targets])
    shares *= 2 / shares.sum(axis=1, keepdims=True)
    features = np.column_stack([shares - shares.mean(axis=0), np.ones(count)])
    problem = MarginProblem(features, targets, np.full(count, 2.0), class_count)
    variances = np.tile(np.append(rng.uniform(0.5, 10, pattern_count), 1), (class_count, 1))
    peer: tuple[Any, ...] = ()
    if class_count < 10:
        (cost,) = time_workloads(lambda: partial(solve_with_cvxpy, problem, variances), rounds=1)
        peer = "cvxpy", cost
    with threadpool_limits(1):
        factors = np.append(rng.uniform(0.95, 1.05, pattern_count), 1)
        starts = None, solve_margin_step(problem, variances * factors)
        cold, warm = time_workloads(
            *(partial(partial, solve_margin_step, problem, variances, start) for start in starts),
            rounds=ROUND_COUNT,
        )
    size = f"{count:,} x {pattern_count} x {class_count}"
    yield format_row(f"Margin step, {size}, cold", cold, *peer)
    yield format_row(f"Margin step, {size}, warm", warm, *peer)


def build_table() -> Table:
    torch.set_num_threads(1)
    yield HEADER
    # The first sweep compiles the inner loops.
    run_sweep(initialize_posterior(sample_slices(1000, np.random.default_rng(0)), "markov"))
    for count in (10_000, 200_000):
        yield from measure_sweeps(count)
    for count in (200, 1614):
        yield from measure_margin_steps(count, 36, 4)
    for class_count in (10, 30, 100):
        yield from measure_margin_steps(600, 64, class_count)
