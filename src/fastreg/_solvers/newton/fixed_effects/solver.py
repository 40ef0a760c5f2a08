"""A GLM with fixed effects: drops the rows that are fitted exactly, and fits the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastreg._design.base import Design
from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._io.fixed_effect import FixedEffect
from fastreg._io.formula.parser import get_absorbed_key
from fastreg._io.source import MemorySource
from fastreg._kernels.fixed_effects.structure import copy_codes, find_sorted_positions, scatter_rows
from fastreg._moments.target_correlations import TargetCorrelations
from fastreg._objective.losses.base import Family
from fastreg._runtime.memory import fits_in_memory
from fastreg._runtime.threads import READ_COST, parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.absorption import raise_only_singletons
from fastreg._solvers.fixed_effects.estimates import create_fixed_effects, restore_singletons
from fastreg._solvers.fixed_effects.structure import FactorStructure
from fastreg._solvers.fixed_effects.terms import (
    AbsorbedTerm,
    Singletons,
    create_structure,
    drop_rows,
    find_singletons,
    read_absorbed_terms,
)
from fastreg._solvers.method_selection import prefers_grouped_rows
from fastreg._solvers.newton.fixed_effects.iteration import AbsorbedNewton
from fastreg._solvers.newton.fixed_effects.separation import (
    compute_limit_signs,
    find_perfect_levels,
    mark_perfect_rows,
    mark_separated_rows,
)
from fastreg._solvers.newton.fixed_effects.steps import AbsorbedPredictor
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.summaries import check_target_domain
from fastreg._solvers.result import SolverOptions, SolverResult


@dataclass
class _Subset:
    """Some of the training rows, and the levels that they have."""

    data: Dataset
    terms: Sequence[AbsorbedTerm]
    structure: FactorStructure
    rows: Array
    levels: Sequence[Array]
    """These two are indices into those of all the training rows."""

    def drop_rows(self, rows: Array) -> _Subset:
        if not rows.size:
            return self
        dropped = self.data.take(rows).X
        if not np.isfinite(dropped.dot(np.zeros((dropped.shape[1], 1)))).all():
            self.data.check_finite()
        data, terms, kept_levels = drop_rows(self.data, self.terms, rows)
        levels = [x[indices] for x, indices in zip(self.levels, kept_levels, strict=True)]
        return _Subset(data, terms, create_structure(terms), np.delete(self.rows, rows), levels)

    def group_rows(self, all_data: Dataset) -> _Subset:
        """The rows in the order of the primary levels, whose effects are then read in sequence."""
        structure = self.structure
        if structure.is_grouped or not prefers_grouped_rows(self.data.X, structure.primary_count):
            return self
        starts, _, positions = structure.groups
        if positions is None:
            positions = find_sorted_positions(structure.codes[structure.primary], starts)
        # One scatter of narrow rows costs less than a gather for each array.
        factors = [self.rows, *structure.codes]
        stacked, grouped = np.empty((2, structure.n_rows, len(factors)), np.int32)
        for column, values in enumerate(factors):
            copy_codes(values, 0, stacked[:, column])
        parallel_ranges(
            lambda a, b: scatter_rows(stacked[a:b], positions[a:b], grouped),
            len(grouped),
            10 * READ_COST * len(factors),
        )
        rows, *codes = (values.astype(np.intp) for values in grouped.T)
        terms = [replace(term, codes=x) for term, x in zip(self.terms, codes, strict=True)]
        return _Subset(all_data.take(rows), terms, create_structure(terms), rows, self.levels)

    def find_levels(self, subset: _Subset) -> list[Array]:
        """For each term, the index here of each level of a subset of these rows."""
        return [x.searchsorted(y) for x, y in zip(self.levels, subset.levels, strict=True)]


@dataclass
class AbsorbedSolution:
    state: SolverState
    """Its X is less its effects, and its offset is the rest of the linear predictor. So the fit and
    its information are those of a GLM without effects and without an intercept."""
    result: SolverResult
    newton: AbsorbedNewton
    """Has the rows that were fitted."""
    effects: tuple[FixedEffect, ...]
    n_singletons: int
    n_separated: int


def minimize_absorbed_loss(
    family: Family,
    data: Dataset,
    variables: Sequence[tuple[str, ...]],
    options: SolverOptions,
    *,
    has_frequency_weights: bool = False,
    keeps_row_order: bool = False,
) -> AbsorbedSolution:
    """``variables`` has those of each absorbed term."""
    check_target_domain(family, data)
    terms, signs = read_absorbed_terms(data, variables), compute_limit_signs(family, data.y[:, 0])
    keys = {get_absorbed_key(name) for term in terms for name in term.variables}
    data = replace(data, extras={k: values for k, values in data.extras.items() if k not in keys})
    all_levels = [np.arange(term.level_count) for term in terms]
    full = _Subset(data, terms, create_structure(terms), np.arange(data.n_rows), all_levels)
    level_signs = find_perfect_levels(full.structure, signs)
    is_separated = mark_perfect_rows(full.structure, level_signs)
    last: tuple[_Subset, AbsorbedPredictor] | None = None
    aliased, n_iter = None, 0
    while True:
        finite, singletons = _drop_separated_rows(full, signs, is_separated, has_frequency_weights)
        fitted = finite.drop_rows(singletons.rows)
        if not (keeps_row_order or family.is_quadratic):
            fitted = fitted.group_rows(data)
        if not singletons.rows.size:  # the same rows, so one copy of their codes is freed
            finite = fitted
        # A copy is read several times as fast as a view.
        can_copy = data.X.access == "blocks" and fits_in_memory(4 * math.prod(data.X.shape))
        if fitted is not full and can_copy:
            fitted = replace(fitted, data=replace(fitted.data, X=_copy_rows(data.X, fitted.rows)))
        start = None if last is None else _restrict_predictor(*last, fitted)
        newton = AbsorbedNewton(family, fitted.data, fitted.structure, start)
        newton.run(options)
        n_iter += newton.n_iter
        if not newton.separated_rows.size:
            break
        aliased = newton.aliased if aliased is None else aliased
        is_separated[fitted.rows[newton.separated_rows]] = True
        last, family = (fitted, newton.point), newton.family

    point = newton.point
    effects = create_fixed_effects(
        fitted.terms, newton.level_solver, point.effects[:, None].copy(), newton.null_values
    )
    if singletons.rows.size:
        dropped = finite.data.take(singletons.rows)
        predictor = LinearPredictor(np.zeros(len(point.coef)), 0.0, point.coef)
        remainders = family.link.compute_predictor(dropped.y[:, 0])
        remainders = remainders - predictor.predict_with_offset(dropped)
        effects = restore_singletons(
            effects, finite.terms, finite.find_levels(fitted), singletons, remainders[:, None]
        )
    if finite is not full:
        effects = tuple(
            map(_restore_levels, effects, terms, finite.levels, level_signs, strict=True)
        )
    state, result = _create_result(newton, aliased, n_iter)
    n_separated = data.n_rows - finite.data.n_rows
    return AbsorbedSolution(state, result, newton, effects, len(singletons.rows), n_separated)


def _copy_rows(design: Design, rows: Array) -> Design:
    """Gathers one column at a time, which stays in the cache although the rows are in any order."""
    values = design.copy_shifted(np.zeros(design.shape[1]))

    def select_rows(start: int, stop: int) -> None:
        for column in values.T[start:stop]:
            column[: len(rows)] = column.take(rows)

    parallel_ranges(select_rows, design.shape[1], 4 * READ_COST * len(rows))
    return DenseDesign(values[: len(rows)], design.precision)


def _drop_separated_rows(
    full: _Subset, signs: Array, is_separated: Array, has_frequency_weights: bool
) -> tuple[_Subset, Singletons]:
    """Add to the mask until no more rows are found. Returns the others, and their singletons."""
    while not is_separated.all():
        subset = full.drop_rows(np.flatnonzero(is_separated))
        rows = np.flatnonzero(mark_separated_rows(subset.structure, signs[subset.rows]))
        if not rows.size:
            frequencies = subset.data.weights if has_frequency_weights else None
            singletons = find_singletons(subset.structure, frequencies)
            rows = singletons.rows[signs[subset.rows[singletons.rows]] != 0]
            if not rows.size:
                if len(singletons.rows) == subset.data.n_rows:
                    level_counts = {term.name: term.level_count for term in subset.terms}
                    raise_only_singletons(subset.data.n_rows, level_counts)
                return subset, singletons
        is_separated[subset.rows[rows]] = True
    raise ValueError(
        f"Separation: the fixed effects and the columns predict all {len(is_separated):,} rows "
        "perfectly, so no coefficient has a finite estimate. y must vary within the absorbed "
        "levels, and no column may separate its values there."
    )


def _restrict_predictor(
    source: _Subset, point: AbsorbedPredictor, subset: _Subset
) -> AbsorbedPredictor:
    """The same coefficients and effects, for a subset of the rows of ``source``."""
    effects = np.empty(subset.structure.level_count)
    spans = zip(subset.structure.spans, source.structure.spans, strict=True)
    for (span, source_span), levels in zip(spans, source.find_levels(subset), strict=True):
        effects[span] = point.effects[source_span][levels]
    return AbsorbedPredictor.evaluate(subset.data, subset.structure, point.coef, effects)


def _restore_levels(
    effect: FixedEffect, term: AbsorbedTerm, kept_levels: Array, level_signs: Array
) -> FixedEffect:
    """A level that lost all its rows is infinite if their y is constant, and otherwise NaN."""
    estimates = np.where(level_signs, np.copysign(np.inf, level_signs), np.nan)[:, None]
    estimates[kept_levels], null_values = effect.estimates, None
    if effect.null_values is not None:
        null_values = np.zeros(term.level_count)
        null_values[kept_levels] = effect.null_values
    return replace(effect, levels=term.levels, estimates=estimates, null_values=null_values)


def _create_result(
    newton: AbsorbedNewton, first_aliased: Array | None, n_iter: int
) -> tuple[SolverState, SolverResult]:
    """A column is separated if it became aliased when the rows that it separates were dropped."""
    design, coef = newton.regression.design, newton.point.coef[:, None]
    offset = newton.point.values - design.dot(coef)[:, 0]
    data = replace(newton.data, X=design, extras=newton.data.extras | {"offset": offset})
    summary = newton.state.summary
    if not newton.family.is_quadratic:  # those of the absorbed columns depend on the weights
        summary.correlations = TargetCorrelations.from_data(newton.data)
    state = SolverState(newton.family, False, MemorySource(data), summary)
    deviance = np.array([state.convert_to_deviance(newton.loss)])
    result = replace(
        newton.regression.result, coef=coef, deviance=deviance, converged=newton.converged
    )
    result.solver, result.n_iter, result.is_at_boundary = "newton", n_iter, newton.is_at_boundary
    if first_aliased is not None and (is_separated := result.aliased & ~first_aliased).any():
        result.separated_columns = np.flatnonzero(is_separated)
        result.aliased = result.aliased & first_aliased
    return state, result
