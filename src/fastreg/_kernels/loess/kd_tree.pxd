from libc.math cimport fabs


cdef struct Node:
    Py_ssize_t start, stop  # its points
    Py_ssize_t next_node  # the node that follows its descendants; for a leaf, simply the next


cdef struct DistanceBounds:
    double minimum, maximum  # squared


cdef class KDTree:
    cdef readonly object points, order
    cdef double* x  # a row of ld values for each predictor
    cdef Py_ssize_t* indices
    cdef Py_ssize_t n_predictors, n_points, ld, leaf_size, n_nodes, capacity
    cdef Node* nodes  # each before its descendants
    cdef double* boxes  # a node's lowest corner, then its highest

    cdef bint build_subtree(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef Py_ssize_t partition_points(
        self, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t axis, double split
    ) noexcept nogil
    cdef double find_nearest(
        self, const double* query, Py_ssize_t excluded, Py_ssize_t node, double best
    ) noexcept nogil
    cdef double find_kth_distance(
        self, const double* query, Py_ssize_t k, double lower, double upper, double* scratch
    ) noexcept nogil
    cdef double find_kth_in_range(
        self, const double* query, Py_ssize_t k, double lower, double upper, double* scratch
    ) noexcept nogil


cdef inline DistanceBounds compute_box_distances(
    const double* box, const double* query, Py_ssize_t p
) noexcept nogil:
    """Bounds on the squared distances of a box's points, which hold after rounding too."""
    cdef DistanceBounds result = DistanceBounds(0.0, 0.0)
    cdef double below, above, gap
    cdef Py_ssize_t j
    for j in range(p):
        below, above = box[j] - query[j], query[j] - box[p + j]
        gap = max(below, above)
        gap = 0.5 * (gap + fabs(gap))  # its positive part, with no branch
        result.minimum += gap * gap
        gap = min(below, above)
        result.maximum += gap * gap
    return result
