"""A regression on each of a sequence of windows, from a queue of moments made of two stacks.

A window's moments merge a suffix of the rows before the queue's pivot (the front) with the rows
from the pivot on (the back). Nothing is subtracted, so a row that has left leaves no error. When a
window starts after the pivot, the pivot moves to its end and the suffixes are computed again.

Rows are identified by their position in window order: by group, then by time.
"""
cimport cython
from libc.float cimport DBL_MAX
from libc.math cimport NAN, fabs, isnan, sqrt
from libc.stdint cimport int64_t

from fastreg._kernels.extended_moments cimport (
    Extended, add_extended_row, count_extended_values, get_triangle_size, merge_extended,
    scale_extended,
)
from fastreg._kernels.lane_solver cimport (
    COEF, MAX_UNROLLED, MEANS, NOT_FINITE, RESIDUAL_SCALE, ROW_COUNT, TOTAL_WEIGHT, UNDETERMINED,
    AnyColumns, Columns2, Columns3, Columns4, Columns5, Columns6, LaneSolver, Status, plain_layout,
)
from fastreg._kernels.rows cimport Block, Rows, Span, get_row, make_span
from fastreg._kernels.simd cimport WIDTH, madd, vec, vfma, vload, vstore, vzero

import numpy as np

cdef enum:
    # The values of a state. Its mean is origin + offset, where the origin is its heaviest row, so
    # the offset is small beside the spread. An extended state has DECAY, then extended moments.
    DECAY = 0  # the product of the decay factors of its rows
    COUNT = 1
    WEIGHT = 2
    ORIGIN_WEIGHT = 3
    DECAY_SUM = 4  # over its rows, of the factor by which each has decayed
    DECAY_SQUARES = 5
    ORIGIN = 6  # m values, then m offsets, then the lower triangle of the centered products

cdef enum:
    BLOCK_ROWS = 256
    LD = BLOCK_ROWS + 8  # a block overlaps the next, so a vector can be loaded at any row
    BLOCK_COUNT = 8
    BATCH_ROWS = 128
    BATCH_VALUES = 2048  # half of the first-level cache
    SEGMENT_VALUES = 32768  # half of the second-level cache

ctypedef fused layout:
    Columns2
    Columns3
    Columns4
    Columns5
    Columns6
    AnyColumns
    Extended

ctypedef fused time_t:
    int64_t
    double


cdef struct Queue:
    # The front holds the positions from `start` to `pivot`, and the back those from there to `end`.
    Py_ssize_t start, pivot, end
    # Only the suffixes that start in one segment are stored. A checkpoint for each segment, the
    # suffix after it, gives the others, so memory grows as the square root of the window.
    Py_ssize_t segment_length, segment_start, segment_stop
    double* suffixes
    double* checkpoints
    double* back
    double* empty
    double* work  # a state
    double* deviations


def count_queue_values(Py_ssize_t p, Py_ssize_t max_length):
    """The float64 values of the queues and lanes of one scanner."""
    cdef Py_ssize_t size = count_extended_values(p + 1)
    return (count_states(size, max_length) * 3 + 2 * WIDTH) * size


cdef inline Py_ssize_t get_segment_length(Py_ssize_t size, Py_ssize_t length) noexcept nogil:
    return min(length, max(SEGMENT_VALUES // size, <Py_ssize_t>sqrt(length) + 1))


cdef Py_ssize_t count_states(Py_ssize_t size, Py_ssize_t max_length):
    return get_segment_length(size, max_length) + <Py_ssize_t>sqrt(max_length) + 6


cdef create_queue(Queue* queue, Py_ssize_t size, Py_ssize_t max_length):
    """Returns the array that owns the queue's memory."""
    memory = np.empty((count_states(size, max_length), size))
    memory[0] = 0
    cdef double[:, ::1] states = memory
    queue.empty, queue.back, queue.work = &states[0, 0], &states[1, 0], &states[2, 0]
    queue.deviations, queue.suffixes = &states[3, 0], &states[4, 0]
    queue.checkpoints = queue.suffixes + get_segment_length(size, max_length) * size
    queue.empty[DECAY] = 1
    return memory


def find_window_starts(
    const time_t[::1] times, const time_t[::1] limits, const Py_ssize_t[::1] group_stops
):
    """For each position, the first of its group whose time is after the position's limit."""
    result = np.empty(times.shape[0], np.intp)
    cdef Py_ssize_t[::1] starts = result
    cdef Py_ssize_t group, first = 0, start, i
    with nogil:
        for group in range(group_stops.shape[0]):
            start = first
            for i in range(first, group_stops[group]):
                while start < i and times[start] <= limits[i]:
                    start += 1
                # Limits in calendar months decrease after the end of a shorter month.
                while start > first and (times[start - 1] > limits[i] or
                                         times[start - 1] == times[i]):
                    start -= 1
                starts[i] = start
            first = group_stops[group]
    return result


@cython.final
cdef class WindowScanner:
    """One thread's queues, which fit a ``Windows`` and write to a ``RollingResult``."""
    cdef Rows rows
    cdef const double[:, :] y
    cdef const double[::1] weights
    cdef bint allows_missing
    cdef const Py_ssize_t[::1] order, row_indices, group_stops, starts
    cdef const unsigned char[::1] is_tied
    cdef const double[:] decays
    cdef bint has_decay
    cdef Py_ssize_t n, m, length, min_count
    cdef double[:, :, ::1] values
    cdef int64_t[:, ::1] row_counts
    cdef double[:, ::1] predictions, effective_counts

    cdef LaneSolver solver
    cdef Queue queue, extended_queue
    cdef list memory
    cdef Block blocks  # each has the columns of X, the target, the weight and the decay factor
    cdef Py_ssize_t block_size
    cdef Py_ssize_t[BLOCK_COUNT] block_numbers
    cdef double[::1] zeros
    cdef double* batch  # the moments of a batch of windows, as tiles in the solver's layout
    cdef Py_ssize_t tile_size, batch_rows
    cdef Py_ssize_t[BATCH_ROWS] batch_starts, batch_ends
    cdef int64_t[BATCH_ROWS] batch_counts
    cdef double[BATCH_ROWS] scale_factors
    cdef bint[BATCH_ROWS] ends_group
    cdef Py_ssize_t target, position, group, tie_stop
    cdef readonly Py_ssize_t undetermined_count, extended_count
    cdef readonly bint is_finite

    def __init__(
        self, Rows rows, y, weights, bint allows_missing, windows, row_indices,
        LaneSolver solver, result,
    ):
        self.rows, self.y, self.weights, self.allows_missing = rows, y, weights, allows_missing
        self.order, self.row_indices = windows.order, row_indices
        self.group_stops, self.starts = windows.group_stops, windows.starts
        self.is_tied, self.decays = windows.is_tied, windows.decays
        self.has_decay = windows.decays is not None
        self.n, self.length, self.min_count = windows.count, windows.length, windows.min_count
        self.values, self.row_counts = result.fits.values, result.fits.row_counts
        self.predictions, self.effective_counts = result.predictions, result.effective_counts
        self.solver, self.m = solver, solver.p + 1
        self.target, self.is_finite = -1, True

        cdef Py_ssize_t m = self.m
        self.block_size = (m + 2 + rows.n_scratch) * LD
        self.blocks, self.zeros = Block(BLOCK_COUNT * self.block_size // LD, LD), np.zeros(m)
        self.tile_size = (MEANS + m + get_triangle_size(m)) * WIDTH
        self.batch_rows = min(BATCH_ROWS, max(1, BATCH_VALUES // self.tile_size) * WIDTH)
        cdef Block batch = Block(self.tile_size // WIDTH * self.batch_rows // 8 + 1, 8)
        self.batch = batch.values
        max_length = windows.max_front_length
        self.memory = [
            batch,
            create_queue(&self.queue, get_size(<AnyColumns*>NULL, m), max_length),
            create_queue(&self.extended_queue, get_size(<Extended*>NULL, m), max_length),
        ]

    def fit(self, Py_ssize_t start, Py_ssize_t stop):
        """Fit the windows in a range of target·n + position. Ranges must ascend."""
        cdef Py_ssize_t count, tile
        with nogil:
            while start < stop and self.is_finite:
                if start // self.n != self.target:
                    self.reset(start // self.n)
                self.position = start - self.target * self.n
                count = min(self.batch_rows, stop - start, self.n - self.position)
                self.find_bounds(count)
                if self.m == 2:
                    merge_windows(<Columns2*>NULL, self, count)
                elif self.m == 3:
                    merge_windows(<Columns3*>NULL, self, count)
                elif self.m == 4:
                    merge_windows(<Columns4*>NULL, self, count)
                elif self.m == 5:
                    merge_windows(<Columns5*>NULL, self, count)
                elif self.m == 6:
                    merge_windows(<Columns6*>NULL, self, count)
                else:
                    merge_windows(<AnyColumns*>NULL, self, count)
                for tile in range((count + WIDTH - 1) // WIDTH):
                    self.solve_tile(tile * WIDTH, min(<Py_ssize_t>WIDTH, count - tile * WIDTH))
                start += count

    cdef void reset(self, Py_ssize_t target) noexcept nogil:
        cdef Py_ssize_t i
        self.target, self.group, self.tie_stop = target, 0, 0
        self.queue.end = self.extended_queue.end = 0
        for i in range(BLOCK_COUNT):
            self.block_numbers[i] = -1

    cdef inline Py_ssize_t find_tie_stop(self, Py_ssize_t position) noexcept nogil:
        """The next position with another time or group."""
        position += 1
        while self.is_tied is not None and position < self.n and self.is_tied[position]:
            position += 1
        return position

    cdef void find_bounds(self, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t first = self.position, length = self.length, i, done = 0, stop, group_start
        while done < count:
            while self.group_stops[self.group] <= first + done:
                self.group += 1
            group_start = self.group_stops[self.group - 1] if self.group else 0
            stop = min(count, self.group_stops[self.group] - first)
            for i in range(done, stop):
                self.batch_starts[i] = max(group_start, first + i + 1 - length)
                self.batch_ends[i], self.ends_group[i] = first + i + 1, False
            self.ends_group[stop - 1] = first + stop == self.group_stops[self.group]
            done = stop
        for i in range(0 if self.starts is None else count):
            if self.tie_stop <= first + i:
                self.tie_stop = self.find_tie_stop(first + i)
            self.batch_starts[i], self.batch_ends[i] = self.starts[first + i], self.tie_stop

    cdef inline const double* find_row(self, size_t position) noexcept nogil:
        """The row's first value. Its others are LD apart."""
        cdef size_t number = position // BLOCK_ROWS, slot = number % BLOCK_COUNT
        cdef double* block = self.blocks.values + slot * self.block_size
        if self.block_numbers[slot] != <Py_ssize_t>number:
            self.block_numbers[slot] = number
            self.pack_block(number * BLOCK_ROWS, block)
        return block + position % BLOCK_ROWS

    cdef void pack_block(self, Py_ssize_t first, double* block) noexcept nogil:
        """A row that was dropped, or whose target is missing, gets a weight of zero."""
        cdef Py_ssize_t[LD] index
        cdef Span span = make_span(NULL, first, self.n, LD)
        cdef Py_ssize_t p = self.m - 1, count = span.count, i, j
        cdef double* target = block + p * LD
        cdef double* weights = target + LD
        cdef const Py_ssize_t* row_indices = NULL
        if self.row_indices is not None:
            row_indices, span.index = &self.row_indices[first], index
            for i in range(count):
                index[i] = max(row_indices[i], 0)
        if p:
            self.rows.pack(span, &self.zeros[0], NULL, block, LD)
        for i in range(count):
            target[i], weights[i] = self.y[get_row(span, i), self.target], 1
        for i in range(0 if self.weights is None else count):
            weights[i] = self.weights[get_row(span, i)]
        for i in range(count if self.allows_missing else 0):
            if isnan(target[i]):
                target[i] = weights[i] = 0
        cdef int64_t invalid_count = 0
        for j in range(p + 1):
            for i in range(count):
                invalid_count += not fabs(block[j * LD + i]) <= DBL_MAX
        self.is_finite &= invalid_count == 0
        for i in range(count if row_indices else 0):
            if row_indices[i] < 0:
                weights[i], target[i] = 0, NAN
        for i in range(count if self.has_decay else 0):
            weights[LD + i] = self.decays[first + i]

    cdef void solve_tile(self, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
        """Solve the batch's windows from `first` on, and store their results and predictions."""
        cdef Py_ssize_t position = self.position + first, p = self.m - 1, lane, j, row
        cdef double* results = self.solver.results
        cdef double* out = &self.values[0, self.target, 0]
        cdef Py_ssize_t stride = self.values.strides[0] // sizeof(double)
        cdef int64_t* row_counts = &self.row_counts[self.target, 0]
        self.solver.moments = self.batch + first // WIDTH * self.tile_size
        for lane in range(count, WIDTH):
            self.solver.moments[ROW_COUNT * WIDTH + lane] = 0
        cdef int mask = self.solver.solve()
        cdef bint is_contiguous = count == WIDTH and self.order is None
        cdef bint is_regular = is_contiguous and self.is_tied is None and not mask
        for lane in range(WIDTH):
            is_regular &= not self.ends_group[first + lane]
        if is_regular and self.row_indices is None:
            self.predict_tile(position)
        else:
            for lane in range(count):
                if mask >> lane & 1:
                    self.solve_extended(first + lane, lane)
                self.predict_lane(first + lane, lane, mask >> lane & 1)
        for lane in range(count if self.has_decay else 0):
            results[RESIDUAL_SCALE * WIDTH + lane] *= sqrt(self.scale_factors[first + lane])
            self.effective_counts[self.target, self.get_input_row(position + lane)] = (
                self.solver.moments[ROW_COUNT * WIDTH + lane]
            )
        if is_contiguous:
            for j in range(COEF + 2 * p):
                vstore(out + j * stride + position, vload(results + j * WIDTH))
            for lane in range(WIDTH):
                row_counts[position + lane] = self.batch_counts[first + lane]
            return
        for lane in range(count):
            row = self.get_input_row(position + lane)
            row_counts[row] = self.batch_counts[first + lane]
            for j in range(COEF + 2 * p):
                out[j * stride + row] = results[j * WIDTH + lane]

    cdef inline Py_ssize_t get_input_row(self, Py_ssize_t position) noexcept nogil:
        return position if self.order is None else self.order[position]

    cdef void solve_extended(self, Py_ssize_t index, Py_ssize_t lane) noexcept nogil:
        """A second queue advances only to the windows that need it."""
        cdef Queue* queue = &self.extended_queue
        cdef const double* front = advance(
            <Extended*>NULL, self, queue, self.batch_starts[index], self.batch_ends[index]
        )
        cdef Extended* moments = <Extended*>(queue.work + 1)
        copy_state(<Extended*>NULL, self.m, queue.work, front)
        if self.has_decay:
            scale_extended(moments, self.m, queue.back[DECAY])
        merge_extended(moments, self.m, <Extended*>(queue.back + 1), <Extended*>queue.deviations)
        cdef Status status = self.solver.solve_extended(lane, moments)
        self.extended_count += 1
        self.undetermined_count += status == UNDETERMINED
        self.is_finite &= status != NOT_FINITE

    cdef inline void predict_tile(self, Py_ssize_t position) noexcept nogil:
        """Each window predicts the next position."""
        cdef const double* row = self.find_row(position + 1)
        cdef vec* means = <vec*>self.solver.moments + MEANS
        cdef vec* results = <vec*>self.solver.results
        cdef Py_ssize_t p = self.m - 1, j
        cdef vec total = means[p] + vzero() * results[0]
        for j in range(p):
            total = vfma(vload(row + j * LD) - means[j], results[COEF + j], total)
        vstore(&self.predictions[self.target, position + 1], total)

    cdef void predict_lane(
        self, Py_ssize_t index, Py_ssize_t lane, bint is_extended
    ) noexcept nogil:
        """The last window at one time predicts each row at the next time."""
        cdef Py_ssize_t first = self.position + index + 1, p = self.m - 1, position, j
        cdef const double* means = self.solver.moments + MEANS * WIDTH + lane
        cdef const double* results = self.solver.results + lane
        cdef const double* row
        cdef double total
        if first == self.n or (self.is_tied is not None and self.is_tied[first]):
            return
        for position in range(first, self.find_tie_stop(first)):
            row = self.find_row(position)
            if self.ends_group[index] or isnan(row[p * LD]):
                total = NAN
            elif is_extended:
                total = self.solver.predict_extended(row, LD)
            else:
                total = means[p * WIDTH] + 0 * results[0]
                for j in range(p):
                    total = madd(row[j * LD] - means[j * WIDTH], results[(COEF + j) * WIDTH], total)
            self.predictions[self.target, self.get_input_row(position)] = total


cdef inline Py_ssize_t get_width(layout* kind, Py_ssize_t m) noexcept nogil:
    return sizeof(layout) if sizeof(layout) <= MAX_UNROLLED else m


cdef inline Py_ssize_t get_size(layout* kind, Py_ssize_t m) noexcept nogil:
    """The values in a state."""
    if layout is Extended:
        return 1 + 2 * count_extended_values(m)
    else:
        m = get_width(kind, m)
        return ORIGIN + 2 * m + get_triangle_size(m)


cdef inline void copy_state(
    layout* kind, Py_ssize_t m, double* out, const double* state
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(get_size(kind, m)):
        out[i] = state[i]


cdef inline void add_row(
    layout* kind, Py_ssize_t m, double* out, const double* state, const double* row, double decay,
    double* scratch,
) noexcept nogil:
    """Welford's update, for a row whose weight has decayed by the factor `decay`.

    `out` may be `state`. Its DECAY is left to the caller.
    """
    m = get_width(kind, m)
    cdef double weight = row[m * LD] * decay, inverse, fraction, multiplier, value, origin
    cdef double[MAX_UNROLLED] local
    cdef double* deviations = &local[0] if sizeof(layout) <= MAX_UNROLLED else scratch
    cdef Py_ssize_t j, k, entry = ORIGIN + 2 * m
    cdef bint is_heaviest
    if layout is Extended:
        copy_state(kind, m, out, state)
        if weight > 0:
            add_extended_row(<Extended*>(out + 1), m, row, LD, weight, <Extended*>scratch)
    elif weight < 1e-300:  # its reciprocal could overflow
        copy_state(kind, m, out, state)
        out[COUNT] += row[m * LD] > 0
    else:
        inverse = 1 / (state[WEIGHT] + weight)
        fraction, is_heaviest = state[WEIGHT] * inverse, weight >= state[ORIGIN_WEIGHT]
        out[COUNT] = state[COUNT] + 1
        out[WEIGHT] = state[WEIGHT] + weight
        out[ORIGIN_WEIGHT] = max(weight, state[ORIGIN_WEIGHT])
        out[DECAY_SUM] = state[DECAY_SUM] + decay
        out[DECAY_SQUARES] = state[DECAY_SQUARES] + decay * decay
        for j in range(m):
            value, origin = row[j * LD], state[ORIGIN + j]
            deviations[j] = (value - origin) - state[ORIGIN + m + j]
            if is_heaviest:
                out[ORIGIN + j], out[ORIGIN + m + j] = value, -fraction * deviations[j]
            else:
                out[ORIGIN + m + j] = madd(weight * inverse, deviations[j], state[ORIGIN + m + j])
                out[ORIGIN + j] = origin
        for j in range(m):
            multiplier = weight * fraction * deviations[j]
            for k in range(j + 1):
                out[entry + k] = madd(multiplier, deviations[k], state[entry + k])
            entry += j + 1


cdef inline void decay_state(
    layout* kind, Py_ssize_t m, double* state, double decay
) noexcept nogil:
    cdef Py_ssize_t i
    state[DECAY] *= decay
    if layout is Extended:
        scale_extended(<Extended*>(state + 1), m, decay)
    else:
        state[WEIGHT] *= decay
        state[ORIGIN_WEIGHT] *= decay
        state[DECAY_SUM] *= decay
        state[DECAY_SQUARES] *= decay * decay
        for i in range(ORIGIN + 2 * get_width(kind, m), get_size(kind, m)):
            state[i] *= decay


cdef void compute_suffixes(
    layout* kind, WindowScanner scanner, Queue* queue, Py_ssize_t segment
) noexcept nogil:
    """Store the suffixes that start in a segment, and the previous segment's checkpoint."""
    cdef Py_ssize_t m = get_width(kind, scanner.m), size = get_size(kind, m), position
    cdef Py_ssize_t start = queue.start + segment * queue.segment_length
    cdef const double* row
    cdef const double* state = queue.checkpoints + segment * size
    cdef double* suffix
    queue.segment_start, queue.segment_stop = start, min(start + queue.segment_length, queue.pivot)
    if queue.segment_stop == queue.pivot:
        state = queue.empty
    for position in range(queue.segment_stop - 1, start - 1, -1):
        row, suffix = scanner.find_row(position), queue.suffixes + (position - start) * size
        add_row(kind, m, suffix, state, row, state[DECAY], queue.deviations)
        suffix[DECAY] = state[DECAY] * row[(m + 1) * LD] if scanner.has_decay else 1
        state = suffix
    if segment:
        copy_state(kind, m, queue.checkpoints + (segment - 1) * size, state)


cdef inline const double* advance(
    layout* kind, WindowScanner scanner, Queue* queue, Py_ssize_t start, Py_ssize_t end
) noexcept nogil:
    """Extend the back to a window's end, and return the suffix that is the rest of the window."""
    cdef Py_ssize_t m = get_width(kind, scanner.m), size = get_size(kind, m), segment, position
    cdef double* back = queue.back
    cdef const double* row
    if start >= queue.end:
        queue.start = queue.pivot = queue.end = start
        copy_state(kind, m, back, queue.empty)
    elif not queue.start <= start <= queue.pivot:
        queue.start, queue.pivot, queue.end = start, end, end
        queue.segment_length = get_segment_length(size, end - start)
        for segment in range((end - start - 1) // queue.segment_length, -1, -1):
            compute_suffixes(kind, scanner, queue, segment)
        copy_state(kind, m, back, queue.empty)
    for position in range(queue.end, end):
        row = scanner.find_row(position)
        if scanner.has_decay:
            decay_state(kind, m, back, row[(m + 1) * LD])
        add_row(kind, m, back, back, row, 1, queue.deviations)
    queue.end = end
    if start == queue.pivot:
        return queue.empty
    if not queue.segment_start <= start < queue.segment_stop:
        compute_suffixes(kind, scanner, queue, (start - queue.start) // queue.segment_length)
    return queue.suffixes + (start - queue.segment_start) * size


cdef void merge_windows(plain_layout* kind, WindowScanner scanner, Py_ssize_t count) noexcept nogil:
    """Write the moments of each window of the batch to its lane, by Chan's update."""
    cdef Queue* queue = &scanner.queue
    cdef Py_ssize_t m = get_width(kind, scanner.m), j, k, entry
    cdef size_t i
    cdef double[MAX_UNROLLED] local_deviations
    cdef bint is_unrolled = sizeof(plain_layout) <= MAX_UNROLLED
    cdef const double* back = queue.back
    cdef double* deviations = &local_deviations[0] if is_unrolled else queue.deviations
    cdef const double* front
    cdef double* lane
    cdef double decay, weight, inverse, row_count, decay_sum, squares, multiplier, step
    for i in range(<size_t>count):
        front = advance(kind, scanner, queue, scanner.batch_starts[i], scanner.batch_ends[i])
        lane = scanner.batch + i // WIDTH * scanner.tile_size + i % WIDTH
        decay, row_count = back[DECAY], front[COUNT] + back[COUNT]
        scanner.batch_counts[i] = <int64_t>row_count
        if scanner.batch_counts[i] < scanner.min_count:
            lane[ROW_COUNT * WIDTH] = 0
            continue
        if scanner.has_decay:  # Kish's effective sample size
            decay_sum = decay * front[DECAY_SUM] + back[DECAY_SUM]
            squares = decay * decay * front[DECAY_SQUARES] + back[DECAY_SQUARES]
            scanner.scale_factors[i] = decay_sum / squares
            row_count = decay_sum * scanner.scale_factors[i] if squares > 1e-280 else 0
        weight = decay * front[WEIGHT]
        inverse = 1 / (weight + back[WEIGHT])
        lane[ROW_COUNT * WIDTH], lane[TOTAL_WEIGHT * WIDTH] = row_count, weight + back[WEIGHT]
        for j in range(m):
            deviations[j] = (
                (back[ORIGIN + j] - front[ORIGIN + j])
                + (back[ORIGIN + m + j] - front[ORIGIN + m + j])
            )
        # The mean is updated from the heavier side, in case the other is a negligible outlier.
        if weight >= back[WEIGHT]:
            step = back[WEIGHT] * inverse
            for j in range(m):
                lane[(MEANS + j) * WIDTH] = (
                    front[ORIGIN + j] + madd(step, deviations[j], front[ORIGIN + m + j])
                )
        else:
            step = -weight * inverse
            for j in range(m):
                lane[(MEANS + j) * WIDTH] = (
                    back[ORIGIN + j] + madd(step, deviations[j], back[ORIGIN + m + j])
                )
        weight *= back[WEIGHT] * inverse
        lane, entry = lane + (MEANS + m) * WIDTH, ORIGIN + 2 * m
        for j in range(m):
            multiplier = weight * deviations[j]
            for k in range(j + 1):
                lane[k * WIDTH] = madd(
                    multiplier, deviations[k], madd(decay, front[entry + k], back[entry + k])
                )
            lane, entry = lane + (j + 1) * WIDTH, entry + j + 1
