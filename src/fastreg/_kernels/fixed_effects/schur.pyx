"""The Schur complement S = DᵀW·M·D, where M demeans within the levels of the primary factor.

D holds the indicators of the other, secondary factors. Their levels are numbered consecutively.
"""
cimport cython
from libc.stdint cimport int32_t
from libc.string cimport memcmp

from fastreg._kernels.fixed_effects.panel cimport LANES, VECTORS, add_lanes
from fastreg._kernels.rows cimport get_address
from fastreg._kernels.simd cimport WIDTH, prefetch, vec, vfma, vload, vsplat, vstore, vzero

import numpy as np

cdef enum:
    PREFETCH_DISTANCE = 24  # cells
    CELL_BATCH = 4  # as panel.BATCH, but the codes of two factors must fit in registers


@cython.final
cdef class Cells:
    """Weighted combinations of levels, in groups that share a primary level.

    Group g has the cells from starts[g] to starts[g + 1]. A cell is a row, or several merged.
    """
    cdef readonly const int32_t[::1] starts
    cdef readonly const int32_t[:, ::1] codes
    cdef readonly const double[::1] weights

    def __init__(self, starts, codes, weights):
        self.starts, self.codes, self.weights = starts, codes, weights

    def multiply(
        self, const double[:, ::1] x, double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop
    ):
        """out += S·x, for the groups from start to stop."""
        cdef const double* weights = get_address(self.weights)
        cdef Py_ssize_t width = self.codes.shape[1]
        with nogil:  # constant arguments specialize the loops
            if width == 1:
                multiply_groups(self, 1, weights, &x[0, 0], &out[0, 0], start, stop)
            elif width == 2:
                multiply_groups(self, 2, weights, &x[0, 0], &out[0, 0], start, stop)
            else:
                multiply_groups(self, width, weights, &x[0, 0], &out[0, 0], start, stop)

    def eliminate(
        self, const int32_t[::1] levels, const double[::1] inverse_weights, double[:, ::1] primary,
        double[:, ::1] secondary, Py_ssize_t start, Py_ssize_t stop,
    ):
        """Turn the primary sums into means, and subtract their sums from ``secondary``.

        Group g has the primary level levels[g]. Returns the sum of squares that the means explain.
        """
        cdef const double* weights = get_address(self.weights)
        cdef const int32_t* codes = get_address_2d(self.codes)
        cdef const int32_t* starts = &self.starts[0]
        cdef Py_ssize_t width = self.codes.shape[1], g, i, v, entry
        cdef double[LANES] mean
        cdef double* sums
        cdef double* out = &secondary[0, 0] if width else NULL
        cdef vec[LANES] explained
        cdef vec values
        for v in range(VECTORS):
            explained[v] = vzero()
        with nogil:
            for g in range(start, stop):
                sums = &primary[levels[g], 0]
                for v in range(VECTORS):
                    values = vload(sums + v * WIDTH) * vsplat(inverse_weights[levels[g]])
                    explained[v] = vfma(values, vload(sums + v * WIDTH), explained[v])
                    vstore(&mean[v * WIDTH], values)
                    vstore(sums + v * WIDTH, values)
                if not weights:
                    for entry in range(width * starts[g], width * starts[g + 1]):
                        add_lanes(out + <Py_ssize_t>LANES * codes[entry], -1, mean)
                for i in range(starts[g], starts[g + 1] if weights else 0):
                    for entry in range(width * i, width * (i + 1)):
                        add_lanes(out + <Py_ssize_t>LANES * codes[entry], -weights[i], mean)
        return to_array(explained)

    def substitute(
        self, const int32_t[::1] levels, const double[::1] inverse_weights, double[:, ::1] primary,
        const double[:, ::1] secondary, Py_ssize_t start, Py_ssize_t stop,
    ):
        """Subtract from ``primary`` each group's mean of the ``secondary`` effects."""
        cdef const double* weights = get_address(self.weights)
        cdef const int32_t* codes = get_address_2d(self.codes)
        cdef const int32_t* starts = &self.starts[0]
        cdef const double* effects = &secondary[0, 0]
        cdef Py_ssize_t width = self.codes.shape[1], g, i, v, entry
        cdef double[LANES] total
        with nogil:
            for g in range(start, stop):
                for v in range(VECTORS):
                    vstore(&total[v * WIDTH], vzero())
                if not weights:
                    for entry in range(width * starts[g], width * starts[g + 1]):
                        add_lanes(total, 1, effects + <Py_ssize_t>LANES * codes[entry])
                for i in range(starts[g], starts[g + 1] if weights else 0):
                    for entry in range(width * i, width * (i + 1)):
                        add_lanes(total, weights[i], effects + <Py_ssize_t>LANES * codes[entry])
                add_lanes(&primary[levels[g], 0], -inverse_weights[levels[g]], total)

    def add_effects(
        self, const int32_t[::1] levels, const double[::1] y, double[::1] primary,
        const double[::1] secondary, double[::1] values, Py_ssize_t start, Py_ssize_t stop,
    ):
        """Add to each row's value its ``secondary`` effects, and then its group's mean residual.

        That mean, of y − values, is stored in ``primary``. The cells must be weighted rows.
        """
        cdef const double* weights = &self.weights[0]
        cdef const int32_t* codes = get_address_2d(self.codes)
        cdef const int32_t* starts = &self.starts[0]
        cdef Py_ssize_t width = self.codes.shape[1], g, i, f
        cdef double value, total, total_weight
        with nogil:
            for g in range(start, stop):
                total = total_weight = 0
                for i in range(starts[g], starts[g + 1]):
                    value = values[i]
                    for f in range(width):
                        value += secondary[codes[i * width + f]]
                    values[i] = value
                    total += weights[i] * (y[i] - value)
                    total_weight += weights[i]
                primary[levels[g]] = value = total / total_weight
                for i in range(starts[g], starts[g + 1]):
                    values[i] += value

    def merge(self, Py_ssize_t level_count, Py_ssize_t group_count, Py_ssize_t capacity):
        """The first groups, with equal cells merged and without the groups of one cell.

        Consecutive unweighted groups with the same codes, as in a balanced panel, become one. All
        three leave S unchanged. A cell is compared only with the last that has its first code.
        Returns None if there are more cells than ``capacity``.
        """
        cdef Py_ssize_t width = self.codes.shape[1]
        cdef const int32_t* codes = get_address_2d(self.codes)
        cdef const int32_t* starts = &self.starts[0]
        cdef const double* weights = get_address(self.weights)
        arrays = (
            np.zeros(min(group_count, capacity) + 1, np.int32),
            np.empty((capacity, width), np.int32), np.empty(capacity),
        )
        cdef int32_t[::1] new_starts = arrays[0], last_cells = np.full(level_count, -1, np.int32)
        cdef int32_t[:, ::1] new_codes = arrays[1]
        cdef double[::1] new_weights = arrays[2]
        cdef Py_ssize_t count = 0, kept_count = 0, g = 0, copy_count, first, cell, i, f
        cdef bint is_equal
        with nogil:
            while g < group_count:
                first, copy_count = count, 1
                if not weights:
                    copy_count = count_copies(starts + g, group_count - g, codes, width)
                for i in range(starts[g], starts[g + 1]):
                    cell = last_cells[codes[i * width]]
                    is_equal = first <= cell < count
                    for f in range(width if is_equal else 0):
                        is_equal &= new_codes[cell, f] == codes[i * width + f]
                    if not is_equal:
                        if count == capacity:
                            with gil:
                                return None
                        cell = last_cells[codes[i * width]] = count
                        count += 1
                        new_weights[cell] = 0
                        for f in range(width):
                            new_codes[cell, f] = codes[i * width + f]
                    new_weights[cell] += weights[i] if weights else copy_count
                if count - first > 1:
                    kept_count += 1
                    new_starts[kept_count] = count
                else:
                    count = first
                g += copy_count
        return Cells(arrays[0][:kept_count + 1], arrays[1][:count], arrays[2][:count])


cdef inline Py_ssize_t count_copies(
    const int32_t* starts, Py_ssize_t group_count, const int32_t* codes, Py_ssize_t width
) noexcept nogil:
    """The number of leading groups that have the codes of the first."""
    cdef Py_ssize_t count = 1, length = starts[1] - starts[0]
    while count < group_count and starts[count + 1] - starts[count] == length and not memcmp(
        codes + starts[0] * width, codes + starts[count] * width, length * width * sizeof(int32_t)
    ):
        count += 1
    return count


cdef inline const int32_t* get_address_2d(const int32_t[:, ::1] codes) noexcept nogil:
    return &codes[0, 0] if codes.shape[0] and codes.shape[1] else NULL


cdef object to_array(const vec* vectors):
    result = np.empty(LANES)
    cdef double[::1] lanes = result
    cdef Py_ssize_t v
    for v in range(VECTORS):
        vstore(&lanes[v * WIDTH], vectors[v])
    return result


cdef inline void multiply_groups(
    Cells cells, Py_ssize_t width, const double* weights, const double* x, double* out,
    Py_ssize_t start, Py_ssize_t stop,
) noexcept nogil:
    cdef const int32_t* codes = get_address_2d(cells.codes)
    cdef const int32_t* starts = &cells.starts[0]
    cdef Py_ssize_t last = cells.codes.shape[0] - 1, g, i, v, ahead, first, end
    cdef int32_t[2 * CELL_BATCH] batch
    cdef double[LANES] mean, deviation
    cdef double weight, total
    for g in range(start, stop):
        total = 0
        for v in range(VECTORS):
            vstore(&mean[v * WIDTH], vzero())
        for i in range(starts[g], starts[g + 1]):
            ahead = <Py_ssize_t>LANES * codes[min(i + PREFETCH_DISTANCE, last) * width]
            prefetch(x + ahead)
            prefetch(out + ahead)
            weight = weights[i] if weights else 1
            total += weight
            sum_levels(x, codes + i * width, width, deviation)
            add_lanes(mean, weight, deviation)
        total = -1 / total
        first, end = starts[g], starts[g + 1]
        while width <= 2 and first + CELL_BATCH <= end:
            for i in range(CELL_BATCH * width):
                batch[i] = codes[first * width + i]
            for i in range(CELL_BATCH):
                weight = weights[first + i] if weights else 1
                add_deviation(x, batch + i * width, width, weight, total, mean, out)
            first += CELL_BATCH
        for i in range(first, end):
            weight = weights[i] if weights else 1
            add_deviation(x, codes + i * width, width, weight, total, mean, out)


cdef inline void add_deviation(
    const double* x, const int32_t* codes, Py_ssize_t width, double weight, double factor,
    const double* sums, double* out,
) noexcept nogil:
    """Add weight·(the cell's x + factor·sums) to each of the cell's levels."""
    cdef double[LANES] deviation
    cdef Py_ssize_t f
    sum_levels(x, codes, width, deviation)
    add_lanes(deviation, factor, sums)
    for f in range(width):
        add_lanes(out + <Py_ssize_t>LANES * codes[f], weight, deviation)


cdef inline void sum_levels(
    const double* x, const int32_t* codes, Py_ssize_t width, double* out
) noexcept nogil:
    cdef Py_ssize_t f, v
    cdef vec total
    for v in range(VECTORS):
        total = vload(x + <Py_ssize_t>LANES * codes[0] + v * WIDTH)
        for f in range(1, width):
            total = total + vload(x + <Py_ssize_t>LANES * codes[f] + v * WIDTH)
        vstore(out + v * WIDTH, total)


def dot_lanes(const double[:, ::1] x, const double[:, ::1] y, const double[::1] weights=None):
    """Σ weights[i]·x[i]·y[i] in each lane."""
    cdef const double* w = get_address(weights)
    cdef vec[LANES] totals
    cdef Py_ssize_t i, v
    for v in range(VECTORS):
        totals[v] = vzero()
    with nogil:
        for i in range(x.shape[0]):
            for v in range(VECTORS):
                totals[v] = vfma(
                    vload(&x[i, v * WIDTH]) * vsplat(w[i] if w else 1), vload(&y[i, v * WIDTH]),
                    totals[v],
                )
    return to_array(totals)


def multiply_lanes(const double[:, ::1] x, const double[:, ::1] y, const double[::1] weights):
    """Σ weights[i]·x[i]·y[i]ᵀ, with a row for each lane of x."""
    cdef const double* w = get_address(weights)
    cdef vec[LANES] totals
    cdef vec values
    cdef Py_ssize_t i, j, v
    result = np.empty((LANES, LANES))
    cdef double[:, ::1] out = result
    with nogil:
        for v in range(VECTORS):
            for j in range(LANES):
                totals[j] = vzero()
            for i in range(x.shape[0]):
                values = vload(&y[i, v * WIDTH]) * vsplat(w[i] if w else 1)
                for j in range(LANES):
                    totals[j] = vfma(vsplat(x[i, j]), values, totals[j])
            for j in range(LANES):
                vstore(&out[j, v * WIDTH], totals[j])
    return result


def combine_lanes(
    const double[::1] a, const double[:, ::1] x, const double[::1] b, double[:, ::1] y
):
    """y = a·x + b·y, with a and b for each lane."""
    cdef Py_ssize_t i, v, j
    with nogil:
        for i in range(x.shape[0]):
            for v in range(VECTORS):
                j = v * WIDTH
                vstore(
                    &y[i, j], vfma(vload(&a[j]), vload(&x[i, j]), vload(&b[j]) * vload(&y[i, j]))
                )


def scale_levels(
    const double[::1] factors, const double[:, ::1] x, double[:, ::1] out, bint adds=False
):
    """out[i] = factors[i]·x[i], or with ``adds`` out[i] += factors[i]·x[i]."""
    cdef Py_ssize_t i, v
    cdef vec values
    with nogil:
        for i in range(out.shape[0]):
            for v in range(VECTORS):
                values = vsplat(factors[i]) * vload(&x[i, v * WIDTH])
                vstore(&out[i, v * WIDTH], values + vload(&out[i, v * WIDTH]) if adds else values)


def add_combinations(
    const double[:, ::1] panel, const double[:, ::1] coef, double[:, ::1] out
):
    """out[i, k] += panel[i] @ coef[k]."""
    cdef Py_ssize_t i, j, k
    cdef double total
    with nogil:
        for i in range(panel.shape[0]):
            for k in range(coef.shape[0]):
                total = 0
                for j in range(LANES):
                    total += panel[i, j] * coef[k, j]
                out[i, k] += total
