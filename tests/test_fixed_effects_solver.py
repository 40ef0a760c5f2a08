"""The projection on fixed effects: each method against dense least squares or its optimality."""

import numpy as np
import pytest
from fixed_effects_data import create_indicators, make_chain, make_mobility_graph, project_out
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._runtime.threads import use_threads
from fastreg._solvers.fixed_effects.columns import absorb_columns
from fastreg._solvers.fixed_effects.leverage import compute_effect_leverage
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.structure import FactorStructure
from fastreg._solvers.fixed_effects.terms import find_singletons


def create_structure(codes):
    codes = [np.unique(x, return_inverse=True)[1] for x in codes]
    return FactorStructure(codes, [x.max() + 1 for x in codes])


def absorb(codes, values, weights=None, **options):
    solver = EffectsSolver(create_structure(codes), weights)
    data = Dataset(DenseDesign(values[:, :-1]), values[:, -1:], weights, Schema(1))
    return absorb_columns(data, solver, **options), solver


def get_residuals(columns):
    return columns.data.joined.to_dense()


def make_random_graph(rng, n, *level_counts):
    return [rng.integers(0, count, n) for count in level_counts]


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_match_dense_projection(seed):
    rng = np.random.default_rng(seed)
    n, width = rng.integers(20, 400), rng.choice([1, 2, 7, 8, 9, 19])
    codes = make_random_graph(rng, n, *rng.integers(1, n // 6, rng.integers(1, 5)))
    if seed % 3 == 0:
        codes = [x[np.argsort(-codes[0])] for x in codes]
    weights = rng.lognormal(0, 1, n) if seed % 2 else None
    values = rng.normal(size=(n, width)) * 10.0 ** rng.integers(-6, 7, width)
    columns, _ = absorb(codes, values, weights)
    expected, _ = project_out(codes, values, weights)
    scales = np.abs(values).max(axis=0)
    assert columns.converged
    assert_allclose(get_residuals(columns) / scales, expected / scales, atol=1e-9)
    gram = expected.T @ (expected if weights is None else expected * weights[:, None])
    outer = np.outer(scales, scales)
    assert_allclose(columns.moments.gram(False) / outer, gram / outer, atol=1e-9)


GRAPHS = {
    "well mixed": (lambda rng: make_random_graph(rng, 9_000, 700, 400), "diagonal"),
    "small": (lambda rng: make_random_graph(rng, 2_000, 300, 20, 5), "dense"),
    "short chain": (lambda rng: make_chain(400), "dense"),
    "chain": (lambda rng: make_chain(700), "laplacian"),
    "ring": (lambda rng: make_chain(520, 2, is_ring=True), "laplacian"),
    "few movers": (lambda rng: make_mobility_graph(rng, 1_000, 700, 0.3), "laplacian"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_each_method_matches_dense_projection(name):
    rng, (make_graph, method) = np.random.default_rng(0), GRAPHS[name]
    codes = make_graph(rng)
    order = rng.permutation(len(codes[0]))
    codes = [x[order] for x in codes]
    values = rng.normal(size=(len(order), 3)) + np.sqrt(codes[1])[:, None]
    weights = rng.uniform(0.2, 5, len(order))
    columns, solver = absorb(codes, values, weights)
    assert (solver.method, columns.converged) == (method, True)
    assert solver.n_iter < 70
    indicators = sparse.csr_array(create_indicators(codes))
    gram = (indicators.T @ (indicators * weights[:, None])).toarray()
    rhs = indicators.T @ (values * weights[:, None])
    expected = values - indicators @ np.linalg.solve(gram + 1e-12 * np.eye(len(gram)), rhs)
    assert_allclose(get_residuals(columns), expected, atol=1e-6)


def test_long_chain_takes_few_iterations_and_recovers_residuals():
    worker, firm = make_chain(50_000)
    residuals = np.tile([1.0, -1, 2, -2], len(worker) // 4)  # orthogonal to every indicator
    explained = np.sqrt(worker) + np.cos(firm)
    values = np.column_stack([explained, residuals + explained])
    columns, solver = absorb([worker, firm], values)
    assert (solver.method, columns.converged) == ("laplacian", True)
    assert solver.n_iter < 30
    assert_array_equal(get_residuals(columns)[:, 0], 0)
    assert_allclose(get_residuals(columns)[:, 1], residuals, atol=1e-8)


def test_poorly_connected_secondary_factors_use_their_own_graph():
    rng = np.random.default_rng(0)
    n = 12_000
    first, second = np.arange(n) // 8, (np.arange(n) + 4) // 8
    worker = np.concatenate([rng.permutation(300) + start for start in range(0, n, 300)]) // 2
    explained = np.sqrt(first) + np.sin(second / 200) + rng.normal(size=n)[worker]
    columns, solver = absorb([worker, first, second], explained[:, None])
    assert (solver.method, columns.converged) == ("laplacian pairs", True)
    assert_array_equal(get_residuals(columns), 0)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_threads_agree_and_leave_zero_group_sums(is_sorted):
    rng = np.random.default_rng(0)
    codes = make_random_graph(rng, 200_000, 9_000, 700, 5)
    codes[0] = np.sort(codes[0]) if is_sorted else codes[0]
    values, weights = rng.normal(size=(200_000, 9)), rng.uniform(0.5, 2, 200_000)
    results = []
    for n_jobs in (1, 3):
        with use_threads(n_jobs):
            columns, solver = absorb(codes, values, weights)
        results.append(get_residuals(columns))
    assert solver.structure.is_grouped == is_sorted
    assert_allclose(*results, atol=1e-10)
    for factor_codes in codes:
        sums = [np.bincount(factor_codes, weights * x) for x in results[1].T]
        assert_allclose(sums / np.bincount(factor_codes, weights), 0, atol=1e-7)


def test_warm_start_with_other_weights_takes_fewer_iterations():
    rng = np.random.default_rng(0)
    codes = make_random_graph(rng, 9_000, 700, 400)
    values, weights = rng.normal(size=(9_000, 3)), 1 + 1e-5 * rng.random(9_000)
    start, _ = absorb(codes, values)
    cold, cold_solver = absorb(codes, values, weights)
    warm, warm_solver = absorb(codes, values, weights, start=start)
    assert 0 < warm_solver.n_iter < cold_solver.n_iter
    assert_allclose(get_residuals(warm), get_residuals(cold), atol=1e-7)


def test_many_primary_levels_are_refined_for_large_effects():
    worker, year = np.divmod(np.arange(48_000), 4)
    residuals = (-1.0) ** (worker + year)
    explained = 1e7 * np.sin(worker) + year
    columns, _ = absorb([worker, year], np.column_stack([explained, explained + residuals]))
    assert columns.converged
    assert_array_equal(get_residuals(columns)[:, 0], 0)
    assert_allclose(get_residuals(columns)[:, 1], residuals, atol=1e-7)


def test_column_that_is_constant_in_large_groups_is_explained():
    group = np.arange(600_000) % 3
    values = np.column_stack([np.array([0.1, 0.7, -0.3])[group], np.sin(np.arange(600_000))])
    columns, _ = absorb([group], values)
    assert columns.converged
    assert_array_equal(get_residuals(columns)[:, 0], 0)


@pytest.mark.parametrize("seed", range(8))
def test_singletons_and_components_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    structure = create_structure(make_random_graph(rng, 150, 110, 90))
    first, second = structure.codes
    is_kept = np.ones(150, bool)
    for _ in range(150):
        for codes in (first, second):
            is_kept &= np.bincount(codes, is_kept)[codes] > 1
    assert_array_equal(np.sort(find_singletons(structure).rows), np.flatnonzero(~is_kept))
    edges = np.ones(150), (first, second + first.max() + 1)
    graph = sparse.coo_array(edges, (structure.level_count,) * 2)
    assert structure.components[0][0] == connected_components(graph, directed=False)[0]
    assert structure.parameter_count == np.linalg.matrix_rank(create_indicators([first, second]))


@pytest.mark.parametrize("level_counts", [(30,), (30, 12), (9, 30, 4)])
def test_leverage_matches_hat_matrix(level_counts):
    rng = np.random.default_rng(0)
    codes, weights = make_random_graph(rng, 200, *level_counts), rng.uniform(0.5, 2, 200)
    indicators = create_indicators(codes) * np.sqrt(weights)[:, None]
    leverage = compute_effect_leverage(EffectsSolver(create_structure(codes), weights))
    assert_allclose(leverage * weights, np.diag(indicators @ np.linalg.pinv(indicators, 1e-10)))
