"""The simplex method on dense rows, whose last pass verifies the optimality conditions."""

from fastreg._kernels.quantile import Simplex, Status
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import call_lapack, limit_blas_threads, raise_if_cancelled
from fastreg._runtime.types import EPS
from fastreg._solvers.quantile.problem import RESIDUAL_RTOL, Problem, Solution, read_regressors

_DUAL_RTOL = 64 * EPS  # of the sum of the scores' absolute values
_MAX_FACTORIZATIONS = 20
_MAX_PIVOTS_PER_COLUMN = 100  # between two factorizations
_STALLED_PIVOTS_PER_COLUMN = 15
_CALL_WORK = 1e8  # between two checks for Ctrl-C


def solve_simplex(problem: Problem, start: Solution, has_fallback: bool = False) -> Solution:
    """An optimal vertex, or a ``ray`` if a restricted problem has too few rows to determine it.

    With ``has_fallback``, stop early if the pivots stall, as they can among many tied rows.
    """
    (n, q), coordinates = problem.shape, problem.coordinates
    require_memory(4 * n * q, f"The simplex method on {n:,} × {q:,} values", "Use fewer columns.")
    regressors = read_regressors(problem.design, coordinates.shift, coordinates.columns)
    duals = start.duals.copy()
    pivots_per_column = _STALLED_PIVOTS_PER_COLUMN if has_fallback else _MAX_PIVOTS_PER_COLUMN

    def create_simplex() -> Simplex:
        simplex = Simplex(
            regressors,
            coordinates.whitening,
            problem.y,
            problem.weights,
            problem.quantile,
            problem.linear,
            coordinates.tie_break,
            duals,
            RESIDUAL_RTOL,
            coordinates.y_magnitude,
            _DUAL_RTOL * coordinates.total_weight**0.5,
        )
        simplex.select_basis(start.residuals)
        return simplex

    with limit_blas_threads(n * q * q):
        simplex = call_lapack(2 * n * q * q, create_simplex)
        for _ in range(_MAX_FACTORIZATIONS):
            if not call_lapack(2 * q**3, simplex.factorize):
                break
            status = _run_pivots(simplex, n, q, pivots_per_column * q)
            if has_fallback and status == Status.RUNNING:
                break
            is_open = problem.is_restricted and status in (Status.UNBOUNDED, Status.TIE_UNRESOLVED)
            if is_open or not simplex.pivot_count:
                ray = coordinates.whitening @ simplex.ray if is_open else None
                converged = status != Status.UNBOUNDED
                return Solution(simplex.coef, simplex.exact_residuals, duals, converged, ray)
    return Solution(start.coef, start.residuals, start.duals, converged=False)


def _run_pivots(simplex: Simplex, n: int, q: int, max_count: int) -> Status:
    count_per_call = min(max_count, 1 + int(_CALL_WORK / (n * (q + 10))))
    while (status := simplex.run(count_per_call)) == Status.RUNNING:
        raise_if_cancelled()
        if simplex.pivot_count >= max_count:
            break
    return status
