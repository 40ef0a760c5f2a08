"""Penalized IRLS, with the smoothing parameters chosen by REML on each step's working model.

For least squares that is exact, from one pass. For other families it is performance iteration,
which omits the dependence of the working weights on λ.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastreg._io.additive import AdditiveBasis, CoefficientMap
from fastreg._io.source import DataSource
from fastreg._objective.losses.base import Family, FisherScoring, Loss
from fastreg._objective.losses.negative_binomial import NegativeBinomial
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import get_thread_count, limit_blas_threads
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.additive.hessian import LevelBlock
from fastreg._solvers.additive.null_space import NullSpace
from fastreg._solvers.additive.passes import (
    InitialExpansion,
    RowSample,
    Survey,
    expand_at,
    expand_initially,
    predict_rows,
)
from fastreg._solvers.additive.reml import PenalizedSolution, WorkingModel, optimize_smoothing
from fastreg._solvers.method_selection import eliminates_random_effect
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.line_search import search_line
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.solver import compute_null_deviance
from fastreg._solvers.newton.state import OVERFLOW_MESSAGE, SolverState
from fastreg._solvers.newton.steps import Step
from fastreg._solvers.newton.summaries import summarize_targets
from fastreg._solvers.newton.theta import Predict, estimate_theta

_MATRIX_COPIES = 8
# The bounds of λ, as the ratio of a term's penalty to its cross-products.
_MIN_PENALTY_RATIO, _MAX_PENALTY_RATIO = 1e-10, 1e7
_MIN_RESIDUAL_FRACTION = 1e-6  # of y's squares. Below it, the moments lose the residuals' digits.
_SCANNED_STEPS = (0, 2)
_UNDAMPED_STEPS = 12


@dataclass
class AdditiveResult:
    family: Family
    """With the estimate of θ."""
    point: LinearPredictor
    """In the basis' coefficients, with an origin of zero: see ``column_origin``."""
    column_origin: Array
    """The shift of each column of the additive design. It is zero unless that is dense."""
    spline_means: Array
    smoothing: Array
    gram: Array
    """The expected information of the coefficients, about their columns' weighted means."""
    covariance: Array
    """The inverse of the penalized information, with the intercept last."""
    aliased: Array
    separated: Array | None
    deviance: float
    null_deviance: float
    pearson_statistic: float
    log_likelihood: float
    sample: RowSample
    n_iter: int
    converged: bool


class _AdditiveState(SolverState):
    """Its points have the basis' coefficients, which it maps to the columns for each pass."""

    basis_map: CoefficientMap
    column_origin: Array

    def convert_point(self, point: LinearPredictor) -> LinearPredictor:
        coef = self.basis_map.expand(point.coef)
        return LinearPredictor(self.column_origin, point.intercept, coef)

    def expand(self, point: LinearPredictor, loss: Loss | None = None) -> Expansion:
        arguments = self.basis_map.basis, loss or self.loss, self.convert_point(point)
        return self.source.map_reduce(partial(expand_at, *arguments))


def fit_additive_model(
    basis: AdditiveBasis,
    family: Family,
    source: DataSource,
    survey: Survey,
    fixed_smoothing: Array,
    tol: float,
    max_iter: int,
    report_progress: Callable[[int], object],
) -> AdditiveResult:
    """``fixed_smoothing`` has each penalty's λ, or NaN where REML chooses it."""
    width = basis.layout.width
    description = f"A GAM of {basis.coefficient_count:,} coefficients"
    copy_count = _MATRIX_COPIES + get_thread_count()
    require_memory(copy_count * width**2, description, "Use a smaller k or fewer levels.")
    state = _AdditiveState(family, True, source, survey.summary)
    intercept = 0.0 if family.is_quadratic else state.null_point.intercept
    initial = survey.initial or source.map_reduce(
        partial(expand_initially, basis, family, intercept)
    )
    with limit_blas_threads(width**3 / 20):
        solver = _Solver(state, basis, initial, intercept, fixed_smoothing, report_progress)
        if family.is_quadratic:
            return solver.fit_least_squares(may_refine=survey.initial is None)
        return solver.fit_likelihood(tol, max_iter)


class _Solver:
    def __init__(
        self,
        state: _AdditiveState,
        basis: AdditiveBasis,
        initial: InitialExpansion,
        intercept: float,
        fixed_smoothing: Array,
        report_progress: Callable[[int], object],
    ) -> None:
        if (moments := initial.expansion.moments) is None:
            raise ValueError(OVERFLOW_MESSAGE)
        assert isinstance(state.loss, Family)
        self._state, self._family, self._basis, self._initial = state, state.loss, basis, initial
        self._report_progress, self._n_iter, self._converged = report_progress, 0, True
        self._spline_means = initial.spline_sums / moments.n_samples
        state.basis_map = CoefficientMap(basis, self._spline_means)
        state.column_origin = moments.origin[:-1] * basis.layout.is_dense
        zeros = np.zeros(basis.coefficient_count)
        self._point = LinearPredictor(zeros, intercept, zeros)
        self._set_expansion(initial.expansion)
        self._null_space = NullSpace(self._gram, moments, state.basis_map)
        self._residual_df = moments.n_samples - 1 - self._null_space.rank
        squares = moments.squares + moments.total_weight * np.square(moments.mean)
        self._rho, self._lower, self._upper = _bound_smoothing(basis, squares, fixed_smoothing)
        if self._residual_df < 1:  # the unpenalized coefficients fit every row
            self._rho = self._lower = self._upper

    def _set_expansion(self, expansion: Expansion) -> None:
        assert expansion.moments is not None
        self._expansion, self._moments = expansion, (moments := expansion.moments)
        transform = self._state.basis_map
        products = transform.reduce(moments.products)
        self._gram, self._score = transform.reduce(products.T), products[:, -1].copy()
        mean = (moments.origin[:-1] - self._state.column_origin) + moments.offset[:-1]
        self._center = transform.reduce(mean)

    def _create_working_model(self) -> WorkingModel:
        moments, family = self._moments, self._family
        gram, score, coef = self._gram.copy(), self._score.copy(), self._point.coef
        self._null_space.add_penalty(gram, score)
        model = WorkingModel(gram, score, float(moments.squares[-1]), coef, self._basis.penalties)
        if family.is_quadratic:
            model.residual_df = self._residual_df
        else:
            model.deviance = self._state.convert_to_deviance(self._expansion.loss)
        if not (family.is_quadratic or family.has_known_dispersion):
            # REML's estimate at this point. Far from the fit, the model's deviance can be negative.
            total = model.deviance + np.exp(self._rho) @ model.penalties @ np.square(coef)
            model.dispersion = max(total, EPS * self._state.scale) / max(self._residual_df, 1)
        effects = [term for term in self._basis.smooth_terms if not term.margins]
        if effects and eliminates_random_effect(
            (term := max(effects, key=lambda x: x.size)).size, len(gram)
        ):
            levels = term.coefficients
            model.level_block = LevelBlock(gram, levels, self._center[levels], moments.total_weight)
        return model

    def _list_scanned_penalties(self) -> list[int]:
        """The smooths' free ones. Later steps keep to one minimum, so that they converge."""
        if self._n_iter not in _SCANNED_STEPS:
            return []
        pairs = zip(self._basis.smooth_terms, self._basis.penalty_slices, strict=True)
        rows = [range(x.start, x.stop) for term, x in pairs if term.margins]
        return [i for indices in rows for i in indices if self._lower[i] < self._upper[i]]

    def _compute_step(self, radius: Array | float = math.inf) -> tuple[Step, PenalizedSolution]:
        """Update ρ, by at most ``radius``, and solve for the coefficients."""
        lower = np.maximum(self._lower, self._rho - radius)
        upper = np.minimum(self._upper, self._rho + radius)
        model, scanned = self._create_working_model(), self._list_scanned_penalties()
        solution, self._converged = optimize_smoothing(model, self._rho, lower, upper, scanned)
        self._rho, mean = solution.log_smoothing, float(self._moments.mean[-1])
        intercept = mean - float(self._center @ solution.change)
        change = LinearPredictor(self._point.origin, intercept, solution.change)
        self._n_iter += 1
        self._report_progress(1)
        return Step(change, solution.decrement + self._moments.total_weight * mean**2), solution

    def fit_least_squares(self, may_refine: bool) -> AdditiveResult:
        null_deviance = float(self._moments.squares[-1])
        step, solution = self._compute_step()
        self._point = self._point.add_step(step.change)
        if may_refine and solution.deviance < _MIN_RESIDUAL_FRACTION * null_deviance:
            self._set_expansion(self._state.expand(self._point))
            step, solution = self._compute_step()
            self._point = self._point.add_step(step.change)
        deviance = max(float(solution.deviance), 0.0)
        return self._create_result(solution, deviance, null_deviance, deviance, None)

    def fit_likelihood(self, tol: float, max_iter: int) -> AdditiveResult:
        state, family = self._state, self._family
        if isinstance(family, NegativeBinomial) and family.estimates_theta:
            fit = partial(self._fit_with_theta, max_iter)
            self._family, has_converged = estimate_theta(family, state.source, fit, tol)
            self._converged &= has_converged
            state.summary = state.source.map_reduce(partial(summarize_targets, self._family))
        else:
            self._iterate(tol, max_iter)
        deviance = state.convert_to_deviance(self._expansion.loss)
        if not self._family.uses_expected_hessian:
            self._set_expansion(state.expand(self._point, FisherScoring(self._family)))
        moments, initial_moments = self._moments, self._initial.expansion.moments
        assert initial_moments is not None
        pearson = float(moments.squares[-1] + moments.total_weight * moments.mean[-1] ** 2)
        weight_ratio = moments.total_weight / initial_moments.total_weight
        separated = self._null_space.find_separated(self._gram, weight_ratio)
        solution = PenalizedSolution(self._create_working_model(), self._rho)
        null_deviance = compute_null_deviance(state)
        return self._create_result(solution, deviance, null_deviance, pearson, separated)

    def _fit_with_theta(self, max_iter: int, family: NegativeBinomial, tol: float) -> Predict:
        if family.theta != self._family.theta:
            self._family = family
            self._state.replace_loss(family)
            self._set_expansion(self._state.expand(self._point))
        self._iterate(tol, max_iter)
        return partial(predict_rows, self._basis, self._state.convert_point(self._point))

    def _iterate(self, tol: float, max_iter: int) -> None:
        """Take Newton steps until the next would be smaller than ``tol``."""
        radius, last_change = np.full(len(self._rho), math.inf), np.zeros(len(self._rho))
        for iteration in range(max_iter):
            last_rho = self._rho
            step, solution = self._compute_step(radius)
            if step.decrement <= tol**2 * self._state.scale:
                return
            penalty = ElasticNetPenalty(1.0, 0.0, solution.penalty)
            if not (found := search_line(self._state, penalty, self._point, self._expansion, step)):
                break
            self._point = found[0]
            self._set_expansion(found[1])
            change = self._rho - last_rho
            if iteration >= _UNDAMPED_STEPS:  # λ and the weights may form a cycle
                radius = np.where(change * last_change < 0, np.abs(change) / 2, 1.2 * radius)
            last_change = change
        self._converged = False

    def _compute_log_likelihood(self, deviance: float) -> float:
        summary = self._state.summary
        constant, n = float(summary.log_likelihood_constant), summary.n_samples
        value = self._family.compute_log_likelihood(deviance, summary.total_weight, constant)
        if value is not None:
            return float(value)
        log_variance = math.log(deviance / n) if deviance else -math.inf
        return (summary.log_weight_sum - n * (math.log(math.tau) + 1 + log_variance)) / 2

    def _create_result(
        self,
        solution: PenalizedSolution,
        deviance: float,
        null_deviance: float,
        pearson_statistic: float,
        separated: Array | None,
    ) -> AdditiveResult:
        gram, inverse, center = (
            solution.model.gram,
            solution.hessian.compute_inverse(),
            self._center,
        )
        self._null_space.remove_penalty(gram, inverse)
        covariance = np.empty((len(gram) + 1, len(gram) + 1))
        covariance[:-1, :-1] = inverse
        covariance[-1, :-1] = covariance[:-1, -1] = products = inverse @ -center
        covariance[-1, -1] = 1 / self._moments.total_weight - center @ products
        return AdditiveResult(
            self._family,
            self._point,
            self._state.column_origin,
            self._spline_means,
            np.exp(self._rho),
            gram,
            covariance,
            self._null_space.aliased,
            separated,
            deviance,
            null_deviance,
            pearson_statistic,
            self._compute_log_likelihood(deviance),
            self._initial.sample,
            self._n_iter,
            self._converged,
        )


def _bound_smoothing(basis: AdditiveBasis, squares: Array, fixed: Array) -> Array:
    """Three rows: the starting ρ and its bounds. ``squares`` are the columns' uncentered ones."""
    bounds = np.empty((3, len(fixed)))
    for term, rows in zip(basis.smooth_terms, basis.penalty_slices, strict=True):
        size = math.log(float(squares[term.columns].mean()) or 1.0)
        for index, penalty in enumerate(term.penalties, rows.start):
            logs = size - np.log(penalty[penalty > 0])
            start = size - math.log(2 * penalty.sum() / len(logs))
            lower, upper = math.log(_MIN_PENALTY_RATIO), math.log(_MAX_PENALTY_RATIO)
            bounds[:, index] = start, logs.min() + lower, logs.max() + upper
    return np.where(np.isnan(fixed), bounds, np.log(fixed))
