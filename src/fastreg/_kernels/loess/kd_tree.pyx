"""A k-d tree with midpoint splits, and the k-th nearest neighbor distances that set the radii."""
cimport cython
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, nextafter, sqrt
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from fastreg._kernels.loess.local_fit cimport get_tie_rtol, bisect_right
from fastreg._kernels.simd cimport (
    WIDTH, vec, vif_less, vlane, vload, vmax, vmin, vsplat, vstore, vsum, vzero,
)

import numpy as np

cdef enum:
    MAX_BINS = 512
    SAMPLE_NEIGHBORS = 192  # neighbors in the sample that brackets a large neighborhood's radius
    RANK_MARGIN = 6  # twice the standard error of a rank in it


cdef inline double compute_squared_distance(
    const double* point, Py_ssize_t ld, const double* query, Py_ssize_t p
) noexcept nogil:
    cdef double total = 0.0
    cdef Py_ssize_t j
    for j in range(p):
        total += (point[j * ld] - query[j]) ** 2
    return total


cdef inline void compute_squared_distances(
    const double* x, Py_ssize_t ld, Py_ssize_t count, const double* query, Py_ssize_t p, double* out
) noexcept nogil:
    cdef Py_ssize_t i = 0, j
    cdef vec square, offset
    while i < count:
        square = vzero()
        for j in range(p):
            offset = vload(x + j * ld + i) - vsplat(query[j])
            square = square + offset * offset
        vstore(out + i, square)
        i += WIDTH


cdef void find_min_max(const double* x, Py_ssize_t count, double* low, double* high) noexcept nogil:
    cdef vec minima = vsplat(x[0]), maxima = minima
    cdef Py_ssize_t i = 0, lane
    while i + WIDTH <= count:
        minima, maxima = vmin(vload(x + i), minima), vmax(vload(x + i), maxima)
        i += WIDTH
    for i in range(i, count):
        minima, maxima = vmin(vsplat(x[i]), minima), vmax(vsplat(x[i]), maxima)
    low[0] = high[0] = x[0]
    for lane in range(WIDTH):
        low[0], high[0] = min(low[0], vlane(minima, lane)), max(high[0], vlane(maxima, lane))


cdef double select_rank(double* values, Py_ssize_t count, Py_ssize_t rank) noexcept nogil:
    """The value with ``rank`` others below it, by narrowing histograms. Overwrites the values."""
    cdef Py_ssize_t counts[MAX_BINS + 1]
    cdef Py_ssize_t n_bins, bin_index, n_kept, i
    cdef double low, high, scale
    while True:
        find_min_max(values, count, &low, &high)
        n_bins = min(count // 4 + 1, MAX_BINS)
        scale = n_bins / (high - low)
        if not 0 < scale < INFINITY:
            return high
        memset(counts, 0, (n_bins + 1) * sizeof(Py_ssize_t))
        for i in range(count):
            counts[<Py_ssize_t>((values[i] - low) * scale + 0.5)] += 1
        bin_index = n_kept = 0
        while rank >= counts[bin_index]:
            rank -= counts[bin_index]
            bin_index += 1
        for i in range(count):
            values[n_kept] = values[i]
            n_kept += <Py_ssize_t>((values[i] - low) * scale + 0.5) == bin_index
        count = n_kept


cdef inline (Py_ssize_t, Py_ssize_t) count_ranks(
    const double* values, Py_ssize_t count, double low, double high
) noexcept nogil:
    """How many values are below ``low``, and how many are at most ``high``. Reads whole pairs of
    vectors."""
    cdef vec below[2]
    cdef vec above[2]
    cdef vec one = vsplat(1.0), value
    cdef Py_ssize_t i = 0, part
    below[0] = below[1] = above[0] = above[1] = vzero()
    while i < count:
        for part in range(2):
            value = vload(values + i)
            below[part] = below[part] + vif_less(value, vsplat(low), one, vzero())
            above[part] = above[part] + vif_less(vsplat(high), value, one, vzero())
            i += WIDTH
    return <Py_ssize_t>vsum(below[0] + below[1]), i - <Py_ssize_t>vsum(above[0] + above[1])


cdef double select_rank_in_range(
    double* values, Py_ssize_t count, Py_ssize_t rank, double low, double high
) noexcept nogil:
    """As ``select_rank``, but -1 if the value is not in [low, high].

    Counting takes whole vectors and no branch, so it narrows the range before any value is moved.
    """
    cdef Py_ssize_t first, stop, n_low, n_high, _, i = 0, n_kept = 0
    cdef double step, margin, lower, upper
    high = min(high, DBL_MAX)  # so that the padding is above it
    vstore(values + count, vsplat(INFINITY))
    vstore(values + count + WIDTH, vsplat(INFINITY))
    first, stop = count_ranks(values, count, low, high)
    if not first <= rank < stop:
        return -1.0
    for _ in range(4):
        if stop - first < count // 64 + 64 or high == DBL_MAX:
            break
        step, margin = (high - low) / (stop - first), 0.03 * (stop - first) + sqrt(stop - first)
        lower = max(low, low + step * (rank - first - margin))
        upper = min(high, low + step * (rank - first + margin))
        n_low, n_high = count_ranks(values, count, lower, upper)
        if rank < n_low:
            high, stop = lower, n_low
        elif rank >= n_high:
            low, first = nextafter(upper, INFINITY), n_high
        else:
            low, first, high, stop = lower, n_low, upper, n_high

    cdef vec value, inside
    while i < count:
        value = vload(values + i)
        vstore(values + n_kept, value)
        inside = vif_less(value, vsplat(low), vzero(), vsplat(1.0))
        n_kept += WIDTH * (vsum(vif_less(vsplat(high), value, vzero(), inside)) > 0)
        i += WIDTH
    count, n_kept = n_kept, 0
    for i in range(count):
        values[n_kept] = values[i]
        n_kept += (values[i] <= high) - (values[i] < low)
    return select_rank(values, n_kept, rank - first)


cdef (double, double) select_two_ranks(
    double* values, Py_ssize_t count, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    """The values of two ranks. ``values`` needs capacity for a copy of itself."""
    cdef Py_ssize_t n_kept = 0, i
    memcpy(values + count, values, count * sizeof(double))
    cdef double high = select_rank(values + count, count, last) if last < count else INFINITY
    for i in range(count):
        values[n_kept] = values[i]
        n_kept += values[i] <= high
    return select_rank(values, n_kept, first), high


@cython.final
cdef class KDTree:
    """Splits each box at the midpoint of its longest side. Points in tree order are not moved.

    ``points`` has a row for each predictor, and must be sorted if that is one row. The tree keeps
    a reordered copy in ``points``, and in ``order`` the columns that these came from.
    """

    def __init__(self, points, Py_ssize_t leaf_size):
        self.n_predictors, self.n_points = points.shape
        self.leaf_size = leaf_size
        self.ld = self.n_points + WIDTH
        cdef double[:, ::1] x = np.zeros((self.n_predictors, self.ld))
        self.points = x.base[:, :self.n_points]
        self.points[:] = points
        self.order = np.arange(self.n_points, dtype=np.intp)
        cdef Py_ssize_t[::1] indices = self.order
        self.x, self.indices = &x[0, 0], &indices[0]
        cdef bint is_built
        with nogil:
            is_built = self.build_subtree(0, self.n_points)
        if not is_built:
            raise MemoryError

    def __dealloc__(self):
        free(self.nodes)
        free(self.boxes)

    cdef bint build_subtree(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        cdef Py_ssize_t p = self.n_predictors, node = self.n_nodes, axis = 0, middle, j
        cdef void* resized
        if node == self.capacity:
            self.capacity = 2 * node + 64
            resized = realloc(self.nodes, self.capacity * sizeof(Node))
            if resized == NULL:
                return False
            self.nodes = <Node*>resized
            resized = realloc(self.boxes, self.capacity * 2 * p * sizeof(double))
            if resized == NULL:
                return False
            self.boxes = <double*>resized
        self.n_nodes += 1

        cdef double* low = self.boxes + 2 * p * node
        cdef double* high = low + p
        if p == 1:
            low[0], high[0] = self.x[start], self.x[stop - 1]
        else:
            for j in range(p):
                find_min_max(self.x + j * self.ld + start, stop - start, low + j, high + j)
                if high[j] - low[j] > high[axis] - low[axis]:
                    axis = j
        cdef double split = 0.5 * low[axis] + 0.5 * high[axis]
        if stop - start > self.leaf_size and high[axis] > low[axis]:
            middle = self.partition_points(
                start, stop, axis, split if split < high[axis] else low[axis]
            )
            if not (self.build_subtree(start, middle) and self.build_subtree(middle, stop)):
                return False
        self.nodes[node] = Node(start, stop, self.n_nodes)
        return True

    cdef Py_ssize_t partition_points(
        self, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t axis, double split
    ) noexcept nogil:
        """Partition the points at ``split``. Returns the index of the first point above it."""
        cdef const double* key = self.x + axis * self.ld
        if self.n_predictors == 1:
            return bisect_right(key, start, stop, split)
        # Misplaced points are listed in batches, which takes no branch that depends on the data.
        cdef Py_ssize_t lefts[64]
        cdef Py_ssize_t rights[64]
        cdef Py_ssize_t middle = start, n_left, n_right, i, j, right
        cdef Py_ssize_t* indices = self.indices
        cdef double* row
        for i in range(start, stop):
            middle += key[i] <= split
        right = middle
        while start < middle:
            n_left = n_right = 0
            while n_left < 64 and start < middle:
                lefts[n_left] = start
                n_left += key[start] > split
                start += 1
            while n_right < n_left:
                rights[n_right] = right
                n_right += key[right] <= split
                right += 1
            for j in range(self.n_predictors):
                row = self.x + j * self.ld
                for i in range(n_left):
                    row[lefts[i]], row[rights[i]] = row[rights[i]], row[lefts[i]]
            for i in range(n_left):
                indices[lefts[i]], indices[rights[i]] = indices[rights[i]], indices[lefts[i]]
        return middle

    cdef double find_nearest(
        self, const double* query, Py_ssize_t excluded, Py_ssize_t node, double best
    ) noexcept nogil:
        """The least squared distance to a node's points other than ``excluded``, or ``best``."""
        cdef Py_ssize_t p = self.n_predictors, first = node + 1, second, i
        if self.nodes[node].next_node == first:
            for i in range(self.nodes[node].start, self.nodes[node].stop):
                if i != excluded:
                    best = min(best, compute_squared_distance(self.x + i, self.ld, query, p))
            return best
        second = self.nodes[first].next_node
        cdef double to_first = compute_box_distances(self.boxes + 2 * p * first, query, p).minimum
        cdef double to_second = compute_box_distances(self.boxes + 2 * p * second, query, p).minimum
        if to_second < to_first:
            first, second, to_first, to_second = second, first, to_second, to_first
        if to_first < best:
            best = self.find_nearest(query, excluded, first, best)
        return self.find_nearest(query, excluded, second, best) if to_second < best else best

    def find_radii(self, const double[:, ::1] queries, Py_ssize_t count, double[::1] radii):
        """The distance from each query to its count-th nearest point. Fastest in a tree's order."""
        cdef double[::1] scratch = np.empty(self.n_points + 2 * WIDTH)
        cdef double radius = 0.0, displacement = INFINITY
        cdef Py_ssize_t p = self.n_predictors, i
        with nogil:
            for i in range(queries.shape[0]):
                # A radius changes by no more than its query moves.
                if i > 0:
                    displacement = sqrt(
                        compute_squared_distance(&queries[i - 1, 0], 1, &queries[i, 0], p)
                    )
                    displacement += get_tie_rtol() * radius
                radii[i] = radius = self.find_kth_distance(
                    &queries[i, 0], count, radius - displacement, radius + displacement, &scratch[0]
                )

    cdef double find_kth_distance(
        self, const double* query, Py_ssize_t k, double lower, double upper, double* scratch
    ) noexcept nogil:
        """The distance to the k-th nearest point, found faster if it is in [lower, upper]."""
        cdef Py_ssize_t stride = k // SAMPLE_NEIGHBORS, count, rank, i
        cdef double found = -1.0, low, high
        if lower < 0.93 * upper and stride * k > self.n_predictors**2 * self.n_points:
            # Every stride-th point of the tree's order is a stratified sample.
            count, rank = self.n_points // stride, k // stride
            for i in range(count):
                scratch[i] = compute_squared_distance(
                    self.x + i * stride + stride // 2, self.ld, query, self.n_predictors
                )
            low, high = select_two_ranks(scratch, count, rank - RANK_MARGIN, rank + RANK_MARGIN)
            found = self.find_kth_in_range(query, k, low, high, scratch)
        if found < 0:
            found = self.find_kth_in_range(query, k, max(lower, 0.0) ** 2, upper**2, scratch)
        if found < 0:
            found = self.find_kth_in_range(query, k, 0.0, INFINITY, scratch)
        return sqrt(found)

    cdef double find_kth_in_range(
        self, const double* query, Py_ssize_t k, double lower, double upper, double* scratch
    ) noexcept nogil:
        """The k-th least squared distance, or -1 if it is not in [lower, upper]."""
        cdef Py_ssize_t p = self.n_predictors, ld = self.ld, node = 0, below = 0, count = 0
        cdef Py_ssize_t size
        # Reading a point is cheaper than testing a box, the more so the larger the sphere.
        cdef Py_ssize_t batch = <Py_ssize_t>(0.3 * p * sqrt(k)) + 16
        cdef DistanceBounds bounds
        cdef const double* x
        while node < self.n_nodes:
            bounds = compute_box_distances(self.boxes + 2 * p * node, query, p)
            size = self.nodes[node].stop - self.nodes[node].start
            if bounds.maximum < lower:
                below += size
            elif bounds.minimum <= upper:
                if size > batch and self.nodes[node].next_node > node + 1:
                    node += 1
                    continue
                x = self.x + self.nodes[node].start
                if p == 2:  # the usual counts are compiled by themselves, and unrolled
                    compute_squared_distances(x, ld, size, query, 2, scratch + count)
                elif p == 3:
                    compute_squared_distances(x, ld, size, query, 3, scratch + count)
                else:
                    compute_squared_distances(x, ld, size, query, p, scratch + count)
                count += size
            node = self.nodes[node].next_node
        return select_rank_in_range(scratch, count, k - 1 - below, lower, upper)
