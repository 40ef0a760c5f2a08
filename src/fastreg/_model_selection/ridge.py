"""Cross-validating ridge penalties. Least squares is the penalty zero."""

from collections.abc import Sequence

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._model_selection.fold_moments import (
    FoldMoments,
    compute_fold_moments,
    fold_moments_fit_in_memory,
)
from fastreg._model_selection.folds import Folds, Split
from fastreg._model_selection.formula_folds import has_learned_design, shares_design, split_dataset
from fastreg._model_selection.leave_one_out import score_leave_one_out, should_keep_errors
from fastreg._model_selection.linear_scores import compute_linear_errors, compute_squared_errors
from fastreg._model_selection.scores import Scores, map_folds
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.progress import show_progress
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import prefers_row_space_folds
from fastreg._solvers.quadratic.ridge_path.segments import PathSegment, join_segments
from fastreg._solvers.quadratic.ridge_path.solver import RidgePathSolver, compute_ridge_fits
from fastreg._solvers.quadratic.ridge_path.spectral import resolve_unit_penalty
from fastreg._solvers.quadratic.row_space import RowSpace
from fastreg._solvers.result import SolverOptions


def has_closed_form(solver: RidgePathSolver, is_affine_invariant: bool = False) -> bool:
    """Whether leaving out a row is a rank-one update. It is not if scales or knots change."""
    if has_learned_design(solver.data.schema, is_affine_invariant):
        return False
    return solver.is_decomposable and not (solver.penalty.standardize or solver.penalty.positive)


class RidgeFolds:
    """Cross-validates a ridge path, and shares its statistics with the fit to all the rows."""

    def __init__(
        self,
        solver: RidgePathSolver,
        folds: Folds,
        verbose: bool = False,
        is_affine_invariant: bool = False,
    ) -> None:
        self.solver, self.folds, self.verbose = solver, folds, verbose
        self.is_closed_form = folds.is_leave_one_out and has_closed_form(
            solver, is_affine_invariant
        )
        self.moments = None
        is_tall = solver.is_tall and solver.is_tall_with(folds.min_training_row_count)
        if (
            is_tall
            and not (self.is_closed_form or solver.eliminated_term)
            and fold_moments_fit_in_memory(solver.data, folds)
            and shares_design(solver.data, folds, is_affine_invariant)
        ):
            self.moments = compute_fold_moments(solver.data, folds, refine=False)
            solver.moments = self.moments.total

    def compute_segments(self, alphas: Array) -> list[PathSegment]:
        """The fits to all the rows."""
        return self.solver.compute_segments(alphas, with_leverages=self.is_closed_form)

    def compute_scores(
        self, alphas: Array, segments: list[PathSegment] | None = None, by_target: bool = False
    ) -> list[Scores]:
        """For each target, or for their average. ``segments`` are the fits to all the rows."""
        solver, folds = self.solver, self.folds
        data, penalty, options = solver.data, solver.penalty, solver.options
        if self.is_closed_form:
            return self._score_rows(alphas, segments or self.compute_segments(alphas), by_target)
        if self.moments is not None:
            unit_penalty = resolve_unit_penalty(self.moments.total, penalty)
            min_l2 = alphas.min() * unit_penalty.get_quadratic_term(data.X.shape[1])
            self.moments = self.moments.refine_precision(data, folds, min_l2)
            return score_fold_moments(
                self.moments, penalty, options, alphas, by_target, self.verbose
            )
        if (penalty := penalty.with_strength(alphas.min())) and self._can_use_row_space():
            origin = solver.columns.mean * options.fit_intercept
            space = RowSpace(data, origin, penalty, data.total_weight)
            data, penalty = space.data, ElasticNetPenalty(factors=space.factors)
        by_fold = map_folds(
            lambda k: _compute_refit_errors(data, folds.split(k), penalty, options, alphas),
            len(folds),
            self.verbose,
        )
        return _create_scores(np.stack(by_fold, axis=1), folds.compute_weights(data), by_target)

    def _can_use_row_space(self) -> bool:
        solver, data = self.solver, self.solver.data
        if data.schema.has_grouped_columns or not prefers_row_space_folds(data.X, len(self.folds)):
            return False
        varies = solver.columns.variance.any()
        return bool(has_closed_form(solver) and varies and RowSpace.fits_in_memory(data))

    def _score_rows(
        self, alphas: Array, segments: list[PathSegment], by_target: bool
    ) -> list[Scores]:
        data, penalty, options = self.solver.data, self.solver.penalty, self.solver.options

        def refit(row: int, indices: Array) -> Array:
            split = self.folds.split(row)
            return _compute_refit_errors(data, split, penalty, options, alphas[indices])

        n_candidates = len(alphas) * (data.y.shape[1] if by_target else 1)
        keep_errors = should_keep_errors(data.n_rows, n_candidates)
        fit_count = data.n_rows * len(alphas)
        with show_progress(self.verbose, "Leave-one-out", fit_count, "fit") as advance:
            scores = [
                score_leave_one_out(data, segment, refit, by_target, keep_errors, advance)
                for segment in segments
            ]
        order = np.argsort(np.concatenate([segment.indices for segment in segments]))
        return [Scores.concatenate(parts, order) for parts in zip(*scores, strict=True)]


def score_fold_moments(
    moments: FoldMoments,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    alphas: Array,
    by_target: bool,
    verbose: bool,
) -> list[Scores]:
    errors = compute_linear_errors(
        moments, lambda train: compute_ridge_fits(train, penalty, options, alphas), verbose
    )
    return _create_scores(errors, moments.weights, by_target)


def _compute_refit_errors(
    data: Dataset, split: Split, penalty: ElasticNetPenalty, options: SolverOptions, alphas: Array
) -> Array:
    train, test = split_dataset(data, split)
    path = join_segments(RidgePathSolver(train, penalty, options).compute_segments(alphas), alphas)
    return compute_squared_errors(test, path.coefs, path.intercepts, train)


def _create_scores(errors: Array, weights: Array, by_target: bool) -> list[Scores]:
    tables = errors.transpose(2, 0, 1) if by_target else [errors.mean(axis=2)]
    return [Scores.from_folds(table, weights) for table in tables]


def score_ridge(
    data: Dataset,
    folds: Folds,
    penalty: ElasticNetPenalty,
    options: SolverOptions,
    alphas: Sequence[float],
    training: bool,
) -> Scores:
    """The scores of ``penalty`` at the strengths ``alphas``."""
    strengths = np.array(alphas, dtype=np.float64)
    is_affine_invariant = options.fit_intercept and not (strengths.any() or penalty.positive)
    validation = RidgeFolds(
        RidgePathSolver(data, penalty, options), folds, is_affine_invariant=is_affine_invariant
    )
    segments = validation.compute_segments(strengths) if training else None
    (scores,) = validation.compute_scores(strengths, segments)
    if segments:
        path = join_segments(segments, strengths)
        rows = validation.moments.total if validation.moments else validation.solver.data
        scores.training = compute_squared_errors(rows, path.coefs, path.intercepts).mean(axis=1)
    return scores
