"""Several categorical terms with many levels leave the other columns their standard errors."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastreg
from fastreg import LinearRegression
from fastreg._solvers.elimination import several_terms

assert_close = partial(assert_allclose, rtol=1e-6, atol=1e-7)


@pytest.fixture
def low_thresholds(monkeypatch):
    """Terms of 20 levels are absorbed, unless solver="qr"."""
    monkeypatch.setattr(several_terms, "MAX_GRAM_COLUMNS", 0)
    monkeypatch.setattr(several_terms, "MIN_ELIMINATED_LEVELS", 19)


def make_frame(row_count=800, level_count=40):
    rng = np.random.default_rng(0)
    a, b, c = (rng.permutation(np.arange(row_count) % (level_count - k)) for k in (5, 0, 9))
    h, day, w = rng.integers(1, [[4], [60], [4]], (3, row_count))
    frame = pd.DataFrame({"a": a, "b": b, "c": c, "h": h, "nest": b // 2}).astype("category")
    frame["x"] = 50 + rng.normal(size=row_count) + np.sin(a)
    frame["y"] = frame.x + np.cos(a) + np.sin(b) + rng.normal(size=row_count) * w
    return frame.assign(day=day, w=w, level_value=np.cos(b))


COVARIANCES = [
    ({}, {}),
    ({"cov_type": "HC1", "weight_type": "frequency"}, {"sample_weight": "w"}),
    ({"cov_type": "HC3"}, {"sample_weight": "w"}),
    ({"cov_type": "cluster"}, {"clusters": "a"}),
    ({"cov_type": "driscoll-kraay"}, {"time": "day"}),
]


@pytest.mark.parametrize(("options", "arguments"), COVARIANCES)
@pytest.mark.parametrize("terms", ["a + x + b + h", "0 + a + b + x", "c + x + a + b"])
def test_absorbed_terms_equal_dense_regression(low_thresholds, terms, options, arguments):
    frame, create = make_frame(), partial(LinearRegression, formula=f"y ~ {terms}", **options)
    model, expected = (create(solver=x).fit(frame, **arguments) for x in ("auto", "qr"))
    assert model.solver_ == "absorption"
    for name in ("coef_", "intercept_", "rank_", "df_resid_", "r2_", "adjusted_r2_", "aic_"):
        assert_close(getattr(model, name), getattr(expected, name), err_msg=name)
    is_other = np.array([name[0] in "xh" for name in model.coef_names_])
    assert_close(model.pvalues_, np.where(is_other, expected.pvalues_, np.nan))
    assert_close(model.stderr_, np.where(is_other, expected.stderr_, np.nan))
    assert_close(model.cov_, np.where(np.outer(is_other, is_other), expected.cov_, np.nan))
    assert_close(model.fvalue_, np.nan if options else expected.fvalue_)
    assert_close(*(x.wald_test("x = 1").statistic for x in (model, expected)))
    assert np.isnan(model.wald_test("x = a[3]").statistic)


def test_two_terms_of_5000_levels_equal_fixed_effects(tmp_path):
    frame = make_frame(30_000, 5_000)
    X, y = frame[["a", "x", "b", "h"]], np.column_stack([frame.y, frame.day])
    model = LinearRegression().fit(X, y)
    expected = LinearRegression(formula="~ x + h | a + b").fit(frame, y)
    assert_close(model.stderr_[np.isfinite(model.stderr_)], expected.stderr_.ravel())
    assert_close(model.predict(X), expected.predict(frame))
    assert_close(model.anova().to_frame()["F"].notna(), [0, 1, 0, 1] * 2)
    assert "were absorbed" in str(model.summary())
    fastreg.save(model, tmp_path / "model.zip")
    for restored in (fastreg.load(tmp_path / "model.zip"), pickle.loads(pickle.dumps(model))):
        assert str(restored.summary()) == str(model.summary())
    for method in (
        model.vif,
        partial(model.predict_interval, X),
        partial(model.influence, X, y),
        partial(model.marginal_effects, X),
        partial(fastreg.anova, model, model),
    ):
        with pytest.raises(ValueError, match="covariance of all coefficients"):
            method()


@pytest.mark.parametrize("terms", ["b + nest", "a + b + level_value"])
def test_dependent_terms_keep_the_other_errors(terms):
    frame = make_frame(36_000, 9_000)
    with pytest.warns(fastreg.DependentColumnsWarning):
        model = LinearRegression(formula=f"y ~ x + {terms}").fit(frame)
    absorbed = terms.removesuffix(" + level_value")
    expected = LinearRegression(formula=f"y ~ x | {absorbed}").fit(frame)
    assert_close(model.stderr_[0], expected.stderr_[0])
    assert_allclose(model.coef_[0], expected.coef_[0], rtol=1e-5)
    assert np.isnan(model.stderr_[1:]).all()
    assert "were absorbed" in str(model.summary())


def test_no_other_columns(low_thresholds):
    frame, create = make_frame(), partial(LinearRegression, formula="y ~ a + b")
    model, expected = (create(solver=x).fit(frame) for x in ("auto", "qr"))
    assert_close(model.coef_, expected.coef_)
    assert_close(model.f_pvalue_, expected.f_pvalue_)
    assert "were absorbed" in str(create(cov_type="HC1").fit(frame).summary())


@pytest.mark.parametrize("column", ["x", "b", "h"])
def test_missing_value_is_located(low_thresholds, column):
    frame = make_frame()
    frame.loc[5, column] = np.nan
    with pytest.raises(ValueError, match=f"row 5, column '{column}'"):
        LinearRegression().fit(frame[["a", "b", "h", "x"]], frame.y)
