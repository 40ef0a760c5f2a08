"""Held-out errors of several candidates, pooled over folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.formula_folds import split_dataset
from fastreg._reporting.cv_result import SQUARED_ERROR, CVResult
from fastreg._runtime.progress import show_progress
from fastreg._runtime.threads import parallel_map
from fastreg._runtime.types import Array


@dataclass
class Scores:
    """Each array has one entry, or one row, for each candidate."""

    mean: Array
    se: Array
    fold_errors: Array | None
    training: Array | None = None
    """The error on all the rows, of the fit to all the rows."""

    @classmethod
    def from_folds(cls, errors: Any, weights: Array | None, training: Any = None) -> Scores:
        """From each candidate's mean error in each fold, and the folds' weights."""
        errors = np.asarray(errors, dtype=np.float64)
        n_folds = errors.shape[1]
        fractions = np.full(n_folds, 1 / n_folds) if weights is None else weights / weights.sum()
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            mean = np.einsum("ck,k->c", errors, fractions)
            # Relative to the mean, the squares neither overflow nor underflow.
            scale = np.where(mean != 0, np.abs(mean), 1)
            deviations = (errors - mean[:, None]) / scale[:, None]
            se = scale * np.sqrt(
                np.einsum("ck,ck,k->c", deviations, deviations, fractions) / (n_folds - 1)
            )
        if n_folds == 1:
            se[:] = np.nan
        return cls(mean, se, errors, None if training is None else np.asarray(training, float))

    @classmethod
    def concatenate(cls, parts: Sequence[Scores], order: Any = slice(None)) -> Scores:
        """The candidates of all the parts, reordered by ``order``."""

        def concatenate_arrays(arrays: list[Any]) -> Any:
            return None if any(array is None for array in arrays) else np.concatenate(arrays)[order]

        return cls(
            *(concatenate_arrays([vars(part)[name] for part in parts]) for name in vars(parts[0]))
        )

    def create_result(
        self, params: list[dict[str, Any]], complexity: Any, loss: str = SQUARED_ERROR
    ) -> CVResult:
        """Choose among the candidates. A smaller ``complexity`` is simpler, and wins a tie."""
        mean = np.where(np.isfinite(self.mean), self.mean, np.inf)
        if np.isinf(mean).all():
            raise ValueError("No candidate has a finite held-out error.")
        complexity = np.asarray(complexity, dtype=np.float64)
        best = int(np.lexsort((complexity, mean))[0])
        exceeds_one_se = mean > mean[best] + np.nan_to_num(self.se[best])
        simplest = int(np.lexsort((mean, complexity, exceeds_one_se))[0])
        return CVResult(
            params, self.mean, self.se, self.fold_errors, best, simplest, self.training, loss
        )

    def create_path_result(
        self, params: list[dict[str, Any]], grids: Array, loss: str = SQUARED_ERROR
    ) -> CVResult:
        """For a row of decreasing alphas for each l1_ratio."""
        # Penalties of different ratios cannot be compared, so the best ratio is selected first.
        best_row = self.create_result(params, -grids.ravel()).best_index // grids.shape[1]
        is_best_row = np.arange(len(grids))[:, None] == best_row
        return self.create_result(params, np.where(is_best_row, -grids, np.inf).ravel(), loss)


def map_folds[Result](
    function: Callable[[int], Result], count: int, verbose: bool = False
) -> list[Result]:
    """``function`` of each fold's index, in parallel."""
    with show_progress(verbose, "Cross-validation", count, "fold") as advance:

        def run_fold(fold: int) -> Result:
            result = function(fold)
            advance(1)
            return result

        return parallel_map(run_fold, range(count))


def score_splits(
    data: Dataset,
    folds: Folds,
    compute_errors: Callable[[Dataset, Dataset], Any],
    training: bool = False,
    verbose: bool = False,
) -> Scores:
    """``compute_errors(train, test)`` returns each candidate's mean error on ``test``."""
    by_fold = map_folds(
        lambda k: compute_errors(*split_dataset(data, folds.split(k))), len(folds), verbose
    )
    training_errors = compute_errors(data, data) if training else None
    return Scores.from_folds(np.transpose(by_fold), folds.compute_weights(data), training_errors)
