"""A formula learns the same levels, polynomials and knots from any split of the rows."""

from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

from fastreg._design.basis.splines import create_b_splines
from fastreg._design.dense import DenseDesign
from fastreg._design.expression import ExpressionDesign, Node, Program
from fastreg._io.categorical import Encoding
from fastreg._io.formula import statistics
from fastreg._io.formula.reading import relearn_transforms
from fastreg._io.reader import Reader

FORMULA = "y ~ poly(a, 5) + bs(b, df=7) + ns(scale(a), 3) + g + C(k)"


def create_frame(n):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=n), "a": 1e6 + np.sort(rng.exponential(size=n))})
    frame["b"] = np.where(rng.random(n) < 0.3, 0, rng.standard_cauchy(n))
    frame["g"], frame["k"] = np.repeat(list("dcba"), n // 4), np.repeat([9, 3], n // 2)
    return frame


def create_reader(formula=FORMULA, **options):
    return Reader("Model", "raise", Encoding("all", **options), formula)


def learn_from_batches(formula, batches):
    """The schema, and the number of passes."""
    passes = []

    def map_reduce(function):
        passes.append(function)
        return reduce(add, (function(batch, None, None) for batch in batches))

    return create_reader(formula, is_batch=True).learn_schema(map_reduce), len(passes)


@pytest.mark.parametrize("edges", [[0, 0, 1, 2500, 6000], list(range(0, 6001, 300))])
def test_batches_teach_what_all_rows_do(edges):
    frame = create_frame(6000)
    expected = create_reader().read_dataset(frame, None).schema
    batches = [frame[start:stop] for start, stop in pairwise(edges)]
    actual, pass_count = learn_from_batches(FORMULA, batches)
    assert pass_count == 2  # ns waits for scale
    assert actual.design_names == expected.design_names
    assert_allclose(np.hstack(actual.parameters), np.hstack(expected.parameters), atol=1e-8)


@pytest.mark.parametrize(("bin_count", "is_one_pass"), [(2**16, True), (64, False)])
def test_knots_are_exact_quantiles_in_bounded_memory(monkeypatch, bin_count, is_one_pass):
    monkeypatch.setattr(statistics, "MAX_BIN_COUNT", bin_count)
    frame = create_frame(6000)
    schema, pass_count = learn_from_batches("y ~ ns(b, 7)", [frame[:1000], frame[1000:]])
    assert (pass_count == 1) == is_one_pass
    assert_allclose(schema.parameters[0], np.quantile(frame.b, np.linspace(0, 1, 8)), rtol=1e-11)


def test_polynomials_are_orthonormal_over_many_chunks():
    matrix = create_reader("y ~ poly(a, 10)").read_dataset(create_frame(60_000), None).X.to_dense()
    assert_allclose(matrix.T @ matrix, np.eye(10), atol=1e-8)
    assert_allclose(matrix.sum(axis=0), 0, atol=1e-6)


def test_too_few_distinct_values_are_found_over_many_chunks():
    frame = create_frame(60_000).assign(a=1.7e9 + np.arange(60_000) % 5 / 3)
    create_reader("y ~ poly(a, 4)").read_dataset(frame, None)
    with pytest.raises(ValueError, match="at least 6 distinct values"):
        create_reader("y ~ poly(a, 5)").read_dataset(frame, None)


def test_frequency_weights_count_as_repeated_rows():
    frame, counts = create_frame(200), np.arange(200) % 4
    actual = create_reader(has_frequency_weights=True).read_dataset(frame, None, counts).schema
    expected = create_reader().read_dataset(frame.loc[frame.index.repeat(counts)], None).schema
    assert_allclose(np.hstack(actual.parameters), np.hstack(expected.parameters), atol=1e-8)


def test_fold_learns_from_its_training_rows():
    frame, weights = create_frame(200), np.arange(200) % 5
    data = create_reader().read_dataset(frame, None, weights)
    train_rows = np.arange(0, data.n_rows, 3)
    schema = create_reader().read_dataset(frame.iloc[data.row_numbers[train_rows]], None).schema
    expected, _ = create_reader().read_features(frame[weights > 0], schema)
    assert_allclose(relearn_transforms(data, train_rows).X.to_dense(), expected.to_dense())


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("log(a) + bs(b, knots=[1], lower_bound=0, upper_bound=2)", None),
        ("poly(a, 2) * g + scale(b)", "affine"),
        ("scale(a) - 1", "knots"),
        ("scale(a):g", "knots"),
        ("I(center(a)**2)", "knots"),
        ("ns(a, 3)", "knots"),
    ],
)
def test_kind_of_learning(right, expected):
    data = create_reader(f"y ~ {right}").read_dataset(create_frame(40), None)
    assert data.schema.learning == expected


def test_absent_levels_are_a_column_selection():
    frame = create_frame(40)
    declared = frame.assign(g=pd.Categorical(frame.g, list("zabxcd")))
    data = create_reader("y ~ g * a", is_batch=True).read_dataset(declared, None)
    schema, columns = data.schema.drop_absent_levels()
    expected = create_reader("y ~ g * a").read_dataset(frame, None)
    assert schema.design_names == expected.schema.design_names
    assert_array_equal(data.X.to_dense()[:, columns], expected.X.to_dense())


@pytest.mark.parametrize("order", [0, 1])
def test_b_splines_continue_linearly_and_differentiate(order):
    knots, x = np.arange(-3.0, 9), np.linspace(-2, 7, 50)
    splines = create_b_splines(knots, 3, extrapolates_linearly=True)
    functions = (splines.differentiate() if order else splines).split()
    source = Node("input")
    program = Program([Node("piecewise", (source,), function) for function in functions])
    exact, inside = BSpline(knots, np.eye(8), 3), np.clip(x, 0, 5)
    slopes = exact(inside, 1)
    expected = slopes if order else exact(inside) + slopes * (x - inside)[:, None]
    assert_allclose(
        ExpressionDesign(DenseDesign(x[:, None]), program).to_dense(), expected, atol=1e-14
    )
