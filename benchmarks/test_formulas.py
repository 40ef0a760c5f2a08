"""Fits from formulas, and predictions for one row of a frame."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.external import compute_feols_coef, fit_glum_formula
from benchmarks.r_peer import RPeer
from fastreg import LinearRegression

FORMULA = "y ~ log(a) + b * g + poly(c, 3) + h"


def make_frame(n, dtype="category", level_count=200):
    """g has 20 levels, and h ``level_count``, less those that no row draws."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.uniform(1, 5, n), "b": rng.normal(size=n), "c": rng.random(n)})
    frame["y"] = np.log(frame.a) + frame.b + frame.c**3 + rng.normal(size=n)
    for name, size in (("g", 20), ("h", level_count)):
        codes = rng.integers(size, size=n)
        levels = [f"{name}{code:03}" for code in range(size)]
        column = pd.Categorical.from_codes(codes, levels).remove_unused_categories()
        frame[name] = pd.Series(column, dtype=dtype)
        frame["y"] += rng.normal(size=size)[codes]
    return frame


def fit_with_summary(frame):
    """Like each peer, it returns the coefficient of log(a), which does not depend on the coding."""
    model = LinearRegression(formula=FORMULA).fit(frame)
    model.summary()
    return model.coef_[:1]


def fit_statsmodels(frame, module):
    """patsy has no poly, so the powers are written out."""
    formula = "y ~ np.log(a) + b * g + c + I(c**2) + I(c**3) + h"
    result = module.ols(formula, frame).fit()
    result.summary()
    return result.params[["np.log(a)"]].to_numpy()


def create_dense_peers(frame):
    code = f"coef(summary(lm({FORMULA}, frame)))['log(a)', 1]"
    return [
        Peer("statsmodels", "statsmodels.formula.api", partial(fit_statsmodels, frame)),
        RPeer("R lm", "stats", code, {"frame": frame}),
    ]


@pytest.mark.parametrize("dtype", ["category", pytest.param("str", marks=pytest.mark.full_only)])
def test_large_formula(compare_timings, dtype):
    """statsmodels and lm would store 4 GB of design matrix, so the next case has them."""
    n = compare_timings.select_size(2_000_000, quick=300_000)
    frame = make_frame(n, dtype)
    absorbed = "y ~ log(a) + b * g + poly(c, 3) | h"
    compare_timings(
        f"formula with 243 columns and its summary, {n:,} rows, {dtype} levels",
        fastreg=partial(fit_with_summary, frame),
        numpy=None,
        peers=[
            Peer("glum", "glum", partial(fit_glum_formula, FORMULA, frame, "log(a)")),
            Peer(
                "pyfixest",
                "pyfixest",
                partial(compute_feols_coef, absorbed, frame, "log(a)"),
                algorithm="absorbs h",
            ),
        ],
        check=1e-6,
        targets={"peers": 10},
        work={"rows": n},
    )


@pytest.mark.full_only
def test_formula_against_dense_peers(compare_timings):
    frame = make_frame(n := 100_000)
    compare_timings(
        f"formula with 243 columns and its summary, {n:,} rows",
        fastreg=partial(fit_with_summary, frame),
        numpy=None,
        peers=create_dense_peers(frame),
        targets={"peers": 10},
        work={"rows": n},
    )


@pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")
@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("level_count", [200, 20])
def test_small_formula(compare_timings, level_count):
    """With 200 levels to draw from, six of the 169 columns are aliased."""
    frame = make_frame(200, level_count=level_count)
    compare_timings(
        f"formula and its summary, 200 rows, h drawn from {level_count} levels",
        fastreg=partial(fit_with_summary, frame),
        numpy=None,
        peers=create_dense_peers(frame),
        targets={"statsmodels": 3, "R lm": 1},
    )


@pytest.mark.parametrize(("row_count", "p"), [(2_000_000, 20), (2_000_000, 3), (1000, 3)])
def test_plain_formula(compare_timings, row_count, p):
    n = compare_timings.select_size(row_count, quick=min(row_count, 400_000))
    X, y = make_linear_data(n, p)
    frame = pd.DataFrame({f"x{j}": X[:, j].copy() for j in range(p)})
    joined, formula = frame.assign(y=y), "y ~ " + " + ".join(frame)
    compare_timings(
        f"formula of numeric columns, {n:,} × {p}",
        fastreg=lambda: LinearRegression(formula=formula).fit(joined).coef_,
        numpy=None,
        references={"our fit on the frame": lambda: LinearRegression().fit(frame, y)},
        targets={"our fit on the frame": 1 / 1.1},
        work={"bytes": X.nbytes},
    )


@pytest.mark.parametrize("has_formula", [False, True])
def test_predict_one_row(compare_timings, has_formula):
    frame, formula = make_frame(1000, "str"), "y ~ a + b + c + g"
    X = frame[["a", "b", "c", "g"]]
    row, results = X[:1], {}
    model = (
        LinearRegression(formula=formula).fit(frame)
        if has_formula
        else LinearRegression().fit(X, frame.y)
    )

    def predict_statsmodels(module):
        if not results:
            results["fit"] = module.ols(formula, frame).fit()
        return results["fit"].predict(row).to_numpy()

    compare_timings(
        f"predict one row of a frame with a category{', from a formula' * has_formula}",
        fastreg=lambda: model.predict(row),
        numpy=None,
        peers=[Peer("statsmodels", "statsmodels.formula.api", predict_statsmodels)],
    )
