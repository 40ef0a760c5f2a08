"""The estimated effects of each term, in a normalization that does not depend on the solver."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastreg._io.fixed_effect import FixedEffect
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._kernels.fixed_effects.schur import add_combinations
from fastreg._kernels.fixed_effects.structure import substitute_singletons
from fastreg._runtime.threads import READ_COST, parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.columns import AbsorbedColumns
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.terms import AbsorbedTerm, Singletons

_FREE_NULL_SCALE = 1e3


def combine_effects(table: Array, combination: Array) -> Array:
    """The effects of the table's columns times ``combination``, with a row for each level."""
    padded = np.zeros((len(table) * PANEL_WIDTH, combination.shape[1]))
    padded[: len(combination)] = combination
    coefs = np.ascontiguousarray(padded.reshape(len(table), PANEL_WIDTH, -1).transpose(0, 2, 1))
    out = np.zeros((table.shape[1], combination.shape[1]))

    def add_levels(start: int, stop: int) -> None:
        for panel, coef in zip(table, coefs, strict=True):
            add_combinations(panel[start:stop], coef, out[start:stop])

    parallel_ranges(add_levels, len(out), READ_COST * padded.size)
    return out


def estimate_effects(
    terms: Sequence[AbsorbedTerm],
    solver: EffectsSolver,
    columns: AbsorbedColumns,
    combination: Array,
) -> tuple[FixedEffect, ...]:
    """The effects of [X y] @ combination."""
    estimates = combine_effects(columns.effects, combination)
    estimates[: solver.structure.primary_count] += np.einsum("j,jk", columns.origin, combination)
    null_values = None
    if columns.null_column is not None:
        panel, lane = divmod(columns.null_column, PANEL_WIDTH)
        null_values = columns.effects[panel, :, lane].copy()
    return create_fixed_effects(terms, solver, estimates, null_values)


def create_fixed_effects(
    terms: Sequence[AbsorbedTerm],
    solver: EffectsSolver,
    estimates: Array,
    null_values: Array | None,
) -> tuple[FixedEffect, ...]:
    """From arrays with a row for each level of a table, which are overwritten.

    Each secondary factor gets a weighted mean of zero in each of its components.
    """
    structure, weights = solver.structure, solver.schur.level_weights
    primary = slice(structure.primary_count)
    for column, (count, labels) in enumerate(structure.components):
        span = structure.spans[structure.secondary[column]]
        sums = [np.bincount(labels, weights[span] * x, count) for x in estimates[span].T]
        means = np.transpose(sums / np.bincount(labels, weights[span], count))
        estimates[span] -= means[labels]
        if count == 1:
            estimates[primary] += means
            continue
        primary_labels = structure.get_primary_components(column)
        estimates[primary] += means[primary_labels]
        null_values = np.zeros(len(estimates)) if null_values is None else null_values
        # Differences of labels are exact, and the scale keeps two factors' from cancelling.
        scale = np.sqrt(2 + column * np.pi)
        null_values[primary] += scale * primary_labels
        null_values[span] -= scale * labels
    mean = np.einsum("i,ik", weights[primary], estimates[primary]) / weights[primary].sum()
    return tuple(
        FixedEffect(
            term.variables,
            term.levels,
            estimates[span],
            mean if factor == structure.primary else np.zeros_like(mean),
            None if null_values is None else null_values[span],
        )
        for factor, (term, span) in enumerate(zip(terms, structure.spans, strict=True))
    )


def restore_singletons(
    effects: Sequence[FixedEffect],
    terms: Sequence[AbsorbedTerm],
    kept_levels: Sequence[Array],
    singletons: Singletons,
    remainders: Array,
) -> tuple[FixedEffect, ...]:
    """The effects of all levels of ``terms``, such that each singleton's add up to its remainder.

    A level that loses its last row to another level's singleton is not determined.
    """
    level_count, spans = sum(term.level_count for term in terms), singletons.spans
    values = np.empty((level_count, remainders.shape[1] + 1))  # the null values come last
    values[:, -1] = np.random.default_rng(0).normal(0, _FREE_NULL_SCALE, level_count)
    for effect, span, kept in zip(effects, spans, kept_levels, strict=True):
        part = values[span]
        part[:, :-1] = effect.mean
        part[kept, :-1] = effect.estimates
        part[kept, -1] = 0 if effect.null_values is None else effect.null_values
    targets = np.zeros((len(remainders), values.shape[1]))
    targets[:, :-1] = remainders
    substitute_singletons(singletons.codes, singletons.levels, targets, values)
    is_determined = not values[:, -1].any()
    return tuple(
        replace(
            effect,
            levels=term.levels,
            estimates=values[span, :-1].copy(),
            null_values=None if is_determined else values[span, -1].copy(),
        )
        for effect, term, span in zip(effects, terms, spans, strict=True)
    )
