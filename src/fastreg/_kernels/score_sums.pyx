"""Sums of rows by group and over moving windows: the passes of robust covariances."""
from libc.math cimport sqrt
from libc.stdint cimport intptr_t, uint8_t, uint64_t

from fastreg._kernels.rows cimport ROW_MULTIPLE, Block, Rows, Span, get_address, make_span
from fastreg._kernels.simd cimport (
    WIDTH, prefetch, prefetch_l2, vec, vfma, vload, vload_pairs, vsplat, vstore, vunpack_even,
    vunpack_odd,
)

import numpy as np

cdef enum:
    HEIGHT = 128
    MAX_LINES = 1024
    MAX_TABLES = 32
    MAX_CACHED_VALUES = 32_768
    PREFETCH_ROWS = 16

VECTOR_WIDTH = WIDTH


cdef struct Table:
    const Py_ssize_t* groups
    double* sums
    Py_ssize_t size, width  # the values for one scale, and in one row


cdef inline void subtract_predictions(
    Block block, Py_ssize_t count, const double* coef, Py_ssize_t p, const double* weights,
    double* targets,
) noexcept nogil:
    """targets = (targets − [block, 1] @ coef)·weights, where weights may be NULL."""
    cdef double[HEIGHT] predicted
    cdef Py_ssize_t i = 0, j
    cdef vec total
    while i < count:
        total = vsplat(coef[p])
        for j in range(p):
            total = vfma(vload(block.values + j * block.ld + i), vsplat(coef[j]), total)
        vstore(&predicted[i], total)
        i += WIDTH
    for i in range(count):
        targets[i] -= predicted[i]
    for i in range(count if weights else 0):
        targets[i] *= weights[i]


cdef inline void transpose_rows(
    const double* values, const intptr_t* offsets, Py_ssize_t width, const double* scales,
    double* out,
) noexcept nogil:
    """ROW_MULTIPLE scaled rows, in row-major order, of the columns at these offsets."""
    cdef Py_ssize_t j = 0, pair, i
    cdef vec even, odd
    while j < width:
        for pair in range(ROW_MULTIPLE // 2):
            i = 2 * pair
            even = vload_pairs(values + i, offsets + j)
            odd = vload_pairs(values + i, offsets + j + 1)
            vstore(out + i * width + j, vunpack_even(even, odd) * vsplat(scales[i]))
            vstore(out + (i + 1) * width + j, vunpack_odd(even, odd) * vsplat(scales[i + 1]))
        j += WIDTH


cdef inline void scatter_rows(
    const double* values, Py_ssize_t ld, Py_ssize_t count, const Py_ssize_t* groups, double* sums,
    Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef double* total
    for i in range(count):
        total, j = sums + groups[i] * width, 0
        while j + WIDTH <= width:
            vstore(total + j, vload(total + j) + vload(values + j))
            j += WIDTH
        while j < width:
            total[j] += values[j]
            j += 1
        values += ld


def add_group_sums(
    Rows rows, const double[::1] shift, double[:, ::1] scales, list tables,
    const double[:, ::1] coef=None, const double[::1] weights=None,
):
    """For each (groups, sums) in tables, add scales[k, i]·[row i − shift, 1] to sums[k, groups[i]].

    A table is fastest if its rows are padded to a multiple of VECTOR_WIDTH.
    With coef, scales holds targets. Each is first replaced by its residual from
    [row i − shift, 1] @ coef[k], times weights[i] if there are any.
    """
    cdef Py_ssize_t p = rows.n_columns, n = rows.n_rows, table_count = len(tables), start = 0
    cdef Py_ssize_t width = (p + WIDTH) // WIDTH * WIDTH, ones = p + rows.n_scratch
    cdef Py_ssize_t first, i, j, k, t, line, line_count, lines_per_step
    cdef Table[MAX_TABLES] outputs
    cdef Table table
    cdef const Py_ssize_t[::1] groups
    cdef double[:, :, ::1] sums
    if table_count > MAX_TABLES:
        raise ValueError(f"tables has {table_count} entries, but the limit is {MAX_TABLES}.")
    for t in range(table_count if n else 0):
        groups, sums = tables[t]
        outputs[t] = Table(&groups[0], &sums[0, 0, 0], sums.shape[1] * sums.shape[2], sums.shape[2])
    # After any scratch columns, the block has a column of ones, and one of zeros for the padding.
    cdef Block block = Block(ones + 2, HEIGHT)
    cdef intptr_t[::1] offsets = block.ld * np.minimum(np.arange(width), p + 1)
    for j in range(p, width):
        offsets[j] += rows.n_scratch * block.ld
    for i in range(HEIGHT):
        block.values[ones * block.ld + i] = 1
    cdef double[::1] transposed = np.empty(ROW_MULTIPLE * width)
    cdef double[HEIGHT] block_scales
    cdef (const char*)[MAX_LINES] lines
    cdef const double* row_weights = get_address(weights)
    cdef double* total
    cdef bint has_coef = coef is not None
    cdef Span span
    with nogil:
        for i in range(HEIGHT):
            block_scales[i] = 0
        while start < n:
            span = make_span(NULL, start, n, HEIGHT)
            block.fill(rows, span, get_address(shift), NULL)
            line_count = rows.list_cache_lines(
                make_span(NULL, start + HEIGHT, n, HEIGHT), lines, MAX_LINES
            )
            line, lines_per_step = 0, line_count * ROW_MULTIPLE // HEIGHT + 1
            for k in range(scales.shape[0]):
                if has_coef:
                    subtract_predictions(
                        block, span.count, &coef[k, 0], p,
                        row_weights + start if row_weights else NULL, &scales[k, start],
                    )
                for i in range(span.count):
                    block_scales[i] = scales[k, start + i]
                first = 0
                while first < span.count:
                    for _ in range(min(lines_per_step, line_count - line)):
                        prefetch_l2(lines[line])
                        line += 1
                    transpose_rows(
                        block.values + first, &offsets[0], width, &block_scales[first],
                        &transposed[0],
                    )
                    for t in range(table_count):
                        table = outputs[t]
                        table.sums += k * table.size
                        table.groups += start + first
                        if table.size > MAX_CACHED_VALUES:
                            for i in range(min(ROW_MULTIPLE, n - start - first - PREFETCH_ROWS)):
                                total = table.sums + table.groups[i + PREFETCH_ROWS] * table.width
                                for j in range(0, table.width + 7, 8):
                                    prefetch(total + min(j, table.width - 1))
                        scatter_rows(
                            &transposed[0], width, min(ROW_MULTIPLE, span.count - first),
                            table.groups, table.sums, table.width,
                        )
                    first += ROW_MULTIPLE
            start += span.count


cdef inline uint64_t hash_key(Py_ssize_t key, int bit_count) noexcept nogil:
    return <uint64_t>key * 0x9E3779B97F4A7C15ULL >> (64 - bit_count)


def mark_repeated(const Py_ssize_t[::1] keys):
    """A mask of every key that occurs more than once, and about 10% of the others.

    A hash of the key selects a pair of bits, which record its first and second occurrence.
    """
    cdef Py_ssize_t n = keys.shape[0], i
    cdef int bit_count = (<object>(8 * n)).bit_length()
    cdef uint8_t[::1] pairs = np.zeros((<Py_ssize_t>1 << bit_count) // 4 + 1, np.uint8)
    result = np.empty(n, np.uint8)
    cdef uint8_t[::1] out = result
    cdef uint64_t slot
    cdef uint8_t seen
    with nogil:
        for i in range(n):
            prefetch(&pairs[hash_key(keys[min(i + 32, n - 1)], bit_count) >> 2])
            slot = hash_key(keys[i], bit_count)
            seen = 1 << 2 * (slot & 3)
            pairs[slot >> 2] |= seen | (pairs[slot >> 2] & seen) << 1
        for i in range(n):
            prefetch(&pairs[hash_key(keys[min(i + 32, n - 1)], bit_count) >> 2])
            slot = hash_key(keys[i], bit_count)
            out[i] = pairs[slot >> 2] >> (2 * (slot & 3) + 1) & 1
    return result.view(bool)


cdef inline void add_multiple(
    double* out, const double* left, const double* right, double multiple, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < width:
        vstore(out + j, vfma(vload(right + j), vsplat(multiple), vload(left + j)))
        j += WIDTH


def sum_windows(
    const double[:, ::1] values, const Py_ssize_t[::1] positions, Py_ssize_t width,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Moving sums of rows at increasing positions, over (end − width, end] for start ≤ end < stop.

    Each run of m windows with the same rows gives one row: their sum times √(m / width).
    The rows of values are padded to a multiple of VECTOR_WIDTH.
    """
    cdef Py_ssize_t n = values.shape[0], p = values.shape[1], head = 0, tail = 0, count = 0
    cdef Py_ssize_t next_end
    result = np.empty((min(2 * n, stop - start), p))
    cdef double[:, ::1] out = result
    cdef double[::1] buffer = np.zeros(p), zeros = np.zeros(p)
    cdef double* total = &buffer[0]
    cdef double scale
    with nogil:
        while start < stop:
            while head < n and positions[head] <= start:
                add_multiple(total, total, &values[head, 0], 1, p)
                head += 1
            while tail < head and positions[tail] + width <= start:
                add_multiple(total, total, &values[tail, 0], -1, p)
                tail += 1
            next_end = min(positions[head], stop) if head < n else stop
            if tail < head:
                next_end = min(next_end, positions[tail] + width)
                scale = sqrt(<double>(next_end - start) / width)
                add_multiple(&out[count, 0], &zeros[0], total, scale, p)
                count += 1
            else:
                buffer[:] = 0  # discards the rounding errors
            start = next_end
    return result[:count]
