"""Dictionary encoding of Arrow strings: into one or two bytes a row, or by way of integer keys."""
cimport cython
from libc.stdint cimport int8_t, int16_t, intptr_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy

from fastreg._kernels.rows cimport index_t

import numpy as np

cdef enum:
    SLOT_BITS = 16
    MAX_LEVELS = 32767  # half the slots

ctypedef fused code_t:
    int8_t
    int16_t

ctypedef fused any_code_t:
    int8_t
    int16_t
    Py_ssize_t


cdef inline uint64_t mix_bits(uint64_t value) noexcept nogil:
    return (value ^ value >> 32) * 0x9E3779B97F4A7C15ULL


cdef inline uint64_t compute_key(
    const uint8_t* text, Py_ssize_t length, const uint8_t* buffer_end
) noexcept nogil:
    """The bytes and the length of a string under 8 bytes, and a hash of a longer one.

    Their highest byte tells the two apart. The processor is little-endian, as Arrow requires.
    """
    cdef uint64_t key = 0, word
    cdef Py_ssize_t i
    if length < 8:
        if buffer_end - text >= 8:
            memcpy(&key, text, 8)
        elif length:
            memcpy(&key, text, length)
        return key & ((1ULL << 8 * length) - 1) | <uint64_t>length << 56
    for i in range(0, length, 8):
        memcpy(&word, text + min(i, length - 8), 8)
        key = mix_bits(key + word)
    return (key ^ key >> 56) | 255ULL << 56


def compute_keys(const index_t[::1] offsets, const uint8_t[::1] data, uint64_t[::1] out):
    """A key for each string. Returns whether any key is a hash, which two strings may share."""
    cdef const uint8_t* start = &data[0]
    cdef Py_ssize_t row, length
    cdef bint has_hashes = False
    with nogil:
        for row in range(out.shape[0]):
            length = offsets[row + 1] - offsets[row]
            out[row] = compute_key(start + offsets[row], length, start + data.shape[0])
            has_hashes |= length >= 8
    return has_hashes


@cython.final
cdef class StringEncoder:
    """Numbers strings in order of appearance. Their buffers must outlive it."""
    cdef int16_t[::1] slots
    cdef uint64_t[::1] keys
    cdef intptr_t[::1] addresses
    cdef Py_ssize_t[::1] lengths
    cdef Py_ssize_t count

    def __init__(self):
        self.slots = np.full(1 << SLOT_BITS, -1, np.int16)
        self.keys = np.empty(MAX_LEVELS, np.uint64)
        self.addresses, self.lengths = np.empty(MAX_LEVELS, np.intp), np.empty(MAX_LEVELS, np.intp)

    def get_levels(self):
        return [
            (<const char*>self.addresses[code])[: self.lengths[code]].decode("utf-8")
            for code in range(self.count)
        ]

    def encode(
        self, const index_t[::1] offsets, const uint8_t[::1] data, const uint8_t[::1] validity,
        Py_ssize_t first, code_t[::1] out,
    ):
        """Encode an array's rows from ``first`` on, with −1 for null. False if a code overflows."""
        cdef Py_ssize_t capacity = 127 if code_t is int8_t else MAX_LEVELS
        cdef const uint8_t* start = &data[0]
        cdef const uint8_t* end = start + data.shape[0]
        cdef const uint8_t* text
        cdef Py_ssize_t row, length, slot, code
        cdef uint64_t key
        cdef bint fits = True
        with nogil:
            for row in range(first, first + out.shape[0]):
                if validity is not None and not validity[row >> 3] >> (row & 7) & 1:
                    out[row - first] = -1
                    continue
                text, length = start + offsets[row], offsets[row + 1] - offsets[row]
                key = compute_key(text, length, end)
                slot = mix_bits(key) >> (64 - SLOT_BITS)
                code = self.slots[slot]
                while code >= 0 and not self.matches(code, key, text, length):
                    slot = (slot + 1) % (1 << SLOT_BITS)
                    code = self.slots[slot]
                if code < 0:
                    if self.count >= capacity:
                        fits = False
                        break
                    code = self.slots[slot] = self.count
                    self.keys[code], self.addresses[code] = key, <intptr_t>text
                    self.lengths[code] = length
                    self.count += 1
                out[row - first] = code
        return fits

    cdef inline bint matches(
        self, Py_ssize_t code, uint64_t key, const uint8_t* text, Py_ssize_t length
    ) noexcept nogil:
        if self.keys[code] != key:
            return False
        return length < 8 or (
            self.lengths[code] == length and not memcmp(<void*>self.addresses[code], text, length)
        )


def renumber_codes(any_code_t[::1] codes, const Py_ssize_t[::1] new_codes):
    """Replace each code c by new_codes[c + 1]."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(codes.shape[0]):
            codes[i] = new_codes[codes[i] + 1]
