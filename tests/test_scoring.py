"""``scoring`` in searches, against scikit-learn's scores of refits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastreg import (
    GLM,
    GLMCV,
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    SearchCV,
    cross_val_error,
    load,
    save,
)
from fastreg._model_selection.scoring import compute_auc
from tests.multinomial_data import generate_classes

ALPHAS, FOLDS = [30.0, 3.0, 0.3], KFold(3)

pytestmark = pytest.mark.filterwarnings("ignore:The least held-out error")


def test_auc_with_ties_and_weights(rng):
    y, values, weights = rng.integers(2, size=50), rng.integers(6, size=50), rng.random(50)
    for w in None, weights:
        expected = metrics.roc_auc_score(y, values, sample_weight=w)
        assert compute_auc(y, values, w) == pytest.approx(expected)


def score_sparsity(model, X, y, sample_weight=None):
    return -abs(model.coef_).sum() * X[0, 0]


@pytest.mark.parametrize(
    ("model", "n_classes", "scoring"),
    [
        (LogisticRegression(), 2, "roc_auc"),
        (LogisticRegression(l1_ratio=1), 2, "average_precision"),
        (LogisticRegression(), 3, "roc_auc_ovr"),
        (LogisticRegression(), 3, "f1_macro"),
        (LogisticRegression(), 3, "neg_log_loss"),
        (LogisticRegression(), 2, score_sparsity),
        (LogisticRegression(class_weight="balanced"), 2, "roc_auc"),
        (GLM("poisson"), 3, "neg_mean_absolute_error"),
        (GLM("binomial"), 2, "r2"),
        (Ridge(), 3, "neg_median_absolute_error"),
        (make_pipeline(StandardScaler(), LogisticRegression()), 2, "roc_auc"),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_search_equals_grid_search(rng, model, n_classes, scoring):
    X, y = generate_classes(rng, 90, 3, n_classes)
    is_pipeline = hasattr(model, "steps")
    grid = {"logisticregression__alpha" if is_pipeline else "alpha": ALPHAS}
    arguments = {} if is_pipeline else {"sample_weight": np.tile(rng.uniform(1, 2, 30), 3)}
    expected = GridSearchCV(model, grid, cv=FOLDS, scoring=scoring).fit(X, y, **arguments)
    search = SearchCV(model, grid, cv=FOLDS, scoring=scoring).fit(X, y, **arguments)
    assert_allclose(-search.cv_.mean, expected.cv_results_["mean_test_score"], atol=1e-7)
    assert search.best_score_ == pytest.approx(expected.best_score_)


def test_binomial_auc_includes_the_offset(rng):
    X, y = generate_classes(rng, 90, 3, 2)
    offset, model, expected = rng.normal(size=90), GLM("binomial", alpha=0.1), []
    for train, test in FOLDS.split(X):
        model.fit(X[train], y[train], offset=offset[train])
        expected.append(metrics.roc_auc_score(y[test], model.predict(X[test], offset=offset[test])))
    for estimator in model, make_pipeline("passthrough", model):
        result = cross_val_error(estimator, X, y, cv=FOLDS, scoring="roc_auc", offset=offset)
        assert_allclose(-result.fold_errors[0], expected)
    chosen = GLMCV("binomial", alphas=[0.1], cv=FOLDS, scoring="roc_auc").fit(X, y, offset=offset)
    assert_allclose(-chosen.cv_.fold_errors[0], expected)
    assert chosen.cv_.loss == "Negated roc_auc"


def test_function_receives_labels_and_predictions(rng, tmp_path):
    X, y = generate_classes(rng, 90, 3, 2)
    labels, scorer = (
        np.array(["no", "yes"])[y],
        metrics.make_scorer(metrics.f1_score, pos_label="no"),
    )
    model = LogisticRegressionCV(alphas=ALPHAS, cv=FOLDS, scoring=scorer).fit(X, labels)
    search = SearchCV(LogisticRegression(), {"alpha": ALPHAS}, cv=FOLDS, scoring=scorer)
    assert_allclose(model.cv_.fold_errors, search.fit(X, labels).cv_.fold_errors)
    save(model, tmp_path / "model.npz")
    assert (load(tmp_path / "model.npz").predict(X) == model.predict(X)).all()
    with pytest.raises(TypeError, match="HeldOutRows"):
        LogisticRegressionCV(scoring=lambda model, X, y: X[0, 0]).fit(X, y)


@pytest.mark.parametrize(
    "labels", [(1, 2), (-1, 1), (False, True)], ids=lambda x: getattr(x, "__name__", str(x))
)
@pytest.mark.parametrize("scoring", ["f1", "average_precision"])
def test_named_scorer_takes_the_label_one_as_positive(rng, labels, scoring):
    X, codes = generate_classes(rng, 90, 3, 2)
    y, model = np.array(labels)[codes], LogisticRegression(alpha=3)
    expected = cross_val_score(model, X, y, cv=FOLDS, scoring=scoring)
    assert_allclose(
        -cross_val_error(model, X, y, cv=FOLDS, scoring=scoring).fold_errors[0], expected
    )
    chosen = LogisticRegressionCV(alphas=[3], cv=FOLDS, scoring=scoring).fit(X, y)
    assert_allclose(chosen.scores_.ravel(), expected)
    assert chosen.score(X, y) == metrics.get_scorer(scoring)(chosen, X, y)


def test_multiclass_auc_names_the_fold_that_lacks_a_class(rng):
    X, y = generate_classes(rng, 90, 3, 3)
    y[:2] = 3
    with pytest.raises(ValueError, match=r"held-out rows of fold \d.*lack a class"):
        LogisticRegressionCV(alphas=ALPHAS, scoring="roc_auc_ovr").fit(X, y)


def test_scoring_compares_families(rng):
    X, y = generate_classes(rng, 90, 3, 4)
    search = SearchCV(GLM(), {"family": ["gaussian", "poisson"]}, cv=FOLDS)
    with pytest.raises(ValueError, match="pass scoring"):
        search.fit(X, y)
    errors = search.set_params(scoring="neg_mean_squared_error").fit(X, y).cv_.mean
    assert errors[0] == pytest.approx(cross_val_error(Ridge(0), X, y, cv=FOLDS).mean[0])
