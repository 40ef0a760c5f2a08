"""Least squares with more levels than block elimination can hold, by absorbing their terms."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from fastreg._design.base import Design
from fastreg._design.categorical import CategoricalDesign
from fastreg._design.composite import get_parts, is_indicator
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels
from fastreg._moments.columns import compute_column_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.term import find_eliminated_term, join_parts
from fastreg._solvers.fixed_effects.columns import absorb_columns
from fastreg._solvers.fixed_effects.estimates import combine_effects
from fastreg._solvers.fixed_effects.leverage import MAX_SECONDARY_LEVELS, compute_effect_leverage
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.structure import FactorStructure
from fastreg._solvers.method_selection import MAX_GRAM_COLUMNS, MIN_ELIMINATED_LEVELS
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.result import SolverOptions, SolverResult

_MAX_NULL_SPREAD = 1e-6  # within a term, of random null effects of unit variance


@dataclass(frozen=True)
class LargeTerms:
    indicators: list[CategoricalDesign]
    starts: list[int]
    """Each one's first column in the design."""
    others: Design
    other_columns: Array


def find_large_terms(design: Design) -> LargeTerms | None:
    """The terms to absorb, where the design can be neither factored nor eliminated."""
    if design.shape[1] <= MAX_GRAM_COLUMNS or design.access != "rows":
        return None
    indicators, starts, others, columns = [], [], [], [np.empty(0, np.intp)]
    parts = get_parts(design)
    offsets = accumulate((part.shape[1] for part in parts), initial=0)
    for part, start in zip(parts, offsets, strict=False):
        if is_indicator(part) and part.shape[1] >= MIN_ELIMINATED_LEVELS:
            indicators.append(part)
            starts.append(start)
        else:
            others.append(part)
            columns.append(start + np.arange(part.shape[1]))
    other_columns = np.concatenate(columns)
    if len(other_columns) > MIN_ELIMINATED_LEVELS or find_eliminated_term(design):
        return None
    return LargeTerms(indicators, starts, join_parts(others, design.shape[0]), other_columns)


class AbsorbedTerms:
    """``within`` is the fit of the other columns, less their effects (Frisch-Waugh-Lovell)."""

    def __init__(self, data: Dataset, terms: LargeTerms, fit_intercept: bool) -> None:
        self.data, self.terms, self.fit_intercept = data, terms, fit_intercept
        indicators = terms.indicators
        if not all(part.has_only_known_levels for part in indicators):
            data.check_finite()
        self.labels = [
            Labels(part.codes.astype(np.intp), np.arange(part.shape[1] + 1)).drop_unused_levels()
            for part in indicators
        ]
        self.full_term_count = sum(
            x.levels[-1] < part.shape[1] for x, part in zip(self.labels, indicators, strict=True)
        )
        """The terms that have no row of a reference level, and so span the constant."""
        counts = [len(x.levels) for x in self.labels]
        self.structure = FactorStructure([x.codes for x in self.labels], counts)
        self.solver = EffectsSolver(self.structure, data.weights)
        try:
            self.columns = absorb_columns(replace(data, X=terms.others), self.solver)
        except ValueError:
            compute_column_moments(data)  # its messages name the columns of the whole design
            raise
        problem = ElasticNetPenalty(), SolverOptions(fit_intercept=False)
        self.within = solve_direct(self.columns.moments, *problem, self.columns.data)

    @property
    def is_valid(self) -> bool:
        """Whether ``within`` is the design's own fit. The effects always span the constant."""
        return self.columns.converged and bool(self.fit_intercept or self.full_term_count)

    @property
    def total_squares(self) -> Array:
        """Of each target, about its mean if there is an intercept."""
        y, weights = self.data.y, self.data.weights
        if self.fit_intercept:
            return self.columns.total_squares[-y.shape[1] :].copy()
        return np.einsum("ij,ij->j", y, y if weights is None else y * weights[:, None])

    def get_rows(self, needs_leverage: bool) -> Dataset | None:
        """Those that ``within`` fits. None if their leverages would take too long."""
        rows = self.columns.data
        if not needs_leverage:
            return rows
        if self.structure.secondary_count > MAX_SECONDARY_LEVELS:
            return None
        leverage = compute_effect_leverage(self.solver)
        return replace(rows, extras=rows.extras | {"effect_leverage": leverage})

    def expand_result(self) -> SolverResult | None:
        """The fit of all columns. None if they are dependent, which needs the minimum norm."""
        if not (self.is_valid and self._has_full_rank()):
            return None
        columns, within, p = self.columns, self.within, self.data.X.shape[1]
        combination = np.vstack([-within.coef, np.eye(within.coef.shape[1])])
        effects = combine_effects(columns.effects, combination)
        coef = np.empty((p, combination.shape[1]))
        coef[self.terms.other_columns] = within.coef
        constant, full_span = np.einsum("j,jk", columns.origin, combination), slice(0)
        terms = self.terms.indicators, self.terms.starts, self.structure.spans
        for part, start, levels in zip(*terms, strict=True):
            width, values = part.shape[1], effects[levels]
            coef[start : start + width] = values[:width] - values[-1]
            constant += values[-1]
            if len(values) == width:
                full_span = slice(start, start + width)
        coef[full_span] += constant
        result = SolverResult(coef, constant * self.fit_intercept, within.deviance, "absorption")
        result.rank, result.aliased = p, np.zeros(p, bool)
        result.n_iter = max(1, self.solver.n_iter)
        return result

    def _has_full_rank(self) -> bool:
        structure, columns, p = self.structure, self.columns, self.data.X.shape[1]
        assert self.within.rank is not None
        count = structure.parameter_count + self.within.rank - self.fit_intercept
        if count != p:  # each absent level or redundant constant lowers it
            return False
        if columns.null_column is None:
            return True
        null_values = combine_effects(columns.effects, np.eye(columns.null_column + 1)[:, -1:])
        return all(np.ptp(null_values[span]) < _MAX_NULL_SPREAD for span in structure.spans)
