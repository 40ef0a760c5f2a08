"""Polynomial fits of many degrees and penalties, from the moments of the highest degree."""

from dataclasses import replace

import numpy as np
from scipy.linalg.blas import dtrsm

from fastreg._design.basis.polynomial import PolynomialExpansion
from fastreg._moments.basis import convert_moments, standardize_basis
from fastreg._moments.moments import Moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.basis.polynomial import (
    compute_column_precision,
    prepend_intercept,
    select_solver_basis,
    solve_polynomial,
)
from fastreg._solvers.quadratic.columns import ColumnScales
from fastreg._solvers.quadratic.rank import is_clearly_independent
from fastreg._solvers.quadratic.ridge_path.solver import compute_ridge_fits
from fastreg._solvers.result import SolverOptions


def fit_candidates(
    moments: Moments,
    shared: PolynomialExpansion,
    options: SolverOptions,
    degrees: Array,
    alphas: Array,
) -> tuple[Array, Array]:
    """The coefs and intercepts, in the ``shared`` basis, for each pair of a degree and an alpha.

    Every lower degree's terms come first, so its moments are among those of the highest.
    """
    n_columns, m, k = moments.n_columns, shared.size, moments.n_targets
    fits, is_pending = np.zeros((len(degrees), 1 + n_columns, k)), np.ones(len(degrees), bool)
    if options.fit_intercept and not alphas.all() and _has_nested_fits(moments, shared):
        is_pending, r_factor, mean = alphas > 0, moments.triangle, moments.mean
        for index in np.flatnonzero(~is_pending):
            size = replace(shared, degree=int(degrees[index])).size
            coef = dtrsm(1.0, r_factor[:size, :size], r_factor[:size, m:])
            fits[index, 0], fits[index, 1 : size + 1] = mean[m:] - mean[:size].dot(coef), coef
    if not is_pending.any():
        return fits[:, 1:], fits[:, 0]

    basis, penalty = standardize_basis(moments, shared), ElasticNetPenalty()
    powers = select_solver_basis(basis, options.fit_intercept, is_penalized=True)
    in_powers = convert_moments(moments, shared, powers)
    for degree in np.unique(degrees[is_pending]).tolist():
        target, is_selected = replace(shared, degree=degree), is_pending & (degrees == degree)
        columns = np.r_[: target.size, m:n_columns]
        rows = np.append(0, columns + 1)
        if (indices := np.flatnonzero(is_selected & (alphas > 0))).size:
            selected = in_powers.select(columns)
            coefs, intercepts = compute_ridge_fits(selected, penalty, options, alphas[indices])
            stacked = np.hstack(list(np.concatenate([intercepts[:, None], coefs], axis=1)))
            stacked = replace(powers, degree=degree).convert_coef(target, stacked)
            fits[np.ix_(indices, rows)] = stacked.reshape(len(rows), -1, k).swapaxes(0, 1)
        if (indices := np.flatnonzero(is_selected & (alphas == 0))).size:
            selected = convert_moments(moments, shared, basis).select(columns)
            truncated = replace(basis, degree=degree)
            result, solved = solve_polynomial(selected, truncated, penalty, options)
            fits[np.ix_(indices, rows)] = solved.convert_coef(target, prepend_intercept(result))
    return fits[:, 1:], fits[:, 0]


def _has_nested_fits(moments: Moments, basis: PolynomialExpansion) -> bool:
    """Whether each degree's least-squares fit follows from a leading block of one R factor."""
    if (m := basis.size) != moments.n_columns:
        return False
    moments = replace(moments, precision=compute_column_precision(moments, basis))
    rounding = ColumnScales.from_moments(moments, ElasticNetPenalty(), centered=True).rounding
    return is_clearly_independent(moments.triangle[:m, :m], rounding)
