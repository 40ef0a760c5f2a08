"""Losses stored as a Gram matrix, as copies of dense columns, and as a sparse matrix."""
cimport cython
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from fastreg._kernels.blas cimport symv
from fastreg._kernels.rows cimport get_address, index_t
from fastreg._kernels.simd cimport WIDTH, madd, vec, vfma, vload, vsum, vzero
from fastreg._kernels.tile cimport MAX_TILE_ROWS, TILE_COLUMNS, TILE_ROWS, add_tile
from fastreg._kernels.vector_products cimport axpy, sparse_dot

import numpy as np

from fastreg._kernels.staging import allocate_aligned

cdef enum:
    BLOCK_ROWS = 512  # rows for which a tile's columns stay in the first-level cache


cdef double dot(const double* a, const double* b, Py_ssize_t count) noexcept nogil:
    cdef vec[4] sums
    cdef Py_ssize_t i = 0, v
    for v in range(4):
        sums[v] = vzero()
    while i + 4 * WIDTH <= count:
        for v in range(4):
            sums[v] = vfma(vload(a + i + v * WIDTH), vload(b + i + v * WIDTH), sums[v])
        i += 4 * WIDTH
    while i + WIDTH <= count:
        sums[0] = vfma(vload(a + i), vload(b + i), sums[0])
        i += WIDTH
    cdef double total = vsum((sums[0] + sums[1]) + (sums[2] + sums[3]))
    while i < count:
        total = madd(a[i], b[i], total)
        i += 1
    return total


cdef class Loss:
    def compute_states(self, const double[:, :] coefs, const Py_ssize_t[::1] columns):
        """The state vector, for each row of coefficients on some columns."""
        result = np.empty((coefs.shape[0], self.state.shape[0]))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t row, i
        with nogil:
            for row in range(coefs.shape[0]):
                self.reset()
                for i in range(columns.shape[0]):
                    if coefs[row, i]:
                        self.add_step(columns[i], coefs[row, i])
                memcpy(&out[row, 0], &self.state[0], out.shape[1] * sizeof(double))
        return result

    cdef void reset(self) noexcept nogil:
        pass

    cdef void set_coef(
        self, const double* coef, const Py_ssize_t* columns, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t i
        self.reset()
        for i in range(count):
            self.add_step(columns[i], coef[columns[i]])

    cdef void add_step(self, Py_ssize_t j, double step) noexcept nogil:
        pass

    cdef double get_negative_gradient(self, Py_ssize_t j) noexcept nogil:
        return 0

    cdef double compute_residual_norm(self) noexcept nogil:
        return INFINITY

    cdef void compute_products(
        self, const Py_ssize_t* columns, Py_ssize_t first, Py_ssize_t count, double* out,
        Py_ssize_t ld,
    ) noexcept nogil:
        pass


@cython.final
cdef class GramLoss(Loss):
    """Its state is the negative gradient.

    scale·gram holds the columns' products, and scale·rhs theirs with y. Column j is at slots[j].
    """
    cdef const double[:, :] gram
    cdef const double[::1] rhs
    cdef const Py_ssize_t[::1] slots
    cdef double[::1] dense_coef
    cdef double scale

    def __init__(
        self, const double[:, :] gram, const double[::1] rhs, double scale,
        const Py_ssize_t[::1] slots,
    ):
        self.gram = gram if gram.strides[1] == sizeof(double) else np.ascontiguousarray(gram.T)
        self.rhs, self.scale, self.slots = rhs, scale, slots
        self.state, self.dense_coef = allocate_aligned(len(rhs)), np.empty(len(rhs))
        self.gradient_work, self.update_work, self.product_work = 4, len(rhs), 4

    cdef void reset(self) noexcept nogil:
        memcpy(&self.state[0], &self.rhs[0], self.state.shape[0] * sizeof(double))

    cdef void set_coef(
        self, const double* coef, const Py_ssize_t* columns, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t size = self.state.shape[0], i
        if 2 * count <= size:
            Loss.set_coef(self, coef, columns, count)
            return
        # By symmetry, half of the matrix suffices.
        self.dense_coef[:] = 0
        for i in range(count):
            self.dense_coef[self.slots[columns[i]]] = coef[columns[i]]
        self.reset()
        cdef Py_ssize_t ld = self.gram.strides[0] // sizeof(double)
        symv(b"L", size, -1, &self.gram[0, 0], ld, &self.dense_coef[0], 1, &self.state[0])

    cdef void add_step(self, Py_ssize_t j, double step) noexcept nogil:
        axpy(self.state.shape[0], -step, &self.gram[self.slots[j], 0], &self.state[0])

    cdef double get_negative_gradient(self, Py_ssize_t j) noexcept nogil:
        return self.scale * self.state[self.slots[j]]

    cdef void compute_products(
        self, const Py_ssize_t* columns, Py_ssize_t first, Py_ssize_t count, double* out,
        Py_ssize_t ld,
    ) noexcept nogil:
        cdef Py_ssize_t a, b
        cdef const double* row
        for b in range(first, count):
            row = &self.gram[self.slots[columns[b]], 0]
            for a in range(b + 1):
                out[a + (b - first) * ld] = self.scale * row[self.slots[columns[a]]]


@cython.final
cdef class DenseLoss(Loss):
    """Its state is the residual. cache[slots[j]] is x_j, zero-padded like y to a cache line."""
    cdef const double[:, ::1] cache
    cdef const Py_ssize_t[::1] slots
    cdef const double[::1] y
    cdef Py_ssize_t n

    def __init__(
        self, const double[:, ::1] cache, const Py_ssize_t[::1] slots, const double[::1] y
    ):
        self.cache, self.slots, self.y, self.n = cache, slots, y, len(y)
        self.state = allocate_aligned(self.n)
        self.gradient_work = self.update_work = self.n
        self.product_work = self.n / 4.0

    cdef void reset(self) noexcept nogil:
        memcpy(&self.state[0], &self.y[0], self.n * sizeof(double))

    cdef void add_step(self, Py_ssize_t j, double step) noexcept nogil:
        axpy(self.n, -step, &self.cache[self.slots[j], 0], &self.state[0])

    cdef double get_negative_gradient(self, Py_ssize_t j) noexcept nogil:
        return dot(&self.state[0], &self.cache[self.slots[j], 0], self.n)

    cdef double compute_residual_norm(self) noexcept nogil:
        return sqrt(dot(&self.state[0], &self.state[0], self.n))

    cdef void compute_products(
        self, const Py_ssize_t* columns, Py_ssize_t first, Py_ssize_t count, double* out,
        Py_ssize_t ld,
    ) noexcept nogil:
        self.compute_block(columns, 0, count, first, count, out, ld)

    def fill_gram(
        self, const Py_ssize_t[::1] columns, double[:, ::1] gram, Py_ssize_t start, Py_ssize_t stop,
        Py_ssize_t first, Py_ssize_t count,
    ):
        """Write the products of columns[start:stop] with columns[first:count] at their slots."""
        cdef double[:, ::1] block = np.empty((count - first, stop))
        cdef Py_ssize_t a, b, left, right
        with nogil:
            self.compute_block(&columns[0], start, stop, first, count, &block[0, 0], stop)
            for b in range(first, count):
                for a in range(start, min(stop, b + 1)):
                    left, right = self.slots[columns[a]], self.slots[columns[b]]
                    gram[left, right] = gram[right, left] = block[b - first, a]

    cdef inline const double* get_column(self, Py_ssize_t j) noexcept nogil:
        return &self.cache[self.slots[j], 0]

    cdef void compute_block(
        self, const Py_ssize_t* columns, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t first,
        Py_ssize_t count, double* out, Py_ssize_t ld,
    ) noexcept nogil:
        """Those of ``compute_products`` that have start ≤ a < stop."""
        cdef const double* left[MAX_TILE_ROWS]
        cdef const double* right[TILE_COLUMNS]
        cdef double[MAX_TILE_ROWS * TILE_COLUMNS] sums
        cdef Py_ssize_t block, row_start, row_stop, stripe, a, b, i, j
        for b in range(first, count):
            for a in range(start, min(stop, b + 1)):
                out[a + (b - first) * ld] = 0
        for block in range((self.n + BLOCK_ROWS - 1) // BLOCK_ROWS):
            row_start, row_stop = block * BLOCK_ROWS, min(block * BLOCK_ROWS + BLOCK_ROWS, self.n)
            for stripe in range((stop - start + TILE_ROWS - 1) // TILE_ROWS):
                a = start + stripe * TILE_ROWS
                for i in range(TILE_ROWS):
                    left[i] = self.get_column(columns[min(a + i, stop - 1)])
                b = max(first, a)
                while b < count:
                    for j in range(TILE_COLUMNS):
                        right[j] = self.get_column(columns[min(b + j, count - 1)])
                    memset(sums, 0, sizeof(sums))
                    if b + 1 == count:
                        add_tile(left, TILE_ROWS, right, 1, row_start, row_stop, sums, TILE_COLUMNS)
                    else:
                        add_tile(
                            left, TILE_ROWS, right, TILE_COLUMNS, row_start, row_stop, sums,
                            TILE_COLUMNS,
                        )
                    for j in range(min(count - b, <Py_ssize_t>TILE_COLUMNS)):
                        for i in range(min(stop - a, b + j + 1 - a, <Py_ssize_t>TILE_ROWS)):
                            out[a + i + (b + j - first) * ld] += sums[i * TILE_COLUMNS + j]
                    b += TILE_COLUMNS


cdef inline void sparse_subtract(
    const double* data, const index_t* indices, const index_t* span, double step,
    const double* weights, double* vector,
) noexcept nogil:
    cdef Py_ssize_t entry
    for entry in range(span[0], span[1]):
        if step:
            vector[indices[entry]] -= step * data[entry] * weights[indices[entry]]
        else:
            vector[indices[entry]] = 0


@cython.final
cdef class SparseLoss(Loss):
    """Its state is weights·(y − X·b) for a CSC matrix, which is centered implicitly at origin."""
    cdef const double[::1] data, origin, weights, weighted_y
    cdef const int32_t[::1] indices32, indptr32
    cdef const int64_t[::1] indices64, indptr64
    cdef bint is_int32
    cdef double[::1] scratch
    cdef double fitted_mean

    def __init__(
        self, matrix, const double[::1] origin, const double[::1] weights,
        const double[::1] weighted_y, double column_size,
    ):
        self.data, self.is_int32 = matrix.data, matrix.indices.itemsize == 4
        if self.is_int32:
            self.indices32, self.indptr32 = matrix.indices, matrix.indptr
        else:
            self.indices64, self.indptr64 = matrix.indices, matrix.indptr
        self.origin, self.weights, self.weighted_y = origin, weights, weighted_y
        self.state, self.scratch = np.empty(len(weights)), np.zeros(len(weights))
        self.gradient_work = self.update_work = self.product_work = 6 * column_size + 30

    cdef double dot_column(self, Py_ssize_t j, const double* vector) noexcept nogil:
        cdef const double* data = get_address(self.data)
        if self.is_int32:
            return sparse_dot(
                data, get_address(self.indices32), self.indptr32[j], self.indptr32[j + 1], vector
            )
        return sparse_dot(
            data, get_address(self.indices64), self.indptr64[j], self.indptr64[j + 1], vector
        )

    cdef void subtract_column(self, Py_ssize_t j, double step, double* vector) noexcept nogil:
        """Subtract step·weights·column j; or, with a step of 0, clear that column's rows."""
        cdef const double* data = get_address(self.data)
        cdef const double* weights = &self.weights[0]
        if self.is_int32:
            sparse_subtract(
                data, get_address(self.indices32), &self.indptr32[j], step, weights, vector
            )
        else:
            sparse_subtract(
                data, get_address(self.indices64), &self.indptr64[j], step, weights, vector
            )

    cdef void reset(self) noexcept nogil:
        memcpy(&self.state[0], &self.weighted_y[0], self.state.shape[0] * sizeof(double))
        self.fitted_mean = 0

    cdef void add_step(self, Py_ssize_t j, double step) noexcept nogil:
        if step:
            self.subtract_column(j, step, &self.state[0])
            self.fitted_mean += step * self.origin[j]

    cdef double get_negative_gradient(self, Py_ssize_t j) noexcept nogil:
        return self.dot_column(j, &self.state[0]) + self.origin[j] * self.fitted_mean

    cdef double compute_residual_norm(self) noexcept nogil:
        # A large mean in the state would cancel in the gradients. Without an origin it stays 0.
        cdef double total = 0, square = 0
        cdef Py_ssize_t i
        if self.fitted_mean:
            for i in range(self.state.shape[0]):
                total += self.state[i]
            axpy(self.state.shape[0], -total, &self.weights[0], &self.state[0])
            self.fitted_mean = 0
        for i in range(self.state.shape[0]):
            if self.weights[i]:
                square += self.state[i] * self.state[i] / self.weights[i]
        return sqrt(square)

    cdef void compute_products(
        self, const Py_ssize_t* columns, Py_ssize_t first, Py_ssize_t count, double* out,
        Py_ssize_t ld,
    ) noexcept nogil:
        cdef Py_ssize_t a, b
        for b in range(first, count):
            self.subtract_column(columns[b], -1, &self.scratch[0])
            for a in range(b + 1):
                out[a + (b - first) * ld] = (
                    self.dot_column(columns[a], &self.scratch[0])
                    - self.origin[columns[a]] * self.origin[columns[b]]
                )
            self.subtract_column(columns[b], 0, &self.scratch[0])
