"""The objective of stochastic gradient descent, and an estimate's distance from its minimum."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import Bounds, minimize

from fastreg._io.dataset import Dataset
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.columns import compute_column_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import single_threaded_blas
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import MAX_SGD_REFERENCE_COLUMNS
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions
from fastreg._solvers.sgd.state import Coefficients, compute_dot

_MAX_SAMPLE_SIZE = 5000
_MAX_LBFGS_EVALUATIONS = 30
_MAX_CONDITION = 1e5  # of the scaled Gram matrix, up to which a small gradient implies a small gap
_MAX_PENALTY_RATIO = 100  # of one coefficient's penalty to the median
_MAX_IRLS_STEPS = 50
_NORMAL_MAD = 0.6745  # the median of |residual| / σ
_HUBER_SIGMAS = 1.345  # 95% efficient when the errors are normal


def take_sample(data: Dataset) -> Dataset:
    """A subsample for repeated reads. It is random, because the rows may be periodic."""
    if data.n_rows <= _MAX_SAMPLE_SIZE:
        return data
    return data.take(np.sort(np.random.default_rng(0).choice(data.n_rows, _MAX_SAMPLE_SIZE, False)))


def compute_residuals(data: Dataset, estimate: Coefficients, origin: Array) -> Array:
    """``origin`` is a point near the rows, which prevents cancellation in the products."""
    fitted = data.X.dot(estimate.coef[:, None], origin, np.array([estimate.predict_at(origin)]))
    return np.subtract(data.y[:, 0], fitted[:, 0], out=fitted[:, 0])


def estimate_huber_threshold(sample: Dataset, estimate: Coefficients, origin: Array) -> float:
    """From the median absolute residual. 0 if all residuals are 0."""
    sizes = np.abs(compute_residuals(sample, estimate, origin))
    return _HUBER_SIGMAS * float(np.median(sizes) or sizes.mean()) / _NORMAL_MAD


@dataclass
class HuberObjective:
    """Σ w·huber(residual) / Σ w + penalty. An infinite ``epsilon`` gives the loss residual²/2."""

    data: Dataset
    origin: Array
    penalty: ElasticNetPenalty
    epsilon: float
    fit_intercept: bool

    def __post_init__(self) -> None:
        self.l1 = self.penalty.strength * self.penalty.l1_ratio
        self.l2 = self.penalty.strength * (1 - self.penalty.l1_ratio)

    def compute_penalty(self, coef: Array) -> float:
        """``penalty.compute_value`` without its per-column weights, which slow a short epoch."""
        l1_term = self.l1 * float(np.abs(coef).sum()) if self.l1 else 0.0
        return l1_term + (self.l2 * compute_dot(coef, coef) / 2 if self.l2 else 0.0)

    def compute_capped_penalty(self, coef: Array) -> float:
        """The penalty with each term capped, so that no coefficient dominates it."""
        sizes = np.abs(coef[coef != 0])
        terms = self.l1 * sizes + self.l2 * sizes**2 / 2
        cap = _MAX_PENALTY_RATIO * np.quantile(terms, 0.5, method="lower")
        return float(np.minimum(terms, cap).sum())

    def compute_loss(self, estimate: Coefficients) -> float:
        return self.evaluate_residuals(compute_residuals(self.data, estimate, self.origin))[0]

    def compute_value(self, estimate: Coefficients) -> float:
        return self.compute_loss(estimate) + self.compute_penalty(estimate.coef)

    def evaluate_residuals(self, residuals: Array) -> tuple[float, Array]:
        """The mean loss, and the negative gradient of Σ w·loss in the fitted values."""
        is_squared, weights = self.epsilon == np.inf, self.data.weights
        clipped = residuals if is_squared else residuals.clip(-self.epsilon, self.epsilon)
        weighted = clipped if weights is None else clipped * weights
        total = compute_dot(weighted, residuals)
        total -= (total if is_squared else compute_dot(weighted, clipped)) / 2
        return total / self.data.total_weight, weighted

    def compute_value_gradient(self, estimate: Coefficients) -> tuple[float, Array]:
        """The gradient omits the L1 penalty. Its last entry is for the prediction at the origin."""
        data = self.data
        loss, weighted = self.evaluate_residuals(compute_residuals(data, estimate, self.origin))
        sums = np.append(data.X.transposed_dot(weighted[:, None], self.origin), weighted.sum())
        gradient = np.append(self.l2 * estimate.coef, 0.0) - sums / data.total_weight
        return loss + self.compute_penalty(estimate.coef), gradient

    def prune_coefficients(self, estimate: Coefficients, scale: Array) -> Coefficients:
        """Zero the coefficients that a proximal step would, if that lowers the objective."""
        value, gradient = self.compute_value_gradient(estimate)
        is_inactive = np.abs(estimate.coef - scale * gradient[:-1]) <= scale * self.l1
        coef = np.where(is_inactive, 0.0, estimate.coef)
        pruned = Coefficients.from_point(self.origin, estimate.predict_at(self.origin), coef)
        return pruned if self.compute_value(pruned) <= value else estimate

    def reduce_by_irls(self, estimate: Coefficients) -> Coefficients:
        """Take diagonal reweighted least-squares steps while each lowers the objective by 10%.

        A clipped gradient moves a coefficient by about ``epsilon`` per step, so SGD cannot reach a
        far larger effect that is confined to a few rows. These steps have no such bound.
        """
        data, value = self.data, self.compute_value(estimate)
        for _ in range(_MAX_IRLS_STEPS):
            residuals = compute_residuals(data, estimate, self.origin)
            weights = self.epsilon / np.maximum(np.abs(residuals), self.epsilon)
            weights *= 1.0 if data.weights is None else data.weights
            columns = compute_column_moments(replace(data, y=residuals[:, None], weights=weights))
            center = columns.mean * self.fit_intercept
            offset, y_mean = columns.mean - center, columns.y_mean[0]
            squares = columns.variance + offset**2
            squares[squares <= (2 * EPS * center) ** 2] = np.inf
            coef = estimate.coef + (columns.covariance[:, 0] + offset * y_mean) / squares
            prediction = estimate.predict_at(center) + y_mean * self.fit_intercept
            trial = Coefficients.from_point(center, prediction, coef)
            if not (trial_value := self.compute_value(trial)) < 0.9 * value:
                break
            estimate, value = trial, trial_value
        return estimate

    def compute_minimum(self) -> float | None:
        """The exact minimum, where a direct solution costs less than ``bound_minimum``."""
        n, p = self.data.X.shape
        if self.l1 or self.epsilon != np.inf or p > min(n, MAX_SGD_REFERENCE_COLUMNS):
            return None
        penalty = ElasticNetPenalty(self.l2 * self.data.total_weight)
        exact = solve_quadratic(
            accumulate_moments(self.data), penalty, SolverOptions(self.fit_intercept)
        )
        return self.compute_value(Coefficients(exact.coef[:, 0], float(exact.intercept[0])))

    def bound_minimum(
        self, estimate: Coefficients, scale: Array, tol: float
    ) -> tuple[float, float]:
        """The objective at ``estimate``, and the lowest value that a short L-BFGS-B run finds.

        A small decrease per epoch does not imply a small gap: SGD is slow on correlated columns,
        and a quasi-Newton method detects that. It stops once the gradient bounds the gap by
        ``tol``. ``scale`` is the reciprocal of each column's variance.
        """
        units = np.sqrt(np.append(scale, float(self.fit_intercept)))
        start = np.append(estimate.coef, estimate.predict_at(self.origin))

        def evaluate(point: Array) -> tuple[float, Array]:
            trial = Coefficients.from_point(self.origin, point[-1], point[:-1])
            return self.compute_value_gradient(trial)

        value, gradient = evaluate(start)
        # The L1 penalty is linear within an orthant, so the search stays in the one of descent.
        signs = np.append(np.sign(np.where(start, start, -gradient))[:-1], 0.0) * bool(self.l1)
        gradient = (gradient + self.l1 * signs) * units
        projected = gradient[(start != 0) | (gradient * signs <= 0)]
        norm = np.sqrt(compute_dot(projected, projected))
        if norm**2 * _MAX_CONDITION <= tol or not np.isfinite(norm):
            return value, value
        lowest = value

        # In these variables the first step, of length 1, is a full gradient step.
        def evaluate_scaled(step: Array) -> tuple[float, Array]:
            nonlocal lowest
            if not step.any():
                return 0.0, gradient / norm
            trial_value, trial_gradient = evaluate(start + norm * units * step)
            lowest = min(lowest, trial_value)
            trial_gradient = (trial_gradient + self.l1 * signs) * units
            return (trial_value - value) / norm**2, trial_gradient / norm

        zero = -start / np.where(units, norm * units, np.inf)
        bounds = Bounds(np.where(signs > 0, zero, -np.inf), np.where(signs < 0, zero, np.inf))
        gtol = np.sqrt(tol / _MAX_CONDITION / len(start)) / norm
        options: dict[str, Any] = {"maxfun": _MAX_LBFGS_EVALUATIONS, "gtol": gtol, "ftol": 0}
        with single_threaded_blas:
            minimize(
                evaluate_scaled,
                np.zeros(len(start)),
                jac=True,
                method="L-BFGS-B",
                bounds=bounds if self.l1 else None,
                options=options,
            )
        return value, lowest
