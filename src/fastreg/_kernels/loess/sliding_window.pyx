"""Local fits along one sorted predictor with a compact kernel, in constant time for each query.

On either side of a query the kernel is a polynomial, so the normal equations follow from the
window's sums of powers of t = (x − anchor) / unit. A *run* of nearby queries shares an anchor and
updates those sums as the window slides. A *group* of queries is solved together: the sums hold
the points on the same side of all of them, and the few boundary points are weighted one by one.

Sums of powers can cancel. A fit is NaN if its rounding error bound is too large.
"""
from libc.float cimport DBL_EPSILON
from libc.math cimport NAN, fabs
from libc.string cimport memset

from fastreg._kernels.loess.local_fit cimport (
    EPANECHNIKOV, FIT, VARIANCE, SLOPES, TRICUBE, LaneSystems, PowerSums, accumulate_power_sums,
    accumulate_series, clear_sums, bisect_right, load_partial, solve_lanes, store_partial,
    evaluate_kernel,
)
from fastreg._kernels.simd cimport (
    WIDTH, vabs, vec, vfma, vload, vsplat, vstore, vsum, vzero,
)

cdef enum:
    GROUP_SIZE = 8 + WIDTH // 8 * 8
    MAX_ORDER = 16  # the tricube has degree 9, and a quadratic fit adds 4
    BUFFER_SIZE = 256
    TREE_FIT_COST = 1000  # the cost of one treecode fit, in points summed
    BUDGET_PER_QUERY = 4  # extra points that short runs may sum, to avoid building a tree

cdef double MAX_RUN_WIDTH = 0.5  # in radii: wider runs rebuild sums less often, but cancel more

# Each degree is compiled by itself, so that its sums stay in registers.
cdef struct Constant:
    char terms[1]
cdef struct Linear:
    char terms[2]
cdef struct Quadratic:
    char terms[3]
ctypedef fused Degree:
    Constant
    Linear
    Quadratic


cdef struct Sweep:
    const double* x
    const double* y
    const double* queries
    const double* radii
    const Py_ssize_t* starts
    const Py_ssize_t* stops
    double* out
    Py_ssize_t n_points, n_outputs, ld
    int kernel
    double tolerance, anchor, unit, inverse_unit


cdef struct Side:
    Py_ssize_t start, stop
    # Σ w·tʲ, then Σ w·y·tʲ. Kahan summation: ``compensation`` holds the rounding error.
    double total[2 * MAX_ORDER]
    double compensation[2 * MAX_ORDER]


cdef struct Window:
    const double* weight
    # The squared kernel needs no y but twice the powers, so t¹² takes the place of y.
    bint is_squared
    Py_ssize_t order
    Side left, right
    double even[2 * MAX_ORDER]  # right + left
    double odd[2 * MAX_ORDER]  # right − left
    vec weight_sum, response_sum  # Σ w and Σ |w·y| of every point added in this run


cdef struct PointBuffer:
    Py_ssize_t count
    double t[BUFFER_SIZE + WIDTH]
    double w[BUFFER_SIZE + WIDTH]
    double wy[BUFFER_SIZE + WIDTH]


cdef inline Py_ssize_t advance_window(
    const double* x, Py_ssize_t start, Py_ssize_t last, Py_ssize_t count, double query
) noexcept nogil:
    """Move a window's start, up to ``last``, while the point after it is nearer than its first."""
    cdef Py_ssize_t _, first, i
    for _ in range(4):
        if start + 4 > last:
            break
        # Counting four comparisons is faster than a branch on each.
        first = start
        for i in range(first, first + 4):
            start += x[i + count] - query < query - x[i]
        if start < first + 4:
            return start
    while start < last:
        i = (start + last) >> 1
        if x[i + count] - query < query - x[i]:
            start = i + 1
        else:
            last = i
    return start


def find_windows(
    const double[::1] x, const double[::1] queries, Py_ssize_t count, double scale,
    double[::1] radii, Py_ssize_t[:, ::1] windows, Py_ssize_t first, Py_ssize_t last,
):
    """For the sorted queries first:last, each radius and a range of x that covers it.

    The radius is ``scale`` times the distance to the count-th nearest point, or just ``scale`` if
    the count is zero.
    """
    cdef Py_ssize_t n = x.shape[0], start = 0, stop = 0, i
    cdef Py_ssize_t* starts = &windows[0, 0]
    cdef Py_ssize_t* stops = &windows[1, 0]
    cdef double query
    with nogil:
        if count == 0:
            for i in range(first, last):
                start = bisect_right(&x[0], start, n, queries[i] - scale * (1 + DBL_EPSILON))
                while start > 0 and queries[i] - x[start - 1] < scale:
                    start -= 1
                stop = bisect_right(&x[0], stop, n, queries[i] + scale)
                radii[i], starts[i], stops[i] = scale, start, stop
        else:
            for i in range(first, last):
                query = queries[i]
                start = advance_window(&x[0], start, n - count, count, query)
                starts[i], stops[i] = start, start + count
                radii[i] = scale * max(query - x[start], x[start + count - 1] - query)


cdef inline void flush_buffer(PointBuffer* buffer, Side* side, Py_ssize_t order) noexcept nogil:
    """Add the buffered points to a side's sums, and empty the buffer."""
    cdef Py_ssize_t j = 0
    cdef vec total, compensation, updated
    vstore(buffer.t + buffer.count, vzero())
    vstore(buffer.w + buffer.count, vzero())
    vstore(buffer.wy + buffer.count, vzero())
    accumulate_power_sums(
        buffer.t, buffer.w, buffer.wy, buffer.count, order, side.compensation,
        side.compensation + order
    )
    buffer.count = 0
    while j < 2 * order:
        total, compensation = vload(side.total + j), vload(side.compensation + j)
        updated = total + compensation
        vstore(side.total + j, updated)
        vstore(side.compensation + j, compensation - (updated - total))
        j += WIDTH


cdef inline void buffer_points(
    const Sweep* sweep, Window* window, Side* side, PointBuffer* buffer, Py_ssize_t start,
    Py_ssize_t stop, double sign,
) noexcept nogil:
    cdef Py_ssize_t count, index, i, n = sweep.n_points
    cdef vec anchor = vsplat(sweep.anchor), inverse_unit = vsplat(sweep.inverse_unit), t, w, wy
    cdef vec weight_sum = vzero(), response_sum = vzero()
    cdef const double* x = sweep.x
    cdef const double* y = sweep.y
    cdef const double* weight = window.weight
    while start < stop:
        if buffer.count == BUFFER_SIZE:
            flush_buffer(buffer, side, window.order)
        count, index, i = min(stop - start, BUFFER_SIZE - buffer.count), buffer.count, start
        while i < start + count:
            w = vsplat(sign) * load_partial(weight + i, n - i)
            t = (load_partial(x + i, n - i) - anchor) * inverse_unit
            vstore(buffer.t + index, t)
            if window.is_squared:
                t = t * t * (t * t)
                wy = w * t * (t * t)
            else:
                wy = w * load_partial(y + i, n - i)
            vstore(buffer.w + index, w)
            vstore(buffer.wy + index, wy)
            weight_sum, response_sum = weight_sum + w, response_sum + vabs(wy)
            i += WIDTH
            index += WIDTH
        buffer.count += count
        start += count
    if sign > 0:
        window.weight_sum = window.weight_sum + weight_sum
        window.response_sum = window.response_sum + response_sum


cdef void slide_window(const Sweep* sweep, Window* window, const Py_ssize_t* bounds) noexcept nogil:
    """Make the sides hold bounds[0]:bounds[1] and bounds[2]:bounds[3]."""
    cdef PointBuffer buffer
    cdef Side* side
    cdef Py_ssize_t start, stop, j
    buffer.count = 0
    for j in range(2):
        side = &window.right if j else &window.left
        start, stop = bounds[2 * j], bounds[2 * j + 1]
        if start >= side.stop or start < side.start or stop < side.stop:
            memset(side, 0, sizeof(Side))
            side.start = side.stop = start
        buffer_points(sweep, window, side, &buffer, side.start, start, -1.0)
        buffer_points(sweep, window, side, &buffer, side.stop, stop, 1.0)
        flush_buffer(&buffer, side, window.order)
        side.start, side.stop = start, stop
    cdef vec left, right
    j = 0
    while j < 2 * window.order:
        left, right = vload(window.left.total + j), vload(window.right.total + j)
        vstore(window.even + j, right + left)
        vstore(window.odd + j, right - left)
        j += WIDTH


cdef inline void add_power(
    Py_ssize_t m, vec scale, const vec* shifts, vec* series
) noexcept nogil:
    """Add the coefficients of scale·(t + shift)ᵐ, given the powers of the shift."""
    cdef Py_ssize_t j
    cdef double binomial = 1.0
    cdef vec term
    # From both ends at once, the loop is short enough for the compiler to fold the binomials.
    for j in range(m // 2 + 1):
        term = scale * vsplat(binomial)
        series[j] = vfma(term, shifts[m - j], series[j])
        if 2 * j < m:
            series[m - j] = vfma(term, shifts[j], series[m - j])
        binomial = binomial * (m - j) / (j + 1)


cdef inline void sum_window(
    Degree* _degree, int kernel, bint squared, const Window* window, vec shift, vec inverse_radius,
    PowerSums* sums,
) noexcept nogil:
    """The sums over both sides, weighted by the kernel or by its square."""
    cdef int degree = sizeof(Degree) - 1
    cdef vec shifts[19]
    cdef vec even[19]
    cdef vec odd[16]
    cdef Py_ssize_t j
    cdef vec r1 = inverse_radius * inverse_radius, r2, r3
    cdef const double* even_y = NULL
    cdef const double* odd_y = NULL
    if not squared:
        even_y = window.even + window.order
        odd_y = window.odd + window.order
    shifts[0], shifts[1] = vsplat(1.0), -shift
    for j in range(2, 10):
        shifts[j] = shifts[j // 2] * shifts[j - j // 2]
    for j in range(10):
        even[j] = odd[j] = vzero()
    even[0] = vsplat(1.0)
    clear_sums(sums)
    if kernel == EPANECHNIKOV:
        add_power(2, vsplat(-2.0 if squared else -1.0) * r1, shifts, even)
        add_power(4, vsplat(1.0 if squared else 0.0) * r1 * r1, shifts, even)
        accumulate_series(degree, even, 5, window.even, even_y, sums)
        return

    # (1 − |u|³)ᵉ by the binomial theorem; its odd powers of |u| change sign between the sides.
    r1 = r1 * inverse_radius
    r2 = r1 * r1
    r3 = r2 * r1
    if not squared:
        add_power(3, vsplat(-3.0) * r1, shifts, odd)
        add_power(6, vsplat(3.0) * r2, shifts, even)
        add_power(9, -r3, shifts, odd)
        accumulate_series(degree, even, 7, window.even, even_y, sums)
        accumulate_series(degree, odd, 10, window.odd, odd_y, sums)
        return
    for j in range(10, 19):
        shifts[j], even[j] = shifts[9] * shifts[j - 9], vzero()
    for j in range(10, 16):
        odd[j] = vzero()
    add_power(3, vsplat(-6.0) * r1, shifts, odd)
    add_power(6, vsplat(15.0) * r2, shifts, even)
    add_power(9, vsplat(-20.0) * r3, shifts, odd)
    add_power(12, vsplat(15.0) * r2 * r2, shifts, even)
    add_power(15, vsplat(-6.0) * r2 * r3, shifts, odd)
    add_power(18, r3 * r3, shifts, even)
    accumulate_series(degree, even, 19, window.even, even_y, sums)
    accumulate_series(degree, odd, 16, window.odd, odd_y, sums)


cdef inline void sum_boundary_points(
    Degree* _degree, const Sweep* sweep, bint squared, const double* weight,
    const Py_ssize_t* bounds, vec queries, vec inverse_radius, PowerSums* sums,
) noexcept nogil:
    """Add the points of bounds[0]:bounds[1], bounds[2]:bounds[3] and bounds[4]:bounds[5]."""
    cdef int degree = sizeof(Degree) - 1, kernel = sweep.kernel
    cdef PowerSums total = sums[0]
    cdef Py_ssize_t part, i, k
    cdef vec x, y, t, term
    for part in range(3):
        for i in range(bounds[2 * part], bounds[2 * part + 1]):
            x, y = vsplat(sweep.x[i]), vsplat(sweep.y[i])
            t = (x - vsplat(sweep.anchor)) * vsplat(sweep.inverse_unit)
            term = evaluate_kernel(kernel, vabs(x - queries) * inverse_radius)
            if squared:
                term = term * term
            term = term * vsplat(weight[i])
            for k in range(2 * degree + 1):
                total.weight[k] = total.weight[k] + term
                if k <= degree and not squared:
                    total.response[k] = vfma(term, y, total.response[k])
                term = term * t
    sums[0] = total


cdef void fit_run(
    Degree* tag, Sweep* sweep, Window* linear, Window* squared, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    cdef int degree = sizeof(Degree) - 1
    cdef const double* x = sweep.x
    cdef Py_ssize_t group = first, end, index, start, stop, middle = 0
    cdef Py_ssize_t interior[4]
    cdef Py_ssize_t boundary[6]
    cdef vec result[SLOPES + 1]
    cdef vec queries, inverse_radius, growth, weight_sum
    cdef LaneSystems lanes
    cdef double lowest = x[min(sweep.starts[first], sweep.n_points - 1)], highest, total
    sweep.anchor = 0.5 * sweep.queries[first] + 0.5 * sweep.queries[last - 1]
    sweep.unit = sweep.radii[first]
    sweep.inverse_unit = 1 / sweep.unit
    linear.left.stop = linear.right.stop = squared.left.stop = squared.right.stop = 0
    linear.weight_sum = linear.response_sum = squared.weight_sum = squared.response_sum = vzero()
    memset(&lanes, 0, sizeof(LaneSystems))
    lanes.query_weight = vsplat(1.0)

    while group < last:
        end = min(group + GROUP_SIZE, last)
        interior[3] = sweep.stops[group]
        interior[0] = min(sweep.starts[end - 1], interior[3])
        interior[1] = bisect_right(x, max(middle, interior[0]), interior[3], sweep.queries[group])
        interior[2] = middle = bisect_right(x, interior[1], interior[3], sweep.queries[end - 1])
        slide_window(sweep, linear, interior)
        if sweep.n_outputs > VARIANCE:
            slide_window(sweep, squared, interior)
        highest = x[max(sweep.stops[end - 1] - 1, 0)]
        lanes.t_scale = vsplat(
            sweep.inverse_unit * max(fabs(lowest - sweep.anchor), fabs(highest - sweep.anchor))
        )
        total = vsum(linear.weight_sum)
        weight_sum = vsplat(total)
        lanes.y_scale = vsplat(vsum(linear.response_sum) / total if total > 0 else 0.0)

        index = group
        while index < end:
            start, stop = sweep.starts[index], sweep.stops[min(index + WIDTH, end) - 1]
            boundary[0], boundary[1] = start, min(interior[0], stop)
            boundary[2], boundary[3] = interior[1], interior[2]
            boundary[4], boundary[5] = max(interior[3], start), stop
            queries = load_partial(sweep.queries + index, end - index)
            inverse_radius = vsplat(1.0) / load_partial(sweep.radii + index, end - index)
            lanes.shift = (queries - vsplat(sweep.anchor)) * vsplat(sweep.inverse_unit)

            growth = inverse_radius * vsplat(sweep.unit)
            sum_window(tag, sweep.kernel, False, linear, lanes.shift, growth, &lanes.fit)
            sum_boundary_points(
                tag, sweep, False, linear.weight, boundary, queries, inverse_radius, &lanes.fit
            )
            if sweep.n_outputs > VARIANCE:
                sum_window(tag, sweep.kernel, True, squared, lanes.shift, growth, &lanes.variance)
                sum_boundary_points(
                    tag, sweep, True, squared.weight, boundary, queries, inverse_radius,
                    &lanes.variance
                )

            # The kernel with all its signs made positive bounds the terms that cancel.
            growth = growth * (lanes.t_scale + vabs(lanes.shift))
            if sweep.kernel == TRICUBE:
                growth = vfma(growth * growth, growth, vsplat(1.0))
                growth = growth * growth * growth
            else:
                growth = vfma(growth, growth, vsplat(1.0))
            lanes.error = vfma(growth, weight_sum, vsplat(4.0) * lanes.fit.weight[0])
            lanes.error = lanes.error * vsplat(DBL_EPSILON)
            if sweep.n_outputs > VARIANCE:
                lanes.variance_error = vsplat(DBL_EPSILON) * vfma(
                    growth * growth, vsplat(vsum(squared.weight_sum)), lanes.variance.weight[0]
                )
            solve_lanes(degree, &lanes, sweep.unit, sweep.tolerance, sweep.n_outputs, result)
            store_partial(result, sweep.n_outputs, sweep.out + index, sweep.ld, end - index)
            index += WIDTH
        group = end


cdef Py_ssize_t find_run_stop(const Sweep* sweep, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef double query = sweep.queries[first], width = MAX_RUN_WIDTH * sweep.radii[first]
    cdef Py_ssize_t last = bisect_right(sweep.queries, first + 1, stop, query + width)
    width = min(width, MAX_RUN_WIDTH * sweep.radii[last - 1])
    return bisect_right(sweep.queries, first + 1, last, query + width)


def fit_sliding_window(
    const double[::1] x, const double[::1] weight, const double[::1] y, const double[::1] variance,
    const double[::1] queries, const double[::1] radii, const Py_ssize_t[:, ::1] windows,
    int kernel, int degree, double tolerance, double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """Fill the columns start:stop of a result, for sorted queries and their windows."""
    cdef Sweep sweep
    sweep.x, sweep.y, sweep.queries, sweep.radii = &x[0], &y[0], &queries[0], &radii[0]
    sweep.starts, sweep.stops, sweep.out = &windows[0, 0], &windows[1, 0], &out[0, 0]
    sweep.n_points, sweep.n_outputs, sweep.ld = x.shape[0], out.shape[0], out.shape[1]
    sweep.kernel, sweep.tolerance = kernel, tolerance
    cdef Window linear, squared
    linear.weight, squared.weight = &weight[0], &variance[0]
    linear.order = ((9 if kernel == TRICUBE else 4) + 2 * degree + 4) // 4 * 4
    linear.is_squared, squared.is_squared, squared.order = False, True, 12
    cdef Py_ssize_t last, i, extra, budget = BUDGET_PER_QUERY * queries.shape[0]
    with nogil:
        while start < stop:
            last = find_run_stop(&sweep, start, stop)
            extra = max(0, windows[1, start] - windows[0, start] - (last - start) * TREE_FIT_COST)
            if (
                extra > budget
                # With a radius near the rounding error of x, the rank is uncertain.
                or not radii[start] > 256 * DBL_EPSILON * fabs(queries[start])
            ):
                for i in range(start, last):
                    out[FIT, i] = NAN
                start = last
                continue
            budget -= extra
            if degree == 0:
                fit_run(<Constant*>NULL, &sweep, &linear, &squared, start, last)
            elif degree == 1:
                fit_run(<Linear*>NULL, &sweep, &linear, &squared, start, last)
            else:
                fit_run(<Quadratic*>NULL, &sweep, &linear, &squared, start, last)
            start = last
