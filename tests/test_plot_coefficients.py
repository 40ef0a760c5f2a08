import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fastreg import (
    GLM,
    DependentColumnsWarning,
    Lasso,
    LinearRegression,
    Loess,
    Ridge,
    SGDRegressor,
    plot_coefficients,
)
from tests.plot_helpers import SPECIAL_NAMES, get_legend_labels, get_tick_labels


@pytest.fixture
def data(rng):
    X = pd.DataFrame(rng.normal(size=(80, 3)), columns=SPECIAL_NAMES)
    return X, X @ [3, 0, -2] + rng.normal(size=80)


def get_intervals(ax, index=0):
    return np.array(ax.collections[index].get_segments())[:, :, 0]


def test_models_are_aligned_by_name(ax, data):
    X, y = data
    small, full = LinearRegression().fit(X.iloc[:, 2:], y), LinearRegression().fit(X, y)
    assert plot_coefficients({"_small": small, "$full$": full}, level=0.8, ax=ax) is ax
    assert get_legend_labels(ax) == ["_small", "$full$"]
    assert get_tick_labels(ax.yaxis) == [SPECIAL_NAMES[j] for j in (2, 0, 1)]
    estimates, heights = ax.lines[2].get_data()
    assert_allclose([estimates, heights.round()], [full.coef_[[2, 0, 1]], [0, 1, 2]])
    assert_allclose(get_intervals(ax, 0), small.conf_int(0.8))
    assert_allclose(get_intervals(ax, 1), full.conf_int(0.8)[[2, 0, 1]])
    assert ax.get_xlabel() == "Coefficient with 80% interval"


@pytest.mark.parametrize(
    "model",
    [Lasso(0.5), GLM(alpha=0.5, l1_ratio=1), SGDRegressor(penalty="l1", alpha=0.5)],
    ids=repr,
)
def test_penalized_model_has_no_intervals_or_zeros(ax, data, model):
    model.fit(*data)
    plot_coefficients(model, ax=ax)
    assert_allclose(ax.lines[1].get_xdata(), model.coef_[[0, 2]])
    assert (len(ax.collections), ax.get_xlabel()) == (0, "Coefficient")


def test_ratios_of_selected_terms(rng, ax):
    X = pd.DataFrame({"x": rng.normal(size=90), "g": list("abc") * 30})
    model = GLM("poisson").fit(X, rng.poisson(3, 90))
    plot_coefficients(model, terms=["g", "(intercept)"], exponentiate=True, ax=ax)
    assert get_tick_labels(ax.yaxis) == ["g[b]", "g[c]", "(intercept)"]
    assert_allclose(get_intervals(ax), np.exp(model.conf_int(intercept=True)[[2, 3, 0]]))
    assert (ax.get_xscale(), ax.lines[0].get_xdata()[0]) == ("log", 1)


def test_each_target_is_a_series(ax, data):
    X, y = data
    model = LinearRegression().fit(X, pd.DataFrame({"up": y, "down": -y}))
    plot_coefficients(model, ax=ax)
    assert get_legend_labels(ax) == ["up", "down"]
    assert_allclose([line.get_xdata() for line in ax.lines[1:]], model.coef_)


def test_aliased_coefficient_is_marked_and_not_drawn(ax, data):
    X, y = data
    with pytest.warns(DependentColumnsWarning):
        model = LinearRegression().fit(X.assign(copy=X.iloc[:, 0]), y)
    plot_coefficients(model, ax=ax)
    assert np.isnan(ax.lines[1].get_xdata()).tolist() == [True, False, False, True]
    assert [text.get_text() for text in ax.texts] == ["not determined"] * 2


def test_invalid_arguments_raise(rng, data):
    X, y = data
    model = LinearRegression().fit(X, y)
    for models, options, message in [
        (model, {"terms": ["absent"]}, "terms must name"),
        (model, {"exponentiate": True}, "needs a GLM"),
        (model, {"level": 95}, "level must be"),
        ({}, {}, "0 models"),
        (Loess().fit(X.iloc[:, :1], y), {}, "Loess is neither"),
        (Ridge().fit(rng.normal(size=(80, 101)), y), {}, "101 coefficients"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot_coefficients(models, **options)
