"""QR and Cholesky factors R, which represent RᵀR without squaring the condition number."""

import numpy as np

from fastreg._kernels.cholesky import factor_pivoted, factor_scaled, invert_in_place
from fastreg._kernels.qr import update_qr_with_rows
from fastreg._kernels.rows import DenseRows, Rows
from fastreg._runtime.threads import (
    call_lapack,
    iter_chunks,
    limit_blas_threads,
    parallel_map,
    partition_range,
    raise_if_cancelled,
)
from fastreg._runtime.types import Array

_STACKED_ROWS = 128  # few enough for the zeros of a triangular block to be skipped


def compute_r_factor_from_rows(rows: Rows, shift: Array, weights: Array | None) -> Array:
    """The R factor of √w·(rows − shift), by tall-skinny QR (TSQR)."""
    m = rows.n_columns
    work = 3.0 * m * m + 100 * m

    def factor_partition(partition: tuple[int, int]) -> Array:
        r_factor = np.zeros((m, m), order="F")
        for start, stop in iter_chunks(*partition, work, 128):
            update_qr_with_rows(r_factor, rows, shift, weights, start, stop)
        return r_factor

    with limit_blas_threads(min(rows.n_rows, 512) * m * m):
        first, *others = parallel_map(factor_partition, partition_range(rows.n_rows, work))
    return update_qr(first, *others) if others else first


def update_qr(r_factor: Array, *blocks: Array) -> Array:
    """The R factor of an upper triangular matrix with blocks of rows appended."""
    result, m = np.array(r_factor, order="F"), len(r_factor)
    for block in blocks:
        rows = DenseRows(block)
        with limit_blas_threads(len(block) * m * m):
            for start in range(0, len(block), _STACKED_ROWS):
                raise_if_cancelled()
                stop = min(start + _STACKED_ROWS, len(block))
                update_qr_with_rows(result, rows, np.zeros(m), None, start, stop)
    return result


def compute_r_factor(block: Array) -> Array:
    return update_qr(np.zeros((block.shape[1],) * 2), block)


def compute_pivoted_cholesky(gram: Array, tolerance: float) -> tuple[Array, Array]:
    """Cholesky that takes the least explained column first, while it has ``tolerance`` of its
    sum of squares unexplained.

    Returns one row for each column taken, in the original column order, and the columns taken.
    """
    scale = np.sqrt(np.diagonal(gram))
    divisor = np.where(scale > 0, scale, 1)
    factor = np.divide(gram / divisor, divisor[:, None], order="F")
    order, rank = call_lapack(len(gram) ** 3 / 6, lambda: factor_pivoted(factor, tolerance))
    return np.triu(factor[:rank])[:, np.argsort(order)] * scale, order[:rank]


def factor_gram(gram: Array, penalty: Array | None = None) -> tuple[Array, float]:
    """The upper Cholesky factor of gram + diag(penalty), and 1 / its scaled condition number.

    Only gram's lower triangle is read. The second result is 0 where there is no factor.
    """
    return call_lapack(len(gram) ** 3 / 6, lambda: factor_scaled(gram, penalty))


def invert_triangular(r_factor: Array) -> Array:
    """The inverse of an upper triangular matrix. Entries below the diagonal are copied."""
    inverse = np.array(r_factor, order="F")
    call_lapack(len(inverse) ** 3 / 6, lambda: invert_in_place(inverse))
    return inverse
