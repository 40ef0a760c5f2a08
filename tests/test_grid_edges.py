import numpy as np
import pytest
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.pipeline import make_pipeline

from fastreg import ElasticNet, Lasso, Loess, PolynomialRegression, Ridge, SearchCV
from tests.crossval_helpers import make_data


@pytest.mark.parametrize(
    "alphas", [[1000, 100, 10_000], np.geomspace(100, 110, 300)], ids=["coarse", "dense"]
)
def test_best_value_at_lower_edge_warns(rng, alphas):
    X, y, _ = make_data(rng)
    with pytest.warns(UserWarning, match="alpha=100, the smallest .* smaller values of alpha"):
        SearchCV(Ridge(), {"alpha": alphas}).fit(X, y)


def test_best_value_at_upper_edge_warns(rng):
    x = rng.uniform(-1, 1, (100, 1))
    with pytest.warns(UserWarning, match="degree=3, the largest .* larger values of degree"):
        SearchCV(PolynomialRegression(), {"degree": [1, 2, 3]}).fit(x, np.sin(4 * x[:, 0]))


@pytest.mark.parametrize(
    ("model", "name", "values", "expected"),
    [
        (Ridge(), "alpha", [100, 1000], 100),
        (Ridge(), "alpha", [0, 100, 1000], 0),
        (Ridge(), "alpha", [1e-6, 1e-5, 1e-4], 1e-4),
        (Lasso(), "alpha", [1e3, 1e4, 1e5], 1e5),
        (ElasticNet(0.1), "l1_ratio", [0.1, 0.5, 1.0], 1),
        (PolynomialRegression(), "degree", [1, 2, 3], 1),
        (Loess(), "degree", [0, 1, 2], None),
        (make_pipeline(SelectKBest(f_regression), Ridge()), "selectkbest__k", [1, 2, 3], 3),
    ],
)
def test_natural_bound_or_flat_error_does_not_warn(rng, model, name, values, expected):
    X = rng.normal(size=(200, 3))
    y = X @ [3, 2, 1] + 0.1 * rng.normal(size=200)
    if isinstance(model, Loess):
        X, y, expected = X[:, :1], X[:, 0] ** 2, 2
    assert SearchCV(model, {name: values}).fit(X, y).best_params_ == {name: expected}


@pytest.mark.parametrize("length", [10**4, 10**12])
def test_grid_above_size_limit_raises(rng, length):
    X, y, _ = make_data(rng)
    with pytest.raises(ValueError, match="but the limit is 100,000"):
        SearchCV(ElasticNet(), {"alpha": range(length), "max_iter": range(length)}).fit(X, y)
