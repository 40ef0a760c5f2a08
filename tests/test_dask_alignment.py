"""Rows, columns and labels of Dask collections are paired as they are in memory."""

import itertools
import re

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from fastreg import GLM, LinearRegression, Ridge

COLUMNS = ["x", "z"]
UNPAIRED = r"cannot be paired.*persist\(\)"
KEYS = pd.DataFrame({"key": np.arange(12)})
SHUFFLES = {
    "merge": lambda frame: frame.merge(dd.from_pandas(KEYS, 3)),
    "broadcast": lambda frame: frame.merge(dd.from_pandas(KEYS, 2), broadcast=True),
    "shuffle": lambda frame: frame.shuffle("key"),
    "tasks": lambda frame: frame.shuffle("key", shuffle_method="tasks"),
    "sort_values": lambda frame: frame.sort_values("key"),
    "set_index": lambda frame: frame.set_index("key"),
}


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(rng.normal(size=(120, 2)), columns=COLUMNS)
    frame["y"] = 2 * frame.x + rng.normal(size=120)
    return frame.assign(key=np.arange(120) % 12, w=rng.uniform(1, 2, 120), firm=np.arange(120) % 7)


def assert_same_fit(model, expected):
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7, atol=1e-12)
    assert_allclose(model.stderr_, expected.stderr_, rtol=1e-6)


@pytest.mark.parametrize("shuffle", SHUFFLES.values(), ids=SHUFFLES)
def test_columns_of_shuffled_frame_equal_fit_in_memory(frame, shuffle):
    def fit(rows):
        model = LinearRegression(cov_type="cluster")
        return model.fit(rows[COLUMNS], 2 * rows.y, rows.w, clusters=rows.firm)

    shuffled = shuffle(dd.from_pandas(frame, 4))
    model = fit(shuffled)
    assert_same_fit(model, fit(frame))
    assert_allclose(
        model.score(shuffled[COLUMNS], shuffled.y), model.score(frame[COLUMNS], frame.y)
    )


@pytest.mark.parametrize("shuffle", SHUFFLES.values(), ids=SHUFFLES)
def test_separate_shuffles_raise_and_persisted_frame_fits(frame, shuffle):
    shuffled = shuffle(dd.from_pandas(frame, 4))
    expected = LinearRegression().fit(frame[COLUMNS].values, frame.y)

    def create_pairs(rows):
        targets = [rows.y.values, rows.y.repartition(npartitions=2), rows.y.compute().values]
        return [*itertools.product([rows[COLUMNS], rows[COLUMNS].values], targets)]

    for X, y in create_pairs(shuffled):
        for method in (LinearRegression().fit, expected.score):
            with pytest.raises(ValueError, match=f"X and y {UNPAIRED}"):
                method(X, y)
    with pytest.raises(ValueError, match=f"Predictions {UNPAIRED}"):
        expected.predict(shuffled[COLUMNS].values)
    persisted = shuffled.persist()
    for X, y in create_pairs(persisted):
        assert_same_fit(LinearRegression().fit(X, y), expected)
    X = persisted[COLUMNS].values
    assert_allclose(expected.predict(X).compute(), expected.predict(X.compute()))


def test_slices_of_one_shuffled_array_equal_fit_in_memory(frame):
    def fit(rows):
        values = rows[["x", "z", "y", "w"]].values
        return GLM("poisson").fit(values[:, :2], abs(values[:, 2]), offset=values[:, 3])

    assert_same_fit(fit(dd.from_pandas(frame, 4).shuffle("key")), fit(frame))


@pytest.mark.parametrize("name", ["sample_weight", "offset", "clusters"])
def test_argument_from_separate_shuffle_is_named(frame, name):
    shuffled = dd.from_pandas(frame, 4).shuffle("key")
    with pytest.raises(ValueError, match=f"X and {name} {UNPAIRED}"):
        GLM("gaussian").fit(shuffled[COLUMNS], shuffled.y, **{name: shuffled.w.values})


@pytest.mark.parametrize("method", ["disk", "tasks", "p2p"])
@pytest.mark.parametrize("operation", ["merge", "shuffle"])
def test_only_one_shuffled_frame_raises(frame, operation, method):
    lazy = dd.from_pandas(frame, 4)
    operand = dd.from_pandas(KEYS, 4) if operation == "merge" else "key"
    shuffled = getattr(lazy, operation)(operand, shuffle_method=method)
    with pytest.raises(ValueError, match=f"X and y {UNPAIRED}"):
        LinearRegression().fit(lazy[COLUMNS], shuffled.y)


@pytest.mark.parametrize("partition_count", [None, 3, 4])
def test_index_permuted_across_partitions_raises(frame, partition_count):
    unsorted = frame.sample(frac=1, random_state=0)
    X = dd.from_pandas(unsorted[COLUMNS], 4)  # sorts the rows
    y = dd.from_pandas(unsorted.y, partition_count, sort=False) if partition_count else unsorted.y
    with pytest.raises(ValueError, match="X and y have the same index labels in a different order"):
        LinearRegression().fit(X, y)
    unrelated = frame.y.set_axis(unsorted.index + 1)
    expected = LinearRegression().fit(frame[COLUMNS], frame.y)
    assert_same_fit(LinearRegression().fit(X, unrelated), expected)


def test_predict_with_permuted_offset_raises(frame):
    model = GLM("gaussian").fit(frame[COLUMNS], frame.y, offset=frame.w)
    with pytest.raises(ValueError, match="X and offset have the same index labels"):
        model.predict(dd.from_pandas(frame[COLUMNS], 4), offset=frame.w[::-1])


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.from_pandas, pa.table, lambda y: dd.from_pandas(y, 3)]
)
@pytest.mark.parametrize("is_array", [False, True])
def test_reordered_targets_are_matched_by_name(frame, convert, is_array):
    X = dd.from_pandas(frame[COLUMNS], 4)
    X = X.values if is_array else X
    model = Ridge().fit(X, convert(frame[["y", "w"]]))
    expected = model.score(frame[COLUMNS], frame[["y", "w"]].values)
    assert_allclose(model.score(X, convert(frame[["w", "y"]])), expected)
    assert_allclose(model.score(frame[COLUMNS], frame[["w", "y"]]), expected)


@pytest.mark.parametrize("chunks", [(120,), (0, 10, 0, 0, 85, 25, 0), (1,) * 120])
def test_arguments_are_repartitioned_like_x(frame, chunks):
    X = da.from_array(frame[COLUMNS].values, ((0, 10, 50, 0, 60, 0), (2,)))
    y = np.ma.masked_greater(frame.y.values, 3)
    model = LinearRegression(missing="drop")
    expected = clone(model).fit(frame[COLUMNS], y, frame.w)
    assert_same_fit(model.fit(X, da.from_array(y, (chunks,)), frame.w.tolist()), expected)


LARGE_LABELS = [None, *(10**18 + row % 20 for row in range(1, 120))]
TEXT_LABELS = [np.nan, *(f"firm {row % 20}" for row in range(1, 120))]


@pytest.mark.parametrize(
    "clusters",
    [
        LARGE_LABELS,
        TEXT_LABELS,
        pd.Series(LARGE_LABELS, dtype="Int64"),
        pd.array(LARGE_LABELS, dtype="UInt64"),
        pl.Series(LARGE_LABELS),
        pa.array(LARGE_LABELS),
        dd.from_pandas(pd.Series(LARGE_LABELS, dtype="Int64"), 3),
        dd.from_pandas(pd.Series(TEXT_LABELS), 7).astype("category"),
    ],
    ids=lambda clusters: type(clusters).__name__,
)
def test_cluster_labels_keep_identity_across_partitions_and_batches(frame, clusters):
    model = LinearRegression(cov_type="cluster", missing="drop")
    expected = clone(model).fit(frame[COLUMNS][1:], frame.y[1:], clusters=np.arange(1, 120) % 20)
    X = dd.from_pandas(frame[COLUMNS], 11)
    assert_same_fit(model.fit(X, frame.y, clusters=clusters), expected)
    assert_same_fit(model.fit(X.values, frame.y, clusters=clusters), expected)
    (labels,) = dask.compute(clusters, traverse=False)
    slices = [slice(start, start + 11) for start in range(0, 120, 11)]
    batches = [(frame[COLUMNS][rows], frame.y[rows], None, labels[rows]) for rows in slices]
    assert_same_fit(model.fit_batches(batches), expected)


def fit_by_source(model, source, frame, columns):
    """The fit or the error's message, without the number of a batch."""
    try:
        if source == "batches":
            parts = [frame[start : start + 30] for start in range(0, 120, 30)]
            return model.fit_batches([(part[columns], part.y) for part in parts])
        rows = dd.from_pandas(frame, 4) if source == "dask" else frame
        return model.fit(rows[columns], rows.y)
    except ValueError as error:
        return re.sub(r"^\w+ \d+ \(counting from 0\): ", "", str(error))


@pytest.mark.parametrize("source", ["dask", "batches"])
@pytest.mark.parametrize(
    "dtype",
    [
        "str",
        pd.ArrowDtype(pa.string_view()),
        pd.ArrowDtype(pa.dictionary(pa.uint8(), pa.string())),
        pd.CategoricalDtype(["south", "", "north", " "]),
    ],
    ids=str,
)
def test_text_levels_equal_those_in_memory(frame, source, dtype):
    text = ["south", "north", ""] * 30 + [" "] * 30
    frame["region"] = pd.Series(text, dtype=dtype)
    model = LinearRegression(missing="drop")
    expected = fit_by_source(clone(model), "memory", frame, ["x", "region"])
    with dask.config.set({"dataframe.convert-string": False}):
        fitted = fit_by_source(model, source, frame, ["x", "region"])
    assert list(fitted.coef_names_) == list(expected.coef_names_)
    assert fitted.n_dropped_ == 60
    assert_same_fit(fitted, expected)


@pytest.mark.parametrize("source", ["memory", "dask", "batches"])
@pytest.mark.parametrize(
    ("level", "message"), [("North", "differ only in case"), ("NA", "placeholder")]
)
def test_invalid_level_in_last_partition_raises(frame, source, level, message):
    frame["region"] = ["south", "north"] * 45 + [level] * 30
    assert message in fit_by_source(Ridge(missing="drop"), source, frame, ["x", "region"])


def test_cluster_spellings_in_different_partitions_raise(frame):
    X, clusters = dd.from_pandas(frame[COLUMNS], 4), np.repeat(["a", "b", "c", "A"], 30)
    with pytest.raises(ValueError, match="differ only in case"):
        LinearRegression(cov_type="cluster").fit(X, frame.y, clusters=clusters)


def test_text_column_with_only_missing_values_raises(frame):
    frame["region"] = pd.Series([None, ""] * 60, dtype="str")
    message = fit_by_source(Ridge(missing="drop"), "dask", frame, ["x", "region"])
    assert message == "Column 'region' has only missing values. Drop it."


@pytest.mark.parametrize("source", ["dask", "batches"])
@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_column_that_drops_most_rows_is_named(frame, source, cov_type):
    frame["region"] = ["south", "north"] * 60
    model, columns = LinearRegression(missing="drop", cov_type=cov_type), ["x", "z", "region"]
    frame.loc[20:, "z"] = np.nan
    with pytest.warns(UserWarning, match="100 of 120 rows: column 'z' is missing in 100") as caught:
        fit_by_source(model, source, frame, columns)
    assert len(caught) == 1
    frame["z"] = np.nan
    assert "column 'z' is missing in 120" in fit_by_source(model, source, frame, columns)


@pytest.mark.parametrize("column", ["x", "region"])
def test_series_is_one_column(frame, column):
    frame["region"] = ["south", "north"] * 60
    expected = fit_by_source(LinearRegression(), "memory", frame, [column])
    model = fit_by_source(LinearRegression(), "dask", frame, column)
    assert_same_fit(model, expected)
    predicted = model.predict(dd.from_pandas(frame[column], 3))
    assert_allclose(predicted.compute(), expected.predict(frame[[column]]))
