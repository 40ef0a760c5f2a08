"""What a formula must learn again in each fold: knots, scales, and levels in interactions.

A shortcut that shares one design between the folds equals refitting only if there is none of these.
A level that a main effect lacks in a fold needs no new design: see ``average_absent_levels``.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastreg._io.categorical import Encoding
from fastreg._io.dataset import Dataset
from fastreg._io.formula.expressions import Expression
from fastreg._io.formula.inputs import get_label_source
from fastreg._io.formula.learning import TrainingRows
from fastreg._io.formula.reading import create_design, relearn_transforms, update_level_fractions
from fastreg._io.formula.schema import FormulaSchema, get_label
from fastreg._io.schema import Schema
from fastreg._model_selection.folds import Folds
from fastreg._model_selection.splits import Split
from fastreg._runtime.types import Array


def has_learned_design(schema: Schema, is_affine_invariant: bool = False) -> bool:
    """Whether the fit depends on which rows the transforms learn from.

    ``is_affine_invariant`` is for unconstrained, unpenalized fits with an intercept.
    """
    if not isinstance(schema, FormulaSchema) or schema.learning is None:
        return False
    return not (is_affine_invariant and schema.learning == "affine")


def shares_design(data: Dataset, folds: Folds, is_affine_invariant: bool = False) -> bool:
    """Whether fitting each fold on the design of all the rows equals refitting."""
    if has_learned_design(data.schema, is_affine_invariant):
        return False
    for codes in _iter_interacting_codes(data):
        if folds.labels is not None:
            if _find_single_fold_rows(codes, folds.labels).any():
                return False
        elif any(not np.isin(codes[test], codes[train]).all() for train, test in folds):
            return False
    return True


def find_singleton_rows(data: Dataset) -> Array:
    """The rows that alone have some level of a factor in an interaction."""
    masks = [np.bincount(codes)[codes] == 1 for codes in _iter_interacting_codes(data)]
    return np.flatnonzero(np.any(masks, axis=0))


def relearn_fold(data: Dataset, train: Array) -> Dataset:
    """The same rows and columns, as a model fitted to the rows ``train`` would encode them."""
    data = relearn_transforms(data, train)
    if not _get_interacting_factors(data.schema):
        return data
    schema = _compute_level_fractions(data, train)
    assert data.variables is not None
    encoding = Encoding(validates_levels=False)
    design = create_design(schema, data.variables, encoding, data.row_numbers)
    return replace(data, X=design, schema=schema)


def split_dataset(data: Dataset, split: Split) -> tuple[Dataset, Dataset]:
    """A fold's training rows and held-out rows."""
    train, test = split
    data = relearn_fold(data, train)
    return data.take(train), data.take(test)


def get_fold_schemas(data: Dataset, labels: Array, fold_count: int) -> list[Schema]:
    """For each fold of a batch, a schema that ``check_fold_levels`` can test after merging."""
    if not _get_interacting_factors(data.schema):
        return [data.schema] * fold_count
    return [_compute_level_fractions(data, np.flatnonzero(labels == k)) for k in range(fold_count)]


def check_fold_levels(schemas: list[Schema]) -> None:
    """Raise ValueError if merged fold moments cannot give the errors that refitting would."""
    for factor in _get_interacting_factors(schemas[0]):
        features = [schema.feature_by_factor[factor] for schema in schemas]  # type: ignore[attr-defined]
        fold_counts = np.count_nonzero([feature.fractions for feature in features], axis=0)
        for index in np.flatnonzero(fold_counts == 1):
            raise ValueError(
                f"The level {features[0].levels[index]!r} of {get_label(factor)!r} occurs in only "
                "one fold, so cross-validation over batches or Dask cannot estimate its "
                "interactions in formula. Merge rare levels, or pass the rows to fit in memory."
            )


def _get_interacting_factors(schema: Schema) -> list[Expression]:
    """The categorical factors that occur in an interaction."""
    layouts = schema.layouts if isinstance(schema, FormulaSchema) else ()
    return list(dict.fromkeys(x for term in layouts if term.factors[1:] for x in term.features))


def _iter_interacting_codes(data: Dataset) -> Iterator[Array]:
    for factor in _get_interacting_factors(data.schema):
        assert data.variables is not None
        codes = data.variables.labels[get_label_source(factor)].codes
        # A missing label, which the fit reports, has the code -1.
        yield (codes if data.row_numbers is None else codes[data.row_numbers]).astype(np.intp) + 1


def _find_single_fold_rows(codes: Array, fold_labels: Array) -> Array:
    """A mask of the rows whose level occurs in no other fold."""
    last_fold = np.empty(codes.max() + 1, np.intp)
    last_fold[codes] = fold_labels
    is_shared = np.zeros(len(last_fold), bool)
    is_shared[codes[fold_labels != last_fold[codes]]] = True
    return ~is_shared[codes]


def _compute_level_fractions(data: Dataset, rows: Array) -> FormulaSchema:
    schema, variables = data.schema, data.variables
    assert isinstance(schema, FormulaSchema)
    assert variables is not None
    input_rows = rows if data.row_numbers is None else data.row_numbers[rows]
    weights = None if data.weights is None else data.weights[rows]
    training = TrainingRows(schema.formula, variables, input_rows, weights, schema)
    return update_level_fractions(schema, training)
