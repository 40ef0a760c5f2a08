"""Some columns of the user's X, in its own container type and dtypes."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastreg._io.arrow import normalize_arrow_columns
from fastreg._io.frames import Frame, order_column_labels
from fastreg._io.schema import Schema
from fastreg._kernels.selection import filter_csr_entries
from fastreg._runtime.threads import READ_COST, iter_chunks
from fastreg._runtime.types import Array


def select_frame_columns(frame: Frame, schema: Schema, columns: Array, output: str) -> Any:
    """The schema's columns with the indices ``columns``, found by label, as a frame.

    ``output`` is the value of ``set_output``. scikit-learn's own conversion between libraries
    transposes an Arrow table and loses dtypes.
    """
    labels = order_column_labels(frame.columns, schema)
    index_by_label = {label: index for index, label in enumerate(frame.columns)}
    positions = [index_by_label[labels[j]] for j in columns.tolist()]
    if frame.implementation.is_pandas():
        return frame.to_native().take(positions, axis=1)  # without iloc's checks
    selected = frame[:, positions]
    if output not in ("pandas", "polars"):
        return selected.to_native()
    selected = nw.from_native(normalize_arrow_columns(selected.to_native()), eager_only=True)
    return selected.to_pandas() if output == "pandas" else selected.to_polars()


def select_array_columns(X: Array, columns: Array) -> Array:
    """``X[:, columns]``. ``take`` is faster on contiguous rows, but copies any other array."""
    return X.take(columns, axis=1) if X.flags.c_contiguous else X[:, columns]


def select_sparse_columns(X: Any, columns: Array) -> Any:
    """``X[:, columns]`` for distinct columns of a CSR or CSC matrix that is known to be valid."""
    if X.format == "csc":
        return X[:, columns]
    (n, p), index = X.shape, np.result_type(X.indices, X.indptr, np.int32)
    new_index = np.full(p, -1, index)
    new_index[columns] = np.arange(len(columns))
    arrays = [np.ascontiguousarray(part, index) for part in (X.indices, X.indptr)]
    entries, indices = np.empty((2, len(X.indices)), index)
    indptr = np.zeros(n + 1, index)
    for start, stop in iter_chunks(0, n, 2 * READ_COST * (1 + len(entries) / max(n, 1))):
        filter_csr_entries(arrays[0], arrays[1], new_index, entries, indices, indptr, start, stop)
    kept = slice(indptr[-1])
    parts = X.data.take(entries[kept]), indices[kept].copy(), indptr
    return type(X)(parts, shape=(n, len(columns)))
