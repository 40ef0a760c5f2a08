"""Every route through the solver, against optimality conditions computed from the rows."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastreg import ElasticNet, Lasso
from fastreg._io.reader import Reader
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._solvers.quadratic.coordinate_descent import sources, target_solver
from fastreg._solvers.quadratic.coordinate_descent.path import ElasticNetPathSolver
from fastreg._solvers.result import SolverOptions


def make_data(rng, n, p, *, correlation=0.5, density=1.0):
    X = rng.standard_normal((n, p))
    for j in range(1, p):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    X = (X + 0.5) * (rng.random((n, p)) < density)
    signal = X[:, :: max(1, p // 10)] @ rng.standard_normal(len(range(0, p, max(1, p // 10))))
    return X, 3 + signal + 0.5 * signal.std() * rng.standard_normal(n)


def compute_kkt_violation(model, X, y, alpha, coef, intercept, weights=None):
    """The largest KKT violation, relative to the scales of X and y."""
    w = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    deviation = np.sqrt(w @ (X - w @ X) ** 2)
    deviation[deviation < 1e-14] = 1
    scale = deviation if model.standardize else np.ones(len(coef))
    factors = alpha * (1 if model.penalty_factor is None else np.array(model.penalty_factor))
    residual = y - intercept - X @ coef
    if model.fit_intercept:
        assert abs(w @ residual) < 1e-9 * np.abs(y).max()
        X = X - w @ X
    negative_gradient = (w * residual) @ X - factors * (1 - model.l1_ratio) * scale**2 * coef
    l1 = factors * model.l1_ratio * scale
    projected = negative_gradient if model.positive else np.abs(negative_gradient)
    assert not model.positive or (coef >= 0).all()
    violations = np.where(coef == 0, projected - l1, np.abs(negative_gradient - l1 * np.sign(coef)))
    return (violations / deviation).max() / y.std()


def compute_duality_gap(model, X, y):
    X, y, n = X - X.mean(axis=0), y - y.mean(), len(y)
    l1, l2 = model.alpha * model.l1_ratio, model.alpha * (1 - model.l1_ratio)
    coef, residual = model.coef_, y - X @ model.coef_
    squares = residual @ residual / n + l2 * coef @ coef
    scale = min(1, l1 / np.abs(residual @ X / n - l2 * coef).max())
    dual = scale * residual @ y / n - scale**2 * squares / 2
    return squares / 2 + l1 * np.abs(coef).sum() - dual


SHAPES = {
    "small": (60, 9, 1.0),
    "tall": (11_500, 130, 1.0),
    "square": (403, 250, 1.0),
    "wide": (61, 700, 1.0),
    "sparse": (300, 900, 0.05),
}
OPTIONS = {
    "plain": {},
    "net": {"l1_ratio": 0.3, "standardize": True},
    "positive": {"positive": True},
    "origin": {"fit_intercept": False, "l1_ratio": 0.9},
    "factors": {"standardize": True},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_paths_and_single_fits_are_optimal(rng, shape, options):
    n, p, density = SHAPES[shape]
    X, y = make_data(rng, n, p, density=density)
    model, weights = ElasticNet(**{"l1_ratio": 1.0} | OPTIONS[options]), None
    if options == "factors":
        model.penalty_factor = np.r_[0, 0, rng.uniform(0.5, 2, p - 2)]
    if model.standardize:
        X *= 10.0 ** rng.integers(-6, 7, p)
        weights = rng.uniform(0, 3, n) * (rng.random(n) < 0.9)
    X_input = sparse.csr_array(X) if density < 1 else X
    path = model.compute_path(X_input, y, 25, sample_weight=weights)
    for fit in zip(path.alphas, path.coefs, path.intercepts, strict=True):
        assert compute_kkt_violation(model, X, y, *fit, weights) < 1e-10
    assert path.df[0] == (2 if options == "factors" else 0) < path.df[1]
    for i in (0, 3, 10, 24):
        model.set_params(alpha=path.alphas[i], warm_start=i == 3).fit(X_input, y, weights)
        assert (
            compute_kkt_violation(model, X, y, model.alpha, model.coef_, model.intercept_, weights)
            < 1e-10
        )
        assert_allclose(model.predict(X_input), path.predict(X_input)[:, i], atol=1e-8)


@pytest.mark.parametrize("shape", ["tall", "square", "wide"])
def test_fit_is_independent_of_storage(rng, shape):
    X, y = make_data(rng, *SHAPES[shape][:2])
    X = (X + 100).astype(np.float32).astype(float)
    expected = Lasso(0.1).fit(X, y).coef_
    int64_matrix = sparse.csc_array(X)
    int64_matrix.indices, int64_matrix.indptr = (
        int64_matrix.indices.astype(np.int64),
        int64_matrix.indptr.astype(np.int64),
    )
    for X_input in (
        np.asfortranarray(X),
        X.astype(np.float32),
        X.astype(">f8"),
        X[:, ::-1].copy()[:, ::-1],
        sparse.csr_array(X),
        int64_matrix,
    ):
        assert_allclose(Lasso(0.1).fit(X_input, y).coef_, expected, atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
def test_zero_weight_excludes_row(rng, shape):
    n, p, density = SHAPES[shape]
    X, y = make_data(rng, n, p, density=density)
    X[:, 1], X[0, 1] = 0.1, 5
    is_kept, penalty = np.arange(n) % 5 > 0, ElasticNetPenalty(1, 1, standardize=True)
    data = Reader("test").read_dataset(sparse.csr_array(X) if density < 1 else X, y)
    solver = ElasticNetPathSolver(replace(data, weights=1.0 * is_kept), penalty, SolverOptions())
    path = solver.solve_path(np.array([0.3, 0.1]))
    expected = Lasso(standardize=True).compute_path(X[is_kept], y[is_kept], [0.3, 0.1])
    assert_allclose(path.coefs[:, :, 0], expected.coefs, atol=1e-9)
    assert_allclose(path.intercepts[:, 0], expected.intercepts, atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("l1_ratio", [1.0, 0.2])
def test_sweeps_alone_reach_reported_gap(rng, monkeypatch, shape, l1_ratio):
    monkeypatch.setattr(target_solver, "MAX_FACTORED_COLUMNS", 0)
    n, p, density = SHAPES[shape]
    X, y = make_data(rng, n, p, density=density)
    model = ElasticNet(0.02, l1_ratio=l1_ratio).fit(sparse.csc_array(X) if density < 1 else X, y)
    assert compute_duality_gap(model, X, y) == pytest.approx(model.dual_gap_, abs=1e-11)
    assert model.dual_gap_ <= 1e-6 * y.var()


@pytest.mark.parametrize("seed", range(40))
def test_degenerate_problems(seed):
    """Ties, copies, dependent columns, and a support as large as the number of rows."""
    rng = np.random.default_rng(seed)
    n, p = rng.choice([2, 5, 20, 60]), rng.choice([3, 30, 300])
    X, y = make_data(rng, n, p, correlation=rng.choice([0, 0.95, 0.9999]))
    if seed % 2:
        X, y = (X > 0.5) * 1.0, y.round() + np.arange(n) % 2 / 2
    X = np.c_[X, X[:, :2], -X[:, 2], X[:, 0] + X[:, 1], np.full(n, 0.1)]
    X_input = sparse.csc_array(X) if seed % 3 == 0 else X
    model = Lasso(positive=seed % 5 == 0)
    path = model.compute_path(X_input, y, 20, eps=1e-7)
    for fit in zip(path.alphas, path.coefs, path.intercepts, strict=True):
        assert compute_kkt_violation(model, X, y, *fit) < 1e-10
    model.set_params(alpha=path.alphas[-1]).fit(X_input, y)
    assert compute_kkt_violation(model, X, y, model.alpha, model.coef_, model.intercept_) < 1e-10


@pytest.mark.parametrize(
    ("shape", "storage", "alpha", "expected"),
    [
        ((30, 200), np.asarray, 0.1, ["MomentSource"]),
        ((30, 201), np.asarray, 0.1, ["WideSource"]),
        ((5100, 100), np.asarray, 0.1, ["MomentSource"]),
        ((2799, 140), np.asarray, 0.1, ["WideSource"]),
        ((2800, 140), np.asarray, 0.1, ["TallSource"]),
        # The subsample's Gram matrix comes first.
        ((13_500, 130), np.asarray, 0.3, ["MomentSource", "TallSource"]),
        ((13_500, 130), np.asarray, 1e-4, ["MomentSource"]),
        ((400, 399), np.asarray, 1e-3, ["WideSource", "MomentSource"]),
        ((400, 401), np.asarray, 1e-3, ["WideSource"]),
        ((4000, 120), sparse.csr_array, 0.01, ["MomentSource"]),
        ((4000, 120), sparse.csc_array, 0.01, ["SparseSource"]),
    ],
)
def test_selected_loss_sources(rng, monkeypatch, shape, storage, alpha, expected):
    used = {}
    for name in ("MomentSource", "TallSource", "WideSource", "SparseSource"):
        original = getattr(sources, name).create_loss

        def create_loss(self, working, original=original):
            used[type(self).__name__] = True
            return original(self, working)

        monkeypatch.setattr(getattr(sources, name), "create_loss", create_loss)
    X, y = make_data(rng, *shape, density=1 if storage is np.asarray else 0.05)
    Lasso(alpha).fit(storage(X), y)
    assert list(used) == expected


@pytest.mark.parametrize(("size", "expected"), [(25, "GramLoss"), (26, "DenseLoss")])
def test_wide_source_caches_gram_matrix_of_small_working_set(rng, size, expected):
    data = Reader("test").read_dataset(*make_data(rng, 100, 500))
    solver = ElasticNetPathSolver(data, ElasticNetPenalty(1, 1), SolverOptions())
    loss = solver.create_source(solver.create_problem(0)).create_loss(np.arange(size))
    assert type(loss).__name__ == expected
