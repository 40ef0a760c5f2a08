"""A categorical term with many levels is eliminated, and gives the regression on its indicators."""

import pickle
import tracemalloc
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import ShuffleSplit

import fastreg
from fastreg import GLM, LinearRegression, LogisticRegression, Ridge, RidgeCV
from fastreg._inference.level_inference import LevelInference
from fastreg._moments.levels import LevelMoments
from fastreg._solvers.elimination import term as term_module
from fastreg._solvers.quadratic.coordinate_descent import solver as descent_module
from fastreg._solvers.quadratic.coordinate_descent.target_solver import TargetSolver

assert_close = partial(assert_allclose, rtol=1e-7, atol=1e-9)
RBF_MODEL = partial(
    fastreg.RBFRegression, centers=[[-2.0], [0.0], [2.0]], width=1.0, scales=[1.0], normalize=False
)


@pytest.fixture
def dense_route(monkeypatch):
    """Terms of 20 levels are eliminated, except in this context."""
    monkeypatch.setattr(term_module, "MIN_ELIMINATED_LEVELS", 20)
    monkeypatch.setattr(term_module, "prefers_elimination", lambda levels, _: levels >= 20)
    monkeypatch.setattr(term_module, "prefers_eliminated_path", lambda *_: True)
    for module in (term_module, descent_module):
        monkeypatch.setattr(module, "prefers_eliminated_lasso", lambda *_: True)

    @contextmanager
    def disable_elimination():
        with monkeypatch.context() as patch:
            patch.setattr(term_module, "MIN_ELIMINATED_LEVELS", np.inf)
            yield

    return disable_elimination


def make_frame(row_count=600, level_count=30, singleton_count=0):
    rng = np.random.default_rng(0)
    g = rng.permutation(np.arange(row_count) % level_count)
    g[:singleton_count] = level_count + np.arange(singleton_count)
    effects = rng.normal(size=level_count + singleton_count)[g]
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=row_count) + effects,
            "h": pd.Categorical(rng.integers(0, 4, row_count)),
            "g": pd.Categorical(g),
            "z": 100 * rng.normal(size=row_count) + 1e4,
            "nest": pd.Categorical(g // 6),
            "level_value": np.sin(g),
            "day": rng.integers(0, 80, row_count),
            "order": rng.permutation(row_count),
            "w": rng.integers(1, 4, row_count).astype(float),
            "first": np.arange(row_count) == row_count - 1,
        }
    )
    frame["y"] = frame.x + effects + rng.normal(size=row_count) * frame.w
    frame["y2"] = rng.normal(size=row_count) + 3
    frame["count"] = rng.poisson(np.exp(1 + 0.2 * frame.x))
    frame["label"] = (frame.y + rng.normal(0, 6, row_count) > 0).astype(int)
    return frame


def fit_both(dense_route, fit):
    """The fit by elimination and the dense one, which must warn alike."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fit()
    with warnings.catch_warnings(record=True) as expected_warnings, dense_route():
        warnings.simplefilter("always")
        expected = fit()
    assert [x.category for x in caught] == [x.category for x in expected_warnings]
    return model, expected


def assert_same_inference(model, expected, frame, rtol=1e-7):
    check = partial(assert_allclose, rtol=rtol, atol=rtol / 100)
    assert isinstance(model._inference, LevelInference)
    assert not isinstance(expected._inference, LevelInference)
    assert_array_equal(model.aliased_, expected.aliased_)
    assert (model.rank_, model.df_resid_) == (expected.rank_, expected.df_resid_)
    for name in ("coef_", "intercept_", "stderr_", "intercept_stderr_", "cov_", "r2_", "aic_"):
        check(getattr(model, name), getattr(expected, name), err_msg=name)
    check(model._inference.f_value, expected._inference.f_value)
    for method in ("anova", "vif"):
        tables = (
            getattr(x, method)().to_frame().select_dtypes("number") for x in (model, expected)
        )
        check(*tables, err_msg=method)
    if hasattr(model, "predict_interval"):
        check(*(x.predict_interval(frame, kind="confidence") for x in (model, expected)))
    assert model.summary().notes == expected.summary().notes


COVARIANCES = {
    "classical": {},
    "HC0": {},
    "HC1": {},
    "HC3": {},
    "cluster-day": {"clusters": "day"},
    "cluster-g": {"clusters": "g"},
    "cluster-nest": {"clusters": "nest"},
    "cluster-h": {"clusters": "h"},
    "newey-west": {},
    "newey-west-g": {"groups": "g"},
    "driscoll-kraay": {"time": "day"},
}


def get_cov_type(name):
    return "cluster" if name.startswith("cluster") else name.removesuffix("-g")


@pytest.mark.parametrize("name", COVARIANCES)
@pytest.mark.parametrize("weights", [None, "w"])
def test_covariances_equal_dense_regression(dense_route, name, weights):
    frame = make_frame(singleton_count=2 * (weights is None))
    model = partial(LinearRegression, formula="y ~ x + h + g + z", cov_type=get_cov_type(name))
    fits = fit_both(dense_route, lambda: model().fit(frame, None, weights, **COVARIANCES[name]))
    assert fits[0].solver_ == "elimination"
    assert_same_inference(*fits, frame)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ g",
        "y ~ 0 + g + x",
        "y ~ 0 + h + g + z",
        "y ~ g + nest + x",
        "y ~ x + level_value + g",
        "y ~ x + I(2 * x) + g + h",
        "y ~ x + first + g",
        "y ~ x:h + g",
        "y ~ x + g:nest",
    ],
)
@pytest.mark.parametrize("name", ["classical", "HC2", "cluster-day"])
def test_designs_equal_dense_regression(dense_route, formula, name):
    frame = make_frame()
    model = partial(LinearRegression, formula=formula, cov_type=get_cov_type(name))
    fits = fit_both(dense_route, lambda: model().fit(frame, **COVARIANCES.get(name, {})))
    assert_same_inference(*fits, frame)


def test_two_way_clusters_equal_inclusion_exclusion(dense_route):
    frame = make_frame()
    model = LinearRegression(formula="y ~ x + g", cov_type="cluster")
    model.fit(frame, clusters=["day", "w"])
    X = np.column_stack([np.ones(600), frame.x, pd.get_dummies(frame.g, drop_first=True)])
    scores = np.linalg.pinv(X).T * (frame.y - model.predict(frame)).to_numpy()[:, None]
    variances = sum(
        sign * (pd.DataFrame(scores).groupby([frame[x] for x in keys]).sum() ** 2).sum().to_numpy()
        for sign, keys in [(1, ["day"]), (1, ["w"]), (-1, ["day", "w"])]
    )
    variances *= 3 / 2 * 599 / (600 - 31)
    assert_close(model.stderr_**2, np.where(variances > 0, variances, np.nan)[1:])


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_other_members_equal_dense_regression(dense_route, cov_type):
    frame = make_frame(singleton_count=1)
    X, y = frame[["x", "g", "h"]], frame[["y", "y2"]]
    create = partial(LinearRegression, cov_type=cov_type, unknown="mean")
    model, expected = fit_both(dense_route, lambda: create().fit(X, y))
    small, small_expected = fit_both(dense_route, lambda: create().fit(X[["g", "h"]], y))
    unseen = X[:5].assign(g=pd.Categorical([0, 99, 3, 99, 1]))
    assert_same_inference(model, expected, unseen)
    assert_close(model.singular_, expected.singular_)
    assert_close(model.moments_.cov, expected.moments_.cov)
    assert_close(model.influence(X, y).cooks_distance, expected.influence(X, y).cooks_distance)
    for hypothesis in ("x", "g[3] = g[4], x = 1", "h", "g[30]", "(intercept) + g[2] = 0"):
        assert_close(*(x.wald_test(hypothesis).statistic for x in (model, expected)))
    effects = (x.marginal_effects(X).to_frame().select_dtypes("number") for x in (model, expected))
    assert_close(*effects)
    assert_close(
        fastreg.anova(small, model).statistic, fastreg.anova(small_expected, expected).statistic
    )


@pytest.mark.parametrize("name", ["HC1", "cluster-day"])
def test_frequency_weights_equal_dense_regression(dense_route, name):
    frame = make_frame(singleton_count=2)
    options = {"formula": "y ~ x + g", "cov_type": get_cov_type(name), "weight_type": "frequency"}
    fit = lambda: LinearRegression(**options).fit(frame, None, "w", **COVARIANCES[name])  # noqa: E731
    assert_same_inference(*fit_both(dense_route, fit), frame)


@pytest.mark.parametrize("name", ["classical", "HC3", "cluster-day", "driscoll-kraay"])
@pytest.mark.parametrize("absent_level", [0, 7])
def test_batches_equal_fit_in_memory(dense_route, name, absent_level):
    frame = make_frame()
    frame = frame[frame.g != absent_level]
    X, extras = frame[["x", "g", "level_value", "h"]], COVARIANCES[name]
    labels = [frame.day if key in extras else None for key in ("clusters", "time")]
    if absent_level:
        X = X.drop(columns="level_value")
    batches = [
        tuple(None if x is None else x[rows] for x in (X, frame.y, frame.w, *labels))
        for rows in (slice(0, 3), slice(3, 3), slice(3, 300), slice(300, None))
    ]
    model = partial(LinearRegression, cov_type=get_cov_type(name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastreg.DependentColumnsWarning)
        streamed = model().fit_batches(batches)
        with dense_route():
            expected = model().fit(X, frame.y, frame.w, **dict.fromkeys(extras, frame.day))
    assert "products" not in vars(streamed.moments_)
    assert_same_inference(streamed, expected, X)


@pytest.mark.parametrize("create", [LinearRegression, Ridge, partial(fastreg.Lasso, 0.01)])
def test_partial_fit_and_fit_moments_continue_a_fit(dense_route, create):
    frame = make_frame()
    X, y = frame[["x", "g", "h"]], frame.y
    model = create().partial_fit(X[:300], y[:300]).partial_fit(X[300:], y[300:])
    assert isinstance(model.moments_, LevelMoments)
    least_squares = LinearRegression().fit(X[:300], y[:300])
    assert isinstance(least_squares.moments_, LevelMoments)
    merged = create().fit_moments(
        least_squares.moments_ + fastreg.Moments.from_data(X[300:], y[300:])
    )
    with dense_route():
        expected = create().fit(X, y)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-6)
    assert_allclose(merged.predict(X), expected.predict(X), atol=1e-6)


@pytest.mark.parametrize("name", ["classical", "cluster-day"])
def test_saved_model_has_the_same_inference(dense_route, tmp_path, name):
    frame = make_frame()
    model = LinearRegression(formula="y ~ x + g + h", cov_type=get_cov_type(name))
    model.fit(frame, **COVARIANCES[name]).predict_interval(frame)
    fastreg.save(model, tmp_path / "model.zip")
    for restored in (fastreg.load(tmp_path / "model.zip"), pickle.loads(pickle.dumps(model))):
        assert str(restored.summary()) == str(model.summary())
        assert_array_equal(restored.moments_.cov, model.moments_.cov)


@pytest.mark.parametrize(("column", "value"), [("x", np.nan), ("g", np.nan), ("z", np.inf)])
def test_non_finite_value_is_located(dense_route, column, value):
    frame = make_frame()
    frame.loc[5, column] = value
    with pytest.raises(ValueError, match=f"row 5, column '{column}'"):
        LinearRegression().fit(frame[["h", "g", "x", "z"]], frame.y)


def test_large_offset_and_level_effects_keep_the_slope(dense_route):
    frame = make_frame()
    within = np.arange(600.0) % 7
    X = pd.DataFrame({"t": 1.7e9 + 1e6 * frame.g.astype(int) + within, "g": frame.g, "h": frame.h})
    assert_allclose(LinearRegression().fit(X, within / 120).coef_[0], 1 / 120, rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 3.0},
        {"alpha": 1e-7},
        {"alpha": 3.0, "standardize": True},
        {"alpha": 3.0, "fit_intercept": False},
        {"alpha": 3.0, "penalty_factor": [1, 0, 1, 2]},
        {"alpha": [1.0, 5.0]},
    ],
)
def test_ridge_equals_dense_fit(dense_route, options):
    frame = make_frame()
    data = frame[["x", "g", "h", "z"]], frame[["y", "y2"]], frame.w
    model, expected = fit_both(dense_route, lambda: Ridge(**options).fit(*data))
    assert (model.solver_, expected.solver_ == "elimination") == ("elimination", False)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"fit_intercept": False}, {"cv": 4}, {"alphas": [0.0, 1.0, 10.0, 1e4]}]
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_ridge_cv_equals_dense_path(dense_route, options, weights):
    frame = make_frame(singleton_count=3)
    data = frame[["x", "g", "h"]], frame[["y", "y2"]], weights and frame.w
    model, expected = fit_both(dense_route, lambda: RidgeCV(**options).fit(*data))
    assert_allclose(model.alphas_, expected.alphas_, rtol=1e-6)
    assert_allclose(model.cv_.mean, expected.cv_.mean, rtol=1e-6)
    assert_allclose(model.path_.df, expected.path_.df, rtol=1e-5)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)


@pytest.mark.parametrize("name", ["classical", "HC1", "cluster-g", "cluster-day"])
@pytest.mark.parametrize(
    ("create", "target"),
    [
        (partial(GLM, "poisson"), "count"),
        (partial(GLM, "gaussian"), "y"),
        (partial(GLM, "gamma"), "w"),
        (partial(LogisticRegression, C=np.inf), "label"),
    ],
)
def test_glm_equals_dense_fit(dense_route, create, target, name):
    frame = make_frame()
    model = partial(create, formula=f"{target} ~ x + g + h", cov_type=get_cov_type(name), tol=1e-10)
    fits = fit_both(dense_route, lambda: model().fit(frame, **COVARIANCES[name]))
    assert_same_inference(*fits, frame, rtol=1e-6)


def test_glm_reports_separated_levels(dense_route):
    frame = make_frame()
    frame.loc[frame.g == 4, "count"] = 0
    fit = lambda: GLM("poisson", formula="count ~ x + g").fit(frame)  # noqa: E731
    model, expected = fit_both(dense_route, fit)
    assert list(model.coef_names_[model.separated_]) == ["g[4]"]
    assert_allclose(model.stderr_, expected.stderr_, rtol=1e-5)


@pytest.mark.parametrize("alpha", [0.0, 0.01])
def test_glm_batches_equal_dense_fit(dense_route, alpha):
    frame = make_frame()
    X, y = frame[["x", "g"]], frame["count"]
    batches = [(X[:200], y[:200]), (X[200:], y[200:])]
    with dense_route():
        expected = GLM("poisson", alpha=alpha).fit(X, y)
    for model in (
        GLM("poisson", alpha=alpha).fit(X, y),
        GLM("poisson", alpha=alpha).fit_batches(batches),
    ):
        assert_allclose(model.coef_, expected.coef_, atol=1e-6)


@pytest.mark.parametrize("level_count", [300, 20_000])
def test_many_levels_have_exact_errors_in_linear_memory(level_count):
    frame = make_frame(3 * level_count, level_count)
    X, y = frame[["x", "g"]], frame.y
    tracemalloc.start()
    try:
        model = LinearRegression().fit_batches([(X[:100], y[:100]), (X[100:], y[100:])])
        stderr, summary = model.stderr_, str(model.summary())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert model.solver_ == "elimination"
    assert "nan" not in summary
    assert peak < 50e6
    means = frame.groupby("g")[["x", "y"]].mean().to_numpy()
    x_within, y_within = (frame[["x", "y"]].to_numpy() - means[frame.g.astype(int)]).T
    slope = x_within @ y_within / (x_within @ x_within)
    variance = np.square(y_within - slope * x_within).sum() / (2 * level_count - 1)
    differences = means[1:] - means[0]
    assert_close(model.coef_, np.append(slope, differences @ [-slope, 1]))
    unscaled = np.append(1, differences[:, 0]) ** 2 / (x_within @ x_within)
    unscaled[1:] += 2 / 3
    assert_close(stderr, np.sqrt(variance * unscaled))


@pytest.mark.parametrize("method", ["forward", "backward", "stepwise", "exhaustive"])
@pytest.mark.parametrize(
    "options",
    [{}, {"criterion": "cp"}, {"criterion": "cv"}, {"fit_intercept": False}, {"keep": ["g"]}],
)
@pytest.mark.parametrize("columns", [["x", "h", "g", "z", "y2"], ["g", "level_value", "x", "nest"]])
def test_subset_search_equals_dense_search(dense_route, method, options, columns):
    # Dependent columns do not determine the prediction for a level that a fold lacks.
    frame = make_frame(singleton_count=int("nest" not in columns))
    X, y = frame[columns], frame.y + 2 * np.cos(frame.g.astype(int))
    selector = partial(fastreg.SubsetSelector, method=method, **options)
    model, expected = fit_both(dense_route, lambda: selector().fit(X, y, frame.w))
    assert_array_equal(model.path_.supports, expected.path_.supports)
    assert_array_equal(model.path_.df, expected.path_.df)
    assert_close(model.path_.scores, expected.path_.scores)
    design = pd.get_dummies(X, drop_first=options.get("fit_intercept", True), dtype=float)
    design = design[
        [x for name in columns for x in design if x == name or x.startswith(f"{name}_")]
    ]
    fitted = (design.to_numpy() @ x.path_.coefs.T + x.path_.intercepts for x in (model, expected))
    assert_close(*fitted, atol=1e-7)


@pytest.mark.parametrize("create", [partial(fastreg.PolynomialRegression, 3), RBF_MODEL])
@pytest.mark.parametrize("alpha", [0.0, 2.0])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_basis_models_equal_dense_fit(dense_route, tmp_path, create, alpha, fit_intercept):
    frame = make_frame()
    X, y = frame[["g", "x", "h"]], frame.y
    create = partial(create, alpha=alpha, fit_intercept=fit_intercept)
    model, expected = fit_both(dense_route, lambda: create().fit(X, y))
    fastreg.save(model, tmp_path / "model.zip")
    streamed = create().fit_batches([(X[:200], y[:200]), (X[200:], y[200:])])
    for actual in (fastreg.load(tmp_path / "model.zip"), streamed):
        assert actual.solver_ == "elimination"
        assert_close(actual.coef_, expected.coef_)
        assert_close(actual.df_resid_, expected.df_resid_)
        assert_close(actual.predict_interval(X), expected.predict_interval(X))
    if not alpha:
        assert_same_inference(model, expected, X)


@pytest.mark.parametrize(
    "create",
    [
        fastreg.SubsetSelector,
        partial(fastreg.SubsetSelector, criterion="cv"),
        fastreg.PolynomialRegression,
        partial(RBF_MODEL, alpha=1.0),
        partial(GLM, "gaussian"),
        partial(RidgeCV, 5),
        partial(fastreg.LassoCV, alphas=[0.1, 0.01, 1e-4], cv=3),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(edge|smallest|largest)")
def test_estimators_form_no_matrix_over_the_levels(create):
    frame = make_frame(15_000, 3_000)
    tracemalloc.start()
    try:
        create().fit(frame[["x", "g"]], frame.y)
        assert tracemalloc.get_traced_memory()[1] < 8 * 3_000**2 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1_ratio": 0.5, "standardize": True},
        {"positive": True},
        {"fit_intercept": False},
        {"penalty_factor": [0, 1, 2, 1, 1]},
    ],
)
def test_lasso_path_is_optimal_without_coordinate_descent(dense_route, monkeypatch, options):
    frame = make_frame(singleton_count=2)
    X, y = frame[["x", "g", "h", "z", "level_value"]], frame.y
    alphas, options = np.geomspace(10, 1e-6, 15), {"l1_ratio": 1.0} | options
    create = partial(fastreg.ElasticNet, tol=1e-12, **options)
    with dense_route():
        expected = create().compute_path(X, y, alphas=alphas, sample_weight=frame.w)
    monkeypatch.delattr(TargetSolver, "solve_alpha")
    path = create().compute_path(X, y, alphas=alphas, sample_weight=frame.w)
    assert_allclose(path.predict(X), expected.predict(X), atol=1e-6)


def test_lasso_cv_equals_dense_search(dense_route):
    frame = make_frame()
    fit = lambda: fastreg.LassoCV().fit(frame[["x", "g", "z"]], frame.y)  # noqa: E731
    model, expected = fit_both(dense_route, fit)
    assert_close(model.alphas_, expected.alphas_)
    assert_allclose(model.cv_.mean, expected.cv_.mean, rtol=1e-6)


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_robust_regression_equals_dense_fit(dense_route, cov_type):
    model = partial(fastreg.RobustRegression, formula="y ~ x + g", cov_type=cov_type)
    fits = fit_both(dense_route, lambda: model().fit(make_frame()))
    assert_allclose(*(x.stderr_ for x in fits), rtol=1e-5)


def test_dask_partitions_equal_fit_in_memory():
    dd = pytest.importorskip("dask.dataframe")
    frame = make_frame(3_000, 300)[["x", "g", "day", "y"]]
    create = partial(LinearRegression, formula="y ~ x + g", cov_type="cluster")
    model = create().fit(dd.from_pandas(frame, npartitions=3), clusters="day")
    assert model.solver_ == "elimination"
    assert_close(model.stderr_, create().fit(frame, clusters="day").stderr_)


BATCH_MODELS = [
    partial(RidgeCV, [30.0, 3.0, 0.3], cv=3, random_state=0),
    partial(RidgeCV, 8, cv=3, random_state=0, standardize=True),
    partial(fastreg.LassoCV, alphas=8, cv=3, random_state=0),
    partial(fastreg.LassoCV, alphas=8, cv=3, random_state=0, fit_intercept=False),
    partial(fastreg.LassoCV, alphas=8, cv=3, random_state=0, penalty_factor=[0, 1, 1]),
    partial(fastreg.ElasticNet, 1e-3, tol=1e-12),
    partial(fastreg.SubsetSelector, criterion="cv", cv=3, random_state=0),
]


def split_batches(frame):
    return [(x[["x", "g", "h"]], x.y, x.w) for x in (frame[:2], frame[2:200], frame[200:])]


@pytest.mark.parametrize("create", BATCH_MODELS)
@pytest.mark.filterwarnings("ignore:.*(edge|smallest|largest)")
def test_batch_folds_and_lasso_equal_dense_fit(dense_route, monkeypatch, create):
    frame = make_frame(singleton_count=2)
    batches = split_batches(frame[frame.g != 7])
    monkeypatch.delattr(LevelMoments, "_compute_dense_factor")
    model, expected = fit_both(dense_route, lambda: create().fit_batches(batches))
    assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    if hasattr(expected, "cv_"):
        assert_allclose(model.cv_.mean, expected.cv_.mean, rtol=1e-5)


@pytest.mark.parametrize("cv", [3, ShuffleSplit(2, random_state=0)])
@pytest.mark.parametrize("create", [fastreg.PolynomialRegression, RBF_MODEL])
def test_basis_folds_equal_dense_folds(dense_route, monkeypatch, create, cv):
    frame = make_frame(singleton_count=2)
    monkeypatch.delattr(LevelMoments, "_compute_dense_factor")
    grid = {"alpha": [0.0, 2.0]} | ({} if create is RBF_MODEL else {"degree": [1, 3]})
    search = partial(fastreg.SearchCV, create(), grid, cv=cv, random_state=0)
    model, expected = fit_both(dense_route, lambda: search().fit(frame[["g", "x"]], frame.y))
    assert_close(model.cv_.mean, expected.cv_.mean)


@pytest.mark.parametrize("level_count", [15, 300])
def test_exact_float32_integers_vary_within_levels(level_count):
    g, within = np.arange(2100) % level_count, np.arange(2100) // 300 % 2
    X = pd.DataFrame({"t": (8e6 - 1e4 * g + within).astype(np.float32), "g": pd.Categorical(g)})
    X["y"] = 3.0 * within + np.sin(g)
    for model in (LinearRegression().fit(X, "y"), LinearRegression(formula="y ~ t + C(g)").fit(X)):
        assert_allclose(model.coef_[0], 3, rtol=1e-6)


def test_summary_names_the_cause_of_omitted_level_errors(dense_route):
    options = {"formula": "y ~ x + g", "cov_type": "newey-west", "weight_type": "frequency"}
    model = LinearRegression(**options).fit(make_frame(), None, "w")
    assert_array_equal(np.isnan(model.stderr_), np.arange(30) > 0)
    (note,) = (x for x in model.summary().notes if "nan" in x)
    assert "frequency weights" in note
