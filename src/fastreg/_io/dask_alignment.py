"""Checks that Dask collections hold corresponding rows at the same positions.

The row order after a shuffle depends on task scheduling and on query optimization. Collections
that come from a shuffle correspond only if they read the same shuffle tasks in one computation.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastreg._io.batches import Batch

# The input stage of each shuffle and join method. Names of output stages would also match the
# keys of a persisted result, whose order is fixed.
_SHUFFLE_TASK = re.compile(
    r"shuffle-(partition|transfer)|hash-join-transfer|group-\w*shuffle|inter-broadcastjoin"
)
_SHUFFLE = "a Dask shuffle (merge, shuffle, sort_values, set_index or drop_duplicates)"
_PERSIST = "Call persist() on the frame before selecting its columns, or write it to Parquet."


def find_shuffles(keys: Iterable[Any]) -> set[str]:
    """The names of the shuffles among the keys of a task graph."""
    names = {key[0] if isinstance(key, tuple) else key for key in keys}
    return {name for name in names if _SHUFFLE_TASK.search(str(name))}


def find_operand_shuffles(frame: Any) -> list[set[str]]:
    """``find_shuffles`` for each operand of a frame's last operation, after optimization."""
    from dask.optimization import cull

    expression = frame.optimize(fuse=False).expr
    graph = expression.__dask_graph__()
    operands = expression.dependencies()
    return [find_shuffles(cull(graph, operand.__dask_keys__())[0]) for operand in operands]


def check_same_shuffles(shuffles_by_name: Mapping[str, set[str]]) -> None:
    for name, shuffles in shuffles_by_name.items():
        if shuffles != shuffles_by_name["X"]:
            raise ValueError(
                f"The rows of X and {name} cannot be paired: they do not come from the same run "
                f"of {_SHUFFLE}, and each run orders the rows differently. {_PERSIST} Or pass "
                "columns of one Dask frame, as in fit(frame[columns], frame['y']), without "
                ".values, to_dask_array() or compute()."
            )


def check_stable_order(shuffles: set[str]) -> None:
    if shuffles:
        raise ValueError(
            f"Predictions cannot be paired with the rows of X: it comes from {_SHUFFLE}, and each "
            f"run orders the rows differently. {_PERSIST} Or use frame.map_partitions to add the "
            "predictions to each non-empty partition as a column."
        )


def compare_indexes(names: Iterable[str], batch: Batch) -> list[tuple[str, str, int]]:
    """For each pandas index that differs from the first, both names and a checksum difference.

    A checksum ignores row order, and adds up over partitions.
    """
    indexes = [(name, x.index) for name, x in zip(names, batch, strict=True) if hasattr(x, "loc")]
    differences = []
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        if not index.equals(first):
            difference = _compute_checksum(index) - _compute_checksum(first)
            differences.append((first_name, name, difference))
    return differences


def _compute_checksum(index: Any) -> int:
    from pandas.util import hash_pandas_object

    return int(np.sum(hash_pandas_object(index).to_numpy()))


def check_index_differences(differences: list[tuple[str, str, int]]) -> None:
    """Raise ValueError for indexes that differ in some partition but have the same labels."""
    totals = Counter[tuple[str, str]]()
    for first_name, name, difference in differences:
        totals[first_name, name] += difference
    for (first_name, name), difference in totals.items():
        if difference % 2**64 == 0:
            raise ValueError(
                f"{first_name} and {name} have the same index labels in a different order, but "
                "rows are paired by position. To pair them by label, take both from one Dask "
                "frame (from_pandas sorts by the index unless sort=False). To pair them by "
                f"position, pass {name}.values."
            )
