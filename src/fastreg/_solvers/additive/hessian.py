"""Factorizations of H = G + diag(penalty), with the products of H⁻¹ that REML needs."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri, dpotrs

from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import Array

_JITTERS = (0.0, 1e-13, 1e-10, 1e-7)


class DenseHessian:
    """By Cholesky's method. Rounding can make a weakly penalized matrix indefinite."""

    def __init__(self, gram: Array, penalty: Array) -> None:
        size = len(penalty)

        def factor(jitter: float) -> tuple[Array, int]:
            hessian = gram.copy()
            hessian.flat[:: size + 1] += penalty + jitter * gram.diagonal() if jitter else penalty
            return dpotrf(hessian.T, overwrite_a=True)

        for jitter in _JITTERS:
            self._factor, status = call_lapack(size**3 / 3, partial(factor, jitter))
            if not status:
                self.log_determinant = 2 * float(np.log(self._factor.diagonal()).sum())
                return
        raise ValueError(
            "The GAM's penalized cross-products are singular. Increase smoothing, or drop a term."
        )

    def solve(self, rhs: Array) -> Array:
        return dpotrs(self._factor, rhs)[0] if rhs.size else rhs

    def compute_inverse(self) -> Array:
        if not (size := len(self._factor)):
            return self._factor
        upper = call_lapack(size**3, lambda: dpotri(self._factor)[0])
        inverse = upper + upper.T
        inverse.flat[:: size + 1] /= 2
        return inverse

    def compute_traces(self, diagonals: Array) -> tuple[Array, Array]:
        """tr(H⁻¹Dⱼ) and tr(H⁻¹DⱼH⁻¹Dₖ), for the diagonal matrices that are the rows."""
        inverse = self.compute_inverse()
        traces = diagonals @ inverse.diagonal()
        return traces, diagonals @ np.square(inverse, out=inverse) @ diagonals.T


@dataclass
class LevelBlock:
    """A Gram matrix, with the ``levels`` of one random effect apart.

    Centering couples those columns. With the intercept as one more column, their block is diagonal.
    """

    gram: Array
    levels: slice
    means: Array
    """The weighted means of the levels' columns."""
    total_weight: float

    @cached_property
    def others(self) -> Array:
        return np.delete(np.arange(len(self.gram)), self.levels)

    @cached_property
    def parts(self) -> tuple[Array, Array, Array]:
        """The diagonal block; its products with the others and the intercept; and theirs."""
        sums, others = self.total_weight * self.means, self.others
        remainder = np.pad(self.gram[np.ix_(others, others)], (0, 1))
        remainder[-1, -1] = self.total_weight
        cross = np.column_stack([self.gram[self.levels, others], sums])
        return self.gram.diagonal()[self.levels] + sums * self.means, cross, remainder


class EliminatedHessian:
    """By the Schur complement of a ``LevelBlock``, at a cost that is linear in the levels."""

    def __init__(self, block: LevelBlock, penalty: Array) -> None:
        self._levels, self._others = block.levels, block.others
        diagonal, cross, remainder = block.parts
        self._reciprocals = 1 / (diagonal + penalty[block.levels])
        self._ratios = cross * self._reciprocals[:, None]
        schur = remainder - cross.T @ self._ratios
        self._schur = DenseHessian(schur, np.append(penalty[block.others], 0))
        self.log_determinant = self._schur.log_determinant - float(np.log(self._reciprocals).sum())

    def solve(self, rhs: Array) -> Array:
        """``rhs`` is a vector, or has several as columns."""
        reduced = -self._ratios.T @ rhs[self._levels]
        reduced[:-1] += rhs[self._others]
        out, solution = np.empty(rhs.shape), self._schur.solve(reduced)
        out[self._others] = solution[:-1]
        out[self._levels] = (rhs[self._levels].T * self._reciprocals).T - self._ratios @ solution
        return out

    def compute_inverse(self) -> Array:
        return self.solve(np.eye(len(self._reciprocals) + len(self._others)))

    def compute_traces(self, diagonals: Array) -> tuple[Array, Array]:
        """As for a ``DenseHessian``. Each row must be constant over the levels."""
        own, other = diagonals[:, self._levels.start], diagonals[:, self._others]
        reciprocals, ratios, inverse = (
            self._reciprocals,
            self._ratios,
            self._schur.compute_inverse(),
        )
        cross, inverse = ratios @ inverse, inverse[:-1, :-1]
        low_rank, products = np.einsum("ij,ij->i", cross, ratios), cross.T @ ratios
        level_squares = reciprocals @ (reciprocals + 2 * low_rank) + (products * products.T).sum()
        mixed = np.outer(own, other @ np.square(cross[:, :-1]).sum(axis=0))
        return (
            own * (reciprocals + low_rank).sum() + other @ inverse.diagonal(),
            other @ np.square(inverse) @ other.T
            + mixed
            + mixed.T
            + level_squares * np.outer(own, own),
        )
