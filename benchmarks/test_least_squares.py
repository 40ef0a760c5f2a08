"""Least squares: fits of several shapes and layouts, standard errors and prediction."""

import warnings
from functools import partial

import numpy as np
import pytest
import sklearn.linear_model
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import threadpool_limits

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.external import fit_estimator
from fastreg import DependentColumnsWarning, LinearRegression, Ridge

full_only = pytest.mark.full_only


def solve_normal_equations(X, y, weights=None):
    weighted = X if weights is None else X * weights[:, None]
    return np.linalg.solve(weighted.T @ X, weighted.T @ y)


def make_centered_data(n, p, weights=None):
    """Data whose intercept is zero, so that the baseline gets the same fit without finding one."""
    X, y = make_linear_data(n, p)
    normalized_weights = np.full(n, 1 / n) if weights is None else weights / weights.sum()
    X -= normalized_weights @ X
    return X, y - normalized_weights @ y


def create_least_squares_peers(X, y, weights=None):
    def fit_least_squares(module):
        return module.LinearRegression().fit(X, y, weights).coef_

    def ridge(module):
        return module.Ridge(1e-10).fit(X, y, weights).coef_

    return [
        Peer("scikit-learn Ridge", "sklearn.linear_model", ridge),
        Peer(
            "scikit-learn LinearRegression",
            "sklearn.linear_model",
            fit_least_squares,
            algorithm="SVD",
        ),
        Peer(
            "scikit-learn-intelex",
            "sklearnex.linear_model",
            partial(fit_estimator, "LinearRegression", X, y),
        ),
    ]


def create_ols_peers(fit):
    """statsmodels with each of its methods, which ``fit(method, module)`` passes on."""
    return [
        Peer(f"statsmodels {method}", "statsmodels.api", partial(fit, method), algorithm=algorithm)
        for method, algorithm in [("pinv", "SVD"), ("qr", "QR")]
    ]


def count_moments_work(X):
    return {"bytes": X.nbytes, "flops": X.size * X.shape[1]}


@pytest.mark.parametrize(
    ("rows", "quick_rows", "p", "targets"),
    [
        pytest.param(5_000_000, 1_000_000, 10, {"peers": 3, "NumPy": 3}, id="narrow"),
        pytest.param(1_000_000, 100_000, 100, {"peers": 3, "NumPy": 3}, id="medium"),
        pytest.param(50_000, 6_000, 1_000, {"peers": 2, "NumPy": 1.3}, id="wide"),
        pytest.param(200, 200, 5, {"peers": 4}, id="tiny"),
    ],
)
def test_fit(compare_timings, rows, quick_rows, p, targets):
    n = compare_timings.select_size(rows, quick=quick_rows)
    X, y = make_centered_data(n, p)
    compare_timings(
        f"least squares, {n:,} × {p:,}",
        fastreg=lambda: LinearRegression().fit(X, y).coef_,
        numpy=lambda: solve_normal_equations(X, y),
        peers=create_least_squares_peers(X, y),
        targets=targets,
        work=count_moments_work(X),
    )


@pytest.mark.parametrize("layout", ["Fortran order", "float32", "weights"], ids=["F", "f32", "w"])
@pytest.mark.parametrize(
    ("rows", "p"),
    [
        pytest.param(5_000_000, 10, id="narrow"),
        pytest.param(1_000_000, 100, id="medium", marks=full_only),
    ],
)
def test_layout(compare_timings, rows, p, layout):
    n = compare_timings.select_size(rows, quick=rows // 5)
    weights = np.random.default_rng(1).uniform(0.5, 2, n) if layout == "weights" else None
    plain, plain_y = X, y = make_centered_data(n, p, weights)
    if layout == "Fortran order":
        X = np.asfortranarray(plain)
    elif layout == "float32":
        X, y = plain.astype(np.float32), plain_y.astype(np.float32)
    ridge, _, intelex = create_least_squares_peers(X, y, weights)
    compare_timings(
        f"least squares, {n:,} × {p}, {layout}",
        fastreg=lambda: LinearRegression().fit(X, y, weights).coef_,
        numpy=lambda: solve_normal_equations(X, y, weights),
        # With weights, scikit-learn-intelex falls back to scikit-learn.
        peers=[ridge, intelex] if weights is None else [ridge],
        references={"our plain fit": lambda: LinearRegression().fit(plain, plain_y)},
        check=1e-2 if layout == "float32" else 1e-8,  # the others sum in float32
        targets={"our plain fit": 0.8},
        work=count_moments_work(X),
    )


@full_only
def test_nearly_square(compare_timings):
    n, p = compare_timings.select_size((3_300, 3_000), quick=(1_100, 1_000))
    X, y = make_centered_data(n, p)
    compare_timings(
        f"ridge, {n:,} × {p:,}",
        fastreg=lambda: Ridge(100).fit(X, y).coef_,
        numpy=lambda: np.linalg.solve(X.T @ X + 100 * np.eye(p), X.T @ y),
        peers=[
            Peer(name, f"{package}.linear_model", partial(fit_estimator, "Ridge", X, y, alpha=100))
            for name, package in [
                ("scikit-learn", "sklearn"),
                ("scikit-learn-intelex", "sklearnex"),
            ]
        ],
        work={"flops": n * p**2 + p**3 / 3},
    )


def test_cholesky(compare_timings):
    """The solve alone, which is a small fraction of any fit to rows."""
    p = compare_timings.select_size(3_000, quick=1_200)
    moments = Ridge(100).fit(*make_linear_data(2 * p, p)).moments_
    gram, rhs = moments.scatter[:p, :p] + 100 * np.eye(p), moments.scatter[:p, p]
    compare_timings(
        f"ridge from a Gram matrix, {p:,} columns",
        fastreg=lambda: Ridge(100).fit_moments(moments).coef_,
        numpy=lambda: np.linalg.solve(gram, rhs),
        work={"flops": p**3 / 3},
    )


@full_only
@pytest.mark.parametrize("condition", [1e4, 1e9])
def test_ill_conditioned(compare_timings, condition):
    """The normal equations are not accurate here, so only orthogonal methods are compared."""
    n, p = compare_timings.select_size((1_000_000, 30), quick=(100_000, 30))
    X, y = make_centered_data(n, p)
    X[:, -1] = X[:, 0] + X[:, -1] / condition

    def solve(driver, module):
        return module.lstsq(X, y, lapack_driver=driver)[0]

    compare_timings(
        f"least squares, {n:,} × {p}, condition {condition:.0e}".replace("e+0", "e"),
        fastreg=lambda: LinearRegression().fit(X, y).coef_,
        numpy=lambda: np.linalg.lstsq(X, y, rcond=1e-14)[0],
        numpy_algorithm="SVD",
        peers=[
            Peer(f"SciPy {driver}", "scipy.linalg", partial(solve, driver), algorithm=algorithm)
            for driver, algorithm in [("gelsd", "SVD"), ("gelsy", "pivoted QR")]
        ],
        check=1e-13 * condition,
        work={"bytes": X.nbytes},
    )


@full_only
def test_standard_errors(compare_timings):
    n, p = compare_timings.select_size((5_000_000, 10), quick=(500_000, 10))
    X, y = make_centered_data(n, p)
    with_constant = np.c_[np.ones(n), X]

    def run_numpy():
        inverse = np.linalg.inv(X.T @ X)
        residuals = y - X @ (inverse @ (X.T @ y))
        return np.sqrt(np.diag(inverse) * (residuals @ residuals) / (n - p - 1))

    compare_timings(
        f"fit with standard errors, {n:,} × {p}",
        fastreg=lambda: LinearRegression().fit(X, y).stderr_,
        numpy=run_numpy,
        peers=create_ols_peers(lambda method, m: m.OLS(y, with_constant).fit(method).bse[1:]),
        targets={"peers": 100},
        work={"bytes": X.nbytes},
    )


@pytest.mark.parametrize(
    ("rows", "quick_rows", "target"),
    [pytest.param(1_000_000, 100_000, 2, id="many"), pytest.param(1, 1, 5, id="one")],
)
def test_predict(compare_timings, rows, quick_rows, target):
    n = compare_timings.select_size(rows, quick=quick_rows)
    training = make_linear_data(1_000, 100)
    X, _ = make_linear_data(n, 100)
    ours = LinearRegression().fit(*training)
    theirs = sklearn.linear_model.LinearRegression().fit(*training)
    compare_timings(
        f"predict, {n:,} × 100",
        fastreg=lambda: ours.predict(X),
        numpy=lambda: X @ theirs.coef_ + theirs.intercept_,
        peers=[Peer("scikit-learn", "sklearn", lambda _: theirs.predict(X))],
        targets={"peers": target},
        work={"bytes": X.nbytes},
    )


def compare_ridge_fits(compare_timings, title, X, y, solvers=("auto",), numpy=None):
    def fit(solver, module):
        return module.Ridge(solver=solver, tol=1e-10).fit(X, y).coef_

    compare_timings(
        title,
        fastreg=lambda: Ridge().fit(X, y).coef_,
        numpy=numpy,
        peers=[
            Peer(f"scikit-learn {solver}", "sklearn.linear_model", partial(fit, solver))
            for solver in solvers
        ],
    )


@full_only
def test_more_columns_than_rows(compare_timings):
    X, y = make_linear_data(300, 50_000)
    compare_ridge_fits(compare_timings, "ridge, 300 × 50,000", X, y)


@full_only
def test_many_targets(compare_timings):
    X, _ = make_linear_data(20_000, 50)
    y = np.random.default_rng(1).normal(size=(20_000, 1_000))
    compare_ridge_fits(compare_timings, "ridge, 20,000 × 50, 1,000 targets", X, y)


@full_only
def test_integers(compare_timings):
    X, y = make_linear_data(1_000_000, 50)
    compare_ridge_fits(compare_timings, "ridge, 1,000,000 × 50, int8", (10 * X).astype(np.int8), y)


def make_sparse_data(n, p, per_row):
    rng = np.random.default_rng(0)
    X = sparse.random_array((n, p), density=per_row / p, rng=rng, format="csr")
    X.data = rng.normal(size=X.nnz)
    return X, X @ rng.normal(size=p) + rng.normal(size=n)


def test_sparse_ridge(compare_timings):
    n, p = compare_timings.select_size((200_000, 20_000), quick=(50_000, 5_000))
    X, y = make_sparse_data(n, p, 20)
    mean = X.mean(axis=0)

    def run_numpy():
        def multiply(coef):
            return X.T @ (X @ coef - mean @ coef) + coef

        with threadpool_limits(1):
            return cg(LinearOperator((p, p), multiply), X.T @ (y - y.mean()), rtol=1e-11)[0]

    title = f"ridge, sparse {n:,} × {p:,}, 20 in a row"
    compare_ridge_fits(compare_timings, title, X, y, ("sparse_cg", "lsqr"), numpy=run_numpy)


@full_only
@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_sparse_least_squares(compare_timings, solver):
    """Only the default forms the Gram matrix, and so has standard errors."""
    X, y = make_sparse_data(50_000, 3_000, 20)
    compare_timings(
        f'least squares, sparse 50,000 × 3,000, 20 in a row, solver="{solver}"',
        fastreg=lambda: LinearRegression(solver=solver).fit(X, y).coef_,
        numpy=None,
        peers=[
            Peer(
                "scikit-learn",
                "sklearn.linear_model",
                lambda m: m.LinearRegression(tol=1e-11).fit(X, y).coef_,
                algorithm="LSQR, no standard errors" if solver == "auto" else "",
            )
        ],
    )


@full_only
def test_dependent_columns(compare_timings):
    X, y = make_linear_data(2_000, 1_500)
    X[:, -1] = X[:, 0]

    def ours():
        with warnings.catch_warnings(action="ignore", category=DependentColumnsWarning):
            return LinearRegression().fit(X, y).coef_

    compare_timings(
        "least squares, 2,000 × 1,500, two equal columns",
        fastreg=ours,
        numpy=None,
        peers=[create_least_squares_peers(X, y)[1]],
    )
