"""A formula's text as terms. formulaic parses its operators, and evaluates nothing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, reduce
from itertools import accumulate
from operator import or_
from textwrap import shorten
from typing import Any

from fastreg._io.formula.expressions import (
    BASES,
    MAX_DEPTH,
    QUOTED,
    SMOOTH_OPTIONS,
    Expression,
    create_variable,
    parse_expression,
)
from fastreg._io.formula.inputs import Inputs, find_inputs
from fastreg._io.formula.smooths import SmoothCall, read_smooth_calls

MAX_LENGTH = 100_000
MAX_TERMS = 20_000
_MAX_PRODUCTS = 500_000  # pairs of terms multiplied, since most products may be duplicates
_INTERCEPT, _NO_INTERCEPT = 0, -1
_SYNTAX = "y ~ x + [d1 + d2 ~ z1 + z2] | a + b"

type Product = tuple[Expression, ...]
type TermSet = dict[int, None]
"""An ordered set of terms. A term is a bit mask of its factors."""


@dataclass(frozen=True)
class Formula:
    """A parsed formula. Its terms are in R's order: by degree, and then as written."""

    text: str
    responses: tuple[Expression, ...]
    terms: tuple[Product, ...]
    """The exogenous terms, the endogenous ones, the instruments, then the inputs of smooths."""
    roles: tuple[str, ...]
    offsets: tuple[Expression, ...]
    has_intercept: bool
    absorbed: tuple[tuple[str, ...], ...]
    """The columns of each term after ``|``."""
    variables: tuple[str, ...]
    """Every column that the text names."""
    has_dot: bool
    dot_columns: tuple[str, ...]
    """The columns that ``.`` stands for."""
    smooths: tuple[SmoothCall, ...]

    @cached_property
    def has_instruments(self) -> bool:
        return "instrument" in self.roles

    @cached_property
    def factors(self) -> tuple[Expression, ...]:
        return tuple(dict.fromkeys(factor for term in self.terms for factor in term))

    @cached_property
    def inputs(self) -> Inputs:
        return find_inputs(self.factors)

    @cached_property
    def required_columns(self) -> tuple[str, ...]:
        """Those that X must have even if y is given: all but a response that is a bare name."""
        computed = [x for x in self.responses if x.operator != "variable"]
        names = [*x.variables for x in (*self.factors, *self.offsets, *computed)]
        responses = {*x.variables for x in self.responses}
        others = [x for x in self.variables if x not in responses]  # removed terms count too
        return tuple(dict.fromkeys((*names, *self.absorbed_variables, *others)))

    @cached_property
    def transforms(self) -> tuple[Expression, ...]:
        """The calls that learn numeric parameters, each after those in its argument."""
        calls = (x for factor in self.factors for x in factor.walk() if x.is_stateful)
        return tuple(dict.fromkeys(calls))

    @cached_property
    def stateful_calls(self) -> frozenset[str]:
        """The names of the functions that learn parameters or levels from the rows."""
        categoricals = [factor for factor in self.factors if factor.operator == "C"]
        return frozenset(call.operator for call in (*self.transforms, *categoricals))

    @cached_property
    def absorbed_variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for term in self.absorbed for name in term))

    def check_supported(
        self, owner: str, absorbed: bool = False, instruments: bool = False, smooths: bool = False
    ) -> None:
        """Raise ValueError for a part of the formula that the estimator ``owner`` cannot fit."""
        if self.absorbed and not absorbed:
            raise ValueError(
                f"{owner} cannot absorb the terms after | in formula. Write them as ordinary "
                f"terms, such as + C({self.absorbed[0][0]}), or use LinearRegression or GLM."
            )
        if self.smooths and not smooths:
            raise ValueError(
                f"{owner} cannot fit the smooth {self.smooths[0].name} in formula. Use GAM, or an "
                "unpenalized spline such as bs(x, df=6)."
            )
        if self.has_instruments and not instruments:
            raise ValueError(
                f"{owner} cannot fit the instruments [d ~ z] in formula. Use LinearRegression."
            )

    def expand_dot(self, columns: Iterable[str]) -> Formula:
        """With ``.`` as the columns that are not responses, absorbed, or in ``[d ~ z]``."""
        bracketed = (
            factor
            for term, role in zip(self.terms, self.roles, strict=True)
            for factor in term
            if role != "exogenous"
        )
        used = {name for x in (*self.responses, *bracketed) for name in x.variables}
        used.update(self.absorbed_variables)
        return parse_formula(self.text, tuple(name for name in columns if name not in used))


def get_absorbed_key(name: str) -> str:
    """The key in ``Dataset.extras`` of an absorbed column, which also names it in messages."""
    return f"The absorbed column {name!r}"


@lru_cache(256)
def parse_formula(text: str, dot_columns: tuple[str, ...] = ()) -> Formula:
    """Raises ValueError for invalid syntax, an unlisted function or a formula past a limit."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    tree, expander = _parse_operators(text), _Expander(text, dot_columns)
    *left, right = tree.args
    responses = expander.read_responses(left[0]) if left else ()
    absorbed_tree = None
    if _get_symbol(right) == "|":
        right, absorbed_tree = right.args
    masks, has_intercept = expander.expand_predictors(right)
    absorbed = expander.read_absorbed(absorbed_tree) if absorbed_tree is not None else ()
    groups = {"exogenous": masks, "endogenous": expander.endogenous}
    groups["instrument"] = expander.instruments
    terms, roles, offsets, calls = [], [], [], []
    for role, group in groups.items():
        for term in map(expander.get_factors, sorted(group, key=int.bit_count)):
            if any(factor.operator in SMOOTH_OPTIONS for factor in term):
                if len(term) > 1 or role != "exogenous":
                    raise ValueError(
                        "s() and te() in formula must be terms of their own. For an interaction, "
                        "write s(x, by=g) or te(x, z)."
                    )
                calls.append(term[0])
            elif not any(factor.operator == "offset" for factor in term):
                terms.append(term)
                roles.append(role)
            elif len(term) > 1 or role != "exogenous":
                raise ValueError("offset() in formula must be a term of its own, outside [ ].")
            else:
                offsets.append(_require_fixed(term[0], "an offset"))
    _check_distinct(terms, responses)
    smooths, smooth_inputs = read_smooth_calls(calls, len(terms))
    _check_distinct(smooth_inputs, responses)
    terms += smooth_inputs
    roles += ["smooth"] * len(smooth_inputs)
    return Formula(
        text,
        responses,
        tuple(terms),
        tuple(roles),
        tuple(offsets),
        has_intercept,
        absorbed,
        tuple(expander.variables),
        expander.has_dot,
        dot_columns,
        smooths,
    )


@cache
def _create_operator_resolver() -> Any:
    from formulaic.parser import DefaultOperatorResolver

    resolver = DefaultOperatorResolver().set_feature_flags({"all"})
    table = resolver.operator_table
    table["in"][0].precedence = table[":"][0].precedence - 1  # R's is higher than that of *
    return resolver


def _parse_operators(text: str) -> Any:
    """formulaic's syntax tree, whose root is ``~``. Its tokens locate their text."""
    from formulaic.errors import FormulaParsingError
    from formulaic.parser.algos import tokenize, tokens_to_ast

    # The tokenizer would take a bracket in a quoted name or level, such as "(0, 5]", for syntax.
    masked = re.sub(QUOTED, lambda match: "_" * len(match[0]), text)
    depths = accumulate(1 if x in "([" else -1 for x in re.findall(r"[][()]", masked))
    if max(depths, default=0) > MAX_DEPTH:
        raise ValueError(f"formula nests parentheses more than {MAX_DEPTH} deep.")
    tilde_count = re.sub(r"\[[^][]*\]", "", masked).count("~")
    if tilde_count > 1:
        raise ValueError(
            "formula has a second ~ outside square brackets. Instruments are written "
            "'y ~ x + [d ~ z] | a', not 'y ~ x | a | d ~ z'."
        )
    if not tilde_count:
        raise ValueError(f"formula needs a ~, as in 'y ~ a + b' or '~ a + b', but is {text!r}.")
    try:
        tokens = list(tokenize(masked))
        operators = " ".join(token.token for token in tokens if token.kind.value == "operator")
        if len(re.findall(r"\*\*|[|^]", operators)) > MAX_DEPTH:  # they nest without parentheses
            raise ValueError(f"formula has more than {MAX_DEPTH} of the operators **, ^ and |.")
        return tokens_to_ast(tokens, _create_operator_resolver())
    except FormulaParsingError as error:
        reason = str(error).partition("\n")[0]
    except AttributeError:  # formulaic's failure for the brackets "( ]"
        reason = "Its brackets do not match."
    raise ValueError(f"formula {shorten(text, 200)!r} is invalid. {reason}")


def _get_symbol(node: Any) -> str | None:
    return node.operator.symbol if hasattr(node, "operator") else None


def _require_fixed(expression: Expression, role: str) -> Expression:
    if any(
        x.is_stateful or x.operator in ("C", *BASES, *SMOOTH_OPTIONS) for x in expression.walk()
    ):
        raise ValueError(
            f"formula has {expression.text!r} as {role}, which can use only arithmetic and "
            "functions such as log."
        )
    return expression


def _check_distinct(terms: list[Product], responses: tuple[Expression, ...]) -> None:
    seen: set[Product] = {(response,) for response in responses}
    for term in terms:
        if term in seen:
            raise ValueError(
                f"formula has {':'.join(factor.text for factor in term)!r} in two roles. A term is "
                "one of a response, a predictor, an endogenous term or an instrument."
            )
        seen.add(term)


class _Expander:
    """Expands a syntax tree into sets of terms, by the rules of Wilkinson and Rogers."""

    def __init__(self, text: str, dot_columns: tuple[str, ...]) -> None:
        self._text, self._dot_columns = text, dot_columns
        self._factors: list[Expression] = []
        self._bit_by_factor: dict[Expression, int] = {}
        self._product_count = 0
        self.variables: dict[str, None] = {}
        self.endogenous: TermSet = {}
        self.instruments: TermSet = {}
        self.has_dot = False

    def get_factors(self, term: int) -> Product:
        """In order of first appearance in the formula, as in R."""
        factors = []
        while term:
            factors.append(self._factors[(term & -term).bit_length() - 1])
            term &= term - 1
        return tuple(factors)

    def read_responses(self, node: Any) -> tuple[Expression, ...]:
        tokens = []
        while _get_symbol(node) == "+" and len(node.args) == 2:
            node, last = node.args
            tokens.append(last)
        tokens = [node, *reversed(tokens)]
        if any(_get_symbol(token) or token.kind.value == "value" for token in tokens):
            raise ValueError(
                "The left side of formula must be a column or a function, or several joined by +. "
                "Put arithmetic in I(), as in 'I(y / n) ~ x'."
            )
        return tuple(_require_fixed(self._read_factor(token), "a response") for token in tokens)

    def read_absorbed(self, node: Any) -> tuple[tuple[str, ...], ...]:
        absorbed = []
        for term in map(self.get_factors, self._expand_plain(node, 0, "after |")):
            columns = [x.arguments[0] if x.operator == "C" else x for x in term]
            if any(column.operator != "variable" for column in columns):
                raise ValueError(
                    "After |, formula takes columns and their interactions, such as a + b:c, not "
                    f"{':'.join(factor.text for factor in term)!r}."
                )
            absorbed.append(tuple(column.value for column in columns))
        return tuple(dict.fromkeys(absorbed))

    def expand_predictors(self, node: Any) -> tuple[TermSet, bool]:
        """The terms, and whether there is an intercept."""
        terms = self._expand(node, 0, allows_instruments=True)
        has_intercept = _NO_INTERCEPT not in terms
        return {term: None for term in terms if term > 0}, has_intercept

    def _read_factor(self, token: Any) -> Expression:
        text = self._text[token.source_start : token.source_end + 1]
        if text[0] == "{":
            text = f"I({text[1:]})"
        is_name = token.kind.value == "name" and not re.search(QUOTED, text)
        factor = create_variable(text) if is_name else parse_expression(text)
        self.variables |= dict.fromkeys(factor.variables)
        return factor

    def _get_bit(self, factor: Expression) -> int:
        if factor not in self._bit_by_factor:
            self._bit_by_factor[factor] = 1 << len(self._factors)
            self._factors.append(factor)
        return self._bit_by_factor[factor]

    def _expand_token(self, token: Any) -> TermSet:
        if token.kind.value != "value":
            return {self._get_bit(self._read_factor(token)): None}
        if token.token == ".":
            self.has_dot = True
            self._check_size(len(self._dot_columns))
            return dict.fromkeys(self._get_bit(create_variable(x)) for x in self._dot_columns)
        if token.token not in ("0", "1"):
            raise ValueError(
                f"formula has the number {token.token} as a term. Put arithmetic in I(), as in "
                "I(2 * x), and a column's name in backticks."
            )
        return {_INTERCEPT if token.token == "1" else _NO_INTERCEPT: None}

    def _expand_plain(self, node: Any, depth: int, location: str) -> TermSet:
        terms = self._expand(node, depth + 1)
        if _NO_INTERCEPT in terms or _INTERCEPT in terms:
            raise ValueError(f"formula cannot have 0 or 1 {location}.")
        return terms

    def _expand(self, node: Any, depth: int, allows_instruments: bool = False) -> TermSet:
        """Left operands are followed in a loop, so that a long sum does not count as nesting."""
        if depth > MAX_DEPTH:
            raise ValueError(f"formula nests operators more than {MAX_DEPTH} deep.")
        steps = []
        while (symbol := _get_symbol(node)) not in (None, "~", "|"):
            allows_instruments &= symbol in "+-"
            steps.append((symbol, node.args[-1], allows_instruments and symbol == "+"))
            if len(node.args) == 1:
                terms: TermSet = {}
                break
            node = node.args[0]
        else:
            if symbol is None:
                terms = self._expand_token(node)
            elif symbol == "~" and allows_instruments and len(node.args) == 2:
                self.endogenous |= self._expand_plain(node.args[0], depth, "in [d ~ z]")
                self.instruments |= self._expand_plain(node.args[1], depth, "in [d ~ z]")
                terms = {}
            else:
                raise ValueError(f"formula has a misplaced {symbol}. The syntax is {_SYNTAX!r}.")
        for symbol, operand, allows_instruments in reversed(steps):
            if symbol in ("**", "^"):
                terms = self._raise_to_power(terms, operand)
            else:
                right = self._expand(operand, depth + 1, allows_instruments)
                terms = self._apply_operator(symbol, terms, right)
            self._check_size(len(terms))
        return terms

    def _apply_operator(self, symbol: str, left: TermSet, right: TermSet) -> TermSet:
        """May change ``left``."""
        if symbol in "+-":
            for term in right:
                if term <= 0:  # the last mention of the intercept decides
                    left.pop(_INTERCEPT, None)
                    left.pop(_NO_INTERCEPT, None)
                    left[term if symbol == "+" else _NO_INTERCEPT - term] = None
                elif symbol == "+":
                    left[term] = None
                else:
                    left.pop(term, None)
            return left
        if symbol == ":":
            return self._multiply(left, right)
        if symbol == "*":
            return left | right | self._multiply(left, right)
        if symbol == "in":
            return self._multiply(left, {reduce(or_, right, 0): None})
        return left | self._multiply({reduce(or_, left, 0): None}, right)

    def _multiply(self, left: TermSet, right: TermSet) -> TermSet:
        if _NO_INTERCEPT in left or _NO_INTERCEPT in right:
            raise ValueError("formula has 0 or - 1 inside an interaction. Put it at the end.")
        self._product_count += len(left) * len(right)
        if self._product_count > _MAX_PRODUCTS:
            self._check_size(MAX_TERMS + 1)
        return dict.fromkeys(a | b for a in left for b in right)

    def _raise_to_power(self, base: TermSet, exponent: Any) -> TermSet:
        text = "" if _get_symbol(exponent) else exponent.token
        if not re.fullmatch("[1-9][0-9]{0,8}", text):
            raise ValueError(
                "The exponent of ** or ^ in formula must be a positive integer. An interaction is "
                "written a:b, and a power of a column I(x**2)."
            )
        if len(base) == 1 and not self.has_dot:  # R ignores the exponent, which is never the intent
            raise ValueError(
                f"formula raises one term to the power {text}, which crosses it with itself and "
                f"changes nothing. For a power of a column, write I(x**{text}) or poly(x, {text})."
            )
        terms = base
        for _ in range(int(text) - 1):
            size, terms = len(terms), self._multiply(base, terms)
            self._check_size(len(terms))
            if len(terms) == size:
                break
        return terms

    def _check_size(self, term_count: int) -> None:
        if term_count > MAX_TERMS:
            raise ValueError(
                f"formula expands past the limit of {MAX_TERMS:,} terms, or of {_MAX_PRODUCTS:,} "
                "products of terms. Use fewer interactions."
            )
