"""The subset searches against brute force."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

from fastreg import SubsetSelector

METHODS = ["forward", "backward", "stepwise", "exhaustive"]


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """Brute force makes thousands of small fits, which BLAS's threads only slow down."""
    with threadpool_limits(1):
        yield


@pytest.fixture(params=[*METHODS, "forward by rows", "stepwise by rows"])
def method(request, monkeypatch):
    """Wide data is searched without its moments. Here small problems are too."""
    name, _, uses_rows = request.param.partition(" ")
    if uses_rows:
        monkeypatch.setattr("fastreg._estimators.subset_selector.prefers_rows", lambda *_: True)
    return name


class BruteForce:
    """Fits any subset of a frame's columns from scratch."""

    def __init__(self, X, y, weights=None, intercept=True):
        frame = pd.DataFrame(X)
        self.blocks = [pd.get_dummies(frame[[name]]).to_numpy(float) for name in frame]
        self.n, self.p, self.intercept = len(y), len(self.blocks), intercept
        self.y, self.w = y, np.ones(self.n) if weights is None else weights
        self.fits = {}

    def fit(self, subset):
        key = frozenset(subset)
        if key not in self.fits:
            ones = np.ones((self.n, int(self.intercept)))
            A = np.hstack([ones, *(self.blocks[j] for j in key)]) * np.sqrt(self.w)[:, None]
            z = self.y * np.sqrt(self.w)
            coef, _, rank, _ = np.linalg.lstsq(A, z, rcond=1e-10)
            self.fits[key] = np.sum((z - A @ coef) ** 2), rank
        return self.fits[key]

    def score(self, subset, criterion="bic"):
        (rss, df), n = self.fit(subset), self.n
        if criterion == "cp":
            full_rss, full_df = self.fit(range(self.p))
            return rss / (full_rss / (n - full_df)) - n + 2 * df
        deviance = n * (np.log(2 * np.pi * rss / n) + 1) - np.log(self.w).sum()
        return deviance + (np.log(n) if criterion == "bic" else 2) * (df + 1)

    def list_subsets(self, size, keep=()):
        rest = [j for j in range(self.p) if j not in keep]
        return [{*keep, *more} for more in combinations(rest, size - len(keep))]

    def list_additions(self, subset):
        return [subset | {j} for j in range(self.p) if j not in subset]

    def list_removals(self, subset, keep=()):
        return [subset - {j} for j in subset if j not in keep]

    def compute_best_score(self, subsets, criterion="bic"):
        return min((self.score(subset, criterion) for subset in subsets), default=np.inf)


def get_subsets(model):
    return [set(np.flatnonzero(support).tolist()) for support in model.path_.supports]


def create_correlated_data(seed, n=60, p=9):
    """Columns so strongly correlated that the methods disagree."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3)) @ rng.normal(size=(3, p)) + 0.4 * rng.normal(size=(n, p))
    return X, X @ (rng.normal(size=p) * (rng.random(p) < 0.6)) + rng.normal(size=n) + 3


def create_categorical_data(seed, nested, n=160):
    rng = np.random.default_rng(seed)
    X, y = create_correlated_data(seed, n, 4)
    frame = pd.DataFrame(X, columns=list("abcd"))
    codes = [rng.integers(levels, size=n) for levels in (2, 6, 36 if seed % 2 else 12)]
    if nested:
        codes[1] = codes[2] // 2
        codes[0] = np.where(codes[2] < 2, 2, codes[0])  # shares one contrast with the others
    for position, code in enumerate(codes):
        frame.insert(2 * position, f"f{position}", pd.Categorical(code))
        y = y + rng.normal(size=36)[code] * rng.choice([0, 0.5, 2])
    return frame, y


def check_search(model, brute_force, keep=()):
    """Every step is the best of those that the method may take."""
    subsets, name = get_subsets(model), model.criterion
    scores = [brute_force.score(subset, name) for subset in subsets]
    assert subsets[0] == set(keep)
    assert [len(subset) for subset in subsets] == list(range(len(keep), len(keep) + len(subsets)))
    assert_allclose(model.path_.scores, scores, rtol=1e-9, atol=1e-7)
    assert_allclose(model.path_.rss, [brute_force.fit(subset)[0] for subset in subsets], rtol=1e-9)
    assert brute_force.score(np.flatnonzero(model.support_), name) == pytest.approx(min(scores))
    if model.method != "exhaustive":
        assert brute_force.fit(subsets[-1])[1] == brute_force.fit(range(brute_force.p))[1]
    for i, subset in enumerate(subsets):
        alternatives = []
        if model.method in ("forward", "stepwise") and i:
            alternatives += brute_force.list_additions(subsets[i - 1])
        if model.method in ("backward", "stepwise") and i + 1 < len(subsets):
            alternatives += brute_force.list_removals(subsets[i + 1], keep)
        if model.method == "exhaustive":
            alternatives += brute_force.list_subsets(len(subset), keep)
        if model.method != "backward":  # the others skip a dependent column
            alternatives = [
                alternative
                for alternative in alternatives
                if all(
                    brute_force.fit(reduced)[1] < brute_force.fit(alternative)[1]
                    for reduced in brute_force.list_removals(alternative)
                )
            ]
        assert scores[i] <= brute_force.compute_best_score(alternatives, name) + 1e-7


@pytest.mark.parametrize("seed", range(12))
def test_numeric_columns(method, seed):
    X, y = create_correlated_data(seed, p=2 + seed % 9)
    weights = np.random.default_rng(seed).uniform(0.2, 3, len(y)) if seed % 2 else None
    keep, intercept = [(), (1,), (), (0, 1)][seed % 4], seed % 5 != 0
    criterion = ["aic", "bic", "cp"][seed % 3]
    model = SubsetSelector(method, criterion=criterion, keep=keep, fit_intercept=intercept)
    check_search(model.fit(X, y, weights), BruteForce(X, y, weights, intercept), keep)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_categorical_columns(method, nested, seed):
    X, y = create_categorical_data(seed, nested)
    keep, intercept = [(), (), (2,)][seed % 3], seed != 4
    criterion = ["aic", "bic", "cp"][seed // 2 % 3]
    model = SubsetSelector(method, criterion=criterion, keep=keep, fit_intercept=intercept)
    brute_force = BruteForce(X, y, None, intercept)
    check_search(model.fit(X, y), brute_force, keep)
    assert_allclose(
        np.sum((y - model.predict(X)) ** 2), brute_force.fit(np.flatnonzero(model.support_))[0]
    )
    if method == "exhaustive":
        all_subsets = [
            s for size in range(len(keep), 8) for s in brute_force.list_subsets(size, keep)
        ]
        assert model.path_.scores.min() == pytest.approx(
            brute_force.compute_best_score(all_subsets, criterion)
        )


@pytest.mark.parametrize("seed", range(6))
def test_dependent_columns(method, seed):
    X, y = create_correlated_data(seed, p=5)
    X = np.c_[X, X[:, 0], X[:, 1] - 2 * X[:, 2], np.full(len(y), 0.1), X[:, :4].sum(axis=1)]
    X = X[:, np.random.default_rng(seed).permutation(9)]
    model = SubsetSelector(method).fit(X, y)
    check_search(model, BruteForce(X, y))
    assert model.path_.sizes[-1] == 5


@pytest.mark.parametrize("shape", [(200, 21), (200, 33), (12, 30)])
@pytest.mark.parametrize("seed", range(3))
def test_small_subsets_of_many_columns(shape, seed):
    X, y = create_correlated_data(seed, *shape)
    model = SubsetSelector("exhaustive", n_features=3).fit(X, y)
    X, y = X - X.mean(axis=0), y - y.mean()
    for size in (1, 2, 3):
        all_subsets = np.array(list(combinations(range(X.shape[1]), size)))
        q = np.linalg.qr(X[:, all_subsets].transpose(1, 0, 2))[0]
        assert get_subsets(model)[size] == set(all_subsets[np.square(y @ q).sum(axis=1).argmax()])


@pytest.mark.parametrize("seed", range(4))
def test_every_size_of_twenty_columns_on_any_number_of_threads(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(50, 20)) + seed % 2 * rng.normal(size=(50, 1))
    y = X @ rng.choice([-1, 1], 20) * (seed > 1) + rng.normal(size=50)
    # Every subset's residual cross-products, doubling their number with each column.
    grams, sizes = np.cov(np.c_[X, y].T)[None] * 49, np.zeros(1, int)
    for _ in range(20):
        rest, edge = grams[:, 1:, 1:], grams[:, 1:, :1]
        grams = np.concatenate([rest, rest - edge * edge.transpose(0, 2, 1) / grams[:, :1, :1]])
        sizes = np.append(sizes, sizes + 1)
    expected = np.full(21, np.inf)
    np.minimum.at(expected, sizes, grams.ravel())
    for n_jobs in (1, 2, 5):
        model = SubsetSelector("exhaustive", n_jobs=n_jobs).fit(X, y)
        assert_allclose(model.path_.rss, expected, rtol=1e-9)


def test_the_methods_differ():
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 200))
    X, y = np.c_[a, b, a + b + 0.5 * noise], a + b + 0.01 * rng.normal(size=200)
    chosen = {m: SubsetSelector(m, n_features=2).fit(X, y).get_support(True) for m in METHODS}
    assert 2 in chosen.pop("forward")
    assert all(columns.tolist() == [0, 1] for columns in chosen.values())
