"""Passes over the rows: columns less their fitted effects, and sums of columns by level."""
cimport cython
from libc.stdint cimport intptr_t
from libc.string cimport memcpy, memset

from fastreg._kernels.fixed_effects.panel cimport (
    BATCH, LANES, VECTORS, add_lanes, align_lanes, scatter_lanes,
)
from fastreg._kernels.moments cimport Accumulator
from fastreg._kernels.rows cimport (
    ROW_MULTIPLE, Block, DerivedRows, Rows, Span, get_address, make_span, pad_count,
)
from fastreg._kernels.simd cimport (
    WIDTH, prefetch, prefetch_l2, vec, vfma, vload, vload_pairs, vsplat, vstore, vunpack_even,
    vunpack_odd, vzero,
)

import numpy as np

cdef enum:
    HEIGHT = 64  # rows that are transposed at a time
    MAX_LINES = 512
    MIN_PREFETCHED_LEVELS = 512  # a smaller panel stays in the first-level cache

PANEL_WIDTH = LANES


cdef struct FactorTable:
    const Py_ssize_t* codes
    double* values
    Py_ssize_t panel_stride
    bint needs_prefetch


@cython.final
cdef class FactorTables:
    """Each factor's codes, with an array of shape (panels, levels, LANES) that they index.

    The rows of each level of ``grouped_factor`` are consecutive.
    """
    cdef object owners
    cdef FactorTable* items
    cdef Py_ssize_t count, n_rows, grouped_factor

    def __init__(self, codes, tables, Py_ssize_t grouped_factor=-1):
        self.grouped_factor = grouped_factor
        cdef const Py_ssize_t[::1] factor_codes
        cdef double[:, :, :] table
        cdef unsigned char[::1] memory = np.empty(len(codes) * sizeof(FactorTable) + 1, np.uint8)
        self.owners, self.items = (codes, tables, memory), <FactorTable*>&memory[0]
        self.count, self.n_rows = len(codes), len(codes[0]) if codes else 0
        cdef Py_ssize_t f
        for f in range(self.count):
            factor_codes, table = codes[f], tables[f]
            self.items[f].codes = &factor_codes[0] if self.n_rows else NULL
            self.items[f].values = &table[0, 0, 0]
            self.items[f].panel_stride = table.strides[0] // sizeof(double)
            self.items[f].needs_prefetch = table.shape[1] >= MIN_PREFETCHED_LEVELS

    cdef inline double* get_panel(self, Py_ssize_t f, Py_ssize_t panel) noexcept nogil:
        return self.items[f].values + panel * self.items[f].panel_stride

    cdef inline const Py_ssize_t* get_prefetched_codes(
        self, Py_ssize_t f, Py_ssize_t start
    ) noexcept nogil:
        """The codes of the rows that follow a block, or NULL if their levels need no prefetch."""
        if f == self.grouped_factor or not self.items[f].needs_prefetch:
            return NULL
        if start + 2 * HEIGHT > self.n_rows:
            return NULL
        return self.items[f].codes + start + HEIGHT

    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil:
        """Those of the codes that the span prefetches from."""
        cdef Py_ssize_t count = 0, f, line
        for f in range(0 if span.index else self.count):
            for line in range(min((span.count + LANES - 1) // LANES, capacity - count)):
                lines[count] = <const char*>(
                    self.items[f].codes + min(span.start + HEIGHT + line * LANES, self.n_rows - 1)
                )
                count += 1
        return count

    cdef inline void gather(self, Span span, Py_ssize_t panel, double* out) noexcept nogil:
        """Row i of out is the sum over the factors at row i of a span of at most HEIGHT rows."""
        cdef Py_ssize_t[HEIGHT] selected
        cdef const Py_ssize_t* codes
        cdef const Py_ssize_t* ahead = NULL
        cdef Py_ssize_t f, i
        for f in range(self.count):
            if span.index:
                codes = selected
                for i in range(span.count):
                    selected[i] = self.items[f].codes[span.index[i]]
            else:
                codes, ahead = self.items[f].codes + span.start, self.get_prefetched_codes(
                    f, span.start
                )
            if f:  # constant arguments specialize the loop
                gather_levels(self.get_panel(f, panel), codes, ahead, span.count, True, out)
            else:
                gather_levels(self.get_panel(f, panel), codes, ahead, span.count, False, out)

    cdef inline void scatter(self, Span span, Py_ssize_t panel, const double* rows) noexcept nogil:
        """Add row i to each factor's level at row i of a span without an index."""
        cdef Py_ssize_t count = span.count, f, i
        cdef const Py_ssize_t* codes
        cdef const Py_ssize_t* ahead
        cdef double* values
        for f in range(self.count):
            codes, values = self.items[f].codes + span.start, self.get_panel(f, panel)
            if f == self.grouped_factor:
                add_runs(values, codes, rows, count)
                continue
            ahead = self.get_prefetched_codes(f, span.start)
            for i in range(count if ahead else 0):
                prefetch(values + LANES * ahead[i])
            scatter_lanes(values, codes, rows, count)


cdef inline void add_runs(
    double* values, const Py_ssize_t* codes, const double* rows, Py_ssize_t count
) noexcept nogil:
    """``scatter_lanes`` where only the first level has earlier rows, without a branch or reload."""
    cdef vec[LANES] total
    cdef Py_ssize_t[BATCH] levels
    cdef double[HEIGHT] continues
    cdef Py_ssize_t first = 0, i, v
    continues[0] = 1
    for i in range(1, count):
        continues[i] = codes[i] == codes[i - 1]
    for v in range(VECTORS):
        total[v] = vload(values + LANES * codes[0] + v * WIDTH)
    while first + BATCH <= count:
        for i in range(BATCH):
            levels[i] = LANES * codes[first + i]
        for i in range(BATCH):
            for v in range(VECTORS):
                total[v] = vfma(
                    total[v], vsplat(continues[first + i]),
                    vload(rows + (first + i) * LANES + v * WIDTH),
                )
                vstore(values + levels[i] + v * WIDTH, total[v])
        first += BATCH
    scatter_lanes(values, codes + first, rows + first * LANES, count - first)


cdef inline void gather_levels(
    const double* values, const Py_ssize_t* codes, const Py_ssize_t* ahead, Py_ssize_t count,
    bint adds, double* out,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if ahead:
            prefetch(values + LANES * ahead[i])
        if adds:
            add_lanes(out + i * LANES, 1, values + LANES * codes[i])
        else:
            memcpy(out + i * LANES, values + LANES * codes[i], LANES * sizeof(double))


@cython.final
cdef class AbsorbedRows(DerivedRows):
    """(source − origin − effects)·mask, where mask is 0 or 1 for each column."""
    cdef FactorTables effects
    cdef const double[::1] origin, mask

    def __init__(
        self, Rows source, const double[::1] origin, const double[::1] mask, FactorTables effects
    ):
        DerivedRows.__init__(self, source)
        self.origin, self.mask, self.effects = origin, mask, effects

    cdef Py_ssize_t list_cache_lines(
        self, Span span, const char** lines, Py_ssize_t capacity
    ) noexcept nogil:
        cdef Py_ssize_t count = self.effects.list_cache_lines(span, lines, capacity)
        return count + self.source.list_cache_lines(span, lines + count, capacity - count)

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef double[(HEIGHT + 1) * LANES] memory
        cdef double* fitted = align_lanes(memory)
        cdef Py_ssize_t first = 0, count, panel, i, j
        cdef vec values
        self.source.pack(span, get_address(self.origin), NULL, out, ld)
        while first < span.count:
            count = min(<Py_ssize_t>HEIGHT, span.count - first)
            if count % ROW_MULTIPLE:
                memset(fitted, 0, HEIGHT * LANES * sizeof(double))
            for panel in range((self.n_columns + LANES - 1) // LANES):
                self.effects.gather(slice_span(span, first, count), panel, fitted)
                j = panel * LANES
                subtract_transposed(
                    fitted, pad_count(count), min(<Py_ssize_t>LANES, self.n_columns - j),
                    out + j * ld + first, ld,
                )
            first += count
        for j in range(self.n_columns):
            if scale != NULL or shift[j] != 0 or self.mask[j] == 0:
                i = 0
                while i < span.count:
                    values = vload(out + j * ld + i) * vsplat(self.mask[j]) - vsplat(shift[j])
                    vstore(out + j * ld + i, values * vload(scale + i) if scale else values)
                    i += WIDTH


cdef inline Span slice_span(Span span, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    span.start, span.count = span.start + first, count
    if span.index:
        span.index += first
    return span


cdef inline void subtract_transposed(
    const double* rows, Py_ssize_t count, Py_ssize_t n_columns, double* out, Py_ssize_t ld
) noexcept nogil:
    """out[j·ld + i] −= rows[i·LANES + j]."""
    cdef intptr_t[WIDTH] offsets
    cdef Py_ssize_t i, pair
    cdef double* left
    cdef vec even, odd
    for i in range(WIDTH):
        offsets[i] = i * LANES
    for pair in range((n_columns + 1) // 2):
        i, left = 0, out + 2 * pair * ld
        while i < count:
            even = vload_pairs(rows + i * LANES + 2 * pair, offsets)
            odd = vload_pairs(rows + i * LANES + 2 * pair, &offsets[1])
            vstore(left + i, vload(left + i) - vunpack_even(even, odd))
            if 2 * pair + 1 < n_columns:
                vstore(left + ld + i, vload(left + ld + i) - vunpack_odd(even, odd))
            i += WIDTH


@cython.final
cdef class LevelSums:
    """One thread's pass, which adds w·(x − shift) to the tables.

    It also sums the squares and, with ``has_products``, the cross-products as ``Accumulator`` does.
    """
    cdef Rows rows
    cdef const double[::1] shift
    cdef FactorTables sums
    cdef Accumulator accumulator
    cdef Block block
    cdef double[::1] lane_squares
    # The next block's cache lines, which are prefetched a few at a time.
    cdef (const char*)[MAX_LINES] lines
    cdef Py_ssize_t line_count, fetched_count

    def __init__(self, Rows rows, const double[::1] shift, FactorTables sums, bint has_products):
        self.rows, self.shift, self.sums = rows, shift, sums
        self.lane_squares = np.zeros(pad_count(rows.n_columns))
        if has_products:
            self.accumulator = Accumulator(rows, shift)
            self.block = self.accumulator.block
        else:
            self.block = Block(rows.n_columns + 1 + rows.n_scratch, HEIGHT, left_padding=1)

    def add(
        self, const double[::1] weights, Py_ssize_t start, Py_ssize_t stop, double[:, ::1] out
    ):
        """Add rows start to stop. If ``out`` is given, row j receives one of the last columns."""
        cdef Py_ssize_t width = self.rows.n_columns, ld = self.block.ld, i, j
        cdef Py_ssize_t n_copied = 0 if out is None else out.shape[0]
        cdef const double* w = get_address(weights)
        cdef const double* sqrt_weights = self.block.values + width * ld if w else NULL
        cdef const double* column
        cdef bint has_products = self.accumulator is not None
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, self.block.height)
                self.block.fill_weighted(self.rows, span, get_address(self.shift), w)
                start += span.count
                for j in range(n_copied):
                    column = self.block.values + (width - n_copied + j) * ld
                    memcpy(&out[j, span.start], column, span.count * sizeof(double))
                    for i in range(span.count if w else 0):
                        out[j, span.start + i] /= sqrt_weights[i]
                self.add_block(span, stop, sqrt_weights)
                if has_products:
                    self.accumulator.add_block(span.count, make_span(NULL, 0, 0, 0))

    def add_scores(
        self, const double[::1] weights, Py_ssize_t start, Py_ssize_t stop,
        const double[::1] combination,
    ):
        """``add`` with the weights w·(x − shift) @ combination, which may be negative."""
        cdef Py_ssize_t width = self.rows.n_columns, ld = self.block.ld, i, j
        cdef const double* w = get_address(weights)
        cdef double* values = self.block.values
        cdef double* factors = values + width * ld
        cdef vec total
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, self.block.height)
                self.block.fill(self.rows, span, get_address(self.shift), NULL)
                i = 0
                while i < span.count:
                    total = vzero()
                    for j in range(width):
                        total = vfma(vload(values + j * ld + i), vsplat(combination[j]), total)
                    vstore(factors + i, total)
                    i += WIDTH
                for i in range(span.count if w else 0):
                    factors[i] *= w[start + i]
                self.add_block(span, stop, factors)
                start += span.count

    cdef void add_block(self, Span span, Py_ssize_t stop, const double* factors) noexcept nogil:
        """Add the block's rows to the tables, times ``factors`` unless that is NULL."""
        cdef Span following = make_span(NULL, span.start + span.count, stop, self.block.height)
        cdef Py_ssize_t panel, first
        self.fetched_count = 0
        self.line_count = self.rows.list_cache_lines(following, self.lines, MAX_LINES)
        self.line_count += self.sums.list_cache_lines(
            following, &self.lines[self.line_count], MAX_LINES - self.line_count
        )
        for panel in range((self.rows.n_columns + LANES - 1) // LANES):
            first = 0
            while first < span.count:
                self.add_panel(span, panel, first, factors)
                first += HEIGHT

    cdef inline void add_panel(
        self, Span span, Py_ssize_t panel, Py_ssize_t first, const double* factors
    ) noexcept nogil:
        cdef double[(HEIGHT + 1) * LANES] memory
        cdef double* rows = align_lanes(memory)
        cdef Py_ssize_t count = min(<Py_ssize_t>HEIGHT, span.count - first), i, j, v, column
        cdef const double* values = self.block.values + first
        cdef intptr_t[WIDTH] offsets
        cdef double* squares
        cdef Py_ssize_t line = self.fetched_count, line_count = self.line_count
        cdef Py_ssize_t lines_per_step = 1 + 2 * WIDTH * line_count // (
            self.lane_squares.shape[0] * span.count
        )
        cdef vec even, odd, upper, lower, upper_squares, lower_squares
        for v in range(VECTORS):
            for j in range(WIDTH):  # the block has a column of zeros before its first
                column = panel * LANES + v * WIDTH + j
                offsets[j] = (column if column < self.rows.n_columns else -1) * self.block.ld
            i, upper_squares, lower_squares = 0, vzero(), vzero()
            while i < count:
                for _ in range(min(lines_per_step, line_count - line)):
                    prefetch_l2(self.lines[line])
                    line += 1
                even, odd = vload_pairs(values + i, offsets), vload_pairs(values + i, &offsets[1])
                upper, lower = vunpack_even(even, odd), vunpack_odd(even, odd)
                upper_squares = vfma(upper, upper, upper_squares)
                lower_squares = vfma(lower, lower, lower_squares)
                if factors:
                    upper = upper * vsplat(factors[first + i])
                    lower = lower * vsplat(factors[first + i + 1])
                vstore(rows + i * LANES + v * WIDTH, upper)
                vstore(rows + (i + 1) * LANES + v * WIDTH, lower)
                i += 2
            squares = &self.lane_squares[panel * LANES + v * WIDTH]
            vstore(squares, vload(squares) + (upper_squares + lower_squares))
        self.fetched_count = line
        self.sums.scatter(slice_span(span, first, count), panel, rows)

    @property
    def squares(self):
        """Σ w·(x − shift)² in each lane."""
        return np.asarray(self.lane_squares)

    @property
    def products(self):
        return self.accumulator.products
