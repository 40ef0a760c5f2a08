"""Regularization paths by warm-started Newton fits."""

from dataclasses import replace
from functools import partial

import numpy as np

from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.triangular import invert_triangular
from fastreg._objective.objective import Objective
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.progress import Advance, ignore_progress
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import CHEAP_GRAM_COLUMNS
from fastreg._solvers.newton.passes import compute_deviance, compute_negative_gradient
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.solver import (
    compute_null_deviance,
    minimize_objective,
    resolve_penalty,
)
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.path import PathSolver, compute_gains
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.result import SolverOptions, SolverResult

_MAX_REFITTED_SIZE = 500
_REFIT_ALPHA_RATIO = 1e-9
_REFIT_OPTIONS = SolverOptions(tol=1e-3, max_iter=50)
_MIN_CLASS_DEVIANCE_RATIO = 1e-3
"""To the null deviance. That of separable classes falls for as long as the penalty does."""


class NewtonPathSolver(PathSolver):
    first_failure: SolverResult | None = None
    """The first fit of the last path that is separated or did not converge."""
    last_point: LinearPredictor
    computes_ridge_df = True
    report_progress: Advance = staticmethod(ignore_progress)
    _null_fit: LinearPredictor | None = None

    def __init__(
        self, state: SolverState, penalty: ElasticNetPenalty, options: SolverOptions
    ) -> None:
        self._state, self._options, self._total_weight = state, options, state.summary.total_weight
        self.penalty, self.n_rows = resolve_penalty(state, penalty), state.summary.n_samples

    def _minimize(self, penalty: ElasticNetPenalty) -> SolverResult:
        state = self._state
        objective = Objective(state.loss, penalty, state.fit_intercept)
        return minimize_objective(objective, state.source, self._options, state)

    def solve_path(self, alphas: Array) -> PathResult:
        path = PathResult.allocate(alphas, self._state.n_columns, self._state.n_outputs)
        path.df, self.first_failure = np.empty(path.intercepts.shape), None
        path.losses = [] if self._state.loss.estimates_theta else None
        if self._null_fit is not None:
            self._state.warm_start = Iterate(self._null_fit)
        for i, alpha in enumerate(alphas.tolist()):
            penalty = self.penalty.with_strength(alpha * self._total_weight)
            result = self._minimize(penalty)
            if result.separated_columns is not None or not result.converged:
                self.first_failure = self.first_failure or result
            path.coefs[i], path.df[i] = result.coef, self._compute_df(result, penalty)
            self.last_point = LinearPredictor.from_result(result)
            path.intercepts[i] = self.last_point.evaluate_at(0.0)
            path.dual_gaps[i] = result.dual_gap / self._total_weight
            path.n_iter[i], path.converged[i] = result.n_iter, result.converged
            if path.losses is not None:
                path.losses.append(self._state.loss)
            self.report_progress(1)
        if self.penalty.l1_ratio:
            path.df = path.df.astype(int)
        return path

    def fit_null_model(self) -> SolverResult:
        """The fit whose penalized coefficients are zero."""
        return self._minimize(replace(self.penalty, strength=1e100, l1_ratio=1.0))

    def compute_null_gradient(self) -> Array:
        if not self.penalty:
            raise ValueError("Every penalty_factor is 0, so there is no path.")
        self._null_fit = self._null_fit or LinearPredictor.from_result(self.fit_null_model())
        # The margin keeps rounding from activating a coefficient at the first alpha.
        return self._compute_gradient(self._null_fit)[:-1] * (1 + 1e-9)

    def _compute_gradient(self, point: LinearPredictor) -> Array:
        """In [coef; intercept], with a column for each output, and per unit of weight."""
        loss = self._state.loss
        sums = self._state.source.map_reduce(lambda x: compute_negative_gradient(loss, point, x)[1])
        return sums.reshape(len(sums), -1) / -self._total_weight

    def get_curvatures(self) -> Array:
        return self._state.mean_squares * float(np.mean(self._state.null_model.curvature))

    def evaluate_last_fit(self, path: PathResult, target: int) -> tuple[Array, float]:
        state, point = self._state, self._state.get_start_point()
        deviance = compute_deviance(state.loss, point, state.data)
        gradient = -state.compute_negative_gradient(point).reshape(state.n_columns, -1)[:, target]
        return gradient / self._total_weight, deviance / self._total_weight

    @staticmethod
    def get_point(path: PathResult, index: int) -> LinearPredictor:
        coef, intercept = path.coefs[index], path.intercepts[index]
        return LinearPredictor.from_result(SolverResult(coef.copy(), intercept.copy(), None, ""))

    def is_nearly_exact(self, deviance: float) -> bool:
        """Whether a mean deviance is so small that no penalty matters."""
        state = self._state
        has_classes = state.n_outputs > 1 or getattr(state.loss, "is_binary", False)
        ratio = _MIN_CLASS_DEVIANCE_RATIO if has_classes else EPS
        null_deviance = compute_null_deviance(state) / self._total_weight
        return not null_deviance or deviance <= ratio * null_deviance

    def estimate_shrinkage_cost(
        self, path: PathResult, is_per_weight: bool, deviance: float
    ) -> float:
        """How much the last alpha of ``path`` adds to its held-out mean ``deviance``.

        It is the gain in training deviance without the penalty, less 2·deviance/n for each
        coefficient, as in Mallows's Cp.
        """
        state, point = self._state, self.get_point(path, -1).with_origin(self._state.origin)
        if path.losses:
            state.replace_loss(path.losses[-1])
        gradient, curvatures = self._compute_gradient(point), self.get_curvatures()
        cp_penalty, positive = 2 * deviance / self.n_rows, self.penalty.positive
        gains = np.array([compute_gains(x, curvatures, positive) for x in gradient[:-1].T])
        cost = float(np.maximum(gains - cp_penalty, 0).sum())
        if gradient.size > min(self.n_rows // 2, _MAX_REFITTED_SIZE):
            return cost
        # Correlated columns may gain only jointly, and an outlier's curvature may hide a gain.
        shrunk, state.warm_start = self._compute_deviance(point), Iterate(point)
        unit = self._total_weight if is_per_weight else 1
        penalty = self.penalty.with_strength(path.alphas[-1] * _REFIT_ALPHA_RATIO * unit)
        objective = Objective(state.loss, penalty, state.fit_intercept)
        result = minimize_objective(objective, state.source, _REFIT_OPTIONS, state)
        gain = shrunk - self._compute_deviance(LinearPredictor.from_result(result))
        return max(cost, gain - gains.size * cp_penalty)

    def _compute_deviance(self, point: LinearPredictor) -> float:
        compute = partial(compute_deviance, self._state.loss.scoring_loss, point)
        return self._state.source.map_reduce(compute) / self._total_weight

    def _compute_df(self, result: SolverResult, penalty: ElasticNetPenalty) -> float | Array:
        """The number of nonzero coefficients, or for an L2 penalty the trace of the hat matrix."""
        state, moments, coef = self._state, result.moments, result.coef[:, 0]
        if state.n_outputs > 1:  # a trace does not divide among the classes
            return np.count_nonzero(result.coef, axis=0) if penalty.l1_ratio else np.nan
        active = np.flatnonzero(coef) if penalty.positive else slice(len(coef))
        if penalty.l1_ratio or (penalty.positive and not coef.any()):
            return int(np.count_nonzero(coef))
        if not penalty and result.rank is not None and not penalty.positive:
            return result.rank
        if not self.computes_ridge_df:
            return np.nan
        is_cheap = not state.uses_rows and state.n_columns <= CHEAP_GRAM_COLUMNS
        if moments is None and is_cheap and not state.loss.is_quadratic:
            assert state.warm_start is not None
            expansion = state.expand(state.warm_start.point)
            state.warm_start.expansion, moments = expansion, expansion.moments  # for the next fit
        if moments is None:
            return np.nan
        l2 = penalty.get_quadratic_term(len(coef))[active]
        gram = moments.gram(state.fit_intercept)[active][:, active]
        if not (factor := try_cholesky(gram, l2, 0)):
            return np.nan
        inverse = invert_triangular(factor.r_factor)
        return max(len(l2) - float(np.einsum("j,jk,jk", l2, inverse, inverse)), 0.0)
