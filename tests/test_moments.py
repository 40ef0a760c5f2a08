import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastreg import LinearRegression, Moments
from fastreg._design.composite import CompositeDesign
from fastreg._design.dense import DenseDesign
from fastreg._design.sparse import SparseDesign
from fastreg._design.subsets import RowSubsetDesign
from fastreg._io.reader import Reader
from fastreg._moments import accumulation, deflation, factorization
from fastreg._moments.accumulation import accumulate_group_moments, accumulate_moments
from tests.calls import record_calls
from tests.exact import compute_exact_moments

STORAGES = {
    "C": lambda X: DenseDesign(X),
    "Fortran": lambda X: DenseDesign(np.asfortranarray(X)),
    "float32": lambda X: DenseDesign(X.astype(np.float32)),
    "Fortran float32": lambda X: DenseDesign(np.asfortranarray(X, np.float32)),
    "strided": lambda X: DenseDesign(X.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3]),
    "reversed": lambda X: DenseDesign(X[::-1, ::-1].copy()[::-1, ::-1]),
    "row subset": lambda X: RowSubsetDesign(DenseDesign(X[::-1].copy()), np.arange(len(X))[::-1]),
    "CSR": lambda X: SparseDesign(sparse.csr_array(X)),
    "CSC": lambda X: SparseDesign(sparse.csc_array(X)),
    "joined": lambda X: CompositeDesign([DenseDesign(column[:, None]) for column in X.T]),
    "mixed": lambda X: CompositeDesign(
        [
            SparseDesign(sparse.csr_array(part)) if j % 2 else DenseDesign(part)
            for j, part in enumerate(np.array_split(X, min(4, X.shape[1]), axis=1))
        ]
    ),
}


def read_dataset(X, y=None, weights=None):
    return Reader("test").read_dataset(X, y, weights)


def assert_same_covariance(actual, expected, tolerance):
    scale = np.sqrt(expected.diagonal())
    assert (np.abs(actual - expected) <= tolerance * np.outer(scale, scale)).all()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("n", "p"), [(1, 1), (9, 2), (531, 7), (203, 34), (45, 211)])
def test_products_are_exact_for_every_stride_and_shape(rng, storage, n, p):
    # Small integers make every product exact.
    X = (rng.integers(-9, 9, (n, p)) * (rng.random((n, p)) < 0.3)).astype(float)
    X[:, ::5] += 100
    design, origin = STORAGES[storage](X), np.arange(p, dtype=float)
    assert_array_equal(design.to_dense(), X)
    for k in (1, 3):
        coef, values = (rng.integers(-9, 9, (size, k)).astype(float) for size in (p, n))
        assert_array_equal(design.dot(coef, origin, np.ones(k)), (X - origin) @ coef + 1)
        assert_array_equal(design.transposed_dot(values, origin), (X - origin).T @ values)
    for indexer in (slice(n // 2, n), rng.integers(n, size=20)):
        assert_array_equal(design.take(indexer).to_dense(), X[indexer])

    data = read_dataset(X, weights=rng.uniform(0.1, 3, n))
    data.X = design
    moments = accumulate_moments(data)
    assert_allclose(moments.mean, np.average(X, axis=0, weights=data.weights), atol=1e-12)
    assert_allclose(
        moments.cov, np.cov(X.T, aweights=data.weights, bias=True, rowvar=True), atol=1e-11
    )

    X[n // 2, p - 1] = np.inf
    assert [found.tolist() for found in STORAGES[storage](X).find_non_finite()] == [
        [n // 2],
        [p - 1],
        [np.inf],
    ]


@pytest.mark.parametrize("p", [*range(1, 27), 94, 95, 96, 97, 98, 193, 650])
def test_every_width(rng, p):
    X = rng.normal(size=(700, p))
    assert_allclose(accumulate_moments(read_dataset(X)).cov, np.cov(X.T, bias=True), atol=1e-13)


@pytest.mark.parametrize("order", ["sorted", "outlier first", "uneven weights"])
def test_moments_are_accurate_for_large_offsets_in_any_order(rng, order):
    X, weights = rng.normal(size=(1000, 3)) + np.array([1e12, -3e7, 0]), None
    if order == "sorted":
        X = np.sort(X, axis=0)
    elif order == "outlier first":
        X[0] = 1e15
    else:
        weights = np.full(1000, 1e-30)
        weights[:5] = 1
        X[:5] += 1e9
    mean, cov = compute_exact_moments(X, weights)
    moments = Moments.from_data(X, sample_weight=weights)
    assert_allclose(moments.mean, mean, rtol=1e-14)
    assert_same_covariance(moments.cov, cov, 1e-13)


def test_select_resolves_negative_indices_and_masks(rng):
    X, y = rng.normal(size=(20, 3)), rng.normal(size=20)
    moments, expected = Moments.from_data(X, y), np.c_[X[:, 2], y].mean(axis=0)
    assert_allclose(moments.select([-1]).mean, expected)
    assert_allclose(moments.select([False, False, True]).mean, expected)
    with pytest.raises(IndexError):
        moments.select([3])


def test_any_split_merges_to_the_whole(rng):
    X, weights = rng.normal(size=(300, 4)) + 1e10, rng.uniform(0, 2, 300)
    cuts = [0, 1, 2, 2, 50, 299]
    parts = zip(np.split(X, cuts), np.split(weights, cuts), strict=True)
    merged = sum(Moments.from_data(rows[:, :3], rows[:, 3], w) for rows, w in parts)
    mean, cov = compute_exact_moments(X, weights)
    assert merged.n_samples == 300
    assert merged.total_weight == pytest.approx(weights.sum())
    assert merged.log_weight_sum == pytest.approx(np.log(weights).sum())
    assert_allclose(merged.mean, mean, rtol=1e-15)
    assert_same_covariance(merged.cov, cov, 1e-13)


def test_moments_of_other_columns_do_not_merge():
    with pytest.raises(ValueError, match="2 columns and 0 targets cannot merge"):
        Moments.from_data(np.eye(2)) + Moments.from_data(np.eye(3))


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_groups_in_one_pass(rng, store):
    X, weights = rng.normal(size=(3000, 4)), rng.uniform(1, 2, 3000)
    labels = rng.choice([0, 1, 3], 3000)
    X[:, 0] += 1e9 * labels
    groups = accumulate_group_moments(read_dataset(store(X), weights=weights), labels, 4)
    assert [group.n_samples for group in groups] == np.bincount(labels).tolist()
    for label in (0, 1, 3):
        rows = labels == label
        expected = np.cov((X[rows] - X[rows][0]).T, aweights=weights[rows], bias=True)
        assert_same_covariance(groups[label].cov, expected, 1e-12)


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, np.float32, lambda X: X[:, ::2]])
def test_tall_data_is_not_copied(rng, layout):
    X, y = layout(rng.random((100_000, 60))), rng.random(100_000)
    tracemalloc.start()
    LinearRegression().fit(X, y, sample_weight=y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * X.nbytes


@pytest.mark.parametrize(
    ("n", "dependent_count", "expected"),
    [(2001, 0, "cholesky"), (2000, 1, "qr"), (2001, 1, "deflation"), (2001, 6, "qr")],
)
def test_factorization_route(monkeypatch, rng, n, dependent_count, expected):
    householder = record_calls(monkeypatch, deflation, "factor_by_householder")
    residuals = record_calls(monkeypatch, deflation, "_compute_residual_products")
    X = rng.normal(size=(n, 10))
    X[:, :dependent_count] = X[:, -1:] + 1e-6 * X[:, :dependent_count]
    singular_values = np.linalg.svdvals(Moments.from_data(X).products)
    assert_allclose(singular_values, np.linalg.svdvals(X - X.mean(axis=0)), rtol=1e-8)
    assert (bool(householder), bool(residuals)) == (expected == "qr", expected == "deflation")


@pytest.mark.parametrize(("row_count", "is_rotated"), [(16, True), (17, False)])
def test_small_batch_uses_qr_update(monkeypatch, rng, row_count, is_rotated):
    calls = record_calls(monkeypatch, factorization, "update_centered_qr")
    X = rng.normal(size=(40 + row_count, 3))
    moments = factorization.update_moments(Moments.from_data(X[:40]), read_dataset(X[40:]))
    assert_allclose(moments.cov, np.cov(X.T, bias=True), atol=1e-13)
    assert bool(calls) == is_rotated


@pytest.mark.parametrize(("store", "is_one_pass"), [(np.asarray, True), (sparse.csr_array, False)])
def test_dense_groups_share_one_pass(monkeypatch, rng, store, is_one_pass):
    calls = record_calls(monkeypatch, accumulation, "compute_scatter")
    accumulate_group_moments(read_dataset(store(rng.normal(size=(60, 3)))), np.arange(60) % 2, 2)
    assert len(calls) == (0 if is_one_pass else 2)


def test_gram_and_root_take_their_documented_keyword(rng):
    X = rng.normal(size=(20, 3))
    moments = Moments.from_data(X)
    root = moments.root(centred=False)
    assert_allclose(moments.gram(centred=False), X.T @ X)
    assert_allclose(root.T @ root, X.T @ X)
