"""Local fits in any number of predictors, by a Lagrange interpolation treecode on a k-d tree.

A node's points can be replaced by a quadrature rule: a Gauss-Legendre grid in its bounding box,
weighted to reproduce the points' sum of every polynomial that the grid interpolates. With one
predictor the kernels are such polynomials, exactly or to rounding, so a fit costs O(log n) and,
unlike running sums, loses no digits to uneven spacing. With several, quadrature is approximate.
"""
cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, NAN, exp, fabs, sqrt
from libc.string cimport memcpy, memset

from fastreg._kernels.loess.local_fit cimport (
    EPANECHNIKOV, FIT, UNIFORM, LEVERAGE, GAUSSIAN, GAUSSIAN_CUTOFF, VARIANCE, SLOPES,
    align_to_vector, factor_ldl, get_tie_rtol,
)
from fastreg._kernels.loess.kd_tree cimport compute_box_distances
from fastreg._kernels.simd cimport WIDTH, vec, vfma, vlane, vload, vsplat, vstore, vsum, vzero

from functools import cache

import numpy as np

cdef enum:
    MAX_ORDER = 24


@cache
def get_gauss_legendre_nodes(order):
    return np.polynomial.legendre.leggauss(order)[0]


@cython.final
cdef class Treecode:
    """The weighted points of a k-d tree, and the local fits to them.

    ``variance`` is the v of the VARIANCE output. ``origin`` was subtracted from each predictor, and
    so bounds its rounding error. ``tolerance`` is the rounding error allowed in a fit.
    """

    def __init__(
        self, KDTree tree, weight, y, variance, origin, int kernel, int degree, double tolerance
    ):
        self.tree, self.origin = tree, origin
        self.weight, self.y, self.variance = weight, y, variance
        self.kernel, self.degree, self.tolerance = kernel, degree, tolerance

    def build_quadrature(self, Py_ssize_t order, double n_neighbors, Py_ssize_t min_size):
        """Give a grid of ``order`` points per side to each node with at least ``min_size`` points
        and twice as many as the grid. A fit has about ``n_neighbors`` points."""
        cdef Py_ssize_t p = self.tree.n_predictors, n_nodes = self.tree.n_nodes, node, n_grids = 0
        if order > MAX_ORDER:
            raise ValueError(f"order is at most {MAX_ORDER}")
        self.order, self.grid_size = order, int(order) ** int(p)
        self.n_neighbors = n_neighbors
        # Where the points are evenly spread, Gauss-Legendre nodes are exact to twice the degree.
        abscissas = 0.5 + 0.5 * get_gauss_legendre_nodes(order)
        self.abscissas = abscissas
        self.scales = 1 / np.prod(abscissas[:, None] - abscissas + np.eye(order), axis=1)
        self.grid = abscissas[np.indices((order,) * p).reshape(p, -1)]
        self.grid_indices = np.full(n_nodes, -1, dtype=np.intp)
        self.is_stable = np.zeros(n_nodes, dtype=np.uint8)
        min_size = max(min_size, 2 * self.grid_size)
        for node in range(n_nodes):
            if self.tree.nodes[node].stop - self.tree.nodes[node].start >= min_size:
                self.grid_indices[node] = n_grids
                n_grids += 1
        self.grid_weights = np.empty((n_grids, 3, self.grid_size))

        cdef Neighborhood members = Neighborhood(p, 0, self.tree.n_points)
        cdef double[::1] scratch = np.empty((4 * self.grid_size + 1) * WIDTH)
        with nogil:
            for node in range(n_nodes - 1, -1, -1):
                if self.grid_indices[node] >= 0:
                    self.compute_grid_weights(node, members, align_to_vector(&scratch[0]))
                    self.is_stable[node] = p > 1 or self.check_stability(node)

    cdef void compute_grid_weights(
        self, Py_ssize_t node, Neighborhood members, vec* lagrange
    ) noexcept nogil:
        """Distribute the weights of a node's points to its grid, by the Lagrange basis."""
        cdef Py_ssize_t p = self.tree.n_predictors, order = self.order, size = self.grid_size
        cdef Py_ssize_t child = node + 1, i = 0, j, a, b, length
        cdef const double* low = self.tree.boxes + 2 * p * node
        members.count = 0
        if self.tree.nodes[node].next_node == child:
            self.add_points(self.tree.nodes[node].start, self.tree.nodes[node].stop, low, members)
        while child < self.tree.nodes[node].next_node:
            if self.grid_indices[child] >= 0:
                self.add_grid_points(child, low, members)
            else:
                self.add_points(
                    self.tree.nodes[child].start, self.tree.nodes[child].stop, low, members
                )
            child = self.tree.nodes[child].next_node
        for j in range(p + 3):
            vstore(members.offsets + j * members.ld + members.count, vzero())

        cdef vec* sums = lagrange + size
        cdef vec side[MAX_ORDER]
        cdef vec coordinate, product, value
        cdef double width
        memset(sums, 0, 3 * size * sizeof(vec))
        while i < members.count:
            lagrange[0], length = vsplat(1.0), 1
            for j in range(p - 1, -1, -1):
                width = low[p + j] - low[j]
                coordinate = vload(members.offsets + j * members.ld + i)
                coordinate = coordinate / vsplat(width if width > 0 else 1.0)
                product = vsplat(1.0)
                for a in range(order):
                    side[a] = product * vsplat(self.scales[a])
                    product = product * (coordinate - vsplat(self.abscissas[a]))
                product = vsplat(1.0)
                for a in range(order - 1, -1, -1):
                    value = side[a] * product
                    product = product * (coordinate - vsplat(self.abscissas[a]))
                    for b in range(length):
                        lagrange[a * length + b] = lagrange[b] * value
                length *= order
            for j in range(3):
                value = vload(members.weight + j * members.ld + i)
                for a in range(size):
                    sums[j * size + a] = vfma(lagrange[a], value, sums[j * size + a])
            i += WIDTH
        cdef double* out = &self.grid_weights[self.grid_indices[node], 0, 0]
        for a in range(3 * size):
            out[a] = vsum(sums[a])

    cdef bint check_stability(self, Py_ssize_t node) noexcept nogil:
        """Whether a node's moment matrix is well conditioned, so that grid sums cannot cancel."""
        cdef const double* weights = &self.grid_weights[self.grid_indices[node], 0, 0]
        cdef double moments[7]
        cdef vec gram[16]
        cdef double term
        cdef Py_ssize_t i, j
        if self.tree.boxes[2 * node] == self.tree.boxes[2 * node + 1]:
            return True
        memset(moments, 0, sizeof(moments))
        for i in range(self.order):
            term = weights[i]
            for j in range(7):
                moments[j] += term
                term *= 2 * self.abscissas[i] - 1
        if moments[0] == 0:
            return True
        for i in range(16):
            gram[i] = vsplat(moments[i // 4 + i % 4] / moments[0])
        factor_ldl(4, gram)
        for i in range(4):
            if not 0 < vlane(gram[5 * i], 0) < 1e4:
                return False
        return True

    cdef bint accepts_quadrature(
        self, Py_ssize_t node, DistanceBounds bounds, int kernel, double radius, double box_ratio
    ) noexcept nogil:
        if not self.is_stable[node]:
            return False
        cdef Py_ssize_t p = self.tree.n_predictors, j
        cdef const double* low = self.tree.boxes + 2 * p * node
        cdef double squared_diameter = 0.0, square = radius * radius
        for j in range(p):
            squared_diameter += (low[p + j] - low[j]) ** 2
        if squared_diameter == 0 or kernel == UNIFORM or (p > 1 and box_ratio == 0):
            return squared_diameter == 0
        if p > 1 and kernel == GAUSSIAN:
            return squared_diameter <= 4 * box_ratio**2 * square
        if p > 1:
            # The kernel is least smooth at its edge, which may be where most of the points are.
            return squared_diameter <= box_ratio**2 * square and (
                self.tree.nodes[node].stop - self.tree.nodes[node].start
                <= self.n_neighbors * box_ratio**2 / 4
            )
        if kernel == GAUSSIAN:
            return sqrt(squared_diameter) * (sqrt(bounds.minimum) + 2 * radius) <= 4 * square
        return bounds.maximum < square * (1 - 4 * get_tie_rtol()) and (
            bounds.minimum > 0 or kernel == EPANECHNIKOV
        )

    cdef void add_points(
        self, Py_ssize_t start, Py_ssize_t stop, const double* query, Neighborhood out
    ) noexcept nogil:
        cdef Py_ssize_t count = stop - start, i, j
        cdef const double* source
        cdef double* target
        cdef double center
        if count <= 0:
            return
        for j in range(self.tree.n_predictors):
            source, target = self.tree.x + j * self.tree.ld + start, out.offsets + j * out.ld
            center = query[j]
            target += out.count
            for i in range(count):
                target[i] = source[i] - center
        cdef const double* y = &self.y[start]
        source, target = &self.weight[start], out.weighted_y + out.count
        for i in range(count):
            target[i] = source[i] * y[i]
        memcpy(out.weight + out.count, source, count * sizeof(double))
        memcpy(out.variance + out.count, &self.variance[start], count * sizeof(double))
        out.count += count

    cdef void add_grid_points(
        self, Py_ssize_t node, const double* query, Neighborhood out
    ) noexcept nogil:
        cdef Py_ssize_t p = self.tree.n_predictors, size = self.grid_size, i, j
        cdef const double* low = self.tree.boxes + 2 * p * node
        cdef const double* source
        cdef double* target
        cdef double corner, width
        for j in range(p):
            source, target = &self.grid[j, 0], out.offsets + j * out.ld + out.count
            corner, width = low[j] - query[j], low[p + j] - low[j]
            for i in range(size):
                target[i] = corner + width * source[i]
        for j in range(3):
            source = &self.grid_weights[self.grid_indices[node], j, 0]
            memcpy(out.weight + j * out.ld + out.count, source, size * sizeof(double))
        out.count += size

    cdef void collect_points(
        self, const double* query, double limit, int kernel, double radius, Py_ssize_t excluded,
        double box_ratio, Neighborhood out,
    ) noexcept nogil:
        """List a superset of the points within squared distance ``limit``, except ``excluded``."""
        cdef Py_ssize_t p = self.tree.n_predictors, node = 0, start = 0, stop = 0, first, last
        cdef DistanceBounds bounds
        if p > 1:
            radius = quantize_radius(radius)
        limit *= 1 + 4 * get_tie_rtol()
        out.count = 0
        while node < self.tree.n_nodes:
            bounds = compute_box_distances(self.tree.boxes + 2 * p * node, query, p)
            first, last = self.tree.nodes[node].start, self.tree.nodes[node].stop
            if bounds.minimum > limit:
                pass
            elif (
                self.order > 0
                and not first <= excluded < last
                and self.accepts_quadrature(node, bounds, kernel, radius, box_ratio)
            ):
                self.add_grid_points(node, query, out)
            elif self.tree.nodes[node].next_node > node + 1 and (
                bounds.maximum > limit or (self.order > 0 and self.grid_indices[node] >= 0)
            ):
                node += 1
                continue
            else:
                # Adjacent nodes are copied as one range.
                if first != stop:
                    self.add_points(start, stop, query, out)
                    start = first
                if first <= excluded < last:
                    self.add_points(start, excluded, query, out)
                    start = excluded + 1
                stop = last
            node = self.tree.nodes[node].next_node
        self.add_points(start, stop, query, out)

    cdef void collect_range(
        self, const double* query, Py_ssize_t start, Py_ssize_t stop, Neighborhood out
    ) noexcept nogil:
        """Add a range of points along one predictor, over which the kernel is one polynomial."""
        cdef Py_ssize_t node = 0, first, last
        while node < self.tree.n_nodes and self.tree.nodes[node].start < stop:
            first, last = self.tree.nodes[node].start, self.tree.nodes[node].stop
            if start <= first and last <= stop and self.is_stable[node]:
                self.add_grid_points(node, query, out)
            elif last > start and self.grid_indices[node] >= 0 and (
                self.tree.nodes[node].next_node > node + 1
            ):
                node += 1
                continue
            else:
                self.add_points(max(first, start), min(last, stop), query, out)
            node = self.tree.nodes[node].next_node

    cdef bint gather_weighted(
        self, const double* query, int kernel, double radius, double nearest, Py_ssize_t excluded,
        double box_ratio, Neighborhood out,
    ) noexcept nogil:
        """Collect and weight the points near a query. False if there are none."""
        cdef double limit = radius**2
        if kernel == GAUSSIAN:
            limit = nearest**2 + GAUSSIAN_CUTOFF**2 * limit
        self.collect_points(query, limit, kernel, radius, excluded, box_ratio, out)
        return out.apply_kernel(kernel, radius, nearest)

    cdef double gather_neighborhood(
        self, const double* query, double radius, Py_ssize_t excluded, double box_ratio,
        Neighborhood out
    ) noexcept nogil:
        """Gather the points within the radius or, if none, the nearest. Returns K at the query."""
        cdef Py_ssize_t j
        for j in range(self.tree.n_predictors):
            out.input_error[j] = DBL_EPSILON * (fabs(query[j]) + fabs(self.origin[j]))
        if self.kernel != GAUSSIAN and radius > 0:
            if self.gather_weighted(query, self.kernel, radius, 0.0, excluded, box_ratio, out):
                return 1.0
        cdef double nearest = sqrt(self.tree.find_nearest(query, excluded, 0, INFINITY))
        if self.kernel == GAUSSIAN and radius > 1e-7 * nearest:
            self.gather_weighted(query, GAUSSIAN, radius, nearest, excluded, box_ratio, out)
            return exp(min(0.5 * (nearest / radius) ** 2, 700.0))
        self.gather_weighted(query, UNIFORM, nearest, nearest, excluded, box_ratio, out)
        return 1.0

    def fit(
        self, const double[:, ::1] queries, const double[::1] radii,
        const Py_ssize_t[::1] excluded_indices, double box_ratio, double[:, :] out,
    ):
        """Fill a column of ``out`` for each query; its fit is NaN if no neighbor has weight.

        ``excluded_indices`` is None, or the point that each query leaves out. With several
        predictors, quadrature replaces boxes whose diameter is at most ``box_ratio`` radii.
        """
        cdef Py_ssize_t p = self.tree.n_predictors, n_outputs = out.shape[0], i, j
        cdef Neighborhood neighborhood = Neighborhood(p, self.degree, self.tree.n_points)
        cdef bint has_excluded = excluded_indices is not None
        cdef double query_weight
        with nogil:
            for i in range(queries.shape[0]):
                query_weight = self.gather_neighborhood(
                    &queries[i, 0], radii[i], excluded_indices[i] if has_excluded else -1,
                    box_ratio, neighborhood
                )
                if not neighborhood.solve(self.tolerance, n_outputs > VARIANCE):
                    out[FIT, i] = NAN
                    continue
                out[FIT, i] = neighborhood.fit
                if n_outputs > LEVERAGE:
                    out[LEVERAGE, i] = neighborhood.leverage * query_weight
                if n_outputs > VARIANCE:
                    out[VARIANCE, i] = neighborhood.compute_variance()
                for j in range(SLOPES, n_outputs):
                    out[j, i] = neighborhood.slopes[j - SLOPES]

    def compute_hat_rows(
        self, const double[:, ::1] queries, const double[::1] radii, double[:, ::1] out
    ):
        """The row of the hat matrix for each query. The tree must be a single leaf."""
        cdef Neighborhood neighborhood = Neighborhood(
            self.tree.n_predictors, self.degree, self.tree.n_points
        )
        cdef Py_ssize_t i, j
        with nogil:
            for i in range(queries.shape[0]):
                self.gather_neighborhood(&queries[i, 0], radii[i], -1, 0.0, neighborhood)
                neighborhood.solve(self.tolerance, True)
                for j in range(neighborhood.count):
                    out[i, j] = neighborhood.weight[j] * neighborhood.equivalent_kernel[j]
