"""The multinomial loss, its kernels, and the routes of the Newton driver for K outputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

from fastreg import LogisticRegression
from fastreg._io.reader import Reader
from fastreg._io.source import MemorySource
from fastreg._objective.losses.multinomial import Multinomial, center_class_coefficients
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.newton import iteration, solver, warm_start
from fastreg._solvers.newton.multinomial import conjugate_gradient_step, passes, proximal_step
from fastreg._solvers.newton.path import NewtonPathSolver
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.path import compute_path
from fastreg._solvers.result import SolverOptions
from tests.multinomial_data import compute_kkt_error, generate_classes

ROUTES = {
    "Cholesky": (iteration, "solve_from_hessian"),
    "whitened columns": (passes, "DenseDesign"),
    "conjugate gradients": (iteration, "solve_by_conjugate_gradients"),
    "block preconditioner": (conjugate_gradient_step, "accumulate_moments"),
    "descent on the Hessian": (proximal_step, "GramLoss"),
    "descent on rows": (proximal_step, "MultinomialLoss"),
    "subsample": (warm_start, "SolverState"),
    "L-BFGS": (iteration, "LBFGSSolver"),
    "working sets": (solver, "minimize_on_working_sets"),
    "row space": (solver, "minimize_in_row_space"),
}


def read_rows(X, y, weights=None):
    return Reader("test").read_dataset(X, y, weights)


def test_numpy_loss_equals_scipy_and_finite_differences(rng):
    loss, eta, y = Multinomial(4), rng.normal(size=(30, 4)) * 3, rng.integers(0, 4, 30)
    assert_allclose(loss.compute_loss(y, eta), -special.log_softmax(eta, axis=1)[range(30), y])
    gradient, hessian = loss.compute_gradient_hessian(y, eta)
    for k, step in enumerate(np.eye(4) * 1e-5):
        change = loss.compute_loss(y, eta + step) - loss.compute_loss(y, eta - step)
        assert_allclose(gradient[:, k], change / 2e-5, rtol=1e-6, atol=1e-10)
        upper, lower = (loss.compute_gradient_hessian(y, eta + x)[0] for x in (step, -step))
        assert_allclose(hessian[:, k], (upper - lower) / 2e-5, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("margin", [40.0, 300.0, 700.0, 1e5])
def test_tails_keep_relative_accuracy(margin):
    eta, tail = np.array([[1e3 + margin, 1e3, 1e3]]), np.exp(-margin)
    point = LinearPredictor(np.zeros(1), eta[0], np.zeros((1, 3)))
    for y, expected_loss, scores in [
        (0, 2 * tail, [2 * tail, -tail, -tail]),
        (1, margin, [-1, 1, -tail]),
    ]:
        data = read_rows(np.zeros((1, 1)), np.array([y]))
        gradient, hessian = Multinomial(3).compute_gradient_hessian(data.y[:, 0], eta)
        expansion = passes.expand_as_hessian(point, None, data)
        assert_allclose(
            [expansion.loss, *Multinomial(3).compute_loss(data.y[:, 0], eta)], expected_loss, 1e-14
        )
        assert_allclose([expansion.negative_gradient[1], -gradient[0]], [scores] * 2, 1e-14)
        assert_allclose(
            [expansion.hessian[0, 1, :, 1], hessian[0, 0]], [[2 * tail, -tail, -tail]] * 2, 1e-14
        )


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize(
    ("n", "p", "n_classes"), [(1, 1, 3), (37, 4, 7), (300, 9, 11), (65, 2, 20)]
)
@pytest.mark.parametrize("scale", [1, 200])
def test_kernels_equal_numpy_loss(rng, storage, n, p, n_classes, scale):
    X, y = rng.integers(-8, 8, (n, p)) / 8, rng.integers(0, n_classes, n)
    weights, parameters = rng.uniform(1, 2, n), rng.normal(size=(p + 1, n_classes)) * scale
    point = LinearPredictor(rng.normal(size=p), parameters[-1], parameters[:-1])
    Z, loss = np.c_[X - point.origin, np.ones(n)], Multinomial(n_classes)
    gradient, hessian = loss.compute_gradient_hessian(y, Z @ parameters)
    hessian = np.einsum("i,ikl,ia,ib->kalb", weights, hessian, Z, Z, optimize=True)
    data = read_rows(storage(X), y, weights)
    expansion = passes.expand_as_hessian(point, None, data)
    assert expansion.loss == pytest.approx(weights @ loss.compute_loss(y, Z @ parameters), 1e-11)
    assert_allclose(expansion.negative_gradient, -Z.T * weights @ gradient, atol=1e-10)
    assert_allclose(expansion.hessian, hessian, atol=1e-10)
    rows, vector = (
        passes.expand_as_probabilities(point, data).rows,
        rng.normal(size=parameters.shape),
    )
    product = passes.multiply_hessian(rows, point.origin, vector)
    assert_allclose(product, np.einsum("kalb,bl->ak", hessian, vector), atol=1e-9)


def test_hessian_is_summed_in_chunks(rng, monkeypatch):
    data = read_rows(*generate_classes(rng, 100, 3, 4))
    point = LinearPredictor(np.zeros(3), np.zeros(4), rng.normal(size=(3, 4)))
    expected = passes.expand_as_hessian(point, None, data)
    monkeypatch.setattr(passes, "_CHUNK_VALUES", 120)
    actual = passes.expand_as_hessian(point, None, data)
    for name in ("loss", "negative_gradient", "hessian"):
        assert_allclose(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("n_classes", [3, 4])
@pytest.mark.parametrize("l1_ratio", [0, 0.3, 0.99, 1])
def test_centering_minimizes_penalty(rng, n_classes, l1_ratio):
    coef, penalty = rng.normal(size=(50, n_classes)), ElasticNetPenalty(2.0, l1_ratio)
    centered = center_class_coefficients(coef, penalty)
    assert_allclose(np.ptp(centered - coef, axis=1), 0, atol=1e-14)
    for row in centered[:, None]:
        shifted = min(penalty.compute_value(row + shift) for shift in (-1e-5, 1e-5))
        assert penalty.compute_value(row) <= shifted + 1e-13


RIDGE, LASSO, UNPENALIZED = {}, {"l1_ratio": 1.0}, {"alpha": 0}


@pytest.mark.parametrize(
    ("shape", "parameters", "expected"),
    [
        ((200, 4, 3), RIDGE, {"Cholesky"}),
        ((200, 4, 4), LASSO, {"descent on the Hessian"}),
        ((2000, 30, 5), RIDGE, {"L-BFGS"}),
        ((2000, 30, 5), UNPENALIZED, {"L-BFGS", "Cholesky"}),
        ((32_000, 2, 3), UNPENALIZED, {"subsample", "Cholesky"}),
        ((40, 250, 3), RIDGE, {"row space", "Cholesky"}),
        ((60, 300, 3), {"alpha": 5, "l1_ratio": 1}, {"working sets", "descent on the Hessian"}),
        ((500, 400, 6, 0.02), LASSO, {"working sets", "L-BFGS"}),
        (
            (500, 400, 6, 0.02),
            LASSO | {"penalty_factor": np.sign(range(400))},
            {"working sets", "L-BFGS", "descent on rows"},
        ),
        ((100, 100, 12), LASSO, {"L-BFGS", "descent on rows"}),
        (
            (700, 500, 5, 0.02),
            {"penalty_factor": np.sign(range(500))},
            {"L-BFGS", "conjugate gradients"},
        ),
        (
            (400, 100, 20),
            {"alpha": 10, "penalty_factor": np.sign(range(100))},
            {"L-BFGS", "conjugate gradients", "block preconditioner"},
        ),
    ],
)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_each_route_reaches_optimum(rng, routes, shape, parameters, expected, fit_intercept):
    X, y = generate_classes(rng, *shape)
    weights = rng.uniform(0.5, 2, len(y))
    model = LogisticRegression(fit_intercept=fit_intercept, **parameters).fit(X, y, weights)
    assert compute_kkt_error(model, X, y, weights) < 1e-9
    assert routes - {"L-BFGS"} == expected - {"L-BFGS"}
    assert routes >= expected


def test_descent_on_rows_converges_when_classes_are_nearly_separated(rng, routes):
    X, y = generate_classes(rng, 40, 140, 8)
    X *= 10 ** rng.uniform(-3, 3, 140)
    model = LogisticRegression(alpha=0.01, l1_ratio=0.5, penalty_factor=np.sign(range(140)))
    assert compute_kkt_error(model.fit(X, y), X, y) < 1e-9
    assert "descent on rows" in routes


@pytest.mark.parametrize("alpha", [0, 1e-22])
def test_nearly_dependent_columns_are_whitened(rng, routes, alpha):
    X, y = generate_classes(rng, 300, 3, 3)
    expected = LogisticRegression(alpha=0).fit(X, y)
    assert routes == {"Cholesky"}
    mixing = np.array([[1, 0, 0], [0, 1, 1], [0, 0, 2.0**-24]])
    model = LogisticRegression(alpha=alpha).fit(X @ mixing, y)
    assert routes == {"Cholesky", "whitened columns"}
    assert_allclose(model.coef_ @ mixing.T, expected.coef_, atol=1e-6)
    if not alpha:
        assert_allclose(model.stderr_[:, 2] * mixing[2, 2], expected.stderr_[:, 2], rtol=1e-5)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_path_equals_separate_fits(rng, l1_ratio):
    X, y = generate_classes(rng, 150, 6, 4)
    state = SolverState(Multinomial(4), True, MemorySource(read_rows(X, y)))
    path_solver = NewtonPathSolver(state, ElasticNetPenalty(1.0, l1_ratio), SolverOptions(tol=1e-8))
    path = compute_path(path_solver, 5)
    assert path.coefs[0].any() == (not l1_ratio)
    for alpha, coef, intercept in zip(path.alphas, path.coefs, path.intercepts, strict=True):
        model = LogisticRegression(alpha=alpha * 150, l1_ratio=l1_ratio).fit(X, y)
        assert_allclose(coef.T, model.coef_, atol=1e-7)
        assert_allclose(intercept, model.intercept_, atol=1e-7)
