"""RollingRegression's windows against separate fits and exact arithmetic."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg._estimators import rolling

UNDETERMINED = "fits have coefficients that their window does not determine"
ignore_undetermined = pytest.mark.filterwarnings(f"ignore:.*{UNDETERMINED}")


@pytest.fixture
def results(monkeypatch):
    """The solver's result for each fit of a test."""
    recorded, fit_windows = [], rolling.fit_windows

    def record_result(*arguments):
        recorded.append(fit_windows(*arguments))
        return recorded[-1]

    monkeypatch.setattr(rolling, "fit_windows", record_result)
    return recorded


def create_data(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, 1 + X @ np.arange(1.0, p + 1) + rng.normal(size=n)


def fit_separately(X, y, weights=None, **parameters):
    with warnings.catch_warnings(action="ignore", category=fr.DependentColumnsWarning):
        return fr.LinearRegression(**parameters).fit(X, y, sample_weight=weights)


def assert_same_fit(model, row, expected, rtol=1e-9):
    """NaN is expected where LinearRegression has no standard error for a coefficient."""
    if np.isnan(expected.residual_scale_):
        assert np.isnan(model.residual_scale_[row])
        is_known = ~np.isnan(model.coef_[row])
    else:
        is_known = ~np.isnan(expected.stderr_)
        assert_allclose(model.stderr_[row], expected.stderr_, rtol)
        assert_allclose(model.residual_scale_[row], expected.residual_scale_, rtol)
    atol = rtol * np.nan_to_num(expected.stderr_).max()
    assert_allclose(model.coef_[row], np.where(is_known, expected.coef_, np.nan), rtol, atol)
    assert_allclose(model.r2_[row], expected.r2_, rtol, 1e-11)
    if is_known.all() and expected.fit_intercept and not np.isnan(expected.residual_scale_):
        assert_allclose(model.intercept_stderr_[row], expected.intercept_stderr_, rtol)
        atol = rtol * expected.intercept_stderr_
        assert_allclose(model.intercept_[row], expected.intercept_, rtol, atol)


def solve_exactly(X, y):
    """The intercept and coefficients, in rational arithmetic."""
    rows = np.vectorize(Fraction)(np.column_stack([np.ones(len(y)), X, y]))
    system = rows[:, :-1].T @ rows
    for j in range(len(system)):
        system[j] /= system[j, j]
        for i in set(range(len(system))) - {j}:
            system[i] -= system[i, j] * system[j]
    return system[:, -1].astype(float)


@pytest.mark.parametrize("p", [1, 2, 3, 4, 5, 12])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("window", [20, None])
def test_windows_equal_separate_fits(p, fit_intercept, window, results):
    X, y = create_data(300, p)
    weights = np.random.default_rng(1).lognormal(size=300)
    model = fr.RollingRegression(window, min_periods=20, fit_intercept=fit_intercept)
    model.fit(X, y, weights)
    assert np.isnan(model.coef_[:19]).all()
    assert np.isnan(model.one_step_predictions_[:20]).all()
    assert_array_equal(model.n_samples_, np.minimum(np.arange(1, 301), window or 300))
    for row in [19, 20, 21, 39, 40, 41, 127, 128, 255, 256, 298]:
        rows = slice(row + 1 - (window or row + 1), row + 1)
        expected = fit_separately(X[rows], y[rows], weights[rows], fit_intercept=fit_intercept)
        assert_same_fit(model, row, expected)
        assert_allclose(model.one_step_predictions_[row + 1], expected.predict(X[[row + 1]])[0])
    assert results[0].extended_count == 0


@ignore_undetermined
@pytest.mark.parametrize("seed", range(24))
def test_random_panels_equal_separate_fits(seed):
    """Timestamps as x, outliers, constant stretches, ties, gaps, NaN and zero weights."""
    rng, n = np.random.default_rng(seed), 150
    time = 1_700_000_000 + np.cumsum(rng.choice([0, 1, 2, 3, 40], n, p=[0.2, 0.5, 0.2, 0.07, 0.03]))
    X = np.column_stack([time, rng.normal(size=(n, 1 + seed % 3))])
    X[60:110, 1] = rng.choice([0, 0.1])
    y = 0.01 * (time - time[0]) + X[:, 1] + rng.normal(size=n)
    X[rng.integers(40), -1] = y[rng.integers(120, n)] = 1e14
    y[rng.integers(n, size=8)] = X[rng.integers(n, size=4), 1] = np.nan
    weights = rng.choice([0, 0.5, 1, 7], n, p=[0.04, 0.3, 0.36, 0.3])
    groups = rng.integers(1 + seed % 2, size=n)
    order = rng.permutation(n) if seed % 4 > 1 else np.arange(n)
    X, y, weights, groups, time = (values[order] for values in (X, y, weights, groups, time))
    window = [14, "40i", None][seed // 8]
    model = fr.RollingRegression(window, min_periods=7, missing="drop")
    model.fit(X, y, weights, groups=groups, time=time)

    is_usable = np.isfinite(X).all(axis=1) & np.isfinite(y) & (weights > 0)
    for row in rng.choice(n, 40, replace=False):
        rows = np.flatnonzero(groups == groups[row])
        rows = rows[np.argsort(time[rows], stable=True)]
        if window == "40i":
            rows = rows[(time[rows] > time[row] - 40) & (time[rows] <= time[row])]
        else:
            rows = rows[: list(rows).index(row) + 1][-(window or n) :]
        rows = rows[is_usable[rows]]
        assert model.n_samples_[row] == len(rows)
        if len(rows) < 7:
            assert np.isnan(model.coef_[row]).all()
        else:
            assert_same_fit(model, row, fit_separately(X[rows], y[rows], weights[rows]), 1e-7)


def test_outlier_constant_stretch_and_missing_target():
    x = np.array([1, 2, 1e9, 4, 5, 7, 8, 8, 8, 9, 10, 12, 13])
    y = np.array([1, 3, 2, 9, 11, 16, 17, 18, 19, np.nan, 20, 25, 26])
    with pytest.warns(UserWarning, match=f"2 of 13 {UNDETERMINED}"):
        model = fr.RollingRegression(3, min_periods=2, missing="drop").fit(x[:, None], y)
    expected = [33 / 14, 29 / 14, 1.5, np.nan, np.nan, 0.5, 2.5, 29 / 14]
    assert_allclose(model.coef_[5:, 0], expected, 1e-14)
    assert_array_equal(model.n_samples_, [1, 2, 3, 3, 3, 3, 3, 3, 3, 2, 2, 2, 3])
    assert np.isnan(model.intercept_[8:10]).all()
    assert_allclose(model.one_step_predictions_[8:11], [17.5, np.nan, np.nan])
    assert model.n_dropped_ == 1


@pytest.mark.parametrize("halflife", [None, 7])
def test_outlier_that_has_left_has_no_effect(halflife):
    X, y = create_data(400, 3)
    model = fr.RollingRegression(30, halflife=halflife)
    expected = model.fit(X, y).to_frame()
    X[100, 0] = y[100] = 1e14
    assert model.fit(X, y).to_frame()[131:].equals(expected[131:])


@pytest.mark.parametrize("case", ["collinear", "outlier", "powers", "exact"])
def test_ill_conditioned_windows_equal_exact_arithmetic(case, results):
    X, y = create_data(60, 2)
    if case == "collinear":
        X[:, 1] = X[:, 0] + 1e-10 * X[:, 1]
    elif case == "outlier":
        X[38, 0] = y[38] = 1e14
    elif case == "powers":
        X = (1e5 + np.arange(60.0)[:, None]) ** [1, 2]
    else:
        y = 3 + X @ [1, 2] + 1e-9 * y
    model = fr.RollingRegression(20).fit(X, y)
    assert results[0].extended_count >= 20
    for row in [38, 45, 57]:
        rows = slice(row - 19, row + 1)
        expected = solve_exactly(X[rows], y[rows])
        assert_allclose([model.intercept_[row], *model.coef_[row]], expected, 1e-10)


def test_dependent_columns_are_nan_and_the_others_are_fitted():
    """The rounding errors of a long window must not look like a fourth dimension."""
    X, y = create_data(20_000, 3)
    dependent = np.column_stack([X, X[:, 0] + X[:, 1]])
    with pytest.warns(UserWarning, match=UNDETERMINED):
        model = fr.RollingRegression(None, min_periods=9).fit(dependent, y)
    expected = fr.RollingRegression(None, min_periods=9).fit(X, y)
    assert np.isnan(model.coef_[:, [0, 1, 3]]).all()
    assert_allclose(model.coef_[:, 2], expected.coef_[:, 2], 1e-10)
    assert_allclose(model.stderr_[:, 2], expected.stderr_[:, 2], 1e-10)
    for name in ["intercept_", "intercept_stderr_", "one_step_predictions_", "residual_scale_"]:
        assert_allclose(getattr(model, name), getattr(expected, name), 1e-9, 1e-11)


@pytest.mark.parametrize("case", ["timestamps", "float32"])
def test_dependence_hidden_by_rounding_is_found(case):
    X, y = create_data(50, 1)
    time = 1.7e9 + 60 * np.arange(50)
    celsius = (20 + X[:, 0]).astype(np.float32)
    columns = [time, time / 3600] if case == "timestamps" else [celsius, celsius * 1.8 + 32]
    with pytest.warns(UserWarning, match=f"31 of 50 {UNDETERMINED}"):
        model = fr.RollingRegression(20).fit(np.column_stack(columns), y)
    assert np.isnan(model.coef_).all()
    expected = fr.RollingRegression(20).fit(columns[0][:, None], y)
    assert_allclose(model.one_step_predictions_, expected.one_step_predictions_, atol=1e-4)


def test_prediction_outside_the_span_of_a_window_is_nan():
    X, y = create_data(30, 2)
    X[:20, 1] = 0
    with pytest.warns(UserWarning, match=UNDETERMINED):
        model = fr.RollingRegression(8).fit(X, y)
    assert_allclose(model.intercept_[19], fit_separately(X[12:20, :1], y[12:20]).intercept_)
    assert_array_equal(np.flatnonzero(np.isnan(model.one_step_predictions_)), [*range(8), 20])


def test_units_and_offsets_do_not_matter():
    X, y = create_data(100, 2)
    X = np.round(X * 64) / 64
    expected = fr.RollingRegression(10).fit(X, y)
    model = fr.RollingRegression(10).fit(X * [1e-30, 1] + [0, 1.7e9], y * 1e40, np.full(100, 1e-9))
    assert_allclose(model.coef_ * [1e-70, 1e-40], expected.coef_, 1e-11)
    assert_allclose(model.stderr_ * [1e-70, 1e-40], expected.stderr_, 1e-11)


def test_constant_target_and_no_predictors():
    X, y = create_data(20, 1)
    model = fr.RollingRegression(5).fit(X, np.full(20, 0.1))
    assert_array_equal(model.coef_[4:], 0)
    assert_array_equal(model.intercept_[4:], 0.1)
    assert np.isnan(model.r2_).all()
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"y": y})
    model = fr.RollingRegression(5, formula="y ~ 1").fit(frame)
    assert_allclose(model.intercept_, frame.y.rolling(5).mean())
    assert_allclose(model.intercept_stderr_, frame.y.rolling(5).std() / 5**0.5)
    model = fr.RollingRegression(None, halflife=3, formula="y ~ 1").fit(frame)
    assert_allclose(model.intercept_, frame.y.ewm(halflife=3).mean())
    assert_allclose(model.residual_scale_, frame.y.ewm(halflife=3).std())


@pytest.mark.parametrize(("p", "window"), [(1, 6000), (5, 2048), (30, 700)])
@pytest.mark.parametrize("is_collinear", [False, True])
def test_long_windows_use_checkpoints_and_threads(p, window, is_collinear):
    X, y = create_data(window * (9 if p == 1 else 3), p)
    if is_collinear:
        X[:, -1] = X[:, 0] + 1e-4 * X[:, -1]
    model = fr.RollingRegression(window, n_jobs=3).fit(X, y)
    for row in np.linspace(window, len(y) - 1, 13).astype(int):
        rows = slice(row + 1 - window, row + 1)
        assert_same_fit(model, row, fit_separately(X[rows], y[rows]))
    serial = fr.RollingRegression(window, n_jobs=1).fit(X, y)
    assert_allclose(model.one_step_predictions_, serial.one_step_predictions_, 1e-9, 1e-9)


@pytest.mark.parametrize("window", [None, 25, "30i"])
@pytest.mark.parametrize("halflife", [6, "9i"])
@pytest.mark.parametrize("scale", [1, 1e-6])
def test_exponential_weights_equal_weighted_fits(window, halflife, scale):
    X, y = create_data(120, 2)
    X[:, 1] = X[:, 0] + scale * X[:, 1]
    rng = np.random.default_rng(2)
    time, weights = np.cumsum(rng.integers(1, 4, 120)), rng.uniform(1, 3, 120)
    model = fr.RollingRegression(window, halflife=halflife).fit(X, y, weights, time=time)
    for row in range(30, 120, 7):
        rows = np.arange(row + 1)
        rows = rows[time[rows] > time[row] - 30] if window == "30i" else rows[-(window or 120) :]
        decays = 0.5 ** ((row - rows) / 6 if halflife == 6 else (time[row] - time[rows]) / 9)
        expected = fit_separately(X[rows], y[rows], weights[rows] * decays)
        assert_allclose(model.coef_[row], expected.coef_, 1e-7)
        assert_allclose(model.r2_[row], expected.r2_, 1e-9)
        effective_count = decays.sum() ** 2 / np.square(decays).sum()
        ratio = np.sqrt((len(rows) - 3) / (effective_count - 3))
        assert_allclose(model.stderr_[row], expected.stderr_ * ratio, 1e-7)


def test_exponential_standard_errors_match_the_sampling_error():
    X, y = create_data(50_000, 2)
    model = fr.RollingRegression(None, halflife=20).fit(X, y)
    errors = (model.coef_[500:] - [1, 2]) / model.stderr_[500:]
    assert_allclose(errors.std(axis=0), 1, atol=0.07)
    assert_allclose(np.square(model.residual_scale_[500:]).mean(), 1, atol=0.03)


@ignore_undetermined
def test_exponential_weights_forget_an_outlier_and_a_long_gap():
    X, y = create_data(2000, 2)
    time = np.arange(2000) + 10**9 * (np.arange(2000) >= 1800)
    X[:, 0] += time
    X[0] = y[0] = 1e14
    model = fr.RollingRegression(None, halflife="5i").fit(X, y, time=time)
    for first, row in [(1, 1700), (1800, 1830)]:
        rows = np.arange(first, row + 1)
        expected = fit_separately(X[rows], y[rows], 0.5 ** ((row - rows) / 5))
        assert_allclose(model.coef_[row], expected.coef_, 1e-9)
    assert np.isnan(model.coef_[1800:1802]).all()


@pytest.mark.parametrize(("p", "alpha"), [(3, 2.0), (9, 0.5), (9, 1e-7)])
def test_ridge_equals_separate_fits(p, alpha):
    X, y = create_data(40, p)
    model = fr.RollingRegression(8, alpha=alpha).fit(X, y)
    assert np.isnan(model.stderr_).all()
    for row in [7, 20, 39]:
        rows = slice(row - 7, row + 1)
        expected = fr.Ridge(alpha).fit(X[rows], y[rows])
        assert_allclose(model.coef_[row], expected.coef_, 1e-7)
        assert_allclose(model.intercept_[row], expected.intercept_, 1e-7)
        assert_allclose(model.r2_[row], expected.score(X[rows], y[rows]))
        squares = np.linalg.svd(X[rows] - X[rows].mean(axis=0), compute_uv=False) ** 2
        rss = np.square(y[rows] - expected.predict(X[rows])).sum()
        scale = np.sqrt(rss / (7 - (squares / (squares + alpha)).sum()))
        assert_allclose(model.residual_scale_[row], scale, 1e-5)


def test_missing_target_drops_its_row_for_that_target_alone():
    X, y = create_data(300, 2)
    Y = np.column_stack([y, -y, 2 * y + X[:, 0]])
    Y[:200, 1] = Y[::7, 2] = np.nan
    model = fr.RollingRegression(20, min_periods=10, missing="drop").fit(X, Y)
    assert model.coef_.shape == (300, 3, 2)
    for target in range(3):
        single = fr.RollingRegression(20, min_periods=10, missing="drop").fit(X, Y[:, target])
        for name in ["coef_", "stderr_", "intercept_", "n_samples_", "one_step_predictions_"]:
            assert_array_equal(getattr(model, name)[:, target], getattr(single, name))
    assert np.isfinite(model.one_step_predictions_[21::7, 2]).all()


@ignore_undetermined
@pytest.mark.parametrize("window", [9, "6i", None])
def test_one_step_predictions_use_only_earlier_times(window):
    X, y = create_data(200, 2)
    rng = np.random.default_rng(3)
    time, groups = rng.integers(40, size=200), rng.integers(2, size=200)
    model = fr.RollingRegression(window, min_periods=4)
    predictions = model.fit(X, y, groups=groups, time=time).one_step_predictions_
    for row in range(200):
        earlier = np.flatnonzero((groups == groups[row]) & (time < time[row]))
        expected = np.nan
        if earlier.size:
            last = earlier[np.argsort(time[earlier], stable=True)[-1]]
            expected = model.intercept_[last] + X[row] @ model.coef_[last]
        assert_allclose(predictions[row], expected)
    changed = model.fit(X, y + (time >= 20), groups=groups, time=time).one_step_predictions_
    assert_array_equal(changed[time <= 20], predictions[time <= 20])


def test_one_time_for_all_rows_gives_one_window_and_no_prediction():
    X, y = create_data(30, 2)
    model = fr.RollingRegression("1i").fit(X, y, time=np.zeros(30))
    assert_allclose(model.coef_, np.tile(fit_separately(X, y).coef_, (30, 1)))
    assert np.isnan(model.one_step_predictions_).all()
