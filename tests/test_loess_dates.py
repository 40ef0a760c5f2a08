"""Dates as predictors of local regression give the fit of the same values in days."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr

DAYS = np.random.default_rng(0).permutation(400)[:60]
DATES = np.datetime64("2021-01-01") + DAYS.astype("m8[D]")
Y = np.sin(DAYS / 50) + np.cos(DAYS)
REFERENCE = fr.Loess(0.4).fit(DAYS[:, None], Y)


def localize(dates, zone="Europe/Paris"):
    return pd.Series(dates).dt.tz_localize("UTC").dt.tz_convert(zone)


SERIES = {
    "pandas": pd.Series,
    "pandas index": pd.DatetimeIndex,
    "pandas zone": localize,
    "pandas objects": lambda x: pd.Series(x.tolist()),
    "pandas periods": lambda x: pd.Series(x).dt.to_period("D"),
    "pandas Arrow date": lambda x: pd.Series(x.tolist(), dtype=pd.ArrowDtype(pa.date32())),
    "pandas Arrow zone": lambda x: localize(x).convert_dtypes(dtype_backend="pyarrow"),
    "Polars date": pl.Series,
    "Polars zone": lambda x: pl.Series(x.astype("M8[ms]")).dt.convert_time_zone("Asia/Tokyo"),
    "Arrow date": pa.array,
    "Arrow zone": lambda x: pa.chunked_array([pa.array(localize(x))]),
}
VECTORS = {unit: lambda x, unit=unit: x.astype(f"M8[{unit}]") for unit in ("D", "h", "ns")} | {
    "dates": lambda x: x.tolist(),
    "datetimes": lambda x: x.astype("M8[us]").tolist(),
    "timestamps": lambda x: localize(x).tolist(),
    "masked": lambda x: np.ma.array(np.where(np.isnat(x), x[0], x), mask=np.isnat(x)),
}


def create_input(kind, dates):
    if kind in SERIES:
        return SERIES[kind](dates)
    vector = VECTORS[kind](dates)
    return [[value] for value in vector] if isinstance(vector, list) else vector[:, None]


@pytest.mark.parametrize("kind", SERIES | VECTORS)
def test_dates_equal_days(kind):
    X, x = create_input(kind, DATES), (SERIES | VECTORS)[kind](DATES)
    model = fr.Loess(0.4).fit(X, Y)
    assert_allclose(model.fitted_values_, REFERENCE.fitted_values_)
    later = create_input(kind, DATES[:5] + np.timedelta64(3, "D"))
    assert_allclose(model.local_coef(later), REFERENCE.local_coef(DAYS[:5, None] + 3))
    assert_allclose(fr.lowess(x, Y, 0.3), fr.lowess(DAYS, Y, 0.3))
    ax = fr.plot_fit(model, X, Y, ax=Figure().subplots())
    grid, curve = ax.lines[0].get_data()
    assert_allclose(grid[[0, -1]], date2num([DATES.min(), DATES.max()]))
    assert_allclose(curve, REFERENCE.predict(grid[:, None] - date2num(DATES[0]) + DAYS[0]))
    assert "Date" in type(ax.xaxis.get_major_formatter()).__name__


@pytest.mark.parametrize("kind", SERIES | VECTORS)
def test_missing_date_is_dropped_or_reported(kind):
    dates = DATES.copy()
    dates[7] = "NaT"
    X = create_input(kind, dates)
    with pytest.raises(ValueError, match="missing value at row 7"):
        fr.Loess().fit(X, Y)
    with pytest.raises(ValueError, match="missing value at row 7"):
        fr.lowess((SERIES | VECTORS)[kind](dates), Y)
    expected = fr.Loess(missing="drop").fit(np.where(np.isnat(dates), np.nan, DAYS)[:, None], Y)
    assert_allclose(fr.Loess(missing="drop").fit(X, Y).fitted_values_, expected.fitted_values_)


def test_prediction_is_independent_of_unit_and_time_zone():
    model = fr.Loess(bandwidth=90).fit(DATES[:, None], Y)
    expected = fr.Loess(bandwidth=90).fit(DAYS[:, None], Y).predict([[59]])
    for unit in "M", "D", "s", "ns":
        assert_allclose(model.predict(np.array([["2021-03"]], f"M8[{unit}]")), expected)
    model.fit(localize(DATES), Y)
    assert_array_equal(model.predict(localize(DATES, "Asia/Tokyo")), model.fitted_values_)


def test_nanoseconds_keep_their_digits():
    times = np.datetime64("2021-06-01T12:00", "ns") + DAYS.astype("m8[ns]")
    assert_allclose(fr.Loess(0.4).fit(times[:, None], Y).fitted_values_, REFERENCE.fitted_values_)


def test_repeated_wall_clock_hour_holds_distinct_times():
    start, zone = datetime(2021, 10, 30, 22, tzinfo=ZoneInfo("UTC")), ZoneInfo("Europe/Paris")
    times = [(start + timedelta(minutes=10 * i)).astimezone(zone) for i in range(60)]
    assert_allclose(fr.lowess(times, Y, 0.2), fr.lowess(np.arange(60), Y, 0.2))


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_date_column_beside_numbers_survives_saving(create_frame, tmp_path):
    z = np.cos(np.arange(60.0))
    X, expected = create_frame({"z": z, "t": DATES}), fr.Loess().fit(np.c_[z, DAYS], Y)
    fr.save(fr.Loess().fit(X, Y), tmp_path / "model.npz")
    model = fr.load(tmp_path / "model.npz")
    assert_allclose(model.predict(create_frame({"t": DATES, "z": z})), expected.fitted_values_)
    assert model.score(X, Y) == pytest.approx(expected.score(np.c_[z, DAYS], Y))
    errors = [fr.cross_val_error(fr.Loess(), part, Y).mean for part in (X, np.c_[z, DAYS])]
    assert_allclose(*errors)
    for feature, index in ("z", 0), ("t", 1):
        ax = fr.plot_fit(model, X, Y, feature=feature, ax=Figure().subplots())
        other = fr.plot_fit(expected, np.c_[z, DAYS], Y, feature=index, ax=Figure().subplots())
        assert_allclose(ax.lines[0].get_ydata(), other.lines[0].get_ydata(), atol=0.1)


def test_frame_with_integer_labels_and_shuffled_index_is_unchanged():
    X = pd.DataFrame({0: DATES}, index=DAYS)
    assert_allclose(fr.Loess(0.4).fit(X, Y).fitted_values_, REFERENCE.fitted_values_)
    assert X[0].dtype.kind == "M"


def test_dask_frame_of_dates_is_predicted():
    X = pd.DataFrame({"t": DATES})
    predicted = fr.Loess(0.4).fit(X, Y).predict(dd.from_pandas(X, 2))
    assert_allclose(predicted.compute(), REFERENCE.fitted_values_)


def test_type_mismatch_raises():
    model = fr.Loess().fit(DATES[:, None], Y)
    failures = {
        "fitted on dates without a time zone.*no dates": lambda: model.predict(DAYS[:, None]),
        "has dates with a time zone": lambda: model.predict(localize(DATES)),
        "fitted on numbers": lambda: REFERENCE.predict(DATES[:, None]),
        "Reshape": lambda: model.predict(DATES),
        "2 features": lambda: model.predict(np.c_[DATES, DATES]),
        "has 3 at row 1": lambda: fr.lowess([DATES[0].item(), 3], [1, 2]),
        "mixes dates": lambda: fr.lowess([localize(DATES)[0], datetime(2020, 1, 1)], [1, 2]),
    }
    for message, failure in failures.items():
        with pytest.raises(ValueError, match=message):
            failure()


@pytest.mark.parametrize(
    "call",
    [
        fr.lowess,
        fr.Loess().fit,
        fr.SubsetSelector().fit,
        fr.FilterSelector().fit,
        lambda x, y: fr.FilterSelector().fit(x, (y > 0).astype("category")),
        lambda x, y: fr.plot_fit(REFERENCE, x, y),
        lambda x, y: fr.plot_residuals(REFERENCE, x, y),
        lambda x, y: REFERENCE.predict_interval(x, sample_weight=y.abs()),
    ],
)
def test_permuted_index_raises(call):
    with pytest.raises(ValueError, match="different order"):
        call(pd.Series(DAYS).sort_values(), pd.Series(Y))
