"""Cross-validating a subset search, which is repeated on each fold's training rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._model_selection.fold_moments import FoldMoments, compute_fold_moments
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.formula_folds import shares_design
from fastreg._model_selection.linear_scores import compute_squared_errors, score_linear
from fastreg._model_selection.scores import Scores, score_splits
from fastreg._moments.moments import Moments
from fastreg._reporting.cv_result import CVResult
from fastreg._runtime.types import Array
from fastreg._solvers.subset.search import SubsetPath, SubsetProblem, prefers_rows, search_subsets

FitFunction = Callable[[Moments | Dataset], tuple[Array, Array]]
"""Returns the coefficients and intercepts of several models."""


@dataclass
class FoldRows:
    """Folds of data whose moments would cost more than the searches, or differ between folds."""

    total: Dataset
    folds: Folds


def prepare_fold_data(
    data: Dataset, folds: Folds, problem: SubsetProblem
) -> FoldMoments | FoldRows:
    is_shared = shares_design(data, folds, is_affine_invariant=problem.fit_intercept)
    if not is_shared or prefers_rows(data, problem, 1 + len(folds)):
        return FoldRows(data, folds)
    return compute_fold_moments(data, folds)


def score_fits(
    fold_data: FoldMoments | FoldRows,
    fit: FitFunction,
    training: bool = False,
    verbose: bool = False,
) -> Scores:
    if isinstance(fold_data, FoldMoments):
        return score_linear(fold_data, fit, training, verbose)

    def compute_errors(train: Dataset, test: Dataset) -> Array:
        errors = compute_squared_errors(test, *fit(train), train)
        if not np.isfinite(errors).all():
            test.raise_non_finite()
        return errors

    return score_splits(fold_data.total, fold_data.folds, compute_errors, training, verbose)


def cross_validate_sizes(
    fold_data: FoldMoments | FoldRows, problem: SubsetProblem, verbose: bool
) -> tuple[SubsetPath, CVResult]:
    """The path on all the rows, scored by the held-out error of each of its sizes."""
    path = search_subsets(fold_data.total, problem)
    fold_problem = replace(problem, max_size=int(path.sizes[-1]))

    def fit(rows: Moments | Dataset) -> tuple[Array, Array]:
        fold_path = search_subsets(rows, fold_problem)
        indices = np.minimum(np.arange(len(path.sizes)), len(fold_path.sizes) - 1)
        return fold_path.coefs[indices], fold_path.intercepts[indices]

    scores = score_fits(fold_data, fit, verbose=verbose)
    scores.training = path.rss / fold_data.total.total_weight
    params = [{"n_features": size} for size in path.sizes.tolist()]
    result = scores.create_result(params, path.sizes)
    return replace(path, scores=result.mean), result
