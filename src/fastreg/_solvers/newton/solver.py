"""The entry point for any objective: selects the problem on which Newton's method runs."""

from dataclasses import replace
from functools import partial

from fastreg._io.dataset import Dataset
from fastreg._io.source import DataSource
from fastreg._moments.scatter import GRAM_COPIES
from fastreg._objective.losses.base import Family, FisherScoring, Loss
from fastreg._objective.losses.negative_binomial import NegativeBinomial
from fastreg._objective.objective import Objective
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.memory import fits_in_memory
from fastreg._solvers.method_selection import (
    MIN_NEWTON_REDUCTION_COLUMNS,
    prefers_chord_steps,
    prefers_lbfgs_to_row_space,
    prefers_row_space,
)
from fastreg._solvers.newton.barrier import minimize_within_bounds
from fastreg._solvers.newton.chord import approach_optimum
from fastreg._solvers.newton.compiled import run_compiled_newton
from fastreg._solvers.newton.iteration import (
    accept_lbfgs,
    copy_factorization,
    run_lbfgs,
    run_newton,
    select_expansion_form,
)
from fastreg._solvers.newton.least_squares import compute_total_squares, minimize_quadratic_loss
from fastreg._solvers.newton.multinomial.solution import center_warm_start, normalize_solution
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.row_space import can_use_row_space, minimize_in_row_space
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.newton.theta import Predict, estimate_theta
from fastreg._solvers.newton.warm_start import warm_start_from_subsample
from fastreg._solvers.newton.working_set import minimize_on_working_sets
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult


def minimize_objective(
    objective: Objective,
    source: DataSource,
    options: SolverOptions,
    state: SolverState | None = None,
) -> SolverResult:
    """Minimize ``objective`` to ``options.tol``, in at most ``options.max_iter`` Newton steps.

    Calls that differ only in the penalty may share a ``state``, so that each starts from the last.
    If the loss estimates θ, ``state.loss`` becomes the fitted family.
    """
    state = state or SolverState(objective.loss, objective.fit_intercept, source)
    penalty = resolve_penalty(state, objective.penalty)
    if objective.loss.is_quadratic:
        return minimize_quadratic_loss(state, penalty)
    if state.n_outputs > 1:
        center_warm_start(state, penalty)
    minimize = _minimize_with_theta if state.loss.estimates_theta else _minimize_coefficients
    result = minimize(state, penalty, options)
    if state.n_outputs > 1:
        return normalize_solution(state, penalty, result)
    if not (penalty or penalty.positive) and result.moments is not None:
        _factor_information(state, result)
    return result


def resolve_penalty(state: SolverState, penalty: ElasticNetPenalty) -> ElasticNetPenalty:
    """The penalty in the columns' units. Sample weights define the scales, not working weights."""
    if not penalty.standardize:
        return penalty
    return penalty.resolve_scales(state.columns.mean, state.columns.variance)


def compute_null_deviance(state: SolverState) -> float:
    """That of the model with no predictors: only the offset, and any intercept."""
    if state.loss.is_quadratic:
        return compute_total_squares(state)
    if state.fit_intercept and state.is_target_at_bound:
        return 0.0
    if state.summary.offset_sum is None or not state.fit_intercept:
        return state.null_point_deviance
    result = run_newton(state.create_null_state(), ElasticNetPenalty(), SolverOptions(tol=1e-8))
    assert result.deviance is not None
    return float(result.deviance[0])


def _minimize_coefficients(
    state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult:
    def minimize(options: SolverOptions) -> SolverResult:
        result = _minimize_reduced_problem(state, penalty, options)
        return result or _minimize_with_fallback(state, penalty, options)

    if state.loss.is_restricted:
        return minimize_within_bounds(state, options, minimize)
    return minimize(options)


def _minimize_with_theta(
    state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult:
    result, n_iter = None, 0

    def fit(family: NegativeBinomial, tol: float) -> Predict:
        nonlocal result, n_iter
        state.replace_loss(family)
        result = _minimize_coefficients(state, penalty, replace(options, tol=tol))
        n_iter += result.n_iter
        return LinearPredictor.from_result(result).predict_with_offset

    assert isinstance(state.loss, NegativeBinomial)
    family, converged = estimate_theta(state.loss, state.source, fit, options.tol)
    assert result is not None
    state.loss, result.n_iter, result.converged = family, n_iter, converged and result.converged
    constant = state.source.map_reduce(partial(_compute_likelihood_constant, family))
    state.summary.log_likelihood_constant = constant
    return result


def _compute_likelihood_constant(family: Family, data: Dataset) -> float:
    return family.compute_constants(data.y[:, 0], data.weights)[1]


def _minimize_reduced_problem(
    state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult | None:
    """Fit many columns by way of few: working sets for an L1 penalty, else the row space."""
    data = state.source.dataset
    if data is None or state.n_columns < MIN_NEWTON_REDUCTION_COLUMNS or state.is_target_at_bound:
        return None
    if penalty.has_l1:
        return minimize_on_working_sets(state, penalty, options)
    if not ((state.row_space or prefers_row_space(data.X)) and can_use_row_space(state, penalty)):
        return None
    if state.row_space is None and prefers_lbfgs_to_row_space(data.X):
        lbfgs = run_lbfgs(state, penalty, options, state.get_start_point(), None)
        if result := accept_lbfgs(state, lbfgs, 1):
            return result
    return minimize_in_row_space(state, penalty, options)


def _minimize_with_fallback(
    state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions
) -> SolverResult:
    """If conjugate gradients fail, continue with a factorization that fits in memory."""
    select_expansion_form(state, penalty)
    final_loss = state.loss if penalty else _select_information_loss(state.loss)
    if result := run_compiled_newton(state, penalty, options, final_loss):
        return result
    if state.warm_start is None:
        _start_by_chord_steps(state, penalty, options, final_loss)
    if not state.uses_rows or penalty.has_l1:
        return run_newton(state, penalty, options)
    has_row_space = can_use_row_space(state, penalty)
    size = state.n_columns * state.n_outputs
    has_fallback = has_row_space or fits_in_memory(GRAM_COPIES * size**2)
    result = run_newton(state, penalty, options, has_fallback)
    if result.converged or result.n_iter == options.max_iter or not has_fallback:
        return result
    if has_row_space:
        return minimize_in_row_space(state, penalty, options)
    state.requires_gram = True
    return run_newton(state, penalty, options)


def _start_by_chord_steps(
    state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions, final_loss: Loss
) -> None:
    loss, data = state.loss, state.source.dataset
    if data is None or state.may_use_lbfgs or not prefers_chord_steps(data.X):
        return
    if (
        state.n_outputs > 1
        or loss.estimates_theta
        or not (loss.has_exact_hessian and penalty.is_smooth)
    ):
        return
    if (start := warm_start_from_subsample(state, penalty, run_newton)) is None:
        state.warm_start = Iterate(state.null_point)
        return
    state.warm_start = approach_optimum(state, penalty, options.tol, start, final_loss)


def _select_information_loss(loss: Loss) -> Loss:
    """The working residuals of Fisher scoring, at the solution, also give Pearson's statistic."""
    if isinstance(loss, Family) and not (loss.has_known_dispersion and loss.uses_expected_hessian):
        return FisherScoring(loss)
    return loss


def _factor_information(state: SolverState, result: SolverResult) -> None:
    """Add the rank and the factor of the expected information, for standard errors."""
    loss, point = _select_information_loss(state.loss), LinearPredictor.from_result(result)
    if loss is not state.loss and result.moments is not state.information_moments:
        result.moments = state.expand(point, loss).moments
    elif result.r_factor is not None:
        return
    penalty, options = ElasticNetPenalty(), SolverOptions(state.fit_intercept)
    assert result.moments is not None
    factorization = solve_quadratic(result.moments, penalty, options)
    if factorization.solver != "cholesky" and not result.moments.is_factored:
        # Cross-products were accurate enough for steps, but are not for standard errors.
        state.is_factored = True
        result.moments = state.expand(point, loss).moments
        assert result.moments is not None
        factorization = solve_quadratic(result.moments, penalty, options)
    copy_factorization(factorization, result)
