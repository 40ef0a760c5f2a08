"""The order in which an epoch visits the rows."""
from fastreg._kernels.staging cimport RUN

cdef enum:
    WINDOW_RUNS = 64
    WINDOW = RUN * WINDOW_RUNS


cdef struct Order:
    # Runs of neighboring rows are shuffled, and those of each window are interleaved at random.
    # So memory is read in streams, column-major storage can be transposed a window at a time, and
    # every storage has the same order.
    Py_ssize_t n_rows
    const Py_ssize_t* runs
    const Py_ssize_t* slots
    const Py_ssize_t* last_slots  # of the window that is not full


cdef inline size_t get_slot(const Order* order, size_t position) noexcept nogil:
    cdef bint is_full = (position | (WINDOW - 1)) < <size_t>order.n_rows
    return (order.slots if is_full else order.last_slots)[position % WINDOW]


cdef inline Py_ssize_t get_row_index(const Order* order, size_t position) noexcept nogil:
    """The row visited at a position. Prefetching past the end gets the last row."""
    position = min(position, <size_t>order.n_rows - 1)
    cdef size_t slot = get_slot(order, position)
    return order.runs[position // WINDOW * WINDOW_RUNS + slot // RUN] * RUN + slot % RUN
