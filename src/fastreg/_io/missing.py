"""Removal of rows that have zero weight or missing values."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from fastreg._design.base import Design
from fastreg._io.dataset import Dataset, raise_first_non_finite
from fastreg._io.schema import Schema
from fastreg._runtime.types import Array
from fastreg._runtime.warning import warn

_MAX_NAMED_COLUMNS = 3


def filter_rows(data: Dataset, missing: str, missing_targets: str = "any") -> Dataset:
    """Drop rows of zero weight, and incomplete rows if ``missing="drop"``.

    Raises ValueError for a negative weight, or a remaining weight or extra that is not finite.
    """
    if data.weights is None and not data.extras and missing == "raise":
        return data
    smallest, total, _ = data.weight_summary
    if data.weights is not None and not (smallest > 0 and math.isfinite(total)):
        if (negative := np.flatnonzero(data.weights < 0)).size:
            raise ValueError(f"sample_weight is negative at row {negative[0]}.")
        if smallest == 0:
            data = data.take(np.flatnonzero(data.weights))
    vectors = {
        name: values if name == "offset" else np.where(values < 0, np.nan, 0.0)
        for name, values in data.extras.items()
        if name == "offset" or values.min(initial=0) < 0
    }
    if data.weights is not None and not math.isfinite(total):
        vectors["sample_weight"] = data.weights
    if missing == "drop" and data.n_rows:
        data, vectors = _drop_incomplete_rows(data, vectors, missing_targets)
    for name, vector in vectors.items():
        rows = np.flatnonzero(~np.isfinite(vector))
        raise_first_non_finite(name, (rows, rows, vector[rows]), row_numbers=data.row_numbers)
    return data


def _drop_incomplete_rows(
    data: Dataset, vectors: dict[str, Array], missing_targets: str
) -> tuple[Dataset, dict[str, Array]]:
    """The rows that have no NaN in X, y or ``vectors``. See ``Reader.missing_targets``."""
    is_joined = missing_targets == "any" or (missing_targets == "all" and data.y.shape[1] < 2)
    rows, columns, values = (data.joined if is_joined else data.X).find_non_finite()
    if missing_targets == "all" and not is_joined:
        candidates = np.flatnonzero(np.isnan(data.y[:, 0]))
        is_missing = np.zeros(data.n_rows, bool)
        is_missing[candidates] = np.isnan(data.y[candidates]).all(axis=1)
        vectors = vectors | {"y": np.where(is_missing, np.nan, 0.0)}
    is_nan, counts = np.isnan(values), Counter[str]()
    is_incomplete = np.zeros(data.n_rows, bool)
    is_incomplete[rows[is_nan]] = True
    for name, vector in vectors.items():
        is_missing = np.isnan(vector)
        is_incomplete |= is_missing
        counts[name] = int(np.count_nonzero(is_missing))
    if not is_incomplete.any():
        return data, vectors
    column_counts = np.bincount(columns[is_nan], minlength=data.joined.shape[1])
    x_counts, y_counts = np.split(column_counts, [data.X.shape[1]])
    for column in np.argsort(-x_counts, stable=True)[:_MAX_NAMED_COLUMNS]:
        counts[data.schema.describe_column(int(column))] = int(x_counts[column])
    counts["y"] += int(y_counts.max(initial=0))
    kept = np.flatnonzero(~is_incomplete)
    complete = replace(data.take(kept), n_dropped=data.n_rows - len(kept), missing_counts=+counts)
    return complete, {name: vector[kept] for name, vector in vectors.items()}


def find_incomplete_rows(design: Design, schema: Schema, missing: str) -> Array:
    """The rows to predict as NaN. Raises for infinity, and for NaN unless missing="drop"."""
    rows, columns, values = design.find_non_finite()
    is_invalid = np.isinf(values) | (missing != "drop")
    raise_first_non_finite("X", (rows[is_invalid], columns[is_invalid], values[is_invalid]), schema)
    return np.unique(rows)


def check_dropped_rows(kept_count: int, dropped_count: int, missing_counts: Counter[str]) -> None:
    """Warn if ``missing="drop"`` discarded most rows. Raise ValueError if it discarded all."""
    if dropped_count <= kept_count:
        return
    causes = ", ".join(
        f"{name} is missing in {count:,}"
        for name, count in missing_counts.most_common(_MAX_NAMED_COLUMNS)
    )
    total = kept_count + dropped_count
    remedy = "Fill in the missing values, or drop the column."
    if not kept_count:
        raise ValueError(
            f"Every row has a missing value, so none is left to fit. Of {total:,} rows, {causes}. "
            f"{remedy}"
        )
    warn(f"missing='drop' discarded {dropped_count:,} of {total:,} rows: {causes}. {remedy}")
