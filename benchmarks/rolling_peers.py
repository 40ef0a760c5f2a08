"""Rolling fits by the peers that run in PEER_PYTHON. Each returns its last ``count`` slopes."""

import numpy as np
import polars as pl


def roll_polars_ols(columns, window, count, module):
    fit = pl.col("y").least_squares.rolling_ols(
        *list(columns)[:-1], window_size=window, add_intercept=True, mode="coefficients"
    )
    return pl.DataFrame(columns).select(fit).tail(count).to_series().struct.unnest()[:, :-1].rows()


def roll_polars_ds(columns, window, count, module):
    fit = module.rolling_lin_reg(*list(columns)[:-1], target="y", window_size=window, add_bias=True)
    coefficients = pl.DataFrame(columns).select(fit).tail(count).to_series().struct.field("coeffs")
    return np.array(coefficients.to_list())[:, :-1]


def roll_duckdb(columns, window, count, module):
    connection = module.connect()
    connection.register("data", columns)
    query = f"SELECT regr_slope(y, x0) OVER (ROWS {window - 1} PRECEDING) AS slope FROM data"
    return np.array(connection.sql(query).fetchnumpy()["slope"][-count:])
