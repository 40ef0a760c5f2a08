"""The stopping rule of Newton's method."""

import math
from collections import deque
from functools import partial

from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.line_search import estimate_rounding
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.separation import (
    MAX_FINAL_CHANGE,
    MIN_DIVERGENT_CHANGE,
    Separation,
    classify_direction,
    measure_changes,
)
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.steps import Step

LOCAL_TOL = 1e-5
"""Below this root mean square step, convergence is quadratic unless something prevents it."""

_MAX_ROUNDING_CHANGE = 0.1  # of a row's predictor
_LINEAR_WINDOW = 4  # steps in which an inexact Hessian reduces the decrement tenfold
_MAX_STALLED_STEPS = 8  # that use all of coordinate descent's iterations, and gain little


class ConvergenceMonitor:
    """A fit has converged when the decrement is below tolerance and no predictor changes much."""

    converged = is_at_boundary = False
    separation: Separation | None = None
    last_decrement = _last_change = math.inf
    _stalled_count = 0

    def __init__(self, state: SolverState, penalty: ElasticNetPenalty, tol: float) -> None:
        self._state, self._penalty, self._max_decrement = state, penalty, state.scale * tol**2
        self._max_change = min(max(10 * tol**0.5, MAX_FINAL_CHANGE), MIN_DIVERGENT_CHANGE)
        self._rejected_columns: set[int] = set()
        window = 1 if state.loss.has_exact_hessian else _LINEAR_WINDOW
        self._decrements: deque[float] = deque(maxlen=window)

    @property
    def has_stalled(self) -> bool:
        return self._stalled_count >= _MAX_STALLED_STEPS

    def check_step(
        self, point: LinearPredictor, expansion: Expansion, step: Step
    ) -> tuple[LinearPredictor, Expansion] | None:
        """Update the status. If outliers make ``step`` short, return a better point instead."""
        state, last, self.last_decrement = self._state, self.last_decrement, step.decrement
        if not step.is_solved:
            self._stalled_count += self._penalty.has_l1 and step.decrement > last / 2
            return None
        # Steps stop shrinking quadratically at the level of rounding, or under separation.
        self._decrements.append(last)
        is_stagnant = 0.1 * max(self._decrements) < step.decrement <= state.scale * LOCAL_TOL**2
        if not (step.decrement <= self._max_decrement or is_stagnant):
            return None
        # A step that is small on average can still be large for a row of small working weight.
        is_restricted = state.loss.is_restricted
        if step.decrement < self._max_change**2 * expansion.min_weight and not is_restricted:
            self.converged = True
            return None
        changes = state.source.map_reduce(partial(measure_changes, state.loss, point, step.change))
        if is_restricted and changes.largest > _MAX_ROUNDING_CHANGE:
            self.converged = self.is_at_boundary = True
            return None
        is_rounding = self._last_change <= changes.largest < _MAX_ROUNDING_CHANGE
        self.converged = bool(changes.largest < self._max_change or is_rounding)
        self._last_change = changes.largest
        return self._resolve_divergence(point, expansion, step) if changes.is_divergent else None

    def _resolve_divergence(
        self, point: LinearPredictor, expansion: Expansion, step: Step
    ) -> tuple[LinearPredictor, Expansion] | None:
        """For a step that moves some rows toward their bound, and changes no other row."""
        state = self._state
        direction = classify_direction(state, point, step.change)
        if not isinstance(direction, Separation):
            return self._saturate_outliers(point, expansion, direction)
        weights = self._penalty.strength * self._penalty.get_weights(state.n_columns, 1)
        if not weights[direction.columns].any():
            self.converged, self.separation = True, direction
        return None

    def _saturate_outliers(
        self, start: LinearPredictor, expansion: Expansion, trials: dict[int, LinearPredictor]
    ) -> tuple[LinearPredictor, Expansion] | None:
        """Take each trial step that lowers the objective, and record the columns of the others."""
        point, penalty = start, self._penalty
        for column in sorted(trials.keys() - self._rejected_columns):
            value = expansion.loss + penalty.compute_value(point.coef)
            trial = point.with_origin(trials[column].origin).add_step(trials[column])
            candidate = self._state.expand(trial)
            decrease = value - candidate.loss - penalty.compute_value(trial.coef)
            is_feasible = not penalty.positive or trial.coef[column] >= 0
            if is_feasible and decrease > estimate_rounding(self._state, value):
                point, expansion, self.last_decrement = trial, candidate, math.inf
            else:
                self._rejected_columns.add(column)
        return None if point is start else (point, expansion)
