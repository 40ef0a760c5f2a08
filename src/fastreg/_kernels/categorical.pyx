"""One-hot encoded columns, read from integer codes: gathers, scatters and cross-tabulations.

With w indicator columns, a code below w is its row's column. Code w is the reference level,
w + 1 an unseen level and w + 2 a missing value.
"""
cimport cython
from cpython.ref cimport PyObject
from libc.math cimport NAN
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, intptr_t

from fastreg._kernels.rows cimport (
    MAX_BLOCK_ROWS, Block, Rows, Span, StridedRows, get_address, get_row, make_span, pad_count,
    scale_rows,
)
from fastreg._kernels.vector_products cimport axpy

import numpy as np

cdef enum:
    HEIGHT = 128

ctypedef fused label_t:
    int8_t
    int16_t
    int32_t
    int64_t


@cython.final
cdef class CategoricalRows(Rows):
    """Row i has the code table[labels[i] + 1], and is multiplied by that row of ``multiplier``.

    An unseen level is encoded as ``fractions``, and a missing value as NaN in column 0.
    """
    cdef StridedRows labels
    cdef const int32_t[::1] table
    cdef const double[::1] fractions
    cdef Rows multiplier

    def __init__(self, labels, table, fractions, Rows multiplier):
        self.labels, self.table, self.fractions = StridedRows(labels[:, None]), table, fractions
        self.n_rows, self.n_columns = len(labels), len(fractions)
        self.multiplier = multiplier
        self.n_scratch = 0 if multiplier is None else 1 + multiplier.n_scratch

    cdef void read_codes(self, Span span, int32_t* out) noexcept nogil:
        cdef const char* data = self.labels.data
        if self.labels.itemsize == 1:
            look_up_codes(<const int8_t*>data, &self.table[0] + 1, span, out)
        elif self.labels.itemsize == 2:
            look_up_codes(<const int16_t*>data, &self.table[0] + 1, span, out)
        elif self.labels.itemsize == 4:
            look_up_codes(<const int32_t*>data, &self.table[0] + 1, span, out)
        else:
            look_up_codes(<const int64_t*>data, &self.table[0] + 1, span, out)

    cdef void read_multiplier(self, Span span, double* out, Py_ssize_t ld) noexcept nogil:
        """``out`` has a column, and at least ``n_scratch`` in all."""
        cdef double shift = 0
        cdef Py_ssize_t i
        if self.multiplier is not None:
            self.multiplier.pack(span, &shift, NULL, out, ld)
        else:
            for i in range(span.count):
                out[i] = 1

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef Py_ssize_t width = self.n_columns, i, j, code
        cdef int32_t[MAX_BLOCK_ROWS] codes
        cdef double[MAX_BLOCK_ROWS] ones
        cdef double* values = out + width * ld if self.n_scratch else &ones[0]
        self.read_codes(span, codes)
        self.read_multiplier(span, values, ld)
        for j in range(width):
            for i in range(span.count):
                out[j * ld + i] = -shift[j]
        for i in range(span.count if width else 0):
            code = codes[i]
            if code < width:
                out[code * ld + i] += values[i]
            elif code == width + 1:
                for j in range(width):
                    out[j * ld + i] += self.fractions[j] * values[i]
            elif code == width + 2:
                out[i] = NAN
        scale_rows(out, ld, span.count, width, scale)


cdef inline void look_up_codes(
    const label_t* labels, const int32_t* table, Span span, int32_t* out
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(span.count):
        out[i] = table[labels[get_row(span, i)]]


def sum_by_label(const label_t[::1] labels, const double[::1] weights, Py_ssize_t level_count):
    """The total weight of each label from −1 on."""
    result = np.zeros(level_count + 1)
    cdef double[::1] totals = result
    cdef Py_ssize_t i
    with nogil:
        for i in range(labels.shape[0]):
            totals[labels[i] + 1] += 1 if weights is None else weights[i]
    return result


def gather_by_code(
    CategoricalRows rows, const double[:, ::1] table, double[:, ::1] out, Py_ssize_t start,
    Py_ssize_t stop,
):
    """out[i] += multiplier[i]·table[codes[i]], for rows start to stop."""
    cdef Py_ssize_t k = table.shape[1], i
    cdef int32_t[MAX_BLOCK_ROWS] codes
    cdef double[MAX_BLOCK_ROWS] ones
    cdef Block block = Block(rows.n_scratch, stop - start) if rows.n_scratch else None
    cdef double* values = block.values if rows.n_scratch else &ones[0]
    cdef Py_ssize_t ld = block.ld if rows.n_scratch else 0
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, MAX_BLOCK_ROWS)
            rows.read_codes(span, codes)
            rows.read_multiplier(span, values, ld)
            if k == 1:
                for i in range(span.count):
                    out[start + i, 0] += values[i] * table[codes[i], 0]
            else:
                for i in range(span.count):
                    axpy(k, values[i], &table[codes[i], 0], &out[start + i, 0])
            start += span.count


def scatter_by_code(
    CategoricalRows rows, const double[:, :] values, int power, double[:, ::1] table,
    Py_ssize_t start, Py_ssize_t stop,
):
    """table[codes[i]] += multiplier[i]**power·values[i] for rows start to stop; power is 1 or 2."""
    cdef Py_ssize_t k = table.shape[1], i, j
    cdef int32_t[MAX_BLOCK_ROWS] codes
    cdef Block block = Block(1 + rows.n_scratch, stop - start)
    cdef double* multiplier = block.values
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            rows.read_codes(span, codes)
            rows.read_multiplier(span, multiplier, block.ld)
            for i in range(span.count if power == 2 else 0):
                multiplier[i] *= multiplier[i]
            if k == 1:
                for i in range(span.count):
                    table[codes[i], 0] += multiplier[i] * values[start + i, 0]
            else:
                for i in range(span.count):
                    for j in range(k):
                        table[codes[i], j] += multiplier[i] * values[start + i, j]
            start += span.count


def add_cross_tabulations(
    list parts, const Py_ssize_t[::1] offsets, Rows dense, const double[::1] shift,
    const double[::1] weights, double[:, :] with_sparse, double[:, ::1] with_dense, Py_ssize_t low,
    Py_ssize_t high, Py_ssize_t start, Py_ssize_t stop,
):
    """``sparse.add_cross_products`` for several ``CategoricalRows`` of known levels.

    Those of parts[f] are columns offsets[f] to offsets[f + 1]. To avoid a branch, every reference
    level is counted in one extra row and column after the last.
    """
    cdef Py_ssize_t count = len(parts), width = dense.n_columns + 1, scratch_count = 0, f, g, i, j
    cdef Block block = Block(width + dense.n_scratch, min(stop - start, <Py_ssize_t>HEIGHT))
    cdef double[:, ::1] weighted = np.zeros((block.height, pad_count(width)))
    cdef int32_t[:, ::1] columns = np.empty((count, block.height), np.int32)
    cdef intptr_t[::1] addresses = np.empty(count, np.intp)
    cdef int32_t offset, size, discarded = offsets[count]
    cdef double weight, value
    cdef double* sums
    cdef CategoricalRows part
    cdef Span span
    for f, part in enumerate(parts):
        addresses[f] = <intptr_t><PyObject*>part
        scratch_count = max(scratch_count, part.n_scratch)
    cdef Block multipliers = Block(count + scratch_count, block.height)
    cdef double* values = multipliers.values
    cdef Py_ssize_t ld = multipliers.ld
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            block.fill_weighted(dense, span, get_address(shift), NULL)
            for i in range(span.count):
                weight = 1 if weights is None else weights[start + i]
                for j in range(width):
                    weighted[i, j] = weight * block.values[j * block.ld + i]
            for f in range(count):
                (<CategoricalRows><PyObject*>addresses[f]).read_codes(span, &columns[f, 0])
                (<CategoricalRows><PyObject*>addresses[f]).read_multiplier(
                    span, values + f * ld, ld
                )
                offset, size = offsets[f], offsets[f + 1] - offsets[f]
                for i in range(span.count):
                    columns[f, i] = offset + columns[f, i] if columns[f, i] < size else discarded
            for f in range(count):
                for i in range(span.count):
                    if not low <= columns[f, i] < high:
                        continue
                    value = values[f * ld + i]
                    axpy(with_dense.shape[1], value, &weighted[i, 0], &with_dense[columns[f, i], 0])
                    sums, weight = &with_sparse[columns[f, i], 0], value * weighted[i, width - 1]
                    if scratch_count:
                        for g in range(f, count):
                            sums[columns[g, i]] += weight * values[g * ld + i]
                    else:
                        for g in range(f, count):
                            sums[columns[g, i]] += weight
            start += span.count
