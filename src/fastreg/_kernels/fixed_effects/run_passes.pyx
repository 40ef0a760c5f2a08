"""Passes over rows whose primary levels are consecutive runs, which are demeaned in the cache."""
cimport cython
from libc.stdint cimport int32_t, intptr_t

from fastreg._kernels.fixed_effects.panel cimport BATCH, LANES, VECTORS, add_lanes, align_lanes
from fastreg._kernels.rows cimport Block, Rows, get_address, make_span, pad_count
from fastreg._kernels.simd cimport (
    WIDTH, prefetch_l2, vec, vfma, vload, vload_pairs, vsplat, vstore, vsum, vunpack_even,
    vunpack_odd, vzero,
)

import numpy as np

cdef enum:
    HEIGHT = 64  # a block has the whole runs that fit in this many rows, or one longer run
    MAX_PANELS = 6
    MAX_VECTORS = MAX_PANELS * LANES // 2
    MAX_LINES = 512

MAX_COLUMNS = MAX_PANELS * LANES


@cython.final
cdef class RunPass:
    """One thread's pass over z = x − shift. Run g has the rows from starts[g] to starts[g + 1].

    ``codes`` has each row's secondary levels, which index ``table``: (panels, levels, LANES).
    """
    cdef Rows rows
    cdef const double[::1] shift, weights
    cdef const int32_t[::1] starts
    cdef const int32_t[:, ::1] codes
    cdef double[:, :, ::1] table
    cdef double* subtracted  # NULL, or effects with the shape of the table
    cdef double* means
    cdef const int32_t* levels
    cdef Py_ssize_t means_stride
    cdef Block block
    cdef intptr_t[::1] offsets
    cdef object memory
    cdef double* values  # the block in row-major order, with panels·LANES values in a row
    cdef (const char*)[MAX_LINES] lines
    cdef Py_ssize_t line_count, fetched_count

    def __init__(self, Rows rows, shift, weights, starts, codes, table, Py_ssize_t max_run_length):
        self.rows, self.shift, self.weights = rows, shift, weights
        self.starts, self.codes, self.table = starts, codes, table
        self.block = Block(rows.n_columns + rows.n_scratch, HEIGHT, left_padding=1)
        columns = np.arange(len(table) * LANES)  # the padding reads the block's column of zeros
        self.offsets = np.where(columns < rows.n_columns, columns, -1) * self.block.ld
        self.memory = np.zeros(len(columns) * (max_run_length + HEIGHT) + LANES)
        cdef double[::1] memory = self.memory
        self.values = align_lanes(&memory[0])

    def add_moments(
        self, const double[:, :, ::1] effects, const int32_t[::1] levels, double[:, :, ::1] means,
        double[:, ::1] products, double[:, ::1] between, Py_ssize_t start, Py_ssize_t stop,
    ):
        """For the runs from start to stop, with d = z less any ``effects`` and their mean m.

        Adds w·d to the table, w·d·dᵀ to the lower triangle of ``products``, and w·m and w·m² to
        the two rows of ``between``. If there are ``means``, their level levels[g] receives m.
        """
        cdef const double* weights = get_address(self.weights)
        cdef Py_ssize_t panel_count = self.table.shape[0]
        self.subtracted = NULL if effects is None else <double*>&effects[0, 0, 0]
        self.levels, self.means = &levels[0], NULL if means is None else &means[0, 0, 0]
        self.means_stride = 0 if means is None else means.shape[1] * LANES
        with nogil:  # constant arguments specialize the loops
            if panel_count == 1 and not weights:
                sum_moments(self, 1, NULL, &products[0, 0], &between[0, 0], start, stop)
            elif panel_count == 1:
                sum_moments(self, 1, weights, &products[0, 0], &between[0, 0], start, stop)
            elif panel_count == 2 and not weights:
                sum_moments(self, 2, NULL, &products[0, 0], &between[0, 0], start, stop)
            else:
                sum_moments(
                    self, panel_count, weights, &products[0, 0], &between[0, 0], start, stop
                )

    def add_scores(
        self, const double[:, ::1] combinations, const int32_t[::1] levels, double[:, ::1] effects,
        double[:, :, ::1] products, Py_ssize_t start, Py_ssize_t stop,
    ):
        """For the runs from start to stop, with d = z less the table's effects and their mean m.

        Sets effects[levels[g], k] = m @ combinations[k]. Adds s·sᵀ to the lower triangle of each
        products[k], where s is the run's sum of w·d·(d @ combinations[k]).
        """
        cdef const double* weights = get_address(self.weights)
        cdef Py_ssize_t panel_count = self.table.shape[0], score_count = products.shape[0]
        cdef double[::1] memory = np.zeros(score_count * HEIGHT * panel_count * LANES + LANES)
        self.subtracted = &self.table[0, 0, 0]
        cdef Scoring scoring = Scoring(
            &combinations[0, 0], combinations.shape[0], &levels[0], &effects[0, 0],
            &products[0, 0, 0], score_count, align_lanes(&memory[0]),
        )
        with nogil:
            if panel_count == 1 and not weights:
                sum_scores(self, 1, NULL, scoring, start, stop)
            elif panel_count == 2 and not weights:
                sum_scores(self, 2, NULL, scoring, start, stop)
            else:
                sum_scores(self, panel_count, weights, scoring, start, stop)

    cdef Py_ssize_t load_block(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Fill ``values`` with some runs from start. Returns the run that follows them."""
        cdef const int32_t* starts = &self.starts[0]
        cdef const intptr_t* offsets = &self.offsets[0]
        cdef Py_ssize_t end = start + 1, width = self.offsets.shape[0], row = starts[start], i, j
        cdef Py_ssize_t count
        cdef const double* columns = self.block.values
        cdef double* out = self.values
        cdef vec even, odd
        while end < stop and starts[end + 1] - row <= HEIGHT:
            end += 1
        while row < starts[end]:
            count = min(<Py_ssize_t>HEIGHT, pad_count(starts[end] - row))  # whole vectors are fast
            self.block.fill(
                self.rows, make_span(NULL, row, self.rows.n_rows, count), &self.shift[0], NULL
            )
            row += count
            self.fetched_count = 0
            self.line_count = self.rows.list_cache_lines(
                make_span(NULL, row, self.rows.n_rows, HEIGHT), self.lines, MAX_LINES
            )
            j = 0
            while j < width:
                i = 0
                while i < count:
                    even = vload_pairs(columns + i, offsets + j)
                    odd = vload_pairs(columns + i, offsets + j + 1)
                    vstore(out + i * width + j, vunpack_even(even, odd))
                    vstore(out + (i + 1) * width + j, vunpack_odd(even, odd))
                    i += 2
                j += WIDTH
            out += count * width
        return end

    cdef inline void prefetch_lines(self, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t first = self.fetched_count, line
        self.fetched_count = min(first + count, self.line_count)
        for line in range(first, self.fetched_count):
            prefetch_l2(self.lines[line])


cdef struct Scoring:
    const double* combinations
    Py_ssize_t combination_count
    const int32_t* levels
    double* effects
    double* products
    Py_ssize_t score_count
    double* scores  # for each score, a row for each run of the block


cdef inline double compute_mean(
    RunPass state, const double* values, Py_ssize_t width, const double* weights, Py_ssize_t count,
    vec* mean,
) noexcept nogil:
    """Returns the total weight of the ``count`` rows."""
    cdef double total = 0 if weights else count
    cdef Py_ssize_t i, v
    for v in range(width // WIDTH):
        mean[v] = vzero()
    state.prefetch_lines(count * width // LANES)
    for i in range(count):
        if weights:
            total += weights[i]
        for v in range(width // WIDTH):
            mean[v] = vfma(
                vsplat(weights[i] if weights else 1), vload(values + i * width + v * WIDTH), mean[v]
            )
    for v in range(width // WIDTH):
        mean[v] = mean[v] * vsplat(1 / total)
    return total


cdef inline void add_outer_tile(
    const double* left, const double* right, Py_ssize_t right_count, Py_ssize_t width,
    const double* weights, Py_ssize_t count, double* products,
) noexcept nogil:
    """The products of a vector of columns with ``right_count`` columns, summed in registers."""
    cdef vec[LANES] sums
    cdef vec values
    cdef Py_ssize_t i, j
    for j in range(right_count):
        sums[j] = vzero()
    for i in range(count):
        values = vload(left) * vsplat(weights[i]) if weights else vload(left)
        for j in range(right_count):
            sums[j] = vfma(values, vsplat(right[j]), sums[j])
        left += width
        right += width
    for j in range(right_count):
        vstore(products + j * width, vload(products + j * width) + sums[j])


cdef inline void add_outer_products(
    const double* values, Py_ssize_t width, Py_ssize_t column_count, const double* weights,
    Py_ssize_t count, double* products,
) noexcept nogil:
    """products += Σ w·row·rowᵀ, in the lower triangle of the first ``column_count`` columns."""
    cdef Py_ssize_t a = 0, b
    cdef double* out
    while a < column_count:
        b = a // LANES * LANES
        while b < column_count:
            out = products + b * width + a
            if 2 * (column_count - b) > LANES:
                add_outer_tile(values + a, values + b, LANES, width, weights, count, out)
            else:
                add_outer_tile(values + a, values + b, LANES // 2, width, weights, count, out)
            b += LANES
        a += WIDTH


cdef inline void exchange_with_table(
    RunPass state, Py_ssize_t panel_count, const double* weights, Py_ssize_t first,
    Py_ssize_t count, bint scatters,
) noexcept nogil:
    """Add the block's weighted rows to their levels, or else subtract the levels from the rows."""
    cdef Py_ssize_t factor_count = state.codes.shape[1], f, i, panel, done
    cdef double weight
    cdef double* row
    cdef Py_ssize_t panel_stride = state.table.shape[1] * LANES
    cdef const int32_t* codes
    cdef double* values = state.values
    cdef double* table
    cdef Py_ssize_t[BATCH] batch
    for f in range(factor_count):
        codes, done = &state.codes[first, f], 0
        table = &state.table[0, 0, 0] if scatters else state.subtracted
        while done < count:
            for i in range(BATCH):
                batch[i] = <Py_ssize_t>LANES * codes[min(done + i, count - 1) * factor_count]
            for i in range(BATCH):
                if done + i < count:
                    weight = weights[done + i] if weights else 1
                    for panel in range(panel_count):
                        row = values + ((done + i) * panel_count + panel) * LANES
                        if scatters:
                            add_lanes(table + batch[i] + panel * panel_stride, weight, row)
                        else:
                            add_lanes(row, -1, table + batch[i] + panel * panel_stride)
            done += BATCH


cdef inline void sum_moments(
    RunPass state, Py_ssize_t panel_count, const double* weights, double* products,
    double* between, Py_ssize_t start, Py_ssize_t stop,
) noexcept nogil:
    cdef const int32_t* starts = &state.starts[0]
    cdef Py_ssize_t width = panel_count * LANES, end, first, count, g, i, j, v
    cdef vec[MAX_VECTORS] mean
    cdef vec total
    cdef double* values
    cdef double* level
    while start < stop:
        end, first = state.load_block(start, stop), starts[start]
        if state.subtracted:
            exchange_with_table(state, panel_count, NULL, first, starts[end] - first, False)
        for g in range(start, end):
            values, count = state.values + (starts[g] - first) * width, starts[g + 1] - starts[g]
            total = vsplat(compute_mean(
                state, values, width, weights + starts[g] if weights else NULL, count, mean
            ))
            for i in range(count):
                for v in range(panel_count * VECTORS):
                    j = i * width + v * WIDTH
                    vstore(values + j, vload(values + j) - mean[v])
            for v in range(panel_count * VECTORS):
                j = v * WIDTH
                if state.means:
                    level = state.means + <Py_ssize_t>LANES * state.levels[g]
                    vstore(level + j // LANES * state.means_stride + j % LANES, mean[v])
                vstore(between + j, vfma(total, mean[v], vload(between + j)))
                j += width
                vstore(between + j, vfma(total * mean[v], mean[v], vload(between + j)))
        count, start = starts[end] - first, end
        exchange_with_table(
            state, panel_count, weights + first if weights else NULL, first, count, True
        )
        add_outer_products(
            state.values, width, state.rows.n_columns, weights + first if weights else NULL, count,
            products,
        )


cdef inline double dot_row(
    const vec* row, const double* combination, Py_ssize_t width
) noexcept nogil:
    cdef vec total = row[0] * vload(combination)
    cdef Py_ssize_t v
    for v in range(1, width // WIDTH):
        total = vfma(row[v], vload(combination + v * WIDTH), total)
    return vsum(total)


cdef inline void sum_scores(
    RunPass state, Py_ssize_t panel_count, const double* weights, Scoring scoring,
    Py_ssize_t start, Py_ssize_t stop,
) noexcept nogil:
    cdef const int32_t* starts = &state.starts[0]
    cdef Py_ssize_t width = panel_count * LANES, end, first, count, g, i, k, v
    cdef vec[MAX_VECTORS] mean, deviation, score
    cdef const double* values
    cdef double* out
    cdef double residual
    while start < stop:
        end, first = state.load_block(start, stop), starts[start]
        exchange_with_table(state, panel_count, NULL, first, starts[end] - first, False)
        for g in range(start, end):
            values, count = state.values + (starts[g] - first) * width, starts[g + 1] - starts[g]
            compute_mean(
                state, values, width, weights + starts[g] if weights else NULL, count, mean
            )
            out = scoring.effects + scoring.levels[g] * scoring.combination_count
            for k in range(scoring.combination_count):
                out[k] = dot_row(mean, scoring.combinations + k * width, width)
            for k in range(scoring.score_count):
                for v in range(panel_count * VECTORS):
                    score[v] = vzero()
                for i in range(count):
                    for v in range(panel_count * VECTORS):
                        deviation[v] = vload(values + i * width + v * WIDTH) - mean[v]
                    residual = dot_row(deviation, scoring.combinations + k * width, width)
                    if weights:
                        residual *= weights[starts[g] + i]
                    for v in range(panel_count * VECTORS):
                        score[v] = vfma(vsplat(residual), deviation[v], score[v])
                out = scoring.scores + (k * HEIGHT + g - start) * width
                for v in range(panel_count * VECTORS):
                    vstore(out + v * WIDTH, score[v])
        for k in range(scoring.score_count):
            add_outer_products(
                scoring.scores + k * HEIGHT * width, width, state.rows.n_columns, NULL,
                end - start, scoring.products + k * width * width,
            )
        start = end
