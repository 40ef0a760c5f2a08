"""Anderson extrapolation of Newton's steps, which converge linearly if the Hessian is inexact."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.line_search import search_line
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.steps import Step, compute_center

_MAX_HISTORY_LENGTH = 7
MAX_LOCAL_DECREMENT = 1e-2  # relative to the state's scale
_RCOND = 1e-10


class _Point(Protocol):
    def add_step(self, step: Self, length: float = ..., /) -> Self: ...


def combine_steps[Point: _Point](
    change: Point, ends: Sequence[Point], products: Array
) -> Point | None:
    """The last step ``change``, redirected to the combination of ``ends`` whose step is shortest.

    ``products`` is the Gram matrix of each earlier step less the last, and then of the last.
    """
    if not (products.diagonal() > 0).all():
        return None
    norms = np.sqrt(products.diagonal()[:-1])
    scaled = products[:-1] / norms[:, None]
    weights = np.linalg.lstsq(scaled[:, :-1] / norms, -scaled[:, -1], _RCOND)[0] / norms
    for weight, end in zip(weights.tolist(), ends, strict=False):
        change = change.add_step(end.add_step(ends[-1], -1), weight)
    return change


class StepExtrapolator:
    """Combines the last steps' end points, by the weights that minimize the combined step."""

    def __init__(self, state: SolverState, penalty: ElasticNetPenalty) -> None:
        self._state, self._penalty = state, penalty
        self._history: deque[tuple[LinearPredictor, Array]] = deque(maxlen=_MAX_HISTORY_LENGTH)
        """Each step's end point, and its change of [coef, predictor at the columns' mean]."""

    def extrapolate(
        self, point: LinearPredictor, expansion: Expansion, step: Step
    ) -> tuple[LinearPredictor, Expansion] | None:
        """A point that decreases the objective, or None to search along ``step``."""
        moments, history, p = expansion.moments, self._history, len(point.coef)
        if moments is None or step.decrement > MAX_LOCAL_DECREMENT * self._state.scale:
            return None
        change, center = step.change, compute_center(moments, point)
        mean_change = change.intercept + np.einsum("j,j", center, change.coef)
        history.append((point.add_step(change), np.append(change.coef, mean_change)))
        if len(history) == 1:
            return None
        steps = np.array([vector for _, vector in history])
        steps[:-1] -= steps[-1]
        images = np.einsum("ij,kj->ki", moments.products[:p, :p], steps[:, :p])
        products = np.einsum("ki,li", images, images if moments.is_factored else steps[:, :p])
        products += moments.total_weight * np.outer(steps[:, p], steps[:, p])
        ends = [end.with_origin(history[-1][0].origin) for end, _ in history]
        if (combined := combine_steps(change, ends, products)) is None:
            return None
        update = None
        if not (self._penalty.positive and (point.coef + combined.coef < 0).any()):
            trial = Step(combined, step.decrement)
            update = search_line(self._state, self._penalty, point, expansion, trial, max_trials=1)
        while update is None and len(history) > 1:
            history.popleft()
        return update
