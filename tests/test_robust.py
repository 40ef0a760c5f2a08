"""Robust regression, against MASS::rlm and against its estimating equations."""

import json
from pathlib import Path
from unittest.mock import Mock

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import fastreg
from fastreg import DependentColumnsWarning, InferenceError, LinearRegression, RobustRegression
from fastreg._objective.losses.bisquare import Bisquare
from fastreg._objective.losses.huber import Huber
from fastreg._solvers.robust import solver

RLM = json.loads((Path(__file__).parent / "r" / "robust.json").read_text())
FRAME = pd.DataFrame(RLM["data"])
each_loss = pytest.mark.parametrize("loss", ["huber", "bisquare"])


def create_data(rng, n=200, p=3):
    X = rng.normal(size=(n, p))
    return X, 1 + X.sum(axis=1) + rng.standard_t(3, n) + 30 * (rng.random(n) < 0.1)


def get_estimates(model):
    return [model.intercept_, *model.coef_, model.scale_, *model.stderr_]


def assert_solves_equations(model, X, y, tolerance=1e-7):
    residuals = y - model.predict(X)
    assert_allclose(model.scale_, np.median(np.abs(residuals)) / 0.6745, 1e-7)
    u, c = residuals / model.scale_, model.threshold_
    psi = u.clip(-c, c) if model.loss == "huber" else u * np.maximum(1 - (u / c) ** 2, 0) ** 2
    design = np.column_stack([np.ones(len(y)), X.toarray() if sparse.issparse(X) else X])
    assert np.abs(psi @ design / np.linalg.norm(design, axis=0)).max() < tolerance * len(y) ** 0.5


@pytest.mark.parametrize("cov_type", ["classical", "HC0", "cluster"])
@pytest.mark.parametrize("case", RLM["fits"], ids=lambda x: f"{x['loss']}-{x['formula']}")
def test_fit_matches_rlm(case, cov_type):
    model = RobustRegression(
        case["loss"],
        threshold=case["threshold"],
        tol=1e-8,
        formula=case["formula"],
        cov_type=cov_type,
        weight_type="frequency",
    )
    clusters = "cluster" if cov_type == "cluster" else None
    model.fit(FRAME, sample_weight="w" if case["is_weighted"] else None, clusters=clusters)
    count = len(case["coef"])
    assert_allclose(np.append(model.intercept_, model.coef_)[-count:], case["coef"], 1e-6)
    assert_allclose(model.scale_, case["scale"], 1e-7)
    assert_allclose(
        np.append(model.intercept_stderr_, model.stderr_)[-count:], case[cov_type], 1e-6
    )
    assert_allclose(model.robust_weights(FRAME), case["weights"], atol=1e-6)


@pytest.mark.parametrize("loss", [Huber(1.345), Bisquare(4.685)])
def test_loss_derivatives_match_finite_differences(loss):
    u, step = np.array([-1e6, -4.6, -2.2, -0.7, 0, 1e-9, 1.3, 1.4, 4.7, 30]), 1e-4

    def differentiate(function):
        return (function(u + step) - function(u - step)) / (2 * step)

    assert_allclose(u * loss.compute_weights(u), differentiate(loss.compute_loss), atol=1e-5)
    expected = differentiate(lambda u: u * loss.compute_weights(u))
    assert_allclose(loss.compute_curvature(u), expected, atol=1e-6)


@each_loss
@pytest.mark.parametrize("n", [8, 15, 40])
def test_small_samples_converge(loss, n):
    rng = np.random.default_rng(n)
    for _ in range(25):
        X, y = create_data(rng, n, 2)
        if (model := RobustRegression(loss).fit(X, y)).scale_:
            assert_solves_equations(model, X, y)


@each_loss
def test_many_rows_use_a_subsample_and_reuse_the_hessian(loss, rng, monkeypatch):
    X, y = create_data(rng, 40_000)
    spies = {name: Mock(wraps=getattr(solver, name)) for name in ("take_subsample", "sum_scores")}
    for name, spy in spies.items():
        monkeypatch.setattr(solver, name, spy)
    assert_solves_equations(RobustRegression(loss, tol=1e-13).fit(X, y), X, y)
    assert all(spy.called for spy in spies.values())
    X[:, 2] = np.isin(np.arange(len(X)), [20, 21, 22, 23, 24])  # zero in the subsample
    assert_solves_equations(RobustRegression(loss).fit(X, y), X, y)
    assert spies["take_subsample"].call_count == 2


@each_loss
def test_rare_levels_converge(loss, rng):
    X = np.eye(60)[np.repeat(np.arange(60), 5)][:, 1:]
    y = X @ rng.normal(size=59) + rng.standard_t(2, 300)
    assert_solves_equations(RobustRegression(loss).fit(X, y), X, y)


def test_steps_by_conjugate_gradients_give_the_same_fit(rng, monkeypatch):
    X, y = create_data(rng)
    expected = get_estimates(RobustRegression().fit(X, y))
    monkeypatch.setattr(solver, "prefers_newton_gram", lambda *_, **__: False)
    monkeypatch.delattr(solver, "solve_from_moments")
    assert_allclose(get_estimates(RobustRegression().fit(sparse.csr_array(X), y)), expected, 1e-6)


@each_loss
@pytest.mark.parametrize("unit", [1e-100, 1e-8, 1e12, 1e100])
def test_units_and_origins_do_not_matter(loss, unit, rng):
    X, y = create_data(rng)
    expected = RobustRegression(loss).fit(X, y)
    model = RobustRegression(loss).fit(X * [1, 60, 1e-9] + [0, 1.7e9, 0], y * unit)
    assert_allclose(model.coef_ * [1, 60, 1e-9] / unit, expected.coef_, 1e-6)
    assert_allclose(model.tvalues_, expected.tvalues_, 1e-6)


@each_loss
@pytest.mark.parametrize("outlier", [1e8, 1e18, 1e100])
def test_size_of_an_outlier_does_not_matter(loss, outlier, rng):
    X, y = create_data(rng)
    fits = [RobustRegression(loss).fit(X, np.append(x, y[1:])) for x in (1e3, outlier)]
    assert_allclose(*map(get_estimates, fits), 1e-6)


@each_loss
@pytest.mark.parametrize(("intercept", "slope"), [(1, 2), (0, 0), (1e9, 0.5)])
def test_exact_fit_to_most_rows_has_zero_scale(loss, intercept, slope):
    x = np.arange(30.0)[:, None]
    errors = np.zeros(30)
    errors[[3, 11, 12, 20, 27]] = 50, -7, 4, 90, 13
    y = intercept + slope * x[:, 0] + errors
    model = RobustRegression(loss).fit(x, y)
    assert model.scale_ == 0
    assert_allclose(model.predict(x), y - errors, 1e-13, 1e-12)
    assert_allclose(model.robust_weights(x, y), errors == 0)
    assert "fitted exactly" in str(model.summary())


@each_loss
@pytest.mark.parametrize("is_weighted", [False, True])
def test_every_storage_gives_the_same_fit(loss, is_weighted, rng):
    X, y = create_data(rng)
    weights = rng.uniform(0.1, 3, len(y)) if is_weighted else np.ones(len(y))
    model = RobustRegression(loss, cov_type="HC1")
    expected = get_estimates(model.fit(X, y, weights if is_weighted else None))
    batches = [(X[rows], y[rows], weights[rows]) for rows in np.split(np.arange(200), [0, 1, 70])]
    assert_allclose(get_estimates(model.fit_batches(batches)), expected, 1e-6)
    assert_allclose(get_estimates(model.fit(sparse.csc_array(X), y, weights)), expected, 1e-6)
    chunked = [da.from_array(x, chunks=100) for x in (X, y, weights)]
    assert_allclose(get_estimates(model.fit(*chunked)), expected, 1e-6)
    with pytest.raises(TypeError, match="RobustRegression"):
        model.fit_batches(iter(batches))


def test_median_of_more_values_than_histogram_bins(rng):
    X, y = create_data(rng, 70_000, 1)
    assert_solves_equations(RobustRegression().fit_batches([(X, y)]), X, y)


def test_infinite_threshold_is_weighted_least_squares(rng):
    X, y = create_data(rng)
    weights = rng.uniform(0, 3, len(y)).round()
    model = RobustRegression(threshold=1e9).fit(X, y, weights)
    expected = LinearRegression(cov_type="HC1").fit(X, y, weights)
    assert_allclose(model.conf_int(intercept=True), expected.conf_int(intercept=True), 1e-9)
    intervals = [x.predict_interval(X, kind="confidence") for x in (model, expected)]
    assert_allclose(*intervals, 1e-9)


@pytest.mark.parametrize("variance_power", [0, -1], ids=["sampling weights", "precisions"])
def test_default_errors_hold_for_unequal_weights(variance_power, rng):
    """The true slopes of 100 independent columns are zero."""
    X, weights = rng.normal(size=(20_000, 100)), rng.lognormal(size=20_000)
    y = rng.normal(size=20_000) * weights ** (variance_power / 2)
    model = RobustRegression(tol=1e-3).fit(X, y, weights)
    assert np.std(model.coef_ / model.stderr_) == pytest.approx(1, abs=0.17)
    assert "HC1" in str(model.summary())


def test_equal_weights_keep_classical_errors(rng):
    X, y = create_data(rng)
    weights = 1e-7 * (np.arange(200) >= 10)
    expected = RobustRegression().fit(X[10:], y[10:]).stderr_
    assert_allclose(RobustRegression().fit(X, y, weights).stderr_, expected, 1e-6)
    assert_allclose(RobustRegression().fit_batches([(X, y, weights)]).stderr_, expected, 1e-6)


def test_errors_are_nan_if_two_rows_have_most_of_the_weight(rng):
    X, y = create_data(rng)
    model = RobustRegression().fit(X, y, np.where(np.arange(200) < 2, 1e3, 1))
    assert model.scale_ == 0
    assert np.isnan(model.stderr_).all()
    assert "half the weight" in str(model.summary())


def test_held_out_outliers_do_not_select_the_model(rng):
    X = rng.normal(size=(200, 1))
    y = X[:, 0] + rng.normal(size=200)
    y[:10] = 1e4  # squared errors would prefer the fit that these rows pull up
    search = fastreg.SearchCV(RobustRegression(), {"threshold": [1.345, 100]}, cv=4).fit(X, y)
    assert search.best_params_ == {"threshold": 1.345}
    train, test = np.arange(100), np.arange(100, 200)
    errors = y[test] - RobustRegression().fit(X[train], y[train]).predict(X[test])
    result = fastreg.cross_val_error(RobustRegression(), X, y, cv=[(train, test)])
    assert_allclose(result.mean, np.abs(errors).mean())


def test_prediction_interval_covers_rows_without_outliers(rng):
    X = rng.normal(size=(4000, 2))
    y = X[:, 0] + rng.normal(size=4000)
    lower, upper = RobustRegression().fit(X, y).predict_interval(X, level=0.9).T
    assert np.mean((lower < y) & (y < upper)) == pytest.approx(0.9, abs=0.015)


@each_loss
def test_dependent_columns_share_their_effect(loss, rng):
    X, y = create_data(rng, p=1)
    slope = RobustRegression(loss).fit(X, y).coef_[0]
    with pytest.warns(DependentColumnsWarning):
        model = RobustRegression(loss).fit(np.column_stack([X, X, np.full(len(y), 0.1)]), y)
    assert_allclose(model.coef_, [slope / 2, slope / 2, 0], 1e-6, 1e-12)
    assert np.isnan(model.stderr_).all()


def test_sandwich_is_nan_for_a_level_whose_rows_are_all_outliers(rng):
    X, y = create_data(rng)
    X[:, 2], y[:2] = np.arange(len(y)) < 2, [100, -100]
    stderr = RobustRegression(cov_type="HC0").fit(X, y).stderr_
    assert np.isnan(stderr).tolist() == [False, False, True]


def test_dropped_rows_have_nan_weights(rng):
    X, y = create_data(rng)
    X[5, 0] = np.nan
    weights = RobustRegression(missing="drop").fit(X, y).robust_weights(X, y)
    assert np.flatnonzero(np.isnan(weights)).tolist() == [5]


def test_unconverged_fit_warns_and_has_no_standard_errors(rng):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = RobustRegression(max_iter=1).fit(*create_data(rng))
    with pytest.raises(InferenceError, match="did not converge"):
        model.summary()


def test_summary_has_the_loss_and_no_likelihood():
    small, large = (RobustRegression(formula=x).fit(FRAME) for x in ("y ~ a", "y ~ a + g"))
    text = str(large.summary())
    assert "huber, threshold 1.345" in text
    assert "AIC" not in text
    assert "g[b]" in str(fastreg.compare_models({"small": small, "large": large}))
    with pytest.raises(InferenceError, match="no likelihood"):
        _ = large.aic_
    with pytest.raises(InferenceError, match="wald_test"):
        fastreg.anova(small, large)
