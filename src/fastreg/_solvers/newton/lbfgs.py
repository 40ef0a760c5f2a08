"""L-BFGS steps between Newton steps, where a Hessian costs as much as many gradients.

L-BFGS is preconditioned by the last Hessian, or by an estimate of its diagonal, and runs while it
gains more for its cost than Newton steps would. Its approximate Hessian cannot prove convergence.
An L2 penalty on every column can, since it is a lower bound on the curvature. So can an L1 penalty
on every column, by a backward error: the point is the exact solution for L1 weights that differ
from the given ones by a fraction of at most ``tol``.

An L1 penalty is linear while no sign changes. So a coefficient that would cross zero stops there,
and leaves it only in a descent direction: Andrew and Gao's orthant-wise method (OWL-QN).
"""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import daxpy

from fastreg._io.dataset import Dataset
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import READ_COST, raise_if_cancelled, single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import estimate_gradient_row_work, estimate_hessian_cost
from fastreg._solvers.newton.inverse_hessian import BlockInverseHessian, InverseHessian
from fastreg._solvers.newton.line_search import estimate_rounding
from fastreg._solvers.newton.passes import compute_negative_gradient, expand_as_rows
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.summaries import summarize_columns

_MAX_STEPS = 300
_MAX_HISTORY_LENGTH = 30
_DIAGONAL_UPDATE_STEPS = (3, 15, 60)
_STEP_LENGTHS = (1.0, 0.25, 0.03)
_MAX_PURSUED_ERROR_RATIO = 100  # of a backward error to tol: a few more steps close this gap
_MIN_RELATIVE_CURVATURE = 1e-8  # of a step, to that at the null model


@dataclass(slots=True)
class LBFGSResult:
    point: LinearPredictor
    loss: float = math.inf
    converged: bool = False
    """Whether the next step would be negligible, according to the approximate Hessian."""
    decrement_bound: float = math.inf
    """Twice a bound on the objective's error. Infinite unless the penalty proves convergence."""

    @property
    def is_certified(self) -> bool:
        return self.decrement_bound < math.inf


@dataclass(slots=True)
class LBFGSIterate:
    point: LinearPredictor
    loss: float
    value: float
    negative_gradient: Array
    """In [coef, intercept], of all but the L1 penalty."""


class LBFGSSolver:
    """One run of L-BFGS, on rows in memory."""

    def __init__(self, state: SolverState, penalty: ElasticNetPenalty, tol: float) -> None:
        design, p, n_outputs = state.data.X, state.n_columns, state.n_outputs
        self._shape = (p,) if n_outputs == 1 else (p, 1)
        """In which a value for each column broadcasts against the coefficients."""
        self._state, self._penalty, self._tol = state, penalty, tol
        self._max_decrement = state.scale * tol**2
        self._l2 = penalty.get_quadratic_term(p).reshape(self._shape)
        self._l1 = None if penalty.is_smooth else penalty.get_l1_term(p).reshape(self._shape)
        # A Newton step costs less unless this many steps reduce the decrement tenfold.
        self._progress_window = int(min(3 + estimate_hessian_cost(design, n_outputs) / 16, 15))
        # The history is read at every step, and must cost less than the rows do.
        work = design.shape[0] * estimate_gradient_row_work(design, n_outputs)
        length = min(4 + work / (16 * READ_COST * p * n_outputs), _MAX_HISTORY_LENGTH)
        self._history: deque[tuple[Array, Array, float]] = deque(maxlen=int(length))
        """Flattened steps, each with the change of the gradient over it and their product."""

    def run(self, start: LinearPredictor, inverse_hessian: InverseHessian | None) -> LBFGSResult:
        """A better point, or ``start``."""
        update_steps: tuple[int, ...] = ()
        if inverse_hessian is None or self._l1 is not None:
            inverse_hessian = self._create_diagonal_preconditioner(start.origin)
            # The few rows of a sparse column may all have working weights far from the mean.
            if self._state.n_outputs == 1 and self._state.data.X.access != "blocks":
                update_steps = _DIAGONAL_UPDATE_STEPS
        decrements: list[float] = []
        max_bound = self._compute_max_bound()
        with single_threaded_blas, np.errstate(all="ignore"):
            current = self._evaluate(start)
            while math.isfinite(current.value):
                raise_if_cancelled()
                if len(decrements) in update_steps:
                    rows = expand_as_rows(self._state.loss, current.point, self._state.data).rows
                    inverse_hessian = self._create_diagonal_preconditioner(start.origin, rows)
                steepest, step = self._compute_direction(current, inverse_hessian)
                decrements.append(np.vdot(step, steepest))
                if converged := abs(decrements[-1]) <= self._max_decrement / 100:
                    bound = self._bound_decrement(steepest, inverse_hessian)
                    error, gap = self._compute_backward_error(current.point.coef, steepest)
                    if bound <= max_bound or error <= self._tol:
                        return LBFGSResult(current.point, current.loss, True, min(bound, 2 * gap))
                    if bound == math.inf and error > _MAX_PURSUED_ERROR_RATIO * self._tol:
                        return LBFGSResult(current.point, current.loss, True)
                should_stop = self._is_slow(decrements) or self._is_flat(step, decrements[-1])
                if should_stop or not (trial := self._search_line(current, step)):
                    return LBFGSResult(current.point, current.loss, converged)
                current = trial
        return LBFGSResult(start)

    def _create_diagonal_preconditioner(
        self, origin: Array, rows: Dataset | None = None
    ) -> InverseHessian:
        """The inverse Hessian of uncorrelated columns, with equal working weights or ``rows``'."""
        state, l2 = self._state, self._l2
        if rows is None:
            columns, squares = state.columns, state.mean_squares
            weight = state.summary.total_weight * state.null_model.curvature
        else:
            columns = summarize_columns(rows)
            squares = columns.variance + (not state.fit_intercept) * columns.mean**2
            squares, weight = squares * (state.mean_squares > 0), columns.total_weight
        diagonal = weight * squares.reshape(self._shape) + l2
        if len(l2) > state.data.n_rows and self._l1 is None and l2.all():
            # Most directions then have only the penalty's curvature: take the geometric mean.
            diagonal = np.sqrt(diagonal) * np.sqrt(l2 * np.mean(diagonal / l2))
        inverse = np.divide(1, diagonal, np.zeros(diagonal.shape), where=diagonal > 0)
        center = state.fit_intercept * (columns.mean - origin).reshape(self._shape)
        parts = (lambda rhs: rhs * inverse), center, weight if state.fit_intercept else np.inf
        if state.n_outputs == 1:
            return InverseHessian(*parts)
        return BlockInverseHessian(*parts, sums_to_zero=self._l1 is None)

    def _compute_max_bound(self) -> float:
        """The largest ``decrement_bound`` that ends a fit.

        A row's squared error in the predictor is at most bound·Σ x²/l2, however small its working
        weight. The mean of that must be below ``tol``.
        """
        if not self._l2.all():
            return self._max_decrement
        amplification = float((self._get_mean_squares() / self._l2.ravel()).sum())
        return self._max_decrement / max(1, self._max_decrement * amplification / self._tol)

    def _evaluate(self, point: LinearPredictor) -> LBFGSIterate:
        state = self._state
        loss, vector = compute_negative_gradient(state.loss, point, state.row_major_data)
        vector[:-1] -= self._l2 * point.coef
        return LBFGSIterate(point, loss, loss + self._penalty.compute_value(point.coef), vector)

    def _compute_direction(
        self, current: LBFGSIterate, inverse: InverseHessian
    ) -> tuple[Array, Array]:
        """The steepest descent direction of the whole objective, and the step to try."""
        steepest, coef = current.negative_gradient, current.point.coef
        if (l1 := self._l1) is None:
            return steepest, self._apply_two_loop_recursion(steepest, inverse)
        steepest, is_zero = steepest.copy(), coef == 0
        part, lower = steepest[:-1], -np.inf if self._penalty.positive else -l1
        part -= np.where(is_zero, part.clip(lower, l1), np.copysign(l1, coef))
        is_free = ~is_zero | (part != 0)
        restricted = inverse.with_column_solve(lambda rhs: inverse.solve(rhs) * is_free)
        step = self._apply_two_loop_recursion(steepest, restricted)
        step[:-1] *= ~is_zero | (step[:-1] * part > 0)
        return steepest, step

    def _apply_two_loop_recursion(self, vector: Array, inverse: InverseHessian) -> Array:
        weights, shape, vector, history = [], vector.shape, vector.flatten(), self._history
        for step, change, curvature in reversed(history):
            weights.append(step.dot(vector) / curvature)
            daxpy(change, vector, a=-weights[-1])
        result = inverse.apply(vector.reshape(shape)).ravel()
        if history:
            _, change, curvature = history[-1]
            result *= curvature / change.dot(inverse.apply(change.reshape(shape)).ravel())
        for (step, change, curvature), weight in zip(history, reversed(weights), strict=True):
            daxpy(step, result, a=weight - change.dot(result) / curvature)
        return result.reshape(shape)

    def _bound_decrement(self, steepest: Array, inverse: InverseHessian) -> float:
        if not self._l2.all():
            return math.inf
        upper_bound = inverse.with_column_solve(lambda rhs: rhs / self._l2)
        return float(np.vdot(upper_bound.apply(steepest), steepest))

    def _compute_backward_error(self, coef: Array, steepest: Array) -> tuple[float, float]:
        """The largest KKT violation over its L1 weight, and the duality gap that it allows."""
        l1 = self._l1
        if l1 is None or not l1.all() or not (l1_norm := float((l1 * np.abs(coef)).sum())):
            return math.inf, math.inf
        # The intercept has no weight. Its curvature may be as small as the penalty's value.
        intercept_error = self._state.fit_intercept * np.abs(steepest[-1]).max() / l1_norm
        error = float(max((np.abs(steepest[:-1]) / l1).max(), intercept_error))
        return error, 2 * error * l1_norm

    def _is_slow(self, decrements: list[float]) -> bool:
        if len(decrements) > _MAX_STEPS or not decrements[-1] > 0:
            return True
        earlier = decrements[1 : -self._progress_window]
        return bool(earlier) and decrements[-1] > earlier[-1] / 10

    def _is_flat(self, step: Array, decrement: float) -> bool:
        """Whether the step may follow a separation further than a multinomial Hessian resolves."""
        state = self._state
        if state.n_outputs == 1 or self._l2.all():
            return False
        is_free = self._penalty.strength * self._penalty.get_weights(state.n_columns, 1) == 0
        if not is_free.any():
            return False
        squares = np.einsum("j,jk,jk", self._get_mean_squares() * is_free, step[:-1], step[:-1])
        return bool(decrement < _MIN_RELATIVE_CURVATURE * state.scale * squares)

    def _get_mean_squares(self) -> Array:
        squares = self._state.sample_mean_squares
        return self._state.mean_squares if squares is None else squares

    def _search_line(self, current: LBFGSIterate, direction: Array) -> LBFGSIterate | None:
        """The first of a few step lengths that does not increase the objective."""
        point, coef = current.point, current.point.coef
        for length in _STEP_LENGTHS:
            step = length * direction
            if self._l1 is not None:
                is_bounded = True if self._penalty.positive else self._l1 > 0
                np.copyto(step[:-1], -coef, where=(coef * (coef + step[:-1]) < 0) & is_bounded)
            trial = self._evaluate(
                point.add_step(LinearPredictor(point.origin, step[-1], step[:-1]))
            )
            if trial.value <= current.value + estimate_rounding(self._state, current.value):
                change = current.negative_gradient - trial.negative_gradient
                if self._l1 is not None:
                    change *= step != 0
                if (curvature := np.vdot(step, change)) > 0:
                    self._history.append((step.ravel(), change.ravel(), curvature))
                return trial
        return None
