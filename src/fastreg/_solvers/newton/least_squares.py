"""A quadratic loss is its own expansion: one least-squares solve, on y less the offset."""

from dataclasses import replace

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.elimination.accumulation import summarize_rows
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.newton.steps import EXACT_TOL, compute_center
from fastreg._solvers.quadratic.coordinate_descent.solver import CoordinateDescentSolver
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult


def _subtract_offset(data: Dataset) -> Dataset:
    offset = data.extras.get("offset")
    return data if offset is None else replace(data, y=data.y - offset[:, None])


def _get_source(state: SolverState, data: Dataset | None = None) -> Dataset | Moments:
    """The moments of an earlier fit, or else the rows, or the moments of rows not in memory."""
    if state.least_squares_moments is not None:
        return state.least_squares_moments
    if state.source.dataset is not None:
        return data or _subtract_offset(state.data)
    return state.source.map_reduce(lambda rows: summarize_rows(_subtract_offset(rows)))


def minimize_quadratic_loss(state: SolverState, penalty: ElasticNetPenalty) -> SolverResult:
    if penalty.has_l1:
        options = SolverOptions(state.fit_intercept, tol=EXACT_TOL)
        solver = state.descent_solver or CoordinateDescentSolver(
            _get_source(state), penalty, options
        )
        state.descent_solver, solver.penalty = solver, penalty
        result = solver.solve(state.warm_start.point.coef[:, None] if state.warm_start else None)
        result.n_iter = 1  # Newton steps, not coordinate descent's epochs
    else:
        data = state.source.dataset and _subtract_offset(state.data)
        options = SolverOptions(state.fit_intercept)
        result = solve_quadratic(_get_source(state, data), penalty, options, data)
    point = LinearPredictor.from_result(result)
    if result.moments is not None and state.fit_intercept:
        point.origin = state.origin
        center = compute_center(result.moments, point)
        point.intercept = float(result.moments.mean[-1] - np.einsum("j,j", center, point.coef))
    state.least_squares_moments, state.warm_start = result.moments, Iterate(point)
    return point.store_in(result)


def compute_total_squares(state: SolverState) -> float:
    """The null deviance."""
    moments = state.least_squares_moments
    if moments is None:
        data = _subtract_offset(state.data)
        moments = compute_factored_moments(replace(data, X=DenseDesign(data.y), y=data.y[:, :0]))
    mean = 0.0 if state.fit_intercept else moments.mean[-1]
    return float(moments.squares[-1] + moments.total_weight * mean**2)
