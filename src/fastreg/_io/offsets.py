"""The offset that a fitted model is given for new rows."""

from typing import Any

import numpy as np

from fastreg._io.dataset import raise_first_non_finite
from fastreg._io.formula.reading import read_formula_offset
from fastreg._io.reader import read_row_values
from fastreg._io.schema import Schema
from fastreg._runtime.types import Array


def has_formula_offset(schema: Schema) -> bool:
    return schema.formula is not None and bool(schema.formula.offsets)


def add_formula_offset(predicted: Array, X: Any, schema: Schema, missing: str) -> Array:
    """Add the formula's ``offset()`` terms, if any, to each row of ``predicted``, in place."""
    if schema.formula is not None and schema.formula.offsets:
        offset = read_offset(read_formula_offset(schema, X), True, len(predicted), missing)
        np.add(predicted.T, offset, out=predicted.T)  # type: ignore[arg-type]
    return predicted


def require_offset(offset: Any, is_required: bool) -> None:
    if offset is None and is_required:
        raise ValueError(
            "offset is required because the model was fitted with an offset; got None. It may be 0."
        )


def read_offset(offset: Any, is_required: bool, n_rows: int, missing: str) -> Array | None:
    """One offset per row. A scalar is broadcast."""
    require_offset(offset, is_required)
    if offset is None:
        return None
    values = read_row_values(offset, "offset", n_rows)
    invalid_rows = np.flatnonzero(np.isinf(values) if missing == "drop" else ~np.isfinite(values))
    raise_first_non_finite("offset", (invalid_rows, invalid_rows, values[invalid_rows]))
    return np.broadcast_to(values, n_rows)
