"""Marginal moments: each column's mean, variance and covariance with the targets."""

from dataclasses import dataclass

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._io.dataset import Dataset
from fastreg._moments.scatter import check_underflow
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array


@dataclass
class ColumnMoments:
    """Weighted means, variances and covariances, with divisor ``total_weight``."""

    total_weight: float
    mean: Array
    variance: Array
    y_mean: Array
    y_variance: Array
    covariance: Array
    """p × k, of each column with each target."""

    def get_squares(self, centered: bool) -> Array:
        """Each column's weighted sum of squares, about its mean or about zero."""
        return self.total_weight * (self.variance if centered else self.variance + self.mean**2)

    def get_y_squares(self, centered: bool) -> Array:
        """The same for each target."""
        about_origin = self.y_variance if centered else self.y_variance + self.y_mean**2
        return self.total_weight * about_origin

    def get_rhs(self, centered: bool) -> Array:
        """The p × k right-hand sides of the normal equations."""
        mean_products = 0.0 if centered else np.outer(self.mean, self.y_mean)
        return self.total_weight * (self.covariance + mean_products)


def compute_column_moments(data: Dataset) -> ColumnMoments:
    """The column moments of at least one row. Weights may be zero."""
    (n, k), p, weights = data.y.shape, data.X.shape[1], data.weights
    if k > 1:
        description = f"A fit of {k:,} targets to {p:,} columns"
        require_memory(4 * p * k, description, "Fit fewer targets at once.")
    total = float(n if weights is None else weights.sum())
    y = data.y[:, 0] if k else np.broadcast_to(0.0, n)
    with np.errstate(invalid="ignore", over="ignore"):
        covariance, mean, variance = data.X.compute_column_moments(y, weights, total)
        y_mean, y_variance = mean[-1:][:k], variance[-1:][:k]
        mean, variance, covariance = mean[:-1], variance[:-1], covariance[:-1, None][:, :k]
        if k > 1:
            y_moments = DenseDesign(data.y).compute_column_moments(y, weights, total)
            _, y_mean, y_variance = y_moments[:, :-1]
            covariance = _compute_target_products(data, mean, y_mean) / total
    variances = np.concatenate([variance, y_variance])
    if not np.isfinite(variances).all():
        data.raise_non_finite()
    check_underflow(data, variances * total, np.abs(np.concatenate([mean, y_mean])))
    return ColumnMoments(total, mean, variance, y_mean, y_variance, covariance)


def _compute_target_products(data: Dataset, mean: Array, y_mean: Array) -> Array:
    """(X − mean)ᵀ·W·(y − y_mean). The narrower of the two is copied."""
    weights = 1.0 if data.weights is None else data.weights[:, None]
    if 0 < data.X.dense_value_count < data.y.size:
        return DenseDesign(data.y).transposed_dot((data.X.to_dense() - mean) * weights, y_mean).T
    return data.X.transposed_dot((data.y - y_mean) * weights, mean)
