"""Moments in double-double arithmetic, whose normal equations are at least as accurate as QR.

The moments of m columns are count_extended_values(m) numbers: the total weight, the m means, and
the lower triangle of the centered cross-products, by rows. All zeros are the moments of no rows.
"""
from libc.math cimport fma


cdef struct Extended:
    # The value is high + low.
    double high
    double low


cdef inline Extended extend(double value) noexcept nogil:
    cdef Extended result
    result.high, result.low = value, 0
    return result


cdef inline Extended normalize(double high, double low) noexcept nogil:
    cdef Extended result
    result.high = high + low
    result.low = low - (result.high - high)
    return result


cdef inline Extended add(Extended a, Extended b) noexcept nogil:
    cdef double total = a.high + b.high, b_part = total - a.high
    return normalize(total, (a.high - (total - b_part)) + (b.high - b_part) + (a.low + b.low))


cdef inline Extended subtract(Extended a, Extended b) noexcept nogil:
    b.high, b.low = -b.high, -b.low
    return add(a, b)


cdef inline Extended multiply(Extended a, Extended b) noexcept nogil:
    cdef double product = a.high * b.high
    return normalize(product, fma(a.high, b.high, -product) + (a.high * b.low + a.low * b.high))


cdef inline Extended divide(Extended a, Extended b) noexcept nogil:
    cdef double quotient = a.high / b.high
    return normalize(quotient, subtract(a, multiply(extend(quotient), b)).high / b.high)


cdef inline Py_ssize_t get_triangle_size(Py_ssize_t m) noexcept nogil:
    """The entries of a lower triangle of m rows, which is also the offset of row m."""
    return m * (m + 1) >> 1


cdef inline Py_ssize_t count_extended_values(Py_ssize_t m) noexcept nogil:
    return 1 + m + get_triangle_size(m)


cdef inline void update_extended_means(
    Extended* moments, Py_ssize_t m, Extended weight, Extended* means
) noexcept nogil:
    """Add a positive weight at the m means, which are overwritten."""
    cdef Extended total = add(moments[0], weight), fraction = divide(weight, total), scaled
    cdef Extended factor = multiply(moments[0], fraction), deviation
    cdef Extended* products = moments + 1 + m
    cdef Py_ssize_t j, k
    for j in range(m):
        deviation = subtract(means[j], moments[1 + j])
        if moments[0].high == 0:
            moments[1 + j] = means[j]
        else:
            moments[1 + j] = add(moments[1 + j], multiply(fraction, deviation))
        means[j], scaled = deviation, multiply(factor, deviation)
        for k in range(j + 1):
            products[k] = add(products[k], multiply(scaled, means[k]))
        products += j + 1
    moments[0] = total


cdef inline void add_extended_row(
    Extended* moments, Py_ssize_t m, const double* row, Py_ssize_t stride, double weight,
    Extended* scratch,
) noexcept nogil:
    """Add the row of values row[j·stride], with a positive weight. scratch has m values."""
    cdef Py_ssize_t j
    for j in range(m):
        scratch[j] = extend(row[j * stride])
    update_extended_means(moments, m, extend(weight), scratch)


cdef inline void merge_extended(
    Extended* moments, Py_ssize_t m, const Extended* other, Extended* scratch
) noexcept nogil:
    """Add the rows of other. scratch has m values."""
    cdef Py_ssize_t j
    if other[0].high == 0:
        return
    for j in range(m):
        scratch[j] = other[1 + j]
    for j in range(1 + m, count_extended_values(m)):
        moments[j] = add(moments[j], other[j])
    update_extended_means(moments, m, other[0], scratch)


cdef inline void scale_extended(Extended* moments, Py_ssize_t m, double factor) noexcept nogil:
    """Multiply the weight of every row by factor."""
    cdef Py_ssize_t j
    moments[0] = multiply(moments[0], extend(factor))
    for j in range(1 + m, count_extended_values(m)):
        moments[j] = multiply(moments[j], extend(factor))
