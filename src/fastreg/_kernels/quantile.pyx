"""Quantile regression: simplex pivots, and the duals of the smoothed check loss."""
cimport cython
from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport blas_int
from scipy.linalg.cython_lapack cimport dgesv, dgetrf

from fastreg._kernels.blas cimport gemm, gemv
from fastreg._kernels.simd cimport WIDTH, vec, vfma, vload, vsum, vzero
from fastreg._kernels.vector_products cimport axpy

import numpy as np

cpdef enum Status:
    OPTIMAL
    TIE_UNRESOLVED  # optimal, but the rows do not bound the edge that breaks the tie
    UNBOUNDED
    RUNNING

cdef enum:  # the rows of row_buffers
    RESIDUALS, EXACT_RESIDUALS, TOLERANCES, CHANGES, LENGTHS

cdef enum:  # the rows of column_buffers
    COEF, PERTURBED_COEF, STEP, GRADIENT, PRODUCTS, TIE_SLOPES, ENTERING_ROW

cdef double ARTIFICIAL_PRIORITY = 1e-7
cdef double MIN_PIVOT = 1e-9  # relative to the change in the leaving row's residual
cdef double MIN_TIE_BREAK_SLOPE = 1e-10


cdef inline double sum_squares(const double* x, Py_ssize_t count) noexcept nogil:
    cdef vec sums = vzero()
    cdef Py_ssize_t i, whole = count - count % WIDTH
    for i in range(whole // WIDTH):
        sums = vfma(vload(x + i * WIDTH), vload(x + i * WIDTH), sums)
    cdef double total = vsum(sums)
    for i in range(whole, count):
        total += x[i] * x[i]
    return total


@cython.final
cdef class Simplex:
    """The dual simplex method with long steps (Barrodale and Roberts) and steepest-edge pricing.

    It minimizes Σ w·ρ(y − regressors·coef) − linear·coef, on the whitened ``rows``. Column k of
    ``inverse`` changes the fit by 1 at row ``basis[k]`` and by 0 at the other basic rows. The entry
    −1 − j is an artificial row of zero weight that fixes whitened coordinate j.

    ``duals`` lie in [quantile − 1, quantile], and change in place. One may be inside that range if
    its residual is within its tolerance of 0. The pivots perturb such residuals by a fraction of
    the tolerance, which prevents cycling.
    """

    cdef const double[::1, :] regressors, whitening
    cdef const double[::1] y, weights, linear, tie_break
    cdef double[::1, :] rows, inverse, factor
    cdef double[::1] duals
    cdef Py_ssize_t[::1] basis, candidates
    cdef double[:, ::1] row_buffers, column_buffers
    cdef double* residuals
    cdef double* tolerances
    cdef double* gradient
    cdef double quantile, residual_rtol, y_magnitude, dual_tolerance, step_limit
    cdef readonly Py_ssize_t pivot_count  # since the last factorization
    cdef readonly object coef, exact_residuals  # those of the last factorization
    cdef readonly object ray  # the whitened edge that no row bounds, after run has found one

    def __init__(
        self, const double[::1, :] regressors, const double[::1, :] whitening, const double[::1] y,
        const double[::1] weights, double quantile, const double[::1] linear,
        const double[::1] tie_break, double[::1] duals, double residual_rtol, double y_magnitude,
        double dual_tolerance,
    ):
        cdef Py_ssize_t n = regressors.shape[0], q = regressors.shape[1]
        self.regressors, self.whitening, self.y, self.weights = regressors, whitening, y, weights
        self.quantile, self.linear, self.tie_break, self.duals = quantile, linear, tie_break, duals
        self.residual_rtol, self.y_magnitude = residual_rtol, y_magnitude
        self.dual_tolerance, self.step_limit = dual_tolerance, INFINITY
        self.rows = np.empty((n, q), order="F")
        self.inverse, self.factor = np.empty((q, q), order="F"), np.empty((q, q), order="F")
        self.basis, self.candidates = np.empty(q, np.intp), np.empty(n + q, np.intp)
        row_buffers, column_buffers = np.empty((5, n)), np.zeros((7, q))
        self.row_buffers, self.exact_residuals = row_buffers, row_buffers[EXACT_RESIDUALS]
        self.column_buffers = column_buffers
        self.coef, self.ray = column_buffers[COEF], column_buffers[ENTERING_ROW]
        self.residuals = &self.row_buffers[RESIDUALS, 0]
        self.tolerances = &self.row_buffers[TOLERANCES, 0]
        self.gradient = &self.column_buffers[GRADIENT, 0]
        with nogil:
            gemm(
                b"N", b"N", n, q, q, 1, &regressors[0, 0], n, &whitening[0, 0], q, 0,
                &self.rows[0, 0], n,
            )

    def select_basis(self, const double[::1] residuals):
        """Choose independent rows whose ``residuals`` are small, by LU with row pivoting."""
        cdef Py_ssize_t n = self.rows.shape[0], q = self.rows.shape[1], i, j
        cdef double[::1, :] stacked = np.zeros((n + q, q), order="F")
        cdef double* priorities = &self.row_buffers[LENGTHS, 0]
        cdef Py_ssize_t* order = &self.candidates[0]
        cdef blas_int* swaps = <blas_int*>&self.column_buffers[PRODUCTS, 0]
        cdef blas_int height = n + q, width = q, info
        cdef double total = 0, magnitude = 0
        with nogil:
            for i in range(n):
                total += fabs(residuals[i])
                magnitude += fabs(self.rows[i, q - 1])
            for i in range(n):
                priorities[i] = 0.01 + 1 / (1e-4 + (n * fabs(residuals[i]) / total if total else 0))
            for j in range(q):
                for i in range(n):
                    stacked[i, j] = self.rows[i, j] * priorities[i]
                stacked[n + j, j] = max(ARTIFICIAL_PRIORITY * magnitude / n, 1e-200)
            dgetrf(&height, &width, &stacked[0, 0], &height, swaps, &info)
            for i in range(n + q):
                order[i] = i if i < n else n - 1 - i
            for j in range(q):
                self.basis[j], order[swaps[j] - 1] = order[swaps[j] - 1], order[j]

    def factorize(self):
        """Compute the vertex from the data, and set the duals by the signs of its residuals.

        If ``run`` then finds no pivot, the vertex meets the optimality conditions. Returns whether
        the basis is nonsingular.
        """
        cdef Py_ssize_t n = self.rows.shape[0], q = self.rows.shape[1], i, j
        cdef double* coef = &self.column_buffers[COEF, 0]
        cdef double* perturbed = &self.column_buffers[PERTURBED_COEF, 0]
        cdef double* step = &self.column_buffers[STEP, 0]
        cdef double* scores = &self.row_buffers[CHANGES, 0]
        cdef blas_int size = q, info
        with nogil:
            for j in range(q):
                for i in range(q):
                    self.inverse[i, j] = i == j
                    self.factor[i, j] = (
                        self.rows[self.basis[i], j] if self.basis[i] >= 0
                        else self.basis[i] == -1 - j
                    )
            dgesv(
                &size, &size, &self.factor[0, 0], &size,
                <blas_int*>&self.column_buffers[PRODUCTS, 0], &self.inverse[0, 0], &size, &info,
            )
            if not info:
                for j in range(q):
                    perturbed[j], coef[j] = coef[j], 0
                gemv(b"N", q, q, 1, &self.whitening[0, 0], q, step, 1, perturbed)
                for _ in range(2):  # the second step is iterative refinement
                    self.fit_basis(coef)
                # Where more than q rows are fitted to within rounding, the vertex amplifies their
                # errors, and the solution of the perturbed problem is the more accurate one.
                if not self.evaluate(coef) and self.pivot_count:
                    if self.evaluate(perturbed):
                        memcpy(coef, perturbed, q * sizeof(double))
                    else:
                        self.evaluate(coef)
                for i in range(n):
                    self.residuals[i] = self.row_buffers[EXACT_RESIDUALS, i]
                    if fabs(self.residuals[i]) > self.tolerances[i]:
                        self.duals[i] = self.quantile - (self.residuals[i] < 0)
                    self.perturb_residual(i)
                    scores[i] = self.weights[i] * self.duals[i]
                for j in range(q):
                    step[j] = 0
                    if self.basis[j] >= 0:
                        scores[self.basis[j]] = self.residuals[self.basis[j]] = 0
                gemv(b"T", q, q, 1, &self.whitening[0, 0], q, &self.linear[0], 0, self.gradient)
                gemv(b"T", n, q, 1, &self.rows[0, 0], n, scores, 1, self.gradient)
                self.pivot_count = 0
        return not info

    cdef void fit_basis(self, double* coef) noexcept nogil:
        """Add to ``coef`` the step that makes the basic rows' residuals zero."""
        cdef Py_ssize_t q = self.rows.shape[1], j, k
        cdef double* residuals = &self.column_buffers[PRODUCTS, 0]
        cdef double* step = &self.column_buffers[STEP, 0]
        for k in range(q):
            residuals[k] = 0
            if self.basis[k] >= 0:
                residuals[k] = self.y[self.basis[k]]
                for j in range(q):
                    residuals[k] -= self.regressors[self.basis[k], j] * coef[j]
        gemv(b"N", q, q, 1, &self.inverse[0, 0], q, residuals, 0, step)
        gemv(b"N", q, q, 1, &self.whitening[0, 0], q, step, 1, coef)

    cdef bint evaluate(self, const double* coef) noexcept nogil:
        """Set the exact residuals and their tolerances. Returns whether the duals agree."""
        cdef Py_ssize_t n = self.rows.shape[0], i, j, wrong_count = 0
        cdef double* residuals = &self.row_buffers[EXACT_RESIDUALS, 0]
        cdef double* tolerances = self.tolerances
        cdef const double* column
        cdef double value, upper = self.quantile
        for i in range(n):
            residuals[i], tolerances[i] = self.y[i], fabs(self.y[i]) + self.y_magnitude
        for j in range(self.rows.shape[1]):
            column, value = &self.regressors[0, j], coef[j]
            for i in range(n):
                residuals[i] -= column[i] * value
                tolerances[i] += fabs(column[i] * value)
        for i in range(n):
            tolerances[i] *= self.residual_rtol
            wrong_count += (residuals[i] > tolerances[i]) & (self.duals[i] < upper)
            wrong_count += (residuals[i] < -tolerances[i]) & (self.duals[i] > upper - 1)
        return not wrong_count

    cdef inline void perturb_residual(self, Py_ssize_t i) noexcept nogil:
        """Give the residual the strict sign of a dual at its bound, or 0 for an interior one."""
        cdef double side = (self.duals[i] == self.quantile) - (self.duals[i] == self.quantile - 1)
        cdef uint64_t bits
        if side * self.residuals[i] <= self.tolerances[i] / 128:
            bits = <uint64_t>(i + 1) * 0x9E3779B97F4A7C15ULL
            bits = (bits ^ (bits >> 29)) * 0xBF58476D1CE4E5B9ULL
            self.residuals[i] = side * self.tolerances[i] * (1 + (bits >> 11) * 2.0 ** -53) / 32

    cdef inline void add_to_gradient(self, Py_ssize_t i, double dual) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.rows.shape[1]):
            self.gradient[j] += self.weights[i] * dual * self.rows[i, j]

    cdef Py_ssize_t select_edge(self, double* sign, double* descent) noexcept nogil:
        """The index in the basis of the leaving row, or −1. Also sets the basic duals.

        ``descent`` receives the rise in slope that ends the step, then whether the loss falls. If
        no edge lowers the loss, one that keeps it constant and lowers tie_break·coef is taken.
        """
        cdef Py_ssize_t q = self.rows.shape[1], k, best = -1
        cdef double* products = &self.column_buffers[PRODUCTS, 0]
        cdef double* tie_slopes = &self.column_buffers[TIE_SLOPES, 0]
        cdef double weight, norm, tolerance, slope, side, score, best_score = 0
        cdef bint is_descending = False
        gemv(b"T", q, q, 1, &self.inverse[0, 0], q, self.gradient, 0, products)
        gemv(b"T", q, q, 1, &self.inverse[0, 0], q, &self.tie_break[0], 0, tie_slopes)
        for k in range(q):
            weight = 0
            if self.basis[k] >= 0:
                weight = self.weights[self.basis[k]]
                self.duals[self.basis[k]] = min(
                    max(-products[k] / weight, self.quantile - 1), self.quantile
                )
            norm = sqrt(sum_squares(&self.inverse[0, k], q))
            tolerance = self.dual_tolerance * norm
            for side in (1.0, -1.0):
                slope = weight * (1 - self.quantile if side > 0 else self.quantile)
                slope -= side * products[k]
                if slope < -tolerance:
                    score = -slope / norm
                    if not is_descending:
                        is_descending, best_score = True, 0
                elif slope <= tolerance and not is_descending:
                    score = -side * tie_slopes[k] / norm - MIN_TIE_BREAK_SLOPE
                else:
                    continue
                if score > best_score:
                    best, best_score, sign[0] = k, score, side
                    descent[0] = max(-slope - tolerance, tolerance / 2)
                    descent[1] = is_descending
        return best

    cdef inline double get_slope_increment(self, Py_ssize_t i) noexcept nogil:
        """The increase in the slope along the edge where row i's residual changes sign."""
        cdef double change = self.row_buffers[CHANGES, i]
        return self.weights[i] * change * (self.duals[i] - (self.quantile - (change > 0)))

    cdef Py_ssize_t search_edge(self, double descent) noexcept nogil:
        """Order ``candidates`` so that the rows that the step passes come first, then the row at
        which the slope has risen by ``descent``. Returns that one's index there, or −1.
        """
        cdef Py_ssize_t n = self.rows.shape[0], i, low = 0, high = 0, middle
        cdef const double* changes = &self.row_buffers[CHANGES, 0]
        cdef const double* duals = &self.duals[0]
        cdef const double* residuals = self.residuals
        cdef double* lengths = &self.row_buffers[LENGTHS, 0]
        cdef Py_ssize_t* candidates = &self.candidates[0]
        cdef double upper = self.quantile, lower = upper - 1, total, pivot, limit, length
        cdef bint is_passed
        for i in range(n):
            length = residuals[i] / changes[i]
            is_passed = (
                ((changes[i] > MIN_PIVOT) & (duals[i] > lower))
                | ((changes[i] < -MIN_PIVOT) & (duals[i] < upper))
            )
            lengths[i] = length if is_passed else INFINITY
        # Few rows are within a multiple of the last step, and those usually suffice.
        for limit in (self.step_limit, 16 * self.step_limit, INFINITY):
            high, total = 0, 0
            for i in range(n):
                candidates[high] = i
                high += lengths[i] < limit
            for i in range(high):
                total += self.get_slope_increment(candidates[i])
            if total >= descent:
                break
        else:
            return -1
        while high - low > 1:  # weighted quickselect; equal lengths are ordered by row
            i = (low + high) // 2
            candidates[i], candidates[high - 1] = candidates[high - 1], candidates[i]
            pivot, middle, total = lengths[candidates[high - 1]], low, 0
            for i in range(low, high - 1):
                length = lengths[candidates[i]]
                if length < pivot or (length == pivot and candidates[i] < candidates[high - 1]):
                    total += self.get_slope_increment(candidates[i])
                    candidates[i], candidates[middle] = candidates[middle], candidates[i]
                    middle += 1
            candidates[middle], candidates[high - 1] = candidates[high - 1], candidates[middle]
            if total >= descent:
                high = middle
                continue
            descent -= total + self.get_slope_increment(candidates[middle])
            if descent <= 0 or middle == high - 1:
                return middle
            low = middle + 1
        return low

    cdef Status pivot(self) noexcept nogil:
        cdef Py_ssize_t n = self.rows.shape[0], q = self.rows.shape[1], i, j, row
        cdef double* changes = &self.row_buffers[CHANGES, 0]
        cdef double* entering_row = &self.column_buffers[ENTERING_ROW, 0]
        cdef double* products = &self.column_buffers[PRODUCTS, 0]
        cdef double sign = 0, dual
        cdef double[2] descent
        cdef Py_ssize_t k = self.select_edge(&sign, descent)
        if k < 0:
            return OPTIMAL
        cdef double* direction = &self.inverse[0, k]
        gemv(b"N", n, q, sign, &self.rows[0, 0], n, direction, 0, changes)
        for j in range(q):
            if self.basis[j] >= 0:
                changes[self.basis[j]] = 0
        cdef Py_ssize_t passed_count = self.search_edge(descent[0])
        if passed_count < 0:
            for j in range(q):
                entering_row[j] = sign * direction[j]
            return UNBOUNDED if descent[1] else TIE_UNRESOLVED
        cdef Py_ssize_t entering = self.candidates[passed_count], leaving = self.basis[k]
        cdef double length = max(self.row_buffers[LENGTHS, entering], 0)
        self.step_limit = 4 * length
        axpy(n, -length, changes, self.residuals)
        axpy(q, sign * length, direction, &self.column_buffers[STEP, 0])
        for i in range(passed_count):
            row = self.candidates[i]
            dual = self.quantile - (changes[row] > 0)
            self.add_to_gradient(row, dual - self.duals[row])
            self.duals[row] = dual
            self.perturb_residual(row)
        if leaving >= 0:
            self.duals[leaving] = self.quantile - (sign > 0)
            self.residuals[leaving] = -sign * length
            self.add_to_gradient(leaving, self.duals[leaving])
            self.perturb_residual(leaving)
        self.add_to_gradient(entering, -self.duals[entering])
        self.basis[k], self.residuals[entering] = entering, 0
        for j in range(q):
            entering_row[j] = self.rows[entering, j]
        gemv(b"T", q, q, 1, &self.inverse[0, 0], q, entering_row, 0, products)
        for j in range(q):
            direction[j] /= products[k]
        for j in range(q):
            if j != k:
                axpy(q, -products[j], direction, &self.inverse[0, j])
        self.pivot_count += 1
        return RUNNING

    def run(self, Py_ssize_t max_pivot_count):
        """Pivot up to ``max_pivot_count`` times, and return the status."""
        cdef Status status = RUNNING
        with nogil:
            while status == RUNNING and max_pivot_count:
                status, max_pivot_count = self.pivot(), max_pivot_count - 1
        return status


def compute_smoothed_duals(
    const double[::1] residuals, const double[::1] scales, double bandwidth, double quantile,
    double[::1] duals, Py_ssize_t start, Py_ssize_t stop,
):
    """The derivative of the check loss, made linear where |residual| < bandwidth·scale."""
    cdef Py_ssize_t i
    cdef double dual
    with nogil:
        for i in range(start, stop):
            dual = quantile - 0.5 + residuals[i] / (2 * bandwidth * scales[i])
            dual = dual if dual < quantile else quantile
            duals[i] = dual if dual > quantile - 1 else quantile - 1


def compute_quotients(
    const double[::1] lower, const double[::1] upper, const double[::1] y, double rtol,
    double magnitude, double numerator, double[::1] densities, unsigned char[::1] is_near,
    Py_ssize_t start, Py_ssize_t stop,
):
    """From the residuals of two fits: numerator over their spacing, or 0 where they meet or cross.

    ``is_near`` marks the rows that are within half of a positive spacing of the range between them.
    """
    cdef Py_ssize_t i
    cdef double spacing
    cdef bint is_positive
    with nogil:
        for i in range(start, stop):
            spacing = lower[i] - upper[i]
            is_positive = spacing > rtol * (fabs(y[i]) + magnitude)
            densities[i] = numerator / spacing if is_positive else 0
            is_near[i] = is_positive & (fabs(lower[i] + upper[i]) < 2 * spacing)
