"""Local fits at queries so far away that offsets from them would lose the points' digits.

The kernels measure each point from the query. Here points are measured from one another, and
only differences of squared distances are formed, so any distance keeps its digits.
"""

from itertools import combinations_with_replacement

import numpy as np

from fastreg._kernels.loess.local_fit import OUTPUT_INDICES
from fastreg._runtime.types import Array
from fastreg._solvers.loess.neighbors import NeighborSearch

FIT, _, VARIANCE, SLOPES = OUTPUT_INDICES

_TIE_TOLERANCE = 1e-10  # of the data's range
_RANK_TOLERANCE = 1e-10
_MAX_GAUSSIAN_EXPONENT = 72  # 12 standard deviations, as in the kernels


def compute_kernel_weights(search: NeighborSearch, query: Array) -> Array:
    """Each point's kernel weight, up to a common factor."""
    center, extent = search.center, search.extent
    points, query = (search.training.points - center[:, None]) / extent, (query - center) / extent
    distance = np.hypot.reduce(np.abs(query))
    # (d² − distance²) / distance, and then d − distance, for a point at distance d from the query.
    excess = np.square(points).sum(axis=0) / distance - 2 * (query / distance).dot(points)
    excess /= 1 + np.sqrt(1 + excess / distance)
    if search.k:
        kth_excess = np.partition(excess, search.k - 1)[search.k - 1]
        radius = search.radius_scale * (distance + kth_excess)
        margin = (search.radius_scale - 1) * (distance + kth_excess) + (kth_excess - excess)
    else:
        radius = search.radius_scale / extent
        margin = (radius - distance) - excess
    gap = excess - excess.min()
    gap[gap <= _TIE_TOLERANCE] = 0
    if search.options.kernel == "gaussian":
        exponent = gap * (distance + (excess + excess.min()) / 2) / radius / radius
        return np.exp(-exponent) * (exponent < _MAX_GAUSSIAN_EXPONENT)
    if margin.max() <= _TIE_TOLERANCE:
        return (gap == 0).astype(np.float64)
    margin[margin <= _TIE_TOLERANCE] = 0
    ratio, margin = 1 - margin / radius, margin / margin.max()
    if search.options.kernel == "epanechnikov":
        return margin * (1 + ratio)
    return (margin * (1 + ratio + ratio**2)) ** 3


def extrapolate_fit(
    search: NeighborSearch, query: Array, kernel: Array, weights: Array, y: Array, variances: Array
) -> Array:
    """A query's outputs except LEVERAGE, by Gram-Schmidt on the monomials in order."""
    rows = np.flatnonzero(kernel * weights)
    kernel, weights, y = kernel[rows], (kernel * weights)[rows], y[rows]
    origin = search.training.points[:, rows[weights.argmax()]]
    points = (search.training.points[:, rows] - origin[:, None]) / search.extent
    query, p = (query - origin) / search.extent, len(query)
    # A term is its values at the points, and its value and gradient at the query.
    linear = np.vstack([np.ones(len(rows)), points])
    at_query, gradients = np.append(1, query), np.eye(p + 1, p, -1) / search.extent
    basis: list[tuple[Array, Array]] = []
    result, equivalent_kernel = np.zeros(1 + p), np.zeros(len(rows))
    for a, b in list(combinations_with_replacement(range(p + 1), 2))[: search.n_terms]:
        values = linear[a] * linear[b]
        gradient = gradients[a] * at_query[b] + gradients[b] * at_query[a]
        term, initial = np.append(at_query[a] * at_query[b], gradient), weights.dot(values**2)
        for earlier_values, earlier_term in 2 * basis:  # twice, for orthogonality to rounding
            projection = weights.dot(values * earlier_values)
            values, term = values - projection * earlier_values, term - projection * earlier_term
        if (squares := weights.dot(values**2)) > _RANK_TOLERANCE**2 * initial:
            values, term = values / squares**0.5, term / squares**0.5
            basis.append((values, term))
            coef = weights.dot(values * y)
            y = y - coef * values
            result += coef * term
            equivalent_kernel += term[0] * values
    out = np.full(SLOPES + p, np.nan)
    out[FIT], out[SLOPES:] = result[0], result[1:]
    out[VARIANCE] = variances[rows].dot(np.square(kernel * equivalent_kernel))
    return out
