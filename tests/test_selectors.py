"""Behavior common to the three selectors."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import FilterSelector, LassoSelector, LinearRegression, SubsetSelector, cross_val_error
from fastreg._io import column_selection
from tests.calls import record_calls

SELECTORS = [
    FilterSelector(3),
    SubsetSelector(),
    SubsetSelector("backward"),
    SubsetSelector("exhaustive", criterion="cv", rule="1se"),
    LassoSelector(),
]
TRUE_COLUMNS = [1, 4, 6]


@pytest.fixture(params=SELECTORS, ids=repr)
def selector(request):
    return clone(request.param)


@pytest.fixture
def sparse_signal(rng):
    X = rng.integers(-8, 9, size=(300, 8)).astype(float)
    return X, X[:, TRUE_COLUMNS] @ [3, -2, 1.5] + 5 + 3 * rng.normal(size=300)


@pytest.fixture
def frame(rng):
    n = 400
    town, color = rng.integers(6, size=n), rng.integers(3, size=n)
    X = pd.DataFrame(
        {
            "noise": rng.normal(size=n),
            "town": np.array(list("abcdef"))[town],
            "size": rng.normal(size=n),
            "color": np.array(["red", "green", "blue"])[color],
            "rooms": rng.integers(1, 6, size=n),
        }
    )
    effects = np.array([0, 3, -2, 0, 1, 4])[town]
    return X, (effects + 2 * X["size"] + X["rooms"]).to_numpy() + rng.normal(size=n)


@pytest.mark.filterwarnings("ignore:.* chose no column")
@parametrize_with_checks(
    [
        FilterSelector(2),
        SubsetSelector(),
        SubsetSelector("stepwise", criterion="cv", cv=2, missing="drop"),
        LassoSelector(cv=2, alphas=20),
    ],
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_selects_true_columns(selector, sparse_signal):
    X, y = sparse_signal
    selector = pickle.loads(pickle.dumps(selector.fit(X, y)))
    assert selector.get_support(indices=True).tolist() == TRUE_COLUMNS
    assert selector.ranking_[TRUE_COLUMNS].tolist() == [1, 2, 3]
    assert sorted(selector.ranking_) == list(range(1, 9))
    assert selector.get_feature_names_out().tolist() == ["x1", "x4", "x6"]
    assert_array_equal(selector.transform(X), X[:, TRUE_COLUMNS])
    assert_array_equal(selector.inverse_transform(X[:, TRUE_COLUMNS]), X * selector.support_)


@pytest.mark.parametrize("large", range(8))
def test_selection_is_invariant_to_units_and_origins(selector, sparse_signal, large):
    X, y = sparse_signal
    expected = clone(selector).fit(X, y)
    moved = X * 1e-7
    moved[:, large] = 1.7e9 + 60 * X[:, large]
    selector.fit(moved, 1e12 + 1e5 * y)
    assert_array_equal(selector.support_, expected.support_)
    assert_array_equal(selector.ranking_, expected.ranking_)


STORAGE_CONVERTERS = {
    "float32": lambda X: (X + 1e4).astype(np.float32),
    "integer": lambda X: X.astype(np.int8),
    "big-endian": lambda X: X.astype(">f8"),
    "fortran": np.asfortranarray,
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda X: np.broadcast_to(X, X.shape),
    "masked": np.ma.array,
    "list": np.ndarray.tolist,
    "csr": sparse.csr_array,
    "scaled csc": lambda X: sparse.csc_matrix(X * 10.0 ** np.arange(8)),
    "coo": sparse.coo_array,
    "unnamed frame": pd.DataFrame,
}


@pytest.mark.parametrize("kind", STORAGE_CONVERTERS)
def test_any_storage(selector, sparse_signal, kind):
    X, y = sparse_signal
    given = STORAGE_CONVERTERS[kind](X.copy())

    def values(matrix):
        return matrix.toarray() if sparse.issparse(matrix) else np.array(matrix)

    before = values(given)
    chosen = selector.fit_transform(given, y)
    assert_array_equal(values(given), before)
    assert_array_equal(values(chosen), before[:, TRUE_COLUMNS], strict=True)
    assert sparse.issparse(chosen) == sparse.issparse(given)
    assert_array_equal(selector.ranking_, clone(selector).fit(X, y).ranking_)


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("storage", ["csr", "coo", "csc"])
def test_transform_runs_csr_kernel_unless_csc(monkeypatch, sparse_signal, storage, index_dtype):
    X, y = sparse_signal
    selector = FilterSelector(3).fit(X, y)
    X = X * (np.abs(X) > 1)
    matrix = sparse.csr_array(X)
    matrix.indices, matrix.indptr = sparse.safely_cast_index_arrays(matrix, index_dtype)
    calls = record_calls(monkeypatch, column_selection, "filter_csr_entries")
    selected = selector.transform(matrix.asformat(storage))
    assert len(calls) == (storage != "csc")
    assert_array_equal(selected.toarray(), X[:, TRUE_COLUMNS])


def test_zero_weights_and_missing_values_drop_rows(selector, sparse_signal):
    X, y = sparse_signal
    expected = clone(selector).fit(X[20:], y[20:])
    X[:20, 0], y[:20] = 1e3, 1e6
    weighted = clone(selector).fit(X, y, np.arange(300) >= 20)
    X[:10, 2], y[10:20] = np.nan, np.nan
    selector.set_params(missing="drop").fit(X, y)
    assert selector.n_dropped_ == 20
    assert len(selector.transform(X)) == 300
    name = "pvalues_" if isinstance(selector, FilterSelector) else "coef_"
    for model in (weighted, selector):
        assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-8)


@pytest.mark.parametrize("n_rows", [300, 8])
def test_non_finite_error_names_position_and_leaves_model_unchanged(sparse_signal, n_rows):
    X, y = sparse_signal
    bad = X[:n_rows].copy()
    bad[5, 2] = np.nan
    for selector in FilterSelector(3), SubsetSelector(), SubsetSelector(criterion="cv", cv=3):
        selector.fit(X, y)
        with pytest.raises(ValueError, match=r"X contains NaN.* row 5, column 2"):
            selector.fit(bad, y[:n_rows])
        with pytest.raises(ValueError, match=r"X contains NaN.* row 5, column 2"):
            selector.transform(bad)
        with pytest.raises(ValueError, match="y contains infinity at row 3"):
            selector.fit(X[:n_rows], np.where(np.arange(n_rows) == 3, np.inf, 1))
        assert selector.support_[TRUE_COLUMNS].all()


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_keep_their_columns_and_are_matched_by_name(selector, frame, library):
    X, y = frame
    given = library(X.to_dict("list"))
    selector.fit(given, y)
    assert selector.get_feature_names_out().tolist() == ["town", "size", "rooms"]
    later = X[X.columns[::-1]].assign(town="elsewhere", extra=1.0)
    chosen = selector.transform(library(later.to_dict("list")))
    assert type(chosen) is type(given)
    assert pa.table(chosen).column_names == ["town", "size", "rooms"]
    assert_array_equal(chosen["size"], X["size"])
    assert set(pa.table(chosen)["town"].to_pylist()) == {"elsewhere"}


def test_pipeline_on_a_frame(selector, frame):
    X, y = frame
    pipeline = make_pipeline(selector, LinearRegression())
    expected = LinearRegression().fit(X[["town", "size", "rooms"]], y)
    assert_allclose(pipeline.fit(X, y).predict(X), expected.predict(X))
    with pytest.raises(ValueError, match=r"lacks columns.*'size'"):
        selector.transform(X.drop(columns="size"))


def test_grid_search(sparse_signal):
    pipeline = make_pipeline(FilterSelector(), LinearRegression())
    search = GridSearchCV(pipeline, {"filterselector__k": [1, 2, 3]}, cv=3).fit(*sparse_signal)
    assert search.best_params_ == {"filterselector__k": 3}


def test_one_column_and_constant_y(selector, sparse_signal):
    X, y = sparse_signal
    assert selector.fit(X[:, [1]], y).transform(X[:1, [1]]).shape == (1, 1)
    selector.fit(X, np.full(300, 0.1))
    if isinstance(selector, FilterSelector):
        assert (selector.pvalues_ == 1).all()
        return
    assert_allclose(selector.predict(X), 0.1)
    with pytest.warns(UserWarning, match="chose no column"):
        assert selector.transform(X).shape == (300, 0)


@pytest.fixture
def noise(rng):
    return rng.normal(size=(100, 1000)), rng.normal(size=100)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(FilterSelector(10), LinearRegression()),
        make_pipeline(SubsetSelector(n_features=10), LinearRegression()),
        SubsetSelector(n_features=10),
        SubsetSelector(),
        LassoSelector(cv=3, alphas=10, eps=0.3),
    ],
)
def test_cv_error_on_noise_is_not_optimistic(model, noise):
    X, y = noise
    assert cross_val_error(model, X, y, cv=5).mean[0] > 0.95 * y.var()


def test_selection_before_cv_is_optimistic_on_noise(noise):
    X, y = noise
    leaked = SubsetSelector(n_features=10).fit_transform(X, y)
    assert cross_val_error(LinearRegression(), leaked, y).mean[0] < 0.5 * y.var()
    honest = SubsetSelector(criterion="cv", rule="1se").fit(X, y)
    assert honest.cv_.mean.min() > 0.95 * y.var()
    assert honest.n_features_ == 0


@pytest.mark.parametrize("selector", [FilterSelector(1), SubsetSelector()], ids=repr)
@pytest.mark.parametrize("labels", [[0, 1, 2], [2019, 2020, 2021]])
def test_columns_labeled_by_numbers_are_matched_by_label(rng, selector, labels):
    frame = pd.DataFrame(rng.normal(size=(100, 3)), columns=labels)
    selector = clone(selector).fit(frame, 2 * frame[labels[0]])
    for order in (labels, labels[::-1]):
        pd.testing.assert_frame_equal(selector.transform(frame[order]), frame[labels[:1]])


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("dtype", [np.float32, np.int16, bool])
@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("n_entries", [0, 1, 300])
def test_csr_with_empty_rows_and_repeated_entries(
    rng, sparse_signal, kind, dtype, index, n_entries
):
    model = FilterSelector(3).fit(*sparse_signal)
    p = model.n_features_in_
    indptr = np.sort(np.r_[0, rng.integers(n_entries + 1, size=99), n_entries])
    values, indices = rng.integers(1, 9, n_entries).astype(dtype), rng.integers(p, size=n_entries)
    X = kind((values, indices, indptr), shape=(100, p))
    X.indices, X.indptr = X.indices.astype(index), X.indptr.astype(index)
    chosen = model.transform(X)
    assert type(chosen) is kind
    assert_array_equal(chosen.toarray(), X.toarray()[:, model.get_support()], strict=True)
    assert_array_equal(X.indices, indices)
