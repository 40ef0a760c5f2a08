"""LogisticRegression for more than two classes: fits, inputs, streams and cross-validation."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_iris, load_wine
from sklearn.model_selection import GridSearchCV, KFold

from fastreg import (
    DependentColumnsWarning,
    LogisticRegression,
    SearchCV,
    SeparationWarning,
    cross_val_error,
    load,
    save,
)
from tests.multinomial_data import compute_kkt_error, generate_classes

LABELS = np.array(["a", "b", "c", "d"])
PENALTIES = [{"alpha": 0}, {}, {"alpha": 4, "l1_ratio": 1}, {"alpha": 4, "l1_ratio": 0.5}]


@pytest.fixture
def rows(rng):
    return *generate_classes(rng, 240, 3, 4), rng.uniform(0.5, 2, 240)


@pytest.fixture
def frame(rows, rng):
    X, y, w = rows
    columns = {"g": rng.choice(["u", "v", "w"], len(y)), "y": LABELS[y], "weight": w}
    return pd.DataFrame(X, columns=["x0", "x1", "x2"]).assign(**columns)


def assert_same_fit(actual, expected, tolerance=1e-7):
    assert actual.classes_.tolist() == expected.classes_.tolist()
    assert_allclose(actual.coef_, expected.coef_, atol=tolerance)
    assert_allclose(actual.intercept_, expected.intercept_, atol=tolerance)
    assert actual.deviance_ == pytest.approx(expected.deviance_)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"alpha": 0},
        {"alpha": 20, "fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {"b": 3}},
        {"alpha": 10, "l1_ratio": 0.5},
        {"alpha": 10, "l1_ratio": 1},
    ],
    ids=str,
)
def test_equals_scikit_learn(rng, parameters):
    X, y = generate_classes(rng, 200, 4, 3)
    w, labels = rng.uniform(0.5, 2, 200), LABELS[y]
    solver = "saga" if "l1_ratio" in parameters else "newton-cg"
    theirs = linear_model.LogisticRegression(solver=solver, tol=1e-11, max_iter=9999, **parameters)
    ours, theirs = LogisticRegression(**parameters).fit(X, labels, w), theirs.fit(X, labels, w)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-6)
    for method in ["decision_function", "predict_proba", "predict_log_proba"]:
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-5)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert ours.score(X, labels, w) == pytest.approx(theirs.score(X, labels, w))


@pytest.mark.parametrize("parameters", PENALTIES[1:], ids=str)
def test_unscaled_separable_data_reaches_optimum(parameters):
    X, y = load_wine(return_X_y=True)
    assert compute_kkt_error(LogisticRegression(**parameters).fit(X, y), X, y) < 1e-9


def test_large_units_and_distant_row():
    x = 1e6 * np.array([1, 2, 3, 4, 2, 3, 4, 5, 3, 4, 5, 6])
    model = LogisticRegression(alpha=0).fit(x[:, None], np.repeat(["a", "b", "c"], 4))
    assert model.loglik_ == pytest.approx(-10.695665, abs=1e-6)
    assert model.predict_proba([[1e10]]).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("parameters", PENALTIES, ids=str)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_units_and_origins_do_not_matter(rows, parameters, storage):
    X, y, w = rows
    X, scales = np.round(X * 64) / 64, 2.0 ** np.array([-30, 6, 25])
    model = LogisticRegression(standardize=True, **parameters)
    expected = clone(model).fit(X, y, w)
    model.fit(storage(X * scales + [0, 1.7e9, 0]), y, w * 1.0)
    assert_allclose(model.coef_ * scales, expected.coef_, atol=1e-8)
    assert model.deviance_ == pytest.approx(expected.deviance_)
    if not model.alpha:
        assert_allclose(model.stderr_ * scales, expected.stderr_, rtol=1e-7)


def test_powers_of_uncentered_column_equal_those_of_centered(rng):
    u = rng.integers(-15, 16, 400).astype(float)
    y = (np.c_[0 * u, u / 9, u**3 / 2000 - u**2 / 90] + rng.gumbel(size=(400, 3))).argmax(axis=1)
    X, centered = (np.c_[x, x**2, x**3] for x in (u + 2005, u))
    model, expected = (LogisticRegression(alpha=0).fit(each, y) for each in (X, centered))
    assert_allclose(model.predict_proba(X), expected.predict_proba(centered), atol=1e-7)
    assert_allclose(model.stderr_[:, 2], expected.stderr_[:, 2], rtol=1e-6)


@pytest.mark.parametrize("parameters", PENALTIES, ids=str)
@pytest.mark.parametrize(
    "storage",
    [
        np.asfortranarray,
        np.float32,
        np.int16,
        lambda X: X.astype(">f8"),
        lambda X: X[::-1].copy()[::-1],
        sparse.csr_array,
        sparse.csc_array,
        pd.DataFrame,
        pl.DataFrame,
        lambda X: pa.table(list(X.T), ["x0", "x1", "x2"]),
    ],
)
def test_storage_does_not_change_fit(rows, parameters, storage):
    X, y, w = np.round(rows[0] * 2), *rows[1:]
    model = LogisticRegression(**parameters)
    assert_same_fit(clone(model).fit(storage(X), y, w), model.fit(X, y, w))


@pytest.mark.parametrize("parameters", PENALTIES, ids=str)
def test_weights_equal_repeated_rows_and_zero_drops_class(rows, rng, parameters):
    X, y, _ = rows
    counts = rng.integers(0, 4, len(y)) * (y != 1)
    model = LogisticRegression(**parameters).fit(X, LABELS[y], counts)
    assert model.classes_.tolist() == ["a", "c", "d"]
    assert_same_fit(model, clone(model).fit(X.repeat(counts, 0), LABELS[y].repeat(counts)))


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_unpenalized_column_has_centered_unpenalized_fit(rows, l1_ratio):
    X, y, _ = rows
    model = LogisticRegression(alpha=1e12, l1_ratio=l1_ratio, penalty_factor=[0, 1, 1]).fit(X, y)
    expected = LogisticRegression(alpha=0).fit(X[:, :1], y)
    assert_allclose(model.coef_, np.pad(expected.coef_, ((0, 0), (0, 2))), atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dependent_columns_share_their_effect(rows, dtype):
    X, y, _ = rows
    dependent = np.c_[X[:, :2], X[:, 1] * 1.8 + 32, np.full(len(y), 0.1)].astype(dtype)
    with pytest.warns(DependentColumnsWarning, match="'x1', 'x2', 'x3'"):
        model = LogisticRegression(alpha=0).fit(dependent, y)
    expected = LogisticRegression(alpha=0).fit(X[:, :2], y)
    assert_allclose(
        model.coef_, expected.coef_[:, [0, 1, 1, 1]] * [1, 0.5, 0.5 / 1.8, 0], atol=1e-5
    )
    assert_allclose(model.predict_proba(dependent), expected.predict_proba(X[:, :2]), atol=1e-5)
    assert_allclose(model.stderr_[:, 0], expected.stderr_[:, 0], rtol=1e-5)
    assert np.isnan(np.c_[model.intercept_stderr_, model.stderr_[:, 1:]]).all()
    assert model.aic_ == pytest.approx(expected.aic_)


def test_constant_column_alone_gives_class_frequencies():
    with pytest.warns(DependentColumnsWarning):
        model = LogisticRegression(alpha=0).fit(np.ones((6, 1)), [0, 0, 0, 1, 1, 2])
    assert_allclose(model.predict_proba([[1]]), [[3 / 6, 2 / 6, 1 / 6]])
    assert model.deviance_ == pytest.approx(model.null_deviance_)


@pytest.mark.parametrize("parameters", PENALTIES, ids=str)
def test_formula_without_terms_gives_class_frequencies(frame, parameters):
    model = LogisticRegression(formula="y ~ 1", **parameters).fit(frame)
    assert_allclose(model.predict_proba(frame[:1])[0], frame.groupby("y").size() / len(frame))
    assert "Null deviance" in str(model.summary())


def test_separated_class_leaves_limit_of_the_others():
    X, y = load_iris(return_X_y=True)
    order = np.array([2, 0, 1])[y]  # the separable class is last
    with pytest.warns(SeparationWarning):
        model = LogisticRegression(alpha=0).fit(X, order)
    pair = LogisticRegression(alpha=0).fit(X[50:], y[50:])
    assert model.deviance_ == pytest.approx(pair.deviance_)
    table = model.summary().to_frame()
    assert_allclose(table.loc["1 vs 0"], pair.summary().to_frame(), rtol=1e-5)
    assert table.loc["2 vs 0"].isna().all(axis=None)
    assert np.isnan(model.stderr_).all()


@pytest.mark.parametrize("level", ["u", "w"])
@pytest.mark.parametrize("absent", ["a", "c"])
@pytest.mark.parametrize("cov_type", ["classical", "HC0"])
def test_level_without_a_class_is_separation(frame, level, absent, cov_type):
    frame = frame[(frame.g != level) | (frame.y != absent)]
    with pytest.warns(SeparationWarning, match=r"'g\[w\]'"):
        model = LogisticRegression(formula="y ~ x0 + g", alpha=0, cov_type=cov_type).fit(frame)
    assert model.separated_.tolist() == [False, level == "u", True]
    assert np.isfinite(model.stderr_[:, 0]).all()
    is_finite = model.summary().to_frame().stderr.xs("g[w]", level="term").notna()
    assert is_finite.tolist() == [absent == "c", False, absent == "c"]


def test_complete_separation_warns_and_predicts():
    X, y = load_wine(return_X_y=True)
    with pytest.warns(SeparationWarning):
        assert LogisticRegression(alpha=0).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("value", [1e6, 1e11, -1e11])
def test_outlier_on_its_own_side_is_not_separation(rows, alpha, value):
    X, y, _ = rows
    expected = LogisticRegression(alpha=alpha).fit(X, y)
    outlier = [[value, 0, 0]]
    model = clone(expected).fit(np.r_[X, outlier], np.r_[y, expected.predict(outlier)])
    assert_same_fit(model, expected, 1e-6)


def test_probabilities_keep_their_digits(rows):
    model = LogisticRegression(missing="drop").fit(*rows)
    X = np.r_[rows[0] * 60, [[np.nan, 0, 0]]]
    logits = model.decision_function(X)[:-1]
    assert_allclose(model.predict_proba(X)[:-1], special.softmax(logits, axis=1), 1e-12, 1e-300)
    logs = -special.logsumexp(logits[:, None] - logits[:, :, None], axis=2)
    assert_allclose(model.predict_log_proba(X)[:-1], logs, rtol=1e-12)
    for method in (model.predict, model.predict_proba, model.predict_log_proba):
        assert np.isnan(method(X)[-1]).all()


@pytest.mark.parametrize("parameters", [*PENALTIES, {"class_weight": "balanced"}], ids=str)
@pytest.mark.parametrize("n_classes", [2, 4])
def test_classes_may_first_appear_in_late_batches(frame, parameters, n_classes):
    frame = frame[frame.y.isin(LABELS[:n_classes])].sort_values("y", ascending=False)
    frame = frame.astype({"g": pd.CategoricalDtype(["u", "never", "v", "w"])})
    X, model = frame.drop(columns=["y", "weight"]), LogisticRegression(**parameters)
    expected = clone(model).fit(X, frame.y, frame.weight)
    parts = [slice(0), slice(7), slice(7, 70), slice(70, None)]
    model.fit_batches([(X[part], frame.y[part].tolist(), frame.weight[part]) for part in parts])
    assert_same_fit(model, expected)
    lazy = dd.from_pandas(frame.reset_index(drop=True), npartitions=3)
    assert_same_fit(model.fit(lazy, "y", "weight"), expected)


def test_dask_arrays_fit_and_predict(rows):
    X, y, _ = rows
    order = y.argsort()
    lazy = da.from_array(X[order], (50, 3))
    model = LogisticRegression().fit(lazy, da.from_array(y[order], 50))
    assert_same_fit(model, LogisticRegression().fit(X, y))
    assert_allclose(model.predict_proba(lazy).compute(), model.predict_proba(X[order]))
    assert_array_equal(model.predict(lazy).compute(), model.predict(X[order]))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.table])
def test_formula_equals_explicit_columns(frame, container):
    frame.loc[0, "y"] = None
    model = LogisticRegression(formula="y ~ x0 * g", alpha=0, missing="drop")
    model.fit(container(frame), sample_weight="weight")
    X = np.c_[frame.x0, frame.g == "v", frame.g == "w"]
    X = np.c_[X, X[:, :1] * X[:, 1:]]
    expected = LogisticRegression(alpha=0).fit(X[1:], frame.y[1:], frame.weight[1:])
    assert_same_fit(model, expected)
    assert model.score(container(frame)) == expected.score(X[1:], frame.y[1:])
    batches = [container(frame[:100]), container(frame[100:])]
    assert_same_fit(clone(model).fit_batches(batches), clone(model).fit(frame))


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_search_equals_refits(frame, class_weight):
    X, grid = frame[["x0", "x1", "g"]].copy(), {"alpha": [0.5, 5], "l1_ratio": [0, 1]}
    X.loc[0, "g"] = "rare"
    model = LogisticRegression(class_weight=class_weight, unknown="mean")
    search = SearchCV(model, grid, cv=KFold(3)).fit(X, frame.y)
    theirs = GridSearchCV(model, grid, cv=KFold(3), scoring="neg_log_loss").fit(X, frame.y)
    assert_allclose(search.cv_.mean, -2 * theirs.cv_results_["mean_test_score"], rtol=1e-7)


def test_fold_that_lacks_a_class(rows):
    X, y, _ = rows
    train, test = np.split(np.flatnonzero(y != 1), [120])
    model = LogisticRegression().fit(X[train], y[train])
    expected = -2 * model.predict_log_proba(X[test])[y[test, None] == model.classes_].mean()
    assert_allclose(cross_val_error(LogisticRegression(), X, y, cv=[(train, test)]).mean, expected)
    with pytest.raises(ValueError, match="class 1 is in the test rows of fold 0"):
        cross_val_error(LogisticRegression(), X, y, cv=[(train, np.flatnonzero(y == 1))])


@pytest.mark.parametrize("parameters", [{}, {"alpha": 0}, {"alpha": 0, "cov_type": "HC1"}], ids=str)
def test_saved_and_pickled_models_give_same_answers(frame, tmp_path, parameters):
    model = LogisticRegression(formula="y ~ x0 + g", **parameters).fit(frame)
    save(model, tmp_path / "model")
    for copy in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.predict_proba(frame), model.predict_proba(frame))
        assert str(copy.summary()) == str(model.summary())


def test_invalid_input_is_named(rows):
    X, y, w = rows
    with_nan, with_infinity = X.copy(), X.copy()
    with_nan[5, 1], with_infinity[7, 2] = np.nan, np.inf
    failures = {
        "NaN.*row 5, column 1": lambda model: model.fit(with_nan, y),
        "infinity at row 7, column 2": lambda model: model.fit(sparse.csr_array(with_infinity), y),
        "overflow": lambda model: model.fit(X * 1e200, y),
        "underflow": lambda model: model.set_params(penalty_factor=[0, 1, 1]).fit(X * 1e-200, y),
        "y is continuous": lambda model: model.fit_batches([(X[:2], w[:2]), (X[2:4], w[2:4])]),
        "'A'": lambda model: model.fit_batches([(X[:2], ["a", "b"]), (X[2:4], ["A", "c"])]),
        "1,001 distinct labels": lambda model: model.fit(np.ones((1001, 1)), np.arange(1001)),
        "only one class, 'a'": lambda model: model.fit_batches([(X[:2], ["a", "a"])] * 2),
        "label 7 at row 1": lambda model: model.fit(X, y).score(X[:2], [0, 7]),
        "positive=True needs two": lambda model: model.set_params(positive=True).fit(X, y),
        "'HC3' needs leverages": lambda model: model.set_params(cov_type="HC3").fit(X, y),
    }
    for parameters in PENALTIES[:3]:
        for message, failure in failures.items():
            with pytest.raises(ValueError, match=message):
                failure(LogisticRegression(**parameters))
    with pytest.raises(TypeError, match="only once"):
        LogisticRegression().fit_batches(iter([(X, y)]))
    with pytest.raises(ValueError, match="class_weight must be None"):
        LogisticRegression(class_weight="balanced", weight_type="frequency").fit(X, y)
