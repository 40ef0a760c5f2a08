"""The k-nearest-neighbor or fixed-radius neighborhood of each LOESS query."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fastreg._kernels.loess.array_ops import compute_max_offset, find_run_starts
from fastreg._kernels.loess.kd_tree import KDTree
from fastreg._kernels.loess.local_fit import count_terms
from fastreg._kernels.loess.sliding_window import find_windows
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.loess.training_data import TrainingData, invert_permutation, sort_with_order

_LEAF_SIZE = 32
_MAX_RADIUS = 1e20  # times the data's range: a wider kernel is no flatter, and its powers underflow


@dataclass(frozen=True)
class LocalFitOptions:
    """The parameters of each local fit."""

    span: float
    bandwidth: float | None
    degree: int
    kernel: str


@dataclass
class QueryBatch:
    """Queries in an order that keeps neighbors together, with their neighborhoods."""

    queries: Array
    """m × p."""
    radii: Array
    windows: Array | None = None
    """With one predictor, the start and the stop of each query's range of points."""
    order: Array | None = None
    repeats: Array | None = None
    """The multiplicity of each distinct query."""
    excluded: Array | None = None
    """For leave-one-out, the tree index of the point that each query omits."""

    def select(self, indices: Array) -> QueryBatch:
        """The neighborhoods at ``indices``, without ``order`` and ``repeats``."""
        windows = None if self.windows is None else self.windows.take(indices, axis=1)
        excluded = None if self.excluded is None else self.excluded[indices]
        queries = self.queries.take(indices, axis=0)  # several times as fast as indexing
        return QueryBatch(queries, self.radii[indices], windows, excluded=excluded)

    def restore_order(self, values: Array) -> Array:
        """Results in the order in which the queries were given."""
        if self.repeats is not None:
            values = np.repeat(values, self.repeats, axis=1)
        return invert_permutation(values, self.order)


class NeighborSearch:
    """Finds neighborhoods: by a sliding window in one predictor, and by a k-d tree in several."""

    def __init__(self, training: TrainingData, options: LocalFitOptions) -> None:
        self.training, self.options = training, options
        self.n_predictors, self.n_points = p, n = training.points.shape
        self.n_terms = count_terms(p, options.degree)
        # A radius is radius_scale times the k-th nearest distance, or radius_scale if k = 0.
        if options.bandwidth is None:
            self.k = max(1, min(n, math.floor(n * min(options.span, 1) + 1e-5)))
            self.radius_scale = min(math.sqrt(max(options.span, 1)), _MAX_RADIUS)
        else:
            max_radius = _MAX_RADIUS * (float(np.ptp(training.points, axis=1).max()) or 1.0)
            self.k = 0
            self.radius_scale = min(options.bandwidth * training.bandwidth_unit, max_radius)

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.training.points, _LEAF_SIZE)

    @cached_property
    def center(self) -> Array:
        """A point within the data."""
        return self.training.points[:, self.n_points // 2].copy()

    @cached_property
    def extent(self) -> float:
        """The largest offset from ``center``: at least half the range. Infinite if that is 0."""
        return compute_max_offset(self.training.points, self.center) or math.inf

    @cached_property
    def n_neighbors(self) -> float:
        """About how many points have weight in one fit."""
        is_gaussian = self.options.kernel == "gaussian"
        if self.k:
            return self.n_points if is_gaussian else self.k
        subsample = self.training.points[:, :: self.n_points // 128 + 1]
        distances = np.sqrt(sum((row[:, None] - row) ** 2 for row in subsample))
        return self.n_points * np.mean(distances <= self.radius_scale * (12 if is_gaussian else 1))

    @cached_property
    def training_batch(self) -> QueryBatch:
        """The neighborhoods of the training points."""
        if self.n_predictors == 1:
            return self._find_windows(self.training.points[0], None)
        return self._find_radii(self.tree)

    def find_neighborhoods(self, queries: Array) -> QueryBatch:
        """The neighborhoods of p × m queries."""
        if queries is self.training.points:
            return self.training_batch
        if self.n_predictors == 1:
            return self._find_windows(*sort_with_order(queries[0]))
        return self._find_radii(KDTree(np.ascontiguousarray(queries), 4))

    def _find_windows(self, queries: Array, order: Array | None) -> QueryBatch:
        distinct, repeats = _deduplicate_queries(queries[None])
        x, queries, m = self.training.points[0], distinct[0], distinct.shape[1]
        radii, windows = np.empty(m), np.empty((2, m), dtype=np.intp)
        find = partial(find_windows, x, queries, self.k, self.radius_scale, radii, windows)
        parallel_ranges(find, m, 100)
        return QueryBatch(queries[:, None], radii, windows, order, repeats)

    def _find_radii(self, ordered: KDTree) -> QueryBatch:
        distinct, repeats = _deduplicate_queries(ordered.points)
        queries, tree = np.ascontiguousarray(distinct.T), self.tree
        radii = np.ones(len(queries))
        if self.k:
            # Past a few predictors, a tree prunes few points.
            visited = self.n_points if self.n_predictors > 3 else min(self.k, 20_000) + 100
            parallel_ranges(
                lambda a, b: tree.find_radii(queries[a:b], self.k, radii[a:b]),
                len(queries),
                10 * self.n_predictors * visited,
            )
        return QueryBatch(queries, radii * self.radius_scale, None, ordered.order, repeats)


def _deduplicate_queries(queries: Array) -> tuple[Array, Array | None]:
    """The first of each run of equal queries and the run's length, if ties are frequent."""
    if (starts := find_run_starts(queries, 0.8)) is None:
        return queries, None
    return queries.take(starts, axis=1), np.diff(starts, append=queries.shape[1])
