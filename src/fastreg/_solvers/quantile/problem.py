"""The linear program of a quantile fit, and its restriction to some rows.

It minimizes Σ w·ρ(y − z·coef) − linear·coef, where ρ is the check loss. A fit is optimal if there
are duals in [quantile − 1, quantile], at the upper bound for each positive residual and at the
lower bound for each negative one, with Σ w·dual·z + linear = 0.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastreg._design.base import Design
from fastreg._design.cross_products import compute_cross_products
from fastreg._design.layout import materialize
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.leverage import QuadraticForm

RESIDUAL_RTOL = 256 * EPS
"""A residual is zero if it is within this fraction of the terms that it is computed from."""


@dataclass(eq=False)
class Coordinates:
    """The regressors z: the entries ``columns`` of [x − shift, 1], which are independent."""

    shift: Array
    columns: Array
    whitening: Array
    """The square matrix for which the rows z @ whitening are orthonormal under the weights."""
    total_weight: float
    tie_break: Array
    """Among equal fits, the one whose whitened coefficients minimize this function is chosen."""
    magnitudes: Array
    """A typical absolute value of each regressor."""
    y_magnitude: float

    @cached_property
    def r_factor(self) -> Array:
        """The inverse of ``whitening``."""
        return call_lapack(len(self.columns) ** 3, lambda: np.linalg.inv(self.whitening))

    @cached_property
    def gram(self) -> Array:
        return matmul(self.r_factor.T, self.r_factor)

    @cached_property
    def inverse_gram(self) -> Array:
        return matmul(self.whitening, self.whitening.T)

    @cached_property
    def symmetric_indices(self) -> Array:
        """The flat index of each pair of regressors in the upper triangle of all cross-products."""
        columns, size = self.columns, len(self.shift) + 1
        return np.minimum.outer(columns, columns) * size + np.maximum.outer(columns, columns)

    def estimate_magnitude(self, coef: Array) -> float:
        """The typical size of the terms of a residual."""
        return self.y_magnitude + self.magnitudes @ np.abs(coef)

    def expand(self, values: Array) -> Array:
        """A row for each entry of [x − shift, 1], from one for each regressor."""
        expanded = np.zeros((len(self.shift) + 1, *values.shape[1:]))
        expanded[self.columns] = values
        return expanded


@dataclass(eq=False)
class Solution:
    """An iterate or a solution. The last two arrays have an entry for each row."""

    coef: Array
    residuals: Array
    duals: Array
    converged: bool = True
    ray: Array | None = None
    """A direction in which a restricted problem has no row to stop ``coef``, if it has one."""


@dataclass(eq=False)
class Problem:
    coordinates: Coordinates
    design: Design
    y: Array
    weights: Array
    is_weighted: bool
    quantile: float
    linear: Array
    """Σ w·dual·z over the rows that a restriction has left out."""
    is_restricted: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y), len(self.linear)

    @property
    def sign_variance(self) -> float:
        return 4 * self.negative_fraction * (1 - self.negative_fraction)

    @property
    def negative_fraction(self) -> float:
        """The expected fraction of negative residuals. A restriction has rows on both sides."""
        return 0.5 if self.is_restricted else self.quantile

    def dot(self, coef: Array) -> Array:
        expanded = self.coordinates.expand(coef)
        return self.design.dot(expanded[:-1, None], self.coordinates.shift, expanded[-1:])[:, 0]

    def compute_residuals(self, coef: Array) -> Array:
        fitted = self.dot(coef)
        return np.subtract(self.y, fitted, out=fitted)

    def apply_weights(self, values: Array) -> Array:
        return values * self.weights if self.is_weighted else values

    def sum_scores(self, duals: Array) -> Array:
        """Σ w·dual·z + linear, which is the negative gradient."""
        scores = self.apply_weights(duals)
        sums = self.design.transposed_dot(scores[:, None], self.coordinates.shift)
        return np.append(sums, scores.sum())[self.coordinates.columns] + self.linear

    def compute_gram(self, factors: Array, rows: Array | None = None) -> Array:
        """Σ w·factor·z·zᵀ, over all rows or those of an index."""
        design, columns = self.design, self.coordinates.columns
        if rows is None:
            weights = self.apply_weights(factors)
        elif rows.size:
            design, weights = design.take(rows), self.weights[rows] * factors
        else:
            return np.zeros((len(columns), len(columns)))
        products = compute_cross_products(design, self.coordinates.shift, weights)
        return products.take(self.coordinates.symmetric_indices)

    def compute_squared_norms(self, matrix: Array) -> Array:
        """‖z @ matrix‖² for each row."""
        coordinates = self.coordinates
        return QuadraticForm(coordinates.expand(matrix), coordinates.shift, True)(self.design)

    def compute_scales(self, variances: Array) -> Array:
        """Positive widths for the rows' bands, from their fitted values' relative variances.

        A row of large weight moves the fit by itself, so its band is wider.
        """
        squares = np.maximum(variances, 1e-12 * variances.mean())
        if self.is_weighted:
            squares *= np.maximum(self.weights / self.weights.mean(), 1)
        return np.sqrt(squares, out=squares)

    def compute_tolerances(self, coef: Array, rows: Array | slice = slice(None)) -> Array:
        """The largest residuals that count as zero, from the regressors' typical magnitudes."""
        return RESIDUAL_RTOL * (np.abs(self.y[rows]) + self.coordinates.estimate_magnitude(coef))

    def find_wrong_signs(self, residuals: Array, duals: Array) -> Array:
        """The rows whose duals are not at the bound that their residuals' signs require."""
        is_wrong = (residuals > 0) & (duals < self.quantile)
        is_wrong |= (residuals < 0) & (duals > self.quantile - 1)
        return np.flatnonzero(is_wrong)

    def find_interior_duals(self, duals: Array) -> Array:
        return np.flatnonzero((duals < self.quantile) & (duals > self.quantile - 1))

    def take(self, rows: Array) -> Problem:
        design = materialize(self.design.take(rows))
        return replace(self, design=design, y=self.y[rows], weights=self.weights[rows])

    def restrict(self, rows: Array, duals: Array) -> Problem:
        """The problem in which every row but these keeps its dual."""
        restricted = self.take(rows)
        kept_duals, duals[rows] = duals[rows], 0
        restricted.linear, restricted.is_restricted = self.sum_scores(duals), True
        duals[rows] = kept_duals
        return restricted


def read_regressors(design: Design, shift: Array, columns: Array) -> Array:
    """The entries ``columns`` of [x − shift, 1], as an array in Fortran order."""
    n, p = design.shape
    values = np.ones((n, p + 1), order="F")
    if p:
        design.rows.read(0, n, shift, values[:, :p])
    return values if len(columns) > p else np.asfortranarray(values[:, columns])


def estimate_quantile(values: Array, fraction: float) -> float:
    """A quantile of a few thousand evenly spaced values."""
    sample = values[:: get_sample_stride(len(values))]
    index = min(int(fraction * len(sample)), len(sample) - 1)
    return float(np.partition(sample, index)[index])


def get_sample_stride(count: int) -> int:
    """Odd, so that it does not select one side of alternating rows."""
    return count // 16_384 | 1
