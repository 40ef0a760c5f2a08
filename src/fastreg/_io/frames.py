"""pandas, Polars and Arrow frames as designs. Numeric columns are read in place."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import date, time, timedelta
from difflib import get_close_matches
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import get_pandas, get_polars, get_pyarrow

from fastreg._design.base import Design
from fastreg._design.composite import CompositeDesign
from fastreg._io.arrays import describe_first_text, read_matrix
from fastreg._io.categorical import CategoricalColumn, Encoding
from fastreg._io.labels import factorize_column
from fastreg._io.narrow_labels import factorize_narrowly
from fastreg._io.schema import CategoricalFeature, Schema
from fastreg._io.text_levels import is_blank
from fastreg._runtime.types import Array

Frame = nw.DataFrame[Any]
Series = nw.Series[Any]

_CATEGORICAL_DTYPES = (nw.String, nw.Categorical, nw.Enum)
_WIDE_INTEGER_DTYPES = (nw.Int128, nw.UInt128)  # NumPy has no such dtype
MAX_COPIED_ROWS = 10_000
_MAX_COPIED_VALUES = 150_000  # copying so few is faster than selecting columns in pandas
_UNNAMED = ""  # the label of a series without a name


def _wrap_native(values: Any) -> Any:
    """``values`` as a narwhals frame or series if possible, and otherwise unchanged."""
    pandas, arrow = get_pandas(), get_pyarrow()
    if pandas and isinstance(values, pandas.api.extensions.ExtensionArray | pandas.Index):
        values = pandas.Series(values, copy=False)
    elif arrow and isinstance(values, arrow.RecordBatch):
        values = arrow.table(values)
    elif arrow and isinstance(values, arrow.Array):
        values = arrow.chunked_array([values])
    return nw.from_native(values, allow_series=True, pass_through=True)


def wrap_frame(X: Any) -> Frame | None:
    frame = _wrap_native(X)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame. Collect it, or pass its batches to fit_batches.")
    return frame if isinstance(frame, nw.DataFrame) else None


def wrap_feature_frame(X: Any, schema: Schema | None) -> Frame | None:
    """``wrap_frame``, except that a series is a frame of one column."""
    series = _wrap_native(X)
    if not isinstance(series, nw.Series):
        return wrap_frame(series)
    if schema is not None and schema.n_features > 1:
        raise ValueError(
            f"X is a series, which is one column, but the model has {schema.n_features} columns. "
            "Pass one row as a frame, such as frame.iloc[[0]]."
        )
    if series.name is None or series.name == "":
        series = series.alias(schema.names[0] if schema and schema.names else _UNNAMED)
    return series.to_frame()


def describe_missing_column(label: str, columns: Iterable[Any]) -> str:
    """A message that names the column nearest to ``label``."""
    by_folded = {str(column).casefold(): column for column in columns}
    nearest = get_close_matches(label.casefold(), by_folded, n=1, cutoff=0)
    suggestion = f" The nearest name is {by_folded[nearest[0]]!r}." if nearest else ""
    return f"X has no column {label!r}.{suggestion}"


def replace_variable(X: Any, schema: Schema, name: str, values: Any) -> Any:
    """X with one of ``schema.variables`` set to a scalar or to an array. X is not changed."""
    index = schema.variables.index(name)
    if (frame := wrap_feature_frame(X, schema)) is None:
        matrix = read_matrix(X).copy_shifted(np.zeros(schema.n_features))
        matrix[:, index] = values
        return matrix
    labels = order_column_labels(frame.columns, schema)
    if frame.implementation.is_pandas():
        native = frame.to_native().copy(deep=False)
        native[labels[index]] = values
        return native
    if not np.ndim(values):
        return frame.with_columns(nw.lit(values).alias(labels[index])).to_native()
    column = nw.new_series(labels[index], values, backend=frame.implementation)
    return frame.with_columns(column).to_native()


def read_frame(
    frame: Frame, schema: Schema | None, weights: Array | None, encoding: Encoding
) -> tuple[Design, Schema]:
    """The schema's columns, found by name if it has names. Without a schema, it is inferred.

    Levels count only in rows whose weight is not zero.
    """
    labels = order_column_labels(frame.columns, schema)
    if weights is not None and len(weights) != len(frame):
        weights = None  # a single number, or a wrong length, which the caller reports
    known = {feature.column: feature for feature in schema.categoricals} if schema else {}
    parts: list[Design] = []
    categoricals: list[CategoricalFeature] = []
    if not known:
        parts += map(read_matrix, read_numeric_arrays(frame, labels))
    for position, label in enumerate([] if parts else labels):
        column = frame.get_column(label)
        name = f"Column {label!r}"
        if position not in known and (schema or not is_categorical_column(column, encoding)):
            parts.append(read_matrix(read_numeric_column(column, name)[:, None], name))
            continue
        encoded = factorize_narrowly(column.to_native(), name)
        categorical = CategoricalColumn(label, encoded, weights, encoding)
        if (feature := known.get(position)) is None:
            feature = categorical.create_feature(position, is_first=not categoricals)
        elif encoding.is_batch:
            fractions = categorical.compute_level_fractions()
            feature = replace(
                feature, fractions=tuple(fractions.get(x, 0.0) for x in feature.levels)
            )
        parts.append(categorical.create_design(feature))
        categoricals.append(feature)
    if schema is None:
        is_numbered = labels == list(range(len(labels)))
        names = None if is_numbered or labels == [_UNNAMED] else tuple(map(str, labels))
        schema = Schema(len(labels), names, has_integer_labels=is_numbered)
    design = CompositeDesign(parts) if len(parts) > 1 else parts[0]
    return design, replace(schema, categoricals=tuple(categoricals)) if categoricals else schema


def order_column_labels(labels: list[Any], schema: Schema | None) -> list[Any]:
    by_name = {str(label): label for label in labels}
    if len(by_name) < len(labels):
        raise ValueError("X has two columns whose labels are the same when written as text.")
    if schema is None:
        return labels
    if schema.names is None:
        is_matched = schema.has_integer_labels and set(labels) == set(range(len(labels)))
        return sorted(labels) if is_matched else labels
    if absent := [name for name in schema.variables if name not in by_name]:
        raise ValueError(f"X lacks columns that the model was fitted on: {absent}.")
    return [by_name[name] for name in schema.variables]


def read_numeric_arrays(frame: Frame, labels: list[Any]) -> list[Array]:
    """A frame of NumPy-compatible numbers as arrays, or [].

    A short one is copied into one matrix.

    Inspecting each column's type would cost more.
    """
    if frame.implementation.is_pandas():
        return read_pandas_arrays(frame.to_native(), frame.columns, labels)
    if frame.implementation.is_polars():
        return read_polars_arrays(frame.to_native(), labels)
    selected = frame if labels == frame.columns else frame[labels]
    return (
        _convert_float_columns(selected) if set(selected.schema.values()) == {nw.Float64()} else []
    )


def read_polars_arrays(native: Any, labels: list[Any]) -> list[Array]:
    """``read_numeric_arrays`` for a Polars frame."""
    selected = native if labels == native.columns else native[labels]
    is_float = {*map(type, selected.dtypes)} == {get_polars().Float64}
    return _convert_float_columns(selected) if is_float else []


def _convert_float_columns(frame: Any) -> list[Array]:
    if len(frame) <= MAX_COPIED_ROWS:
        return [frame.to_numpy()]
    return [column.to_numpy()[:, None] for column in frame.iter_columns()]


def read_pandas_arrays(native: Any, columns: list[Any], labels: list[Any]) -> list[Array]:
    """``read_numeric_arrays`` for a pandas frame, whose labels are ``columns``."""
    is_short = len(native) <= MAX_COPIED_ROWS
    if labels != columns:
        index_by_label = {label: index for index, label in enumerate(columns)}
        indices = [index_by_label[label] for label in labels]
        is_small = len(native) * len(columns) <= _MAX_COPIED_VALUES
        if is_small and set(native.dtypes) == {np.dtype(np.float64)}:
            return [native.to_numpy().T[indices].T]
        native = _select_pandas_columns(native, indices, is_short)
    dtypes = set(native.dtypes)
    if not (dtypes and all(map(_is_numpy_numeric, dtypes))):
        return []
    if len(dtypes) > 1:
        if is_short and all(d.kind != "f" or d == np.float64 for d in dtypes):
            return [native.to_numpy(np.float64)]
    # pandas gives a view of columns that it holds as one matrix, and otherwise a copy.
    elif is_short or np.may_share_memory(native.iloc[:1].values, native.iloc[:, 0].values):
        return [native.to_numpy()]
    return [column.to_numpy()[:, None] for _, column in native.items()]


def _is_numpy_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def read_native_numbers(values: Any) -> Array | None:
    """The array of a pandas or Polars series that needs no conversion; otherwise None."""
    if (pandas := get_pandas()) and type(values) is pandas.Series:
        return values.to_numpy() if _is_numpy_numeric(values.dtype) else None
    if (polars := get_polars()) and type(values) is polars.Series:
        return values.to_numpy() if values.dtype.is_float() else None
    return None


def _select_pandas_columns(native: Any, indices: list[int], is_short: bool) -> Any:
    """Only a short frame is copied. Selecting by position is several times faster than by label."""
    if indices == list(range(indices[0], indices[-1] + 1)):
        return native.iloc[:, indices[0] : indices[-1] + 1]
    if is_short:
        return native.take(indices, axis=1)
    return get_pandas().concat([native.iloc[:, index] for index in indices], axis=1)


def read_series(values: Any, name: str) -> Any:
    """A numeric series or frame as an array with NaN for its nulls; other values unchanged."""
    if type(values) is np.ndarray:
        return values
    if (array := read_native_numbers(values)) is not None:
        return array
    wrapped = _wrap_native(values)
    if isinstance(wrapped, nw.DataFrame):
        columns = map(wrapped.get_column, wrapped.columns)
        return np.column_stack([read_numeric_column(x, f"{name}[{x.name!r}]") for x in columns])
    return read_numeric_column(wrapped, name) if isinstance(wrapped, nw.Series) else values


def _infer_dtype(column: Series) -> Any:
    """``column.dtype``, corrected for the pandas columns that narwhals misjudges."""
    dtype = column.dtype
    if dtype not in (nw.String, nw.Unknown) or not column.implementation.is_pandas():
        return dtype
    native = column.to_native()
    if native.dtype == object and len(native) and not isinstance(native.iat[0], str):
        return column.drop_nulls().dtype  # narwhals reads leading nulls as text
    arrow_type = str(getattr(native.dtype, "pyarrow_dtype", None))
    return nw.Categorical if arrow_type.startswith(("string_view", "dictionary")) else dtype


def _is_all_missing(column: Series) -> bool:
    """Whether it has only nulls and blank text, so that its dtype may be a library's guess."""
    if column.null_count() == len(column):
        return len(column) > 0
    return all(map(is_blank, factorize_column(column.to_native(), "").drop_unused_levels().levels))


def is_categorical_column(column: Series, encoding: Encoding) -> bool:
    dtype = _infer_dtype(column)
    if encoding.is_batch and dtype == nw.String:
        return not _is_all_missing(column)  # a later batch determines the type
    return dtype in _CATEGORICAL_DTYPES


def is_boolean_column(column: Series) -> bool:
    """pandas stores booleans with missing values as objects."""
    if column.implementation.is_pandas() and (native := column.to_native()).dtype == object:
        return bool(get_pandas().api.types.infer_dtype(native) == "boolean")
    return column.dtype == nw.Boolean


def read_numeric_column(column: Series, name: str) -> Array:
    dtype = _infer_dtype(column)
    is_opaque = dtype in (nw.Object, nw.Unknown)
    if dtype.is_temporal() or (is_opaque and any(map(_is_temporal, column.drop_nulls().head(1)))):
        raise ValueError(
            f"{name} holds dates, times or durations. Convert it to a number, such as days since "
            "a fixed date, or drop it."
        )
    if dtype in _CATEGORICAL_DTYPES:
        if not len(column) or _is_all_missing(column):
            return np.full(len(column), np.nan)
        cell = describe_first_text(factorize_column(column.to_native(), name))
        raise ValueError(f"{name} holds text or categories, where numbers are expected: {cell}.")
    if dtype.is_nested():
        raise ValueError(f"{name} has type {dtype}. Give each number a column of its own.")
    if dtype.is_float() and (values := column.to_numpy()).dtype.kind == "f":
        return values
    if dtype.is_integer() and column.implementation.is_pyarrow():
        return column.to_numpy()  # Arrow's own cast refuses to round integers past 2⁵³
    is_integral = dtype.is_integer() or dtype == nw.Boolean
    if is_integral and dtype not in _WIDE_INTEGER_DTYPES and not column.null_count():
        return column.to_numpy()
    if dtype.is_numeric() or dtype == nw.Boolean:
        return column.cast(nw.Float64).to_numpy()
    return np.where(column.is_null().to_numpy(), np.nan, column.to_numpy())


def _is_temporal(value: Any) -> bool:
    if (pandas := get_pandas()) and isinstance(value, pandas.Period):
        return True
    return isinstance(value, date | time | timedelta | np.datetime64 | np.timedelta64)
