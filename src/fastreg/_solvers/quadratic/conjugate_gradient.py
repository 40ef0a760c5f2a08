"""Least squares and ridge without a Gram matrix: conjugate gradients on the normal equations.

A small gradient does not imply a small error. On unit columns, the error of the coefficients is at
most the gradient's norm over the smallest eigenvalue, so that ratio is the stopping rule. The
penalty bounds the eigenvalue from below; where it is too weak, a solve for known coefficients
estimates it. From a start at zero, dependent columns get the minimum-norm solution.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.optimize import Bounds, minimize

from fastreg._io.dataset import Dataset
from fastreg._moments.columns import compute_column_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import parallel_map, single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.krylov import MIN_RESIDUAL, NormalOperator
from fastreg._solvers.result import SolverOptions, SolverResult

_GRADIENT_TOLERANCE = 1e-10  # of a non-negative fit
_MAX_ITERATIONS = 20_000
_MAX_EXCHANGES = 20
_PROBE_ROUNDS = 4
_MAX_RESTARTS = 5
_MIN_WEIGHT_RATIO = 1e-8  # of the mean weight: the gradient can miss a row of smaller weight
_PROBE_TOLERANCE = 1e-5  # the norm of the error in known coefficients of unit size
_EXACT_FIT = 1e-12  # of y's sum of squares: a smaller RSS would be partly the iteration's error
_MAX_NOISE_REDUCTION = 30  # of the RSS, in error variances, from fitting a few noise directions
_WEAK_PENALTY = 1e-6  # of a column's sum of squares
_NEGLIGIBLE_PENALTY = 1e-9  # rounding in the gradient then hides its effect


@dataclass(kw_only=True)
class _System(NormalOperator):
    """The operator, with its Jacobi preconditioner and what is known of its spectrum."""

    l2: Array = field()
    norms: Array
    """``ColumnScales.divisors``."""
    tol: float
    min_eigenvalue: float = 1.0
    """A bound or an estimate, on unit columns. It is 1 where only the solve can estimate it."""
    is_singular: bool = False

    @property
    def finite_norms(self) -> Array:
        """The norms, with zero for a constant column."""
        return np.where(np.isinf(self.norms), 0, self.norms)


type _Method = Callable[[_System, Array, Array], tuple[Array, float, bool]]
"""From a unit target and its right-hand side: the coefficients, RSS and convergence."""


def solve_conjugate_gradient(
    data: Dataset, penalty: ElasticNetPenalty, options: SolverOptions, budget: int | None = None
) -> SolverResult:
    """The result is ``converged`` only if its error is within ``options.tol``.

    With a ``budget`` of iterations, an ill-conditioned or exact fit is not ``converged`` either.
    """
    solver = _Solver(data, penalty, options, budget)
    with single_threaded_blas:
        return solver.solve(penalty.positive)


class _Solver:
    def __init__(
        self, data: Dataset, penalty: ElasticNetPenalty, options: SolverOptions, budget: int | None
    ) -> None:
        self.data, self.budget, self.centered = data, budget, options.fit_intercept
        self.columns = compute_column_moments(data)
        scales = ColumnScales.from_columns(self.columns, data.X.precision, penalty, self.centered)
        self.rounding, norms = scales.rounding, scales.divisors
        l2 = np.zeros(len(norms)) if scales.l2 is None else scales.l2
        origin = scales.mean if self.centered else None
        max_iter = min(options.max_iter or _MAX_ITERATIONS, budget or math.inf)
        self.system = _System(
            data.X, origin, data.weights, int(max_iter), l2=l2, norms=norms, tol=options.tol
        )
        is_constant = np.isinf(norms)
        self.is_underdetermined = ((l2 == 0) & ~is_constant).sum() > data.n_rows - self.centered
        self.aliased = l2 == 0 if self.is_underdetermined else is_constant
        self.relative_l2 = (l2 / norms**2)[~is_constant]
        self.eigenvalue_bound = float(self.relative_l2.min(initial=1))

    def solve(self, positive: bool) -> SolverResult:
        is_weak = self.eigenvalue_bound < _WEAK_PENALTY
        if positive:
            return self._solve_targets(partial(_solve_non_negative, is_weak=is_weak))
        if not is_weak:
            self.system.min_eigenvalue = self.eigenvalue_bound
        elif self.is_underdetermined:
            self.system.is_singular = True
        else:
            return self._solve_weakly_penalized()
        return self._solve_targets(_solve_with_restarts)

    def _solve_weakly_penalized(self) -> SolverResult:
        """Estimate the smallest eigenvalue and the null space with a probe, and then solve."""
        system, (n, p) = self.system, self.data.X.shape
        # Scaling the columns of a wide design spreads out the eigenvalues of its null space.
        median_l2 = np.median(self.relative_l2) if system.l2.all() else math.inf
        tries_row_space = p > n and median_l2 < _WEAK_PENALTY**0.5
        if tries_row_space and (result := self._solve_targets(_solve_in_row_space)).converged:
            return result

        damped = replace(system, damping=self.rounding**2)
        n_rounds = 1 if self.budget or median_l2 < _NEGLIGIBLE_PENALTY else _PROBE_ROUNDS
        null_vector, is_ill_conditioned = _find_null_component(
            damped, _create_probe(system), n_rounds
        )
        if tries_row_space and null_vector.any():
            return result
        if self.budget and is_ill_conditioned:
            return SolverResult(np.empty(0), np.empty(0), None, "cg", converged=False)
        is_conclusive = damped.remaining_iterations > 0
        if not null_vector.any():
            system.min_eigenvalue = max(damped.min_eigenvalue, self.eigenvalue_bound)
        elif system.l2.all():
            return self._solve_targets(_solve_in_row_space)
        elif is_conclusive:
            n_iter = system.remaining_iterations - damped.remaining_iterations
            is_conclusive = self._record_dependence(null_vector, 2 * n_iter)
        method = partial(_solve_with_restarts, is_ill_conditioned=is_ill_conditioned)
        result = self._solve_targets(method)
        result.converged &= is_conclusive
        return result

    def _record_dependence(self, null_vector: Array, max_iter: int) -> bool:
        """Returns False if a penalty that is too weak to resolve determines the solution."""
        system = self.system
        is_dependent, system.is_singular = _get_support(system, null_vector), True
        self.aliased |= (system.l2 == 0) & is_dependent
        # A dependence that is not exact would be fitted by huge coefficients.
        # An exact one gives a right-hand side of rounding errors, which never converges.
        undamped = replace(system, remaining_iterations=max_iter)
        inexact = null_vector - _find_null_component(undamped, null_vector, _PROBE_ROUNDS - 1)[0]
        system.damping = self.rounding * system.finite_norms * _get_support(system, inexact)
        return not system.l2[is_dependent].any()

    def _solve_targets(self, method: _Method) -> SolverResult:
        columns, is_penalized = self.columns, self.system.l2.any()
        rhs, y_norms = columns.get_rhs(self.centered), np.sqrt(columns.get_y_squares(self.centered))
        coef, rss = np.zeros(rhs.shape), np.zeros(len(y_norms))
        intercept = columns.y_mean * self.centered

        def solve_target(index: int) -> tuple[bool, int]:
            system, converged = replace(self.system), True
            if norm := y_norms[index]:
                target = (self.data.y[:, index] - intercept[index]) / norm
                solution, squares, converged = method(system, target, rhs[:, index] / norm)
                if self.budget and not is_penalized:
                    converged &= squares > _EXACT_FIT
                coef[:, index], rss[index] = norm * solution, norm * norm * squares
            return converged, self.system.remaining_iterations - system.remaining_iterations

        converged, counts = zip(*parallel_map(solve_target, range(len(rss))), strict=True)
        intercept -= self.centered * np.einsum("j,jk", columns.mean, coef)
        result = SolverResult(coef, intercept, None if is_penalized else rss, "cg")
        result.aliased = self.aliased
        result.n_iter, result.converged = max(1, *counts), all(converged)
        return result


def _create_probe(system: _System) -> Array:
    """Random coefficients. Their mean gives them a large component along a set of indicators."""
    return np.random.default_rng(0).normal(1, 1, len(system.norms)) / system.norms


def _find_null_component(system: _System, probe: Array, n_rounds: int) -> tuple[Array, bool]:
    """Solve for the known coefficients ``probe``, then for the remaining error, and so on.

    Returns the error that remains, because its effect on the fitted values is below the damping,
    and whether one round was insufficient. Only dependent columns leave such an error.
    Lowers ``system.min_eigenvalue`` to the smallest that the rounds find.
    """
    error = probe.copy()
    for round_index in range(n_rounds):
        solution, ritz_value = system.solve(system.multiply(error), system.norms, rtol=1e-8)
        error -= solution
        system.min_eigenvalue = min(system.min_eigenvalue, ritz_value)
        if np.linalg.norm(error * system.finite_norms) < _PROBE_TOLERANCE:
            return np.zeros(len(error)), round_index > 0
    return error, True


def _get_support(system: _System, coef: Array) -> Array:
    magnitudes = np.abs(coef) * system.finite_norms
    return magnitudes > max(1e-4 * magnitudes.max(), _PROBE_TOLERANCE / 1000)


def _is_well_conditioned(system: _System, is_active: Array) -> bool:
    """Whether one solve recovers known coefficients of the columns in ``is_active``."""
    active = replace(system, norms=np.where(is_active, system.norms, np.inf))
    probe = _create_probe(active)
    return not _find_null_component(active, probe, 1)[1]


def _solve_with_restarts(
    system: _System, target: Array, rhs: Array, is_ill_conditioned: bool = False
) -> tuple[Array, float, bool]:
    """The coefficients, their RSS, and whether they converged.

    Each restart is from the true residuals. The error is compared with the residuals as well as
    the coefficients, so that one dominant column does not set the tolerance of the others.
    """
    (n, p), norms, eigenvalue = system.design.shape, system.norms, system.min_eigenvalue
    # A uniform penalty keeps the iterates in the span of the rows, a far smaller space.
    is_uniform = p > n and (system.l2 > _WEAK_PENALTY * system.finite_norms**2).all()
    coef, negative_gradient, error = np.zeros(p), rhs, math.inf
    reference = min(1.0, np.linalg.norm(rhs / norms))
    for restart in range(_MAX_RESTARTS):
        atol = system.tol * min(eigenvalue / 10, 1e-5) * reference
        if system.is_singular:  # below this, the iteration would amplify rounding errors
            atol = MIN_RESIDUAL if is_ill_conditioned else max(atol, MIN_RESIDUAL)
        scale = np.sqrt(system.l2) if is_uniform and not restart else norms
        step, ritz_value = system.solve(negative_gradient, scale, atol)
        if scale is norms:
            eigenvalue = min(eigenvalue, ritz_value)
        coef += step
        negative_gradient, rss = system.compute_negative_gradient(coef, target)
        gradient_norm = np.linalg.norm((negative_gradient - system.damping * step) / norms)
        previous_error, error = error, gradient_norm / eigenvalue
        if restart and not system.is_singular and system.remaining_iterations > 0:
            # The bound is loose once the gradient is rounding error. A full step measures it.
            error = min(error, np.linalg.norm(step * system.finite_norms))
        coef_norm = np.linalg.norm(coef * system.finite_norms)
        objective = rss + system.l2.dot(coef * coef)
        reference = min(coef_norm, max(objective**0.5, 1e-6 * coef_norm))
        if error <= system.tol * reference or error > previous_error / 2:
            break
    if np.any(system.damping):
        # Damping may also suppress a real effect, which lowers the RSS more than noise would.
        system.damping = 0.0
        undamped_coef, undamped_rss, converged = _solve_with_restarts(
            system, target, rhs, is_ill_conditioned
        )
        if rss - undamped_rss > _MAX_NOISE_REDUCTION * rss / n:
            return undamped_coef, undamped_rss, converged
    is_orthogonal = np.linalg.norm(rhs / norms) <= MIN_RESIDUAL
    converged = bool(error <= system.tol * coef_norm or is_orthogonal)
    covers_every_row = system.weight_ratio >= _MIN_WEIGHT_RATIO
    if system.weights is not None and not system.l2.any() and rss < _EXACT_FIT:
        coef, rss, covers_every_row = _fit_low_weight_rows(system, target, coef, rss)
    return coef, rss, converged and (covers_every_row or not system.is_singular)


def _solve_in_row_space(system: _System, target: Array, rhs: Array) -> tuple[Array, float, bool]:
    """For dependent columns whose penalty is too weak to show in the gradient.

    On columns scaled to a unit penalty, the iterates stay in the row space, as the solution does.
    """
    scale = np.sqrt(system.l2)
    coef, ritz_value = system.solve(rhs, scale)
    negative_gradient, rss = system.compute_negative_gradient(coef, target)
    gradient_norm = np.linalg.norm(negative_gradient / scale)
    coef_norm = np.linalg.norm(coef * scale)
    # Both are upper bounds on the weighted norm of the error in the predictions.
    prediction_error = min(gradient_norm, math.sqrt(rss + coef_norm**2))
    converged = gradient_norm <= system.tol * ritz_value * coef_norm and (
        prediction_error <= system.tol * system.weight_ratio**0.5
    )
    return coef, rss, bool(converged)


def _fit_low_weight_rows(
    system: _System, target: Array, coef: Array, rss: float
) -> tuple[Array, float, bool]:
    """Correct an exact weighted fit without the weights, which hide the residuals of some rows.

    Returns the coefficients, their weighted RSS, and whether they fit every row.
    """
    unweighted = replace(system, weights=None, remaining_iterations=_MAX_ITERATIONS // 10)
    threshold = system.tol**2 * target.dot(target)
    negative_gradient, squares = unweighted.compute_negative_gradient(coef, target)
    if squares <= 1e-6 * threshold:
        return coef, rss, True
    trial = coef + unweighted.solve(negative_gradient, system.norms, rtol=_GRADIENT_TOLERANCE)[0]
    if unweighted.compute_negative_gradient(trial, target)[1] <= 1e-6 * threshold:
        return trial, system.compute_negative_gradient(trial, target)[1], True
    return coef, rss, squares <= threshold


def _solve_non_negative(
    system: _System, target: Array, rhs: Array, is_weak: bool
) -> tuple[Array, float, bool]:
    """L-BFGS-B finds the positive coefficients, or nearly; conjugate gradients then solve.

    With ``is_weak``, the penalty is too small for the gradient alone to bound the error.
    """
    norms = system.norms

    def compute_loss_and_gradient(scaled: Array) -> tuple[float, Array]:
        coef = scaled / norms
        negative_gradient, rss = system.compute_negative_gradient(coef, target)
        return (rss + system.l2.dot(coef * coef)) / 2, -negative_gradient / norms

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(len(norms)),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, np.inf),
        options={
            "ftol": 0,
            "gtol": _GRADIENT_TOLERANCE,
            "maxiter": system.remaining_iterations // 2 + 1,
        },
    )
    system.remaining_iterations -= result.nit
    coef = result.x / norms
    for _ in range(_MAX_EXCHANGES):
        negative_gradient, rss = system.compute_negative_gradient(coef, target)
        is_active = (coef > 0) | (negative_gradient / norms > _GRADIENT_TOLERANCE)
        if np.abs(negative_gradient / norms)[is_active].max(initial=0) <= _GRADIENT_TOLERANCE:
            if is_weak and system.l2.any():
                return coef, rss, rss > _EXACT_FIT and _is_well_conditioned(system, coef > 0)
            return coef, rss, True
        step, _ = system.solve(
            negative_gradient, np.where(is_active, norms, np.inf), _GRADIENT_TOLERANCE / 10
        )
        coef = (coef + step).clip(0)
    return result.x / norms, system.compute_negative_gradient(result.x / norms, target)[1], False
