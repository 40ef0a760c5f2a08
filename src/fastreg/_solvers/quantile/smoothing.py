"""Newton's method on a smoothed check loss, which finds the band of rows near the exact fit.

The loss is quadratic where |residual| < bandwidth·scale. A row's scale is the square root of its
leverage, so that the rows of rare levels are in the band. Where the density of y varies widely,
the standard errors of the fitted values replace those scales.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fastreg._kernels.cholesky import solve_factored
from fastreg._kernels.quantile import compute_smoothed_duals
from fastreg._moments.triangular import factor_gram
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import READ_COST, call_lapack, parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.quantile.problem import (
    Problem,
    Solution,
    estimate_quantile,
    get_sample_stride,
)

_MAX_STEPS = 11
_MAX_LINE_SEARCH_STEPS = 12
_MAX_SLOPE_RATIO = 0.5
_MAX_ERROR = 0.5  # of any fitted value, relative to its row's share of the bandwidth
_DAMPING = 0.01  # of the Hessian that a constant density would give
_MIN_DENSITY_RATIO = 0.08  # to the mean density: below it, the scales are computed again
_MAX_RESCALINGS = 3
_STEPS_PER_RESCALING = 3


@dataclass
class _SmoothedLoss:
    problem: Problem
    scales: Array
    bandwidth: float

    def evaluate(self, coef: Array, residuals: Array) -> Solution:
        duals, quantile = np.empty(len(residuals)), self.problem.quantile
        kernel = partial(
            compute_smoothed_duals, residuals, self.scales, self.bandwidth, quantile, duals
        )
        parallel_ranges(kernel, len(duals), 3 * READ_COST)
        return Solution(coef, residuals, duals)

    def compute_hessians(self, band: Array) -> tuple[Array, Array]:
        """The Hessian, and the one that its mean density would give if that were constant."""
        coordinates = self.problem.coordinates
        hessian = self.problem.compute_gram(0.5 / self.bandwidth / self.scales[band], band)
        density = np.einsum("ij,ij", hessian, coordinates.inverse_gram) / len(hessian)
        return hessian, density * coordinates.gram

    def search_line(
        self, start: Solution, step: Array, changes: Array, descent: float
    ) -> tuple[Solution, float, float] | None:
        """An iterate where the slope is small, its step length, and its slope over the first."""
        low, high, length = 0.0, np.inf, 1.0
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            residuals = start.residuals - (changes if length == 1 else length * changes)
            iterate = self.evaluate(start.coef + length * step, residuals)
            scores = self.problem.apply_weights(iterate.duals)
            ratio = (np.einsum("i,i", scores, changes) + self.problem.linear @ step) / descent
            if abs(ratio) <= _MAX_SLOPE_RATIO:
                return iterate, length, abs(ratio)
            low, high = (length, high) if ratio > 0 else (low, length)
            if high == np.inf:
                length *= 3
            else:
                length = (low * high) ** 0.5 if low else length / max(2.5, 1 - ratio)
        return None


def minimize_smoothed_loss(
    problem: Problem, scales: Array, coef: Array, residuals: Array, band_size: int
) -> tuple[Solution, Array] | None:
    """An iterate whose rows with interior duals are the band, and the scales that define it.

    None if most rows are in the band, or if a restricted problem does not converge.
    """
    n, q = problem.shape
    stride, rescalings_left = get_sample_stride(n), 0 if problem.is_restricted else _MAX_RESCALINGS
    for step_index in range(_MAX_STEPS):
        distances = np.abs(residuals[::stride]) / scales[::stride]
        # The lower bound keeps ties at zero from shrinking the bandwidth at every step.
        bandwidth = max(
            estimate_quantile(distances, band_size / n),
            estimate_quantile(distances, 0.75) * band_size / n / 4,
        )
        if not bandwidth:
            return None
        loss = _SmoothedLoss(problem, scales, bandwidth)
        iterate = loss.evaluate(coef, residuals)
        band = problem.find_interior_duals(iterate.duals)
        if 2 * len(band) > n:
            return None
        hessian, uniform_hessian = loss.compute_hessians(band)
        factor, rcond = factor_gram(hessian + _DAMPING * uniform_hessian)
        if not rcond:
            return None
        gradient = problem.sum_scores(iterate.duals)
        step = solve_factored(factor, gradient[:, None])[:, 0]
        if not (descent := step @ gradient) > 0:
            return iterate, scales
        changes = problem.dot(step)
        if (result := loss.search_line(iterate, step, changes, descent)) is None:
            break
        iterate, length, slope_ratio = result
        coef, residuals = iterate.coef, iterate.residuals
        changes /= scales
        largest_change = length * max(changes.max(), -changes.min()) / bandwidth
        hessian_error = slope_ratio + abs(1 - length) + 2 * (q / len(band)) ** 0.5
        is_converged = largest_change * min(hessian_error, 1) < _MAX_ERROR
        is_near = is_converged or step_index % _STEPS_PER_RESCALING == _STEPS_PER_RESCALING - 1
        if (
            is_near
            and rescalings_left
            and not factor_gram(hessian - _MIN_DENSITY_RATIO * uniform_hessian)[1]
        ):
            scales, rescalings_left = _compute_standard_errors(problem, factor), rescalings_left - 1
        elif is_converged:
            return iterate, scales
    return None if problem.is_restricted else (iterate, scales)


def _compute_standard_errors(problem: Problem, hessian_factor: Array) -> Array:
    """Each fitted value's, up to a constant. They are larger where y is more dispersed."""
    r_factor = problem.coordinates.r_factor
    matrix = call_lapack(len(r_factor) ** 3, lambda: solve_factored(hessian_factor, r_factor.T))
    matrix /= np.abs(matmul(r_factor, matrix)).max()
    return problem.compute_scales(problem.compute_squared_norms(matrix))
