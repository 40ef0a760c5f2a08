"""A ridge path with an eliminated term: one reduced problem for each alpha."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr

from fastreg._io.dataset import Dataset
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._moments.triangular import invert_triangular
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack, raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.solver import ReducedProblem, compute_shrinkage, solve_eliminated
from fastreg._solvers.elimination.term import split_widest_term
from fastreg._solvers.quadratic.ridge_path.segments import (
    PathSegment,
    ResidualFunction,
    SpectralSegment,
)

_KRYLOV_DEPTH = 3


@dataclass
class _LevelSegment(SpectralSegment):
    """After elimination, a row is [z − m, 0] + shrinkage·[m, 1], for its level's means m."""

    min_leverage_complement = 1e-6

    moments: LevelMoments
    alphas: Array
    unit_l2: Array
    """Of each level, at alpha = 1. That of the reference level is not used."""
    factors: Array
    """(k + 1) × (k + 1) × alphas: F, with F·Fᵀ the inverse of the reduced Gram matrix."""

    def count_row_values(self, row_count: int) -> int:
        return self.factors[0].size

    def _read_rows(self, data: Dataset) -> tuple[Array, Array, Array, Array]:
        """Each row's level, its deviations in [z, y], its level's means and their shrinkage."""
        term, moments = split_widest_term(data.X), self.moments
        assert term is not None
        codes, origin, k = term.codes, moments.origin[moments.other_columns], moments.other_count
        means = moments.level_means[codes]
        values = np.hstack([term.others.copy_shifted(origin[:k]), data.y - origin[k:]])
        return codes, values - means, means, self._compute_shrinkage(codes)

    def _compute_shrinkage(self, codes: Array) -> Array:
        l2 = self.unit_l2[codes, None] * self.alphas
        l2[codes == len(self.unit_l2) - 1] = np.inf
        return compute_shrinkage(self.moments.level_weights[codes, None], l2)

    def create_residual_function(self, data: Dataset) -> ResidualFunction:
        moments, k, (count, _, target_count) = self.moments, len(self.factors) - 1, self.coefs.shape
        origin, slopes = (
            moments.origin[moments.other_columns],
            self.coefs[:, moments.other_columns[:k]],
        )
        # [z, y, 1] @ matrix has the whitened row and then the residuals, for each alpha.
        matrix = np.zeros((k + target_count + 1, k + 1 + target_count, count))
        matrix[np.r_[:k, -1], : k + 1] = self.factors
        matrix[:k, k + 1 :] = -slopes.transpose(1, 2, 0)
        matrix[k:-1, k + 1 :] = np.eye(target_count)[:, :, None]
        matrix[-1, k + 1 :] = (origin[k:] - self.intercepts - origin[:k] @ slopes).T
        matrix = matrix.reshape(len(matrix), -1)

        def compute_residuals(rows: slice) -> tuple[Array, Array]:
            chunk = data.take(rows)
            codes, deviations, means, shrinkage = self._read_rows(chunk)
            products = np.pad(means, ((0, 0), (0, 1)), constant_values=1) @ matrix
            products = products.reshape(len(codes), -1, count)
            products *= shrinkage[:, None]
            products += (deviations @ matrix[:-1]).reshape(products.shape)
            weights = 1.0 if chunk.weights is None else chunk.weights[:, None]
            fractions = weights / moments.level_weights[codes, None]
            # Both results are divided by 1 − the level's own leverage, which does not cancel.
            own = np.maximum(1 - fractions, 0) + fractions * shrinkage
            scales = np.divide(1, own, out=np.zeros(own.shape), where=own > 0)
            whitened = products[:, : k + 1]
            complements = (own - weights * np.einsum("ija,ija->ia", whitened, whitened)) * scales
            return (products[:, k + 1 :] * scales[:, None]).swapaxes(1, 2), complements

        return compute_residuals

    def compute_sensitivity(self, data: Dataset, rows: Array, combination: Array) -> Array:
        moments, k = self.moments, len(self.factors) - 1
        weights = moments.level_weights[:, None]
        sums = (1 - self._compute_shrinkage(np.arange(len(weights)))) * np.append(
            combination[moments.level_columns], 0
        )[:, None]
        rhs = -np.vstack([matmul(moments.level_means[:, :k].T, sums), sums.sum(axis=0)])
        rhs[:k] += combination[moments.other_columns[:k], None]
        step = np.einsum("ija,ja->ia", self.factors, np.einsum("ija,ia->ja", self.factors, rhs))
        codes, deviations, means, shrinkage = self._read_rows(data.take(rows))
        change = deviations[:, :k] @ step[:k] + shrinkage * (means[:, :k] @ step[:k] + step[k])
        change += sums[codes] / weights[codes]
        return change if data.weights is None else change * data.weights[rows, None]


def compute_level_segments(
    moments: LevelMoments, penalty: ElasticNetPenalty, fit_intercept: bool, alphas: Array
) -> list[PathSegment]:
    """``alphas`` multiply ``penalty``. The unpenalized fits are a segment of their own."""
    groups = [np.flatnonzero(alphas == 0), np.flatnonzero(alphas)]
    return [_solve_segment(moments, penalty, fit_intercept, alphas, x) for x in groups if x.size]


def _solve_segment(
    moments: LevelMoments,
    penalty: ElasticNetPenalty,
    fit_intercept: bool,
    alphas: Array,
    indices: Sequence[int] | Array,
) -> _LevelSegment:
    p, k, alphas = moments.n_columns, moments.other_count, alphas[indices]
    coefs = np.empty((len(alphas), p, moments.n_targets))
    intercepts, df = np.empty((len(alphas), moments.n_targets)), np.empty(len(alphas))
    factors, l2 = np.empty((k + 1, k + 1, len(alphas))), penalty.get_quadratic_term(p)
    weights, level_l2 = moments.level_weights, l2[moments.level_columns]
    for index in np.argsort(-alphas).tolist():
        raise_if_cancelled()
        alpha = float(alphas[index])
        result, reduced = solve_eliminated(
            moments, penalty.with_strength(alpha * penalty.strength), fit_intercept
        )
        coefs[index], intercepts[index] = result.coef, result.intercept
        factor = factors[..., index] = _invert_reduced(reduced, k)
        shrinkage = compute_shrinkage(weights, np.append(alpha * level_l2, np.inf))
        between = matmul(moments.level_means[:, :k], factor[:k]) + factor[k]
        df[index] = np.einsum("i,ij,ij", weights * shrinkage**2, between, between)
        df[index] += np.square(matmul(moments.within[:, :k], factor[:k])).sum()
        df[index] += (1 - shrinkage).sum() - fit_intercept
    fits = np.asarray(indices), coefs, intercepts, df.clip(0), result
    return _LevelSegment(*fits, moments, alphas, np.append(level_l2, 0), factors)


def _invert_reduced(reduced: ReducedProblem, k: int) -> Array:
    """F for the rows [z − origin, 1]. Without an intercept, the last entry restores the origin."""
    basis, r_factor = reduced.result.basis, reduced.result.r_factor
    assert basis is not None
    assert r_factor is not None
    factor = np.zeros((k + 1, k + 1))
    if basis.size:
        factor[basis, : len(basis)] = np.triu(invert_triangular(r_factor))
    factor[k] = -np.einsum("j,jk", reduced.center[:k], factor[:k])
    factor[k, k] = reduced.is_centered * reduced.moments.total_weight**-0.5
    return factor


def compress_levels(moments: LevelMoments, norms: Array, centered: bool) -> tuple[Moments, Array]:
    """Dense moments in which a few orthonormal combinations replace the indicators over ``norms``.

    The indicators' correlation matrix is the identity, apart from their fractions. So the small
    eigenvalues of the whole matrix, and the fit, are in a short Krylov space of its border.
    """
    weights, span = moments.level_weights[:-1], moments.level_columns
    center = moments.offset if centered else -moments.origin
    deviations = moments.level_means[:-1] - center[moments.other_columns]
    deviations /= norms[moments.other_columns]
    blocks = [np.column_stack([deviations, np.ones(len(weights))])]
    blocks[0] *= (weights / norms[span])[:, None]
    fractions = weights / moments.total_weight
    while centered and len(blocks) < _KRYLOV_DEPTH:
        blocks.append(blocks[-1] * (fractions / (1 - fractions))[:, None])
    vectors = np.column_stack([norms[span] * (weights > 0), *blocks])
    work = 4 * vectors.size * vectors.shape[1]
    basis = call_lapack(work, lambda: qr(vectors, mode="economic")[0])
    values = np.pad(basis / norms[span, None], ((0, 1), (0, 0)))
    norms = np.append(np.ones(basis.shape[1]), norms[moments.other_columns])
    return moments.collapse_levels(moments.level_weights, values), norms
