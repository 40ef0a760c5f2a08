"""The normal equations as a linear operator, and preconditioned conjugate gradients on it."""

import math
from dataclasses import dataclass

import numpy as np

from fastreg._design.base import Design
from fastreg._runtime.threads import raise_if_cancelled
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.quadratic.tridiagonal import TridiagonalForm

MIN_RESIDUAL = 1e-13
"""Relative. It is just above the rounding error of a product with the residuals."""


@dataclass
class NormalOperator:
    """The matrix (X − origin)ᵀ·W·(X − origin) + diag(l2), which is never formed."""

    design: Design
    origin: Array | None
    weights: Array | None
    remaining_iterations: int = 0
    """Each iteration of ``solve`` decrements it."""
    l2: Array | float = 0.0
    damping: Array | float = 0.0
    """Added to the diagonal in ``solve``. It shortens steps, and is not part of the problem."""

    def multiply(self, coef: Array, damping: Array | float = 0.0) -> Array:
        raise_if_cancelled()
        product = self.design.normal_dot(coef, self.origin, self.weights)
        return product + (self.l2 + damping) * coef

    def solve(
        self, rhs: Array, divisors: Array, atol: float = 0, rtol: float = MIN_RESIDUAL
    ) -> tuple[Array, float]:
        """Run conjugate gradients from zero, on the columns divided by ``divisors``.

        Returns the solution and the smallest Ritz value, an estimate of the smallest eigenvalue.
        """
        scale = 1 / divisors
        solution, residual = np.zeros(len(rhs)), rhs * scale
        direction, squares = residual.copy(), residual.dot(residual)
        threshold, curvatures, ratios = max(atol**2, rtol**2 * squares), [], []
        while squares > threshold and self.remaining_iterations > 0:
            self.remaining_iterations -= 1
            image = self.multiply(direction * scale, self.damping) * scale
            if not (curvature := direction.dot(image) / squares) > 0:
                return solution * scale, EPS**2
            solution += direction / curvature
            residual -= image / curvature
            previous_squares, squares = squares, residual.dot(residual)
            direction *= squares / previous_squares
            direction += residual
            curvatures.append(curvature)
            ratios.append(squares / previous_squares)
        return solution * scale, _compute_min_ritz_value(np.array(curvatures), np.array(ratios))

    def compute_negative_gradient(self, coef: Array, target: Array) -> tuple[Array, float]:
        """Of the penalized objective, from the residuals. Also returns their sum of squares."""
        residuals = target - self.design.dot(coef[:, None], self.origin)[:, 0]
        weighted = residuals if self.weights is None else residuals * self.weights
        products = self.design.transposed_dot(weighted[:, None], self.origin)[:, 0]
        return products - self.l2 * coef, float(weighted.dot(residuals))

    @property
    def weight_ratio(self) -> float:
        """The smallest weight over the mean. It converts a weighted squared error to any row's."""
        return 1.0 if self.weights is None else float(self.weights.min() / self.weights.mean())


def _compute_min_ritz_value(curvatures: Array, ratios: Array) -> float:
    """The smallest eigenvalue of the Lanczos tridiagonal matrix that the step lengths define."""
    if not curvatures.size:
        return math.inf
    diagonal = curvatures + np.append(0, (ratios * curvatures)[:-1])
    tridiagonal = TridiagonalForm(np.empty(0), diagonal, (np.sqrt(ratios) * curvatures)[:-1])
    return max(tridiagonal.compute_extreme_eigenvalues()[0], EPS * diagonal.max())
