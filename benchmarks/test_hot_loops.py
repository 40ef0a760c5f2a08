"""Public calls that each spend at least 80% of their time in one loop, for the gate.

A loop that becomes 30% slower takes a case over the 20% threshold only if it is more than two
thirds of that case. These cases use one thread, which keeps serial work a small fraction.
"""

import numpy as np
from scipy import sparse

from benchmarks.data import make_linear_data
from benchmarks.test_lasso import compute_max_alpha
from benchmarks.test_loess import make_curve_data, make_surface_data
from fastreg import Lasso, LinearRegression, Loess, SGDRegressor


def test_moments_tile(compare_timings):
    X, y = make_linear_data(16_000, 500)
    model = LinearRegression(n_jobs=1)
    compare_timings("moments tile, 16,000 × 500", fastreg=lambda: model.fit(X, y), numpy=None)


def test_coordinate_descent(compare_timings):
    """max_iter ends the fit before its Newton steps, so no stopping rule affects the time."""
    X = sparse.random_array((4000, 4000), density=0.01, format="csc", rng=0)
    y = np.random.default_rng(0).standard_normal(4000)
    model = Lasso(compute_max_alpha(X, y) / 1000, max_iter=250, n_jobs=1)
    title = "250 coordinate descent sweeps, sparse 4,000 × 4,000"
    compare_timings(title, fastreg=lambda: model.fit(X, y), numpy=None)


def test_sgd_epoch(compare_timings):
    X, y = make_linear_data(1000, 2000)
    model = SGDRegressor(penalty=None, max_iter=50, tol=None, random_state=0, n_jobs=1)
    compare_timings("50 SGD epochs, 1,000 × 2,000", fastreg=lambda: model.fit(X, y), numpy=None)


def test_loess_surface_fits(compare_timings):
    """A fixed bandwidth needs no neighbor search."""
    X, y = make_surface_data(1500, 3)
    model = Loess(kernel="gaussian", bandwidth=1.0, surface="direct", n_jobs=1)
    title = "local fits, 3 predictors, 1,500 points"
    compare_timings(title, fastreg=lambda: model.fit(X, y).fitted_values_, numpy=None)


def test_loess_line_fits(compare_timings):
    x, y = make_curve_data(100_000)
    model, queries = Loess(0.3, n_jobs=1).fit(x[:, None], y), np.linspace(1, 9, 2000)[:, None]
    title = "local fits, 1 predictor, 2,000 queries"
    compare_timings(title, fastreg=lambda: model.predict(queries), numpy=None)
