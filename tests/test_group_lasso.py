"""The group lasso, against its optimality conditions and an independent solver."""

import io
import pickle
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

import fastreg
from fastreg import (
    GLM,
    GLMCV,
    ElasticNet,
    ElasticNetCV,
    Lasso,
    LassoCV,
    LinearRegression,
    LogisticRegression,
    LogisticRegressionCV,
    SearchCV,
)
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._objective.penalties.group_lasso import group_penalty
from fastreg._solvers.newton.batched.model import GroupModel
from fastreg._solvers.quadratic.coordinate_descent import solver as descent_solver

INVERSE_LINKS = {"gaussian": lambda eta: eta, "binomial": expit, "poisson": np.exp}


def make_data(n=120, p=20, correlation=0.6, family="gaussian", seed=0):
    """Groups of unequal sizes, whose columns are not adjacent. The first two have effects."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(p // 4, size=p)
    shared = rng.normal(size=(n, p // 4))[:, labels]
    X = correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.normal(size=(n, p))
    eta = X @ (rng.normal(size=p) * (labels < 2)) / 2
    y = {
        "gaussian": lambda: 2 * eta + rng.normal(size=n),
        "binomial": lambda: rng.binomial(1, expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta / 2)),
    }[family]()
    return X, y.astype(float), labels


def make_frame(n=300):
    rng = np.random.default_rng(1)
    town, color = rng.integers(5, size=n), rng.integers(4, size=n)
    frame = pd.DataFrame(
        {
            "a": rng.normal(size=n),
            "town": np.array(list("vwxyz"))[town],
            "b": rng.normal(size=n),
            "color": np.array(["red", "green", "blue", "grey"])[color],
        }
    )
    return frame, 2 * frame["a"].to_numpy() + 2.0 * (town == 1) + rng.normal(size=n)


def assert_optimal(X, y, labels, coef, intercept, alpha, l1_ratio=1, **settings):
    """The KKT conditions, relative to each group's threshold."""
    weights = settings.get("weights", np.ones(len(y)))
    weights, tolerance = weights / weights.sum(), settings.get("tolerance", 1e-6)
    residuals = weights * (
        y - INVERSE_LINKS[settings.get("family", "gaussian")](X @ coef + intercept)
    )
    factors = settings.get("factors", np.ones(len(coef)))
    if settings.get("fit_intercept", True):
        assert abs(residuals.sum()) < 1e-7 * y.std()
        X = X - weights @ X
    scales = np.sqrt(weights @ X**2) if settings.get("standardize") else np.ones(len(coef))
    gradient = residuals @ X - alpha * (1 - l1_ratio) * factors * scales**2 * coef
    assert_allclose(gradient[factors == 0], 0, atol=1e-7)
    for label in np.unique(labels[factors > 0]):
        group = (labels == label) & (factors > 0)
        thresholds = alpha * l1_ratio * group.sum() ** 0.5 * (factors * scales)[group]
        ratios, scaled = gradient[group] / thresholds, thresholds * coef[group]
        if scaled.any():
            assert_allclose(ratios, scaled / np.linalg.norm(scaled), rtol=0, atol=tolerance)
        else:
            assert np.linalg.norm(ratios) <= 1 + tolerance


def assert_model_optimal(model, X, y, labels, **settings):
    coef, intercept = np.ravel(model.coef_), np.ravel(model.intercept_)[0]
    alpha, l1_ratio = (
        getattr(model, f"{x}_", None) or getattr(model, x) for x in ("alpha", "l1_ratio")
    )
    assert_optimal(X, y, labels, coef, intercept, alpha, l1_ratio, **settings)


def solve_by_admm(X, y, labels, alpha):
    X, y, (n, p) = X - X.mean(axis=0), y - y.mean(), X.shape
    inverse, rhs = np.linalg.inv(X.T @ X / n + np.eye(p)), X.T @ y / n
    thresholds, coef, dual = alpha * np.sqrt(np.bincount(labels)), np.zeros(p), np.zeros(p)
    for _ in range(3000):
        shifted = inverse @ (rhs + coef - dual) + dual
        norms = np.sqrt(np.bincount(labels, shifted**2))[labels]
        coef = shifted * np.maximum(0, 1 - thresholds[labels] / norms)
        dual = shifted - coef
    return coef


def compute_objective(X, y, labels, model):
    norms = np.sqrt(np.bincount(labels) * np.bincount(labels, model.coef_**2))
    return np.mean((y - model.predict(X)) ** 2) / 2 + model.alpha * norms.sum()


@pytest.mark.parametrize("shape", [(120, 20), (40, 80)])
@pytest.mark.parametrize("alpha", [0.3, 0.05])
def test_fit_equals_admm(shape, alpha):
    X, y, labels = make_data(*shape)
    model, expected = (
        Lasso(alpha, feature_groups=labels).fit(X, y),
        solve_by_admm(X, y, labels, alpha),
    )
    assert_allclose(model.coef_, expected, atol=1e-9)
    assert_array_equal(model.coef_ == 0, expected == 0)
    assert model.dual_gap_ < 1e-12


def test_fit_orthonormal_columns_shrinks_each_group():
    X = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 4)))[0] * 30**0.5
    model = Lasso(2**-0.5, feature_groups=2, fit_intercept=False).fit(X, X @ [3, 4, 0.6, 0.7])
    assert_allclose(model.coef_, [2.4, 3.2, 0, 0], atol=1e-13)


@pytest.mark.parametrize("seed", range(24))
def test_fit_with_random_options_is_optimal(seed):
    rng = np.random.default_rng(seed)
    n, p = [(100, 24), (30, 60), (60, 400)][seed % 3]
    X, y, labels = make_data(n, p, rng.choice([0, 0.9, 0.9999]), seed=seed)
    X, weights = X * 10 ** rng.uniform(-2, 2, p) + 1, rng.integers(4, size=n).astype(float)
    factors = rng.uniform(0.5, 2, p) * (np.arange(p) >= seed % 4)
    fit_intercept = seed % 5 > 0
    options = {"fit_intercept": fit_intercept, "standardize": fit_intercept and seed % 2 > 0}
    model = ElasticNet(
        10 ** rng.uniform(-3, 0),
        l1_ratio=rng.choice([1, 1, 0.5, 0.01]),
        penalty_factor=factors,
        feature_groups=labels,
        tol=1e-10,
        **options,
    ).fit(X, y, weights)
    assert_model_optimal(model, X, y, labels, weights=weights, factors=factors, **options)


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("MomentSource", (120, 20)),
        ("TallSource", (8000, 300)),
        ("WideSource", (100, 1200)),
        ("SparseSource", (400, 1200)),
    ],
)
def test_fit_from_each_source_is_optimal(source, shape, monkeypatch):
    X, y, labels = make_data(*shape)
    used, source_class = [], getattr(descent_solver, source)
    create_loss = source_class.create_loss
    monkeypatch.setattr(source_class, "create_loss", lambda *x: used.append(1) or create_loss(*x))
    is_sparse = source == "SparseSource"
    X = X * (np.abs(X) > 2.2) if is_sparse else X
    model = Lasso(0.03 if is_sparse else 0.1, feature_groups=labels, tol=1e-10)
    model.fit(sparse.csc_array(X) if is_sparse else X, y)
    assert used
    assert 0 < np.count_nonzero(model.coef_) < shape[1]
    assert_model_optimal(model, X, y, labels)


def test_fit_large_groups_is_optimal():
    X, y, _ = make_data(400, 600)
    model = Lasso(0.02, feature_groups=300, tol=1e-10).fit(X, y)
    assert model.coef_.any()
    assert_model_optimal(model, X, y, np.arange(600) // 300)


def test_fit_nested_factors_with_dominant_column_is_accurate():
    rng = np.random.default_rng(0)
    codes, x = rng.integers(600, size=4000), rng.normal(size=4000)
    frame = pd.DataFrame({"x": x, "a": pd.Categorical(codes), "b": pd.Categorical(codes // 10)})
    y = 1000 * x + rng.normal(size=600)[codes] + rng.normal(size=60)[codes // 10]
    model = Lasso(1e-4, feature_groups="terms").fit(frame, y)
    X = pd.get_dummies(frame).to_numpy(float)
    labels = np.repeat([0, 1, 2], [1, frame["a"].nunique(), 60])
    assert_model_optimal(model, X, y, labels, tolerance=1e-3)
    assert_allclose(model.coef_, clone(model).set_params(tol=1e-14).fit(frame, y).coef_, atol=1e-4)


@pytest.mark.parametrize("max_iter", [1, 2, 3])
@pytest.mark.parametrize("shape", [(120, 20), (60, 1200)])
def test_dual_gap_bounds_suboptimality(shape, max_iter):
    X, y, labels = make_data(*shape, correlation=0.9)
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        model = Lasso(0.05, feature_groups=labels, max_iter=max_iter).fit(X, y)
    compute = partial(compute_objective, X, y, labels)
    assert (
        0
        < compute(model) - compute(Lasso(0.05, feature_groups=labels).fit(X, y))
        <= model.dual_gap_
    )


def test_groups_of_one_column_equal_lasso():
    X, y, _ = make_data()
    expected = Lasso(0.05).fit(X, y).coef_
    for groups in (1, "terms", range(20), [[3], [4]], [None] * 20):
        assert_array_equal(Lasso(0.05, feature_groups=groups).fit(X, y).coef_, expected)
    # A group of constant columns selects the block solver, and does not change the problem.
    model = Lasso(0.05, feature_groups=[[20, 21]]).fit(np.c_[X, np.ones((120, 2))], y)
    assert_allclose(model.coef_, [*expected, 0, 0], atol=1e-12)


@pytest.mark.parametrize("alpha", [1e-1, 1e-4, 1e-7])
def test_fit_dependent_columns_in_group_returns_equal_coefficients(alpha):
    a = np.random.default_rng(0).normal(size=30)
    model = Lasso(alpha, feature_groups=3).fit(np.c_[a, a, np.full(30, 0.1)], 4 * a + 1)
    expected = 2 - alpha * 1.5**0.5 / (2 * a.var())
    assert_allclose(model.coef_, [expected, expected, 0], rtol=1e-7)


def test_fit_duplicate_groups_keeps_fitted_values():
    X, y, labels = make_data()
    model = Lasso(0.02, feature_groups=[*labels, *labels + 10]).fit(np.c_[X, X], y)
    expected = Lasso(0.02, feature_groups=labels).fit(X, y).coef_
    assert_allclose(model.coef_[:20] + model.coef_[20:], expected, atol=1e-9)


@pytest.mark.parametrize("groups", [[0, 0, 1, 1], [0, 1, 0, 1]])
def test_fit_correlated_columns_with_tiny_alpha_is_least_squares(groups):
    i = np.arange(1.0, 21)
    X = np.c_[
        np.sin(i), np.sin(i) + 0.01 * np.cos(2 * i), np.cos(i), np.cos(i) + 1e-3 * np.sin(3 * i)
    ]
    model = Lasso(1e-14, feature_groups=groups).fit(X, X @ [3, -1, 2, 5])
    assert_allclose(model.coef_, [3, -1, 2, 5], atol=1e-6)


@pytest.mark.parametrize("y_unit", [1e-9, 1, 1e9])
def test_standardized_fit_does_not_depend_on_units(y_unit):
    X, y, labels = make_data()
    units, create = np.logspace(-8, 8, 20), partial(Lasso, feature_groups=labels, standardize=True)
    model = create(0.1 * y_unit).fit((X + 1e4) * units, y * y_unit)
    assert_allclose(model.coef_ * units / y_unit, create(0.1).fit(X, y).coef_, atol=1e-9)


@pytest.mark.parametrize("alpha", [1e3, 1, 1e-2])
def test_fit_mixed_units_in_group_is_optimal(alpha):
    X, y, labels = make_data()
    X *= np.logspace(-5, 5, 20)
    assert_model_optimal(Lasso(alpha, feature_groups=labels).fit(X, y), X, y, labels)


@pytest.mark.parametrize("groups", [[0, 0, 0, 0], [0, 0, 1, 1]])
def test_default_grids_reach_columns_in_small_units(groups):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(5e4, 2e4, 2000), rng.normal(size=(2000, 3))]
    y = X @ [1e-4, 1, 2, 3] + rng.normal(size=2000)
    assert LassoCV(feature_groups=groups).fit(X, y).score(X, y) > 0.94
    path = Lasso(feature_groups=groups).compute_path(X, y)
    assert (path.coefs[-1] / [1e-4, 1, 2, 3] > 0.5).all()  # the documented end of the grid


def test_fit_degenerate_input():
    X, y, labels = make_data()
    model = Lasso(0.1, feature_groups=labels, warm_start=True).fit(X, y)
    assert not model.fit(X, np.full(120, 3.0)).coef_.any()
    assert model.intercept_ == 3
    assert not model.fit(np.ones((120, 20)), y).coef_.any()
    assert not model.fit(X[:1], y[:1]).coef_.any()
    assert_allclose(model.set_params(alpha=0).fit(X, y).coef_, LinearRegression().fit(X, y).coef_)


def test_fit_several_targets_fits_each():
    X, y, labels = make_data()
    model = Lasso(0.1, feature_groups=labels).fit(X, np.c_[y, y[::-1]])
    assert_allclose(model.coef_[1], clone(model).fit(X, y[::-1]).coef_, atol=1e-12)


@pytest.mark.parametrize("family", INVERSE_LINKS)
@pytest.mark.parametrize("shape", [(120, 20), (60, 400)])
@pytest.mark.parametrize("has_free_column", [False, True])
def test_path_starts_at_first_entry_and_is_optimal(family, shape, has_free_column):
    X, y, labels = make_data(*shape, family=family)
    factors = np.append(not has_free_column, np.ones(shape[1] - 1))
    create = ElasticNet if family == "gaussian" else partial(GLM, family)
    model = create(l1_ratio=0.9, feature_groups=labels, penalty_factor=factors, tol=1e-9)
    path = model.compute_path(X, y, alphas=12)
    assert not path.coefs[0, factors > 0].any()
    assert model.set_params(alpha=0.999 * path.alphas[0]).fit(X, y).coef_[factors > 0].any()
    for fit in zip(path.coefs, path.intercepts, path.alphas, strict=True):
        assert_optimal(X, y, labels, *fit, 0.9, family=family, factors=factors, tolerance=1e-5)


@pytest.mark.parametrize("family", INVERSE_LINKS)
@pytest.mark.parametrize("shape", [(200, 20), (100, 800), (4000, 120)])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_glm_is_optimal(family, shape, convert):
    X, y, labels = make_data(*shape, family=family)
    X, weights = X * (np.abs(X) > 1), np.resize([1.0, 2, 0], len(y))
    model = GLM(family, alpha=0.03, l1_ratio=0.8, feature_groups=labels, standardize=True, tol=1e-9)
    model.fit(convert(X), y, sample_weight=weights)
    assert model.coef_.any()
    assert_model_optimal(model, X, y, labels, family=family, weights=weights, standardize=True)


def test_logistic_regression_equals_binomial_glm():
    X, y, labels = make_data(family="binomial")
    expected = GLM("binomial", alpha=0.05, l1_ratio=1, feature_groups=labels).fit(X, y)
    model = LogisticRegression(C=1 / 6, l1_ratio=1, feature_groups=labels).fit(X, y)
    assert_allclose(model.coef_[0], expected.coef_, atol=1e-7)
    search = LogisticRegressionCV(l1_ratios=[1], alphas=10, feature_groups=labels).fit(X, y)
    coef, intercept = search.coef_[0], search.intercept_[0]
    assert_optimal(X, y, labels, coef, intercept, search.alpha_ / 120, family="binomial")


@pytest.mark.filterwarnings("ignore:The least held-out error")
@pytest.mark.parametrize("shape", [(120, 20), (45, 1200)])
def test_cross_validation_equals_refits(shape):
    X, y, labels = make_data(*shape)
    options, cv = {"feature_groups": labels, "standardize": True, "tol": 1e-9}, KFold(3)
    search = ElasticNetCV(l1_ratio=0.8, alphas=6, cv=cv, **options).fit(X, y)
    for alpha, errors in zip(search.alphas_, search.mse_path_, strict=True):
        model = ElasticNet(alpha, l1_ratio=0.8, **options)
        expected = [
            np.mean((model.fit(X[a], y[a]).predict(X[b]) - y[b]) ** 2) for a, b in cv.split(X)
        ]
        assert_allclose(errors, expected, rtol=1e-6)
    assert_model_optimal(search, X, y, labels, standardize=True)
    generic = SearchCV(model, {"alpha": list(search.alphas_)}, cv=cv).fit(X, y)
    assert_allclose(generic.cv_.mean, search.cv_.mean, rtol=1e-6)


@pytest.mark.parametrize("shape", [(150, 20), (60, 400), (3000, 20)])
def test_glm_cross_validation_equals_refits(shape, monkeypatch):
    steps, take_step = [], GroupModel.take_step
    monkeypatch.setattr(GroupModel, "take_step", lambda *x: steps.append(1) or take_step(*x))
    X, y, labels = make_data(*shape, family="binomial")
    options, cv = {"feature_groups": labels, "l1_ratio": 1}, KFold(3)
    search = GLMCV("binomial", alphas=8, cv=cv, **options).fit(X, y)
    assert steps or shape[1] > shape[0]  # the folds of tall data share their passes
    for alpha, error in zip(search.alphas_, search.cv_.mean, strict=True):
        model, eta = GLM("binomial", alpha=alpha, **options), np.empty(len(y))
        for train, test in cv.split(X):
            model.fit(X[train], y[train])
            eta[test] = X[test] @ model.coef_ + model.intercept_
        assert error == pytest.approx(2 * np.mean(np.logaddexp(0, eta) - y * eta), rel=1e-4)
    assert_model_optimal(search, X, y, labels, family="binomial", tolerance=1e-4)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_terms_select_categorical_columns_whole(convert):
    frame, y = make_frame()
    model = Lasso(0.08, feature_groups="terms").fit(convert(frame), y)
    assert_array_equal(model.coef_ != 0, [True] * 6 + [False] * 5)
    parts = [
        frame[["a"]],
        pd.get_dummies(frame["town"]),
        frame[["b"]],
        pd.get_dummies(frame["color"]),
    ]
    assert_model_optimal(
        model, np.hstack(parts).astype(float), y, np.repeat(range(4), [1, 5, 1, 4])
    )


def test_terms_of_formula_are_groups():
    frame, y = make_frame()
    formula = "~ bs(a, df=4) + town + poly(b, 3) + b:color"
    model = Lasso(0.06, formula=formula, feature_groups="terms").fit(frame, y)
    assert_array_equal(model.coef_ != 0, [x.startswith(("bs", "town")) for x in model.coef_names_])
    model.set_params(alpha=0.02, feature_groups=[["town", "b:color"]]).fit(frame, y)
    assert model.coef_[["color" in x for x in model.coef_names_]].all()


@pytest.mark.parametrize(
    "groups",
    [
        ["n", "t", "n", "c"],
        np.array([7, -1, 7, 3]),
        pd.Series([0, np.nan, 0, np.nan], ["a", "town", "b", "color"]),
        pd.array([0, None, 0, None]),
        pl.Series(["n", None, "n", None]),
        pa.array(["n", None, "n", None]),
        [["a", "b"]],
        [("b", "a"), "town", []],
        [range(0, 3, 2), [1], [3]],
        np.array([[0, 2]]),
        {"numbers": ["a", "b"], "town": "town"},
        {"a": "n", "b": "n"},
        {"numbers": pd.Index(["a", "b"])},
    ],
)
def test_forms_of_feature_groups_are_equivalent_and_saved(groups):
    frame, y = make_frame()
    expected = Lasso(0.08, feature_groups=[0, 1, 0, 2]).fit(frame, y).coef_
    model, file = Lasso(0.08, feature_groups=groups).fit(frame, y), io.BytesIO()
    assert expected[6] != 0
    assert_allclose(model.coef_, expected, atol=1e-12)
    fastreg.save(model, file)
    loaded = fastreg.load(io.BytesIO(file.getvalue()))
    assert_array_equal(loaded.predict(frame), model.predict(frame))
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        assert_allclose(clone(copy).fit(frame, y).coef_, expected, atol=1e-12)
    assert "with feature_groups" in str(loaded.summary())


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("term", "must be 'terms', a group size"),
        (True, "must be 'terms'"),
        ({"a", "b"}, "must be 'terms'"),
        (3, "divisor of the number of columns or terms, 4"),
        (0, "positive divisor"),
        (["a", "b"], "has 2 entries, but X has 4 columns"),
        ([["a", "c"]], r"lists 'c', but the columns of X are \['a', 'town'"),
        ([[0, 4]], "lists 4, but"),
        ([[0, -1]], "lists -1, but"),
        ([[True, False]], "lists True, but"),
        ([["a", "b"], [0]], "'a' more than once"),
        (pd.Series([0, 0, 1, 2], ["a", "b", "town", "color"]), "in another order"),
    ],
)
def test_invalid_feature_groups_raise(groups, message):
    with pytest.raises(ValueError, match=message):
        Lasso(feature_groups=groups).fit(*make_frame())


def test_unsupported_settings_are_reported():
    X, y, labels = make_data(family="binomial")
    with pytest.raises(ValueError, match="positive=True is not supported"):
        Lasso(feature_groups=labels, positive=True).fit(X, y)
    with pytest.raises(ValueError, match="needs two classes, but y has 3"):
        LogisticRegression(l1_ratio=1, feature_groups=labels).fit(X, np.arange(120) % 3)
    with pytest.warns(UserWarning, match="no effect with l1_ratio=0"):
        model = GLM("binomial", alpha=0.1, feature_groups=labels).fit(X, y)
    assert_allclose(model.coef_, GLM("binomial", alpha=0.1).fit(X, y).coef_)


@pytest.mark.parametrize(
    "model",
    [
        Lasso(0.05),
        LassoCV(alphas=10),
        GLM("poisson", alpha=0.05, l1_ratio=1),
        GLMCV("poisson", alphas=5, cv=3, l1_ratio=1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_batches_and_dask_equal_fit(model):
    X, y, labels = make_data(family="poisson")
    model = clone(model).set_params(feature_groups=labels, standardize=True)
    fit = clone(model).fit(X, y)
    batches = [(X[:50], y[:50]), (X[:0], y[:0]), (X[50:], y[50:])]
    lazy = da.from_array(X, (60, 20)), da.from_array(y, 60)
    for other in (clone(model).fit_batches(batches), clone(model).fit(*lazy)):
        if hasattr(fit, "cv_"):  # whose folds may differ
            family = getattr(model, "family", "gaussian")
            assert_model_optimal(
                other, X, y, labels, family=family, standardize=True, tolerance=1e-4
            )
        else:
            assert_allclose(other.coef_, fit.coef_, atol=1e-7)


def test_partial_fit_with_late_level_equals_fit():
    frame, y = make_frame()
    order = np.argsort(frame["town"].to_numpy() == "z", kind="stable")
    frame, y = frame.iloc[order].astype({"town": "category", "color": "category"}), y[order]
    model = Lasso(0.08, feature_groups="terms")
    expected = clone(model).fit(frame, y).coef_
    model.partial_fit(frame[:100], y[:100]).partial_fit(frame[100:], y[100:])
    assert_allclose(model.coef_, expected, atol=1e-10)


def test_penalty_methods_match_hand_computation():
    penalty = group_penalty(ElasticNetPenalty(2.0, 0.5), np.array([0, 1, 0, 1]))
    coef, gradient, weight = np.array([3.0, 0, 4, 0]), np.array([-3.0, 6, -4, 8]), 2**0.5
    assert penalty.compute_value(coef) == pytest.approx(5 * weight + 12.5)
    expected = [0.6 * weight, 6 - 0.6 * weight, 0.8 * weight, 8 - 0.8 * weight]
    assert_allclose(penalty.compute_kkt_violation(coef, gradient), expected)
    assert_allclose(penalty.compute_entry_strengths(gradient), np.array([5, 10, 5, 10]) * weight)
