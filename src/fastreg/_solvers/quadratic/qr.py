"""Least squares and ridge from the R factor of a QR factorization of [X y]."""

import numpy as np
from scipy.linalg import qr
from scipy.linalg.blas import dgemm

from fastreg._kernels.qr import solve_r_factor
from fastreg._moments.triangular import update_qr
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import Array
from fastreg._solvers.quadratic.cholesky import create_full_rank_result
from fastreg._solvers.quadratic.rank import Dependence
from fastreg._solvers.result import SolverResult


def append_penalty_rows(r_factor: Array, l2: Array | None) -> Array:
    """The R factor of the augmented system, in which ridge is least squares."""
    if l2 is None:
        return r_factor
    rows = np.eye(len(l2), len(r_factor)) * np.sqrt(l2)[:, None]
    return update_qr(r_factor, rows[l2 > 0])


def solve_qr(r_factor: Array, p: int, dependence: Dependence | None) -> SolverResult:
    """The basic solution, with zeros for the dependent columns and for the intercept."""
    if dependence is None:
        x_factor = np.asfortranarray(r_factor[:p, :p])
        return create_full_rank_result(*solve_r_factor(x_factor, r_factor[:, p:]), "qr", x_factor)
    basis, x_factor, k = dependence.basis, dependence.r_factor, len(r_factor) - p
    rotated = dgemm(1.0, dependence.rotation, r_factor[:p, p:], trans_a=True)
    coef = np.zeros((p, k))
    coef[basis], rss = solve_r_factor(x_factor, np.concatenate([rotated, r_factor[p:, p:]]))
    aliased, null_space = dependence.aliased, dependence.null_space
    return SolverResult(
        coef, np.zeros(k), rss, "qr", len(basis), aliased, basis, x_factor, null_space
    )


def factor_sorted_qr(matrix: Array) -> tuple[Array, Array, Array]:
    """Q, R and pivots, with Q·R = matrix[:, pivots].

    Row sorting and column pivoting make Householder QR accurate for rows of any scale.
    """
    order = np.argsort(-np.einsum("ij,ij->i", matrix, matrix))
    q, r, pivots = call_lapack(
        3 * matrix.size * matrix.shape[1],
        lambda: qr(matrix[order], overwrite_a=True, mode="economic", pivoting=True),
    )
    return q[np.argsort(order)], r, pivots
