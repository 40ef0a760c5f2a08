"""Approximate inverses of the Schur complement, from the cheapest to the most accurate."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastreg._kernels.fixed_effects.laplacian import LaplacianFactor, list_edges
from fastreg._kernels.fixed_effects.schur import scale_levels
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack, parallel_ranges, raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.schur import SchurComplement
from fastreg._solvers.fixed_effects.structure import allocate_table
from fastreg._solvers.method_selection import (
    MAX_DENSE_SCHUR_LEVELS,
    MAX_DIAGONAL_FACTOR_LEVELS,
    MAX_PAIRLESS_ITERATIONS,
    estimate_laplacian_iterations,
)

_EDGE_WORK = 400
_ENTRIES_PER_CALL = 200_000  # between checks for Ctrl-C


class Preconditioner(NamedTuple):
    name: str
    apply: Callable[[Array, Array], object]
    """Writes its product with the first panel to the second."""
    max_iter: float = np.inf
    """The iterations after which the next preconditioner is worth its cost."""
    stops_if_slow: bool = False


def iter_preconditioners(schur: SchurComplement) -> Iterator[Preconditioner]:
    """Each is constructed only if the one before it did not converge."""
    structure = schur.structure
    diagonal = partial(scale_levels, schur.secondary_inverse_weights)
    if not structure.is_poorly_connected:
        yield Preconditioner("diagonal", diagonal, stops_if_slow=True)
    if schur.size <= MAX_DENSE_SCHUR_LEVELS:
        structure.is_poorly_connected = True
        yield create_dense_preconditioner(schur)
        return
    spans = {
        column: span
        for column, span in enumerate(structure.secondary_spans)
        if span.stop - span.start > MAX_DIAGONAL_FACTOR_LEVELS
    }
    graphs = [(span, _project_graph(schur, column, span)) for column, span in spans.items()]
    if not structure.is_poorly_connected:
        edge_count = sum(graph.nnz for _, graph in graphs)
        budget = estimate_laplacian_iterations(edge_count, len(schur.cells.codes), schur.size)
        yield Preconditioner("diagonal", diagonal, budget)
        structure.is_poorly_connected = True
    blocks = [(span, _factor_laplacian(graph)) for span, graph in graphs]
    del graphs

    def apply_blocks(residual: Array, out: Array) -> None:
        diagonal(residual, out)
        for span, factor in blocks:
            out[span] = residual[span]
            factor.solve(out[span])

    yield Preconditioner(
        "laplacian", apply_blocks, MAX_PAIRLESS_ITERATIONS if len(spans) > 1 else np.inf
    )

    # Two secondary factors are poorly connected to each other. With one's sign reversed, their
    # normal equations are a Laplacian too (additive Schwarz).
    pairs = [
        (spans[first], spans[second], _factor_laplacian(_join_factors(schur, first, second)))
        for first, second in combinations(spans, 2)
    ]

    def apply_pairs(residual: Array, out: Array) -> None:
        apply_blocks(residual, out)
        for first, second, factor in pairs:
            values = allocate_table(schur.size)
            values[first], values[second] = residual[first], -residual[second]
            factor.solve(values)
            out[first] += values[first]
            out[second] -= values[second]

    yield Preconditioner("laplacian pairs", apply_pairs)


def create_dense_preconditioner(schur: SchurComplement) -> Preconditioner:
    factor = schur.inverse_factor
    return Preconditioner(
        "dense", lambda residual, out: np.copyto(out, matmul(factor, matmul(factor.T, residual)))
    )


def _project_graph(schur: SchurComplement, column: int, span: slice) -> Any:
    """The graph on one secondary factor's levels, whose Laplacian approximates its block of S."""
    cells = schur.cells
    group_count, codes = len(cells.starts) - 1, np.asarray(cells.codes)[:, column]
    parts = parallel_ranges(
        partial(list_edges, cells.starts, codes, cells.weights, schur.size),
        group_count,
        _EDGE_WORK * len(codes) / max(group_count, 1),
    )
    sources, targets, weights = map(np.concatenate, zip(*parts, strict=True))
    return _merge_edges(sources - span.start, targets - span.start, weights, span.stop - span.start)


def _join_factors(schur: SchurComplement, first: int, second: int) -> Any:
    """The bipartite graph of two secondary factors."""
    codes, weights = np.asarray(schur.cells.codes), schur.cells.weights
    weights = np.ones(len(codes)) if weights is None else np.asarray(weights)
    return _merge_edges(codes[:, first], codes[:, second], weights, schur.size)


def _merge_edges(sources: Array, targets: Array, weights: Array, node_count: int) -> Any:
    edges = sparse.coo_array((weights, (sources, targets)), (node_count, node_count))
    return call_lapack(_EDGE_WORK * len(weights), lambda: edges.tocsr().tocoo(copy=False))


def _factor_laplacian(graph: Any) -> LaplacianFactor:
    sources, targets = (np.asarray(nodes, np.int32) for nodes in graph.coords)
    factor = call_lapack(
        _EDGE_WORK * graph.nnz,
        lambda: LaplacianFactor(sources, targets, graph.data, graph.shape[0]),
    )
    while not factor.eliminate(_ENTRIES_PER_CALL):
        raise_if_cancelled()
    return factor
