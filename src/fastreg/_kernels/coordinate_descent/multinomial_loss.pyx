"""The quadratic expansion of the multinomial loss, without its Hessian matrix."""
cimport cython
from libc.stdint cimport int32_t, int64_t

from fastreg._kernels.coordinate_descent.loss cimport Loss
from fastreg._kernels.simd cimport madd

import numpy as np


@cython.final
cdef class MultinomialLoss(Loss):
    """Σ w·Var_p(η) / 2 − rhs·b, where η = x·b and the variance is over the classes.

    Coefficient k·n_columns + j is that of class k and column j of a CSC matrix. The state holds
    each row's η and its mean under p, so that an update costs the entries of one column.
    """
    cdef const double[::1] data, rhs
    cdef const int32_t[::1] indices
    cdef const int64_t[::1] indptr
    cdef double[:, :, ::1] class_state  # p and η, by class and row
    cdef double[:, ::1] row_state  # w and the mean of η
    cdef double[::1] scattered  # zero between calls of compute_products
    cdef Py_ssize_t n_columns

    def __init__(self, matrix, probabilities, weights, const double[::1] rhs):
        n_rows, self.n_columns = matrix.shape
        self.data, self.rhs, self.indptr = matrix.data, rhs, matrix.indptr.astype(np.int64)
        self.indices = matrix.indices.astype(np.int32, copy=False)
        class_state = np.zeros((probabilities.shape[1], n_rows, 2))
        row_state = np.zeros((n_rows, 2))
        class_state[:, :, 0], row_state[:, 0] = probabilities.T, 1 if weights is None else weights
        self.class_state, self.row_state = class_state, row_state
        self.scattered = np.zeros(n_rows)
        self.gradient_work = self.update_work = 10 + 6.0 * matrix.nnz / self.n_columns
        self.product_work = self.gradient_work

    cdef void reset(self) noexcept nogil:
        self.class_state[:, :, 1] = 0
        self.row_state[:, 1] = 0

    cdef void add_step(self, Py_ssize_t j, double step) noexcept nogil:
        cdef Py_ssize_t column = j % self.n_columns, entry, i
        cdef double* own = &self.class_state[j // self.n_columns, 0, 0]
        cdef double* shared = &self.row_state[0, 0]
        cdef double change
        for entry in range(self.indptr[column], self.indptr[column + 1]):
            i, change = 2 * <Py_ssize_t>self.indices[entry], step * self.data[entry]
            own[i + 1] += change
            shared[i + 1] = madd(own[i], change, shared[i + 1])

    cdef double get_negative_gradient(self, Py_ssize_t j) noexcept nogil:
        cdef Py_ssize_t column = j % self.n_columns, entry, i
        cdef const double* own = &self.class_state[j // self.n_columns, 0, 0]
        cdef const double* shared = &self.row_state[0, 0]
        cdef double total = 0
        for entry in range(self.indptr[column], self.indptr[column + 1]):
            i = 2 * <Py_ssize_t>self.indices[entry]
            total += self.data[entry] * (shared[i] * own[i]) * (own[i + 1] - shared[i + 1])
        return self.rhs[j] - total

    cdef void compute_products(
        self, const Py_ssize_t* columns, Py_ssize_t first, Py_ssize_t count, double* out,
        Py_ssize_t ld,
    ) noexcept nogil:
        cdef Py_ssize_t a, b, k, entry, i, right, left, right_class
        cdef double total
        for b in range(first, count):
            right_class, right = columns[b] // self.n_columns, columns[b] % self.n_columns
            for entry in range(self.indptr[right], self.indptr[right + 1]):
                i = self.indices[entry]
                self.scattered[i] = self.data[entry] * self.row_state[i, 0]
                self.scattered[i] *= self.class_state[right_class, i, 0]
            for a in range(b + 1):
                k, left, total = columns[a] // self.n_columns, columns[a] % self.n_columns, 0
                for entry in range(self.indptr[left], self.indptr[left + 1]):
                    i = self.indices[entry]
                    total += self.data[entry] * self.scattered[i] * (
                        (k == right_class) - self.class_state[k, i, 0]
                    )
                out[a + (b - first) * ld] = total
            for entry in range(self.indptr[right], self.indptr[right + 1]):
                self.scattered[self.indices[entry]] = 0
