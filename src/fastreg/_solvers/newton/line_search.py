"""Backtracking line search with the Armijo condition."""

from fastreg._objective.penalties.base import Penalty
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.steps import Step

_RELATIVE_ROUNDING = 1e-12
_ARMIJO_FRACTION = 1e-4
_MAX_TRIALS = 60


def estimate_rounding(state: SolverState, objective_value: float) -> float:
    """The largest change of the objective that may be a rounding error."""
    return _RELATIVE_ROUNDING * (abs(objective_value) + state.scale)


def search_line(
    state: SolverState,
    penalty: Penalty,
    point: LinearPredictor,
    expansion: Expansion,
    step: Step,
    max_trials: int = _MAX_TRIALS,
) -> tuple[LinearPredictor, Expansion] | None:
    """The first fraction of ``step`` that decreases the objective enough, if there is one."""
    value, length = expansion.loss + penalty.compute_value(point.coef), 1.0
    rounding = estimate_rounding(state, value)
    for _ in range(max_trials):
        trial = point.add_step(step.change, length)
        expansion = state.expand(trial)
        increase = expansion.loss + penalty.compute_value(trial.coef) - value
        if increase <= rounding - _ARMIJO_FRACTION * length * step.decrement:
            return trial, expansion
        # Each trial costs a pass. A step may cross a bound of the predictor by very little.
        length /= 2 if increase < 100 * step.decrement or state.loss.is_restricted else 8
    return None
