"""Matrix-vector and matrix-matrix products of a row source."""
from cython cimport floating

from fastreg._kernels.blas cimport gemm, gemv
from fastreg._kernels.rows cimport (
    ROW_MULTIPLE, Block, DenseRows, CompositeRows, Rows, Span, make_span,
)
from fastreg._kernels.simd cimport (
    WIDTH, madd, prefetch, vadd_sums, vec, vfma, vload, vread, vsplat, vstore, vzero,
)

cdef enum:
    BLOCK_VALUES = 16384
    MAX_BLOCK_VALUES = 2000000
    STRIP_ROWS = 2048  # partial results for this many rows stay in the first-level cache
    PREFETCH_BYTES = 4096


cdef Block create_block(Rows rows, Py_ssize_t count, Py_ssize_t n_vectors):
    # BLAS goes over all the vectors once for each block, so many vectors need a tall block.
    cdef Py_ssize_t p = rows.n_columns
    cdef Py_ssize_t min_height = max(32, min(4 * n_vectors, 256, MAX_BLOCK_VALUES // p))
    cdef Py_ssize_t height = min(count, max(min_height, BLOCK_VALUES // p))
    return Block(p + rows.n_scratch, height)


cdef void multiply_by_rows(
    const floating* data, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t p, const double* origin,
    const double* coef, double* out,
) noexcept nogil:
    """Add the product to out, for contiguous rows and a count that is a multiple of four."""
    cdef vec[4] sums
    cdef Py_ssize_t group, a, j
    cdef Py_ssize_t group_bytes = 4 * p * sizeof(floating)
    cdef Py_ssize_t lookahead = 4 * stride * (1 + PREFETCH_BYTES // group_bytes)
    cdef const floating* first
    for group in range(count // 4):
        first, j = data + 4 * group * stride, 0
        for a in range(4):
            sums[a] = vzero()
        while j + WIDTH <= p:
            for a in range(4):
                prefetch(first + a * stride + j + lookahead)
                sums[a] = vfma(
                    vread(first + a * stride + j) - vload(origin + j), vload(coef + j), sums[a]
                )
            j += WIDTH
        while j < p:
            for a in range(4):
                out[a] = madd(first[a * stride + j] - origin[j], coef[j], out[a])
            j += 1
        vadd_sums(out, sums[0], sums[1], sums[2], sums[3])
        out += 4


cdef void multiply_by_columns(
    const floating* data, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t p, const double* origin,
    const double* coef, double* out,
) noexcept nogil:
    """Add the product to out, for contiguous columns and a count of whole vectors."""
    cdef Py_ssize_t i, j, a
    cdef vec total
    for j in range(0, p, 4):
        i = 0
        while i < count:
            total = vload(out + i)
            for a in range(j, min(j + 4, p)):
                total = vfma(
                    vread(data + a * stride + i) - vsplat(origin[a]), vsplat(coef[a]), total
                )
            vstore(out + i, total)
            i += WIDTH


cdef void multiply_stored(
    DenseRows rows, const floating* data, Py_ssize_t start, Py_ssize_t count, const double* origin,
    const double* coef, double* out,
) noexcept nogil:
    data += start * rows.row_stride
    if rows.row_stride == 1:
        multiply_by_columns(data, rows.column_stride, count, rows.n_columns, origin, coef, out)
    else:
        multiply_by_rows(data, rows.row_stride, count, rows.n_columns, origin, coef, out)


cdef Py_ssize_t multiply_in_place(
    CompositeRows rows, Py_ssize_t start, Py_ssize_t stop, const double* origin, const double* coef,
    double constant, double* out,
) noexcept nogil:
    """Multiply whole groups of rows without packing them. Returns the first remaining row."""
    cdef Py_ssize_t count, i, j, part
    while stop - start >= ROW_MULTIPLE:
        count, j = min(STRIP_ROWS, (stop - start) // ROW_MULTIPLE * ROW_MULTIPLE), 0
        for i in range(start, start + count):
            out[i] = constant
        for part in range(rows.n_parts):
            j += multiply_part(
                <DenseRows>rows.part_pointers[part], start, count, origin + j, coef + j, out + start
            )
        start += count
    return start


cdef inline Py_ssize_t multiply_part(
    DenseRows rows, Py_ssize_t start, Py_ssize_t count, const double* origin, const double* coef,
    double* out,
) noexcept nogil:
    if rows.itemsize == sizeof(float):
        multiply_stored(rows, <const float*>rows.data, start, count, origin, coef, out)
    else:
        multiply_stored(rows, <const double*>rows.data, start, count, origin, coef, out)
    return rows.n_columns


cdef CompositeRows get_contiguous_parts(Rows rows):
    """The source as arrays whose rows or columns are contiguous, or None."""
    if isinstance(rows, CompositeRows):
        return rows if (<CompositeRows>rows).is_columnar else None
    if isinstance(rows, DenseRows):
        if (<DenseRows>rows).row_stride == 1 or (<DenseRows>rows).column_stride == 1:
            return CompositeRows([rows])
    return None


def multiply(
    Rows rows, const double[::1] origin, const double[:, ::1] coef, const double[::1] constant,
    double[:, ::1] out, Py_ssize_t start, Py_ssize_t stop,
):
    """out[start:stop] = (rows − origin) @ coef + constant."""
    cdef Py_ssize_t p = rows.n_columns, k = coef.shape[1], i, target
    if start == stop:
        return
    cdef CompositeRows parts = get_contiguous_parts(rows) if k == 1 else None
    cdef double* flat = &out[0, 0]
    cdef Span span
    if parts is not None:
        with nogil:
            start = multiply_in_place(
                parts, start, stop, &origin[0], &coef[0, 0], constant[0], flat
            )
    cdef Block block = create_block(rows, stop - start, k)
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            block.fill(rows, span, &origin[0], NULL)
            for i in range(start, start + span.count):
                for target in range(k):
                    flat[i * k + target] = constant[target]
            if k == 1:
                gemv(b"N", span.count, p, 1, block.values, block.ld, &coef[0, 0], 1, flat + start)
            else:
                gemm(
                    b"N", b"T", k, span.count, p, 1, &coef[0, 0], k, block.values, block.ld, 1,
                    flat + start * k, k,
                )
            start += span.count


def multiply_transposed(
    Rows rows, const double[::1] origin, const double[:, ::1] values, double[:, ::1] out,
    Py_ssize_t start, Py_ssize_t stop,
):
    """out += (rows − origin)ᵀ @ values, over rows start to stop."""
    cdef Py_ssize_t p = rows.n_columns, k = values.shape[1]
    cdef Block block = create_block(rows, stop - start, k)
    cdef Span span
    with nogil:
        while start < stop:
            span = make_span(NULL, start, stop, block.height)
            block.fill(rows, span, &origin[0], NULL)
            gemm(
                b"N", b"N", k, p, span.count, 1, &values[start, 0], k, block.values, block.ld, 1,
                &out[0, 0], k,
            )
            start += span.count
