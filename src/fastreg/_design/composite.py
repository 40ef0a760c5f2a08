"""Designs with the same rows, concatenated horizontally."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, TypeIs

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.categorical import CategoricalDesign
from fastreg._design.sparse import ENTRY_WORK, CompressedDesign
from fastreg._design.subsets import BlockDesign
from fastreg._kernels.rows import CompositeRows, DenseRows, Rows
from fastreg._runtime.types import Array, RowIndexer


class CompositeDesign(BlockDesign):
    """The columns of a frame, or X beside y."""

    def __init__(self, parts: Sequence[Design]) -> None:
        self.parts, self.spans, width = parts, [], 0
        for part in parts:
            self.spans.append(slice(width, width := width + part.shape[1]))
            if part.access != "blocks":
                self.access = "rows"
        self.shape, self.precision = (parts[0].shape[0], width), np.empty(width)
        for part, span in zip(parts, self.spans, strict=True):
            self.precision[span] = part.precision

    @cached_property
    def rows(self) -> Rows:
        return CompositeRows([part.rows for part in self.parts])

    @cached_property
    def row_work(self) -> float:
        return sum(part.row_work for part in self.parts)

    @property
    def row_value_count(self) -> float:
        return sum(part.row_value_count for part in self.parts)

    def take(self, indexer: RowIndexer) -> Design:
        return CompositeDesign([part.take(indexer) for part in self.parts])

    def select_columns(self, columns: Array) -> Design:
        if self.access == "blocks":
            return super().select_columns(columns)
        part_indices = np.searchsorted([span.stop for span in self.spans], columns, side="right")
        starts = np.flatnonzero(np.diff(part_indices, prepend=-1))
        groups = zip(part_indices[starts], np.split(columns, starts[1:]), strict=True)
        return CompositeDesign(
            [self.parts[i].select_columns(group - self.spans[i].start) for i, group in groups]
        )

    @cached_property
    def _runs(self) -> list[tuple[Design, slice]]:
        """The parts with their columns, with consecutive block-read ones merged for one pass."""
        runs: list[tuple[Design, slice]] = []
        pairs = zip(self.parts, self.spans, strict=True)
        for is_packed, run in groupby(pairs, lambda pair: pair[0].access == "blocks"):
            parts, spans = zip(*run, strict=True)
            if is_packed and len(parts) > 1:
                runs.append((CompositeDesign(parts), slice(spans[0].start, spans[-1].stop)))
            else:
                runs += zip(parts, spans, strict=True)
        return runs

    def _slice_origin(self, origin: Array | None) -> list[tuple[Design, slice, Array | None]]:
        return [(run, span, None if origin is None else origin[span]) for run, span in self._runs]

    def dot(self, coef: Array, origin: Array | None = None, constant: Array | None = None) -> Array:
        if self.access == "blocks":
            return super().dot(coef, origin, constant)
        (first, span, shift), *others = self._slice_origin(origin)
        out = first.dot(coef[span], shift, constant)
        for run, span, shift in others:
            run.add_dot(out, coef[span], shift)
        return out

    def transposed_dot(self, values: Array, origin: Array | None = None) -> Array:
        if self.access == "blocks":
            return super().transposed_dot(values, origin)
        return np.vstack(
            [run.transposed_dot(values, shift) for run, _, shift in self._slice_origin(origin)]
        )

    def compute_column_moments(self, y: Array, weights: Array | None, total: float) -> Array:
        if self.access == "blocks":
            return super().compute_column_moments(y, weights, total)
        runs = [run.compute_column_moments(y, weights, total) for run, _ in self._runs]
        return np.hstack([*(moments[:, :-1] for moments in runs), runs[0][:, -1:]])

    def split_columns(self, is_packed: Array) -> tuple[Array, list[Rows], list[Any]]:
        if self.access == "blocks":
            return super().split_columns(is_packed)
        masks, sources, designs = zip(
            *(run.split_columns(is_packed[span]) for run, span in self._runs), strict=True
        )
        return (
            np.concatenate(masks),
            [rows for group in sources for rows in group],
            [design for group in designs for design in group],
        )

    def to_matrix(self) -> Any:
        if self.access == "blocks":
            return self.to_dense()
        blocks = [sparse.csc_array(part.to_matrix(), dtype=np.float64) for part in self.parts]
        return sparse.hstack(blocks, format="csc")

    def find_non_finite(self) -> tuple[Array, Array, Array]:
        rows, columns, values = zip(*(part.find_non_finite() for part in self.parts), strict=True)
        shifted = [indices + span.start for indices, span in zip(columns, self.spans, strict=True)]
        return np.concatenate(rows), np.concatenate(shifted), np.concatenate(values)


def get_parts(design: Design) -> Sequence[Design]:
    return design.parts if isinstance(design, CompositeDesign) else [design]


def is_indicator(part: Design) -> TypeIs[CategoricalDesign]:
    return isinstance(part, CategoricalDesign) and part.values is None


def split_categorical(design: Design) -> tuple[list[Design], list[Design]]:
    """The numeric parts of a frame's design, and its categorical parts."""
    parts = get_parts(design)
    numeric = [part for part in parts if not isinstance(part, CategoricalDesign)]
    return numeric, [part for part in parts if isinstance(part, CategoricalDesign)]


def split_sparse(
    design: Design, shift: Array, max_density: float = np.inf
) -> tuple[Array, Rows, Any]:
    """The mask of columns that stay sparse, the rows of the others, and the CSR matrix or None.

    A sparse column that needs a shift is mostly full, and is read in blocks. So is every column
    if the design's density exceeds ``max_density``.
    """
    if design.access == "blocks" or design.row_work > max_density * ENTRY_WORK * len(shift):
        return np.zeros(len(shift), bool), design.rows, None
    is_sparse, rows, designs = split_design(design, shift)
    return is_sparse, rows, hstack_csr(designs) if designs else sparse.csr_array((rows.n_rows, 0))


def split_design(design: Design, shift: Array) -> tuple[Array, Rows, list[CompressedDesign]]:
    """``split_sparse`` with the sparse columns left in their own storage."""
    is_sparse, sources, designs = design.split_columns(shift != 0)
    return is_sparse, CompositeRows(sources or [DenseRows(np.empty((design.shape[0], 0)))]), designs


def hstack_csr(designs: list[CompressedDesign]) -> Any:
    matrices = [design.csr for design in designs]
    return sparse.hstack(matrices, format="csr") if len(matrices) > 1 else matrices[0]
