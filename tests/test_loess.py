"""Degenerate neighborhoods, edge-case input, and the estimator's interface."""

import decimal
import pickle
import tracemalloc
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import Loess, SearchCV, cross_val_error, lowess

k = np.arange(20.0)
KERNELS = ["tricube", "epanechnikov", "gaussian"]


@pytest.fixture
def data(rng):
    X = rng.uniform(size=(120, 2))
    return X, np.sin(5 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=len(X))


def get_expected_failures(_):
    reason = "A span counts rows, so repeating a row narrows its neighborhoods."
    return {
        f"check_sample_weight_equivalence_on_{storage}_data": reason
        for storage in ("dense", "sparse")
    }


@parametrize_with_checks([Loess()], expected_failed_checks=get_expected_failures)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_ties_fill_a_neighborhood(rng):
    x = np.repeat([1, 2, 3], 6)
    y = np.tile([0, 1, 2, 3, 4, 8], 3) + 10 * x
    for order in np.arange(18), rng.permutation(18):
        assert_allclose(lowess(x[order], y[order], 0.3, 0), 3 + 10 * x[order])
    model = Loess(0.3).fit(x[:, None], y)
    assert_allclose(model.predict([[0], [1.2], [1.5]]), [13, 13, 18])


@pytest.mark.parametrize("degree", [1, 2])
def test_too_few_distinct_values_lower_the_degree(degree):
    x = np.concatenate([np.zeros(12), np.ones(8), np.arange(2, 22)])
    y = 1 + 2 * x + 0.5 * (-1) ** np.arange(40)
    assert_allclose(Loess(0.3, degree).fit(x[:, None], y).predict([[0], [1]]), [1, 3])


@pytest.mark.parametrize("n", [40, 5000])
@pytest.mark.parametrize("shape", ["step", "spike"])
def test_a_median_residual_of_zero_stops_reweighting(n, shape):
    x = np.arange(n)
    y = 0.1 + (x >= n // 2 if shape == "step" else x == n // 2)
    fitted = lowess(x, y, 0.2)
    assert_allclose(fitted, lowess(x, y, 0.2, 0), rtol=0, atol=1e-12)
    assert np.abs(fitted - y).max() > 0.1


def test_every_neighbor_loses_its_weight():
    x = np.arange(60)
    y = np.sin(x / 6) + 0.001 * (-1) ** x
    y[30] += 5
    assert lowess(x, y, 0.12)[30] == pytest.approx(-0.96, abs=0.05)


def test_a_query_outside_the_data():
    X, y = k[:, None], 1 + 2 * k
    assert_allclose(Loess().fit(X, y).local_coef([[20]]), [[41, 2]])
    gaussian = Loess(kernel="gaussian", bandwidth=1).fit(X, y)
    assert_allclose(gaussian.predict([[70], [1e4], [-1e6]]), [141, 39, 1])
    assert_allclose(Loess(bandwidth=2).fit(X, y).predict([[70], [-5]]), [39, 1])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("size", [{"span": 0.01}, {"span": 0.15}, {"bandwidth": 0.6}], ids=str)
def test_degenerate_fits_ignore_order_units_and_origin(rng, kernel, p, size):
    X, y = rng.integers(0, 6, (40, p)).astype(float), rng.normal(size=40)
    queries = np.vstack([X, rng.integers(-4, 16, (40, p)) / 2])
    expected = Loess(kernel=kernel, **size).fit(X, y).predict(queries)
    assert np.isfinite(expected).all()
    for unit, origin in (1, 0), (0.1, 0.7), (60, 1.7e9), (1e-200, 0), (1e200, 0):
        order = rng.permutation(len(X))
        moved = {
            name: v * unit if name == "bandwidth" and p == 1 else v for name, v in size.items()
        }
        model = Loess(kernel=kernel, **moved).fit(X[order] * unit + origin, y[order])
        assert_allclose(model.predict(queries * unit + origin), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("p", [1, 2])
def test_extreme_settings_and_queries_stay_finite(data, kernel, p):
    X, y = data[0][:, :p], data[1]
    queries = np.array([[0.5], [1e6], [-1e18], [1e300]]).repeat(p, axis=1)
    for size in {"span": 1e-9}, {"span": 1e9}, {"bandwidth": 1e-300}, {"bandwidth": 1e300}:
        model = Loess(kernel=kernel, robust_iter=1, **size).fit(X, y)
        assert np.isfinite(model.fitted_values_).all()
        assert np.isfinite(model.local_coef(queries)).all()


def test_a_huge_bandwidth_is_a_global_polynomial(data):
    x, y = data[0][:, 0], data[1]
    fitted = Loess(bandwidth=1e300).fit(x[:, None], y).fitted_values_
    assert_allclose(fitted, np.polyval(np.polyfit(x, y, 2), x), atol=1e-10)


def test_dependent_and_constant_columns_do_not_change_fit(rng):
    t = 1.7e9 + rng.uniform(0, 1e4, 200)
    y = np.sin(t / 1000) + 0.1 * rng.normal(size=200)
    alone = Loess(0.4).fit(t[:, None], y)
    for other in t / 3600, np.full(200, 0.1):
        model = Loess(0.4).fit(np.column_stack([t, other]), y)
        assert_allclose(model.fitted_values_, alone.fitted_values_, atol=1e-8)
        assert_allclose(model.df_, alone.df_, rtol=1e-8)


def test_a_column_that_is_mostly_constant_keeps_its_effect(rng):
    X = np.column_stack([rng.uniform(size=200), 1e-6 * (np.arange(200) < 10)])
    y = X[:, 0] + 5e6 * X[:, 1]
    assert_allclose(Loess().fit(X, y).fitted_values_, y, atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("p", [1, 3])
def test_tiny_and_constant_data(kernel, p):
    model = Loess(kernel=kernel, robust_iter=2)
    assert_allclose(model.fit(np.ones((1, p)), [5]).predict(np.zeros((1, p))), [5])
    assert_allclose(model.fit(np.ones((3, p)), [1, 2, 3]).fitted_values_, 2)
    assert (
        model.fit(np.sin(np.outer(k, np.arange(1, p + 1))), [0.1] * 20).fitted_values_ == 0.1
    ).all()
    assert model.residual_scale_ == 0


def test_a_large_offset():
    model = Loess().fit(1.7e9 + 60 * k[:, None], 5 + 0.5 * k)
    assert_allclose(model.local_coef([[1.7e9 + 90]]), [[5.75, 1 / 120]], rtol=1e-12)


@pytest.mark.parametrize("p", [1, 2])
def test_zero_weights_are_dropped_rows(data, rng, p):
    X, y = data[0][:, :p], data[1]
    weights = rng.integers(0, 3, len(X))
    kept = weights > 0
    model = Loess(0.5, robust_iter=1).fit(X, y, weights)
    expected = Loess(0.5, robust_iter=1).fit(X[kept], y[kept], weights[kept])
    assert_allclose(model.fitted_values_, expected.predict(X), atol=1e-10)
    assert model.summary().facts == expected.summary().facts
    assert lowess(X[:, 0], y, weights=weights).shape == y.shape


def test_missing_values(data):
    X, y = data[0].copy(), data[1].copy()
    X[3, 1], y[7] = np.nan, np.nan
    model = Loess(missing="drop").fit(X, y)
    expected = Loess().fit(np.delete(X, [3, 7], axis=0), np.delete(y, [3, 7]))
    assert model.n_dropped_ == 2
    for values in model.fitted_values_, model.predict(X), model.predict_interval(X).mean(axis=1):
        assert np.flatnonzero(np.isnan(values)).tolist() == [3]
        assert_allclose(values[4:], expected.predict(X[4:]), atol=1e-12)
    for method in model.predict, model.local_coef, model.predict_interval:
        assert np.isnan(method(X[3:4])).all()


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_error_names_row_and_column(data, p, bad):
    X, y = data[0][:, :p], data[1]
    model = Loess().fit(X, y)
    before, spoilt = model.predict(X), X.copy()
    spoilt[5, p - 1] = bad
    with pytest.raises(ValueError, match=rf"X contains .* at row 5, column {p - 1}"):
        model.fit(spoilt, y)
    with pytest.raises(ValueError, match=r"y contains .* at row 5"):
        model.fit(X, spoilt[:, p - 1])
    with pytest.raises(ValueError, match=r"X contains .* at row 5"):
        model.predict(spoilt)
    assert (model.predict(X) == before).all()


def test_lowess_names_its_own_arguments():
    with pytest.raises(ValueError, match=r"^x contains NaN .* row 1\b"):
        lowess([1, np.nan, 3], [1, 2, 3])
    with pytest.raises(ValueError, match="frac must be"):
        lowess(k, k, 1.5)
    with pytest.raises(ValueError, match="iterations must be"):
        lowess(k, k, iterations=-1)
    with pytest.raises(ValueError, match="0 sample"):
        lowess([], [])


@pytest.mark.parametrize(
    "setting",
    [
        {"span": 0},
        {"degree": 3},
        {"kernel": "box"},
        {"bandwidth": -1},
        {"surface": "kd"},
        {"tol": 0},
    ],
    ids=str,
)
def test_invalid_parameter_error_names_it(data, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        Loess(**setting).fit(*data)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda X: X.astype(np.float32),
        lambda X: X.astype(">f8"),
        lambda X: X.astype(np.int16),
        lambda X: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
        sparse.csr_array,
        pd.DataFrame,
    ],
)
def test_fit_is_independent_of_storage(data, p, convert):
    X, y = np.round(1000 * data[0][:, :p]), data[1]
    model, expected = Loess().fit(convert(X), y), Loess().fit(X, y)
    assert (model.fitted_values_ == expected.fitted_values_).all()
    assert (model.predict(convert(X)) == expected.predict(X)).all()


def test_model_copies_training_rows():
    X, y, weights = k[:, None].copy(), np.sin(k), 1 + k
    model = Loess().fit(X, y, weights)
    assert (X[:, 0] == k).all()
    before = model.predict([[3.5]])
    X[:], y[:], weights[:] = 0, 0, 1
    assert model.predict([[3.5]]) == before
    assert pickle.loads(pickle.dumps(model)).predict([[3.5]]) == before


def test_categorical_column_raises(data):
    frame = pd.DataFrame({"x": data[0][:, 0], "city": ["a", "b"] * 60})
    with pytest.raises(ValueError, match="'city' is categorical"):
        Loess().fit(frame, data[1])


def test_too_many_terms_raises_memory_error():
    with pytest.raises(MemoryError, match="terms"):
        Loess().fit(np.ones((3, 3000)), [1, 2, 3])


def test_statistics_follow_the_latest_fit(data):
    model = Loess()
    with pytest.raises(NotFittedError):
        model.summary()
    before = model.fit(*data).df_
    assert model.set_params(span=0.3).fit(*data).df_ > before
    assert "Residual scale" in str(model.summary())


def test_undefined_intervals_raise(data):
    X, y = data
    with pytest.raises(ValueError, match="sample_weight"):
        Loess().fit(X, y, np.full(len(X), 2)).predict_interval(X)
    with pytest.raises(ValueError, match="passes through every point"):
        Loess(0.02).fit(X, y).predict_interval(X)


def test_bands_need_memory_linear_in_the_rows(rng):
    X = rng.uniform(size=(100_000, 1))
    y = 2 * X[:, 0] + rng.normal(size=len(X))
    tracemalloc.start()
    band = Loess(0.3).fit(X, y).predict_interval(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * X.nbytes
    assert np.mean((band[:, 0] < y) & (y < band[:, 1])) == pytest.approx(0.95, abs=0.003)


def test_threads_change_only_rounding(rng):
    X, y = rng.lognormal(size=(30_000, 1)), rng.normal(size=30_000)
    one, three = (Loess(0.2, n_jobs=count).fit(X, y).fitted_values_ for count in (1, 3))
    assert_allclose(one, three, rtol=0, atol=1e-10)


@pytest.mark.parametrize("robust_iter", [0, 2])
def test_cross_validation_equals_refitting(data, robust_iter):
    folds, model = KFold(4, shuffle=True, random_state=0), Loess(0.5, robust_iter=robust_iter)
    refits = -cross_val_score(model, *data, cv=folds, scoring="neg_mean_squared_error")
    assert_allclose(cross_val_error(model, *data, cv=folds).fold_errors[0], refits, rtol=1e-10)


def test_leave_one_out_where_a_point_is_its_own_neighborhood():
    result = cross_val_error(Loess(0.05), k[:, None], k**2, cv="loo")
    assert_allclose(result.fold_errors[0], [1] * 19 + [37**2])


def test_searches_choose_a_span(data):
    spans = [0.3, 1.0, 5.0]
    with pytest.warns(UserWarning, match="edge of the grid"):
        assert SearchCV(Loess(), {"span": spans}, cv="loo").fit(*data).best_params_ == {"span": 0.3}
    search = GridSearchCV(make_pipeline(StandardScaler(), Loess()), {"loess__span": spans})
    assert search.fit(*data).best_params_ == {"loess__span": 0.3}


@pytest.mark.parametrize("p", [1, 2])
def test_earlier_predictions_change_neither_later_ones_nor_the_pickle(rng, p):
    X = rng.normal(size=(5000, p))
    model = Loess(0.3, robust_iter=1).fit(X, X[:, 0] ** 3 + rng.normal(size=len(X)))
    before, first = pickle.dumps(model), model.predict(X[:3])
    model.local_coef(X)
    model.predict(X[:100])
    assert (model.predict(X[:3]) == first).all()
    assert len(pickle.dumps(model)) == len(before)


@pytest.mark.parametrize("constant", [0.0, 1e200, -1.7e308])
def test_a_constant_predictor_of_any_size_gives_the_mean(constant):
    X = np.full((len(k), 1), constant)
    model = Loess().fit(X, k)
    assert_allclose(model.fitted_values_, k.mean())
    assert_allclose(model.predict(X[:2]), k.mean())


def test_queries_may_be_strided_read_only_or_float32(data):
    X, y = data
    model, queries = Loess().fit(X, y), X[::-3].astype(np.float32)
    expected = model.predict(queries.astype(np.float64))
    strided = np.asfortranarray(queries, np.float64)[::-1]
    strided.flags.writeable = False
    assert_allclose(model.predict(queries), expected)
    assert_allclose(model.predict(strided)[::-1], expected)


@pytest.mark.parametrize("cv", [LeaveOneOut(), 25, np.arange(25)])
def test_explicit_leave_one_out_refits_each_fold(rng, cv):
    X, y, model = rng.normal(size=(25, 1)), rng.normal(size=25), Loess(0.5, 1, robust_iter=1)
    refits = [
        model.fit(np.delete(X, i, 0), np.delete(y, i)).predict(X[[i]])[0] for i in range(len(y))
    ]
    assert_allclose(cross_val_error(model, X, y, cv=cv).mean, np.mean((y - refits) ** 2))


def compute_decimal_fit(X, y, query, model):
    """The local fit in 150-digit arithmetic, with offsets measured from the query."""
    with decimal.localcontext(prec=150):
        to_decimal = np.vectorize(decimal.Decimal, [object])
        offsets, y = to_decimal(X) - to_decimal(query), to_decimal(y)
        distances = np.sqrt((offsets**2).sum(axis=1))
        radius = np.sort(distances)[int(len(y) * min(model.span, 1)) - 1]
        u = distances / (radius * decimal.Decimal(max(model.span, 1)).sqrt())
        weights = {
            "tricube": np.maximum(1 - u**3, 0) ** 3,
            "epanechnikov": np.maximum(1 - u**2, 0),
            "gaussian": np.exp(-(u**2) / 2),
        }[model.kernel]
        linear = [offsets[:, 0] ** 0, *offsets.T]
        products = combinations_with_replacement(linear, model.degree)
        terms = np.array([np.prod(factors, axis=0) for factors in products])[::-1]
        system = np.c_[terms * weights @ terms.T, terms * weights @ y]
        for pivot in range(len(terms) - 1):
            system = system - np.outer(system[:, pivot] / system[pivot, pivot], system[pivot])
        return float(system[-1, -1] / system[-1, -2])


@pytest.mark.parametrize("kernel", ["tricube", "epanechnikov", "gaussian"])
@pytest.mark.parametrize(("span", "degree"), [(0.5, 2), (0.75, 1), (2.0, 2)])
@pytest.mark.parametrize("p", [1, 2])
def test_far_queries_equal_high_precision_fit(rng, kernel, span, degree, p):
    X, y = rng.uniform(size=(40, p)), rng.normal(size=40)
    model = Loess(span, degree, kernel=kernel, normalize=False).fit(X, y)
    queries = np.outer([1e4, 1e6, -1e9, 1e13, -1e18], [1, -0.3][:p])
    expected = [compute_decimal_fit(X, y, query, model) for query in queries]
    assert_allclose(model.predict(queries), expected, rtol=1e-8)


def test_far_queries_extrapolate_slopes_and_intervals(rng):
    X = np.arange(20.0)[:, None]
    line = Loess(degree=1).fit(X, 1 + 2 * X[:, 0])
    assert_allclose(line.local_coef([[1e11], [-1e30]]), [[2e11 + 1, 2], [-2e30, 2]], rtol=1e-12)
    for kernel in "tricube", "gaussian":
        nearest = Loess(kernel=kernel, bandwidth=1).fit(X, 1 + 2 * X[:, 0])
        assert_allclose(nearest.predict([[1e12], [-1e20]]), [39, 1])
    queries = np.array([[5e5], [1e12]])  # the first is solved by the kernels
    noisy = Loess(degree=1, robust_iter=2).fit(X, rng.normal(size=20), rng.uniform(1, 2, 20))
    near, far = noisy.predict_interval(queries, kind="confidence") / queries
    assert_allclose(far, near, rtol=1e-3)
