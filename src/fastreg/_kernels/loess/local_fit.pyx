"""One local weighted least-squares fit: kernel weights, the solve, and rank deficiency.

The fit minimizes Σ wᵢ·Kᵢ·(yᵢ − polynomial(xᵢ))². It is solved by Cholesky factorization of the
normal equations if their rounding error bound allows. Otherwise Gram-Schmidt solves it and
determines the rank: a term that depends on the earlier ones to within rounding is dropped.

A point may be a quadrature point (see treecode.pyx), whose weight can be negative and which has
no y. All sums are therefore written in terms of w and w·y.
"""
cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport fabs, isnan, sqrt
from libc.stdint cimport intptr_t
from libc.string cimport memset

from fastreg._kernels.simd cimport vexp, vlane, vsqrt, vsum
from fastreg._kernels.tile cimport add_tile

import numpy as np

cdef enum:
    CHUNK = 128
    CACHE_LINE = 64

# The columns of ``terms``, the Gram-Schmidt state. The gradient takes one for each predictor.
cdef enum:
    SQUARED_NORM, MAX_ABS, ERROR, AT_QUERY, GRADIENT

KERNELS = {"tricube": TRICUBE, "epanechnikov": EPANECHNIKOV, "gaussian": GAUSSIAN}
OUTPUT_INDICES = FIT, LEVERAGE, VARIANCE, SLOPES


def count_terms(Py_ssize_t n_predictors, int degree):
    """The number of coefficients of one local polynomial."""
    return (1, 1 + n_predictors, (1 + n_predictors) * (2 + n_predictors) // 2)[degree]


cdef inline vec compute_lane_dots(
    const double* a, const double* b, const double* c, Py_ssize_t count
) noexcept nogil:
    cdef vec total = vzero()
    cdef Py_ssize_t i = 0
    while i < count:
        total = vfma(vload(a + i) * vload(b + i), vload(c + i), total)
        i += WIDTH
    return total


cdef inline double compute_dot(
    const double* a, const double* b, const double* c, Py_ssize_t count
) noexcept nogil:
    """Σ a·b·c, by chunks so that rounding does not grow with the count."""
    cdef vec total = vzero()
    cdef Py_ssize_t first = 0
    while first < count:
        total = total + compute_lane_dots(
            a + first, b + first, c + first, min(CHUNK, count - first)
        )
        first += CHUNK
    return vsum(total)


cdef inline void multiply_arrays(
    const double* a, const double* b, double* out, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i < count:
        vstore(out + i, vload(a + i) * vload(b + i))
        i += WIDTH


cdef inline void add_product(
    double scale, const double* a, const double* b, double* out, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i < count:
        vstore(out + i, vfma(vsplat(scale) * vload(a + i), vload(b + i), vload(out + i)))
        i += WIDTH


@cython.final
cdef class Neighborhood:
    def __init__(self, Py_ssize_t n_predictors, int degree, Py_ssize_t capacity):
        cdef Py_ssize_t p = n_predictors, k = count_terms(p, degree)
        self.n_predictors, self.n_terms = p, k
        # Term t is the product of the terms factors[t]; term 0 is the constant.
        pairs = [(a, b) for a in range(p + 1) for b in range(a, p + 1)]
        self.factors = np.array(pairs[:k], dtype=np.intp)
        self.chunk = np.ones((2 * k, CHUNK + 8))
        self.gram = np.empty((k + 3, k + 8))
        self.terms = np.empty((k, GRADIENT + p))
        self.ld = (capacity + 16) // 8 * 8 | 8

        cdef Py_ssize_t n_lanes = (k * k + 4 * k) * WIDTH, n_outputs = p + 4 + k
        self.memory = np.empty(CACHE_LINE + n_lanes + n_outputs * self.ld + 2 * p + 2 * k + 8)
        cdef double[::1] memory = self.memory
        self.system = <vec*>((<intptr_t>&memory[0] + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)
        self.offsets = <double*>self.system + (n_lanes + 7) // 8 * 8
        self.weight = self.offsets + p * self.ld
        self.weighted_y = self.weight + self.ld
        self.variance = self.weighted_y + self.ld
        self.equivalent_kernel = self.variance + self.ld
        self.basis = self.equivalent_kernel + self.ld
        self.input_error = self.basis + k * self.ld
        self.slopes = self.input_error + p
        self.columns = <const double**>(self.slopes + p)

    cdef bint apply_kernel(self, int kernel, double radius, double nearest) noexcept nogil:
        """Apply the kernel and divide offsets by the radius. False if every kernel weight is zero.

        Gaussian weights are relative to the one at the ``nearest`` distance, so that they cannot
        all underflow.
        """
        cdef Py_ssize_t p = self.n_predictors, ld = self.ld, i = 0, j
        self.unit = radius if radius > 0 else 1.0
        cdef double min_square = (nearest / self.unit) ** 2, limit = 1 - 2 * get_tie_rtol()
        if kernel == GAUSSIAN:
            limit = min_square * (1 + 2 * get_tie_rtol()) + GAUSSIAN_CUTOFF**2
        elif kernel == UNIFORM:
            limit = min_square * (1 + 2 * get_tie_rtol()) + 1e-300
        for j in range(p + 3):
            vstore(self.offsets + j * ld + self.count, vsplat(NAN) if j < p else vzero())

        cdef vec scale = vsplat(1 / self.unit), limits = vsplat(limit), maximum = vzero()
        cdef vec square, offset, weight
        cdef double* offsets = self.offsets
        cdef double* weights = self.weight
        cdef Py_ssize_t count = self.count
        while i < count:
            square = vzero()
            for j in range(p):
                offset = vload(offsets + j * ld + i) * scale
                square = vfma(offset, offset, square)
            for j in range(p):
                offset = vload(offsets + j * ld + i) * scale
                vstore(offsets + j * ld + i, vif_less(square, limits, offset, vzero()))
            if kernel == GAUSSIAN:
                weight = vexp(vsplat(0.5) * (vsplat(min_square) - square))
            elif kernel == UNIFORM:
                weight = vsplat(1.0)
            else:
                weight = evaluate_kernel(kernel, vsqrt(square))
            weight = vif_less(square, limits, weight, vzero())
            maximum = vmax(weight, maximum)
            vstore(weights + i, weight * vload(weights + i))
            vstore(weights + ld + i, weight * vload(weights + ld + i))
            vstore(weights + 2 * ld + i, weight * weight * vload(weights + 2 * ld + i))
            i += WIDTH
        return vsum(maximum) > 0

    cdef bint solve(self, double tolerance, bint with_variance) noexcept nogil:
        """Set ``fit``, ``leverage`` and ``slopes``. False if the points have no weight."""
        if self.count >= self.n_terms and self.solve_by_cholesky(tolerance, with_variance):
            return True
        cdef double total = 0.0
        cdef Py_ssize_t i
        for i in range(self.count):
            total += self.weight[i]
        if not total > 0:
            return False
        self.solve_by_gram_schmidt()
        return True

    cdef double compute_variance(self) noexcept nogil:
        return compute_dot(
            self.variance, self.equivalent_kernel, self.equivalent_kernel, self.count
        )

    cdef void accumulate_gram(self, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
        """Add a chunk of points to ``gram``, whose row t is term t times [w·y, w·term 0, ...]."""
        cdef Py_ssize_t k = self.n_terms, t, column
        cdef const double** terms = self.columns
        cdef const double** weighted = self.columns + k + 2
        terms[0] = &self.chunk[0, 0]
        weighted[0], weighted[1] = self.weighted_y + first, self.weight + first
        for t in range(1, k):
            if t <= self.n_predictors:
                terms[t] = self.offsets + (t - 1) * self.ld + first
            else:
                terms[t] = &self.chunk[t, 0]
                multiply_arrays(
                    terms[self.factors[t, 0]], terms[self.factors[t, 1]], &self.chunk[t, 0], count
                )
            weighted[t + 1] = &self.chunk[k + t, 0]
            multiply_arrays(weighted[1], terms[t], &self.chunk[k + t, 0], count)
        # The last tiles extend past the last term.
        terms[k] = terms[k + 1] = weighted[k + 1] = weighted[k + 2] = weighted[k + 3] = terms[0]
        for t in range(0, k, 3):
            for column in range(0, min(t + 3, k) + 1, 4):
                add_tile(
                    terms + t, 3, weighted + column, 4, 0, count, &self.gram[t, column],
                    self.gram.shape[1],
                )

    cdef bint solve_by_cholesky(self, double tolerance, bint with_variance) noexcept nogil:
        cdef Py_ssize_t p = self.n_predictors, k = self.n_terms, first = 0, t, j
        memset(&self.gram[0, 0], 0, self.gram.shape[0] * self.gram.shape[1] * sizeof(double))
        while first < self.count:
            self.accumulate_gram(first, min(CHUNK, self.count - first))
            first += CHUNK

        cdef vec* coef = self.system + k * k
        cdef vec* query = coef + k
        cdef vec* g_coef = query + k
        cdef vec* size = g_coef + k
        cdef vec leverage
        for t in range(k):
            coef[t], query[t] = vsplat(self.gram[t, 0]), vsplat(t == 0)
            size[t] = vsplat(sqrt(self.gram[t, t + 1]))
            for j in range(t + 1):
                self.system[t * k + j] = vsplat(self.gram[t, j + 1])
        cdef RoundingBound rounding = RoundingBound(
            vsplat(16 * DBL_EPSILON), vzero(), size, tolerance
        )
        self.fit = vlane(
            solve_normal_equations(k, self.system, coef, query, g_coef, &leverage, &rounding), 0
        )
        if isnan(self.fit):
            return False
        self.leverage = vlane(leverage, 0)
        for j in range(p):
            self.slopes[j] = vlane(coef[j + 1], 0) / self.unit if k > 1 else 0.0
        # Gram-Schmidt must decide the rank if a predictor's spread is near its rounding error.
        for t in range(1, min(k, p + 1)):
            if (
                (64 * self.input_error[t - 1] / self.unit) ** 2
                * self.gram[0, 1] * vlane(self.system[t * k + t], 0) > 1
            ):
                return False

        cdef vec total, term
        cdef Py_ssize_t i = 0, count = self.count if with_variance else 0
        while i < count:
            total = g_coef[0]
            for t in range(1, k):
                term = vload(self.offsets + (self.factors[t, 1] - 1) * self.ld + i)
                if t > p:
                    term = term * vload(self.offsets + (self.factors[t, 0] - 1) * self.ld + i)
                total = vfma(g_coef[t], term, total)
            vstore(self.equivalent_kernel + i, total)
            i += WIDTH
        return True

    cdef void solve_by_gram_schmidt(self) noexcept nogil:
        """Fit the orthogonal polynomials in order. Leaves the residuals in ``weighted_y``."""
        cdef Py_ssize_t p = self.n_predictors, count = self.count, pivot = 0, residual_df = 0
        cdef Py_ssize_t t, i, j
        cdef const double* ones = self.basis
        cdef double* values
        cdef double* term
        cdef double coef, projection
        for i in range(count):
            residual_df += self.weight[i] != 0
            if self.weight[i] > self.weight[pivot]:
                pivot = i
        memset(self.equivalent_kernel, 0, (count + WIDTH) * sizeof(double))
        memset(self.slopes, 0, p * sizeof(double))
        self.fit = self.leverage = 0.0
        for t in range(self.n_terms):
            if residual_df == 0:
                break
            values, term = self.basis + t * self.ld, &self.terms[t, 0]
            self.initialize_term(t, pivot)
            if not self.orthogonalize_term(t):
                memset(term, 0, (GRADIENT + p) * sizeof(double))
                continue
            residual_df -= 1
            coef = compute_dot(self.weighted_y, values, ones, count) / term[SQUARED_NORM]
            projection = term[AT_QUERY] / term[SQUARED_NORM]
            add_product(-coef, self.weight, values, self.weighted_y, count)
            add_product(projection, ones, values, self.equivalent_kernel, count)
            self.fit += coef * term[AT_QUERY]
            self.leverage += projection * term[AT_QUERY]
            for j in range(p):
                self.slopes[j] += coef * term[GRADIENT + j] / self.unit

    cdef void initialize_term(self, Py_ssize_t t, Py_ssize_t pivot) noexcept nogil:
        """Write a term's values. Products are of the orthogonal linear terms: those are smaller."""
        cdef Py_ssize_t p = self.n_predictors, a = self.factors[t, 0], b = self.factors[t, 1], i
        cdef double* values = self.basis + t * self.ld
        cdef double* term = &self.terms[t, 0]
        cdef const double* left = &self.terms[a, 0]
        cdef const double* right = &self.terms[b, 0]
        cdef const double* offsets
        memset(term, 0, (GRADIENT + p) * sizeof(double))
        if t == 0:
            term[AT_QUERY] = 1.0
            for i in range(self.count + WIDTH):
                values[i] = 1.0
        elif t <= p:
            # With an exact zero at the point of largest weight, tiny weights can set the slope.
            offsets = self.offsets + (t - 1) * self.ld
            term[AT_QUERY], term[GRADIENT + t - 1] = -offsets[pivot], 1.0
            term[ERROR] = self.input_error[t - 1] / self.unit + DBL_EPSILON * fabs(
                offsets[pivot]
            )
            for i in range((self.count + WIDTH - 1) // WIDTH * WIDTH):
                values[i] = offsets[i] + term[AT_QUERY]
        else:
            multiply_arrays(self.basis + a * self.ld, self.basis + b * self.ld, values, self.count)
            term[ERROR] = left[ERROR] * right[MAX_ABS] + right[ERROR] * left[MAX_ABS]
            term[AT_QUERY] = left[AT_QUERY] * right[AT_QUERY]
            for i in range(GRADIENT, GRADIENT + p):
                term[i] = left[i] * right[AT_QUERY] + right[i] * left[AT_QUERY]

    cdef bint orthogonalize_term(self, Py_ssize_t t) noexcept nogil:
        """Project the earlier terms out of term t. False if only rounding error remains."""
        cdef Py_ssize_t count = self.count, _sweep, s, i
        cdef double* values = self.basis + t * self.ld
        cdef double* term = &self.terms[t, 0]
        cdef const double* earlier
        cdef double projection, initial_norm = compute_dot(self.weight, values, values, count)
        if t > self.n_predictors and not (
            self.terms[self.factors[t, 0], SQUARED_NORM] > 0
            and self.terms[self.factors[t, 1], SQUARED_NORM] > 0
        ):
            return False
        for _sweep in range(2):
            for s in range(t):
                earlier = &self.terms[s, 0]
                if earlier[SQUARED_NORM] > 0:
                    projection = compute_dot(self.weight, values, self.basis + s * self.ld, count)
                    projection /= earlier[SQUARED_NORM]
                    add_product(-projection, self.basis, self.basis + s * self.ld, values, count)
                    term[ERROR] += fabs(projection) * earlier[ERROR]
                    for i in range(AT_QUERY, GRADIENT + self.n_predictors):
                        term[i] -= projection * earlier[i]
        term[SQUARED_NORM] = compute_dot(self.weight, values, values, count)

        cdef vec maximum = vzero(), absolute_sum = vzero(), weight, value
        i = 0
        while i < count:
            weight, value = vabs(vload(self.weight + i)), vabs(vload(values + i))
            maximum = vmax(vif_less(vzero(), weight, value, vzero()), maximum)
            absolute_sum = vfma(weight * value, value, absolute_sum)
            i += WIDTH
        for i in range(WIDTH):
            term[MAX_ABS] = max(term[MAX_ABS], vlane(maximum, i))
        return (
            term[MAX_ABS] > 2 * term[ERROR]
            and term[SQUARED_NORM] > 1e-24 * fabs(initial_norm) + 1e-12 * vsum(absolute_sum)
        )
