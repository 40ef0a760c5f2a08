"""A row source for integers and booleans, which are converted a block at a time."""
cimport cython
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)

from fastreg._kernels.rows cimport ROW_MULTIPLE, Span, StridedRows, get_row, scale_rows

ctypedef fused integer_t:
    char  # a NumPy boolean
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


@cython.final
cdef class IntegerRows(StridedRows):
    """An aligned, native matrix of integers or booleans with any strides, read in place."""
    cdef bint is_signed, is_boolean

    def __init__(self, array):
        super().__init__(array)
        self.is_signed = array.dtype.kind == "i"
        self.is_boolean = array.dtype.kind == "b"

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef Py_ssize_t size = self.itemsize
        if self.is_boolean:
            convert_block[char](self, <const char*>self.data, span, shift, out, ld)
        elif size == 1 and self.is_signed:
            convert_block(self, <const int8_t*>self.data, span, shift, out, ld)
        elif size == 2 and self.is_signed:
            convert_block(self, <const int16_t*>self.data, span, shift, out, ld)
        elif size == 4 and self.is_signed:
            convert_block(self, <const int32_t*>self.data, span, shift, out, ld)
        elif self.is_signed:
            convert_block(self, <const int64_t*>self.data, span, shift, out, ld)
        elif size == 1:
            convert_block(self, <const uint8_t*>self.data, span, shift, out, ld)
        elif size == 2:
            convert_block(self, <const uint16_t*>self.data, span, shift, out, ld)
        elif size == 4:
            convert_block(self, <const uint32_t*>self.data, span, shift, out, ld)
        else:
            convert_block(self, <const uint64_t*>self.data, span, shift, out, ld)
        scale_rows(out, ld, span.count, self.n_columns, scale)


cdef inline double to_double(const integer_t* value) noexcept nogil:
    if integer_t is char:
        return value[0] != 0  # any nonzero byte is true
    else:
        return <double>value[0]


cdef void convert_block(
    IntegerRows rows, const integer_t* data, Span span, const double* shift, double* out,
    Py_ssize_t ld,
) noexcept nogil:
    cdef Py_ssize_t[ROW_MULTIPLE] offsets
    cdef Py_ssize_t first = 0, i, j
    cdef const integer_t* column
    cdef double origin
    if rows.row_stride == 1 and not span.index:
        for j in range(rows.n_columns):
            column, origin = data + span.start + j * rows.column_stride, shift[j]
            for i in range(span.count):
                out[j * ld + i] = to_double(column + i) - origin
        return
    while first < span.count:  # a cache line of each column at a time
        for i in range(ROW_MULTIPLE):
            offsets[i] = get_row(span, min(first + i, span.count - 1)) * rows.row_stride
        for j in range(rows.n_columns):
            column, origin = data + j * rows.column_stride, shift[j]
            for i in range(ROW_MULTIPLE):
                out[j * ld + first + i] = to_double(column + offsets[i]) - origin
        first += ROW_MULTIPLE
