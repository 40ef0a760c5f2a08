"""The entry point for a quadratic loss: least squares, ridge, NNLS, lasso and Newton steps."""

from contextlib import suppress

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.accumulation import compute_level_moments
from fastreg._solvers.elimination.solver import solve_eliminated
from fastreg._solvers.elimination.term import find_term_for_penalty
from fastreg._solvers.method_selection import (
    CHEAP_GRAM_COLUMNS,
    compute_iteration_budget,
    has_many_targets,
    is_wide,
    prefers_conjugate_gradient,
)
from fastreg._solvers.quadratic.conjugate_gradient import solve_conjugate_gradient
from fastreg._solvers.quadratic.coordinate_descent.solver import CoordinateDescentSolver
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.quadratic.dual import solve_dual_ridge
from fastreg._solvers.quadratic.multi_target import solve_multi_target
from fastreg._solvers.result import SolverOptions, SolverResult


def solve_quadratic(
    source: Dataset | Moments,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    data: Dataset | None = None,
    start: Array | None = None,
) -> SolverResult:
    """Minimize ½·Σ w·(y − intercept − x·coef)² + penalty(coef), for each target.

    If ``source`` is moments, ``data`` may give their rows, which are read again only where the
    moments are too inaccurate. ``start`` is a p × K warm start for coordinate descent.
    """
    if penalty.has_l1:
        return CoordinateDescentSolver(source, penalty, options).solve(start)
    if isinstance(source, Moments):
        if isinstance(source, LevelMoments) and not penalty.positive:
            return solve_eliminated(source, penalty, options.fit_intercept)[0]
        return solve_direct(source, penalty, options, data)
    design, solver = source.X, options.solver
    term = solver == "auto" and find_term_for_penalty(design, penalty)
    if term and not has_many_targets(design.shape[1], source.y.shape[1]):
        return solve_quadratic(compute_level_moments(source, term), penalty, options)
    if solver == "cg" or prefers_conjugate_gradient(design, solver, penalty.positive):
        return _iterate_with_fallback(source, penalty, options)
    if design.access == "blocks":
        if _prefers_dual(source, penalty):
            return solve_dual_ridge(source, penalty, options)
    elif solver == "auto" and (result := _iterate_within_budget(source, penalty, options)):
        return result
    if has_many_targets(design.shape[1], source.y.shape[1]):
        return solve_multi_target(source, penalty, options)
    return solve_direct(accumulate_moments(source), penalty, options, source)


def _prefers_dual(data: Dataset, penalty: ElasticNetPenalty) -> bool:
    return is_wide(*data.X.shape) and not (penalty.positive and penalty)


def _iterate_with_fallback(
    data: Dataset, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult:
    """Iterate, and fall back to a direct method if that does not reach ``options.tol``.

    The result is unconverged if the caller fixed both the solver and ``max_iter``, or if the
    direct method does not fit in memory.
    """
    result = solve_conjugate_gradient(data, penalty, options)
    if not (result.converged or (options.solver == "cg" and options.max_iter)):
        with suppress(MemoryError):
            if _prefers_dual(data, penalty):
                return solve_dual_ridge(data, penalty, options)
            return solve_direct(accumulate_moments(data), penalty, options, data)
    return result


def _iterate_within_budget(
    data: Dataset, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult | None:
    """Iterate for at most the cost of a factorization. None if that is not conclusive."""
    (n, p), budget = data.X.shape, compute_iteration_budget(data.X, data.y.shape[1])
    if not budget or penalty.positive or not (penalty or (options.defers_factor and p < n)):
        return None
    result = solve_conjugate_gradient(data, penalty, options, budget)
    if not result.converged or np.any(result.aliased):
        return None
    if not penalty:
        result.rank = p
    if not penalty or p <= CHEAP_GRAM_COLUMNS:  # for inference and partial_fit
        result.moments = accumulate_moments(data)
    return result
