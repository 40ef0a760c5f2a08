"""The levels of the absorbed factors, and the rows grouped by the largest. It has no weights."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._kernels.fixed_effects.structure import (
    copy_codes,
    count_levels,
    find_runs,
    find_sorted_positions,
    is_nested,
    label_components,
    scatter_rows,
    sum_weights,
)
from fastreg._runtime.threads import (
    READ_COST,
    call_lapack,
    parallel_map,
    parallel_ranges,
    partition_range,
)
from fastreg._runtime.types import Array

MAX_ROWS = 2**31 - 1
_SCATTER_COST = 10 * READ_COST
_BLOCK_ROWS = 65_536
_MIN_BACKGROUND_ROWS = 10_000_000


def allocate_table(*shape: int) -> Array:
    """Zeros with a last axis of ``PANEL_WIDTH``, each row of which is one cache line."""
    size = PANEL_WIDTH * math.prod(shape)
    memory = np.zeros(size + PANEL_WIDTH)
    first = -memory.__array_interface__["data"][0] // memory.itemsize % PANEL_WIDTH
    return memory[first : first + size].reshape(*shape, PANEL_WIDTH)


def _is_same_array(first: Array, second: Array) -> bool:
    return first.__array_interface__ == second.__array_interface__


class Groups(NamedTuple):
    """Group g has the primary level levels[g], and the positions starts[g] to starts[g + 1]."""

    starts: Array
    levels: Array
    positions: Array | None
    """Each row's position. None if the rows of each level are consecutive already."""


class FactorStructure:
    """Factors with contiguous intp codes, in which every level has a row.

    The primary factor is the one with most levels, and the others are secondary. A table has the
    shape (panels, levels, PANEL_WIDTH): the primary levels first, and column j in lane
    j % PANEL_WIDTH of panel j // PANEL_WIDTH.
    """

    is_poorly_connected = False
    """Set once the diagonal preconditioner has stalled, so that later solves skip it."""

    def __init__(self, codes: Sequence[Array], level_counts: Sequence[int]) -> None:
        self.codes, self.level_counts, self.n_rows = codes, level_counts, len(codes[0])
        self.level_count = sum(level_counts)
        if max(self.n_rows, self.level_count) > MAX_ROWS:
            raise ValueError(
                f"Fixed effects support at most {MAX_ROWS:,} rows and as many levels; got "
                f"{self.n_rows:,} rows and {self.level_count:,} levels."
            )
        order = sorted(range(len(codes)), key=lambda factor: -level_counts[factor])
        self.primary, *self.secondary = order
        self.primary_count = level_counts[self.primary]
        self.secondary_count = self.level_count - self.primary_count
        stops = dict(zip(order, accumulate(level_counts[f] for f in order), strict=True))
        self.spans = [slice(stops[f] - count, stops[f]) for f, count in enumerate(level_counts)]
        """Each factor's levels in a table."""
        self.secondary_spans = [
            slice(self.spans[f].start - self.primary_count, stops[f] - self.primary_count)
            for f in self.secondary
        ]
        """Each secondary factor's levels among the secondary levels."""
        row_counts, run_counts = zip(*self._map_factors(count_levels), strict=True)
        self.row_counts = np.concatenate(row_counts)
        self.is_grouped = run_counts[0] == self.primary_count
        """Whether the rows of each primary level are consecutive."""

    def _map_factors[Result](self, function: Callable[[Array, int], Result]) -> list[Result]:
        """``function`` of each factor's codes and level count, in the order of a table."""
        order = [self.primary, *self.secondary]
        passes = [partial(function, self.codes[f], self.level_counts[f]) for f in order]
        if len(partition_range(self.n_rows, 2 * READ_COST * len(passes))) > 1:
            return parallel_map(self.run_pass, passes)
        return list(map(self.run_pass, passes))

    def sum_levels(self, values: Array) -> Array:
        """The sum of contiguous ``values`` over the rows of each level, in the order of a table."""
        return np.concatenate(self._map_factors(lambda x, count: sum_weights(x, values, count)))

    def run_pass[Result](self, function: Callable[[], Result]) -> Result:
        """Make a serial pass over the codes. Ctrl-C does not wait for a long one."""
        if self.n_rows < _MIN_BACKGROUND_ROWS:
            return function()
        return call_lapack(math.inf, function)

    @cached_property
    def max_primary_row_count(self) -> int:
        return int(self.row_counts[: self.primary_count].max())

    def split_table(self, table: Array) -> list[Array]:
        return [table[:, span] for span in self.spans]

    @cached_property
    def groups(self) -> Groups:
        codes, counts = self.codes[self.primary], self.row_counts[: self.primary_count]
        if self.is_grouped:
            return Groups(*find_runs(codes, counts), None)
        starts = np.cumulative_sum(counts, dtype=np.int32, include_initial=True)
        positions = None
        if self.secondary:
            positions = self.run_pass(partial(find_sorted_positions, codes, starts))
        return Groups(starts, np.arange(len(counts), dtype=np.int32), positions)

    @cached_property
    def grouped_codes(self) -> Array:
        """The secondary levels of each position: int32, with a column for each factor."""
        out, positions = (
            np.empty((self.n_rows, len(self.secondary)), np.int32),
            self.groups.positions,
        )

        def fill_rows(start: int, stop: int) -> None:
            for first in range(start, stop, _BLOCK_ROWS):
                rows = slice(first, min(first + _BLOCK_ROWS, stop))
                block = out[rows] if positions is None else np.empty_like(out[rows])
                for column, factor in enumerate(self.secondary):
                    offset = self.secondary_spans[column].start
                    copy_codes(self.codes[factor][rows], offset, block[:, column])
                if positions is not None:
                    scatter_rows(block, positions[rows], out)

        parallel_ranges(fill_rows, self.n_rows, _SCATTER_COST * len(self.secondary))
        return out

    def group_weights(self, weights: Array | None) -> Array | None:
        """The weight at each position."""
        positions = self.groups.positions
        if weights is None or positions is None:
            return weights
        out = np.empty(self.n_rows)
        parallel_ranges(
            lambda a, b: scatter_rows(weights[a:b, None], positions[a:b], out[:, None]),
            self.n_rows,
            _SCATTER_COST,
        )
        return out

    @cached_property
    def components(self) -> list[tuple[int, Array]]:
        """For each secondary factor's graph with the primary: the count, and each level's label."""
        label = partial(label_components, self.groups.starts)
        return [
            self.run_pass(partial(label, codes, span.start, span.stop - span.start))
            for codes, span in zip(self.grouped_codes.T, self.secondary_spans, strict=True)
        ]

    def get_primary_components(self, column: int) -> Array:
        """The label of each primary level in ``components[column]``."""
        starts, levels, _ = self.groups
        members = self.grouped_codes[starts[:-1], column] - self.secondary_spans[column].start
        labels = np.empty(self.primary_count, np.int32)
        labels[levels] = self.components[column][1][members]
        return labels

    @property
    def parameter_count(self) -> int:
        """The levels, less one for each component of the two largest factors and each other."""
        if not self.secondary:
            return self.level_count
        return self.level_count - self.components[0][0] - len(self.secondary[1:])

    def is_clustered_by_primary(self, clusters: Sequence[Array]) -> bool:
        """Whether the only array in ``clusters`` has the codes of the primary factor."""
        codes = self.codes[self.primary]
        return len(clusters) == 1 and (
            _is_same_array(codes, clusters[0]) or np.array_equal(codes, clusters[0])
        )

    def count_nested_parameters(self, clusters: Sequence[Array]) -> int:
        """The sum of (levels − 1) over the factors that are nested in some array of codes."""
        count = sum(
            level_count - 1
            for codes, level_count in zip(self.codes, self.level_counts, strict=True)
            if any(
                _is_same_array(codes, x) or self.run_pass(partial(is_nested, codes, level_count, x))
                for x in clusters
            )
        )
        return min(count, self.parameter_count - 1)  # redundant levels are not subtracted twice
