"""Feature selection."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

from benchmarks.comparison import Peer
from benchmarks.data import make_linear_data
from benchmarks.r_peer import RPeer
from fastreg import FilterSelector, SubsetSelector


def compute_scatter(X, y):
    centered = np.c_[X, y]
    centered -= centered.mean(axis=0)
    return centered.T @ centered


def select_forward(gram, size):
    """The columns in their order of entry, by a pivoted Cholesky factorization."""
    p = len(gram) - 1
    rows, squares, products = (
        np.zeros((size, p + 1)),
        gram.diagonal()[:p].copy(),
        gram[p, :p].copy(),
    )
    order = []
    for k in range(size):
        j = np.argmax(products**2 / squares)
        row = rows[k] = (gram[j] - rows[:k, j] @ rows[:k]) / np.sqrt(squares[j])
        squares -= row[:p] ** 2
        products -= row[:p] * row[p]
        squares[j] = np.inf
        order.append(j)
    return order


def select_forward_by_cv(X, y, size, folds):
    errors = np.zeros(size)
    for train, test in folds.split(X):
        gram = compute_scatter(X[train], y[train])
        order = select_forward(gram, size)
        held_out = X[test][:, order] - X[train][:, order].mean(axis=0)
        for k in range(1, size + 1):
            coef = np.linalg.solve(gram[np.ix_(order[:k], order[:k])], gram[order[:k], -1])
            errors[k - 1] += np.sum((y[test] - y[train].mean() - held_out[:, :k] @ coef) ** 2)
    return np.sort(select_forward(compute_scatter(X, y), size))


def find_best_subsets(X, y):
    """Branch and bound on cross-products, with all the nodes of one depth in one array."""
    gram, p = compute_scatter(X, y), X.shape[1]
    order = select_forward(gram, p)
    gram = gram[np.ix_([*order, p], [*order, p])]
    best = np.cumsum(np.linalg.cholesky(gram)[p, ::-1] ** 2)[::-1]
    masks = 2 ** np.arange(p + 1) - 1
    # Each node has the inverse Gram matrix of its undecided columns, bordered by the coefficients
    # and minus the RSS of the fit with all of them in. Sweeping a column leaves it out.
    inverse = np.linalg.inv(gram[:p, :p])
    coef = inverse @ gram[:p, p]
    nodes = np.block([[inverse, coef[:, None]], [coef, -best[p]]])[None]
    members = masks[-1:]
    for depth in range(p):
        rest, edge = nodes[:, 1:, 1:], nodes[:, 1:, :1]
        without = rest - edge * edge.transpose(0, 2, 1) / nodes[:, :1, :1]
        fewer, rss = members ^ (1 << depth), -without[:, -1, -1]
        sizes = np.bitwise_count(fewer)
        np.minimum.at(best, sizes, rss)
        is_best = rss == best[sizes]
        masks[sizes[is_best]] = fewer[is_best]
        nodes, members = np.concatenate([rest, without]), np.append(members, fewer)
        is_unpruned = -nodes[:, -1, -1] < best[np.bitwise_count(members & ((2 << depth) - 1))]
        nodes, members = nodes[is_unpruned], members[is_unpruned]
    return (masks[1:, None] >> np.argsort(order)) & 1 == 1


def test_forward_by_cv(compare_timings):
    (n, p), folds = (20_000, 50), KFold(5)
    X, y = make_linear_data(n, p, n_true=10, noise=0.2)
    ours = SubsetSelector(criterion="cv", n_features=10, cv=5, shuffle=False)

    def run_sequential_selector(module):
        # Ridge(0) is the faster of scikit-learn's two least-squares solvers.
        theirs = module.SequentialFeatureSelector(Ridge(0), n_features_to_select=10, cv=folds)
        return theirs.fit(X, y).get_support(indices=True)

    compare_timings(
        f"forward selection, 5-fold CV, 10 of {p}, n = {n:,}",
        fastreg=lambda: ours.fit(X, y).get_support(indices=True),
        numpy=lambda: select_forward_by_cv(X, y, 10, folds),
        # Worker processes slow it down, because each cross-validation is short.
        peers=[
            Peer(
                "scikit-learn",
                "sklearn.feature_selection",
                run_sequential_selector,
                algorithm="refits every candidate and fold",
            )
        ],
        check=np.array_equal,
        targets={"peers": 200},
        work={"rows": n},
    )


@pytest.mark.full_only
def test_forward_path(compare_timings):
    n, p = 3000, 300
    X, y = make_linear_data(n, p)

    def compute_coefficients():
        gram = compute_scatter(X, y)
        order = [*select_forward(gram, p), p]
        factor = np.linalg.cholesky(gram[np.ix_(order, order)]).T
        nested = np.cumsum(np.linalg.inv(factor[:p, :p]) * factor[:p, p], axis=1)
        return nested[np.argsort(order[:p])].T

    compare_timings(
        f"forward selection of every size, {n:,} × {p:,}",
        fastreg=lambda: SubsetSelector().fit(X, y).path_.coefs[1:],
        numpy=compute_coefficients,
        check=1e-8,
    )


@pytest.mark.full_only
def test_forward_with_a_factor(compare_timings):
    n, p, levels = 10_000, 10, 1000
    X, y = make_linear_data(n, p)
    codes = np.arange(n) % levels
    frame, y = pd.DataFrame(X).assign(level=pd.Categorical(codes)), y + 0.1 * np.sin(codes)

    def compute_rss_path():
        gram = compute_scatter(np.c_[X, np.eye(levels)[codes, 1:]], y)
        groups, selected, path = [[j] for j in range(p)] + [list(range(p, p + levels - 1))], [], []

        def rss(columns):
            return np.linalg.cholesky(gram[np.ix_([*columns, -1], [*columns, -1])])[-1, -1] ** 2

        while groups:
            best = min(groups, key=lambda g: n * np.log(rss(selected + g)) + np.log(n) * len(g))
            groups.remove(best)
            selected += best
            path.append(rss(selected))
        return np.array(path)

    compare_timings(
        f"forward selection with a factor of {levels:,} levels",
        fastreg=lambda: SubsetSelector().fit(frame, y).path_.rss[1:],
        numpy=compute_rss_path,
        check=1e-9,
    )


def test_backward(compare_timings):
    n, p = compare_timings.select_size((2000, 1000), quick=(810, 800))
    X, y = make_linear_data(n, p, n_true=5, noise=0.01)

    def eliminate():
        gram, columns = compute_scatter(X, y), np.arange(p)
        inverse = np.linalg.inv(gram[:p, :p])
        coef = inverse @ gram[:p, p]
        for last in range(p - 1, 4, -1):
            j = np.argmin(coef**2 / inverse.diagonal())
            row = inverse[j] / inverse[j, j]
            coef -= coef[j] * row
            inverse -= np.outer(inverse[j], row)
            columns[j], coef[j], inverse[j] = columns[last], coef[last], inverse[last]
            inverse[:, j] = inverse[:, last]
            coef, inverse = coef[:last], inverse[:last, :last]
        return np.sort(columns[:5])

    compare_timings(
        f"backward elimination to 5 of {p:,}, n = {n:,}",
        fastreg=lambda: SubsetSelector("backward", n_features=5).fit(X, y).get_support(True),
        numpy=eliminate,
        check=np.array_equal,
    )


def test_forward_wide(compare_timings):
    n, p = compare_timings.select_size((1000, 50_000), quick=(500, 10_000))
    X, y = make_linear_data(n, p, n_true=20, noise=0.02)

    def gram_schmidt():
        centered, residual, basis = X - X.mean(axis=0), y - y.mean(), np.zeros((20, n))
        squares, products, order = (
            np.einsum("ij,ij->j", centered, centered),
            residual @ centered,
            [],
        )
        for k in range(20):
            j = np.argmax(products**2 / squares)
            q = basis[k] = (centered[:, j] - (basis @ centered[:, j]) @ basis) / np.sqrt(squares[j])
            loadings = q @ centered
            squares -= loadings**2
            products -= (q @ residual) * loadings
            squares[j] = np.inf
            order.append(j)
        return np.sort(order)

    compare_timings(
        f"forward selection, 20 of {p:,}, n = {n:,}",
        fastreg=lambda: SubsetSelector(n_features=20).fit(X, y).get_support(indices=True),
        numpy=gram_schmidt,
        check=np.array_equal,
        work={"bytes": 22 * X.nbytes},
    )


@pytest.mark.parametrize("kind", [pytest.param("typical", marks=pytest.mark.full_only), "hard"])
def test_best_subsets(compare_timings, kind):
    if kind == "typical":
        (n, p), label = (2000, 40), "10 true"
        X, y = make_linear_data(n, p, correlation=0.5, n_true=10)
    else:  # subsets of one size nearly tie, so the bounds prune few nodes
        (n, p), label = (2000, compare_timings.select_size(22, quick=21)), "all true and equal"
        X, noise = np.split(np.random.default_rng(0).standard_normal((n, p + 1)), [p], axis=1)
        X = X + X.mean(axis=1, keepdims=True)
        y = X.sum(axis=1) + noise[:, 0]
    code = "t(summary(regsubsets(X, y, nvmax = ncol(X), really.big = TRUE))$which[, -1])"
    compare_timings(
        f"best subsets, {n:,} × {p}, {label}",
        fastreg=lambda: SubsetSelector("exhaustive").fit(X, y).path_.supports[1:],
        numpy=lambda: find_best_subsets(X, y),
        peers=[RPeer("R leaps", "leaps", code, {"X": X, "y": y})],
        check=0,
        targets={"peers": 20} if kind == "typical" else {},
    )


def test_f_filter(compare_timings):
    n, p = compare_timings.select_size((1_000_000, 100), quick=(200_000, 100))
    X, y = make_linear_data(n, p)

    def compute_f_values():
        centered = y - y.mean()
        squares = np.einsum("ij,ij->j", X, X) - n * X.mean(axis=0) ** 2
        r2 = (centered @ X) ** 2 / squares / (centered @ centered)
        return r2 / (1 - r2) * (n - 2)

    compare_timings(
        f"F filter, {n:,} × {p}",
        fastreg=lambda: FilterSelector().fit(X, y).scores_,
        numpy=compute_f_values,
        peers=[
            Peer("scikit-learn", "sklearn.feature_selection", lambda m: m.f_regression(X, y)[0])
        ],
        check=1e-9,
        targets={"peers": 3},
        work={"bytes": X.nbytes},
    )


@pytest.mark.full_only
def test_transform(compare_timings):
    n, p = 200_000, 100
    X, y = make_linear_data(n, p)
    ours, theirs = FilterSelector(50).fit(X, y), SelectKBest(f_regression, k=50).fit(X, y)
    compare_timings(
        f"keeping 50 of {p} columns, n = {n:,}",
        fastreg=lambda: ours.transform(X)[:100],
        numpy=None,
        peers=[Peer("scikit-learn", "sklearn", lambda _: theirs.transform(X)[:100])],
        work={"bytes": X.nbytes},
    )


@pytest.mark.full_only
@pytest.mark.parametrize("kind", ["pandas", "mixed pandas", "Polars", "CSR"])
def test_transform_of_other_storage(compare_timings, kind):
    n, p = 5_000, 200
    values, y = make_linear_data(n, p)
    names = [f"x{j}" for j in range(p)]
    X = {
        "pandas": lambda: pd.DataFrame(values, columns=names),
        "mixed pandas": lambda: pd.DataFrame(values, columns=names).astype({"x1": int}),
        "Polars": lambda: pl.DataFrame(values, schema=names),
        "CSR": lambda: sparse.random_array((n, p), density=0.1, format="csr", rng=0),
    }[kind]()
    ours, theirs = FilterSelector(10).fit(X, y), SelectKBest(f_regression, k=10).fit(X, y)

    def to_dense(chosen):
        return chosen.toarray() if sparse.issparse(chosen) else np.asarray(chosen)

    compare_timings(
        f"keeping 10 of {p} columns, n = {n:,}, {kind}",
        fastreg=lambda: ours.transform(X),
        numpy=None,
        peers=[Peer("scikit-learn", "sklearn", lambda _: theirs.transform(X))],
        check=lambda first, second: np.array_equal(to_dense(first), to_dense(second)),
    )
