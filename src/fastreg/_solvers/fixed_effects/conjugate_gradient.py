"""Preconditioned conjugate gradients on the Schur complement, for the lanes of one panel."""

import numpy as np

from fastreg._kernels.fixed_effects.absorbed_rows import PANEL_WIDTH
from fastreg._kernels.fixed_effects.schur import combine_lanes, dot_lanes
from fastreg._runtime.types import Array
from fastreg._solvers.fixed_effects.preconditioners import Preconditioner
from fastreg._solvers.fixed_effects.schur import SchurComplement
from fastreg._solvers.fixed_effects.structure import allocate_table
from fastreg._solvers.method_selection import is_converging_slowly

_MAX_STEP = 1e12  # a longer step is along a null vector of S, to within rounding
_ONES = np.ones(PANEL_WIDTH)


class PanelSolver:
    """Overwrites a right-hand side with the solution. Errors are those of the fitted values.

    ``remaining`` is each column's sum of squares after the primary factor. A lane stops when its
    error is ``tol`` of what then remains of the column, or when it is ``min_error``.
    """

    def __init__(
        self, schur: SchurComplement, rhs: Array, remaining: Array, tol: float, min_error: Array
    ) -> None:
        self.schur, self.solution, self.residual = schur, rhs, allocate_table(schur.size)
        self.residual[:], self.solution[:] = rhs, 0
        self.remaining, self.tol, self.min_error = remaining, tol, min_error
        self.is_active, self.n_iter = np.ones(PANEL_WIDTH, bool), 0
        self.max_step = np.ones(PANEL_WIDTH)
        """An estimate of the factor by which the preconditioner understates a squared error."""

    def iterate(self, preconditioner: Preconditioner, max_iter: int) -> None:
        """Restart from the current solution. ``max_iter`` counts the earlier iterations too."""
        residual, (direction, product) = self.residual, allocate_table(2, self.schur.size)
        stop = min(max_iter, self.n_iter + preconditioner.max_iter)
        history: list[Array] = []
        while True:
            preconditioner.apply(residual, product)
            error = dot_lanes(residual, product)
            self.is_active &= error > self.min_error**2
            self.is_active &= error * self.max_step > self.tol**2 * self.remaining
            history.append(error)
            if self.n_iter >= stop or not self.is_active.any():
                return
            if preconditioner.stops_if_slow and is_converging_slowly(history, self.is_active):
                return
            momentum = self._divide(error, history[-2] if len(history) > 1 else error)
            combine_lanes(_ONES * self.is_active, product, momentum, direction)
            self.schur.multiply(direction, product)
            curvature = dot_lanes(direction, product)
            self.is_active &= curvature * _MAX_STEP > error
            step = self._divide(error, curvature)
            combine_lanes(step, direction, _ONES, self.solution)
            combine_lanes(-step, product, _ONES, residual)
            self.remaining = self.remaining - step * error
            self.max_step = np.maximum(self.max_step, step)
            self.n_iter += 1

    def _divide(self, numerator: Array, denominator: Array) -> Array:
        return np.divide(numerator, denominator, out=np.zeros(PANEL_WIDTH), where=self.is_active)
