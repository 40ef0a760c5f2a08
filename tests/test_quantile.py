"""QuantileRegression: its inputs, standard errors and reports."""

import io
import json
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from quantile_data import add_intercept, compute_loss, create_data
from scipy import sparse, stats
from sklearn.metrics import d2_pinball_score, mean_pinball_loss
from sklearn.model_selection import KFold
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastreg as fr
from fastreg import QuantileRegression

R_RESULTS = json.loads((Path(__file__).parent / "r" / "quantile.json").read_text())
FRAME = pd.DataFrame(R_RESULTS["data"])
FORMULA = "y ~ a + b + g"
QUANTILES = [0.707, 0.107, 0.513]


def fit_frame(quantile=0.513, frame=FRAME, **parameters):
    return QuantileRegression(quantile, formula=FORMULA, **parameters).fit(frame)


@pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")
@parametrize_with_checks([QuantileRegression(), QuantileRegression(0.4, fit_intercept=False)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("expected", R_RESULTS["fits"])
def test_fit_matches_quantreg(expected):
    model = QuantileRegression(expected["quantile"], formula=FORMULA, cov_type=expected["cov_type"])
    model.fit(FRAME, sample_weight="w" if expected["is_weighted"] else None)
    assert_allclose([model.intercept_, *model.coef_], expected["coef"], rtol=1e-10)
    # R subtracts 1.5e-8 from each difference of the fits, in the units of y.
    assert_allclose(model.covariance(intercept=True), expected["covariance"], rtol=1e-5)
    assert_allclose(model.pvalues_, expected["pvalue"][1:], rtol=1e-5, atol=1e-14)
    if not expected["is_weighted"]:
        assert model.aic_ == pytest.approx(expected["aic"], rel=1e-10)


@pytest.mark.parametrize("unit", [1, 1e-8, 1e100])
def test_loss_and_errors_scale_with_y(unit):
    x, y = np.arange(1.0, 10)[:, None], np.array([2, 1, 5, 4, 9, 6, 12, 8, 30.0])
    assert QuantileRegression(0.7).fit(x, y * unit).loss_ == pytest.approx(15.2 * unit, 1e-13, 0)
    scaled = fit_frame(frame=FRAME.assign(y=FRAME["y"] * unit, a=FRAME["a"] * 1e6 + 1.7e9))
    assert_allclose(scaled.stderr_, fit_frame().stderr_ * unit / [1e6, 1, 1, 1], rtol=1e-9)


def test_large_offset_and_uncentered_powers():
    k = np.arange(20.0)
    model = QuantileRegression().fit((1.7e9 + 60 * k)[:, None], 5 + k / 2)
    assert model.coef_ == pytest.approx([1 / 120], rel=1e-13)
    year = np.arange(1990.0, 2021)
    y = 0.01 * (year - 2005) ** 3 - 0.2 * (year - 2005) ** 2 + (year - 2005)
    y[7] += 100
    model = QuantileRegression().fit(year[:, None] ** [1, 2, 3], y)
    assert_allclose(model.coef_, [121403.75, -60.35, 0.01], rtol=1e-7)


def test_nearly_dependent_columns_have_errors_of_orthogonal_ones():
    rng = np.random.default_rng(0)
    year, y = rng.uniform(1990, 2020, 500), rng.normal(size=500)
    raw, centered = (
        QuantileRegression().fit(x[:, None] ** [1, 2, 3], y) for x in (year, year - 2005)
    )
    assert raw.loss_ == pytest.approx(centered.loss_, rel=1e-8)
    assert raw.stderr_[2] == pytest.approx(centered.stderr_[2], rel=1e-5)


def test_dependent_columns_share_their_coefficient():
    a = np.random.default_rng(0).normal(size=30)
    with pytest.warns(fr.DependentColumnsWarning, match="'x0', 'x1', 'x2'"):
        model = QuantileRegression().fit(np.c_[a, a, np.full(30, 0.1)], 4 * a + 1)
    assert_allclose([*model.coef_, model.intercept_], [2, 2, 0, 1], atol=1e-13)
    X = FRAME[["a", "b"]].assign(c=FRAME["b"] * 1.8 + 32)
    with pytest.warns(fr.DependentColumnsWarning):
        model = QuantileRegression().fit(X, FRAME["y"])
    expected = QuantileRegression().fit(X[["a", "b"]], FRAME["y"])
    assert_allclose(model.predict(X), expected.predict(X[["a", "b"]]))
    assert_allclose(model.stderr_, [expected.stderr_[0], np.nan, np.nan])


def test_degenerate_designs():
    y = np.array([3.0, 1, 4, 1, 5, 9, 2])
    model = QuantileRegression(formula="y ~ 1").fit(pd.DataFrame({"y": y}))
    assert (model.intercept_, model.pseudo_r2_) == (3, pytest.approx(0))
    with pytest.warns(fr.DependentColumnsWarning):
        model = QuantileRegression(fit_intercept=False).fit(np.zeros((7, 1)), y)
    assert (model.coef_[0], model.loss_) == (0, y.sum() / 2)
    wide = np.random.default_rng(0).normal(size=(7, 12))
    with pytest.warns(fr.DependentColumnsWarning):
        assert_allclose(QuantileRegression().fit(wide, y).predict(wide), y)


def test_integer_weights_repeat_rows():
    counts = np.random.default_rng(0).integers(0, 4, len(FRAME))
    weighted = QuantileRegression(formula=FORMULA).fit(FRAME, sample_weight=counts)
    repeated = fit_frame(0.5, FRAME.loc[FRAME.index.repeat(counts)])
    for name in ("coef_", "loss_", "pseudo_r2_"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name))
    kept = QuantileRegression(formula=FORMULA).fit(FRAME[counts > 0], None, counts[counts > 0] / 7)
    assert_allclose(weighted.stderr_, kept.stderr_)


@pytest.mark.parametrize("cov_type", ["nid", "ker"])
def test_storage_does_not_change_model(cov_type):
    expected, X = fit_frame(cov_type=cov_type), add_intercept(FRAME[["a", "b", "g"]])[:, 1:]
    polars = pl.DataFrame(R_RESULTS["data"]).select("a", "b", "g")
    for stored in (X, sparse.csr_array(X), sparse.csc_array(X), polars, polars.to_arrow()):
        model = QuantileRegression(0.513, cov_type=cov_type).fit(stored, FRAME["y"].to_numpy())
        assert_allclose([model.coef_, model.stderr_], [expected.coef_, expected.stderr_])


def test_offset_and_missing_rows():
    frame = FRAME.assign(b=FRAME["b"].mask(FRAME.index < 5))
    model = QuantileRegression([0.3, 0.6], formula="y ~ a + offset(b)", missing="drop").fit(frame)
    expected = QuantileRegression([0.3, 0.6], formula="I(y - b) ~ a").fit(FRAME[5:])
    assert model.n_dropped_ == 5
    assert_allclose(model.predict(frame), expected.predict(FRAME) + frame[["b"]].to_numpy())


@pytest.mark.parametrize("cov_type", ["nid", "ker"])
def test_list_equals_separate_fits(cov_type):
    model = fit_frame(QUANTILES, cov_type=cov_type)
    test, intervals = model.wald_test("g"), model.predict_interval(FRAME)
    for index, quantile in enumerate(QUANTILES):
        single = fit_frame(quantile, cov_type=cov_type)
        for name in ("coef_", "intercept_", "stderr_", "loss_", "pseudo_r2_", "aic_", "cov_"):
            assert_allclose(getattr(model, name)[index], getattr(single, name))
        assert_allclose(intervals[:, index], single.predict_interval(FRAME))
        assert test.statistic[index] == pytest.approx(single.wald_test("g").statistic)
    assert fit_frame([0.5]).predict(FRAME).shape == (len(FRAME), 1)


def test_large_list_equals_separate_fits():
    X, y, _ = create_data("heteroscedastic", 30_000, 3)
    model = QuantileRegression([0.05, 0.5, 0.52, 0.9]).fit(X, y)
    for index, quantile in enumerate(model.quantiles_):
        single = QuantileRegression(quantile).fit(X, y)
        assert_allclose([model.coef_[index], model.stderr_[index]], [single.coef_, single.stderr_])


def test_wald_test_and_intervals_use_covariance():
    model, df = fit_frame(), len(FRAME) - 5
    coef, covariance = model.coef_[2:], model.cov_[2:, 2:]
    expected = coef @ np.linalg.solve(covariance, coef) / 2
    test = model.wald_test("g")
    assert (test.statistic, test.pvalue) == pytest.approx((expected, stats.f.sf(expected, 2, df)))
    rows = add_intercept(FRAME[["a", "b", "g"]])
    stderr = np.sqrt(np.einsum("ij,jk,ik->i", rows, model.covariance(intercept=True), rows))
    margins = np.outer(stderr * stats.t.ppf(0.95, df), [-1, 1])
    assert_allclose(
        model.predict_interval(FRAME, level=0.9), model.predict(FRAME)[:, None] + margins
    )
    with pytest.raises(ValueError, match=r"quantile=\[0.025, 0.975\]"):
        model.predict_interval(FRAME, kind="prediction")


def test_clustered_covariance_matches_formula():
    quantile, clusters = 0.513, np.arange(len(FRAME)) // 8
    model = QuantileRegression(quantile, formula=FORMULA, cov_type="cluster")
    model.fit(FRAME, clusters=clusters)
    rows, residuals = (
        add_intercept(FRAME[["a", "b", "g"]]),
        (FRAME["y"] - model.predict(FRAME)).to_numpy(),
    )
    is_basic = np.abs(residuals) < 1e-10
    scores = np.where(is_basic, 0, quantile - (residuals < 0))
    scores[is_basic] = np.linalg.solve(rows[is_basic].T, -scores @ rows)
    z = stats.norm.ppf(quantile)
    h = (stats.norm.ppf(0.975) ** 2 * 1.5 * stats.norm.pdf(z) ** 2 / (2 * z * z + 1) / 240) ** (
        1 / 3
    )
    width = np.ptp(stats.norm.ppf([quantile - h, quantile + h]))
    width *= min(residuals.std(ddof=1), stats.iqr(residuals) / 1.34)
    bread = np.linalg.inv(rows.T * stats.norm.pdf(residuals, scale=width) @ rows)
    sums = (rows * scores[:, None]).reshape(30, 8, -1).sum(axis=1)
    assert_allclose(model.covariance(intercept=True), bread @ sums.T @ sums @ bread * 30 / 29)
    assert_allclose(model.pvalues_, 2 * stats.t.sf(np.abs(model.tvalues_), 29))


def test_two_way_clusters_by_name():
    frame = FRAME.assign(first=FRAME.index // 12, second=FRAME.index % 12)
    model = QuantileRegression(QUANTILES, formula=FORMULA, cov_type="cluster")
    summary = model.fit(frame, clusters=["first", "second"]).summary()
    assert "clustered by first (20 clusters) and second (12 clusters)" in str(summary)
    assert (model.stderr_ > 0).all()


def test_effect_of_single_cluster_has_no_error():
    model = QuantileRegression(formula=FORMULA, cov_type="cluster")
    model.fit(FRAME, clusters=np.where(FRAME["g"] == "w", -1, FRAME.index // 6))
    assert_array_equal(np.isnan(model.stderr_), [False, False, False, True])


@pytest.mark.parametrize(("cov_type", "size"), [("nid", 1), ("nid", 3), ("ker", 1)])
def test_rare_level_has_no_error(cov_type, size):
    X, y, _ = create_data("normal", 3_000, 2)
    common = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": list("uvw") * 1_000, "y": y})
    model = fit_frame(
        0.5, common.assign(g=common["g"].mask(common.index < size, "z")), cov_type=cov_type
    )
    assert_array_equal(np.isnan(model.stderr_), [False] * 4 + [True])
    assert_allclose(model.stderr_[:4], fit_frame(0.5, common, cov_type=cov_type).stderr_, rtol=0.05)
    assert np.isnan(model.wald_test("g").statistic)
    assert model.wald_test("a").statistic == pytest.approx(model.tvalues_[0] ** 2)


@pytest.mark.parametrize("cov_type", ["nid", "ker"])
@pytest.mark.parametrize("kind", ["exact", "constant", "tied_y"])
def test_point_mass_has_no_errors(kind, cov_type):
    X, y, _ = create_data(kind, 20_000, 2)
    model = QuantileRegression(0.55, cov_type=cov_type).fit(X, y)
    assert np.isnan(model.stderr_).all()
    assert "too few rows near the fit" in " ".join(model.summary().notes)


def test_summary_and_comparison_name_quantiles():
    model = fit_frame(QUANTILES)
    sections = model.summary().sections
    assert [x.heading for x in sections] == [f"quantile {x}" for x in QUANTILES]
    assert_array_equal([x.facts["Check loss"] for x in sections], model.loss_)
    least_squares = fr.LinearRegression(formula=FORMULA).fit(FRAME)
    text = str(fr.compare_models({"ols": least_squares, "rq": model}))
    assert all(x in text for x in ("rq: quantile 0.107", "Pseudo R-squared", "robust (nid)"))


def test_model_without_covariance_explains_remedy():
    model = fit_frame(QUANTILES, cov_type=None)
    assert_allclose(model.summary().sections[1].columns["coef"][1:], model.coef_[1])
    with pytest.raises(fr.InferenceError, match="Refit with cov_type='nid'"):
        model.wald_test("a")


def test_score_is_pinball_d2():
    model = fit_frame(QUANTILES)
    scores = [
        d2_pinball_score(FRAME["y"], predicted, alpha=quantile)
        for predicted, quantile in zip(model.predict(FRAME).T, QUANTILES, strict=True)
    ]
    assert_allclose(model.pseudo_r2_, scores)
    assert model.score(FRAME) == pytest.approx(np.mean(scores))
    weights, y = FRAME["w"].to_numpy(), FRAME["y"].to_numpy()
    null_loss = min(compute_loss(y - constant, 0.3, weights) for constant in y)
    model = fit_frame(0.3)
    expected = 1 - compute_loss(y - model.predict(FRAME), 0.3, weights) / null_loss
    assert model.score(FRAME, sample_weight="w") == pytest.approx(expected)


def test_cross_validation_uses_check_loss():
    model, folds = QuantileRegression(0.8, formula=FORMULA, cov_type="cluster"), KFold(4)
    result = fr.cross_val_error(model, FRAME, cv=folds)
    expected = [
        mean_pinball_loss(
            FRAME["y"][test], fit_frame(0.8, FRAME.loc[train]).predict(FRAME.loc[test]), alpha=0.8
        )
        for train, test in folds.split(FRAME)
    ]
    assert_allclose(result.fold_errors[0], expected)
    assert result.loss == "Mean check loss at 0.8"
    search = fr.SearchCV(QuantileRegression(0.8), {"formula": ["y ~ 1", FORMULA]}).fit(FRAME)
    assert search.best_params_ == {"formula": FORMULA}
    with pytest.raises(ValueError, match="cannot be compared"):
        fr.SearchCV(model, {"quantile": [0.2, 0.8]}).fit(FRAME)


@pytest.mark.parametrize("cov_type", ["nid", None])
@pytest.mark.parametrize("quantile", [0.5, QUANTILES])
def test_saved_model_has_same_results(quantile, cov_type):
    frame = FRAME.assign(g=FRAME["g"].mask(FRAME.index < 3, "z"))
    model, file = fit_frame(quantile, frame, cov_type=cov_type), io.BytesIO()
    fr.save(model, file)
    for copy in (fr.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.predict(frame), model.predict(frame))
        assert str(copy.summary()) == str(model.summary())


def test_plot_draws_a_panel_across_quantiles_for_each_coefficient():
    model, order = fit_frame(QUANTILES), np.argsort(QUANTILES)
    least_squares = fr.LinearRegression(formula=FORMULA).fit(FRAME)
    figure = fr.plot_coefficients({"rq": model, "ols": least_squares}).figure
    assert [ax.get_title() for ax in figure.axes] == list(model.coef_names_)
    for index, ax in enumerate(figure.axes):
        expected = np.c_[QUANTILES, model.coef_[:, index]][order]
        assert_allclose(ax.lines[0].get_xydata(), expected)
        assert_allclose(ax.lines[1].get_ydata(), least_squares.coef_[index])
        heights = ax.collections[0].get_paths()[0].vertices[:, 1]
        assert_allclose(np.unique(heights), np.sort(model.conf_int()[:, index].ravel()))
    figure.clear()
    ax = fr.plot_coefficients(fit_frame(QUANTILES, cov_type=None), terms="g", ax=figure.gca())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["g[v]", "g[w]"]
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"quantile": 1}, {}, "quantile must be a number between 0 and 1"),
        ({"quantile": [0.5, 50]}, {}, "quantile must be"),
        ({"quantile": []}, {}, "quantile must be"),
        ({"quantile": [0.5, 0.5]}, {}, "must not repeat"),
        ({"quantile": np.linspace(0.1, 0.9, 1001)}, {}, "the limit is 1,000"),
        ({"cov_type": "HC1"}, {}, "cov_type must be 'nid'"),
        ({"cov_type": "cluster"}, {}, "pass clusters"),
        ({}, {"clusters": "g"}, "clusters needs cov_type='cluster'"),
        ({"formula": "y ~ a | g"}, {}, "cannot absorb"),
    ],
)
def test_invalid_parameter_raises(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        QuantileRegression(**{"formula": FORMULA} | parameters).fit(FRAME, **arguments)


def test_batches_and_dask_are_refused():
    model = QuantileRegression()
    for name in ("fit_batches", "partial_fit"):
        with pytest.raises(AttributeError, match="needs all the rows in memory"):
            getattr(model, name)
    with pytest.raises(TypeError, match="needs these rows in memory"):
        model.fit(da.ones((10, 2)), da.ones(10))


def test_marginal_effects_are_linear_combinations_for_each_quantile(rng):
    frame = pd.DataFrame({"x": rng.uniform(1, 3, 300)})
    frame["y"] = frame.x**2 + rng.normal(size=300)
    model = QuantileRegression([0.2, 0.8], formula="y ~ x + I(x**2)").fit(frame)
    effects, gradient = model.marginal_effects(frame).to_frame(), [1, 2 * frame.x.mean()]
    assert effects.index.tolist() == ["quantile 0.2: x", "quantile 0.8: x"]
    assert_allclose(effects["effect"], model.coef_ @ gradient, 1e-6)
    assert_allclose(effects["stderr"] ** 2, model.cov_ @ gradient @ gradient, 1e-6)
