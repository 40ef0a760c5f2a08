import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import fastreg as fr
from fastreg._inference import marginal_effects
from tests.plot_helpers import get_tick_labels

REFERENCE = json.loads((Path(__file__).parent / "r" / "marginal_effects.json").read_text())
FORMULA = "count ~ log(a) + b * g + c + flag + offset(log(years))"


@pytest.fixture
def frame():
    return pd.DataFrame(REFERENCE["data"])


def assert_same_effects(actual, expected, rtol=1e-9):
    assert list(actual.index) == list(expected.index)
    for column in ("effect", "stderr", "pvalue"):
        assert_allclose(actual[column], expected[column], rtol)


@pytest.mark.parametrize("cov_type", ["classical", "HC0"])
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["formula"])
def test_effects_match_r(frame, case, cov_type):
    model = fr.GLM(case["family"], formula=case["formula"], cov_type=cov_type, tol=1e-13)
    table = model.fit(frame, sample_weight="w").marginal_effects(frame, sample_weight="w")
    assert sorted(table.index) == sorted(case["names"])
    actual = table.to_frame().loc[case["names"]]
    assert_allclose(actual.effect, case["effect"], rtol=1e-5)
    assert_allclose(actual.stderr, case[cov_type], rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "peer", "target"),
    [
        (fr.GLM("poisson", tol=1e-13), sm.Poisson, "count"),
        (fr.GLM("binomial", tol=1e-13), sm.Logit, "event"),
        (fr.LogisticRegression(alpha=0, tol=1e-13), sm.Logit, "event"),
    ],
)
def test_effects_match_statsmodels(frame, model, peer, target):
    X, y = frame[["a", "flag", "b"]], frame[target]
    table = model.fit(X, y).marginal_effects(X, level=0.9)
    fit = peer(y, sm.add_constant(X.astype(float))).fit(disp=False, tol=1e-13)
    expected = fit.get_margeff(dummy=True).summary_frame(alpha=0.1)
    assert table.index == ["a", "flag[True]", "b"]
    assert list(table.columns) == ["effect", "stderr", "z", "pvalue", "lower", "upper"]
    assert_allclose(table.to_frame(), expected, rtol=1e-6)


def test_effects_of_a_linear_model_are_its_coefficients(frame):
    X, y = frame[["a", "g", "flag"]], frame[["y", "size"]] + 1e9
    model = fr.LinearRegression(cov_type="cluster").fit(X, y, clusters=frame.unit)
    table = model.marginal_effects(X)
    assert table.index[3:5] == ["y: flag[True]", "size: a"]
    assert_array_equal(table["effect"], model.coef_.ravel())
    assert_allclose(table["stderr"], model.stderr_.ravel())
    assert_allclose(table["pvalue"], model.pvalues_.ravel())


def test_quadratic_has_its_closed_form(frame):
    model = fr.LinearRegression(formula="y ~ a + I(a^2)").fit(frame)
    gradient = np.array([1, 2 * frame.a.mean()])
    table = model.marginal_effects(frame[["a"]])
    assert_allclose(table["effect"], gradient @ model.coef_)
    assert_allclose(table["stderr"] ** 2, gradient @ model.cov_ @ gradient)


@pytest.mark.parametrize(
    "term",
    [
        "log1p(a) + log2(a + 1):b + log10(a + 2):c",
        "exp(-a) + sin(a) + cos(a * b) + abs(a - 3.0005)",
        "I(a^c) + I(2^a) + I(b / a) + I(a / (1 + a))",
        "I(a %% 0.70001) + I(7.00001 %% a) + I((a > 3.0005) * (a - 3))",
        "center(log(a)) + poly(sqrt(a), 2, raw=True):g",
    ],
)
def test_derivative_matches_differences_of_predictions(frame, term):
    model = fr.GLM("poisson", formula=f"count ~ {term}").fit(frame)
    upper, lower = (model.predict(frame.assign(a=frame.a + step)) for step in (1e-7, -1e-7))
    expected = np.mean(upper - lower) / 2e-7
    assert_allclose(model.marginal_effects(frame, variables=["a"])["effect"], expected, rtol=1e-5)


@pytest.mark.parametrize("term", ["g", "C(g, reference='r')", "g - 1", "C(w)"])
def test_main_effect_shortcut_matches_encoding_each_level(frame, term, monkeypatch):
    model = fr.GLM("binomial", formula=f"event ~ a + flag + {term}").fit(frame)
    table = model.marginal_effects(frame)
    variables = marginal_effects.find_variables(model._schema, ["flag"]).values()
    assert all(variable.is_main_effect for variable in variables)
    monkeypatch.setattr(marginal_effects.Variable, "is_main_effect", ConstantFalse(), False)
    assert_same_effects(table, model.marginal_effects(frame))


class ConstantFalse:
    """A descriptor that overrides a field."""

    def __get__(self, instance, owner):
        return False

    def __set__(self, instance, value):
        pass


def test_reference_level_is_the_formulas(frame):
    model = fr.GLM("poisson", formula="count ~ C(g, reference='r')").fit(frame)
    table, means = model.marginal_effects(frame), frame.groupby("g")["count"].mean()
    assert table.index == ["g[p]", "g[q]"]
    assert_allclose(table["effect"], means[["p", "q"]] - means["r"])
    assert "compared with g = r" in repr(table)


def test_compared_text_is_contrasted_with_any_other(frame):
    model = fr.LinearRegression(formula="y ~ I(g == 'q')").fit(frame)
    table = model.marginal_effects(frame)
    assert table.index == ["g[q]"]
    assert_allclose([table["effect"], table["stderr"]], [model.coef_, model.stderr_])


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: pl.DataFrame(frame.to_dict("list")),
        lambda frame: pa.table(frame.to_dict("list")),
        lambda frame: dd.from_pandas(frame, npartitions=3),
    ],
    ids=["polars", "arrow", "dask"],
)
def test_storage_and_block_size_do_not_matter(frame, convert, monkeypatch):
    model = fr.GLM("poisson", formula=FORMULA).fit(frame)
    expected = model.marginal_effects(frame, sample_weight="w")
    monkeypatch.setattr(marginal_effects, "_BLOCK_ROWS", 41)
    monkeypatch.setattr(marginal_effects, "_MAX_BLOCK_VALUES", 1)
    assert_same_effects(model.marginal_effects(convert(frame), sample_weight="w"), expected)


def test_sparse_input_and_offset_argument(frame):
    X, offset = frame[["a", "b"]].to_numpy(), np.log(frame.years)
    model = fr.GLM("poisson").fit(X, frame["count"], offset=offset)
    table = model.marginal_effects(sparse.csr_array(X), offset=offset)
    assert_allclose(table["effect"], model.coef_ * frame["count"].mean())
    assert_same_effects(table, model.marginal_effects(X, offset=offset))


def test_origin_and_units_of_a_column_only_rescale_its_effect(frame):
    X = frame[["w", "b"]].to_numpy()
    moved = X * [60, 1e-9] + [1.7e9, 0]
    near, far = (fr.GLM("binomial").fit(x, frame.event).marginal_effects(x) for x in (X, moved))
    for column in ("effect", "stderr"):
        assert_allclose(far[column] * [60, 1e-9], near[column], rtol=1e-7)


def test_dropped_rows_and_zero_weights_are_left_out(frame):
    model = fr.GLM("poisson", formula=FORMULA, missing="drop").fit(frame)
    expected = model.marginal_effects(frame.drop([3, 70, 99]), sample_weight="w")
    frame.loc[3, "b"] = np.nan
    frame.loc[70, ["w", "a"]] = 0, -1
    frame.loc[99, ["w", "g"]] = 0, "unseen"
    table = model.marginal_effects(frame, sample_weight="w")
    assert_same_effects(table, expected)
    assert "147 rows, with their weights" in repr(table)


def test_saved_model_has_the_same_effects(frame, tmp_path):
    model = fr.GLM("poisson", formula=FORMULA).fit(frame)
    fr.save(model, tmp_path / "model.npz")
    loaded = fr.load(tmp_path / "model.npz")
    assert_same_effects(loaded.marginal_effects(frame), model.marginal_effects(frame))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_undetermined_effects_are_nan(frame, family):
    frame = frame[~(frame.flag & (frame.g == "r"))].assign(copy=3 * frame.a)
    with pytest.warns(fr.DependentColumnsWarning):
        model = fr.GLM(family, formula="count ~ a + copy + b + g * flag").fit(frame)
    effects = model.marginal_effects(frame).to_frame()
    assert list(effects.dropna().index) == ["b", "g[q]"]
    assert effects.loc[["a", "copy", "g[r]", "flag[True]"]].isna().all(axis=None)


def test_steps_and_infinite_derivatives_are_nan(frame):
    frame.loc[0, "c"] = 0
    model = fr.LinearRegression(formula="y ~ I(a > 3) + sqrt(c) + b + I(b > 0)").fit(frame)
    table = model.marginal_effects(frame)
    assert_allclose(table["effect"], [np.nan, np.nan, model.coef_[2]])
    assert "jumps in a, b" in repr(table)


def test_separated_variable_has_no_standard_error(frame):
    frame.loc[frame.flag, "event"] = 1
    with pytest.warns(fr.SeparationWarning):
        model = fr.GLM("binomial", formula="event ~ a + flag").fit(frame)
    table = model.marginal_effects(frame)
    baseline = special.expit(model.intercept_ + model.coef_[0] * frame.a).mean()
    assert_allclose(table["effect"][1], 1 - baseline, rtol=1e-5)
    assert np.isnan(table["stderr"]).tolist() == [False, True]


def test_level_with_one_row_has_no_robust_error(frame):
    frame.loc[0, "g"] = "z"
    model = fr.LinearRegression(formula="y ~ a + g", cov_type="HC0").fit(frame)
    assert np.isnan(model.marginal_effects(frame)["stderr"]).tolist() == [False] * 3 + [True]


def test_absorbing_a_factor_does_not_change_the_other_effects(frame):
    terms = "y ~ poly(a, 2) + b * g"
    absorbed = fr.LinearRegression(formula=f"{terms} | unit").fit(frame)
    explicit = fr.LinearRegression(formula=f"{terms} + C(unit)").fit(frame)
    expected = explicit.marginal_effects(frame, variables=["a", "b", "g"])
    assert_same_effects(absorbed.marginal_effects(frame), expected)


def test_effects_can_be_plotted(frame, ax):
    table = fr.GLM("poisson", formula=FORMULA).fit(frame).marginal_effects(frame)
    fr.plot_coefficients(table, terms=["g"], ax=ax)
    assert get_tick_labels(ax.yaxis) == ["g[q]", "g[r]"]
    assert_allclose(ax.lines[1].get_xdata(), table["effect"][2:4])


def test_invalid_arguments_raise(frame):
    X, y = frame[["a", "b"]], frame["count"]
    model = fr.GLM("poisson").fit(X, y)
    for call, message in [
        (lambda: model.marginal_effects(X, variables=["c"]), r"not \['c'\]"),
        (lambda: model.marginal_effects(X, level=95), "level must be"),
        (lambda: model.marginal_effects(X[:0]), "no complete row"),
        (lambda: model.marginal_effects(X.assign(b=np.nan)), "row 0, column 'b'"),
        (lambda: model.marginal_effects(X, sample_weight=[1, 2]), "150 rows"),
        (lambda: fr.GLM("poisson").fit(X, y, offset=1).marginal_effects(X), "offset is required"),
        (lambda: fr.GLM("poisson", alpha=1).fit(X, y).marginal_effects(X), "penalty"),
        (lambda: fr.Lasso().fit(X, y).marginal_effects(X), "penalty"),
        (lambda: fr.GLM().marginal_effects(X), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
