"""The columns of a frame that a formula reads, and expressions evaluated on them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas, get_polars

from fastreg._design.base import Design
from fastreg._design.categorical import MISSING, REFERENCE, CategoricalDesign
from fastreg._design.composite import CompositeDesign
from fastreg._design.dense import DenseDesign
from fastreg._design.expression import ExpressionDesign, Node, Program
from fastreg._io.arrays import read_matrix
from fastreg._io.categorical import Encoding
from fastreg._io.formula.expressions import (
    LOGICAL_OPERATORS,
    Expression,
    create_variable,
    describe_domain_error,
)
from fastreg._io.formula.graph import create_columns
from fastreg._io.formula.inputs import Inputs, find_inputs
from fastreg._io.formula.parser import Formula
from fastreg._io.frames import (
    MAX_COPIED_ROWS,
    Frame,
    Series,
    describe_missing_column,
    is_boolean_column,
    is_categorical_column,
    order_column_labels,
    read_native_numbers,
    read_numeric_arrays,
    read_numeric_column,
    read_pandas_arrays,
    read_polars_arrays,
    wrap_feature_frame,
)
from fastreg._io.labels import Labels, factorize_column, validate_labels
from fastreg._io.narrow_labels import factorize_narrowly
from fastreg._io.short_frames import read_short_frame, read_short_labels, read_short_numbers
from fastreg._io.text_levels import describe_pair, is_blank, normalize_text
from fastreg._runtime.types import Array

type Rewrite = Callable[[Node], Node]
"""Replaces a column by a function of the same inputs, such as its derivative."""

_MAX_SEPARATE_COLUMNS = 6  # more are read faster together


class FormulaFrame:
    """A frame whose columns are found by their names in a formula.

    Ordinary pandas and Polars columns bypass narwhals, whose wrappers cost as much as a small fit.
    """

    def __init__(self, X: Any) -> None:
        pandas, polars = get_pandas(), get_polars()
        self._X, self._native_columns = X, dict[str, Any]()
        self._is_pandas = bool(pandas) and type(X) is pandas.DataFrame and X.columns.is_unique
        self._is_native = self._is_pandas or (bool(polars) and type(X) is polars.DataFrame)
        if self._is_native:
            columns, self.row_count = X.columns.tolist() if self._is_pandas else X.columns, len(X)
        else:
            columns, self.row_count = self._frame.columns, len(self._frame)
        self.labels = {str(label): label for label in order_column_labels(columns, None)}

    @cached_property
    def _frame(self) -> Frame:
        if (frame := wrap_feature_frame(self._X, None)) is None:
            raise TypeError(
                "formula names columns, so X must be a pandas, Polars or Arrow frame, not "
                f"{type(self._X).__name__}."
            )
        return frame

    def require_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.labels:
                hint = " The constant is written np.pi." * (name == "pi")
                raise ValueError(f"formula: {describe_missing_column(name, self.labels)}{hint}")

    def get_column(self, name: str) -> Series:
        self.require_columns([name])
        return self._frame.get_column(self.labels[name])

    def get_native_column(self, name: str) -> Any:
        if not self._is_native:
            return self.get_column(name).to_native()
        if name not in self._native_columns:
            self.require_columns([name])
            self._native_columns[name] = self._X[self.labels[name]]
        return self._native_columns[name]

    def read_numbers(self, name: str, encoding: Encoding | None) -> Array | None:
        """With an ``encoding``, None for a categorical column, which is otherwise an error."""
        if self._is_native:
            native = self.get_native_column(name)
            if (values := read_native_numbers(native)) is not None:
                return values
            if encoding and self._is_pandas and native.dtype.name == "category":
                return None
        column = self.get_column(name)
        if encoding and is_categorical_column(column, encoding):
            return None
        return read_numeric_column(column, f"Column {name!r}")

    def read_numeric_arrays(self, names: Collection[str]) -> list[Array]:
        """The columns as matrices, or [] if they must be read separately or that is faster."""
        if len(names) <= _MAX_SEPARATE_COLUMNS * self._is_native:
            return []
        labels = [self.labels[name] for name in names]
        if self._is_pandas:
            return read_pandas_arrays(self._X, list(self.labels.values()), labels)
        if self._is_native:
            return read_polars_arrays(self._X, labels)
        return read_numeric_arrays(self._frame, labels)

    def is_boolean(self, name: str) -> bool:
        if self._is_pandas and self.get_native_column(name).dtype.kind in "fiu":
            return False
        return is_boolean_column(self.get_column(name))


@dataclass
class Variables:
    """Columns for all rows of the user's input. Numeric ones are the frame's own arrays."""

    n_rows: int
    numbers: dict[str, Array]
    labels: dict[Expression, Labels]
    """Of each categorical variable, and of each argument of ``C``."""
    matrix: Array | None = None
    """All of ``numbers``, if they are the columns of one array."""
    has_frequency_weights: bool = False
    """Whether transforms count each row as often as its weight."""

    def create_numeric_design(self, names: Sequence[str], rows: Array | None) -> Design:
        if self.matrix is not None and list(names) == list(self.numbers):
            return _take_rows(read_matrix(self.matrix), rows)
        return self._create_source([(name, None) for name in names], rows)

    def create_expression_design(self, program: Program, rows: Array | None = None) -> Design:
        return ExpressionDesign(self._create_source(program.inputs, rows), program)

    def _create_source(self, keys: Iterable[Any], rows: Array | None) -> Design:
        parts = [
            read_matrix(self.numbers[name][:, None], f"Column {name!r}")
            if text is None
            else _create_level_indicator(self.labels[create_variable(name)], text)
            for name, text in keys
        ]
        return _take_rows(concatenate_designs(parts, self.n_rows), rows)

    def create_missing_design(self, is_needed: bool = True) -> tuple[Design, tuple[str, ...]]:
        """A column for each variable, which is NaN where that is missing, and their names."""
        if not is_needed:
            return concatenate_designs([], self.n_rows), ()
        parts = [self.create_numeric_design(list(self.numbers), None)] if self.numbers else []
        names = list(self.numbers)
        for expression, labels in self.labels.items():
            if expression.operator == "variable" and expression.value not in self.numbers:
                parts.append(_create_level_indicator(labels, None))
                names.append(expression.value)
        return concatenate_designs(parts, self.n_rows), tuple(names)

    def evaluate(self, expression: Expression, rewrite: Rewrite | None = None) -> Array:
        """A stateless expression: NaN where an input is missing, and infinite where invalid."""
        (node,) = create_columns(expression, {})
        design = self.create_expression_design(Program([rewrite(node) if rewrite else node]))
        values = design.to_dense()[:, 0]
        if (rows := np.flatnonzero(np.isnan(values))).size:
            positions, _, causes = design.take(rows).find_non_finite()
            values[rows[positions]] = causes
        return values


def concatenate_designs(parts: Sequence[Design], n_rows: int) -> Design:
    if not parts:
        return DenseDesign(np.empty((n_rows, 0)))
    return CompositeDesign(parts) if len(parts) > 1 else parts[0]


def _take_rows(design: Design, rows: Array | None) -> Design:
    return design if rows is None else design.take(rows)


def _create_level_indicator(labels: Labels, text: str | None) -> Design:
    levels = labels.levels.tolist()
    codes = [1 + MISSING if is_blank(x) else 0 if x == text else 1 + REFERENCE for x in levels]
    return CategoricalDesign(labels.codes, np.zeros(1), np.array([1 + MISSING, *codes], np.int32))


def read_variables(
    source: FormulaFrame, inputs: Inputs, encoding: Encoding | None = None
) -> Variables:
    """With an ``encoding``, it is inferred which bare names are categorical."""
    numeric, labeled = inputs.numeric, dict.fromkeys(inputs.labeled)
    source.require_columns([*numeric, *(name for x in labeled for name in x.variables)])
    variables = Variables(source.row_count, {}, {})
    variables.has_frequency_weights = bool(encoding and encoding.has_frequency_weights)
    if arrays := source.read_numeric_arrays(numeric):
        variables.matrix = arrays[0] if len(arrays) == 1 else None
        columns = (column for array in arrays for column in array.T)
        variables.numbers = dict(zip(numeric, columns, strict=True))
    else:
        for name, is_bare in numeric.items():
            if (values := source.read_numbers(name, encoding if is_bare else None)) is None:
                labeled[create_variable(name)] = None
            else:
                variables.numbers[name] = values
        arrays = list(variables.numbers.values())
        if source.row_count <= MAX_COPIED_ROWS and len({x.dtype for x in arrays}) == 1:
            variables.matrix = np.array(arrays).T
    for expression in sorted(labeled, key=lambda x: x.operator != "variable"):
        variables.labels[expression] = _read_labels(source, variables, expression)
    for name, text in inputs.compared:
        _validate_comparison(name, variables.labels[create_variable(name)], text)
    return variables


def _validate_comparison(name: str, labels: Labels, text: str) -> None:
    """Raise ValueError unless the column is text, with no other spelling of ``text``."""
    levels = validate_labels(labels, f"Column {name!r}").levels.tolist()
    if not all(isinstance(level, str) for level in levels):
        raise ValueError(f"formula compares column {name!r} with text, but it is not text.")
    if labels.is_declared or text in levels:
        return
    normalized = normalize_text(text)
    for level in levels:
        if normalize_text(level) == normalized:
            raise ValueError(
                f"formula compares column {name!r} with text that the column spells differently. "
                f"Use one spelling of {describe_pair(text, level)}."
            )


def read_short_variables(X: Any, inputs: Inputs) -> Variables | None:
    """``read_variables`` for a few rows of plain values; otherwise None."""
    if inputs.compared or (cells := read_short_frame(X)) is None:
        return None
    if (matrix := read_short_numbers(cells, inputs.numeric)) is None:
        return None
    variables = Variables(len(X), dict(zip(inputs.numeric, matrix.T, strict=True)), {}, matrix)
    for key in inputs.labeled:
        if key.operator != "variable" or (labels := read_short_labels(cells, key.value)) is None:
            return None
        variables.labels[key] = labels
    return variables


def find_logical_factors(
    source: FormulaFrame, variables: Variables, formula: Formula, has_intercept: bool
) -> frozenset[Expression]:
    """The boolean columns and comparisons, except main effects beside an intercept."""
    factors = {*term for term in formula.terms if len(term) > 1 or not has_intercept}
    factors |= {*formula.terms[x.by] for x in formula.smooths if x.by is not None and x.margins}
    return frozenset(
        x
        for x in factors
        if x.operator in LOGICAL_OPERATORS
        or (
            x.operator == "variable" and x.value in variables.numbers and source.is_boolean(x.value)
        )
    )


def _read_labels(source: FormulaFrame, variables: Variables, expression: Expression) -> Labels:
    if expression.operator == "variable":
        name = f"Column {expression.value!r}"
        return factorize_narrowly(source.get_native_column(expression.value), name)
    labels = factorize_column(variables.evaluate(expression), "C()")
    levels = labels.levels
    if expression.operator in LOGICAL_OPERATORS and np.isfinite(levels).all():
        return replace(labels, levels=levels.astype(bool))
    is_integral = ((levels == np.floor(levels)) & (np.abs(levels) < 2**53)).all()
    return replace(labels, levels=levels.astype(np.int64)) if is_integral else labels


def check_domain(expression: Expression, values: Array, row_numbers: Array | None = None) -> None:
    """Raise ValueError if the result of ``Variables.evaluate`` is invalid in some row."""
    if (invalid := np.flatnonzero(np.isinf(values))).size:
        row = int(invalid[0] if row_numbers is None else row_numbers[invalid[0]])
        raise ValueError(describe_domain_error(expression.text, [expression], row))


def evaluate_offsets(
    formula: Formula, source: FormulaFrame, rewrite: Rewrite | None = None
) -> dict[Expression, Array]:
    if not formula.offsets:
        return {}
    variables = read_variables(source, find_inputs(formula.offsets))
    return {offset: variables.evaluate(offset, rewrite) for offset in formula.offsets}


def read_response(formula: Formula, X: Any) -> Any:
    """The native series of a bare name, else an array, with a column for each of several responses.

    The array is infinite where an expression is invalid, which matters only in a row that is kept.
    """
    source, responses = X if isinstance(X, FormulaFrame) else FormulaFrame(X), formula.responses
    if len(responses) == 1 and responses[0].operator == "variable":
        return source.get_native_column(responses[0].value)
    columns = list(map(read_variables(source, find_inputs(responses)).evaluate, responses))
    return np.column_stack(columns) if len(columns) > 1 else columns[0]
