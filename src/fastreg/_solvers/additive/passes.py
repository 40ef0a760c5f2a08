"""The passes over an additive model's rows. Each result adds up over batches."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastreg._design.additive.design import AdditiveDesign, AdditiveInputs, compute_input_ranges
from fastreg._design.dense import DenseDesign
from fastreg._io.additive import AdditiveBasis
from fastreg._io.dataset import Dataset
from fastreg._kernels.moments import center_cross_products, choose_shift
from fastreg._moments.moments import create_moments
from fastreg._objective.losses.base import Family, Loss
from fastreg._runtime.types import Array
from fastreg._solvers.newton.expansion import MAX_LOSS, Expansion
from fastreg._solvers.newton.passes import compute_working_values
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.summaries import TargetSummary, summarize_targets

_MAX_SAMPLE_ROWS = 8192


@dataclass
class RowSample:
    """A copy of every ``stride``-th row, from which the basis dimensions are checked."""

    inputs: AdditiveInputs
    values: Array
    """Three rows: y, the weights and the offset."""
    stride: int

    @staticmethod
    def from_data(data: Dataset, inputs: AdditiveInputs) -> RowSample:
        stride = 1 << ((data.n_rows - 1) // _MAX_SAMPLE_ROWS).bit_length()
        inputs = inputs.take(np.arange(0, data.n_rows, stride)) if stride > 1 else inputs
        numeric = inputs.numeric.copy_shifted(np.zeros(inputs.numeric.shape[1]))
        values = np.zeros((3, len(numeric)))
        values[0] = data.y[::stride, 0]
        values[1] = 1 if data.weights is None else data.weights[::stride]
        if (offset := data.extras.get("offset")) is not None:
            values[2] = offset[::stride]
        return RowSample(replace(inputs, numeric=DenseDesign(numeric)), values, stride)

    def __add__(self, other: RowSample) -> RowSample:
        stride = max(self.stride, other.stride)
        if sum(x.values.shape[1] * x.stride for x in (self, other)) > stride * _MAX_SAMPLE_ROWS:
            stride *= 2
        pairs = [(x, slice(None, None, stride // x.stride)) for x in (self, other)]
        numeric = np.vstack([x.inputs.numeric.to_dense()[rows] for x, rows in pairs])
        codes = np.hstack([x.inputs.codes[:, rows] for x, rows in pairs])
        inputs = replace(self.inputs, numeric=DenseDesign(numeric), codes=codes)
        return RowSample(inputs, np.hstack([x.values[:, rows] for x, rows in pairs]), stride)


@dataclass
class InitialExpansion:
    """The expansion about a constant predictor, and what else only one pass needs to collect."""

    expansion: Expansion
    spline_sums: Array
    sample: RowSample

    def __add__(self, other: InitialExpansion) -> InitialExpansion:
        return InitialExpansion(
            self.expansion + other.expansion,
            self.spline_sums + other.spline_sums,
            self.sample + other.sample,
        )


@dataclass
class Survey:
    """The result of a fit's first pass."""

    summary: TargetSummary
    ranges: Array
    """Of ``compute_input_ranges``."""
    initial: InitialExpansion | None

    def __add__(self, other: Survey) -> Survey:
        (low, high), (other_low, other_high) = self.ranges, other.ranges
        return Survey(
            self.summary + other.summary,
            np.array([np.minimum(low, other_low), np.maximum(high, other_high)]),
            self.initial and other.initial and self.initial + other.initial,
        )


def survey_rows(family: Family, spline_count: int | None, data: Dataset) -> Survey:
    """With a ``spline_count``, this is a least-squares fit's only pass, as its bounds are known."""
    summary, ranges = summarize_targets(family, data), compute_input_ranges(data.X)
    if not np.isfinite(ranges).all() or (ranges[1] / 4 - ranges[0] / 4 > MAX_LOSS**2).any():
        data.raise_non_finite()
    if spline_count is None:
        return Survey(summary, ranges, None)
    basis = AdditiveBasis(data.schema, spline_count, ranges)
    return Survey(summary, ranges, expand_initially(basis, family, 0.0, data))


def expand_initially(
    basis: AdditiveBasis, loss: Loss, intercept: float, data: Dataset
) -> InitialExpansion:
    design, zeros = basis.create_design(data.X), np.zeros(1)
    if loss.is_quadratic:
        residuals = data.y[:, 0]
        if (offset := data.extras.get("offset")) is not None:
            residuals = residuals - offset
        totals, weights = Expansion(0.0), data.weights
    else:
        constant = replace(data, X=DenseDesign(np.broadcast_to(0.0, (data.n_rows, 1))))
        point = LinearPredictor(zeros, intercept, zeros)
        totals, residuals, weights = compute_working_values(loss, point, constant)
    design.precision = design.compute_precision()
    expansion, spline_sums = _accumulate(design, data, totals, residuals, weights, True)
    return InitialExpansion(expansion, spline_sums, RowSample.from_data(data, design.inputs))


def expand_at(basis: AdditiveBasis, loss: Loss, point: LinearPredictor, data: Dataset) -> Expansion:
    """``point`` has a coefficient for each column of the additive design."""
    design = basis.create_design(data.X)
    working_values = compute_working_values(loss, point, replace(data, X=design))
    return _accumulate(design, data, *working_values, False)[0]


def predict_rows(basis: AdditiveBasis, point: LinearPredictor, data: Dataset) -> Array:
    return point.predict_with_offset(replace(data, X=basis.create_design(data.X)))


def _accumulate(
    design: AdditiveDesign,
    data: Dataset,
    totals: Expansion,
    residuals: Array,
    weights: Array | None,
    sums_splines: bool,
) -> tuple[Expansion, Array]:
    if not abs(totals.loss) < MAX_LOSS:
        return Expansion(math.inf), np.zeros(design.shape[1])
    y_shift = float(choose_shift(DenseDesign(residuals[:, None]).rows, weights)[0][0])
    sums, shift, spline_sums = design.compute_cross_products(
        residuals, y_shift, weights, sums_splines
    )
    if math.isnan(center_cross_products(sums)[0]):
        data.raise_non_finite()
    expanded = replace(data, X=design)
    moments = create_moments(expanded, shift, sums[-1, :-1].copy(), sums[:-1, :-1], False)
    moments.total_weight = float(sums[-1, -1])
    return replace(totals, moments=moments), spline_sums
