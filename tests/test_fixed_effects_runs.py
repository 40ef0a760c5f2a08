"""Fixed effects in two passes over sorted rows, against indicators and against shuffled rows."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from fixed_effects_data import project_out
from numpy.testing import assert_allclose, assert_array_equal

from fastreg import DependentColumnsWarning, LinearRegression
from fastreg._solvers.fixed_effects import absorption, runs


@pytest.fixture
def general_calls(monkeypatch):
    """Permits runs of any size, and lists the calls of the general route."""
    calls, absorb_columns = [], absorption.absorb_columns
    monkeypatch.setattr(runs, "prefers_run_passes", lambda *_: True)
    monkeypatch.setattr(
        absorption, "absorb_columns", lambda *args: calls.append(args) or absorb_columns(*args)
    )
    return calls


def make_panel(worker_count=90, p=3, firm_count=12, seed=0):
    """Unsorted labels, with singletons and with runs that are longer than a block."""
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.integers(1, 12, worker_count - 3), [64, 65, 150])
    worker = np.repeat(rng.permutation(worker_count), rng.permutation(lengths))
    n = len(worker)
    firm, year = rng.integers(0, firm_count, n), rng.integers(0, 5, n)
    effects = np.sin(worker) + np.cos(firm) + year
    columns = {f"x{j}": (rng.normal(size=n) + effects + 1e3) * 10.0 ** (j % 5) for j in range(p)}
    y = columns["x0"] + effects + rng.normal(size=n) * (1 + year)
    labels = {"worker": worker, "firm": firm, "year": year, "w": rng.lognormal(size=n)}
    return pd.DataFrame(columns | labels | {"y": y, "y2": rng.normal(size=n)})


def assert_same_fit(model, expected, frame):
    for name in ("coef_", "stderr_", "r2_", "within_r2_", "df_resid_", "n_singletons_"):
        assert_allclose(getattr(model, name), getattr(expected, name), 1e-8, err_msg=name)
    for name, (levels, estimates) in expected.fixed_effects_.items():
        assert_array_equal(model.fixed_effects_[name].levels, levels)
        assert_allclose(model.fixed_effects_[name].estimates, estimates, 1e-7, 1e-6)
    assert_allclose(model.predict(frame), expected.predict(frame), 1e-7, 1e-6)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("terms", [["worker"], ["year", "worker"], ["worker", "firm", "year"]])
@pytest.mark.parametrize("p", [1, 7, 10, 20])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_fit_matches_indicator_regression(
    general_calls, monkeypatch, is_shuffled, p, terms, weights
):
    monkeypatch.setattr(runs, "MAX_CACHED_PRIMARY_LEVELS", 0)
    frame, names = make_panel(p=p), [f"x{j}" for j in range(p)]
    frame = frame.sample(frac=1, random_state=0) if is_shuffled else frame
    formula = f"y ~ {' + '.join(names)} | {' + '.join(terms)}"
    model = LinearRegression(formula=formula, cov_type="cluster")
    model.fit(frame, sample_weight=weights, clusters="worker")
    assert not general_calls

    kept = frame[frame.duplicated("worker", keep=False)]
    w = kept.w.to_numpy() if weights else np.ones(len(kept))
    values, rank = project_out(kept[terms].values.T, kept[[*names, "y"]].values, w)
    X, y = values[:, :-1], values[:, -1]
    bread = np.linalg.inv(X.T * w @ X)
    coef = bread @ (X.T * w @ y)
    scores = pd.DataFrame(X * (w * (y - X @ coef))[:, None]).groupby(kept.worker.values).sum()
    n, count = len(kept), len(scores)
    factor = count / (count - 1) * (n - 1) / (n - p - rank + count - 1)
    assert_allclose(model.coef_, coef, 1e-8)
    assert_allclose(model.stderr_**2, factor * np.square(scores.values @ bread).sum(axis=0), 1e-8)
    fitted = kept.y - (y - X @ coef)
    assert_allclose(model.predict(kept), fitted, 1e-9)


@pytest.mark.parametrize(
    "formula", ["y + y2 ~ x0 + x1 | worker + firm", "y ~ [x0 ~ x1 + x2] | worker"]
)
def test_unsorted_rows_in_two_passes_equal_general_route(general_calls, monkeypatch, formula):
    frame = make_panel(600, firm_count=450).sample(frac=1, random_state=0)
    expected = LinearRegression(formula=formula, cov_type="cluster").fit(frame, clusters="worker")
    assert general_calls.pop()
    monkeypatch.setattr(runs, "MAX_CACHED_PRIMARY_LEVELS", 0)
    model = LinearRegression(formula=formula, cov_type="cluster").fit(frame, clusters="worker")
    assert not general_calls
    assert_same_fit(model, expected, frame)


@pytest.mark.parametrize("cov_type", ["classical", "cluster"])
@pytest.mark.parametrize(
    "formula",
    [
        "y + y2 ~ x0 + log(x1) + C(year) | worker + firm",
        "y ~ x0 | worker + firm + year",
        "y ~ 1 | worker + firm",
        "y ~ y2 + [x0 ~ x1 + x2] | worker",
    ],
)
def test_fit_does_not_depend_on_row_order(general_calls, formula, cov_type):
    frame = make_panel(600, firm_count=450)
    frame["firm"] = 2 * (frame.firm // 2) + frame.worker % 2  # two components
    labels = {"clusters": "worker"} if cov_type == "cluster" else {}
    model = LinearRegression(formula=formula, cov_type=cov_type).fit(frame, **labels)
    assert not general_calls
    shuffled = frame.sample(frac=1, random_state=0)
    expected = LinearRegression(formula=formula, cov_type=cov_type).fit(shuffled, **labels)
    assert general_calls
    assert_same_fit(model, expected, frame.assign(firm=np.roll(frame.firm, 5)))


def test_large_panel_takes_two_passes_on_two_threads(monkeypatch):
    frame = make_panel(12_000)
    model = LinearRegression(formula="y ~ x0 + x1 | worker + year", cov_type="cluster", n_jobs=2)
    expected = LinearRegression(**model.get_params() | {"solver": "qr"})
    expected.fit(frame, clusters="worker")
    monkeypatch.delattr(absorption, "absorb_columns")
    assert_same_fit(model.fit(frame, clusters="worker"), expected, frame)


@pytest.mark.parametrize("column", ["worker * 0.1", "worker * 0.1 + year", "x0 + firm"])
def test_explained_column_is_aliased(general_calls, column):
    frame = make_panel()
    model = LinearRegression(formula="y ~ x0 + z | worker + firm + year")
    with pytest.warns(DependentColumnsWarning, match="'z'"):
        model.fit(frame.assign(z=frame.eval(column)))
    assert len(general_calls) == 1


def test_sorted_panel_needs_less_memory_than_its_columns():
    worker, year = np.divmod(np.arange(400_000), 10)
    x, y = np.random.default_rng(0).normal(size=(2, len(worker)))
    frame = pd.DataFrame({"worker": worker, "year": year, "x": x, "y": y})
    model = LinearRegression(formula="y ~ x | worker + year", cov_type="cluster")
    model.fit(frame[:100], clusters="worker")  # imports the parser
    tracemalloc.start()
    model.fit(frame, clusters="worker")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes + y.nbytes


def test_large_secondary_effects_cancel_no_digits(general_calls):
    frame, model = make_panel(), LinearRegression(formula="y ~ x0 | worker + year")
    expected = model.fit(frame).coef_
    assert_allclose(model.fit(frame.assign(x0=frame.x0 + 1e6 * frame.year)).coef_, expected, 1e-9)


def test_column_within_one_cluster_has_no_standard_error(general_calls):
    frame = make_panel()
    frame["x1"] *= frame.worker == frame.worker.mode()[0]
    model = LinearRegression(formula="y ~ x1 | worker", cov_type="cluster")
    assert np.isnan(model.fit(frame, clusters="worker").stderr_[0])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_is_located(general_calls, value):
    frame = make_panel()
    frame.loc[200, "x1"] = value
    with pytest.raises(ValueError, match="row 200, column 'x1'"):
        LinearRegression(formula="y ~ x0 + x1 | worker + year").fit(frame)
