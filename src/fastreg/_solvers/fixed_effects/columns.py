"""The projection of a dataset's columns on the fixed effects, certified on its residuals."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from fastreg._design.precision import mark_exact_columns
from fastreg._design.reduction import sum_partial_results
from fastreg._io.dataset import Dataset
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._kernels.moments import center_cross_products, choose_shift
from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.deflation import WELL_CONDITIONED, factor_scatter
from fastreg._moments.moments import Moments, create_moments
from fastreg._moments.scatter import GRAM_COPIES, Scatter, check_underflow
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.fixed_effects.design import AbsorbedDesign, ColumnSums, sum_by_level
from fastreg._solvers.fixed_effects.solver import MIN_TOL, EffectsSolver
from fastreg._solvers.fixed_effects.structure import FactorStructure

DEFAULT_TOL = 1e-9
"""Of the fitted effects, relative to the residuals. The coefficients' error is about its square."""
MAX_CACHED_PRIMARY_LEVELS = 10_000

_ROUNDING = 16 * EPS  # of a residual, relative to the terms of which it is the difference
_MARGIN = 100  # of a true error over the solver's estimate
_MIN_RETAINED_NORM = 1e-4  # a column that shrinks more in one round is solved for again
_MAX_ROUNDS = 6


class ColumnEffects(Protocol):
    """A fit of [X y] as origin + effects, which are a table."""

    origin: Array
    effects: Array


@dataclass
class AbsorbedColumns:
    """The columns of [X y] as origin + effects + residuals."""

    data: Dataset
    """The residuals. X is evaluated on demand, and is exactly zero where the effects explain it."""
    moments: Moments
    """Of the residuals, as accurate as QR. Their means are zero: fit no intercept."""
    origin: Array
    effects: Array
    """A table, as ``FactorStructure`` describes."""
    null_column: int | None
    """The column of ``effects`` that holds a random null vector, with three factors or more."""
    total_squares: Array
    """Each column's sum of squares about its mean. After a warm start, that of its residuals."""
    converged: bool


def absorb_columns(
    data: Dataset,
    solver: EffectsSolver,
    tol: float = DEFAULT_TOL,
    start: ColumnEffects | None = None,
) -> AbsorbedColumns:
    """Two passes over [X y], and one more for each refinement. ``solver`` has the data's weights.

    ``start`` is a result for similar columns or weights, whose effects are overwritten. A ``tol``
    above the default may leave a column that the effects explain undetected.
    """
    structure, source, weights = solver.structure, data.joined, data.weights
    (n, width), p = source.shape, data.X.shape[1]
    null_column, panel_count = compute_table_layout(structure, width)
    require_table_memory(structure, panel_count, width)
    origin, magnitudes = choose_shift(source.rows, weights)
    zeros, targets = np.zeros(width), np.empty((width - p, n))

    def create_design(effects: Array) -> AbsorbedDesign:
        tables = structure.split_table(effects)
        return AbsorbedDesign(source, origin, np.ones(width), structure.codes, tables)

    if start is None:
        effects, sums = None, sum_by_level(structure, source, origin, weights, panel_count)
    else:
        effects, origin = start.effects, start.origin
        sums = sum_by_level(structure, create_design(effects), zeros, weights, panel_count)
    if not np.isfinite(sums.squares).all():
        data.raise_non_finite()
    check_underflow(data, sums.squares.ravel()[:width], magnitudes)
    smallest = structure.spans[(structure.secondary or [structure.primary])[-1]]
    totals = np.einsum("ijk->ik", sums.table[:, smallest])
    total_squares = np.maximum(sums.squares - totals * (totals / data.total_weight), 0)

    # The primary sums are zero by construction, apart from the rounding of each level's sum. A
    # large table of them is computed only if a bound on that does not certify the columns.
    omits_primary = structure.primary_count > MAX_CACHED_PRIMARY_LEVELS
    summation_error = EPS * structure.max_primary_row_count
    rounding = np.zeros(sums.squares.shape)
    for round_index in range(_MAX_ROUNDS):
        table, previous_norms = sums.table, np.sqrt(sums.squares)
        seeded_column = null_column if effects is None else None
        converged = solver.solve(table, sums.squares, tol, rounding / _MARGIN, seeded_column)
        effects = table if effects is None else sum_partial_results([effects, table])
        del table, sums
        design = create_design(effects)
        sum_residuals = partial(
            sum_by_level, structure, design, zeros, weights, panel_count, has_products=True
        )
        sums = sum_residuals(out=targets, omits_primary=omits_primary)
        norms = np.sqrt(sums.squares)
        terms = norms + solver.compute_norms(effects)
        rounding = _ROUNDING * terms
        mean_norms = solver.compute_norms(sums.table, are_sums=True)
        mean_norms += omits_primary * summation_error * terms
        is_certified = mean_norms <= 10 * tol * norms + rounding
        is_certified &= norms >= _MIN_RETAINED_NORM * previous_norms
        norms, terms, is_certified = (x.ravel()[:width] for x in (norms, terms, is_certified))
        errors = bound_errors(data, origin, terms)
        if not round_index and (norms <= errors).any():
            mark_exact_columns(source, is_deficient=True)
            errors = bound_errors(data, origin, terms)
        is_explained = norms <= errors
        if not converged:
            break
        converged = bool((is_certified | is_explained).all())
        if MIN_TOL < tol <= DEFAULT_TOL and converged and _may_be_dependent(sums, ~is_explained):
            # The rank rule must see a combination that the effects explain as exactly dependent.
            converged, tol = round_index == _MAX_ROUNDS - 1, MIN_TOL
        if converged:
            break
        if omits_primary:
            sums, omits_primary = sum_residuals(), False

    assert effects is not None
    design.mask[is_explained] = targets[is_explained[p:]] = 0
    design.precision = np.divide(errors, norms, out=np.ones(width), where=~is_explained)
    design.precision += _MARGIN * MIN_TOL * (solver.n_iter > 0)
    absorbed = replace(data, X=design.select_leading(data.X), y=targets.T)
    moments = _create_moments(absorbed, sums, design.mask)
    total_squares = total_squares.ravel()[:width]
    return AbsorbedColumns(
        absorbed, moments, origin, effects, null_column, total_squares, converged
    )


def compute_table_layout(structure: FactorStructure, width: int) -> tuple[int | None, int]:
    """The null column, if there is one, and the number of panels for it and ``width`` columns."""
    null_column = width if len(structure.codes) > 2 else None
    return null_column, -(-(width + (null_column is not None)) // PANEL_WIDTH)


def require_table_memory(structure: FactorStructure, panel_count: int, width: int) -> None:
    require_memory(
        3 * PANEL_WIDTH * panel_count * structure.level_count + GRAM_COPIES * width**2,
        f"Absorbing {structure.level_count:,} levels from {width:,} columns",
        "Use fewer columns, or move a categorical term after the formula's '|'.",
    )


def bound_errors(data: Dataset, origin: Array, terms: Array) -> Array:
    """The norm of each residual column's rounding error, if its ``terms`` have these norms."""
    uncentered_norms = terms + np.abs(origin) * data.total_weight**0.5
    return _ROUNDING * terms + data.joined.precision * uncentered_norms


def _may_be_dependent(sums: ColumnSums, is_kept: Array) -> bool:
    assert sums.products is not None
    columns = np.flatnonzero(is_kept)
    gram = sums.products[columns][:, columns].T
    return len(columns) > 1 and try_cholesky(gram, None, WELL_CONDITIONED) is None


def _create_moments(data: Dataset, sums: ColumnSums, mask: Array) -> Moments:
    assert sums.products is not None
    width, mask = len(mask), np.append(mask, 1)
    products = sums.products * mask * mask[:, None]
    center_cross_products(products)
    scatter = Scatter(np.zeros(width), products[width, :width].copy(), products[:-1, :-1], False)
    return create_moments(data, *factor_scatter(scatter, data))
