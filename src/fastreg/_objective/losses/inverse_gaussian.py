"""The inverse Gaussian family."""

import math

import numpy as np
from scipy import special

from fastreg._objective.losses.base import Probabilities, compute_weighted_sum
from fastreg._objective.losses.tweedie import Tweedie
from fastreg._runtime.types import Array


class InverseGaussian(Tweedie):
    """The Tweedie family of power 3, whose distribution has a closed form."""

    name = "inverse_gaussian"

    def __init__(self, link: str = "auto") -> None:
        super().__init__(link, 3.0)
        self.has_distribution = True

    def compute_constants(self, y: Array, weights: Array | None) -> tuple[float, float]:
        return 0.0, -1.5 * compute_weighted_sum(np.log(y), weights)

    def compute_log_likelihood(
        self, deviance: float, total_weight: float, constant: float
    ) -> float:
        """At the dispersion deviance / Σ w, as in R."""
        if not deviance:
            return math.inf
        return constant - total_weight * (1 + math.log(math.tau * deviance / total_weight)) / 2

    def _compute_unit_probabilities(self, y: Array, variances: Array) -> Probabilities:
        with np.errstate(divide="ignore", over="ignore"):
            scale = 1 / np.sqrt(2 * variances * y)
            distance = np.abs(y - 1) * scale
            factor = np.exp(-distance * distance) / 2
        direct, reflected = special.erfcx(distance), special.erfcx((y + 1) * scale)
        is_upper = y > 1
        tail = factor * np.where(is_upper, direct - reflected, direct + reflected)
        below, above = np.where(is_upper, [1 - tail, tail], [tail, 1 - tail])
        return below, np.zeros(len(y)), above
