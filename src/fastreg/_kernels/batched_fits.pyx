"""The scores and gradients of several fits of one loss, which count the same rows differently."""
cimport cython
from libc.string cimport memcpy

from fastreg._kernels.glm cimport LossKernel
from fastreg._kernels.multinomial cimport add_gradients, evaluate_block, predict_block, store_rows
from fastreg._kernels.rows cimport (
    MAX_BLOCK_ROWS, Block, Rows, Span, get_address, make_span, pad_count,
)
from fastreg._kernels.simd cimport WIDTH, vec, vif_less, vload, vstore, vzero
from fastreg._kernels.tile cimport TILE_COLUMNS

import numpy as np


@cython.final
cdef class BatchedLoss:
    """For one thread. Row i has the weight weights[i]·counts[i, b] in fit b.

    Fit b has the n_outputs predictors from b·n_outputs on. A kernel of None is the multinomial's.
    """
    cdef LossKernel kernel
    cdef const double[:] y
    cdef const double[::1] weights, offsets
    cdef const unsigned char[:, ::1] counts
    cdef Py_ssize_t n_outputs

    def __init__(
        self, LossKernel kernel, Py_ssize_t n_outputs, const double[:] y, const double[::1] weights,
        const double[::1] offsets, const unsigned char[:, ::1] counts,
    ):
        self.kernel, self.n_outputs, self.y = kernel, n_outputs, y
        self.weights, self.offsets, self.counts = weights, offsets, counts

    cdef void evaluate(self, Span span, double* eta, double* scores, Py_ssize_t ld) noexcept nogil:
        """Fill a column of scores from each column of eta, which is overwritten."""
        cdef double[MAX_BLOCK_ROWS] targets, offsets, row_weights, weights
        cdef Py_ssize_t count = pad_count(span.count), n_fits = self.counts.shape[1], fit, i, k
        cdef const unsigned char* counts = &self.counts[span.start, 0]
        cdef vec weight, score
        for i in range(count):
            k = span.start + min(i, span.count - 1)
            targets[i], weights[i] = self.y[k], 0
            offsets[i] = 0 if self.offsets is None else self.offsets[k]
            row_weights[i] = 1 if self.weights is None else self.weights[k]
        for fit in range(n_fits):
            if self.kernel is None:
                evaluate_block(self.y, None, span, self.n_outputs, eta, scores, ld)
            else:
                for i in range(count):
                    self.kernel.eta[i] = eta[i] + offsets[i]
                self.kernel.compute_block(targets, count)
                memcpy(scores, self.kernel.scores, count * sizeof(double))
            for i in range(span.count):
                weights[i] = row_weights[i] * counts[i * n_fits + fit]
            for _ in range(self.n_outputs):
                i = 0
                while i < count:  # the score of a row without weight may be infinite
                    weight = vload(weights + i)
                    score = weight * vload(scores + i)
                    vstore(scores + i, vif_less(vzero(), weight, score, weight))
                    i += WIDTH
                eta, scores = eta + ld, scores + ld

    def write_scores(self, double[:, ::1] values, Py_ssize_t start, Py_ssize_t stop):
        """Replace values, the predictors without the offset, by scores."""
        cdef Py_ssize_t width = values.shape[1], i, k
        cdef Block block = Block(2 * width, min(64, stop - start))
        cdef double* scores = block.values + width * block.ld
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, block.height)
                for k in range(width):
                    for i in range(span.count):
                        block.values[k * block.ld + i] = values[start + i, k]
                self.evaluate(span, block.values, scores, block.ld)
                store_rows(scores, block.ld, span, values)
                start += span.count

    def sum_negative_gradients(
        self, Rows rows, const double[::1] shift, const double[:, ::1] parameters,
        Py_ssize_t start, Py_ssize_t stop,
    ):
        """A row for each predictor, in the columns [x − shift, 1]. Memory is read once.

        parameters has a column for each predictor, and one more of padding.
        """
        cdef Py_ssize_t p = rows.n_columns, width = parameters.shape[1], count
        cdef Py_ssize_t height = min(128 if p < 400 else 64, stop - start)
        cdef Block block = Block(p + TILE_COLUMNS + rows.n_scratch, height)
        cdef Block outputs = Block(2 * width, height)
        cdef double* scores = outputs.values + width * block.ld
        result = np.zeros((width, p + TILE_COLUMNS))
        cdef double[:, ::1] sums = result
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, block.height)
                count = pad_count(span.count)
                block.fill_weighted(rows, span, get_address(shift), NULL)
                predict_block(block.values, block.ld, count, parameters, outputs.values)
                self.evaluate(span, outputs.values, scores, block.ld)
                start += span.count
                add_gradients(rows, block, count, scores, sums, start, stop)
        return result[:width - 1, :p + 1]


def mirror_products(const double[:, :] upper, Py_ssize_t size):
    """A symmetric matrix from the first size − 1 rows and columns of a triangle, and its last."""
    result = np.empty((size, size))
    cdef double[:, ::1] out = result
    cdef Py_ssize_t last = upper.shape[0] - 1, stripe = 0, i, j
    with nogil:
        for i in range(size - 1):
            for j in range(i, size - 1):
                out[i, j] = upper[i, j]
            out[i, size - 1] = upper[i, last]
        out[size - 1, size - 1] = upper[last, last]
        while stripe < size:  # a cache line of each row at a time
            for i in range(stripe, size):
                for j in range(stripe, min(stripe + 8, i)):
                    out[i, j] = out[j, i]
            stripe += 8
    return result
