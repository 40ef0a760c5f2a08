"""The routes of the batched GLM path solver, against the optimality conditions of each fold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

from fastreg import GLM, GLMCV, LogisticRegression, LogisticRegressionCV, SearchCV
from fastreg._solvers.newton import lbfgs, passes, state
from fastreg._solvers.newton.batched import iteration, paths
from tests.glm_folds import compute_refit_errors, generate_counts, get_label_splits
from tests.multinomial_data import generate_classes
from tests.test_progress import read_final_bars

ROUTES = {
    "fold Hessians": (iteration, "compute_fold_hessians"),
    "own Hessians": (iteration, "compute_fit_hessian"),
    "screening": (iteration, "materialize"),
    "separate fits": (paths, "Iterate"),
    "fused sparse gradient": (passes, "add_sparse_gradient"),
    "weighted diagonal": (lbfgs, "expand_as_rows"),
    "Newton step on rows": (state, "expand_as_rows"),
}

pytestmark = pytest.mark.filterwarnings("ignore:The least held-out error")


def compute_kkt_error(X, y, parameters, alpha, l1_ratio):
    """Relative to alpha. ``parameters`` is K × (p + 1)."""
    coef, eta = parameters[:, :-1], X @ parameters[:, :-1].T + parameters[:, -1]
    if len(coef) == 1:
        residuals = special.expit(eta) - y[:, None]
    else:
        residuals = special.softmax(eta, axis=1) - np.eye(len(coef))[y]
    gradient, l1 = (X.T @ residuals).T + alpha * (1 - l1_ratio) * coef, alpha * l1_ratio
    errors = np.where(coef, abs(gradient + l1 * np.sign(coef)), abs(gradient) - l1)
    return max(errors.max(), abs(residuals.sum(axis=0)).max()) / alpha


@pytest.mark.parametrize(
    ("shape", "l1_ratio", "required", "excluded"),
    [
        ((2000, 5, 2), 1, {"fold Hessians"}, {"screening", "separate fits"}),
        ((2000, 5, 3), 0, {"fold Hessians"}, {"screening", "separate fits"}),
        ((2000, 5, 4, 0.3), 1, {"fold Hessians"}, {"screening", "separate fits"}),
        ((60, 30, 2), 0.5, {"own Hessians"}, {"fold Hessians", "screening", "separate fits"}),
        ((3000, 160, 2), 1, {"screening", "fold Hessians"}, {"separate fits"}),
        ((60, 700, 2), 1, {"screening", "own Hessians"}, {"separate fits"}),
        ((60, 400, 3), 0.9, {"screening", "own Hessians"}, {"separate fits"}),
        ((150, 900, 2, 0.1), 1, {"screening", "own Hessians"}, {"separate fits"}),
        ((45, 1500, 2), 0, {"separate fits"}, {"own Hessians"}),
        ((45, 1500, 2), 0.01, {"screening", "separate fits"}, set()),
    ],
    ids=lambda x: str(sorted(x) if isinstance(x, set) else x),
)
def test_every_fold_is_optimal(rng, routes, shape, l1_ratio, required, excluded):
    X, y = generate_classes(rng, *shape)
    labels = np.arange(len(y)) % 3
    model = LogisticRegressionCV(l1_ratios=[l1_ratio], alphas=12, eps=0.03, cv=labels, tol=1e-8)
    model.fit(X, y)
    assert routes >= required
    assert not routes & excluded
    for fold, i in np.ndindex(3, 12):
        rows, parameters = labels != fold, model.coefs_paths_[fold, 0, i]
        assert compute_kkt_error(X[rows], y[rows], parameters, model.alphas_[i], l1_ratio) < 1e-6


def test_most_fits_take_few_passes(rng):
    X, y = generate_classes(rng, 4000, 10, 2)
    assert LogisticRegressionCV(l1_ratios=[1], alphas=50).fit(X, y).n_iter_.mean() < 4


def test_diverging_steps_fall_back_to_a_line_search(rng, routes):
    X = rng.normal(size=(300, 2))
    X[:4, 0] = 9
    y, labels = rng.poisson(np.exp(1.5 * X[:, 0])), np.arange(300) % 3
    model = GLMCV("poisson", alphas=[1e-3], cv=labels).fit(X, y)
    assert "separate fits" in routes
    expected = compute_refit_errors(GLM("poisson"), [1e-3], X, y, get_label_splits(labels))
    assert_allclose(model.cv_.fold_errors, expected, rtol=1e-5)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_column_of_one_fold_with_a_tiny_penalty(rng, storage):
    X, y = generate_counts(rng, 600, 3)
    labels, alphas = np.arange(600) % 3, np.geomspace(1e-2, 1e-10, 5)
    X[:, 2] = (labels == 1) & (y > 2)
    model = GLMCV("poisson", alphas=alphas, cv=labels, tol=1e-5).fit(storage(X), y)
    expected = compute_refit_errors(GLM("poisson"), alphas, X, y, get_label_splits(labels))
    assert_allclose(model.cv_.fold_errors, expected, rtol=1e-5)


def test_ridge_degrees_of_freedom(rng):
    X, y = generate_counts(rng, 300, 6)
    path = GLMCV("poisson", alphas=30).fit(X, y).path_
    assert_allclose(path.df, GLM("poisson").compute_path(X, y, path.alphas).df, rtol=0.05)


def test_progress_counts_each_fit(rng, capsys):
    X, y = generate_classes(rng, 100, 3, 2)
    GLMCV("binomial", alphas=10, eps=0.01, cv=3, verbose=True).fit(X, y)
    assert read_final_bars(capsys) == [("Cross-validation", 40, 40)]
    SearchCV(LogisticRegression(positive=True), {"alpha": [1, 2]}, cv=3, verbose=True).fit(X, y)
    assert ("Cross-validation", 8, 8) in read_final_bars(capsys)


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_sparse_lasso_equals_the_dense_fit(rng, routes, fit_intercept):
    X, y = generate_classes(rng, 1500, 400, 2, 0.02)
    weights, offset = rng.uniform(0.5, 2, 1500), rng.normal(size=1500)
    model = GLM("binomial", alpha=1e-4, l1_ratio=1, fit_intercept=fit_intercept)
    expected = model.fit(X.toarray(), y, weights, offset=offset).coef_
    assert_allclose(model.fit(X, y, weights, offset=offset).coef_, expected, atol=1e-6)
    assert routes - {"Newton step on rows"} == {"fused sparse gradient", "weighted diagonal"}


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("first_factor", [0, 1])
def test_l1_penalty_on_every_column_certifies_lbfgs(rng, routes, fit_intercept, first_factor):
    X, y = generate_classes(rng, 6000, 400, 2, 0.02)
    factors = np.append(first_factor, np.ones(399))
    model = LogisticRegression(l1_ratio=1, penalty_factor=factors, fit_intercept=fit_intercept)
    residuals = y - model.fit(X, y).predict_proba(X)[:, 1]
    assert ("Newton step on rows" in routes) == (first_factor == 0)
    gradient, coef = X.T @ residuals, model.coef_[0]
    assert_allclose(gradient[coef != 0], (factors * np.sign(coef))[coef != 0], atol=2e-8)
    assert abs(gradient[coef == 0]).max() <= 1
