"""The compiled GLM families. Each equals the NumPy form in its file of ``_objective/losses``."""
cimport cython
from libc.math cimport INFINITY, M_PI, log, sqrt

from fastreg._kernels.glm cimport LossKernel
from fastreg._kernels.logarithm cimport vexpm1, vlog, vlog1p, vlog_near
from fastreg._kernels.rows cimport MAX_BLOCK_ROWS
from fastreg._kernels.simd cimport (
    WIDTH, vabs, vec, vexp, vfma, vif_less, vload, vmax, vmin, vsplat, vstore, vzero,
)

cpdef enum:
    MILLS_CENTER = 5
    MILLS_TERM_COUNT = 24


cdef class FamilyKernel(LossKernel):
    """Applies a power link, and selects the Hessian: observed, expected, or the larger of both.

    A subclass implements ``compute_terms``.
    """
    cdef public double link_exponent
    """k for the link μ = η^k, or else 0."""
    cdef public bint uses_observed, uses_expected
    cdef double[MAX_BLOCK_ROWS] informations, log_means

    def __cinit__(self):
        self.uses_observed = True

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        """Call ``store`` for each vector of rows. With a power link, eta is log μ."""

    @cython.final
    cdef inline void store(
        self, Py_ssize_t i, vec loss, vec score, vec observed, vec expected
    ) noexcept nogil:
        vstore(&self.losses[i], loss)
        vstore(&self.scores[i], score)
        vstore(&self.hessians[i], observed)
        vstore(&self.informations[i], expected)

    cdef void compute_block(self, const double* y, Py_ssize_t count) noexcept nogil:
        cdef vec hessian
        cdef Py_ssize_t i
        if self.link_exponent:
            self.apply_power_link(y, count)
        else:
            self.compute_terms(y, self.eta, count)
        if self.link_exponent or self.uses_expected:
            self.min_hessian_ratio = 0  # the information is positive, and η may have units
        if self.uses_expected:
            i = 0
            while i < count:
                hessian = vload(&self.hessians[i]) if self.uses_observed else vzero()
                vstore(&self.hessians[i], vmax(hessian, vload(&self.informations[i])))
                i += WIDTH

    @cython.final
    cdef void apply_power_link(self, const double* y, Py_ssize_t count) noexcept nogil:
        cdef vec eta, slope, score, exponent = vsplat(self.link_exponent)
        cdef Py_ssize_t i = 0
        while i < count:
            vstore(&self.log_means[i], exponent * vlog(vload(&self.eta[i])))
            i += WIDTH
        self.compute_terms(y, self.log_means, count)
        i = 0
        while i < count:
            eta, score = vload(&self.eta[i]), vload(&self.scores[i])
            slope = exponent / eta
            self.store(
                i,
                vif_less(vzero(), eta, vload(&self.losses[i]), vsplat(INFINITY)),
                score * slope,
                (vload(&self.hessians[i]) + score / exponent) * slope * slope,
                vload(&self.informations[i]) * slope * slope,
            )
            i += WIDTH


@cython.final
cdef class GaussianKernel(FamilyKernel):
    """(y − exp η)² / 2."""

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef vec mean, residual
        cdef Py_ssize_t i = 0
        while i < count:
            mean = vexp(vload(eta + i))
            residual = vload(y + i) - mean
            self.store(
                i, residual * residual * vsplat(0.5), residual * mean, (mean - residual) * mean,
                mean * mean,
            )
            i += WIDTH


@cython.final
cdef class PoissonKernel(FamilyKernel):
    """exp η − y·η."""

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef vec log_mean, target, mean
        cdef Py_ssize_t i = 0
        while i < count:
            log_mean, target = vload(eta + i), vload(y + i)
            mean = vexp(log_mean)
            self.store(i, mean - target * log_mean, target - mean, mean, mean)
            i += WIDTH


@cython.final
cdef class GammaKernel(FamilyKernel):
    """y/μ − 1 − log(y/μ)."""

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef vec log_ratio, ratio, score
        cdef Py_ssize_t i = 0
        while i < count:  # two short loops overlap more of their latency
            vstore(&self.losses[i], vlog(vload(y + i)) - vload(eta + i))
            i += WIDTH
        i = 0
        while i < count:
            log_ratio = vload(&self.losses[i])
            ratio = vexp(log_ratio)
            score = vexpm1(log_ratio, ratio)
            self.store(i, score - log_ratio, score, ratio, vsplat(1.0))
            i += WIDTH


@cython.final
cdef class TweedieKernel(FamilyKernel):
    """Half the unit deviance, for a power above 1 other than 2."""
    cdef double power

    def __init__(self, sample_weights, offsets, double power):
        super().__init__(sample_weights, offsets)
        self.power = power

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef vec lower = vsplat(self.power - 1), upper = vsplat(2 - self.power)
        cdef vec zero = vzero(), one = vsplat(1.0)
        cdef vec over_lower = one / lower, over_upper = one / upper
        cdef vec target, log_y, log_ratio, scale, scaled, expected, loss
        cdef Py_ssize_t i = 0
        while i < count:
            target = vload(y + i)
            vstore(&self.losses[i], vlog(vif_less(zero, target, target, one)))
            i += WIDTH
        i = 0
        while i < count:
            target, log_y = vload(y + i), vload(&self.losses[i])
            log_ratio, scale = log_y - vload(eta + i), vexp(upper * log_y)
            scaled, expected = vexp(lower * log_ratio), vexp(zero - upper * log_ratio)
            loss = vexpm1(lower * log_ratio, scaled) * over_lower
            loss = vfma(vexpm1(zero - upper * log_ratio, expected), over_upper, loss)
            loss = vif_less(zero, target, scale * loss, expected * over_upper)
            scaled, expected = vif_less(zero, target, scale * scaled, zero), scale * expected
            self.store(i, loss, scaled - expected, upper * expected + lower * scaled, expected)
            i += WIDTH


@cython.final
cdef class NegativeBinomialKernel(FamilyKernel):
    """Half the unit deviance."""
    cdef double theta

    def __init__(self, sample_weights, offsets, double theta):
        super().__init__(sample_weights, offsets)
        self.theta = theta

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef vec theta = vsplat(self.theta), zero = vzero(), one = vsplat(1.0)
        cdef vec log_mean, clipped, target, mean, inverse, ratio, excess, score, loss, expected
        cdef Py_ssize_t i = 0
        while i < count:
            log_mean, target = vload(eta + i), vload(y + i)
            clipped = vmin(vsplat(300.0), vmax(vsplat(-300.0), log_mean))
            mean = vexp(clipped)
            inverse = one / (mean + theta)
            ratio, excess = (target + theta) * inverse, (target - mean) * inverse
            score, expected = theta * excess, one / (mean * ratio)
            loss = target * vlog_near(target * expected, score * expected)
            loss = vif_less(zero, target, loss, zero) - theta * vlog_near(ratio, excess)
            # A saturated row has no gradient, however large its x is.
            mean = vif_less(log_mean, clipped, zero, mean)
            score, expected = theta * inverse * (target - mean), theta * inverse * mean
            self.store(i, vfma(score, clipped - log_mean, loss), score, expected * ratio, expected)
            i += WIDTH


@cython.final
cdef class LogitKernel(FamilyKernel):
    """log(1 + exp η) − y·η. This and the other binomial kernels omit y's entropy."""

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef vec logit, target, odds, major, minor, score, zero = vzero(), one = vsplat(1.0)
        cdef Py_ssize_t i = 0
        while i < count:
            # In terms of the smaller probability, nothing cancels however close to 1 the other is.
            logit, target = vload(eta + i), vload(y + i)
            odds = vexp(zero - vabs(logit))
            major = one / (one + odds)
            minor = odds * major
            target = vif_less(zero, logit, target - one, target)
            score = target + vif_less(zero, logit, minor, zero - minor)
            self.store(i, vlog1p(odds) - target * logit, score, minor * major, minor * major)
            i += WIDTH


@cython.final
cdef class ProbitKernel(FamilyKernel):
    """``coefficients`` give (1 + x)·Φ(−x)/φ(x) as a polynomial in (x − c)/(x + c), for x ≥ 0.

    c is MILLS_CENTER.
    """
    cdef const double[::1] coefficients

    def __init__(self, sample_weights, offsets, const double[::1] coefficients):
        super().__init__(sample_weights, offsets)
        self.coefficients = coefficients

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef const double* coefficients = &self.coefficients[0]
        cdef vec zero = vzero(), one = vsplat(1.0), center = vsplat(MILLS_CENTER)
        cdef vec x, point, square, even, odd, log_density, density, minor, fraction
        cdef vec minor_hazard, major_hazard, loss, score, curvature
        cdef Py_ssize_t i = 0, k
        while i < count:
            x = vmin(vsplat(1e100), vabs(vload(eta + i)))
            point, even, odd = (x - center) / (x + center), zero, zero
            square = point * point
            for k in range(MILLS_TERM_COUNT - 2, -1, -2):
                even = vfma(even, square, vsplat(coefficients[k]))
                odd = vfma(odd, square, vsplat(coefficients[k + 1]))
            vstore(&self.scores[i], (one + x) / vfma(odd, point, even))
            i += WIDTH
        i = 0
        while i < count:
            x, minor_hazard = vmin(vsplat(1e100), vabs(vload(eta + i))), vload(&self.scores[i])
            log_density = vfma(x * x, vsplat(-0.5), vsplat(-log(sqrt(2 * M_PI))))
            density = vexp(log_density)
            minor = density / minor_hazard
            major_hazard = density / (one - minor)
            fraction = vif_less(zero, vload(eta + i), one - vload(y + i), vload(y + i))
            loss = fraction * (vlog(minor_hazard) - log_density)
            loss = loss - (one - fraction) * vlog1p(zero - minor)
            score = fraction * minor_hazard - (one - fraction) * major_hazard
            curvature = vif_less(x, vsplat(1e4), minor_hazard * (minor_hazard - x), one)
            self.store(
                i,
                loss,
                vif_less(zero, vload(eta + i), zero - score, score),
                fraction * curvature + (one - fraction) * major_hazard * (major_hazard + x),
                minor_hazard * major_hazard,
            )
            i += WIDTH


@cython.final
cdef class CLogLogKernel(FamilyKernel):
    """−y·log(1 − exp(−exp η)) + (1 − y)·exp η."""

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef vec zero = vzero(), one = vsplat(1.0), min_log_hazard = vsplat(-700.0)
        cdef vec log_hazard, target, hazard, survival, mean, log_mean, slope, failures
        cdef Py_ssize_t i = 0
        while i < count:
            log_hazard, target = vload(eta + i), vload(y + i)
            hazard = vexp(vmax(min_log_hazard, log_hazard))
            survival = vexp(zero - hazard)
            mean = zero - vexpm1(zero - hazard, survival)
            log_mean = vlog_near(mean, zero - survival) + vmin(zero, log_hazard - min_log_hazard)
            slope = hazard * survival / mean
            failures = vif_less(log_hazard, min_log_hazard, zero, (one - target) * hazard)
            self.store(
                i, failures - target * log_mean, target * slope - failures,
                vfma(target * slope, slope - one + hazard, failures), slope * hazard,
            )
            i += WIDTH


@cython.final
cdef class LogBinomialKernel(FamilyKernel):
    """−y·η − (1 − y)·log(1 − exp η), for η < 0."""

    cdef void compute_terms(
        self, const double* y, const double* eta, Py_ssize_t count
    ) noexcept nogil:
        cdef vec log_mean, target, mean, complement, odds, loss, zero = vzero(), one = vsplat(1.0)
        cdef Py_ssize_t i = 0
        while i < count:
            log_mean, target = vload(eta + i), vload(y + i)
            mean = vexp(log_mean)
            complement = zero - vexpm1(log_mean, mean)
            odds = mean / complement
            loss = (target - one) * vlog_near(complement, zero - mean) - target * log_mean
            self.store(
                i, vif_less(log_mean, zero, loss, vsplat(INFINITY)),
                target - (one - target) * odds, (one - target) * odds * (one + odds), odds,
            )
            i += WIDTH
