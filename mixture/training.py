"""Fit a mixture and its classifier to a study: restarts, sweeps, tuning and refitting."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from attn_env.data.lengths import TOKEN_SUFFIX
from attn_env.data.study import Study
from attn_env.data.wrappers.heatmaps import MAP_SUFFIX

from .emissions import SufficientStatistics
from .fitted import FittedMixture, TrainingHistory
from .inference import VariationalPosterior, infer_posterior, run_sweep
from .initialization import ViewClusterer, initialize_gamma
from .margin.classifier import ClassifierConfig, ProgressCallback, scale_progress
from .margin.features import FeatureBuilder
from .margin.tuning import InnerFolds, tune_classifier
from .priors import make_prior
from .scoring import PHASE_COUNT
from .settings import MixtureSettings
from .slices import Slices
from .spec import MixtureSpec, get_view_family, get_view_kind, get_view_option

TRIAL_SWEEPS = 8
# In supervised sweeps. The margins act only on the patterns, and the states cost most of a sweep.
STATE_UPDATE_INTERVAL = 5
# Recordings with a larger median number of slices are not trials, and have no phases.
MAX_TRIAL_SLICES = 64
BOX_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass
class Restart:
    """The posterior of one initialization, and its ELBO after each unsupervised sweep."""

    posterior: VariationalPosterior
    elbos: list[float] = field(default_factory=list)
    converged: bool = False

    def run_sweeps(self, max_sweeps: int, tolerance: float, on_progress: ProgressCallback) -> None:
        """Sweep until the gain per slice and view is under ``tolerance``, or to ``max_sweeps``."""
        min_gain = tolerance * len(self.posterior.slices) * len(self.posterior.phi)
        fraction = 0.0
        while len(self.elbos) < max_sweeps and not self.converged:
            self.elbos.append(run_sweep(self.posterior))
            gain = self.elbos[-1] - self.elbos[-2] if len(self.elbos) > 1 else np.inf
            self.converged = bool(gain < min_gain)
            convergence = min_gain / gain if gain > min_gain else 1.0
            fraction = max(fraction, convergence, len(self.elbos) / max_sweeps)
            on_progress(fraction)


def train_mixture(
    study: Study, settings: MixtureSettings, on_progress: ProgressCallback
) -> FittedMixture:
    """Run all stages of training.

    :param study: the labelled training recordings
    :param settings: the parameters of the estimator
    :param on_progress: called with the completed fraction; stages are weighted by their work
    """
    spec, slices = MixtureSpec.fit_transform(study, settings)
    class_count, has_slices = len(spec.classes), slices.counts > 0
    groups = (study.groups if settings.new_participants else np.arange(len(study)))[has_slices]
    folds = InnerFolds(spec.encode_labels(study)[has_slices], groups, class_count, settings.seed)
    is_trial = np.median(slices.counts) <= MAX_TRIAL_SLICES
    phase_count = PHASE_COUNT if settings.phases and is_trial else 0
    on_restarts, on_sweeps, on_tuning, on_supervision, on_fit = _divide_progress(
        on_progress, len(slices), len(groups), class_count
    )
    best, other_elbos = _run_restarts(spec, slices, on_restarts)
    best.run_sweeps(settings.sweeps, settings.tolerance, on_sweeps)

    # Tuning precedes the supervised sweeps, which would leak labels into the inner test folds.
    builder = FeatureBuilder(best.posterior, phase_count, folds, settings.word_weights)
    tuned = tune_classifier(builder.build_blocks(best.posterior), folds, settings, on_tuning)
    if settings.classifier != "logistic" and tuned.config.penalty < np.inf:
        _run_supervised_sweeps(best.posterior, tuned.config, builder, on_supervision)

    # The supervised posterior depends on the labels, so the classifier needs a label-free one.
    mixture = best.posterior.mixture
    mixture.prior.freeze_parameters(mixture.prior.get_arrays())
    posterior = infer_posterior(mixture, slices)
    blocks = builder.build_blocks(posterior)
    features = np.hstack([blocks[index] for index in tuned.blocks])
    config, linear_scorer = tuned.fit_scorer(features, folds.targets, on_fit)
    scale = tuned.validation.scale if tuned.validation else None
    scorer = builder.build_scorer(linear_scorer, tuned.blocks, scale or 1.0)
    if scorer.is_constant:
        log_priors = np.log(spec.class_shares)
        scorer = replace(scorer, intercepts=log_priors - log_priors.mean())

    frequencies = None
    if tuned.validation:
        selected = tuned.validation.selected[:, : scorer.term_means.size]
        frequencies = selected.reshape(-1, *scorer.term_means.shape).any(1).mean(0).tolist()
    history = TrainingHistory(
        elbos=[best.elbos, *other_elbos],
        converged=best.converged,
        cost=config.cost,
        penalty=config.penalty if config.uses_lasso and config.penalty < np.inf else None,
        kept_fraction=config.kept_fraction,
        sizes=np.concatenate([phi.sum(axis=1) for phi in posterior.phi.values()]).tolist(),
        calibration_scale=scale,
        selection_frequencies=frequencies,
    )
    quantiles = {
        view: _compute_quantiles(posterior, view, spec)
        for view in spec.views
        if get_view_kind(view) not in (MAP_SUFFIX, TOKEN_SUFFIX)
    }
    on_progress(1.0)
    return FittedMixture(spec, mixture, scorer, history, quantiles)


def _divide_progress(
    on_progress: ProgressCallback, slice_count: int, recording_count: int, class_count: int
) -> list[ProgressCallback]:
    """Return callbacks for the restarts, sweeps, tuning, supervised sweeps and the final fit.

    A stage's time is linear in the slices and in recordings times classes, with measured factors.
    """
    margin_size = recording_count * (class_count + 10)
    # The first stage is the preprocessing, which precedes this call.
    work = slice_count * np.array([0.1, 0.5, 0.2, 0, 0.15, 0.1])
    work += margin_size * np.array([0, 0, 0, 0.5, 0.05, 0.05])
    edges = 0.99 * np.cumsum(work) / work.sum()
    return [scale_progress(on_progress, start, end) for start, end in pairwise(edges)]


def _run_restarts(
    spec: MixtureSpec, slices: Slices, on_progress: ProgressCallback
) -> tuple[Restart, list[list[float]]]:
    """Return the restart with the highest ELBO after ``TRIAL_SWEEPS``, and the others' ELBOs."""
    settings, class_count = spec.settings, len(spec.classes)
    rng = np.random.default_rng(settings.seed)
    clusterers = {
        view: ViewClusterer(
            view,
            slices,
            get_view_option(view, settings.view_patterns, settings.patterns),
            class_count,
        )
        for view in slices.values
    }
    statistics: dict[str, SufficientStatistics] = {}
    restarts: list[Restart] = []
    other_elbos = []
    for index in range(settings.restarts):
        phi = {view: clusterer.initialize_phi(rng) for view, clusterer in clusterers.items()}
        # All restarts share the emission priors of the first, so their ELBOs are comparable.
        if index == 0:
            for view, values in slices.values.items():
                emission = get_view_family(view, settings).for_data(values, phi[view].argmax(0))
                statistics[view] = SufficientStatistics(emission, values)
        prior_seed = int(rng.integers(2**31))
        prior = make_prior(settings.prior, settings.states, settings.width, prior_seed)
        gamma = initialize_gamma(list(phi.values()), slices.chains, prior.state_count, rng)
        posterior = VariationalPosterior.from_initial_values(
            prior, slices, statistics, gamma, phi, spec.view_weights
        )
        restarts.append(Restart(posterior))
        restarts[-1].run_sweeps(
            min(TRIAL_SWEEPS, settings.sweeps),
            settings.tolerance,
            scale_progress(on_progress, index / settings.restarts, (index + 1) / settings.restarts),
        )
        restarts.sort(key=lambda restart: -restart.elbos[-1])
        if len(restarts) > 1:
            other_elbos.append(restarts.pop().elbos)
    return restarts[0], other_elbos


def _run_supervised_sweeps(
    posterior: VariationalPosterior,
    config: ClassifierConfig,
    builder: FeatureBuilder,
    on_progress: ProgressCallback,
) -> None:
    """Alternate sweeps with updates of a classifier on the overall shares."""
    has_slices, scales = posterior.slices.counts > 0, builder.term_scales[0]
    shares = posterior.compute_shares()
    classifier = config.build_classifier(shares[has_slices] * scales, builder.targets)
    margin_gradient = np.zeros_like(shares)
    sweep_count = config.settings.supervised_sweeps
    for index in range(sweep_count):
        config.update_classifier(classifier)
        margin_gradient[has_slices] = classifier.compute_margin_gradient() * scales
        run_sweep(posterior, margin_gradient, (index + 1) % STATE_UPDATE_INTERVAL == 0)
        classifier.set_shares(posterior.compute_shares()[has_slices] * scales)
        on_progress((index + 1) / sweep_count)


def _compute_quantiles(posterior: VariationalPosterior, view: str, spec: MixtureSpec) -> np.ndarray:
    """Return ``BOX_QUANTILES``, shape (patterns, columns, 5); the mean where there is no value."""
    values, assignments = posterior.slices.values[view], posterior.phi[view].argmax(axis=0)
    means = posterior.mixture.views[view].means
    quantiles = np.repeat(means[:, None], len(BOX_QUANTILES), axis=1)
    for pattern in np.unique(assignments):
        members = values[assignments == pattern]
        has_values = ~np.isnan(members).all(axis=0)
        if has_values.any():
            observed = members[:, has_values]
            quantiles[pattern][:, has_values] = np.nanquantile(observed, BOX_QUANTILES, axis=0)
    if view in spec.compressions:
        quantiles = spec.compressions[view].expand(quantiles)
    return np.ascontiguousarray(quantiles.swapaxes(1, 2))
