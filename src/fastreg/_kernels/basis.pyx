"""Expanding rows into basis functions: a block at a time, or from one sparse matrix to another."""
cimport cython

from fastreg._kernels.rows cimport ROW_MULTIPLE, DerivedRows, Rows, Span, index_t, pad_count
from fastreg._kernels.simd cimport (
    WIDTH, vec, vexp, vfma, vif_less, vload, vsplat, vstore, vzero,
)

import numpy as np

cdef enum:
    MAX_VECTORS = 4  # in a group of ROW_MULTIPLE rows
    MAX_CENTERS = 8  # in a tile, which has WIDTH of them and so always eight sums


cdef inline void store_scaled(
    double* column, Py_ssize_t i, vec value, vec shift, const double* scale
) noexcept nogil:
    vstore(column + i, (value - shift) * vload(scale + i) if scale else value - shift)


@cython.final
cdef class PolynomialRows(DerivedRows):
    """Terms of a three-term recurrence, each from two earlier ones.

    Term 0 is the constant 1, and is not a column. With (j, a, b) = steps[t], term t + 1 is
    gain[t]·(x[j] − origin[j])·term a − damping[t]·term b.
    """
    cdef const Py_ssize_t[:, ::1] steps
    cdef const double[::1] origin, gain, damping
    cdef Py_ssize_t n_retained  # the leading terms, which later ones are made from

    def __init__(self, Rows source, origin, steps, gain, damping):
        DerivedRows.__init__(self, source)
        self.steps, self.gain, self.damping = steps, gain, damping
        self.origin, self.n_columns = origin, len(steps)
        self.n_retained = steps[:, 1].max() + 1
        self.n_scratch = self.n_retained + source.n_columns + source.n_scratch

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef double* retained = out + self.n_columns * ld
        cdef double* inputs = retained + self.n_retained * ld
        cdef Py_ssize_t count = pad_count(span.count), i, t
        self.source.pack(span, &self.origin[0], NULL, inputs, ld)
        for i in range(count):
            retained[i] = 1
        for t in range(self.n_columns):
            apply_recurrence(
                inputs + self.steps[t, 0] * ld, retained + self.steps[t, 1] * ld,
                retained + self.steps[t, 2] * ld, self.gain[t], self.damping[t], shift[t], scale,
                count, retained + (t + 1) * ld if t + 1 < self.n_retained else NULL, out + t * ld,
            )


cdef inline void apply_recurrence(
    const double* x, const double* last, const double* before, double gain, double damping,
    double shift, const double* scale, Py_ssize_t count, double* retained, double* column,
) noexcept nogil:
    cdef Py_ssize_t i = 0
    cdef vec value
    while i < count:
        value = vsplat(gain) * vload(x + i) * vload(last + i)
        if damping:
            value = vfma(vsplat(-damping), vload(before + i), value)
        if retained:
            vstore(retained + i, value)
        store_scaled(column, i, value, vsplat(shift), scale)
        i += WIDTH


def expand_sparse(
    const double[::1] data, const index_t[::1] indices, const index_t[::1] indptr,
    const double[::1] multiplier, const Py_ssize_t[::1] offsets, bint has_products, bint has_powers,
    double[::1] out_data, index_t[::1] out_indices, const index_t[::1] out_indptr,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Fill some rows of a CSR matrix with the monomials of another's, after scaling its columns.

    ``offsets`` are those of ``MonomialTable``. The row lengths in ``out_indptr`` set the degree.
    """
    cdef Py_ssize_t max_length = np.diff(out_indptr[start : stop + 1]).max(initial=0)
    cdef Py_ssize_t[::1] last = np.empty(max_length, np.intp)  # each term's last factor, in the row
    cdef Py_ssize_t row, first, length, index, parent, i, offset
    with nogil:
        for row in range(start, stop):
            first, length = out_indptr[row], indptr[row + 1] - indptr[row]
            for i in range(length):
                index = indptr[row] + i
                out_data[first + i] = data[index] * multiplier[indices[index]]
                out_indices[first + i], last[i] = indices[index], i
            index, parent = first + length, first
            while index < out_indptr[row + 1]:
                offset, i = offsets[out_indices[parent] + 1] - 1, last[parent - first]
                for i in range(i + (not has_powers), length if has_products else i + 1):
                    out_data[index] = out_data[parent] * out_data[first + i]
                    out_indices[index], last[index - first] = offset + out_indices[first + i], i
                    index += 1
                parent += 1


def compute_basis_change_table(
    const double[::1] slope, const double[::1] intercept, const double[::1] gain,
    const double[::1] damping, const double[::1] other_gain, const double[::1] other_damping,
    Py_ssize_t degree,
):
    """[j, i, k] is the coefficient of Q[i](u) in P[k](slope[j]·u + intercept[j]).

    P[k + 1](z) = gain[k]·z·P[k](z) − damping[k]·P[k − 1](z), and Q has the other recurrence.
    """
    result = np.zeros((slope.shape[0], degree + 1, degree + 1))
    cdef double[:, :, ::1] table = result
    cdef Py_ssize_t j, k, i
    cdef double times_z, raised
    for j in range(slope.shape[0]):
        table[j, 0, 0] = 1
        for k in range(degree):
            for i in range(k + 2):
                times_z = table[j, i, k] * intercept[j]
                if i > 0:
                    times_z += table[j, i - 1, k] * (slope[j] / other_gain[i - 1])
                if i < k:
                    raised = table[j, i + 1, k] * (slope[j] / other_gain[i + 1])
                    times_z += raised * other_damping[i + 1]
                table[j, i, k + 1] = gain[k] * times_z - damping[k] * table[j, i, max(k - 1, 0)]
    return result


@cython.final
cdef class RadialRows(DerivedRows):
    """Column t is exp(−rate[t]·‖(x − origin)·multiplier − centers[t]‖²)."""
    cdef const double[:, ::1] centers
    cdef const double[::1] origin, multiplier, rate

    def __init__(self, Rows source, origin, multiplier, centers, rate):
        DerivedRows.__init__(self, source)
        self.multiplier, self.centers, self.rate = multiplier, centers, rate
        self.origin, self.n_columns = origin, len(centers)
        self.n_scratch = source.n_columns + source.n_scratch

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef double* inputs = out + self.n_columns * ld
        cdef Py_ssize_t count = pad_count(span.count), p = self.source.n_columns, i, j, t
        self.source.pack(span, &self.origin[0], NULL, inputs, ld)
        for j in range(p):
            for i in range(count):
                inputs[j * ld + i] = multiply_clipped(inputs[j * ld + i], self.multiplier[j])
        cdef const double* centers[MAX_CENTERS]
        cdef double* columns[MAX_CENTERS]
        cdef Py_ssize_t first = 0
        while first < self.n_columns:
            for j in range(WIDTH):
                t = min(first + j, self.n_columns - 1)  # a partial tile repeats the last center
                centers[j], columns[j] = &self.centers[t, 0], out + t * ld
            compute_squared_distances(inputs, ld, p, centers, count, columns)
            for t in range(first, t + 1):
                apply_gaussian(out + t * ld, count, self.rate[t], shift[t], scale)
            first += WIDTH


cdef inline double multiply_clipped(double value, double multiplier) noexcept nogil:
    """Their product, limited so that its square is finite. NaN if the value is not finite."""
    return max(-1e150, min(1e150, value * multiplier)) + value * 0


cdef inline void compute_squared_distances(
    const double* inputs, Py_ssize_t ld, Py_ssize_t p, const double** centers, Py_ssize_t count,
    double** out,
) noexcept nogil:
    """From differences, since ‖x‖² − 2x·c + ‖c‖² cancels where the function is largest."""
    cdef vec sums[MAX_CENTERS][MAX_VECTORS]
    cdef vec difference
    cdef Py_ssize_t i = 0, j, t, part
    while i < count:
        for t in range(WIDTH):
            for part in range(ROW_MULTIPLE // WIDTH):
                sums[t][part] = vzero()
        for j in range(p):
            for t in range(WIDTH):
                for part in range(ROW_MULTIPLE // WIDTH):
                    difference = vload(inputs + j * ld + i + part * WIDTH) - vsplat(centers[t][j])
                    sums[t][part] = vfma(difference, difference, sums[t][part])
        for t in range(WIDTH):
            for part in range(ROW_MULTIPLE // WIDTH):
                vstore(out[t] + i + part * WIDTH, sums[t][part])
        i += ROW_MULTIPLE


cdef inline void apply_gaussian(
    double* column, Py_ssize_t count, double rate, double shift, const double* scale
) noexcept nogil:
    cdef Py_ssize_t i = 0, _
    cdef vec exponent, value
    while i < count:
        for _ in range(ROW_MULTIPLE // WIDTH):
            exponent = vload(column + i) * vsplat(-rate)
            # Values below 1e-100 are zero, so that products are never denormal, which is slow.
            value = vif_less(exponent, vsplat(-230.0), vzero(), vexp(exponent))
            store_scaled(column, i, value, vsplat(shift), scale)
            i += WIDTH
