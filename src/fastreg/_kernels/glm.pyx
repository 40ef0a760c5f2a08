"""The base of compiled losses: fused passes that compute predictors, losses and sums per block.

For a row of weight w, the score is −w·loss′, the working weight is w·loss″, and the working
residual is their ratio.
"""
from cython cimport floating
from libc.math cimport INFINITY

from fastreg._kernels.blas cimport potrf, potrs
from fastreg._kernels.logarithm cimport vlog1p
from fastreg._kernels.moments cimport Accumulator
from fastreg._kernels.rows cimport MAX_BLOCK_ROWS, DenseRows, Span, pad_count, get_row, make_span
from fastreg._kernels.simd cimport (
    WIDTH, madd, prefetch_l2, vabs, vadd_sums, vec, vexp, vfma, vif_less, vlane, vload, vmax, vmin,
    vread, vsplat, vsqrt, vstore, vsum, vzero,
)

import numpy as np

cdef enum:
    UNROLL = 4  # vectors of rows whose predictors are summed at once
    GROUP = 8  # contiguous rows that are read together
    L1_CACHE_VALUES = 3072

# loss″ is kept above this fraction of |loss′|. That bounds the working residual of a misclassified
# row, leaves the gradient exact, and changes the Hessian negligibly.
cdef double MIN_HESSIAN_RATIO = 1e-10
cdef double MIN_HESSIAN = 1e-150
# An outlier's x² can be as large as 1 / MIN_HESSIAN, so past this |η| its minimum is lower.
cdef double OUTLIER_PREDICTOR = 1e50
cdef double MIN_OUTLIER_HESSIAN = 1e-290


def write_class_probabilities(
    const double[::1] log_odds, bint as_logs, double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop
):
    """out[i] = the probabilities of the two outcomes, or their logarithms."""
    cdef double[WIDTH] first, second
    cdef vec eta, odds, major, minor, zero = vzero(), one = vsplat(1.0)
    cdef Py_ssize_t i, count
    with nogil:
        while start < stop:
            count = min(stop - start, <Py_ssize_t>WIDTH)
            if count == WIDTH:
                eta = vload(&log_odds[start])
            else:
                for i in range(WIDTH):
                    first[i] = log_odds[min(start + i, stop - 1)]
                eta = vload(first)
            odds = vexp(zero - vabs(eta))
            if as_logs:
                major = zero - vlog1p(odds)
                minor = major - vabs(eta)
            else:
                major = one / (one + odds)
                minor = odds * major
            vstore(first, vif_less(zero, eta, minor, major))
            vstore(second, vif_less(zero, eta, major, minor))
            for i in range(count):
                out[start + i, 0], out[start + i, 1] = first[i], second[i]
            start += count


cdef class LossKernel:
    """One thread's evaluation of a loss on blocks of rows, with running totals.

    A subclass implements ``compute_block``. Its loss may omit a term that depends only on y.
    """

    def __init__(self, const double[::1] sample_weights, const double[::1] offsets):
        self.sample_weights, self.offsets, self.min_weight = sample_weights, offsets, INFINITY
        self.min_hessian_ratio = MIN_HESSIAN_RATIO

    cdef void compute_block(self, const double* y, Py_ssize_t count) noexcept nogil:
        """Fill the unweighted losses, scores and hessians from eta. WIDTH divides count."""

    cdef void evaluate(self, Span span, const double* y) noexcept nogil:
        """Fill weights and scores from eta, which lacks the offset. y's padding is finite."""
        cdef Py_ssize_t i, count = pad_count(span.count)
        cdef vec loss = vzero(), min_weight = vsplat(INFINITY), weight, score, hessian
        if self.offsets is not None:
            for i in range(span.count):
                self.eta[i] += self.offsets[span.start + i]
        if self.sample_weights is None:
            for i in range(span.count):
                self.weights[i] = 1
        else:
            for i in range(span.count):
                self.weights[i] = self.sample_weights[span.start + i]
        for i in range(span.count, count):
            self.weights[i] = self.eta[i] = 0
        self.compute_block(y, count)
        for i in range(span.count, count):  # the padding may be outside the loss's domain
            self.losses[i] = self.scores[i] = self.hessians[i] = 0
        i = 0
        while i < count:
            weight, score = vload(&self.weights[i]), vload(&self.scores[i])
            hessian = vif_less(
                vabs(vload(&self.eta[i])), vsplat(OUTLIER_PREDICTOR), vsplat(MIN_HESSIAN),
                vsplat(MIN_OUTLIER_HESSIAN),
            )
            hessian = vfma(vabs(score), vsplat(self.min_hessian_ratio), hessian)
            hessian = vmax(hessian, vload(&self.hessians[i])) * weight
            loss = vfma(weight, vload(&self.losses[i]), loss)
            min_weight = vmin(vif_less(vzero(), weight, hessian, min_weight), min_weight)
            vstore(&self.weights[i], hessian)
            vstore(&self.scores[i], weight * score)
            i += WIDTH
        self.loss += vsum(loss)
        for i in range(WIDTH):
            self.min_weight = min(self.min_weight, vlane(min_weight, i))

    def write_working_values(
        self, const double[:] y, double[::1] values, double[::1] weights, Py_ssize_t start,
        Py_ssize_t stop,
    ):
        """Replace values, predictors without the offset, by working residuals; write weights."""
        cdef double[MAX_BLOCK_ROWS] targets
        cdef Py_ssize_t i
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, MAX_BLOCK_ROWS)
                for i in range(span.count):
                    self.eta[i], targets[i] = values[start + i], y[start + i]
                for i in range(span.count, pad_count(span.count)):
                    targets[i] = 0
                self.evaluate(span, targets)
                for i in range(span.count):
                    weights[start + i] = self.weights[i]
                    values[start + i] = self.scores[i] / self.weights[i]
                start += span.count

    cdef void predict(
        self, const double* block, Py_ssize_t ld, Py_ssize_t count, const double* coef,
        Py_ssize_t p, double intercept,
    ) noexcept nogil:
        cdef vec[UNROLL] sums
        cdef Py_ssize_t[UNROLL] starts
        cdef Py_ssize_t i = 0, j, a
        while i < count:
            for a in range(UNROLL):
                sums[a], starts[a] = vsplat(intercept), min(i + a * WIDTH, count - WIDTH)
            for j in range(p):
                for a in range(UNROLL):
                    sums[a] = vfma(vload(block + j * ld + starts[a]), vsplat(coef[j]), sums[a])
            for a in range(UNROLL):
                vstore(&self.eta[starts[a]], sums[a])
            i += UNROLL * WIDTH

    def add_products(
        self, Accumulator accumulator, const double[::1] coef, double intercept,
        Py_ssize_t start, Py_ssize_t stop,
    ):
        """Add the weighted products of [x − shift, working residual, 1] to an accumulator.

        Its rows are [X y], and y's shift is zero. The predictor is intercept + (x − shift)·coef.
        """
        cdef Py_ssize_t p = coef.shape[0], height = accumulator.block.height, count, i, j
        cdef Py_ssize_t ld = accumulator.block.ld
        cdef double* block = accumulator.block.values
        cdef double* residuals = block + p * ld
        cdef double* sqrt_weights = residuals + ld
        cdef double* column
        cdef vec sqrt_weight
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, height)
                count = pad_count(span.count)
                accumulator.block.fill(accumulator.rows, span, &accumulator.shift[0], NULL)
                self.predict(block, ld, count, &coef[0], p, intercept)
                self.evaluate(span, residuals)
                i = 0
                while i < count:
                    sqrt_weight = vsqrt(vload(&self.weights[i]))
                    vstore(sqrt_weights + i, sqrt_weight)
                    vstore(residuals + i, vload(&self.scores[i]) / sqrt_weight)
                    i += WIDTH
                for i in range(span.count, count):
                    residuals[i] = 0
                for j in range(p):
                    column, i = block + j * ld, 0
                    while i < count:
                        vstore(column + i, vload(column + i) * vload(sqrt_weights + i))
                        i += WIDTH
                accumulator.add_block(span.count, make_span(NULL, start + height, stop, height))
                start += height

    def minimize(
        self, Accumulator accumulator, double[::1] point, const double[::1] l2, bint fit_intercept,
        double max_decrement, double rounding, int max_passes,
    ):
        """Newton's method on the loss plus Σ l2·coef² / 2. ``point`` is [coef, intercept].

        Returns the number of steps, or 0 unless the last one's decrement is within the maximum.
        A step is halved if it increases the objective by more than ``rounding``.
        """
        cdef Py_ssize_t p = l2.shape[0], size = p + fit_intercept, i, j
        cdef const double[:, :] sums = accumulator.products
        cdef double[:, ::1] work = np.zeros((size + 2, size))  # the Hessian, then two vectors
        cdef double* gradient = &work[size, 0]
        cdef double* step = &work[size + 1, 0]
        cdef double value, decrement, last_value = INFINITY
        cdef int step_count = 0
        for _ in range(max_passes):
            accumulator.sums[:, :] = 0
            self.loss = 0
            self.add_products(accumulator, point[:p], point[p], 0, accumulator.rows.n_rows)
            value = self.loss
            for j in range(p):
                value += 0.5 * l2[j] * point[j] * point[j]
            if not value <= last_value + rounding:
                for j in range(size):
                    step[j] *= 0.5
                    point[j] -= step[j]
                continue
            for j in range(size):  # in the sums, the working residual precedes the intercept
                for i in range(j + 1):
                    work[j, i] = sums[i + (i == p), j + (j == p)]
                gradient[j] = sums[j, p] - l2[j] * point[j] if j < p else sums[p, p + 1]
                work[j, j] += l2[j] if j < p else 0
                step[j] = gradient[j]
            if potrf(b"U", size, &work[0, 0], size):
                return 0
            potrs(b"U", size, 1, &work[0, 0], size, step, size)
            step_count, last_value, decrement = step_count + 1, value, 0
            for j in range(size):
                point[j] += step[j]
                decrement += step[j] * gradient[j]
            if decrement <= max_decrement:
                return step_count
        return 0

    def add_negative_gradient(
        self, DenseRows rows, const Py_ssize_t[::1] index, const double[:] y,
        const double[::1] shift, const double[::1] coef, double intercept, double[::1] out,
        Py_ssize_t start, Py_ssize_t stop,
    ):
        """Add minus the loss's gradient in [coef, intercept] to out, reading memory once.

        The rows must be contiguous. If there is an index, they are those that it lists.
        """
        cdef const Py_ssize_t* row_index = &index[0] if index is not None else NULL
        cdef GradientPass state = GradientPass(
            rows.n_columns, rows.row_stride, row_index, &shift[0], &coef[0], intercept, &out[0]
        )
        with nogil:
            if rows.itemsize == sizeof(float):
                add_rows(self, <const float*>rows.data, y, state, start, stop)
            else:
                add_rows(self, <const double*>rows.data, y, state, start, stop)


cdef struct GradientPass:
    Py_ssize_t p, row_stride
    const Py_ssize_t* index
    const double* shift
    const double* coef
    double intercept
    double* negative_gradient


cdef void add_rows(
    LossKernel kernel, const floating* data, const double[:] y, GradientPass state,
    Py_ssize_t start, Py_ssize_t stop,
) noexcept nogil:
    """Compute the predictors of a block of rows, then its gradient while it is in the cache.

    Each of the two stages prefetches half the next rows, so that memory is never idle.
    """
    cdef Py_ssize_t height = min(pad_count(1 + L1_CACHE_VALUES // state.p), MAX_BLOCK_ROWS)
    cdef Py_ssize_t i, group
    cdef const floating* rows[GROUP]
    cdef const floating* next_rows[GROUP]
    cdef double[MAX_BLOCK_ROWS] targets
    cdef double total = 0
    cdef Span span, next_span
    while start < stop:
        span = make_span(state.index, start, stop, height)
        next_span = make_span(state.index, min(start + height, stop - 1), stop, height)
        for i in range(pad_count(span.count)):
            kernel.eta[i], targets[i] = state.intercept, y[start + i] if i < span.count else 0
        for group in range(pad_count(span.count) // GROUP):
            locate_group(data, state.row_stride, span, group * GROUP, rows)
            locate_group(data, state.row_stride, next_span, group * GROUP, next_rows)
            predict_group(rows, next_rows, state, &kernel.eta[group * GROUP])
        kernel.evaluate(span, targets)
        for group in range(pad_count(span.count) // GROUP):
            locate_group(data, state.row_stride, span, group * GROUP, rows)
            locate_group(data, state.row_stride, next_span, group * GROUP, next_rows)
            add_group(rows, next_rows, state, &kernel.scores[group * GROUP])
        for i in range(span.count):
            total += kernel.scores[i]
        start += height
    state.negative_gradient[state.p] += total


cdef inline void locate_group(
    const floating* data, Py_ssize_t stride, Span span, Py_ssize_t first, const floating** rows
) noexcept nogil:
    """Rows past the end of the span repeat its last."""
    cdef Py_ssize_t a
    for a in range(GROUP):
        rows[a] = data + get_row(span, min(first + a, span.count - 1)) * stride


cdef inline void predict_group(
    const floating** rows, const floating** next_rows, GradientPass state, double* eta
) noexcept nogil:
    cdef vec[GROUP] sums
    cdef vec shift, coef
    cdef Py_ssize_t a, j = 0
    for a in range(GROUP):
        sums[a] = vzero()
    while j + WIDTH <= state.p:
        shift, coef = vload(state.shift + j), vload(state.coef + j)
        for a in range(GROUP // 2):
            prefetch_l2(next_rows[a] + j)
        for a in range(GROUP):
            sums[a] = vfma(vread(rows[a] + j) - shift, coef, sums[a])
        j += WIDTH
    vadd_sums(eta, sums[0], sums[1], sums[2], sums[3])
    vadd_sums(eta + 4, sums[4], sums[5], sums[6], sums[7])
    while j < state.p:
        for a in range(GROUP):
            eta[a] = madd(rows[a][j] - state.shift[j], state.coef[j], eta[a])
        j += 1


cdef inline void add_group(
    const floating** rows, const floating** next_rows, GradientPass state, const double* scores
) noexcept nogil:
    cdef double* out = state.negative_gradient
    cdef vec shift, total
    cdef Py_ssize_t a, j = 0
    while j + WIDTH <= state.p:
        shift, total = vload(state.shift + j), vload(out + j)
        for a in range(GROUP // 2, GROUP):
            prefetch_l2(next_rows[a] + j)
        for a in range(GROUP):
            total = vfma(vread(rows[a] + j) - shift, vsplat(scores[a]), total)
        vstore(out + j, total)
        j += WIDTH
    while j < state.p:
        for a in range(GROUP):
            out[j] = madd(rows[a][j] - state.shift[j], scores[a], out[j])
        j += 1
