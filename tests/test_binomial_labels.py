"""A binomial GLM whose y is two labels."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastreg import GLM, cross_val_error, load, plot_residuals, save

X = np.random.default_rng(0).normal(size=(60, 2))
Y = (X[:, 0] + np.sin(np.arange(60) * 7) * 2 > 0).astype(int)
TEXT = np.array(["no", "yes"])[Y]
EXPECTED = GLM("binomial", link="probit").fit(X, Y)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (TEXT, ["no", "yes"]),
        (TEXT.tolist(), ["no", "yes"]),
        (pd.Series(TEXT, dtype="category"), ["no", "yes"]),
        (pl.Series(TEXT), ["no", "yes"]),
        (Y + 1, [1, 2]),
        (2.0 * Y - 1, [-1, 1]),
    ],
    ids=["array", "list", "category", "polars", "1 and 2", "signs"],
)
def test_labels_equal_indicators(y, classes, tmp_path):
    save(GLM("binomial", link="probit").fit(X, y), tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.classes_.tolist() == classes
    assert_allclose(model.predict(X), EXPECTED.predict(X))
    assert model.score(X, y) == pytest.approx(EXPECTED.r2_)
    assert_allclose(model.influence(X, y).residuals, EXPECTED.influence(X, Y).residuals)
    assert "Positive class" in str(model.summary())
    expected = cross_val_error(EXPECTED, X, Y).mean
    for estimator in model, make_pipeline(StandardScaler(), model):
        assert cross_val_error(estimator, X, y).mean == pytest.approx(expected)
    assert not hasattr(model.fit(X, Y), "classes_")


@pytest.mark.parametrize("y", [TEXT, Y + 1], ids=["text", "numbers"])
def test_streams_may_have_one_label_in_a_batch(y):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y}).sort_values("y", ignore_index=True)
    model = GLM("binomial", link="probit", formula="y ~ scale(a) + b")
    expected = EXPECTED.predict(frame[["a", "b"]].to_numpy())
    assert_allclose(model.fit(frame).predict(frame), expected)
    assert_allclose(
        model.fit_batches([frame[:9], frame[9:55], frame[55:]]).predict(frame), expected
    )
    assert_allclose(model.fit(dd.from_pandas(frame, 3)).predict(frame), expected)
    assert model.classes_.tolist() == sorted(set(y))


def test_missing_label_is_dropped():
    model = GLM("binomial", missing="drop").fit(X, [None, *TEXT[1:]])
    assert_allclose(model.coef_, GLM("binomial").fit(X[1:], Y[1:]).coef_)
    with pytest.raises(ValueError, match="missing value at row 0"):
        GLM("binomial").fit(X, [None, *TEXT[1:]])


def test_other_labels_raise():
    with pytest.raises(ValueError, match=r"two labels.* it has 'maybe', 'no', 'yes'"):
        GLM("binomial").fit(X, ["maybe", *TEXT[1:]])
    with pytest.raises(ValueError, match="the label 'maybe' at row 0"):
        GLM("binomial").fit(X, TEXT).score(X, ["maybe", *TEXT[1:]])
    with pytest.raises(ValueError, match="was fitted to numbers"):
        EXPECTED.score(X, TEXT)


def test_residual_plot_reads_labels(ax):
    plot_residuals(GLM("binomial", link="probit").fit(X, TEXT), X, TEXT, ax=ax)
    actual = ax.collections[0].get_offsets().copy()
    ax.clear()
    plot_residuals(EXPECTED, X, Y, ax=ax)
    assert_allclose(actual, ax.collections[0].get_offsets())
