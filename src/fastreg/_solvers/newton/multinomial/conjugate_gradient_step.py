"""The multinomial Newton step by conjugate gradients (Newton-CG), for a smooth penalty.

The preconditioner has a block for each class: the Gram matrix with weights w·p·(1 − p), estimated
from a sample of the rows, or only its diagonal.
"""

from dataclasses import replace

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._moments.accumulation import accumulate_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import parallel_map, raise_if_cancelled, single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import get_preconditioner_sample_size
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.inverse_hessian import BlockInverseHessian
from fastreg._solvers.newton.multinomial.cholesky_step import factor_with_damping
from fastreg._solvers.newton.multinomial.passes import multiply_hessian
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.steps import (
    MAX_CG_ITERATIONS,
    Step,
    select_cg_tolerance,
    solve_cholesky,
)
from fastreg._solvers.newton.summaries import summarize_columns

_MIN_CLASS_WEIGHT = 1e-30
_SAMPLE_DAMPING = 1e-10


def solve_by_conjugate_gradients(
    state: SolverState,
    expansion: Expansion,
    point: LinearPredictor,
    penalty: ElasticNetPenalty,
    forcing_term: float,
) -> Step:
    """``forcing_term`` is as in ``solve_from_rows``."""
    assert expansion.rows is not None
    assert expansion.negative_gradient is not None
    l2, rhs = penalty.get_quadratic_term(state.n_columns), expansion.negative_gradient.copy()
    rtol = select_cg_tolerance(penalty, l2, state.scale * state.mean_squares + l2, forcing_term)
    rhs[:-1] -= l2[:, None] * point.coef
    with single_threaded_blas:
        inverse = _create_preconditioner(state, expansion.rows, point.origin, l2)
        step, residual, direction = np.zeros(rhs.shape), rhs.copy(), inverse.apply(rhs)
        squares, n_iter = np.vdot(direction, residual), 0
        threshold = rtol**2 * squares
        while squares > max(threshold, 0) and (n_iter := n_iter + 1) <= MAX_CG_ITERATIONS:
            raise_if_cancelled()
            image = multiply_hessian(expansion.rows, point.origin, direction)
            image[:-1] += l2[:, None] * direction[:-1]
            if not (curvature := np.vdot(direction, image)) > 0:
                break
            step += direction * (squares / curvature)
            residual -= image * (squares / curvature)
            preconditioned = inverse.apply(residual)
            previous_squares, squares = squares, np.vdot(preconditioned, residual)
            direction = preconditioned + direction * (squares / previous_squares)
        change = LinearPredictor(point.origin, step[-1], step[:-1])
        return Step(change, np.vdot(step, rhs), None, n_iter <= MAX_CG_ITERATIONS)


def _create_preconditioner(
    state: SolverState, rows: Dataset, origin: Array, l2: Array
) -> BlockInverseHessian:
    centered, sample_size = state.fit_intercept, get_preconditioner_sample_size(rows.X)

    def factor_class(probabilities: Array) -> tuple[Array, Array, float]:
        weights = probabilities * (1 - probabilities) + _MIN_CLASS_WEIGHT
        weights *= 1 if rows.weights is None else rows.weights
        data = replace(rows, y=rows.y[:, :0], weights=weights)
        columns = summarize_columns(data)
        squares = columns.variance if centered else columns.variance + columns.mean**2
        factor = columns.total_weight * squares + l2
        factor[factor == 0] = np.inf  # a constant column
        if sample_size:
            gram = accumulate_moments(_sample_by_weight(data, sample_size)).gram(centered).copy()
            # The sample may miss the few rows in which a column varies.
            sampled = gram.diagonal() + l2
            np.fill_diagonal(gram, np.where(sampled < factor / 4, factor.clip(0, 1e300), sampled))
            factor = factor_with_damping(gram, _SAMPLE_DAMPING)
        return factor, centered * (columns.mean - origin), columns.total_weight

    factors, centers, totals = zip(*parallel_map(factor_class, rows.y.T), strict=True)
    divisors = None if sample_size else np.column_stack(factors)

    def solve(rhs: Array) -> Array:
        if divisors is not None:
            return rhs / divisors
        return np.column_stack(list(map(solve_cholesky, factors, rhs.T, strict=True)))

    weight = np.array(totals) if centered else np.inf
    return BlockInverseHessian(solve, np.column_stack(centers), weight)


def _sample_by_weight(data: Dataset, size: int) -> Dataset:
    """A systematic sample with probabilities proportional to the weights, and the same total."""
    assert data.weights is not None
    cumulative = np.cumsum(data.weights)
    interval = cumulative[-1] / size
    is_drawn = np.diff(np.floor(cumulative / interval + 0.5), prepend=0) > 0
    sample = data.take(np.flatnonzero(is_drawn))
    return replace(sample, weights=np.maximum(data.weights[is_drawn], interval))
