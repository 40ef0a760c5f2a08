"""The maximum-likelihood θ of the negative binomial family, in turn with the coefficients.

The two are asymptotically orthogonal, so few rounds are needed. The search is in α = 1 / θ, whose
bound of 0 is the Poisson limit.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource
from fastreg._objective.losses.base import compute_weighted_sum
from fastreg._objective.losses.distributions import tabulate_counts
from fastreg._objective.losses.negative_binomial import NegativeBinomial
from fastreg._runtime.threads import parallel_ranges, raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.newton.passes import LOSS_ROW_WORK, split_range

type Predict = Callable[[Dataset], Array]
"""The linear predictor of each row, with its offset."""

_MAX_ROUNDS = _MAX_STEPS = 100
_FIRST_TOL, _MIN_TOL = 1e-3, 1e-10
_MAX_EXACT_ROUNDS, _STALLED_TOL = 15, 1e-4
_MAX_ALPHA_RATIO = 10.0  # of one step, which must not skip a maximum
_MIN_OVERDISPERSION = 1e-7  # α·μ
_MAX_SECANT_SLOPE = 0.95


def estimate_theta(
    family: NegativeBinomial,
    source: DataSource,
    fit: Callable[[NegativeBinomial, float], Predict],
    tol: float,
) -> tuple[NegativeBinomial, bool]:
    """The family of the last call of ``fit``, with θ's standard error, and whether θ converged.

    ``fit`` fits the coefficients at a fixed θ, to a tolerance. ``family`` has the starting θ.
    """
    fit_tol, previous = max(tol, _FIRST_TOL), None
    for round_number in range(1, _MAX_ROUNDS + 1):
        # After many rounds, θ changes only by the error of the fits, as at a bound of the link.
        theta_tol = fit_tol if round_number <= _MAX_EXACT_ROUNDS else max(fit_tol, _STALLED_TOL)
        updated = update_theta(family, source, fit(family, fit_tol), theta_tol)
        if updated.theta == family.theta and fit_tol == tol:
            return updated, True
        alpha, target = 1 / family.theta, 1 / updated.theta
        if previous and alpha and target and alpha != previous[0]:
            slope = (target - previous[1]) / (alpha - previous[0])
            if slope < _MAX_SECANT_SLOPE:
                extrapolated = alpha + (target - alpha) / (1 - slope)
                updated = family.with_theta(1 / max(extrapolated, target / 2))
        previous, fit_tol = (alpha, target) if fit_tol == tol else None, tol
        family = updated if round_number < _MAX_ROUNDS else family
    return family, False


def update_theta(
    family: NegativeBinomial, source: DataSource, predict: Predict, tol: float
) -> NegativeBinomial:
    """The family with the best θ for these predictors, or with the same θ if that is within tol."""
    likelihood, alpha = _Likelihood(family, source, predict), 1 / family.theta
    if not (target := likelihood.maximize(alpha or 1.0, tol := max(tol, _MIN_TOL))):
        return family.with_theta(math.inf)
    is_close = alpha and abs(target - alpha) <= tol * (alpha + likelihood.alpha_unit)
    return family.with_theta(family.theta if is_close else 1 / target, likelihood.theta_stderr)


class _Likelihood:
    """The log-likelihood as a function of θ, at fixed means.

    Its derivative is Q − P for two positive sums: Q depends only on y, and P on the residuals.
    Q / P is nearly linear in α, so Newton's method on that ratio takes few steps.
    """

    alpha_unit = 1.0
    """The α at which overdispersion becomes large, or 1 if that is smaller."""
    theta_stderr = math.nan

    def __init__(self, family: NegativeBinomial, source: DataSource, predict: Predict) -> None:
        self._family, self._source, self._read = family, source, partial(_Rows, family, predict)
        self._rows = None if source.dataset is None else self._read(source.dataset)

    def _sum_terms(self, theta: float) -> list[float]:
        raise_if_cancelled()
        family, read = self._family.with_theta(theta), self._read
        if self._rows is not None:
            return self._rows.sum_terms(family).tolist()
        return self._source.map_reduce(lambda data: read(data).sum_terms(family)).tolist()

    def maximize(self, alpha: float, tol: float) -> float:
        """The α of the maximum nearest the start, or 0 if the Poisson limit is better."""
        lower, upper = 0.0, math.inf
        for _ in range(_MAX_STEPS):
            gain, p, p_slope, q, q_slope, weight, y_sum = self._sum_terms(1 / alpha)
            self.alpha_unit = weight / max(y_sum, weight)
            if not (p > 0 and q > 0) or alpha < _MIN_OVERDISPERSION * self.alpha_unit:
                return 0.0
            lower, upper = (alpha, upper) if q < p else (lower, alpha)
            slope = (p_slope * q / p - q_slope) / (p * alpha**2)
            step = (1 - q / p) / slope if slope > 0 else math.copysign(math.inf, p - q)
            # After a step this small, the error is about its square.
            if abs(step) <= tol**0.5 * alpha / 10 or upper - lower <= tol * alpha:
                break
            alpha = min(max(alpha + step, alpha / _MAX_ALPHA_RATIO), alpha * _MAX_ALPHA_RATIO)
            if not lower < alpha < upper:
                alpha = math.sqrt(lower * upper)
        if gain < -_MIN_TOL * weight:
            return 0.0
        self.theta_stderr = (p_slope - q_slope) ** -0.5 if p_slope > q_slope else math.nan
        return min(max(alpha + step, lower), upper)


class _Rows:
    """A batch's fitted means, and its table of y."""

    def __init__(self, family: NegativeBinomial, predict: Predict, data: Dataset) -> None:
        self._y, self._weights = data.y[:, 0], data.weights
        self._means = family.link.compute_mean(predict(data))
        self._table = tabulate_counts(self._y, self._weights)
        self._totals = data.total_weight, compute_weighted_sum(*self._table)

    def sum_terms(self, family: NegativeBinomial) -> Array:
        """The gain in log-likelihood over Poisson's; P, dP/dθ, Q and dQ/dθ; Σ w and Σ w·y."""
        sum_range = partial(self._sum_range, family.theta)
        gain, p, p_slope = np.sum(parallel_ranges(sum_range, len(self._y), LOSS_ROW_WORK), axis=0)
        values, weights = self._table
        gaps = [compute_weighted_sum(x, weights) for x in family.compute_saturation_gaps(values)]
        return np.array([gain - gaps[0], p, p_slope, -gaps[1], -gaps[2], *self._totals])

    def _sum_range(self, theta: float, start: int, stop: int) -> Array:
        sums = np.zeros(3)
        for rows in split_range(start, stop):
            shifted = self._y[rows] + theta
            ratio = shifted / (self._means[rows] + theta)
            excess, log_ratio = ratio - 1, np.log(ratio)
            terms = shifted * (log_ratio - excess / ratio), excess - log_ratio, excess**2 / shifted
            weights = None if self._weights is None else self._weights[rows]
            sums += [compute_weighted_sum(x, weights) for x in terms]
        return sums * [1, 1, -1]
