"""The fits of one dataset at any quantiles, each of which starts from the nearest earlier one."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import (
    QUANTILE_PILOT_RATIO,
    get_quantile_band_size,
    prefers_quantile_simplex,
)
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.rank import compute_minimum_norm_step
from fastreg._solvers.quantile.interior_point import solve_interior_point
from fastreg._solvers.quantile.problem import (
    Coordinates,
    Problem,
    Solution,
    estimate_quantile,
    get_sample_stride,
    read_regressors,
)
from fastreg._solvers.quantile.simplex import solve_simplex
from fastreg._solvers.quantile.smoothing import minimize_smoothed_loss
from fastreg._solvers.quantile.working_set import solve_on_working_set
from fastreg._solvers.result import SolverResult

_MAX_INFLATION = 1e8  # of a coefficient's variance: beyond it, the columns are whitened first
_MAGNITUDE_SAMPLE_ROWS = 32
_MAX_START_ERROR = 2  # relative to that of a constant
_TIE_BREAK_TILT = 1e-5


class QuantileSolver:
    """``whitening`` maps [x − shift, 1] to orthonormal columns, with the intercept's last.

    ``max_inflation`` is the largest variance inflation factor, and ``start`` has the least-squares
    coefficients of [x − shift, 1] for the independent columns, which ``whitening`` does not zero.
    """

    def __init__(
        self, data: Dataset, shift: Array, whitening: Array, max_inflation: float, start: Array
    ) -> None:
        design, y, (n, q) = data.X, data.y[:, 0], (data.n_rows, whitening.shape[1])
        columns = np.flatnonzero(whitening.any(axis=1))
        has_intercept = bool(whitening[-1].any())
        self._y_center = estimate_quantile(y, 0.5) if has_intercept else 0.0
        y, start = y - self._y_center, start.copy()
        start[-1] -= self._y_center
        self._transform = None
        if max_inflation > _MAX_INFLATION:
            description = f"A whitened copy of {n:,} × {q:,} nearly dependent columns"
            require_memory(n * q, description, "Center the columns, or remove some.")
            design = DenseDesign(design.dot(whitening[:-1], shift, whitening[-1]))
            self._transform, start = whitening, np.linalg.solve(whitening[columns], start[columns])
            shift, columns, whitening = np.zeros(q), np.arange(q), np.eye(q)
        sample = design.take(np.arange(0, n, 1 + n // _MAGNITUDE_SAMPLE_ROWS))
        magnitudes = np.sort(np.abs(read_regressors(sample, shift, columns)), axis=0)
        distances = np.abs(y[:: get_sample_stride(n)])
        distances = distances[distances > 0]
        # With an intercept, the last whitened coefficient is the mean fitted value. The tilt
        # decides between fits that have the same mean.
        tie_break = _TIE_BREAK_TILT * np.cos(np.arange(q))
        tie_break[-1:] = 1
        coordinates = Coordinates(
            shift,
            columns,
            np.asfortranarray(whitening[columns]),
            data.total_weight,
            tie_break,
            magnitudes[len(magnitudes) // 2],
            estimate_quantile(distances, 0.5) if distances.size else np.abs(y).max() or 1.0,
        )
        weights = np.ones(n) if data.weights is None else data.weights
        is_weighted = data.weights is not None
        self.problem = Problem(coordinates, design, y, weights, is_weighted, 0.5, np.zeros(q))
        self._start = start[columns]
        self._intercept_scale = magnitudes[0, -1] if has_intercept else 0.0
        self._coef_by_quantile: dict[float, Array] = {}
        self.converged = True

    def solve(self, quantile: float, neighbor: Solution | None = None) -> Solution:
        """``neighbor`` is a solution at a close quantile."""
        problem = replace(self.problem, quantile=quantile)
        if not problem.shape[1]:
            return Solution(self._start, problem.y, quantile - (problem.y < 0))
        if neighbor is None:
            coef = self._estimate_start(problem)
            residuals = problem.compute_residuals(coef)
        else:
            coef, residuals = neighbor.coef, neighbor.residuals
        scales = None if prefers_quantile_simplex(*problem.shape) else self._scales
        solution = _solve(problem, scales, coef, residuals)
        assert solution is not None
        self._coef_by_quantile[quantile] = solution.coef
        self.converged &= solution.converged
        return solution

    def get_coefficients(self, solution: Solution) -> Array:
        """The coefficients of the data's own [x − shift, 1]."""
        if self._transform is None:
            coef = self.problem.coordinates.expand(solution.coef)
        else:
            coef = self._transform @ solution.coef
        coef[-1] += self._y_center
        return coef

    def compute_loss(self, solution: Solution) -> float:
        scores = self.problem.apply_weights(solution.duals)
        return abs(float(np.einsum("i,i", scores, solution.residuals)))

    @cached_property
    def _variances(self) -> Array:
        """Each row's leverage over its weight."""
        return self.problem.compute_squared_norms(self.problem.coordinates.whitening)

    @cached_property
    def _scales(self) -> Array:
        return self.problem.compute_scales(self._variances)

    @cached_property
    def _pilot(self) -> tuple[Problem, Array]:
        """A sample of the rows in proportion to their leverages, and its scales."""
        problem, count = self.problem, len(self.problem.y) // QUANTILE_PILOT_RATIO
        probabilities = problem.apply_weights(self._variances) * (count / problem.shape[1])
        draws = np.random.default_rng(0).random(len(probabilities), np.float32)
        rows = np.flatnonzero(draws < probabilities)
        weights = problem.weights[rows] / np.minimum(probabilities[rows], 1)
        return replace(problem.take(rows), weights=weights, is_weighted=True), self._scales[rows]

    def _estimate_start(self, problem: Problem) -> Array:
        (n, q), quantile, known = problem.shape, problem.quantile, self._coef_by_quantile
        coef = known[min(known, key=lambda x: abs(x - quantile))] if known else self._start
        if prefers_quantile_simplex(n, q):
            return coef
        sample_size = n // QUANTILE_PILOT_RATIO
        band_size = get_quantile_band_size(sample_size, q, problem.sign_variance)
        sample, scales = self._pilot if band_size else (problem, self._scales)
        sample, y_magnitude = replace(sample, quantile=quantile), problem.coordinates.y_magnitude
        residuals, coef = sample.compute_residuals(coef), coef.copy()
        if estimate_quantile(np.abs(residuals), 0.5) > _MAX_START_ERROR * y_magnitude and not known:
            residuals, coef = sample.y.copy(), np.zeros(q)  # outliers ruined least squares
        if self._intercept_scale:
            offset = estimate_quantile(residuals, quantile)
            coef[-1] += offset / self._intercept_scale
            residuals -= offset
        if band_size:
            pilot = minimize_smoothed_loss(sample, scales, coef, residuals, band_size)
            return coef if pilot is None else pilot[0].coef
        return coef


def compute_null_space_step(coef: Array, least_squares: SolverResult, centered: bool) -> Array:
    """The step among dependent columns to the smallest coefficients, as least squares takes it."""
    assert least_squares.moments is not None
    assert least_squares.null_space is not None
    scales = ColumnScales.from_moments(least_squares.moments, ElasticNetPenalty(), centered)
    is_constant = np.isinf(scales.divisors)
    return compute_minimum_norm_step(coef, least_squares.null_space, is_constant, scales.norms)


def _solve(
    problem: Problem, scales: Array | None, coef: Array, residuals: Array
) -> Solution | None:
    """``scales`` may be None for a small problem. Only a restricted one can give None."""
    n, q = problem.shape
    if scales is None or prefers_quantile_simplex(n, q):
        signs = Solution(coef, residuals, problem.quantile - (residuals < 0))
        vertex = solve_simplex(problem, signs, has_fallback=True)
        if vertex.converged or vertex.ray is not None:
            return vertex
        return solve_interior_point(problem, coef, residuals)
    band_size = get_quantile_band_size(n, q, problem.sign_variance)
    if band_size and (
        result := minimize_smoothed_loss(problem, scales, coef, residuals, band_size)
    ):
        start, scales = result
        coef, residuals = start.coef, start.residuals
        band = problem.find_interior_duals(start.duals)
        solution = band.size and solve_on_working_set(
            problem,
            start,
            band,
            lambda: np.abs(residuals) / scales,
            lambda part, rows, x: _solve(part, scales[rows], x.coef, x.residuals),
        )
        if solution:
            return solution
    return solve_interior_point(problem, coef, residuals)
