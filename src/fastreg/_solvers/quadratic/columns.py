"""The norm, rounding error and L2 penalty of each column, by which solvers scale and test it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastreg._moments.columns import ColumnMoments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.quadratic.rank import compute_rounding_norms


@dataclass(slots=True)
class ColumnScales:
    mean: Array
    l2: Array | None
    """The diagonal of the penalty's quadratic term. None if it is zero."""
    norms: Array
    """The square roots of the diagonal of the normal equations."""
    rounding: Array

    @classmethod
    def from_moments(cls, moments: Moments, penalty: ElasticNetPenalty, centered: bool) -> Self:
        p = moments.n_columns
        sums = moments.total_weight, moments.mean[:p], moments.squares[:p]
        return cls._from_sums(*sums, moments.precision[:p], penalty, centered)

    @classmethod
    def from_columns(
        cls,
        columns: ColumnMoments,
        precision: float | Array,
        penalty: ElasticNetPenalty,
        centered: bool,
    ) -> Self:
        sums = columns.total_weight, columns.mean, columns.get_squares(True)
        return cls._from_sums(*sums, precision, penalty, centered)

    @classmethod
    def _from_sums(
        cls,
        weight: float,
        mean: Array,
        squares: Array,
        precision: float | Array,
        penalty: ElasticNetPenalty,
        centered: bool,
    ) -> Self:
        uncentered = squares + weight * mean * mean
        diagonal, l2 = squares if centered else uncentered, None
        if penalty:
            l2 = penalty.resolve_scales(mean, squares / weight).get_quadratic_term(len(mean))
            diagonal = diagonal + l2
            precision = np.where(l2 > 0, EPS, precision)  # a penalty resolves near-dependence
        norms = np.sqrt(diagonal)
        return cls(mean, l2, norms, compute_rounding_norms(norms, np.sqrt(uncentered), precision))

    @property
    def divisors(self) -> Array:
        """The norms, with infinity for a constant column, which fixes its coefficient at 0."""
        return np.where(self.norms > self.rounding, self.norms, np.inf)
