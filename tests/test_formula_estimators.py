"""Every estimator that has ``formula``, against the same estimator on a hand-built matrix."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from every_estimator import KEYED_ESTIMATOR_TYPES, output
from formula_data import CONTAINERS, create_frame, split_frame
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import clone, is_classifier
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import fastreg as fr

UNPENALIZED = [
    fr.RobustRegression(threshold=100),
    fr.QuantileRegression(),
    fr.LinearRegression(),
    fr.GLM("poisson"),
    fr.LogisticRegression(alpha=0),
    fr.SGDRegressor(learning_rate="invscaling", max_iter=20, tol=None),
]
PENALIZED = [
    fr.Ridge(3),
    fr.Ridge(3, standardize=True),
    fr.Lasso(0.05, tol=1e-12),
    fr.ElasticNet(0.05, standardize=True, tol=1e-12),
    fr.RidgeCV(5, cv=4),
    fr.LassoCV(alphas=5, eps=0.01, tol=1e-12),
    fr.ElasticNetCV(alphas=5, eps=0.01, tol=1e-12),
    fr.GLM("poisson", alpha=0.01),
    fr.LogisticRegression(),
    fr.GLMCV(alphas=[0.1], cv=2),
    fr.LogisticRegressionCV(alphas=[9, 1], cv=2),
]
OTHERS = [fr.Loess(degree=1), fr.FilterSelector(2), fr.SubsetSelector(), fr.LassoSelector()]
FRAME = create_frame()


def get_response(model):
    return "label" if is_classifier(model) else "y"


def build_columns(model):
    """The right side of a formula that suits the model, and its design."""
    a, b, c, g = FRAME.a, FRAME.b, FRAME.c, FRAME.g
    columns = {"log(a)": np.log(a), "b": b, "I(c ** 2)": c**2}
    if model in OTHERS:
        return " + ".join(columns), pd.DataFrame(columns)
    levels = "pqr" if model in PENALIZED else "qr"
    columns |= {f"g[{level}]": 1.0 * (g == level) for level in levels}
    columns |= {f"b:g[{level}]": b * (g == level) for level in levels}
    return "log(a) + b + I(c ** 2) + g + b:g", pd.DataFrame(columns)


def test_every_estimator_with_a_formula_is_listed():
    classes = [x for x in map(vars(fr).get, fr.__all__) if hasattr(x, "_get_param_names")]
    classes.remove(fr.GAM)  # it smooths the columns of a matrix, but not the terms of a formula
    expected = {x for x in classes if "formula" in inspect.signature(x).parameters}
    assert set(map(type, UNPENALIZED + PENALIZED + OTHERS)) | KEYED_ESTIMATOR_TYPES == expected


@pytest.mark.parametrize("storage", [*CONTAINERS, "batches"])
@pytest.mark.parametrize("model", UNPENALIZED + PENALIZED + OTHERS, ids=repr)
def test_formula_equals_hand_built_matrix(model, storage, tmp_path):
    terms, X = build_columns(model)
    y = FRAME[get_response(model)]
    expected = clone(model).fit(X.to_numpy(), y, FRAME.weight)
    fitted = clone(model).set_params(formula=f"{get_response(model)} ~ {terms}")
    frame = CONTAINERS.get(storage, CONTAINERS["pandas"])(FRAME)
    if storage in ("dask", "batches") and not hasattr(model, "fit_batches"):
        fitted.fit(FRAME, sample_weight="weight")
    elif storage == "batches":
        fitted.fit_batches([(batch, None, "weight") for batch in split_frame(FRAME)])
    else:
        fitted.fit(frame, sample_weight="weight")
    assert set(fitted.feature_names_in_) == set("abc" if model in OTHERS else "abcg")
    if hasattr(model, "predict") and not isinstance(model, fr.Loess):
        assert list(fitted.coef_names_) == list(X)
        assert_allclose(fitted.coef_, expected.coef_, rtol=1e-6, atol=1e-8)
    if storage == "dask" and not hasattr(model, "predict"):
        frame = FRAME
    fr.save(fitted, tmp_path / "model")
    for copy in (fitted, fr.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        assert_allclose(np.asarray(output(copy, frame)), output(expected, X.to_numpy()), rtol=1e-6)
    if hasattr(model, "score"):
        assert fitted.score(FRAME) == pytest.approx(expected.score(X.to_numpy(), y))
    if hasattr(expected, "summary"):
        assert "log(a)" in str(fitted.summary())


@pytest.mark.parametrize("model", [fr.Ridge(), fr.Lasso(0.1), fr.GLM("poisson"), fr.RidgeCV(3)])
def test_formula_without_intercept_equals_fit_intercept_false(model):
    expected = clone(model).set_params(fit_intercept=False).fit(FRAME[["a", "b"]], FRAME.y)
    fitted = clone(model).set_params(formula="y ~ a + b - 1").fit(FRAME)
    assert fitted.intercept_ == 0
    assert_allclose(fitted.coef_, expected.coef_)


@pytest.mark.parametrize("model", UNPENALIZED + PENALIZED + OTHERS, ids=repr)
def test_formula_without_terms_fits_the_mean_or_raises(model):
    model = clone(model).set_params(formula=f"{get_response(model)} ~ 1")
    if isinstance(model, fr.SGDRegressor | fr.Loess | fr.FilterSelector) or hasattr(model, "cv"):
        with pytest.raises(ValueError, match="has no terms"):
            model.fit(FRAME)
    elif isinstance(model, fr.QuantileRegression):
        assert_allclose(model.fit(FRAME[1:]).predict(FRAME), FRAME.y[1:].median())
    elif is_classifier(model):
        assert_allclose(model.fit(FRAME).predict_proba(FRAME)[:, 1], np.mean(FRAME.label == "yes"))
    else:
        assert_allclose(model.fit(FRAME).predict(CONTAINERS["dask"](FRAME)), FRAME.y.mean())


@pytest.mark.parametrize("model", [fr.LinearRegression(), fr.GLM()], ids=repr)
def test_intercept_alone_has_the_inference_of_a_mean(model):
    model = clone(model).set_params(formula="y ~ 1", cov_type="HC1").fit(FRAME)
    assert model.intercept_stderr_ == pytest.approx(FRAME.y.sem())
    bounds = model.predict_interval(FRAME[:1], kind="confidence")[0]
    assert_allclose(bounds, stats.t.interval(0.95, 119, FRAME.y.mean(), FRAME.y.sem()))
    assert_allclose(model.influence(FRAME).leverage, 1 / 120)
    error = fr.cross_val_error(model, FRAME[:10], cv="loo").mean
    assert_allclose(error, FRAME.y[:10].var() * 10 / 9)


@pytest.mark.parametrize(
    "model", [fr.LinearRegression(), fr.Lasso(0.01), fr.RidgeCV(5), fr.SubsetSelector()], ids=repr
)
def test_least_squares_offset_is_subtracted_and_added_back(model):
    X, offset = FRAME[["b", "c"]], np.log(FRAME.a)
    expected = clone(model).fit(X, FRAME.y - offset).predict(X) + offset
    fitted = clone(model).set_params(formula="y ~ b + c + offset(log(a))").fit(FRAME)
    for frame in (FRAME, CONTAINERS["dask"](FRAME)):
        assert_allclose(np.asarray(fitted.predict(frame)), expected)
        assert fitted.score(frame) == pytest.approx(r2_score(FRAME.y, expected))
    error = fr.cross_val_error(model, X, FRAME.y - offset, cv=3).mean
    assert_allclose(fr.cross_val_error(fitted, FRAME, cv=3).mean, error)


def test_least_squares_intervals_and_paths_include_the_offset():
    X, offset, formula = FRAME[["b"]], FRAME[["a"]].to_numpy(), "y ~ b + offset(a)"
    expected = fr.LinearRegression().fit(X, FRAME.y - FRAME.a)
    model = fr.LinearRegression(formula=formula).fit(FRAME)
    assert_allclose(model.predict_interval(FRAME), expected.predict_interval(X) + offset)
    residuals = expected.influence(X, FRAME.y - FRAME.a).residuals
    assert_allclose(model.influence(FRAME).residuals, residuals)
    path = fr.Lasso().compute_path(X, FRAME.y - FRAME.a, 3)
    predicted = fr.Lasso(formula=formula).compute_path(FRAME, alphas=3).predict(FRAME)
    assert_allclose(predicted, path.predict(X) + offset)


def test_glm_offset_equals_the_argument():
    X, offset = FRAME[["b", "c"]], np.log(FRAME.a)
    expected = fr.GLM("poisson").fit(X, FRAME.y, offset=offset)
    model = fr.GLM("poisson", formula="y ~ b + c + offset(log(a))").fit(FRAME)
    assert_allclose(model.predict(FRAME), expected.predict(X, offset=offset))
    assert model.score(FRAME) == pytest.approx(expected.score(X, FRAME.y, offset=offset))
    bounds = expected.predict_interval(X, kind="confidence", offset=offset)
    assert_allclose(model.predict_interval(FRAME, kind="confidence"), bounds)
    path = expected.compute_path(X, FRAME.y, 3, offset=offset).predict(X, offset=offset)
    assert_allclose(model.compute_path(FRAME, alphas=3).predict(FRAME), path)
    error = fr.cross_val_error(expected, X, FRAME.y, offset=offset, cv=3).mean
    assert_allclose(fr.cross_val_error(model, FRAME, cv=3).mean, error)
    assert_allclose(fr.cross_val_error(make_pipeline(model), FRAME, cv=3).mean, error)
    for method in (model.fit, model.predict):
        with pytest.raises(ValueError, match="offset must be None"):
            method(FRAME, offset=offset)


def test_missing_offset_raises_or_predicts_nan():
    model = fr.Ridge(formula="y ~ b + offset(a)").fit(FRAME)
    incomplete = FRAME[:2].assign(a=[1.0, np.nan])
    with pytest.raises(ValueError, match=r"offset contains NaN.*row 1"):
        model.predict(incomplete)
    assert np.isnan(model.set_params(missing="drop").predict(incomplete)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (fr.Loess(formula="y ~ b + offset(a)"), "does not support offset"),
        (fr.FilterSelector(formula="y ~ b + offset(a)"), "does not support offset"),
        (fr.LogisticRegression(formula="label ~ b + offset(a)"), "does not support offset"),
        (fr.Loess(formula="y ~ b - 1"), "always has an intercept"),
        (fr.Loess(formula="y ~ a * b"), "has an interaction"),
        (fr.Loess(formula="y ~ a + g"), "'g' is categorical"),
        (fr.SubsetSelector(formula="y ~ a * b", keep=["b:a"]), r"are \['a', 'b', 'a:b'\]"),
        (fr.Ridge(formula="y ~ a | g"), "cannot absorb"),
        (fr.Ridge(formula="y ~ [a ~ b]"), "cannot fit the instruments"),
        (fr.Ridge(formula="~ a"), "name it before the ~"),
        (fr.LogisticRegression(formula=3), "formula must be None or a string"),
        (fr.Ridge(formula="y ~ a * b", penalty_factor=[1, 0]), r"3 terms: \['a', 'b', 'a:b'\]"),
        (fr.Ridge(formula="y ~ a * b", penalty_factor={"b:a": 0}), "has the key 'b:a'"),
    ],
)
def test_unsupported_formula_raises(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(FRAME)


def test_given_target_must_equal_the_response():
    model = fr.Ridge(formula="log(a) ~ b")
    expected = clone(model).fit(FRAME).coef_
    assert_allclose(model.fit(FRAME, np.log(FRAME.a)).coef_, expected)
    for y in (FRAME.a, "a"):
        with pytest.raises(ValueError, match=r"y differs from the response log\(a\)"):
            model.fit(FRAME, y)
    classifier = fr.LogisticRegression(formula="label ~ b").fit(FRAME, FRAME.label)
    with pytest.raises(ValueError, match="y differs from the response label"):
        classifier.score(FRAME, FRAME.label[::-1].to_numpy())


def test_given_target_stands_for_a_response_column_that_x_lacks():
    model, X = fr.Ridge(formula="y ~ a * b"), FRAME[["a", "b"]]
    assert model.fit(X, FRAME.y).score(X, FRAME.y) == clone(model).fit(FRAME).score(FRAME)


def test_classifier_takes_a_computed_response():
    model = fr.LogisticRegression(formula="I(y > 3) ~ a").fit(FRAME)
    assert_allclose(model.coef_, fr.LogisticRegression().fit(FRAME[["a"]], FRAME.y > 3).coef_)


def test_dot_omits_named_columns():
    frame = FRAME[["a", "weight", "b", "y"]]
    for model, y in ((fr.Ridge(formula="y ~ ."), None), (fr.Ridge(formula="~ ."), "y")):
        assert list(model.fit(frame, y, "weight").coef_names_) == ["a", "b"]
    model = fr.Ridge(formula="y ~ a + weight").fit(frame, sample_weight="weight")
    assert list(model.coef_names_) == ["a", "weight"]


@pytest.mark.parametrize("penalty_factor", [[1, 0, 2], {"g": 0, "b:g": 2}])
def test_penalty_factor_applies_to_terms(penalty_factor):
    _, X = build_columns(PENALIZED[0])
    X = X[["b", "g[q]", "g[r]", "b:g[p]", "b:g[q]", "b:g[r]"]]
    expected = fr.Ridge(9, penalty_factor=[1, 0, 0, 2, 2, 2]).fit(X, FRAME.y)
    model = fr.Ridge(9, formula="y ~ b * g", penalty_factor=penalty_factor).fit(FRAME)
    assert list(model.coef_names_) == list(X)
    assert_allclose(model.coef_, expected.coef_)


def test_formulas_work_in_scikit_learn_pipelines_and_scorers():
    _, X = build_columns(OTHERS[0])
    expected = cross_val_score(fr.Ridge(), X, FRAME.y, cv=3)
    for formula, y in (("~", FRAME.y), ("y ~", FRAME.y), ("y ~", None)):
        model = fr.Ridge(formula=f"{formula} log(a) + b + I(c ** 2)")
        pipeline = make_pipeline(FunctionTransformer(), model)
        assert_allclose(cross_val_score(pipeline, FRAME, y, cv=3), expected)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("formula", ["y ~ I(a + 0) + day", "y ~ ."])
def test_loess_reads_dates_as_days(formula, container, tmp_path):
    days = np.arange(len(FRAME))
    frame = FRAME[["y", "a"]].assign(day=np.datetime64("2024-01-01", "us") + days.astype("m8[D]"))
    X = np.column_stack([frame.a, days])
    expected = fr.Loess().fit(X, frame.y)
    fr.save(fr.Loess(formula=formula).fit(frame), tmp_path / "model")
    model, query = fr.load(tmp_path / "model"), CONTAINERS[container](frame[50:])
    assert_allclose(np.asarray(model.predict(query)), expected.predict(X[50:]))
    assert model.score(query) == pytest.approx(expected.score(X[50:], frame.y[50:]))
    with pytest.raises(ValueError, match=r"fitted on dates .* in column 'day'"):
        model.predict(frame.assign(day=days))


def test_loess_gives_fitted_values_for_dropped_rows():
    weights = np.arange(len(FRAME)) % 7
    model = fr.Loess(formula="y ~ log(a)").fit(FRAME, sample_weight=weights)
    assert_allclose(model.fitted_values_, model.predict(FRAME))
