"""The Gamma family."""

import math

import numpy as np
from scipy import special

from fastreg._kernels.families import FamilyKernel, GammaKernel
from fastreg._objective.losses.base import Derivatives, Family, Probabilities, compute_weighted_sum
from fastreg._runtime.types import Array

_MIN_STIRLING_SHAPE = 1e4


class Gamma(Family):
    name, canonical_link_name = "gamma", "inverse"
    min_target, domain_description = math.ulp(0.0), "above 0"

    def compute_variance(self, mean: Array) -> Array:
        return mean * mean

    def _compute_loss(self, y: Array, log_mean: Array) -> Array:
        log_ratio = np.log(y) - log_mean
        return np.expm1(log_ratio) - log_ratio

    def _compute_derivatives(self, y: Array, log_mean: Array) -> Derivatives:
        ratio = np.exp(np.log(y) - log_mean)
        return 1 - ratio, ratio, np.ones(len(y))

    def _create_kernel(self, weights: Array | None, offset: Array | None) -> FamilyKernel:
        return GammaKernel(weights, offset)

    def compute_constants(self, y: Array, weights: Array | None) -> tuple[float, float]:
        return 0.0, -compute_weighted_sum(np.log(y), weights)

    def compute_log_likelihood(
        self, deviance: float, total_weight: float, constant: float
    ) -> float:
        """At the dispersion deviance / Σ w, as in R."""
        shape = total_weight / deviance if deviance else math.inf
        if shape < _MIN_STIRLING_SHAPE:
            log_density = shape * (math.log(shape) - 1) - math.lgamma(shape)
        else:  # those terms would cancel
            log_density = math.log(shape / math.tau) / 2 - 1 / (12 * shape)
        return constant + total_weight * (log_density - 0.5)

    def compute_offset_terms(self, y: Array, offset: Array) -> Array:
        """With the log link, their mean gives the null model exactly."""
        return offset if self.is_restricted else self.link.compute_mean(np.log(y) - offset)

    def estimate_intercept(self, target_mean: float, term_mean: float) -> float:
        if self.is_restricted:
            return super().estimate_intercept(target_mean, term_mean)
        return self.link.compute_predictor(term_mean)

    def compute_probabilities(
        self, y: Array, mean: Array, weights: Array | None, dispersion: float
    ) -> Probabilities:
        shape = (1 if weights is None else weights) / dispersion
        scaled = shape * y / mean
        return special.gammainc(shape, scaled), np.zeros(len(y)), special.gammaincc(shape, scaled)

    def compute_quantiles(
        self, probabilities: Array, mean: Array, weights: Array, dispersion: float
    ) -> Array:
        shape = weights / dispersion
        return mean * special.gammaincinv(shape, probabilities) / shape
