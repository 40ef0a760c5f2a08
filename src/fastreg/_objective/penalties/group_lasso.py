"""The group lasso penalty (Yuan and Lin), which zeroes the coefficients of a group together."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from fastreg._objective.penalties.elastic_net import MIN_L1_RATIO, ElasticNetPenalty
from fastreg._runtime.types import Array


@dataclass(slots=True, eq=False)
class GroupLassoPenalty(ElasticNetPenalty):
    """The elastic net whose L1 term is strength·l1_ratio·Σ √size·‖factor·s·b‖₂, over the groups.

    It has no constraint. The columns of a p × K argument are independent targets.
    """

    is_separable: ClassVar[bool] = False
    groups: Array = field(kw_only=True)
    """Each column's label, from 0 without gaps. An unpenalized column is alone in its group."""
    sizes: Array = field(kw_only=True)
    """The size of each column's group, which ``select_columns`` does not change."""

    def with_strength(self, strength: float) -> Self:
        return replace(self, strength=strength)

    def select_columns(self, columns: Array) -> Self:
        subset = super().select_columns(columns)
        subset.groups = np.unique_inverse(self.groups[columns]).inverse_indices
        subset.sizes = self.sizes[columns]
        return subset

    def get_weights(self, n_columns: int, power: int) -> Array:
        weights = super().get_weights(n_columns, power)
        return weights * np.sqrt(self.sizes) if power == 1 else weights

    def expand_to_groups(self, mask: Array) -> Array:
        return np.bincount(self.groups, mask)[self.groups] > 0

    def compute_norms(self, values: Array) -> Array:
        """The norm of each column's group, along the last axis of ``values``."""
        squares = np.square(values).reshape(-1, len(self.groups))
        sums = np.array([np.bincount(self.groups, row) for row in squares])
        return np.sqrt(sums).take(self.groups, axis=1).reshape(values.shape)

    def compute_value(self, coef: Array) -> float:
        squares = np.atleast_2d(self.get_weights(len(coef), 1) * coef.T) ** 2
        norms = sum(np.sqrt(np.bincount(self.groups, row)).sum() for row in squares)
        return self.compute_quadratic_form(coef) / 2 + self.strength * self.l1_ratio * float(norms)

    def compute_kkt_violation(self, coef: Array, gradient: Array) -> Array:
        thresholds = self.get_l1_term(len(coef))
        gradient = gradient.T + self.get_quadratic_term(len(coef)) * coef.T
        ratios = _divide_or_zero(-gradient, thresholds)
        norms = self.compute_norms(thresholds * coef.T)
        at_zero = ratios / np.maximum(self.compute_norms(ratios), 1)
        directions = np.where(norms > 0, _divide_or_zero(thresholds * coef.T, norms), at_zero)
        return np.abs(gradient + thresholds * directions).T

    def compute_entry_strengths(self, gradient: Array) -> Array:
        weights = (self.l1_ratio or MIN_L1_RATIO) * self.get_weights(len(gradient), 1)
        return self.compute_norms(_divide_or_zero(gradient.T, weights)).T

    def find_suppressed_columns(self, coef: Array, curvatures: Array) -> Array:
        """In an active group, the norm shrinks like an L2 term of threshold² over the norm."""
        thresholds = self.get_l1_term(len(coef))
        return (coef == 0) | (thresholds**2 > curvatures * self.compute_norms(thresholds * coef))


def _divide_or_zero(values: Array, divisors: Array) -> Array:
    return np.divide(values, divisors, np.zeros(values.shape), where=divisors > 0)


def group_penalty(penalty: ElasticNetPenalty, labels: Array) -> ElasticNetPenalty:
    """``penalty`` on groups of the columns with equal ``labels``, which are 0 or more."""
    if penalty.factors is not None:
        labels = np.where(penalty.factors > 0, labels, -1 - np.arange(len(labels)))
    _, groups, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) == len(labels):
        return penalty
    settings = penalty.strength, penalty.l1_ratio, penalty.factors, penalty.standardize
    return GroupLassoPenalty(*settings, groups=groups, sizes=sizes[groups])
