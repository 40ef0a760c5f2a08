import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import linear_model
from sklearn.pipeline import make_pipeline

from fastreg import (
    GLM,
    Lasso,
    LassoCV,
    LinearRegression,
    Loess,
    PolynomialBasis,
    PolynomialRegression,
    RBFRegression,
    Ridge,
    RidgeCV,
    SearchCV,
    cross_val_error,
    plot_fit,
    plot_loss,
    plot_residuals,
)
from fastreg._reporting.plots import draw_cv, draw_path
from tests.plot_helpers import SPECIAL_NAMES, get_legend_labels, get_points


@pytest.fixture
def curve(rng):
    x = rng.uniform(0, 3, (120, 1))
    return x, np.sin(2 * x[:, 0]) + rng.normal(0, 0.2, 120)


@pytest.mark.parametrize("against", ["alpha", "df", "l1"])
def test_path_shows_each_coefficient_under_its_own_name(rng, ax, against):
    X = pd.DataFrame(rng.normal(size=(50, 3)), columns=SPECIAL_NAMES)
    path = Lasso().compute_path(X, X @ [3, -2, 1], alphas=[1, 0.1, 0])
    assert path.plot(against, mark=0.1, ax=ax) is ax
    assert get_legend_labels(ax) == [*SPECIAL_NAMES, "alpha = 0.1"]
    norms = np.abs(path.coefs).sum(axis=1)
    x = {"alpha": path.alphas, "df": path.df, "l1": norms / norms[-1]}[against]
    assert_allclose(ax.lines[2].get_xydata()[::-1], np.c_[x, path.coefs[:, 1]])
    assert ax.lines[-1].get_xdata()[0] == x[1]


@pytest.mark.parametrize("shape", [(60, 3), (20, 50)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    "compute_path",
    [
        lambda X, y: Lasso(standardize=True).compute_path(X, y, 5),
        lambda X, y: Ridge(standardize=True).compute_path(X, y, 5),
        lambda X, y: GLM("poisson", standardize=True).compute_path(X, np.exp(y / 3), 5),
        lambda X, y: LassoCV(alphas=5, standardize=True).fit(X, y).path_,
        lambda X, y: RidgeCV(5, standardize=True).fit(X, y).path_,
        lambda X, y: RidgeCV(5, standardize=True).fit_batches([(X, y)]).path_,
    ],
)
def test_standardized_path_is_drawn_per_standard_deviation(rng, ax, shape, compute_path):
    X = rng.normal(size=shape)
    y = 4 * X[:, 0] + X[:, 1] + rng.normal(size=len(X))
    X[:, 0] *= 1e4
    path = compute_path(X, y)
    path.plot(ax=ax)
    assert_allclose(path.scales, X.std(axis=0))
    assert get_legend_labels(ax)[0] == "x0"
    assert_allclose(ax.lines[1].get_ydata()[::-1], path.coefs[:, 0] * X[:, 0].std())
    assert ax.get_ylabel() == "Coefficient per standard deviation"


def test_wide_path_names_the_largest_and_counts_the_rest(ax):
    coefs, names = np.outer([1, 2], np.arange(20_000)), [f"x{j}" for j in range(20_000)]
    draw_path(np.array([2, 1]), coefs, np.ones(2), names=names, ax=ax)
    assert get_legend_labels(ax)[::10] == ["x19999", "19,989 more (500 drawn)"]
    assert len(ax.lines) == 12


def test_cv_curve_has_bars_and_both_choices(ax):
    params = [{"degree": degree} for degree in (3, 1, 2, 4)]
    mean, se = np.array([1.0, 5, 1.1, np.inf]), np.array([0.2, 0.5, 0.1, np.nan])
    draw_cv(params, mean, se, 0, 2, train=np.array([0.8, 4, 0.9, 0.7]), ax=ax)
    assert get_legend_labels(ax)[1:] == ["Training error", "min: degree = 3", "1se: degree = 2"]
    assert_allclose(ax.collections[0].get_segments()[0], [[1, 4.5], [1, 5.5]])
    assert [line.get_xydata().tolist() for line in ax.lines[-2:]] == [[[3, 1]], [[2, 1.1]]]


def test_search_over_two_parameters_has_a_curve_for_each_of_one(ax, curve):
    grid = {"centers": [3, 9], "alpha": [0, 1e-3, 0.1, 10]}
    SearchCV(RBFRegression(), grid, cv=3).fit(*curve).cv_.plot(ax=ax)
    assert {"centers = 3", "centers = 9"} < set(get_legend_labels(ax))
    assert (ax.get_xlabel(), ax.get_xscale()) == ("alpha", "symlog")


def test_settings_that_are_not_numbers_are_text(ax):
    draw_cv(
        [{SPECIAL_NAMES[1]: text} for text in SPECIAL_NAMES],
        np.arange(1.0, 4),
        np.ones(3),
        0,
        0,
        ax=ax,
    )
    assert [label.get_text() for label in ax.get_xticklabels()] == SPECIAL_NAMES


def test_one_candidate(ax, curve):
    result = cross_val_error(LinearRegression(), *curve)
    assert_allclose(result.plot(ax=ax).lines[0].get_ydata(orig=False), result.mean)


@pytest.mark.parametrize("model", [PolynomialRegression(4), RBFRegression(8), Loess()], ids=repr)
def test_fit_is_drawn_with_its_band(ax, curve, model):
    plot_fit(model.fit(*curve), *curve, level=0.8, kind="prediction", ax=ax)
    grid, heights = ax.lines[0].get_data()
    assert_allclose(heights, model.predict(grid[:, None]))
    band = model.predict_interval(grid[:, None], level=0.8)
    assert np.isin(band, ax.collections[1].get_paths()[0].vertices).all()
    assert_allclose(get_points(ax), [curve[0][:, 0], curve[1]])


@pytest.mark.parametrize(
    "model", [make_pipeline(PolynomialBasis(3), Ridge()), linear_model.Ridge()], ids=repr
)
def test_model_without_intervals_has_no_band(ax, curve, model):
    assert get_legend_labels(plot_fit(model.fit(*curve), *curve, ax=ax)) == ["Ridge"]


def test_glm_inside_a_pipeline_keeps_its_band_and_its_residuals(rng, ax, curve):
    x, counts = curve[0], rng.poisson(np.exp(1 + curve[1]))
    model = make_pipeline(PolynomialBasis(3), GLM("poisson")).fit(x, counts)
    distribution = stats.poisson(model.predict(x))
    probabilities = stats.norm.cdf(get_points(plot_residuals(model, x, counts, ax=ax))[1])
    assert (distribution.cdf(counts - 1) < probabilities).all()
    assert (probabilities < distribution.cdf(counts)).all()
    labels = get_legend_labels(plot_fit(model, x, counts, ax=ax))
    assert labels == ["GLM", "95% confidence band", "Observed means"]
    assert plot_residuals(model, x, counts, kind="leverage", ax=ax).get_xlabel() == "Leverage"


def test_curve_is_drawn_at_the_median_offset(rng, ax, curve):
    x, offset = curve[0], rng.normal(2, 0.3, 120)
    counts = rng.poisson(np.exp(offset + x[:, 0]))
    model = GLM("poisson").fit(x, counts, offset=offset)
    grid, heights = plot_fit(model, x, counts, offset=offset, ax=ax).lines[0].get_data()
    assert_allclose(np.log(heights), model.intercept_ + model.coef_ * grid + np.median(offset))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_other_columns_are_held_at_median_or_mode(rng, ax, make):
    x, other, site = rng.integers(0, 9, 99), rng.normal(size=99), rng.choice(list("abbb"), 99)
    frame = make({"site": site.tolist(), SPECIAL_NAMES[1]: x, "other": other, "flag": other > 1})
    y = pd.Series(2 * x + 3 * other + 5 * (site == "b"), name=SPECIAL_NAMES[1])
    plot_fit(LinearRegression().fit(frame, y), frame, y, feature=SPECIAL_NAMES[1], ax=ax)
    assert_allclose(get_points(ax), [x, 2 * x + 3 * np.median(other) + 5])
    assert ax.get_xlabel() == SPECIAL_NAMES[1]


def test_classifier_is_drawn_as_a_probability(ax, curve):
    x, labels = curve[0], np.where(curve[1] > 0, "yes", "no")
    model = linear_model.LogisticRegression().fit(x, labels)
    chance = model.predict_proba(x)[:, 1]
    fitted, residuals = get_points(plot_residuals(model, x, labels, ax=ax))
    assert_allclose(fitted, chance)
    assert_array_equal(stats.norm.cdf(residuals) > 1 - chance, labels == "yes")


def test_residuals_are_weighted_and_skip_dropped_rows(rng, ax, curve):
    (x, y), w = curve, rng.uniform(1, 4, 120)
    x[0], y[1], w[2] = np.nan, np.nan, 0
    model = PolynomialRegression(missing="drop").fit(x, y, w)
    plot_residuals(model, x, y, sample_weight=w, ax=ax)
    fitted = model.predict(x)
    assert_allclose(get_points(ax), np.array([fitted, np.sqrt(w) * (y - fitted)])[:, 3:])


def test_leverage_plot_labels_influential_row(ax, curve):
    x, y = curve
    x[77], y[77] = 9, 9
    plot_residuals(LinearRegression().fit(x, y), x, y, kind="leverage", ax=ax)
    assert get_legend_labels(ax)[0].startswith("row 77:")


class TestManyRows:
    @pytest.fixture(scope="class")
    @staticmethod
    def fitted():
        rng = np.random.default_rng(0)
        x = rng.uniform(1, 3, (100_000, 1))
        y = x[:, 0] * (1 + 0.1 * rng.normal(size=len(x)))
        y[5] = 9
        return LinearRegression().fit(x, y), x, y

    def test_every_row_is_counted_and_a_lone_one_shows(self, ax, fitted):
        counts = plot_fit(*fitted, ax=ax).collections[0].get_array()
        assert (counts.sum(), counts[-1].compressed().tolist()) == (100_000, [1])

    def test_quantiles_are_thinned_but_keep_the_extremes(self, ax, fitted):
        model, x, y = fitted
        normal, residuals = get_points(plot_residuals(*fitted, kind="qq", ax=ax))
        expected = np.sort(stats.zscore(y - model.predict(x)))
        assert len(normal) <= 600
        assert_allclose(residuals[[0, 1, -2, -1]], expected[[0, 1, -2, -1]])
        assert_allclose(normal[0], stats.norm.ppf(0.5e-5))

    def test_trend_shows_uneven_variance(self, ax, fitted):
        x, size = plot_residuals(*fitted, kind="scale", ax=ax).lines[0].get_data()
        assert np.corrcoef(np.sqrt(x), size)[0, 1] > 0.98


@pytest.mark.parametrize("kind", ["fitted", "qq", "scale"])
@pytest.mark.parametrize("n", [3, 6000])
def test_perfect_constant_fit(ax, kind, n):
    x, y = np.arange(float(n))[:, None], np.ones(n)
    assert plot_residuals(LinearRegression().fit(x, y), x, y, kind=kind, ax=ax).has_data()


def test_loss_history(ax):
    plot_loss(SimpleNamespace(loss_history_=[90, 3, 2], validation_loss_history_=[99, 5, 6]), ax=ax)
    assert ax.lines[1].get_xydata().tolist() == [[1, 99], [2, 5], [3, 6]]
    assert (get_legend_labels(ax), ax.get_yscale()) == (["Training", "Validation"], "log")


def test_invalid_arguments_raise(curve):
    x, y = curve
    two, model = np.c_[x, x**2], LinearRegression().fit(x, y)
    for call, message in [
        (lambda: plot_fit(LinearRegression().fit(two, y), two, y), "feature must be"),
        (lambda: plot_fit(model, x, y[1:]), "120 rows, but y has 119"),
        (lambda: plot_fit(model, x, y, level=95), "level must be"),
        (lambda: plot_fit(LinearRegression().fit(x, two), x, two), "one target"),
        (lambda: plot_residuals(model, x, y, kind="cook"), "kind must be"),
        (lambda: plot_residuals(Loess().fit(x, y), x, y, kind="leverage"), "needs influence"),
        (lambda: plot_loss(Ridge().fit(x, y)), "no loss_history_"),
        (lambda: Lasso().compute_path(x, y).plot("lambda"), "against must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_matplotlib_is_needed_only_to_draw():
    script = (
        "import sys; sys.modules['matplotlib'] = None; import fastreg; "
        "fastreg.Lasso().compute_path([[0], [1]], [0, 1]).plot()"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.splitlines()[-1].startswith("ImportError: Plots need matplotlib")


def test_weighted_prediction_band_is_at_the_median_weight(rng, ax):
    frame, y = pd.DataFrame({2020: np.arange(30.0)}), rng.normal(size=30)
    weights = np.tile([0, 0, 1, 4, 9], 6)
    model = LinearRegression().fit(frame, y, weights)
    plot_fit(model, frame, y, feature="2020", kind="prediction", sample_weight=weights, ax=ax)
    x, heights = ax.collections[-1].get_paths()[0].vertices.T
    expected = model.predict_interval(frame[:1], sample_weight=4)[0]
    assert_allclose([heights[x == 0].min(), heights[x == 0].max()], expected)


def test_gamma_model_gets_quantile_residuals(ax, rng):
    X, y = rng.normal(size=(50, 1)), rng.gamma(2, size=50)
    model = GLM("gamma").fit(X, y)
    plot_residuals(model, X, y, ax=ax)
    mean = model.predict(X)
    dispersion = np.mean((y / mean - 1) ** 2)
    expected = stats.norm.ppf(stats.gamma.cdf(y, 1 / dispersion, scale=mean * dispersion))
    assert_allclose(get_points(ax)[1], expected)
