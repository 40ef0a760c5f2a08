"""Columns computed from other columns, a block at a time, by a program of elementwise steps."""
cimport cython
from libc.math cimport NAN, cos, exp, fabs, floor, fmod, log, log1p, log2, log10, pow, sin, sqrt

from fastreg._kernels.rows cimport DerivedRows, Rows, Span, get_address, scale_rows
from fastreg._kernels.simd cimport WIDTH, madd, vec, vfma, vload, vsum, vzero

import numpy as np

OPERATORS = (
    "constant", "interval", "piecewise", "add", "subtract", "multiply", "divide", "power",
    "floor_divide", "modulo", "less", "less_equal", "equal", "not_equal", "and", "or", "log",
    "log1p", "log2", "log10", "exp", "sqrt", "abs", "sin", "cos",
)

cdef enum Opcode:  # in the order of OPERATORS
    CONSTANT, INTERVAL, PIECEWISE, ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER
    FLOOR_DIVIDE, MODULO, LESS, LESS_EQUAL, EQUAL, NOT_EQUAL, AND, OR, LOG
    LOG1P, LOG2, LOG10, EXP, SQRT, ABS, SIN, COS


@cython.final
cdef class ExpressionRows(DerivedRows):
    """The ``outputs`` among the registers, which are the source's columns and then one per step.

    A step is its opcode, two registers, and the offset and size of its data in ``constants``.
    A row with a non-finite input is NaN in every column.
    """
    cdef const Py_ssize_t[:, ::1] steps
    cdef const Py_ssize_t[::1] outputs
    cdef const double[::1] constants, zeros

    def __init__(self, Rows source, steps, constants, outputs):
        DerivedRows.__init__(self, source)
        self.steps, self.constants, self.outputs = steps, constants, outputs
        self.zeros = np.zeros(source.n_columns)
        self.n_columns = len(outputs)
        self.n_scratch = 1 + source.n_columns + max(source.n_scratch, self.steps.shape[0])

    cdef void pack(
        self, Span span, const double* shift, const double* scale, double* out, Py_ssize_t ld
    ) noexcept nogil:
        cdef double* invalid = out + self.n_columns * ld  # NaN where an input is not finite, else 0
        cdef double* registers = invalid + ld
        cdef Py_ssize_t input_count = self.source.n_columns, count = span.count, i, j
        cdef const Py_ssize_t* step
        cdef const double* column
        cdef double origin
        self.source.pack(span, get_address(self.zeros), NULL, registers, ld)
        for i in range(count):
            invalid[i] = 0
        for j in range(input_count):
            for i in range(count):
                invalid[i] += 0 * registers[j * ld + i]
        for j in range(self.steps.shape[0]):
            step = &self.steps[j, 0]
            run_step(
                <Opcode>step[0], registers + step[1] * ld, registers + step[2] * ld,
                get_address(self.constants) + step[3], step[4], count,
                registers + (input_count + j) * ld,
            )
        for j in range(self.n_columns):
            column, origin = registers + self.outputs[j] * ld, shift[j]
            for i in range(count):
                out[j * ld + i] = column[i] + invalid[i] - origin
        scale_rows(out, ld, count, self.n_columns, scale)


cdef void run_step(
    Opcode opcode, const double* a, const double* b, const double* data, Py_ssize_t size,
    Py_ssize_t count, double* out,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double value
    if opcode == CONSTANT:
        value = data[0]
        for i in range(count):
            out[i] = value
    elif opcode == ADD:
        for i in range(count):
            out[i] = a[i] + b[i]
    elif opcode == SUBTRACT:
        for i in range(count):
            out[i] = a[i] - b[i]
    elif opcode == MULTIPLY:
        for i in range(count):
            out[i] = a[i] * b[i]
    elif opcode == DIVIDE:
        for i in range(count):
            out[i] = a[i] / b[i]
    elif opcode == SQRT:
        for i in range(count):
            out[i] = sqrt(a[i])
    elif opcode == LOG:
        for i in range(count):
            out[i] = log(a[i])
    elif opcode == INTERVAL:
        for i in range(count):
            out[i] = count_breaks_up_to(data, size, a[i])
    elif opcode == PIECEWISE:
        for i in range(count):
            out[i] = evaluate_piece(data + <Py_ssize_t>b[i] * size, size, a[i])
    else:
        for i in range(count):
            out[i] = apply_operator(opcode, a[i], b[i]) if a[i] == a[i] and b[i] == b[i] else NAN


cdef inline Py_ssize_t count_breaks_up_to(
    const double* breaks, Py_ssize_t size, double x
) noexcept nogil:
    """A binary search of at least one break, without unpredictable branches. NaN gives 0."""
    cdef Py_ssize_t low = 0, half
    while size > 1:
        half = size // 2
        low += half * (breaks[low + half] <= x)
        size -= half
    return low + (breaks[low] <= x)


cdef inline double evaluate_piece(const double* piece, Py_ssize_t size, double x) noexcept nogil:
    """Horner's rule. A piece is its origin, then its coefficients from the constant up."""
    cdef double value = 0
    cdef Py_ssize_t k
    x -= piece[0]
    for k in range(size - 1, 0, -1):
        value = madd(value, x, piece[k])
    return value


cdef inline double apply_operator(Opcode opcode, double a, double b) noexcept nogil:
    if opcode == POWER:
        return pow(a, b)
    elif opcode == FLOOR_DIVIDE:
        return floor((a - compute_modulo(a, b)) / b + 0.5)
    elif opcode == MODULO:
        return compute_modulo(a, b)
    elif opcode == LESS:
        return a < b
    elif opcode == LESS_EQUAL:
        return a <= b
    elif opcode == EQUAL:
        return a == b
    elif opcode == NOT_EQUAL:
        return a != b
    elif opcode == AND:
        return a != 0 and b != 0
    elif opcode == OR:
        return a != 0 or b != 0
    elif opcode == LOG1P:
        return log1p(a)
    elif opcode == LOG2:
        return log2(a)
    elif opcode == LOG10:
        return log10(a)
    elif opcode == EXP:
        return exp(a)
    elif opcode == ABS:
        return fabs(a)
    elif opcode == SIN:
        return sin(a)
    return cos(a)


cdef inline double compute_modulo(double a, double b) noexcept nogil:
    """The remainder with the sign of b, as in Python and R."""
    cdef double remainder = fmod(a, b)
    return remainder + b if remainder and (remainder < 0) != (b < 0) else remainder


cdef inline double dot(Py_ssize_t n, const double* a, const double* b) noexcept nogil:
    cdef Py_ssize_t i = 0
    cdef vec even = vzero(), odd = vzero()
    while i + 2 * WIDTH <= n:
        even = vfma(vload(a + i), vload(b + i), even)
        odd = vfma(vload(a + i + WIDTH), vload(b + i + WIDTH), odd)
        i += 2 * WIDTH
    cdef double total = vsum(even + odd)
    for i in range(i, n):
        total += a[i] * b[i]
    return total


def compute_jacobi_matrix(
    const double[::1] x, double[::1] vector, Py_ssize_t size, double min_beta, double tolerance
):
    """The diagonal and subdiagonal, by Lanczos' method on diag(x). It overwrites the unit vector.

    They are the recurrence of the orthonormal polynomials under the weights ``vector**2``. It ends
    early at a subdiagonal entry up to ``min_beta``, or up to ``tolerance`` times the first.
    """
    cdef double[::1] alphas = np.empty(size), betas = np.empty(size)
    cdef double[:, ::1] scratch = np.zeros((2, x.shape[0]))
    cdef double* current = &vector[0]
    cdef double* previous = &scratch[0, 0]
    cdef double* product = &scratch[1, 0]
    cdef Py_ssize_t n = x.shape[0], k, i
    cdef double alpha, beta = 0, inverse = 1
    with nogil:
        for k in range(size):
            for i in range(n):
                current[i] *= inverse
                product[i] = x[i] * current[i]
            alpha = alphas[k] = dot(n, product, current)
            if k == size - 1:
                break
            for i in range(n):
                previous[i] = (x[i] - alpha) * current[i] - beta * previous[i]
            beta = betas[k] = sqrt(dot(n, previous, previous))
            if not beta > max(min_beta, tolerance * betas[0]):
                break
            current, previous, inverse = previous, current, 1 / beta
    return np.asarray(alphas[: k + 1]), np.asarray(betas[:k])
