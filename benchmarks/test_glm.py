"""Logistic and Poisson regression."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn import linear_model

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.external import fit_estimator
from fastreg import GLM, LogisticRegression

MEANS = {"binomial": special.expit, "poisson": np.exp}


def make_glm_data(family, n, p):
    X, _ = make_linear_data(n, p)
    rng = np.random.default_rng(1)
    size = 1.5 if family == "binomial" else 0.7
    mean = MEANS[family](0.5 + X @ rng.standard_normal(p) * size / np.sqrt(p))
    return X, (rng.binomial(1, mean) if family == "binomial" else rng.poisson(mean)).astype(float)


def fit_numpy_newton(family, X, y, ridge=0.0):
    Z = np.column_stack([np.ones(len(X)), X])
    coef, penalty = np.zeros(Z.shape[1]), np.append(0, np.full(X.shape[1], ridge))
    coef[0] = (special.logit if family == "binomial" else np.log)(y.mean())
    while True:
        mean = MEANS[family](Z @ coef)
        scaled = Z * np.sqrt(mean * (1 - mean) if family == "binomial" else mean)[:, None]
        hessian = scaled.T @ scaled + np.diag(penalty)
        step = np.linalg.solve(hessian, Z.T @ (y - mean) - penalty * coef)
        coef += step
        if np.abs(step).max() < 1e-8:
            return coef[1:]


def create_scikit_learn_peer(family, X, y, solver, tol):
    def fit(module):
        options = {"solver": solver, "tol": tol, "max_iter": 1000}
        if family == "binomial":
            return module.LogisticRegression(C=np.inf, **options).fit(X, y).coef_[0]
        return module.PoissonRegressor(alpha=0, **options).fit(X, y).coef_

    return Peer(
        f"scikit-learn {solver}",
        "sklearn.linear_model",
        fit,
        algorithm="L-BFGS, no covariance" if solver == "lbfgs" else "",
    )


@pytest.mark.parametrize(
    ("family", "quick"),
    [
        pytest.param("binomial", (600_000, 8), marks=pytest.mark.full_only),
        ("poisson", (30_000, 120)),
    ],
)
def test_fit(compare_timings, family, quick):
    n, p = compare_timings.select_size((500_000, 50), quick=quick)
    X, y = make_glm_data(family, n, p)
    glum = partial(
        fit_estimator, "GeneralizedLinearRegressor", X, y, family=family, alpha=0, gradient_tol=1e-8
    )
    compare_timings(
        f"{'logistic' if family == 'binomial' else 'Poisson'} regression, {n:,} × {p}",
        fastreg=lambda: GLM(family).fit(X, y).coef_,
        numpy=lambda: fit_numpy_newton(family, X, y),
        peers=[
            create_scikit_learn_peer(family, X, y, "newton-cholesky", 1e-8),
            create_scikit_learn_peer(family, X, y, "lbfgs", 1e-8),
            Peer("glum", "glum", glum),
        ],
        check=1e-6,
        targets={"peers": 4},
        work={"rows": n},
    )


def create_classifier_peers(X, y, solvers, **parameters):
    """liblinear penalizes the intercept, so its cases have none."""

    def create_peer(solver):
        options = {
            "solver": solver,
            "tol": 1e-6 if solver == "liblinear" else 1e-9,
            "max_iter": 500,
        }
        return Peer(
            f"scikit-learn {solver}",
            "sklearn.linear_model",
            lambda m: m.LogisticRegression(**options, **parameters).fit(X, y).coef_[0],
        )

    return [create_peer(solver) for solver in solvers]


def test_many_columns(compare_timings):
    """With a ridge penalty no Hessian is formed, so this times the gradient pass."""
    n, p = compare_timings.select_size((20_000, 500), quick=(8_000, 300))
    X, y = make_glm_data("binomial", n, p)
    compare_timings(
        f"LogisticRegression, {n:,} × {p}",
        fastreg=lambda: LogisticRegression().fit(X, y).coef_[0],
        numpy=lambda: fit_numpy_newton("binomial", X, y, ridge=1.0),
        numpy_algorithm="Newton's method",
        peers=create_classifier_peers(X, y, ["lbfgs", "newton-cg"]),
        check=1e-6,
        targets={"peers": 2},
    )


@pytest.mark.full_only
@pytest.mark.parametrize(("n", "p", "kind"), [(500, 10_000, "array"), (20_000, 300, "frame")])
def test_ridge_classifier(compare_timings, n, p, kind):
    X, y = make_glm_data("binomial", n, p)
    X = pd.DataFrame(X) if kind == "frame" else X
    compare_timings(
        f"LogisticRegression, {n:,} × {p:,} {kind}",
        fastreg=lambda: LogisticRegression().fit(X, y).coef_[0],
        numpy=None,
        peers=create_classifier_peers(X, y, ["lbfgs", "newton-cg"]),
        check=1e-4,
        targets={"peers": 2},
    )


@pytest.mark.full_only
@pytest.mark.parametrize(
    ("title", "p", "parameters", "solvers"),
    [
        ("ridge", 20_000, {}, ["lbfgs", "newton-cg"]),
        ("lasso", 10_000, {"C": 0.3, "l1_ratio": 1, "fit_intercept": False}, ["liblinear"]),
        ("no penalty (fastreg has standard errors)", 3_000, {"C": np.inf}, ["lbfgs", "newton-cg"]),
    ],
    ids=["ridge", "lasso", "unpenalized"],
)
@pytest.mark.filterwarnings("ignore:Setting penalty=None")
def test_sparse_classifier(compare_timings, title, p, parameters, solvers):
    n, per_row, rng = 50_000, 20, np.random.default_rng(0)
    X = sparse.random_array(
        (n, p), density=per_row / p, format="csr", rng=rng, data_sampler=rng.standard_normal
    )
    coef = rng.standard_normal(p) * (rng.random(p) < 0.1)
    y = rng.binomial(1, special.expit(1.5 * X @ coef))
    compare_timings(
        f"LogisticRegression, sparse {n:,} × {p:,}, {title}",
        fastreg=lambda: LogisticRegression(**parameters).fit(X, y).coef_[0],
        numpy=None,
        peers=create_classifier_peers(X, y, solvers, **parameters),
        check=1e-4,
        targets={"peers": 2},
    )


def test_probabilities(compare_timings):
    n = compare_timings.select_size(1_000_000, quick=50_000)
    X, y = make_glm_data("binomial", n, 5)
    ours, theirs = (
        LogisticRegression().fit(X, y),
        linear_model.LogisticRegression().fit(X[:99], y[:99]),
    )
    theirs.coef_, theirs.intercept_ = ours.coef_, ours.intercept_
    compare_timings(
        f"predict_proba, {n:,} × 5",
        fastreg=lambda: ours.predict_proba(X),
        numpy=lambda: special.expit((X @ ours.coef_.T + ours.intercept_) * [-1, 1]),
        peers=[Peer("scikit-learn", "sklearn.linear_model", lambda _: theirs.predict_proba(X))],
        targets={"peers": 2},
        work={"rows": n},
    )


@pytest.mark.full_only
def test_small_classifier(compare_timings):
    X, y = make_glm_data("binomial", 200, 5)
    options = {"solver": "newton-cholesky", "tol": 1e-8}
    compare_timings(
        "LogisticRegression, 200 × 5",
        fastreg=lambda: LogisticRegression().fit(X, y).coef_[0],
        numpy=lambda: fit_numpy_newton("binomial", X, y, ridge=1.0),
        peers=[
            Peer(
                "scikit-learn",
                "sklearn.linear_model",
                lambda m: m.LogisticRegression(**options).fit(X, y).coef_[0],
            )
        ],
        check=1e-6,
        targets={"peers": 2},
    )


def make_class_data(n, p, n_classes, per_row=None):
    rng = np.random.default_rng(1)
    if per_row is None:
        X, _ = make_linear_data(n, p)
    else:
        X = sparse.random_array((n, p), density=per_row / p, format="csr", rng=rng)
    logits = X @ rng.standard_normal((p, n_classes)) * 1.5 / np.sqrt(per_row or p)
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def create_multinomial_peer(X, y, solver, tol, **parameters):
    def fit(module):
        model = module.LogisticRegression(solver=solver, tol=tol, max_iter=5000, **parameters)
        coef = model.fit(X, y).coef_
        return coef - coef.mean(axis=0)

    return Peer(f"scikit-learn {solver}", "sklearn.linear_model", fit)


@pytest.mark.parametrize(
    ("title", "alpha"),
    [
        ("", 1.0),
        pytest.param(", no penalty (fastreg has standard errors)", 0, marks=pytest.mark.full_only),
    ],
    ids=["ridge", "unpenalized"],
)
def test_multinomial(compare_timings, title, alpha):
    """Each peer has the loosest tol that passes the check. newton-cholesky is far slower."""
    n, p = compare_timings.select_size((200_000, 50), quick=(40_000, 20))
    X, y = make_class_data(n, p, 10)
    compare_timings(
        f"multinomial, {n:,} × {p}, ten classes{title}",
        fastreg=lambda: LogisticRegression(alpha=alpha).fit(X, y).coef_,
        numpy=None,
        peers=[
            create_multinomial_peer(X, y, solver, tol, alpha=alpha)
            for solver, tol in [("lbfgs", 1e-8), ("newton-cg", 1e-7)]
        ],
        check=1e-6,
        targets={"peers": 4 if alpha else 2},
        work={"rows": n},
    )


@pytest.mark.full_only
@pytest.mark.parametrize(
    ("shape", "l1_ratio", "solvers"),
    [
        ((150, 4, 3), 0, ["lbfgs", "newton-cholesky"]),
        ((20_000, 30, 100), 0, ["lbfgs", "newton-cg"]),
        ((20_000, 30_000, 20, 50), 0, ["lbfgs", "newton-cg"]),
        ((20_000, 50, 5), 1, ["newton-cd-gram"]),
    ],
    ids=["small", "many classes", "sparse", "lasso"],
)
def test_multinomial_shapes(compare_timings, shape, l1_ratio, solvers):
    X, y = make_class_data(*shape)

    def fit():
        coef = LogisticRegression(l1_ratio=l1_ratio).fit(X, y).coef_
        return coef - coef.mean(axis=0)

    compare_timings(
        f"multinomial{' lasso' * l1_ratio}, {'sparse ' * sparse.issparse(X)}{shape[0]:,} × "
        f"{shape[1]:,}, {shape[2]} classes",
        fastreg=fit,
        numpy=None,
        peers=[create_multinomial_peer(X, y, x, 1e-8, l1_ratio=l1_ratio) for x in solvers],
        check=1e-4,
        targets={"peers": 2},
    )
