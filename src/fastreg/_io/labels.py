"""Exact integer encoding of label columns: categories, classes, clusters, groups and folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas, get_polars, get_pyarrow

from fastreg._io.arrow import encode_arrow_column, factorize_arrow_strings
from fastreg._io.integer_labels import factorize_numbers, find_used_values, look_up_codes
from fastreg._io.text_levels import are_plain_and_distinct, find_blank_levels, validate_text_levels
from fastreg._runtime.types import Array

_MAX_COMPARED_LEVELS = 4
_MIN_KEYED_ROWS = 20_000
_SAMPLE_SIZE = 500


@dataclass(frozen=True)
class Labels:
    """A column of labels. Row i has the label ``levels[codes[i]]``."""

    codes: Array
    """Contiguous intp, with -1 for a missing label. It may be the user's own array."""
    levels: Array
    """Distinct labels in their declared order, else sorted. A declared one may have no row."""
    is_declared: bool = False
    """Whether the column has a categorical dtype."""
    declared_levels: Array | None = None
    """All levels of that dtype, once the unused ones are dropped. They order merged batches."""

    @property
    def missing(self) -> Array:
        return self.codes < 0

    @cached_property
    def has_plain_levels(self) -> bool:
        """A quick, sufficient test of valid text. Absorbed clusters are validated twice."""
        return are_plain_and_distinct(self.levels.tolist())

    def select_levels(self, indices: Array) -> Labels:
        """Keep ``levels[indices]``, in that order. Rows with any other level become missing."""
        if np.array_equal(indices, np.arange(len(self.levels))):
            return self
        new_codes = np.full(len(self.levels) + 1, -1, np.intp)
        new_codes[1:][indices] = np.arange(len(indices))
        codes = look_up_codes(self.codes, -1, new_codes)
        return replace(self, codes=codes, levels=self.levels[indices])

    def drop_unused_levels(self) -> Labels:
        is_used = find_used_values(self.codes, -1, len(self.levels) - 1)
        return self.select_levels(np.flatnonzero(is_used[1:]))


def encode_labels(values: Any, name: str, validate: bool = True) -> Labels:
    """Encode and validate a one-dimensional column. Every level of the result has a row.

    None, NaN, NaT, null, a masked value and blank text are missing. For one partition of a column,
    pass ``validate=False`` and call ``validate_labels`` on the merged result.
    """
    labels = factorize_column(values, name)
    if labels.is_declared:
        labels = replace(labels, declared_levels=labels.levels).drop_unused_levels()
    if labels.levels.dtype.kind == "f" and (is_infinite := np.isinf(labels.levels)).any():
        row = np.append(is_infinite, False)[labels.codes].argmax()
        raise ValueError(f"{name} contains infinity at row {row}.")
    if labels.levels.dtype.kind in "OUT" and (blank := find_blank_levels(labels.levels.tolist())):
        labels = labels.select_levels(np.delete(np.arange(len(labels.levels)), blank))
    return validate_labels(labels, name) if validate else labels


def is_same_column(first: Any, second: Any) -> bool:
    """Whether two pandas, Polars or Arrow columns have the same name, type and values."""
    if type(first) is not type(second) or not hasattr(first, "equals"):
        return False
    names = ("name", "dtype")
    return all(getattr(first, x, None) == getattr(second, x, None) for x in names) and bool(
        first.equals(second)
    )


def validate_labels(labels: Labels, name: str) -> Labels:
    """Return ``labels``, or raise LevelError for a placeholder or two spellings of one level."""
    if labels.levels.dtype.kind in "OUT" and not (labels.is_declared or labels.has_plain_levels):
        validate_text_levels(labels.levels.tolist(), name)
    return labels


def concatenate_labels(parts: Sequence[Labels], name: str) -> Labels:
    """The rows of all parts in order, with equal levels merged.

    The levels are sorted, unless all parts declare the same ones.
    """
    arrays = [part.levels for part in parts if part.levels.size] or [parts[0].levels]
    if len({array.dtype.kind for array in arrays}) > 1:  # promotion would round large integers
        arrays = [np.fromiter(to_python_values(array), object) for array in arrays]
    merged = factorize_column(np.concatenate(arrays), name)
    is_declared = any(part.is_declared for part in parts)
    mappings = np.split(merged.codes, np.cumsum([len(part.levels) for part in parts[:-1]], 0, int))
    codes = [np.append(new, -1)[part.codes] for new, part in zip(mappings, parts, strict=True)]
    labels, declared = (
        Labels(np.concatenate(codes), merged.levels, is_declared),
        parts[0].declared_levels,
    )
    if declared is None or not all(np.array_equal(x.declared_levels, declared) for x in parts):  # type: ignore[arg-type]
        return labels
    rank_by_level = {level: rank for rank, level in enumerate(to_python_values(declared))}
    order = np.argsort([rank_by_level[level] for level in to_python_values(labels.levels)])
    return replace(labels.select_levels(order), declared_levels=declared)


def to_python_values(levels: Array) -> list[Any]:
    """``levels.tolist()``, except that nanosecond times do not become integers."""
    if levels.dtype.kind in "mM" and np.datetime_data(levels.dtype)[0] == "ns":
        coarse = levels.astype(f"{levels.dtype.kind}8[us]")
        return coarse.tolist() if (coarse == levels).all() else list(levels)
    return levels.tolist()


def factorize_column(values: Any, name: str) -> Labels:
    """Encode without validation. Blank text and unused declared levels remain levels."""
    pandas, polars, arrow = get_pandas(), get_polars(), get_pyarrow()
    if pandas and isinstance(
        values, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)
    ):
        return _factorize_pandas(values, name)
    if polars and isinstance(values, polars.Series):
        return _factorize_polars(values, name)
    if arrow and isinstance(values, (arrow.Array, arrow.ChunkedArray)):
        return _factorize_arrow(arrow.chunked_array(values), name)
    if isinstance(values, list | tuple):
        # NumPy's type inference is exact only if it finds integers: it casts NaN to "nan".
        array = np.asarray(values, None if values and type(values[0]) is int else object)
        values = array if array.dtype.kind in "iuO" else np.asarray(values, object)
    return _factorize_array(np.asanyarray(values), name)


def _factorize_array(values: Array, name: str) -> Labels:
    if values.ndim != 1:
        raise ValueError(f"{name} must have one dimension, but has shape {values.shape}.")
    kind = values.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold labels.")
    if np.ma.is_masked(values):
        return _insert_missing(_factorize_array(values.compressed(), name), values.mask)  # type: ignore[attr-defined]
    values = np.asarray(values)
    if kind in "fmM" and (missing := np.isnan(values)).any():
        return _insert_missing(_factorize_array(values[~missing], name), missing)
    if kind == "b":  # any nonzero byte is true
        labels = Labels((values.view(np.uint8) != 0).astype(np.intp), np.array([False, True]))
        return labels.drop_unused_levels()
    if kind in "iufmM":
        return Labels(*factorize_numbers(values))
    if kind in "UO" and (few := _factorize_few_strings(values)):
        return few
    items = values.tolist()
    try:
        code_by_entry = {entry: code for code, entry in enumerate(dict.fromkeys(items))}
    except TypeError as error:
        raise TypeError(f"{name} must hold one hashable label per row: {error}") from None
    codes = np.fromiter(map(code_by_entry.__getitem__, items), np.intp, len(items))
    labels = _create_labels(codes, list(code_by_entry))
    return replace(labels, levels=labels.levels.astype(values.dtype)) if kind in "SU" else labels


def _factorize_few_strings(values: Array) -> Labels | None:
    """Encode text by one comparison per level, if a sample has every level and they are few."""
    sample = values[:: 1 + len(values) // _SAMPLE_SIZE].tolist()
    if set(map(type, sample)) != {str} or len(set(sample)) > _MAX_COMPARED_LEVELS:
        return None
    levels = np.array(sorted(set(sample)), values.dtype)
    codes = np.full(len(values), -1, np.int8)
    try:
        for code in range(len(levels)):  # a scalar would be cast, and lose trailing NULs
            codes += (values == levels[code : code + 1]) * np.int8(code + 1)
    except TypeError:  # pandas.NA has no truth value
        return None
    return Labels(codes.astype(np.intp), levels) if codes.min() >= 0 else None


def _factorize_pandas(values: Any, name: str) -> Labels:
    pandas, dtype = get_pandas(), values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _factorize_array(values.to_numpy(), name)
    array = values if isinstance(values, pandas.api.extensions.ExtensionArray) else None
    is_long_text = getattr(dtype, "storage", None) == "pyarrow" and len(values) >= _MIN_KEYED_ROWS
    if is_long_text or isinstance(dtype, pandas.ArrowDtype):
        return factorize_column((values.array if array is None else array).__arrow_array__(), name)
    if isinstance(dtype, pandas.CategoricalDtype):
        codes = (values.array if array is None else array).codes.astype(np.intp)
        return _create_labels(codes, dtype.categories.tolist(), is_declared=True)
    codes, entries = values.factorize()
    return _create_labels(codes, entries.tolist())


def _factorize_polars(values: Any, name: str) -> Labels:
    polars, dtype = get_polars(), values.dtype
    if dtype in (polars.String, polars.Categorical, polars.Enum):
        if dtype == polars.Enum:
            entries = dtype.categories.to_list()
        else:
            entries = sorted(values.unique().drop_nulls().to_list())
            values = values.cast(polars.Enum(entries))
        codes = values.to_physical().cast(polars.Int64).fill_null(-1).to_numpy()
        return Labels(codes, np.array(entries, object), dtype != polars.String)
    if dtype in (polars.Int128, polars.UInt128, polars.Object):  # NumPy has no such dtype
        return factorize_column(values.to_list(), name)
    labels = _factorize_array(values.drop_nulls().to_numpy(), name)
    return _insert_missing(labels, values.is_null().to_numpy())


def _factorize_arrow(values: Any, name: str) -> Labels:
    arrow = get_pyarrow()
    if arrow.types.is_primitive(values.type):
        labels = _factorize_array(values.drop_null().to_numpy(), name)
        return _insert_missing(labels, values.is_null().to_numpy())
    is_text = values.type in (arrow.string(), arrow.large_string())
    is_long_text = is_text and len(values) - values.null_count >= _MIN_KEYED_ROWS
    if is_long_text and (encoded := factorize_arrow_strings(values.drop_null())):
        return _insert_missing(Labels(*encoded), values.is_null().to_numpy())
    codes, entries = encode_arrow_column(values)
    return _create_labels(codes, entries.to_pylist(), arrow.types.is_dictionary(values.type))


def _insert_missing(labels: Labels, missing: Array) -> Labels:
    """Labels for all rows, from those of the rows that are not ``missing``."""
    if len(labels.codes) == len(missing):
        return labels
    codes = np.full(len(missing), -1)
    codes[~missing] = labels.codes
    return replace(labels, codes=codes)


def _create_labels(codes: Array, entries: list[Any], is_declared: bool = False) -> Labels:
    """Labels from codes into distinct Python objects, some of which may be missing values."""
    if set(map(type, entries)) <= {str, int}:
        order = list(range(len(entries)))
    else:
        entries = [
            x.item() if isinstance(x, np.generic) and x.dtype.kind in "biufU" else x
            for x in entries
        ]
        null = getattr(get_pandas(), "NA", None)
        order = [i for i, x in enumerate(entries) if x is not None and x is not null and x == x]
    if not is_declared:
        try:
            order.sort(key=entries.__getitem__)
        except TypeError:  # mixed types: numbers first, as pandas sorts them
            order.sort(key=lambda i: _get_sort_key(entries[i]))
    labels = Labels(codes, np.fromiter(entries, object, len(entries)), is_declared)
    labels = labels.select_levels(np.array(order, np.intp))
    return replace(labels, levels=_narrow_dtype(labels.levels))


def _get_sort_key(level: Any) -> tuple[bool, Any]:
    return (False, level) if isinstance(level, int | float | Decimal) else (True, str(level))


def _narrow_dtype(levels: Array) -> Array:
    """An object array in the NumPy dtype that holds its values exactly, if there is one."""
    items = levels.tolist()
    types = set(map(type, items))
    if types in ({bool}, {int}, {float}, {int, float}, {np.datetime64}, {np.timedelta64}):
        narrowed = np.array(items)
        if narrowed.dtype.kind in "mM" or narrowed.tolist() == items:
            return narrowed
    return levels
