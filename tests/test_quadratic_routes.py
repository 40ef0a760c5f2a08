"""Every route to a ridge fit gives the answer of 120-digit arithmetic, in the user's units."""

import decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from fastreg import DependentColumnsWarning, LinearRegression, PolynomialRegression, Ridge, RidgeCV
from fastreg._solvers import method_selection

STORAGES = {"dense": np.asarray, "csr": sparse.csr_array, "csc": sparse.csc_array}
STORAGES["frame"] = pd.DataFrame
SHAPES = {"tall": (50, 12), "square": (17, 16), "wide": (12, 36)}
UNITS = ["unit", "large", "small", "graded", "timestamp"]


def solve_in_decimal(X, y, weights, alpha):
    """The coefficients and intercept, by Gauss-Jordan elimination on the normal equations."""
    to_decimal = np.vectorize(decimal.Decimal, otypes=[object])
    with decimal.localcontext(prec=120):
        design, p = to_decimal(np.c_[X, np.ones(len(X))]), X.shape[1]
        system = (design.T * to_decimal(weights)) @ np.c_[design, to_decimal(y)]
        system[range(p), range(p)] += decimal.Decimal(alpha)
        for pivot in range(p + 1):
            row = system[pivot] / system[pivot, pivot]
            system -= np.outer(system[:, pivot], row)
            system[pivot] = row
    return system[:p, -1].astype(float), float(system[p, -1])


def make_problem(shape, units, structure):
    rng, (n, p) = np.random.default_rng(0), SHAPES[shape]
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.4)
    y = X @ rng.normal(size=p) + rng.normal(size=n)
    X *= {"large": 1e7, "small": 1e-7, "graded": np.geomspace(1e-6, 1e6, p)}.get(units, 1)
    if units == "timestamp":
        X[:, 0] = 1.7e9 + rng.uniform(0, 3e7, n)
    if structure == "duplicates":
        X[1], X[:, -1] = X[2], X[:, -2]
    return X, y, 10 ** rng.uniform(-6, 6, n) if structure == "weights" else np.ones(n)


def assert_same_model(coef, intercept, expected, X, y, label):
    expected_coef, expected_intercept = expected
    tolerance = 1e-6 * np.abs(expected_coef).max()
    assert_allclose(coef, expected_coef, rtol=0, atol=tolerance, err_msg=label)
    errors = X @ (coef - expected_coef) + (intercept - expected_intercept)
    assert np.abs(errors).max() < 1e-6 * y.std(), label


def lower_thresholds(monkeypatch):
    """Select the methods of large data for small data."""
    monkeypatch.setattr(method_selection, "SMALL_GRAM_COLUMNS", 0)
    monkeypatch.setattr(method_selection, "MAX_GRAM_COLUMNS", 0)


@pytest.mark.parametrize("structure", ["plain", "weights", "duplicates"])
@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_route_matches_high_precision_solution(monkeypatch, shape, units, structure):
    X, y, weights = make_problem(shape, units, structure)
    alphas = [1e3, 30.0, 1.0, 1e-4]
    solutions = [solve_in_decimal(X, y, weights, alpha) for alpha in alphas]
    batches = [(X[i : i + 5], y[i : i + 5], weights[i : i + 5]) for i in range(0, len(y), 5)]

    def assert_route_matches(route, index, coef, intercept):
        assert_same_model(coef, intercept, solutions[index], X, y, f"{route}, {alphas[index]}")

    for index, alpha in enumerate(alphas):
        model = Ridge(alpha).fit_batches(batches)
        assert_route_matches("batches", index, model.coef_, model.intercept_)
    for size in ("small", "large"):
        if size == "large":
            lower_thresholds(monkeypatch)
        for name, convert in STORAGES.items():
            path = Ridge().compute_path(convert(X), y, alphas, sample_weight=weights)
            for index, alpha in enumerate(alphas):
                assert_route_matches(
                    f"{size} {name} path", index, path.coefs[index], path.intercepts[index]
                )
                model = Ridge(alpha).fit(convert(X), y, weights)
                assert_route_matches(
                    f"{size} {name} {model.solver_}", index, model.coef_, model.intercept_
                )


@pytest.mark.parametrize("largest", [1, 1e4, 1e7, 1e10])
def test_wide_sparse_ridge_with_large_values_matches_dual_solution(rng, largest):
    X = largest * sparse.random_array((200, 5_000), density=0.02, rng=rng, format="csr")
    y = rng.normal(size=200)
    centered = X.toarray() - X.mean(axis=0)
    # Adding a constant to the kernel removes its null direction, in which y has no component.
    kernel = centered @ centered.T + np.eye(200) + largest**2
    coef = centered.T @ np.linalg.solve(kernel, y - y.mean())
    model = Ridge().fit(X, y)
    assert_allclose(model.coef_, coef, rtol=0, atol=1e-9 * np.abs(coef).max())
    assert model.solver_ == "cg"


@pytest.mark.parametrize("structure", ["plain", "weights"])
@pytest.mark.parametrize("units", UNITS)
def test_conjugate_gradients_match_least_squares(units, structure):
    X, y, weights = make_problem("tall", units, structure)
    model = LinearRegression(solver="cg").fit(sparse.csr_array(X), y, weights)
    assert_same_model(model.coef_, model.intercept_, solve_in_decimal(X, y, weights, 0), X, y, "")


def test_dominant_column_does_not_set_tolerance_of_others(rng):
    X = sparse.random_array((2_000, 300), density=0.01, rng=rng).toarray()
    X[:, 0] = rng.normal(size=2_000)
    y = X @ np.r_[1e9, rng.normal(size=299)] + rng.normal(size=2_000)
    factors = np.r_[0, np.ones(299)]
    model = Ridge(solver="cg", penalty_factor=factors).fit(sparse.csr_array(X), y)
    assert model.solver_ == "cg"
    assert_allclose(model.coef_[1:], Ridge(penalty_factor=factors).fit(X, y).coef_[1:], atol=1e-5)


@pytest.mark.parametrize("units", ["unit", "large", "graded"])
def test_iterative_positive_ridge_matches_direct_fit(units):
    X, y, _ = make_problem("wide", units, "plain")
    direct = Ridge(positive=True).fit(X, y)
    model = Ridge(positive=True, solver="cg").fit(sparse.csr_array(X), y)
    assert_same_model(model.coef_, model.intercept_, (direct.coef_, direct.intercept_), X, y, "")


def test_tol_bounds_error_and_saves_iterations(rng):
    X = sparse.random_array((600, 300), density=0.02, rng=rng, format="csr")
    y = rng.normal(size=600)
    expected = Ridge().fit(X.toarray(), y).coef_
    loose, tight = (Ridge(solver="cg", tol=tol).fit(X, y) for tol in (1e-2, 1e-10))
    assert loose.n_iter_ < tight.n_iter_
    for model in (loose, tight):
        assert np.linalg.norm(model.coef_ - expected) < model.tol * np.linalg.norm(expected)


def test_max_iter_falls_back_unless_solver_is_fixed(monkeypatch):
    X, y, weights = make_problem("tall", "unit", "plain")
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        assert Ridge(solver="cg", max_iter=2).fit(X, y).n_iter_ == 2
    lower_thresholds(monkeypatch)
    model = Ridge(max_iter=2).fit(sparse.csr_array(X), y)
    assert_allclose(model.coef_, solve_in_decimal(X, y, weights, 1)[0], rtol=1e-11)


@pytest.mark.parametrize("cv", ["loo", 4])
@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_cross_validated_errors_do_not_depend_on_storage(monkeypatch, shape, units, cv):
    X, y, _ = make_problem(shape, units, "plain")
    model = RidgeCV([1e-2, 10.0], cv=cv)
    expected = model.fit(X, y).cv_.mean
    assert_allclose(model.fit(sparse.csr_array(X), y).cv_.mean, expected, rtol=1e-6)
    if cv != "loo":
        batches = [(X[:7], y[:7]), (X[7:], y[7:])]
        assert_allclose(model.fit_batches(batches).cv_.mean, expected, rtol=1e-6)
        lower_thresholds(monkeypatch)
        assert_allclose(model.fit(sparse.csr_array(X), y).cv_.mean, expected, rtol=1e-6)


@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("row_count", [40, 1_000])
def test_sparse_polynomial_matches_dense(rng, row_count, units):
    X = rng.normal(size=(row_count, 30)) * (rng.random((row_count, 30)) < 0.05)
    X *= {"large": 1e7, "small": 1e-7, "graded": np.geomspace(1e-6, 1e6, 30)}.get(units, 1)
    if units == "timestamp":
        X[:, 0] = 1.7e9 + rng.uniform(0, 3e7, row_count)
    y, model = rng.normal(size=row_count), PolynomialRegression(alpha=1.0)
    expected = model.fit(X, y).predict(X)
    assert_allclose(model.fit(sparse.csr_array(X), y).predict(X), expected, atol=1e-8)


# The cubic terms have a condition number of about 1 / gap³, which amplifies both fits' rounding.
@pytest.mark.parametrize(("gap", "atol"), [(1e-2, 1e-6), (1e-3, 1e-5)])
def test_moments_of_penalized_polynomial_refit_without_penalty(rng, gap, atol):
    x = rng.normal(size=3_000)
    X, y = np.c_[x, x + gap * rng.normal(size=3_000)], np.sin(x) + rng.normal(size=3_000)
    model = PolynomialRegression(3).fit_moments(PolynomialRegression(3, alpha=1).fit(X, y).moments_)
    assert_allclose(model.predict(X), PolynomialRegression(3).fit(X, y).predict(X), atol=atol)


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(0.0)], ids=repr)
def test_columns_that_cross_products_cannot_resolve_are_dependent(rng, model):
    x = rng.normal(size=3_000)
    X, y = np.c_[x, x + 1e-7 * rng.normal(size=3_000)], 2 * x + rng.normal(size=3_000)
    with pytest.warns(DependentColumnsWarning):
        model.fit_moments(Ridge().fit(X, y).moments_)
    assert_allclose(model.coef_, np.polyfit(x, y, 1)[0] / 2, rtol=1e-5)
