"""All implementations use the same folds and penalties, and return each held-out error."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import OneHotEncoder

from benchmarks.comparison import Peer, create_refitting_peers
from benchmarks.data import make_linear_data
from fastreg import ElasticNetCV, LassoCV, Ridge, RidgeCV, SearchCV

N_FOLDS = 10


@cache
def get_default_folds(n):
    """The labels that cv=10 gives. They have no public source, so only baselines call this."""
    from fastreg._kernels.folds import generate_fold_labels

    return generate_fold_labels(0, n, N_FOLDS, 0)


def compute_loo_errors(X, y, alphas):
    X, y = X - X.mean(axis=0), y - y.mean()
    if X.shape[1] >= len(X):
        values, vectors = (part[..., 1:] for part in np.linalg.eigh(X @ X.T))
        inverse_eigenvalues = 1 / np.add.outer(values, alphas)
        duals = vectors @ (inverse_eigenvalues * (y @ vectors)[:, None])
        return np.mean((duals / (vectors**2 @ inverse_eigenvalues)) ** 2, axis=0)
    values, vectors = np.linalg.eigh(X.T @ X)
    scores, inverse_eigenvalues = X @ vectors, 1 / np.add.outer(values, alphas)
    residuals = y[:, None] - scores @ (inverse_eigenvalues * (y @ scores)[:, None])
    return np.mean((residuals / (1 - 1 / len(y) - scores**2 @ inverse_eigenvalues)) ** 2, axis=0)


def compute_k_fold_errors(X, y, path):
    """``path(gram, products, n)`` gives a column of coefficients for each penalty."""
    labels, rows = get_default_folds(len(y)), np.c_[X, y, np.ones(len(y))]
    grams = [part.T @ part for part in (rows[labels == k] for k in range(N_FOLDS))]
    total, errors = sum(grams), 0
    for held_out in grams:
        sums = total - held_out
        n, mean = sums[-1, -1], sums[-1, :-1] / sums[-1, -1]
        gram = sums[:-1, :-1] - n * np.outer(mean, mean)
        coefs = path(gram[:-1, :-1], gram[:-1, -1], n)
        models = np.vstack([coefs, -np.ones(coefs.shape[1]), mean[-1] - mean[:-1] @ coefs])
        errors += np.sum(models * (held_out @ models), axis=0)
    return errors / len(y)


def compute_gram_lasso_path(gram, products, penalties):
    """An active-set method, started at each penalty from the signs at the one before."""
    signs, coefs = np.zeros(len(gram)), np.zeros((len(gram), len(penalties)))
    for coef, penalty in zip(coefs.T, penalties, strict=True):
        for _ in range(100):
            active = np.flatnonzero(signs)
            coef[:] = 0
            rhs = products[active] - penalty * signs[active]
            coef[active] = np.linalg.solve(gram[np.ix_(active, active)], rhs)
            gradient = products - gram @ coef
            leaves, enters = coef * signs < 0, np.abs(gradient) > penalty * (1 + 1e-9)
            if not (leaves.any() or enters.any()):
                break
            signs = np.where(leaves, 0, np.where(enters, np.sign(gradient), signs))
    return coefs


def make_lasso_grid(X, y, eps):
    return np.abs((y - y.mean()) @ X).max() / len(y) * np.geomspace(1, eps, 100)


def create_elastic_net_cv_peer(X, y, alphas, l1_ratio=1):
    """At its default tolerance, which is 100 times as loose as ours."""

    def fit(module):
        folds = PredefinedSplit(get_default_folds(len(y)))
        model = module.ElasticNetCV(l1_ratio=l1_ratio, alphas=alphas, cv=folds, n_jobs=-1)
        return model.fit(X, y).mse_path_.mean(axis=1)

    algorithm = "reads each fold's training rows" if X.shape[0] > X.shape[1] else ""
    return Peer("scikit-learn", "sklearn.linear_model", fit, check=1e-2, algorithm=algorithm)


@pytest.mark.parametrize(
    ("full", "quick", "target"),
    [
        ((200_000, 100), (40_000, 100), 20),
        ((500, 20_000), (400, 15_000), 2),
        pytest.param((1000, 1000), None, 2, marks=pytest.mark.full_only),
        pytest.param((100, 10), None, 1, marks=pytest.mark.full_only),
    ],
    ids=["tall", "wide", "square", "tiny"],
)
def test_ridge_leave_one_out(compare_timings, full, quick, target):
    n, p = compare_timings.select_size(full, quick=quick or full)
    X, y = make_linear_data(n, p, correlation=0.5, n_true=min(p, 20))
    alphas = np.geomspace(1e-1, 1e6, 50)

    def run_scikit_learn(module):
        return module.RidgeCV(alphas, store_cv_results=True).fit(X, y).cv_results_.mean(axis=0)

    compare_timings(
        f"leave-one-out ridge, {n:,} × {p:,}, 50 penalties",
        fastreg=lambda: RidgeCV(alphas).fit(X, y).cv_.mean,
        numpy=lambda: compute_loo_errors(X, y, alphas),
        peers=[Peer("scikit-learn", "sklearn.linear_model", run_scikit_learn)],
        check=1e-8,
        targets={"peers": target},
        work={"flops": n * p * (3 * p + 4 * len(alphas) if n > p else n + 2 * len(alphas))},
    )


@pytest.mark.full_only
def test_ridge_leave_one_out_with_factors(compare_timings):
    n, rng, alphas = 50_000, np.random.default_rng(0), np.geomspace(1e-1, 1e4, 10)
    factors = {f"of_{k}": pd.Categorical(rng.integers(0, k, n)) for k in (5, 50, 500)}
    frame = pd.DataFrame({"x": rng.standard_normal(n)} | factors)
    y = frame["x"].to_numpy() + factors["of_50"].codes / 10 + rng.standard_normal(n)

    def run_scikit_learn(module):
        X = sparse.hstack([frame[["x"]], OneHotEncoder().fit_transform(frame[list(factors)])])
        model = module.RidgeCV(alphas, store_cv_results=True).fit(X.tocsr(), y)
        return model.cv_results_.mean(axis=0)

    compare_timings(
        f"leave-one-out ridge, {n:,} rows, factors of 555 levels, 10 penalties",
        fastreg=lambda: RidgeCV(alphas).fit(frame, y).cv_.mean,
        numpy=None,
        peers=[Peer("scikit-learn", "sklearn.linear_model", run_scikit_learn)],
        check=1e-7,
        targets={"peers": 2},
    )


@pytest.mark.full_only
def test_ridge_leave_one_out_badly_scaled(compare_timings):
    """The Gram matrix would keep five digits, so fastreg computes an SVD. The peer does not."""
    X, y = make_linear_data(500, 1500, correlation=0.5, n_true=20)
    X[:, :3] *= 1e5
    alphas = np.geomspace(1, 1e5, 50)

    def run_scikit_learn(module):
        return module.RidgeCV(alphas, store_cv_results=True).fit(X, y).cv_results_.mean(axis=0)

    compare_timings(
        "leave-one-out ridge, 500 × 1,500, three huge columns",
        fastreg=lambda: RidgeCV(alphas).fit(X, y).cv_.mean,
        numpy=None,
        peers=[
            Peer(
                "scikit-learn",
                "sklearn.linear_model",
                run_scikit_learn,
                algorithm="Gram matrix, less accurate",
            )
        ],
        check=1e-4,
        targets={"peers": 2},
    )


@pytest.mark.full_only
def test_sparse_ridge_path(compare_timings):
    n, p, rng = 20_000, 10_000, np.random.default_rng(0)
    indices = np.repeat(np.arange(n), 20), rng.integers(0, p, 20 * n)
    X = sparse.csr_array((rng.standard_normal(20 * n), indices), (n, p))
    y, alphas = X @ rng.standard_normal(p) + rng.standard_normal(n), np.geomspace(1e-1, 1e4, 20)

    def run_scikit_learn(module):
        return [module.Ridge(alpha, tol=1e-8).fit(X, y).coef_ for alpha in alphas]

    compare_timings(
        f"ridge path, sparse {n:,} × {p:,}, 20 penalties",
        fastreg=lambda: Ridge().compute_path(X, y, alphas).coefs,
        numpy=None,
        peers=[
            Peer(
                "scikit-learn",
                "sklearn.linear_model",
                run_scikit_learn,
                algorithm="one solve per penalty",
            )
        ],
        check=1e-6,
        targets={"peers": 2},
    )


def test_ridge_k_fold(compare_timings):
    # The quick size has more rows, so that the pass over them dominates. It runs no peer.
    n, p = compare_timings.select_size((200_000, 50), quick=(500_000, 40))
    X, y = make_linear_data(n, p, correlation=0.5, n_true=20)
    alphas = np.geomspace(1e-1, 1e6, 5)

    def compute_ridge_path(gram, products, _):
        values, vectors = np.linalg.eigh(gram)
        return vectors @ ((products @ vectors)[:, None] / np.add.outer(values, alphas))

    def run_scikit_learn(module, n_jobs):
        search = module.GridSearchCV(
            linear_model.Ridge(),
            {"alpha": alphas},
            cv=PredefinedSplit(get_default_folds(n)),
            scoring="neg_mean_squared_error",
            n_jobs=n_jobs,
        )
        return -search.fit(X, y).cv_results_["mean_test_score"]

    compare_timings(
        f"10-fold ridge, {n:,} × {p}, 5 penalties",
        fastreg=lambda: RidgeCV(alphas, cv=N_FOLDS).fit(X, y).cv_.mean,
        references={"SearchCV": lambda: SearchCV(Ridge(), {"alpha": alphas}).fit(X, y)},
        numpy=lambda: compute_k_fold_errors(X, y, compute_ridge_path),
        peers=create_refitting_peers("sklearn.model_selection", run_scikit_learn),
        check=1e-8,
        work={"bytes": X.nbytes},
    )


def test_lasso_tall(compare_timings):
    n, p = compare_timings.select_size((200_000, 200), quick=(100_000, 120))
    X, y = make_linear_data(n, p, correlation=0.5, n_true=20)
    alphas = make_lasso_grid(X, y, 1e-3)
    compare_timings(
        f"10-fold lasso, {n:,} × {p}, 100 penalties",
        fastreg=lambda: LassoCV(cv=N_FOLDS).fit(X, y).cv_.mean,
        numpy=lambda: compute_k_fold_errors(
            X, y, lambda g, c, n: compute_gram_lasso_path(g, c, n * alphas)
        ),
        peers=[create_elastic_net_cv_peer(X, y, alphas)],
        check=1e-8,
        targets={"peers": 30},
        work={"bytes": X.nbytes, "flops": n * p * p},
    )


@pytest.mark.full_only
def test_elastic_net(compare_timings):
    """Each penalty's Newton steps need a new Cholesky factor, unlike the lasso's."""
    n, p = 5000, 500
    X, y = make_linear_data(n, p, correlation=0.5, n_true=20)
    compare_timings(
        f"10-fold elastic net, {n:,} × {p}, 100 penalties",
        fastreg=lambda: ElasticNetCV(cv=N_FOLDS).fit(X, y).cv_.mean,
        numpy=None,
        peers=[create_elastic_net_cv_peer(X, y, 2 * make_lasso_grid(X, y, 1e-3), l1_ratio=0.5)],
        targets={"peers": 2},
    )


@pytest.mark.full_only
def test_lasso_wide(compare_timings):
    n, p = 500, 20_000
    X, y = make_linear_data(n, p, correlation=0.5, n_true=20)
    compare_timings(
        f"10-fold lasso, {n} × {p:,}, 100 penalties",
        fastreg=lambda: LassoCV(cv=N_FOLDS, eps=1e-2).fit(X, y).cv_.mean,
        numpy=None,
        peers=[create_elastic_net_cv_peer(X, y, make_lasso_grid(X, y, 1e-2))],
        targets={"peers": 10},
    )
