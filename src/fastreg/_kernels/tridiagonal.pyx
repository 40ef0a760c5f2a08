"""Symmetric matrices as Q·T·Qᵀ, and the systems a·I + b·T for many pairs of a and b.

With T tridiagonal, each system is L·D·Lᵀ for a unit bidiagonal L. Row k of ``inverse_d`` holds
1 / D_k for every system, and row k of ``multipliers`` holds L_k,k−1.
"""
from scipy.linalg.cython_blas cimport blas_int
from scipy.linalg.cython_lapack cimport dorgtr, dsygst, dsytrd

from fastreg._kernels.blas cimport trsm
from fastreg._kernels.simd cimport WIDTH, vec, vfma, vload, vsplat, vstore, vzero

import numpy as np

cdef enum:
    ALIGNMENT = 8  # the tables are padded to a multiple of this many systems
    TILE_ROWS = 4  # recurrences that are interleaved
    PANEL = 64


def whiten(const double[::1, :] r_factor, l2):
    """The upper triangle of R⁻ᵀ·diag(l2)·R⁻¹, for an upper triangular R."""
    result = np.diag(l2).T
    cdef double[::1, :] matrix = result
    cdef blas_int size = len(l2), kind = 1, info = 0
    with nogil:
        dsygst(&kind, b"U", &size, &matrix[0, 0], &size, <double*>&r_factor[0, 0], &size, &info)
    return result


def unwhiten(const double[::1, :] r_factor, double[::1, :] vectors):
    """Replace the vectors by R⁻¹ times them."""
    cdef Py_ssize_t size = r_factor.shape[0]
    with nogil:
        trsm(b"L", b"U", b"N", size, vectors.shape[1], &r_factor[0, 0], size, &vectors[0, 0], size)


def tridiagonalize(double[::1, :] matrix):
    """Replace a matrix, given by its upper triangle, by Q. Returns T's two diagonals."""
    cdef blas_int size = matrix.shape[0], work_size = PANEL * size, info = 0
    diagonals = np.zeros((2, size))
    cdef double[:, ::1] out = diagonals
    cdef double[::1] scalars = np.empty(size), work = np.empty(work_size)
    with nogil:
        dsytrd(
            b"U", &size, &matrix[0, 0], &size, &out[0, 0], &out[1, 0], &scalars[0], &work[0],
            &work_size, &info,
        )
        dorgtr(b"U", &size, &matrix[0, 0], &size, &scalars[0], &work[0], &work_size, &info)
    return diagonals[0], diagonals[1, :size - 1]


def factor_systems(
    const double[::1] diagonal, const double[::1] off_diagonal,
    const double[:] a, const double[:] b,
):
    """The two tables, and for each system A the traces of A⁻¹ and of T·A⁻¹."""
    cdef Py_ssize_t size = len(diagonal), count = len(a), k, c
    tables = np.zeros((2, size, (count + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT))
    sums = np.zeros((3, count))
    cdef double[:, ::1] inverse_d = tables[0], multipliers = tables[1], traces = sums
    cdef double pivot, entry
    with nogil:
        for k in range(size):
            for c in range(count):
                pivot = a[c] + b[c] * diagonal[k]
                if k:
                    multipliers[k, c] = b[c] * off_diagonal[k - 1] * inverse_d[k - 1, c]
                    pivot -= b[c] * off_diagonal[k - 1] * multipliers[k, c]
                inverse_d[k, c] = 1 / pivot
        # The inverse's diagonal follows from its last entry, and traces[2] holds the latest.
        for k in range(size - 1, -1, -1):
            for c in range(count):
                entry = inverse_d[k, c]
                if k + 1 < size:
                    entry += multipliers[k + 1, c] ** 2 * traces[2, c]
                    traces[1, c] -= 2 * off_diagonal[k] * multipliers[k + 1, c] * traces[2, c]
                traces[0, c] += entry
                traces[1, c] += diagonal[k] * entry
                traces[2, c] = entry
    return tables[0], tables[1], sums[0], sums[1]


def solve_systems(
    const double[:, ::1] inverse_d, const double[:, ::1] multipliers, Py_ssize_t count,
    const double[:, :] rhs,
):
    """The solutions, as components × systems × right-hand sides."""
    cdef Py_ssize_t size = rhs.shape[0], k, c, target
    result = np.empty((size, count, rhs.shape[1]))
    cdef double[:, :, ::1] x = result
    with nogil:
        for k in range(size):
            for c in range(count):
                for target in range(x.shape[2]):
                    x[k, c, target] = rhs[k, target]
                    if k:
                        x[k, c, target] -= multipliers[k, c] * x[k - 1, c, target]
        for k in range(size - 1, -1, -1):
            for c in range(count):
                for target in range(x.shape[2]):
                    x[k, c, target] *= inverse_d[k, c]
                    if k + 1 < size:
                        x[k, c, target] -= multipliers[k + 1, c] * x[k + 1, c, target]
    return result


def compute_inverse_forms(
    const double[:, ::1] inverse_d, const double[:, ::1] multipliers, const double[:, :] rows
):
    """z·A⁻¹·z for each row z and each system A, with the tables' padding columns."""
    cdef Py_ssize_t n = rows.shape[0], group, column, k, i
    result = np.empty((n + TILE_ROWS, inverse_d.shape[1]))
    cdef double[:, ::1] out = result
    cdef Py_ssize_t[TILE_ROWS] row_indices
    cdef vec[TILE_ROWS] reduced, sums
    cdef vec inverse, multiplier
    with nogil:
        for group in range((n + TILE_ROWS - 1) // TILE_ROWS):
            for column in range(inverse_d.shape[1] // WIDTH):
                for i in range(TILE_ROWS):
                    row_indices[i] = min(group * TILE_ROWS + i, n - 1)
                    reduced[i], sums[i] = vzero(), vzero()
                for k in range(rows.shape[1]):
                    inverse = vload(&inverse_d[k, column * WIDTH])
                    multiplier = vload(&multipliers[k, column * WIDTH])
                    for i in range(TILE_ROWS):
                        reduced[i] = vfma(-multiplier, reduced[i], vsplat(rows[row_indices[i], k]))
                        sums[i] = vfma(inverse * reduced[i], reduced[i], sums[i])
                for i in range(TILE_ROWS):
                    vstore(&out[group * TILE_ROWS + i, column * WIDTH], sums[i])
    return result[:n]
