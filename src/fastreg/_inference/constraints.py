"""Linear hypotheses R·coef = q, from text or matrices. Text is parsed, and never evaluated."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
from scipy.linalg import qr, solve_triangular

from fastreg._io.arrays import read_numbers
from fastreg._io.frames import wrap_frame
from fastreg._io.schema import Term
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array

MAX_LENGTH = 100_000
MAX_DEPTH = 20
INTERCEPT_NAME = "(intercept)"

_RANK_RTOL = 1e-10
_CONSTANT = -1
_SPACE = re.compile(r"\s*")
_OPERATOR = re.compile(r"==|[-+*/(),=]")
_NUMBER = re.compile(r"([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_QUOTED = re.compile(r"`([^`]*)`")
_OPERAND_END = re.compile(r"\s*([-+*/),=]|\Z)")
_CONSTRAINT_END = re.compile(r",|\Z")
_UNKNOWN_NAME = re.compile(r"(?:\[[^\]]*\]|\([^()]*\)|[^-+*/),=]){1,100}")

type _LinearForm = dict[int, float]
"""The multiple of each coefficient, by index, and of 1 under the key ``_CONSTANT``."""


@dataclass(frozen=True)
class Constraints:
    """matrix @ [intercept, coef][columns] = values, with independent rows."""

    columns: Array
    matrix: Array | None = None
    values: Array | None = None
    """These two are None if the hypothesis is that each of those coefficients is zero."""


def read_constraints(
    hypothesis: Any, coef_names: Sequence[str], terms: Sequence[Term], has_intercept: bool
) -> Constraints:
    """``hypothesis`` is text, a list of texts, a matrix R or a tuple (R, q)."""
    texts = get_hypothesis_texts(hypothesis)
    names = [INTERCEPT_NAME, *coef_names]
    if texts is None:
        return _remove_redundant(*_read_matrices(hypothesis, names, has_intercept))
    if (length := sum(map(len, texts))) > MAX_LENGTH:
        raise ValueError(f"hypothesis has {length:,} characters, but the limit is {MAX_LENGTH:,}.")
    symbols = _Symbols(names, terms, has_intercept)
    forms, zero_columns = [], set[int]()
    for text in texts:
        parser = _Parser(text, symbols)
        parser.parse_hypothesis()
        forms += parser.forms
        zero_columns.update(*parser.zero_terms)
    if not forms:
        return Constraints(np.array(sorted(zero_columns), np.intp))
    forms += [{column: 1.0} for column in sorted(zero_columns)]
    columns = sorted({column for form in forms for column in form} - {_CONSTANT})
    require_memory(4 * len(forms) * len(columns), "The hypothesis", "Test fewer constraints.")
    matrix = np.zeros((len(forms), len(columns) + 1))
    index_by_column = {column: index for index, column in enumerate([*columns, _CONSTANT])}
    for row, form in zip(matrix, forms, strict=True):
        row[[index_by_column[column] for column in form]] = list(form.values())
    return _remove_redundant(np.array(columns, np.intp), matrix[:, :-1], -matrix[:, -1])


def get_hypothesis_texts(hypothesis: Any) -> list[str] | None:
    """None if the hypothesis is not given as text."""
    if isinstance(hypothesis, str):
        return [hypothesis]
    if isinstance(hypothesis, Mapping):
        raise TypeError("hypothesis cannot be a dict. Write it as text, such as 'a = 1, b = 0'.")
    if wrap_frame(hypothesis) is not None or not hasattr(hypothesis, "__iter__"):
        return None
    texts = list(hypothesis)
    if not texts:
        raise ValueError("hypothesis is empty.")
    return texts if all(isinstance(text, str) for text in texts) else None


def _read_matrices(
    hypothesis: Any, names: list[str], has_intercept: bool
) -> tuple[Array, Array, Array]:
    is_pair = isinstance(hypothesis, tuple) and len(hypothesis) == 2 and np.ndim(hypothesis[0])
    left, right = hypothesis if is_pair else (hypothesis, 0.0)
    if hasattr(left, "loc") and left.ndim == 1:  # a pandas series is one row, with its labels
        left = left.to_frame().T
    frame = wrap_frame(left)
    matrix = np.atleast_2d(read_numbers(left if frame is None else frame.to_numpy(), "R")[0])
    values, p = read_numbers(right, "q")[0].ravel(), len(names) - 1
    if frame is not None and all(isinstance(label, str) for label in frame.columns):
        symbols = _Symbols(names, (), has_intercept)
        columns = np.array([symbols.get_columns(label)[0] for label in frame.columns], np.intp)
    elif matrix.ndim == 2 and p <= matrix.shape[1] <= p + has_intercept:
        columns = np.arange(p + 1 - matrix.shape[1], p + 1)
    else:
        alternative = f", or {p + 1} with the intercept first" * has_intercept
        raise ValueError(f"R has shape {matrix.shape}, but needs {p} columns{alternative}.")
    if len(values) not in (1, len(matrix)):
        raise ValueError(f"R has {len(matrix)} rows, but q has {len(values)} values.")
    return columns, matrix.astype(float), np.broadcast_to(values, len(matrix)).astype(float)


def _remove_redundant(columns: Array, matrix: Array, values: Array) -> Constraints:
    """Drop each row that the others imply. Raises ValueError if they contradict it."""
    if not (np.isfinite(matrix).all() and np.isfinite(values).all()):
        raise ValueError("hypothesis has a number that is NaN or infinite.")
    if not (len(matrix) and (has_coefficient := matrix.any(axis=1)).all()):
        index = has_coefficient.argmin() if len(matrix) else 0
        raise ValueError(f"Constraint {index} (counting from 0) involves no coefficient.")
    is_used = matrix.any(axis=0)
    columns, matrix = columns[is_used], matrix[:, is_used]
    scaled = matrix / np.abs(matrix).max(axis=0)
    row_scales = np.abs(scaled).max(axis=1)
    r_factor, order = qr(scaled.T / row_scales, mode="r", pivoting=True)
    rank = np.count_nonzero(np.abs(r_factor.diagonal()) > _RANK_RTOL)
    combinations = solve_triangular(r_factor[:rank, :rank], r_factor[:rank, rank:])
    kept, implied = np.split((values / row_scales)[order], [rank])
    if (np.abs(kept @ combinations - implied) > _RANK_RTOL * np.abs(kept).max()).any():
        raise ValueError("The constraints of hypothesis contradict each other.")
    return Constraints(columns, matrix[order[:rank]], values[order[:rank]])


class _Symbols:
    """The names of coefficients and terms, which may contain spaces and operators."""

    def __init__(self, names: list[str], terms: Sequence[Term], has_intercept: bool) -> None:
        entries = {(name, range(j, j + 1)) for j, name in enumerate(names) if j or has_intercept}
        entries |= {(x.name, range(x.columns.start + 1, x.columns.stop + 1)) for x in terms}
        # The coefficients of C(year) are named year[2020], so "year" also names that term.
        known = {name for name, _ in entries}
        entries |= {
            (x.variables[0], range(x.columns.start + 1, x.columns.stop + 1))
            for x in terms
            if x.is_categorical and len(x.variables) == len(x.factors) == 1
            if x.variables[0] not in known
        }
        self.columns_by_name = dict(entries)
        self.name_counts = Counter(name for name, _ in entries)
        self.reference_names = {
            f"{name}[{factor.reference}]"
            for term in terms
            for factor in term.factors
            for name in (factor.name, *factor.variables)
            if factor.reference is not None
        }
        self.lengths = sorted(set(map(len, self.columns_by_name)) - {0}, reverse=True)

    def get_columns(self, name: str) -> range:
        if not self.name_counts[name]:
            if name in self.reference_names:
                raise ValueError(
                    f"{name!r} is the reference level, which has no coefficient. The other levels "
                    "are differences from it, so write 0 for it."
                )
            by_folded = {known.casefold(): known for known in self.columns_by_name}
            nearest = get_close_matches(name[:100].casefold(), by_folded, n=1, cutoff=0)
            suggestion = f" The nearest name is {by_folded[nearest[0]]!r}." if nearest else ""
            raise ValueError(f"The model has no coefficient or term {name!r}.{suggestion}")
        if self.name_counts[name] > 1:
            raise ValueError(f"Several coefficients are named {name!r}. Pass (R, q) instead.")
        return self.columns_by_name[name]

    def match_name(self, text: str, start: int, excluded: str | None) -> str | None:
        """The longest name at ``start`` that an operator or the end of the text follows."""
        for length in self.lengths:
            name = text[start : start + length]
            is_known = name in self.columns_by_name and name != excluded
            if is_known and _OPERAND_END.match(text, start + len(name)):
                return name
        return None


class _Parser:
    """Recursive descent. Constraints are separated by commas, and each is a chain of equal sums."""

    def __init__(self, text: str, symbols: _Symbols, excluded: str | None = None) -> None:
        self.text, self.symbols, self.excluded, self.position = text, symbols, excluded, 0
        self.forms: list[_LinearForm] = []
        """Each is zero under the hypothesis, as is every coefficient of ``zero_terms``."""
        self.zero_terms: set[range] = set()

    def parse_hypothesis(self) -> None:
        self._parse_constraint()
        while self._accept(","):
            self._parse_constraint()
        if self.position < len(self.text):
            raise self._create_error("expected an operator or a comma")

    def _create_error(self, problem: str) -> ValueError:
        rest = self.text[self.position : self.position + 30]
        return ValueError(f"Invalid hypothesis at {repr(rest) if rest else 'its end'}: {problem}.")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self.position = _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
        return pattern.match(self.text, self.position)

    def _accept(self, *operators: str) -> str | None:
        if (match := self._match(_OPERATOR)) is None or match[0] not in operators:
            return None
        self.position = match.end()
        return match[0]

    def _parse_constraint(self) -> None:
        start = self.position
        if (columns := self._parse_name()) is not None:  # perhaps a term alone, or "term = 0"
            is_zero = not self._accept("=", "==") or self._parse_number() == 0
            if is_zero and self._match(_CONSTRAINT_END):
                self.zero_terms.add(columns)
                return
        self.position = start
        sides = [self._parse_sum(0)]
        while self._accept("=", "=="):
            sides.append(self._parse_sum(0))
        for left, right in zip(sides, sides[1:] or [{}], strict=False):
            self.forms.append(_add_multiple(left.copy(), right, -1))

    def _parse_sum(self, depth: int) -> _LinearForm:
        if depth > MAX_DEPTH:
            raise self._create_error(f"parentheses are nested more than {MAX_DEPTH} deep")
        total = self._parse_product(depth)
        while operator := self._accept("+", "-"):
            _add_multiple(total, self._parse_product(depth), 1 if operator == "+" else -1)
        return total

    def _parse_product(self, depth: int) -> _LinearForm:
        form, multiple = self._parse_operand(depth), 1.0
        while operator := self._accept("*", "/"):
            other = self._parse_operand(depth)
            if operator == "*" and form.keys() == {_CONSTANT}:
                form, other = other, form
            if other.keys() != {_CONSTANT}:
                raise self._create_error("a constraint must be linear in the coefficients")
            if operator == "/" and not other[_CONSTANT]:
                raise self._create_error("division by zero")
            multiple *= other[_CONSTANT] if operator == "*" else 1 / other[_CONSTANT]
        return _add_multiple({}, form, multiple)

    def _parse_operand(self, depth: int) -> _LinearForm:
        sign = 1.0
        while (columns := self._parse_name()) is None and (operator := self._accept("+", "-")):
            sign *= 1 if operator == "+" else -1
        if columns is not None:
            if len(columns) != 1:
                raise self._create_error(
                    f"the term before it has {len(columns)} coefficients, so it can only be "
                    "tested against 0. Use the names in coef_names_"
                )
            return {columns[0]: sign}
        if (number := self._parse_number()) is not None:
            return {_CONSTANT: sign * number}
        if self._accept("("):
            form = self._parse_sum(depth + 1)
            if not self._accept(")"):
                raise self._create_error("expected ')'")
            return _add_multiple({}, form, sign)
        if self.excluded is None and (unknown := self._match(_UNKNOWN_NAME)):
            self.symbols.get_columns(unknown[0].strip())  # raises, with the nearest name
        raise self._create_error("expected a coefficient or a number")

    def _parse_number(self) -> float | None:
        if (match := self._match(_NUMBER)) is None:
            return None
        self.position = match.end()
        return float(match[0])

    def _parse_name(self) -> range | None:
        if quoted := self._match(_QUOTED):
            self.position = quoted.end()
            return self.symbols.get_columns(quoted[1])
        if (name := self.symbols.match_name(self.text, self.position, self.excluded)) is None:
            return None
        if self.excluded is None and self._is_expression(name):
            raise self._create_error(
                f"{name!r} is both a name and an expression. Put the name in backticks, or write "
                "the expression with other spacing or a decimal point"
            )
        self.position += len(name)
        return self.symbols.get_columns(name)

    def _is_expression(self, name: str) -> bool:
        """Whether a name, such as "a-b" or "2020", also has a meaning without being one."""
        try:
            _Parser(name, self.symbols, excluded=name).parse_hypothesis()
        except ValueError:
            return False
        return True


def _add_multiple(total: _LinearForm, form: _LinearForm, multiple: float) -> _LinearForm:
    for key, value in form.items():
        total[key] = total.get(key, 0.0) + multiple * value
    return total
