"""Binned means and quantile residuals."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from fastreg import GLM, LogisticRegression, plot_fit, plot_residuals
from fastreg._objective.losses import FAMILIES
from tests.plot_helpers import get_points

ROW_COUNT = 3000


def simulate(case, rng):
    """The family, X, y and weights of a correctly specified model."""
    X = np.c_[rng.random(ROW_COUNT), rng.normal(size=ROW_COUNT)]
    eta, sizes = X @ [1.5, 1] - 1, rng.integers(1, 9, ROW_COUNT)
    match case:
        case "counts":
            return "poisson", X, rng.poisson(np.exp(eta)), None
        case "rates":
            return "poisson", X, rng.poisson(sizes * np.exp(eta)) / sizes, sizes
        case "binary":
            return "binomial", X, rng.binomial(1, special.expit(eta)), None
        case "proportions":
            return "binomial", X, rng.binomial(sizes, special.expit(eta)) / sizes, sizes
    return "gamma", X, rng.gamma(2 * sizes, np.exp(eta) / (2 * sizes)), sizes


CASES = ["counts", "rates", "binary", "proportions", "gamma"]


@pytest.mark.parametrize("case", CASES)
def test_residuals_of_a_correct_model_are_standard_normal(rng, ax, case):
    family, X, y, weights = simulate(case, rng)
    model = GLM(family).fit(X, y, weights)
    _, residuals = get_points(plot_residuals(model, X, y, sample_weight=weights, ax=ax))
    assert ax.get_ylabel() == "Quantile residual"
    assert stats.kstest(residuals, "norm").pvalue > 0.01
    # The data's generator has the seed that is the plot's default.
    assert abs(np.corrcoef(residuals, X[:, 0])[0, 1]) < 0.05


@pytest.mark.parametrize("case", CASES)
def test_binned_means_of_a_correct_model_are_near_the_curve(rng, ax, case):
    family, X, y, weights = simulate(case, rng)
    plot_fit(GLM(family).fit(X, y, weights), X, y, feature=0, sample_weight=weights, ax=ax)
    bars = np.array(ax.collections[0].get_segments())
    curve = np.interp(bars[:, 0, 0], *ax.lines[0].get_data())
    assert np.mean((bars[:, 0, 1] < curve) & (curve < bars[:, 1, 1])) > 0.8
    assert np.median((bars[:, 1, 1] - bars[:, 0, 1]) / curve) < 0.5
    assert bars[:, :, 1].min() >= 0
    assert bars[:, :, 1].max() <= FAMILIES[family].max_target


def test_binned_means_show_a_missing_square(rng, ax):
    x = np.repeat(np.arange(-3.0, 4), 200)[:, None]
    y = rng.poisson(np.exp(1 - 0.3 * x[:, 0] ** 2))
    plot_fit(GLM("poisson").fit(x, y), x, y, ax=ax)
    assert_allclose(ax.lines[1].get_xydata(), np.c_[-3:4, y.reshape(7, -1).mean(axis=1)])


def test_rate_of_each_level_is_at_the_median_offset(rng, ax):
    frame = pd.DataFrame({"g": list("abc") * 100, "log_years": rng.normal(size=300)})
    frame["claims"] = rng.poisson(2 * np.exp(frame.log_years))
    model = GLM("poisson").fit(frame, "claims", offset="log_years")
    plot_fit(model, frame, "claims", offset="log_years", ax=ax)
    rates = frame.claims.groupby(frame.g).sum() / np.exp(frame.log_years).groupby(frame.g).sum()
    assert_allclose(ax.lines[1].get_ydata(), rates * np.exp(frame.log_years.median()))


def test_overdispersion_leaves_the_reference_line(rng, ax):
    x, y = rng.normal(size=(500, 1)), rng.negative_binomial(5, 0.2, 500)
    plot_residuals(GLM("poisson").fit(x, y), x, y, kind="qq", ax=ax)
    assert ax.lines[0].get_slope() == 1
    assert np.polyfit(*get_points(ax), 1)[0] > 2


def test_bars_allow_for_overdispersion(rng, ax):
    x, y = np.repeat([[0.0], [1.0]], 2000, axis=0), rng.negative_binomial(5, 0.2, 4000)
    plot_fit(GLM("poisson").fit(x, y), x, y, ax=ax)
    widths = np.ptp(np.array(ax.collections[0].get_segments())[:, :, 1], axis=1)
    assert_allclose(widths, 2 * 1.96 * y.std() / np.sqrt(2000), rtol=0.03)


def test_seed_determines_the_residuals(rng):
    _, X, y, _ = simulate("counts", rng)
    model = GLM("poisson").fit(X, y)
    first, same, other = (
        get_points(plot_residuals(model, X, y, ax=Figure().subplots(), **options))[1]
        for options in ({}, {"random_state": 0}, {"random_state": 1})
    )
    assert_array_equal(first, same)
    assert (first != other).all()


def test_extreme_counts_have_accurate_residuals(rng, ax):
    x, y = rng.normal(size=(2000, 1)), rng.poisson(100, 2000)
    model = GLM("poisson").fit(x, y)
    y[:3] = 5, 300, 10**6
    fitted, residuals = get_points(plot_residuals(model, x, y, ax=ax))
    low, high = stats.poisson(fitted[0]), stats.poisson(fitted[1])
    assert low.cdf(4) < stats.norm.cdf(residuals[0]) < low.cdf(5)
    assert high.sf(300) < stats.norm.sf(residuals[1]) < high.sf(299)
    assert 37 < residuals[2] < 38


def test_probabilities_match_scipy(rng):
    mean, sizes = rng.uniform(0.01, 0.99, 200), rng.integers(1, 30, 200).astype(float)
    counts = rng.integers(0, sizes + 1)
    distributions = {"poisson": stats.poisson(mean * sizes), "binomial": stats.binom(sizes, mean)}
    for name, distribution in distributions.items():
        expected = distribution.cdf(counts - 1), distribution.pmf(counts), distribution.sf(counts)
        actual = FAMILIES[name].compute_probabilities(counts / sizes, mean, sizes, 1.0)
        assert_allclose(actual, expected, rtol=1e-10)


def test_fractional_counts_get_pearson_residuals(rng, ax):
    x, y = rng.normal(size=(50, 1)), rng.gamma(2, size=50)
    model = GLM("poisson").fit(x, y)
    mean, residuals = get_points(plot_residuals(model, x, y, ax=ax))
    assert_allclose(residuals, (y - mean) / np.sqrt(mean))
    assert ax.get_ylabel() == "Pearson residual"


def test_missing_label_is_not_drawn_and_unknown_label_raises(rng, ax):
    x, labels = rng.normal(size=(50, 1)), rng.choice(["no", "yes"], 50).astype(object)
    labels[0] = None
    model = LogisticRegression(missing="drop").fit(x, labels)
    fitted, _ = get_points(plot_residuals(model, x, labels, ax=ax))
    assert_allclose(fitted, model.predict_proba(x)[1:, 1])
    with pytest.raises(ValueError, match="y has the label 0"):
        plot_fit(model, x, np.arange(50) % 2)
