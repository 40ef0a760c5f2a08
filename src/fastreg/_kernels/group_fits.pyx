"""A least-squares fit for each group and target, from sums about the group's first row.

Fit f is that of group f // k and target f % k. Results are in the layout of ``FitArrays``.
"""
cimport cython
from libc.math cimport NAN, isnan, sqrt
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from fastreg._kernels.extended_moments cimport (
    Extended, add, add_extended_row, count_extended_values, extend, get_triangle_size,
    merge_extended,
)
from fastreg._kernels.lane_solver cimport (
    COEF, DETERMINED, INTERCEPT, MEANS, NOT_FINITE, ROW_COUNT, TOTAL_WEIGHT, LaneSolver,
)
from fastreg._kernels.rows cimport Block, Rows, Span, get_address, get_row, make_span
from fastreg._kernels.simd cimport (
    WIDTH, prefetch, prefetch_l2, vadd_sums, vec, vfma, vif_less, vlane, vload, vmax, vsplat,
    vstore, vsum, vzero,
)

import numpy as np

cdef extern from * nogil:
    int count_trailing_zeros "__builtin_ctzll"(uint64_t bits)

cdef enum:
    HEIGHT = 256  # rows in a block
    MASK_BITS = 64
    MIN_RUN_LENGTH = 12  # from this mean length, the runs of a group's rows are added in vectors
    PREFETCH_DISTANCE = 12  # rows
    MAX_PREFETCHED_LINES = 1024
    MAX_CANCELLATION = 64  # the ratio of a shifted sum of squares to the centered one

cdef double[8] LANE_INDICES = [0, 1, 2, 3, 4, 5, 6, 7]


@cython.final
cdef class GroupSums:
    """One thread's sums for a range of at most ``capacity`` groups.

    ``rows`` is [X y]. The record of a fit has the origin of its m = p + 1 columns, the lower
    triangle of Σ w·z·zᵀ for z = [1, row − origin], and the row count if there are weights.
    """
    cdef Rows rows
    cdef LaneSolver solver
    cdef const Py_ssize_t[::1] codes
    cdef const double[::1] weights
    cdef bint skips_missing
    cdef Py_ssize_t m, n_targets, size, count_index, low, n_groups
    cdef Block block
    cdef double[::1] memory
    cdef double* zeros
    cdef double* scratch
    cdef double* table
    # For each row of the block: its number, its group less self.low, and its weight.
    cdef Py_ssize_t[HEIGHT] index
    cdef Py_ssize_t[HEIGHT + PREFETCH_DISTANCE] groups
    cdef double[HEIGHT + 8] row_weights
    # The next block's cache lines, which are prefetched a few at a time during the arithmetic.
    cdef const char* lines[MAX_PREFETCHED_LINES]
    cdef Py_ssize_t n_lines, n_fetched
    cdef bint has_only_own_rows

    def __init__(
        self, Rows rows, const Py_ssize_t[::1] codes, const double[::1] weights,
        LaneSolver solver, bint skips_missing, Py_ssize_t capacity,
    ):
        self.rows, self.codes, self.weights = rows, codes, weights
        self.solver, self.skips_missing = solver, skips_missing
        self.m, self.n_targets = solver.p + 1, rows.n_columns - solver.p
        self.size = self.m + get_triangle_size(self.m + 1) + (weights is not None)
        self.count_index = self.m if weights is None else self.size - 1
        # Vectors may read past the last column, and add zeros past the last record.
        self.block = Block(rows.n_columns + rows.n_scratch + 1, HEIGHT)
        cdef Py_ssize_t zero_count = max(rows.n_columns, HEIGHT) + 8
        cdef Py_ssize_t scratch_count = (self.m + 1) * self.block.ld
        self.memory = np.empty(
            zero_count + scratch_count + capacity * self.n_targets * self.size + 16
        )
        self.zeros = &self.memory[0] + (-<size_t>&self.memory[0]) % 64 // sizeof(double)
        self.scratch = self.zeros + zero_count // 8 * 8
        self.table = self.scratch + scratch_count
        memset(self.zeros, 0, zero_count * sizeof(double))

    def reset(self, Py_ssize_t low, Py_ssize_t high, bint has_only_own_rows):
        """Start the sums of groups low to high. The flag promises that no other row is added."""
        self.low, self.n_groups, self.has_only_own_rows = low, high - low, has_only_own_rows
        with nogil:
            memset(self.table, 0, (self.n_groups * self.n_targets * self.size + 4) * sizeof(double))
            memset(self.groups, 0, sizeof(self.groups))

    cdef inline double* get_record(self, Py_ssize_t target, Py_ssize_t group) noexcept nogil:
        return self.table + (target * self.n_groups + group) * self.size

    cdef Span select_rows(
        self, Py_ssize_t* start, Py_ssize_t stop, const uint8_t* is_selected
    ) noexcept nogil:
        """The next rows of the groups, or of those selected. Advances start."""
        cdef const Py_ssize_t* codes = &self.codes[0]
        cdef Py_ssize_t first = start[0], low = self.low, count = 0, length, i
        cdef size_t n_groups = self.n_groups
        cdef uint64_t mask
        if self.has_only_own_rows and not is_selected:
            start[0] = min(first + HEIGHT, stop)
            return make_span(NULL, first, stop, HEIGHT)
        while first < stop and count + MASK_BITS <= HEIGHT:
            length, mask = min(<Py_ssize_t>MASK_BITS, stop - first), 0
            for i in range(length):
                mask |= <uint64_t>(<size_t>(codes[first + i] - low) < n_groups) << i
            while mask:
                i, mask = first + count_trailing_zeros(mask), mask & (mask - 1)
                if not is_selected or is_selected[codes[i] - low]:
                    self.index[count] = i
                    count += 1
            first += length
        start[0] = first
        if count and self.index[count - 1] - self.index[0] == count - 1:
            return make_span(NULL, self.index[0], stop, count)
        return make_span(self.index, 0, count, count)

    cdef Py_ssize_t pack_rows(self, Span span) noexcept nogil:
        cdef const Py_ssize_t* codes = &self.codes[0]
        cdef const double* weights = get_address(self.weights)
        cdef Py_ssize_t low = self.low, i
        for i in range(span.count):
            self.groups[i] = codes[get_row(span, i)] - low
        for i in range(span.count):
            self.row_weights[i] = weights[get_row(span, i)] if weights else 1
        if span.count:
            self.rows.pack(span, self.zeros, NULL, self.block.values, self.block.ld)
        return span.count

    cdef void list_next_lines(self, Span span) noexcept nogil:
        cdef Py_ssize_t count = span.count // 8, i
        for i in range(count):
            self.lines[i] = <const char*>&self.codes[span.start + 8 * i]
        self.n_fetched, self.n_lines = 0, count + self.rows.list_cache_lines(
            span, self.lines + count, MAX_PREFETCHED_LINES - count
        )

    cdef inline void prefetch_lines(self, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t stop = min(self.n_fetched + count, self.n_lines), i
        for i in range(self.n_fetched, stop):
            prefetch_l2(self.lines[i])
        self.n_fetched = stop

    def add(self, Py_ssize_t start, Py_ssize_t stop):
        """Add those of rows start to stop that are in the groups."""
        cdef Py_ssize_t count, n_runs, first, target, i
        cdef const double* y
        cdef bint is_missing
        with nogil:
            while start < stop:
                first, n_runs = start, 1
                count = self.pack_rows(self.select_rows(&start, stop, NULL))
                # In a sparser selection, most of the next lines belong to other groups.
                self.list_next_lines(
                    make_span(NULL, start, stop, start - first if start - first < 4 * count else 0)
                )
                for i in range(1, count):
                    n_runs += self.groups[i] != self.groups[i - 1]
                for target in range(self.n_targets):
                    y, is_missing = self.block.values + (self.m - 1 + target) * self.block.ld, False
                    for i in range(count if self.skips_missing else 0):
                        is_missing |= y[i] != y[i]
                    if count >= MIN_RUN_LENGTH * n_runs and not is_missing:
                        add_runs(self, target, y, count)
                    elif self.m == 2:  # with a constant m, the loops unroll
                        add_rows(self, target, y, count, 2)
                    elif self.m == 3:
                        add_rows(self, target, y, count, 3)
                    elif self.m == 4:
                        add_rows(self, target, y, count, 4)
                    elif self.m == 5:
                        add_rows(self, target, y, count, 5)
                    elif self.m == 6:
                        add_rows(self, target, y, count, 6)
                    else:
                        add_rows(self, target, y, count, self.m)

    cdef int load_lanes(
        self, Py_ssize_t target, Py_ssize_t group, Py_ssize_t n_lanes
    ) noexcept nogil:
        """Give the solver centered moments. Returns the mask of lanes in which they cancel."""
        cdef Py_ssize_t m = self.m, lane, j, k
        cdef vec* moments = <vec*>self.solver.moments
        cdef vec* products = moments + MEANS + m
        cdef vec* sums = <vec*>self.scratch
        cdef vec offset, shifted, excess = vzero()
        cdef Py_ssize_t[8] starts
        cdef const double* record = self.get_record(target, group)
        for lane in range(WIDTH):
            starts[lane] = min(lane, n_lanes - 1) * self.size
        moments[ROW_COUNT] = gather_lanes(record + self.count_index, starts)
        moments[TOTAL_WEIGHT] = gather_lanes(record + m, starts)
        cdef vec inverse_weight = vsplat(1) / moments[TOTAL_WEIGHT]
        cdef const double* row = record + m + 1
        for j in range(m):
            sums[j] = gather_lanes(row, starts)
            offset = sums[j] * inverse_weight
            moments[MEANS + j] = gather_lanes(record + j, starts) + offset
            for k in range(j + 1):
                shifted = gather_lanes(row + 1 + k, starts)
                products[k] = vfma(-offset, sums[k], shifted)
            excess = vmax(vfma(vsplat(-MAX_CANCELLATION), products[j], shifted), excess)
            row, products = row + j + 2, products + j + 1
        cdef int mask = 0
        for lane in range(WIDTH if vsum(excess) else 0):
            mask |= (vlane(excess, lane) != 0) << lane
        return mask

    def solve(
        self, Py_ssize_t low, Py_ssize_t high, double[:, :, ::1] values,
        int64_t[:, ::1] row_counts, uint8_t[:, ::1] is_inaccurate, double[:, :, ::1] extended,
    ):
        """Fit groups low to high, and return the number of fits that ``is_inaccurate`` gains.

        Either ``values`` receives the results, or ``extended`` the moments. Moments that may be
        merged with others must also resolve the residuals, which a saturated fit does not test.
        """
        cdef Py_ssize_t target, group, n_lanes, lane, i, total = 0
        cdef const double* counts = self.solver.moments + ROW_COUNT * WIDTH
        cdef const double* results = self.solver.results
        cdef double min_count = 1 if extended is None else self.m + 1
        cdef int mask
        with nogil:
            for target in range(self.n_targets):
                group = low
                while group < high:
                    n_lanes = min(<Py_ssize_t>WIDTH, high - group)
                    mask = self.load_lanes(target, group - self.low, n_lanes)
                    for lane in range(0 if extended is None else n_lanes):
                        self.export_lane(
                            lane, self.get_record(target, group + lane - self.low),
                            <Extended*>&extended[group + lane, target, 0],
                        )
                    mask |= self.solver.solve()
                    for i in range(0 if values is None else values.shape[0]):
                        if n_lanes == WIDTH:
                            vstore(&values[i, target, group], vload(results + i * WIDTH))
                        else:
                            memcpy(&values[i, target, group], results + i * WIDTH, n_lanes * 8)
                    for lane in range(n_lanes):
                        row_counts[target, group + lane] = <int64_t>counts[lane]
                        mask |= (counts[lane] < min_count) << lane
                    for lane in range(n_lanes if mask else 0):
                        is_inaccurate[group + lane, target] = mask >> lane & 1
                        total += mask >> lane & 1
                    group += WIDTH
        return total

    cdef void export_lane(
        self, Py_ssize_t lane, const double* record, Extended* out
    ) noexcept nogil:
        cdef const double* sums = record + self.m
        cdef Py_ssize_t j
        for j in range(count_extended_values(self.m)):
            out[j] = extend(self.solver.moments[(TOTAL_WEIGHT + j) * WIDTH + lane])
        for j in range(self.m):
            out[1 + j] = add(extend(record[j]), extend(sums[get_triangle_size(j + 1)] / sums[0]))

    def add_extended(
        self, Py_ssize_t start, Py_ssize_t stop, const uint8_t[::1] is_selected,
        const Py_ssize_t[:, ::1] slots, double[:, ::1] extended,
    ):
        """Add each selected group's rows to ``extended[slots[group − low, target]]``, unless -1."""
        cdef Py_ssize_t p = self.m - 1, ld = self.block.ld, count, slot, target, i, j
        cdef double* row = self.scratch
        with nogil:
            while start < stop:
                count = self.pack_rows(self.select_rows(&start, stop, &is_selected[0]))
                for i in range(count):
                    for j in range(p):
                        row[j] = self.block.values[j * ld + i]
                    for target in range(self.n_targets):
                        slot = slots[self.groups[i], target]
                        row[p] = self.block.values[(p + target) * ld + i]
                        if slot >= 0 and not (self.skips_missing and isnan(row[p])):
                            add_extended_row(
                                <Extended*>&extended[slot, 0], self.m, row, 1, self.row_weights[i],
                                <Extended*>(row + self.m),
                            )


cdef inline vec gather_lanes(const double* values, const Py_ssize_t* starts) noexcept nogil:
    cdef double[8] lanes
    cdef Py_ssize_t lane
    for lane in range(WIDTH):
        lanes[lane] = values[starts[lane]]
    return vload(lanes)


cdef inline void add_rows(
    GroupSums sums, Py_ssize_t target, const double* y, Py_ssize_t count, Py_ssize_t m
) noexcept nogil:
    """Add the block one row at a time."""
    cdef const double* x = sums.block.values
    cdef Py_ssize_t ld = sums.block.ld, size = sums.size, i, j, k
    cdef bint skips_missing = sums.skips_missing, is_weighted = sums.weights is not None
    cdef double[8] registers
    cdef double* deviations = &registers[0] if m <= 8 else sums.scratch
    cdef double* table = sums.get_record(target, 0)
    cdef double* record
    cdef double* row
    cdef double weight, scaled
    cdef Py_ssize_t lines_per_step = 8 * sums.n_lines // (count + 1) + 1
    for i in range(count):
        if not i & 7:
            sums.prefetch_lines(lines_per_step)
        record = table + sums.groups[i + PREFETCH_DISTANCE] * size
        for j in range(min((m + get_triangle_size(m + 1) + 15) // 8, 16)):
            prefetch(record + 8 * j)
        if skips_missing and isnan(y[i]):
            continue
        record, weight = table + sums.groups[i] * size, sums.row_weights[i]
        row = record + m
        if row[0] == 0:
            for j in range(m):
                record[j] = x[j * ld + i] if j < m - 1 else y[i]
        for j in range(m - 1):
            deviations[j] = x[j * ld + i] - record[j]
        deviations[m - 1] = y[i] - record[m - 1]
        row[0] += weight
        row += 1
        for j in range(m):
            scaled = weight * deviations[j]
            row[0] += scaled
            for k in range(j + 1):
                row[1 + k] += scaled * deviations[k]
            row += j + 2
        if is_weighted:
            row[0] += 1


cdef void add_runs(
    GroupSums sums, Py_ssize_t target, const double* y, Py_ssize_t count
) noexcept nogil:
    """Add each run of one group's rows as dot products of the columns √w·z."""
    cdef Py_ssize_t m = sums.m, ld = sums.block.ld, first = 0, length, i, j, k
    cdef bint is_weighted = sums.weights is not None
    cdef double* z = sums.scratch
    cdef double* record
    cdef const double* column
    cdef vec origin, values = vzero(), indices = vload(LANE_INDICES)
    cdef Py_ssize_t lines_per_step
    while first < count:
        length = 1
        while first + length < count and sums.groups[first + length] == sums.groups[first]:
            length += 1
        record = sums.get_record(target, sums.groups[first])
        lines_per_step = <Py_ssize_t>(<double>sums.n_lines * length / (count * (2 * m + 1))) + 1
        for i in range(length):
            z[i] = sqrt(sums.row_weights[first + i]) if is_weighted else 1
        vstore(z + length, vzero())
        for j in range(m):
            column = sums.block.values + j * ld + first
            if j == m - 1:
                column = y + first
            if record[m] == 0:
                record[j] = column[0]
            sums.prefetch_lines(lines_per_step)
            origin, i = vsplat(record[j]), 0
            while i < length:
                values = (vload(column + i) - origin) * vload(z + i)
                vstore(z + (j + 1) * ld + i, values)
                i += WIDTH
            i -= WIDTH
            vstore(z + (j + 1) * ld + i, vif_less(indices, vsplat(length - i), values, vzero()))
        for j in range(m + 1):
            sums.prefetch_lines(lines_per_step)
            k = 0
            while k <= j:
                add_dot_products(
                    record + m + get_triangle_size(j) + k, z + j * ld, z + k * ld,
                    z + (k + 1) * ld if k + 1 <= j else sums.zeros,
                    z + (k + 2) * ld if k + 2 <= j else sums.zeros,
                    z + (k + 3) * ld if k + 3 <= j else sums.zeros, length,
                )
                k += 4
        if is_weighted:
            record[sums.count_index] += length
        first += length


cdef inline void add_dot_products(
    double* out, const double* left, const double* a, const double* b, const double* c,
    const double* d, Py_ssize_t length,
) noexcept nogil:
    cdef vec sum_a = vzero(), sum_b = vzero(), sum_c = vzero(), sum_d = vzero(), values
    cdef Py_ssize_t i = 0
    while i < length:
        values = vload(left + i)
        sum_a, sum_b = vfma(values, vload(a + i), sum_a), vfma(values, vload(b + i), sum_b)
        sum_c, sum_d = vfma(values, vload(c + i), sum_c), vfma(values, vload(d + i), sum_d)
        i += WIDTH
    vadd_sums(out, sum_a, sum_b, sum_c, sum_d)


def is_sorted(const Py_ssize_t[::1] codes):
    cdef Py_ssize_t first = 0, descents = 0, i
    with nogil:
        while first < codes.shape[0] and not descents:
            for i in range(first + 1, min(first + 1025, codes.shape[0])):
                descents += codes[i] < codes[i - 1]
            first += 1024
    return not descents


def solve_moments(
    LaneSolver solver, const double[:, ::1] extended, const Py_ssize_t[::1] fits,
    double[:, :, ::1] values, const int64_t[:, ::1] row_counts, uint8_t[::1] is_undetermined,
):
    """Solve fits[i] from extended[i], by the rank rule. Returns whether all moments are finite."""
    cdef Py_ssize_t group, target, i, j
    cdef bint is_finite = True
    cdef int status
    with nogil:
        for i in range(fits.shape[0]):
            group, target = fits[i] // values.shape[1], fits[i] % values.shape[1]
            solver.moments[ROW_COUNT * WIDTH] = row_counts[target, group]
            status = solver.solve_extended(0, <const Extended*>&extended[i, 0])
            is_finite &= status != NOT_FINITE
            is_undetermined[i] = status != DETERMINED or not row_counts[target, group]
            for j in range(values.shape[0]):
                values[j, target, group] = (
                    solver.results[j * WIDTH] if row_counts[target, group] else NAN
                )
    return is_finite


def merge_moments(
    double[:, :, ::1] total, const Py_ssize_t[::1] groups, const double[:, :, ::1] part,
    Py_ssize_t m,
):
    """total[groups[i]] += part[i], for extended moments of m columns."""
    cdef double[::1] scratch = np.empty(2 * m)
    cdef Py_ssize_t size = part.shape[2], i, target
    cdef double* out
    with nogil:
        for i in range(groups.shape[0]):
            for target in range(part.shape[1]):
                out = &total[groups[i], target, 0]
                if out[0] == 0:
                    memcpy(out, &part[i, target, 0], size * sizeof(double))
                else:
                    merge_extended(
                        <Extended*>out, m, <const Extended*>&part[i, target, 0],
                        <Extended*>&scratch[0],
                    )


def predict_rows(
    Rows rows, const Py_ssize_t[::1] groups, const double[:, :, :] values, double[:, ::1] out,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Predict rows start to stop with the coefficients of their groups, or NaN if negative."""
    cdef Block block = Block(rows.n_columns + rows.n_scratch, min(HEIGHT, stop - start))
    cdef const double[::1] zeros = np.zeros(rows.n_columns + 1)
    cdef double[HEIGHT] totals
    cdef Py_ssize_t[HEIGHT] codes
    cdef Py_ssize_t target, i, j
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            block.fill(rows, span, get_address(zeros), NULL)
            for i in range(span.count):
                codes[i] = max(groups[start + i], 0)
            for target in range(out.shape[1]):
                for i in range(span.count):
                    totals[i] = values[<int>INTERCEPT, target, codes[i]]
                for j in range(rows.n_columns):
                    for i in range(span.count):
                        totals[i] += (
                            values[COEF + j, target, codes[i]] * block.values[j * block.ld + i]
                        )
                for i in range(span.count):
                    out[start + i, target] = totals[i] if groups[start + i] >= 0 else NAN
            start += span.count


def predict_from_moments(
    LaneSolver solver, const double[:, ::1] extended, const Py_ssize_t[::1] slots,
    const double[:, ::1] X,
):
    """Predict row i from extended[slots[i]], or NaN if undetermined. Equal slots are adjacent."""
    result = np.empty(slots.shape[0])
    cdef double[::1] out = result
    cdef Py_ssize_t i
    with nogil:
        for i in range(slots.shape[0]):
            if not i or slots[i] != slots[i - 1]:
                solver.solve_extended(0, <const Extended*>&extended[slots[i], 0])
            out[i] = solver.predict_extended(&X[i, 0], 1) if extended[slots[i], 0] else NAN
    return result
