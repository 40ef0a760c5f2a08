"""Several predictors and many rows: grouped fits, and interpolation on a mesh."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from fastreg import Loess, cross_val_error
from fastreg._kernels.loess.kd_tree import KDTree
from fastreg._solvers.loess import mesh as loess_mesh
from fastreg._solvers.loess.smoother import Smoother
from tests.loess_reference import compute_operator

DESIGNS = {
    "uniform": lambda r, n: r.uniform(-2, 2, (n, 2)),
    "normal": lambda r, n: r.normal(size=(n, 2)),
    "skewed": lambda r, n: r.lognormal(size=(n, 2)),
    "correlated": lambda r, n: r.normal(size=(n, 1)) + 0.1 * r.normal(size=(n, 2)),
    "levels": lambda r, n: np.column_stack([r.normal(size=n), r.integers(0, 3, n)]),
    "flat": lambda r, n: np.column_stack([r.normal(size=n), np.full(n, 3.0)]),
    "clustered": lambda r, n: r.integers(0, 2, (n, 2)) * 2 + 0.25 * r.normal(size=(n, 2)),
    "three": lambda r, n: r.uniform(-1, 1, (n, 3)),
}


@pytest.fixture(autouse=True)
def interpolate_small_inputs(monkeypatch):
    monkeypatch.setattr(loess_mesh, "MAX_DIRECT_LOESS_WORK", 0)


def make_data(rng, design="uniform", n=5000):
    X = DESIGNS[design](rng, n)
    return X, np.sin(X[:, 0]) * np.cos(X[:, 1]) + 0.3 * rng.normal(size=n)


@pytest.mark.parametrize("design", DESIGNS)
def test_stays_within_tol(rng, design):
    X, y = make_data(rng, design)
    model, exact = Loess(0.3).fit(X, y), Loess(0.3, surface="direct").fit(X, y)
    error = np.abs(model.fitted_values_ - exact.fitted_values_).max() / y.std()
    assert model.approximation_error_ <= error + 1e-12 <= 1e-3
    assert exact.approximation_error_ == 0
    queries = 1.2 * DESIGNS[design](rng, 300)
    assert_allclose(model.predict(queries), exact.predict(queries), rtol=1e-3, atol=1e-3 * y.std())
    assert_allclose(model.predict(X[:200]), model.fitted_values_[:200], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        {"span": 0.5, "degree": 0},
        {"span": 0.3, "degree": 1, "robust_iter": 1},
        {"span": 0.3, "tol": 1e-2},
        {"bandwidth": 1.5, "degree": 1},
        {"bandwidth": 0.5, "kernel": "gaussian", "degree": 1},
    ],
    ids=str,
)
def test_interpolates_other_settings(rng, settings):
    X, y = make_data(rng, n=4000)
    model, exact = Loess(**settings).fit(X, y), Loess(**settings, surface="direct").fit(X, y)
    assert 0 < model.approximation_error_ <= model.tol
    assert_allclose(model.fitted_values_, exact.fitted_values_, rtol=0, atol=model.tol * y.std())


@pytest.mark.parametrize(
    ("design", "n", "settings"),
    [
        ("normal", 12_000, {"span": 0.4, "degree": 1}),
        ("normal", 30_000, {"span": 0.05}),
        ("clustered", 12_000, {"span": 0.3}),
        ("skewed", 12_000, {"span": 0.3, "robust_iter": 2}),
    ],
    ids=str,
)
def test_stays_within_tol_with_high_bias_and_off_the_data(design, n, settings):
    rng = np.random.default_rng(0)
    X = DESIGNS[design](rng, n)
    y = np.sin(1.5 * X[:, 0]) * np.cos(1.5 * X[:, 1]) + 0.1 * rng.standard_t(3, n)
    queries = rng.uniform(X.min(axis=0) - 0.2, X.max(axis=0) + 0.2, (1500, 2))
    model, exact = Loess(**settings).fit(X, y), Loess(**settings, surface="direct").fit(X, y)
    assert model.approximation_error_ > 0
    assert_allclose(model.fitted_values_, exact.fitted_values_, rtol=0, atol=1e-3 * y.std())
    assert_allclose(model.predict(queries), exact.predict(queries), rtol=0, atol=1e-3 * y.std())


def test_refinement_stops_early_if_no_cell_converges(rng, monkeypatch):
    counts, smooth_batch = [], Smoother.smooth_batch

    def count_queries(self, batch, *arguments):
        counts.append(len(batch.radii))
        return smooth_batch(self, batch, *arguments)

    monkeypatch.setattr(Smoother, "smooth_batch", count_queries)
    X, y = make_data(rng, "three", 10_000)
    assert Loess(0.2, tol=1e-4).fit(X, y).approximation_error_ == 0
    assert len(X) < sum(counts) < 1.15 * len(X)


def test_tiny_tol_gives_the_direct_fit(rng):
    X, y = make_data(rng, n=3000)
    exact = Loess(0.3, surface="direct").fit(X, y).fitted_values_
    assert_allclose(Loess(0.3, tol=1e-9).fit(X, y).fitted_values_, exact, rtol=0, atol=1e-9)


def test_computes_directly_when_the_check_fails(rng, monkeypatch):
    monkeypatch.setattr(loess_mesh, "_CELL_FRACTION", 1e6)
    X, y = make_data(rng, n=3000)
    model = Loess(0.2, tol=1e-5).fit(X, y)
    assert model.approximation_error_ == 0
    assert (model.fitted_values_ == Loess(0.2, surface="direct").fit(X, y).fitted_values_).all()


def test_statistics_are_interpolated_too(rng):
    X, y = make_data(rng, n=4000)
    model, exact = Loess(0.3).fit(X, y), Loess(0.3, surface="direct").fit(X, y)
    assert_allclose(model.df_, exact.df_, rtol=2e-3)
    assert_allclose(model.residual_scale_, exact.residual_scale_, rtol=1e-4)
    bands = [m.predict_interval(X, kind="confidence") for m in (model, exact)]
    assert_allclose(np.diff(bands[0]), np.diff(bands[1]), rtol=5e-3)
    assert_allclose(bands[0].mean(axis=1), model.fitted_values_, rtol=0, atol=1e-9)
    assert_allclose(model.local_coef(X), exact.local_coef(X), rtol=0, atol=1e-2 * y.std())
    assert_allclose(*(cross_val_error(m, X, y, cv="loo").mean for m in (model, exact)), rtol=1e-4)
    assert model.summary().facts["Approximation error"] == model.approximation_error_


@pytest.mark.parametrize("p", [2, 3, 5])
@pytest.mark.parametrize("count", [1, 40, 900, 2990, 3001])
def test_radii_are_order_statistics(rng, p, count):
    points = np.round(rng.standard_t(3, (p, 3001)), 1 if count == 900 else 12)
    tree = KDTree(points, 32)
    queries = np.vstack([tree.points.T[:150], 3 * rng.normal(size=(50, p))])
    radii = np.empty(len(queries))
    tree.find_radii(queries, count, radii)
    assert_allclose(radii, np.sort(cdist(queries, points.T))[:, count - 1], rtol=1e-14)


@pytest.mark.parametrize("design", ["normal", "skewed", "correlated", "clustered", "three"])
@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize("kernel", ["tricube", "gaussian"])
def test_grouped_fits_are_exact(rng, design, degree, kernel):
    (X, y), method = make_data(rng, design, 1500), {"span": 0.4, "degree": degree, "kernel": kernel}
    weights = rng.lognormal(size=len(y))
    model = Loess(**method, normalize=False, surface="direct").fit(X, y, weights)
    rows = np.array([compute_operator(X, query, weights, **method) for query in X[:15]])
    assert_allclose(model.local_coef(X)[:15, : rows.shape[1]], rows @ y, rtol=0, atol=1e-9)
    widths = np.diff(model.predict_interval(X, kind="confidence"))[:15, 0]
    ratios = widths / np.sqrt(rows[:, 0] ** 2 @ (1 / weights))
    assert_allclose(ratios, ratios[0], rtol=1e-8)
