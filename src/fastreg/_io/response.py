"""The relation between a formula and the other arguments of ``fit``."""

from typing import Any

import numpy as np

from fastreg._io.column_arguments import get_column_labels
from fastreg._io.formula.parser import Formula
from fastreg._io.formula.variables import read_response
from fastreg._io.labels import factorize_column, to_python_values


def check_target(formula: Formula, X: Any, y: Any) -> None:
    """Raise ValueError unless y is the formula's response, or stands for columns that X lacks."""
    labels = set(map(str, get_column_labels(X) or ()))
    if all(x.operator == "variable" and x.value not in labels for x in formula.responses):
        return
    if not _are_equal(y, read_response(formula, X)):
        response = " + ".join(x.text for x in formula.responses)
        raise ValueError(
            f"y differs from the response {response} of formula={formula.text!r}. Omit y, or use "
            "a formula that starts with ~."
        )


def _are_equal(first: Any, second: Any) -> bool:
    left, right = np.asarray(first).ravel(), np.asarray(second).ravel()
    if left.shape != right.shape:
        return False
    kinds = {left.dtype.kind, right.dtype.kind}
    if kinds <= set("biuf"):
        # Two implementations of log, or two float types, differ by rounding.
        return np.array_equal(left, right) or (
            "f" in kinds and np.allclose(left, right, 1e-6, 0, equal_nan=True)
        )
    labels, others = factorize_column(left, "y"), factorize_column(right, "y")
    is_same_encoding = to_python_values(labels.levels) == to_python_values(others.levels)
    return is_same_encoding and np.array_equal(labels.codes, others.codes)
