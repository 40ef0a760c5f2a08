"""One pass over sample weights."""
from libc.math cimport INFINITY, M_LN2, log

from fastreg._kernels.simd cimport (
    WIDTH, vec, vlane, vload, vmin, vor, vshift_left, vshift_right, vsplat, vsum, vzero,
)


def scan_weights(const double[::1] weights, Py_ssize_t start, Py_ssize_t stop):
    """The smallest weight, the sum, and the sum of logarithms if all are positive."""
    cdef vec w, product, minima = vsplat(INFINITY), total = vzero(), exponents = vzero()
    cdef vec integers = vsplat(2.0 ** 52)
    cdef double min_weight = INFINITY, weight_sum, log_sum = 0
    cdef Py_ssize_t i
    with nogil:
        # Multiply mantissas and add exponents: one logarithm serves hundreds of weights.
        while start + WIDTH <= stop:
            product = vsplat(1)
            for _ in range(min(1000, (stop - start) // WIDTH)):
                w = vload(&weights[start])
                minima, total = vmin(minima, w), total + w
                product = product * vor(vshift_right(vshift_left(w, 12), 12), vsplat(1))
                exponents = exponents + (
                    vor(vshift_right(w, 52), integers) - (integers + vsplat(1023))
                )
                start += WIDTH
            for i in range(WIDTH):
                log_sum += log(vlane(product, i))
                min_weight = min(min_weight, vlane(minima, i))
        weight_sum, log_sum = vsum(total), log_sum + M_LN2 * vsum(exponents)
        for i in range(start, stop):
            min_weight = min(min_weight, weights[i])
            weight_sum += weights[i]
            log_sum += log(weights[i])
    return min_weight, weight_sum, log_sum
