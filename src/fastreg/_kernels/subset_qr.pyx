"""Householder QR with column pivoting by groups, which scores each candidate for the next group.

It factors any matrix [A z] with the cross-products of [X y]. After `rank` reflections, the trailing
rows, from `rank` down, hold each column's residual on the basis columns, so adding a column with
residual a would lower the residual sum of squares by (a·z)² / (a·a).
"""
from libc.math cimport INFINITY, copysign, exp, fabs, sqrt
from libc.string cimport memcpy, memset

from fastreg._kernels.simd cimport WIDTH, vec, vfma, vload, vsplat, vstore, vsum, vzero

import numpy as np

cdef double TIE_TOLERANCE = 1e-11  # of two groups this close, such as duplicates, the first wins
cdef Py_ssize_t MIN_LOOKAHEAD_WIDTH = 32
cdef double WORK_PER_CHECK = 5e7


cdef enum:
    LINE_SIZE = 8  # values in a cache line


cdef inline double dot(const double* a, const double* b, Py_ssize_t i, Py_ssize_t m) noexcept nogil:
    """Over rows i to m. Like every loop over trailing rows, it reads into the zero padding."""
    cdef vec s0 = vzero(), s1 = vzero(), s2 = vzero(), s3 = vzero()
    cdef double head = 0
    while i & (WIDTH - 1):
        head += a[i] * b[i]
        i += 1
    while i < m:
        s0 = vfma(vload(a + i), vload(b + i), s0)
        s1 = vfma(vload(a + i + WIDTH), vload(b + i + WIDTH), s1)
        s2 = vfma(vload(a + i + 2 * WIDTH), vload(b + i + 2 * WIDTH), s2)
        s3 = vfma(vload(a + i + 3 * WIDTH), vload(b + i + 3 * WIDTH), s3)
        i += 4 * WIDTH
    return head + vsum((s0 + s1) + (s2 + s3))


cdef inline void apply_reflector(
    const double* reflector, double* a, const double* z, Py_ssize_t i, Py_ssize_t m, double* sums
) noexcept nogil:
    """Apply I − reflector·reflectorᵀ to rows i to m of a. Then sums = a·a, a·z, below row i."""
    cdef double multiplier = -dot(reflector, a, i, m), square = 0, product = 0
    cdef vec step = vsplat(multiplier), first, second
    cdef vec squares = vzero(), odd_squares = vzero(), products = vzero(), odd_products = vzero()
    a[i] += multiplier * reflector[i]
    i += 1
    while i & (WIDTH - 1):
        a[i] += multiplier * reflector[i]
        square += a[i] * a[i]
        product += a[i] * z[i]
        i += 1
    while i < m:
        first = vfma(step, vload(reflector + i), vload(a + i))
        second = vfma(step, vload(reflector + i + WIDTH), vload(a + i + WIDTH))
        vstore(a + i, first)
        vstore(a + i + WIDTH, second)
        squares = vfma(first, first, squares)
        odd_squares = vfma(second, second, odd_squares)
        products = vfma(first, vload(z + i), products)
        odd_products = vfma(second, vload(z + i + WIDTH), odd_products)
        i += 2 * WIDTH
    sums[0] = square + vsum(squares + odd_squares)
    sums[1] = product + vsum(products + odd_products)


cdef allocate_padded_columns(Py_ssize_t m, Py_ssize_t count):
    """Zeros, with each column starting on a cache line and long enough for `dot` to overrun."""
    cdef Py_ssize_t ld = (m + 4 * WIDTH + LINE_SIZE - 1) // LINE_SIZE * LINE_SIZE
    cdef double[::1] memory = np.zeros(ld * count + LINE_SIZE)
    cdef Py_ssize_t first = (-<size_t>&memory[0] // sizeof(double)) % LINE_SIZE
    return memory.base[first : first + ld * count].reshape(count, ld).T


cdef class HouseholderQR:
    """Group g is columns starts[g] to starts[g + 1]; the last column of `matrix` is z.

    Each column is divided by its `scale`, and `rounding` is in the units that this gives. It may
    be all 0 for columns that are known to be independent.
    `check_cancelled` is called periodically, and may raise to stop the work.
    """

    cdef readonly Py_ssize_t rank, n_reflections
    cdef Py_ssize_t m, p
    cdef double[::1, :] columns, trial, sums
    cdef const double[::1] rounding
    cdef const Py_ssize_t[::1] starts
    cdef double[::1] reflector, rhs
    # The pivot column of each leading row: in `columns`, or in `trial` beyond the rank.
    cdef Py_ssize_t[::1] pivots
    # The rank once a column was added or found dependent, or -1 if it is still a candidate.
    cdef Py_ssize_t[::1] entry_rank
    cdef unsigned char[::1] is_independent
    cdef double max_rounding, work
    cdef object check_cancelled
    # Trying a very wide group at every step is slow, so a lookahead QR adds it first, once.
    cdef dict lookaheads

    def __init__(self, matrix, scale, rounding, starts, check_cancelled):
        self.m, self.p = matrix.shape[0], matrix.shape[1] - 1
        columns = allocate_padded_columns(self.m, self.p + 1)
        np.divide(matrix, scale, out=columns[: self.m])
        self.columns, self.rounding, self.starts = columns, rounding, starts
        self.check_cancelled = check_cancelled
        self.trial = allocate_padded_columns(self.m, np.diff(starts).max(initial=0) + 1)
        self.sums = np.zeros((2, self.p + 1), order="F")
        self.reflector, self.rhs = allocate_padded_columns(self.m, 2).T
        self.pivots = np.zeros(self.m, np.intp)
        self.entry_rank = np.full(self.p + 1, -1, np.intp)
        self.is_independent = np.zeros(self.p + 1, np.uint8)
        self.max_rounding = np.max(rounding, initial=0, where=np.less(rounding, 1))
        self.truncate(0)

    @property
    def basis(self):
        """The pivot columns, in order."""
        return np.array(self.pivots[: self.rank])

    def truncate(self, Py_ssize_t rank):
        """Remove all but the first `rank` columns from the basis."""
        cdef Py_ssize_t j
        self.rank, self.lookaheads = rank, {}
        with nogil:
            for j in range(self.p):
                if self.entry_rank[j] > rank:
                    self.entry_rank[j] = -1
            self.compute_sums()

    def add_group(self, Py_ssize_t group):
        """Add each column of a group that is independent of the basis."""
        cdef Py_ssize_t j, other, row, stop, entry
        cdef bint is_single = self.starts[group + 1] - self.starts[group] == 1
        cdef const double* z = &self.columns[0, self.p]
        self.lookaheads.pop(group, None)
        for lookahead in self.lookaheads.values():
            lookahead.add_group(group)
        with nogil:
            for j in range(self.starts[group], self.starts[group + 1]):
                row = self.rank
                if self.entry_rank[j] >= 0:
                    continue
                self.entry_rank[j] = row
                if self.is_dependent(&self.columns[0, j], j, row, 0):
                    continue
                self.set_reflector(&self.columns[0, j], row)
                # A triangular matrix has short reflectors, and the sums are recomputed below.
                stop = self.m
                while not is_single and self.reflector[stop - 1] == 0:
                    stop -= 1
                self.pivots[row] = j
                self.rank = self.entry_rank[j] = row + 1
                for other in range(self.p, -1, -1):  # z first, since the others' sums use it
                    entry = self.entry_rank[other]
                    if entry <= 0 or self.pivots[entry - 1] != other:
                        apply_reflector(
                            &self.reflector[0], &self.columns[0, other], z, row, stop,
                            &self.sums[0, other],
                        )
                self.n_reflections += 1
                self.count_work(<double>(stop - row + LINE_SIZE) * (self.p - row))
            if not is_single:
                self.compute_sums()

    def find_best_group(
        self, double rss, int sign, double log_penalty, double additive_penalty,
        Py_ssize_t max_added_rank, const unsigned char[::1] is_allowed=None,
    ):
        """The group with the lowest score, or -1 if none adds 1 to `max_added_rank` to the rank.

        A group that explains `gain` with d columns has the score
        (rss − sign·gain)·exp(sign·log_penalty·d) + sign·additive_penalty·d.
        `is_allowed`, unless None, marks the groups to consider.
        """
        cdef Py_ssize_t group, added, best = -1
        cdef double gain, score, best_score = INFINITY, unit_factor = exp(sign * log_penalty)
        cdef bint is_masked = is_allowed is not None
        with nogil:
            for group in range(self.starts.shape[0] - 1):
                if is_masked and not is_allowed[group]:
                    continue
                added = self.evaluate_group(group, &gain)
                if not 0 < added <= max_added_rank:
                    continue
                score = max(0.0, rss - sign * gain)
                score *= unit_factor if added == 1 else exp(sign * log_penalty * added)
                score += sign * additive_penalty * added
                if score + TIE_TOLERANCE * gain < best_score:
                    best, best_score = group, score
        return best

    def find_independent_columns(self):
        """A mask of the columns that would add to the rank if their group were added next."""
        cdef Py_ssize_t group
        cdef double gain
        self.lookaheads = {}  # only a new lookahead sets is_independent
        with nogil:
            for group in range(self.starts.shape[0] - 1):
                self.evaluate_group(group, &gain)
        return np.array(self.is_independent[: self.p], bool)

    def get_rss(self):
        """The residual sum of squares of the basis."""
        return self.sums[0, self.p]

    def compute_explained(self, Py_ssize_t first):
        """The sum of squares that the basis columns from index `first` explain."""
        cdef const double* z = &self.columns[0, self.p]
        cdef double total = 0
        cdef Py_ssize_t i
        for i in range(first, self.rank):
            total += z[i] * z[i]
        return total

    def get_r_factor(self, Py_ssize_t first):
        """[R z] for the basis columns from index `first`, given the earlier ones."""
        return np.asarray(self.columns)[first : self.rank, np.append(self.basis[first:], self.p)]

    cdef void compute_sums(self) noexcept nogil:
        cdef const double* column
        cdef Py_ssize_t j
        for j in range(self.p + 1):
            column = &self.columns[0, j]
            self.sums[0, j] = dot(column, column, self.rank, self.m)
            self.sums[1, j] = dot(column, &self.columns[0, self.p], self.rank, self.m)

    cdef Py_ssize_t evaluate_group(self, Py_ssize_t group, double* gain) except -1 nogil:
        """What a group would add to the rank, and to the explained sum of squares."""
        cdef Py_ssize_t first = self.starts[group], width = self.starts[group + 1] - first
        cdef Py_ssize_t row = self.rank, ld = self.trial.shape[0], j, other
        cdef double squares = self.sums[0, first]
        cdef double unused[2]
        cdef double* column
        gain[0] = 0
        if width == 1:
            self.is_independent[first] = (
                self.entry_rank[first] < 0 and sqrt(squares) > self.rounding[first]
            )
            if self.is_independent[first]:
                gain[0] = self.sums[1, first] * self.sums[1, first] / squares
            return self.is_independent[first]
        memset(&self.is_independent[first], 0, width)
        for j in range(first, first + width):
            if self.entry_rank[j] < 0:
                break
        else:
            return 0
        if width >= max(MIN_LOOKAHEAD_WIDTH, self.p // 4):
            with gil:
                return self.evaluate_lookahead(group, gain)
        memcpy(&self.trial[0, 0], &self.columns[0, first], width * ld * sizeof(double))
        memcpy(&self.trial[0, width], &self.columns[0, self.p], ld * sizeof(double))
        for j in range(width):
            column = &self.trial[0, j]
            # `add_group` tests again, so clearly independent columns skip the test here.
            if sqrt(dot(column, column, row, self.m)) <= 1000 * max(
                self.max_rounding, self.rounding[first + j]
            ) and self.is_dependent(column, first + j, row, first):
                continue
            self.set_reflector(column, row)
            for other in range(j + 1, width + 1):
                apply_reflector(
                    &self.reflector[0], &self.trial[0, other], column, row, self.m, unused
                )
            gain[0] += self.trial[row, width] * self.trial[row, width]
            self.pivots[row], self.is_independent[first + j] = first + j, True
            row += 1
            self.count_work(<double>(self.m - row) * (width - j))
        return row - self.rank

    cdef Py_ssize_t evaluate_lookahead(self, Py_ssize_t group, double* gain) except -1:
        cdef HouseholderQR lookahead = self.lookaheads.get(group)
        cdef Py_ssize_t row
        if lookahead is None:
            matrix = np.asarray(self.columns)[: self.m]
            lookahead = HouseholderQR(matrix, 1.0, self.rounding, self.starts, self.check_cancelled)
            lookahead.pivots[:], lookahead.entry_rank[:] = self.pivots, self.entry_rank
            lookahead.truncate(self.rank)
            lookahead.add_group(group)
            for row in range(self.rank, lookahead.rank):
                self.is_independent[lookahead.pivots[row]] = True
            self.lookaheads[group] = lookahead
        gain[0] = max(0.0, self.sums[0, self.p] - lookahead.sums[0, self.p])
        return max(0, lookahead.rank - self.rank)

    cdef bint is_dependent(
        self, const double* column, Py_ssize_t j, Py_ssize_t rank, Py_ssize_t first
    ) noexcept nogil:
        """The rank rule of the solvers, for column j. The trial group starts at column `first`."""
        cdef double* rhs = &self.rhs[0]
        cdef const double* pivot_column
        cdef double coef, threshold = self.rounding[j]
        cdef Py_ssize_t i, k
        memcpy(rhs, column, rank * sizeof(double))
        for k in range(rank - 1 if self.max_rounding else -1, -1, -1):
            if k < self.rank:
                pivot_column = &self.columns[0, self.pivots[k]]
            else:
                pivot_column = &self.trial[0, self.pivots[k] - first]
            coef = rhs[k] / pivot_column[k]
            threshold += fabs(coef) * self.rounding[self.pivots[k]]
            for i in range(k):
                rhs[i] -= coef * pivot_column[i]
        return sqrt(dot(column, column, rank, self.m)) <= threshold

    cdef void set_reflector(self, double* column, Py_ssize_t row) noexcept nogil:
        """Set the reflector that zeroes a column below this row, and apply it to the column."""
        cdef double norm = copysign(sqrt(dot(column, column, row, self.m)), column[row])
        cdef double factor = 1 / sqrt(norm * (norm + column[row]))
        cdef Py_ssize_t i
        column[row] += norm
        for i in range(row, self.m):
            self.reflector[i], column[i] = factor * column[i], 0
        column[row] = -norm

    cdef int count_work(self, double work) except -1 nogil:
        self.work += work
        if self.work > WORK_PER_CHECK:
            self.work = 0
            with gil:
                self.check_cancelled()
        return 0
