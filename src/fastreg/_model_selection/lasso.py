"""Cross-validating lasso and elastic-net penalties."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import numpy as np

from fastreg._design.layout import to_column_major
from fastreg._io.dataset import Dataset
from fastreg._model_selection.fold_moments import (
    FoldMoments,
    compute_fold_moments,
    fold_moments_fit_in_memory,
)
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.formula_folds import relearn_fold, shares_design
from fastreg._model_selection.grids import compute_extension, is_grid_truncated
from fastreg._model_selection.linear_scores import compute_linear_errors, compute_squared_errors
from fastreg._model_selection.scores import Scores, map_folds
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.progress import Advance, ignore_progress, show_progress
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.elimination.term import find_lasso_term
from fastreg._solvers.method_selection import prefers_lasso_gram
from fastreg._solvers.path import MAX_EXTENSIONS
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.quadratic.coordinate_descent.path import ElasticNetPathSolver
from fastreg._solvers.result import SolverOptions

Paths = list[tuple[float, Array]]
"""For each l1_ratio, that and its penalties."""

_CANCELLATION_RATIO = 1e-7  # of the error to the variance of y


class ElasticNetFolds:
    """The folds of a dataset or of a stream. ``solver`` fits all the rows."""

    def __init__(
        self,
        source: tuple[Dataset, Folds] | FoldMoments,
        penalty: ElasticNetPenalty,
        options: SolverOptions,
        n_fits: int,
        verbose: bool = False,
    ) -> None:
        self.create_solver = partial(
            ElasticNetPathSolver, penalty=penalty, options=options, n_alphas=n_fits
        )
        self.verbose = verbose
        self.unconverged: list[PathResult] = []
        self.moments: FoldMoments | None = None
        if isinstance(source, FoldMoments):
            self.moments = source
        else:
            self.data, self.folds = source
            prefers_gram = prefers_lasso_gram(self.data.X, n_fits * len(self.folds))
            is_eliminated = penalty.is_separable and bool(find_lasso_term(self.data.X))
            prefers_gram &= not is_eliminated
            if prefers_gram and fold_moments_fit_in_memory(*source) and shares_design(*source):
                self.moments = compute_fold_moments(*source, refine=False)
            elif not is_eliminated:
                self.data = replace(self.data, X=to_column_major(self.data.X))
        self.solver = self.create_solver(self.moments.total if self.moments else self.data)

    def score_paths(self, paths: Paths) -> Scores:
        """Of every penalty of each path in turn."""
        if self.moments is None:
            with self._show_progress(paths, len(self.folds)) as advance:
                compute = partial(self._compute_fold_errors, paths=paths, advance=advance)
                by_fold = map_folds(compute, len(self.folds))
            errors = np.stack(by_fold, axis=1).mean(axis=2)
            return Scores.from_folds(errors, self.folds.compute_weights(self.data))
        errors, total = self._compute_moment_errors(self.moments, paths), self.moments.total
        variances = total.squares[total.n_columns :] / total.total_weight
        has_cancelled = (errors.mean(axis=1) < _CANCELLATION_RATIO * variances).any()
        is_unpenalized = not all(alphas.all() for _, alphas in paths)
        if (has_cancelled or is_unpenalized) and not total.is_factored:
            self.moments = self.moments.refine_precision(self.data, self.folds)
            errors = self._compute_moment_errors(self.moments, paths)
        return Scores.from_folds(errors.mean(axis=2), self.moments.weights)

    def search_grids(
        self, ratios: list[float], grids: Array, extend: bool
    ) -> tuple[Array, Scores, PathResult]:
        """Score a row of ``grids`` for each l1_ratio, and fit the best row to all the data.

        With ``extend``, the geometric grids grow by a third of their initial length for as long as
        a smaller penalty may lower the error. Returns the final grids, their scores and that fit.
        """
        scores, count = self.score_paths(list(zip(ratios, grids, strict=True))), grids.shape[1]
        for n_remaining in range(MAX_EXTENSIONS if extend and count > 1 else 0, -1, -1):
            result = scores.create_result([{}] * grids.size, -grids.ravel())
            row = result.best_index // grids.shape[1]
            self.solver.set_l1_ratio(ratios[row])
            with show_progress(self.verbose, "Path on all rows", grids.shape[1], "fit") as advance:
                self.solver.report_progress = advance
                path = self.solver.solve_path(grids[row])
            self.solver.report_progress = ignore_progress
            if not (n_remaining and self._is_grid_truncated(path, scores, result.best_index)):
                break
            added = compute_extension(grids, count)
            indices = np.arange(grids.size + added.size)
            order = np.hstack(
                [part.reshape(len(grids), -1) for part in np.split(indices, [grids.size])]
            )
            added_scores = self.score_paths(list(zip(ratios, added, strict=True)))
            grids = np.hstack([grids, added])
            scores = Scores.concatenate([scores, added_scores], order.ravel())
        return grids, scores, path

    def _is_grid_truncated(self, path: PathResult, scores: Scores, best: int) -> bool:
        """Whether a penalty below those of ``path`` may improve on the candidate ``best``."""
        if scores.mean[best] <= EPS * self.solver.create_problem(0).y_square:
            return False
        estimate_cost = partial(self.solver.estimate_shrinkage_cost, path)
        return is_grid_truncated(scores, best, path.alphas, estimate_cost)

    def score_candidates(self, settings: list[tuple[float, float]], training: bool) -> Scores:
        """Of (l1_ratio, alpha) pairs in any order, which are fitted as one path for each ratio."""
        ratios, alphas = np.array(settings, dtype=np.float64).T
        paths = [(float(ratio), -np.sort(-alphas[ratios == ratio])) for ratio in np.unique(ratios)]
        scores = self.score_paths(paths)
        if training:
            rows = self.moments.total if self.moments else self.data
            models = self._fit_paths(self.solver, paths)
            scores.training = compute_squared_errors(rows, *models).mean(axis=1)
        return Scores.concatenate([scores], np.lexsort((-alphas, ratios)).argsort())

    def _compute_moment_errors(self, moments: FoldMoments, paths: Paths) -> Array:
        with self._show_progress(paths, len(moments)) as advance:
            return compute_linear_errors(
                moments, lambda rows: self._fit_paths(self.create_solver(rows), paths, advance)
            )

    def _show_progress(self, paths: Paths, fold_count: int) -> AbstractContextManager[Advance]:
        fit_count = fold_count * self.solver.n_targets * sum(len(alphas) for _, alphas in paths)
        return show_progress(self.verbose, "Cross-validation", fit_count, "fit")

    def _compute_fold_errors(self, fold: int, paths: Paths, advance: Advance) -> Array:
        train, test = self.folds.split(fold)
        data = relearn_fold(self.data, train)
        if data.X.take_row_work:  # zero weights avoid a copy
            counts = np.bincount(train, minlength=data.n_rows).astype(np.float64)
            rows = replace(data, weights=counts if data.weights is None else counts * data.weights)
        else:
            rows = data.take(train)
        models = self._fit_paths(self.create_solver(rows), paths, advance)
        return compute_squared_errors(data.take(test), *models, rows)

    def _fit_paths(
        self, solver: ElasticNetPathSolver, paths: Paths, advance: Advance = ignore_progress
    ) -> tuple[Array, Array]:
        """Penalties × columns × targets coefficients, and their intercepts."""
        results, solver.report_progress = [], advance
        for l1_ratio, alphas in paths:
            solver.set_l1_ratio(l1_ratio)
            results.append(solver.solve_path(alphas))
        self.unconverged += [result for result in results if not result.converged.all()][:1]
        coefs = [result.coefs for result in results]  # a single wide path is not copied
        return (
            np.ascontiguousarray(np.concatenate(coefs) if len(coefs) > 1 else coefs[0]),
            np.concatenate([result.intercepts for result in results]),
        )
