"""scikit-learn's metadata routing, and frozen estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context, linear_model
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastreg as fr
from fastreg import SearchCV, cross_val_error
from tests.crossval_helpers import assert_equals_refits, assert_same_result, make_data
from tests.every_estimator import ALL_ESTIMATORS, create_data, output


@pytest.mark.parametrize(
    "model", [model for model in ALL_ESTIMATORS if hasattr(model, "predict")], ids=repr
)
def test_cross_validate_routes_weights_and_groups(rng, model):
    X, y = create_data(model)
    weights, groups = rng.uniform(0.5, 2, 120), np.arange(120) % 2
    with config_context(enable_metadata_routing=True):
        params = {"sample_weight": weights, "groups": groups}
        result = cross_validate(model, X, y, cv=GroupKFold(2), params=params, return_estimator=True)
    train, test = next(GroupKFold(2).split(X, groups=groups))
    expected = clone(model).fit(X[train], y[train], weights[train])
    assert_allclose(output(result["estimator"][0], X[test]), output(expected, X[test]))
    assert_allclose(result["test_score"][0], expected.score(X[test], y[test], weights[test]))


@pytest.mark.parametrize(
    "model",
    [
        fr.RidgeCV(cv=GroupKFold(2)),
        fr.RidgeCV(cv=2),
        SearchCV(fr.Ridge(), {"alpha": [1, 2]}, cv=GroupKFold(2)),
    ],
    ids=["splitter", "explicit request", "search"],
)
def test_inner_folds_receive_requested_groups(rng, model):
    X, y, _ = make_data(rng)
    groups = np.arange(40) % 5
    expected = clone(model).fit(X, y, groups=groups).cv_
    with config_context(enable_metadata_routing=True):
        step = clone(model).set_fit_request(groups=True) if model.cv == 2 else clone(model)
        assert_same_result(make_pipeline(step).fit(X, y, groups=groups)[-1].cv_, expected)


@pytest.mark.parametrize("is_search", [False, True])
def test_grid_search_routes_offsets(rng, is_search):
    X, _, exposure = make_data(rng)
    y, offset = rng.poisson(exposure * np.exp(0.5 * X[:, 0])), np.log(exposure)
    model = fr.GLM("poisson")
    expected = clone(model).fit(X[20:], y[20:], exposure[20:], offset=offset[20:])
    pipeline = make_pipeline(StandardScaler(), SearchCV(model, {}, cv=2) if is_search else model)
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, {}, cv=2).fit(X, y, sample_weight=exposure, offset=offset)
        predicted = search.best_estimator_.predict(X, offset=offset)
    score = expected.score(X[:20], y[:20], exposure[:20], offset=offset[:20])
    assert_allclose(search.cv_results_["split0_test_score"], score, rtol=1e-6)
    assert_allclose(
        predicted,
        clone(model).fit(X, y, exposure, offset=offset).predict(X, offset=offset),
        rtol=1e-6,
    )


@config_context(enable_metadata_routing=True)
def test_pipeline_routes_clusters(rng):
    X, y, _ = make_data(rng)
    model, clusters = fr.LinearRegression(cov_type="cluster"), np.arange(40) % 8
    expected = clone(model).fit(X, y, clusters=clusters).stderr_
    assert_allclose(make_pipeline(model).fit(X, y, clusters=clusters)[-1].stderr_, expected)


@config_context(enable_metadata_routing=True)
@pytest.mark.parametrize(
    ("model", "prefix"),
    [
        (make_pipeline(StandardScaler(), fr.Ridge()), "ridge__"),
        (
            make_pipeline(make_pipeline(StandardScaler()), "passthrough", linear_model.Ridge()),
            "ridge__",
        ),
        (
            make_pipeline(make_column_transformer((StandardScaler(), slice(4))), fr.Ridge()),
            "ridge__",
        ),
        (
            TransformedTargetRegressor(make_pipeline(StandardScaler(), fr.Ridge())),
            "regressor__ridge__",
        ),
    ],
    ids=["pipeline", "nested", "column transformer", "wrapper"],
)
def test_search_routes_weights(rng, model, prefix):
    X, y, weights = make_data(rng, scaled=True)
    alphas = [0, 1.0, 50.0]
    search = SearchCV(model, {f"{prefix}alpha": alphas}, cv=KFold(3))
    search.fit(X, y, weights)
    candidates = [fr.Ridge(alpha, standardize=True) for alpha in alphas]
    assert_equals_refits(search.cv_, candidates, X, y, list(KFold(3).split(X)), weights)
    best = candidates[search.cv_.best_index].fit(X, y, weights)
    assert_allclose(search.score(X, y, weights), best.score(X, y, weights))


@config_context(enable_metadata_routing=True)
@pytest.mark.parametrize("wrap", [clone, make_pipeline])
def test_declined_weights_only_weight_the_errors(rng, wrap):
    X, y, weights = make_data(rng)
    model = wrap(fr.Ridge().set_fit_request(sample_weight=False))
    result = cross_val_error(model, X, y, cv=[(range(30), range(30, 40))], sample_weight=weights)
    errors = (y - fr.Ridge().fit(X[:30], y[:30]).predict(X)) ** 2
    assert_allclose(result.mean, np.average(errors[30:], weights=weights[30:]))


@pytest.mark.parametrize("is_routing", [False, True])
def test_search_score_passes_weights_and_offsets_to_a_pipeline(rng, is_routing):
    X, _, exposure = make_data(rng)
    y, offset = rng.poisson(exposure * np.exp(0.5 * X[:, 0])), np.log(exposure)
    model = fr.GLM("poisson").fit(X, y, exposure, offset=offset)
    with config_context(enable_metadata_routing=is_routing):
        search = SearchCV(make_pipeline(StandardScaler(), clone(model)), {}, cv=2)
        score = search.fit(X, y, exposure, offset=offset).score(X, y, exposure, offset=offset)
        assert_allclose(search.predict(X, offset=offset), model.predict(X, offset=offset), 1e-6)
    assert_allclose(score, model.score(X, y, exposure, offset=offset), 1e-6)


@pytest.mark.parametrize("is_routing", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        clone,
        make_pipeline,
        lambda model: make_pipeline("passthrough", model),
        lambda model: SearchCV(model, {}, cv=2),
    ],
)
@pytest.mark.parametrize(
    "model",
    [
        fr.Ridge(),
        fr.GLM(),
        fr.LassoCV(),
        make_pipeline(StandardScaler(), fr.Ridge()),
        KNeighborsRegressor(algorithm="brute"),
    ],
    ids=["ridge", "glm", "lasso", "pipeline", "foreign"],
)
def test_frozen_model_is_scored_unchanged(rng, model, wrap, is_routing):
    X, y, weights = make_data(rng)
    model = clone(model).fit(X[:20], -y[:20])
    expected = np.average((y - model.predict(X)) ** 2, weights=weights)
    before = pickle.dumps(model)
    with config_context(enable_metadata_routing=is_routing):
        result = cross_val_error(wrap(FrozenEstimator(model)), X, y, cv=3, sample_weight=weights)
    assert_allclose(result.mean, expected)
    assert pickle.dumps(model) == before


def test_frozen_classifier_is_scored_on_rows_of_one_class(rng):
    X, y = rng.normal(size=(20, 2)), np.arange(20) % 2
    model = fr.LogisticRegression().fit(X, y)
    result = cross_val_error(FrozenEstimator(model), X, np.ones(20, int), cv=2)
    assert_allclose(result.mean, -2 * model.predict_log_proba(X)[:, 1].mean())


@pytest.mark.parametrize("is_weighted", [False, True])
def test_search_leaves_a_frozen_step_unchanged(rng, is_weighted):
    X, y, weights = make_data(rng)
    X, weights = pd.DataFrame(X, columns=list("abcd")), weights if is_weighted else None
    selector = fr.SubsetSelector(n_features=1).fit(X, X["d"] + 0.01 * y)
    before = pickle.dumps(selector)
    pipeline = make_pipeline(FrozenEstimator(selector), fr.Ridge())
    search = SearchCV(pipeline, {"ridge__alpha": [1, 9]}).fit(X, y, weights)
    expected = SearchCV(fr.Ridge(), {"alpha": [1, 9]}).fit(X[["d"]], y, weights)
    assert_same_result(search.cv_, expected.cv_)
    with pytest.raises(ValueError, match="FrozenEstimator must not be changed"):
        SearchCV(pipeline, {"frozenestimator__estimator": [fr.FilterSelector()]}).fit(X, y)
    assert pickle.dumps(pipeline[0].estimator) == before
