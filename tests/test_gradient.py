import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import LinearRegression, SGDRegressor

ITERATIVE_SOLVERS = pytest.mark.parametrize("solver", ["gd", "newton"])


@pytest.fixture
def data(rng):
    X = rng.normal(1, 1, (400, 6)) + rng.normal(size=(400, 1))
    return X, 3 + X @ rng.normal(size=6) + rng.normal(size=400)


@pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")
@parametrize_with_checks([LinearRegression(solver="gd"), LinearRegression(solver="newton")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_all_methods_agree(rng, data, fit_intercept):
    X, y = data
    w = rng.uniform(1, 3, len(y))
    design = np.c_[X, np.full(len(y), float(fit_intercept))] * w[:, None] ** 0.5
    expected = np.linalg.lstsq(design, y * w**0.5, rcond=None)[0]
    for model, tolerance in (
        (LinearRegression(solver="cholesky"), 1e-11),
        (LinearRegression(solver="newton"), 1e-11),
        (LinearRegression(solver="gd"), 1e-8),
        (LinearRegression(solver="gd", learning_rate=0.1), 1e-8),
        (SGDRegressor(tol=1e-5), 2e-2),
    ):
        model.set_params(fit_intercept=fit_intercept).fit(X, y, w)
        assert_allclose(np.append(model.coef_, model.intercept_), expected, atol=tolerance)


@pytest.mark.parametrize("shape", [(400, 6), (30, 250)])
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_fixed_learning_rate_equals_reference_loop(rng, shape, convert):
    X, w = rng.normal(0.1, 1, shape), rng.uniform(1, 3, shape[0])
    y = X[:, :2] + 0.5
    coef, intercept, losses = np.zeros((shape[1], 2)), np.zeros(2), []
    for _ in range(25):
        weighted_residuals = w[:, None] / w.sum() * (y - X @ coef - intercept)
        coef, intercept = (
            coef + 0.03 * X.T @ weighted_residuals,
            intercept + 0.03 * weighted_residuals.sum(axis=0),
        )
        losses.append((w @ (y - X @ coef - intercept) ** 2).sum() / w.sum() / 2)
    model = LinearRegression(solver="gd", learning_rate=0.03, max_iter=25, tol=None)
    model.fit(convert(X), y, w)
    assert_allclose(model.coef_, coef.T, atol=1e-12)
    assert_allclose(model.intercept_, intercept, atol=1e-12)
    assert_allclose(model.loss_history_, losses, rtol=1e-9)
    assert model.n_iter_ == 25


def test_line_search_is_monotone_and_invariant_to_units(rng):
    X = rng.normal(size=(400, 4))
    y = X @ [1, 2, 3, 4] + rng.normal(size=400)
    units = np.array([1e-8, 1, 1e3, 1e8])
    plain = LinearRegression(solver="gd").fit(X, y)
    rescaled = LinearRegression(solver="gd").fit((X + 100) * units, 1e-5 * y + 1e-3)
    assert 1 < plain.n_iter_ == rescaled.n_iter_ == len(plain.loss_history_)
    assert_allclose(rescaled.coef_ * units, 1e-5 * plain.coef_, rtol=1e-8)
    assert (np.diff(plain.loss_history_) <= 1e-15).all()


@pytest.mark.parametrize("shape", [(400, 6), (30, 250)])
def test_newton_converges_in_one_step(rng, shape, recwarn):
    X, y = rng.normal(size=shape), rng.normal(size=shape[0])
    model = LinearRegression(solver="newton").fit(X, y)
    residuals = y - model.predict(X)
    assert (model.n_iter_, model.solver_) == (1, "newton")
    assert_allclose(residuals @ X, 0, atol=1e-10)
    assert_allclose(model.loss_history_, [np.mean(residuals**2) / 2], atol=1e-20)


def test_descent_on_many_sparse_columns(rng):
    X = sparse.random_array((2000, 500), density=0.02, rng=rng)
    coef = rng.normal(size=500)
    model = LinearRegression(solver="gd").fit(X, X @ coef + 100)
    assert model.moments_ is None
    assert_allclose(model.coef_, coef, atol=1e-7)


@ITERATIVE_SOLVERS
def test_fit_ill_conditioned_inputs(rng, solver):
    model, k = LinearRegression(solver=solver), np.arange(20.0)
    assert_allclose(model.fit(1.7e9 + 60 * k[:, None], 5 + 0.5 * k).coef_, 1 / 120, rtol=1e-9)
    X = np.c_[rng.normal(5e6, 2e6, 50), rng.uniform(0, 1, 50)]
    assert_allclose(model.fit(X, X @ [1e-6, 10] + 3).coef_, [1e-6, 10], rtol=1e-8)
    assert_allclose(model.fit(X, np.full(50, 0.7)).predict(X), 0.7)
    X = np.c_[np.sin(k), np.sin(k) + 0.01 * np.cos(2 * k)]
    assert_allclose(model.fit(X, X @ [3, -1]).coef_, [3, -1], rtol=1e-6)


@ITERATIVE_SOLVERS
def test_dependent_columns(rng, solver):
    model, a = LinearRegression(solver=solver), rng.normal(size=30)
    with pytest.warns(UserWarning, match="'x0', 'x1', 'x2'"):
        model.fit(np.c_[a, a, np.full(30, 0.1)], 4 * a + 1)
    assert_allclose(model.coef_, [2, 2, 0], atol=1e-8)
    t = 1.7e9 + 60 * a
    with pytest.warns(UserWarning, match="linearly dependent"):
        model.fit(np.c_[t, t / 3600], a + rng.normal(0, 0.01, 30))
    assert_allclose(model.coef_, [1 / 120, 30], rtol=0.01)


@ITERATIVE_SOLVERS
def test_streams_and_inference(data, solver):
    X, y = data
    exact = LinearRegression().fit(X, y)
    model = LinearRegression(solver=solver).fit_batches([(X[:99], y[:99]), (X[99:], y[99:])])
    assert_allclose(model.coef_, exact.coef_, atol=1e-8)
    assert_allclose(model.stderr_, exact.stderr_)


def test_failures_are_reported(data):
    X, y = data
    with pytest.raises(ValueError, match=r"diverged.*learning_rate=0\.5"):
        LinearRegression(solver="gd", learning_rate=0.5).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="did not converge after 3 steps"):
        model = LinearRegression(solver="gd", max_iter=3).fit(X, y)
    with pytest.raises(ValueError, match="gd"):
        model.summary()
    with pytest.warns(ConvergenceWarning, match="worse than a constant"):
        LinearRegression(solver="gd", learning_rate=1e-9, max_iter=3, tol=None).fit(X, y + 100)
    with pytest.raises(ValueError, match="learning_rate must be"):
        LinearRegression(solver="gd", learning_rate=-1).fit(X, y)
    with pytest.raises(ValueError, match="positive=True"):
        LinearRegression(solver="gd", positive=True).fit(X, y)


@pytest.mark.parametrize("shape", [(400, 6, 1.0), (1500, 250, 0.02)], ids=["moments", "rows"])
def test_dominant_column_does_not_loosen_tolerance(rng, shape):
    X = rng.normal(size=shape[:2]) * (rng.random(shape[:2]) < shape[2])
    y = 1e9 * X[:, 0] + X.sum(axis=1) + rng.normal(size=len(X))
    model = LinearRegression(solver="gd").fit(sparse.csr_array(X), y)
    assert_allclose(model.coef_ - LinearRegression().fit(X, y).coef_, 0, atol=1e-3)
