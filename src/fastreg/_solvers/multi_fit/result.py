"""The results of many fits, as arrays with a row for each fit."""

from dataclasses import dataclass

from fastreg._runtime.types import Array

STATISTIC_COUNT = 4
"""The values before the coefficients in ``FitArrays.values``."""


@dataclass(eq=False)
class FitArrays:
    """Each property is a view of shape (n_fits, n_targets) or (n_fits, n_targets, p)."""

    values: Array
    """Of shape (4 + 2p, n_targets, n_fits), with any strides, in the order of the properties."""
    row_counts: Array
    """Integers of shape (n_targets, n_fits)."""

    @property
    def n_columns(self) -> int:
        return (len(self.values) - STATISTIC_COUNT) // 2

    @property
    def intercept(self) -> Array:
        return self.values[0].T

    @property
    def intercept_stderr(self) -> Array:
        return self.values[1].T

    @property
    def r2(self) -> Array:
        return self.values[2].T

    @property
    def residual_scale(self) -> Array:
        return self.values[3].T

    @property
    def coef(self) -> Array:
        return self.values[STATISTIC_COUNT : STATISTIC_COUNT + self.n_columns].T

    @property
    def stderr(self) -> Array:
        return self.values[STATISTIC_COUNT + self.n_columns :].T

    @property
    def n_samples(self) -> Array:
        return self.row_counts.T
