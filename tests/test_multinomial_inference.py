"""Multinomial estimates, covariances and tests, against R and against explicit formulas."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import clone

import fastreg as fr
from fastreg import GLM, LogisticRegression

R = json.loads((Path(__file__).parent / "r" / "multinomial.json").read_text())
DATA = pd.DataFrame(R["data"])
FULL = LogisticRegression(formula="y ~ a + b + c + g", alpha=0)
DESIGN = np.c_[np.ones(len(DATA)), DATA[["a", "b", "c"]], DATA.g == "v", DATA.g == "w"]
TO_CONTRASTS = np.kron(np.c_[-np.ones(3), np.eye(3)], np.eye(6))
CLUSTERS = np.arange(len(DATA)) % 40


def fit_full(parameters=None, **arguments):
    return clone(FULL).set_params(**parameters or {}).fit(DATA, **arguments)


def get_contrast_covariance(model):
    return TO_CONTRASTS @ model.covariance(intercept=True) @ TO_CONTRASTS.T


@pytest.mark.parametrize(
    ("name", "formula", "weights"),
    [
        ("full", FULL.formula, None),
        ("weighted", FULL.formula, "w"),
        ("no_intercept", "y3 ~ 0 + a + c", None),
    ],
)
def test_summary_equals_multinom(name, formula, weights):
    model, expected = fit_full({"formula": formula}, sample_weight=weights), R[name]
    table = model.summary().to_frame()
    assert_allclose(table.coef, np.ravel(expected["coef"]), atol=1e-5)
    assert_allclose(table.stderr, np.ravel(expected["stderr"]), rtol=1e-5)
    assert_allclose([model.deviance_, model.aic_], [expected["deviance"], expected["aic"]], 1e-10)
    assert_allclose(model.predict_proba(DATA[:5]), expected["fitted"], atol=1e-6)
    assert_allclose(np.c_[model.intercept_, model.coef_].sum(axis=0), 0, atol=1e-12)


@pytest.mark.parametrize("case", R["penalized"], ids=lambda case: str(case["parameters"]))
def test_penalized_fits_equal_glmnet(case):
    for alpha, expected in zip(case["alphas"], case["coefs"], strict=True):
        model = LogisticRegression(alpha=alpha * DATA.w.sum(), **case["parameters"])
        model.fit(DATA[["a", "b", "c"]], DATA[case["response"]], DATA.w)
        assert_allclose(np.c_[model.intercept_, model.coef_], expected, atol=1e-6)


def test_members_describe_symmetric_coefficients():
    model = fit_full()
    assert_allclose(get_contrast_covariance(model), R["full"]["cov"], atol=1e-5)
    assert_allclose(model.cov_.reshape(4, 5, 20).sum(axis=0), 0, atol=1e-12)
    assert_allclose(model.stderr_.ravel() ** 2, model.cov_.diagonal())
    assert_allclose(model.tvalues_, model.coef_ / model.stderr_)
    assert_allclose(model.conf_int()[..., 1], model.coef_ + stats.norm.ppf(0.975) * model.stderr_)
    assert model.intercept_stderr_.shape == (4,)


def test_summary_names_contrasts_and_tests_all_slopes(ax):
    model = fit_full()
    summary = model.summary()
    assert [section.heading for section in summary.sections] == ["q vs p", "r vs p", "s vs p"]
    assert summary.facts["Model df"] == 15
    counts = DATA.y.value_counts()
    ratio = -2 * (counts * np.log(counts / len(DATA))).sum() - R["full"]["deviance"]
    assert summary.facts["Likelihood-ratio p-value"] == pytest.approx(stats.chi2.sf(ratio, 15))
    ratios = model.summary(exponentiate=True).to_frame().odds_ratio
    assert_allclose(ratios, np.exp(np.ravel(R["full"]["coef"])), rtol=1e-5)
    assert "q vs p" in str(fr.compare_models({"full": model}))
    assert "q vs p" in [
        text.get_text() for text in fr.plot_coefficients(model, ax=ax).get_legend().texts
    ]


def test_penalized_summary_shows_every_class_and_odds_ratios_show_contrasts():
    model = fit_full({"alpha": 1})
    assert_allclose(model.summary().to_frame().coef, np.c_[model.intercept_, model.coef_].ravel())
    ratios = model.summary(exponentiate=True).to_frame().odds_ratio.loc["s vs p"]
    assert_allclose(ratios[1:], np.exp(model.coef_[3] - model.coef_[0]))


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "cluster", "newey-west", "driscoll-kraay"])
def test_robust_covariance_equals_explicit_sandwich(cov_type):
    arguments = {"clusters": CLUSTERS} if cov_type == "cluster" else {}
    model, n = fit_full({"cov_type": cov_type}, sample_weight="w", **arguments), len(DATA)
    residuals = (DATA.y.to_numpy()[:, None] == model.classes_) - model.predict_proba(DATA)
    scores = np.einsum("i,ik,ij->ikj", DATA.w, residuals[:, 1:], DESIGN).reshape(n, -1)
    kernel = np.eye(n) * (n / (n - 18) if cov_type == "HC1" else 1)
    if cov_type == "cluster":
        kernel = np.equal.outer(CLUSTERS, CLUSTERS) * 40 / 39
    elif "-" in cov_type:
        kernel = (1 - abs(np.subtract.outer(range(n), range(n))) / 4).clip(0) * n / (n - 18)
    bread = get_contrast_covariance(fit_full(sample_weight="w"))
    expected = bread @ scores.T @ kernel @ scores @ bread
    assert_allclose(get_contrast_covariance(model), expected, rtol=1e-6, atol=1e-9)
    coef, is_slope = model.summary().to_frame().coef.to_numpy(), np.arange(18) % 6 > 0
    chi2 = coef[is_slope] @ np.linalg.solve(expected[is_slope][:, is_slope], coef[is_slope])
    assert model.summary().facts["F"] == pytest.approx(chi2 / 15, 1e-5)


def test_clustered_batches_equal_fit_in_memory():
    expected = fit_full({"cov_type": "cluster"}, clusters=CLUSTERS)
    batches = [(DATA[part], None, None, CLUSTERS[part]) for part in (slice(50), slice(50, None))]
    assert_allclose(clone(expected).fit_batches(batches).cov_, expected.cov_, atol=1e-9)


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_frequency_weights_equal_repeated_rows(cov_type):
    model = fit_full({"cov_type": cov_type, "weight_type": "frequency"}, sample_weight="w")
    expected = clone(model).fit(DATA.loc[DATA.index.repeat(DATA.w)])
    assert_allclose(model.summary().to_frame(), expected.summary().to_frame(), rtol=1e-6)
    assert model.bic_ == pytest.approx(expected.bic_)


def test_effect_within_one_cluster_has_no_standard_error():
    clusters = np.where(DATA.g == "w", -1, CLUSTERS)
    model = fit_full({"cov_type": "cluster"}, clusters=clusters)
    assert (np.isnan(model.stderr_) == [False, False, False, False, True]).all()
    few = fit_full({"cov_type": "cluster"}, clusters=CLUSTERS % 5)
    assert np.isfinite(few.stderr_).all()
    assert np.isnan(few.summary().facts["F"])


@pytest.mark.parametrize("cov_type", ["classical", "HC3", "cluster"])
def test_two_classes_have_the_glms_robust_covariance(cov_type):
    X, y = DATA[["a", "g"]], DATA.y == "p"
    arguments = {"clusters": CLUSTERS} if cov_type == "cluster" else {}
    model = LogisticRegression(alpha=0, cov_type=cov_type).fit(X, y, **arguments)
    assert_allclose(model.cov_[0], GLM("binomial", cov_type=cov_type).fit(X, y, **arguments).cov_)


def test_wald_tests_are_joint_over_classes():
    model, coef, cov = fit_full(), np.ravel(R["full"]["coef"]), np.array(R["full"]["cov"])

    def compute_chi2(*rows):
        matrix = np.kron(np.eye(3), rows)
        return matrix @ coef @ np.linalg.solve(matrix @ cov @ matrix.T, matrix @ coef)

    unit, table = np.eye(6), model.anova().to_frame()
    assert table.df.tolist() == [3, 3, 3, 6]
    assert table.chi2["g"] == pytest.approx(compute_chi2(*unit[4:]), 1e-4)
    assert model.wald_test("g").statistic == pytest.approx(table.chi2["g"])
    test = model.wald_test("a = 2 * c, (intercept)")
    assert test.df == 6
    assert test.statistic == pytest.approx(compute_chi2(unit[1] - 2 * unit[3], unit[0]), 1e-4)


def test_wald_test_counts_only_estimable_constraints():
    with pytest.warns(fr.DependentColumnsWarning):
        model = fit_full({"formula": "y ~ a + b + I(2 * b)"})
    expected = fit_full({"formula": "y ~ a + b"}).wald_test("b")
    test = model.wald_test("b, I(2 * b)")
    assert (test.df, test.statistic) == (3, pytest.approx(expected.statistic))
    assert model.wald_test("b").df == 0


def test_nested_models_have_likelihood_ratio_test():
    small = fit_full({"formula": "y ~ a + b"})
    test = fr.anova(small, fit_full())
    assert_allclose([test.df, test.statistic, test.pvalue], R["likelihood_ratio"], rtol=1e-7)
    robust = fit_full({"cov_type": "HC1"})
    assert fr.anova(small, robust).statistic == pytest.approx(robust.wald_test("c, g").statistic)
    with pytest.raises(ValueError, match="not nested"):
        fr.anova(small, fit_full({"formula": "y ~ a + c + g"}))


def test_plots_show_last_class_against_the_rest(ax):
    assert (
        fr.plot_fit(fit_full(), DATA, feature="a", ax=ax)
        .get_ylabel()
        .startswith("Probability of y = s")
    )
    assert fr.plot_residuals(fit_full(), DATA, ax=ax) is ax


def test_members_without_a_multinomial_form_raise():
    model = fit_full()
    for call in (
        model.vif,
        lambda: model.influence(DATA),
        lambda: model.marginal_effects(DATA),
    ):
        with pytest.raises(ValueError, match="two classes"):
            call()
