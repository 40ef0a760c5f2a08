"""Dask collections as batches that stay on the workers. Dask is imported only once one is seen."""

import operator
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from typing import Any
from uuid import uuid4

import numpy as np

from fastreg._io.batches import (
    Aggregation,
    Batch,
    ReadBatch,
    StreamSource,
    add_elementwise,
    annotate_batch_errors,
)
from fastreg._io.categorical import Encoding
from fastreg._io.dask_alignment import (
    check_index_differences,
    check_same_shuffles,
    check_stable_order,
    compare_indexes,
    find_operand_shuffles,
    find_shuffles,
)
from fastreg._io.dask_guard import is_dask
from fastreg._io.dask_levels import LevelUsage, find_categorical_columns, set_levels
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Category, Schema
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array

_FAN_IN = 8


class Partitions:
    """X and some arguments with one value per row, partitioned at the same rows.

    A batch holds them in the order given, each in its own container and dtype. An argument that is
    None or a scalar is in every batch.
    """

    def __init__(self, X: Any, arguments: dict[str, Any], n_jobs: int | None) -> None:
        if X.ndim != 2 and not _is_frame(X):
            raise ValueError(f"X must have two dimensions, but has {X.ndim}.")
        self._n_jobs = n_jobs or 1  # Dask already runs a task on each core
        self.empty = [_create_empty_like(value) for value in (X, *arguments.values())]
        self.sizes = None if _is_frame(X) else _get_known_sizes(X)
        self._collections: list[Any] = []

        per_row = {"X": X} | {name: x for name, x in arguments.items() if _has_rows(x)}
        blocks: dict[str, list[Any]] = {}
        shuffles: dict[str, set[str]] = {name: set() for name in per_row}
        if _is_frame(X):
            frames = {name: x for name, x in per_row.items() if _has_same_partition_count(x, X)}
            blocks = self._add_frames(frames)
            shuffles |= dict.fromkeys(frames, find_shuffles(self._collections[-1].dask))
        separate = {name: x for name, x in per_row.items() if name not in blocks}
        for name, value in separate.items():
            if is_dask(value):
                blocks[name] = self._add_collection(value)
                shuffles[name] = find_shuffles(self._collections[-1].dask)
        check_same_shuffles(shuffles)
        self._shuffles = shuffles["X"]
        self._has_unchecked_indexes = sum(map(_is_frame, per_row.values())) > 1

        # For each argument, the key or task of each of its blocks. X comes first.
        self._blocks = {"X": blocks["X"]}
        for name, value in arguments.items():
            if name in separate:
                blocks[name] = self._repartition_like_x(name, value, blocks.get(name))
            self._blocks[name] = blocks.get(name, [value] * len(self))

    def __len__(self) -> int:
        return len(self._blocks["X"])

    def _add_frames(self, frames: dict[str, Any]) -> dict[str, list[Any]]:
        """Frames are optimized together. Otherwise each would repeat their common steps."""
        X, *others = frames.values()
        joint = X.map_partitions(
            _pack_tuple,
            *others,
            meta=(None, object),
            enforce_metadata=False,
            align_dataframes=False,
        )
        keys = self._add_collection(joint)
        if others and find_shuffles(self._collections[-1].dask):
            check_same_shuffles(dict(zip(frames, find_operand_shuffles(joint), strict=True)))
        return {
            name: [(operator.getitem, key, position) for key in keys]
            for position, name in enumerate(frames)
        }

    def _add_collection(self, collection: Any) -> list[Any]:
        """Record the collection as a dependency, and return the keys of its row blocks."""
        if _is_frame(collection):
            parts = collection.to_delayed()
            self._collections.append(parts[0])  # each holds the whole graph
            return [part.key for part in parts]
        if collection.npartitions > collection.numblocks[0]:
            collection = collection.rechunk({1: -1})
        self._collections.append(collection)
        return _create_keys(collection.name, collection.numblocks[0], collection.ndim)

    def _repartition_like_x(self, name: str, value: Any, blocks: list[Any] | None) -> list[Any]:
        """``blocks`` are those of a Dask ``value``, or None for one in memory."""
        from dask.task_spec import DataNode

        if blocks is None:
            value = value if hasattr(value, "__getitem__") else np.asarray(value)
            sizes = [len(value)]
        else:
            known_sizes = None if _is_frame(value) else _get_known_sizes(value)
            if not (self.sizes or known_sizes) and len(blocks) == len(self):
                return blocks  # blocks of unequal length raise ValueError when they are read
            sizes = known_sizes or self._count_rows(blocks)
        self.sizes = self.sizes or self._count_rows(self._blocks["X"])
        if sum(sizes) != sum(self.sizes):
            raise ValueError(f"X has {sum(self.sizes)} rows, but {name} has {sum(sizes)}.")
        ranges = pairwise([0, *accumulate(self.sizes)])
        if blocks is None:
            return [DataNode(None, _slice_rows(value, *bounds)) for bounds in ranges]
        if sizes == self.sizes:
            return blocks
        starts = [0, *accumulate(sizes[:-1])]
        return [_create_slice_task(blocks, starts, *bounds) for bounds in ranges]

    def _count_rows(self, blocks: list[Any]) -> list[int]:
        return self._reduce_batches(zip(blocks), lambda _, batch: [batch[0].shape[0]], operator.add)

    def _create_tasks(
        self, name: str, ndim: int, batches: Iterable[Batch], function: Callable[[int, Batch], Any]
    ) -> dict[Any, Any]:
        task = partial(_run_task, function, self._n_jobs)
        tasks = [(task, index, *batch) for index, batch in enumerate(batches)]
        return dict(zip(_create_keys(name, len(tasks), ndim), tasks, strict=True))

    def _create_graph(self, name: str, tasks: dict[Any, Any]) -> Any:
        """One layer holds all the tasks: with ``delayed``, time is quadratic in their count."""
        from dask.highlevelgraph import HighLevelGraph

        return HighLevelGraph.from_collections(name, tasks, dependencies=self._collections)

    def _reduce_batches[Result](
        self,
        batches: Iterable[Batch],
        function: Callable[[int, Batch], Result],
        combine: Callable[[Result, Result], Result],
    ) -> Result:
        from dask import threaded
        from dask.base import get_scheduler
        from dask.delayed import Delayed

        name = f"fastreg-{uuid4().hex}"
        tasks = self._create_tasks(name, 1, batches, function)
        level = list(tasks)
        while len(level) > 1:
            groups = [level[start : start + _FAN_IN] for start in range(0, len(level), _FAN_IN)]
            level = [(name, len(tasks) + index) for index in range(len(groups))]
            for key, group in zip(level, groups, strict=True):
                tasks[key] = (partial(_merge_results, combine), *group)
        result = Delayed(level[0], self._create_graph(name, tasks), layer=name)
        # Python shuts down every thread pool once the main thread has exited.
        if not threading.main_thread().is_alive() and get_scheduler() in (None, threaded.get):
            return result.compute(scheduler="synchronous")
        return result.compute()

    def reduce[Result](
        self,
        function: Callable[[int, Batch], Result],
        combine: Callable[[Result, Result], Result] = operator.add,
    ) -> Result:
        """``function(index, batch)`` of each partition, combined in order, in a tree.

        The first call also checks that no pandas index is a permutation of another.
        """
        batches, names = zip(*self._blocks.values(), strict=True), list(self._blocks)
        if not self._has_unchecked_indexes:
            return self._reduce_batches(batches, function, combine)
        result, differences = self._reduce_batches(
            batches,
            lambda index, batch: (function(index, batch), compare_indexes(names, batch)),
            lambda left, right: (combine(left[0], right[0]), left[1] + right[1]),
        )
        check_index_differences(differences)
        self._has_unchecked_indexes = False
        return result

    def stack(self, function: Callable[[int, Batch], Any], example: Array) -> Any:
        """A lazy array of ``function(index, batch)``, whose rows are like those of ``example``."""
        import dask.array as da

        check_stable_order(self._shuffles)
        if self._has_unchecked_indexes and self.sizes:  # else nothing has to be computed yet
            self.reduce(lambda index, batch: 0)
        name = f"fastreg-{uuid4().hex}"
        batches = zip(*self._blocks.values(), strict=True)
        tasks = self._create_tasks(name, example.ndim, batches, function)
        rows = tuple(self.sizes) if self.sizes else (np.nan,) * len(self)
        chunks = (rows, *((width,) for width in example.shape[1:]))
        return da.Array(self._create_graph(name, tasks), name, chunks, meta=example[:0])


class DaskSource(StreamSource):
    """Partitions that are read and reduced on the Dask workers."""

    def __init__(
        self, partitions: Partitions, read: ReadBatch, encoding: Encoding, drops_rows: bool
    ) -> None:
        super().__init__(read, encoding)
        self._partitions, self._drops_rows = partitions, drops_rows

    def inspect_first(self, function: Callable[[Batch], Any]) -> Any:
        return function(self._partitions.empty)

    def _sum_raw_batches(self, function: Callable[[Batch], Any]) -> Any:
        return self._partitions.reduce(lambda _, batch: function(batch))

    @cached_property
    def levels(self) -> dict[Any, list[Category]]:
        """The levels of each categorical column in all partitions. They cost one pass."""
        read, is_text = self._read_batch, find_categorical_columns(self._partitions.empty[0])
        if not is_text:
            return {}
        usage = self._partitions.reduce(lambda _, x: LevelUsage.from_batch(read, is_text, x))
        return usage.get_levels()

    def _sum_partitions(self, function: Callable[[int, Dataset], tuple[Any, ...]]) -> Any:
        read, levels = self._read_batch, self.levels  # a pickled task must not refer to self

        def read_partition(index: int, batch: Batch, schema: Schema | None) -> Dataset:
            data = read([set_levels(batch[0], levels), *batch[1:]], schema)
            data.batch_index = index
            return data

        schema = read_partition(0, self._partitions.empty, self._schema).schema
        return self._partitions.reduce(
            lambda index, x: function(index, read_partition(index, x, schema)), add_elementwise
        )

    def _sum_batches(self, function: Callable[[Dataset], tuple[Any, ...]]) -> Any:
        return self._sum_partitions(lambda _, data: function(data))

    def _aggregate_batches(self, aggregation: Aggregation) -> tuple[Any, Counter[str]]:
        summarize, sizes = aggregation.summarize, self._partitions.sizes
        if not aggregation.uses_first_row:
            sizes = [0] * len(self._partitions)
        elif not sizes or self._drops_rows:
            (sizes,) = self._sum_batches(lambda data: ([data.n_rows],))
        first_rows = [0, *accumulate(sizes)]
        return self._sum_partitions(
            lambda index, data: (summarize(data, first_rows[index]), data.missing_counts)
        )


def _create_slice_task(blocks: list[Any], starts: list[int], start: int, stop: int) -> Any:
    """A task for rows ``start:stop`` of some blocks, whose first rows are ``starts``."""
    first = bisect_right(starts, start) - 1
    slices = [
        (_slice_rows, blocks[index], max(start - starts[index], 0), stop - starts[index])
        for index in range(first, max(first + 1, bisect_right(starts, stop - 1)))
    ]
    return (_concatenate_rows, *slices)


def _slice_rows(value: Any, start: int, stop: int) -> Any:
    return (value.iloc if _is_frame(value) else value)[start:stop]


def _concatenate_rows(*parts: Any) -> Any:
    if _is_frame(parts[0]):
        from dask.dataframe.dispatch import concat
    else:
        from dask.array.core import concatenate_lookup

        concat = concatenate_lookup.dispatch(type(parts[0]))
    return concat(list(parts))


def _run_task[Result](
    function: Callable[[int, Batch], Result], n_jobs: int, index: int, *batch: Any
) -> Result:
    with use_threads(n_jobs), annotate_batch_errors(index, "Partition"):
        return function(index, batch)


def _merge_results[Result](combine: Callable[[Result, Result], Result], *results: Result) -> Result:
    with use_threads(1):
        return reduce(combine, results)


def _create_keys(name: str, count: int, ndim: int) -> list[Any]:
    """The keys of the blocks of an array that is chunked along its rows only."""
    return [(name, index, *[0] * (ndim - 1)) for index in range(count)]


def _has_same_partition_count(value: Any, frame: Any) -> bool:
    return is_dask(value) and _is_frame(value) and value.npartitions == frame.npartitions


def _is_frame(value: Any) -> bool:
    """Whether this is a pandas or Dask data frame or series."""
    return hasattr(value, "loc")


def _has_rows(value: Any) -> bool:
    return value is not None and not np.isscalar(value)


def _create_empty_like(value: Any) -> Any:
    if not _has_rows(value):
        return value
    if is_dask(value) and _is_frame(value):
        from dask.dataframe.utils import make_meta

        return make_meta(value)
    if hasattr(value, "columns"):  # the names of several targets
        return _slice_rows(value, 0, 0)
    return np.empty((0, *np.shape(value)[1:]), value.dtype if is_dask(value) else float)


def _pack_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts


def _get_known_sizes(array: Any) -> list[int] | None:
    return None if np.isnan(array.shape[0]) else list(array.chunks[0])
