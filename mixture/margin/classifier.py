"""The sparse max-margin classifier, which alternates margin steps with variance updates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import k0e, k1e
from sklearn.linear_model import LogisticRegression

from ..settings import MixtureSettings
from .problem import MarginProblem, solve_with_cvxpy
from .solver import run_coordinate_ascent, solve_margin_step

Solver = Callable[[MarginProblem, np.ndarray, np.ndarray | None], np.ndarray]
ProgressCallback = Callable[[float], object]

SOLVERS: dict[str, Solver] = {"fast": solve_margin_step, "cvxpy": solve_with_cvxpy}
BAYESIAN_STEPS, LASSO_STEPS = 25, 100
APPROXIMATE_BAYESIAN_STEPS, APPROXIMATE_LASSO_STEPS = 15, 40
BAYESIAN_TOLERANCE, LASSO_TOLERANCE = 1e-3, 1e-5
MIN_VARIANCE = 1e-8
# The lasso selects a norm above both this fraction of the largest norm and this absolute value.
MIN_RELATIVE_NORM, MIN_NORM = 0.01, 1e-4
# Pruning removes a selected feature whose refitted norm is below this fraction of their median.
PRUNING_FRACTION = 0.5
# The logistic loss needs much larger weights than the hinge loss, and so a larger cost.
LOGISTIC_COST_FACTOR = 30


def ignore_progress(fraction: float) -> None:
    """Do nothing; the default progress callback."""


def scale_progress(on_progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps the fractions 0 to 1 onto ``start`` to ``end``."""
    return lambda fraction: on_progress(start + fraction * (end - start))


def compute_balanced_costs(targets: np.ndarray, mean_cost: float) -> np.ndarray:
    """Return costs that give each class the same total, shape (recordings,)."""
    class_sizes = np.bincount(targets)
    return mean_cost * len(targets) / (np.count_nonzero(class_sizes) * class_sizes[targets])


def compute_expected_precision(
    second_moments: np.ndarray, class_count: int, rate: float
) -> np.ndarray:
    """Return E[1/s] under the generalized inverse Gaussian q(s), shape (patterns,).

    With d = sqrt(lambda b) and the modified Bessel function K, it is
    (lambda / d) K(R/2, d) / K(R/2 - 1, d).

    :param second_moments: b, each pattern's expected sum of squared weights, shape (patterns,)
    :param class_count: R
    :param rate: lambda
    """
    d = np.maximum(np.sqrt(rate * second_moments), 1e-10)
    # The Bessel ratio follows r(R + 2) = 1 / r(R) + R / d, which cannot overflow.
    ratio = np.ones_like(d) if class_count % 2 else k1e(d) / k0e(d)
    for order in range(2 - class_count % 2, class_count, 2):
        ratio = 1 / ratio + order / d
    return rate / d * ratio


@dataclass(frozen=True)
class LinearScorer:
    """A fitted classifier. Pattern k adds ``weights[y, k] * (share - mean_shares[k])`` to class y.

    :param weights: shape (classes, patterns)
    :param intercepts: shape (classes,)
    :param mean_shares: the training mean, or zeros without centring, shape (patterns,)
    """

    weights: np.ndarray
    intercepts: np.ndarray
    mean_shares: np.ndarray

    @property
    def selected(self) -> np.ndarray:
        """Whether each pattern has a nonzero weight, shape (patterns,)."""
        return np.asarray(self.weights.any(axis=0))

    def compute_scores(self, shares: np.ndarray) -> np.ndarray:
        """Map ``shares`` (recordings, patterns) to margins (recordings, classes)."""
        return (shares - self.mean_shares) @ self.weights.T + self.intercepts


class MarginClassifier:
    """The state of the classifier during fitting. Each margin step is warm-started by the last.

    :param shares: shape (recordings, patterns)
    :param targets: the class indices, shape (recordings,)
    :param class_count: the number of classes
    :param cost: C, the mean weight of the hinge loss
    :param centred: subtract the mean shares and add an intercept, whose variance is 1
    :param solver: the solver of the margin step
    :ivar weights: mu without the intercepts, shape (classes, patterns)
    :ivar variances: the prior variances of ``weights``, shape (classes, patterns)
    """

    def __init__(
        self,
        shares: np.ndarray,
        targets: np.ndarray,
        class_count: int,
        cost: float,
        centred: bool,
        solver: Solver,
    ) -> None:
        self._targets, self._class_count = targets, class_count
        self._centred, self._solver = centred, solver
        self._costs = compute_balanced_costs(targets, cost)
        self._multipliers: np.ndarray | None = None
        self._intercepts = np.zeros(class_count)
        self.variances = np.ones((class_count, shares.shape[1]))
        self.weights = np.zeros_like(self.variances)
        self._is_active = np.ones(shares.shape[1] + 1, dtype=bool)  # The last is the intercept.
        self.set_shares(shares)

    def set_shares(self, shares: np.ndarray) -> None:
        """Replace the features by new ``shares`` of the same recordings."""
        self._mean_shares = shares.mean(axis=0) if self._centred else np.zeros(shares.shape[1])
        constant = np.full(len(shares), float(self._centred))
        self._features = np.column_stack([shares - self._mean_shares, constant])
        self._build_problem()

    def _build_problem(self) -> None:
        features = np.ascontiguousarray(self._features.compress(self._is_active, axis=1))
        self.problem = MarginProblem(features, self._targets, self._costs, self._class_count)

    def run_margin_step(self) -> float:
        """Solve for the weights; return their largest change, relative to the largest weight."""
        variances = np.column_stack([self.variances, np.ones(self._class_count)])
        solution, variances = np.zeros_like(variances), variances.compress(self._is_active, axis=1)
        self._multipliers = self._solver(self.problem, variances, self._multipliers)
        solution[:, self._is_active] = self.problem.compute_weights(self._multipliers, variances)
        max_change = np.abs(solution[:, :-1] - self.weights).max()
        self.weights, self._intercepts = solution[:, :-1], solution[:, -1]
        return float(max_change / max(np.abs(self.weights).max(), MIN_NORM))

    def run_scale_step(self, rate: float) -> None:
        """Set each pattern's variance to 1 / E[1/s] under the sparse prior with this ``rate``."""
        second_moments = (self.weights**2 + self.variances).sum(axis=0)
        self.variances[:] = 1 / compute_expected_precision(second_moments, self._class_count, rate)

    def compute_margin_gradient(self) -> np.ndarray:
        """Return A mu, the gradient of the margin terms by the shares, (recordings, patterns)."""
        return np.asarray(self._multipliers) @ self.weights

    def fit_bayesian(
        self,
        rate: float,
        max_steps: int,
        selected: np.ndarray | bool = True,
        on_progress: ProgressCallback = ignore_progress,
    ) -> None:
        """Alternate margin and scale steps. Patterns that are not ``selected`` get weight 0."""
        self.variances[:], self._is_active[:-1] = 1 / rate, selected
        self._build_problem()
        for step in range(max_steps):
            change = self.run_margin_step()
            self.run_scale_step(rate)
            on_progress((step + 1) / max_steps)
            if change < BAYESIAN_TOLERANCE:
                break

    def fit_lasso(
        self,
        penalty: float,
        max_steps: int,
        grouped: bool,
        on_progress: ProgressCallback = ignore_progress,
    ) -> np.ndarray:
        """Minimize the hinge loss plus ``penalty`` times the sum of norms, by reweighting.

        :param grouped: penalize each pattern's norm over classes, not each absolute weight
        :return: which are selected, shape (patterns,) if ``grouped``, else (classes, patterns)
        """
        norms = _compute_norms(self.weights, grouped)
        self.variances[:] = (norms + max(0.1 * norms.max(), 1.0)) / penalty
        for step in range(max_steps):
            change = self.run_margin_step()
            norms = _compute_norms(self.weights, grouped)
            self.variances[:] = np.maximum(norms / penalty, MIN_VARIANCE)
            on_progress((step + 1) / max_steps)
            if change < LASSO_TOLERANCE:
                break
        selected = norms > max(MIN_RELATIVE_NORM * norms.max(), MIN_NORM)
        self.weights = np.where(selected, self.weights, 0.0)
        return selected

    def compute_lambda_max(self, grouped: bool) -> float:
        """Return a lasso penalty at and above which all weights are 0."""
        one_hot = self.problem.one_hot
        multipliers = self._costs[:, None] * (one_hot - (1 - one_hot) / (self._class_count - 1))
        gradient = multipliers.T @ self.problem.features[:, :-1]
        return max(float(_compute_norms(gradient, grouped).max()), 1e-6)

    def build_scorer(self) -> LinearScorer:
        return LinearScorer(self.weights, self._intercepts, self._mean_shares)


def _compute_norms(weights: np.ndarray, grouped: bool) -> np.ndarray:
    return np.linalg.norm(weights, axis=0) if grouped else np.abs(weights)


@dataclass(frozen=True)
class ClassifierConfig:
    """The classifier variant that ``settings`` name, with its hyperparameters resolved.

    In every method, ``shares`` has the shape (recordings, patterns) and ``targets`` (recordings,).

    :param settings: the parameters of the estimator
    :param class_count: the number of classes
    :param cost: C, the mean weight of the hinge loss
    :param penalty: the lasso penalty; infinity selects no pattern
    :param kept_fraction: select this fraction of the features, by weight, in place of the lasso
    :param prunes: after the lasso and its refit, remove the weakest features and refit again
    :param approximate: use a few steps of coordinate ascent, which suffice to rank candidates
    """

    settings: MixtureSettings
    class_count: int
    cost: float
    penalty: float = 1.0
    kept_fraction: float | None = None
    prunes: bool = False
    approximate: bool = False

    @property
    def uses_lasso(self) -> bool:
        return self.settings.classifier in ("sparse", "l1") and self.kept_fraction is None

    @property
    def is_grouped(self) -> bool:
        return self.settings.classifier != "l1"

    def build_classifier(self, shares: np.ndarray, targets: np.ndarray) -> MarginClassifier:
        """Return an unfitted classifier whose variances are 1 / lambda."""
        solver = run_coordinate_ascent if self.approximate else SOLVERS[self.settings.solver]
        classifier = MarginClassifier(
            shares, targets, self.class_count, self.cost, self.settings.centre_shares, solver
        )
        classifier.variances /= self.settings.sparsity
        return classifier

    def update_classifier(self, classifier: MarginClassifier) -> None:
        """Run one margin step and one variance update, as before each supervised sweep."""
        classifier.run_margin_step()
        if self.settings.classifier == "l1":
            classifier.variances[:] = np.abs(classifier.weights) / self.penalty + MIN_VARIANCE
        elif self.settings.classifier != "dense":
            classifier.run_scale_step(self.settings.sparsity)

    def fit_scorer(
        self,
        shares: np.ndarray,
        targets: np.ndarray,
        select: bool = True,
        on_progress: ProgressCallback = ignore_progress,
    ) -> LinearScorer:
        """Fit the classifier. With ``select`` False, no feature is removed."""
        if self.settings.classifier == "logistic":
            return self._fit_logistic(shares, targets)
        classifier, rate = self.build_classifier(shares, targets), self.settings.sparsity
        bayesian_steps = APPROXIMATE_BAYESIAN_STEPS if self.approximate else BAYESIAN_STEPS
        lasso_steps = APPROXIMATE_LASSO_STEPS if self.approximate else LASSO_STEPS
        if self.settings.classifier == "dense":
            for _ in range(bayesian_steps if self.approximate else 1):
                classifier.run_margin_step()
        elif select and self.kept_fraction and self.kept_fraction < 1:
            classifier.fit_bayesian(rate, bayesian_steps, True, scale_progress(on_progress, 0, 0.5))
            norms = _compute_norms(classifier.weights, grouped=True)
            selected = norms >= np.quantile(norms, 1 - self.kept_fraction)
            progress = scale_progress(on_progress, 0.5, 1)
            classifier.fit_bayesian(rate, bayesian_steps, selected, progress)
        elif not (select and self.uses_lasso):
            classifier.fit_bayesian(rate, bayesian_steps, on_progress=on_progress)
        elif self.penalty < classifier.compute_lambda_max(self.is_grouped):
            lasso_fraction = lasso_steps / (lasso_steps + bayesian_steps)
            progress = scale_progress(on_progress, 0, lasso_fraction)
            selected = classifier.fit_lasso(self.penalty, lasso_steps, self.is_grouped, progress)
            if self.is_grouped and selected.any():
                progress = scale_progress(on_progress, lasso_fraction, 1)
                classifier.fit_bayesian(rate, bayesian_steps, selected, progress)
                norms = _compute_norms(classifier.weights, grouped=True)
                is_strong = norms > PRUNING_FRACTION * np.median(norms[selected])
                if self.prunes and is_strong.sum() < selected.sum():
                    classifier.fit_bayesian(rate, bayesian_steps, is_strong)
        return classifier.build_scorer()

    def _fit_logistic(self, shares: np.ndarray, targets: np.ndarray) -> LinearScorer:
        centred = self.settings.centre_shares
        mean_shares = shares.mean(axis=0) if centred else np.zeros(shares.shape[1])
        model = LogisticRegression(
            C=LOGISTIC_COST_FACTOR * self.cost, fit_intercept=centred, max_iter=2000
        )
        model.fit(shares - mean_shares, targets, sample_weight=compute_balanced_costs(targets, 1.0))
        rows = np.column_stack([model.coef_, model.intercept_])
        if len(rows) == 1:  # With two classes, scikit-learn returns only their difference.
            rows = np.vstack([-rows, rows]) / 2
        weights = np.zeros((self.class_count, rows.shape[1]))
        weights[model.classes_] = rows
        return LinearScorer(weights[:, :-1], weights[:, -1], mean_shares)
