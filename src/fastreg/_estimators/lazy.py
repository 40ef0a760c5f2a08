"""Predictions that stay lazy when X is a Dask collection."""

import copy
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._estimators.concurrency import create_snapshot
from fastreg._io.batches import Batch
from fastreg._io.dask import Partitions
from fastreg._io.dask_guard import is_dask
from fastreg._io.schema import Schema

Method = Callable[..., Any]


def wrap_prediction[Predict: Method](method: Predict) -> Predict:
    """Decorate a method that maps rows of X to rows of its result.

    It runs on a snapshot, as with ``use_snapshot``, and returns a lazy array for a Dask X.
    Its keyword arguments may be column names.
    """

    @wraps(method)
    def predict_on_snapshot(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        model = create_snapshot(self)
        if kwargs and model.__sklearn_is_fitted__():
            X, kwargs = model._resolve_columns(X, model._schema, **kwargs)
        if not is_dask(X):
            return method(model, X, *args, **kwargs)
        _, _, *others = inspect.signature(method).bind(self, X, *args, **kwargs).arguments.items()
        return _predict_lazily(model, method, X, dict(others))

    return predict_on_snapshot  # type: ignore[return-value]


def _predict_lazily(estimator: Any, method: Method, X: Any, arguments: dict[str, Any]) -> Any:
    """A Dask array of the method's result on each partition."""
    estimator._check_is_fitted()
    model = copy.copy(estimator)  # a later fit must not change this result
    partitions = Partitions(X, arguments, model.n_jobs)

    def call(model: Any, X: Any, *values: Any) -> Any:
        return method(model, X, **dict(zip(arguments, values, strict=True)))

    # One synthetic row gives the result's shape and dtype, and validates the arguments.
    empty, *others = partitions.empty
    model._get_prediction_reader().read_features(empty, model._schema)
    ones = [np.ones(1) if np.ndim(value) else value for value in others]
    example_model = copy.copy(model)
    if (schema := model._schema).formula is not None:  # no row is valid for every formula
        width = len(schema.input_indices)
        example_model._schema = Schema(width, flat_target=schema.flat_target)
        example_model._read_features = DenseDesign  # a reader would reject the width 0 of y ~ 1
    example = call(example_model, _create_example_row(example_model._schema), *ones)

    def predict(_: int, batch: Batch) -> Any:
        return call(model, *batch) if batch[0].shape[0] else example[:0]

    return partitions.stack(predict, example)


def _create_example_row(schema: Schema) -> Any:
    if not (schema.categoricals or schema.date_columns):
        return np.zeros((1, schema.n_features))
    import pandas as pd

    row = pd.DataFrame(0.0, index=[0], columns=schema.names or range(schema.n_features))
    for feature in schema.categoricals:
        row[row.columns[feature.column]] = pd.Categorical(feature.levels[:1])
    for date in schema.date_columns:
        row[row.columns[date.column]] = pd.to_datetime(
            [date.origin], unit="s", utc=date.has_time_zone
        )
    return row
