"""GLM stopping rules, against Newton's method in extended precision, and on outliers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse, special
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from fastreg import GLM, LogisticRegression

families = pytest.mark.parametrize("family", ["binomial", "poisson"])
STORAGES = {"dense": np.array, "CSR": sparse.csr_array, "frame": pd.DataFrame, "batches": None}


def fit_storage(model, storage, X, y):
    if storage == "batches":
        return clone(model).fit_batches([(X[:25], y[:25]), (X[25:], y[25:])])
    return clone(model).fit(STORAGES[storage](X), y)


def draw_targets(rng, family, eta):
    if family == "gaussian":
        return eta + rng.normal(size=len(eta))
    if family == "poisson":
        return rng.poisson(np.exp(eta)).astype(float)
    return rng.binomial(1, special.expit(eta)).astype(float)


def generate_data(rng, family, n, p, units, density=0.3):
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < density)
    y = draw_targets(rng, family, 0.3 + X[:, :3] @ [0.8, -0.5, 0.3])
    exponents = {
        "equal": np.zeros(p),
        "graded": rng.permutation(np.linspace(-6, 6, p)),
        "few large": np.where(np.arange(p) % (1 + p // 5) == 1, 8, 0),
    }
    return X * 10.0 ** exponents[units], y


def compute_residuals_and_weights(family, y, eta):
    if family == "gaussian":
        return y - eta, np.ones_like(eta)
    if family == "poisson":
        return y - np.exp(eta), np.exp(eta)
    success, failure = special.expit(eta), special.expit(-eta)
    return y * failure - (1 - y) * success, success * failure


def assert_at_optimum(model, X, y, tolerance=2e-6):
    """An exact Newton step on the support moves no predictor, and no other column would enter."""
    n, p = X.shape
    design = np.c_[np.ones(n), X].astype(np.longdouble)
    coef = np.append(model.intercept_, model.coef_).astype(np.longdouble)
    factor = np.ones(p) if model.penalty_factor is None else model.penalty_factor
    strength = n * model.alpha * np.append(0, factor)
    l1, ridge = model.l1_ratio * strength, (1 - model.l1_ratio) * strength
    residuals, weights = compute_residuals_and_weights(model.family, y, design @ coef)
    gradient = residuals @ design - ridge * coef - l1 * np.sign(coef)
    support = (coef != 0) | (l1 == 0)
    stacked = np.r_[design * np.sqrt(weights)[:, None], np.diag(np.sqrt(ridge))][:, support]
    triangle = np.linalg.qr(stacked.astype(float), mode="r")
    step = linalg.cho_solve((triangle, False), gradient[support].astype(float))
    moves = design[:, support] @ step
    assert np.abs(moves).max() < tolerance
    assert (np.abs(gradient - (weights * moves) @ design) <= l1 * (1 + 1e-4))[~support].all()


PENALTIES = {
    "none": {},
    "ridge": {"alpha": 1e-4},
    "partial ridge": {"alpha": 1e-2},
    "elastic net": {"alpha": 2e-2, "l1_ratio": 0.5},
}
ROUTES = [
    *((300, 8, penalty) for penalty in PENALTIES),
    (1500, 180, "none"),  # L-BFGS
    (1500, 180, "ridge"),
    *((n, p, "elastic net") for n in (60, 400) for p in (149, 151)),  # working sets from 150
    # The row space needs over 200 penalized columns, and over 1.5 per row.
    *((60, p, penalty) for p in (200, 201, 202) for penalty in ("ridge", "partial ridge")),
    (160, 240, "ridge"),
    (160, 241, "ridge"),
]


@pytest.mark.parametrize("units", ["equal", "graded", "few large"])
@pytest.mark.parametrize(("n", "p", "penalty"), ROUTES)
def test_fit_is_optimal_on_every_route(n, p, units, penalty):
    rng = np.random.default_rng([n, p, len(units), len(penalty)])
    for family in ["gaussian", "binomial", "poisson"]:
        X, y = generate_data(rng, family, n, p, units)
        model = GLM(family, **PENALTIES[penalty])
        if penalty == "partial ridge":
            model.set_params(penalty_factor=np.r_[0, rng.uniform(0.5, 2, p - 1)])
        for storage in rng.permutation(list(STORAGES))[:2]:
            assert_at_optimum(fit_storage(model, storage, X, y), X, y)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("family", "alpha"), [("poisson", 1e-4), ("binomial", 1e-6)])
def test_wide_ridge_in_graded_units_equals_dense_fit(rng, family, alpha, storage):
    X, y = generate_data(rng, family, 60, 400, "graded")
    model, dense = fit_storage(GLM(family, alpha=alpha), storage, X, y), GLM(family, alpha=alpha)
    assert_at_optimum(model, X, y)
    dense.fit(X, y)
    assert_allclose(
        X @ model.coef_ + model.intercept_, X @ dense.coef_ + dense.intercept_, atol=1e-6
    )


@pytest.mark.parametrize("storage", ["dense", "CSR"])
@pytest.mark.parametrize("seed", range(1, 7))
def test_wide_ridge_converges_as_working_weights_vanish(seed, storage):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 400)) * (rng.random((60, 400)) < [0.05, 0.3][seed % 2])
    X, y = X * np.logspace(-6, 6, 400), draw_targets(rng, "poisson", rng.normal(size=60))
    assert_at_optimum(fit_storage(GLM("poisson", alpha=1e-4), storage, X, y), X, y)


@families
@pytest.mark.parametrize("units", ["equal", "graded", "few large"])
def test_conjugate_gradients_converge_or_fall_back_to_row_space(rng, family, units):
    X, y = generate_data(rng, family, 400, 700, units, density=0.05)
    assert_at_optimum(GLM(family, alpha=1e-4).fit(sparse.csr_array(X), y), X, y)


def test_conjugate_gradients_fall_back_to_gram_matrix(rng, monkeypatch):
    monkeypatch.setattr("fastreg._solvers.method_selection.SMALL_GRAM_COLUMNS", 100)
    X, y = generate_data(rng, "binomial", 130, 190, "graded")
    assert_at_optimum(GLM("binomial", alpha=1e-6).fit(sparse.csr_array(X), y), X, y)


def append_outliers(family, X, y, values, sign=1):
    """Rows with one extreme x each, in columns 0 and 1 alternately, whose y the slopes predict."""
    rows = np.zeros((len(values), X.shape[1]))
    for index, value in enumerate(values):
        rows[index, index % 2] = sign * value * (1 if index % 2 else -1)
    targets = (np.array(values) < 0) & (family == "binomial")
    return np.r_[X, rows], np.r_[y, targets]


@families
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("penalty", [{}, {"l1_ratio": 0.0}, {"l1_ratio": 1.0}], ids=str)
def test_outliers_on_their_own_side_equal_dropped_rows(rng, family, storage, penalty):
    X, y = generate_data(rng, family, 300, 3, "equal", density=1)
    expected = GLM(family, alpha=bool(penalty) / len(y), **penalty).fit(X, y)
    cases = [[1e6], [1e9], [1e11], [1e20], [9.97e36], [1e100], [1e11, 1e15, 1e30, 1e8, 1e11]]
    for values in cases + [[-1e11], [1e12, -1e13, -1e18]] * (family == "binomial"):
        X_all, y_all = append_outliers(family, X, y, values)
        model = GLM(family, alpha=bool(penalty) / len(y_all), **penalty)
        model = fit_storage(model, storage, X_all, y_all)
        assert_allclose(model.coef_, expected.coef_, rtol=1e-7, err_msg=str(values))
        assert model.intercept_ == pytest.approx(expected.intercept_, rel=1e-7)
        if not penalty:
            assert_allclose(model.stderr_, expected.stderr_, rtol=1e-6)


@families
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("penalty", [{}, {"l1_ratio": 0.0}, {"l1_ratio": 1.0}], ids=str)
def test_majority_of_outliers_equals_dropped_rows(rng, family, storage, penalty):
    X, y = generate_data(rng, family, 200, 3, "equal", density=1)
    expected = GLM(family, alpha=bool(penalty) / 200, **penalty).fit(X, y)
    model = GLM(family, alpha=bool(penalty) / 600, **penalty)
    for index, value in enumerate([1e5, 1e8, 1e9, 1e11, 1e15, 9.97e36]):
        order = 1 if index % 2 else -1  # the first batch supplies the origin
        X_all = np.r_[X, [[-value, 0, 0]] * 400][::order]
        fitted = fit_storage(model, storage, X_all, np.r_[y, np.zeros(400)][::order])
        assert_allclose(fitted.coef_, expected.coef_, rtol=1e-7, err_msg=str(value))
        assert fitted.intercept_ == pytest.approx(expected.intercept_, rel=1e-7)
        if not penalty:
            assert_allclose(fitted.stderr_, expected.stderr_, rtol=1e-6)


@pytest.mark.parametrize(("n", "p"), [(40_000, 3), (2000, 180)])
@pytest.mark.parametrize("alpha", [0, 1])
def test_outlier_with_warm_start_or_lbfgs_equals_dropped_row(rng, n, p, alpha):
    X, y = generate_data(rng, "binomial", n, p, "equal", density=1)
    expected = LogisticRegression(alpha=alpha).fit(X, y)
    model = LogisticRegression(alpha=alpha).fit(*append_outliers("binomial", X, y, [-1e11]))
    assert_allclose(model.coef_, expected.coef_, atol=1e-7)


@families
@pytest.mark.parametrize("value", [1e11, 1e20])
def test_outlier_against_the_slope_is_not_separation(rng, family, value):
    X, y = generate_data(rng, family, 300, 3, "equal", density=1)
    X, y = append_outliers(family, X, y, [value], sign=-1)
    assert_at_optimum(GLM(family).fit(X, y), X, y)


@families
@pytest.mark.parametrize("level", [0, 1])
def test_separation_beside_an_outlier_names_only_its_column(rng, family, level):
    X, y = generate_data(rng, family, 300, 3, "equal", density=1)
    is_separated = np.arange(301) < 20
    expected = GLM(family).fit(X[20:], y[20:])
    X, y = append_outliers(family, X, y, [1e15])
    with pytest.warns(ConvergenceWarning, match="perfectly by 'x3', so"):
        model = GLM(family).fit(np.c_[X, is_separated == level], y * ~is_separated)
    assert_allclose(model.coef_[:3], expected.coef_, rtol=1e-7)
