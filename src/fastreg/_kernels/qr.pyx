"""Householder and Givens updates of the R factor of a QR factorization, and solves with it."""
from libc.math cimport fabs, isfinite, sqrt

from fastreg._kernels.blas cimport tpqrt, trcon, trsm
from fastreg._kernels.rows cimport MAX_BLOCK_ROWS, Block, Rows, Span, get_address, make_span

import numpy as np


cdef Py_ssize_t count_zero_columns(Block block, Py_ssize_t count, Py_ssize_t limit) noexcept nogil:
    cdef Py_ssize_t i, j
    for j in range(limit):
        for i in range(count):
            if block.values[j * block.ld + i] != 0:
                return j
    return limit


def update_qr_with_rows(
    double[::1, :] r_factor, Rows rows, const double[::1] shift, const double[::1] weights,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Update R so that RᵀR gains Σ w·(x − shift)(x − shift)ᵀ over the rows."""
    cdef Py_ssize_t m = rows.n_columns, panel = min(m, 4 if m < 32 else 16 if m < 400 else 32)
    cdef Block block = Block(m + max(1, rows.n_scratch), min(MAX_BLOCK_ROWS, stop - start))
    cdef double[::1] work = np.empty(2 * panel * m)
    cdef const double* w = get_address(weights)
    cdef Span span
    cdef Py_ssize_t skipped
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            block.fill_weighted(rows, span, &shift[0], w)
            # The later rows of an R factor or a penalty do not change the leading columns.
            skipped = count_zero_columns(block, span.count, m - panel)
            tpqrt(
                span.count, m - skipped, panel, &r_factor[skipped, skipped], m,
                block.values + skipped * block.ld, block.ld, &work[0],
            )
            start += span.count


def update_centered_qr(
    double[::1, :] r_factor, const double[::1] origin, double[::1] offset, double total_weight,
    Rows rows, const double[::1] weights,
):
    """Update R for centered rows, and their mean origin + offset, by a few more rows.

    Each updates the mean, and R by Givens rotations. Returns False if one is not finite.
    """
    cdef Py_ssize_t m = rows.n_columns, row, i, j
    cdef Block block = Block(m + 1 + rows.n_scratch, rows.n_rows)
    cdef double[:, ::1] rotations = np.empty((2, m))
    cdef double weight, fraction, multiplier, deviation, entry, norm
    block.fill(rows, make_span(NULL, 0, rows.n_rows, block.height), &origin[0], NULL)
    for row in range(rows.n_rows):
        weight = 1 if weights is None else weights[row]
        fraction = weight / (total_weight + weight)
        multiplier = sqrt(total_weight * fraction)
        total_weight += weight
        for j in range(m):
            deviation = block.values[j * block.ld + row] - offset[j]
            offset[j] += fraction * deviation
            deviation *= multiplier
            for i in range(j):
                entry = r_factor[i, j]
                r_factor[i, j] = rotations[0, i] * entry + rotations[1, i] * deviation
                deviation = rotations[0, i] * deviation - rotations[1, i] * entry
            norm = sqrt(r_factor[j, j] * r_factor[j, j] + deviation * deviation)
            if not isfinite(norm):
                return False
            rotations[0, j] = r_factor[j, j] / norm if norm else 1
            rotations[1, j] = deviation / norm if norm else 0
            r_factor[j, j] = norm
    return True


def has_small_inverse(const double[:, :] r_factor, const double[:] scales, double max_norm):
    """Whether ‖R⁻¹‖₁ < max_norm, with each column of R divided by its scale."""
    cdef Py_ssize_t p = r_factor.shape[0], i, j
    cdef double[::1, :] scaled = np.empty((p, p + 4), order="F")
    cdef double norm = 0, size
    for j in range(p):
        if not scales[j] > 0:
            return False
        size = 0
        for i in range(j + 1):
            scaled[i, j] = r_factor[i, j] / scales[j]
            size += fabs(scaled[i, j])
        norm = max(norm, size)
    # The comparison matrix bounds the norm of each column of R⁻¹. For a well-conditioned R, that
    # bound is small enough to skip LAPACK's estimate.
    for j in range(p):
        size = 1
        for i in range(j):
            size += scaled[i, p] * fabs(scaled[i, j])
        scaled[j, p] = size / fabs(scaled[j, j])
        if not scaled[j, p] < max_norm:
            break
    else:
        return True
    return max_norm * norm * trcon(p, &scaled[0, 0], p, &scaled[0, p]) > 1


def solve_r_factor(const double[::1, :] r_factor, const double[:, :] rhs):
    """Solve with the first rows of rhs. Also returns the sums of squares of its other rows."""
    cdef Py_ssize_t rank = r_factor.shape[0], k = rhs.shape[1], i, target
    coefficients, sums = np.empty((rank, k), order="F"), np.zeros(k)
    cdef double[::1, :] coef = coefficients
    cdef double[::1] rss = sums
    with nogil:
        for target in range(k):
            for i in range(rank):
                coef[i, target] = rhs[i, target]
            for i in range(rank, rhs.shape[0]):
                rss[target] += rhs[i, target] * rhs[i, target]
        if rank:
            trsm(b"L", b"U", b"N", rank, k, &r_factor[0, 0], rank, &coef[0, 0], rank)
    return coefficients, sums
