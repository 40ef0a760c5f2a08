"""Checking a CSR matrix A, and multiplying by it. A CSC matrix is the CSR of its transpose."""
from fastreg._kernels.glm cimport LossKernel
from fastreg._kernels.rows cimport (
    Block, Rows, Span, get_address, index_t, make_span, pad_count,
)
from fastreg._kernels.simd cimport WIDTH, madd, prefetch, vec, vfma, vload, vsplat, vstore
from fastreg._kernels.vector_products cimport axpy, sparse_axpy, sparse_dot

cdef enum:
    LOOKAHEAD = 16  # entries between a dense row's prefetch and its use
    GRADIENT_ROWS = 128  # whose entries are still in the cache when they are read again


cdef inline void prefetch_values(const double* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(0, min(count, 64), 8):
        prefetch(values + i)
    prefetch(values + count - 1)


cdef inline void axpy_row(
    Py_ssize_t count, double factor, const double* x, double* out
) noexcept nogil:
    """axpy for a short row, whose last vector overlaps the others instead of being scalar."""
    cdef Py_ssize_t tail = count - WIDTH
    if tail < 0:
        axpy(count, factor, x, out)
        return
    cdef vec last = vfma(vsplat(factor), vload(x + tail), vload(out + tail))
    axpy((count - 1) // WIDTH * WIDTH, factor, x, out)
    vstore(out + tail, last)


def validate_sparse_indices(
    const index_t[::1] indices, const index_t[::1] indptr, Py_ssize_t n_columns, Py_ssize_t start,
    Py_ssize_t stop,
):
    """Whether rows start to stop are within bounds, and whether each one's indices increase."""
    cdef Py_ssize_t first = indptr[start], last = indptr[stop], row, entry
    cdef index_t min_index = 0, max_index = 0, descents = 0
    cdef bint is_invalid = first < 0 or last > indices.shape[0]
    with nogil:
        for row in range(start, stop):
            is_invalid |= indptr[row] > indptr[row + 1]
    if is_invalid or first == last:
        return not is_invalid, True
    with nogil:
        # One loop over all the entries vectorizes. Descents between rows are subtracted after.
        min_index = max_index = indices[first]
        for entry in range(first + 1, last):
            min_index, max_index = min(min_index, indices[entry]), max(max_index, indices[entry])
            descents += indices[entry] <= indices[entry - 1]
        for row in range(start, stop):
            entry = indptr[row]
            if first < entry < indptr[row + 1]:
                descents -= indices[entry] <= indices[entry - 1]
    return min_index >= 0 and max_index < n_columns, descents == 0


def gather_product(
    const double[::1] data, const index_t[::1] indices, const index_t[::1] indptr,
    const double[:, ::1] values, const double[::1] constant, double[:, ::1] out, Py_ssize_t start,
    Py_ssize_t stop,
):
    """out[start:stop] = A[start:stop] @ values + constant. If constant is None, add to out."""
    cdef Py_ssize_t k = values.shape[1], last = indptr[stop] - 1, row, entry, target
    with nogil:
        if k == 1:
            for row in range(start, stop):
                out[row, 0] = (out[row, 0] if constant is None else constant[0]) + sparse_dot(
                    get_address(data), get_address(indices), indptr[row], indptr[row + 1],
                    &values[0, 0],
                )
        else:
            for row in range(start, stop):
                for target in range(0 if constant is None else k):
                    out[row, target] = constant[target]
                for entry in range(indptr[row], indptr[row + 1]):
                    prefetch_values(&values[indices[min(entry + LOOKAHEAD, last)], 0], k)
                    axpy_row(k, data[entry], &values[indices[entry], 0], &out[row, 0])


def scatter_product(
    const double[::1] data, const index_t[::1] indices, const index_t[::1] indptr,
    const double[:, ::1] values, double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """out += A[start:stop].T @ values[start:stop]."""
    cdef Py_ssize_t k = values.shape[1], last = indptr[stop] - 1, row, entry
    with nogil:
        if k == 1:
            for row in range(start, stop):
                sparse_axpy(
                    get_address(data), get_address(indices), indptr[row], indptr[row + 1],
                    values[row, 0], &out[0, 0],
                )
        else:
            for row in range(start, stop):
                for entry in range(indptr[row], indptr[row + 1]):
                    prefetch_values(&out[indices[min(entry + LOOKAHEAD, last)], 0], k)
                    axpy_row(k, data[entry], &values[row, 0], &out[indices[entry], 0])


def add_normal_product(
    const double[::1] data, const index_t[::1] indices, const index_t[::1] indptr,
    const double[::1] vector, double constant, const double[::1] weights, double[::1] out,
    Py_ssize_t start, Py_ssize_t stop,
):
    """out += [A, 1].T @ (weights · (A @ vector + constant)), reading each row once."""
    cdef Py_ssize_t row
    cdef double value, total = 0
    with nogil:
        for row in range(start, stop):
            value = constant + sparse_dot(
                get_address(data), get_address(indices), indptr[row], indptr[row + 1], &vector[0]
            )
            if weights is not None:
                value *= weights[row]
            total += value
            sparse_axpy(
                get_address(data), get_address(indices), indptr[row], indptr[row + 1], value,
                &out[0],
            )
        out[out.shape[0] - 1] += total


def add_cross_products(
    const double[::1] data, const index_t[::1] indices, const index_t[::1] indptr, Rows dense,
    const double[::1] shift, const double[::1] weights, double[:, :] with_sparse,
    double[:, ::1] with_dense, Py_ssize_t low, Py_ssize_t high, Py_ssize_t start, Py_ssize_t stop,
):
    """Add the products of columns low to high of a sorted CSR matrix, over rows start to stop.

    with_sparse, whose rows are contiguous, receives those with the matrix's later columns, and
    with_dense those with [dense − shift, 1].
    """
    cdef Py_ssize_t width = dense.n_columns + 1, i, j, entry, end
    cdef Block block = Block(width + dense.n_scratch, 128)
    cdef double weighted
    cdef double* sums
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            block.fill_weighted(dense, span, get_address(shift), NULL)
            for i in range(span.count):
                entry, end = indptr[start + i], indptr[start + i + 1]
                if low:
                    entry += count_below(get_address(indices), entry, end, <index_t>low)
                while entry < end and indices[entry] < high:
                    weighted = data[entry] if weights is None else data[entry] * weights[start + i]
                    sums = &with_sparse[indices[entry], 0]
                    sparse_axpy(&data[0], &indices[0], entry, end, weighted, sums)
                    sums = &with_dense[indices[entry], 0]
                    for j in range(width):
                        sums[j] += weighted * block.values[j * block.ld + i]
                    entry += 1
            start += span.count


cdef inline Py_ssize_t count_below(
    const index_t* indices, Py_ssize_t first, Py_ssize_t end, index_t bound
) noexcept nogil:
    cdef Py_ssize_t entry
    cdef index_t count = 0
    for entry in range(first, end):
        count += indices[entry] < bound
    return count


def add_column_sums(
    const double[::1] data, const index_t[::1] indices, const index_t[::1] indptr, bint is_csr,
    const double[::1] values, const double[::1] weights, double[:, ::1] out, Py_ssize_t start,
    Py_ssize_t stop,
):
    """out[j] receives Σ x·values, Σ w·x and Σ w·x², for each column x.

    The sums are over rows start to stop of a CSR matrix, or those columns of a CSC one.
    """
    cdef Py_ssize_t major, entry
    cdef double product, total, square, weighted
    cdef double* sums
    cdef bint is_weighted = weights is not None
    with nogil:
        for major in range(start, stop):
            if is_csr:
                for entry in range(indptr[major], indptr[major + 1]):
                    weighted = data[entry] * weights[major] if is_weighted else data[entry]
                    sums = &out[indices[entry], 0]
                    sums[0] += data[entry] * values[major]
                    sums[1] += weighted
                    sums[2] += weighted * data[entry]
                continue
            product = total = square = 0
            for entry in range(indptr[major], indptr[major + 1]):
                weighted = data[entry] * weights[indices[entry]] if is_weighted else data[entry]
                product += data[entry] * values[indices[entry]]
                total += weighted
                square = madd(weighted, data[entry], square)
            out[major, 0], out[major, 1], out[major, 2] = product, total, square


def add_sparse_gradient(
    LossKernel kernel, const double[::1] data, const index_t[::1] indices,
    const index_t[::1] indptr, const double[:] y, const double[::1] coef, double intercept,
    double[::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """Add minus the gradient in [coef, intercept] of the loss at intercept + x·coef to out."""
    cdef const double* values = get_address(data)
    cdef const index_t* columns = get_address(indices)
    cdef double[GRADIENT_ROWS] targets
    cdef double total = 0
    cdef Py_ssize_t i, row
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, GRADIENT_ROWS)
            for i in range(span.count):
                row = start + i
                kernel.eta[i] = sparse_dot(values, columns, indptr[row], indptr[row + 1], &coef[0])
                kernel.eta[i] += intercept
                targets[i] = y[row]
            for i in range(span.count, pad_count(span.count)):
                targets[i] = 0
            kernel.evaluate(span, targets)
            for i in range(span.count):
                row = start + i
                total += kernel.scores[i]
                sparse_axpy(
                    values, columns, indptr[row], indptr[row + 1], kernel.scores[i], &out[0]
                )
            start += span.count
        out[out.shape[0] - 1] += total
