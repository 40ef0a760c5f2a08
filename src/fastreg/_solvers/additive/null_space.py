"""The unpenalized coefficients of an additive model: those that are aliased or separated."""

import numpy as np

from fastreg._io.additive import CoefficientMap
from fastreg._moments.moments import Moments
from fastreg._runtime.types import Array

_PRODUCT_ROUNDING = 1e-13  # of a cross-product, relative to the sums of squares
_MIN_LOADING = 1e-4
_MIN_RETAINED_INFORMATION = 1e-8


class NullSpace:
    """The directions that neither the rows nor the penalties determine.

    A fixed penalty on those selects the smallest standardized coefficients that fit.
    """

    def __init__(self, gram: Array, moments: Moments, transform: CoefficientMap) -> None:
        self._size = len(gram)
        (unpenalized,) = (~transform.basis.penalties.any(axis=0)).nonzero()
        rounding = _estimate_rounding(moments, transform)[unpenalized]
        is_constant = gram.diagonal()[unpenalized] <= rounding
        self._constant, self._varying = unpenalized[is_constant], unpenalized[~is_constant]
        self._norms = norms = np.sqrt(gram.diagonal()[self._varying])
        values, vectors = np.linalg.eigh(self._standardize(gram))
        is_null = values <= (rounding[~is_constant] / norms**2) @ np.square(vectors)
        self._null_vectors = vectors[:, is_null]
        self._whitening = vectors[:, ~is_null] / np.sqrt(values[~is_null])
        self.rank = int((~is_null).sum())
        """The number of unpenalized coefficients that the rows determine."""
        self.aliased = self._mark_loadings(self._null_vectors)
        self.aliased[self._constant] = True

    def _standardize(self, gram: Array) -> Array:
        return gram[self._varying][:, self._varying] / self._norms / self._norms[:, None]

    def _mark_loadings(self, vectors: Array) -> Array:
        mask = np.zeros(self._size, bool)
        mask[self._varying] = np.square(vectors).sum(axis=1) > _MIN_LOADING**2
        return mask

    def _add_projection(self, matrix: Array, scales: Array, sign: float) -> None:
        if self._null_vectors.size:
            scaled = self._null_vectors * scales[:, None]
            matrix[np.ix_(self._varying, self._varying)] += sign * (scaled @ scaled.T)
        matrix[self._constant, self._constant] += sign

    def add_penalty(self, gram: Array, score: Array) -> None:
        """Make ``gram`` definite on the unpenalized coefficients, in place."""
        if self.aliased.any():
            gram[self._constant] = gram[:, self._constant] = score[self._constant] = 0
            self._add_projection(gram, self._norms, 1)

    def remove_penalty(self, gram: Array, inverse: Array) -> None:
        """Undo ``add_penalty``, and make the Hessian's inverse a generalized one, in place."""
        if self.aliased.any():
            self._add_projection(gram, self._norms, -1)
            self._add_projection(inverse, 1 / self._norms, -1)

    def find_separated(self, gram: Array, weight_ratio: float) -> Array | None:
        """A mask of the coefficients whose information has vanished since the start, if any has.

        ``weight_ratio`` is the total working weight over that at the start.
        """
        whitening = self._whitening
        values, vectors = np.linalg.eigh(whitening.T @ self._standardize(gram) @ whitening)
        directions = whitening @ vectors[:, values < _MIN_RETAINED_INFORMATION]
        if not directions.size and weight_ratio >= _MIN_RETAINED_INFORMATION:
            return None
        return self._mark_loadings(directions / np.linalg.norm(directions, axis=0) / 100)


def _estimate_rounding(moments: Moments, transform: CoefficientMap) -> Array:
    """A bound on the rounding error of each coefficient's centered sum of squares."""
    squares, weight = moments.squares[:-1], moments.total_weight
    uncentered = squares + weight * np.square(moments.mean[:-1])
    shifted = np.where(transform.basis.layout.is_dense, squares, uncentered)
    errors = _PRODUCT_ROUNDING * shifted + np.square(moments.precision[:-1]) * uncentered
    rounding = np.empty(transform.basis.coefficient_count)
    for term in transform.basis.terms:
        values = errors[term.columns]
        rounding[term.coefficients] = values.sum() if term.margins else values
    return rounding
