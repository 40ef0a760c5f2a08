"""Many small least-squares or ridge problems, one in each SIMD lane.

A problem has p predictors and one target, so m = p + 1 columns. Value i of lane l is at
[i·WIDTH + l], in both `moments` and `results`.
"""
cimport cython

from fastreg._kernels.extended_moments cimport Extended

cdef enum:
    # The values in `moments`. The m means are followed by the lower triangle of the centered
    # cross-products, by rows: (j, k) is value MEANS + m + j·(j + 1)/2 + k.
    ROW_COUNT = 0  # 0 skips the lane: its results are NaN, whatever its other values are
    TOTAL_WEIGHT = 1
    MEANS = 2

cdef enum:
    # The values in `results`. The p coefficients are followed by their p standard errors.
    INTERCEPT = 0
    INTERCEPT_STDERR = 1
    R2 = 2
    RESIDUAL_SCALE = 3
    COEF = 4

cdef enum:
    MAX_UNROLLED = 6

# A function that takes a plain_layout is compiled for each. Up to MAX_UNROLLED, a layout's size is
# its number of columns, which is then a constant and unrolls the loops.
cdef struct Columns2:
    char[2] columns
cdef struct Columns3:
    char[3] columns
cdef struct Columns4:
    char[4] columns
cdef struct Columns5:
    char[5] columns
cdef struct Columns6:
    char[6] columns
cdef struct AnyColumns:
    char[MAX_UNROLLED + 1] columns

ctypedef fused plain_layout:
    Columns2
    Columns3
    Columns4
    Columns5
    Columns6
    AnyColumns

cdef enum Status:
    DETERMINED
    UNDETERMINED  # some coefficients are NaN
    NOT_FINITE  # the moments have a NaN or have overflowed


@cython.final
cdef class LaneSolver:
    # LaneSolver(precision, alpha, fit_intercept), for one thread. precision is a float64 array with
    # the relative rounding error of each predictor. Standard errors are NaN if alpha is positive.
    cdef readonly Py_ssize_t p
    cdef double* moments
    cdef double* results

    cdef double alpha
    cdef bint fit_intercept
    cdef const double[::1] precision
    cdef object memory
    cdef double* work
    cdef Extended* extended  # the moments of the last solve_extended, swept on its basis columns
    cdef Extended* vector
    cdef double[::1] rounding
    cdef unsigned char[::1] is_basis
    cdef double leverage  # that of the last row of predict_extended, over its weight

    # Solve every lane, overwriting the cross-products. Without an intercept, the means become zero.
    # Returns a mask with bit l set if lane l is ill-conditioned, possibly rank-deficient or not
    # finite, and so needs solve_extended.
    cdef int solve(self) noexcept nogil

    # Replace the results of one lane, with the rank rule of LinearRegression. Reads the lane's
    # ROW_COUNT, and no other value of self.moments.
    cdef Status solve_extended(self, Py_ssize_t lane, const Extended* moments) noexcept nogil

    # After solve_extended: the prediction for the values row[j·stride], or NaN if the moments do
    # not determine it. A NULL row is zeros.
    cdef double predict_extended(self, const double* row, Py_ssize_t stride) noexcept nogil
