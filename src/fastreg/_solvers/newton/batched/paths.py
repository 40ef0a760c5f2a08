"""The paths of a batch of fits: by shared passes where those are efficient, else one at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastreg._io.schema import Schema
from fastreg._io.source import MemorySource
from fastreg._objective.losses.base import Loss
from fastreg._objective.losses.multinomial import center_class_coefficients
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.progress import Advance, ignore_progress
from fastreg._runtime.threads import parallel_map, single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.newton.batched.iteration import BatchedNewton, FitBatch, FitState
from fastreg._solvers.newton.batched.model import has_quadratic_model
from fastreg._solvers.newton.batched.passes import (
    count_every_row,
    create_predictor,
    select_fit_rows,
)
from fastreg._solvers.newton.path import NewtonPathSolver
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import Iterate, SolverState
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.result import SolverOptions, SolverResult


@dataclass(frozen=True)
class FitRows:
    """What scoring needs to know of a fit's training rows."""

    schema: Schema
    total_weight: float
    means: Array | None
    """Of the columns, if some are categorical."""


type Consumer = Callable[[int, PathResult, FitRows], object]


class BatchedPathSolver:
    """``solve_paths`` may be called again with smaller alphas, and then continues each path.

    With ``is_per_weight``, a fit's strength is alpha times its total weight, and otherwise alpha.
    Only fit 0 has degrees of freedom.
    """

    def __init__(
        self,
        batch: FitBatch,
        penalty: ElasticNetPenalty,
        options: SolverOptions,
        is_per_weight: bool,
    ) -> None:
        self._batch, self._options = batch, options
        self.failures: list[SolverResult] = []
        """Fits that are separated or did not converge."""
        self._is_regular = _allows_lockstep(batch.loss, penalty)
        described = self._map_fits(lambda index: self._describe_fit(index, penalty))
        self._fits, self._summaries, self._means, self._points = map(
            list, zip(*described, strict=True)
        )
        self._weights = np.array([summary.total_weight for summary in self._summaries])
        self._multipliers = self._weights if is_per_weight else np.ones(batch.size)

    def _map_fits[Result](self, function: Callable[[int], Result]) -> list[Result]:
        """Batches are read by one thread at a time."""
        indices = range(self._batch.size)
        is_stream = self._batch.source.dataset is None
        return list(map(function, indices)) if is_stream else parallel_map(function, indices)

    def _describe_fit(self, index: int, penalty: ElasticNetPenalty) -> tuple:
        batch = self._batch
        state = SolverState(batch.loss, batch.fit_intercept, select_fit_rows(batch.source, index))
        solver = NewtonPathSolver(state, penalty, self._options)
        point, is_regular = None, not state.is_target_at_bound
        is_unpenalized = solver.penalty.get_weights(state.n_columns, 1) == 0
        if self._is_regular and is_regular and is_unpenalized.any():
            # Only Newton's method detects a separation, and leaves a constant column at zero.
            result = solver.fit_null_model()
            point = LinearPredictor.from_result(result)
            is_regular = result.converged and result.separated_columns is None
            is_regular &= bool(state.mean_squares[is_unpenalized].all())
        if not is_regular:
            self._is_regular = False
        null_weight = state.summary.total_weight * float(np.mean(state.null_model.curvature))
        means = state.columns.mean if state.summary.schema.categoricals else None
        point = point or (state.null_point if self._is_regular else None)
        return FitState(solver.penalty, state.scale, null_weight), state.summary, means, point

    def solve_paths(
        self, alphas: Array, consume: Consumer, advance: Advance = ignore_progress
    ) -> None:
        """Fit the decreasing ``alphas``, and pass each fit's index and path to ``consume``."""
        with single_threaded_blas:
            solutions = self._solve_in_lockstep(alphas, advance) if self._is_regular else []

        def finish_path(index: int) -> None:
            p, n_outputs = len(self._summaries[0].origin), self._batch.loss.n_outputs
            path = PathResult.allocate(alphas[: len(solutions)], p, n_outputs)
            path.df = np.empty(path.intercepts.shape)
            if solutions:
                self._write_solutions(index, solutions, path)
            if self._fits[index].penalty.l1_ratio:
                path.df = np.count_nonzero(path.coefs, axis=1)
            if len(solutions) < len(alphas):
                rest = self._solve_separately(index, alphas[len(solutions) :], advance)
                path = PathResult.concatenate([path, rest]) if solutions else rest
            rows = FitRows(self._summaries[index].schema, self._weights[index], self._means[index])
            consume(index, replace(path, alphas=alphas), rows)

        self._map_fits(finish_path)

    def _write_solutions(self, index: int, solutions: list[_Solutions], path: PathResult) -> None:
        for coef, solution in zip(path.coefs, solutions, strict=True):
            coef[solution.columns] = solution.coefs[index]
        path.intercepts[:] = [solution.intercepts[index] for solution in solutions]
        statistics = np.array([solution.statistics[index] for solution in solutions])
        path.n_iter[:], path.converged[:], decrements, df = statistics.T[..., None]
        path.df = df.repeat(self._batch.loss.n_outputs, axis=1)
        path.dual_gaps[:] = decrements / 2 / self._weights[index]

    def _solve_separately(self, index: int, alphas: Array, advance: Advance) -> PathResult:
        batch, rows = self._batch, select_fit_rows(self._batch.source, index)
        state = SolverState(batch.loss, batch.fit_intercept, rows, self._summaries[index])
        if (point := self._points[index]) is not None:
            state.warm_start = Iterate(point.with_origin(state.origin))
        solver = NewtonPathSolver(state, self._fits[index].penalty, self._options)
        solver.report_progress, solver.computes_ridge_df = advance, index == 0
        path = solver.solve_path(alphas * (self._multipliers[index] / self._weights[index]))
        self._points[index] = solver.last_point
        if solver.first_failure is not None:
            self.failures.append(replace(solver.first_failure, moments=None, r_factor=None))
        return path

    def _solve_in_lockstep(self, alphas: Array, advance: Advance) -> list[_Solutions]:
        """The fits at the first alphas, for as long as shared passes are efficient."""
        batch, summary = self._batch, self._summaries[0]
        origin, solutions = summary.origin * batch.fit_intercept, []
        start = np.array([_flatten_point(point, origin) for point in self._points])
        fits = [FitState(fit.penalty, fit.scale, fit.null_weight) for fit in self._fits]
        newton = BatchedNewton(batch, fits, origin, start, summary.n_samples, self._options)
        for alpha in alphas[alphas > 0].tolist():
            if not newton.solve(alpha * self._multipliers):
                break
            for index, fit in enumerate(fits):
                if fit.has_failed:
                    self._points[index] = create_predictor(origin, start[index])
                    path = self._solve_separately(index, np.array([alpha]), ignore_progress)
                    newton.set_solution(index, _flatten_point(self._points[index], origin))
                    fit.converged, fit.n_iter = path.converged[0, 0], path.n_iter[0, 0]
                    fit.decrement = 2 * path.dual_gaps[0, 0] * self._weights[index]
            start = newton.parameters
            solutions.append(_Solutions(newton, origin))
            advance(batch.size)
        self._points = [create_predictor(origin, parameters) for parameters in start]
        return solutions


class SinglePathSolver(NewtonPathSolver):
    """One path on rows in memory, as a batch of one fit.

    A ridge path is not, because its degrees of freedom need the Hessian at each solution.
    """

    def solve_path(self, alphas: Array) -> PathResult:
        state, paths = self._state, []
        if not (self.penalty.l1_ratio and _allows_lockstep(state.loss, self.penalty)):
            return super().solve_path(alphas)
        source = MemorySource(count_every_row(state.data))
        batch = FitBatch(source, 1, False, state.loss, state.fit_intercept)
        solver = BatchedPathSolver(batch, self.penalty, self._options, True)
        solver.solve_paths(alphas, lambda _, path, __: paths.append(path))
        self.first_failure = next(iter(solver.failures), None)
        state.warm_start = Iterate(self.get_point(paths[0], -1).with_origin(state.origin))
        return paths[0]


def _allows_lockstep(loss: Loss, penalty: ElasticNetPenalty) -> bool:
    """Steps without a line search need a convex loss that is finite everywhere."""
    is_plain = loss.has_exact_hessian and not (loss.is_restricted or loss.estimates_theta)
    is_penalized = bool(penalty.with_strength(1))
    return is_plain and is_penalized and not loss.is_quadratic and has_quadratic_model(penalty)


def _flatten_point(point: LinearPredictor, origin: Array) -> Array:
    coef, intercept = point.with_origin(origin).get_matrices()
    return np.column_stack([coef.T, intercept])


class _Solutions:
    """Every fit at one alpha, on the columns that any of them uses."""

    def __init__(self, newton: BatchedNewton, origin: Array) -> None:
        self.columns, first = newton.find_used_columns(), newton.fits[0]
        self.coefs = newton.parameters[..., self.columns].swapaxes(1, 2)
        shifts = np.einsum("j,fjk->fk", origin[self.columns], self.coefs)
        self.intercepts = newton.parameters[..., -1] - shifts
        df = [np.nan] * len(newton.fits)
        if self.coefs.shape[2] > 1:
            self.intercepts -= self.intercepts.mean(axis=1, keepdims=True)
            for coef, fit in zip(self.coefs, newton.fits, strict=True):
                penalty = fit.penalty.select_columns(self.columns).with_strength(fit.strength)
                coef[:] = center_class_coefficients(coef, penalty)
        elif first.model and not first.penalty.l1_ratio:
            df[0] = first.model.compute_ridge_df(first.strength)
        self.statistics = [
            (fit.n_iter, fit.converged, fit.decrement, ridge_df)
            for fit, ridge_df in zip(newton.fits, df, strict=True)
        ]
