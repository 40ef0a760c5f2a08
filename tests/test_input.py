import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastreg import LinearRegression, Ridge
from fastreg._design.dense import DenseDesign, IntegerDesign
from fastreg._io.arrays import read_matrix


@pytest.fixture
def rows(rng):
    X = rng.integers(0, 2, (200, 5)).astype(float)
    return X, X @ np.arange(5) + rng.normal(size=200)


def to_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def to_unaligned(X):
    records = np.zeros(len(X), [("flag", "u1"), ("values", "f8", X.shape[1])])
    records["values"] = X
    return records["values"]


def to_non_canonical_csr(X):
    """Each value split in two, in reverse column order, with 64-bit indices."""
    n, p = X.shape
    matrix = sparse.csr_matrix((n, p))
    matrix.data = np.tile(X[:, ::-1] / 2, 2).ravel()
    matrix.indices = np.tile(np.arange(p, dtype=np.int64)[::-1], 2 * n)
    matrix.indptr = np.arange(n + 1, dtype=np.int64) * 2 * p
    return matrix


ARRAY_FORMATS = {
    "read-only": to_read_only,
    "unaligned": to_unaligned,
    "big-endian": lambda X: X.astype(">f8"),
    "big-endian float32": lambda X: X.astype(">f4"),
    "float16": np.float16,
    "long double": np.longdouble,
    "integer": np.int8,
    "boolean": np.bool_,
    "object": lambda X: X.astype(object),
    "list": lambda X: X.tolist(),
    "masked": lambda X: np.ma.array(X, mask=False),
    "non-canonical CSR": to_non_canonical_csr,
    "boolean COO": lambda X: sparse.coo_array(X.astype(bool)),
    "float32 CSC": lambda X: sparse.csc_matrix(X, dtype=np.float32),
    "LIL": sparse.lil_array,
}


@pytest.mark.parametrize("kind", ARRAY_FORMATS)
def test_unusual_array_formats_give_same_fit(rows, kind):
    X, y = rows
    converted = ARRAY_FORMATS[kind](X)
    before = pickle.dumps(converted)
    model, expected = LinearRegression().fit(converted, y), LinearRegression().fit(X, y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-13)
    assert_allclose(model.predict(converted), expected.predict(X), atol=1e-13)
    assert pickle.dumps(converted) == before


def test_memory_mapped(rows, tmp_path):
    X, y = rows
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_array_equal(Ridge().fit(mapped, y).coef_, Ridge().fit(X, y).coef_)


@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, sparse.csr_array, sparse.csc_array]
)
@pytest.mark.parametrize("p", [5, 300, 5000])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_value_raises_with_location(rng, convert, p, value, word):
    X, y, weights = rng.normal(size=(40, p)), rng.normal(size=40), np.ones(40)
    weights[2] = 0
    model = Ridge().fit(convert(X), y)
    before = pickle.dumps(model)
    invalid_X, invalid_y = X.copy(), y.copy()
    invalid_X[[17, 17, 30], [3, 4, 0]] = invalid_y[9] = value
    with pytest.raises(ValueError, match=f"X contains {word}.* row 17, column 3"):
        model.fit(convert(invalid_X), y, weights)
    with pytest.raises(ValueError, match=f"X contains {word}.* row 17, column 3"):
        model.predict(convert(invalid_X))
    with pytest.raises(ValueError, match=f"y contains {word}.* row 9\\."):
        model.fit(convert(X), invalid_y, weights)
    weights[21] = abs(value)
    with pytest.raises(ValueError, match=f"sample_weight contains {word}.* row 21\\."):
        model.fit(convert(X), y, weights)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: (X[:0], y[:0]), "0 sample"),
        (lambda X, y: (X[:, :0], y), "0 feature"),
        (lambda X, y: (X[:, 0], y), "Reshape your data"),
        (lambda X, y: (X, y[1:]), "X has 200 rows, but y has 199"),
        (lambda X, y: (X, y, np.ones(3)), "sample_weight has 3"),
        (lambda X, y: (X, y, np.r_[1, 1, -1, np.ones(197)]), "negative at row 2"),
        (lambda X, y: (X, y, np.zeros(200)), "Every sample_weight is zero"),
        (lambda X, y: (X * 1e200, y), "overflow"),
        (lambda X, y: (X * [1, 1e-200, 1, 1, 1], y), "column 1, has values so small"),
        (lambda X, y: (X + 1j, y), "Complex"),
        (lambda X, y: (X.astype("m8[s]"), y), "dates or durations"),
        (lambda X, y: (np.full(X.shape, "a"), y), "X must hold numbers"),
        (lambda X, y: (np.ma.masked_equal(X, X[0, 0]), y), "missing value at row 0, column 0"),
    ],
)
def test_invalid_input_raises_with_cause(rows, change, message):
    with pytest.raises(ValueError, match=message):
        LinearRegression().fit(*change(*rows))


@pytest.mark.parametrize(
    "parameters",
    [
        {"alpha": -1},
        {"alpha": np.nan},
        {"alpha": [1, 2]},
        {"solver": "svd"},
        {"n_jobs": 0},
        {"fit_intercept": "no"},
        {"penalty_factor": [1]},
        {"penalty_factor": [1, 1, 1, 1, -1]},
    ],
)
def test_invalid_parameter_raises_with_name(rows, parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        Ridge(**parameters).fit(*rows)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_extreme_units(rows, scale):
    X, y = rows
    expected = LinearRegression().fit(X, y).coef_
    assert_allclose(LinearRegression().fit(X * scale, y).coef_ * scale, expected, rtol=1e-13)
    assert_allclose(LinearRegression().fit(X, y * scale).coef_ / scale, expected, rtol=1e-13)
    assert_allclose(LinearRegression().fit(X, y, scale).coef_, expected, rtol=1e-13)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_dropped_rows(rng, rows, convert):
    (X, y), weights = rows, rng.uniform(1, 2, 200)
    expected = Ridge().fit(X[4:], y[4:], weights[4:])
    X[0, 1] = y[1] = weights[2] = np.nan
    X[3], weights[3] = np.inf, 0
    model = Ridge(missing="drop").fit(convert(X), y, weights)
    assert model.n_dropped_ == 3
    assert_allclose(model.coef_, expected.coef_, rtol=1e-13)
    assert_array_equal(np.isnan(model.predict(convert(X[:3]))), [True, False, False])
    assert model.score(convert(X), y, weights) == pytest.approx(
        expected.score(X[4:], y[4:], weights[4:])
    )
    with pytest.raises(ValueError, match="infinity at row 3"):
        model.fit(convert(X), y)


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_tall_integers_are_read_in_place_over_their_whole_range(rng, dtype, order):
    size = np.dtype(dtype).itemsize
    values = np.frombuffer(rng.bytes(20_003 * 40 * size), f"u{size}").reshape(-1, 40, order=order)
    X = values > 100 if dtype == "?" else values.view(dtype)
    y, weights = rng.normal(size=len(X)), rng.integers(0, 3, len(X))
    tracemalloc.start()
    LinearRegression().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.size
    model, expected = (LinearRegression().fit(Z, y, weights) for Z in (X, X.astype(float)))
    assert_allclose(model.coef_, expected.coef_, rtol=1e-9)
    assert_allclose(model.predict(X[::-2]), expected.predict(X[::-2].astype(float)), atol=1e-12)


@pytest.mark.parametrize("part", ["indices", "indptr"])
@pytest.mark.parametrize("value", [-1, 10**6])
def test_corrupt_sparse_matrix_raises(rows, part, value):
    X = sparse.csr_array(rows[0])
    getattr(X, part)[100] = value
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        LinearRegression().fit(X, rows[1])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((1001, 3), IntegerDesign), ((1000, 3), DenseDesign), ((1200, 60), DenseDesign)],
)
def test_only_tall_integer_arrays_are_read_in_place(shape, expected):
    assert type(read_matrix(np.ones(shape, np.int32))) is expected
