"""Each column's correlation with the target, from sums that merge over batches."""

from dataclasses import dataclass

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._runtime.types import Array


@dataclass
class TargetCorrelations:
    """Weighted moments of each column of [X y]. Sums that overflow are not finite."""

    total_weight: float
    covariance: Array
    """With y."""
    mean: Array
    variance: Array
    offset_sums: Array
    """Σ w·offset and Σ w·|offset|."""

    @staticmethod
    def from_data(data: Dataset) -> TargetCorrelations:
        total_weight = data.total_weight
        with np.errstate(invalid="ignore", over="ignore"):
            moments = data.X.compute_column_moments(data.y[:, 0], data.weights, total_weight)
            offset_sums = np.zeros(2)
            if (offset := data.extras.get("offset")) is not None:
                terms = offset if data.weights is None else offset * data.weights
                offset_sums[:] = terms.sum(), np.abs(terms).sum()
        covariance, mean, variance = moments
        return TargetCorrelations(total_weight, covariance, mean, variance, offset_sums)

    @np.errstate(invalid="ignore", over="ignore")
    def __add__(self, other: TargetCorrelations) -> TargetCorrelations:
        total_weight, difference = self.total_weight + other.total_weight, other.mean - self.mean
        left, right = self.total_weight / total_weight, other.total_weight / total_weight
        return TargetCorrelations(
            total_weight,
            left * (self.covariance + right * difference * difference[-1])
            + right * other.covariance,
            self.mean + right * difference,
            left * (self.variance + right * difference**2) + right * other.variance,
            self.offset_sums + other.offset_sums,
        )

    @np.errstate(invalid="ignore", over="ignore")
    def compute_correlations(self) -> Array:
        """For each column of X: 0 if it or y is constant."""
        deviations = np.sqrt(self.variance)
        deviations[deviations == 0] = np.inf
        return self.covariance[:-1] / deviations[:-1] / deviations[-1]
