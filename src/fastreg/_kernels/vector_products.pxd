"""Dot products and AXPY updates of one sparse or dense vector, inlined into their callers."""
from fastreg._kernels.rows cimport index_t
from fastreg._kernels.simd cimport WIDTH, madd, vfma, vload, vsplat, vstore


cdef inline double sparse_dot(
    const double* data, const index_t* indices, Py_ssize_t entry, Py_ssize_t end,
    const double* vector,
) noexcept nogil:
    """Σ data[e]·vector[indices[e]] over the entries e from entry to end."""
    cdef double even = 0, odd = 0
    while entry + 1 < end:
        even = madd(data[entry], vector[indices[entry]], even)
        odd = madd(data[entry + 1], vector[indices[entry + 1]], odd)
        entry += 2
    if entry < end:
        even = madd(data[entry], vector[indices[entry]], even)
    return even + odd


cdef inline void sparse_axpy(
    const double* data, const index_t* indices, Py_ssize_t first, Py_ssize_t end, double factor,
    double* out,
) noexcept nogil:
    """out[indices[e]] += factor·data[e] for the entries e from first to end."""
    cdef Py_ssize_t entry
    for entry in range(first, end):
        out[indices[entry]] = madd(data[entry], factor, out[indices[entry]])


cdef inline void axpy(Py_ssize_t count, double factor, const double* x, double* out) noexcept nogil:
    """out[:count] += factor·x[:count]."""
    cdef Py_ssize_t i = 0
    while i + WIDTH <= count:
        vstore(out + i, vfma(vsplat(factor), vload(x + i), vload(out + i)))
        i += WIDTH
    while i < count:
        out[i] = madd(factor, x[i], out[i])
        i += 1
