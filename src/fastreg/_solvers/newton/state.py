"""The state that fits of one loss to one data source share, such as those of a path."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.dense import DenseDesign
from fastreg._design.layout import make_row_major, to_column_major
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource, MemorySource, TransformedSource
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._objective.losses.base import Loss
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import prefers_lbfgs
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.feasible_start import find_feasible_point
from fastreg._solvers.newton.inverse_hessian import InverseHessian
from fastreg._solvers.newton.multinomial.basis import ColumnBasis
from fastreg._solvers.newton.multinomial.passes import expand_as_hessian, expand_as_probabilities
from fastreg._solvers.newton.passes import (
    compute_negative_gradient,
    expand_as_moments,
    expand_as_rows,
    expand_by_level,
)
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.summaries import (
    ColumnSummary,
    TargetSummary,
    summarize_columns,
    summarize_targets,
)
from fastreg._solvers.quadratic.coordinate_descent.solver import CoordinateDescentSolver
from fastreg._solvers.quadratic.row_space import RowSpace

OVERFLOW_MESSAGE = (
    "The likelihood overflows or vanishes before any coefficient is fitted. Check y and offset: an "
    "offset is on the scale of the linear predictor, so pass the logarithm of an exposure."
)


@dataclass(slots=True)
class Iterate:
    point: LinearPredictor
    expansion: Expansion | None = None
    inverse_hessian: InverseHessian | None = None


class SolverState:
    """Data summaries, the form of the expansions, and the warm start for the next fit.

    Objective values are compared with ``scale``, Σ w·loss″ at y's mean. So ``tol`` is a root mean
    square change of the linear predictor, whatever the units: relative to its mean, if it has any.
    """

    warm_start: Iterate | None = None
    uses_rows = False
    """Whether expansions are rows, for solvers without a Gram matrix, instead of moments."""
    eliminates_levels = False
    """Whether moments are ``LevelMoments``, if the design has a large categorical term."""
    is_factored = False
    """Whether moments must be as accurate as QR."""
    is_full_rank = False
    requires_gram = False
    needs_inverse_hessian = False
    """Whether a fit must take a Newton step, whose factor preconditions another fit."""
    row_space: tuple[RowSpace, SolverState] | None = None
    least_squares_moments: Moments | None = None
    information_moments: Moments | None = None
    """Those of the last expansion by Fisher scoring."""
    descent_solver: CoordinateDescentSolver | None = None
    """For a quadratic loss with an L1 penalty. It caches the column moments and the layout."""
    sample_mean_squares: Array | None = None
    """An estimate of ``mean_squares`` from a subsample."""
    basis: ColumnBasis | None = None
    """Of a multinomial Hessian, once its columns are known to need one."""
    _gradient: tuple[LinearPredictor, Array] | None = None
    _shifted_columns: tuple[Array, Any] | None = None

    def __init__(
        self,
        loss: Loss,
        fit_intercept: bool,
        source: DataSource,
        summary: TargetSummary | None = None,
    ) -> None:
        self.fit_intercept, self.source = fit_intercept, source
        summarize = partial(summarize_targets, loss, is_batch=source.dataset is None)
        self.summary = summary = summary or source.map_reduce(summarize)
        self.origin, self.n_columns = summary.origin * fit_intercept, len(summary.origin)
        self._set_loss(loss)
        is_regular = source.dataset is not None and not self.is_target_at_bound
        self.may_use_lbfgs = is_regular and prefers_lbfgs(self.data.X, self.n_outputs)

    def _set_loss(self, loss: Loss) -> None:
        self.loss, self.n_outputs, summary = loss, loss.n_outputs, self.summary
        mean = summary.target_sum / summary.total_weight
        self.null_model = null_model = loss.fit_null_model(mean, summary.n_samples)
        self.is_target_at_bound, curvature = null_model.is_at_bound, null_model.curvature
        self.scale = summary.total_weight * (curvature if self.n_outputs == 1 else curvature.mean())
        self.scale *= null_model.predictor_unit**2

    def replace_loss(self, loss: Loss) -> None:
        """By one with the same saturated loss. The next fit still starts from the last."""
        self._set_loss(loss)
        self._gradient = None
        vars(self).pop("null_point_deviance", None)
        if self.warm_start is not None:
            self.warm_start.expansion = None
        if self.row_space is not None:
            self.row_space[1].replace_loss(loss)

    @property
    def data(self) -> Dataset:
        """The rows, which must be in memory."""
        assert self.source.dataset is not None
        return self.source.dataset

    def with_design(self, design: Design, origin: Array) -> SolverState:
        """A new state for the same targets and other columns."""
        source = MemorySource(replace(self.data, X=design, schema=Schema(len(origin))))
        summary = replace(self.summary, origin=origin)
        return SolverState(self.loss, self.fit_intercept, source, summary)

    def create_null_state(self) -> SolverState:
        """The null model as a fit to one column of ones, which does not read X."""
        source = TransformedSource(self.source, _replace_design_with_ones)
        state = SolverState(self.loss, False, source, replace(self.summary, origin=np.zeros(1)))
        start = np.array([self.null_point.intercept])
        state.null_point = LinearPredictor(state.origin, 0.0, start)
        return state

    def convert_to_column_major(self) -> None:
        if (design := to_column_major(self.data.X)) is not self.data.X:
            self.source = MemorySource(replace(self.data, X=design))

    @cached_property
    def row_major_data(self) -> Dataset:
        """The rows for gradient passes. That of several outputs is as fast on any layout."""
        return (
            self.data if self.n_outputs > 1 else replace(self.data, X=make_row_major(self.data.X))
        )

    def get_shifted_columns(self, origin: Array) -> Any:
        """[X − origin, 1] as a CSC matrix. The last one is cached."""
        if self._shifted_columns is None or self._shifted_columns[0] is not origin:
            ones = sparse.csc_array(np.ones((self.data.n_rows, 1)))
            matrix = sparse.csc_array(self.data.X.to_matrix(), dtype=np.float64)
            if origin.any():
                matrix = matrix - ones @ sparse.csc_array(origin[None])
            self._shifted_columns = origin, sparse.hstack([matrix, ones], format="csc")
        return self._shifted_columns[1]

    @cached_property
    def design_moments(self) -> Moments:
        """Factored, with the sample weights."""
        return self.source.map_reduce(compute_factored_moments)

    @cached_property
    def columns(self) -> ColumnSummary:
        return self.source.map_reduce(summarize_columns)

    @cached_property
    def mean_squares(self) -> Array:
        """Of each column, about its mean if there is an intercept."""
        columns = self.columns
        return columns.variance if self.fit_intercept else columns.variance + columns.mean**2

    @cached_property
    def null_point(self) -> LinearPredictor:
        """The null model. With an offset, its intercept may be only an estimate."""
        intercept, summary = self.null_model.predictor, self.summary
        if summary.offset_sum is not None:
            term_mean = summary.offset_sum / summary.total_weight
            intercept = self.loss.estimate_intercept(self.null_model.mean, term_mean)
            if not math.isfinite(intercept):
                raise ValueError(OVERFLOW_MESSAGE)
        coef = np.zeros(self.n_columns if self.n_outputs == 1 else (self.n_columns, self.n_outputs))
        point = LinearPredictor(self.origin, self.fit_intercept * intercept, coef)
        if self.loss.is_restricted and not (self.fit_intercept and summary.offset_sum is None):
            target = self.null_model.predictor
            return find_feasible_point(self.loss, self.source, point, target, self.fit_intercept)
        return point

    @cached_property
    def null_point_deviance(self) -> float:
        loss, summary, intercept = self.loss, self.summary, self.null_point.intercept
        if loss.is_linear_in_y and summary.offset_sum is None:
            value = loss.compute_mean_loss(summary.target_sum / summary.total_weight, intercept)
            return self.convert_to_deviance(summary.total_weight * value)
        point = LinearPredictor(np.zeros(1), intercept, np.zeros(1))
        return self.convert_to_deviance(self.source.map_reduce(partial(_sum_loss, loss, point)))

    def get_start_point(self) -> LinearPredictor:
        return self.warm_start.point if self.warm_start else self.null_point

    def convert_to_deviance(self, loss_value: float) -> float:
        return max(2 * float(loss_value - self.summary.saturated_loss), 0.0)

    def compute_negative_gradient(self, point: LinearPredictor) -> Array:
        """Of the loss in coef. The last one is cached, for the next fit of a path."""
        if self._gradient is None or self._gradient[0] is not point:
            self._gradient = point, compute_negative_gradient(self.loss, point, self.data)[1][:-1]
        return self._gradient[1]

    def expand(self, point: LinearPredictor, loss: Loss | None = None) -> Expansion:
        if self.n_outputs > 1:
            if self.uses_rows:
                return expand_as_probabilities(point, self.data)
            transform = None if self.basis is None else self.basis.transform
            return self.source.map_reduce(partial(expand_as_hessian, point, transform))
        loss = loss or self.loss
        if self.uses_rows:
            return expand_as_rows(loss, point, self.data)
        function = expand_by_level if self.eliminates_levels else expand_as_moments
        expand = partial(function, loss, point, self.is_factored)
        expansion = self.source.map_reduce(expand)
        if loss is not self.loss:
            self.information_moments = expansion.moments
        if self.is_full_rank and expansion.moments is not None:
            # As separated rows lose their weight, float32 rounding would resemble a dependence.
            expansion.moments.precision = np.minimum(expansion.moments.precision, EPS)
        return expansion


def _sum_loss(loss: Loss, point: LinearPredictor, data: Dataset) -> float:
    """At a constant predictor. y stands in for X, as a column that the fused pass can read."""
    return compute_negative_gradient(loss, point, replace(data, X=DenseDesign(data.y)))[0]


def _replace_design_with_ones(data: Dataset) -> Dataset:
    return replace(data, X=DenseDesign(np.broadcast_to(1.0, (data.n_rows, 1))))
