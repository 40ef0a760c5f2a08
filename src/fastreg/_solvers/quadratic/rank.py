"""Rank-revealing QR with column pivoting, and the minimum-norm solution.

A column is dependent if its residual on the others is within the rounding error of the values
involved. With columns scaled by that error, its column of R⁻¹ then has a 1-norm of 1 or more.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lstsq, qr, solve_triangular

from fastreg._kernels.qr import has_small_inverse
from fastreg._moments.moments import Moments
from fastreg._moments.triangular import invert_triangular
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import EPS, Array

_FACTORIZATION_ERROR = 16 * EPS  # relative to a column's norm
_PRODUCT_RESOLUTION = 3e-7  # cross-products keep three digits of a residual of this relative norm


def compute_rounding_norms(
    norms: Array, uncentered_norms: Array, precision: float | Array
) -> Array:
    """A bound on the norm of each column's rounding error, from storage and factorization."""
    return precision * uncentered_norms + _FACTORIZATION_ERROR * norms


def add_product_rounding(moments: Moments) -> Moments:
    """For moments without their rows: lower ``precision`` to what cross-products resolve.

    A penalized fit keeps unfactored moments, which do not determine nearly dependent columns.
    """
    if moments.is_factored:
        return moments
    norms = np.sqrt(moments.squares)
    uncentered_norms = np.hypot(norms, moments.total_weight**0.5 * moments.mean)
    precision = _PRODUCT_RESOLUTION * norms / np.where(norms > 0, uncentered_norms, 1)
    return replace(moments, precision=np.maximum(moments.precision, precision))


def is_clearly_independent(r_factor: Array, rounding: Array) -> bool:
    """A cheap sufficient test of full rank, which a nearly dependent design also fails."""
    return has_small_inverse(r_factor, rounding, 0.01)


@dataclass
class Dependence:
    basis: Array
    r_factor: Array
    """The R factor of the basis columns."""
    rotation: Array
    """The Q factor: its first ``len(basis)`` columns span the range of the input."""
    null_space: Array
    aliased: Array
    is_constant: Array


def find_dependence(r_factor: Array, rounding: Array) -> Dependence:
    p = len(rounding)
    is_constant = np.linalg.norm(r_factor, axis=0) <= rounding
    scale = np.where(is_constant, np.inf, rounding)
    rotation, pivoted, order = call_lapack(
        2 * p**3, lambda: qr(r_factor / scale, pivoting=True, check_finite=False)
    )
    order = order.astype(np.intp)
    rank = int((np.abs(pivoted.diagonal()) > 1).sum())
    inverse = invert_triangular(pivoted[:rank, :rank])
    rank = int(np.append(np.abs(inverse).sum(axis=0) >= 1, True).argmax())
    basis, dependent, inverse = order[:rank], order[rank:], inverse[:rank, :rank]

    relations = solve_triangular(pivoted[:rank, :rank], pivoted[:rank, rank:])
    null_space = np.zeros((p, p - rank))
    null_space[dependent, np.arange(p - rank)] = 1
    null_space[basis] = -relations * rounding[dependent] / scale[basis, None]
    # A basis column is part of a relation if, without it, the relation would fail by more than
    # rounding.
    removal_errors = np.abs(relations) / np.linalg.norm(inverse, axis=1)[:, None]
    aliased = np.ones(p, bool)
    aliased[basis] = (removal_errors > 1 + np.abs(relations).sum(axis=0)).any(axis=1)
    basis_factor = np.asfortranarray(pivoted[:rank, :rank] * scale[basis])
    return Dependence(basis, basis_factor, rotation, null_space, aliased, is_constant)


def compute_minimum_norm_step(
    coef: Array, null_space: Array, is_constant: Array, norms: Array
) -> Array:
    """The step within the null space that minimizes ‖norms·coef‖. Constant columns stay at 0."""
    null_space = null_space[:, ~null_space[is_constant].any(axis=0)]
    if not null_space.size:
        return np.zeros(coef.shape)
    scaled = null_space * norms[:, None]
    null_norms = np.linalg.norm(scaled, axis=0)
    null_coef = lstsq(scaled / null_norms, coef * norms[:, None], lapack_driver="gelsy")[0]
    return -(null_space / null_norms) @ null_coef


def compute_pseudo_inverse(X: Array, rounding: Array) -> tuple[Array, Array, Array]:
    """For unit columns: a basis U of their span, the M with X⁺ = M·Uᵀ, and the aliased mask."""
    left, values, right = call_lapack(
        5 * X.size * min(X.shape), lambda: np.linalg.svd(X, full_matrices=False)
    )
    is_resolved = values > np.linalg.norm(rounding)
    aliased = np.square(right[is_resolved]).sum(axis=0) < 1 - 1e-10
    return left[:, is_resolved], right[is_resolved].T / values[is_resolved], aliased


def find_left_null_space(X: Array) -> Array:
    """For unit columns: an orthonormal basis of the complement of their span.

    Duplicate rows create it. Under a weak penalty, a factorization would fit the component of y in
    that space with its own rounding errors.
    """
    n, p = X.shape
    left, values, _ = call_lapack(
        5 * n * n * max(n, p), lambda: np.linalg.svd(np.linalg.qr(X.T, "r").T)
    )
    return left[:, np.count_nonzero(values > _FACTORIZATION_ERROR * p**0.5) :]
