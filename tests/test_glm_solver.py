"""The Newton driver: which route runs, and losses that have no kernel."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

from fastreg import GLM, Lasso
from fastreg._objective.losses import FAMILIES
from fastreg._objective.losses.base import Loss
from fastreg._solvers.newton import iteration, least_squares, passes, solver, steps, warm_start

ROUTES = {
    "fused pass": (passes, "Accumulator"),
    "factored moments": (passes, "compute_factored_moments"),
    "subsample": (warm_start, "SolverState"),
    "chord steps": (solver, "approach_optimum"),
    "L-BFGS": (iteration, "LBFGSSolver"),
    "rows": (iteration, "solve_from_rows"),
    "conjugate gradients": (steps, "NormalOperator"),
    "working sets": (solver, "minimize_on_working_sets"),
    "row space": (solver, "minimize_in_row_space"),
    "least squares": (least_squares, "solve_quadratic"),
}
RIDGE, LASSO = {"alpha": 1e-3}, {"alpha": 0.03, "l1_ratio": 1.0}


def generate_data(rng, n, p, density=1.0):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < density)
    y = rng.binomial(1, special.expit(X[:, 0] - X[:, 1]))
    return X if density == 1 else sparse.csr_array(X), y


@pytest.mark.parametrize(
    ("route", "parameters", "selected", "rejected"),
    [
        ("fused pass", {}, (200, 5), (200, 5, 0.5)),
        ("subsample", {}, (32_000, 2), (31_999, 2)),
        ("chord steps", {}, (32_000, 32), (32_000, 31)),
        ("L-BFGS", {}, (2000, 100), (2000, 30)),
        ("working sets", LASSO, (100, 150), (100, 149)),
        ("row space", RIDGE, (60, 201), (60, 200)),
        ("row space", RIDGE, (160, 241), (160, 240)),
        ("rows", {"alpha": 1e-3, "l1_ratio": 0.1}, (60, 201), (60, 200)),
    ],
)
def test_shape_selects_route(rng, routes, route, parameters, selected, rejected):
    GLM("binomial", **parameters).fit(*generate_data(rng, *rejected))
    assert route not in routes
    GLM("binomial", **parameters).fit(*generate_data(rng, *selected))
    assert route in routes


@pytest.mark.parametrize("has_outlier", [False, True])
@pytest.mark.parametrize(
    "model",
    [GLM("binomial"), GLM("binomial", link="probit"), GLM("quasipoisson", **RIDGE)],
    ids=str,
)
def test_chord_steps_equal_newton_steps(rng, routes, model, has_outlier):
    X, y = generate_data(rng, 32_000, 32)
    X[100, :2] *= 1e4 if has_outlier else 1  # in a row that the subsample lacks
    expected = model.fit(np.asfortranarray(X), y).summary().to_frame()
    assert "chord steps" not in routes
    assert_allclose(model.fit(X, y).summary().to_frame(), expected, 1e-6, 1e-7)
    assert "chord steps" in routes


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "parameters",
    [
        {"family": "binomial", "link": "probit"},
        {"family": "binomial", **RIDGE},
        {"family": "tweedie"},
        {"family": "negative_binomial", "theta": 2},
    ],
    ids=str,
)
def test_compiled_steps_equal_newton_steps(rng, monkeypatch, parameters, fit_intercept):
    X, y = generate_data(rng, 200, 5)
    arguments = X + 2, y, rng.uniform(1, 2, 200)
    fit = partial(GLM(**parameters, fit_intercept=fit_intercept).fit, offset=X[:, 2] ** 2 / 9)
    monkeypatch.setattr(solver, "run_newton", spy := Mock(wraps=solver.run_newton))
    actual, null_fit_count = fit(*arguments).summary().to_frame(), spy.call_count
    monkeypatch.setattr(solver, "run_compiled_newton", Mock(return_value=None))
    assert_allclose(actual, fit(*arguments).summary().to_frame(), 1e-6, 1e-9)
    assert (null_fit_count, spy.call_count) == (fit_intercept, 2 * fit_intercept + 1)


def test_large_sparse_ridge_uses_conjugate_gradients(rng, routes):
    X, y = generate_data(rng, 400, 700, 0.05)
    model = GLM("binomial", alpha=1e-3, penalty_factor=np.arange(700) > 0).fit(X, y)
    assert routes == {"L-BFGS", "rows", "conjugate gradients"}
    model.fit(X[:300], y[:300])
    assert "row space" in routes


def test_nearly_dependent_columns_use_factored_moments(rng, routes):
    X, y = generate_data(rng, 200, 3)
    GLM("binomial").fit(X, y)
    assert routes == {"fused pass"}
    X[:, 2] = X[:, 1] + 1e-7 * X[:, 2]
    GLM("binomial").fit(X, y)
    assert routes == {"fused pass", "factored moments"}


def test_quadratic_loss_uses_only_least_squares(rng, routes):
    GLM().fit(*generate_data(rng, 200, 5))
    assert routes == {"least squares"}


def test_gaussian_lasso_path_creates_one_solver(rng, monkeypatch):
    spy = Mock(wraps=least_squares.CoordinateDescentSolver)
    monkeypatch.setattr(least_squares, "CoordinateDescentSolver", spy)
    X, y = generate_data(rng, 60, 300)
    path = GLM(l1_ratio=1.0).compute_path(X, y, 10)
    assert spy.call_count == 1
    assert_allclose(path.coefs, Lasso().compute_path(X, y, path.alphas).coefs, atol=1e-7)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize(("n", "p"), [(300, 4), (1000, 120)])
def test_numpy_methods_equal_kernel(rng, monkeypatch, family, n, p):
    X, y = generate_data(rng, n, p)
    arguments = {"sample_weight": rng.uniform(1, 2, n), "offset": rng.normal(size=n) / 3}
    expected = GLM(family).fit(X, y, **arguments)
    monkeypatch.setattr(type(FAMILIES[family]), "create_kernel", Loss.create_kernel)
    actual = GLM(family).fit(X, y, **arguments)
    assert_allclose(actual.summary().to_frame(), expected.summary().to_frame(), 1e-6, 1e-9)
