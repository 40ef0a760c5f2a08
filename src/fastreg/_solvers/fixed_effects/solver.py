"""The normal equations of the fixed effects, for one vector of weights. It reads no column."""

from functools import partial

import numpy as np

from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._kernels.fixed_effects.schur import dot_lanes
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.conjugate_gradient import PanelSolver
from fastreg._solvers.fixed_effects.preconditioners import (
    Preconditioner,
    create_dense_preconditioner,
    iter_preconditioners,
)
from fastreg._solvers.fixed_effects.schur import SchurComplement
from fastreg._solvers.fixed_effects.structure import FactorStructure, allocate_table
from fastreg._solvers.method_selection import prefers_dense_schur

MIN_TOL = 1e-13
"""The smallest error, relative to a column's norm, that one solve can reach."""


class EffectsSolver:
    """Create one for each vector of weights. It keeps its preconditioner between solves."""

    def __init__(
        self, structure: FactorStructure, weights: Array | None, max_iter: int = 10_000
    ) -> None:
        self.structure, self.max_iter = structure, max_iter
        self.schur = SchurComplement(structure, weights)
        self.n_iter = 0
        """The conjugate gradient iterations of all solves."""
        self.method = "demeaning"
        """The last preconditioner's name, if there is a secondary factor."""
        self._preconditioners = iter_preconditioners(self.schur)
        self._preconditioner: Preconditioner | None = None

    def solve(
        self,
        table: Array,
        squares: Array,
        tol: float,
        min_error: Array | float = 0.0,
        null_column: int | None = None,
    ) -> bool:
        """Turn the sums of ``sum_by_level`` into effects, in place. False if ``max_iter`` ends it.

        The error of a column's fitted values is about ``tol`` of the norm of its residuals, or
        ``min_error``. An unused ``null_column`` receives random effects that sum to 0 in each row.
        """
        schur, structure = self.schur, self.structure
        explained = np.array(schur.map_panels(schur.eliminate, table))
        if not structure.secondary:
            return True
        rhs, remaining = table[:, structure.primary_count :], squares - explained
        converged = self.solve_secondary(rhs, squares, remaining, tol, min_error, null_column)
        schur.map_panels(schur.substitute, table)
        return converged

    def solve_secondary(
        self,
        rhs: Array,
        squares: Array,
        remaining: Array,
        tol: float,
        min_error: Array | float,
        null_column: int | None,
    ) -> bool:
        """``solve`` for the Schur complement. ``remaining`` are the squares that it may reduce."""
        schur, converged = self.schur, True
        if null_column is not None:
            panel, lane = divmod(null_column, PANEL_WIDTH)
            start, product = allocate_table(2, schur.size)
            squares, remaining = squares.copy(), remaining.copy()
            start[:, 0] = np.random.default_rng(0).standard_normal(schur.size)
            schur.multiply(start, product)
            rhs[panel, :, lane] = -product[:, 0]
            squares[panel, lane] = remaining[panel, lane] = schur.level_weights.sum()
        if prefers_dense_schur(schur.size, self.structure.n_rows, len(rhs)):
            preconditioner = create_dense_preconditioner(schur)
            self.method = preconditioner.name
            for values in rhs:
                preconditioner.apply(values, values)
        else:
            min_errors = np.maximum(MIN_TOL * np.sqrt(squares), min_error)
            arguments = zip(rhs, remaining, [tol] * len(rhs), min_errors, strict=True)
            converged = self._iterate([PanelSolver(schur, *values) for values in arguments])
        if null_column is not None:
            rhs[panel, :, lane] += start[:, 0]
        return converged

    def subtract_product(self, rhs: Array, effects: Array) -> Array:
        """rhs − S·effects: the sums by secondary level of the residuals that the effects leave."""
        out = allocate_table(*rhs.shape[:2])
        self.schur.map_panels(lambda x: self.schur.multiply(*x), zip(effects, out, strict=True))
        return np.subtract(rhs, out, out=out)

    def _iterate(self, solvers: list[PanelSolver]) -> bool:
        _ = self.schur.cells  # merged once, before the threads start
        active, max_iter = solvers, self.max_iter - self.n_iter
        preconditioner = self._preconditioner or next(self._preconditioners)
        while True:
            iterate = partial(PanelSolver.iterate, preconditioner=preconditioner, max_iter=max_iter)
            self.schur.map_panels(iterate, active)
            active = [solver for solver in active if solver.is_active.any()]
            if not active or any(solver.n_iter >= max_iter for solver in active):
                break
            preconditioner = next(self._preconditioners)
            for solver in active:
                solver.max_step[:] = 1
        self._preconditioner, self.method = preconditioner, preconditioner.name
        self.n_iter += max(solver.n_iter for solver in solvers)
        return not active

    def compute_norms(self, table: Array, *, are_sums: bool = False) -> Array:
        """For each panel and lane, the weighted norm over the rows of each level's effect.

        For sums, it is that of each level's mean. The table may omit the primary levels.
        """
        weights = self.schur.level_weights[self.structure.level_count - table.shape[1] :]
        weights = 1 / weights if are_sums else weights
        return np.sqrt(self.schur.map_panels(lambda panel: dot_lanes(panel, panel, weights), table))
