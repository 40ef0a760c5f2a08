"""A ridge path from one tridiagonalization of the Gram matrix.

With G the Gram matrix and P the diagonal of penalties at alpha = 1, factor G + a·P = RᵀR at the
smallest alpha a, and reduce R⁻ᵀPR⁻¹ to Q·T·Qᵀ. Then with D = R⁻¹Q,

    (G + alpha·P)⁻¹ = D·(I + (alpha − a)·T)⁻¹·Dᵀ.

Unlike the eigenvectors of G, this allows unpenalized columns and any units: where the middle
matrix is too ill-conditioned to be accurate, the larger alphas start a new segment.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastreg._design.base import Design
from fastreg._design.composite import split_sparse
from fastreg._io.dataset import Dataset
from fastreg._kernels.sparse import gather_product
from fastreg._kernels.tridiagonal import unwhiten, whiten
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._moments.triangular import invert_triangular
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import call_lapack, raise_if_cancelled, single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.path import compute_level_segments
from fastreg._solvers.method_selection import MAX_SPARSE_PRODUCT_DENSITY, prefers_eigenvectors
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.quadratic.ridge_path.segments import (
    PathSegment,
    ResidualFunction,
    SpectralSegment,
)
from fastreg._solvers.quadratic.tridiagonal import ShiftedInverses, TridiagonalForm
from fastreg._solvers.result import SolverOptions, SolverResult

_MAX_CONDITION = 1e6  # of the middle matrix


@dataclass
class _GramSegment(SpectralSegment):
    min_leverage_complement = 1e-6

    inverses: ShiftedInverses
    directions: Array
    shift: Array
    center: Array
    """The mean of [X y] is shift + center. Both are zero without an intercept."""
    intercept_leverage: float

    def create_residual_function(self, data: Dataset) -> ResidualFunction:
        p, rank = self.directions.shape
        width = len(self.coefs) * self.coefs.shape[2]
        matrix = np.hstack([self.directions, -self.coefs.transpose(1, 0, 2).reshape(p, width)])
        constants = -np.einsum("j,jk", self.center[:p], matrix)
        multiply_rows = _RowProducts(data.X, self.shift[:p], np.vstack([matrix, constants]))

        def compute_residuals(rows: slice) -> tuple[Array, Array]:
            products = multiply_rows(rows.start, rows.stop)
            targets = data.y[rows] - self.shift[p:] - self.center[p:]
            residuals = (
                products[:, rank:].reshape(len(products), len(self.df), -1) + targets[:, None]
            )
            leverages = self.inverses.compute_quadratic_forms(products[:, :rank])
            leverages = leverages + self.intercept_leverage
            if data.weights is not None:
                leverages *= data.weights[rows, None]
            return residuals, np.subtract(1, leverages, out=leverages)

        return compute_residuals

    def compute_sensitivity(self, data: Dataset, rows: Array, combination: Array) -> Array:
        p, loadings = len(combination), combination @ self.directions
        centered = data.X.take(rows).copy_shifted(self.shift[:p]) - self.center[:p]
        change = np.linalg.multi_dot(
            [centered, self.directions, self.inverses.solve(loadings[:, None])]
        )
        return change if data.weights is None else change * data.weights[rows, None]


def resolve_unit_penalty(moments: Moments, penalty: ElasticNetPenalty) -> ElasticNetPenalty:
    """The penalty at alpha = 1, in the units of these columns."""
    p = moments.n_columns
    variance = moments.squares[:p] / moments.total_weight
    return penalty.with_strength(1.0).resolve_scales(moments.mean[:p], variance)


def compute_gram_segments(
    moments: Moments,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    alphas: Array,
    data: Dataset | None = None,
    with_leverages: bool = False,
) -> list[PathSegment]:
    """Segments that cover ``alphas``. With ``data`` they are as accurate as QR."""
    penalty = resolve_unit_penalty(moments, penalty)
    if isinstance(moments, LevelMoments) and not penalty.positive:
        return compute_level_segments(moments, penalty, options.fit_intercept, alphas)
    l2 = penalty.get_quadratic_term(moments.n_columns)
    pending, segments = np.argsort(alphas, kind="stable"), []
    while pending.size:
        raise_if_cancelled()
        smallest = penalty.with_strength(float(alphas[pending[0]]))
        result = solve_direct(moments, smallest, options, data)
        moments = result.moments or moments
        if penalty.positive:
            df = _compute_active_df(moments, smallest, options, result.coef)
            segment = PathSegment.from_result(pending[0], result, df)
        else:
            fits = _extend_result(result, l2, alphas[pending], with_leverages * moments.n_samples)
            segment = _create_segment(fits, pending, result, moments, options.fit_intercept)
        segments.append(segment)
        pending = pending[len(segment.indices) :]
    return segments


class _Fits(NamedTuple):
    coefs: Array
    df: Array
    inverses: ShiftedInverses
    directions: Array | None
    """D, if leverages are needed."""


def _extend_result(result: SolverResult, l2: Array, alphas: Array, n_leverages: int) -> _Fits:
    """The fits at as many of the increasing ``alphas`` as the first's result gives accurately."""
    basis, (p, n_targets), shifts = result.basis, result.coef.shape, alphas - alphas[0]
    assert basis is not None
    assert result.r_factor is not None
    r_factor = np.asfortranarray(result.r_factor)
    if len(basis) < p or not shifts[-1]:
        # Where columns are dependent, the solver selects among the solutions.
        return _repeat_result(result, r_factor, l2, alphas[: np.count_nonzero(shifts == 0)])
    whitened_l2 = call_lapack(2 * p**3, lambda: whiten(r_factor, l2[basis]))
    form = TridiagonalForm.from_matrix(
        whitened_l2, is_diagonal=prefers_eigenvectors(p, n_leverages * len(alphas))
    )
    smallest, largest = form.compute_extreme_eigenvalues()
    is_accurate = 1 + shifts * largest <= _MAX_CONDITION * (1 + shifts * max(0, smallest))
    count = np.count_nonzero(is_accurate)
    inverses = ShiftedInverses(form, np.ones(count), shifts[:count])
    with single_threaded_blas:
        loadings = form.vectors.T @ (r_factor @ result.coef[basis])
        whitened = (inverses.solve(loadings).T @ form.vectors.T).T
        coefs = _unwhiten_vectors(whitened, r_factor, basis).reshape(p, count, n_targets)
    df = (inverses.traces - alphas[0] * inverses.traces_times_t).clip(0)
    directions = _unwhiten_vectors(form.vectors, r_factor, basis) if n_leverages else None
    return _Fits(coefs.swapaxes(0, 1), df, inverses, directions)


def _unwhiten_vectors(vectors: Array, r_factor: Array, basis: Array) -> Array:
    call_lapack(2 * len(basis) * vectors.size, lambda: unwhiten(r_factor, vectors))
    return vectors if (np.diff(basis) == 1).all() else vectors[np.argsort(basis)]


def _repeat_result(result: SolverResult, r_factor: Array, l2: Array, alphas: Array) -> _Fits:
    """The result itself, for each of some equal alphas."""
    rank, count = len(r_factor), len(alphas)
    directions = np.zeros((len(l2), rank))
    if rank:
        directions[result.basis] = invert_triangular(r_factor)
    shrinkage = alphas[0] * np.einsum("jr,jr,j->r", directions, directions, l2)
    form = TridiagonalForm.from_diagonal(directions, np.zeros(rank))
    return _Fits(
        np.repeat(result.coef[None], count, axis=0),
        np.full(count, (1 - shrinkage).clip(0).sum()),
        ShiftedInverses(form, np.ones(count), np.zeros(count)),
        directions,
    )


def _create_segment(
    fits: _Fits, indices: Array, result: SolverResult, moments: Moments, centered: bool
) -> PathSegment:
    origin, offset = np.array([moments.origin, moments.offset]) * centered
    mean, p = origin + offset, moments.n_columns
    intercepts = mean[p:] - np.einsum("j,cjt->ct", mean[:p], fits.coefs)
    fields = (indices[: len(fits.df)], fits.coefs, intercepts, fits.df, result)
    if fits.directions is None:
        return PathSegment(*fields)
    leverage = centered / moments.total_weight
    # No shift where that costs no digits, so that sparse columns stay sparse.
    shift = origin * (moments.total_weight * mean**2 > moments.squares)
    center = (origin - shift) + offset
    return _GramSegment(*fields, fits.inverses, fits.directions, shift, center, leverage)


def _compute_active_df(
    moments: Moments, penalty: ElasticNetPenalty, options: SolverOptions, coef: Array
) -> float:
    """Of the unconstrained fit to the columns that have a positive coefficient for any target."""
    if not (active := np.flatnonzero(coef.any(axis=1))).size:
        return 0.0
    unconstrained = replace(penalty.select_columns(active), positive=False)
    alphas = np.array([penalty.strength])
    (segment,) = compute_gram_segments(moments.select(active), unconstrained, options, alphas)
    return float(segment.df[0])


class _RowProducts:
    """[x − shift, 1] @ matrix for the rows x from ``start`` to ``stop``."""

    def __init__(self, design: Design, shift: Array, matrix: Array) -> None:
        is_sparse, self.rows, self.csr = split_sparse(design, shift, MAX_SPARSE_PRODUCT_DENSITY)
        self.shift, self.sparse_matrix = shift[~is_sparse], matrix[:-1][is_sparse]
        self.packed_matrix = matrix[np.append(~is_sparse, True)]

    def __call__(self, start: int, stop: int) -> Array:
        block = np.empty((stop - start, len(self.packed_matrix)), order="F")
        if self.shift.size:
            self.rows.read(start, stop, self.shift, block[:, :-1])
        block[:, -1] = 1
        out = block @ self.packed_matrix
        if (csr := self.csr) is not None:
            buffers = csr.data, csr.indices, csr.indptr[start:]
            gather_product(*buffers, self.sparse_matrix, None, out, 0, len(out))
        return out
