"""Rolling least squares. The compared output is the coefficients of the last windows.

fastreg also computes standard errors, R², residual scales and predictions; the others do not.
"""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest

from benchmarks.comparison import Peer
from benchmarks.rolling_peers import roll_duckdb, roll_polars_ds, roll_polars_ols
from fastreg import RollingRegression

TAIL_ROWS = 100


def make_data(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X.sum(axis=1) + rng.normal(size=n)


def roll_numpy(X, y, window):
    columns = np.column_stack([np.ones(len(y)), X, y])
    sums = np.cumsum(columns[:, :-1, None] * columns[:, None, :], axis=0)
    sums = sums[window:] - sums[:-window]
    return np.linalg.solve(sums[..., :-1], sums[..., -1:])[-TAIL_ROWS:, 1:, 0]


def roll_statsmodels(X, y, window, module):
    model = module.RollingOLS(y, np.column_stack([np.ones(len(y)), X]), window)
    return model.fit(params_only=True).params[-TAIL_ROWS:, 1:]


def compute_polars_beta(target, window):
    return pl.rolling_cov(target, "x", window_size=window) / pl.col("variance")


def compare_fits(compare_timings, n, p, window, targets):
    X, y = make_data(n, p)
    columns = {f"x{j}": X[:, j].copy() for j in range(p)} | {"y": y}
    peers = [
        Peer("polars-ols", "polars_ols", partial(roll_polars_ols, columns, window, TAIL_ROWS)),
        Peer("polars-ds", "polars_ds", partial(roll_polars_ds, columns, window, TAIL_ROWS)),
    ]
    if n * p * p <= 10**7:
        run = partial(roll_statsmodels, X, y, window)
        peers.append(Peer("statsmodels", "statsmodels.regression.rolling", run))
    if p == 1:
        peers.append(Peer("DuckDB", "duckdb", partial(roll_duckdb, columns, window, TAIL_ROWS)))
    compare_timings(
        f"rolling, {n:,} × {p}, window {window:,}",
        fastreg=lambda: RollingRegression(window).fit(X, y).coef_[-TAIL_ROWS:],
        numpy=partial(roll_numpy, X, y, window) if n * p * p <= 10**8 else None,
        numpy_algorithm="differences of cumulative sums",
        peers=peers,
        check=1e-6,
        targets=targets,
        work={"rows": n},
    )


def test_tall(compare_timings):
    n = compare_timings.select_size(1_700_000, quick=200_000)
    compare_fits(compare_timings, n, 5, 252, {"NumPy": 15})


def test_many_columns(compare_timings):
    n = compare_timings.select_size(100_000, quick=5_000)
    compare_fits(compare_timings, n, 50, 1_000, {"polars-ols": 2})


def test_small(compare_timings):
    compare_fits(compare_timings, 2_000, 5, 252, {"peers": 2})


@pytest.mark.full_only
def test_one_column(compare_timings):
    compare_fits(compare_timings, 1_000_000, 1, 60, {})


@pytest.mark.full_only
def test_window_lengths(compare_timings):
    X, y = make_data(1_700_000, 5)
    compare_timings(
        "rolling, 1,700,000 × 5, window 100,000",
        fastreg=lambda: RollingRegression(100_000).fit(X, y),
        numpy=None,
        references={
            f"window={window}": partial(RollingRegression(window).fit, X, y)
            for window in (20, 252, None)
        },
    )


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_betas(compare_timings, layout):
    stock_count, day_count, window = compare_timings.select_size(5_000, quick=400), 2_500, 252
    rng = np.random.default_rng(0)
    market = rng.normal(size=day_count)
    returns = market + rng.normal(size=(stock_count, day_count))
    variance = pl.col("x").rolling_var(window)
    model = RollingRegression(window)
    if layout == "wide":
        frame, table = pl.DataFrame(returns.T).with_columns(x=market), pd.DataFrame(returns.T)
        betas = [compute_polars_beta(name, window) for name in frame.columns[:-1]]

        def fit():
            return model.fit(market[:, None], returns.T).coef_[-1]

        def roll_polars(_):
            return frame.with_columns(variance=variance).select(betas).row(-1)

        def roll_pandas(_):
            x = pd.Series(market)
            return table.rolling(window).cov(x).div(x.rolling(window).var(), axis=0).iloc[-1]

        peers = [Peer("Polars", "polars", roll_polars), Peer("pandas", "pandas", roll_pandas)]
    else:
        stocks = np.arange(stock_count).repeat(day_count)
        frame = pl.DataFrame({"stock": stocks, "x": np.tile(market, stock_count)})
        frame = frame.with_columns(y=returns.ravel())
        beta = (pl.rolling_cov("y", "x", window_size=window) / variance).over("stock")

        def fit():
            return model.fit(frame, "y", groups="stock").coef_[-TAIL_ROWS:]

        peers = [Peer("Polars", "polars", lambda _: frame.select(beta).tail(TAIL_ROWS).to_numpy())]
    compare_timings(
        f"rolling betas, {stock_count:,} stocks × {day_count:,} days, {layout} table",
        fastreg=fit,
        numpy=None,
        peers=peers,
        targets={"peers": 2},
        work={"rows": returns.size},
    )
