"""The mean squared errors of linear models, from moments or from rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._model_selection.fold_moments import FoldMoments
from fastreg._model_selection.folds import require_rows_for_folds
from fastreg._model_selection.scores import Scores, map_folds
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array

_CHUNK_VALUES = 2_000_000
_ABSENT_FRACTION = 1e-13  # the rounding of a sum of fractions


def compute_squared_errors(
    rows: Moments | Dataset, coefs: Array, intercepts: Array, train: Moments | Dataset | None = None
) -> Array:
    """The mean squared error of each linear model on ``rows``, in the shape of ``intercepts``.

    ``coefs`` is candidates × columns × targets, and its last axis is optional. ``train`` is what
    the models were fitted to, if that may lack a level.
    """
    if train is not None and train.schema.categoricals:
        if isinstance(train, Moments):
            means = train.mean
        else:
            weights = np.ones(train.n_rows) if train.weights is None else train.weights
            means = train.X.transposed_dot(weights[:, None])[:, 0] / weights.sum()
        coefs, intercepts = average_absent_levels(coefs, intercepts, means, train.schema)
    compute: Any = _compute_from_moments if isinstance(rows, Moments) else _compute_from_rows
    errors = compute(rows, np.atleast_3d(coefs), np.ravel(intercepts))
    return errors.reshape(np.shape(intercepts))


def _compute_from_rows(data: Dataset, coefs: Array, intercepts: Array) -> Array:
    if 0 < len(used := np.flatnonzero(coefs.any(axis=(0, 2)))) < coefs.shape[1] / 2:
        data, coefs = replace(data, X=data.X.select_columns(used)), coefs[:, used]
    columns = np.ascontiguousarray(coefs.swapaxes(0, 1)).reshape(coefs.shape[1], -1)
    sums, step = np.zeros(coefs.shape[::2]), 1 + _CHUNK_VALUES // intercepts.size
    for start in range(0, data.n_rows, step):
        rows = data if step >= data.n_rows else data.take(slice(start, start + step))
        predicted = rows.X.dot(columns, constant=intercepts)
        errors = np.square(predicted.reshape(-1, *sums.shape) - rows.y[:, None])
        sums += errors.sum(0) if rows.weights is None else np.einsum("i,ict", rows.weights, errors)
    return sums / data.total_weight


def _compute_from_moments(moments: Moments, coefs: Array, intercepts: Array) -> Array:
    count, p, k = len(coefs), moments.n_columns, moments.n_targets
    combinations = np.empty((count, k, p + k))
    combinations[:, :, :p] = coefs.transpose(0, 2, 1)
    combinations[:, :, p:] = -np.eye(k)
    columns = combinations.reshape(count * k, p + k).T
    if isinstance(moments, LevelMoments):
        squares = moments.compute_combination_squares(columns)
    else:
        products = matmul(moments.products, columns)
        squares = np.einsum("jc,jc->c", products, products if moments.is_factored else columns)
    bias = np.einsum("j,jc", moments.origin, columns) + intercepts
    bias += np.einsum("j,jc", moments.offset, columns)
    return np.maximum(squares, 0) / moments.total_weight + bias**2


def average_absent_levels(
    coefs: Array, intercepts: Array, means: Array, schema: Schema
) -> tuple[Array, Array]:
    """Give each level that the training rows lack the average effect of those that they have.

    ``means`` are the training rows' column means, which for indicators are the level fractions.
    """
    input_indices = schema.input_indices if schema.categoricals else None
    for feature in schema.categoricals:
        columns = np.flatnonzero(input_indices == feature.column)
        fractions = means[columns]
        is_absent = fractions < _ABSENT_FRACTION
        lacks_reference = feature.drops_first and 1 - fractions.sum() < _ABSENT_FRACTION
        if not (is_absent.any() or lacks_reference):
            continue
        average = np.einsum("j,cj...->c...", fractions, coefs[:, columns])
        coefs = coefs.copy()
        coefs[:, columns[is_absent]] = average[:, None]
        if lacks_reference:
            coefs[:, columns] -= average[:, None]
            intercepts = intercepts + average
    return coefs, intercepts


def compute_linear_errors(
    moments: FoldMoments, fit: Callable[[Moments], tuple[Array, Array]], verbose: bool = False
) -> Array:
    """Candidates × folds (× targets) held-out errors of the coefs and intercepts from ``fit``."""
    if moments.train_moments is None:
        require_rows_for_folds(len(moments), moments.n_samples)

    def compute_fold_errors(fold: int) -> Array:
        train = moments.get_training(fold)
        return compute_squared_errors(moments.get_test(fold), *fit(train), train)

    return np.stack(map_folds(compute_fold_errors, len(moments), verbose), axis=1)


def score_linear(
    moments: FoldMoments,
    fit: Callable[[Moments], tuple[Array, Array]],
    training: bool = False,
    verbose: bool = False,
) -> Scores:
    """``compute_linear_errors`` as scores, averaged over the targets."""
    errors = np.atleast_3d(compute_linear_errors(moments, fit, verbose)).mean(axis=2)
    training_errors = None
    if training:
        training_errors = compute_squared_errors(moments.total, *fit(moments.total))
        training_errors = training_errors.reshape(len(errors), -1).mean(axis=1)
    return Scores.from_folds(errors, moments.weights, training_errors)
