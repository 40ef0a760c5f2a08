"""What an estimator states about its fit, from which its ``Summary`` is built."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastreg._reporting.blocks import make_printable
from fastreg._reporting.summary import Section, Summary
from fastreg._reporting.table import Table
from fastreg._runtime.types import Array

INTERCEPT_NAME = "(intercept)"


@dataclass(eq=False)
class FitReport:
    """Each class of an estimator adds to these fields in ``_describe_fit``."""

    title: str
    coef_names: Sequence[str] = ()
    term_columns: Mapping[str, range] = field(default_factory=dict)
    """The indices in ``coef_names`` of each term that is categorical or has several."""
    target_names: Sequence[str] = ()
    """Where y has several columns."""
    headings: Sequence[str] = ("",)
    """The name of each table of coefficients: a target, or a contrast of classes."""
    header: dict[str, str] = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)
    """The reference level of each factor that has one."""
    statistics: dict[str, Any] = field(default_factory=dict)
    """Each is a scalar, or an array with an entry for each heading."""
    compared: list[str] = field(default_factory=list)
    """The keys of ``statistics`` that ``compare_models`` shows."""
    fixed_effects: dict[str, int] = field(default_factory=dict)
    """The number of levels of each absorbed term."""
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def create_summary(
        self,
        columns: Mapping[str, Array] | None = None,
        *,
        has_intercept: bool = True,
        aliased: Array | None = None,
        is_zero: Array | None = None,
        zero_label: str = "zeros",
    ) -> Summary:
        """``columns`` and ``is_zero`` have a row for each heading.

        Their last axis, and that of ``aliased``, starts with the intercept even if there is none.
        """
        first, shift = (0, 1) if has_intercept else (1, 0)
        names = _NamesWithIntercept(self.coef_names) if has_intercept else self.coef_names
        term_rows = {
            name: range(indices.start + shift, indices.stop + shift)
            for name, indices in self.term_columns.items()
        }
        sections = [
            Section(
                facts,
                names if columns else (),
                {name: values[index, first:] for name, values in (columns or {}).items()},
                self.headings[index] if len(self.headings) > 1 else "",
                None if aliased is None else aliased[first:],
                None if is_zero is None else is_zero[index, first:],
                term_rows,
                zero_label,
                self.target_names[index] if self.target_names else "",
            )
            for index, facts in enumerate(self._split_statistics())
        ]
        header = dict(self.header)
        if self.fixed_effects:
            header["Fixed effects"] = ", ".join(
                f"{make_printable(name)} ({count:,} levels)"
                for name, count in self.fixed_effects.items()
            )
        return Summary(
            self.title,
            sections,
            self.notes,
            header,
            self.tables,
            self.fixed_effects,
            self.compared,
            self.references,
        )

    def _split_statistics(self) -> list[dict[str, Any]]:
        """The statistics for each heading: one shared dictionary if all are scalars."""
        arrays = {name: values for name, values in self.statistics.items() if np.ndim(values)}
        if not arrays:
            return [self.statistics] * len(self.headings)
        return [
            self.statistics | {name: values[index] for name, values in arrays.items()}
            for index in range(len(self.headings))
        ]


@dataclass(frozen=True)
class _NamesWithIntercept(Sequence[str]):
    coef_names: Sequence[str]

    def __len__(self) -> int:
        return len(self.coef_names) + 1

    def __getitem__(self, index: Any) -> Any:
        return str(self.coef_names[index - 1]) if index else INTERCEPT_NAME

    def __iter__(self) -> Iterator[str]:
        return iter([INTERCEPT_NAME, *map(str, self.coef_names)])
