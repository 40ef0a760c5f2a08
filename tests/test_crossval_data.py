"""Cross-validation on frames, streams and awkward input."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline

from fastreg import ElasticNetCV, Lasso, LassoCV, LinearRegression, Ridge, RidgeCV, cross_val_error
from tests.crossval_helpers import assert_equals_refits, assert_same_result, get_splits, make_data

pytestmark = pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")

EACH_MODEL = pytest.mark.parametrize(
    "model",
    [
        RidgeCV(12, cv=4),
        LassoCV(alphas=12, cv=4, standardize=True),
        ElasticNetCV(l1_ratio=[0.3, 0.9], alphas=6, cv=4),
    ],
    ids=lambda model: type(model).__name__,
)


def make_frame_with_rare_levels(rng, n_numeric=2):
    """Each factor's first and last levels have one row each."""
    X, y, weights = make_data(rng, 24, n_numeric)
    frame = pd.DataFrame(X).add_prefix("x")
    frame["f"] = ["a", "z", "y", "y", *rng.choice(list("bcd"), 20, p=[0.6, 0.2, 0.2])]
    frame["g"] = pd.Categorical([*rng.choice(list("pq"), 22), "r", "o"])
    return frame, y + 3 * (frame["f"] == "b").to_numpy(), weights


@pytest.mark.parametrize("cv", ["loo", KFold(3)], ids=str)
@pytest.mark.parametrize(
    ("model", "n_numeric"),
    [
        (LinearRegression(), 2),
        (LinearRegression(fit_intercept=False), 2),
        (Ridge(0.5), 2),
        (Ridge(0.5), 30),
        (Ridge(0.5, standardize=True), 2),
        (Ridge(0.5, penalty_factor=[1, 1, 0, 1]), 2),
        (Lasso(0.02), 2),
        (Lasso(0.1), 120),
    ],
    ids=str,
)
def test_level_that_a_fold_lacks_gets_the_average_effect(rng, cv, model, n_numeric):
    frame, y, weights = make_frame_with_rare_levels(rng, n_numeric)
    if isinstance(model, Ridge):  # without its penalty, their effects could not be told apart
        frame.loc[[1, 22], "g"] = ["r", "p"]
    lenient = clone(model).set_params(unknown="mean")
    result = cross_val_error(model, frame, y, cv=cv, sample_weight=weights)
    assert_equals_refits(result, [lenient], frame, y, get_splits(cv, 24), weights)


def test_refits_take_frames_with_rare_levels(rng):
    frame, y, _ = make_frame_with_rare_levels(rng)
    other = pl.DataFrame({name: list(column) for name, column in frame.items()})
    refitted = cross_val_error(make_pipeline(Ridge()), other, pl.Series(y), cv=3)
    assert_same_result(refitted, cross_val_error(Ridge(), frame, y, cv=3))


@EACH_MODEL
@pytest.mark.parametrize("edges", [[], [0, 1, 1, 2, 7, 50], range(3, 90, 3)], ids=len)
def test_batches_of_any_sizes_equal_fit(rng, model, edges):
    X, y, weights = make_data(rng, 90, scaled=True)
    weights[::11], X[40:44, 0] = 0, np.nan
    model = clone(model).set_params(missing="drop")
    whole = clone(model).fit(X, y, weights)
    model.fit_batches(zip(*(np.split(part, edges) for part in (X, y, weights)), strict=True))
    assert_same_result(model.cv_, whole.cv_, rtol=1e-7)
    assert_allclose(model.coef_, whole.coef_, rtol=1e-6)
    assert model.n_dropped_ == whole.n_dropped_ == 4


@EACH_MODEL
def test_batches_of_frames_with_a_late_level(rng, model):
    frame, y, _ = make_frame_with_rare_levels(rng)
    frame["f"] = frame["f"].astype("category")
    whole = clone(model).set_params(unknown="mean").fit(frame, y)
    streamed = clone(whole).fit_batches((frame[i : i + 5], y[i : i + 5]) for i in range(0, 24, 5))
    assert_same_result(streamed.cv_, whole.cv_, rtol=1e-7)
    unseen = frame.assign(f="new")
    assert_allclose(streamed.predict(unseen), whole.predict(unseen), rtol=1e-7)


@EACH_MODEL
def test_dask_equals_fit(rng, model):
    da = pytest.importorskip("dask.array")
    X, y, _ = make_data(rng, 90)
    lazy = clone(model).fit(da.from_array(X, (13, 4)), da.from_array(y, 13))
    assert_same_result(lazy.cv_, clone(model).fit(X, y).cv_)


def test_batches_with_correlated_drift(rng):
    drift = np.repeat(1e6 * np.arange(10), 30)[:, None]
    X = drift + rng.normal(size=(300, 2))
    y = X @ [1.0, -1.0] + 0.1 * rng.normal(size=300)
    model = RidgeCV([0.0, 10.0], cv=5)
    streamed = clone(model).fit_batches(zip(np.split(X, 10), np.split(y, 10), strict=True))
    assert_same_result(streamed.cv_, model.fit(X, y).cv_, rtol=1e-7)
    assert_allclose(streamed.cv_.mean[0], 0.01, rtol=0.2)


@pytest.mark.parametrize(
    "model",
    [RidgeCV(cv="loo"), LassoCV(shuffle=False), LassoCV(cv=KFold())],
    ids=str,
)
def test_batches_raise_for_folds_that_need_all_rows(rng, model):
    with pytest.raises(ValueError, match="such as cv=10"):
        model.fit_batches([make_data(rng)])


def test_default_ridge_takes_ten_folds_from_batches_and_dask(rng):
    da = pytest.importorskip("dask.array")
    X, y, _ = make_data(rng, 90)
    expected = RidgeCV(8, cv=10).fit(X, y).cv_
    assert_same_result(RidgeCV(8).fit_batches([(X[:7], y[:7]), (X[7:], y[7:])]).cv_, expected)
    assert_same_result(RidgeCV(8).fit(da.from_array(X, (13, 4)), y).cv_, expected)


@pytest.mark.parametrize("source", [np.random.default_rng, np.random.RandomState])
def test_batches_draw_one_seed_from_a_generator(rng, source):
    X, y, _ = make_data(rng, 90)
    streamed = LassoCV(random_state=source(1)).fit_batches([(X[:7], y[:7]), (X[7:], y[7:])])
    assert_same_result(streamed.cv_, LassoCV(random_state=source(1)).fit(X, y).cv_)
    assert not isinstance(streamed.random_state, int)


@EACH_MODEL
def test_too_few_rows_for_the_folds(rng, model):
    with pytest.raises(ValueError, match="needs at least 4 rows"):
        clone(model).fit_batches([make_data(rng, 3)])


@pytest.mark.parametrize("model", [RidgeCV(), RidgeCV(cv=4), LassoCV()], ids=str)
class TestAwkwardInput:
    def test_storage_does_not_matter(self, rng, model):
        X, y, _ = make_data(rng)
        X = (X + 1000).astype(np.float32)
        expected = clone(model).fit(X.astype(np.float64), y).cv_
        X.flags.writeable = False
        for stored in (X, np.asfortranarray(X), X.astype(">f8"), X[::-1].copy()[::-1]):
            assert_same_result(clone(model).fit(stored, y).cv_, expected)

    def test_large_offset(self, model):
        k = np.arange(20.0)
        fitted = clone(model).fit(1.7e9 + 60 * k[:, None], 5 + 0.5 * k)
        assert_allclose(fitted.coef_, 1 / 120, rtol=2e-3)

    @pytest.mark.parametrize("order", [[0, 1], [1, 0]])
    def test_units_do_not_matter_when_standardizing(self, rng, model, order):
        X = np.c_[rng.normal(5e6, 2e6, 50), rng.uniform(0, 1, 50)]
        fitted = clone(model).set_params(standardize=True).fit(X[:, order], X @ [1e-6, 10] + 3)
        assert_allclose(fitted.coef_[order], [1e-6, 10], rtol=3e-3)

    @pytest.mark.parametrize("p", [1, 30])
    def test_constant_y_or_x(self, rng, model, p):
        X, y = rng.normal(size=(12, p)), rng.normal(size=12)
        assert_allclose(clone(model).fit(X, np.full(12, 0.1)).predict(X[:1]), 0.1)
        assert_allclose(clone(model).fit(np.full((12, p), 0.1), y).predict(X[:1]), y.mean())

    @pytest.mark.parametrize("p", [4, 60])
    def test_nan_is_located(self, rng, model, p):
        X, y, _ = make_data(rng, 40, p)
        X[17, 2] = np.nan
        with pytest.raises(ValueError, match="row 17, column 2"):
            clone(model).fit(X, y)
