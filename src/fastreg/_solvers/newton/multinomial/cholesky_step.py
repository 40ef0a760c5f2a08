"""The multinomial Newton step from a Cholesky factor of the Hessian, for a smooth penalty.

A change that is common to all classes has no effect. So in each column one class is held fixed,
and the step is then centered. That class has the most curvature: a coefficient that diverges
under separation is then a coordinate of its own, whose small curvature survives rounding.
"""

from dataclasses import dataclass

import numpy as np

from fastreg._moments.cholesky import try_cholesky
from fastreg._moments.triangular import factor_gram
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.newton.expansion import Expansion
from fastreg._solvers.newton.inverse_hessian import JointInverseHessian
from fastreg._solvers.newton.multinomial.basis import select_basis
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.newton.state import SolverState
from fastreg._solvers.newton.steps import Step, solve_cholesky
from fastreg._solvers.quadratic.cholesky import MIN_REFINABLE_RCOND

_MIN_DAMPING = 1e-14  # a fraction of the diagonal
_MIN_CURVATURE = 1e-290


@dataclass(eq=False)
class HessianFactor:
    r_factor: Array
    free: Array
    """The coordinates that it factors, where that of class k and column j is k·q + j."""
    is_accurate: bool

    def solve(self, rhs: Array) -> Array:
        """The q × K solution whose rows sum to zero."""
        solution = np.zeros(rhs.shape[::-1])
        if self.free.size:
            solution.flat[self.free] = solve_cholesky(self.r_factor, rhs.T.ravel()[self.free])
        return (solution - solution.sum(axis=0) / len(solution)).T


def solve_from_hessian(
    state: SolverState, expansion: Expansion, point: LinearPredictor, penalty: ElasticNetPenalty
) -> Step | None:
    """None if the Hessian must be summed again, in the basis that ``state`` then has."""
    hessian, transform, gradient = (
        expansion.hessian,
        expansion.transform,
        expansion.negative_gradient,
    )
    assert hessian is not None
    assert gradient is not None
    factor = factor_hessian(state, expansion, penalty) if penalty else None
    if state.basis is None and not (factor and factor.is_accurate):
        state.basis = select_basis(state.design_moments, penalty, state.fit_intercept, point.origin)
        if state.basis.transform is not None:
            return None
    factor = factor or factor_hessian(state, expansion, penalty)

    if penalty:
        shrinkage = penalty.get_quadratic_term(state.n_columns)[:, None] * point.coef
        gradient = gradient.copy()
        gradient[:-1] -= shrinkage if transform is None else transform[:-1, :-1].T @ shrinkage
    change = factor.solve(gradient)
    step = change if transform is None else transform @ change
    result = Step(LinearPredictor(point.origin, step[-1], step[:-1]), np.vdot(change, gradient))
    if transform is None and state.may_use_lbfgs:
        products = np.einsum("kjk->jk", hessian[..., -1])
        center = state.fit_intercept * products[:-1] / products[-1]
        weight = products[-1] if state.fit_intercept else np.inf
        result.inverse_hessian = JointInverseHessian(factor.solve, center, weight)
    return result


def factor_hessian(
    state: SolverState, expansion: Expansion, penalty: ElasticNetPenalty
) -> HessianFactor:
    """With the penalty's Hessian, and with the least damping that gives it a factor."""
    hessian, transform = expansion.hessian, expansion.transform
    assert hessian is not None
    n_classes, width = hessian.shape[:2]
    is_free = mark_free_coordinates(np.einsum("kjkj->kj", hessian), state.fit_intercept)
    if transform is None and state.basis is not None:
        is_independent = np.arange(width) == width - 1
        is_independent[state.basis.factorization.basis] = True
        is_free &= is_independent
    if penalty:
        l2, hessian = penalty.get_quadratic_term(state.n_columns), hessian.copy()
        centering = np.eye(n_classes) - 1 / n_classes
        if transform is None:
            np.einsum("kjlj->jkl", hessian)[:-1] += l2[:, None, None] * centering
        else:
            ridge = (transform[:-1].T * l2) @ transform[:-1]
            hessian += np.einsum("kl,ab->kalb", centering, ridge)
    matrix = hessian.reshape(is_free.size, is_free.size)
    free = np.flatnonzero(is_free.ravel() & (matrix.diagonal() > _MIN_CURVATURE))
    matrix = matrix.take(free, 0).take(free, 1)
    if not free.size:
        return HessianFactor(matrix, free, False)
    r_factor, rcond = factor_gram(matrix)
    return HessianFactor(
        r_factor if rcond > _MIN_DAMPING else factor_with_damping(matrix, _MIN_DAMPING),
        free,
        rcond > MIN_REFINABLE_RCOND and free.size == np.count_nonzero(is_free),
    )


def factor_with_damping(matrix: Array, damping: float) -> Array:
    """The Cholesky factor, with at least this fraction added to the diagonal."""
    while not (factor := try_cholesky(matrix, damping * matrix.diagonal() + _MIN_CURVATURE, 0)):
        damping *= 10
        assert damping < 100, "the matrix must be finite and positive semidefinite"
    return factor.r_factor


def mark_free_coordinates(diagonal: Array, fit_intercept: bool) -> Array:
    """From the Hessian's K × q diagonal: a mask of all but the fixed class of each column."""
    is_free = np.arange(len(diagonal))[:, None] != diagonal.argmax(axis=0)
    is_free[:, -1] &= fit_intercept
    return is_free
