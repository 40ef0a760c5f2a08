"""The Tweedie families, whose variance is a power of the mean."""

import math

import numpy as np
from scipy import special

from fastreg._kernels.families import FamilyKernel, TweedieKernel
from fastreg._objective.losses.base import Derivatives, Family, Probabilities
from fastreg._objective.losses.distributions import invert_distribution
from fastreg._runtime.types import Array

_SERIES_DEVIATIONS, _SERIES_MARGIN = 8, 8  # of the event count, on each side of the largest term


class Tweedie(Family):
    """For a power above 1, other than 2. Below 2, y is a Poisson sum of Gamma variables."""

    name = "tweedie"
    power: float

    def __init__(self, link: str = "auto", power: float = 1.5) -> None:
        self.power = power
        self.is_convex = self.has_distribution = power < 2
        self.min_target = 0.0 if power < 2 else math.ulp(0.0)
        self.domain_description = "0 or more" if power < 2 else "above 0"
        super().__init__(link)
        self.scales_margins |= power < 2

    def compute_variance(self, mean: Array) -> Array:
        return mean**self.power

    def _compute_loss(self, y: Array, log_mean: Array) -> Array:
        """With expm1, nothing cancels as the power approaches 1 or 2."""
        lower, upper = self.power - 1, 2 - self.power
        log_y = np.log(np.where(y > 0, y, 1))
        log_ratio = log_y - log_mean
        terms = np.expm1(lower * log_ratio) / lower + np.expm1(-upper * log_ratio) / upper
        losses = np.maximum(np.exp(upper * log_y) * terms, 0)
        return np.where(y > 0, losses, np.exp(upper * log_mean) / upper + y)  # y keeps a NaN

    def _compute_derivatives(self, y: Array, log_mean: Array) -> Derivatives:
        lower, upper = self.power - 1, 2 - self.power
        expected, scaled = np.exp(upper * log_mean), np.exp(np.log(y) - lower * log_mean)
        return expected - scaled, upper * expected + lower * scaled, expected

    def _create_kernel(self, weights: Array | None, offset: Array | None) -> FamilyKernel:
        return TweedieKernel(weights, offset, self.power)

    def compute_margin_slopes(self, eta: Array) -> Array | float:
        return super().compute_margin_slopes(eta) * (2 - self.power if self.power < 2 else 1)

    def compute_probabilities(
        self, y: Array, mean: Array, weights: Array | None, dispersion: float
    ) -> Probabilities | None:
        if not self.has_distribution:
            return None
        variances = self._compute_relative_variances(mean, weights, dispersion)
        return self._compute_unit_probabilities(y / mean, variances)

    def compute_quantiles(
        self, probabilities: Array, mean: Array, weights: Array, dispersion: float
    ) -> Array:
        def compute_cdf(y: Array, variances: Array) -> Array:
            return self._compute_unit_probabilities(y, variances)[0]

        quantiles = np.zeros(len(mean))
        variances = self._compute_relative_variances(mean, weights, dispersion)
        rows = probabilities > self._compute_unit_probabilities(quantiles, variances)[1]
        quantiles[rows] = invert_distribution(compute_cdf, probabilities[rows], variances[rows])
        return mean * quantiles

    def _compute_relative_variances(
        self, mean: Array, weights: Array | None, dispersion: float
    ) -> Array:
        """Of y / μ, which is in the same family."""
        return mean ** (self.power - 2) * dispersion / (1 if weights is None else weights)

    def _compute_unit_probabilities(self, y: Array, variances: Array) -> Probabilities:
        """For a mean of 1."""
        rate = 1 / ((2 - self.power) * variances)
        zero_mass, positive_mass = np.exp(-rate), -np.expm1(-rate)
        is_zero, is_upper = y == 0, y > 1
        tail = np.zeros(len(y))
        for rows, function in (
            (is_upper, special.gammaincc),
            (~is_upper & ~is_zero, special.gammainc),
        ):
            tail[rows] = self._sum_series(function, y[rows], rate[rows])
        below = np.where(is_upper, 1 - tail, zero_mass * ~is_zero + tail)
        return below, zero_mass * is_zero, np.where(is_upper, tail, positive_mass - tail)

    def _sum_series(self, compute_tail: np.ufunc, y: Array, rate: Array) -> Array:
        """Σ P(k events)·P(their sum is beyond y), for the k ≥ 1 near the largest term.

        The terms are smooth in k, so a stride below their width changes the sum negligibly.
        """
        shape = (2 - self.power) / (self.power - 1)
        center = rate * y ** (2 - self.power)
        radius = _SERIES_DEVIATIONS * np.sqrt(center) + _SERIES_MARGIN
        counts = np.maximum(np.floor(center - radius), 1)
        widths = np.sqrt(center / (1 + shape))
        strides = np.where(counts > 1, np.maximum(np.floor(0.7 * widths), 1), 1)
        totals, rows = np.zeros(len(y)), np.arange(len(y))
        while (rows := rows[counts[rows] <= center[rows] + radius[rows]]).size:
            k, mean = counts[rows], rate[rows]
            masses = np.exp(special.xlogy(k, mean) - mean - special.gammaln(k + 1))
            totals[rows] += masses * compute_tail(shape * k, shape * mean * y[rows])
            counts[rows] += strides[rows]
        return totals * strides
