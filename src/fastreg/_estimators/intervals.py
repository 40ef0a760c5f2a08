"""The options and bounds of confidence and prediction intervals."""

from typing import Any

import numpy as np

from fastreg._estimators.parameters import OPEN_FRACTION, create_choice_rule
from fastreg._inference.glm_intervals import ErrorScale
from fastreg._inference.hypothesis_tests import compute_critical_value
from fastreg._io.reader import read_row_values
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array

_INTERVAL_KIND = create_choice_rule("prediction", "confidence")
_CACHE_BLOCK_ROWS = 16384


def check_interval_options(level: float, kind: str) -> None:
    OPEN_FRACTION.check("level", level)
    _INTERVAL_KIND.check("kind", kind)


def compute_noise_variances(is_weighted: bool, kind: str, sample_weight: Any, n: int) -> Array:
    """The variance of each new observation about its mean, in units of the dispersion."""
    if kind == "confidence" or sample_weight is None:
        if kind == "prediction" and is_weighted:
            raise ValueError(
                "This model was fitted with weights, so a prediction interval needs the new rows' "
                "sample_weight. Pass it, or kind='confidence' for the interval of the mean."
            )
        return np.broadcast_to(float(kind == "prediction"), n)
    weights = read_row_values(sample_weight, "sample_weight", n)
    if (invalid := np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))).size:
        raise ValueError(f"sample_weight is negative or not finite at row {invalid[0]}.")
    with np.errstate(divide="ignore"):
        return np.broadcast_to(1 / weights, n)


def compute_interval_bounds(
    inference: ErrorScale, level: float, centers: Array, variances: Array, noise: Array
) -> Array:
    """n × k × 2, from n × k centers and their variances."""
    bounds = np.empty((*centers.shape, 2))
    critical, dispersion = compute_critical_value(level, inference.df_tests), inference.dispersion

    def fill_rows(start: int, stop: int) -> None:
        for first in range(start, stop, _CACHE_BLOCK_ROWS):
            rows = slice(first, min(first + _CACHE_BLOCK_ROWS, stop))
            margin = np.sqrt(variances[rows] + noise[rows, None] * dispersion) * critical
            np.subtract(centers[rows], margin, out=bounds[rows, :, 0])
            np.add(centers[rows], margin, out=bounds[rows, :, 1])

    parallel_ranges(fill_rows, len(bounds), 100 * centers.shape[1])
    return bounds
