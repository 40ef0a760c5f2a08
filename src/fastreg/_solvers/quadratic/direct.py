"""Least squares and ridge from moments: Cholesky where it is accurate, and otherwise QR."""

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._moments.deflation import WELL_CONDITIONED
from fastreg._moments.factorization import factorize_householder, factorize_moments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import limit_blas_threads
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import (
    MAX_ALWAYS_REFINED_VALUES,
    MAX_QR_UPDATE_COLUMNS,
    MAX_REFINED_TARGETS,
)
from fastreg._solvers.quadratic.cholesky import (
    ILL_CONDITIONED,
    MIN_REFINABLE_RCOND,
    factor_normal_equations,
    solve_cholesky,
)
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.iterative_refinement import refine_solution
from fastreg._solvers.quadratic.nnls import solve_nnls
from fastreg._solvers.quadratic.qr import append_penalty_rows, solve_qr
from fastreg._solvers.quadratic.rank import (
    Dependence,
    compute_minimum_norm_step,
    find_dependence,
    is_clearly_independent,
)
from fastreg._solvers.result import SolverOptions, SolverResult


def solve_direct(
    moments: Moments,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    data: Dataset | None = None,
) -> SolverResult:
    """Without ``data``, the result is as accurate as the moments are.

    The result's moments are factored if ``data`` had to be read again.
    """
    p, centered, mean = moments.n_columns, options.fit_intercept, moments.mean
    scales = ColumnScales.from_moments(moments, penalty, centered)
    can_refine = data is not None and moments.n_targets <= MAX_REFINED_TARGETS
    # OpenBLAS threads even a tiny triangular solve, which would slow any later pass over the data.
    with limit_blas_threads(p**3 / 6 + (data is not None) * min(moments.n_samples * p, 1e6)):
        result, dependence, should_refine = None, None, options.solver == "qr"
        prefers_qr = moments.is_factored and (scales.l2 is None or p < MAX_QR_UPDATE_COLUMNS)
        if not (prefers_qr or penalty.positive or options.solver == "qr"):
            result, should_refine = _try_normal_equations(moments, scales, centered, can_refine)
        if result is None:
            if data is not None:
                factorize = factorize_householder if options.solver == "qr" else factorize_moments
                moments = factorize(moments, data)
            result, dependence = _solve_factored(moments.root(centered), scales, penalty.positive)
            should_refine &= result.rank == p
        result.moments = moments
        if scales.l2 is not None:
            result.deviance = None
        if centered:
            result.intercept = mean[p:] - scales.mean.dot(result.coef)
        if penalty.positive:
            return result

        is_small = moments.n_samples * p * moments.n_targets <= MAX_ALWAYS_REFINED_VALUES
        if data is not None and result.rank and (is_small or (should_refine and can_refine)):
            refine_solution(result, moments, data, scales.l2, centered)
        step = None
        if dependence is not None:
            step = compute_minimum_norm_step(
                result.coef, dependence.null_space, dependence.is_constant, scales.norms
            )
        elif result.solver == "qr" and (data is None or data.X.access != "blocks"):
            step = _compute_null_space_correction(result.coef, moments, scales, centered)
        if step is not None:
            result.coef += step
            result.intercept -= centered * scales.mean.dot(step)
    return result


def _try_normal_equations(
    moments: Moments, scales: ColumnScales, centered: bool, can_refine: bool
) -> tuple[SolverResult | None, bool]:
    """The Cholesky solution if it is accurate, and whether it, or one by QR, needs refinement."""
    p, gram = moments.n_columns, moments.gram(centered)
    factor = factor_normal_equations(gram[:p, :p], scales, MIN_REFINABLE_RCOND)
    if factor is None:
        return None, True
    needs_refinement = factor.rcond < WELL_CONDITIONED
    # Refinement corrects the coefficients but not the factor, which gives the standard errors.
    if needs_refinement and not (can_refine and scales.l2 is not None):
        return None, factor.rcond < ILL_CONDITIONED
    return solve_cholesky(factor, gram[p:, :p].T, gram.diagonal()[p:], scales), needs_refinement


def _solve_factored(
    r_factor: Array, scales: ColumnScales, positive: bool
) -> tuple[SolverResult, Dependence | None]:
    p, dependence = len(scales.norms), None
    r_factor = append_penalty_rows(r_factor, scales.l2)
    if not is_clearly_independent(r_factor[:p, :p], scales.rounding):
        dependence = find_dependence(r_factor[:p, :p], scales.rounding)
    result = solve_qr(r_factor, p, dependence)
    if positive:
        coef, result.deviance = solve_nnls(r_factor[:, :p] / scales.divisors, r_factor[:, p:])
        result.coef, result.solver = coef / scales.divisors[:, None], "nnls"
    return result, dependence


def _compute_null_space_correction(
    coef: Array, moments: Moments, scales: ColumnScales, centered: bool
) -> Array | None:
    """The step among dependent columns that minimizes the penalty, if rounding may outweigh it.

    QR fits the residuals with the rounding errors of such columns. Only refinement in twice the
    working precision undoes that, and it needs dense rows.
    """
    l2, p = scales.l2, len(coef)
    if l2 is None or not l2[l2 < ILL_CONDITIONED * scales.norms**2].any():
        return None
    r_factor = moments.root(centered)[:p, :p]
    if is_clearly_independent(r_factor, scales.rounding):
        return None
    dependence = find_dependence(r_factor, scales.rounding)
    if len(dependence.basis) >= moments.n_samples - centered:  # there are no residuals to fit
        return None
    dependence.null_space[~dependence.aliased] = 0
    step = compute_minimum_norm_step(
        coef, dependence.null_space, dependence.is_constant, np.sqrt(l2)
    )
    # Rows of negligible weight also resemble a dependence, but then the step changes fitted values.
    loss_increase = np.square(np.einsum("ij,jk", r_factor, step)).sum(axis=0)
    return step * (loss_increase <= np.einsum("j,jk,jk->k", l2, step, step))
