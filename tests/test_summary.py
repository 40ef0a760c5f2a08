"""What a summary states, and what it folds."""

import pickle
import re
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from every_estimator import ALL_ESTIMATORS, create_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import fastreg as fr
from fastreg._inference.inference import Inference
from fastreg._io.schema import Schema


@pytest.fixture
def frame(rng):
    n = 600
    shops = [f"s{index % 120:03}" for index in range(n)]
    return pd.DataFrame({"x": rng.normal(size=n), "g": rng.choice(list("abc"), n), "shop": shops})


def count_calls(monkeypatch, owner, name):
    """A list that grows by one entry for each call of a method or access of a property."""
    calls, member = [], getattr(owner, name)
    function = member.fget if isinstance(member, property) else member

    def record_call(*args):
        calls.append(name)
        return function(*args)

    monkeypatch.setattr(owner, name, record_call if function is member else property(record_call))
    return calls


def test_header_names_response_references_and_errors(rng, frame):
    y = pd.Series(rng.normal(size=600), name="price")
    summary = fr.LinearRegression(cov_type="HC1").fit(frame, y).summary(level=0.9)
    assert summary.header == {
        "Response": "price",
        "Reference levels": "g = a, shop = s000",
        "Standard errors": "robust (HC1)",
        "Intervals": "90%",
    }
    for text in str(summary), summary.to_html(), summary.to_latex(), summary.to_markdown():
        assert "g = a, shop = s000" in text


@pytest.mark.parametrize("model", [fr.LinearRegression(), fr.Ridge(), fr.PolynomialRegression(2)])
def test_targets_are_named(rng, model):
    y = pd.DataFrame(rng.normal(size=(30, 2)), columns=["rent", "price"])
    summary = model.fit(rng.normal(size=(30, 2)), y).summary()
    assert summary.header["Response"] == "rent, price"
    assert_array_equal(summary.to_frame().loc["price"].coef[1:], model.coef_[1])


def test_formula_summary_folds_interactions_and_names_references(rng, frame):
    frame["price"] = rng.uniform(1, 2, 600)
    formula = "log(price) ~ C(g, reference='b') +\n    x:shop"
    summary = fr.LinearRegression(formula=formula).fit(frame).summary()
    assert summary.header["Response"] == "log(price)"
    assert summary.header["Formula"] == "log(price) ~ C(g, reference='b') + x:shop"
    assert summary.header["Reference levels"].endswith(" = b")
    assert "x:shop (120 rows folded)" in str(summary)
    (section,) = summary.sections
    assert [section.row_names[index] for index in range(123)] == section.terms


def test_header_states_an_offset(rng, frame):
    frame["y"] = rng.poisson(3, 600)
    assert "Offset" not in fr.GLM("poisson", formula="y ~ g").fit(frame).summary().header
    for model in (
        fr.GLM("poisson", formula="y ~ g").fit(frame, offset="x"),
        fr.GLM("poisson", formula="y ~ g + offset(x)").fit(frame),
        fr.Ridge(formula="y ~ g + offset(x)").fit(frame),
    ):
        assert model.summary().header["Offset"] == "yes"


def test_guide_shows_current_output(tmp_path, monkeypatch, capsys):
    guide = (Path(__file__).parents[1] / "docs" / "reports.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", guide, re.DOTALL)
    assert any(output for _, output in examples)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code, output in examples:
        exec(code, namespace)
        assert capsys.readouterr().out == output


def test_sections_have_documented_members(rng):
    summary = fr.LinearRegression().fit(rng.normal(size=(9, 2)), rng.normal(size=9)).summary()
    (section,) = summary.sections
    assert section.terms == ["(intercept)", "x0", "x1"]
    assert list(section.columns) == ["coef", "stderr", "t", "pvalue", "lower", "upper"]
    assert section.facts["Observations"] == 9
    assert str(pickle.loads(pickle.dumps(summary))) == str(summary)


def test_long_factor_is_folded_and_can_be_expanded(rng, frame):
    summary = fr.LinearRegression().fit(frame[["shop", "x", "g"]], rng.normal(size=600)).summary()
    labels = [line.split("  ")[0] for line in str(summary).split("\n\n")[2].splitlines()[1:]]
    assert labels == ["(intercept)", "shop (119 rows folded)", "x", "g[b]", "g[c]"]
    assert "expand()" in str(summary)
    assert "expand()" not in summary.to_latex()
    assert len(summary.to_frame()) == 123
    assert str(summary.expand()).count("shop[") == summary.expand().to_latex().count("shop[") == 119
    assert "folded" not in str(summary.expand())


def test_lasso_prints_selected_levels_and_folds_zeros(rng, frame):
    y = frame.x + 20 * frame.shop.isin(["s005", "s077"]) + rng.normal(size=600)
    model = fr.Lasso(0.1).fit(frame, y)
    labels = [
        line.split("  ")[0] for line in str(model.summary()).split("\n\n")[2].splitlines()[1:]
    ]
    assert labels == ["(intercept)", "x", "shop[s005]", "shop[s077]", "(121 zeros folded)"]


def test_folded_rows_are_never_named(rng, monkeypatch):
    X = sparse.random_array((100, 20_000), density=0.002, rng=rng, format="csc")
    model = fr.Lasso(0.008).fit(X, rng.normal(size=100))
    bulk_calls = count_calls(monkeypatch, Schema, "input_names")
    name_calls = count_calls(monkeypatch, Schema, "get_design_name")
    assert "zeros folded" in str(model.summary())
    assert len(name_calls) == np.count_nonzero(model.coef_) > 0
    assert not bulk_calls


def test_wide_table_is_truncated(rng):
    text = str(fr.Ridge().fit(rng.normal(size=(5, 700)), rng.normal(size=5)).summary())
    assert "x498 " in text
    assert "x499 " not in text
    assert "(201 more rows folded)" in text


def test_statistics_are_computed_once_for_all_targets(rng, monkeypatch):
    X, call_counts = rng.normal(size=(40, 3)), []
    calls = count_calls(monkeypatch, Inference, "f_value")
    for target_count in (2, 20):
        model = fr.LinearRegression(cov_type="HC1").fit(X, rng.normal(size=(40, target_count)))
        calls.clear()
        summary = model.summary()
        call_counts.append(len(calls))
        assert_allclose([section.facts["F"] for section in summary.sections], model.fvalue_)
    assert call_counts[0] == call_counts[1] > 0


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_pearson_dispersion_equals_its_definition(rng, family):
    n = 400
    X, w, offset = rng.normal(size=(n, 2)), rng.integers(5, 20, n).astype(float), rng.random(n)
    if family == "poisson":
        y = rng.negative_binomial(1, 1 / (1 + np.exp(1 + X[:, 0] / 2))).astype(float)
    else:
        y = rng.binomial(w.astype(int), rng.beta(2, 2, n)) / w
    model = fr.GLM(family).fit(X, y, w, offset=offset)
    mean = model.predict(X, offset=offset)
    variance = mean if family == "poisson" else mean * (1 - mean)
    expected = np.sum(w * (y - mean) ** 2 / variance) / (n - 3)
    batches = list(zip(*(np.split(x, [90]) for x in (X, y, w, offset)), strict=True))
    *chunked, chunked_offset = (da.from_array(x, 150) for x in (X, y, w, offset))
    for fitted in (
        model,
        fr.GLM(family).fit(sparse.csr_array(X), y, w, offset=offset),
        fr.GLM(family).fit_batches(batches),
        fr.GLM(family).fit(*chunked, offset=chunked_offset),
    ):
        summary = fitted.summary()
        assert summary.facts["Pearson dispersion"] == pytest.approx(expected, rel=1e-7)
        assert "overdispersed" in str(summary)
        assert "too small" in str(summary)


def test_pearson_dispersion_counts_an_outlier_fully(rng):
    x = np.append(rng.normal(size=2000), -6.0)[:, None]
    y = np.append(rng.poisson(np.exp(3 * x[:-1, 0])), 1)
    model = fr.GLM("poisson").fit(x, y)
    expected = np.sum((y - model.predict(x)) ** 2 / model.predict(x)) / 1999
    assert model.summary().facts["Pearson dispersion"] == pytest.approx(expected, rel=1e-6)


def test_overdispersion_is_reported_only_where_it_applies(rng):
    X = rng.normal(size=(500, 2))
    assert "overdispersed" not in str(fr.GLM("poisson").fit(X, rng.poisson(3, 500)).summary())
    binary = fr.GLM("binomial").fit(X, rng.random(500) < 0.3, np.full(500, 9.0)).summary()
    assert binary.facts["Pearson dispersion"] > 8
    assert "overdispersed" not in str(binary)
    robust = fr.GLM("poisson", cov_type="HC1").fit(X, rng.geometric(0.2, 500)).summary()
    assert "allow for it" in str(robust)
    assert "too small" not in str(robust)


def test_odds_ratio_equals_that_of_the_contingency_table():
    counts = np.array([30.0, 10, 15, 45])
    X, y = (
        np.repeat([[0], [0], [1], [1]], counts.astype(int), 0),
        [0] * 30 + [1] * 10 + [0] * 15 + [1] * 45,
    )
    for model in fr.GLM("binomial"), fr.LogisticRegression(alpha=0):
        row = model.fit(X, y).summary(exponentiate=True).to_frame().loc["x0"]
        error = np.sqrt(np.sum(1 / counts))  # Woolf's
        expected = [
            9,
            9 * error,
            np.log(9) / error,
            *9 * np.exp(1.959963985 * error * np.r_[-1, 1]),
        ]
        assert_allclose(row[["odds_ratio", "stderr", "z", "lower", "upper"]], expected, rtol=1e-7)


@pytest.mark.parametrize(("family", "column"), [("poisson", "rate_ratio"), ("gamma", "mean_ratio")])
def test_log_link_ratio_equals_ratio_of_means(family, column):
    model = fr.GLM(family).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
    assert_allclose(model.summary(exponentiate=True).to_frame()[column], [2, 3])


def test_exponentiate_requires_a_link_with_ratios():
    model = fr.GLM().fit([[0], [1], [2]], [1, 3, 4])
    with pytest.raises(ValueError, match="has the identity link"):
        model.summary(exponentiate=True)
    with pytest.raises(ValueError, match="exponentiate must be"):
        model.summary(exponentiate="yes")


def test_penalized_glm_summary_has_coefficients_and_deviance(rng, frame):
    y = rng.poisson(np.exp(frame.x))
    model = fr.GLM("poisson", alpha=0.1, l1_ratio=1.0).fit(frame, y)
    summary = model.summary()
    assert summary.header["Penalty"] == "alpha=0.1, l1_ratio=1"
    assert_array_equal(summary.to_frame(), np.c_[[model.intercept_, *model.coef_]])
    assert (summary.facts["Observations"], summary.facts["Deviance"]) == (600, model.deviance_)
    assert "zeros folded" in str(summary)
    assert "ratios of 1 folded" in str(model.summary(exponentiate=True))


def test_classifier_summary_names_response_and_positive_class(rng):
    y = pd.Series(rng.choice(["no", "yes"], 40), name="buys")
    header = fr.LogisticRegression(C=2).fit(rng.normal(size=(40, 2)), y).summary().header
    assert header == {"Response": "buys", "Positive class": "yes", "Penalty": "C=2, l1_ratio=0"}


def test_penalized_multinomial_prints_its_statistics_once(rng):
    summary = fr.LogisticRegression().fit(rng.normal(size=(30, 2)), list("abc") * 10).summary()
    assert [section.heading for section in summary.sections] == ["a", "b", "c"]
    assert summary.facts["Nonzero coefficients"] == 6
    assert str(summary).count("Observations") == 1


def test_penalized_summary_counts_rows_from_batches(rng):
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30)
    for model in fr.Ridge(), fr.LassoCV(alphas=5):
        batches = [(X[:10], y[:10]), (X[10:], y[10:])]
        assert model.fit_batches(batches).summary().facts["Observations"] == 30
        assert model.fit(X, y, np.arange(30) >= 4).summary().facts["Observations"] == 26


def test_selector_summaries_show_the_chosen_columns(rng):
    X = pd.DataFrame(rng.normal(size=(200, 20))).add_prefix("v")
    y = 3 * X.v7 - X.v2 + rng.normal(size=200) / 10

    subset = fr.SubsetSelector(n_features=2, max_features=4).fit(X, y).summary()
    (sizes,) = subset.tables
    assert sizes.index == ["0", "1", "2 (chosen)", "3", "4"]
    assert sizes["change"][1:3].tolist() == ["+v7", "+v2"]
    residuals = y - fr.LinearRegression().fit(X[["v2", "v7"]], y).predict(X[["v2", "v7"]])
    assert subset.facts["Residual sum of squares"] == pytest.approx(residuals @ residuals)
    assert "(18 zeros folded)" in str(subset)

    assert fr.LassoSelector().fit(X, y).summary().tables[0].index[:2] == ["v7", "v2"]

    selector = fr.FilterSelector(2).fit(X, y)
    table = selector.summary().to_frame()
    assert table.index[table.selected].tolist() == ["v7", "v2"]
    assert_array_equal(table.F[X.columns], selector.scores_)
    assert "(18 unselected folded)" in str(selector.summary())


@pytest.mark.parametrize(
    "model", [fr.SubsetSelector(n_features=0), fr.FilterSelector(0), fr.LassoSelector(alphas=[1e3])]
)
def test_selector_summary_without_chosen_columns(rng, model):
    summary = model.fit(rng.normal(size=(40, 12)), rng.normal(size=40)).summary()
    assert summary.facts["Selected features"] == 0
    assert "(12 " in summary.to_markdown()


_OTHER_PARAMETERS = {
    "alpha": 7.0,
    "C": 7.0,
    "l1_ratio": 0.123,
    "penalty": "elasticnet",
    "loss": "huber",
    "method": "backward",
    "criterion": "cp",
    "n_features": 1,
    "degree": 5,
    "span": 0.9,
    "family": "gamma",
    "cov_type": "HC2",
    "formula": "z ~ 0 + a | b",
    "penalty_factor": [1, 2],
}


@pytest.mark.parametrize(
    "estimator", [x for x in ALL_ESTIMATORS if hasattr(x, "summary")], ids=repr
)
def test_summary_describes_the_fit_after_set_params(estimator, tmp_path):
    model = clone(estimator).fit(*create_data(estimator))
    expected = str(model.summary())
    for name, value in model.get_params(deep=False).items():
        other = not value if isinstance(value, bool) else _OTHER_PARAMETERS.get(name, value)
        model.set_params(**{name: other})
    assert str(model.summary()) == expected
    fr.save(model, tmp_path / "model.npz")
    assert str(fr.load(tmp_path / "model.npz").summary()) == expected


def test_refit_replaces_the_described_parameters(rng):
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30)
    model = fr.Ridge(1).fit(X, y).set_params(alpha=5).fit(X, y)
    assert model.summary().header["Penalty"] == "alpha=5"


@pytest.mark.parametrize(
    ("model", "penalty"),
    [
        (fr.LinearRegression(positive=True), "positive=True"),
        (fr.SGDRegressor(), None),
        (fr.SGDRegressor(penalty="l1", alpha=0.01), "alpha=0.01, l1_ratio=1"),
    ],
)
def test_summary_without_standard_errors_lists_coefficients(rng, model, penalty):
    X = rng.normal(size=(200, 2))
    summary = model.fit(X, X @ [1, -1] + rng.normal(size=200)).summary()
    expected = np.append(model.intercept_, model.coef_).tolist()
    assert summary.to_frame().to_dict("list") == {"coef": expected}
    assert summary.header.get("Penalty") == penalty
    assert "no standard errors" in str(summary)
