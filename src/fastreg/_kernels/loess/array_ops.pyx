"""Single passes over points and queries, for which NumPy needs several calls and temporaries."""
from libc.math cimport fabs, isnan

import numpy as np

cdef double MAX_COORDINATE = 1e150  # distances are squared


def standardize_points(const double[:, :] X, const double[::1] origin, const double[::1] scale):
    """(X − origin) / scale as p × n, clipped so that squares are finite."""
    points = np.empty((X.shape[1], X.shape[0]))
    cdef double[:, ::1] out = points
    cdef Py_ssize_t i, j
    with nogil:
        for j in range(X.shape[1]):
            for i in range(X.shape[0]):
                out[j, i] = min(
                    max((X[i, j] - origin[j]) / scale[j], -MAX_COORDINATE), MAX_COORDINATE
                )
    return points


def compute_max_offset(const double[:, :] points, const double[::1] center):
    """The largest |points[j, i] − center[j]|."""
    cdef Py_ssize_t i, j
    cdef double largest = 0.0
    with nogil:
        for j in range(points.shape[0]):
            for i in range(points.shape[1]):
                largest = max(largest, fabs(points[j, i] - center[j]))
    return largest


def is_sorted(const double[:] x):
    cdef Py_ssize_t i = 1
    with nogil:
        while i < x.shape[0] and x[i - 1] <= x[i]:
            i += 1
    return i >= x.shape[0]


def find_run_starts(const double[:, :] points, double max_fraction):
    """The start index of each run of equal columns; None from ``max_fraction`` runs per column."""
    cdef Py_ssize_t m = points.shape[1], n_changes = 0, i
    with nogil:
        for i in range(1, m):
            n_changes += is_run_start(points, i)
    if n_changes >= max_fraction * (m - 1):
        return None
    starts = np.zeros(n_changes + 1, np.intp)
    cdef Py_ssize_t[::1] out = starts
    cdef Py_ssize_t run = 0
    with nogil:
        for i in range(1, m):
            if is_run_start(points, i):
                run += 1
                out[run] = i
    return starts


cdef inline bint is_run_start(const double[:, :] points, Py_ssize_t i) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(points.shape[0]):
        if points[j, i] != points[j, i - 1]:
            return True
    return False


def has_nan(const double[:] values):
    cdef Py_ssize_t i = 0
    with nogil:
        while i < values.shape[0] and not isnan(values[i]):
            i += 1
    return i < values.shape[0]
