"""Copying runs of any source's rows to a row-major staging buffer."""
from fastreg._kernels.rows cimport ROW_MULTIPLE, DenseRows, Rows, Span, pad_count, make_span
from fastreg._kernels.simd cimport prefetch_l2

import numpy as np

cdef enum:
    CACHE_LINE = 64
    MAX_LINES = 1024

RUN_ROWS = RUN


def allocate_aligned(Py_ssize_t size):
    """A float64 vector that starts on a cache line, so that no load straddles two."""
    cdef double[::1] memory = np.empty(size + CACHE_LINE // 8)
    cdef Py_ssize_t first = -<size_t>&memory[0] % CACHE_LINE // 8
    return np.asarray(memory)[first : first + size]


def copy_aligned(values):
    copy = allocate_aligned(values.size).reshape(values.shape)
    copy[...] = values
    return copy


def get_staged_width(Rows rows):
    return pad_count(rows.n_columns)


def stage_rows(
    Rows rows, const Py_ssize_t[::1] runs, Py_ssize_t first, Py_ssize_t last, Py_ssize_t part,
    Py_ssize_t n_parts, double[:, ::1] buffer,
):
    """Copy one part of the runs that hold positions first to last. The buffer has whole runs."""
    cdef Py_ssize_t width = buffer.shape[1], n = rows.n_rows, j, n_lines, n_fetched
    cdef Py_ssize_t first_run = first // RUN, n_runs = (last - first + RUN - 1) // RUN
    cdef Py_ssize_t run = n_runs * part // n_parts, stop = n_runs * (part + 1) // n_parts
    # A run is packed by columns. Packing that again, as if its columns were rows, transposes it.
    array = copy_aligned(np.zeros((width + rows.n_scratch, RUN)))
    cdef DenseRows columns = DenseRows(array)
    cdef double[:, ::1] by_columns = array
    cdef const double[::1] zeros = np.zeros(max(RUN, width))
    cdef (const char*)[MAX_LINES] lines
    cdef Span span
    with nogil:
        while run < stop:
            span = make_span(NULL, runs[first_run + run] * RUN, n, RUN)
            rows.pack(span, &zeros[0], NULL, &by_columns[0, 0], RUN)
            span = make_span(NULL, runs[first_run + min(run + 1, stop - 1)] * RUN, n, RUN)
            n_lines, n_fetched, j = rows.list_cache_lines(span, lines, MAX_LINES), 0, 0
            while j < width:
                while n_fetched * width < n_lines * (j + ROW_MULTIPLE):
                    prefetch_l2(lines[n_fetched])
                    n_fetched += 1
                span = make_span(NULL, j, width, ROW_MULTIPLE)
                columns.pack(span, &zeros[0], NULL, &buffer[run * RUN, j], width)
                j += ROW_MULTIPLE
            run += 1
