"""Least squares and ridge from ``LevelMoments``, by block elimination.

A level of weight w and penalty λ takes w / (w + λ) of its mean residual. Its mean then remains in
the problem of the other columns, as one row of weight w·λ / (w + λ). The reference level is one
whose penalty is infinite.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.quadratic.rank import compute_minimum_norm_step
from fastreg._solvers.result import SolverOptions, SolverResult

_ROUNDING_MARGIN = 4


class ReducedProblem(NamedTuple):
    """That of the columns outside the term."""

    moments: Moments
    result: SolverResult
    is_centered: bool
    """Whether it determines an intercept. Unpenalized levels without a reference span one."""

    @property
    def center(self) -> Array:
        """The point that its fit passes through, less the columns' ``origin``."""
        return self.moments.offset if self.is_centered else -self.moments.origin


def compute_shrinkage(weights: Array, l2: Array) -> Array:
    """λ / (w + λ): the fraction of a level's mean residual that its coefficient does not take."""
    totals = weights + l2
    return np.divide(l2, totals, out=np.ones(totals.shape), where=(totals > 0) & (l2 < np.inf))


def solve_eliminated(
    moments: LevelMoments, penalty: ElasticNetPenalty, fit_intercept: bool
) -> tuple[SolverResult, ReducedProblem]:
    """``solve_direct``, but the result's ``r_factor`` is that of the reduced problem."""
    scales, p = ColumnScales.from_moments(moments, penalty, fit_intercept), moments.n_columns
    l2 = np.zeros(p) if scales.l2 is None else scales.l2
    span, others = moments.level_columns, moments.other_columns[: moments.other_count]
    weights = moments.level_weights
    shrinkage = compute_shrinkage(weights, np.append(l2[span], np.inf))
    reduced = _solve_reduced(moments, weights * shrinkage, scales, l2[others], fit_intercept)
    inner = reduced.result
    assert inner.basis is not None
    assert inner.aliased is not None

    def expand_coefficients(coef: Array, targets: Array, target_mean: Array) -> Array:
        """Add the levels' coefficients, for ``targets`` with a row for each level."""
        means, k = moments.level_means[:-1, : len(coef)], len(coef)
        center = reduced.center[:k]
        residuals = targets - target_mean - matmul(means - center, coef)
        return np.insert(coef, span.start, (1 - shrinkage[:-1, None]) * residuals, axis=0)

    k = len(others)
    target_mean = reduced.center[k:]
    coef = expand_coefficients(inner.coef, moments.level_means[:-1, k:], target_mean)
    is_constant = scales.norms <= scales.rounding
    aliased = is_constant.copy()
    aliased[others] |= inner.aliased
    is_basis = ~is_constant
    is_basis[others] = False
    null_vectors = [np.empty((p, 0))]
    if inner.null_space is not None:
        vectors = expand_coefficients(inner.null_space, np.zeros(1), np.zeros(1))
        _remove_rounding(vectors, moments, scales, reduced)
        null_vectors.append(vectors)
    if fit_intercept and not reduced.is_centered:  # the indicators add up to the constant
        null_vectors.append(is_basis[:, None].astype(np.float64))
        is_basis[is_basis.argmax()] = False
    result = SolverResult(coef, np.zeros(coef.shape[1]), inner.deviance, "elimination")
    if (null_space := np.hstack(null_vectors)).size:
        aliased[span] |= null_space[span].any(axis=1)
        coef += compute_minimum_norm_step(coef, null_space, is_constant, scales.norms)
        result.null_space = null_space
    if fit_intercept:
        result.intercept = moments.mean[p:] - np.einsum("j,jk", scales.mean, coef)
    if scales.l2 is not None:
        result.deviance = None
    result.basis = np.append(others[inner.basis], np.flatnonzero(is_basis))
    result.rank, result.aliased, result.r_factor = len(result.basis), aliased, inner.r_factor
    result.moments = moments
    return result, reduced


def _solve_reduced(
    moments: LevelMoments, weights: Array, scales: ColumnScales, l2: Array, fit_intercept: bool
) -> ReducedProblem:
    reduced, k = moments.collapse_levels(weights), len(l2)
    is_centered = bool(fit_intercept and reduced.total_weight)
    if not reduced.total_weight:
        reduced = replace(reduced, total_weight=1.0, offset=-reduced.origin)  # a row of zeros
    # The rank rule compares what remains of a column with the rounding of the whole column.
    norms = np.sqrt(reduced.squares + reduced.total_weight * reduced.mean**2)[:k]
    rounding = scales.rounding[moments.other_columns[:k]]
    np.divide(rounding, norms, out=reduced.precision[:k], where=norms > 0)
    penalty = ElasticNetPenalty(1.0, factors=l2)
    return ReducedProblem(
        reduced, solve_direct(reduced, penalty, SolverOptions(is_centered)), is_centered
    )


def _remove_rounding(
    null_vectors: Array, moments: LevelMoments, scales: ColumnScales, reduced: ReducedProblem
) -> None:
    """Set to zero, in place, each level's entry that the other columns' rounding could explain."""
    span, others = moments.level_columns, moments.other_columns[: moments.other_count]
    rounding = np.einsum("j,jk", scales.rounding[others], np.abs(null_vectors[others]))
    max_weight = reduced.moments.total_weight if reduced.is_centered else np.inf
    norms = np.sqrt(np.minimum(moments.level_weights[:-1], max_weight))
    entries = null_vectors[span]
    entries[np.abs(entries) * norms[:, None] <= _ROUNDING_MARGIN * rounding] = 0
