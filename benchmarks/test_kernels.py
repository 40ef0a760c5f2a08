"""Private kernels in isolation. Each case imports its own, since the gate's base may lack them."""

import numpy as np
import pytest
from scipy import sparse, special
from threadpoolctl import threadpool_limits

from benchmarks.data import make_linear_data
from benchmarks.test_glm import make_glm_data
from benchmarks.test_loess import EXACT, make_curve_data
from fastreg import Loess


def test_householder(compare_timings):
    """In a fit, this loop is too small a fraction of the time for the gate to resolve."""
    from fastreg._kernels.rows import DenseRows
    from fastreg._moments.triangular import compute_r_factor_from_rows

    n, p = compare_timings.select_size((500_000, 50), quick=(50_000, 50))
    X, _ = make_linear_data(n, p)
    compare_timings(
        f"Householder QR, {n:,} × {p}",
        fastreg=lambda: np.abs(compute_r_factor_from_rows(DenseRows(X), np.zeros(p), None)),
        numpy=lambda: np.abs(np.linalg.qr(X, mode="r")),
        work={"flops": 2 * n * p**2},
    )


def test_refinement(compare_timings):
    from fastreg._kernels.iterative_refinement import compute_residual_products
    from fastreg._kernels.rows import DenseRows

    n, p = compare_timings.select_size((1_000_000, 30), quick=(50_000, 30))
    X, _ = make_linear_data(n, p)
    coef, zeros = np.ones(p), np.zeros(p)
    extended = X.astype(np.longdouble)
    compare_timings(
        f"Xᵀ·X·b in extended precision, {n:,} × {p}",
        fastreg=lambda: compute_residual_products(DenseRows(X), None, coef, 0, zeros, zeros, 0, n)[
            :p
        ],
        numpy=lambda: np.einsum("i,ij", np.einsum("ij,j", extended, coef), extended),
        work={"bytes": X.nbytes},
    )


def test_recurrence(compare_timings):
    """Every term is evaluated and only the last is read, so that nothing else takes the time."""
    from fastreg._design.basis.base import BasisDesign
    from fastreg._design.basis.polynomial import PolynomialExpansion
    from fastreg._design.dense import DenseDesign

    n = compare_timings.select_size(5_000_000, quick=1_000_000)
    x = np.random.default_rng(0).uniform(-1, 1, (n, 1))
    basis = PolynomialExpansion(40, True, np.zeros(1), np.full(1, 3**-0.5), legendre=True)
    last = BasisDesign(DenseDesign(x), basis).select_columns(np.array([39]))
    compare_timings(
        f"Legendre polynomial of degree 40, n = {n:,}",
        fastreg=lambda: last.dot(np.ones((1, 1))),
        numpy=lambda: np.polynomial.Legendre.basis(40)(x),
        check=1e-9,
        work={"rows": n},
    )


def compute_logistic_weights(eta):
    mean = special.expit(eta)
    return mean * (1 - mean)


def test_binomial_link(compare_timings):
    """The loss, weights and residuals of given predictors."""
    from fastreg._kernels.families import LogitKernel

    n = compare_timings.select_size(500_000, quick=10_000)
    X, y = make_glm_data("binomial", n, 1)
    eta, weights = X[:, 0], np.empty(n)

    def compute_weights():
        LogitKernel(None, None).write_working_values(y, eta.copy(), weights, 0, n)
        return weights

    compare_timings(
        f"logistic link alone, {n:,} rows",
        fastreg=compute_weights,
        numpy=lambda: compute_logistic_weights(eta),
        work={"rows": n},
    )


def test_binomial_pass(compare_timings):
    """One Newton step's pass over few columns, where the Gram matrix is the lesser part."""
    from fastreg._kernels.families import LogitKernel
    from fastreg._kernels.moments import Accumulator
    from fastreg._kernels.rows import DenseRows

    n, p = compare_timings.select_size(500_000, quick=10_000), 8
    X, y = make_glm_data("binomial", n, p)
    rows, coef = DenseRows(np.c_[X, y]), np.full(p, 0.5)
    squares = X**2

    def compute_hessian_diagonal():
        accumulator = Accumulator(rows, np.zeros(p + 1))
        LogitKernel(None, None).add_products(accumulator, coef, 0, 0, n)
        return accumulator.products.diagonal()[:p]

    with threadpool_limits(1):
        compare_timings(
            f"logistic regression's pass alone, {n:,} × {p}",
            fastreg=compute_hessian_diagonal,
            numpy=lambda: compute_logistic_weights(X @ coef) @ squares,
            work={"rows": n},
        )


def test_cluster_sums(compare_timings):
    """The baseline is a sparse product that scatters the same rows."""
    from fastreg._kernels.rows import DenseRows
    from fastreg._kernels.score_sums import add_group_sums

    n, p, n_clusters = compare_timings.select_size(500_000, quick=5000), 30, 50
    X, scale = make_linear_data(n, p)
    clusters = np.random.default_rng(1).integers(0, n_clusters, n, np.intp)
    members = sparse.csc_array((scale, (clusters, np.arange(n))))

    def sum_by_cluster():
        sums = np.zeros((n_clusters, p + 1))
        add_group_sums(DenseRows(X), np.zeros(p), scale[None], [(clusters, sums[None])])
        return sums[:, :p]

    compare_timings(
        f"sums by cluster alone, {n:,} × {p}",
        fastreg=sum_by_cluster,
        numpy=lambda: members @ X,
        work={"rows": n},
    )


class LassoProblem:
    """A well-conditioned lasso with no intercept, stored as "gram", "dense" or "sparse"."""

    def __init__(self, kind, n, p):
        from fastreg._kernels.coordinate_descent.loss import DenseLoss, GramLoss, SparseLoss
        from fastreg._kernels.staging import allocate_aligned

        X, y = make_linear_data(n, p)
        if kind == "sparse":
            X = np.where(np.abs(X) > 2, X, 0)
        self.columns = allocate_aligned(X.size).reshape(p, n)
        self.columns[:] = (X / np.linalg.norm(X, axis=0)).T
        self.covariance, self.y_square = self.columns @ y, y @ y
        self.max_alpha = np.abs(self.covariance).max()
        self.ones, self.slots = np.ones(p), np.arange(p)
        if kind == "gram":
            gram = np.matmul(
                self.columns, self.columns.T, out=allocate_aligned(p * p).reshape(p, p)
            )
            self.loss = GramLoss(gram, self.covariance, 1, self.slots)
            self.multiply_by_gram = gram.dot
        elif kind == "dense":
            self.loss = DenseLoss(self.columns, self.slots, y)
            self.multiply_by_gram = lambda coef: self.columns @ (coef @ self.columns)
        else:
            rows = sparse.csr_array(self.columns)
            matrix = rows.T
            self.loss = SparseLoss(matrix, np.zeros(p), np.ones(n), y, matrix.nnz / p)
            self.multiply_by_gram = lambda coef: rows @ (matrix @ coef)

    def create_descent(self):
        """A descent from zero, and the coefficients that it changes."""
        from fastreg._kernels.coordinate_descent.solver import CoordinateDescent

        p, ones = len(self.ones), self.ones
        coef = np.zeros(p)
        descent = CoordinateDescent(
            coef, ones, self.covariance, self.y_square, ones, ones, False, p, p, lambda: None
        )
        descent.set_working_set(self.loss, self.slots)
        return descent, coef

    def solve_proximal_gradient(self, alpha):
        coef, step = np.zeros(len(self.ones)), 0.9
        for _ in range(40):
            coef += step * (self.covariance - self.multiply_by_gram(coef))
            coef -= coef.clip(-step * alpha, step * alpha)
        return coef


@pytest.mark.parametrize("kind", ["gram", "dense", "sparse"])
def test_sweeps(compare_timings, kind):
    n, p = {"gram": (4000, 400), "dense": (2000, 100), "sparse": (4000, 200)}[kind]
    problem = LassoProblem(kind, n, p)
    alpha = problem.max_alpha / 100

    def sweep():
        descent, coef = problem.create_descent()
        descent.solve_inexactly(alpha, 0, 3)
        return coef

    with threadpool_limits(1):
        compare_timings(
            f"lasso's sweeps alone, {kind}, {p} columns",
            fastreg=sweep,
            numpy=lambda: problem.solve_proximal_gradient(alpha),
            numpy_algorithm="proximal gradient",
            check=1e-6,
        )


def test_newton_steps(compare_timings):
    """Decreasing and then increasing penalties, so that columns both enter and leave the factor."""
    problem = LassoProblem("gram", 4000, 400)
    decreasing = problem.max_alpha * np.geomspace(1, 1e-2, 20)
    alphas = np.append(decreasing, decreasing[:9:-1])

    def solve_path():
        descent, coef = problem.create_descent()
        for alpha in alphas:
            descent.solve(alpha, 0, np.inf, 100, np.inf)
        return coef

    with threadpool_limits(1):
        compare_timings(
            "lasso's Newton steps alone, 400 columns",
            fastreg=solve_path,
            numpy=lambda: problem.solve_proximal_gradient(alphas[-1]),
            numpy_algorithm="proximal gradient, last penalty only",
            check=1e-6,
        )


def test_working_set_products(compare_timings):
    """One Newton step on columns with no Gram matrix, which is mostly their products."""
    problem = LassoProblem("dense", 2400, 400)
    columns = problem.columns

    def step():
        descent, coef = problem.create_descent()
        descent.solve(0, 0, np.inf, 100, np.inf)
        return coef

    with threadpool_limits(1):
        compare_timings(
            "lasso's column products alone, 2,400 × 400",
            fastreg=step,
            numpy=lambda: np.linalg.solve(columns @ columns.T, problem.covariance),
        )


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("sums", ["gradient", "moments"])
def test_column_pass(compare_timings, sums, order):
    from fastreg._kernels.columns import ColumnSums
    from fastreg._kernels.rows import DenseRows

    n, p = compare_timings.select_size((2000, 10_000), quick=(500, 1000))
    X, y = make_linear_data(n, p, order=order)
    kernel = ColumnSums(DenseRows(X), None, np.zeros(p))
    ours, baseline = {
        "gradient": (lambda: kernel.compute_products(y[None], 0, n), lambda: y @ X),
        "moments": (
            lambda: kernel.compute_moments(y, 0, None, 0, n)[2, :p],
            lambda: np.einsum("ij,ij->j", X, X),
        ),
    }[sums]
    with threadpool_limits(1):
        compare_timings(
            f"lasso's {sums} alone, {n:,} × {p:,}, {order} order",
            fastreg=ours,
            numpy=baseline,
            work={"bytes": X.nbytes},
        )


def test_gaussian_series(compare_timings):
    """The kernel alone, on one thread: in a whole fit, building the tree hides it."""
    from fastreg._kernels.loess.gaussian_series import fit_gaussian_series
    from fastreg._solvers.loess.smoother import FIT

    x, y = make_curve_data(8_000)
    model = Loess(degree=1, kernel="gaussian", bandwidth=0.3).fit(x[:, None], y)._model
    sample, m = model.training, 200_000
    treecode = model._smoother.get_treecode(m, 1)
    queries, radii, out = np.linspace(0, 10, m), np.full(m, 0.3), np.empty((1, m))
    query_rows = slice(None, None, m // 100)

    def evaluate_series():
        fit_gaussian_series(treecode, queries, radii, out, 0, m)
        return out[FIT, query_rows] + sample.y_center

    def solve(query):
        offsets = x - query
        kernel = np.exp(offsets**2 / (-2 * 0.3**2))
        offsets -= (center := kernel @ offsets / kernel.sum())
        moment = kernel * offsets
        return kernel @ y / kernel.sum() - center * (moment @ y) / (moment @ offsets)

    compare_timings(
        f"Gaussian series, {m:,} queries (NumPy: 100)",
        fastreg=evaluate_series,
        numpy=lambda: np.array([solve(query) for query in queries[query_rows]]),
        numpy_algorithm="direct sums, at 100 of the queries",
        check=EXACT,
        work={"rows": m},
    )


def test_reflections(compare_timings):
    """The Householder steps that every search is made of."""
    from fastreg._kernels.subset_qr import HouseholderQR

    # Under 128 columns, LAPACK too reflects one column at a time.
    rows, p = compare_timings.select_size((1000, 999), quick=(400, 120))
    matrix = np.asfortranarray(np.random.default_rng(0).standard_normal((rows + 1, p + 1)))

    def reduce_all_columns():
        qr = HouseholderQR(matrix, 1.0, np.zeros(p), np.arange(p + 1), lambda: None)
        for column in range(p):
            qr.add_group(column)
        return qr.get_rss()

    with threadpool_limits(1):
        compare_timings(
            f"subset search's reflections alone, {p:,} columns",
            fastreg=reduce_all_columns,
            numpy=lambda: np.linalg.qr(matrix, "r")[-1, -1] ** 2,
        )
