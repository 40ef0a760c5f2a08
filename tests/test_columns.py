from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastreg._io.reader import Reader
from fastreg._moments.columns import compute_column_moments

STORAGES = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "float32 F": lambda X: np.asfortranarray(X, np.float32),
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "csr": sparse.csr_array,
    "csc": sparse.csc_array,
}


def read_dataset(X, y, weights=None):
    return Reader("test").read_dataset(X, y, weights)


def assert_column_moments(data, X, y, weights):
    w = (np.ones(len(X)) if weights is None else weights).astype(np.longdouble)
    w /= w.sum()
    x, t = X - X[0], y - y[0]
    x, t = x - w @ x, t - w @ t
    moments = compute_column_moments(data)
    assert_allclose(moments.mean, (w @ X).astype(float), rtol=1e-13, atol=1e-13)
    assert_allclose(moments.variance, (w @ x**2).astype(float), rtol=1e-11)
    assert_allclose(moments.y_mean, (w @ y).astype(float), rtol=1e-13)
    assert_allclose(moments.y_variance, (w @ t**2).astype(float), rtol=1e-11)
    assert_allclose(moments.covariance, ((x.T * w) @ t).astype(float), atol=1e-11)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("n", "p"), [(1, 3), (13, 1), (2101, 29), (9001, 101), (131, 6203)])
def test_every_storage_and_shape(rng, storage, n, p):
    X = rng.integers(-40, 40, (n, p)) * (rng.random((n, p)) < 0.4) / 8
    X[:, 0] += 2.0**20
    y = 1e9 + rng.standard_normal((n, 1))
    weights = rng.uniform(0.1, 2, n) * (np.arange(n) % 7 != 1)
    assert_column_moments(read_dataset(STORAGES[storage](X), y), X, y, None)
    data = read_dataset(STORAGES[storage](X), y, weights)
    assert_column_moments(data, X, y, weights)

    X, values, origin = X[weights > 0], rng.standard_normal((6, data.n_rows)), rng.random(p)
    assert_allclose(data.X.transposed_dot(values.T, origin).T, values @ (X - origin), 1e-9, 1e-9)
    columns = rng.permutation(p)[:11]
    selected = data.X.select_columns(columns).rows.read(0, len(X), origin[columns])
    assert_allclose(selected, (X - origin)[:, columns], atol=1e-15)


@pytest.mark.parametrize("n_targets", [0, 5])
def test_frames_with_categories_and_any_number_of_targets(rng, n_targets):
    frame = pd.DataFrame({"a": 1.7e9 + rng.random(50), "b": rng.choice(list("xyz"), 50)})
    X = np.column_stack([frame.a, pd.get_dummies(frame.b)])
    y = rng.standard_normal((50, n_targets))
    assert_column_moments(read_dataset(frame, y if n_targets else None), X, y, None)


@pytest.mark.parametrize("storage", ["C", "F", "csr", "csc"])
def test_constant_over_weighted_rows_has_zero_variance(rng, storage):
    X, weights = np.full((40, 9), 0.1), rng.random(40)
    X[0], weights[0] = 7, 0
    data = replace(read_dataset(STORAGES[storage](X), X[:, 0]), weights=weights)
    moments = compute_column_moments(data)
    assert not moments.variance.any()
    assert not moments.y_variance.any()


def test_outlier_in_first_row_keeps_variance_accurate(rng):
    X, y = rng.standard_normal((100_000, 2)), rng.standard_normal((100_000, 1))
    X[0, 0] = 1e9
    assert_allclose(compute_column_moments(read_dataset(X, y)).variance, X.var(axis=0), rtol=1e-10)


@pytest.mark.parametrize("storage", ["C", "F", "csr", "csc"])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_non_finite_values_raise(rng, storage, value, name):
    X, y = rng.random((30, 9)), rng.random(30)
    with pytest.raises(ValueError, match=f"y contains {name}.* row 3"):
        compute_column_moments(
            read_dataset(STORAGES[storage](X), np.where(np.arange(30) == 3, value, y))
        )
    X[29, 8] = value
    with pytest.raises(ValueError, match=f"X contains {name}.* row 29, column 8"):
        compute_column_moments(read_dataset(STORAGES[storage](X), y))
