"""The passes over a dataset that give its ``LevelMoments``."""

from dataclasses import replace

import numpy as np

from fastreg._design.categorical import CategoricalDesign
from fastreg._design.composite import CompositeDesign, is_indicator
from fastreg._design.cross_products import compute_cross_products
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels
from fastreg._moments.columns import compute_column_moments
from fastreg._moments.deflation import factor_scatter
from fastreg._moments.factorization import update_moments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments, compute_factored_moments
from fastreg._moments.scatter import Scatter
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.term import (
    EliminatedTerm,
    create_mean_table,
    find_eliminated_term,
    join_parts,
    subtract_means,
)
from fastreg._solvers.fixed_effects.columns import absorb_columns
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.structure import FactorStructure


def summarize_rows(data: Dataset) -> Moments:
    """``compute_factored_moments``, without a dense matrix over the levels of a large term."""
    term = find_eliminated_term(data.X)
    return compute_factored_moments(data) if term is None else compute_level_moments(data, term)


def add_rows(total: Moments, data: Dataset) -> Moments:
    """``total + summarize_rows(data)``."""
    if isinstance(total, LevelMoments):
        return total + summarize_rows(data)
    return update_moments(total, data)


def compute_level_moments(data: Dataset, term: EliminatedTerm) -> LevelMoments:
    """Of any number of rows, and as accurate as QR."""
    count, column_count = term.indicators.shape[1] + 1, data.joined.shape[1]
    width = column_count - count + 1
    weights, means, origin = np.zeros(count), np.zeros((count, width)), np.zeros(width)
    within = np.zeros((width, width))
    if data.n_rows:
        parts = [term.indicators, *filter(is_indicator, term.other_parts)]
        if not all(part.has_only_known_levels for part in parts):
            data.check_finite()
        levels = Labels(term.codes, np.arange(count)).drop_unused_levels()
        try:
            weights[levels.levels], means[levels.levels], origin, within = _absorb_levels(
                data, term, levels
            )
        except ValueError:
            compute_column_moments(data)  # its messages name the columns of the whole design
            raise
    _, total_weight, log_weight_sum = data.weight_summary
    return LevelMoments(
        data.n_rows,
        total_weight,
        np.zeros(column_count),
        np.zeros(column_count),
        np.full(column_count, data.joined.precision),
        data.y.shape[1],
        data.schema,
        log_weight_sum,
        data.weights is not None,
        data.n_dropped,
        start=term.start,
        level_weights=weights,
        level_means=means,
        within=within,
    ).update_means(origin)


def _absorb_levels(
    data: Dataset, term: EliminatedTerm, levels: Labels
) -> tuple[Array, Array, Array, Array]:
    """The weights and means of the levels that have rows, the means' origin, and the R factor.

    Numeric columns are demeaned row by row, since they may vary far more between levels than
    within. Indicators are cross-tabulated, which costs the same for any number of them.
    """
    parts, count, target_count = term.other_parts, len(levels.levels), data.y.shape[1]
    indicators = list(filter(is_indicator, parts))
    numeric = join_parts([part for part in parts if not is_indicator(part)], data.n_rows)
    solver = EffectsSolver(FactorStructure([levels.codes], [count]), data.weights)
    absorbed = absorb_columns(replace(data, X=numeric), solver)
    weights = solver.schur.level_weights
    means = np.hstack(list(absorbed.effects))[:, : len(absorbed.origin)]
    if not indicators:
        return weights, means, absorbed.origin, absorbed.moments.root(False)

    fractions = np.hstack([_tabulate_fractions(x, levels, data.weights) for x in indicators])
    weighted, size = fractions * weights[:, None], fractions.shape[1]
    design = CompositeDesign([*indicators, absorbed.data.joined])
    products = compute_cross_products(design, np.zeros(design.shape[1]), data.weights)[:-1, :-1]
    products[:size, :size] -= matmul(weighted.T, fractions)
    products[np.diag_indices(size)] = np.einsum("ij,ij->j", weighted, 1 - fractions)
    varies = products.diagonal() > 0  # an indicator that is constant in each level is exactly 0
    products = (np.triu(products) + np.triu(products, 1).T) * varies * varies[:, None]

    is_numeric = [np.full(part.shape[1], not is_indicator(part)) for part in parts]
    order = np.concatenate([*is_numeric, np.ones(target_count, bool)]).argsort(stable=True)
    order = order.argsort()
    means = np.hstack([fractions, means])[:, order]
    origin = np.append(np.zeros(size), absorbed.origin)[order]
    columns = slice(len(order) - target_count)
    table = create_mean_table(means[:, columns])
    deviations = subtract_means(term.others, origin[columns], table, levels.codes)
    deviations.mask[:] = varies[order[columns]]
    zeros = np.zeros(len(order))
    scatter = Scatter(zeros, zeros, products[np.ix_(order, order)], False)
    within = factor_scatter(scatter, replace(absorbed.data, X=deviations)).products
    return weights, means, origin, within


def _tabulate_fractions(part: CategoricalDesign, levels: Labels, weights: Array | None) -> Array:
    """Each indicator's mean in each level."""
    count, width = len(levels.levels), part.shape[1] + 1
    cells = np.bincount(levels.codes * width + part.codes, weights, count * width)
    table = cells.reshape(count, width)
    return table[:, :-1] / table.sum(axis=1, keepdims=True)
