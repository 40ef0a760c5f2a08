"""``scoring``: a scikit-learn scorer in place of the loss. Its error is minus its score."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer
from sklearn.utils import ClassifierTags, Tags

from fastreg._runtime.types import Array

_REGRESSION_SCORE = re.compile("error|deviance|variance|^r2$")


def describe_scoring(scoring: Any) -> str:
    """The name of the error in a ``CVResult``."""
    if not isinstance(scoring, str):
        return "Negated score"
    return scoring.removeprefix("neg_") if scoring.startswith("neg_") else f"Negated {scoring}"


def call_scorer(scoring: Any, model: Any, X: Any, y: Any, weights: Any) -> float:
    arguments = {} if weights is None else {"sample_weight": weights}
    return float(get_scorer(scoring)(model, X, y, **arguments))


def check_fold_errors(errors: Array, scoring: Any) -> None:
    """``errors`` is candidates × folds."""
    for fold in np.flatnonzero(np.isnan(errors).all(axis=0)):
        raise ValueError(
            f"scoring={scoring!r} is not defined on the held-out rows of fold {fold} (counting "
            "from 0), as when they lack a class. Use fewer folds, or scoring=None."
        )


def compute_auc(y: Array, values: Array, weights: Array | None) -> float:
    """The area under the ROC curve of a y of 0 and 1, or NaN for a constant y. Ties count half."""
    order = values.argsort()
    values, factors = values[order], 1.0 if weights is None else weights[order]
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    positive, negative = (np.add.reduceat(factors * x, starts) for x in (y[order], 1 - y[order]))
    pair_weight = positive.sum() * negative.sum()
    concordant = np.einsum("i,i", positive, negative.cumsum() - negative / 2)
    return float(concordant / pair_weight) if pair_weight else math.nan


@dataclass(repr=False)
class HeldOutRows:
    """A scorer's X. Any use but a prediction fails, so no score comes from the wrong columns."""

    count: int

    def __len__(self) -> int:
        return self.count


class HeldOutPredictions(BaseEstimator):
    """What a scorer sees of a GLM, whose predictors and means for ``HeldOutRows`` are known."""

    def __init__(
        self, eta: Array, means: Array, classes: Array | None, predicts_labels: bool
    ) -> None:
        self.eta, self.means = eta, means
        self.classes, self.predicts_labels = classes, predicts_labels

    @property
    def classes_(self) -> Array | None:
        return self.classes

    def predict(self, X: HeldOutRows) -> Array:
        if self.classes is None or not self.predicts_labels:
            return self.means
        return self.classes[self.predict_proba(X).argmax(axis=1)]

    def predict_proba(self, X: HeldOutRows) -> Array:
        return self.means if self.means.ndim > 1 else np.column_stack([1 - self.means, self.means])

    def decision_function(self, X: HeldOutRows) -> Array:
        return self.eta

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.classes is None:
            tags.estimator_type = "regressor"
        else:
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags


@dataclass(frozen=True)
class PredictionScorer:
    """Scores a GLM's predictions. ``classes`` are a classifier's labels, which y indexes."""

    scoring: Any
    is_binary: bool
    classes: Array | None = None

    def compute_error(self, y: Array, eta: Array, means: Array, weights: Array | None) -> float:
        scoring, classes, is_named = self.scoring, self.classes, isinstance(self.scoring, str)
        predicts_labels = classes is not None
        if self.is_binary and classes is None and ((y == 0) | (y == 1)).all():
            classes = np.arange(2)
            predicts_labels = is_named and not _REGRESSION_SCORE.search(scoring)
        if classes is not None:
            if scoring == "roc_auc" and eta.ndim == 1:
                return -compute_auc(y, eta, weights)
            if is_named and not _REGRESSION_SCORE.search(scoring):
                if scoring.startswith("roc_auc_") and len(np.unique(y)) < len(classes):
                    return math.nan
                # Named scorers take the label 1 as the positive class, and raise without it.
                is_second_positive = len(classes) > 2 or classes.tolist()[0] != 1
                classes = np.arange(len(classes)) if is_second_positive else classes
            y = classes[y.astype(np.intp)]
        model = HeldOutPredictions(eta, means, classes, predicts_labels)
        return -call_scorer(scoring, model, HeldOutRows(len(y)), y, weights)
