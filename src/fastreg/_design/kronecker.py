"""Row-wise Kronecker products, which are expanded a block at a time."""

import numpy as np

from fastreg._design.base import Design
from fastreg._design.subsets import BlockDesign
from fastreg._kernels.multinomial import KroneckerRows
from fastreg._kernels.rows import CompositeRows, DenseRows, Rows
from fastreg._runtime.types import Array, RowIndexer


class KroneckerDesign(BlockDesign):
    """Row i is factors[i] ⊗ [x − origin, 1], for the row x of ``design``."""

    def __init__(self, factors: Array, design: Design, origin: Array) -> None:
        self.factors, self.design, self.origin = factors, design, origin
        self.shape = (len(factors), factors.shape[1] * (len(origin) + 1))

    @property
    def rows(self) -> Rows:
        n_rows, n_factors = self.factors.shape
        ones = DenseRows(np.broadcast_to(1.0, (n_rows, 1)))
        parts = CompositeRows([DenseRows(self.factors), self.design.rows, ones])
        return KroneckerRows(parts, np.pad(self.origin, (n_factors, 1)), n_factors)

    def take(self, indexer: RowIndexer) -> Design:
        return KroneckerDesign(self.factors[indexer], self.design.take(indexer), self.origin)
