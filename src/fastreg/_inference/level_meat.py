"""The rows of a robust covariance that belong to the levels of an eliminated term."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from fastreg._inference.hypothesis_tests import SINGULAR_RTOL
from fastreg._inference.level_whitening import WhitenedRows
from fastreg._moments.cholesky import try_cholesky
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MAX_GRAM_COLUMNS


@dataclass(eq=False)
class LevelMeat:
    """For one target, in whitened coordinates. The levels' block is Aᵀ·diag(signs)·A.

    A has a row for each cluster or window of periods, with its scores' sum in each level. Where
    the block is diagonal, A is its square root.
    """

    border: Array
    """Levels × the other coordinates."""
    signs: Array
    data: Array
    indices: Array
    indptr: Array
    """These three are A, as a CSC matrix."""

    @cached_property
    def _sums(self) -> Any:
        shape = len(self.signs), len(self.border)
        return sparse.csc_array((self.data, self.indices, self.indptr), shape=shape)

    @cached_property
    def diagonal(self) -> Array:
        return self.signs @ self._sums.power(2)

    @cached_property
    def _reference_column(self) -> Array:
        return (self.signs * self._sums[:, -1:].toarray()[:, 0]) @ self._sums

    @cached_property
    def is_diagonal(self) -> bool:
        return bool(np.bincount(self.indices).max(initial=0) <= 1)

    def compute_variances(self, within: Array, rows: WhitenedRows) -> Array:
        """``within`` is the block of the other coordinates."""
        products = matmul(rows.within, within) + 2 * (rows.levels @ self.border)
        levels, reference = rows.levels[:, :-1], rows.levels[:, -1:].toarray()[:, 0]
        # Most rows have one level beside the reference, whose own sums may be far longer.
        own = levels.power(2) @ self.diagonal[:-1]
        if not self.is_diagonal:
            for row in np.flatnonzero(np.diff(levels.indptr) > 1):
                sums = self._sums @ np.append(levels[[row]].toarray(), 0)
                own[row] = np.einsum("i,i,i", self.signs, sums, sums)
        own += reference * (2 * (levels @ self._reference_column[:-1]))
        own += np.where(reference, reference**2 * self.diagonal[-1], 0)
        return own + np.einsum("ij,ij->i", products, rows.within)

    def project(self, within: Array, vectors: Array) -> Array:
        """vectorsᵀ·meat·vectors."""
        first, levels = np.split(vectors, [len(within)])
        cross, sums = matmul(matmul(levels.T, self.border), first), self._sums @ levels
        product = matmul(first.T, matmul(within, first)) + cross + cross.T
        return product + matmul(sums.T, self.signs[:, None] * sums)

    def restrict(self, within: Array, levels: Array) -> Array:
        """The dense meat of the other coordinates and some levels."""
        sums, border = self._sums[:, levels], self.border[levels]
        block = (sums.T @ (sparse.diags_array(self.signs) @ sums)).toarray()
        return np.block([[within, border.T], [border, block]])

    def decorrelate(self, within: Array, levels: Array, vectors: Array) -> Array | None:
        """meat^(−½)·vectors, for the coordinates of ``restrict``.

        None if the meat is not positive definite, or is dense and too large to factor.
        """
        rank, remainder = len(within), vectors[:0]
        if self.is_diagonal:
            scales = self.diagonal[levels, None] ** -0.5
            border, remainder = self.border[levels] * scales, vectors[rank:] * scales
            matrix = within - matmul(border.T, border)
            vectors = vectors[:rank] - matmul(border.T, remainder)
        elif len(vectors) <= min(MAX_GRAM_COLUMNS, len(self.signs)):
            matrix = self.restrict(within, levels)
        else:
            return None
        if not matrix.size:
            return remainder
        if (factor := try_cholesky(matrix, None, SINGULAR_RTOL)) is None:
            return None
        return np.vstack([solve_triangular(factor.r_factor, vectors, trans="T"), remainder])
