"""Views of some rows or columns of a design that is read in blocks."""

import numpy as np

from fastreg._design.base import ColumnReducer, Design
from fastreg._kernels.column_subset import ColumnSubsetRows
from fastreg._kernels.rows import Rows, RowSubsetRows
from fastreg._runtime.threads import READ_COST
from fastreg._runtime.types import Array, RowIndexer


class BlockDesign(Design):
    """A design whose subsets are views. A subclass need only supply ``shape`` and ``rows``."""

    def take(self, indexer: RowIndexer) -> Design:
        if isinstance(indexer, slice):
            indexer = np.arange(*indexer.indices(self.shape[0]))
        return RowSubsetDesign(self, indexer)

    def select_columns(self, columns: Array) -> Design:
        return ColumnSubsetDesign(self, columns)


class RowSubsetDesign(Design):
    def __init__(self, source: Design, index: Array) -> None:
        self.source, self.index = source, np.ascontiguousarray(index, dtype=np.intp)
        self.shape, self.precision = (len(index), source.shape[1]), source.precision

    @property
    def rows(self) -> Rows:
        return RowSubsetRows(self.source.rows, self.index)

    @property
    def row_work(self) -> float:
        return self.source.row_work

    def take(self, indexer: RowIndexer) -> Design:
        return RowSubsetDesign(self.source, self.index[indexer])

    def select_columns(self, columns: Array) -> Design:
        return RowSubsetDesign(self.source.select_columns(columns), self.index)

    def reduce_columns(
        self, reducer: ColumnReducer, sum_count: int, origin: Array, index: Array | None = None
    ) -> Array:
        index = self.index if index is None else self.index[index]
        return self.source.reduce_columns(reducer, sum_count, origin, index)


class ColumnSubsetDesign(BlockDesign):
    def __init__(self, source: Design, columns: Array) -> None:
        self.source, self.columns = source, np.ascontiguousarray(columns, dtype=np.intp)
        self.shape = (source.shape[0], len(columns))
        self.precision = source.get_column_precision(columns)

    @property
    def rows(self) -> Rows:
        return ColumnSubsetRows(self.source.rows, self.columns)

    @property
    def row_work(self) -> float:
        return min(self.source.row_work, 8 * READ_COST * self.shape[1])
