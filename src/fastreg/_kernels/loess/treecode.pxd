from libc.math cimport frexp, ldexp

from fastreg._kernels.loess.local_fit cimport Neighborhood
from fastreg._kernels.loess.kd_tree cimport DistanceBounds, KDTree
from fastreg._kernels.simd cimport vec


cdef class Treecode:
    cdef readonly KDTree tree
    cdef const double[::1] weight, y, variance, origin
    cdef int kernel, degree
    cdef double tolerance

    cdef Py_ssize_t order, grid_size
    cdef double n_neighbors
    cdef double[:, ::1] grid  # the quadrature points in the unit box, a row for each predictor
    cdef double[::1] abscissas, scales  # those along one side, and their Lagrange denominators
    cdef double[:, :, ::1] grid_weights  # w, w·y and v for each node that has them
    cdef Py_ssize_t[::1] grid_indices  # a node's index in grid_weights, or -1
    cdef unsigned char[::1] is_stable

    cdef void compute_grid_weights(
        self, Py_ssize_t node, Neighborhood members, vec* lagrange
    ) noexcept nogil
    cdef bint check_stability(self, Py_ssize_t node) noexcept nogil
    cdef bint accepts_quadrature(
        self, Py_ssize_t node, DistanceBounds bounds, int kernel, double radius, double box_ratio
    ) noexcept nogil
    cdef void add_points(
        self, Py_ssize_t start, Py_ssize_t stop, const double* query, Neighborhood out
    ) noexcept nogil
    cdef void add_grid_points(
        self, Py_ssize_t node, const double* query, Neighborhood out
    ) noexcept nogil
    cdef void collect_points(
        self, const double* query, double limit, int kernel, double radius, Py_ssize_t excluded,
        double box_ratio, Neighborhood out,
    ) noexcept nogil
    cdef void collect_range(
        self, const double* query, Py_ssize_t start, Py_ssize_t stop, Neighborhood out
    ) noexcept nogil
    cdef bint gather_weighted(
        self, const double* query, int kernel, double radius, double nearest, Py_ssize_t excluded,
        double box_ratio, Neighborhood out,
    ) noexcept nogil
    cdef double gather_neighborhood(
        self, const double* query, double radius, Py_ssize_t excluded, double box_ratio,
        Neighborhood out
    ) noexcept nogil


cdef inline double quantize_radius(double radius) noexcept nogil:
    """The radius to within a fifth. With several predictors, it alone selects the grids.

    Nearby queries can then share grids, and a fit does not depend on the other queries in its call.
    """
    cdef int exponent
    cdef double fraction = frexp(radius, &exponent)
    return ldexp(0.595 if fraction < 0.707 else 0.841, exponent) if radius > 0 else 0.0
