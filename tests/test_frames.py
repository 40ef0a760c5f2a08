import datetime
import decimal
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from fastreg import Lasso, LinearRegression, Moments, Ridge, RidgeCV

LEVELS = ["b", "c", "a"]


def create_arrow_frame(columns):
    table = pa.table(columns)
    return pa.concat_tables([table[:3], table[3:]])


@pytest.fixture(
    params=[pd.DataFrame, pl.DataFrame, create_arrow_frame], ids=["pandas", "polars", "arrow"]
)
def frame(request):
    return request.param


@pytest.fixture
def columns(rng):
    return {"size": rng.normal(size=60).tolist(), "town": LEVELS * 20}


@pytest.fixture
def y(rng):
    return rng.normal(size=60)


def encode_columns(columns, levels):
    return np.c_[columns["size"], np.array(columns["town"])[:, None] == list(levels)]


def test_numeric_types(rng, frame, y):
    X = np.c_[rng.normal(size=60), rng.integers(0, 9, (60, 2)), rng.random(60) < 0.5]
    table = frame(
        {
            "float": X[:, 0],
            "integer": X[:, 1].astype(np.uint8),
            "decimal": [decimal.Decimal(value) for value in X[:, 2]],
            "boolean": X[:, 3].astype(bool),
        }
    )
    model, expected = LinearRegression().fit(table, y), LinearRegression().fit(X, y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-13)
    assert_allclose(model.predict(table), expected.predict(X), atol=1e-14)
    assert model.feature_names_in_.tolist() == ["float", "integer", "decimal", "boolean"]


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_pandas_types(rng, columns, y, backend):
    table = pd.DataFrame(columns | {"count": range(60), "flag": rng.random(60) < 0.5})
    expected = Ridge().fit(table[5:], y[5:])
    table = table.assign(y=y).convert_dtypes(dtype_backend=backend)
    for position in range(5):
        table.iloc[position, position] = pd.NA
    model = Ridge(missing="drop").fit(table.drop(columns="y"), table["y"])
    assert model.n_dropped_ == 5
    assert_allclose(model.coef_, expected.coef_, rtol=1e-12)


@pytest.mark.parametrize(
    ("model", "levels"),
    [(LinearRegression(), "bc"), (LinearRegression(fit_intercept=False), "abc"), (Ridge(), "abc")],
)
def test_text_is_encoded(frame, columns, y, model, levels):
    X = encode_columns(columns, levels)
    coef, predicted = model.fit(X, y).coef_, model.predict(X)
    model.fit(frame(columns), y)
    assert model.coef_names_.tolist() == ["size", *(f"town[{level}]" for level in levels)]
    assert_allclose(model.coef_, coef, rtol=1e-12)
    reordered = frame({"extra": range(4), "town": columns["town"][:4], "size": columns["size"][:4]})
    assert_allclose(model.predict(reordered), predicted[:4], rtol=1e-12)


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_declared_order_is_kept_and_unused_levels_are_not(library, y):
    towns, declared = LEVELS * 20, ["z", "c", "a", "b"]
    table = {
        "pandas": pd.DataFrame({"town": pd.Categorical(towns, declared)}),
        "polars": pl.DataFrame({"town": pl.Series(towns, dtype=pl.Enum(declared))}),
        "arrow": pa.table({"town": pa.DictionaryArray.from_arrays([3, 1, 2] * 20, declared)}),
    }[library]
    model = LinearRegression().fit(table, y)
    assert model.coef_names_.tolist() == ["town[a]", "town[b]"]
    assert model.intercept_ == pytest.approx(y[1::3].mean())


def test_unseen_level(frame, columns, y):
    weights, new = np.arange(1.0, 61), frame({"size": [1.0] * 4, "town": ["a", "b", "c", "d"]})
    model = LinearRegression().fit(frame(columns), y, weights)
    with pytest.raises(ValueError, match=r"'town' has the level 'd' at row 3.*unknown='mean'"):
        model.predict(new)
    predicted = model.set_params(unknown="mean").predict(new)
    level_weights = weights @ encode_columns(columns, "abc")[:, 1:]
    assert predicted[3] == pytest.approx(np.average(predicted[:3], weights=level_weights))


def test_nulls(frame, columns, y):
    columns["town"][7] = columns["size"][9] = None
    with pytest.raises(ValueError, match="missing value at row 7, column 'town'"):
        Ridge().fit(frame(columns), y)
    model = Ridge(missing="drop").fit(frame(columns), y)
    assert_array_equal(np.flatnonzero(np.isnan(model.predict(frame(columns)))), [7, 9])


@pytest.mark.parametrize("how", ["zero weight", "missing value"])
def test_level_seen_only_in_dropped_rows_is_unseen(frame, columns, y, how):
    columns["town"][0], weights = "A", np.ones(60)
    (weights if how == "zero weight" else y)[0] = 0 if how == "zero weight" else np.nan
    model = LinearRegression(missing="drop").fit(frame(columns), y, weights)
    assert model.coef_names_.tolist() == ["size", "town[b]", "town[c]"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([datetime.datetime(2020, 1, 1)] * 60, "dates.*Convert it to a number"),
        ([datetime.date(2020, 1, 1)] * 60, "dates.*Convert it to a number"),
        (["2020-01-31", "2021-02-03"] * 30, "look like dates"),
        (["1,5", "2,25", "n/a"] * 20, "look like numbers, such as '1,5'"),
        ([f"id{row}" for row in range(60)], "identifiers. Drop it"),
    ],
)
def test_invalid_columns_raise(frame, columns, y, values, message):
    with pytest.raises(ValueError, match=f"'odd'.*{message}"):
        Ridge().fit(frame(columns | {"odd": values}), y)


def test_columns_must_match(frame, columns, y):
    model = Ridge().fit(frame(columns), y)
    with pytest.raises(ValueError, match=r"lacks columns.*'size'"):
        model.predict(frame({"town": columns["town"]}))
    with pytest.raises(ValueError, match="must be a frame"):
        model.predict(np.ones((3, 2)))
    with pytest.raises(ValueError, match="'size' holds text"):
        model.predict(frame(columns | {"size": columns["town"]}))


def test_labels_that_are_not_text_are_matched_too(rng, y):
    table = pd.DataFrame(rng.normal(size=(60, 3)), columns=[2019, 2020, "total"])
    model = Ridge().fit(table, y)
    assert_array_equal(model.predict(table[["total", 2020, 2019]]), model.predict(table))


def test_penalty_factor_addresses_input_columns(frame, columns, y):
    model = Ridge(9, penalty_factor=[0, 2]).fit(frame(columns), y)
    expected = Ridge(9, penalty_factor=[0, 2, 2, 2]).fit(encode_columns(columns, "abc"), y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-12)


def test_unpenalized_factor_drops_its_first_level(frame, columns, y):
    model = Ridge(9, penalty_factor=[1, 0]).fit(frame(columns), y)
    assert model.coef_names_.tolist() == ["size", "town[b]", "town[c]"]


def test_moments_with_other_levels_do_not_merge(frame, columns, y):
    other = columns | {"town": ["a", "b", "d"] * 20}
    with pytest.raises(ValueError, match=r"'town' with levels \['a', 'b', 'c'\]"):
        Moments.from_data(frame(columns), y) + Moments.from_data(frame(other), y)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frame_is_not_copied(rng, library):
    n = 200_000
    columns = {f"x{j}": rng.random(n) for j in range(20)}
    numeric, y = library(columns), rng.random(n)
    with_factor = library(columns | {"shop": [f"s{code}" for code in rng.integers(300, size=n)]})
    for table, vectors in ((numeric, 1), (with_factor, 10)):
        tracemalloc.start()
        LinearRegression().fit(table, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8 * n * vectors


def test_arrow_record_batch_is_a_frame(rng, columns):
    y, batch = rng.normal(size=60), pa.record_batch(columns)
    expected = LinearRegression().fit(pd.DataFrame(columns), y).predict(pd.DataFrame(columns))
    assert_allclose(LinearRegression().fit(batch, y).predict(batch.select([1, 0])), expected)


def test_arrow_integers_above_float_precision():
    nanoseconds = 1_700_000_000_000_000_001 + 10**12 * np.arange(6)
    table = pa.table({"t": [*nanoseconds.tolist(), None]})
    assert_allclose(LinearRegression(missing="drop").fit(table, np.arange(7)).coef_, 1e-12)


@pytest.mark.parametrize(
    "towns",
    [
        pa.array(["a", "b", None, "a"] * 3, pa.string_view()),
        pa.array(["a", "b", None, "a"] * 3).dictionary_encode(null_encoding="encode"),
        pa.DictionaryArray.from_arrays([0, 1, None, 2] * 3, ["a", "b", "a"]),
    ],
    ids=["view", "null entry", "repeated entry"],
)
def test_every_arrow_layout_of_text(towns):
    table = pa.table({"town": towns})
    model = LinearRegression(missing="drop", unknown="mean").fit(table, [1, 5, 99, 3] * 3)
    assert model.coef_names_.tolist() == ["town[b]"]
    assert_allclose(model.predict(table)[:4], [2, 5, np.nan, 2])
    assert_allclose(model.predict(pa.table({"town": ["new"]})), 3)


@pytest.mark.parametrize("dtype", ["Float64", "Int8", "boolean"])
def test_nullable_array_as_y(dtype):
    y = pd.array([0, 1, None, 1, 0], dtype)
    model = LinearRegression(missing="drop").fit(np.c_[[0, 2, 9, 2, 0]], y)
    assert_allclose(model.coef_, 0.5)


@pytest.mark.parametrize("blank", [None, np.nan])
def test_row_of_missing_values_predicts_nan_whatever_its_types(rng, frame, columns, blank):
    model = Ridge(missing="drop").fit(frame(columns), rng.normal(size=60))
    for row in ({"size": [blank], "town": ["a"]}, {"size": [1.0], "town": [blank]}):
        assert np.isnan(model.predict(frame(row))).all()


def test_unseen_level_in_a_dropped_row_is_no_error(frame):
    table = frame({"size": [None, 1.0, 2.0, 3.0, 5.0, 0.0], "town": list("zababq")})
    y = np.array([0, 1, 12, 3, 15, np.nan])
    model = LinearRegression(missing="drop").fit(table, y)
    assert_allclose(model.predict(table[:5]), [np.nan, 1, 12, 3, 15])
    assert_allclose(model.score(table, y), 1)
    assert model.partial_fit(table, y).n_dropped_ == 4
    with pytest.raises(ValueError, match="level 'q' at row 5"):
        model.predict(table)
    with pytest.raises(ValueError, match="level 'q' at row 5"):
        model.score(table, np.ones(6))


@pytest.mark.parametrize(
    "day", [datetime.date(2020, 1, 1), np.datetime64("2020-01-01"), pd.Period("2020-01-01")]
)
def test_object_dates_raise(day):
    with pytest.raises(ValueError, match="'day' holds dates"):
        Ridge().fit(pd.DataFrame({"day": pd.Series([None, day], dtype=object)}), [1, 2])


def test_numeric_text_is_detected_despite_placeholders(frame):
    with pytest.raises(ValueError, match="look like numbers"):
        Ridge().fit(frame({"size": ["0", "1", "NA", "", "?"]}), np.arange(5))


def test_identifiers_are_detected_despite_dropped_rows(frame):
    names, y = [f"id{i}" for i in range(60)], np.arange(60)
    with pytest.raises(ValueError, match="30 different values in 30 rows"):
        Ridge().fit(frame({"id": names}), y, y % 2)
    with pytest.raises(ValueError, match="30 different values in 30 rows"):
        Ridge(missing="drop").fit(frame({"id": names[:30] + [None] * 30}), y)


def test_permuted_penalty_factor_labels_raise(rng, columns):
    table, factors = pd.DataFrame(columns), pd.Series({"town": 1, "size": 0})
    y = 2 * table["size"]
    with pytest.raises(ValueError, match="another order"):
        Ridge(penalty_factor=factors).fit(table, y)
    assert_allclose(Ridge(penalty_factor=factors[table.columns]).fit(table, y).coef_[0], 2)


@pytest.mark.parametrize("model", [Ridge(), Lasso(0.1), RidgeCV([2.0])], ids=repr)
def test_penalized_summary_names_the_levels(rng, columns, model):
    model = clone(model).fit(pd.DataFrame(columns), rng.normal(size=(60, 2)))
    summary = model.summary()
    table = summary.to_frame().loc["y1"]
    assert table.index.tolist() == ["(intercept)", "size", "town[a]", "town[b]", "town[c]"]
    assert_array_equal(table["coef"], [model.intercept_[1], *model.coef_[1]])
    assert summary.facts.get("Chosen alpha") == (2 if isinstance(model, RidgeCV) else None)
    assert "town[c]" in str(summary)
    if isinstance(model, Lasso):
        assert_array_equal(model.sparse_coef_.toarray(), model.coef_)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
def test_pandas_frame_of_one_matrix_is_read_in_any_column_order(rng, dtype):
    X = (100 * rng.random((20_000, 12))).astype(dtype)
    y, table = rng.normal(size=len(X)), pd.DataFrame(X).add_prefix("x")
    model = LinearRegression().fit(table, y)
    expected = LinearRegression().fit(X, y).predict(X)
    for rearranged in (table, table.iloc[:, ::-1], table.assign(x3=X[:, 3], other=1.5)):
        assert_allclose(model.predict(rearranged), expected, atol=1e-12)
