"""The families' distribution functions, and the prediction intervals that use them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fastreg import GLM
from fastreg._objective.losses import create_family

DISPERSION = 0.4


def create_distribution(name, mean):
    return {
        "gaussian": lambda: stats.norm(mean, DISPERSION**0.5),
        "gamma": lambda: stats.gamma(1 / DISPERSION, scale=mean * DISPERSION),
        "inverse_gaussian": lambda: stats.invgauss(mean * DISPERSION, scale=1 / DISPERSION),
        "negative_binomial": lambda: stats.nbinom(2, 2 / (2 + mean)),
        "poisson": lambda: stats.poisson(mean),
    }[name]()


def draw_targets(rng, name, mean):
    if name == "tweedie":
        return rng.gamma(rng.poisson(2 * mean**0.5 / DISPERSION), DISPERSION * mean**0.5 / 2)
    return create_distribution(name, mean).rvs(random_state=rng)


@pytest.mark.parametrize("name", ["gaussian", "gamma", "inverse_gaussian", "negative_binomial"])
def test_probabilities_and_quantiles_equal_scipy(name):
    family, mean = create_family(name, "log", theta=2), np.array([0.2, 30, 4, 4, 2])
    y, expected = np.array([1.0, 1, 4, 9, 20]), create_distribution(name, mean)
    below, equal, above = family.compute_probabilities(y, mean, None, DISPERSION)
    assert_allclose([below + equal, above], [expected.cdf(y), expected.sf(y)], 1e-9)
    levels = np.array([1e-6, 0.025, 0.5, 0.975, 1 - 1e-6])
    actual = family.compute_quantiles(levels, mean, np.ones(5), DISPERSION)
    assert_allclose(actual, expected.ppf(levels), 1e-8)


@pytest.mark.parametrize("power", [1.05, 1.5, 1.95])
@pytest.mark.parametrize("dispersion", [0.002, 0.1, 1, 30])
def test_tweedie_probabilities_equal_the_whole_series(power, dispersion):
    family, mean = create_family("tweedie", power=power), np.full(5, 3.0)
    levels = np.array([1e-9, 0.02, 0.6, 0.98, 1 - 1e-9])
    y = family.compute_quantiles(levels, mean, np.ones(5), dispersion)
    rate, counts = 3 ** (2 - power) / (2 - power) / dispersion, np.arange(1, 13_000)[:, None]
    shape = (2 - power) / (power - 1)
    sums, masses = (
        stats.gamma(shape * counts, scale=3 / rate / shape),
        stats.poisson.pmf(counts, rate),
    )
    below, equal, above = family.compute_probabilities(y, mean, None, dispersion)
    assert_allclose(below + equal, np.exp(-rate) + (masses * sums.cdf(y)).sum(axis=0), 1e-7)
    assert_allclose(above, (masses * sums.sf(y)).sum(axis=0), 1e-7)
    assert_allclose(below + equal, np.maximum(levels, np.exp(-rate)), 1e-7)


@pytest.mark.parametrize(
    "name", ["gaussian", "gamma", "inverse_gaussian", "tweedie", "negative_binomial", "poisson"]
)
def test_prediction_intervals_cover_new_rows(rng, name):
    X = rng.uniform(-1, 1, (8000, 1))
    mean = np.exp(X[:, 0] / 2 + (4 if name in ("poisson", "negative_binomial") else 1))
    y = draw_targets(rng, name, mean)
    lower, upper = (
        GLM(name, link="log").fit(X[:5000], y[:5000]).predict_interval(X[5000:], level=0.8).T
    )
    assert_allclose([np.mean(y[5000:] < lower), np.mean(y[5000:] > upper)], 0.095, atol=0.025)


def test_prediction_interval_allows_for_an_uncertain_mean(rng):
    """The quantiles at the fitted mean alone would cover 83%."""
    X, hits = np.ones((3000, 1)), []
    model = GLM("poisson", fit_intercept=False)
    for y in rng.poisson(400, 150):
        ((lower, upper),) = model.fit(X[:1], [y]).predict_interval(X[:1])
        hits.append(stats.poisson.cdf(upper, 400) - stats.poisson.cdf(lower - 1, 400))
    assert np.mean(hits) == pytest.approx(0.95, abs=0.025)


def test_binomial_prediction_interval_is_for_the_given_trials():
    X = np.ones((2, 1))
    model = GLM("binomial", fit_intercept=False).fit(X, [0.2, 0.4], [1e8, 1e8])
    actual = model.predict_interval(X, sample_weight=[49, 0])
    assert_allclose(actual, [stats.binom.ppf([0.025, 0.975], 49, 0.3) / 49, [0, 1]])
    with pytest.raises(ValueError, match=r"whole numbers of trials as sample_weight, not 2.5"):
        model.predict_interval(X, sample_weight=2.5)


def test_inverse_link_intervals_are_ordered_and_nan_without_a_mean(rng):
    X = rng.uniform(1, 2, (300, 1))
    model = GLM("gamma", link="inverse").fit(X, rng.gamma(5, 0.2 / X[:, 0]))
    new = np.array([[1.5], [1e-3 - model.intercept_ / model.coef_[0]], [-9]])
    for kind in "confidence", "prediction":
        usual, near_pole, invalid = model.predict_interval(new, kind=kind)
        assert usual[0] < model.predict(new)[0] < usual[1]
        assert 0 < near_pole[0] < near_pole[1] == np.inf
        assert np.isnan(invalid).all()


@pytest.mark.parametrize("model", [GLM("quasipoisson"), GLM("tweedie", power=2.5)], ids=str)
def test_prediction_interval_without_a_distribution_raises(model):
    with pytest.raises(ValueError, match=r"no quantiles.* Pass kind='confidence'"):
        model.fit(np.c_[:4], [1, 3, 2, 5]).predict_interval([[1]])
