"""Local fits along one sorted predictor with the Gaussian kernel, by a Taylor series.

This is a fast Gauss transform that allows the bandwidth to vary.
With t = (x − anchor) / unit, a query at t = δ whose standard deviation is ρ units has the kernel
exp(−t²/2)·exp(α·t + γ·t²) up to a constant factor, where α = δ/ρ² and γ = (1 − 1/ρ²)/2. A run of
queries with small α and γ shares the sums of w·exp(−t²/2)·tʲ, and each expands its second factor.
A fit whose series cancels or has not converged is left as NaN.
"""
from libc.float cimport DBL_EPSILON
from libc.math cimport NAN, fabs, sqrt
from libc.string cimport memset

from fastreg._kernels.loess.local_fit cimport (
    FIT, GAUSSIAN, VARIANCE, SLOPES, LaneSystems, Neighborhood, PowerSums, accumulate_power_sums,
    accumulate_series, clear_sums, load_partial, solve_lanes, store_partial,
)
from fastreg._kernels.loess.treecode cimport Treecode
from fastreg._kernels.simd cimport WIDTH, vabs, vec, vexp, vfma, vsplat

cdef enum:
    N_TERMS = 26
    ORDER = 32
    MIN_RUN_LENGTH = 3  # fewer queries are as fast one by one

cdef double MAX_RUN_WIDTH = 0.8  # in standard deviations
cdef double MAX_RADIUS_CHANGE = 0.01  # relative, within a run


cdef struct Moments:
    double weight[ORDER]
    double response[ORDER]


cdef inline vec sum_series(
    int degree, const Moments* moments, vec alpha, vec gamma, double t_scale, PowerSums* sums
) noexcept nogil:
    """The sums weighted by exp(α·t + γ·t²). Returns their error, in units of t_scaleᵏ."""
    cdef vec series[N_TERMS]
    cdef Py_ssize_t j
    series[0], series[1] = vsplat(1.0), alpha
    for j in range(2, N_TERMS):
        series[j] = vfma(alpha, series[j - 1], (gamma + gamma) * series[j - 2]) * vsplat(1.0 / j)
    clear_sums(sums)
    if degree == 2:
        accumulate_series(2, series, N_TERMS, moments.weight, moments.response, sums)
    else:
        accumulate_series(1, series, N_TERMS, moments.weight, moments.response, sums)
    cdef double tail = fabs(moments.weight[N_TERMS - 2])
    tail += fabs(moments.weight[N_TERMS + 2]) / t_scale**4
    cdef vec last = vfma(vsplat(6.0), vabs(series[N_TERMS - 1]), vabs(series[N_TERMS - 2]))
    cdef vec rounding = vsplat(16 * DBL_EPSILON * moments.weight[0])
    return vfma(rounding, vexp(vabs(alpha) * vsplat(t_scale)), last * vsplat(tail))


cdef bint fit_run(
    Treecode treecode, Neighborhood neighborhood, const double* queries, const double* radii,
    Py_ssize_t count, double* out, Py_ssize_t n_outputs, Py_ssize_t ld,
) noexcept nogil:
    cdef double anchor = 0.5 * queries[0] + 0.5 * queries[count - 1], unit = radii[0], y_scale = 0.0
    cdef Moments linear, squared
    cdef Py_ssize_t i
    if not treecode.gather_weighted(&anchor, GAUSSIAN, unit, 0.0, -1, 0.0, neighborhood):
        return False
    for i in range(neighborhood.count):
        y_scale += fabs(neighborhood.weighted_y[i])
    memset(&linear, 0, sizeof(Moments))
    memset(&squared, 0, sizeof(Moments))
    accumulate_power_sums(
        neighborhood.offsets, neighborhood.weight, neighborhood.weighted_y, neighborhood.count,
        ORDER, linear.weight, linear.response
    )
    if n_outputs > VARIANCE:
        accumulate_power_sums(
            neighborhood.offsets, neighborhood.variance, neighborhood.weighted_y,
            neighborhood.count, ORDER, squared.weight, squared.response,
        )
    cdef double t_scale = sqrt(sqrt(linear.weight[4] / linear.weight[0]))
    # Above 5, the cutoff omits points that matter. At rounding error, the rank is uncertain.
    if not 256 * DBL_EPSILON * fabs(anchor) / unit < t_scale < 5:
        return False

    cdef LaneSystems lanes
    cdef vec result[SLOPES + 1]
    cdef vec precision, alpha, gamma
    memset(&lanes, 0, sizeof(LaneSystems))
    lanes.t_scale, lanes.y_scale = vsplat(t_scale), vsplat(y_scale / linear.weight[0])
    i = 0
    while i < count:
        lanes.shift = (load_partial(queries + i, count - i) - vsplat(anchor)) / vsplat(unit)
        precision = vsplat(unit) / load_partial(radii + i, count - i)
        precision = precision * precision
        alpha, gamma = lanes.shift * precision, vsplat(0.5) * (vsplat(1.0) - precision)
        lanes.error = sum_series(treecode.degree, &linear, alpha, gamma, t_scale, &lanes.fit)
        lanes.query_weight = vexp(vsplat(0.5) * alpha * lanes.shift)
        if n_outputs > VARIANCE:
            lanes.variance_error = sum_series(
                treecode.degree, &squared, alpha + alpha, gamma + gamma, t_scale, &lanes.variance
            )
        solve_lanes(treecode.degree, &lanes, unit, treecode.tolerance, n_outputs, result)
        store_partial(result, n_outputs, out + i, ld, count - i)
        i += WIDTH
    return True


def fit_gaussian_series(
    Treecode treecode, const double[::1] queries, const double[::1] radii, double[:, ::1] out,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Fill the columns start:stop of a result, for sorted queries."""
    cdef Neighborhood neighborhood = Neighborhood(1, 0, treecode.tree.n_points)
    cdef Py_ssize_t last, i
    with nogil:
        while start < stop:
            last = start + 1
            while (
                last < stop
                and queries[last] - queries[start] < MAX_RUN_WIDTH * radii[start]
                and fabs(radii[last] - radii[start]) < MAX_RADIUS_CHANGE * radii[start]
            ):
                last += 1
            if last - start < MIN_RUN_LENGTH or not fit_run(
                treecode, neighborhood, &queries[start], &radii[start], last - start,
                &out[0, start], out.shape[0], out.shape[1],
            ):
                for i in range(start, last):
                    out[FIT, i] = NAN
            start = last
