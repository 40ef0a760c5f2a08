"""Every GLM family and link, against R and against optimality conditions."""

import json
import math
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

from fastreg import GLM, SeparationWarning, cross_val_error, load, save

R = json.loads((Path(__file__).parent / "r" / "families.json").read_text())
DATA = pd.DataFrame(R["data"]).eval("fraction = successes / w")
COLUMNS = DATA[["a", "b"]]
WEIGHTED = {"sample_weight": DATA.w, "offset": DATA.offset}
GROUPS = np.repeat([0.0, 1.0], 4)[:, None]


def name_fit(r):
    return "-".join(map(str, r["parameters"].values()))


every_fit = pytest.mark.parametrize("r", R["fits"], ids=name_fit)
some_fits = pytest.mark.parametrize(
    "r",
    [
        r
        for r in R["fits"]
        if name_fit(r)
        in (
            "gamma-inverse",
            "inverse_gaussian-log",
            "binomial-probit",
            "negative_binomial-log",
            "tweedie-log-1.5",
        )
    ],
    ids=name_fit,
)


def compute_scores(model, X, y):
    """Minus the derivative of each row's loss in η, from the link and the variance function."""
    family, eta = model._get_fitted_family(), X @ model.coef_ + model.intercept_
    mean = family.link.compute_mean(eta)
    return (y - mean) * family.link.compute_mean_derivative(eta) / family.compute_variance(mean)


@every_fit
def test_fit_equals_r(r):
    model = GLM(**r["parameters"]).fit(COLUMNS, DATA[r["y"]], **WEIGHTED)
    table = model.summary().to_frame().iloc[:, :4].to_numpy()
    assert_allclose(table[:, :3], np.array(r["table"])[:, :3], 1e-6)
    assert_allclose(table[:, 3], np.array(r["table"])[:, 3], 1e-4)
    for key in ["deviance", "null_deviance", "dispersion", "aic", "theta", "theta_stderr"]:
        tolerance = 1e-4 if key == "theta_stderr" else 1e-6  # glm.nb's predates its last step
        if r[key] is not None:
            assert getattr(model, f"{key}_") == pytest.approx(r[key], rel=tolerance), key
    assert math.isnan(model.aic_) == (r["aic"] is None) == ("AIC" not in model.summary().facts)
    assert_allclose(model.predict(COLUMNS, offset=DATA.offset)[:5], r["fitted"], 1e-7)
    leverage = model.influence(COLUMNS, DATA[r["y"]], **WEIGHTED).leverage
    assert_allclose(leverage[:5], r["leverage"], 1e-6)
    assert model.score(COLUMNS, DATA[r["y"]], **WEIGHTED) == pytest.approx(model.r2_)
    assert model.n_iter_ < (20 if r["theta"] is None else 40)  # θ takes several fits
    model.set_params(cov_type="HC3").fit(COLUMNS, DATA[r["y"]], **WEIGHTED)
    assert_allclose(model.covariance(intercept=True), r["hc3"], 1e-5)


@some_fits
def test_storage_does_not_change_the_fit(r, tmp_path):
    X, y, w, offset = (x.to_numpy(float) for x in (COLUMNS, DATA[r["y"]], DATA.w, DATA.offset))
    model = GLM(**r["parameters"])
    expected = clone(model).fit(X, y, w, offset=offset)
    save(expected, tmp_path / "model")
    formula = clone(model).set_params(formula=f"{r['y']} ~ a + b + offset(offset)")
    chunked = [da.from_array(x, (50, 2)[: x.ndim]) for x in (X, y, w, offset)]
    for actual in [
        clone(model).fit(sparse.csr_array(X), y, w, offset=offset),
        clone(model).fit_batches([(X[s], y[s], w[s], offset[s]) for s in np.s_[:7, 7:7, 7:]]),
        clone(model).fit(*chunked[:3], offset=chunked[3]),
        formula.fit(DATA, sample_weight="w"),
        clone(model).fit(np.r_[X, [[9, 9]]], [*y, -5], [*w, 0], offset=[*offset, 0]),
    ]:
        assert_allclose(actual.summary().to_frame(), expected.summary().to_frame(), 1e-6, 1e-12)
        assert_allclose(actual.aic_, expected.aic_)
    for copy in load(tmp_path / "model"), pickle.loads(pickle.dumps(expected)):
        assert str(copy.summary()) == str(expected.summary())
        assert (copy.predict(X, offset=0) == expected.predict(X, offset=0)).all()


@every_fit
def test_frequency_weights_equal_repeated_rows(r):
    y, rows = DATA[r["y"]], DATA.index.repeat(DATA.w)
    actual = GLM(**r["parameters"], weight_type="frequency").fit(COLUMNS, y, DATA.w)
    expected = GLM(**r["parameters"]).fit(COLUMNS.loc[rows], y[rows])
    assert_allclose([*actual.stderr_, actual.aic_], [*expected.stderr_, expected.aic_], 1e-6)


@some_fits
@pytest.mark.parametrize(("p", "l1_ratio"), [(4, 0), (4, 0.7), (300, 0), (300, 1)])
def test_penalized_fit_is_optimal(rng, r, p, l1_ratio):
    X, y = np.c_[COLUMNS, rng.normal(size=(80, p - 2))], DATA[r["y"]].to_numpy()
    alpha = 0.02 if l1_ratio else 1.0
    model = GLM(**r["parameters"], alpha=alpha, l1_ratio=l1_ratio).fit(X, y)
    scores, coef = compute_scores(model, X, y) / len(y), model.coef_
    gradient, l1 = alpha * (1 - l1_ratio) * coef - scores @ X, alpha * l1_ratio
    excess = np.where(coef != 0, np.abs(gradient + l1 * np.sign(coef)), np.abs(gradient) - l1)
    assert max(excess.max(), abs(scores.sum())) < 1e-6
    path = model.compute_path(X, y, [3 * alpha, alpha])
    assert_allclose(path.predict(X)[:, 1], model.predict(X), 1e-5)


@some_fits
def test_cross_validation_equals_refits(r):
    X, y = COLUMNS.to_numpy(), DATA[r["y"]].to_numpy()
    model, total = GLM(**r["parameters"], alpha=0.01), 0.0
    for train, test in KFold(4).split(X):
        mean = model.fit(X[train], y[train]).predict(X[test])
        if model.family == "negative_binomial":
            fitted = stats.nbinom.logpmf(y[test], model.theta_, 1 / (1 + mean / model.theta_))
            total += 2 * (stats.poisson.logpmf(y[test], y[test]) - fitted).sum()
        else:
            family = model._get_fitted_family()
            total += 2 * family.compute_loss(y[test], family.link.compute_predictor(mean)).sum()
    assert cross_val_error(model, X, y, cv=KFold(4)).mean == pytest.approx(total / len(y), 1e-5)


@pytest.mark.parametrize("scale", [1e-14, 1e14])
@pytest.mark.parametrize("link", ["log", "identity", "inverse", "sqrt"])
@pytest.mark.parametrize("family", ["gaussian", "gamma", "inverse_gaussian", "tweedie"])
def test_units_do_not_change_the_fit(family, link, scale):
    X = COLUMNS * [1e7, 1] + [0, 1e6]
    actual = GLM(family, link=link).fit(X, DATA.positive * scale)
    expected = GLM(family, link=link).fit(COLUMNS, DATA.positive)
    assert_allclose(actual.predict(X) / scale, expected.predict(COLUMNS), 1e-6)
    assert_allclose(actual.tvalues_, expected.tvalues_, 1e-6)


@every_fit
def test_indicators_without_an_intercept_fit_the_group_means(r):
    X, y = np.eye(2)[DATA.w % 2], DATA[r["y"]]
    model = GLM(**r["parameters"], fit_intercept=False).fit(X, y)
    assert_allclose(model.predict(np.eye(2)), y.groupby(DATA.w % 2).mean(), 1e-7)


@pytest.mark.parametrize("family", ["gaussian", "inverse_gaussian", "tweedie", "negative_binomial"])
def test_groups_of_very_different_means_are_fitted(family):
    y = np.r_[np.tile([1.0, 3.0], 100), 1e3, 5e3]
    model = GLM(family, link="log").fit(np.c_[y > 10], y)
    assert_allclose(model.predict([[0], [1]]), [2, 3e3], 1e-6)


def test_tweedie_equals_exact_values():
    model = GLM("tweedie").fit(GROUPS, [0, 1, 2, 5, 0, 4, 6, 14])
    assert_allclose([model.intercept_, *model.coef_], np.log([2, 3]))
    assert_allclose([model.deviance_, model.dispersion_], [20.907076, 2.004342], atol=1e-6)


def test_negative_binomial_without_overdispersion_is_poisson():
    model = GLM("negative_binomial").fit(GROUPS, y := [2, 3, 3, 4, 5, 6, 6, 7])
    poisson = GLM("poisson").fit(GROUPS, y)
    assert model.theta_ == np.inf
    assert math.isnan(model.theta_stderr_)
    assert_allclose([model.intercept_, *model.coef_], np.log([3, 2]))
    assert model.loglik_ == pytest.approx(-13.740301)
    assert_allclose([*model.stderr_, model.aic_], [*poisson.stderr_, poisson.aic_ + 2])
    assert_allclose(model.predict_interval(GROUPS), poisson.predict_interval(GROUPS))
    assert "not overdispersed" in str(model.summary())


@pytest.mark.parametrize("theta", [0.05, 2, 300])
@pytest.mark.parametrize(("n", "mean"), [(15, 30), (400, 0.5), (60, 1e7)])
def test_theta_maximizes_the_profile_likelihood(rng, n, mean, theta):
    X = rng.normal(size=(n, 2))
    y = rng.negative_binomial(theta, 1 / (1 + mean * np.exp(X[:, 0] / 3) / theta))
    y[:4] += 1
    model = GLM("negative_binomial").fit(X, y)
    nearby = [model.theta_ * 0.999, model.theta_ * 1.001]
    for other in [*nearby, 0.03, 1.0, 30.0, 1e3, np.inf]:
        assert GLM("negative_binomial", theta=other).fit(X, y).loglik_ <= model.loglik_ + 1e-9
    if model.theta_ < np.inf:
        expected = stats.nbinom.logpmf(y, model.theta_, 1 / (1 + model.predict(X) / model.theta_))
        assert model.loglik_ == pytest.approx(expected.sum())


def test_theta_is_finite_although_one_exact_row_favors_the_poisson_limit(rng):
    y = np.r_[rng.negative_binomial(1, 0.3, 200), 1e5]
    assert 0.5 < GLM("negative_binomial").fit(np.c_[y > 1e4], y).theta_ < 2


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        (GLM("binomial", link="probit"), "fraction", 0),
        (GLM("binomial", link="probit"), "fraction", 1),
        (GLM("binomial", link="cloglog"), "fraction", 0),
        (GLM("quasibinomial", link="cloglog"), "fraction", 1),
        (GLM("tweedie"), "claim", 0),
        (GLM("tweedie", power=1.95), "claim", 0),
        (GLM("negative_binomial"), "count", 0),
        (GLM(link="log"), "count", 0),
    ],
    ids=str,
)
def test_separated_level_leaves_the_fit_of_the_other_rows(model, name, value):
    is_level = DATA.w == 1
    y = DATA[name].mask(is_level, value)
    with pytest.warns(SeparationWarning, match="level"):
        model.fit(COLUMNS.assign(level=is_level), y)
    assert model.separated_.tolist() == [False, False, True]
    assert_allclose(model.coef_[:2], clone(model).fit(COLUMNS[~is_level], y[~is_level]).coef_, 1e-4)


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_outlier_on_its_own_side_is_not_separation(rng, link):
    X = rng.normal(size=(200, 1))
    y = X[:, 0] + rng.normal(size=200) > 0
    expected = GLM("binomial", link=link).fit(X, y)
    actual = GLM("binomial", link=link).fit(np.r_[X, [[1e11], [-1e11]]], [*y, 1, 0])
    assert_allclose([*actual.coef_, *actual.stderr_], [*expected.coef_, *expected.stderr_], 1e-6)
    with pytest.warns(SeparationWarning):
        actual.fit(X, X[:, 0] > 0)


def test_maximum_at_a_mean_of_zero_warns():
    x, y = np.arange(10.0), np.array([0, 0, 0, 0, 1, 1, 3, 6, 8, 12])
    with pytest.warns(ConvergenceWarning, match="at an end of their range"):
        model = GLM("poisson", link="identity").fit(x[:, None], y)
    assert_allclose([model.intercept_, *model.coef_], [0, y.sum() / x.sum()], atol=1e-5)


def test_maximum_at_a_probability_of_one_warns():
    x, y = np.arange(10.0), np.array([0, 0, 1, 0, 0, 1, 1, 1, 1, 1])
    with pytest.warns(ConvergenceWarning, match="at an end of their range"):
        model = GLM("binomial", link="log").fit(x[:, None], y)
    best = optimize.minimize_scalar(
        lambda slope: -stats.bernoulli.logpmf(y, np.exp(slope * (x - 9))).sum(), bounds=(0.01, 1)
    )
    assert_allclose([*model.coef_, model.loglik_], [best.x, -best.fun], 1e-4)


@pytest.mark.parametrize(
    ("family", "link"),
    [("poisson", "sqrt"), ("poisson", "identity"), ("binomial", "identity"), ("gaussian", "sqrt")],
)
@pytest.mark.parametrize("seed", range(3))
def test_maximum_at_a_bound_satisfies_the_kkt_conditions(seed, family, link):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 3))
    y = rng.poisson(np.exp(X @ [1.5, -1, 0.5] - 1)).clip(max=1 if family == "binomial" else None)
    with pytest.warns(ConvergenceWarning, match="at an end of their range"):
        model = GLM(family, link=link).fit(X, y)
    design, eta = np.c_[np.ones(60), X], X @ model.coef_ + model.intercept_
    signs = (eta < 1e-5) - 1.0 * ((eta > 1 - 1e-5) & (family == "binomial"))
    gradient = -compute_scores(model, X, y) @ design
    assert optimize.nnls((design.T * signs)[:, signs != 0], gradient)[1] < 1e-3


def test_offset_outside_the_range_of_the_link_is_compensated():
    offset = np.linspace(-3, 0, len(DATA))
    for model, y in (
        (GLM("gamma", link="inverse"), DATA.positive),
        (GLM("poisson", link="sqrt"), DATA.positive),
    ):
        X = COLUMNS.assign(offset=offset)
        actual = clone(model).fit(X, y, offset=offset).predict(X, offset=offset)
        assert_allclose(actual, model.fit(X, y).predict(X), 1e-6)
    with pytest.raises(ValueError, match=r"no such starting point was found. Add an intercept"):
        GLM("gamma", link="identity", fit_intercept=False).fit(DATA[["a"]], DATA.positive)


@pytest.mark.parametrize(
    ("model", "value", "domain"),
    [
        (GLM("inverse_gaussian"), 0, "above 0"),
        (GLM("tweedie"), -1, "0 or more"),
        (GLM("tweedie", power=2.5), 0, "above 0"),
        (GLM("negative_binomial"), -1, "0 or more"),
        (GLM("quasipoisson"), -1, "0 or more"),
        (GLM("quasibinomial"), 2, "from 0 to 1"),
    ],
    ids=str,
)
def test_y_outside_the_domain_raises_with_its_row(model, value, domain):
    y = np.array([0.5, 1, 0.2, 1, 1, value, 1, 0.1])
    with pytest.raises(ValueError, match=f"y is {value} at row 5, .* must be {domain}"):
        model.fit(GROUPS, y)
    with pytest.raises(ValueError, match=f"Batch 1 .* y is {value} at row 1"):
        model.fit_batches([(GROUPS[:4], y[:4]), (GROUPS[4:], y[4:])])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GLM("poisson", link="logit"), "link must be .* for the poisson family, not 'logit'"),
        (GLM("tweedie", power=0.5), "power must be 0, or a number of 1 or more"),
        (GLM("gamma", power=1.2), "power needs family='tweedie'"),
        (GLM("poisson", theta=2), "theta needs family='negative_binomial'"),
        (GLM("negative_binomial", theta=0), "theta must be"),
        (GLM(link="log"), "needs positive means, but the mean of y is -1"),
    ],
    ids=str,
)
def test_invalid_parameters_raise(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(GROUPS, -np.ones(8))


def test_probit_marginal_effects_are_mean_densities():
    model = GLM("binomial", link="probit").fit(COLUMNS, DATA.fraction)
    density = stats.norm.pdf(special.ndtri(model.predict(COLUMNS))).mean()
    assert_allclose(model.marginal_effects(COLUMNS).to_frame().iloc[:, 0], density * model.coef_)
