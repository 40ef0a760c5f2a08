"""The user's arguments as a validated Dataset."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.precision import mark_exact_columns
from fastreg._io.alignment import check_row_alignment
from fastreg._io.arrays import read_matrix, read_numbers
from fastreg._io.categorical import Encoding
from fastreg._io.dask_guard import check_not_dask
from fastreg._io.dataset import Dataset
from fastreg._io.formula.learning import (
    FormulaSummary,
    LearningState,
    TrainingRows,
    learn_schema,
    summarize_rows,
)
from fastreg._io.formula.parser import get_absorbed_key, parse_formula
from fastreg._io.formula.reading import create_design, read_formula_design, update_level_fractions
from fastreg._io.formula.schema import FormulaSchema
from fastreg._io.formula.variables import (
    FormulaFrame,
    check_domain,
    evaluate_offsets,
    find_logical_factors,
    read_response,
    read_variables,
)
from fastreg._io.frames import Frame, read_frame, read_series, wrap_feature_frame, wrap_frame
from fastreg._io.labels import Labels, encode_labels, is_same_column
from fastreg._io.missing import check_dropped_rows, filter_rows
from fastreg._io.schema import Schema
from fastreg._io.short_frames import read_short_design
from fastreg._io.text_levels import LevelError
from fastreg._runtime.types import Array

_get_array_schema = lru_cache(Schema)  # constructing a frozen dataclass takes a microsecond


@dataclass
class Reader:
    """How one estimator reads its input."""

    owner: str
    """The name of the caller, for error messages."""
    missing: str = "raise"
    encoding: Encoding = field(default_factory=Encoding)
    formula: str | None = None
    missing_targets: str = "any"
    """With ``missing="drop"``, a row is dropped if "any" or "all" of its targets are missing, or
    "never" for that reason. The other missing targets stay in y as NaN."""

    def read_features(
        self, X: Any, schema: Schema | None = None, weights: Array | None = None
    ) -> tuple[Design, Schema]:
        """X as a design with the columns of ``schema``, which is inferred from X if None."""
        if isinstance(schema, FormulaSchema):
            check_not_dask(self.owner, X=X)
            return read_formula_design(schema, X, self.encoding, missing=self.missing), schema
        if type(X) is not np.ndarray and not sparse.issparse(X):
            check_not_dask(self.owner, X=X)
            if schema and (short := read_short_design(X, schema, self.encoding)) is not None:
                return short, schema
            if (frame := wrap_feature_frame(X, schema)) is not None:
                if schema is None or schema.names is None:
                    self._check_width(frame.shape, schema or Schema(frame.shape[1]))
                return self._read_frame(frame, schema, weights)
        if schema is not None and schema.categoricals:
            raise ValueError(
                f"{self.owner} was fitted on a frame with categorical columns, so X must be a "
                f"frame too, not {type(X).__name__}."
            )
        design = read_matrix(X)
        schema = schema or _get_array_schema(design.shape[1])
        self._check_width(design.shape, schema)
        return design, schema

    def _read_frame(
        self, frame: Frame, schema: Schema | None, weights: Array | None
    ) -> tuple[Design, Schema]:
        """An invalid or unseen level is no error in a row that a missing value leaves out."""
        try:
            return read_frame(frame, schema, weights, self.encoding)
        except LevelError:
            if self.missing != "drop":
                raise
        design, _ = read_frame(frame, schema, weights, self._disable_level_validation().encoding)
        level_weights = np.ones(len(frame))
        level_weights[design.find_non_finite()[0]] = 0
        if weights is not None and len(weights) == len(frame):
            level_weights *= weights
        return read_frame(frame, schema, level_weights, self.encoding)

    def _disable_level_validation(self) -> Reader:
        return replace(self, encoding=replace(self.encoding, validates_levels=False))

    def _check_width(self, shape: tuple[int, int], schema: Schema) -> None:
        if shape[1] != schema.n_features:
            raise ValueError(
                f"X has {shape[1]} features, but {self.owner} is expecting "
                f"{schema.n_features} features as input."
            )
        if not shape[1]:
            raise ValueError(
                f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required."
            )

    def read_dataset(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        schema: Schema | None = None,
        **extras: Any,
    ) -> Dataset:
        """The rows to use: none has zero weight, or a missing value if ``missing="drop"``.

        The result may be empty. The extra named ``offset`` holds numbers; the others hold labels.
        Every fit reads each of its batches or partitions here.
        """
        if self.formula is not None or isinstance(schema, FormulaSchema):
            return self._read_formula_dataset(X, y, sample_weight, schema, extras)
        extras, indexes = self._check_arguments(X, y, sample_weight, extras)
        weights = None if sample_weight is None else read_vector(sample_weight, "sample_weight")
        expected, has_level_error = schema, False
        try:
            design, schema = self.read_features(X, expected, weights)
        except LevelError:
            if self.missing != "drop":
                raise
            has_level_error = True  # perhaps only in rows that y or the extras exclude
            design, schema = self._disable_level_validation().read_features(X, expected, weights)
        n_rows = design.shape[0]
        if weights is not None and np.isscalar(sample_weight):
            weights = np.full(n_rows, weights[0])
        data = _create_dataset(design, y, weights, schema, expected is None, extras, indexes)
        data = filter_rows(data, self.missing, self.missing_targets)
        if schema.categoricals and data.n_rows and (data.n_dropped or has_level_error):
            kept = np.arange(n_rows) if data.row_numbers is None else data.row_numbers
            level_weights = np.zeros(n_rows)  # the levels of dropped rows are not learned
            level_weights[kept] = 1 if data.weights is None else data.weights
            design, kept_schema = self.read_features(X, expected, level_weights)
            schema = replace(data.schema, categoricals=kept_schema.categoricals)
            data = replace(data, X=design.take(kept), schema=schema)
        if data.n_rows:
            mark_exact_columns(data.X)
        return data

    def _check_arguments(
        self, X: Any, y: Any, sample_weight: Any, extras: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The extras that were given, and the arguments' distinct pandas indexes."""
        extras = extras and {name: values for name, values in extras.items() if values is not None}
        if not extras and sample_weight is None and type(X) is type(y) is np.ndarray:
            return extras, {}
        check_not_dask(self.owner, X=X, y=y, sample_weight=sample_weight, **extras)
        return extras, check_row_alignment(X=X, y=y, sample_weight=sample_weight, **extras)

    def learn_schema(self, map_reduce: Callable[[Callable[..., Any]], Any]) -> FormulaSchema:
        """The formula's schema for a stream, from one pass or more.

        ``map_reduce(function)`` adds ``function(X, y, sample_weight, **extras)`` over the batches.
        """

        def run_pass(state: LearningState) -> FormulaSummary:
            if (summary := map_reduce(partial(self._summarize_batch, state))) is None:
                raise ValueError("There are no rows to fit.")
            return summary

        return learn_schema(run_pass, self.encoding, is_complete=True)

    def _summarize_batch(
        self, state: LearningState, X: Any, y: Any, sample_weight: Any = None, **extras: Any
    ) -> FormulaSummary:
        return summarize_rows(self._read_variables(X, y, sample_weight, None, extras)[1], state)

    def _read_formula_dataset(
        self, X: Any, y: Any, sample_weight: Any, schema: Any, extras: dict[str, Any]
    ) -> Dataset:
        if schema is not None and not isinstance(schema, FormulaSchema):
            raise ValueError("formula was set after the first rows were fitted. Start a new model.")
        data, training = self._read_variables(X, y, sample_weight, schema, extras)
        if schema is None:
            is_complete = not self.encoding.is_batch
            schema = learn_schema(partial(summarize_rows, training), self.encoding, is_complete)
            if not training.logicals.isdisjoint(schema.feature_by_factor):
                training.variables = read_variables(FormulaFrame(X), schema.inputs, self.encoding)
        elif self.encoding.is_batch:
            schema = update_level_fractions(schema, training)
        design = create_design(schema, training.variables, self.encoding, data.row_numbers)
        if data.n_rows and design.shape[1]:
            mark_exact_columns(design)
        return replace(data, X=design, schema=schema, variables=training.variables)

    def _read_variables(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        schema: FormulaSchema | None,
        extras: dict[str, Any],
    ) -> tuple[Dataset, TrainingRows]:
        """Select the rows by the formula's variables, before anything is learned from them."""
        extras, indexes = self._check_arguments(X, y, sample_weight, extras)
        source = FormulaFrame(X)
        if schema is None:
            formula = parse_formula(self.formula or "")
            formula = formula.expand_dot(source.labels) if formula.has_dot else formula
            source.require_columns(formula.required_columns)
            variables = read_variables(source, formula.inputs, self.encoding)
        else:
            formula = schema.formula
            variables = read_variables(source, schema.inputs)
        n_rows, offsets = variables.n_rows, evaluate_offsets(formula, source)
        if y is None and formula.responses:
            y = read_response(formula, source)
        if offsets:
            total = read_row_values(extras.get("offset", 0), "offset", n_rows)
            # An invalid term is reported by name below, if its row is kept.
            extras["offset"] = total + sum(np.where(np.isinf(x), 0, x) for x in offsets.values())
        for name in formula.absorbed_variables:
            extras[get_absorbed_key(name)] = source.get_native_column(name)
        weights = None
        if sample_weight is not None:
            weights = read_row_values(sample_weight, "sample_weight", n_rows)
            weights = np.full(n_rows, weights[0]) if np.isscalar(sample_weight) else weights
        design, names = variables.create_missing_design(self.missing == "drop")
        columns = Schema(len(names), names, target_names=schema.target_names if schema else None)
        data = _create_dataset(design, y, weights, columns, schema is None, extras, indexes)
        data = filter_rows(data, self.missing, self.missing_targets)
        for response, values in zip(formula.responses, data.y.T, strict=False):
            if response.operator != "variable":
                check_domain(response, values, data.row_numbers)
        for offset, values in offsets.items():
            kept = values if data.row_numbers is None else values[data.row_numbers]
            check_domain(offset, kept, data.row_numbers)
        training = TrainingRows(formula, variables, data.row_numbers, data.weights, data.schema)
        if schema is None:
            has_intercept = formula.has_intercept and self.encoding.reference_levels != "later"
            training.logicals = find_logical_factors(source, variables, formula, has_intercept)
        return data, training


def _create_dataset(
    design: Design,
    y: Any,
    weights: Array | None,
    schema: Schema,
    learns_targets: bool,
    extras: dict[str, Any],
    indexes: dict[str, Any],
) -> Dataset:
    """All rows, before any is dropped."""
    n_rows = design.shape[0]
    targets = np.empty((n_rows, 0)) if y is None else _read_targets(y)
    if targets.ndim == 1:
        targets = targets[:, None]
        if learns_targets and (name := getattr(y, "name", None)) and isinstance(name, str):
            schema = replace(schema, response_name=name)
    elif learns_targets:
        schema = replace(schema, flat_target=False, target_names=_get_column_names(y))
    elif (names := _get_column_names(y)) and sorted(names) == sorted(schema.target_names or ()):
        targets = targets[:, [names.index(name) for name in schema.target_names or ()]]
    labels: dict[str, Labels] = {}
    columns = {}
    for name, values in extras.items():
        if name == "offset":
            vector = read_vector(values, name)
            columns[name] = np.full(n_rows, vector[0]) if np.isscalar(values) else vector
        else:
            # Clusters are often an absorbed column too, which is then encoded once.
            same = next((key for key in labels if is_same_column(extras[key], values)), None)
            labels[name] = labels[same] if same else encode_labels(values, name, validate=False)
            columns[name] = labels[name].codes
    for name, values in (("y", targets), ("sample_weight", weights), *columns.items()):
        if values is not None and len(values) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but {name} has {len(values)}.")
    return Dataset(design, targets, weights, schema, columns, labels, indexes)


def require_rows(data: Dataset) -> Dataset:
    if data.n_dropped:
        check_dropped_rows(data.n_rows, data.n_dropped, data.missing_counts)
    if data.n_rows:
        return data
    if data.row_numbers is not None:
        raise ValueError("Every sample_weight is zero, so no row is left to fit.")
    raise ValueError(f"X has 0 sample(s) (shape={data.X.shape}) while a minimum of 1 is required.")


def read_vector(values: Any, name: str) -> Array:
    """One contiguous float64 number per row."""
    array, _ = read_numbers(read_series(values, name), name)
    if array.ndim > 1:
        raise ValueError(f"{name} must have one dimension, but has shape {array.shape}.")
    return np.ascontiguousarray(array, dtype=np.float64)


def read_row_values(values: Any, name: str, n_rows: int) -> Array:
    """``read_vector`` of ``n_rows`` numbers, or of a scalar, which the caller broadcasts."""
    vector = read_vector(values, name)
    if len(vector) != n_rows and not np.isscalar(values):
        raise ValueError(f"X has {n_rows} rows, but {name} has {len(vector)}.")
    return vector


def _get_column_names(y: Any) -> tuple[str, ...] | None:
    frame = None if y is None or type(y) is np.ndarray else wrap_frame(y)
    return None if frame is None else tuple(map(str, frame.columns))


def _read_targets(y: Any) -> Array:
    array, _ = read_numbers(read_series(y, "y"), "y")
    if array.ndim not in (1, 2) or array.shape[1:] == (0,):
        raise ValueError(
            f"y must be a vector or have a column per target, not shape {array.shape}."
        )
    return array.astype(np.float64, copy=False)
