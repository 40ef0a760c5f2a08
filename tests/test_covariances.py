"""Multi-way clusters, Newey-West, Driscoll-Kraay and frequency weights."""

import json
import pickle
import re
from itertools import combinations
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import fastreg as fr
from fastreg._inference import autocorrelation, score_sums
from fastreg._io import chunks

FIXEST = json.loads((Path(__file__).parent / "r" / "covariances.json").read_text())
PANEL = pd.DataFrame(FIXEST["data"])
X_PANEL = PANEL[["a", "b"]]
CASES = {
    "two_way": ("cluster", None, {"clusters": ["firm", "year"]}),
    "three_way": ("cluster", None, {"clusters": ["firm", "year", "region"]}),
    "series": ("newey-west", 4, {"time": "day"}),
    "panel": ("newey-west", 3, {"time": "year", "groups": "firm"}),
    "panel_default": ("newey-west", None, {"time": "year", "groups": "firm"}),
    "periods": ("driscoll-kraay", 3, {"time": "year"}),
    "periods_default": ("driscoll-kraay", None, {"time": "year"}),
}


def create_model(family, cov_type, **parameters):
    if family == "least squares":
        return fr.LinearRegression(cov_type=cov_type, **parameters)
    return fr.GLM(family, cov_type=cov_type, tol=1e-11, **parameters)


def prepare_case(case, family="least squares", frame=PANEL):
    cov_type, max_lag, names = CASES[case]
    labels = {argument: frame[name] for argument, name in names.items()}
    return create_model(family, cov_type, max_lag=max_lag), labels


def compute_pairwise_covariance(X, y, pair_weights, unit_count):
    """The sandwich from an n × n matrix of weights for the pairs of rows."""
    Z = np.c_[np.ones(len(X)), X]
    influence = np.linalg.pinv(Z) * (y - Z @ np.linalg.lstsq(Z, y)[0])
    factor = unit_count / (unit_count - 1) * (len(Z) - 1) / (len(Z) - Z.shape[1])
    return factor * influence @ pair_weights @ influence.T


@pytest.fixture
def small_chunks(monkeypatch):
    for module in (chunks, autocorrelation):
        monkeypatch.setattr(module, "get_chunk_row_count", lambda _: 17)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("fit", ["plain", "weighted", "poisson"])
def test_covariance_equals_fixest(case, fit):
    model, labels = prepare_case(case, "poisson" if fit == "poisson" else "least squares")
    y = PANEL["count" if fit == "poisson" else "y"]
    model.fit(X_PANEL, y, PANEL.w if fit == "weighted" else None, **labels)
    expected = FIXEST[fit][case]
    scale = np.sqrt(np.outer(*[np.diag(expected["cov"])] * 2))
    assert_allclose(model.covariance(intercept=True) / scale, expected["cov"] / scale, 0, 1e-6)
    assert_allclose(model.pvalues_, 2 * stats.t.sf(np.abs(model.tvalues_), expected["df"]))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", ["least squares", "poisson"])
def test_covariance_does_not_depend_on_storage(case, family, tmp_path):
    model, labels = prepare_case(case, family)
    expected = model.fit(X_PANEL, PANEL["count"], PANEL.w, **labels).cov_
    fr.save(model, tmp_path / "model.npz")
    for copy in fr.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert str(copy.summary()) == str(model.summary())
    assert_allclose(
        model.fit(sparse.csr_array(X_PANEL), PANEL["count"], PANEL.w, **labels).cov_, expected
    )
    names = CASES[case][2]
    columns = PANEL[["a", "b", "count", "w", *np.hstack(list(names.values())).tolist()]]
    for frame in pl.from_pandas(columns), pa.table(columns), dd.from_pandas(columns, 3):
        assert_allclose(model.fit(frame, "count", "w", **names).cov_, expected)
    batches = []
    for part in PANEL[:1], PANEL[1:1], PANEL[1:70], PANEL[70:]:
        extras = [part[names[x]] if x in names else None for x in model._batch_extras]
        batches.append((part[["a", "b"]], part["count"], part.w, *extras))
    assert_allclose(model.fit_batches(batches).cov_, expected)


@pytest.mark.parametrize("case", CASES)
def test_covariance_follows_units_targets_and_dropped_rows(case):
    model, labels = prepare_case(case)
    expected = [model.fit(X_PANEL, PANEL[name], **labels).stderr_ for name in ("y", "count")]
    units = np.array([1e-8, 1e8])
    padded = pd.concat([PANEL[:9] + 1000, PANEL], ignore_index=True)
    padded.loc[:3, "a"] = np.nan
    weights = np.r_[np.ones(4), np.zeros(5), np.ones(len(PANEL))]
    model, labels = prepare_case(case, frame=padded)
    X = (padded[["a", "b"]] + 1e4) * units
    model.set_params(missing="drop").fit(X, padded[["y", "count"]], weights, **labels)
    assert_allclose(model.stderr_ * units, expected, 1e-8)


def test_cluster_columns_may_be_any_container():
    model, labels = prepare_case("two_way")
    expected = model.fit(X_PANEL, PANEL.y, **labels).cov_
    assert "clustered by firm (12 clusters) and year (16 clusters)" in str(model.summary())
    frame, text = labels["clusters"], PANEL.firm.astype(str).tolist()
    for clusters in frame.to_numpy(), [text, PANEL.year], (PANEL.year, PANEL.firm):
        assert_allclose(model.fit(X_PANEL, PANEL.y, clusters=clusters).cov_, expected)
    one_way = model.fit(X_PANEL, PANEL.y, clusters=PANEL.firm).cov_
    for clusters in PANEL[["firm"]], [PANEL.firm, PANEL.firm], [PANEL.firm, PANEL.index]:
        assert_allclose(model.fit(X_PANEL, PANEL.y, clusters=clusters).cov_, one_way)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("layout", "accumulator"),
    [
        ("shuffled", "_TableAccumulator"),
        ("sorted", "_SortedAccumulator"),
        ("unique", "_SingletonAccumulator"),
        ("mostly unique", "_SingletonAccumulator"),
    ],
)
def test_cluster_routes_equal_pairwise_sum(rng, monkeypatch, layout, accumulator):
    X, Y = rng.normal(size=(2, 200, 2))
    clusters = {
        "shuffled": rng.integers(0, 30, 200),
        "sorted": np.sort(np.maximum(rng.integers(-20, 60, 200), 0)),
        "unique": rng.permutation(200),
        "mostly unique": rng.integers(0, 1500, 200),
    }[layout]
    monkeypatch.setattr(score_sums, "MAX_CACHED_SCORE_SUMS", 0)
    select, selected = score_sums._select_accumulator, []
    monkeypatch.setattr(
        score_sums, "_select_accumulator", lambda *a: selected.append(select(*a)) or selected[-1]
    )
    model = fr.LinearRegression(cov_type="cluster").fit(X, Y, clusters=clusters)
    assert [kind.__name__ for kind, _ in selected] == [accumulator]
    pairs, count = clusters[:, None] == clusters, len(set(clusters))
    expected = [compute_pairwise_covariance(X, y, pairs, count) for y in Y.T]
    assert_allclose(model.covariance(intercept=True), expected, 1e-9)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_many_clusters_on_two_threads_equal_group_sums(rng, is_sorted):
    n = 150_000
    X, y, columns = rng.normal(size=(n, 3)), rng.normal(size=n), rng.integers(0, 30_000, (2, n))
    columns[1] %= 20
    columns = columns[:, np.lexsort(columns[::-1])] if is_sorted else columns
    model = fr.LinearRegression(cov_type="cluster", n_jobs=2).fit(X, y, clusters=columns.T)
    influence = np.linalg.pinv(np.c_[np.ones(n), X]) * (y - model.predict(X))
    expected = 0
    for subset in [*combinations(columns, 1), columns]:
        codes = np.ravel_multi_index(subset, [30_000, 20][: len(subset)])
        sums = np.array([np.bincount(codes, row) for row in influence])
        expected -= (-1) ** len(subset) * sums @ sums.T * 20 / 19 * (n - 1) / (n - 4)
    assert_allclose(model.covariance(intercept=True), expected, 1e-8)


def test_negative_eigenvalues_are_floored_in_any_units():
    rng = np.random.default_rng(1)
    X, y, clusters = rng.normal(size=(60, 4)), rng.normal(size=60), rng.integers(0, 4, (60, 2))
    pairs = (clusters[:, None] == clusters).any(axis=2)
    r_factor = np.linalg.qr(np.c_[np.ones(60), X], "r")
    eigenvalues, vectors = np.linalg.eigh(
        r_factor @ compute_pairwise_covariance(X, y, pairs, 4) @ r_factor.T
    )
    assert eigenvalues[0] < -0.01
    root = np.linalg.solve(r_factor, vectors * np.sqrt(np.maximum(eigenvalues, 0)))
    for units in 1, np.array([1e-7, 1, 1e7, -3]):
        model = fr.LinearRegression(cov_type="cluster").fit((X + 9) * units, y, clusters=clusters)
        assert_allclose(model.stderr_ * np.abs(units), np.linalg.norm(root, axis=1)[1:])
        assert "negative eigenvalues" in str(model.summary())


def test_cluster_dummies_do_not_inflate_two_way_errors():
    X = pd.get_dummies(PANEL[["a", "firm", "year"]], columns=["firm", "year"], drop_first=True)
    clusters = PANEL[["firm", "year"]].to_numpy()
    model = fr.LinearRegression(cov_type="cluster")
    model.fit(X, PANEL[["y", "count"]], clusters=clusters)
    pairs = (clusters[:, None] == clusters).any(axis=2)
    for stderr, name in zip(model.stderr_, ["y", "count"], strict=True):
        expected = compute_pairwise_covariance(X.to_numpy(float), PANEL[name].values, pairs, 12)
        assert stderr[0] == pytest.approx(expected[1, 1] ** 0.5)
        assert np.isnan(stderr[1:]).all()


@pytest.mark.parametrize("family", ["least squares", "poisson"])
@pytest.mark.parametrize("cov_type", ["cluster", "newey-west", "driscoll-kraay"])
@pytest.mark.parametrize(("level_size", "row_count"), [(2, 200), (5, 200), (6, 200), (2, 3000)])
def test_small_level_with_equal_y_has_no_standard_error(
    rng, family, cov_type, level_size, row_count
):
    levels = np.arange(row_count) % 2
    levels[: 50 * level_size if row_count > 200 else level_size : 50 if row_count > 200 else 1] = 2
    X, y = np.eye(3)[levels, 1:], np.where(levels == 2, 3, rng.poisson(2, row_count))
    labels = {"clusters": np.arange(row_count) % 21} if cov_type == "cluster" else {}
    model = create_model(family, cov_type).fit(X, y, **labels)
    assert np.isnan(model.stderr_).tolist() == [False, level_size <= 5]


def test_period_dummies_have_no_driscoll_kraay_error():
    X = PANEL[["a", "year"]].astype({"year": "category"})
    model = fr.LinearRegression(cov_type="driscoll-kraay").fit(X, PANEL.y, time=PANEL.year)
    assert np.isnan(model.stderr_).tolist() == [False] + [True] * 15
    assert "single period" in str(model.summary())


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("max_lag", [0, 1, 5, 39])
@pytest.mark.parametrize("cov_type", ["newey-west", "driscoll-kraay"])
def test_lagged_covariance_equals_pairwise_sum(rng, cov_type, max_lag):
    groups, time = np.divmod(np.append(np.arange(40), 40 + rng.permutation(200)[:70]), 40)
    X, y = rng.normal(size=(110, 2)), rng.normal(size=110)
    pairs = np.maximum(1 - np.abs(time[:, None] - time) / (max_lag + 1), 0)
    pairs *= (groups[:, None] == groups) | (cov_type == "driscoll-kraay")
    model = fr.LinearRegression(cov_type=cov_type, max_lag=max_lag)
    model.fit(X, y, time=time, groups=groups)
    assert_allclose(model.covariance(intercept=True), compute_pairwise_covariance(X, y, pairs, 40))


@pytest.mark.parametrize("cov_type", ["newey-west", "driscoll-kraay"])
def test_default_time_is_row_order_within_groups(rng, cov_type):
    X, y, model = rng.normal(size=(90, 2)), rng.normal(size=90), create_model("gaussian", cov_type)
    assert_allclose(model.fit(X, y).cov_, model.fit(X, y, time=np.arange(90)).cov_)
    assert "max_lag=3, 90 periods" in str(model.summary())
    time, groups = np.divmod(np.arange(90), 3)
    expected = model.fit(X, y, time=time, groups=groups).cov_
    assert_allclose(model.fit(X, y, groups=groups).cov_, expected)


def test_time_may_be_dates():
    model, labels = prepare_case("panel")
    expected = model.fit(X_PANEL, PANEL.y, **labels).cov_
    dates = pd.to_datetime(PANEL.year.astype(str), format="%Y")
    shuffled = pd.Categorical(PANEL.year, PANEL.year.unique())
    for time in (
        *(dates, dates.dt.date, dates.dt.to_period("Y"), dates.dt.tz_localize("Asia/Tokyo")),
        *(dates.to_numpy(), dates - dates.min(), pl.from_pandas(dates).dt.date(), shuffled),
        *(PANEL.year / 12, pa.array(dates.dt.date)),
    ):
        assert_allclose(model.fit(X_PANEL, PANEL.y, time=time, groups=PANEL.firm).cov_, expected)


@pytest.mark.parametrize(
    ("parameters", "labels", "message"),
    [
        (
            {"cov_type": "newey-west"},
            {"time": PANEL.year},
            "134 of 150 rows are duplicates.*groups",
        ),
        ({"cov_type": "newey-west"}, {"time": PANEL.year, "groups": PANEL.region}, "in each group"),
        ({"cov_type": "newey-west"}, {"time": PANEL.day.astype(str)}, "numbers or dates"),
        ({"cov_type": "newey-west"}, {"time": PANEL.day.mask(PANEL.index == 4)}, "time.*row 4"),
        ({"cov_type": "newey-west", "max_lag": 150}, {}, "max_lag=150 must be less"),
        ({"cov_type": "newey-west", "max_lag": 1.5}, {}, "max_lag must be"),
        ({"cov_type": "newey-west"}, {"clusters": PANEL.firm}, "clusters needs"),
        ({"cov_type": "driscoll-kraay"}, {"groups": PANEL.firm}, "needs time"),
        ({"cov_type": "driscoll-kraay"}, {"time": np.ones(150)}, "one period"),
        ({"cov_type": "HC1", "max_lag": 2}, {}, "max_lag needs"),
        ({}, {"groups": PANEL.firm}, "groups needs.*pass clusters"),
        ({"cov_type": "cluster"}, {"clusters": np.ones((150, 6))}, "must have 1 to 5"),
        (
            {"cov_type": "cluster"},
            {"clusters": PANEL[["firm"]].assign(c=1)},
            r"\[c\] has one label",
        ),
        ({"weight_type": "frequency"}, {"sample_weight": 1 + np.eye(150)[7] / 2}, "1.5 at row 7"),
        ({"weight_type": "frequency"}, {"sample_weight": 1e15}, r"at most 2\*\*53"),
        (
            {"weight_type": "frequency", "cov_type": "newey-west"},
            {"sample_weight": 2, "time": PANEL.day},
            "150 of 300 rows are duplicates",
        ),
    ],
)
@pytest.mark.parametrize("estimator", [fr.LinearRegression, fr.GLM])
def test_invalid_covariance_arguments_raise(estimator, parameters, labels, message):
    model = estimator(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(X_PANEL, PANEL.y, **labels)
    assert not hasattr(model, "coef_")


def test_streams_need_distinct_times():
    model, batch = fr.LinearRegression(cov_type="newey-west"), (X_PANEL, PANEL.y, None, None)
    with pytest.raises(ValueError, match="time with batches or Dask"):
        model.fit_batches([batch])
    with pytest.raises(ValueError, match="150 of 300 rows are duplicates"):
        model.fit_batches([(*batch, PANEL.day)] * 2)


def test_dask_needs_cluster_columns_in_one_frame():
    frame, model = dd.from_pandas(PANEL, 2), fr.LinearRegression(cov_type="cluster")
    with pytest.raises(TypeError, match="one frame or matrix"):
        model.fit(frame[["a", "b"]], frame.y, clusters=[frame.firm, frame.year])


def test_cross_validation_does_not_pass_its_groups_to_fit():
    search = fr.SearchCV(fr.LinearRegression(), {"fit_intercept": [True, False]}, cv=3)
    search.fit(X_PANEL, PANEL.y, groups=PANEL.firm)
    assert search.best_estimator_.df_resid_ == 148 - search.best_params_["fit_intercept"]


@pytest.mark.parametrize("family", ["least squares", "gaussian", "poisson", "binomial", "gamma"])
@pytest.mark.parametrize(
    ("cov_type", "names"),
    [
        *((cov_type, {}) for cov_type in ("classical", "HC0", "HC1", "HC2", "HC3", "newey-west")),
        ("cluster", {"clusters": "firm"}),
        ("cluster", {"clusters": ["firm", "year"]}),
        ("newey-west", {"groups": "firm"}),
        ("driscoll-kraay", {"time": "year"}),
    ],
)
def test_frequency_weights_equal_repeated_rows(rng, family, cov_type, names):
    counts = rng.integers(0, 5, len(PANEL))
    rows = np.repeat(np.arange(len(PANEL)), counts)
    frame = PANEL.assign(y=PANEL["count"] % 3 / 2 if family == "binomial" else PANEL["count"] + 1)

    def fit_rows(frame, weights=None, **parameters):
        model = create_model(family, cov_type, **parameters)
        labels = {argument: frame[name] for argument, name in names.items()}
        model.fit(frame[["a", "b"]], frame.y, weights, **labels)
        return model, model.influence(frame[["a", "b"]], frame.y, weights)

    model, influence = fit_rows(frame, counts, weight_type="frequency")
    expected, expected_influence = fit_rows(frame.iloc[rows])
    assert_allclose(model.summary().to_frame(), expected.summary().to_frame(), 1e-6)
    assert model.summary().facts == pytest.approx(expected.summary().facts, rel=1e-6)
    kind = "prediction" if family in ("least squares", "gaussian") else "confidence"
    assert_allclose(*(x.predict_interval(X_PANEL, kind=kind) for x in (model, expected)), 1e-6)
    for name, values in vars(influence).items():
        assert_allclose(values[rows], getattr(expected_influence, name), 1e-6)


@pytest.mark.parametrize("cov_type", ["classical", "HC3"])
def test_frequency_weights_give_a_table_of_counts_its_errors(cov_type):
    X, y, counts = np.eye(3)[[0, 0, 1, 2], 1:], np.array([1.0, 2, 4, 3]), np.array([3, 4, 2, 9])
    model = fr.LinearRegression(cov_type=cov_type, weight_type="frequency").fit(X, y, counts)
    expected = fr.LinearRegression(cov_type=cov_type).fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(model.stderr_, expected.stderr_)
    assert_array_equal(np.isnan(model.stderr_), [cov_type == "HC3", False])


def test_frequency_weights_work_in_streams(rng, tmp_path):
    counts, model = rng.integers(1, 5, 150), fr.LinearRegression(weight_type="frequency")
    expected = str(model.fit(X_PANEL, PANEL.y, counts).summary())
    assert f"{counts.sum()}" in expected
    fr.save(model, tmp_path / "model.npz")
    assert str(fr.load(tmp_path / "model.npz").summary()) == expected
    batches = [(X_PANEL[x], PANEL.y[x], counts[x]) for x in (slice(50), slice(50, None))]
    assert str(model.fit_batches(batches).summary()) == expected
    assert str(model.fit(*batches[0]).partial_fit(*batches[1]).summary()) == expected
    with pytest.raises(ValueError, match="integer counts"):
        model.partial_fit(X_PANEL, PANEL.y, 0.5)


@pytest.mark.parametrize("class_count", [0, 3], ids=["least squares", "multinomial"])
def test_summary_names_coefficients_whose_variance_was_negative(class_count):
    rng = np.random.default_rng(1)
    X, y, clusters = rng.normal(size=(60, 8)), rng.normal(size=60), rng.integers(0, 3, (60, 2))
    if class_count:
        model = fr.LogisticRegression(C=np.inf, cov_type="cluster")
        summary = model.fit(X, np.arange(60) % class_count, clusters=clusters).summary()
        assert re.search(r"The variance of .*x\d was negative", str(summary))
        return
    summary = fr.LinearRegression(cov_type="cluster").fit(X, y, clusters=clusters).summary()
    pairs = (clusters[:, None] == clusters).any(axis=2)
    variances = compute_pairwise_covariance(X, y, pairs, 3).diagonal()
    expected = summary.to_frame().index[variances < 0]
    assert f"The variance of {', '.join(expected)} was negative" in str(summary)
