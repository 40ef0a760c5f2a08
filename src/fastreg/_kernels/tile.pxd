"""The register tile (GEMM microkernel) of dense cross-products."""
from fastreg._kernels.simd cimport WIDTH, vadd_sums, vec, vfma, vload, vzero

cdef enum:
    # A tile holds TILE_ROWS × TILE_COLUMNS sums in registers, and needs TILE_ROWS + 1 for operands.
    TILE_COLUMNS = 4
    MAX_TILE_ROWS = 6

cdef extern from *:
    enum:
        TILE_ROWS "(REGISTERS / 16 * 3)"


cdef inline void add_tile(
    const double** left, Py_ssize_t n_left, const double** right, Py_ssize_t n_right,
    Py_ssize_t start, Py_ssize_t stop, double* sums, Py_ssize_t ld,
) noexcept nogil:
    """sums[a·ld + b] += left[a][start:stop] · right[b][start:stop], a whole number of vectors.

    n_left is 2, 3 or 6. With constant n_left and n_right, the loops unroll.
    """
    cdef vec[MAX_TILE_ROWS][TILE_COLUMNS] tile
    cdef vec[MAX_TILE_ROWS] operands
    cdef vec other
    cdef Py_ssize_t a, b
    for a in range(n_left):
        for b in range(TILE_COLUMNS):
            tile[a][b] = vzero()
    while start < stop:
        for a in range(n_left):
            operands[a] = vload(left[a] + start)
        for b in range(n_right):
            other = vload(right[b] + start)
            for a in range(n_left):
                tile[a][b] = vfma(operands[a], other, tile[a][b])
        start += WIDTH
    # Written out, because as a loop this is too long to unroll and the tile would spill to memory.
    vadd_sums(sums, tile[0][0], tile[0][1], tile[0][2], tile[0][3])
    vadd_sums(sums + ld, tile[1][0], tile[1][1], tile[1][2], tile[1][3])
    if n_left > 2:
        vadd_sums(sums + 2 * ld, tile[2][0], tile[2][1], tile[2][2], tile[2][3])
    if n_left > 3:
        vadd_sums(sums + 3 * ld, tile[3][0], tile[3][1], tile[3][2], tile[3][3])
        vadd_sums(sums + 4 * ld, tile[4][0], tile[4][1], tile[4][2], tile[4][3])
        vadd_sums(sums + 5 * ld, tile[5][0], tile[5][1], tile[5][2], tile[5][3])
