"""A triangular factor of the scatter matrix that is as accurate as QR.

Cross-products square the condition number. Where that loses few digits, their Cholesky factor is
used. Where a few columns are nearly dependent on the rest, they are deflated: only their residuals
are computed from the data again. Otherwise every column goes through Householder QR.
"""

import numpy as np
from scipy.linalg import solve_triangular

from fastreg._io.dataset import Dataset
from fastreg._kernels.rows import CompositeRows, DenseRows, Rows
from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.scatter import Scatter
from fastreg._moments.triangular import (
    compute_pivoted_cholesky,
    compute_r_factor,
    compute_r_factor_from_rows,
    update_qr,
)
from fastreg._runtime.threads import READ_COST, parallel_map
from fastreg._runtime.types import EPS, Array

WELL_CONDITIONED = 1e-5
"""1 / condition of scaled cross-products above which Cholesky keeps about twelve digits."""

_CHUNK_VALUES = 500_000
_MAX_HOUSEHOLDER_VALUES = 20_000  # QR of so few values is faster than deflation
_MAX_HOUSEHOLDER_EXTRA_ROWS = 300  # deflation itself ends with a QR of p rows


def factor_scatter(scatter: Scatter, data: Dataset) -> Scatter:
    """Factor the data's scatter matrix by the fastest method that is accurate."""
    if not scatter.products.diagonal().any():
        return scatter._replace(products=np.zeros(scatter.products.shape), is_factored=True)
    cholesky = try_cholesky(scatter.products, None, WELL_CONDITIONED / 10)
    r_factor = cholesky.r_factor if cholesky else factor_by_deflation(scatter, data)
    if r_factor is None:
        return factor_by_householder(scatter.origin + scatter.offset, data)
    return Scatter(scatter.origin, scatter.offset, r_factor, True)


def factor_by_householder(mean: Array, data: Dataset) -> Scatter:
    rows = _prepend_ones(data.joined.rows)
    r_factor = compute_r_factor_from_rows(rows, np.append(0.0, mean), data.weights)
    offset = r_factor[0, 1:] / r_factor[0, 0]
    return Scatter(mean, offset, np.asfortranarray(r_factor[1:, 1:]), True)


def _prepend_ones(rows: Rows) -> Rows:
    """In a QR factorization, a leading column of ones centers the others exactly."""
    return CompositeRows([DenseRows(np.broadcast_to(1.0, (rows.n_rows, 1))), rows])


def factor_by_deflation(scatter: Scatter, data: Dataset) -> Array | None:
    """Write the dependent columns as basis @ weights + residuals, and factor the residuals by QR.

    Returns None if Householder QR is faster, or if the weights do not converge.
    """
    (n, p), m, squares = data.X.shape, len(scatter.origin), scatter.products.diagonal()
    if n * m <= _MAX_HOUSEHOLDER_VALUES or n <= p + min(p, _MAX_HOUSEHOLDER_EXTRA_ROWS):
        return None
    pivoted, basis = compute_pivoted_cholesky(scatter.products[:p, :p], WELL_CONDITIONED)
    dependent = np.setdiff1d(np.flatnonzero(squares), basis)
    basis_factor, r, h = pivoted[:, basis], len(basis), len(dependent)
    if not r or (data.X.dense_value_count and h > 2 + m / 3):  # QR would pack sparse rows
        return None
    # With no dependent predictor, an unpivoted factor is as accurate and needs no final QR.
    unpivoted = try_cholesky(scatter.products[:p, :p], None, 0.0) if r == p else None
    if unpivoted:
        basis, basis_factor = np.arange(p), unpivoted.r_factor
    stacked = np.zeros((r + h, m), order="F" if unpivoted else "C")
    stacked[:r, basis] = basis_factor
    if not h:
        return compute_r_factor(stacked)
    scale = np.sqrt(squares)
    explained = solve_triangular(
        basis_factor, scatter.products[np.ix_(basis, dependent)], trans="T"
    )
    combinations = np.zeros((m, h))
    combinations[dependent, np.arange(h)] = 1
    for _ in range(3):
        combinations[basis] = -solve_triangular(basis_factor, explained)
        products, residual_factor = _compute_residual_products(scatter, data, combinations)
        correction = solve_triangular(basis_factor, products[basis], trans="T")
        explained += correction
        # The residuals' factor counts the correction as unexplained, so it must be negligible.
        rounding = 4 * EPS * np.einsum("j,jk", scale, np.abs(combinations))
        tolerance = np.maximum(rounding, 1e-7 * np.abs(residual_factor.diagonal()))
        if (np.linalg.norm(correction, axis=0) <= tolerance).all():
            stacked[:r, dependent], stacked[r:, dependent] = explained, residual_factor
            return stacked if unpivoted and r + h == m else compute_r_factor(stacked)
    return None


def _compute_residual_products(
    scatter: Scatter, data: Dataset, combinations: Array
) -> tuple[Array, Array]:
    """With Z the centered [X y] @ combinations: [X y]ᵀWZ, centered, and the R factor of Z."""
    design, h = data.joined, combinations.shape[1]
    constant = -np.einsum("j,jk", scatter.offset, combinations)

    def reduce_chunk(chunk: slice) -> tuple[Array, Array]:
        part = design.take(chunk)
        weights = None if data.weights is None else data.weights[chunk]
        residuals = part.dot(combinations, scatter.origin, constant)
        weighted = residuals if weights is None else residuals * weights[:, None]
        products = part.transposed_dot(weighted, scatter.origin)
        products -= np.outer(scatter.offset, weighted.sum(axis=0))
        # The rounding of the means leaves a constant in Z, which would appear independent.
        rows = _prepend_ones(DenseRows(residuals))
        return products, compute_r_factor_from_rows(rows, np.zeros(h + 1), weights)

    # A chunk is read twice, the second time from the cache.
    step = max(8 * h, 2048, int(_CHUNK_VALUES / (h + design.row_work / READ_COST)))
    chunks = [slice(start, start + step) for start in range(0, data.n_rows, step)]
    products, r_factor = np.zeros(combinations.shape), np.zeros((h + 1, h + 1))
    for first in range(0, len(chunks), 64):
        partial_products, r_factors = zip(
            *parallel_map(reduce_chunk, chunks[first : first + 64]), strict=True
        )
        products += sum(partial_products)
        r_factor = update_qr(r_factor, np.concatenate(r_factors))
    return products, r_factor[1:, 1:]
