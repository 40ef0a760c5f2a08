"""GroupedRegression against a separate fit to each group, and against exact arithmetic."""

import warnings
from contextlib import contextmanager
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastreg as fr
from fastreg._solvers.multi_fit import grouped as solver


@contextmanager
def ignore_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def create_data(rng, sizes, column_count=3, is_sorted=False):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    groups = groups if is_sorted else rng.permutation(groups)
    X = rng.normal(size=(len(groups), column_count))
    coef = rng.normal(size=(len(sizes), column_count))
    return X, groups + np.vecdot(X, coef[groups]) + rng.normal(size=len(groups)), groups


def fit_model(model, X, y, groups, weights=None, batch_count=0):
    if not batch_count:
        return model.fit(X, y, weights, groups=groups)
    return model.fit_batches(
        (X[rows], y[rows], None if weights is None else weights[rows], groups[rows])
        for rows in np.array_split(np.arange(len(y)), batch_count)
    )


def assert_equals_separate_fits(model, X, y, groups, weights=None, rtol=1e-9):
    predictions = model.predict(X, groups)
    for index, key in enumerate(model.groups_):
        rows = groups == key
        with ignore_warnings():
            expected = fr.LinearRegression(fit_intercept=model.fit_intercept)
            expected.fit(X[rows], y[rows], None if weights is None else weights[rows])
            stderr, intercept_stderr = expected.stderr_, expected.intercept_stderr_
        coef = np.where(expected.aliased_, np.nan, expected.coef_)
        assert_allclose(model.coef_[index], coef, rtol, 1e-11, err_msg=f"group {key}")
        assert_allclose(model.stderr_[index], stderr, rtol)
        assert_allclose(model.residual_scale_[index], expected.residual_scale_, rtol)
        assert_allclose(predictions[rows], expected.predict(X[rows]), 1e-6, 1e-6)
        assert model.n_samples_[index] == rows.sum()
        if rows.sum() > 1:
            assert_allclose(model.r2_[index], expected.r2_, rtol, 1e-12)
        if not expected.aliased_.any():
            assert_allclose(model.intercept_[index], expected.intercept_, rtol, 1e-11)
            assert_allclose(model.intercept_stderr_[index], intercept_stderr, rtol)


def solve_exactly(X, y):
    """The intercept and coefficients, by Gauss-Jordan elimination on fractions."""
    columns = np.vectorize(Fraction)(np.column_stack([np.ones(len(y)), X, y]))
    system = columns[:, :-1].T @ columns
    for j in range(len(system)):
        pivot_row = system[j] / system[j, j]
        system -= np.outer(system[:, j], pivot_row)
        system[j] = pivot_row
    return system[:, -1].astype(float)


@pytest.mark.parametrize("column_count", [1, 2, 3, 4, 5, 6, 11])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_groups_equal_separate_fits(column_count, is_sorted, seed):
    rng = np.random.default_rng([seed, column_count])
    sizes = rng.integers(column_count + 3, [16, 60, 400][seed], 11)
    X, y, groups = create_data(rng, sizes, column_count, is_sorted)
    weights = rng.exponential(size=len(y)) if (seed + column_count) % 2 else None
    model = fr.GroupedRegression(fit_intercept=column_count != 3)
    for batch_count in (0, 3):
        fit_model(model, X, y, groups, weights, batch_count)
        assert_equals_separate_fits(model, X, y, groups, weights)


@pytest.mark.parametrize("batch_count", [0, 4])
@pytest.mark.parametrize("seed", range(4))
def test_deficient_groups_follow_rank_rule(seed, batch_count):
    rng = np.random.default_rng(seed)
    X, y, groups = create_data(rng, [1, 2, 3, 4, 30, 30, 30, 30, 30, 30], is_sorted=seed % 2)
    times = 1.7e9 + 60.0 * rng.integers(0, 1000, len(y))
    X[groups == 4, 1] = 0.1
    X[groups == 5, 2] = 0
    X[groups == 6, 0] = 3 * X[groups == 6, 2]
    X[groups == 7, :2] = np.column_stack([times, times / 3600])[groups == 7]
    X[groups == 8, 0] = times[groups == 8]
    with pytest.warns(UserWarning, match="7 of 10 fits") as record:
        model = fit_model(fr.GroupedRegression(), X, y, groups, None, batch_count)
    assert len(record) == 1
    assert_equals_separate_fits(model, X, y, groups, rtol=1e-7)
    assert_array_equal(np.isnan(model.intercept_[4:7]), [True, False, False])
    predictions = model.predict([[1, 0.1, 2], [1, 0.2, 2], [1, 1, 0], [1, 1, 1]], [4, 4, 5, 5])
    assert_array_equal(np.isnan(predictions), [False, True, False, True])


@pytest.mark.parametrize("batch_count", [0, 3])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_ill_conditioned_groups_equal_exact_arithmetic(rng, is_sorted, batch_count):
    X, y, groups = create_data(rng, [90] * 6, 2, is_sorted)
    rows = [np.flatnonzero(groups == key) for key in range(6)]
    X[rows[0], 0] = 1.7e9 + 60 * np.arange(90)
    X[rows[1]] = (1990.0 + np.arange(90) % 30)[:, None] ** [2, 3]
    X[rows[2], 1] = X[rows[2], 0] + 1e-9 * rng.normal(size=90)
    X[rows[3][0], 0] = 1e14  # the origin of the group's sums
    X[rows[4][40], 1] = 1e14
    model = fit_model(fr.GroupedRegression(), X, y, groups, None, batch_count)
    for key, indices in enumerate(rows):
        actual = [model.intercept_[key], *model.coef_[key]]
        assert_allclose(actual, solve_exactly(X[indices], y[indices]), 1e-10, err_msg=str(key))


def test_only_ill_conditioned_groups_are_read_again(rng, monkeypatch):
    X, y, groups = create_data(rng, [40] * 20)
    X[:, 2] += 1.7e9 * groups
    X[groups == 13, 1] = X[groups == 13, 0] + 1e-7 * rng.normal(size=40)
    solved, solve_moments = [], solver.solve_moments
    monkeypatch.setattr(
        solver, "solve_moments", lambda *args: solved.extend(args[2]) or solve_moments(*args)
    )
    fr.GroupedRegression().fit(X, y, groups=groups)
    assert solved == [13]


def test_first_row_of_negligible_weight_loses_no_accuracy(rng):
    X, y, groups = create_data(rng, [30, 30], is_sorted=True)
    weights, X[0] = np.append(1e-30, np.ones(59)), 1e7
    model = fr.GroupedRegression().fit(X, y, weights, groups=groups)
    assert_allclose(model.coef_[0], solve_exactly(X[1:30], y[1:30])[1:], 1e-11)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_threads_and_small_tables_give_same_fits(rng, monkeypatch, is_sorted):
    X, y, groups = create_data(rng, rng.integers(6, 60, 3000), is_sorted=is_sorted)
    X[groups % 500 == 7, 1] = 2
    with pytest.warns(UserWarning, match="6 of 3,000"):
        expected = fr.GroupedRegression(n_jobs=1).fit(X, y, groups=groups)
    monkeypatch.setattr(solver, "choose_group_table_size", lambda *_: 1000)
    with pytest.warns(UserWarning, match="6 of 3,000"):
        model = fr.GroupedRegression(n_jobs=3).fit(X, y, groups=groups)
    assert_allclose(model.coef_, expected.coef_, 1e-8, 1e-11)
    assert_allclose(model.predict(X, groups), expected.predict(X, groups), 1e-9, 1e-9)
    rows = groups == 2999
    assert_allclose(model.coef_[-1], solve_exactly(X[rows], y[rows])[1:], 1e-9)


@pytest.mark.parametrize("batch_count", [0, 3])
def test_ridge_equals_separate_fits(rng, batch_count):
    X, y, groups = create_data(rng, [1, 2, 10, 50])
    weights = rng.exponential(size=len(y))
    model = fit_model(fr.GroupedRegression(alpha=2), X, y, groups, weights, batch_count)
    for key in range(4):
        expected = fr.Ridge(2).fit(X[groups == key], y[groups == key], weights[groups == key])
        assert_allclose(model.coef_[key], expected.coef_, 1e-10, 1e-14)
        assert_allclose(model.intercept_[key], expected.intercept_, 1e-10)
    assert np.isnan(model.stderr_).all()


@pytest.mark.parametrize("batch_count", [0, 3])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_missing_target_drops_row_for_that_target_alone(rng, is_sorted, batch_count):
    X, y, groups = create_data(rng, [60] * 5, is_sorted=is_sorted)
    X[groups == 1, 1] = X[groups == 1, 0] + 1e-4 * rng.normal(size=60)
    targets = y[:, None] + rng.normal(size=(300, 3))
    targets[rng.random(300) < 0.4, 0] = targets[groups == 2, 1] = targets[5] = X[9, 0] = np.nan
    with pytest.warns(UserWarning, match="1 of 15 fits"):
        model = fit_model(
            fr.GroupedRegression(missing="drop"), X, targets, groups, None, batch_count
        )
    assert (model.n_dropped_, model.n_samples_[2, 1]) == (2, 0)
    assert np.isnan(model.coef_[2, 1]).all()
    assert np.isnan(model.predict(X[groups == 2], groups[groups == 2])[:, 1]).all()
    scores = []
    for target, column in enumerate(targets.T):
        with ignore_warnings():
            expected = fr.GroupedRegression(missing="drop").fit(X, column, groups=groups)
            scores.append(expected.score(X, column, groups=groups))
        for name in ("coef_", "intercept_", "stderr_", "r2_", "residual_scale_", "n_samples_"):
            assert_allclose(
                getattr(model, name)[expected.groups_, target], getattr(expected, name), 1e-8
            )
    assert model.score(X, targets, groups=groups) == pytest.approx(np.mean(scores))


def test_zero_weights_drop_rows_and_groups():
    x, y = np.append(np.arange(8.0), np.nan), [1, 3, 2, 5, 4, 7, 50, -9, 0]
    weights, groups = [1] * 6 + [0] * 3, ["a"] * 8 + ["b"]
    model = fr.GroupedRegression().fit(x[:, None], y, weights, groups=groups)
    assert (model.groups_.tolist(), model.n_samples_.tolist()) == (["a"], [6])
    assert_allclose([*model.intercept_stderr_, *model.stderr_[0]], [0.7943965, 0.2623805], 1e-6)


def test_float32_rank_rule(rng):
    groups, year = np.repeat([0, 1], 40), np.tile(np.arange(2019, 2023), 20)
    X = np.column_stack([year, year**2]).astype(np.float32)
    assert_allclose(fr.GroupedRegression().fit(X, (year - 2020) ** 2, groups=groups).r2_, 1)
    celsius = rng.normal(20, 5, 80)
    X = np.column_stack([celsius, 1.8 * celsius + 32]).astype(np.float32)
    with pytest.warns(UserWarning, match="2 of 2 fits"):
        assert np.isnan(fr.GroupedRegression().fit(X, celsius, groups=groups).coef_).all()


def test_fama_macbeth_equals_t_test_of_coefficients(rng):
    X, y, groups = create_data(rng, [20] * 30, 2)
    X[groups == 3, 1] = 0
    with pytest.warns(UserWarning, match="1 of 30"):
        model = fr.GroupedRegression().fit(X, y, groups=groups)
    table = model.summary(0.9).to_frame()
    expected = stats.ttest_1samp(np.c_[model.intercept_, model.coef_], 0, nan_policy="omit")
    assert table["groups"].tolist() == [30, 30, 29]
    assert_allclose(table[["t", "pvalue"]].T, [expected.statistic, expected.pvalue])
    assert_allclose(table[["lower", "upper"]].T, expected.confidence_interval(0.9))


@pytest.mark.parametrize(("max_lag", "expected_lag"), [(None, 2), (0, 0), (7, 7)])
def test_newey_west_equals_bartlett_quadratic_form(rng, max_lag, expected_lag):
    X, y, groups = create_data(rng, [20] * 30, 2)
    model = fr.GroupedRegression().fit(X, y, groups=groups.astype("datetime64[M]"))
    estimates = np.c_[model.intercept_, model.coef_]
    deviations, lags = estimates - estimates.mean(axis=0), np.subtract.outer(*[np.arange(30)] * 2)
    weights = np.maximum(1 - np.abs(lags) / (expected_lag + 1), 0)
    summary = model.summary(cov_type="newey-west", max_lag=max_lag)
    variance = np.diag(deviations.T @ weights @ deviations) / (30 * 29)
    assert_allclose(summary.to_frame()["stderr"], np.sqrt(variance))
    assert f"max_lag={expected_lag}" in str(summary)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_large_groups_are_divided_by_rows(rng, monkeypatch, is_sorted):
    X, y, groups = create_data(rng, [150_000, 100_000, 20_000, 7], is_sorted=is_sorted)
    X[groups == 2, 0], weights = X[groups == 2, 1] / 3, rng.exponential(size=len(y))
    calls, fit_row_ranges = [], solver._fit_row_ranges
    monkeypatch.setattr(
        solver, "_fit_row_ranges", lambda *args: calls.append(args) or fit_row_ranges(*args)
    )
    with pytest.warns(UserWarning, match="1 of 4 fits"):
        model = fr.GroupedRegression(n_jobs=3).fit(X, y, weights, groups=groups)
    assert len(calls) == 1
    assert_equals_separate_fits(model, X, y, groups, weights)
    y[260_000] = np.inf
    with pytest.raises(ValueError, match="infinity at row 260000"):
        model.fit(X, y, groups=groups)
