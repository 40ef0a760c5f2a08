"""Special functions and searches that several families' distributions share."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special
from scipy.optimize import elementwise

from fastreg._runtime.types import Array

_MAX_TABULATED_COUNT = 10_000
_MIN_STIRLING_ARGUMENT = 20.0
_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
_MIN_LOG_QUANTILE = -700.0


def recover_counts(y: Array, weights: Array | None) -> tuple[Array, Array] | None:
    """Integer counts and their exposures: y and 1, or else y·weights and weights, or else None."""
    for exposures in [np.ones(len(y))] + ([] if weights is None else [weights]):
        counts = np.rint(y * exposures)
        if np.allclose(counts, y * exposures, rtol=1e-6, atol=0):
            return counts, exposures
    return None


def tabulate_counts(y: Array, weights: Array | None) -> tuple[Array, Array | None]:
    """Values and weights with the same weighted sums: one for each count, if y has small ones."""
    is_small = y.max() < min(len(y), _MAX_TABULATED_COUNT)
    if is_small and ((counts := y.astype(np.intp)) == y).all():
        weights = np.bincount(counts, weights).astype(np.float64, copy=False)
        y = np.arange(len(weights), dtype=np.float64)
    return y, weights


def compute_stirling_error(x: Array) -> Array:
    """log Γ(x) less Stirling's formula, and two derivatives of that, as three rows."""
    errors = np.zeros((3, len(x)))
    is_small = x < _MIN_STIRLING_ARGUMENT
    inverse = 1 / np.maximum(x, _MIN_STIRLING_ARGUMENT)
    square = inverse * inverse
    for index, coefficient in reversed(list(enumerate(_STIRLING_COEFFICIENTS))):
        order = 2 * index + 1
        errors *= square
        errors += coefficient * np.array([[1], [-order], [order * (order + 1)]])
    errors *= [inverse, square, square * inverse]
    x = x[is_small]
    errors[:, is_small] = (
        special.gammaln(x) - (x - 0.5) * np.log(x) + x - math.log(math.tau) / 2,
        special.digamma(x) - np.log(x) + 0.5 / x,
        special.zeta(2, x) - (1 + 0.5 / x) / x,
    )
    return errors


def invert_distribution(
    compute_cdf: Callable[[Array, Array], Array], probabilities: Array, variances: Array
) -> Array:
    """Quantiles of positive variables of mean 1. ``compute_cdf`` takes values and ``variances``."""

    def compute_excess(log_y: Array, probabilities: Array, variances: Array) -> Array:
        return compute_cdf(np.exp(log_y), variances) - probabilities

    spread = np.sqrt(np.log1p(variances))  # of the log-normal distribution with these moments
    guess = spread * (special.ndtri(probabilities) - spread / 2)
    arguments = probabilities, variances
    search = elementwise.bracket_root(
        compute_excess,
        guess - spread / 2,
        guess + spread / 4,
        xmin=_MIN_LOG_QUANTILE,
        xmax=-np.log1p(-probabilities) + spread,
        args=arguments,  # by Markov's inequality
    )
    root = elementwise.find_root(
        compute_excess, search.bracket, args=arguments, tolerances={"xatol": 1e-11}
    )
    return np.where(search.f_bracket[0] > 0, 0.0, np.exp(root.x))
