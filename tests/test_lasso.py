"""Lasso, ElasticNet and Path through the public API."""

import json
import pathlib
import pickle
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import brentq
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import ElasticNet, Lasso, LinearRegression, Moments, Ridge
from fastreg._solvers.quadratic.coordinate_descent import target_solver
from tests.test_lasso_solver import SHAPES, compute_duality_gap, make_data

GLMNET = json.loads((pathlib.Path(__file__).parent / "r" / "lasso.json").read_text())


@parametrize_with_checks([Lasso(), ElasticNet(standardize=True, missing="drop")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", GLMNET)
@pytest.mark.parametrize(
    "kind", ["plain", "standardized", "weighted", "with_factors", "positive", "no_intercept"]
)
def test_agrees_with_glmnet(storage, shape, kind):
    data, expected = GLMNET[shape], GLMNET[shape][kind]
    model = Lasso(
        standardize=kind not in ("plain", "no_intercept"),
        fit_intercept=kind != "no_intercept",
        positive=kind == "positive",
        penalty_factor=data["factors"] if kind == "with_factors" else None,
    )
    X, weights = storage(np.array(data["x"])), data["w"] if kind == "weighted" else None
    path = model.compute_path(X, data["y"], expected["lambda"], sample_weight=weights)
    assert_allclose(path.coefs, expected["coefs"], atol=1e-7)
    assert_allclose(path.intercepts, expected["intercepts"], atol=1e-7)
    largest = model.compute_path(X, data["y"], 1, sample_weight=weights).alphas
    assert_allclose(largest, expected["largest"], rtol=1e-8)


@pytest.mark.parametrize("shape", GLMNET)
def test_elastic_net_agrees_with_glmnet_after_rescaling_l2(shape):
    data, expected = GLMNET[shape], GLMNET[shape]["net"]
    l1, l2 = 0.4, 0.6 / np.cov(data["y"], aweights=data["w"], ddof=0) ** 0.5
    path = ElasticNet(l1_ratio=l1 / (l1 + l2), standardize=True).compute_path(
        data["x"], data["y"], np.array(expected["lambda"]) * (l1 + l2), sample_weight=data["w"]
    )
    assert_allclose(path.coefs, expected["coefs"], atol=1e-7)


def test_table_3_3_of_the_elements_of_statistical_learning(reference):
    entry = json.loads((reference / "esl" / "published.json").read_text())["table_3_3"]["lasso"]
    frame = pd.read_csv(reference / "esl" / "prostate.csv")
    X, y, train = frame.iloc[:, :8], frame.lpsa, frame.train == "T"
    X = (X - X.mean()) / X.std()

    def fit(alpha):
        return Lasso(alpha, standardize=True).fit(X[train], y[train])

    def size(alpha):
        return np.abs(fit(alpha).coef_ * X[train].std()).sum()

    alpha = brentq(lambda alpha: size(alpha) / size(0) - 0.375, 0.01, 1)
    assert alpha * np.sqrt(67 * 66) == pytest.approx(entry["recomputed"]["lambda"])
    model, published = fit(alpha), entry["published"]
    errors = (y - model.predict(X))[~train] ** 2
    assert np.r_[model.intercept_, model.coef_].round(3).tolist() == published["coef"]
    assert round(errors.mean(), 3) == published["test_error"]
    assert round(errors.sem(), 3) == published["test_error_se"]


def test_several_weighted_targets_agree_with_scikit_learn(rng):
    X, y = make_data(rng, 50, 600)
    Y, weights = np.c_[y, X[:, 7] - y], rng.random(50)
    reference_model = linear_model.ElasticNet(0.2, tol=1e-13, max_iter=100_000).fit(X, Y, weights)
    model = ElasticNet(0.2).fit(X, Y, weights)
    assert_allclose(model.coef_, reference_model.coef_, atol=1e-8)
    assert_allclose(model.intercept_, reference_model.intercept_, atol=1e-8)
    assert model.dual_gap_.shape == model.n_iter_.shape == (2,)
    path = model.compute_path(X, Y, [0.2, 1, 0.5], sample_weight=weights)
    assert path.alphas.tolist() == [1, 0.5, 0.2]
    assert_allclose(path.predict(X)[:, 2], reference_model.predict(X), atol=1e-7)
    assert_array_equal(path.df[2], np.count_nonzero(reference_model.coef_, axis=1))


def test_correlated_columns_are_finished_exactly():
    i = np.arange(1, 21)
    X = np.c_[np.sin(i), np.sin(i) + 0.01 * np.cos(2 * i)]
    assert_allclose(Lasso(1e-12).fit(X, X @ [3, -1]).coef_, [3, -1], atol=1e-7)


def test_powers_of_an_uncentered_column():
    x = np.arange(1990.0, 2021)
    X, y = np.c_[x, x**2, x**3], 0.01 * (x - 2005) ** 3 - 0.2 * (x - 2005) ** 2 + (x - 2005)
    expected = [121403.75, -60.35, 0.01]
    model = Lasso(1e-20, standardize=True)
    assert_allclose(model.fit(X, y).coef_, expected, rtol=1e-7)
    assert_allclose(model.fit_batches([(X[:9], y[:9]), (X[9:], y[9:])]).coef_, expected, rtol=1e-7)


def test_unpenalized_column_equals_least_squares(rng):
    X, y = make_data(rng, 30, 3)
    model = Lasso(100, penalty_factor=[0, 1, 1]).fit(X, y)
    slope, intercept = np.polyfit(X[:, 0], y, 1)
    assert_allclose([*model.coef_, model.intercept_], [slope, 0, 0, intercept])


@pytest.mark.parametrize("shape", SHAPES)
def test_standardized_fit_is_affine_invariant(rng, shape):
    n, p, density = SHAPES[shape]
    X, y = make_data(rng, n, p, density=density)
    X, units = (X * 1024).round() / 1024, 2.0 ** rng.integers(-30, 30, p)
    X[:, 0] = np.arange(n) % 17
    y += X[:, 0]
    expected = Lasso(0.1, standardize=True).fit(X, y).coef_
    X[:, 0] += 1.7e9
    X_input = sparse.csr_array(X * units) if density < 1 else X * units
    model = Lasso(1e5, standardize=True).fit(X_input, 1e6 * y + 1e12)
    assert_allclose(model.coef_ * units / 1e6, expected, atol=1e-8)


def test_no_lasso_penalty_is_least_squares_or_ridge(rng):
    X, y = make_data(rng, 30, 4)
    assert_allclose(Lasso(0).fit(X, y).coef_, LinearRegression().fit(X, y).coef_)
    assert_allclose(ElasticNet(0.1, l1_ratio=0).fit(X, y).coef_, Ridge(3).fit(X, y).coef_)
    assert_allclose(Lasso().compute_path(X, y, [0, 1]).coefs[1], Lasso(0).fit(X, y).coef_)
    a = X[:, 0]
    with pytest.warns(UserWarning, match="linearly dependent.*'x0', 'x1', 'x2'"):
        model = Lasso(0).fit(np.c_[a, a, np.full(30, 0.1)], 4 * a + 1)
    assert_allclose([*model.coef_, model.intercept_], [2, 2, 0, 1], atol=1e-12)


@pytest.mark.parametrize("alpha", [1e-3, 1e-9])
def test_dependent_columns_give_bounded_coefficients(rng, alpha):
    group, y = np.arange(40) % 4, rng.standard_normal(40)
    X = np.c_[np.ones(40), np.eye(4)[group]]
    model = Lasso(alpha).fit(X, y)
    assert_allclose(model.predict(X[:4]), np.bincount(group, y) / 10, atol=5 * alpha)
    assert np.abs(model.coef_).max() < 2
    t = 1.7e9 + 60 * np.arange(40)
    model = Lasso(alpha).fit(np.c_[t, t / 3600], 5 + 0.5 * np.arange(40))
    assert_allclose(model.coef_, [1 / 120, 0], atol=1e-8)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize(("n", "p"), [(1, 1), (1, 9), (20, 1), (20, 500)])
def test_constant_input_gives_zero_coefficients(rng, storage, n, p):
    X, y = rng.random((n, p)), rng.random(n)
    for rows, target in (X, np.full(n, 0.1)), (0 * X, y), (0 * X + 0.1, y):
        model = Lasso(1e-3, standardize=True).fit(storage(rows), target)
        assert not model.coef_.any()
        assert model.predict(X[:1]) == pytest.approx(target.mean())
        path = model.compute_path(storage(rows), target, 3)
        assert (path.alphas > 0).all()
        assert not path.df.any()


@pytest.mark.parametrize("shape", SHAPES)
def test_nan_raises_and_leaves_model_unchanged(rng, shape):
    n, p, density = SHAPES[shape]
    X, y = make_data(rng, n, p, density=density)
    model = Lasso(0.1).fit(X[1:], y[1:])
    expected = model.coef_.copy()
    X[0, 5] = np.nan
    X.flags.writeable = False
    X_input = sparse.csr_array(X) if density < 1 else X
    with pytest.raises(ValueError, match=r"X contains NaN.* row 0, column 5"):
        model.fit(X_input, y)
    assert_array_equal(model.coef_, expected)
    assert_allclose(model.set_params(missing="drop").fit(X_input, y).coef_, expected, atol=1e-9)
    assert np.isnan(model.compute_path(X_input, y, 2).predict(X_input)[:, 1]).nonzero() == ([0],)
    with pytest.raises(ValueError, match=r"X contains NaN.* row 0, column 5"):
        Lasso().compute_path(X[1:], y[1:], 2).predict(X_input)


@pytest.mark.parametrize(
    ("parameters", "arguments", "name"),
    [
        ({"l1_ratio": 2}, {}, "l1_ratio"),
        ({"max_iter": 0}, {}, "max_iter"),
        ({"penalty_factor": [1]}, {}, "penalty_factor"),
        ({}, {"alphas": 0}, "alphas"),
        ({}, {"alphas": 0.5}, "alphas"),
        ({}, {"alphas": [1, np.nan]}, "alphas"),
        ({}, {"eps": 1}, "eps"),
    ],
)
def test_invalid_parameters_raise(rng, parameters, arguments, name):
    with pytest.raises(ValueError, match=f"^{name} "):
        ElasticNet(**parameters).compute_path(*make_data(rng, 9, 2), **arguments)


def test_oversized_path_raises_memory_error():
    with pytest.raises(MemoryError, match=r"path of 100,000 × 500,000 .* GB"):
        Lasso().compute_path(sparse.eye_array(3, 500_000), [1, 2, 4], 100_000)


@pytest.mark.parametrize("shape", ["square", "wide"])
def test_max_iter_warns_with_duality_gap(rng, shape):
    X, y = make_data(rng, *SHAPES[shape][:2], correlation=0.95)
    with pytest.warns(ConvergenceWarning, match=r"duality gap is .* Raise max_iter"):
        model = Lasso(0.01, max_iter=2).fit(X, y)
    assert model.n_iter_ == 2
    assert model.dual_gap_ == pytest.approx(compute_duality_gap(model, X, y))


@pytest.mark.parametrize("shape", ["square", "wide"])
def test_warm_start_reduces_iterations(rng, shape):
    X, y = make_data(rng, *SHAPES[shape][:2])
    model = Lasso(0.02, warm_start=True).fit(X, y)
    cold, n_iter = model.coef_, model.n_iter_
    assert model.fit(X, y).n_iter_ < n_iter / 2
    assert_allclose(model.coef_, cold, atol=1e-10)
    assert model.fit(X[:, :3], y).coef_.shape == (3,)


def test_streams_give_the_same_fit(rng):
    X, y = make_data(rng, 90, 12)
    X += 1e6
    weights, parts = rng.random(90), [slice(0, 1), slice(1, 1), slice(1, 7), slice(7, 90)]
    batches = [(X[part], y[part], weights[part]) for part in parts]
    model, online = ElasticNet(0.05, standardize=True), ElasticNet(0.05, standardize=True)
    expected = model.fit(X, y, weights).coef_
    online.fit(*batches[0])
    for batch in batches[1:]:
        online.partial_fit(*batch)
    assert_allclose(online.coef_, expected, atol=1e-10)
    assert_allclose(model.fit_batches(batches).coef_, expected, atol=1e-10)
    assert_allclose(model.fit_moments(Moments.from_data(X, y, weights)).coef_, expected, atol=1e-10)


@pytest.mark.parametrize("n_levels", [3, 400])
def test_frames_with_categories(rng, n_levels):
    frame = pd.DataFrame({"x": rng.random(900), "g": pd.Categorical(np.arange(900) % n_levels)})
    X = np.column_stack([frame.x, np.eye(n_levels)[frame.g]])
    y = X @ rng.standard_normal(n_levels + 1)
    expected = ElasticNet(1e-3, penalty_factor=np.arange(n_levels + 1) > 0).fit(X, y)
    path = ElasticNet(0, penalty_factor=[0, 1]).compute_path(frame, y, [1e-3])
    assert_allclose(path.coefs[0], expected.coef_, atol=1e-9)
    assert_allclose(path.predict(frame[["g", "x"]])[:, 0], expected.predict(X), atol=1e-9)
    assert path.coef_names[:2].tolist() == ["x", "g[0]"]


def test_a_path_plots_each_coefficient(rng):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    X, y = make_data(rng, 30, 3)
    path = Lasso().compute_path(X, np.c_[y, -y], 5)
    lines = path.plot(target=1, ax=figure.subplots()).get_lines()
    assert any(np.array_equal(line.get_ydata(), path.coefs[::-1, 1, 0]) for line in lines)


def test_verbose_shows_progress_bar(rng, capsys):
    Lasso().compute_path(*make_data(rng, 20, 300), 7)
    assert not capsys.readouterr().err
    Lasso(verbose=True).compute_path(*make_data(rng, 20, 300), 7)
    assert "7/7" in capsys.readouterr().err


def test_keyboard_interrupt_stops_kernel(rng, monkeypatch):
    monkeypatch.setattr(target_solver, "MAX_FACTORED_COLUMNS", 0)
    X, y = make_data(rng, 300, 100, correlation=1 - 1e-12)
    model = Lasso(1e-14, tol=0, max_iter=10**9)
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert not hasattr(model, "coef_")


def test_tall_data_is_not_copied(rng):
    X, y = make_data(rng, 30_000, 120)
    tracemalloc.start()
    Lasso(0.05).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 8


def test_pipelines_searches_pickles_and_threads(rng):
    X, y = make_data(rng, 60, 700)
    search = GridSearchCV(make_pipeline(StandardScaler(), Lasso()), {"lasso__alpha": [0.1, 99]})
    copy = pickle.loads(pickle.dumps(search.fit(X, y)))
    expected = Lasso(0.1, standardize=True).fit(X, y).predict(X)
    assert_allclose(copy.predict(X), expected)
    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(lambda _: Lasso(0.1, standardize=True).fit(X, y), range(6)):
            assert_array_equal(model.predict(X), expected)
