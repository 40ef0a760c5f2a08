"""Huber's loss: quadratic up to the threshold, and linear beyond it."""

import numpy as np

from fastreg._objective.losses.robust import RobustLoss
from fastreg._runtime.types import Array


class Huber(RobustLoss):
    name = "huber"
    default_threshold = 1.345
    is_convex = True

    def compute_loss(self, u: Array) -> Array:
        clipped = u.clip(-self.threshold, self.threshold)
        return clipped * (u - 0.5 * clipped)

    def compute_weights(self, u: Array) -> Array:
        return self.threshold / np.maximum(np.abs(u), self.threshold)

    def compute_curvature(self, u: Array) -> Array:
        return (np.abs(u) <= self.threshold).astype(np.float64)
