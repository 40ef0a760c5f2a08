"""GAM against mgcv, against dense linear algebra, and in seeded simulations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline
from sklearn.exceptions import ConvergenceWarning

from fastreg import GAM, GLM, DependentColumnsWarning, SeparationWarning
from fastreg._solvers.additive import solver
from fastreg._solvers.additive.hessian import EliminatedHessian
from tests.calls import record_calls
from tests.gam_reference import FAMILY_RESPONSES, FRAME, GAUSSIAN_FORMULAS, fit_reference_model


def predict_link(model, frame):
    """The linear predictor and its standard error."""
    link, posterior = model._get_fitted_family().link, model._posterior
    eta = link.compute_predictor(model.predict(frame))
    variances = posterior.compute_variances(
        posterior.basis.create_design(model._read_features(frame))
    )
    return eta, np.sqrt(variances)


@pytest.mark.parametrize("name", GAUSSIAN_FORMULAS)
def test_gaussian_fit_equals_mgcv(name):
    model, rows, expected = fit_reference_model(name)
    eta, stderr = predict_link(model, rows)
    tolerance = 1e-5 * np.std(expected["eta"])
    assert_allclose(eta, expected["eta"], atol=tolerance)
    assert_allclose(stderr, expected["stderr"], rtol=1e-4)
    assert_allclose(list(model.edf_.values()), expected["edf"], atol=1e-4)
    assert_allclose([model.intercept_, *model.coef_], expected["coef"], atol=tolerance)
    assert_allclose(model.summary().to_frame()["stderr"], expected["coef_stderr"], rtol=1e-4)
    assert_allclose(model.predict_terms(rows[:5]), expected["terms"], atol=tolerance)
    term_stderr = model.predict_terms(rows[:5], stderr=True)
    assert_allclose(term_stderr, expected["term_stderr"], rtol=1e-3, atol=tolerance)
    for statistic in ("dispersion", "deviance", "null_deviance", "aic"):
        assert getattr(model, f"{statistic}_") == pytest.approx(expected[statistic], rel=1e-5)
    assert_allclose(model.summary().tables[0]["pvalue"], expected["pvalues"], atol=0.01)


@pytest.mark.parametrize("name", FAMILY_RESPONSES)
def test_other_families_agree_with_mgcv(name):
    model, rows, expected = fit_reference_model(name)
    eta, stderr = predict_link(model, rows)
    assert np.abs((eta - expected["eta"]) / stderr).max() < 0.1
    assert_allclose(stderr, expected["stderr"], rtol=0.03)
    assert_allclose(list(model.edf_.values()), expected["edf"], atol=0.15)
    if expected["theta"]:
        assert model.theta_ == pytest.approx(expected["theta"], rel=0.1)


@pytest.mark.parametrize(
    ("family", "link", "response"),
    [
        ("gaussian", "log", "positive"),
        ("binomial", "cloglog", "binary"),
        ("quasibinomial", "auto", "binary"),
        ("poisson", "sqrt", "I(count + 3)"),
        ("negative_binomial", "auto", "dispersed"),
        ("gamma", "inverse", "positive"),
        ("inverse_gaussian", "auto", "positive"),
        ("tweedie", "auto", "claims"),
    ],
)
def test_infinite_smoothing_is_the_glm(family, link, response):
    model = GAM(family, link=link, formula=f"{response} ~ s(x) + g", smoothing=1e14, tol=1e-9)
    model.fit(FRAME, sample_weight="w")
    glm = GLM(family, link=link, formula=f"{response} ~ g + x").fit(FRAME, sample_weight="w")
    assert_allclose(model.stderr_, glm.stderr_[:2], rtol=1e-5)
    assert_allclose(model.pvalues_, glm.pvalues_[:2], rtol=1e-4)
    assert_allclose(model.conf_int(0.9), glm.conf_int(0.9)[:2], rtol=1e-4)
    for name in ("deviance_", "null_deviance_", "dispersion_", "df_resid_", "aic_"):
        assert_allclose(getattr(model, name), getattr(glm, name), rtol=1e-6, err_msg=name)
    options = {"kind": "confidence" if "quasi" in family else "prediction", "sample_weight": 4}
    expected = glm.predict_interval(FRAME[:20], **options)
    assert_allclose(model.predict_interval(FRAME[:20], **options), expected, rtol=1e-4)
    assert model.score(FRAME) == pytest.approx(glm.score(FRAME), rel=1e-6)


def test_fixed_smoothing_solves_the_penalized_normal_equations_and_extrapolates_linearly():
    x, y, weights = (FRAME[name].to_numpy() for name in ("x", "y", "w"))
    lower, upper = x.min() - np.ptp(x) / 1000, x.max() + np.ptp(x) / 1000
    splines = BSpline(lower + (upper - lower) * np.arange(-3, 13) / 9, np.eye(12), 3)
    differences = np.diff(np.eye(12), 2, axis=0)
    hessian = splines(x).T * weights @ splines(x) + 2.5 * differences.T @ differences
    coef = np.linalg.solve(hessian, splines(x).T @ (weights * y))
    model = GAM(n_splines=12, smoothing=2.5).fit(x[:, None], y, weights)
    grid = np.linspace(-2, 3, 41)
    inside = grid.clip(lower, upper)
    expected = (splines(inside) + splines(inside, 1) * (grid - inside)[:, None]) @ coef
    assert_allclose(model.predict(grid[:, None]), expected, atol=1e-10)
    assert model.smoothing_ == {"s(x0)": pytest.approx(2.5)}
    assert abs(model.predict_terms(x[:, None]).sum()) < 1e-10


def test_smoothing_of_a_fit_reproduces_it_and_may_fix_some_terms():
    model, rows, _ = fit_reference_model("tensor")
    fixed = GAM(formula=model.formula, smoothing=model.smoothing_).fit(FRAME)
    assert_allclose(fixed.predict(rows), model.predict(rows), atol=1e-10)
    partly = GAM(formula=model.formula, smoothing={"s(hour)": 1e9}).fit(FRAME)
    assert partly.edf_["s(hour)"] < 1e-5
    assert partly.edf_["s(shop)"] > 5


def test_cyclic_smooth_has_the_period_of_its_bounds():
    model = GAM(formula="y_te ~ s(hour, bs='cp', lower_bound=0, upper_bound=24)").fit(FRAME)
    hours = np.array([0, 1e-9, 5.5, 23.9])
    expected = model.predict(pd.DataFrame({"hour": hours}))
    for shift in (-24, 24, 240):
        assert_allclose(model.predict(pd.DataFrame({"hour": hours + shift})), expected, atol=1e-9)
    assert "hour = 0 and 24" in str(model.summary())


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_many_random_levels_are_eliminated_with_the_same_result(monkeypatch, family):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(1500), "g": rng.integers(120, size=1500)})
    frame["y"] = rng.poisson(np.exp(np.sin(5 * frame.x) + rng.normal(size=120)[frame.g] / 2))
    frame["h"] = frame.g % 7
    model = GAM(family, formula="y ~ s(h, bs='re') + s(g, bs='re') + s(x)")
    calls = record_calls(monkeypatch, EliminatedHessian, "compute_traces")
    bounds = model.fit(frame).predict_interval(frame, kind="confidence")
    step_count = len(calls)
    assert 0 < step_count < 40
    monkeypatch.setattr(solver, "eliminates_random_effect", lambda *sizes: False)
    assert_allclose(model.fit(frame).predict_interval(frame, kind="confidence"), bounds, atol=1e-6)
    assert len(calls) == step_count


def test_unseen_levels_have_the_mean_effect_and_a_random_effect_its_variance():
    formula = "y_te ~ g * C(few) + g:u + s(x, by=g) + s(shop, bs='re')"
    model = GAM(formula=formula, unknown="mean").fit(FRAME)
    rows = FRAME.iloc[[0] * 3].assign(g=["a", "b", "c"])
    fractions = FRAME.g.value_counts(normalize=True).sort_index()
    new_group = rows[:1].assign(g="new")
    assert model.predict(new_group)[0] == pytest.approx(model.predict(rows) @ fractions)
    assert 0 < predict_link(model, new_group)[1][0] < predict_link(model, rows)[1].max()
    new_shop = rows.assign(shop="new")
    assert not model.predict_terms(new_shop)[:, -1].any()
    deviation = model.summary().facts["Standard deviation of s(shop)"]
    assert_allclose(model.predict_terms(new_shop, stderr=True)[:, -1], deviation)
    with pytest.raises(ValueError, match="'shop' has the level 'new'"):
        model.set_params(unknown="raise").predict(new_shop)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_bands_cover_95_percent_across_the_curve(family):
    rng, coverages = np.random.default_rng(1), []
    for _ in range(100):
        X = rng.random((400, 2))
        eta = np.sin(2 * np.pi * X[:, 0]) + 4 * (X[:, 1] - 0.5) ** 2
        mean = {"gaussian": eta, "binomial": 1 / (1 + np.exp(-eta)), "poisson": np.exp(eta)}[family]
        draw = {"gaussian": rng.normal, "poisson": rng.poisson}.get(family)
        y = draw(mean) if draw else rng.random(400) < mean
        lower, upper = GAM(family).fit(X, y).predict_interval(X, kind="confidence").T
        coverages.append(np.mean((lower < mean) & (mean < upper)))
    assert 0.925 < np.mean(coverages) < 0.975


def test_tests_of_terms_without_effect_hold_their_level():
    rng, pvalues = np.random.default_rng(2), []
    for _ in range(200):
        frame = FRAME.assign(y=rng.normal(size=len(FRAME)))
        model = GAM(formula="y ~ s(x) + s(hour, bs='cp') + s(shop, bs='re')").fit(frame)
        table = model.summary().tables[0]
        pvalues.append([*table["pvalue"], *table["k_pvalue"][:2]])
    rates = (np.array(pvalues) < 0.05).mean(axis=0)
    assert (rates < 0.1).all()
    assert (rates[:3] > 0.015).all()


@pytest.mark.parametrize("row_count", [500, 40_000])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_summary_says_when_k_is_too_small(family, row_count):
    rng = np.random.default_rng(0)
    X = rng.random((row_count, 2))
    y = rng.poisson(np.exp(1 + np.sin(40 * X[:, 0]) + X[:, 1]))
    assert "k looks too small for s(x0):" in str(GAM(family).fit(X, y).summary())
    assert "k looks" not in str(GAM(family, n_splines=40).fit(X, y).summary())


def test_rare_events_and_unequal_variances_do_not_fail_the_k_check():
    rng = np.random.default_rng(0)
    X = rng.random((3000, 1))
    for family, y in [
        ("binomial", rng.random(3000) < 0.005),
        ("gaussian", rng.normal(0, X[:, 0] ** 6)),
    ]:
        assert "k looks" not in str(GAM(family).fit(X, y).summary())


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e12, 0), (60, 1.7e9), (-1, 0)], ids=str)
def test_units_do_not_change_the_fit(scale, shift):
    model, rows, _ = fit_reference_model("plain")
    frame = FRAME.assign(**{name: FRAME[name] * scale + shift for name in ("x", "u", "y")})
    scaled = GAM(formula=model.formula).fit(frame)
    predicted = (scaled.predict(frame.loc[rows.index]) - shift) / scale
    assert_allclose(predicted, model.predict(rows), atol=1e-6)
    assert_allclose(scaled.stderr_, model.stderr_, rtol=1e-5)


def test_exact_and_constant_targets():
    X = np.random.default_rng(0).random((50, 2))
    line = GAM().fit(X, 3 + X @ [1e6, 2])
    assert_allclose(line.predict(X), 3 + X @ [1e6, 2], rtol=1e-12)
    assert line.dispersion_ < 1e-16
    assert_allclose(GAM().fit(X, X[:, 0] ** 3).predict(X), X[:, 0] ** 3, atol=1e-7)
    constant = GAM().fit(X, np.full(50, 0.1))
    assert_allclose(constant.predict_interval(X), 0.1)
    assert "k looks" not in str(constant.summary()) + str(line.summary())


def test_two_distinct_values_give_the_group_means():
    x, y = (FRAME.x > 0.5).to_numpy(float), FRAME.y.to_numpy()
    model = GAM().fit(x[:, None], y)
    assert_allclose(model.predict([[0], [1]]), [y[x == 0].mean(), y[x == 1].mean()])
    assert model.edf_["s(x0)"] == pytest.approx(1)


def test_fewer_rows_than_straight_lines_need():
    model = GAM().fit([[0.0], [1.0]], [1.0, 3.0])
    assert_allclose(model.predict([[0.5], [2]]), [2, 5])
    assert np.isnan(model.predict_interval([[0.5]])).all()


def test_dependent_terms_are_named():
    a = np.random.default_rng(0).random(30)
    frame = pd.DataFrame({"a": a, "b": a, "c": 0.1, "z": a[::-1], "y": 4 * a + 1})
    with pytest.warns(DependentColumnsWarning, match="'a', 'b', 'c'"):
        model = GAM(formula="y ~ a + b + c + s(z)").fit(frame)
    assert_allclose([model.intercept_, *model.coef_], [1, 2, 2, 0], atol=1e-9)
    assert np.isnan(model.stderr_).all()
    with pytest.warns(DependentColumnsWarning, match=r"'s\(a\)', 's\(b\)', 's\(c\)'"):
        assert_allclose(GAM().fit(frame, "y").predict(frame), frame.y)


def test_dependence_hidden_by_float32_rounding_is_named():
    celsius = np.random.default_rng(0).uniform(10, 30, 200)
    X = np.c_[celsius, celsius * 1.8 + 32].astype(np.float32)
    with pytest.warns(DependentColumnsWarning):
        model = GAM().fit(X, FRAME.y[:200])
    assert np.abs(model.predict_terms(X)).max() < 3


def test_smooths_of_one_covariate_share_its_line_without_a_warning():
    nested = GAM(formula="y_by ~ g + s(x) + s(x, by=g)", smoothing=1e12).fit(FRAME)
    lines = GLM(formula="y_by ~ g * x").fit(FRAME)
    assert_allclose(nested.predict_interval(FRAME), lines.predict_interval(FRAME), atol=1e-6)
    assert "straight-line part" in str(nested.summary())


@pytest.mark.parametrize(
    ("response", "cause"),
    [("I(x > 0.5)", r"'s\(x\)'"), ("I(binary * (g != 'c'))", "by 'g', so"), ("I(0 * x)", "")],
)
def test_separation_is_reported(response, cause):
    with pytest.warns(SeparationWarning, match=cause or "predicted perfectly"):
        model = GAM("binomial", formula=f"{response} ~ g + s(x)").fit(FRAME)
    assert "Separation" in str(model.summary())


def test_iteration_limit_warns():
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        GAM("poisson", formula="count ~ s(x)", max_iter=1).fit(FRAME)


def test_overdispersion_is_noted():
    assert "overdispersed" in str(GAM("poisson", formula="dispersed ~ s(x)").fit(FRAME).summary())
    assert "overdispersed" not in str(fit_reference_model("poisson")[0].summary())


def test_rough_minimum_of_reml_is_found_beside_the_straight_line():
    rng = np.random.default_rng(0)
    x = rng.random((150, 1))
    y = np.sin(25 * x[:, 0]) / 2 + rng.normal(size=150) / 2
    splines = BSpline(np.arange(-3, 11.0), np.eye(10), 3)(
        (x[:, 0] - x.min()) / np.ptp(x) / 1.002 * 7 + 7 / 1002
    )
    differences = np.diff(np.eye(10), 2, axis=0)

    def compute_reml(smoothing):
        hessian = splines.T @ splines + smoothing * differences.T @ differences
        total = y @ y - y @ splines @ np.linalg.solve(hessian, splines.T @ y)
        return 148 * np.log(total) + np.linalg.slogdet(hessian)[1] - 8 * np.log(smoothing)

    values = np.array([compute_reml(smoothing) for smoothing in np.logspace(-6, 6, 100)])
    assert compute_reml(GAM().fit(x, y).smoothing_["s(x0)"]) <= values.min() + 1e-6
