import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

from fastreg import (
    Lasso,
    LassoCV,
    LinearRegression,
    Moments,
    PolynomialRegression,
    RBFRegression,
    Ridge,
    RidgeCV,
    load,
    save,
)
from fastreg._io.batches import BatchSource
from tests.exact import compute_exact_fit

MODELS = [LinearRegression(), LinearRegression(fit_intercept=False), Ridge(3, standardize=True)]


def split_batches(split_indices, *arrays):
    return list(zip(*(np.split(array, split_indices) for array in arrays), strict=True))


@pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")
@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize(
    "split_indices", [[0, 0, 1, 3, 40, 40, 99], range(1, 100)], ids=["uneven", "rows"]
)
def test_every_route_equals_fit(rng, model, split_indices):
    X, Y = rng.normal(size=(100, 4)) * [1, 1e6, 1e-6, 1] + [0, 0, 0, 1e3], rng.normal(size=(100, 2))
    weights = rng.integers(0, 3, 100)
    expected, batches = clone(model).fit(X, Y, weights), split_batches(split_indices, X, Y, weights)
    stepwise = clone(model).fit(X[:1], Y[:1], [1e-300])
    for batch in batches:
        stepwise.partial_fit(*batch)
    merged = clone(model).fit_moments(sum(Moments.from_data(*batch) for batch in batches))
    of_sparse = clone(model).fit_batches((sparse.csr_array(X), *rest) for X, *rest in batches)
    for fitted in (clone(model).fit_batches(iter(batches)), stepwise, merged, of_sparse):
        assert_allclose(fitted.coef_, expected.coef_, rtol=1e-9)
        assert_allclose(fitted.intercept_, expected.intercept_, rtol=1e-9)


def test_collinearity_across_batches_keeps_accuracy(rng):
    """Each batch is well conditioned. The whole has a condition number of 1e8."""
    drift = 1e8 * np.repeat(np.arange(10.0), 30)
    X = drift[:, None] + rng.normal(size=(300, 2))
    y = X @ [2, -2] + rng.normal(size=300)
    model = LinearRegression().fit_batches(split_batches(10, X, y))
    assert_allclose(model.coef_, compute_exact_fit(X, y)[1], rtol=1e-7)


def test_ill_conditioned_batches(rng):
    X = rng.uniform(3, 5, (120, 1)) ** np.arange(1, 8)
    y = X.sum(axis=1) + rng.normal(size=120)
    model = LinearRegression().fit_batches(split_batches(4, X, y))
    assert_allclose(model.coef_, compute_exact_fit(X, y)[1], rtol=1e-5)


def test_rank_is_decided_after_merging(rng):
    t = np.sort(1.7e9 + rng.uniform(0, 1e3, 2000))
    X = np.c_[t, t / 3600, np.arange(2000) >= 1500]
    with pytest.warns(UserWarning, match="'x0', 'x1'\\."):
        model = LinearRegression().fit_batches(split_batches(200, X, t + 7 * X[:, 2]))
    assert_allclose(model.coef_, [0.5, 1800, 7], rtol=1e-6)


def test_invalid_batch_raises_with_index_and_keeps_model(rng):
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30)
    model = Ridge().fit(X, y)
    before, invalid_X = pickle.dumps(model), X.copy()
    invalid_X[4, 1] = np.nan
    for batch, message in [((invalid_X, y), "row 4, column 1"), ((X[:, :1], y), "1 features")]:
        with pytest.raises(ValueError, match=f"Batch 2 .*{message}"):
            model.fit_batches([(X, y), (X, y), batch])
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*batch)
    with pytest.raises(TypeError, match=r"Batch 0 .*must be \(X, y\)"):
        model.fit_batches([X])
    with pytest.raises(ValueError, match="no rows"):
        model.fit_batches([])
    assert pickle.dumps(model) == before


def test_level_in_later_batch_must_be_declared(rng):
    table = pd.DataFrame({"x": rng.normal(size=40), "town": ["a", "b"] * 15 + ["c"] * 10})
    y = rng.normal(size=40)
    with pytest.raises(ValueError, match=r"Batch 1 .*'town' has the level 'c'.*declare"):
        LinearRegression().fit_batches([(table[:20], y[:20]), (table[20:], y[20:])])

    table = table.astype({"town": "category"})
    batches = [(table[:20], y[:20]), (table[20:][["town", "x"]], y[20:])]
    model = LinearRegression(unknown="mean").fit_batches(batches)
    expected = LinearRegression(unknown="mean").fit(table, y)
    new = pd.DataFrame({"x": [1, 1], "town": ["c", "new"]})
    assert_allclose(model.predict(new), expected.predict(new), rtol=1e-12)


@pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")
@pytest.mark.parametrize("declared", ["abc", "bac", "bca"])
@pytest.mark.parametrize("used", ["bc", "bb"])
@pytest.mark.parametrize(
    "model",
    [*MODELS, LinearRegression(cov_type="HC1"), Lasso(0.01, warm_start=True), RidgeCV(5, cv=3)],
    ids=repr,
)
def test_a_declared_level_that_never_appears_has_no_coefficient(rng, model, declared, used):
    towns = pd.Categorical(np.repeat(list(used), 10), list(declared))
    table, y = pd.DataFrame({"town": towns, "x": rng.normal(size=20)}), rng.normal(size=20)
    expected, batches = clone(model).fit(table, y), [(table[:9], y[:9]), (table[9:], y[9:])]
    routes = [clone(model).fit_batches(batches)]
    if getattr(model, "cov_type", None) == "HC1":
        assert_allclose(routes[0].stderr_, expected.stderr_)
    elif hasattr(model, "partial_fit"):
        routes.append(clone(model).partial_fit(*batches[0]).partial_fit(*batches[1]))
        routes.append(clone(model).fit_moments(Moments.from_data(table, y)))
    for fitted in routes:
        assert fitted.coef_names_.tolist() == expected.coef_names_.tolist()
        assert_allclose(fitted.predict(table), expected.predict(table), atol=1e-9)
        with pytest.raises(ValueError, match="level 'a'"):
            fitted.predict(table.assign(town="a"))


def test_a_loaded_model_takes_a_declared_level_that_comes_later(rng, tmp_path):
    table, y = pd.DataFrame({"town": pd.Categorical(list("bc" * 5 + "abc"))}), rng.normal(size=13)
    save(LinearRegression().partial_fit(table[:10], y[:10]), tmp_path / "model.npz")
    model = load(tmp_path / "model.npz").partial_fit(table[10:], y[10:])
    assert_allclose(model.stderr_, LinearRegression().fit(table, y).stderr_)


def test_least_squares_from_the_moments_of_a_ridge(rng):
    table, y = pd.DataFrame({"town": list("abc") * 5}), rng.normal(size=15)
    model = LinearRegression().fit_moments(Ridge().fit(table, y).moments_)
    means = y.reshape(5, 3).mean(axis=0)
    assert_allclose(model.coef_, means[1:] - means[0])


def test_empty_batches_define_no_levels(rng):
    table, y = pd.DataFrame({"town": [None, "a", "b", "a", "b"]}), rng.normal(size=5)
    parts = [(table[:0], y[:0]), (table[:1], y[:1]), (table[1:], y[1:])]
    model, expected = Ridge(missing="drop"), Ridge().fit(*parts[2]).coef_
    assert_allclose(model.fit_batches(parts).coef_, expected)
    total = sum(Moments.from_data(*part, missing="drop") for part in parts)
    assert_allclose(model.fit_moments(total).coef_, expected)
    assert model.n_dropped_ == 1
    model = clone(model)
    for part in parts:
        model.partial_fit(*part)
    assert model.n_dropped_ == 1


@pytest.mark.parametrize("kind", [LinearRegression, Ridge])
def test_verbose_counts_batches(capsys, kind):
    kind(verbose=True).fit_batches([([[0], [1]], [0, 1])] * 3)
    assert "3/3" in capsys.readouterr().err


def test_moments_with_other_levels_do_not_merge_even_without_names():
    first, second = (Moments.from_data(pd.DataFrame(list(x)), [1, 2]) for x in ("ab", "ac"))
    with pytest.raises(ValueError, match=r"\['a', 'b'\].*\['a', 'c'\].*declared"):
        first + second


def test_a_column_of_zeros_under_a_penalty(rng):
    x, y = rng.normal(size=(2, 20))
    model = Ridge().partial_fit(np.c_[x, np.zeros(20)], y)
    assert_allclose(model.coef_, [compute_exact_fit(x[:, None], y, penalty=1)[1][0], 0], atol=1e-15)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_moments_of_a_frame_are_encoded_for_the_model(rng, model):
    towns, kinds = rng.choice(list("abc"), 50), rng.choice(list("uv"), 50)
    table, y = pd.DataFrame({"town": towns, "x": rng.random(50), "kind": kinds}), rng.random(50)
    fitted, expected = (
        clone(model).fit_moments(Moments.from_data(table, y)),
        clone(model).fit(table, y),
    )
    assert fitted.coef_names_.tolist() == expected.coef_names_.tolist()
    assert_allclose(fitted.coef_, expected.coef_, rtol=1e-10)
    assert_allclose(fitted.predict(table), expected.predict(table), rtol=1e-10)


def test_ridge_on_many_columns(rng):
    X, y = rng.normal(size=(300, 100)), rng.normal(size=300)
    model = Ridge(5, fit_intercept=False).fit_batches(split_batches(3, X, y))
    assert_allclose(model.coef_, np.linalg.solve(X.T @ X + 5 * np.eye(100), X.T @ y), atol=1e-13)


def test_parallel_batches_equal_fit_and_report_batch_index(rng):
    X, y = rng.normal(size=(120_000, 10)), rng.normal(size=120_000)
    batches = split_batches(6, X, y)
    model = LinearRegression(n_jobs=2).fit_batches(batches)
    assert_allclose(model.coef_, LinearRegression().fit(X, y).coef_, atol=1e-14)
    X[70_003, 2] = np.nan
    with pytest.raises(ValueError, match=r"Batch 3 .*row 10003, column 2"):
        model.fit_batches(batches)


@pytest.mark.parametrize(
    ("model", "container", "row_count", "expected"),
    [
        (Ridge(), list, 20_000, True),
        (Ridge(), list, 2_000, False),
        (Ridge(), iter, 20_000, False),
        (RidgeCV(2, cv=2), list, 20_000, False),
    ],
)
def test_only_large_listed_batches_run_in_parallel(rng, model, container, row_count, expected):
    batch = rng.random((row_count, 10)), rng.random(row_count)
    original = BatchSource._add_in_parallel
    with patch.object(BatchSource, "_add_in_parallel", autospec=True, side_effect=original) as spy:
        model.fit_batches(container([batch] * 3))
    assert spy.called == expected


def test_the_targets_of_a_frame_are_matched_by_name(rng):
    X, Y = rng.normal(size=(40, 2)), pd.DataFrame(rng.normal(size=(40, 2)), columns=["u", "v"])
    batches = [(X[:20], Y[:20]), (X[20:], Y[20:][["v", "u"]])]
    model, expected = Ridge().fit_batches(batches), Ridge().fit(X, Y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-12)
    assert model.score(X, Y[["v", "u"]]) == pytest.approx(expected.score(X, Y))
    with pytest.raises(ValueError, match=r"targets .* cannot merge"):
        sum(Moments.from_data(*batch) for batch in batches)


@pytest.mark.parametrize(
    "model",
    [
        LinearRegression(),
        Lasso(0.01),
        LassoCV(alphas=5),
        PolynomialRegression(3),
        RBFRegression(np.eye(3), 2.0, normalize=False),
    ],
    ids=repr,
)
def test_large_listed_batches_equal_fit(rng, model):
    X = rng.normal(size=(400_000, 3))
    y = np.sin(X[:, 0]) + rng.normal(size=len(X))
    batches = list(zip(np.split(X, 4), np.split(y, 4), strict=True))
    streamed = clone(model).fit_batches(batches)
    assert_allclose(streamed.predict(X[:50]), clone(model).fit(X, y).predict(X[:50]), atol=1e-8)
