"""The group lasso on a working set of whole groups.

    minimize  loss(b) + l1·Σ_G ‖d∘b‖_G + Σ l2_j·b_j²/2

With g the negative gradient of the smooth terms and R the squared residual, the residual times
s = min(1, min l1/‖g/d‖_G) is feasible for the dual, with

    gap = (1 − s)²·R/2 + l1·Σ ‖d∘b‖_G − s·Σ b_j·g_j.

Sweeps of proximal steps, one for each group, find the support. The objective is smooth there, so
Newton's method finishes. Its steps are solved by conjugate gradients with a block-Jacobi
preconditioner, or by a Cholesky factor if that costs less; the factor then preconditions later
steps on the same support. No step needs a group's eigenvalues, which columns in different units
would make inaccurate. The stopping rule is that of the lasso, in solver.pyx.
"""
cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, sqrt

from fastreg._kernels.blas cimport potrf
from fastreg._kernels.coordinate_descent.active_set cimport BORDER, CholeskyFactor
from fastreg._kernels.coordinate_descent.loss cimport Loss, dot
from fastreg._kernels.vector_products cimport axpy

import numpy as np

cdef enum:
    MAX_CONSECUTIVE_SWEEPS = 10
    MIN_CG_ITERATIONS = 4  # a factor that costs less is always recomputed
    MAX_CG_ITERATIONS = 1000
    MAX_BLOCK_SIZE = 256  # a larger group is preconditioned by its diagonal

cdef enum StepOutcome:
    FULL_STEP
    SHORTENED_STEP
    DROPPED_GROUPS
    FAILED  # with an exception

# Work is counted in values read.
cdef double POLL_WORK = 1e8
cdef double NEGLIGIBLE_WORK = 3e4
cdef double ROUNDING = 16 * DBL_EPSILON
cdef double DAMPING = 1e-13  # the fraction of its diagonal that is added to the Hessian
cdef double INEXACT_TOL = 1e-2
cdef double CONTINUATION_RATIO = 3
cdef double COEF_TOL_RATIO = 100  # the tolerance of the coefficients, as a multiple of tol


@cython.final
cdef class BlockDescent:
    """The coefficients of one target. The arguments are those of ``CoordinateDescent``.

    groups has each column's label, which is below their count, and l1_weights is d. A column with
    a weight of 0 must be alone in its group.
    """
    # These have an entry for each column of the design.
    cdef const double[::1] squares, covariance, l1_weights, l2_weights
    cdef const Py_ssize_t[::1] groups
    cdef double[::1] coef, gradients, previous, trial, lipschitz
    # Group G of the working set is working[starts[G]:starts[G + 1]]; bounds divides the support.
    cdef Py_ssize_t[::1] working, starts, support, bounds
    # These have an entry for each column of the support. In a group, the Hessian less that of the
    # loss is diag(diagonal) − radial·radialᵀ.
    cdef double[::1] diagonal, radial, rhs, step, residual, preconditioned, direction, image
    # For each active group: ‖d∘b‖², (d∘b)·(d∘step) and ‖d∘step‖².
    cdef double[:, ::1] line_terms
    cdef double[::1] blocks  # the preconditioner's Cholesky factors, one after another
    cdef Py_ssize_t n_support, n_active, n_violators, max_factored, max_rank, block_size
    cdef double y_square, l1, l2, damping, work, polled_work, expected_cg_iterations
    cdef double fit_size, slack_factor, violation, relative_violation, min_eigenvalue
    cdef double max_dual_norm
    cdef bint is_current
    cdef Loss loss
    cdef CholeskyFactor factor
    cdef object poll
    cdef readonly bint converged
    cdef readonly double gap
    cdef readonly double rounding  # a gradient's error bound, over its column's norm

    def __init__(
        self, double[::1] coef, const double[::1] squares, const double[::1] covariance,
        double y_square, const double[::1] l1_weights, const double[::1] l2_weights,
        const Py_ssize_t[::1] groups, Py_ssize_t max_factored, Py_ssize_t max_rank, poll,
    ):
        self.coef, self.squares, self.groups = coef, squares, groups
        self.covariance, self.y_square = covariance, y_square
        self.l1_weights, self.l2_weights = l1_weights, l2_weights
        self.max_factored, self.max_rank, self.poll = max_factored, max_rank, poll
        self.factor, self.damping, self.expected_cg_iterations = CholeskyFactor(), DAMPING, 5
        self.gradients, self.previous, self.trial, self.lipschitz = np.ones((4, len(coef)))

    def set_working_set(self, Loss loss, working):
        """``working`` must include the support, and every varying column of its groups."""
        labels = np.asarray(self.groups)[working]
        sizes = np.bincount(labels)
        sizes, m = sizes[sizes > 0], len(working) + 1
        self.working = np.asarray(working, np.intp)[labels.argsort(kind="stable")]
        self.starts = np.append(0, sizes.cumsum())
        self.loss, self.is_current = loss, False
        self.support, self.bounds = np.zeros((2, m), np.intp)
        self.diagonal, self.radial, self.rhs, self.step = np.empty((4, m))
        self.residual, self.preconditioned, self.direction, self.image = np.empty((4, m))
        self.line_terms = np.empty((len(sizes), 3))
        self.blocks = np.empty(1 + (sizes[sizes <= MAX_BLOCK_SIZE] ** 2).sum())

    def invalidate_state(self):
        """Call this after a change of coef, or of the loss's right-hand side."""
        self.is_current = False

    def solve_inexactly(self, double l1, double l2, Py_ssize_t n_rounds):
        """Run about n_rounds of sweeps and Newton steps. Returns the iterations."""
        return self.solve(l1, l2, INEXACT_TOL, 5 * n_rounds, 0)

    def solve(self, double l1, double l2, double tol, Py_ssize_t max_iter, double max_extra_work):
        """Returns the iterations. An exact finish may cost about max_extra_work."""
        cdef Py_ssize_t n_iter = 0
        with nogil:
            self.set_penalty(l1, l2)
            if self.working.shape[0] > self.max_rank and l1:
                n_iter = self.run_continuation(l1, l2, max_iter // 2)
            n_iter += self.iterate(tol, max_iter - n_iter, max_extra_work)
        return n_iter

    @property
    def min_pivot_ratio(self):
        """The least squared Cholesky pivot, as a fraction of its column's curvature."""
        cdef double ratio = 1
        cdef Py_ssize_t i
        for i in range(self.factor.size if self.is_factored() else 0):
            ratio = min(ratio, self.factor.lower[i, i] ** 2 / self.get_curvature(self.support[i]))
        return ratio

    cdef int set_penalty(self, double l1, double l2) except -1 nogil:
        self.l1, self.l2, self.min_eigenvalue, self.slack_factor = l1, l2, 1, 1
        self.update_support()
        if not self.is_current:
            self.rebuild_loss()
        self.is_current = True
        return 0

    cdef Py_ssize_t run_continuation(
        self, double l1, double l2, Py_ssize_t max_iter
    ) except -1 nogil:
        """Approach a small penalty from larger ones, and return the iterations.

        With more columns than rows, a sweep at that penalty would activate far too many groups.
        """
        cdef Py_ssize_t n_iter = 0
        self.check_kkt()
        cdef double ratio = self.max_dual_norm / l1
        while ratio > 2 * CONTINUATION_RATIO and n_iter < max_iter:
            ratio /= CONTINUATION_RATIO
            self.set_penalty(ratio * l1, ratio * l2)
            n_iter += self.iterate(INEXACT_TOL, max_iter - n_iter, 0)
        self.set_penalty(l1, l2)
        return n_iter

    cdef Py_ssize_t iterate(
        self, double tol, Py_ssize_t max_iter, double max_extra_work
    ) except -1 nogil:
        cdef Py_ssize_t n_iter = 0
        cdef double start_work, last_violation
        cdef StepOutcome outcome = SHORTENED_STEP
        self.violation = INFINITY
        while True:
            start_work, last_violation = self.work, self.violation
            if outcome == SHORTENED_STEP or (outcome == FULL_STEP and self.n_violators):
                for _ in range(min(max_iter - n_iter, <Py_ssize_t>MAX_CONSECUTIVE_SWEEPS)):
                    n_iter += 1
                    if 30 * self.sweep_groups() <= self.n_active:
                        break
                self.check_kkt()
            outcome = FULL_STEP
            if self.n_support and n_iter < max_iter:
                outcome = self.take_newton_step()
                n_iter += 1
                self.check_kkt()
            if self.violation <= self.rounding and not self.n_violators:
                self.converged = True
                return n_iter
            self.converged = (
                self.gap <= tol * self.y_square
                and self.relative_violation <= COEF_TOL_RATIO * tol * self.min_eigenvalue
                # At a tiny penalty, the first two tests hold before the support is right.
                and self.max_dual_norm <= self.l1 * (1 + min(COEF_TOL_RATIO * tol, 0.02))
            )
            if n_iter >= max_iter:
                return n_iter
            if self.converged:
                max_extra_work -= self.work - start_work
                if 2 * (self.work - start_work) > max_extra_work:
                    return n_iter
            # Steps that stagnate near the bound on the rounding error show that it is too low.
            if last_violation / 2 < self.violation < 1e3 * ROUNDING * self.fit_size:
                self.slack_factor = min(2 * self.slack_factor, 1e3)

    cdef int count_work(self, double work) except -1 nogil:
        self.work += work
        if self.work > self.polled_work + POLL_WORK:
            self.polled_work = self.work
            with gil:
                self.poll()
        return 0

    cdef inline double estimate_product_work(self, double count) noexcept nogil:
        return count * (self.loss.gradient_work + self.loss.update_work + 30)

    cdef inline double estimate_factor_work(self, double count) noexcept nogil:
        return count * count * (self.loss.product_work / 2 + count / 16)

    cdef inline double get_negative_gradient(self, Py_ssize_t j) noexcept nogil:
        return self.loss.get_negative_gradient(j) - self.l2 * self.l2_weights[j] * self.coef[j]

    cdef inline double get_curvature(self, Py_ssize_t j) noexcept nogil:
        return self.squares[j] + self.l2 * self.l2_weights[j]

    cdef double compute_norm(self, const Py_ssize_t* columns, Py_ssize_t count) noexcept nogil:
        """‖d∘b‖."""
        cdef double square = 0
        cdef Py_ssize_t i
        for i in range(count):
            square += (self.l1_weights[columns[i]] * self.coef[columns[i]]) ** 2
        return sqrt(square)

    cdef bint is_active(self, const Py_ssize_t* columns, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(count):
            if self.coef[columns[i]]:
                return True
        return False

    cdef double load_gradients(self, const Py_ssize_t* columns, Py_ssize_t count) noexcept nogil:
        """Store a group's g. Returns the least ‖g/d‖ that is within its rounding error."""
        cdef double square = 0, excess
        cdef Py_ssize_t i, j
        for i in range(count):
            j = columns[i]
            self.gradients[j] = self.get_negative_gradient(j)
            excess = fabs(self.gradients[j]) - self.rounding * sqrt(self.get_curvature(j))
            if excess > 0:
                square += (excess / self.l1_weights[j]) ** 2 if self.l1_weights[j] else INFINITY
        return sqrt(square)

    cdef void update_support(self) noexcept nogil:
        """List the active groups, and bound the rounding error of the gradient."""
        cdef Py_ssize_t group, first, i, j
        self.n_support = self.n_active = 0
        self.fit_size = sqrt(self.y_square)
        for group in range(self.starts.shape[0] - 1):
            first = self.starts[group]
            if self.is_active(&self.working[first], self.starts[group + 1] - first):
                for i in range(first, self.starts[group + 1]):
                    j = self.support[self.n_support] = self.working[i]
                    self.fit_size += sqrt(self.squares[j]) * fabs(self.coef[j])
                    self.n_support += 1
                self.n_active += 1
                self.bounds[self.n_active] = self.n_support
        self.rounding = self.slack_factor * ROUNDING * self.fit_size

    cdef int rebuild_loss(self) except -1 nogil:
        self.loss.set_coef(&self.coef[0], &self.support[0], self.n_support)
        return self.count_work(self.n_support * self.loss.update_work)

    cdef int check_kkt(self) except -1 nogil:
        """Update the gradient, the gap and the KKT violation in standardized columns."""
        cdef double residual = self.y_square, penalty = 0, alignment = 0, scale = 1
        cdef double min_magnitude = INFINITY, dual_norm, norm, magnitude, error, b, g, column_norm
        cdef const Py_ssize_t* columns
        cdef Py_ssize_t group, count, i, j
        cdef bint is_active
        self.violation, self.n_violators, self.max_dual_norm = 0, 0, 0
        for group in range(self.starts.shape[0] - 1):
            columns = &self.working[self.starts[group]]
            count = self.starts[group + 1] - self.starts[group]
            dual_norm = self.load_gradients(columns, count)
            is_active = self.is_active(columns, count)
            if dual_norm > self.l1:
                scale = min(scale, self.l1 / dual_norm)
                if dual_norm < INFINITY:
                    self.max_dual_norm = max(self.max_dual_norm, dual_norm)
                self.n_violators += not is_active
            elif not is_active:
                continue
            norm, magnitude = self.compute_norm(columns, count), 0
            for i in range(count):
                j = columns[i]
                b, g, column_norm = self.coef[j], self.gradients[j], sqrt(self.get_curvature(j))
                if norm:
                    error = g - self.l1 * self.l1_weights[j] * (self.l1_weights[j] * b / norm)
                else:
                    error = g if is_active else g * (1 - self.l1 / dual_norm)
                self.violation = max(self.violation, fabs(error) / column_norm)
                magnitude += fabs(b) * column_norm + fabs(g) / column_norm
                residual -= b * (self.covariance[j] + g)
                alignment += b * g
            penalty += self.l1 * norm
            min_magnitude = min(min_magnitude, magnitude / count)
        self.relative_violation = self.violation / min_magnitude
        self.gap = max(0.0, (1 - scale) ** 2 * max(0.0, residual) / 2 + penalty - scale * alignment)
        return self.count_work(self.working.shape[0] * (self.loss.gradient_work + 30))

    cdef Py_ssize_t sweep_groups(self) except -1 nogil:
        """Update each group. Returns how many entered or left the support."""
        cdef const Py_ssize_t* columns
        cdef Py_ssize_t group, count, change_count = 0
        cdef bint was_active
        for group in range(self.starts.shape[0] - 1):
            columns = &self.working[self.starts[group]]
            count = self.starts[group + 1] - self.starts[group]
            was_active = self.is_active(columns, count)
            if self.load_gradients(columns, count) > self.l1 or was_active:
                self.update_group(columns, count)
                change_count += was_active != self.is_active(columns, count)
            self.count_work(self.estimate_product_work(count))
        self.update_support()
        return change_count

    cdef void update_group(self, const Py_ssize_t* columns, Py_ssize_t count) noexcept nogil:
        """A proximal step in the metric L·diag(Hessian), with the L that makes it descend."""
        cdef double* lipschitz = &self.lipschitz[self.groups[columns[0]]]
        cdef double* values = &self.step[0]
        cdef double* thresholds = &self.image[0]
        cdef double metric, norm, new, curvature, square
        cdef Py_ssize_t i, j
        for i in range(count):
            self.previous[columns[i]] = self.coef[columns[i]]
        while True:
            for i in range(count):
                j = columns[i]
                metric = lipschitz[0] * self.get_curvature(j)
                self.trial[j] = self.previous[j] + self.gradients[j] / metric
                values[i] = self.l1_weights[j] * self.trial[j]
                thresholds[i] = self.l1 * self.l1_weights[j] * (self.l1_weights[j] / metric)
            norm = solve_secular_equation(values, thresholds, count) if thresholds[0] else 1
            for i in range(count):
                j = columns[i]
                new = self.trial[j] * (norm / (norm + thresholds[i])) if norm else 0
                self.loss.add_step(j, new - self.coef[j])
                self.coef[j] = new
            if lipschitz[0] >= count:  # the trace of the correlation matrix bounds its eigenvalues
                return
            curvature = square = 0
            for i in range(count):
                j = columns[i]
                new = self.coef[j] - self.previous[j]
                curvature += new * (self.gradients[j] - self.get_negative_gradient(j))
                square += new * new * self.get_curvature(j)
            if not (curvature > 1.5 * lipschitz[0] * square and square > count * self.rounding**2):
                return
            lipschitz[0] = min(curvature / square, <double>count)

    cdef StepOutcome take_newton_step(self) except FAILED nogil:
        cdef Py_ssize_t m = self.n_support, i
        cdef double slope, square = 0
        self.expand_penalty()
        self.solve_newton_system()
        slope = dot(&self.rhs[0], &self.step[0], m)
        for i in range(m):
            square += self.step[i] ** 2 * self.get_curvature(self.support[i])
        if slope > 0:
            self.min_eigenvalue = min(self.min_eigenvalue, slope / square)
        cdef StepOutcome outcome = self.search_line(slope)
        self.update_support()
        if outcome != DROPPED_GROUPS:
            self.rebuild_loss()
        return outcome

    cdef void expand_penalty(self) noexcept nogil:
        """Set rhs, diagonal and radial from the gradients."""
        cdef Py_ssize_t group, first, count, i, j
        cdef double norm, multiplier, derivative
        for group in range(self.n_active):
            first, count = self.bounds[group], self.bounds[group + 1] - self.bounds[group]
            norm = self.compute_norm(&self.support[first], count)
            multiplier = self.l1 / norm if norm and count > 1 else 0
            for i in range(first, first + count):
                j = self.support[i]
                derivative = self.l1_weights[j] * self.coef[j] / norm if norm else 0
                derivative *= self.l1_weights[j]
                self.rhs[i] = self.gradients[j] - self.l1 * derivative
                self.radial[i] = sqrt(multiplier) * derivative
                self.diagonal[i] = multiplier * self.l1_weights[j] ** 2
                self.diagonal[i] += self.l2 * self.l2_weights[j]
                self.diagonal[i] += self.damping * (self.squares[j] + self.diagonal[i])

    cdef void add_penalty_hessian(self, Py_ssize_t position, double* column) noexcept nogil:
        """To a column of an upper triangle, which is indexed by position in the support."""
        cdef Py_ssize_t i = position, label = self.groups[self.support[position]]
        column[position] += self.diagonal[position]
        while i >= 0 and self.groups[self.support[i]] == label:
            column[i] -= self.radial[i] * self.radial[position]
            i -= 1

    cdef bint is_factored(self) noexcept nogil:
        cdef Py_ssize_t i
        if self.factor.size != self.n_support:
            return False
        for i in range(self.n_support):
            if self.factor.members[i] != self.support[i]:
                return False
        return True

    cdef int solve_newton_system(self) except -1 nogil:
        cdef Py_ssize_t m = self.n_support, n_iter, i
        cdef double cost = self.estimate_factor_work(m) - NEGLIGIBLE_WORK  # in products
        cdef bint has_factor = self.is_factored()
        cost = cost / self.estimate_product_work(m) if m <= self.max_factored else INFINITY
        # A new factor usually serves two steps or more.
        if cost > (MIN_CG_ITERATIONS if has_factor else 2 * self.expected_cg_iterations):
            cost = min(cost / 2 if has_factor else cost, <double>MAX_CG_ITERATIONS)
            n_iter = self.run_conjugate_gradients(has_factor, <Py_ssize_t>cost + 1)
            if not has_factor:
                self.expected_cg_iterations = max(n_iter, <Py_ssize_t>MIN_CG_ITERATIONS)
            if n_iter <= cost or m > self.max_factored:
                return 0
        self.factor_hessian()
        for i in range(m):
            self.step[i] = self.rhs[i]
        self.factor.solve_forward(&self.step[0])
        self.factor.solve_backward(&self.step[0])
        return 0

    cdef int factor_hessian(self) except -1 nogil:
        cdef Py_ssize_t m = self.n_support, size, batch, i
        self.factor.size = 0
        self.factor.reserve(m, self.coef.shape[0])
        for i in range(m):
            self.factor.members[i] = self.support[i]
        while self.factor.size < m:
            size = self.factor.size
            batch = min(m - size, <Py_ssize_t>BORDER)
            self.loss.compute_products(
                &self.support[0], size, size + batch, &self.factor.border[0, 0],
                self.factor.border.shape[0],
            )
            for i in range(batch):
                self.add_penalty_hessian(size + i, &self.factor.border[0, i])
            if not self.factor.extend(batch):
                self.damping *= 100
                self.factor.size = 0
                self.expand_penalty()
            self.count_work(
                self.estimate_factor_work(size + batch) - self.estimate_factor_work(size) + 1000
            )
        return 0

    cdef int factor_blocks(self) except -1 nogil:
        """Of each small group's Hessian. A block whose first entry is 0 is not factored."""
        cdef double* block = &self.blocks[0]
        cdef Py_ssize_t group, first, count, i
        self.block_size = MAX_BLOCK_SIZE
        while self.block_size > 1 and self.estimate_factor_work(self.block_size) > (
            (MIN_CG_ITERATIONS + self.expected_cg_iterations / 3)
            * self.estimate_product_work(self.block_size)
        ):
            self.block_size = self.block_size * 7 // 8
        for group in range(self.n_active):
            first, count = self.bounds[group], self.bounds[group + 1] - self.bounds[group]
            if 1 < count <= self.block_size:
                self.loss.compute_products(&self.support[first], 0, count, block, count)
                for i in range(count):
                    self.add_penalty_hessian(first + i, block + i * count - first)
                if potrf(b"U", count, block, count):
                    block[0] = 0
                block += count * count
                self.count_work(self.estimate_factor_work(count))
        return 0

    cdef void precondition_residual(self, bint has_factor) noexcept nogil:
        cdef const double* block = &self.blocks[0]
        cdef double* out = &self.preconditioned[0]
        cdef Py_ssize_t group, first, count, i
        cdef bint has_block
        for i in range(self.n_support):
            out[i] = self.residual[i]
        if has_factor:
            self.factor.solve_forward(out)
            self.factor.solve_backward(out)
            return
        for group in range(self.n_active):
            first, count = self.bounds[group], self.bounds[group + 1] - self.bounds[group]
            has_block = 1 < count <= self.block_size
            if has_block and block[0]:
                solve_block(block, count, out + first)
            else:
                for i in range(first, first + count):
                    out[i] /= self.squares[self.support[i]] + self.diagonal[i]
            block += has_block * count * count

    cdef int multiply_hessian(self) except -1 nogil:
        """Set image to the Hessian times direction. This overwrites the state of the loss."""
        cdef Py_ssize_t m = self.n_support, group, first, count, i, j
        cdef double square = 0, scale
        cdef double* direction = &self.direction[0]
        for i in range(m):
            square += direction[i] ** 2 * self.squares[self.support[i]]
        # The product is a difference of gradients, which cancels unless the step far exceeds y.
        scale = 1e8 * self.fit_size / sqrt(square)
        for i in range(m):
            self.trial[self.support[i]] = scale * direction[i]
        self.loss.set_coef(&self.trial[0], &self.support[0], m)
        for i in range(m):
            j = self.support[i]
            self.image[i] = (self.covariance[j] - self.loss.get_negative_gradient(j)) / scale
            self.image[i] += self.diagonal[i] * direction[i]
        for group in range(self.n_active):
            first, count = self.bounds[group], self.bounds[group + 1] - self.bounds[group]
            scale = dot(&self.radial[first], direction + first, count)
            axpy(count, -scale, &self.radial[first], &self.image[first])
        return self.count_work(self.estimate_product_work(m))

    cdef Py_ssize_t run_conjugate_gradients(
        self, bint has_factor, Py_ssize_t max_iter
    ) except -1 nogil:
        """Solve for step inexactly. Returns the iterations, which are max_iter on failure."""
        cdef Py_ssize_t m = self.n_support, n_iter, i
        cdef double rtol = min(0.1, max(1e-2, sqrt(self.relative_violation)))
        cdef double square, last_square = INFINITY, target = 0, curvature
        if not has_factor:
            self.factor_blocks()
        for i in range(m):
            self.step[i], self.direction[i], self.residual[i] = 0, 0, self.rhs[i]
        for n_iter in range(max_iter):
            self.precondition_residual(has_factor)
            square = dot(&self.residual[0], &self.preconditioned[0], m)
            if not square > target:
                return n_iter
            if not n_iter:
                target = rtol * rtol * square
            for i in range(m):
                self.direction[i] *= square / last_square
                self.direction[i] += self.preconditioned[i]
            self.multiply_hessian()
            curvature, last_square = dot(&self.direction[0], &self.image[0], m), square
            if not curvature > 0:
                break
            axpy(m, square / curvature, &self.direction[0], &self.step[0])
            axpy(m, -square / curvature, &self.image[0], &self.residual[0])
        return max_iter

    cdef StepOutcome search_line(self, double slope) except FAILED nogil:
        """Move along step. slope is rhs·step, which is also the Hessian's quadratic form."""
        cdef double crossing = INFINITY, curvature = slope, length = 1, lower = 0, middle
        cdef double value, change
        cdef double* terms
        cdef Py_ssize_t group, i, j
        for group in range(self.n_active):
            terms = &self.line_terms[group, 0]
            terms[0] = terms[1] = terms[2] = 0
            for i in range(self.bounds[group], self.bounds[group + 1]):
                j = self.support[i]
                self.previous[j] = self.coef[j]
                value, change = self.l1_weights[j] * self.coef[j], self.l1_weights[j] * self.step[i]
                terms[0] += value * value
                terms[1] += value * change
                terms[2] += change * change
            if terms[1] < 0:
                crossing = min(crossing, -terms[0] / terms[1])
            if terms[0] and self.bounds[group + 1] > self.bounds[group] + 1:
                curvature -= self.l1 * (terms[2] - terms[1] / terms[0] * terms[1]) / sqrt(terms[0])
        while crossing <= length:
            if self.try_projected_step(length):
                return DROPPED_GROUPS
            if length == crossing:
                break
            length = max(length / 4, crossing) if length > 1e-6 else crossing
        # The exact line search, by bisection. The objective is convex.
        length, curvature = 1, max(curvature, 0.0)
        if self.compute_derivative(slope, curvature, 1) > 0:
            while length - lower > 1e-7 * length and length > DBL_EPSILON:
                middle = (lower + length) / 2
                if self.compute_derivative(slope, curvature, middle) > 0:
                    length = middle
                else:
                    lower = middle
        for i in range(self.n_support):
            self.coef[self.support[i]] = self.previous[self.support[i]] + length * self.step[i]
        return FULL_STEP if length > 0.7 and crossing > 1 else SHORTENED_STEP

    cdef double compute_derivative(
        self, double slope, double curvature, double length
    ) noexcept nogil:
        """Of the objective along step. curvature is that of its smooth terms."""
        cdef double total = length * curvature - slope, square
        cdef const double* terms
        cdef Py_ssize_t group
        for group in range(self.n_active):
            terms = &self.line_terms[group, 0]
            square = terms[0] + length * (2 * terms[1] + length * terms[2])
            if terms[0] and square > 0:
                total += self.l1 * (
                    (terms[1] + length * terms[2]) / sqrt(square) - terms[1] / sqrt(terms[0])
                )
        return total

    cdef int try_projected_step(self, double length) except -1 nogil:
        """Zero the groups whose direction the step reverses. Returns whether that descends."""
        cdef double increase = 0, norm, change
        cdef const double* terms
        cdef Py_ssize_t group, i, j
        cdef bint is_reversed
        for group in range(self.n_active):
            terms = &self.line_terms[group, 0]
            is_reversed = terms[1] < 0 and -terms[0] / terms[1] <= length
            for i in range(self.bounds[group], self.bounds[group + 1]):
                j = self.support[i]
                self.coef[j] = 0 if is_reversed else self.previous[j] + length * self.step[i]
            norm, change = sqrt(terms[0]), length * (2 * terms[1] + length * terms[2])
            if is_reversed:
                increase -= self.l1 * norm
            elif norm:
                increase += self.l1 * change / (norm + sqrt(max(0.0, terms[0] + change)))
        self.rebuild_loss()
        for i in range(self.n_support):
            j = self.support[i]
            change = self.coef[j] - self.previous[j]
            increase -= change * (self.gradients[j] + self.get_negative_gradient(j)) / 2
        return increase < 0


cdef double solve_secular_equation(
    const double* values, const double* thresholds, Py_ssize_t count
) noexcept nogil:
    """The r > 0 at which ‖values / (r + thresholds)‖ is 1, or 0 if there is none.

    The reciprocal of that norm is concave in r, so Newton's method rises to the root.
    """
    cdef double root = 0, square, derivative, inverse, term, change
    cdef Py_ssize_t i
    for i in range(count):
        root = max(root, fabs(values[i]) - thresholds[i])
    for _ in range(100 if count > 1 else 0):
        square = derivative = 0
        for i in range(count):
            inverse = 1 / (root + thresholds[i])
            term = (values[i] * inverse) ** 2
            square += term
            derivative += term * inverse
        if not square > 1 + 4 * DBL_EPSILON:
            break
        change = (sqrt(square) - 1) * square / derivative
        root += change
        if change < 1e-9 * root:
            break
    return root


cdef void solve_block(const double* upper, Py_ssize_t count, double* x) noexcept nogil:
    """Replace x by (UᵀU)⁻¹·x. For a few columns, a call to LAPACK would cost more than this."""
    cdef Py_ssize_t i
    for i in range(count):
        x[i] = (x[i] - dot(upper + i * count, x, i)) / upper[i * count + i]
    for i in range(count - 1, -1, -1):
        x[i] /= upper[i * count + i]
        axpy(i, -x[i], upper + i * count, x)
