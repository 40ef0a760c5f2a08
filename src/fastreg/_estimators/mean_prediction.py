"""Predictions, intervals and held-out losses of a model that has a family and a link."""

from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._estimators.glm_family import FamilyMixin
from fastreg._estimators.lazy import wrap_prediction
from fastreg._io.alignment import check_row_alignment
from fastreg._io.classes import encode_target, find_class_indices
from fastreg._io.dataset import Dataset
from fastreg._io.offsets import require_offset
from fastreg._io.reader import read_vector
from fastreg._model_selection.scoring import PredictionScorer
from fastreg._runtime.types import Array


class MeanPredictor(FamilyMixin):
    """A subclass supplies the linear predictor."""

    _takes_formula_offset = True
    _has_offset: bool
    """Whether ``predict`` needs the argument ``offset``."""

    def _compute_eta(self, X: Any, design: Design, offset: Any) -> Array:
        raise NotImplementedError

    @wrap_prediction
    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Predict each row's mean: a probability for the binomial family.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            A frame's columns are matched by name.
        offset : float, array of shape (n_samples,) or str, optional
            Required if the model was fitted with one.
        """
        if offset is not None:
            check_row_alignment(X=X, offset=offset)
        family = self._get_fitted_family()
        return family.predict_mean(self._compute_eta(X, self._read_features(X), offset))

    def _check_interval_kind(self, kind: str) -> None:
        if kind == "prediction" and not (family := self._get_fitted_family()).has_distribution:
            raise ValueError(
                f"The {family.name} family gives the mean and variance of y but no quantiles, so "
                "kind='prediction' is not supported. Pass kind='confidence' for the interval of "
                "the mean."
            )

    def _read_with_offset(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> Dataset:
        self._check_is_fitted()
        require_offset(offset, self._has_offset)
        return self._read_scoring_data(X, y, sample_weight, offset=offset)

    def _read_targets(self, y: Any) -> Array:
        if hasattr(self, "classes_"):
            codes, labels = encode_target(y, type(self).__name__)
            y = find_class_indices(codes, labels.levels, self.classes_)
        return read_vector(np.ravel(y), "y")

    def _compute_row_losses(self, X: Any, y: Any, offset: Any = None) -> Array:
        targets = self._read_targets(y)
        eta = self._compute_eta(X, self._read_features(X), offset)
        return 2 * self._get_fitted_family().scoring_loss.compute_loss(targets, eta)

    def _compute_scoring_error(
        self, scoring: Any, X: Any, y: Any, weights: Array | None, offset: Any
    ) -> float:
        family, eta = (
            self._get_fitted_family(),
            self._compute_eta(X, self._read_features(X), offset),
        )
        scorer, targets = PredictionScorer(scoring, family.is_binary), self._read_targets(y)
        return scorer.compute_error(targets, eta, family.predict_mean(eta), weights)
