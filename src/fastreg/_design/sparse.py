"""Compressed sparse row (CSR) and column (CSC) matrices."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastreg._design.base import Design, center_column_moments
from fastreg._design.dense import DenseDesign
from fastreg._design.reduction import parallel_sum, sum_partial_results
from fastreg._design.subsets import ColumnSubsetDesign
from fastreg._kernels.rows import Rows, SparseRows
from fastreg._kernels.sparse import (
    add_column_sums,
    add_normal_product,
    gather_product,
    scatter_product,
)
from fastreg._runtime.threads import READ_COST, parallel_ranges
from fastreg._runtime.types import EPS, Array, RowIndexer

ENTRY_WORK = 3 * READ_COST
"""The work of reading one stored entry through its index."""


class CompressedDesign(Design):
    """A design that stores only its non-zero entries."""

    @property
    @abstractmethod
    def csr(self) -> Any:
        """The matrix in CSR format."""

    @abstractmethod
    def _sum_columns(self, values: Array, weights: Array | None) -> Array:
        """A row for each column x: Σ x·values, Σ w·x and Σ w·x²."""

    @property
    def row_work(self) -> float:
        return ENTRY_WORK * (1 + self.row_value_count)

    def compute_column_moments(self, y: Array, weights: Array | None, total: float) -> Array:
        y_moments = DenseDesign(y[:, None]).compute_column_moments(y, weights, total)[:, 1:]
        values = y - y_moments[1] if weights is None else (y - y_moments[1]) * weights
        moments = np.empty((3, self.shape[1] + 1))
        np.divide(self._sum_columns(values, weights).T, total, out=moments[:, :-1])
        moments[:, -1] = 0, values.sum() / total, 1
        # A column that cancels is far from zero in nearly every row, so it is read in blocks.
        full = np.flatnonzero(center_column_moments(moments)[:-1])
        if full.size:
            packed = ColumnSubsetDesign(self.select_columns(full), np.arange(full.size))
            moments[:, full] = packed.compute_column_moments(y, weights, total)[:, :-1]
        moments[:, -1:] = y_moments
        return moments

    def split_columns(self, is_packed: Array) -> tuple[Array, list[Rows], list[Any]]:
        if not is_packed.any():
            return ~is_packed, [], [self]
        if is_packed.all():
            return super().split_columns(is_packed)
        packed, rest = (self.select_columns(np.flatnonzero(x)) for x in (is_packed, ~is_packed))
        return ~is_packed, [packed.rows], [rest]


class SparseDesign(CompressedDesign):
    """A float64 CSR or CSC matrix with sorted indices and no duplicates."""

    def __init__(self, matrix: Any, precision: float | Array = EPS) -> None:
        self.matrix, self.shape, self.precision = matrix, matrix.shape, precision
        self.access = "rows" if matrix.format == "csr" else "columns"

    @cached_property
    def csr(self) -> Any:
        return self.matrix.tocsr()

    @property
    def rows(self) -> Rows:
        return SparseRows(self.csr)

    @property
    def row_value_count(self) -> float:
        return self.matrix.nnz / max(1, self.shape[0])

    def take(self, indexer: RowIndexer) -> Design:
        return SparseDesign(self.csr[indexer], self.precision)

    def select_columns(self, columns: Array) -> Design:
        matrix = self.matrix[:, columns]
        matrix.sort_indices()
        return SparseDesign(matrix, self.get_column_precision(columns))

    def dot(self, coef: Array, origin: Array | None = None, constant: Array | None = None) -> Array:
        if origin is not None and self._full_columns is not None:
            is_full, full, rest = self._full_columns
            out = full.dot(coef[is_full], origin[is_full], constant)
            return sum_partial_results([out, rest.dot(coef[~is_full], origin[~is_full])])
        constant = np.zeros(coef.shape[1]) if constant is None else constant
        if origin is not None:
            constant = constant - np.einsum("j,jk", origin, coef)
        return self._multiply(coef, constant, self.shape[0], gathers=self.access == "rows")

    def transposed_dot(self, values: Array, origin: Array | None = None) -> Array:
        p, k = self.shape[1], values.shape[1]
        if origin is None or not origin.any():
            return self._multiply(values, np.zeros(k), p, gathers=self.access == "columns")
        out = self.transposed_dot(values)
        out -= np.outer(origin, values.sum(axis=0))
        if self._full_columns is not None:
            is_full, full, _ = self._full_columns
            out[is_full] = full.transposed_dot(values, origin[is_full])
        return out

    def normal_dot(self, vector: Array, origin: Array | None, weights: Array | None) -> Array:
        if self.access != "rows" or (origin is not None and self._full_columns is not None):
            return super().normal_dot(vector, origin, weights)
        constant = 0.0 if origin is None else -np.einsum("j,j", origin, vector)
        add = partial(add_normal_product, *self._buffers, vector, constant, weights)
        sums = parallel_sum(add, (self.shape[1] + 1,), self.shape[0], 1.5 * self.row_work)
        return sums[:-1] if origin is None else sums[:-1] - sums[-1] * origin

    def _sum_columns(self, values: Array, weights: Array | None) -> Array:
        is_csr, count = self.access == "rows", len(self.matrix.indptr) - 1
        shape, work = (self.shape[1], 3), ENTRY_WORK * (1 + self.matrix.nnz / count)
        add = partial(add_column_sums, *self._buffers, is_csr, values, weights)
        if is_csr:
            return parallel_sum(add, shape, count, work)
        out = np.zeros(shape)
        parallel_ranges(partial(add, out), count, work)
        return out

    @cached_property
    def _full_columns(self) -> tuple[Array, Design, Design] | None:
        """The mask of nearly full columns, those as a dense design, and the others; or None.

        Only such a column can lie far from zero, where its origin must be subtracted before a
        product and not after. Stored dense, it is no larger.
        """
        (n, p), matrix = self.shape, self.matrix
        is_csr = self.access == "rows"
        if is_csr and n > 1000:  # a nearly full column is in half of any fifth of the rows
            entries = matrix.indices[: matrix.indptr[n // 5]]
            if np.bincount(entries, None, 1).max() < n // 10 - 1:
                return None
        counts = np.bincount(matrix.indices, None, p) if is_csr else np.diff(matrix.indptr)
        is_full = counts > 0.9 * n
        if not is_full.any():
            return None
        return is_full, DenseDesign(matrix[:, is_full].toarray()), SparseDesign(matrix[:, ~is_full])

    @property
    def _buffers(self) -> tuple[Array, Array, Array]:
        return self.matrix.data, self.matrix.indices, self.matrix.indptr

    def _multiply(self, values: Array, constant: Array, length: int, gathers: bool) -> Array:
        """Threads partition the major axis, which either gathers results or scatters to all."""
        values, shape = np.ascontiguousarray(values, dtype=np.float64), (length, values.shape[1])
        if not self.matrix.nnz:
            return np.full(shape, constant)
        count = len(self.matrix.indptr) - 1
        work = (ENTRY_WORK + 4 * (shape[1] - 1)) * (1 + self.matrix.nnz / count)
        if gathers:
            out = np.empty(shape)
            gather = partial(gather_product, *self._buffers, values, constant, out)
            parallel_ranges(gather, count, work)
            return out
        out = parallel_sum(partial(scatter_product, *self._buffers, values), shape, count, work)
        return sum_partial_results([out, constant]) if constant.any() else out

    def to_matrix(self) -> Any:
        return self.matrix

    def find_non_finite(self) -> tuple[Array, Array, Array]:
        entries = np.flatnonzero(~np.isfinite(self.matrix.data))
        major = np.searchsorted(self.matrix.indptr, entries, side="right") - 1
        minor, values = self.matrix.indices[entries], self.matrix.data[entries]
        return (major, minor, values) if self.access == "rows" else (minor, major, values)
