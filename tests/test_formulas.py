"""Models with formulas, against R's lm, formulaic's model matrix and explicit columns."""

import io
import json
import pickle
import re
import tracemalloc
import warnings
from dataclasses import replace
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastreg
from fastreg import GLM, Lasso, LinearRegression, Ridge, SGDRegressor
from fastreg._design.categorical import CategoricalDesign
from fastreg._io import narrow_labels, reader
from fastreg._io.formula import reading
from fastreg._io.labels import factorize_column
from fastreg._io.narrow_labels import factorize_narrowly

R = json.loads((Path(__file__).parent / "r" / "formulas.json").read_text())
DATA, NEW = pd.DataFrame(R["data"]), pd.DataFrame(R["new"])
MIXED = "y ~ log(a) + b * g + poly(c, 2) + g:h + ns(a, 2):h + C(k, reference=2002)"


def fit(formula, frame=DATA, **parameters):
    return LinearRegression(formula=formula, **parameters).fit(frame)


def measure_peak_memory(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def get_matrix(model, frame):
    return pd.DataFrame(model._read_features(frame).to_dense(), columns=model.coef_names_)


@pytest.mark.parametrize("expected", R["fits"], ids=lambda expected: expected["formula"])
def test_random_formula_matches_r(expected):
    with warnings.catch_warnings():
        if not expected["predicted"]:  # R found aliased columns
            warnings.simplefilter("ignore", fastreg.DependentColumnsWarning)
        model = fit(expected["formula"])
    assert [term.name for term in model._schema.terms] == expected["terms"]
    assert model.df_resid_ == expected["df"]
    fitted = model.predict(DATA)
    assert_allclose(fitted[:6], expected["fitted"], atol=1e-7)
    assert_allclose(((DATA.y - fitted) ** 2).sum(), expected["rss"], rtol=1e-8)
    if expected["predicted"]:
        assert_allclose(model.predict(NEW), expected["predicted"], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("factor", R["bases"])
def test_basis_matches_r_inside_and_outside_its_range(factor):
    matrix = get_matrix(Ridge(formula=f"y ~ {factor}").fit(DATA), NEW)
    assert_allclose(matrix, R["bases"][factor], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    "right",
    [
        "a * g * h",
        "g / a + h",
        "0 + g + h + a:b",
        "(a + g + h)**2",
        "g * poly(a, 2) + center(c) + scale(b)",
        "bs(a, df=5) * b + np.log(c)",
    ],
)
def test_design_matches_formulaic(right):
    actual = get_matrix(fit(f"y ~ {right}"), DATA)
    expected = formulaic.model_matrix(right, DATA).drop(columns="Intercept", errors="ignore")

    def normalize_name(name):
        return ":".join(sorted(name.replace("[T.", "[").split(":")))

    actual, expected = (x.rename(columns=normalize_name) for x in (actual, expected))
    assert sorted(actual) == sorted(expected)
    assert_allclose(actual, expected[list(actual)].astype(float), atol=1e-12)


@pytest.mark.parametrize(
    ("factor", "compute"),
    [
        ("I(a^2 + 1)", lambda d: d.a**2 + 1),
        ("I(a**-1.5 / c)", lambda d: d.a**-1.5 / d.c),
        ("I(a > 2 & b <= 0 | !(k != 2001))", lambda d: (d.a > 2) & (d.b <= 0) | (d.k == 2001)),
        ("I(b % -0.7 + b // 0.7)", lambda d: d.b % -0.7 + d.b // 0.7),
        ("I((g == 'q') - ('u' != h) * a)", lambda d: (d.g == "q") - (d.h != "u") * d.a),
        ("log1p(abs(b))", lambda d: np.log1p(d.b.abs())),
        ("I(log2(a) + log10(c) * cos(b))", lambda d: np.log2(d.a) + np.log10(d.c) * np.cos(d.b)),
        ("I(center(log(a))**2)", lambda d: (np.log(d.a) - np.log(d.a).mean()) ** 2),
        ("C(b > 0)", lambda d: d.b > 0),
    ],
)
def test_expression_matches_numpy(factor, compute):
    actual = get_matrix(fit(f"y ~ {factor}"), DATA).iloc[:, 0]
    assert_allclose(actual, compute(DATA).astype(float), atol=1e-13)


@pytest.mark.parametrize(
    ("factor", "expected"),
    [("scale(x)", 7.615385), ("poly(x, 2)", 5.846154), ("bs(x, df=4)", 6.810938)],
)
def test_one_row_is_predicted_with_the_fitted_transform(factor, expected):
    frame = pd.DataFrame({"x": [1, 2, 4, 7, 11, 16], "y": [2, 3, 7, 8, 15, 30]})
    assert_allclose(fit(f"y ~ {factor}", frame).predict(pd.DataFrame({"x": [5]})), expected, 1e-6)


def test_level_leaves_with_its_dropped_row():
    frame = pd.DataFrame(
        {"x": [1, 2, None, 4, 5, 6, 7], "g": list("bbaccbc"), "y": [1, 3, 9, 6, 8, 7, 9]}
    )
    model = fit("y ~ x + g", frame, missing="drop")
    assert_allclose([model.intercept_, *model.coef_], [0.398810, 1.089286, 1.458333], 1e-5)
    assert np.isnan(model.predict(pd.DataFrame({"x": [np.nan] * 2, "g": ["b", "a"]}))).all()
    with pytest.raises(ValueError, match="level 'a' at row 0"):
        model.predict(pd.DataFrame({"x": [3], "g": ["a"]}))


def test_names_and_terms():
    model = fit("log(c) ~ a * g + C(k, reference=2002) + poly(b, 2):h")
    assert list(model.coef_names_) == [
        *["a", "g[q]", "g[r]", "k[2001]", "k[2003]", "a:g[q]", "a:g[r]"],
        *[f"poly(b, 2)[{degree}]:h[{level}]" for degree in (1, 2) for level in "uv"],
    ]
    schema = model._schema
    assert [schema.get_design_name(j) for j in range(11)] == list(model.coef_names_)
    assert (schema.response_name, schema.variables) == ("log(c)", ("a", "g", "k", "b", "h"))
    assert [list(term.references.values()) for term in schema.terms] == [
        [],
        ["p"],
        [2002],
        ["p"],
        [],
    ]
    assert schema.terms[3].contains(schema.terms[1])
    assert not schema.terms[3].contains(schema.terms[2])


def test_cells_without_main_effects_have_a_reference_cell():
    model = fit("y ~ g:h")
    assert model.rank_ == len(model.coef_) == 5
    assert_allclose(model.predict(DATA), DATA.groupby(["g", "h"]).y.transform("mean"))


@pytest.mark.parametrize(
    ("factor", "compute"),
    [
        ("I(10 * c %/% 10)", lambda c: 10 * (c // 10)),
        ("I(100 / c %% 7.01 %% 5)", lambda c: 100 / (c % 7.01 % 5)),
        ("I(2 * 3 * c %% 2^2 * 5)", lambda c: 30 * (c % 4)),
        ("I((3 * c) %% 7)", lambda c: 3 * c % 7),
        ("I((3) * (c) %% -7)", lambda c: 3 * (c % -7)),
        ("I((3 * c %% 7) %% 4)", lambda c: 3 * (c % 7) % 4),
        ("I(1 + -c %/% 3)", lambda c: 1 + -c // 3),
        ("I(3 * c % 7)", lambda c: 3 * c % 7),
        ("sin(2 * np.pi * c / 24)", lambda c: np.sin(2 * np.pi * c / 24)),
    ],
)
def test_operator_has_the_precedence_of_its_language(factor, compute):
    assert_allclose(get_matrix(fit(f"y ~ {factor}"), DATA)[factor], compute(DATA.c), atol=1e-12)


def test_nesting_operator_binds_tighter_than_crossing():
    assert fit("y ~ a * g %in% h")._schema.names == ("a", "g:h", "a:g:h")


@pytest.mark.parametrize("dtype", [bool, object, "boolean"])
@pytest.mark.parametrize("model", [LinearRegression(), Ridge(1e-9), GLM("gaussian", alpha=1e-12)])
def test_boolean_in_an_interaction_has_a_slope_for_each_level(model, dtype):
    frame = DATA.assign(flag=DATA.flag.astype(dtype))
    model = clone(model).set_params(formula="y ~ log(a) + flag:a").fit(frame)
    matrix = np.column_stack([np.log(DATA.a), DATA.a * ~DATA.flag, DATA.a * DATA.flag, DATA.a**0])
    assert_allclose(model.coef_, np.linalg.lstsq(matrix, DATA.y)[0][:3], rtol=1e-6)


def test_comparison_refuses_another_spelling_of_its_text():
    with pytest.raises(ValueError, match=r"column 'g' .* spelling of 'P' and 'p'"):
        fit("y ~ I(g == 'P' | g == 'q')")
    model = fit("y ~ I(g == 'p')")
    with pytest.raises(ValueError, match="spelling of 'p' and 'p '"):
        model.predict(pd.DataFrame({"g": ["p "]}))


def test_reference_may_be_a_date():
    frame = DATA.assign(day=pd.to_datetime(DATA.k.astype(str)))
    expected = fit("y ~ C(k, reference=2002)").coef_
    assert_allclose(fit("y ~ C(day, reference='2002-01-01')", frame).coef_, expected)
    with pytest.raises(ValueError, match="The levels are '2001-01-01', '2002-01-01'"):
        fit("y ~ C(day, reference='2002-01-02')", frame)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize("row_count", [50, 20_000])
@pytest.mark.parametrize("names", ["ca", "hgfedca", "bcdefgh"])
def test_plain_columns_are_read_in_the_order_of_the_formula(convert, row_count, names):
    values = np.random.default_rng(0).normal(size=(row_count, 9))
    frame = pd.DataFrame(values, columns=list("abcdefghy"))
    expected = np.linalg.lstsq(frame[list(names)], frame.y)[0]
    assert_allclose(fit(f"y ~ 0 + {' + '.join(names)}", convert(frame)).coef_, expected)


def test_fits_of_a_formula_that_learns_nothing_share_a_schema():
    assert fit("y ~ a + log(c)")._schema is fit("y ~ a + log(c)", DATA[:50])._schema
    assert fit("y ~ a + k", DATA.astype({"k": "category"})).coef_.shape == (3,)
    assert fit("y ~ a + k").coef_.shape == (2,)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["z", "q", "p", "rare"])])
@pytest.mark.parametrize("rare_level", ["rare", None])
def test_polars_level_outside_the_sample_is_encoded(monkeypatch, dtype, rare_level):
    monkeypatch.setattr(narrow_labels, "_SAMPLE_SIZE", 50)
    column = pl.Series([*["q", "p", None] * 2000, rare_level], dtype=dtype)
    actual, expected = factorize_narrowly(column, "x"), factorize_column(column, "x")
    assert_array_equal(actual.codes, expected.codes)
    assert actual.levels.tolist() == expected.levels.tolist()
    assert actual.is_declared == expected.is_declared


def test_intercept_only():
    model = fit("y ~ 1")
    assert_allclose(model.predict(NEW), np.full(6, DATA.y.mean()))
    assert_allclose(model.intercept_stderr_, DATA.y.sem())
    assert "(intercept)" in str(model.summary())


def test_several_responses():
    model = fit("y + log(c) ~ a + g")
    assert_allclose(model.coef_, [fit(f"{left} ~ a + g").coef_ for left in ("y", "log(c)")])
    assert model._schema.target_names == ("y", "log(c)")


def test_offset_applies_in_fit_and_predict():
    frame = DATA.assign(n=DATA.k - 2001)
    model = GLM("poisson", formula="n ~ b + offset(log(a)) + offset(c / 100)").fit(frame)
    offset = np.log(frame.a) + frame.c / 100
    expected = GLM("poisson").fit(frame[["b"]], frame.n, offset=offset)
    assert_allclose(model.predict(frame), expected.predict(frame[["b"]], offset=offset))
    assert_allclose(fit("y ~ b + offset(a)").predict(NEW), fit("I(y - a) ~ b").predict(NEW) + NEW.a)


@pytest.mark.parametrize(
    "model",
    [
        *[LinearRegression(solver=solver) for solver in ("qr", "cg", "gd")],
        *[LinearRegression(cov_type=cov_type) for cov_type in ("HC1", "HC3")],
        Ridge(standardize=True),
        Ridge(solver="cg", tol=1e-12),
        Lasso(0.01, tol=1e-12),
        GLM("gamma"),
        GLM("poisson", alpha=0.01, l1_ratio=0.5, tol=1e-12),
    ],
    ids=repr,
)
def test_solver_gives_the_fit_to_explicit_columns(model):
    frame, weights = DATA.assign(y=DATA.y - DATA.y.min() + 1), DATA.c / 50
    actual = type(model)(**model.get_params() | {"formula": MIXED}).fit(frame, None, weights)
    matrix = get_matrix(actual, frame).to_numpy()
    expected = model.fit(matrix, frame.y, weights)
    assert_allclose(actual.predict(frame), expected.predict(matrix), rtol=1e-6)
    if getattr(model, "cov_type", "").startswith("HC"):
        assert_allclose(actual.stderr_, expected.stderr_)


def test_sgd_approaches_least_squares():
    formula = "y ~ log(a) * g + poly(b, 2)"
    model = SGDRegressor(formula=formula, alpha=0, random_state=0).fit(DATA)
    assert model.score(DATA) > fit(formula).score(DATA) - 0.05


@pytest.mark.parametrize(
    "model", [LinearRegression(), Ridge(), LinearRegression(fit_intercept=False)]
)
def test_plain_formula_equals_the_fit_to_the_frame(model):
    expected = model.fit(DATA[["a", "g", "h"]], DATA.y)
    actual = type(model)(**model.get_params() | {"formula": "y ~ a + g + h"}).fit(DATA)
    assert_array_equal(actual.coef_names_, expected.coef_names_)
    assert_allclose(actual.coef_, expected.coef_)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.table,
        lambda frame: frame.astype({"g": "category", "h": object, "k": "Int64"}),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: pl.from_pandas(frame).cast({"g": pl.Categorical, "h": pl.Enum(["u", "v"])}),
        lambda frame: frame[frame.columns[::-1]].assign(unused=pd.Timestamp(0)),
    ],
)
@pytest.mark.parametrize("row_count", [1, 20])
def test_every_kind_of_frame(convert, row_count):
    expected = fit(MIXED).predict(DATA)[:row_count]
    assert_allclose(fit(MIXED, convert(DATA)).predict(convert(DATA[:row_count])), expected)


def test_excluded_rows_teach_nothing():
    formula = f"{MIXED} + bs(b, df=5) - b + scale(c):a"
    extra = DATA[:3].assign(a=[-1, 90, 3], b=[50, np.nan, 1], c=1e6, g="other", y=[1, 1, np.nan])
    frame, weights = pd.concat([extra, DATA], ignore_index=True), np.r_[0, np.ones(len(DATA) + 2)]
    model = Ridge(formula=formula, missing="drop").fit(frame, sample_weight=weights)
    assert_allclose(model.coef_, Ridge(formula=formula).fit(DATA).coef_)
    assert model.n_dropped_ == 2


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize(
    ("formula", "term"),
    [
        ("y ~ b + log(a)", "log(a)"),
        ("y ~ log(a):g", "log(a):g"),
        ("y ~ poly(log(a), 2)", "poly(log(a), 2)"),
        ("y ~ ns(log(a), 3)", "ns(log(a), 3)"),
        ("log(a) ~ b", "log(a)"),
        ("y ~ b + offset(log(a))", "offset(log(a))"),
    ],
)
@pytest.mark.parametrize("value", [0, -1, np.inf])
def test_invalid_value_names_the_term_and_row(formula, term, value, missing):
    frame = DATA.copy()
    frame.loc[7, "a"] = value
    message = re.escape(f"{term!r} of formula is infinite or undefined at row 7. A logarithm")
    with pytest.raises(ValueError, match=message):
        LinearRegression(formula=formula, missing=missing).fit(frame, None, np.arange(len(frame)))
    if formula.startswith("y"):
        with pytest.raises(ValueError, match=message):
            fit(formula, missing=missing).predict(frame)


@pytest.mark.parametrize("right", ["I(a > 2)", "I(a**0 + b)", "bs(a, df=4)", "a:g", "g:h", "C(k)"])
def test_missing_value_passes_through_every_term(right):
    frame = DATA.astype({"k": float})
    frame.loc[5, ["a", "g", "k"]] = np.nan
    with pytest.raises(ValueError, match="missing value at row 5"):
        fit(f"y ~ {right}", frame)
    predicted = fit(f"y ~ {right}", frame, missing="drop").predict(frame)
    assert_array_equal(np.flatnonzero(np.isnan(predicted)), [5])


@pytest.mark.parametrize("right", ["g * h * b", "g:h"])
def test_unseen_level_is_the_average_over_levels(right):
    model, fractions = fit(f"y ~ {right}", unknown="mean"), DATA.g.value_counts(normalize=True)
    expected = sum(model.predict(NEW.assign(g=level)) * w for level, w in fractions.items())
    assert_allclose(model.predict(NEW.assign(g="new")), expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a + tide", "no column 'tide'. The nearest name is 'tied'"),
        ("y ~ . - Tied", "The nearest name is 'tied'"),
        ("y ~ log(g)", "Column 'g' holds text"),
        ("y ~ I(k == '2001')", "it is not text"),
        ("y ~ C(g, reference='z')", "The levels are 'p', 'q', 'r'"),
        ("y ~ poly(k, 3)", "needs at least 4 distinct values"),
        ("y ~ scale(0 * a)", "needs at least 2 distinct values"),
        ("y ~ poly(a * 1e200, 2)", "squares overflow"),
        ("y ~ bs(a, knots=[9])", "strictly inside"),
        ("y ~ bs(a, df=4, lower_bound=7, upper_bound=8)", "No finite value"),
        ("y ~ C(a):C(b):C(c):C(y * 2)", "The limit is 10,000,000"),
        ("y ~ bs(a, df=200):bs(b, df=200)", "10,000 without counting levels"),
    ],
)
def test_formula_that_does_not_suit_the_data(formula, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fit(formula)


def test_formula_needs_a_frame():
    with pytest.raises(TypeError, match="must be a pandas, Polars or Arrow frame"):
        fit("y ~ a").predict(np.ones((2, 1)))


def test_text_is_validated_as_without_a_formula():
    frame = DATA.assign(g=DATA.g.where(DATA.index > 0, "P"), code=DATA.k.astype(str))
    for right in ("g", "C(g)", "I(g == 'p')"):
        with pytest.raises(ValueError, match="differ only in case"):
            fit(f"y ~ {right}", frame)
    with pytest.raises(ValueError, match="look like"):
        fit("y ~ code", frame)
    assert_allclose(fit("y ~ C(code)", frame).coef_, fit("y ~ C(k)").coef_)


def test_transforms_do_not_depend_on_units_or_origin():
    formula = "y ~ poly(c, 4) + ns(a, 4) + scale(b):g"
    frame = DATA.assign(c=1.7e9 + 600 * DATA.c, a=1e-9 * DATA.a, b=1e12 * DATA.b)
    assert_allclose(fit(formula, frame).coef_, fit(formula).coef_, rtol=1e-7)


def save_and_load(model):
    fastreg.save(model, buffer := io.BytesIO())
    return fastreg.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize(
    "formula",
    [MIXED, "y + c ~ . + offset(a) - tied", "y ~ a:flag + c:I(b > 0)", "y ~ scale(center(a)**2)"],
)
@pytest.mark.parametrize("copy_model", [save_and_load, lambda x: pickle.loads(pickle.dumps(x))])
def test_saved_model_gives_the_same_answers(formula, copy_model):
    model = fit(formula)
    assert_array_equal(copy_model(model).predict(NEW), model.predict(NEW))
    assert str(copy_model(model).summary()) == str(model.summary())


@pytest.mark.parametrize(
    "fields",
    [
        {"text": "y ~ I(print(a))"},
        {"text": "y ~ a"},
        {"parameters": ((1.0,), (2.0,))},
        {"parameters": ((240.0, 1.0, 1.0, 0.0, 0.0), (1.0, 2.0, 3.0))},
        {"parameters": ((240.0, 1.0, 1.0, 1.0, 1.0), (3.0, 2.0, 1.0))},
        {"features": ()},
    ],
)
def test_load_validates_the_formula(fields):
    model = Ridge(formula=MIXED).fit(DATA)
    model._schema = replace(model._schema)
    vars(model._schema).update(fields)
    with pytest.raises(ValueError, match="damaged"):
        save_and_load(model)


@pytest.mark.parametrize("dtype", ["category", "str"])
def test_design_matrix_is_never_stored(monkeypatch, dtype):
    monkeypatch.setattr(CategoricalDesign, "csr", property(lambda _: pytest.fail("built a CSR")))
    n, rng = 400_000, np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.uniform(1, 2, n) for name in "yabc"})
    frame["g"] = pd.Series(rng.choice(list("pqrstuvw"), n), dtype=dtype)
    fit("y ~ log(a) + b * g + poly(c, 3)", frame[:100])  # imports and parses
    peak = measure_peak_memory(
        lambda: fit("y ~ log(a) + b * g + poly(c, 3)", frame, n_jobs=1).summary()
    )
    assert peak < 0.1 * frame.memory_usage(deep=True).sum()


@pytest.mark.parametrize("level_count", [1, 127, 128, 32_767, 32_768])
@pytest.mark.parametrize("arrow_type", [pa.string(), pa.large_string()])
def test_narrow_string_codes_equal_the_general_ones(level_count, arrow_type):
    texts = [f"{j}{'é' * (j % 13)}" + "\0" * (j % 2) if j else "" for j in range(level_count)]
    array = pa.array([None, *texts, None, *texts[::-1]], arrow_type)
    column = pa.chunked_array([array[1:], array[:0], array[:3]])
    actual, expected = factorize_narrowly(column, "x"), factorize_column(column, "x")
    assert actual.codes.itemsize == 1 + (level_count > 127) + 2 * (level_count > 32_767)
    assert_array_equal(actual.codes, expected.codes)
    assert actual.levels.tolist() == expected.levels.tolist()


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_short_frame_skips_the_general_reader(monkeypatch, convert):
    models = fit("y ~ a + g + b"), LinearRegression().fit(DATA[["a", "g", "b"]], DATA.y)
    expected = models[0].predict(DATA)[:3]
    monkeypatch.delattr(reader, "read_frame")
    monkeypatch.delattr(reading, "read_variables")
    for model in models:
        assert_allclose(model.predict(convert(DATA[:3])), expected)


@pytest.mark.parametrize("order", "CF")
def test_some_columns_of_one_block_are_not_copied(order):
    matrix = np.asarray(np.random.default_rng(0).normal(size=(100_000, 6)), order=order)
    frame = pd.DataFrame(matrix, columns=list("aybcde"), copy=False)
    fit("y ~ e + a + b", frame[:100])
    assert measure_peak_memory(lambda: fit("y ~ e + a + b", frame, n_jobs=1)) < matrix.nbytes / 10
