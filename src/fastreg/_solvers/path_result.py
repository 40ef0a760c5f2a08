"""The result of a regularization path, common to all solvers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastreg._objective.losses.base import Loss
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array


@dataclass(slots=True)
class PathResult:
    """The fits of K targets at A penalties, in the user's units."""

    alphas: Array
    coefs: Array
    """Of shape (A, p, K). The other arrays have shape (A, K)."""
    intercepts: Array
    dual_gaps: Array
    """Per unit of weight."""
    n_iter: Array
    converged: Array
    df: Array | None = None
    """The degrees of freedom, unless they are the numbers of nonzero coefficients."""
    aliased: Array | None = None
    """Mask of the linearly dependent columns of an unpenalized fit."""
    losses: list[Loss] | None = None
    """Each fit's loss, if that has a parameter which the fit estimates."""

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """The fits of several paths in turn. Each has ``df``."""
        names = "alphas", "coefs", "intercepts", "dual_gaps", "n_iter", "converged", "df"
        arrays: list[Any] = [np.concatenate([getattr(x, name) for x in parts]) for name in names]
        path = cls(*arrays)
        path.losses = [loss for part in parts for loss in part.losses or ()] or None
        return path

    @classmethod
    def allocate(cls, alphas: Array, n_columns: int, n_targets: int) -> Self:
        """A path of zeros, in which each fit's coefficients are contiguous."""
        shape, size = (len(alphas), n_targets), n_columns * n_targets
        description = f"A path of {len(alphas):,} × {size:,} coefficients"
        require_memory(len(alphas) * size, description, "Use fewer alphas.")
        coefs = np.zeros((*shape, n_columns)).swapaxes(1, 2)
        n_iter, converged = np.zeros(shape, int), np.ones(shape, bool)
        return cls(alphas, coefs, np.zeros(shape), np.zeros(shape), n_iter, converged)
