"""The Gamma, Tweedie and negative binomial families, and the probit link."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.external import fit_estimator
from benchmarks.r_peer import RPeer
from fastreg import GLM

SIZES = [
    pytest.param((500_000, 50), id="large"),
    pytest.param((200, 5), id="small", marks=pytest.mark.full_only),
]


def make_predictors(n, p):
    X, rng = make_linear_data(n, p)[0], np.random.default_rng(1)
    return X, 0.5 + X @ rng.standard_normal(p) * 0.7 / np.sqrt(p), rng


def make_claims(n):
    """Eight factors with 325 levels in all and one number, and a compound Poisson-Gamma y."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"age": rng.standard_normal(n)})
    eta = 0.2 * frame.age.to_numpy()
    for index, count in enumerate([2, 3, 5, 10, 15, 40, 100, 150]):
        codes = rng.integers(count, size=n)
        frame[f"factor{index}"] = pd.Categorical(codes)
        eta = eta + rng.normal(0, 0.2, count)[codes]
    root = np.exp(eta / 2)
    return frame, rng.gamma(rng.poisson(root / 2), 2 * root)


def create_glum_peer(X, y, **parameters):
    options = {"alpha": 0, "gradient_tol": 1e-7} | parameters
    return Peer(
        "glum", "glum", partial(fit_estimator, "GeneralizedLinearRegressor", X, y, **options)
    )


def create_statsmodels_peer(name, X, y, select):
    def fit(module):
        model = getattr(module, name)(y, np.column_stack([np.ones(len(y)), X]))
        if name == "Probit":
            return select(model.fit(disp=0).params)
        return select(model.fit(method="newton", disp=0).params)

    return Peer("statsmodels", "statsmodels.discrete.discrete_model", fit)


@pytest.mark.parametrize("size", SIZES)
def test_gamma(compare_timings, size):
    n, p = compare_timings.select_size(size, quick=(100_000, 20))
    X, eta, rng = make_predictors(n, p)
    y = rng.gamma(2, np.exp(eta) / 2)
    fit = partial(fit_estimator, "GammaRegressor", X, y, alpha=0, tol=1e-7)
    compare_timings(
        f"Gamma regression, {n:,} × {p}",
        fastreg=lambda: GLM("gamma").fit(X, y).coef_,
        numpy=None,
        peers=[
            Peer(f"scikit-learn {solver}", "sklearn.linear_model", partial(fit, solver=solver))
            for solver in ("lbfgs", "newton-cholesky")
        ]
        + [create_glum_peer(X, y, family="gamma")],
        check=1e-6,
        targets={"peers": 6 if n > 200 else 2},
        work={"rows": n},
    )


def test_tweedie(compare_timings):
    n = compare_timings.select_size(600_000, quick=60_000)
    X, y = make_claims(n)
    compare_timings(
        f"Tweedie 1.5, ridge, {n:,} rows, eight factors with 325 levels and one number",
        fastreg=lambda: GLM("tweedie", alpha=1e-3).fit(X, y).coef_,
        numpy=None,
        peers=[create_glum_peer(X, y, family="tweedie (1.5)", alpha=1e-3, l1_ratio=0)],
        check=1e-5,
        targets={"peers": 4},
        work={"rows": n},
    )


@pytest.mark.parametrize("size", SIZES)
def test_negative_binomial(compare_timings, size):
    """The output is the coefficients and θ."""
    n, p = compare_timings.select_size(size, quick=(60_000, 20))
    X, eta, rng = make_predictors(n, p)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(eta))).astype(float)

    def fit():
        model = GLM("negative_binomial").fit(X, y)
        return np.append(model.coef_, model.theta_)

    variables = {"d": pd.DataFrame(X).add_prefix("x").assign(y=y)}
    setup = 'f <- reformulate(setdiff(names(d), "y"), "y")'
    fixest = (
        "m <- fenegbin(f, d, nthreads = 0, notes = FALSE); c(coef(m)[names(d)[-ncol(d)]], m$theta)"
    )
    compare_timings(
        f"negative binomial with θ, {n:,} × {p}",
        fastreg=fit,
        numpy=None,
        peers=[
            create_statsmodels_peer("NegativeBinomial", X, y, lambda x: [*x[1:-1], 1 / x[-1]]),
            RPeer(
                "glm.nb",
                "MASS",
                "m <- glm.nb(f, d); c(coef(m)[-1], m$theta)",
                variables,
                setup=setup,
            ),
            RPeer("fixest", "fixest", fixest, variables, setup=setup),
        ],
        check=1e-4,
        targets={"peers": 6 if n > 200 else 2},
        work={"rows": n},
    )


@pytest.mark.parametrize("size", SIZES)
def test_probit(compare_timings, size):
    n, p = compare_timings.select_size(size, quick=(100_000, 20))
    X, eta, rng = make_predictors(n, p)
    y = (eta + rng.standard_normal(n) > 0).astype(float)
    compare_timings(
        f"probit regression, {n:,} × {p}",
        fastreg=lambda: GLM("binomial", link="probit").fit(X, y).coef_,
        numpy=None,
        peers=[create_statsmodels_peer("Probit", X, y, lambda x: x[1:])],
        check=1e-6,
        targets={"peers": 2},
        work={"rows": n},
    )
