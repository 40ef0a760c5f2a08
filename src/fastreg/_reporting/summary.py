"""A fitted model's report: a header, and each target's coefficients and statistics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastreg._reporting.blocks import Block, Fields, Grid, Heading, Notes, Number
from fastreg._reporting.document import Document
from fastreg._reporting.folding import fold_rows
from fastreg._reporting.number_format import ESTIMATE_NAMES, format_statistic
from fastreg._reporting.table import Table, format_rows
from fastreg._runtime.types import Array

_FOLDING_HINT = "summary().expand() prints the folded rows, and to_frame() has them too."


@dataclass(frozen=True, eq=False)
class Section:
    """The report of one target: named statistics, and a table with a row for each term."""

    facts: dict[str, Any]
    row_names: Sequence[str] = ()
    """May compute each name on access, so that folded rows cost nothing."""
    columns: dict[str, Array] = field(default_factory=dict)
    heading: str = ""
    aliased: Array | None = None
    """Marks the terms whose coefficients the data do not determine."""
    is_zero: Array | None = None
    """Marks the coefficients that a penalty or a constraint set to zero."""
    term_rows: Mapping[str, range] = field(default_factory=dict)
    """The rows of each term that is categorical or has several."""
    zero_label: str = "zeros"
    response: str = ""
    """The name of this section's target, where the model has several."""

    @property
    def estimate_name(self) -> str:
        """The key in ``columns`` of the coefficients, or "" if there are none."""
        return next((name for name in ESTIMATE_NAMES if name in self.columns), "")

    @property
    def terms(self) -> list[str]:
        return list(self.row_names)

    def select_rows(self, is_expanded: bool) -> tuple[Array, list[tuple[int, str]]]:
        """As ``fold_rows``."""
        if is_expanded:
            return np.arange(len(self.row_names)), []
        return fold_rows(len(self.row_names), self.term_rows, self.is_zero, self.zero_label)

    def create_grid(self, shown: Array, folded_lines: list[tuple[int, str]]) -> Grid:
        columns = {name: np.asarray(values)[shown] for name, values in self.columns.items()}
        if self.aliased is not None:  # their values must not determine the decimals
            is_aliased = self.aliased[shown]
            columns = {name: np.where(is_aliased, np.nan, x) for name, x in columns.items()}
        rows = format_rows((self.row_names[index] for index in shown.tolist()), columns)
        if self.aliased is not None:
            for index in np.flatnonzero(is_aliased).tolist():
                rows[index][1:] = ["aliased", *[Number("nan")] * (len(columns) - 1)]
        for index, line in reversed(folded_lines):
            rows.insert(index, [line, *[""] * len(columns)])
        return Grid(["", *columns], [rows])


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Document):
    """The result of ``summary()``. It prints as text, and shows as tables in a notebook.

    Attributes
    ----------
    title : str
        The kind of model.
    sections : sequence
        One for each target, with its ``facts``, and the ``terms`` and ``columns`` of its table.
    notes : sequence of str
        Caveats on the reported values.
    header : dict
        The lines above the tables, by label: the response, the formula, the reference levels and
        the kind of standard errors.
    tables : sequence of Table
        Further results, such as the first stages of a model with instruments.
    fixed_effects : dict
        The number of levels of each absorbed term.
    """

    title: str
    sections: Sequence[Section]
    notes: Sequence[str] = ()
    header: dict[str, str] = field(default_factory=dict)
    tables: Sequence[Table] = ()
    fixed_effects: dict[str, int] = field(default_factory=dict)
    _compared_facts: Sequence[str] = ()
    _references: dict[str, str] = field(default_factory=dict)
    _is_expanded: bool = False

    @property
    def facts(self) -> dict[str, Any]:
        """The statistics of the whole fit, by name, for the first target."""
        return self.sections[0].facts

    def expand(self) -> Summary:
        """The same summary with no row folded, in every format."""
        return replace(self, _is_expanded=True)

    def to_frame(self) -> Any:
        """The table as a pandas frame, indexed by term, or by target and term if there are several.

        It has the folded rows too. A model without coefficients gives one row of facts.
        """
        import pandas as pd  # not a dependency of anything else

        frames = [
            pd.DataFrame(section.columns, index=pd.Index(section.terms, name="term"))
            if section.columns
            else pd.DataFrame([section.facts])
            for section in self.sections
        ]
        headings = [section.heading for section in self.sections]
        return pd.concat(frames, keys=headings, names=["target"]) if frames[1:] else frames[0]

    def _create_blocks(self) -> Iterator[Block]:
        yield Heading(self.title)
        yield Fields(self.header)
        has_folded_rows = False
        for section, following in zip(self.sections, [*self.sections[1:], None], strict=True):
            yield Heading(section.heading)
            if section.columns:
                shown, folded_lines = section.select_rows(self._is_expanded)
                has_folded_rows |= bool(folded_lines)
                yield section.create_grid(shown, folded_lines)
            # Sections that share their statistics, as a multinomial's do, print them once.
            if section.facts and (following is None or following.facts is not section.facts):
                rows = [[name, format_statistic(name, x)] for name, x in section.facts.items()]
                yield Grid([], [rows])
        for table in self.tables:
            yield from table._create_blocks()
        yield Notes(self.notes, _FOLDING_HINT * has_folded_rows)
