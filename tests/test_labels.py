"""Label columns are encoded exactly, in every container."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.dtypes import StringDType
from numpy.testing import assert_array_equal

from fastreg._io.labels import concatenate_labels, encode_labels, validate_labels


def create_chunked(values, dtype=None):
    array = pa.array(values, dtype)
    return pa.chunked_array([array[:2], array[:0], array[2:]])


def create_masked(values):
    return np.ma.array(
        [values[0] if x is None else x for x in values], mask=[x is None for x in values]
    )


def wrap_arrow(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


CONTAINERS = {
    "list": list,
    "list with NaN": lambda values: [np.nan if x is None else x for x in values],
    "object": lambda values: np.array([pd.NA if x is None else x for x in values], object),
    "masked": create_masked,
    "pandas nullable": lambda values: pd.Series(pd.array(values)),
    "pandas array": pd.array,
    "pandas index": lambda values: pd.Index(values, dtype=object),
    "pandas categorical": lambda values: pd.Series(pd.array(values)).astype("category"),
    "pandas arrow": lambda values: wrap_arrow(create_chunked(values)),
    "polars": pl.Series,
    "arrow": pa.array,
    "arrow chunked": create_chunked,
}
LEVELS = [
    ["a", "b"],
    [False, True],
    [-3, 2],
    [10**18, 10**18 + 1],
    [0.5, 1.0],
    [date(2020, 1, 1), date(2020, 1, 2)],
    [Decimal("1.10"), Decimal("1.25")],
]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("levels", LEVELS, ids=lambda levels: str(levels[0]))
def test_encode_labels_preserves_values_and_types(container, levels):
    first, second = levels
    labels = encode_labels(CONTAINERS[container]([second, None, first, second]), "y")
    assert_array_equal(labels.codes, np.array([1, -1, 0, 1], np.intp), strict=True)
    assert labels.missing.tolist() == [False, True, False, False]
    assert [(x, type(x)) for x in labels.levels.tolist()] == [(x, type(x)) for x in levels]
    assert labels.levels.dtype != object or not isinstance(first, int | float)


@pytest.mark.parametrize(
    "values",
    [
        np.array(["b", None, "a", "b"], StringDType(na_object=None)),
        np.array(["b", np.nan, "a", "b"], StringDType(na_object=np.nan)),
        np.array(["b", " ", "a", "b"]),
        ["b\0", "", "a", "b\0"],
        np.array([2, "NaT", 1, 2], "M8[ns]"),
        pl.Series([2, None, 1, 2]).cast(pl.Datetime("ns")),
        pa.array([2, None, 1, 2], pa.timestamp("ns")),
        pd.Series(pd.to_datetime([2, None, 1, 2], utc=True)),
        [2**64 + 1, None, 2**64, 2**64 + 1],
        [2**63 + 1, None, -1, 2**63 + 1],
        [2**53 + 1, np.nan, float(2**53), 2**53 + 1],
        ["a", None, 1, "a"],
        np.ma.array(np.array([255, 0, 0, 1], np.uint8).view(bool), mask=[0, 1, 0, 0]),
        np.array([1, np.nan, -0.0, 1], ">f4"),
        pl.Series([2**100 + 1, None, 2**100, 2**100 + 1], dtype=pl.Int128),
        pl.Series(["b", None, "a", "b"], dtype=pl.Categorical),
        pl.Series([2.0, np.nan, 1.0, 2.0]),
        create_chunked(["b", None, "a", "b"], pa.string_view()),
        wrap_arrow(create_chunked(["b", None, "a", "b"], pa.string_view())),
    ],
)
def test_encode_labels_special_dtypes(values):
    assert encode_labels(values, "y").codes.tolist() == [1, -1, 0, 1]


def create_dictionary(indices, entries, dtype=None):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.uint8()), pa.array(entries, dtype))


@pytest.mark.parametrize(
    "values",
    [
        pd.Categorical(["high", None, "low"], ["low", "mid", "high"]),
        pl.Series(["high", None, "low"], dtype=pl.Enum(["low", "mid", "high"])),
        create_dictionary([2, None, 0], ["low", "mid", "high"], pa.string_view()),
        wrap_arrow(create_dictionary([2, None, 0], ["low", "mid", "high"])),
        pa.chunked_array(
            [
                create_dictionary([2, 1], ["low", None, "high"]),
                create_dictionary([1], [None, "low"]),
            ]
        ),
    ],
)
def test_encode_labels_keeps_declared_order(values):
    labels = encode_labels(values, "y")
    assert (labels.codes.tolist(), labels.levels.tolist()) == ([1, -1, 0], ["low", "high"])


@pytest.mark.parametrize("container", ["list", "polars", "arrow"])
@pytest.mark.parametrize("row_count", [0, 3])
def test_encode_labels_without_levels(container, row_count):
    labels = encode_labels(CONTAINERS[container]([None] * row_count), "y")
    assert (labels.codes.tolist(), labels.levels.tolist()) == ([-1] * row_count, [])


def test_concatenate_labels_merges_different_dtypes_exactly():
    columns = [[2**60 + 1, 3], [None], np.array([2**60], np.uint64), [3.0, 0.5]]
    labels = concatenate_labels([encode_labels(x, "clusters") for x in columns], "clusters")
    assert labels.levels.tolist() == [0.5, 3, 2**60, 2**60 + 1]
    assert labels.codes.tolist() == [3, 1, -1, 2, 1, 0]


@pytest.mark.parametrize(("first", "second"), [("north", "North"), (1, "1")])
def test_validate_labels_rejects_two_spellings(first, second):
    parts = [encode_labels([x], "clusters") for x in (first, second)]
    with pytest.raises(ValueError, match="differ only in"):
        validate_labels(concatenate_labels(parts, "clusters"), "clusters")


@pytest.mark.parametrize(("rare", "code"), [("c", 2), (None, -1), (pd.NA, -1), ("a", 0)])
def test_encode_labels_finds_label_outside_sample(rare, code):
    values = np.array(["a", "b", "b"] * 500, object)
    values[1] = rare
    assert encode_labels(values, "y").codes.tolist() == [0, code, 1] + [0, 1, 1] * 499


@pytest.mark.parametrize("container", ["pandas", "arrow", "chunks"])
@pytest.mark.parametrize("prefix", ["", "é", "a prefix that is hashed "])
def test_encode_labels_of_long_text_column(rng, container, prefix):
    values = [f"{prefix}{i}" for i in rng.integers(0, 3_000, 70_000)]
    values[7], values[9] = None, ""
    array = pa.array(["sliced", *values])[1:]
    column = {
        "pandas": pd.Series(values, dtype="str"),
        "arrow": array,
        "chunks": pa.chunked_array([array[:11], array[:0], array[11:]]),
    }[container]
    labels = encode_labels(column, "clusters")
    assert labels.levels.tolist() == sorted(set(values) - {None, ""})
    assert np.append(labels.levels, None)[labels.codes].tolist() == [x or None for x in values]


def test_encode_labels_separates_text_with_equal_hashes(monkeypatch):
    monkeypatch.setattr("fastreg._io.arrow.compute_keys", lambda *args: args[2].fill(0) or True)
    assert encode_labels(pa.array(["b", "a"] * 10_000), "g").codes.tolist() == [1, 0] * 10_000


@pytest.mark.parametrize(("case", "invalid"), [("w", "na"), ("W", "NA"), ("w", "W1"), ("W", "W1.")])
def test_validate_labels_checks_many_levels_of_one_case(case, invalid):
    with pytest.raises(ValueError, match=f"'{invalid}'"):
        encode_labels([*(f"{case}{i}" for i in range(200)), invalid], "clusters")
