"""Fits from batches, and one row at a time."""

import numpy as np
import pytest

from benchmarks.comparison import Peer
from benchmarks.test_least_squares import make_centered_data
from fastreg import LinearRegression


@pytest.mark.parametrize("source", [list, pytest.param(iter, marks=pytest.mark.full_only)])
@pytest.mark.parametrize("p", [pytest.param(10, marks=pytest.mark.full_only), 50])
def test_batches(compare_timings, p, source):
    n = compare_timings.select_size(2_000_000, quick=300_000)
    X, y = make_centered_data(n, p)
    batches = [
        (X[first : first + 50_000], y[first : first + 50_000]) for first in range(0, n, 50_000)
    ]
    compare_timings(
        f"least squares, {n:,} × {p}, {source.__name__} of 50,000-row batches",
        fastreg=lambda: LinearRegression().fit_batches(source(batches)).coef_,
        numpy=lambda: np.linalg.solve(
            sum(X.T @ X for X, _ in batches), sum(X.T @ y for X, y in batches)
        ),
        references={"our fit on the array": lambda: LinearRegression().fit(X, y)},
        targets={"our fit on the array": 1 / 1.3},
        work={"bytes": X.nbytes},
    )


def test_one_row_at_a_time(compare_timings):
    first, updates, p = 100, 200, 20
    X, y = make_centered_data(first + updates, p)
    rows = [(X[row : row + 1], y[row : row + 1]) for row in range(first, len(X))]

    def fit_online(model):
        for batch in [(X[:first], y[:first]), *rows]:
            model.partial_fit(*batch)
        return model.coef_

    def run_numpy():
        gram, rhs = X[:first].T @ X[:first], X[:first].T @ y[:first]
        for row, target in rows:
            gram, rhs = gram + row.T @ row, rhs + row.T @ target
            coef = np.linalg.solve(gram, rhs)
        return coef

    compare_timings(
        f"partial_fit, {updates} single rows of {p} columns",
        fastreg=lambda: fit_online(LinearRegression()),
        numpy=run_numpy,
        peers=[
            Peer(
                "scikit-learn SGD",
                "sklearn.linear_model",
                lambda m: fit_online(m.SGDRegressor(random_state=0)),
                is_checked=False,
                algorithm="SGD, which only approaches the exact solution",
            )
        ],
        targets={"peers": 3},
        work={"rows": updates},
    )
