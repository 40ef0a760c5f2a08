"""Link functions, which map the mean of y to the linear predictor η."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy import special

from fastreg._runtime.types import Array

_MAX_EXPONENT = 709.0


class Link(ABC):
    name: str
    exponent = 0
    """k if μ = η^k, or else 0."""

    @abstractmethod
    def compute_predictor(self, mean: Any) -> Any:
        """Of a number or an array. Infinite or NaN outside the link's domain, without a warning."""

    @abstractmethod
    def compute_mean(self, eta: Array) -> Array:
        """The inverse link. It overflows to infinity without a warning."""

    @abstractmethod
    def compute_mean_derivative(self, eta: Array) -> Array:
        """dμ/dη."""

    @abstractmethod
    def compute_mean_second_derivative(self, eta: Array) -> Array:
        """d²μ/dη²."""


class IdentityLink(Link):
    name, exponent = "identity", 1

    def compute_predictor(self, mean: Any) -> Any:
        return mean

    def compute_mean(self, eta: Array) -> Array:
        return eta

    def compute_mean_derivative(self, eta: Array) -> Array:
        return np.ones(eta.shape)

    def compute_mean_second_derivative(self, eta: Array) -> Array:
        return np.zeros(eta.shape)


class LogLink(Link):
    name = "log"

    def compute_predictor(self, mean: Any) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(mean)

    def compute_mean(self, eta: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.exp(eta)

    def compute_mean_derivative(self, eta: Array) -> Array:
        return self.compute_mean(eta)

    def compute_mean_second_derivative(self, eta: Array) -> Array:
        return self.compute_mean(eta)


class LogitLink(Link):
    name = "logit"

    def compute_predictor(self, mean: Any) -> Any:
        return special.logit(mean)

    def compute_mean(self, eta: Array) -> Array:
        with np.errstate(over="ignore"):
            means = np.exp(-eta)
        return np.reciprocal(np.add(means, 1, out=means), out=means)

    def compute_mean_derivative(self, eta: Array) -> Array:
        return special.expit(eta) * special.expit(-eta)

    def compute_mean_second_derivative(self, eta: Array) -> Array:
        return -np.tanh(eta / 2) * self.compute_mean_derivative(eta)


class ProbitLink(Link):
    name = "probit"

    def compute_predictor(self, mean: Any) -> Any:
        return special.ndtri(mean)

    def compute_mean(self, eta: Array) -> Array:
        return special.ndtr(eta)

    def compute_mean_derivative(self, eta: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.exp(-eta * eta / 2) / math.sqrt(math.tau)

    def compute_mean_second_derivative(self, eta: Array) -> Array:
        return -eta * self.compute_mean_derivative(eta)


class CLogLogLink(Link):
    """The complementary log-log link, η = log(−log(1 − μ))."""

    name = "cloglog"

    def compute_predictor(self, mean: Any) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(-np.log1p(-mean))

    def compute_mean(self, eta: Array) -> Array:
        return -np.expm1(-compute_hazard(eta))

    def compute_mean_derivative(self, eta: Array) -> Array:
        return np.exp(np.minimum(eta, _MAX_EXPONENT) - compute_hazard(eta))

    def compute_mean_second_derivative(self, eta: Array) -> Array:
        return (1 - compute_hazard(eta)) * self.compute_mean_derivative(eta)


def compute_hazard(eta: Array) -> Array:
    """exp η, but finite."""
    return np.exp(np.minimum(eta, _MAX_EXPONENT))


class InverseLink(Link):
    name, exponent = "inverse", -1

    def compute_predictor(self, mean: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.divide(1, mean)

    def compute_mean(self, eta: Array) -> Array:
        with np.errstate(divide="ignore", over="ignore"):
            return 1 / eta

    def compute_mean_derivative(self, eta: Array) -> Array:
        return -(self.compute_mean(eta) ** 2)

    def compute_mean_second_derivative(self, eta: Array) -> Array:
        return 2 * self.compute_mean(eta) ** 3


class SqrtLink(Link):
    name, exponent = "sqrt", 2

    def compute_predictor(self, mean: Any) -> Any:
        with np.errstate(invalid="ignore"):
            return np.sqrt(mean)

    def compute_mean(self, eta: Array) -> Array:
        with np.errstate(over="ignore"):
            return eta * eta

    def compute_mean_derivative(self, eta: Array) -> Array:
        return 2 * eta

    def compute_mean_second_derivative(self, eta: Array) -> Array:
        return np.full(eta.shape, 2.0)


LINKS: dict[str, Link] = {
    link.name: link
    for link in (
        IdentityLink(),
        LogLink(),
        LogitLink(),
        ProbitLink(),
        CLogLogLink(),
        InverseLink(),
        SqrtLink(),
    )
}
