"""Inputs that break regression libraries, on every estimator that they apply to."""

import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from threadpoolctl import threadpool_info

from fastreg._runtime import threads
from tests.every_estimator import (
    ALL_ESTIMATORS,
    SCALE_INVARIANT_ESTIMATORS,
    accepts_sparse,
    create_data,
    fit_and_compute_output,
    output,
)
from tests.test_input import ARRAY_FORMATS

parametrize_all = pytest.mark.parametrize("model", ALL_ESTIMATORS, ids=repr)
parametrize_scale_invariant = pytest.mark.parametrize("model", SCALE_INVARIANT_ESTIMATORS, ids=repr)


def get_sparse_tolerance(model):
    """SGD takes other steps on sparse rows, and agrees to about a prediction's standard error."""
    return 0.15 if "SGD" in repr(model) else 1e-7


@parametrize_scale_invariant
@pytest.mark.parametrize("column", range(3))
def test_fit_is_invariant_to_column_scale_and_shift(model, column):
    X, y = create_data(model)
    transformed = X.copy()
    transformed[:, column] = 1.7e9 + 2**16 * X[:, column]
    assert_allclose(
        fit_and_compute_output(model, transformed, y),
        fit_and_compute_output(model, X, y),
        atol=1e-6,
    )


@parametrize_all
def test_float32_with_large_mean_equals_float64(model):
    X, y = create_data(model)
    X = (X + 100).astype(np.float32)
    expected = fit_and_compute_output(model, X.astype(float), y)
    assert_allclose(fit_and_compute_output(model, X, y), expected, rtol=1e-6, atol=1e-6)


@parametrize_all
@pytest.mark.parametrize(
    "kind",
    ["read-only", "unaligned", "big-endian", "integer", "masked", "non-canonical CSR", "reversed"],
)
def test_unusual_array_formats_give_same_fit(model, kind):
    if "CSR" in kind and not accepts_sparse(model):
        pytest.skip("takes no sparse input")
    X, y = create_data(model)
    X = np.round(8 * X)
    converted = X[::-1, ::-1].copy()[::-1, ::-1] if kind == "reversed" else ARRAY_FORMATS[kind](X)
    before = pickle.dumps((converted, y))
    tolerance = get_sparse_tolerance(model) if "CSR" in kind else 1e-7
    assert_allclose(
        fit_and_compute_output(model, converted, y),
        fit_and_compute_output(model, X, y),
        atol=tolerance,
    )
    assert pickle.dumps((converted, y)) == before


@parametrize_all
def test_zero_weight_equals_dropped_row(model):
    X, y = create_data(model)
    weights = np.resize([1.0, 2, 0, 3], len(y))
    kept, corrupted = weights > 0, X + 1e3 * (weights == 0)[:, None]
    fitted = clone(model).fit(corrupted, y, sample_weight=weights)
    expected = clone(model).fit(X[kept], y[kept], sample_weight=weights[kept])
    assert_allclose(output(fitted, X), output(expected, X), atol=1e-8)


@parametrize_all
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_raises_with_location_and_keeps_model(model, value):
    X, y = create_data(model)
    fitted = clone(model).fit(X, y)
    before, invalid_X, invalid_weights = pickle.dumps(fitted), X.copy(), np.ones(len(y))
    invalid_X[[7, 9], [2, 1]] = invalid_weights[5] = value
    with pytest.raises(ValueError, match=r"X contains .* row 7, column 2"):
        fitted.fit(invalid_X, y)
    with pytest.raises(ValueError, match=r"sample_weight contains .* row 5\."):
        fitted.fit(X, y, sample_weight=invalid_weights)
    with pytest.raises(ValueError, match="0 sample"):
        fitted.fit(X[:0], y[:0])
    if "Basis" not in repr(model):
        with pytest.raises(ValueError, match=r"y contains .* row 3\."):
            fitted.fit(X, np.where(np.arange(len(y)) == 3, value, y))
    assert pickle.dumps(fitted) == before
    if "Selector" not in repr(model):
        with pytest.raises(ValueError, match=r"X contains .* row 7, column 2"):
            output(fitted, invalid_X)


@parametrize_all
def test_predict_single_row_of_single_column(model):
    X, y = create_data(model)
    fitted = clone(model).fit(X[:, :1], y)
    assert_allclose(output(fitted, X[:1, :1]), output(fitted, X[:, :1])[:1], atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [m for m in ALL_ESTIMATORS if hasattr(m, "predict") and not hasattr(m, "predict_proba")],
    ids=repr,
)
def test_constant_target(model):
    X, y = create_data(model)
    assert_allclose(clone(model).fit(X, np.full(len(y), 3.0)).predict(X), 3, atol=1e-8)


@parametrize_all
@pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")
def test_collinear_columns_give_finite_stable_output(model):
    X, y = create_data(model)
    t = 1.7e9 + 600 * X[:, 0]
    X = np.c_[t, t / 3600, np.full(len(y), 0.1), X[:, 1]]
    fitted = clone(model).fit(X, y)
    assert np.isfinite(output(fitted, X)).all()
    if hasattr(fitted, "predict"):
        assert fitted.score(X, y) > 0.3
        perturbed = X * [1 + 1e-15, 1 - 1e-15, 1 + 1e-15, 1]
        assert_allclose(output(fitted, perturbed), output(fitted, X), atol=1e-4)


@parametrize_all
def test_frame_columns_are_matched_by_name(model):
    X, y = create_data(model)
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    fitted = clone(model).fit(table, pd.Series(y))
    assert_allclose(
        output(fitted, table[["c", "a", "b"]]), fit_and_compute_output(model, X, y), atol=1e-8
    )


@pytest.mark.parametrize("model", [m for m in ALL_ESTIMATORS if hasattr(m, "predict")], ids=repr)
@pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")
def test_unseen_level_raises_with_name(model):
    X, y = create_data(model)
    table = pd.DataFrame({"x": X[:, 0], "town": np.where(X[:, 1] > 0, "Bath", "Ely")})
    with pytest.raises(ValueError, match=r"'town'.*('Hull'|categor)"):
        clone(model).fit(table, y).predict(table.assign(town="Hull"))


@pytest.mark.parametrize("model", [m for m in ALL_ESTIMATORS if accepts_sparse(m)], ids=repr)
def test_sparse_columns_with_different_scales_equal_dense(model):
    X, y = create_data(model)
    X = np.where(np.abs(X) > 0.8, X, 0) * [1, 1e2, 1e4]
    actual, expected = (
        fit_and_compute_output(model, convert(X), y) for convert in (sparse.csr_array, np.array)
    )
    assert_allclose(actual, expected, rtol=1e-7, atol=get_sparse_tolerance(model))


def fit_all_estimators(_=None):
    return [fit_and_compute_output(model, *create_data(model, 3_000)) for model in ALL_ESTIMATORS]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this platform")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_and_threads():
    limits, expected = threadpool_info(), fit_all_estimators()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        runs = [pool.apply_async(fit_all_estimators).get(timeout=600)]
    with ThreadPoolExecutor(2) as pool:
        runs += pool.map(fit_all_estimators, range(2))
    for run in runs:
        for model, actual, reference in zip(ALL_ESTIMATORS, run, expected, strict=True):
            assert_allclose(actual, reference, atol=1e-10, err_msg=repr(model))
    assert_array_equal(*([pool["num_threads"] for pool in i] for i in (threadpool_info(), limits)))


@parametrize_all
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_tall_integers(model, convert):
    X, y = create_data(model, 1_100)
    X = np.round(10 * X)
    result = fit_and_compute_output(model, convert(X.astype(np.int16)), y)
    assert_allclose(result, fit_and_compute_output(model, X, y), atol=1e-7)


@parametrize_all
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, pd.DataFrame, sparse.csr_array])
def test_small_chunks_and_tasks_give_same_fit(model, convert, monkeypatch):
    if convert is sparse.csr_array and not accepts_sparse(model):
        pytest.skip("dense only")
    X, y = create_data(model, 1_500)
    expected = fit_and_compute_output(model, convert(X), y)
    for name, work in {"_TASK_WORK": 50, "_CHUNK_WORK": 2e4, "_LONG_CALL_WORK": 0}.items():
        monkeypatch.setattr(threads, name, work)
    with threads.use_threads(3):
        assert_allclose(fit_and_compute_output(model, convert(X), y), expected, atol=1e-7)
