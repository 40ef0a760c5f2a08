"""Non-negative least squares (NNLS), by the active-set method of Lawson and Hanson."""

import numpy as np
from scipy.optimize import nnls

from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import Array


def solve_nnls(X: Array, y: Array) -> tuple[Array, Array]:
    """For columns of unit norm: the non-negative coefficients, and each target's RSS."""
    coef, rss = np.empty((X.shape[1], y.shape[1])), np.empty(y.shape[1])
    for index, target in enumerate(y.T):
        raise_if_cancelled()
        norm = np.linalg.norm(target) or 1.0
        solution, residual_norm = nnls(X, target / norm, maxiter=30 * X.shape[1])
        coef[:, index], rss[index] = solution * norm, (residual_norm * norm) ** 2
    return coef, rss
