"""The ``clusters`` or ``groups`` argument, as one extra of labels for each of its columns."""

from typing import Any

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.frames import wrap_frame

MAX_CLUSTER_COLUMNS = 5
"""A covariance sums the scores for each non-empty subset of the columns."""


def split_cluster_columns(clusters: Any) -> dict[str, Any]:
    return split_label_columns(clusters, "clusters", MAX_CLUSTER_COLUMNS)


def split_label_columns(values: Any, argument: str, max_count: int) -> dict[str, Any]:
    """A vector, frame, matrix or list of vectors as columns, keyed ``argument[name]``.

    A single column without a name has the key ``argument``.
    """
    is_builtin = isinstance(values, np.ndarray | list | tuple)  # wrap_frame is slow to say no
    if not is_builtin and (frame := wrap_frame(values)) is not None:
        columns = [series.to_native() for series in frame.iter_columns()]
        names = list(map(str, frame.columns))
    else:
        if isinstance(values, np.ndarray) and values.ndim == 2:
            columns = values.T  # type: ignore[assignment]
        elif is_column_list(values):
            columns = list(values)
        else:
            columns = [values]
        names = [_get_series_name(column) for column in columns[:max_count]]
    if not 0 < len(columns) <= max_count:
        raise ValueError(
            f"{argument} has {len(columns):,} columns, but must have 1 to {max_count}. "
            "Pass one label for each row, a frame, or a list of columns."
        )
    if names == [""]:
        return {argument: columns[0]}
    if "" in names or len(set(names)) < len(names):
        names = [f"column {index}" for index in range(len(names))]
    return {f"{argument}[{name}]": column for name, column in zip(names, columns, strict=True)}


def is_column_list(clusters: Any) -> bool:
    """Whether this is a list of columns, as opposed to one of labels or of column names."""
    first = clusters[0] if isinstance(clusters, list | tuple) and clusters else None
    return hasattr(first, "__len__") and not isinstance(first, str | bytes | tuple)


def _get_series_name(column: Any) -> str:
    name = getattr(column, "name", None)
    return name if isinstance(name, str) else ""


def get_cluster_names(data: Dataset) -> list[str]:
    """The keys of the cluster columns in ``data.extras``."""
    return [key for key in data.input_labels if key.startswith("clusters")]


def get_column_name(key: str) -> str:
    """The user's name for the cluster column with this key, which may be empty."""
    return key.removeprefix("clusters")[1:-1]
