"""The terms of an additive model, from a schema: their columns, coefficients and penalties."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastreg._design.additive.design import AdditiveDesign, AdditiveInputs
from fastreg._design.additive.groups import Group, GroupLayout, Margin
from fastreg._design.additive.penalties import diagonalize_penalties
from fastreg._design.base import Design
from fastreg._io.formula.parser import Formula
from fastreg._io.formula.schema import FormulaSchema
from fastreg._io.formula.smooths import MarginCall, SmoothCall
from fastreg._io.schema import Schema, Term
from fastreg._runtime.types import Array

MAX_COEFFICIENTS = 10_000


@dataclass(frozen=True)
class AdditiveTerm:
    """A parametric term, a random effect, or a smooth for one level of any factor."""

    name: str
    coefficients: slice
    columns: Array | slice
    """In the additive design."""
    inputs: tuple[Term, ...]
    """The schema's terms: a smooth's covariates, a random effect's factor, or the term itself."""
    group: Group | None = None
    """None for a parametric term."""
    spline_columns: slice | None = None
    """Those of the first level, if the smooth is constrained to sum to zero."""
    level: int = 0

    @property
    def size(self) -> int:
        return self.coefficients.stop - self.coefficients.start

    @property
    def margins(self) -> tuple[Margin, ...]:
        return self.group.margins if self.group else ()

    @property
    def penalties(self) -> Array:
        """The diagonal of each of its penalties, as rows."""
        if not self.margins:
            return np.ones((int(self.group is not None), self.size))
        return diagonalize_penalties(self.margins)[1][:, -self.size :]

    def read_covariates(self, inputs: AdditiveInputs) -> tuple[Array | slice, list[Array]]:
        """The rows of a smooth's level, and each of its covariates in those rows."""
        rows: Array | slice = slice(None)
        if self.group and self.group.factor:
            rows = np.flatnonzero(inputs.get_codes(self.group.factor.start) == self.level)
        return rows, [inputs.read_column(margin.column)[rows] for margin in self.margins]


def has_known_ranges(formula: Formula | None) -> bool:
    """Whether every smooth states its bounds, so that the basis depends on no rows."""
    return formula is not None and not any(
        None in (x.lower_bound, x.upper_bound) for smooth in formula.smooths for x in smooth.margins
    )


class AdditiveBasis:
    """``ranges`` has the minimum and the maximum of each of the schema's design columns.

    The parametric terms come first. Without a formula they are the categorical columns.
    """

    def __init__(self, schema: Schema, spline_count: int, ranges: Array) -> None:
        self.schema, self._spline_count, self._ranges = schema, spline_count, ranges
        self.terms: list[AdditiveTerm] = []
        self._groups: list[Group] = []
        self._width = self.coefficient_count = 0
        for index, term in enumerate(schema.terms):
            if term.role == "exogenous" if schema.formula else term.is_categorical:
                self._add_parametric_term(index, term)
        self.parametric_count = self.coefficient_count
        for smooth in schema.formula.smooths if schema.formula else _list_default_smooths(schema):
            self._add_smooth(smooth)
        self.layout = GroupLayout(self._groups, ranges.shape[1])

    def _add_group(self, group: Group) -> int:
        """Returns its first column. Adjacent dense columns share a group, which is faster."""
        start, self._width = self._width, self._width + group.width
        last = self._groups[-1].dense if self._groups else range(0)
        if group.dense and last and last.stop == group.dense.start:
            self._groups[-1] = Group(range(last.start, group.dense.stop))
        else:
            self._groups.append(group)
        return start

    def _reserve_coefficients(self, count: int, name: str) -> slice:
        start, self.coefficient_count = self.coefficient_count, self.coefficient_count + count
        if self.coefficient_count > MAX_COEFFICIENTS:
            raise ValueError(
                f"With the term {name!r}, the GAM has more than the limit of {MAX_COEFFICIENTS:,} "
                "coefficients. Use a smaller k, fewer columns or fewer levels."
            )
        return slice(start, self.coefficient_count)

    def _add_parametric_term(self, index: int, term: Term) -> None:
        coefficients = self._reserve_coefficients(size := len(term.columns), term.name)
        columns = np.arange(size) + self._width
        if not any(factor.levels for factor in term.factors):
            self._add_group(Group(term.columns))
        else:
            schema = self.schema
            count = schema.layouts[index].cell_count if isinstance(schema, FormulaSchema) else size
            for first in range(0, size, count):
                self._add_group(Group(factor=term.columns[first : first + count]))
            columns += np.arange(size) // count  # each group ends with the unseen level
        self.terms.append(AdditiveTerm(term.name, coefficients, columns, (term,)))

    def _create_margin(self, call: MarginCall, name: str) -> Margin:
        term = self.schema.terms[call.term]
        if term.is_categorical:
            raise ValueError(
                f"{name} needs numbers, but {term.name!r} is categorical. Write it as a term of "
                f"its own, as by={term.name}, or as s({term.name}, bs='re')."
            )
        lower, upper = self._ranges[:, term.columns.start].tolist()
        lower = lower if call.lower_bound is None else call.lower_bound
        upper = upper if call.upper_bound is None else call.upper_bound
        if lower > upper:
            raise ValueError(f"No value of {term.name!r} is within the bounds of {name}.")
        count = call.spline_count or self._spline_count
        return Margin(term.columns.start, count, call.is_cyclic, lower, upper)

    def _add_smooth(self, call: SmoothCall) -> None:
        terms, name = self.schema.terms, call.name
        by = None if call.by is None else terms[call.by]
        multiplier = None if by is None or by.is_categorical else by.columns.start
        name += "" if by is None else f":{by.name}"
        if call.grouping is not None:
            if by is not None and by.is_categorical:
                raise ValueError(f"by in the random effect {call.name} must be numeric.")
            factor = terms[call.grouping]
            group = Group(factor=factor.columns, multiplier=multiplier)
            start, size = self._add_group(group), len(factor.columns)
            coefficients = self._reserve_coefficients(size, name)
            columns = slice(start, start + size)
            self.terms.append(AdditiveTerm(name, coefficients, columns, (factor,), group))
            return
        margins = tuple(self._create_margin(margin, call.name) for margin in call.margins)
        levels = by.factors[0].levels if by else ()
        indicators = by.columns if by and levels else range(0)
        group = Group(margins=margins, factor=indicators, multiplier=multiplier)
        start, width = self._add_group(group), group.level_width
        spline_columns = slice(start, start + width) if multiplier is None else None
        size = math.prod(margin.spline_count for margin in margins) - (multiplier is None)
        inputs = tuple(terms[margin.term] for margin in call.margins)
        for level, label in enumerate([f"{name}[{x}]" for x in levels] or [name]):
            coefficients = self._reserve_coefficients(size, name)
            columns = slice(start + level * width, start + (level + 1) * width)
            self.terms.append(
                AdditiveTerm(label, coefficients, columns, inputs, group, spline_columns, level)
            )

    @cached_property
    def smooth_terms(self) -> list[AdditiveTerm]:
        """The penalized terms, random effects included."""
        return [term for term in self.terms if term.group is not None]

    @cached_property
    def penalty_slices(self) -> list[slice]:
        """The rows of ``penalties`` of each of ``smooth_terms``."""
        stop = 0
        return [slice(stop, stop := stop + (len(x.margins) or 1)) for x in self.smooth_terms]

    @cached_property
    def penalties(self) -> Array:
        """The diagonal of each penalty, as rows."""
        count = self.penalty_slices[-1].stop if self.smooth_terms else 0
        penalties = np.zeros((count, self.coefficient_count))
        for term, rows in zip(self.smooth_terms, self.penalty_slices, strict=True):
            penalties[rows, term.coefficients] = term.penalties
        return penalties

    @property
    def parametric_names(self) -> list[str]:
        terms = [term.inputs[0] for term in self.terms if term.group is None]
        return [self.schema.get_design_name(column) for term in terms for column in term.columns]

    def list_dependent_terms(self, aliased: Array) -> list[str]:
        """The names of the terms that have an ``aliased`` coefficient.

        Smooths of the same covariate, as in s(x) + te(x, z), are expected to share its line.
        """
        terms = [term for term in self.terms if aliased[term.coefficients].any()]
        groups = {term.group for term in terms if term.group}
        counts = Counter(margin.column for group in groups for margin in group.margins)
        return [x.name for x in terms if all(counts[margin.column] < 2 for margin in x.margins)]

    def create_design(self, design: Design) -> AdditiveDesign:
        return AdditiveDesign(AdditiveInputs.from_design(design), self.layout)


def _list_default_smooths(schema: Schema) -> list[SmoothCall]:
    return [
        SmoothCall(f"s({term.name})", (MarginCall(index),))
        for index, term in enumerate(schema.terms)
        if not term.is_categorical
    ]


class CoefficientMap:
    """The block-diagonal matrix T from a basis' coefficients to those of its design's columns.

    ``spline_means`` are the splines' means over the rows. Subtracting a multiple of the constant
    function makes each smooth sum to zero, and does not change its penalty.
    """

    def __init__(self, basis: AdditiveBasis, spline_means: Array) -> None:
        self.basis, self._spline_means = basis, spline_means
        self._blocks = [self.create_block(term) if term.margins else None for term in basis.terms]

    def create_block(self, term: AdditiveTerm) -> Array:
        """That of a smooth. The other terms' blocks are the identity."""
        vectors, _ = diagonalize_penalties(term.margins)
        if term.spline_columns is None:
            return vectors
        return vectors[:, 1:] - self._spline_means[term.spline_columns] @ vectors[:, 1:]

    def expand(self, values: Array) -> Array:
        """T @ values."""
        out = np.zeros((self.basis.layout.width, *values.shape[1:]))
        for term, block in zip(self.basis.terms, self._blocks, strict=True):
            part = values[term.coefficients]
            out[term.columns] = part if block is None else block @ part
        return out

    def reduce(self, values: Array) -> Array:
        """Tᵀ @ values. Further rows of ``values`` are ignored."""
        out = np.empty((self.basis.coefficient_count, *values.shape[1:]))
        for term, block in zip(self.basis.terms, self._blocks, strict=True):
            part = values[term.columns]
            out[term.coefficients] = part if block is None else block.T @ part
        return out
