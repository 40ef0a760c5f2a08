"""The multinomial loss log Σ exp η_k − η_y, with its gradient and Hessian in the coefficients.

y holds class indices. For a row of weight w and probabilities p, the scores are w·(e_y − p). The
Hessian in η is Σ w·p_k·p_l·(e_k − e_l)·(e_k − e_l)ᵀ over the pairs of classes k < l, a form in
which nothing cancels.
"""
cimport cython

from fastreg._kernels.logarithm cimport vlog1p
from fastreg._kernels.rows cimport (
    MAX_BLOCK_ROWS, Block, DerivedRows, Rows, Span, get_address, make_span, pad_count, scale_rows,
)
from fastreg._kernels.simd cimport (
    WIDTH, madd, prefetch_l2, vabs, vec, vexp, vfma, vif_less, vload, vmax, vsplat, vsqrt, vstore,
    vsum, vzero,
)
from fastreg._kernels.tile cimport MAX_TILE_ROWS, TILE_COLUMNS, TILE_ROWS, add_tile

import numpy as np

cdef enum:
    UNROLL = 4  # vectors of rows whose predictors are summed at once
    PAIR_PANEL = 48  # pairs of classes whose weights stay in the cache
    MAX_PREFETCHED_LINES = 1024


cdef double evaluate_block(
    const double[:] y, const double[::1] sample_weights, Span span, Py_ssize_t n_classes,
    double* values, double* scores, Py_ssize_t ld,
) noexcept nogil:
    """Replace values, a column of η for each class, by probabilities. Returns the total loss.

    Their padding must be finite, and receives scores of zero.
    """
    cdef double[MAX_BLOCK_ROWS] targets, weights
    cdef vec target, weight, largest, eta, own_eta, odds, own_odds, other_odds, distance, excess
    cdef vec inverse, loss = vzero(), zero = vzero(), half = vsplat(0.5), one = vsplat(1.0)
    cdef Py_ssize_t i, k
    cdef double bound, exponent
    for i in range(span.count):
        targets[i] = y[span.start + i]
        weights[i] = 1 if sample_weights is None else sample_weights[span.start + i]
    for i in range(span.count, pad_count(span.count)):
        targets[i] = weights[i] = 0
    i = 0
    while i < pad_count(span.count):
        target, weight, largest = vload(targets + i), vload(weights + i), vload(values + i)
        for k in range(1, n_classes):
            largest = vmax(largest, vload(values + k * ld + i))
        own_eta = own_odds = other_odds = zero
        for k in range(n_classes):
            eta, distance = vload(values + k * ld + i) - largest, vabs(target - vsplat(k))
            odds = vexp(eta)
            vstore(values + k * ld + i, odds)
            own_eta = vif_less(distance, half, eta, own_eta)
            own_odds = vif_less(distance, half, odds, own_odds)
            other_odds = other_odds + vif_less(distance, half, zero, odds)
        inverse = one / (own_odds + other_odds)
        for k in range(n_classes):
            odds, distance = vload(values + k * ld + i), vabs(target - vsplat(k))
            vstore(values + k * ld + i, odds * inverse)
            odds = vif_less(distance, half, other_odds, zero - odds)
            vstore(scores + k * ld + i, odds * (inverse * weight))
        # Square roots bring 1 + excess, which is at most n_classes, into the range of vlog1p.
        excess, bound, exponent = (own_odds - one) + other_odds, 2, 1
        while bound < n_classes:
            excess = excess / (one + vsqrt(one + excess))
            bound, exponent = bound * bound, 2 * exponent
        loss = vfma(weight, vsplat(exponent) * vlog1p(excess) - own_eta, loss)
        i += WIDTH
    return vsum(loss)


cdef void store_rows(
    const double* columns, Py_ssize_t ld, Span span, double[:, ::1] out
) noexcept nogil:
    cdef Py_ssize_t i, k, n_classes = out.shape[1]
    cdef double* row
    for i in range(span.count):
        row = &out[span.start + i, 0]
        for k in range(n_classes):
            row[k] = columns[k * ld + i]


def write_scores(
    const double[:] y, const double[::1] weights, double[:, ::1] values,
    double[:, ::1] probabilities, Py_ssize_t start, Py_ssize_t stop,
):
    """Replace values, the predictors, by scores. Returns the loss. probabilities may be None."""
    cdef Py_ssize_t n_classes = values.shape[1], i, k
    cdef Block block = Block(2 * n_classes, min(64, stop - start))
    cdef double* scores = block.values + n_classes * block.ld
    cdef double loss = 0
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            for k in range(n_classes):
                for i in range(span.count):
                    block.values[k * block.ld + i] = values[start + i, k]
                for i in range(span.count, pad_count(span.count)):
                    block.values[k * block.ld + i] = 0
            loss += evaluate_block(y, weights, span, n_classes, block.values, scores, block.ld)
            store_rows(scores, block.ld, span, values)
            if probabilities is not None:
                store_rows(block.values, block.ld, span, probabilities)
            start += span.count
    return loss


cdef inline void predict_tile(
    const double* block, Py_ssize_t ld, Py_ssize_t count, Py_ssize_t n_columns,
    const double* coef, Py_ssize_t ld_coef, Py_ssize_t n_classes, double* eta,
) noexcept nogil:
    """Write the predictors of n_classes, a constant of at most MAX_TILE_ROWS."""
    cdef vec[MAX_TILE_ROWS][UNROLL] sums
    cdef vec[UNROLL] operands
    cdef vec factor
    cdef Py_ssize_t[UNROLL] starts
    cdef Py_ssize_t i = 0, j, k, a
    while i < count:
        for a in range(UNROLL):
            starts[a] = min(i + a * WIDTH, count - WIDTH)
            for k in range(n_classes):
                sums[k][a] = vzero()
        for j in range(n_columns):
            for a in range(UNROLL):
                operands[a] = vload(block + j * ld + starts[a])
            for k in range(n_classes):
                factor = vsplat(coef[j * ld_coef + k])
                for a in range(UNROLL):
                    sums[k][a] = vfma(operands[a], factor, sums[k][a])
        for k in range(n_classes):
            for a in range(UNROLL):
                vstore(eta + k * ld + starts[a], sums[k][a])
        i += UNROLL * WIDTH


cdef void add_stripe(
    const double* left, Py_ssize_t n_left, const double* right, Py_ssize_t ld, Py_ssize_t count,
    double* sums, Py_ssize_t ld_sums,
) noexcept nogil:
    """Add the products of n_left columns, and perhaps one more, with TILE_COLUMNS others."""
    cdef const double* left_columns[MAX_TILE_ROWS]
    cdef const double* right_columns[TILE_COLUMNS]
    cdef Py_ssize_t first = 0, a
    for a in range(TILE_COLUMNS):
        right_columns[a] = right + a * ld
    while first < n_left:
        for a in range(TILE_ROWS):
            left_columns[a] = left + (first + a) * ld
        if n_left - first >= TILE_ROWS:
            add_tile(left_columns, TILE_ROWS, right_columns, TILE_COLUMNS, 0, count, sums, ld_sums)
            first, sums = first + TILE_ROWS, sums + TILE_ROWS * ld_sums
        else:
            add_tile(left_columns, 2, right_columns, TILE_COLUMNS, 0, count, sums, ld_sums)
            first, sums = first + 2, sums + 2 * ld_sums


cdef void predict_block(
    const double* block, Py_ssize_t ld, Py_ssize_t count, const double[:, ::1] parameters,
    double* eta,
) noexcept nogil:
    """eta = block·parameters. The last column of both eta and parameters is padding."""
    cdef Py_ssize_t size = parameters.shape[0], width = parameters.shape[1], k = 0
    while k < width - 1:
        if width - 1 - k >= TILE_ROWS:
            predict_tile(block, ld, count, size, &parameters[0, k], width, TILE_ROWS, eta + k * ld)
            k += TILE_ROWS
        else:
            predict_tile(block, ld, count, size, &parameters[0, k], width, 2, eta + k * ld)
            k += 2


cdef void add_gradients(
    Rows rows, Block block, Py_ssize_t count, const double* scores, double[:, ::1] sums,
    Py_ssize_t next_start, Py_ssize_t stop,
) noexcept nogil:
    """sums += scoresᵀ·block, while the next rows are prefetched. Its last row is padding."""
    cdef const char* lines[MAX_PREFETCHED_LINES]
    cdef Py_ssize_t n_stripes = rows.n_columns // TILE_COLUMNS + 1, j, line
    cdef Py_ssize_t n_lines = rows.list_cache_lines(
        make_span(NULL, next_start, stop, block.height), lines, MAX_PREFETCHED_LINES
    )
    for j in range(n_stripes):
        for line in range(j * n_lines // n_stripes, (j + 1) * n_lines // n_stripes):
            prefetch_l2(lines[line])
        add_stripe(
            scores, sums.shape[0] - 1, block.values + j * TILE_COLUMNS * block.ld, block.ld, count,
            &sums[0, j * TILE_COLUMNS], sums.shape[1],
        )


def sum_loss_gradient(
    Rows rows, const double[:] y, const double[::1] weights, const double[::1] shift,
    const double[:, :] coef, const double[:] intercept, double[:, ::1] probabilities,
    Py_ssize_t start, Py_ssize_t stop,
):
    """The loss at intercept + (x − shift)·coef, and its negative gradient in [coef; intercept].

    Memory is read once. probabilities may be None.
    """
    cdef Py_ssize_t p = rows.n_columns, n_classes = coef.shape[1], count, j, k
    cdef Py_ssize_t height = min(128 if p < 400 else 64, stop - start)
    cdef Block block = Block(p + TILE_COLUMNS + rows.n_scratch, height)
    cdef Block outputs = Block(2 * n_classes + 2, height)
    cdef double[:, ::1] parameters = np.zeros((p + 1, n_classes + 1))
    result = np.zeros((n_classes + 1, p + TILE_COLUMNS))
    cdef double[:, ::1] sums = result
    cdef Py_ssize_t ld = block.ld
    cdef double* eta = outputs.values
    cdef double* scores = eta + (n_classes + 1) * ld
    cdef double loss = 0
    cdef Span span
    with nogil:
        for j in range(p + 1):
            for k in range(n_classes):
                parameters[j, k] = coef[j, k] if j < p else intercept[k]
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            count = pad_count(span.count)
            block.fill_weighted(rows, span, get_address(shift), NULL)
            predict_block(block.values, ld, count, parameters, eta)
            loss += evaluate_block(y, weights, span, n_classes, eta, scores, ld)
            if probabilities is not None:
                store_rows(eta, ld, span, probabilities)
            start += span.count
            add_gradients(rows, block, count, scores, sums, start, stop)
    return loss, np.ascontiguousarray(result[:n_classes, :p + 1].T)


cdef void multiply_pairs(
    const double* columns, Py_ssize_t ld, Py_ssize_t count, Py_ssize_t n_columns,
    Py_ssize_t gap, Py_ssize_t* pair, Py_ssize_t n_pairs, double* out,
) noexcept nogil:
    """Write the products of the next n_pairs pairs of columns (a, b ≥ a + gap). Advances pair."""
    cdef const double* left
    cdef const double* right
    cdef Py_ssize_t i
    for _ in range(n_pairs):
        left, right, i = columns + pair[0] * ld, columns + pair[1] * ld, 0
        while i < count:
            vstore(out + i, vload(left + i) * vload(right + i))
            i += WIDTH
        out += ld
        pair[1] += 1
        if pair[1] == n_columns:
            pair[0] += 1
            pair[1] = pair[0] + gap


def allocate_pair_sums(Py_ssize_t n_classes, Py_ssize_t n_columns):
    """Zeros for ``add_pair_products``, with room for the tiles that extend past the last sums."""
    cdef Py_ssize_t n_products = (n_columns + 1) * (n_columns + 2) // 2
    return np.zeros((n_classes * (n_classes - 1) // 2 + 1, n_products + TILE_COLUMNS))


def add_pair_products(
    Rows rows, const double[::1] shift, Rows probabilities, const double[::1] weights,
    double[:, ::1] sums, Py_ssize_t start, Py_ssize_t stop,
):
    """Add the upper triangle of Σ w·p_k·p_l·z·zᵀ, with z = [x − shift, 1], for each pair k < l.

    That is one matrix product, of the products of probabilities with the products of columns.
    """
    cdef Py_ssize_t size = rows.n_columns + 1, n_classes = probabilities.n_columns, count
    cdef Py_ssize_t n_pairs = sums.shape[0] - 1, n_products = size * (size + 1) // 2
    cdef Py_ssize_t height = min(256, stop - start), panel, n_left, stripe
    cdef Block block = Block(size + rows.n_scratch, height), factors = Block(n_classes + 1, height)
    cdef Block left = Block(min(n_pairs, <Py_ssize_t>PAIR_PANEL) + 1, height)
    cdef Block right = Block(TILE_COLUMNS, height)
    cdef double[::1] zeros = np.zeros(n_classes)
    cdef Py_ssize_t[2] classes, columns
    cdef Py_ssize_t ld = block.ld
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            count, classes[0], classes[1] = pad_count(span.count), 0, 1
            block.fill_weighted(rows, span, get_address(shift), NULL)
            factors.fill_weighted(probabilities, span, &zeros[0], get_address(weights))
            for panel in range((n_pairs + PAIR_PANEL - 1) // PAIR_PANEL):
                n_left = min(n_pairs - panel * PAIR_PANEL, <Py_ssize_t>PAIR_PANEL)
                multiply_pairs(
                    factors.values, ld, count, n_classes, 1, classes, n_left, left.values
                )
                columns[0] = columns[1] = stripe = 0
                while stripe < n_products:
                    multiply_pairs(
                        block.values, ld, count, size, 0, columns,
                        min(n_products - stripe, <Py_ssize_t>TILE_COLUMNS), right.values,
                    )
                    add_stripe(
                        left.values, n_left, right.values, ld, count,
                        &sums[panel * PAIR_PANEL, stripe], sums.shape[1],
                    )
                    stripe += TILE_COLUMNS
            start += span.count


def assemble_hessian(const double[:, ::1] sums, Py_ssize_t n_classes, Py_ssize_t size):
    """The Hessian from the sums of ``add_pair_products``, with axes class, z, class, z."""
    result = np.zeros((n_classes, size, n_classes, size))
    cdef double[:, :, :, ::1] hessian = result
    cdef double[:, ::1] square = np.empty((size, size))
    cdef Py_ssize_t pair = 0, first, second, a, b, entry
    with nogil:
        for first in range(n_classes):
            for second in range(first + 1, n_classes):
                entry = 0
                for a in range(size):
                    for b in range(a, size):
                        square[a, b] = square[b, a] = sums[pair, entry]
                        entry += 1
                for a in range(size):
                    for b in range(size):
                        hessian[first, a, second, b] = hessian[second, a, first, b] = -square[a, b]
                        hessian[first, a, first, b] += square[a, b]
                        hessian[second, a, second, b] += square[a, b]
                pair += 1
    return result


def multiply_row_hessians(
    const double[:, ::1] probabilities, const double[::1] weights, double[:, ::1] values,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Replace each row v of values by w·(diag p − p·pᵀ)·v."""
    cdef Py_ssize_t n_classes = values.shape[1], i, k
    cdef const double* row
    cdef double* out
    cdef double mean, weight
    with nogil:
        for i in range(start, stop):
            row, out, mean = &probabilities[i, 0], &values[i, 0], 0
            weight = 1 if weights is None else weights[i]
            for k in range(n_classes):
                mean = madd(row[k], out[k], mean)
            for k in range(n_classes):
                out[k] = weight * row[k] * (out[k] - mean)


@cython.final
cdef class KroneckerRows(DerivedRows):
    """Rows f ⊗ z, where a row of the source less origin is [f, z], and f has n_factors entries."""
    cdef const double[::1] origin
    cdef Py_ssize_t n_factors

    def __init__(self, Rows source, const double[::1] origin, Py_ssize_t n_factors):
        DerivedRows.__init__(self, source)
        self.origin, self.n_factors = origin, n_factors
        self.n_columns = n_factors * (source.n_columns - n_factors)
        self.n_scratch += source.n_columns

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef double* parts = out + self.n_columns * ld
        cdef Py_ssize_t i, j, k, column = 0
        self.source.pack(span, &self.origin[0], NULL, parts, ld)
        for k in range(self.n_factors):
            for j in range(self.n_factors, self.source.n_columns):
                for i in range(span.count):
                    out[column * ld + i] = parts[k * ld + i] * parts[j * ld + i] - shift[column]
                column += 1
        scale_rows(out, ld, span.count, self.n_columns, scale)
