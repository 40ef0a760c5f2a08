"""Reference cross-validation by refits, and exact ridge solutions."""

import mpmath
import numpy as np
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import KFold


def make_data(rng, n=40, p=4, scaled=False):
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    y = X[:, :3] @ [2.0, -1.0, 0.5][:p] + 3 + rng.normal(size=n)
    if scaled:
        X = (X + 5) * 10.0 ** rng.permutation(np.linspace(-5, 6, p))
    return X, y, rng.uniform(0.2, 3, n)


def get_splits(cv, n):
    cv = KFold(n) if isinstance(cv, str) else cv
    return list(cv.split(np.empty((n, 1))))


def take_rows(values, rows):
    return values.iloc[rows] if hasattr(values, "iloc") else values[rows]


def compute_refit_errors(models, X, y, splits, weights=None):
    """Each model's mean error, its standard error, and the errors by fold."""
    weights = np.ones(len(y)) if weights is None else weights
    errors = np.empty((len(models), len(splits)))
    for i, model in enumerate(models):
        for k, (train, test) in enumerate(splits):
            fitted = clone(model).fit(take_rows(X, train), y[train], weights[train])
            squares = (y[test] - fitted.predict(take_rows(X, test))).reshape(len(test), -1) ** 2
            errors[i, k] = np.average(squares.mean(axis=1), weights=weights[test])
    sizes = np.array([weights[test].sum() for _, test in splits])
    mean = np.average(errors, axis=1, weights=sizes)
    variance = np.average((errors - mean[:, None]) ** 2, axis=1, weights=sizes)
    se = np.sqrt(variance / (len(splits) - 1)) if len(splits) > 1 else mean * np.nan
    return mean, se, errors


def assert_equals_refits(result, models, X, y, splits, weights=None, rtol=1e-8):
    mean, se, errors = compute_refit_errors(models, X, y, splits, weights)
    assert_allclose(result.mean, mean, rtol=rtol)
    assert_allclose(result.se, se, rtol=10 * rtol)
    assert_allclose(result.fold_errors, errors, rtol=10 * rtol, atol=rtol * mean.min())


def assert_same_result(actual, expected, rtol=1e-9):
    assert_allclose(actual.mean, expected.mean, rtol=rtol)
    assert_allclose(actual.se, expected.se, rtol=10 * rtol)
    assert (actual.best_index, actual.one_se_index) == (expected.best_index, expected.one_se_index)


def solve_exact_ridge(X, y, weights, penalty):
    """Coefficients, intercept and degrees of freedom, in 60 digits."""
    with mpmath.workdps(60):
        design = mpmath.matrix(np.c_[np.ones(len(X)), X].tolist())
        weighted = design.T * mpmath.diag(weights.tolist())
        gram = weighted * design
        inverse = (gram + mpmath.diag([0, *penalty.tolist()])) ** -1
        solution = np.array(list(inverse * (weighted * mpmath.matrix(y.tolist()))), dtype=float)
        trace = mpmath.fdot(inverse, gram)
    return solution[1:], solution[0], float(trace - 1)
