"""Frames of a few rows, read as Python values: inspecting each column's type would cost more.

Anything but plain numbers and labels is left to the general reader, which also reports errors.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas, get_polars, get_pyarrow

from fastreg._design.base import Design
from fastreg._design.composite import CompositeDesign
from fastreg._design.dense import DenseDesign
from fastreg._io.categorical import CategoricalColumn, Encoding
from fastreg._io.labels import Labels
from fastreg._io.schema import Schema
from fastreg._io.text_levels import LevelError
from fastreg._runtime.types import Array

_MAX_ROWS, _MAX_CELLS = 8, 400
_NUMBER_TYPES = {float, int, bool}
_LABEL_TYPES = ({str}, {int}, {bool})

type Cells = dict[str, Sequence[Any]]


def read_short_frame(X: Any) -> Cells | None:
    """Each column's values by its name, or None unless X is a short frame with distinct names."""
    shape: tuple[int, ...] = getattr(X, "shape", ())
    if len(shape) != 2 or not (0 < shape[0] <= _MAX_ROWS and 0 < shape[0] * shape[1] <= _MAX_CELLS):
        return None
    if (pandas := get_pandas()) and type(X) is pandas.DataFrame:
        names, columns = X.columns.tolist(), X.to_numpy(object).T.tolist()
    elif (polars := get_polars()) and type(X) is polars.DataFrame:
        names, columns = X.columns, list(zip(*X.rows(), strict=True))
    elif (arrow := get_pyarrow()) and type(X) in (arrow.Table, arrow.RecordBatch):
        names, columns = X.column_names, [column.to_pylist() for column in X.columns]
    else:
        return None
    cells = dict(zip(map(str, names), columns, strict=True))
    return cells if len(cells) == len(names) else None


def read_short_numbers(cells: Cells, names: Iterable[str]) -> Array | None:
    """A matrix, or None if a column is absent or holds anything but numbers."""
    columns = [cells.get(name, (None,)) for name in names]
    if {type(value) for column in columns for value in column} <= _NUMBER_TYPES:
        return np.array(columns, np.float64).T
    return None


def read_short_labels(cells: Cells, name: str) -> Labels | None:
    values = cells.get(name, ())
    if set(map(type, values)) not in _LABEL_TYPES:
        return None
    levels = list(dict.fromkeys(values))
    return Labels(np.array([*map(levels.index, values)]), np.array(levels, object))


def read_short_design(X: Any, schema: Schema, encoding: Encoding) -> Design | None:
    """``read_frame`` for a prediction, if X is short and every value is valid; otherwise None."""
    if encoding.is_batch or not schema.names or (cells := read_short_frame(X)) is None:
        return None
    parts: list[Design] = []
    start = 0
    for feature in (*schema.categoricals, None):
        stop = schema.n_features if feature is None else feature.column
        if start < stop:
            if (matrix := read_short_numbers(cells, schema.names[start:stop])) is None:
                return None
            parts.append(DenseDesign(matrix))
        if feature is not None:
            if (labels := read_short_labels(cells, schema.names[stop])) is None:
                return None
            try:
                parts.append(CategoricalColumn("", labels, None, encoding).create_design(feature))
            except LevelError:
                return None
        start = stop + 1
    return CompositeDesign(parts) if len(parts) > 1 else parts[0]
