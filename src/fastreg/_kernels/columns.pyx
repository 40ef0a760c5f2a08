"""Column moments and transposed matrix-vector products (GEMV), bound by memory bandwidth.

Contiguous rows and contiguous columns are read in place. Anything else is packed into a
block, and the block is read like contiguous columns.
"""
cimport cython
from cython cimport floating

from fastreg._kernels.rows cimport Block, DenseRows, CompositeRows, Rows, Span, get_row, make_span
from fastreg._kernels.simd cimport (
    WIDTH, prefetch, vec, vfma, vload, vread, vsplat, vstore, vsum, vzero,
)

import numpy as np

cdef enum:
    HEIGHT = 2048  # rows whose weights and targets stay in the first-level cache
    GROUP = 8  # contiguous rows that are read together
    STRIP = 3072  # columns whose sums stay in the second-level cache
    VECTORS = 4  # a tile holds VECTORS × TILE_WIDTH sums in registers
    TILE_WIDTH = 3
    BLOCK_VALUES = 16384
    LOOKAHEAD = 64  # values


cdef struct Sums:
    # With z = x − origin: out[s, j] += Σ values[s, i]·z[i, j] over the rows i of a span.
    # With weights there is one vector, and out[1], out[2] receive Σ w·z and Σ w·z².
    Py_ssize_t n_columns, n_vectors, ld_values, ld_out
    const double* origin
    const double* values
    const double* weights
    double* out


cdef inline void add_row_moments(
    const floating** rows, const double* values, const double* weights, Py_ssize_t j,
    Py_ssize_t stop, Sums s,
) noexcept nogil:
    cdef double* linear = s.out + s.ld_out
    cdef double* squares = s.out + 2 * s.ld_out
    cdef vec product, total, square, z, weighted
    cdef Py_ssize_t a
    cdef double value
    while j + WIDTH <= stop:
        product = total = square = vzero()
        for a in range(GROUP):
            prefetch(rows[a] + j + LOOKAHEAD)
            z = vread(rows[a] + j) - vload(s.origin + j)
            weighted = z * vsplat(weights[a])
            product = vfma(z, vsplat(values[a]), product)
            total = total + weighted
            square = vfma(weighted, z, square)
        vstore(s.out + j, vload(s.out + j) + product)
        vstore(linear + j, vload(linear + j) + total)
        vstore(squares + j, vload(squares + j) + square)
        j += WIDTH
    while j < stop:
        for a in range(GROUP):
            value = rows[a][j] - s.origin[j]
            s.out[j] += value * values[a]
            linear[j] += value * weights[a]
            squares[j] += value * weights[a] * value
        j += 1


cdef inline void add_row_tile(
    const floating** rows, const double* values, Py_ssize_t n_vectors, Py_ssize_t width,
    Py_ssize_t j, const double* origin, double* out, Py_ssize_t ld,
) noexcept nogil:
    """With constant n_vectors and width, the loops unroll."""
    cdef vec[VECTORS][TILE_WIDTH] tile
    cdef vec[TILE_WIDTH] z
    cdef Py_ssize_t a, vector, v
    for vector in range(n_vectors):
        for v in range(width):
            tile[vector][v] = vload(out + vector * ld + j + v * WIDTH)
    for a in range(GROUP):
        for v in range(width):
            if v * WIDTH % 8 == 0:
                prefetch(rows[a] + j + v * WIDTH + LOOKAHEAD)
            z[v] = vread(rows[a] + j + v * WIDTH) - vload(origin + j + v * WIDTH)
        for vector in range(n_vectors):
            for v in range(width):
                tile[vector][v] = vfma(z[v], vsplat(values[vector * GROUP + a]), tile[vector][v])
    for vector in range(n_vectors):
        for v in range(width):
            vstore(out + vector * ld + j + v * WIDTH, tile[vector][v])


cdef inline void add_row_products(
    const floating** rows, const double* values, Py_ssize_t n_vectors,
    Py_ssize_t j, Py_ssize_t stop, const double* origin, double* out, Py_ssize_t ld,
) noexcept nogil:
    cdef Py_ssize_t a, vector
    while j + TILE_WIDTH * WIDTH <= stop:
        add_row_tile(rows, values, n_vectors, TILE_WIDTH, j, origin, out, ld)
        j += TILE_WIDTH * WIDTH
    while j + WIDTH <= stop:
        add_row_tile(rows, values, n_vectors, 1, j, origin, out, ld)
        j += WIDTH
    while j < stop:
        for vector in range(n_vectors):
            for a in range(GROUP):
                out[vector * ld + j] += (rows[a][j] - origin[j]) * values[vector * GROUP + a]
        j += 1


cdef void add_by_rows(const floating* data, Py_ssize_t stride, Span span, Sums s) noexcept nogil:
    # A group's rows are far apart, so that each memory stream continues into the next group's row.
    cdef const floating* rows[GROUP]
    cdef Py_ssize_t[GROUP] index
    cdef double[VECTORS * GROUP] values
    cdef double[GROUP] weights
    cdef Py_ssize_t n_groups = (span.count + GROUP - 1) // GROUP | 1
    cdef Py_ssize_t strip, j, stop, group, a, vector, n_vectors, b
    for strip in range((s.n_columns + STRIP - 1) // STRIP):
        j = strip * STRIP
        stop = min(j + STRIP, s.n_columns)
        for group in range(n_groups):
            for a in range(GROUP):
                index[a] = group + a * n_groups
                rows[a] = data + get_row(span, min(index[a], span.count - 1)) * stride
            vector = 0
            while vector < s.n_vectors:
                n_vectors = min(s.n_vectors - vector, <Py_ssize_t>VECTORS)
                n_vectors = 1 if n_vectors == 2 else n_vectors
                for b in range(n_vectors):
                    read_group(
                        s.values + (vector + b) * s.ld_values, index, span, values + b * GROUP
                    )
                if s.weights:
                    read_group(s.weights, index, span, weights)
                    add_row_moments(rows, values, weights, j, stop, s)
                elif n_vectors == VECTORS:
                    add_row_products(
                        rows, values, VECTORS, j, stop, s.origin, s.out + vector * s.ld_out,
                        s.ld_out,
                    )
                elif n_vectors == 3:
                    add_row_products(
                        rows, values, 3, j, stop, s.origin, s.out + vector * s.ld_out, s.ld_out
                    )
                else:
                    add_row_products(
                        rows, values, 1, j, stop, s.origin, s.out + vector * s.ld_out, s.ld_out
                    )
                vector += n_vectors


cdef inline void read_group(
    const double* values, const Py_ssize_t* index, Span span, double* out
) noexcept nogil:
    """Rows past the end of the span repeat its last, with a value of zero."""
    cdef Py_ssize_t a
    for a in range(GROUP):
        out[a] = values[index[a]] if index[a] < span.count else 0


cdef inline void add_column_tile(
    const floating* data, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t j, Py_ssize_t width,
    Py_ssize_t vector, Py_ssize_t n_vectors, bint has_moments, Sums s,
) noexcept nogil:
    """With constant width, n_vectors and has_moments, the loops unroll."""
    cdef vec[VECTORS][TILE_WIDTH] tile
    cdef vec[TILE_WIDTH] z
    cdef vec weighted
    cdef Py_ssize_t n_sums = 3 if has_moments else n_vectors, i = 0, b, v
    cdef const double* values = s.values + vector * s.ld_values
    cdef double* out = s.out + vector * s.ld_out + j
    cdef double value
    data += j * stride
    for b in range(n_sums):
        for v in range(width):
            tile[b][v] = vzero()
    while i + WIDTH <= count:
        for v in range(width):
            prefetch(data + (width + v) * stride + i)
            z[v] = vread(data + v * stride + i) - vsplat(s.origin[j + v])
            if has_moments:
                weighted = z[v] * vload(s.weights + i)
                tile[1][v] = tile[1][v] + weighted
                tile[2][v] = vfma(weighted, z[v], tile[2][v])
        for b in range(n_vectors):
            for v in range(width):
                tile[b][v] = vfma(z[v], vload(values + b * s.ld_values + i), tile[b][v])
        i += WIDTH
    for b in range(n_sums):
        for v in range(width):
            out[b * s.ld_out + v] += vsum(tile[b][v])
    while i < count:
        for v in range(width):
            value = data[v * stride + i] - s.origin[j + v]
            for b in range(n_vectors):
                out[b * s.ld_out + v] += value * values[b * s.ld_values + i]
            if has_moments:
                out[s.ld_out + v] += value * s.weights[i]
                out[2 * s.ld_out + v] += value * s.weights[i] * value
        i += 1


cdef inline void add_column_group(
    const floating* data, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t j, Py_ssize_t width,
    Sums s,
) noexcept nogil:
    cdef Py_ssize_t vector = 0
    if s.weights:
        add_column_tile(data, stride, count, j, width, 0, 1, True, s)
        return
    while vector + VECTORS <= s.n_vectors:
        add_column_tile(data, stride, count, j, width, vector, VECTORS, False, s)
        vector += VECTORS
    while vector < s.n_vectors:
        add_column_tile(data, stride, count, j, width, vector, 1, False, s)
        vector += 1


cdef void add_by_columns(
    const floating* data, Py_ssize_t stride, Py_ssize_t count, Sums s
) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j + TILE_WIDTH <= s.n_columns:
        add_column_group(data, stride, count, j, TILE_WIDTH, s)
        j += TILE_WIDTH
    while j < s.n_columns:
        add_column_group(data, stride, count, j, 1, s)
        j += 1


cdef inline void add_stored(DenseRows rows, const floating* data, Span span, Sums s) noexcept nogil:
    if rows.row_stride == 1 and not span.index:
        add_by_columns(data + span.start, rows.column_stride, span.count, s)
    else:
        add_by_rows(data, rows.row_stride, span, s)


cdef inline Sums add_in_place(DenseRows rows, Span span, Sums s) noexcept nogil:
    """Returns the sums of the columns that follow."""
    s.n_columns = rows.n_columns
    if rows.itemsize == sizeof(float):
        add_stored(rows, <const float*>rows.data, span, s)
    else:
        add_stored(rows, <const double*>rows.data, span, s)
    s.origin, s.out = s.origin + s.n_columns, s.out + s.n_columns
    return s


@cython.final
cdef class ColumnSums:
    """One thread's pass over a source's rows, or over those that an index lists."""
    cdef Rows rows
    cdef CompositeRows parts  # where the source is read in place
    cdef Block block  # where it is not
    cdef const Py_ssize_t[::1] index
    cdef const double[::1] origin
    cdef double[::1] zeros
    cdef Py_ssize_t height

    def __init__(self, Rows rows, const Py_ssize_t[::1] index, const double[::1] origin):
        cdef DenseRows dense = rows if isinstance(rows, DenseRows) else None
        self.rows, self.index, self.origin, self.height = rows, index, origin, HEIGHT
        if isinstance(rows, CompositeRows) and (<CompositeRows>rows).is_columnar and index is None:
            self.parts = rows
        elif dense is not None and (
            (dense.row_stride == 1 and index is None)
            or (dense.column_stride == 1 and rows.n_columns >= WIDTH)
        ):
            self.parts = CompositeRows([rows])
        else:
            width = rows.n_columns + rows.n_scratch
            self.block = Block(width, min(rows.n_rows, max(32, BLOCK_VALUES // max(width, 1))))
            self.zeros, self.height = np.zeros(rows.n_columns), self.block.height

    cdef Span get_span(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        return make_span(
            &self.index[0] if self.index is not None else NULL, start, stop, self.height
        )

    cdef void add(self, Span span, Sums s) noexcept nogil:
        cdef Py_ssize_t part
        s.n_columns, s.origin = self.rows.n_columns, &self.origin[0]
        if self.block is not None:
            self.block.fill(self.rows, span, &self.zeros[0], NULL)
            add_by_columns(<const double*>self.block.values, self.block.ld, span.count, s)
        else:
            for part in range(self.parts.n_parts):
                s = add_in_place(<DenseRows>self.parts.part_pointers[part], span, s)

    def compute_products(self, const double[:, ::1] values, Py_ssize_t start, Py_ssize_t stop):
        """values[:, start:stop] @ (rows[start:stop] − origin)."""
        result = np.zeros((values.shape[0], self.rows.n_columns))
        cdef double[:, ::1] out = result
        cdef Sums s
        s.n_vectors, s.ld_values, s.weights = values.shape[0], values.shape[1], NULL
        s.out, s.ld_out = &out[0, 0], out.shape[1]
        with nogil:
            while start < stop:
                s.values = &values[0, start]
                self.add(self.get_span(start, stop), s)
                start += self.height
        return result

    def compute_moments(
        self, const double[:] y, double y_origin, const double[::1] weights, Py_ssize_t start,
        Py_ssize_t stop,
    ):
        """Σ w·z·t, Σ w·z and Σ w·z² for each column z of [X y] − origin, where t is the last."""
        cdef Py_ssize_t p = self.rows.n_columns, i
        result = np.zeros((3, p + 1))
        cdef double[:, ::1] out = result
        cdef double[HEIGHT] ones, targets, values
        cdef Sums s, y_sums
        cdef Span span
        cdef double zero = 0
        with nogil:
            for i in range(min(self.height, stop - start)):
                ones[i] = 1
            s.n_vectors, s.values, s.ld_values, s.out, s.ld_out = 1, values, 0, &out[0, 0], p + 1
            y_sums = s
            y_sums.n_columns, y_sums.origin, y_sums.out = 1, &zero, &out[0, p]
            while start < stop:
                span = self.get_span(start, stop)
                s.weights = y_sums.weights = &weights[start] if weights is not None else &ones[0]
                for i in range(span.count):
                    targets[i] = y[start + i] - y_origin
                    values[i] = targets[i] * s.weights[i]
                self.add(span, s)
                add_by_columns(<const double*>targets, 0, span.count, y_sums)
                start += span.count
        return result
