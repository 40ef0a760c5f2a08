"""Quadratic forms of rows: the passes for leverages and the variances of predictions."""
from fastreg._kernels.rows cimport Block, Rows, Span, get_address, index_t, make_span
from fastreg._kernels.simd cimport (
    WIDTH, madd, prefetch_l2, vec, vfma, vload, vsplat, vstore, vzero,
)

import numpy as np

cdef enum:
    # A tile holds TILE_VECTORS vectors of rows by TILE_COLUMNS columns of the product in registers.
    TILE_VECTORS = 3
    TILE_COLUMNS = 4
    HEIGHT = 96  # a whole number of tiles at every SIMD level
    MAX_LINES = 2048


def pack_panels(matrix):
    """Split a matrix into panels of TILE_COLUMNS columns, with the number of rows that each uses.

    The last row is always used. Skipping the zeros above it halves a triangular matrix's work.
    """
    height, width = matrix.shape
    n_panels = (width + TILE_COLUMNS - 1) // TILE_COLUMNS
    padded = np.zeros((height, n_panels * TILE_COLUMNS))
    padded[:, :width] = matrix
    panels = np.ascontiguousarray(padded.reshape(height, n_panels, TILE_COLUMNS).transpose(1, 0, 2))
    return panels, (panels[:, :height - 1].any(axis=2) * np.arange(1, height)).max(1, initial=0)


cdef inline void add_tile_squares(
    const double* block, Py_ssize_t ld, const double* panel, Py_ssize_t row_count,
    const double* constants, double* out,
) noexcept nogil:
    cdef vec[TILE_VECTORS][TILE_COLUMNS] tile
    cdef vec[TILE_VECTORS] values
    cdef vec factor, total
    cdef Py_ssize_t a, b, j
    for a in range(TILE_VECTORS):
        for b in range(TILE_COLUMNS):
            tile[a][b] = vsplat(constants[b])
    for j in range(row_count):
        for a in range(TILE_VECTORS):
            values[a] = vload(block + j * ld + a * WIDTH)
        for b in range(TILE_COLUMNS):
            factor = vsplat(panel[j * TILE_COLUMNS + b])
            for a in range(TILE_VECTORS):
                tile[a][b] = vfma(values[a], factor, tile[a][b])
    for a in range(TILE_VECTORS):
        total = vload(out + a * WIDTH)
        for b in range(TILE_COLUMNS):
            total = vfma(tile[a][b], tile[a][b], total)
        vstore(out + a * WIDTH, total)


def compute_squared_norms(
    Rows rows, const double[::1] shift, const double[:, :, ::1] panels,
    const Py_ssize_t[::1] row_counts, double[::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """out[i] = ‖[row i − shift, 1] @ matrix‖², for the panels of a matrix."""
    cdef Py_ssize_t p = rows.n_columns, panel, i, line, n_lines, lines_per_tile, n_fetched
    cdef Block block = Block(p + rows.n_scratch, HEIGHT)
    cdef double[HEIGHT] totals
    cdef (const char*)[MAX_LINES] lines
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, HEIGHT)
            block.fill(rows, span, get_address(shift), NULL)
            n_lines = rows.list_cache_lines(
                make_span(NULL, start + HEIGHT, stop, HEIGHT), lines, MAX_LINES
            )
            lines_per_tile = n_lines * TILE_VECTORS * WIDTH // (HEIGHT * max(1, len(panels))) + 1
            i = n_fetched = 0
            while i < span.count:
                for line in range(TILE_VECTORS):
                    vstore(&totals[i + line * WIDTH], vzero())
                for panel in range(panels.shape[0]):
                    for line in range(n_fetched, min(n_fetched + lines_per_tile, n_lines)):
                        prefetch_l2(lines[line])
                    n_fetched += lines_per_tile
                    add_tile_squares(
                        block.values + i, block.ld, &panels[panel, 0, 0], row_counts[panel],
                        &panels[panel, p, 0], &totals[i],
                    )
                i += TILE_VECTORS * WIDTH
            for i in range(span.count):
                out[start + i] = totals[i]
            start += span.count


def add_sparse_quadratic_forms(
    const double[::1] data, const index_t[::1] indices, const index_t[::1] indptr, Rows dense,
    const double[::1] shift, const double[:, ::1] with_sparse, const double[:, ::1] with_dense,
    double[::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """Add sᵀ·with_sparse·s + 2·sᵀ·with_dense·[dense − shift, 1] for each row s of a CSR matrix."""
    cdef Py_ssize_t width = dense.n_columns, i, j, row, entry, other
    cdef Block block = Block(width + dense.n_scratch, HEIGHT)
    cdef const double* form
    cdef double half
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, HEIGHT)
            block.fill(dense, span, get_address(shift), NULL)
            for i in range(span.count):
                row = start + i
                for entry in range(indptr[row], indptr[row + 1]):
                    form = &with_dense[indices[entry], 0]
                    half = form[width]
                    for j in range(width):
                        half = madd(form[j], block.values[j * block.ld + i], half)
                    form = &with_sparse[indices[entry], 0]
                    for other in range(indptr[row], entry):
                        half = madd(form[indices[other]], data[other], half)
                    out[row] += data[entry] * (2 * half + form[indices[entry]] * data[entry])
            start += span.count
