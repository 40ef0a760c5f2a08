"""Choosing parameters by cross-validation."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.model_selection import ParameterGrid
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastreg._estimators.cross_val import check_cv_options
from fastreg._estimators.grid_edges import warn_if_best_at_grid_edge
from fastreg._estimators.missing_inference import explain_missing_inference
from fastreg._estimators.parameters import (
    NONE,
    SHARED_RULES,
    Rule,
    check_grid_size,
)
from fastreg._estimators.routing import MetadataRequestMixin
from fastreg._io.alignment import check_row_alignment
from fastreg._io.column_arguments import drop_columns, get_column_labels, resolve_columns
from fastreg._model_selection.complexity import has_known_order, rank_by_complexity
from fastreg._model_selection.engine import CVOptions, clone_with_params, score_candidates
from fastreg._model_selection.inputs import resolve_inputs
from fastreg._model_selection.protocol import is_native
from fastreg._model_selection.refits import (
    Inputs,
    fit_model,
    get_loss_name,
    resolve_last_step,
)
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array

_COLUMN_COUNTS = {
    "k", "max_features", "n_components", "n_features", "n_features_to_select", "n_nonzero_coefs",
}  # fmt: skip


def _available_if_model_has(method: str) -> Callable[[Any], Any]:
    return available_if(
        lambda search: hasattr(getattr(search, "best_estimator_", search.estimator), method)
    )


@explain_missing_inference("it only chooses a model. Use those of best_estimator_")
class SearchCV(MetadataRequestMixin, MetaEstimatorMixin, BaseEstimator):
    """Cross-validate every setting in a grid, and fit the chosen one to all the rows.

    Candidates and folds share their work where the model allows. Any other estimator or pipeline
    is refitted.

    Parameters
    ----------
    estimator : estimator
        Any scikit-learn estimator or pipeline. It is not changed.
    grid : dict, or list of dicts
        The values to try for each parameter, in every combination: at most 100,000 in all.
    cv : int, "loo", splitter, (train, test) pairs, or array of fold labels
        The folds. A number of folds is stratified for a classifier.
    rule : {"min", "1se"}
        Choose the least error, or the simplest candidate within one standard error of it.
    scoring : str or callable, optional
        A scikit-learn scorer, such as "roc_auc", in place of the model's own loss. The errors are
        then minus its scores.
    complexity : callable, optional
        Takes a candidate's parameters, and returns a number that is smaller for a simpler model.
        By default a lower degree, a larger penalty, a wider kernel, fewer features and so on are
        simpler, and parameters that come earlier in the grid take precedence.
    shuffle : bool
        Whether a number of folds assigns rows at random, or splits them into contiguous blocks.
    random_state : int, Generator, RandomState or None
        The seed of that shuffle.
    n_jobs : int, optional
        The number of threads for a shortcut, or of joblib workers for refits.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    best_params_ : dict
        The setting that ``rule`` chose.
    best_estimator_ : estimator
        The model with that setting, fitted to all the rows.
    best_score_ : float
        Minus the held-out error of that setting.
    cv_ : CVResult
        Each candidate's held-out error, standard error and training error.
    """

    __metadata_request__predict: ClassVar = {"offset": None}
    scoring: Any = None
    _argument_columns: frozenset[str] = frozenset()
    """Columns that ``fit``'s arguments named, which another library's model must not receive."""

    def __init__(
        self,
        estimator: Any,
        grid: Any,
        *,
        cv: Any = 10,
        rule: str = "min",
        scoring: Any = None,
        complexity: Callable[[dict[str, Any]], float] | None = None,
        shuffle: bool = True,
        random_state: Any = 0,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.grid = grid
        self.cv = cv
        self.rule = rule
        self.scoring = scoring
        self.complexity = complexity
        self.shuffle = shuffle
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        offset: Any = None,
    ) -> Self:
        """Run the search.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,) or (n_samples, n_targets), or str
            The targets. Errors are averaged over several.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Weights for both fitting and scoring. A row of zero weight is dropped before folding.
        groups : array of shape (n_samples,) or str, optional
            Rows with the same label are held out together. A splitter receives them.
        offset : array of shape (n_samples,) or str, optional
            For a model that takes one.
        """
        SHARED_RULES["rule"].check("rule", self.rule)
        options = CVOptions(
            self.cv, self.shuffle, self.random_state, True, self.n_jobs, self.verbose, self.scoring
        )
        check_cv_options(options)
        combinations = ParameterGrid(self.grid)
        parts = combinations.param_grid
        # len(combinations) overflows beyond sys.maxsize.
        check_grid_size("grid", sum(math.prod(map(len, part.values())) for part in parts))
        names = list(dict.fromkeys(name for part in parts for name in part))
        grid = [
            {name: _to_python_scalar(value) for name, value in params.items()}
            for params in combinations
        ]
        if not grid:
            raise ValueError("grid has no candidates.")
        complexity = self._rank_candidates(grid, names)
        inputs = Inputs(X, y, sample_weight, groups, offset)
        estimator = clone(self.estimator)
        if output_config := vars(self).get("_sklearn_output_config"):
            estimator.set_output(**output_config)
        scores = score_candidates(estimator, grid, inputs, options)
        loss_name = get_loss_name(clone_with_params(estimator, grid[0]), self.scoring)
        result = scores.create_result(grid, complexity, loss_name)
        chosen = dict(grid[result.index(self.rule)])
        model = clone_with_params(estimator, chosen)
        inputs = resolve_inputs([model], inputs)
        with use_threads(self.n_jobs):
            fit_model(model, inputs)
        warn_if_best_at_grid_edge(result, names, partial(_is_valid_value, model))
        fitted = {"best_estimator_": model, "best_params_": chosen, "cv_": result}
        if not is_native(model):
            kept = get_column_labels(inputs.X) or ()
            fitted["_argument_columns"] = frozenset(get_column_labels(X) or ()).difference(kept)
        self.__dict__.update(fitted)
        return self

    def _rank_candidates(self, grid: list[dict[str, Any]], names: list[str]) -> Any:
        (NONE | Rule("a function", callable)).check("complexity", self.complexity)
        if self.complexity is not None:
            return [self.complexity(params) for params in grid]
        if self.rule == "1se" and len(grid) > 1 and not has_known_order(names):
            raise ValueError(
                f"rule='1se' must know which values of {names} give the simpler model. Pass "
                "complexity=, a function of the parameters that is smaller for a simpler one."
            )
        # A candidate from one of several grids keeps the estimator's value of the others' names.
        defaults = self.estimator.get_params()
        return rank_by_complexity([defaults | params for params in grid], names)

    def _get_best_estimator(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def _resolve_columns(self, X: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Another library's model takes no column names, and only the columns of its fit."""
        model = self._get_best_estimator()
        if is_native(model):
            return X, arguments
        predictors = list(getattr(model, "feature_names_in_", ()))
        X, arguments = resolve_columns(X, arguments, predictors, not is_classifier(model))
        return drop_columns(X, self._argument_columns), arguments

    def _call_best_estimator(self, method: str, X: Any, **options: Any) -> Any:
        X, options = self._resolve_columns(X, options)
        return getattr(self.best_estimator_, method)(X, **options)

    def _requires_groups(self) -> bool:
        routing = get_routing_for_object(self.estimator)
        return super()._requires_groups() or bool(routing.consumes("fit", ["groups"]))

    @property
    def best_score_(self) -> float:
        """Minus the held-out error of ``best_params_``."""
        check_is_fitted(self, "cv_")
        result = self.cv_
        # rule may have been set since the fit, and == is ambiguous for array parameters.
        is_least = repr(self.best_params_) == repr(result.params[result.best_index])
        return -float(result.mean[result.best_index if is_least else result.one_se_index])

    @property
    def n_features_in_(self) -> int:
        return self.best_estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> Array:
        return self.best_estimator_.feature_names_in_

    @property
    def classes_(self) -> Array:
        return self.best_estimator_.classes_

    @_available_if_model_has("predict")
    def predict(self, X: Any, **options: Any) -> Array:
        """The chosen model's ``predict``."""
        return self._call_best_estimator("predict", X, **options)

    @_available_if_model_has("predict_proba")
    def predict_proba(self, X: Any, **options: Any) -> Array:
        """The chosen model's ``predict_proba``."""
        return self._call_best_estimator("predict_proba", X, **options)

    @_available_if_model_has("decision_function")
    def decision_function(self, X: Any, **options: Any) -> Array:
        """The chosen model's ``decision_function``."""
        return self._call_best_estimator("decision_function", X, **options)

    @_available_if_model_has("predict_interval")
    def predict_interval(self, X: Any, **options: Any) -> Array:
        """The chosen model's ``predict_interval``, which does not account for the search."""
        return self._call_best_estimator("predict_interval", X, **options)

    @_available_if_model_has("transform")
    def transform(self, X: Any) -> Any:
        """The chosen selector's ``transform``."""
        return self._call_best_estimator("transform", X)

    @_available_if_model_has("transform")
    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> Any:
        """``fit``, and then ``transform`` of the same X."""
        return self.fit(X, y, **options).transform(X)

    @_available_if_model_has("get_feature_names_out")
    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The chosen selector's ``get_feature_names_out``."""
        return self._get_best_estimator().get_feature_names_out(input_features)

    @_available_if_model_has("set_output")
    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the container that the selector, or each step of the pipeline, returns.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            None leaves it unchanged.
        """
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}  # clone copies this name
            if hasattr(self, "best_estimator_"):
                self.best_estimator_.set_output(transform=transform)
        return self

    @_available_if_model_has("score")
    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        **options: Any,
    ) -> float:
        """The chosen model's ``score``, with any weights and offsets: R² for most."""
        arguments = {"y": y, "sample_weight": sample_weight, "offset": offset}
        X, arguments = self._resolve_columns(X, arguments)
        check_row_alignment(X=X, **arguments)
        model, inputs = self.best_estimator_, Inputs(X, **arguments)
        if offset is not None:  # without metadata routing, Pipeline.score discards it
            model, X = resolve_last_step(model, X)
        return model.score(X, inputs.y, **inputs.metadata, **options)

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), deepcopy(get_tags(self.estimator))
        tags.estimator_type, tags.input_tags = inner.estimator_type, inner.input_tags
        tags.regressor_tags, tags.classifier_tags = inner.regressor_tags, inner.classifier_tags
        tags.target_tags, tags.transformer_tags = inner.target_tags, inner.transformer_tags
        tags.target_tags.required = True
        return tags


def _is_valid_value(model: Any, name: str, value: Any) -> bool:
    """Whether the step of a fitted model that has the parameter ``name`` accepts ``value``."""
    path, _, name = name.rpartition("__")
    step = model.get_params()[path] if path else model
    if name in _COLUMN_COUNTS and value > getattr(step, "n_features_in_", value):
        return False
    candidate = clone_with_params(step, {name: value})
    try:
        if is_native(candidate):
            candidate._check_parameters()
        elif hasattr(candidate, "_parameter_constraints"):
            candidate._validate_params()
    except ValueError:
        return False
    return True


def _to_python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
