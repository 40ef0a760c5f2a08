"""The grids of penalties: how far a default one extends, and the checks on a given one."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastreg import ElasticNet, ElasticNetCV, Lasso, LassoCV, LassoSelector, LinearRegression


def make_mixed_units(rng, row_count=2000, unit=1.0):
    X = np.c_[unit * rng.normal(5e4, 2e4, row_count), rng.normal(size=(row_count, 3))]
    return X, X @ [1e-4 / unit, 1, 2, 3] + rng.normal(size=row_count)


@pytest.mark.parametrize("unit", [1.0, 1e6])
@pytest.mark.parametrize(
    "model", [LassoCV(), LassoCV(alphas=10, positive=True), ElasticNetCV(l1_ratio=[0.2, 1.0])]
)
def test_default_grid_reaches_columns_in_small_units(rng, model, unit):
    X, y = make_mixed_units(rng, unit=unit)
    assert model.fit(X, y).score(X, y) > LinearRegression().fit(X, y).score(X, y) - 1e-4 > 0.945
    assert model.mse_path_.shape == (*model.alphas_.shape, 5)


def test_extended_grid_matches_explicit_list(rng):
    X, y = make_mixed_units(rng, 200)
    model = ElasticNetCV(l1_ratio=[0.2, 1.0], alphas=10).fit(X, y)
    assert_allclose(np.diff(np.log10(model.alphas_)), -1 / 3)
    for l1_ratio, alphas, errors in zip([0.2, 1.0], model.alphas_, model.mse_path_, strict=True):
        explicit = ElasticNetCV(l1_ratio=l1_ratio, alphas=[*alphas, 0]).fit(X, y)
        assert_allclose(errors, explicit.mse_path_[:-1], rtol=1e-8)


@pytest.mark.parametrize(("row_count", "noise_count"), [(500, 0), (60, 300)], ids=["tall", "wide"])
def test_default_grid_is_independent_of_storage(rng, row_count, noise_count):
    X, y = make_mixed_units(rng, row_count)
    X = np.c_[X, rng.normal(size=(row_count, noise_count))]
    expected = LassoCV(alphas=20).fit(X, y)
    assert expected.cv_.mean.min() < 2.5
    for model in (
        LassoCV(alphas=20).fit(sparse.csr_array(X), y),
        LassoCV(alphas=20).fit_batches([(X[:25], y[:25]), (X[25:], y[25:])]),
        LassoCV(alphas=20).fit(da.from_array(X, (40, -1)), da.from_array(y, 40)),
    ):
        assert_allclose(model.alphas_, expected.alphas_)
        assert_allclose(model.coef_, expected.coef_, atol=1e-7)


def test_default_grid_reaches_joint_effect_of_correlated_columns(rng):
    year = rng.uniform(1990, 2020, 500)
    X, y = np.c_[year, year**2], 0.02 * (year - 2005) ** 2 + year + rng.normal(size=500)
    assert LassoCV().fit(X, y).cv_.mean.min() < 1.2


def test_selector_keeps_columns_beside_dominant_effect(rng):
    X = rng.normal(size=(500, 6))
    y = X[:, :3] @ [1e5, 1, 2] + rng.normal(size=500)
    assert_array_equal(LassoSelector().fit(X, y).support_, [1, 1, 1, 0, 0, 0])


@pytest.mark.parametrize("shape", [(2000, 4), (100, 20), (50, 300)], ids=str)
def test_ordinary_data_keeps_default_grids(rng, shape):
    X = rng.normal(size=shape)
    y = X[:, :3] @ [1, 2, 3] + rng.normal(size=len(X))
    assert LassoCV().fit(X, y).alphas_.shape == (100,)
    alphas = Lasso().compute_path(X, y).alphas
    assert alphas[-1] / alphas[0] == pytest.approx(1e-2 if shape[1] > shape[0] else 1e-3)


@pytest.mark.parametrize("unit", [1.0, 1e6])
def test_default_path_reaches_columns_in_small_units(rng, unit):
    X, y = make_mixed_units(rng, unit=unit)
    path = Lasso().compute_path(X, y)
    assert path.alphas.shape == (100,)
    assert_allclose(path.coefs[-1], [1e-4 / unit, 1, 2, 3], rtol=0.1)
    assert Lasso().compute_path(X, y, eps=1e-3).df[-1] == 1


@pytest.mark.parametrize("grid", [{"alphas": [4.0, 2.0, 1.0]}, {"eps": 1e-5, "alphas": 20}])
def test_least_error_at_edge_of_given_grid_warns(rng, grid):
    X, y = make_mixed_units(rng, unit=5)
    with pytest.warns(UserWarning, match="smallest value at the edge of the grid"):
        LassoCV(**grid).fit(X, y)


def test_explicit_list_gives_one_dimensional_alphas(rng):
    model = ElasticNetCV(l1_ratio=[0.5, 1.0], alphas=[0.1, 1.0]).fit(*make_mixed_units(rng, 50))
    assert_array_equal(model.alphas_, [1.0, 0.1])
    assert model.mse_path_.shape == (2, 2, 5)
    assert type(model.intercept_) is np.float64


@pytest.mark.parametrize(
    "fit",
    [
        LassoCV(alphas=10**9).fit,
        LassoSelector(alphas=range(10**9)).fit,
        ElasticNetCV(alphas=60_000, l1_ratio=[0.5, 1.0]).fit,
        lambda X, y: Lasso().compute_path(X, y, 10**9),
    ],
)
def test_oversized_grid_raises(rng, fit):
    with pytest.raises(ValueError, match="the limit is 100,000"):
        fit(*make_mixed_units(rng, 20))


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5])
def test_default_path_releases_columns_that_l2_term_suppresses(rng, l1_ratio):
    X = rng.normal(size=(500, 2)) * [1, 1e-5]
    y = X @ [1, 1e5] + 0.1 * rng.normal(size=500)
    path = ElasticNet(l1_ratio=l1_ratio).compute_path(X, y)
    assert_allclose(path.coefs[-1], [1, 1e5], rtol=0.05)
