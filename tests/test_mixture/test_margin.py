import cvxpy as cp
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import kve
from sklearn.svm import LinearSVC

from mixture.margin.classifier import MarginClassifier, compute_expected_precision
from mixture.margin.problem import MarginProblem, solve_with_cvxpy
from mixture.margin.solver import solve_margin_step


def compute_scale_penalty(size, classes, rate):
    """Return G: the negative log prior of a pattern's weights, with the variance marginalized."""
    order, distance = 1 - classes / 2, np.sqrt(rate * size)
    log_bessel = np.log(kve(order, distance)) - distance
    normaliser = classes / 2 * np.log(2 * np.pi) - np.log(rate)
    return normaliser - order / 2 * np.log(size / rate) - log_bessel


def make_shares(classes, rng, count=90, patterns=8):
    """Return shares in which only the first four patterns depend on the class."""
    targets = np.arange(count) % classes
    concentrations = np.ones((classes, patterns))
    concentrations[:, :4] = 4 * rng.dirichlet(np.ones(4), classes)
    shares = rng.gamma(8 * concentrations[targets])
    return shares / shares.sum(axis=1, keepdims=True), targets


@pytest.mark.parametrize("solver", [solve_margin_step, solve_with_cvxpy])
def test_margin_step_matches_known_solution(solver):
    x = np.array([[8, 1, 1], [6, 3, 1], [2, 7, 1], [3, 4, 3], [1, 2, 7], [4, 1, 5]]) / 10
    problem = MarginProblem(x, np.arange(6) // 2, np.full(6, 2.0), 3)
    variances = np.tile([1, 2, 0.5], (3, 1))
    multipliers = solver(problem, variances)
    weights = problem.compute_weights(multipliers, variances)
    assert problem.compute_primal(weights, variances) == pytest.approx(7.805844, abs=1e-5)
    assert problem.compute_dual(multipliers, variances) == pytest.approx(7.805844, abs=1e-5)
    expected = [[0.99621, -0.66380, -0.41593], [-0.56917, 1.21579, -0.44229]]
    np.testing.assert_allclose(weights[:2], expected, atol=1e-4)
    np.testing.assert_allclose(weights.sum(axis=0), 0, atol=1e-7)


@pytest.mark.parametrize("classes", range(2, 7))
@pytest.mark.parametrize("seed", range(4))
def test_fast_solver_matches_cvxpy_from_cold_and_warm_starts(classes, seed):
    rng = np.random.default_rng([seed, classes])
    count, size = rng.integers(classes, 120), rng.integers(1, 15)
    x = rng.normal(size=(count, size)) * 10 ** rng.uniform(-1.5, 0.5)
    x[0], x[-1] = 0, x[1]
    targets = rng.integers(classes, size=count)
    x[:, 0] += 0.3 * targets * x.std()
    problem = MarginProblem(
        x, targets, 10 ** rng.uniform(-1, 2) * rng.uniform(0.5, 2, count), classes
    )
    variances = np.ones((classes, 1)) * 10 ** rng.uniform(-3, 1, (1 if seed % 2 else classes, size))
    oracle = problem.compute_weights(solve_with_cvxpy(problem, variances), variances)
    optimum = problem.compute_primal(oracle, variances)
    for start in (None, solve_margin_step(problem, 2 * variances)):
        multipliers = solve_margin_step(problem, variances, start)
        assert (multipliers <= problem.costs[:, None] * problem.one_hot + 1e-9).all()
        np.testing.assert_allclose(multipliers.sum(axis=1), 0, atol=1e-7)
        weights = problem.compute_weights(multipliers, variances)
        assert problem.compute_primal(weights, variances) == pytest.approx(optimum, rel=2e-6)
        # The objective is strongly convex, so its gap bounds the distance between weights.
        assert ((weights - oracle) ** 2 / variances).sum() / 2 <= 2e-6 * optimum


def test_many_classes_are_solved_without_a_newton_system(monkeypatch):
    monkeypatch.setattr("mixture.margin.solver._solve_newton_system", None)
    shares, targets = make_shares(30, np.random.default_rng(0), count=300, patterns=20)
    problem = MarginProblem(shares - shares.mean(axis=0), targets, np.full(300, 20.0), 30)
    variances = np.ones((30, 20))
    multipliers = solve_margin_step(problem, variances)
    assert (multipliers <= problem.costs[:, None] * problem.one_hot + 1e-9).all()
    np.testing.assert_allclose(multipliers.sum(axis=1), 0, atol=1e-6)
    assert 0 <= problem.compute_gap(multipliers, variances) < 1e-3


def test_margin_step_matches_sklearn_crammer_singer():
    shares, targets = make_shares(3, np.random.default_rng(0))
    problem, variances = MarginProblem(shares, targets, np.full(90, 2.0), 3), np.ones((3, 8))
    reference = LinearSVC(C=2, multi_class="crammer_singer", fit_intercept=False, tol=1e-8)
    weights = problem.compute_weights(
        solve_margin_step(problem, variances, tolerance=1e-10), variances
    )
    np.testing.assert_allclose(weights, reference.fit(shares, targets).coef_, atol=1e-4)


@pytest.mark.parametrize(
    ("classes", "rate", "size", "precision", "penalty"),
    [
        (2, 1, 1, 1.429625, 2.702941),
        (3, 1, 1, 2, 3.531024),
        (4, 2, 3, 1.353536, 5.727540),
        (2, 1, 1e-12, 7.178008e10, -0.796271),
    ],
)
def test_scale_step_matches_known_values(classes, rate, size, precision, penalty):
    assert compute_expected_precision(np.array(size), classes, rate) == pytest.approx(
        precision, rel=1e-6
    )
    assert compute_scale_penalty(np.array(size), classes, rate) == pytest.approx(penalty, abs=1e-6)


@pytest.mark.parametrize("classes", [2, 3, 5, 8, 26])
def test_scale_step_matches_quadrature_without_overflow(classes):
    def compute_moment(power):
        return quad(lambda s: s ** (power - classes / 2) * np.exp(-(1.5 * s + 9 / s) / 2), 0, 80)[0]

    assert compute_expected_precision(np.array(9.0), classes, 1.5) == pytest.approx(
        compute_moment(-1) / compute_moment(0)
    )
    assert np.isfinite(compute_expected_precision(np.array([0, 1e-300, 1e30]), classes, 1.0)).all()


@pytest.mark.parametrize(("classes", "fixed_point"), [(2, 1.205363), (3, 4 / 3), (4, 1.424127)])
def test_alternation_is_monotonic_and_does_not_prune(classes, fixed_point):
    shares, targets = make_shares(classes, np.random.default_rng(0))
    shares[:, -1] = 0
    classifier, objectives = (
        MarginClassifier(shares, targets, classes, 5.0, True, solve_margin_step),
        [],
    )
    for _ in range(40):
        classifier.run_margin_step()
        scorer, variances = classifier.build_scorer(), classifier.variances[0]
        size = (scorer.weights**2).sum(axis=0) + classes * variances
        prior = compute_scale_penalty(size, classes, 2.0) - classes / 2 * np.log(
            2 * np.pi * np.e * variances
        )
        loss = classifier.problem.compute_loss(np.column_stack([scorer.weights, scorer.intercepts]))
        objectives.append(loss + (scorer.intercepts**2).sum() / 2 + prior.sum())
        classifier.run_scale_step(2.0)
    assert np.diff(objectives).max() < 2e-6 * objectives[0] < objectives[0] - objectives[-1]
    assert classifier.variances[0, -1] == pytest.approx(fixed_point / 2.0, rel=1e-3)


def test_refit_on_selected_features_equals_a_fit_without_the_others():
    shares, targets = make_shares(3, np.random.default_rng(0))
    selected = np.arange(8) % 2 == 0
    masked, reduced = (
        MarginClassifier(features, targets, 3, 5.0, True, solve_margin_step)
        for features in (shares, shares[:, selected])
    )
    masked.fit_bayesian(1.0, 10, selected)
    reduced.fit_bayesian(1.0, 10)
    assert masked.build_scorer().selected.tolist() == selected.tolist()
    np.testing.assert_allclose(masked.weights[:, selected], reduced.weights, atol=1e-6)


@pytest.mark.parametrize("grouped", [True, False], ids=["group lasso", "plain L1"])
@pytest.mark.parametrize("classes", [2, 4])
def test_lasso_matches_cvxpy(grouped, classes):
    shares, targets = make_shares(classes, np.random.default_rng(1))
    classifier = MarginClassifier(shares, targets, classes, 2.0, True, solve_margin_step)
    penalty = 0.2 * classifier.compute_lambda_max(grouped)
    selected = classifier.fit_lasso(penalty, 100, grouped)

    problem, weights = classifier.problem, cp.Variable((classes, 9))
    scores = problem.features @ weights.T
    target_scores = cp.sum(cp.multiply(scores, problem.one_hot), axis=1)
    loss = problem.costs @ (cp.max(scores + 1 - problem.one_hot, axis=1) - target_scores)
    norms = cp.norm(weights[:, :-1], 2, axis=0) if grouped else cp.abs(weights[:, :-1])
    objective = loss + penalty * cp.sum(norms) + cp.sum_squares(weights[:, -1]) / 2
    optimum = cp.Problem(cp.Minimize(objective)).solve(solver=cp.CLARABEL)
    if grouped:
        assert selected.tolist() == (norms.value > 0.01 * norms.value.max()).tolist()
        assert 0 < selected.sum() < 8
    weights.value = np.column_stack([classifier.weights, classifier.build_scorer().intercepts])
    assert objective.value == pytest.approx(optimum, rel=2e-3)
