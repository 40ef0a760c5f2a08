"""The normal equations: scale to a unit diagonal, factor, estimate the condition, solve."""
from libc.math cimport fabs, sqrt

from fastreg._kernels.blas cimport pocon, potrf, potrs, pstrf, trtri

import numpy as np


def factor_scaled(const double[:, :] gram, const double[::1] l2):
    """From gram's lower triangle: the upper factor, and 1 / its condition, or 0 if it has none."""
    cdef Py_ssize_t p = gram.shape[0], i, j
    result = np.zeros((p, p), order="F")
    cdef double[::1, :] factor = result
    cdef double[:, ::1] work = np.zeros((7, p))
    cdef double* scale = &work[0, 0]
    cdef double* inverse = &work[1, 0]
    cdef double* column_norms = &work[2, 0]
    cdef double norm = 0, rcond = 0, column_norm
    with nogil:
        for j in range(p):
            scale[j] = sqrt(gram[j, j] + (0 if l2 is None else l2[j]))
            inverse[j] = 1 / scale[j] if scale[j] > 0 else 0
            column_norm = factor[j, j] = scale[j] > 0
            for i in range(j):
                factor[i, j] = gram[j, i] * inverse[i] * inverse[j]
                column_norm += fabs(factor[i, j])
                column_norms[i] += fabs(factor[i, j])
            column_norms[j] = column_norm
        for j in range(p):
            norm = max(norm, column_norms[j])
        if potrf(b"U", p, &factor[0, 0], p) == 0:
            rcond = pocon(b"U", p, &factor[0, 0], p, norm, &work[3, 0])
            for j in range(p):
                for i in range(j + 1):
                    factor[i, j] *= scale[j]
    return result, rcond


def factor_pivoted(double[::1, :] gram, double tolerance):
    """Overwrite the upper triangle by a pivoted factor. Returns the columns' order and the rank."""
    cdef Py_ssize_t p = gram.shape[0], rank
    result = np.empty(p, np.intp)
    cdef Py_ssize_t[::1] order = result
    cdef double[::1] work = np.empty(3 * p)
    with nogil:
        rank = pstrf(p, &gram[0, 0], p, tolerance, &order[0], &work[0]) if p else 0
    return result, rank


def invert_in_place(double[::1, :] r_factor):
    with nogil:
        if r_factor.shape[0]:
            trtri(r_factor.shape[0], &r_factor[0, 0], r_factor.shape[0])


def solve_factored(const double[::1, :] factor, rhs):
    """The solution of RᵀR·x = rhs, for an upper triangular R and a matrix of right-hand sides."""
    result = np.array(rhs, dtype=np.float64, order="F")
    cdef double[::1, :] x = result
    with nogil:
        potrs(b"U", x.shape[0], x.shape[1], &factor[0, 0], x.shape[0], &x[0, 0], x.shape[0])
    return result


def solve_gram(
    const double[::1, :] factor, const double[:, :] products, const double[:] squares,
    const double[::1] norms,
):
    """From X's factor, XᵀY and each target's sum of squares: the coefficients and each RSS.

    An RSS is a difference. The third result is the smallest ratio of one to the terms that cancel.
    """
    cdef Py_ssize_t p = factor.shape[0], k = squares.shape[0], j, target
    coefficients, sums = np.empty((p, k), order="F"), np.empty(k)
    cdef double[::1, :] coef = coefficients
    cdef double[::1] rss = sums
    cdef double terms, min_ratio = 1
    with nogil:
        for target in range(k):
            for j in range(p):
                coef[j, target] = products[j, target]
        potrs(b"U", p, k, &factor[0, 0], p, &coef[0, 0], p)
        for target in range(k):
            rss[target] = terms = squares[target]
            for j in range(p):
                rss[target] -= coef[j, target] * products[j, target]
                terms += (norms[j] * coef[j, target]) ** 2
            if terms > 0:
                min_ratio = min(min_ratio, rss[target] / terms)
    return coefficients, sums, min_ratio
