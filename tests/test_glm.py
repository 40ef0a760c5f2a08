"""Generalized linear models against R's glm and glmnet, and against optimality conditions."""

import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import KFold
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import GLM, LinearRegression, LogisticRegression, SearchCV, cross_val_error, load, save

R = json.loads((Path(__file__).parent / "r" / "glm.json").read_text())
DATA = pd.DataFrame(R["data"])
COLUMNS = DATA[["a", "b", "c"]]
FIT_ARGUMENTS = {"sample_weight": DATA.w, "offset": DATA.offset}
MODELS = {
    "binary": (GLM("binomial"), DATA.binary, {}),
    "fractions": (GLM("binomial"), DATA.successes / DATA.w, FIT_ARGUMENTS),
    "poisson": (GLM("poisson"), DATA.poisson, FIT_ARGUMENTS),
    "no_intercept": (GLM("poisson", fit_intercept=False), DATA.poisson, {}),
    "gaussian": (GLM("gaussian"), DATA.gaussian, FIT_ARGUMENTS),
    "gamma": (GLM("gamma"), DATA.gamma, {}),
    "gamma_weighted": (GLM("gamma"), DATA.gamma, FIT_ARGUMENTS),
    "gamma_no_intercept": (GLM("gamma", fit_intercept=False), DATA.gamma, {}),
}
MEANS = {"gaussian": lambda eta: eta, "binomial": special.expit, "poisson": np.exp, "gamma": np.exp}
families = pytest.mark.parametrize("family", ["binomial", "poisson"])
all_families = pytest.mark.parametrize("family", MEANS)


def draw_targets(rng, family, eta):
    if family == "gaussian":
        return eta + rng.normal(size=len(eta))
    mean = MEANS[family](eta)
    if family == "gamma":
        return rng.gamma(2, mean / 2)
    return (rng.binomial(1, mean) if family == "binomial" else rng.poisson(mean)).astype(float)


def generate_data(rng, family, n=300, p=5, density=0.4):
    X = (rng.normal(size=(n, p)) * (rng.random((n, p)) < density)).astype(np.float32).astype(float)
    offset = rng.uniform(-0.5, 0.5, n)
    y = draw_targets(rng, family, 0.3 + X[:, :3] @ [0.8, -0.5, 0.3][:p] + offset)
    return X, y, rng.uniform(0.5, 2, n), offset


def compute_deviances(family, y, mean):
    if family == "gaussian":
        return (y - mean) ** 2
    if family == "gamma":
        return 2 * (y / mean - 1 - np.log(y / mean))
    if family == "poisson":
        return 2 * special.kl_div(y, mean)
    return 2 * (special.rel_entr(y, mean) + special.rel_entr(1 - y, 1 - mean))


def assert_optimal(model, X, y, w=1.0, offset=0.0, tolerance=1e-9):
    """The KKT conditions."""
    coef, w = model.coef_, np.broadcast_to(w, len(y))
    mean = MEANS[model.family](X @ coef + model.intercept_ + offset)
    errors = w * (y - mean) / (mean if model.family == "gamma" else 1) / w.sum()
    scales = np.sqrt(w @ (X - w @ X / w.sum()) ** 2 / w.sum()) if model.standardize else 1
    alpha = model.alpha * np.asarray(1.0 if model.penalty_factor is None else model.penalty_factor)
    l1, l2 = alpha * model.l1_ratio * scales, alpha * (1 - model.l1_ratio) * scales**2
    gradient = l2 * coef - X.T @ errors
    at_zero = (-gradient if model.positive else np.abs(gradient)) - l1
    excess = np.where(coef != 0, np.abs(gradient + l1 * np.sign(coef)), at_zero)
    assert not model.positive or coef.min() >= 0
    assert excess.max() < tolerance
    assert abs(errors.sum()) < tolerance if model.fit_intercept else model.intercept_ == 0


@pytest.mark.parametrize("name", MODELS)
def test_fit_and_report_equal_r(name):
    (model, y, arguments), r = MODELS[name], R[name]
    model = clone(model).fit(COLUMNS, y, **arguments)
    assert_allclose(model.summary().to_frame().iloc[:, :4], r["table"], rtol=1e-6)
    assert_allclose(model.coef_, np.array(r["table"])[-3:, 0], rtol=1e-10)
    for key in ["deviance", "null_deviance", "loglik", "aic", "bic", "df_resid"]:
        assert getattr(model, f"{key}_") == pytest.approx(r[key], rel=1e-10)
    offset = DATA.offset[:5] if arguments else None
    assert_allclose(model.predict(COLUMNS[:5], offset=offset), r["fitted"], rtol=1e-9)
    quantile = stats.t.ppf(0.95, np.inf if r["dispersion"] == 1 else r["df_resid"])
    bounds = np.c_[r["eta"]] + np.c_[r["eta_se"]] * [-quantile, quantile]
    actual = model.predict_interval(COLUMNS[:5], level=0.9, kind="confidence", offset=offset)
    assert_allclose(actual, MEANS[model.family](bounds), rtol=1e-7)
    influence = model.influence(COLUMNS, y, **arguments)
    for field in ["leverage", "standardized_residuals", "studentized_residuals", "cooks_distance"]:
        assert_allclose(getattr(influence, field), r[field], rtol=1e-6)
    if model.fit_intercept:
        assert model.score(COLUMNS, y, **arguments) == pytest.approx(model.r2_)


@pytest.mark.parametrize("cov_type", ["classical", "HC0", "HC1", "HC2", "HC3", "cluster"])
@pytest.mark.parametrize("name", MODELS)
def test_covariances_equal_r(name, cov_type):
    model, y, arguments = MODELS[name]
    clusters = DATA.cluster if cov_type == "cluster" else None
    model = (
        clone(model).set_params(cov_type=cov_type).fit(COLUMNS, y, clusters=clusters, **arguments)
    )
    cov = R[name]["cov"][cov_type]
    assert_allclose(model.covariance(intercept=model.fit_intercept), cov, 1e-7, 1e-9)


@pytest.mark.parametrize("r", R["glmnet"], ids=lambda r: f"{r['family']}-{r['parameters']}")
def test_penalized_fits_and_paths_equal_glmnet(r):
    y = DATA[r["family"].replace("binomial", "binary")]
    model = GLM(r["family"], **r["parameters"])
    path = model.compute_path(COLUMNS, y, r["alphas"], **FIT_ARGUMENTS)
    assert_allclose(np.c_[path.intercepts, path.coefs], r["coefs"], atol=1e-7)
    for k, alpha in enumerate(r["alphas"]):
        model.set_params(alpha=alpha).fit(COLUMNS, y, **FIT_ARGUMENTS)
        assert_allclose([model.intercept_, *model.coef_], r["coefs"][k], atol=1e-7)
        assert ((model.coef_ == 0) == np.equal(r["coefs"][k][1:], 0)).all()
        predicted = (each.predict(COLUMNS, offset=DATA.offset) for each in (path, model))
        assert_allclose(next(predicted)[:, k], next(predicted), rtol=1e-7)


@all_families
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_default_path_reaches_columns_in_small_units(rng, family, l1_ratio):
    X, y, _, _ = generate_data(rng, family, 4000, 3, density=1)  # every column is significant
    X *= [2e4, 1, 1e-3]
    path = GLM(family, l1_ratio=l1_ratio).compute_path(X, y, 12)
    assert_allclose(path.coefs[-1], GLM(family).fit(X, y).coef_, rtol=0.06)


@all_families
@pytest.mark.parametrize("factor", [None, [0, 1, 2, 1, 1]])
def test_default_path_starts_where_the_first_coefficient_enters(rng, family, factor):
    X, y, w, offset = generate_data(rng, family)
    model = GLM(family, l1_ratio=0.7, penalty_factor=factor)
    path = model.compute_path(X, y, 3, eps=0.999, sample_weight=w, offset=offset)
    assert path.df.tolist() == ([0, 1, 1] if factor is None else [1, 2, 2])
    ridge = GLM(family).compute_path(X, y, 10)
    assert ridge.df[0] < 0.05 < 4.9 < ridge.df[-1] < 5
    assert not hasattr(model, "coef_")


@families
def test_clustered_tests_and_intervals_use_t_on_clusters_minus_one(rng, family):
    X, y, _, _ = generate_data(rng, family, p=2)
    model = GLM(family, cov_type="cluster").fit(X, y, clusters=np.arange(len(y)) % 4)
    margins = stats.t.ppf(0.975, 3) * np.array([-1, 1])
    assert_allclose(model.pvalues_, 2 * stats.t.sf(np.abs(model.coef_ / model.stderr_), 3))
    assert_allclose(model.conf_int(), model.coef_[:, None] + np.outer(model.stderr_, margins))
    bounds = MEANS[family](model.intercept_ + model.intercept_stderr_ * margins)
    assert_allclose(model.predict_interval([[0, 0]], kind="confidence")[0], bounds)
    summary = model.summary()
    assert "t" in summary.to_frame()
    wald = model.coef_ @ np.linalg.solve(model.cov_, model.coef_) / 2
    assert summary.facts["F p-value"] == pytest.approx(stats.f.sf(wald, 2, 3))
    assert "Likelihood-ratio p-value" not in summary.facts


def test_gamma_converges_where_fisher_scoring_diverges():
    model = GLM("gamma").fit(np.c_[1:7], [0.001, 50, 0.01, 2, 1000, 0.1])
    assert_allclose([model.intercept_, *model.coef_], [0.817001, 0.999162], atol=1e-6)


@pytest.mark.parametrize("shape", [0.02, 0.2, 1e6, 1e14])
def test_gamma_is_optimal_at_any_dispersion(rng, shape):
    X = rng.normal(size=(200, 2))
    y = rng.gamma(shape, np.exp(X @ [3, -2]) / shape)
    model = GLM("gamma").fit(X, y)
    assert_optimal(model, X, y)
    mean, fitted_shape = model.predict(X), 200 / model.deviance_
    if shape < 1e7:
        expected = stats.gamma.logpdf(y, fitted_shape, scale=mean / fitted_shape)
    else:
        expected = stats.norm.logpdf(y, mean, mean / fitted_shape**0.5)
    assert model.loglik_ == pytest.approx(expected.sum(), rel=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e-8, 1e140])
def test_gamma_units_of_y_change_only_the_intercept(rng, scale):
    X, y, w, offset = generate_data(rng, "gamma")
    actual, expected = (GLM("gamma").fit(X, y * each, w, offset=offset) for each in (scale, 1))
    assert actual.intercept_ == pytest.approx(expected.intercept_ + np.log(scale))
    for name in ["coef_", "stderr_", "deviance_", "null_deviance_"]:
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-8)


@pytest.mark.parametrize("value", [0, -1])
def test_gamma_raises_for_nonpositive_y(rng, value):
    X, y, _, _ = generate_data(rng, "gamma")
    model = GLM("gamma").fit(X, y)
    y[7] = value
    for function in [model.fit, model.score, model.influence, partial(cross_val_error, model)]:
        with pytest.raises(ValueError, match=f"y is {value} at row 7.*above 0"):
            function(X, y)


@pytest.mark.parametrize("parameters", [{}, {"cov_type": "HC1"}], ids=str)
def test_gamma_is_saved_with_its_dispersion(tmp_path, parameters):
    model = GLM("gamma", **parameters).fit(COLUMNS, DATA.gamma)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert str(loaded.summary()) == str(model.summary())
    assert f"{R['gamma']['dispersion']:.4g}"[:-1] in str(loaded.summary())
    assert_allclose(loaded.predict(COLUMNS), model.predict(COLUMNS), rtol=0)
    assert_allclose(loaded.predict_interval(COLUMNS), model.predict_interval(COLUMNS), rtol=1e-12)


def test_permuted_offset_index_raises():
    model = GLM("poisson").fit(COLUMNS, DATA.poisson, offset=DATA.offset)
    path = model.compute_path(COLUMNS, DATA.poisson, 2, offset=DATA.offset)
    for method in [
        partial(model.fit, y=DATA.poisson),
        partial(model.score, y=DATA.poisson),
        partial(model.predict_interval, kind="confidence"),
        model.predict,
        path.predict,
    ]:
        with pytest.raises(ValueError, match="index"):
            method(COLUMNS, offset=DATA.offset[::-1])


def test_ridge_and_score_equal_scikit_learn(rng):
    X, y, w, _ = generate_data(rng, "poisson")
    actual = GLM("poisson", alpha=0.1).fit(X, y, w)
    theirs = PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12).fit(X, y, w)
    assert_allclose(actual.coef_, theirs.coef_, rtol=1e-9)
    assert type(actual.intercept_) is type(theirs.intercept_) is np.float64
    assert actual.score(X[:99], y[:99], w[:99]) == pytest.approx(
        theirs.score(X[:99], y[:99], w[:99])
    )


def test_gaussian_is_least_squares(rng):
    X, y, w, offset = generate_data(rng, "gaussian")
    actual, theirs = GLM().fit(X, y, w, offset=offset), LinearRegression().fit(X, y - offset, w)
    assert_allclose(actual.summary().to_frame(), theirs.summary().to_frame())
    assert_allclose([actual.r2_, actual.aic_], [theirs.r2_, theirs.aic_])
    bounds = actual.predict_interval(X, sample_weight=w, offset=0)
    assert_allclose(bounds, theirs.predict_interval(X, sample_weight=w))


STORAGES = {
    "C": np.array,
    "Fortran": np.asfortranarray,
    "float32": np.float32,
    "reversed": lambda X: X[::-1].copy()[::-1],
    "CSR": sparse.csr_array,
    "CSC": sparse.csc_matrix,
    "frame": pd.DataFrame,
}
PENALTIES = [{}, {"alpha": 0.02}, {"alpha": 0.02, "l1_ratio": 0.6}]


@all_families
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_every_storage_is_optimal(rng, family, penalty, fit_intercept):
    X, y, w, offset = generate_data(rng, family, 203)
    X[:, -1] = np.round(X[:, -1]) + 4
    model = GLM(family, fit_intercept=fit_intercept, penalty_factor=[1, 0, 1, 2, 1], **penalty)
    for convert in STORAGES.values():
        assert_optimal(model.fit(convert(X), y, w, offset=offset), X, y, w, offset)


CONSTRAINTS = [{"standardize": True}, {"positive": True}, {"standardize": True, "positive": True}]


@all_families
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=str)
def test_standardize_and_positive_are_optimal_on_every_storage(rng, family, penalty, constraint):
    X, y, w, offset = generate_data(rng, family, 203)
    X = X * [4, 1, 0.125, 1, 1] + [0, 0, 0, 0, 2]
    X = X.astype(np.float32).astype(float)
    model = GLM(family, penalty_factor=[1, 0, 1, 2, 1], **penalty, **constraint)
    for index, convert in enumerate(STORAGES.values()):
        model.set_params(fit_intercept=bool(index % 2)).fit(convert(X), y, w, offset=offset)
        assert_optimal(model, X, y, w, offset)
    model.fit_batches(list(zip(*(np.split(a, [9, 120]) for a in (X, y, w, offset)), strict=True)))
    assert_optimal(model, X, y, w, offset)
    if model.positive:
        assert model.coef_[1] == 0
        with pytest.raises(ValueError, match="positive=True"):
            model.conf_int()
        assert "positive=False" in str(model.summary())


@all_families
@pytest.mark.parametrize("l1_ratio", [0, 0.5])
@pytest.mark.parametrize("constraint", CONSTRAINTS[::2], ids=str)
@pytest.mark.parametrize(
    ("n", "p", "storage"), [(40, 250, "C"), (60, 250, "CSR"), (1200, 210, "C")]
)
def test_standardize_and_positive_paths_are_optimal(
    rng, family, l1_ratio, constraint, n, p, storage
):
    X, y, w, offset = generate_data(rng, family, n, p)
    X *= 2.0 ** rng.integers(-2, 3, p)
    model = GLM(family, l1_ratio=l1_ratio, **constraint)
    path = model.compute_path(STORAGES[storage](X), y, 3, eps=0.1, sample_weight=w, offset=offset)
    assert not l1_ratio or path.df[0] == 0 < path.df[1]
    for alpha, model.coef_, model.intercept_ in zip(
        path.alphas, path.coefs, path.intercepts, strict=True
    ):
        assert_optimal(model.set_params(alpha=alpha), X, y, w, offset, 1e-7)


@all_families
@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=str)
def test_standardize_and_positive_folds_equal_refits(rng, family, constraint):
    X, y, w, _ = generate_data(rng, family, 120)
    X[:40] *= 3  # each training fold has other scales
    model, folds = GLM(family, alpha=0.05, l1_ratio=0.5, **constraint), list(KFold(3).split(X))
    errors = cross_val_error(model, X, y, cv=folds, sample_weight=w).fold_errors[0]
    for (train, test), error in zip(folds, errors, strict=True):
        mean = model.fit(X[train], y[train], w[train]).predict(X[test])
        expected = np.average(compute_deviances(family, y[test], mean), weights=w[test])
        assert error == pytest.approx(expected, rel=1e-7)


def test_logistic_regression_has_the_constraints_of_glm(rng):
    X, y, _, _ = generate_data(rng, "binomial")
    parameters = {"l1_ratio": 0.5, "standardize": True, "positive": True}
    classifier = LogisticRegression(alpha=3, **parameters).fit(X * 100, y)
    expected = GLM("binomial", alpha=3 / len(y), **parameters).fit(X, y)
    assert_allclose(classifier.coef_[0] * 100, expected.coef_, rtol=1e-7)


@families
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
def test_many_sorted_rows_with_a_rare_column(rng, family, penalty):
    X, y, w, offset = generate_data(rng, family, 70_001, 6)
    order = np.argsort(y)
    X, y, w, offset = X[order], y[order], w[order], offset[order]
    model = GLM(family, n_jobs=2, **penalty)
    assert_optimal(model.fit(X, y, w, offset=offset), X, y, w, offset)
    X[:, -1] = np.isin(np.arange(len(y)), [0, 100, 70_000])
    assert_optimal(model.fit(X, y, w, offset=offset), X, y, w, offset)


@families
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("alpha", "shared"), [(0, 0), (0.01, 0), (0, 3)])
def test_many_dense_columns_take_few_hessians(rng, family, fit_intercept, alpha, shared):
    X, y, w, offset = generate_data(rng, family, 3000, 180)
    X += shared * X[:, :1]
    model = GLM(family, alpha=alpha, fit_intercept=fit_intercept).fit(X, y, w, offset=offset)
    assert_optimal(model, X, y, w, offset)
    assert model.n_iter_ <= 3
    X[:, -1] = (y == 0) & (np.arange(len(y)) < 50)
    with pytest.warns(ConvergenceWarning, match="perfectly by 'x179', so"):
        model.set_params(alpha=0).fit(X, y, w, offset=offset)


@all_families
@pytest.mark.parametrize("l1_ratio", [0, 0.5])
@pytest.mark.parametrize(("n", "p", "storage"), [(40, 250, "C"), (300, 1600, "CSR")])
def test_wide_data_is_optimal(rng, family, l1_ratio, n, p, storage):
    X, y, w, offset = generate_data(rng, family, n, p, density=10 / n)
    for fit_intercept in [True, False]:
        model = GLM(family, alpha=0.01, l1_ratio=l1_ratio, fit_intercept=fit_intercept)
        assert_optimal(model.fit(STORAGES[storage](X), y, w, offset=offset), X, y, w, offset, 1e-8)


@families
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("storage", ["C", "Fortran", "float32", "CSR", "CSC", "frame"])
@pytest.mark.parametrize(("n", "p"), [(2101, 403), (61, 403), (610, 1003)])
def test_paths_on_many_columns_are_optimal(rng, family, l1_ratio, storage, n, p):
    X, y, w, offset = generate_data(rng, family, n, p, density=0.1)
    X[:, 4], X[:, 5], X[1] = np.round(X[:, 4]) + 50, 1, X[0]
    factor = rng.uniform(0.5, 2, p) * ((np.arange(p) != 6) if l1_ratio else 1)
    model = GLM(family, l1_ratio=l1_ratio, penalty_factor=factor)
    alphas = [1.0, 0.02, 0.002]
    path = model.compute_path(STORAGES[storage](X), y, alphas, sample_weight=w, offset=offset)
    for alpha, model.coef_, model.intercept_ in zip(
        alphas, path.coefs, path.intercepts, strict=True
    ):
        assert_optimal(model.set_params(alpha=alpha), X, y, w, offset, 1e-7)
    if n > p and not l1_ratio:
        mean = MEANS[family](X @ model.coef_ + model.intercept_ + offset)
        working = w * mean * (1 - mean * (family == "binomial"))
        gram = working.sum() * np.cov(X.T, aweights=working, ddof=0)
        hat = np.linalg.solve(gram + np.diag(alpha * w.sum() * factor), gram)
        assert path.df[-1] == pytest.approx(np.trace(hat))


@families
@pytest.mark.parametrize("n", [1, 3, 100, 700])
def test_wide_ridge_on_raw_columns_needs_no_newton_steps(rng, family, n):
    X = rng.normal(size=(n, 1100)) * 10 ** rng.uniform(-2, 1, 1100) + rng.normal(0, 20, 1100)
    y = rng.uniform(0.1, 0.9, n)
    model = GLM(family, alpha=0.01).fit(X, y)
    assert_optimal(model, X, y, tolerance=1e-8)
    assert model.n_iter_ == 1


@families
def test_separation_among_many_columns_with_a_lasso_is_reported(rng, family):
    X, y, _, _ = generate_data(rng, family, 200, 500)
    X[:, 321] = (y == 0) & (np.arange(200) < 30)
    model = GLM(family, alpha=0.05, l1_ratio=1, penalty_factor=np.arange(500) != 321)
    with pytest.warns(ConvergenceWarning, match="perfectly by 'x321', so"):
        model.fit(X, y)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("storage", ["C", "Fortran"])
def test_folds_of_many_columns_equal_refits(rng, l1_ratio, storage):
    X, y, w, offset = generate_data(rng, "poisson", 1500, 300)
    model, folds = (
        GLM("poisson", alpha=0.02, l1_ratio=l1_ratio),
        KFold(3, shuffle=True, random_state=0),
    )
    folds = list(folds.split(X))
    result = cross_val_error(
        model, STORAGES[storage](X), y, cv=folds, sample_weight=w, offset=offset
    )
    for (train, test), error in zip(folds, result.fold_errors[0], strict=True):
        model.fit(X[train], y[train], w[train], offset=offset[train])
        deviances = 2 * special.kl_div(y[test], model.predict(X[test], offset=offset[test]))
        assert error == pytest.approx(np.average(deviances, weights=w[test]), rel=1e-7)


@all_families
def test_scalar_offset_is_broadcast(rng, family):
    X, y, _, _ = generate_data(rng, family)
    plain, model = GLM(family).fit(X, y), GLM(family).fit(X, y, offset=2)
    assert_allclose([model.intercept_ + 2, *model.coef_], [plain.intercept_, *plain.coef_])
    assert model.score(X, y, offset=2) == pytest.approx(plain.score(X, y))
    assert_allclose(GLM(family).fit_batches([(X, y, None, 2)]).intercept_, model.intercept_)
    path = GLM(family).compute_path(X, y, [0.0], offset=2)
    assert_allclose(path.predict(X, offset=2)[:, 0], plain.predict(X))
    assert_allclose(*(cross_val_error(model, X, y, offset=each).mean for each in (2, None)))


def test_a_mean_that_overflows_is_an_error(rng):
    X, y, _, _ = generate_data(rng, "poisson")
    model = GLM("poisson", missing="drop").fit(X, y)
    path = model.compute_path(X, y, [0.1, 0.0])
    X[1, 0], X[2, 0] = np.nan, 1e4
    for predict in (
        model.predict,
        path.predict,
        partial(model.predict_interval, kind="confidence"),
    ):
        with pytest.raises(ValueError, match="row 2 overflows"):
            predict(X)
    with pytest.raises(ValueError, match="row 0 overflows"):
        model.predict(X[:2], offset=1000)


@families
@pytest.mark.parametrize("storage", ["C", "CSR"])
@pytest.mark.parametrize("closeness", [1, 2.0**-12, 2.0**-20])
def test_origins_units_and_near_dependence_change_nothing(rng, family, storage, closeness):
    X, y, w, _ = generate_data(rng, family, p=3)
    X = np.round(8 * X)
    change = np.array([[2.0**-40, 0, 0], [0, 1, 1], [0, 0, closeness]])
    moved = STORAGES[storage](X @ change + [0, 1.7e9, 0])
    plain, model = GLM(family).fit(X, y, w), GLM(family).fit(moved, y, w)
    back = np.linalg.inv(change)
    assert_allclose(model.coef_, back @ plain.coef_, rtol=1e-7)
    assert_allclose(model.cov_, back @ plain.cov_ @ back.T, rtol=1e-6)
    assert model.deviance_ == pytest.approx(plain.deviance_, rel=1e-9)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_units_of_counts_and_weights_change_only_the_intercept(rng, scale):
    X, y, w, _ = generate_data(rng, "poisson")
    plain, scaled = GLM("poisson").fit(X, y, w), GLM("poisson").fit(X, y * scale, w / scale**2)
    assert_allclose(scaled.coef_, plain.coef_, rtol=1e-9)
    assert scaled.intercept_ == pytest.approx(plain.intercept_ + np.log(scale))


def test_step_halving_recovers_from_overshooting(rng):
    X = rng.standard_t(2, size=(500, 2)).clip(-25, 25)
    y = np.round(np.exp(X @ [1, 0.1]))
    assert_allclose(GLM("poisson").fit(X, y).coef_, [1, 0.1], atol=1e-3)
    lone = np.c_[np.arange(5000) == 0]
    model = GLM("poisson").fit(lone, np.r_[1e9, np.ones(4999)])
    assert_allclose([model.intercept_, *model.coef_], [0, np.log(1e9)], atol=1e-6)


def test_rows_that_are_saturated(rng):
    X, y, _, _ = generate_data(rng, "binomial", 20_000, 1)
    X[:2], y[:2] = [[150], [1e5]], [0, 1]
    assert_optimal(GLM("binomial").fit(X, y), X, y)


@families
@pytest.mark.parametrize("storage", ["C", "float32", "CSR"])
def test_dependent_columns_are_reported_and_leave_the_rest_determined(rng, family, storage):
    X, y, w, _ = generate_data(rng, family, p=2)
    wide = STORAGES[storage](np.c_[X, 32 + 1.8 * X[:, 1], np.full(len(y), 0.1)])
    with pytest.warns(UserWarning, match="dependent.*'x1', 'x2', 'x3'"):
        model = GLM(family).fit(wide, y, w)
    plain = GLM(family).fit(X, y, w)
    assert_allclose(model.predict(wide), plain.predict(X), rtol=1e-5)
    assert_allclose(model.stderr_, [plain.stderr_[0], np.nan, np.nan, np.nan], rtol=1e-5)
    assert_allclose(model.coef_[1:], plain.coef_[1] * np.array([0.5, 0.5 / 1.8, 0]), rtol=1e-4)
    assert model.aic_ == pytest.approx(plain.aic_)


def test_complete_separation_is_reported(rng):
    X = pd.DataFrame(rng.normal(size=(200, 3)), columns=["noise", "dose", "more"])
    y = X.dose > 0.2
    with pytest.warns(ConvergenceWarning, match="Separation.*perfectly by 'dose'"):
        model = GLM("binomial").fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-6)
    assert np.isnan(model.stderr_).all()
    assert_optimal(GLM("binomial", alpha=1e-12).fit(X, y), X.to_numpy(), y, tolerance=1e-15)


@families
@pytest.mark.parametrize("level", ["a", "c"])
def test_a_level_without_events_is_reported_and_leaves_other_coefficients_unchanged(
    rng, family, level
):
    X, y, _, _ = generate_data(rng, family, p=1)
    frame = pd.DataFrame({"x": X[:, 0], "group": rng.choice(list("abc"), len(y))})
    kept = frame.group != level
    with pytest.warns(ConvergenceWarning, match=r"Separation.*group\[c\]"):
        model = GLM(family).fit(frame, y * kept)
    others = GLM(family).fit(frame[kept], y[kept])
    assert_allclose([model.coef_[0], model.stderr_[0]], [others.coef_[0], others.stderr_[0]], 1e-7)
    assert model.separated_.tolist() == [False, level == "a", True]
    assert np.isnan(model.intercept_stderr_) == (level == "a")
    assert "Separation" in str(model.summary())
    assert model.summary().to_frame().coef.isna().tolist()[1:] == model.separated_.tolist()
    with pytest.warns(ConvergenceWarning, match="Separation"):
        robust = GLM(family, cov_type="HC1").fit(frame, y * kept)
    assert np.isnan(robust.summary().facts["F p-value"])
    bounds = robust.predict_interval(frame, kind="confidence")
    assert (np.isnan(bounds[:, 0]) == ~kept).all()
    with pytest.warns(ConvergenceWarning, match="Separation"):
        GLM(family, alpha=0.1, penalty_factor=[1, 0]).fit(frame, y * kept)


@families
@pytest.mark.parametrize("level", [0, 70])
def test_a_level_without_events_is_reported_among_hundreds(rng, family, level):
    X, y, _, _ = generate_data(rng, family, 20_000, 1)
    group = np.arange(len(y)) % 400
    frame, kept = pd.DataFrame({"x": X[:, 0], "group": pd.Categorical(group)}), group != level
    with pytest.warns(ConvergenceWarning, match="Separation"):
        model = GLM(family).fit(frame, y * kept)
    others = GLM(family).fit(frame[kept], y[kept])
    assert_allclose([model.coef_[0], model.stderr_[0]], [others.coef_[0], others.stderr_[0]], 1e-7)
    assert model.separated_.sum() == (1 if level else 399)


@families
def test_separation_in_float32_is_not_reported_as_dependence(rng, family):
    X, y, _, _ = generate_data(rng, family, p=2)
    X[:, 1] = 100 + 0.01 * ((y == 0) & (np.arange(len(y)) < 50))
    with pytest.warns(ConvergenceWarning, match="perfectly by 'x1', so"):
        assert not GLM(family).fit(np.float32(X), y).aliased_.any()


def test_barely_overlapping_classes_are_not_separated():
    X, y = np.c_[np.arange(1000.0)], np.arange(1000) >= 500
    y[[499, 500]] = True, False
    assert_optimal(GLM("binomial").fit(X, y), X, y)


@pytest.mark.parametrize(("family", "value"), [("binomial", 0), ("binomial", 1), ("poisson", 0)])
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
def test_constant_targets(rng, family, value, penalty):
    X = rng.normal(size=(30, 2))
    with pytest.warns(ConvergenceWarning, match="intercept is infinite"):
        model = GLM(family, **penalty).fit(X, np.full(30, value))
    assert_allclose(model.predict(X), value, atol=1e-9)
    assert_allclose(GLM(family, **penalty).fit(X, np.full(30, 0.25)).predict(X), 0.25)


@families
def test_zero_weights_and_missing_values_are_dropped_rows(rng, family):
    X, y, w, offset = generate_data(rng, family)
    plain = GLM(family).fit(X[3:], y[3:], w[3:], offset=offset[3:])
    w[0], y[0], X[1, 2], offset[2] = 0, -5, np.nan, np.nan
    model = GLM(family, missing="drop").fit(X, y, w, offset=offset)
    assert model.summary().facts == pytest.approx(plain.summary().facts)
    assert np.flatnonzero(np.isnan(model.predict(X, offset=offset))).tolist() == [1, 2]


@all_families
@pytest.mark.parametrize("parameters", [*PENALTIES, {"cov_type": "HC3"}], ids=str)
def test_batches_equal_one_fit(rng, family, parameters):
    X, y, w, offset = generate_data(rng, family)
    X[:, 3], w[:20] = 1.7e9 + np.arange(len(y)), 0
    batches = list(
        zip(*(np.split(a, [0, 10, 30, 31, 200]) for a in (X, y, w, offset)), strict=True)
    )
    streamed = GLM(family, **parameters).fit_batches(batches)
    expected = GLM(family, **parameters).fit(X, y, w, offset=offset)
    for name in ["coef_", "deviance_", "null_deviance_"] + ["stderr_"] * (not expected.alpha):
        assert_allclose(getattr(streamed, name), getattr(expected, name), rtol=1e-6)
    assert len(pickle.dumps(streamed)) < 5000


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_dask_equals_one_fit(rng, family):
    da = pytest.importorskip("dask.array")
    X, y, _, offset = generate_data(rng, family)
    lazy = [da.from_array(a, chunks=110) for a in (X, y, offset)]
    model = GLM(family).fit(*lazy[:2], offset=lazy[2])
    expected = GLM(family).fit(X, y, offset=offset)
    assert_allclose(model.summary().to_frame(), expected.summary().to_frame(), rtol=1e-6)
    assert_allclose(model.predict(lazy[0], offset=lazy[2]), expected.predict(X, offset=offset))


@all_families
@pytest.mark.parametrize("alphas", [[0.0], [0.001, 0.1, 0.01], [0.0, 0.1]])
@pytest.mark.filterwarnings("ignore:The least held-out error")
def test_cross_validation_is_the_deviance_of_refits(rng, family, alphas):
    X, y, w, offset = generate_data(rng, family, 120, 3)
    frame = pd.DataFrame(X, columns=list("abc")).assign(group=["p", "q"] * 55 + ["r"] * 10)
    model, folds = GLM(family, l1_ratio=0.5, unknown="mean"), list(KFold(3).split(X))
    search = SearchCV(model, {"alpha": alphas}, cv=folds).fit(frame, y, w, offset=offset)
    for alpha, errors in zip(alphas, search.cv_.fold_errors, strict=True):
        for (train, test), error in zip(folds, errors, strict=True):
            model.set_params(alpha=alpha)
            model.fit(frame.iloc[train], y[train], w[train], offset=offset[train])
            mean = model.predict(frame.iloc[test], offset=offset[test])
            deviances = compute_deviances(family, y[test], mean)
            assert error == pytest.approx(np.average(deviances, weights=w[test]), rel=1e-7)


def test_invalid_input_raises(rng):
    X, y, w, offset = generate_data(rng, "poisson", 40_000, 3)
    model, X_missing = GLM("poisson").fit(X, y, offset=offset), X.copy()
    X_missing[[100, 256], 2] = np.nan
    before = model.coef_
    failures = {
        "y is -1 at row 0.*0 or more": lambda: model.fit(X, np.r_[-1, y[1:]]),
        "from 0 to 1": lambda: GLM("binomial").fit(X, y),
        "it must be from 0 to 1": lambda: cross_val_error(GLM("binomial"), X, y),
        "y contains NaN.*row 0": lambda: model.fit(X, np.r_[np.nan, y[1:]]),
        "X contains NaN.*row 100, column 2": lambda: model.fit(X_missing, y),
        "NaN.*row 100": lambda: model.fit(sparse.csr_array(X_missing), y),
        "squares overflow": lambda: model.fit(1e200 * X, y),
        "squares underflow": lambda: model.fit(1e-200 * X, y),
        "offset contains infinity": lambda: model.fit(X, y, offset=np.r_[-np.inf, offset[1:]]),
        "logarithm of an exposure": lambda: model.fit(X, y, offset=2000 * w),
        "family must be": lambda: GLM("weibull").fit(X, y),
        "fitted with an offset": lambda: model.predict(X),
        "offset is required": lambda: model.score(X, y),
        "offset has 3": lambda: model.predict(X, offset=offset[:3]),
        "kind='confidence'": lambda: GLM("quasipoisson").fit(X, y).predict_interval(X),
        "penalty": lambda: GLM("poisson", alpha=1).fit(X, y).conf_int(),
        "Batch 1.*y is -": lambda: model.fit_batches([(X, y), (X, -1 - y)]),
        "all or none": lambda: model.fit_batches([(X, y), (X, y, None, offset)]),
        "no rows": lambda: model.fit_batches([]),
    }
    for message, failure in failures.items():
        with pytest.raises(ValueError, match=message):
            failure()
    with pytest.raises(TypeError, match="GLM reads the batches more than once"):
        model.fit_batches(iter([(X, y)]))
    assert model.coef_ is before
    with pytest.warns(ConvergenceWarning, match="after 1 iterations"):
        GLM("poisson", max_iter=1).fit(X, y)


@parametrize_with_checks(
    [
        GLM(),
        GLM("poisson"),
        GLM("poisson", alpha=0.01, l1_ratio=0.5),
        GLM("gamma"),
        GLM("tweedie"),
        GLM("negative_binomial"),
    ]
)
@pytest.mark.filterwarnings("ignore:These columns are constant", "ignore:Separation")
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize("declared", ["abc", "zabc", "cbaz"])
@pytest.mark.parametrize(
    "model", [GLM(), GLM("poisson", cov_type="HC1"), GLM("poisson", alpha=0.1)], ids=repr
)
def test_batches_have_the_levels_of_their_rows(rng, model, declared):
    site = pd.Categorical(list("ab" * 20 + "c" * 20), list(declared))
    frame, y = pd.DataFrame({"site": site, "x": rng.normal(size=60)}), rng.poisson(3, 60)
    frame.loc[0] = declared[0], np.nan
    model = clone(model).set_params(missing="drop")
    streamed = clone(model).fit_batches([(frame[:30], y[:30]), (frame[30:], y[30:])])
    model.fit(frame, y)
    assert streamed.coef_names_.tolist() == model.coef_names_.tolist()
    assert_allclose(streamed.predict(frame[1:]), model.predict(frame[1:]))
    if not model.alpha:
        assert_allclose(streamed.stderr_, model.stderr_)


def test_gamma_summary_of_constant_y_has_nan_f_statistic(rng):
    summary = GLM("gamma").fit(rng.normal(size=(90, 3)), np.ones(90)).summary()
    assert np.isnan(summary.facts["F"])
