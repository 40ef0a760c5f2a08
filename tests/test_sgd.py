import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import LinearRegression, SGDRegressor
from fastreg._kernels.sgd.order import draw_order

IGNORE_CONVERGENCE = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def create_data(rng, n=500, p=11, density=1.0):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < density)
    return X, 2 + X @ rng.normal(size=p) + rng.normal(size=n)


def compute_mse(model, X, y, weights=None):
    return np.average((y - model.predict(X)) ** 2, weights=weights)


def compute_excess_mse(model, X, y, weights=None):
    best = LinearRegression(fit_intercept=model.fit_intercept).fit(X, y, weights)
    return compute_mse(model, X, y, weights) / compute_mse(best, X, y, weights) - 1


def run_reference_sgd(
    X, y, get_rate, *, weights=None, batch_size=1, l2=0.0, epsilon=np.inf, epochs=1
):
    """Every iterate, with the intercept last."""
    weights = np.ones(len(y)) if weights is None else weights / weights.mean()
    coef, intercept, iterates = np.zeros(X.shape[1]), 0.0, []
    for start in list(range(0, len(y), batch_size)) * epochs:
        rows, rate = slice(start, start + batch_size), get_rate(len(iterates) + 1)
        weighted_residuals = weights[rows] * np.clip(
            y[rows] - X[rows] @ coef - intercept, -epsilon, epsilon
        )
        coef = coef + rate * (weighted_residuals @ X[rows] / len(weighted_residuals) - l2 * coef)
        intercept += rate * weighted_residuals.mean()
        iterates.append(np.append(coef, intercept))
    return np.array(iterates)


def get_parameters(model):
    return np.append(model.coef_, model.intercept_)


def create_plain_sgd(**options):
    defaults = {"learning_rate": "constant", "shuffle": False, "max_iter": 1, "tol": None}
    return SGDRegressor(**defaults | options)


def convert_to_int64_csr(X):
    X = sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


@IGNORE_CONVERGENCE
@parametrize_with_checks(
    [
        SGDRegressor(max_iter=20),
        SGDRegressor("huber", penalty="elasticnet", batch_size=3, max_iter=20),
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "a repeated row is visited twice"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "convert", [np.array, np.asfortranarray, sparse.csr_array, convert_to_int64_csr]
)
@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize("p", [1, 4, 11, 35])
def test_textbook_update_equals_a_plain_loop(rng, convert, batch_size, p):
    X, y = create_data(rng, 2100, p, density=0.5)
    model = create_plain_sgd(eta0=0.01, batch_size=batch_size).fit(convert(X), y)
    expected = run_reference_sgd(X, y, lambda _: 0.01, batch_size=batch_size)[-1]
    assert_allclose(get_parameters(model), expected, rtol=1e-10)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    ("options", "get_rate"),
    [
        ({}, lambda _: 0.05),
        ({"learning_rate": "invscaling"}, lambda t: 0.05 / t**0.25),
        ({"learning_rate": "invscaling", "power_t": 0.4}, lambda t: 0.05 / t**0.4),
        ({"learning_rate": "optimal"}, lambda t: 0.05 / (1 + 0.05 * 0.7 * (t - 1))),
    ],
)
def test_schedules_with_weights_ridge_huber_and_averaging(
    rng, convert, batch_size, options, get_rate
):
    X, y = create_data(rng, density=0.5)
    w = rng.uniform(1, 9, len(y))
    iterates = run_reference_sgd(
        X, y, get_rate, weights=w, batch_size=batch_size, l2=0.7, epsilon=1.5, epochs=2
    )
    options = options | {"loss": "huber", "epsilon": 1.5, "penalty": "l2", "alpha": 0.7}
    for average, first in ((False, -1), (True, 0), (200, 199)):
        model = create_plain_sgd(
            eta0=0.05, max_iter=2, batch_size=batch_size, average=average, **options
        )
        model.fit(convert(X), y, w)
        assert_allclose(get_parameters(model), iterates[first:].mean(axis=0), rtol=1e-9)


def test_ridge_steps_are_exact_on_very_sparse_rows(rng):
    X, y = create_data(rng, 300, 1000, density=0.003)
    model = create_plain_sgd(eta0=0.1, penalty="l2", alpha=0.9).fit(sparse.csr_array(X), y)
    assert_allclose(
        get_parameters(model), run_reference_sgd(X, y, lambda _: 0.1, l2=0.9)[-1], atol=1e-12
    )


@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
def test_textbook_l1_equals_scikit_learn(rng, penalty):
    X, y = create_data(rng)
    options = {"penalty": penalty, "alpha": 0.4, "l1_ratio": 0.8, "learning_rate": "constant"}
    options |= {"shuffle": False, "max_iter": 3, "tol": None}
    actual, expected = (
        kind(**options).fit(X, y) for kind in (SGDRegressor, linear_model.SGDRegressor)
    )
    assert_allclose(get_parameters(actual), get_parameters(expected), atol=1e-12)
    assert (actual.coef_ == 0).any()
    assert actual.t_ == expected.t_


@pytest.mark.parametrize("n", [1, 31, 32, 2047, 2048, 2049, 4096, 5000])
def test_a_shuffled_epoch_visits_each_row_once(n):
    X, y = sparse.eye_array(n, format="csr"), np.arange(1.0, n + 1)
    model = create_plain_sgd(eta0=0.5, shuffle=True, fit_intercept=False).fit(X, y)
    assert_array_equal(model.coef_, y / 2)


def test_shuffle_breaks_periodic_row_order(rng):
    _, slots, _ = draw_order(2048, rng)
    assert len(set(slots[:128] % 32)) > 24


@pytest.mark.parametrize(("n", "p"), [(20_000, 10), (10_000, 200)])
def test_five_epochs_approach_least_squares_in_any_units(rng, n, p):
    X, y = create_data(rng, n, p)
    units, origins = 10 ** rng.uniform(-6, 6, p), rng.normal(0, 1e4, p)
    plain = SGDRegressor(max_iter=5, tol=None).fit(X, y)
    rescaled = SGDRegressor(max_iter=5, tol=None).fit((X + origins) * units, 1e9 + 1e5 * y)
    assert compute_excess_mse(plain, X, y) < 0.02
    assert_allclose(rescaled.coef_ * units / 1e5, plain.coef_, atol=1e-8)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_fit_unscaled_columns(rng, convert, loss):
    def fit(X, y):
        return get_parameters(SGDRegressor(loss).fit(convert(X), y))

    x, k = rng.uniform(50, 250, 200), np.arange(20.0)
    assert_allclose(fit(x[:, None], 3 * x + 20), [3, 20], rtol=1e-3)
    assert_allclose(fit(1.7e9 + 60 * k[:, None], 5 + 0.5 * k)[0], 1 / 120, rtol=1e-4)
    X = np.c_[rng.normal(5e6, 2e6, 50), rng.uniform(0, 1, 50)]
    assert_allclose(fit(X, X @ [1e-6, 10] + 3), [1e-6, 10, 3], rtol=1e-3)
    X = rng.random((200, 2)) * (rng.random((200, 2)) < 0.3)
    assert_allclose(fit(X, X @ [1, -2] + 100), [1, -2, 100], rtol=1e-3)


def test_dependent_and_constant_columns(rng):
    a = rng.normal(size=30)
    model = SGDRegressor().fit(np.c_[a, a, np.full(30, 0.1)], 4 * a + 1)
    assert_allclose(get_parameters(model), [2, 2, 0, 1], atol=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_fit_degenerate_inputs(rng, loss):
    X = rng.normal(size=(30, 2))
    assert_allclose(get_parameters(SGDRegressor(loss).fit(X, np.full(30, 0.7))), [0, 0, 0.7])
    assert_allclose(SGDRegressor(loss).fit(X[:1], [3.0]).predict(X[:2]), [3, 3])
    empty = SGDRegressor(loss).fit(sparse.csr_array((30, 2)), np.full(30, 2.0))
    assert_allclose(get_parameters(empty), [0, 0, 2])


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize(("penalty", "ratio"), [("l2", 0), ("l1", 1), ("elasticnet", 0.5)])
def test_penalties_are_in_the_users_units(rng, convert, batch_size, penalty, ratio):
    X, y = create_data(rng, 3000, 12, density=0.3)
    X, w = X * 10 ** rng.uniform(-2, 2, 12), rng.uniform(1, 5, 3000)
    model = SGDRegressor(penalty=penalty, alpha=0.1, l1_ratio=0.5, batch_size=batch_size, tol=1e-4)
    model.fit(convert(X), y, w)
    exact = linear_model.Ridge(0.1 * w.sum())
    if ratio:
        exact = linear_model.ElasticNet(0.1, l1_ratio=ratio, tol=1e-10)
    exact.fit(X, y, w)

    def compute_objective(fit):
        size = ratio * np.abs(fit.coef_).sum() + (1 - ratio) * fit.coef_ @ fit.coef_ / 2
        return compute_mse(fit, X, y, w) / 2 + 0.1 * size

    assert compute_objective(model) < 1.001 * compute_objective(exact)
    assert not model.coef_[exact.coef_ == 0].any()
    assert_allclose(model.loss_history_[-1], compute_objective(model))


def test_huber_resists_outliers_and_minimizes_its_objective(rng):
    X = rng.normal(size=(3000, 3))
    y = X @ [1, 2, 3] + rng.normal(0, 0.1, 3000)
    y[::20] += 1e4
    model = SGDRegressor("huber").fit(X, y)
    assert_allclose(get_parameters(model), [1, 2, 3, 0], atol=0.03)
    assert 0.11 < model.epsilon_ < 0.18
    assert_allclose(SGDRegressor("huber").fit(X, 1e-6 * y).coef_, 1e-6 * model.coef_, rtol=1e-6)
    exact = optimize.least_squares(
        lambda b: y - X @ b[:3] - b[3], [1, 2, 3, 0], loss="huber", f_scale=0.5
    )
    assert_allclose(
        get_parameters(SGDRegressor("huber", epsilon=0.5).fit(X, y)), exact.x, atol=0.02
    )


def test_heavy_tails_sorted_rows_and_uneven_weights(rng):
    X = rng.lognormal(0, 2, (5000, 4))
    y = np.log(X).sum(axis=1)
    assert compute_excess_mse(SGDRegressor().fit(X, y), X, y) < 0.01
    X, y = create_data(rng, 5000, 5)
    y += X[:, 0] ** 3
    w = rng.lognormal(0, 2, 5000)
    assert compute_excess_mse(SGDRegressor().fit(X, y, w), X, y, w) < 0.01
    X, y = X[np.argsort(y)], np.sort(y)
    assert compute_excess_mse(SGDRegressor().fit(X, y), X, y) < 0.01
    assert compute_excess_mse(SGDRegressor(shuffle=False).fit(X, y), X, y) < 0.01
    assert compute_excess_mse(SGDRegressor(fit_intercept=False).fit(X + 1, y), X + 1, y) < 0.01


@pytest.mark.parametrize("batch_size", [8, 256, 10**6])
def test_batches_of_correlated_columns_are_stable(rng, batch_size):
    X, y = create_data(rng, 2000, 8)
    X += rng.normal(size=(2000, 1))
    assert compute_excess_mse(SGDRegressor(batch_size=batch_size).fit(X, y), X, y) < 0.01


def test_every_dense_storage_gives_the_same_fit(rng):
    X, y = create_data(rng, 4200, 9)
    X = (X + 1000).astype(np.float32).astype(np.float64)
    expected = get_parameters(SGDRegressor().fit(X, y))
    read_only = X.copy()
    read_only.flags.writeable = False
    for converted in (
        read_only,
        X.astype(np.float32),
        X.astype(">f8"),
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        pd.DataFrame(X),
    ):
        assert_allclose(
            get_parameters(SGDRegressor().fit(converted, np.c_[y, y][:, 0])), expected, 1e-8
        )


@pytest.mark.parametrize("batch_size", [1, 300, 3000])
def test_double_buffered_fit_equals_in_place_fit(rng, batch_size):
    X, y = create_data(rng, 9000, 250)
    model = SGDRegressor(penalty="l2", batch_size=batch_size, max_iter=2, tol=None, n_jobs=2)
    expected = get_parameters(model.fit(X, y))
    assert_allclose(get_parameters(model.fit(np.asfortranarray(X), y)), expected, atol=1e-12)


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, sparse.csr_array])
def test_zero_weights_and_missing_values_drop_rows(rng, convert):
    X, y = create_data(rng, 3000)
    w = rng.uniform(1, 2, 3000) * (rng.random(3000) < 0.8)
    kept = w > 0
    expected = get_parameters(SGDRegressor().fit(convert(X[kept]), y[kept], w[kept]))
    assert_allclose(
        get_parameters(SGDRegressor().fit(convert(X), y, 1e-9 * w)), expected, rtol=1e-8
    )
    X[~kept, 3] = np.nan
    model = SGDRegressor(missing="drop").fit(convert(X), y, np.where(kept, w, 1))
    assert_allclose(get_parameters(model), expected, rtol=1e-8)
    assert model.n_dropped_ == (~kept).sum()


def test_fit_categorical_and_timestamp_columns(rng):
    frame = pd.DataFrame({"time": 1.7e9 + rng.normal(0, 50, 3000)})
    frame["kind"] = pd.Categorical(rng.choice(list("abcd"), 3000), list("abcde"))
    y = 0.1 * (frame["time"] - 1.7e9) + 3 * frame["kind"].cat.codes + rng.normal(size=3000)
    assert compute_excess_mse(SGDRegressor().fit(frame, y), frame, y) < 0.01
    online = SGDRegressor()
    for start in range(0, 3000, 100):
        online.partial_fit(frame[start : start + 100], y[start : start + 100])
    assert compute_excess_mse(online, frame, y) < 0.05


def test_random_state_determines_fit(rng):
    X, y = create_data(rng)
    first, repeated, other = (SGDRegressor(random_state=seed).fit(X, y).coef_ for seed in (1, 1, 2))
    assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_history_is_the_objective_after_each_epoch(rng):
    X, y = create_data(rng)
    history = SGDRegressor(max_iter=3, tol=None).fit(X, y).loss_history_
    shorter = [SGDRegressor(max_iter=count, tol=None).fit(X, y) for count in (1, 2, 3)]
    assert_allclose(history, [compute_mse(model, X, y) / 2 for model in shorter])


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("eta0", [0.01, 1e-4])
def test_divergence_names_eta0_and_leaves_model_unchanged(rng, method, eta0):
    x = rng.uniform(150, 250, (200, 1))
    model = SGDRegressor().fit(x, 3 * x[:, 0] + 20)
    model.set_params(learning_rate="constant", eta0=eta0)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=f"diverged.*eta0={eta0}"):
        getattr(model, method)(x, x[:, 0])
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_fit_worse_than_the_mean_warns(rng, method):
    X, y = create_data(rng)
    with pytest.warns(ConvergenceWarning, match="worse than predicting the mean"):
        getattr(create_plain_sgd(eta0=1e-6), method)(X, y + 100)


def test_a_plateau_far_from_the_minimum_warns():
    i = np.arange(1.0, 21)
    X = np.c_[np.sin(i), np.sin(i) + 0.01 * np.cos(2 * i)]
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        SGDRegressor().fit(X, X @ [3, -1])


def test_adaptive_rate_removes_the_noise_of_a_constant_one(rng):
    X, y = create_data(rng)
    with pytest.warns(ConvergenceWarning, match="did not converge.*learning_rate='auto'"):
        SGDRegressor(learning_rate="constant", eta0=0.05).fit(X, y)
    assert (
        compute_excess_mse(SGDRegressor(learning_rate="adaptive", eta0=0.05).fit(X, y), X, y) < 1e-3
    )


def test_early_stopping_returns_the_best_epoch(rng):
    X, y = create_data(rng, 120, 80)
    y += rng.normal(0, 10, 120)
    model = SGDRegressor(early_stopping=True, validation_fraction=0.25).fit(X, y)
    best = model.validation_loss_history_.argmin() + 1
    assert best < model.n_iter_ == len(model.validation_loss_history_) < 100
    shorter = SGDRegressor(early_stopping=True, validation_fraction=0.25, max_iter=best).fit(X, y)
    assert_array_equal(model.coef_, shorter.coef_)


def test_warm_start_and_initial_values(rng):
    X, y = create_data(rng)
    whole, resumed = (
        create_plain_sgd(max_iter=2).fit(X, y),
        create_plain_sgd(warm_start=True).fit(X, y),
    )
    initialized = create_plain_sgd().fit(
        X, y, coef_init=resumed.coef_, intercept_init=resumed.intercept_
    )
    assert_allclose(get_parameters(initialized), get_parameters(whole))
    assert_allclose(get_parameters(resumed.fit(X, y)), get_parameters(whole))
    with pytest.raises(ValueError, match="columns of the last fit"):
        resumed.fit(X[:, :2], y)
    with pytest.raises(ValueError, match="coef_init must be 11 finite"):
        whole.fit(X, y, coef_init=[1, 2])


@pytest.mark.parametrize("average", [False, True])
def test_textbook_partial_fit_equals_one_epoch(rng, average):
    X, y = create_data(rng)
    options = {"learning_rate": "invscaling", "penalty": "elasticnet", "average": average}
    online = create_plain_sgd(**options)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for rows in np.split(np.arange(500), [0, 1, 100, 100, 333]):
            online.partial_fit(X[rows], y[rows])
    assert_allclose(
        get_parameters(online), get_parameters(create_plain_sgd(**options).fit(X, y)), rtol=1e-10
    )


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
@pytest.mark.parametrize("size", [1, 20, 1000])
def test_online_learning_on_raw_data(rng, loss, size):
    X, y = create_data(rng, 1000, 4)
    X = X * [1e-4, 1, 1e3, 1e6] + [1, 1e5, 0, -1e9]
    model = SGDRegressor(loss)
    for start in range(0, 1000, size):
        model.partial_fit(X[start : start + size], y[start : start + size])
    assert compute_excess_mse(model, X, y) < 0.03


@pytest.mark.parametrize("early_stopping", [False, True])
def test_non_finite_error_names_row_and_column(rng, early_stopping):
    X, y = create_data(rng)
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"X contains NaN.*row 7, column 2"):
        SGDRegressor(early_stopping=early_stopping).fit(X, y)
    y[9] = np.inf
    with pytest.raises(ValueError, match="y contains infinity at row 9"):
        SGDRegressor(early_stopping=early_stopping).fit(X[:, :2], y)


@pytest.mark.parametrize(
    "options",
    [{"eta0": 0}, {"batch_size": 0}, {"validation_fraction": 1}, {"learning_rate": "optimal"}],
)
def test_invalid_parameter_error_names_parameter(rng, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SGDRegressor(**options).fit(*create_data(rng))


def test_in_a_pipeline_and_a_search(rng, capsys):
    pipeline = make_pipeline(StandardScaler(), SGDRegressor(penalty="l2", verbose=True))
    search = GridSearchCV(pipeline, {"sgdregressor__alpha": [10, 1e-3]}, cv=2).fit(
        *create_data(rng)
    )
    assert search.best_params_ == {"sgdregressor__alpha": 1e-3}
    assert "epoch" in capsys.readouterr().err


def test_a_generator_seeds_the_order(rng):
    X = rng.normal(size=(200, 2))
    y = X.sum(axis=1) + rng.normal(size=200)
    first, repeated, other = (
        SGDRegressor(random_state=np.random.default_rng(seed)).fit(X, y).coef_ for seed in (1, 1, 2)
    )
    assert_array_equal(first, repeated)
    assert (first != other).all()


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}, {"loss": "huber"}], ids=str)
def test_dominant_column_does_not_loosen_tolerance(rng, options, noise):
    X = rng.normal(size=(300, 1)) + 0.2 * rng.normal(size=(300, 4))
    y = X @ [1e7, 1, 1, 1] + noise * rng.normal(size=300)
    model = SGDRegressor(**options).fit(X, y)
    assert compute_mse(model, X, y) < 1.02 * compute_mse(LinearRegression().fit(X, y), X, y) + 1e-4


@pytest.mark.parametrize("coefficient", [1e10, 1e12])
@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}], ids=str)
def test_noise_far_below_a_dominant_effect_is_not_treated_as_an_exact_fit(
    rng, options, coefficient
):
    X = rng.normal(size=(300, 1)) + 0.1 * rng.normal(size=(300, 4))
    y = X @ [coefficient, 1, 1, 1] + rng.normal(size=300)
    assert compute_excess_mse(SGDRegressor(**options).fit(X, y), X, y) < 0.006


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("shape", [(300, 4), (2000, 310)], ids=["direct", "lbfgs"])
def test_exact_fit_with_zero_coefficients_converges(rng, shape, offset):
    X = rng.normal(size=shape) + offset
    model = SGDRegressor().fit(X, 3 * (X[:, 0] - offset))
    assert_allclose(model.coef_, 3 * np.eye(shape[1])[0], atol=1e-8)
    assert model.n_iter_ < 200


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_huber_reaches_large_effect_in_few_rows(rng, convert, fit_intercept):
    X = np.c_[np.arange(1000) % 25 == 0, rng.normal(size=(1000, 2))]
    y = X @ [1e8, 1, 2] + 0.1 * rng.normal(size=1000)
    model = SGDRegressor("huber", fit_intercept=fit_intercept).fit(convert(X), y)
    assert_allclose(model.coef_ - [1e8, 1, 2], 0, atol=0.1)


def test_concurrent_partial_fit_counts_all_rows(rng):
    X, y = create_data(rng, 100)
    model = SGDRegressor().partial_fit(X, y)
    published, expected = model.coef_, model.coef_.copy()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model.partial_fit(X, y).predict(X), range(40)))
    assert model.t_ == 41 * 100 + 1
    assert_array_equal(published, expected)
