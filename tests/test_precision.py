"""float32 columns of exact integers have full rank. Rounded ones keep their dependence."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastreg import (
    GLM,
    DependentColumnsWarning,
    LinearRegression,
    Ridge,
    SubsetSelector,
    cross_val_error,
)
from fastreg._design import precision

STORAGES = {
    "array": np.asarray,
    "fortran": np.asfortranarray,
    "csr": sparse.csr_array,
    "csc": sparse.csc_array,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
}


def make_years(row_count):
    year = np.sort(2019.0 + np.arange(row_count) % 4)
    return np.c_[year, year**2].astype(np.float32), (year - 2020.49) ** 2


@pytest.mark.parametrize("row_count", [4, 2_000])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("model", [LinearRegression(), Ridge(0.0), GLM("gaussian")], ids=repr)
def test_years_and_squares_fit_exactly(model, storage, row_count):
    X, y = make_years(row_count)
    assert_allclose(model.fit(STORAGES[storage](X), y).coef_, [-4040.98, 1], rtol=1e-7)


@pytest.mark.parametrize("batch_size", [1, 7, 150])
def test_streamed_years_fit_exactly(batch_size):
    X, y = make_years(300)
    batches = [(X[i : i + batch_size], y[i : i + batch_size]) for i in range(0, 300, batch_size)]
    assert_allclose(LinearRegression().fit_batches(batches).coef_, [-4040.98, 1], rtol=1e-7)


@pytest.mark.parametrize("storage", ["array", "csr", "pandas"])
def test_other_estimators_resolve_years(rng, storage):
    X, y = make_years(200)
    stored, noisy = STORAGES[storage](X), y + 0.01 * rng.normal(size=200)
    assert_allclose(GLM("poisson").fit(stored, np.exp(y)).predict(stored), np.exp(y), rtol=1e-6)
    assert SubsetSelector().fit(stored, noisy).get_support().all()
    assert cross_val_error(LinearRegression(), stored, noisy).mean < 2e-4


def test_years_beside_categories_and_missing_values(rng):
    X, y = make_years(200)
    frame = pd.DataFrame({"year": X[:, 0].astype(float), "square": X[:, 1]})
    frame["site"] = rng.choice(["a", "b"], 200)
    frame.loc[0, "square"] = np.nan
    model = LinearRegression(missing="drop").fit(frame, y)
    assert_allclose(model.coef_, [-4040.98, 1, 0], rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("storage", ["array", "csr", "csc"])
@pytest.mark.parametrize("kind", ["integers but one", "rounded to integers"])
def test_rounded_columns_stay_dependent(rng, storage, kind):
    if kind == "integers but one":
        celsius = 5.0 * rng.integers(100, 200, 500)
        celsius[101] += 0.1
    else:
        celsius = rng.uniform(1e7, 2e7, 500)
    X = np.c_[celsius, 1.8 * celsius + 32].astype(np.float32)
    with pytest.warns(DependentColumnsWarning):
        model = LinearRegression().fit(STORAGES[storage](X), celsius + rng.normal(size=500))
    assert_allclose(model.coef_, [0.5, 0.5 / 1.8], rtol=1e-3)


def test_independent_integer_columns_are_not_scanned(rng, monkeypatch):
    X = rng.integers(1_000, 100_000, (1_000, 3)).astype(np.float32)
    monkeypatch.setattr(precision, "_BLOCK_VALUES", None)  # a scan would raise TypeError
    assert_allclose(LinearRegression().fit(X, X @ [1, 2, 3]).coef_, [1, 2, 3])
