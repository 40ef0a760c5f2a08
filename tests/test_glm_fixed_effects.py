"""GLMs with absorbed terms, against the GLM on indicators, optimality conditions and fixest."""

import json
import pickle
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from fixed_effects_data import make_chain, make_mobility_graph
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import d2_log_loss_score
from sklearn.model_selection import KFold

import fastreg
from fastreg import GLM, DependentColumnsWarning, LogisticRegression, cross_val_error
from fastreg._solvers.fixed_effects import runs
from fastreg._solvers.newton.fixed_effects import iteration, solver, steps

FIXEST = json.loads((Path(__file__).parent / "r/glm_fixed_effects.json").read_text())
COVARIANCES = {
    "classical": ({}, {}),
    "HC1": ({"cov_type": "HC1"}, {}),
    "worker": ({"cov_type": "cluster"}, {"clusters": "worker"}),
    "worker+year": ({"cov_type": "cluster"}, {"clusters": ["worker", "year"]}),
    "newey-west": ({"cov_type": "newey-west", "max_lag": 2}, {"time": "year", "groups": "worker"}),
    "driscoll-kraay": ({"cov_type": "driscoll-kraay", "max_lag": 2}, {"time": "year"}),
}
POSITIVE_FAMILIES = ("poisson", "negative_binomial", "gamma", "inverse_gaussian", "tweedie")
FAMILY_LINKS = [
    *((family, link) for family in POSITIVE_FAMILIES for link in ("log", "inverse", "sqrt")),
    *((family, "identity") for family in ("gaussian", "poisson", "negative_binomial", "gamma")),
    *(("binomial", link) for link in ("logit", "probit", "cloglog", "log")),
    *(("gaussian", "log"), ("quasipoisson", "log"), ("quasibinomial", "logit")),
]


def make_frame(family="poisson", n=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(dict(zip("abc", rng.integers(0, (20, 6, 3), (n, 3)).T, strict=True)))
    frame["x"], frame["z"] = rng.normal(size=n) + frame.a / 20, rng.normal(size=n)
    frame["w"], frame["o"] = rng.integers(1, 4, n), rng.uniform(0, 0.02, n)
    mean = np.exp(0.2 * frame.x + np.sin(frame.a) / 3 + frame.b / 16 + 1.5).to_numpy()
    if family in ("binomial", "quasibinomial"):
        return frame.assign(y=rng.binomial(5, 0.7 * mean / mean.max()) / 5)
    if family in ("poisson", "quasipoisson", "negative_binomial"):
        return frame.assign(y=rng.negative_binomial(8, 8 / (8 + mean)))
    return frame.assign(y=rng.gamma(6, mean / 6))


def make_graph_frame(codes, family):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(dict(zip("abc", codes, strict=False)))
    frame["x"] = rng.normal(size=len(frame)) + np.sin(frame.b)
    eta = frame.x / 2 + np.sin(frame.a) / 2 + np.cos(frame.b)
    is_count = family == "poisson"
    frame["y"] = rng.poisson(np.exp(eta)) if is_count else 1.0 * (rng.logistic(size=len(eta)) < eta)
    return frame


def fit(formula, frame, family="poisson", weights=None, **parameters):
    return GLM(family, formula=formula, **parameters).fit(frame, sample_weight=weights)


def assert_equal_fits(model, dense, rtol=1e-8):
    count = len(model.coef_)
    assert_allclose(model.coef_, dense.coef_[:count], rtol=0, atol=rtol * abs(model.coef_).max())
    assert_allclose(model.stderr_, dense.stderr_[:count], rtol=10 * rtol)
    assert_allclose(model.pvalues_, dense.pvalues_[:count], rtol=1e4 * rtol)
    for name in ("deviance_", "null_deviance_", "df_resid_", "loglik_", "aic_", "dispersion_"):
        assert_allclose(getattr(model, name), getattr(dense, name), 10 * rtol, err_msg=name)


@pytest.mark.parametrize(("family", "link"), FAMILY_LINKS)
def test_every_family_equals_dense_glm(family, link):
    frame, formula = make_frame(family), "y ~ x + z + offset(o) "
    model = fit(formula + "| a + b", frame, family, "w", link=link)
    dense = fit(formula + "+ C(a) + C(b)", frame, family, "w", link=link, tol=1e-11)
    assert_equal_fits(model, dense)
    assert_allclose(model.predict(frame), dense.predict(frame), rtol=1e-6)
    assert model.score(frame) == pytest.approx(dense.score(frame), rel=1e-6)
    assert getattr(model, "theta_", 0) == pytest.approx(getattr(dense, "theta_", 0), rel=1e-6)
    assert model.intercept_ == model.n_singletons_ == model.n_separated_ == 0


@pytest.mark.parametrize("family", ["poisson", "gamma", "gaussian", "binomial"])
@pytest.mark.parametrize("cov_type", ["classical", "HC0", "HC1", "HC2", "HC3"])
def test_frequency_weights_equal_dense_glm_on_repeated_rows(family, cov_type):
    frame = make_frame(family)
    model = fit(
        "y ~ x + z | a + b:c", frame, family, "w", cov_type=cov_type, weight_type="frequency"
    )
    repeated = frame.loc[frame.index.repeat(frame.w)].assign(cell=lambda x: 3 * x.b + x.c)
    dense = fit("y ~ x + z + C(a) + C(cell)", repeated, family, cov_type=cov_type)
    assert_equal_fits(model, dense)


@pytest.mark.parametrize("expected", FIXEST["fits"], ids=lambda x: f"{x['family']}-{x['link']}")
def test_fit_matches_fixest(expected):
    frame, weights = pd.DataFrame(FIXEST["data"]), "w" if expected["weighted"] else None
    for name, stderr in expected["stderr"].items():
        parameters, arguments = COVARIANCES[name]
        model = GLM(expected["family"], link=expected["link"], formula=expected["formula"])
        model.set_params(**parameters).fit(frame, sample_weight=weights, **arguments)
        # Unlike R's glm, fixest gives classical errors a small-sample factor.
        factor = (expected["n"] - 1) / model.df_resid_ if name == "classical" else 1
        assert_allclose(model.stderr_ * factor**0.5, stderr, rtol=2e-6, err_msg=name)
    assert_allclose(model.coef_, expected["coef"], atol=5e-8)
    assert model.deviance_ == pytest.approx(expected["deviance"], rel=1e-10)
    assert len(frame) - model.n_singletons_ - model.n_separated_ == expected["n"]


def test_negative_binomial_matches_fixest():
    formula, expected = "count ~ x1 + x2 + offset(o) | worker + firm", FIXEST["negative_binomial"]
    model = fit(formula, pd.DataFrame(FIXEST["data"]), "negative_binomial")
    assert_allclose(model.coef_, expected["coef"], atol=1e-8)
    assert_allclose([model.theta_, model.loglik_], [expected["theta"], expected["loglik"]], 1e-7)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("graph", ["chain", "mobility"])
def test_scores_sum_to_zero_in_poorly_connected_graph(graph, family):
    rng = np.random.default_rng(0)
    codes = make_chain(700, 3) if graph == "chain" else make_mobility_graph(rng, 3000, 700, 0.1)
    frame, terms = make_graph_frame(codes, family), "abc"[: len(codes)]
    model = fit(f"y ~ x | {' + '.join(terms)}", frame, family)
    residuals = (frame.y - model.predict(frame)).fillna(0)
    assert np.count_nonzero(residuals) == pytest.approx(len(frame) - model.n_separated_, abs=50)
    assert abs(residuals @ frame.x) < 1e-6
    for term in terms:
        assert residuals.groupby(frame[term]).sum().abs().max() < 1e-6


@pytest.mark.parametrize("terms", ["a", "a + b"])
@pytest.mark.parametrize("cov_type", ["cluster", "newey-west"])
def test_sorted_copy_gives_same_fit(terms, cov_type, monkeypatch):
    frame, orders = make_frame(), []
    frame.loc[frame.a == 3, "y"] = 0
    arguments = {"clusters": "a"} if cov_type == "cluster" else {}
    model = GLM("poisson", formula=f"y ~ x + offset(o) | {terms}", cov_type=cov_type)
    expected = pickle.loads(pickle.dumps(model.fit(frame, sample_weight="w", **arguments)))
    monkeypatch.setattr(solver, "prefers_grouped_rows", lambda *_: orders.append(1) or True)
    assert_equal_fits(model.fit(frame, sample_weight="w", **arguments), expected)
    assert_allclose(model.predict(frame), expected.predict(frame), rtol=1e-10)
    assert bool(orders) == (cov_type == "cluster")  # without time, lags follow the row order


@pytest.mark.parametrize("terms", ["a", "a + b + c"])
@pytest.mark.parametrize("columns", ["x + z", "x + poly(z, 6)"])
@pytest.mark.parametrize(("family", "cov_type"), [("poisson", "HC3"), ("gamma", "classical")])
def test_run_passes_equal_dense_glm(terms, columns, family, cov_type, monkeypatch):
    frame = make_frame(family).sort_values("a", ascending=False)
    dummies = terms.replace("a", "C(a)").replace("b", "C(b)").replace("c", "C(c)")
    dense = fit(f"y ~ {columns} + {dummies}", frame, family, "w", cov_type=cov_type, tol=1e-11)
    monkeypatch.setattr(runs, "prefers_run_passes", lambda *_: True)
    monkeypatch.delattr(steps, "absorb_columns")
    monkeypatch.delattr(steps, "sum_by_level")
    model = fit(f"y ~ {columns} | {terms}", frame, family, "w", cov_type=cov_type)
    assert_equal_fits(model, dense)
    assert_allclose(model.predict(frame), dense.predict(frame), rtol=1e-7)


@pytest.mark.parametrize(("family", "max_step_count"), [("gamma", 8), ("inverse_gaussian", 35)])
def test_skewed_target_takes_few_steps(family, max_step_count):
    frame, rng = make_frame(n=900).assign(a=np.arange(900) // 6), np.random.default_rng(0)
    mean = np.exp(frame.x / 2 + rng.normal(size=150)[frame.a])
    frame["y"] = rng.gamma(0.1, mean) if family == "gamma" else rng.wald(mean, 2)
    model = fit("y ~ x + z | a + b", frame, family)
    assert_equal_fits(model, fit("y ~ x + z + C(a) + C(b)", frame, family, tol=1e-11))
    assert model.n_iter_ <= max_step_count


def test_rows_that_several_levels_separate_are_scored():
    frame = make_frame().assign(b=lambda x: x.b % 3 + 3 * (x.a >= 10), y=lambda x: 1 * (x.y > 5))
    frame.loc[:2, ["a", "b", "y"]] = 0, 4, 0  # the only links between two sets of levels
    model = fit("y ~ x | a + b", frame, "binomial")
    assert_array_equal(np.flatnonzero(np.isnan(model.predict(frame))), [0, 1, 2])
    effects = {name: pd.Series(x.estimates, x.levels) for name, x in model.fixed_effects_.items()}
    eta = model.coef_[0] * frame.x + frame.a.map(effects["a"]) + frame.b.map(effects["b"])
    assert model.score(frame) == pytest.approx(d2_log_loss_score(frame.y, expit(eta)))
    classifier = LogisticRegression(formula=model.formula, alpha=0).fit(frame)
    assert_array_equal(np.flatnonzero(np.isnan(classifier.predict(frame))), [0, 1, 2])


def test_only_first_and_last_steps_take_two_passes(monkeypatch):
    calls, regress = [], iteration.regress_absorbed
    monkeypatch.setattr(iteration, "regress_absorbed", lambda *x: calls.append(1) or regress(*x))
    model = fit("y ~ x + z | a + b", make_frame())
    assert len(calls) <= 3 < model.n_iter_ <= 7


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_fit_does_not_depend_on_units_or_origin(family):
    frame = make_frame(family).assign(x=lambda x: x.x.round(3))
    expected = fit("y ~ x + z | a + b", frame, family)
    shifted = frame.assign(
        x=1e3 * frame.x + 1.7e9 + 1e8 * frame.a, z=1e-9 * frame.z, y=frame.y / 1e12
    )
    model = fit("y ~ x + z | a + b", shifted, family)
    assert_allclose(model.coef_ * [1e3, 1e-9], expected.coef_, rtol=1e-7)
    assert_allclose(model.predict(shifted) * 1e12, expected.predict(frame), rtol=1e-7)


def test_explained_and_dependent_columns_are_aliased():
    frame = make_frame()
    frame = frame.assign(u=np.sqrt(frame.a) + np.cos(frame.b), v=frame.z + np.log1p(frame.a))
    with pytest.warns(DependentColumnsWarning, match="'u', 'z', 'v'"):
        model = fit("y ~ x + u + z + v | a + b", frame)
    expected = fit("y ~ x + z | a + b", frame)
    assert_allclose(model.coef_, [expected.coef_[0], 0, *[expected.coef_[1] / 2] * 2], atol=1e-9)
    assert_allclose(model.stderr_, [expected.stderr_[0], np.nan, np.nan, np.nan], rtol=1e-7)
    assert_allclose(model.predict(frame), expected.predict(frame), rtol=1e-8)
    assert not model.separated_.any()


def test_effects_alone_are_logarithms_of_means():
    frame = make_frame()
    levels, estimates = fit("y ~ 1 | a", frame).fixed_effects_["a"]
    assert_allclose(estimates, np.log(frame.groupby("a").y.mean()[levels]), rtol=1e-10)


def test_categorical_terms_and_many_columns_equal_dense_glm():
    frame, formula = make_frame(), "y ~ x + poly(z, 3) + C(b) "
    assert_equal_fits(fit(formula + "| a + c", frame), fit(formula + "+ C(a) + C(c)", frame))


def test_singletons_are_dropped_and_fitted_exactly():
    frame = make_frame()
    extended = pd.concat([frame, frame[:2].assign(a=[50, 51], y=[3, 7])], ignore_index=True)
    model = fit("y ~ x + offset(o) | a + b", extended)
    assert_equal_fits(model, fit("y ~ x + offset(o) | a + b", frame))
    assert_allclose(model.predict(extended[-2:]), [3, 7], rtol=1e-12)
    assert (model.n_singletons_, model.n_separated_) == (2, 0)
    assert "Rows dropped as singletons: 2." in str(model.summary())


def test_zero_weights_and_missing_values_drop_rows():
    frame = make_frame().astype({"a": float})
    expected = fit("y ~ x | a + b", frame[30:], weights="w")
    frame.loc[:9, "w"], frame.loc[10:19, "a"], frame.loc[20:29, "x"] = 0, np.nan, np.nan
    model = fit("y ~ x | a + b", frame, weights="w", missing="drop")
    assert_equal_fits(model, expected)
    assert_array_equal(np.flatnonzero(np.isnan(model.predict(frame))), np.arange(10, 30))


@pytest.mark.parametrize("is_separated", [False, True])
def test_missing_value_is_located(is_separated):
    frame = make_frame()
    frame.loc[7, "x"] = np.nan
    frame.loc[(frame.a == frame.a[7]) & is_separated, "y"] = 0
    with pytest.raises(ValueError, match="row 7"):
        fit("y ~ x | a + b", frame)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_other_frames_and_offset_argument_give_same_fit(convert):
    frame = make_frame().assign(a=lambda x: "level" + x.a.astype(str))
    expected = fit("y ~ x + offset(o) | a + b", frame)
    model = GLM("poisson", formula="y ~ x | a + b").fit(convert(frame), offset="o")
    assert_equal_fits(model, expected)
    assert_allclose(model.predict(convert(frame), offset="o"), expected.predict(frame))


def test_summary_and_tests_use_absorbed_parameters():
    frame = make_frame()
    small, large = fit("y ~ x | a + b", frame), fit("y ~ x + z | a + b", frame)
    dense = [fit(f"y ~ {terms} + C(a) + C(b)", frame) for terms in ("x", "x + z")]
    assert fastreg.anova(small, large).pvalue == pytest.approx(fastreg.anova(*dense).pvalue)
    assert large.wald_test("x = z").pvalue == pytest.approx(dense[1].wald_test("x = z").pvalue)
    summary = str(large.summary(exponentiate=True))
    assert "a (20 levels), b (6 levels)" in summary
    assert "Likelihood-ratio" not in summary  # the null model has no effects
    table = str(fastreg.compare_models({"pooled": fit("y ~ x", frame), "within": large}))
    assert [x.split()[-2:] for x in table.splitlines() if "Yes" in x] == [["No", "Yes"]] * 2


def test_cross_validation_equals_refits():
    frame, folds = make_frame(), KFold(4)
    model, expected = GLM("poisson", formula="y ~ x | a + b"), 0
    for train, test in folds.split(frame):
        y, mean = frame.y[test], fit(model.formula, frame.iloc[train]).predict(frame.iloc[test])
        expected += 2 * (y * np.log(np.maximum(y, 1) / mean) - y + mean).sum() / len(frame)
    assert cross_val_error(model, frame, cv=folds).mean[0] == pytest.approx(expected)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_saved_model_has_same_answers(family, tmp_path):
    frame = make_frame()
    frame.loc[frame.a == 3, "y"] = 0
    model = fit("y ~ x | a + b:c", frame, family, cov_type="HC1")
    fastreg.save(model, tmp_path / "model")
    for copy in fastreg.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(frame), model.predict(frame))
        assert str(copy.summary()) == str(model.summary())
        assert copy.n_separated_ == (frame.a == 3).sum()


def test_refit_without_bar_forgets_effects():
    frame = make_frame()
    model = fit("y ~ x | a", frame).set_params(formula="y ~ x").fit(frame)
    assert_array_equal(model.predict(frame), fit("y ~ x", frame).predict(frame))
    assert not hasattr(model, "n_separated_")


def test_logistic_regression_equals_binomial_glm(tmp_path):
    frame = make_frame().assign(y=lambda x: 1 * ((x.y > 4) | (x.a == 3)))
    expected = fit("y ~ x | a + b", frame, "binomial")
    labeled = frame.assign(y=np.where(frame.y, "yes", "no"))
    model = LogisticRegression(formula="y ~ x | a + b", alpha=0).fit(labeled)
    fastreg.save(model, tmp_path / "model")
    assert_allclose(model.stderr_[0], expected.stderr_)
    probabilities = fastreg.load(tmp_path / "model").predict_proba(labeled)
    assert_allclose(probabilities[:, 1], expected.predict(frame), rtol=1e-12)
    assert model.score(labeled) == ((expected.predict(frame) > 0.5) == frame.y).mean()


def test_unconverged_fit_warns():
    with pytest.warns(ConvergenceWarning, match="Raise max_iter, which is 2"):
        model = fit("y ~ x | a + b", make_frame(), max_iter=2)
    with pytest.raises(ValueError, match="did not converge"):
        model.summary()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: m.set_params(alpha=0.1).fit(x), "Fit with alpha=0"),
        (lambda m, x: m.set_params(positive=True).fit(x), "Fit with positive=False"),
        (lambda m, x: m.compute_path(x), "no penalty, path or constraint"),
        (lambda m, x: m.fit_batches([(x, None)]), "from batches or Dask"),
        (lambda m, x: m.fit(dd.from_pandas(x, 2)), "from batches or Dask"),
        (lambda m, x: m.fit(x).predict_interval(x, kind="confidence"), "covariance of the fixed"),
        (lambda m, x: m.fit(x).influence(x), "covariance of the fixed"),
        (lambda m, x: m.fit(x).marginal_effects(x), "depend on the absorbed effects"),
        (lambda m, x: m.fit(x.assign(a=range(len(x)), y=1)), "each row is a singleton"),
        (lambda m, x: m.fit(x.assign(y=-1)), "must be 0 or more"),
        (lambda m, x: LogisticRegression(formula=m.formula).fit(x), "alpha=0 or C=np.inf"),
        (lambda m, x: LogisticRegression(formula=m.formula, alpha=0).fit(x), "two classes"),
    ],
)
def test_unsupported_use_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(GLM("poisson", formula="y ~ x | a"), make_frame())
