"""Data sources that hold one batch of rows in memory at a time."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, islice
from operator import length_hint
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from fastreg._io.categorical import Encoding
from fastreg._io.dataset import Dataset
from fastreg._io.formula.schema import FormulaSchema
from fastreg._io.missing import check_dropped_rows
from fastreg._io.reader import Reader
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource
from fastreg._runtime.threads import get_thread_count, parallel_map

type Batch = Sequence[Any]
"""X, then the other arguments that have one value per row."""
type ReadBatch = Callable[[Batch, Schema | None], Dataset]
"""Validates a batch against a schema, or infers the schema if it is None."""

_MIN_PARALLEL_BATCH_WORK = 1e6
_MAX_BUFFERED_VALUES = 1_000_000


@dataclass(frozen=True)
class Aggregation:
    """Builds a summary in one pass. It has ``+``, ``n_samples``, ``n_dropped``, ``schema``."""

    summarize: Callable[[Dataset, int], Any]
    """The summary of a batch, which may be empty, given the number of rows kept before it."""
    update: Callable[[Any, Dataset], Any]
    """Adds a batch to a summary, or to None."""
    uses_first_row: bool
    """Whether ``summarize`` uses that number, which can cost Dask a pass to count."""
    count_values: Callable[[Any], float]
    """An upper bound on the number of float64 values in a summary."""


class StreamSource(DataSource):
    """Batches that are validated in each pass. All passes must give the same rows."""

    is_single_pass = False

    def __init__(self, read: ReadBatch, encoding: Encoding) -> None:
        self._read_batch, self._encoding = read, encoding
        self._schema: Schema | None = None
        """The columns that each pass starts with. If None, the first batch defines them."""
        self._requester = "The solver"
        self._first_checksum: tuple[int, float] | None = None
        self._learned_row_count: int | None = None

    @abstractmethod
    def inspect_first(self, function: Callable[[Batch], Any]) -> Any:
        """``function`` of a batch with the first one's types, or None if there is no batch."""

    @abstractmethod
    def _sum_raw_batches(self, function: Callable[[Batch], Any]) -> Any:
        """The sum of ``function`` over the batches as given, or None if there is no batch."""

    @abstractmethod
    def _sum_batches(self, function: Callable[[Dataset], tuple[Any, ...]]) -> Any:
        """``add_elementwise`` over all batches, empty ones included. None if there is no batch."""

    @abstractmethod
    def _aggregate_batches(self, aggregation: Aggregation) -> tuple[Any, Counter[str]]:
        """The summary, and the sum of the batches' ``missing_counts``."""

    def learn_schema(self, reader: Reader, call: Callable[[Any, Batch], Any]) -> None:
        """Learn the reader's formula from all rows. ``call(function, batch)`` unpacks a batch."""

        def run_pass(function: Callable[..., Any]) -> Any:
            summary = self._sum_raw_batches(partial(call, function))
            row_count = 0 if summary is None else summary.n_rows
            self._check_learned_rows(row_count)
            self._learned_row_count = row_count
            return summary

        self._schema = reader.learn_schema(run_pass)

    def _check_learned_rows(self, row_count: int) -> None:
        if self._learned_row_count not in (None, row_count):
            raise ValueError(
                "formula learns its levels, knots and scales in a pass of its own, but reading the "
                f"batches again gave {row_count:,} rows, not {self._learned_row_count:,}. They "
                "must be the same each time."
            )

    def aggregate(self, aggregation: Aggregation) -> Any:
        """The summary of all rows, or None if there is no batch."""
        total, missing_counts = self._aggregate_batches(aggregation)
        self._check_learned_rows(0 if total is None else total.n_samples)
        if total is not None:
            check_dropped_rows(total.n_samples, total.n_dropped, missing_counts)
        return total

    def map_reduce[Result](self, function: Callable[[Dataset], Result]) -> Result:
        def compute_terms(data: Dataset) -> tuple[Any, ...]:
            result = function(data) if data.n_rows else None
            y_squares = np.einsum("ik,ik", data.y, data.y)
            return result, data.n_rows, data.n_dropped, data.missing_counts, y_squares

        sums: Any = self._sum_batches(compute_terms) or (None, 0, 0, Counter(), 0)
        total, n_rows, self.n_dropped, missing_counts, y_squares = sums
        if self._first_checksum is None:
            self._check_learned_rows(n_rows)
            check_dropped_rows(n_rows, self.n_dropped, missing_counts)
            self._first_checksum = n_rows, y_squares
        expected_rows, expected_squares = self._first_checksum
        if n_rows != expected_rows or not math.isclose(y_squares, expected_squares):
            row_change = f"{n_rows:,} rows, not {expected_rows:,}"
            raise ValueError(
                f"{self._requester} reads the batches more than once, but reading them again gave "
                f"{row_change if n_rows != expected_rows else 'another y'}. They must be the same "
                "each time."
            )
        if not n_rows:
            raise ValueError("There are no rows to fit.")
        return total

    def require_multiple_passes(self, requester: str) -> None:
        self._requester = requester

    def drop_absent_levels(self, schema: Schema) -> bool:
        if isinstance(schema, FormulaSchema):
            self._schema, _ = schema.drop_absent_levels()
            return self._schema is not schema
        categoricals = self._encoding.finalize_features(schema.categoricals)
        if categoricals == schema.categoricals:
            return False
        self._schema = replace(schema, categoricals=categoricals)
        return True


class BatchSource(StreamSource):
    """The iterable of ``fit_batches``."""

    def __init__(
        self, batches: Iterable[Batch], read: ReadBatch, encoding: Encoding, verbose: bool
    ) -> None:
        super().__init__(read, encoding)
        self._batches, self._verbose = batches, verbose
        self.is_single_pass = isinstance(batches, Iterator)
        self._started_pass: Iterable[Batch] | None = None

    def inspect_first(self, function: Callable[[Batch], Any]) -> Any:
        """The next pass continues this iteration, so an iterable loses no batch."""
        remaining = iter(self._batches)
        first = list(islice(remaining, 1))
        self._started_pass = chain(first, remaining)
        with annotate_batch_errors(0):
            return function(first[0]) if first else None

    def _start_pass(self) -> Iterable[Batch]:
        batches, self._started_pass = self._started_pass or self._batches, None
        if not self._verbose:
            return batches
        return tqdm(batches, "Reading batches", length_hint(self._batches) or None, unit="batch")

    def _sum_raw_batches(self, function: Callable[[Batch], Any]) -> Any:
        total = None
        for index, batch in enumerate(self._start_pass()):
            with annotate_batch_errors(index):
                total = function(batch) if total is None else total + function(batch)
        return total

    def require_multiple_passes(self, requester: str) -> None:
        super().require_multiple_passes(requester)
        if self.is_single_pass:
            raise TypeError(
                f"{requester} reads the batches more than once, but a "
                f"{type(self._batches).__name__} can be read only once. Pass a list, or an object "
                "whose __iter__ starts them again."
            )

    def _map_batches[Result](self, function: Callable[[Dataset], Result]) -> Iterator[Result]:
        """All batches are read with the columns of the first that has rows."""
        schema = self._schema
        for index, batch in enumerate(self._start_pass()):
            with annotate_batch_errors(index):
                data = self._read_batch(batch, schema)
                data.batch_index = index
                result = function(data)
            schema = data.schema if data.n_rows else schema
            yield result

    def _sum_batches(self, function: Callable[[Dataset], tuple[Any, ...]]) -> Any:
        terms = self._map_batches(function)
        return reduce(add_elementwise, terms, next(terms, ()))

    def _aggregate_batches(self, aggregation: Aggregation) -> tuple[Any, Counter[str]]:
        total, missing_counts = None, Counter[str]()
        # An iterator may refill the same arrays, so only a list's batches can be held at once.
        allows_threads = isinstance(self._batches, list | tuple) and not (
            aggregation.uses_first_row or self._verbose
        )
        for index, data in enumerate(self._map_batches(lambda data: data)):
            missing_counts += data.missing_counts
            with annotate_batch_errors(index):
                total = aggregation.update(total, data)
            if allows_threads and data.n_rows * data.X.row_work > _MIN_PARALLEL_BATCH_WORK:
                buffer_size = int(_MAX_BUFFERED_VALUES / aggregation.count_values(total))
                if buffer_size > 1:
                    remaining = list(enumerate(self._batches))[index + 1 :]
                    return self._add_in_parallel(
                        aggregation, total, missing_counts, remaining, buffer_size
                    )
        return total, missing_counts

    def _add_in_parallel(
        self,
        aggregation: Aggregation,
        total: Any,
        missing_counts: Counter[str],
        batches: list[tuple[int, Batch]],
        buffer_size: int,
    ) -> tuple[Any, Counter[str]]:
        """Give each thread whole batches, so that one's validation overlaps another's kernel."""
        schema = total.schema

        def summarize_batch(item: tuple[int, Batch]) -> tuple[Any, Counter[str]]:
            with annotate_batch_errors(item[0]):
                data = self._read_batch(item[1], schema)
                return aggregation.summarize(data, 0), data.missing_counts

        for first in range(0, len(batches), buffer_size):
            group = batches[first : first + buffer_size]
            split = len(group) - len(group) % get_thread_count()
            summaries = parallel_map(summarize_batch, group[:split])
            summaries += map(summarize_batch, group[split:])  # each of these uses all threads
            for (index, _), (summary, counts) in zip(group, summaries, strict=True):
                missing_counts += counts
                with annotate_batch_errors(index):
                    total += summary
        return total, missing_counts


def add_elementwise(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    """Add two batches' results entry by entry, skipping any that is None."""
    pairs = zip(left, right, strict=True)
    return tuple(b if a is None else a if b is None else a + b for a, b in pairs)


@contextmanager
def annotate_batch_errors(index: int, kind: str = "Batch") -> Iterator[None]:
    """Prefix validation errors with the batch's index."""
    try:
        yield
    except (TypeError, ValueError) as error:
        category = TypeError if isinstance(error, TypeError) else ValueError
        raise category(f"{kind} {index} (counting from 0): {error}") from error
