"""Residuals and their products with the columns, in twice the working precision.

A Pair is a double-double number: an unevaluated sum, high + low (Dekker, 1971).
"""
from libc.math cimport fabs, sqrt

from fastreg._kernels.blas cimport potrs
from fastreg._kernels.rows cimport Block, Rows, Span, pad_count, make_span
from fastreg._kernels.simd cimport HAS_FMA, WIDTH, vec, vfma, vlane, vload, vsplat, vstore, vsum

import numpy as np

cdef enum:
    HEIGHT = 128

cdef struct Pair:
    vec high
    vec low


cdef inline Pair make_pair(vec high, vec low) noexcept nogil:
    cdef Pair result
    result.high, result.low = high, low
    return result


cdef inline Pair two_sum(vec a, vec b) noexcept nogil:
    cdef vec total = a + b
    cdef vec from_b = total - a
    return make_pair(total, (a - (total - from_b)) + (b - from_b))


cdef inline Pair split_halves(vec a) noexcept nogil:
    cdef vec scaled = a * vsplat(134217729.0)
    cdef vec high = scaled - (scaled - a)
    return make_pair(high, a - high)


cdef inline Pair two_product(vec a, vec b) noexcept nogil:
    cdef vec product = a * b
    if HAS_FMA:
        return make_pair(product, vfma(a, b, -product))
    cdef Pair x = split_halves(a), y = split_halves(b)
    return make_pair(
        product, (((x.high * y.high - product) + x.high * y.low) + x.low * y.high) + x.low * y.low
    )


cdef inline Pair add_product(Pair total, vec a, Pair b) noexcept nogil:
    cdef Pair product = two_product(a, b.high)
    cdef Pair result = two_sum(total.high, product.high)
    return make_pair(result.high, total.low + (result.low + vfma(a, b.low, product.low)))


cdef inline Pair splat_pair(double value) noexcept nogil:
    return make_pair(vsplat(value), vsplat(0))


cdef inline Pair sum_lanes(const double* high, const double* low) noexcept nogil:
    cdef Pair total = splat_pair(0)
    cdef Py_ssize_t lane
    for lane in range(WIDTH):
        total = add_product(total, vsplat(1), make_pair(vsplat(high[lane]), vsplat(low[lane])))
    return two_sum(total.high, total.low)


def compute_residual_products(
    Rows rows, const double[::1] weights, const double[::1] combination, double constant,
    const double[::1] origin, const double[::1] offset, Py_ssize_t start, Py_ssize_t stop,
):
    """With r = rows @ combination + constant, sum over the rows [w·r·(x − mean), w·r, w·r²].

    The mean is origin + offset.
    """
    cdef Py_ssize_t m = rows.n_columns, i, j
    cdef Block block = Block(m + max(1, rows.n_scratch), min(HEIGHT, stop - start))
    result = np.zeros(m + 2)
    cdef double[::1] out = result
    cdef double[:, :, ::1] sums = np.zeros((m + 1, 2, WIDTH))
    cdef double[HEIGHT] high, low
    cdef double* ones = block.values + m * block.ld
    cdef vec w, squares = vsplat(0)
    cdef Pair total, r
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            block.fill(rows, span, &out[0], NULL)
            for i in range(pad_count(span.count)):
                high[i], low[i] = constant, 0
                ones[i] = 0 if i >= span.count else 1 if weights is None else weights[start + i]
            for j in range(m):
                for i in range(pad_count(span.count) // WIDTH):
                    total = add_product(
                        make_pair(vload(high + i * WIDTH), vload(low + i * WIDTH)),
                        vload(block.values + j * block.ld + i * WIDTH), splat_pair(combination[j]),
                    )
                    vstore(high + i * WIDTH, total.high)
                    vstore(low + i * WIDTH, total.low)
            for i in range(pad_count(span.count) // WIDTH):
                r = two_sum(vload(high + i * WIDTH), vload(low + i * WIDTH))
                w = vload(ones + i * WIDTH)
                squares = vfma(w * r.high, r.high, squares)
                total = add_product(splat_pair(0), w, r)
                vstore(high + i * WIDTH, total.high)
                vstore(low + i * WIDTH, total.low)
                vstore(ones + i * WIDTH, vsplat(1))
            for j in range(m + 1):
                total = make_pair(vload(&sums[j, 0, 0]), vload(&sums[j, 1, 0]))
                for i in range(pad_count(span.count) // WIDTH):
                    total = add_product(
                        total, vload(block.values + j * block.ld + i * WIDTH),
                        make_pair(vload(high + i * WIDTH), vload(low + i * WIDTH)),
                    )
                total = two_sum(total.high, total.low)
                vstore(&sums[j, 0, 0], total.high)
                vstore(&sums[j, 1, 0], total.low)
            start += span.count

        r = sum_lanes(&sums[m, 0, 0], &sums[m, 1, 0])
        for j in range(m):
            total = sum_lanes(&sums[j, 0, 0], &sums[j, 1, 0])
            total = add_product(add_product(total, vsplat(-origin[j]), r), vsplat(-offset[j]), r)
            out[j] = vlane(total.high + total.low, 0)
        out[m], out[m + 1] = vlane(r.high, 0), vsum(squares)
    return result


def compute_correction(
    const double[::1, :] r_factor, const Py_ssize_t[:] basis, const double[::1] products,
    const double[::1] l2, const double[:] coef,
):
    """The refinement step from the residual's products, which is zero outside the basis.

    Also returns by how much it lowers the objective, and its size relative to the coefficients'.
    """
    cdef Py_ssize_t rank = basis.shape[0], i, j
    result = np.zeros(coef.shape[0])
    cdef double[::1] step = result
    cdef double[:, ::1] work = np.empty((2, rank))
    cdef double decrease = 0, square, step_size = 0, coef_size = 0
    for j in range(rank):
        work[0, j] = products[basis[j]]
        if l2 is not None:
            work[0, j] -= l2[basis[j]] * coef[basis[j]]
        work[1, j] = work[0, j]
    potrs(b"U", rank, 1, &r_factor[0, 0], rank, &work[1, 0], rank)
    for j in range(rank):
        step[basis[j]] = work[1, j]
        decrease += work[0, j] * work[1, j]
        square = 0
        for i in range(j + 1):
            square += r_factor[i, j] * r_factor[i, j]
        step_size += square * work[1, j] ** 2
        coef_size += square * (fabs(coef[basis[j]]) + fabs(work[1, j])) ** 2
    return result, decrease, sqrt(step_size / coef_size) if step_size else 0.0
