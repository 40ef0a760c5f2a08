"""Inference for the columns outside some absorbed terms, whose own coefficients have none."""

from dataclasses import dataclass, replace

import numpy as np

from fastreg._inference.constraints import Constraints
from fastreg._inference.covariance import CoefficientCovariance
from fastreg._inference.inference import Inference
from fastreg._inference.wald import WaldTester
from fastreg._inference.whitening import Whitening
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array


@dataclass(eq=False, kw_only=True)
class PartialInference(Inference):
    """``whitening`` and ``coef`` are those of ``other_columns``, less their fitted effects."""

    other_columns: Array
    has_intercept: bool

    @property
    def column_whitening(self) -> Whitening:
        return replace(self.whitening, has_intercept=self.has_intercept)

    @property
    def model_df(self) -> int:
        return super().model_df + self.n_absorbed - self.has_intercept

    @property
    def f_value(self) -> Array:
        if self.meat is not None:
            return np.full(self.n_targets, np.nan)
        with np.errstate(divide="ignore"):
            return self.r2 / (1 - self.r2) * (self.df_resid or np.nan) / self.model_df


class PartialCovariance(CoefficientCovariance):
    """That of ``within``, with NaN for the intercept and the levels."""

    def __init__(self, inference: PartialInference, aliased: Array) -> None:
        self.inference, self.mapping, self.aliased = inference, None, np.append(False, aliased)
        self.other_columns = inference.other_columns
        self.within = CoefficientCovariance(inference.to_plain(), None, aliased[self.other_columns])

    def _expand(self, values: Array) -> Array:
        """From the second axis of ``within`` to that of [intercept, coef]."""
        expanded = np.full((len(values), len(self.aliased), *values.shape[2:]), np.nan)
        expanded[:, self.other_columns + 1] = values[:, 1:]
        return expanded

    def compute_stderr(self) -> Array:
        return self._expand(self.within.compute_stderr())

    def compute_unscaled_stderr(self) -> Array:
        return self._expand(self.within.compute_unscaled_stderr()[None])[0]

    def compute_factors(self) -> Array:
        size = len(self.aliased)
        description = f"The covariance of {size:,} coefficients"
        require_memory(2.0 * self.inference.n_targets * size**2, description, "Use stderr_.")
        return self._expand(self.within.compute_factors())


class PartialTester(WaldTester):
    """A test that names the intercept or a level is NaN."""

    def __init__(self, covariance: PartialCovariance, coef: Array) -> None:
        self._columns = np.append(0, covariance.other_columns + 1)
        super().__init__(covariance.within, coef[:, self._columns])

    def test_constraints(self, constraints: Constraints) -> tuple[Array, int]:
        columns, matrix = constraints.columns, constraints.matrix
        if not np.isin(columns, self._columns[1:]).all():
            return np.full(len(self.coef), np.nan), len(columns if matrix is None else matrix)
        positions = self._columns.searchsorted(columns)
        return super().test_constraints(Constraints(positions, matrix, constraints.values))
