"""A quadratic model whose Hessian is fixed, for many proximal quasi-Newton steps."""

import math
from typing import Any

import numpy as np

from fastreg._kernels.coordinate_descent.block_solver import BlockDescent
from fastreg._kernels.coordinate_descent.loss import GramLoss
from fastreg._kernels.coordinate_descent.solver import CoordinateDescent
from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.triangular import invert_triangular
from fastreg._objective.penalties.base import Penalty
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._objective.penalties.group_lasso import GroupLassoPenalty
from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import Array
from fastreg._solvers.method_selection import MAX_FACTORED_COLUMNS
from fastreg._solvers.newton.steps import EXACT_TOL

_MAX_ITER = 200

type KernelTerms = tuple[Array, Array, float, Array, Array]
"""The squares, the covariances, the scale of the loss, and the L1 and L2 weights."""


def has_quadratic_model(penalty: Penalty) -> bool:
    """Whether ``QuadraticModel`` solves this penalty. It would constrain the intercept too."""
    return isinstance(penalty, ElasticNetPenalty) and not penalty.positive


def create_quadratic_model(
    hessian: Array, penalty: ElasticNetPenalty, n_outputs: int, fit_intercept: bool
) -> QuadraticModel:
    model_class = QuadraticModel if penalty.is_separable or not penalty.l1_ratio else GroupModel
    return model_class(hessian, penalty, n_outputs, fit_intercept)


class QuadraticModel:
    """Coordinate descent on one Hessian. Its Cholesky factor is updated from step to step.

    Its variables are K × (columns + 1), flattened, and ``penalty`` is that of those columns.
    """

    def __init__(
        self, hessian: Array, penalty: ElasticNetPenalty, n_outputs: int, fit_intercept: bool
    ) -> None:
        size, self._l1_ratio = len(hessian), penalty.l1_ratio
        self.hessian, diagonal = hessian, hessian.diagonal().copy()
        self.l1, self.l2 = np.zeros((2, n_outputs, size // n_outputs))
        self.l1[:, :-1], self.l2[:, :-1] = (
            penalty.get_weights(size // n_outputs - 1, power) for power in (1, 2)
        )
        self.total_weight = float(diagonal.reshape(n_outputs, -1)[:, -1].mean())
        """The sum of the working weights."""
        is_free = np.ones(self.l1.shape, bool)
        is_free[:, -1] = fit_intercept
        if n_outputs > 1:  # a shift of all classes changes nothing unless it is penalized
            is_free[-1] &= self.l1[-1] > 0
        self._is_free = is_free.ravel() & (diagonal > 0)
        self._is_fixed = ~is_free.ravel()
        self._is_finite = math.isfinite(diagonal.sum())
        self._coef, self._rhs = np.zeros((2, size))
        terms = diagonal, self._rhs, self.total_weight, self.l1.ravel(), self.l2.ravel()
        self._kernel = self._create_kernel(penalty, terms)
        loss = GramLoss(hessian, self._rhs, 1, np.arange(size))
        self._kernel.set_working_set(loss, np.flatnonzero(self._is_free))

    def _create_kernel(self, penalty: ElasticNetPenalty, terms: KernelTerms) -> Any:
        limits = MAX_FACTORED_COLUMNS, len(self._coef), raise_if_cancelled
        return CoordinateDescent(self._coef, *terms, False, *limits)

    def _minimize(self, start: Array, negative_gradient: Array, l1: float, l2: float) -> float:
        """Set ``_coef`` to the minimizer, and return Newton's decrement."""
        return self._kernel.solve_step(
            start, negative_gradient, self._rhs, l1, l2, EXACT_TOL, _MAX_ITER
        )

    def take_step(
        self, start: Array, negative_gradient: Array, strength: float
    ) -> tuple[Array, float]:
        """From a finite gradient: the minimizer, and Newton's decrement or NaN on failure."""
        if not self._is_finite:
            return start, math.nan
        l1, l2 = strength * self._l1_ratio, strength * (1 - self._l1_ratio)
        decrement = self._minimize(start * self._is_free, negative_gradient, l1, l2)
        minimizer = np.where(self._is_fixed, start, self._coef)
        return minimizer, decrement if self._kernel.converged else math.nan

    def compute_ridge_df(self, strength: float) -> float:
        """The trace of the hat matrix of one output, without the intercept."""
        l2 = strength * self.l2[0, self._is_free]
        matrix = self.hessian[np.ix_(self._is_free, self._is_free)] + np.diag(l2)
        if not (factor := try_cholesky(matrix, None, 0)):
            return math.nan
        inverse = invert_triangular(factor.r_factor)
        column_count = np.count_nonzero(self._is_free[:-1])
        return max(column_count - float(np.einsum("j,jk,jk", l2, inverse, inverse)), 0.0)


class GroupModel(QuadraticModel):
    """Block descent for the group lasso, with one output."""

    def _create_kernel(self, penalty: ElasticNetPenalty, terms: KernelTerms) -> Any:
        assert isinstance(penalty, GroupLassoPenalty)
        groups = np.append(penalty.groups, len(penalty.groups))  # the intercept is alone
        limits = MAX_FACTORED_COLUMNS, len(self._coef), raise_if_cancelled
        return BlockDescent(self._coef, *terms, groups, *limits)

    def _minimize(self, start: Array, negative_gradient: Array, l1: float, l2: float) -> float:
        self._coef[:] = start
        self._rhs[:] = negative_gradient + np.einsum("ij,j", self.hessian, start)
        self._kernel.invalidate_state()
        self._kernel.solve(l1, l2, EXACT_TOL, _MAX_ITER, 0)
        change = self._coef - start
        image = np.einsum("ij,j", self.hessian, change) + l2 * self.l2[0] * change
        return abs(float(np.einsum("i,i", image, change)))
