from functools import partial

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from benchmarks.comparison import Peer, create_refitting_peers
from fastreg import PolynomialBasis, PolynomialRegression, RBFBasis, RBFRegression, SearchCV


def make_nonlinear_data(n, p):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    return X, np.sin(2 * X[:, 0]) + X[:, 0] * X[:, -1] + 0.5 * rng.standard_normal(n)


def compute_monomials(X, degree):
    terms = highest_terms = [(column, values) for column, values in enumerate(X.T.copy())]
    for _ in range(degree - 1):
        highest_terms = [
            (j, lower_term * values)
            for last, lower_term in highest_terms
            for j, values in terms[last : X.shape[1]]
        ]
        terms = terms + highest_terms
    return np.array([values for _, values in terms]).T


def compute_rbf_features(X, centers, width):
    exponents = X @ (centers.T / width**2)
    exponents -= (X * X).sum(axis=1)[:, None] / (2 * width**2)
    exponents -= (centers * centers).sum(axis=1) / (2 * width**2)
    return np.exp(exponents, out=exponents)


def fit_numpy_ridge(columns, y, alpha):
    """Some fitted values. The columns are centered in place."""
    columns -= columns.mean(axis=0)
    gram = columns.T @ columns + alpha * np.eye(columns.shape[1])
    return columns[:100] @ np.linalg.solve(gram, columns.T @ y) + y.mean()


def test_cubic(compare_timings):
    n, p = compare_timings.select_size((500_000, 6), quick=(100_000, 6))
    X, y = make_nonlinear_data(n, p)
    X = StandardScaler().fit_transform(X)  # so that every implementation's penalty is the same

    def run_scikit_learn(module):
        steps = PolynomialFeatures(3, include_bias=False, order="F"), module.Ridge(copy_X=False)
        return make_pipeline(*steps).fit(X, y).predict(X[:100])

    compare_timings(
        f"cubic polynomial, {n:,} × {p}",
        fastreg=lambda: PolynomialRegression(3, alpha=1).fit(X, y).predict(X[:100]),
        numpy=lambda: fit_numpy_ridge(compute_monomials(X, 3), y, 1),
        peers=[Peer("scikit-learn", "sklearn.linear_model", run_scikit_learn)],
        check=1e-9,
        targets={"peers": 4},
        work={"flops": n * 85**2},
    )


def test_radial(compare_timings):
    n, p = compare_timings.select_size((1_000_000, 3), quick=(80_000, 3))
    X, y = make_nonlinear_data(n, p)
    centers = RBFBasis(100).fit(X).centers_

    def run_scikit_learn(module):
        expand = partial(rbf_kernel, Y=centers, gamma=0.5)
        return module.Ridge(0.001, copy_X=False).fit(expand(X), y).predict(expand(X[:100]))

    compare_timings(
        f"100 RBF centers, {n:,} × {p}",
        fastreg=lambda: RBFRegression(centers, 1.0, normalize=False).fit(X, y).predict(X[:100]),
        numpy=lambda: fit_numpy_ridge(compute_rbf_features(X, centers, 1.0), y, 0.001),
        peers=[Peer("scikit-learn", "sklearn.linear_model", run_scikit_learn)],
        check=1e-8,
        targets={"peers": 4},
        work={"flops": n * 102**2},
    )


@pytest.mark.parametrize("kind", ["cubic", "RBF"])
def test_predict(compare_timings, kind):
    n = compare_timings.select_size(500_000, quick=150_000)
    X, y = make_nonlinear_data(n, 6 if kind == "cubic" else 3)
    if kind == "cubic":
        model = PolynomialRegression(3).fit(X, y)
        numpy_expand = partial(compute_monomials, degree=3)
        expand = PolynomialFeatures(3, include_bias=False, order="F").fit(X[:1]).transform
    else:
        model = RBFRegression(100, 1.0, normalize=False).fit(X, y)
        numpy_expand = partial(compute_rbf_features, centers=model.centers_, width=1.0)
        expand = partial(rbf_kernel, Y=model.centers_, gamma=0.5)
    compare_timings(
        f"{kind} predictions, {n:,} × {X.shape[1]}",
        fastreg=lambda: model.predict(X),
        numpy=lambda: numpy_expand(X) @ model.coef_ + model.intercept_,
        peers=[
            Peer("scikit-learn", "sklearn", lambda _: expand(X) @ model.coef_ + model.intercept_)
        ],
        check=1e-9,
        work={"rows": n},
    )


def test_degree_search(compare_timings):
    n = 1_000_000
    x = np.random.default_rng(0).uniform(-1, 1, (n, 1))
    y = np.sin(5 * x[:, 0]) + np.random.default_rng(1).standard_normal(n)
    degrees = list(range(1, 11))

    def run_fastreg():
        search = SearchCV(PolynomialRegression(), {"degree": degrees}, cv=10, shuffle=False)
        return search.fit(x, y).cv_.mean

    def run_numpy():
        columns = np.c_[np.polynomial.legendre.legvander(x[:, 0], 10), y]
        grams = [part.T @ part for part in np.split(columns, 10)]
        errors = np.zeros(10)
        for held_out in grams:
            rest = sum(grams) - held_out
            for degree in degrees:
                kept = slice(degree + 1)
                weights = np.append(np.zeros(11), -1)
                weights[kept] = np.linalg.solve(rest[kept, kept], rest[kept, -1])
                errors[degree - 1] += weights @ held_out @ weights / n
        return errors

    def run_scikit_learn(module, n_jobs):
        # Ridge(0) is the faster of its two least-squares solvers.
        features = PolynomialFeatures(include_bias=False, order="F")
        model = make_pipeline(features, module.Ridge(0, copy_X=False))
        grid = {"polynomialfeatures__degree": degrees}
        search = GridSearchCV(
            model, grid, cv=KFold(10), scoring="neg_mean_squared_error", n_jobs=n_jobs
        )
        return -search.fit(x, y).cv_results_["mean_test_score"]

    compare_timings(
        f"degree 1 to 10 by 10-fold CV, n = {n:,}",
        fastreg=run_fastreg,
        numpy=run_numpy,
        peers=create_refitting_peers("sklearn.linear_model", run_scikit_learn),
        check=1e-8,
        targets={"peers": 100},
        work={"rows": n},
    )


@pytest.mark.full_only
@pytest.mark.parametrize("n", [1_000, 1_000_000])
def test_one_column(compare_timings, n):
    X, y = make_nonlinear_data(n, 1)
    compare_timings(
        f"cubic polynomial, {n:,} × 1",
        fastreg=lambda: PolynomialRegression(3).fit(X, y).coef_,
        numpy=lambda: np.polyfit(X[:, 0], y, 3)[-2::-1],
        numpy_algorithm="SVD",
        work={"rows": n},
    )


@pytest.mark.full_only
@pytest.mark.parametrize(
    ("n", "p", "density"), [(3_000, 60, None), (1_000, 100, None), (50_000, 40, 0.05)]
)
def test_many_terms(compare_timings, n, p, density):
    X, y = make_nonlinear_data(n, p)
    if density:
        X = sparse.random_array((n, p), density=density, format="csr", rng=0)
    alpha = 1e-6 if density else 1  # sparse columns cannot be centered to match our penalty
    X = X if density else StandardScaler().fit_transform(X)

    def run_scikit_learn(module):
        steps = PolynomialFeatures(include_bias=False, order="F"), module.Ridge(alpha, copy_X=False)
        return make_pipeline(*steps).fit(X, y).predict(X[:100])

    compare_timings(
        f"quadratic ridge, {n:,} × {p}" + ", sparse" * bool(density),
        fastreg=lambda: PolynomialRegression(alpha=alpha).fit(X, y).predict(X[:100]),
        numpy=None,
        peers=[Peer("scikit-learn", "sklearn.linear_model", run_scikit_learn)],
        check=0.01 if density else 1e-8,  # its sparse solver stops early
    )


@pytest.mark.full_only
@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_polynomial_transform(compare_timings, storage):
    if storage == "dense":
        X, _ = make_nonlinear_data(200_000, 6)
    else:
        X = sparse.random_array((100_000, 200), density=0.02, format="csr", rng=0)
    ours = PolynomialBasis(3).fit(X)
    peers = [
        Peer(name, "sklearn", lambda _, theirs=theirs: theirs.transform(X)[:100])
        for name, order in [("scikit-learn", "C"), ("scikit-learn, Fortran order", "F")]
        if (theirs := PolynomialFeatures(3, include_bias=False, order=order).fit(X))
    ]
    compare_timings(
        f"cubic terms, {X.shape[0]:,} × {X.shape[1]}, {storage}",
        fastreg=lambda: ours.transform(X)[:100],
        numpy=None,
        peers=peers if storage == "dense" else peers[:1],
        check=lambda ours, theirs: abs(ours - theirs).max() < 1e-12,
        work={"rows": X.shape[0]},
    )


@pytest.mark.full_only
@pytest.mark.parametrize(("n", "p", "count"), [(5_000, 784, 300), (3_000, 5, 1_500)])
def test_large_radial_bases(compare_timings, n, p, count):
    X, y = make_nonlinear_data(n, p)
    model = RBFRegression(X[:count], p**0.5 / 2, normalize=False)

    def run_scikit_learn(module):
        expand = partial(rbf_kernel, Y=X[:count], gamma=2 / p)
        return module.Ridge(0.001, copy_X=False).fit(expand(X), y).predict(expand(X[:100]))

    compare_timings(
        f"{count:,} RBF centers, {n:,} × {p}",
        fastreg=lambda: model.fit(X, y).predict(X[:100]),
        numpy=None,
        peers=[Peer("scikit-learn", "sklearn.linear_model", run_scikit_learn)],
        check=1e-7,
    )
