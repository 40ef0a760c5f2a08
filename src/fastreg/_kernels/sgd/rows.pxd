"""The row operations of a stochastic gradient step, for each storage format."""
from cython cimport floating
from libc.stdint cimport int32_t, int64_t

from fastreg._kernels.sgd.order cimport WINDOW, Order, get_row_index, get_slot
from fastreg._kernels.simd cimport (
    WIDTH, madd, prefetch, prefetch_l2, vec, vfma, vload, vread, vsplat, vstore, vsum, vzero,
)

cdef enum:
    CACHE_LINE = 64
    SPARSE_LOOKAHEAD = 6
    STAGED_LOOKAHEAD = 4


cdef struct Model:
    Py_ssize_t p
    double* coef  # b = shrinkage·coef, so that a uniform L2 penalty costs one multiplication
    const double* origin
    const double* scale
    const double* eval_coef  # coefficients whose loss is evaluated in the same pass
    # A single dense row's step, pending·direction, is added during the next row's products.
    double* direction


cdef struct Products:
    double eval_fitted, leverage  # x − origin times eval_coef and scale∘(x − origin)


cdef struct Float64Rows:
    const double* data
    Py_ssize_t stride
    const Py_ssize_t* index

cdef struct Float32Rows:
    const float* data
    Py_ssize_t stride
    const Py_ssize_t* index

cdef struct StagedRows:
    const double* data
    Py_ssize_t stride, first

cdef struct Sparse32:
    const double* data
    const int32_t* indices
    const int32_t* indptr

cdef struct Sparse64:
    const double* data
    const int64_t* indices
    const int64_t* indptr

ctypedef fused source_t:
    Float64Rows
    Float32Rows
    StagedRows
    Sparse32
    Sparse64


cdef struct OneRow:
    char unused

cdef struct ManyRows:
    char unused

ctypedef fused batch_t:  # selects the code at compile time
    OneRow
    ManyRows


cdef inline const double* get_staged_row(
    StagedRows stage, const Order* order, size_t position
) noexcept nogil:
    position = min(position, <size_t>order.n_rows - 1)
    position = position - position % WINDOW + get_slot(order, position)
    return stage.data + (position - stage.first) * stage.stride


cdef inline void accumulate_vector(
    const Model* model, double pending, const floating* x, Py_ssize_t j, vec* sums, batch_t batch
) noexcept nogil:
    cdef vec values = vread(x + j) - vload(model.origin + j), coef = vload(model.coef + j)
    cdef vec direction = values * vload(model.scale + j)
    if batch_t is OneRow:
        coef = vfma(vload(model.direction + j), vsplat(pending), coef)
        vstore(model.coef + j, coef)
        vstore(model.direction + j, direction)
    sums[0] = vfma(values, coef, sums[0])
    sums[1] = vfma(values, vload(model.eval_coef + j), sums[1])
    sums[2] = vfma(values, direction, sums[2])


cdef inline double compute_dense_products(
    const Model* shared, double pending, const floating* x, const floating* next_row,
    Products* products, batch_t batch,
) noexcept nogil:
    """next_row is prefetched a cache line at a time, so that the misses overlap the arithmetic."""
    cdef Model model = shared[0]  # a local copy, which stores to the coefficients cannot alias
    cdef vec[3] even, odd
    cdef double fitted = 0, eval_fitted = 0, leverage = 0, value, direction, coef
    cdef Py_ssize_t j = 0, a, p = model.p
    for a in range(3):
        even[a] = odd[a] = vzero()
    while j + 2 * WIDTH <= p:
        prefetch_l2(next_row + j)
        if 2 * WIDTH * sizeof(floating) > CACHE_LINE:
            prefetch_l2(next_row + j + WIDTH)
        accumulate_vector(&model, pending, x, j, even, batch)
        accumulate_vector(&model, pending, x, j + WIDTH, odd, batch)
        j += 2 * WIDTH
    prefetch_l2(next_row + min(j, p - 1))
    prefetch_l2(next_row + p - 1)
    if j + WIDTH <= p:
        accumulate_vector(&model, pending, x, j, even, batch)
        j += WIDTH
    while j < p:
        value, coef = x[j] - model.origin[j], model.coef[j]
        direction = value * model.scale[j]
        if batch_t is OneRow:
            coef = madd(model.direction[j], pending, coef)
            model.coef[j], model.direction[j] = coef, direction
        fitted = madd(value, coef, fitted)
        eval_fitted = madd(value, model.eval_coef[j], eval_fitted)
        leverage = madd(value, direction, leverage)
        j += 1
    if p >= WIDTH:
        fitted += vsum(even[0] + odd[0])
        eval_fitted += vsum(even[1] + odd[1])
        leverage += vsum(even[2] + odd[2])
    products.eval_fitted, products.leverage = eval_fitted, leverage
    return fitted


cdef inline void apply_pending(const Model* model, double pending) noexcept nogil:
    cdef Py_ssize_t j
    if pending:
        for j in range(model.p):
            model.coef[j] = madd(model.direction[j], pending, model.coef[j])


cdef inline void add_dense_row(
    const Model* model, const floating* x, double multiplier
) noexcept nogil:
    cdef double* coef = model.coef
    cdef const double* origin = model.origin
    cdef const double* scale = model.scale
    cdef Py_ssize_t j = 0, p = model.p
    cdef vec direction
    while j + WIDTH <= p:
        direction = (vread(x + j) - vload(origin + j)) * vload(scale + j)
        vstore(coef + j, vfma(direction, vsplat(multiplier), vload(coef + j)))
        j += WIDTH
    while j < p:
        coef[j] = madd((x[j] - origin[j]) * scale[j], multiplier, coef[j])
        j += 1


cdef inline double compute_row_products(
    const Model* model, double pending, source_t source, const Order* order, Py_ssize_t position,
    Py_ssize_t row, Py_ssize_t next_row, Products* products, batch_t batch,
) noexcept nogil:
    """Returns (x − origin)·coef. It and pending are on the critical path, so go in registers."""
    cdef double fitted = 0, eval_fitted = 0, leverage = 0, value
    cdef Py_ssize_t entry, j
    if source_t is StagedRows:
        return compute_dense_products(
            model, pending, get_staged_row(source, order, position),
            get_staged_row(source, order, position + STAGED_LOOKAHEAD), products, batch,
        )
    elif source_t is Float64Rows or source_t is Float32Rows:
        if source.index:
            row, next_row = source.index[row], source.index[next_row]
        return compute_dense_products(
            model, pending, source.data + row * source.stride,
            source.data + next_row * source.stride, products, batch,
        )
    else:
        prefetch(source.indptr + get_row_index(order, position + 2 * SPARSE_LOOKAHEAD))
        entry = source.indptr[next_row]
        while entry < min(source.indptr[next_row + 1], source.indptr[next_row] + 128) + 7:
            prefetch(source.data + entry)
            prefetch(source.indices + entry)
            entry += 8
        for entry in range(source.indptr[row], source.indptr[row + 1]):
            j, value = source.indices[entry], source.data[entry]
            fitted = madd(value, model.coef[j], fitted)
            eval_fitted = madd(value, model.eval_coef[j], eval_fitted)
            leverage = madd(value, value * model.scale[j], leverage)
        products.eval_fitted, products.leverage = eval_fitted, leverage
        return fitted


cdef inline void add_row(
    const Model* model, source_t source, const Order* order, Py_ssize_t position, double multiplier
) noexcept nogil:
    cdef Py_ssize_t row = get_row_index(order, position), entry, j
    if source_t is StagedRows:
        add_dense_row(model, get_staged_row(source, order, position), multiplier)
    elif source_t is Float64Rows or source_t is Float32Rows:
        row = source.index[row] if source.index else row
        add_dense_row(model, source.data + row * source.stride, multiplier)
    else:
        for entry in range(source.indptr[row], source.indptr[row + 1]):
            j = source.indices[entry]
            model.coef[j] = madd(source.data[entry] * model.scale[j], multiplier, model.coef[j])
