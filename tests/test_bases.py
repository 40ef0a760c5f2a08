import itertools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import PolynomialBasis, PolynomialRegression, RBFBasis, RBFRegression


@pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")
@parametrize_with_checks(
    [PolynomialBasis(), RBFBasis(), PolynomialRegression(), RBFRegression()],
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("transformer", [PolynomialBasis(), RBFBasis(5)])
@pytest.mark.parametrize(
    "check", ["transformer_get_feature_names_out", "transformer_get_feature_names_out_pandas"]
)
def test_feature_name_protocol(transformer, check):
    getattr(estimator_checks, f"check_{check}")(type(transformer).__name__, transformer)


@pytest.mark.parametrize(
    ("p", "degree", "interactions"), list(itertools.product([1, 2, 5], [1, 2, 4], [True, "only"]))
)
def test_monomials_are_scikit_learns(rng, p, degree, interactions):
    X = rng.normal(size=(301, p))
    theirs = PolynomialFeatures(degree, interaction_only=interactions == "only", include_bias=False)
    ours = PolynomialBasis(degree, interactions=interactions)
    assert_allclose(ours.fit_transform(X), theirs.fit_transform(X), rtol=1e-14)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    assert_array_equal(ours.powers_, theirs.powers_)


def test_powers_without_interactions():
    basis = PolynomialBasis(3, interactions=False).fit([[2, 3]])
    assert basis.transform([[2, 3]]).tolist() == [[2, 3, 4, 9, 8, 27]]
    assert list(basis.get_feature_names_out(["a", "b"])) == ["a", "b", "a^2", "b^2", "a^3", "b^3"]


@pytest.mark.parametrize("n", [1, 7, 8, 9, 700])
@pytest.mark.parametrize("p", [1, 3])
def test_rbf_values_equal_formula(rng, n, p):
    X, centers, widths = rng.normal(size=(n, p)), rng.normal(size=(6, p)), rng.uniform(0.1, 2, 6)
    expected = np.exp(-cdist(X, centers, "sqeuclidean") / (2 * widths**2))
    basis = RBFBasis(centers, widths, normalize=False)
    assert_allclose(basis.fit_transform(X), expected, rtol=1e-12, atol=1e-99)


def test_width_is_in_scaled_units_only_for_several_columns(rng):
    X = rng.normal(size=(50, 2)) * [1, 1000]
    Z = X / X.std(axis=0)
    several = RBFBasis(X[:3], 0.7).fit_transform(X)
    assert_allclose(several, np.exp(-cdist(Z, Z[:3], "sqeuclidean") / 0.98))
    one = RBFBasis(X[:3, 1], 700).fit_transform(X[:, 1:])
    assert_allclose(one, np.exp(-(((X[:, 1:] - X[:3, 1]) / 700) ** 2) / 2))


def test_fitted_centers_do_not_depend_on_units_or_origin(rng):
    X = rng.normal(size=(500, 2))
    moved = X * [1e-4, 3e3] + [5, 1.7e9]
    assert_allclose(RBFBasis().fit_transform(moved), RBFBasis().fit_transform(X), atol=1e-7)


@pytest.mark.parametrize("n", [600, 10_000])
def test_fitted_centers_are_about_as_good_as_k_means(rng, n):
    X = rng.lognormal(0, 0.5, size=(n, 2))
    X = X[X[:, 0].argsort()]
    centers = RBFBasis(15, normalize=False).fit(X).centers_
    best = KMeans(15, n_init=1, random_state=0).fit(X).inertia_
    assert cdist(X, centers, "sqeuclidean").min(axis=1).sum() < 1.2 * best


def test_centers_follow_sample_weight():
    x = np.linspace(0, 1, 200)[:, None]
    assert RBFBasis(4).fit(x, sample_weight=np.where(x[:, 0] < 0.2, 1e6, 1)).centers_.max() < 0.2


def test_no_more_centers_than_distinct_rows():
    basis = RBFBasis(20).fit(np.repeat([0.1, 0.2, 0.7], 30)[:, None])
    assert_allclose(basis.centers_.ravel(), [0.1, 0.2, 0.7])
    assert RBFBasis().fit_transform(np.full((5, 2), 3.3)).tolist() == [[1.0]] * 5


@pytest.mark.parametrize("library", [pd, pl])
def test_categories_follow_the_basis_as_indicators(library):
    frame = library.DataFrame({"site": ["b", "a", "b"], "x": [1.0, 2.0, 3.0]})
    basis = PolynomialBasis().fit(frame)
    assert list(basis.get_feature_names_out()) == ["x", "x^2", "site[a]", "site[b]"]
    assert basis.transform(frame[["x", "site"]]).tolist() == [
        [1, 1, 0, 1],
        [2, 4, 1, 0],
        [3, 9, 0, 1],
    ]
    with pytest.raises(ValueError, match="needs a numeric column"):
        basis.fit(frame[["site"]])


def test_centers_in_a_frame_are_matched_by_name():
    frame = pd.DataFrame({"a": [0.0, 1.0, 2.0], "b": [5.0, 7.0, 6.0]})
    assert RBFBasis(frame[["b", "a"]]).fit(frame).centers_.tolist() == frame.to_numpy().tolist()


def test_pandas_output(rng):
    frame = pd.DataFrame(rng.normal(size=(9, 2)), columns=["a", "b"], index=range(10, 19))
    out = PolynomialBasis().set_output(transform="pandas").fit_transform(frame)
    assert_allclose(out["a b"], frame.a * frame.b)
    assert out.index.equals(frame.index)


@pytest.mark.parametrize("basis", [PolynomialBasis(3), RBFBasis(4)])
def test_any_storage_gives_the_same_matrix(rng, basis):
    X = rng.integers(-3, 4, size=(150, 3))
    expected = basis.fit_transform(X.astype(float))
    basis = pickle.loads(pickle.dumps(basis))
    for same in X, X.astype("f4", order="F"), X.astype(">f8"), sparse.csc_array(X), pl.DataFrame(X):
        assert_array_equal(sparse.csr_array(basis.transform(same)).toarray(), expected)


@pytest.mark.parametrize("kind", [PolynomialBasis, RBFBasis])
def test_missing_values(rng, kind):
    X = rng.normal(size=(30, 2))
    X[4, 1] = np.nan
    with pytest.raises(ValueError, match="row 4, column 1"):
        kind().fit(X)
    out = kind(missing="drop").fit_transform(X)
    assert np.isnan(out[4]).all()
    assert_allclose(np.delete(out, 4, 0), kind().fit_transform(np.delete(X, 4, 0)))


def test_oversized_basis_raises_memory_error_with_size(rng):
    X = rng.normal(size=(10, 200))
    with pytest.raises(MemoryError, match=r"degree 4 in 200 columns has 70,058,750 terms.* GB"):
        PolynomialRegression(4).fit(X, X[:, 0])
    with pytest.raises(MemoryError, match="terms"):
        PolynomialBasis(500).fit(X)
    with pytest.raises(MemoryError, match="500,000 centers"):
        RBFRegression(np.arange(5e5)).fit(X[:, :1], X[:, 0])
    with pytest.raises(MemoryError, match="10,000,000 × 20,300"):
        PolynomialBasis(2).fit(X).transform(np.broadcast_to(0.0, (10_000_000, 200)))


@pytest.mark.parametrize(
    ("basis", "message"),
    [
        (PolynomialBasis(0), "degree must be"),
        (PolynomialBasis(2.5), "degree must be"),
        (PolynomialBasis(interactions="yes"), "interactions must be"),
        (RBFBasis(0), "centers must be"),
        (RBFBasis([1, 2, 3]), r"centers has shape \(3,\)"),
        (RBFBasis([[1, np.nan]]), "centers contains NaN"),
        (RBFBasis(3, 0), "width must be"),
        (RBFBasis(3, [1, 2]), "width has 2 entries, for 3 centers"),
        (RBFBasis(scales=[1]), "scales has 1 entries"),
    ],
)
def test_invalid_parameters_raise(rng, basis, message):
    with pytest.raises(ValueError, match=message):
        basis.fit(rng.normal(size=(10, 2)))


@pytest.mark.parametrize("labels", [[0, 1, 2], [2019, 2020, 2021]])
def test_centers_labeled_by_numbers_are_matched_by_label(rng, labels):
    frame = pd.DataFrame(rng.normal(size=(30, 3)), columns=labels)
    assert_array_equal(RBFBasis(frame[labels[::-1]][:4]).fit(frame).centers_, frame[:4])


@pytest.mark.parametrize("interactions", [True, False, "only"])
@pytest.mark.parametrize("degree", [1, 2, 4])
def test_sparse_rows_expand_to_sparse_rows(rng, degree, interactions):
    X = rng.normal(size=(200, 6)) * (rng.uniform(size=(200, 6)) < 0.4)
    basis = PolynomialBasis(degree, interactions=interactions).fit(X)
    expanded = basis.transform(sparse.csc_array(X))
    assert isinstance(expanded, sparse.csr_array)
    assert expanded.has_canonical_format
    assert_array_equal(expanded.toarray(), basis.transform(X))
    assert isinstance(basis.transform(sparse.csr_matrix(X)), sparse.csr_matrix)
    assert basis.transform(sparse.csr_array((3, 6))).nnz == 0


def test_sparse_terms_are_never_listed():
    X = sparse.csr_array(([2.0, 3.0], [0, 199_999], [0, 2]), shape=(1, 200_000))
    expanded = PolynomialBasis().fit_transform(X)
    assert expanded.data.tolist() == [2, 3, 4, 6, 9]
    assert expanded.indices.tolist() == [0, 199_999, 200_000, 399_999, expanded.shape[1] - 1]


@pytest.mark.parametrize("store", [np.array, sparse.csr_array, pd.DataFrame])
def test_terms_that_overflow_raise(store):
    X = store(np.array([[1.0, 2.0], [-1e200, 0.0]]))
    with pytest.raises(ValueError, match=r"as large as 1e\+200.*degree 2 overflow"):
        PolynomialBasis().fit_transform(X)
    assert PolynomialBasis(interactions="only").fit_transform(X).max() == 2
