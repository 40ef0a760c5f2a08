"""The coefficients and scale at which Σ w·ψ(r / scale)·x = 0 and scale = median |r| / 0.6745.

Each iteration takes one step at a fixed scale, and estimates the scale again. Steps start as
iteratively reweighted least squares (IRLS), which always descends, and become Newton's as they
shrink (Levenberg-Marquardt damping). Aitken extrapolation ends slow or oscillating scales.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource, MemorySource, TransformedSource
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.columns import compute_column_moments
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._objective.losses.huber import Huber
from fastreg._objective.losses.robust import RobustLoss
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import prefers_newton_gram, prefers_subsample
from fastreg._solvers.newton.inverse_hessian import InverseHessian
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.steps import Step, solve_from_moments, solve_from_rows
from fastreg._solvers.newton.warm_start import take_subsample
from fastreg._solvers.result import SolverOptions, SolverResult
from fastreg._solvers.robust.residuals import (
    create_working_rows,
    subtract_fit,
    sum_scores,
    sum_terms,
)
from fastreg._solvers.robust.scale import estimate_scale

_START_TOL = 1e-3
_SUBSAMPLE_TOL = 2e-2  # about its sampling error
_MIN_DAMPING = 1e-3
_DAMPING_FACTOR = 10
_MAX_NEWTON_SIZE = 0.1  # a step that moves the fit by more scales than this is followed by IRLS
_FAST_RATE = 0.1  # steps that shrink this fast need neither a new Hessian nor a test of descent
_MIN_SLOW_RATIO = 0.3
_ROUNDING = 8 * EPS
_LOSS_RTOL = 1e-13
_SUSPECT_SCALE_RATIO = 1e-9  # to the first scale


@dataclass
class RobustFit:
    point: LinearPredictor
    residuals: DataSource
    scale: float
    rounding: float
    """The largest residual that may be only rounding error."""
    n_iter: int = 0
    converged: bool = True

    @property
    def is_exact(self) -> bool:
        """Whether at least half the rows are fitted exactly, so that the scale is zero."""
        return self.scale <= self.rounding


def solve_robust(
    loss: RobustLoss, source: DataSource, start: SolverResult, options: SolverOptions
) -> RobustFit:
    """``start`` is the least-squares fit. A loss that is not convex starts from Huber's fit."""
    data, moments = source.dataset, start.moments
    if moments is None:
        assert data is not None
        columns = compute_column_moments(data)
        mean, variance = columns.mean, columns.variance
    else:
        mean, variance = moments.mean[:-1], moments.squares[:-1] / moments.total_weight
    point = LinearPredictor.from_result(start).with_origin(options.fit_intercept * mean)
    create_solver = partial(_Solver, magnitudes=np.sqrt(variance + mean**2), options=options)
    convex_loss, damping = loss if loss.is_convex else Huber(Huber.default_threshold), 1.0
    if data is not None and start.rank == len(mean) and prefers_subsample(data.X):
        sample_solver = create_solver(MemorySource(take_subsample(data)))
        point, damping = sample_solver.run(convex_loss, point, _SUBSAMPLE_TOL).point, _MIN_DAMPING
    solver = create_solver(source)
    if loss.is_convex:
        return solver.run(loss, point, options.tol, damping)
    first = solver.run(convex_loss, point, _START_TOL, damping)
    fit = solver.run(loss, first.point, options.tol)
    fit.n_iter += first.n_iter
    return fit


class _Solver:
    """``magnitudes`` are the root mean squares of the columns."""

    def __init__(self, source: DataSource, magnitudes: Array, options: SolverOptions) -> None:
        self._source, self._magnitudes, self._options = source, magnitudes, options
        self._is_factored = False
        self._first_scale = self._min_target = 0.0

    def run(
        self, loss: RobustLoss, point: LinearPredictor, tol: float, damping: float = 1.0
    ) -> RobustFit:
        fit, sizes = self._evaluate(point, None), [math.inf, math.inf]
        scales, n_iter, converged = [fit.scale], 0, False
        inverse: InverseHessian | None = None
        while not (converged or fit.is_exact) and n_iter < (self._options.max_iter or 0):
            raise_if_cancelled()
            n_iter += 1
            if inverse is None:
                step, total_weight = self._solve_step(loss, fit, damping)
            else:
                step, inverse = _solve_chord_step(loss, fit, inverse), None
            size = math.sqrt(step.decrement / total_weight) / fit.scale
            update = self._evaluate(fit.point.add_step(step.change), fit.scale)
            is_negligible = size <= max(tol, fit.rounding / fit.scale)
            is_contracting = size < _FAST_RATE * sizes[-1] < math.inf
            is_safe = damping == 1 or is_negligible or is_contracting
            if not (is_safe or _has_descended(loss, fit, update)):
                damping, scales = min(1.0, _DAMPING_FACTOR * damping), [fit.scale]
                continue
            sizes.append(size)
            converged = step.is_solved and (is_negligible or _predict_next_size(sizes) <= tol)
            if damping == _MIN_DAMPING and size < min(_MAX_NEWTON_SIZE, _FAST_RATE * sizes[-2]):
                inverse = step.inverse_hessian
            damping = 1.0 if size > _MAX_NEWTON_SIZE else max(_MIN_DAMPING, damping / 5)
            fit = update
            scales.append(fit.scale)
            if not (converged or fit.is_exact) and (length := _extrapolate_scales(scales)):
                fit = self._evaluate(fit.point.add_step(step.change, length), fit.scale)
                scales, sizes = [fit.scale], [math.inf, math.inf]
        fit.n_iter, fit.converged = n_iter, converged or fit.is_exact
        return fit

    def _evaluate(self, point: LinearPredictor, last_scale: float | None) -> RobustFit:
        residuals = subtract_fit(self._source, point)
        scale = estimate_scale(residuals, last_scale)
        self._first_scale = self._first_scale or scale
        if not self._min_target and scale < _SUSPECT_SCALE_RATIO * self._first_scale:
            # If most of y is zero, the fit vanishes with the scale, and cannot be its measure.
            self._min_target = self._source.map_reduce(_Minimum.from_targets).value
        terms = float(np.einsum("j,j", np.abs(point.coef), self._magnitudes))
        rounding = _ROUNDING * (terms + abs(point.intercept) + self._min_target)
        return RobustFit(point, residuals, scale, rounding)

    def _solve_step(self, loss: RobustLoss, fit: RobustFit, damping: float) -> tuple[Step, float]:
        """The step, and the total weight of its least-squares problem."""
        transform = partial(create_working_rows, loss, fit.scale, damping)
        problem = fit.point, ElasticNetPenalty(), self._options.fit_intercept
        working: DataSource = TransformedSource(fit.residuals, transform)
        if (data := fit.residuals.dataset) is not None:
            working = MemorySource(rows := transform(data))
            if not prefers_newton_gram(rows.X, is_penalized=False, has_l1=False):
                return solve_from_rows(rows, *problem, 0.0), rows.total_weight
        while True:
            summarize = compute_factored_moments if self._is_factored else accumulate_moments
            moments: Moments = working.map_reduce(summarize)
            if step := solve_from_moments(moments, *problem, may_be_last=False):
                return step, moments.total_weight
            self._is_factored = True


def _solve_chord_step(loss: RobustLoss, fit: RobustFit, inverse: InverseHessian) -> Step:
    """A step with an earlier Hessian, which needs only the gradient."""
    origin = fit.point.origin
    scores = fit.residuals.map_reduce(partial(sum_scores, loss, fit.scale, origin))
    change = inverse.apply(scores)
    decrement = max(0.0, float(np.einsum("j,j", change, scores)))
    return Step(LinearPredictor(origin, float(change[-1]), change[:-1]), decrement, inverse)


def _has_descended(loss: RobustLoss, fit: RobustFit, update: RobustFit) -> bool:
    compute_total = partial(sum_terms, loss.compute_loss, fit.scale)
    before, after = (x.residuals.map_reduce(compute_total) for x in (fit, update))
    return bool(after <= before * (1 + _LOSS_RTOL + fit.rounding / fit.scale))


def _predict_next_size(sizes: list[float]) -> float:
    """The size of the next step, at the slower of the last two rates."""
    first, second, third = sizes[-3:]
    return third * max(second / first, third / second) if first < math.inf else math.inf


def _extrapolate_scales(scales: list[float]) -> float:
    """The multiple of the last step that remains, if the scale has a slow, steady rate."""
    if len(scales) < 4 or not (changes := np.diff(scales[-4:])).all():
        return 0.0
    previous, ratio = (changes[1:] / changes[:-1]).tolist()
    is_steady = abs(ratio - previous) < 0.1 * (1 - ratio)
    return ratio / (1 - ratio) if is_steady and abs(ratio) > _MIN_SLOW_RATIO else 0.0


@dataclass(frozen=True)
class _Minimum:
    """The smallest magnitude in y, other than zero."""

    value: float

    @classmethod
    def from_targets(cls, data: Dataset) -> Self:
        return cls(float(np.abs(data.y).min(initial=math.inf, where=data.y != 0)))

    def __add__(self, other: Self) -> Self:
        return self if self.value <= other.value else other
