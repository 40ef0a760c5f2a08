"""Passes over the residuals of one fit: sums, and the weighted problem of a step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from operator import add

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource, MemorySource, TransformedSource
from fastreg._objective.losses.robust import RobustLoss
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.newton.predictor import LinearPredictor

BLOCK_ROWS = 32_768
"""NumPy's temporaries for this many rows stay in the cache."""

_ROW_WORK = 100
_MIN_WEIGHT = 1e-30  # rows must have positive weight


def subtract_fit(source: DataSource, point: LinearPredictor) -> DataSource:
    """The rows, with their residuals as y. Those of a stream are computed again in each pass."""
    transform = partial(_subtract_predictor, point)
    if source.dataset is None:
        return TransformedSource(source, transform)
    return MemorySource(transform(source.dataset))


def _subtract_predictor(point: LinearPredictor, data: Dataset) -> Dataset:
    values = point.predict(data.X)
    map_blocks(
        lambda rows: np.subtract(data.y[rows, 0], values[rows], out=values[rows]), len(values)
    )
    return replace(data, y=values[:, None])


def map_blocks[Result](function: Callable[[slice], Result], row_count: int) -> list[Result]:
    """``function`` of each block of rows, in their order, on all threads."""
    if row_count <= BLOCK_ROWS:
        return [function(slice(row_count))]

    def map_range(start: int, stop: int) -> list[Result]:
        starts = range(start, stop, BLOCK_ROWS)
        return [function(slice(first, min(first + BLOCK_ROWS, stop))) for first in starts]

    return list(chain.from_iterable(parallel_ranges(map_range, row_count, _ROW_WORK)))


def sum_terms(compute_terms: Callable[[Array], Array], scale: float, data: Dataset) -> Array:
    """Σ w·compute_terms(y / scale), along the last axis of the terms."""

    def sum_block(rows: slice) -> Array:
        terms = compute_terms(data.y[rows, 0] / scale)
        if data.weights is None:
            return terms.sum(axis=-1)
        return np.einsum("...i,i", terms, data.weights[rows])

    return reduce(add, map_blocks(sum_block, data.n_rows))


def compute_scores(loss: RobustLoss, scale: float, data: Dataset) -> tuple[Array, Array | None]:
    """Each row's w·ψ(y / scale)·scale, and w: a ``Scorer`` for sandwich covariances."""
    scores = np.empty(data.n_rows)

    def fill_block(rows: slice) -> None:
        residuals = data.y[rows, 0]
        np.multiply(residuals, loss.compute_weights(residuals / scale), out=scores[rows])
        if data.weights is not None:
            scores[rows] *= data.weights[rows]

    map_blocks(fill_block, data.n_rows)
    return scores[:, None], data.weights


def sum_scores(loss: RobustLoss, scale: float, origin: Array, data: Dataset) -> Array:
    """Σ score·[x − origin, 1], which is zero at a solution."""
    scores, _ = compute_scores(loss, scale, data)
    return np.append(data.X.transposed_dot(scores, origin), scores.sum())


def create_working_rows(loss: RobustLoss, scale: float, damping: float, data: Dataset) -> Dataset:
    """The least-squares problem whose solution is a step from the residuals ``data.y``.

    A ``damping`` of 1 gives the step of iteratively reweighted least squares, and 0 Newton's.
    """
    targets, weights = np.empty((2, data.n_rows))

    def fill_block(rows: slice) -> None:
        residuals = data.y[rows, 0]
        u = residuals / scale
        ratios, working = loss.compute_weights(u), weights[rows]
        np.maximum(loss.compute_curvature(u), damping * ratios + _MIN_WEIGHT, out=working)
        np.divide(np.multiply(residuals, ratios, out=ratios), working, out=targets[rows])
        if data.weights is not None:
            working *= data.weights[rows]

    map_blocks(fill_block, data.n_rows)
    return replace(data, y=targets[:, None], weights=weights)
