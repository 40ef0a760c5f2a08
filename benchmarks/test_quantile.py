"""Quantile regression. The output is the coefficients, with the intercept first."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from benchmarks.comparison import Peer
from benchmarks.r_peer import RPeer
from fastreg import QuantileRegression

QUANTILE = 0.7


def make_data(n, p, errors="normal"):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    noise = rng.standard_cauchy(n) if errors == "Cauchy" else rng.standard_normal(n)
    if errors == "heteroscedastic":
        X[:, 0] = rng.uniform(size=n)
        noise *= 0.1 + 3 * X[:, 0]
    return X, X @ rng.standard_normal(p) + noise


def fit_coefficients(X, y, quantile=QUANTILE, cov_type=None):
    model = QuantileRegression(quantile, cov_type=cov_type).fit(X, y)
    return np.column_stack([np.atleast_1d(model.intercept_), np.atleast_2d(model.coef_)]).ravel()


def create_quantreg_peer(method, X, y, quantile=QUANTILE):
    """The bare solver, on a design matrix that is built beforehand."""
    code = (
        f"sapply(taus, function(tau) suppressWarnings(rq.fit(Z, y, tau, '{method}'))$coefficients)"
    )
    variables = {"X": X, "y": y, "taus": np.atleast_1d(quantile)}
    setup = "Z <- cbind(1, X); y <- as.vector(y)"
    return RPeer(f"quantreg {method}", "quantreg", code, variables, setup=setup)


def compare_fits(compare_timings, title, X, y, peers, target, quantile=QUANTILE, check=1e-5):
    compare_timings(
        title,
        fastreg=lambda: fit_coefficients(X, y, quantile),
        numpy=None,
        peers=peers,
        references={"with standard errors": lambda: fit_coefficients(X, y, quantile, "nid")},
        check=check,
        targets={"peers": target},
        work={"rows": len(y)},
    )


@pytest.mark.parametrize(
    "errors",
    [
        "normal",
        pytest.param("Cauchy", marks=pytest.mark.full_only),
        pytest.param("heteroscedastic", marks=pytest.mark.full_only),
    ],
)
def test_tall(compare_timings, errors):
    n = compare_timings.select_size(1_000_000, quick=100_000)
    X, y = make_data(n, 20, errors)
    title = f"Quantile 0.7, {n:,} × 20, {errors} errors"
    compare_fits(compare_timings, title, X, y, [create_quantreg_peer("pfn", X, y)], 8)


@pytest.mark.full_only
def test_many_columns(compare_timings):
    n, p = compare_timings.select_size((100_000, 200), quick=(10_000, 100))
    X, y = make_data(n, p)
    peers = [create_quantreg_peer("pfn", X, y)]
    compare_fits(compare_timings, f"Quantile 0.7, {n:,} × {p}", X, y, peers, 2)


@pytest.mark.full_only
def test_many_quantiles(compare_timings):
    n, quantiles = compare_timings.select_size(200_000, quick=20_000), np.arange(1, 20) / 20
    X, y = make_data(n, 20, "heteroscedastic")
    peers = [create_quantreg_peer("pfn", X, y, quantiles)]
    compare_fits(compare_timings, f"19 quantiles, {n:,} × 20", X, y, peers, 2, quantiles)


def create_sparse_peer(matrix, y):
    """quantreg's sparse solver, on a CSR design matrix that is built beforehand."""
    matrix = sparse.hstack([np.ones((len(y), 1)), matrix], format="csr", dtype=float)
    variables = {"ra": matrix.data, "ja": matrix.indices + 1, "ia": matrix.indptr + 1, "y": y}
    setup = (
        "Z <- new('matrix.csr', ra = as.vector(ra), ja = as.integer(ja), ia = as.integer(ia), "
        f"dimension = as.integer(c{matrix.shape})); y <- as.vector(y); size <- 2 * ncol(Z)^2; "
        "control <- list(tmpmax = size, nnzlmax = size, nsubmax = size)"
    )
    code = f"rq.fit.sfn(Z, y, {QUANTILE}, control = control)$coefficients"
    return RPeer("quantreg sfn", "quantreg", code, variables, setup=setup)


def compare_sparse_fits(compare_timings, title, X, matrix, y):
    """The minimizer need not be unique, so the losses are compared."""

    def compute_loss(coef):
        residuals = y - coef[0] - matrix @ coef[1:]
        return residuals @ (QUANTILE - (residuals < 0))

    def has_equal_loss(ours, theirs):
        return np.isclose(compute_loss(ours), compute_loss(theirs), 1e-8, 0)

    peers = [create_sparse_peer(matrix, y)]
    compare_fits(compare_timings, title, X, y, peers, 2, check=has_equal_loss)


@pytest.mark.full_only
def test_factors(compare_timings):
    n, rng = compare_timings.select_size(600_000, quick=60_000), np.random.default_rng(0)
    counts = [3, 5, 10, 12, 25, 50, 70, 150]
    codes = {f"f{count}": np.minimum(rng.zipf(1.5, n), count) for count in counts}
    frame = pd.DataFrame(codes).astype("category")
    frame.insert(0, "x", rng.standard_normal(n))
    indicators = pd.get_dummies(frame.drop(columns="x"), drop_first=True, sparse=True, dtype=float)
    matrix = sparse.hstack([frame[["x"]].to_numpy(), indicators.sparse.to_coo()], format="csr")
    y = matrix @ rng.standard_normal(matrix.shape[1]) + rng.standard_normal(n)
    title = f"Quantile 0.7, {n:,} rows, eight factors with 325 levels"
    compare_sparse_fits(compare_timings, title, frame, matrix, y)


@pytest.mark.full_only
def test_sparse(compare_timings):
    n, p = compare_timings.select_size((100_000, 1_000), quick=(20_000, 200))
    rng = np.random.default_rng(0)
    X = sparse.random_array((n, p), density=5 / p, format="csr", rng=rng)
    y = X @ rng.standard_normal(p) + rng.standard_normal(n)
    compare_sparse_fits(compare_timings, f"Quantile 0.7, sparse {n:,} × {p:,}", X, X, y)


@pytest.mark.parametrize(("n", "p"), [(200, 5), (5_000, 10)])
def test_small_with_errors(compare_timings, n, p):
    """The whole call, with the output of the coefficients and then their standard errors."""
    X, y = make_data(n, p)
    regressors = np.column_stack([np.ones(n), X])

    def fit():
        model = QuantileRegression(QUANTILE).fit(X, y)
        return np.r_[model.intercept_, model.coef_, model.intercept_stderr_, model.stderr_]

    def fit_statsmodels(api):
        result = api.QuantReg(y, regressors).fit(QUANTILE)
        return np.append(result.params, result.bse)

    code = "suppressWarnings(coef(summary(rq(y ~ X, 0.7, method = '{}'), se = 'nid')))[, 1:2]"
    peers = [
        RPeer(f"quantreg {method}", "quantreg", code.format(method), {"X": X, "y": y})
        for method in ("br", "fn")
    ]
    algorithm = "approximate, by reweighted least squares, with kernel errors"
    statsmodels = Peer(
        "statsmodels", "statsmodels.api", fit_statsmodels, is_checked=False, algorithm=algorithm
    )
    compare_timings(
        f"Quantile 0.7 with standard errors, {n:,} × {p}",
        fastreg=fit,
        numpy=None,
        peers=[*peers, statsmodels],
        check=1e-4,
        targets={"peers": 2},
        work={"rows": n},
    )
