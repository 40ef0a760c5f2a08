"""Stochastic gradient steps on  Σ w·huber(y − intercept − (x − origin)·b) / Σ w + penalty.

The penalty is l1·‖b‖₁ + l2·‖b‖²/2. A step adds rate·scale∘(x − origin) times the row's clipped
residual to b, which costs the row's non-zeros. Updates of every coefficient are lazy: the L1
penalty, an L2 penalty that differs between columns, and the sum for Polyak-Ruppert averaging.
"""
cimport cython
from libc.math cimport copysign, fabs, pow, sqrt
from libc.stdint cimport int32_t, int64_t

from fastreg._kernels.rows cimport DenseRows
from fastreg._kernels.sgd.order cimport WINDOW, Order, get_row_index
from fastreg._kernels.sgd.rows cimport (
    SPARSE_LOOKAHEAD, Float32Rows, Float64Rows, ManyRows, Model, OneRow, Products, Sparse32,
    Sparse64, StagedRows, add_row, apply_pending, batch_t, compute_row_products, source_t,
)
from fastreg._kernels.simd cimport (
    WIDTH, madd, prefetch, vec, vif_less, vload, vmax, vmin, vsplat, vstore, vzero,
)

import numpy as np

from fastreg._kernels.staging import copy_aligned

cdef enum:
    PREFETCH_BYTES = 8192
    MAX_LOOKAHEAD = 16


@cython.final
cdef class SGDKernel:
    """Takes steps, and updates coef, coef_sum and l1_applied in place."""
    # The rate of step t, from 1, is rate / t^power / (1 + damping·(t − 1)).
    cdef public double rate, power, damping
    cdef public double l1, l2, epsilon, mean_weight, intercept, intercept_scale
    # Clipped steps never overshoot their row's target, and weight each row equally whatever the
    # size of its batch. Their L2 penalty is a proximal step, which is stable at any rate.
    cdef public bint is_clipped
    cdef public double max_overshoot  # the largest factor by which a step was clipped
    cdef public int64_t n_steps, lazy_interval, average_start
    # The cumulative L1 penalty (Tsuruoka, Tsujii and Ananiadou, 2009): a coefficient shrinks by
    # the total penalty so far, less the part already applied to it. That keeps zeros at zero.
    cdef public double l1_cumulative
    cdef public double intercept_sum, n_summed, eval_intercept, eval_loss
    cdef double[::1] coef, coef_sum, l1_applied, direction, multipliers
    cdef const double[::1] origin, scale, y, weights

    def __init__(
        self, y, weights, Py_ssize_t batch_size, origin, scale, coef, coef_sum, l1_applied
    ):
        self.y, self.weights = y, weights
        self.origin, self.scale = copy_aligned(origin), copy_aligned(scale)
        self.coef, self.coef_sum, self.l1_applied = coef, coef_sum, l1_applied
        self.direction, self.multipliers = copy_aligned(np.zeros(len(coef))), np.empty(batch_size)

    def run_steps(
        self, order_arrays, const double[::1] eval_coef, Py_ssize_t start, Py_ssize_t stop, source,
        const Py_ssize_t[::1] row_index,
    ):
        """Step through positions start to stop of an order, and add to `eval_loss`.

        The source is `DenseRows` with contiguous rows, selected by row_index; a staging buffer
        that begins at start's window; or a CSR matrix, for which the origin must be zero.
        """
        cdef const Py_ssize_t[::1] runs = order_arrays[0], slots = order_arrays[1]
        cdef const Py_ssize_t[::1] last_slots = order_arrays[2]
        cdef Order order = Order(self.y.shape[0], &runs[0], &slots[0], &last_slots[0])
        cdef Model model = Model(
            self.coef.shape[0], &self.coef[0], &self.origin[0], &self.scale[0], &eval_coef[0],
            &self.direction[0],
        )
        cdef const Py_ssize_t* index = NULL
        cdef DenseRows dense
        cdef const double[::1] data
        cdef const int32_t[::1] indices32, indptr32
        cdef const int64_t[::1] indices64, indptr64
        cdef const double[:, ::1] stage
        cdef StagedRows staged
        cdef Float64Rows rows64
        cdef Float32Rows rows32
        cdef Sparse32 sparse32
        cdef Sparse64 sparse64
        if row_index is not None:
            index = &row_index[0]
        if isinstance(source, np.ndarray):
            stage = source
            staged = StagedRows(&stage[0, 0], stage.shape[1], start - start % WINDOW)
            dispatch_steps(self, model, staged, order, start, stop)
        elif isinstance(source, DenseRows):
            dense = source
            if dense.itemsize == sizeof(float):
                rows32 = Float32Rows(<const float*>dense.data, dense.row_stride, index)
                dispatch_steps(self, model, rows32, order, start, stop)
            else:
                rows64 = Float64Rows(<const double*>dense.data, dense.row_stride, index)
                dispatch_steps(self, model, rows64, order, start, stop)
        else:
            data = source.data if source.nnz else np.zeros(1)
            indices = source.indices if source.nnz else source.indptr
            if indices.itemsize == 4:
                indices32, indptr32 = indices, source.indptr
                sparse32 = Sparse32(&data[0], &indices32[0], &indptr32[0])
                dispatch_steps(self, model, sparse32, order, start, stop)
            else:
                indices64, indptr64 = indices, source.indptr
                sparse64 = Sparse64(&data[0], &indices64[0], &indptr64[0])
                dispatch_steps(self, model, sparse64, order, start, stop)

    cdef inline double compute_rate(self, double t) noexcept nogil:
        if self.power == 0.25:
            return self.rate / sqrt(sqrt(t))
        if self.power:
            return self.rate / pow(t, self.power)
        return self.rate / (1 + self.damping * (t - 1))

    cdef void apply_lazy_updates(
        self, double shrinkage, double intercept, double rate_sum, int64_t n_steps
    ) noexcept nogil:
        """Apply the penalties and the averaging of the last n_steps steps."""
        cdef Py_ssize_t j, p = self.coef.shape[0]
        cdef double* coef = &self.coef[0]
        cdef double* coef_sum = &self.coef_sum[0]
        cdef const double* scale = &self.scale[0]
        cdef double l2_step = rate_sum * self.l2
        self.n_steps += n_steps
        cdef double count = <double>min(n_steps, self.n_steps - self.average_start + 1)
        if shrinkage != 1:
            for j in range(p):
                coef[j] *= shrinkage
        if self.l1:
            self.l1_cumulative += rate_sum * self.l1
            apply_cumulative_l1(coef, &self.l1_applied[0], scale, self.l1_cumulative, p)
        if self.is_clipped and l2_step:
            for j in range(p):
                coef[j] /= 1 + l2_step * scale[j]
        if count > 0:
            for j in range(p):
                coef_sum[j] = madd(count, coef[j], coef_sum[j])
            self.intercept_sum += count * (intercept - self.eval_intercept)  # stays small
            self.n_summed += count


cdef inline vec truncate_vector(vec coef, vec applied, vec cumulative) noexcept nogil:
    return vif_less(
        coef, vzero(), vmin(vzero(), coef + (cumulative - applied)),
        vif_less(vzero(), coef, vmax(vzero(), coef - (cumulative + applied)), coef),
    )


cdef inline void apply_cumulative_l1(
    double* coef, double* applied, const double* scale, double cumulative, Py_ssize_t p
) noexcept nogil:
    cdef Py_ssize_t j = 0
    cdef double[WIDTH] lanes
    cdef vec threshold, truncated
    while j + WIDTH <= p:
        threshold = vsplat(cumulative) * vload(scale + j)
        truncated = truncate_vector(vload(coef + j), vload(applied + j), threshold)
        vstore(applied + j, vload(applied + j) + (truncated - vload(coef + j)))
        vstore(coef + j, truncated)
        j += WIDTH
    while j < p:
        threshold = vsplat(cumulative * scale[j])
        vstore(lanes, truncate_vector(vsplat(coef[j]), vsplat(applied[j]), threshold))
        applied[j] += lanes[0] - coef[j]
        coef[j] = lanes[0]
        j += 1


cdef void dispatch_steps(
    SGDKernel kernel, Model model, source_t source, Order order, Py_ssize_t start, Py_ssize_t stop
) noexcept:
    with nogil:
        if kernel.multipliers.shape[0] == 1:
            run_step_loop(kernel, &model, source, &order, start, stop, OneRow(0))
        else:
            run_step_loop(kernel, &model, source, &order, start, stop, ManyRows(0))


cdef void run_step_loop(
    SGDKernel kernel, const Model* model, source_t source, const Order* order, Py_ssize_t start,
    Py_ssize_t stop, batch_t batch,
) noexcept nogil:
    # Local copies, which stores to the coefficients cannot alias.
    cdef double intercept = kernel.intercept, rate = kernel.rate, shrinkage = 1, pending = 0, fitted
    cdef const double* weights = NULL
    cdef const double* y = &kernel.y[0]
    cdef double* multipliers = &kernel.multipliers[0]
    cdef bint is_clipped = kernel.is_clipped, is_decaying = kernel.power or kernel.damping
    cdef bint has_weight_decay = kernel.l2 and not is_clipped
    cdef double epsilon = kernel.epsilon, intercept_scale = kernel.intercept_scale
    cdef Py_ssize_t batch_size = 1, lookahead = SPARSE_LOOKAHEAD, count = 1, i, row, next_row
    cdef Py_ssize_t[MAX_LOOKAHEAD] row_queue
    cdef double loss = 0, rate_sum = 0, weight = 1, row_rate, step, residual, size, clipped, total
    cdef int64_t lazy_steps = 0
    cdef Products sums
    if kernel.weights is not None:
        weights = &kernel.weights[0]
    if batch_t is ManyRows:
        batch_size = kernel.multipliers.shape[0]
    if source_t is not Sparse32 and source_t is not Sparse64:
        lookahead = min(MAX_LOOKAHEAD, 1 + PREFETCH_BYTES // (8 * model.p))
    for i in range(start, start + lookahead):
        row_queue[<size_t>i % MAX_LOOKAHEAD] = get_row_index(order, i)

    while start < stop:
        if is_decaying:
            rate = kernel.compute_rate(kernel.n_steps + lazy_steps + 1)
        row_rate = rate
        if batch_t is ManyRows:
            count = min(batch_size, stop - start)
            row_rate = rate / (batch_size if is_clipped else count)

        total = 0
        for i in range(count):
            row = row_queue[<size_t>(start + i) % MAX_LOOKAHEAD]
            next_row = get_row_index(order, start + i + lookahead)
            row_queue[<size_t>(start + i + lookahead) % MAX_LOOKAHEAD] = next_row
            prefetch(y + next_row)
            if weights:
                prefetch(weights + next_row)
                weight = weights[row] / kernel.mean_weight
            fitted = compute_row_products(
                model, pending, source, order, start + i, row, next_row, &sums, batch
            )

            size = fabs(y[row] - kernel.eval_intercept - sums.eval_fitted)
            clipped = min(size, epsilon)
            loss += weight * clipped * (size - 0.5 * clipped)

            step = row_rate * weight
            size = sums.leverage + intercept_scale
            if is_clipped and step * size > 1:
                kernel.max_overshoot = max(kernel.max_overshoot, step * size)
                step = 1 / size
            residual = madd(-shrinkage, fitted, y[row] - intercept)
            if fabs(residual) > epsilon:
                residual = copysign(epsilon, residual)
            if batch_t is OneRow:
                total = step * residual
            else:
                multipliers[i] = step * residual
                total += multipliers[i]

        intercept = madd(intercept_scale, total, intercept)
        if has_weight_decay:
            shrinkage *= max(0.0, 1 - rate * kernel.l2)
            if shrinkage < 1e-9:
                kernel.apply_lazy_updates(shrinkage, intercept, 0, 0)
                shrinkage = 1
            total /= shrinkage
        if batch_t is ManyRows:
            for i in range(count):
                add_row(model, source, order, start + i, multipliers[i] / shrinkage)
        elif source_t is Sparse32 or source_t is Sparse64:
            add_row(model, source, order, start, total)
        else:
            pending = total

        start += count
        rate_sum += row_rate * count
        lazy_steps += 1
        if lazy_steps == kernel.lazy_interval or start == stop:
            apply_pending(model, pending)
            kernel.apply_lazy_updates(shrinkage, intercept, rate_sum, lazy_steps)
            shrinkage, pending, rate_sum, lazy_steps = 1, 0, 0, 0
    kernel.intercept = intercept
    kernel.eval_loss += loss
