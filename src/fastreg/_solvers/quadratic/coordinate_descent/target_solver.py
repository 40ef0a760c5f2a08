"""Coordinate descent for one target along a path, with continuation where it stalls."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fastreg._kernels.coordinate_descent.loss import GramLoss
from fastreg._kernels.coordinate_descent.solver import CoordinateDescent
from fastreg._runtime.threads import raise_if_cancelled, single_threaded_blas
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import (
    MAX_FACTORED_COLUMNS,
    MAX_STALLED_NEWTON_COST,
    MIN_FINISH_WORK,
    PATH_FINISH_WORK,
)
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.quadratic.coordinate_descent.null_space import minimize_penalty_in_null_space
from fastreg._solvers.quadratic.coordinate_descent.problem import TargetProblem
from fastreg._solvers.quadratic.coordinate_descent.sources import LossSource
from fastreg._solvers.result import SolverOptions
from fastreg._solvers.working_set import WorkingSetProblem

DEFAULT_MAX_ITER = 10_000
_INEXACT_ROUNDS = 2
_STALL_ITER_COUNT = 300  # iterations at one penalty before continuation is tried
_MAX_STAGE_ROUNDS = 12  # for each penalty of a continuation
_ITER_PER_ROUND = 5
MIN_PIVOT_RATIO = 1e-6  # a smaller Cholesky pivot indicates nearly dependent columns
_WEAK_L2_RATIO = 1e-8  # of a column's L2 term to its mean square
_MAX_WEAK_COLUMNS = 1000


class TargetSolver(WorkingSetProblem):
    """The iterate of one target. It writes each fit into that target's part of ``path``."""

    source: LossSource

    def __init__(
        self,
        problem: TargetProblem,
        options: SolverOptions,
        n_rows: int,
        path: PathResult,
        start: Array | None = None,
    ) -> None:
        self.problem, self.is_varying, target = problem, problem.is_varying, problem.target
        self.tol, self.max_iter = max(options.tol, 100 * EPS), options.max_iter or DEFAULT_MAX_ITER
        self.alphas, self.coefs = path.alphas, path.coefs[:, :, target]
        self.n_iter, self.converged = path.n_iter[:, target], path.converged[:, target]
        self.dual_gaps, positive = path.dual_gaps[:, target], problem.penalty.positive
        self.coef, self._norms = np.zeros(len(problem.squares)), np.sqrt(problem.squares)
        if start is not None:
            np.copyto(self.coef, start, where=self.is_varying & ((start > 0) | (not positive)))
        self.tied_fits: dict[int, float] = {}
        """The rounding error of each fit that ``resolve_ties`` must examine."""
        self.kernel = self._create_kernel(n_rows)

    def _create_kernel(self, n_rows: int) -> Any:
        problem = self.problem
        return CoordinateDescent(
            self.coef,
            problem.squares,
            problem.covariance,
            problem.y_square,
            problem.l1_weights,
            problem.l2_weights,
            problem.penalty.positive,
            MAX_FACTORED_COLUMNS,
            n_rows - problem.fit_intercept,
            raise_if_cancelled,
        )

    @property
    def has_inexact_tie(self) -> bool:
        """Whether rounding error may have decided the support of the last fit."""
        return self.kernel.has_tie and self.kernel.is_imprecise

    def set_source(self, source: LossSource) -> None:
        """Prepare for the working-set method."""
        self.source, self.max_batch_size = source, source.max_batch_size
        self.screening_threshold = source.screening_threshold
        self.is_unpenalized = self.is_varying & (self.problem.l1_weights == 0)

    def fit_unpenalized_columns(self) -> Array:
        """Returns the negative gradient at that fit."""
        columns = np.flatnonzero(self.is_unpenalized)
        self.kernel.set_working_set(self.source.create_loss(columns), columns)
        with single_threaded_blas:
            self.kernel.solve(0, 0, np.inf, 1000, np.inf)
        return self.source.compute_negative_gradients(self.coef[None, columns], columns)[0]

    def _get_l1_l2(self, index: int) -> tuple[float, float]:
        alpha, l1_ratio = self.alphas[index], self.problem.penalty.l1_ratio
        return alpha * l1_ratio, alpha * (1 - l1_ratio)

    def solve_alpha(self, index: int, working: Array, extra_finish_work: float = 0) -> None:
        """Fit ``alphas[index]`` on the kernel's working set."""
        budget = max(1, self.max_iter - self.n_iter[index])
        finish_work = MIN_FINISH_WORK + (PATH_FINISH_WORK + extra_finish_work) / len(self.alphas)
        self.n_iter[index] += self._run_kernel(index, budget, finish_work)
        self.coefs[index, working] = self.coef[working]
        self.dual_gaps[index], self.converged[index] = self.kernel.gap, self.kernel.converged

    def _run_kernel(self, index: int, budget: int, finish_work: float) -> int:
        """Returns the number of iterations, which is at most about ``budget``."""
        kernel, tol, (l1, l2) = self.kernel, self.tol, self._get_l1_l2(index)
        n_iter = kernel.solve(l1, l2, tol, min(budget, _STALL_ITER_COUNT), finish_work)
        # If sweeps stall, an affordable Newton step gains more than continuation.
        is_affordable = 0 < kernel.newton_cost < MAX_STALLED_NEWTON_COST
        if not (kernel.converged or is_affordable) and n_iter < budget:
            n_iter += self._run_continuation(l1, l2, self.alphas[index], (budget - n_iter) // 3)
            n_iter += kernel.solve(l1, l2, tol, (budget - n_iter + 1) // 2, finish_work)
        if not kernel.converged and n_iter < budget:  # allow Newton steps at any cost
            n_iter += kernel.solve(l1, l2, tol, budget - n_iter, np.inf)
        is_weak = l2 and l2 * self._second_smallest_l2_ratio < _WEAK_L2_RATIO
        if is_weak and (
            kernel.has_tie or not kernel.is_factored or kernel.min_pivot_ratio < MIN_PIVOT_RATIO
        ):
            self.tied_fits[index] = kernel.rounding
        return n_iter

    @cached_property
    def _second_smallest_l2_ratio(self) -> float:
        """A linear dependence involves at least two columns."""
        return float(np.partition(np.append(self._l2_ratios, [np.inf, np.inf]), 1)[1])

    def resolve_ties(self, source: LossSource) -> None:
        """Correct the finished fits in which weakly penalized columns may be dependent."""
        problem = self.problem
        for index, min_rounding in self.tied_fits.items():
            coef, (l1, l2) = self.coefs[index], self._get_l1_l2(index)
            gradient = source.compute_negative_gradient(coef)
            # A duplicate of an active column has that column's KKT violation.
            penalty = problem.penalty.with_strength(self.alphas[index])
            violations = penalty.compute_kkt_violation(coef, -gradient)[coef != 0]
            rounding = max(min_rounding, 2 * (violations / self._norms[coef != 0]).max(initial=0))
            is_tied = self._bound_entry_strengths(gradient, rounding) > self.alphas[index]
            columns = np.flatnonzero(
                (l2 * self._l2_ratios < _WEAK_L2_RATIO) & (is_tied | (coef != 0))
            )
            columns = np.sort(columns[np.argsort(self._l2_ratios[columns])[:_MAX_WEAK_COLUMNS]])
            if len(columns) > 1 and self.converged[index]:
                signs = np.sign(np.where(coef, coef, gradient))[columns]
                coef[columns] = minimize_penalty_in_null_space(
                    source.select_moments(columns),
                    problem.fit_intercept,
                    coef[columns],
                    np.ones(len(columns)) if problem.penalty.positive else signs,
                    l1 * problem.l1_weights[columns],
                    l2 * problem.l2_weights[columns],
                )

    @cached_property
    def _l2_ratios(self) -> Array:
        """Each penalized column's L2 weight over its mean square, and inf for the others."""
        weights, squares = self.problem.l2_weights, self.problem.squares
        is_penalized = self.is_varying & (weights > 0)
        return np.divide(weights, squares, np.full(len(weights), np.inf), where=is_penalized)

    def _run_continuation(self, l1: float, l2: float, alpha: float, max_iter: int) -> int:
        """Approach the penalties from larger ones, and return the number of iterations.

        Along a dependence among the columns, a sweep moves the coefficients by a distance that is
        proportional to the penalty. The first stage's would halve the median coefficient.
        """
        thresholds = np.abs(self.coef) * self.problem.squares * self._inverse_thresholds
        ratio = np.median(thresholds[thresholds > 0]) / alpha if thresholds.any() else 1
        factors = 2.0 ** np.arange(int(np.log2(ratio)), 0, -1)
        n_rounds = min(_MAX_STAGE_ROUNDS, max_iter // (_ITER_PER_ROUND * max(1, len(factors))))
        return sum(
            self.kernel.solve_inexactly(l1 * factor, l2 * factor, n_rounds) for factor in factors
        )

    @cached_property
    def _inverse_thresholds(self) -> Array:
        """The entry strength per unit of gradient, which is cheaper to apply than the penalty."""
        return self.problem.penalty.compute_entry_strengths(-1.0 * self.is_varying)

    def compute_entry_strengths(self, negative_gradients: Array) -> Array:
        """Upper bounds, so that columns within rounding error of entry join the working set."""
        return self._bound_entry_strengths(negative_gradients, self.kernel.rounding)

    def _bound_entry_strengths(
        self, gradients: Array, rounding: float, columns: Array | slice = slice(None)
    ) -> Array:
        gradients = gradients[..., columns]
        magnitudes = gradients.copy() if self.problem.penalty.positive else np.abs(gradients)
        magnitudes += rounding * self._norms[columns]
        return np.multiply(magnitudes, self._inverse_thresholds[columns], out=magnitudes)

    def solve_restricted(self, working: Array, batch: Array, may_be_inexact: bool) -> bool:
        loss, first = self.source.create_loss(working), batch[0]
        self.kernel.set_working_set(loss, working)
        is_exact_cheap = type(loss) is GramLoss  # it costs little more than an inexact fit
        if may_be_inexact and not is_exact_cheap and self.n_iter[first] < self.max_iter - 20:
            l1, l2 = self._get_l1_l2(first)
            self.n_iter[first] += self.kernel.solve_inexactly(l1, l2, _INEXACT_ROUNDS)
            self.coefs[first, working] = self.coef[working]
            return False
        with single_threaded_blas:
            for index in batch:
                self.solve_alpha(index, working)
        return True

    def compute_negative_gradients(self, working: Array, batch: Array) -> Array:
        return self.source.compute_negative_gradients(self.coefs[batch[:, None], working], working)

    def count_final_fits(self, batch: Array, violators: Array, negative_gradients: Array) -> int:
        """A fit is final if it has no violator, or if it has reached ``max_iter``."""
        if not violators.size:
            return len(batch)
        bounds = self._bound_entry_strengths(negative_gradients, self.kernel.rounding, violators)
        entry_strengths = bounds.max(axis=1)
        for position in np.flatnonzero(entry_strengths > self.alphas[batch]):
            if self.n_iter[index := batch[position]] < self.max_iter:
                return int(position)
            gap = self._compute_dual_gap(index, negative_gradients[position])
            self.dual_gaps[index], self.converged[index] = max(gap, self.dual_gaps[index]), False
        return len(batch)

    def discard_fits(self, working: Array, batch: Array) -> None:
        self.coef[:] = self.coefs[batch[0]]
        self.coefs[batch[:, None], working] = 0

    def _compute_dual_gap(self, index: int, negative_gradient: Array) -> float:
        """Over all columns, by the formula that the kernel applies to a working set."""
        problem, coef, (l1, l2) = self.problem, self.coefs[index], self._get_l1_l2(index)
        gradient = negative_gradient - l2 * problem.l2_weights * coef
        scale = 1 / max(1, self.compute_entry_strengths(gradient).max() / self.alphas[index])
        l1_term = replace(problem.penalty, strength=l1, l1_ratio=1.0).compute_value(coef)
        excess = l1_term - scale * (coef * gradient).sum()
        return (1 - scale) ** 2 * problem.compute_mse(coef, gradient) / 2 + excess
