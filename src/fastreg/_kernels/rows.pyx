"""Row sources: arrays of any strides, CSR matrices, concatenated sources, and row subsets."""
cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport PyObject
from cython cimport floating
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t, intptr_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

from fastreg._kernels.simd cimport (
    WIDTH, vec, vunpack_even, vload, vunpack_odd, vload_pairs, vload_pairsf, vread, vsplat, vstore,
)

import numpy as np

cdef enum:
    CACHE_LINE = 64


cdef class Rows:
    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        pass

    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil:
        return 0

    def read(self, Py_ssize_t start, Py_ssize_t stop, const double[::1] shift, out=None):
        """Rows start to stop, minus the shift, in a new array or in one with contiguous columns."""
        if out is None:
            out = np.empty((stop - start, self.n_columns), order="F")
        cdef double[:, :] view = out
        cdef Block block = Block(self.n_columns + self.n_scratch, min(128, stop - start))
        cdef Py_ssize_t row = 0, j
        cdef Span span
        with nogil:
            while start + row < stop and self.n_columns:
                span = make_span(NULL, start + row, stop, block.height)
                block.fill(self, span, &shift[0], NULL)
                for j in range(self.n_columns):
                    memcpy(&view[row, j], block.values + j * block.ld, span.count * sizeof(double))
                row += span.count
        return out


cdef class Block:
    def __init__(self, Py_ssize_t n_columns, Py_ssize_t height, Py_ssize_t left_padding=0):
        self.height = pad_count(min(max(height, 1), MAX_BLOCK_ROWS))
        # An odd number of lines between columns spreads them over all the cache's sets.
        self.ld = self.height | ROW_MULTIPLE
        self.memory = np.zeros((left_padding + n_columns) * self.ld + ROW_MULTIPLE)
        cdef double[::1] memory = self.memory
        self.values = <double*>((<intptr_t>&memory[0] + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)
        self.values += left_padding * self.ld  # columns of zeros before the first

    cdef void fill(
        self, Rows rows, Span span, const double* shift, const double* scale
    ) noexcept nogil:
        cdef Py_ssize_t i, j
        rows.pack(span, shift, scale, self.values, self.ld)
        for i in range(span.count, pad_count(span.count)):
            for j in range(rows.n_columns):
                self.values[j * self.ld + i] = 0

    cdef void fill_weighted(
        self, Rows rows, Span span, const double* shift, const double* weights
    ) noexcept nogil:
        cdef double[MAX_BLOCK_ROWS] sqrt_weights
        cdef double* last_column = self.values + rows.n_columns * self.ld
        cdef Py_ssize_t i
        if not weights:
            for i in range(span.count):
                sqrt_weights[i] = 1
        elif span.index:
            for i in range(span.count):
                sqrt_weights[i] = sqrt(weights[span.index[i]])
        else:
            for i in range(span.count):
                sqrt_weights[i] = sqrt(weights[span.start + i])
        for i in range(span.count, pad_count(span.count)):
            sqrt_weights[i] = 0
        self.fill(rows, span, shift, &sqrt_weights[0] if weights else NULL)
        for i in range(pad_count(span.count)):
            last_column[i] = sqrt_weights[i]


cdef class StridedRows(Rows):
    """The address and strides of an array. A subclass supplies the dtype."""

    def __init__(self, array):
        cdef Py_buffer view
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
        self.array, self.data = array, <const char*>view.buf
        PyBuffer_Release(&view)
        self.itemsize = array.itemsize
        self.n_rows, self.n_columns = array.shape
        self.row_stride = array.strides[0] // self.itemsize
        # A single column's stride is arbitrary. This one makes it one contiguous run of values.
        self.column_stride = array.strides[self.n_columns > 1] // self.itemsize

    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil:
        cdef Py_ssize_t row_bytes = self.row_stride * self.itemsize
        cdef Py_ssize_t column_bytes = self.column_stride * self.itemsize
        cdef const char* first = self.data + span.start * row_bytes
        cdef Py_ssize_t i, n_lines = 0
        if not span.index and self.row_stride == self.n_columns * self.column_stride:
            return list_strided_lines(
                first, span.count * self.n_columns, column_bytes, lines, capacity
            )
        if llabs(column_bytes) <= llabs(row_bytes):
            for i in range(span.count):
                n_lines += list_strided_lines(
                    self.data + get_row(span, i) * row_bytes, self.n_columns, column_bytes,
                    lines + n_lines, capacity - n_lines,
                )
        elif not span.index:
            for i in range(self.n_columns):
                n_lines += list_strided_lines(
                    first + i * column_bytes, span.count, row_bytes, lines + n_lines,
                    capacity - n_lines,
                )
        return n_lines


cdef inline Py_ssize_t list_strided_lines(
    const char* first, Py_ssize_t count, Py_ssize_t stride, const char** lines, Py_ssize_t capacity
) noexcept nogil:
    """List the cache lines of `count` values that lie `stride` bytes apart."""
    cdef Py_ssize_t i
    if count and llabs(stride) < CACHE_LINE:
        count = (count - 1) * llabs(stride) // CACHE_LINE + 2
        stride = CACHE_LINE if stride > 0 else -CACHE_LINE
    count = min(count, capacity)
    for i in range(count):
        lines[i] = first
        first += stride
    return count


cdef class DenseRows(StridedRows):
    """An aligned, native float32 or float64 matrix with any strides, read in place."""

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        if self.itemsize == sizeof(float):
            pack_dense(self, <const float*>self.data, span, shift, scale, out, ld)
        else:
            pack_dense(self, <const double*>self.data, span, shift, scale, out, ld)


cdef void pack_dense(
    DenseRows rows, const floating* data, Span span, const double* shift, const double* scale,
    double* out, Py_ssize_t ld,
) noexcept nogil:
    # Vector code packs the complete row groups of contiguous storage; scalar loops pack the rest.
    cdef Py_ssize_t n_vectorized = span.count // ROW_MULTIPLE * ROW_MULTIPLE, i, j, columns = 0
    cdef const floating* column
    cdef double value
    if rows.row_stride == 1 and not span.index:
        columns = rows.n_columns
        for j in range(columns):
            copy_column(
                data + span.start + j * rows.column_stride, n_vectorized, shift[j], scale,
                out + j * ld,
            )
    elif rows.column_stride == 1 and rows.n_columns > 1:
        columns = rows.n_columns
        if scale:
            pack_transposed(data, rows.row_stride, columns, span, shift, scale, out, ld)
        else:
            pack_transposed(data, rows.row_stride, columns, span, shift, NULL, out, ld)
    if columns and n_vectorized == span.count:
        return
    for j in range(rows.n_columns):
        column = data + j * rows.column_stride
        for i in range(n_vectorized if columns else 0, span.count):
            value = column[get_row(span, i) * rows.row_stride] - shift[j]
            out[j * ld + i] = value * scale[i] if scale else value


cdef inline void copy_column(
    const floating* column, Py_ssize_t count, double shift, const double* scale, double* out
) noexcept nogil:
    cdef Py_ssize_t i = 0
    cdef vec values
    while i < count:
        values = vread(column + i) - vsplat(shift)
        vstore(out + i, values * vload(scale + i) if scale else values)
        i += WIDTH


cdef inline void pack_transposed(
    const floating* data, Py_ssize_t row_stride, Py_ssize_t n_columns, Span span,
    const double* shift, const double* scale, double* out, Py_ssize_t ld,
) noexcept nogil:
    """Pack whole groups of contiguous rows, two columns at a time."""
    cdef intptr_t[ROW_MULTIPLE] offsets
    cdef Py_ssize_t group, first, pair, part, i, j
    cdef vec even_rows, odd_rows, left, right
    for group in range(span.count // ROW_MULTIPLE):
        first = group * ROW_MULTIPLE
        for i in range(ROW_MULTIPLE):
            offsets[i] = get_row(span, first + i) * row_stride
        for pair in range((n_columns + 1) // 2):
            j = min(2 * pair, n_columns - 2)  # an odd last column overlaps the pair before it
            for part in range(ROW_MULTIPLE // WIDTH):
                i = part * WIDTH
                if floating is float:
                    even_rows = vload_pairsf(data + j, offsets + i)
                    odd_rows = vload_pairsf(data + j, offsets + i + 1)
                else:
                    even_rows = vload_pairs(data + j, offsets + i)
                    odd_rows = vload_pairs(data + j, offsets + i + 1)
                left = vunpack_even(even_rows, odd_rows) - vsplat(shift[j])
                right = vunpack_odd(even_rows, odd_rows) - vsplat(shift[j + 1])
                if scale:
                    left = left * vload(scale + first + i)
                    right = right * vload(scale + first + i)
                vstore(out + j * ld + first + i, left)
                vstore(out + (j + 1) * ld + first + i, right)


@cython.final
cdef class SparseRows(Rows):
    """A float64 CSR matrix. Only the block being packed is ever dense."""
    cdef const double[::1] data
    cdef const int32_t[::1] indices32, indptr32
    cdef const int64_t[::1] indices64, indptr64
    cdef bint is_int32

    def __init__(self, matrix):
        self.n_rows, self.n_columns = matrix.shape
        self.data = matrix.data
        self.is_int32 = matrix.indices.itemsize == 4
        if self.is_int32:
            self.indices32, self.indptr32 = matrix.indices, matrix.indptr
        else:
            self.indices64, self.indptr64 = matrix.indices, matrix.indptr

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef const double* data = get_address(self.data)
        cdef Py_ssize_t i, j
        for j in range(self.n_columns):
            for i in range(span.count):
                out[j * ld + i] = -shift[j]
        if self.is_int32:
            scatter_entries(data, get_address(self.indices32), &self.indptr32[0], span, out, ld)
        else:
            scatter_entries(data, get_address(self.indices64), &self.indptr64[0], span, out, ld)
        scale_rows(out, ld, span.count, self.n_columns, scale)


cdef inline void scatter_entries(
    const double* data, const index_t* indices, const index_t* indptr, Span span, double* out,
    Py_ssize_t ld,
) noexcept nogil:
    cdef Py_ssize_t i, row, entry
    for i in range(span.count):
        row = get_row(span, i)
        for entry in range(indptr[row], indptr[row + 1]):
            out[indices[entry] * ld + i] += data[entry]


cdef class CompositeRows(Rows):
    """Sources with the same rows, concatenated horizontally."""

    def __init__(self, parts):
        cdef Rows part
        self.parts = tuple(parts)
        self.n_parts = len(self.parts)
        self.part_pointers = <PyObject**>PyMem_Malloc(self.n_parts * sizeof(PyObject*))
        if not self.part_pointers:
            raise MemoryError
        self.is_columnar = True
        for i, part in enumerate(self.parts):
            self.is_columnar &= isinstance(part, DenseRows) and (<DenseRows>part).row_stride == 1
            self.part_pointers[i] = <PyObject*>part
            self.n_rows = part.n_rows
            self.n_columns += part.n_columns
            self.n_scratch = max(self.n_scratch, part.n_scratch)

    def __dealloc__(self):
        PyMem_Free(self.part_pointers)

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef Py_ssize_t i, j = 0
        for i in range(self.n_parts):
            (<Rows>self.part_pointers[i]).pack(span, shift + j, scale, out + j * ld, ld)
            j += (<Rows>self.part_pointers[i]).n_columns

    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil:
        cdef Py_ssize_t i, n_lines = 0
        for i in range(self.n_parts):
            n_lines += (<Rows>self.part_pointers[i]).list_cache_lines(
                span, lines + n_lines, capacity - n_lines
            )
        return n_lines


cdef class DerivedRows(Rows):
    """Rows computed from another source. The sizes default to that source's."""

    def __init__(self, Rows source):
        self.source, self.n_scratch = source, source.n_scratch
        self.n_rows, self.n_columns = source.n_rows, source.n_columns

    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil:
        return self.source.list_cache_lines(span, lines, capacity)


@cython.final
cdef class RowSubsetRows(DerivedRows):
    """The rows of a source that an index lists."""
    cdef const Py_ssize_t[::1] index

    def __init__(self, Rows source, const Py_ssize_t[::1] index):
        DerivedRows.__init__(self, source)
        self.index, self.n_rows = index, index.shape[0]

    cdef Span resolve(self, Span span, Py_ssize_t* buffer) noexcept nogil:
        cdef Py_ssize_t i
        cdef Py_ssize_t gaps = 0
        if not span.index:
            span = make_span(&self.index[0], span.start, self.n_rows, span.count)
            if not span.count or span.index[span.count - 1] - span.index[0] != span.count - 1:
                return span
            for i in range(span.count):
                gaps |= span.index[i] - span.index[0] - i
            if not gaps:  # consecutive rows are packed in vectors, and prefetched
                span.start, span.index = span.index[0], NULL
            return span
        for i in range(span.count):
            buffer[i] = self.index[span.index[i]]
        return make_span(buffer, 0, span.count, span.count)

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef Py_ssize_t[MAX_BLOCK_ROWS] buffer
        self.source.pack(self.resolve(span, buffer), shift, scale, out, ld)

    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil:
        cdef Py_ssize_t[MAX_BLOCK_ROWS] buffer
        return self.source.list_cache_lines(self.resolve(span, buffer), lines, capacity)


@cython.final
cdef class CenteredRows(DerivedRows):
    """A source with centers[i] subtracted from row i. Of a transpose, it centers the columns."""
    cdef const double[::1] centers

    def __init__(self, Rows source, const double[::1] centers):
        DerivedRows.__init__(self, source)
        self.centers = centers

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef double[MAX_BLOCK_ROWS] centers, scales
        cdef Py_ssize_t i, j
        for i in range(span.count):
            centers[i], scales[i] = self.centers[get_row(span, i)], scale[i] if scale else 1
        self.source.pack(span, shift, NULL, out, ld)
        for j in range(self.n_columns):
            for i in range(span.count):
                out[j * ld + i] = (out[j * ld + i] - centers[i]) * scales[i]
