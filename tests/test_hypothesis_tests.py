"""wald_test, anova and vif."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastreg as fr

R = json.loads((Path(__file__).parent / "r" / "hypotheses.json").read_text())
FRAME = pd.DataFrame(R["data"])
LARGE, SMALL = "log(a) + b * town + kind", "log(a) + town"
FITS = ["weighted", "poisson", "gamma"]
ignore_dependence = pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")


def fit_formula(fit, terms, cov_type="classical", frame=FRAME):
    clusters = frame.firm if cov_type == "cluster" else None
    if fit == "weighted":
        model = fr.LinearRegression(formula=f"y ~ {terms}", cov_type=cov_type)
        return model.fit(frame, sample_weight="w", clusters=clusters)
    response = "count" if fit == "poisson" else "I(count + 1)"
    model = fr.GLM(fit, formula=f"{response} ~ {terms}", cov_type=cov_type, tol=1e-11)
    return model.fit(frame, clusters=clusters)


def get_chi2(test):
    return test.statistic * (1 if test.df_resid == np.inf else test.df)


@pytest.fixture(scope="module")
def model():
    return fit_formula("weighted", LARGE)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("cov_type", ["classical", "HC3", "cluster"])
def test_wald_tests_equal_car(fit, cov_type):
    model, expected = fit_formula(fit, LARGE, cov_type), R[fit][cov_type]
    test = model.wald_test("log(a) = 1, 2 * town[York] - kind[q] = b + 0.5, (intercept) = kind[r]")
    assert get_chi2(test) == pytest.approx(expected["wald"], rel=1e-6)
    if fit == "poisson" and cov_type != "cluster":
        assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, 3))
    else:
        df_resid = FRAME.firm.nunique() - 1 if cov_type == "cluster" else 81
        assert test.pvalue == pytest.approx(stats.f.sf(test.statistic, 3, df_resid))
    table = model.anova().to_frame().loc[["log(a)", "b", "town", "kind", "b:town"]]
    assert_array_equal(table.df, expected["df"])
    assert_allclose(table.chi2 if "chi2" in table else table.F * table.df, expected["terms"], 1e-6)
    if cov_type != "classical":
        nested = fr.anova(fit_formula(fit, SMALL, cov_type), model)
        assert get_chi2(nested) == pytest.approx(expected["nested"], rel=1e-6)


@pytest.mark.parametrize("fit", FITS)
def test_nested_test_and_vif_equal_r(fit):
    large = fit_formula(fit, LARGE)
    test = fr.anova(fit_formula(fit, SMALL), large)
    assert [test.statistic, test.pvalue] == pytest.approx([R[fit]["statistic"], R[fit]["pvalue"]])
    assert test.df == 5
    table = large.vif().to_frame().loc[["log(a)", "b", "town", "kind", "b:town"]]
    assert_allclose(table, R[fit]["vif"], 1e-6)


def test_newey_west_in_row_order_equals_sandwich():
    model = fr.LinearRegression(cov_type="newey-west").fit(FRAME[["a", "b"]], FRAME.y)
    assert_allclose(model.covariance(intercept=True), R["newey_west"])


@ignore_dependence
def test_anova_with_an_empty_cell_equals_car():
    frame = FRAME[(FRAME.town != "York") | (FRAME.kind != "r")]
    model = fr.LinearRegression(formula="y ~ a + town * kind").fit(frame)
    assert_allclose(model.anova().to_frame()[["sum_sq", "df", "F", "pvalue"]], R["empty_cell"])
    assert "aliased" in str(model.anova())


@pytest.mark.parametrize(
    ("text", "rows", "values"),
    [
        ("b", [{"b": 1}], [0]),
        ("-b == +.5e1", [{"b": 1}], [-5]),
        ("b=log(a)=`kind[q]`", [{"b": 1, "log(a)": -1}, {"b": 1, "kind[q]": -1}], [0, 0]),
        ("(b + 1) / 2 * 3 = -(2*log(a) - 1)", [{"b": 1.5, "log(a)": 2}], [-0.5]),
        ("town[New York] - b:town[York]", [{"town[New York]": 1, "b:town[York]": -1}], [0]),
        ("kind = 0, b = 1", [{"kind[q]": 1}, {"kind[r]": 1}, {"b": 1}], [0, 0, 1]),
        (["kind", "kind[q]", "kind"], [{"kind[q]": 1}, {"kind[r]": 1}], [0, 0]),
        ("b = 1, log(a) = 2, log(a) = 2 * b", [{"b": 1}, {"log(a)": 1}], [1, 2]),
        ("b = 0 + log(a)", [{"b": 1, "log(a)": -1}], [0]),
    ],
)
def test_text_and_matrices_state_the_same_hypothesis(model, text, rows, values):
    named = pd.DataFrame(rows).fillna(0)
    matrix = named.reindex(columns=model.coef_names_, fill_value=0).to_numpy(float)
    difference = matrix @ model.coef_ - values
    expected = difference @ np.linalg.solve(matrix @ model.cov_ @ matrix.T, difference) / len(rows)
    with_intercept = np.c_[np.zeros(len(rows)), matrix]
    for hypothesis in text, (matrix, values), (with_intercept.tolist(), values), (named, values):
        test = model.wald_test(hypothesis)
        assert (test.statistic, test.df) == (pytest.approx(expected), len(rows))


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("town[Yrok] = 0", r"nearest name is 'town\[York\]'"),
        ("Intercept", r"nearest name is '\(intercept\)'"),
        ("__import__('os').getcwd()", "no coefficient or term"),
        ("b * log(a)", "must be linear"),
        ("1 / b = 2", "must be linear"),
        ("b / 0", "division by zero"),
        ("b = 1e999", "NaN or infinite"),
        ("town = 1", "can only be tested against 0"),
        ("2 b", "expected an operator"),
        ("b > 0", "no coefficient or term 'b > 0'"),
        ("(b", r"expected '\)'"),
        ("", "expected a coefficient"),
        ("b,", "expected a coefficient"),
        ("b = b", "involves no coefficient"),
        ("b = 0, b = 1", "contradict"),
        ("(" * 21 + "b" + ")" * 21, "more than 20 deep"),
        pytest.param("b + " * 25_000 + "b", "limit is 100,000", id="long"),
        ([], "empty"),
        (np.ones((1, 3)), "needs 8 columns, or 9"),
        ((np.eye(8), [1, 2]), "8 rows, but q has 2"),
    ],
)
def test_invalid_hypothesis_raises(model, hypothesis, message):
    with pytest.raises(ValueError, match=message):
        model.wald_test(hypothesis)


def test_labeled_hypothesis_is_not_read_by_position(model):
    row = pd.Series({"kind[r]": 2, "b": -1})
    expected = model.wald_test("2 * kind[r] = b").statistic
    assert model.wald_test(row).statistic == pytest.approx(expected)
    with pytest.raises(TypeError, match="cannot be a dict"):
        model.wald_test({"b": 1})


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("cov_type", ["classical", "cluster"])
def test_intercept_only_model_is_nested_in_any(fit, cov_type):
    small, large = (fit_formula(fit, terms, cov_type) for terms in ("1", SMALL))
    facts = large.summary().facts
    expected = facts["F p-value" if "F p-value" in facts else "Likelihood-ratio p-value"]
    if (fit, cov_type) == ("gamma", "classical"):  # the summary has Wald's test
        ratio = (large.null_deviance_ - large.deviance_) / large.residual_scale_**2
        expected = stats.f.sf(ratio / 3, 3, 86)
    assert fr.anova(small, large).pvalue == pytest.approx(expected)
    assert len(small.anova().to_frame()) == len(small.vif().to_frame()) == 0


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_absorbed_effects_give_the_tests_of_their_dummies(cov_type):
    results = []
    for effects in "| kind", "+ kind":
        small, large = (fit_formula("weighted", f"{x} {effects}", cov_type) for x in ("a", "a * b"))
        tests = [fr.anova(small, large).pvalue, large.wald_test("a = 2 * b").pvalue]
        results.append([*tests, *large.anova().to_frame().pvalue[["a", "b", "a:b"]]])
    assert_allclose(*results)


def test_vif_with_absorbed_effects_is_that_of_the_demeaned_columns():
    columns = FRAME[["a", "b"]]
    demeaned = columns - columns.groupby(FRAME.town).transform("mean")
    table = fr.LinearRegression(formula="y ~ a + b | town").fit(FRAME).vif()
    assert_allclose(table["vif"], 1 / (1 - demeaned.a.corr(demeaned.b) ** 2))
    assert "within the fixed effects" in str(table)


def test_names_may_contain_operators(rng):
    X = pd.DataFrame(rng.normal(size=(30, 6)), columns=["a", "b", "a-b", "2020", "p, q = $", "x/y"])
    model = fr.LinearRegression().fit(X, rng.normal(size=30))
    for text, column in ("`a-b`", 2), ("`2020` = 0", 3), ("p, q = $ = 0", 4), ("2*x/y", 5):
        assert model.wald_test(text).pvalue == pytest.approx(model.pvalues_[column])
    assert model.wald_test("a - b").statistic == pytest.approx(model.wald_test("a = b").statistic)
    for text in "a-b = 0", "a = 2020":
        with pytest.raises(ValueError, match="backticks"):
            model.wald_test(text)


@pytest.mark.parametrize("fit", ["weighted", "poisson"])
@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_tests_do_not_depend_on_units(fit, cov_type):
    results = []
    for frame in FRAME, FRAME.assign(a=FRAME.a * 1e-12, b=1e12 * (FRAME.b + 1e5)):
        small, large = (fit_formula(fit, x, cov_type, frame) for x in ("b", "a + b + town"))
        tests = large.wald_test("a, b, town"), fr.anova(small, large)
        results.append([*(x.pvalue for x in tests), *large.anova()["pvalue"], *large.vif()["vif"]])
    assert_allclose(*results, 1e-6)


@ignore_dependence
@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_aliased_coefficients_are_tested_where_determined(cov_type, unit):
    X = FRAME[["a", "b", "town"]].assign(twice=2 * unit * FRAME.a, zero=0.0, one=1.0)
    model = fr.LinearRegression(cov_type=cov_type).fit(X, FRAME.y)
    reduced = fr.LinearRegression(cov_type=cov_type).fit(X[["a", "b", "town"]], FRAME.y)
    for text, expected in [
        ("a, twice", "a"),
        (f"a + {2 * unit} * twice = 1", "a = 1"),
        ("a, zero, b", "b"),
        ("(intercept), one, town", "(intercept), town"),
    ]:
        test, expected = model.wald_test(text), reduced.wald_test(expected)
        assert (test.statistic, test.df) == (pytest.approx(expected.statistic), expected.df)
    assert (model.wald_test("a").df, np.isnan(model.wald_test("a").pvalue)) == (0, True)
    assert_allclose(model.anova()["F"], [np.nan, *reduced.anova()["F"][1:], *[np.nan] * 3])
    assert_allclose(model.vif()["vif"], [np.inf, *reduced.vif()["vif"][1:], *[np.inf] * 3])
    small = fr.LinearRegression(cov_type=cov_type).fit(X[["twice", "a", "one", "b"]], FRAME.y)
    assert fr.anova(small, model).statistic == pytest.approx(reduced.wald_test("town").statistic)


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_each_target_has_its_own_tests(cov_type):
    def collect_results(y):
        small, large = (
            fr.LinearRegression(cov_type=cov_type).fit(FRAME[columns], y)
            for columns in (["a"], ["a", "b", "town"])
        )
        tests = [large.wald_test("a = b, town").pvalue, fr.anova(small, large).pvalue]
        return tests, large.anova(), large.vif()["vif"]

    tests, table, factors = collect_results(FRAME[["y", "count"]])
    for index, name in enumerate(["y", "count"]):
        expected_tests, expected_table, expected_factors = collect_results(FRAME[name])
        assert_allclose(np.array(tests)[:, index], expected_tests)
        assert_allclose(table["F"][table["target"] == name], expected_table["F"])
        assert_allclose(factors.reshape(-1, 3)[-index], expected_factors)


def test_vif_with_robust_covariance_equals_determinants():
    model = fit_formula("weighted", "a + b + town", "HC3")
    cov, det = model.cov_, np.linalg.det
    expected = det(cov[2:, 2:]) * det(cov[:2, :2]) / det(cov)
    assert model.vif()["vif"][2] == pytest.approx(expected)


def test_tests_without_an_answer_are_nan(rng):
    X, y = rng.normal(size=(60, 4)), rng.normal(size=60)
    few = fr.LinearRegression(cov_type="cluster").fit(X, y, clusters=np.arange(60) % 3)
    assert few.wald_test("x0, x1").pvalue > 0
    assert np.isnan([few.wald_test("x0, x1, x2").pvalue, *few.vif()["vif"]]).all()
    assert "too few clusters" in str(few.wald_test("x0, x1, x2"))
    exact = fr.LinearRegression().fit(X, X[:, 0] / 3)
    assert np.isnan(exact.anova()["pvalue"]).tolist() == [False, True, True, True]
    X[:, 3] = np.arange(60) < 1
    single = fr.LinearRegression(cov_type="HC1").fit(X, y)
    with pytest.warns(fr.SeparationWarning):
        separated = fr.GLM("binomial").fit(X, y > 0)
    for model in single, separated:
        assert_allclose(model.anova()["pvalue"], model.pvalues_)
        assert np.isnan(model.wald_test("x0 = x3").pvalue)


def test_basis_model_tests_its_reported_coefficients():
    small, large = (fr.PolynomialRegression(k).fit(FRAME[["b"]], FRAME.y) for k in (1, 3))
    assert_allclose(large.anova()["pvalue"], large.pvalues_)
    expected = large.wald_test(list(large.coef_names_[1:])).statistic
    assert fr.anova(small, large).statistic == pytest.approx(expected)
    raw = fr.LinearRegression().fit(FRAME[["b"]].to_numpy() ** [1, 2, 3], FRAME.y)
    assert_allclose(large.vif()["vif"], raw.vif()["vif"], 1e-6)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_anova_recognizes_columns_without_names(rng, family):
    X, y = rng.normal(size=(400, 4)), np.arange(400) % 2
    large = fr.GLM(family).fit(X, y)
    for small in fr.GLM(family).fit(3 - X[:, [3, 1]], y), fr.GLM(family, fit_intercept=False):
        small = small if hasattr(small, "coef_") else small.fit(X[:, :3], y)
        expected = (small.deviance_ - large.deviance_) / large.residual_scale_**2
        assert get_chi2(fr.anova(small, large)) == pytest.approx(expected)
    for other_X, other_y, weights, message in [
        (X[1:, :2], y[1:], None, "small has 399 and large has 400"),
        (rng.normal(size=(400, 2)), y, None, "matches no column"),
        (X[:, :1] ** 2, y, None, "not nested"),
        (X[:, :2], rng.permutation(y), None, "rows"),
        (X[:, :2], y, 1 + y, "targets, weights or offsets differ"),
        (X, y, None, "more independent coefficients"),
    ]:
        with pytest.raises(ValueError, match=message):
            fr.anova(fr.GLM(family).fit(other_X, other_y, weights), large)


def test_least_squares_anova_accepts_any_row_order_and_storage():
    large = fr.LinearRegression().fit(FRAME[["a", "b", "town"]], FRAME.y)
    parts = FRAME[::-2], FRAME[::2]
    small = fr.LinearRegression().fit_batches([(part[["b", "a"]], part.y) for part in parts])
    assert fr.anova(small, large).statistic == pytest.approx(large.wald_test("town").statistic)


@pytest.mark.parametrize("fit", ["weighted", "poisson"])
def test_anova_accepts_combinations_only_on_request(fit):
    small = fit_formula(fit, "b")
    assert fr.anova(small, fit_formula(fit, "poly(b, 3)")).df == 2
    spline = fit_formula(fit, "bs(b, df=4)")
    with pytest.raises(ValueError, match="assume_nested=True"):
        fr.anova(small, spline)
    assert fr.anova(small, spline, assume_nested=True).df == 3


def test_anova_rejects_incomparable_models(model):
    with pytest.raises(ValueError, match="poisson family"):
        fr.anova(fit_formula("poisson", SMALL), model)
    with pytest.raises(ValueError, match="same cov_type"):
        fr.anova(fit_formula("weighted", SMALL, "HC1"), model)
    with pytest.raises(ValueError, match="not nested"):
        fr.anova(fit_formula("weighted", "a"), fit_formula("weighted", "0 + a + b + w"))
    ridge = fr.Ridge().fit(FRAME[["a"]], FRAME.y)
    for call in lambda: fr.anova(ridge, model), lambda: ridge.wald_test("a"):
        with pytest.raises(fr.InferenceError):
            call()


def test_results_print_as_tables(model):
    test = model.wald_test("kind")
    title, _, header, row, *_ = [x for x in str(test).splitlines() if not x.startswith("-")]
    assert title == "Wald test of kind"
    assert header.split() == ["df", "df_resid", "F", "pvalue"]
    assert row.split() == ["y", "2", "81", f"{test.statistic:.2f}", f"{test.pvalue:.4f}"]
    assert test.to_frame().loc["y", "F"] == test.statistic


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
@pytest.mark.parametrize("storage", ["array", "batches"])
def test_glm_anova_depends_on_every_row_and_not_on_their_order(rng, family, storage):
    X = rng.normal(size=(5000, 3))
    y = rng.integers(0, 2, 5000) + (family == "gamma")
    large = fr.GLM(family).fit(X, y)

    def fit_small(X, y):
        if storage == "array":
            return fr.GLM(family).fit(X, y)
        return fr.GLM(family).fit_batches([(X[:700], y[:700]), (X[700:], y[700:])])

    expected = fr.anova(fr.GLM(family).fit(X[:, :2], y), large).statistic
    order = np.argsort(X[:, 0])
    small = fit_small(1e6 + 3 * X[order, :2], y[order])
    assert fr.anova(small, large).statistic == pytest.approx(expected, abs=1e-5)
    edited, swapped = X[:, :2].copy(), y.copy()
    edited[1, 0] += 0.01
    rows = [1, np.flatnonzero(y != y[1])[1]]
    swapped[rows] = y[rows[::-1]]
    for small in fit_small(edited, y), fit_small(X[:, :2], swapped):
        with pytest.raises(ValueError, match="different rows"):
            fr.anova(small, large)


def test_glm_anova_on_many_rows_checks_all_of_y_and_a_subsample_of_x(rng):
    frame = pd.DataFrame(rng.normal(size=(60_000, 3)), columns=["a", "b", "c"])
    y = rng.integers(0, 2, len(frame))
    X, large = frame[["a", "b"]], fr.GLM("poisson").fit(frame, y)
    for small in fr.GLM("poisson").fit(X, y), fr.GLM("poisson").fit_batches([(X, y)]):
        expected = small.deviance_ - large.deviance_
        assert fr.anova(small, large).statistic == pytest.approx(expected)
    with pytest.raises(ValueError, match="different rows"):
        fr.anova(fr.GLM("poisson").fit(X**3, y), large)
    with pytest.raises(ValueError, match="same rows"):
        fr.anova(fr.GLM("poisson").fit(X, y + (frame.index == 100)), large)


def test_glm_anova_rejects_equally_many_different_dropped_rows(rng):
    frame = pd.DataFrame(rng.normal(size=(5000, 3)), columns=["a", "b", "c"])
    frame["y"] = np.arange(5000) // 4 % 2
    frame.loc[0, "b"] = np.nan
    large = fr.GLM("binomial", formula="y ~ a + b", missing="drop").fit(frame)
    small = fr.GLM("binomial", formula="y ~ a").fit(frame.drop(1))
    with pytest.raises(ValueError, match="different rows"):
        fr.anova(small, large)


def test_joint_test_needs_positive_variance_before_the_floor():
    rng = np.random.default_rng(1)
    X, y, clusters = rng.normal(size=(60, 4)), rng.normal(size=60), rng.integers(0, 4, (60, 2))
    model = fr.LinearRegression(cov_type="cluster").fit(X, y, clusters=clusters)
    influence = np.linalg.pinv(np.c_[np.ones(60), X])[1:] * (y - model.predict(X))
    unfloored = influence @ (clusters[:, None] == clusters).any(axis=2) @ influence.T
    outcomes = set()
    for size in 2, 3, 4:
        for columns in map(list, combinations(range(4), size)):
            block, coef = np.ix_(columns, columns), model.coef_[columns]
            is_definite = np.linalg.eigvalsh(unfloored[block])[0] > 0
            expected = coef @ np.linalg.solve(model.cov_[block], coef) if is_definite else np.nan
            assert_allclose(model.wald_test(np.eye(4)[columns]).statistic, expected / size)
            outcomes.add(is_definite)
    assert outcomes == {True, False}
    assert np.isnan([model.fvalue_, *model.vif()["vif"]]).all()
    assert_allclose(model.anova()["pvalue"], model.pvalues_)


def test_glm_anova_rejects_other_offsets_and_fixed_effects():
    frame = FRAME.assign(row=np.arange(len(FRAME)) % 3)
    for small, large, message in [
        ("0 + a", "a + b + offset(log(w))", "offsets differ"),
        ("0 + a + offset(log(w))", "a + b + offset(-log(w))", "offsets differ"),
        ("a | row", "a + b | kind", "same fixed effects"),
    ]:
        models = [fr.GLM("poisson", formula=f"count ~ {x}").fit(frame) for x in (small, large)]
        with pytest.raises(ValueError, match=message):
            fr.anova(*models)


def test_categorical_term_is_named_by_its_variable():
    model = fr.LinearRegression(formula="y ~ a + C(kind, reference='q')").fit(FRAME)
    assert model.wald_test("kind").pvalue == pytest.approx(model.anova()["pvalue"][1])
    with pytest.raises(ValueError, match="reference level"):
        model.wald_test("kind[p] = kind[q]")


@pytest.mark.parametrize("theta", ["auto", 2])
def test_negative_binomial_anova_is_the_likelihood_ratio(rng, theta):
    X = rng.normal(size=(300, 2))
    y = rng.poisson(rng.gamma(3, np.exp(X @ [0.3, 0.5]) / 3))
    models = [fr.GLM("negative_binomial", theta=theta).fit(X[:, :k], y) for k in (1, 2)]
    small, large = (
        stats.nbinom.logpmf(y, x.theta_, x.theta_ / (x.theta_ + x.predict(X[:, :k]))).sum()
        for k, x in enumerate(models, 1)
    )
    test = fr.anova(*models)
    assert (test.statistic, test.df) == (pytest.approx(2 * (large - small)), 1)


@pytest.mark.parametrize(
    ("family", "name", "values"),
    [
        ("poisson", "link", ["log", "sqrt"]),
        ("tweedie", "power", [1.2, 1.5]),
        ("negative_binomial", "theta", [2.0, "auto"]),
    ],
)
def test_anova_rejects_different_likelihoods(family, name, values):
    models = [
        fr.GLM(family, formula=f"count ~ {terms}", **{name: value}).fit(FRAME)
        for terms, value in zip(["a", "a + b"], values, strict=True)
    ]
    with pytest.raises(ValueError, match=f"{name}={values[0]!r}.*{name}={values[1]!r}"):
        fr.anova(*models)
