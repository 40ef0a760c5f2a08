"""Group lasso paths. Every implementation's duality gap is computed here, from the rows.

The peers get centered data in Fortran order, and that preparation is not timed.
"""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit, xlogy

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.external import compute_celer_path, compute_skglm_group_path
from fastreg import GLM, Lasso

TOL = 1e-6
PEER_TOL = 1e-5  # the largest duality gap accepted from a peer
full_only = pytest.mark.full_only


def compute_group_norms(values, sizes):
    return np.sqrt(np.add.reduceat(values**2, np.cumsum(sizes) - sizes, axis=0))


def compute_alphas(X, y, sizes, eps, count=100):
    norms = compute_group_norms(X.T @ (y - y.mean()), sizes) / np.sqrt(sizes)
    return norms.max() / len(y) * np.geomspace(1, eps, count)


def compute_relative_gap(X, y, sizes, alphas, coefs, is_logistic):
    """The worst duality gap of a path, as a fraction of the variance of y."""
    n, weights, eta, y = len(y), np.sqrt(sizes)[:, None], X @ coefs.T, y[:, None]
    residuals = y - (expit(eta) if is_logistic else eta + np.mean(y - eta, axis=0))
    dual_norms = (compute_group_norms(X.T @ residuals, sizes) / weights).max(axis=0)
    dual_point = residuals * np.minimum(1, n * alphas / dual_norms)
    if is_logistic:
        means = y - dual_point
        gaps = np.logaddexp(0, eta) - y * eta + xlogy(means, means) + xlogy(1 - means, 1 - means)
    else:
        gaps = (residuals**2 + dual_point**2) / 2 - y * dual_point
    penalties = alphas * (weights * compute_group_norms(coefs.T, sizes)).sum(axis=0)
    return (gaps.mean(axis=0) + penalties).max() / y.var()


def compare_paths(compare_timings, label, X, y, sizes, alphas, run, targets, is_logistic=False):
    """``run`` computes fastreg's path. A logistic model has no intercept."""
    centered, groups = X, [x.tolist() for x in np.split(np.arange(X.shape[1]), sizes.cumsum()[:-1])]
    if not (sparse.issparse(X) or is_logistic):
        centered = X - X.mean(axis=0)
    target, weights = 2 * y - 1 if is_logistic else y - y.mean(), np.sqrt(sizes)
    arguments = centered if sparse.issparse(X) else np.asfortranarray(centered), target
    settings = {"alphas": alphas, "groups": groups, "weights": weights}
    run_skglm = partial(compute_skglm_group_path, *arguments, is_logistic=is_logistic, **settings)
    peers = [Peer("skglm", "skglm", run_skglm)]
    if sparse.issparse(X):
        settings["X_offset"], settings["X_scale"] = X.mean(axis=0), np.ones(X.shape[1])
    if not is_logistic:
        settings |= {"problem": "grouplasso", "tol": TOL, "prune": 1, "max_iter": 100}
        peers.append(Peer("celer", "celer", partial(compute_celer_path, *arguments, **settings)))
    compute_gap = partial(compute_relative_gap, X, y, sizes, alphas, is_logistic=is_logistic)
    compare_timings(
        label,
        fastreg=lambda: run().coefs,
        numpy=None,
        peers=peers,
        check=lambda ours, theirs: compute_gap(ours) <= TOL and compute_gap(theirs) <= PEER_TOL,
        targets=targets,
    )


def compare_dense_paths(compare_timings, full, quick, size, targets):
    n, p = compare_timings.select_size(full, quick=quick)
    X, y = make_linear_data(n, p, correlation=0.5, n_true=min(20, p // 5))
    sizes = np.full(p // size, size)
    alphas = compute_alphas(X, y, sizes, 1e-2 if p > n else 1e-3)
    run = partial(Lasso(feature_groups=size).compute_path, X, y, alphas)
    label = f"group lasso path, {n:,} × {p:,} in groups of {size}"
    compare_paths(compare_timings, label, X, y, sizes, alphas, run, targets)


def test_path_tall(compare_timings):
    compare_dense_paths(compare_timings, (50_000, 500), (5000, 300), 5, {"peers": 5})


def test_path_wide(compare_timings):
    compare_dense_paths(compare_timings, (300, 5000), (60, 1000), 5, {})


@full_only
def test_path_large_groups(compare_timings):
    compare_dense_paths(compare_timings, (5000, 1000), (1000, 200), 100, {})


@full_only
def test_path_tiny(compare_timings):
    compare_dense_paths(compare_timings, (50, 10), (50, 10), 5, {})


@full_only
def test_path_many_levels(compare_timings):
    n, sizes, rng = 50_000, np.array([1000, 100, 10]), np.random.default_rng(0)
    codes = [rng.integers(size, size=n) for size in sizes]
    y = rng.normal(size=1000)[codes[0]] + rng.normal(size=10)[codes[2]] + rng.normal(size=n)
    frame = pd.DataFrame({f"x{j}": pd.Categorical(x) for j, x in enumerate(codes)})
    X = sparse.csc_array(pd.get_dummies(frame, sparse=True, dtype=float).sparse.to_coo())
    alphas = compute_alphas(X, y, sizes, 1e-3)
    run = partial(Lasso(feature_groups="terms").compute_path, frame, y, alphas)
    label = f"group lasso path, {n:,} rows, factors of 1,000, 100 and 10 levels"
    compare_paths(compare_timings, label, X, y, sizes, alphas, run, {})


def test_path_logistic(compare_timings):
    n, p = compare_timings.select_size((20_000, 200), quick=(4000, 50))
    X, signal = make_linear_data(n, p, correlation=0.5, n_true=10)
    y, sizes = 1.0 * (signal > np.median(signal)), np.full(p // 5, 5)
    alphas = compute_alphas(X, y, sizes, 1e-2, 50)
    model = GLM("binomial", l1_ratio=1, feature_groups=5, fit_intercept=False)
    label = f"logistic group lasso path, {n:,} × {p:,} in groups of 5"
    run = partial(model.compute_path, X, y, alphas)
    compare_paths(compare_timings, label, X, y, sizes, alphas, run, {}, is_logistic=True)
