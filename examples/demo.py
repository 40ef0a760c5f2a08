"""Fit the diabetes data and print the summary, then time a million-row fit beside NumPy."""

import time
import timeit

import numpy as np
from sklearn.datasets import load_diabetes

import fastreg


def measure_min_time(function):
    time.sleep(0.3)  # BLAS's threads keep the cores busy for a while after their last call
    return min(timeit.repeat(function, number=1, repeat=5))


fastreg.show_config()

diabetes = load_diabetes(scaled=False)
print("\nDisease progression of 442 diabetes patients")
print(", ".join(f"x{i} = {name}" for i, name in enumerate(diabetes.feature_names)), end="\n\n")
print(fastreg.LinearRegression().fit(diabetes.data, diabetes.target).summary())

n, p = 1_000_000, 50
rng = np.random.default_rng(0)
X = rng.standard_normal((n, p))
y = X @ rng.standard_normal(p) + rng.standard_normal(n)


def fit():
    return fastreg.LinearRegression(fit_intercept=False).fit(X, y).coef_


def solve_normal_equations():
    return np.linalg.solve(X.T @ X, X.T @ y)


np.testing.assert_allclose(fit(), solve_normal_equations(), rtol=1e-9)
fastreg_seconds, numpy_seconds = measure_min_time(fit), measure_min_time(solve_normal_equations)
print(f"\nLeast squares on {n:,} rows and {p} columns, with the same coefficients")
print(f"  fastreg                        {1e3 * fastreg_seconds:6.1f} ms")
ratio = numpy_seconds / fastreg_seconds
print(f"  NumPy solve(X.T @ X, X.T @ y)  {1e3 * numpy_seconds:6.1f} ms, {ratio:.1f} times as long")
