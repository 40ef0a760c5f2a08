"""Input that would give a wrong fit is either read correctly or rejected with its cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import check_cv
from sklearn.pipeline import make_pipeline

from fastreg import (
    GLM,
    FilterSelector,
    LinearRegression,
    Loess,
    PolynomialBasis,
    Ridge,
    RidgeCV,
    cross_val_error,
)


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def create_frame(request):
    return request.param


@pytest.fixture
def X(rng):
    return pd.DataFrame(rng.normal(size=(60, 2)), columns=["a", "b"])


@pytest.fixture
def y(rng, X):
    return X @ [1, 2] + rng.normal(size=60)


INDEXES = {
    "range": pd.RangeIndex(60),
    "text": pd.Index([f"r{i}" for i in range(60)]),
    "duplicates": pd.Index(np.arange(60) // 2),
    "multi": pd.MultiIndex.from_product([range(6), list("abcdefghij")]),
    "dates": pd.date_range("2020-01-01", periods=60),
}


@pytest.mark.parametrize("index", INDEXES)
def test_permuted_index_raises_with_both_remedies(X, y, index):
    X, y = X.set_axis(INDEXES[index]), y.set_axis(INDEXES[index])
    remedy = "from one frame" if index == "duplicates" else r"y\.loc\[X\.index\]"
    with pytest.raises(ValueError, match=rf"{remedy}.*y\.to_numpy\(\)"):
        LinearRegression().fit(X.sort_values("a"), y)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("y", lambda X, y, v: Ridge().fit(X, y).score(X, v)),
        ("y", lambda X, y, v: Ridge().partial_fit(X, v)),
        ("y", lambda X, y, v: Ridge().fit_batches([(X, v)])),
        ("y", lambda X, y, v: Loess().fit(X["a"], v)),
        ("sample_weight", lambda X, y, v: Ridge().fit(X.to_numpy(), y, v)),
        ("offset", lambda X, y, v: GLM("gaussian").fit(X, y, offset=v)),
        ("clusters", lambda X, y, v: LinearRegression(cov_type="cluster").fit(X, y, clusters=v)),
        ("groups", lambda X, y, v: RidgeCV(cv=3).fit(X, y, groups=v)),
    ],
)
def test_permuted_index_raises_for_every_argument(X, y, name, call):
    with pytest.raises(ValueError, match=f"and {name} have the same index labels"):
        call(X, y, pd.Series(1 + np.arange(60) % 5)[::-1])


@pytest.mark.parametrize(
    "index", [range(100, 160), range(60, 0, -1), INDEXES["text"], pd.array(range(60), "Int64")]
)
def test_unrelated_or_equal_index_pairs_by_position(X, y, index):
    assert_array_equal(Ridge().fit(X, y.set_axis(index)).coef_, Ridge().fit(X, y).coef_)


def test_integer_labels_are_matched_only_after_fit_on_frame(rng):
    X = rng.normal(size=(20, 3))
    y = X @ [1, 2, 3]
    by_position = LinearRegression().fit(X, y).predict(pd.DataFrame(X, columns=[2, 0, 1]))
    by_label = LinearRegression().fit(pd.DataFrame(X), y).predict(pd.DataFrame(X)[[2, 0, 1]])
    assert_allclose([by_position, by_label], [y, y])


@pytest.mark.parametrize("create_column", [lambda x: pd.array(x, "Int64"), pl.Series, pa.array])
def test_large_nullable_clusters_stay_distinct(X, y, create_column):
    clusters, model = np.arange(60) % 20, LinearRegression(cov_type="cluster", missing="drop")
    expected = model.fit(X[1:], y[1:], clusters=clusters[1:]).stderr_
    model.fit(X, y, clusters=create_column([None, *(10**18 + clusters[1:]).tolist()]))
    assert_allclose(model.stderr_, expected, rtol=1e-12)


def test_nan_among_text_clusters_is_missing(X, y):
    with pytest.raises(ValueError, match="clusters contains NaN or a missing value at row 2"):
        LinearRegression(cov_type="cluster").fit(X, y, clusters=["a", "b", np.nan] * 20)


@pytest.mark.parametrize("row_count", [50, 12_000])
@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, pd.DataFrame, sparse.csr_array, sparse.coo_array]
)
def test_boolean_with_byte_255_is_one(rng, row_count, convert):
    flags = (255 * (rng.random((row_count, 4)) < 0.5)).astype(np.uint8).view(bool)
    X, y, weights = flags[:, :2], flags[:, 2], flags[:, 3]
    clean = (flags.view(np.uint8) // 255).astype(float)
    for model in (LinearRegression(), RidgeCV([1.0], cv=3)):
        expected = model.fit(clean[:, :2], clean[:, 2]).coef_
        assert_allclose(model.fit(convert(X), y).coef_, expected, rtol=1e-9)
    expected = Ridge().fit(clean[:, :2], clean[:, 2], clean[:, 3]).coef_
    assert_allclose(Ridge().fit(convert(X), y, weights).coef_, expected, rtol=1e-9)


SPELLINGS = [
    ("north", "north.", "'north' and 'north.'"),
    ("north", "north\0", r"'north' and 'north\\x00'"),
    ("north", "North", "'North' and 'north'"),
    ("north", " north", "' north' and 'north'"),
    ("a b", "a\u00a0b", r"'a b' and 'a\\xa0b'"),
    ("caf\u00e9", "cafe\u0301", r"'cafe\\u0301' and 'caf\\xe9'"),
]


@pytest.mark.parametrize(("first", "second", "shown"), SPELLINGS)
def test_two_spellings_of_a_level_raise(create_frame, X, y, first, second, shown):
    levels = [first, second, "west"] * 20
    with pytest.raises(ValueError, match=f"'side' has the levels {shown}.*categorical dtype"):
        Ridge(missing="drop").fit(create_frame({"side": levels}), y)
    with pytest.raises(ValueError, match=f"clusters has the levels {shown}"):
        LinearRegression(cov_type="cluster").fit(X, y, clusters=levels)
    assert Ridge().fit(pd.DataFrame({"side": pd.Categorical(levels)}), y).coef_.size == 3


@pytest.mark.parametrize(
    ("level", "message"), [("North", "'north' and 'North'"), ("NA", "'NA'.*placeholder")]
)
def test_invalid_level_after_fit_raises(create_frame, y, level, message):
    model = Ridge(unknown="mean").fit(create_frame({"side": ["north", "west"] * 30}), y)
    new = create_frame({"side": ["east", level]})
    with pytest.raises(ValueError, match=message):
        model.predict(new)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(new[1:], [1.0])


def test_blank_text_is_missing(create_frame):
    frame, y = create_frame({"side": ["a", "", "b", " \u200b", "a", "b"]}), [1, 99, 5, 99, 3, 7]
    with pytest.raises(ValueError, match="missing value at row 1, column 'side'"):
        LinearRegression().fit(frame, y)
    model = LinearRegression(missing="drop").fit(frame, y)
    assert_allclose(model.predict(frame), [2, np.nan, 6, np.nan, 2, 6])


@pytest.mark.parametrize(
    "text", ["NA", "N/A", "null", "nan", "?", "-", "#REF!", "na", "N/a", "#n/a", "—"]
)
def test_placeholder_raises_with_remedy(text):
    frame = pl.read_csv(io.StringIO(f"side,y\na,1\nb,2\n{text},3\n"))
    with pytest.raises(ValueError, match=r"'side'.*placeholder.*null_values="):
        Ridge(missing="drop").fit(frame.drop("y"), frame["y"])
    declared = frame.select(pl.col("side").cast(pl.Categorical))
    assert Ridge().fit(declared, frame["y"]).coef_.size == 3


@pytest.mark.parametrize(
    ("kind", "levels"),
    [
        ("numbers", ["12 kg", "500 g"]),
        ("numbers", ["12kg", "1.5kg"]),
        ("numbers", ["2 crates", "5 crates"]),
        ("numbers", ["80 m²", "95 m²"]),
        ("numbers", ["$1.2M", "$300K"]),
        ("numbers", ["USD 12", "12,50 €"]),
        ("numbers", ["\u22123", "1\u202f200"]),
        ("numbers", ["(1,200)", "12 %"]),
        ("numbers", ["12pcs", "13pcs"]),
        ("numbers", ["12V", "5.5V"]),
        ("numbers", ["10s", "15s"]),
        ("numbers", ["1h 30m", "2h 10m"]),
        ("numbers", ["5'11\"", "6'1\""]),
        ("numbers", ["<0.5", "1.2"]),
        ("dates", ["10:30 UTC", "11:30+01:00"]),
        ("dates", ["2009-10", "2009-11"]),
        ("dates", ["02-Jan-2020", "03FEB2021"]),
        ("dates", ["Jan 2, 2020", "Thursday, January 2nd, 2020"]),
        ("dates", ["2 January 2020 10:30", "2. März 2020"]),
        ("dates", ["1/2/20", "2020-01-02T10:30:00Z"]),
        ("dates", ["Jan-20", "2020-02"]),
        ("dates", ["10:30", "1:05:09 PM"]),
    ],
)
def test_numbers_and_dates_in_text_raise(kind, levels):
    with pytest.raises(ValueError, match=f"look like {kind}"):
        Ridge().fit(pd.DataFrame({"x": levels}), [1, 2])


@pytest.mark.parametrize(
    "levels",
    [
        ["1st", "2nd", "3rd"],
        [f"{n}th" for n in range(4, 16)],
        ["A1", "B2"],
        ["1A", "1B", "2A", "2B"],
        ["18-24", "25-34", "65+"],
        ["18-24 years", "25-34 years"],
        ["<18", "18-64", ">65"],
        ["<50K", ">50K"],
        ["2009-10", "2010-11", "2011-12"],
        ["09:00-12:00", "12:00-15:00"],
        ["20s", "30s"],
        ["Q1", "Q2"],
        ["2020 Q1", "2021 Q1"],
        ["Jan", "February", "May"],
        ["3G", "4G", "5G"],
        ["2WD", "4WD"],
        ["1980s", "1990s"],
        ["1 Poor", "2 Fair", "3 Good"],
        ["Market 1", "Market 2"],
        ["2 Marines", "3 Junior"],
        ["none", "Na", "low"],
        ["+", "-"],
    ],
    ids=lambda levels: levels[0],
)
def test_ordinary_categories_are_accepted(levels):
    model = Ridge().fit(pd.DataFrame({"x": levels}), np.arange(len(levels)))
    assert model.coef_names_.tolist() == [f"x[{level}]" for level in sorted(levels)]


@pytest.mark.parametrize("index_type", [pa.int32(), pa.uint8(), pa.uint32()], ids=str)
@pytest.mark.parametrize("value_type", [pa.string(), pa.string_view()], ids=str)
@pytest.mark.parametrize("in_pandas", [False, True])
def test_arrow_dictionary_keeps_declared_order(index_type, value_type, in_pandas):
    entries = pa.array(["low", None, "high"], value_type)
    chunk = pa.DictionaryArray.from_arrays(pa.array([2, 0, 1], index_type), entries)
    column = pa.chunked_array([chunk, chunk])
    X = (
        pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(column)})
        if in_pandas
        else pa.table({"x": column})
    )
    model = LinearRegression(missing="drop").fit(X, [5, 1, 99, 7, 3, 99])
    assert model.coef_names_.tolist() == ["x[high]"]
    assert_allclose(model.predict(X), [6, 2, np.nan] * 2)


def test_arrow_string_view_in_pandas_is_text():
    column = pd.arrays.ArrowExtensionArray(pa.array(["b", "a", None] * 2, pa.string_view()))
    X, y = pd.DataFrame({"x": column}), [5, 1, 99, 7, 3, 99]
    assert_allclose(LinearRegression(missing="drop").fit(X, y).coef_, [4])
    assert_allclose(LinearRegression(missing="drop").fit_batches([(X, y)]).coef_, [4])


def test_levels_of_another_type_raise_despite_unknown_mean(create_frame):
    model = LinearRegression(unknown="mean")
    model.fit(pd.DataFrame({"shop": pd.Categorical([1, 2, 1, 2])}), [1, 5, 3, 7])
    with pytest.raises(ValueError, match=r"'1' at row 0, of type str.*have type int"):
        model.predict(create_frame({"shop": ["1", "2"]}))
    assert_allclose(model.predict(create_frame({"shop": [1.0, 2.0, 3.0]})), [2, 6, 4])


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_set_output_converts_any_frame(create_frame, X, y, output):
    frame = create_frame({"a": X["a"].to_numpy(), "side": ["n", "s"] * 30})
    selected = FilterSelector(k=2).set_output(transform=output).fit_transform(frame, y)
    expanded = PolynomialBasis(2).set_output(transform=output).fit_transform(frame)
    assert type(selected) is type(expanded) is {"pandas": pd, "polars": pl}[output].DataFrame
    assert selected["side"].to_list() == ["n", "s"] * 30
    assert_array_equal(selected["a"].to_numpy(), X["a"], strict=True)
    assert_allclose(expanded["a^2"], X["a"] ** 2)


@pytest.mark.parametrize(
    "create_column", [list, np.array, lambda x: np.array(x, object), pd.Series, pl.Series, pa.array]
)
@pytest.mark.parametrize("name", ["y", "sample_weight"])
def test_text_among_numbers_names_cell_and_row(name, create_column):
    arguments = {"y": [1, 2, 3], name: create_column(["1", "2.5", "oops"])}
    with pytest.raises(ValueError, match=f"{name} .*'oops' at row 2"):
        Ridge().fit(np.eye(3), **arguments)


def test_text_among_features_names_cell_and_row(create_frame):
    with pytest.raises(ValueError, match="'oops' at row 1, column 0"):
        Ridge().fit(np.array([[1, 2], ["oops", 3]], object), [1, 2])
    with pytest.raises(ValueError, match=r"Column 'x'.*'oops' at row 1"):
        Ridge().fit(pd.DataFrame({"x": [1.5, "oops"]}), [1, 2])
    with pytest.raises(ValueError, match=r"Column 'x'.*'oops' at row 2"):
        Ridge().fit(create_frame({"x": ["1", "2.5", "oops"]}), [1, 2, 3])


def test_blank_and_null_objects_are_missing():
    X = np.array([[0], [""], [1], [pd.NA], [2]], object)
    assert_allclose(LinearRegression(missing="drop").fit(X, [0, 9, 2, 9, 4]).coef_, 2)


def test_column_that_discards_most_rows_is_named(X, y):
    X.loc[:39, "b"] = np.nan
    with pytest.warns(UserWarning, match="discarded 40 of 60 rows: column 'b' is missing in 40"):
        Ridge(missing="drop").fit(X, y)
    with pytest.raises(ValueError, match="column 'b' is missing in 40, y is missing in 20"):
        Ridge(missing="drop").fit(X, y.where(y.index < 40))


@pytest.mark.parametrize("create_series", [pd.Series, pl.Series, pa.array, pd.array])
def test_series_is_one_column(create_series):
    x = create_series([0.0, 1.0, 2.0])
    model = LinearRegression().fit(x, [1, 3, 5])
    assert not hasattr(model, "feature_names_in_")
    assert_allclose([model.predict(x), model.predict([[0], [1], [2]])], [[1, 3, 5]] * 2)
    named = LinearRegression().fit(pd.Series([0, 1, 2], name="size"), [1, 3, 5])
    assert named.coef_names_.tolist() == ["size"]
    assert_allclose(named.predict(x), [1, 3, 5])
    text = create_series(["a", "b", "a"])
    assert_allclose(LinearRegression().fit(text, [1, 5, 3]).predict(text), [2, 5, 2])


def test_row_as_series_raises(X, y):
    with pytest.raises(ValueError, match="X is a series, which is one column"):
        Ridge().fit(X, y).predict(X.iloc[0])


def test_batch_with_only_blank_levels_is_dropped():
    blank = pd.DataFrame({"side": pd.Categorical(["", None])})
    frame, model = pd.DataFrame({"side": ["a", "b"] * 2}), LinearRegression(missing="drop")
    model.fit_batches([(blank, [99, 99]), (frame, [1, 5, 3, 7])])
    assert model.n_dropped_ == 2
    assert_allclose(model.predict(frame), [2, 6, 2, 6])


def test_csv_without_rows_raises():
    frame = pl.read_csv(io.StringIO("side,y\n"))
    with pytest.raises(ValueError, match="0 sample"):
        Ridge().fit(frame.drop("y"), frame["y"])


@pytest.mark.parametrize("index", ["text", "dates", "multi", "duplicates"])
def test_unrelated_indexes_are_not_hashed(monkeypatch, X, y, index):
    expected, index = Ridge().fit(X, y).coef_, INDEXES[index]
    monkeypatch.delattr(pd.Index, "append")
    assert_array_equal(Ridge().fit(X.set_axis(index), y).coef_, expected)
    assert_array_equal(Ridge().fit(X, y.set_axis(index)).coef_, expected)
    assert Ridge().fit(X[1:].set_axis(index[1:]), y[1:].set_axis(index[:-1])).coef_.size == 2


@pytest.mark.parametrize("dtype", ["Int64", float, object, "category", "int32"])
def test_permuted_index_of_another_dtype_raises(X, y, dtype):
    with pytest.raises(ValueError, match="same index labels"):
        Ridge().fit(X, y.set_axis(y.index[::-1].astype(dtype)))


def test_object_numbers_after_many_nulls_are_numbers():
    x = pd.Series([None] * 110 + list(range(120)), dtype=object)
    y = np.arange(230) * 2.0
    assert_allclose(LinearRegression(missing="drop").fit(x.to_frame("x"), y).coef_, [2])
    assert_allclose(LinearRegression(missing="drop").fit(y[:, None], x).coef_, [0.5])


@pytest.mark.parametrize("in_pandas", [False, True])
@pytest.mark.parametrize("kind", ["string_view", "dictionary"])
def test_refitted_folds_accept_arrow_columns(X, y, kind, in_pandas):
    chunks = [["a", None, "b"] * 10, ["b", "a", None] * 10]
    column = pa.chunked_array(chunks, pa.string_view())
    if kind == "dictionary":
        column = pa.chunked_array([pa.array(x).dictionary_encode("encode") for x in chunks])
    frame = pa.table({"a": X["a"], "g": column})
    if in_pandas:
        frame = X[["a"]].assign(g=pd.arrays.ArrowExtensionArray(column))
    model = make_pipeline(Ridge(missing="drop"))
    expected = cross_val_error(model, X[["a"]].assign(g=chunks[0] + chunks[1]), y, cv=3)
    assert_allclose(cross_val_error(model, frame, y, cv=3).mean, expected.mean)
    selected = FilterSelector(k=2, missing="drop").set_output(transform="pandas").fit(frame, y)
    labels = pa.chunked_array(pa.array(selected.transform(frame)["g"]))
    assert labels.to_pylist() == chunks[0] + chunks[1]


@pytest.mark.parametrize("create_cv", [list, iter, check_cv])
@pytest.mark.parametrize("model", [Ridge(), make_pipeline(Ridge())], ids=["ridge", "pipeline"])
def test_permuted_mask_in_cv_raises(X, y, model, create_cv):
    mask, X = X["a"] > 0.5, X.sort_values("b")
    y = y[X.index].to_numpy()
    with pytest.raises(ValueError, match=r"X and mask have the same.*mask\.loc\[X\.index\]"):
        cross_val_error(model, X, y, cv=create_cv([(~mask, mask)]))
    mask = mask.loc[X.index]
    expected = np.mean((Ridge().fit(X[~mask], y[~mask]).predict(X[mask]) - y[mask]) ** 2)
    assert_allclose(cross_val_error(model, X, y, cv=create_cv([(~mask, mask)])).mean, expected)


def test_cluster_labels_are_validated_after_batches_merge(X, y):
    clusters, model = np.repeat(["-", "+"], [40, 20]), LinearRegression(cov_type="cluster")
    batches = [
        (X[rows], y[rows], None, clusters[rows])
        for rows in (slice(20), slice(20, 40), slice(40, 60))
    ]
    expected = model.fit(X, y, clusters=clusters).stderr_
    assert_allclose(model.fit_batches(batches).stderr_, expected)
