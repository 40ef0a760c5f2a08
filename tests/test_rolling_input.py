"""RollingRegression's times, frames, errors, saved files and plot."""

import io
import pickle
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import fastreg as fr


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    days = pd.to_timedelta(rng.integers(400 * 24, size=300), "h")
    frame = pd.DataFrame({"date": pd.Timestamp("2020-01-01") + days, "x": rng.normal(size=300)})
    return frame.assign(
        stock=rng.choice(["a", "$b_$"], 300),
        venue=rng.integers(2, size=300),
        y=frame.x + rng.normal(size=300),
    )


@pytest.mark.parametrize("window", ["30d", "2w12h", "1mo", "1q", "1y"])
def test_durations_select_the_rows_that_polars_does(frame, window):
    table = pl.from_pandas(frame).sort("date")
    expected = table.select(pl.col("y").rolling_mean_by("date", window))["y"]
    model = fr.RollingRegression(window, formula="y ~ 1").fit(table, time="date")
    assert_allclose(model.intercept_, expected)


@pytest.mark.parametrize(
    "window", ["30D", "720h", timedelta(30), pd.Timedelta("30D"), np.timedelta64(30, "D")]
)
def test_time_and_duration_types_agree(frame, window):
    X, dates = frame[["x"]].to_numpy(), frame.date.dt.floor("D")
    days = (dates - dates.min()).dt.days
    expected = fr.RollingRegression("30i", min_periods=3).fit(X, frame.y, time=days).coef_
    zoned = dates.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    times = [dates, zoned, pd.Index(zoned), dates.dt.date, dates.dt.to_period("D"), list(dates)]
    times += [dates - dates.min(), dates.to_numpy("M8[ns]"), pl.from_pandas(dates).dt.date()]
    for time in [*times, pa.array(dates), pl.from_pandas(zoned)]:
        model = fr.RollingRegression(window, min_periods=3).fit(X, frame.y, time=time)
        assert_array_equal(model.coef_, expected)
        assert len(model.to_frame()) == 300
    for time in [days + 2**60, days.astype("Int32"), days.to_numpy(float), list(days)]:
        model = fr.RollingRegression("30i", min_periods=3).fit(X, frame.y, time=time)
        assert_array_equal(model.coef_, expected)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_frame_has_the_input_library_and_keys(frame, convert):
    table = convert(frame)
    model = fr.RollingRegression(10).fit(table, "y", groups=["stock", "venue"], time="date")
    result = model.to_frame()
    assert type(result) is type(table)
    result = result if isinstance(result, pd.DataFrame) else result.to_pandas()
    keys = ["stock", "venue", "date"]
    assert list(result)[:5] == [*keys, "intercept", "x"]
    pd.testing.assert_frame_equal(result[keys], frame[keys])
    assert_array_equal(result.one_step_prediction, model.one_step_predictions_)
    for _, group in frame.sort_values("date", kind="stable").groupby(keys[:2]):
        expected = group.y.rolling(10).cov(group.x) / group.x.rolling(10).var()
        assert_allclose(result.x[group.index], expected)


@pytest.mark.parametrize("index", ["date", ["stock", "date"], "zoned"])
def test_pandas_index_survives_saving_and_pickling(frame, index):
    table = frame.assign(zoned=frame.date.dt.tz_localize("Asia/Tokyo")).set_index(index)
    model = fr.RollingRegression(np.timedelta64(90, "D"), halflife=timedelta(9), min_periods=3)
    model.fit(table[["x"]], table.y, groups=table.venue, time=frame.date.to_numpy())
    expected = model.to_frame()
    pd.testing.assert_index_equal(expected.index, table.index)
    fr.save(model, file := io.BytesIO())
    for loaded in [fr.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model))]:
        pd.testing.assert_frame_equal(loaded.to_frame(), expected)
        assert clone(loaded).get_params() == model.get_params()


def test_formula_and_storage_give_the_same_fit(frame):
    X = np.column_stack([frame.x, frame.x**2, frame.stock == "a"])
    frame.loc[50, "y"] = np.nan
    model = fr.RollingRegression(40, min_periods=30, missing="drop")
    expected = clone(model).fit(X, frame.y).one_step_predictions_
    for matrix in [sparse.csr_array(X), np.asfortranarray(X), X[::-1].copy()[::-1]]:
        assert_allclose(model.fit(matrix, frame.y).one_step_predictions_, expected)
    model.set_params(formula="log(exp(y)) ~ x + I(x**2) + stock").fit(frame)
    assert_allclose(model.one_step_predictions_, expected)


def test_row_without_group_or_time_is_in_no_window(frame):
    frame.loc[3, "date"] = frame.loc[7, "stock"] = None
    model = fr.RollingRegression(5, formula="y ~ x", missing="drop")
    expected = model.fit(frame.dropna(), groups="stock", time="date").to_frame()
    result = model.fit(frame, groups="stock", time="date").to_frame()
    pd.testing.assert_frame_equal(result.drop(index=[3, 7]), expected)
    assert result.loc[[3, 7], ["x", "one_step_prediction"]].isna().all(axis=None)
    assert model.n_dropped_ == 2


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"window": 0}, {}, "window must be"),
        ({"window": 5.0}, {}, "window must be"),
        ({"window": "3M"}, {}, "window must be"),
        ({"window": np.timedelta64(-1, "D")}, {}, "window must be"),
        ({"window": "3d"}, {}, "fit needs time"),
        ({"min_periods": 6}, {}, "min_periods=6 exceeds window=5"),
        ({"halflife": "1mo"}, {"time": np.arange(9).astype("M8[D]")}, "halflife must be a fixed"),
        ({"window": "3d"}, {"time": np.arange(9)}, "time holds numbers"),
        ({}, {"time": ["1/2/2020"] * 9}, "time holds text"),
        ({}, {"time": np.arange(8)}, "X has 9 rows, but time has shape"),
        ({}, {"time": [0, np.nan] + [1] * 7}, "time contains NaN .* row 1"),
        ({}, {"time": [0, np.inf] + [1] * 7}, "time contains infinity at row 1"),
        ({"window": 99}, {"y": [0, np.nan] + [1] * 7}, "y contains NaN .* row 1"),
        ({"missing": "drop"}, {"y": [np.nan, np.inf] + [1] * 7}, "y contains infinity at row 1"),
        ({"missing": "drop"}, {"y": [np.nan] * 9}, "Every row has a missing value"),
        ({}, {"y": 1e200 * np.arange(9)}, "overflow"),
        ({}, {"X": np.ones((9, 501))}, "the limit of RollingRegression is 500"),
    ],
)
def test_invalid_input_raises(parameters, arguments, message):
    model = fr.RollingRegression(**{"window": 5} | parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": np.arange(9.0)[:, None], "y": np.ones(9)} | arguments)
    assert not hasattr(model, "coef_")


def test_reordered_time_series_raises(frame):
    with pytest.raises(ValueError, match="same index labels in a different order"):
        fr.RollingRegression(5).fit(frame[["x"]], frame.y, time=frame.date.sort_values())


def test_output_beyond_memory_is_refused():
    X, y = np.broadcast_to(1.0, (10**7, 1)), np.broadcast_to(1.0, (10**7, 10**5))
    with pytest.raises(MemoryError, match=r"10,000,000 windows.* GB"):
        fr.RollingRegression(5).fit(X, y)


def test_plot_band_is_the_confidence_interval(frame):
    model = fr.RollingRegression(30, formula="y ~ x").fit(frame, groups="stock", time="date")
    ax = fr.plot_rolling(model, groups=["$b_$"], level=0.9, ax=Figure().subplots())
    rows = frame[frame.stock == "$b_$"].sort_values("date", kind="stable")
    assert_array_equal(ax.lines[0].get_ydata(), model.coef_[rows.index, 0])
    expected = fr.LinearRegression(formula="y ~ x").fit(rows[-30:]).conf_int(0.9)[-1]
    vertices = ax.collections[-1].get_paths()[0].vertices
    ends = vertices[vertices[:, 0] == vertices[:, 0].max(), 1]
    assert_allclose([ends.min(), ends.max()], expected)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$b_$"]
    ax.figure.savefig(io.BytesIO())
    for arguments in [{"groups": ["c"]}, {"terms": ["z"]}, {"targets": [1]}, {"level": 95}]:
        with pytest.raises(ValueError, match=f"{next(iter(arguments))} must"):
            fr.plot_rolling(model, **arguments)
