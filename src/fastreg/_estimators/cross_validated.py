"""What the estimators that choose their own penalty share."""

from typing import Any, Self

from fastreg._estimators.linear_model import PenalizedModel
from fastreg._estimators.streaming import BatchEstimator
from fastreg._io.dataset import Dataset
from fastreg._model_selection.fold_moments import FoldMoments, compute_batch_fold_moments
from fastreg._model_selection.folds import get_fold_columns
from fastreg._solvers.elimination.term import find_lasso_term


class CrossValidated(PenalizedModel, BatchEstimator):
    _requires_terms = True

    cv: Any
    shuffle: bool
    random_state: Any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose the penalty, and fit the model with it to all the rows.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            The targets. Only ``RidgeCV`` takes several, and averages their errors.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Weights for both fitting and scoring. A row of zero weight is dropped before folding.
        groups : array of shape (n_samples,) or str, optional
            Rows with the same label are held out together. A splitter receives them.
        """
        return self._fit_source(
            self._create_source(X, y, sample_weight, **get_fold_columns(self.cv, groups))
        )

    def _summarize(self, data: Dataset, first_row: int) -> FoldMoments:
        return compute_batch_fold_moments(
            data, first_row, self.cv, self.shuffle, self.random_state, find_lasso_term
        )
