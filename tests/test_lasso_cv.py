import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import ElasticNet, ElasticNetCV, Lasso, LassoCV, SearchCV
from tests.crossval_helpers import assert_equals_refits, get_splits, make_data

GLMNET = json.loads((Path(__file__).parent / "r/cv_glmnet.json").read_text())
IGNORE_GRID_EDGE = pytest.mark.filterwarnings("ignore:The least held-out error")


@parametrize_with_checks(
    [LassoCV(alphas=20, cv=3), ElasticNetCV(l1_ratio=[0.5, 0.9], alphas=20, cv=3)],
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@IGNORE_GRID_EDGE
@pytest.mark.parametrize("case", GLMNET["cases"], ids=lambda case: str(list(case.values())[:2]))
def test_agrees_with_cv_glmnet(case):
    model = LassoCV(
        alphas=GLMNET["lambda"], cv=GLMNET["folds"], rule="1se", standardize=case["standardize"]
    )
    model.fit(GLMNET["x"], GLMNET["y"], GLMNET["weights"] if case["weighted"] else None)
    assert_allclose(model.cv_.mean, case["mean"], rtol=1e-8)
    assert_allclose(model.cv_.se, case["se"], rtol=1e-7)
    assert model.alphas_[model.cv_.best_index] == case["min"]
    assert model.alpha_ == case["one_se"]
    assert_allclose([model.intercept_, *model.coef_], case["coef"], atol=1e-8)


def test_agrees_with_scikit_learn(rng):
    X, y, _ = make_data(rng, 60, 8)
    ours = ElasticNetCV(l1_ratio=[0.2, 1.0], alphas=15, shuffle=False).fit(X, y)
    reference_model = linear_model.ElasticNetCV(l1_ratio=[0.2, 1.0], alphas=ours.alphas, tol=1e-13)
    reference_model.fit(X, y)
    for name in ("alphas_", "mse_path_", "alpha_", "l1_ratio_", "coef_", "intercept_"):
        assert_allclose(
            getattr(ours, name), getattr(reference_model, name), rtol=1e-7, err_msg=name
        )


@IGNORE_GRID_EDGE
@pytest.mark.parametrize("cv", ["loo", KFold(4), TimeSeriesSplit(2)], ids=["loo", "4", "time"])
@pytest.mark.parametrize("shape", [(24, 5), (15, 400)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", ["plain", "standardize", "free", "origin", "sparse"])
def test_equals_refits(rng, cv, shape, kind):
    X, y, weights = make_data(rng, *shape, scaled=kind == "standardize")
    options = {
        "standardize": {"standardize": True},
        "free": {"penalty_factor": np.r_[0, rng.uniform(1, 2, shape[1] - 1)]},
        "origin": {"fit_intercept": False, "positive": True},
        "sparse": {"standardize": True},
    }.get(kind, {})
    if kind == "sparse":
        X = sparse.csr_array(X * (rng.random(shape) < 0.9))
    model = ElasticNetCV(l1_ratio=[0.6, 1.0], alphas=3, eps=0.05, cv=cv, **options)
    result = model.fit(X, y, weights).cv_
    candidates = [ElasticNet(**params, **options) for params in result.params]
    assert_equals_refits(result, candidates, X, y, get_splits(cv, len(y)), weights, rtol=1e-7)
    chosen = candidates[result.best_index].fit(X, y, weights)
    assert (chosen.alpha, chosen.l1_ratio) == (model.alpha_, model.l1_ratio_)
    assert_allclose(model.predict(X), chosen.predict(X), atol=1e-7)


@IGNORE_GRID_EDGE
@pytest.mark.parametrize("shape", [(24, 5), (15, 400)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (Lasso(), {"alpha": [0.1, 1.0, 0.3], "standardize": [False, True]}),
        (ElasticNet(), {"alpha": [0.1, 1.0], "l1_ratio": [0.9, 0.2]}),
    ],
    ids=["lasso", "net"],
)
def test_search_of_several_targets_equals_refits(rng, shape, model, grid):
    X, y, weights = make_data(rng, *shape)
    Y = np.c_[y, X[:, 3] - y]
    result = SearchCV(model, grid, cv=KFold(3)).fit(X, Y, weights).cv_
    candidates = [clone(model).set_params(**params) for params in result.params]
    assert_equals_refits(result, candidates, X, Y, get_splits(KFold(3), len(y)), weights, 1e-7)
    errors = [((Y - each.fit(X, Y, weights).predict(X)) ** 2).mean(axis=1) for each in candidates]
    assert_allclose(result.train_error, np.average(errors, axis=1, weights=weights), rtol=1e-7)


def test_small_errors_avoid_cancellation(rng):
    X, noise, _ = make_data(rng)
    y, alphas = X @ [1, 2, 3, 4] + 1e-7 * noise**2, [1e-6, 1e-8]
    result = LassoCV(alphas=alphas, cv=KFold(4)).fit(X, y).cv_
    assert_equals_refits(
        result, list(map(Lasso, alphas)), X, y, get_splits(KFold(4), 40), rtol=1e-6
    )


def test_one_standard_error_rule_uses_best_ratio(rng):
    X, y, _ = make_data(rng, 40, 12)
    best, simple = (
        ElasticNetCV(l1_ratio=[0.05, 1.0], rule=rule).fit(X, y) for rule in ("min", "1se")
    )
    assert simple.l1_ratio_ == best.l1_ratio_
    assert simple.alpha_ > best.alpha_
    assert_allclose(simple.path_.coefs[simple.path_.alphas == simple.alpha_][0], simple.coef_)


def test_not_converging_warns_once(rng):
    X, y, _ = make_data(rng, 30, 100)
    with pytest.warns(ConvergenceWarning) as caught:
        LassoCV(alphas=[1e-3], max_iter=1).fit(X, y)
    assert len(caught) == 1
