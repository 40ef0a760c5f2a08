"""LogisticRegression against scikit-learn's, and against the GLM that it wraps."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import GLM, LogisticRegression, SearchCV, cross_val_error, load, save


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(200, 4))
    return X, X @ [1, -1, 0.2, 0] + rng.logistic(size=200) > 0.7, rng.uniform(0.5, 2, 200)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"alpha": 0},
        {"alpha": 20, "fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {"yes": 3}},
        {"alpha": 20, "l1_ratio": 1},
        {"alpha": 10, "l1_ratio": 0.5},
    ],
    ids=str,
)
def test_equals_scikit_learn(rows, parameters):
    X, y, w = rows
    labels, solver = np.where(y, "yes", "no"), "saga" if "l1_ratio" in parameters else "newton-cg"
    theirs = linear_model.LogisticRegression(solver=solver, tol=1e-11, max_iter=9999, **parameters)
    ours, theirs = LogisticRegression(**parameters).fit(X, labels, w), theirs.fit(X, labels, w)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-7)
    for method in ["decision_function", "predict_proba", "predict_log_proba"]:
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-6)
    assert (ours.predict(X) == theirs.predict(X)).all()
    assert ours.score(X, labels, w) == pytest.approx(theirs.score(X, labels, w))


@pytest.mark.parametrize("labels", [[False, True], [-1, 1], [0.5, 7.0], ["no", "yes"]], ids=str)
@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pd.Categorical, pl.Series, pa.array])
def test_any_two_labels(rows, labels, kind):
    X, y, _ = rows
    model = LogisticRegression().fit(X, kind([labels[int(value)] for value in y]))
    assert model.classes_.tolist() == labels
    assert_allclose(model.coef_[0], GLM("binomial", alpha=1 / len(y)).fit(X, y).coef_)
    assert model.predict([[-9, 0, 0, 0], [9, 0, 0, 0]]).tolist() == labels


@pytest.mark.parametrize(("alpha", "C"), [(20, 0.05), (0, np.inf)])
def test_alpha_is_inverse_of_C(rows, tmp_path, alpha, C):
    expected = LogisticRegression(C=C).fit(*rows)
    save(LogisticRegression(alpha=alpha).fit(*rows), tmp_path / "model")
    model = load(tmp_path / "model")
    assert (model.alpha, model.C) == (alpha, None)
    assert_allclose(model.fit(*rows).coef_, expected.coef_)


def test_search_over_alpha_equals_search_over_C(rows):
    X, y, _ = rows
    alphas = np.geomspace(1e-2, 1e2, 9)
    by_alpha, by_C = (
        SearchCV(LogisticRegression(), grid, cv=KFold(4), rule="1se").fit(X, y)
        for grid in ({"alpha": alphas}, {"C": 1 / alphas})
    )
    assert_allclose(by_alpha.cv_.mean, by_C.cv_.mean)
    assert by_alpha.best_params_["alpha"] == pytest.approx(1 / by_C.best_params_["C"])
    assert by_alpha.best_params_["alpha"] > alphas[by_alpha.cv_.mean.argmin()]


@pytest.mark.parametrize(
    ("parameters", "remedy"),
    [({}, "alpha=0 or C=np.inf"), ({"C": 2}, "C=np.inf"), ({"alpha": 2}, "alpha=0")],
)
def test_missing_inference_names_remedy(rows, tmp_path, parameters, remedy):
    model = LogisticRegression(**parameters).fit(*rows)
    save(model, tmp_path / "model")
    for each in (model, load(tmp_path / "model")):
        with pytest.raises(ValueError, match=f"Refit with {remedy}"):
            each.conf_int()
        assert f"refit with {remedy}" in str(each.summary())


def create_chunked_dictionary(values):
    chunks = (pa.array(part).dictionary_encode("encode") for part in (values[:9], values[9:]))
    return pa.chunked_array(chunks)


@pytest.mark.parametrize(
    ("classes", "missing", "container"),
    [
        (["no", "yes"], np.nan, list),
        (["no", "yes"], " ", np.array),
        (["no", "yes"], None, create_chunked_dictionary),
        (["no", "yes"], None, lambda values: pd.Categorical(values, ["yes", "never", "no"])),
        ([0.0, 1.0], np.nan, pl.Series),
        ([False, True], None, lambda values: pd.Series(values, dtype="boolean")),
        ([False, True], None, pl.Series),
        ([2**60, 2**60 + 1], None, lambda values: pd.Series(values, dtype="Int64")),
        ([2**60, 2**60 + 1], None, pl.Series),
        ([2**70, 2**70 + 1], None, list),
    ],
)
def test_labels_are_exact_and_missing_is_not_a_class(rows, classes, missing, container):
    X, y, _ = rows
    values = [classes[int(value)] for value in y]
    values[:2] = missing, None if container is pl.Series else missing
    labels = container(values)
    model = LogisticRegression(alpha=0, missing="drop", class_weight={classes[1]: 3}).fit(X, labels)
    expected = LogisticRegression(alpha=0, class_weight={True: 3}).fit(X[2:], y[2:])
    assert_allclose(model.coef_, expected.coef_)
    assert model.predict(X).tolist() == [classes[int(value)] for value in expected.predict(X)]
    assert (model.predict(X).dtype == bool) == isinstance(classes[0], bool)
    assert model.predict([[9, 0, 0, 0], [np.nan] * 4]).tolist()[0] == classes[1]
    assert model.score(X, labels) == expected.score(X[2:], y[2:])
    assert_allclose(
        model.influence(X, labels).leverage[2:], expected.influence(X[2:], y[2:]).leverage
    )
    with pytest.raises(ValueError, match="missing value at row 0"):
        LogisticRegression().fit(X, labels)


def test_permuted_label_index_raises(rows):
    X, y = pd.DataFrame(rows[0]), pd.Series(rows[1]).map({False: "no", True: "yes"})
    model = LogisticRegression(alpha=0).fit(X, y)
    for method in (model.fit, model.score, model.influence):
        with pytest.raises(ValueError, match="index"):
            method(X, y[::-1])


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_training_fold_with_one_class_raises(rows, class_weight):
    X, y, _ = rows
    folds = [(np.arange(100), np.arange(100, 200)), (np.flatnonzero(y), np.flatnonzero(~y))]
    with pytest.raises(ValueError, match=r"(?i)fold 1\b"):
        cross_val_error(LogisticRegression(class_weight=class_weight), X, y, cv=folds)


def test_without_a_penalty_it_has_the_glms_inference(rows):
    X, y, w = rows
    model, glm = LogisticRegression(C=np.inf).fit(X, y, w), GLM("binomial").fit(X, y, w)
    assert str(model.summary()) == str(glm.summary())
    assert_allclose(model.stderr_, glm.stderr_[None])
    assert_allclose(model.influence(X, y, w).cooks_distance, glm.influence(X, y, w).cooks_distance)
    assert not hasattr(LogisticRegression().fit(X, y), "stderr_")


def test_dropped_rows_do_not_count_as_classes(rows):
    X, y, w = rows
    labels = np.where(y, "yes", "no").astype(object)
    labels[0], w[0], labels[1], X[2, 0] = "maybe", 0, None, np.nan
    model = LogisticRegression(missing="drop").fit(X, labels, w)
    plain = LogisticRegression().fit(X[3:], labels[3:], w[3:])
    assert_allclose(model.coef_, plain.coef_)
    assert pd.isna(model.predict(X)).nonzero()[0].tolist() == [2]
    assert model.score(X[1:], labels[1:]) == plain.score(X[3:], labels[3:])


def test_extreme_probabilities_keep_their_digits(rows):
    model = LogisticRegression().fit(*rows)
    far = np.array([[60.0, 0, 0, 0], [6000, 0, 0, 0]])
    assert_allclose(model.predict_log_proba(far)[:, 0], -model.decision_function(far))
    assert_allclose(np.log(model.predict_proba(far)[0, 0]), -model.decision_function(far)[0])


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_searches_by_deviance(rows, class_weight):
    X, y, _ = rows
    labels, grid = np.where(y, "yes", "no"), [0.01, 1.0]
    model = LogisticRegression(class_weight=class_weight)
    search = SearchCV(model, {"C": grid}, cv=KFold(4)).fit(X, labels)
    theirs = GridSearchCV(model, {"C": grid}, cv=KFold(4), scoring="neg_log_loss").fit(X, labels)
    assert_allclose(search.cv_.mean, -2 * theirs.cv_results_["mean_test_score"], rtol=1e-7)
    pipeline = make_pipeline(StandardScaler(), model).fit(X, labels)
    assert log_loss(labels, pipeline.predict_proba(X)) < np.log(2)


@pytest.mark.parametrize("n", [1, 7, 8, 100_003])
def test_probabilities_equal_scipys(rng, n):
    model = LogisticRegression(missing="drop").fit([[0], [1]], [0, 1])
    X = rng.normal(size=(n + 1, 1)) * 10 ** rng.uniform(-3, 2.5, (n + 1, 1))
    X[0] = np.nan
    log_odds = np.outer(model.decision_function(X), [-1, 1])
    assert_allclose(model.predict_proba(X), special.expit(log_odds), rtol=1e-14)
    assert_allclose(model.predict_log_proba(X), special.log_expit(log_odds), rtol=1e-14)


@pytest.mark.parametrize("rare", ["maybe", None, np.nan], ids=repr)
def test_one_odd_label_among_many_is_found(rng, rare):
    X, y = rng.normal(size=(5000, 2)), rng.choice(np.array(["no", "yes"], object), 5000)
    model = LogisticRegression().fit(X, y)
    y[1] = rare
    if rare == "maybe":
        assert LogisticRegression().fit(X, y).classes_.tolist() == ["maybe", "no", "yes"]
    else:
        with pytest.raises(ValueError, match=r"row 1\b"):
            model.fit(X, y)
    with pytest.raises(ValueError, match=r"row 1\b"):
        model.score(X, y)


def test_errors_name_their_causes(rows):
    X, y, w = rows
    failures = {
        "continuous": lambda: LogisticRegression().fit(X, w),
        "only one class, 'a'": lambda: LogisticRegression().fit(X, ["a"] * 200),
        "missing value at row 0": lambda: LogisticRegression().fit(X, [None, *y[1:]]),
        "either alpha or C": lambda: LogisticRegression(alpha=2, C=1).fit(X, y),
        "alpha must be": lambda: LogisticRegression(alpha=-1).fit(X, y),
        "class_weight has the label 'a'": lambda: LogisticRegression(class_weight={"a": 2}).fit(
            X, y
        ),
        "C must be": lambda: LogisticRegression(C=0).fit(X, y),
        "label 'a' at row 0": lambda: LogisticRegression().fit(X, y).score(X, ["a"] * 200),
    }
    for message, failure in failures.items():
        with pytest.raises(ValueError, match=message):
            failure()


@parametrize_with_checks([LogisticRegression(), LogisticRegression(l1_ratio=1)])
def test_scikit_learn_protocol(estimator, check):
    check(estimator)
