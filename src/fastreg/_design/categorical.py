"""The one-hot encoding of a categorical column, stored as one integer code for each row."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.reduction import parallel_sum
from fastreg._design.sparse import ENTRY_WORK, CompressedDesign
from fastreg._kernels.categorical import (
    CategoricalRows,
    gather_by_code,
    scatter_by_code,
    sum_by_label,
)
from fastreg._kernels.rows import Rows
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import READ_COST, parallel_ranges
from fastreg._runtime.types import Array, RowIndexer

REFERENCE, UNSEEN, MISSING = range(3)
"""The codes that have no indicator column, less the number of columns."""

_MAX_UNSEEN_ENTRIES = 2**24  # each row of an unseen level is a full row of a CSR matrix


class CategoricalDesign(CompressedDesign):
    """Indicator columns, each multiplied by the one column of ``values`` if that is given.

    ``labels`` is a contiguous array of signed integers, which may be the user's own. Row i has the
    code ``table[labels[i] + 1]``, or without a table its label. A code is the row's column, or a
    special code: a row of the reference level is zero, a row of an unseen level is ``fractions``,
    which has an entry for each column, and a missing value is NaN in the first column.
    """

    access = "rows"

    def __init__(
        self,
        labels: Array,
        fractions: Array,
        table: Array | None = None,
        values: Design | None = None,
    ) -> None:
        width = len(fractions)
        if table is None:
            table = np.arange(-1, width + 3, dtype=np.int32)
            table[0] = width + MISSING
        self.labels, self.fractions, self.table, self.values = labels, fractions, table, values
        self.shape = (len(labels), width)

    @property
    def rows(self) -> Rows:
        multiplier = None if self.values is None else self.values.rows
        return CategoricalRows(self.labels, self.table, self.fractions, multiplier)

    @property
    def row_value_count(self) -> float:
        return 1

    @cached_property
    def codes(self) -> Array:
        """Each row's code, as int32."""
        return self.read_codes(slice(None))

    def read_codes(self, rows: slice) -> Array:
        return np.roll(self.table, -1)[self.labels[rows]]

    @cached_property
    def special_codes(self) -> set[int]:
        """Those of ``UNSEEN`` and ``MISSING`` that some row has."""
        width, table = self.shape[1], self.table
        if table[1:].max(initial=0) <= width + REFERENCE and self.labels.min(initial=0) >= 0:
            return set()
        used = table[sum_by_label(self.labels, None, len(table) - 1) > 0]
        return set((used[used > width + REFERENCE] - width).tolist())

    @property
    def has_only_known_levels(self) -> bool:
        """Whether no row has an unseen level or a missing value."""
        return not self.special_codes

    def find_rows(self, special_code: int) -> Array:
        if special_code not in self.special_codes:
            return np.empty(0, np.intp)
        return np.flatnonzero(np.roll(self.table == self.shape[1] + special_code, -1)[self.labels])

    def take(self, indexer: RowIndexer) -> CategoricalDesign:
        labels = np.ascontiguousarray(self.labels[indexer])
        values = None if self.values is None else self.values.take(indexer)
        return CategoricalDesign(labels, self.fractions, self.table, values)

    def select_columns(self, columns: Array) -> CategoricalDesign:
        width = len(columns)
        new_codes = np.full(self.shape[1] + 3, width + REFERENCE, np.int32)
        new_codes[columns], new_codes[-2:] = np.arange(width), (width + UNSEEN, width + MISSING)
        table = new_codes.take(self.table)
        return CategoricalDesign(self.labels, self.fractions[columns], table, self.values)

    def dot(self, coef: Array, origin: Array | None = None, constant: Array | None = None) -> Array:
        out = np.full((self.shape[0], coef.shape[1]), 0.0 if constant is None else constant)
        self.add_dot(out, coef, origin)
        return out

    def add_dot(self, out: Array, coef: Array, origin: Array | None) -> None:
        (n, width), k = self.shape, coef.shape[1]
        table = np.zeros((width + 3, k))
        table[:width] = coef
        if width:
            table[width + UNSEEN] = np.einsum("j,jk", self.fractions, coef)
            table[width + MISSING] = np.nan
        if origin is not None:
            shifted = table if self.values is None else out
            shifted -= np.einsum("j,jk", origin, coef)
        parallel_ranges(partial(gather_by_code, self.rows, table, out), n, READ_COST * (1 + k))

    def transposed_dot(self, values: Array, origin: Array | None = None) -> Array:
        table = self._sum_by_code(values)
        out = self._fold_codes(table, self.fractions)
        if origin is None:
            return out
        return out - np.outer(origin, (table if self.values is None else values).sum(axis=0))

    def _sum_columns(self, values: Array, weights: Array | None) -> Array:
        weights = np.broadcast_to(1.0, self.shape[0]) if weights is None else weights
        totals = self._sum_by_code(weights[:, None])
        squares = totals if self.values is None else self._sum_by_code(weights[:, None], 2)
        sums = (
            self._fold_codes(totals, self.fractions),
            self._fold_codes(squares, self.fractions**2),
        )
        return np.hstack([self.transposed_dot(values[:, None]), *sums])

    def _sum_by_code(self, values: Array, power: int = 1) -> Array:
        (n, width), k = self.shape, values.shape[1]
        scatter = partial(scatter_by_code, self.rows, np.asarray(values, np.float64), power)
        return parallel_sum(scatter, (width + 3, k), n, ENTRY_WORK + READ_COST * k)

    def _fold_codes(self, table: Array, unseen_row: Array) -> Array:
        """Sums for each column, from sums for each code."""
        width = self.shape[1]
        if self.has_only_known_levels:
            return table[:width]
        out = table[:width] + np.outer(unseen_row, table[width + UNSEEN])
        if MISSING in self.special_codes:
            out[:1] = np.nan
        return out

    def split_columns(self, is_packed: Array) -> tuple[Array, list[Rows], list[Any]]:
        if len(self.find_rows(UNSEEN)) * self.shape[1] > _MAX_UNSEEN_ENTRIES:
            is_packed = np.ones(self.shape[1], bool)
        return super().split_columns(is_packed)

    @cached_property
    def csr(self) -> Any:
        matrix = self._create_indicator_matrix()
        return matrix if self.values is None else multiply_rows(matrix, self.values)

    def _create_indicator_matrix(self) -> Any:
        (n, width), unseen_count = self.shape, len(self.find_rows(UNSEEN))
        if not width:
            return sparse.csr_array(self.shape)
        codes = self.read_codes(slice(None))
        is_stored = (codes < width) | (codes == width + MISSING)
        indptr = np.zeros(n + 1, sparse.get_index_dtype(maxval=n))
        np.cumsum(is_stored, out=indptr[1:])
        indices = codes[is_stored]
        values, is_missing = np.ones(len(indices)), indices > width
        values[is_missing], indices[is_missing] = np.nan, 0
        matrix = sparse.csr_array((values, indices, indptr), shape=self.shape)
        if not unseen_count:
            return matrix
        description = f"The mean encoding of {unseen_count:,} rows with unseen levels"
        require_memory(
            4 * unseen_count * width, description, "Declare the levels, or drop those rows."
        )
        is_unseen = sparse.csr_array((codes == width + UNSEEN)[:, None])
        return (matrix + is_unseen @ sparse.csr_array(self.fractions[None])).sorted_indices()

    def to_matrix(self) -> Any:
        return self.csr

    def find_non_finite(self) -> tuple[Array, Array, Array]:
        rows = self.find_rows(MISSING)[: None if self.shape[1] else 0]
        values = np.full(len(rows), np.nan)
        if self.values is not None:
            other_rows, _, other_values = self.values.find_non_finite()
            rows, values = np.append(rows, other_rows), np.append(values, other_values)
        return rows, np.zeros_like(rows), values


def multiply_rows(matrix: Any, column: Design) -> Any:
    """A CSR matrix with each row multiplied by that row of ``column``."""
    with np.errstate(invalid="ignore", over="ignore"):  # the caller reports non-finite values
        data = matrix.data * np.repeat(column.to_dense()[:, 0], np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)
