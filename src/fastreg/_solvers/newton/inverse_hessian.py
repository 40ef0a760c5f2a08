"""Exact and approximate inverse Hessians, which precondition L-BFGS and conjugate gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastreg._runtime.types import Array

type Solve = Callable[[Array], Array]


@dataclass(slots=True)
class InverseHessian:
    """Of one linear predictor, in [coef, intercept], by block elimination."""

    solve: Solve
    """Inverts the block of the centered columns."""
    center: Array
    """The columns' mean less the origin, or zeros without an intercept."""
    weight: Any
    """The Hessian's diagonal entry for each intercept, or infinity without one."""

    def apply(self, vector: Array) -> Array:
        change = self.solve(vector[:-1] - self.center * vector[-1])
        return np.append(change, vector[-1] / self.weight - self.center.dot(change))

    def with_column_solve(self, solve: Solve) -> InverseHessian:
        """With another inverse of the block of the centered columns."""
        return replace(self, solve=solve)

    def scale(self, factor: float) -> Self:
        return replace(
            self, solve=lambda rhs: self.solve(rhs) * factor, weight=self.weight / factor
        )


@dataclass(slots=True)
class BlockInverseHessian(InverseHessian):
    """Of K classes, without the blocks between them. ``center`` has shape (p, K) or (p, 1)."""

    sums_to_zero: bool = True
    """Whether to remove the part of a step that is common to all classes, and has no effect."""

    def apply(self, vector: Array) -> Array:
        step = np.empty(vector.shape)
        step[:-1] = self.solve(vector[:-1] - self.center * vector[-1])
        step[-1] = vector[-1] / self.weight - np.einsum("jk,jk->k", self.center, step[:-1])
        if self.sums_to_zero:
            step -= (np.einsum("jk->j", step) / len(step.T))[:, None]
        return step


@dataclass(slots=True)
class JointInverseHessian(InverseHessian):
    """Of K classes. ``solve`` inverts the whole Hessian, intercepts included."""

    def apply(self, vector: Array) -> Array:
        return self.solve(vector)

    def with_column_solve(self, solve: Solve) -> InverseHessian:
        return BlockInverseHessian(solve, self.center, self.weight)
