"""Householder tridiagonalization of a symmetric M, which solves a·I + b·M for any a and b.

It takes half the time of an eigendecomposition.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dstebz, dsterf

from fastreg._kernels.tridiagonal import (
    compute_inverse_forms,
    factor_systems,
    solve_systems,
    tridiagonalize,
)
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import Array


@dataclass
class TridiagonalForm:
    """M = vectors·T·vectorsᵀ, where T is symmetric and tridiagonal."""

    vectors: Array
    diagonal: Array
    off_diagonal: Array

    @classmethod
    def from_matrix(cls, matrix: Array, is_diagonal: bool = False) -> TridiagonalForm:
        """From the upper triangle of a matrix in Fortran order, which is overwritten."""
        work = len(matrix) ** 3
        if not is_diagonal:
            return cls(matrix, *call_lapack(2 * work, lambda: tridiagonalize(matrix)))
        values, vectors = call_lapack(work, lambda: np.linalg.eigh(matrix, "U"))
        return cls.from_diagonal(np.asfortranarray(vectors), values.clip(0))

    @classmethod
    def from_diagonal(cls, vectors: Array, diagonal: Array) -> TridiagonalForm:
        return cls(vectors, diagonal, np.zeros(max(0, len(diagonal) - 1)))

    def compute_eigenvalues(self) -> Array:
        if not self.off_diagonal.any():
            return self.diagonal
        return dsterf(self.diagonal, self.off_diagonal)[0]

    def compute_extreme_eigenvalues(self) -> tuple[float, float]:
        """The smallest and the largest, by bisection, which costs far less than finding all."""
        if not self.off_diagonal.any():
            return self.diagonal.min(), self.diagonal.max()
        scale = np.abs(self.diagonal).max()  # bisection squares the entries
        scaled = self.diagonal / scale, self.off_diagonal / scale
        smallest, largest = (
            scale * dstebz(*scaled, 2, 0, 0, index, index, 0, "E")[1][0]
            for index in (1, len(self.diagonal))
        )
        return smallest, largest


class ShiftedInverses:
    """The inverse of a·I + b·T, for each entry of a and b. Each must be positive definite."""

    def __init__(self, form: TridiagonalForm, a: Array, b: Array) -> None:
        self.count, self._is_diagonal = len(a), not form.off_diagonal.any()
        self._inverse_pivots, self._multipliers, self.traces, self.traces_times_t = factor_systems(
            form.diagonal, form.off_diagonal, a, b
        )

    def solve(self, rhs: Array) -> Array:
        """Components × (inverses · rhs): each inverse times every column of a matrix."""
        solutions = solve_systems(self._inverse_pivots, self._multipliers, self.count, rhs)
        return solutions.reshape(len(rhs), self.count * rhs.shape[1])

    def compute_quadratic_forms(self, rows: Array) -> Array:
        """Rows × inverses: z·inverse·z for each row z."""
        if self._is_diagonal:
            return np.square(rows) @ self._inverse_pivots[:, : self.count]
        return compute_inverse_forms(self._inverse_pivots, self._multipliers, rows)[:, : self.count]
