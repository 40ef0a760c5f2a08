"""Solving on a few rows while the others keep their duals (Portnoy and Koenker)."""

from collections.abc import Callable

import numpy as np

from fastreg._runtime.types import Array
from fastreg._solvers.quantile.problem import Problem, Solution

_MIN_CHANGE = 1e-9  # a ray changes one fitted value by 1

type RestrictedSolver = Callable[[Problem, Array, Solution], Solution | None]
"""Solves the restriction to the rows of an index, from a start. None if that diverges."""


def solve_on_working_set(
    problem: Problem,
    start: Solution,
    rows: Array,
    compute_distances: Callable[[], Array],
    solve: RestrictedSolver,
) -> Solution | None:
    """Add to ``rows`` until no other row violates the optimality conditions.

    ``compute_distances`` ranks all rows for inclusion, smallest first. Returns None once the
    working set has half of the rows. ``start.duals`` is overwritten.
    """
    coef, residuals, duals = start.coef, start.residuals, start.duals
    while 2 * len(rows) <= len(duals):
        restricted_start = Solution(coef, residuals[rows], duals[rows])
        solution = solve(problem.restrict(rows, duals), rows, restricted_start)
        if solution is not None and solution.ray is not None:
            blocking = _find_blocking_rows(problem, solution.ray, residuals, duals, rows)
            if problem.is_restricted and not blocking.size:
                return solution
            rows = np.union1d(rows, blocking[: 1 + len(rows) // 4])
        elif solution is not None:
            duals[rows] = solution.duals
            new_residuals = problem.compute_residuals(solution.coef)
            wrong = problem.find_wrong_signs(new_residuals, duals)
            wrong = wrong[
                np.abs(new_residuals[wrong]) > problem.compute_tolerances(solution.coef, wrong)
            ]
            wrong = np.setdiff1d(wrong, rows, assume_unique=True)
            if not wrong.size:
                return Solution(solution.coef, new_residuals, duals, solution.converged)
            if len(wrong) <= len(rows):
                coef, residuals, rows = solution.coef, new_residuals, np.union1d(rows, wrong)
                continue
        count = min(2 * len(rows), len(duals) - 1)
        rows = np.union1d(rows, np.argpartition(compute_distances(), count)[:count])
    return None


def _find_blocking_rows(
    problem: Problem, ray: Array, residuals: Array, duals: Array, excluded: Array
) -> Array:
    """The rows whose residuals change sign along the ray, in the order in which they do."""
    changes = problem.dot(ray)
    changes[np.abs(changes) < _MIN_CHANGE] = changes[excluded] = 0
    rows = problem.find_wrong_signs(-changes, duals)
    return rows[np.argsort(residuals[rows] / changes[rows])]
