"""Detection of the columns that a user computed from another, such as age² beside age.

A curve that moved one and held the other would pass through rows that cannot exist.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastreg._runtime.types import Array

_WINDOW_SIZE = 5
_MAX_SMOOTHNESS_POINTS = 100  # closer points would differ mostly by their rounding errors
_MAX_INTERPOLATION_ERROR = 0.01  # of a window's range; it is near 0.3 for noise
_MIN_STEP_WIDTH = 4  # distinct values of x
_RTOL = 1e-5


def find_functions(x: Array, columns: Mapping[int, Array]) -> list[int]:
    """The keys of the columns that are smooth or step functions of x, and not constant."""
    order = np.argsort(x)
    is_first = np.diff(x[order], prepend=-np.inf) > 0
    distinct_x, groups = x[order][is_first], is_first.cumsum() - 1
    functions = []
    for key, column in columns.items():
        values = column[order][is_first]
        tolerance = _RTOL * np.ptp(values)
        if not (tolerance and np.allclose(values[groups], column[order], 0, tolerance)):
            continue
        if len(values) < _WINDOW_SIZE:
            is_function = len(x) >= _MIN_STEP_WIDTH * len(values)  # ties are the only evidence
        else:
            is_function = _is_step_function(values) or _is_smooth(distinct_x, values)
        if is_function:
            functions.append(key)
    return functions


def _is_step_function(values: Array) -> bool:
    step_count = 1 + int(np.count_nonzero(np.diff(values)))
    return step_count * _MIN_STEP_WIDTH <= len(values) and step_count == len(np.unique(values))


def _is_smooth(x: Array, values: Array) -> bool:
    """Whether the cubic through a point's four neighbors typically passes through the point."""
    step = 1 + len(x) // _MAX_SMOOTHNESS_POINTS
    nodes, heights = (sliding_window_view(array[::step], _WINDOW_SIZE) for array in (x, values))
    gaps = (nodes[:, :, None] - nodes[:, None]) / np.ptp(nodes, axis=1)[:, None, None]
    products = (gaps + np.eye(_WINDOW_SIZE)).prod(axis=2)
    errors = np.abs((heights / products).sum(axis=1) * products[:, _WINDOW_SIZE // 2])
    ranges = np.ptp(heights, axis=1)
    ratios = errors[ranges > 0] / ranges[ranges > 0]
    return bool(ratios.size and np.median(ratios) < _MAX_INTERPOLATION_ERROR)


def find_products(
    columns: Mapping[int, Array], moving: Iterable[int]
) -> dict[int, tuple[int, int]]:
    """For each column that is a ``moving`` one times another, the keys of those two."""
    moving = [key for key in moving if key in columns]
    keys = [key for key, column in columns.items() if key not in moving and np.ptp(column) > 0]
    products: dict[int, tuple[int, int]] = {}
    for first in moving if keys else ():
        # Candidates are matched by a random projection, so the cost is linear in the columns.
        projection = np.random.default_rng(0).random(len(columns[first]))
        factors = [key for key in keys if (columns[first] * columns[key] != columns[key]).any()]
        sums = np.array(
            [np.einsum("i,i,i", projection, columns[first], columns[k]) for k in factors]
        )
        order = np.argsort(sums)
        for key in keys if factors else ():
            rank = np.interp(
                np.einsum("i,i", projection, columns[key]), sums[order], range(len(sums))
            )
            second = root = factors[order[round(rank)]]
            while root in products and root != key:
                root = products[root][1]
            if root != key and np.allclose(
                columns[first] * columns[second], columns[key], _RTOL, 0
            ):
                products.setdefault(key, (first, second))
    return products
