"""The negative binomial family, of variance μ + μ² / θ."""

import math
from collections.abc import Hashable

import numpy as np
from scipy import special, stats

from fastreg._kernels.families import FamilyKernel, NegativeBinomialKernel
from fastreg._objective.losses.base import (
    Derivatives,
    Family,
    Loss,
    Probabilities,
    compute_weighted_sum,
)
from fastreg._objective.losses.distributions import (
    compute_stirling_error,
    recover_counts,
    tabulate_counts,
)
from fastreg._objective.losses.poisson import Poisson
from fastreg._runtime.types import Array

_MAX_THETA = 1e100  # at which the loss is Poisson's to within rounding
_MAX_DISTRIBUTION_THETA = 1e12  # above it, θ / (θ + μ) is too close to 1
_MAX_LOG_MEAN = 300.0  # in magnitude. Beyond it the loss is linear, and μ may overflow.
_POISSON = Poisson()


class NegativeBinomial(Family):
    """A weight multiplies the row's log-likelihood. θ may be infinite."""

    name, has_known_dispersion = "negative_binomial", True
    min_target, domain_description = 0.0, "0 or more"
    theta: float

    def __init__(
        self,
        link: str = "auto",
        theta: float = 1.0,
        estimates_theta: bool = True,
        theta_stderr: float = math.nan,
    ) -> None:
        super().__init__(link)
        self.theta, self.estimates_theta, self.theta_stderr = theta, estimates_theta, theta_stderr
        self._finite_theta = min(theta, _MAX_THETA)

    def with_theta(self, theta: float, stderr: float = math.nan) -> NegativeBinomial:
        return NegativeBinomial(self.link.name, theta, self.estimates_theta, stderr)

    @property
    def scoring_loss(self) -> Loss:
        return _PredictiveLoss(self.link.name, self.theta) if self.estimates_theta else self

    @property
    def deviance_key(self) -> Hashable:
        return _POISSON.deviance_key if self.estimates_theta else (self.name, self.theta)

    def compute_variance(self, mean: Array) -> Array:
        return mean * (1 + mean / self.theta)

    def _compute_loss(self, y: Array, log_mean: Array) -> Array:
        """Both terms are at most of the order of θ, however large y is."""
        theta, clipped = self._finite_theta, log_mean.clip(-_MAX_LOG_MEAN, _MAX_LOG_MEAN)
        mean = np.exp(clipped)
        ratio, excess = (y + theta) / (mean + theta), (y - mean) / (mean + theta)
        first = _compute_log(y / mean / ratio, theta / (y + theta) * (y - mean) / mean)
        losses = np.where(y > 0, y * first, 0) - theta * _compute_log(ratio, excess)
        return np.maximum(losses + theta * excess * (clipped - log_mean), 0)

    def _compute_derivatives(self, y: Array, log_mean: Array) -> Derivatives:
        theta = self._finite_theta
        log_odds = log_mean - math.log(theta)
        fraction, complement = special.expit(log_odds), special.expit(-log_odds)
        expected = theta * fraction
        return expected - y * complement, (y + theta) * fraction * complement, expected

    def _create_kernel(self, weights: Array | None, offset: Array | None) -> FamilyKernel:
        return NegativeBinomialKernel(weights, offset, self._finite_theta)

    def compute_saturation_gaps(self, y: Array) -> Array:
        """Poisson's log-likelihood at μ = y less this family's, and two derivatives in θ."""
        theta = self._finite_theta
        errors = compute_stirling_error(np.append(y + theta, theta))
        fraction = y / (y + theta)
        halves = np.log1p(y / theta), -fraction / theta, fraction * (2 - fraction) / theta**2
        return np.array(halves) / 2 + (errors[:, -1:] - errors[:, :-1])

    def compute_constants(self, y: Array, weights: Array | None) -> tuple[float, float]:
        y, weights = tabulate_counts(y, weights)
        gap = compute_weighted_sum(self.compute_saturation_gaps(y)[0], weights)
        return 0.0, _POISSON.compute_constants(y, weights)[1] - gap

    def compute_probabilities(
        self, y: Array, mean: Array, weights: Array | None, dispersion: float
    ) -> Probabilities | None:
        if self.theta > _MAX_DISTRIBUTION_THETA:
            return _POISSON.compute_probabilities(y, mean, weights, dispersion)
        if (recovered := recover_counts(y, weights)) is None:
            return None
        counts, exposures = recovered
        distribution = stats.nbinom(self.theta * exposures, self.theta / (self.theta + mean))
        return distribution.cdf(counts - 1), distribution.pmf(counts), distribution.sf(counts)

    def compute_quantiles(
        self, probabilities: Array, mean: Array, weights: Array, dispersion: float
    ) -> Array:
        if (theta := self.theta) > _MAX_DISTRIBUTION_THETA:
            return _POISSON.compute_quantiles(probabilities, mean, weights, dispersion)
        return stats.nbinom.ppf(probabilities, theta * weights, theta / (theta + mean)) / weights


class _PredictiveLoss(NegativeBinomial):
    """The negative log-likelihood, less that of the saturated Poisson model.

    A smaller θ lowers every deviance, so deviances cannot compare fits that estimate it.
    """

    def _compute_loss(self, y: Array, log_mean: Array) -> Array:
        values, indices = np.unique(y, return_inverse=True)
        return super()._compute_loss(y, log_mean) + self.compute_saturation_gaps(values)[0, indices]

    def create_kernel(self, weights: Array | None, offset: Array | None) -> None:
        return None


def _compute_log(ratio: Array, excess: Array) -> Array:
    """log(ratio), where ``excess`` is ratio − 1 with a small relative error."""
    return np.where(excess > -0.5, np.log1p(excess), np.log(ratio))
