import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import (
    GLM,
    FilterSelector,
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeCV,
    SearchCV,
    SubsetSelector,
    cross_val_error,
    load,
    save,
)
from fastreg._model_selection.scores import Scores
from tests.crossval_helpers import assert_equals_refits, get_splits, make_data

pytestmark = pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")
IGNORE_GRID_EDGE = pytest.mark.filterwarnings("ignore:The least held-out error")


@parametrize_with_checks(
    [
        SearchCV(Ridge(), {"alpha": [0.1, 1.0]}, cv=2),
        SearchCV(LogisticRegression(), {"C": [0.1, 1.0]}, cv=2),
        SearchCV(SubsetSelector(), {"n_features": [1]}, cv=2),
        RidgeCV(5),
        RidgeCV(5, cv=2),
    ],
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cv", ["loo", KFold(3)], ids=str)
@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (Ridge(), {"alpha": [5, 0, 0.1], "standardize": [True, False], "positive": [False, True]}),
        (Ridge(), [{"alpha": [[2.0]]}, {"alpha": [1.0], "fit_intercept": [False]}]),
        (LinearRegression(), {"fit_intercept": [True, False], "positive": [False, True]}),
        (DecisionTreeRegressor(random_state=0), {"max_depth": [1, 3]}),
    ],
    ids=["ridge", "two grids", "least squares", "tree"],
)
@IGNORE_GRID_EDGE
def test_equals_refits(rng, cv, model, grid):
    X, y, weights = make_data(rng, 15, scaled=True)
    search = SearchCV(model, grid, cv=cv).fit(X, y, weights)
    candidates = [clone(model).set_params(**params) for params in search.cv_.params]
    assert_equals_refits(search.cv_, candidates, X, y, get_splits(cv, 15), weights)
    predictions = [candidate.fit(X, y, weights).predict(X) for candidate in candidates]
    training = np.average((predictions - y) ** 2, axis=1, weights=weights)
    assert_allclose(search.cv_.train_error, training, rtol=1e-8)
    assert_allclose(search.predict(X), predictions[search.cv_.mean.argmin()])
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize("storage", [np.asarray, sparse.coo_array, pd.DataFrame])
@pytest.mark.parametrize("last", [Ridge(), linear_model.Ridge(tol=1e-12)], ids=["ours", "theirs"])
@IGNORE_GRID_EDGE
def test_pipeline_agrees_with_grid_search(rng, storage, last):
    X, y, _ = make_data(rng)
    model = make_pipeline(MaxAbsScaler(), PolynomialFeatures(), last)
    grid = {"polynomialfeatures__degree": [1, 2], "ridge__alpha": [0.1, 1, 10]}
    ours = SearchCV(model, grid, cv=KFold(4)).fit(storage(X), y)
    theirs = GridSearchCV(model, grid, cv=4, scoring="neg_mean_squared_error").fit(X, y)
    assert_allclose(ours.cv_.mean, -theirs.cv_results_["mean_test_score"], rtol=1e-7)
    assert ours.best_params_ == theirs.best_params_
    assert_allclose(pickle.loads(pickle.dumps(ours)).predict(X), theirs.predict(X), rtol=1e-7)


@IGNORE_GRID_EDGE
def test_weights_reach_every_step_of_a_pipeline(rng):
    X, y, weights = make_data(rng, scaled=True)
    alphas = [0.1, 1.0, 50.0]
    search = SearchCV(
        make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": alphas}, cv=KFold()
    )
    candidates = [Ridge(alpha, standardize=True) for alpha in alphas]
    result = search.fit(X, y, weights).cv_
    assert_equals_refits(result, candidates, X, y, get_splits(KFold(), 40), weights)


def test_pipeline_has_no_test_set_leakage(rng):
    X, y = rng.normal(size=(60, 1000)), rng.normal(size=60)
    model = make_pipeline(SelectKBest(f_regression), LinearRegression())
    result = SearchCV(model, {"selectkbest__k": [5, 20]}).fit(X, y).cv_
    assert (result.mean > y.var()).all()
    assert (result.train_error < 0.7 * y.var()).all()


@pytest.mark.filterwarnings("ignore:No features were selected")
def test_selection_of_no_columns_predicts_the_mean(rng):
    X, y, _ = make_data(rng)
    result = cross_val_error(make_pipeline(SelectKBest(f_regression, k=0), Ridge()), X, y, cv="loo")
    assert_allclose(result.mean, y.var() * (40 / 39) ** 2)


def test_classifier_is_scored_by_deviance(rng):
    X, y, _ = make_data(rng)
    model, labels = linear_model.LogisticRegression(), np.where(y > 3, "yes", "no")
    result = cross_val_error(model, X, labels, cv=StratifiedKFold(4), n_jobs=1)
    log_loss = -cross_val_score(model, X, labels, cv=4, scoring="neg_log_loss")
    assert_allclose(result.fold_errors[0], 2 * log_loss)
    assert result.loss == "Mean deviance"


def test_nested_search_keeps_its_models_loss_and_offset(rng):
    X, _, exposure = make_data(rng)
    y, offset = rng.poisson(exposure * np.exp(0.5 * X[:, 0])), np.log(exposure)
    model = GLM("poisson", alpha=0.1)
    direct = cross_val_error(model, X, y, cv=3, offset=offset)
    with parallel_config("threading"):
        search = SearchCV(make_pipeline(model), {"glm__alpha": [0.1]}, cv=2)
        nested = cross_val_error(search, X, y, cv=3, offset=offset, n_jobs=2)
    assert_allclose(nested.fold_errors, direct.fold_errors, rtol=1e-6)
    assert nested.loss == "Mean deviance"


def test_unsupported_fit_arguments_raise(rng):
    X, y, weights = make_data(rng)
    with pytest.raises(TypeError, match="sample_weight was given"):
        cross_val_error(KNeighborsRegressor(), X, y, sample_weight=weights)
    with pytest.raises(TypeError, match="offset was given"):
        cross_val_error(Ridge(), X, y, offset=weights)


def test_one_standard_error_rule_equals_manual_calculation():
    errors = np.array([[1.0, 3.0], [2.9, 2.9], [3.1, 3.1], [np.nan, 0.0], [2.5, 2.5]])
    result = Scores.from_folds(errors, None).create_result([{}] * 5, complexity=[9, 2, 1, 0, 3])
    assert (result.mean[0], result.se[0]) == (2, 1)
    assert (result.best_index, result.one_se_index) == (0, 1)


@pytest.mark.parametrize(
    ("model", "name", "values", "simplest"),
    [
        (Ridge(), "alpha", [1.0, 100.0, 0.01, 30.0], max),
        (KNeighborsRegressor(), "n_neighbors", [5, 25, 1, 15], max),
        (DecisionTreeRegressor(random_state=0), "max_depth", [7, 5, 6, 9], min),
    ],
)
@IGNORE_GRID_EDGE
def test_one_standard_error_rule_orders_known_parameters(rng, model, name, values, simplest):
    X, y, _ = make_data(rng)
    search = SearchCV(model, {name: values}, rule="1se").fit(X, y + 5 * rng.normal(size=40))
    result = search.cv_
    near = np.compress(result.mean <= (result.mean + result.se)[result.best_index], values)
    assert len(near) > 1
    assert search.best_params_ == {name: simplest(near)}
    assert search.set_params(rule="min").best_score_ == -result.mean[values.index(simplest(near))]
    assert search.best_estimator_.get_params()[name] == simplest(near)


def test_one_standard_error_rule_raises_for_unknown_order(rng):
    X, y = rng.normal(size=(40, 2)), rng.normal(size=40)
    search = SearchCV(Ridge(), {"fit_intercept": [True, False]}, rule="1se")
    with pytest.raises(ValueError, match="complexity="):
        search.fit(X, y)
    for simple in (True, False):
        search.set_params(
            complexity=lambda params, simple=simple: params["fit_intercept"] != simple
        )
        assert search.fit(X, y).best_params_ == {"fit_intercept": simple}


def test_invalid_candidate_leaves_search_unchanged(rng):
    X, y, _ = make_data(rng)
    search = SearchCV(Ridge(), {"alpha": [1.0]}).fit(X, y)
    with pytest.raises(ValueError, match="alpha must be"):
        search.set_params(grid={"alpha": [2.0, -1.0]}).fit(X, y)
    assert search.best_params_ == {"alpha": 1.0}


def test_result_repr_and_progress_bar(rng, capsys):
    X, y, _ = make_data(rng)
    result = RidgeCV(cv=5, verbose=True).fit(X, y).cv_
    assert "5/5" in capsys.readouterr().err
    lines = repr(result).splitlines()
    assert len(lines) < 30
    for rule in ("min", "1se"):
        (line,) = (line for line in lines if line.endswith(rule))
        assert_allclose(float(line.split()[0]), result.params[result.index(rule)]["alpha"], 1e-4)


def test_incomparable_losses_raise(rng):
    X, counts = rng.normal(size=(50, 2)), rng.poisson(3, 50)
    with pytest.raises(ValueError, match="different likelihoods"):
        SearchCV(GLM("poisson"), {"family": ["gaussian", "poisson"]}).fit(X, counts)
    with pytest.raises(TypeError, match="FilterSelector makes no predictions"):
        SearchCV(FilterSelector(), {"k": [1, 2]}).fit(X, counts)


def test_selector_search_has_feature_names_and_output_container(rng, tmp_path):
    X, y, _ = make_data(rng)
    search = SearchCV(SubsetSelector(), {"n_features": [1, 2]})
    pipeline = clone(make_pipeline(search, Ridge()).set_output(transform="pandas")).fit(X, y)
    assert not hasattr(search.estimator, "_sklearn_output_config")
    save(pipeline[0], tmp_path / "search.npz")
    for fitted in (pipeline[0], load(tmp_path / "search.npz")):
        assert fitted.get_feature_names_out().tolist() == ["x0", "x1"]
        assert fitted.transform(X).columns.tolist() == ["x0", "x1"]
        assert fitted.best_score_ == -fitted.cv_.mean[1]
        assert type(fitted.set_output(transform="default").transform(X)) is np.ndarray
    assert not hasattr(search, "best_score_")
    assert not hasattr(SearchCV(Ridge(), {}), "get_feature_names_out")


def test_predict_during_refit_uses_the_previous_model(rng):
    X, y, _ = make_data(rng)
    is_refitting, can_finish = Event(), Event()

    class BlockingRidge(linear_model.Ridge):
        def fit(self, X, y):
            if len(y) == 39:
                is_refitting.set()
                assert can_finish.wait(60)
            return super().fit(X, y)

    search = SearchCV(BlockingRidge(), {}, cv=2).fit(X, y)
    expected = search.predict(X)
    with ThreadPoolExecutor(1) as pool:
        refit = pool.submit(search.fit, X[1:], -y[1:])
        assert is_refitting.wait(60)
        during = search.predict(X)
        can_finish.set()
    assert_allclose(during, expected)
    assert_allclose(refit.result().predict(X), Ridge().fit(X[1:], -y[1:]).predict(X))


@pytest.mark.parametrize("step", [StandardScaler(), FilterSelector(2)], ids=repr)
def test_pipeline_accepts_a_record_batch(rng, step):
    X, y, _ = make_data(rng)
    batch = pa.record_batch(dict(zip("abcd", X.T, strict=True)))
    search = SearchCV(make_pipeline(step, Ridge()), {"ridge__alpha": [0, 10, 100]}, cv=3)
    assert_allclose(clone(search).fit(batch, pa.array(y)).cv_.mean, search.fit(X, y).cv_.mean)


def test_version_1_file_has_best_score():
    search = load(Path(__file__).parent / "saved" / "v1" / "search.npz")
    assert search.best_score_ == -search.cv_.mean.min()


def test_parallel_refits_finish_after_main_thread_exits():
    script = """
import threading, numpy as np, fastreg as fr
def run():
    threading.main_thread().join()
    X = np.arange(40.0)[:, None]
    print(fr.cross_val_error(fr.SGDRegressor(), X, X[:, 0], cv=4, n_jobs=2).fold_errors.shape)
threading.Thread(target=run).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "(1, 4)\n", result.stderr
