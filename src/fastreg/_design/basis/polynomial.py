"""Polynomial bases, and the changes between them.

Raw powers are nearly dependent: at degree 10 they can lose every digit. So rows are expanded in
products of Legendre polynomials of the standardized inputs, and results are converted to any other
basis afterwards, by a small triangular matrix.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.linalg.blas import dtrmm

from fastreg._design.base import Design, compute_scales
from fastreg._design.basis.base import Basis
from fastreg._design.basis.monomials import MonomialTable, count_terms, get_monomial_table
from fastreg._kernels.basis import PolynomialRows, compute_basis_change_table, expand_sparse
from fastreg._kernels.rows import Rows
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import READ_COST, limit_blas_threads, parallel_ranges
from fastreg._runtime.types import Array

MAX_MONOMIAL_DEGREE = 3
"""Up to here, powers of a standardized column are about as independent as Legendre's."""
MAX_SQUARABLE_DIGITS = 140
"""The digits before the point of a value whose square can be summed without overflow."""

_SCAN_BLOCK_ROWS = 65536
_SPARSE_CHANGE_RATIO = 100  # a change of basis is sparse below one non-zero in this many entries


@dataclass(eq=False)
class PolynomialExpansion(Basis):
    """Products of polynomials in z = (x − center) / scale. A scale of 0 makes z always 0."""

    degree: int
    interactions: bool | str
    center: Array
    scale: Array
    legendre: bool = False
    """Whether the polynomials are powers of z, or Legendre's of z/√3, which are orthogonal where z
    is uniform with variance 1."""

    @classmethod
    def create_raw(cls, n_inputs: int, degree: int, interactions: bool | str) -> Self:
        return cls(degree, interactions, np.zeros(n_inputs), np.ones(n_inputs))

    def to_raw(self) -> Self:
        return self.create_raw(len(self.center), self.degree, self.interactions)

    @property
    def terms(self) -> MonomialTable:
        return get_monomial_table(len(self.center), self.degree, self.interactions)

    @property
    def size(self) -> int:
        return count_terms(len(self.center), self.degree, self.interactions)

    @property
    def order(self) -> int:
        """The highest total power of a term, which "only" can keep below the degree."""
        return min(self.degree, len(self.center)) if self.interactions == "only" else self.degree

    @property
    def row_work(self) -> float:
        return 6.0 * self.size

    @cached_property
    def _inverse_scale(self) -> Array:
        return 1 / np.where(self.scale > 0, self.scale, np.inf)

    @property
    def _recurrence(self) -> tuple[Array, Array]:
        """P[k] = gain[k − 1]·z·P[k − 1] − damping[k − 1]·P[k − 2]."""
        return _get_recurrence(self.order, self.legendre)

    def create_rows(self, source: Rows) -> Rows:
        steps, order = self.terms.steps, self.terms.last_powers - 1
        gain, damping = self._recurrence
        gain = gain[order] * self._inverse_scale[steps[:, 0]]
        return PolynomialRows(source, self.center, steps, gain, damping[order])

    def count_sparse_terms(self, matrix: Any) -> Array:
        """The number of stored terms for each row of a CSR matrix."""
        lengths = np.diff(matrix.indptr)
        sizes = np.bincount(lengths).astype(np.float64)
        for length in np.flatnonzero(sizes).tolist():
            sizes[length] = count_terms(length, self.degree, self.interactions)
        return sizes[lengths]

    def expand_csr(self, matrix: Any) -> Any:
        """The functions' values on a CSR matrix, as another. They must be powers about 0."""
        n, terms, sizes = matrix.shape[0], self.terms, self.count_sparse_terms(matrix)
        total = int(sizes.sum())
        require_memory(2 * total, f"A sparse matrix of {total:,} values", "Use a lower degree.")
        index = np.int32 if max(total, self.size) < 2**31 else np.int64
        indptr = np.append(0, sizes.cumsum()).astype(index)
        expanded = np.empty(total), np.empty(total, index), indptr
        arguments = (
            *(matrix.data, matrix.indices.astype(index, copy=False)),
            *(matrix.indptr.astype(index, copy=False), self._inverse_scale, terms.offsets),
            *(bool(self.interactions), self.interactions != "only", *expanded),
        )
        parallel_ranges(
            lambda a, b: expand_sparse(*arguments, a, b), n, 8 * READ_COST * (1 + total / n)
        )
        return sparse.csr_array(expanded, shape=(n, self.size))

    def exceeds_digits(self, design: Design, digits: float) -> bool:
        """Whether a function may have more digits than this before the point, on some row."""
        n = design.shape[0]
        for start in range(0, n, _SCAN_BLOCK_ROWS):
            rows = design.take(slice(start, min(start + _SCAN_BLOCK_ROWS, n))).to_dense()
            # The extremes over all columns are far cheaper to find, and nearly always suffice.
            extremes = np.array([[np.fmin.reduce(rows, None)], [np.fmax.reduce(rows, None)]])
            if self._count_digits(extremes) > digits and self._count_digits(rows) > digits:
                return True
        return False

    @np.errstate(over="ignore", invalid="ignore")
    def _count_digits(self, rows: Array) -> float:
        z = np.fmax.reduce(np.abs((rows - self.center) * self._inverse_scale), None, initial=1)
        growth = math.acosh(max(z / math.sqrt(3), 1)) if self.legendre else math.log(z)
        return self.order * growth / math.log(10)

    def get_names(self, inputs: list[str]) -> list[str]:
        return self.terms.get_names(inputs)

    def compute_precision(self, input_precision: Array) -> Array:
        return self.terms.sum_powers(input_precision)

    def check_same_span(self, other: Self) -> None:
        shapes = [(len(basis.center), basis.degree, basis.interactions) for basis in (self, other)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                "Polynomial moments merge only if their (columns, degree, interactions) agree, "
                f"but these have {shapes[0]} and {shapes[1]}."
            )

    def merge(self, fraction: float, other: Self) -> Self:
        """Centers and scales are means and standard deviations, and pool as such."""
        if fraction in (0, 1):
            return self if fraction else other
        difference, rest = other.center - self.center, 1 - fraction
        variance = (
            fraction * self.scale**2 + rest * other.scale**2 + fraction * rest * difference**2
        )
        center = (
            self.center + rest * difference
            if fraction > rest
            else other.center - fraction * difference
        )
        return replace(self, center=center, scale=compute_scales(center, variance))

    def compute_change_matrix(self, other: Self, n_columns: int) -> Array:
        """Upper triangular M with [1, these functions] = [1, other's] @ M. Indicators follow."""
        lower, upper, _ = self.terms.divisors
        change = np.eye(1 + n_columns, order="F")
        change[lower, upper] = self._compute_change_entries(other)
        return change

    def convert_coef(self, other: Self, coef: Array) -> Array:
        """Convert each column of [intercept, coef] to ``other``. Indicators' rows are copied."""
        lower, upper, _ = self.terms.divisors
        result = coef.copy()
        result[: self.size + 1] = 0
        with np.errstate(over="ignore", invalid="ignore"):  # raw powers of a very high degree
            np.add.at(result, lower, self._compute_change_entries(other)[:, None] * coef[upper])
        return result

    @np.errstate(over="ignore", invalid="ignore")  # raw powers of a very high degree
    def _compute_change_entries(self, other: Self) -> Array:
        """The entries of the change matrix, in the order of ``MonomialTable.divisors``."""
        slope = other.scale * self._inverse_scale
        intercept = (other.center - self.center) * self._inverse_scale
        table = compute_basis_change_table(
            slope, intercept, *self._recurrence, *other._recurrence, self.terms.max_power
        )
        return table.ravel()[self.terms.divisors[2]].prod(axis=0)

    def convert_columns(self, rows: Array, other: Self) -> tuple[Array, Array]:
        """Convert the leading columns in place from ``other``'s functions to these, without the
        constant terms. Returns the rows and those constants."""
        m, (lower, upper, _) = self.size, self.terms.divisors
        if len(lower) * _SPARSE_CHANGE_RATIO < m * m:
            change = sparse.csc_array((self._compute_change_entries(other), (lower, upper)))
            rows[:, :m] = rows[:, :m] @ change[1:, 1:]
            return rows, change[:1].toarray()[0, 1:]
        change = self.compute_change_matrix(other, m)
        with limit_blas_threads(m**3 / 2):
            rows[:, :m] = dtrmm(1.0, change[1:, 1:], rows[:, :m], side=1)
        return rows, change[0, 1:]


@lru_cache(maxsize=32)
def _get_recurrence(order: int, legendre: bool) -> tuple[Array, Array]:
    if not legendre:
        return np.ones(order), np.zeros(order)
    k = np.arange(1, order + 1)
    return (2 * k - 1) / (k * math.sqrt(3)), (k - 1) / k
