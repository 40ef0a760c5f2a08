"""The Gaussian family: squared error."""

import numpy as np
from scipy import special

from fastreg._kernels.families import FamilyKernel, GaussianKernel
from fastreg._objective.losses.base import Derivatives, Family, NullModel, Probabilities
from fastreg._runtime.types import Array


class Gaussian(Family):
    """With the identity link it is least squares. With the others, the mean is positive."""

    name, link_names = "gaussian", ("identity", "log", "inverse", "sqrt")
    canonical_link_name, is_convex = "identity", False

    def __init__(self, link: str = "auto") -> None:
        super().__init__(link)
        if self.uses_expected_hessian:
            self.is_quadratic, self.predictor_bounds = True, Family.predictor_bounds

    def compute_variance(self, mean: Array) -> Array:
        return np.ones(mean.shape)

    def compute_loss(self, y: Array, eta: Array) -> Array:
        return np.square(y - eta) / 2 if self.is_quadratic else super().compute_loss(y, eta)

    def compute_derivatives(self, y: Array, eta: Array) -> Derivatives:
        if self.is_quadratic:
            return eta - y, np.ones(len(y)), np.ones(len(y))
        return super().compute_derivatives(y, eta)

    def _compute_loss(self, y: Array, log_mean: Array) -> Array:
        return np.square(y - np.exp(log_mean)) / 2

    def _compute_derivatives(self, y: Array, log_mean: Array) -> Derivatives:
        mean = np.exp(log_mean)
        return (mean - y) * mean, (2 * mean - y) * mean, mean * mean

    def _create_kernel(self, weights: Array | None, offset: Array | None) -> FamilyKernel:
        return GaussianKernel(weights, offset)

    def fit_null_model(self, mean: float, n_samples: int) -> NullModel:
        if not (self.is_quadratic or mean > 0):
            raise ValueError(
                f"The {self.link.name} link needs positive means, but the mean of y is {mean:g}. "
                "Use link='identity', or negate y."
            )
        return super().fit_null_model(mean, n_samples)

    def is_toward_bound(self, y: Array, margins: Array) -> Array:
        return (margins < 0) & (y <= 0)

    def compute_log_likelihood(self, deviance: float, total_weight: float, constant: float) -> None:
        return None

    def compute_probabilities(
        self, y: Array, mean: Array, weights: Array | None, dispersion: float
    ) -> Probabilities:
        scores = (y - mean) * np.sqrt((1 if weights is None else weights) / dispersion)
        return special.ndtr(scores), np.zeros(len(y)), special.ndtr(-scores)

    def compute_quantiles(
        self, probabilities: Array, mean: Array, weights: Array, dispersion: float
    ) -> Array:
        return mean + special.ndtri(probabilities) * np.sqrt(dispersion / weights)
