"""Which LOESS method runs, on each side of its threshold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastreg import Loess, cross_val_error
from fastreg._solvers.loess import model as loess_model
from fastreg._solvers.loess import training_data
from fastreg._solvers.loess.smoother import Smoother

ROUTES = "_fit_sorted", "_fit_groups", "_fit_individually", "_fit_by_quadrature"


@pytest.fixture
def query_counts(monkeypatch):
    """The number of queries that each method of the smoother has received."""
    counts = {}

    def record_calls(name, method):
        def call(self, batch, *arguments):
            counts[name] = counts.get(name, 0) + len(batch.radii)
            return method(self, batch, *arguments)

        return call

    for name in ROUTES:
        monkeypatch.setattr(Smoother, name, record_calls(name, getattr(Smoother, name)))
    return counts


def fit_sine(X, **settings):
    return Loess(**settings).fit(X, np.sin(X.sum(axis=1)))


@pytest.mark.parametrize("settings", [{"span": 0.3}, {"kernel": "gaussian", "bandwidth": 0.3}])
def test_uniform_predictor_is_solved_from_shared_sums(rng, query_counts, settings):
    fit_sine(rng.uniform(0, 5, (2000, 1)), degree=1, **settings)
    assert query_counts == {"_fit_sorted": 2000}


@pytest.mark.parametrize(("count", "route"), [(8, "_fit_individually"), (9, "_fit_groups")])
def test_distant_queries_use_the_treecode(rng, query_counts, count, route):
    model = fit_sine(rng.uniform(0, 10, (40_000, 1)), span=0.3)
    query_counts.clear()
    model.predict(np.linspace(0, 10, count)[:, None])
    assert query_counts == {"_fit_sorted": count, route: count}


@pytest.mark.parametrize(("p", "route"), [(12, "_fit_groups"), (13, "_fit_individually")])
def test_groups_are_used_up_to_100_terms(rng, query_counts, p, route):
    fit_sine(rng.normal(size=(130, p)), span=2)
    assert next(iter(query_counts)) == route


def test_rank_deficient_neighborhoods_are_solved_individually(rng, query_counts):
    fit_sine(rng.normal(size=(200, 1)) * [1, 2])
    assert query_counts == {"_fit_groups": 200, "_fit_individually": 200}


@pytest.mark.parametrize(("distinct_count", "expected"), [(70, 70), (90, 100)])
def test_frequent_ties_are_solved_once(rng, query_counts, distinct_count, expected):
    fit_sine(rng.normal(size=(distinct_count, 1))[np.arange(100) % distinct_count])
    assert query_counts["_fit_sorted"] == expected


@pytest.mark.parametrize(("n", "has_mesh"), [(7071, False), (7072, True)])
def test_mesh_starts_at_fifty_million_neighbors(rng, query_counts, n, has_mesh):
    model = fit_sine(rng.uniform(size=(n, 2)), span=1, degree=1)
    assert (model._model.mesh is not None) == has_mesh
    assert ("_fit_by_quadrature" in query_counts) == has_mesh


@pytest.mark.parametrize(("query", "is_far"), [(1e4, False), (1e6, True)])
def test_far_queries_are_extrapolated_about_the_data(rng, monkeypatch, query, is_far):
    X, calls, extrapolate = rng.uniform(size=(50, 1)), [], Smoother._extrapolate_query
    monkeypatch.setattr(
        Smoother, "_extrapolate_query", lambda *args: calls.append(1) or extrapolate(*args)
    )
    assert_allclose(Loess(degree=1).fit(X, X[:, 0]).predict([[query]]), query, rtol=1e-6)
    assert len(calls) == is_far


@pytest.mark.parametrize(("robust_iter", "fit_count"), [(0, 0), (1, 10)])
def test_folds_fit_their_training_rows_only_for_robustness(
    rng, monkeypatch, robust_iter, fit_count
):
    calls, fit_loess = [], loess_model.fit_loess
    monkeypatch.setattr(loess_model, "fit_loess", lambda *args: calls.append(1) or fit_loess(*args))
    cross_val_error(Loess(robust_iter=robust_iter), rng.normal(size=(60, 1)), rng.normal(size=60))
    assert len(calls) == fit_count


@pytest.mark.parametrize(
    ("count", "cluster_width", "expected"),
    [(1999, 1, []), (2000, 1, [True]), (5000, 1e-7, [True]), (5000, 1e-13, [False])],
)
def test_packed_sort_is_exact_or_falls_back(rng, monkeypatch, count, cluster_width, expected):
    sort_packed, outcomes = training_data._sort_packed, []

    def record_outcome(x):
        result = sort_packed(x)
        outcomes.append(result is not None)
        return result

    monkeypatch.setattr(training_data, "_sort_packed", record_outcome)
    x = rng.choice([-1.0, 0.0, 1.0], count) + cluster_width * rng.uniform(size=count)
    ordered, order = training_data.sort_with_order(x)
    assert outcomes == expected
    assert ordered.tolist() == x[order].tolist() == sorted(x)
    assert sorted(order) == list(range(count))
