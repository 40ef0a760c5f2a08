"""A starting point for a link under which only some linear predictors give a valid mean."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._objective.losses.base import Loss
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions


@dataclass
class _Range:
    minimum: float
    maximum: float

    def __add__(self, other: _Range) -> _Range:
        return _Range(min(self.minimum, other.minimum), max(self.maximum, other.maximum))


def find_feasible_point(
    loss: Loss, source: DataSource, null_point: LinearPredictor, target: float, fit_intercept: bool
) -> LinearPredictor:
    """A point within ``loss.predictor_bounds`` in every row. ``target`` is a predictor within them.

    With an intercept, only that changes. Otherwise, it is the least-squares fit of ``target``.
    """
    (lower, upper), point = loss.predictor_bounds, null_point
    found = source.map_reduce(partial(_compute_range, point))
    if lower < found.minimum and found.maximum < upper:
        return point
    if fit_intercept:
        # The shifts that put the extreme rows at the bounds.
        least, greatest = lower - found.minimum, upper - found.maximum
        shift = (least + greatest) / 2
        if math.isinf(shift):
            shift = target - (found.minimum if shift > 0 else found.maximum)
        point = LinearPredictor(point.origin, point.intercept + shift, point.coef)
    else:
        moments = source.map_reduce(partial(_compute_constant_moments, target))
        result = solve_quadratic(moments, ElasticNetPenalty(), SolverOptions(False))
        point = LinearPredictor(point.origin, 0.0, result.coef[:, 0])
    found = source.map_reduce(partial(_compute_range, point))
    if lower < found.minimum and found.maximum < upper:
        return point
    raise ValueError(
        f"With the {loss.link.name} link, the {loss.name} family needs a linear predictor between "
        f"{lower:g} and {upper:g} in every row, but no such starting point was found. "
        f"{'Check offset' if fit_intercept else 'Add an intercept'}, or use link='auto'."
    )


def _compute_range(point: LinearPredictor, data: Dataset) -> _Range:
    eta = point.predict_with_offset(data)
    if not math.isfinite(eta.sum()):
        data.raise_non_finite()
    return _Range(float(eta.min()), float(eta.max()))


def _compute_constant_moments(target: float, data: Dataset) -> Moments:
    y = np.full(data.n_rows, target) - data.extras.get("offset", 0.0)
    return compute_factored_moments(replace(data, y=y[:, None]))
