"""Stochastic and batch gradient descent."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from fastreg import LinearRegression, SGDRegressor

EPOCHS = 5
QUICK_EPOCHS = 15  # so that the passes before and after them are a small fraction of the time


def run_numpy_epochs(X, y, epochs, rate, batch_size):
    """Averaged mini-batch SGD: a row at a time would take NumPy minutes."""
    rng = np.random.default_rng(0)
    coef, intercept = np.zeros(X.shape[1]), y.mean()
    for _ in range(epochs):
        batches = np.array_split(rng.permutation(len(y)), len(y) // batch_size)
        total = np.zeros(X.shape[1])
        for rows in batches:
            batch = X[rows]
            residual = y[rows] - batch @ coef - intercept
            coef += rate / len(rows) * (residual @ batch)
            intercept += 0.1 * residual.mean()
            total += coef
    return total / len(batches), intercept


def compare_epochs(compare_timings, title, X, y, numpy_settings, target, n_bytes):
    def fit_coefficients(model):
        return model.fit(X, y).coef_, model.intercept_

    def check_errors(ours, theirs):
        """Both fits explain half of the variance, and ours is no less accurate."""
        ours, theirs = (
            np.mean((y - X @ coef - intercept) ** 2) for coef, intercept in (ours, theirs)
        )
        return ours <= 1.02 * theirs and theirs <= 0.5 * y.var()

    epochs = compare_timings.select_size(EPOCHS, quick=QUICK_EPOCHS)
    settings = {"penalty": None, "max_iter": epochs, "tol": None, "random_state": 0}
    compare_timings(
        f"SGD, {epochs} epochs, {title}",
        fastreg=lambda: fit_coefficients(SGDRegressor(**settings)),
        numpy=lambda: run_numpy_epochs(X, y, epochs, *numpy_settings),
        numpy_algorithm="mini-batches",
        peers=[
            Peer(
                "scikit-learn",
                "sklearn.linear_model",
                lambda m: fit_coefficients(m.SGDRegressor(**settings)),
                # On the sparse data, its epochs explain less than half of the variance.
                is_checked=not sparse.issparse(X),
            )
        ],
        check=check_errors,
        targets={"peers": target},
        work={"bytes": epochs * n_bytes, "rows": epochs * len(y)},
    )


@pytest.mark.parametrize(
    ("full", "quick", "order", "target"),
    [
        pytest.param((2_000_000, 10), (50_000, 10), "C", 6, id="narrow"),
        pytest.param((1_000_000, 100), None, "C", 6, id="tall", marks=pytest.mark.full_only),
        pytest.param((50_000, 1_000), (15_000, 300), "C", 2.5, id="wide"),
        pytest.param((200_000, 100), (25_000, 100), "F", 2, id="fortran"),
    ],
)
def test_dense_epochs(compare_timings, full, quick, order, target):
    n, p = compare_timings.select_size(full, quick=quick)
    X, y = make_linear_data(n, p, order=order)
    title = f"{n:,} × {p:,}" + (", Fortran order" if order == "F" else "")
    compare_epochs(compare_timings, title, X, y, (0.1, 256), target, X.nbytes)


def test_sparse_epochs(compare_timings):
    n, p = compare_timings.select_size((1_000_000, 100_000), quick=(50_000, 5_000))
    rng, per_row = np.random.default_rng(0), 30
    columns = rng.integers(p, size=n * per_row, dtype=np.int32)
    starts = np.arange(0, n * per_row + 1, per_row, dtype=np.int32)
    X = sparse.csr_array((rng.standard_normal(n * per_row), columns, starts), shape=(n, p))
    X.sum_duplicates()
    y = 1 + X @ rng.standard_normal(p) + 0.5 * per_row**0.5 * rng.standard_normal(n)
    compare_epochs(
        compare_timings,
        f"sparse {n:,} × {p:,}",
        X,
        y,
        (20.0, 2048),
        2,
        X.data.nbytes + X.indices.nbytes,
    )


@pytest.mark.full_only
def test_frame_epochs(compare_timings):
    X, y = make_linear_data(200_000, 20)
    frame, settings = pd.DataFrame(X), {"penalty": None, "max_iter": EPOCHS, "tol": None}
    compare_method_calls(
        compare_timings, f"SGD, {EPOCHS} epochs, 200,000 × 20 frame", frame, y, "fit", settings
    )


@pytest.mark.full_only
def test_small_fit(compare_timings):
    compare_method_calls(
        compare_timings,
        "SGD, defaults, 200 × 5",
        *make_linear_data(200, 5),
        "fit",
        {"penalty": None},
    )


@pytest.mark.full_only
def test_wide_batch(compare_timings):
    """fastreg updates every column's mean and scale, however few of them the batch has."""
    X = sparse.random_array((200, 20_000), density=0.0025, format="csr", rng=0)
    y = X @ np.random.default_rng(1).standard_normal(20_000)
    compare_method_calls(
        compare_timings,
        "SGD, partial_fit, sparse 200 × 20,000",
        X,
        y,
        "partial_fit",
        {"penalty": None},
    )


def compare_method_calls(compare_timings, title, X, y, method, settings):
    """A partial_fit is not checked: its model depends on how many calls were timed."""
    ours, theirs = SGDRegressor(**settings), linear_model.SGDRegressor(random_state=0, **settings)
    compare_timings(
        title,
        fastreg=lambda: getattr(ours, method)(X, y),
        numpy=None,
        peers=[
            Peer(
                "scikit-learn",
                "sklearn.linear_model",
                lambda _: getattr(theirs, method)(X, y),
                is_checked=method == "fit",
            )
        ],
        check=lambda ours, theirs: abs(ours.score(X, y) - theirs.score(X, y)) < 0.02,
        targets={"peers": 1},
    )


def run_numpy_descent(X, y, rate, n_steps):
    coef, intercept = np.zeros(X.shape[1]), 0.0
    for _ in range(n_steps):
        residual = y - X @ coef - intercept
        coef += rate / len(y) * (residual @ X)
        intercept += rate * residual.mean()
    return coef


def test_gradient_descent(compare_timings):
    n, p, n_steps = compare_timings.select_size((1_000_000, 100, 100), quick=(3_000, 300, 600))
    X, y = make_linear_data(n, p)
    model = LinearRegression(solver="gd", learning_rate=0.05, max_iter=n_steps, tol=None)
    compare_timings(
        f"gradient descent, {n_steps} steps, {n:,} × {p}",
        fastreg=lambda: model.fit(X, y).coef_,
        numpy=lambda: run_numpy_descent(X, y, 0.05, n_steps),
        numpy_algorithm="reads the rows at each step",
        targets={"NumPy": 10},
        work={"bytes": X.nbytes, "flops": n * p * p},
    )
