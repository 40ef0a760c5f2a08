"""A categorical term with many levels, as a few columns that give every subset the same fit.

In any subset, the levels' effects are a combination of the levels' means of the other columns and
of y. So the search needs only a basis of those means, and the count of the parameters it omits.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr

from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import Array


@dataclass(frozen=True)
class ReducedTerm:
    start: int
    basis: Array
    """Levels × the columns that replace their indicators."""
    omitted_df: int

    @property
    def omitted_columns(self) -> slice:
        return slice(self.start + self.basis.shape[1], self.start + len(self.basis))

    def expand_coefs(self, coefs: Array) -> Array:
        """Rows of coefficients of the whole design, from those of the reduced one."""
        before, reduced, after = np.split(coefs, [self.start, self.omitted_columns.start], axis=1)
        return np.hstack([before, matmul(reduced, self.basis.T), after])


def reduce_term(moments: LevelMoments, centered: bool) -> tuple[Moments, ReducedTerm]:
    weights, others = moments.level_weights, moments.other_columns
    levels, zero = np.flatnonzero(weights[:-1]), -moments.origin[others]
    if centered:  # the effects are relative to the reference, or else to another level
        reference, levels = (-1, levels) if weights[-1] else (levels[-1], levels[:-1])
        zero = moments.level_means[reference]
    scales = np.sqrt(weights[levels, None])
    means = (moments.level_means[levels] - zero) * scales
    vectors = call_lapack(4 * means.size * len(zero), lambda: qr(means, mode="economic")[0])
    width = vectors.shape[1]
    basis = np.zeros((len(weights), width))
    basis[levels] = vectors / scales
    order = np.insert(width + np.arange(moments.other_count), moments.start, np.arange(width))
    reduced = moments.collapse_levels(weights, basis).select(order)
    term = ReducedTerm(moments.start, basis[:-1], len(levels) - width)
    return replace(reduced, log_weight_sum=moments.log_weight_sum), term
