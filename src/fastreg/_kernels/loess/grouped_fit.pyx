"""Local fits for groups of nearby queries, which share one neighbor search.

A group gathers its points once, and forms their monomials about their centroid. Each query's
normal equations are kernel-weighted sums of those, with one query in each SIMD lane. A fit that
is rank deficient, or whose rounding error bound is too large, is NaN.
"""
cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, NAN, sqrt
from libc.string cimport memset

from fastreg._kernels.loess.local_fit cimport (
    FIT, LEVERAGE, GAUSSIAN, GAUSSIAN_CUTOFF, VARIANCE, SLOPES, Neighborhood, RoundingBound,
    get_tie_rtol, align_to_vector, bisect_right, solve_normal_equations, store_partial,
    evaluate_kernel,
)
from fastreg._kernels.loess.treecode cimport Treecode, quantize_radius
from fastreg._kernels.simd cimport (
    WIDTH, vabs, vec, vexp, vfma, vif_less, vload, vmin, vsplat, vsqrt, vstore, vzero,
)

import numpy as np

cdef enum:
    GROUP_SIZE = 32
    CHUNK = 64  # points whose monomials stay in the first-level cache
    MAX_WINDOW_SHIFT = 256  # the points by which a group's windows may differ, with one predictor
    TILE = 12  # sums that stay in registers

cdef double MAX_DIAMETER = 0.3  # a group's diagonal, in radii for each predictor
cdef double MIN_TOTAL_WEIGHT = 1e-10  # in mean weights: below it, the Gaussian cutoff matters


cdef inline Py_ssize_t round_up_to_tiles(Py_ssize_t count) noexcept nogil:
    return (count + TILE - 1) // TILE * TILE


cdef inline void add_tiles(
    const double* monomials, Py_ssize_t n_sums, const vec* weights, const Py_ssize_t* points,
    Py_ssize_t count, vec* sums,
) noexcept nogil:
    """sums[t] += Σ weights[i]·monomials[t, points[i]]."""
    cdef vec tile[TILE]
    cdef const double* values
    cdef Py_ssize_t _, i, t
    for _ in range(n_sums // TILE):
        for t in range(TILE):
            tile[t] = vzero()
        for i in range(count):
            values = monomials + points[i]
            for t in range(TILE):
                tile[t] = vfma(weights[i], vsplat(values[t * CHUNK]), tile[t])
        for t in range(TILE):
            sums[t] = sums[t] + tile[t]
        monomials += TILE * CHUNK
        sums += TILE


@cython.final
cdef class GroupSolver:
    """One thread's workspace.

    Monomial t + 1 is predictor steps[t, 0] times monomial steps[t, 1], and products[i, j] is the
    monomial that terms i and j of a local polynomial multiply to.
    """
    cdef Treecode treecode
    cdef Neighborhood neighborhood
    cdef const Py_ssize_t[:, ::1] steps, products
    cdef Py_ssize_t p, k, n_moments, n_outputs
    # The sums are of w, then of w·y, then from n_fit_sums on of v, each times the monomials.
    cdef Py_ssize_t n_fit_sums, n_sums
    cdef double unit, mean_weight
    cdef double[::1] low, high, center, centroid
    cdef object memory
    cdef double* monomials  # CHUNK values for each sum, and then each predictor about the centroid
    cdef vec* lane_queries  # for each vector of queries: p offsets from the center, and 1 / radius²
    cdef vec* sums
    cdef vec* system

    def __init__(
        self, Treecode treecode, steps, products, Py_ssize_t n_outputs, double mean_weight
    ):
        self.treecode, self.n_outputs = treecode, n_outputs
        self.steps, self.products = steps, products
        self.p, self.k, self.mean_weight = treecode.tree.n_predictors, len(products), mean_weight
        self.n_moments = products.max() + 1
        self.n_fit_sums = round_up_to_tiles(self.n_moments + self.k)
        self.n_sums = self.n_fit_sums + (
            round_up_to_tiles(self.n_moments) if n_outputs > VARIANCE else 0
        )
        self.neighborhood = Neighborhood(self.p, 0, treecode.tree.n_points)
        self.low, self.high, self.center, self.centroid = np.empty((4, self.p))

        cdef Py_ssize_t n_values = (self.n_sums + self.p) * CHUNK
        cdef Py_ssize_t n_system = self.k * (self.k + 4) + SLOPES + self.p
        cdef Py_ssize_t n_vectors = GROUP_SIZE // WIDTH * (self.p + 1 + self.n_sums) + n_system
        self.memory = np.zeros(n_values + (n_vectors + 1) * WIDTH)
        cdef double[::1] memory = self.memory
        self.monomials = <double*>align_to_vector(&memory[0])
        self.lane_queries = <vec*>(self.monomials + n_values)
        self.sums = self.lane_queries + GROUP_SIZE // WIDTH * (self.p + 1)
        self.system = self.sums + GROUP_SIZE // WIDTH * self.n_sums

    def fit(
        self, const double[:, ::1] queries, const double[::1] radii,
        const Py_ssize_t[:, :] windows, double box_ratio, double[:, ::1] out, Py_ssize_t start,
        Py_ssize_t stop,
    ):
        """Fill the columns start:stop of a result. Fastest for queries in a tree's order.

        One predictor needs sorted queries, their windows, a compact kernel and quadrature.
        """
        cdef Py_ssize_t count, last
        cdef double limit
        with nogil:
            while start < stop:
                last = min(start + GROUP_SIZE, stop) - 1
                while self.p == 1 and (
                    windows[0, last] - windows[0, start] + windows[1, last] - windows[1, start]
                    > MAX_WINDOW_SHIFT
                ):
                    last -= 1
                count = last + 1 - start
                count = self.select_group(&queries[start, 0], &radii[start], count, box_ratio)
                limit = self.load_queries(&queries[start, 0], &radii[start], count)
                if self.p == 1:
                    last = start + count - 1
                    self.collect_windows(queries[start, 0], queries[last, 0], windows, start, last)
                else:
                    self.treecode.collect_points(
                        &self.center[0], limit, self.treecode.kernel, self.unit, -1, box_ratio,
                        self.neighborhood,
                    )
                self.find_centroid(limit)
                self.accumulate_sums(count)
                self.solve_group(count, &out[0, start], out.shape[1])
                start += count

    cdef Py_ssize_t select_group(
        self, const double* queries, const double* radii, Py_ssize_t max_count, double box_ratio
    ) noexcept nogil:
        """Set the center of the next group, and return how many queries it has."""
        cdef Py_ssize_t p = self.p, count, j
        cdef double squared_diameter, quantized = quantize_radius(radii[0])
        for j in range(p):
            self.low[j] = self.high[j] = self.center[j] = queries[j]
        for count in range(1, max_count):
            squared_diameter = 0.0
            for j in range(p):
                self.low[j] = min(self.low[j], queries[count * p + j])
                self.high[j] = max(self.high[j], queries[count * p + j])
                squared_diameter += (self.high[j] - self.low[j]) ** 2
            if not sqrt(squared_diameter) < MAX_DIAMETER * p * min(radii[0], radii[count]) or (
                box_ratio > 0 and quantize_radius(radii[count]) != quantized
            ):
                return count
            for j in range(p):
                self.center[j] = 0.5 * self.low[j] + 0.5 * self.high[j]
        return max_count

    cdef double load_queries(
        self, const double* queries, const double* radii, Py_ssize_t count
    ) noexcept nogil:
        """Set ``lane_queries``. Returns the squared distance from the center that they cover."""
        cdef Py_ssize_t p = self.p, i, j, query
        cdef double cutoff = GAUSSIAN_CUTOFF if self.treecode.kernel == GAUSSIAN else 1.0
        cdef double limit = 0.0, square, offset
        cdef double* lane
        for i in range((count + WIDTH - 1) // WIDTH * WIDTH):
            query, square = min(i, count - 1), 0.0
            lane = <double*>(self.lane_queries + i // WIDTH * (p + 1)) + i % WIDTH
            for j in range(p):
                lane[j * WIDTH] = offset = queries[query * p + j] - self.center[j]
                square += offset * offset
            lane[p * WIDTH] = 1 / (radii[query] * radii[query])
            limit = max(limit, (sqrt(square) + cutoff * radii[query]) ** 2)
        self.unit = radii[0]
        return limit

    cdef void collect_windows(
        self, double low, double high, const Py_ssize_t[:, :] windows, Py_ssize_t first,
        Py_ssize_t last,
    ) noexcept nogil:
        """Quadrature replaces the points that are on the same side of every query."""
        cdef const double* center = &self.center[0]
        cdef const double* x = self.treecode.tree.x
        cdef Py_ssize_t stop = windows[1, first], start = min(windows[0, last], stop)
        cdef Py_ssize_t left = bisect_right(x, start, stop, low)
        cdef Py_ssize_t right = bisect_right(x, left, stop, high)
        self.neighborhood.count = 0
        self.treecode.add_points(windows[0, first], start, center, self.neighborhood)
        self.treecode.collect_range(center, start, left, self.neighborhood)
        self.treecode.add_points(left, right, center, self.neighborhood)
        self.treecode.collect_range(center, right, stop, self.neighborhood)
        self.treecode.add_points(stop, windows[1, last], center, self.neighborhood)

    cdef void find_centroid(self, double limit) noexcept nogil:
        """Estimate the weighted centroid from a strided sample of the points."""
        cdef Py_ssize_t p = self.p, ld = self.neighborhood.ld, i, j
        cdef const double* offsets = self.neighborhood.offsets
        cdef double total = 0.0, weight, square
        cdef Py_ssize_t stride = self.neighborhood.count // 32 + 1
        self.centroid[:] = 0.0
        for i in range(self.neighborhood.count // stride):
            square = 0.0
            for j in range(p):
                square += offsets[j * ld + i * stride] ** 2
            weight = max(0.0, 1 - square / limit) ** 2
            total += weight
            for j in range(p):
                self.centroid[j] += weight * offsets[j * ld + i * stride]
        for j in range(p):
            self.centroid[j] /= max(total, 1e-300)

    cdef void accumulate_sums(self, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t n_vectors = (count + WIDTH - 1) // WIDTH, first = 0, length, n_kept, v, i
        cdef vec weights[CHUNK]
        cdef Py_ssize_t points[CHUNK]
        cdef vec* sums
        memset(self.sums, 0, n_vectors * self.n_sums * sizeof(vec))
        while first < self.neighborhood.count:
            length = min(CHUNK, self.neighborhood.count - first)
            self.compute_monomials(first, length)
            for v in range(n_vectors):
                n_kept = self.apply_kernel(
                    self.lane_queries + v * (self.p + 1), first, length, weights, points
                )
                if not n_kept:
                    continue
                sums = self.sums + v * self.n_sums
                add_tiles(self.monomials, self.n_fit_sums, weights, points, n_kept, sums)
                if self.n_outputs > VARIANCE:
                    for i in range(n_kept):
                        weights[i] = weights[i] * weights[i]
                    add_tiles(
                        self.monomials + self.n_fit_sums * CHUNK, self.n_sums - self.n_fit_sums,
                        weights, points, n_kept, sums + self.n_fit_sums,
                    )
            first += CHUNK

    cdef void compute_monomials(self, Py_ssize_t first, Py_ssize_t length) noexcept nogil:
        cdef double* inputs = self.monomials + self.n_sums * CHUNK
        cdef const double* offsets
        cdef vec scale = vsplat(1 / self.unit), centroid
        cdef Py_ssize_t i, j
        for j in range(self.p):
            offsets = self.neighborhood.offsets + j * self.neighborhood.ld
            centroid, i = vsplat(self.centroid[j]), 0
            while i < length:
                vstore(inputs + j * CHUNK + i, (vload(offsets + first + i) - centroid) * scale)
                i += WIDTH
        self.multiply_monomials(self.neighborhood.weight + first, length, 0, self.n_moments)
        self.multiply_monomials(
            self.neighborhood.weighted_y + first, length, self.n_moments, self.k
        )
        if self.n_outputs > VARIANCE:
            self.multiply_monomials(
                self.neighborhood.variance + first, length, self.n_fit_sums, self.n_moments
            )

    cdef void multiply_monomials(
        self, const double* values, Py_ssize_t length, Py_ssize_t row, Py_ssize_t count
    ) noexcept nogil:
        """Fill ``count`` rows with the values times the leading monomials."""
        cdef const double* inputs = self.monomials + self.n_sums * CHUNK
        cdef double* out = self.monomials + row * CHUNK
        cdef const double* factor
        cdef const double* parent
        cdef Py_ssize_t t, i
        for i in range(length):
            out[i] = values[i]
        for t in range(1, count):
            factor = inputs + self.steps[t - 1, 0] * CHUNK
            parent = out + self.steps[t - 1, 1] * CHUNK
            i = 0
            while i < CHUNK:
                vstore(out + t * CHUNK + i, vload(factor + i) * vload(parent + i))
                i += WIDTH

    cdef Py_ssize_t apply_kernel(
        self, const vec* packed, Py_ssize_t first, Py_ssize_t length, vec* weights,
        Py_ssize_t* points,
    ) noexcept nogil:
        """List a chunk's points within the radius of any lane, and their kernel weights."""
        cdef Py_ssize_t p = self.p, ld = self.neighborhood.ld, n_kept = 0, i = 0, j, lane
        cdef const double* offsets = self.neighborhood.offsets + first
        cdef const double* lanes = <const double*>packed
        cdef int kernel = self.treecode.kernel
        cdef double limit = GAUSSIAN_CUTOFF**2 if kernel == GAUSSIAN else 1 - 2 * get_tie_rtol()
        cdef double nearest[CHUNK]
        cdef vec squares[WIDTH]
        cdef vec difference, square, weight, inverse_radius
        if p == 1:  # nearly every point is within the radius
            inverse_radius = vsqrt(packed[1])
            for i in range(length):
                difference = vabs(vsplat(offsets[i]) - packed[0]) * inverse_radius
                weights[i] = vif_less(
                    difference * difference, vsplat(limit), evaluate_kernel(kernel, difference),
                    vzero()
                )
                points[i] = i
            return length
        while i < length:
            for lane in range(WIDTH):
                squares[lane] = vzero()
            for j in range(p):
                for lane in range(WIDTH):
                    difference = vload(offsets + j * ld + i) - vsplat(lanes[j * WIDTH + lane])
                    squares[lane] = vfma(difference, difference, squares[lane])
            square = vsplat(INFINITY)
            for lane in range(WIDTH):
                square = vmin(squares[lane] * vsplat(lanes[p * WIDTH + lane]), square)
            vstore(nearest + i, square)
            i += WIDTH
        for i in range(length):
            points[n_kept] = i
            n_kept += nearest[i] < limit

        for i in range(n_kept):
            square = vzero()
            for j in range(p):
                difference = vsplat(offsets[j * ld + points[i]]) - packed[j]
                square = vfma(difference, difference, square)
            square = square * packed[p]
            if kernel == GAUSSIAN:
                weight = vexp(vsplat(-0.5) * square)
            else:
                weight = evaluate_kernel(kernel, vsqrt(square))
            weights[i] = vif_less(square, vsplat(limit), weight, vzero())
        return n_kept

    cdef void solve_group(self, Py_ssize_t count, double* out, Py_ssize_t ld) noexcept nogil:
        cdef vec* result = self.system + self.k * (self.k + 4)
        cdef Py_ssize_t v
        for v in range((count + WIDTH - 1) // WIDTH):
            self.solve_lanes(
                self.lane_queries + v * (self.p + 1), self.sums + v * self.n_sums, result
            )
            store_partial(result, self.n_outputs, out + v * WIDTH, ld, count - v * WIDTH)

    cdef void solve_lanes(self, const vec* packed, const vec* sums, vec* result) noexcept nogil:
        cdef Py_ssize_t p = self.p, k = self.k, t, j, parent
        cdef vec* gram = self.system
        cdef vec* coef = gram + k * k
        cdef vec* query = coef + k
        cdef vec* g_coef = query + k
        cdef vec* size = g_coef + k
        cdef vec unit = vsplat(self.unit), nan = vsplat(NAN), fit, input_error
        query[0] = vsplat(1.0)
        for t in range(k):
            if t > p:
                query[t] = query[self.steps[t - 1, 0] + 1] * query[self.steps[t - 1, 1]]
            elif t > 0:
                query[t] = (packed[t - 1] - vsplat(self.centroid[t - 1])) / unit
            for j in range(t + 1):
                gram[t * k + j] = sums[self.products[t, j]]
            coef[t], size[t] = sums[self.n_moments + t], vsqrt(gram[t * k + t])
        cdef RoundingBound rounding = RoundingBound(
            vsplat(16 * DBL_EPSILON), vzero(), size, self.treecode.tolerance
        )
        fit = solve_normal_equations(k, gram, coef, query, g_coef, result + LEVERAGE, &rounding)
        if self.treecode.kernel == GAUSSIAN:
            fit = vif_less(vsplat(MIN_TOTAL_WEIGHT * self.mean_weight), sums[0], fit, nan)
        # Gram-Schmidt must decide the rank if a predictor's spread is near its rounding error.
        for j in range(min(k - 1, p)):
            input_error = vabs(packed[j] + vsplat(self.center[j])) + vabs(
                vsplat(self.treecode.origin[j])
            )
            input_error = input_error * vsplat(64 * DBL_EPSILON) / unit
            input_error = input_error * input_error * sums[0] * gram[(j + 1) * (k + 1)]
            fit = vif_less(input_error, vsplat(1.0), fit, nan)

        result[FIT] = fit
        if self.n_outputs <= VARIANCE:
            return
        cdef const vec* squared = sums + self.n_fit_sums
        cdef vec variance = vzero(), absolute_sum = vzero()
        for t in range(k):
            absolute_sum = vfma(vabs(g_coef[t]), vsqrt(squared[self.products[t, t]]), absolute_sum)
            for j in range(k):
                variance = vfma(g_coef[t] * g_coef[j], squared[self.products[t, j]], variance)
        result[VARIANCE] = variance
        result[FIT] = vif_less(
            rounding.error * absolute_sum * absolute_sum, vsplat(1e-8) * variance, fit, nan
        )
        cdef vec* slopes = result + SLOPES
        for j in range(p):
            slopes[j] = coef[j + 1] / unit if k > 1 else vzero()
        for t in range(p + 1, k):
            j, parent = self.steps[t - 1, 0], self.steps[t - 1, 1]
            slopes[j] = vfma(coef[t] / unit, query[parent], slopes[j])
            slopes[parent - 1] = vfma(coef[t] / unit, query[j + 1], slopes[parent - 1])
