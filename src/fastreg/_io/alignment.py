"""Detection of pandas arguments that hold the same rows in different orders."""

from datetime import datetime, timedelta
from numbers import Number
from typing import Any

import numpy as np
from narwhals.stable.v2.dependencies import get_pandas

_LABEL_TYPES = {"i": Number, "u": Number, "f": Number, "M": datetime, "m": timedelta}
_PROBE_SIZE = 16


def check_row_alignment(
    known_indexes: dict[str, Any] | None = None, /, **arguments: Any
) -> dict[str, Any]:
    """Raise ValueError if one argument's pandas index is a permutation of another's.

    Rows are paired by position, which such indexes contradict. Returns the distinct indexes by
    argument name. Pass them as ``known_indexes`` to check further arguments against them.
    """
    indexes = dict(known_indexes or {})
    if (pandas := get_pandas()) is None:
        return indexes
    for name, values in arguments.items():
        if not isinstance(values, (pandas.Series, pandas.DataFrame)):
            continue
        index = values.index
        comparable = {key: other for key, other in indexes.items() if _is_comparable(index, other)}
        if any(map(index.equals, comparable.values())):
            continue
        for other_name, other in comparable.items():
            if not _is_permutation(index, other):
                continue
            remedy = f"To pair them by label, pass {name}.loc[{other_name}.index]."
            if index.has_duplicates:
                remedy = (
                    "Duplicate labels cannot pair them: select both from one frame after it is "
                    "reordered."
                )
            raise ValueError(
                f"{other_name} and {name} have the same index labels in a different order, but "
                f"rows are paired by position. {remedy} To pair them by position, pass "
                f"{name}.to_numpy()."
            )
        indexes[name] = index
    return indexes


def _is_comparable(index: Any, other: Any) -> bool:
    """False if the shapes or types differ. pandas would compare such labels as Python objects."""
    if len(index) != len(other) or index.nlevels != other.nlevels:
        return False
    if index.dtype == other.dtype or not len(index):
        return True
    return all(
        isinstance(label, _LABEL_TYPES.get(dtype.kind, object)) or get_pandas().isna(label) is True
        for label, dtype in ((index[0], other.dtype), (other[0], index.dtype))
    )


def _is_permutation(index: Any, other: Any) -> bool:
    """Whether the indexes have the same labels, equally often, in different orders."""
    # A necessary condition comes first, because hashing every label costs more than a fit.
    if all(isinstance(x.dtype, np.dtype) and x.dtype.kind == "i" for x in (index, other)):
        if index.values.sum() != other.values.sum():
            return False
    else:
        probe = index[:: 1 + len(index) // _PROBE_SIZE].dropna()
        if not probe.isin(other[other.isin(probe)]).all():
            return False
    codes, _ = index.append(other).factorize(use_na_sentinel=False)
    first, second = np.split(codes, 2)
    is_reordered = not np.array_equal(first, second)
    return is_reordered and np.array_equal(np.bincount(first), np.bincount(second))
