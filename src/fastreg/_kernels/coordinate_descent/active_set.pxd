"""A Cholesky factor that is updated as columns are added and removed."""


cdef class CholeskyFactor:
    # The lower triangle L, column-major, and a vector z that changes with it so that L·z keeps
    # its entries for the remaining members.
    cdef double[::1, :] lower
    cdef double[::1] z
    cdef Py_ssize_t size
    cdef Py_ssize_t[::1] members  # the design column at each position
    cdef double[::1, :] border  # for the caller to fill before extend

    # Allocate for at least count members, with spare capacity up to max_size.
    cdef int reserve(self, Py_ssize_t count, Py_ssize_t max_size) except -1 nogil

    # Add members whose products with the old and with each other (an upper triangle) are the
    # first columns of border. Returns whether the matrix was still positive definite.
    cdef bint extend(self, Py_ssize_t count) noexcept nogil

    # Remove the members at some positions, which are in increasing order.
    cdef void remove(self, const Py_ssize_t* positions, Py_ssize_t count) noexcept nogil

    # Replace a vector by L⁻¹ times it, and by L⁻ᵀ times it.
    cdef void solve_forward(self, double* x) noexcept nogil
    cdef void solve_backward(self, double* x) noexcept nogil


cdef enum:
    BORDER = 96  # the maximum number of members added at once
