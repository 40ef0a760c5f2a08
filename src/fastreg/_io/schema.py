"""The names, types and levels of the columns that a model was fitted on."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from numbers import Number

import numpy as np

from fastreg._io.formula.parser import Formula
from fastreg._io.text_levels import normalize_text
from fastreg._runtime.types import Array

Category = str | int | float | bool


@dataclass(frozen=True)
class CategoricalFeature:
    """A categorical input column, encoded as one indicator per level."""

    column: int
    levels: tuple[Category, ...]
    fractions: tuple[float, ...]
    """Each level's fraction of the training weight: the encoding of an unknown level."""
    drops_first: bool

    @property
    def encoded_levels(self) -> tuple[Category, ...]:
        return self.levels[self.drops_first :]

    @property
    def level_fractions(self) -> dict[Category, float]:
        return dict(zip(self.levels, self.fractions, strict=True))

    def merge(self, weight_fraction: float, other: CategoricalFeature) -> CategoricalFeature:
        """For two row sets with the same levels, of which this one has ``weight_fraction``."""
        fractions = weight_fraction * np.array(self.fractions)
        fractions += (1 - weight_fraction) * np.array(other.fractions)
        return replace(self, fractions=tuple(fractions.tolist()))

    # Cached, so that encoding a few rows does not take time in proportion to the levels.

    @cached_property
    def encoded_fractions(self) -> Array:
        return np.array(self.fractions[self.drops_first :], np.float64)

    @cached_property
    def index_by_level(self) -> dict[Category, int]:
        return {level: index for index, level in enumerate(self.levels)}

    @cached_property
    def level_by_normalized_text(self) -> dict[str, Category]:
        return {normalize_text(str(level)): level for level in self.levels}

    @cached_property
    def level_types(self) -> set[type]:
        return set(map(get_base_type, self.levels))


def get_base_type(level: object) -> type:
    """The base class whose instances can equal ``level``."""
    return next((x for x in (Number, datetime, timedelta) if isinstance(level, x)), type(level))


@dataclass(frozen=True)
class DateColumn:
    """An input column of dates, encoded as days since ``origin``."""

    column: int
    origin: int
    """Seconds since 1970-01-01, in UTC if the column has a time zone."""
    has_time_zone: bool


@dataclass(frozen=True)
class Factor:
    """A column, or a function of columns, that terms are products of."""

    name: str
    variables: tuple[str, ...]
    levels: tuple[Category, ...] = ()
    """Empty if the factor is numeric."""
    reference: Category | None = None
    """The level that has no column in this term."""


@dataclass(frozen=True)
class Term:
    """The design columns of one input column, or of one term of a formula."""

    name: str
    columns: range
    variables: tuple[str, ...]
    factors: tuple[Factor, ...]
    role: str = "exogenous"
    """Or "endogenous" or "instrument", in a formula's ``[d ~ z]``."""

    @property
    def is_categorical(self) -> bool:
        """Whether every factor is."""
        return all(factor.levels for factor in self.factors)

    @property
    def references(self) -> dict[str, Category]:
        return {x.name: x.reference for x in self.factors if x.reference is not None}

    def contains(self, other: Term) -> bool:
        """Whether ``other`` is marginal to this term: its factors are a proper subset."""
        return {x.name for x in other.factors} < {x.name for x in self.factors}


@dataclass(frozen=True)
class Schema:
    """Input columns are the user's; design columns are those after one-hot encoding."""

    n_features: int
    names: tuple[str, ...] | None = None
    categoricals: tuple[CategoricalFeature, ...] = ()
    flat_target: bool = True
    """Whether y was one-dimensional."""
    target_names: tuple[str, ...] | None = None
    """The columns of y, if it was a frame."""
    date_columns: tuple[DateColumn, ...] = ()
    has_integer_labels: bool = False
    """Whether X was a frame labeled 0, 1, 2..., so that a later frame is matched by label."""
    response_name: str | None = None
    """The name of a one-dimensional y: its series', or the left side of the formula."""

    @property
    def formula(self) -> Formula | None:
        return None

    @property
    def variables(self) -> tuple[str, ...]:
        """The user's columns that a prediction reads."""
        return self.names or tuple(self.input_names)

    @property
    def variable_levels(self) -> dict[str, tuple[Category, ...]]:
        """The levels of each variable that is categorical."""
        variables = self.variables
        return {variables[feature.column]: feature.levels for feature in self.categoricals}

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        features, terms, start = {x.column: x for x in self.categoricals}, [], 0
        for column, name in enumerate(self.input_names):
            factor, width = Factor(name, (name,)), 1
            if (feature := features.get(column)) is not None:
                reference = feature.levels[0] if feature.drops_first else None
                factor = Factor(name, (name,), feature.levels, reference)
                width = len(feature.encoded_levels)
            terms.append(Term(name, range(start, start := start + width), (name,), (factor,)))
        return tuple(terms)

    @property
    def has_grouped_columns(self) -> bool:
        """Whether an input column may have several design columns."""
        return bool(self.categoricals)

    def get_role_columns(self, role: str) -> Array:
        """The design columns of the terms that have a ``Term.role``."""
        has_role = np.array([term.role == role for term in self.terms], bool)
        return np.flatnonzero(has_role[self.input_indices])

    def get_design_name(self, design_column: int) -> str:
        """One of ``design_names``, without the cost of the others."""
        if not self.categoricals:
            return self.names[design_column] if self.names else f"x{design_column}"
        term = self.terms[self._find_term(design_column)]
        (factor,), index = term.factors, design_column - term.columns.start
        if not factor.levels:
            return term.name
        return f"{term.name}[{factor.levels[index + (factor.reference is not None)]}]"

    def _find_term(self, design_column: int) -> int:
        return bisect_right(self.terms, design_column, key=lambda term: term.columns.stop)

    @property
    def is_labeled(self) -> bool:
        """Whether it has column names or categorical columns."""
        return bool(self.names or self.categoricals)

    @property
    def input_names(self) -> list[str]:
        return list(self.names or (f"x{j}" for j in range(self.n_features)))

    @property
    def is_categorical(self) -> Array:
        """A mask of the input columns."""
        mask = np.zeros(self.n_features, bool)
        mask[[feature.column for feature in self.categoricals]] = True
        return mask

    @property
    def input_indices(self) -> Array:
        """The input column index of each design column."""
        widths = np.ones(self.n_features, dtype=np.intp)
        for feature in self.categoricals:
            widths[feature.column] = len(feature.encoded_levels)
        return np.repeat(np.arange(self.n_features), widths)

    @property
    def design_names(self) -> list[str]:
        input_names, names, start = self.input_names, [], 0
        for feature in sorted(self.categoricals, key=lambda feature: feature.column):
            names += input_names[start : feature.column]
            names += [f"{input_names[feature.column]}[{x}]" for x in feature.encoded_levels]
            start = feature.column + 1
        return names + input_names[start:]

    @property
    def column_descriptions(self) -> list[str]:
        """A description of each input column, with its levels."""
        terms = [f"column {name!r}" for name in self.input_names]
        for feature in self.categoricals:
            terms[feature.column] += f" with levels {list(feature.levels)}"
        return terms

    def merge(self, weight_fraction: float, other: Schema) -> Schema:
        """The schema of two row sets with the same columns. This one has ``weight_fraction``."""
        if other is self or not (self.categoricals and other.categoricals):
            return self if self.is_labeled else other
        pairs = zip(self.categoricals, other.categoricals, strict=True)
        return replace(self, categoricals=tuple(x.merge(weight_fraction, y) for x, y in pairs))

    def describe_column(self, design_column: int) -> str:
        """The name, for messages, of the input column of a design column."""
        column = int(self.input_indices[design_column])
        return f"column {self.names[column]!r}" if self.names else f"column {column}"

    def explain_infinity(self, design_column: int, row: int) -> str | None:
        """A message for a design column that is computed, and so may fail on finite input."""
        return None
