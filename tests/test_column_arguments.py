"""Per-row arguments given as the names of a frame's columns."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from every_estimator import ALL_ESTIMATORS, create_data, output
from formula_data import CONTAINERS
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import Ridge as SklearnRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastreg as fr

PREDICTORS = ["a", "b"]


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(90, 2)), columns=PREDICTORS)
    frame.insert(1, "weight", rng.uniform(0.5, 2, 90))
    frame["firm"] = rng.choice(list("pqrstuvw"), 90)
    frame["exposure"] = rng.normal(size=90) / 4
    frame["y"] = rng.poisson(np.exp(1 + frame["a"] / 2 + frame["exposure"]))
    return frame


@pytest.mark.parametrize("model", ALL_ESTIMATORS, ids=repr)
def test_named_target_and_weights_equal_their_columns(model):
    X, y = create_data(model)
    X, weights = pd.DataFrame(X, columns=list("abc")), np.linspace(0.5, 2, len(y))
    weights[3] = 0
    frame = X.assign(target=y, weight=weights)[["weight", "a", "target", "b", "c"]]
    expected = clone(model).fit(X, y, sample_weight=weights)
    fitted = clone(model).fit(frame, "target", sample_weight="weight")
    assert list(fitted.feature_names_in_) == list("abc")
    assert_allclose(output(fitted, frame), output(expected, X), rtol=1e-7, atol=1e-9)
    if hasattr(model, "score"):
        score = fitted.score(frame, "target", sample_weight="weight")
        assert score == pytest.approx(expected.score(X, y, sample_weight=weights))


@pytest.mark.parametrize("container", CONTAINERS)
def test_glm_takes_every_argument_by_name(frame, container):
    model = fr.GLM("poisson", cov_type="cluster")
    expected = clone(model).fit(
        frame[PREDICTORS], frame.y, frame.weight, offset=frame.exposure, clusters=frame.firm
    )
    X = CONTAINERS[container](frame)
    model.fit(X, "y", "weight", offset="exposure", clusters="firm")
    assert_allclose(model.coef_, expected.coef_)
    assert_allclose(model.stderr_, expected.stderr_)
    predicted = expected.predict(frame, offset=frame.exposure)
    assert_allclose(np.asarray(model.predict(X, offset="exposure")), predicted)


def test_batches_and_partial_fit_take_names(frame):
    frame = frame[["a", "weight", "b", "y"]]
    expected = fr.Ridge().fit(frame[PREDICTORS], frame.y, frame.weight)
    batches = [(frame[start : start + 30], "y", "weight") for start in (0, 30, 60)]
    assert_allclose(fr.Ridge().fit_batches(batches).coef_, expected.coef_)
    moments = sum(fr.Moments.from_data(*batch) for batch in batches)
    assert_allclose(fr.Ridge().fit_moments(moments).coef_, expected.coef_)
    model = fr.Ridge()
    for batch in batches:
        model.partial_fit(*batch)
    assert_allclose(model.coef_, expected.coef_)
    score = model.score(CONTAINERS["dask"](frame), "y", "weight")
    assert score == pytest.approx(expected.score(frame, frame.y, frame.weight))


def test_paths_and_influence_take_names(frame):
    X, frame = frame[PREDICTORS], frame.drop(columns="firm")
    names = {"sample_weight": "weight", "offset": "exposure"}
    columns = {argument: frame[name] for argument, name in names.items()}
    model = fr.GLM("poisson")
    path = model.compute_path(frame, "y", 3, **names)
    expected = model.compute_path(X, frame.y, 3, **columns).predict(X, offset=frame.exposure)
    assert_allclose(path.predict(frame, offset="exposure"), expected)
    model.fit(frame, "y", **names)
    expected = model.influence(X, frame.y, **columns).leverage
    assert_allclose(model.influence(frame, "y", **names).leverage, expected)
    model = fr.LinearRegression().fit(X, frame.y)
    assert_allclose(model.influence(frame, "y").leverage, model.influence(X, frame.y).leverage)


@pytest.mark.parametrize(
    "model", [fr.Ridge(), fr.SGDRegressor(), make_pipeline(StandardScaler(), SklearnRidge())]
)
def test_cross_validation_takes_names(frame, model):
    frame = frame.drop(columns="exposure")
    expected = fr.cross_val_error(
        model, frame[PREDICTORS], frame.y, cv=4, sample_weight=frame.weight, groups=frame.firm
    )
    result = fr.cross_val_error(model, frame, "y", cv=4, sample_weight="weight", groups="firm")
    assert_allclose(result.fold_errors, expected.fold_errors)


def test_search_of_a_pipeline_predicts_from_the_training_frame(frame):
    pipeline = make_pipeline(StandardScaler(), fr.GLM("poisson"))
    search = fr.SearchCV(pipeline, {"glm__alpha": [0.1]}, cv=3)
    X, columns = frame[PREDICTORS], {"sample_weight": frame.weight, "offset": frame.exposure}
    expected = clone(search).fit(X, frame.y, groups=frame.firm, **columns)
    search.fit(frame, "y", "weight", "firm", "exposure")
    score = search.score(frame, "y", "weight", offset="exposure")
    assert score == pytest.approx(expected.score(X, frame.y, **columns))
    assert_allclose(
        search.predict(frame, offset="exposure"), expected.predict(X, offset=frame.exposure)
    )


@pytest.mark.parametrize("model", [fr.RidgeCV(cv=3), fr.SubsetSelector()], ids=repr)
def test_named_groups_are_not_a_predictor(frame, model):
    model.fit(frame[["a", "b", "firm", "y"]], "y", groups="firm")
    assert list(model.feature_names_in_) == PREDICTORS


def test_named_column_stays_a_predictor_of_a_fitted_model(frame):
    model = fr.GLM("poisson").fit(frame[PREDICTORS], frame.y, offset=frame.a)
    assert_allclose(model.predict(frame, offset="a"), model.predict(frame, offset=frame.a))


@pytest.mark.parametrize("container", CONTAINERS)
def test_list_of_names_gives_several_targets(frame, container):
    frame = frame[["y", "a", "b", "weight"]]
    expected = fr.Ridge().fit(frame[PREDICTORS], frame[["weight", "y"]])
    model = fr.Ridge().fit(CONTAINERS[container](frame), ["weight", "y"])
    assert_allclose(model.coef_, expected.coef_)


def test_list_of_labels_is_not_read_as_names(frame):
    X, labels = frame[PREDICTORS], ["a", "b"] * 45
    model = fr.LinearRegression(cov_type="cluster")
    expected = clone(model).fit(X, frame.y, clusters=np.array(labels)).stderr_
    assert_array_equal(model.fit(X, frame.y, clusters=labels).stderr_, expected)
    classifier = fr.LogisticRegression().fit(X[:2], ["a", "b"])
    assert list(classifier.classes_) == list(classifier.feature_names_in_) == PREDICTORS


def test_numbered_predictors_are_found_beside_a_named_target(frame):
    numbered = frame[["y", "a", "b"]].set_axis(["y", 0, 1], axis=1)
    expected = fr.Ridge().fit(frame[PREDICTORS], frame.y).predict(frame)
    assert_allclose(fr.Ridge().fit(numbered, "y").predict(numbered), expected)


@pytest.mark.parametrize("container", CONTAINERS)
def test_misspelled_name_reports_the_nearest(frame, container):
    X, model = CONTAINERS[container](frame), fr.LinearRegression(cov_type="cluster")
    with pytest.raises(ValueError, match=r"sample_weight.*'Wieght'.*'weight'"):
        model.fit(X, "y", "Wieght", clusters="firm")
    with pytest.raises(ValueError, match=r"clusters.*'frim'.*'firm'"):
        model.fit(X, "y", clusters=["frim", "weight"])


def test_name_of_two_columns_raises(frame):
    with pytest.raises(ValueError, match="y: X has several columns named 'y'"):
        fr.Ridge().fit(frame[["y", "a", "y"]], "y")


def test_name_beside_an_array_raises(frame):
    with pytest.raises(TypeError, match="y='y' is a column name, so X must be a pandas"):
        fr.Ridge().fit(frame[PREDICTORS].to_numpy(), "y")


def test_named_columns_do_not_copy_the_frame():
    values = np.random.default_rng(0).normal(size=(100_000, 12))
    frame = pd.DataFrame(values, columns=list("abcydefghijk"))
    fr.LinearRegression().fit(frame[:100], "y")
    tracemalloc.start()
    fr.LinearRegression().fit(frame, "y")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 5
