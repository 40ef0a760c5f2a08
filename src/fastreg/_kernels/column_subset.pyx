"""Some columns of a row source, as a source of their own or as a copy."""
cimport cython
from cython cimport floating

from fastreg._kernels.rows cimport (
    ROW_MULTIPLE, Block, DenseRows, Rows, Span, get_row, make_span, scale_rows,
)
from fastreg._kernels.simd cimport prefetch

import numpy as np


cdef void gather_columns(
    DenseRows rows, const floating* data, const Py_ssize_t* columns, Py_ssize_t n_columns,
    Span span, const double* shift, double* out, Py_ssize_t ld,
) noexcept nogil:
    cdef const floating* starts[ROW_MULTIPLE]
    cdef const floating* column
    cdef Py_ssize_t group, first, i, j, offset
    cdef double origin
    if rows.row_stride == 1 and not span.index:
        for j in range(n_columns):
            column, origin = data + columns[j] * rows.column_stride + span.start, shift[j]
            for i in range(span.count):
                out[j * ld + i] = column[i] - origin
        return
    for group in range((span.count + ROW_MULTIPLE - 1) // ROW_MULTIPLE):
        first = group * ROW_MULTIPLE
        for i in range(ROW_MULTIPLE):
            starts[i] = data + get_row(span, min(first + i, span.count - 1)) * rows.row_stride
        for j in range(n_columns):
            offset, origin = columns[j] * rows.column_stride, shift[j]
            for i in range(ROW_MULTIPLE):
                prefetch(starts[i] + offset + ROW_MULTIPLE * rows.row_stride)
                out[j * ld + first + i] = starts[i][offset] - origin


@cython.final
cdef class ColumnSubsetRows(Rows):
    """Some columns of a source. Only an array's can be read without reading the others."""
    cdef Rows source
    cdef DenseRows dense
    cdef const Py_ssize_t[::1] columns
    cdef double[::1] zeros

    def __init__(self, Rows source, const Py_ssize_t[::1] columns):
        self.source, self.columns = source, columns
        self.n_rows, self.n_columns = source.n_rows, columns.shape[0]
        if isinstance(source, DenseRows):
            self.dense = source
        else:
            self.n_scratch = source.n_columns + source.n_scratch
            self.zeros = np.zeros(source.n_columns)

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef Py_ssize_t m = self.n_columns, i, j
        cdef const Py_ssize_t* columns = &self.columns[0]
        if self.dense is None:
            self.source.pack(span, &self.zeros[0], NULL, out + m * ld, ld)
            for j in range(m):
                for i in range(span.count):
                    out[j * ld + i] = out[(m + columns[j]) * ld + i] - shift[j]
        elif self.dense.itemsize == sizeof(float):
            gather_columns(
                self.dense, <const float*>self.dense.data, columns, m, span, shift, out, ld
            )
        else:
            gather_columns(
                self.dense, <const double*>self.dense.data, columns, m, span, shift, out, ld
            )
        scale_rows(out, ld, span.count, m, scale)

    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil:
        if self.dense is None or (
            self.dense.column_stride == 1 and self.n_columns * ROW_MULTIPLE >= self.source.n_columns
        ):
            return self.source.list_cache_lines(span, lines, capacity)
        return 0


def copy_columns(
    Rows rows, const double[::1] origin, const double[::1] scale, const Py_ssize_t[::1] slots,
    double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """out[slots[j], i] = (rows[i, j] − origin[j])·scale[i], for rows start to stop."""
    cdef Block block = Block(rows.n_columns + rows.n_scratch, min(64, stop - start))
    cdef Py_ssize_t i, j
    cdef double* target
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            block.fill(rows, span, &origin[0], NULL)
            for j in range(rows.n_columns):
                target = &out[slots[j], start]
                for i in range(span.count):
                    target[i] = block.values[j * block.ld + i] * scale[start + i]
            start += span.count
