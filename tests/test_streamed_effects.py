"""One absorbed term in batches and Dask partitions, against the fit in memory."""

import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from fastreg import DependentColumnsWarning, LinearRegression


@pytest.fixture
def panel(rng):
    """Levels of 1 to 9 rows, in random order."""
    worker = rng.permutation(np.repeat(np.arange(60), 1 + np.arange(60) % 9))
    n = len(worker)
    x = rng.normal(size=n) + np.sin(worker)
    return pd.DataFrame(
        {
            "worker": worker,
            "name": [f"person {'abcdefgh'[i // 8]}{'abcdefgh'[i % 8]}" for i in worker],
            "state": worker // 5,
            "year": rng.integers(0, 4, n),
            "sector": rng.choice(["farm", "mine", "shop"], n),
            "x": x,
            "w": rng.integers(0, 4, n),
            "y": x + 3 * np.cos(worker) + rng.normal(size=n),
        }
    )


def split_rows(frame, size, *arguments):
    return [(frame[i : i + size], None, *arguments) for i in range(0, len(frame) + size, size)]


def assert_same_fit(model, expected, frame):
    assert list(model.coef_names_) == list(expected.coef_names_)
    for name in ("coef_", "stderr_", "pvalues_", "r2_", "within_r2_", "loglik_", "df_resid_"):
        assert_allclose(getattr(model, name), getattr(expected, name), 1e-9, 1e-300, err_msg=name)
    assert (model.n_singletons_, model.n_dropped_) == (expected.n_singletons_, expected.n_dropped_)
    assert model.summary().header["Fixed effects"] == expected.summary().header["Fixed effects"]
    for name, (levels, estimates) in expected.fixed_effects_.items():
        assert list(model.fixed_effects_[name].levels) == list(levels)
        assert_allclose(model.fixed_effects_[name].estimates, estimates, atol=1e-12)
    new = frame.assign(worker=frame["worker"] + 30)  # with unseen levels
    assert_allclose(*(x.set_params(unknown="mean").predict(new) for x in (model, expected)))


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("cov_type", "clusters"),
    [
        ("classical", None),
        ("HC1", None),
        ("HC3", None),
        ("cluster", "worker"),
        ("cluster", "state"),
        ("cluster", "year"),
        ("cluster", ["year", "state"]),
    ],
)
@pytest.mark.parametrize("order", ["year", "worker"])
def test_batches_equal_memory(panel, order, cov_type, clusters, weights):
    frame = panel.sort_values(order)
    model = LinearRegression(formula="y ~ x + sector | worker", cov_type=cov_type)
    expected = clone(model).fit(frame, sample_weight=weights, clusters=clusters)
    assert expected.n_singletons_
    assert_same_fit(model.fit_batches(split_rows(frame, 37, weights, clusters)), expected, frame)


@pytest.mark.parametrize(
    "formula", ["y ~ x | name", "y + w ~ x * sector | state:year", "y ~ 1 | worker"]
)
def test_dask_and_polars_equal_memory(panel, formula):
    model = LinearRegression(formula=formula, cov_type="cluster")
    expected = clone(model).fit(panel, clusters="state")
    assert_same_fit(model.fit(dd.from_pandas(panel, 11), clusters="state"), expected, panel)
    batches = split_rows(pl.from_pandas(panel), 100, None, "state")
    assert_same_fit(model.fit_batches(batches), expected, panel)


def test_clusters_nest_only_if_they_do_across_batches(panel):
    model = LinearRegression(formula="y ~ x | worker", cov_type="cluster")
    batches = [(part, None, None, "year") for _, part in panel.groupby("year")]
    assert_same_fit(model.fit_batches(batches), clone(model).fit(panel, clusters="year"), panel)


def test_single_row_batches_with_frequency_weights(panel):
    frame = panel[panel["worker"] < 12]
    model = LinearRegression(formula="y ~ x | worker", cov_type="HC1", weight_type="frequency")
    expected = clone(model).fit(frame.loc[frame.index.repeat(frame["w"])])
    assert_same_fit(model.fit_batches(split_rows(frame, 1, "w")), expected, frame)


def test_missing_values_are_dropped(panel):
    frame = panel.assign(worker=panel["worker"].mask(panel.index % 11 == 0))
    frame.loc[5:9, "x"] = np.nan
    model = LinearRegression(formula="y ~ x | worker", missing="drop", cov_type="HC1")
    assert_same_fit(model.fit_batches(split_rows(frame, 5)), clone(model).fit(frame), frame)


def test_generator_with_a_declared_level_that_never_occurs(panel):
    sector = pd.Categorical(panel["sector"], ["bank", "shop", "none", "farm", "mine"])
    frame, model = panel.assign(sector=sector), LinearRegression(formula="y ~ x + sector | worker")
    assert_same_fit(model.fit_batches(iter(split_rows(frame, 50))), clone(model).fit(frame), frame)


def test_explained_column_is_aliased_and_origin_is_irrelevant(panel):
    frame = panel.assign(t=1.7e9 + 1e5 * panel["worker"] + panel["year"])
    model = LinearRegression(formula="y ~ t + sqrt(worker) + x | worker", cov_type="HC1")
    with pytest.warns(DependentColumnsWarning, match="sqrt"):
        model.fit_batches(split_rows(frame, 7))
    expected = clone(model).set_params(formula="y ~ year + x | worker").fit(frame)
    assert list(model.aliased_) == [False, True, False]
    assert_allclose(model.tvalues_[[0, 2]], expected.tvalues_, rtol=1e-8)


class CountedBatches:
    """Batches that are generated on demand, over the same levels."""

    def __init__(self, batch_count):
        self.batch_count, self.pass_count = batch_count, 0

    def __iter__(self):
        self.pass_count += 1
        rng = np.random.default_rng(0)
        for _ in range(self.batch_count):
            frame = pd.DataFrame(rng.normal(size=(4000, 3)), columns=["y", "z", "d"])
            frame["d"] += frame["z"]
            yield frame.assign(worker=rng.integers(0, 2000, 4000)), None, None, "worker"


def test_two_passes_and_memory_independent_of_row_count():
    model, peaks = LinearRegression(formula="y ~ [d ~ z] | worker", cov_type="cluster"), []
    for batches in map(CountedBatches, (3, 5, 30)):
        tracemalloc.start()
        model.fit_batches(batches)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert batches.pass_count == 2
    assert peaks[2] < 1.5 * peaks[1]


def test_several_terms_raise_with_the_remedy(panel):
    model = LinearRegression(formula="y ~ x | worker + year")
    with pytest.raises(ValueError, match=r"can absorb one term.* \+ C\(year\)"):
        model.fit_batches([panel])
    remedy = LinearRegression(formula="y ~ x + C(year) | worker").fit_batches(split_rows(panel, 99))
    assert_allclose(remedy.tvalues_[0], model.fit(panel).tvalues_[0])


def test_invalid_levels_across_batches_raise(panel):
    model = LinearRegression(formula="y ~ x | name")
    with pytest.raises(ValueError, match="PERSON"):
        model.fit_batches([panel, panel.assign(name=panel["name"].str.upper())])
    with pytest.raises(ValueError, match="singleton"):
        model.fit_batches(split_rows(panel.drop_duplicates("name"), 9))
    with pytest.raises(ValueError, match="text in some batches and numbers in others"):
        model.fit_batches(
            [panel.assign(name=x) for x in (panel["year"], panel["year"].astype(str))]
        )


@pytest.mark.parametrize("column", ["worker", "name"])
def test_batches_keep_declared_order_of_levels(panel, rng, column):
    order = rng.permutation(panel[column].unique()).tolist()
    frame = panel.assign(level=pd.Categorical(panel[column], order))
    model = LinearRegression(formula="y ~ x | level", cov_type="cluster")
    expected = clone(model).fit(frame, clusters="level")
    model.fit_batches(split_rows(frame, 25, None, "level"))
    assert model.fixed_effects_["level"].levels.tolist() == order
    assert_same_fit(model, expected, frame)
