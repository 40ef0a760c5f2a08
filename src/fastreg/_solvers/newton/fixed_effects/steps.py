"""A Newton step in the coefficients and the effects: weighted least squares on absorbed columns."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fastreg._design.base import Design
from fastreg._io.dataset import Dataset
from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._moments.cholesky import try_cholesky
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.threads import READ_COST, parallel_ranges
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.columns import AbsorbedColumns, ColumnEffects, absorb_columns
from fastreg._solvers.fixed_effects.design import AbsorbedDesign, multiply_tables, sum_by_level
from fastreg._solvers.fixed_effects.estimates import combine_effects
from fastreg._solvers.fixed_effects.runs import (
    RunProjection,
    has_short_runs,
    mirror_lower_triangle,
    project_runs,
    sum_runs,
)
from fastreg._solvers.fixed_effects.schur import SchurComplement
from fastreg._solvers.fixed_effects.solver import EffectsSolver
from fastreg._solvers.fixed_effects.structure import FactorStructure
from fastreg._solvers.newton.steps import solve_cholesky
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult

_BLOCK_ROWS = 32_768
_MIN_RETAINED_SQUARES = 0.1
_MIN_RCOND = 1e-8
_COLUMN_TOL_FACTOR = 0.03


@dataclass(slots=True)
class AbsorbedPredictor:
    """X·coef + effects, or the change that a step makes to it."""

    coef: Array
    effects: Array
    """Of every level, in the order of a table."""
    values: Array
    """Of every row. Steps add to them, so that terms which cancel are rounded only once."""

    @staticmethod
    def evaluate(
        data: Dataset,
        structure: FactorStructure,
        coef: Array,
        effects: Array,
        origin: Array | None = None,
    ) -> AbsorbedPredictor:
        """``effects`` are those of the columns less ``origin``, and are overwritten."""
        values = data.X.dot(coef[:, None], origin)[:, 0]

        def add_effects(start: int, stop: int) -> None:
            for first in range(start, stop, _BLOCK_ROWS):
                rows = slice(first, min(first + _BLOCK_ROWS, stop))
                for codes, span in zip(structure.codes, structure.spans, strict=True):
                    values[rows] += effects[span].take(codes[rows])

        parallel_ranges(add_effects, len(values), 4 * READ_COST * len(structure.codes))
        if origin is not None:
            effects[: structure.primary_count] -= np.einsum("j,j", origin, coef)
        return AbsorbedPredictor(coef, effects, values)

    def add_step(self, step: AbsorbedPredictor, length: float = 1.0) -> AbsorbedPredictor:
        values = step.values * length if length != 1 else None
        values = np.add(self.values, step.values if values is None else values, out=values)
        return AbsorbedPredictor(
            self.coef + length * step.coef, self.effects + length * step.effects, values
        )


@dataclass
class AbsorbedRegression:
    """Least squares of one target on X and the effects."""

    solver: EffectsSolver
    columns: AbsorbedColumns | RunProjection
    design: Design
    """X less its effects."""
    result: SolverResult


def regress_absorbed(
    data: Dataset, structure: FactorStructure, tol: float, start: ColumnEffects | None = None
) -> tuple[AbsorbedRegression, AbsorbedPredictor]:
    """``start`` has the same X and an unrelated target, and is overwritten."""
    solver = EffectsSolver(structure, data.weights)
    if start is not None:
        _clear_target(start)
    projection = None
    if structure.is_grouped:
        projection = project_runs(data, solver, tol, start, keeps_primary=True)
    if projection is None:
        solver.n_iter = 0  # a discarded attempt does not count against max_iter
    columns = projection or absorb_columns(data, solver, tol, start)
    result = solve_quadratic(columns.moments, ElasticNetPenalty(), SolverOptions(False))
    design = columns.create_design() if isinstance(columns, RunProjection) else columns.data.X
    fit = _evaluate_fit(data, structure, columns, result.coef[:, 0])
    return AbsorbedRegression(solver, columns, design, result), fit


def approximate_regression(
    data: Dataset, structure: FactorStructure, tol: float, start: ColumnEffects
) -> AbsorbedPredictor | None:
    """The fit of ``regress_absorbed`` without its certificate, which would cost another pass.

    Only the effects of ``start`` are updated. Their change is subtracted from the cross-products
    instead of the rows. None if that cancels too many digits.
    """
    _clear_target(start)
    solver = EffectsSolver(structure, data.weights)
    p, panel_count = data.X.shape[1], len(start.effects)
    uses_runs = has_short_runs(structure, panel_count)
    effects = start.effects[:, uses_runs * structure.primary_count :]
    if uses_runs:  # the primary effects are left to the last, certified step
        table, lower, _, _ = sum_runs(data, solver.schur, start.origin, panel_count, start)
        products = mirror_lower_triangle(lower)
        squares = products.diagonal().reshape(panel_count, PANEL_WIDTH)
    else:
        tables = structure.split_table(effects)
        design = AbsorbedDesign(data.joined, start.origin, np.ones(p + 1), structure.codes, tables)
        table, squares, upper = sum_by_level(
            structure, design, np.zeros(p + 1), data.weights, panel_count, has_products=True
        )
        assert upper is not None
        products = upper
    if not np.isfinite(squares).all():
        return None
    # An error in the effects of X is only a relative error of the step, which is about √tol.
    sums, min_error = table.copy(), _COLUMN_TOL_FACTOR * np.sqrt(tol * squares)
    min_error.flat[p] = 0
    if not uses_runs:
        solver.solve(table, squares, tol, min_error)
    elif structure.secondary:
        solver.solve_secondary(table, squares, squares, tol, min_error, None)
    effects += table
    gram, coef = products[:p, : p + 1] - multiply_tables(table, sums)[:p, : p + 1], np.empty(0)
    if not (gram.diagonal() > _MIN_RETAINED_SQUARES * products.diagonal()[:p]).all():
        return None
    if p:
        if not (factor := try_cholesky(np.asfortranarray(gram[:, :p]), None, max(tol, _MIN_RCOND))):
            return None
        coef = solve_cholesky(factor.r_factor, gram[:, p])
    if uses_runs:
        return _evaluate_runs(data, solver.schur, effects, coef, start.origin[:-1])
    return _evaluate_fit(data, structure, start, coef)


def _evaluate_runs(
    data: Dataset, schur: SchurComplement, table: Array, coef: Array, origin: Array
) -> AbsorbedPredictor:
    """``table`` has the secondary effects of [X y]. Each primary one is its run's mean residual."""
    structure, values = schur.structure, data.X.dot(coef[:, None], origin)[:, 0]
    effects, y = np.empty(structure.level_count), data.y[:, 0]
    primary, secondary = np.split(effects, [structure.primary_count])
    secondary[:] = combine_effects(table, np.append(-coef, 1)[:, None])[:, 0]

    def add_effects(chunks: Iterable[tuple[int, int]], _: bool) -> None:
        for chunk in chunks:
            schur.rows.add_effects(structure.groups.levels, y, primary, secondary, values, *chunk)

    schur.map_groups(add_effects, schur.rows)
    primary -= np.einsum("j,j", origin, coef)
    return AbsorbedPredictor(coef, effects, values)


def _clear_target(columns: ColumnEffects) -> None:
    panel, lane = divmod(len(columns.origin) - 1, PANEL_WIDTH)
    columns.effects[panel, :, lane] = columns.origin[-1] = 0


def _evaluate_fit(
    data: Dataset, structure: FactorStructure, columns: ColumnEffects, coef: Array
) -> AbsorbedPredictor:
    effects = combine_effects(columns.effects, np.append(-coef, 1)[:, None])[:, 0]
    effects[: structure.primary_count] += columns.origin[-1]
    return AbsorbedPredictor.evaluate(data, structure, coef, effects, columns.origin[:-1])
