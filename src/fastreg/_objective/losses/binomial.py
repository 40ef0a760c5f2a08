"""The binomial and quasi-binomial families."""

import math
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special, stats

from fastreg._kernels import families as kernels
from fastreg._objective.links import compute_hazard
from fastreg._objective.losses.base import Derivatives, Family, Probabilities
from fastreg._objective.losses.distributions import recover_counts
from fastreg._runtime.types import Array

_MAX_PROBIT = 1e100  # its square is finite
_MIN_UNIT_CURVATURE_PROBIT = 1e4


class QuasiBinomial(Family):
    """y is the fraction of successes, and the weight is the number of trials.

    The loss is y·f(η) + (1 − y)·g(η) less y's entropy, where f is −log μ and g is −log(1 − μ).
    """

    name, link_names = "quasibinomial", ("logit", "probit", "cloglog", "log", "identity")
    canonical_link_name = "logit"
    is_linear_in_y, is_binary, has_distribution = True, True, False
    min_target, max_target = 0.0, 1.0
    domain_description = (
        "from 0 to 1, or one of only two labels (for counts, pass successes / trials, and trials "
        "as sample_weight)"
    )

    def __init__(self, link: str = "auto") -> None:
        super().__init__(link)
        self.scales_margins = not self.uses_expected_hessian
        if link in ("log", "identity"):
            self.predictor_bounds = (0.0, 1.0) if link == "identity" else (-math.inf, 0.0)
            self.has_exact_hessian = False

    def compute_variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def _compute_loss(self, y: Array, eta: Array) -> Array:
        if self.uses_expected_hessian:
            loss = np.log1p(np.exp(-np.abs(eta))) - (y - (eta > 0)) * eta
        else:
            success, failure = _compute_outcome_losses(self.link.name, eta)
            loss = y * success + (1 - y) * failure
        is_fraction = (y > 0) & (y < 1)
        loss[is_fraction] -= _compute_entropy(y[is_fraction])
        return np.maximum(loss, 0)

    def _compute_derivatives(self, y: Array, eta: Array) -> Derivatives:
        success, failure = _compute_outcome_derivatives(self.link.name, eta)
        gradient = (1 - y) * failure[0] - y * success[0]
        return gradient, y * success[1] + (1 - y) * failure[1], success[0] * failure[0]

    def _create_kernel(self, weights: Array | None, offset: Array | None) -> kernels.FamilyKernel:
        match self.link.name:
            case "logit":
                return kernels.LogitKernel(weights, offset)
            case "probit":
                return kernels.ProbitKernel(weights, offset, _interpolate_mills_ratio())
            case "cloglog":
                return kernels.CLogLogKernel(weights, offset)
        return kernels.LogBinomialKernel(weights, offset)

    def compute_margin_slopes(self, eta: Array) -> Array | float:
        """About the derivative of the log-odds."""
        match self.link.name:
            case "probit":
                return 1 + np.abs(eta).clip(max=_MAX_PROBIT) / 2
            case "cloglog":
                return 1 + compute_hazard(eta).clip(max=_MAX_PROBIT)
            case "log":
                return -1 / np.expm1(eta)
        return 1 / self.compute_variance(eta)

    def compute_constants(self, y: Array, weights: Array | None) -> tuple[float, float]:
        if not (is_fraction := (y > 0) & (y < 1)).any():
            return 0.0, 0.0
        y, trials = y[is_fraction], 1.0 if weights is None else weights[is_fraction]
        log_choose = -special.betaln(trials * y + 1, trials * (1 - y) + 1) - np.log1p(trials)
        saturated_loss = float((trials * _compute_entropy(y)).sum())
        return saturated_loss, float(log_choose.sum()) - saturated_loss


class Binomial(QuasiBinomial):
    name = "binomial"
    has_known_dispersion = has_distribution = True

    def compute_probabilities(
        self, y: Array, mean: Array, weights: Array | None, dispersion: float
    ) -> Probabilities | None:
        if (recovered := recover_counts(y, weights)) is None:
            return None
        successes, trials = recovered
        if (trials == 1).all():
            return y * (1 - mean), np.where(y, mean, 1 - mean), (1 - y) * mean
        failures = trials - successes
        log_mass = special.xlogy(successes, mean) + special.xlog1py(failures, -mean)
        log_mass -= special.betaln(successes + 1, failures + 1) + np.log1p(trials)
        return (
            np.where(successes > 0, special.betainc(failures + 1, successes, 1 - mean), 0),
            np.exp(log_mass),
            np.where(failures > 0, special.betainc(successes + 1, failures, mean), 0),
        )

    def compute_quantiles(
        self, probabilities: Array, mean: Array, weights: Array, dispersion: float
    ) -> Array:
        trials = np.rint(weights)
        if (fractions := weights[~np.isclose(weights, trials, 1e-9, 0)]).size:
            raise ValueError(
                "A binomial prediction interval needs whole numbers of trials as sample_weight, "
                f"not {fractions[0]:g}."
            )
        return stats.binom.ppf(probabilities, trials, mean) / trials


def _compute_entropy(probabilities: Array) -> Array:
    return special.entr(probabilities) + special.entr(1 - probabilities)


def _compute_outcome_losses(link_name: str, eta: Array) -> tuple[Array, Array]:
    """f and g."""
    if link_name == "probit":
        eta = eta.clip(-_MAX_PROBIT, _MAX_PROBIT)
        return -special.log_ndtr(eta), -special.log_ndtr(-eta)
    if link_name == "cloglog":
        hazard = compute_hazard(eta)
        log_mean = np.where(
            eta < 0, eta + np.log(special.exprel(-hazard)), np.log1p(-np.exp(-hazard))
        )
        return -log_mean, hazard
    return -eta, -np.where(eta < -1, np.log1p(-np.exp(eta)), np.log(-np.expm1(eta)))


def _compute_outcome_derivatives(
    link_name: str, eta: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """−f′ and f″, then g′ and g″."""
    if link_name == "logit":
        mean, complement = special.expit(eta), special.expit(-eta)
        return (complement, mean * complement), (mean, mean * complement)
    if link_name == "probit":
        return _compute_normal_hazard(-eta), _compute_normal_hazard(eta)
    if link_name == "cloglog":
        hazard = compute_hazard(eta)
        slope = 1 / special.exprel(hazard)
        return (slope, slope * (slope - 1 + hazard)), (hazard, hazard)
    odds = 1 / np.expm1(-eta)
    return (np.ones(len(eta)), np.zeros(len(eta))), (odds, odds * (1 + odds))


def _compute_mills_ratio(x: Array) -> Array:
    return special.erfcx(x / math.sqrt(2)) * math.sqrt(math.pi / 2)


def _compute_normal_hazard(x: Array) -> tuple[Array, Array]:
    """φ(x) / Φ(−x) and its derivative."""
    hazard = 1 / _compute_mills_ratio(x.clip(-_MAX_PROBIT, _MAX_PROBIT))
    return hazard, np.where(x < _MIN_UNIT_CURVATURE_PROBIT, hazard * (hazard - x), 1)


@cache
def _interpolate_mills_ratio() -> Array:
    """The coefficients that ``ProbitKernel`` takes."""

    def compute_values(points: Array) -> Array:
        x = kernels.MILLS_CENTER * (1 + points) / (1 - points)
        return (1 + x) * _compute_mills_ratio(x)

    points = chebyshev.chebpts1(200)  # a least-squares fit to many averages their rounding errors
    return chebyshev.cheb2poly(
        chebyshev.chebfit(points, compute_values(points), kernels.MILLS_TERM_COUNT - 1)
    )
