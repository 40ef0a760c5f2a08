"""The rows of an additive model: uniform cubic B-splines, their products, levels and columns.

A row's non-zeros are a fixed number of segments, each of four adjacent columns. Products with the
row therefore cost the same for any number of basis functions or levels.
"""
cimport cython
from libc.math cimport INFINITY, NAN, floor
from libc.stdint cimport int32_t
from libc.string cimport memset

from fastreg._kernels.rows cimport (
    Block, DerivedRows, Rows, Span, get_address, get_row, make_span, pad_count, scale_rows,
)
from fastreg._kernels.simd cimport WIDTH, madd, vec, vlane, vload, vmax, vmin, vsplat

import numpy as np

cdef enum:
    HEIGHT = 128
    SEGMENT_COLUMNS = 5  # of a block: one of first columns, and four of values

cdef enum:  # the fields of a group
    OFFSET, FACTOR, LEVEL_COUNT, LEVEL_STRIDE, MULTIPLIER, DENSE_COUNT, MARGIN_START, MARGIN_STOP

cdef enum:  # the fields of a margin
    INPUT, LOWER, SCALE, INTERVAL_COUNT, IS_CYCLIC


cdef struct Quad:
    double a, b, c, d


cdef struct Segments:
    # Segment s of row i has the values[s·ld + i], from the column starts[s·ld + i] on.
    Py_ssize_t* starts
    Quad* values
    Py_ssize_t ld, count


cdef inline Quad make_quad(double a, double b, double c, double d) noexcept nogil:
    cdef Quad out
    out.a, out.b, out.c, out.d = a, b, c, d
    return out


cdef inline Quad multiply(double factor, Quad x) noexcept nogil:
    return make_quad(factor * x.a, factor * x.b, factor * x.c, factor * x.d)


cdef inline Quad multiply_add(double factor, Quad x, Quad y) noexcept nogil:
    return make_quad(
        madd(factor, x.a, y.a), madd(factor, x.b, y.b), madd(factor, x.c, y.c),
        madd(factor, x.d, y.d),
    )


cdef inline double sum_lanes(Quad x) noexcept nogil:
    return (x.a + x.c) + (x.b + x.d)


cdef inline Quad load(const double* address) noexcept nogil:
    return make_quad(address[0], address[1], address[2], address[3])


cdef inline void add_scaled(double* address, double factor, Quad x) noexcept nogil:
    x = multiply_add(factor, x, load(address))
    address[0], address[1], address[2], address[3] = x.a, x.b, x.c, x.d


# The four splines' coefficients of each power of the position in an interval.
cdef Quad[4] POWERS
POWERS[0], POWERS[1] = make_quad(1.0 / 6, 2.0 / 3, 1.0 / 6, 0), make_quad(-0.5, 0, 0.5, 0)
POWERS[2], POWERS[3] = make_quad(0.5, -1, 0.5, 0), make_quad(-1.0 / 6, 0.5, -0.5, 1.0 / 6)


cdef void evaluate_splines(
    const double* margin, const double* x, Py_ssize_t count, Py_ssize_t* intervals, Quad* out
) noexcept nogil:
    """Each x's interval, and its four B-splines. They are linear outside a range, or periodic."""
    cdef double lower = margin[<int>LOWER], scale = margin[<int>SCALE]
    cdef double end = margin[<int>INTERVAL_COUNT], t, u
    cdef bint is_cyclic = margin[<int>IS_CYCLIC] != 0
    cdef Py_ssize_t i, interval
    cdef Quad c0 = POWERS[0], c1 = POWERS[1], c2 = POWERS[2], c3 = POWERS[3]
    for i in range(count):
        t = (x[i] - lower) * scale
        if is_cyclic:
            t -= end * floor(t / end)
        if 0 <= t < end:
            intervals[i] = interval = <Py_ssize_t>t
            u = t - interval
            out[i] = multiply_add(u, multiply_add(u, multiply_add(u, c3, c2), c1), c0)
        elif t >= end:
            intervals[i], u = <Py_ssize_t>end - 1, (t - end) / 2
            out[i] = make_quad(0, 1.0 / 6 - u, 2.0 / 3, 1.0 / 6 + u)
        else:  # NaN too
            intervals[i] = 0
            out[i] = make_quad(1.0 / 6 - t / 2, 2.0 / 3, 1.0 / 6 + t / 2, 0)


@cython.final
cdef class AdditiveRows(DerivedRows):
    """Each of ``groups`` has the columns from its ``OFFSET`` on.

    They are ``DENSE_COUNT`` columns of the source from ``MULTIPLIER`` on, or else the product of
    its margins' splines, its level's indicator and that one column. An absent ``FACTOR``, which
    indexes ``codes``, or ``MULTIPLIER`` is −1. An unseen level follows the ``LEVEL_COUNT`` others.
    The last three of the ``width`` columns are always zero, so that every segment fits.
    """
    cdef const int32_t[:, ::1] codes
    cdef const Py_ssize_t[:, ::1] groups
    cdef const double[:, ::1] margins
    cdef const double[::1] source_shift
    cdef Py_ssize_t segment_count

    def __init__(self, Rows source, source_shift, codes, groups, margins, width, segment_count):
        DerivedRows.__init__(self, source)
        self.source_shift, self.codes = source_shift, codes
        self.groups, self.margins = groups, margins
        self.n_columns, self.segment_count = width, segment_count
        self.n_scratch += SEGMENT_COLUMNS * (segment_count + 1) + source.n_columns

    cdef Segments expand(self, Span span, double* work, Py_ssize_t ld, double* sums) noexcept nogil:
        """``work`` has ``n_scratch`` columns. One more segment follows the result's, unused.

        ``sums`` may be NULL. It receives the sums of the splines, without levels or multipliers.
        """
        cdef Py_ssize_t capacity = self.segment_count + 1, g, i, s, first
        cdef double* inputs = work + SEGMENT_COLUMNS * capacity * ld
        cdef const Py_ssize_t* group
        cdef Segments out
        out.values, out.starts = <Quad*>work, <Py_ssize_t*>(work + 4 * capacity * ld)
        out.ld, out.count = ld, 0
        self.source.pack(span, get_address(self.source_shift), NULL, inputs, ld)
        for g in range(self.groups.shape[0]):
            group, first = &self.groups[g, 0], out.count
            if group[<int>DENSE_COUNT]:
                append_dense(&out, group, inputs, span.count)
                continue
            self.append_product(&out, group, inputs, span.count)
            for s in range(first, out.count if sums else first):
                for i in range(s * ld, s * ld + span.count):
                    add_scaled(sums + out.starts[i], 1, out.values[i])
            for s in range(first, out.count):
                self.apply_factor(group, span, inputs, ld, out.starts + s * ld, out.values + s * ld)
        return out

    cdef void append_product(
        self, Segments* out, const Py_ssize_t* group, const double* inputs, Py_ssize_t count
    ) noexcept nogil:
        """The tensor product of the margins, the first of which varies fastest."""
        cdef Py_ssize_t ld = out.ld, size = 1, stride = 1, m, r, s, i, source, target
        cdef Py_ssize_t* starts = out.starts + out.count * ld
        cdef Quad* values = out.values + out.count * ld
        cdef Py_ssize_t* intervals = out.starts + self.segment_count * ld
        cdef Quad* splines = out.values + self.segment_count * ld
        cdef const double* margin
        cdef const double* x
        if group[<int>MARGIN_START] == group[<int>MARGIN_STOP]:
            for i in range(count):
                starts[i], values[i] = 0, make_quad(1, 0, 0, 0)
        for m in range(group[<int>MARGIN_START], group[<int>MARGIN_STOP]):
            margin = &self.margins[m, 0]
            x = inputs + <Py_ssize_t>margin[<int>INPUT] * ld
            if stride == 1:
                evaluate_splines(margin, x, count, starts, values)
            else:
                evaluate_splines(margin, x, count, intervals, splines)
                for r in range(3, -1, -1):  # the segments that are read are overwritten last
                    for s in range(size):
                        source, target = s * ld, (r * size + s) * ld
                        for i in range(count):
                            starts[target + i] = starts[source + i] + (intervals[i] + r) * stride
                            values[target + i] = multiply(
                                (<double*>&splines[i])[r], values[source + i]
                            )
                size *= 4
            stride *= <Py_ssize_t>margin[<int>INTERVAL_COUNT] + 3
        source = group[<int>OFFSET]
        for s in range(size):
            for i in range(count):
                starts[s * ld + i] += source
        out.count += size

    cdef void apply_factor(
        self, const Py_ssize_t* group, Span span, const double* inputs, Py_ssize_t ld,
        Py_ssize_t* starts, Quad* values,
    ) noexcept nogil:
        """Multiply one segment by the group's multiplier, and move it to its level's columns."""
        cdef Py_ssize_t level_count = group[<int>LEVEL_COUNT], i, code
        for i in range(span.count if group[<int>MULTIPLIER] >= 0 else 0):
            values[i] = multiply(inputs[group[<int>MULTIPLIER] * ld + i], values[i])
        for i in range(span.count if group[<int>FACTOR] >= 0 else 0):
            code = self.codes[group[<int>FACTOR], get_row(span, i)]
            if code >= level_count:  # the reference level, an unseen one, or a missing value
                code -= level_count
                values[i] = multiply(code if code < 2 else NAN, values[i])
                code = level_count
            starts[i] += code * group[<int>LEVEL_STRIDE]

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef Segments rows = self.expand(span, out + self.n_columns * ld, ld, NULL)
        cdef Py_ssize_t i, j, s
        for j in range(self.n_columns):
            for i in range(span.count):
                out[j * ld + i] = -shift[j]
        for s in range(rows.count):
            for i in range(span.count):
                for j in range(4):
                    out[(rows.starts[s * ld + i] + j) * ld + i] += (
                        (<double*>&rows.values[s * ld + i])[j]
                    )
        scale_rows(out, ld, span.count, self.n_columns, scale)

    def add_dot(self, const double[::1] coef, double[:] out, Py_ssize_t start, Py_ssize_t stop):
        """out += X @ coef."""
        cdef Block block = Block(self.n_scratch, min(stop - start, <Py_ssize_t>HEIGHT))
        cdef Py_ssize_t i, s
        cdef Quad[HEIGHT] totals
        cdef Segments rows
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, HEIGHT)
                rows = self.expand(span, block.values, block.ld, NULL)
                memset(totals, 0, span.count * sizeof(Quad))
                for s in range(rows.count):
                    add_gathered(rows, s, &coef[0], span.count, totals)
                for i in range(span.count):
                    out[start + i] += sum_lanes(totals[i])
                start += span.count

    def add_cross_products(
        self, const double[:] y, double y_shift, const double[::1] weights, double[:, ::1] out,
        double[::1] spline_sums, Py_ssize_t start, Py_ssize_t stop,
    ):
        """Add M to ``out``, where M + Mᵀ = Σ w·z·zᵀ for the rows z = [x, y − y_shift, 1, 0, 0]."""
        cdef Block block = Block(self.n_scratch, min(stop - start, <Py_ssize_t>HEIGHT))
        cdef double* sums = <double*>get_address(spline_sums)
        cdef double[HEIGHT] row_weights
        cdef Py_ssize_t i, a, b, last = self.segment_count * block.ld
        cdef Segments rows
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, HEIGHT)
                rows = self.expand(span, block.values, block.ld, sums)
                for i in range(span.count):
                    row_weights[i] = 1 if weights is None else weights[start + i]
                    rows.starts[last + i] = self.n_columns
                    rows.values[last + i] = make_quad(y[start + i] - y_shift, 1, 0, 0)
                for a in range(rows.count + 1):
                    for b in range(a, rows.count + 1):
                        add_outer_products(
                            rows, a, b, row_weights, span.count, &out[0, 0], out.shape[1]
                        )
                start += span.count

    def write_quadratic_forms(
        self, const double[:, ::1] matrix, double[::1] out, Py_ssize_t start, Py_ssize_t stop
    ):
        """out = zᵀ·matrix·z for the rows z = [x, 1, 0, 0, 0]. ``matrix`` is symmetric."""
        cdef Block block = Block(self.n_scratch, min(stop - start, <Py_ssize_t>HEIGHT))
        cdef Py_ssize_t i, a, b, size = matrix.shape[1]
        cdef const double* last_row = &matrix[self.n_columns, 0]
        cdef Quad[HEIGHT] totals
        cdef Segments rows
        cdef Span span
        with nogil:
            while start < stop:
                span = make_span(NULL, start, stop, HEIGHT)
                rows = self.expand(span, block.values, block.ld, NULL)
                memset(totals, 0, span.count * sizeof(Quad))
                for a in range(rows.count):
                    add_gathered(rows, a, last_row, span.count, totals)
                    for b in range(a, rows.count):
                        add_bilinear_forms(rows, a, b, &matrix[0, 0], size, span.count, totals)
                for i in range(span.count):
                    out[start + i] = 2 * sum_lanes(totals[i]) + last_row[self.n_columns]
                start += span.count


cdef inline Quad multiply_add_lanes(Quad x, Quad y, Quad z) noexcept nogil:
    return make_quad(
        madd(x.a, y.a, z.a), madd(x.b, y.b, z.b), madd(x.c, y.c, z.c), madd(x.d, y.d, z.d)
    )


cdef void add_gathered(
    Segments rows, Py_ssize_t s, const double* vector, Py_ssize_t count, Quad* totals
) noexcept nogil:
    """Add each row's segment s, times its entries of ``vector``."""
    cdef Py_ssize_t i
    s *= rows.ld
    for i in range(count):
        totals[i] = multiply_add_lanes(
            rows.values[s + i], load(vector + rows.starts[s + i]), totals[i]
        )


cdef void add_bilinear_forms(
    Segments rows, Py_ssize_t a, Py_ssize_t b, const double* matrix, Py_ssize_t size,
    Py_ssize_t count, Quad* totals,
) noexcept nogil:
    """Add xᵀ·matrix·y for the segments a and b of each row, halved if a equals b."""
    cdef double factor = 0.5 if a == b else 1
    cdef Py_ssize_t i
    cdef const double* row
    cdef Quad x, product
    a, b = a * rows.ld, b * rows.ld
    for i in range(count):
        x, row = rows.values[a + i], matrix + rows.starts[a + i] * size + rows.starts[b + i]
        product = multiply_add(x.b, load(row + size), multiply(x.a, load(row)))
        product = multiply_add(x.c, load(row + 2 * size), product)
        product = multiply_add(x.d, load(row + 3 * size), product)
        totals[i] = multiply_add_lanes(multiply(factor, rows.values[b + i]), product, totals[i])


cdef void append_dense(
    Segments* out, const Py_ssize_t* group, const double* inputs, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t width = group[<int>DENSE_COUNT], ld = out.ld, i, j, k
    cdef const double* column
    for j in range(width):
        if j % 4 == 0:
            k = out.count * ld
            out.count += 1
            for i in range(k, k + count):
                out.starts[i], out.values[i] = group[<int>OFFSET] + j, make_quad(0, 0, 0, 0)
        column = inputs + (group[<int>MULTIPLIER] + j) * ld
        for i in range(count):
            (<double*>&out.values[k + i])[j % 4] = column[i]


cdef void add_outer_products(
    Segments rows, Py_ssize_t a, Py_ssize_t b, const double* weights, Py_ssize_t count,
    double* out, Py_ssize_t size,
) noexcept nogil:
    """Those of the segments a and b of each row, halved if a equals b."""
    cdef double factor = 0.5 if a == b else 1
    cdef Py_ssize_t i
    cdef double* row
    cdef Quad x, y
    a, b = a * rows.ld, b * rows.ld
    for i in range(count):
        x, y = rows.values[a + i], multiply(factor * weights[i], rows.values[b + i])
        row = out + rows.starts[a + i] * size + rows.starts[b + i]
        add_scaled(row, x.a, y)
        add_scaled(row + size, x.b, y)
        add_scaled(row + 2 * size, x.c, y)
        add_scaled(row + 3 * size, x.d, y)


def compute_ranges(Rows rows, Py_ssize_t start, Py_ssize_t stop):
    """Each column's minimum and maximum, as two rows. NaN is ignored."""
    cdef Block block = Block(rows.n_columns + rows.n_scratch, min(stop - start, <Py_ssize_t>HEIGHT))
    result = np.array([[INFINITY], [-INFINITY]]).repeat(rows.n_columns, axis=1)
    cdef double[:, ::1] out = result
    cdef double[::1] zeros = np.zeros(rows.n_columns)
    cdef vec low, high, x
    cdef Py_ssize_t i, j
    cdef double* column
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, HEIGHT)
            rows.pack(span, get_address(zeros), NULL, block.values, block.ld)
            for j in range(rows.n_columns):
                column = block.values + j * block.ld
                low, high = vsplat(out[0, j]), vsplat(out[1, j])
                for i in range(span.count, pad_count(span.count)):
                    column[i] = column[0]
                for i in range(pad_count(span.count) // WIDTH):
                    x = vload(column + i * WIDTH)
                    low, high = vmin(x, low), vmax(x, high)
                for i in range(WIDTH):
                    out[0, j] = min(out[0, j], vlane(low, i))
                    out[1, j] = max(out[1, j], vlane(high, i))
            start += span.count
    return result
