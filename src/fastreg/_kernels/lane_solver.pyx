"""Small normal equations: LDLᵀ in SIMD lanes, and a rank-revealing fallback in double-double.

The fallback applies the rank rule of ``_solvers/quadratic/rank.py``. In exact arithmetic, sweeping
on the largest scaled diagonal entry selects the columns that QR with column pivoting does.
"""
cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport NAN, fabs, isfinite, isnan, sqrt
from libc.stdint cimport intptr_t

from fastreg._kernels.extended_moments cimport (
    Extended, add, count_extended_values, divide, extend, get_triangle_size, multiply, subtract,
)
from fastreg._kernels.simd cimport (
    WIDTH, vec, vfma, vif_less, vlane, vmax, vsplat, vsqrt, vsum, vzero,
)

import numpy as np

cdef extern from *:
    # Above this sum of variance inflation factors, LDLᵀ keeps fewer than eleven digits.
    const double MAX_INFLATION "1e5"
    const double MIN_RSS_RATIO "1e-7"  # of an RSS to the terms of which it is the difference
    const double MIN_NORM "1e-140"  # the products of a smaller column lose digits to underflow
    const double MIN_DEGREES "1e-9"  # fewer residual degrees of freedom are rounding error


@cython.final
cdef class LaneSolver:
    def __init__(self, const double[:] precision, double alpha, bint fit_intercept):
        cdef Py_ssize_t p = precision.shape[0], size = count_extended_values(p + 1)
        self.p, self.alpha, self.fit_intercept = p, alpha, fit_intercept
        # A penalty resolves near-dependence.
        self.precision = np.full(p, DBL_EPSILON) if alpha else np.array(precision)
        self.rounding, self.is_basis = np.empty(p), np.empty(p, np.uint8)
        self.memory = np.zeros((size + 6 * p + 10) * WIDTH + 2 * (size + p + 1))
        cdef double[::1] memory = self.memory
        cdef intptr_t alignment = WIDTH * sizeof(double)
        self.moments = <double*>((<intptr_t>&memory[0] + alignment - 1) // alignment * alignment)
        self.results = self.moments + (size + 1) * WIDTH
        self.work = self.results + (COEF + 2 * p) * WIDTH
        self.extended = <Extended*>(self.work + 4 * (p + 1) * WIDTH)
        self.vector = self.extended + size

    cdef int solve(self) noexcept nogil:
        if self.p == 1:
            return solve_lanes(<Columns2*>NULL, self)
        if self.p == 2:
            return solve_lanes(<Columns3*>NULL, self)
        if self.p == 3:
            return solve_lanes(<Columns4*>NULL, self)
        if self.p == 4:
            return solve_lanes(<Columns5*>NULL, self)
        if self.p == 5:
            return solve_lanes(<Columns6*>NULL, self)
        return solve_lanes(<AnyColumns*>NULL, self)

    cdef Status solve_extended(self, Py_ssize_t lane, const Extended* moments) noexcept nogil:
        cdef Py_ssize_t p = self.p, i, j
        cdef Extended* gram = self.extended + 2 + p
        cdef double* results = self.results + lane
        if not load_extended(self, moments):
            return NOT_FINITE
        cdef double total_squares = get_entry(gram, p, p).high
        cdef Py_ssize_t rank = sweep_basis(self)
        cdef double degrees = self.moments[ROW_COUNT * WIDTH + lane] - self.fit_intercept - rank
        cdef Extended squares = get_entry(gram, p, p), coef
        for j in range(p if self.alpha else 0):
            if self.is_basis[j]:
                coef = get_entry(gram, p, j)
                squares = subtract(squares, multiply(extend(self.alpha), multiply(coef, coef)))
                degrees -= self.alpha * get_entry(gram, j, j).high
        cdef double rss = max(squares.high, 0), inverse
        cdef double variance = rss / degrees if degrees > MIN_DEGREES else NAN
        results[R2 * WIDTH] = 1 - rss / total_squares if total_squares > 0 else NAN
        results[RESIDUAL_SCALE * WIDTH] = sqrt(variance)
        if self.alpha:
            variance = NAN
        cdef bint is_aliased
        for j in range(p):
            is_aliased, inverse = not self.is_basis[j], -get_entry(gram, j, j).high
            # A basis column is part of a relation if, without it, the relation would fail by more
            # than rounding.
            for i in range(p if rank < p else 0):
                if not (is_aliased or self.is_basis[i]):
                    is_aliased = fabs(get_entry(gram, i, j).high) > self.rounding[i] * sqrt(inverse)
            results[(COEF + j) * WIDTH] = NAN if is_aliased else get_entry(gram, p, j).high
            results[(COEF + p + j) * WIDTH] = NAN if is_aliased else sqrt(variance * inverse)
        results[INTERCEPT * WIDTH] = self.predict_extended(NULL, 0)
        if isnan(results[INTERCEPT * WIDTH]):
            variance = NAN
        results[INTERCEPT_STDERR * WIDTH] = sqrt(variance * self.leverage)
        return DETERMINED if rank == p else UNDETERMINED

    cdef double predict_extended(self, const double* row, Py_ssize_t stride) noexcept nogil:
        cdef Py_ssize_t p = self.p, i, j
        cdef Extended* means = self.extended + 1
        cdef Extended* gram = means + p + 1
        cdef Extended* deviations = self.vector
        cdef Extended total, quadratic = extend(0), prediction = means[p]
        cdef double tolerance
        for j in range(p):
            deviations[j] = subtract(extend(row[j * stride] if row else 0), means[j])
        for j in range(p):
            if self.is_basis[j]:
                quadratic = subtract(quadratic, multiply(deviations[j], multiply_basis(self, j)))
        self.leverage = max(quadratic.high, 0) + self.fit_intercept / self.extended[0].high
        # The row must satisfy each dependent column's relation, up to the rounding error of the
        # relation and of the row itself.
        for j in range(p):
            if not self.is_basis[j]:
                total = subtract(deviations[j], multiply_basis(self, j))
                tolerance = self.rounding[j] * sqrt(self.leverage)
                for i in range(p if row else 0):
                    if self.is_basis[i] or i == j:
                        tolerance += self.precision[i] * fabs(
                            row[i * stride] * (1 if i == j else get_entry(gram, j, i).high)
                        )
                if not fabs(total.high) <= tolerance:
                    return NAN
        return add(prediction, multiply_basis(self, p)).high


cdef int solve_lanes(plain_layout* kind, LaneSolver solver) noexcept nogil:
    cdef bint is_unrolled = sizeof(plain_layout) <= MAX_UNROLLED
    cdef Py_ssize_t p = sizeof(plain_layout) - 1 if is_unrolled else solver.p
    cdef vec[4 * MAX_UNROLLED] local
    cdef vec* moments = <vec*>solver.moments
    cdef vec* means = moments + MEANS
    cdef vec* gram = means + p + 1
    cdef vec* results = <vec*>solver.results
    cdef vec* coef = results + COEF
    cdef vec* diagonal = &local[0] if is_unrolled else <vec*>solver.work
    cdef vec* pivots = diagonal + p + 1
    cdef vec* inverse_pivots = pivots + p + 1
    cdef vec* vector = inverse_pivots + p + 1
    cdef vec* row
    cdef vec one = vsplat(1), alpha = vsplat(solver.alpha), weight = moments[TOTAL_WEIGHT], value
    cdef Py_ssize_t i, j, k
    for j in range(p + 1):
        row = gram + get_triangle_size(j)
        for k in range(0 if solver.fit_intercept else j + 1):
            row[k] = vfma(weight * means[j], means[k], row[k])
        if j < p:
            row[j] += alpha
        diagonal[j] = row[j]
    for j in range(0 if solver.fit_intercept else p + 1):
        means[j] = vzero()

    # Column by column, so that consecutive dot products are independent.
    for k in range(p + 1):
        row = gram + get_triangle_size(k)
        for i in range(k):
            vector[i] = row[i] * pivots[i]
        pivots[k] = vmax(vzero(), subtract_dot(row[k], row, vector, 0, k))
        if k < p:
            inverse_pivots[k] = one / pivots[k]
        for j in range(k + 1, p + 1):
            row = gram + get_triangle_size(j)
            row[k] = subtract_dot(row[k], row, vector, 0, k) * inverse_pivots[k]

    cdef vec invalid = vif_less(vzero(), moments[ROW_COUNT], vzero(), vsplat(NAN))
    cdef vec rss = pivots[p], terms = diagonal[p], intercept = means[p]
    row = gram + get_triangle_size(p)
    for j in range(p):
        coef[j] = row[j] + invalid
    for j in range(p - 1, -1, -1):
        row, value = gram + get_triangle_size(j), coef[j]
        for k in range(j):
            coef[k] = vfma(-value, row[k], coef[k])
        intercept = vfma(-value, means[j], intercept)
        terms = vfma(value * value, diagonal[j], terms)
        rss = vfma(-alpha * value, value, rss)

    # A risk below 1 bounds the condition number, and is sufficient for the rank rule.
    cdef vec risk = vzero() * (terms + intercept), inverse, trace = vzero()
    for k in range(p):
        vector[k], inverse = one, inverse_pivots[k]
        for j in range(k + 1, p):
            vector[j] = subtract_dot(vzero(), gram + get_triangle_size(j), vector, k, j)
            inverse = vfma(vector[j] * vector[j], inverse_pivots[j], inverse)
        coef[p + k], trace = inverse, trace + inverse
        value = vfma(weight * means[k], means[k], diagonal[k])
        value = vfma(value, vsplat(8 * p * solver.precision[k] ** 2), vsplat(MIN_NORM * MIN_NORM))
        risk = vfma(vfma(diagonal[k], vsplat(1 / MAX_INFLATION), value), inverse, risk)
    cdef vec leverage = vsplat(solver.fit_intercept) / weight
    for j in range(p):
        vector[j] = subtract_dot(means[j], gram + get_triangle_size(j), vector, 0, j)
        leverage = vfma(vector[j] * vector[j], inverse_pivots[j], leverage)

    cdef vec degrees = vfma(alpha, trace, moments[ROW_COUNT] - vsplat(p + solver.fit_intercept))
    value = vif_less(rss, terms * vsplat(MIN_RSS_RATIO), one, vzero())
    risk += vif_less(vsplat(MIN_DEGREES), degrees, value, vzero())
    rss = vmax(vzero(), rss) + invalid
    cdef vec variance = vif_less(vsplat(MIN_DEGREES), degrees, rss / degrees, vsplat(NAN))
    results[R2], results[RESIDUAL_SCALE] = one - rss / diagonal[p], vsqrt(variance)
    if solver.alpha:
        variance = vsplat(NAN)
    for j in range(p):
        coef[p + j] = vsqrt(coef[p + j] * variance)
    results[INTERCEPT] = intercept + invalid
    results[INTERCEPT_STDERR] = vsqrt(leverage * variance)

    value = vif_less(vzero(), moments[ROW_COUNT], vif_less(risk, one, vzero(), one), vzero())
    cdef int mask = 0
    if vsum(value):
        for i in range(WIDTH):
            mask |= (vlane(value, i) != 0) << i
    return mask


cdef inline vec subtract_dot(
    vec total, const vec* left, const vec* right, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(start, stop):
        total = vfma(-left[i], right[i], total)
    return total


cdef inline Py_ssize_t get_offset(Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    return get_triangle_size(max(i, j)) + min(i, j)


cdef inline Extended get_entry(const Extended* gram, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    return gram[get_offset(i, j)]


cdef Extended multiply_basis(LaneSolver solver, Py_ssize_t row) noexcept nogil:
    """The product of a row of the swept matrix with solver.vector, over the basis columns."""
    cdef Extended* gram = solver.extended + 2 + solver.p
    cdef Extended total = extend(0)
    cdef Py_ssize_t j
    for j in range(solver.p):
        if solver.is_basis[j]:
            total = add(total, multiply(get_entry(gram, row, j), solver.vector[j]))
    return total


cdef bint load_extended(LaneSolver solver, const Extended* moments) noexcept nogil:
    """Form the normal equations and each column's rounding error. False if one is not finite."""
    cdef Py_ssize_t p = solver.p, j, k
    cdef Extended* means = solver.extended + 1
    cdef Extended* row
    cdef Extended weighted_mean
    cdef double uncentered
    for j in range(count_extended_values(p + 1)):
        solver.extended[j] = moments[j]
    for j in range(p + 1):
        row, weighted_mean = means + p + 1 + get_triangle_size(j), multiply(moments[0], means[j])
        uncentered = row[j].high + weighted_mean.high * means[j].high
        if not isfinite(uncentered):
            return False
        if not solver.fit_intercept:
            means[j] = extend(0)
            for k in range(j + 1):
                row[k] = add(row[k], multiply(weighted_mean, moments[1 + k]))
        if j < p:
            row[j] = add(row[j], extend(solver.alpha))
            solver.rounding[j] = max(
                solver.precision[j] * sqrt(uncentered) + 16 * DBL_EPSILON * sqrt(row[j].high),
                MIN_NORM,
            )
            solver.is_basis[j] = False
    return True


cdef double compute_relation_rounding(LaneSolver solver, Py_ssize_t column) noexcept nogil:
    """A bound on the rounding error of a column's residual on the basis columns."""
    cdef Extended* gram = solver.extended + 2 + solver.p
    cdef double total = solver.rounding[column]
    cdef Py_ssize_t j
    for j in range(solver.p):
        if solver.is_basis[j]:
            total += fabs(get_entry(gram, column, j).high) * solver.rounding[j]
    return total


cdef Py_ssize_t sweep_basis(LaneSolver solver) noexcept nogil:
    """Sweep on independent columns, and return their count.

    Their block becomes minus its inverse, and each other row holds its coefficients on them. The
    rounding of a dependent column becomes that of its relation.
    """
    cdef Py_ssize_t p = solver.p, rank = 0, pivot, j, k
    cdef Extended* gram = solver.extended + 2 + p
    cdef Extended* column = solver.vector
    cdef Extended* row
    cdef Extended inverse, multiplier
    cdef double largest, size
    while rank < p:
        pivot, largest = -1, 1
        for j in range(p):
            size = get_entry(gram, j, j).high / solver.rounding[j] / solver.rounding[j]
            if size > largest and not solver.is_basis[j]:
                pivot, largest = j, size
        if pivot < 0 or (
            sqrt(get_entry(gram, pivot, pivot).high) <= compute_relation_rounding(solver, pivot)
        ):
            break
        for j in range(p + 1):
            column[j] = get_entry(gram, j, pivot)
        inverse = divide(extend(1), column[pivot])
        for j in range(p + 1):
            row, multiplier = gram + get_triangle_size(j), multiply(column[j], inverse)
            for k in range(0 if j == pivot else j + 1):
                row[k] = subtract(row[k], multiply(multiplier, column[k]))
            gram[get_offset(j, pivot)] = multiplier
        gram[get_offset(pivot, pivot)] = subtract(extend(0), inverse)
        solver.is_basis[pivot] = True
        rank += 1
    for j in range(p):
        if not solver.is_basis[j]:
            solver.rounding[j] = compute_relation_rounding(solver, j)
    return rank
