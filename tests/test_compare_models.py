"""Models side by side."""

import re

import numpy as np
import pandas as pd
import pytest
from every_estimator import ALL_ESTIMATORS, create_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import fastreg as fr


@pytest.fixture
def data(rng):
    X = pd.DataFrame({"x": rng.normal(size=300), "g": rng.choice(list("abc"), 300)})
    X["shop"] = [f"s{index % 60:02}" for index in range(300)]
    return X, pd.Series(rng.poisson(np.exp(1 + X.x / 2)), name="visits")


def get_rows(*args, **kwargs):
    """The printed cells, as lists that start with the label."""
    frame = fr.compare_models(*args, **kwargs).to_frame(formatted=True)
    return frame.reset_index().to_numpy().tolist()


def test_printed_table_equals_textbook_values():
    # y = 1.4 + 0.8 x, with RSS 3.6 of 10; R gives errors 0.8485 and 0.3464, and p = 0.1041.
    X, y = pd.DataFrame({"x": range(5)}), pd.Series([1, 3, 2, 5, 4], name="y")
    models = {"ols": fr.LinearRegression().fit(X, y), "ridge": fr.Ridge(10).fit(X, y)}
    rows = get_rows(models, stars=(0.1, 0.5, 0.15), statistics=["Observations", "R-squared"])
    assert rows == [
        ["Response", "y", "y"],
        ["Model", "Least squares", "Ridge"],
        ["(intercept)", "1.40*", "2.20"],
        ["", "(0.85)", ""],
        ["x", "0.80**", "0.40"],
        ["", "(0.35)", ""],
        ["Standard errors", "classical", ""],
        ["Penalty", "", "alpha=10"],
        ["Observations", "5", "5"],
        ["R-squared", "0.6400", ""],
    ]


def test_frame_has_the_numbers_of_mixed_models(data):
    X, y = data
    linear, counts = (
        fr.LinearRegression(cov_type="HC1").fit(X, y),
        fr.GLM("poisson").fit(X[["x"]], y),
    )
    frame = fr.compare_models([linear, counts]).to_frame()
    assert frame.columns.tolist() == ["(1)", "(2)"]
    for quantity, attribute in ("coef", "coef_"), ("stderr", "stderr_"), ("pvalue", "pvalues_"):
        values = frame.xs(quantity, level="quantity")
        assert_array_equal(values["(1)"][linear.coef_names_], getattr(linear, attribute))
        assert values["(2)"]["x"] == getattr(counts, attribute)[0]
        assert np.isnan(values["(2)"]["g[b]"])
    statistics = frame.xs("statistic", level="quantity")
    assert_array_equal(statistics.loc["AIC"], [linear.aic_, counts.aic_])
    assert_array_equal(statistics.loc["R-squared"], [linear.r2_, np.nan])
    assert_array_equal(statistics.loc["Deviance explained"], [np.nan, counts.r2_])


def test_every_model_with_a_summary_can_be_compared():
    models = [clone(x).fit(*create_data(x)) for x in ALL_ESTIMATORS if hasattr(x, "summary")]
    comparison = fr.compare_models(models)
    assert comparison.to_frame().shape[1] == len(models) > 20
    for text in str(comparison), comparison.to_html(), comparison.to_latex():
        assert f"({len(models)})" in text


def test_long_factor_is_folded_and_counted(data):
    X, y = data
    models = [fr.LinearRegression().fit(X[["x"]], y), fr.LinearRegression().fit(X, y)]
    assert ["shop: rows not shown", "", "59"] in get_rows(models)
    assert "shop[" not in str(fr.compare_models(models))
    assert str(fr.compare_models(models).expand()).count("shop[") == 59


def test_zero_is_shown_beside_another_models_coefficient(data):
    X, y = data
    rows = get_rows([fr.Lasso(100).fit(X, y), fr.LinearRegression().fit(X[["x"]], y)], decimals=1)
    assert next(row for row in rows if row[0] == "x")[1] == "0.0"


def test_intercept_is_first_and_levels_of_a_factor_are_adjacent(data):
    X, y = data
    first = fr.Ridge(fit_intercept=False).fit(X[["x"]], y)
    models = [
        first,
        fr.LinearRegression().fit(X[["g", "x"]], y),
        fr.Ridge().fit(X.assign(shop=1.0), y),
    ]
    labels = [row[0] for row in get_rows(models) if row[0]]
    assert labels[2:8] == ["(intercept)", "x", "g[b]", "g[c]", "g[a]", "shop"]


def test_terms_and_labels_select_and_rename_rows(data):
    model = fr.LinearRegression().fit(*data)
    rows = get_rows(model, terms=["g", "x"], labels={"x": "Age", "visits": "Visits"})
    assert rows[0] == ["Response", "Visits"]
    assert [row[0] for row in rows[2:8:2]] == ["g[b]", "g[c]", "Age"]
    assert ["Other rows not shown", "1"] in rows


def test_different_reference_levels_are_attributed(data):
    X, y = data[0][["g"]], data[1]
    reordered = X.astype(pd.CategoricalDtype(["c", "a", "b"]))
    first, second = (fr.LinearRegression().fit(x, y) for x in (X, reordered))
    assert "Reference levels: g = a." in str(fr.compare_models([first] * 2))
    assert "g = a in one; g = c in two." in str(fr.compare_models({"one": first, "two": second}))


def test_each_target_has_a_column(rng):
    y = pd.DataFrame(rng.normal(size=(30, 2)), columns=["rent", "price"])
    model = fr.LinearRegression().fit(rng.normal(size=(30, 1)), y)
    frame = fr.compare_models({"m": model}).to_frame()
    assert frame.columns.tolist() == ["m: rent", "m: price"]
    assert_array_equal(frame.loc["x0", "coef"], model.coef_[:, 0])
    assert get_rows(model)[0] == ["Response", "rent", "price"]


def test_summaries_give_ratios(data):
    model = fr.GLM("poisson").fit(data[0][["x"]], data[1])
    summaries = [model.summary(), model.summary(exponentiate=True)]
    assert ["Estimate", "coef", "rate ratio"] in get_rows(summaries)
    coef, ratio = fr.compare_models(summaries).to_frame().loc["x", "coef"]
    assert_allclose(ratio, np.exp(coef))


def test_fixed_effects_have_rows(data):
    frame = data[0].assign(y=data[1])
    models = [fr.LinearRegression(formula=x).fit(frame) for x in ("y ~ x", "y ~ x | shop")]
    assert ["shop fixed effects", "No", "Yes"] in get_rows(models)
    assert_array_equal(fr.compare_models(models).to_frame().loc["shop", "levels"], [np.nan, 60])


def test_aliased_coefficient_has_no_value(rng):
    with pytest.warns(fr.DependentColumnsWarning):
        model = fr.LinearRegression().fit(rng.normal(size=(20, 1))[:, [0, 0]], rng.normal(size=20))
    assert ["x0", "aliased"] in get_rows(model)
    assert fr.compare_models(model).to_frame().loc["x0"].isna().all(axis=None)


def test_coefficients_with_equal_names_have_separate_rows(rng):
    X = pd.DataFrame({"g[b]": rng.normal(size=20), "g": ["a", "b"] * 10})
    model = fr.LinearRegression().fit(X, rng.normal(size=20))
    values = fr.compare_models(model).to_frame().xs("coef", level="quantity")
    assert_array_equal(values["(1)"][1:], model.coef_)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"terms": ["shops"]}, ValueError, "terms has 'shops', which no model has. The nearest"),
        ({"statistics": ["R squared"]}, ValueError, "nearest name is 'R-squared'"),
        ({"stars": True}, ValueError, "stars must be a tuple"),
        ({"stars": (5, 1)}, ValueError, "between 0 and 1"),
        ({"decimals": -1}, ValueError, "decimals must be an integer"),
        ({"labels": ["a"]}, TypeError, "labels must be a dict"),
        ({"models": {}}, ValueError, "models is empty"),
        ({"models": {"a": 3}}, TypeError, "Model 'a' must be a fitted fastreg model"),
        ({"models": {"a": fr.Ridge()}}, NotFittedError, "The model is 'a'"),
        ({"models": [fr.SearchCV(fr.Ridge(), {})]}, fr.InferenceError, "best_estimator_"),
    ],
)
def test_invalid_arguments_raise(data, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fr.compare_models(**{"models": [fr.LinearRegression().fit(*data)]} | options)
