"""Newton's method (iteratively reweighted least squares, IRLS) on all the columns of a state."""

import math
from functools import partial

import numpy as np

from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import raise_if_cancelled
from fastreg._solvers.elimination.term import find_eliminated_term
from fastreg._solvers.method_selection import prefers_newton_gram
from fastreg._solvers.newton.acceleration import StepExtrapolator
from fastreg._solvers.newton.convergence import LOCAL_TOL, ConvergenceMonitor
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.inverse_hessian import InverseHessian
from fastreg._solvers.newton.lbfgs import LBFGSResult, LBFGSSolver
from fastreg._solvers.newton.line_search import search_line
from fastreg._solvers.newton.multinomial.cholesky_step import solve_from_hessian
from fastreg._solvers.newton.multinomial.conjugate_gradient_step import solve_by_conjugate_gradients
from fastreg._solvers.newton.multinomial.proximal_step import solve_by_coordinate_descent
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.newton.steps import Step, solve_from_moments, solve_from_rows
from fastreg._solvers.newton.warm_start import expand_start, warm_start_from_subsample
from fastreg._solvers.result import SolverOptions, SolverResult

_DEFAULT_MAX_ITER = 100
_MAX_INTERCEPT = 1e4  # a larger one cancels with (x − origin)·coef in the rows that have weight


def run_newton(
    state: SolverState,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    has_fallback: bool = False,
    is_inexact: bool = False,
) -> SolverResult:
    """With ``has_fallback``, stop if an inner solve fails. With ``is_inexact``, trust L-BFGS."""
    select_expansion_form(state, penalty)
    start = state.warm_start or warm_start_from_subsample(state, penalty, run_newton)
    start = start or Iterate(state.null_point)
    lbfgs = run_lbfgs(state, penalty, options, start.point, start.inverse_hessian)
    if result := accept_lbfgs(state, lbfgs, 1, start.inverse_hessian, is_inexact):
        return result
    if state.uses_rows and penalty.has_l1:
        state.convert_to_column_major()
    point, expansion = lbfgs.point, start.expansion
    if point is not start.point or expansion is None:
        point, expansion = expand_start(state, point)

    monitor = ConvergenceMonitor(state, penalty, options.tol)
    extrapolator = None if state.loss.has_exact_hessian else StepExtrapolator(state, penalty)
    for n_iter in range(1, (options.max_iter or _DEFAULT_MAX_ITER) + 1):
        raise_if_cancelled()
        last_decrement = 0 if lbfgs.converged and lbfgs.point is point else monitor.last_decrement
        point = _recenter_origin(point, expansion)
        while not (step := _solve_step(state, penalty, options, point, expansion, last_decrement)):
            state.is_factored = True
            expansion = state.expand(point)
        state.is_full_rank |= not penalty and step.inverse_hessian is not None
        update = monitor.check_step(point, expansion, step)
        if monitor.converged or monitor.has_stalled or (has_fallback and not step.is_solved):
            break
        if update is None and step.inverse_hessian is not None:  # L-BFGS starts with this step
            lbfgs = run_lbfgs(state, penalty, options, point, step.inverse_hessian)
            if result := accept_lbfgs(state, lbfgs, n_iter, step.inverse_hessian, is_inexact):
                return result
            if lbfgs.point is not point:
                update = lbfgs.point, state.expand(lbfgs.point)
        if update is None and extrapolator is not None:
            update = extrapolator.extrapolate(point, expansion, step)
        if not (update := update or search_line(state, penalty, point, expansion, step)):
            break
        point, expansion = update

    assert step is not None
    is_current = point.origin is step.change.origin
    state.warm_start = Iterate(point, expansion, step.inverse_hessian if is_current else None)
    if monitor.converged and monitor.separation is None and not monitor.is_at_boundary:
        point = point.add_step(step.change)
    result = _create_result(state, point, expansion.loss, n_iter, step.decrement)
    result.converged, result.moments = monitor.converged, expansion.moments
    result.is_at_boundary = monitor.is_at_boundary
    if monitor.separation is not None:
        result.separated_columns = monitor.separation.columns
        result.is_intercept_separated = monitor.separation.has_intercept
        result.divergent_contrasts = monitor.separation.contrasts
    if monitor.converged and step.result is not None:
        copy_factorization(step.result, result)
    return result


def copy_factorization(source: SolverResult, target: SolverResult) -> None:
    target.rank, target.aliased, target.basis = source.rank, source.aliased, source.basis
    target.r_factor, target.null_space = source.r_factor, source.null_space


def select_expansion_form(state: SolverState, penalty: ElasticNetPenalty) -> None:
    data = state.source.dataset
    # With a penalty, L-BFGS and conjugate gradients on rows in memory take half the time.
    is_eliminable = data is None or (not penalty and bool(find_eliminated_term(data.X)))
    state.eliminates_levels = state.n_outputs == 1 and penalty.is_smooth and is_eliminable
    if data is None or state.requires_gram or state.eliminates_levels:
        uses_rows = False
    else:
        design = state.data.X
        uses_rows = not prefers_newton_gram(design, bool(penalty), penalty.has_l1, state.n_outputs)
    is_stale = uses_rows != state.uses_rows
    if state.basis is not None and state.basis.penalty is not penalty:
        state.basis, is_stale = None, True
    if state.warm_start is not None and is_stale:
        state.warm_start.expansion = None
    state.uses_rows = uses_rows


def _recenter_origin(point: LinearPredictor, expansion: Expansion) -> LinearPredictor:
    """Move an origin that is far from the rows which still have weight, as among outliers."""
    if expansion.moments is None or abs(point.intercept) < _MAX_INTERCEPT:
        return point
    return point.with_origin(expansion.moments.mean[:-1])


def _solve_step(
    state: SolverState,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    point: LinearPredictor,
    expansion: Expansion,
    last_decrement: float,
) -> Step | None:
    """A ``last_decrement`` of 0 means that this step is expected to confirm convergence."""
    if math.isinf(expansion.loss):  # another pass's rounding put the point beyond a bound
        return Step(point.add_step(point, -1), math.inf, is_solved=False)
    if (moments := expansion.moments) is not None:
        return solve_from_moments(moments, point, penalty, state.fit_intercept, not last_decrement)
    if state.n_outputs == 1:
        assert expansion.rows is not None
        solve = partial(solve_from_rows, expansion.rows, point, penalty, state.fit_intercept)
    elif penalty.has_l1:
        solve = partial(solve_by_coordinate_descent, state, expansion, point, penalty)
    elif expansion.hessian is None:
        solve = partial(solve_by_conjugate_gradients, state, expansion, point, penalty)
    else:
        return solve_from_hessian(state, expansion, point, penalty)
    if last_decrement <= state.scale * LOCAL_TOL**1.5:
        return solve(0)
    step = solve(min(last_decrement / state.scale, 1))
    # An inexact step may be small only because it is inexact, so it cannot end the fit.
    return solve(0) if step.decrement <= state.scale * max(options.tol, LOCAL_TOL) ** 2 else step


def run_lbfgs(
    state: SolverState,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    point: LinearPredictor,
    inverse_hessian: InverseHessian | None,
) -> LBFGSResult:
    """Advance by L-BFGS if that costs less than Newton steps. Otherwise return ``point``."""
    has_group_norms = penalty.has_l1 and not penalty.is_separable
    if not state.may_use_lbfgs or state.eliminates_levels or has_group_norms:
        return LBFGSResult(point)
    return LBFGSSolver(state, penalty, options.tol).run(point, inverse_hessian)


def accept_lbfgs(
    state: SolverState,
    lbfgs: LBFGSResult,
    n_iter: int,
    inverse_hessian: InverseHessian | None = None,
    is_inexact: bool = False,
) -> SolverResult | None:
    """The result of the fit, unless a Newton step must confirm it."""
    is_final = lbfgs.is_certified or (is_inexact and lbfgs.converged)
    if not is_final or (state.needs_inverse_hessian and inverse_hessian is None):
        return None
    state.warm_start = Iterate(lbfgs.point, None, inverse_hessian)
    return _create_result(state, lbfgs.point, lbfgs.loss, n_iter, lbfgs.decrement_bound, "lbfgs")


def _create_result(
    state: SolverState,
    point: LinearPredictor,
    loss: float,
    n_iter: int,
    decrement: float,
    solver: str = "newton",
) -> SolverResult:
    deviance = np.array([state.convert_to_deviance(loss)])
    result = SolverResult(*point.get_matrices(), deviance, solver, n_iter=n_iter)
    result.origin, result.dual_gap = point.origin, decrement / 2
    return result
