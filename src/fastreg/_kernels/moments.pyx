"""The Gram matrix of a row source in one pass: a blocked symmetric rank-k update (SYRK)."""
cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.math cimport INFINITY, fabs, isfinite

from fastreg._kernels.blas cimport syrk
from fastreg._kernels.rows cimport get_address, pad_count, make_span
from fastreg._kernels.simd cimport WIDTH, prefetch, prefetch_l2
from fastreg._kernels.tile cimport MAX_TILE_ROWS, TILE_COLUMNS, TILE_ROWS, add_tile

import numpy as np

# Past this many columns BLAS is as fast as the tiles. It selects its own instruction set, so
# the threshold is lowest for the narrowest vectors.
cdef Py_ssize_t MAX_TILED_COLUMNS = {2: 100, 4: 600, 8: 1500}[WIDTH]

cdef enum:
    PANEL = 96  # columns that stay in the second-level cache while all the others are read
    SAMPLE_ROWS = 32


cdef inline void add_block_tile(
    const double* block, Py_ssize_t ld, Py_ssize_t count, Py_ssize_t a, Py_ssize_t n_left,
    Py_ssize_t b, double* sums, Py_ssize_t ld_sums,
) noexcept nogil:
    """Add the products of n_left columns from a with TILE_COLUMNS columns from b."""
    cdef const double* left[MAX_TILE_ROWS]
    cdef const double* right[TILE_COLUMNS]
    cdef Py_ssize_t i
    sums += a * ld_sums + b
    for i in range(n_left):
        prefetch(sums + i * ld_sums)
        left[i] = block + (a + i) * ld
    for i in range(TILE_COLUMNS):
        right[i] = block + (b + i) * ld
    add_tile(left, n_left, right, TILE_COLUMNS, 0, count, sums, ld_sums)


cdef void add_tiles(
    const double* block, Py_ssize_t ld, Py_ssize_t size, Py_ssize_t count, double* sums,
    Py_ssize_t ld_sums, const char** lines, Py_ssize_t n_lines,
) noexcept nogil:
    """Add the upper triangle of the block's products, prefetching a few lines between tiles."""
    cdef Py_ssize_t n_tiles = max(1, size * (size + TILE_COLUMNS) // (2 * TILE_ROWS * TILE_COLUMNS))
    cdef Py_ssize_t lines_per_tile = n_lines // n_tiles + 1, n_fetched = 0
    cdef Py_ssize_t panel = 0, stripe, a, b, line, last
    while panel < size:
        # Stripes are counted from the last column, so the incomplete one is the shortest.
        for stripe in range((size - panel + TILE_COLUMNS - 1) // TILE_COLUMNS):
            b = size - TILE_COLUMNS * (stripe + 1)
            a, last = panel, min(panel + PANEL, b + TILE_COLUMNS)
            while a < last:
                for line in range(n_fetched, min(n_fetched + lines_per_tile, n_lines)):
                    prefetch_l2(lines[line])
                n_fetched += lines_per_tile
                if last - a >= TILE_ROWS:
                    add_block_tile(block, ld, count, a, TILE_ROWS, b, sums, ld_sums)
                    a += TILE_ROWS
                else:
                    add_block_tile(block, ld, count, a, 2, b, sums, ld_sums)
                    a += 2
        panel += PANEL


@cython.final
cdef class Accumulator:
    def __init__(self, Rows rows, const double[::1] shift):
        self.rows, self.shift = rows, shift
        self.size = rows.n_columns + 1
        # Narrow blocks stay in the first-level cache; tall ones amortize a tile's fixed cost.
        cdef Py_ssize_t height = 64 if self.size <= 20 else 128 if self.size <= 16 * WIDTH else 192
        if WIDTH == 8 and self.size > 300:
            height = 384
        # Tiles extend past the first and last columns. Those sums are never read.
        cdef Py_ssize_t ld_sums = self.size + TILE_COLUMNS, width = self.size + 1 + rows.n_scratch
        self.block = Block(width, min(height, rows.n_rows), left_padding=TILE_COLUMNS)
        self.sums = np.zeros((self.size + 1, ld_sums))
        # A narrow block's tiles take too little time to overlap more prefetches than this.
        self.line_capacity = min(
            ld_sums * (height // 8 + 2) + 2 * height, ld_sums * ld_sums * height // 200
        )
        self.lines = <const char**>PyMem_Malloc(self.line_capacity * sizeof(char*))
        if not self.lines:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.lines)

    cdef void add_span(self, Span span, const double* weights, Span next_span) noexcept nogil:
        self.block.fill_weighted(self.rows, span, get_address(self.shift), weights)
        self.add_block(span.count, next_span)

    cdef void add_block(self, Py_ssize_t count, Span next_span) noexcept nogil:
        if self.size > MAX_TILED_COLUMNS:
            syrk(
                b"L", b"T", self.size, count, 1, self.block.values, self.block.ld, 1,
                &self.sums[0, TILE_COLUMNS], self.sums.shape[1],
            )
        else:
            add_tiles(
                self.block.values, self.block.ld, self.size, pad_count(count),
                &self.sums[0, TILE_COLUMNS], self.sums.shape[1], self.lines,
                self.rows.list_cache_lines(next_span, self.lines, self.line_capacity),
            )

    def add(self, const double[::1] weights, Py_ssize_t start, Py_ssize_t stop):
        """Add rows start to stop. weights may be None."""
        cdef const double* w = get_address(weights)
        cdef Py_ssize_t height = self.block.height
        with nogil:
            while start < stop:
                self.add_span(
                    make_span(NULL, start, stop, height), w,
                    make_span(NULL, start + height, stop, height),
                )
                start += height

    @property
    def products(self):
        """A view of the sums. Only its upper triangle is meaningful."""
        return np.asarray(self.sums)[:self.size, TILE_COLUMNS:]


def choose_shift(Rows rows, const double[::1] weights):
    """A shift near each column's mean, and its largest magnitude, from evenly spaced rows.

    The shift is zero where that loses no accuracy, which keeps sparse columns sparse.
    Otherwise it is one of the column's own values, which makes a constant column exactly zero.
    """
    cdef Py_ssize_t count = min(rows.n_rows, SAMPLE_ROWS), i, j
    cdef Py_ssize_t[SAMPLE_ROWS] index
    cdef double[SAMPLE_ROWS] row_weights
    cdef Block block = Block(rows.n_columns + rows.n_scratch, count)
    result = np.zeros((2, rows.n_columns))
    cdef double[:, ::1] out = result
    cdef double total = 0, mean, square, nearest, magnitude
    cdef const double* column
    for i in range(count):
        index[i] = (2 * i + 1) * rows.n_rows // (2 * count)
        row_weights[i] = 1 if weights is None else weights[index[i]]
        total += row_weights[i]
    block.fill(rows, make_span(index, 0, count, count), &out[0, 0], NULL)
    for j in range(rows.n_columns):
        column = block.values + j * block.ld
        mean = square = magnitude = 0
        for i in range(count):
            mean += row_weights[i] * column[i]
            square += row_weights[i] * column[i] * column[i]
            magnitude = max(magnitude, fabs(column[i]))
        mean, nearest = mean / total, column[0]
        if 2 * mean * mean > square / total:
            for i in range(count):
                if fabs(column[i] - mean) < fabs(nearest - mean):
                    nearest = column[i]
            out[0, j] = nearest
        out[1, j] = magnitude
    return result[0], result[1]


def center_cross_products(double[:, :] sums):
    """Turn the upper triangle of Σ w·[z, 1]·[z, 1]ᵀ into centered cross-products, in place.

    Both triangles of the leading block are filled, and the last row receives the means of z.
    Returns the smallest fraction of a column's sum of squares that remains, which measures
    the cancellation (NaN if a sum is not finite), and the smallest sum of squares.
    """
    cdef Py_ssize_t m = sums.shape[0] - 1, i, j, stripe
    cdef double retained = 1, min_squares = INFINITY, uncentered
    for j in range(m):
        sums[m, j] = sums[j, m] / sums[m, m]
    for i in range(m):
        uncentered = sums[i, i]
        if not isfinite(uncentered):
            return float("nan"), uncentered
        for j in range(i, m):
            sums[i, j] -= sums[i, m] * sums[m, j]
        sums[i, i] = max(sums[i, i], 0)
        min_squares = min(min_squares, uncentered)
        if uncentered > 0:
            retained = min(retained, sums[i, i] / uncentered)
    for stripe in range(0, m, 8):  # a cache line of each row at a time
        for i in range(stripe, m):
            for j in range(stripe, min(stripe + 8, i)):
                sums[i, j] = sums[j, i]
    return retained, min_squares
