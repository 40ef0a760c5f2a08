"""The interface of the losses of M-estimation, which limit the influence of large residuals."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from fastreg._runtime.types import Array


@dataclass(frozen=True)
class RobustLoss(ABC):
    """ρ(u), for residuals u in units of the scale, with derivative ψ. Near 0 it is u²/2.

    It is not a ``Loss``, because the scale is estimated with the coefficients.
    """

    name: ClassVar[str]
    default_threshold: ClassVar[float]
    """That of 95% efficiency for normal errors."""
    is_convex: ClassVar[bool]

    threshold: float

    @abstractmethod
    def compute_loss(self, u: Array) -> Array: ...

    @abstractmethod
    def compute_weights(self, u: Array) -> Array:
        """ψ(u)/u, from 0 to 1: the weights of iteratively reweighted least squares."""

    @abstractmethod
    def compute_curvature(self, u: Array) -> Array:
        """ψ′(u)."""
