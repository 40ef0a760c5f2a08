"""The best subset of every size, by branch and bound with Givens rotations of an R factor.

A node has some groups of columns included, and the R factor of the undecided ones and y, given
those. Its last entry gives the residual sum of squares with all of them included, a lower bound for
the subtree. Including the first undecided group only deletes its rows; excluding it rotates those
rows into the others. The groups whose exclusion raises the RSS most are decided first.

The bound is tightened by the groups that a subset must still exclude. If the Gram matrix minus
diag(d) is positive semidefinite, excluding columns with coefficients b adds at least Σ d·b² to the
RSS. So a subset with k groups fewer than the node adds at least the k smallest of those sums.

Threads share the best scores. Each traverses the same top levels of the tree, and the subtrees
below them that a hash of their path assigns to it.

R factors are row-major with y in the last column, so a node is identified by its first index, and
loops over a row cover whole vectors. Entries below the diagonal are undefined.
"""
from libc.math cimport isfinite, sqrt
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from fastreg._kernels.simd cimport WIDTH, vec, vfma, vload, vsplat, vstore, vzero

import numpy as np

cdef double IMPROVEMENT_RATIO = 1 - 1e-13  # a subset must improve by more than rounding error
cdef double CALLBACK_WORK = 3e7
WORK_PER_CALLBACK = CALLBACK_WORK
cdef Py_ssize_t MIN_SORTED_SIZES = 4
# The shared levels end once this many groups are included, and this many excluded.
cdef Py_ssize_t SHARED_INCLUDED = 2, SHARED_EXCLUDED = 3


cdef struct Node:
    const double* r_factor
    const Py_ssize_t* groups  # the group of each column
    const double* losses  # d·b² of each column
    Py_ssize_t first
    Py_ssize_t n_undecided  # groups
    Py_ssize_t size  # included groups
    Py_ssize_t width  # their columns
    Py_ssize_t max_size  # no larger subset in the subtree can improve a score
    bint is_shared  # whether it is in the levels that all threads traverse
    uint32_t path


cdef inline void apply_givens(
    const double* row, double* out, double* other, Py_ssize_t index, Py_ssize_t end
) noexcept nogil:
    """The Givens rotation of row and other that zeroes other[index]. The new row goes to out."""
    cdef double a = row[index], b = other[index], squares = a * a + b * b
    cdef vec cosine = vsplat(1), sine = vzero(), upper, lower
    cdef double inverse
    cdef Py_ssize_t j = index & -<Py_ssize_t>WIDTH
    if squares > 1e-200:
        inverse = sqrt(squares) * (1 / squares)  # the root and the division overlap
        cosine, sine = vsplat(a * inverse), vsplat(b * inverse)
    while j < end:
        upper, lower = vload(row + j), vload(other + j)
        vstore(out + j, vfma(cosine, upper, sine * lower))
        vstore(other + j, vfma(cosine, lower, -(sine * upper)))
        j += WIDTH


cdef inline bint contains(
    const Py_ssize_t* values, Py_ssize_t count, Py_ssize_t value
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if values[i] == value:
            return True
    return False


cdef class BranchAndBound:
    """Lowers scores[size] to the least rss·multipliers[df] + additive_penalty·df of that size.

    `groups` gives the group of each column of `r_factor` but y; a group's are adjacent.
    `curvatures` gives each group's d.
    members[size, :size] gets the groups of each best subset. Dependent columns make the sums of
    squares too low, but still valid bounds: `verify(groups)`, unless None, must then return a
    subset's true score, and df may be up to `nullity` less than a subset's width.
    `callback` is called after every WORK_PER_CALLBACK operations, and may raise to stop the search.
    A subset that has group g must have the groups margins[margin_starts[g]:margin_starts[g + 1]].
    """

    cdef Py_ssize_t end, nullity, task_index, task_count
    cdef double additive_penalty, work
    cdef const double[::1] multipliers, curvatures
    cdef double[::1] scores
    cdef Py_ssize_t[:, ::1] members, orders
    cdef Py_ssize_t[::1] widths, min_widths, included
    cdef double[:, :, ::1] r_factors  # one for each size
    cdef double[:, ::1] losses, inverse, scratch
    cdef const Py_ssize_t[::1] margin_starts, margins
    cdef object verify, callback
    cdef Node root

    def __init__(
        self, r_factor, groups, curvatures, multipliers, additive_penalty, nullity, scores,
        members, margin_starts, margins, verify, callback,
    ):
        cdef Py_ssize_t m = len(r_factor), max_size = len(scores) - 1
        self.end = (m + WIDTH - 1) // WIDTH * WIDTH
        self.multipliers, self.additive_penalty = multipliers, additive_penalty
        self.scores, self.members, self.nullity = scores, members, nullity
        self.verify, self.callback = verify, callback
        self.margin_starts, self.margins = margin_starts, margins
        widths = np.bincount(groups)
        self.widths = widths
        self.min_widths = np.append(0, np.sort(widths[widths > 0]).cumsum())
        r_factors = np.zeros((max_size + 1, self.end, self.end))
        orders = np.zeros((max_size + 1, self.end), np.intp)
        r_factors[0, self.end - m :, self.end - m :] = r_factor
        orders[0, self.end - m : self.end - 1] = groups
        self.r_factors, self.orders = r_factors, orders
        self.included, self.curvatures = np.zeros(max_size + 1, np.intp), curvatures
        self.losses = np.zeros((max_size + 1, self.end))
        self.inverse, self.scratch = np.zeros((self.end, self.end)), np.zeros((2, self.end))
        self.root = Node(
            &self.r_factors[0, 0, 0], &self.orders[0, 0], NULL, self.end - m,
            np.count_nonzero(widths), 0, 0, max_size, False, 0,
        )

    def run(self, Py_ssize_t task_index, Py_ssize_t task_count):
        self.task_index, self.task_count = task_index, task_count
        self.root.is_shared = task_count > 1
        with nogil:
            self.sort_groups(&self.root)
            self.visit_node(self.root)

    cdef int visit_node(self, Node node) except -1 nogil:
        cdef Node child
        cdef Py_ssize_t group, column_count, max_size
        while self.is_assigned(&node) and self.tighten_max_size(&node):
            if not self.has_margins(node.size, node.groups + node.first, self.end - 1 - node.first):
                break
            column_count = self.end - 1 - node.first
            self.count_work(column_count * column_count + 100)
            if node.max_size == node.size + 1 and column_count == node.n_undecided:
                return self.record_leaves(node)
            if node.losses == NULL:
                self.compute_losses(&node)
                if not self.tighten_max_size(&node):
                    break
                # Bounds differ between threads, so they must not affect the shared levels.
                max_size = self.root.max_size if node.is_shared else node.max_size
                if max_size - node.size >= MIN_SORTED_SIZES:
                    self.sort_groups(&node)
                    self.compute_losses(&node)
            group = self.included[node.size] = node.groups[node.first]
            child = node
            child.first += self.widths[group]
            child.width += self.widths[group]
            child.n_undecided -= 1
            child.size += 1
            self.record(self.compute_rss(child), child.size, child.width)
            self.visit_node(child)
            self.exclude_group(&node)
        return 0

    cdef inline bint has_margins(
        self, Py_ssize_t size, const Py_ssize_t* undecided, Py_ssize_t undecided_count
    ) noexcept nogil:
        """Whether each margin of the first `size` included groups is included or undecided."""
        cdef Py_ssize_t i, k, group
        for i in range(size if self.margins.shape[0] else 0):
            group = self.included[i]
            for k in range(self.margin_starts[group], self.margin_starts[group + 1]):
                if not (
                    contains(&self.included[0], size, self.margins[k])
                    or contains(undecided, undecided_count, self.margins[k])
                ):
                    return False
        return True

    cdef inline bint is_assigned(self, Node* node) noexcept nogil:
        if not node.is_shared:
            return True
        node.path = (node.path + node.size + 1) * 2654435761U
        node.path ^= node.path >> 15
        node.is_shared = (
            node.size < SHARED_INCLUDED
            or self.root.n_undecided - node.n_undecided - node.size < SHARED_EXCLUDED
        )
        return node.is_shared or node.path % self.task_count == self.task_index

    cdef inline double compute_score(self, double rss, Py_ssize_t df) noexcept nogil:
        return rss * self.multipliers[df] + self.additive_penalty * df

    cdef inline bint can_improve(
        self, double rss, Py_ssize_t size, Py_ssize_t width
    ) noexcept nogil:
        cdef Py_ssize_t df = max(size, width - self.nullity)
        return self.compute_score(rss, df) < IMPROVEMENT_RATIO * self.scores[size]

    cdef inline bint tighten_max_size(self, Node* node) noexcept nogil:
        """Lower max_size to the largest size at which the bound could improve a score."""
        cdef double bound = node.r_factor[self.end * self.end - 1] ** 2
        cdef double* losses = &self.scratch[0, 0]
        cdef Py_ssize_t size = node.size + node.n_undecided
        if node.losses == NULL:
            size = min(size, node.max_size)
        else:
            self.sort_losses(node[0], losses)
        while size > node.size and (size > node.max_size or not self.can_improve(
            bound, size, max(self.min_widths[size], node.width + size - node.size)
        )):
            if node.losses != NULL:
                bound += losses[node.size + node.n_undecided - size]
            size -= 1
        node.max_size = size
        return size > node.size

    cdef inline void sort_losses(self, Node node, double* out) noexcept nogil:
        """Each undecided group's loss, ascending. The last columns mostly have the least."""
        cdef Py_ssize_t index = self.end - 2, count, i
        cdef double loss
        for count in range(node.n_undecided):
            loss = 0
            for _ in range(self.widths[node.groups[index]]):
                loss += node.losses[index]
                index -= 1
            i = count
            while i and out[i - 1] > loss:
                out[i] = out[i - 1]
                i -= 1
            out[i] = loss

    cdef void compute_losses(self, Node* node) noexcept nogil:
        cdef Py_ssize_t end = self.end, i, j
        cdef double* rhs = &self.losses[node.size, 0]
        cdef double coef
        node.losses = rhs
        if self.verify is not None:
            return  # dependent columns have no curvature, and the losses stay 0
        for i in range(node.first, end - 1):
            rhs[i] = node.r_factor[i * end + end - 1]
        for j in range(end - 2, node.first - 1, -1):
            coef = rhs[j] * (1 / node.r_factor[j * end + j])
            rhs[j] = self.curvatures[node.groups[j]] * coef * coef
            for i in range(j - 1, node.first - 1, -1):
                rhs[i] -= coef * node.r_factor[i * end + j]

    cdef inline double compute_rss(self, Node node) noexcept nogil:
        """The residual sum of squares of the included groups."""
        cdef const double* y = node.r_factor + self.end - 1
        cdef double total = 0
        cdef Py_ssize_t i
        for i in range(node.first, self.end):
            total += y[i * self.end] * y[i * self.end]
        return total

    cdef inline int record(self, double rss, Py_ssize_t size, Py_ssize_t width) except -1 nogil:
        """Record the first `size` chosen groups if they are the best of their size so far."""
        if not (self.can_improve(rss, size, width) and self.has_margins(size, NULL, 0)):
            return 0
        cdef double score = self.compute_score(rss, width)
        with gil:  # which also keeps other threads from recording
            if self.verify is not None:
                score = self.verify(np.asarray(self.included[:size]).tolist())
            if score < IMPROVEMENT_RATIO * self.scores[size]:
                self.scores[size] = score
                memcpy(&self.members[size, 0], &self.included[0], size * sizeof(Py_ssize_t))
        return 0

    cdef int record_leaves(self, Node node) except -1 nogil:
        """Evaluate each undecided column as the last of a subset, without branching."""
        cdef Py_ssize_t end = self.end, i, j = node.first & -<Py_ssize_t>WIDTH
        cdef double* squares = &self.scratch[0, 0]
        cdef double* products = &self.scratch[1, 0]
        cdef const double* row
        cdef vec square, product, entries
        while j < end:
            square = product = vzero()
            for i in range(node.first, j):
                entries = vload(node.r_factor + i * end + j)
                square = vfma(entries, entries, square)
                product = vfma(entries, vsplat(node.r_factor[i * end + end - 1]), product)
            vstore(squares + j, square)
            vstore(products + j, product)
            j += WIDTH
        for i in range(node.first, end):
            row = node.r_factor + i * end
            for j in range(i, (i | (WIDTH - 1)) + 1):
                squares[j] += row[j] * row[j]
                products[j] += row[j] * row[end - 1]
        for j in range(node.first, end - 1):
            if squares[j] > 0:
                self.included[node.size] = node.groups[j]
                self.record(
                    max(0.0, squares[end - 1] - products[j] * products[j] / squares[j]),
                    node.size + 1, node.width + 1,
                )
        return 0

    cdef int exclude_group(self, Node* node) except -1 nogil:
        """Exclude the first undecided group. The node's R factor is then the one of its size."""
        cdef Py_ssize_t end = self.end, i, row
        cdef Py_ssize_t rest = node.first + self.widths[node.groups[node.first]]
        cdef double* out = &self.r_factors[node.size, 0, 0]
        cdef double* extra = &self.scratch[0, 0]
        cdef const double* source = node.r_factor
        for row in range(node.first, rest):
            memcpy(extra, node.r_factor + row * end, end * sizeof(double))
            for i in range(rest, end):
                apply_givens(source + i * end, out + i * end, extra, i, end)
            source = out
            self.count_work((end - rest) * (end - rest))
        node.r_factor, node.first, node.losses = out, rest, NULL
        node.n_undecided -= 1
        return 0

    cdef int sort_groups(self, Node* node) except -1 nogil:
        """Sort the groups by descending cost of exclusion, in a node that owns its R factor."""
        cdef Py_ssize_t end = self.end, first = node.first, i, j, row
        cdef double* r_factor = &self.r_factors[node.size, 0, 0]
        cdef Py_ssize_t* groups = &self.orders[node.size, 0]
        cdef double* costs = &self.scratch[0, 0]
        cdef double* upper
        for i in range(first, end):
            groups[i] = node.groups[i]
        node.groups = groups
        self.estimate_costs(node[0], costs)
        for i in range(first + 1, end - 1):
            j = i - 1
            while j >= first and costs[j + 1] > costs[j]:
                costs[j], costs[j + 1] = costs[j + 1], costs[j]
                groups[j], groups[j + 1] = groups[j + 1], groups[j]
                for row in range(first, j + 2):
                    upper = r_factor + row * end + j
                    upper[0], upper[1] = upper[1], upper[0] if row <= j else 0
                upper = r_factor + j * end
                apply_givens(upper, upper, upper + end, j, end)
                j -= 1
            self.count_work(8 * (i - j) * (end - first))
        return 0

    cdef int estimate_costs(self, Node node, double* costs) except -1 nogil:
        """For each column, the sum over its group of what excluding one column adds to the RSS."""
        cdef Py_ssize_t end = self.end, i, j, k, stop
        cdef double* inverse = &self.inverse[0, 0]
        cdef const double* row
        cdef double* out
        cdef double pivot, squares, cost
        cdef vec total
        # With 1 as y's pivot, the last column of the inverse is minus the coefficients.
        inverse[end * end - 1] = 1
        for i in range(end - 2, node.first - 1, -1):
            row, out = node.r_factor + i * end, inverse + i * end
            pivot = 1 / row[i] if row[i] * row[i] > 1e-30 else 1e15
            j = i & -<Py_ssize_t>WIDTH
            while j < end:
                total = vzero()
                for k in range(i + 1, j + WIDTH):
                    total = vfma(vsplat(row[k]), vload(inverse + k * end + j), total)
                vstore(out + j, total * vsplat(-pivot))
                j += WIDTH
            out[i], squares = pivot, 0
            for j in range(i, end - 1):
                squares += out[j] * out[j]
            cost = out[end - 1] * out[end - 1] / squares
            costs[i] = cost if isfinite(cost) else 0
            self.count_work((end - i) * (end - i))
        i = node.first
        while i < end - 1:
            stop, cost = i + self.widths[node.groups[i]], 0
            for j in range(i, stop):
                cost += costs[j]
            for j in range(i, stop):
                costs[j] = cost
            i = stop
        return 0

    cdef inline int count_work(self, double work) except -1 nogil:
        self.work += work
        if self.work > CALLBACK_WORK:
            self.work = 0
            with gil:
                self.callback()
        return 0
