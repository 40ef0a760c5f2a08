"""A ridge path from one tridiagonalization of the dual problem's kernel matrix.

With AAᵀ = U·T·Uᵀ, the weighted residuals are alpha·U·(T + alpha·I)⁻¹·Uᵀy, so neither they nor
1 − leverage cancel as alpha nears zero.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgejsv

from fastreg._io.dataset import Dataset
from fastreg._moments.columns import ColumnMoments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.memory import fits_in_memory, require_memory
from fastreg._runtime.threads import call_lapack, limit_blas_threads, single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MAX_CHEAP_SVD_WORK
from fastreg._solvers.quadratic.dual import DualProblem
from fastreg._solvers.quadratic.ridge_path.segments import ResidualFunction, SpectralSegment
from fastreg._solvers.quadratic.tridiagonal import ShiftedInverses, TridiagonalForm

# Condition numbers of AAᵀ. It is used up to the first, or the second if an SVD of A is expensive.
_MAX_CONDITION = 1e7
_MAX_LARGE_CONDITION = 1e9
_MIN_JACOBI_CONDITION = 1e12  # AAᵀ has fewer than four correct digits


class _Spectrum(NamedTuple):
    form: TridiagonalForm
    placeholders: Array
    """The eigenvalues that T gives to the projected directions, where U is zero."""
    right_vectors: Array | None = None
    """AᵀU, if it is from an SVD."""


def compute_dual_segment(
    data: Dataset,
    columns: ColumnMoments,
    penalty: ElasticNetPenalty,
    centered: bool,
    alphas: Array,
) -> SpectralSegment:
    """The fits at the nonzero ``alphas``."""
    (n, p), indices = data.X.shape, np.flatnonzero(alphas)
    alphas, count = alphas[indices], len(indices)
    task = f"A ridge path on {n:,} rows of {p:,} columns"
    require_memory(6 * n * n + data.X.dense_value_count, task, "Use fewer rows.")
    problem = DualProblem(data, columns, penalty.with_strength(1.0), centered)
    form, placeholders, right_vectors = _compute_spectrum(problem, alphas.min(), task)
    inverses = ShiftedInverses(form, alphas, np.ones(count))
    with single_threaded_blas:
        rotated_dual = inverses.solve(form.vectors.T @ problem.project(problem.y.copy()))
        dual = form.vectors @ rotated_dual
        if right_vectors is None:
            coef = problem.compute_coef(dual)
        else:
            coef = (rotated_dual.T @ right_vectors.T * problem.scale).T
        intercepts = problem.fit_unpenalized(coef)
    df = inverses.traces_times_t - (placeholders / np.add.outer(alphas, placeholders)).sum(axis=1)
    df = (df + (problem.projected_basis.shape[1] - centered)).clip(0)
    coefs = coef.T.reshape(count, -1, p).swapaxes(1, 2)
    residuals = (dual / problem.sqrt_weights).reshape(n, count, -1) * alphas[:, None]
    fields = indices, coefs, intercepts, df, None, inverses
    return _DualSegment(*fields, problem, form.vectors, alphas, residuals)


def _compute_spectrum(problem: DualProblem, min_alpha: float, task: str) -> _Spectrum:
    """From AAᵀ, or from A if AAᵀ is too ill-conditioned at ``min_alpha``."""
    (n, p), (kernel, placeholder) = problem.design.shape, problem.compute_kernel(project=True)
    form = TridiagonalForm.from_matrix(np.asfortranarray(kernel))
    smallest, largest = form.compute_extreme_eigenvalues()
    condition = largest / (max(smallest, 0) + min_alpha)
    if condition > _MIN_JACOBI_CONDITION:
        remedy = "Use standardize=True or larger alphas, which need no dense copy."
        require_memory(6 * n * p, f"{task} that is this ill-conditioned", remedy)
    limit = _MAX_LARGE_CONDITION if n * n * p > MAX_CHEAP_SVD_WORK else _MAX_CONDITION
    if condition > limit and fits_in_memory(6 * n * p):
        return _compute_svd_spectrum(problem, condition)
    form.diagonal -= 2 * min(smallest, 0)  # rounding must not make a system indefinite
    form.vectors = problem.project(form.vectors)
    return _Spectrum(form, np.full(problem.projected_basis.shape[1], placeholder))


def _compute_svd_spectrum(problem: DualProblem, condition: float) -> _Spectrum:
    """The projected and null directions are appended to A with the largest singular values."""
    matrix = problem.to_dense()
    (n, p), norms = matrix.shape, np.linalg.norm(matrix, axis=0)
    matrix, null_space = problem.project(matrix), np.empty((n, 0))
    if condition > _MAX_LARGE_CONDITION:
        null_space = problem.find_null_space(matrix, norms)
    excluded = np.hstack([problem.projected_basis, null_space])
    stacked = np.vstack([matrix.T, 2 * (np.linalg.norm(matrix) or 1.0) * excluded.T])
    if condition > _MIN_JACOBI_CONDITION:  # the Jacobi SVD is accurate for columns in any units
        with limit_blas_threads(n**3):
            values, right, left, work, _, _ = dgejsv(stacked, joba=2, jobr=0, jobp=0)
        values *= work[0] / work[1]
    else:
        right, values, transposed = call_lapack(
            4 * n * n * p, lambda: np.linalg.svd(stacked, full_matrices=False)
        )
        left = transposed.T
    kept, padding = slice(excluded.shape[1], n), (0, null_space.shape[1])
    vectors = np.hstack([left[:, kept], null_space])
    form = TridiagonalForm.from_diagonal(vectors, np.pad(values[kept] ** 2, padding))
    return _Spectrum(form, np.empty(0), np.pad(right[:p, kept] * values[kept], ((0, 0), padding)))


@dataclass
class _DualSegment(SpectralSegment):
    min_leverage_complement = 0.0

    inverses: ShiftedInverses
    problem: DualProblem
    vectors: Array
    alphas: Array
    residuals: Array

    def create_residual_function(self, data: Dataset) -> ResidualFunction:
        def compute_residuals(rows: slice) -> tuple[Array, Array]:
            vectors = self.vectors[rows]
            complements = self.inverses.compute_quadratic_forms(vectors) * self.alphas
            # The unpenalized columns fit some rows exactly.
            complements[np.einsum("ij,ij->i", vectors, vectors) < 1e-12] = 0
            return self.residuals[rows].copy(), complements

        return compute_residuals

    def compute_sensitivity(self, data: Dataset, rows: Array, combination: Array) -> Array:
        problem = self.problem
        image = data.X.dot((combination * problem.scale**2)[:, None], problem.origin)
        loadings = self.vectors.T @ (image * problem.sqrt_weights)
        return self.vectors[rows] @ self.inverses.solve(loadings) * problem.sqrt_weights[rows]
