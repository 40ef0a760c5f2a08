"""Tukey's bisquare (biweight) loss, which is constant beyond the threshold."""

import numpy as np

from fastreg._objective.losses.robust import RobustLoss
from fastreg._runtime.types import Array


class Bisquare(RobustLoss):
    name = "bisquare"
    default_threshold = 4.685
    is_convex = False

    def _compute_squares(self, u: Array) -> Array:
        """(u / threshold)², at most 1."""
        return np.square(u.clip(-self.threshold, self.threshold) / self.threshold)

    def compute_loss(self, u: Array) -> Array:
        squares = self._compute_squares(u)
        return self.threshold**2 / 6 * squares * (3 + squares * (squares - 3))

    def compute_weights(self, u: Array) -> Array:
        return np.square(1 - self._compute_squares(u))

    def compute_curvature(self, u: Array) -> Array:
        squares = self._compute_squares(u)
        return (1 - squares) * (1 - 5 * squares)
