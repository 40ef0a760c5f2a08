"""Frames, with and without categories, and sparse matrices."""

import importlib
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.external import fit_estimator
from benchmarks.test_least_squares import make_centered_data, solve_normal_equations
from fastreg import LinearRegression, Ridge


@pytest.mark.parametrize("library", ["pandas", pytest.param("polars", marks=pytest.mark.full_only)])
def test_numeric_frame(compare_timings, library):
    n, p = compare_timings.select_size((2_000_000, 30), quick=(400_000, 30))
    X, y = make_centered_data(n, p)
    frame = importlib.import_module(library).DataFrame({f"x{j}": X[:, j].copy() for j in range(p)})
    compare_timings(
        f"least squares, {library} frame, {n:,} × {p}",
        fastreg=lambda: LinearRegression().fit(frame, y).coef_,
        numpy=lambda: solve_normal_equations(frame.to_numpy(), y),
        peers=[
            Peer("scikit-learn", "sklearn.linear_model", lambda m: m.Ridge(0).fit(frame, y).coef_)
        ],
        references={"our fit on the array": lambda: LinearRegression().fit(X, y)},
        targets={"our fit on the array": 1 / 1.3},
        work={"bytes": X.nbytes},
    )


def test_categories(compare_timings):
    n, sizes = compare_timings.select_size(
        (1_000_000, (5, 50, 1_000)), quick=(300_000, (5, 50, 100))
    )
    rng, (X, y) = np.random.default_rng(1), make_linear_data(n, 10)
    frame = pd.DataFrame({f"x{j}": X[:, j] for j in range(10)})
    codes = [rng.integers(size, size=n) for size in sizes]
    for size, code in zip(sizes, codes, strict=True):
        frame[f"factor{size}"] = pd.Categorical(code)
        y = y + rng.normal(size=size)[code]

    def run_numpy():
        """The normal equations from counts, without a matrix of indicators."""
        dense, pairs = np.c_[np.ones(n), X, y], list(zip(codes, sizes, strict=True))
        mixed = np.vstack([np.transpose([np.bincount(c, v, s) for v in dense.T]) for c, s in pairs])
        counts = np.block(
            [
                [np.bincount(a * t + b, minlength=s * t).reshape(s, t) for b, t in pairs]
                for a, s in pairs
            ]
        )
        gram = np.block([[dense.T @ dense, mixed.T], [mixed, counts]])
        kept = np.delete(np.arange(len(gram)), 11)
        penalty = np.diag((kept > 0).astype(float))
        return np.linalg.solve(gram[np.ix_(kept, kept)] + penalty, gram[kept, 11])[1:]

    def fit_one_hot_ridge(module):
        encoder = make_column_transformer(
            ("passthrough", list(frame)[:10]),
            (OneHotEncoder(), list(frame)[10:]),
            sparse_threshold=1,
        )
        return module.Ridge(tol=1e-9).fit(encoder.fit_transform(frame), y).coef_

    glum = partial(
        fit_estimator,
        "GeneralizedLinearRegressor",
        frame,
        y,
        family="normal",
        alpha=1 / n,
        l1_ratio=0,
    )
    compare_timings(
        f"ridge, {n:,} rows, factors of {sum(sizes):,} levels",
        fastreg=lambda: Ridge().fit(frame, y).coef_,
        numpy=run_numpy,
        peers=[
            Peer(
                "OneHotEncoder + Ridge",
                "sklearn.linear_model",
                fit_one_hot_ridge,
                algorithm="conjugate gradients",
            ),
            Peer("glum", "glum", glum),
        ],
        check=1e-4,
        targets={"peers": 2},
        work={"rows": n},
    )


def test_sparse_ridge(compare_timings):
    n, p, per_row = compare_timings.select_size((200_000, 50_000, 20), quick=(20_000, 5_000, 20))
    rng = np.random.default_rng(0)
    X = sparse.random_array((n, p), density=per_row / p, rng=rng, format="csr")
    y = X @ rng.normal(size=p) + rng.normal(size=n)

    def run_numpy():
        """Conjugate gradients on the normal equations."""
        rows, columns = np.repeat(np.arange(n), np.diff(X.indptr)), X.indices.astype(np.intp)

        def multiply_transposed(values):
            return np.bincount(columns, X.data * (values - values.mean())[rows], p)

        coef, residual = np.zeros(p), multiply_transposed(y)
        direction, size = residual, residual @ residual
        stop_threshold = 1e-18 * size
        while size > stop_threshold:
            product = (
                multiply_transposed(np.bincount(rows, X.data * direction[columns], n)) + direction
            )
            step = size / (direction @ product)
            coef, residual = coef + step * direction, residual - step * product
            last, size = size, residual @ residual
            direction = residual + size / last * direction
        return coef

    compare_timings(
        f"ridge, sparse {n:,} × {p:,}",
        fastreg=lambda: Ridge().fit(X, y).coef_,
        numpy=run_numpy,
        peers=[
            Peer(
                "scikit-learn", "sklearn.linear_model", lambda m: m.Ridge(tol=1e-9).fit(X, y).coef_
            )
        ],
        check=1e-7,
        work={"rows": n},
    )
