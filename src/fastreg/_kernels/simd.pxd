"""Vectors of ``WIDTH`` doubles (2, 4 or 8), declared from simd.h.

``vec`` is declared as a double so that ``+ - * /`` apply lane by lane. Never assign a scalar to
one, cast to it or compare two: use ``vsplat`` and ``vif_less``. Loads need no alignment.
"""
from cython cimport floating
from libc.stdint cimport intptr_t


cdef extern from "simd.h" nogil:
    ctypedef double vec
    enum:
        WIDTH
        REGISTERS  # vector registers: 16 or 32
        HAS_FMA  # whether vfma and madd round once

    vec vzero()
    vec vsplat(double x)
    vec vload(const double* p)
    vec vloadf(const float* p)
    void vstore(double* p, vec v)
    double vlane(vec v, int i)

    vec vfma(vec a, vec b, vec c)  # a·b + c
    double madd(double a, double b, double c)  # the same for scalars
    vec vabs(vec v)
    vec vsqrt(vec v)
    vec vmin(vec a, vec b)  # b where either is NaN
    vec vmax(vec a, vec b)  # b where either is NaN
    vec vif_less(vec a, vec b, vec if_true, vec if_false)

    # On each lane's 64 bits.
    vec vshift_left(vec v, int bits)
    vec vshift_right(vec v, int bits)
    vec vor(vec a, vec b)

    double vsum(vec v)
    void vadd_sums(double* p, vec a, vec b, vec c, vec d)  # p[0] += Σa, ..., p[3] += Σd

    # The primitives of a transposition.
    vec vload_pairs(const double* p, const intptr_t* offsets)  # two from each offsets[2k]
    vec vload_pairsf(const float* p, const intptr_t* offsets)
    vec vunpack_even(vec a, vec b)  # a0, b0, a2, b2, ...
    vec vunpack_odd(vec a, vec b)  # a1, b1, a3, b3, ...

    void prefetch(const void* p)
    void prefetch_l2(const void* p)  # into the second-level cache

    bint cpu_has_avx2()
    bint cpu_has_avx512()


cdef inline vec vread(const floating* p) noexcept nogil:
    """Load WIDTH values of either storage type."""
    if floating is float:
        return vloadf(p)
    else:
        return vload(p)


cdef inline vec vexp(vec x) noexcept nogil:
    """exp(x) to about an ulp: 0 below -708, exp(709) above 709, NaN for NaN."""
    # Adding 1.5·2⁵² rounds to an integer and leaves it, with the exponent's bias, in the low bits.
    cdef vec rounding_bias = vsplat(6755399441055744.0 + 1023.0)
    cdef vec clipped = vmin(vsplat(709.0), vmax(vsplat(-708.0), x))
    cdef vec biased = vfma(clipped, vsplat(1.4426950408889634), rounding_bias)
    cdef vec k = biased - rounding_bias
    cdef vec r = vfma(k, vsplat(-0.6931471803691238), clipped)
    r = vfma(k, vsplat(-1.9082149292705877e-10), r)
    # Taylor's series to r¹³, as even and odd halves so that the two chains overlap.
    cdef vec square = r * r
    cdef vec even = vfma(vsplat(1.0 / 479001600.0), square, vsplat(1.0 / 3628800.0))
    cdef vec odd = vfma(vsplat(1.0 / 6227020800.0), square, vsplat(1.0 / 39916800.0))
    even = vfma(even, square, vsplat(1.0 / 40320.0))
    odd = vfma(odd, square, vsplat(1.0 / 362880.0))
    even = vfma(even, square, vsplat(1.0 / 720.0))
    odd = vfma(odd, square, vsplat(1.0 / 5040.0))
    even = vfma(even, square, vsplat(1.0 / 24.0))
    odd = vfma(odd, square, vsplat(1.0 / 120.0))
    even = vfma(even, square, vsplat(0.5))
    odd = vfma(odd, square, vsplat(1.0 / 6.0))
    cdef vec series = vfma(vfma(odd, r, even), square, r) + vsplat(1.0)
    return vif_less(x, vsplat(-708.0), vzero(), series * vshift_left(biased, 52))
