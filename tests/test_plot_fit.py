"""Which columns ``plot_fit`` moves and holds, its categorical axis, and its legend."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.colors import same_color
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from fastreg import LinearRegression, plot_fit
from fastreg._reporting.derived_columns import find_functions, find_products
from tests.plot_helpers import (
    SPECIAL_NAMES,
    get_legend_labels,
    get_legend_title,
    get_points,
    get_tick_labels,
)

CONTAINERS = [pd.DataFrame, pl.DataFrame, pa.table]


@pytest.fixture
def columns(rng):
    return {
        "age": rng.uniform(18, 65, 301),
        "educ": rng.integers(8, 19, 301),
        "town": rng.choice(["Ayr", "Bath", "Bath", "York"], 301).tolist(),
    }


@pytest.mark.parametrize("create_frame", CONTAINERS)
def test_square_of_feature_moves_with_it(ax, columns, create_frame):
    age, educ = columns["age"], columns["educ"]
    frame = create_frame(columns | {"age2": age**2, "y": 8 * age - 0.1 * age**2 + educ})
    plot_fit(LinearRegression().fit(frame, "y"), frame, "y", feature="age", ax=ax)
    grid, curve = ax.lines[0].get_data()
    assert_allclose(curve, 8 * grid - 0.1 * grid**2 + np.median(educ))
    assert (grid[0], grid[-1]) == (age.min(), age.max())
    assert ax.get_xlabel() == "age (with age2)"
    assert get_legend_title(ax) == f"At educ = {np.median(educ):g}, town = Bath"


def test_derived_columns_of_an_array_move_unless_disabled(rng, ax):
    x, other = rng.uniform(1, 5, 201), rng.normal(3, 1, 201)
    X = np.c_[x**2 * other, x, other, np.log(x), x > 3, x * other, x**2]
    y = X @ np.arange(1.0, 8)
    model, held = LinearRegression().fit(X, y), np.median(other)
    grid, curve = plot_fit(model, X, y, feature=1, ax=ax).lines[0].get_data()
    terms = grid**2 * held + 2 * grid + 3 * held + 4 * np.log(grid) + 5 * (grid > 3)
    assert_allclose(curve, terms + 6 * grid * held + 7 * grid**2)
    grid, curve = plot_fit(model, X, y, feature=1, move_derived=False, ax=ax).lines[1].get_data()
    assert_allclose(np.polyfit(grid, curve, 1)[0], 2)


@pytest.mark.parametrize("row_count", [40, 5000])
@pytest.mark.parametrize("is_integer", [False, True])
def test_only_functions_of_x_are_detected(rng, row_count, is_integer):
    x = (
        rng.integers(1, 30, row_count).astype(float)
        if is_integer
        else rng.lognormal(size=row_count)
    )
    ranks = np.unique(x, return_inverse=True)[1]
    functions = [(x**2).astype(np.float32), np.log(x), np.maximum(x - np.median(x), 0), ranks // 9]
    rare_indicator = np.zeros(row_count)
    rare_indicator[x.argsort()[row_count // 2]] = 1
    others = [
        x + 0.3 * x.std() * rng.normal(size=row_count),
        rng.normal(size=row_count).cumsum()[ranks],  # a random walk in x
        rng.normal(size=row_count)[ranks],  # constant in each unit of a panel, as x is
        rare_indicator,
        np.ones(row_count),
        1.7e9 + rng.normal(size=row_count),
    ]
    assert find_functions(x, dict(enumerate(functions + others))) == [0, 1, 2, 3]


def test_product_detection_has_no_cycle(rng):
    x, other = rng.uniform(1, 2, (2, 50))
    columns = dict(enumerate([x, 1 / x, other, x * other]))
    assert find_products(columns, [0, 1]) == {3: (0, 2)}


@pytest.mark.parametrize("create_frame", CONTAINERS)
def test_categorical_feature_has_a_mark_and_interval_for_each_level(rng, ax, columns, create_frame):
    frame, y = create_frame(columns), rng.normal(size=301) + columns["age"]
    model = LinearRegression().fit(frame, y)
    plot_fit(model, frame, y, feature="town", at={"educ": 10}, ax=ax)
    towns = ["Ayr", "Bath", "York"]
    rows = pd.DataFrame({"age": np.median(columns["age"]), "educ": 10, "town": towns})
    assert get_tick_labels(ax.xaxis) == towns
    assert_allclose(ax.lines[0].get_xydata(), np.c_[0:3, model.predict(rows)])
    intervals = np.array(ax.collections[1].get_segments())[:, :, 1]
    assert_allclose(intervals, model.predict_interval(rows, kind="confidence"))
    positions, heights = get_points(ax)
    codes = np.searchsorted(towns, columns["town"])
    assert_allclose(positions.round(), codes)
    assert_allclose(heights, model.predict(rows)[codes] + y - model.predict(frame))


def test_levels_keep_their_declared_order_and_their_text(rng, ax):
    frame = pd.DataFrame({"g": pd.Categorical(SPECIAL_NAMES * 9, SPECIAL_NAMES)})
    y = rng.normal(size=27)
    plot_fit(LinearRegression().fit(frame, y), frame, y, ax=ax)
    assert get_tick_labels(ax.xaxis) == SPECIAL_NAMES
    assert_allclose(ax.lines[0].get_ydata(), y.reshape(9, 3).mean(axis=0))


def test_second_plot_keeps_the_positions_of_levels(rng, ax, columns):
    frame = pd.DataFrame(columns | {"y": rng.normal(size=301)})
    model = LinearRegression().fit(frame, "y")
    plot_fit(model, frame[frame.town != "Ayr"], "y", feature="town", ax=ax)
    plot_fit(model, frame, "y", feature="town", ax=ax)
    assert get_tick_labels(ax.xaxis) == ["Bath", "York", "Ayr"]
    assert ax.lines[1].get_xdata().tolist() == [2, 0, 1]
    assert get_points(ax)[0].max() < 1.5


def test_pipeline_takes_a_boolean_feature(rng, ax, columns):
    frame = pd.DataFrame(columns | {"flag": rng.random(301) < 0.5})
    frame["y"] = 3 * frame.flag + (frame.town == "Bath")
    encoder = make_column_transformer((OneHotEncoder(drop="first"), ["town", "flag"]))
    model = make_pipeline(encoder, LinearRegression()).fit(frame.drop(columns="y"), frame.y)
    plot_fit(model, frame, "y", feature="flag", ax=ax)
    assert get_tick_labels(ax.xaxis) == ["False", "True"]
    assert_allclose(ax.lines[0].get_ydata(), [1, 4])


def test_curves_share_a_legend(rng, ax, columns):
    frame = pd.DataFrame(columns | {"y": rng.normal(size=301), "unused": np.nan})
    model = LinearRegression().fit(frame[list(columns)], frame.y)
    for town, label, color in zip(["Ayr", "York"], SPECIAL_NAMES, ["red", "blue"], strict=False):
        options = {"at": {"town": town, "educ": 9}, "label": label, "color": color}
        plot_fit(model, frame, "y", feature="age", ax=ax, **options)
    assert get_legend_labels(ax) == [*SPECIAL_NAMES[:2], "95% confidence band"]
    assert get_legend_title(ax) == "At educ = 9"
    assert same_color([line.get_color() for line in ax.lines], ["red", "blue"])
    assert_allclose(ax.lines[1].get_ydata() - ax.lines[0].get_ydata(), model.coef_[-1])


def test_rows_of_zero_weight_are_not_drawn(rng, ax):
    x, y, weights = np.arange(20.0)[:, None], rng.normal(size=20), np.arange(20) % 2
    plot_fit(LinearRegression().fit(x, y, weights), x, y, sample_weight=weights, ax=ax)
    assert_allclose(get_points(ax), [x[1::2, 0], y[1::2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": None}, "y is required"),
        ({"y": "yy"}, "nearest name is 'y'"),
        ({"feature": "y"}, "feature must be"),
        ({"feature": "id"}, "101 levels; the limit is 60"),
        ({"at": {"twon": "Ayr"}}, "Each key of at must be"),
        ({"at": {"town": "Hull"}}, "must be a level in X"),
        ({"at": {"educ": "high"}}, "must be a finite number"),
        ({"at": {"age": 30}}, "varies on the x axis"),
        ({"sample_weight": -1}, "negative or infinite at row 0"),
    ],
)
def test_invalid_arguments_raise(rng, columns, options, message):
    frame = pd.DataFrame(columns | {"y": rng.normal(size=301)})
    frame["id"] = pd.Categorical(np.arange(301) // 3)
    model = LinearRegression().fit(frame, "y")
    with pytest.raises(ValueError, match=message):
        plot_fit(model, frame, **{"y": "y", "feature": "age"} | options)
