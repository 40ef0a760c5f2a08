"""A fitted model and the rows that a plot shows, with column names resolved."""

from functools import cached_property
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from fastreg._io.alignment import check_row_alignment
from fastreg._io.arrays import read_numbers
from fastreg._io.column_arguments import resolve_columns
from fastreg._io.dask_guard import check_not_dask
from fastreg._io.formula.variables import read_response
from fastreg._io.frames import wrap_frame
from fastreg._io.labels import encode_labels, to_python_values
from fastreg._io.reader import read_series, read_vector
from fastreg._io.schema import Schema
from fastreg._objective.losses import FAMILIES
from fastreg._objective.losses.base import Family
from fastreg._reporting.drawing import shorten_label
from fastreg._runtime.types import Array


class PlotData:
    """``model`` is anything with ``predict``. A classifier's y is whether it is the last class."""

    def __init__(self, model: Any, X: Any, y: Any, sample_weight: Any, offset: Any) -> None:
        check_not_dask("A plot", X=X, y=y)
        self.model, self.final_model = model, unwrap_model(model)[0]
        if hasattr(self.final_model, "_check_is_fitted"):
            self.final_model._check_is_fitted()
        self.schema: Schema | None = getattr(unwrap_search(model), "_schema", None)
        arguments = {"y": y, "sample_weight": sample_weight, "offset": offset}
        if self.schema is None:
            predictors = list(getattr(model, "feature_names_in_", ()))
            self.X, arguments = resolve_columns(X, arguments, predictors)
        else:
            self.X, arguments = unwrap_search(model)._resolve_columns(X, self.schema, **arguments)
        self.y, self.offset = arguments["y"], arguments["offset"]
        self.sample_weight = arguments["sample_weight"]
        self.y = self._read_response() if self.y is None else self.y
        check_row_alignment(X=self.X, **arguments)
        self.row_count: int = X.shape[0] if hasattr(X, "shape") else len(X)

    def _read_response(self) -> Any:
        model, X = unwrap_model(self.model, self.X)
        formula = model._schema.formula if hasattr(model, "_schema") else None
        if formula is None or not formula.responses:
            raise ValueError("y is required unless the model has a formula with a response.")
        return read_response(formula, X)

    @cached_property
    def family(self) -> Family | None:
        """That of a GLM or a classifier. None if the variance does not depend on the mean."""
        if hasattr(self.model, "predict_proba"):
            return FAMILIES["binomial"]
        if not hasattr(self.final_model, "_get_fitted_family"):
            return None
        family = self.final_model._get_fitted_family()
        return None if family.is_quadratic else family

    @property
    def precisions(self) -> Array | None:
        """The weights, unless they count repeated rows."""
        is_frequency = getattr(self.final_model, "weight_type", None) == "frequency"
        return None if is_frequency else self.weights

    @cached_property
    def weights(self) -> Array | None:
        if self.sample_weight is None:
            return None
        weights = read_vector(self.sample_weight, "sample_weight")
        if np.isscalar(self.sample_weight):
            weights = np.broadcast_to(weights, self.row_count)
        if (invalid := np.flatnonzero((weights < 0) | np.isinf(weights))).size:
            raise ValueError(f"sample_weight is negative or infinite at row {invalid[0]}.")
        return self._check_length(weights, "sample_weight")

    @cached_property
    def targets(self) -> Array:
        """NaN where y is missing or the weight is zero."""
        if hasattr(self.model, "classes_"):
            targets = self._read_indicators()
        else:
            targets = flatten_target(read_numbers(read_series(self.y, "y"), "y")[0])
        targets = self._check_length(targets, "y").astype(np.float64, copy=False)
        return targets if self.weights is None else np.where(self.weights > 0, targets, np.nan)

    def _read_indicators(self) -> Array:
        labels = encode_labels(self.y if np.ndim(self.y) == 1 else np.ravel(self.y), "y")
        classes, levels = map(to_python_values, (np.asarray(self.model.classes_), labels.levels))
        is_used = np.ones(len(labels.codes), bool) if self.weights is None else self.weights > 0
        for code, level in enumerate(levels):
            if level not in classes and is_used[labels.codes == code].any():
                raise ValueError(
                    f"y has the label {level!r}, but the model's classes are {classes}."
                )
        return np.array([*(level == classes[-1] for level in levels), np.nan])[labels.codes]

    @property
    def target_label(self) -> str:
        name = getattr(self.y, "name", None)
        if self.schema is not None and (self.schema.formula or not name):
            name = self.schema.response_name or name
        name = shorten_label(name) if isinstance(name, str) and name else ""
        if not hasattr(self.model, "predict_proba"):
            return name or "y"
        last_class = shorten_label(str(self.model.classes_[-1]))
        return f"Probability of {name} = {last_class}" if name else f"Probability of {last_class}"

    @cached_property
    def fitted(self) -> Array:
        """NaN without a target, and for a singleton, whose residual is zero by construction."""
        if (has_target := find_finite_rows(self.targets)).all():
            fitted = self.predict_mean(self.X, self.offset)
        else:  # a row that the fit dropped may have an unseen level
            rows, offset = np.flatnonzero(has_target), self.offset
            if offset is not None and not np.isscalar(offset):
                offset = self._check_length(read_vector(offset, "offset"), "offset")[rows]
            fitted = np.full(self.row_count, np.nan)
            fitted[rows] = self.predict_mean(_take_rows(self.X, rows), offset)
        if getattr(self.final_model, "n_singletons_", 0):
            fitted[np.abs(self.targets - fitted) <= 1e-12 * np.nanmax(np.abs(fitted))] = np.nan
        return fitted

    def predict_mean(self, X: Any, offset: Any) -> Array:
        options = drop_none(offset=offset)
        if hasattr(self.model, "predict_proba"):
            return self.model.predict_proba(X, **options)[:, -1]
        return flatten_target(np.asarray(self.model.predict(X, **options), dtype=np.float64))

    @cached_property
    def pearson_residuals(self) -> Array:
        """The residuals over their standard deviations at a dispersion of 1."""
        residuals = self.targets - self.fitted
        if self.family is not None:
            residuals /= np.sqrt(np.maximum(self.family.compute_variance(self.fitted), 1e-300))
        if self.precisions is not None:
            residuals *= np.sqrt(self.precisions)
        return residuals

    def estimate_dispersion(self) -> float:
        """Pearson's estimate from these rows, or 1 for single trials, which have no other."""
        if self.family is not None and self.family.is_binary and self.precisions is None:
            return 1.0
        squares = np.square(self.pearson_residuals)
        is_known = np.isfinite(squares)
        counts = self.weights if self.precisions is None else None
        weights = None if counts is None else counts[is_known]
        return float(np.average(squares[is_known], weights=weights)) or 1.0

    def _check_length(self, values: Array, name: str) -> Array:
        if len(values) != self.row_count:
            raise ValueError(f"X has {self.row_count} rows, but {name} has {len(values)}.")
        return values


def unwrap_search(model: Any) -> Any:
    return unwrap_search(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def unwrap_model(model: Any, X: Any = None) -> tuple[Any, Any]:
    """The model inside any search or pipeline, and X, if given, as that model receives it."""
    if not isinstance(model := unwrap_search(model), Pipeline):
        return model, X
    return unwrap_model(model[-1], X if X is None or len(model) == 1 else model[:-1].transform(X))


def _take_rows(X: Any, rows: Array) -> Any:
    frame = wrap_frame(X)
    return _safe_indexing(X, rows) if frame is None else frame[rows, :].to_native()


def drop_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def flatten_target(values: Array) -> Array:
    if values.ndim > 1 and values.shape[1] > 1:
        raise ValueError(f"A plot shows one target, but there are {values.shape[1]}.")
    return values.ravel()


def find_finite_rows(*vectors: Array) -> Array:
    """The mask of the points that can be drawn."""
    if not (is_finite := np.logical_and.reduce(list(map(np.isfinite, vectors)))).any():
        raise ValueError("No row has finite values to plot.")
    return is_finite


def create_generator(seed: int | None) -> np.random.Generator:
    """Independent of ``default_rng(seed)``, which may have generated the data that is plotted."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(2**31,)))
