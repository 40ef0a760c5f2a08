"""Vector logarithms, and exp(x) − 1."""
from fastreg._kernels.simd cimport (
    vabs, vec, vfma, vif_less, vor, vshift_left, vshift_right, vsplat, vzero,
)


cdef inline vec sum_log_series(vec x, int term_count) noexcept nogil:
    """log(1 + x), by an even number of terms of the series of 2·atanh(x / (2 + x))."""
    cdef vec s = x / (vsplat(2.0) + x)
    cdef vec square = s * s
    cdef vec fourth = square * square, even = vzero(), odd = vzero()
    cdef int k
    for k in range(term_count - 2, -1, -2):
        even = vfma(even, fourth, vsplat(2.0 / (2 * k + 1)))
        odd = vfma(odd, fourth, vsplat(2.0 / (2 * k + 3)))
    return s * vfma(odd, square, even)


cdef inline vec vlog1p(vec x) noexcept nogil:
    """log(1 + x) for x from −0.5 to 1."""
    return sum_log_series(x, 16)


cdef inline vec vlog_near(vec x, vec excess) noexcept nogil:
    """log x for x > 0. Near 1 it reads ``excess``, which is x − 1 with a small relative error."""
    cdef vec one = vsplat(1.0), integers = vsplat(2.0 ** 52), root = vsplat(2.0 ** 0.5)
    cdef vec tiny = vsplat(1e-300), near = vsplat(0.25)
    cdef vec normal = vif_less(x, tiny, x * integers, x)
    cdef vec exponent = vor(vshift_right(normal, 52), integers) - integers
    cdef vec mantissa = vor(vshift_right(vshift_left(normal, 12), 12), one)
    exponent = exponent - vif_less(x, tiny, vsplat(1023 + 52), vsplat(1023))
    exponent = vif_less(mantissa, root, exponent, exponent + one)
    mantissa = vif_less(mantissa, root, mantissa, mantissa * vsplat(0.5))
    excess = vif_less(vabs(excess), near, excess, mantissa - one)
    # x − x is NaN unless x is finite.
    return vfma(exponent, vsplat(0.6931471805599453), sum_log_series(excess, 10)) + (x - x)


cdef inline vec vlog(vec x) noexcept nogil:
    return vlog_near(x, vsplat(1.0))


cdef inline vec vexpm1(vec x, vec exponential) noexcept nogil:
    """exp(x) − 1, given exp x."""
    cdef vec one = vsplat(1.0), series = vsplat(1.0)
    cdef int k
    for k in range(9, 1, -1):
        series = vfma(series, x * vsplat(1.0 / k), one)
    return vif_less(vabs(x), vsplat(0.07), x * series, exponential - one)
