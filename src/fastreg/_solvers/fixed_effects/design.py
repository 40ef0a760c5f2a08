"""Columns less their fitted effects as a design, and the pass that sums a design by level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastreg._design.base import Design
from fastreg._design.reduction import sum_partial_results
from fastreg._design.subsets import BlockDesign
from fastreg._kernels.fixed_effects.absorbed_rows import (
    PANEL_WIDTH,
    AbsorbedRows,
    FactorTables,
    LevelSums,
)
from fastreg._kernels.fixed_effects.schur import multiply_lanes
from fastreg._kernels.rows import Rows
from fastreg._runtime.threads import (
    READ_COST,
    iter_chunks,
    parallel_map,
    parallel_ranges,
    partition_range,
)
from fastreg._runtime.types import EPS, Array, RowIndexer
from fastreg._solvers.fixed_effects.structure import FactorStructure, allocate_table

_MIN_PRIVATE_VALUES = 2e6  # threads may always copy tables of this total size


@dataclass(eq=False)
class AbsorbedDesign(BlockDesign):
    """(source − origin − effects)·mask, evaluated a block at a time."""

    source: Design
    origin: Array
    mask: Array
    """0.0 for a column that the effects explain, and 1.0 for the others."""
    codes: Sequence[Array]
    effects: Sequence[Array]
    """Each factor's part of a table, which may have more columns than ``source``."""
    precision: float | Array = EPS

    def __post_init__(self) -> None:
        self.shape = self.source.shape

    @property
    def rows(self) -> Rows:
        effects = FactorTables(self.codes, self.effects)
        return AbsorbedRows(self.source.rows, self.origin, self.mask, effects)

    @property
    def row_work(self) -> float:
        return READ_COST * self.shape[1] + _estimate_table_work(self.shape[1], len(self.codes))

    def take(self, indexer: RowIndexer) -> Design:
        codes = [np.ascontiguousarray(codes[indexer]) for codes in self.codes]
        return replace(self, source=self.source.take(indexer), codes=codes)

    def select_leading(self, source: Design) -> AbsorbedDesign:
        """The first columns, given their source. Unlike ``select_columns``, it reads no other."""
        columns = slice(source.shape[1])
        precision = self.get_column_precision(np.arange(source.shape[1]))
        return AbsorbedDesign(
            source, self.origin[columns], self.mask[columns], self.codes, self.effects, precision
        )


def _estimate_table_work(column_count: int, factor_count: int) -> float:
    return READ_COST * factor_count * (column_count + PANEL_WIDTH) / 2


class ColumnSums(NamedTuple):
    """Weighted sums over the rows z = x − shift."""

    table: Array
    """Of z in each level."""
    squares: Array
    """Of z², for each panel and lane."""
    products: Array | None
    """The upper triangle of [z, 1]·[z, 1]ᵀ."""


def sum_by_level(
    structure: FactorStructure,
    design: Design,
    shift: Array,
    weights: Array | None,
    panel_count: int,
    *,
    has_products: bool = False,
    out: Array | None = None,
    omits_primary: bool = False,
    combination: Array | None = None,
) -> ColumnSums:
    """One pass. The rows of ``out``, if given, receive the last columns of z.

    With ``omits_primary``, the table has only the secondary levels. With a ``combination``, it has
    only the primary levels, and the sums are of the scores z·(z @ combination).
    """
    (n, width), rows = design.shape, design.rows
    work = design.row_work + READ_COST * width + has_products * width * width / 2
    work += _estimate_table_work(width, len(structure.codes))
    factors, spans = structure.secondary, structure.secondary_spans
    if not omits_primary:
        factors = [structure.primary, *(factors if combination is None else [])]
        spans = [structure.spans[factor] for factor in factors]
    codes = [structure.codes[factor] for factor in factors]
    table = allocate_table(panel_count, spans[-1].stop if spans else 0)
    shared_count = int(structure.is_grouped and not omits_primary)

    def sum_partition(partition: tuple[int, int]) -> tuple[list[Array], LevelSums]:
        tables = [table[:, span] for span in spans]
        if partition[0]:
            tables[shared_count:] = [allocate_table(*x.shape[:2]) for x in tables[shared_count:]]
        sums = LevelSums(rows, shift, FactorTables(codes, tables, shared_count - 1), has_products)
        for chunk in iter_chunks(*partition, 2 * work, 384):
            if combination is None:
                sums.add(weights, *chunk, out)
            else:
                sums.add_scores(weights, *chunk, combination)
        return tables[shared_count:], sums

    copied_values = table[:, shared_count * structure.primary_count :].size
    partitions = _partition_rows(structure, work, copied_values, n * width)
    tables, sums = zip(*parallel_map(sum_partition, partitions), strict=True)
    for total, *others in zip(*tables, strict=True):
        if others:
            _add_tables(total, others)
    squares = np.zeros((panel_count, PANEL_WIDTH))
    squares.flat[:width] = sum_partial_results([part.squares for part in sums])[:width]
    products = sum_partial_results([part.products for part in sums]) if has_products else None
    return ColumnSums(table, squares, products)


def multiply_tables(left: Array, right: Array, weights: Array | None = None) -> Array:
    """leftᵀ·diag(weights)·right, for the matrices that have a row for each level."""

    def multiply_levels(start: int, stop: int) -> Array:
        levels = slice(start, stop)
        factors = None if weights is None else weights[levels]
        rows = [[multiply_lanes(a[levels], b[levels], factors) for b in right] for a in left]
        return np.concatenate([np.concatenate(row, axis=1) for row in rows])

    work = READ_COST * PANEL_WIDTH * len(left) * len(right)
    return sum_partial_results(parallel_ranges(multiply_levels, left.shape[1], work))


def _partition_rows(
    structure: FactorStructure, work: float, copied_values: int, value_count: int
) -> list[tuple[int, int]]:
    """Threads share the sums of grouped levels, and copy the rest within half the data's size."""
    n, count = structure.n_rows, len(partition_range(structure.n_rows, work))
    if count == 1:
        return [(0, n)]
    count = min(count, 1 + int(max(value_count / 2, _MIN_PRIVATE_VALUES) / (copied_values + 1)))
    bounds = np.arange(count + 1) * n // count
    if structure.is_grouped:
        starts = structure.groups.starts
        bounds = np.unique(starts[starts.searchsorted(bounds.astype(starts.dtype))])
    return list(pairwise(bounds.tolist()))


def _add_tables(total: Array, others: Sequence[Array]) -> None:
    parallel_ranges(
        lambda a, b: sum_partial_results([table[:, a:b] for table in (total, *others)]),
        total.shape[1],
        READ_COST * PANEL_WIDTH * len(total) * len(others),
    )
