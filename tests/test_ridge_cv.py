import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model
from sklearn.model_selection import KFold, PredefinedSplit, ShuffleSplit, TimeSeriesSplit

from fastreg import LinearRegression, Ridge, RidgeCV, cross_val_error
from fastreg._kernels.folds import generate_fold_labels
from fastreg._solvers import method_selection
from tests.crossval_helpers import assert_equals_refits, assert_same_result, get_splits, make_data

pytestmark = pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")

ALPHAS = [0.3, 1e-6, 1e8, 20.0]


def assert_equals_ridge_refits(X, y, weights, cv, alphas=ALPHAS, rtol=1e-8, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least held-out error")
        model = RidgeCV(alphas, cv=cv, **options).fit(X, y, weights)
    candidates = [Ridge(alpha, **options) for alpha in alphas]
    dense = X.toarray() if sparse.issparse(X) else X
    assert_equals_refits(model.cv_, candidates, dense, y, get_splits(cv, len(y)), weights, rtol)
    final = Ridge(model.alpha_, **options).fit(dense, y, weights)
    assert_allclose(model.predict(X), final.predict(dense), atol=1e-7)


@pytest.mark.parametrize("cv", ["loo", KFold(4), TimeSeriesSplit(2)], ids=["loo", "4", "time"])
@pytest.mark.parametrize("shape", [(24, 4), (12, 30)], ids=["tall", "wide"])
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "scaled"])
@pytest.mark.parametrize("kind", ["plain", "standardize", "free", "origin", "sparse"])
def test_equals_refits(rng, cv, shape, scaled, kind):
    X, y, weights = make_data(rng, *shape, scaled)
    options = {
        "standardize": {"standardize": True},
        "free": {"penalty_factor": np.arange(shape[1]) % 17},
        "origin": {"fit_intercept": False},
    }.get(kind, {})
    if kind == "sparse":
        X = sparse.csr_array(X * (rng.random(shape) < 0.6))
    assert_equals_ridge_refits(X, y, weights if scaled else None, cv, rtol=1e-7, **options)


@pytest.mark.parametrize("cv", ["loo", KFold(3), ShuffleSplit(3, random_state=0)], ids=str)
@pytest.mark.parametrize("shape", [(20, 4), (8, 20)], ids=["tall", "wide"])
def test_several_targets_and_no_penalty(rng, cv, shape):
    X, y, weights = make_data(rng, *shape)
    assert_equals_ridge_refits(X, np.c_[y, X[:, 3] ** 2], weights, cv, [0.0, 1.0])


@pytest.mark.parametrize("cv", ["loo", KFold(4)], ids=str)
@pytest.mark.parametrize(
    "defect", ["singleton column", "collinear but one row", "close", "exact y", "one y"]
)
def test_equals_refits_where_cross_products_are_inaccurate(rng, cv, defect):
    X, y, _ = make_data(rng, 24)
    if defect == "singleton column":
        X[:, 3] = np.arange(24) == 5
    elif defect == "collinear but one row":
        X[1:, 3] = X[1:, 0] / 3
    elif defect == "close":
        X[:, 3] = X[:, 0] + 1e-6 * X[:, 3]
    elif defect == "exact y":
        y = X @ [1, 2, 3, 4] + 1e-7 * y**2
    else:
        y = np.where(np.arange(24) == 0, 7.0, 2.0)
    assert_equals_ridge_refits(X, y, None, cv, [0.0, 1e-9, 1.0], rtol=1e-6)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("alphas", [[0.0], [1e-12, 1e-8, 1.0]])
def test_row_with_singleton_column_is_not_refitted(rng, monkeypatch, storage, alphas):
    X, y, weights = make_data(rng, 40)
    X = np.c_[X, np.eye(40, 25) * rng.uniform(1, 3, 25)]
    monkeypatch.setattr("fastreg._model_selection.ridge._compute_refit_errors", None)
    assert_equals_ridge_refits(storage(X), y, weights, "loo", alphas)


@pytest.mark.parametrize("cv", ["loo", KFold(4)], ids=str)
@pytest.mark.parametrize("p", [17, 18, 21, 22, 23, 24])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_nearly_square(rng, cv, p, fit_intercept):
    X, y, weights = make_data(rng, 24, p)
    assert_equals_ridge_refits(
        X, y, weights, cv, [1e-9, 1e-4, 1.0, 30.0, 1e4], 1e-7, fit_intercept=fit_intercept
    )


def test_no_penalty_gives_press(rng):
    X, y, _ = make_data(rng)
    design = np.c_[np.ones(40), X]
    hat = design @ np.linalg.pinv(design)
    press = np.sum(((y - hat @ y) / (1 - hat.diagonal())) ** 2)
    assert_allclose(RidgeCV([0.0, 1.0]).fit(X, y).cv_.mean[0], press / 40)
    assert_allclose(cross_val_error(LinearRegression(), X, y, cv="loo").mean, press / 40)


def test_many_rows_agree_with_scikit_learn(rng):
    X, y, weights = make_data(rng, 30_000, 12)
    alphas = np.geomspace(1e-2, 1e6, 40)
    expected = linear_model.RidgeCV(alphas, store_cv_results=True).fit(X, y, weights)
    model = RidgeCV(alphas).fit(X, y, weights)
    assert_allclose(model.cv_.mean, expected.cv_results_.sum(axis=0) / weights.sum(), rtol=1e-9)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    assert model.cv_.fold_errors is None


def test_many_columns_agree_with_scikit_learn(rng):
    X, y, _ = make_data(rng, 100, 3000)
    expected = linear_model.RidgeCV([1.0, 1e3], store_cv_results=True).fit(X, y)
    model = RidgeCV([1.0, 1e3]).fit(X, y)
    assert_allclose(model.cv_.fold_errors, expected.cv_results_.T, rtol=1e-7)
    assert_allclose(model.coef_, expected.coef_, atol=1e-10)


@pytest.mark.filterwarnings("ignore:The least held-out error")
@pytest.mark.parametrize("cv", [None, 5])
def test_alpha_per_target(rng, cv):
    X, y, _ = make_data(rng)
    Y = np.c_[y, rng.normal(size=40)]
    joint = RidgeCV(ALPHAS, cv=cv, alpha_per_target=True).fit(X, Y)
    assert joint.alpha_[0] < joint.alpha_[1]
    for j in range(2):
        separate = RidgeCV(ALPHAS, cv=cv).fit(X, Y[:, j])
        assert_same_result(joint.cv_[j], separate.cv_)
        assert_allclose(joint.coef_[j], separate.coef_)
        assert_allclose(joint.best_score_[j], separate.best_score_)


@pytest.mark.parametrize(("n", "cv"), [(30, "loo"), (201, 10)])
def test_default_folds_when_standardizing(rng, n, cv):
    X, y, _ = make_data(rng, n)
    default, stated = (RidgeCV(5, cv=choice, standardize=True).fit(X, y) for choice in (None, cv))
    assert_same_result(default.cv_, stated.cv_)


def test_sparse_data_too_large_to_decompose(rng, monkeypatch):
    monkeypatch.setattr(method_selection, "MAX_GRAM_COLUMNS", 3)
    X, y, weights = make_data(rng, 12, 5)
    for cv in ("loo", KFold(3)):
        assert_equals_ridge_refits(sparse.csr_array(X), y, weights, cv)


def make_spectra(rng, noise):
    """Wide rows that share one large factor, so that the signal is in small directions."""
    factors = rng.normal(size=(40, 3))
    X = 1e4 * rng.normal(size=(40, 1)) * rng.uniform(1, 2, 90) + factors @ rng.normal(size=(3, 90))
    return X + noise * rng.normal(size=X.shape), factors @ [1, 2, 3] + 0.1 * rng.normal(size=40)


@pytest.mark.parametrize("kind", ["plain", "spectra"])
def test_wide_batches_use_grid_of_fit(rng, kind):
    X, y = make_spectra(rng, 0.1) if kind == "spectra" else make_data(rng, 20, 50)[:2]
    whole = RidgeCV(30, cv=5).fit(X, y)
    streamed = RidgeCV(30, cv=5).fit_batches([(X[:9], y[:9]), (X[9:], y[9:])])
    assert_allclose(streamed.alphas_, whole.alphas_, rtol=1e-10)
    assert_allclose(streamed.predict(X), whole.predict(X), atol=1e-7)


def make_graded_data(seed, orders, p=200):
    """Wide weighted rows whose column units span 10^±orders."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, p)) * np.logspace(-orders, orders, p)
    y = (X / X.std(axis=0))[:, -30:].sum(axis=1) + rng.normal(size=40)
    return X, y, rng.uniform(0.2, 3, 40)


@pytest.mark.parametrize(("seed", "orders"), [(2, 4), (0, 3), (1, 4), (3, 6), (4, 6)])
@pytest.mark.parametrize(
    "options", [{}, {"fit_intercept": False}, {"penalty_factor": np.arange(100) % 47}], ids=str
)
def test_wide_graded_batches_select_alpha_of_fit(seed, orders, options):
    X, y, weights = make_graded_data(seed, orders, 100)
    expected = RidgeCV(30, cv=5, **options).fit(X, y, weights)
    batches = [(X[rows], y[rows], weights[rows]) for rows in (slice(15), slice(15, None))]
    model = RidgeCV(30, cv=5, **options).fit_batches(batches)
    assert_allclose(model.alphas_, expected.alphas_, rtol=1e-10)
    assert_allclose(model.cv_.mean, expected.cv_.mean, rtol=1e-7)
    assert_allclose(model.alpha_, expected.alpha_, rtol=1e-10)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-7)


def test_wide_batch_errors_at_small_alphas_equal_single_fits():
    X, y, weights = make_graded_data(2, 4)
    alphas = [1e8, 3e5, 1e-7, 1e-9, 1e-11, 1e-13]
    model = RidgeCV(alphas, cv=5).fit_batches([(X, y, weights)])
    candidates = [Ridge(alpha) for alpha in alphas]
    splits = get_splits(PredefinedSplit(generate_fold_labels(0, 40, 5, 0)), 40)
    assert_equals_refits(model.cv_, candidates, X, y, splits, weights, 1e-7)
    assert model.alpha_ == 3e5


def test_default_grid_ends_before_errors_differ_by_rounding():
    X, y, _ = make_graded_data(0, 4, 120)
    errors = RidgeCV(cv=10).fit(X, y).cv_.mean
    assert errors.argmin() == len(errors) - 1
    assert errors[-2] / errors[-1] - 1 > 1e-11


@pytest.mark.parametrize("cv", [None, 5])
@pytest.mark.parametrize("kind", ["large column", "wide", "spectra", "timestamps"])
def test_default_grid_reaches_least_error(rng, kind, cv):
    if kind == "spectra":
        X, y = make_spectra(rng, 0.1)
    elif kind == "timestamps":
        start, length = 1.7e9 + rng.uniform(0, 3e7, 200), rng.uniform(0, 20, 200)
        X, y = np.c_[start, start + length], length + rng.normal(size=200)
    else:
        X = rng.normal(size=(30, 40) if kind == "wide" else (200, 4))
        X[:, 0] = rng.normal(5e4, 2e4, len(X))
        y = X[:, :4] @ [1e-4, 1, 2, 3] + rng.normal(size=len(X))
    exhaustive = RidgeCV([0, *np.geomspace(1e-8, 1e20, 113)], cv=cv).fit(X, y)
    assert RidgeCV(cv=cv).fit(X, y).cv_.mean.min() < 1.01 * exhaustive.cv_.mean[1:].min()


def test_best_alpha_at_edge_of_given_grid_warns(rng):
    X, y, _ = make_data(rng)
    with pytest.warns(UserWarning, match="edge of the grid"):
        RidgeCV([1e2, 1e3, 1e4]).fit(X, y)


def test_oversized_grid_raises(rng):
    X, y, _ = make_data(rng)
    with pytest.raises(ValueError, match="the limit is 100,000"):
        RidgeCV(10**9).fit(X, y)
    with pytest.raises(ValueError, match="the limit is 100,000"):
        Ridge().compute_path(X, y, 10**9)
