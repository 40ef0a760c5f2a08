"""Epochs of stochastic gradient descent, with Polyak-Ruppert averaging and a cumulative L1 penalty.

The automatic rate is preconditioned as if the columns were centered and scaled. That changes only
the iterates: the objective and the coefficients stay in the user's units.
"""

import math

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._kernels.sgd.order import draw_order
from fastreg._kernels.sgd.update import SGDKernel
from fastreg._kernels.staging import allocate_aligned, copy_aligned
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.sgd.objective import HuberObjective, take_sample
from fastreg._solvers.sgd.row_reader import RowReader
from fastreg._solvers.sgd.state import Coefficients, SGDOptions, SGDState, compute_dot

_STEP_FRACTION = 0.5  # of the step that would fit an average row exactly
_MAX_LAZY_RATE_SUM = 0.04  # steps whose rates sum to this are too small to bias a lazy penalty
_DIVERGENCE_RATIO = 1e3  # of the loss to that of zero coefficients
_NEVER = 2**62


class EpochRunner:
    """Runs epochs on one dataset from the state ``start``, which it does not modify."""

    def __init__(self, data: Dataset, options: SGDOptions, start: SGDState) -> None:
        self.data, self.options, self.moments = data, options, start.moments
        p = data.X.shape[1]
        mean, variance = self.moments.mean[:p], self.moments.variance[:p]
        self.center = mean if options.fit_intercept else np.zeros(p)
        self.objective = objective = HuberObjective(
            data, self.center, options.penalty, start.epsilon, options.fit_intercept
        )
        self.batch_size = min(options.batch_size, data.n_rows)
        self.steps_per_epoch = -(-data.n_rows // self.batch_size)

        self.origin, self.scale = np.zeros(p), np.ones(p)
        intercept_scale = float(options.fit_intercept)
        if options.is_automatic:
            # Centering would fill a sparse column, so only a mostly nonzero one is centered.
            is_sparse = data.X.access != "blocks"
            self.origin = np.where(mean**2 > variance, self.center, 0) if is_sparse else self.center
            self.scale = self.compute_preconditioner(self.origin)
            # The intercept must compensate for the columns that remain uncentered.
            uncentered = compute_dot(self.scale, (mean - self.origin) ** 2)
            intercept_scale *= (options.epsilon != np.inf or is_sparse) + uncentered
        self.coef, self.coef_sum = copy_aligned(start.iterate.coef), np.zeros(p)
        self._eval_coef = allocate_aligned(p)
        self.l1_applied = start.l1_applied * self.scale

        self.reader = RowReader(data.X, self.origin)
        self.kernel = kernel = SGDKernel(
            np.ascontiguousarray(data.y[:, 0]),
            data.weights,
            self.batch_size,
            self.origin,
            self.scale,
            self.coef,
            self.coef_sum,
            self.l1_applied,
        )
        kernel.l1, kernel.l2, kernel.l1_cumulative = objective.l1, objective.l2, start.l1_cumulative
        kernel.intercept = start.iterate.predict_at(self.origin)
        kernel.intercept_scale = intercept_scale
        if options.fit_intercept and not intercept_scale:  # centered least squares: the mean of y
            kernel.intercept = self.moments.mean[-1]
        kernel.mean_weight = self.moments.total_weight / self.moments.n_samples
        kernel.is_clipped, kernel.n_steps = options.is_automatic, start.n_steps
        kernel.rate = self._compute_automatic_rate() if options.is_automatic else options.eta0
        kernel.power = options.power_t * (options.schedule == "invscaling")
        kernel.damping = options.eta0 * options.penalty.strength * (options.schedule == "optimal")
        kernel.average_start = options.average_start or _NEVER
        if options.is_automatic and not start.n_steps:
            burn_in = min(10 / kernel.rate, self.steps_per_epoch / 2)
            kernel.average_start = max(kernel.average_start, int(burn_in))
        # A power of 2 divides a window of the row order.
        kernel.lazy_interval = 1 << self._choose_lazy_interval().bit_length() - 1

    def compute_preconditioner(self, origin: Array) -> Array:
        """The reciprocal of the Hessian's diagonal, or 0 for a constant column."""
        squares = self._compute_mean_squares(origin)
        return 1 / np.where(squares > (2 * EPS * origin) ** 2, squares + self.objective.l2, np.inf)

    def _compute_mean_squares(self, origin: Array) -> Array:
        return self.moments.variance[:-1] + (self.moments.mean[:-1] - origin) ** 2

    def _compute_automatic_rate(self) -> float:
        """Single rows are limited by their mean squared norm, large batches by the curvature."""
        data, size, squares = self.data, self.batch_size, self._compute_mean_squares(self.origin)
        squared_norm = max(1.0, compute_dot(self.scale, squares) + self.kernel.intercept_scale)
        if data.weights is not None:
            fractions = data.weights / data.total_weight
            squared_norm *= compute_dot(fractions, fractions) * data.n_rows
        curvature = self._estimate_max_curvature() if size > 1 else 0.0
        return _STEP_FRACTION * size / (squared_norm + (size - 1) * curvature)

    def _estimate_max_curvature(self) -> float:
        """By power iteration on a sample. The intercept's own curvature is added as a bound."""
        sample, units = take_sample(self.data), np.sqrt(self.scale)[:, None]
        weights = (1.0 if sample.weights is None else sample.weights[:, None]) / sample.total_weight
        vector, norm = np.random.default_rng(0).standard_normal(units.shape), 1.0
        for _ in range(8):
            fitted = sample.X.dot(units * vector / norm, self.origin)
            vector = units * sample.X.transposed_dot(weights * fitted, self.origin)
            norm = np.sqrt(np.square(vector).sum()) or 1.0
        return max(1.0, norm + self.kernel.intercept_scale)

    def _choose_lazy_interval(self) -> int:
        """The steps between lazy updates: 1, unless updates would cost much more than steps."""
        options = self.options
        interval = 1 + len(self.coef) // int(64 + 2 * self.reader.mean_row_size * self.batch_size)
        if options.is_automatic and options.penalty:
            return max(interval, int(min(32, _MAX_LAZY_RATE_SUM / self.kernel.rate)))
        if not (self.objective.l1 or options.average_start):
            return _NEVER
        if options.is_automatic:  # consecutive iterates are so correlated that thinning is harmless
            return interval * min(32, 1 + self.steps_per_epoch // 256, 1 + 32 // self.batch_size)
        return interval

    def run_epoch(self, previous: Coefficients, generator: np.random.Generator | None) -> float:
        """Returns the mean loss of ``previous``, which is evaluated in the same pass."""
        kernel = self.kernel
        kernel.epsilon, kernel.max_overshoot = self.objective.epsilon, 1.0
        kernel.eval_intercept, kernel.eval_loss = previous.predict_at(self.origin), 0.0
        kernel.intercept_sum = kernel.n_summed = self.coef_sum[:] = 0.0
        order, self._eval_coef[:] = draw_order(self.data.n_rows, generator), previous.coef
        # An interruption applies the lazy updates, so one out of turn would change the result.
        multiple = self.batch_size * (kernel.lazy_interval % _NEVER or 1)
        self.reader.run_epoch(kernel, order, self._eval_coef, multiple)
        return kernel.eval_loss * kernel.mean_weight / self.data.total_weight

    def update_average(self, previous: Coefficients, fraction: float) -> Coefficients:
        """The estimate after ``previous``, in which the epoch's average has weight ``fraction``."""
        kernel, options = self.kernel, self.options
        if not kernel.n_summed:
            coef, intercept = self.coef.copy(), kernel.intercept
        else:
            coef = fraction / kernel.n_summed * self.coef_sum
            if fraction < 1:
                coef += (1 - fraction) * previous.coef
            intercept = kernel.eval_intercept + fraction * kernel.intercept_sum / kernel.n_summed
            if options.is_automatic and kernel.l1:
                coef[self.coef_sum == 0] = 0
        if options.is_automatic and options.fit_intercept and options.epsilon == np.inf:
            return Coefficients.from_point(self.center, self.moments.mean[-1], coef)  # optimal
        return Coefficients.from_point(self.origin, intercept, coef)

    def decay_cumulative_l1(self, factor: float) -> None:
        """Penalty accumulated long ago would keep a coefficient at zero after it should leave."""
        self.kernel.l1_cumulative *= factor
        self.l1_applied *= factor

    def compute_null_loss(self, is_online: bool = False) -> float:
        """The loss on these rows of predicting the mean of y, or 0 without an intercept."""
        mean, variance = self.moments.mean[-1], self.moments.variance[-1]
        prediction = mean * self.options.fit_intercept
        if self.objective.epsilon == np.inf and not is_online:
            return float(variance + (mean - prediction) ** 2) / 2
        return self.objective.evaluate_residuals(self.data.y[:, 0] - prediction)[0]

    def check_divergence(self, loss: float, initial_loss: float, margin: float = 1.0) -> None:
        """Raise ValueError if the steps diverged. Clipped steps can only overflow."""
        is_finite = math.isfinite(loss + compute_dot(self.coef, self.origin))
        if self.options.is_automatic:
            if is_finite:
                return
            raise ValueError(f"SGD diverged with the automatic step size {self.kernel.rate:.3g}.")
        zero_loss = (self.moments.variance[-1] + self.moments.mean[-1] ** 2) / 2
        if not (is_finite and loss <= _DIVERGENCE_RATIO * max(initial_loss, zero_loss) * margin):
            raise ValueError(
                f"SGD diverged: the step size eta0={self.options.eta0:g} is too large for these "
                "columns. Use learning_rate='auto', or a smaller eta0."
            )

    def get_state(self, estimate: Coefficients, n_averaged: float) -> SGDState:
        return SGDState(
            self.moments,
            estimate,
            Coefficients.from_point(self.origin, self.kernel.intercept, self.coef),
            self.objective.epsilon,
            self.l1_applied / np.where(self.scale, self.scale, 1.0),
            self.kernel.l1_cumulative,
            self.kernel.n_steps,
            n_averaged,
        )
