"""Cross-validation of formulas equals refitting, with knots, scales and levels learned again."""

import numpy as np
import pytest
from calls import record_calls
from formula_data import create_frame
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit
from sklearn.pipeline import make_pipeline

import fastreg as fr
from fastreg._model_selection import ridge

FIXED = "y ~ log(a) + b * g"
AFFINE = "y ~ poly(a, 2) + scale(b) * g"
KNOTS = "y ~ ns(a, df=3) + center(b):c"
RARE_LEVEL = "y ~ b * rare + c"
RARE_SLOPE = "y ~ a + b:rare"
FORMULAS = [FIXED, AFFINE, KNOTS, RARE_LEVEL, RARE_SLOPE]


@pytest.fixture
def frame():
    """The first level of ``rare``, which is its reference, and the last have one row each."""
    frame = create_frame(60)
    frame["rare"] = ["first", *frame.g[1:-1], "ultimate"]
    frame.loc[5, "weight"] = 0
    return frame


def compute_refit_errors(model, frame, cv):
    frame, errors = frame[frame.weight > 0], []
    options = {"unknown": "mean"} if "unknown" in model.get_params() else {}
    for train, test in cv.split(frame):
        fitted = clone(model).set_params(**options).fit(frame.iloc[train], sample_weight="weight")
        rows = frame.iloc[test]
        errors.append(np.average((rows.y - fitted.predict(rows)) ** 2, weights=rows.weight))
    return errors


@pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")
@pytest.mark.parametrize("cv", [KFold(4), ShuffleSplit(3, test_size=0.4, random_state=1)], ids=str)
@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize(
    "model",
    [
        fr.LinearRegression(),
        fr.Ridge(2),
        fr.ElasticNet(0.05, standardize=True, tol=1e-12),
        fr.GLM(alpha=0.05),
        fr.SubsetSelector(n_features=2),
    ],
    ids=repr,
)
def test_shortcut_equals_refits(model, formula, cv, frame):
    model = clone(model).set_params(formula=formula)
    if formula == RARE_LEVEL and isinstance(model, fr.LinearRegression):
        frame.loc[[1, 58], "rare"] = ["first", "ultimate"]  # two rows determine a line
        cv = KFold(4)
    result = fr.cross_val_error(model, frame, cv=cv, sample_weight="weight")
    assert_allclose(result.fold_errors[0], compute_refit_errors(model, frame, cv), rtol=1e-6)


@pytest.mark.parametrize("formula", FORMULAS)
def test_leave_one_out_equals_refits(formula, frame):
    frame = frame.drop(index=range(20, 50))
    model = fr.RidgeCV([2.0], formula=formula).fit(frame, sample_weight="weight")
    expected = compute_refit_errors(fr.Ridge(2, formula=formula), frame, LeaveOneOut())
    assert_allclose(model.cv_.fold_errors[0], expected, rtol=1e-6)


@pytest.mark.parametrize("formula", [AFFINE, KNOTS, RARE_LEVEL])
def test_lasso_cv_equals_refits(formula, frame):
    model = fr.LassoCV(formula=formula, alphas=[0.1], cv=KFold(4), tol=1e-12)
    expected = compute_refit_errors(fr.Lasso(0.1, formula=formula, tol=1e-12), frame, KFold(4))
    assert_allclose(model.fit(frame, sample_weight="weight").mse_path_[0], expected, rtol=1e-6)


def test_loess_learns_scales_in_each_fold(frame):
    model = fr.Loess(formula="y ~ scale(a) + b", normalize=False, degree=1)
    result = fr.cross_val_error(model, frame, cv=KFold(4), sample_weight="weight")
    assert_allclose(result.fold_errors[0], compute_refit_errors(model, frame, KFold(4)))


@pytest.mark.parametrize(
    ("model", "uses_moments"),
    [
        (fr.Ridge(formula=FIXED), True),
        (fr.Ridge(formula="y ~ b + rare"), True),
        (fr.LinearRegression(formula=AFFINE), True),
        (fr.LinearRegression(formula=AFFINE, fit_intercept=False), False),
        (fr.Ridge(formula=AFFINE), False),
        (fr.LinearRegression(formula=KNOTS), False),
        (fr.Ridge(formula=RARE_LEVEL), False),
    ],
)
def test_fold_moments_are_used_where_exact(model, uses_moments, frame, monkeypatch):
    calls = record_calls(monkeypatch, ridge, "score_fold_moments")
    fr.cross_val_error(model, frame, cv=4)
    assert bool(calls) == uses_moments


@pytest.mark.parametrize("model", [fr.Ridge(), fr.SGDRegressor(max_iter=5, tol=None)], ids=repr)
def test_search_over_formulas_scores_the_rows_complete_for_all(model, frame):
    frame.loc[[3, 9], "c"] = np.nan
    formulas = ["y ~ log(a)", "y ~ log(a) + c"]
    model = clone(model).set_params(missing="drop")
    search = fr.SearchCV(model, {"formula": formulas}, cv=4).fit(frame)
    for formula, error in zip(formulas, search.cv_.mean, strict=True):
        expected = fr.cross_val_error(model.set_params(formula=formula), frame.dropna(), cv=4)
        assert error == pytest.approx(expected.mean[0])
    assert search.score(frame) == search.best_estimator_.score(frame)


def test_search_over_formulas_keeps_the_named_target_out_of_a_dot(frame):
    frame = frame[["a", "b", "y"]]
    grid = {"ridge__formula": ["~ .", "y ~ a + b", "~ a + b"]}
    search = fr.SearchCV(make_pipeline(fr.Ridge()), grid, cv=4).fit(frame, "y")
    assert_allclose(search.cv_.mean, fr.cross_val_error(fr.Ridge(), frame, "y", cv=4).mean[0])
    assert_allclose(search.predict(frame), fr.Ridge().fit(frame, "y").predict(frame))


def test_nested_search_finds_the_response(frame):
    search = fr.SearchCV(fr.Ridge(), {"formula": ["y ~ a", "y ~ a + b"]}, cv=3)
    expected = fr.cross_val_error(search, frame, frame.y, cv=3).mean
    assert_allclose(fr.cross_val_error(search, frame, cv=3).mean, expected)


def test_classifier_folds_are_stratified_by_the_response(frame):
    expected = fr.cross_val_error(fr.LogisticRegression(), frame[["a", "b"]], frame.label, cv=4)
    result = fr.cross_val_error(fr.LogisticRegression(formula="label ~ a + b"), frame, cv=4)
    assert_allclose(result.fold_errors, expected.fold_errors)


@pytest.mark.parametrize(
    ("formulas", "message"),
    [(["a ~ b", "log(a) ~ b"], "different responses"), (["a ~ b", "~ ."], "requires y")],
)
def test_search_over_incomparable_formulas_raises(formulas, message, frame):
    with pytest.raises(ValueError, match=message):
        fr.SearchCV(fr.Ridge(), {"formula": formulas}).fit(frame)
