"""Generalized variance inflation factors (Fox and Monette, 1992)."""

from collections.abc import Sequence

import numpy as np

from fastreg._inference.covariance import CoefficientCovariance
from fastreg._inference.hypothesis_tests import SINGULAR_RTOL
from fastreg._inference.inference import compute_scaled_norms
from fastreg._io.schema import Term
from fastreg._moments.triangular import (
    compute_pivoted_cholesky,
    compute_r_factor,
    invert_triangular,
)
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array


def compute_inflation_factors(covariance: CoefficientCovariance, terms: Sequence[Term]) -> Array:
    """det(V₁₁)·det((V⁻¹)₁₁) for each term's block of the slopes' covariance V: terms × targets.

    There is one column if V is classical. An aliased term has infinity. The others have NaN if V is
    singular.
    """
    covariance = covariance.to_dense()
    inference = covariance.inference
    whitening, meat = inference.whitening, inference.meat
    independent, rank = whitening.basis_columns, len(whitening.basis_columns)
    factor = covariance.map_to_coefficients(whitening.matrix)[1 + independent, :rank]
    position_by_column = np.zeros(len(whitening.origin), np.intp)
    position_by_column[independent] = np.arange(rank)
    is_aliased = np.array([covariance.aliased[1:][term.columns].any() for term in terms], bool)
    factors = np.full((len(terms), 1 if meat is None else len(meat)), np.nan)
    factors[is_aliased] = np.inf
    if not rank or (covariance.mapping is not None and is_aliased.any()):
        return factors  # the mapped columns have other dependences than the solved ones
    statistics = inference.compute_wald_statistics(np.ones((rank, inference.n_targets)))
    for target in range(factors.shape[1]):
        if meat is None:
            root = factor
        elif np.isfinite(statistics[target]):
            slopes = meat[target, :rank, :rank]
            root = matmul(factor, compute_pivoted_cholesky(slopes, SINGULAR_RTOL)[0].T)
        else:
            continue
        upper = compute_r_factor((root / compute_scaled_norms(root)[:, None]).T)
        inverse = np.triu(invert_triangular(upper))
        for index in np.flatnonzero(~is_aliased).tolist():
            block = position_by_column[terms[index].columns]
            volume = _compute_log_volume(upper[:, block]) + _compute_log_volume(inverse[block].T)
            with np.errstate(over="ignore"):
                factors[index, target] = np.exp(2 * volume)
    return factors


def _compute_log_volume(vectors: Array) -> float:
    """log det(AᵀA) / 2."""
    return float(np.log(np.abs(compute_r_factor(vectors).diagonal())).sum()) if vectors.size else 0
