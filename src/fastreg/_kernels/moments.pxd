"""Accumulating the cross-products of packed blocks."""
from fastreg._kernels.rows cimport Block, Rows, Span


cdef class Accumulator:
    # One thread's sums Σ w·z·zᵀ over rows z = [x − shift, 1].
    cdef Rows rows
    cdef const double[::1] shift
    cdef readonly Block block
    cdef double[:, ::1] sums
    cdef Py_ssize_t size
    cdef const char** lines
    cdef Py_ssize_t line_capacity

    # Pack the span, weighted by weights[row] unless that is NULL, and add its products.
    cdef void add_span(self, Span span, const double* weights, Span next_span) noexcept nogil

    # Add the products of the block's current contents, while prefetching the rows of next_span.
    # Each row must already be multiplied by √w, which is also its entry in the column after the
    # source's last. Rows from count to pad_count(count) must be zero.
    cdef void add_block(self, Py_ssize_t count, Span next_span) noexcept nogil
