"""A panel holds LANES columns of values by level: one cache line for each level."""
from fastreg._kernels.simd cimport WIDTH, vfma, vload, vsplat, vstore

cdef enum:
    LANES = 8
    # Scatters read this many codes before their first store. Where speculative store bypass is
    # disabled, as in many virtual machines, a load waits for the address of each earlier store.
    BATCH = 8

cdef extern from *:
    enum:
        VECTORS "(8 / WIDTH)"  # in LANES values


cdef inline void add_lanes(double* out, double factor, const double* values) noexcept nogil:
    """out += factor·values."""
    cdef Py_ssize_t v
    for v in range(VECTORS):
        vstore(
            out + v * WIDTH,
            vfma(vsplat(factor), vload(values + v * WIDTH), vload(out + v * WIDTH)),
        )


cdef inline void scatter_lanes(
    double* panel, const Py_ssize_t* codes, const double* rows, Py_ssize_t count
) noexcept nogil:
    """Add row i to the level codes[i]."""
    cdef (double*)[BATCH] levels
    cdef Py_ssize_t first = 0, i
    while first + BATCH <= count:
        for i in range(BATCH):
            levels[i] = panel + LANES * codes[first + i]
        for i in range(BATCH):
            add_lanes(levels[i], 1, rows + (first + i) * LANES)
        first += BATCH
    for i in range(first, count):
        add_lanes(panel + LANES * codes[i], 1, rows + i * LANES)


cdef inline double* align_lanes(double* memory) noexcept nogil:
    """The first address on a cache line, in memory that has LANES spare values."""
    return memory + (-<size_t>memory) % (LANES * sizeof(double)) // sizeof(double)
