"""Which method a basis model uses, on each side of its threshold."""

from unittest import mock

import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastreg import PolynomialRegression, RBFRegression, cross_val_error
from fastreg._design.basis.polynomial import PolynomialExpansion
from fastreg._model_selection import polynomial as polynomial_scores
from fastreg._solvers.basis import candidates, radial


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize(
    ("n", "p", "is_dual"), [(50, 200, False), (50, 201, True), (402, 201, False)]
)
def test_dual_form_needs_more_terms_than_rows_and_400(rng, n, p, is_dual):
    model = PolynomialRegression(alpha=1, interactions=False)
    assert (model.fit(rng.normal(size=(n, p)), rng.normal(size=n)).solver_ == "dual") == is_dual


@pytest.mark.parametrize(
    ("density", "degree", "is_sparse"), [(0.1, 3, True), (0.45, 2, False), (0.1, 4, False)]
)
def test_sparse_expansion_needs_low_density_and_degree(rng, density, degree, is_sparse):
    X = sparse.random_array((300, 6), density=density, format="csr", rng=rng)
    with spy_on(PolynomialExpansion, "expand_csr") as expand:
        PolynomialRegression(degree, alpha=1).fit(X, rng.normal(size=300))
    assert expand.called == is_sparse


@pytest.mark.parametrize(("p", "is_dense"), [(5, True), (30, False)])
def test_change_of_basis_is_sparse_for_many_inputs(rng, p, is_dense):
    source = PolynomialExpansion.create_raw(p, 2, True)
    target = PolynomialExpansion(2, True, rng.normal(size=p), rng.uniform(1, 2, p))
    rows = rng.normal(size=(3, source.size))
    expected = rows @ target.compute_change_matrix(source, source.size)[1:, 1:]
    with spy_on(PolynomialExpansion, "compute_change_matrix") as compute:
        assert_allclose(target.convert_columns(rows, source)[0], expected, atol=1e-12)
    assert compute.called == is_dense


@pytest.mark.parametrize(("alpha", "is_general"), [(1e-3, False), (1e-12, True), (0, True)])
def test_rbf_accepts_cross_products_only_if_well_conditioned(rng, alpha, is_general):
    X = rng.uniform(size=(500, 1))
    with spy_on(radial, "solve_quadratic") as solve:
        RBFRegression(12, 0.2, alpha=alpha).fit(X, rng.normal(size=500))
    assert solve.called == is_general


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_folds_share_one_r_factor_with_an_intercept(rng, fit_intercept):
    model = PolynomialRegression(3, fit_intercept=fit_intercept)
    with spy_on(candidates, "solve_polynomial") as solve:
        cross_val_error(model, rng.normal(size=(100, 1)), rng.normal(size=100), cv=5)
    assert solve.called != fit_intercept


@pytest.mark.parametrize("alpha", [0, 1])
def test_leave_one_out_uses_leverages_without_a_penalty(rng, alpha):
    X, y = rng.normal(size=(30, 1)), rng.normal(size=30)
    with spy_on(polynomial_scores, "_score_by_leverage") as score:
        cross_val_error(PolynomialRegression(alpha=alpha), X, y, cv="loo")
    assert score.called == (alpha == 0)
