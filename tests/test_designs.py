"""Every operation of every Design, against its dense NumPy matrix."""

import re
import tracemalloc
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.interpolate import BSpline
from sklearn.preprocessing import PolynomialFeatures

import fastreg
from fastreg import LinearRegression, Ridge
from fastreg._design import base, categorical, cross_products
from fastreg._design import sparse as sparse_module
from fastreg._design.additive.design import AdditiveDesign, AdditiveInputs
from fastreg._design.additive.groups import Group, GroupLayout, Margin
from fastreg._design.base import Design
from fastreg._design.basis.base import BasisDesign
from fastreg._design.basis.polynomial import PolynomialExpansion
from fastreg._design.basis.radial import RBFExpansion
from fastreg._design.categorical import MISSING, UNSEEN, CategoricalDesign
from fastreg._design.composite import CompositeDesign, split_sparse
from fastreg._design.cross_products import compute_cross_products, compute_row_kernel
from fastreg._design.dense import DenseDesign, IntegerDesign
from fastreg._design.expression import ExpressionDesign, Node, Program
from fastreg._design.group_sums import add_by_group
from fastreg._design.interaction import create_interaction
from fastreg._design.kronecker import KroneckerDesign
from fastreg._design.layout import make_row_major, materialize, to_column_major
from fastreg._design.sparse import SparseDesign
from fastreg._io import schema
from fastreg._solvers.fixed_effects.design import AbsorbedDesign
from fastreg._solvers.fixed_effects.structure import FactorStructure
from tests.calls import record_calls

N = 301


def make_dense(rng, dtype=np.float64, order="C"):
    array = np.asarray(rng.normal(3, 2, (N, 9)), dtype, order=order)
    return DenseDesign(array), array.astype(np.float64)


def make_integer(rng):
    array = rng.integers(-5, 9, (N, 4), np.int16)
    return IntegerDesign(array), array.astype(np.float64)


def make_sparse(rng, container=sparse.csr_array, has_full_column=False):
    array = rng.normal(size=(N, 12)) * (rng.random((N, 12)) < 0.15)
    if has_full_column:
        array[:, 5] = rng.normal(50, 1, N)
    return SparseDesign(container(array)), array


def make_categorical(rng, width=6, has_unseen=False):
    fractions = rng.dirichlet(np.ones(width + 1))[1:]
    codes = rng.integers(width + 1 + has_unseen, size=N, dtype=np.int32)
    encoding = np.vstack([np.eye(width), np.zeros(width), fractions])
    return CategoricalDesign(codes, fractions), encoding[codes]


def make_absorbed(rng):
    source, array = make_dense(rng)
    structure = FactorStructure([np.arange(N) % 20, np.arange(N) % 7], [20, 7])
    table, origin, mask = rng.normal(size=(2, 27, 8)), rng.normal(size=9), np.ones(9)
    effects = np.hstack(table)[:, :9]
    fitted = effects[structure.codes[0]] + effects[20 + structure.codes[1]]
    design = AbsorbedDesign(source, origin, mask, structure.codes, structure.split_table(table))
    return design, array - origin - fitted


def make_composite(*pairs):
    designs, arrays = zip(*pairs, strict=True)
    return CompositeDesign(designs), np.hstack(arrays)


def take_rows(rng, design, array):
    index = rng.integers(N, size=N)
    return design.take(index), array[index]


def select_columns(design, array):
    return design.select_columns(np.array([3, 0, 2])), array[:, [3, 0, 2]]


def make_polynomial(rng):
    design, array = select_columns(*make_dense(rng))
    expanded = PolynomialFeatures(2, include_bias=False).fit_transform(array)
    return BasisDesign(design, PolynomialExpansion(2, True, np.zeros(3), np.ones(3))), expanded


def make_radial(rng):
    design, array = make_dense(rng)
    centers, widths, scales = array[:5].copy(), rng.uniform(2, 4, 5), rng.uniform(1, 2, 9)
    distances = (((array[:, None] - centers) / scales) ** 2).sum(axis=2)
    expanded = np.exp(-distances / (2 * widths**2))
    return BasisDesign(design, RBFExpansion(centers, widths, scales)), expanded


def make_expression(rng):
    design, array = select_columns(*make_dense(rng))
    a, b, c = (Node("input", (), key) for key in range(3))
    program = Program([a * 2 + b, Node("exp", (c / 10,)), a, Node("less", (a, b))])
    source = design.select_columns(np.array(program.inputs))
    a, b, c = array.T
    return ExpressionDesign(source, program), np.c_[2 * a + b, np.exp(c / 10), a, a < b]


def make_interaction(rng, factor_count, multiplier_count, has_unseen=False):
    factors, arrays = zip(
        *(make_categorical(rng, 3 + k, has_unseen) for k in range(factor_count)), strict=True
    )
    numeric, values = make_expression(rng)
    multipliers = [numeric.select_columns(np.array([j])) for j in range(multiplier_count)]
    arrays = [*arrays, values[:, :multiplier_count]] if multipliers else arrays
    expected = reduce(lambda a, b: (b[:, :, None] * a[:, None]).reshape(N, -1), arrays)
    parts = create_interaction(list(factors), multipliers, drops_first_cell=False)
    return CompositeDesign(parts) if parts[1:] else parts[0], expected


def make_kronecker(rng):
    design, array = make_composite(make_expression(rng), make_categorical(rng))
    factors, origin = rng.normal(size=(N, 3)), rng.normal(size=array.shape[1])
    expected = factors[:, :, None] * np.c_[array - origin, np.ones(N)][:, None]
    return KroneckerDesign(factors, design, origin), expected.reshape(N, -1)


def make_additive(rng):
    (numeric, array), (factor, indicators) = make_dense(rng), make_categorical(rng, 3)
    x, z = Margin(0, 6, False, -7.0, 13.0), Margin(1, 4, False, -7.0, 13.0)
    groups = [
        Group(range(3, 9)),
        Group(margins=(x,), factor=range(9, 12), multiplier=2),
        Group(margins=(x, z)),
    ]
    splines = []
    for margin in (x, z):
        knots = -7.02 + 20.04 * np.arange(-3, margin.width + 1) / (margin.width - 3)
        splines.append(BSpline(knots, np.eye(margin.width), 3)(array[:, margin.column]))
    by_level = np.c_[indicators, np.zeros(N)][:, :, None] * (splines[0] * array[:, [2]])[:, None]
    tensor = splines[1][:, :, None] * splines[0][:, None]
    inputs = AdditiveInputs.from_design(CompositeDesign([numeric, factor]))
    expected = np.c_[array[:, 3:], by_level.reshape(N, -1), tensor.reshape(N, -1), np.zeros((N, 3))]
    return AdditiveDesign(inputs, GroupLayout(groups, 12)), expected


FACTORIES = {
    "additive": make_additive,
    "absorbed": make_absorbed,
    "kronecker": make_kronecker,
    "expression": make_expression,
    "numeric by categorical": lambda rng: make_interaction(rng, 1, 1),
    "numeric by categorical, unseen": lambda rng: make_interaction(rng, 1, 2, has_unseen=True),
    "categorical by categorical": lambda rng: make_interaction(rng, 3, 0),
    "interaction, unseen": lambda rng: make_interaction(rng, 2, 2, has_unseen=True),
    "formula": lambda rng: make_composite(
        make_expression(rng), make_categorical(rng), make_interaction(rng, 2, 2)
    ),
    "radial basis": make_radial,
    "polynomial basis": make_polynomial,
    "row-major": make_dense,
    "column-major": lambda rng: make_dense(rng, order="F"),
    "float32": lambda rng: make_dense(rng, np.float32),
    "integer": make_integer,
    "row subset": lambda rng: take_rows(rng, *make_dense(rng)),
    "column subset": lambda rng: select_columns(*make_dense(rng)),
    "both subsets": lambda rng: take_rows(rng, *select_columns(*make_integer(rng))),
    "csr": make_sparse,
    "csc": lambda rng: make_sparse(rng, sparse.csc_array),
    "csr, full column": lambda rng: make_sparse(rng, has_full_column=True),
    "csc, full column": lambda rng: make_sparse(rng, sparse.csc_array, True),
    "categorical": make_categorical,
    "categorical, unseen": lambda rng: make_categorical(rng, has_unseen=True),
    "numeric frame": lambda rng: make_composite(make_dense(rng, order="F"), make_integer(rng)),
    "mixed frame": lambda rng: make_composite(
        make_categorical(rng), make_dense(rng), make_integer(rng), make_categorical(rng, 1)
    ),
    "categorical frame": lambda rng: make_composite(*(make_categorical(rng, k) for k in (3, 7, 2))),
    "sparse and categorical": lambda rng: make_composite(make_sparse(rng), make_categorical(rng)),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=FACTORIES)
def pair(request, rng):
    """A design and the matrix that it represents."""
    return FACTORIES[request.param](rng)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, rtol=0, atol=1e-12 * max(1, np.abs(expected).max()))


def to_array(design):
    matrix = design.to_matrix()
    assert sparse.issparse(matrix) == (design.access != "blocks")
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def test_contract_covers_every_design_class(rng):
    def list_leaf_classes(cls):
        subclasses = [x for x in cls.__subclasses__() if x.__module__.startswith("fastreg.")]
        return {leaf for x in subclasses for leaf in list_leaf_classes(x)} or {cls}

    assert list_leaf_classes(Design) <= {type(make(rng)[0]) for make in FACTORIES.values()}


def test_only_the_design_package_tests_the_class_of_a_design():
    pattern = re.compile(r"\.is_sparse\b|isinstance\([^)]*Design\b")
    source = Path(fastreg.__file__).parent
    paths = [path for path in source.rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert {path.relative_to(source).parts[0] for path in paths} == {"_design"}


def test_conversions(pair, rng):
    design, array = pair
    shift = rng.normal(size=array.shape[1])
    assert_close(design.copy_shifted(shift), array - shift)
    for converted in (design, materialize(design), to_column_major(design), make_row_major(design)):
        assert converted.shape == array.shape
        assert_close(converted.to_dense(), array)
        assert_close(to_array(converted), array)
    assert to_column_major(design).access != "rows"
    assert all(found.size == 0 for found in design.find_non_finite())


def test_subsets(pair, rng):
    design, array = pair
    for indexer in (slice(7, 90), rng.integers(N, size=40)):
        assert_close(to_array(design.take(indexer)), array[indexer])
    for columns in (np.arange(0, array.shape[1], 2), rng.permutation(array.shape[1])):
        assert_close(to_array(design.select_columns(columns)), array[:, columns])
    assert design.take(slice(0)).shape == (0, array.shape[1])


@pytest.mark.parametrize("k", [1, 4, 5, 17])
@pytest.mark.parametrize("is_centered", [False, True])
def test_products(pair, rng, k, is_centered):
    design, array = pair
    origin = array.mean(axis=0) if is_centered else None
    array = array - origin if is_centered else array
    coef, constant = rng.normal(size=(array.shape[1], k)), rng.normal(size=k)
    values, weights = rng.normal(size=(N, k)), rng.random(N)
    assert_close(design.dot(coef, origin, constant), array @ coef + constant)
    for ordered in (values, np.asfortranarray(values)):
        assert_close(design.transposed_dot(ordered, origin), array.T @ values)
    out = values.copy()
    design.add_dot(out, coef, origin)
    assert_close(out, values + array @ coef)
    vector = coef[:, 0].copy()
    assert_close(design.normal_dot(vector, origin, weights), array.T @ (weights * (array @ vector)))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_column_moments(pair, rng, is_weighted):
    design, array = pair
    y, weights = rng.normal(5, 1, N), rng.random(N) if is_weighted else None
    joined = np.c_[array, y]
    covariance = np.cov(joined.T, aweights=weights, bias=True)
    expected = [covariance[-1], np.average(joined, 0, weights), covariance.diagonal()]
    total = weights.sum() if is_weighted else N
    assert_close(design.compute_column_moments(y, weights, total), np.array(expected))


@pytest.mark.parametrize("shifted_fraction", [0, 0.4, 1])
def test_cross_products_and_group_sums(pair, rng, shifted_fraction):
    design, array = pair
    p, weights, groups = array.shape[1], rng.random(N), rng.integers(5, size=N)
    shift = rng.normal(size=p) * (rng.random(p) < shifted_fraction)
    rows = np.c_[array - shift, np.ones(N)]
    assert_close(np.triu(compute_cross_products(design, shift, None)), np.triu(rows.T @ rows))
    weighted = compute_cross_products(design, shift, weights)
    assert_close(np.triu(weighted), np.triu(rows.T * weights @ rows))
    kernel = compute_row_kernel(design, shift, weights[:p])
    assert_close(np.triu(kernel), np.triu(rows[:, :p] * weights[:p] @ rows[:, :p].T))
    add_by_group(design, shift, weights, groups, sums := np.zeros((5, p + 1)))
    assert_close(sums, np.eye(5)[groups].T * weights @ rows)
    is_sparse, packed, matrix = split_sparse(design, shift)
    assert not shift[is_sparse].any()
    assert_allclose(packed.read(0, N, shift[~is_sparse]), rows[:, :p][:, ~is_sparse], atol=1e-12)
    if matrix is not None:
        assert_allclose(matrix.toarray(), array[:, is_sparse])


def test_costs(pair):
    design, array = pair
    assert design.row_work > 0
    assert design.gram_row_work > 0
    assert design.row_value_count <= array.shape[1]
    is_array = isinstance(materialize(design), DenseDesign)
    assert design.dense_value_count == (array.size if is_array else 0)
    assert (design.take_row_work == 0) == is_array


def test_missing_code_is_nan_in_its_row_only(rng):
    design, _ = make_categorical(rng)
    design.labels[7] = 6 + MISSING
    assert_array_equal(design.find_non_finite(), [[7], [0], [np.nan]])
    for array in (design.to_dense(), to_array(design), design.dot(np.zeros((6, 1)))):
        assert_array_equal(np.argwhere(np.isnan(array)), [[7, 0]])
    assert np.isnan(design.transposed_dot(np.zeros((N, 1)))[0, 0])
    assert np.isnan(compute_cross_products(design, np.zeros(6), None)[0, 0])


@pytest.mark.parametrize(("k", "uses_blas"), [(8, False), (9, True)])
def test_transposed_product_uses_blas_for_many_vectors(monkeypatch, rng, k, uses_blas):
    calls = record_calls(monkeypatch, base, "multiply_transposed")
    make_dense(rng)[0].transposed_dot(np.ones((N, k)))
    assert bool(calls) == uses_blas


@pytest.mark.parametrize("name", ["csr", "csc", "csr, full column"])
def test_normal_product_is_fused_for_csr_without_full_columns(monkeypatch, rng, name):
    calls = record_calls(monkeypatch, sparse_module, "add_normal_product")
    FACTORIES[name](rng)[0].normal_dot(np.ones(12), np.ones(12), None)
    assert bool(calls) == (name == "csr")


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_array])
def test_full_sparse_column_is_centered_before_products(rng, container):
    array = np.c_[1e15 + rng.integers(9, size=N), np.arange(N) % 5 == 0]
    design, origin = SparseDesign(container(array)), np.array([1e15, 0])
    coef, values = rng.normal(size=(2, 1)), rng.normal(size=(N, 1))
    assert_close(design.dot(coef, origin), (array - origin) @ coef)
    assert_close(design.transposed_dot(values, origin), (array - origin).T @ values)


@pytest.mark.parametrize(("density", "is_packed"), [(0.2, False), (0.3, True)])
def test_sparse_gram_is_packed_above_density_threshold(monkeypatch, rng, density, is_packed):
    calls = record_calls(monkeypatch, cross_products, "add_cross_products")
    matrix = sparse.random_array((50, 100), density=density, rng=rng, format="csr")
    actual = compute_cross_products(SparseDesign(matrix), np.zeros(100), None)[:-1, :-1]
    assert_close(np.triu(actual), np.triu((matrix.T @ matrix).toarray()))
    assert bool(calls) != is_packed


@pytest.mark.parametrize(("p", "is_banded"), [(1700, False), (1750, True)])
def test_sparse_gram_is_banded_above_size_threshold(monkeypatch, rng, p, is_banded):
    monkeypatch.setattr(cross_products, "get_thread_count", lambda: 1)
    calls = record_calls(monkeypatch, cross_products, "add_cross_products")
    matrix = sparse.random_array((100, p), density=0.02, rng=rng, format="csr")
    actual = compute_cross_products(SparseDesign(matrix), np.zeros(p), None)[:-1, :-1]
    assert_close(np.triu(actual), np.triu((matrix.T @ matrix).toarray()))
    assert (len({call[-4:-2] for call in calls}) > 1) == is_banded


@pytest.mark.parametrize("width", [5, 60])  # each thread has its sums; each thread has a band
def test_threaded_cross_tabulation(monkeypatch, rng, width):
    monkeypatch.setattr(cross_products, "partition_range", lambda n, work: [(0, 99), (99, n)])
    calls = record_calls(monkeypatch, cross_products, "add_cross_tabulations")
    design, array = make_composite(make_categorical(rng, width), make_categorical(rng, width))
    actual = compute_cross_products(design, np.zeros(2 * width), None)[:-1, :-1]
    assert_array_equal(np.triu(actual), np.triu(array.T @ array))
    assert len({call[-4:-2] for call in calls}) == (1 if width == 5 else 2)


def test_many_unseen_rows_are_packed_and_not_stored(monkeypatch, rng):
    design, _ = make_categorical(rng, has_unseen=True)
    entry_count = 6 * np.count_nonzero(design.codes == 6 + UNSEEN)
    for limit, is_stored in [(entry_count, True), (entry_count - 1, False)]:
        monkeypatch.setattr(categorical, "_MAX_UNSEEN_ENTRIES", limit)
        assert split_sparse(design, np.zeros(6))[0].any() == is_stored


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(), Ridge(solver="cg")])
def test_fit_and_predict_on_categories_build_no_sparse_matrix(monkeypatch, rng, model):
    monkeypatch.setattr(CategoricalDesign, "csr", property(lambda _: pytest.fail("built a CSR")))
    frame = pd.DataFrame({"x": rng.normal(size=N), "g": rng.choice(list("abcde"), N)})
    frame["h"] = rng.choice(list("uvw"), N, p=[0.1, 0.8, 0.1])
    y = frame.x + (frame.g == "b") + 2 * (frame.h == "v")
    assert model.fit(frame, y).score(frame, y) > 0.99


@pytest.fixture(scope="module")
def many_level_model():
    frame = pd.DataFrame({"g": [f"user_{i}" for i in range(3000)] * 2})
    y = np.random.default_rng(0).normal(size=len(frame))
    return Ridge(unknown="mean", solver="cg").fit(frame, y), y.mean()


def test_unseen_rows_take_memory_independent_of_level_count(many_level_model):
    model, mean = many_level_model
    frame = pd.DataFrame({"g": ["new"] * 5000})
    tracemalloc.start()
    predictions = model.predict(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 3000 * 8 / 20
    assert_allclose(predictions, mean)


def test_known_levels_are_normalized_once(monkeypatch, many_level_model):
    model, mean = many_level_model
    model.predict(pd.DataFrame({"g": ["new"]}))
    calls = record_calls(monkeypatch, schema, "normalize_text")
    assert_allclose(model.predict(pd.DataFrame({"g": ["other"]})), mean)
    with pytest.raises(ValueError, match="model's spelling"):
        model.predict(pd.DataFrame({"g": ["USER_7"]}))
    assert not calls
