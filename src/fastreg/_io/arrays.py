"""Conversion of dense arrays and sparse matrices to designs."""

import reprlib
from functools import partial
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.dense import DenseDesign, IntegerDesign
from fastreg._design.sparse import SparseDesign
from fastreg._io.labels import Labels
from fastreg._io.text_levels import is_blank
from fastreg._kernels.sparse import validate_sparse_indices
from fastreg._runtime.threads import READ_COST, parallel_ranges
from fastreg._runtime.types import EPS, Array

_PRECISION = {"e": 2.0**-10, "f": 2.0**-23}
_ZERO_COPY_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))
_MIN_ZERO_COPY_INTEGER_ROWS = 1_000


def read_numbers(values: Any, name: str) -> tuple[Array, float]:
    """An aligned float32 or float64 array, copied only if necessary, and its values' precision.

    Masked values become NaN.
    """
    if type(values) is np.ndarray and values.dtype in _ZERO_COPY_DTYPES and values.flags.aligned:
        return values, _PRECISION.get(values.dtype.char, EPS)
    if sparse.issparse(values):
        raise TypeError(f"{name} is a sparse matrix, but must be dense.")
    array = np.asarray(values)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {array.dtype}.")
    if array.dtype.kind in "mM":
        raise ValueError(f"{name} holds dates or durations. Convert them to numbers, say of days.")
    precision = _PRECISION.get(array.dtype.char, EPS)
    try:
        array = np.require(array, np.float64 if precision == EPS else np.float32, ["A", "E"])
    except TypeError, ValueError:
        array = _convert_cells(values, name)
    if np.ma.is_masked(values):
        array = np.where(values.mask, np.nan, array)
    return array, precision


def _convert_cells(values: Any, name: str) -> Array:
    """Convert cell by cell, so that an error names its row. Blank text and nulls become NaN."""
    cells = np.asarray(np.ma.filled(np.asanyarray(values).astype(object), np.nan))
    numbers, null = np.full(cells.shape, np.nan), getattr(get_pandas(), "NA", None)
    for index, cell in np.ndenumerate(np.atleast_1d(cells)):
        if cell is None or cell is null or is_blank(cell):
            continue
        try:
            np.atleast_1d(numbers)[index] = float(cell)
        except (TypeError, ValueError) as error:
            location = f"row {index[0]}"
            if cells.ndim == 2 and cells.shape[1] > 1:
                location += f", column {index[1]}"
            reason = f": {error}" if isinstance(error, TypeError) else ""
            raise type(error)(
                f"{name} must hold numbers, but has {reprlib.repr(cell)} at {location}{reason}."
            ) from None
    return numbers


def describe_first_text(labels: Labels) -> str:
    """The first label that is not a number, or else the first label, with its row."""
    levels = labels.levels.tolist()
    ranks = [0 if is_blank(level) else 1 if _is_number(level) else 2 for level in levels]
    row = np.array([*ranks, 0])[labels.codes].argmax()
    return f"{reprlib.repr(levels[labels.codes[row]])} at row {row}"


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except TypeError, ValueError:
        return False
    return True


def read_matrix(X: Any, name: str = "X") -> Design:
    if type(X) is not np.ndarray:
        if sparse.issparse(X):
            return _read_sparse(X)
    elif X.dtype.kind in "biu" and _prefers_integer_design(X):
        return IntegerDesign(X)
    array, precision = read_numbers(X, name)
    _require_two_dimensions(array)
    return DenseDesign(array, precision)


def _prefers_integer_design(X: Array) -> bool:
    """Solvers for wide data read single columns many times, which is faster in a float copy."""
    is_tall = X.ndim == 2 and len(X) > max(_MIN_ZERO_COPY_INTEGER_ROWS, 20 * X.shape[1])
    return is_tall and X.flags.aligned and X.dtype.isnative


def _require_two_dimensions(X: Any) -> None:
    if X.ndim != 2:
        raise ValueError(
            f"X must have two dimensions, but has shape {X.shape}. Reshape your data with "
            "X.reshape(-1, 1) if it is one column, or X.reshape(1, -1) if it is one row."
        )


def _read_sparse(X: Any) -> Design:
    _require_two_dimensions(X)
    if X.format not in ("csr", "csc"):
        X = X.tocsr()
    values, precision = read_numbers(X.data, "X")
    # A new object on the same buffers, so that cached flags are not set on the user's X.
    matrix_class = sparse.csr_array if X.format == "csr" else sparse.csc_array
    parts = values.astype(np.float64, copy=False), X.indices, X.indptr
    matrix = matrix_class(tuple(map(np.ascontiguousarray, parts)), shape=X.shape)
    count, bound = X.shape if X.format == "csr" else X.shape[::-1]
    check = partial(validate_sparse_indices, matrix.indices, matrix.indptr, bound)
    work = READ_COST * (1 + len(values) / max(1, count))
    are_in_bounds, are_sorted = zip(*parallel_ranges(check, count, work), strict=True)
    if not all(are_in_bounds):
        raise ValueError("X is not a valid sparse matrix: its indices or indptr are out of bounds.")
    if not all(are_sorted):
        matrix = matrix.copy()
        matrix.sum_duplicates()
    matrix.has_canonical_format = True
    return SparseDesign(matrix, precision)
