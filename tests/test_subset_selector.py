"""SubsetSelector's choices, folds, streams and errors. The searches have their own file."""

import _thread
import json
import threading
import time
import tracemalloc
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit

from fastreg import LinearRegression, SearchCV, SubsetSelector

METHODS = ["forward", "backward", "stepwise", "exhaustive"]
CRITERIA = ["aic", "bic", "cp", "cv"]


def create_correlated_data(rng, n=120, p=7):
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return X, X[:, :3] @ [2, -1, 0.5] + 1 + rng.normal(size=n)


def create_rare_level_data(rng, n=120, p=4):
    X, y = create_correlated_data(rng, n, p)
    level = np.append(rng.integers(1, 4, size=n - 2), [0, 4])
    return pd.DataFrame(X).add_prefix("x").assign(g=pd.Categorical(level)), y + level


def test_esl_table_3_3(reference):
    prostate = pd.read_csv(reference / "esl" / "prostate.csv")
    table = json.loads((reference / "esl" / "published.json").read_text())["table_3_3"]
    X, y, train = prostate.iloc[:, :8], prostate.lpsa, prostate.train == "T"
    X = (X - X.mean()) / X.std()
    model = SubsetSelector("exhaustive", n_features=2).fit(X[train], y[train])
    errors = (y[~train] - model.predict(X[~train])) ** 2
    actual = [model.intercept_, *model.coef_, errors.mean(), errors.std() / 30**0.5]
    assert model.get_feature_names_out().tolist() == ["lcavol", "lweight"]
    for source, tolerance in (("published", 5e-4), ("recomputed", 1e-12)):
        entry = table["best_subset"][source]
        expected = [*entry["coef"], entry["test_error"], entry["test_error_se"]]
        assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_aic_equals_r_with_zero_weights():
    X, y = np.arange(8.0)[:, None], [1, 3, 2, 5, 4, 7, 50, -9]
    model = SubsetSelector(criterion="aic").fit(X, y, [1] * 6 + [0] * 2)
    assert model.path_.scores[1] == pytest.approx(21.712163)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("n_inactive", [0, 8])
def test_an_exact_fit_keeps_just_its_columns(rng, method, criterion, n_inactive):
    X = rng.normal(size=(40, 3 + n_inactive))
    model = SubsetSelector(method, criterion=criterion).fit(X, X[:, :3] @ [3, 2, 1])
    assert_allclose(model.coef_, [3, 2, 1] + [0] * n_inactive)


@pytest.mark.parametrize("method", METHODS)
def test_units_and_uncentered_powers(rng, method):
    X = np.c_[rng.normal(5e6, 2e6, 50), rng.uniform(0, 1, 50)]
    model = SubsetSelector(method).fit(X, X @ [1e-6, 10] + 3)
    assert_allclose([*model.coef_, model.intercept_], [1e-6, 10, 3])
    year = np.arange(1990.0, 2021)
    u = year - 2005
    model.fit(year[:, None] ** [1, 2, 3], 0.01 * u**3 - 0.2 * u**2 + u)
    assert_allclose(model.coef_, [121403.75, -60.35, 0.01], rtol=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_filip_has_full_rank(reference, method):
    filip = pd.read_csv(reference / "nist" / "Filip.csv")
    X = filip.x.to_numpy()[:, None] ** np.arange(1, 11)
    model = SubsetSelector(method, n_features=10).fit(X, filip.y)
    assert model.path_.rss[-1] == pytest.approx(0.795851382172941e-3, rel=1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("criterion", ["aic", "cv"])
@pytest.mark.parametrize("kind", ["timestamps", "temperatures"])
def test_dependence_hidden_by_rounding(rng, method, criterion, kind):
    x, other, noise = rng.normal(size=(3, 200))
    if kind == "timestamps":
        X = np.c_[1.7e9 + 600 * x, (1.7e9 + 600 * x) / 3600, other]
    else:
        X = np.c_[20 + 5 * x, 68 + 9 * x, other].astype(np.float32)
    model = SubsetSelector(method, criterion=criterion, n_features=3)
    with pytest.warns(UserWarning, match="only 2 were chosen"):
        model.fit(X, x + other + noise)
    assert model.support_[2]
    assert np.abs(model.path_.coefs).max() < 10


@pytest.mark.parametrize("method", METHODS)
def test_a_full_set_of_dummies(method):
    group = np.arange(40) % 4
    X, y = np.c_[np.ones(40), np.eye(4)[group]], 10.0 * group**2 + (-1) ** (np.arange(40) // 4)
    assert_allclose(SubsetSelector(method).fit(X, y).predict(X), 10.0 * group**2, atol=1e-12)


def test_keep(rng):
    X, y = create_rare_level_data(rng)
    for keep in ["x3", "g"], [3, -1], np.array([4, 3, 3]), [False, False, False, True, True]:
        path = SubsetSelector(keep=keep).fit(X, y).path_
        assert path.supports[0].tolist() == [False, False, False, True, True]
        assert path.supports[:, 3:].all()
    assert SubsetSelector(keep="x3", n_features=1).fit(X, y).get_support(True).tolist() == [3]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"keep": ["absent"]}, "keep has 'absent'"),
        ({"keep": [7]}, "keep has 7"),
        ({"keep": [1.5]}, "keep has 1.5"),
        ({"keep": [True, False]}, "mask of 2"),
        ({"keep": [0, 1], "n_features": 1}, "keep has 2 columns"),
        ({"n_features": 8}, "X has 7"),
        ({"n_features": 3, "max_features": 2}, "max_features is 2"),
        ({"method": "best"}, "method must be"),
    ],
)
def test_invalid_parameters_raise(rng, parameters, message):
    with pytest.raises(ValueError, match=message):
        SubsetSelector(**parameters).fit(*create_correlated_data(rng))


def compute_refit_errors(model, X, y, weights, splits):
    X, errors = pd.DataFrame(X), []
    for train, test in splits:
        fitted = clone(model).fit(X.iloc[train], y[train], weights[train])
        squares = (y[test] - fitted.predict(X.iloc[test])) ** 2
        errors.append(np.average(squares, weights=weights[test]))
    return errors


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("create_data", [create_correlated_data, create_rare_level_data])
@pytest.mark.parametrize("cv", [KFold(3), ShuffleSplit(2, random_state=0)], ids=type)
def test_each_fold_has_its_own_search(rng, method, create_data, cv):
    X, y = create_data(rng, p=4)
    weights = rng.uniform(0.5, 2, len(y))
    model = SubsetSelector(method, criterion="cv", cv=cv).fit(X, y, weights)
    for size, errors in enumerate(model.cv_.fold_errors[:5]):
        fixed = SubsetSelector(method, criterion="aic", n_features=size, unknown="mean")
        assert_allclose(errors, compute_refit_errors(fixed, X, y, weights, cv.split(X)))
    assert model.n_features_ == model.cv_.mean.argmin()
    assert_array_equal(model.path_.scores, model.cv_.mean)


@pytest.mark.parametrize("create_data", [create_correlated_data, create_rare_level_data])
def test_folds_of_wide_data(rng, create_data):
    X, y = create_data(rng, 40, 50)
    weights = rng.uniform(0.5, 2, len(y))
    model = SubsetSelector(criterion="cv", cv=KFold(3), max_features=5).fit(X, y, weights)
    fixed = SubsetSelector(criterion="aic", n_features=5, unknown="mean")
    expected = compute_refit_errors(fixed, X, y, weights, KFold(3).split(X))
    assert_allclose(model.cv_.fold_errors[5], expected)


def test_folds_of_one_row(rng):
    X, y = create_correlated_data(rng, 25, 3)
    model = SubsetSelector(criterion="cv", cv=LeaveOneOut()).fit(X, y)
    press = LinearRegression().fit(X, y).influence(X, y).loo_residuals ** 2
    assert model.cv_.mean[-1] == pytest.approx(press.mean())


@pytest.mark.parametrize("method", METHODS)
def test_search_cv_shares_one_search_among_sizes(rng, method):
    X, y = create_correlated_data(rng)
    grid = {"n_features": [4, 1, None, 2], "criterion": ["aic", "bic"]}
    search = SearchCV(SubsetSelector(method), grid, cv=KFold(3)).fit(X, y)
    for params, errors in zip(search.cv_.params, search.cv_.fold_errors, strict=True):
        model = SubsetSelector(method, **params)
        assert_allclose(errors, compute_refit_errors(model, X, y, np.ones(120), KFold(3).split(X)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("criterion", ["bic", "cv"])
def test_batches_equal_fit(rng, method, criterion):
    X, y = create_rare_level_data(rng)
    X["drift"] = 1.7e9 + 60 * np.arange(120)
    X["clock"] = X.drift + rng.normal(size=120)
    weights = rng.uniform(0.5, 2, 120) * (rng.random(120) > 0.1)
    weights[-2:] = 1
    in_memory = SubsetSelector(method, criterion=criterion, cv=4).fit(X, y, weights)
    edges = [0, 0, 1, 30, 30, 37, 120]
    batches = ((X[a:b], y[a:b], weights[a:b]) for a, b in pairwise(edges))
    streamed = clone(in_memory).fit_batches(batches)
    assert_array_equal(streamed.path_.supports, in_memory.path_.supports)
    assert_allclose(streamed.path_.scores, in_memory.path_.scores, rtol=1e-6)
    assert_allclose(streamed.predict(X), in_memory.predict(X), atol=1e-5)


def test_dask(rng):
    array = pytest.importorskip("dask.array")
    X, y = create_correlated_data(rng)
    in_memory = SubsetSelector(criterion="cv").fit(X, y)
    lazy = array.from_array(X, chunks=(50, 7))
    model = clone(in_memory).fit(lazy, array.from_array(y, chunks=50))
    assert_allclose(model.cv_.mean, in_memory.cv_.mean)


@pytest.mark.parametrize("method", ["forward", "stepwise"])
@pytest.mark.parametrize("shape", [(80, 2000), (80, 79), (80, 77)])
def test_wide_data_selects_true_columns(rng, method, shape):
    X = rng.normal(size=shape)
    y = X[:, [3, 30, 70]] @ [3, -2, 2] + rng.normal(size=80)
    assert SubsetSelector(method).fit(X, y).get_support(True).tolist() == [3, 30, 70]
    assert SubsetSelector(method).fit(X, rng.normal(size=80)).n_features_ <= 1


def test_large_max_features_selects_no_noise(rng):
    X, y = rng.normal(size=(60, 1000)), rng.normal(size=60)
    assert SubsetSelector(max_features=55).fit(X, y).n_features_ == 0


def test_wide_batches_equal_fit(rng):
    X, y = create_correlated_data(rng, 40, 60)
    in_memory, streamed = SubsetSelector().fit(X, y), SubsetSelector()
    streamed.fit_batches([(X[:15], y[:15]), (X[15:], y[15:])])
    assert_array_equal(streamed.path_.supports, in_memory.path_.supports)
    assert_allclose(streamed.path_.coefs, in_memory.path_.coefs)


def test_wide_search_resolves_nearly_collinear_columns(rng):
    X = rng.normal(size=(50, 80))
    gap = rng.normal(size=50)
    X[:, 1], X[:, 2] = X[:, 0] + 1e-9 * gap, X[:, 0] / 3
    model = SubsetSelector(n_features=2).fit(X, 5 * X[:, 0] + gap + 0.01 * rng.normal(size=50))
    assert model.get_support(True).tolist() in ([0, 1], [1, 2])


def test_wide_sparse_data_stays_sparse(rng):
    X = sparse.random_array((3000, 40_000), density=0.002, format="csr", rng=rng)
    true = np.argsort(-(X * X).sum(axis=0))[:3]
    y = X[:, true] @ [30, -20, 20] + 0.1 * rng.normal(size=3000)
    tracemalloc.start()
    model = SubsetSelector().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert set(model.get_support(True)) == set(true)
    assert peak < 8 * 3000 * 40_000 / 10


@pytest.mark.parametrize(
    "parameters", [{"method": "backward"}, {"criterion": "cp"}, {"criterion": "aic"}]
)
def test_settings_undefined_for_wide_data_raise(rng, parameters):
    with pytest.raises(ValueError, match=r"more rows than coefficients.* 20 .* 100,001"):
        SubsetSelector(**parameters).fit(rng.normal(size=(20, 100_000)), rng.normal(size=20))


def test_exhaustive_search_of_wide_data_requires_a_size(rng):
    with pytest.raises(ValueError, match=r"every size needs more rows.*Set max_features"):
        SubsetSelector("exhaustive").fit(rng.normal(size=(20, 30)), rng.normal(size=20))


def test_search_too_large_for_memory_raises_before_a_long_pass():
    with pytest.raises(MemoryError, match=r"backward search of 1,000,000 columns.* GB"):
        SubsetSelector("backward").fit(np.broadcast_to(1.0, (1000, 10**6)), np.arange(1000.0))


@pytest.mark.parametrize("criterion", ["bic", "cv"])
def test_exhaustive_search_past_subset_limit_raises_before_reading_values(rng, criterion):
    X = rng.normal(size=(400, 200))
    y = X[:, :12].sum(axis=1) + 0.01 * rng.normal(size=400)
    model = SubsetSelector("exhaustive", criterion=criterion, cv=2)
    for max_features in None, 13:  # a pass over the data would report the NaN
        with pytest.raises(ValueError, match=r"2\*\*64 subsets.* 200 .*max_features to 4 or less"):
            model.set_params(max_features=max_features).fit(X * np.nan, y)
    model.set_params(max_features=13, keep=list(range(10))).fit(X, y)
    assert model.support_[:12].all()


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("n_rows", [300, 40], ids=["independent", "dependent"])
def test_exhaustive_search_past_operation_limit_names_a_feasible_size(
    rng, monkeypatch, n_rows, n_jobs
):
    monkeypatch.setattr("fastreg._solvers.subset.limits.MAX_WIDE_OPERATIONS", 1e8)
    X, y = rng.normal(size=(n_rows, 100)), rng.normal(size=n_rows)
    model = SubsetSelector("exhaustive", max_features=10, n_jobs=n_jobs)
    with pytest.raises(ValueError, match=r"1e\+08 operations.*max_features to 3 or less"):
        model.fit(X, y)
    assert not hasattr(model, "support_")
    assert model.set_params(max_features=3).fit(X, y).path_.sizes[-1] == 3


@pytest.mark.parametrize(("n_columns", "expected"), [(64, r"2e\+07"), (65, r"1e\+07")])
def test_operation_limit_is_lower_above_64_candidates(rng, monkeypatch, n_columns, expected):
    monkeypatch.setattr("fastreg._solvers.subset.limits.MAX_NARROW_OPERATIONS", 2e7)
    monkeypatch.setattr("fastreg._solvers.subset.limits.MAX_WIDE_OPERATIONS", 1e7)
    X, y = rng.normal(size=(300, n_columns + 1)), rng.normal(size=300)
    with pytest.raises(ValueError, match=f"limited to {expected} operations"):
        SubsetSelector("exhaustive", max_features=15, keep=[0]).fit(X, y)


@pytest.mark.parametrize("criterion", ["bic", "cv"])
def test_ctrl_c_stops_an_exhaustive_search(rng, criterion):
    X = rng.normal(size=(300, 64))
    model = SubsetSelector("exhaustive", criterion=criterion)
    threading.Timer(0.3, _thread.interrupt_main).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X.sum(axis=1) + rng.normal(size=300))
    assert time.monotonic() - start < 10
    assert not hasattr(model, "support_")
