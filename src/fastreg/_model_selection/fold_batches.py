"""Folds as batches of fits that share their passes over the rows, in memory or in a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource, MemorySource, TransformedSource
from fastreg._kernels.folds import generate_fold_labels
from fastreg._model_selection.folds import Folds, label_stratum, require_rows_for_folds
from fastreg._model_selection.formula_folds import (
    check_fold_levels,
    get_fold_schemas,
    relearn_fold,
    shares_design,
)
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MAX_BATCH_SIZE
from fastreg._solvers.newton.batched.passes import add_counts, count_every_row, select_fit_rows

ALL_ROWS = -1
"""In place of a fold's index: the fit to all the rows, which is scored on all the rows."""

_MAX_COUNT = np.iinfo(np.uint8).max


@dataclass(frozen=True)
class FoldBatch:
    source: DataSource
    """With a column of ``extras[COUNTS]`` for each of ``folds``."""
    folds: tuple[int, ...]
    is_partition: bool
    get_test_rows: Callable[[int], DataSource]
    """Takes a fold."""


class FoldSource(ABC):
    weights: Array
    """The total weight of each fold's held-out rows."""

    @abstractmethod
    def iter_batches(self, includes_all_rows: bool) -> Iterator[FoldBatch]:
        """Every fold once, in order, after any fit of ``ALL_ROWS``."""


class MemoryFolds(FoldSource):
    def __init__(self, data: Dataset, folds: Folds) -> None:
        self._data, self._folds, self.weights = data, folds, folds.compute_weights(data)

    def iter_batches(self, includes_all_rows: bool) -> Iterator[FoldBatch]:
        data, folds = self._data, self._folds
        indices = range(ALL_ROWS if includes_all_rows else 0, len(folds))
        is_shared = shares_design(data, folds) and all(
            np.bincount(train).max() <= _MAX_COUNT for train, _ in folds.splits
        )
        for group in batched(indices, MAX_BATCH_SIZE if is_shared else 1, strict=False):
            if is_shared:
                train = add_counts(data, self._count_rows(group))
                rows = data
            elif group[0] == ALL_ROWS:
                rows, train = data, count_every_row(data)
            else:
                rows = relearn_fold(data, train_indices := folds.split(group[0])[0])
                train = count_every_row(rows.take(train_indices))
            is_partition = folds.labels is not None and len(group) == len(folds) + 1
            yield FoldBatch(
                MemorySource(train), group, is_partition, partial(self._take_test, rows)
            )

    def _count_rows(self, group: tuple[int, ...]) -> Array:
        folds, n = self._folds, self._data.n_rows
        if folds.labels is not None:
            return folds.labels[:, None] != group
        counts = np.ones((n, len(group)), np.uint8)
        for column, fold in zip(counts.T, group, strict=True):
            if fold != ALL_ROWS:
                column[:] = np.bincount(folds.split(fold)[0], minlength=n)
        return counts

    def _take_test(self, data: Dataset, fold: int) -> DataSource:
        return MemorySource(data if fold == ALL_ROWS else data.take(self._folds.split(fold)[1]))


@dataclass(frozen=True)
class _BatchCensus:
    index: int
    row_count: int
    checksum: float
    """Of y, and of its order."""
    classes: Array | None
    """The values of y in order of appearance, if they can be classes."""
    class_sizes: Array

    @staticmethod
    def from_rows(class_count: int, data: Dataset) -> list[_BatchCensus]:
        y, classes, sizes = data.y[:, 0], None, np.zeros(class_count, np.intp)
        if class_count and ((y == y.round()) & (y >= 0) & (y < class_count)).all():
            values, first_rows = np.unique(codes := y.astype(np.intp), return_index=True)
            classes, sizes = values[first_rows.argsort()], np.bincount(codes, None, class_count)
        return [_BatchCensus(data.batch_index, len(y), _compute_checksum(data), classes, sizes)]


def _compute_checksum(data: Dataset) -> float:
    return float((data.y[:, 0] * np.arange(1, data.n_rows + 1)).sum())


class _FoldLabeler:
    """Gives a batch the labels that ``make_folds`` would give its rows among all the others."""

    def __init__(self, census: list[_BatchCensus], fold_count: int, seed: int) -> None:
        self._fold_count, self._seed = fold_count, seed
        self._checksums = {x.index: (x.row_count, x.checksum) for x in census}
        self.is_stratified = all(x.classes is not None for x in census)
        sizes = np.array([x.class_sizes if self.is_stratified else [x.row_count] for x in census])
        self.sizes = sizes.sum(axis=0)
        self._first_ranks = dict(zip(self._checksums, sizes.cumsum(axis=0) - sizes, strict=True))
        order = [k for x in census if x.classes is not None for k in x.classes.tolist()]
        order = list(dict.fromkeys(order)) if self.is_stratified else []
        self._starts = dict(zip(order, self.sizes[order].cumsum() - self.sizes[order], strict=True))

    def __call__(self, data: Dataset) -> Array:
        if self._checksums.get(data.batch_index) != (data.n_rows, _compute_checksum(data)):
            raise ValueError(
                "Cross-validation assigns rows to folds by their positions, but reading the "
                "batches again gave other batches or another order. They must not change."
            )
        first_ranks, count, seed = self._first_ranks[data.batch_index], self._fold_count, self._seed
        if not self.is_stratified:
            return generate_fold_labels(first_ranks[0], data.n_rows, count, seed)
        labels = np.empty(data.n_rows, np.intp)
        for code, start in self._starts.items():
            rows = np.flatnonzero(data.y[:, 0] == code)
            ranks = range(first_ranks[code], first_ranks[code] + len(rows))
            labels[rows] = label_stratum(count, int(start), int(self.sizes[code]), seed, ranks)
        return labels


class StreamFolds(FoldSource):
    """A number of shuffled folds, stratified if y is always a code below ``class_count``."""

    def __init__(self, source: DataSource, fold_count: int, seed: int, class_count: int) -> None:
        census = source.map_reduce(partial(_BatchCensus.from_rows, class_count))
        require_rows_for_folds(fold_count, sum(batch.row_count for batch in census))
        self._source, self._labeler = source, _FoldLabeler(census, fold_count, seed)
        self.class_sizes = self._labeler.sizes if self._labeler.is_stratified else None
        summary = source.map_reduce(partial(_FoldSummary.from_rows, self._labeler, fold_count))
        check_fold_levels(summary.schemas)
        self.weights = summary.weights

    def iter_batches(self, includes_all_rows: bool) -> Iterator[FoldBatch]:
        indices = range(ALL_ROWS if includes_all_rows else 0, len(self.weights))
        for group in batched(indices, MAX_BATCH_SIZE, strict=False):
            source = self._count_rows(partial(_mark_training_rows, group))
            yield FoldBatch(source, group, len(group) == len(self.weights) + 1, self._select_test)

    def _count_rows(self, mark_rows: Callable[[Array], Array]) -> DataSource:
        labeler = self._labeler  # a Dask task must not refer to the source
        return TransformedSource(
            self._source, lambda data: add_counts(data, mark_rows(labeler(data)[:, None]))
        )

    def _select_test(self, fold: int) -> DataSource:
        if fold == ALL_ROWS:
            return self._source
        return select_fit_rows(self._count_rows(partial(np.equal, fold)), 0)


def _mark_training_rows(folds: tuple[int, ...], labels: Array) -> Array:
    return labels != folds


@dataclass(frozen=True)
class _FoldSummary:
    weights: Array
    schemas: list[Schema]
    """Their level fractions show only which levels each fold has."""

    @staticmethod
    def from_rows(labeler: _FoldLabeler, fold_count: int, data: Dataset) -> _FoldSummary:
        labels = labeler(data)
        weights = np.bincount(labels, data.weights, fold_count).astype(np.float64)
        return _FoldSummary(weights, get_fold_schemas(data, labels, fold_count))

    def __add__(self, other: _FoldSummary) -> _FoldSummary:
        weights = self.weights + other.weights
        fractions = np.divide(self.weights, weights, np.ones(len(weights)), where=weights > 0)
        parts = zip(self.schemas, fractions.tolist(), other.schemas, strict=True)
        return _FoldSummary(weights, [left.merge(x, right) for left, x, right in parts])
