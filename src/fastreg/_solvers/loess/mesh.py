"""Interpolation of local fits in several predictors, by adaptive mesh refinement."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastreg._kernels.loess.interpolation import interpolate_mesh
from fastreg._runtime.threads import parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.loess.neighbors import NeighborSearch
from fastreg._solvers.loess.smoother import FIT, Smoother
from fastreg._solvers.method_selection import (
    MAX_DIRECT_LOESS_WORK,
    MAX_MESH_PREDICTORS,
    MIN_NEIGHBORS_PER_AXIS,
)

_SIDE_VERTICES = 5  # vertices along each side of a cell, as in the kernel
_MAX_SAMPLE_SIZE = 30_000  # queries that estimate the count in each cell
_N_CHECKS = 48  # exact fits at random queries, and as many at outlying ones
_BOX_RATIOS = 0.85, 0.6, 0.42, 0.3, 0.21, 0.15, 0.1
# The fractions of the error bound for quadrature, for a cell's estimate and for the checked fits.
_QUADRATURE_FRACTION, _CELL_FRACTION, _CHECK_FRACTION = 0.15, 0.25, 0.7
_ERROR_REDUCTION = 6  # from bisecting a cell: 16 if the fit is smooth, about 2 for a rough radius

ErrorBound = Callable[[Array], Array]
"""The error allowed in each entry of a result, given the result."""


@dataclass(frozen=True)
class Mesh:
    """Nested cells in a box. See ``interpolate_mesh`` for the links and values."""

    low: Array
    width: Array
    links: Array
    values: Array
    box_ratio: float
    """Of the fits at its vertices, and at the queries in cells that have no values."""

    def map_to_unit_cube(self, queries: Array) -> Array:
        """m × p coordinates in the unit cube. A query off an axis of zero width is outside it."""
        width = np.where(self.width > 0, self.width, 1e-100)
        return np.ascontiguousarray(((queries - self.low[:, None]) / width[:, None]).T)

    def evaluate(self, smoother: Smoother, queries: Array) -> tuple[Array, Array]:
        """The result at p × m queries, and which of them were not interpolated."""
        coordinates, n_outputs = self.map_to_unit_cube(queries), self.values.shape[1]
        out = np.empty((n_outputs, len(coordinates)))
        parallel_ranges(
            lambda a, b: interpolate_mesh(self.links, self.values, coordinates[a:b], out[:, a:b]),
            len(coordinates),
            400 + 8 * n_outputs * self.values.shape[2],
        )
        direct = np.flatnonzero(np.isnan(out[FIT]))
        is_inside = (np.abs(coordinates[direct] - 0.5) <= 0.5).all(axis=1)
        for box_ratio, selected in (self.box_ratio, direct[is_inside]), (0.0, direct[~is_inside]):
            if selected.size:
                out[:, selected] = smoother.smooth(queries[:, selected], n_outputs, box_ratio)
        return out, direct


def prefers_direct_fit(search: NeighborSearch, n_queries: int) -> bool:
    """Whether solving at every query is about as fast as a mesh."""
    p = search.n_predictors
    return (
        not 1 < p <= MAX_MESH_PREDICTORS
        or n_queries < 20 * _SIDE_VERTICES**p
        or n_queries * search.n_neighbors <= MAX_DIRECT_LOESS_WORK
    )


def interpolate_fits(
    smoother: Smoother, queries: Array, n_outputs: int, error_bound: ErrorBound, tol: float
) -> tuple[Array, Mesh | None, float]:
    """A result within the allowed error, its mesh, and the largest error found in a checked fit.

    If no mesh both saves work and passes its checks, the result is exact and there is no mesh.
    """
    generator, (p, m) = np.random.default_rng(0), queries.shape
    checked = np.concatenate(
        [generator.integers(m, size=_N_CHECKS), _select_outlying_queries(queries)]
    )
    batch = smoother.search.find_neighborhoods(queries[:, checked])
    exact = smoother.smooth_batch(batch, n_outputs)
    box_ratio = 0.0
    # The error is O(box_ratio⁴). The checks alone would miss grids that few fits use.
    max_ratio = 3.5 * tol**0.25 if p <= 3 else 0.0
    min_ratio = MIN_NEIGHBORS_PER_AXIS / max(smoother.search.n_neighbors, 1) ** (1 / p)
    for candidate in (value for value in _BOX_RATIOS if min_ratio <= value <= max_ratio):
        errors = np.abs(smoother.smooth_batch(batch, n_outputs, candidate) - exact)
        if not (errors > _QUADRATURE_FRACTION * error_bound(exact)).any():
            box_ratio = candidate
            break

    for divisor in 1, 2, 4:
        fraction = _CELL_FRACTION / divisor
        mesh = _refine_mesh(
            smoother, box_ratio / divisor, queries, n_outputs, error_bound, fraction
        )
        if not (len(mesh.values) or mesh.box_ratio):
            break
        values, direct = mesh.evaluate(smoother, queries)
        if direct.size and mesh.box_ratio:
            direct_sample = generator.choice(
                direct, min(_N_CHECKS // 2, len(direct)), replace=False
            )
            checked = np.concatenate([checked, direct_sample])
            exact = np.hstack([exact, smoother.smooth(queries[:, direct_sample], n_outputs)])
        errors = np.abs(values[:, checked] - exact)
        if not (errors > _CHECK_FRACTION * error_bound(exact)).any():
            return values, mesh, float(errors[FIT].max())
        if len(direct) > m / 2:  # a stricter mesh would leave even more to solve
            break
    return smoother.smooth(queries, n_outputs), None, 0.0


def _select_outlying_queries(queries: Array) -> Array:
    """Queries near the boundary of the data, by Mahalanobis distance: errors are largest there."""
    stride = queries.shape[1] // _MAX_SAMPLE_SIZE + 1
    centered = queries[:, ::stride] - queries[:, ::stride].mean(axis=1, keepdims=True)
    precision = np.linalg.pinv(np.einsum("in,jn", centered, centered), hermitian=True)
    ranked = np.argsort(-np.einsum("in,in->n", np.einsum("ij,jn", precision, centered), centered))
    ranks = np.unique(np.geomspace(1, len(ranked) / 20, _N_CHECKS).astype(np.intp)) - 1
    return np.concatenate([stride * ranked[ranks], queries.argmin(axis=1), queries.argmax(axis=1)])


class _VertexCache:
    """Results at the points of an integer grid over a mesh's box, each computed once."""

    def __init__(self, smoother: Smoother, mesh: Mesh, depth: int) -> None:
        self.smoother, self.mesh, self.steps = smoother, mesh, (_SIDE_VERTICES - 1) << depth
        self.shape = (self.steps + 1,) * len(mesh.low)
        self.keys, self.results = np.empty(0, np.int64), np.empty((mesh.values.shape[1], 0))

    def compute_results(self, grid_points: Array, probes: Array) -> tuple[Array, Array]:
        """The results at p × ... grid points, and at p × m other queries."""
        keys = np.ravel_multi_index(tuple(grid_points), self.shape)
        new = np.setdiff1d(keys, self.keys)
        fractions = np.array(np.unravel_index(new, self.shape)) / self.steps
        queries = self.mesh.low[:, None] + self.mesh.width[:, None] * fractions
        results = self.smoother.smooth(
            np.hstack([queries, probes]), len(self.results), self.mesh.box_ratio
        )
        known = np.concatenate([self.keys, new])
        order = np.argsort(known)
        self.keys = known[order]
        self.results = np.hstack([self.results, results[:, : len(new)]])[:, order]
        return self.results[:, np.searchsorted(self.keys, keys)], results[:, len(new) :]


def _refine_mesh(
    smoother: Smoother,
    box_ratio: float,
    queries: Array,
    n_outputs: int,
    error_bound: ErrorBound,
    fraction: float,
) -> Mesh:
    """Bisect cells by level, until each is accurate or has too few queries to save time."""
    search, (p, m) = smoother.search, queries.shape
    low = queries.min(axis=1)
    width = queries.max(axis=1) - low
    links, accepted = np.zeros(1, np.intp), np.empty((0, n_outputs, _SIDE_VERTICES**p))
    box = Mesh(low, width, links, accepted, box_ratio)
    depth = 62 // p - 3
    vertices = _VertexCache(smoother, box, depth)
    corners = np.indices((2,) * p).reshape(p, -1)
    pattern = np.indices((_SIDE_VERTICES,) * p).reshape(p, -1) * (width > 0)[:, None]

    stride = m // _MAX_SAMPLE_SIZE + 1
    members = queries[:, ::stride]
    coordinates = box.map_to_unit_cube(members).T.copy()  # within each member's cell
    cells, cell_indices = np.zeros((p, 1), np.int64), np.zeros(members.shape[1], np.intp)
    min_count, predicted_error = 1.5 * (_SIDE_VERTICES - 1) ** p, np.zeros(1)
    for level in range(depth + 1):
        first = len(links) - cells.shape[1]
        counts = stride * np.bincount(cell_indices, minlength=cells.shape[1])
        is_active = counts > min_count
        # A cell much larger than a neighborhood could hide a feature between its vertices.
        if search.k:
            is_small = counts <= search.k * m / search.n_points
        else:
            is_small = np.full(len(counts), width.max() <= 2 ** (level + 1) * search.radius_scale)
        # The vertices of a cell that fails are wasted unless its children reuse them.
        may_converge = (predicted_error <= fraction) | (counts > 2**p * min_count)
        evaluated = np.flatnonzero(is_active & is_small & may_converge)
        if evaluated.size:
            representatives = np.empty(len(counts), np.intp)
            representatives[cell_indices] = np.arange(len(cell_indices))
            probes = representatives[evaluated]
            grid_points = (_SIDE_VERTICES - 1) * cells[:, evaluated, None] + pattern[:, None]
            values, exact = vertices.compute_results(
                grid_points << (depth - level), members[:, probes]
            )
            errors = np.maximum(
                _estimate_cubic_error(values, p),
                _compute_probe_error(values, coordinates[:, probes], exact),
            )
            relative_error = np.max(errors / error_bound(exact), axis=0)
            # The radius is rough, like a random walk, so one cell's estimate may be low by chance.
            _, parents = np.unique(evaluated >> p, return_inverse=True)
            capped_error = np.minimum(relative_error, 3 * fraction)
            pooled = np.bincount(parents, capped_error) / np.bincount(parents)
            is_accurate = np.maximum(relative_error, pooled[parents]) <= fraction
            links[first + evaluated[is_accurate]] = ~(len(accepted) + np.arange(is_accurate.sum()))
            accepted = np.concatenate([accepted, values[:, is_accurate].swapaxes(0, 1)])
            is_active[evaluated[is_accurate]] = False
            predicted_error[evaluated] = relative_error
        split = np.flatnonzero(is_active)
        if level == depth or not split.size:
            break

        links[first + split] = len(links) + 2**p * np.arange(len(split))
        links = np.concatenate([links, np.zeros(2**p * len(split), np.intp)])
        cells = (2 * cells[:, split, None] + corners[:, None]).reshape(p, -1)
        predicted_error = np.repeat(predicted_error[split] / _ERROR_REDUCTION, 2**p)
        remaining = np.flatnonzero(is_active[cell_indices])
        members = members.take(remaining, axis=1)
        coordinates = 2 * coordinates.take(remaining, axis=1)
        cell_indices = (np.cumsum(is_active) - 1)[cell_indices[remaining]]
        for axis_coordinates in coordinates:
            is_upper = axis_coordinates >= 1
            axis_coordinates -= is_upper
            cell_indices = 2 * cell_indices + is_upper
    return Mesh(low, width, links, np.ascontiguousarray(accepted), box_ratio)


def _estimate_cubic_error(values: Array, p: int) -> Array:
    """The largest error at a middle vertex of the cubic through the others, by output and cell."""
    grids = values.reshape(*values.shape[:2], *(_SIDE_VERTICES,) * p)
    errors = [np.abs(np.diff(grids, _SIDE_VERTICES - 1, axis=2 + axis)) / 6 for axis in range(p)]
    return np.max([error.reshape(*values.shape[:2], -1).max(axis=2) for error in errors], axis=0)


def _compute_probe_error(values: Array, coordinates: Array, exact: Array) -> Array:
    """The error of each cell's polynomial at one point in it."""
    nodes = np.linspace(0, 1, _SIDE_VERTICES)
    to_vertices = np.linalg.inv(np.vander(nodes))
    for axis_coordinates in coordinates[::-1]:
        lagrange = np.einsum("ck,kv->cv", np.vander(axis_coordinates, _SIDE_VERTICES), to_vertices)
        values = np.einsum(
            "rcuv,cv->rcu", values.reshape(*exact.shape, -1, _SIDE_VERTICES), lagrange
        )
    return np.abs(values[:, :, 0] - exact)
