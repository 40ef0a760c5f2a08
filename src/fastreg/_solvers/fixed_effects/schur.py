"""The Schur complement of the primary factor: products with it, and its dense factor."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from scipy.linalg.lapack import dpstrf

from fastreg._design.reduction import sum_partial_results
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._kernels.fixed_effects.schur import Cells
from fastreg._moments.triangular import invert_triangular
from fastreg._runtime.threads import (
    READ_COST,
    call_lapack,
    get_thread_count,
    iter_chunks,
    parallel_map,
    partition_range,
)
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.structure import FactorStructure, allocate_table

_MIN_PIVOT = 1e-10  # of a level's weight: the rounding of S over millions of rows is below it
_SAMPLED_GROUPS = 2_000
_MAX_MERGED_FRACTION = 0.6  # of the cells that remain, for merging to save more than it costs


class SchurComplement:
    """S = DᵀW·M·D, for the secondary indicators D and the demeaning M within primary levels."""

    def __init__(self, structure: FactorStructure, weights: Array | None) -> None:
        self.structure, self.size = structure, structure.secondary_count
        starts, codes = structure.groups.starts, structure.grouped_codes
        self.rows = Cells(starts, codes, structure.group_weights(weights))
        self.cell_work = READ_COST * PANEL_WIDTH * max(1, len(structure.secondary)) / 2
        self.level_weights = structure.row_counts.astype(np.float64)
        """The total weight of every level, in the order of a table."""
        if weights is not None:
            self.level_weights = structure.sum_levels(weights)
        self.secondary_inverse_weights = 1 / self.level_weights[structure.primary_count :]

    @cached_property
    def inverse_weights(self) -> Array:
        return 1 / self.level_weights

    @cached_property
    def cells(self) -> Cells:
        """The rows, merged if a sample of the groups shows that many are equal."""
        starts = self.structure.groups.starts
        count = min(len(starts) // 16 + 1, _SAMPLED_GROUPS, len(starts) - 1)
        merge = partial(self.rows.merge, self.size)
        if (sample := merge(count, int(_MAX_MERGED_FRACTION * starts[count]))) is None:
            return self.rows
        for fraction in (min(2 * (len(sample.codes) + 1) / starts[count], _MAX_MERGED_FRACTION), 1):
            capacity = int(fraction * starts[-1])
            if cells := self.structure.run_pass(partial(merge, len(starts) - 1, capacity)):
                break
        return cells or self.rows

    def map_panels[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Gives each thread whole panels if there are enough. Otherwise threads share each one."""
        panels = list(items)
        is_large = len(partition_range(self.structure.n_rows, len(panels) * self.cell_work)) > 1
        if is_large and len(panels) >= get_thread_count():
            return parallel_map(function, panels)
        return list(map(function, panels))

    def map_groups[Result](
        self,
        function: Callable[[Iterable[tuple[int, int]], bool], Result],
        cells: Cells,
        data_panel_count: int = 0,
    ) -> list[Result]:
        """``function`` of each thread's chunks of groups, and of whether they are the first.

        ``data_panel_count`` is the number of panels of [X y] that it reads for each cell.
        """
        starts, cell_count = cells.starts, len(cells.codes)
        cell_work = self.cell_work + 2 * READ_COST * PANEL_WIDTH * data_panel_count
        group_count = len(starts) - 1
        partitions = [(0, group_count)]
        # Each further thread has its own sums, which cost as much as some cells for each level.
        thread_count = len(partition_range(cell_count, cell_work))
        if (thread_count := min(thread_count, 1 + cell_count // (4 * self.size + 1))) > 1:
            targets = np.arange(thread_count + 1) * cell_count // thread_count
            bounds = np.searchsorted(starts, targets.astype(np.int32))
            partitions = list(pairwise(np.unique(bounds).tolist()))
        work = 4 * cell_work * cell_count / max(group_count, 1)
        return parallel_map(lambda x: function(iter_chunks(*x, work), not x[0]), partitions)

    def multiply(self, panel: Array, out: Array) -> None:
        """out = S·panel."""
        cells = self.cells

        def multiply_chunks(chunks: Iterable[tuple[int, int]], is_first: bool) -> Array:
            sums = out if is_first else allocate_table(self.size)
            for chunk in chunks:
                cells.multiply(panel, sums, *chunk)
            return sums

        out.fill(0)
        sum_partial_results(self.map_groups(multiply_chunks, cells))

    def eliminate(self, panel: Array) -> Array:
        """Turn a panel of sums into primary means and the right-hand side for S.

        Returns each lane's sum of squares that the means explain.
        """
        levels, count = self.structure.groups.levels, self.structure.primary_count

        def eliminate_chunks(
            chunks: Iterable[tuple[int, int]], is_first: bool
        ) -> tuple[Array, Array]:
            sums = panel[count:] if is_first else allocate_table(self.size)
            arguments = levels, self.inverse_weights, panel[:count], sums
            return sums, sum_partial_results([self.rows.eliminate(*arguments, *x) for x in chunks])

        sums, explained = zip(*self.map_groups(eliminate_chunks, self.rows), strict=True)
        sum_partial_results(sums)
        return sum_partial_results(explained)

    def substitute(self, panel: Array) -> None:
        """Turn the primary means into effects, given the secondary effects."""
        levels, count = self.structure.groups.levels, self.structure.primary_count
        arguments = levels, self.inverse_weights, panel[:count], panel[count:]

        def substitute_chunks(chunks: Iterable[tuple[int, int]], _: bool) -> None:
            for chunk in chunks:
                self.rows.substitute(*arguments, *chunk)

        self.map_groups(substitute_chunks, self.rows)

    @cached_property
    def inverse_factor(self) -> Array:
        """F, with a column for each unit of rank, such that F·Fᵀ is a generalized inverse of S."""
        size, scale = self.size, np.sqrt(self.secondary_inverse_weights)
        identity, products = allocate_table(2, -(-size // PANEL_WIDTH), size)
        levels = np.arange(size)
        identity[levels // PANEL_WIDTH, levels, levels % PANEL_WIDTH] = scale
        _ = self.cells  # merged once, before the threads start
        self.map_panels(lambda pair: self.multiply(*pair), zip(identity, products, strict=True))
        matrix = (products.transpose(0, 2, 1).reshape(-1, size)[:size] * scale).T
        if matrix.diagonal().max() <= _MIN_PIVOT:  # LAPACK accepts any positive first pivot
            return np.zeros((size, 0))
        factor, pivots, rank, _ = call_lapack(size**3 / 6, lambda: dpstrf(matrix, tol=_MIN_PIVOT))
        result = np.zeros((size, rank))
        result[pivots[:rank] - 1] = np.triu(invert_triangular(factor[:rank, :rank]))
        return result * scale[:, None]
