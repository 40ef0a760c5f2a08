"""Assigning rows to folds, and summing each fold's cross-products in one pass."""
from cpython.ref cimport PyObject
from libc.stdint cimport intptr_t, uint64_t

from fastreg._kernels.moments cimport Accumulator
from fastreg._kernels.rows cimport Span, get_address, make_span

import numpy as np


cdef inline uint64_t mix_bits(uint64_t x) noexcept nogil:
    """One step of SplitMix64."""
    x += 0x9E3779B97F4A7C15ULL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


def generate_fold_labels(Py_ssize_t first_row, Py_ssize_t count, Py_ssize_t n_folds, uint64_t seed):
    """The folds of `count` rows from first_row on. Each run of n_folds rows is a permutation.

    They depend on the seed and the row number alone.
    """
    cdef Py_ssize_t skipped = first_row % n_folds
    cdef Py_ssize_t n_runs = (skipped + count + n_folds - 1) // n_folds, run, i, other
    result = np.empty((n_runs, n_folds), np.intp)
    cdef Py_ssize_t[:, ::1] labels = result
    cdef uint64_t counter = mix_bits(seed) + <uint64_t>(first_row - skipped)
    with nogil:
        for run in range(n_runs):
            for i in range(n_folds):
                other = ((mix_bits(counter) >> 32) * <uint64_t>(i + 1)) >> 32
                labels[run, i] = labels[run, other]
                labels[run, other] = i
                counter += 1
    return result.reshape(-1)[skipped:skipped + count]


def accumulate_by_group(
    list accumulators, const Py_ssize_t[::1] labels, const double[::1] weights, Py_ssize_t start,
    Py_ssize_t stop,
):
    """Add each of rows start to stop to its label's accumulator. Returns each group's row count.

    Rows are buffered until their group has a whole block, so the data is read in order.
    """
    cdef Py_ssize_t n_groups = len(accumulators), row, group, prefetch_start = start
    cdef Py_ssize_t height = (<Accumulator?>accumulators[0]).block.height
    cdef const double* w = get_address(weights)
    cdef intptr_t[::1] addresses = np.empty(n_groups, np.intp)
    cdef Py_ssize_t[:, ::1] pending = np.empty((n_groups, height), np.intp)
    cdef Py_ssize_t[::1] n_pending = np.zeros(n_groups, np.intp)
    result = np.zeros(n_groups, np.intp)
    cdef Py_ssize_t[::1] counts = result
    cdef Span next_span
    for group in range(n_groups):
        addresses[group] = <intptr_t><PyObject*>(<Accumulator?>accumulators[group])
    with nogil:
        for row in range(start, stop):
            group = labels[row]
            pending[group, n_pending[group]] = row
            n_pending[group] += 1
            if n_pending[group] == height:
                prefetch_start = max(prefetch_start, row)
                next_span = make_span(NULL, prefetch_start, stop, height)
                (<Accumulator><PyObject*>addresses[group]).add_span(
                    make_span(&pending[group, 0], 0, height, height), w, next_span
                )
                prefetch_start += height
                counts[group] += height
                n_pending[group] = 0
        for group in range(n_groups):
            if n_pending[group]:
                (<Accumulator><PyObject*>addresses[group]).add_span(
                    make_span(&pending[group, 0], 0, n_pending[group], height), w,
                    make_span(NULL, stop, stop, 0),
                )
                counts[group] += n_pending[group]
    return result
