"""Factorization of integers, by a lookup table or a hash table."""
cimport cython
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint64_t

from fastreg._kernels.fixed_effects.panel cimport BATCH
from fastreg._kernels.simd cimport prefetch

import numpy as np

ctypedef fused code_t:
    int8_t
    int16_t
    int32_t
    int64_t

cdef enum:
    PREFETCH_DISTANCE = 16
    MAX_CONTENDED_SIZE = 32768


def find_range(const code_t[::1] values):
    """The minimum and the maximum of at least one value."""
    cdef code_t low = values[0], high = values[0]
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            low, high = min(low, values[i]), max(high, values[i])
    return low, high


def mark_values(const code_t[::1] values, int64_t low, uint8_t[::1] is_used):
    """is_used[values − low] = 1. Threads may share ``is_used``."""
    cdef uint8_t* marks = &is_used[0]
    cdef const code_t* items = &values[0] if values.shape[0] else NULL
    cdef Py_ssize_t n = values.shape[0], first = 0, i
    cdef int64_t[BATCH] batch
    with nogil:
        # Threads would contend for the few cache lines of a small table if they kept writing.
        while first + BATCH <= n and is_used.shape[0] > MAX_CONTENDED_SIZE:
            for i in range(BATCH):
                batch[i] = items[first + i] - low
            for i in range(BATCH):
                marks[batch[i]] = 1
            first += BATCH
        for i in range(first, n):
            if not marks[items[i] - low]:
                marks[items[i] - low] = 1


def map_values(
    const code_t[::1] values, int64_t low, const Py_ssize_t[::1] table, Py_ssize_t[::1] out
):
    """out = table[values − low]."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            out[i] = table[values[i] - low]


@cython.final
cdef class HashEncoder:
    """Numbers keys in order of appearance. Open addressing, at most half full."""
    cdef int64_t[:, ::1] slots  # a key, and its code plus 1
    cdef Py_ssize_t count
    cdef int shift

    def __init__(self):
        self.slots, self.shift = np.zeros((256, 2), np.int64), 56

    cdef inline Py_ssize_t hash(self, int64_t key) noexcept nogil:
        cdef uint64_t bits = <uint64_t>key * 0x9E3779B97F4A7C15ULL
        return (bits ^ bits >> 32) * 0xD6E8FEB86659FD93ULL >> self.shift

    cdef inline int64_t* find_slot(self, int64_t key) noexcept nogil:
        cdef Py_ssize_t index = self.hash(key)
        while self.slots[index, 1] and self.slots[index, 0] != key:
            index = (index + 1) & (self.slots.shape[0] - 1)
        return &self.slots[index, 0]

    cdef grow(self):
        cdef int64_t[:, ::1] previous = self.slots
        cdef int64_t* slot
        cdef Py_ssize_t i
        self.slots, self.shift = np.zeros((2 * previous.shape[0], 2), np.int64), self.shift - 1
        with nogil:
            for i in range(previous.shape[0]):
                if previous[i, 1]:
                    slot = self.find_slot(previous[i, 0])
                    slot[0], slot[1] = previous[i, 0], previous[i, 1]

    def encode(self, const int64_t[::1] keys, Py_ssize_t[::1] out):
        cdef Py_ssize_t n = keys.shape[0], i = 0
        cdef int64_t* slot
        while i < n:
            if 2 * self.count >= self.slots.shape[0]:
                self.grow()
            with nogil:
                while i < n and 2 * self.count < self.slots.shape[0]:
                    prefetch(&self.slots[self.hash(keys[min(i + PREFETCH_DISTANCE, n - 1)]), 0])
                    slot = self.find_slot(keys[i])
                    if not slot[1]:
                        self.count += 1
                        slot[0], slot[1] = keys[i], self.count
                    out[i] = slot[1] - 1
                    i += 1

    def get_keys(self):
        """The distinct keys, in the order of their codes."""
        result = np.empty(self.count + 1, np.int64)
        cdef int64_t[::1] keys = result
        cdef Py_ssize_t i
        with nogil:
            for i in range(self.slots.shape[0]):
                keys[self.slots[i, 1]] = self.slots[i, 0]
        return result[1:]
