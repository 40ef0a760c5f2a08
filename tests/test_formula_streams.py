"""Formulas on batches and Dask give the fit in memory, or say what to supply."""

import numpy as np
import pandas as pd
import pytest
from formula_data import CONTAINERS, create_frame, split_frame
from numpy.testing import assert_allclose
from sklearn.base import clone

import fastreg as fr

LEARNED = "y ~ bs(a, df=4) + scale(b) * g + poly(c, 2)"


class CountingBatches:
    def __init__(self, batches):
        self.batches, self.pass_count = batches, 0

    def __iter__(self):
        self.pass_count += 1
        yield from self.batches


@pytest.fixture
def frame():
    """Sorted, so that the first batch has one level. A level occurs only in an incomplete row."""
    frame = create_frame().sort_values(["g", "a"], ascending=False, ignore_index=True)
    frame.loc[70, ["g", "c"]] = ["absent", np.nan]
    return frame


@pytest.mark.parametrize("storage", ["batches", "dask"])
@pytest.mark.parametrize(
    "model",
    [fr.LinearRegression(cov_type="HC1"), fr.Ridge(), fr.GLM("poisson"), fr.SubsetSelector()],
    ids=repr,
)
def test_learned_terms_equal_the_fit_in_memory(model, storage, frame):
    model = clone(model).set_params(formula=LEARNED, missing="drop")
    expected = clone(model).fit(frame)
    if storage == "dask":
        model.fit(CONTAINERS["dask"](frame))
    else:
        model.fit_batches([frame[:0], *split_frame(frame, 25)])
    assert list(model.coef_names_) == list(expected.coef_names_)
    assert model.n_dropped_ == 1
    assert_allclose(model.coef_, expected.coef_, rtol=1e-6, atol=1e-9)
    new = frame[:3].assign(g="new")
    predicted = expected.set_params(unknown="mean").predict(new)
    assert_allclose(model.set_params(unknown="mean").predict(new), predicted, rtol=1e-6)


def test_learning_pass_reads_named_clusters(frame):
    frame["firm"], frame["year"] = np.arange(120) % 9, np.arange(120) // 12
    model = fr.LinearRegression(formula=LEARNED, cov_type="cluster", missing="drop")
    expected = clone(model).fit(frame, clusters=["firm", "year"]).stderr_
    model.fit_batches([(batch, None, None, ["firm", "year"]) for batch in split_frame(frame)])
    assert_allclose(model.stderr_, expected, rtol=1e-6)
    model.fit(CONTAINERS["dask"](frame), clusters=["firm", "year"])
    assert_allclose(model.stderr_, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "pass_count"), [("y ~ log(a) * b", 1), ("y ~ a + g", 2), ("y ~ poly(a, 2)", 2)]
)
def test_extra_pass_is_made_only_for_learned_terms(formula, pass_count, frame):
    batches = CountingBatches(split_frame(frame))
    model = fr.Ridge(formula=formula).fit_batches(batches)
    assert batches.pass_count == pass_count
    assert_allclose(model.coef_, clone(model).fit(frame).coef_)


def test_iterable_that_cannot_restart_raises(frame):
    with pytest.raises(ValueError, match="again gave 0 rows, not 120"):
        fr.Ridge(formula="y ~ g").fit_batches(CountingBatches(iter(split_frame(frame))))


@pytest.mark.parametrize("model", [fr.LinearRegression(), fr.Ridge()], ids=repr)
def test_single_pass_takes_declared_levels(model, frame):
    frame = frame.dropna().astype({"g": pd.CategoricalDtype(["absent", "p", "q", "unused", "r"])})
    model = clone(model).set_params(formula="y ~ b * g + poly(a, 2, raw=True)")
    expected = clone(model).fit(frame)
    assert_allclose(clone(model).fit_batches(iter(split_frame(frame))).coef_, expected.coef_)
    for batch in split_frame(frame):
        model.partial_fit(batch)
    assert_allclose(model.coef_, expected.coef_)
    assert_allclose(clone(model).fit_moments(model.moments_).coef_, expected.coef_)


def test_cross_validation_of_an_iterator_omits_unused_levels(frame):
    frame = frame.dropna().astype({"g": pd.CategoricalDtype(["absent", "p", "q", "r"])})
    model = fr.RidgeCV([3.0], formula="y ~ b * g", cv=4)
    expected = clone(model).fit(frame).cv_.fold_errors
    assert_allclose(model.fit_batches(iter(split_frame(frame))).cv_.fold_errors, expected)


def test_single_pass_with_learned_terms_names_the_remedy(frame):
    model, remedy = fr.Ridge(formula="y ~ scale(a)"), r"scale\(\) in formula.*raw=True"
    with pytest.raises(ValueError, match=remedy):
        model.fit_batches(iter(split_frame(frame)))
    for online in (model, fr.SGDRegressor(formula=model.formula)):
        with pytest.raises(ValueError, match=remedy):
            online.partial_fit(frame)
    with pytest.raises(ValueError, match="declares every level"):
        fr.Ridge(formula="y ~ g").fit_batches(iter(split_frame(frame)))


def test_streamed_cross_validation_that_would_differ_from_refits_raises(frame):
    with pytest.raises(ValueError, match="cannot learn it again in each fold"):
        fr.LassoCV(formula="y ~ scale(a)").fit_batches(split_frame(frame))
    with pytest.raises(ValueError, match="'absent' of 'g' occurs in only one fold"):
        fr.LassoCV(formula="y ~ b * g").fit_batches(split_frame(frame))


def test_moments_of_another_formula_or_coding_raise(frame):
    model = fr.LinearRegression(formula="y ~ b + g").fit(frame)
    with pytest.raises(ValueError, match=r"have formula='y ~ b \+ g'"):
        fr.LinearRegression().fit_moments(model.moments_)
    with pytest.raises(ValueError, match="keeps its reference level"):
        fr.Ridge(formula=model.formula).fit_moments(model.moments_)
    with pytest.raises(ValueError, match="the model has formula='y ~ a'"):
        model.set_params(formula="y ~ a").partial_fit(frame)


def test_misspelled_variable_of_a_dask_frame_reports_the_nearest(frame):
    with pytest.raises(ValueError, match="nearest name is 'weight'"):
        fr.Ridge(formula="y ~ wieght").fit(CONTAINERS["dask"](frame))


def test_lazy_predictions_need_no_valid_example_row(frame):
    model = fr.LinearRegression(formula="y + b ~ log(a - 1) + g").fit(frame)
    lazy = CONTAINERS["dask"](frame)
    assert_allclose(model.predict(lazy).compute(), model.predict(frame))
    assert_allclose(model.predict_interval(lazy).compute(), model.predict_interval(frame))
    with pytest.raises(ValueError, match="no column 'a'"):
        model.predict(lazy[["b", "g"]])
