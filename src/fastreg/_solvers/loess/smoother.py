"""One pass of local fits, each by the fastest method that is exact for it.

With one predictor, queries share sliding-window sums or a Gaussian series. Those that remain, and
all queries in several predictors, are solved in groups. Any fit that is still unsolved is rank
deficient or ill-conditioned, and is solved individually.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastreg._design.basis.monomials import get_monomial_table
from fastreg._kernels.loess.array_ops import compute_max_offset, has_nan
from fastreg._kernels.loess.gaussian_series import fit_gaussian_series
from fastreg._kernels.loess.grouped_fit import GroupSolver
from fastreg._kernels.loess.kd_tree import KDTree
from fastreg._kernels.loess.local_fit import KERNELS, OUTPUT_INDICES
from fastreg._kernels.loess.sliding_window import fit_sliding_window
from fastreg._kernels.loess.treecode import Treecode
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import get_thread_count, parallel_ranges, raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.loess.extrapolation import compute_kernel_weights, extrapolate_fit
from fastreg._solvers.loess.neighbors import NeighborSearch, QueryBatch
from fastreg._solvers.method_selection import (
    MAX_GROUPED_TERMS,
    MAX_UNGROUPED_QUERIES,
    MIN_LARGE_NODE_POINTS,
)

FIT, LEVERAGE, VARIANCE, SLOPES = OUTPUT_INDICES
"""The outputs (rows) of a result: see local_fit.pxd."""

_MAX_ROUNDING_ERROR = 4e-10  # the bound on a fit's rounding error, relative to the spread of y
_FAR_OFFSET_RATIO = 1e5  # to the data's extent, past which offsets from a query lose five digits
_KERNEL_DEGREES = {"tricube": 9, "epanechnikov": 2, "gaussian": 19}  # the last to rounding
_QUADRATURE_POINTS = 800  # in a neighborhood, with one predictor or at a box ratio of 1
_UNIFORM_LEVERAGE = 10  # about LEVERAGE times total weight, for a quadratic on uniform points
_REFINEMENT_FACTOR = 0.7  # each refinement step multiplies the box ratio by this
_PILOT_STEPS = 3  # the first estimate of LEVERAGE is this many steps coarser
_MAX_STEPS = 8  # at this step, the fit is exact


@dataclass
class WeightedTargets:
    """Each point's target and weight in one pass. ``variances`` are the v of VARIANCE."""

    y: Array
    weights: Array
    variances: Array
    fallback: WeightedTargets | None = None
    """For queries whose neighbors all have zero weight. Their LEVERAGE is NaN."""


class Smoother:
    """Local fits to one set of weighted targets.

    They are exact unless ``box_ratio`` is positive. Quadrature then replaces the points of each
    tree node whose diameter is at most that many radii.
    """

    def __init__(self, search: NeighborSearch, targets: WeightedTargets) -> None:
        self.search, self.targets = search, targets
        self._kernel = KERNELS[search.options.kernel]
        self._tolerance = max(_MAX_ROUNDING_ERROR * search.training.y_scale, 1e-300)
        self._treecodes: dict[tuple[int, int], Treecode] = {}

    def smooth(self, queries: Array, n_outputs: int = 1, box_ratio: float = 0.0) -> Array:
        """The first ``n_outputs`` of the result for each of p × m queries."""
        search = self.search
        out = self.smooth_batch(search.find_neighborhoods(queries), n_outputs, box_ratio)
        if queries is not search.training.points:
            limit = _FAR_OFFSET_RATIO * search.extent
            if compute_max_offset(queries, search.center) > limit:
                for index in np.flatnonzero(np.abs(queries.T - search.center).max(1) > limit):
                    out[:, index] = self._extrapolate_query(queries[:, index])[:n_outputs]
        return out

    def _extrapolate_query(self, query: Array) -> Array:
        raise_if_cancelled()
        with np.errstate(over="ignore"):
            kernel, targets = compute_kernel_weights(self.search, query), self.targets
            if targets.fallback and not (kernel * targets.weights).any():
                targets = targets.fallback
            arrays = targets.weights, targets.y, targets.variances
            return extrapolate_fit(self.search, query, kernel, *arrays)

    def smooth_batch(self, batch: QueryBatch, n_outputs: int, box_ratio: float = 0.0) -> Array:
        fit = self._fit_by_quadrature if box_ratio else self._fit
        return batch.restore_order(fit(batch, n_outputs, box_ratio))

    def fit_leave_one_out(self, points: Array) -> Array:
        """The fit at each of ``points`` without that point, at its radius in the full fit."""
        batch = self._create_unordered_batch(self.search.training.points[:, points])
        batch.excluded = self.search.tree.order.argsort()[points]
        return self._fit_individually(batch, 1, 0.0)[FIT]

    def compute_hat_matrix(self) -> Array:
        """L, such that the fits at the training points are L·y."""
        points, n = self.search.training.points, self.search.n_points
        treecode, hat = self._create_treecode(KDTree(points, n)), np.zeros((n, n))
        batch = self._create_unordered_batch(points)
        parallel_ranges(
            lambda a, b: treecode.compute_hat_rows(batch.queries[a:b], batch.radii[a:b], hat[a:b]),
            n,
            self._estimate_work(n),
        )
        return hat

    def _create_unordered_batch(self, queries: Array) -> QueryBatch:
        """The neighborhoods of p × m queries, in the order given and with ties repeated."""
        batch = self.search.find_neighborhoods(queries)
        return QueryBatch(queries.T.copy(), batch.restore_order(batch.radii[None])[0])

    def _fit(self, batch: QueryBatch, n_outputs: int, box_ratio: float) -> Array:
        if batch.windows is not None:
            out = self._fit_sorted(batch, batch.windows, n_outputs)
            if not (unsolved := _find_unsolved(out)).size:
                return out
            if len(unsolved) > MAX_UNGROUPED_QUERIES and self.search.options.kernel != "gaussian":
                out[:, unsolved] = self._fit_groups(batch.select(unsolved), n_outputs, 0.0)
        elif self.search.n_terms <= MAX_GROUPED_TERMS:
            out = self._fit_groups(batch, n_outputs, box_ratio)
        else:
            return self._fit_individually(batch, n_outputs, box_ratio)
        if (unsolved := _find_unsolved(out)).size:
            out[:, unsolved] = self._fit_individually(batch.select(unsolved), n_outputs, box_ratio)
        return out

    def _fit_by_quadrature(self, batch: QueryBatch, n_outputs: int, box_ratio: float) -> Array:
        """A fit of high leverage amplifies the quadrature error, and needs a smaller box ratio.

        The leverage is first estimated by a cheap, coarse quadrature.
        """
        pilot_ratio = box_ratio / _REFINEMENT_FACTOR**_PILOT_STEPS
        out = self._fit(batch, max(n_outputs, LEVERAGE + 1), pilot_ratio)
        steps = np.nan_to_num(self._count_steps(out)).clip(0)
        for step in range(_MAX_STEPS + 1):
            if (selected := np.flatnonzero(steps == step)).size:
                ratio = box_ratio * _REFINEMENT_FACTOR**step if step < _MAX_STEPS else 0.0
                out[:, selected] = values = self._fit(batch.select(selected), len(out), ratio)
                steps[selected] = np.nan_to_num(self._count_steps(values), nan=_MAX_STEPS)
        return out[:n_outputs]

    def _count_steps(self, values: Array) -> Array:
        """The refinement steps that each fit needs. NaN where the fit is NaN."""
        leverages = np.where(np.isnan(values[FIT]), np.nan, values[LEVERAGE])
        total_weight = self.search.n_neighbors * self._mean_weight
        with np.errstate(divide="ignore", invalid="ignore"):
            excess = np.log(leverages * (total_weight / _UNIFORM_LEVERAGE))
        return np.minimum(np.floor(-0.4 * excess / math.log(_REFINEMENT_FACTOR)), _MAX_STEPS)

    def _fit_sorted(self, batch: QueryBatch, windows: Array, n_outputs: int) -> Array:
        """Fit sorted queries from shared sums, leaving NaN where those would not be exact."""
        queries, work = batch.queries[:, 0], 2500 if n_outputs > VARIANCE else 1000
        out = np.empty((n_outputs, len(queries)))
        if self.search.options.kernel == "gaussian":
            # A run of queries gathers its points once, so only large nodes need grids.
            treecode = self.get_treecode(1, n_outputs)
            parallel_ranges(
                lambda a, b: fit_gaussian_series(treecode, queries, batch.radii, out, a, b),
                len(queries),
                2 * work,
            )
            return out
        targets, x = self.targets, self.search.training.points[0]
        arrays = x, targets.weights, targets.y, targets.variances, queries, batch.radii, windows
        settings = self._kernel, self.search.options.degree, self._tolerance, out
        parallel_ranges(
            lambda a, b: fit_sliding_window(*arrays, *settings, a, b), len(queries), work
        )
        return out

    def _fit_groups(self, batch: QueryBatch, n_outputs: int, box_ratio: float) -> Array:
        m, search = len(batch.radii), self.search
        treecode, out = self.get_treecode(m, n_outputs, box_ratio), np.empty((n_outputs, m))
        terms = get_monomial_table(search.n_predictors, max(1, 2 * search.options.degree), True)
        settings = treecode, terms.steps, terms.products, n_outputs, self._mean_weight

        def fit(start: int, stop: int) -> None:
            groups = GroupSolver(*settings)
            groups.fit(batch.queries, batch.radii, batch.windows, box_ratio, out, start, stop)

        parallel_ranges(fit, m, (self._estimate_point_count(box_ratio) + 100) * (40 + terms.size))
        return out

    def _fit_individually(self, batch: QueryBatch, n_outputs: int, box_ratio: float) -> Array:
        m = len(batch.radii)
        treecode, out = self.get_treecode(m, n_outputs, box_ratio), np.empty((n_outputs, m))

        def fit(start: int, stop: int) -> None:
            part = slice(start, stop)
            excluded = None if batch.excluded is None else batch.excluded[part]
            treecode.fit(batch.queries[part], batch.radii[part], excluded, box_ratio, out[:, part])

        parallel_ranges(fit, m, self._estimate_work(self._estimate_point_count(box_ratio)))
        if self._fallback and (unsolved := _find_unsolved(out)).size:
            remaining = batch.select(unsolved)
            out[:, unsolved] = self._fallback._fit_individually(remaining, n_outputs, box_ratio)
            out[LEVERAGE:VARIANCE, unsolved] = np.nan
        return out

    @cached_property
    def _fallback(self) -> Smoother | None:
        fallback = self.targets.fallback
        return None if fallback is None else Smoother(self.search, fallback)

    @cached_property
    def _mean_weight(self) -> float:
        return float(self.targets.weights.mean())

    def _estimate_point_count(self, box_ratio: float) -> float:
        """The approximate number of points or quadrature points that a fit reads."""
        p, count = self.search.n_predictors, self.search.n_neighbors
        if p == 1:
            return min(count, _QUADRATURE_POINTS)
        cutoff = 4 if self.search.options.kernel == "gaussian" else 1
        return min(count, _QUADRATURE_POINTS * (cutoff / box_ratio) ** p) if box_ratio else count

    def _estimate_work(self, point_count: float) -> float:
        """The cost of one fit. With many terms, Gram-Schmidt is likely to be needed."""
        k = self.search.n_terms
        return (point_count + 100 + k) * (50 + k * k * (1 if k <= 10 else 10))

    def get_treecode(self, n_queries: int, n_outputs: int, box_ratio: float = 0.0) -> Treecode:
        """The cached treecode whose quadrature grids suit ``n_queries`` fits."""
        search, order, min_size = self.search, 0, 0
        if search.n_predictors == 1:
            # One more than the degree of the kernel, or of its square, times a term's square.
            order = _KERNEL_DEGREES[search.options.kernel] * (2 if n_outputs > VARIANCE else 1)
            order = min(max(order + 2 * search.options.degree + 1, 8), 24)
            min_size = MIN_LARGE_NODE_POINTS if 200 * n_queries < search.n_points else 0
        elif box_ratio:
            order = 4 if search.n_predictors == 2 else 3
        if (order, min_size) not in self._treecodes:
            treecode = self._create_treecode(search.tree)
            if order:
                treecode.build_quadrature(order, search.n_neighbors, min_size)
            self._treecodes[order, min_size] = treecode
        return self._treecodes[order, min_size]

    def _create_treecode(self, tree: KDTree) -> Treecode:
        search, targets, training = self.search, self.targets, self.search.training
        k = search.n_terms
        require_memory(
            get_thread_count() * k * (search.n_points + 9 * k),
            f"A local polynomial of {k:,} terms on {search.n_points:,} rows",
            "Use fewer predictors or a lower degree.",
        )
        weights, y, variances = (
            values if search.n_predictors == 1 else values.take(tree.order)
            for values in (targets.weights, targets.y, targets.variances)
        )
        origin, degree = training.origin / training.scale, search.options.degree
        return Treecode(tree, weights, y, variances, origin, self._kernel, degree, self._tolerance)


def _find_unsolved(out: Array) -> Array:
    """The columns of a result whose fit is NaN."""
    return np.flatnonzero(np.isnan(out[FIT])) if has_nan(out[FIT]) else np.empty(0, np.intp)
