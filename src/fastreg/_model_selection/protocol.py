"""What the cross-validation engine requires of this library's estimators."""

from typing import Any, Protocol, Self, TypeIs

from fastreg._io.dataset import Dataset
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.scores import Scores
from fastreg._objective.losses.base import Family


class NativeEstimator(Protocol):
    """Every fastreg estimator has these members, except ``_score_folds``, which is optional."""

    formula: str | None
    missing: str
    unknown: str
    n_jobs: int | None

    def __sklearn_is_fitted__(self) -> bool: ...

    def _check_parameters(self) -> None: ...

    def _get_reference_levels(self) -> str: ...

    def _read_training_data(
        self, X: Any, y: Any, sample_weight: Any = None, **extras: Any
    ) -> Dataset: ...

    def _score_folds(
        self, data: Dataset, folds: Folds, candidates: list[Self], training: bool
    ) -> Scores | None:
        """The scores that refits would give, or None to refit. ``self`` is the first candidate.

        The candidates differ only in ``_shared_parameters``, if the class defines that. If it
        defines ``_create_scorer``, the name of a scorer or None follows, and then ``verbose``.
        """


def is_native(model: Any) -> TypeIs[NativeEstimator]:
    """The class is tested, because a FrozenEstimator forwards its estimator's attributes."""
    return hasattr(type(model), "_read_training_data")


def get_family(model: Any) -> Family | None:
    """The family of a generalized linear model. Raises ValueError for an invalid parameter."""
    if not hasattr(type(model), "_get_family"):
        return None
    model._check_parameters()
    return model._get_family()
