"""NumPy arrays, read in place."""

from fastreg._design.base import Design
from fastreg._design.subsets import BlockDesign
from fastreg._kernels.integers import IntegerRows
from fastreg._kernels.rows import DenseRows, Rows
from fastreg._runtime.types import EPS, Array, RowIndexer


class DenseDesign(BlockDesign):
    """An aligned float32 or float64 array with any strides."""

    def __init__(self, array: Array, precision: float | Array = EPS) -> None:
        self.array, self.precision = array, precision
        self.shape = (array.shape[0], array.shape[1])

    @property
    def rows(self) -> Rows:
        return DenseRows(self.array)

    def take(self, indexer: RowIndexer) -> Design:
        if isinstance(indexer, slice):
            return DenseDesign(self.array[indexer], self.precision)
        return super().take(indexer)

    def to_dense(self) -> Array:
        return self.array


class IntegerDesign(BlockDesign):
    """An aligned array of integers or booleans with any strides."""

    def __init__(self, array: Array) -> None:
        self.array, self.shape = array, (array.shape[0], array.shape[1])

    @property
    def rows(self) -> Rows:
        return IntegerRows(self.array)

    def take(self, indexer: RowIndexer) -> Design:
        if isinstance(indexer, slice):
            return IntegerDesign(self.array[indexer])
        return super().take(indexer)
