"""Which least-squares or ridge method runs, on each side of its threshold."""

from unittest.mock import Mock

import numpy as np
import pytest
from scipy import sparse

from fastreg import LinearRegression, Ridge, RidgeCV
from fastreg._model_selection import ridge as ridge_folds
from fastreg._solvers.quadratic import direct, dual, iterative_refinement, solve
from fastreg._solvers.quadratic.ridge_path import dual as dual_path
from fastreg._solvers.quadratic.ridge_path import lanczos, solver, spectral

pytestmark = pytest.mark.filterwarnings("ignore:The least held-out error")


@pytest.fixture
def spy_on(monkeypatch):
    def create_spy(module, name):
        monkeypatch.setattr(module, name, spy := Mock(wraps=getattr(module, name)))
        return spy

    return create_spy


def make_dense(rng, n, p):
    return rng.normal(size=(n, p)), rng.normal(size=n)


def make_sparse(rng, n, p):
    return sparse.random_array((n, p), density=5 / p, rng=rng, format="csr"), rng.normal(size=n)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((20, 200), {}, "cholesky"),
        ((20, 201), {}, "dual"),
        ((210, 210), {}, "cholesky"),
        ((209, 210), {}, "dual"),
        ((20, 5), {"solver": "qr"}, "qr"),
        ((20, 5), {"solver": "cg"}, "cg"),
        ((20, 201), {"positive": True}, "nnls"),
        ((20, 1_501), {"positive": True}, "cg"),
    ],
    ids=str,
)
def test_dense_solver(rng, shape, options, expected):
    assert Ridge(100, **options).fit(*make_dense(rng, *shape)).solver_ == expected


@pytest.mark.parametrize(
    ("p", "expected", "has_moments"),
    [(300, "cholesky", True), (1_200, "cg", True), (1_501, "cg", False), (4_097, "cg", False)],
)
def test_sparse_solver(rng, p, expected, has_moments):
    model = Ridge(10).fit(*make_sparse(rng, 2_000, p))
    assert (model.solver_, model.moments_ is not None) == (expected, has_moments)


@pytest.mark.parametrize(("cov_type", "expected"), [("classical", True), ("HC0", False)])
def test_only_classical_inference_defers_factorization(rng, spy_on, cov_type, expected):
    spy = spy_on(solve, "solve_conjugate_gradient")
    LinearRegression(cov_type=cov_type).fit(*make_sparse(rng, 8_000, 600))
    assert spy.called == expected


@pytest.mark.parametrize(("n_targets", "expected"), [(256, False), (257, True)])
def test_many_targets_omit_their_cross_products(rng, spy_on, n_targets, expected):
    spy = spy_on(solve, "solve_multi_target")
    Ridge().fit(rng.normal(size=(20, 3)), rng.normal(size=(20, n_targets)))
    assert spy.called == expected


@pytest.mark.parametrize(("n", "expected"), [(3_000, True), (3_001, False)])
def test_small_input_is_always_refined(rng, spy_on, n, expected):
    spy = spy_on(direct, "refine_solution")
    LinearRegression().fit(*make_dense(rng, n, 10))
    assert spy.called == expected


@pytest.mark.parametrize(("n", "expected"), [(20_000, False), (20_001, True)])
def test_large_sparse_refinement_uses_nonzeros(rng, spy_on, n, expected):
    spy = spy_on(iterative_refinement, "_compute_sparse_sums")
    LinearRegression(solver="qr").fit(*make_sparse(rng, n, 49))
    assert spy.called == expected


@pytest.mark.parametrize(("p", "expected"), [(63, "qr"), (64, "cholesky")])
def test_ridge_from_factored_moments(rng, p, expected):
    assert Ridge().fit_batches([make_dense(rng, 200, p)]).solver_ == expected


@pytest.mark.parametrize(("scale", "expected"), [(1, False), (1e8, True)])
def test_ill_conditioned_dual_uses_orthogonal_factorization(rng, spy_on, scale, expected):
    X, y = make_dense(rng, 20, 201)
    X[:, 0] *= scale
    qr, svd = spy_on(dual, "factor_sorted_qr"), spy_on(dual_path, "_compute_svd_spectrum")
    Ridge().fit(X, y).compute_path(X, y, [1.0, 2.0])
    assert qr.called == svd.called == expected


@pytest.mark.parametrize(("p", "expected"), [(18, False), (19, True)])
def test_path_without_residual_degrees_of_freedom_is_dual(rng, spy_on, p, expected):
    spy, (X, y) = spy_on(solver, "compute_dual_segment"), make_dense(rng, 20, p)
    Ridge().compute_path(X, y, 5)
    assert spy.called == expected


@pytest.mark.parametrize(("n_alphas", "expected"), [(16, False), (17, True)])
def test_long_dual_path_multiplies_column_panels(rng, spy_on, n_alphas, expected):
    spy = spy_on(dual, "parallel_ranges")
    Ridge().compute_path(*make_dense(rng, 10, 30), n_alphas)
    assert spy.called == expected


@pytest.mark.parametrize(("n", "n_alphas", "expected"), [(50, 4, 0), (4_097, 3, 0), (4_097, 4, 1)])
def test_large_sparse_path_uses_lanczos(rng, spy_on, n, n_alphas, expected):
    spy = spy_on(lanczos, "_LanczosRun")
    Ridge().compute_path(*make_sparse(rng, n, 4_097), np.geomspace(1, 100, n_alphas))
    assert spy.call_count == expected


@pytest.mark.parametrize(("n_alphas", "expected"), [(4, 1), (5, 4)])
def test_folds_solve_few_alphas_separately(rng, spy_on, n_alphas, expected):
    spy = spy_on(spectral, "_extend_result")
    RidgeCV(np.geomspace(1, 100, n_alphas), cv=3).fit(*make_dense(rng, 60, 5))
    assert spy.call_count == expected


@pytest.mark.parametrize(("n_alphas", "expected"), [(4, False), (5, True)])
def test_many_leverages_use_eigenvectors(rng, spy_on, n_alphas, expected):
    spy = spy_on(np.linalg, "eigh")
    RidgeCV(np.geomspace(1, 100, n_alphas)).fit(*make_dense(rng, 50, 10))
    assert spy.called == expected


@pytest.mark.parametrize(("p", "cv", "expected"), [(40, 3, False), (41, 2, False), (41, 3, True)])
def test_wide_folds_share_row_space(rng, spy_on, p, cv, expected):
    spy = spy_on(ridge_folds, "RowSpace")
    RidgeCV(5, cv=cv).fit(*make_dense(rng, 20, p))
    assert spy.called == expected
