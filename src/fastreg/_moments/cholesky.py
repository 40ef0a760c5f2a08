"""The acceptance test for a Cholesky factorization, whose input has a squared condition number."""

from typing import NamedTuple

from fastreg._moments.triangular import factor_gram
from fastreg._runtime.types import Array


class CholeskyFactor(NamedTuple):
    r_factor: Array
    rcond: float
    """The reciprocal condition number of the matrix, scaled to a unit diagonal."""


def try_cholesky(
    gram: Array, l2: Array | None, min_rcond: float, relative_rounding: float = 0.0
) -> CholeskyFactor | None:
    """Factor gram + diag(l2), or return None if the factor would be inaccurate.

    ``relative_rounding`` is the largest ratio of a column's rounding error to its norm. An
    eigenvalue of the size of those errors may be a linear dependence in the exact data.
    """
    r_factor, rcond = factor_gram(gram, l2)
    if rcond > max(min_rcond, relative_rounding**2 * len(gram)):
        return CholeskyFactor(r_factor, rcond)
    return None
