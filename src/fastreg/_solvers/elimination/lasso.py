"""The lasso and elastic net on ``LevelMoments``, by a semismooth Newton method.

Given the other coefficients, each level's is a soft threshold of its mean residual. What remains is
a piecewise quadratic function of those few. Coordinate descent on all of them stalls where most
levels are active, because they then nearly span the intercept.
"""

import numpy as np
from scipy.optimize import brentq

from fastreg._moments.levels import LevelMoments
from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import Array

_MAX_ITER = 200
_TOLERANCE = 1e-12  # of a gradient, relative to the size of its terms
_DAMPING = 1e-10  # of a unit Hessian, which is singular where every level is active


class LevelLassoSolver:
    """For one target. ``x`` is the other coefficients and the intercept, on unit columns."""

    def __init__(
        self, moments: LevelMoments, target: int, fit_intercept: bool, positive: bool
    ) -> None:
        self.span, k = moments.level_columns, moments.other_count
        self.others, self.weights = moments.other_columns[:k], moments.level_weights
        center = (moments.offset if fit_intercept else -moments.origin)[moments.other_columns]
        means = moments.level_means - center
        constant = np.full((len(means), 1), float(fit_intercept))
        within, between = np.pad(moments.within[:, :k], ((0, 0), (0, 1))), means[:, :k]
        between = np.hstack([between, constant])
        norms = np.sqrt(np.square(within).sum(axis=0) + self.weights @ np.square(between))
        self.scales = np.divide(1, norms, out=np.zeros(k + 1), where=norms > 0)
        self.within, self.between = within * self.scales, np.asfortranarray(between * self.scales)
        self.y_within, self.y_between = moments.within[:, k + target], means[:, k + target].copy()
        self.y_norm = np.sqrt(np.square(self.y_within).sum() + self.weights @ self.y_between**2)
        self.is_positive = np.append(np.full(k, positive), False)
        self.positive, self.x = positive, np.zeros(k + 1)

    def solve(self, l1: Array, l2: Array, is_varying: Array) -> tuple[Array, int] | None:
        """The coefficients for each column's penalties, and the iterations. None on a failure."""
        self.level_l1 = np.append(np.where(is_varying, l1, np.inf)[self.span], np.inf)
        totals = self.weights + np.append(l2[self.span], 0)
        self.inverse_totals = np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
        self.l1 = np.append(l1[self.others], 0) * self.scales
        self.l2 = np.append(l2[self.others], 0) * self.scales**2
        is_free = np.append(is_varying[self.others], True) & (self.scales > 0)
        for n_iter in range(1, _MAX_ITER + 1):
            raise_if_cancelled()
            x, (gradient, level_coef) = self.x, self._compute_gradient(self.x)
            signs = np.where(self.is_positive, 1, np.sign(np.where(x, x, -gradient)))
            gradient += self.l1 * signs
            tolerance = _TOLERANCE * (self.y_norm + np.abs(x).sum())
            is_active = is_free & ((x != 0) | (signs * gradient < -tolerance))
            if np.abs(gradient[is_active]).max(initial=0) <= tolerance:
                coef = (x * self.scales)[:-1]
                return np.insert(coef, self.span.start, level_coef[:-1]), n_iter
            signs[(self.l1 == 0) & ~self.is_positive] = 0  # these may change sign freely
            step = self._compute_step(gradient, level_coef, signs, is_active)
            self._search_line(step, signs, tolerance * np.abs(step).sum())
        return None

    def _compute_gradient(self, x: Array) -> tuple[Array, Array]:
        """That of the smooth terms in x, and the levels' best coefficients."""
        sums = self.weights * (self.y_between - self.between @ x)
        lower = -np.inf if self.positive else -self.level_l1
        coef = (sums - np.clip(sums, lower, self.level_l1)) * self.inverse_totals
        gradient = (self.within @ x - self.y_within) @ self.within + self.l2 * x
        return gradient - (sums - self.weights * coef) @ self.between, coef

    def _compute_step(
        self, gradient: Array, level_coef: Array, signs: Array, is_active: Array
    ) -> Array:
        """Newton's step, without the entering coefficients that would get the wrong sign."""
        weights = self.weights * (1 - (level_coef != 0) * self.weights * self.inverse_totals)
        hessian = (self.between.T * weights) @ self.between + self.within.T @ self.within
        hessian += np.diag(self.l2 + _DAMPING)
        while True:
            step = np.zeros(len(gradient))
            step[is_active] = -np.linalg.solve(
                hessian[is_active][:, is_active], gradient[is_active]
            )
            if not (is_wrong := (self.x == 0) & (signs * step < 0)).any():
                return step
            is_active = is_active & ~is_wrong

    def _search_line(self, step: Array, signs: Array, tolerance: float) -> None:
        """Move ``x`` to the minimum along ``step``, or until a coefficient reaches zero."""
        limits = np.divide(-self.x, step, out=np.full(len(step), np.inf), where=signs * step < 0)

        def compute_slope(length: float) -> float:
            return (self._compute_gradient(self.x + length * step)[0] + self.l1 * signs) @ step

        length = min(1.0, limits.min())
        if compute_slope(length) > tolerance and compute_slope(0) < 0:
            length = brentq(compute_slope, 0, length, xtol=1e-300, rtol=1e-3, disp=False)
        self.x = np.where(limits <= length, 0, self.x + length * step)
