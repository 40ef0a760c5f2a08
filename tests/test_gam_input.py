"""GAM and SplineBasis on each kind of input, in model selection, and in files."""

import io
import pickle
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline
from sklearn.base import clone
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastreg as fr
from fastreg import GAM, SplineBasis
from tests.gam_reference import FRAME

DATED = FRAME.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(FRAME.hour * 10, unit="D"))
TERMS = "g + s(x, by=g) + te(z, u) + s(day) + s(shop, bs='re') + offset(log(exposure))"
BOUNDED = "y ~ u + s(x, lower_bound=0, upper_bound=1)"


def split_rows(frame):
    return [frame[:7], frame[:0], frame[7:200], frame[200:]]


def predict_band(model, X=DATED):
    return model.predict_interval(X, kind="confidence")


@pytest.fixture(scope="module", params=["gaussian", "poisson", "negative_binomial"])
def fitted(request):
    return GAM(request.param, formula=f"dispersed ~ {TERMS}").fit(DATED, sample_weight="w")


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_frame_libraries_agree(fitted, convert):
    model = clone(fitted).fit(convert(DATED), sample_weight="w")
    assert_allclose(predict_band(model, convert(DATED)), predict_band(fitted), rtol=1e-7)


def test_batches_equal_memory(fitted):
    model = clone(fitted).fit_batches([(x, None, "w") for x in split_rows(DATED)])
    assert_allclose(predict_band(model), predict_band(fitted), rtol=1e-5)
    assert str(model.summary()) == str(fitted.summary())


def test_dask_frame_equals_memory():
    model, partitions = GAM(formula=f"y ~ {TERMS}"), dd.from_pandas(DATED, npartitions=3)
    expected = clone(model).fit(DATED)
    model.fit(partitions)
    assert_allclose(predict_band(model, partitions).compute(), predict_band(expected), atol=1e-7)
    terms = model.predict_terms(partitions).compute()
    assert_allclose(terms, expected.predict_terms(DATED), atol=1e-7)


def test_dask_without_a_formula_equals_memory():
    X, y = FRAME[["x", "z"]].to_numpy(), FRAME.binary.to_numpy()
    model = GAM("binomial").fit(da.from_array(X, (150, 2)), da.from_array(y, 150))
    assert_allclose(model.predict(X), GAM("binomial").fit(X, y).predict(X), atol=1e-7)
    frame = DATED[["g", "day", "x", "y"]]
    partitions = dd.from_pandas(frame, npartitions=2)
    predicted = GAM().fit(partitions, "y").predict(partitions).compute()
    assert_allclose(predicted, GAM().fit(frame, "y").predict(frame), atol=1e-7)


def test_least_squares_with_bounds_reads_a_generator_once():
    model = GAM(formula=BOUNDED).fit_batches(iter(split_rows(FRAME)))
    assert_allclose(predict_band(model), predict_band(GAM(formula=BOUNDED).fit(FRAME)), atol=1e-8)
    with pytest.raises(TypeError, match="without lower_bound and upper_bound"):
        GAM(formula="y ~ s(x)").fit_batches(iter(split_rows(FRAME)))


def test_level_of_a_later_batch_and_declared_level_without_rows():
    frame = FRAME[["x", "g", "y"]].sort_values("g").astype({"g": pd.CategoricalDtype(list("abcd"))})
    for formula in (None, "~ g + s(x, by=g)"):
        model = GAM(formula=formula).fit_batches([(x, "y") for x in split_rows(frame)])
        assert_allclose(model.predict(frame), clone(model).fit(frame, "y").predict(frame))


def test_saved_and_pickled_models_give_the_same_results(fitted):
    file = io.BytesIO()
    fr.save(fitted, file)
    file.seek(0)
    for model in (fr.load(file), pickle.loads(pickle.dumps(fitted))):
        assert_array_equal(predict_band(model), predict_band(fitted))
        assert str(model.summary()) == str(fitted.summary())


def test_dict_of_smoothing_is_saved(tmp_path):
    model = GAM(formula="y ~ te(x, z)", smoothing={"te(x, z)": (1.0, 2.0)}).fit(FRAME)
    fr.save(model, tmp_path / "model")
    assert clone(fr.load(tmp_path / "model")).fit(FRAME).smoothing_ == model.smoothing_


def test_default_terms_of_a_frame_and_a_pipeline():
    frame = DATED[["x", "g", "day", "y"]]
    model = GAM().fit(frame, "y")
    assert list(model.term_names_) == ["g", "s(x)", "s(day)"]
    assert list(model.coef_names_) == ["g[b]", "g[c]"]
    expected = GAM(formula="y ~ g + s(x) + s(hour)").fit(FRAME).predict(FRAME)
    assert_allclose(model.predict(frame[["day", "g", "x"]]), expected, atol=1e-7)
    assert_allclose(model.predict_terms(frame).sum(axis=1) + model.intercept_, expected, atol=1e-7)
    X = FRAME[["x", "z"]].to_numpy()
    pipeline = make_pipeline(StandardScaler(), GAM()).fit(X, FRAME.y)
    assert_allclose(pipeline.predict(X), GAM().fit(X, FRAME.y).predict(X), atol=1e-7)


def test_formula_forms():
    frame = FRAME.assign(flag=FRAME.z > 0.5, label=np.where(FRAME.binary, "yes", "no"))
    model = GAM("binomial", formula="label ~ flag + s(log(skewed), by=flag) + s(few, bs='re')")
    assert list(model.fit(frame).edf_) == [
        "s(log(skewed)):flag[False]",
        "s(log(skewed)):flag[True]",
        "s(few)",
    ]
    assert list(model.classes_) == ["no", "yes"]
    dotted = GAM(formula="y ~ s(x) + .").fit(FRAME[["x", "z", "y"]])
    assert list(dotted.term_names_) == ["z", "s(x)"]
    for formula in ("y ~ 1", "y ~ g", "y ~ poly(x, 2) * g"):
        expected = predict_band(fr.LinearRegression(formula=formula).fit(FRAME))
        model = GAM(formula=formula).fit(FRAME)
        assert_allclose(predict_band(model), expected, atol=1e-10)
        assert "Smooth terms" not in str(model.summary())


def test_missing_values_and_zero_weights_drop_rows_before_ranges_are_learned(fitted):
    extra = DATED[:4].assign(z=[np.nan, 50, 50, 50], g=["a", None, "new", "a"], w=[1, 1, 0, 1])
    extra.loc[3, "day"] = pd.NaT
    model = clone(fitted).set_params(missing="drop")
    model.fit(pd.concat([DATED, extra], ignore_index=True), sample_weight="w")
    assert model.n_dropped_ == 3
    assert_allclose(predict_band(model), predict_band(fitted), rtol=1e-9)
    incomplete = extra.iloc[[0, 1, 3]]
    assert np.isnan(predict_band(model, incomplete)).all()
    assert np.isnan(model.predict_terms(incomplete)).all()


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    ("name", "value"), [("x", np.nan), ("x", np.inf), ("u", np.nan), ("g", None), ("shop", None)]
)
def test_non_finite_value_is_located(family, name, value):
    frame, model = FRAME.copy(), GAM(family, formula="count ~ u + s(x, by=g) + s(shop, bs='re')")
    frame.loc[17, name] = value
    with pytest.raises(ValueError, match=f"row 17, \\w+ '{name}'"):
        model.fit(frame)
    with pytest.raises(ValueError, match=f"row 17, \\w+ '{name}'"):
        model.fit(FRAME).predict(frame)


def test_offset_argument_equals_the_offset_term():
    expected = GAM("poisson", formula="count ~ s(x) + offset(log(exposure))").fit(FRAME)
    offset = np.log(FRAME.exposure)
    model = GAM("poisson").fit(FRAME[["x"]], FRAME["count"], offset=offset)
    assert_allclose(model.predict(FRAME, offset=offset), expected.predict(FRAME))
    with pytest.raises(ValueError, match="offset is required"):
        model.predict(FRAME)


def test_cross_validation_equals_refits_and_selects_n_splines():
    model = GAM("poisson", formula="count ~ s(x) + s(shop, bs='re') + offset(log(exposure))")
    folds, deviances = list(KFold(3).split(FRAME)), []
    for train, test in folds:
        y, mean = FRAME["count"][test], clone(model).fit(FRAME.loc[train]).predict(FRAME.loc[test])
        deviances.append(2 * np.mean(y * np.log(np.maximum(y, 1) / mean) - y + mean))
    assert fr.cross_val_error(model, FRAME, cv=folds).mean[0] == pytest.approx(np.mean(deviances))
    search = fr.SearchCV(GAM(), {"n_splines": [4, 20]}, cv=3).fit(
        FRAME[["x"]], np.sin(20 * FRAME.x)
    )
    assert search.best_params_ == {"n_splines": 20}


def test_basis_is_not_stored_and_threads_agree():
    X = np.random.default_rng(0).random((100_000, 4))
    y = np.sin(6 * X[:, 0]) + np.cos(1e4 * X[:, 1])
    tracemalloc.start()
    model = GAM(n_splines=20, n_jobs=2).fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.nbytes
    assert len(pickle.dumps(model)) < 200_000
    serial = GAM(n_splines=20, n_jobs=1).fit(X, y)
    assert_allclose(predict_band(model, X), predict_band(serial, X), atol=1e-7)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(x, z)", r"use te\(x, z\)"),
        ("te(x)", "from 2 to 3 different covariates"),
        ("s(x, k=3)", "k must be an integer from 4"),
        ("te(x, z, k=[4, 5, 6])", "k has 3 entries for 2 covariates"),
        ("s(x, bs='tp')", "bs must be 'ps'"),
        ("s(x, sp=1)", "takes only the options k, bs, by"),
        ("s(x, lower_bound=1, upper_bound=0)", "in increasing order"),
        ("s(x, lower_bound=5)", "No value of 'x' is within the bounds"),
        ("s(x):g", r"write s\(x, by=g\)"),
        ("s(poly(x, 2))", "cannot hold poly"),
        ("log(s(x))", "must be a whole factor"),
        ("s(g)", "'g' is categorical"),
        ("s(shop, bs='re', k=5)", "without k or bounds"),
        ("s(shop, bs='re', by=g)", "must be numeric"),
        ("s(y)", "in two roles"),
        ("s(absent)", "no column 'absent'"),
        ("s(x) - 1", "always has an intercept"),
        ("s(x) | g", "cannot absorb"),
        ("te(x, z, u, k=1000)", "limit of 10,000 coefficients"),
    ],
)
def test_invalid_formula_names_the_cause(terms, message):
    with pytest.raises(ValueError, match=message):
        GAM(formula=f"y ~ {terms}").fit(FRAME)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_splines": 3}, "n_splines must be an integer from 4"),
        ({"smoothing": 0}, "smoothing must be"),
        ({"smoothing": {"x": 1}}, r"smooth terms are 's\(x\)'"),
        ({"smoothing": {"s(x)": -1}}, "must be a number"),
        ({"smoothing": {"s(x)": [1, 2]}}, "2 entries for 1 penalties"),
    ],
)
def test_invalid_parameter_names_the_cause(parameters, message):
    with pytest.raises(ValueError, match=message):
        GAM(formula="y ~ s(x)", **parameters).fit(FRAME)


def test_other_models_refuse_smooths():
    with pytest.raises(ValueError, match=r"Ridge cannot fit the smooth s\(x\).*Use GAM"):
        fr.Ridge(formula="y ~ s(x)").fit(FRAME)


@pytest.mark.parametrize("degree", [1, 3])
def test_spline_basis_equals_scipy_and_the_formula(degree):
    X = FRAME[["skewed", "g", "x"]]
    basis = SplineBasis(6, degree=degree).fit(X)
    knots = np.quantile(X.x, np.linspace(0, 1, 8 - degree))
    assert_allclose(basis.knots_[1], knots)
    expected = BSpline(np.pad(knots, degree, "edge"), np.eye(7), degree)(X.x)[:, 1:]
    assert_allclose(basis.transform(X)[:, 6:12], expected, atol=1e-12)
    assert list(basis.get_feature_names_out()[[0, 11, 12]]) == ["bs(skewed)[1]", "bs(x)[6]", "g[a]"]
    formula = f"y ~ bs(skewed, df=6, degree={degree}) + bs(x, df=6, degree={degree}) + g"
    pipeline = make_pipeline(SplineBasis(6, degree=degree), fr.Ridge()).fit(X, FRAME.y)
    assert_allclose(pipeline[-1].coef_, fr.Ridge(formula=formula).fit(FRAME).coef_, atol=1e-10)


def test_spline_basis_of_tied_columns_is_saved(tmp_path):
    X = np.c_[np.arange(20) == 3, np.full(20, 7.0)]
    basis = SplineBasis().fit(X)
    assert_allclose(basis.knots_[0], [0, 1 / 3, 2 / 3, 1])
    fr.save(basis, tmp_path / "basis")
    assert_array_equal(fr.load(tmp_path / "basis").transform(X), basis.transform(X))
    with pytest.raises(ValueError, match="got degree=3 and df=2"):
        SplineBasis(2).fit(X)


def list_expected_failures(estimator):
    reason = "quantile knots count rows, not weights"
    kinds = ("dense", "sparse") if isinstance(estimator, SplineBasis) else ()
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in kinds}


@pytest.mark.filterwarnings("ignore::fastreg.DependentColumnsWarning")
@parametrize_with_checks([GAM(), SplineBasis()], expected_failed_checks=list_expected_failures)
def test_scikit_learn_checks(estimator, check):
    check(estimator)
