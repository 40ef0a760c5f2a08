"""The inputs that all candidates share, from column names and from the candidates' formulas."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.model_selection import ParameterGrid

from fastreg._io.column_arguments import get_column_labels, resolve_columns
from fastreg._io.formula.parser import Formula, parse_formula
from fastreg._io.formula.variables import read_response
from fastreg._io.reader import read_row_values
from fastreg._io.response import check_target
from fastreg._model_selection.protocol import is_native
from fastreg._model_selection.refits import Inputs, is_frozen, is_search


def resolve_inputs(candidates: list[Any], inputs: Inputs) -> Inputs:
    """Replace each column name by its column, and a y of None by the formulas' response."""
    model, is_frame = candidates[0], get_column_labels(inputs.X) is not None
    by_candidate = [list(_iter_formulas(x)) for x in candidates] if is_frame else [[]]
    formulas = {formula.text: formula for found in by_candidate for formula in found}.values()
    predictors = {*formula.required_columns for formula in formulas}
    if is_frozen(model):
        predictors.update(getattr(model, "feature_names_in_", ()))
    _, *arguments = vars(inputs).items()
    X, columns = resolve_columns(inputs.X, dict(arguments), predictors, not is_classifier(model))
    by_response = {formula.responses: formula for formula in formulas if formula.responses}
    if len(by_response) > 1:
        first, second, *_ = by_response.values()
        raise ValueError(
            f"The formulas {first.text!r} and {second.text!r} have different responses, so their "
            "errors cannot be compared. Search each response by itself."
        )
    for formula in by_response.values():
        if columns["y"] is not None:
            check_target(formula, X, columns["y"])
        elif all(any(x.responses for x in found) for found in by_candidate):
            columns["y"] = read_response(formula, X)
    return Inputs(X, **columns)


def _iter_formulas(model: Any) -> Iterator[Formula]:
    """Those of a model, of its steps, and of the candidates of any search among them."""
    for part in (model, *model.get_params().values()):
        if is_native(part) and isinstance(part.formula, str):
            yield parse_formula(part.formula)
        elif is_search(part):
            for params in ParameterGrid(part.grid):
                yield from _iter_formulas(clone(part.estimator).set_params(**params))


def keep_common_rows(candidates: list[Any], inputs: Inputs) -> Inputs:
    """Give zero weight to the rows that any candidate's formula drops for a missing value."""
    by_formula = {x.formula: x for x in candidates if is_native(x)}
    if len(by_formula) < 2 or all(model.missing != "drop" for model in by_formula.values()):
        return inputs
    counts = np.zeros(len(inputs.X), np.intp)
    for model in by_formula.values():
        data = model._read_training_data(inputs.X, inputs.y, inputs.sample_weight)
        counts[slice(None) if data.row_numbers is None else data.row_numbers] += 1
    if not (is_common := counts == len(by_formula)).any():
        raise ValueError("No row is complete for every formula. Fill in the missing values.")
    weights = 1.0 if inputs.sample_weight is None else inputs.sample_weight
    weights = read_row_values(weights, "sample_weight", len(counts))
    return replace(inputs, sample_weight=np.where(is_common, weights, 0.0))
