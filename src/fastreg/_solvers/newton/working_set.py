"""Newton's method on working sets of columns, for an L1 penalty on many."""

import numpy as np

from fastreg._design.layout import materialize
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import (
    MIN_WORKING_SET_CAPACITY,
    get_max_newton_working_set_size,
)
from fastreg._solvers.newton.iteration import run_newton
from fastreg._solvers.newton.predictor import LinearPredictor, compute_column_magnitudes
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.result import SolverOptions, SolverResult
from fastreg._solvers.working_set import WorkingSetProblem, solve_on_working_sets

_INEXACT_TOL = 3e-2


def minimize_on_working_sets(
    state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult | None:
    """None once the working set is too large to save time. ``state`` keeps the progress."""
    problem = _NewtonWorkingSetProblem(state, penalty, options)
    max_size = get_max_newton_working_set_size(state.data.X)
    gradient = problem.compute_column_gradient()
    rounds = solve_on_working_sets(problem, np.array([penalty.strength]), gradient, max_size)
    return problem.result if sum(rounds) else None


class _NewtonWorkingSetProblem(WorkingSetProblem):
    """With several outputs, a column's coefficient and gradient are its largest in magnitude."""

    result: SolverResult

    def __init__(
        self, state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions
    ) -> None:
        self._state, self._penalty, self._options, self._n_iter = state, penalty, options, 0
        self.coef = compute_column_magnitudes(state.get_start_point().coef)
        self.is_varying = state.mean_squares > 0
        self.is_unpenalized = penalty.get_l1_term(state.n_columns) == 0

    def compute_entry_strengths(self, negative_gradients: Array) -> Array:
        return self._penalty.compute_entry_strengths(-negative_gradients.T).T * self.is_varying

    def expand_to_groups(self, mask: Array) -> Array:
        return self._penalty.expand_to_groups(mask)

    def get_capacity(self, support_size: int) -> int:
        is_copied_densely = self._state.data.X.dense_value_count
        return max(MIN_WORKING_SET_CAPACITY, support_size) if is_copied_densely else len(self.coef)

    def solve_restricted(self, working: Array, batch: Array, may_be_inexact: bool) -> bool:
        state, start = self._state, self._state.get_start_point()
        state.convert_to_column_major()
        origin = start.origin[working]
        restricted = state.with_design(materialize(state.data.X.select_columns(working)), origin)
        point = LinearPredictor(origin, start.intercept, start.coef[working])
        restricted.warm_start = Iterate(point)
        options = SolverOptions(tol=_INEXACT_TOL) if may_be_inexact else self._options
        penalty = self._penalty.select_columns(working)
        result = run_newton(restricted, penalty, options, is_inexact=may_be_inexact)
        point = LinearPredictor.from_result(result)
        coef, origin = np.zeros(start.coef.shape), start.origin.copy()
        coef[working], origin[working] = point.coef, point.origin
        self.coef = compute_column_magnitudes(coef)
        state.warm_start = Iterate(LinearPredictor(origin, point.intercept, coef))
        self._n_iter += result.n_iter
        result.n_iter, result.moments = self._n_iter, None
        if result.separated_columns is not None:
            result.separated_columns = working[result.separated_columns]
        self.result = state.warm_start.point.store_in(result)
        return not may_be_inexact

    def compute_negative_gradients(self, working: Array, batch: Array) -> Array:
        return self.compute_column_gradient()[None]

    def compute_column_gradient(self) -> Array:
        gradient = self._state.compute_negative_gradient(self._state.get_start_point())
        return gradient if gradient.ndim == 1 else compute_column_magnitudes(gradient)

    def count_final_fits(self, batch: Array, violators: Array, negative_gradients: Array) -> int:
        return int(not (violators.size and self.result.converged))
