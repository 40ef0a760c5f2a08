"""Bordering a Cholesky factor, and deleting from it by Givens rotations."""
cimport cython
from libc.math cimport sqrt
from libc.string cimport memmove

from fastreg._kernels.blas cimport potrf, syrk, trsm
from fastreg._kernels.simd cimport WIDTH, vadd_sums, vec, vfma, vload, vsplat, vstore, vzero

import numpy as np


cdef inline void apply_givens(
    double* kept, double* other, Py_ssize_t count, double cosine, double sine
) noexcept nogil:
    cdef Py_ssize_t i = 0
    cdef vec a, b
    while i + WIDTH <= count:
        a, b = vload(kept + i), vload(other + i)
        vstore(kept + i, vfma(vsplat(cosine), a, vsplat(sine) * b))
        vstore(other + i, vfma(vsplat(-sine), a, vsplat(cosine) * b))
        i += WIDTH
    while i < count:
        kept[i], other[i] = cosine * kept[i] + sine * other[i], cosine * other[i] - sine * kept[i]
        i += 1


cdef inline void copy_except(
    double* out, const double* values, Py_ssize_t start, Py_ssize_t stop,
    const Py_ssize_t* skipped, Py_ssize_t count,
) noexcept nogil:
    """Copy values[start:stop] to out, except the positions to skip, which lie in that range."""
    cdef Py_ssize_t i, end
    for i in range(count + 1):
        end = skipped[i] if i < count else stop
        if out != values + start:
            memmove(out, values + start, (end - start) * sizeof(double))
        out += end - start
        start = end + 1


@cython.final
cdef class CholeskyFactor:
    def __init__(self):
        self.lower, self.z = np.empty((0, 0), order="F"), np.empty(0)
        self.members = np.empty(0, np.intp)

    cdef int reserve(self, Py_ssize_t count, Py_ssize_t max_size) except -1 nogil:
        if count <= self.lower.shape[1]:
            return 0
        # An odd number of cache lines between columns spreads them over all the cache's sets.
        cdef Py_ssize_t capacity = (min(2 * count, max_size) + 15) // 16 * 16 + 8, j
        cdef Py_ssize_t size = self.size
        with gil:
            old, self.lower = self.lower, np.empty((capacity, capacity), order="F")
            for j in range(0, size, 64):
                self.lower.base[j:size, j:min(size, j + 64)] = old.base[j:size, j:min(size, j + 64)]
            members, self.members = self.members, np.empty(capacity, np.intp)
            self.members.base[:size] = members.base[:size]
            self.z, self.border = np.empty(capacity), np.empty((capacity, BORDER), order="F")
        return 0

    cdef bint extend(self, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t size = self.size, ld = self.lower.shape[0], i, j
        cdef double* border = &self.border[0, 0]
        if count < 4:  # BLAS would spend longer packing the triangle
            for i in range(count):
                self.solve_forward(border + i * ld)
        elif size:
            trsm(b"L", b"L", b"N", size, count, &self.lower[0, 0], ld, border, ld)
        if size:
            syrk(b"U", b"T", count, size, -1, border, ld, 1, border + size, ld)
        if potrf(b"U", count, border + size, ld):
            return False
        for j in range(size + count):
            for i in range(max(0, j - size), count):
                self.lower[size + i, j] = border[j + i * ld]
        self.size += count
        return True

    cdef void remove(self, const Py_ssize_t* positions, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t size = self.size, n_removed = 0, j, i, removed
        cdef double length, cosine, sine
        # Rotate the removed columns into each later column.
        for j in range(positions[0], size):
            if n_removed < count and positions[n_removed] == j:
                n_removed += 1
                continue
            for i in range(n_removed):
                removed = positions[i]
                length = sqrt(self.lower[j, j] ** 2 + self.lower[j, removed] ** 2)
                cosine, sine = self.lower[j, j] / length, self.lower[j, removed] / length
                apply_givens(&self.lower[j, j], &self.lower[j, removed], size - j, cosine, sine)
                apply_givens(&self.z[j], &self.z[removed], 1, cosine, sine)
        n_removed = 0
        for j in range(size):
            if n_removed < count and positions[n_removed] == j:
                n_removed += 1
                continue
            i = j - n_removed
            copy_except(
                &self.lower[i, i], &self.lower[0, j], j, size, positions + n_removed,
                count - n_removed,
            )
            self.z[i], self.members[i] = self.z[j], self.members[j]
        self.size -= count

    cdef void solve_forward(self, double* x) noexcept nogil:
        cdef Py_ssize_t size = self.size, ld = self.lower.shape[0], first = 0, stop, i, j
        cdef const double* panel
        cdef vec[4] known
        cdef vec total
        while first < size:
            panel, stop = &self.lower[0, first], min(first + 4, size)
            for j in range(first, stop):
                x[j] /= self.lower[j, j]
                known[j - first] = vsplat(-x[j])
                for i in range(j + 1, stop):
                    x[i] -= x[j] * self.lower[i, j]
            i = stop
            while i + WIDTH <= size:
                total = vload(x + i)
                for j in range(4):
                    total = vfma(known[j], vload(panel + j * ld + i), total)
                vstore(x + i, total)
                i += WIDTH
            while i < size:
                for j in range(4):
                    x[i] -= x[first + j] * panel[j * ld + i]
                i += 1
            first = stop

    cdef void solve_backward(self, double* x) noexcept nogil:
        cdef Py_ssize_t size = self.size, ld = self.lower.shape[0], stop = size, first, i, j
        cdef const double* panel
        cdef vec[4] sums
        while stop > 0:
            first = max(0, stop - 4)
            panel, i = &self.lower[0, first], stop
            if stop - first == 4:
                for j in range(4):
                    sums[j] = vzero()
                while i + WIDTH <= size:
                    for j in range(4):
                        sums[j] = vfma(-vload(x + i), vload(panel + j * ld + i), sums[j])
                    i += WIDTH
                vadd_sums(x + first, sums[0], sums[1], sums[2], sums[3])
            while i < size:
                for j in range(stop - first):
                    x[first + j] -= x[i] * panel[j * ld + i]
                i += 1
            for j in range(stop - 1, first - 1, -1):
                for i in range(j + 1, stop):
                    x[j] -= x[i] * self.lower[i, j]
                x[j] /= self.lower[j, j]
            stop = first
