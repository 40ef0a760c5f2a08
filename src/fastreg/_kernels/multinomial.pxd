"""The block operations of a pass with several linear predictors."""
from fastreg._kernels.rows cimport Block, Rows, Span


cdef double evaluate_block(
    const double[:] y, const double[::1] sample_weights, Span span, Py_ssize_t n_classes,
    double* values, double* scores, Py_ssize_t ld,
) noexcept nogil

cdef void store_rows(
    const double* columns, Py_ssize_t ld, Span span, double[:, ::1] out
) noexcept nogil

cdef void predict_block(
    const double* block, Py_ssize_t ld, Py_ssize_t count, const double[:, ::1] parameters,
    double* eta,
) noexcept nogil

cdef void add_gradients(
    Rows rows, Block block, Py_ssize_t count, const double* scores, double[:, ::1] sums,
    Py_ssize_t next_start, Py_ssize_t stop,
) noexcept nogil
