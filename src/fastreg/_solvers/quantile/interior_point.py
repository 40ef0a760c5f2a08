"""The Frisch-Newton interior-point method, with Mehrotra's predictor and corrector."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from fastreg._kernels.cholesky import solve_factored
from fastreg._moments.triangular import factor_gram, invert_triangular
from fastreg._runtime.types import Array
from fastreg._solvers.quantile.problem import Problem, Solution, estimate_quantile
from fastreg._solvers.quantile.simplex import solve_simplex
from fastreg._solvers.quantile.working_set import solve_on_working_set

_MAX_ITERATIONS = 100
_STEP_FRACTION = 0.9995  # of the distance to the boundary
_MAX_INFEASIBILITY = 1e-7  # relative to the start's
_MAX_BARRIER_GROWTH = 1e6
_BOUND_RTOL = 1e-3  # a dual this close to its bound is rounded to it
_MIN_WEIGHT = 1e-4  # relative to the mean, in the barrier
_RIDGES = (1e-13, 1e-9, 1e-5)  # relative to the diagonal, tried in turn


@dataclass
class _Iterate:
    """``slacks`` has each dual's distance from its lower bound, and from its upper bound.

    ``parts`` has the negative and the positive part of each residual. On the central path, each
    product of a slack and its part is the barrier parameter times its entry of ``balance``. That is
    (1 − quantile, quantile) over the row's weight, so the path starts from feasible duals of zero.
    """

    coef: Array
    slacks: Array
    parts: Array
    balance: Array

    @classmethod
    def create_centered(
        cls, problem: Problem, coef: Array, residuals: Array, barrier: float
    ) -> _Iterate:
        fraction, scales = (
            problem.negative_fraction,
            1 / np.maximum(problem.weights / problem.weights.mean(), _MIN_WEIGHT),
        )
        fractions, ratios = np.array([[1 - fraction], [fraction]]), residuals / (barrier * scales)
        root = np.hypot(ratios + (1 - 2 * fraction), 2 * (fraction * (1 - fraction)) ** 0.5)
        slacks = fractions * (2 / (1 + np.abs(ratios) + root))
        slacks = np.where([residuals < 0, residuals >= 0], slacks, 1 - slacks[::-1])
        balance = fractions * scales
        return cls(coef, slacks, barrier * balance / slacks, balance)

    @property
    def residuals(self) -> Array:
        return self.parts[1] - self.parts[0]


def solve_interior_point(problem: Problem, coef: Array, residuals: Array) -> Solution | None:
    """An optimal vertex, or None if a restricted problem diverges."""
    start = _follow_central_path(problem, coef, residuals)
    if start is None:
        if problem.is_restricted:
            return None
        start = Solution(coef, residuals, problem.quantile - (residuals < 0))
    return _cross_over(problem, start)


def _follow_central_path(problem: Problem, coef: Array, residuals: Array) -> Solution | None:
    """Iterate until hardly more rows are undecided than a vertex fits. None if that diverges."""
    q, quantile, total_weight = problem.shape[1], problem.quantile, problem.weights.sum()
    barrier = _estimate_spread(problem, coef, residuals)
    iterate = _Iterate.create_centered(problem, coef, residuals, barrier)
    infeasibility = 1.0
    max_barrier, margin = _MAX_BARRIER_GROWTH * barrier, _BOUND_RTOL * min(quantile, 1 - quantile)
    for _ in range(_MAX_ITERATIONS):
        length, barrier = _take_step(problem, iterate, total_weight)
        if not barrier < max_barrier:
            return None
        infeasibility *= 1 - length
        if infeasibility < _MAX_INFEASIBILITY:
            interior = np.flatnonzero((iterate.slacks > margin).all(axis=0))
            tolerances = 1e3 * problem.compute_tolerances(iterate.coef, interior)
            if (np.abs(iterate.residuals[interior]) > tolerances).sum() <= q + 3 + q // 20:
                break
    if infeasibility >= _MAX_INFEASIBILITY and problem.is_restricted:
        return None
    duals = iterate.slacks[0] + (quantile - 1)
    duals[iterate.slacks[0] <= margin] = quantile - 1
    duals[iterate.slacks[1] <= margin] = quantile
    return Solution(iterate.coef, problem.compute_residuals(iterate.coef), duals)


def _estimate_spread(problem: Problem, coef: Array, residuals: Array) -> float:
    """A positive size of the residuals that ignores both outliers and ties at zero."""
    distances = np.abs(residuals)
    distances = distances[distances > problem.compute_tolerances(coef)]
    return estimate_quantile(distances, 0.9) if distances.size else problem.coordinates.y_magnitude


def _factor_gram(problem: Problem, factors: Array) -> Array:
    """The Cholesky factor of Σ w·factor·z·zᵀ, which a tie or a restriction can make singular."""
    gram = problem.compute_gram(factors)
    diagonal, reference = gram.diagonal(), problem.coordinates.gram.diagonal()
    diagonal = np.where(diagonal > 0, diagonal, reference * (diagonal / reference).max())
    for ridge in _RIDGES:
        factor, rcond = factor_gram(gram, ridge * diagonal)
        if rcond:
            return factor
    return np.diag(np.sqrt(diagonal)).T


def _take_step(problem: Problem, iterate: _Iterate, total_weight: float) -> tuple[float, float]:
    """Update the iterate. Returns the duals' step length, and the barrier parameter before it."""
    slacks, parts, signs = iterate.slacks, iterate.parts, np.array([[1.0], [-1.0]])
    ratios, residuals = parts / slacks, iterate.residuals
    factors, duals = 1 / (ratios[0] + ratios[1]), slacks[0] + (problem.quantile - 1)
    factor = _factor_gram(problem, factors)

    def compute_direction(targets: Array, centers: Array | float) -> tuple[Array, Array, Array]:
        """Toward slack·part = slack·center. ``targets`` is residuals + centers[0] − centers[1]."""
        gradient = problem.sum_scores(factors * targets + duals)
        step = solve_factored(factor, gradient[:, None])[:, 0]
        slack_steps = factors * (targets - problem.dot(step)) * signs
        return step, slack_steps, centers - parts - ratios * slack_steps

    def compute_barrier(products: Array) -> float:
        return float(problem.apply_weights(products).sum() / total_weight)

    barrier = compute_barrier(slacks * parts)
    _, slack_steps, part_steps = compute_direction(residuals, 0.0)
    predicted = slacks + _find_step_length(slacks, slack_steps) * slack_steps
    predicted *= parts + _find_step_length(parts, part_steps) * part_steps
    target = barrier * min(compute_barrier(predicted) / barrier, 1) ** 3
    centers = (target * iterate.balance - slack_steps * part_steps) / slacks
    step, slack_steps, part_steps = compute_direction(residuals + centers[0] - centers[1], centers)
    dual_length = _find_step_length(slacks, slack_steps)
    length = _find_step_length(parts, part_steps)
    slacks += dual_length * slack_steps
    parts += length * part_steps
    iterate.coef = iterate.coef + length * step
    return dual_length, barrier


def _find_step_length(values: Array, steps: Array) -> float:
    """The length, up to 1, that keeps the values positive."""
    return _STEP_FRACTION / max(-float((steps / values).min()), _STEP_FRACTION)


def _cross_over(problem: Problem, start: Solution) -> Solution:
    """Move to a vertex by the simplex method, on enough rows near the fit to have full rank."""
    n, q = problem.shape

    @cache
    def compute_distances() -> Array:
        """A random order that favors rows by their leverage among those near the fit."""
        spread = _estimate_spread(problem, start.coef, start.residuals)
        factors = (1e-3 + np.minimum(np.abs(start.residuals) / spread, 1e3)) ** -2
        inverse = invert_triangular(_factor_gram(problem, factors))
        leverages = problem.apply_weights(factors) * problem.compute_squared_norms(inverse)
        return np.random.default_rng(0).random(n) / np.maximum(leverages, 1e-300)

    interior = problem.find_interior_duals(start.duals)
    has_ties = len(interior) > 2 * q + 20
    count = min(int(q * (2 + math.log(q) if has_ties else 2)) + 20, n - 1)
    rows = np.argpartition(compute_distances(), count)[:count]
    rows = np.sort(rows) if has_ties else np.union1d(rows, interior)
    solution = solve_on_working_set(
        problem, start, rows, compute_distances, lambda part, _, x: solve_simplex(part, x)
    )
    return solution or solve_simplex(problem, start)
