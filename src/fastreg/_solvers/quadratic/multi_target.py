"""Least squares and ridge for more targets than columns.

The moments of [X y] would consist mostly of the targets' cross-products, which no fit needs.
"""

from dataclasses import replace

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.columns import ColumnMoments, compute_column_moments
from fastreg._moments.deflation import WELL_CONDITIONED
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import limit_blas_threads
from fastreg._solvers.method_selection import MIN_TARGET_GROUP_SIZE
from fastreg._solvers.quadratic.cholesky import factor_normal_equations, solve_cholesky
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.result import SolverOptions, SolverResult


def solve_multi_target(
    data: Dataset, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult:
    moments = accumulate_moments(replace(data, y=data.y[:, :0]))
    columns, result = compute_column_moments(data), None
    if not penalty.positive and options.solver != "qr":
        result = _try_normal_equations(moments, columns, penalty, options.fit_intercept)
    result = result or _solve_target_groups(data, penalty, options)
    return replace(result, moments=None, design_moments=moments, target_mean=columns.y_mean)


def _try_normal_equations(
    moments: Moments, columns: ColumnMoments, penalty: ElasticNetPenalty, centered: bool
) -> SolverResult | None:
    scales, rhs = ColumnScales.from_moments(moments, penalty, centered), columns.get_rhs(centered)
    with limit_blas_threads(rhs.size * len(rhs)):
        factor = factor_normal_equations(moments.gram(centered), scales, WELL_CONDITIONED)
        result = factor and solve_cholesky(factor, rhs, columns.get_y_squares(centered), scales)
    if result is not None:
        if penalty:
            result.deviance = None
        if centered:
            result.intercept = columns.y_mean - np.einsum("j,jk", scales.mean, result.coef)
    return result


def _solve_target_groups(
    data: Dataset, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult:
    size, parts = max(data.X.shape[1], MIN_TARGET_GROUP_SIZE), []
    for start in range(0, data.y.shape[1], size):
        group = replace(data, y=data.y[:, start : start + size])
        result = solve_direct(accumulate_moments(group), penalty, options, group)
        parts.append((result.coef, result.intercept, result.deviance))
    coef, intercept, rss = map(np.hstack, zip(*parts, strict=True))
    return replace(result, coef=coef, intercept=intercept, deviance=None if penalty else rss)
