"""Integer passes over factors: counting, grouping, singletons, components and nesting."""
from libc.stdint cimport int32_t

from fastreg._kernels.fixed_effects.panel cimport BATCH
from fastreg._kernels.simd cimport prefetch

import numpy as np

ctypedef fused value_t:
    int32_t
    double

cdef enum:
    PREFETCH_DISTANCE = 32


def count_levels(const Py_ssize_t[::1] codes, Py_ssize_t level_count):
    """The row count of each level, and the number of runs of equal codes."""
    result = np.zeros(level_count, np.int32)
    cdef int32_t[::1] counts = result
    cdef Py_ssize_t[BATCH] batch
    cdef Py_ssize_t n = codes.shape[0], run_count = 1, first = 0, i
    with nogil:
        while first + BATCH <= n:
            for i in range(BATCH):
                batch[i] = codes[first + i]
            for i in range(BATCH):
                counts[batch[i]] += 1
                run_count += batch[i] != (batch[i - 1] if i else codes[max(first - 1, 0)])
            first += BATCH
        for i in range(first, n):
            counts[codes[i]] += 1
            run_count += codes[i] != codes[max(i - 1, 0)]
    return result, run_count


def find_runs(const Py_ssize_t[::1] codes, const int32_t[::1] counts):
    """The start and the level of each run, if each level has exactly one."""
    arrays = np.zeros(len(counts) + 1, np.int32), np.empty(len(counts), np.int32)
    cdef int32_t[::1] starts = arrays[0], levels = arrays[1]
    cdef Py_ssize_t n = codes.shape[0], g
    with nogil:
        for g in range(counts.shape[0]):
            prefetch(&codes[min(<Py_ssize_t>starts[g] + 16 * PREFETCH_DISTANCE, n - 1)])
            levels[g] = codes[starts[g]]
            starts[g + 1] = starts[g] + counts[levels[g]]
    return arrays


def find_sorted_positions(const Py_ssize_t[::1] codes, const int32_t[::1] starts):
    """Each row's position after a stable counting sort, in which level g begins at starts[g]."""
    result = np.empty(len(codes), np.int32)
    cdef int32_t[::1] positions = result, cursors = np.array(starts)
    cdef Py_ssize_t[BATCH] batch
    cdef Py_ssize_t n = codes.shape[0], first = 0, i
    with nogil:
        while first + PREFETCH_DISTANCE + BATCH <= n:
            for i in range(BATCH):
                batch[i] = codes[first + i]
                prefetch(&cursors[codes[first + PREFETCH_DISTANCE + i]])
            for i in range(BATCH):
                positions[first + i] = cursors[batch[i]]
                cursors[batch[i]] += 1
            first += BATCH
        for i in range(first, n):
            positions[i] = cursors[codes[i]]
            cursors[codes[i]] += 1
    return result


def sum_weights(const Py_ssize_t[::1] codes, const double[::1] weights, Py_ssize_t level_count):
    """``np.bincount``, without its validation pass and without the GIL."""
    result = np.zeros(level_count)
    cdef double[::1] sums = result
    cdef Py_ssize_t[BATCH] batch
    cdef Py_ssize_t n = codes.shape[0], first = 0, i
    with nogil:
        while first + BATCH <= n:
            for i in range(BATCH):
                batch[i] = codes[first + i]
            for i in range(BATCH):
                sums[batch[i]] += weights[first + i]
            first += BATCH
        for i in range(first, n):
            sums[codes[i]] += weights[i]
    return result


def copy_codes(const Py_ssize_t[::1] codes, int32_t offset, int32_t[:] out):
    """out[i] = codes[i] + offset."""
    cdef Py_ssize_t i, stride = out.strides[0] // sizeof(int32_t)
    cdef int32_t* values = &out[0]
    with nogil:
        if stride == 1:  # vectorized
            for i in range(codes.shape[0]):
                values[i] = <int32_t>codes[i] + offset
        else:
            for i in range(codes.shape[0]):
                values[i * stride] = <int32_t>codes[i] + offset


def scatter_rows(const value_t[:, ::1] values, const int32_t[::1] positions, value_t[:, ::1] out):
    """out[positions[i]] = values[i]."""
    cdef Py_ssize_t n = values.shape[0], i, j
    with nogil:
        for i in range(n):
            prefetch(&out[positions[min(i + PREFETCH_DISTANCE, n - 1)], 0])
            for j in range(values.shape[1]):
                out[positions[i], j] = values[i, j]


def peel_singletons(const int32_t[:, ::1] codes, int32_t[::1] counts):
    """Remove rows while some level has a count of 1. Levels are numbered across the factors.

    Returns the removed rows in order, and the level that removed each.
    """
    cdef Py_ssize_t level_count = counts.shape[0], head = 0, tail = 0, count = 0, level, row, f
    arrays = np.empty((2, level_count), np.intp)
    cdef Py_ssize_t[:, ::1] removed = arrays
    # The exclusive or of a level's remaining rows is the row itself once only one is left.
    cdef int32_t[::1] rows = np.zeros(level_count, np.int32)
    cdef int32_t[::1] queue = np.empty(level_count, np.int32)
    with nogil:
        for row in range(codes.shape[0]):
            for f in range(codes.shape[1]):
                rows[codes[row, f]] ^= <int32_t>row
        for level in range(level_count):
            if counts[level] == 1:
                queue[tail] = level
                tail += 1
        while head < tail:
            level = queue[head]
            head += 1
            if counts[level] != 1:
                continue
            row = rows[level]
            removed[0, count], removed[1, count] = row, level
            count += 1
            for f in range(codes.shape[1]):
                level = codes[row, f]
                counts[level] -= 1
                rows[level] ^= <int32_t>row
                if counts[level] == 1:
                    queue[tail] = level
                    tail += 1
    return arrays[0, :count].copy(), arrays[1, :count].copy()


def substitute_singletons(
    const int32_t[:, ::1] codes, const Py_ssize_t[::1] levels, const double[:, ::1] targets,
    double[:, ::1] effects,
):
    """From the last removed row to the first, set its singleton level to fit ``targets``."""
    cdef Py_ssize_t i, f, k
    cdef double remainder
    with nogil:
        for i in range(codes.shape[0] - 1, -1, -1):
            for k in range(targets.shape[1]):
                remainder = targets[i, k]
                for f in range(codes.shape[1]):
                    if codes[i, f] != levels[i]:
                        remainder -= effects[codes[i, f], k]
                effects[levels[i], k] = remainder


cdef inline int32_t find_root(int32_t* parents, int32_t node) noexcept nogil:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


def label_components(
    const int32_t[::1] starts, const int32_t[:] codes, int32_t offset, Py_ssize_t level_count
):
    """Number the components of the levels ``codes − offset``, joined by groups (union-find).

    Returns the number of components and each level's label.
    """
    result = np.arange(level_count, dtype=np.int32)
    cdef int32_t[::1] parents = result
    cdef Py_ssize_t count = level_count, label = 0, g, i
    cdef int32_t root, other
    with nogil:
        for g in range(starts.shape[0] - 1):
            if count == 1:
                break
            root = find_root(&parents[0], codes[starts[g]] - offset)
            for i in range(starts[g] + 1, starts[g + 1]):
                other = find_root(&parents[0], codes[i] - offset)
                if other != root:
                    parents[max(root, other)] = min(root, other)
                    root = min(root, other)
                    count -= 1
        for i in range(level_count):  # a parent precedes its children, so it has its label
            if parents[i] == i:
                parents[i] = label
                label += 1
            else:
                parents[i] = parents[parents[i]]
    return count, result


def is_nested(const Py_ssize_t[::1] codes, Py_ssize_t level_count, const Py_ssize_t[::1] clusters):
    """Whether the rows of each level lie in one cluster."""
    cdef int32_t[::1] cluster_by_level = np.zeros(level_count, np.int32)  # plus 1; 0 is unseen
    cdef Py_ssize_t n = codes.shape[0], i = 0
    cdef int32_t known
    with nogil:
        while i < n:
            known = cluster_by_level[codes[i]]
            if (known != 0) & (known != clusters[i] + 1):
                break
            cluster_by_level[codes[i]] = clusters[i] + 1
            i += 1
    return i == n
