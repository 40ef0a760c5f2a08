"""The lasso and the elastic net on a working set of columns.

    minimize  loss(b) + Σ l1_j·|b_j| + Σ l2_j·b_j²/2

With the ridge term counted as extra rows, the negative gradient is g_j = x_j·r − l2_j·b_j and the
squared residual is R. The residual times s = min(1, min l1_j/|g_j|) is feasible for the dual, with

    gap = (1 − s)²·R/2 + Σ l1_j·|b_j| − s·Σ b_j·g_j.

Coordinate descent with Anderson extrapolation finds the support, and Newton steps on it finish
exactly. The factor that those need is kept from one penalty to the next, and a step is taken as
soon as bringing it up to date costs no more than the sweeps made so far. Iteration ends when
optimality holds to rounding or, if a step costs more than the sweeps, when both the gap and the
estimated error of the coefficients are within the tolerance.

The gap alone does not bound that error: it is relative to the variance of y, which one column may
dominate. In standardized columns, the error is about the largest KKT violation over the least
eigenvalue of the Hessian. The Rayleigh quotients of the steps estimate that eigenvalue, because
the slowest direction comes to dominate them. The error is taken relative to the smallest
coefficient before soft-thresholding, so that large coefficients do not loosen the test.

A gradient computed from the coefficients has a rounding error proportional to the fitted values.
Where that is not negligible beside the L1 term, iterative refinement follows: the residual is only
updated, so its errors act as a fixed perturbation of y, and gradients are accurate relative to it.
"""
cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, copysign, fabs, isfinite, sqrt
from libc.stdlib cimport qsort

from fastreg._kernels.blas cimport potrf, potrs
from fastreg._kernels.coordinate_descent.active_set cimport BORDER, CholeskyFactor
from fastreg._kernels.coordinate_descent.loss cimport Loss, dot
from fastreg._kernels.vector_products cimport axpy

import numpy as np

cdef enum:
    HISTORY = 5  # sweeps between extrapolations
    TRIAL_SWEEPS = 8  # fewer are unlikely to converge
    MAX_IDLE = 8  # Newton steps that activate no column; rounding error limits their gain

# Work is counted in values read.
cdef double POLL_WORK = 1e8
cdef double NEGLIGIBLE_WORK = 3e5
cdef double ROUNDING = 16 * DBL_EPSILON
# The factor is of the Gram matrix with this fraction added to its diagonal. Dependent columns then
# give a long step that ends where one of them reaches zero, and need no code of their own.
cdef double DAMPING = 1e-13
cdef double COEF_TOL_RATIO = 100  # the tolerance of the coefficients, as a multiple of tol
cdef double MAX_RELATIVE_SLACK = 1e-6  # a gradient's rounding error over its L1 threshold


cdef struct RankEntry:
    double size
    Py_ssize_t column


cdef int compare_descending(const void* a, const void* b) noexcept nogil:
    cdef double left = (<RankEntry*>a).size, right = (<RankEntry*>b).size
    return (left < right) - (left > right)


@cython.final
cdef class CoordinateDescent:
    """The coefficients of one target, carried from one penalty and working set to the next.

    Each array has an entry for every column: squares is x_j·x_j, covariance is x_j·y, and the
    penalties are a number times l1_weights and l2_weights. coef is changed in place. At most
    max_factored columns are factored, and max_rank can be independent. poll is called
    periodically, and may raise.
    """
    cdef const double[::1] squares, covariance, l1_weights, l2_weights
    cdef double[::1] coef, gradients, checked_coef, step, image
    cdef double[:, ::1] history
    cdef Py_ssize_t[::1] working, support, zero_positions
    cdef unsigned char[::1] is_member, ranked
    cdef Py_ssize_t n_support, max_factored, max_rank
    cdef double y_square, l1, l2, factored_l2, damping, unpolled_work
    cdef double relative_violation, min_eigenvalue, tolerance
    cdef bint positive, is_optimal, is_current, is_refining
    cdef Loss loss
    cdef CholeskyFactor factor
    cdef object poll
    cdef readonly bint converged
    cdef readonly bint has_tie  # whether a zero coefficient is within rounding error of activation
    cdef readonly bint is_imprecise  # whether rounding error is significant beside the L1 term
    cdef readonly double gap
    cdef readonly double newton_cost  # of a Newton step, over that of the last solve's sweeps
    cdef readonly double rounding  # a gradient's error bound, over its column's norm

    def __init__(
        self, double[::1] coef, const double[::1] squares, const double[::1] covariance,
        double y_square, const double[::1] l1_weights, const double[::1] l2_weights, bint positive,
        Py_ssize_t max_factored, Py_ssize_t max_rank, poll,
    ):
        self.coef, self.squares = coef, squares
        self.covariance, self.y_square = covariance, y_square
        self.l1_weights, self.l2_weights, self.positive = l1_weights, l2_weights, positive
        self.max_factored, self.max_rank, self.poll = max_factored, max_rank, poll
        self.factor, self.damping = CholeskyFactor(), DAMPING
        self.gradients, self.is_member = np.empty(len(coef)), np.zeros(len(coef), np.uint8)
        self.checked_coef = np.empty(len(coef))

    def set_working_set(self, Loss loss, working):
        """``working`` must include the support."""
        cdef Py_ssize_t m = len(working) + 1, capacity = max(m, self.factor.size)
        self.loss, self.working, self.is_current = loss, np.array(working, np.intp), False
        self.support, self.zero_positions = np.empty(m, np.intp), np.empty(capacity, np.intp)
        self.step, self.image, self.history = np.empty(m), np.empty(m), np.empty((HISTORY + 1, m))
        self.ranked = np.empty(m * sizeof(RankEntry), np.uint8)

    def solve_inexactly(self, double l1, double l2, Py_ssize_t n_rounds):
        """Run n_rounds of sweeps with no convergence test. Returns the number of iterations."""
        with nogil:
            self.set_penalty(l1, l2)
            for _ in range(n_rounds):
                self.check_kkt()
                self.activate_violators()
                self.sweep_and_extrapolate(HISTORY)
        return n_rounds * HISTORY

    def solve(self, double l1, double l2, double tol, Py_ssize_t max_iter, double max_extra_work):
        """Returns the iterations. Newton steps may cost max_extra_work more than the sweeps."""
        cdef Py_ssize_t n_iter
        with nogil:
            n_iter = self.iterate(l1, l2, tol, max_iter, max_extra_work)
        return n_iter

    def solve_step(
        self, const double[::1] start, const double[::1] negative_gradient, double[::1] rhs,
        double l1, double l2, double tol, Py_ssize_t max_iter,
    ):
        """Minimize the quadratic that has this gradient at start. Returns Newton's decrement.

        The loss must be a GramLoss of unit scale without slots, whose rhs is also covariance. That
        is overwritten, and the Cholesky factor of the last call is reused.
        """
        cdef Py_ssize_t i, j
        cdef double decrement = 0, change
        with nogil:
            for j in range(rhs.shape[0]):
                self.coef[j], rhs[j] = start[j], 0
            self.rebuild_loss()
            for j in range(rhs.shape[0]):
                rhs[j] = negative_gradient[j] - self.loss.state[j]
                self.loss.state[j] = negative_gradient[j]
            self.is_current = True
            self.iterate(l1, l2, tol, max_iter, INFINITY)
            for i in range(self.working.shape[0]):
                j = self.working[i]
                change = self.coef[j] - start[j]
                decrement += change * (negative_gradient[j] - self.loss.state[j])
                decrement += l2 * self.l2_weights[j] * change * change
        return fabs(decrement)

    cdef Py_ssize_t iterate(
        self, double l1, double l2, double tol, Py_ssize_t max_iter, double max_extra_work
    ) except -1 nogil:
        cdef Py_ssize_t n_iter = 0, n_idle = 0, n_sweeps, previous_size
        cdef double sweep_work = 0, max_gap = tol * self.y_square
        cdef bint use_newton, is_stale
        self.set_penalty(l1, l2)
        # A factor with somewhat more ridge still gives steps that descend, though not exactly.
        if l2 != self.factored_l2 and (
            not l2 < self.factored_l2 < 2 * l2 or self.estimate_factor_work(0) <= max_extra_work
        ):
            self.truncate_factor(0)
        while True:
            use_newton = self.is_refining or self.estimate_newton_excess() < sweep_work + (
                max_extra_work if self.gap <= max_gap or max_extra_work == INFINITY else 0
            )
            previous_size = self.n_support
            if use_newton:
                self.take_newton_step()
                n_iter += 1
            else:
                n_sweeps = min(max_iter - n_iter, <Py_ssize_t>HISTORY)
                sweep_work += self.sweep_and_extrapolate(n_sweeps)
                n_iter += n_sweeps
            self.check_kkt()
            if self.is_refining and self.n_support < previous_size:
                n_idle = 0
            self.converged = self.is_optimal or (self.gap <= max_gap and (
                n_idle > MAX_IDLE
                or not self.is_refining
                and self.relative_violation <= COEF_TOL_RATIO * tol * self.min_eigenvalue
            ))
            if (
                self.converged and self.is_imprecise and not self.is_refining
                and self.estimate_newton_excess() < sweep_work + max_extra_work
                and self.loss.compute_residual_norm() < INFINITY
            ):
                self.is_refining, n_idle = True, 0
                if l2 != self.factored_l2:
                    self.truncate_factor(0)
                self.check_kkt()
                self.converged = self.is_optimal
            if self.is_optimal or n_iter >= max_iter:
                break
            is_stale = self.factor.size and l2 != self.factored_l2
            if self.converged and (
                n_idle > MAX_IDLE
                or is_stale
                or self.estimate_newton_excess() >= sweep_work + max_extra_work
            ):
                break
            n_idle = 0 if self.activate_violators() else n_idle + (use_newton and not is_stale)
        self.newton_cost = self.estimate_newton_excess() / max(1.0, sweep_work)
        return n_iter

    @property
    def is_factored(self):
        """Whether the Cholesky factor has as many columns as the support."""
        return self.factor.size == self.n_support

    @property
    def min_pivot_ratio(self):
        """The least squared Cholesky pivot, as a fraction of its diagonal entry."""
        cdef double ratio = 1
        cdef Py_ssize_t i, j
        for i in range(self.factor.size):
            j = self.factor.members[i]
            ratio = min(ratio, self.factor.lower[i, i] ** 2 / self.get_curvature(j))
        return ratio

    cdef int set_penalty(self, double l1, double l2) except -1 nogil:
        self.l1, self.l2, self.gap, self.min_eigenvalue = l1, l2, INFINITY, 1
        self.is_refining = False
        if not self.is_current:
            self.rebuild_loss()
        self.is_current = True
        self.update_support()
        return 0

    cdef int count_work(self, double work) except -1 nogil:
        self.unpolled_work += work
        if self.unpolled_work > POLL_WORK:
            self.unpolled_work = 0
            with gil:
                self.poll()
        return 0

    cdef inline double get_negative_gradient(self, Py_ssize_t j) noexcept nogil:
        return self.loss.get_negative_gradient(j) - self.l2 * self.l2_weights[j] * self.coef[j]

    cdef inline double get_curvature(self, Py_ssize_t j) noexcept nogil:
        return self.squares[j] + self.l2 * self.l2_weights[j]

    cdef inline double project(self, double gradient) noexcept nogil:
        """The part of a negative gradient that can activate a zero coefficient."""
        return gradient if self.positive else fabs(gradient)

    cdef inline bint is_bounded(self, Py_ssize_t j) noexcept nogil:
        """Whether the objective is non-smooth or constrained where this coefficient is zero."""
        return self.positive or self.l1_weights[j] > 0

    cdef void update_support(self) noexcept nogil:
        cdef Py_ssize_t i
        self.n_support = 0
        for i in range(self.working.shape[0]):
            self.support[self.n_support] = self.working[i]
            self.n_support += self.coef[self.working[i]] != 0

    cdef int rebuild_loss(self) except -1 nogil:
        """Rebuild the loss from the coefficients, which also clears its rounding errors."""
        self.update_support()
        self.loss.set_coef(&self.coef[0], &self.support[0], self.n_support)
        return self.count_work(self.n_support * self.loss.update_work)

    cdef int check_kkt(self) except -1 nogil:
        """Update the gradient, the gap, the KKT violation and the eigenvalue estimate."""
        cdef Py_ssize_t i, j
        cdef double size = sqrt(self.y_square), residual = self.y_square, penalty = 0, alignment = 0
        cdef double scale = 1, max_violation = 0, active_violation = 0, min_magnitude = INFINITY
        cdef double step_curvature = 0, step_square = 0, b, g, l1, norm, slack, change, margin
        cdef bint has_previous = self.gap < INFINITY
        self.update_support()
        for i in range(self.n_support):
            size += sqrt(self.squares[self.support[i]]) * fabs(self.coef[self.support[i]])
        self.tolerance = self.rounding = ROUNDING * size
        if self.is_refining:
            self.tolerance = min(self.rounding, 4 * ROUNDING * self.loss.compute_residual_norm())
        self.has_tie = self.is_imprecise = False
        for i in range(self.working.shape[0]):
            j = self.working[i]
            b, g, l1 = self.coef[j], self.get_negative_gradient(j), self.l1 * self.l1_weights[j]
            if has_previous:
                change = b - self.checked_coef[j]
                step_curvature += change * (self.gradients[j] - g)
                step_square += change * change * self.get_curvature(j)
            self.gradients[j], self.checked_coef[j] = g, b
            # Squares avoid a square root for each inactive column.
            margin = l1 - self.project(g)
            if b == 0 and margin >= 0 and margin**2 >= self.rounding**2 * self.get_curvature(j):
                continue
            norm = sqrt(self.get_curvature(j))
            slack = self.tolerance * norm
            self.has_tie |= b == 0
            self.is_imprecise |= 0 < MAX_RELATIVE_SLACK * l1 < self.rounding * norm
            if self.project(g) - slack > l1:
                scale = min(scale, l1 / (self.project(g) - slack))
            if b == 0:
                max_violation = max(max_violation, (self.project(g) - l1) / norm)
            else:
                residual -= b * (self.covariance[j] + g)
                penalty += l1 * fabs(b)
                alignment += b * g
                active_violation = max(active_violation, fabs(g - copysign(l1, b)) / norm)
                min_magnitude = min(min_magnitude, fabs(b) * norm + l1 / norm)
        max_violation = max(max_violation, active_violation)
        self.is_optimal = max_violation <= self.tolerance
        if self.is_refining:  # a copy of an active column has that column's violation
            self.tolerance = max(self.tolerance, 2 * active_violation)
        self.relative_violation = max_violation / min_magnitude if self.n_support else INFINITY
        if step_square:
            self.min_eigenvalue = min(self.min_eigenvalue, step_curvature / step_square)
        self.gap = max(0.0, (1 - scale) ** 2 * max(0.0, residual) / 2 + penalty - scale * alignment)
        return self.count_work(self.estimate_check_work())

    cdef inline void update_coordinate(self, Py_ssize_t j) noexcept nogil:
        """Minimize over one coefficient."""
        cdef double curvature = self.get_curvature(j), old = self.coef[j]
        cdef double target = self.get_negative_gradient(j) + curvature * old
        cdef double excess = self.project(target) - self.l1 * self.l1_weights[j]
        self.coef[j] = copysign(excess, target) / curvature if excess > 0 else 0
        if self.coef[j] != old:
            self.loss.add_step(j, self.coef[j] - old)

    cdef Py_ssize_t activate_violators(self) except -1 nogil:
        """Update the zeros that violate the KKT conditions, worst first. Returns their count."""
        cdef RankEntry* ranked = <RankEntry*>&self.ranked[0]
        cdef Py_ssize_t count = 0, i, j
        cdef double excess
        for i in range(self.working.shape[0]):
            j = self.working[i]
            excess = self.project(self.gradients[j]) - self.l1 * self.l1_weights[j]
            if self.coef[j] == 0 and excess > 0:
                ranked[count] = RankEntry(excess / sqrt(self.get_curvature(j)), j)
                count += ranked[count].size > self.tolerance
        qsort(ranked, count, sizeof(RankEntry), compare_descending)
        for i in range(count):
            self.update_coordinate(ranked[i].column)
        self.update_support()
        self.count_work(count * self.loss.update_work)
        return count

    cdef double estimate_sweep_work(self) noexcept nogil:
        return self.n_support * (self.loss.gradient_work + self.loss.update_work + 30)

    cdef double sweep_and_extrapolate(self, Py_ssize_t n_sweeps) except -1 nogil:
        """Sweep over the support, and return the work."""
        cdef Py_ssize_t sweep, i
        cdef double old
        for sweep in range(n_sweeps):
            for i in range(self.n_support):
                old = self.coef[self.support[i]]
                self.update_coordinate(self.support[i])
                self.history[sweep, i] = self.coef[self.support[i]] - old
            self.count_work(self.estimate_sweep_work())
        if n_sweeps == HISTORY:
            self.extrapolate()
        return (n_sweeps + 1) * self.estimate_sweep_work() + self.estimate_check_work()

    cdef void extrapolate(self) noexcept nogil:
        """Anderson extrapolation from the last sweeps, reverted unless the objective decreases."""
        cdef double[HISTORY * HISTORY] products
        cdef double[HISTORY] weights
        cdef Py_ssize_t k = self.n_support, a, b, i, j
        cdef double* before = &self.history[HISTORY, 0]
        cdef double total = 0, earlier = 0, increase = 0, new, change
        for a in range(HISTORY):
            for i in range(k):
                before[i] = self.history[a, i] * self.get_curvature(self.support[i])
            for b in range(a + 1):
                products[a * HISTORY + b] = dot(before, &self.history[b, 0], k)
            products[a * HISTORY + a] *= 1 + 1e-10
            weights[a] = 1
        if potrf(b"U", HISTORY, products, HISTORY):
            return
        potrs(b"U", HISTORY, 1, products, HISTORY, weights, HISTORY)
        for a in range(HISTORY):
            total += weights[a]
        if not (isfinite(total) and total > 0):
            return
        for i in range(k):
            self.step[i] = before[i] = self.coef[self.support[i]]
        for a in range(1, HISTORY):
            earlier += weights[a - 1] / total
            axpy(k, -earlier, &self.history[a, 0], &self.step[0])
        for i in range(k):
            j, new = self.support[i], self.step[i]
            if new * before[i] <= 0 and self.is_bounded(j):
                new = 0
            change = new - before[i]
            increase += change * change * self.get_curvature(j) / 2
            increase -= change * self.get_negative_gradient(j)
            increase += self.l1 * self.l1_weights[j] * (fabs(new) - fabs(before[i]))
            self.loss.add_step(j, change)
            self.coef[j] = new
        if not increase < 0:
            for i in range(k):
                self.loss.add_step(self.support[i], before[i] - self.coef[self.support[i]])
                self.coef[self.support[i]] = before[i]

    cdef double estimate_check_work(self) noexcept nogil:
        return self.working.shape[0] * self.loss.gradient_work

    cdef double estimate_factor_work(self, double old) noexcept nogil:
        """Of factoring the support, when some of it is already factored."""
        cdef double k = self.n_support
        return (k * k - old * old) / 2 * self.loss.product_work + (k * k * k - old * old * old) / 24

    cdef double estimate_newton_excess(self) noexcept nogil:
        """The work of a Newton step, less what it may cost before any sweep has been tried."""
        cdef double k = self.n_support, old = 0
        cdef Py_ssize_t i
        if k > self.max_factored:
            return INFINITY
        for i in range(self.n_support):
            old += self.is_member[self.support[i]]
        # Members that are now zero must be removed, and so must any beyond max_rank.
        cdef double surplus = 0 if self.l2 else max(0.0, k - self.max_rank)
        return (
            self.estimate_factor_work(old) + ((self.factor.size - old) / 8 + 4 * surplus) * k * k
            - TRIAL_SWEEPS * (self.estimate_sweep_work() + self.estimate_check_work())
            - NEGLIGIBLE_WORK
        )

    cdef void truncate_factor(self, Py_ssize_t size) noexcept nogil:
        while self.factor.size > size:
            self.factor.size -= 1
            self.is_member[self.factor.members[self.factor.size]] = False

    cdef Py_ssize_t drop_zeros(self, bint may_truncate) except -1 nogil:
        """Remove the zero coefficients from the factor. Returns their count."""
        cdef Py_ssize_t count = 0, size = self.factor.size, i
        for i in range(size):
            if self.coef[self.factor.members[i]] == 0:
                self.is_member[self.factor.members[i]] = False
                self.zero_positions[count] = i
                count += 1
        if may_truncate and count > 32 + size // 8:
            self.truncate_factor(self.zero_positions[0])
        elif count:
            self.factor.remove(&self.zero_positions[0], count)
            self.count_work(<double>count * size * size / 4)
        return count

    cdef int factor_support(self) except -1 nogil:
        """Make the factor's members the support. Small ones, likely to be removed, go last."""
        cdef RankEntry* ranked = <RankEntry*>&self.ranked[0]
        cdef Py_ssize_t count = 0, size, i, j, batch
        self.drop_zeros(True)
        self.factor.reserve(self.n_support, self.coef.shape[0])
        if not self.factor.size:
            self.factored_l2 = self.l2
        for i in range(self.n_support):
            j = self.support[i]
            ranked[count] = RankEntry(self.coef[j] ** 2 * self.get_curvature(j), j)
            count += not self.is_member[j]
        qsort(ranked, count, sizeof(RankEntry), compare_descending)
        for i in range(count):
            self.factor.members[self.factor.size + i] = ranked[i].column
        while self.factor.size < self.n_support:
            size = self.factor.size
            batch = min(self.n_support - size, <Py_ssize_t>BORDER)
            self.loss.compute_products(
                &self.factor.members[0], size, size + batch, &self.factor.border[0, 0],
                self.factor.border.shape[0],
            )
            for i in range(batch):
                j = self.factor.members[size + i]
                self.factor.border[size + i, i] += self.factored_l2 * self.l2_weights[j]
                self.factor.border[size + i, i] += self.damping * self.get_curvature(j)
            if self.factor.extend(batch):
                for i in range(size, size + batch):
                    self.is_member[self.factor.members[i]] = True
            else:
                self.damping *= 100
                self.truncate_factor(0)
            self.count_work(batch * size * (self.loss.product_work + size / 8.0) + 1000)
        return 0

    cdef int take_newton_step(self) except -1 nogil:
        """Minimize over the support with its signs fixed, removing coefficients that reach zero."""
        cdef Py_ssize_t i, size = self.n_support
        cdef double slope = 0
        self.factor_support()
        for i in range(size):
            self.factor.z[i] = self.get_active_gradient(self.factor.members[i])
        if size:
            self.factor.solve_forward(&self.factor.z[0])
            slope = dot(&self.factor.z[0], &self.factor.z[0], size)
        while self.factor.size:
            self.search_line()
            if not self.drop_zeros(False):
                break
        if not self.is_refining:
            return self.rebuild_loss()
        if self.factor.size == size:
            self.extend_step(slope)
        return 0

    cdef inline double get_active_gradient(self, Py_ssize_t j) noexcept nogil:
        """The negative gradient of the whole objective in a nonzero coefficient."""
        return self.get_negative_gradient(j) - copysign(self.l1 * self.l1_weights[j], self.coef[j])

    cdef void extend_step(self, double initial_slope) noexcept nogil:
        """Continue by the secant method along a step that damping has cut to less than half."""
        cdef Py_ssize_t i, j
        cdef double slope = 0, error = 0
        for i in range(self.factor.size):
            j = self.factor.members[i]
            slope += self.step[i] * self.get_active_gradient(j)
            error += fabs(self.step[i]) * sqrt(self.get_curvature(j))
        error *= ROUNDING * self.loss.compute_residual_norm()
        if 2 * slope > initial_slope and error > 0:
            self.advance_coef(slope / max(initial_slope - slope, error))

    cdef bint advance_coef(self, double max_length) noexcept nogil:
        """Move along step, and its image, until a coefficient reaches zero. Returns if one did."""
        cdef Py_ssize_t k = self.factor.size, zero_index = -1, i, j
        cdef double length = max_length, old
        for i in range(k):
            j = self.factor.members[i]
            old = self.coef[j]
            if old * self.step[i] < 0 and -old / self.step[i] < length and self.is_bounded(j):
                length, zero_index = -old / self.step[i], i
        axpy(k, -length, &self.image[0], &self.factor.z[0])
        for i in range(k):
            j = self.factor.members[i]
            old = self.coef[j]
            self.coef[j] += length * self.step[i]
            if self.is_refining:  # by the step itself, which may be lost in rounding coef
                self.loss.add_step(j, length * self.step[i])
            if i == zero_index or (old * self.coef[j] <= 0 and self.step[i] and self.is_bounded(j)):
                self.coef[j] = 0
                self.freeze_member(i)
        return zero_index >= 0

    cdef int search_line(self) except -1 nogil:
        """Follow Newton's direction to the first minimum, stopping each coefficient at zero.

        With L·Lᵀ the Hessian, z is L⁻¹·g and image is Lᵀ times the direction.
        """
        cdef Py_ssize_t k = self.factor.size, i
        cdef double* z = &self.factor.z[0]
        cdef double* image = &self.image[0]
        cdef double length, curvature
        for i in range(k):
            self.step[i] = image[i] = z[i]
        self.factor.solve_backward(&self.step[0])
        while True:
            curvature = dot(image, image, k)
            length = dot(z, image, k) / curvature if curvature > 0 else 0
            if not (length > 0 and self.advance_coef(length)):
                break
        return self.count_work(<double>k * k)

    cdef void freeze_member(self, Py_ssize_t position) noexcept nogil:
        """Remove a member from the search direction."""
        cdef Py_ssize_t i
        for i in range(position + 1):
            self.image[i] -= self.step[position] * self.factor.lower[position, i]
        self.step[position] = 0
