"""The choice among multinomial coefficients that give the same probabilities."""

from dataclasses import replace

from fastreg._objective.losses.multinomial import center_class_coefficients
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.newton.multinomial.basis import minimize_coefficient_norm
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.result import SolverResult


def center_warm_start(state: SolverState, penalty: ElasticNetPenalty) -> None:
    """Steps under a smooth penalty sum to zero over the classes, so their start must too."""
    if state.warm_start is not None and penalty.is_smooth:
        point = state.warm_start.point
        state.warm_start.point = replace(point, coef=center_class_coefficients(point.coef, penalty))


def normalize_solution(
    state: SolverState, penalty: ElasticNetPenalty, result: SolverResult
) -> SolverResult:
    """Center the coefficients, with intercepts that sum to zero at x = 0, and add X's rank."""
    point = LinearPredictor.from_result(result)
    if not penalty and state.basis is not None:
        factorization = state.basis.factorization
        result.rank, result.aliased = factorization.rank, factorization.aliased
        if result.rank != state.n_columns:
            point = minimize_coefficient_norm(point, state.design_moments, state.fit_intercept)
    point = replace(point, coef=center_class_coefficients(point.coef, penalty))
    point.intercept = point.intercept - point.evaluate_at(0.0).mean()
    return point.store_in(result)
