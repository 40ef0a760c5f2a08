"""Tensor-product quartic Lagrange interpolation on an adaptive 2ᵖ-tree mesh of the unit cube."""
from libc.math cimport NAN

import numpy as np

cdef enum:
    SIDE_VERTICES = 5  # vertices along each side of a cell


def interpolate_mesh(
    const Py_ssize_t[::1] links, const double[:, :, ::1] values, const double[:, ::1] points,
    double[:, :] out,
):
    """Fill a column of ``out`` for each point; NaN outside the cube and in cells with no values.

    A positive link is the index of a cell's first child; children are in C order. A negative link
    is the complement of its index in ``values``: cells × outputs × vertices in C order.
    """
    cdef Py_ssize_t p = points.shape[1], size = values.shape[2], i, j, a, row, link, length
    cdef double[::1] local = np.empty(p), partial = np.empty(size)
    cdef double[:, ::1] lagrange = np.empty((p, SIDE_VERTICES))
    cdef const double* source
    cdef const double* basis
    cdef double t
    cdef Py_ssize_t upper, child
    with nogil:
        for i in range(points.shape[0]):
            link = links[0]
            for j in range(p):
                local[j] = points[i, j]
                if not 0 <= local[j] <= 1:
                    link = 0
            while link > 0:
                child = 0
                for j in range(p):
                    upper = local[j] >= 0.5
                    local[j] = 2 * local[j] - upper
                    child = 2 * child + upper
                link = links[link + child]
            if link == 0:
                for row in range(out.shape[0]):
                    out[row, i] = NAN
                continue

            for j in range(p):
                t = (SIDE_VERTICES - 1) * local[j]
                lagrange[j, 0] = (t - 1) * (t - 2) * (t - 3) * (t - 4) * (1.0 / 24)
                lagrange[j, 1] = t * (t - 2) * (t - 3) * (t - 4) * (-1.0 / 6)
                lagrange[j, 2] = t * (t - 1) * (t - 3) * (t - 4) * 0.25
                lagrange[j, 3] = t * (t - 1) * (t - 2) * (t - 4) * (-1.0 / 6)
                lagrange[j, 4] = t * (t - 1) * (t - 2) * (t - 3) * (1.0 / 24)
            for row in range(out.shape[0]):
                source, length = &values[~link, row, 0], size
                for j in range(p - 1, -1, -1):
                    basis, length = &lagrange[j, 0], length // SIDE_VERTICES
                    for a in range(length):
                        partial[a] = (
                            (basis[0] * source[0] + basis[1] * source[1])
                            + (basis[2] * source[2] + basis[3] * source[3])
                            + basis[4] * source[4]
                        )
                        source += SIDE_VERTICES
                    source = &partial[0]
                out[row, i] = partial[0]
