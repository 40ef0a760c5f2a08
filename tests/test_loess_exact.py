"""Every fast method against a separate solve for each query."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loess_reference import (
    SPACINGS,
    compute_hat_matrix,
    compute_operator,
    compute_precise_fit,
    compute_trimmed_scale,
    make_curve,
)
from numpy.testing import assert_allclose
from scipy import stats

from fastreg import Loess, cross_val_error, lowess
from fastreg._inference import loess as loess_inference

KERNELS = ["tricube", "epanechnikov", "gaussian"]


def select_query_rows(x, rng, count=8):
    order = np.argsort(x)
    return np.concatenate([order[:2], order[-2:], rng.integers(len(x), size=count)])


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    spacing=st.sampled_from(list(SPACINGS)),
    n=st.sampled_from([60, 333, 2500]),
    span=st.sampled_from([0.1, 0.3, 0.75, 1.0, 1.7]),
    degree=st.integers(0, 2),
    kernel=st.sampled_from(KERNELS),
    is_weighted=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_one_predictor(spacing, n, span, degree, kernel, is_weighted, seed):
    rng = np.random.default_rng(seed)
    x = SPACINGS[spacing](rng, n)
    X, y = x[:, None], 100 + make_curve(x, rng)
    weights = rng.lognormal(0, 1.5, n) if is_weighted else None
    method = {"span": span, "degree": degree, "kernel": kernel}
    model = Loess(**method).fit(X, y, weights)
    rows = select_query_rows(x, rng)
    expected = (
        compute_hat_matrix(X, X[rows], 1.0 if weights is None else weights, **method) @ (y - 100)
        + 100
    )
    assert_allclose(model.fitted_values_[rows], expected, rtol=0, atol=1e-9 * y.std())
    assert_allclose(model.predict(X[rows]), expected, rtol=0, atol=1e-9 * y.std())


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("kernel", ["tricube", "gaussian"])
def test_many_points_with_slopes_and_errors(rng, spacing, kernel):
    x = SPACINGS[spacing](rng, 30_000)
    X, y, weights = x[:, None], make_curve(x, rng), rng.uniform(0.5, 2, len(x))
    method = {"span": 0.3, "degree": 2, "kernel": kernel}
    model = Loess(**method).fit(X, y, weights)
    rows = select_query_rows(x, rng, 4)
    operators = np.array([compute_operator(X, X[row], weights, **method) for row in rows])
    assert_allclose(model.fitted_values_[rows], operators[:, 0] @ y, rtol=0, atol=1e-9 * y.std())
    assert_allclose(model.local_coef(X)[rows], operators @ y, rtol=1e-6, atol=1e-9)
    widths = np.diff(model.predict_interval(X, kind="confidence"))[rows, 0]
    se = model.residual_scale_ * np.sqrt(operators[:, 0] ** 2 @ (1 / weights))
    assert_allclose(widths, 2 * stats.t.ppf(0.975, model.df_resid_) * se, rtol=1e-6)


@pytest.mark.parametrize("spacing", ["uniform", "very skewed", "clusters", "gap", "timestamps"])
@pytest.mark.parametrize("degree", [1, 2])
def test_queries_in_gaps_and_outside(rng, spacing, degree):
    x = SPACINGS[spacing](rng, 1200)
    X, y = x[:, None], make_curve(x, rng)
    queries = x.min() + np.ptp(x) * np.linspace(-0.3, 1.3, 400)[:, None]
    predicted = Loess(0.15, degree).fit(X, y).predict(queries)
    precise = [
        compute_precise_fit(X, y, query, span=0.15, degree=degree) for query in queries[::57]
    ]
    assert_allclose(predicted[::57], precise, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("bandwidth", [0.05, 1.0, 300.0])
@pytest.mark.parametrize("p", [1, 2])
def test_fixed_bandwidth(rng, kernel, bandwidth, p):
    X = rng.uniform(size=(3000, p)) * [7, 200][:p]
    y = make_curve(X[:, 0], rng)
    scale = compute_trimmed_scale(X) if p > 1 else 1.0
    method = {"bandwidth": bandwidth * p**3, "degree": 2, "kernel": kernel}
    rows = select_query_rows(X[:, 0], rng)
    expected = compute_hat_matrix(X / scale, X[rows] / scale, **method) @ y
    assert_allclose(Loess(**method).fit(X, y).fitted_values_[rows], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("p", "degree"), [(2, 0), (2, 1), (2, 2), (3, 2), (6, 1), (5, 2)])
def test_several_predictors(rng, kernel, p, degree):
    X = rng.lognormal(size=(700, p)) * 10.0 ** np.arange(p)
    y, weights = make_curve(X[:, 0], rng), rng.uniform(0.1, 3, len(X))
    method = {"span": 0.3, "degree": degree, "kernel": kernel}
    model, scale = Loess(**method).fit(X, y, weights), compute_trimmed_scale(X)
    queries = np.vstack([X[:6], 1.5 * X[6:12]])
    expected = np.array(
        [compute_operator(X / scale, q / scale, weights, **method) @ y for q in queries]
    )
    coef = model.local_coef(queries)
    assert_allclose(model.fitted_values_[:6], expected[:6, 0], rtol=0, atol=1e-9)
    assert_allclose(coef[:, 0], expected[:, 0], rtol=0, atol=1e-9)
    assert_allclose(coef[:, 1:] * scale, expected[:, 1:] if degree else 0, rtol=0, atol=1e-8)


def test_large_neighborhoods_in_two_predictors(rng):
    X = rng.normal(size=(20_000, 2))
    y, queries = make_curve(X[:, 0], rng), 2 * rng.normal(size=(40, 2))
    # The fitted values are interpolated, but a few local coefficients are not.
    slopes = Loess(0.5, 1, normalize=False).fit(X, y).local_coef(queries)[:, 1:]
    expected = [compute_operator(X, query, span=0.5, degree=1)[1:] @ y for query in queries]
    assert_allclose(slopes, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("spacing", ["uniform", "lognormal", "tight clusters", "ties"])
def test_robustness_iterations(rng, spacing):
    x = SPACINGS[spacing](rng, 300)
    y = make_curve(x, rng) + 5 * (rng.uniform(size=len(x)) < 0.05)
    weights = 1.0
    for _ in range(3):
        expected = compute_hat_matrix(x[:, None], x[:, None], weights, span=0.3, degree=1) @ y
        sizes = np.abs(y - expected)
        weights = np.maximum(1 - (sizes / (6 * np.median(sizes))) ** 2, 0) ** 2
    assert_allclose(lowess(x, y, 0.3, 2), expected, rtol=0, atol=1e-9)


def test_outlier_affects_only_its_neighborhoods(rng):
    x = np.sort(rng.uniform(size=5000))
    y = make_curve(x, rng)
    spoilt = np.where(np.arange(len(x)) == 2000, 1e30, y)
    far = np.abs(np.arange(len(x)) - 2000) > 300
    assert_allclose(lowess(x, spoilt, 0.1, 0)[far], lowess(x, y, 0.1, 0)[far], rtol=0, atol=1e-9)


@pytest.mark.parametrize(("p", "kernel"), [(1, "tricube"), (1, "gaussian"), (2, "tricube")])
def test_leave_one_out_refits_each_neighborhood(rng, p, kernel):
    X = rng.lognormal(0, 1.5, (150, p))
    y, weights = make_curve(X[:, 0], rng), rng.uniform(0.5, 2, len(X))
    method = {"span": 0.3, "degree": 2, "kernel": kernel}
    held_out = [
        y[row] - compute_operator(X, X[row], weights * (np.arange(len(X)) != row), **method)[0] @ y
        for row in range(len(X))
    ]
    model = Loess(**method, normalize=False)
    result = cross_val_error(model, X, y, cv="loo", sample_weight=weights)
    assert_allclose(result.fold_errors[0], np.square(held_out), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(("p", "span", "degree"), [(1, 0.01, 2), (1, 0.3, 1), (2, 0.02, 1)])
def test_estimated_df_gives_nearly_exact_interval(rng, monkeypatch, p, span, degree):
    X = rng.normal(size=(1200, p))
    y = make_curve(X[:, 0], rng)
    widths = []
    for limit in len(X), 0:
        monkeypatch.setattr(loess_inference, "_MAX_DENSE_ROWS", limit)
        widths.append(np.diff(Loess(span, degree).fit(X, y).predict_interval(X[:5])))
    assert_allclose(*widths, rtol=5e-5)
