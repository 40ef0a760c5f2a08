"""The random row order of an epoch, by a blocked Fisher-Yates shuffle."""
from libc.stdint cimport uint64_t

from fastreg._kernels.staging cimport RUN

import numpy as np

WINDOW_ROWS = WINDOW


cdef inline Py_ssize_t draw_integer(uint64_t* state, Py_ssize_t count) noexcept nogil:
    """By SplitMix64 (Steele, Lea and Flood, 2014)."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = (state[0] ^ state[0] >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    return <Py_ssize_t>((bits >> 12) * 2.0**-52 * count)


cdef void shuffle_values(uint64_t* state, Py_ssize_t* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, other
    for i in range(1, count):
        other = draw_integer(state, i + 1)
        values[i], values[other] = values[other], values[i]


def draw_order(Py_ssize_t n_rows, generator):
    """One epoch's order, for `SGDKernel.run_steps`. Without a generator it is the identity."""
    order = (
        np.arange(n_rows // RUN + 1),
        np.arange(WINDOW if n_rows >= WINDOW else 1),
        np.arange(n_rows % WINDOW or 1),
    )
    if generator is None:
        return order
    cdef Py_ssize_t[::1] runs = order[0], slots = order[1], last_slots = order[2]
    cdef Py_ssize_t[WINDOW_RUNS] next_in_run
    cdef Py_ssize_t i, run
    cdef uint64_t state = generator.bit_generator.random_raw()
    shuffle_values(&state, &runs[0], n_rows // RUN)  # a run that is not full stays last
    shuffle_values(&state, &last_slots[0], last_slots.shape[0])
    if n_rows >= WINDOW:
        shuffle_values(&state, &slots[0], WINDOW)
        # Each run is rotated at random, so that the order does not inherit a period of the rows.
        for run in range(WINDOW_RUNS):
            next_in_run[run] = draw_integer(&state, RUN)
        for i in range(WINDOW):
            run = slots[i] // RUN
            slots[i] = run * RUN + next_in_run[run] % RUN
            next_in_run[run] += 1
    return order
