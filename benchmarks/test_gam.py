"""Additive models, against mgcv's fastest method for each size and against pyGAM."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from benchmarks.comparison import Peer
from benchmarks.external import compute_pygam_bands, fit_pygam
from benchmarks.r_peer import RPeer
from fastreg import GAM

CHECKED_ROWS = 200
BINNED = "bins each covariate"
FIXED_SMOOTHING = "a fixed smoothing parameter"


def make_additive_data(n, p, family="gaussian"):
    """Uniform columns, of which every fourth has no effect."""
    rng = np.random.default_rng(0)
    X = rng.random((n, p))
    curves = [np.sin(2 * np.pi * X[:, ::4]), np.exp(2 * X[:, 1::4]) / 3, np.cos(9 * X[:, 2::4])]
    eta = np.hstack(curves).sum(axis=1)
    eta -= eta.mean()
    y = eta + rng.normal(size=n) if family == "gaussian" else eta + rng.logistic(size=n) > 0
    return X, y.astype(float)


def create_mgcv_peer(code, X, y, setup="", algorithm=BINNED):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    terms = " + ".join(f"s(x{j}, bs = 'ps', k = 20)" for j in range(X.shape[1]))
    setup = f"f <- y ~ {terms}; {setup}"
    return RPeer("mgcv", "mgcv", code, {"d": frame}, setup=setup, algorithm=algorithm)


def compare_large_fits(compare_timings, family, n, p, target):
    X, y = make_additive_data(n, p, family)
    code = f"fitted(bam(f, {family}(), d, discrete = TRUE, nthreads = 2))[1:{CHECKED_ROWS}]"
    compare_timings(
        f"GAM, {family}, {n:,} rows, {p} smooths",
        fastreg=lambda: GAM(family, n_splines=20).fit(X, y).predict(X[:CHECKED_ROWS]),
        numpy=None,
        peers=[create_mgcv_peer(code, X, y)],
        check=0.02,
        targets={"peers": target},
        work={"rows": n},
    )


@pytest.mark.parametrize(("family", "target"), [("gaussian", 30), ("binomial", 15)])
def test_four_smooths(compare_timings, family, target):
    n = compare_timings.select_size(1_000_000, quick=100_000)
    compare_large_fits(compare_timings, family, n, 4, target)


@pytest.mark.full_only
def test_twenty_smooths(compare_timings):
    compare_large_fits(compare_timings, "gaussian", 200_000, 20, 5)


def test_tensor_product_and_random_intercept(compare_timings):
    n, rng = compare_timings.select_size(200_000, quick=20_000), np.random.default_rng(0)
    (a, b), shops = rng.random((2, n)), rng.integers(1000, size=n)
    y = np.sin(4 * a * b) + rng.normal(size=1000)[shops] + rng.normal(size=n)
    frame = pd.DataFrame({"a": a, "b": b, "shop": pd.Categorical(shops), "y": y})
    formula = "y ~ te(a, b, bs='ps') + s(shop, bs='re')"
    code = f"fitted(bam({formula}, data = d, discrete = TRUE, nthreads = 2))[1:{CHECKED_ROWS}]"
    compare_timings(
        f"GAM, tensor product and 1,000 random intercepts, {n:,} rows",
        fastreg=lambda: GAM(formula=formula).fit(frame).predict(frame[:CHECKED_ROWS]),
        numpy=None,
        peers=[RPeer("mgcv", "mgcv", code, {"d": frame}, algorithm=BINNED)],
        check=0.02,
        targets={"peers": 5},
        work={"rows": n},
    )


def test_few_rows(compare_timings):
    X, y = make_additive_data(500, 3)
    compare_timings(
        "GAM, 500 rows, 3 smooths",
        fastreg=lambda: GAM(n_splines=20).fit(X, y).predict(X),
        numpy=None,
        peers=[
            create_mgcv_peer("fitted(gam(f, data = d, method = 'REML'))", X, y, algorithm=""),
            Peer(
                "pyGAM",
                "pygam",
                partial(fit_pygam, X, y),
                is_checked=False,
                algorithm=FIXED_SMOOTHING,
            ),
        ],
        check=1e-3,
        targets={"peers": 3},
    )


def test_confidence_bands(compare_timings):
    n = compare_timings.select_size(1_000_000, quick=100_000)
    X, y = make_additive_data(n, 4)
    model = GAM(n_splines=20).fit(X[:5000], y[:5000])
    code = "with(predict(m, d, se.fit = TRUE), rbind(fit - t * se.fit, fit + t * se.fit))"
    setup = "m <- bam(f, data = d[1:5000, ], discrete = TRUE); t <- qt(0.975, m$df.residual)"
    compare_timings(
        f"GAM, predictions with bands, {n:,} rows",
        fastreg=lambda: model.predict_interval(X, kind="confidence"),
        numpy=None,
        peers=[
            create_mgcv_peer(code, X, y, setup),
            Peer(
                "pyGAM",
                "pygam",
                partial(compute_pygam_bands, X, y[:5000], {}),
                is_checked=False,
                algorithm=FIXED_SMOOTHING,
            ),
        ],
        check=0.05,
        targets={"peers": 10},
        work={"rows": n},
    )
