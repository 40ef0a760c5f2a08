"""GroupedRegression's keys, containers, streams, saving and errors."""

import io
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_score

import fastreg as fr
from fastreg._runtime import memory

CONVERTERS = {"pandas": pd.DataFrame.copy, "polars": pl.from_pandas, "arrow": pa.table}


@pytest.fixture
def frame(rng):
    data = pd.DataFrame({"x": rng.normal(size=300), "z": rng.normal(size=300)})
    data["shop"], data["year"] = rng.choice(["b", "c", "a"], 300), rng.choice([2021, 2019], 300)
    data["y"] = (data.year - 2020) * data.x + (data.shop == "a") + rng.normal(size=300)
    return data


def save_and_load(model):
    file = io.BytesIO()
    fr.save(model, file)
    return fr.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("library", CONVERTERS)
def test_several_keys_in_each_library(frame, library):
    data = CONVERTERS[library](frame)
    model = fr.GroupedRegression().fit(data, "y", groups=["shop", "year"])
    parts = dict(list(frame.groupby(["shop", "year"])))
    assert model.groups_.tolist() == list(parts)
    expected = [fr.LinearRegression().fit(part[["x", "z"]], part.y) for part in parts.values()]
    assert_allclose(model.coef_, [fit.coef_ for fit in expected])
    for copy in (model, save_and_load(model), pickle.loads(pickle.dumps(model))):
        table, predictions = copy.to_frame(), copy.predict(data)
        assert type(table) is type(data)
        assert_array_equal(table["shop"], list("aabbcc"))
        assert_allclose(table["z_stderr"], [fit.stderr_[1] for fit in expected])
        for fit, part in zip(expected, parts.values(), strict=True):
            assert_allclose(predictions[part.index], fit.predict(part[["x", "z"]]))
        assert_array_equal(copy.predict(data, ["year", "shop"]), predictions)
        assert str(copy.summary()) == str(model.summary())


@pytest.mark.parametrize(
    "dtype",
    [
        pl.Int16,
        pl.UInt64,
        pl.Float32,
        pl.Date,
        pl.Datetime("ns"),
        pl.Datetime("ms", "Asia/Tokyo"),
        pl.Duration,
        pl.Time,
        pl.Decimal(10, 2),
        pl.String,
        pl.Categorical,
        pl.Enum(["2021", "2020", "2019"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("library", ["polars", "pandas", "arrow"])
def test_output_keys_equal_input_keys(frame, dtype, library):
    data = pl.from_pandas(frame[["x", "y", "year"]])
    is_text = dtype in (pl.Categorical, pl.Enum)
    year = data["year"].cast(pl.String) if is_text else data["year"]
    data = data.with_columns((year * 1000 if dtype == pl.Time else year).cast(dtype))
    data = {"polars": data, "pandas": data.to_pandas(), "arrow": data.to_arrow()}[library]
    model = save_and_load(fr.GroupedRegression().fit(data, "y", groups="year"))
    table = model.to_frame()
    if library == "pandas":
        joined = data.merge(table, "left", "year", suffixes=("", "_right"))
    elif library == "polars":
        joined = data.join(table, "year", "left", maintain_order="left")
    else:
        data_with_index = data.append_column("row", [np.arange(300)])
        joined = data_with_index.join(table, "year", right_suffix="_right").sort_by("row")
    intercept, x, slope = (np.asarray(joined[name]) for name in ("intercept", "x", "x_right"))
    assert_allclose(intercept + slope * x, model.predict(data))


def test_frame_has_row_for_each_group_and_target(frame):
    data = frame.rename(columns={"x": "r2"}).drop(columns="year")
    model = fr.GroupedRegression(fit_intercept=False).fit(data, ["y", "z"], groups="shop")
    table = model.to_frame()
    names = "shop target r2 r2_stderr r2_ residual_scale n_samples"
    assert table.columns.tolist() == names.split()
    assert (table.shop + table.target).tolist() == ["ay", "az", "by", "bz", "cy", "cz"]
    assert_array_equal(table[["r2", "r2_"]].T, [model.coef_.ravel(), model.r2_.ravel()])
    assert [section.heading for section in model.summary().sections] == ["y", "z"]


@pytest.mark.parametrize(
    "convert",
    [
        sparse.csr_array,
        sparse.csc_array,
        np.asfortranarray,
        np.int16,
        np.float32,
        lambda X: X[::-1].copy()[::-1],
        lambda X: X.astype(">f8"),
        np.ndarray.tolist,
    ],
)
def test_storage_does_not_change_fit(rng, convert):
    X, y = rng.integers(0, 3, (400, 3)).astype(float), rng.normal(size=400)
    groups = 10**18 + rng.integers(0, 7, 400)
    expected = fr.GroupedRegression().fit(X, y, groups=groups)
    model = fr.GroupedRegression().fit(convert(X), y, groups=groups)
    assert_array_equal(model.groups_, 10**18 + np.arange(7))
    assert_allclose(model.coef_, expected.coef_, 1e-11)
    assert_allclose(model.predict(convert(X), groups), expected.predict(X, groups), 1e-11)


@pytest.mark.parametrize("formula", ["y ~ scale(x) + shop", "y ~ 1", "y ~ shop - 1", None])
@pytest.mark.parametrize("storage", ["batches", "dask"])
def test_stream_equals_fit_in_memory(frame, formula, storage):
    frame = frame.assign(shop=pd.Categorical(frame.shop, ["unused", "c", "b", "a"]), w=frame.z**2)
    frame = frame.assign(is_high=frame.z > 0).sort_values("year", ascending=False)
    y, groups = None if formula else "y", ["year", "is_high"]
    expected = fr.GroupedRegression(formula=formula).fit(frame, y, "w", groups=groups)
    model = fr.GroupedRegression(formula=formula)
    if storage == "dask":
        data = dd.from_pandas(frame, 4, sort=False)
        predictions = model.fit(data, y, "w", groups=groups).predict(data).compute()
    else:
        batches = [frame[:0], *(frame[start : start + 70] for start in range(0, 300, 70))]
        predictions = model.fit_batches([(x, y, "w", groups) for x in batches]).predict(frame)
    pd.testing.assert_frame_equal(model.to_frame(), expected.to_frame(), rtol=1e-9)
    assert_allclose(predictions, expected.predict(frame))
    if formula != "y ~ scale(x) + shop":
        part = frame[(frame.year == 2019) & ~frame.is_high].drop(columns=groups)
        assert_allclose(
            model.coef_[0], fr.LinearRegression(formula=formula).fit(part, y, "w").coef_
        )


def test_dask_arrays(frame):
    X, y, groups = frame[["x"]].to_numpy(), frame[["y", "z"]].to_numpy(), frame.year.to_numpy()
    expected = fr.GroupedRegression().fit(X, y, groups=groups)
    lazy_X, lazy_groups = da.from_array(X, 70), da.from_array(groups, 110)
    model = fr.GroupedRegression().fit(lazy_X, da.from_array(y, 70), groups=lazy_groups)
    assert_allclose(model.stderr_, expected.stderr_)
    assert_allclose(model.predict(lazy_X, groups).compute(), expected.predict(X, groups))


def test_unseen_and_missing_keys(frame):
    model = fr.GroupedRegression(formula="y ~ x").fit(frame, groups="shop")
    rows = pd.DataFrame({"x": [1.0, 2.0, 3.0, np.nan], "shop": ["b", "d", None, "e"]})
    with pytest.raises(ValueError, match=r"'shop'.*'d'"):
        model.predict(rows[:2])
    with pytest.raises(ValueError, match="missing value at row 2"):
        model.predict(rows[:3])
    expected = [model.intercept_[1] + model.coef_[1, 0], np.nan, np.nan, np.nan]
    model.set_params(missing="drop")
    assert_allclose(model.predict(rows.drop(index=1)), expected[:3])
    expected[1] = model.intercept_.mean() + 2 * model.coef_.mean()
    assert_allclose(model.set_params(unknown="mean").predict(rows), expected)
    frame.loc[:9, "shop"] = None
    assert model.fit(frame, groups=["shop", "year"]).n_samples_.sum() == 290


def test_saved_model_predicts_for_deficient_groups(frame):
    with pytest.warns(UserWarning, match="2 of 2 fits"):
        model = fr.GroupedRegression(formula="y ~ x + year").fit(frame, groups="year")
    expected = fr.GroupedRegression(formula="y ~ x").fit(frame, groups="year").predict(frame)
    assert_allclose(save_and_load(model).predict(frame), expected)


def test_cross_validation_routes_groups(frame):
    X, y, groups = frame[["x"]].to_numpy(), frame.y.to_numpy(), frame.year.to_numpy()
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(
            fr.GroupedRegression(), X, y, cv=KFold(3), params={"groups": groups}
        )
    model = fr.GroupedRegression().fit(X[100:], y[100:], groups=groups[100:])
    residuals = y[:100] - model.predict(X[:100], groups[:100])
    assert scores[0] == pytest.approx(1 - np.mean(residuals**2) / y[:100].var())


@pytest.mark.parametrize("uses_batches", [False, True])
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("x", np.nan, "X contains NaN or a missing value at row 7, column 'x'"),
        ("y", np.nan, "y contains NaN or a missing value at row 7"),
        ("y", np.inf, "y contains infinity at row 7"),
        ("x", 1e200, "overflow"),
        ("shop", None, "groups.* missing value at row 7"),
        ("shop", "A", "'A'"),
    ],
)
def test_invalid_value_raises_and_keeps_model(frame, column, value, message, uses_batches):
    model = fr.GroupedRegression().fit(frame, "y", groups="shop")
    coef, frame.loc[7, column] = model.coef_.copy(), value
    fit = model.fit_batches if uses_batches else lambda _: model.fit(frame, "y", groups="shop")
    with pytest.raises(ValueError, match=message):
        fit([(frame, "y", None, "shop")])
    assert_array_equal(model.coef_, coef)


def test_invalid_arguments_raise(frame):
    X, y, model = frame[["x"]], frame.y, fr.GroupedRegression()
    for read in (lambda: model.coef_, lambda: model.predict(X), model.to_frame, model.summary):
        with pytest.raises(NotFittedError):
            read()
    with pytest.raises(TypeError, match=r"\(X, y, sample_weight, groups\)"):
        model.fit_batches([(X, y, frame.year)])
    model.fit(X, y, groups=frame.shop)
    calls = {
        "groups is required: pass": lambda: model.fit(X, y),
        "groups is required, unless": lambda: model.predict(X),
        "has 5": lambda: model.predict(X, frame.shop[:5]),
        "different order": lambda: model.predict(X, frame.shop[::-1]),
        "groups has 2 column": lambda: model.predict(X, frame[["shop", "year"]]),
        "NaN": lambda: model.predict(X * np.nan, frame.shop),
        "limit": lambda: model.fit(np.ones((2, 1001)), [1, 2], groups=[1, 1]),
        "numbers or dates": lambda: model.summary(cov_type="newey-west"),
        "max_lag needs": lambda: model.summary(max_lag=1),
        "earlier batches have": lambda: model.fit_batches(
            [(X, y, None, frame.shop), (X, y, None, frame.year)]
        ),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_output_beyond_memory_limit_raises_with_size(monkeypatch):
    monkeypatch.setattr(memory, "_get_memory_limit", lambda: 10**9)
    X, y = np.broadcast_to(1.0, (100_000, 10)), np.broadcast_to(1.0, (100_000, 1000))
    with pytest.raises(MemoryError, match=r"100,000 groups.* 20\.0 GB"):
        fr.GroupedRegression().fit(X, y, groups=np.arange(100_000))
    with pytest.raises(MemoryError, match="GB"):
        fr.GroupedRegression().fit_batches([(X, y, None, np.arange(100_000))])
