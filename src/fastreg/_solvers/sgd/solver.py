"""Stochastic gradient descent: epochs until convergence, or one online epoch on new rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from tqdm.auto import tqdm

from fastreg._io.dataset import Dataset
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.sgd.epochs import EpochRunner
from fastreg._solvers.sgd.objective import (
    HuberObjective,
    compute_residuals,
    estimate_huber_threshold,
    take_sample,
)
from fastreg._solvers.sgd.state import (
    Coefficients,
    RunningMoments,
    SGDOptions,
    SGDResult,
    SGDState,
    compute_dot,
)

# Tolerances are relative to the objective plus a floor, which lets an exact fit converge. The floor
# is a fraction of the smallest column's effect, because another may dominate the variance of y.
_FLOOR_RATIO = 1e-6
_MIN_FLOOR_RATIO = 1e-18  # of the null loss, unless the data are known to have noise
_MIN_EPSILON_RATIO = 1e-9  # of the initial Huber threshold
_MAX_GAP_RATIO = 5  # of the relative gap to tol
_MIN_RATE_RATIO = 1e-6  # of the initial rate
_PLATEAU_DECREASE = 0.1  # a relative decrease below which epochs differ mostly by noise
_HEAVY_TAIL_RATIO = 30  # of the standard deviation of y to the Huber threshold
_SMALL_SAMPLE_SIZE = 30
_STALL_EPOCH_COUNT = 30  # stop if the later half of 60 or more epochs closed under 1/30 of the gap


def create_initial_state(
    data: Dataset, options: SGDOptions, coef: Array | None = None, intercept: Array | None = None
) -> SGDState:
    """By default, start from zero, or for the automatic rate from the best constant."""
    moments, p = RunningMoments.from_data(data), data.X.shape[1]
    estimate, mean = Coefficients(np.zeros(p) if coef is None else coef, 0.0), moments.mean[:p]
    if options.fit_intercept and intercept is not None:
        estimate = replace(estimate, intercept=intercept.item())
    elif options.fit_intercept and options.is_automatic:
        estimate = Coefficients.from_point(mean, moments.mean[p], estimate.coef)
        if options.epsilon != np.inf:
            median = float(np.median(compute_residuals(take_sample(data), estimate, mean)))
            estimate = replace(estimate, intercept=estimate.intercept + median)
    epsilon = options.epsilon or estimate_huber_threshold(take_sample(data), estimate, mean)
    is_heavy_tailed = 0 < _HEAVY_TAIL_RATIO * epsilon < math.sqrt(moments.variance[p])
    if is_heavy_tailed and options.is_automatic and coef is None:
        objective = HuberObjective(data, mean, options.penalty, epsilon, options.fit_intercept)
        estimate = objective.reduce_by_irls(estimate)
    return SGDState(moments, estimate, estimate, epsilon, np.zeros(p))


class _ConvergenceMonitor:
    """Tracks a loss across epochs, and counts consecutive epochs without improvement."""

    def __init__(self, get_scale: Callable[[float], float]) -> None:
        self.get_scale = get_scale
        self.best = self.last = math.inf
        self.stall_count = 0

    def record_value(self, value: float, tol: float) -> float:
        """Returns the relative decrease from the last value."""
        scale = self.get_scale(value)
        decrease = (self.last - value) / scale if scale else 0.0
        self.stall_count = 0 if value < self.best - tol * scale else self.stall_count + 1
        self.best, self.last = min(self.best, value), value
        return decrease


class _SGDSolver:
    """The epochs of one fit. Each epoch evaluates the estimate of the previous one."""

    def __init__(
        self, data: Dataset, options: SGDOptions, start: SGDState, validation: Dataset | None
    ) -> None:
        self.runner = EpochRunner(data, options, start)
        self.options, self.validation, self.moments = options, validation, start.moments
        self.objective, self.kernel = self.runner.objective, self.runner.kernel
        self.estimate, self.n_averaged = start.estimate, 0.0
        self.min_rate, self.initial_epsilon = _MIN_RATE_RATIO * self.kernel.rate, start.epsilon
        self.sample = take_sample(data) if options.epsilon is None else None
        self._loss_cache: tuple[Coefficients, float] | None = None
        self.history: list[float] = []
        self.validation_history: list[float] = []
        self.rounding = (16 * EPS * self.moments.mean[-1]) ** 2
        self.rounding += (1000 * EPS) ** 2 * self.moments.variance[-1]
        self._reset_monitors()

    def _reset_monitors(self) -> None:
        """Values under different Huber thresholds are not comparable."""
        self.null_loss = self.runner.compute_null_loss()
        self.typical_loss = min(self.null_loss, self.initial_epsilon * self.objective.epsilon)
        self.floor, self.max_scale, self.exact_fit_loss = self.rounding, math.inf, 0.0
        self.monitor = _ConvergenceMonitor(self._get_scale)
        self.validation_monitor = _ConvergenceMonitor(self._get_scale)
        self.lowest = math.inf  # the lowest objective that a convergence check has found
        self.decrease, self.cooldown = math.inf, 0
        self.before_trial: tuple[float, float] | None = None  # the rate and the objective
        self.best_validated = self.estimate

    def _update_scale(self, coef: Array, loss: float, penalty: float) -> None:
        """Keep a dominant coefficient from loosening the tolerances."""
        self.floor, self.max_scale = self.rounding, math.inf
        if penalty > loss:
            self.max_scale = loss + self.objective.compute_capped_penalty(coef)
        if loss < 1000 * _FLOOR_RATIO * self.typical_loss:  # else the floor is negligible
            effects = coef**2 * self.moments.variance[:-1] / 2
            self.floor += _FLOOR_RATIO * effects[effects > 0].min(initial=self.typical_loss)
            magnitude = compute_dot(np.abs(self.runner.center), np.abs(coef))
            magnitude += math.hypot(self.moments.mean[-1], math.sqrt(self.moments.variance[-1]))
            self.exact_fit_loss = (16 * EPS * magnitude) ** 2

    def _get_scale(self, value: float) -> float:
        """The quantity that tolerances are relative to, at this value of the objective."""
        scale = min(value, self.max_scale) + self.floor
        has_noise = self.exact_fit_loss < self.lowest < math.inf
        return scale if has_noise else scale + _MIN_FLOOR_RATIO * self.typical_loss

    def solve(self, generator: np.random.Generator | None) -> SGDResult:
        options, runner, epochs = self.options, self.runner, range(self.options.max_iter)
        for epoch in tqdm(epochs, "SGD", unit="epoch") if options.verbose else epochs:
            if epoch:
                self._update_huber_threshold()
            loss = runner.run_epoch(self.estimate, generator)
            if not epoch:
                initial_loss = loss
            runner.check_divergence(loss, initial_loss)
            if epoch:
                penalty = self.objective.compute_penalty(self.estimate.coef)
                self.history.append(loss + penalty)
                self._update_scale(self.estimate.coef, loss, penalty)
                self._adapt_rate(self.history[-1])
            self._update_estimate()
            if self._should_stop():
                break
        if options.is_automatic and self.objective.l1:
            scale = runner.compute_preconditioner(runner.center)
            self.estimate = self.objective.prune_coefficients(self.estimate, scale)
        gap = self._check_gap() if options.tol is not None and not self.validation else 0.0
        runner.check_divergence(self._get_loss(), initial_loss)
        self.history.append(self._get_loss() + self.objective.compute_penalty(self.estimate.coef))
        if self.validation:
            self.estimate = self.best_validated
        return SGDResult(
            runner.get_state(self.estimate, self.n_averaged),
            np.array(self.history),
            self._get_loss() > self.null_loss * (1 + 1e-9) + self.rounding,
            gap,
            np.array(self.validation_history) if self.validation else None,
        )

    def _get_loss(self) -> float:
        """The estimate's loss, which the convergence check has usually just computed."""
        if self._loss_cache is None or self._loss_cache[0] is not self.estimate:
            self._loss_cache = self.estimate, self.objective.compute_loss(self.estimate)
        return self._loss_cache[1]

    def _update_estimate(self) -> None:
        count = self.kernel.n_summed
        if self.options.is_automatic:  # earlier epochs improve the average only on a plateau
            self.n_averaged = min(self.n_averaged, count) * (self.decrease < _PLATEAU_DECREASE)
        self.n_averaged += count
        self.estimate = self.runner.update_average(self.estimate, count / max(1, self.n_averaged))
        self.is_verified = False
        if self.options.is_automatic and self.objective.l1:
            self.runner.decay_cumulative_l1(0.5)

    def _update_huber_threshold(self) -> None:
        if self.sample is None:
            return
        epsilon = estimate_huber_threshold(self.sample, self.estimate, self.objective.origin)
        epsilon = max(epsilon, _MIN_EPSILON_RATIO * self.initial_epsilon)
        # It may increase only in the first epochs, so that it cannot oscillate indefinitely.
        max_ratio = 1.1 if len(self.history) < 10 else math.inf
        if epsilon and not 0.9 <= epsilon / (self.objective.epsilon or epsilon / 2) <= max_ratio:
            self.objective.epsilon = epsilon
            self._reset_monitors()

    def _adapt_rate(self, value: float) -> None:
        """Reduce the rate on a plateau, and restore it if the objective does not change."""
        kernel, tol = self.kernel, 1e-5 if self.options.tol is None else self.options.tol
        self.decrease = self.monitor.record_value(value, tol)
        is_improving = self.decrease > tol / 10
        # Clipped steps underweight rows of high leverage, which can cause a poor fit.
        is_improving &= kernel.max_overshoot == 1 or value <= self.null_loss
        self.cooldown -= 1
        if self.cooldown > 0 or not self.options.is_automatic:
            return
        if self.before_trial:
            (rate, previous), self.before_trial = self.before_trial, None
            if abs(previous - value) < tol / 5 * self._get_scale(value):
                kernel.rate, self.cooldown = rate, len(self.history) // 4
                return
        if not is_improving and kernel.rate > self.min_rate:
            self.cooldown = 2  # the next value still results from the old rate
            if abs(self.decrease) > tol / 1000:  # else the old rate is not worth restoring
                self.before_trial = kernel.rate, value
            kernel.rate /= max(2, kernel.max_overshoot**0.75)

    def _should_stop(self) -> bool:
        options, monitor = self.options, self.monitor
        if self.validation:
            monitor = self.validation_monitor
            loss = replace(self.objective, data=self.validation).compute_loss(self.estimate)
            self.validation_history.append(loss)
            self.best_validated = self.estimate if loss < monitor.best else self.best_validated
            monitor.record_value(loss, options.tol or 0.0)
        if options.tol is None or monitor.stall_count < options.n_iter_no_change:
            return False
        monitor.stall_count = 0
        if options.schedule == "adaptive" and self.kernel.rate > self.min_rate:
            self.kernel.rate /= 5
            return False
        if self.validation or not options.is_automatic:
            return True
        if self._compute_relative_gap(monitor.last) <= _MAX_GAP_RATIO * options.tol:
            return not self._check_gap()
        half = len(self.history) // 2
        decrease = min(self.history[:half], default=math.inf) - min(self.history[half:])
        is_slow = decrease * _STALL_EPOCH_COUNT < monitor.last - self.lowest
        return half >= _STALL_EPOCH_COUNT and is_slow

    def _compute_relative_gap(self, value: float) -> float:
        return (value - self.lowest) / self._get_scale(value) if value > self.lowest else 0.0

    @cached_property
    def _exact_minimum(self) -> float | None:
        return self.objective.compute_minimum()

    def _check_gap(self) -> float:
        """The estimate's relative gap to the minimum, or 0 if that is within the tolerance."""
        if self.is_verified:
            return 0.0
        max_gap = _MAX_GAP_RATIO * (self.options.tol or 0.0)
        if (lowest := self._exact_minimum) is not None:
            value = self._get_loss() + self.objective.compute_penalty(self.estimate.coef)
        else:
            scale = self.runner.compute_preconditioner(self.runner.center)
            tol = max_gap * self._get_scale(min(self.monitor.best, self.null_loss))
            value, lowest = self.objective.bound_minimum(self.estimate, scale, tol)
        self.lowest = min(self.lowest, lowest)
        gap = self._compute_relative_gap(value)
        self.is_verified = gap <= max_gap
        return 0.0 if self.is_verified else gap


def solve_sgd(
    data: Dataset,
    options: SGDOptions,
    start: SGDState,
    validation: Dataset | None,
    generator: np.random.Generator | None,
) -> SGDResult:
    """With ``validation`` rows, stop early by their loss. ``generator`` shuffles the epochs."""
    with np.errstate(over="ignore", invalid="ignore"):  # divergence is reported as an error
        return _SGDSolver(data, options, start, validation).solve(generator)


def run_online_epoch(
    data: Dataset,
    options: SGDOptions,
    previous: SGDState | None,
    generator: np.random.Generator | None,
) -> SGDResult:
    start = (
        _merge_rows(data, options, previous) if previous else create_initial_state(data, options)
    )
    runner = EpochRunner(data, options, start)
    kernel, margin = runner.kernel, 1 + _SMALL_SAMPLE_SIZE / data.n_rows
    if options.is_automatic:  # a slow decay removes the bias of a constant rate
        kernel.rate /= (1 + kernel.rate * start.n_steps / 1000) ** (1 / 3)
        runner.decay_cumulative_l1(start.n_steps / (start.n_steps + runner.steps_per_epoch))
    with np.errstate(over="ignore", invalid="ignore"):
        runner.run_epoch(start.estimate, generator)
        n_averaged = start.n_averaged + kernel.n_summed
        # The automatic average weights each step by its number squared, to discount early steps.
        retained = (start.n_averaged / max(1, n_averaged)) ** (3 if options.is_automatic else 1)
        estimate = runner.update_average(start.estimate, 1 - retained)
        loss = runner.objective.compute_loss(estimate)
        null_loss = runner.compute_null_loss(is_online=True)
        runner.check_divergence(loss, null_loss, margin)
    # A small batch can favor the mean by chance.
    baseline = max(null_loss, start.moments.variance[-1] / 2) if previous else null_loss
    is_worse = start.moments.n_samples >= _SMALL_SAMPLE_SIZE and loss > baseline * margin > 0
    history = np.array([loss + runner.objective.compute_penalty(estimate.coef)])
    return SGDResult(runner.get_state(estimate, n_averaged), history, bool(is_worse))


def _merge_rows(data: Dataset, options: SGDOptions, previous: SGDState) -> SGDState:
    """The previous state, with its moments and Huber threshold updated for new rows."""
    moments, epsilon = previous.moments + RunningMoments.from_data(data), options.epsilon
    if epsilon is None:
        epsilon = estimate_huber_threshold(take_sample(data), previous.estimate, moments.mean[:-1])
        if 0 < previous.epsilon < np.inf:  # smoothing limits the effect of a small batch's outliers
            fraction = data.n_rows / (data.n_rows + min(previous.moments.n_samples, 100))
            epsilon = previous.epsilon * max(epsilon / previous.epsilon, 0.01) ** fraction
    return replace(previous, moments=moments, epsilon=epsilon)
