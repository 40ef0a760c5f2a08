from fastreg._kernels.rows cimport MAX_BLOCK_ROWS, Span


cdef class LossKernel:
    cdef const double[::1] sample_weights, offsets
    cdef readonly double loss, min_weight
    cdef double min_hessian_ratio
    cdef double[MAX_BLOCK_ROWS] eta, losses, scores, hessians, weights

    cdef void compute_block(self, const double* y, Py_ssize_t count) noexcept nogil
    cdef void evaluate(self, Span span, const double* y) noexcept nogil
    cdef void predict(
        self, const double* block, Py_ssize_t ld, Py_ssize_t count, const double* coef,
        Py_ssize_t p, double intercept,
    ) noexcept nogil
