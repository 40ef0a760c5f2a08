"""The quadratic model of a loss, which a Newton step minimizes."""

import math
from dataclasses import dataclass, replace

from fastreg._io.dataset import Dataset
from fastreg._moments.moments import Moments
from fastreg._runtime.types import Array

MAX_LOSS = 1e150
"""A larger loss counts as an overflow."""


@dataclass
class Expansion:
    """The loss to second order about a point. Where the loss overflows it has no other field.

    For one output it is least squares on the working residuals and weights, as ``moments`` or as
    ``rows``. For K classes it is ``negative_gradient``, with ``hessian`` or with ``rows`` whose y
    holds the probabilities.
    """

    loss: float
    min_weight: float = 0.0
    """A lower bound on the rows' working weights."""
    moments: Moments | None = None
    rows: Dataset | None = None
    negative_gradient: Array | None = None
    """Of shape (q, K), for the q columns [x − origin, 1], or for those times ``transform``."""
    hessian: Array | None = None
    """Of shape (K, q, K, q)."""
    transform: Array | None = None

    def __add__(self, other: Expansion) -> Expansion:
        loss = self.loss + other.loss
        if self.moments is not None and other.moments is not None:
            min_weight = min(self.min_weight, other.min_weight)
            return Expansion(loss, min_weight, self.moments + other.moments)
        if self.hessian is None or other.hessian is None:
            return Expansion(math.inf)
        assert self.negative_gradient is not None
        gradient, hessian = (
            self.negative_gradient + other.negative_gradient,
            self.hessian + other.hessian,
        )
        return replace(self, loss=loss, negative_gradient=gradient, hessian=hessian)
