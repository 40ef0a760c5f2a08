"""The scatter matrix of a dataset: its centered cross-products, by the shifted-data algorithm."""

import math
from typing import NamedTuple

import numpy as np

from fastreg._design.cross_products import compute_cross_products
from fastreg._io.dataset import Dataset
from fastreg._kernels.moments import center_cross_products, choose_shift
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array

GRAM_COPIES = 4
"""The number of Gram matrices that a fit holds at once."""
UNDERFLOW_THRESHOLD = 1e-280
_MIN_RETAINED_FRACTION = 1 / 64  # centering may cancel six bits before the pass is repeated


class Scatter(NamedTuple):
    """The fields of ``Moments`` that take a pass over [X y]."""

    origin: Array
    offset: Array
    products: Array
    is_factored: bool


def compute_scatter(data: Dataset) -> Scatter:
    """The unfactored scatter matrix of at least one row."""
    m = data.joined.shape[1]
    require_memory(GRAM_COPIES * m * m, f"The Gram matrix of {m:,} columns", "Use fewer columns.")
    shift, magnitudes = choose_shift(data.joined.rows, data.weights)
    sums = compute_cross_products(data.joined, shift, data.weights)
    retained, min_squares = center_cross_products(sums)
    if retained < _MIN_RETAINED_FRACTION:  # the sampled rows were atypical, as under uneven weights
        shift = shift + sums[m, :m]
        sums = compute_cross_products(data.joined, shift, data.weights)
        retained, min_squares = center_cross_products(sums)
    if math.isnan(retained):
        data.raise_non_finite()
    if min_squares < UNDERFLOW_THRESHOLD:
        check_underflow(data, sums.diagonal()[:m], np.maximum(magnitudes, np.abs(sums[m, :m])))
    return Scatter(shift, sums[m, :m].copy(), sums[:m, :m], False)


def check_underflow(data: Dataset, squares: Array, magnitudes: Array) -> None:
    """Raise ValueError for a column whose squares underflow, which would appear constant."""
    underflowing = np.flatnonzero(
        (squares < UNDERFLOW_THRESHOLD) & (magnitudes > 0) & (magnitudes < 1e-120)
    )
    if underflowing.size:
        column = int(underflowing[0])
        name = "y" if column >= data.X.shape[1] else f"X, in {data.schema.describe_column(column)},"
        raise ValueError(f"{name} has values so small that their squares underflow. Rescale them.")
