"""The design and the offset of a fitted formula, on the rows of a frame."""

from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby
from operator import add
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._design.categorical import CategoricalDesign
from fastreg._design.expression import to_node
from fastreg._design.interaction import create_interaction
from fastreg._io.categorical import CategoricalColumn, Encoding
from fastreg._io.dataset import Dataset
from fastreg._io.formula.expressions import Expression
from fastreg._io.formula.inputs import get_label_source
from fastreg._io.formula.learning import (
    LearningState,
    TrainingRows,
    learn_parameters,
    summarize_rows,
)
from fastreg._io.formula.schema import FormulaSchema, TermLayout, get_label
from fastreg._io.formula.statistics import LevelWeights
from fastreg._io.formula.variables import (
    FormulaFrame,
    Rewrite,
    Variables,
    check_domain,
    concatenate_designs,
    evaluate_offsets,
    read_short_variables,
    read_variables,
)
from fastreg._io.schema import Schema
from fastreg._io.text_levels import LevelError
from fastreg._runtime.types import Array


def create_design(
    schema: FormulaSchema,
    variables: Variables,
    encoding: Encoding,
    rows: Array | None = None,
    rewrite: Rewrite | None = None,
) -> Design:
    """The design of ``rows``, or of all rows. Only there is an unseen level an error."""
    is_kept = None
    if rows is not None and schema.features:
        is_kept = np.zeros(variables.n_rows, bool)
        is_kept[rows] = True
    indicators: dict[tuple[Expression, bool], CategoricalDesign] = {}

    def create_parts(layout: TermLayout) -> list[Design]:
        if rewrite is None:
            programs = layout.programs
        else:
            programs = layout.compile_nodes([*map(rewrite, layout.create_nodes() or [to_node(1)])])
        numeric = [variables.create_expression_design(program, rows) for program in programs]
        factors = []
        for factor, feature in layout.features.items():
            if (key := (factor, feature.drops_first)) not in indicators:
                labels = variables.labels[get_label_source(factor)]
                column = CategoricalColumn(get_label(factor), labels, is_kept, encoding)
                design = column.create_design(feature)
                indicators[key] = design if rows is None else design.take(rows)
            factors.append(indicators[key])
        return create_interaction(factors, numeric, layout.drops_first_cell) if factors else numeric

    parts: list[Design] = []
    for is_plain, run in groupby(schema.layouts, lambda x: bool(x.variable) and not rewrite):
        if is_plain:
            parts.append(variables.create_numeric_design([x.variable or "" for x in run], rows))
        else:
            parts += [part for layout in run for part in create_parts(layout)]
    return concatenate_designs(parts, variables.n_rows if rows is None else len(rows))


def read_formula_design(
    schema: FormulaSchema,
    X: Any,
    encoding: Encoding,
    rewrite: Rewrite | None = None,
    missing: str = "raise",
) -> Design:
    """With ``missing="drop"``, an unseen level is no error in a row that has a missing value."""
    if (variables := read_short_variables(X, schema.inputs)) is not None:
        with suppress(LevelError):  # the dtype decides whether the level is invalid
            return create_design(schema, variables, encoding, None, rewrite)
    variables = read_variables(FormulaFrame(X), schema.inputs)
    try:
        return create_design(schema, variables, encoding, None, rewrite)
    except LevelError:
        if missing != "drop":
            raise
    rows, _, values = variables.create_missing_design()[0].find_non_finite()
    complete = np.delete(np.arange(variables.n_rows), rows[np.isnan(values)])
    create_design(schema, variables, encoding, complete)
    return create_design(
        schema, variables, replace(encoding, validates_levels=False), None, rewrite
    )


def read_formula_offset(schema: Schema, X: Any, rewrite: Rewrite | None = None) -> Array | None:
    """The sum of the ``offset()`` terms, if there are any. It is NaN where an input is missing."""
    if schema.formula is None or not schema.formula.offsets:
        return None
    offsets = evaluate_offsets(schema.formula, FormulaFrame(X), rewrite)
    for offset, values in offsets.items():
        check_domain(offset, values)
    return reduce(add, offsets.values())


def update_level_fractions(schema: FormulaSchema, data: TrainingRows) -> FormulaSchema:
    """The schema with the levels' fractions of one batch, which ``merge`` then averages."""
    features = []
    for factor, feature in schema.feature_by_factor.items():
        if (labels := data.variables.labels.get(get_label_source(factor))) is not None:
            weights = LevelWeights.from_labels(labels, data.rows, data.weights).weights
            total = sum(weights.values()) or 1
            fractions = tuple(weights.get(level, 0.0) / total for level in feature.levels)
            feature = replace(feature, fractions=fractions)
        features.append(feature)
    return replace(schema, features=tuple(features)) if features else schema


def relearn_transforms(data: Dataset, train_rows: Array) -> Dataset:
    """The same rows and columns, with knots, polynomials and scales learned from ``train_rows``."""
    schema, variables = data.schema, data.variables
    if not (isinstance(schema, FormulaSchema) and schema.parameters):
        return data
    assert variables is not None
    rows = train_rows if data.row_numbers is None else data.row_numbers[train_rows]
    weights = None if data.weights is None else data.weights[train_rows]
    training = TrainingRows(schema.formula, variables, rows, weights, schema)
    run_pass = partial(summarize_rows, training)
    state = LearningState(has_levels=True)
    schema = replace(schema, parameters=learn_parameters(run_pass, state, run_pass(state)))
    design = create_design(schema, variables, Encoding(is_batch=True), data.row_numbers)
    return replace(data, X=design, schema=schema)
