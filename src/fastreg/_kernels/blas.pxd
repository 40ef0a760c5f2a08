"""BLAS and LAPACK by value. Matrices are column-major; options are LAPACK's letters.

Sizes are narrowed to BLAS's integers, usually of 32 bits. Callers pass blocks and square matrices,
whose dimensions are far smaller than that allows.
"""
from scipy.linalg cimport cython_blas, cython_lapack
from scipy.linalg.cython_blas cimport blas_int


cdef inline void gemv(
    char trans, Py_ssize_t m, Py_ssize_t n, double alpha, const double* a, Py_ssize_t lda,
    const double* x, double beta, double* y,
) noexcept nogil:
    """y = alpha·op(A)·x + beta·y, for an m × n matrix A."""
    cdef blas_int m_ = m, n_ = n, lda_ = lda, one = 1
    cython_blas.dgemv(
        &trans, &m_, &n_, &alpha, <double*>a, &lda_, <double*>x, &one, &beta, y, &one
    )


cdef inline void symv(
    char uplo, Py_ssize_t n, double alpha, const double* a, Py_ssize_t lda, const double* x,
    double beta, double* y,
) noexcept nogil:
    """y = alpha·A·x + beta·y, from a triangle of the symmetric matrix A."""
    cdef blas_int n_ = n, lda_ = lda, one = 1
    cython_blas.dsymv(&uplo, &n_, &alpha, <double*>a, &lda_, <double*>x, &one, &beta, y, &one)


cdef inline void gemm(
    char trans_a, char trans_b, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k, double alpha,
    const double* a, Py_ssize_t lda, const double* b, Py_ssize_t ldb, double beta, double* c,
    Py_ssize_t ldc,
) noexcept nogil:
    """C = alpha·op(A)·op(B) + beta·C, for an m × n matrix C and an inner dimension k."""
    cdef blas_int m_ = m, n_ = n, k_ = k, lda_ = lda, ldb_ = ldb, ldc_ = ldc
    cython_blas.dgemm(
        &trans_a, &trans_b, &m_, &n_, &k_, &alpha, <double*>a, &lda_, <double*>b, &ldb_, &beta,
        c, &ldc_,
    )


cdef inline void syrk(
    char uplo, char trans, Py_ssize_t n, Py_ssize_t k, double alpha, const double* a,
    Py_ssize_t lda, double beta, double* c, Py_ssize_t ldc,
) noexcept nogil:
    """A triangle of the n × n matrix C = alpha·A·Aᵀ + beta·C, or of AᵀA with trans T."""
    cdef blas_int n_ = n, k_ = k, lda_ = lda, ldc_ = ldc
    cython_blas.dsyrk(&uplo, &trans, &n_, &k_, &alpha, <double*>a, &lda_, &beta, c, &ldc_)


cdef inline void trsm(
    char side, char uplo, char trans, Py_ssize_t m, Py_ssize_t n, const double* a,
    Py_ssize_t lda, double* b, Py_ssize_t ldb,
) noexcept nogil:
    """Replace the m × n matrix B by op(A)⁻¹·B (side L) or B·op(A)⁻¹ (side R); A is triangular."""
    cdef blas_int m_ = m, n_ = n, lda_ = lda, ldb_ = ldb
    cdef double one = 1
    cdef char diag = b"N"
    cython_blas.dtrsm(&side, &uplo, &trans, &diag, &m_, &n_, &one, <double*>a, &lda_, b, &ldb_)


cdef inline int potrf(char uplo, Py_ssize_t n, double* a, Py_ssize_t lda) noexcept nogil:
    """Cholesky in place. Returns 0, or the order of the first minor that is not positive."""
    cdef blas_int n_ = n, lda_ = lda, info = 0
    cython_lapack.dpotrf(&uplo, &n_, a, &lda_, &info)
    return info


cdef inline Py_ssize_t pstrf(
    Py_ssize_t n, double* a, Py_ssize_t lda, double tolerance, Py_ssize_t* order, double* work
) noexcept nogil:
    """Pivoted Cholesky of an upper triangle, in place. Returns the rank. work holds 3n."""
    cdef blas_int n_ = n, lda_ = lda, rank = 0, info = 0
    cdef blas_int* pivots = <blas_int*>(work + 2 * n)
    cdef Py_ssize_t j
    cython_lapack.dpstrf(b"U", &n_, a, &lda_, pivots, &rank, &tolerance, work, &info)
    for j in range(n):
        order[j] = pivots[j] - 1
    return rank


cdef inline void trtri(Py_ssize_t n, double* a, Py_ssize_t lda) noexcept nogil:
    """Invert an upper triangular matrix in place."""
    cdef blas_int n_ = n, lda_ = lda, info = 0
    cython_lapack.dtrtri(b"U", b"N", &n_, a, &lda_, &info)


cdef inline void potrs(
    char uplo, Py_ssize_t n, Py_ssize_t n_rhs, const double* factor, Py_ssize_t lda, double* b,
    Py_ssize_t ldb,
) noexcept nogil:
    """Solve with a Cholesky factor, in place."""
    cdef blas_int n_ = n, n_rhs_ = n_rhs, lda_ = lda, ldb_ = ldb, info = 0
    cython_lapack.dpotrs(&uplo, &n_, &n_rhs_, <double*>factor, &lda_, b, &ldb_, &info)


cdef inline double pocon(
    char uplo, Py_ssize_t n, const double* factor, Py_ssize_t lda, double norm, double* work
) noexcept nogil:
    """Estimate 1 / condition from a Cholesky factor and the matrix's 1-norm. work holds 4n."""
    cdef blas_int n_ = n, lda_ = lda, info = 0
    cdef double rcond = 0
    cython_lapack.dpocon(
        &uplo, &n_, <double*>factor, &lda_, &norm, &rcond, work,
        <blas_int*>(work + 3 * n), &info,
    )
    return rcond


cdef inline void tpqrt(
    Py_ssize_t m, Py_ssize_t n, Py_ssize_t panel, double* r, Py_ssize_t ldr, double* b,
    Py_ssize_t ldb, double* work,
) noexcept nogil:
    """Replace the upper triangular R by the R factor of [R; B]. work holds 2·panel·n."""
    cdef blas_int m_ = m, n_ = n, panel_ = panel, ldr_ = ldr, ldb_ = ldb, zero = 0, info = 0
    cython_lapack.dtpqrt(
        &m_, &n_, &zero, &panel_, r, &ldr_, b, &ldb_, work, &panel_, work + panel * n, &info
    )


cdef inline double trcon(
    Py_ssize_t n, const double* a, Py_ssize_t lda, double* work
) noexcept nogil:
    """Estimate 1 / condition of an upper triangular matrix, in the 1-norm. work holds 4n."""
    cdef blas_int n_ = n, lda_ = lda, info = 0
    cdef double rcond = 0
    cython_lapack.dtrcon(
        b"1", b"U", b"N", &n_, <double*>a, &lda_, &rcond, work, <blas_int*>(work + 3 * n),
        &info,
    )
    return rcond
