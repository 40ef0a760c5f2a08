"""Block descent for one target along a path of the group lasso."""

from typing import Any

import numpy as np

from fastreg._kernels.coordinate_descent.block_solver import BlockDescent
from fastreg._objective.penalties.group_lasso import GroupLassoPenalty
from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MAX_FACTORED_COLUMNS
from fastreg._solvers.quadratic.coordinate_descent.problem import TargetProblem
from fastreg._solvers.quadratic.coordinate_descent.target_solver import TargetSolver
from fastreg._solvers.result import SolverOptions


def create_target_solver(
    problem: TargetProblem, options: SolverOptions, *arguments: Any
) -> TargetSolver:
    """The solver for the problem's penalty. The arguments are those of ``TargetSolver``."""
    solver_class = TargetSolver if problem.penalty.is_separable else GroupTargetSolver
    return solver_class(problem, options, *arguments)


class GroupTargetSolver(TargetSolver):
    """Its working sets hold whole groups."""

    has_inexact_tie = False

    def _create_kernel(self, n_rows: int) -> BlockDescent:
        problem = self.problem
        assert isinstance(problem.penalty, GroupLassoPenalty)
        return BlockDescent(
            self.coef,
            problem.squares,
            problem.covariance,
            problem.y_square,
            problem.l1_weights,
            problem.l2_weights,
            problem.penalty.groups,
            MAX_FACTORED_COLUMNS,
            n_rows - problem.fit_intercept,
            raise_if_cancelled,
        )

    def _run_kernel(self, index: int, budget: int, finish_work: float) -> int:
        return self.kernel.solve(*self._get_l1_l2(index), self.tol, budget, finish_work)

    def expand_to_groups(self, mask: Array) -> Array:
        return self.problem.penalty.expand_to_groups(mask) & self.is_varying

    def _bound_entry_strengths(
        self, gradients: Array, rounding: float, columns: Array | slice = slice(None)
    ) -> Array:
        magnitudes = (np.abs(gradients) + rounding * self._norms) * self.is_varying
        strengths = self.problem.penalty.compute_entry_strengths(magnitudes.T).T
        return (strengths * self.is_varying)[..., columns]
