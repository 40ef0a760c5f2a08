"""Newton's method on the coefficients and the effects of some rows, until it finds separation.

The line search and the stopping rule are those of a fit without effects. They see a model with one
column, which is the step's change of each predictor, and with the predictors as its offset.
"""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._io.source import MemorySource
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._kernels.fixed_effects.structure import sum_weights
from fastreg._objective.losses.base import Family, FisherScoring
from fastreg._objective.losses.negative_binomial import NegativeBinomial
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import READ_COST, parallel_ranges, raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.columns import DEFAULT_TOL, ColumnEffects
from fastreg._solvers.fixed_effects.solver import MIN_TOL, EffectsSolver
from fastreg._solvers.fixed_effects.structure import FactorStructure
from fastreg._solvers.newton.acceleration import MAX_LOCAL_DECREMENT, combine_steps
from fastreg._solvers.newton.convergence import ConvergenceMonitor
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.fixed_effects.separation import compute_limit_signs
from fastreg._solvers.newton.fixed_effects.steps import (
    AbsorbedPredictor,
    AbsorbedRegression,
    approximate_regression,
    regress_absorbed,
)
from fastreg._solvers.newton.line_search import estimate_rounding, search_line
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.separation import (
    MAX_FINAL_CHANGE,
    MIN_DIVERGENT_CHANGE,
    mark_outlier_columns,
    measure_changes,
)
from fastreg._solvers.newton.state import OVERFLOW_MESSAGE, SolverState
from fastreg._solvers.newton.steps import Step
from fastreg._solvers.newton.summaries import summarize_columns
from fastreg._solvers.newton.theta import update_theta
from fastreg._solvers.result import SolverOptions

_MAX_INNER_TOL = 1e-3
_MAX_UNCERTIFIED_STEPS = 8
_MAX_HISTORY_LENGTH = 5  # each entry holds two values for each row
_INEXACT_TOL_FACTOR = 0.03  # under linear convergence, the error is several times the last step
_INEXACT_WINDOW = 12  # steps in which an inexact Hessian reduces the decrement tenfold
_DIVERGENT_STEP_LENGTH = 20.0  # a whole step lowers a diverging row's weight by a factor of e
_MAX_DIVERGENT_DECREMENT = 1e-7  # of the scale; later, the effects' solver would lose such rows
_MIN_DIVERGENT_TERM = 1e-6
_MIN_MEAN_CHANGE = -1 + 1e-12  # relative

_ORIGIN = np.zeros(1)
_START = LinearPredictor(_ORIGIN, 0.0, np.zeros(1))
_WHOLE_STEP = LinearPredictor(_ORIGIN, 0.0, np.ones(1))
_NO_PENALTY = ElasticNetPenalty()


type StepHistory = deque[tuple[AbsorbedPredictor, Array]]
"""Each step's end point, and its change of the predictors."""


class _LineMonitor(ConvergenceMonitor):
    """Ignores a divergent step, since its state does not have the columns that cause it."""

    def __init__(self, state: SolverState, tol: float) -> None:
        is_inexact = not state.loss.has_exact_hessian
        super().__init__(state, _NO_PENALTY, tol * _INEXACT_TOL_FACTOR if is_inexact else tol)
        if is_inexact:  # each level converges at its own rate, and some are slow
            self._decrements = deque(maxlen=_INEXACT_WINDOW)

    def check_line(self, state: SolverState, expansion: Expansion, step: Step) -> None:
        self._state = state
        if not step.is_solved:  # an approximate step also shows that the fit is not stagnant
            self._decrements.append(self.last_decrement)
        self.check_step(_START, expansion, step)

    def _resolve_divergence(self, point: LinearPredictor, expansion: Expansion, step: Step) -> None:
        return None


class AbsorbedNewton:
    """``run`` ends with ``converged``, with ``separated_rows``, or with neither if it fails."""

    converged = is_at_boundary = False
    n_iter = _uncertified_count = 0
    loss: float
    regression: AbsorbedRegression
    """The last one that was certified. After convergence, it has the expected information."""
    aliased: Array
    null_values: Array | None
    """These two are those of the first step, before any row has lost its weight."""
    _warm_start: ColumnEffects | None = None

    def __init__(
        self,
        family: Family,
        data: Dataset,
        structure: FactorStructure,
        start: AbsorbedPredictor | None = None,
    ) -> None:
        self.family, self.data, self.structure = family, data, structure
        self.state = SolverState(family, True, MemorySource(data))
        self.level_solver = EffectsSolver(structure, data.weights)
        """With the sample weights."""
        self.separated_rows, self._has_start = np.empty(0, np.intp), start is not None
        self.point = start or self._create_null_point()
        """Its values include the offset."""
        if (offset := data.extras.get("offset")) is not None:
            self.point.values += offset

    def run(self, options: SolverOptions) -> None:
        if self.family.is_quadratic:
            self._solve_least_squares()
            return
        self.loss = self._iterate(self._take_first_step(), options).loss
        family = self.family
        if family.estimates_theta:
            _, constant = family.compute_constants(self.data.y[:, 0], self.data.weights)
            self.state.summary.log_likelihood_constant = constant
        if self.converged and not (family.has_known_dispersion and family.uses_expected_hessian):
            # The working residuals of Fisher scoring also give Pearson's statistic.
            expansion = self._expand(self.point.values, is_expected=True)
            self._regress(self._get_working_rows(expansion), DEFAULT_TOL)
            self.converged = self.regression.columns.converged

    def _solve_least_squares(self) -> None:
        residuals = replace(self.data, y=self.data.y - self.point.values[:, None])
        self.point, self.n_iter = self.point.add_step(self._regress_first(residuals)), 1
        assert self.regression.result.deviance is not None
        self.loss = self.regression.result.deviance[0] / 2 + self.state.summary.saturated_loss
        self.converged = self.regression.columns.converged

    def _take_first_step(self) -> Expansion:
        """From the null model, the predictor of a level with a small mean falls by 1 in a step.

        So the loss is instead expanded about estimates near y, which the model need not fit.
        """
        eta, self.n_iter = self.point.values, 1
        expansion = self._expand(eta)
        change = self._regress_first(self._expand_estimates() or self._get_working_rows(expansion))
        return self._fit_levels(self._search_line(expansion, change, 0.0) or expansion)

    def _expand_estimates(self) -> Dataset | None:
        """The working rows at ``_estimate_predictors``, for a step from the null point."""
        if self._has_start:
            return None
        estimates = self._estimate_predictors()
        if (expansion := self._expand(estimates, is_expected=True)).rows is None:
            return None
        expansion.rows.y[:, 0] += np.subtract(estimates, self.point.values, out=estimates)
        return self._get_working_rows(expansion)

    def _iterate(self, expansion: Expansion, options: SolverOptions) -> Expansion:
        """Returns the last expansion."""
        monitor, progress = _LineMonitor(self.state, options.tol), math.inf
        history: StepHistory = deque(maxlen=_MAX_HISTORY_LENGTH)
        while self.n_iter < (options.max_iter or 0):
            raise_if_cancelled()
            self.n_iter += 1
            previous, progress = progress, monitor.last_decrement / self.state.scale
            is_exact = _may_be_last_step(previous, progress, options.tol) or self.aliased.any()
            # Otherwise its error is about the size of the step after it.
            tol = 0 if is_exact else min(progress, _MAX_INNER_TOL**0.5) ** 2
            if self.family.estimates_theta and self._update_theta(max(tol, options.tol)):
                expansion = self._expand(self.point.values)
            change, step = self._solve_step(self._get_working_rows(expansion), tol)
            line, length = self._create_line_state(self.point.values, change.values), 1.0
            monitor.check_line(line, expansion, step)
            if monitor.converged:
                self.converged, self.is_at_boundary = True, monitor.is_at_boundary
                if not self.is_at_boundary:
                    self.point = self.point.add_step(change)
                break
            if self._is_divergent(line, step, change.values):
                if not self._has_outliers(change.coef, is_moving := self._mark_moving(change)):
                    self.separated_rows = np.flatnonzero(is_moving)
                    self.point = self.point.add_step(change, _DIVERGENT_STEP_LENGTH)
                    break
                self._warm_start, length = None, _DIVERGENT_STEP_LENGTH  # outliers move the origin
            elif update := self._extrapolate(history, expansion, change, step.decrement):
                expansion = update
                continue
            update = self._search_line(expansion, change, step.decrement, length)
            expansion = self._fit_levels(update) if update else expansion
            del change, line
            if update is None or self._uncertified_count >= _MAX_UNCERTIFIED_STEPS:
                break
        return expansion

    def _solve_step(self, rows: Dataset, tol: float) -> tuple[AbsorbedPredictor, Step]:
        """Only a step with a ``tol`` of 0 is certified, and so can end the fit."""
        # The effects' error is relative to the working residuals, a few of which may be huge.
        squares = _sum_squares(rows.y[:, 0], rows.weights)
        shrinkage = math.sqrt(self.state.scale / max(squares, self.state.scale))
        inner_tol = max(max(tol, DEFAULT_TOL) * shrinkage, MIN_TOL)
        change, is_solved = None, False
        if tol and self._warm_start is not None:
            change = approximate_regression(rows, self.structure, inner_tol, self._warm_start)
        if change is None:
            change = self._regress(rows, inner_tol)
            is_solved = self.regression.columns.converged and not tol
        return change, Step(_WHOLE_STEP, _sum_squares(change.values, rows.weights), None, is_solved)

    def _regress(self, rows: Dataset, tol: float) -> AbsorbedPredictor:
        self.regression, fit = regress_absorbed(rows, self.structure, tol, self._warm_start)
        self._warm_start = self.regression.columns
        self._uncertified_count += not self.regression.columns.converged
        return fit

    def _regress_first(self, rows: Dataset) -> AbsorbedPredictor:
        change = self._regress(rows, DEFAULT_TOL)
        self.aliased = np.asarray(self.regression.result.aliased)
        self.null_values = None
        if (column := (columns := self.regression.columns).null_column) is not None:
            self.null_values = columns.effects[
                column // PANEL_WIDTH, :, column % PANEL_WIDTH
            ].copy()
        return change

    def _search_line(
        self, expansion: Expansion, change: AbsorbedPredictor, decrement: float, length: float = 1.0
    ) -> Expansion | None:
        line = self._create_line_state(self.point.values, change.values)
        step = Step(_START.add_step(_WHOLE_STEP, length), decrement)
        if (update := search_line(line, _NO_PENALTY, _START, expansion, step)) is None:
            return None
        self.point = self.point.add_step(change, float(update[0].coef[0]))
        return update[1]

    def _fit_levels(self, expansion: Expansion) -> Expansion:
        """Minimize over each term's effects in turn, which has a closed form if V(μ) = μ^power.

        With a log link and a skewed y, Newton's step is far too long for some levels. The line
        search then shortens it for all, unless every level starts near its own minimum.
        """
        family, structure = self.family, self.structure
        if family.link.name != "log" or family.uses_expected_hessian or family.is_restricted:
            return expansion
        point = replace(self.point, effects=self.point.effects.copy())
        for codes, span in zip(structure.codes, structure.spans, strict=True):
            if (rows := self._expand(point.values, is_expected=True).rows) is None:
                return expansion
            assert rows.weights is not None
            totals, weights = (
                sum_weights(codes, values, span.stop - span.start)
                for values in (rows.weights * rows.y[:, 0], rows.weights)
            )
            changes = np.log1p(np.maximum(totals / weights, _MIN_MEAN_CHANGE))
            point.effects[span] += changes
            point.values = point.values + changes.take(codes)
        return self._try_point(point, expansion) or expansion

    def _try_point(self, point: AbsorbedPredictor, expansion: Expansion) -> Expansion | None:
        """Move to ``point``, unless that raises the loss."""
        update = self._expand(point.values)
        if not update.loss <= expansion.loss + estimate_rounding(self.state, expansion.loss):
            return None
        self.point = point
        return update

    def _extrapolate(
        self,
        history: StepHistory,
        expansion: Expansion,
        change: AbsorbedPredictor,
        decrement: float,
    ) -> Expansion | None:
        """Move to an extrapolated point, if that lowers the loss."""
        if self.family.has_exact_hessian or decrement > MAX_LOCAL_DECREMENT * self.state.scale:
            return None
        assert expansion.rows is not None
        assert expansion.rows.weights is not None
        history.append((self.point.add_step(change), change.values))
        if len(history) == 1:
            return None
        steps = np.array([values for _, values in history])
        steps[:-1] -= steps[-1]
        steps *= np.sqrt(expansion.rows.weights)
        ends, products = [end for end, _ in history], matmul(steps, steps.T)
        if (combined := combine_steps(change, ends, products)) is None:
            return None
        if (update := self._try_point(self.point.add_step(combined), expansion)) is None:
            history.clear()
        return update

    def _update_theta(self, tol: float) -> bool:
        """Returns whether it changed."""
        family = self.family
        assert isinstance(family, NegativeBinomial)
        self.family = update_theta(family, self.state.source, lambda _: self.point.values, tol)
        self.state.replace_loss(self.family)
        return self.family.theta != family.theta

    def _create_line_state(self, eta: Array, changes: Array | None = None) -> SolverState:
        column = (np.broadcast_to(0.0, len(eta)) if changes is None else changes)[:, None]
        data = replace(self.data, X=DenseDesign(column), schema=Schema(1), extras={"offset": eta})
        summary = replace(self.state.summary, origin=_ORIGIN)
        state = SolverState(self.family, False, MemorySource(data), summary)
        state.uses_rows = True
        return state

    def _expand(self, eta: Array, is_expected: bool = False) -> Expansion:
        loss = FisherScoring(self.family) if is_expected else self.family
        return self._create_line_state(eta).expand(_START, loss)

    def _get_working_rows(self, expansion: Expansion) -> Dataset:
        if expansion.rows is None:
            raise ValueError(OVERFLOW_MESSAGE)
        return replace(self.data, y=expansion.rows.y, weights=expansion.rows.weights)

    def _create_null_point(self) -> AbsorbedPredictor:
        null, effects = self.state.null_point, np.zeros(self.structure.level_count)
        effects[: self.structure.primary_count] = null.intercept
        if null.coef.any():  # it keeps the predictors in the link's range
            arguments = null.coef, effects, null.origin
            return AbsorbedPredictor.evaluate(self.data, self.structure, *arguments)
        return AbsorbedPredictor(null.coef, effects, np.full(self.data.n_rows, null.intercept))

    def _estimate_predictors(self) -> Array:
        """For means halfway between each y and the mean of its primary level."""
        structure, y, weights = self.structure, self.data.y[:, 0], self.data.weights
        codes, count = structure.codes[structure.primary], structure.primary_count
        terms = np.ascontiguousarray(y) if weights is None else y * weights
        inverse_weights = self.level_solver.schur.inverse_weights[:count]
        means = (sum_weights(codes, terms, count) * inverse_weights).take(codes)
        means += y
        eta = self.family.link.compute_predictor(np.multiply(means, 0.5, out=means))
        lower, upper = self.family.predictor_bounds
        np.copyto(eta, self.point.values, where=~((lower < eta) & (eta < upper)))
        return eta

    def _is_divergent(self, line: SolverState, step: Step, changes: Array) -> bool:
        if step.decrement > _MAX_DIVERGENT_DECREMENT * self.state.scale:
            return False
        largest = max(changes.max(), -changes.min())
        if largest < MIN_DIVERGENT_CHANGE and not self.family.scales_margins:
            return False
        return measure_changes(self.family, _START, step.change, line.data).is_divergent

    def _mark_moving(self, change: AbsorbedPredictor) -> Array:
        """The rows that a divergent step moves toward their bound."""
        changes = change.values * compute_limit_signs(self.family, self.data.y[:, 0])
        if self.family.scales_margins:
            changes *= np.abs(self.family.compute_margin_slopes(self.point.values))
        return changes > MAX_FINAL_CHANGE

    def _has_outliers(self, coef_change: Array, is_moving: Array) -> bool:
        """Whether a divergent step is due to extreme values of a column that otherwise varies."""
        if is_moving.all() or not coef_change.size:
            return False
        weights = ~is_moving * (1.0 if self.data.weights is None else self.data.weights)
        stationary = summarize_columns(replace(self.data, weights=weights))
        variances = self.state.columns.variance
        is_outlier = mark_outlier_columns(stationary.mean, stationary.variance, variances)
        terms = np.abs(coef_change) * np.sqrt(variances)
        return bool((terms[is_outlier] > _MIN_DIVERGENT_TERM).any())


def _may_be_last_step(previous: float, progress: float, tol: float) -> bool:
    """From the relative decrements of the last two steps, assuming quadratic convergence."""
    if progress <= tol**1.5:
        return True
    return progress <= tol and (progress**3 <= (tol * previous) ** 2 or 100 * progress > previous)


def _sum_squares(values: Array, weights: Array | None) -> float:
    assert weights is not None

    def sum_range(start: int, stop: int) -> float:
        return float(np.einsum("i,i,i", *(x[start:stop] for x in (values, values, weights))))

    return sum(parallel_ranges(sum_range, len(values), 3 * READ_COST))
