"""Absorption that subtracts the effects from the moments instead of the rows, to save a pass.

That cancels digits, so the result is used only if it remains well conditioned. If the rows of each
primary level are consecutive, each run is demeaned in the cache, and there is no table of their
sums. A second pass, once the coefficients are known, gives the scores of each primary level.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastreg._design.reduction import sum_partial_results
from fastreg._io.dataset import Dataset
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._kernels.fixed_effects.run_passes import MAX_COLUMNS, RunPass
from fastreg._kernels.fixed_effects.schur import scale_levels
from fastreg._kernels.moments import choose_shift
from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.deflation import WELL_CONDITIONED
from fastreg._moments.moments import Moments, create_moments
from fastreg._moments.scatter import UNDERFLOW_THRESHOLD
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.columns import (
    DEFAULT_TOL,
    MAX_CACHED_PRIMARY_LEVELS,
    ColumnEffects,
    bound_errors,
    compute_table_layout,
    require_table_memory,
)
from fastreg._solvers.fixed_effects.design import AbsorbedDesign, multiply_tables, sum_by_level
from fastreg._solvers.fixed_effects.estimates import combine_effects
from fastreg._solvers.fixed_effects.schur import SchurComplement
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.structure import FactorStructure, allocate_table
from fastreg._solvers.method_selection import prefers_run_passes

_MIN_EIGENVALUE = WELL_CONDITIONED / 10  # as for a Cholesky factor of the indicators' regression
_MAX_RELATIVE_ERROR = 1e-4  # a column with larger rounding errors is left to the rank rule


class RunFit(NamedTuple):
    """The effects of some combinations of the columns, with a row for each level of a table."""

    estimates: Array
    null_values: Array | None
    score_products: Array
    """For each combination, Σ s·sᵀ over the primary levels' sums s of w·residual·x."""


@dataclass
class RunProjection:
    moments: Moments
    total_squares: Array
    solver: EffectsSolver
    data: Dataset
    origin: Array
    effects: Array
    """A table. If the rows are grouped, it has the primary levels only on request."""
    null_column: int | None
    converged = True

    def create_design(self) -> AbsorbedDesign:
        """X less its effects. It needs those of the primary levels."""
        structure, precision = self.solver.structure, self.moments.precision
        tables, mask = structure.split_table(self.effects), np.ones(len(self.origin))
        design = AbsorbedDesign(
            self.data.joined, self.origin, mask, structure.codes, tables, precision
        )
        return design.select_leading(self.data.X)

    def fit_levels(self, combination: Array, *, has_scores: bool) -> RunFit:
        """The second pass, for the residuals [X y] @ combination."""
        structure, p = self.solver.structure, self.moments.n_columns
        (width, count), has_null = combination.shape, self.null_column is not None
        padded = np.zeros((count + has_null, len(self.effects) * PANEL_WIDTH))
        padded[:count, :width] = combination.T
        if has_null:
            padded[count, self.null_column] = 1
        fit = self._fit_runs if structure.is_grouped else self._fit_table
        values, products = fit(padded, count * has_scores)
        values[: structure.primary_count, :count] += np.einsum("j,jk", self.origin, combination)
        return RunFit(
            np.ascontiguousarray(values[:, :count]),
            values[:, count].copy() if has_null else None,
            mirror_lower_triangle(products[:, :p, :p]),
        )

    def _fit_runs(self, combinations: Array, score_count: int) -> tuple[Array, Array]:
        """The effects of each combination, and the score products of the first ones."""
        structure, schur = self.solver.structure, self.solver.schur
        values = np.empty((structure.level_count, len(combinations)))
        values[structure.primary_count :] = combine_effects(self.effects, combinations.T)

        def add_scores(chunks: Iterable[tuple[int, int]], _: bool) -> Array:
            run_pass = _create_pass(self.data, structure, self.origin, self.effects)
            products = np.zeros((score_count, *[combinations.shape[1]] * 2))
            for chunk in chunks:
                run_pass.add_scores(combinations, structure.groups.levels, values, products, *chunk)
            return products

        parts = schur.map_groups(add_scores, schur.rows, len(self.effects))
        return values, sum_partial_results(parts)

    def _fit_table(self, combinations: Array, score_count: int) -> tuple[Array, Array]:
        """``_fit_runs`` for rows in any order.

        For rows z less their secondary effects, with the level's mean m and weight W, the score is
        Σ w·z·(z @ c) − W·m·(m @ c). So the pass does not read the table of the means.
        """
        structure, source, weights = self.solver.structure, self.data.joined, self.data.weights
        width, count, factors = source.shape[1], structure.primary_count, structure.secondary
        design, shift, tables = source, self.origin, structure.split_table(self.effects)
        if factors:
            codes, effects = [structure.codes[f] for f in factors], [tables[f] for f in factors]
            design, shift = AbsorbedDesign(source, shift, np.ones(width), codes, effects), 0 * shift
        values = combine_effects(self.effects, combinations.T)
        products = np.empty((score_count, *[combinations.shape[1]] * 2))
        for index, combination in enumerate(combinations[:score_count]):
            scores = sum_by_level(
                structure, design, shift, weights, len(self.effects), combination=combination
            ).table
            totals = self.solver.schur.level_weights[:count] * values[:count, index]
            self.solver.schur.map_panels(
                partial(_add_scaled_levels, -totals), zip(self.effects, scores, strict=True)
            )
            products[index] = multiply_tables(scores, scores)
        return values, products


def _add_scaled_levels(factors: Array, panels: tuple[Array, Array]) -> None:
    scale_levels(factors, *panels, True)


class WithinSums(NamedTuple):
    """Weighted sums over the rows z, and over their deviations d from the primary levels' means."""

    table: Array
    """Of d in each secondary level. Any primary levels before them have their means."""
    products: Array
    """The lower triangle of d·dᵀ."""
    totals: Array
    between: Array
    """The squares of z − d."""


def has_short_runs(structure: FactorStructure, panel_count: int) -> bool:
    """Whether ``sum_runs`` applies, and is faster than a table of the primary levels."""
    if not structure.is_grouped or panel_count * PANEL_WIDTH > MAX_COLUMNS:
        return False
    return prefers_run_passes(structure.n_rows, structure.max_primary_row_count)


def _create_pass(data: Dataset, structure: FactorStructure, origin: Array, table: Array) -> RunPass:
    runs = structure.groups.starts, structure.grouped_codes
    length = structure.max_primary_row_count
    return RunPass(data.joined.rows, origin, data.weights, *runs, table, length)


def sum_runs(
    data: Dataset,
    schur: SchurComplement,
    origin: Array,
    panel_count: int,
    start: ColumnEffects | None = None,
    keeps_means: bool = False,
) -> WithinSums:
    """For z = [X y] − origin, less the secondary effects of ``start``."""
    structure, size, effects = schur.structure, panel_count * PANEL_WIDTH, None
    means = allocate_table(panel_count, structure.level_count) if keeps_means else None
    if start is not None:
        effects = allocate_table(panel_count, schur.size)
        effects[:] = start.effects[:, structure.primary_count :]
        effects[-1, :, len(origin) - size + PANEL_WIDTH :] = 0  # the null column

    def add_moments(chunks: Iterable[tuple[int, int]], _: bool) -> list[Array]:
        sums = [allocate_table(panel_count, schur.size), *map(np.zeros, [(size, size), (2, size)])]
        run_pass = _create_pass(data, structure, origin, sums[0])
        for chunk in chunks:
            run_pass.add_moments(effects, structure.groups.levels, means, sums[1], sums[2], *chunk)
        return sums

    parts = zip(*schur.map_groups(add_moments, schur.rows, panel_count), strict=True)
    with np.errstate(over="ignore", invalid="ignore"):
        table, products, (totals, between) = map(sum_partial_results, parts)
    if means is not None:
        means[:, structure.primary_count :] = table
    return WithinSums(table if means is None else means, products, totals, between)


@np.errstate(over="ignore", invalid="ignore")
def _sum_unsorted(
    data: Dataset, schur: SchurComplement, origin: Array, panel_count: int
) -> WithinSums:
    structure, width, count = schur.structure, len(origin), schur.structure.primary_count
    table, _, upper = sum_by_level(
        structure, data.joined, origin, data.weights, panel_count, has_products=True
    )
    assert upper is not None
    schur.map_panels(schur.eliminate, table)
    between = multiply_tables(table[:, :count], table[:, :count], schur.level_weights[:count])
    products, totals = -between, np.zeros(len(between))
    products[:width, :width] += upper[:width, :width].T
    totals[:width] = upper[:width, width]
    return WithinSums(table, products, totals, between.diagonal())


def project_runs(
    data: Dataset,
    solver: EffectsSolver,
    tol: float = DEFAULT_TOL,
    start: ColumnEffects | None = None,
    *,
    keeps_primary: bool = False,
) -> RunProjection | None:
    """The first pass. None if it does not apply, or if ``absorb_columns`` is more accurate.

    ``start`` has the effects of similar columns or weights. It serves only grouped rows.
    """
    structure, schur, source = solver.structure, solver.schur, data.joined
    width, is_grouped = source.shape[1], structure.is_grouped
    null_column, panel_count = compute_table_layout(structure, width)
    has_large_table = not is_grouped and structure.primary_count > MAX_CACHED_PRIMARY_LEVELS
    if has_large_table and panel_count * PANEL_WIDTH <= MAX_COLUMNS:
        require_table_memory(structure, panel_count, width)
    elif not has_short_runs(structure, panel_count):
        return None
    start = start if is_grouped else None
    origin = choose_shift(source.rows, data.weights)[0] if start is None else start.origin
    sum_rows = (
        partial(sum_runs, start=start, keeps_means=keeps_primary) if is_grouped else _sum_unsorted
    )
    table, products, totals, between = sum_rows(data, schur, origin, panel_count)
    effects = table[:, table.shape[1] - schur.size :]
    with np.errstate(over="ignore", invalid="ignore"):
        squares = products.diagonal() + between
    gram = mirror_lower_triangle(products[:width, :width])
    scale = np.sqrt(np.abs(gram.diagonal() if is_grouped else squares[:width]))
    if not (np.isfinite(squares).all() and _is_accurate(gram, scale)):
        return None

    if structure.secondary:
        rhs, within = effects.copy(), products.diagonal().reshape(panel_count, PANEL_WIDTH)
        if not solver.solve_secondary(
            effects, within, within, tol, 0, None if start else null_column
        ):
            return None
        residual_sums = solver.subtract_product(rhs, effects)
        # The residuals' cross-products, for any effects A: G − AᵀB − BᵀA + AᵀSA.
        gram -= multiply_tables(effects, rhs + residual_sums)[:width, :width]
        gram = (gram + gram.T) / 2
        scale += solver.compute_norms(effects).ravel()[:width]
        mean_norms = solver.compute_norms(residual_sums, are_sums=True).ravel()[:width]
        if not _is_accurate(gram, scale):
            return None
        if (mean_norms > 10 * tol * np.sqrt(gram.diagonal())).any():
            return None

    errors = bound_errors(data, origin, scale + np.sqrt(between[:width]))
    precision = errors / np.sqrt(gram.diagonal())
    if precision.max() > _MAX_RELATIVE_ERROR or not (cholesky := try_cholesky(gram.T, None, 0)):
        return None
    zeros = np.zeros(width)
    moments = create_moments(data, zeros, zeros, cholesky.r_factor, True)
    total_squares = np.maximum(squares - totals * (totals / data.total_weight), 0)[:width]
    moments = replace(moments, precision=precision)
    if structure.secondary and table.shape[1] > schur.size:
        schur.map_panels(schur.substitute, table)
    if start is not None:
        effects += start.effects[:, structure.primary_count :]
    return RunProjection(moments, total_squares, solver, data, origin, table, null_column)


def _is_accurate(gram: Array, scale: Array) -> bool:
    """Whether ``gram`` is well conditioned, if its rounding errors are EPS·scale·scaleᵀ."""
    if not gram.diagonal().min() > UNDERFLOW_THRESHOLD:
        return False
    shifted = gram / scale / scale[:, None] - _MIN_EIGENVALUE * np.eye(len(gram))
    return shifted.diagonal().min() > 0 and try_cholesky(shifted.T, None, 0) is not None


def mirror_lower_triangle(matrices: Array) -> Array:
    return np.tril(matrices) + np.tril(matrices, -1).mT
