"""A maximum at a bound of the predictor, which the identity, inverse and square-root links allow.

Newton's steps stall there, since each crosses the bound. A logarithmic barrier of decreasing
weight leads to the maximum from the interior.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastreg._objective.losses.base import Loss, NullModel
from fastreg._runtime.types import Array
from fastreg._solvers.newton.passes import compute_deviance
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.separation import measure_changes
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.result import SolverOptions, SolverResult

_MAX_INTERIOR_STEPS = 25
_RELATIVE_WEIGHTS = (1e-1, 1e-3, 1e-5, 1e-7, 1e-9)
_MIN_BOUNDARY_CHANGE = 0.1  # of a margin, between the last two weights


class _BarrierLoss(Loss):
    """Adds weight·(r − 1 − log r) for each bound, where r is η's distance over ``center``'s."""

    has_exact_hessian, scales_margins = False, True

    def __init__(self, loss: Loss, center: float, weight: float) -> None:
        self._loss, self._center, self._weight = loss, center, weight
        self.link, self.predictor_bounds = loss.link, loss.predictor_bounds
        self._bounds = list(filter(math.isfinite, loss.predictor_bounds))

    def compute_loss(self, y: Array, eta: Array) -> Array:
        losses = self._loss.compute_loss(y, eta)
        for bound in self._bounds:
            ratio = np.maximum((eta - bound) / (self._center - bound), 1e-300)
            losses += self._weight * (ratio - 1 - np.log(ratio))
        return losses

    def compute_gradient_hessian(self, y: Array, eta: Array) -> tuple[Array, Array]:
        gradient, hessian = self._loss.compute_gradient_hessian(y, eta)
        for bound in self._bounds:
            gradient = gradient + self._weight * (1 / (self._center - bound) - 1 / (eta - bound))
            hessian = hessian + self._weight / (eta - bound) ** 2
        return gradient, hessian

    def compute_margin_slopes(self, eta: Array) -> Array | float:
        """So that the step which ends a fit cannot cross a bound."""
        return sum(1 / np.abs(eta - bound) for bound in self._bounds)

    def fit_null_model(self, mean: Any, n_samples: int) -> NullModel:
        return self._loss.fit_null_model(mean, n_samples)


def minimize_within_bounds(
    state: SolverState, options: SolverOptions, minimize: Callable[[SolverOptions], SolverResult]
) -> SolverResult:
    """``minimize`` fits ``state.loss`` from the state's warm start."""
    max_iter = min(options.max_iter or _MAX_INTERIOR_STEPS, _MAX_INTERIOR_STEPS)
    result = minimize(replace(options, max_iter=max_iter))
    if (result.converged and not result.is_at_boundary) or max_iter < _MAX_INTERIOR_STEPS:
        return result
    loss, n_iter, summary = state.loss, result.n_iter, state.summary
    state.warm_start, points = Iterate(state.null_point), []
    for fraction in _RELATIVE_WEIGHTS:
        weight = fraction * state.scale / summary.total_weight
        state.replace_loss(_BarrierLoss(loss, state.null_model.predictor, weight))
        result = minimize(replace(options, tol=0.01 * (fraction / summary.n_samples) ** 0.5))
        points.append(LinearPredictor.from_result(result))
        n_iter += result.n_iter
    state.replace_loss(loss)
    previous, point = points[-2:]
    step = point.add_step(previous.with_origin(point.origin), -1)
    changes = state.source.map_reduce(partial(measure_changes, loss, point, step))
    if changes.largest < _MIN_BOUNDARY_CHANGE:
        result = minimize(options)
        return replace(result, n_iter=n_iter + result.n_iter)
    deviance = np.array([state.source.map_reduce(partial(compute_deviance, loss, point))])
    return replace(result, deviance=deviance, n_iter=n_iter, is_at_boundary=True)
