"""The whitening transform: coordinates in which the training rows are orthonormal."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._moments.triangular import invert_triangular
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array
from fastreg._solvers.leverage import QuadraticForm
from fastreg._solvers.quadratic.rank import compute_rounding_norms

_MAX_INFLATION = 1e5  # of a coefficient's variance: cross-products then keep about ten digits
_ROUNDING_MARGIN = 16


@dataclass(eq=False)
class Whitening:
    """The map from a row x to u = [x − shift, 1] @ matrix, with Σ w·u·uᵀ = I on the training rows.

    The variance of a fitted value is then σ²·‖u‖². With an intercept, u's last entry is constant.
    """

    has_intercept: bool
    total_weight: float
    origin: Array
    mean_remainder: Array
    """The columns' mean is origin + mean_remainder."""
    sums_of_squares: Array
    """Their sums of squares about it."""
    precision: Array
    basis_columns: Array
    r_factor: Array
    null_space: Array | None
    """These three are as in ``SolverResult``, where ``basis_columns`` is ``basis``."""

    @staticmethod
    def create_identity(size: int) -> Whitening:
        """For columns that are whitened already."""
        zeros, ones = np.zeros(size), np.ones(size)
        return Whitening(False, 1.0, zeros, zeros, ones, zeros, np.arange(size), np.eye(size), None)

    @property
    def n_parameters(self) -> int:
        """The number of coefficients that the data determine, with the intercept."""
        return len(self.basis_columns) + self.has_intercept

    @property
    def mean(self) -> Array:
        return self.origin + self.mean_remainder

    @cached_property
    def shift(self) -> Array:
        """Zero where that loses no precision, so that sparse columns stay sparse."""
        needs_shift = self.total_weight * self.origin**2 > self.sums_of_squares
        return np.where(needs_shift & self.has_intercept, self.origin, 0.0)

    @cached_property
    def shifted_mean(self) -> Array:
        """The mean minus the shift, or zero without an intercept."""
        return self.has_intercept * ((self.origin - self.shift) + self.mean_remainder)

    @cached_property
    def matrix(self) -> Array:
        rank = len(self.basis_columns)
        matrix = np.zeros((len(self.origin) + 1, self.n_parameters))
        if rank:
            matrix[self.basis_columns, :rank] = np.triu(invert_triangular(self.r_factor))
        if self.has_intercept:
            matrix[-1] = -np.einsum("j,jk", self.shifted_mean, matrix[:-1])
            matrix[-1, -1] = self.total_weight**-0.5
        return matrix

    @cached_property
    def _norms(self) -> Array:
        """The columns' norms, about their mean if there is an intercept."""
        return np.sqrt(
            self.sums_of_squares + (not self.has_intercept) * self.total_weight * self.origin**2
        )

    @property
    def uncentered_norms(self) -> Array:
        return np.sqrt(self.sums_of_squares + self.total_weight * self.origin**2)

    @cached_property
    def max_inflation(self) -> float:
        """The largest variance inflation factor."""
        return float(np.square(self.matrix[:-1] * self._norms[:, None]).sum(axis=1).max(initial=0))

    @property
    def is_well_conditioned(self) -> bool:
        """Whether cross-products of rows may be formed before they are whitened."""
        return self.max_inflation < _MAX_INFLATION

    @cached_property
    def leverage_form(self) -> Callable[[Design], Array]:
        """‖u‖², which is a row's leverage over its weight."""
        return self.create_form(self.matrix)

    def __getstate__(self) -> dict[str, Any]:
        """Without cached matrices, which are larger than the fields."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def whiten_slopes(self, coef: Array) -> Array:
        """Coefficients in whitened coordinates, without the constant's."""
        slopes = coef[self.basis_columns]
        if self.null_space is not None:
            # Each null vector is 1 in its own dependent column, and 0 in the others.
            dependent = (np.delete(x, self.basis_columns, 0) for x in (self.null_space, coef))
            null_coef = np.einsum("ij,ik->jk", *dependent)
            slopes = slopes - matmul(self.null_space[self.basis_columns], null_coef)
        return matmul(np.triu(self.r_factor), slopes)

    def compute_column_products(self, slopes: Array) -> Array:
        """The products of the columns with the fitted values of whitened slopes."""
        products = np.zeros((len(self.origin), slopes.shape[1]))
        products[self.basis_columns] = matmul(np.triu(self.r_factor).T, slopes)
        if self.null_space is not None:
            dependent = self.null_space.copy()
            dependent[self.basis_columns] = 0
            products -= matmul(dependent, matmul(self.null_space.T, products))
        return products

    def create_form(self, matrix: Array) -> QuadraticForm:
        return QuadraticForm(matrix, self.shift, self.is_well_conditioned)

    def compute_constraint_matrix(self, precision: float | Array = 0.0) -> Array:
        """A matrix that maps [x − shift, 1] to its violation of each dependence among the columns.

        The unit is what rounding could explain if ‖u‖ were 1. See ``is_estimable``.
        """
        assert self.null_space is not None
        precision = np.maximum(self.precision, precision)
        rounding = compute_rounding_norms(self._norms, self.uncentered_norms, precision)
        tolerance = _ROUNDING_MARGIN * np.einsum("j,jk", rounding, np.abs(self.null_space))
        scaled = self.null_space / np.maximum(tolerance, 1e-100)
        return np.vstack([scaled, -np.einsum("j,jk", self.shifted_mean, scaled)])

    def is_estimable(self, design: Design) -> Array:
        """Marks the rows whose prediction is the same for every solution that fits equally well."""
        if self.null_space is None or not self.null_space.size:
            return np.ones(design.shape[0], bool)
        violation = QuadraticForm(
            self.compute_constraint_matrix(design.precision), self.shift, allows_gram=False
        )
        return violation(design) <= self.leverage_form(design)
