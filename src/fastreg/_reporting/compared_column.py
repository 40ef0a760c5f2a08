"""One column of a comparison: a model's coefficients, looked up by name."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastreg._reporting.summary import Section, Summary

type RowKey = tuple[str, int]
"""A coefficient's name, and the number of earlier ones with that name in its model."""


@dataclass(frozen=True, eq=False)
class ComparedColumn:
    """One target of one model."""

    name: str
    summary: Summary
    section: Section

    @cached_property
    def names(self) -> list[str]:
        return self.section.terms if self.section.estimate_name else []

    @cached_property
    def _last_index_by_name(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    @cached_property
    def _indices_by_repeated_name(self) -> dict[str, list[int]]:
        repeated: dict[str, list[int]] = {}
        if len(last := self._last_index_by_name) < len(self.names):
            for index, name in enumerate(self.names):
                if name in repeated or last[name] != index:
                    repeated.setdefault(name, []).append(index)
        return repeated

    def _find_indices(self, name: str) -> list[int]:
        index = self._last_index_by_name.get(name)
        return [] if index is None else self._indices_by_repeated_name.get(name, [index])

    def _find_index(self, key: RowKey) -> int | None:
        indices = self._find_indices(key[0])
        return indices[key[1]] if key[1] < len(indices) else None

    def get_key(self, index: int) -> RowKey:
        name = self.names[index]
        return name, self._find_indices(name).index(index)

    def get_values(self, key: RowKey) -> tuple[float, float | None, float | None] | None:
        """The estimate, its standard error and its p-value. None if the model lacks the row."""
        if (index := self._find_index(key)) is None:
            return None
        columns = self.section.columns
        stderr, pvalue = (columns[x][index] if x in columns else None for x in ("stderr", "pvalue"))
        is_aliased = self.is_aliased(key)
        return (
            math.nan if is_aliased else columns[self.section.estimate_name][index],
            stderr,
            pvalue,
        )

    def is_aliased(self, key: RowKey) -> bool:
        aliased = self.section.aliased
        return aliased is not None and bool(aliased[self._find_index(key)])

    def find_term_keys(self, name: str) -> list[RowKey]:
        indices = self.section.term_rows.get(name) or self._find_indices(name)
        return list(map(self.get_key, indices))

    def count_omitted_rows(self, shown_keys: Iterable[RowKey]) -> dict[str, int]:
        """For each term with several rows, and under "" for the other coefficients."""
        is_omitted = np.ones(len(self.names), bool)
        is_omitted[[x for x in map(self._find_index, shown_keys) if x is not None]] = False
        counts = {
            name: int(is_omitted[rows.start : rows.stop].sum())
            for name, rows in self.section.term_rows.items()
        }
        counts[""] = int(is_omitted.sum()) - sum(counts.values())
        return {name: count for name, count in counts.items() if count}
