"""Label columns with codes of one or two bytes, so that a large frame's design stays small."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas, get_polars, get_pyarrow

from fastreg._io.labels import Labels, factorize_column
from fastreg._kernels.strings import StringEncoder, renumber_codes
from fastreg._runtime.threads import parallel_map, partition_range
from fastreg._runtime.types import Array

_SAMPLE_SIZE = 20_000
_HASH_WORK = 200  # for each row


def factorize_narrowly(values: Any, name: str) -> Labels:
    """``factorize_column``, with codes of any signed integer type."""
    pandas, polars, arrow = get_pandas(), get_polars(), get_pyarrow()
    if pandas and isinstance(values, pandas.Series):
        if isinstance(array := values.array, pandas.Categorical):
            return replace(
                factorize_column(array[:0], name), codes=np.ascontiguousarray(array.codes)
            )
        if isinstance(array, pandas.arrays.ArrowExtensionArray):
            values = array.__arrow_array__()
    elif (
        polars
        and isinstance(values, polars.Series)
        and values.dtype in (polars.String, polars.Categorical, polars.Enum)
    ):
        return _encode_polars_labels(values, name)
    is_arrow = arrow and isinstance(values, arrow.ChunkedArray)
    if is_arrow and values.type in (arrow.string(), arrow.large_string()):
        for dtype in (np.int8, np.int16):
            if (encoded := _encode_strings(values, np.empty(len(values), dtype))) is not None:
                return encoded
    labels = factorize_column(values, name)
    return replace(labels, codes=labels.codes.astype(_get_code_dtype(labels)))


def _get_code_dtype(labels: Labels) -> np.dtype[Any]:
    return np.min_scalar_type(-1 - len(labels.levels))


def _encode_polars_labels(values: Any, name: str) -> Labels:
    """Finding the levels costs as much as encoding the rows, so a sample's are tried first."""
    polars, candidates = get_polars(), [values]
    if values.dtype == polars.Enum:
        candidates = [values.clear()]
    elif len(values) > 2 * _SAMPLE_SIZE:
        sample = values.sample(_SAMPLE_SIZE, seed=0, with_replacement=True)
        if not sample.is_unique().any():  # a level that occurs once suggests that others are absent
            candidates.insert(0, sample)
    for candidate in candidates:
        labels = factorize_column(candidate.unique(), name)
        codes = np.empty(len(values), _get_code_dtype(labels))
        encode = partial(_encode_polars_rows, values, polars.Enum(labels.levels.tolist()), codes)
        if all(parallel_map(encode, partition_range(len(values), _HASH_WORK))):
            break
    return replace(labels, codes=codes)


def _encode_polars_rows(values: Any, enum: Any, codes: Array, rows: tuple[int, int]) -> bool:
    """Fill a range of ``codes``. False if ``enum`` lacks a level of those rows."""
    part = values[slice(*rows)]
    dtype = getattr(get_polars(), codes.dtype.name.capitalize())
    encoded = part.cast(enum, strict=False).to_physical().cast(dtype)
    codes[slice(*rows)] = encoded.fill_null(-1).to_numpy()
    return bool(encoded.null_count() == part.null_count())


def _encode_strings(column: Any, codes: Array) -> Labels | None:
    """None if there are more levels than ``codes`` can number."""
    encoder, start = StringEncoder(), 0
    offset_dtype = np.int32 if column.type == "string" else np.int64
    for chunk in filter(len, column.chunks):
        validity, offsets, data = chunk.buffers()
        fits = encoder.encode(
            np.frombuffer(offsets, offset_dtype, chunk.offset + len(chunk) + 1),
            np.frombuffer(data or b"\0", np.uint8),
            np.frombuffer(validity, np.uint8) if chunk.null_count else None,
            chunk.offset,
            codes[start : (start := start + len(chunk))],
        )
        if not fits:
            return None
    levels = np.array(encoder.get_levels(), object)
    order = np.argsort(levels)
    renumber_codes(codes, np.append(-1, np.argsort(order)))
    return Labels(codes, levels[order])
