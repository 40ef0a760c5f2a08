"""The contract of a design matrix, with a default for each operation that reads packed blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fastreg._design.reduction import parallel_sum, sum_partial_results
from fastreg._kernels.columns import ColumnSums
from fastreg._kernels.products import multiply, multiply_transposed
from fastreg._kernels.rows import Rows
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import (
    READ_COST,
    iter_chunks,
    limit_blas_threads,
    parallel_map,
    parallel_ranges,
    partition_range,
)
from fastreg._runtime.types import EPS, Array, RowIndexer

type Access = Literal["blocks", "rows", "columns"]
type ColumnReducer = Callable[[ColumnSums, int, int], Array]

MIN_RETAINED_FRACTION = 1e-3
"""Centering may cancel all but this fraction of a sum of squares."""

_MAX_STREAMED_VECTORS = 8  # packing blocks for BLAS is faster for more


class Design(ABC):
    """An n × p matrix that kernels can read. A new storage subclasses ``BlockDesign``."""

    shape: tuple[int, int]
    precision: float | Array = EPS
    """The relative rounding error of the stored values: one number, or one per column."""
    access: Access = "blocks"
    """The fastest traversal: packed dense blocks, or the non-zeros of each row or column."""

    @property
    @abstractmethod
    def rows(self) -> Rows:
        """The row source that packs blocks of this matrix."""

    @abstractmethod
    def take(self, indexer: RowIndexer) -> Design:
        """The rows of a slice or an integer index. Dense storage is not copied."""

    @abstractmethod
    def select_columns(self, columns: Array) -> Design:
        """One or more distinct columns, by integer index. Dense storage is not copied."""

    @property
    def row_work(self) -> float:
        """The work of reading one row, in the thread pool's units."""
        return READ_COST * self.shape[1]

    @property
    def row_value_count(self) -> float:
        """The mean number of values that a product reads in one row."""
        return self.shape[1]

    @property
    def gram_row_work(self) -> float:
        """The work of one row's cross-products, without that of reading it."""
        width = self.shape[1] if self.access == "blocks" else self.row_work / READ_COST
        return width * width / 2

    @property
    def dense_value_count(self) -> int:
        """The size of the dense array that ``materialize`` gives: 0 if it gives none."""
        return self.shape[0] * self.shape[1] if self.access == "blocks" else 0

    @property
    def take_row_work(self) -> float:
        """The work of ``take`` for each row: 0 if it gives a view."""
        return 0 if self.access == "blocks" else self.row_work

    def dot(self, coef: Array, origin: Array | None = None, constant: Array | None = None) -> Array:
        """``(X - origin) @ coef + constant``, for a p × k matrix ``coef``."""
        (n, p), k, rows = self.shape, coef.shape[1], self.rows
        if not p:  # as for the formula y ~ 1
            return np.full((n, k), 0.0 if constant is None else constant)
        out, coef = np.empty((n, k)), np.ascontiguousarray(coef)
        shift = np.zeros(p) if origin is None else origin
        intercept = np.zeros(k) if constant is None else constant
        with limit_blas_threads(n * p * k):
            parallel_ranges(
                lambda start, stop: multiply(rows, shift, coef, intercept, out, start, stop),
                n,
                self.row_work + p * k,
            )
        return out

    def add_dot(self, out: Array, coef: Array, origin: Array | None) -> None:
        """``out += (X - origin) @ coef``, for a C-ordered ``out``."""
        sum_partial_results([out, self.dot(coef, origin)])

    def transposed_dot(self, values: Array, origin: Array | None = None) -> Array:
        """``(X - origin).T @ values``, for an n × k matrix ``values``."""
        (n, p), k = self.shape, values.shape[1]
        if not p:
            return np.empty((0, k))
        shift = np.zeros(p) if origin is None else origin
        if k <= _MAX_STREAMED_VECTORS * (2 if p > n else 1):  # wide blocks leave the cache
            vectors = np.ascontiguousarray(values.T)
            return self.reduce_columns(
                lambda sums, *rows: sums.compute_products(vectors, *rows), k, shift
            ).T
        rows, values = self.rows, np.ascontiguousarray(values)
        with limit_blas_threads(n * p * k):
            return parallel_sum(
                lambda *arguments: multiply_transposed(rows, shift, values, *arguments),
                (p, k),
                n,
                self.row_work + p * k,
            )

    def normal_dot(self, vector: Array, origin: Array | None, weights: Array | None) -> Array:
        """``(X - origin).T @ (weights * ((X - origin) @ vector))``."""
        values = self.dot(vector[:, None], origin)
        if weights is not None:
            values *= weights[:, None]
        return self.transposed_dot(values, origin)[:, 0]

    def compute_column_moments(self, y: Array, weights: Array | None, total: float) -> Array:
        """Three rows, for the columns of [X y]: the covariance with y, the mean and the variance.

        ``total`` is the sum of the weights.
        """
        # About one of its own values, a constant column is exactly zero.
        row = 0 if weights is None else int(weights.argmax())
        origin = np.append(self.rows.read(row, row + 1, np.zeros(self.shape[1])), y[row])
        for _ in range(2):  # again, about the mean, if that row was too far from it
            moments = self._sum_moments(y, weights, origin)
            moments /= total
            has_cancelled = center_column_moments(moments)
            moments[1] += origin
            if not has_cancelled.any():
                break
            origin = moments[1]
        return moments

    def _sum_moments(self, y: Array, weights: Array | None, origin: Array) -> Array:
        return self.reduce_columns(
            lambda sums, *rows: sums.compute_moments(y, origin[-1], weights, *rows), 3, origin[:-1]
        )

    def reduce_columns(
        self, reducer: ColumnReducer, sum_count: int, origin: Array, index: Array | None = None
    ) -> Array:
        """The total of ``reducer`` over all rows or those in ``index``: sum_count rows of sums."""
        n, rows = self.shape[0] if index is None else len(index), self.rows
        work = self.row_work + sum_count * len(origin)

        def sum_partition(partition: tuple[int, int]) -> Array:
            sums = ColumnSums(rows, index, origin)
            chunks = iter_chunks(*partition, work, 8)
            total = reducer(sums, *next(chunks, partition))
            for chunk in chunks:
                sum_partial_results([total, reducer(sums, *chunk)])
            return total

        return sum_partial_results(parallel_map(sum_partition, partition_range(n, work)))

    def split_columns(self, is_packed: Array) -> tuple[Array, list[Rows], list[Any]]:
        """Separate the columns that stay sparse from those that are read in blocks.

        Columns in the mask ``is_packed`` may not stay sparse. Returns the mask of the columns that
        do, the row sources of the others, and the designs of the sparse ones, in column order.
        """
        return np.zeros(self.shape[1], bool), [self.rows], []

    def get_column_precision(self, columns: Array) -> Array:
        return np.broadcast_to(self.precision, self.shape[1])[columns]

    def to_dense(self) -> Array:
        """The matrix as a float32 or float64 array, which may be the user's own: read only."""
        return self.copy_shifted(np.zeros(self.shape[1]))

    def copy_shifted(self, shift: Array) -> Array:
        """``X - shift`` as a new array in Fortran order."""
        n, p = self.shape
        require_memory(n * p, f"A dense {n:,} × {p:,} matrix", "Use fewer rows or columns.")
        out, rows = np.empty((n, p), order="F"), self.rows
        parallel_ranges(
            lambda a, b: rows.read(a, b, shift, out[a:b]), n, self.row_work + READ_COST * p
        )
        return out

    def to_matrix(self) -> Any:
        """Like ``to_dense``, but a design with sparse columns gives a CSR or CSC matrix."""
        return self.to_dense()

    def find_non_finite(self) -> tuple[Array, Array, Array]:
        """The rows, columns and values of NaN and infinity."""
        multipliers = np.full((self.shape[1], 1), 2.0**-64)  # no sum of finite values can overflow
        candidates = np.flatnonzero(~np.isfinite(self.dot(multipliers)))
        if not candidates.size:
            return candidates, candidates, np.empty(0)
        values = self.take(candidates).to_dense()
        rows, columns = np.nonzero(~np.isfinite(values))
        return candidates[rows], columns, values[rows, columns]


def center_column_moments(moments: Array) -> Array:
    """Center means of products and squares in place. Returns the mask of columns that cancel."""
    products, mean, squares = moments
    min_variance = MIN_RETAINED_FRACTION * squares
    products -= mean * mean[-1]
    squares -= mean * mean
    np.maximum(squares, 0, out=squares)
    return squares < min_variance


def compute_scales(mean: Array, variance: Array, constant_scale: float = 0.0) -> Array:
    """Standard deviations, with ``constant_scale`` for a column that is constant up to rounding."""
    deviation = np.sqrt(variance)
    return np.where(deviation > EPS * np.abs(mean), deviation, constant_scale)
