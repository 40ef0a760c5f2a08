"""A binomial y that is two labels instead of fractions. The second in sorted order is a success."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastreg._io.arrays import read_numbers
from fastreg._io.batches import add_elementwise
from fastreg._io.classes import ClassTotals, apply_classes, encode_target
from fastreg._io.dataset import Dataset
from fastreg._io.frames import read_series
from fastreg._io.labels import Labels, concatenate_labels, to_python_values, validate_labels
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource
from fastreg._runtime.types import Array

_MAX_LISTED_LABELS = 5


def is_numeric_target(y: Any) -> bool:
    if type(y) is np.ndarray and y.dtype.kind in "biuf":
        return True
    try:
        read_numbers(read_series(y, "y"), "y")
    except TypeError, ValueError:
        return False
    return True


@dataclass
class _DistinctTargets:
    """Enough of y's values to tell whether it has exactly two. They add up over batches."""

    labels: Labels
    is_numeric: bool

    @staticmethod
    def from_rows(data: Dataset) -> _DistinctTargets:
        if "y" in data.input_labels:
            return _DistinctTargets(ClassTotals.from_rows(data).labels, False)
        y = data.y[:, 0]
        minimum, maximum = y.min(), y.max()
        levels = np.unique([minimum, maximum, y[((y > minimum) & (y < maximum)).argmax()]])
        return _DistinctTargets(Labels(np.arange(len(levels)), levels), True)

    def __add__(self, other: _DistinctTargets) -> _DistinctTargets:
        merged = concatenate_labels([self.labels, other.labels], "y")
        levels = merged.levels[: _MAX_LISTED_LABELS + 1]
        labels = Labels(np.arange(len(levels)), levels, merged.is_declared)
        return _DistinctTargets(labels, self.is_numeric and other.is_numeric)

    def get_classes(self) -> Array | None:
        """None for numbers that are not two labels, whose range the family checks."""
        levels = validate_labels(self.labels, "y").levels
        if self.is_numeric:
            if len(levels) != 2 or not np.isfinite(levels).all() or 0 <= levels[0] < levels[1] <= 1:
                return None
            is_whole = (levels == np.rint(levels)).all() and np.abs(levels).max() <= 2**53
            return levels.astype(np.int64) if is_whole else levels
        if len(levels) != 2:
            listed = ", ".join(map(repr, to_python_values(levels[:_MAX_LISTED_LABELS])))
            raise ValueError(
                f"A binomial y must have two labels, or be numbers from 0 to 1, but it has {listed}"
                + " and more" * (len(levels) > _MAX_LISTED_LABELS)
                + ". For more than two classes, use LogisticRegression." * (len(levels) > 2)
            )
        return levels


def _has_fractions(data: Dataset) -> bool:
    return "y" not in data.input_labels and data.y.min() >= 0 and data.y.max() <= 1


def find_binary_classes(data: Dataset) -> Array | None:
    """The two labels of rows in memory, or None if y is numbers."""
    if not data.n_rows or _has_fractions(data):
        return None
    return _DistinctTargets.from_rows(data).get_classes()


def apply_binary_classes(classes: Array | None, data: Dataset) -> Dataset:
    """The rows with y as 0 or 1. ``input_labels["y"]`` then has the classes."""
    if classes is None:
        if "y" in data.input_labels and data.n_rows:
            raise ValueError("y has labels, but the model was fitted to numbers from 0 to 1.")
        return data
    if "y" not in data.input_labels:
        codes, labels = encode_target(data.y, "GLM")
        data = replace(data, y=codes, input_labels=data.input_labels | {"y": labels})
    return apply_classes(classes, None, data)


def get_source_classes(source: DataSource) -> Array | None:
    """The two labels of a source that has been read, if y had labels."""
    if source.dataset is None:
        return source.classes if isinstance(source, BinarySource) else None
    labels = source.dataset.input_labels.get("y")
    return None if labels is None else labels.levels


@dataclass
class _FirstPass:
    targets: _DistinctTargets
    skipped_count: int
    result: Any

    @staticmethod
    def from_rows(function: Callable[[Dataset], Any], data: Dataset) -> _FirstPass:
        """``function`` is skipped for a batch whose y is not fractions."""
        targets = _DistinctTargets.from_rows(data)
        if _has_fractions(data):
            return _FirstPass(targets, 0, function(data))
        return _FirstPass(targets, 1, None)

    def __add__(self, other: _FirstPass) -> _FirstPass:
        return _FirstPass(*add_elementwise(tuple(vars(self).values()), tuple(vars(other).values())))


class BinarySource(DataSource):
    """A stream whose first pass also finds any labels. Only if it does is that pass repeated."""

    classes: Array | None = None
    _is_first_pass = True

    def __init__(self, source: DataSource) -> None:
        self._source = source

    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        if self._is_first_pass:
            first = self._source.map_reduce(partial(_FirstPass.from_rows, function))
            self.classes, self.n_dropped = first.targets.get_classes(), self._source.n_dropped
            self._is_first_pass = False
            if not first.skipped_count:
                return first.result
        classes = self.classes  # a Dask task must not refer to the source
        return self._source.map_reduce(lambda data: function(apply_binary_classes(classes, data)))

    def require_multiple_passes(self, requester: str) -> None:
        self._source.require_multiple_passes(requester)

    def drop_absent_levels(self, schema: Schema) -> bool:
        return self._source.drop_absent_levels(schema)
