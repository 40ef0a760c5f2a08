"""Minimizing the elastic-net penalty along linear dependences, where the loss is constant.

Only the L2 term determines the coefficients there. If it is weak, its gradient is below the
rounding error of the loss's, so coordinate descent cannot resolve it.
"""

import numpy as np
from scipy.linalg import qr
from scipy.optimize import nnls

from fastreg._moments.moments import Moments
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.quadratic.rank import (
    add_product_rounding,
    compute_rounding_norms,
    find_dependence,
)

_TIE_RTOL = 1e-9  # of the L1 term's derivative along a dependence, relative to its summands


def minimize_penalty_in_null_space(
    moments: Moments, centered: bool, coef: Array, signs: Array, l1: Array, l2: Array
) -> Array:
    """The coefficients with the fitted values of ``coef`` and the least penalty, given their signs.

    ``l1`` and ``l2`` are each coefficient's multipliers, and ``l2`` is positive.
    """
    r_factor, scales = moments.root(centered), np.sqrt(l2)
    norms = np.linalg.norm(r_factor, axis=0)
    precision = EPS if moments.is_factored else add_product_rounding(moments).precision
    uncentered_norms = np.hypot(norms, moments.total_weight**0.5 * moments.mean)
    dependence = find_dependence(
        r_factor, compute_rounding_norms(norms, uncentered_norms, precision)
    )
    null_space = dependence.null_space * dependence.aliased[:, None]
    if not null_space.size:
        return coef
    derivatives = (l1 * signs) @ null_space
    derivatives[np.abs(derivatives) < _TIE_RTOL * (l1 @ np.abs(null_space))] = 0
    # In the variables scales·coef, the L2 term is the squared norm and the basis is orthonormal.
    basis, triangular = qr(null_space * scales[:, None], mode="economic")
    scaled = scales * coef
    scaled -= basis @ (scaled @ basis + np.linalg.solve(triangular.T, derivatives))
    if (signs * scaled < 0).any():
        scaled += basis @ _solve_least_distance(basis * signs[:, None], -signs * scaled)
    tolerance = 1e3 * EPS * np.abs(scaled[dependence.aliased]).max()
    is_zero = dependence.aliased & (signs * scaled < tolerance)
    return np.where(is_zero, 0, scaled / scales)


def _solve_least_distance(matrix: Array, bounds: Array) -> Array:
    """The shortest t with matrix·t ≥ bounds, by Lawson and Hanson's reduction to NNLS."""
    scale = bounds.max()
    system = np.vstack([matrix.T, bounds / scale])
    rhs = np.eye(1, len(system), len(system) - 1)[0]
    residual = system @ nnls(system, rhs, maxiter=30 * len(bounds))[0] - rhs
    return -scale * residual[:-1] / residual[-1]
