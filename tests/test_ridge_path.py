import json
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import brentq

from fastreg import LinearRegression, Ridge
from fastreg._solvers import method_selection
from fastreg._solvers.quadratic.ridge_path import lanczos as ridge_lanczos
from fastreg._solvers.quadratic.ridge_path import solver as path_solver
from tests.crossval_helpers import make_data, solve_exact_ridge


@pytest.mark.parametrize("shape", [(30, 6), (9, 14)], ids=["tall", "wide"])
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "scaled"])
@pytest.mark.parametrize("kind", ["plain", "standardize", "free", "sparse"])
def test_path_equals_exact_arithmetic(rng, shape, scaled, kind):
    X, y, weights = make_data(rng, *shape, scaled)
    factors = np.resize([1, 0, 2, 1, 0.5, 1, 1], shape[1]) if kind == "free" else np.ones(shape[1])
    model = Ridge(standardize=kind == "standardize", penalty_factor=factors)
    alphas = [1.0, 1e12, 1e-9, 1e5, 1e-3]
    matrix = sparse.csr_array(X) if kind == "sparse" else X
    path = model.compute_path(matrix, y, alphas, sample_weight=weights)
    variances = np.cov(X.T, aweights=weights, bias=True).diagonal()
    for i, alpha in enumerate(alphas):
        penalty = alpha * factors * (variances if model.standardize else 1)
        coef, intercept, df = solve_exact_ridge(X, y, weights, penalty)
        assert_allclose((path.coefs[i] - coef) * variances**0.5, 0, atol=1e-8)
        assert_allclose(path.intercepts[i], intercept, atol=1e-7)
        assert_allclose(path.df[i], df, atol=1e-8)
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize("size", [1e3, 1e4, 1e5, 1e6, 1e9])
def test_wide_path_with_a_few_large_columns(rng, size):
    X, y, weights = make_data(rng, 9, 14)
    X[:, [2, 7]] *= size
    alphas = [1e-3, 1.0, 1e8]
    path = Ridge().compute_path(X, y, alphas, sample_weight=weights)
    for alpha, actual in zip(alphas, path.coefs, strict=True):
        coef, _, _ = solve_exact_ridge(X, y, weights, np.full(14, alpha))
        assert_allclose((actual - coef) * X.std(axis=0), 0, atol=1e-8)


@pytest.mark.parametrize("shape", [(30, 6), (9, 14)], ids=["tall", "wide"])
@pytest.mark.parametrize("options", [{"fit_intercept": False}, {"positive": True}, {}], ids=str)
def test_path_equals_single_fits_of_several_targets(rng, shape, options):
    X, y, _ = make_data(rng, *shape)
    Y, alphas = np.c_[y, X[:, 3] - y], [30.0, 1.0, 1.0, 0.01]
    path = Ridge(**options).compute_path(X, Y, alphas)
    assert path.df.shape == (4, 2)
    for i, alpha in enumerate(alphas):
        model = Ridge(alpha, **options).fit(X, Y)
        assert_allclose(path.coefs[i], model.coef_, atol=1e-10)
        assert_allclose(path.predict(X)[:, i], model.predict(X), atol=1e-10)


@pytest.mark.parametrize("shape", [(60, 20), (20, 60), (9, 1)], ids=str)
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"standardize": True}], ids=str)
@pytest.mark.parametrize("max_steps", [3, 3000])
def test_sparse_path_by_iteration(rng, monkeypatch, shape, options, max_steps):
    X = rng.normal(1, size=shape) * (rng.random(shape) < 0.5) * rng.uniform(0.1, 10, shape[1])
    Y = np.c_[X[:, 0] + rng.normal(size=len(X)), np.ones(len(X))]
    alphas, weights = [1.0, 1e12, 0.01, 1e3], rng.uniform(0.5, 2, len(X))
    expected = Ridge(**options).compute_path(X, Y, alphas, sample_weight=weights)
    monkeypatch.setattr(method_selection, "MAX_GRAM_COLUMNS", 0)
    monkeypatch.setattr(ridge_lanczos, "MAX_LANCZOS_STEPS", max_steps)
    monkeypatch.setattr(path_solver, "compute_lanczos_stall_limit", lambda _: max_steps)
    solve_separately = Mock(wraps=path_solver.solve_quadratic)
    monkeypatch.setattr(path_solver, "solve_quadratic", solve_separately)
    path = Ridge(**options).compute_path(sparse.csr_array(X), Y, alphas, sample_weight=weights)
    assert_allclose(path.coefs, expected.coefs, atol=1e-7)
    assert_allclose(path.intercepts, expected.intercepts, atol=1e-7)
    assert solve_separately.call_count <= (1 if max_steps > 3 else 4)


@pytest.mark.parametrize("scaled", [False, True])
def test_default_grid_runs_from_constant_to_least_squares(rng, scaled):
    X, y, _ = make_data(rng, 50, 5, scaled)
    path = Ridge().compute_path(X, y)
    assert len(path.alphas) == 100
    assert (np.diff(path.df) > 0).all()
    assert path.df[0] < 0.01
    assert_allclose(path.coefs[-1], LinearRegression().fit(X, y).coef_, rtol=1e-3)


def test_dependent_columns_at_zero_are_named(rng):
    a = rng.normal(size=30)
    with pytest.warns(UserWarning, match="'x0', 'x1', 'x2'"):
        path = Ridge().compute_path(np.c_[a, a, np.full(30, 0.1)], 4 * a + 1, [1e-9, 0.0])
    assert_allclose(path.coefs, [[2, 2, 0]] * 2, atol=1e-6)
    assert_allclose(path.df, 1)


@pytest.mark.parametrize("alphas", [0, -1, [], [1.0, -1.0], [np.nan], "many"])
def test_invalid_alphas_raise(rng, alphas):
    with pytest.raises(ValueError, match="alphas must be"):
        Ridge().compute_path(*make_data(rng)[:2], alphas)


def test_elements_of_statistical_learning_table_3_3(reference):
    table = json.loads((reference / "esl/published.json").read_text())["table_3_3"]["ridge"]
    rows = np.genfromtxt(reference / "esl/prostate.csv", delimiter=",", names=True, dtype=None)
    X = np.column_stack([rows[name] for name in rows.dtype.names[-10:-2]])
    X, y = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1), rows["lpsa"]
    train = np.isin(rows["train"].astype(str), ["1", "T", "TRUE", "True"])
    mean = y[train].mean()

    def compute_path(alpha):
        return Ridge(fit_intercept=False).compute_path(X[train], y[train] - mean, [1.0, alpha])

    alpha = brentq(lambda alpha: compute_path(alpha).df[1] - 5, 1, 100)
    coef = compute_path(alpha).coefs[1]
    errors = (y[~train] - mean - X[~train] @ coef) ** 2
    assert_allclose(alpha, table["recomputed"]["lambda"], rtol=1e-6)
    assert_allclose([mean, *coef], table["published"]["coef"], atol=5e-4)
    assert_allclose(errors.mean(), table["published"]["test_error"], atol=5e-4)
    assert_allclose(errors.std(ddof=1) / 30**0.5, table["published"]["test_error_se"], atol=5e-4)
