"""One local weighted least-squares fit: kernel weights, the solve, and rank deficiency."""
from libc.math cimport NAN
from libc.stdint cimport intptr_t

from fastreg._kernels.simd cimport (
    WIDTH, vabs, vadd_sums, vec, vfma, vif_less, vload, vmax, vsplat, vstore, vzero,
)

cdef enum:
    TRICUBE, EPANECHNIKOV, GAUSSIAN
    UNIFORM  # equal weights on the nearest points, if no point is within the radius

# The outputs (rows) of a result, which may end after any of the first three. The fit at a query
# is Σ wᵢ·Kᵢ·gᵢ·yᵢ, where K·g is the equivalent kernel. LEVERAGE is K·g at the query: the diagonal
# of the hat matrix per unit weight. VARIANCE is Σ vᵢ·(Kᵢ·gᵢ)².
cdef enum:
    FIT, LEVERAGE, VARIANCE, SLOPES

cdef enum:
    GAUSSIAN_CUTOFF = 12  # standard deviations: the weight there is below eps²


cdef class Neighborhood:
    """The points around one query, as rows of ``ld`` values, and the fit to them."""

    cdef Py_ssize_t n_predictors, n_terms, count, ld
    cdef double* offsets  # from the query, a row for each predictor
    cdef double* weight
    cdef double* weighted_y
    cdef double* variance
    cdef double* equivalent_kernel  # g at each point
    cdef double* basis
    cdef double* input_error  # a bound on the rounding error of each predictor
    cdef double* slopes
    cdef double unit, fit, leverage

    cdef Py_ssize_t[:, ::1] factors
    cdef double[:, ::1] chunk, gram, terms
    cdef const double** columns
    cdef vec* system
    cdef object memory

    cdef bint apply_kernel(self, int kernel, double radius, double nearest) noexcept nogil
    cdef bint solve(self, double tolerance, bint with_variance) noexcept nogil
    cdef double compute_variance(self) noexcept nogil
    cdef void accumulate_gram(self, Py_ssize_t first, Py_ssize_t count) noexcept nogil
    cdef bint solve_by_cholesky(self, double tolerance, bint with_variance) noexcept nogil
    cdef void solve_by_gram_schmidt(self) noexcept nogil
    cdef void initialize_term(self, Py_ssize_t term, Py_ssize_t pivot) noexcept nogil
    cdef bint orthogonalize_term(self, Py_ssize_t term) noexcept nogil


cdef inline vec* align_to_vector(double* address) noexcept nogil:
    """The next address that is aligned for a vector: at most WIDTH values later."""
    return <vec*>((<intptr_t>address // sizeof(vec) + 1) * sizeof(vec))


cdef inline double get_tie_rtol() noexcept nogil:
    """The relative tolerance within which distances are tied, so that ties survive rescaling."""
    return 1e-10


cdef inline vec evaluate_kernel(int kernel, vec distance) noexcept nogil:
    """A compact kernel's weight at a distance given in radii."""
    cdef vec one = vsplat(1.0), base
    if kernel == EPANECHNIKOV:
        return vmax(vfma(-distance, distance, one), vzero())
    base = vmax(vfma(-distance, distance * distance, one), vzero())
    return base * base * base


cdef inline void factor_ldl(Py_ssize_t k, vec* gram) noexcept nogil:
    """L·D·Lᵀ in place, in each lane: reads the lower triangle and leaves 1/D on the diagonal."""
    cdef Py_ssize_t i, j, m
    cdef vec remainder
    for i in range(k):
        for j in range(i + 1):
            remainder = gram[i * k + j]
            for m in range(j):
                remainder = vfma(-gram[m * k + i], gram[j * k + m], remainder)
            if j < i:
                gram[j * k + i] = remainder
                gram[i * k + j] = remainder * gram[j * k + j]
            else:
                gram[i * k + i] = vsplat(1.0) / remainder


cdef inline void solve_ldl(Py_ssize_t k, const vec* factored, vec* b) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(k):
        for j in range(i):
            b[i] = vfma(-factored[i * k + j], b[j], b[i])
    for i in range(k - 1, -1, -1):
        b[i] = b[i] * factored[i * k + i]
        for j in range(i + 1, k):
            b[i] = vfma(-factored[j * k + i], b[j], b[i])


cdef struct RoundingBound:
    # The error of Gram entry (i, j) is at most error·size[i]·size[j], and that of entry i of the
    # right-hand side at most error·size[i]·y_scale.
    vec error, y_scale
    const vec* size
    double tolerance  # for the fit


cdef inline vec solve_normal_equations(
    Py_ssize_t k, vec* gram, vec* coef, const vec* query, vec* g_coef, vec* g_at_query,
    const RoundingBound* rounding
) noexcept nogil:
    """Solve each lane's normal equations. Returns the fit, or NaN if its error bound is too large.

    On entry, ``coef`` holds the right-hand side and ``query`` the terms at the query. ``g_coef``
    receives the coefficients of g, and ``g_at_query`` its value at the query.
    """
    cdef Py_ssize_t i
    cdef vec fit = vzero(), leverage = vzero(), sensitivity = vzero(), scale = rounding.y_scale
    cdef vec nan = vsplat(NAN), size
    factor_ldl(k, gram)
    for i in range(k):
        g_coef[i] = query[i]
    solve_ldl(k, gram, coef)
    solve_ldl(k, gram, g_coef)
    for i in range(k):
        size = rounding.size[i]
        fit = vfma(query[i], coef[i], fit)
        leverage = vfma(query[i], g_coef[i], leverage)
        sensitivity = vfma(vabs(g_coef[i]), size, sensitivity)
        scale = vfma(vabs(coef[i]), size, scale)
        # The bounds below are first-order: they require each pivot to be far above its error.
        fit = vif_less(
            rounding.error * size * size * vabs(gram[i * k + i]), vsplat(1e-7), fit, nan
        )
    fit = vif_less(rounding.error * sensitivity * sensitivity, vsplat(1e-8) * leverage, fit, nan)
    g_at_query[0] = leverage
    cdef vec tolerance = vmax(vsplat(rounding.tolerance), vsplat(1e-11) * vabs(fit))
    return vif_less(rounding.error * sensitivity * scale, tolerance, fit, nan)


# With one predictor, a vector of queries is fitted from sums of powers of t, the distance from a
# shared anchor in units of a typical radius.

cdef struct PowerSums:
    vec weight[5]  # Σ w·K·tᵏ
    vec response[3]  # Σ w·K·y·tᵏ


cdef struct LaneSystems:
    PowerSums fit, variance  # variance has v·K² in place of w·K
    vec shift  # t at the query
    vec query_weight  # K at the query
    vec t_scale  # size[k] is t_scaleᵏ
    vec error, y_scale, variance_error


cdef inline void accumulate_power_sums(
    const double* t, double* w, double* wy, Py_ssize_t count, Py_ssize_t order,
    double* weight_sums, double* response_sums,
) noexcept nogil:
    """Add Σ w·tʲ and Σ wy·tʲ for j < order, a multiple of 4. Overwrites w and wy."""
    cdef Py_ssize_t block, i
    cdef vec a0, a1, a2, a3, b0, b1, b2, b3, t1, t2, t3, a, b
    for block in range(order // 4):
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = vzero()
        i = 0
        while i < count:
            t1, a, b = vload(t + i), vload(w + i), vload(wy + i)
            t2 = t1 * t1
            t3 = t2 * t1
            a0, a1, a2, a3 = a0 + a, vfma(a, t1, a1), vfma(a, t2, a2), vfma(a, t3, a3)
            b0, b1, b2, b3 = b0 + b, vfma(b, t1, b1), vfma(b, t2, b2), vfma(b, t3, b3)
            t2 = t2 * t2
            vstore(w + i, a * t2)
            vstore(wy + i, b * t2)
            i += WIDTH
        vadd_sums(weight_sums + 4 * block, a0, a1, a2, a3)
        vadd_sums(response_sums + 4 * block, b0, b1, b2, b3)


cdef inline void accumulate_series(
    int degree, const vec* series, Py_ssize_t length, const double* weight_sums,
    const double* response_sums, PowerSums* sums,
) noexcept nogil:
    """Add the sums of points whose plain power sums are given, where K is Σ series[j]·tʲ.

    ``response_sums`` may be NULL.
    """
    cdef Py_ssize_t j, k
    cdef PowerSums total = sums[0]
    for j in range(length):
        for k in range(2 * degree + 1):
            total.weight[k] = vfma(series[j], vsplat(weight_sums[j + k]), total.weight[k])
        if response_sums != NULL:
            for k in range(degree + 1):
                total.response[k] = vfma(series[j], vsplat(response_sums[j + k]), total.response[k])
    sums[0] = total


cdef inline void clear_sums(PowerSums* sums) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(5):
        sums.weight[k] = vzero()
    for k in range(3):
        sums.response[k] = vzero()


cdef inline void solve_lanes(
    int degree, const LaneSystems* lanes, double unit, double tolerance, Py_ssize_t n_outputs,
    vec* result
) noexcept nogil:
    """Fill ``n_outputs`` of a result. The fit is NaN in lanes that need a stabler method."""
    cdef Py_ssize_t k = degree + 1, i, j
    cdef vec gram[9]
    cdef vec coef[3]
    cdef vec g_coef[3]
    cdef vec query[3]
    cdef vec size[3]
    query[0], query[1], query[2] = vsplat(1.0), lanes.shift, lanes.shift * lanes.shift
    size[0], size[1], size[2] = vsplat(1.0), lanes.t_scale, lanes.t_scale * lanes.t_scale
    for i in range(k):
        coef[i] = lanes.fit.response[i]
        for j in range(i + 1):
            gram[i * k + j] = lanes.fit.weight[i + j]
    cdef RoundingBound rounding = RoundingBound(lanes.error, lanes.y_scale, &size[0], tolerance)
    cdef vec leverage, variance = vzero(), sensitivity = vzero(), slope = vzero()
    result[FIT] = solve_normal_equations(k, gram, coef, query, g_coef, &leverage, &rounding)
    result[LEVERAGE] = leverage * lanes.query_weight
    if n_outputs <= VARIANCE:
        return

    for i in range(k):
        sensitivity = vfma(vabs(g_coef[i]), size[i], sensitivity)
        for j in range(k):
            variance = vfma(g_coef[i] * g_coef[j], lanes.variance.weight[i + j], variance)
        if i > 0:
            slope = vfma(vsplat(i) * coef[i], query[i - 1], slope)
    result[VARIANCE], result[SLOPES] = variance, slope / vsplat(unit)
    result[FIT] = vif_less(
        lanes.variance_error * sensitivity * sensitivity, vsplat(1e-7) * variance, result[FIT],
        vsplat(NAN)
    )


cdef inline vec load_partial(const double* values, Py_ssize_t count) noexcept nogil:
    """A vector of the first ``count`` values, with the last repeated if they are too few."""
    cdef double lanes[WIDTH]
    cdef Py_ssize_t i
    if count >= WIDTH:
        return vload(values)
    for i in range(WIDTH):
        lanes[i] = values[min(i, count - 1)]
    return vload(lanes)


cdef inline void store_partial(
    const vec* result, Py_ssize_t n_outputs, double* out, Py_ssize_t ld, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t row, i
    for row in range(n_outputs):
        if count >= WIDTH:
            vstore(out + row * ld, result[row])
        else:
            for i in range(count):
                out[row * ld + i] = (<const double*>(result + row))[i]


cdef inline Py_ssize_t bisect_right(
    const double* x, Py_ssize_t start, Py_ssize_t stop, double value
) noexcept nogil:
    """The first index in sorted x[start:stop] whose entry exceeds the value, or ``stop``."""
    cdef Py_ssize_t middle, linear_stop = min(start + 16, stop)
    while start < linear_stop and x[start] <= value:
        start += 1
    if start < linear_stop:
        return start
    while start < stop:
        middle = (start + stop) >> 1
        if x[middle] <= value:
            start = middle + 1
        else:
            stop = middle
    return start
