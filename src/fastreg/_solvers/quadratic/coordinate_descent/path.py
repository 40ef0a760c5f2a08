"""The elastic-net path of least squares. Alphas with no L1 term go to the direct solvers."""

from dataclasses import replace

import numpy as np

from fastreg._runtime.types import EPS, Array
from fastreg._solvers.path import PathSolver, compute_gains
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.quadratic.coordinate_descent.group_solver import create_target_solver
from fastreg._solvers.quadratic.coordinate_descent.solver import CoordinateDescentSolver
from fastreg._solvers.quadratic.coordinate_descent.sources import drop_zero_weight_rows
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions

_MAX_REFITTED_COLUMNS = 1000
_REFIT_ALPHA_RATIO = 1e-9


class ElasticNetPathSolver(CoordinateDescentSolver, PathSolver):
    def set_l1_ratio(self, l1_ratio: float) -> None:
        self.penalty = replace(self.penalty, l1_ratio=l1_ratio)

    def solve_path(self, alphas: Array, start: Array | None = None) -> PathResult:
        count = np.count_nonzero(alphas) if self.penalty.with_strength(1).has_l1 else 0
        path = self.run_descent(alphas, int(count), start)
        for index in range(count, len(alphas)):
            penalty = self.penalty.with_strength(alphas[index] * self.columns.total_weight)
            data = None if self.data is None else drop_zero_weight_rows(self.data)
            source = self.moments or data
            assert source is not None
            fit = solve_quadratic(source, penalty, SolverOptions(self.options.fit_intercept), data)
            path.coefs[index], path.intercepts[index] = fit.coef, fit.intercept
            path.n_iter[index], path.aliased, self.moments = 1, fit.aliased, fit.moments
            self.report_progress(self.n_targets)
        return path

    def compute_null_gradient(self) -> Array:
        gradient = np.empty((self.n_columns, self.n_targets))
        for problem in map(self.create_problem, range(self.n_targets)):
            negative_gradient = problem.covariance
            if not problem.l1_weights[problem.is_varying].all():
                path = PathResult.allocate(np.empty(0), self.n_columns, self.n_targets)
                solver = create_target_solver(problem, self.options, self.n_rows, path)
                solver.set_source(self.create_source(problem))
                # The margin keeps rounding error from activating a column in the first fit.
                negative_gradient = solver.fit_unpenalized_columns() * (1 + 1e-9)
            gradient[:, problem.target] = -negative_gradient * problem.is_varying
        return gradient

    def get_curvatures(self) -> Array:
        problem = self.create_problem(0)
        return problem.squares * problem.is_varying

    def evaluate_last_fit(self, path: PathResult, target: int) -> tuple[Array, float]:
        problem, coef = self.create_problem(target), path.coefs[-1, :, target]
        negative_gradient = self.create_source(problem).compute_negative_gradient(coef)
        mse = problem.compute_mse(coef, negative_gradient)  # it cancels for an exact fit
        return -negative_gradient, max(mse, self.n_rows * EPS * problem.y_square)

    def estimate_shrinkage_cost(self, path: PathResult, mse: float) -> float:
        """How much the last alpha of one target's ``path`` adds to its held-out error ``mse``.

        It is the gain in training error without the penalty, less Mallows's 2·mse/n per column.
        """
        coef, n, p = path.coefs[-1], self.n_rows, self.n_columns
        (gradient, _), cp_penalty = self.evaluate_last_fit(path, 0), 2 * mse / n
        gains = compute_gains(gradient, self.get_curvatures(), self.penalty.positive)
        cost = np.maximum(gains - cp_penalty, 0).sum()
        # Correlated columns may gain only jointly. If all are active, the error's trend shows that.
        if p <= min(n // 2, _MAX_REFITTED_COLUMNS) and not coef.all():
            unshrunk = self.solve_path(path.alphas[-1:] * _REFIT_ALPHA_RATIO, coef)
            cost = max(cost, (gradient * (coef - unshrunk.coefs[0])[:, 0]).sum() - p * cp_penalty)
        return float(cost)
