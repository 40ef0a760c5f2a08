"""Coordinate descent with Anderson acceleration for the elastic net, on rows or moments."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np

from fastreg._design.layout import to_column_major
from fastreg._io.dataset import Dataset
from fastreg._moments.accumulation import accumulate_moments
from fastreg._moments.columns import ColumnMoments, compute_column_moments
from fastreg._moments.factorization import factorize_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import limit_blas_threads, parallel_map, single_threaded_blas
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.accumulation import compute_level_moments
from fastreg._solvers.elimination.lasso import LevelLassoSolver
from fastreg._solvers.elimination.term import find_lasso_term
from fastreg._solvers.method_selection import (
    MAX_SUBSAMPLE_DECIDED_COLUMNS,
    MIN_PARALLEL_PATH_SIZE,
    MIN_TALL_ASPECT_RATIO,
    get_max_working_set_size,
    prefers_eliminated_lasso,
    prefers_lasso_gram,
)
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.quadratic.coordinate_descent.group_solver import create_target_solver
from fastreg._solvers.quadratic.coordinate_descent.problem import TargetProblem
from fastreg._solvers.quadratic.coordinate_descent.sources import (
    LevelSource,
    LossSource,
    MomentSource,
    SparseSource,
    TallSource,
    WideSource,
    drop_zero_weight_rows,
)
from fastreg._solvers.quadratic.coordinate_descent.target_solver import (
    MIN_PIVOT_RATIO,
    TargetSolver,
)
from fastreg._solvers.result import SolverOptions, SolverResult
from fastreg._solvers.working_set import solve_on_working_sets

_SUBSAMPLE_STEP = 25


def _get_column_moments(moments: Moments) -> ColumnMoments:
    p, total, mean = moments.n_columns, moments.total_weight, moments.mean
    if isinstance(moments, LevelMoments):
        targets = np.eye(len(mean), moments.n_targets, -p)
        squares, products = moments.squares, moments.multiply_scatter(targets)
    else:
        squares, products = moments.scatter.diagonal(), moments.scatter[:, p:]
    variance, covariance = squares / total, products[:p] / total
    return ColumnMoments(total, mean[:p], variance[:p], mean[p:], variance[p:], covariance)


class CoordinateDescentSolver:
    """Solves on one dataset or set of moments. ``n_alphas`` is the expected number of fits.

    A dataset's weights may be zero. ``moments`` is None unless they were given or worth forming.
    """

    def __init__(
        self,
        source: Moments | Dataset,
        penalty: ElasticNetPenalty,
        options: SolverOptions,
        n_alphas: int = 1,
    ) -> None:
        self.options = options
        self.data: Dataset | None = None
        self.moments: Moments | None = None
        self.level_moments: LevelMoments | None = None
        self.report_progress: Callable[[int], object] = lambda fit_count: None
        if isinstance(source, Moments):
            self.moments, self.n_rows = source, source.n_samples
            if isinstance(source, LevelMoments) and penalty.is_separable:
                counts = source.n_columns - source.other_count, source.other_count
                self.level_moments = source if prefers_eliminated_lasso(*counts) else None
        else:
            weights = source.weights
            self.n_rows = source.n_rows if weights is None else int(np.count_nonzero(weights))
            if penalty.is_separable and find_lasso_term(source.X):
                rows = drop_zero_weight_rows(source)
                term = find_lasso_term(rows.X)
                assert term is not None
                self.level_moments = compute_level_moments(rows, term)
            if not self.level_moments and prefers_lasso_gram(
                source.X, n_alphas * (2 * source.y.shape[1] - 1)
            ):
                self.data, self.moments = source, accumulate_moments(drop_zero_weight_rows(source))
            else:
                self.data = replace(source, X=to_column_major(source.X))
        if self.moments is None:
            self.columns = compute_column_moments(self._rows)
        else:
            self.columns = _get_column_moments(self.moments)
        self.n_columns, self.n_targets = self.columns.covariance.shape
        self.penalty = penalty.resolve_scales(self.columns.mean, self.columns.variance)

    @property
    def _rows(self) -> Dataset:
        assert self.data is not None
        return self.data

    def solve(self, start: Array | None = None) -> SolverResult:
        """Fit at the penalty's strength, from the p × K coefficients ``start``."""
        weight = self.columns.total_weight
        path = self.run_descent(np.array([self.penalty.strength / weight]), 1, start)
        return SolverResult(
            path.coefs[0],
            path.intercepts[0],
            None,
            "cd",
            n_iter=int(path.n_iter.max()),
            converged=bool(path.converged.all()),
            moments=self.moments,
            dual_gap=weight * float(path.dual_gaps.sum()),
        )

    def run_descent(self, alphas: Array, count: int, start: Array | None) -> PathResult:
        """A path with fits at the first ``count`` of ``alphas``, which are strengths over Σ w."""
        path = PathResult.allocate(alphas, self.n_columns, self.n_targets)
        if not count:
            return path
        self._solve_target(path, 0, count, start)
        targets = range(1, self.n_targets)
        if self.moments is None or self.n_columns * count < MIN_PARALLEL_PATH_SIZE:
            for target in targets:
                self._solve_target(path, target, count, start)
        elif targets:
            # A solver may replace its moments, which must not depend on the order of the threads.
            parallel_map(lambda k: copy(self)._solve_target(path, k, count, start), targets)
        return path

    def create_problem(self, target: int) -> TargetProblem:
        return TargetProblem(self.columns, target, self.penalty, self.options.fit_intercept)

    def create_source(self, problem: TargetProblem) -> LossSource:
        if self.moments is not None:
            is_eliminated = self.moments is self.level_moments
            return (LevelSource if is_eliminated else MomentSource)(self.moments, problem)
        if self._rows.X.access == "columns":
            return SparseSource(self._rows, problem)
        is_tall = self._rows.n_rows >= MIN_TALL_ASPECT_RATIO * self.n_columns
        return (TallSource if is_tall else WideSource)(self._rows, problem)

    def _solve_target(self, path: PathResult, target: int, count: int, start: Array | None) -> None:
        problem, coef = self.create_problem(target), None if start is None else start[:, target]
        if self._solve_by_elimination(problem, path, count):
            return
        solver = create_target_solver(problem, self.options, self.n_rows, path, coef)
        first = 0 if self.moments else self._solve_on_rows(solver, path.alphas[:count])
        if first < count:
            self.moments = self.moments or accumulate_moments(drop_zero_weight_rows(self._rows))
            with limit_blas_threads(self.n_columns**3 / 6):
                self._solve_on_gram(self.moments, solver, range(first, count))
        if solver.tied_fits:
            solver.resolve_ties(self.create_source(problem))
        offsets = np.einsum("kj,j", solver.coefs, problem.origin)
        path.intercepts[:, target] = problem.y_origin - offsets

    def _solve_by_elimination(self, problem: TargetProblem, path: PathResult, count: int) -> bool:
        """Returns False, with ``path`` unchanged, if coordinate descent must fit the target."""
        if self.level_moments is None:
            return False
        p, target, penalty = self.n_columns, problem.target, problem.penalty
        solver = LevelLassoSolver(
            self.level_moments, target, problem.fit_intercept, penalty.positive
        )
        for index, alpha in enumerate(path.alphas[:count]):
            scaled = penalty.with_strength(alpha * self.columns.total_weight)
            with single_threaded_blas:
                terms = scaled.get_l1_term(p), scaled.get_quadratic_term(p)
                fit = solver.solve(*terms, problem.is_varying)
            if fit is None:
                path.coefs[:, :, target] = path.n_iter[:, target] = 0
                return False
            path.coefs[index, :, target], path.n_iter[index, target] = fit
        offsets = np.einsum("kj,j", path.coefs[:, :, target], problem.origin)
        path.intercepts[:, target] = problem.y_origin - offsets
        self.report_progress(count)
        return True

    def _solve_on_rows(self, solver: TargetSolver, alphas: Array) -> int:
        """Fit by working sets until the Gram matrix is cheaper. Returns the number of fits."""
        source, p = self.create_source(solver.problem), self.n_columns
        solver.set_source(source)
        max_size, gradient, fit_count = get_max_working_set_size(self._rows.X), None, 0
        if isinstance(source, TallSource) and not solver.coef.any():
            gradient, support_size = self._screen_on_subsample(solver.problem.target, alphas[:1])
            if p <= MAX_SUBSAMPLE_DECIDED_COLUMNS and support_size > max_size:
                return 0
        if gradient is None:
            gradient = source.compute_negative_gradient(solver.coef)
        for count in solve_on_working_sets(solver, alphas, gradient, max_size):
            fit_count += count
            self.report_progress(count)
        return fit_count

    def _solve_on_gram(self, moments: Moments, solver: TargetSolver, indices: range) -> None:
        problem, kernel, working = solver.problem, solver.kernel, solver.is_varying.nonzero()[0]
        loss, accurate_loss = MomentSource(moments, problem).create_loss(working), None
        kernel.set_working_set(loss, working)
        for index in indices:
            solver.solve_alpha(index, working, self.n_columns**3 / 20)
            is_inaccurate = solver.has_inexact_tie or kernel.min_pivot_ratio < MIN_PIVOT_RATIO
            if is_inaccurate and kernel.converged:
                # The Gram matrix squares a large condition number, and its R factor does not.
                if accurate_loss is None:
                    if self.data is not None:
                        rows = drop_zero_weight_rows(self.data)
                        self.moments = moments = factorize_moments(moments, rows)
                    accurate_loss = MomentSource(moments, problem).create_factor_loss()
                kernel.set_working_set(accurate_loss, working)
                for _ in range(3):
                    solver.solve_alpha(index, working)
                kernel.set_working_set(loss, working)
            self.report_progress(1)

    def _screen_on_subsample(self, target: int, alphas: Array) -> tuple[Array | None, int]:
        """Screening scores from a fit to a subsample, inflated for its error; its support size."""
        indices = np.arange(0, self._rows.n_rows, _SUBSAMPLE_STEP)
        sample = drop_zero_weight_rows(self._rows.take(indices))
        if sample.n_rows < 4 * self.n_columns:
            return None, 0
        solver = CoordinateDescentSolver(accumulate_moments(sample), self.penalty, self.options)
        path = PathResult.allocate(alphas, self.n_columns, self.n_targets)
        solver._solve_target(path, target, 1, None)
        coef, problem = path.coefs[0, :, target], solver.create_problem(target)
        gradient = solver.create_source(problem).compute_negative_gradient(coef)
        # With its own coefficient at zero, an active column's gradient exceeds the threshold.
        return 1.4 * (gradient + coef * problem.squares), int(np.count_nonzero(coef))
