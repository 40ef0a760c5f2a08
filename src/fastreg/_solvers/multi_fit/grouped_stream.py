"""The moments of each group in a stream, which merge in double-double arithmetic.

A batch's moments are summed in double precision only where they are well-conditioned. Their error
is then small relative to every direction of the merged moments too.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.keys import KeyColumns, concatenate_keys, encode_key_columns
from fastreg._io.schema import CategoricalFeature, Schema
from fastreg._kernels.group_fits import merge_moments
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.multi_fit.grouped import (
    EXTENDED_COST,
    GroupPass,
    check_moments_size,
    create_merging_settings,
)


@dataclass(eq=False)
class MomentTable:
    """The arrays have a row for each distinct key, and a column for each target."""

    keys: KeyColumns
    moments: Array
    row_counts: Array


@dataclass(eq=False)
class GroupMoments:
    tables: list[MomentTable]
    """Merged once the others are as long as the first, so that the time stays linear in rows."""
    precision: Array
    schema: Schema
    n_samples: int
    total_weight: float
    n_dropped: int
    frame_library: str
    column_types: Any

    def __add__(self, other: GroupMoments) -> GroupMoments:
        n_dropped = self.n_dropped + other.n_dropped
        if not (self.n_samples and other.n_samples):
            return replace(self if self.n_samples else other, n_dropped=n_dropped)
        first, second = self.tables[0], other.tables[0]
        if first.moments.shape[1] != second.moments.shape[1]:
            raise ValueError(
                f"y has {second.moments.shape[1]} target(s), but earlier batches have "
                f"{first.moments.shape[1]}."
            )
        total_weight = self.total_weight + other.total_weight
        total = replace(
            self,
            tables=self.tables + other.tables,
            precision=np.maximum(self.precision, other.precision),
            schema=self.schema.merge(self.total_weight / total_weight, other.schema),
            n_samples=self.n_samples + other.n_samples,
            total_weight=total_weight,
            n_dropped=n_dropped,
        )
        if sum(len(table.moments) for table in total.tables[1:]) >= len(first.moments):
            total.tables = [total.merge_tables()]
        return total

    def merge_tables(self) -> MomentTable:
        if len(self.tables) == 1:
            return self.tables[0]
        codes, keys, group_count = concatenate_keys([table.keys for table in self.tables])
        _, target_count, size = self.tables[0].moments.shape
        check_moments_size(create_merging_settings(len(self.precision)), group_count * target_count)
        moments = np.zeros((group_count, target_count, size))
        row_counts = np.zeros((group_count, target_count), np.int64)
        for table in self.tables:
            groups, codes = np.split(codes, [len(table.moments)])
            row_counts[groups] += table.row_counts
            _add_moments(moments, groups, table.moments, len(self.precision) + 1)
        return MomentTable(keys, moments, row_counts)

    def select_design(self, schema: Schema, columns: Array) -> GroupMoments:
        """The moments of some columns of X, which ``schema`` describes."""
        width = len(self.precision) + 1
        kept, table = np.append(columns, width - 1), self.merge_tables()
        first, second = (kept[indices] for indices in np.tril_indices(len(kept)))
        row, column = np.maximum(first, second), np.minimum(first, second)
        entries = np.concat([[0], 1 + kept, 1 + width + row * (row + 1) // 2 + column])
        moments = table.moments.take((2 * entries[:, None] + [0, 1]).ravel(), axis=2)
        tables = [replace(table, moments=moments)]
        return replace(self, tables=tables, precision=self.precision[columns], schema=schema)

    def encoded(self, factors: tuple[CategoricalFeature, ...]) -> GroupMoments:
        """With the indicators of ``factors``, which have all the levels that these rows have."""
        schema = replace(self.schema, categoricals=factors)
        column_by_name = {name: column for column, name in enumerate(self.schema.design_names)}
        columns = np.array([column_by_name[name] for name in schema.design_names], np.intp)
        return self.select_design(schema, columns)


def _add_moments(total: Array, groups: Array, part: Array, column_count: int) -> None:
    parallel_ranges(
        lambda a, b: merge_moments(total, groups[a:b], part[a:b], column_count),
        len(groups),
        EXTENDED_COST * part[0].size,
    )


def summarize_groups(data: Dataset, precision: Array, skips_missing: bool) -> GroupMoments:
    """The moments of a batch, which may be empty."""
    tables = []
    if data.n_rows:
        codes, keys, group_count = encode_key_columns(data)
        settings = create_merging_settings(len(precision))
        check_moments_size(settings, group_count * data.y.shape[1])
        group_pass = GroupPass(data, codes, group_count, settings, skips_missing)
        tables.append(MomentTable(keys, group_pass.compute_moments(), group_pass.row_counts.T))
    return GroupMoments(
        tables,
        precision,
        data.schema,
        data.n_rows,
        data.total_weight,
        data.n_dropped,
        data.frame_library,
        dict(data.column_types),
    )
