"""GLMCV and LogisticRegressionCV, against glmnet, scikit-learn and refits."""

import json
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import ShuffleSplit, StratifiedKFold, TimeSeriesSplit
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import (
    GLM,
    GLMCV,
    InferenceError,
    LogisticRegression,
    LogisticRegressionCV,
    SearchCV,
    SeparationWarning,
    cross_val_error,
    load,
    save,
)
from tests.glm_folds import compute_refit_errors, generate_counts, get_label_splits
from tests.multinomial_data import generate_classes

GLMNET = json.loads((Path(__file__).parent / "r/cv_glmnet_families.json").read_text())
GLMNET_X, GLMNET_WEIGHTS = np.array(GLMNET["x"]), np.array(GLMNET["weights"])
ALPHAS = [0.3, 0.1, 0.05, 0.01]

pytestmark = pytest.mark.filterwarnings("ignore:The least held-out error")


def select_cases(is_multinomial):
    cases = [x for x in GLMNET["cases"] if (x["family"] == "multinomial") == is_multinomial]
    return pytest.mark.parametrize("case", cases, ids=lambda x: str(list(x.values())[:4]))


@select_cases(is_multinomial=False)
def test_agrees_with_cv_glmnet(case):
    model = GLMCV(
        case["family"],
        l1_ratio=case["l1_ratio"],
        alphas=GLMNET["lambda"],
        cv=GLMNET["folds"],
        rule="1se",
        scoring="accuracy" if case["measure"] == "class" else None,
        standardize=case["standardize"],
        tol=1e-9,
    ).fit(GLMNET_X, GLMNET["targets"][case["family"]], GLMNET_WEIGHTS, offset=GLMNET["offset"])
    result = model.cv_
    assert_allclose(result.mean + (case["measure"] == "class"), case["mean"], rtol=1e-6)
    assert_allclose(result.se, case["se"], rtol=1e-5)
    assert (model.alphas_[result.best_index], model.alpha_) == (case["min"], case["one_se"])
    assert_allclose(model.path_.coefs.T, case["coefs"], atol=1e-7)
    assert_allclose(model.path_.intercepts, case["intercepts"], atol=1e-7)
    assert_allclose(model.coef_, model.path_.coefs[result.one_se_index], atol=1e-8)


@select_cases(is_multinomial=True)
def test_multinomial_path_agrees_with_glmnet(case):
    y, alphas = GLMNET["targets"]["multinomial"], np.array(GLMNET["lambda"]) * GLMNET_WEIGHTS.sum()
    model = LogisticRegression(l1_ratio=case["l1_ratio"], standardize=case["standardize"])
    path = model.compute_path(GLMNET_X, y, alphas, sample_weight=GLMNET_WEIGHTS)
    assert_allclose(path.coefs.transpose(1, 2, 0), case["coefs"], atol=1e-6)
    assert_allclose(path.intercepts.T, case["intercepts"], atol=1e-6)
    model.set_params(alpha=alphas[3]).fit(GLMNET_X, y, GLMNET_WEIGHTS)
    assert_allclose(path.predict(GLMNET_X)[:, 3], model.predict_proba(GLMNET_X), atol=1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_classifier_path_starts_where_coefficients_enter(rng, n_classes, l1_ratio, ax):
    X, y = generate_classes(rng, 100, 4, n_classes)
    path = LogisticRegression(l1_ratio=l1_ratio).compute_path(X, np.array([*"abc"])[y], 20)
    assert abs(path.coefs[0]).max() < (1e-12 if l1_ratio else 1e-2)
    assert path.coefs[1].any()
    model = LogisticRegression(alpha=path.alphas[9], l1_ratio=l1_ratio).fit(X, y)
    assert_allclose(path.coefs[9], model.coef_.squeeze(), atol=1e-7)
    assert path.plot(ax=ax).lines


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"l1_ratios": [0.5, 1.0], "class_weight": "balanced"},
        {"refit": False, "l1_ratios": [0.0, 0.5], "scoring": "neg_brier_score"},
        {"fit_intercept": False, "scoring": "accuracy"},
    ],
    ids=str,
)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_attributes_agree_with_scikit_learn(rng, n_classes, parameters):
    X, y = generate_classes(rng, 120, 3, n_classes)
    parameters = {"alphas": [9.0, 2.0, 0.3], "cv": StratifiedKFold(3)} | parameters
    parameters = {"scoring": "neg_log_loss", "tol": 1e-11} | parameters
    solver = "newton-cd-gram" if "l1_ratios" in parameters else "newton-cholesky"
    expected = linear_model.LogisticRegressionCV(**parameters, solver=solver).fit(X, y)
    model = LogisticRegressionCV(**parameters).fit(X, y)
    for name in ("alpha_", "alphas_", "l1_ratio_", "l1_ratios_", "scores_", "coef_", "intercept_"):
        assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-5, err_msg=name)
    assert model.coefs_paths_.shape == expected.coefs_paths_.shape
    assert_allclose(model.coefs_paths_[..., :3], expected.coefs_paths_[..., :3], atol=1e-5)
    assert model.n_iter_.shape == expected.n_iter_.shape
    assert model.score(X, y) == pytest.approx(expected.score(X, y), abs=1e-5)


def test_inverse_penalties(rng):
    X, y = generate_classes(rng, 80, 3, 2)
    model = LogisticRegressionCV(Cs=[0.1, 2.0]).fit(X, y)
    assert_allclose([model.alphas_, model.Cs_], [[10, 0.5], [0.1, 2]])
    assert_allclose(model.coef_, LogisticRegression(C=model.C_).fit(X, y).coef_, atol=1e-7)
    assert model.score(X, y) == np.mean(model.predict(X) == y)
    with pytest.raises(ValueError, match="either alphas or Cs"):
        LogisticRegressionCV(Cs=3, alphas=3).fit(X, y)


@pytest.mark.parametrize(
    "parameters",
    [
        {"family": "gaussian"},
        {"family": "gamma"},
        {"family": "gamma", "link": "inverse"},
        {"family": "inverse_gaussian"},
        {"family": "tweedie", "power": 1.2},
        {"family": "quasipoisson", "link": "sqrt"},
        {"family": "negative_binomial"},
        {"family": "negative_binomial", "theta": 2.0},
        {"family": "binomial", "link": "probit"},
        {"family": "quasibinomial", "link": "cloglog"},
        {"family": "poisson", "positive": True},
        {"family": "poisson", "fit_intercept": False, "standardize": True},
        {"family": "poisson", "penalty_factor": [0, 1, 3]},
    ],
    ids=str,
)
def test_families_equal_refits(rng, parameters):
    X = rng.uniform(-1, 1, (90, 3))
    y = rng.poisson(rng.gamma(2, np.exp(1 + X[:, 0] / 2 - X[:, 1] / 4))) + 1.0
    y = y > 6 if "binomial" in parameters["family"].removeprefix("negative_binomial") else y
    labels, weights = np.arange(90) % 3, rng.uniform(0.5, 2, 90)
    model = GLMCV(**parameters, l1_ratio=0.5, alphas=ALPHAS[1:], cv=labels, tol=1e-9)
    plain = GLM(**parameters, l1_ratio=0.5)
    expected = compute_refit_errors(plain, ALPHAS[1:], X, y, get_label_splits(labels), weights)
    assert_allclose(model.fit(X, y, weights).cv_.fold_errors, expected, rtol=1e-6)
    plain.set_params(alpha=model.alpha_).fit(X, y, weights)
    assert_allclose(model.predict(X), plain.predict(X), rtol=1e-6)
    assert_allclose(model.path_.predict(X)[:, model.cv_.best_index], plain.predict(X), rtol=1e-6)
    assert getattr(model, "theta_", 0) == pytest.approx(getattr(plain, "theta_", 0), rel=1e-5)


@pytest.mark.parametrize(
    "splits",
    [
        list(TimeSeriesSplit(3).split(range(60))),
        list(ShuffleSplit(18, test_size=0.2, random_state=0).split(range(60))),
        [(np.repeat(np.arange(40), 1 + np.arange(40) % 3), np.arange(30, 60))],
        [(np.append(np.arange(40), [7] * 300), np.arange(40, 60))],
    ],
    ids=["time series", "two batches", "repeated rows", "many repeats"],
)
def test_any_splits_equal_refits(rng, splits):
    X, y = generate_counts(rng, 60, 3)
    model = GLMCV("poisson", l1_ratio=1, alphas=ALPHAS[2:], cv=splits, tol=1e-9).fit(X, y)
    expected = compute_refit_errors(GLM("poisson", l1_ratio=1), ALPHAS[2:], X, y, splits)
    assert_allclose(model.cv_.fold_errors, expected, rtol=1e-7)


def create_frame(rng, n=150):
    frame = pd.DataFrame({"a": rng.normal(size=n), "g": rng.choice([*"pqr"], n)})
    frame["t"] = rng.uniform(1, 3, n)
    frame.loc[n - 3, "g"] = "rare"
    return frame.assign(y=rng.poisson(frame.t * np.exp(frame.a / 2 + (frame.g == "q"))))


@pytest.mark.parametrize(
    "formula", ["y ~ a + g + offset(log(t))", "y ~ ns(a, df=3) + g", "y ~ a * g"]
)
def test_formulas_equal_refits(rng, formula):
    frame, labels = create_frame(rng), np.arange(150) % 3
    model = GLMCV("poisson", formula=formula, alphas=ALPHAS[2:], cv=labels, tol=1e-9).fit(frame)
    plain = GLM("poisson", formula=formula, unknown="mean")
    expected = compute_refit_errors(plain, ALPHAS[2:], frame, frame.y, get_label_splits(labels))
    assert_allclose(model.cv_.fold_errors, expected, rtol=1e-7)
    assert_allclose(model.path_.predict(frame)[:, model.cv_.best_index], model.predict(frame))
    assert_allclose(clone(model).fit(pl.from_pandas(frame)).coef_, model.coef_)


def test_dropped_rows_do_not_change_the_folds(rng):
    X, y = generate_classes(rng, 100, 3, 3)
    weights = np.append([0, 0], np.ones(98))
    X[2, 0] = np.nan
    model = LogisticRegressionCV(alphas=5, missing="drop")
    expected = clone(model).fit(X[3:], y[3:]).scores_
    assert_allclose(model.fit(X, y, weights).scores_, expected, rtol=1e-6)


def test_groups_are_held_out_together(rng):
    X, y = generate_counts(rng, 60, 3)
    groups = np.arange(60) // 20
    model = GLMCV("poisson", alphas=ALPHAS, cv="loo").fit(X, y, groups=groups)
    assert_allclose(model.cv_.mean, GLMCV("poisson", alphas=ALPHAS, cv=groups).fit(X, y).cv_.mean)


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (GLMCV("poisson", l1_ratio=1, standardize=True), 4),
        (GLMCV("binomial"), 2),
        (GLMCV("poisson", positive=True), 4),
        (LogisticRegressionCV(l1_ratios=[0.5], class_weight="balanced"), 3),
    ],
    ids=["poisson", "binomial", "separate fits", "multinomial"],
)
def test_storage_does_not_matter(rng, model, n_classes):
    X, y = generate_classes(rng, 103, 3, n_classes, density=0.7)
    X, y = X.toarray()[order := np.argsort(-y, stable=True)], y[order]
    weights = rng.uniform(0.5, 2, 103) * (np.arange(103) != 5)
    model = clone(model).set_params(alphas=2, eps=0.1, cv=3, tol=1e-8)
    expected = clone(model).fit(X, y, weights)
    batches = [(X[i:j], y[i:j], weights[i:j]) for i, j in [(0, 1), (1, 1), (1, 60), (60, 103)]]
    fits = [clone(model).fit(sparse.csc_array(X), y, weights), clone(model).fit_batches(batches)]
    if n_classes == 2:
        fits.append(clone(model).fit(*(da.from_array(x, 60) for x in (X, y, weights))))
    for fit in fits:
        assert_allclose(fit.alphas_, expected.alphas_)
        assert_allclose(fit.cv_.fold_errors, expected.cv_.fold_errors, rtol=1e-6)
        assert_allclose(fit.coef_, expected.coef_, atol=1e-7)


def test_frames_in_batches(rng):
    frame = create_frame(rng).astype({"g": "category"})
    for formula in ["y ~ a + g + offset(log(t))", None]:
        model = GLMCV("poisson", formula=formula, alphas=ALPHAS[3:], cv=2, tol=1e-5)
        batches = [(frame[:70], "y"), (frame[70:], "y")]
        expected = clone(model).fit(frame, "y").cv_.fold_errors
        assert_allclose(model.fit_batches(batches).cv_.fold_errors, expected, rtol=1e-5)


def test_streams_raise_for_what_they_cannot_do(rng):
    X, y = generate_classes(rng, 40, 2, 2)
    batches, frame = [(X[:20], y[:20]), (X[20:], y[20:])], create_frame(rng)

    class AlternatingBatches:
        def __iter__(self):
            batches.reverse()
            return iter(batches)

    for model, argument, message in [
        (LogisticRegressionCV(), AlternatingBatches(), "another order"),
        (LogisticRegressionCV(scoring="roc_auc"), batches, "all of a fold's rows"),
        (LogisticRegressionCV(cv="loo"), batches, "a number of folds"),
        (LogisticRegressionCV(), [(X, np.arange(40) > 0)], "a class with 1 row"),
        (GLMCV(formula="y ~ poly(a, 2)"), [frame], "again in each fold"),
        (GLMCV(formula="y ~ a * g"), [frame], "only one fold"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit_batches(argument)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_default_grid_reaches_columns_in_small_units(rng, l1_ratio):
    X = np.column_stack([rng.normal(5e4, 2e4, 1000), rng.normal(size=(1000, 3))])
    y = rng.binomial(1, special.expit(X @ [1e-4, 1, 2, 3] - 5))
    model = GLMCV("binomial", l1_ratio=l1_ratio, alphas=20).fit(X, y)
    assert len(model.alphas_) > 20
    assert_allclose(np.diff(np.log(model.alphas_), 2), 0, atol=1e-9)
    assert model.score(X, y) > GLM("binomial").fit(X, y).score(X, y) - 0.005
    assert len(clone(model).set_params(eps=1e-3).fit(X, y).alphas_) == 20


def test_default_grid_reaches_a_difference_of_correlated_columns(rng):
    common, signal = rng.normal(size=(2, 2000))
    X = np.column_stack([common, common + signal / 2000])
    y = rng.poisson(np.exp(common / 2 + signal / 2))
    model = GLMCV("poisson", l1_ratio=1, alphas=20).fit(X, y)
    assert model.score(X, y) > GLM("poisson").fit(X, y).score(X, y) - 0.005


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_default_grid_is_not_ended_by_an_outlier(rng, l1_ratio):
    X = rng.normal(size=(150, 3))
    y = rng.binomial(1, special.expit(2 * X[:, 0]))
    X[y.argmax(), 0] = 1e11
    assert GLMCV("binomial", l1_ratio=l1_ratio, alphas=12).fit(X, y).coef_[0] > 1


def test_default_grid_ends_on_noise_and_on_separable_classes(rng):
    X = rng.normal(size=(200, 10))
    assert len(LogisticRegressionCV(alphas=20).fit(X, rng.random(200) < 0.5).alphas_) == 20
    y = X[:, 0] > 0
    model = LogisticRegressionCV(alphas=20, l1_ratios=[1]).fit(X + y[:, None], y)
    assert len(model.alphas_) < 40
    assert model.cv_.mean.min() < 0.01


def test_standardized_fit_ignores_units_and_origins(rng):
    X, y = generate_counts(rng, 100, 3)
    model = GLMCV("poisson", l1_ratio=1, alphas=10, standardize=True)
    moved = X * [1e-7, 60, 1e8] + [0, 1.7e9, 0]
    assert_allclose(clone(model).fit(moved, y).cv_.mean, model.fit(X, y).cv_.mean, rtol=1e-6)


def test_warnings(rng):
    X, y = generate_classes(rng, 200, 3, 2)
    with pytest.warns(UserWarning, match="smaller values of alpha"):
        LogisticRegressionCV(alphas=[1e3, 300, 100]).fit(X, y)
    X[:, 0] = y
    with pytest.warns(SeparationWarning):
        LogisticRegressionCV(alphas=[1.0], penalty_factor=[0, 1, 1]).fit(X, y)


def test_invalid_input_leaves_the_model_unfitted(rng):
    X, y = generate_classes(rng, 30, 2, 2)
    for model, target, message in [
        (LogisticRegressionCV(), np.arange(30) > 0, "only one class"),
        (LogisticRegressionCV(), np.append(y[1:], 2), "not in its training rows"),
        (LogisticRegressionCV(scoring="auc"), y, "get_scorer_names"),
        (LogisticRegressionCV(scoring="roc_auc", cv="loo", alphas=2), y, "rows of fold 0"),
        (LogisticRegressionCV(l1_ratios=[2]), y, "l1_ratios must be"),
        (LogisticRegressionCV(refit=False, rule="1se"), y, "needs rule='min'"),
        (GLMCV("poisson"), y - 1, "at row 0"),
        (GLMCV("poisson", alphas=10**9), y, "the limit is"),
        (GLMCV("poisson", penalty_factor=[0, 0]), y, "there is no path"),
        (GLMCV("poisson", formula="~ a | b"), y, "absorb|fixed effects"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, target)
        assert not hasattr(model, "coef_")


@pytest.mark.parametrize(
    "model",
    [GLMCV("negative_binomial", alphas=3, cv=2), LogisticRegressionCV(alphas=5, l1_ratios=[0, 1])],
    ids=["GLMCV", "LogisticRegressionCV"],
)
def test_reports_and_saving(rng, model, tmp_path, ax):
    X, y = generate_classes(rng, 90, 3, 3)
    model = clone(model).fit(X, y)
    text = str(model.summary())
    assert "Chosen alpha" in text
    assert "Held-out error" in text
    assert model.cv_.plot(ax=ax).lines
    with pytest.raises(InferenceError, match=r"Refit with \w+\(alpha=0\)"):
        model.conf_int()
    assert not hasattr(model, "compute_path")
    save(model, tmp_path / "model.npz")
    for copy in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(X), model.predict(X))
        assert_array_equal(copy.path_.predict(X), model.path_.predict(X))
        assert str(copy.summary()) == text


def test_search_and_nested_cross_validation(rng):
    X, y = generate_classes(rng, 90, 3, 2)
    model = GLMCV("binomial", l1_ratio=1, alphas=ALPHAS, cv=3, tol=1e-8)
    search = SearchCV(GLM("binomial", l1_ratio=1), {"alpha": ALPHAS[::-1]}, cv=3).fit(X, y)
    assert_allclose(search.cv_.fold_errors[::-1], model.fit(X, y).cv_.fold_errors, rtol=1e-9)
    train, test = np.arange(60), np.arange(60, 90)
    means = clone(model).fit(X[train], y[train]).predict(X[test])
    expected = -2 * np.log(np.where(y[test], means, 1 - means)).mean()
    assert cross_val_error(model, X, y, cv=[(train, test)]).mean[0] == pytest.approx(expected)


@parametrize_with_checks([GLMCV("poisson", alphas=3, cv=2), LogisticRegressionCV(alphas=3, cv=2)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
