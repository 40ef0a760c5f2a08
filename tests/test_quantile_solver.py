"""The quantile solver's routes, against linear programming and the optimality conditions."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from quantile_data import KINDS, add_intercept, compute_loss, create_data, solve_linear_program
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from fastreg import QuantileRegression
from fastreg._solvers.quantile import simplex, smoothing, solver

ROUTES = ("solve_simplex", "minimize_smoothed_loss", "solve_interior_point")


def fit_quantile(X, y, quantile, weights=None):
    return QuantileRegression(quantile, cov_type=None).fit(X, y, weights)


@pytest.fixture
def solutions(monkeypatch):
    """Collects the solver's results, which hold the duals."""
    collected, solve = [], solver.QuantileSolver.solve

    def record_solution(*arguments):
        collected.append(solve(*arguments))
        return collected[-1]

    monkeypatch.setattr(solver.QuantileSolver, "solve", record_solution)
    return collected


def assert_optimal(model, X, y, quantile, weights, duals):
    """Feasible duals give a lower bound on the loss, which the model must attain."""
    regressors = add_intercept(X)
    weights = np.ones(len(y)) if weights is None else weights
    assert quantile - 1 <= duals.min() <= duals.max() <= quantile
    assert (np.abs(weights * duals @ regressors) <= 1e-11 * (weights @ np.abs(regressors))).all()
    loss, scale = compute_loss(y - model.predict(X), quantile, weights), weights @ np.abs(y)
    assert loss == pytest.approx(weights * duals @ y, abs=1e-12 * scale)
    assert model.loss_ == pytest.approx(loss, abs=1e-12 * scale)


@pytest.mark.parametrize("quantile", [0.01, 0.5, 0.7])
@pytest.mark.parametrize("kind", KINDS)
def test_loss_matches_linear_program(kind, quantile):
    X, y, weights = create_data(kind, 150, 4)
    loss = compute_loss(y - fit_quantile(X, y, quantile, weights).predict(X), quantile, weights)
    expected = solve_linear_program(add_intercept(X), y, quantile, weights)
    assert loss == pytest.approx(expected, rel=1e-9, abs=1e-11)


@pytest.mark.parametrize("quantile", [0.01, 0.5])
@pytest.mark.parametrize("shape", [(20_000, 4), (2_000, 50)], ids=["band", "interior_point"])
@pytest.mark.parametrize("kind", KINDS)
def test_large_fit_meets_optimality_conditions(kind, shape, quantile, solutions):
    X, y, weights = create_data(kind, *shape)
    model = fit_quantile(X, y, quantile, weights)
    assert_optimal(model, X, y, quantile, weights, solutions[0].duals)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((500, 5), {"solve_simplex": 1}),
        ((9_000, 10), {"minimize_smoothed_loss": 1, "solve_simplex": 1}),
        ((30_000, 3), {"minimize_smoothed_loss": 2, "solve_simplex": 1}),
        ((2_000, 50), {"solve_interior_point": 1}),
    ],
)
def test_size_selects_route(shape, expected, monkeypatch):
    spies = {name: Mock(wraps=getattr(solver, name)) for name in ROUTES}
    for name, spy in spies.items():
        monkeypatch.setattr(solver, name, spy)
    X, y, _ = create_data("normal", *shape)
    fit_quantile(X, y, 0.5)
    assert {name: spy.call_count for name, spy in spies.items() if spy.called} == expected


@pytest.mark.parametrize("kind", ["normal", "rare_levels"])
def test_working_set_recovers_from_wrong_band(kind, monkeypatch, solutions):
    def select_arbitrary_band(problem, scales, coef, residuals, band_size):
        duals = problem.quantile - (residuals < 0)
        duals[:200] = 0
        return smoothing.Solution(coef, residuals, duals), scales

    monkeypatch.setattr(solver, "minimize_smoothed_loss", select_arbitrary_band)
    X, y, _ = create_data(kind, 10_000, 3)
    assert_optimal(fit_quantile(X, y, 0.3), X, y, 0.3, None, solutions[0].duals)


@pytest.mark.parametrize("n", [200, 20_000])
@pytest.mark.parametrize("quantile", [1e-6, 1 - 1e-6])
def test_extreme_quantile_is_an_envelope(n, quantile, solutions):
    X, y, _ = create_data("normal", n, 3)
    model = fit_quantile(X, y, quantile)
    assert_optimal(model, X, y, quantile, None, solutions[0].duals)
    assert ((y - model.predict(X)) * (0.5 - quantile)).min() > -1e-12


@pytest.mark.parametrize("n", [60, 20_000])
def test_size_of_outliers_is_irrelevant(n):
    X, y, _ = create_data("normal", n, 3)
    y[:3] = 1e3
    expected = fit_quantile(X, y, 0.6)
    y[:3] = 1e30
    assert_allclose(fit_quantile(X, y, 0.6).coef_, expected.coef_, rtol=1e-11)


@pytest.mark.parametrize("size", [4, 40, 3_000])
def test_tie_takes_lower_quantile_of_each_level(size):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(6, size))
    X = np.repeat(np.eye(6), size, axis=0)[:, 1:]
    expected = np.quantile(y, 0.5, axis=1, method="inverted_cdf")
    assert_allclose(fit_quantile(X, y.ravel(), 0.5).predict(X[::size]), expected, atol=1e-13)


@pytest.mark.parametrize("n", [48, 12_000])
@pytest.mark.parametrize("kind", ["rare_levels", "tied_levels"])
def test_tie_is_broken_alike_for_any_storage_order_and_units(kind, n):
    frame, y, _ = create_data(kind, n, 3)
    X, order = add_intercept(frame)[:, 1:], np.random.default_rng(1).permutation(n)
    expected, units = fit_quantile(frame, y, 0.5).coef_, 10.0 ** np.arange(X.shape[1])
    assert_allclose(fit_quantile(X[order], y[order], 0.5).coef_, expected, atol=1e-10)
    scaled = sparse.csc_array(X * units)
    assert_allclose(fit_quantile(scaled, y, 0.5).coef_ * units, expected, atol=1e-10)


def test_unverified_solution_warns(monkeypatch):
    monkeypatch.setattr(simplex, "_MAX_FACTORIZATIONS", 0)
    X, y, _ = create_data("normal", 100, 5)
    with pytest.warns(ConvergenceWarning, match="optimality conditions"):
        fit_quantile(X, y, 0.2)


@pytest.mark.parametrize("quantile", [0.25, 0.5])
def test_thousands_of_rows_tied_at_the_fit_reach_the_minimum(quantile):
    """Each distinct row's own quantile is on one plane, which is therefore the minimizer."""
    rng = np.random.default_rng(0)
    X = np.repeat(rng.integers(0, 4, (800, 10)), 10, axis=0).astype(float)
    errors = np.tile([-1, 0, 0, 0, 0, 0, 0, 0, 0, 2], 800)
    model = QuantileRegression(quantile, cov_type=None).fit(X, X.sum(axis=1) + errors)
    np.testing.assert_allclose(model.coef_, 1, 1e-10)
    assert model.loss_ == pytest.approx(800 * (1 + quantile), rel=1e-10)
