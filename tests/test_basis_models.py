import json
import operator
import tracemalloc

import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn import linear_model
from sklearn.base import clone
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from fastreg import InferenceError, PolynomialBasis, PolynomialRegression, RBFBasis, RBFRegression

DEPENDENT = "constant or linearly dependent"


def compute_monomials(X, degree):
    return PolynomialFeatures(degree, include_bias=False).fit_transform(X)


@pytest.fixture
def surface(rng):
    X = rng.normal([1, -2], [1, 0.5], size=(300, 2))
    return X, np.sin(X[:, 0]) * X[:, 1] + rng.normal(0, 0.1, 300), rng.uniform(0.2, 3, 300)


@pytest.mark.parametrize(
    ("name", "digits"),
    [("Filip", 13), ("Pontius", 11), ("Norris", 11), ("Wampler2", 11), ("Wampler4", 9)],
)
def test_certified_polynomials(reference, name, digits):
    certified = json.loads((reference / "nist/certified.json").read_text())[name]
    table = pd.read_csv(reference / f"nist/{name}.csv")
    model = PolynomialRegression(certified["degree"]).fit(table.drop(columns="y"), table["y"])
    assert_allclose([model.intercept_, *model.coef_], certified["coef"], rtol=10.0**-digits)
    if certified["residual_sd"]:
        assert_allclose([model.intercept_stderr_, *model.stderr_], certified["stderr"], rtol=1e-11)
        assert_allclose(model.residual_scale_, certified["residual_sd"], rtol=1e-11)


@pytest.mark.parametrize(("draw", "degree"), [("uniform", 30), ("normal", 14), ("lognormal", 8)])
def test_high_degrees_match_exact_arithmetic(rng, draw, degree):
    x = getattr(rng, draw)(size=70) + 3
    y = np.cos(3 * x) + rng.normal(0, 0.1, 70)
    with mpmath.workdps(150):
        A = mpmath.matrix([[mpmath.mpf(value) ** k for k in range(degree + 1)] for value in x])
        coef = mpmath.lu_solve(A.T * A, A.T * mpmath.matrix(y.tolist()))
        fitted = [float(value) for value in A * coef]
    model = PolynomialRegression(degree).fit(x[:, None], y)
    assert_allclose(model.predict(x[:, None]), fitted, atol=1e-8)
    assert_allclose(model.coef_, [float(value) for value in coef][1:], rtol=1e-6)


def test_powers_of_years():
    x = np.arange(1990, 2021)[:, None]
    u = x[:, 0] - 2005
    y = 0.01 * u**3 - 0.2 * u**2 + u
    model = PolynomialRegression(3).fit(x, y)
    assert_allclose(model.coef_, [121403.75, -60.35, 0.01], rtol=1e-13)
    assert_allclose(model.predict(x), y, atol=1e-12)


@pytest.mark.parametrize("intercept", [True, False])
def test_inference_is_that_of_the_monomials(surface, intercept):
    X, y, w = surface
    model = PolynomialRegression(3, fit_intercept=intercept).fit(X, y, w)
    columns = sm.add_constant(compute_monomials(X, 3)) if intercept else compute_monomials(X, 3)
    theirs = sm.WLS(y, columns, w).fit()
    assert_allclose(model.coef_, theirs.params[-9:], rtol=1e-9)
    assert_allclose(model.cov_, theirs.cov_params()[-9:, -9:], rtol=1e-8)
    assert_allclose([model.r2_, model.loglik_], [theirs.rsquared, theirs.llf])
    expected = theirs.get_prediction(columns, weights=w).conf_int(obs=True, alpha=0.1)
    assert_allclose(model.predict_interval(X, level=0.9, sample_weight=w), expected, rtol=1e-9)
    assert "x0^2 x1" in str(model.summary())


def test_influence_equals_refits(surface):
    X, y, _ = surface
    residuals = PolynomialRegression(3).fit(X, y).influence(X, y).loo_residuals
    without = PolynomialRegression(3).fit(X[1:], y[1:])
    assert_allclose(residuals[0], y[0] - without.predict(X[:1])[0])


def test_the_penalty_is_on_monomials_of_standardized_columns(surface):
    X, y, w = surface
    columns = compute_monomials(StandardScaler().fit(X, sample_weight=w).transform(X), 4)
    expected = linear_model.Ridge(7).fit(columns, y, w).predict(columns)
    model = PolynomialRegression(4, alpha=7).fit(X, y, w)
    assert_allclose(model.predict(X), expected, atol=1e-11)
    assert_allclose(compute_monomials(X, 4) @ model.coef_ + model.intercept_, expected, atol=1e-10)


@pytest.mark.parametrize("alpha", [0, 1e-9, 0.01, 10])
@pytest.mark.parametrize("n", [200, 5000])
def test_radial_regression_is_ridge_on_rbf_features(rng, alpha, n):
    X, w = rng.uniform(-2, 2, (n, 2)), rng.uniform(0.5, 2, n)
    y = np.sin(2 * X[:, 0]) + X[:, 1] ** 2 + rng.normal(0, 0.1, n)
    model = RBFRegression(25, alpha=alpha).fit(X, y, w)
    features = RBFBasis(25).fit_transform(X, sample_weight=w)
    theirs = linear_model.Ridge(alpha, solver="svd").fit(features, y, w)
    assert_allclose(model.predict(X), theirs.predict(features), atol=1e-9)
    assert_allclose(model.coef_, theirs.coef_, atol=1e-6 * np.abs(theirs.coef_).max())


def test_penalized_intervals_are_the_posteriors(surface):
    X, y, _ = surface
    model = RBFRegression(12, alpha=0.5).fit(X, y)
    A = sm.add_constant(RBFBasis(12).fit_transform(X))
    hat = A @ np.linalg.solve(A.T @ A + np.diag([0] + 12 * [0.5]), A.T)
    df = len(y) - np.trace(hat)
    scale = np.sqrt(np.sum((y - hat @ y) ** 2) / df)
    margin = stats.t.ppf(0.975, df) * scale * np.sqrt(np.diag(hat))
    expected = np.c_[hat @ y - margin, hat @ y + margin]
    assert_allclose(model.predict_interval(X, kind="confidence"), expected, atol=1e-9)
    assert_allclose([model.df_resid_, model.residual_scale_], [df, scale])
    assert_allclose(model.influence(X, y).leverage, np.diag(hat))
    assert "Effective df" in str(model.summary())
    with pytest.raises(ValueError, match="penalty"):
        model.conf_int()


@pytest.mark.parametrize("draw", ["uniform", "normal", "exponential"])
def test_default_rbf_interval_covers_true_curve(rng, draw):
    x = getattr(rng, draw)(size=(2000, 1))
    truth = np.sin(2 * x[:, 0] / x.std())
    model = RBFRegression().fit(x, truth + rng.normal(0, 0.2, 2000))
    assert np.std(model.predict(x) - truth) < 0.04
    lower, upper = model.predict_interval(x, kind="confidence").T
    assert np.mean((lower < truth) & (truth < upper)) > 0.8


MODELS = [PolynomialRegression(3), PolynomialRegression(3, alpha=2), RBFRegression(10)]


@pytest.mark.parametrize("model", MODELS, ids=repr)
class TestEveryModel:
    def test_fit_is_independent_of_units_and_origin(self, model, surface):
        X, y, _ = surface
        moved = X * [2e6, 1e-5] + [1.7e9, 0.01]
        expected = clone(model).fit(X, y).predict(X)
        assert_allclose(clone(model).fit(moved, y).predict(moved), expected, atol=1e-9)

    def test_fit_is_independent_of_storage(self, model, surface):
        X, y, _ = surface
        X = (X + 1000).astype(np.float32)
        expected = clone(model).fit(X.astype(float), y).predict(X)
        frozen = np.asfortranarray(X)
        frozen.flags.writeable = False
        backwards = X[::-1].copy()[::-1]
        for same in X, frozen, backwards, X.astype(">f8"), sparse.csr_array(X), pd.DataFrame(X):
            assert_allclose(clone(model).fit(same, y).predict(same), expected, atol=1e-9)

    def test_zero_weights_and_missing_values_are_dropped_rows(self, model, surface):
        X, y, w = surface
        expected = clone(model).fit(X[2:], y[2:], w[2:])
        X[0], w[0], X[1, 1] = 1e9, 0, np.nan
        model = clone(model).set_params(missing="drop").fit(X, y, w)
        assert (model.n_dropped_, model.df_resid_) == (1, pytest.approx(expected.df_resid_))
        assert_allclose(model.predict(X[1:]), [np.nan, *expected.predict(X[2:])])

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_non_finite_error_names_input_column(self, model, surface, bad):
        X, y, _ = surface
        model = clone(model).fit(X, y)
        before = model.predict(X[:3])
        X[5, 1] = bad
        for call in model.fit, model.score, model.influence:
            with pytest.raises(ValueError, match="row 5, column 1"):
                call(X, y)
        for call in model.predict, model.predict_interval:
            with pytest.raises(ValueError, match="row 5, column 1"):
                call(X)
        assert_allclose(model.predict(X[:3]), before)

    def test_several_targets_and_a_constant_one(self, model, surface):
        X, y, _ = surface
        both = clone(model).fit(X, np.c_[y, np.full(300, 0.1)])
        alone = clone(model).fit(X, y)
        assert_allclose(both.predict(X), np.c_[alone.predict(X), np.full(300, 0.1)], atol=1e-10)
        assert_allclose(both.predict_interval(X[:1])[:, 0], alone.predict_interval(X[:1]))

    def test_expanded_matrix_is_not_allocated(self, model, rng):
        X = rng.normal(size=(300_000, 3))
        y = X[:, 0] + rng.normal(size=len(X))
        tracemalloc.start()
        clone(model).fit(X, y).predict(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2 * y.nbytes


def test_a_category_shifts_the_curve(rng):
    frame = pd.DataFrame({"site": rng.choice(list("abc"), 90), "x": rng.normal(size=90)})
    y = 1 + 2 * frame.x - frame.x**2 + frame.site.map({"a": 0, "b": 5, "c": -1}).astype(float)
    model = PolynomialRegression().fit(frame, y)
    assert list(model.coef_names_) == ["x", "x^2", "site[b]", "site[c]"]
    assert_allclose([model.intercept_, *model.coef_], [1, 2, -1, 5, -1])
    assert_allclose(model.predict(frame[["x", "site"]]), y)
    assert RBFRegression().fit(frame, y).score(frame, y) > 0.999
    with pytest.raises(ValueError, match=r"'site'.*'z'"):
        model.predict(frame.assign(site="z"))


def test_dependent_columns_share_their_effect(rng):
    a = rng.normal(size=30)
    with pytest.warns(UserWarning, match="'x0', 'x1', 'x2'"):
        model = PolynomialRegression(1).fit(np.c_[a, a, np.full(30, 0.1)], 4 * a + 1)
    assert_allclose([*model.coef_, model.intercept_], [2, 2, 0, 1], atol=1e-12)


@pytest.mark.parametrize("n", [40, 40_000])
@pytest.mark.parametrize("levels", [(0, 1), (0.1, 0.7)])
def test_the_square_of_a_two_valued_column_is_dependent(rng, n, levels):
    X = np.c_[rng.normal(size=n), np.resize(levels, n)]
    y = X[:, 0] ** 2 + 3 * X[:, 1] + rng.normal(0, 0.1, n)
    with pytest.warns(UserWarning, match=r": 'x1', 'x1\^2'\."):
        model = PolynomialRegression(2).fit(X, y)
    theirs = sm.OLS(y, sm.add_constant(compute_monomials(X, 2)[:, :-1])).fit()
    assert_allclose(model.predict(X), theirs.fittedvalues, atol=1e-10)
    assert_allclose(model.stderr_, [theirs.bse[1], np.nan, *theirs.bse[3:], np.nan])
    assert np.abs(model.coef_).max() < 5


@pytest.mark.parametrize("kind", ["hours", "fahrenheit"])
def test_dependence_hidden_by_rounding(rng, kind):
    u = rng.uniform(size=200)
    t, celsius = 1.7e9 + 1e4 * u, (30 * u).astype(np.float32)
    X = np.c_[t, t / 3600] if kind == "hours" else np.c_[celsius, celsius * np.float32(1.8) + 32]
    y = u**2 + rng.normal(0, 0.1, 200)
    with pytest.warns(UserWarning, match=DEPENDENT):
        model = PolynomialRegression(3).fit(X, y)
    assert model.rank_ == 3
    assert_allclose(model.predict(X), np.polyval(np.polyfit(u, y, 3), u), atol=1e-5)


def test_powers_of_float32_values_are_not_aliased(rng):
    x = rng.lognormal(size=(5000, 1)).astype(np.float32)
    y = np.log(x[:, 0]) + rng.normal(size=5000)
    expected = PolynomialRegression(9).fit(x.astype(float), y).predict(x)
    assert_allclose(PolynomialRegression(9).fit(x, y).predict(x), expected)


def test_more_terms_than_distinct_values():
    x = np.repeat([1.0, 2.0, 4.0], 2)[:, None]
    with pytest.warns(UserWarning, match=DEPENDENT):
        model = PolynomialRegression(5).fit(x, [1, 3, 0, 2, 7, 9])
    assert_allclose(model.predict([[1], [2], [4]]), [2, 1, 8])
    assert np.isnan(model.predict_interval([[2], [3]])).tolist() == [[False] * 2, [True] * 2]


@pytest.mark.filterwarnings(f"ignore:These columns are {DEPENDENT}")
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_more_terms_than_rows_gives_the_fit_from_moments(rng, monkeypatch, alpha):
    X, new = rng.normal(5, 2, (2, 40, 10))
    X[:, 0], X[1] = np.arange(40) % 2, X[3]
    y, w = rng.normal(size=40), rng.uniform(1, 2, 40)
    expected = PolynomialRegression(alpha=alpha).fit(X, y, w)
    monkeypatch.setattr("fastreg._estimators.basis_regression.prefers_dual_polynomial", operator.lt)
    model = PolynomialRegression(alpha=alpha).fit(X, y, w)
    assert_allclose(model.predict(new), expected.predict(new), atol=1e-9)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    with pytest.raises(ValueError, match="more terms than rows"):
        model.predict_interval(X)


def test_far_from_every_center_the_prediction_is_the_intercept(surface):
    X, y, _ = surface
    model = RBFRegression().fit(X, y)
    assert model.predict([[1e6, 0]]) == model.intercept_


@pytest.mark.parametrize("unit", [1e-9, 1.0])
def test_rbf_values_are_zero_at_any_finite_distance(rng, unit):
    X, y = unit * rng.normal(size=(50, 2)), rng.normal(size=50)
    model = RBFRegression(5, missing="drop").fit(X, y)
    far = [[1e200, 0], [-1e308, 1e308], [np.nan, 1e200], [0, np.nan]]
    assert_allclose(model.predict(far), 2 * [model.intercept_] + 2 * [np.nan])
    assert np.isfinite(model.predict_interval(far[:2])).all()
    assert not RBFBasis(5).fit(X).transform(far[:2]).any()
    with pytest.raises(ValueError, match="infinity"):
        model.predict([[np.inf, 0]])


@pytest.mark.parametrize("width", [1e-200, 1e200])
def test_a_width_that_cannot_be_squared_raises(rng, width):
    with pytest.raises(ValueError, match="width must be between"):
        RBFRegression(5, width).fit(rng.normal(size=(50, 1)), rng.normal(size=50))


def test_a_prediction_that_overflows_raises(rng):
    model = PolynomialRegression(5).fit(rng.normal(size=(50, 1)), rng.normal(size=50))
    for method in (model.predict, model.predict_interval):
        with pytest.raises(ValueError, match="prediction overflows"):
            method([[0.0], [1e200]])


@pytest.mark.parametrize("degree", [350, 450])
@pytest.mark.parametrize("n", [300, 1000])
def test_a_degree_that_overflows_raises(rng, degree, n):
    with pytest.raises(ValueError, match=f"degree={degree} is too high"):
        PolynomialRegression(degree).fit(rng.normal(size=(n, 1)), rng.normal(size=n))


@pytest.mark.parametrize("unit", [2.0**-30, 2.0**30])
def test_units_of_high_powers(rng, unit):
    X, y = rng.uniform(size=(300, 1)), rng.normal(size=300)
    plain, scaled = (PolynomialRegression(20).fit(x, y) for x in (X, unit * X))
    assert_allclose(scaled.stderr_ * unit ** np.arange(1, 21), plain.stderr_)
    assert_allclose(scaled.pvalues_, plain.pvalues_)

    with pytest.warns(UserWarning, match="too large or too small for float64"):
        scaled = PolynomialRegression(40).fit(unit * X, y)
    plain = PolynomialRegression(40).fit(X, y)
    assert_allclose(scaled.predict_interval(unit * X), plain.predict_interval(X))
    with pytest.raises(InferenceError, match="rescale X"):
        scaled.summary()


@pytest.mark.parametrize("far", [1e60, 1e110, 1e300])
def test_variances_that_overflow_raise(rng, far):
    model = PolynomialRegression(3).fit(rng.normal(size=(50, 2)), rng.normal(size=50))
    with pytest.raises(ValueError, match="overflows"):
        model.predict_interval([[far, 0]])
    with pytest.raises(ValueError, match="overflows"):
        model.influence([[far, 0]], [1])


@pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")
@pytest.mark.parametrize("settings", [{}, {"alpha": 0.1}, {"fit_intercept": False}], ids=str)
@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(("degree", "p"), [(2, 28), (3, 10)])
def test_sparse_rows_give_the_dense_fit(rng, monkeypatch, degree, p, is_binary, settings):
    monkeypatch.setattr("fastreg._solvers.basis.polynomial._SPARSE_BLOCK_VALUES", 3000)
    X = (rng.uniform(size=(3000, p)) < 0.06) * (1.0 if is_binary else rng.normal(3, 1, (3000, p)))
    y, weights = X[:, 0] * X[:, 1] + rng.normal(size=3000), rng.uniform(size=3000)
    ours, dense = (
        PolynomialRegression(degree, **settings).fit(store(X), y, weights)
        for store in (sparse.csc_array, np.array)
    )
    assert_allclose(ours.predict(X), dense.predict(X), rtol=0, atol=1e-8)
    assert_allclose(ours.df_resid_, dense.df_resid_)
    assert_allclose(ours.residual_scale_, dense.residual_scale_)


@pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")
@pytest.mark.parametrize("n", [100, 20_000])
def test_zero_products_are_aliased_without_intercept(rng, n):
    X = np.eye(4)[rng.integers(4, size=n), :3] * rng.normal(3, 1, (n, 3))
    y, terms = X.sum(axis=1) + rng.normal(size=n), PolynomialBasis(3).fit_transform(X)
    model = PolynomialRegression(3, fit_intercept=False)
    for fitted in clone(model).fit(X, y), model.fit_batches([(X[:50], y[:50]), (X[50:], y[50:])]):
        assert_allclose(fitted.coef_, np.linalg.lstsq(terms, y, rcond=None)[0], atol=1e-8)


@pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")
@pytest.mark.parametrize("n", [1500, 20_000])
@pytest.mark.parametrize(("degree", "n_flags"), [(2, 16), (3, 8)])
def test_sparse_flags_and_a_full_set_of_indicators_have_their_true_rank(rng, n, degree, n_flags):
    X = np.c_[rng.uniform(size=(n, n_flags)) < 0.08, np.eye(4)[rng.integers(4, size=n)]]
    y = X[:, :3].sum(axis=1) + rng.normal(size=n)
    ours, dense = (PolynomialRegression(degree).fit(rows, y) for rows in (sparse.csr_array(X), X))
    terms = PolynomialBasis(degree).fit_transform(np.unique(X, axis=0))
    assert n - ours.df_resid_ == np.linalg.matrix_rank(np.c_[np.ones(len(terms)), terms])
    new = np.c_[rng.uniform(size=(100, n_flags)) < 0.3, X[:100, n_flags:]]
    assert_allclose(ours.predict(new), dense.predict(new), rtol=0, atol=1e-8)
