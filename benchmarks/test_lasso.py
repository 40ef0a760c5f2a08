"""Lasso fits and paths. Every implementation's duality gap is computed here, from the rows.

Dense data is in Fortran order, in which the peers are fastest; fastreg is timed in C order too.
A peer is omitted from a shape on which it is several times slower than the others.
"""

from functools import partial

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.preprocessing import PolynomialFeatures, scale

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.external import compute_celer_path, fit_estimator
from fastreg import Lasso

TOL = 1e-6
PEER_TOL = 1e-5  # the largest duality gap accepted from a peer
WITH_GRAM = "scikit-learn, precompute"
WIDE_PEERS = ("scikit-learn", "celer", "skglm")
EVERY_PEER = (WITH_GRAM, *WIDE_PEERS)
full_only = pytest.mark.full_only


def compute_max_alpha(X, y):
    return np.abs(X.T @ (y - y.mean())).max() / len(y)


def compute_relative_gap(X, y, alphas, coefs):
    """The worst duality gap of some fits, as a fraction of the variance of y."""
    n, coefs, y = len(y), np.atleast_2d(coefs).T, y - y.mean()
    residuals = y[:, None] - X @ coefs
    residuals -= residuals.mean(axis=0)
    shrink = np.minimum(1, n * np.asarray(alphas) / np.abs(X.T @ residuals).max(axis=0))
    squares = (residuals**2).sum(axis=0)
    primal = squares / 2 + n * np.asarray(alphas) * np.abs(coefs).sum(axis=0)
    return (primal - shrink * (y @ residuals) + shrink**2 * squares / 2).max() / (y @ y)


def create_gap_check(X, y, alphas):
    known = {}

    def check(ours, theirs):
        if not known:
            known["ours"] = compute_relative_gap(X, y, alphas, ours)
        return known["ours"] <= TOL and compute_relative_gap(X, y, alphas, theirs) <= PEER_TOL

    return check


def compute_numpy_path(X, y, alphas):
    """An active-set method, which is what runs fastest in NumPy."""
    (n, p), y = X.shape, y - y.mean()
    mean = np.ones(n) @ X / n
    covariance = X.T @ y / n
    gram = X.T @ X / n - np.outer(mean, mean) if p < n else None
    coef, coefs, negative_gradient = np.zeros(p), [], covariance
    for alpha in alphas:
        while True:
            excess = np.where(coef, 0, np.abs(negative_gradient) - alpha * (1 + 1e-9))
            entering = np.argpartition(excess, -min(p, 30))[-30:]
            active = np.r_[np.flatnonzero(coef), entering[excess[entering] > 0]]
            if gram is None:
                columns = X[:, active]
                products = np.asarray(
                    columns.T @ columns / n - np.outer(mean[active], mean[active])
                )
            else:
                products = gram[np.ix_(active, active)]
            signs = np.sign(np.where(coef[active], coef[active], negative_gradient[active]))
            coef[active] = _minimize_in_orthant(
                products, covariance[active] - alpha * signs, signs, coef[active]
            )
            if gram is None:
                fitted = columns @ coef[active]
                negative_gradient = X.T @ (y - fitted + fitted.mean()) / n
            else:
                negative_gradient = covariance - gram @ coef
            if np.abs(negative_gradient).max() <= alpha * (1 + 1e-8):
                break
        coefs.append(coef.copy())
    return np.array(coefs)


def _minimize_in_orthant(products, rhs, signs, coef):
    kept = np.ones(len(coef), bool)
    while True:
        minimizer = np.zeros(len(coef))
        minimizer[kept] = np.linalg.solve(products[np.ix_(kept, kept)], rhs[kept])
        crossing = np.flatnonzero(minimizer * signs < 0)
        if not crossing.size:
            return minimizer
        lengths = coef[crossing] / (coef[crossing] - minimizer[crossing])
        coef = coef + lengths.min() * (minimizer - coef)
        kept[crossing[lengths == lengths.min()]] = False


def compare_fits(compare_timings, label, X, y, peers, targets, divisor=50):
    alpha, references = compute_max_alpha(X, y) / divisor, {}
    if not sparse.issparse(X):
        c_ordered, X = X, np.asfortranarray(X)
        references = {"C order": lambda: Lasso(alpha).fit(c_ordered, y)}

    def fit(**options):
        return lambda module: module.Lasso(alpha, **options).fit(X, y).coef_

    known = [
        Peer("scikit-learn", "sklearn.linear_model", fit(tol=TOL, max_iter=100_000)),
        Peer(WITH_GRAM, "sklearn.linear_model", fit(tol=TOL, max_iter=100_000, precompute=True)),
        Peer("celer", "celer", partial(fit_estimator, "Lasso", X, y, alpha=alpha, tol=TOL)),
        Peer(
            "skglm", "skglm", partial(fit_estimator, "Lasso", X, y, alpha=alpha, tol=alpha * 1e-5)
        ),
    ]
    compare_timings(
        label,
        fastreg=lambda: Lasso(alpha).fit(X, y).coef_,
        numpy=(lambda: compute_numpy_path(X, y, [alpha]))
        if compare_timings.is_quick or X.shape[1] <= 500
        else None,
        numpy_algorithm="active set",
        peers=[peer for peer in known if peer.name in peers],
        references=references,
        check=create_gap_check(X, y, [alpha]),
        targets=targets,
        work={"bytes": X.data.nbytes if sparse.issparse(X) else X.nbytes},
    )


def compare_paths(compare_timings, label, X, y, targets):
    n, p = X.shape
    alphas = compute_max_alpha(X, y) * np.geomspace(1, 1e-2 if p > n else 1e-3, 100)
    # The peers' path functions fit no intercept, so centering their data is not timed.
    X, centered = np.asfortranarray(X), y - y.mean()
    F = X - X.mean(axis=0)

    def run_scikit_learn(module):
        return module.lasso_path(
            F, centered, alphas=alphas, tol=TOL, max_iter=100_000, copy_X=False
        )[1].T

    run_celer = partial(
        compute_celer_path, F, centered, alphas=alphas, tol=TOL, prune=1, max_iter=100
    )
    compare_timings(
        label,
        fastreg=lambda: Lasso().compute_path(X, y, alphas).coefs,
        numpy=(lambda: compute_numpy_path(X, y, alphas))
        if compare_timings.is_quick or p <= 500
        else None,
        numpy_algorithm="active set",
        peers=[
            Peer("scikit-learn", "sklearn.linear_model", run_scikit_learn),
            *([Peer("celer", "celer", run_celer)] if p > n else []),
        ],
        check=create_gap_check(X, y, alphas),
        targets=targets,
        work={"bytes": X.nbytes},
    )


def make_dense_data(compare_timings, full, quick, correlation=0.5):
    n, p = compare_timings.select_size(full, quick=quick)
    label = f"{n:,} × {p:,}" + (f", correlation {correlation}" if correlation > 0.5 else "")
    return label, *make_linear_data(n, p, correlation=correlation, n_true=min(20, p // 2))


def test_fit_tall(compare_timings):
    label, X, y = make_dense_data(compare_timings, (200_000, 200), (100_000, 200))
    compare_fits(compare_timings, f"lasso, {label}", X, y, EVERY_PEER, {"peers": 3})


@full_only
def test_fit_tall_and_correlated(compare_timings):
    label, X, y = make_dense_data(compare_timings, (50_000, 300), (50_000, 300), 0.95)
    compare_fits(compare_timings, f"lasso, {label}", X, y, [WITH_GRAM], {"peers": 2})


@full_only
def test_fit_weak_penalty(compare_timings):
    """Nearly every column stays, so this is the whole Gram matrix and its Cholesky factor."""
    label, X, y = make_dense_data(compare_timings, (3000, 1000), (3000, 1000))
    peers = ["scikit-learn", WITH_GRAM]
    compare_fits(compare_timings, f"lasso, weak penalty, {label}", X, y, peers, {"peers": 2}, 1000)


def test_fit_square(compare_timings):
    label, X, y = make_dense_data(compare_timings, (5000, 2000), (3000, 1000))
    compare_fits(compare_timings, f"lasso, {label}", X, y, EVERY_PEER, {"peers": 3})


@full_only
@pytest.mark.parametrize("correlation", [0.5, 0.95])
def test_fit_wide(compare_timings, correlation):
    label, X, y = make_dense_data(compare_timings, (500, 20_000), (200, 5000), correlation)
    compare_fits(compare_timings, f"lasso, {label}", X, y, WIDE_PEERS, {"peers": 4})


@full_only
def test_fit_strong_penalty(compare_timings):
    """Nearly all of this is passes over X."""
    label, X, y = make_dense_data(compare_timings, (2000, 10_000), (2000, 10_000), 0)
    compare_fits(
        compare_timings,
        f"lasso, strong penalty, {label}",
        X,
        y,
        ["scikit-learn"],
        {"peers": 2},
        1.5,
    )


def test_fit_sparse(compare_timings):
    (n, p), rng = (
        compare_timings.select_size((50_000, 100_000), quick=(30_000, 100_000)),
        np.random.default_rng(0),
    )
    entries_per_column = n // 1000
    rows = np.sort(rng.integers(0, n, (p, entries_per_column), np.int32)).ravel()
    starts = np.arange(0, p * entries_per_column + 1, entries_per_column, np.int32)
    X = sparse.csc_matrix((rng.standard_normal(p * entries_per_column), rows, starts), (n, p))
    X.sum_duplicates()
    signal = X[:, :: p // 20] @ rng.standard_normal(20)
    y = 1 + signal + 0.5 * signal.std() * rng.standard_normal(n)
    compare_fits(compare_timings, f"lasso, sparse {n:,} × {p:,}", X, y, WIDE_PEERS, {"peers": 2})


@full_only
def test_fit_tiny(compare_timings):
    label, X, y = make_dense_data(compare_timings, (100, 10), (100, 10))
    compare_fits(compare_timings, f"lasso, {label}", X, y, EVERY_PEER, {"peers": 2})


@full_only
def test_fit_digits(compare_timings):
    pixels, y = load_digits(return_X_y=True)
    X = scale(PolynomialFeatures(2, include_bias=False).fit_transform(pixels))
    compare_fits(
        compare_timings,
        "lasso, digits with products, 1,797 × 2,144",
        X,
        1.0 * y,
        EVERY_PEER,
        {"peers": 2},
    )


@full_only
def test_path_tall(compare_timings):
    label, X, y = make_dense_data(compare_timings, (200_000, 200), (50_000, 200))
    compare_paths(compare_timings, f"lasso path, {label}", X, y, {"peers": 2.5})


@full_only
def test_path_square(compare_timings):
    label, X, y = make_dense_data(compare_timings, (5000, 2000), (520, 500))
    compare_paths(compare_timings, f"lasso path, {label}", X, y, {"peers": 4})


@full_only
def test_path_wide(compare_timings):
    label, X, y = make_dense_data(compare_timings, (500, 20_000), (250, 600))
    compare_paths(compare_timings, f"lasso path, {label}", X, y, {"peers": 5})
