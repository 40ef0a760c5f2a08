"""The encoding of Arrow columns, including string views and dictionaries that hold a null."""

from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas, get_pyarrow
lazy import pyarrow.compute as arrow_compute

from fastreg._io.integer_labels import encode_keys
from fastreg._kernels.strings import compute_keys, renumber_codes
from fastreg._runtime.threads import parallel_map
from fastreg._runtime.types import Array

_BLOCK_ROWS = 65_536


def encode_arrow_column(column: Any) -> tuple[Array, Any]:
    """Codes with -1 for null, and the distinct values in declared order or order of appearance."""
    arrow = get_pyarrow()
    if arrow.types.is_dictionary(column.type):
        # unify_dictionaries rejects dictionaries that hold a null, so they are merged here.
        dictionaries = [chunk.dictionary for chunk in column.chunks]
        merged, entries = encode_arrow_column(
            arrow.chunked_array(dictionaries, column.type.value_type)
        )
        codes, start = [merged[:0]], 0
        for chunk in column.chunks:
            mapping = np.append(merged[start : start + len(chunk.dictionary)], -1)
            codes.append(mapping[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
            start += len(chunk.dictionary)
        return np.concatenate(codes), entries
    if column.null_count == len(column):
        return np.full(len(column), -1), arrow.array([], "large_string")
    encoded = _normalize_column(column).dictionary_encode().combine_chunks()
    return encoded.indices.cast("int64").fill_null(-1).to_numpy(), encoded.dictionary


def factorize_arrow_strings(column: Any) -> tuple[Array, Array] | None:
    """The codes and sorted distinct values of text without nulls. None if two hashes collide."""
    keys, start, has_hashes = np.empty(len(column), np.uint64), 0, False
    offset_dtype = np.int32 if column.type == "string" else np.int64
    for chunk in filter(len, column.chunks):
        _, offsets, data = chunk.buffers()
        has_hashes |= compute_keys(
            np.frombuffer(offsets, offset_dtype, chunk.offset + len(chunk) + 1)[chunk.offset :],
            np.frombuffer(data or b"\0", np.uint8),
            keys[start : (start := start + len(chunk))],
        )
    codes, distinct = encode_keys(keys.view(np.int64))
    del keys
    rows, blocks = np.empty(len(distinct), np.intp), range(0, len(codes), _BLOCK_ROWS)
    for start in blocks:
        block = codes[start : start + _BLOCK_ROWS]
        rows[block] = np.arange(start, start + len(block))
    entries = column.take(rows).combine_chunks()

    def matches_entries(start: int) -> bool:
        expected = entries.take(codes[start : start + _BLOCK_ROWS])
        return bool(column.slice(start, _BLOCK_ROWS).combine_chunks().equals(expected))

    if has_hashes and not all(parallel_map(matches_entries, blocks)):
        return None
    order = arrow_compute.sort_indices(entries).to_numpy()  # UTF-8 sorts as code points do
    ranks = np.empty(len(order), np.intp)
    ranks[order] = np.arange(len(order))
    renumber_codes(codes, np.append(-1, ranks))
    return codes, entries.take(order).to_numpy(zero_copy_only=False)


def normalize_arrow_columns(values: Any) -> Any:
    """The same Arrow or pandas data, in types that support ``take`` and ``to_pandas``."""
    if (arrow := get_pyarrow()) is None:
        return values
    if isinstance(values, arrow.Array | arrow.ChunkedArray):
        return _normalize_column(arrow.chunked_array(values))
    if isinstance(values, arrow.Table | arrow.RecordBatch):
        columns = list(map(normalize_arrow_columns, values.columns))
        return arrow.table(columns, values.column_names, metadata=values.schema.metadata)
    if (pandas := get_pandas()) is None:
        return values
    if isinstance(values, pandas.DataFrame):
        values = values.copy(deep=False)
        for position, dtype in enumerate(values.dtypes):
            if isinstance(dtype, pandas.ArrowDtype):
                values.isetitem(position, normalize_arrow_columns(values.iloc[:, position].array))
    elif isinstance(getattr(values, "dtype", None), pandas.ArrowDtype):
        is_series = isinstance(values, pandas.Series)
        column = _normalize_column(pandas.array(values, copy=False).__arrow_array__())
        array = pandas.arrays.ArrowExtensionArray(column)
        return pandas.Series(array, values.index, name=values.name) if is_series else array
    return values


def _normalize_column(column: Any) -> Any:
    arrow = get_pyarrow()
    if column.type == "string_view":
        return column.cast("large_string")
    if not arrow.types.is_dictionary(column.type):
        return column
    codes, entries = encode_arrow_column(column)
    indices = arrow.array(codes, "int32", mask=codes < 0)
    dictionary = arrow.DictionaryArray.from_arrays(indices, entries, ordered=column.type.ordered)
    return arrow.chunked_array(dictionary)
