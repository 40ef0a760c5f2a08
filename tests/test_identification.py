"""Statistics that the data do not determine are NaN, and the summary gives the reason."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.linalg import null_space

import fastreg as fr

HC_TYPES = ["HC0", "HC1", "HC2", "HC3"]
FAMILIES = ["least squares", "gaussian", "poisson"]


def fit_robust(family, X, y, cov_type, clusters=None, weights=None, **parameters):
    parameters["cov_type"] = cov_type
    if family == "least squares":
        return fr.LinearRegression(**parameters).fit(X, y, weights, clusters=clusters)
    return fr.GLM(family, **parameters).fit(X, y, weights, clusters=clusters)


def get_nan_mask(model):
    return np.isnan([model.intercept_stderr_, *model.stderr_])


def compute_expected_nan_mask(X, clusters):
    """A coefficient has no standard error if the rows outside some cluster do not determine it."""
    Z = np.c_[np.ones(len(X)), X]
    bases = [null_space(Z[clusters != label]) for label in np.unique(clusters)]
    return np.abs(np.hstack(bases)).max(axis=1, initial=0) > 1e-9


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_treatment_equal_to_cluster_has_no_standard_error(rng, family, unit):
    clusters = np.arange(60) % 2
    X, y = unit * clusters[:, None], rng.poisson(5, 60)
    model = fit_robust(family, X, y, "cluster", clusters)
    assert np.isnan(model.summary().to_frame().drop(columns="coef")).all(axis=None)
    assert np.isnan([*model.cov_.flat, *model.conf_int().flat, *model.pvalues_]).all()
    assert np.isnan(model.predict_interval(X, kind="confidence")).all()
    assert np.isnan([model.summary().facts[name] for name in ("F", "F p-value")]).all()
    for text in str(model.summary()), model.summary()._repr_html_():
        assert "single cluster" in text


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cov_type", HC_TYPES)
@pytest.mark.parametrize("seed", [5, 11, 23])
def test_level_with_one_row_has_no_standard_error(family, cov_type, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": 1e7 * rng.normal(size=200), "g": ["c"] + ["a", "b"] * 99 + ["a"]})
    y = np.append(30, rng.poisson(3, 199))
    model = fit_robust(family, X, y, cov_type)
    assert get_nan_mask(model).tolist() == [False, False, False, True]
    if cov_type != "HC1":  # its correction counts the row
        assert_allclose(model.stderr_[:2], fit_robust(family, X[1:], y[1:], cov_type).stderr_, 1e-5)
    assert np.flatnonzero(np.isnan(model.predict_interval(X, kind="confidence")[:, 0])) == [0]
    assert np.flatnonzero(np.isnan(model.influence(X, y).cooks_distance)) == [0]
    assert "leverage 1" in str(model.summary())

    baseline = fit_robust(family, X.replace({"c": "A0"}), y, cov_type)
    assert get_nan_mask(baseline).tolist() == [True, False, True, True]


@pytest.mark.parametrize("cov_type", ["HC0", "HC3"])
def test_level_with_one_row_is_found_at_a_loose_tolerance(rng, cov_type):
    X, y = np.c_[rng.normal(size=200), np.arange(200) == 0], rng.poisson(3, 200)
    for count in range(1, 40, 3):
        model = fit_robust("poisson", X, np.append(count, y[1:]), cov_type, tol=1e-4)
        assert get_nan_mask(model).tolist() == [False, False, True]


def create_panel(rng, kind, row_count):
    clusters, periods = np.arange(row_count) % 6, np.arange(row_count) // 6 % 8
    dummies, x = np.eye(6)[clusters], rng.normal(size=(row_count, 9))
    columns = {
        "few clusters": [x],
        "cluster dummies": [x[:, :2], dummies[:, 1:]],
        "two-way dummies": [x[:, :1], dummies[:, 1:], np.eye(8)[periods, 1:]],
        "one treated cluster": [x, (clusters == 2) * (periods > 3)],
        "two treated clusters": [x, (clusters < 2) * (periods > 3)],
        "cluster slope": [x, x[:, 0] * (clusters == 4)],
        "cluster-level columns": [x[:, :3], rng.normal(size=(6, 4))[clusters]],
        "saturating cluster-level columns": [x[:, :3], rng.normal(size=(6, 5))[clusters]],
    }
    return np.column_stack(columns[kind]), clusters


@pytest.mark.parametrize("row_count", [96, 3000])
@pytest.mark.parametrize(
    "kind",
    [
        "few clusters",
        "cluster dummies",
        "two-way dummies",
        "one treated cluster",
        "two treated clusters",
        "cluster slope",
        "cluster-level columns",
        "saturating cluster-level columns",
    ],
)
def test_clustered_errors_are_nan_for_single_cluster_effects(rng, kind, row_count):
    X, clusters = create_panel(rng, kind, row_count)
    y, weights = rng.poisson(5, row_count), rng.uniform(0.5, 2, row_count)
    expected = compute_expected_nan_mask(X, clusters)
    X = X * 10.0 ** rng.integers(-6, 7, X.shape[1])
    labels = np.char.add("firm ", clusters.astype(str))
    batches = zip(*(np.split(a, [4, 50]) for a in (X, y, weights, labels)), strict=True)
    models = [
        fit_robust("least squares", X, y, "cluster", clusters, weights),
        fit_robust("poisson", sparse.csr_array(X), y, "cluster", labels),
        fit_robust("least squares", da.from_array(X, (row_count // 2, -1)), y, "cluster", clusters),
        fr.LinearRegression(cov_type="cluster").fit_batches(list(batches)),
    ]
    for model in models:
        assert_array_equal(get_nan_mask(model), expected)
        assert ("single cluster" in str(model.summary())) == expected.any()
        assert "6 clusters cannot test" in str(model.summary())


def test_slope_beside_cluster_dummies_equals_within_estimator(rng):
    clusters, (x, y) = np.arange(200) % 10, rng.normal(size=(2, 200))
    model = fit_robust("least squares", np.c_[x, np.eye(10)[clusters, 1:]], y, "cluster", clusters)
    x, y = (a - (np.bincount(clusters, a) / 20)[clusters] for a in (x, y))
    scores = np.bincount(clusters, x * (y - x * (x @ y) / (x @ x)))
    expected = np.sqrt(scores @ scores * 10 / 9 * 199 / 189) / (x @ x)
    assert model.stderr_[0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("cov_type", ["HC0", "HC3", "cluster"])
def test_ill_conditioned_design_keeps_the_same_nan_mask(rng, cov_type):
    x, z, y = rng.normal(size=(3, 100))
    X = np.c_[x, x + 1e-9 * z, np.arange(100) == 7]
    model = fit_robust(
        "least squares", X, y, cov_type, np.arange(100) % 20 if cov_type == "cluster" else None
    )
    assert get_nan_mask(model).tolist() == [False, False, False, True]


def test_group_with_zero_residuals_has_no_standard_error(rng):
    X = np.eye(3)[np.arange(30) % 3]
    y = np.where(X[:, 0], 0.1, rng.normal(size=30))
    model = fit_robust("least squares", X[:, 1:], y, "HC3")
    assert get_nan_mask(model).tolist() == [True, False, False]
    assert "zero residuals" in str(model.summary())
    assert np.isnan(fit_robust("least squares", X, y, "HC0", fit_intercept=False).fvalue_)


@pytest.mark.parametrize("model", [fr.LinearRegression(), fr.PolynomialRegression(1), fr.GLM()])
def test_exact_fit_does_not_test_rounding_errors(rng, model):
    X = rng.normal(size=(50, 6))
    y = 0.1 + X[:, 0] / 3
    model.fit(X, y)
    assert model.pvalues_[0] < 1e-100
    assert np.isnan(model.pvalues_[1:]).all()
    assert np.isnan(model.influence(X, y).studentized_residuals).all()
    assert "The fit is exact" in str(model.summary())
    assert np.isfinite(model.fit(X, y + 1e-13 * rng.normal(size=50)).pvalues_).all()


def test_target_that_is_constant_to_within_rounding_has_no_f_test(rng):
    X = rng.normal(size=(50, 2))
    model = fr.LinearRegression().fit(X, np.where(X[:, 0] > 0, 0.1 + 0.2, 0.3))
    assert np.isnan([model.r2_, model.fvalue_, model.f_pvalue_, *model.pvalues_]).all()


def test_saturated_robust_glm_gives_the_reason():
    model = fit_robust("poisson", np.eye(3)[:, 1:], [2, 5, 9], "HC0")
    assert get_nan_mask(model).all()
    assert "no residual degrees of freedom" in str(model.summary())


@pytest.mark.filterwarnings("ignore:These columns are constant")
@pytest.mark.parametrize(
    "model", [fr.LinearRegression(), fr.GLM("poisson"), fr.PolynomialRegression(1)]
)
def test_summary_prints_aliased_for_undetermined_coefficients(rng, model):
    X = np.c_[rng.normal(size=40), np.eye(2)[np.arange(40) % 2]]
    summary = model.fit(X, rng.poisson(4, 40)).summary()
    coefs = [line.split()[1] for line in str(summary).split("\n\n")[2].splitlines()[1:]]
    assert float(coefs.pop(1)) == pytest.approx(model.coef_[0], rel=5e-3)
    assert coefs == ["aliased"] * 3
    assert summary._repr_html_().count(">aliased</td>") == 3


def test_clustered_glm_uses_t_distribution(rng):
    X, y = rng.normal(size=(80, 2)), rng.poisson(3, 80)
    model = fit_robust("poisson", X, y, "cluster", np.arange(80) % 4)
    critical = stats.t.ppf(0.975, 3)
    assert_allclose(model.pvalues_, 2 * stats.t.sf(np.abs(model.tvalues_), 3))
    assert_allclose(model.conf_int()[:, 1], model.coef_ + critical * model.stderr_)
    upper = model.predict_interval(np.zeros((1, 2)), kind="confidence")[0, 1]
    assert np.log(upper) == pytest.approx(model.intercept_ + critical * model.intercept_stderr_)
    assert "t" in model.summary().to_frame()
    assert "z" in fit_robust("poisson", X, y, "HC0").summary().to_frame()


@pytest.mark.parametrize(
    ("model", "member", "remedy"),
    [
        (fr.Ridge(), "stderr_", "fit LinearRegression"),
        (fr.LassoCV(), "conf_int", "fit LinearRegression"),
        (fr.LassoSelector(), "pvalues_", "fit LinearRegression"),
        (fr.SGDRegressor(), "conf_int", "fit LinearRegression"),
        (fr.GLM(alpha=1), "stderr_", "alpha=0"),
        (fr.PolynomialRegression(alpha=1), "stderr_", "alpha=0"),
        (fr.LogisticRegression(), "stderr_", "C=np.inf"),
        (fr.LinearRegression(positive=True), "cov_", "positive=False"),
        (fr.LinearRegression(solver="cg"), "stderr_", "solver='qr'"),
        (fr.Loess(), "stderr_", "predict_interval"),
        (fr.SubsetSelector(), "stderr_", "Fit LinearRegression"),
        (fr.FilterSelector(), "stderr_", "scores_"),
        (fr.SearchCV(fr.Ridge(), {"alpha": [1.0]}), "stderr_", "best_estimator_"),
    ],
)
def test_missing_inference_member_gives_the_remedy(rng, model, member, remedy):
    model.fit(rng.normal(size=(40, 2)), np.arange(40) % 2)
    assert not hasattr(model, member)
    with pytest.raises(fr.InferenceError, match=remedy):
        getattr(model, member)


@pytest.mark.parametrize("model", [fr.LinearRegression(), fr.Ridge(), fr.SubsetSelector()])
def test_intercept_is_numpy_scalar(rng, model):
    assert type(model.fit(rng.normal(size=(20, 2)), rng.normal(size=20)).intercept_) is np.float64


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cov_type", ["HC0", "HC3"])
@pytest.mark.parametrize("row_count", [2, 5, 6])
def test_small_level_with_constant_target_has_no_standard_error(rng, family, cov_type, row_count):
    levels = np.r_[np.full(row_count, 2), np.arange(200) % 2]
    X, y = np.eye(3)[levels, 1:], np.where(levels == 2, 3, rng.poisson(2, len(levels)))
    model = fit_robust(family, X, y, cov_type)
    assert get_nan_mask(model).tolist() == [False, False, row_count <= 5]
    assert ("zero residuals" in str(model.summary())) == (row_count <= 5)


def test_constant_level_affects_only_its_own_target(rng):
    X, y = (np.arange(100) < 2)[:, None], rng.normal(size=(100, 2))
    y[:2, 0] = 1
    model = fit_robust("least squares", X, y, "HC3")
    single = fit_robust("least squares", X, y[:, 1], "HC3")
    assert_allclose(model.stderr_, [[np.nan], single.stderr_])
    assert_allclose(model.fvalue_, [np.nan, single.fvalue_])
