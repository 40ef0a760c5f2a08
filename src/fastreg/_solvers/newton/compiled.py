"""Newton's method in one compiled call, for small data, where Python's overhead is most of a step.

It has no test for dependent columns, outliers or separation. So an ordinary step must confirm its
result, which is otherwise discarded.
"""

import numpy as np

from fastreg._kernels.moments import Accumulator
from fastreg._objective.losses.base import Loss
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.method_selection import prefers_compiled_newton
from fastreg._solvers.newton.convergence import ConvergenceMonitor
from fastreg._solvers.newton.iteration import copy_factorization
from fastreg._solvers.newton.line_search import estimate_rounding
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.newton.steps import solve_from_moments
from fastreg._solvers.result import SolverOptions, SolverResult

_MAX_PASSES = 14  # too few for the linear convergence of a separated fit


def run_compiled_newton(
    state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions, final_loss: Loss
) -> SolverResult | None:
    """None if the method does not apply or fails. The last expansion is of ``final_loss``."""
    data, loss = state.source.dataset, state.loss
    if data is None or not prefers_compiled_newton(data.X) or state.n_outputs > 1:
        return None
    if state.uses_rows or state.is_target_at_bound or loss.is_restricted:
        return None
    if not (loss.has_exact_hessian and penalty.is_smooth):
        return None
    l2 = penalty.get_quadratic_term(state.n_columns) if penalty else np.zeros(state.n_columns)
    kernel = loss.create_kernel(data.weights, data.extras.get("offset"))
    if kernel is None or (penalty and not l2.all()):
        return None
    start = state.get_start_point()
    values = np.concatenate([start.coef, [start.intercept]])
    n_iter = kernel.minimize(
        Accumulator(data.joined.rows, np.concatenate([start.origin, [0.0]])),
        values,
        l2,
        state.fit_intercept,
        state.scale * options.tol**2,
        estimate_rounding(state, abs(state.summary.saturated_loss)),
        min(options.max_iter or _MAX_PASSES, _MAX_PASSES),
    )
    if not n_iter:
        return None
    point = LinearPredictor(start.origin, float(values[-1]), values[:-1])
    if (moments := (expansion := state.expand(point, final_loss)).moments) is None:
        return None
    step = solve_from_moments(moments, point, penalty, state.fit_intercept, may_be_last=True)
    if step is None or not (penalty or step.result) or step.inverse_hessian is None:
        return None
    monitor = ConvergenceMonitor(state, penalty, options.tol)
    if monitor.check_step(point, expansion, step) or not monitor.converged or monitor.separation:
        return None
    state.is_full_rank |= not penalty
    state.warm_start = Iterate(point, expansion, step.inverse_hessian)
    deviance = np.array([state.convert_to_deviance(expansion.loss)])
    result = SolverResult(*point.get_matrices(), deviance, "newton", n_iter=n_iter)
    result.origin, result.dual_gap, result.moments = point.origin, step.decrement / 2, moments
    if step.result is not None:
        copy_factorization(step.result, result)
    return result
