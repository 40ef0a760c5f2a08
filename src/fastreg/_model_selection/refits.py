"""Fitting and scoring any estimator or pipeline through its public methods."""

from dataclasses import dataclass, replace
from inspect import Parameter, signature
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing  # documented as public, despite its name
from sklearn.utils.metadata_routing import MetadataRequest, MetadataRouter, get_routing_for_object

from fastreg._io.arrays import read_numbers
from fastreg._io.reader import read_series
from fastreg._model_selection.protocol import is_native
from fastreg._model_selection.scoring import call_scorer, describe_scoring
from fastreg._reporting.cv_result import SQUARED_ERROR
from fastreg._runtime.types import Array


@dataclass(frozen=True)
class Inputs:
    """The arguments of ``fit``, as the user passed them."""

    X: Any
    y: Any
    sample_weight: Any = None
    groups: Any = None
    offset: Any = None

    @property
    def metadata(self) -> dict[str, Any]:
        """The arguments after X and y that are not None."""
        return {name: part for name, part in list(vars(self).items())[2:] if part is not None}

    def take(self, rows: Array) -> Inputs:
        return Inputs(*(_take_rows(part, rows) for part in vars(self).values()))


def _take_rows(values: Any, rows: Array) -> Any:
    if values is None or np.isscalar(values):
        return values
    return values[rows] if type(values) is np.ndarray else _safe_indexing(values, rows)


def concatenate_inputs(first: Inputs, second: Inputs) -> Inputs:
    """The rows of both, where X is an array or a sparse matrix."""

    def concatenate_rows(upper: Any, lower: Any) -> Any:
        if upper is None or np.isscalar(upper):
            return upper
        if sparse.issparse(upper):
            return sparse.vstack([upper, lower], format="csr")
        return np.concatenate([np.asarray(upper), np.asarray(lower)])

    return Inputs(*map(concatenate_rows, vars(first).values(), vars(second).values(), strict=True))


def _get_inner_model(model: Any) -> Any:
    """The model to which a pipeline, search or frozen estimator delegates, or None."""
    if type(model) is Pipeline:
        return model[-1]
    return model.estimator if is_search(model) or isinstance(model, FrozenEstimator) else None


def is_search(model: Any) -> bool:
    return {"grid", "estimator"} <= getattr(model, "__dict__", {}).keys()


def get_final_estimator(model: Any) -> Any:
    """The estimator that predicts, inside any pipelines, searches and frozen estimators."""
    inner = _get_inner_model(model)
    return model if inner is None else get_final_estimator(inner)


def is_frozen(model: Any) -> bool:
    """Whether ``fit`` leaves the last step unchanged."""
    inner = _get_inner_model(model)
    return isinstance(model, FrozenEstimator) or (inner is not None and is_frozen(inner))


def check_fit_arguments(model: Any, inputs: Inputs) -> None:
    """Weights or offsets that the model never saw would give a wrong answer."""
    final = get_final_estimator(model)
    for name in ("offset",) if is_frozen(model) else ("sample_weight", "offset"):
        if name in inputs.metadata and not _accepts_argument(final, name):
            raise TypeError(f"{name} was given, but {type(final).__name__}.fit does not take it.")


def _accepts_argument(model: Any, name: str) -> bool:
    if isinstance(routing := _get_routing(model), MetadataRouter):
        return bool(routing.consumes("fit", [name]))
    parameters = signature(model.fit).parameters
    # A wrapper, such as TransformedTargetRegressor, forwards weights through **kwargs.
    is_wrapper = hasattr(model, "predict") and any(
        parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    return name in parameters or (is_wrapper and name == "sample_weight")


def _get_routing(model: Any) -> Any:
    return get_routing_for_object(model) if get_config()["enable_metadata_routing"] else None


def get_declined_arguments(model: Any, inputs: Inputs) -> set[str]:
    """The given weights or offsets for which ``set_fit_request`` has set False or an alias."""
    names = inputs.metadata.keys() - {"groups"}
    if not (names and isinstance(routing := _get_routing(model), MetadataRequest)):
        return set()
    return {name for name in names if routing.fit.requests.get(name) not in (True, None)}


def _get_fit_arguments(model: Any, inputs: Inputs) -> dict[str, Any]:
    declined = get_declined_arguments(model, inputs)
    if getattr(model, "_has_panel_groups", False):
        declined.add("groups")
    return {
        name: value
        for name, value in inputs.metadata.items()
        if name not in declined and _accepts_argument(model, name)
    }


def fit_model(model: Any, inputs: Inputs) -> Any:
    """Fit a model. Weights, groups and offsets go to each step whose ``fit`` takes them."""
    if type(model) is Pipeline and inputs.metadata:
        # Pipeline.fit names these arguments differently with and without metadata routing.
        fit_model(model[-1], replace(inputs, X=fit_transform(model[:-1], inputs)))
    else:
        model.fit(inputs.X, inputs.y, **_get_fit_arguments(model, inputs))
    return model


def fit_transform(model: Any, inputs: Inputs) -> Any:
    """Fit a transformer as ``fit_model`` does, and return the transformed X."""
    if model is None or isinstance(model, str):  # "passthrough"
        return inputs.X
    if type(model) is Pipeline and inputs.metadata:
        for _, step in model.steps:
            inputs = replace(inputs, X=fit_transform(step, inputs))
        return inputs.X
    if hasattr(model, "fit_transform"):
        return model.fit_transform(inputs.X, inputs.y, **_get_fit_arguments(model, inputs))
    return fit_model(model, inputs).transform(inputs.X)


def resolve_last_step(model: Any, X: Any) -> tuple[Any, Any]:
    """The fitted estimator that predicts, and X after the steps before it."""
    if (inner := _get_inner_model(model)) is None:
        return model, X
    if type(model) is Pipeline:
        return resolve_last_step(inner, model[:-1].transform(X) if len(model) > 1 else X)
    return resolve_last_step(vars(model).get("best_estimator_", inner), X)


def clone_for_fold(model: Any) -> Any:
    """An unfitted copy that gives the average effect to a level that its fold lacks."""
    copy = clone(model)
    for part in (copy, *copy.get_params(deep=True).values()):
        # A part that is still fitted is frozen: it is the user's own object.
        if is_native(part) and "unknown" in vars(part) and not part.__sklearn_is_fitted__():
            part.unknown = "mean"
            if "cov_type" in vars(part):  # a fold has no clusters, and predictions need none
                cov_type = getattr(part, "_cheapest_cov_type", "classical")
                vars(part).update(cov_type=cov_type, max_lag=None)
            if getattr(part, "_absorbs_effects", False):
                vars(part)["_predicts_undetermined"] = True
    return copy


def create_constant_model(model: Any) -> Any:
    """The intercept-only equivalent of a regression model."""
    if get_loss_name(model) != SQUARED_ERROR or not getattr(model, "fit_intercept", True):
        raise ValueError(f"In one fold, no column is left for {type(model).__name__} to fit.")
    return DummyRegressor()


def get_loss_name(model: Any, scoring: Any = None) -> str:
    if scoring is not None:
        return describe_scoring(scoring)
    final = get_final_estimator(model)
    if hasattr(final, "_loss_name") or not is_classifier(final):
        return getattr(final, "_loss_name", SQUARED_ERROR)
    return "Mean deviance" if hasattr(final, "predict_proba") else "Error rate"


def compute_mean_loss(model: Any, inputs: Inputs, scoring: Any = None) -> tuple[float, float]:
    """A fitted model's weighted mean loss on some rows, and the total weight of the rows scored."""
    if scoring is not None:
        return _compute_scoring_error(model, inputs, scoring)
    losses = _compute_row_losses(*resolve_last_step(model, inputs.X), inputs.y, inputs.offset)
    weights = np.ones(len(losses))
    if inputs.sample_weight is not None:
        weights *= np.asarray(inputs.sample_weight, dtype=np.float64)
    if getattr(get_final_estimator(model), "missing", None) == "drop":
        weights, losses = weights[~np.isnan(losses)], losses[~np.isnan(losses)]
    total = float(weights.sum())
    return float((weights * losses).sum() / (total or 1)), total


def _compute_scoring_error(model: Any, inputs: Inputs, scoring: Any) -> tuple[float, float]:
    weights, n_rows = inputs.sample_weight, len(inputs.y)
    if weights is not None:
        weights = np.full(n_rows, np.asarray(weights, dtype=np.float64))
    total = float(n_rows if weights is None else weights.sum())
    final = get_final_estimator(model)
    # A scorer passes no offset, and takes no regressor's means as probabilities.
    if hasattr(final, "_compute_scoring_error") and (
        isinstance(scoring, str) or inputs.offset is not None
    ):
        final, X = resolve_last_step(model, inputs.X)
        return final._compute_scoring_error(scoring, X, inputs.y, weights, inputs.offset), total
    return -call_scorer(scoring, model, inputs.X, inputs.y, weights), total


def _compute_row_losses(model: Any, X: Any, y: Any, offset: Any) -> Array:
    if hasattr(model, "_compute_row_losses"):
        return model._compute_row_losses(X, y, offset)
    if is_classifier(model):
        labels = np.ravel(y)
        if not hasattr(model, "predict_proba"):
            return np.not_equal(model.predict(X), labels).astype(np.float64)
        probabilities = (model.predict_proba(X) * (labels[:, None] == model.classes_)).sum(axis=1)
        return -2 * np.log(np.maximum(probabilities, np.finfo(np.float64).eps))
    targets, _ = read_numbers(read_series(y, "y"), "y")
    predicted = model.predict(X) if offset is None else model.predict(X, offset=offset)
    predicted = np.asarray(predicted, dtype=np.float64).reshape(len(targets), -1)
    return np.square(targets.reshape(len(targets), -1) - predicted).mean(axis=1)
