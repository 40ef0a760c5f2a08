"""Gaussian radial basis functions (RBF), with centers chosen by k-means."""

import heapq
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.cluster.vq import vq
from scipy.spatial import KDTree

from fastreg._design.base import Design
from fastreg._design.basis.base import Basis
from fastreg._kernels.basis import RadialRows
from fastreg._kernels.rows import Rows
from fastreg._runtime.threads import limit_blas_threads, raise_if_cancelled
from fastreg._runtime.types import Array

_MIN_SAMPLE = 4000
_SAMPLE_PER_CENTER = 20
_LLOYD_STEPS = 4
_OVERLAP = 1.5  # narrower functions make the fit oscillate; wider ones need huge coefficients


@dataclass(eq=False)
class RBFExpansion(Basis):
    """exp(−‖(x − center) / scales‖² / (2·width²)), for each center and its width."""

    centers: Array
    widths: Array
    scales: Array

    @property
    def size(self) -> int:
        return len(self.centers)

    @property
    def row_work(self) -> float:
        return self.size * (30.0 + 2 * len(self.scales))

    def create_rows(self, source: Rows) -> Rows:
        origin, inverse_scales = self.centers[0], 1 / self.scales
        centers = (self.centers - origin) * inverse_scales
        return RadialRows(source, origin, inverse_scales, centers, 0.5 / self.widths**2)

    def get_names(self, inputs: list[str]) -> list[str]:
        return [f"rbf{center}" for center in range(self.size)]

    def check_same_span(self, other: Self) -> None:
        for name in ("centers", "widths", "scales"):
            if not np.array_equal(getattr(self, name), getattr(other, name)):
                raise ValueError(f"Moments of radial bases with different {name} cannot merge.")


def select_centers(design: Design, weights: Array | None, scales: Array, count: int) -> Array:
    """The means of ``count`` clusters of rows, or every distinct row if there are fewer.

    Lloyd's k-means on a fixed sample, from a deterministic initialization.
    """
    n, size = design.shape[0], max(_MIN_SAMPLE, _SAMPLE_PER_CENTER * count)
    if n > size:
        # A stratified sample covers sorted rows, and does not alias with a period in them.
        edges = np.arange(size + 1) * n // size
        indices = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        design, weights = design.take(indices), None if weights is None else weights[indices]
    points = np.array(design.to_dense(), dtype=np.float64, order="C")
    origin = points[0].copy()
    points = (points - origin) / scales
    weights = np.ones(len(points)) if weights is None else weights / weights.max()

    with limit_blas_threads(points.size * count):
        centers = _initialize_by_bisection(points, weights, count)
        for _ in range(_LLOYD_STEPS):
            nearest, _ = vq(points, centers, check_finite=False)
            totals = np.bincount(nearest, weights, len(centers))[:, None]
            sums = [np.bincount(nearest, weights * values, len(centers)) for values in points.T]
            np.divide(np.transpose(sums), totals, out=centers, where=totals > 0)
    return centers[np.lexsort(centers.T[::-1])] * scales + origin


def _initialize_by_bisection(points: Array, weights: Array, count: int) -> Array:
    """Split the cell of largest scatter at its mean, on its widest axis, up to ``count`` cells."""
    cells: list[tuple[float, int, Array, Array, Array]] = []

    def add_cell(members: Array) -> None:
        values, cell_weights = points[members], weights[members]
        mean = values[0] + cell_weights.dot(values - values[0]) / cell_weights.sum()
        scatter = cell_weights.dot((values - mean) ** 2)
        axis = _find_first_maximum(scatter)
        is_above = values[:, axis] > mean[axis]
        gain = scatter.sum() if 0 < is_above.sum() < len(members) else 0.0
        heapq.heappush(cells, (-gain, members[0], mean, members, is_above))

    add_cell(np.arange(len(points)))
    while len(cells) < count and cells[0][0] < 0:
        raise_if_cancelled()
        *_, members, is_above = heapq.heappop(cells)
        add_cell(members[is_above])
        add_cell(members[~is_above])
    return np.array([cell[2] for cell in cells])


def _find_first_maximum(values: Array) -> int:
    """Standardized columns tie, and the choice among them must not depend on rounding."""
    return int((values >= (1 - 1e-6) * values.max()).argmax())


def compute_neighbor_widths(centers: Array) -> Array | None:
    """In proportion to each center's distance from the nearest two. None if all coincide."""
    distinct = np.unique(centers, axis=0)
    if len(distinct) == 1:
        return None
    distances, _ = KDTree(distinct).query(centers, min(len(distinct), 3))
    return _OVERLAP * distances[:, 1:].mean(axis=1)
