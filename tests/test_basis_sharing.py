"""Streams and cross-validation, which must equal in-memory refits."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import KFold, ParameterGrid, TimeSeriesSplit

from fastreg import (
    Moments,
    PolynomialBasis,
    PolynomialRegression,
    RBFBasis,
    RBFRegression,
    SearchCV,
    cross_val_error,
    load,
    save,
)

CENTERS = [[a, b] for a in (0, 1, 2, 3) for b in (-1, 1)]
STREAMED = [
    PolynomialRegression(4),
    PolynomialRegression(4, alpha=3),
    PolynomialRegression(2, fit_intercept=False),
    RBFRegression(CENTERS, scales=[1, 2]),
    RBFRegression(CENTERS, 1.5, alpha=0, normalize=False),
]

pytestmark = pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")


@pytest.fixture
def nonstationary(rng):
    X = np.c_[np.linspace(0, 3, 400), rng.normal(size=400)]
    return X, np.sin(2 * X[:, 0]) * X[:, 1] + rng.normal(0, 0.1, 400), rng.uniform(0.5, 2, 400)


def assert_same_fit(model, expected, X):
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7, atol=1e-9)
    bands = [fit.predict_interval(X, kind="confidence") for fit in (model, expected)]
    assert_allclose(*bands, atol=1e-9)


@pytest.mark.parametrize("model", STREAMED, ids=repr)
def test_any_split_gives_the_same_fit(model, nonstationary):
    X, y, w = nonstationary
    expected = clone(model).fit(X, y, w)
    batches = list(
        zip(*(np.split(a, [0, 1, 2, 2, 9, 200, 399]) for a in nonstationary), strict=True)
    )
    assert_same_fit(clone(model).fit_batches(iter(batches)), expected, X)

    stepwise = clone(model).fit(X[:5], y[:5], w[:5])
    for rows in np.array_split(np.arange(5, 400), 9):
        stepwise.partial_fit(X[rows], y[rows], w[rows])
    assert_same_fit(stepwise, expected, X)

    parts = [clone(model).fit(*batch).moments_ for batch in batches if len(batch[0])]
    assert_same_fit(clone(model).fit_moments(sum(parts)), expected, X)

    lazy = [da.from_array(a, chunks=(90, -1)[: a.ndim]) for a in nonstationary]
    assert_same_fit(clone(model).fit(*lazy), expected, X)


@pytest.mark.parametrize(("origin", "unit"), [(1.7e9, 60), (0, 1e-9), (0, 1e9)])
def test_a_sorted_stream_of_single_rows_keeps_a_high_degree(rng, origin, unit):
    x, y = origin + unit * np.arange(60.0)[:, None], rng.normal(size=60)
    model = PolynomialRegression(12).fit_batches((x[[i]], y[[i]]) for i in range(60))
    assert_allclose(model.predict(x), PolynomialRegression(12).fit(x, y).predict(x), atol=1e-10)


def test_moments_of_a_transformers_output(nonstationary):
    X, y, w = nonstationary
    pairs = [
        (PolynomialRegression(3, alpha=2), PolynomialBasis(3)),
        (RBFRegression(CENTERS, normalize=False), RBFBasis(CENTERS, normalize=False)),
    ]
    for model, basis in pairs:
        moments = Moments.from_data(basis.fit_transform(X), y, w)
        assert_same_fit(clone(model).fit_moments(moments), model.fit(X, y, w), X)
        with pytest.raises(ValueError, match="not of X"):
            model.fit_moments(Moments.from_data(X, y))


def test_a_stream_must_be_given_learned_parameters(nonstationary):
    batches = [nonstationary]
    assert not hasattr(RBFRegression(), "partial_fit")
    for model, parameter in [
        (RBFRegression(), "centers"),
        (RBFRegression(CENTERS), "scales"),
        (RBFRegression(CENTERS[:1], normalize=False), "width"),
    ]:
        with pytest.raises(ValueError, match=f"must be given its {parameter}"):
            model.fit_batches(batches)


def test_a_stream_cannot_change_its_basis(nonstationary):
    for model, change in (STREAMED[0], {"degree": 3}), (STREAMED[3], {"width": 9}):
        model = clone(model).fit(*nonstationary).set_params(**change)
        for call, arguments in (
            (model.partial_fit, nonstationary),
            (model.fit_moments, [model.moments_]),
        ):
            with pytest.raises(ValueError, match="merge"):
                call(*arguments)


@pytest.mark.parametrize("model", [STREAMED[0], STREAMED[3]], ids=repr)
def test_invalid_batch_error_names_batch(model, nonstationary):
    X, y, _ = nonstationary
    X[203, 1] = np.inf
    with pytest.raises(ValueError, match=r"Batch 1 .* row 3, column 1"):
        clone(model).fit_batches([(X[:200], y[:200]), (X[200:], y[200:])])


def test_a_level_that_first_appears_late(nonstationary):
    X, y, _ = nonstationary
    frame = pd.DataFrame({"site": pd.Categorical(["a", "b"] * 150 + ["c"] * 100), "x": X[:, 0]})
    model = PolynomialRegression(3).fit_batches([(frame[:250], y[:250]), (frame[250:], y[250:])])
    assert_same_fit(model, PolynomialRegression(3).fit(frame, y), frame)


@pytest.mark.parametrize("declared", ["zabc", "cbaz"])
@pytest.mark.parametrize("model", STREAMED, ids=repr)
def test_a_declared_level_has_a_coefficient_once_it_appears(
    nonstationary, model, declared, tmp_path
):
    X, y, _ = nonstationary
    site = pd.Categorical(["a", "b"] * 150 + ["c"] * 100, list(declared))
    frame = pd.DataFrame({"site": site, "u": X[:, 0], "v": X[:, 1]})
    batches, expected = [(frame[:250], y[:250]), (frame[250:], y[250:])], clone(model).fit(frame, y)
    assert_same_fit(clone(model).fit_batches(batches), expected, frame)

    save(clone(model).partial_fit(*batches[0]), tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    assert_same_fit(loaded, clone(model).fit(*batches[0]), frame[:250])
    assert_same_fit(loaded.partial_fit(*batches[1]), expected, frame)


def compute_refit_errors(model, X, y, w, splits):
    model, errors = clone(model).set_params(unknown="mean"), []
    rows = X.iloc if isinstance(X, pd.DataFrame) else X
    for train, test in splits:
        residuals = y[test] - model.fit(rows[train], y[train], w[train]).predict(rows[test])
        errors.append(np.average(residuals**2, axis=0, weights=w[test]).mean())
    return errors


SEARCHES = [
    (PolynomialRegression(), {"degree": [3, 1, 5]}),
    (PolynomialRegression(), {"degree": [1, 4], "alpha": [0, 0.1, 30]}),
    (PolynomialRegression(interactions=False), {"degree": [2, 3], "alpha": [1, 5]}),
    (PolynomialRegression(fit_intercept=False), {"degree": [1, 3]}),
    (RBFRegression(), {"centers": [4, 9], "width": ["auto", 2], "alpha": [1e-3, 1]}),
    (RBFRegression(CENTERS, normalize=False), {"alpha": [0, 0.1]}),
    (RBFRegression(CENTERS), {"alpha": [0.1, 1]}),
]


@pytest.mark.parametrize(("model", "grid"), SEARCHES)
@pytest.mark.parametrize("kind", ["plain", "ordered", "two targets", "rare level", "outlier"])
@pytest.mark.filterwarnings("ignore:The least held-out error")
def test_a_search_equals_refits(model, grid, nonstationary, kind):
    X, y, w = nonstationary
    splits = list((TimeSeriesSplit(3) if kind == "ordered" else KFold(3)).split(X))
    if kind == "two targets":
        y = np.c_[y, X[:, 0] ** 6]
    if kind == "rare level":
        X = pd.DataFrame(X, columns=["a", "b"]).assign(site=["rare"] * 2 + ["u", "v"] * 199)
    if kind == "outlier":
        X[0, 1] = 300
    result = SearchCV(model, grid, cv=splits).fit(X, y, w).cv_
    everything = [(np.arange(400), np.arange(400))]
    for i, params in enumerate(ParameterGrid(grid)):
        *by_fold, training = compute_refit_errors(
            clone(model).set_params(**params), X, y, w, splits + everything
        )
        assert_allclose(result.fold_errors[i], by_fold, rtol=1e-6)
        assert_allclose(result.train_error[i], training, rtol=1e-6)


@pytest.mark.parametrize("model", [PolynomialRegression(3), PolynomialRegression(3, alpha=1)])
def test_leave_one_out_with_a_column_that_one_row_holds(model, nonstationary):
    X, y, w = (values[::10] for values in nonstationary)
    for columns in X, np.c_[X, np.arange(40) == 7]:
        expected = compute_refit_errors(model, columns, y, w, KFold(40).split(X))
        result = cross_val_error(model, columns, y, sample_weight=w, cv="loo")
        assert_allclose(result.mean, np.average(expected, weights=w))


def test_the_search_finds_the_true_degree_far_from_the_origin(rng):
    u = rng.uniform(-1, 1, 3000)
    y = u**4 - u + rng.normal(0, 0.05, 3000)
    search = SearchCV(PolynomialRegression(), {"degree": range(1, 13)}, rule="1se")
    assert search.fit(1.7e9 + 1e3 * u[:, None], y).best_params_ == {"degree": 4}
