"""Least squares and ridge by Cholesky factorization of the normal equations."""

import numpy as np

from fastreg._kernels.cholesky import solve_gram
from fastreg._moments.cholesky import CholeskyFactor, try_cholesky
from fastreg._runtime.types import Array
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.result import SolverResult

MIN_REFINABLE_RCOND = 1e-11
"""Above this, each refinement step or later Newton step reduces the solution's error."""
ILL_CONDITIONED = 1e-8
"""Below this, half of the digits are lost."""
_MIN_RSS_RATIO = 1e-7  # of an RSS to the terms of which it is the difference


def factor_normal_equations(
    gram: Array, scales: ColumnScales, min_rcond: float
) -> CholeskyFactor | None:
    """Factor gram + diag(scales.l2), unless it is ill-conditioned or may be rank-deficient."""
    norms = scales.norms
    if not 0 < np.count_nonzero(norms) == len(norms):  # all() would slow small fits
        return None
    return try_cholesky(gram, scales.l2, min_rcond, max((scales.rounding / norms).tolist()))


def solve_cholesky(
    factor: CholeskyFactor, rhs: Array, y_squares: Array, scales: ColumnScales
) -> SolverResult | None:
    """The solution with a zero intercept, or None if its RSS has lost too many digits."""
    coef, rss, rss_ratio = solve_gram(factor.r_factor, rhs, y_squares, scales.norms)
    if scales.l2 is None and rss_ratio < _MIN_RSS_RATIO:
        return None
    return create_full_rank_result(coef, rss, "cholesky", factor.r_factor)


def create_full_rank_result(
    coef: Array, rss: Array | None, solver: str, r_factor: Array
) -> SolverResult:
    p, k = coef.shape
    return SolverResult(
        coef, np.zeros(k), rss, solver, p, np.zeros(p, bool), np.arange(p), r_factor
    )
