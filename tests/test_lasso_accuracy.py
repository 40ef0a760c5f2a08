"""Coefficients at the default tolerance, against an exact solve whose optimality is verified."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from fastreg import ElasticNet, ElasticNetCV, Lasso
from fastreg._solvers.quadratic.coordinate_descent import target_solver

# Rows, columns and density. Consecutive pairs lie on the two sides of a threshold of the solver.
SHAPES = [
    *[(30, 200, 1.0), (30, 201, 1.0)],  # the Gram matrix of few rows, or working sets
    *[(5100, 100, 1.0), (5100, 101, 1.0)],  # the Gram matrix of few columns, or working sets
    *[(2799, 140, 1.0), (2800, 140, 1.0)],  # copied columns, or the tall source
    *[(400, 399, 1.0), (400, 401, 1.0)],  # whether a switch to the Gram matrix is possible
    *[(4000, 120, 0.05), (1500, 700, 0.01)],  # the sparse Gram matrix, or sweeps with no finish
]


def solve_on_support(X, y, coef, l1, l2):
    """The minimizer, given that it has the signs of ``coef``, which the KKT conditions verify."""
    X, y, support = X - X.mean(axis=0), y - y.mean(), np.flatnonzero(coef)
    norms = np.sqrt((X[:, support] ** 2).mean(axis=0) + l2[support])
    scaled, signs = X[:, support] / norms, np.sign(coef[support])
    hessian = scaled.T @ scaled / len(y) + np.diag(l2[support] / norms**2)
    exact = np.zeros(len(coef))
    rhs = scaled.T @ y / len(y) - l1[support] * signs / norms
    exact[support] = np.linalg.solve(hessian, rhs) / norms
    assert (np.sign(exact[support]) == signs).all()
    negative_gradient = X.T @ (y - X @ exact) / len(y)
    assert (np.abs(negative_gradient) <= l1 * (1 + 1e-4))[coef == 0].all()
    return exact


def make_nested_factors(rng, row_count, level_count, group_size):
    """A dominant column and two nested factors, as a frame and as a sparse matrix; and y."""
    x, inner = rng.normal(size=row_count), rng.permutation(row_count) % level_count
    outer = inner // group_size
    effects = rng.normal(size=(2, level_count))
    y = 1000 * x + effects[0, inner] + effects[1, outer] + rng.normal(size=row_count)
    frame = pd.DataFrame({"x": x, "inner": pd.Categorical(inner), "outer": pd.Categorical(outer)})
    identity = sparse.eye_array(level_count, format="csr")
    blocks = [x[:, None], identity[inner], identity[outer][:, : level_count // group_size]]
    return frame, sparse.hstack(blocks, format="csr"), y


@pytest.mark.parametrize("l1_ratio", [1.0, 0.4])
@pytest.mark.parametrize("units", ["equal", "mixed", "standardized"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_storage_matches_exact_solution(shape, units, l1_ratio):
    n, p, density = shape
    rng = np.random.default_rng([n, p, len(units), int(10 * l1_ratio)])
    X = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) * (rng.random((n, p)) < density)
    X[:, 0] = rng.normal(size=n)
    y = 1e4 * X[:, 0] + X @ (rng.normal(size=p) * (rng.random(p) < 0.5)) + rng.normal(size=n)
    if units != "equal":
        X *= 10 ** rng.uniform(-3, 3, p)
    alpha = density * 10 ** rng.uniform(-3, -1)
    model = ElasticNet(alpha, l1_ratio=l1_ratio, standardize=units == "standardized")
    scales = X.std(axis=0) if model.standardize else np.ones(p)
    coefs = {
        "dense": model.fit(X, y).coef_,
        "frame": model.fit(pd.DataFrame(X), y).coef_,
        "csr": model.fit(sparse.csr_array(X), y).coef_,
        "csc": model.fit(sparse.csc_array(X), y).coef_,
        "batches": model.fit_batches([(X[:11], y[:11]), (X[11:], y[11:])]).coef_,
        "path": model.compute_path(X, y, alpha * np.array([2, 1.2, 1])).coefs[-1],
    }
    l1, l2 = alpha * l1_ratio * scales, alpha * (1 - l1_ratio) * scales**2
    expected = solve_on_support(X, y, coefs["dense"], l1, l2)
    for storage, coef in coefs.items():
        assert_allclose((coef - expected) * X.std(axis=0), 0, atol=1e-4, err_msg=storage)


def test_nested_factors_match_strict_tolerance(rng):
    frame, X, y = make_nested_factors(rng, 20_000, 3000, 10)
    expected = Lasso(1e-4, tol=1e-15).fit(X, y)
    negative_gradient = X.T @ (y - expected.predict(X)) / len(y)
    is_active = expected.coef_ != 0
    assert_allclose(
        negative_gradient[is_active], 1e-4 * np.sign(expected.coef_[is_active]), rtol=1e-6
    )
    assert np.abs(negative_gradient).max() <= 1e-4 * (1 + 1e-6)
    for data in (frame, X):
        assert_allclose(Lasso(1e-4).fit(data, y).coef_, expected.coef_, atol=1e-4)
    path = Lasso().compute_path(X, y, [1e-3, 1e-4])
    assert_allclose(path.predict(X)[:, 1], expected.predict(X), atol=1e-4)


def test_fold_errors_match_strict_tolerance(rng):
    # The ridge term makes the solution unique, and so the predictions for absent levels.
    _, X, y = make_nested_factors(rng, 6000, 1500, 10)
    default, strict = (
        ElasticNetCV(alphas=[1e-4, 3e-5], cv=2, tol=tol).fit(X, y) for tol in (1e-6, 1e-15)
    )
    assert_allclose(default.mse_path_, strict.mse_path_, rtol=1e-6)


def test_dependent_columns_converge_without_newton_steps(rng, monkeypatch):
    _, X, y = make_nested_factors(rng, 2000, 297, 9)
    expected = Lasso(1e-8).fit(X.toarray(), y).coef_
    monkeypatch.setattr(target_solver, "MAX_FACTORED_COLUMNS", 0)
    # The L1 norm is unique even where the coefficients are not.
    assert np.abs(Lasso(1e-8).fit(X, y).coef_).sum() == pytest.approx(np.abs(expected).sum())


def test_small_gap_with_inaccurate_coefficients_warns(rng, monkeypatch):
    monkeypatch.setattr(target_solver, "MAX_FACTORED_COLUMNS", 0)
    _, X, y = make_nested_factors(rng, 2000, 300, 10)
    with pytest.warns(ConvergenceWarning, match="do not meet tol"):
        model = Lasso(1e-5, max_iter=40).fit(X, y)
    assert model.dual_gap_ < 1e-6 * y.var()


def fit_every_storage(model, X, y):
    """The coefficients from a dense array, a sparse matrix and batches."""
    yield model.fit(X, y).coef_
    yield model.fit(sparse.csr_array(X), y).coef_
    yield model.fit_batches([(X[:11], y[:11]), (X[11:], y[11:])]).coef_


@pytest.mark.parametrize("alpha", [1e-1, 1e-4])
@pytest.mark.parametrize("unit", [1e4, 1e6, 1e9])
@pytest.mark.parametrize("shape", [(200, 3), (60, 300)], ids=str)
def test_elastic_net_splits_duplicate_columns_equally(rng, shape, unit, alpha):
    X = rng.normal(size=shape)
    y = X[:, :3] @ [2, 0, 1] + rng.normal(size=len(X))
    X[:, 0] *= unit
    # Three copies with equal coefficients are one column with a third of the L2 term.
    l1, l2 = np.full((2, shape[1]), alpha / 2)
    l2[0] /= 3
    for coef in fit_every_storage(ElasticNet(alpha), np.c_[X, X[:, 0], -X[:, 0]], y):
        expected = solve_on_support(X, y, coef[:-2], l1, l2)[0] / 3
        assert_allclose(coef[[0, -2, -1]], [expected, expected, -expected], rtol=1e-6)


@pytest.mark.parametrize(("a", "b"), [(3, 3), (9, 1)])
def test_elastic_net_minimizes_l2_term_along_dependence(rng, a, b):
    # With these factors, the L1 term is constant along the dependence and the L2 term is not.
    X = 1e6 * rng.integers(-9, 10, (50, 2))
    model = ElasticNet(1e-4, penalty_factor=[1, 1, 2])
    X, y = np.c_[X, X.sum(axis=1)], X @ [a, b] / 1e6
    # The minimum of (a − t)² + (b − t)² + 2·t² over 0 ≤ t ≤ min(a, b).
    t = min((a + b) / 4, a, b)
    for coef in fit_every_storage(model, X, y):
        assert_allclose(coef * 1e6, [a - t, b - t, t], atol=1e-7)


@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("alpha", [1e-3, 1e-6])
def test_wide_lasso_with_dominant_column_is_dual_feasible(seed, alpha):
    rng, n, p = np.random.default_rng(seed), 60, 400
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.3) * np.logspace(-5, 5, p)
    X[:, 0] = rng.normal(size=n)
    y, centered = 1e5 * X[:, 0] + rng.normal(size=n), X - X.mean(axis=0)
    for coef in fit_every_storage(Lasso(alpha), X, y):
        # The support spans the rows, so its signs determine the dual point without cancellation.
        assert np.count_nonzero(coef) == n - 1
        dual = np.linalg.lstsq(centered[:, coef != 0].T, np.sign(coef[coef != 0]))[0]
        assert np.abs(dual @ centered).max() < 1 + 1e-7
        assert_allclose(centered @ coef + n * alpha * dual, y - y.mean(), atol=1e-6)
