"""Several fitted models side by side."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from numbers import Real
from typing import Any

from fastreg._reporting.blocks import Block, Cell, Grid, Notes, Number, Row, make_printable
from fastreg._reporting.compared_column import ComparedColumn, RowKey
from fastreg._reporting.document import Document
from fastreg._reporting.fit_report import INTERCEPT_NAME
from fastreg._reporting.number_format import count_decimals, format_number, format_statistic

_MAX_TEXT_WIDTH = 16  # of a cell; longer text continues in the next row
_OMITTED_HEADER_LABELS = {"Response", "Formula", "Reference levels", "Fixed effects", "Intervals"}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Document):
    """The result of :func:`compare_models`. It prints as text, or as HTML in a notebook."""

    _columns: Sequence[ComparedColumn]
    _selected_keys: Sequence[RowKey] | None
    _labels: Mapping[str, str]
    _statistics: Sequence[str]
    _stars: Sequence[float]
    _decimals: int | None
    _is_expanded: bool = False

    def expand(self) -> Comparison:
        """The same comparison with no row folded, in every format."""
        return replace(self, _is_expanded=True)

    def to_frame(self, *, formatted: bool = False) -> Any:
        """A pandas frame with a column for each model.

        Parameters
        ----------
        formatted : bool
            Whether to give the printed cells as text. Otherwise the cells are numbers, folded rows
            included, indexed by name and quantity: "coef", "stderr" or "pvalue" for a coefficient,
            "levels" for a fixed effect, and "statistic".
        """
        import pandas as pd  # not a dependency of anything else

        names = pd.Index([column.name for column in self._columns], name="model")
        if formatted:
            rows = [list(map("".join, row)) for row in self._create_grid(max_width=None).rows]
            return pd.DataFrame([row[1:] for row in rows], [row[0] for row in rows], names)
        index: list[tuple[str, str]] = []
        values: list[tuple[Any, ...]] = []
        for key in self.expand()._shown_keys:
            entries = [column.get_values(key) or (None,) * 3 for column in self._columns]
            index += [(self._get_label(key[0]), x) for x in ("coef", "stderr", "pvalue")]
            values += zip(*entries, strict=True)
        for name in self._fixed_effects:
            index.append((self._get_label(name), "levels"))
            values.append(tuple(x.summary.fixed_effects.get(name) for x in self._columns))
        for name in self._statistics:
            facts = [column.section.facts.get(name) for column in self._columns]
            index.append((self._get_label(name), "statistic"))
            values.append(tuple(fact if isinstance(fact, Real) else None for fact in facts))
        row_index = pd.MultiIndex.from_tuples(index, names=["name", "quantity"])
        return pd.DataFrame(values, row_index, names, dtype=float)

    @cached_property
    def _shown_keys(self) -> Sequence[RowKey]:
        if self._selected_keys is not None:
            return self._selected_keys
        keys = (
            column.get_key(index)
            for column in self._columns
            if column.names
            for index in column.section.select_rows(
                self._is_expanded or column.summary._is_expanded
            )[0]
        )
        term_by_key = {
            column.get_key(index): name
            for column in self._columns
            for name, rows in column.section.term_rows.items()
            for index in rows
        }
        keys_by_term: dict[str, list[RowKey]] = {INTERCEPT_NAME: []}
        for key in dict.fromkeys(keys):
            keys_by_term.setdefault(term_by_key.get(key, key[0]), []).append(key)
        return [key for group in keys_by_term.values() for key in group]

    @property
    def _fixed_effects(self) -> list[str]:
        return merge_names(column.summary.fixed_effects for column in self._columns)

    def _get_label(self, name: str) -> str:
        return str(self._labels.get(name, name))

    def _create_blocks(self) -> list[Block]:
        has_omitted_rows = any(x.count_omitted_rows(self._shown_keys) for x in self._columns)
        hint = "expand() prints the rows that are not shown."
        notes = Notes(
            list(self._create_notes()), hint * (has_omitted_rows and not self._selected_keys)
        )
        return [self._create_grid(_MAX_TEXT_WIDTH), notes]

    def _create_grid(self, max_width: int | None) -> Grid:
        columns, summaries = self._columns, [column.summary for column in self._columns]
        responses = [x.section.response or x.summary.header.get("Response", "") for x in columns]
        estimates = [column.section.estimate_name.replace("_", " ") for column in columns]
        descriptions = {
            "Response": list(map(self._get_label, responses)),
            # What follows "Generalized linear model: " identifies the model.
            "Model": [summary.title.rpartition(": ")[2] for summary in summaries],
            "Estimate": estimates if set(estimates) - {"coef", ""} else [],
        }
        settings = {
            label: [summary.header.get(label, "") for summary in summaries]
            for label in merge_names(summary.header for summary in summaries)
            if label not in _OMITTED_HEADER_LABELS
        }
        fixed_effects = [
            [f"{self._get_label(name)} fixed effects"]
            + ["Yes" if name in summary.fixed_effects else "No" for summary in summaries]
            for name in self._fixed_effects
        ]
        statistics: list[Row] = [
            [
                self._get_label(name),
                *(format_statistic(name, x.section.facts.get(name)) for x in columns),
            ]
            for name in self._statistics
        ]
        groups: list[Sequence[Row]] = [
            _wrap_rows(descriptions, max_width),
            list(self._create_coefficient_rows()),
            [*fixed_effects, *self._create_omitted_rows()],
            [*_wrap_rows(settings, max_width), *statistics],
        ]
        return Grid(["", *(column.name for column in columns)], list(filter(None, groups)))

    def _create_coefficient_rows(self) -> Iterator[Row]:
        table = [[column.get_values(key) for column in self._columns] for key in self._shown_keys]
        decimals = self._decimals
        if decimals is None:
            numbers = [x for row in table for values in filter(None, row) for x in values[:2]]
            decimals = count_decimals(numbers, smallest_digits=2, largest_digits=3)
        for key, row in zip(self._shown_keys, table, strict=True):
            cells = [
                self._format_estimate(column, key, values, decimals)
                for column, values in zip(self._columns, row, strict=True)
            ]
            estimates, errors = zip(*cells, strict=True)
            yield [self._get_label(key[0]), *estimates]
            if any(errors):
                yield ["", *errors]

    def _format_estimate(
        self, column: ComparedColumn, key: RowKey, values: Any, decimals: int
    ) -> tuple[Cell, Cell]:
        if values is None:
            return "", ""
        if column.is_aliased(key):
            return "aliased", ""
        estimate, stderr, pvalue = values
        if stderr is None:
            return Number(format_number(estimate, decimals)), ""
        stars = "*" * sum(bool(pvalue < threshold) for threshold in self._stars)
        error = Number(f"({format_number(stderr, decimals)}", ")")
        return Number(format_number(estimate, decimals), stars), error

    def _create_omitted_rows(self) -> Iterator[Row]:
        counts = [column.count_omitted_rows(self._shown_keys) for column in self._columns]
        for name in sorted(merge_names(counts), key=lambda name: not name):
            label = f"{self._get_label(name)}: rows" if name else "Other rows"
            yield [f"{label} not shown", *(format_statistic("", x.get(name)) for x in counts)]

    def _create_notes(self) -> Iterator[str]:
        if any("stderr" in column.section.columns for column in self._columns):
            stars = (f"{'*' * count} p < {x:g}" for count, x in enumerate(self._stars, 1))
            yield f"Standard errors are in parentheses. {', '.join(stars)}".strip()
        if references := "; ".join(self._describe_references()):
            yield f"Reference levels: {references}."
        names_by_note: dict[str, list[str]] = {}
        for column in self._columns:
            for note in column.summary.notes:
                names_by_note.setdefault(note, []).append(make_printable(column.name))
        for note, names in names_by_note.items():
            if "F" in self._statistics or not note.startswith("F is nan"):
                prefix = f"{', '.join(names)}: " * (len(names) < len(self._columns))
                yield prefix + note

    def _describe_references(self) -> Iterator[str]:
        """Models that differ in a factor's reference level are named, as their rows differ too."""
        names: dict[str, dict[str, list[str]]] = {}
        for column in self._columns:
            for factor, level in column.summary._references.items():
                names.setdefault(factor, {}).setdefault(level, []).append(column.name)
        for factor, levels in names.items():
            for level, models in levels.items():
                suffix = f" in {', '.join(map(make_printable, models))}" * (len(levels) > 1)
                yield f"{make_printable(self._get_label(factor))} = {make_printable(level)}{suffix}"


def merge_names(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def _wrap_text(text: str, max_width: int) -> list[str]:
    """Long text breaks first after a comma and around parentheses."""
    text = make_printable(text)
    parts = re.split(r"(?<=[,)]) | (?=\()", text) if len(text) > max_width else [text]
    wrapper = textwrap.TextWrapper(max_width, break_long_words=False, break_on_hyphens=False)
    return [line for part in parts for line in wrapper.wrap(part)]


def _wrap_rows(texts_by_label: Mapping[str, Sequence[str]], max_width: int | None) -> list[Row]:
    rows: list[Row] = []
    for label, texts in texts_by_label.items():
        cells = [_wrap_text(text, max_width) if max_width else [text] for text in texts]
        if any(texts):
            rows += zip_longest([label], *cells, fillvalue="")
    return rows
