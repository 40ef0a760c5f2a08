"""The (proximal) Newton step: the minimizer of a loss's quadratic expansion plus the penalty."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg.blas import dtrsv

from fastreg._io.dataset import Dataset
from fastreg._moments.columns import compute_column_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._objective.losses.base import compute_weighted_sum
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.newton.inverse_hessian import InverseHessian
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.quadratic.cholesky import MIN_REFINABLE_RCOND, factor_normal_equations
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.krylov import MIN_RESIDUAL, NormalOperator
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult

EXACT_TOL = 1e-12
"""For coordinate descent."""

MAX_CG_ITERATIONS = 1000


@dataclass(slots=True)
class Step:
    change: LinearPredictor
    decrement: float
    """Newton's decrement: the squared Hessian norm, about twice the decrease of the objective."""
    inverse_hessian: InverseHessian | None = None
    is_solved: bool = True
    """Whether the inner solver converged. Otherwise a small step does not imply convergence."""
    result: SolverResult | None = None
    """Of the least-squares problem, if its factor is accurate enough for standard errors."""


def solve_from_moments(
    moments: Moments,
    point: LinearPredictor,
    penalty: ElasticNetPenalty,
    fit_intercept: bool,
    may_be_last: bool,
) -> Step | None:
    """None if cross-products are too inaccurate, so that the step needs factored moments."""
    p, coef, options = len(point.coef), point.coef, SolverOptions(fit_intercept, tol=EXACT_TOL)
    create_step = partial(_create_step, moments, point, penalty, fit_intercept)
    if isinstance(moments, LevelMoments) and not penalty:
        result = solve_quadratic(moments, penalty, options)
        return replace(create_step(result.coef[:, 0]), result=result)
    if not penalty.is_smooth or (penalty and moments.is_factored):
        response = _add_predictor_to_target(moments, coef)
        result = solve_quadratic(response, penalty, options, start=coef[:, None])
        return replace(create_step(result.coef[:, 0] - coef), is_solved=result.converged)
    if not penalty and (may_be_last or moments.is_factored):
        result = solve_quadratic(moments, penalty, options)
        if may_be_last and result.solver == "cholesky":
            step = create_step(result.coef[:, 0], partial(solve_cholesky, result.r_factor))
            return replace(step, result=result)
        if moments.is_factored:
            return create_step(result.coef[:, 0])
    gram = moments.gram(fit_intercept)
    scales = ColumnScales.from_moments(moments, penalty, fit_intercept)
    rhs = gram[:p, p] if scales.l2 is None else gram[:p, p] - scales.l2 * coef
    if not scales.norms.all():  # a constant column has no gradient, so any curvature fixes it at 0
        is_constant = scales.norms == 0
        scales.l2 = is_constant + (0.0 if scales.l2 is None else scales.l2)
        scales.norms[is_constant], scales.rounding[is_constant] = 1, 0
    if not (factor := factor_normal_equations(gram[:p, :p], scales, MIN_REFINABLE_RCOND)):
        return None
    solve = partial(solve_cholesky, factor.r_factor)
    return create_step(solve(rhs), solve)


def solve_cholesky(r_factor: Array | None, rhs: Array) -> Array:
    return dtrsv(r_factor, dtrsv(r_factor, rhs, trans=1))


def compute_center(moments: Moments, point: LinearPredictor) -> Array:
    """The mean of the columns less ``point.origin``, without cancellation."""
    return (moments.origin[:-1] - point.origin) + moments.offset[:-1]


def _create_step(
    moments: Moments,
    point: LinearPredictor,
    penalty: ElasticNetPenalty,
    fit_intercept: bool,
    change: Array,
    solve: Callable[[Array], Array] | None = None,
) -> Step:
    """Complete a change of the coefficients with that of the intercept, and the decrement."""
    p, weight, center = len(change), moments.total_weight, compute_center(moments, point)
    if isinstance(moments, LevelMoments):
        (squares,) = moments.compute_combination_squares(np.append(change, 0)[:, None])
    else:
        product = np.einsum("ij,j", moments.products[:p, :p], change)
        squares = compute_weighted_sum(product, product if moments.is_factored else change)
    mean_change = compute_weighted_sum(center, change)
    intercept = float(fit_intercept * (moments.mean[p] - mean_change))
    decrement = max(squares, 0) + weight * (intercept + mean_change) ** 2
    decrement += penalty.compute_quadratic_form(change)
    step = Step(LinearPredictor(point.origin, intercept, change), decrement)
    if solve is not None:
        weight = weight if fit_intercept else np.inf
        step.inverse_hessian = InverseHessian(solve, fit_intercept * center, weight)
    return step


def _add_predictor_to_target(moments: Moments, coef: Array) -> Moments:
    """The moments of the working response: a penalty applies to coef, not to its change."""
    if isinstance(moments, LevelMoments):
        return moments.add_predictor(coef)
    combination = np.append(coef, 1)
    products, origin, offset = (
        np.array(part, order="K") for part in (moments.products, moments.origin, moments.offset)
    )
    products[:, -1] = np.einsum("ij,j", products, combination)
    if not moments.is_factored:
        products[-1] = np.einsum("i,ij", combination, products)
    for part in origin, offset:
        part[-1] = compute_weighted_sum(part, combination)
    return replace(moments, products=products, origin=origin, offset=offset)


def solve_from_rows(
    rows: Dataset,
    point: LinearPredictor,
    penalty: ElasticNetPenalty,
    fit_intercept: bool,
    forcing_term: float,
) -> Step:
    """An inexact Newton step. ``forcing_term`` is the last relative decrement, or 0 for exact."""
    residuals, coef = rows.y[:, 0], point.coef
    if penalty.is_smooth:
        change, is_solved = _solve_by_cg(rows, coef, penalty, fit_intercept, forcing_term)
    else:
        response = replace(rows, y=(residuals + point.predict(rows.X))[:, None])
        options = SolverOptions(fit_intercept, tol=min(1e-3, max(1e-10, forcing_term / 100)))
        result = solve_quadratic(response, penalty, options, start=coef[:, None])
        change, is_solved = result.coef[:, 0] - coef, result.converged
    step = LinearPredictor(point.origin, 0.0, change)
    changes = step.predict(rows.X)
    if fit_intercept:
        step.intercept = compute_weighted_sum(residuals - changes, rows.weights) / rows.total_weight
    decrement = compute_weighted_sum((changes + step.intercept) ** 2, rows.weights)
    return Step(step, decrement + penalty.compute_quadratic_form(change), None, is_solved)


def _solve_by_cg(
    rows: Dataset, coef: Array, penalty: ElasticNetPenalty, fit_intercept: bool, forcing_term: float
) -> tuple[Array, bool]:
    """Conjugate gradients on centered, unit-diagonal columns: units and origins do not matter."""
    columns, l2 = compute_column_moments(rows), penalty.get_quadratic_term(len(coef))
    diagonal = columns.get_squares(fit_intercept) + l2
    rtol = select_cg_tolerance(penalty, l2, diagonal, forcing_term)
    origin, rhs = fit_intercept * columns.mean, columns.get_rhs(fit_intercept)[:, 0] - l2 * coef
    operator = NormalOperator(rows.X, origin, rows.weights, MAX_CG_ITERATIONS, l2)
    with single_threaded_blas:
        change, _ = operator.solve(rhs, np.sqrt(np.where(diagonal, diagonal, np.inf)), rtol=rtol)
    return change, operator.remaining_iterations > 0


def select_cg_tolerance(
    penalty: ElasticNetPenalty, l2: Array, diagonal: Array, forcing_term: float
) -> float:
    """The relative residual at which conjugate gradients stop. ``diagonal`` is the Hessian's."""
    rtol = min(0.1, max(1e-4, forcing_term**0.25))
    if forcing_term:
        return rtol
    # The step's relative error is at most the residual's times √condition, and l2/diagonal bounds
    # the smallest eigenvalue. Without a penalty there is no bound.
    eigenvalue = (l2[l2 > 0] / diagonal[l2 > 0]).min(initial=1 if penalty else 1e-6)
    return min(rtol, max(1e-3 * eigenvalue**0.5, MIN_RESIDUAL))
