"""Whitened coordinates of a fit with an eliminated term, without a matrix over its levels.

The coordinates are those of the other columns' deviations from their levels' means, followed by
one for each level: its indicator over the square root of its weight. The reference level is last.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._inference.whitening import Whitening
from fastreg._runtime.matmul import matmul
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import Array

_CHUNK_VALUES = 500_000


class WhitenedRows(NamedTuple):
    """Linear combinations of the coefficients, each as a row in whitened coordinates."""

    within: Array
    levels: Any
    """A CSR matrix."""

    def multiply(self, vectors: Array) -> Array:
        rank = self.within.shape[1]
        return matmul(self.within, vectors[:rank]) + self.levels @ vectors[rank:]

    def compute_squared_norms(self) -> Array:
        return np.square(self.within).sum(axis=1) + self.levels.power(2).sum(axis=1)


@dataclass(eq=False, kw_only=True)
class LevelWhitening(Whitening):
    """``r_factor`` is that of the first ``basis_columns``, which are those outside the term."""

    start: int
    level_weights: Array
    level_means: Array
    """These three are as in ``LevelMoments``, without the targets."""
    level_shrinkage: Array | None = None
    """For a ridge's posterior, which gives only the variances of rows: each λ / (w + λ). The
    weights are then w + λ, and the last level is the center of the reduced problem."""

    @property
    def level_columns(self) -> slice:
        return slice(self.start, self.start + len(self.level_weights) - 1)

    @cached_property
    def other_columns(self) -> Array:
        return np.r_[: self.start, self.level_columns.stop : len(self.origin)]

    @cached_property
    def within(self) -> Whitening:
        """That of the other columns' deviations from ``fitted_means``."""
        others, zeros = self.other_columns, np.zeros(len(self.other_columns))
        basis = others.searchsorted(self.basis_columns[: len(self.r_factor)])
        squares, null_space = zeros.copy(), None
        squares[basis] = np.square(np.triu(self.r_factor)).sum(axis=0)
        if self.null_space is not None:
            null_space = self.null_space[others]
        columns = zeros, zeros, squares, self.precision[others]
        return Whitening(False, self.total_weight, *columns, basis, self.r_factor, null_space)

    @cached_property
    def level_scales(self) -> Array:
        """1 / √weight, or 0 for a level that has no parameter."""
        weights = self.level_weights
        scales = np.divide(1, np.sqrt(weights), out=np.zeros(len(weights)), where=weights > 0)
        scales[-1] *= self.has_intercept
        return scales

    @cached_property
    def is_empty_level(self) -> Array:
        """A mask of the columns: the term's that have no row. ``null_space`` omits them."""
        return np.insert(
            np.zeros(len(self.other_columns), bool), self.start, self.level_weights[:-1] == 0
        )

    @cached_property
    def fitted_means(self) -> Array:
        """``level_means``, but zero is the mean of a reference level without an intercept."""
        if self.has_intercept:
            return self.level_means
        return np.vstack([self.level_means[:-1], -self.origin[self.other_columns]])

    @cached_property
    def max_inflation(self) -> float:
        return self.within.max_inflation

    @property
    def chunk_size(self) -> int:
        return max(64, _CHUNK_VALUES // (len(self.other_columns) + 8))

    def whiten_rows(self, others: Array, levels: Any, constants: Array) -> WhitenedRows:
        """Rows that multiply [the other columns − origin, the term's columns, the constant]."""
        fitted = levels
        if self.level_shrinkage is not None:
            fitted = levels @ sparse.diags_array(1 - self.level_shrinkage[:-1])
        reference = (constants - fitted.sum(axis=1))[:, None]
        others = others - fitted @ self.fitted_means[:-1] - reference * self.fitted_means[-1]
        within = matmul(others, self.within.matrix[:-1])
        levels = sparse.hstack([levels, sparse.csr_array(reference)], format="csr")
        levels.data = levels.data * self.level_scales[levels.indices]
        return WhitenedRows(within, levels)

    def iter_design_rows(self, design: Design) -> Iterator[WhitenedRows]:
        """The rows' fitted values, in chunks."""
        others, span = self.other_columns, self.level_columns
        levels = design.select_columns(np.arange(span.start, span.stop))
        source = design.select_columns(others) if others.size else None
        for start in range(0, design.shape[0], self.chunk_size):
            raise_if_cancelled()
            rows = slice(start, start + self.chunk_size)
            part = levels.take(rows)
            count = part.shape[0]
            values = np.empty((count, 0))
            if source is not None:
                values = source.take(rows).copy_shifted(self.origin[others])
            yield self.whiten_rows(values, sparse.csr_array(part.to_matrix()), np.ones(count))

    def iter_combination_rows(self, combinations: Any) -> Iterator[WhitenedRows]:
        """The same for a CSR matrix that multiplies [intercept, coef]."""
        others, span = self.other_columns, self.level_columns
        for start in range(0, combinations.shape[0], self.chunk_size):
            raise_if_cancelled()
            rows = combinations[start : start + self.chunk_size]
            constants = rows[:, :1].toarray()
            values = rows[:, others + 1].toarray() - constants * self.origin[others]
            yield self.whiten_rows(values, rows[:, span.start + 1 : span.stop + 1], constants[:, 0])

    def whiten_coefficients(self, coef: Array, constants: Array) -> Array:
        """The fitted values (x − shift) @ coef + constants, with a column for each."""
        others, span = self.other_columns, self.level_columns
        effects = matmul(self.level_means, coef[others])
        effects[:-1] += coef[span]
        effects += constants + np.einsum("j,jk", self.origin[others], coef[others])
        effects -= np.einsum("j,jk", self.shift, coef)
        effects *= (self.level_scales * self.level_weights)[:, None]
        return np.vstack([self.within.whiten_slopes(coef[others]), effects])

    def whiten_slopes(self, coef: Array) -> Array:
        return self.whiten_coefficients(coef, -np.einsum("j,jk", self.shifted_mean, coef))

    def compute_column_products(self, slopes: Array) -> Array:
        rank, others = len(self.r_factor), self.other_columns
        sums = slopes[rank:] * (self.level_scales * self.level_weights)[:, None]
        means = self.level_means + (not self.has_intercept) * self.origin[others]
        products = self.within.compute_column_products(slopes[:rank]) + matmul(means.T, sums)
        return np.insert(products, self.start, sums[:-1], axis=0)

    @cached_property
    def leverage_form(self) -> Callable[[Design], Array]:
        return lambda design: np.concatenate(
            [[], *(rows.compute_squared_norms() for rows in self.iter_design_rows(design))]
        )

    def is_estimable(self, design: Design) -> Array:
        is_estimable = np.ones(design.shape[0], bool)
        if self.is_empty_level.any():
            is_estimable = design.dot(self.is_empty_level[:, None].astype(float))[:, 0] == 0
        if self.null_space is not None:
            matrix = self.compute_constraint_matrix(design.precision)
            for start in range(0, design.shape[0], step := 16 * self.chunk_size):
                part = design.take(rows := slice(start, start + step))
                violations = np.square(part.dot(matrix[:-1], self.shift, matrix[-1])).sum(axis=1)
                is_estimable[rows] &= violations <= self.leverage_form(part)
        return is_estimable

    def restrict(self, levels: Array) -> Whitening:
        """A dense whitening that has the coordinates of only some levels.

        It is exact for the rows and combinations that involve no other level.
        """
        others, rank, p = self.other_columns, len(self.r_factor), len(self.origin)
        empty = levels[(self.level_weights[levels] == 0) & (levels < len(self.level_weights) - 1)]
        levels = levels[self.level_scales[levels] > 0]
        require_memory(
            8.0 * p * (rank + len(levels) + len(empty)),
            f"The covariance of {len(levels):,} levels among {p:,} coefficients",
            "Use stderr_ and conf_int, or wald_test with fewer levels.",
        )
        inverse = self.within.matrix[:-1]
        by_level = np.zeros((len(self.level_weights), rank + len(levels)))
        by_level[:, :rank] = -matmul(self.fitted_means, inverse)
        by_level[levels, rank + np.arange(len(levels))] = self.level_scales[levels]
        matrix = np.zeros((p + 1, by_level.shape[1]))
        matrix[self.level_columns] = by_level[:-1] - by_level[-1]
        matrix[others, :rank] = inverse
        offsets = self.shift.copy()
        offsets[others] -= self.origin[others]
        matrix[-1] = by_level[-1] + np.einsum("j,jk", offsets, matrix[:-1])
        state = {name: getattr(self, name) for name in Whitening.__dataclass_fields__}
        whitening = Whitening(**state)
        whitening.matrix = matrix
        if empty.size:
            vectors = sparse.eye_array(p, format="csc")[:, self.start + empty].toarray()
            known = () if self.null_space is None else (self.null_space,)
            whitening.null_space = np.hstack([*known, vectors])
        return whitening

    def add_constant(self) -> Whitening:
        """``within``, with the sum of the scores as a last coordinate."""
        return replace(self.within, has_intercept=True, total_weight=1.0)
