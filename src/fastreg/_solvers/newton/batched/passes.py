"""Passes that serve a batch of fits, each of which counts the rows in its own way.

``Dataset.extras[COUNTS]`` has a column for each fit: how often it includes each row. Parameters
have shape (fits, K, columns + 1), with the intercept last.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastreg._design.cross_products import compute_cross_products
from fastreg._design.reduction import sum_partial_results
from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource, MemorySource
from fastreg._kernels.batched_fits import BatchedLoss, mirror_products
from fastreg._objective.losses.base import Loss
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import CLASS_WORK
from fastreg._solvers.newton.multinomial.passes import expand_as_hessian, multiply_transposed
from fastreg._solvers.newton.passes import LOSS_ROW_WORK, compute_working_values, sum_fused_products
from fastreg._solvers.newton.predictor import LinearPredictor

COUNTS = "fit_counts"


def select_fit_rows(source: DataSource, fit: int) -> DataSource:
    """The rows that one fit includes."""
    if source.dataset is not None:
        return MemorySource(_take_fit_rows(source.dataset, fit))
    return _FitSource(source, fit)


def _take_fit_rows(data: Dataset, fit: int) -> Dataset:
    extras = data.extras.copy()
    counts, data = extras.pop(COUNTS)[:, fit], replace(data, extras=extras)
    return data if (counts == 1).all() else data.take(np.repeat(np.arange(len(counts)), counts))


@dataclass
class _OptionalSum:
    value: Any = None

    def __add__(self, other: _OptionalSum) -> _OptionalSum:
        if self.value is None or other.value is None:
            return other if self.value is None else self
        return _OptionalSum(self.value + other.value)


class _FitSource(DataSource):
    def __init__(self, source: DataSource, fit: int) -> None:
        self._source, self._fit = source, fit

    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        fit = self._fit  # a Dask task must not refer to the source

        def apply_function(data: Dataset) -> _OptionalSum:
            rows = _take_fit_rows(data, fit)
            return _OptionalSum(function(rows) if rows.n_rows else None)

        return self._source.map_reduce(apply_function).value


def create_predictor(origin: Array, parameters: Array) -> LinearPredictor:
    """From the K × (columns + 1) parameters of one fit."""
    if len(parameters) > 1:
        return LinearPredictor(origin, parameters[:, -1].copy(), parameters[:, :-1].T.copy())
    return LinearPredictor(origin, float(parameters[0, -1]), parameters[0, :-1].copy())


def _create_kernel(loss: Loss, data: Dataset) -> BatchedLoss:
    rows = data.y[:, 0], data.weights, data.extras.get("offset"), data.extras[COUNTS]
    return BatchedLoss(loss.create_kernel(None, None), loss.n_outputs, *rows)


def compute_scores(loss: Loss, origin: Array, parameters: Array, data: Dataset) -> Array:
    """Minus the derivative of each row's weighted loss, in each predictor of each fit."""
    columns = parameters.reshape(-1, parameters.shape[2]).T
    values = data.X.dot(columns[:-1], origin, columns[-1].copy())
    parallel_ranges(
        lambda start, stop: _create_kernel(loss, data).write_scores(values, start, stop),
        len(values),
        CLASS_WORK * values.shape[1],
    )
    return values


def compute_negative_gradients(
    loss: Loss, origin: Array, parameters: Array, data: Dataset
) -> Array:
    """Of each fit's loss, in the shape of ``parameters``."""
    design, (fit_count, n_outputs, size) = data.X, parameters.shape
    if design.access != "blocks":
        scores = compute_scores(loss, origin, parameters, data)
        return multiply_transposed(design, origin, scores).T.reshape(parameters.shape)
    padded = np.zeros((size, fit_count * n_outputs + 1))
    padded[:, :-1] = parameters.reshape(-1, size).T

    def sum_range(start: int, stop: int) -> Array:
        kernel = _create_kernel(loss, data)
        return kernel.sum_negative_gradients(design.rows, origin, padded, start, stop)

    work = design.row_work + fit_count * n_outputs * (2 * size + CLASS_WORK)
    sums = parallel_ranges(sum_range, data.n_rows, work)
    return sum_partial_results(sums).reshape(parameters.shape)


def _compute_hessian(loss: Loss, point: LinearPredictor, data: Dataset) -> Array:
    """In one fit's flattened parameters. It is not finite where the loss overflows."""
    size = loss.n_outputs * (len(point.origin) + 1)
    if not data.n_rows:
        return np.zeros((size, size))
    if loss.n_outputs > 1:
        hessian = expand_as_hessian(point, None, data).hessian
        return np.full((size, size), np.nan) if hessian is None else hessian.reshape(size, size)
    if data.X.access == "blocks":
        shift = np.append(point.origin, 0.0)
        upper = sum_fused_products(loss, point.coef, point.intercept, shift, data)[2]
    else:
        weights = compute_working_values(loss, point, data)[2]
        with np.errstate(invalid="ignore"):
            upper = compute_cross_products(data.X, point.origin, weights)
    return mirror_products(upper, size)


def compute_fit_hessian(
    loss: Loss, point: LinearPredictor, fit: int, columns: Array, data: Dataset
) -> Array:
    """Of one fit, in some columns. ``point`` has only those."""
    weights = data.extras[COUNTS][:, fit] * (1.0 if data.weights is None else data.weights)
    design = data.X if len(columns) == data.X.shape[1] else data.X.select_columns(columns)
    return _compute_hessian(loss, point, replace(data, X=design, weights=weights))


def compute_fold_hessians(loss: Loss, point: LinearPredictor, data: Dataset) -> Array:
    """The Hessians at one point of all the rows, and of the training rows of a partition's folds.

    Fit 0 must include every row, and each row must be held out from exactly one other fit.
    """
    labels, fit_count = data.extras[COUNTS].argmin(axis=1), data.extras[COUNTS].shape[1]
    data = replace(data, extras={k: x for k, x in data.extras.items() if k == "offset"})
    compute = partial(_compute_hessian, loss, point)

    def compute_range(start: int, stop: int) -> list[Array]:
        return [compute(data.take(np.flatnonzero(labels == k))) for k in range(start, stop)]

    row_work = data.X.row_work + loss.n_outputs**2 * data.X.gram_row_work + LOSS_ROW_WORK
    ranges = parallel_ranges(compute_range, fit_count, row_work * data.n_rows / fit_count)
    parts = np.array([hessian for hessians in ranges for hessian in hessians])
    # Subtracting a fold from the total would leave rounding error in a column that only it has.
    hessians = np.zeros(parts.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        np.cumsum(parts[:-1], axis=0, out=hessians[1:])
        hessians[-2::-1] += np.cumsum(parts[:0:-1], axis=0)
    return hessians


def add_counts(data: Dataset, counts: Array) -> Dataset:
    """``counts`` has one byte for each row and fit."""
    return replace(data, extras=data.extras | {COUNTS: counts.view(np.uint8)})


def count_every_row(data: Dataset) -> Dataset:
    """The rows, for a batch of one fit."""
    return add_counts(data, np.ones((data.n_rows, 1), np.uint8))
