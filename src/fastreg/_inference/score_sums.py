"""Sums of the rows' scores over the cells of label columns, and their cross-products."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from fastreg._design.cross_products import compute_cross_products
from fastreg._design.dense import DenseDesign
from fastreg._design.group_sums import add_by_group, add_by_groups
from fastreg._design.reduction import sum_partial_results
from fastreg._inference.inference import Inference
from fastreg._inference.whitened_products import (
    Scorer,
    WhitenedProducts,
    mirror_upper_triangle,
)
from fastreg._inference.whitening import Whitening
from fastreg._io.chunks import map_chunks
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels, concatenate_labels, factorize_column
from fastreg._io.schema import Schema
from fastreg._kernels.score_sums import VECTOR_WIDTH, add_group_sums, mark_repeated
from fastreg._runtime.matmul import matmul
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MAX_CACHED_SCORE_SUMS, MAX_SMALL_SCORE_WORK

_SORTED_SAMPLE_SIZE = 256


type _Tables = list[tuple[Array, Array]]
"""Pairs of some rows' codes and a table of sums: scores × codes × columns."""


class LinearScorer:
    """A ``Scorer`` of linear residuals. Sums by cluster compute it from the rows that they pack."""

    @property
    def coef(self) -> Array:
        """A row for each target, which multiplies [x − shift, 1]."""
        raise NotImplementedError

    def copy_targets(self, data: Dataset) -> Array:
        """A new array, with a row for each target."""
        return data.y.T.copy()


@dataclass(frozen=True)
class LeastSquaresScorer(LinearScorer):
    inference: Inference

    def __call__(self, data: Dataset) -> tuple[Array, Array | None]:
        scores = self.inference.compute_residuals(data)
        if data.weights is not None:
            scores *= data.weights[:, None]
        return scores, data.weights

    @cached_property
    def coef(self) -> Array:
        return np.vstack([self.inference.coef, self.inference.shifted_intercept]).T.copy()


@dataclass(frozen=True)
class RowScores:
    """Rows in memory, whose scores are ``scorer``'s ``count`` residuals times [x − shift, 1]."""

    data: Dataset
    whitening: Whitening
    scorer: Scorer
    count: int

    def create_table(self, row_count: int) -> Array:
        """Zeros, for ``row_count`` sums of each score. Rows are padded to whole vectors."""
        p = len(self.whitening.origin)
        shape = self.count, row_count, p + VECTOR_WIDTH - p % VECTOR_WIDTH
        require_memory(
            4.0 * math.prod(shape),
            f"Summing {p:,} columns over {row_count:,} clusters or periods",
            "Use fewer columns or clusters.",
        )
        return np.zeros(shape)

    def add_to_tables(self, chunk: Dataset, tables: _Tables) -> Array:
        """Add some rows' scores by code. Returns their residuals, with a row for each score."""
        scorer, shift = self.scorer, self.whitening.shift
        if tables and isinstance(scorer, LinearScorer) and chunk.X.access == "blocks":
            residuals = scorer.copy_targets(chunk)
            add_group_sums(chunk.X.rows, shift, residuals, tables, scorer.coef, chunk.weights)
        else:
            residuals = np.ascontiguousarray(scorer(chunk)[0].T)
            add_by_groups(chunk.X, shift, residuals, tables)
        return residuals

    def compute_products(self, table: Sequence[Array] | Array) -> Array:
        """For each score, the cross-products of a table's rows in whitened coordinates."""
        matrix, products = self.whitening.matrix, []
        for sums in table:
            design = DenseDesign(sums[:, : len(matrix)])
            if sums.size * len(matrix) < MAX_SMALL_SCORE_WORK:
                whitened = design.array @ matrix
                products.append(whitened.T @ whitened)
            elif self.whitening.is_well_conditioned and len(sums) > 2 * len(matrix):
                products.append(matmul(matrix.T, matmul(_compute_gram(design), matrix)))
            else:
                products.append(_compute_gram(DenseDesign(design.dot(matrix))))
        return np.array(products)


def _compute_gram(design: DenseDesign) -> Array:
    upper = compute_cross_products(design, np.zeros(design.shape[1]), None)
    return mirror_upper_triangle(upper[:-1, :-1])


@dataclass(frozen=True)
class Cells:
    """A partition of the rows: row i is in cell ``codes[i]`` of ``count``."""

    codes: Array
    count: int
    has_empty_cells: bool = False

    @staticmethod
    def from_labels(labels: Labels) -> Cells:
        return Cells(labels.codes, len(labels.levels))

    def intersect(self, other: Cells) -> Cells:
        """The cells of rows that share a cell in both, in lexicographic order."""
        first = self.drop_empty()  # so that the codes cannot overflow
        codes = first.codes * np.intp(other.count)
        codes += other.codes
        return Cells(codes, first.count * other.count, has_empty_cells=True)

    def drop_empty(self) -> Cells:
        if not self.has_empty_cells:
            return self
        if not is_sorted(self.codes):
            return Cells.from_labels(factorize_column(self.codes, "clusters"))
        codes = np.zeros(len(self.codes), np.intp)
        np.cumsum(self.codes[1:] != self.codes[:-1], out=codes[1:])
        return Cells(codes, int(codes[-1]) + 1)


def intersect_labels(columns: Sequence[Labels]) -> Cells:
    return reduce(Cells.intersect, map(Cells.from_labels, columns))


def is_sorted(values: Array) -> bool:
    sample = values[:: 1 + len(values) // _SORTED_SAMPLE_SIZE]
    return all((x[1:] >= x[:-1]).all() for x in (sample, values))


class _TableAccumulator:
    """One thread's sums, in a table with a row for each cell."""

    def __init__(self, scores: RowScores, cells: Cells) -> None:
        self.scores, self.codes, self.table = scores, cells.codes, scores.create_table(cells.count)

    def start_chunk(self, rows: slice) -> _Tables:
        """Where to add the scores of these rows."""
        return [(self.codes[rows], self.table)]

    def finish_chunk(self, chunk: Dataset, rows: slice, residuals: Array) -> None:
        return

    @staticmethod
    def merge(parts: Sequence[_TableAccumulator]) -> Array:
        return parts[0].scores.compute_products(sum_partial_results([x.table for x in parts]))


class _SortedAccumulator:
    """For sorted codes. Only the first and last cell of a chunk can continue in another."""

    def __init__(self, scores: RowScores, cells: Cells) -> None:
        self.scores, self.codes = scores, cells.codes
        self.products = np.zeros((scores.count, *[scores.whitening.n_parameters] * 2))
        self.edge_codes: list[int] = []
        self.edge_sums: list[Array] = []

    def start_chunk(self, rows: slice) -> _Tables:
        codes = self.codes[rows] - self.codes[rows.start]
        self.table = self.scores.create_table(codes[-1] + 1)
        return [(codes, self.table)]

    def finish_chunk(self, chunk: Dataset, rows: slice, residuals: Array) -> None:
        last = self.table.shape[1] - 1
        for edge in sorted({0, last}):
            self.edge_codes.append(self.codes[rows.start] + edge)
            self.edge_sums.append(self.table[:, edge].copy())
        if last > 1:
            self.products += self.scores.compute_products(self.table[:, 1:-1])

    @staticmethod
    def merge(parts: Sequence[_SortedAccumulator]) -> Array:
        starts = np.unique([x for part in parts for x in part.edge_codes], return_index=True)[1]
        sums = np.stack([x for part in parts for x in part.edge_sums], axis=1)
        edges = parts[0].scores.compute_products(np.add.reduceat(sums, starts, axis=1))
        return sum_partial_results([edges, *(part.products for part in parts)])


class _SingletonAccumulator:
    """For many cells of one row, which need no sums. They share the table's unused row 0."""

    def __init__(self, scores: RowScores, cells: Cells) -> None:
        self.shared = _TableAccumulator(scores, cells)
        self.singletons = WhitenedProducts(scores.whitening, scores.count)

    def start_chunk(self, rows: slice) -> _Tables:
        return self.shared.start_chunk(rows) if self.shared.table.shape[1] > 1 else []

    def finish_chunk(self, chunk: Dataset, rows: slice, residuals: Array) -> None:
        squares = np.square(residuals)
        if self.shared.table.shape[1] > 1:
            squares *= self.shared.codes[rows] == 0
        self.singletons.add(chunk.X, squares)

    @staticmethod
    def merge(parts: Sequence[_SingletonAccumulator]) -> Array:
        for part in parts:
            part.shared.table[:, 0] = 0
        sums = sum_partial_results([part.singletons.sums for part in parts])
        singletons = WhitenedProducts.whiten(parts[0].singletons.whitening, sums)
        return singletons + _TableAccumulator.merge([part.shared for part in parts])


def _select_accumulator(scores: RowScores, cells: Cells) -> tuple[type, Cells]:
    row_count = len(cells.codes)
    if cells.count * (len(scores.whitening.origin) + 1) * scores.count <= MAX_CACHED_SCORE_SUMS:
        return _TableAccumulator, cells
    if is_sorted(cells.codes):
        if (cells.codes[1:] != cells.codes[:-1]).all():
            return _SingletonAccumulator, Cells(cells.codes, 1)
        return _SortedAccumulator, cells.drop_empty()
    if 2 * cells.count <= row_count:
        return _TableAccumulator, cells
    if 2 * len(rows := np.flatnonzero(mark_repeated(cells.codes))) > row_count:
        return _TableAccumulator, cells.drop_empty()
    shared, codes = factorize_column(cells.codes[rows], "clusters"), np.zeros(row_count, np.intp)
    codes[rows] = shared.codes + 1
    return _SingletonAccumulator, Cells(codes, len(shared.levels) + 1)


def _accumulate(scores: RowScores, plans: Sequence[tuple[type, Cells]]) -> list[tuple]:
    """Each plan's accumulator from every thread, after one pass over the rows."""

    def add_chunks(chunks: Iterator[Dataset]) -> list[object]:
        accumulators = [kind(scores, cells) for kind, cells in plans]
        for chunk in chunks:
            assert chunk.row_numbers is not None
            rows = slice(chunk.row_numbers[0], chunk.row_numbers[-1] + 1)
            tables = [x for accumulator in accumulators for x in accumulator.start_chunk(rows)]
            residuals = scores.add_to_tables(chunk, tables)
            for accumulator in accumulators:
                accumulator.finish_chunk(chunk, rows, residuals)
        return accumulators

    # Without the input's row numbers, those of a chunk are its positions.
    return list(zip(*map_chunks(add_chunks, replace(scores.data, row_numbers=None)), strict=True))


def sum_cell_products(scores: RowScores, partitions: Sequence[Cells]) -> Array:
    """For each partition and score, Σ s·sᵀ over the cells' whitened sums s."""
    plans = [_select_accumulator(scores, cells) for cells in partitions]
    return np.array([parts[0].merge(parts) for parts in _accumulate(scores, plans)])


@dataclass
class CellSums:
    """The scores' sums for each combination of some labels. Batches' sums merge with ``+``."""

    parts: list[tuple[dict[str, Labels], Array]]
    """The cells' labels by column, and their table. A cell may recur: parts are merged once they
    exceed the first, which amortizes the cost."""

    @staticmethod
    def from_rows(scores: RowScores, keys: Sequence[str]) -> CellSums:
        columns = {key: scores.data.get_labels(key) for key in keys}
        cells = intersect_labels(list(columns.values())).drop_empty()
        (parts,) = _accumulate(scores, [(_TableAccumulator, cells)])
        table = sum_partial_results([part.table for part in parts])
        unpadded = table[..., : len(scores.whitening.matrix)]  # another machine may merge it
        return CellSums([(_get_cell_labels(columns, cells), unpadded)])

    def __add__(self, other: CellSums) -> CellSums:
        keys, other_keys = list(self.parts[0][0]), list(other.parts[0][0])
        if keys != other_keys and not all(len(x) == 1 for x in (keys, other_keys)):
            raise ValueError(
                f"Every batch needs the same label columns, but one has {keys} and another has "
                f"{other_keys}."
            )
        combined = CellSums(self.parts + other.parts)
        first, *others = (table.shape[1] for _, table in combined.parts)
        return CellSums([combined._merge_parts()]) if sum(others) >= first else combined

    def _merge_parts(self) -> tuple[dict[str, Labels], Array]:
        if len(self.parts) == 1:
            return self.parts[0]
        first_columns, first_table = self.parts[0]
        by_column = zip(*(columns.values() for columns, _ in self.parts), strict=True)
        columns = {
            key: concatenate_labels(labels, key)
            for key, labels in zip(first_columns, by_column, strict=True)
        }
        cells = intersect_labels(list(columns.values())).drop_empty()
        shape = len(first_table), cells.count, first_table.shape[2] + 1
        require_memory(
            4 * np.prod(shape, dtype=float),
            f"Holding the scores of {cells.count:,} combinations of {', '.join(columns)}",
            "Use labels with fewer combinations.",
        )
        total, start = np.zeros(shape), 0
        for _, table in self.parts:
            codes = cells.codes[start : (start := start + table.shape[1])]
            for sums, part in zip(total, table, strict=True):
                shift, scale = np.zeros(part.shape[1]), np.ones(len(part))
                add_by_group(DenseDesign(part), shift, scale, codes, sums)
        return _get_cell_labels(columns, cells), total[..., :-1]  # without the count of parts

    def to_row_scores(self, whitening: Whitening) -> list[RowScores]:
        """For each score, the cells as rows: their columns are the whitened sums."""
        columns, table = self._merge_parts()
        size, codes = whitening.n_parameters, {key: x.codes for key, x in columns.items()}
        no_targets, identity = np.empty((table.shape[1], 0)), Whitening.create_identity(size)
        designs = (DenseDesign(DenseDesign(sums).dot(whitening.matrix)) for sums in table)
        datasets = (Dataset(X, no_targets, None, Schema(size), codes, columns) for X in designs)
        return [RowScores(data, identity, _get_unit_residuals, 1) for data in datasets]


def _get_cell_labels(columns: dict[str, Labels], cells: Cells) -> dict[str, Labels]:
    if len(columns) == 1:
        return {key: replace(x, codes=np.arange(cells.count)) for key, x in columns.items()}
    rows = np.empty(cells.count, np.intp)
    rows[cells.codes] = np.arange(len(cells.codes))
    return {key: replace(x, codes=x.codes[rows]) for key, x in columns.items()}


def _get_unit_residuals(data: Dataset) -> tuple[Array, None]:
    return np.ones((data.n_rows, 1)), None
