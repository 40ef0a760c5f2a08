"""The median absolute residual, exactly, for any weights and any source of rows."""

import math
from functools import partial

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._io.formula.statistics import Histogram, RankSearch
from fastreg._io.source import DataSource
from fastreg._runtime.types import Array
from fastreg._solvers.loess.training_data import compute_median
from fastreg._solvers.robust.residuals import BLOCK_ROWS, map_blocks

_NORMAL_MEDIAN = 0.6745  # of |u|, to the digits that MASS::rlm uses
_BRACKET_WIDTH = 0.01
_TIE_RTOL = 1e-11  # a cumulative weight this near to half the total is equal to it


def estimate_scale(residuals: DataSource, last_scale: float | None) -> float:
    """median |y| / 0.6745, for rows whose y is a residual. Weights count as repetitions."""
    if (data := residuals.dataset) is not None and data.weights is None:
        return _compute_median_magnitude(data.y[:, 0], last_scale) / _NORMAL_MEDIAN
    median = _select_median(residuals, *_get_bracket(last_scale)) if last_scale else None
    if median is None:
        median = _select_median(residuals, -1.0, math.inf)
    assert median is not None
    return median / _NORMAL_MEDIAN


def _compute_median_magnitude(values: Array, last_scale: float | None) -> float:
    """Among many values, only those near the last median are partitioned, if it is still there."""
    if last_scale and len(values) > BLOCK_ROWS:
        low, high = _get_bracket(last_scale)

        def split_block(rows: slice) -> tuple[int, Array]:
            magnitudes = np.abs(values[rows])
            is_low = magnitudes < low
            return int(np.count_nonzero(is_low)), magnitudes[~is_low & (magnitudes <= high)]

        counts, parts = zip(*map_blocks(split_block, len(values)), strict=True)
        inside = np.concatenate(parts)
        ranks = np.array([len(values) - 1, len(values)]) // 2 - sum(counts)
        if ranks[0] >= 0 and ranks[1] < len(inside):
            return float((0.5 * np.partition(inside, ranks)[ranks]).sum())
    return compute_median(np.abs(values))


def _get_bracket(last_scale: float) -> tuple[float, float]:
    guess = last_scale * _NORMAL_MEDIAN
    return guess / (1 + _BRACKET_WIDTH), guess * (1 + _BRACKET_WIDTH)


def _select_median(residuals: DataSource, low: float, high: float) -> float | None:
    """Radix selection, which sorts only the values between the bounds. None if it is not there."""
    search: RankSearch | None = None
    while search is None or search.shift:
        histogram = residuals.map_reduce(partial(_count_magnitudes, low, high, search))
        if search is None:
            ranks = histogram.weights.sum() * np.array([0.5 - _TIE_RTOL, 0.5 + _TIE_RTOL])
            search = RankSearch(np.zeros(2, np.uint64), ranks, 64)
        search = histogram.refine(search)
    lower, upper = search.values.tolist()
    return 0.5 * lower + 0.5 * upper if low < lower and upper < high else None


def _count_magnitudes(
    low: float, high: float, search: RankSearch | None, data: Dataset
) -> Histogram:
    """The values outside the bounds are counted at the bounds."""
    values = np.abs(data.y[:, 0])
    weights = np.ones(data.n_rows) if data.weights is None else data.weights
    is_low, is_high = values <= low, values >= high
    inside = np.flatnonzero(~(is_low | is_high))
    tails = [np.einsum("i,i", weights, mask) for mask in (is_low, is_high)]
    return Histogram.from_values(
        np.append(values[inside], [low, high]), np.append(weights[inside], tails), search
    )
