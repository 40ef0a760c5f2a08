"""Newton's method for an L2 penalty on wide data, in the row space that contains the solution."""

from dataclasses import replace

import numpy as np

from fastreg._kernels.moments import choose_shift
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.method_selection import is_wide
from fastreg._solvers.newton.iteration import run_newton
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.quadratic.row_space import RowSpace
from fastreg._solvers.result import SolverOptions, SolverResult


def can_use_row_space(state: SolverState, penalty: ElasticNetPenalty) -> bool:
    n, is_penalized = state.data.n_rows, penalty.get_quadratic_term(state.n_columns) > 0
    count = int(np.count_nonzero(is_penalized))
    if not (penalty.is_smooth and is_wide(n, count) and count > state.n_columns - n):
        return False
    return RowSpace.fits_in_memory(state.data) and bool(state.columns.variance[is_penalized].any())


def minimize_in_row_space(
    state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult:
    if state.row_space is None or penalty.strength < state.row_space[0].min_strength:
        space = RowSpace(state.data, state.origin, penalty, state.scale)
        origin = choose_shift(space.data.X.rows, state.data.weights)[0]
        state.row_space = space, state.with_design(space.data.X, origin)
    space, reduced = state.row_space
    reduced.requires_gram = state.n_outputs == 1  # K classes have K·n coefficients
    result = run_newton(reduced, ElasticNetPenalty(penalty.strength, 0.0, space.factors), options)
    if result.separated_columns is not None:
        result.separated_columns = space.unpenalized[result.separated_columns]
    intercept = LinearPredictor.from_result(result).evaluate_at(0.0)
    coef = space.expand_coef(result.coef).reshape(state.null_point.coef.shape)
    point = LinearPredictor(state.origin, intercept, coef)
    state.warm_start, state.uses_rows = Iterate(point), True
    n_iter = 1 if result.converged else result.n_iter  # like those of L-BFGS, steps are not counted
    return point.store_in(replace(result, solver="dual", n_iter=n_iter, moments=None))
