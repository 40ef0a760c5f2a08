"""Cross-validated paths of generalized linear models."""

import numpy as np
import pytest
from scipy import special

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.r_peer import RPeer
from fastreg import GLMCV, LogisticRegressionCV

ALPHA_COUNT, FOLD_COUNT = 50, 10

pytestmark = pytest.mark.filterwarnings("ignore:The least held-out error")


def make_problem(family, n, p, l1_ratio):
    """X, a y that depends on 20 columns, the folds, and glmnet's range of penalties."""
    X, _ = make_linear_data(n, p, correlation=0.5)
    rng = np.random.default_rng(1)
    signal = X[:, rng.choice(p, 20, replace=False)] @ rng.standard_normal((20, 4))
    signal /= signal.std(axis=0)
    if family == "multinomial":
        y = (1.5 * signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    elif family == "binomial":
        y = rng.binomial(1, special.expit(0.5 + 2 * signal[:, 0]))
    else:
        y = rng.poisson(np.exp(0.5 + 0.7 * signal[:, 0]))
    targets = np.eye(4)[y] if family == "multinomial" else y
    largest = abs(X.T @ (targets - targets.mean(axis=0))).max() / n / max(l1_ratio, 0.01)
    ratio = (1e-2 if p > n else 1e-3) * (1 if l1_ratio else 1e-2)
    return X, y, np.arange(n) % FOLD_COUNT + 1, np.geomspace(largest, largest * ratio, ALPHA_COUNT)


def create_glmnet_peer(family, X, y, folds, alphas, l1_ratio):
    """glmnet's default threshold is 1e-7. With 100 rows, its errors then fail the check."""
    threshold = 1e-8 if len(X) <= 100 else 1e-7
    return RPeer(
        "R cv.glmnet",
        "glmnet",
        f"cv.glmnet(X, y, family = '{family}', alpha = {l1_ratio}, lambda = alphas, "
        f"foldid = folds, standardize = FALSE, control = list(thresh = {threshold}))$cvm",
        {"X": X, "y": y, "folds": folds, "alphas": alphas},
        setup="y <- c(y); folds <- c(folds); alphas <- c(alphas)",
    )


def mark_full_only(*values):
    return pytest.param(*values, marks=pytest.mark.full_only)


@pytest.mark.parametrize(
    ("family", "l1_ratio", "shape", "quick", "target"),
    [
        ("binomial", 1, (50_000, 100), (5_000, 30), 8),
        ("binomial", 1, (500, 10_000), (100, 1_000), 4),
        mark_full_only("binomial", 1, (5_000, 500), None, 2),
        mark_full_only("binomial", 0, (20_000, 100), None, 2),
        mark_full_only("poisson", 1, (20_000, 100), None, 2),
    ],
)
def test_glm_cv(compare_timings, family, l1_ratio, shape, quick, target):
    n, p = compare_timings.select_size(shape, quick=quick or shape)
    X, y, folds, alphas = make_problem(family, n, p, l1_ratio)
    model = GLMCV(family, l1_ratio=l1_ratio, alphas=alphas, cv=folds)
    compare_timings(
        f"GLMCV, {family} {'lasso' if l1_ratio else 'ridge'}, 10 folds × 50 penalties, "
        f"{n:,} × {p:,}",
        fastreg=lambda: model.fit(X, y).cv_.mean,
        numpy=None,
        peers=[create_glmnet_peer(family, X, y, folds, alphas, l1_ratio)],
        check=3e-3,
        targets={"peers": target},
    )


@pytest.mark.full_only
def test_multinomial_cv(compare_timings):
    """With equal folds, one ``alpha`` gives each the penalty that glmnet does."""
    n, p = 10_000, 50
    X, y, folds, alphas = make_problem("multinomial", n, p, 1)
    model = LogisticRegressionCV(l1_ratios=[1], alphas=alphas * 0.9 * n, cv=folds)
    compare_timings(
        f"LogisticRegressionCV, lasso, four classes, 10 folds × 50 penalties, {n:,} × {p}",
        fastreg=lambda: model.fit(X, y).cv_.mean,
        numpy=None,
        peers=[create_glmnet_peer("multinomial", X, y, folds, alphas, 1)],
        check=3e-3,
        targets={"peers": 2},
    )


@pytest.mark.full_only
def test_scikit_learn_grid(compare_timings):
    X, y, _, _ = make_problem("binomial", 50_000, 100, 0)
    rows = np.arange(len(y))
    splits = [(rows[rows % 5 != k], rows[rows % 5 == k]) for k in range(5)]
    options = {"alphas": np.logspace(4, -4, 10), "cv": splits, "scoring": "neg_log_loss"}
    compare_timings(
        "LogisticRegressionCV, ridge, 5 folds × 10 penalties, 50,000 × 100",
        fastreg=lambda: LogisticRegressionCV(**options).fit(X, y).scores_,
        numpy=None,
        peers=[
            Peer(
                "scikit-learn lbfgs",
                "sklearn.linear_model",
                lambda m: m.LogisticRegressionCV(**options).fit(X, y).scores_,
            )
        ],
        check=1e-3,
        targets={"peers": 2},
    )
