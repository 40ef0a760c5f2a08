"""Factorization of numbers and times without sorting the rows."""

import numpy as np

from fastreg._kernels.labels import HashEncoder, find_range, map_values, mark_values
from fastreg._runtime.threads import READ_COST, iter_chunks, parallel_ranges
from fastreg._runtime.types import Array

_MAX_TABLE_RATIO = 4  # lookup table entries per row, past which integers are hashed instead
_MIN_HASHED_ROWS = 2_000
_SAMPLE_SIZE = 20_000  # leading rows, which have every value of most short ranges
_HASH_WORK = 40 * READ_COST


def find_used_values(values: Array, low: int, high: int) -> Array:
    """A mask of the integers from ``low`` to ``high`` that occur in ``values``."""
    is_used, values = np.zeros(high - low + 1, np.uint8), np.ascontiguousarray(values)
    if len(values) > _SAMPLE_SIZE > len(is_used):
        mark_values(values[:_SAMPLE_SIZE], low, is_used)
        if is_used.all():
            return is_used.view(bool)
    parallel_ranges(lambda a, b: mark_values(values[a:b], low, is_used), len(values), READ_COST)
    return is_used.view(bool)


def look_up_codes(values: Array, low: int, table: Array) -> Array:
    """``table[values - low]``."""
    out, values = np.empty(len(values), np.intp), np.ascontiguousarray(values)
    parallel_ranges(lambda a, b: map_values(values[a:b], low, table, out[a:b]), len(out), READ_COST)
    return out


def factorize_numbers(values: Array) -> tuple[Array, Array]:
    """Each row's code, and the sorted distinct values. None may be NaN.

    The codes may be ``values`` itself.
    """
    if (integers := _convert_to_integers(values)) is not None:
        bounds = parallel_ranges(lambda a, b: find_range(integers[a:b]), len(values), READ_COST)
        low, high = min(x for x, _ in bounds), max(x for _, x in bounds)
        if high - low < _MAX_TABLE_RATIO * len(values):
            is_used = find_used_values(integers, low, high)
            if not low and is_used.all():
                levels = np.arange(high + 1).astype(values.dtype, copy=False)
                return integers.astype(np.intp, copy=False), levels
            levels = (np.flatnonzero(is_used) + low).astype(values.dtype, copy=False)
            table = np.cumsum(is_used, dtype=np.intp)
            table -= 1
            return look_up_codes(integers, low, table), levels
    if len(values) < _MIN_HASHED_ROWS or values.itemsize > 8:
        levels, codes = np.unique(values, return_inverse=True)
        return codes, levels
    return _factorize_by_hashing(values)


def _convert_to_integers(values: Array) -> Array | None:
    """Contiguous signed integers that equal the values, if there are some."""
    if not values.size or values.dtype.kind not in "iuf":
        return None
    if values.dtype.kind == "i" and values.dtype.isnative:
        return np.require(values, requirements=["C", "A"])
    if not -(2**53) < values.min().item() <= values.max().item() < 2**53:
        return None
    integers = values.astype(np.int64, order="C")
    return None if values.dtype.kind == "f" and (integers != values).any() else integers


def encode_keys(keys: Array) -> tuple[Array, Array]:
    """Each int64 key's code, and the distinct keys in order of appearance."""
    encoder, codes = HashEncoder(), np.empty(len(keys), np.intp)
    for start, stop in iter_chunks(0, len(keys), _HASH_WORK):
        encoder.encode(keys[start:stop], codes[start:stop])
    return codes, encoder.get_keys()


def _factorize_by_hashing(values: Array) -> tuple[Array, Array]:
    kind = values.dtype.kind
    dtype = values.dtype.newbyteorder("=") if kind in "mM" else np.dtype(f"{kind}8")
    keys = np.require(values, dtype, ["C", "A"])
    keys = (keys + 0.0 if kind == "f" else keys).view(np.int64)  # −0.0 becomes 0.0
    codes, distinct = encode_keys(keys)
    levels = distinct.view(dtype)
    if not (levels[1:] > levels[:-1]).all():
        order, ranks = np.argsort(levels), np.empty(len(levels), np.intp)
        ranks[order] = np.arange(len(levels))
        codes, levels = look_up_codes(codes, 0, ranks), levels[order]
    return codes, levels.astype(values.dtype, copy=False)
