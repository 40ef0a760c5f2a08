"""A design with its targets, weights and other per-row values, kept aligned."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from fastreg._design.base import Design
from fastreg._design.composite import CompositeDesign
from fastreg._design.dense import DenseDesign
from fastreg._io.formula.variables import Variables
from fastreg._io.frame_format import ColumnType
from fastreg._io.labels import Labels
from fastreg._io.schema import Schema
from fastreg._kernels.weights import scan_weights
from fastreg._runtime.threads import READ_COST, parallel_ranges
from fastreg._runtime.types import Array, RowIndexer

_NO_MISSING_COUNTS = Counter[str]()  # shared, because Counter() costs a microsecond


@dataclass
class Dataset:
    """Training rows. The arrays may be the user's own, so nothing writes to them.

    X and y are not scanned for NaN and infinity. Those propagate to any sum over the rows: call
    ``raise_non_finite`` when one is not finite, or ``check_finite`` if there is no such sum.
    """

    X: Design
    y: Array
    """n × k float64, with any strides. k is 0 where there is no target."""
    weights: Array | None
    """Contiguous, finite and positive."""
    schema: Schema
    extras: dict[str, Array] = field(default_factory=dict)
    """Other values with one entry per row: offsets, and codes of groups, clusters and folds."""
    input_labels: dict[str, Labels] = field(default_factory=dict)
    """The encoding of each extra that holds codes, for all rows of the user's input. Their
    consumer calls ``validate_labels``, once it has the levels of every batch."""
    input_indexes: dict[str, Any] = field(default_factory=dict)
    """The distinct pandas indexes of the user's arguments, to check masks in ``cv`` against."""
    row_numbers: Array | None = None
    """Each row's number in the user's input, where that is not its position."""
    n_dropped: int = 0
    """Rows dropped for missing values."""
    n_input_rows: int | None = None
    """The number of rows in the user's input, where ``row_numbers`` is set."""
    missing_counts: Counter[str] = field(default_factory=lambda: _NO_MISSING_COUNTS)
    """The columns and arguments that caused most of ``n_dropped``, with their row counts."""
    variables: Variables | None = None
    """The columns that a formula reads, from which a fold can learn its transforms again."""
    batch_index: int = 0
    """The position of these rows' batch or partition in a stream."""
    frame_library: str = "pandas"
    """With ``column_types``, set only by the models that return a frame with the user's keys."""
    column_types: Mapping[str, ColumnType] = frozendict()

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @cached_property
    def joined(self) -> Design:
        """[X y]."""
        return CompositeDesign([self.X, DenseDesign(self.y)]) if self.y.shape[1] else self.X

    @cached_property
    def weight_summary(self) -> tuple[float, float, float]:
        """The smallest weight, their sum, and the sum of their logarithms."""
        weights = self.weights
        if weights is None:
            return 1.0, float(self.n_rows), 0.0
        scans = parallel_ranges(lambda a, b: scan_weights(weights, a, b), self.n_rows, READ_COST)
        minimums, sums, logs = zip(*scans, strict=True)
        return min(minimums), sum(sums), sum(logs)

    @property
    def total_weight(self) -> float:
        return self.weight_summary[1]

    def get_labels(self, name: str) -> Labels:
        """The labels of the extra ``name`` in these rows. None is missing, and no level unused."""
        labels, codes = self.input_labels[name], self.extras[name]
        return (
            labels if codes is labels.codes else replace(labels, codes=codes).drop_unused_levels()
        )

    def take(self, indexer: RowIndexer) -> Dataset:
        """The rows of a slice with step 1, or of an integer index."""
        if self.row_numbers is not None:
            row_numbers = self.row_numbers[indexer]
        elif isinstance(indexer, slice):
            row_numbers = np.arange(*indexer.indices(self.n_rows))
        else:
            row_numbers = indexer
        return replace(
            self,
            X=self.X.take(indexer),
            y=self.y[indexer],
            weights=None if self.weights is None else self.weights[indexer],
            extras={name: values[indexer] for name, values in self.extras.items()},
            row_numbers=row_numbers,
            n_dropped=0,
            n_input_rows=self.n_input_rows or self.n_rows,
        )

    def check_finite(self) -> None:
        """Scan X and y, and raise a ValueError for the first NaN or infinity."""
        raise_first_non_finite("X", self.X.find_non_finite(), self.schema, self.row_numbers)
        rows, columns = np.nonzero(~np.isfinite(self.y))
        targets = None if self.schema.flat_target else Schema(self.y.shape[1])
        raise_first_non_finite(
            "y", (rows, columns, self.y[rows, columns]), targets, self.row_numbers
        )

    def raise_non_finite(self) -> NoReturn:
        """Raise a ValueError that names why a sum over the rows was not finite."""
        self.check_finite()
        raise ValueError(
            "X, y or sample_weight has values so large that their squares overflow. Rescale them."
        )


def raise_first_non_finite(
    name: str,
    entries: tuple[Array, Array, Array],
    schema: Schema | None = None,
    row_numbers: Array | None = None,
) -> None:
    """Raise for the first of the rows, columns and values of NaN and infinity, if there are any."""
    rows, columns, values = entries
    if not rows.size:
        return
    first = np.lexsort((columns, rows))[0]
    row = rows[first] if row_numbers is None else row_numbers[rows[first]]
    location = f"row {row}"
    if schema is not None:
        location += f", {schema.describe_column(columns[first])}"
    if np.isinf(values[first]):
        explanation = schema and schema.explain_infinity(columns[first], row)
        raise ValueError(explanation or f"{name} contains infinity at {location}.")
    raise ValueError(
        f"{name} contains NaN or a missing value at {location}. Fill it in, or pass missing='drop'."
    )
