"""Batch gradient descent (steepest descent) on  Σ w·(y − intercept − x·b)² / (2·Σ w).

The loss is half of ‖residual‖² + bias², where ``bias`` is the residuals' mean and ``residual`` is
the centered residuals, scaled by √(w / Σ w). An orthogonal transformation of the rows changes
neither, so the R factor of the moments can replace them: a step then costs p² for any row count.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import dgemm

from fastreg._io.dataset import Dataset
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.columns import compute_column_moments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import limit_blas_threads, single_threaded_blas
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import prefers_gram_descent
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult

# Exact line search zigzags between two directions. Under-relaxation breaks that pattern, and
# still lowers the loss at every step.
_RELAXATION = 0.9
_MAX_INFERENCE_TOL = 1e-6  # up to this tol, the direct solution's inference is valid
_RESIDUAL_TOL_RATIO = 100  # the tolerance relative to the residuals, as a multiple of tol
_MIN_TOL = 1e-13  # relative to y: the residuals of an exact fit are only rounding error


@dataclass(slots=True, kw_only=True)
class GradientDescentOptions(SolverOptions):
    tol: float | None  # type: ignore[assignment]
    """None takes ``max_iter`` steps."""
    learning_rate: float | None
    """None selects a line search in centered, scaled columns."""


@dataclass(frozen=True)
class _CenteredSystem:
    """Centered columns and targets, scaled by √(w / Σ w), and the means that were removed."""

    dot: Callable[[Array], Array]
    transposed_dot: Callable[[Array], Array]
    targets: Array
    mean: Array
    variance: Array
    target_mean: Array
    total_weight: float


def solve_gradient_descent(
    source: Dataset | Moments, options: GradientDescentOptions
) -> tuple[SolverResult, bool]:
    """Returns the fit, and whether it is worse than predicting the mean of y."""
    if isinstance(source, Moments):
        return _solve_from_moments(source, options, None)
    if prefers_gram_descent(source.X):
        return _solve_from_moments(accumulate_moments(source), options, source)
    return _solve_from_rows(source, options)


def _solve_from_moments(
    moments: Moments, options: GradientDescentOptions, data: Dataset | None
) -> tuple[SolverResult, bool]:
    """The direct solution gives the rank and the stopping criterion. It affects no step."""
    exact = solve_quadratic(
        moments, ElasticNetPenalty(), SolverOptions(options.fit_intercept), data
    )
    moments = exact.moments or moments
    p, total_weight = moments.n_columns, moments.total_weight
    r_factor = np.asfortranarray(moments.triangle / np.sqrt(total_weight))
    columns, mean = r_factor[:, :p], moments.mean
    system = _CenteredSystem(
        lambda coef: dgemm(1.0, columns, coef),
        lambda residual: dgemm(1.0, columns, residual, trans_a=True),
        r_factor[:, p:],
        mean[:p],
        moments.squares[:p] / total_weight,
        mean[p:],
        total_weight,
    )
    exact_residual = system.targets - system.dot(exact.coef)
    exact_bias = 0.0 if options.fit_intercept else mean[p:] - mean[:p].dot(exact.coef)
    # Along a linear dependence, the optimum is defined only to within the columns' rounding.
    rounding = moments.precision[:p] * np.sqrt(system.variance + mean[:p] ** 2) * exact.aliased
    slack = (2 * rounding.dot(np.abs(exact.coef))) ** 2

    def compute_error(residual: Array, bias: Array, _: Array) -> Array:
        return _sum_squares(residual - exact_residual) + (bias - exact_bias) ** 2 - slack

    with limit_blas_threads(min(p * p, 1e6)):
        result, is_worse_than_mean = _run_descent(system, options, compute_error)
    result.moments, result.rank, result.aliased = moments, exact.rank, exact.aliased
    if result.converged and options.tol is not None and options.tol <= _MAX_INFERENCE_TOL:
        result.basis, result.r_factor = exact.basis, exact.r_factor
        result.null_space = exact.null_space
    return result, is_worse_than_mean


def _solve_from_rows(data: Dataset, options: GradientDescentOptions) -> tuple[SolverResult, bool]:
    """Each step reads the data twice, and the gradient is the stopping criterion."""
    columns, total_weight = compute_column_moments(data), data.total_weight
    sqrt_weights = np.sqrt((1.0 if data.weights is None else data.weights[:, None]) / total_weight)
    system = _CenteredSystem(
        lambda coef: sqrt_weights * data.X.dot(coef, columns.mean),
        lambda residual: data.X.transposed_dot(sqrt_weights * residual, columns.mean),
        sqrt_weights * (data.y - columns.y_mean),
        columns.mean,
        columns.variance,
        columns.y_mean,
        total_weight,
    )
    with single_threaded_blas:
        return _run_descent(
            system, options, lambda _, bias, slope: slope + options.fit_intercept * bias * bias
        )


def compute_newton_history(result: SolverResult, data: Dataset | None) -> Array:
    """The loss history of Newton's method, whose one step on a quadratic is the direct solution."""
    if result.moments is not None and result.deviance is not None:
        return np.array([result.deviance.sum() / result.moments.total_weight / 2])
    assert data is not None
    squares = np.square(data.y - data.X.dot(result.coef, constant=result.intercept))
    return np.array([np.average(squares.sum(axis=1), weights=data.weights) / 2])


def _sum_squares(values: Array) -> Array:
    return np.einsum("ij,ij->j", values, values)


def _run_descent(
    system: _CenteredSystem,
    options: GradientDescentOptions,
    compute_error: Callable[[Array, Array, Array], Array],
) -> tuple[SolverResult, bool]:
    """``compute_error(residual, bias, slope)`` is each target's squared distance from its optimum.

    It is in the units of y. ``slope`` is the squared gradient norm in centered, scaled columns.
    """
    rate, tol, has_intercept = options.learning_rate, options.tol, options.fit_intercept
    is_centered, mean = has_intercept and rate is None, system.mean
    squares = system.variance + (0 if has_intercept else mean**2)
    preconditioner = 1 / np.where(squares > (2 * EPS * mean) ** 2, squares, np.inf)[:, None]
    remaining_mean = np.zeros(len(mean)) if is_centered else mean

    residual, bias = system.targets.copy(), system.target_mean * (not is_centered)
    coef, intercept = np.zeros((len(mean), len(bias))), np.zeros(len(bias))
    null_mse = _sum_squares(residual) + (0 if has_intercept else bias**2)
    y_scale = np.maximum(null_mse, EPS * bias**2)
    max_error = np.inf if tol is None else tol**2 * y_scale
    initial_loss = loss = (_sum_squares(residual) + bias**2).sum() / 2
    history: list[float] = []
    with np.errstate(over="ignore", invalid="ignore"):  # divergence is reported as an error
        while True:
            negative_gradient = system.transposed_dot(residual)
            if not is_centered:
                negative_gradient += mean[:, None] * bias
            direction = preconditioner * negative_gradient
            slope = np.einsum("ij,ij->j", direction, negative_gradient)
            converged = False
            if tol is not None:
                error = compute_error(residual, bias, slope)
                if (error <= max_error).all():  # one column may dominate the variance of y
                    limit = (_RESIDUAL_TOL_RATIO * tol) ** 2 * (_sum_squares(residual) + bias**2)
                    converged = bool((error <= np.maximum(limit, _MIN_TOL**2 * y_scale)).all())
            if len(history) == options.max_iter or (history and converged):
                break
            direction = direction if rate is None else negative_gradient
            intercept_direction = bias * (has_intercept and not is_centered)
            change = system.dot(direction)
            bias_change = remaining_mean.dot(direction) + intercept_direction
            if (step := rate) is None:
                curvature = _sum_squares(change) + bias_change**2
                step = _RELAXATION * slope / np.where(curvature, curvature, 1.0)
            coef += step * direction
            intercept += step * intercept_direction
            residual -= step * change
            bias = bias - step * bias_change
            previous_loss, loss = loss, (np.vdot(residual, residual) + bias.dot(bias)) / 2
            if rate and not loss <= previous_loss + 1e-12 * initial_loss:  # the step is too long
                curvature = _sum_squares(change) + bias_change**2
                squared_norm = (_sum_squares(direction) + intercept_direction**2).sum()
                raise ValueError(
                    f"Gradient descent diverged: the step size learning_rate={rate:g} is too large "
                    "for these columns, whose limit is at most "
                    f"{2 * squared_norm / curvature.sum():.2g}. Use learning_rate='auto'."
                )
            history.append(loss)

    if is_centered:
        intercept = system.target_mean - np.einsum("i,ij", mean, coef)
    mse = _sum_squares(residual) + bias**2
    result = SolverResult(coef, intercept, mse * system.total_weight, "gd", n_iter=len(history))
    result.converged, result.loss_history = converged or tol is None, np.array(history)
    return result, bool((mse > null_mse + 1e-9 * y_scale).any())
