"""A classifier's y: each batch is encoded by its own labels, and then by those of all batches."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.frames import wrap_frame
from fastreg._io.labels import (
    Labels,
    concatenate_labels,
    encode_labels,
    factorize_column,
    to_python_values,
    validate_labels,
)
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource, MemorySource, TransformedSource
from fastreg._runtime.types import Array

_NO_CODES = np.empty(0, np.intp)
_MAX_SINGLETON_CLASSES = 1_000


def encode_target(y: Any, owner: str) -> tuple[Array, Labels]:
    """Codes in y's shape, with NaN for a missing label, and the sorted levels that they index."""
    if type(y) is np.ndarray and y.dtype.kind in "iuf" and ((y == 0) | (y == 1)).all():
        return y, Labels(_NO_CODES, np.array([0, 1], y.dtype))
    column, shape = _extract_column(y, owner)
    labels = encode_labels(column, "y", validate=False)
    if labels.is_declared:  # scikit-learn's scorers require classes_ to be sorted
        labels = labels.select_levels(factorize_column(labels.levels, "y").codes.argsort())
    codes = np.where(labels.missing, np.nan, labels.codes).reshape(shape)
    return codes, Labels(_NO_CODES, labels.levels, labels.is_declared)


def _extract_column(y: Any, owner: str) -> tuple[Any, tuple[int, ...]]:
    """y as a one-dimensional column in its own container, and the shape that it was given in."""
    frame = None if type(y) is np.ndarray else wrap_frame(y)
    if frame is None and isinstance(y, list | tuple) and y and np.ndim(y[0]):
        y = np.array(y, object)
    elif frame is None and hasattr(y, "__array__") and not hasattr(y, "__len__"):
        y = np.asanyarray(y)
    if frame is None and getattr(y, "ndim", 1) != 2:
        return y, (-1,)
    if (n_columns := (y if frame is None else frame).shape[1]) != 1:
        raise ValueError(f"{owner} takes one target, but y has {n_columns}.")
    return np.ravel(y) if frame is None else frame[:, 0].to_native(), (-1, 1)


@dataclass
class ClassTotals:
    """The labels that some rows have, and the total weight of each. They add up over batches."""

    labels: Labels
    weights: Array
    row_count: int

    @staticmethod
    def from_rows(data: Dataset) -> ClassTotals:
        """y holds codes into the levels of ``data.input_labels["y"]``."""
        labels, codes = data.input_labels["y"], data.y[:, 0]
        if math.isnan(total := codes.sum()):
            data.raise_non_finite()
        if len(labels.levels) == 2 and data.weights is None:  # bincount would add 10% to the fit
            weights = np.array([len(codes) - total, total])
        else:
            weights = np.bincount(codes.astype(np.intp), data.weights)
        used = weights.nonzero()[0]
        labels = Labels(np.arange(len(used)), labels.levels[used], labels.is_declared)
        return ClassTotals(labels, weights[used], len(codes))

    def __add__(self, other: ClassTotals) -> ClassTotals:
        merged = concatenate_labels([self.labels, other.labels], "y")
        weights = np.bincount(merged.codes, np.append(self.weights, other.weights))
        labels = replace(merged, codes=np.arange(len(weights)))
        totals = ClassTotals(labels, weights, self.row_count + other.row_count)
        totals._check_discrete()  # before a continuous y fills the memory
        return totals

    def get_classes(self) -> Array:
        """The sorted labels. Raises ValueError unless they are two or more classes."""
        classes = validate_labels(self.labels, "y").levels
        if len(classes) == 1:
            raise ValueError(f"y has only one class, {classes.tolist()[0]!r}, but two are needed.")
        self._check_discrete()
        if len(classes) > max(_MAX_SINGLETON_CLASSES, self.row_count / 2):
            raise ValueError(
                f"y has {len(classes):,} distinct labels in {self.row_count:,} rows, so it is an "
                f"identifier or a measurement. With more than {_MAX_SINGLETON_CLASSES:,} classes, "
                "a classifier needs an average of two rows in each."
            )
        return classes

    def _check_discrete(self) -> None:
        levels = self.labels.levels
        if len(levels) > 2 and levels.dtype.kind == "f" and (levels != np.round(levels)).any():
            raise ValueError(
                "Unknown label type: y is continuous. For fractions of successes, use "
                "GLM('binomial')."
            )


def find_class_indices(
    codes: Array, levels: Array, classes: Array, row_numbers: Array | None = None
) -> Array:
    """For codes into ``levels``, those into ``classes``, as floats. NaN stays NaN."""
    own, known = to_python_values(levels), to_python_values(classes)
    if own == known:
        return codes
    index_by_class = {label: index for index, label in enumerate(known)}
    lookup = np.array([*(index_by_class.get(label, -1) for label in own), np.nan])
    indices = lookup[np.where(np.isnan(codes), -1, codes).astype(np.intp)]
    if (is_unknown := indices < 0).any():
        first = is_unknown.argmax()
        raise ValueError(
            f"y has the label {own[int(codes.flat[first])]!r} at row "
            f"{first if row_numbers is None else row_numbers[first]}, but the model's classes are "
            f"{known}."
        )
    return indices


def apply_classes(classes: Array, class_weights: Array | None, data: Dataset) -> Dataset:
    """The rows with y as indices into ``classes``, and weights times ``class_weights``."""
    labels = data.input_labels["y"]
    y = find_class_indices(data.y, labels.levels, classes, data.row_numbers)
    if y is not data.y:
        data = replace(
            data, y=y, input_labels=data.input_labels | {"y": Labels(_NO_CODES, classes)}
        )
    if class_weights is None:
        return data
    factors = class_weights[y[:, 0].astype(np.intp)]
    return replace(data, weights=factors if data.weights is None else factors * data.weights)


class _ClassSource(TransformedSource):
    def drop_absent_levels(self, schema: Schema) -> bool:
        return self._source.drop_absent_levels(schema)


def create_class_source(
    source: DataSource, classes: Array, class_weights: Array | None
) -> DataSource:
    """``apply_classes`` for each batch of a source that has been read once."""
    transform = partial(apply_classes, classes, class_weights)
    if source.dataset is not None:
        return MemorySource(transform(source.dataset))
    transformed = _ClassSource(source, transform)
    transformed.n_dropped = source.n_dropped
    return transformed
