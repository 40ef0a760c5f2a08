"""Row sources: every storage is read by packing a few rows into a float64 block."""
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t

ctypedef fused index_t:
    int32_t
    int64_t

ctypedef fused element_t:
    double
    int32_t
    int64_t

cdef enum:
    MAX_BLOCK_ROWS = 512
    ROW_MULTIPLE = 8  # one cache line, and a multiple of WIDTH at every SIMD level


cdef struct Span:
    # Rows start, ..., start + count - 1; or index[0], ..., index[count - 1] if there is an index.
    Py_ssize_t start
    Py_ssize_t count
    const Py_ssize_t* index


cdef class Rows:
    cdef readonly Py_ssize_t n_rows, n_columns
    # Columns that pack may use as scratch space, after the n_columns that it fills.
    cdef readonly Py_ssize_t n_scratch

    # Write out[j·ld + i] = (x[row i of span, j] − shift[j]) · scale[i], where scale may be NULL
    # for ones. At most MAX_BLOCK_ROWS rows. ld and the length of scale are at least
    # pad_count(span.count), and the padding after count may be overwritten with any value.
    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil

    # List up to `capacity` cache lines that packing the span will read. Returns their count.
    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil


cdef class StridedRows(Rows):
    cdef object array
    cdef const char* data
    cdef Py_ssize_t itemsize, row_stride, column_stride  # strides are in elements


cdef class DenseRows(StridedRows):
    pass


cdef class DerivedRows(Rows):
    cdef Rows source


cdef class CompositeRows(Rows):
    cdef tuple parts
    cdef Py_ssize_t n_parts
    cdef PyObject** part_pointers  # the parts, as borrowed references for nogil code
    cdef bint is_columnar  # every part is a DenseRows with contiguous columns


cdef class Block:
    # One thread's column-major buffer, zeroed, with every column starting on a cache line.
    cdef object memory
    cdef double* values
    cdef readonly Py_ssize_t height, ld

    # Pack the span into the first columns, with zeros from its count up to pad_count(count).
    cdef void fill(
        self, Rows rows, Span span, const double* shift, const double* scale
    ) noexcept nogil

    # The same with rows √w·[x − shift, 1], where w is weights[row], or 1 if weights is NULL.
    cdef void fill_weighted(
        self, Rows rows, Span span, const double* shift, const double* weights
    ) noexcept nogil


cdef inline const element_t* get_address(const element_t[::1] values) noexcept nogil:
    """The address of a vector's first element, or NULL if it is None or empty."""
    return &values[0] if values is not None and values.shape[0] else NULL


cdef inline void scale_rows(
    double* out, Py_ssize_t ld, Py_ssize_t count, Py_ssize_t n_columns, const double* scale
) noexcept nogil:
    """Multiply row i of a packed block by scale[i], unless scale is NULL."""
    cdef Py_ssize_t i, j
    for j in range(n_columns if scale else 0):
        for i in range(count):
            out[j * ld + i] *= scale[i]


cdef inline Py_ssize_t pad_count(Py_ssize_t count) noexcept nogil:
    return (count + ROW_MULTIPLE - 1) // ROW_MULTIPLE * ROW_MULTIPLE


cdef inline Py_ssize_t get_row(Span span, Py_ssize_t i) noexcept nogil:
    return span.index[i] if span.index else span.start + i


cdef inline Span make_span(
    const Py_ssize_t* index, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t max_count
) noexcept nogil:
    """Up to max_count rows from position start, before stop, of the index or of all the rows."""
    cdef Span span
    span.start, span.count = start, max(0, min(max_count, stop - start))
    span.index = index + start if index else NULL
    return span
