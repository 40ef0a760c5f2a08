"""Chord steps on tall data: Newton's steps with an earlier Hessian, at the cost of a gradient.

From a subsample's fit, Newton's method forms about four Hessians, and a fifth if the information
differs. Here the first and third steps reuse a Hessian, and the last uses the information.
"""

import math

import numpy as np

from fastreg._objective.losses.base import Loss
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.newton.inverse_hessian import InverseHessian
from fastreg._solvers.newton.line_search import estimate_rounding
from fastreg._solvers.newton.passes import compute_negative_gradient
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.newton.steps import Step, solve_from_moments

_MAX_LOCAL_DECREMENT = 1e-3  # relative to the state's scale
_MAX_DECREMENT_RATIO = 1e-2  # of a chord step to the step before
_RATIO_GROWTH = 4  # a chord step's error is twice that of a Newton step from the same Hessian


def approach_optimum(
    state: SolverState, penalty: ElasticNetPenalty, tol: float, start: Iterate, final_loss: Loss
) -> Iterate:
    """A warm start for Newton's method, which usually only has to confirm it.

    ``start`` is a subsample's fit. A point within ``tol`` has the expansion of ``final_loss``.
    """
    if start.inverse_hessian is None:
        return start
    value, step = _take_chord_step(state, penalty, start.point, start.inverse_hessian)
    if not step.decrement < state.scale:
        return start
    point = start.point.add_step(step.change)
    expansion = state.expand(point)
    best, best_value = Iterate(point, expansion), expansion.loss + penalty.compute_value(point.coef)
    if expansion.moments is None or not best_value < value:
        return start
    newton = solve_from_moments(expansion.moments, point, penalty, state.fit_intercept, False)
    if newton is None or not 0 < newton.decrement < _MAX_LOCAL_DECREMENT * state.scale:
        return best
    assert newton.inverse_hessian is not None
    step = newton
    while True:
        point, last_decrement = point.add_step(step.change), step.decrement
        value, step = _take_chord_step(state, penalty, point, newton.inverse_hessian)
        if not value <= best_value + estimate_rounding(state, best_value):
            return best
        best, best_value = Iterate(point, None, newton.inverse_hessian), value
        if not (ratio := step.decrement / last_decrement) < _MAX_DECREMENT_RATIO:
            return best
        if _RATIO_GROWTH * ratio * step.decrement <= state.scale * tol**2:
            point = point.add_step(step.change)
            expansion = state.expand(point, final_loss)
            return Iterate(point, expansion) if expansion.moments is not None else best


def _take_chord_step(
    state: SolverState, penalty: ElasticNetPenalty, point: LinearPredictor, inverse: InverseHessian
) -> tuple[float, Step]:
    """The objective at ``point``, and the step from it."""
    loss, vector = compute_negative_gradient(state.loss, point, state.data)
    if math.isinf(loss):
        return loss, Step(point, loss)
    vector[:-1] -= penalty.get_quadratic_term(state.n_columns) * point.coef
    with np.errstate(over="ignore", invalid="ignore"):  # an outlier shows in the decrement
        change = inverse.apply(vector)
        decrement = float(np.einsum("j,j", change, vector))
    step = Step(LinearPredictor(point.origin, float(change[-1]), change[:-1]), decrement)
    return loss + penalty.compute_value(point.coef), step
