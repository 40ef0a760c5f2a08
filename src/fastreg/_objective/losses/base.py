"""The interface between losses and solvers, and the likelihood that a GLM family adds to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from fastreg._kernels.families import FamilyKernel
from fastreg._kernels.glm import LossKernel
from fastreg._objective.links import LINKS, IdentityLink, Link, LogLink
from fastreg._runtime.types import Array

type Probabilities = tuple[Array, Array, Array]
"""P(Y < y), P(Y = y) and P(Y > y) for each row. Each keeps its relative accuracy when small."""
type Derivatives = tuple[Array, Array, Array]
"""A loss's gradient, its second derivative, and the expected value of that."""


def compute_weighted_sum(values: Array, weights: Array | None) -> float:
    return float(values.sum() if weights is None else np.einsum("i,i", values, weights))


class NullModel(NamedTuple):
    """The best constant predictor without an offset. Each value is a number, or one per output."""

    mean: Any
    predictor: Any
    curvature: Any
    """The loss's second derivative there."""
    is_at_bound: bool
    """Whether y is always at one end of its range. ``mean`` is then moved inside it."""
    predictor_unit: float = 1.0
    """The change of η to which tolerances are relative. It is not 1 where η has y's units."""


class Loss(ABC):
    """An immutable function of a row's target y and linear predictor η: half the unit deviance.

    A subclass needs only the abstract methods. They take and return one value per row, unweighted.
    """

    name: str
    link: Link = IdentityLink()
    n_outputs = 1
    """K, the number of linear predictors. Above 1, η and the coefficients have a last axis of K."""
    is_quadratic = False
    """Whether the loss is ½(y − η)², which one least-squares solve minimizes."""
    is_linear_in_y = False
    """Whether the kernel's loss is, so that y's mean determines the loss of a constant η."""
    min_target, max_target = -math.inf, math.inf
    """Inclusive. Rows at a bound can be separated."""
    domain_description = "finite"
    predictor_bounds = -math.inf, math.inf
    """Exclusive. The loss is infinite outside them."""
    has_exact_hessian = True
    """Otherwise Newton's steps converge only linearly, unless they are extrapolated."""
    scales_margins = False
    """Whether ``compute_margin_slopes`` is not 1."""
    estimates_theta = False
    """Whether the loss has a parameter that ``minimize_objective`` estimates too."""

    @property
    def is_restricted(self) -> bool:
        return self.predictor_bounds != Loss.predictor_bounds

    @property
    def scoring_loss(self) -> Loss:
        """The loss by which held-out rows compare fits."""
        return self

    @abstractmethod
    def compute_loss(self, y: Array, eta: Array) -> Array: ...

    @abstractmethod
    def compute_gradient_hessian(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """The derivative in η, and the second derivative or an approximation, which must be > 0."""

    def create_kernel(self, weights: Array | None, offset: Array | None) -> LossKernel | None:
        """A compiled form of the two methods above, for one thread. None selects those methods."""
        return None

    def compute_constants(self, y: Array, weights: Array | None) -> tuple[float, float]:
        """Two sums over rows: the kernel's loss at a perfect fit, and a log-likelihood term."""
        return 0.0, 0.0

    def sum_targets(self, y: Array, weights: Array | None) -> Any:
        """The weighted sum of y, whose mean the next two methods receive."""
        return compute_weighted_sum(y, weights)

    def fit_null_model(self, mean: Any, n_samples: int) -> NullModel:
        if is_at_bound := not self.min_target < mean < self.max_target:
            mean = (min(mean, self.max_target) * n_samples + 0.5) / (n_samples + 1)
        eta = float(self.link.compute_predictor(mean))
        _, hessian = self.compute_gradient_hessian(np.array([mean]), np.array([eta]))
        unit = eta if self.link.exponent else 1.0
        return NullModel(mean, eta, float(hessian[0]), is_at_bound, unit)

    def compute_mean_loss(self, mean: Any, eta: Any) -> float:
        """The kernel's mean loss at a constant η, if ``is_linear_in_y``."""
        y = np.array([mean])
        return self.compute_loss(y, np.array([eta]))[0] + self.compute_constants(y, None)[0]

    def compute_margins(self, y: Array, eta: Array) -> Array:
        """The linear functions of η that diverge under separation."""
        return eta

    def compute_margin_slopes(self, eta: Array) -> Array | float:
        """Factors that make a margin's Newton steps about 1 under separation, in any units."""
        return 1.0

    def is_toward_bound(self, y: Array, margins: Array) -> Array:
        """Whether y is at the bound of its range that the sign of each margin points to."""
        return np.where(margins > 0, y >= self.max_target, y <= self.min_target)

    def compute_offset_terms(self, y: Array, offset: Array) -> Array:
        """The values whose weighted mean ``estimate_intercept`` receives."""
        return offset

    def estimate_intercept(self, target_mean: float, term_mean: float) -> float:
        """A starting value for the null model with an offset."""
        return self.link.compute_predictor(target_mean) - term_mean


class Family(Loss):
    """An exponential dispersion family with a link.

    A subclass states its loss in log μ, which the chain rule extends to the links μ = η^k. With
    any other link, that argument is η itself.
    """

    link_names: tuple[str, ...] = ("log", "identity", "inverse", "sqrt")
    """The first is the default."""
    has_known_dispersion = False
    """Whether the dispersion is 1. Otherwise it is Pearson's estimate, and tests use t."""
    has_distribution = True
    """Whether it has ``compute_probabilities`` and ``compute_quantiles``."""
    is_binary = False
    """Whether a y of 0 and 1 holds class labels, by which folds are stratified."""
    is_convex = True
    """Whether the loss is convex in log μ for every y."""
    canonical_link_name: str | None = None
    power: float | None = None
    """Of the Tweedie family."""
    theta: float | None = None
    """Of the negative binomial family."""
    theta_stderr = math.nan

    def __init__(self, link: str = "auto") -> None:
        if link != "auto" and link not in self.link_names:
            raise ValueError(
                f"link must be {' or '.join(map(repr, ('auto', *self.link_names)))} for the "
                f"{self.name} family, not {link!r}."
            )
        self.link = LINKS[self.link_names[0] if link == "auto" else link]
        self.uses_expected_hessian = self.link.name == self.canonical_link_name
        """Whether ``compute_gradient_hessian`` returns the expected information."""
        if self.link.exponent:
            self.predictor_bounds, self.scales_margins = (0.0, math.inf), True
        self.has_exact_hessian = self.uses_expected_hessian or (
            self.is_convex and not self.link.exponent
        )

    @property
    def deviance_key(self) -> Hashable:
        """Equal for families whose ``scoring_loss`` can be compared."""
        return self.name.removeprefix("quasi"), self.power

    @abstractmethod
    def compute_variance(self, mean: Array) -> Array:
        """The variance function V(μ)."""

    @abstractmethod
    def _compute_loss(self, y: Array, log_mean: Array) -> Array: ...

    @abstractmethod
    def _compute_derivatives(self, y: Array, log_mean: Array) -> Derivatives: ...

    @abstractmethod
    def _create_kernel(self, weights: Array | None, offset: Array | None) -> FamilyKernel:
        """A compiled form of the two methods above."""

    def compute_loss(self, y: Array, eta: Array) -> Array:
        with np.errstate(all="ignore"):
            exponent = self.link.exponent
            losses = self._compute_loss(y, exponent * np.log(eta) if exponent else eta)
        if self.is_restricted:
            lower, upper = self.predictor_bounds
            losses[(eta <= lower) | (eta >= upper)] = np.inf
        return losses

    def compute_derivatives(self, y: Array, eta: Array) -> Derivatives:
        """In η."""
        with np.errstate(all="ignore"):
            if not (exponent := self.link.exponent):
                return self._compute_derivatives(y, eta)
            gradient, observed, expected = self._compute_derivatives(y, exponent * np.log(eta))
            slope = exponent / eta
            return (
                gradient * slope,
                (observed - gradient / exponent) * slope**2,
                expected * slope**2,
            )

    def compute_gradient_hessian(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """Where the second derivative can be 0 or less, the larger of it and its expected value.

        Fisher scoring, which uses the expected value alone, can diverge.
        """
        gradient, observed, expected = self.compute_derivatives(y, eta)
        return gradient, observed if self.has_exact_hessian else np.maximum(observed, expected)

    def create_kernel(self, weights: Array | None, offset: Array | None) -> FamilyKernel | None:
        if self.is_quadratic:
            return None
        kernel = self._create_kernel(weights, offset)
        kernel.link_exponent, kernel.uses_expected = self.link.exponent, not self.has_exact_hessian
        return kernel

    def compute_margin_slopes(self, eta: Array) -> Array | float:
        return 1 / eta if self.link.exponent else 1.0

    def compute_offset_terms(self, y: Array, offset: Array) -> Array:
        return self.link.compute_mean(offset) if isinstance(self.link, LogLink) else offset

    def estimate_intercept(self, target_mean: float, term_mean: float) -> float:
        if isinstance(self.link, LogLink):
            term_mean = self.link.compute_predictor(term_mean)
        return super().estimate_intercept(target_mean, term_mean)

    def compute_log_likelihood(
        self, deviance: float, total_weight: float, constant: float
    ) -> float | None:
        """``constant`` is the second of ``compute_constants``.

        None selects least squares' own. NaN means that the family has none.
        """
        return constant - deviance / 2 if self.has_known_dispersion else math.nan

    def compute_probabilities(
        self, y: Array, mean: Array, weights: Array | None, dispersion: float
    ) -> Probabilities | None:
        """The distribution of each y, for quantile residuals. None if the family defines none."""
        return None

    def compute_quantiles(
        self, probabilities: Array, mean: Array, weights: Array, dispersion: float
    ) -> Array:
        """The smallest y whose distribution function reaches each probability."""
        raise NotImplementedError

    def predict_mean(self, eta: Array) -> Array:
        """The inverse link, with a ValueError for a mean that overflows."""
        means = self.link.compute_mean(eta)
        if not math.isfinite(np.einsum("i->", means.ravel())) and np.isinf(means).any():
            first = tuple(np.argwhere(np.isinf(means))[0])
            raise ValueError(
                f"The prediction for row {first[0]} overflows: its linear predictor is "
                f"{eta[first]:.4g}. Check the units of that row of X, and that any offset is on "
                "the scale of the linear predictor."
            )
        return means


class FisherScoring(Loss):
    """A family's loss with the expected information as its Hessian, which inference uses."""

    def __init__(self, family: Family) -> None:
        self._family = family

    def compute_loss(self, y: Array, eta: Array) -> Array:
        return self._family.compute_loss(y, eta)

    def compute_gradient_hessian(self, y: Array, eta: Array) -> tuple[Array, Array]:
        gradient, _, expected = self._family.compute_derivatives(y, eta)
        return gradient, expected

    def create_kernel(self, weights: Array | None, offset: Array | None) -> FamilyKernel | None:
        kernel = self._family.create_kernel(weights, offset)
        if kernel is not None and not self._family.uses_expected_hessian:
            kernel.uses_observed, kernel.uses_expected = False, True
        return kernel
