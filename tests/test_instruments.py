"""Two-stage least squares, against fixest and against the textbook formulas in dense NumPy."""

import io
import json
import pickle
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from exact import to_fractions
from numpy.linalg import inv, lstsq, solve
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import clone
from sklearn.model_selection import KFold

import fastreg
from fastreg import DependentColumnsWarning, LinearRegression

FIXEST = json.loads((Path(__file__).parent / "r" / "instruments.json").read_text())
PANEL = pd.DataFrame(FIXEST["data"])
FORMULA = "y ~ x + [d1 + d2 ~ z1 + z2 + z3]"
COVARIANCES = {
    "classical": ({}, {}),
    "HC1": ({"cov_type": "HC1"}, {}),
    "state": ({"cov_type": "cluster"}, {"clusters": "state"}),
    "region": ({"cov_type": "cluster"}, {"clusters": "region"}),
    "state region": ({"cov_type": "cluster"}, {"clusters": ["state", "region"]}),
    "newey-west": ({"cov_type": "newey-west", "max_lag": 2}, {"time": "year", "groups": "worker"}),
    "driscoll-kraay": ({"cov_type": "driscoll-kraay", "max_lag": 2}, {"time": "year"}),
}


def fit_model(formula=FORMULA, frame=PANEL, covariance="classical", sample_weight=None, **params):
    cov_params, arguments = COVARIANCES[covariance]
    model = LinearRegression(formula=formula, **cov_params | params)
    return model.fit(frame, sample_weight=sample_weight, **arguments)


def get_statistics(model):
    """Every reported number, as one vector."""
    numbers = [x for x in model.summary().facts.values() if not isinstance(x, str)]
    for stage in model.first_stage_.values():
        numbers += [stage.fvalue, stage.conditional_fvalue, stage.partial_r2]
        numbers += [*stage.model.coef_, *stage.model.stderr_, stage.model.intercept_]
    return np.array([*model.coef_, model.intercept_, *model.stderr_, *numbers])


def get_case_id(case):
    return f"{case['formula']}-{case['covariance']}{'-weighted' * case['is_weighted']}"


@pytest.mark.parametrize("case", FIXEST["fits"], ids=get_case_id)
def test_fit_matches_fixest(case):
    weights = "w" if case["is_weighted"] else None
    model = fit_model(case["formula"], PANEL, case["covariance"], weights)
    summary = model.summary()
    table = summary.to_frame().loc[[x.replace("(I", "(i") for x in case["names"]]]
    assert_allclose(table["coef"], case["coef"], rtol=1e-8)
    assert summary.facts["Observations"] == case["n_samples"]
    if "0 +" not in case["formula"]:
        assert_allclose(model.r2_, case["r2"], rtol=1e-8)
    if not model._inference.is_floored:  # fixest's floor depends on the columns' units
        assert_allclose(table["stderr"], case["stderr"], rtol=1e-7)
        assert_allclose(table["pvalue"], case["pvalue"], rtol=1e-6)
    for stage, expected in zip(model.first_stage_.values(), case["first_stage_f"], strict=True):
        if not stage.model._inference.is_floored:
            assert_allclose(stage.fvalue, expected, rtol=1e-7)
    if case["covariance"] == "classical":
        assert_allclose(summary.facts["Wu-Hausman F"], case["wu_hausman"], rtol=1e-7)
        if case["sargan"] and not weights and "0 +" not in case["formula"]:
            n, level_count = case["n_samples"], case["n_samples"] - model.df_resid_ - model.rank_
            assert_allclose(summary.facts["Sargan"], case["sargan"] * (n - level_count + 1) / n)


def compute_sandwich(X, residuals, cov_type):
    """The covariance of least squares on X, with the given residuals."""
    (n, k), bread = X.shape, inv(X.T @ X)
    if cov_type == "classical":
        return bread * (residuals @ residuals) / (n - k)
    factor = {"HC0": 1, "HC1": n / (n - k), "cluster": 12 / 11 * (n - 1) / (n - k)}[cov_type]
    return factor * bread @ compute_meat(X, residuals, cov_type) @ bread


def compute_meat(X, residuals, cov_type):
    if cov_type == "classical":
        return X.T @ X * np.mean(residuals**2)
    scores = X * residuals[:, None]
    if cov_type == "cluster":
        scores = pd.DataFrame(scores).groupby(PANEL["state"]).sum().to_numpy()
    return scores.T @ scores


def compute_last_f(X, y, count, cov_type):
    """The Wald F statistic of the last ``count`` columns in least squares."""
    coef = lstsq(X, y)[0]
    covariance = compute_sandwich(X, y - X @ coef, cov_type)[-count:, -count:]
    return coef[-count:] @ solve(covariance, coef[-count:]) / count


def compute_gmm_objective(X, Z, y, meat):
    weight = Z @ inv(meat) @ Z.T
    residuals = y - X @ solve(X.T @ weight @ X, X.T @ weight @ y)
    return residuals @ weight @ residuals


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("cov_type", ["classical", "HC0", "HC1", "cluster"])
def test_diagnostics_match_dense_formulas(cov_type, is_weighted):
    model = LinearRegression(formula=FORMULA, cov_type=cov_type).fit(
        PANEL,
        sample_weight="w" if is_weighted else None,
        clusters="state" if cov_type == "cluster" else None,
    )
    columns = (
        PANEL.drop(columns="judge").assign(one=1.0).mul(PANEL["w"] ** (is_weighted / 2), axis=0)
    )
    X, Z = columns[["one", "x", "d1", "d2"]].values, columns[["one", "x", "z1", "z2", "z3"]].values
    y, projected = columns["y"].to_numpy(), Z @ lstsq(Z, X)[0]
    coef, errors = lstsq(projected, y)[0], (X - projected)[:, 2:]
    residuals, facts = y - X @ coef, model.summary().facts
    assert_allclose([model.intercept_, *model.coef_], coef)
    covariance = compute_sandwich(projected, residuals, cov_type)
    assert_allclose(model.covariance(intercept=True), covariance)
    assert_allclose(model.fvalue_, coef[1:] @ solve(covariance[1:, 1:], coef[1:]) / 3)

    df = 11 if cov_type == "cluster" else len(y) - 6
    wu_hausman = compute_last_f(np.c_[X, errors], y, 2, cov_type)
    assert_allclose(facts["Wu-Hausman F"], wu_hausman)
    assert_allclose(facts["Wu-Hausman p-value"], stats.f.sf(wu_hausman, 2, df))
    name = "Sargan" if cov_type == "classical" else "Hansen J"
    objective = compute_gmm_objective(X, Z, y, compute_meat(Z, residuals, cov_type))
    assert_allclose(facts[name], objective)
    assert_allclose(facts[f"{name} p-value"], stats.chi2.sf(objective, 1))

    df = 11 if cov_type == "cluster" else len(y) - 5
    for j, stage in enumerate(model.first_stage_.values(), 2):
        d, others = X[:, j], np.delete(X, j, axis=1)
        first_f = compute_last_f(Z, d, 3, cov_type)
        assert_allclose([stage.fvalue, stage.f_pvalue], [first_f, stats.f.sf(first_f, 3, df)])
        assert_allclose(stage.partial_r2, 1 - lstsq(Z, d)[1][0] / lstsq(Z[:, :2], d)[1][0])
        remainder = d - others @ lstsq(np.delete(projected, j, axis=1), d)[0]
        meat = Z.T @ Z @ compute_sandwich(Z, remainder - Z @ lstsq(Z, remainder)[0], cov_type)
        expected = compute_gmm_objective(others, Z, d, meat @ Z.T @ Z) / 2
        assert_allclose(stage.conditional_fvalue, expected)


@pytest.mark.parametrize("covariance", ["classical", "state region"])
@pytest.mark.parametrize("absorbed", ["", " | worker + year"])
def test_first_stage_equals_its_own_fit(absorbed, covariance):
    model = fit_model(f"y ~ x + [d1 + d2 ~ judge + z1]{absorbed}", PANEL, covariance, "w")
    assert list(model.first_stage_) == ["d1", "d2"]
    for name, stage in model.first_stage_.items():
        expected = fit_model(f"{name} ~ x + judge + z1{absorbed}", PANEL, covariance, "w")
        assert list(stage.model.coef_names_) == list(expected.coef_names_)
        assert_allclose(stage.model.cov_, expected.cov_, atol=1e-12)
        assert_allclose(stage.model.predict(PANEL.drop(columns=name)), expected.predict(PANEL))
        assert_allclose(stage.model.r2_, expected.r2_)
        assert_allclose(stage.fvalue, expected.wald_test(["judge", "z1"]).statistic)
        assert stage.model.summary().header["Response"] == name
        assert_allclose(stage.model.score(PANEL), expected.score(PANEL))


@pytest.mark.parametrize("covariance", ["classical", "HC1"])
def test_absorbed_effects_equal_indicators(covariance):
    frame = PANEL[PANEL["worker"] < 24]  # without the singleton
    model = fit_model(f"{FORMULA} | worker + year", frame, covariance, "w")
    expected = fit_model(f"{FORMULA} + C(worker) + C(year)", frame, covariance, "w")
    columns = [list(expected.coef_names_).index(name) for name in model.coef_names_]
    assert_allclose(model.coef_, expected.coef_[columns])
    assert_allclose(model.stderr_, expected.stderr_[columns])
    assert_allclose(model.predict(frame), expected.predict(frame))
    assert_allclose(model.summary().facts["Wu-Hausman F"], expected.summary().facts["Wu-Hausman F"])
    for name, stage in model.first_stage_.items():
        assert_allclose(stage.conditional_fvalue, expected.first_stage_[name].conditional_fvalue)


@pytest.mark.parametrize("cov_type", ["classical", "HC0"])
def test_overidentification_statistic_is_chi_squared_in_short_panels(rng, cov_type):
    """Its mean is its degrees of freedom. n·R² would be twice that with two rows a level."""
    n, target_count = 2000, 150
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=["z1", "z2", "z3"])
    frame = frame.assign(d=frame["z1"] + rng.normal(size=n), unit=np.arange(n) // 2)
    model = LinearRegression(formula="~ [d ~ z1 + z2 + z3] | unit", cov_type=cov_type)
    model.fit(frame, rng.normal(size=(n, target_count)))
    assert 1.6 < model._instrument_tests.overidentification.mean() < 2.4


@pytest.mark.parametrize("covariance", ["classical", "state"])
@pytest.mark.parametrize("absorbed", ["", " | worker"])
def test_fit_is_invariant_to_units_and_origins(absorbed, covariance):
    names = ["x", "d1", "d2", "z1", "z2", "z3", "y"]
    frame = PANEL.assign(**(100 * PANEL[names]).round())
    scales = 2.0 ** np.array([-40, 30, -20, 50, 0, -60, 10])
    moved = frame.assign(**(frame[names] + [1e11, -1e10, 1.7e9, 1e12, 0, 1e9, 1e11]) * scales)
    expected, model = (fit_model(FORMULA + absorbed, x, covariance) for x in (frame, moved))
    assert_allclose(model.coef_ * scales[:3] / scales[-1], expected.coef_, rtol=1e-11)
    assert_allclose(model.tvalues_, expected.tvalues_, rtol=1e-11)
    for name, values in vars(expected._instrument_tests).items():
        assert_allclose(getattr(model._instrument_tests, name), values, rtol=1e-9)


def test_nearly_dependent_columns_match_exact_arithmetic():
    frame = PANEL.assign(t=2000.0 + PANEL["region"], z1=PANEL["x"] + 1e-6 * PANEL["z1"])
    formula = "y ~ x + t + I(t**2) + I(t**3) + [d1 ~ z1]"
    exogenous = np.c_[frame["x"], frame[["t"]].to_numpy() ** [1, 2, 3], np.ones(len(frame))]
    Z = to_fractions(np.c_[exogenous, frame["z1"]])
    system = Z.T @ to_fractions(np.c_[exogenous, frame[["d1", "y"]]])
    for pivot in range(len(system)):
        system[pivot] /= system[pivot, pivot]
        others = np.arange(len(system)) != pivot
        system[others] -= np.outer(system[others, pivot], system[pivot])
    expected = np.delete(system[:, -1], 4).astype(float)
    assert_allclose(fit_model(formula, frame).coef_, expected, rtol=1e-7)


@pytest.mark.parametrize("covariance", ["classical", "state"])
@pytest.mark.parametrize("absorbed", ["", " | worker"])
def test_several_targets_equal_separate_fits(absorbed, covariance):
    model = fit_model(FORMULA.replace("y", "y + w") + absorbed, PANEL, covariance)
    for k, name in enumerate("yw"):
        expected = fit_model(FORMULA.replace("y", name) + absorbed, PANEL, covariance)
        assert_allclose(model.coef_[k], expected.coef_)
        assert_allclose(model.cov_[k], expected.cov_)
        assert_allclose(model.predict(PANEL)[:, k], expected.predict(PANEL))
        assert model.summary().sections[k].facts == pytest.approx(expected.summary().facts)


@pytest.mark.parametrize("covariance", ["classical", "HC1", "state", "driscoll-kraay"])
@pytest.mark.parametrize("absorbed", ["", " | worker"])
def test_frequency_weights_equal_repeated_rows(absorbed, covariance):
    counts = PANEL["w"].round()
    model = fit_model(FORMULA + absorbed, PANEL, covariance, counts, weight_type="frequency")
    expected = fit_model(FORMULA + absorbed, PANEL.loc[PANEL.index.repeat(counts)], covariance)
    assert_allclose(get_statistics(model), get_statistics(expected))


def test_categorical_and_interacted_endogenous_terms():
    frame = PANEL.assign(dose=pd.cut(PANEL["d1"], 3, labels=["low", "mid", "high"]))
    model = fit_model("y ~ x + [dose + d2:x ~ poly(z1, 2) + judge + z3:x]", frame, "HC1")
    assert list(model.first_stage_) == ["dose[mid]", "dose[high]", "x:d2"]
    X = np.c_[np.ones(len(frame)), frame["x"], pd.get_dummies(frame["dose"]).values[:, 1:]]
    Z = np.c_[X[:, :2], frame["z1"], frame["z1"] ** 2, frame["z3"] * frame["x"]]
    X = np.c_[X, frame["d2"] * frame["x"]]
    Z = np.c_[Z, pd.get_dummies(frame["judge"]).values[:, 1:]]
    projected = Z @ lstsq(Z, X)[0]
    assert_allclose(model.coef_, lstsq(projected, frame["y"])[0][1:])
    first = model.first_stage_["dose[high]"].model
    assert_allclose(first.predict(frame), projected[:, 3], atol=1e-12)
    assert_allclose(clone(first).fit(frame, X[:, 3]).predict(frame), projected[:, 3], atol=1e-12)


def test_offset_is_subtracted_in_the_second_stage_only():
    model = fit_model("y ~ x + offset(w) + [d1 ~ z1]")
    expected = fit_model("I(y - w) ~ x + [d1 ~ z1]")
    assert_allclose(model.predict(PANEL), expected.predict(PANEL) + PANEL["w"])
    assert_allclose(*(x.first_stage_["d1"].model.predict(PANEL) for x in (model, expected)))


def test_predictions_and_intervals_need_no_instruments():
    model = fit_model("y ~ x + [d1 ~ judge + z1]", PANEL, "state")
    new = PANEL[["d1", "x"]].head()
    rows = np.c_[np.ones(5), new[["x", "d1"]]]
    predicted = rows @ [model.intercept_, *model.coef_]
    assert list(model.feature_names_in_) == ["x", "d1"]
    assert_allclose(model.predict(new), predicted)
    variances = np.diag(rows @ model.covariance(intercept=True) @ rows.T)
    for kind, noise in (("confidence", 0), ("prediction", model.residual_scale_**2)):
        margins = np.outer(np.sqrt(variances + noise), stats.t.ppf([0.025, 0.975], 11))
        assert_allclose(model.predict_interval(new, kind=kind), predicted[:, None] + margins)
    assert_allclose(model.score(PANEL[["x", "d1", "y"]]), model.r2_)
    assert len(model.singular_) == 2


def test_wald_test_and_anova_use_the_two_stage_covariance():
    model = fit_model(covariance="state")
    contrast = np.array([0, 1, 2])
    expected = (contrast @ model.coef_) ** 2 / (contrast @ model.cov_ @ contrast)
    assert_allclose(model.wald_test("d1 + 2 * d2 = 0").statistic, expected)
    assert_allclose(model.anova().to_frame().loc[["x", "d1", "d2"], "pvalue"], model.pvalues_)
    with pytest.raises(ValueError, match="models with instruments"):
        fastreg.anova(fit_model("y ~ [d1 + d2 ~ z1 + z2 + z3]"), fit_model())


def test_likelihood_and_influence_are_undefined():
    model = fit_model()
    assert np.isnan([model.loglik_, model.aic_, model.bic_]).all()
    assert "AIC" not in str(model.summary())
    with pytest.raises(ValueError, match="two-stage least squares does not define"):
        model.influence(PANEL)
    assert not hasattr(model.set_params(formula="y ~ x").fit(PANEL), "first_stage_")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"cov_type": "HC2"}, "needs leverages"),
        ({"cov_type": "HC3"}, "needs leverages"),
        ({"positive": True}, "positive=True cannot fit the instruments"),
        ({"solver": "gd"}, "solver='gd' cannot fit the instruments"),
    ],
)
def test_unsupported_parameters_raise(params, message):
    with pytest.raises(ValueError, match=message):
        fit_model(**params)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + [d1 + d2 ~ z1]", r"2 endogenous column\(s\) \('d1', 'd2'\), but only 1"),
        ("y ~ x + [d1 + d2 ~ z1 + I(1e9 + z1 / 3)]", "have rank 1"),
        ("y ~ x + z1 + [d1 ~ I(x - 0.1 * z1)]", "have rank 0"),
        ("y ~ x + [d1 ~ sqrt(state)] | worker", r"\('sqrt\(state\)'\) have rank 0"),
        ("y ~ x + [d1 ~ I(sin(worker) + cos(year))] | worker + year", "have rank 0"),
        ("y ~ x + [d1 ~ orthogonal]", "uncorrelated with every instrument"),
        ("y ~ x + [d1 + I(2 * d1 + unexplained) ~ z1 + z2]", "projections .* have rank 1"),
    ],
)
def test_too_few_instruments_raise(formula, message):
    def compute_residuals(name, others):
        X = np.c_[np.ones(len(PANEL)), PANEL[others]]
        return PANEL[name] - X @ lstsq(X, PANEL[name])[0]

    frame = PANEL.assign(
        orthogonal=compute_residuals("z1", ["x", "d1"]),
        unexplained=compute_residuals("d2", ["x", "z1", "z2"]),
    )
    model = fit_model()
    coef = model.coef_
    with pytest.raises(ValueError, match=f"Too few instruments.*{message}"):
        model.set_params(formula=formula).fit(frame)
    assert model.coef_ is coef


@pytest.mark.parametrize("covariance", ["classical", "state"])
def test_redundant_instrument_is_named_and_not_counted(covariance):
    with pytest.warns(DependentColumnsWarning, match="instruments .* do not count: 'state'"):
        model = fit_model("y ~ x + [d1 ~ z1 + state + z2] | worker", PANEL, covariance)
    expected = fit_model("y ~ x + [d1 ~ z1 + z2] | worker", PANEL, covariance)
    assert model.summary().facts == pytest.approx(expected.summary().facts)
    assert_allclose(model.stderr_, expected.stderr_)


@pytest.mark.parametrize("covariance", ["classical", "state"])
@pytest.mark.parametrize(
    ("formula", "aliased"),
    [
        ("y ~ x + I(3 * x) + [d1 ~ z1 + z2] | worker", [True, True, False]),
        ("y ~ x + state + [d1 ~ z1 + z2] | worker", [False, True, False]),
        ("y ~ x + [state + d1 ~ z1 + z2] | worker", [False, True, False]),
        ("y ~ x + [I(x / 3) + d1 ~ z1 + z2] | worker", [True, True, False]),
    ],
)
def test_dependent_regressors_are_aliased(formula, aliased, covariance):
    with pytest.warns(DependentColumnsWarning, match="These columns"):
        model = fit_model(formula, PANEL, covariance)
    expected = fit_model("y ~ x + [d1 ~ z1 + z2] | worker", PANEL, covariance)
    assert list(model.aliased_) == list(np.isnan(model.stderr_)) == aliased
    assert_allclose(model.tvalues_[-1], expected.tvalues_[-1])
    for name in ("fvalue", "conditional_fvalue"):
        assert_allclose(*(getattr(x.first_stage_["d1"], name) for x in (model, expected)))
    assert_allclose(*(x.summary().facts["Wu-Hausman F"] for x in (model, expected)))
    assert "weak" not in str(model.summary())


@pytest.mark.parametrize("covariance", ["classical", "HC1"])
def test_perfect_first_stage_equals_least_squares(covariance):
    model = fit_model("y ~ x + [d1 ~ I(0.3 * d1 - x)]", PANEL, covariance)
    assert_allclose(model.cov_, fit_model("y ~ x + d1", PANEL, covariance).cov_)
    assert model.first_stage_["d1"].fvalue == np.inf
    assert np.isnan(model.summary().facts["Wu-Hausman F"])


@pytest.mark.parametrize("covariance", ["classical", "state"])
def test_exact_fit_has_no_specification_tests(covariance):
    model = fit_model(FORMULA, PANEL.assign(y=PANEL["x"] - 0.3 * PANEL["d1"]), covariance)
    assert_allclose(model.coef_, [1, -0.3, 0], atol=1e-14)
    tests = model._instrument_tests
    assert np.isnan([tests.wu_hausman, tests.overidentification]).all()


def test_exogenous_term_of_an_endogenous_variable_is_flagged():
    assert "x:d1 reads an endogenous" in str(fit_model("y ~ x + x:d1 + [d1 ~ z1]").summary())
    assert "reads an" not in str(fit_model("y ~ x + [d1 + x:d1 ~ z1 + x:z1]").summary())


def test_saturated_first_stage_is_flagged():
    model = fit_model("y ~ [d1 ~ z1 + z2 + z3]", PANEL[:4])
    assert_allclose(model.coef_, fit_model("y ~ d1", PANEL[:4]).coef_)
    assert "so the fit is least squares" in str(model.summary())


def test_weak_instrument_is_flagged():
    assert "weak: the first-stage F of d1 is below 10" in str(fit_model("y ~ [d1 ~ w]").summary())
    assert "weak" not in str(fit_model("y ~ [d1 ~ z1]").summary())


@pytest.mark.parametrize("covariance", ["classical", "HC1"])
def test_jointly_weak_instruments_are_flagged(rng, covariance):
    z1, z2, first, second, noise = rng.normal(size=(5, 1000))
    frame = pd.DataFrame({"z1": z1, "z2": z2, "d1": z1 + z2 + first, "d2": z1 + z2 + second})
    model = fit_model("y ~ [d1 + d2 ~ z1 + z2]", frame.assign(y=first + noise), covariance)
    assert all(stage.fvalue > 500 for stage in model.first_stage_.values())
    assert "weak: the conditional F of d1, d2 is below 10" in str(model.summary())


def test_too_few_clusters_give_no_robust_first_stage_test():
    frame = PANEL.assign(state=PANEL["state"] % 2)
    model = fit_model("y ~ x + [d1 ~ w + z3 + region]", frame, "state")
    summary = model.summary()
    assert np.isnan([model.first_stage_["d1"].fvalue, summary.facts["Hansen J"]]).all()
    assert "judged by the classical F" in str(summary)
    assert "weak" in str(summary)


def test_effect_of_one_cluster_has_no_standard_error():
    model = fit_model("y ~ C(state) + [d1 ~ z1 + z2]", PANEL, "state")
    expected = fit_model("y ~ [d1 ~ z1 + z2] | state", PANEL, "state")
    assert np.isnan(model.stderr_[:-1]).all()
    assert_allclose(
        model.stderr_[-1], expected.stderr_[0] * np.sqrt((len(PANEL) - 2) / model.df_resid_)
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_missing_instrument_drops_the_row(convert):
    formula, frame = "y ~ x + [d1 ~ judge + z1]", PANEL.copy()
    frame.loc[3, "z1"], frame.loc[5, "judge"] = np.nan, None
    with pytest.raises(ValueError, match="row 3, column 'z1'"):
        fit_model(formula, convert(frame))
    model = fit_model(formula, convert(frame), "state", missing="drop")
    assert model.n_dropped_ == 2
    assert_allclose(
        get_statistics(model), get_statistics(fit_model(formula, frame.dropna(), "state"))
    )
    assert np.isfinite(model.predict(convert(frame))).all()


@pytest.mark.parametrize("absorbed", ["", " | year"])
def test_cross_validation_refits_both_stages(absorbed):
    model, folds = LinearRegression(formula=FORMULA + absorbed), KFold(3)
    errors = [
        PANEL["y"].iloc[test] - clone(model).fit(PANEL.iloc[train]).predict(PANEL.iloc[test])
        for train, test in folds.split(PANEL)
    ]
    result = fastreg.cross_val_error(model.set_params(cov_type="cluster"), PANEL, cv=folds)
    assert_allclose(result.mean[0], np.mean(np.concatenate(errors) ** 2))


def test_compare_models_shows_instrument_strength():
    models = {"ols": fit_model("y ~ x + d1"), "iv": fit_model("y ~ x + [d1 ~ z1]")}
    lines = str(fastreg.compare_models(models)).splitlines()
    (line,) = [line for line in lines if line.startswith("First-stage F")]
    assert_allclose(float(line.split()[-1]), models["iv"].first_stage_["d1"].fvalue, rtol=0.01)


@pytest.mark.parametrize("absorbed", ["", " | worker"])
def test_saved_and_pickled_models_are_equal(absorbed):
    model = fit_model(f"y ~ x + [d1 + d2 ~ judge + scale(z1)]{absorbed}", PANEL, "state")
    fastreg.save(model, file := io.BytesIO())
    for copy in (fastreg.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model))):
        assert str(copy.summary()) == str(model.summary())
        assert_allclose(copy.predict(PANEL), model.predict(PANEL))
        first, expected = (x.first_stage_["d2"].model for x in (copy, model))
        assert str(first.summary()) == str(expected.summary())
        assert_allclose(first.predict(PANEL), expected.predict(PANEL))


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize("absorbed", ["", " | worker"])
def test_streams_equal_memory(absorbed, covariance):
    formula = f"y ~ x + [d1 + d2 ~ judge + poly(z1, 2) + z3]{absorbed}"
    frame = PANEL.sort_values(["judge", "year"], ignore_index=True)
    expected = get_statistics(fit_model(formula, frame, covariance, "w"))
    assert_allclose(
        get_statistics(fit_model(formula, dd.from_pandas(frame, 3), covariance, "w")), expected
    )
    params, arguments = COVARIANCES[covariance]
    names = [arguments.get(name) for name in ("clusters", "time", "groups")]
    batches = [(frame[start : start + 25], None, "w", *names) for start in range(0, 150, 25)]
    model = LinearRegression(formula=formula, **params).fit_batches(batches)
    assert_allclose(get_statistics(model), expected)


def test_partial_fit_and_generator_equal_memory():
    model, parts = LinearRegression(formula=FORMULA), [PANEL[:50], PANEL[50:52], PANEL[52:]]
    for part in parts:
        model.partial_fit(part)
    expected = get_statistics(fit_model())
    assert_allclose(get_statistics(model), expected)
    assert_allclose(get_statistics(clone(model).fit_batches(iter(parts))), expected)
    with pytest.raises(ValueError, match="reads the rows again"):
        clone(model).set_params(cov_type="HC1").partial_fit(PANEL)


def test_partial_fit_of_first_stage_raises():
    model = LinearRegression(formula="y ~ [d1 ~ z1 + z2]").fit(PANEL)
    with pytest.raises(ValueError, match="Call partial_fit on the two-stage model"):
        model.first_stage_["d1"].model.partial_fit(PANEL)
