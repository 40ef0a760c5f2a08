"""Validation of the row indices in ``cv``, and their mapping to the rows that were not dropped."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from sklearn.model_selection import PredefinedSplit

from fastreg._io.alignment import check_row_alignment
from fastreg._io.dataset import Dataset
from fastreg._runtime.types import Array

Split = tuple[Array, Array]


def read_pairs(pairs: Iterable[Any], data: Dataset) -> Iterator[Split]:
    """Convert (train, test) pairs that index the user's rows to indices into ``data``."""
    input_count = data.n_input_rows or data.n_rows
    if data.row_numbers is None:
        return _validate_pairs(pairs, input_count, data)
    new_index = np.full(input_count, -1)
    new_index[data.row_numbers] = np.arange(data.n_rows)

    def map_indices(rows: Array) -> Array:
        mapped = new_index[rows]
        return mapped[mapped >= 0]

    return ((map_indices(a), map_indices(b)) for a, b in _validate_pairs(pairs, input_count, data))


def run_splitter(cv: Any, data: Dataset, y: Array, groups: Array | None) -> Iterator[Split]:
    """The validated splits of ``cv``, as indices into ``data``.

    A splitter receives only the rows that were not dropped, unless it stores indices of its own,
    as the result of ``check_cv(pairs)`` does. Those refer to the user's rows.
    """
    input_count = data.n_input_rows or data.n_rows
    if isinstance(cv, PredefinedSplit):
        if len(cv.test_fold) != input_count:
            raise ValueError(f"X has {input_count} rows, but cv.test_fold has {len(cv.test_fold)}.")
        return read_pairs(cv.split(), data)

    def split_rows(rows: Any) -> list[Any]:
        targets = y[rows]
        X = np.empty((len(targets), 0))
        return list(cv.split(X, targets, None if groups is None else groups[rows]))

    if data.row_numbers is None or input_count == data.n_rows:
        return _validate_pairs(split_rows(slice(None)), data.n_rows, data)
    # A dropped row may have no y or group, so it takes those of the next row that has them.
    next_kept = np.searchsorted(data.row_numbers[:-1], np.arange(input_count))
    try:
        kept_pairs = split_rows(slice(None))
    except IndexError:  # stored indices exceed the number of kept rows
        return read_pairs(split_rows(next_kept), data)
    input_pairs = split_rows(next_kept)
    has_stored_indices = len(kept_pairs) == len(input_pairs) and all(
        np.array_equal(a[-1], b[-1]) for a, b in zip(kept_pairs, input_pairs, strict=True)
    )
    if has_stored_indices:
        return read_pairs(input_pairs, data)
    return _validate_pairs(kept_pairs, data.n_rows, data)


def _validate_pairs(pairs: Iterable[Any], row_count: int, data: Dataset) -> Iterator[Split]:
    for pair in pairs:
        if not isinstance(pair, Sized) or len(pair) != 2:
            raise ValueError("Each entry of cv must be a fold label, or a (train, test) pair.")
        train, test = (_validate_indices(rows, row_count, data) for rows in pair)  # type: ignore[attr-defined]
        yield train, test


def _validate_indices(values: Any, row_count: int, data: Dataset) -> Array:
    """Contiguous indices within bounds, from indices or a mask. Kernels do not check them."""
    rows = np.asarray(values)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise ValueError(
            "Each side of a split in cv must be a list of row numbers (integers) or a boolean "
            f"mask, but one has dtype {rows.dtype} and shape {rows.shape}."
        )
    if rows.dtype == bool:
        if len(rows) != row_count:
            raise ValueError(f"A mask in cv has {len(rows)} entries, but X has {row_count} rows.")
        check_row_alignment(data.input_indexes, mask=values)
        return np.flatnonzero(rows)
    if rows.size and (rows.min() < 0 or rows.max() >= row_count):
        raise ValueError(
            f"cv has the row index {rows.min() if rows.min() < 0 else rows.max()}, which is not "
            f"among the {row_count} rows of X. Indices must be from 0 to {row_count - 1}."
        )
    return np.ascontiguousarray(rows, np.intp)
