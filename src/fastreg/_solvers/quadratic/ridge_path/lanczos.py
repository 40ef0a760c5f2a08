"""A ridge path on a design too large to decompose, from one run of the Lanczos method.

With A the Gram matrix of the columns scaled to a unit penalty, the run finds vectors V in which A
is a tridiagonal T. Every penalty's solution is then V·(T + alpha·I)⁻¹·Vᵀ·Xᵀy, which is what
conjugate gradients would reach in as many steps.
"""

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._moments.columns import ColumnMoments
from fastreg._runtime.memory import fits_in_memory
from fastreg._runtime.threads import parallel_map, single_threaded_blas
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import MAX_LANCZOS_STEPS, MIN_LANCZOS_ALPHAS
from fastreg._solvers.quadratic.krylov import NormalOperator
from fastreg._solvers.quadratic.ridge_path.segments import PathSegment
from fastreg._solvers.quadratic.tridiagonal import ShiftedInverses, TridiagonalForm
from fastreg._solvers.result import SolverOptions

_MARGIN = 1e-2  # the run continues to this fraction of the error that is accepted


def compute_lanczos_segments(
    data: Dataset,
    columns: ColumnMoments,
    l2: Array,
    options: SolverOptions,
    alphas: Array,
    stall_limit: int,
) -> list[PathSegment]:
    """A segment of the alphas for which the run converges, if there are any.

    It cannot be preconditioned, so it ends once ``stall_limit`` steps have solved no further alpha.
    """
    indices = np.flatnonzero(alphas)
    if not l2.all() or len(indices) < MIN_LANCZOS_ALPHAS:
        return []
    run = _LanczosRun(data, columns, l2, options, alphas[indices], stall_limit)
    with single_threaded_blas:
        coefs, converged = zip(*parallel_map(run.solve, range(data.y.shape[1])), strict=True)
    if not (is_solved := np.all(converged, axis=0)).any():
        return []
    stacked = coefs[0][:, :, None] if len(coefs) == 1 else np.stack(coefs, axis=2)
    stacked = stacked if is_solved.all() else stacked[is_solved]
    intercepts = run.y_origin - np.einsum("j,cjt->ct", run.origin, stacked)
    df = np.full(len(stacked), np.nan)
    return [PathSegment(indices[is_solved], stacked, intercepts, df, None)]


class _LanczosRun:
    def __init__(
        self,
        data: Dataset,
        columns: ColumnMoments,
        l2: Array,
        options: SolverOptions,
        alphas: Array,
        stall_limit: int,
    ) -> None:
        self.l2, self.alphas, self.scale = l2, alphas, l2**-0.5
        centered, self.tol = options.fit_intercept, options.tol
        self.origin, self.y_origin = columns.mean * centered, columns.y_mean * centered
        self.rhs, self.y_squares = columns.get_rhs(centered), columns.get_y_squares(centered)
        self.gram = NormalOperator(data.X, self.origin, data.weights)
        self.weight_ratio, self.stall_limit = self.gram.weight_ratio, stall_limit
        self.max_steps = min(MAX_LANCZOS_STEPS, stall_limit * len(alphas))
        self.max_steps = min(self.max_steps, options.max_iter or self.max_steps)
        while not fits_in_memory(8 * self.max_steps * len(l2)) and self.max_steps > 1:
            self.max_steps //= 2

    def solve(self, target: int) -> tuple[Array, Array]:
        """Alphas × columns coefficients, and whether each alpha's have converged."""
        rhs, alphas = self.rhs[:, target], self.alphas
        if not rhs.any():
            return np.zeros((len(alphas), len(rhs))), np.ones(len(alphas), bool)
        coefs, thresholds = self._iterate(rhs, self.y_squares[target])

        def is_solved(i: int) -> bool:
            gradient = rhs - self.gram.multiply(coefs[i]) - alphas[i] * self.l2 * coefs[i]
            return bool(np.linalg.norm(gradient * self.scale) <= thresholds[i])

        return coefs, np.array(parallel_map(is_solved, range(len(alphas))))

    def _compute_thresholds(
        self, form: TridiagonalForm, solutions: Array, objectives: Array
    ) -> Array:
        """For each alpha, the gradient norm that keeps coefficients and predictions within tol.

        Their errors are at most the gradient's norm over the smallest eigenvalue, and over √alpha.
        """
        eigenvalues = max(0, form.compute_extreme_eigenvalues()[0]) + self.alphas
        coef_bounds = eigenvalues * np.linalg.norm(solutions, axis=0)
        return self.tol * np.minimum(coef_bounds, np.sqrt(self.alphas * objectives))

    def _iterate(self, rhs: Array, y_squares: float) -> tuple[Array, Array]:
        """The coefficients, and the gradient norms below which they are accepted."""
        vectors = np.empty((self.max_steps, len(rhs)))  # rows not written to take no memory
        diagonal, off_diagonal = np.zeros((2, self.max_steps))
        residual, next_check, n_solved, last_progress = rhs * self.scale, 1, 0, 0
        for m in range(1, self.max_steps + 1):
            norm = off_diagonal[m - 1] = np.linalg.norm(residual)
            vector = np.divide(residual, norm, out=vectors[m - 1])
            residual = self.gram.multiply(vector * self.scale) * self.scale
            if m > 1:
                residual -= norm * vectors[m - 2]
            diagonal[m - 1] = residual.dot(vector)
            residual -= diagonal[m - 1] * vector
            if m < next_check and m < self.max_steps and residual.any():
                continue
            form = TridiagonalForm(vectors[:m].T, diagonal[:m], off_diagonal[1:m])
            inverses = ShiftedInverses(form, self.alphas, np.ones(len(self.alphas)))
            solutions = inverses.solve(off_diagonal[0] * np.eye(m, 1))
            objectives = np.maximum(y_squares - off_diagonal[0] * solutions[0], EPS * y_squares)
            objectives = np.minimum(objectives, self.weight_ratio * y_squares)
            thresholds = self._compute_thresholds(form, solutions, objectives)
            # Every penalty's gradient is a multiple of the next Lanczos vector.
            gradient_norms = np.abs(solutions[-1]) * np.linalg.norm(residual)
            if (count := np.count_nonzero(gradient_norms <= _MARGIN * thresholds)) > n_solved:
                n_solved, last_progress = int(count), m
            if n_solved == len(self.alphas) or m > last_progress + self.stall_limit:
                break
            next_check = m + 1 + m // 10
        coefs = solutions.T @ vectors[:m]
        return np.multiply(coefs, self.scale, out=coefs), thresholds
