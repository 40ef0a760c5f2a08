"""The mean of the groups' coefficients, with errors from their spread (Fama and MacBeth)."""

import numpy as np

from fastreg._inference.hypothesis_tests import compute_critical_value, compute_t_pvalues
from fastreg._runtime.types import Array


def compute_finite_mean(values: Array) -> Array:
    """The mean over the last axis of the values that are not NaN. NaN if there are none."""
    is_present = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return values.sum(axis=-1, where=is_present) / is_present.sum(axis=-1)


def compute_mean_table(estimates: Array, max_lag: int, level: float) -> dict[str, Array]:
    """A summary's columns, for estimates whose last axis is the groups in chronological order.

    An estimate that is NaN is left out, and keeps its period. The variance has Bartlett weights,
    as the sum of squares of the deviations' sums in windows of ``max_lag + 1`` periods.
    """
    mean, counts = compute_finite_mean(estimates), (~np.isnan(estimates)).sum(axis=-1)
    sums = np.nan_to_num(estimates - mean[..., None], copy=False)
    if max_lag:
        padding = [(0, 0)] * (sums.ndim - 1) + [(max_lag + 1, max_lag)]
        cumulative = np.pad(sums, padding).cumsum(axis=-1)
        sums = cumulative[..., max_lag + 1 :] - cumulative[..., : -max_lag - 1]
    df = np.where(counts > 1, counts - 1, np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        stderr = np.sqrt(np.vecdot(sums, sums) / ((max_lag + 1) * counts * df))
        statistic = mean / stderr
    margin = np.vectorize(compute_critical_value, otypes=[float])(level, df) * stderr
    return {
        "coef": mean,
        "stderr": stderr,
        "t": statistic,
        "pvalue": compute_t_pvalues(statistic, df),  # type: ignore[arg-type]
        "lower": mean - margin,
        "upper": mean + margin,
        "groups": counts,
    }
