"""Univariate F tests of each input column against y: Pearson correlation and one-way ANOVA."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from fastreg._design.group_sums import add_by_group
from fastreg._design.reduction import sum_partial_results
from fastreg._io.chunks import map_chunks
from fastreg._io.dataset import Dataset
from fastreg._moments.columns import ColumnMoments, compute_column_moments
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.quadratic.rank import compute_rounding_norms


@dataclass
class UnivariateFits:
    """The regression of y on an intercept and one input column, for each input column."""

    correlation: Array
    """Pearson's r between two numeric columns, the correlation ratio if one is categorical, and
    Cramér's V if both are."""
    df: Array
    """0 for a constant column."""
    df_resid: Array

    @property
    def f_values(self) -> Array:
        r2, is_testable = self.correlation**2, (self.df > 0) & (self.df_resid > 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(is_testable, r2 / (1 - r2) * self.df_resid / self.df, 0.0)

    @property
    def p_values(self) -> Array:
        df, df_resid, f = np.maximum(self.df, 1), np.maximum(self.df_resid, 1), self.f_values
        return np.concatenate(
            parallel_ranges(
                lambda a, b: special.fdtrc(df[a:b], df_resid[a:b], f[a:b]), len(f), 4000
            )
        )

    def compute_log_p_values(self, p_values: Array) -> Array:
        """Where a p-value underflows, the leading term of the incomplete beta function."""
        a, b, x = self.df_resid / 2, self.df / 2, 1 - self.correlation**2
        with np.errstate(divide="ignore", invalid="ignore"):
            tail = a * np.log(x) + b * np.log1p(-x) - special.betaln(a, b)
            tail -= np.log(a - a * x * (a + b) / (a + 1))
            return np.where(p_values > 1e-290, np.log(p_values), tail)


def fit_univariate(data: Dataset) -> UnivariateFits:
    """Takes one pass. A categorical column must have an indicator for every level."""
    moments, schema = compute_column_moments(data), data.schema
    sd, y_sd = np.sqrt(moments.variance), np.sqrt(moments.y_variance[0])
    varies = _find_varying_columns(data, moments)
    y_varies = y_sd > EPS * abs(moments.y_mean[0])
    covariance = moments.covariance[:, 0] / (y_sd if y_varies else np.inf)
    correlation, df = covariance / np.where(varies, sd, np.inf), varies.astype(np.intp)
    if schema.categoricals:
        input_indices, count = schema.input_indices, schema.n_features
        is_categorical = schema.is_categorical
        # An indicator's mean is its level's frequency, and its covariance is frequency × effect.
        is_level = is_categorical[input_indices] & varies
        between = np.bincount(
            input_indices, covariance**2 / np.where(is_level, moments.mean, np.inf), count
        )
        correlation = np.where(
            is_categorical, np.sqrt(between), np.bincount(input_indices, correlation, count)
        )
        df = np.maximum(np.bincount(input_indices[varies], minlength=count) - is_categorical, 0)
    return UnivariateFits(np.clip(correlation, -1, 1), df, data.n_rows - 1 - df)


def analyze_class_variance(data: Dataset) -> UnivariateFits:
    """One-way analysis of variance of each input column, where y holds class codes from 0.

    A categorical column's indicators are tested jointly by Pillai's trace: Pearson's χ² over n.
    """
    moments, schema = compute_column_moments(data), data.schema
    input_indices, count = schema.input_indices, schema.n_features
    varies, is_categorical = _find_varying_columns(data, moments), schema.is_categorical
    shift = np.where(moments.mean**2 > moments.variance, moments.mean, 0.0)  # 0 preserves sparsity
    shape = int(data.y.max()) + 1, len(shift) + 1
    operation = f"Summing {len(shift):,} columns over {shape[0]:,} classes"
    require_memory(4.0 * shape[0] * shape[1], operation, "Use fewer columns or classes.")

    def sum_chunks(chunks: Iterator[Dataset]) -> Array:
        sums = np.zeros(shape)
        for chunk in chunks:
            weights = np.ones(chunk.n_rows) if chunk.weights is None else chunk.weights
            add_by_group(chunk.X, shift, weights, chunk.y[:, 0].astype(np.intp), sums)
        return sums

    sums = sum_partial_results(map_chunks(sum_chunks, data))
    sums = sums[sums[:, -1] > 0] / moments.total_weight
    effects = sums[:, :-1] / sums[:, -1:] - sums[:, :-1].sum(axis=0)
    between = np.einsum("k,kj,kj->j", sums[:, -1], effects, effects)
    divisor = np.where(is_categorical[input_indices], moments.mean, moments.variance)
    trace = np.bincount(input_indices, between / np.where(varies, divisor, np.inf), count)
    column_df = np.maximum(np.bincount(input_indices[varies], minlength=count) - is_categorical, 0)
    class_df = len(sums) - 1
    rank = np.minimum(column_df, class_df)
    correlation = np.sqrt(np.minimum(trace / np.maximum(rank, 1), 1)) * (rank > 0)
    df_resid = rank * (data.n_rows - 1 - column_df - class_df + rank)
    return UnivariateFits(correlation, column_df * class_df, df_resid)


def _find_varying_columns(data: Dataset, moments: ColumnMoments) -> Array:
    sd = np.sqrt(moments.variance)
    return sd > compute_rounding_norms(sd, np.hypot(sd, moments.mean), np.asarray(data.X.precision))
