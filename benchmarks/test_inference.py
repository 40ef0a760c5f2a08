"""Robust covariances and intervals."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.external import compute_feols_stderr
from benchmarks.r_peer import RPeer
from benchmarks.test_least_squares import create_ols_peers
from fastreg import LinearRegression


def add_intercept_column(X):
    return np.column_stack([np.ones(len(X)), X])


def compute_numpy_stderr(X, y, cov_type, clusters):
    Z = add_intercept_column(X)
    (n, k), inverse = Z.shape, np.linalg.inv(Z.T @ Z)
    residuals = y - Z @ (inverse @ (Z.T @ y))
    if cov_type == "HC3":
        scores = Z * (residuals / (1 - np.einsum("ij,ij->i", Z @ inverse, Z)))[:, None]
    else:
        scores = np.column_stack([np.bincount(clusters, column * residuals) for column in Z.T])
        scores *= np.sqrt(len(scores) / (len(scores) - 1) * (n - 1) / (n - k))
    return np.sqrt(np.diag(inverse @ (scores.T @ scores) @ inverse))[1:]


@pytest.mark.parametrize(
    ("cov_type", "full", "quick"),
    [
        pytest.param("HC3", (500_000, 50), (50_000, 50), marks=pytest.mark.full_only),
        ("cluster", (2_000_000, 10), (400_000, 10)),
    ],
)
def test_robust_errors(compare_timings, cov_type, full, quick):
    n, p = compare_timings.select_size(full, quick=quick)
    X, y = make_linear_data(n, p)
    clusters = np.random.default_rng(1).integers(0, 1000, n) if cov_type == "cluster" else None
    Z = add_intercept_column(X)
    options = {"groups": clusters} if cov_type == "cluster" else None
    pyfixest = []
    if cov_type == "cluster":
        frame = pd.DataFrame(X).add_prefix("x")
        formula = f"y ~ {' + '.join(frame)}"
        frame = frame.assign(y=y, cluster=clusters)
        settings = {"vcov": {"CRV1": "cluster"}, "copy_data": False, "lean": True}
        pyfixest = [
            Peer("pyfixest", "pyfixest", partial(compute_feols_stderr, formula, frame, **settings))
        ]

    def fit_statsmodels(method, module):
        return module.OLS(y, Z).fit(method, cov_type=cov_type, cov_kwds=options).bse[1:]

    compare_timings(
        f"fit with {cov_type} standard errors, {n:,} × {p}",
        fastreg=lambda: LinearRegression(cov_type=cov_type).fit(X, y, clusters=clusters).stderr_,
        numpy=lambda: compute_numpy_stderr(X, y, cov_type, clusters),
        peers=[*create_ols_peers(fit_statsmodels), *pyfixest],
        check=1e-8,
        targets={"peers": 10, "NumPy": 3},
        work={"rows": n},
    )


def create_fixest_peer(X, y, vcov, **labels):
    frame = pd.DataFrame(X).add_prefix("x")
    code = f"se(feols(y ~ {' + '.join(frame)}, d, {vcov}, lean = TRUE))[-1]"
    variables = {"d": frame.assign(y=y, **labels)}
    return RPeer("fixest", "fixest", code, variables, setup="setFixest_nthreads(0)")


def compute_influences(X, y):
    """Each row's score times the inverse Gram matrix, without the intercept's column."""
    Z = add_intercept_column(X)
    inverse = np.linalg.inv(Z.T @ Z)
    return (Z @ inverse[:, 1:]) * (y - Z @ (inverse @ (Z.T @ y)))[:, None]


@pytest.mark.parametrize(
    "layout",
    [
        "a panel",
        pytest.param("1,000 × 100 random clusters", marks=pytest.mark.full_only),
        pytest.param("50,000 × 2,000 random clusters", marks=pytest.mark.full_only),
    ],
)
def test_two_way_clusters(compare_timings, layout):
    n, p = compare_timings.select_size(2_000_000, quick=400_000), 10
    X, y = make_linear_data(n, p)
    if layout == "a panel":
        first, second = np.divmod(np.arange(n), 50)
    else:
        counts = [int(word.replace(",", "")) for word in layout.split()[:3:2]]
        first, second = (np.random.default_rng(count).integers(0, count, n) for count in counts)
    Z, groups, count = add_intercept_column(X), np.c_[first, second], second.max() + 1

    def run_numpy():
        influences, variances = compute_influences(X, y), 0
        cells = np.unique(first * count + second, return_inverse=True)[1]
        for sign, codes in (1, first), (1, second), (-1, cells):
            variances += sign * np.square([np.bincount(codes, x) for x in influences.T]).sum(axis=1)
        return np.sqrt(variances * count / (count - 1) * (n - 1) / (n - p - 1))

    def fit_statsmodels(method, module):
        return module.OLS(y, Z).fit(method, cov_type="cluster", cov_kwds={"groups": groups}).bse[1:]

    # statsmodels corrects each of the three terms by its own number of clusters.
    statsmodels = [replace(peer, check=0.05) for peer in create_ols_peers(fit_statsmodels)]
    model = LinearRegression(cov_type="cluster")
    compare_timings(
        f"fit with two-way clusters, {n:,} × {p}, {layout}",
        fastreg=lambda: model.fit(X, y, clusters=[first, second]).stderr_,
        numpy=run_numpy,
        peers=[*statsmodels, create_fixest_peer(X, y, "~ a + b", a=first, b=second)],
        check=1e-8,
        targets={"peers": 5},
        work={"rows": n},
    )


def test_newey_west(compare_timings):
    n, p, max_lag = compare_timings.select_size(1_000_000, quick=100_000), 10, 8
    X, y = make_linear_data(n, p)
    Z, options = add_intercept_column(X), {"maxlags": max_lag, "use_correction": True}

    def run_numpy():
        influences = compute_influences(X, y)
        variances = np.einsum("ij,ij->j", influences, influences)
        for lag in range(1, max_lag + 1):
            products = np.einsum("ij,ij->j", influences[lag:], influences[:-lag])
            variances += 2 * (1 - lag / (max_lag + 1)) * products
        return np.sqrt(variances * n / (n - p - 1))

    def fit_statsmodels(method, module):
        return module.OLS(y, Z).fit(method, cov_type="HAC", cov_kwds=options).bse[1:]

    fixest = create_fixest_peer(X, y, f"NW({max_lag}) ~ t", t=np.arange(n))
    compare_timings(
        f"fit with Newey-West standard errors, {n:,} × {p}, {max_lag} lags",
        fastreg=lambda: LinearRegression(cov_type="newey-west", max_lag=max_lag).fit(X, y).stderr_,
        numpy=run_numpy,
        peers=[*create_ols_peers(fit_statsmodels), fixest],
        check=1e-8,
        targets={"peers": 2},
        work={"rows": n},
    )


@pytest.mark.parametrize("target_count", [pytest.param(125, marks=pytest.mark.full_only), 500])
def test_summary_of_many_targets(compare_timings, target_count):
    """The two cases show that the time is linear in the targets."""
    n, p = 1000, 10
    X, y = make_linear_data(n, p)
    Y = y[:, None] + np.random.default_rng(1).standard_normal((n, target_count))
    Z, model = add_intercept_column(X), LinearRegression(cov_type="HC1")

    def run_numpy():
        inverse = np.linalg.pinv(Z)
        return np.sqrt(np.square(inverse) @ np.square(Y - Z @ (inverse @ Y)) * n / (n - p - 1)).T

    def run_statsmodels(module):
        fits = [module.OLS(target, Z).fit(cov_type="HC1") for target in Y.T]
        return np.array([fit.bse for fit in fits if fit.summary()])

    compare_timings(
        f"fit and summary with HC1, {n:,} × {p}, {target_count} targets",
        fastreg=lambda: np.array([x.columns["stderr"] for x in model.fit(X, Y).summary().sections]),
        numpy=run_numpy,
        peers=[Peer("statsmodels", "statsmodels.api", run_statsmodels)],
        check=1e-8,
        targets={"peers": 2},
        work={"rows": n},
    )


@pytest.mark.full_only
def test_clusters_with_many_targets(compare_timings):
    """The sums by cluster are taken for each target, so here they are most of the work."""
    n, p, k = compare_timings.select_size((50_000, 60, 24), quick=(16_000, 60, 24))
    X, y = make_linear_data(n, p)
    rng = np.random.default_rng(1)
    Y, clusters = y[:, None] + rng.standard_normal((n, k)), rng.integers(0, 50, n)

    def run_numpy():
        Z = add_intercept_column(X)
        inverse = np.linalg.inv(Z.T @ Z)
        residuals = Y - Z @ (inverse @ (Z.T @ Y))
        members = clusters == np.unique(clusters)[:, None]
        sums = np.array([residuals[rows].T @ Z[rows] @ inverse for rows in members])
        scale = len(sums) / (len(sums) - 1) * (n - 1) / (n - p - 1)
        return np.sqrt(scale * np.square(sums).sum(axis=0))[:, 1:]

    compare_timings(
        f"cluster standard errors, {n:,} × {p}, {k} targets",
        fastreg=lambda: LinearRegression(cov_type="cluster").fit(X, Y, clusters=clusters).stderr_,
        numpy=run_numpy,
        check=1e-8,
        work={"rows": n},
    )


def test_prediction_intervals(compare_timings):
    n, p = compare_timings.select_size((500_000, 100), quick=(15_000, 400))
    X, y = make_linear_data(n, p)
    Z, training_rows = add_intercept_column(X), slice(2000)
    model = LinearRegression().fit(X[training_rows], y[training_rows])
    coef, cov = np.append(model.intercept_, model.coef_), model.covariance(intercept=True)

    def run_numpy():
        variances = np.einsum("ij,ij->i", Z @ cov, Z) + model.residual_scale_**2
        quantiles = stats.t.ppf([0.025, 0.975], model.df_resid_)
        return (Z @ coef)[:, None] + np.sqrt(variances)[:, None] * quantiles

    fits = {}

    def run_statsmodels(module):
        fit = fits.get(module) or fits.setdefault(
            module, module.OLS(y[training_rows], Z[training_rows]).fit()
        )
        return fit.get_prediction(Z).conf_int(obs=True)

    compare_timings(
        f"prediction intervals, {n:,} × {p}",
        fastreg=lambda: model.predict_interval(X),
        numpy=run_numpy,
        peers=[Peer("statsmodels", "statsmodels.api", run_statsmodels)],
        check=1e-8,
        targets={"peers": 2},
        work={"rows": n},
    )


def test_sparse_intervals(compare_timings):
    n, p = compare_timings.select_size((100_000, 400), quick=(30_000, 400))
    X = sparse.random_array((n, p), density=0.18, format="csr", rng=0)
    model = LinearRegression(fit_intercept=False).fit(X[:5000], X[:5000].sum(axis=1) ** 2)
    cov, quantiles = model.cov_, stats.t.ppf([0.025, 0.975], model.df_resid_)

    def run_numpy():
        Z = X.toarray()
        return (Z @ model.coef_)[:, None] + np.sqrt(np.einsum("ij,ij->i", Z @ cov, Z))[
            :, None
        ] * quantiles

    compare_timings(
        f"confidence intervals, sparse {n:,} × {p}",
        fastreg=lambda: model.predict_interval(X, kind="confidence"),
        numpy=run_numpy,
        check=1e-8,
        work={"rows": n},
    )
