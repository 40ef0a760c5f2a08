"""Fits on Dask collections equal fits in memory, and leave the rows on the workers."""

import os
import pickle
from unittest.mock import Mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from fastreg import (
    GLM,
    Lasso,
    LassoCV,
    LinearRegression,
    Loess,
    LogisticRegression,
    Moments,
    PolynomialRegression,
    Ridge,
    RidgeCV,
    SearchCV,
    SGDRegressor,
    SubsetSelector,
    cross_val_error,
)

MODELS = [
    LinearRegression(),
    Ridge(3.0, standardize=True),
    Lasso(0.05),
    PolynomialRegression(2),
    LassoCV(alphas=10),
    RidgeCV(alphas=[0.1, 10, 1000], cv=4),
]


@pytest.fixture(autouse=True)
def _use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def data(rng):
    X = rng.normal(size=(600, 3)) * [1, 10, 0.1] + [0, 50, 1]
    y = X @ [1, 0.2, 0] + rng.normal(size=600)
    weights = rng.uniform(0.5, 2, 600) * (rng.random(600) > 0.1)
    return X, y, weights


@pytest.fixture
def frame(rng):
    """Sorted by town, so that most levels are absent from the first partition."""
    frame = pd.DataFrame(
        {
            "area": rng.normal(size=300),
            "town": np.repeat(["York", "Bath", "Hull"], [150, 100, 50]),
            "grade": pd.Categorical(rng.choice(["low", "high"], 300), ["low", "unused", "high"]),
            "rooms": pd.array(rng.integers(1, 6, 300), "Int64"),
            "w": rng.uniform(0.5, 2, 300),
        }
    )
    return frame.assign(y=frame.area + (frame.town == "Bath") + rng.normal(size=300))


COLUMNS = ["area", "town", "grade", "rooms"]


def assert_same_fit(model, expected, rtol=1e-9):
    assert_allclose(model.coef_, expected.coef_, rtol=rtol, atol=1e-12)
    assert_allclose(model.intercept_, expected.intercept_, rtol=rtol)


def raise_on_compute(*args, **kwargs):
    raise AssertionError("computed")


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_array_fit_equals_fit_in_memory(model, weighted, data):
    X, y, weights = data
    weights = weights if weighted else None
    chunks = ((0, 1, 99, 0, *[50] * 10), (2, 1))
    fitted = clone(model).fit(da.from_array(X, chunks), da.from_array(y, 77), weights)
    expected = clone(model).fit(X, y, weights)
    assert_allclose(fitted.predict(X), expected.predict(X), rtol=1e-7)
    if hasattr(expected, "cv_"):  # the folds are the same too
        assert_allclose(fitted.cv_.fold_errors, expected.cv_.fold_errors, rtol=1e-7)


def test_subset_search_on_a_frame_has_the_folds_of_the_fit_in_memory(frame):
    lazy = dd.from_pandas(frame, npartitions=4)
    selector = SubsetSelector(criterion="cv", cv=5)
    fitted = clone(selector).fit(lazy[COLUMNS], lazy.y)
    expected = clone(selector).fit(frame[COLUMNS], frame.y)
    assert list(fitted.get_support()) == list(expected.get_support())
    assert_allclose(fitted.cv_.fold_errors, expected.cv_.fold_errors)


def test_poisson_regression_with_an_offset(data, rng):
    X, _, weights = data
    offset = rng.normal(size=600)
    y = rng.poisson(np.exp(0.3 * X[:, 0] + offset))
    lazy_X, lazy_offset = da.from_array(X, ((0, 250, 350), (3,))), da.from_array(offset, 100)
    model = GLM("poisson").fit(lazy_X, y, weights, offset=lazy_offset)
    expected = GLM("poisson").fit(X, y, weights, offset=offset)
    assert_same_fit(model, expected, rtol=1e-6)
    predicted = model.predict(lazy_X, offset=lazy_offset)
    assert_allclose(predicted.compute(), expected.predict(X, offset=offset), rtol=1e-6)


def test_a_model_fitted_in_memory_predicts_lazily(data):
    X, y, _ = data
    model = LogisticRegression().fit(X, np.where(y > 10, "high", "low"))
    lazy = da.from_array(X, (200, 3))
    assert list(model.predict(lazy).compute()) == list(model.predict(X))
    assert_allclose(model.predict_proba(lazy).compute(), model.predict_proba(X))


@pytest.mark.parametrize("y_is_filtered", [False, True])
def test_chunks_of_unknown_size(data, y_is_filtered):
    X, y, _ = data
    keep = X[:, 0] > 0
    mask = da.from_array(keep, 100)
    target = da.from_array(y, 100)[mask] if y_is_filtered else y[keep]
    model = Ridge().fit(da.from_array(X, (100, 3))[mask], target, sample_weight=2.0)
    assert_same_fit(model, Ridge(0.5).fit(X[keep], y[keep]))


def test_several_targets(data):
    X, y, _ = data
    Y = np.c_[y, y**2]
    lazy_X, lazy_Y = da.from_array(X, (100, 3)), da.from_array(Y, (250, 1))
    model = Ridge().fit(lazy_X, lazy_Y)
    assert_same_fit(model, Ridge().fit(X, Y))
    assert_allclose(model.predict(lazy_X).compute(), model.predict(X))
    assert model.score(lazy_X, lazy_Y) == pytest.approx(model.score(X, Y))


def test_collinear_timestamps_keep_accuracy(rng):
    time = 1.7e9 + 60.0 * np.arange(4000)
    X = np.c_[time, time + rng.integers(-3, 4, 4000)]
    y = 5 + 2 * X[:, 0] - X[:, 1]
    model = LinearRegression().fit(da.from_array(X, (50, 2)), y)
    assert_allclose(model.coef_, [2, -1], rtol=1e-9)


@pytest.mark.parametrize("variant", [LinearRegression, Ridge])
@pytest.mark.parametrize("y_as", ["column", "repartitioned", "numpy"])
def test_frame_fit_equals_fit_in_memory(frame, variant, y_as):
    lazy = dd.from_pandas(frame, npartitions=6)
    y = {"column": lazy.y, "repartitioned": lazy.y.repartition(npartitions=2), "numpy": frame.y}
    model = variant(unknown="mean").fit(lazy[COLUMNS], y[y_as], sample_weight=lazy.w)
    expected = variant(unknown="mean").fit(frame[COLUMNS], frame.y, frame.w)
    assert list(model.coef_names_) == list(expected.coef_names_)
    assert_same_fit(model, expected)
    unseen = frame.assign(town="Leeds")[COLUMNS[::-1]]
    predicted = model.predict(dd.from_pandas(unseen, npartitions=4))
    assert_allclose(predicted.compute(), expected.predict(unseen))


def test_parquet_files_with_missing_values_and_an_empty_partition(frame, tmp_path):
    frame.loc[[3, 200], "area"] = np.nan
    frame.loc[7, "town"] = None
    dd.from_pandas(frame, npartitions=5).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    lazy, frame = lazy[lazy.town.fillna("") != "Hull"], frame[frame.town != "Hull"]
    model = Ridge(missing="drop").fit(lazy[COLUMNS], lazy.y)
    expected = Ridge(missing="drop").fit(frame[COLUMNS], frame.y)
    assert model.n_dropped_ == 3
    assert_allclose(model.predict(lazy[COLUMNS]).compute(), expected.predict(frame[COLUMNS]))


def test_levels_of_dropped_rows_are_not_learned(frame):
    frame.loc[frame.town == "Bath", "y"] = np.nan
    frame.loc[:49, "town"] = None
    lazy = dd.from_pandas(frame, npartitions=6)
    model = LinearRegression(missing="drop").fit(lazy[["town"]], lazy.y)
    assert list(model.coef_names_) == ["town[York]"]
    assert_same_fit(model, LinearRegression(missing="drop").fit(frame[["town"]], frame.y))


@pytest.mark.parametrize("cov_type", ["classical", "HC3", "cluster"])
def test_inference_equals_that_in_memory(frame, cov_type):
    frame["firm"] = [f"firm {row % 17}" for row in range(300)]

    def fit(rows):
        clusters = rows.firm if cov_type == "cluster" else None
        model = LinearRegression(cov_type=cov_type)
        model.fit(rows[COLUMNS], rows.y, rows.w, clusters=clusters)
        return model.stderr_, model.predict_interval(rows[COLUMNS], level=0.9, sample_weight=rows.w)

    for actual, expected in zip(fit(dd.from_pandas(frame, npartitions=4)), fit(frame), strict=True):
        assert_allclose(actual, expected)


@pytest.mark.parametrize("variant", ["array", "frame"])
def test_rows_stay_paired_when_their_source_differs_each_time_it_is_computed(variant):
    def draw(_):
        return np.random.default_rng().normal(size=(50, 1))

    if variant == "array":
        X = da.zeros((200, 1), chunks=50).map_blocks(draw, dtype=float)
        y = 3 * X[:, 0]
    else:
        source = dd.from_map(lambda i: pd.DataFrame(draw(i), columns=["x"]), range(4))
        source = source.assign(y=3 * source.x)
        X, y = source[["x"]], source.y
    assert_allclose(LinearRegression().fit(X, y).coef_, [3])


def test_lazy_prediction_is_unaffected_by_refit(data):
    X, y, weights = data
    lazy = da.from_array(X, ((250, 0, 350), (3,)))
    model = Ridge().fit(X, y)
    with dask.config.set(scheduler=raise_on_compute):
        predicted = model.predict(lazy)
    expected = model.predict(X)
    assert model.score(lazy, y, weights) == pytest.approx(model.score(X, y, weights))
    model.fit(X, -y)
    assert predicted.shape == (600,)
    assert_allclose(predicted.compute(), expected)


def test_predict_validates_before_computing(data):
    X, y, _ = data
    with pytest.raises(NotFittedError):
        Ridge().predict(da.from_array(X))
    with pytest.raises(ValueError, match="X has 2 features"):
        Ridge().fit(X, y).predict(da.from_array(X[:, :2]))


def test_invalid_partition_raises_with_index_and_keeps_model(data):
    X, y, _ = data
    model = Ridge().fit(X, y)
    before = model.coef_.copy()
    X[205, 1] = np.nan
    with pytest.raises(ValueError, match=r"Partition 2 .*NaN .* row 5, column 1"):
        model.fit(da.from_array(X, (100, 3)), y)
    assert (model.coef_ == before).all()


def test_invalid_input_raises_with_cause(data, frame):
    X, y, _ = data
    lazy = da.from_array(X, (100, 3))
    with pytest.raises(ValueError, match="X has 600 rows, but y has 599"):
        Ridge().fit(lazy, y[1:])
    with pytest.raises(ValueError, match="no rows"):
        Ridge().fit(lazy, y, np.zeros(600))
    with pytest.raises(ValueError, match="two dimensions"):
        Ridge().fit(lazy[:, 0], y)
    with pytest.raises(ValueError, match="requires y"):
        Ridge().fit(lazy, None)
    people = dd.from_pandas(frame.assign(id=[f"p{i}" for i in range(300)]), npartitions=30)
    with pytest.raises(ValueError, match=r"'id' .* row identifiers"):
        Ridge().fit(people[["area", "id"]], people.y)


def test_unsupported_dask_input_raises_without_computing(data):
    X, y, _ = data
    with dask.config.set(scheduler=raise_on_compute):
        with pytest.raises(TypeError, match="y is a Dask collection"):
            Ridge().fit(X, da.from_array(y))
        with pytest.raises(TypeError, match="X is a Dask collection"):
            Ridge().partial_fit(da.from_array(X), y)
        for fit in (Loess().fit, SGDRegressor().fit, Moments.from_data):
            with pytest.raises(TypeError, match="is a Dask collection"):
                fit(da.from_array(X), da.from_array(y > 10))
        for method in (
            cross_val_error,
            lambda model, *rows: SearchCV(model, {"alpha": [1]}).fit(*rows),
        ):
            with pytest.raises(TypeError, match="is a Dask collection"):
                method(Ridge(), da.from_array(X), da.from_array(y))
        with pytest.raises(TypeError, match="cannot use groups"):
            LassoCV().fit(da.from_array(X), y, groups=np.arange(600) % 7)


def test_a_cluster_sends_no_rows_to_the_client(client):
    received = []

    def get_and_record_size(*args, **kwargs):
        result = client.get(*args, **kwargs)
        received.append(len(pickle.dumps(result)))
        return result

    X = da.random.default_rng(0).normal(size=(400_000, 10), chunks=(20_000, 10))
    y = X @ np.arange(10.0) + 7
    with dask.config.set(scheduler=get_and_record_size):
        model = LinearRegression().fit(X, y)
        assert abs(model.predict(X) - y).max().compute() < 1e-9
    assert_allclose(model.coef_, np.arange(10), atol=1e-10)
    assert 0 < sum(received) < 10_000


def test_cluster_pairs_merged_columns_and_arguments_in_memory(client, frame):
    frame["key"] = np.arange(300) % 12
    lazy = dd.from_pandas(frame, 4)
    joined = lazy.merge(dd.from_pandas(frame[["key"]][:12], 4), shuffle_method="p2p")
    expected = Ridge().fit(frame[COLUMNS], frame.y)
    with client.as_current(), dask.config.set(scheduler=client.get):
        assert_same_fit(Ridge().fit(joined[COLUMNS], joined.y), expected)
        assert_same_fit(Ridge().fit(lazy[COLUMNS], frame.y), expected)
        with pytest.raises(ValueError, match="X and y cannot be paired"):
            Ridge().fit(joined[COLUMNS], joined.y.values)
        persisted = client.persist(joined)
        assert_same_fit(Ridge().fit(persisted[COLUMNS], persisted.y.values), expected)


def test_fit_survives_worker_failure(client, data, tmp_path):
    X, y, _ = data
    exit_marker = tmp_path / "exit_marker"

    def exit_once(block, block_id=None):
        if block_id[0] == 13 and not exit_marker.exists():
            exit_marker.touch()
            os._exit(1)
        return block

    lazy = da.from_array(X, (25, 3)).map_blocks(exit_once, meta=X[:0])
    with dask.config.set(scheduler=client.get):
        model = Ridge().fit(lazy, y)
    assert exit_marker.exists()
    assert_same_fit(model, Ridge().fit(X, y))


@pytest.mark.parametrize("n_partitions", [None, 2])
def test_nullable_targets_and_text_clusters_with_other_partitions(rng, n_partitions):
    X = pd.DataFrame({"x": rng.normal(size=40)})
    y = pd.Series([None, True, False, True, True] * 8, dtype="boolean")
    clusters = pd.Series(list("abcd") * 10, dtype=object)
    model = LinearRegression(missing="drop", cov_type="cluster")
    expected = clone(model).fit(X, y, clusters=clusters)
    lazy_y = dd.from_pandas(y, npartitions=n_partitions) if n_partitions else y
    model.fit(dd.from_pandas(X, npartitions=3), lazy_y, clusters=clusters)
    assert_allclose([model.coef_, model.stderr_], [expected.coef_, expected.stderr_])


def test_cluster_labels_are_validated_after_merging_partitions(data):
    X, y, _ = data
    model, clusters = LinearRegression(cov_type="cluster"), np.repeat(["+", "-"], 300)
    expected = clone(model).fit(X, y, clusters=clusters)
    lazy = da.from_array(X, (300, 3))
    assert_allclose(model.fit(lazy, y, clusters=clusters).stderr_, expected.stderr_)
    with pytest.raises(ValueError, match="'-', which looks like a placeholder"):
        model.fit(lazy, y, clusters=np.repeat(["a", "-"], 300))
    with pytest.raises(ValueError, match="differ only in case"):
        model.fit(lazy, y, clusters=np.repeat(["a", "A"], 300))


@pytest.mark.parametrize(
    ("model", "weights", "expected_pass_count"),
    [(Ridge(), 2.0, 1), (RidgeCV(3, cv=3), None, 1), (RidgeCV(3, cv=3), 2.0, 2)],
)
def test_rows_are_counted_only_for_folds_of_unknown_size(data, model, weights, expected_pass_count):
    scheduler = Mock(side_effect=dask.get)
    with dask.config.set(scheduler=scheduler):
        model.fit(da.from_array(data[0], (200, 3)), data[1], weights)
    assert scheduler.call_count == expected_pass_count
