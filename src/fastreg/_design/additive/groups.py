"""The groups of columns of an additive model's design, and their encoding for the kernel."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fastreg._runtime.types import Array

_RANGE_PADDING = 0.001
_SEGMENT_PADDING = 3


@dataclass(frozen=True)
class Margin:
    """Cubic B-splines on equal intervals, in one column of the input design."""

    column: int
    spline_count: int
    is_cyclic: bool
    lower: float
    upper: float

    @property
    def width(self) -> int:
        """A cyclic basis has three more columns, which share the coefficients of the first."""
        return self.spline_count + 3 * self.is_cyclic

    def encode(self, column: int) -> tuple[float, ...]:
        span = self.upper - self.lower
        if not span > 0:  # the splines are then constant
            return column, self.lower, 0.0, self.width - 3, self.is_cyclic
        padding = 0.0 if self.is_cyclic else _RANGE_PADDING * span
        scale = (self.width - 3) / (span + 2 * padding)
        return column, self.lower - padding, scale, self.width - 3, self.is_cyclic


@dataclass(frozen=True)
class Group:
    """Columns of the input design, or a product of splines, indicators and one such column."""

    dense: range = range(0)
    margins: tuple[Margin, ...] = ()
    """The first varies fastest."""
    factor: range = range(0)
    """The input's indicator columns. One more level, for unseen labels, follows theirs."""
    multiplier: int | None = None

    @property
    def level_width(self) -> int:
        return len(self.dense) or math.prod(margin.width for margin in self.margins)

    @property
    def width(self) -> int:
        return self.level_width * (len(self.factor) + 1)


class Encoding(NamedTuple):
    """The arguments of ``AdditiveRows`` that depend on no rows."""

    groups: Array
    margins: Array
    segment_count: int
    dense_columns: Array
    dense_inputs: Array
    """The index among the numeric inputs of each of ``dense_columns``."""


type Storage = tuple[tuple[int, int, bool], ...]
"""For each categorical part of an input: its first column, its width, and if it has values."""


def get_numeric_index(storage: Storage, column: int) -> int:
    """The index of an input's column among those that are not categorical."""
    return column - sum(width for start, width, _ in storage if start < column)


class GroupLayout:
    """Groups side by side, on an input design of ``input_width`` columns."""

    def __init__(self, groups: list[Group], input_width: int) -> None:
        self.groups, self.input_width, self.spans, width = groups, input_width, [], 0
        for group in groups:
            self.spans.append(slice(width, width := width + group.width))
        self.width = width + _SEGMENT_PADDING
        self._encodings: dict[Storage, Encoding] = {}

    @cached_property
    def is_dense(self) -> Array:
        mask = np.zeros(self.width, bool)
        for group, span in zip(self.groups, self.spans, strict=True):
            mask[span] = bool(group.dense)
        return mask

    def encode(self, storage: Storage) -> Encoding:
        """The numeric inputs are the columns that are not categorical, then the parts' values."""
        if storage not in self._encodings:
            self._encodings[storage] = self._create_encoding(storage)
        return self._encodings[storage]

    def _create_encoding(self, storage: Storage) -> Encoding:
        get_input = partial(get_numeric_index, storage)
        index_by_start = {start: index for index, (start, _, _) in enumerate(storage)}
        starts = [start for start, _, has_values in storage if has_values]
        values_by_start = {x: i for i, x in enumerate(starts, get_input(self.input_width))}
        rows: list[tuple[int, ...]] = []
        margins: list[tuple[float, ...]] = []
        dense_pairs: list[tuple[int, int]] = []
        segment_count = 0
        for group, span in zip(self.groups, self.spans, strict=True):
            factor = index_by_start.get(group.factor.start, -1) if group.factor else -1
            # An interaction that has unseen levels is stored as columns, instead of codes.
            dense = group.dense or (group.factor if factor < 0 and not group.margins else range(0))
            if dense:
                first = get_input(dense.start)
                rows.append((span.start, -1, 0, 0, first, len(dense), 0, 0))
                dense_pairs += enumerate(range(first, first + len(group.dense)), span.start)
                segment_count += math.ceil(len(dense) / 4)
                continue
            multiplier = values_by_start.get(group.factor.start, -1) if group.factor else -1
            multiplier = multiplier if group.multiplier is None else get_input(group.multiplier)
            first_margin = len(margins)
            margins += [margin.encode(get_input(margin.column)) for margin in group.margins]
            levels = factor, len(group.factor), group.level_width
            rows.append((span.start, *levels, multiplier, 0, first_margin, len(margins)))
            segment_count += 4 ** max(len(group.margins) - 1, 0)
        return Encoding(
            np.array(rows, np.intp).reshape(-1, 8),
            np.array(margins, np.float64).reshape(-1, 5),
            segment_count,
            *np.array(dense_pairs, np.intp).reshape(-1, 2).T,
        )
