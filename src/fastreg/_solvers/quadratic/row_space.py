"""A change of basis that reduces a wide ridge problem, with any loss, to at most n columns."""

from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from fastreg._design.cross_products import compute_row_kernel
from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._moments.scatter import GRAM_COPIES
from fastreg._moments.triangular import compute_pivoted_cholesky
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.memory import fits_in_memory
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.quadratic.qr import factor_sorted_qr

_MIN_PIVOT = 1e-6  # relative to the diagonal of the kernel matrix
_MAX_ROUNDING = 1e-7  # of the kernel matrix, relative to the penalty


class RowSpace:
    """The rows of X − origin in an orthonormal basis of their span, which contains the solution.

    The columns of ``data`` are the unpenalized ones, then the coordinates of the others, and
    ``factors`` are their penalty factors. They are accurate for strengths from ``min_strength``,
    which is at most the penalty's. ``curvature`` bounds the sum of the loss's second derivatives.
    """

    @staticmethod
    def fits_in_memory(data: Dataset) -> bool:
        n, p = data.X.shape
        return fits_in_memory(3 * n * p + 2 * GRAM_COPIES * n * n)

    def __init__(
        self, data: Dataset, origin: Array, penalty: ElasticNetPenalty, curvature: float
    ) -> None:
        self._design, self._origin = data.X, origin
        factors = penalty.with_strength(1.0).get_quadratic_term(len(origin))
        self.unpenalized = np.flatnonzero(factors == 0)
        self._inverse_factors = 1 / np.where(factors, factors, np.inf)
        self._q_factor: Array | None = None
        self.min_strength = 0.0
        kernel = np.triu(compute_row_kernel(data.X, origin, self._inverse_factors))
        diagonal = kernel.diagonal().clip(0)
        kernel += kernel.T
        np.fill_diagonal(kernel, diagonal)
        coordinates, self._basis = compute_pivoted_cholesky(kernel, data.n_rows * EPS)
        self._r_factor = coordinates[:, self._basis]
        pivots = self._r_factor.diagonal() ** 2 / diagonal[self._basis]
        if len(pivots) < np.count_nonzero(diagonal) or (pivots < _MIN_PIVOT).any():
            # Columns in large units can absorb the others' contribution to the kernel matrix.
            self.min_strength = EPS * diagonal.max() * curvature / _MAX_ROUNDING
        if penalty.strength < self.min_strength:
            scaled = data.X.copy_shifted(origin)
            scaled *= np.sqrt(self._inverse_factors)
            self._q_factor, r_factor, order = factor_sorted_qr(scaled.T)
            coordinates, self.min_strength = r_factor[:, np.argsort(order)], 0.0
        X = coordinates.T
        if (indices := self.unpenalized).size:
            X = np.hstack([data.X.select_columns(indices).copy_shifted(origin[indices]), X])
        self.factors = np.repeat([0.0, 1.0], [len(self.unpenalized), len(coordinates)])
        self.data = replace(data, X=DenseDesign(np.ascontiguousarray(X)), schema=Schema(X.shape[1]))

    def expand_coef(self, coef: Array) -> Array:
        """The p × K coefficients of X − origin that predict as ``coef`` does on ``data``."""
        unpenalized, coordinates = np.split(coef, [len(self.unpenalized)])
        inverse_factors = self._inverse_factors[:, None]
        if self._q_factor is not None:
            expanded = np.einsum("ij,jk", self._q_factor, coordinates) * np.sqrt(inverse_factors)
        else:
            dual = np.zeros((self.data.n_rows, coef.shape[1]))
            dual[self._basis] = solve_triangular(self._r_factor, coordinates, check_finite=False)
            expanded = self._design.transposed_dot(dual, self._origin) * inverse_factors
        expanded[self.unpenalized] = unpenalized
        return expanded
