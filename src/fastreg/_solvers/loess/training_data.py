"""The training rows that a LOESS model stores, in the layout that its kernels read."""

import math
from dataclasses import dataclass

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._kernels.loess.array_ops import is_sorted, standardize_points
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import MIN_PACKED_SORT_SIZE

_SAMPLE_SIZE = 256  # values that estimate a median
_RANDOM_READ_COST = 60


@dataclass(frozen=True)
class TrainingData:
    """A copy of the training rows, centered and scaled. One predictor is sorted."""

    points: Array
    """p × n: (X − origin) / scale."""
    y: Array
    """With ``y_center`` subtracted."""
    weights: Array
    is_weighted: bool
    row_indices: Array | None
    """Each point's training row, or None if the order is unchanged."""
    origin: Array
    scale: Array
    bandwidth_unit: float
    """A bandwidth of 1 in the units of ``points``."""
    y_center: float
    y_scale: float
    """A scale of y that is robust to outliers and to a majority of ties."""

    def standardize_queries(self, X: Array) -> Array:
        """New rows in the layout and units of ``points``."""
        return standardize_points(X.astype(np.float64, copy=False), self.origin, self.scale)

    def restore_row_order(self, values: Array) -> Array:
        """One value for each point, in the order of the training rows."""
        return invert_permutation(values[None], self.row_indices)[0]


def create_training_data(data: Dataset, normalize: bool) -> TrainingData:
    X, y = data.X.to_dense(), data.y[:, 0]
    n, p = X.shape
    columns = np.array(X.T, dtype=np.float64, order="C")
    bounds = zip(columns.min(axis=1).tolist(), columns.max(axis=1).tolist(), strict=True)
    widths = [high - low for low, high in bounds]
    max_width = max(widths)
    if not all(map(math.isfinite, widths)):
        data.raise_non_finite()

    # Scaling by a power of two is exact.
    unit = 1.0 if 1e-30 < max_width < 1e30 else math.ldexp(0.5, math.frexp(max_width)[1])
    origin, scale, order = np.zeros(p), np.full(p, unit), None
    if p > 1 and normalize:
        origin, scale = np.transpose([_compute_trimmed_scale(column) for column in columns]).copy()
        unit = 1.0
    if p > 1 or unit != 1:
        columns = standardize_points(columns.T, origin, scale)
    weights = np.ones(n) if data.weights is None else data.weights.copy()
    if p == 1:
        ordered, order = sort_with_order(columns[0])
        columns = ordered[None]
    if order is not None:
        y, weights = _gather(y, order), weights if data.weights is None else _gather(weights, order)

    y_center = compute_median(_take_strided_sample(y))
    with np.errstate(invalid="ignore"):
        y = y - y_center
    y_scale = math.sqrt(np.einsum("i,i", y, y) / n)
    if not math.isfinite(y_scale):
        data.raise_non_finite()
    magnitudes = np.abs(_take_strided_sample(y))
    if (magnitudes := magnitudes[magnitudes > 0]).size:
        y_scale = min(y_scale, compute_median(magnitudes))
    is_weighted = data.weights is not None
    return TrainingData(
        columns, y, weights, is_weighted, order, origin, scale, 1 / unit, y_center, y_scale
    )


def _compute_trimmed_scale(column: Array) -> tuple[float, float]:
    """A central value, and the standard deviation of the middle 80%, or of all if that is zero."""
    ordered, trim = np.sort(column), math.ceil(0.1 * len(column))
    center = float(ordered[len(column) // 2])
    for part in ordered[trim:-trim], ordered:
        width = part[-1] - part[0] if len(part) > 1 else 0.0
        if width > 4 * EPS * abs(center):
            return center, width * float(np.std((part - center) / width, ddof=1))
    return center, math.inf  # a constant column adds nothing to a distance


def _take_strided_sample(values: Array) -> Array:
    return values[:: len(values) // _SAMPLE_SIZE + 1]


def compute_median(values: Array) -> float:
    """Several times as fast as NumPy's, which selects twice."""
    half, partitioned = len(values) // 2, values.copy()
    partitioned.partition(half)
    upper = float(partitioned[half])
    if len(values) % 2:
        return upper
    return 0.5 * upper + 0.5 * float(partitioned[partitioned[:half].argmax()])  # faster than max


def sort_with_order(x: Array) -> tuple[Array, Array | None]:
    """The sorted values and their indices in x, which are None if x is already sorted."""
    if is_sorted(x):
        return x, None
    if len(x) >= MIN_PACKED_SORT_SIZE and (result := _sort_packed(x)):
        return result
    order = x.argsort()
    return _gather(x, order), order


def _sort_packed(x: Array) -> tuple[Array, Array] | None:
    """Sort keys that hold their index in their low bits, which is far faster than ``argsort``.

    None if too many values differ only in those bits.
    """
    mask = (1 << len(x).bit_length()) - 1
    keys = x - compute_median(_take_strided_sample(x))
    order = keys.view(np.int64)
    order &= ~mask
    order |= np.arange(len(x))
    keys.sort()
    order &= mask
    ordered = _gather(x, order)
    for _ in range(4):
        inversions = np.flatnonzero(ordered[1:] < ordered[:-1])
        if not inversions.size:
            return ordered, order
        if inversions.size > len(x) // 16:
            break
        indices = np.union1d(inversions, inversions + 1)
        sources = indices[np.argsort(ordered[indices])]
        ordered[indices], order[indices] = ordered[sources], order[sources]
    return None


def _gather(values: Array, order: Array) -> Array:
    """``values[order]``, on all threads."""
    if len(order) < MIN_PACKED_SORT_SIZE:
        return values.take(order)
    out, values = np.empty(len(order)), np.ascontiguousarray(values)
    parallel_ranges(
        lambda start, stop: values.take(order[start:stop], out=out[start:stop], mode="clip"),
        len(order),
        _RANDOM_READ_COST,
    )
    return out


def invert_permutation(values: Array, order: Array | None) -> Array:
    """The matrix whose columns ``order`` are ``values``."""
    if order is None:
        return values
    original = np.empty(values.shape)
    for row in range(len(values)):  # an array's iterator ends by raising IndexError, which is slow
        original[row][order] = values[row]
    return original
