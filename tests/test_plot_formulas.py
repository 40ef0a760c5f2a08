"""Plots of models that have a formula."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

import fastreg as fr
from tests.plot_helpers import get_legend_labels, get_legend_title, get_points, get_tick_labels

KINDS = ["fitted", "qq", "scale", "leverage"]


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(
        {
            "x": rng.uniform(1, 4, 201),
            "g": rng.choice(["a", "b", "b"], 201),
            "year": rng.choice([2019, 2020, 2022, 2022], 201),
            "years": rng.uniform(1, 3, 201),
            "note": None,
        }
    )
    frame["y"] = np.exp(np.sin(2 * frame.x) + (frame.g == "b") + rng.normal(0, 0.2, 201))
    frame["count"] = rng.poisson(frame.years * frame.y)
    return frame


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame])
def test_every_term_of_the_feature_moves(ax, frame, create_frame):
    X = create_frame(frame.to_dict("list"))
    model = fr.LinearRegression(formula="log(y) ~ poly(x, 2) * g + log(x) + C(year)").fit(X)
    fr.plot_fit(model, X, ax=ax)
    grid, curve = ax.lines[0].get_data()
    assert_allclose(curve, model.predict(pd.DataFrame({"x": grid, "g": "b", "year": 2022})))
    residuals = np.log(frame.y) - model.predict(X)
    expected = model.predict(frame.assign(g="b", year=2022)) + residuals
    assert_allclose(get_points(ax), [frame.x, expected], atol=1e-4)
    assert ax.get_ylabel().startswith("log(y),")
    assert get_legend_title(ax) == "At g = b, year = 2022"


def test_numeric_column_in_c_is_categorical(ax, frame):
    model = fr.LinearRegression(formula="y ~ C(year, reference=2020)").fit(frame)
    fr.plot_fit(model, frame, ax=ax)
    assert get_tick_labels(ax.xaxis) == ["2019", "2020", "2022"]
    assert_allclose(ax.lines[0].get_ydata(), frame.groupby("year").y.mean())


def test_exposure_is_held_at_its_median(ax, frame):
    model = fr.GLM("poisson", formula="count ~ x + offset(log(years))").fit(frame)
    grid, curve = fr.plot_fit(model, frame, ax=ax).lines[0].get_data()
    assert_allclose(curve, frame.years.median() * np.exp(model.intercept_ + model.coef_ * grid))


@pytest.mark.parametrize(
    "model",
    [
        fr.Ridge(formula="y ~ bs(x, df=6) + g"),
        fr.Loess(formula="y ~ x"),
        make_pipeline(fr.Ridge(formula="y ~ x + g")),
        fr.LogisticRegression(formula="g ~ x"),
        fr.SearchCV(fr.Ridge(formula="y ~ x + g"), {"alpha": [0.1]}, cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_other_estimators_need_no_y(ax, frame, model):
    grid, curve = fr.plot_fit(model.fit(frame), frame, feature="x", ax=ax).lines[0].get_data()
    rows = pd.DataFrame({"x": grid, "g": "b"})
    is_classifier = hasattr(model, "predict_proba")
    assert_allclose(
        curve, model.predict_proba(rows)[:, 1] if is_classifier else model.predict(rows)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_residuals_equal_those_of_the_same_columns(ax, frame, kind):
    model = fr.LinearRegression(formula="log(y) ~ x + g").fit(frame, sample_weight="years")
    actual = get_points(fr.plot_residuals(model, frame, kind=kind, sample_weight="years", ax=ax))
    ax.clear()
    X, y, weights = frame[["x", "g"]], np.log(frame.y), frame.years
    plain = fr.LinearRegression().fit(X, y, weights)
    fr.plot_residuals(plain, X, y, kind=kind, sample_weight=weights, ax=ax)
    assert_allclose(actual, get_points(ax))


def test_frequency_weights_do_not_scale_residuals(rng, ax, frame):
    frame["w"] = rng.integers(1, 9, len(frame))
    model = fr.LinearRegression(formula="y ~ x", weight_type="frequency")
    fr.plot_residuals(model.fit(frame, sample_weight="w"), frame, sample_weight="w", ax=ax)
    assert_allclose(get_points(ax)[1], frame.y - model.predict(frame))
    assert ax.get_ylabel() == "Residual"
    fr.plot_fit(model, frame, kind="prediction", sample_weight="w", ax=ax)
    assert get_legend_labels(ax)[1] == "95% prediction band"


def test_rows_that_the_fit_dropped_may_be_invalid(ax, frame):
    frame["w"] = 1.0
    frame.loc[0, ["w", "x"]] = 0, -1
    frame.loc[1, ["y", "g"]] = np.nan, "unseen"
    model = fr.LinearRegression(formula="y ~ log(x) + g", missing="drop")
    model.fit(frame, sample_weight="w")
    for plot in fr.plot_fit, fr.plot_residuals:
        actual = get_points(plot(model, frame, sample_weight="w", ax=ax))
        ax.clear()
        assert_allclose(actual, get_points(plot(model, frame[2:], ax=ax)))
        ax.clear()


def test_instrumented_model_has_structural_residuals(rng, ax, frame):
    frame["z"] = frame.x + rng.normal(size=201)
    model = fr.LinearRegression(formula="y ~ [x ~ z]").fit(frame)
    fr.plot_residuals(model, frame[["x", "y"]], ax=ax)
    assert_allclose(get_points(ax)[1], frame.y - model.intercept_ - model.coef_ * frame.x)
    assert "instrumented" in fr.plot_fit(model, frame, ax=ax).get_xlabel()
    assert_allclose(model.marginal_effects(frame[["x"]])["stderr"], model.stderr_)
    with pytest.raises(ValueError, match="two-stage"):
        fr.plot_residuals(model, frame, kind="leverage")


def test_fixed_effects_are_held_at_their_median(rng, ax, frame):
    frame["firm"] = np.append(np.arange(200) % 5, 99)  # the last row is a singleton
    frame["y"] = 2 * frame.x + 10 * frame.firm + rng.normal(size=201)
    model = fr.LinearRegression(formula="y ~ x | firm").fit(frame)
    grid, curve = fr.plot_fit(model, frame, ax=ax).lines[0].get_data()
    assert_allclose(curve, model.predict(pd.DataFrame({"x": grid, "firm": 2})))
    assert (get_legend_labels(ax), get_legend_title(ax)) == (["LinearRegression"], "At firm = 2")
    ax.clear()
    _, residuals = get_points(fr.plot_residuals(model, frame, ax=ax))
    assert_allclose(residuals, (frame.y - model.predict(frame))[:200])
    ax.clear()
    leverage, _ = get_points(fr.plot_residuals(model, frame, kind="leverage", ax=ax))
    assert leverage.sum() == pytest.approx(6)  # the slope and five levels
    with pytest.raises(ValueError, match="feature must be"):
        fr.plot_fit(model, frame, feature="firm")
