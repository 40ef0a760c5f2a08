"""Quadratic forms of a design's rows: leverages (the hat matrix's diagonal) and variances."""

from functools import cached_property

import numpy as np

from fastreg._design.base import Design
from fastreg._design.composite import split_sparse
from fastreg._kernels.leverage import add_sparse_quadratic_forms, compute_squared_norms, pack_panels
from fastreg._kernels.rows import Rows
from fastreg._moments.triangular import compute_r_factor
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MAX_SPARSE_PRODUCT_DENSITY


class QuadraticForm:
    """‖[x − shift, 1] @ matrix‖² for each row x of a design.

    If ``allows_gram``, sparse rows use matrix @ matrix.T, and cost only their non-zeros squared.
    """

    def __init__(self, matrix: Array, shift: Array, allows_gram: bool) -> None:
        self.matrix, self.shift, self.allows_gram = matrix, shift, allows_gram

    @cached_property
    def _panels(self) -> tuple[Array, Array]:
        return pack_panels(self.matrix)

    @cached_property
    def _gram(self) -> Array:
        return matmul(self.matrix, self.matrix.T)

    def __call__(self, design: Design) -> Array:
        max_density = MAX_SPARSE_PRODUCT_DENSITY if self.allows_gram else -1
        is_sparse, rows, csr = split_sparse(design, self.shift, max_density)
        if csr is None:
            return self._evaluate_dense(rows, design.row_work)
        sparse, packed = np.flatnonzero(is_sparse), np.flatnonzero(np.append(~is_sparse, True))
        shift = self.shift[~is_sparse]
        # The R factor gives the same norms with only as many columns as there are packed ones.
        packed_form = QuadraticForm(compute_r_factor(self.matrix[packed].T).T, shift, False)
        out = packed_form._evaluate_dense(rows, design.row_work)
        blocks = self._gram[np.ix_(sparse, sparse)], self._gram[np.ix_(sparse, packed)]
        entries_per_row = csr.nnz / len(out)
        parallel_ranges(
            lambda start, stop: add_sparse_quadratic_forms(
                csr.data, csr.indices, csr.indptr, rows, shift, *blocks, out, start, stop
            ),
            len(out),
            20 * entries_per_row * (entries_per_row + len(packed)) + 50,
        )
        return np.maximum(out, 0, out=out)

    def _evaluate_dense(self, rows: Rows, row_work: float) -> Array:
        out, panels = np.empty(rows.n_rows), self._panels
        parallel_ranges(
            lambda start, stop: compute_squared_norms(rows, self.shift, *panels, out, start, stop),
            rows.n_rows,
            row_work + self.matrix.size,
        )
        return out
