import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LassoCV, lars_path
from sklearn.model_selection import KFold

from fastreg import LassoSelector


def correlated(rng):
    X = rng.normal(size=(200, 10)) + rng.normal(size=(200, 1))
    return X, X @ [3, 0, -2, 0, 1, 0, 0.5, 0, 0, 0] + 2 * rng.normal(size=200)


def test_ranks_by_order_of_entry(rng):
    X, y = correlated(rng)
    alphas, _, coefs = lars_path((X - X.mean(0)) / X.std(0), y - y.mean(), method="lasso")
    entries = alphas[(coefs != 0).argmax(axis=1) - 1]
    model = LassoSelector(eps=1e-4).fit(X * 10.0 ** np.arange(10), y)
    assert_array_equal(np.argsort(model.ranking_), np.argsort(-entries))
    assert_allclose(model.entry_alphas_, entries, rtol=0.03)


def test_chooses_the_support_of_the_standardized_lasso(rng):
    X, y = correlated(rng)
    model = LassoSelector(cv=KFold(5), rule="min").fit(X, y)
    reference_model = LassoCV(alphas=[model.alpha_], tol=1e-12).fit(X / X.std(0), y)
    assert_allclose(model.coef_ * X.std(0), reference_model.coef_, atol=1e-6)
    assert_array_equal(model.support_, reference_model.coef_ != 0)
    assert LassoSelector(cv=KFold(5)).fit(X, y).support_.sum() < model.support_.sum()


def test_unpenalized_column_is_always_selected(rng):
    model = LassoSelector(penalty_factor=[1] * 9 + [0]).fit(*correlated(rng))
    assert model.support_[9]
    assert model.ranking_[9] == 1


def test_batches(rng):
    X, y = correlated(rng)
    whole = LassoSelector().fit(X, y)
    streamed = LassoSelector().fit_batches(
        (X[i : i + 33], y[i : i + 33]) for i in range(0, 200, 33)
    )
    assert_array_equal(streamed.ranking_, whole.ranking_)
    assert_allclose(streamed.coef_, whole.coef_)
