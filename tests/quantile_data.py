"""Inputs that are hard for a quantile solver, and their optimum by linear programming."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linprog

KINDS = [
    "normal",
    "cauchy",
    "heteroscedastic",
    "tied_y",
    "discrete",
    "zero_inflated",
    "exact",
    "constant",
    "weights",
    "heavy_tailed_x",
    "rare_levels",
    "tied_levels",
    "unequal_levels",
    "sparse",
]


def create_data(kind, n, p, seed=0):
    """X, y and the weights or None."""
    rng = np.random.default_rng(seed)
    X, coef, noise = rng.normal(size=(n, p)), rng.normal(size=p), rng.normal(size=n)
    match kind:
        case "cauchy":
            noise = rng.standard_cauchy(n)
        case "heteroscedastic":
            X = rng.uniform(size=(n, p))
            noise *= 0.02 + 3 * X[:, 0]
        case "tied_y":
            return X, rng.poisson(2, n).astype(float), None
        case "discrete":
            X = rng.integers(0, 3, (n, p)).astype(float)
            return X, rng.poisson(1 + X[:, 0]).astype(float), None
        case "zero_inflated":
            return X, np.maximum(noise + 0.3 * X[:, 0] - 1, 0), None
        case "exact":
            noise = 0.1
        case "constant":
            return X, np.full(n, 0.3), None
        case "weights":
            return X, X @ coef + noise, rng.lognormal(0, 3, n)
        case "heavy_tailed_x":
            X = rng.standard_t(1.5, (n, p))
        case "rare_levels" | "tied_levels" | "unequal_levels":
            codes = np.minimum(rng.zipf(1.8, n), 2 * p)
            codes[:3] = 0, 2 * p + 1, 2 * p + 1
            y = rng.normal(size=2 * p + 2)[codes]
            y += noise * (10.0 ** (codes % 4) if kind == "unequal_levels" else 1)
            frame = pd.DataFrame({"g": codes, "h": rng.integers(0, 4, n)}).astype("category")
            return frame, y.round() if kind == "tied_levels" else y, None
        case "sparse":
            X = sparse.random_array((n, p), density=0.2, rng=rng, format="csr")
    return X, X @ coef + noise, None


def add_intercept(X):
    """The dense regressors, with a first column of ones."""
    if isinstance(X, pd.DataFrame):
        X = pd.get_dummies(X, drop_first=True).to_numpy(float)
    return np.column_stack([np.ones(X.shape[0]), X.toarray() if sparse.issparse(X) else X])


def compute_loss(residuals, quantile, weights=None):
    losses = np.maximum(quantile * residuals, (quantile - 1) * residuals)
    return losses.sum() if weights is None else losses @ weights


def solve_linear_program(regressors, y, quantile, weights=None):
    """The minimum loss, by HiGHS on the dual problem."""
    weights = np.ones(len(y)) if weights is None else weights
    bounds = np.outer(weights, [quantile - 1, quantile])
    result = linprog(-y, A_eq=regressors.T, b_eq=np.zeros(regressors.shape[1]), bounds=bounds)
    assert result.success
    return -result.fun
