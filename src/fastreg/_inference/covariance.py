"""The covariance matrix of the reported coefficients, with NaN where it is not identified."""

import numpy as np

from fastreg._inference.inference import Inference, compute_scaled_norms
from fastreg._runtime.matmul import matmul
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array


class CoefficientCovariance:
    """Of [intercept, coef], with ``mapping`` applied to its leading entries.

    ``aliased`` has no intercept entry.
    """

    def __init__(self, inference: Inference, mapping: Array | None, aliased: Array) -> None:
        self.inference, self.mapping, whitening = inference, mapping, inference.whitening
        self.aliased = np.append(False, aliased)
        if whitening.null_space is not None:
            violation = self._compute_norms(whitening.compute_constraint_matrix())[0]
            self.aliased[0] = violation > self.compute_unscaled_stderr()[0]

    def compute_factors(self) -> Array:
        """For each target, F with F·Fᵀ the covariance. An unidentified coefficient's row is NaN."""
        inference = self.inference
        shape = inference.n_targets, len(self.aliased), max(1, inference.whitening.n_parameters)
        description = f"The covariances of {shape[0]:,} targets' coefficients"
        require_memory(2 * np.prod(shape, dtype=float), description, "Fit fewer targets at once.")
        factors = np.zeros(shape)
        for target, factor in enumerate(factors):
            rows = self.map_to_coefficients(inference.compute_covariance_factor(target))
            factor[:, : rows.shape[1]] = rows
        if inference.unidentified_directions is not None:
            stderr = compute_scaled_norms(factors).T
            factors[inference.find_unidentified(stderr, self._compute_norms).T] = np.nan
        factors[:, self.aliased] = np.nan
        return factors

    def mark_negative_variances(self) -> Array:
        """The coefficients with a standard error that only the eigenvalue floor gave them."""
        inference = self.inference
        assert inference.indefinite_meat is not None
        rows = self.map_to_coefficients(inference.whitening.matrix)
        rows /= compute_scaled_norms(rows)[:, None] + np.finfo(np.float64).tiny
        variances = np.array([np.vecdot(matmul(rows, x), rows) for x in inference.indefinite_meat])
        has_stderr = ~np.isnan(self.compute_factors()[..., 0])  # a row for each target or class
        return (has_stderr & (variances < 0).reshape(has_stderr.shape)).any(axis=0)

    def compute_stderr(self) -> Array:
        """With a row for each target."""
        return compute_scaled_norms(self.compute_factors())

    def to_dense(self) -> CoefficientCovariance:
        """The same covariance, with a dense whitening matrix whose last column is the constant."""
        return self

    def compute_unscaled_stderr(self) -> Array:
        """The classical standard errors at a dispersion of 1, aliased or not."""
        return self._compute_norms(self.inference.whitening.matrix)

    def _compute_norms(self, matrix: Array) -> Array:
        return compute_scaled_norms(self.map_to_coefficients(matrix))

    def map_to_coefficients(self, matrix: Array) -> Array:
        """From a matrix that multiplies [x − shift, 1], a row for each coefficient."""
        intercept = matrix[-1] - np.einsum("j,jk", self.inference.whitening.shift, matrix[:-1])
        rows = np.vstack([intercept, matrix[:-1]])
        if self.mapping is not None:
            rows[: len(self.mapping)] = matmul(self.mapping, rows[: len(self.mapping)])
        return rows
