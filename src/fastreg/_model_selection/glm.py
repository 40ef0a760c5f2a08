"""Cross-validating the penalty of a generalized linear or multinomial model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._model_selection.fold_batches import ALL_ROWS, FoldBatch, FoldSource
from fastreg._model_selection.grids import compute_extension, is_grid_truncated
from fastreg._model_selection.linear_scores import average_absent_levels
from fastreg._model_selection.scores import Scores
from fastreg._model_selection.scoring import PredictionScorer, check_fold_errors
from fastreg._objective.losses.base import Loss, compute_weighted_sum
from fastreg._objective.objective import Objective
from fastreg._runtime.progress import Advance, show_progress
from fastreg._runtime.types import Array
from fastreg._solvers.newton.batched.iteration import FitBatch
from fastreg._solvers.newton.batched.paths import BatchedPathSolver, FitRows
from fastreg._solvers.newton.multinomial.passes import compute_probabilities
from fastreg._solvers.newton.path import NewtonPathSolver
from fastreg._solvers.path import MAX_EXTENSIONS
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.result import SolverOptions, SolverResult

_CHUNK_VALUES = 4_000_000
_MAX_STACKED_VALUES = 2**15


@dataclass(frozen=True)
class PathSettings:
    options: SolverOptions
    is_per_weight: bool
    """Whether a fit's strength is alpha times its total weight, or else alpha."""
    scorer: PredictionScorer | None = None
    keeps_fold_paths: bool = False
    verbose: bool = False


@dataclass
class FitPath:
    """One fold's results at each alpha so far, or those of all the rows."""

    deviances: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    """Those of the scorer, or else the deviances."""
    path: PathResult | None = None


class FoldPaths:
    """The paths of one penalty in every fold, which ``extend`` lengthens."""

    def __init__(
        self, folds: FoldSource, objective: Objective, settings: PathSettings, fits_all_rows: bool
    ) -> None:
        self._folds, self._objective, self.settings = folds, objective, settings
        self._solvers = [(x, self._create_solver(x)) for x in folds.iter_batches(fits_all_rows)]
        self.fits = {fold: FitPath() for batch, _ in self._solvers for fold in batch.folds}

    def _create_solver(self, batch: FoldBatch) -> BatchedPathSolver:
        objective, settings = self._objective, self.settings
        fits = FitBatch(
            batch.source,
            len(batch.folds),
            batch.is_partition,
            objective.loss,
            objective.fit_intercept,
        )
        return BatchedPathSolver(fits, objective.penalty, settings.options, settings.is_per_weight)

    @property
    def failures(self) -> list[SolverResult]:
        return [failure for _, solver in self._solvers for failure in solver.failures]

    @property
    def path(self) -> PathResult:
        """On all the rows."""
        path = self.fits[ALL_ROWS].path
        assert path is not None
        return path

    def extend(self, alphas: Array, advance: Advance) -> None:
        for batch, solver in self._solvers:
            solver.solve_paths(alphas, partial(self._score_path, batch), advance)

    def _score_path(self, batch: FoldBatch, index: int, path: PathResult, train: FitRows) -> None:
        fit = self.fits[fold := batch.folds[index]]
        coefs, intercepts = path.coefs, path.intercepts
        if train.means is not None:  # a level that the training rows lack has the average effect
            coefs, intercepts = average_absent_levels(coefs, intercepts, train.means, train.schema)
        losses = path.losses or [self._objective.loss] * len(coefs)
        scorer, weight = self.settings.scorer, train.total_weight
        sums = batch.get_test_rows(fold).map_reduce(
            partial(sum_errors, coefs, intercepts, losses, scorer)
        )
        deviances, errors = sums / (weight if fold == ALL_ROWS else self._folds.weights[fold])
        fit.deviances += deviances.tolist()
        fit.errors += errors.tolist()
        if fold == ALL_ROWS or self.settings.keeps_fold_paths:
            fit.path = path if fit.path is None else PathResult.concatenate([fit.path, path])

    def create_scores(self, uses_scorer: bool = True) -> Scores:
        by_fold = {k: x.errors if uses_scorer else x.deviances for k, x in self.fits.items()}
        training = by_fold.pop(ALL_ROWS, None)
        errors = np.transpose(list(by_fold.values()))
        if uses_scorer and self.settings.scorer is not None:
            check_fold_errors(errors, self.settings.scorer.scoring)
        return Scores.from_folds(errors, self._folds.weights, training)


def _iter_predictors(coefs: Array, intercepts: Array, data: Dataset) -> Iterator[Array]:
    """The linear predictor of each fit of a path, with the offset."""
    design, n_outputs = data.X, coefs.shape[2]
    if 0 < len(used := np.flatnonzero(coefs.any(axis=(0, 2)))) < coefs.shape[1] / 2:
        design, coefs = design.select_columns(used), coefs[:, used]
    step = 1 + _CHUNK_VALUES // (data.n_rows * n_outputs)
    for fits in (slice(start, start + step) for start in range(0, len(coefs), step)):
        columns = np.concatenate(coefs[fits], axis=1)
        values = design.dot(columns, constant=intercepts[fits].ravel())
        for eta in values.reshape(data.n_rows, -1, n_outputs).swapaxes(0, 1):
            yield eta.copy() if n_outputs > 1 else eta[:, 0] + data.extras.get("offset", 0.0)


def sum_errors(
    coefs: Array,
    intercepts: Array,
    losses: list[Loss],
    scorer: PredictionScorer | None,
    data: Dataset,
) -> Array:
    """A row of deviances and one of errors, times the rows' weight. Only deviances add up."""
    y, sums = np.ascontiguousarray(data.y[:, 0]), np.empty((2, len(coefs)))
    predictors = _iter_predictors(coefs, intercepts, data)
    is_small = data.n_rows * len(coefs) <= _MAX_STACKED_VALUES
    if is_small and scorer is None and all(loss is losses[0] for loss in losses):
        stacked = np.tile(y, len(coefs)), np.concatenate(list(predictors))
        values = losses[0].scoring_loss.compute_loss(*stacked).reshape(len(coefs), -1)
        sums[:] = [2 * compute_weighted_sum(row, data.weights) for row in values]
        return sums
    for i, eta in enumerate(predictors):
        loss = losses[i]
        sums[:, i] = 2 * compute_weighted_sum(loss.scoring_loss.compute_loss(y, eta), data.weights)
        if scorer is None:
            continue
        if scorer.scoring == "neg_log_loss" and scorer.classes is not None:
            sums[1, i] /= 2  # which is defined even if these rows lack a class
        else:
            means = (
                compute_probabilities(eta.copy()) if eta.ndim > 1 else loss.link.compute_mean(eta)
            )
            sums[1, i] = scorer.compute_error(y, eta, means, data.weights) * data.total_weight
    return sums


def extend_paths(paths: list[FoldPaths], grids: list[Array]) -> None:
    """Fit a decreasing grid for each penalty."""
    fit_count = sum(len(x.fits) * len(grid) for x, grid in zip(paths, grids, strict=True))
    with show_progress(paths[0].settings.verbose, "Cross-validation", fit_count, "fit") as advance:
        for path, grid in zip(paths, grids, strict=True):
            path.extend(grid, advance)


def score_penalties(
    folds: FoldSource,
    objectives: list[Objective],
    alphas: Array,
    settings: PathSettings,
    training: bool,
) -> tuple[Scores, list[SolverResult]]:
    """Of candidates in any order, with a path for each l1_ratio; and the fits that failed."""
    ratios = np.array([objective.penalty.l1_ratio for objective in objectives])
    distinct, firsts = np.unique(ratios, return_index=True)
    # The fit to all the rows also gives the folds their Hessians.
    fits_all_rows = training or (bool(alphas.any()) and len(folds.weights) > 2)
    paths = [FoldPaths(folds, objectives[i], settings, fits_all_rows) for i in firsts]
    extend_paths(paths, [-np.sort(-alphas[ratios == ratio]) for ratio in distinct])
    order = np.lexsort((-alphas, ratios)).argsort()
    scores = Scores.concatenate([path.create_scores() for path in paths], order)
    scores.training = scores.training if training else None
    return scores, [failure for path in paths for failure in path.failures]


def search_grid(
    paths: list[FoldPaths], solver: NewtonPathSolver, alphas: Array, may_extend: bool
) -> Array:
    """Fit ``alphas`` for each penalty, and return them. ``solver`` is on all the rows.

    With ``may_extend``, the geometric grid grows while a smaller alpha may lower the deviance.
    """
    count, is_per_weight = len(alphas), paths[0].settings.is_per_weight
    extend_paths(paths, [alphas] * len(paths))
    for _ in range(MAX_EXTENSIONS if may_extend and count > 1 else 0):
        scores = Scores.concatenate([path.create_scores(uses_scorer=False) for path in paths])
        best = scores.create_result(
            [{}] * len(scores.mean), np.tile(-alphas, len(paths))
        ).best_index
        path = paths[best // len(alphas)].path
        if solver.is_nearly_exact(scores.mean[best]) or not is_grid_truncated(
            scores, best, alphas, partial(solver.estimate_shrinkage_cost, path, is_per_weight)
        ):
            break
        added = compute_extension(alphas, count)
        extend_paths(paths, [added] * len(paths))
        alphas = np.append(alphas, added)
    return alphas
