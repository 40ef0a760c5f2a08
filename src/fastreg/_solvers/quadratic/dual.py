"""Least squares and ridge in the dual form, for more columns than rows.

The solution lies in the span of the rows, so the system is the n × n kernel matrix.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import dgemm, dsymm, dsyr2k

from fastreg._design.cross_products import compute_row_kernel
from fastreg._design.layout import materialize
from fastreg._io.dataset import Dataset
from fastreg._kernels.cholesky import solve_factored
from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.columns import ColumnMoments, compute_column_moments
from fastreg._moments.deflation import WELL_CONDITIONED
from fastreg._moments.scatter import GRAM_COPIES
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import (
    READ_COST,
    limit_blas_threads,
    parallel_ranges,
    single_threaded_blas,
)
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import prefers_column_panels
from fastreg._solvers.quadratic.cholesky import ILL_CONDITIONED
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.nnls import solve_nnls
from fastreg._solvers.quadratic.qr import factor_sorted_qr
from fastreg._solvers.quadratic.rank import compute_pseudo_inverse, find_left_null_space
from fastreg._solvers.result import SolverOptions, SolverResult

_PANEL_WIDTH = 256


class DualProblem:
    """Minimize ‖y − A·z‖² + alpha·‖z‖², where the coefficients are scale·z.

    A is √w·(X − origin)·scale, with the intercept and the unpenalized columns projected out.
    ``scale`` makes the penalty uniform; without a penalty, it gives the columns unit norm.
    """

    def __init__(
        self, data: Dataset, columns: ColumnMoments, penalty: ElasticNetPenalty, centered: bool
    ) -> None:
        n, p = data.X.shape
        self.design = materialize(data.X)
        self.is_weighted, self.centered = data.weights is not None, centered
        self.sqrt_weights = (np.ones(n) if data.weights is None else data.weights**0.5)[:, None]
        self.origin, self.y_origin = columns.mean * centered, columns.y_mean * centered
        self.y = (data.y - self.y_origin) * self.sqrt_weights
        self.scales = ColumnScales.from_columns(columns, data.X.precision, penalty, centered)
        l2 = self.scales.l2
        self.unpenalized = np.flatnonzero(False if l2 is None else l2 == 0)
        divisors = self.scales.divisors if l2 is None else np.sqrt(np.where(l2, l2, np.inf))
        self.scale = 1 / divisors
        self._is_off_center = self.origin**2 > columns.variance
        self.aliased = np.zeros(p, bool)
        self.projected_basis = np.empty((n, 0))
        """Orthonormal, of the weighted intercept and unpenalized columns."""
        if self.unpenalized.size:
            self._factor_unpenalized_columns()
        if centered:
            constant = self.sqrt_weights / columns.total_weight**0.5
            self.projected_basis = np.hstack([constant, self.projected_basis])

    def _factor_unpenalized_columns(self) -> None:
        indices = self.unpenalized
        matrix = self.design.select_columns(indices).to_dense()
        divisors = self.scales.divisors[indices]
        basis, inverse, self.aliased[indices] = compute_pseudo_inverse(
            (matrix - self.origin[indices]) * self.sqrt_weights / divisors,
            self.scales.rounding[indices] / divisors,
        )
        self.projected_basis, self._pseudo_inverse = basis, inverse @ basis.T / divisors[:, None]

    def project(self, values: Array) -> Array:
        """Remove the components along ``projected_basis``. ``values`` may be overwritten."""
        if not (basis := self.projected_basis).size:
            return values
        with single_threaded_blas:
            return dgemm(-1.0, basis, basis.T @ values, 1.0, values, overwrite_c=True)

    def compute_residuals(self, coef: Array) -> Array:
        """Weighted, for each column of ``coef``. Those cycle through the targets."""
        fitted = self.design.dot(coef, self.origin) * self.sqrt_weights
        return np.tile(self.y, coef.shape[1] // self.y.shape[1]) - fitted

    def compute_coef(self, dual: Array) -> Array:
        """scale·Aᵀ·dual, for projected dual variables."""
        weighted, inverse_l2 = dual * self.sqrt_weights, self.scale[:, None] ** 2
        if not prefers_column_panels(self.design, dual.shape[1]):
            return self.design.transposed_dot(weighted, self.origin) * inverse_l2
        array, coef = self.design.to_dense(), np.empty((dual.shape[1], len(self.scale))).T

        def multiply_panels(start: int, stop: int) -> None:
            for first in range(start, stop, _PANEL_WIDTH):
                columns = slice(first, min(first + _PANEL_WIDTH, stop))
                panel = array[:, columns].astype(np.float64, copy=False)
                if self._is_off_center[columns].any():  # the projection centers the others
                    panel = panel - self.origin[columns]
                np.matmul(weighted.T, panel, out=coef[columns].T)
                coef[columns] *= inverse_l2[columns]

        parallel_ranges(multiply_panels, len(coef), weighted.size + READ_COST * len(array))
        return coef

    def fit_unpenalized(self, coef: Array) -> Array:
        """Fill in the unpenalized coefficients, and return the fits × targets intercepts."""
        if self.unpenalized.size:
            coef[self.unpenalized] = self._pseudo_inverse @ self.compute_residuals(coef)
        return self.y_origin - np.einsum("j,jk", self.origin, coef).reshape(-1, len(self.y_origin))

    def to_dense(self) -> Array:
        """A before the projection."""
        n, p = self.design.shape
        require_memory(4 * n * p, f"A fit to {n:,} rows of {p:,} columns", "Use fewer of either.")
        matrix = self.design.copy_shifted(self.origin)
        matrix *= self.sqrt_weights
        matrix *= self.scale
        return matrix

    def compute_kernel(self, project: bool) -> tuple[Array, float]:
        """The upper triangle of AAᵀ + c·BBᵀ, and c, the eigenvalue of ``projected_basis`` B.

        Without ``project``, only the centering of the columns removes the intercept.
        """
        kernel = compute_row_kernel(self.design, self.origin, self.scale**2)
        if self.is_weighted:
            kernel *= self.sqrt_weights
            kernel *= self.sqrt_weights.T
        eigenvalue, basis = kernel.diagonal().max() or 1.0, self.projected_basis
        if basis.size and project:
            with single_threaded_blas:
                kernel = np.asfortranarray(kernel)
                image = dsymm(1.0, kernel, basis)
                image -= basis @ (basis.T @ image + eigenvalue * np.eye(basis.shape[1])) / 2
                kernel = dsyr2k(-1.0, image, basis, 1.0, kernel, overwrite_c=True)
        elif basis.size:
            kernel += eigenvalue * basis * basis.T if self.is_weighted else eigenvalue / len(basis)
        return kernel, eigenvalue

    def solve_cholesky(self, alpha: float) -> Array | None:
        """The penalized coefficients, unless the kernel matrix is ill-conditioned."""
        n, has_unpenalized = len(self.y), bool(self.unpenalized.size)
        require_memory(GRAM_COPIES * n * n, f"A fit to {n:,} wide rows", "Use fewer rows.")
        kernel, _ = self.compute_kernel(project=has_unpenalized)
        project = self.project if has_unpenalized else lambda values: values
        with limit_blas_threads(n**3 / 6):
            if (factor := try_cholesky(kernel.T, np.full(n, alpha), ILL_CONDITIONED)) is None:
                return None
            dual = project(solve_factored(factor.r_factor, project(self.y.copy())))
            coef = self.compute_coef(dual)
            if factor.rcond < WELL_CONDITIONED or has_unpenalized:  # one refinement step
                errors = project(self.compute_residuals(coef) - alpha * dual)
                coef += self.compute_coef(project(solve_factored(factor.r_factor, errors)))
        return coef

    def solve_qr(self) -> Array:
        """The penalized coefficients at alpha = 1, from the QR factorization of [Aᵀ; I]."""
        matrix, y = self.to_dense(), self.project(self.y.copy())
        norms = np.linalg.norm(matrix, axis=0)
        nonzero = np.flatnonzero(norms)
        matrix = self.project(matrix[:, nonzero])
        if EPS * norms.max() ** 2 > ILL_CONDITIONED:
            null_space = self.find_null_space(matrix, norms[nonzero])
            y -= null_space @ (null_space.T @ y)
        q, r, pivots = factor_sorted_qr(np.concatenate([matrix.T, np.eye(len(y))]))
        coef = np.zeros((len(norms), y.shape[1]))
        coef[nonzero] = q[: len(nonzero)] @ solve_triangular(r, y[pivots], trans="T")
        return coef * self.scale[:, None]

    def find_null_space(self, matrix: Array, norms: Array) -> Array:
        """The directions outside the span of A and ``projected_basis``, given A's column norms."""
        unit_columns = matrix[:, norms > 0] / norms[norms > 0]
        return find_left_null_space(np.hstack([unit_columns, self.projected_basis]))


def solve_dual_ridge(
    data: Dataset, penalty: ElasticNetPenalty, options: SolverOptions, rank_tolerance: float = 0.0
) -> SolverResult:
    """A ``positive`` fit must have no penalty.

    Without a penalty, the result has the minimum norm on columns of unit norm. With a
    ``rank_tolerance``, relative to the matrix's norm, it has that on the unscaled columns.
    """
    (n, p), centered = data.X.shape, options.fit_intercept
    problem = DualProblem(data, compute_column_moments(data), penalty, centered)
    result = SolverResult(np.empty(0), np.empty(0), None, "dual", aliased=np.ones(p, bool))
    if penalty.positive:
        scaled, result.deviance = solve_nnls(problem.to_dense(), problem.y)
        result.coef, result.solver = scaled * problem.scale[:, None], "nnls"
    elif penalty:
        coef = problem.solve_cholesky(1.0)
        result.coef = problem.solve_qr() if coef is None else coef
        result.aliased = problem.aliased
    else:
        rounding = problem.scales.rounding * problem.scale
        if rank_tolerance:
            problem.scale, rounding = np.ones(p), rank_tolerance * problem.scales.norms
        coef, result.rank = problem.solve_cholesky(0.0), n - centered
        if coef is None:
            basis, inverse, result.aliased = compute_pseudo_inverse(problem.to_dense(), rounding)
            coef, result.rank = inverse @ (basis.T @ problem.y), basis.shape[1]
            coef *= problem.scale[:, None]
        result.coef, result.deviance = coef, np.square(problem.compute_residuals(coef)).sum(axis=0)
    (result.intercept,) = problem.fit_unpenalized(result.coef)
    return result
