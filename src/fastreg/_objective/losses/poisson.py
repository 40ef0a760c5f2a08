"""The Poisson and quasi-Poisson families."""

import numpy as np
from scipy import special, stats

from fastreg._kernels.families import FamilyKernel, PoissonKernel
from fastreg._objective.losses.base import Derivatives, Family, Probabilities
from fastreg._objective.losses.distributions import recover_counts, tabulate_counts
from fastreg._runtime.types import Array


class QuasiPoisson(Family):
    """Poisson's deviance, with a variance that is only proportional to the mean."""

    name, canonical_link_name = "quasipoisson", "log"
    is_linear_in_y, has_distribution = True, False
    min_target, domain_description = 0.0, "0 or more"

    def compute_variance(self, mean: Array) -> Array:
        return mean

    def _compute_loss(self, y: Array, log_mean: Array) -> Array:
        log_y = np.log(np.where(y > 0, y, 1))
        return np.maximum(y * (log_y - log_mean) + (np.exp(log_mean) - y), 0)

    def _compute_derivatives(self, y: Array, log_mean: Array) -> Derivatives:
        mean = np.exp(log_mean)
        return mean - y, mean, mean

    def _create_kernel(self, weights: Array | None, offset: Array | None) -> FamilyKernel:
        return PoissonKernel(weights, offset)

    def compute_constants(self, y: Array, weights: Array | None) -> tuple[float, float]:
        y, weights = tabulate_counts(y, weights)
        terms = np.array([y - special.xlogy(y, y), -special.gammaln(y + 1)])
        saturated_loss, constant = (terms if weights is None else terms * weights).sum(axis=1)
        return saturated_loss, constant - saturated_loss


class Poisson(QuasiPoisson):
    """y is a count, or a count divided by the exposure that is its weight."""

    name = "poisson"
    has_known_dispersion = has_distribution = True

    def compute_probabilities(
        self, y: Array, mean: Array, weights: Array | None, dispersion: float
    ) -> Probabilities | None:
        if (recovered := recover_counts(y, weights)) is None:
            return None
        counts, mean = recovered[0], mean * recovered[1]
        below = np.where(counts > 0, special.gammaincc(counts, mean), 0)
        mass = np.exp(special.xlogy(counts, mean) - mean - special.gammaln(counts + 1))
        return below, mass, special.gammainc(counts + 1, mean)

    def compute_quantiles(
        self, probabilities: Array, mean: Array, weights: Array, dispersion: float
    ) -> Array:
        return stats.poisson.ppf(probabilities, mean * weights) / weights
