"""A fitted formula: its levels, the parameters of its transforms, and the coding of its terms."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import product
from operator import mul
from typing import Any

import numpy as np

from fastreg._design.expression import Node, Program
from fastreg._io.categorical import Encoding
from fastreg._io.formula.expressions import (
    BASES,
    LOGICAL_OPERATORS,
    Expression,
    describe_domain_error,
)
from fastreg._io.formula.graph import Parameters, count_columns, count_parameters, create_columns
from fastreg._io.formula.inputs import Inputs, find_inputs
from fastreg._io.formula.parser import Formula, Product, parse_formula
from fastreg._io.schema import CategoricalFeature, Category, Factor, Schema, Term
from fastreg._runtime.types import Array

MAX_COLUMNS = 10_000_000
MAX_NUMERIC_COLUMNS = 10_000  # in one term
_AFFINE_CALLS = ("center", "scale", "poly")


@dataclass(frozen=True)
class Coding:
    """Which indicators a term omits because other terms span them."""

    term: int
    """The index in ``Formula.terms``."""
    contrasts: tuple[bool, ...]
    """For each factor, whether its first level is omitted."""
    drops_first_cell: bool


@dataclass
class TermLayout:
    """A term's columns: the cells of its categorical factors, for each numeric column in turn."""

    factors: Product
    features: dict[Expression, CategoricalFeature]
    """Of the categorical factors, as this term codes them."""
    drops_first_cell: bool
    parameters: dict[Expression, Parameters]

    @property
    def name(self) -> str:
        return ":".join(factor.text for factor in self.factors)

    @cached_property
    def numeric_factors(self) -> list[Expression]:
        return [factor for factor in self.factors if factor not in self.features]

    @cached_property
    def variable(self) -> str | None:
        """The name of the numeric column that the term is, if it is just that."""
        first = self.factors[0]
        is_plain = len(self.factors) == 1 and first.operator == "variable" and not self.features
        return first.value if is_plain else None

    @cached_property
    def cell_count(self) -> int:
        widths = (len(x.levels) - x.drops_first for x in self.features.values())
        return math.prod(widths) - self.drops_first_cell

    @cached_property
    def width(self) -> int:
        numeric_width = math.prod(map(count_columns, self.numeric_factors))
        if numeric_width > MAX_NUMERIC_COLUMNS:
            raise ValueError(
                f"The term {self.name!r} of formula has {numeric_width:,} columns. The limit is "
                f"{MAX_NUMERIC_COLUMNS:,} without counting levels."
            )
        return numeric_width * self.cell_count

    def create_nodes(self) -> list[Node]:
        """The products of the numeric factors' columns, with the first factor varying fastest."""
        columns = [create_columns(x, self.parameters) for x in reversed(self.numeric_factors)]
        return [reduce(mul, nodes) for nodes in product(*columns) if nodes]

    def compile_nodes(self, nodes: list[Node]) -> list[Program]:
        """One program, or one for each node if the nodes multiply indicators."""
        return [Program([node]) for node in nodes] if self.features else [Program(nodes)]

    @cached_property
    def programs(self) -> list[Program]:
        return self.compile_nodes(self.create_nodes())

    def get_column_name(self, index: int) -> str:
        column, cell = divmod(index, self.cell_count)
        cell, names = cell + self.drops_first_cell, []
        for factor in self.factors:
            if (feature := self.features.get(factor)) is not None:
                cell, level = divmod(cell, len(feature.levels) - feature.drops_first)
                names.append(f"{get_label(factor)}[{feature.levels[level + feature.drops_first]}]")
            elif factor.operator in BASES:
                column, number = divmod(column, count_columns(factor))
                names.append(f"{factor.text}[{number + 1}]")
            else:
                names.append(factor.text)
        return ":".join(names)


def get_label(factor: Expression) -> str:
    """The name of a categorical factor in its columns' names, and in messages."""
    is_wrapped_column = factor.operator == "C" and factor.arguments[0].operator == "variable"
    return factor.arguments[0].value if is_wrapped_column else factor.text


@dataclass(frozen=True, kw_only=True)
class FormulaSchema(Schema):
    """A schema whose input columns are a formula's terms. ``variables`` are the user's columns."""

    n_features: int = field(init=False)
    names: tuple[str, ...] = field(init=False)
    categoricals: tuple[CategoricalFeature, ...] = field(init=False)
    """The terms that are one categorical factor."""
    text: str
    dot_columns: tuple[str, ...]
    features: tuple[CategoricalFeature, ...]
    """Each categorical factor's levels, reference first. ``column`` indexes ``formula.factors``."""
    parameters: tuple[Parameters, ...]
    """For each of ``formula.transforms``."""
    codings: tuple[Coding, ...]

    def __post_init__(self) -> None:
        if (width := sum(layout.width for layout in self.layouts)) > MAX_COLUMNS:
            raise ValueError(f"formula has {width:,} columns. The limit is {MAX_COLUMNS:,}.")
        categoricals = tuple(
            replace(layout.features[layout.factors[0]], column=index)
            for index, layout in enumerate(self.layouts)
            if layout.features and len(layout.factors) == 1
        )
        names = tuple(layout.name for layout in self.layouts)
        vars(self).update(n_features=len(names), names=names, categoricals=categoricals)

    @cached_property
    def formula(self) -> Formula:
        return parse_formula(self.text, self.dot_columns)

    @cached_property
    def feature_by_factor(self) -> dict[Expression, CategoricalFeature]:
        return {self.formula.factors[feature.column]: feature for feature in self.features}

    @cached_property
    def layouts(self) -> list[TermLayout]:
        parameters = dict(zip(self.formula.transforms, self.parameters, strict=True))
        full = self.feature_by_factor
        # A single level is kept, as a constant column, so that each term has a coefficient.
        reduced = {key: replace(x, drops_first=len(x.levels) > 1) for key, x in full.items()}
        layouts = []
        for coding in self.codings:
            factors = self.formula.terms[coding.term]
            features = {
                factor: (reduced if is_contrast else full)[factor]
                for factor, is_contrast in zip(factors, coding.contrasts, strict=True)
                if full and factor in full
            }
            drops_cell = coding.drops_first_cell and any(x.levels[1:] for x in features.values())
            layouts.append(TermLayout(factors, features, drops_cell, parameters))
        return layouts

    @cached_property
    def factors(self) -> tuple[Expression, ...]:
        """Those of the terms."""
        return tuple(dict.fromkeys(x for layout in self.layouts for x in layout.factors))

    @cached_property
    def inputs(self) -> Inputs:
        return find_inputs(self.factors, self.feature_by_factor)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        factors = (*self.factors, *self.formula.offsets)
        return tuple(dict.fromkeys(name for factor in factors for name in factor.variables))

    @property
    def variable_levels(self) -> dict[str, tuple[Category, ...]]:
        """A text column that the formula only compares has the texts that it is compared with."""
        levels: dict[str, tuple[Category, ...]] = {}
        for node in (x for factor in self.factors for x in factor.walk()):
            if node.operator == "is_level":
                (name,) = node.variables
                levels[name] = tuple(dict.fromkeys((*levels.get(name, ()), node.value)))
        return levels | {
            get_label(factor): feature.levels
            for factor, feature in self.feature_by_factor.items()
            if get_label(factor) in self.variables
        }

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        terms, start = [], 0
        for layout, coding in zip(self.layouts, self.codings, strict=True):
            factors = []
            for factor in layout.factors:
                feature = layout.features.get(factor)
                levels = feature.levels if feature else ()
                has_reference = feature and (feature.drops_first or layout.drops_first_cell)
                reference = levels[0] if has_reference else None
                factors.append(Factor(factor.text, factor.variables, levels, reference))
            variables = tuple(dict.fromkeys(name for x in factors for name in x.variables))
            columns = range(start, start := start + layout.width)
            role = self.formula.roles[coding.term]
            terms.append(Term(layout.name, columns, variables, tuple(factors), role))
        return tuple(terms)

    @property
    def is_labeled(self) -> bool:
        return True

    @property
    def has_grouped_columns(self) -> bool:
        return any(layout.features or layout.width > 1 for layout in self.layouts)

    @property
    def input_indices(self) -> Array:
        return np.repeat(np.arange(self.n_features), [layout.width for layout in self.layouts])

    @property
    def design_names(self) -> list[str]:
        return [x.get_column_name(index) for x in self.layouts for index in range(x.width)]

    def get_design_name(self, design_column: int) -> str:
        index = self._find_term(design_column)
        return self.layouts[index].get_column_name(design_column - self.terms[index].columns.start)

    @property
    def column_descriptions(self) -> list[str]:
        descriptions = []
        for layout in self.layouts:
            states = [list(feature.levels) for feature in layout.features.values()]
            calls = (x for factor in layout.factors for x in factor.walk() if x.is_stateful)
            states += [list(layout.parameters[call]) for call in calls]
            descriptions.append(f"the term {layout.name!r}" + "".join(f", {x}" for x in states))
        return descriptions

    @cached_property
    def learning(self) -> str | None:
        """How the rows that transforms learn from affect the design.

        None: not at all. "affine": its columns, but not their span with a constant. Else "knots".
        """
        if not self.formula.transforms:
            return None
        present = {frozenset(layout.factors) for layout in self.layouts}
        present |= {frozenset()} if self.formula.has_intercept else set()
        for term in present:
            for factor in term:
                calls = [x for x in factor.walk() if x.is_stateful]
                is_affine = calls == [factor] and factor.operator in _AFFINE_CALLS
                if calls and not (is_affine and term - {factor} in present):
                    return "knots"
        return "affine"

    def describe_column(self, design_column: int) -> str:
        layout = self.layouts[self._find_term(design_column)]
        is_column = len(layout.factors) == 1 and layout.factors[0].operator == "variable"
        return f"{'column' if is_column else 'term'} {layout.name!r}"

    def explain_infinity(self, design_column: int, row: int) -> str | None:
        layout = self.layouts[self._find_term(design_column)]
        return None if layout.variable else describe_domain_error(layout.name, layout.factors, row)

    def select_terms(self, indices: Iterable[int]) -> FormulaSchema:
        """Some terms, coded as they are here."""
        return replace(self, codings=tuple(self.codings[index] for index in indices))

    def merge(self, weight_fraction: float, other: Schema) -> Schema:
        if other is self or not (isinstance(other, FormulaSchema) and self.features):
            return self
        pairs = zip(self.features, other.features, strict=True)
        return replace(self, features=tuple(x.merge(weight_fraction, y) for x, y in pairs))

    def drop_absent_levels(self) -> tuple[FormulaSchema, Array]:
        """The schema without the levels that no row had, and the design columns that it keeps."""
        if all(all(feature.fractions) for feature in self.features):
            return self, np.arange(sum(layout.width for layout in self.layouts))
        features = tuple(
            create_feature(
                self.formula, x.column, {k: v for k, v in x.level_fractions.items() if v}
            )
            for x in self.features
        )
        schema = replace(self, features=features)
        column_by_name = {name: column for column, name in enumerate(self.design_names)}
        if absent := [name for name in schema.design_names if name not in column_by_name]:
            raise ValueError(
                f"The rows so far have only the level of {absent[0]!r}. Add more rows."
            )
        return schema, np.array([column_by_name[name] for name in schema.design_names], np.intp)


def create_feature(
    formula: Formula, index: int, fractions: dict[Category, float]
) -> CategoricalFeature:
    """The levels of ``formula.factors[index]``, with any ``reference=`` moved to the front."""
    factor, levels = formula.factors[index], list(fractions)
    if (reference := _get_reference(factor)) is not None and any(fractions.values()):
        matches = [x for x in levels if x == reference] or [
            x for x in levels if reference in (str(x), _format_level(x))
        ]
        if not matches:
            listed = ", ".join(repr(_format_level(x)) for x in levels[:10])
            listed += ", ..." * (len(levels) > 10)
            raise ValueError(
                f"formula has {factor.text}, but no row that is fitted has the level "
                f"{reference!r}. The levels are {listed}."
            )
        levels.insert(0, levels.pop(levels.index(matches[0])))
    return CategoricalFeature(
        index, tuple(levels), tuple(map(fractions.__getitem__, levels)), False
    )


def _format_level(level: Any) -> Any:
    """The level as ``reference=`` can write it. A time at midnight is its date."""
    return level if isinstance(level, str | int | float) else str(level).removesuffix(" 00:00:00")


def _get_reference(factor: Expression) -> Any:
    return factor.options["reference"] if factor.operator == "C" else None


def choose_codings(
    formula: Formula, features: Sequence[CategoricalFeature], encoding: Encoding
) -> tuple[Coding, ...]:
    """R's rule: a factor omits its first level if the term without it is within an earlier term.

    A penalized term keeps every level, as it does without a formula, unless it names a reference.
    """
    if not features:
        return tuple(Coding(i, (False,) * len(x), False) for i, x in enumerate(formula.terms))
    categoricals = {formula.factors[feature.column] for feature in features}
    has_constant = bool(formula.absorbed) or (
        formula.has_intercept and encoding.reference_levels != "later"
    )
    containing_terms: dict[Expression, set[int]] = {factor: set() for factor in formula.factors}
    earlier: set[frozenset[Expression]] = set()
    codings, needs_constant = [], not has_constant
    for index, (term, role) in enumerate(zip(formula.terms, formula.roles, strict=True)):
        if role == "smooth":
            codings.append(Coding(index, (False,), False))
            continue
        if role == "instrument" and formula.roles[index - 1] != role:  # they replace these terms
            endogenous = {i for i, x in enumerate(formula.roles) if x == "endogenous"}
            containing_terms = {key: x - endogenous for key, x in containing_terms.items()}
            earlier -= {frozenset(formula.terms[i]) for i in endogenous}
        keys = {index, ":".join(factor.text for factor in term)}
        omits_levels = encoding.reference_levels != "none" or bool(keys & encoding.unpenalized)
        contrasts = []
        for factor in term:
            margins = [containing_terms[other] for other in term if other is not factor]
            is_contrast = factor in categoricals and bool(not margins or set.intersection(*margins))
            if needs_constant and factor in categoricals:
                is_contrast = needs_constant = False
            contrasts.append(is_contrast and (omits_levels or _get_reference(factor) is not None))
        # R keeps all the cells of y ~ g:h or y ~ 0 + x + x:g, and then reports the last as aliased.
        numeric = frozenset(term) - categoricals
        has_redundant_cell = len(term) > len(numeric) and not any(contrasts)
        has_redundant_cell &= numeric in earlier if numeric else has_constant
        codings.append(Coding(index, tuple(contrasts), omits_levels and has_redundant_cell))
        earlier.add(frozenset(term))
        for factor in term:
            containing_terms[factor].add(index)
    return tuple(codings)


def build_formula_schema(**fields: Any) -> FormulaSchema:
    """A schema from a file's fields. Raises ValueError unless they agree with its formula."""
    formula = parse_formula(fields["text"], fields["dot_columns"])
    columns = {feature.column for feature in fields["features"]}
    required = {i for i, x in enumerate(formula.factors) if x.operator == "C"}
    operators = {"C", "variable", *LOGICAL_OPERATORS}
    allowed = {i for i, x in enumerate(formula.factors) if x.operator in operators}
    counts = list(map(count_parameters, formula.transforms))
    is_valid = (
        required <= columns <= allowed
        and all(len(x.levels) == len(x.fractions) > 0 for x in fields["features"])
        and list(map(len, fields["parameters"])) == counts
        and all(math.isfinite(x) for parameters in fields["parameters"] for x in parameters)
        and all(0 <= coding.term < len(formula.terms) for coding in fields["codings"])
    )
    if not is_valid:
        raise ValueError("its levels, parameters or terms do not match its formula")
    schema = FormulaSchema(**fields)
    if not all(layout.width and layout.programs is not None for layout in schema.layouts):
        raise ValueError("a term of its formula has no columns")
    return schema
