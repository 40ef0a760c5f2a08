"""The smooth part of a penalized problem: half the weighted mean of the squared residuals.

Columns are identified by their indices in the whole design, though a loss may hold only a few.
Below, x_j is column j and r the residual, both centered and scaled by the square root of each row's
normalized weight.
"""


cdef class Loss:
    cdef double[::1] state  # the vector that add_step updates
    # The number of values read by one gradient entry, one update and one product.
    cdef double gradient_work, update_work, product_work

    # Set every coefficient to zero.
    cdef void reset(self) noexcept nogil

    # Set the coefficients of some columns to coef[column], and the others to zero.
    cdef void set_coef(
        self, const double* coef, const Py_ssize_t* columns, Py_ssize_t count
    ) noexcept nogil

    # Add the step to coefficient j.
    cdef void add_step(self, Py_ssize_t j, double step) noexcept nogil

    # x_j·r.
    cdef double get_negative_gradient(self, Py_ssize_t j) noexcept nogil

    # The norm of r, or infinity if the state is not a residual. May recenter the state.
    cdef double compute_residual_norm(self) noexcept nogil

    # out[a + (b − first)·ld] = x_columns[a]·x_columns[b], for a ≤ b and first ≤ b < count.
    cdef void compute_products(
        self, const Py_ssize_t* columns, Py_ssize_t first, Py_ssize_t count, double* out,
        Py_ssize_t ld,
    ) noexcept nogil


cdef double dot(const double* a, const double* b, Py_ssize_t count) noexcept nogil
