import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastreg import (
    LinearRegression,
    PolynomialRegression,
    RBFRegression,
    Ridge,
    RidgeCV,
    load,
    save,
)
from fastreg._io.reader import Reader
from fastreg._moments.accumulation import accumulate_moments
from fastreg._solvers import method_selection
from fastreg._solvers.quadratic import solve
from tests.exact import compute_exact_fit

DEPENDENT = "constant or linearly dependent"
NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{number}" for number in range(1, 6)]


def make_conditioned_design(rng, n, p, condition):
    """Columns of that condition number, in varied units and origins."""
    left, right = (np.linalg.qr(rng.normal(size=(size, p)))[0] for size in (n, p))
    X = left * np.geomspace(1, 1 / condition, p) @ right
    return (X + rng.normal(size=p)) * 10.0 ** rng.integers(-6, 6, p)


@pytest.mark.parametrize("name", NIST)
def test_nist_certified_values(reference, name):
    certified = json.loads((reference / "nist/certified.json").read_text())[name]
    table = np.loadtxt(reference / f"nist/{name}.csv", delimiter=",", skiprows=1)
    y, X = table[:, 0], table[:, 1:]
    if X.shape[1] == 1:
        X = X ** np.arange(1, certified["degree"] + 1)
    model = LinearRegression(fit_intercept=certified["intercept"]).fit(X, y)
    coef = np.r_[model.intercept_, model.coef_] if certified["intercept"] else model.coef_
    assert_allclose(coef, certified["coef"], rtol=1e-7 if name == "Filip" else 1e-13)


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("condition", [1, 1e3, 1e6, 1e10])
def test_equals_exact_arithmetic(rng, condition, fit_intercept, solver):
    X, y, weights = (
        make_conditioned_design(rng, 40, 5, condition),
        rng.normal(size=40),
        rng.uniform(1, 9, 40),
    )
    model = LinearRegression(fit_intercept=fit_intercept, solver=solver).fit(X, y, weights)
    intercept, coef, _ = compute_exact_fit(X, y, weights, fit_intercept=fit_intercept)
    assert_allclose(np.r_[model.intercept_, model.coef_], np.r_[intercept, coef], rtol=1e-12)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("alpha", [0, 1e-9])
@pytest.mark.parametrize("condition", [1, 1e2, 1e3, 1e5, 1e8])
def test_large_data_is_as_accurate(rng, condition, alpha, convert):
    """Repeating the rows does not change the exact solution."""
    X, y = make_conditioned_design(rng, 50, 8, condition), rng.normal(size=50)
    model = Ridge(alpha * 512).fit(convert(np.tile(X, (512, 1))), np.tile(y, 512))
    scale, expected = X.std(axis=0), compute_exact_fit(X, y, penalty=alpha)[1]
    error = np.abs((model.coef_ - expected) * scale).max() / np.abs(expected * scale).max()
    assert error < (1e-11 if convert is np.asarray else max(1e-11, 1e-13 * condition))


@pytest.mark.parametrize("noise", [1, 1e-5, 1e-10])
def test_residual_sum_of_squares_does_not_cancel(rng, noise):
    X = rng.normal(size=(50, 3))
    y = X @ [1, 2, 3] + noise * rng.normal(size=50)
    model = LinearRegression().fit(np.tile(X, (400, 1)), np.tile(y, 400))
    rss = model.moments_.triangle[-1, -1] ** 2
    assert rss == pytest.approx(400 * compute_exact_fit(X, y)[2], rel=1e-12 + 1e-15 / noise, abs=0)


@pytest.mark.parametrize("shape", [(30, 4), (5, 9)])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_ridge_equals_exact_arithmetic(rng, shape, standardize, fit_intercept):
    n, p = shape
    X = (rng.normal(size=shape) + 3) * 10.0 ** rng.integers(-4, 4, p)
    y, weights, factors = rng.normal(size=n), rng.uniform(1, 3, n), np.arange(p)
    model = Ridge(2, standardize=standardize, penalty_factor=factors, fit_intercept=fit_intercept)
    model.fit(X, y, weights)
    variance = np.cov(X.T, aweights=weights, bias=True).diagonal() if standardize else 1
    intercept, coef, _ = compute_exact_fit(X, y, weights, 2 * factors * variance, fit_intercept)
    assert_allclose(np.r_[model.intercept_, model.coef_], np.r_[intercept, coef], rtol=1e-11)


def test_several_targets_equal_separate_fits(rng):
    X, Y, alphas = rng.normal(size=(60, 4)), rng.normal(size=(60, 3)), [5.0, 0.0, 0.1]
    model = Ridge(alphas).fit(X, Y)
    for target, alpha in enumerate(alphas):
        intercept, coef, _ = compute_exact_fit(X, Y[:, target], penalty=alpha)
        assert_allclose(model.coef_[target], coef, rtol=1e-11)
        assert_allclose(model.predict(X)[:, target], X @ coef + intercept, rtol=1e-10)
    assert LinearRegression().fit(X, Y[:, :1]).predict(X).shape == (60, 1)


@pytest.mark.parametrize("large", [0, 1])
def test_units_do_not_matter(rng, large):
    X = np.c_[rng.normal(5e6, 2e6, 50), rng.uniform(0, 1, 50)]
    y, order = 1e-6 * X[:, 0] + 10 * X[:, 1] + 3, [large, 1 - large]
    model = LinearRegression().fit(X[:, order], y)
    assert_allclose(np.r_[model.coef_[order], model.intercept_], [1e-6, 10, 3], rtol=1e-13)


def test_sparse_ridge_with_uneven_units(rng):
    X = rng.normal(size=(60, 6)) * (rng.random((60, 6)) < 0.4) * 10.0 ** np.arange(6)
    y = rng.normal(size=60)
    model = Ridge(1).fit(sparse.csr_matrix(X), y)
    assert_allclose(model.coef_, compute_exact_fit(X, y, penalty=1)[1], rtol=1e-12)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_array])
def test_large_offset(convert):
    k = np.arange(20.0)
    model = LinearRegression().fit(convert((1.7e9 + 60 * k)[:, None]), 5 + 0.5 * k)
    assert model.coef_[0] == pytest.approx(1 / 120, rel=1e-15)


def test_powers_of_years():
    x = np.arange(1990.0, 2021)
    u, X = x - 2005, x[:, None] ** [1, 2, 3]
    model = LinearRegression().fit(X, 0.01 * u**3 - 0.2 * u**2 + u)
    assert_allclose(model.coef_, [121403.75, -60.35, 0.01], rtol=1e-12)


def test_float32_is_fitted_in_float64(rng):
    X = (rng.normal(size=(200_000, 3)) + 1000).astype(np.float32)
    y = (X @ [1, 2, 3] + rng.normal(size=len(X))).astype(np.float32)
    single, double = LinearRegression().fit(X, y), LinearRegression().fit(X.astype(float), y)
    assert_allclose(single.coef_, double.coef_, rtol=1e-13)
    assert single.predict(X).dtype == np.float64


@pytest.mark.parametrize("n", [30, 30_000])
class TestDependentColumns:
    def test_duplicate_and_constant(self, rng, n):
        a, b = rng.normal(size=(2, n))
        with pytest.warns(UserWarning, match="'x0', 'x1', 'x2'\\."):
            model = LinearRegression().fit(np.c_[a, a, np.full(n, 0.1), b], 4 * a + 1 - b)
        assert_allclose(np.r_[model.coef_, model.intercept_], [2, 2, 0, -1, 1], atol=1e-13)
        assert_array_equal(model.aliased_, [True, True, True, False])
        assert model.rank_ == 2

    def test_timestamps_in_two_units(self, rng, n):
        t, other = 1.7e9 + rng.uniform(0, 1200, n), rng.normal(size=n)
        with pytest.warns(UserWarning, match="'x0', 'x1'\\."):
            model = LinearRegression().fit(np.c_[t, t / 3600, other], t + 1e-3 * rng.normal(size=n))
        assert_allclose(model.coef_[:2], [0.5, 1800], rtol=1e-5)

    def test_float32_celsius_and_fahrenheit(self, rng, n):
        celsius = rng.normal(15, 8, n).astype(np.float32)
        X = np.c_[celsius, celsius * np.float32(1.8) + np.float32(32)]
        with pytest.warns(UserWarning, match=DEPENDENT):
            model = LinearRegression().fit(X, 2 * celsius + 0.01 * rng.normal(size=n))
        assert_allclose(model.coef_, [1, 1 / 1.8], rtol=1e-3)

    @pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
    @pytest.mark.parametrize("fit_intercept", [True, False])
    def test_full_set_of_dummies(self, rng, n, convert, fit_intercept):
        group, y = np.arange(n) % 4, rng.normal(size=n)
        X = convert(np.c_[np.ones(n), np.eye(4)[group]])
        with pytest.warns(UserWarning, match=DEPENDENT):
            model = LinearRegression(fit_intercept=fit_intercept).fit(X, y)
        means = np.bincount(group, y) / np.bincount(group)
        assert_allclose(model.predict(X), means[group], atol=1e-13)
        assert np.abs(model.coef_).max() < 2

    def test_constant_but_for_rounding(self, rng, n):
        x = rng.normal(size=n)
        X = np.c_[x, np.where(rng.random(n) < 0.5, 0.3, 0.1 + 0.2)]
        with pytest.warns(UserWarning, match="rounding: 'x1'\\."):
            assert LinearRegression().fit(X, x + rng.normal(size=n)).coef_[1] == 0


def test_constant_target_and_single_row(rng):
    X = rng.normal(size=(10, 1))
    model = LinearRegression().fit(X, np.full(10, 0.1))
    assert (model.coef_[0], model.intercept_, model.predict([[7]])[0]) == (0, 0.1, 0.1)
    with pytest.warns(UserWarning, match=DEPENDENT):
        assert LinearRegression().fit([[1, 2]], [3]).predict([[4, 5]])[0] == 3


def make_wide_problem(rng, p, density=1.0):
    X = rng.normal(size=(40, p)) * (rng.random((40, p)) < density)
    return X * 10.0 ** rng.integers(-3, 3, p), rng.normal(size=40), rng.uniform(1, 3, 40)


WIDE = [(np.asarray, 60, 1), (np.asarray, 300, 1), (sparse.csr_array, 5000, 0.4)]


@pytest.mark.parametrize(("convert", "p", "density"), WIDE)
@pytest.mark.parametrize("repeat_a_row", [False, True])
def test_more_columns_than_rows_gives_the_minimum_norm(rng, convert, p, density, repeat_a_row):
    X, y, weights = make_wide_problem(rng, p, density)
    X[1] = X[0] if repeat_a_row else X[1]
    roots = np.sqrt(weights)
    centered = (X - np.average(X, axis=0, weights=weights)) * roots[:, None]
    scale = np.linalg.norm(centered, axis=0)
    expected = np.linalg.lstsq(centered / scale, y * roots, rcond=1e-12)[0]
    with pytest.warns(UserWarning, match=DEPENDENT):
        model = LinearRegression().fit(convert(X), y, weights)
    assert_allclose(model.coef_ * scale, expected, atol=1e-9)


def compute_scaled_gradient(model, X, y, weights, penalty):
    residuals = weights * (y - X @ model.coef_ - model.intercept_)
    if model.fit_intercept:
        assert abs(residuals.sum()) < 1e-8
    norms = np.sqrt(weights @ X**2 + penalty)
    return (X.T @ residuals - penalty * model.coef_) / norms


@pytest.mark.parametrize(("convert", "p", "density"), WIDE)
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("huge", [1, 1e8])
@pytest.mark.parametrize("n_free", [0, 3])
def test_wide_ridge_is_optimal(rng, convert, p, density, fit_intercept, huge, n_free):
    X, y, weights = make_wide_problem(rng, p, density)
    X[:, -1] *= huge
    factors = np.r_[np.zeros(n_free), rng.uniform(1, 2, p - n_free)]
    model = Ridge(1e4, penalty_factor=factors, fit_intercept=fit_intercept)
    model.fit(convert(X), y, weights)
    assert np.abs(compute_scaled_gradient(model, X, y, weights, 1e4 * factors)).max() < 1e-8


@pytest.mark.parametrize(
    ("convert", "p", "density"), [(np.asarray, 8, 1), *WIDE[:2], (sparse.csr_array, 300, 0.4)]
)
def test_positive_meets_optimality_conditions(rng, monkeypatch, convert, p, density):
    monkeypatch.setattr(method_selection, "MAX_GRAM_COLUMNS", 200)
    X, y, weights = make_wide_problem(rng, p, density)
    model = Ridge(100, positive=True).fit(convert(X), y, weights)
    gradient, is_positive = compute_scaled_gradient(model, X, y, weights, 100), model.coef_ > 0
    assert 0 < is_positive.sum() < p
    assert model.coef_.min() == 0
    assert np.abs(gradient[is_positive]).max() < 1e-8
    assert gradient.max() < 1e-8


def test_sparse_data_too_wide_for_a_gram_matrix(rng):
    X = sparse.random_array((150_000, 20_000), density=2e-4, rng=rng, format="csr")
    coef = rng.normal(size=20_000)
    model = LinearRegression().fit(X, X @ coef + 100)
    assert model.solver_ == "cg"
    assert_allclose(np.r_[model.coef_, model.intercept_], np.r_[coef, 100], atol=1e-7)
    with pytest.raises(ValueError, match="formed no moments"):
        model.partial_fit(X[:1], [0])


@pytest.fixture
def iteration_budget(monkeypatch):
    """Give small sparse data the conjugate-gradient iterations of thousands of columns."""
    monkeypatch.setattr(solve, "compute_iteration_budget", lambda *_: 300)


def make_sparse_problem(rng, n=600, p=180):
    X = sparse.random_array((n, p), density=10 / p, rng=rng, format="csr")
    return X, X @ rng.normal(size=p) + rng.normal(size=n), rng.uniform(1, 3, n)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.usefixtures("iteration_budget")
def test_iterative_sparse_fit_keeps_its_inference(rng, tmp_path, fit_intercept):
    X, y, weights = make_sparse_problem(rng)
    model = LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    direct = LinearRegression(fit_intercept=fit_intercept, solver="cholesky").fit(X, y, weights)
    assert (model.solver_, model.rank_) == ("cg", 180)
    save(model, tmp_path / "model")
    for fitted in (load(tmp_path / "model"), model):
        assert_allclose(fitted.coef_, direct.coef_, atol=1e-8)
        assert_allclose(fitted.stderr_, direct.stderr_, rtol=1e-10)
        assert fitted.aic_ == pytest.approx(direct.aic_, rel=1e-12)
    for fitted in (model, direct):
        fitted.partial_fit(X[:1], [5.0])
    assert_allclose(model.coef_, direct.coef_, atol=1e-12)


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(1e-13)])
@pytest.mark.usefixtures("iteration_budget")
def test_nearly_dependent_sparse_columns_use_direct_solver(rng, model):
    X, _, _ = make_sparse_problem(rng)
    duplicate = X[:, [0]].copy()
    duplicate.data *= 1 + 1e-5 * rng.normal(size=duplicate.nnz)
    X, coef = sparse.hstack([X, duplicate], "csr"), rng.normal(size=181)
    assert_allclose(model.fit(X, X @ coef).coef_, coef, atol=1e-3)
    assert model.solver_ != "cg"


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, sparse.csc_array])
def test_conjugate_gradients_name_dependent_columns(rng, convert):
    X = rng.normal(size=(300, 30)) * (rng.random((300, 30)) < 0.3) * 10.0 ** rng.integers(-4, 4, 30)
    X[:, 7], X[:, 11] = X[:, 2] / X[:, 2].std() - X[:, 20] / X[:, 20].std(), 0.3
    y = rng.normal(size=(300, 2))
    with pytest.warns(UserWarning, match="'x2', 'x7', 'x11', 'x20'\\."):
        model = LinearRegression(solver="cg").fit(convert(X), y)
    with pytest.warns(UserWarning, match=DEPENDENT):
        direct = LinearRegression().fit(X, y)
    assert_allclose((model.coef_ - direct.coef_) * X.std(axis=0), 0, atol=1e-9)


@pytest.mark.parametrize("shape", [(400, 2_400, 0.05), (50, 1_300, 0.01)])
def test_large_sparse_gram_matrix_is_that_of_the_dense_one(rng, shape):
    X = sparse.random_array(shape[:2], density=shape[2], rng=rng, format="csr")
    expected = np.cov(X.toarray(), rowvar=False, bias=True)
    moments = accumulate_moments(Reader("test").read_dataset(X, None))
    assert_allclose(moments.cov, expected, atol=1e-15)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("condition", [10, 1e7])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_many_targets_equal_separate_fits(rng, convert, condition, fit_intercept):
    X = (
        make_conditioned_design(rng, 60, 5, condition)
        if condition > 10
        else rng.normal(size=(60, 5))
    )
    y, weights = rng.normal(size=(60, 300)) + 3, rng.uniform(1, 3, 60)
    alphas = np.resize([0.5, 2.0, 7.0], 300)
    plain = LinearRegression(fit_intercept=fit_intercept).fit(convert(X), y, weights)
    ridge = Ridge(alphas, fit_intercept=fit_intercept).fit(convert(X), y, weights)
    intervals = plain.predict_interval(X[:2], kind="confidence")
    for j in (0, 100, 299):
        separate = LinearRegression(fit_intercept=fit_intercept).fit(X, y[:, j], weights)
        assert_allclose(plain.coef_[j], separate.coef_, rtol=1e-6)
        assert_allclose(plain.stderr_[j], separate.stderr_, rtol=1e-6)
        assert_allclose(
            intervals[:, j], separate.predict_interval(X[:2], kind="confidence"), rtol=1e-6
        )
        separate = Ridge(alphas[j], fit_intercept=fit_intercept).fit(X, y[:, j], weights)
        assert_allclose(ridge.predict(X)[:, j], separate.predict(X), rtol=1e-7)


def test_targets_whose_moments_exceed_memory(rng):
    X, coef = rng.normal(size=(8, 2)), rng.normal(size=(200_000, 2))
    assert_allclose(Ridge(1e-12).fit(X, X @ coef.T).coef_, coef, atol=1e-10)


def test_prediction_that_overflows_is_an_error():
    model = LinearRegression().fit([[0], [1], [2]], [0, 4, 8])
    with pytest.raises(ValueError, match="row 1 that the prediction overflows"):
        model.predict([[0], [1e308]])


def test_gram_matrix_beyond_memory_raises():
    with pytest.raises(MemoryError, match="1,000,001 columns needs 32,000"):
        LinearRegression(solver="cholesky").fit(sparse.eye_array(3, 1_000_000), [1, 2, 3])


def test_pipeline_and_grid_search(rng):
    X = rng.normal(size=(100, 3))
    pipeline = make_pipeline(StandardScaler(), Ridge())
    search = GridSearchCV(pipeline, {"ridge__alpha": [1e3, 1e-6]}).fit(X, X @ [1, 2, 3])
    assert search.best_params_ == {"ridge__alpha": 1e-6}
    assert search.best_score_ == pytest.approx(1)


@pytest.mark.parametrize("alpha", [1e-7, 1e-10])
def test_refinement_corrects_ill_conditioned_ridge(rng, alpha):
    left, right = (np.linalg.qr(rng.normal(size=(size, 6)))[0] for size in (6_000, 6))
    X, y = left * np.geomspace(1, 1e-6, 6) @ right, rng.normal(size=6_000)
    model = Ridge(alpha, fit_intercept=False).fit(X, y)
    u, s, vt = np.linalg.svd(X, full_matrices=False)
    assert model.solver_ == "cholesky"
    assert_allclose(model.coef_, vt.T @ (s / (s * s + alpha) * (u.T @ y)), rtol=1e-9)


def test_positive_with_more_columns_than_rows(rng):
    X, _, weights = make_wide_problem(rng, 300)
    X = np.abs(X.cumsum(axis=0))  # so that no mix of the columns fits exactly
    y = rng.normal(size=40)
    with pytest.warns(UserWarning, match=DEPENDENT):
        model = LinearRegression(positive=True).fit(X, y, weights)
    gradient = compute_scaled_gradient(model, X, y, weights, 0)
    assert model.coef_.min() == 0 < model.coef_.max()
    assert np.abs(gradient[model.coef_ > 0]).max() < 1e-8 > gradient.max()


def make_frame_with_categories(columns, n_levels):
    n = len(columns[0])
    levels = pd.Categorical(np.arange(n) % n_levels)
    return pd.DataFrame({"a": columns[0], "b": columns[1], "level": levels})


@pytest.mark.parametrize("solver", ["auto", "cg"])
@pytest.mark.parametrize(("mean", "spread"), [(20, 1), (1000, 0.01)])
def test_many_levels_do_not_fit_the_rounding_of_dependent_columns(rng, mean, spread, solver):
    z = rng.normal(size=20_000)
    celsius = (mean + spread * z).astype(np.float32)
    X = make_frame_with_categories([celsius, celsius * np.float32(1.8) + 32], 5_000)
    with pytest.warns(UserWarning, match="'a', 'b'\\."):
        model = LinearRegression(solver=solver).fit(X, z + rng.normal(size=len(z)))
    assert model.solver_ == {"auto": "elimination", "cg": "cg"}[solver]
    assert_allclose(model.coef_[:2] * spread * [1, 1.8], [0.5, 0.5], atol=0.3)
    assert model.coef_[:2] @ [1, 1.8] * spread == pytest.approx(1, abs=0.05)


def test_conjugate_gradients_resolve_nearly_collinear_columns(rng):
    start, length = 1.7e9 + rng.uniform(0, 3e7, 20_000), rng.uniform(0, 20, 20_000)
    model = LinearRegression().fit(
        make_frame_with_categories([start, start + length], 5_000), length
    )
    assert_allclose(model.coef_[:2], [-1, 1], atol=1e-5)


@pytest.mark.parametrize("p", [1_500, 6_264])
def test_iteration_finds_a_full_set_of_indicators(rng, p):
    X = sparse.vstack([sparse.eye_array(p)] * 4, "csr")
    with pytest.warns(UserWarning, match=DEPENDENT):
        assert LinearRegression().fit(X, rng.normal(size=4 * p)).aliased_.all()


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_scaled_indicators_of_many_sparse_rows_are_dependent(seed, is_weighted):
    rng, n = np.random.default_rng(seed), 60_000
    levels = rng.integers(0, 6, n)
    X = sparse.csr_array((rng.uniform(0.1, 3, 6)[levels], (np.arange(n), levels)))
    with pytest.warns(UserWarning, match=DEPENDENT):
        model = LinearRegression().fit(
            X, rng.normal(size=n), rng.random(n) if is_weighted else None
        )
    assert model.rank_ == 5


def test_coefficients_beyond_memory_raise():
    X, y = sparse.eye_array(3, 10**6), np.broadcast_to(np.arange(3.0)[:, None], (3, 10**6))
    with pytest.raises(MemoryError, match="1,000,000 targets"):
        Ridge().fit(X, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_coefficient_nearly_collinear_with_indicators_is_accurate(rng, dtype):
    n, n_levels = 20_000, 5_000
    levels = np.arange(n) % n_levels
    x = (1e4 * rng.normal(size=n_levels)[levels] + rng.normal(size=n)).astype(dtype)
    within = x - np.bincount(levels, x)[levels] / 4
    y = within + rng.normal(size=n)
    indicators = sparse.eye_array(n_levels, dtype=dtype, format="csr")[levels]
    with pytest.warns(UserWarning, match=DEPENDENT):
        model = LinearRegression().fit(sparse.hstack([x[:, None], indicators]), y)
    assert model.coef_[0] == pytest.approx(within @ y / (within @ within), rel=1e-5)
    assert not model.aliased_[0]


@pytest.mark.parametrize(("density", "orders"), [(0.004, 4), (0.3, 6)])
def test_wide_sparse_fit_interpolates_rows_of_uneven_weight(rng, density, orders):
    X = sparse.random_array((50, 4_500), density=density, rng=rng, format="csr")
    y, weights = rng.normal(size=50), 10 ** rng.uniform(-orders, orders, 50)
    with pytest.warns(UserWarning, match=DEPENDENT):
        assert_allclose(LinearRegression().fit(X, y, weights).predict(X), y, atol=1e-5)


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_singular_values_match_scikit_learn(rng, fit_intercept):
    X, y, weights = rng.normal(2, size=(30, 4)), rng.normal(size=30), rng.uniform(1, 3, 30)
    model = LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    expected = linear_model.LinearRegression(fit_intercept=fit_intercept).fit(X, y, weights)
    assert_allclose(model.singular_, expected.singular_, rtol=1e-11)


def test_intercept_is_numpy_scalar(rng):
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30)
    for model in (LinearRegression(), Ridge(), RidgeCV(), PolynomialRegression(), RBFRegression()):
        assert type(model.fit(X, y).intercept_) is np.float64
