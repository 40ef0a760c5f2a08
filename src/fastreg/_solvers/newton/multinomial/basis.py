"""Independent, well-conditioned columns for the multinomial Hessian.

The classes share X, so its linear dependences and its conditioning are those of least squares.
"""

from dataclasses import dataclass, replace

import numpy as np

from fastreg._moments.moments import Moments
from fastreg._moments.triangular import invert_triangular
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.newton.predictor import LinearPredictor
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.rank import compute_minimum_norm_step, find_dependence
from fastreg._solvers.quadratic.solve import solve_quadratic
from fastreg._solvers.result import SolverOptions, SolverResult

_MAX_INFLATION = 1e5  # of a coefficient's variance: the Hessian then keeps about ten digits


@dataclass(eq=False)
class ColumnBasis:
    penalty: ElasticNetPenalty
    factorization: SolverResult
    """Of X with its sample weights and the penalty. Only the factor and the rank are meaningful."""
    transform: Array | None
    """Maps [x − origin, 1] to orthonormal columns and 1. None if X needs no such accuracy."""


def select_basis(
    moments: Moments, penalty: ElasticNetPenalty, fit_intercept: bool, origin: Array
) -> ColumnBasis:
    """``moments`` are factored."""
    result = solve_quadratic(moments, penalty, SolverOptions(fit_intercept))
    assert result.r_factor is not None
    assert result.basis is not None
    rank, r_factor = len(result.basis), np.triu(result.r_factor)
    inverse = invert_triangular(r_factor) if rank else r_factor
    scaled = inverse * np.linalg.norm(r_factor, axis=0)[:, None]
    if np.einsum("jk,jk->j", scaled, scaled).max(initial=0) < _MAX_INFLATION:
        return ColumnBasis(penalty, result, None)
    transform = np.zeros((len(origin) + 1, rank + 1))
    transform[result.basis, :-1], transform[-1, -1] = inverse, 1
    center = (moments.origin[:-1] - origin) + moments.offset[:-1]
    transform[-1, :-1] = -np.einsum("j,jk", fit_intercept * center, transform[:-1, :-1])
    return ColumnBasis(penalty, result, transform)


def minimize_coefficient_norm(
    point: LinearPredictor, moments: Moments, fit_intercept: bool
) -> LinearPredictor:
    """The same predictor, with its effect divided among dependent columns as in least squares."""
    scales = ColumnScales.from_moments(moments, ElasticNetPenalty(), fit_intercept)
    dependence = find_dependence(moments.root(fit_intercept)[:-1, :-1], scales.rounding)
    coef = point.coef * ~dependence.is_constant[:, None]
    coef += compute_minimum_norm_step(
        coef, dependence.null_space, dependence.is_constant, scales.norms
    )
    change = np.einsum("j,jk", fit_intercept * (scales.mean - point.origin), coef - point.coef)
    return replace(point, intercept=point.intercept - change, coef=coef)
