"""Peers of regression by group. The peers' interpreter imports this, so it needs only NumPy.

``columns`` has the arrays x0, x1, ..., y and key, which Polars wraps without a copy.
"""

import numpy as np


def aggregate_groups(columns, expression):
    import polars as pl

    return pl.DataFrame(columns).group_by("key").agg(expression.alias("coef")).sort("key")["coef"]


def fit_polars(columns, pl):
    return aggregate_groups(columns, pl.cov("x0", "y") / pl.col("x0").var()).to_numpy()[:, None]


def fit_polars_ols(columns, module):
    import polars as pl

    predictors = map(pl.col, list(columns)[:-2])
    expression = pl.col("y").least_squares.ols(*predictors, add_intercept=True, mode="coefficients")
    return aggregate_groups(columns, expression).struct.unnest().to_numpy()[:, :-1]


def fit_polars_ds(columns, module):
    expression = module.lin_reg(*list(columns)[:-2], target="y", add_bias=True)
    return np.array(aggregate_groups(columns, expression).to_list())[:, :-1]


def fit_duckdb(columns, module):
    connection = module.connect()
    connection.register("data", columns)
    query = "select regr_slope(y, x0) as slope from data group by key order by key"
    return np.asarray(connection.sql(query).fetchnumpy()["slope"])[:, None]
