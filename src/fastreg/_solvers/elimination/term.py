"""The categorical term of a design that is eliminated, and the design's other columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastreg._design.base import Design
from fastreg._design.categorical import CategoricalDesign
from fastreg._design.composite import CompositeDesign, get_parts, is_indicator
from fastreg._design.dense import DenseDesign
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.design import AbsorbedDesign
from fastreg._solvers.fixed_effects.structure import allocate_table
from fastreg._solvers.method_selection import (
    MAX_GRAM_COLUMNS,
    MAX_NARROW_BORDER,
    MIN_ELIMINATED_LEVELS,
    prefers_eliminated_lasso,
    prefers_eliminated_path,
    prefers_elimination,
)


@dataclass(frozen=True)
class EliminatedTerm:
    """A row's code is its column in the term, or the term's width for the reference level."""

    indicators: CategoricalDesign
    start: int
    """The term's first column in the design."""
    other_parts: Sequence[Design]

    @property
    def level_count(self) -> int:
        return self.indicators.shape[1]

    @property
    def other_count(self) -> int:
        return sum(part.shape[1] for part in self.other_parts)

    @property
    def codes(self) -> Array:
        return self.indicators.codes.astype(np.intp)

    @property
    def others(self) -> Design:
        return join_parts(self.other_parts, self.indicators.shape[0])


type TermFinder = Callable[[Design], EliminatedTerm | None]


def join_parts(parts: Sequence[Design], row_count: int) -> Design:
    if len(parts) > 1:
        return CompositeDesign(parts)
    return parts[0] if parts else DenseDesign(np.empty((row_count, 0)))


def split_widest_term(design: Design) -> EliminatedTerm | None:
    parts = list(get_parts(design))
    index = int(np.argmax([part.shape[1] * is_indicator(part) for part in parts]))
    if not is_indicator(widest := parts.pop(index)):
        return None
    return EliminatedTerm(widest, sum(part.shape[1] for part in parts[:index]), parts)


def find_eliminated_term(design: Design) -> EliminatedTerm | None:
    """The term that is worth eliminating. The choice does not depend on the number of rows."""
    if design.access != "rows" or design.shape[1] < MIN_ELIMINATED_LEVELS:
        return None
    term = split_widest_term(design)
    return term if term and prefers_elimination(term.level_count, term.other_count) else None


def find_term_for_penalty(design: Design, penalty: ElasticNetPenalty) -> EliminatedTerm | None:
    """A ridge fit needs no factor, so it iterates unless few columns remain to be factored."""
    if (term := find_eliminated_term(design)) is None or not penalty.is_smooth:
        return None
    return None if penalty and term.other_count > MAX_NARROW_BORDER else term


def find_path_term(design: Design) -> EliminatedTerm | None:
    """The same for a ridge path."""
    term = find_eliminated_term(design)
    return term if term and prefers_eliminated_path(term.level_count, term.other_count) else None


def find_lasso_term(design: Design) -> EliminatedTerm | None:
    """The same for an L1 penalty, where fewer levels are solved faster on the Gram matrix."""
    term = find_eliminated_term(design)
    return term if term and prefers_eliminated_lasso(term.level_count, term.other_count) else None


def select_uneliminated_solver(design: Design) -> str:
    """The ``solver`` option for a caller that cannot use an eliminated term's inference."""
    if find_eliminated_term(design) is None:
        return "auto"
    return "cholesky" if design.shape[1] <= MAX_GRAM_COLUMNS else "cg"


def create_mean_table(means: Array) -> Array:
    """Levels × columns ``means``, as the table of an ``AbsorbedDesign``."""
    count, width = means.shape
    table = allocate_table(width // PANEL_WIDTH + 1, count)
    for first, panel in zip(range(0, width, PANEL_WIDTH), table, strict=False):
        panel[:, : width - first] = means[:, first : first + PANEL_WIDTH]
    return table


def subtract_means(design: Design, origin: Array, table: Array, codes: Array) -> AbsorbedDesign:
    """Each row less ``origin`` and its level's row of a table from ``create_mean_table``."""
    return AbsorbedDesign(design, origin, np.ones(len(origin)), [codes], [table])
