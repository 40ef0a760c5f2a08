"""The elastic net penalty, of which the ridge (L2) and the lasso (L1) are the two ends."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastreg._design.base import compute_scales
from fastreg._objective.penalties.base import Penalty
from fastreg._runtime.types import Array

MIN_L1_RATIO = 1e-3
"""No ridge penalty zeroes a coefficient, so its path starts where that of this ratio would."""


@dataclass(slots=True, eq=False)  # not frozen, which would triple the cost of construction
class ElasticNetPenalty(Penalty):
    """strength·Σ factor·(l1_ratio·|s·b| + (1 − l1_ratio)·(s·b)²/2), with b ≥ 0 if ``positive``.

    s is the column's standard deviation with ``standardize``, and otherwise 1.
    """

    strength: float = 0.0
    l1_ratio: float = 0.0
    factors: Array | None = None
    """One for each design column."""
    standardize: bool = False
    """True only until ``resolve_scales`` replaces it with ``scales``."""
    positive: bool = False
    scales: Array | None = None

    def __bool__(self) -> bool:
        return bool(self.strength > 0 and (self.factors is None or self.factors.any()))

    @property
    def has_l1(self) -> bool:
        return self.l1_ratio > 0 and bool(self)

    @property
    def is_smooth(self) -> bool:
        return not (self.positive or self.has_l1)

    def with_strength(self, strength: float) -> Self:
        return type(self)(
            strength, self.l1_ratio, self.factors, self.standardize, self.positive, self.scales
        )

    def resolve_scales(self, mean: Array, variance: Array) -> Self:
        if not self.standardize:
            return self
        scales = compute_scales(mean, variance, constant_scale=1.0)
        return replace(self, standardize=False, scales=scales)

    def select_columns(self, columns: Array) -> Self:
        """The penalty on a subset of the coefficients."""
        factors = None if self.factors is None else self.factors[columns]
        scales = None if self.scales is None else self.scales[columns]
        return replace(self, factors=factors, scales=scales)

    def get_weights(self, n_columns: int, power: int) -> Array:
        """factor·s^power: the weights of the L1 term for ``power=1``, of the L2 term for 2."""
        assert not self.standardize, "resolve_scales must be called first"
        weights = np.ones(n_columns) if self.factors is None else self.factors
        return weights if self.scales is None else weights * self.scales**power

    def get_l1_term(self, n_columns: int) -> Array:
        """The multiplier of each |b|, which is its soft threshold."""
        return self.strength * self.l1_ratio * self.get_weights(n_columns, 1)

    def get_quadratic_term(self, n_columns: int) -> Array:
        return self.strength * (1 - self.l1_ratio) * self.get_weights(n_columns, 2)

    def compute_quadratic_form(self, coef: Array) -> float:
        """bᵀ·Q·b, summed over the columns of ``coef``."""
        if not self.strength or self.l1_ratio == 1:
            return 0.0
        if self.factors is None and self.scales is None:  # small GLM fits call this in each step
            values = coef.ravel()
            return self.strength * (1 - self.l1_ratio) * float(np.einsum("i,i", values, values))
        return float((self.get_quadratic_term(len(coef)) * coef.T * coef.T).sum())

    def compute_value(self, coef: Array) -> float:
        value = self.compute_quadratic_form(coef) / 2
        if self.strength and self.l1_ratio:
            value += float((self.get_l1_term(len(coef)) * np.abs(coef.T)).sum())
        return value

    def compute_kkt_violation(self, coef: Array, gradient: Array) -> Array:
        thresholds = self.get_l1_term(len(coef))
        gradient = gradient.T + self.get_quadratic_term(len(coef)) * coef.T
        at_zero = np.maximum((-gradient if self.positive else np.abs(gradient)) - thresholds, 0)
        return np.where(coef.T, np.abs(gradient + np.sign(coef.T) * thresholds), at_zero).T

    def compute_entry_strengths(self, gradient: Array) -> Array:
        weights = (self.l1_ratio or MIN_L1_RATIO) * self.get_weights(len(gradient), 1)
        sizes = np.maximum(-gradient.T, 0) if self.positive else np.abs(gradient.T)
        return np.divide(sizes, weights, np.zeros(sizes.shape), where=weights > 0).T
