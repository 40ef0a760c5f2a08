"""Wald tests: t and z for one coefficient, F and χ² for several. An infinite df gives z and χ²."""

import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

from fastreg._moments.triangular import compute_pivoted_cholesky
from fastreg._runtime.types import Array

SINGULAR_RTOL = 1e-12


def compute_critical_value(confidence_level: float, df: float) -> float:
    return -float(special.stdtrit(df, (1 - confidence_level) / 2))


def compute_t_pvalues(statistics: Array, df: float) -> Array:
    return 2 * special.stdtr(df, -np.abs(statistics))


def compute_f_pvalues(statistics: Array | float, rank: float | Array, df: float) -> Array:
    if df == np.inf:
        return special.chdtrc(rank, rank * statistics)
    return special.fdtrc(rank, df, statistics)


def compute_wald_statistic(estimate: Array, covariance: Array, min_variance: float) -> float:
    """NaN if the covariance is singular, as it is with fewer clusters than coefficients."""
    if covariance.diagonal().min() <= min_variance:
        return np.nan
    factor, order = compute_pivoted_cholesky(covariance, SINGULAR_RTOL)
    if len(order) < len(estimate) or np.square(factor[-1]).sum() <= min_variance:
        return np.nan
    return float(np.square(solve_triangular(factor[:, order], estimate[order], trans="T")).sum())
