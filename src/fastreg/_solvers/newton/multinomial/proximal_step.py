"""The multinomial Newton step under an L1 penalty, by coordinate descent on all classes at once."""

import numpy as np

from fastreg._kernels.coordinate_descent.loss import GramLoss, Loss
from fastreg._kernels.coordinate_descent.multinomial_loss import MultinomialLoss
from fastreg._kernels.coordinate_descent.solver import CoordinateDescent
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import raise_if_cancelled, single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MAX_FACTORED_COLUMNS
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.multinomial.cholesky_step import mark_free_coordinates
from fastreg._solvers.newton.multinomial.passes import multiply_hessian
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.steps import EXACT_TOL, Step

_SWEEP_COUNTS = [5 * 2**power for power in range(10)]
_EXACT_RTOL, _INEXACT_RTOL = 1e-2, 0.3  # of the last sweeps' change to the whole step
_STALLED_SWEEP_COUNT = 160
_NEGLIGIBLE_DECREMENT = 1e-16
_MIN_CURVATURE = 1e-150
_MIN_KKT_RATIO = 0.8


def solve_by_coordinate_descent(
    state: SolverState,
    expansion: Expansion,
    point: LinearPredictor,
    penalty: ElasticNetPenalty,
    forcing_term: float,
) -> Step:
    """``forcing_term`` is as in ``solve_from_rows``. Arrays here are K × q, flattened."""
    p, n_classes = point.coef.shape
    l1, l2 = np.zeros((2, n_classes, p + 1))
    l1[:, :-1], l2[:, :-1] = penalty.get_l1_term(p), penalty.get_quadratic_term(p)
    start = np.zeros(l1.shape)  # an unpenalized coefficient is solved for as its change
    start[:, :-1] = point.coef.T * (l1[:, :-1] > 0)

    def multiply(vector: Array) -> Array:
        if expansion.rows is None:
            assert expansion.hessian is not None
            return np.einsum("kalb,lb->ka", expansion.hessian, vector)
        return multiply_hessian(expansion.rows, point.origin, vector.T).T

    assert expansion.negative_gradient is not None
    rhs = (expansion.negative_gradient.T + multiply(start)).ravel()
    loss, diagonal = _create_loss(state, expansion, point.origin, rhs)
    is_working = (l1 > 0) | mark_free_coordinates(diagonal, state.fit_intercept)
    if penalty.factors is not None:  # an unpenalized column may be constant
        is_working[:, :-1] &= (l1[:, :-1] > 0) | (state.mean_squares > 0)
    if expansion.rows is not None:  # the others can enter at the next step
        is_working &= (start != 0) | (np.abs(expansion.negative_gradient.T) >= _MIN_KKT_RATIO * l1)
    coef, diagonal = start.flatten(), np.maximum(diagonal.ravel(), _MIN_CURVATURE)
    # The working response's sum of squares, with Pearson's statistic at its expected value.
    y_square = abs(np.vdot(coef, rhs)) + state.scale * n_classes
    max_rank = state.summary.n_samples * (n_classes - 1)
    terms = diagonal, rhs, y_square, l1.ravel(), l2.ravel()
    kernel = CoordinateDescent(
        coef, *terms, False, MAX_FACTORED_COLUMNS, max_rank, raise_if_cancelled
    )
    kernel.set_working_set(loss, np.flatnonzero(is_working))
    rtol = _INEXACT_RTOL if forcing_term else _EXACT_RTOL
    with single_threaded_blas:
        for sweep_count in _SWEEP_COUNTS:
            previous = coef.copy()
            kernel.solve(1, 1, EXACT_TOL, sweep_count, 0)
            last, whole = (diagonal.dot(np.square(coef - x)) for x in (previous, start.ravel()))
            threshold = max(rtol**2 * whole, EXACT_TOL**2 * state.scale)
            change, is_solved = coef.reshape(start.shape) - start, kernel.converged
            is_solved |= last <= threshold
            if is_solved or sweep_count >= _STALLED_SWEEP_COUNT:
                decrement = max(float(np.vdot(change, multiply(change) + l2 * change)), 0)
                # Rounding errors keep moving the coefficients along dependent columns.
                if is_solved := is_solved or decrement <= _NEGLIGIBLE_DECREMENT * state.scale:
                    break
    step = LinearPredictor(point.origin, change[:, -1], change[:, :-1].T)
    return Step(step, decrement, None, bool(is_solved))


def _create_loss(
    state: SolverState, expansion: Expansion, origin: Array, rhs: Array
) -> tuple[Loss, Array]:
    """The expansion as coordinate descent reads it, and the Hessian's diagonal."""
    if (rows := expansion.rows) is None:
        assert expansion.hessian is not None
        gram = expansion.hessian.reshape(len(rhs), len(rhs))
        return GramLoss(gram, rhs, 1, np.arange(len(rhs))), np.einsum("kjkj->kj", expansion.hessian)
    matrix = state.get_shifted_columns(origin)
    variances = rows.y * (1 - rows.y) * (1 if rows.weights is None else rows.weights[:, None])
    return MultinomialLoss(matrix, rows.y, rows.weights, rhs), (matrix.power(2).T @ variances).T
