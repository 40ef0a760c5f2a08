"""An approximate Cholesky factor of a graph Laplacian (Gao, Kyng and Spielman, 2023).

Eliminating a node joins its neighbors in a clique. Up to MAX_EXACT_DEGREE neighbors, the clique
has no more edges than it replaces. A larger one becomes a random tree with the same expectation.
"""
cimport cython
from libc.stdint cimport int32_t, uint64_t
from libc.stdlib cimport qsort

from fastreg._kernels.fixed_effects.panel cimport LANES, VECTORS, add_lanes
from fastreg._kernels.rows cimport get_address
from fastreg._kernels.simd cimport WIDTH, vload, vsplat, vstore, vzero

import numpy as np

cdef enum:
    MAX_EXACT_DEGREE = 3
    MAX_INSERTION_SORT = 48


cdef struct Neighbor:
    double weight
    Py_ssize_t node
    Py_ssize_t half_edge
    # Set by sparsify: the weight of the later neighbors, and this one's new edge.
    double later_weight
    double new_weight
    Py_ssize_t partner


cdef int compare_weights(const void* a, const void* b) noexcept nogil:
    cdef double difference = (<const Neighbor*>a).weight - (<const Neighbor*>b).weight
    if difference:
        return 1 if difference > 0 else -1
    return 1 if (<const Neighbor*>a).node > (<const Neighbor*>b).node else -1


@cython.final
cdef class Star:
    """The distinct neighbors of the node that is being eliminated."""
    cdef object memory
    cdef Neighbor* neighbors
    cdef int32_t[::1] index_by_node
    cdef Py_ssize_t degree
    cdef uint64_t random_state

    def __init__(self, Py_ssize_t node_count):
        cdef double[::1] memory = np.empty((node_count + 1) * sizeof(Neighbor) // sizeof(double))
        self.memory, self.neighbors = memory, <Neighbor*>&memory[0]
        self.index_by_node = np.zeros(node_count, np.int32)

    cdef inline bint add(self, Py_ssize_t node, double weight) noexcept nogil:
        """Add an edge. Returns whether its node is a new neighbor."""
        cdef Py_ssize_t index = self.index_by_node[node]
        if index < self.degree and self.neighbors[index].node == node:
            self.neighbors[index].weight += weight
            return False
        self.index_by_node[node] = self.degree
        self.neighbors[self.degree].node, self.neighbors[self.degree].weight = node, weight
        self.degree += 1
        return True

    cdef double sparsify(self) noexcept nogil:
        """Give each neighbor one new edge, perhaps of zero weight. Returns the total weight."""
        cdef Neighbor* items = self.neighbors
        cdef Py_ssize_t degree = self.degree, i, low, high, middle
        cdef double total = 0, draw
        if degree > MAX_EXACT_DEGREE:
            self.sort()
        for i in range(degree - 1, -1, -1):
            items[i].later_weight, items[i].new_weight = total, 0
            total += items[i].weight
        for i in range(degree if degree == MAX_EXACT_DEGREE else degree - 1):
            if degree <= MAX_EXACT_DEGREE:
                low = (i + 1) % degree
                items[i].new_weight = items[i].weight * (items[low].weight / total)
            else:  # a later neighbor, with probability proportional to its weight
                self.random_state = (
                    self.random_state * 6364136223846793005ULL + 1442695040888963407ULL
                )
                draw = (self.random_state >> 11) * 2.0**-53 * items[i].later_weight
                low, high = i + 1, degree - 1
                while low < high:
                    middle = (low + high) // 2
                    if items[middle].later_weight <= draw:
                        high = middle
                    else:
                        low = middle + 1
                items[i].new_weight = items[i].weight * (items[i].later_weight / total)
            items[i].partner = items[low].node
        return total

    cdef inline void sort(self) noexcept nogil:
        cdef Neighbor item
        cdef Py_ssize_t i, j
        if self.degree > MAX_INSERTION_SORT:
            qsort(self.neighbors, self.degree, sizeof(Neighbor), compare_weights)
            return
        for i in range(1, self.degree):
            item, j = self.neighbors[i], i
            while j and self.neighbors[j - 1].weight > item.weight:
                self.neighbors[j] = self.neighbors[j - 1]
                j -= 1
            self.neighbors[j] = item


def list_edges(
    const int32_t[::1] starts, const int32_t[:] codes, const double[::1] weights,
    Py_ssize_t node_count, Py_ssize_t start, Py_ssize_t stop,
):
    """The edges among ``codes`` after eliminating groups start to stop: two ends and a weight."""
    cdef Py_ssize_t count = 0, g, i
    ends = np.empty((2, starts[stop] - starts[start]), np.int32)
    values = np.empty(ends.shape[1])
    cdef int32_t[:, ::1] nodes = ends
    cdef double[::1] edge_weights = values
    cdef const double* w = get_address(weights)
    cdef Star star = Star(node_count)
    cdef Neighbor* item
    star.random_state = start
    with nogil:
        for g in range(start, stop):
            star.degree = 0
            for i in range(starts[g], starts[g + 1]):
                star.add(codes[i], w[i] if w else 1)
            star.sparsify()
            for i in range(star.degree):
                item = &star.neighbors[i]
                if item.new_weight:
                    nodes[0, count] = min(item.node, item.partner)
                    nodes[1, count] = max(item.node, item.partner)
                    edge_weights[count] = item.new_weight
                    count += 1
    return ends[0, :count].copy(), ends[1, :count].copy(), values[:count].copy()


@cython.final
cdef class LaplacianFactor:
    """Eliminates the nodes in order of minimum degree. Each component's last node is grounded.

    Edge e has the half-edges 2e and 2e + 1, each in the linked list of one of its ends.
    """
    cdef Star star
    cdef Py_ssize_t node_count, eliminated_count, min_degree
    cdef Py_ssize_t[::1] heads, next_half_edges, column_starts
    cdef int32_t[::1] targets, degrees, order, rows
    cdef double[::1] weights, inverse_pivots, fractions
    # A bucket queue: circular lists, in which entry node_count + d heads the nodes of degree d.
    cdef Py_ssize_t[::1] next_nodes, previous_nodes

    def __init__(
        self, const int32_t[::1] sources, const int32_t[::1] targets, weights, Py_ssize_t node_count
    ):
        cdef Py_ssize_t edge_count = len(weights), edge, node
        self.star, self.node_count, self.weights = Star(node_count), node_count, np.array(weights)
        self.heads = np.full(node_count, -1, np.intp)
        self.next_half_edges = np.empty(2 * edge_count, np.intp)
        self.targets = np.empty(2 * edge_count, np.int32)
        self.degrees, self.order = np.zeros((2, node_count), np.int32)
        self.next_nodes, self.previous_nodes = np.tile(np.arange(2 * node_count + 1), (2, 1))
        self.column_starts = np.zeros(node_count + 1, np.intp)
        self.inverse_pivots = np.zeros(node_count)
        self.rows, self.fractions = np.empty(0, np.int32), np.empty(0)
        with nogil:
            for edge in range(edge_count):
                self.link(2 * edge, sources[edge], targets[edge])
                self.link(2 * edge + 1, targets[edge], sources[edge])
            for node in range(node_count):
                self.requeue(node)

    cdef inline void link(
        self, Py_ssize_t half_edge, Py_ssize_t node, Py_ssize_t target
    ) noexcept nogil:
        self.next_half_edges[half_edge], self.targets[half_edge] = self.heads[node], target
        self.heads[node] = half_edge
        self.degrees[node] += 1

    cdef inline void dequeue(self, Py_ssize_t node) noexcept nogil:
        self.next_nodes[self.previous_nodes[node]] = self.next_nodes[node]
        self.previous_nodes[self.next_nodes[node]] = self.previous_nodes[node]

    cdef inline void requeue(self, Py_ssize_t node) noexcept nogil:
        cdef Py_ssize_t degree = min(<Py_ssize_t>self.degrees[node], self.node_count)
        cdef Py_ssize_t head = self.node_count + degree
        self.dequeue(node)
        self.next_nodes[node], self.previous_nodes[node] = self.next_nodes[head], head
        self.previous_nodes[self.next_nodes[head]] = node
        self.next_nodes[head] = node
        self.min_degree = min(self.min_degree, degree)

    def eliminate(self, Py_ssize_t max_entries):
        """Add about ``max_entries`` entries to the factor. Returns whether it is complete."""
        cdef Py_ssize_t used = self.column_starts[self.eliminated_count], stop = used + max_entries
        if self.rows.shape[0] < stop + self.node_count:
            capacity = max(stop + self.node_count, 2 * used)
            rows, fractions = np.empty(capacity, np.int32), np.empty(capacity)
            rows[:used], fractions[:used] = self.rows[:used], self.fractions[:used]
            self.rows, self.fractions = rows, fractions
        with nogil:
            while self.eliminated_count < self.node_count and used < stop:
                used = self.eliminate_node(used)
        if self.eliminated_count < self.node_count:
            return False
        self.star = self.heads = self.next_half_edges = self.targets = self.weights = None
        self.next_nodes = self.previous_nodes = None
        return True

    cdef Py_ssize_t eliminate_node(self, Py_ssize_t entry) noexcept nogil:
        cdef Py_ssize_t head = self.node_count + self.min_degree, node, half_edge, i
        cdef Neighbor* item
        cdef double total
        while self.next_nodes[head] == head:
            head += 1
        node, self.min_degree = self.next_nodes[head], head - self.node_count
        self.dequeue(node)
        self.star.degree, half_edge = 0, self.heads[node]
        while half_edge >= 0:
            if self.weights[half_edge // 2]:  # zero marks a removed edge
                if self.star.add(self.targets[half_edge], self.weights[half_edge // 2]):
                    self.star.neighbors[self.star.degree - 1].half_edge = half_edge
                self.weights[half_edge // 2] = 0
                self.degrees[self.targets[half_edge]] -= 1
            half_edge = self.next_half_edges[half_edge]
        total = self.star.sparsify()
        for i in range(self.star.degree):
            item = &self.star.neighbors[i]
            self.rows[entry + i], self.fractions[entry + i] = item.node, item.weight / total
            if item.new_weight:  # the edge keeps its half in the neighbor's list
                self.weights[item.half_edge // 2] = item.new_weight
                self.targets[item.half_edge ^ 1] = item.partner
                self.degrees[item.node] += 1
                self.link(item.half_edge, item.partner, item.node)
        for i in range(self.star.degree):
            self.requeue(self.star.neighbors[i].node)
        self.order[self.eliminated_count] = node
        self.inverse_pivots[self.eliminated_count] = 1 / total if total else 0
        self.eliminated_count += 1
        self.column_starts[self.eliminated_count] = entry + self.star.degree
        return entry + self.star.degree

    def solve(self, double[:, ::1] values):
        """Overwrite a panel of right-hand sides with the solutions."""
        cdef double[LANES] pivot
        cdef double* node
        cdef Py_ssize_t k, entry, v
        with nogil:
            for k in range(self.node_count):
                node = &values[self.order[k], 0]
                for v in range(VECTORS):
                    vstore(&pivot[v * WIDTH], vload(node + v * WIDTH))
                for entry in range(self.column_starts[k], self.column_starts[k + 1]):
                    add_lanes(&values[self.rows[entry], 0], self.fractions[entry], pivot)
            for k in range(self.node_count - 1, -1, -1):
                node = &values[self.order[k], 0]
                for v in range(VECTORS):
                    vstore(&pivot[v * WIDTH], vzero())
                for entry in range(self.column_starts[k], self.column_starts[k + 1]):
                    add_lanes(pivot, self.fractions[entry], &values[self.rows[entry], 0])
                for v in range(VECTORS):
                    vstore(
                        node + v * WIDTH,
                        vload(node + v * WIDTH) * vsplat(self.inverse_pivots[k])
                        + vload(&pivot[v * WIDTH]),
                    )
