"""Rules for constructor parameters, checked when fitting starts."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer_names

from fastreg._io.reader import read_vector
from fastreg._io.schema import Schema
from fastreg._runtime.types import Array


@dataclass(frozen=True)
class Rule:
    """A constraint on a value, as a description and a predicate. Combine rules with ``|``."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: Rule) -> Rule:
        return Rule(
            f"{self.description} or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
        )

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.description}, not {value!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, float | Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def create_choice_rule(*options: str) -> Rule:
    return Rule(
        " or ".join(map(repr, options)), lambda value: isinstance(value, str) and value in options
    )


def create_integer_rule(minimum: int) -> Rule:
    return Rule(
        f"an integer of {minimum} or more", lambda value: _is_integer(value) and value >= minimum
    )


def create_list_rule(rule: Rule) -> Rule:
    """A non-empty sequence whose entries all satisfy ``rule``."""
    return Rule(
        f"a list with each entry {rule.description}",
        lambda values: np.ndim(values) == 1 and len(values) > 0 and all(map(rule.accepts, values)),
    )


NONE = Rule("None", lambda value: value is None)
BOOLEAN = Rule("True or False", lambda value: isinstance(value, (bool, np.bool_)))
POSITIVE = Rule("a number above 0", lambda value: _is_number(value) and value > 0)
NON_NEGATIVE = Rule("a number of 0 or more", lambda value: _is_number(value) and value >= 0)
FRACTION = Rule("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1)

OPEN_FRACTION = Rule("a number between 0 and 1", lambda value: _is_number(value) and 0 < value < 1)

SCORING = NONE | Rule(
    "a function, or a name in sklearn.metrics.get_scorer_names()",
    lambda value: callable(value) or (isinstance(value, str) and value in get_scorer_names()),
)

SHARED_RULES = {
    "formula": NONE | Rule("a string", lambda value: isinstance(value, str)),
    "alpha": NON_NEGATIVE,
    "l1_ratio": FRACTION,
    "rule": create_choice_rule("min", "1se"),
    "fit_intercept": BOOLEAN,
    "positive": BOOLEAN,
    "standardize": BOOLEAN,
    "warm_start": BOOLEAN,
    "shuffle": BOOLEAN,
    "verbose": BOOLEAN | create_integer_rule(0),
    "missing": create_choice_rule("raise", "drop"),
    "unknown": create_choice_rule("raise", "mean"),
    "n_jobs": NONE
    | Rule("an integer other than 0", lambda value: _is_integer(value) and value != 0),
}
"""For every estimator that has a parameter of the name, unless its ``_rules`` has another."""


MAX_GRID_SIZE = 100_000
"""The maximum number of candidates in a search, or of penalties on a path."""


def check_grid_size(name: str, size: int) -> None:
    """Call this before the grid is allocated."""
    if size > MAX_GRID_SIZE:
        raise ValueError(
            f"{name} specifies {size:,} candidates, but the limit is {MAX_GRID_SIZE:,}. "
            "Use a coarser grid."
        )


def read_penalty_factor(penalty_factor: Any, schema: Schema) -> Array | None:
    """One factor for each design column, from one for each input column or term."""
    if penalty_factor is None:
        return None
    if isinstance(penalty_factor, Mapping):
        penalty_factor = _order_by_term(penalty_factor, schema)
    factors = read_vector(penalty_factor, "penalty_factor")
    check_one_per_input("penalty_factor", len(factors), penalty_factor, schema)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError("Each penalty_factor must be a finite number of 0 or more.")
    return factors[schema.input_indices]


def check_one_per_input(name: str, count: int, values: Any, schema: Schema, hint: str = "") -> None:
    """That the ``count`` entries of ``values`` line up with the input columns or terms."""
    if count != schema.n_features:
        expected = f"X has {schema.n_features} columns"
        if schema.formula is not None:
            expected = f"formula has {schema.n_features} terms: {format_terms(schema)}"
        raise ValueError(f"{name} has {count} entries, but {expected}.{hint}")
    index = getattr(values, "index", None)  # a pandas series has labels, a list a method
    labels = tuple(map(str, index)) if isinstance(index, Iterable) else ()
    if schema.names and labels != schema.names and set(labels) == set(schema.names):
        raise ValueError(
            f"{name} is read by position, but its labels are X's columns in another order. "
            f"Pass {name}[X.columns]."
        )


def _order_by_term(factors: Mapping[Any, Any], schema: Schema) -> list[Any]:
    if schema.formula is None:
        raise ValueError("penalty_factor can be a dict only with a formula, whose terms it names.")
    for name in factors.keys() - schema.input_names:
        raise ValueError(
            f"penalty_factor has the key {name!r}, but the terms of formula are "
            f"{format_terms(schema)}."
        )
    return [factors.get(name, 1) for name in schema.input_names]


def format_terms(schema: Schema) -> str:
    return reprlib.Repr(maxlist=20, maxstring=100).repr(schema.input_names)
