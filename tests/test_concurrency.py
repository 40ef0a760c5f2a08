"""One model that several threads use."""

import copy
import gc
import inspect
import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from every_estimator import ALL_ESTIMATORS, create_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastreg as fr
from fastreg._estimators import concurrency, lazy

INCREMENTAL = [
    fr.LinearRegression(),
    fr.Ridge(),
    fr.Lasso(0.1),
    fr.ElasticNet(0.1),
    fr.PolynomialRegression(2),
    fr.RBFRegression(np.eye(3), 1.0, normalize=False),
    fr.SGDRegressor(),
]
PREDICTION_METHODS = [
    "predict",
    "predict_interval",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
]
ROW_METHODS = ["predict", "predict_proba", "predict_interval", "transform"]


@pytest.fixture(autouse=True)
def _shorten_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


class CallbackArray:
    """Calls a function at a fixed point inside the method that converts it to an array."""

    def __init__(self, array, callback):
        self.array, self.callback = array, callback

    def __array__(self, dtype=None, copy=None):
        self.callback()
        return self.array


@pytest.mark.parametrize("model", INCREMENTAL, ids=repr)
def test_partial_fit_from_four_threads_counts_all_rows(model):
    X, y = create_data(model, 1000)
    batches = list(zip(np.split(X, 20), np.split(y, 20), strict=True))
    model = clone(model).partial_fit(*batches[0])
    sequential = copy.deepcopy(model).partial_fit(X[50:], y[50:])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: model.partial_fit(*batch), batches[1:]))
    if isinstance(model, fr.SGDRegressor):
        assert model._state.moments.n_samples == 1000
    else:
        assert_allclose(model.predict(X), sequential.predict(X), atol=1e-6)


@pytest.mark.parametrize("model", ALL_ESTIMATORS, ids=repr)
def test_refit_during_method_call_does_not_change_result(model):
    X, y = create_data(model)
    fitted = clone(model).fit(X, y)
    for name in ROW_METHODS:
        if hasattr(fitted, name) and (name != "predict_interval" or hasattr(fitted, "stderr_")):
            options = {"kind": "confidence"} if name == "predict_interval" else {}
            refitted = copy.deepcopy(fitted)
            rows = CallbackArray(X, lambda target=refitted: target.fit(X[:, 1:], y))
            result = getattr(refitted, name)(rows, **options)
            assert refitted.n_features_in_ == 2
            assert_array_equal(result, getattr(fitted, name)(X, **options))


# SearchCV delegates to best_estimator_, which takes its own snapshot.
@pytest.mark.parametrize(
    "model", [x for x in ALL_ESTIMATORS if not isinstance(x, fr.SearchCV)], ids=repr
)
def test_every_public_member_has_its_decorator(model):
    decorators = {"partial_fit": concurrency.hold_update_lock}
    decorators |= dict.fromkeys([*PREDICTION_METHODS, "predict_terms"], lazy.wrap_prediction)
    checked_names = []
    for name in dir(type(model)):
        member = inspect.getattr_static(model, name)
        function = member.fget if isinstance(member, property) else getattr(member, "fn", member)
        if name.startswith(("_", "fit", "set_")) or name == "get_metadata_routing":
            continue
        if inspect.isfunction(function) and function.__module__.startswith("fastreg."):
            expected = decorators.get(name, concurrency.use_snapshot)(function).__code__
            outermost = inspect.unwrap(function, stop=lambda f, code=expected: f.__code__ is code)
            assert outermost.__code__ is expected, name
            checked_names.append(name)
    assert {"predict", "transform"} & set(checked_names)


def test_subclass_methods_are_not_replaced():
    def predict(self, X):
        return 2 * fr.Ridge.predict(self, X)

    assert type("DoubledRidge", (fr.Ridge,), {"predict": predict}).predict is predict


def test_readers_in_another_thread_see_old_or_new_model():
    X, y = create_data(fr.LinearRegression())
    targets = [y, 5 - 3 * y**2]
    readers = [
        lambda model: model.predict(X).tolist(),
        lambda model: model.tvalues_.tolist(),
        lambda model: str(model.summary()),
        lambda model: pickle.loads(pickle.dumps(model)).predict(X).tolist(),
    ]
    models = [fr.LinearRegression().fit(X, target) for target in targets]
    expected = [read(model) for read in readers for model in models]
    with ThreadPoolExecutor(1) as pool:
        refits = pool.submit(lambda: [models[0].fit(X, target) for target in targets * 100])
        for _ in range(30):
            assert all(read(models[0]) in expected for read in readers)
        refits.result()


def test_update_lock_is_deleted_with_model():
    model = fr.Ridge().partial_fit(*create_data(fr.Ridge()))
    key = id(model)
    assert key in concurrency._update_locks
    del model
    gc.collect()
    assert key not in concurrency._update_locks


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this platform")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_during_partial_fit_does_not_deadlock():
    model, barrier = fr.Ridge(), threading.Barrier(2, timeout=60)
    X, y = create_data(model)
    child = multiprocessing.get_context("fork").Process(target=model.partial_fit, args=(X, y))
    with ThreadPoolExecutor(1) as pool:
        rows = CallbackArray(X, lambda: (barrier.wait(), barrier.wait()))
        update = pool.submit(model.partial_fit, rows, y)
        barrier.wait()
        child.start()
        barrier.wait()
        update.result()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
