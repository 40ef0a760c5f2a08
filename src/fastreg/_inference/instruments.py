"""The covariances of both stages of two-stage least squares, from one pass over the rows.

Every covariance and diagnostic test is a sandwich of some residuals, along some directions of the
ordered factor. So all scores are summed in the whitened coordinates of all columns, and projected.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from fastreg._design.composite import CompositeDesign
from fastreg._design.dense import DenseDesign
from fastreg._inference.absorbed_scores import sum_run_scores
from fastreg._inference.inference import Inference
from fastreg._inference.instrument_tests import Hypotheses, InstrumentTests, compute_rotation
from fastreg._inference.sandwich import ScoreProducts, finish_covariance, sum_scores
from fastreg._inference.score_sums import LinearScorer
from fastreg._inference.whitening import Whitening
from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource, TransformedSource
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import limit_blas_threads
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.absorption import RunSource
from fastreg._solvers.two_stage import Stage, TwoStageResult


class CovarianceRequest(NamedTuple):
    """A robust covariance, and the rows that it reads."""

    source: DataSource
    cov_type: str
    max_lag: int | None
    nested_parameter_count: int


def infer_two_stage(
    result: TwoStageResult,
    second: Inference,
    firsts: list[Inference],
    request: CovarianceRequest | None,
) -> tuple[Inference, list[Inference], InstrumentTests]:
    """Each stage's inference under the requested covariance, from its classical one."""
    with limit_blas_threads(len(result.factor.coordinates) ** 3):
        hypotheses = Hypotheses(result)
    if request is None or not second.whitening.n_parameters:
        return second, firsts, hypotheses.compute_tests(second, firsts, 0)

    whitening, tested = _create_full_whitening(result, second), list(hypotheses)
    create_residuals = partial(_Residuals.create, result, whitening.shift)
    residuals = create_residuals(np.column_stack([x.residual_map for x in tested]))
    source, cov_type, max_lag, nested_count = request
    full = replace(second, whitening=whitening)
    if isinstance(source, RunSource):
        products = sum_run_scores(source, whitening, residuals.matrix)
    else:
        products = sum_scores(full, cov_type, source, residuals, max_lag, len(tested))
    for hypothesis, meat in zip(tested, products.meat, strict=True):
        hypothesis.meat = meat

    def finish_stage(inference: Inference, stage: Stage, meats: list[Array]) -> Inference:
        first_residuals = None
        if stage is result.second_stage:
            first_residuals = create_residuals(result.first_stage_residual_map)
        transform = partial(
            _create_stage_data, stage.columns, create_residuals(stage.residual_map), first_residuals
        )
        rotated = _rotate_products(products, meats, result, inference, stage)
        stage_source = _StageSource(source, transform)
        return finish_covariance(inference, rotated, stage_source, _weight_targets, nested_count)

    second = finish_stage(
        second, result.second_stage, [x.meat for x in hypotheses.overidentification]
    )
    firsts = [
        finish_stage(inference, stage, [x.meat])
        for inference, stage, x in zip(
            firsts, result.first_stages, hypotheses.first_stage, strict=True
        )
    ]
    return second, firsts, hypotheses.compute_tests(second, firsts, nested_count)


def _create_full_whitening(result: TwoStageResult, second: Inference) -> Whitening:
    """The whitening of all columns of X, whose coordinates are those of the ordered factor."""
    moments, p = result.moments, result.moments.n_columns
    return replace(
        second.whitening,
        origin=moments.origin[:p],
        mean_remainder=moments.offset[:p],
        sums_of_squares=moments.squares[:p],
        precision=moments.precision[:p],
        basis_columns=result.factor.basis,
        r_factor=result.factor.r_factor,
        null_space=None,
    )


def _rotate_products(
    products: ScoreProducts,
    meats: list[Array],
    result: TwoStageResult,
    inference: Inference,
    stage: Stage,
) -> ScoreProducts:
    rotation = compute_rotation(result, inference.whitening, stage)
    if inference.whitening.has_intercept:
        rotation = block_diag(rotation, 1.0)
    return replace(
        products, meat=np.array([matmul(rotation.T, matmul(x, rotation)) for x in meats])
    )


@dataclass(frozen=True)
class _Residuals(LinearScorer):
    """([X y] − shift) @ matrix + constant."""

    matrix: Array
    shift: Array
    constant: Array
    column_count: int

    @staticmethod
    def create(result: TwoStageResult, column_shift: Array, matrix: Array) -> _Residuals:
        origin, offset = result.moments.origin, result.moments.offset
        shift = np.append(column_shift, origin[len(column_shift) :])
        constant = -np.einsum("j,jk", (origin - shift) + offset, matrix)
        return _Residuals(matrix, shift, constant, len(column_shift))

    def evaluate(self, data: Dataset) -> Array:
        return data.joined.dot(self.matrix, self.shift, self.constant)

    @property
    def coef(self) -> Array:
        return -np.vstack([self.matrix[: self.column_count], self.constant]).T.copy()

    def copy_targets(self, data: Dataset) -> Array:
        p = self.column_count
        return np.einsum("kt,ik->ti", self.matrix[p:], data.y - self.shift[p:], order="C")

    def __call__(self, data: Dataset) -> tuple[Array, Array | None]:
        scores = self.evaluate(data)
        if data.weights is not None:
            scores *= data.weights[:, None]
        return scores, data.weights


def _create_stage_data(
    columns: Array, residuals: _Residuals, first_residuals: _Residuals | None, data: Dataset
) -> Dataset:
    """The columns that a stage factors, with its residuals as y."""
    design = data.X.select_columns(columns)
    if first_residuals is not None:
        errors = first_residuals.evaluate(data)
        exogenous, endogenous = np.split(columns, [len(columns) - errors.shape[1]])
        parts = [data.X.select_columns(exogenous)] if len(exogenous) else []
        projected = data.X.select_columns(endogenous).to_dense() - errors
        design = CompositeDesign([*parts, DenseDesign(projected)])
    return replace(data, X=design, y=residuals.evaluate(data))


def _weight_targets(data: Dataset) -> tuple[Array, Array | None]:
    return data.y * (1.0 if data.weights is None else data.weights[:, None]), data.weights


class _StageSource(TransformedSource):
    """Transformed only on demand, since a covariance that is not singular never reads it."""

    @cached_property
    def dataset(self) -> Dataset | None:  # type: ignore[override]
        data = self._source.dataset
        return None if data is None else self._transform(data)

    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        return super().map_reduce(function) if self.dataset is None else function(self.dataset)
