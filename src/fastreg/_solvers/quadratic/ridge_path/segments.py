"""Segments of a ridge path: the fits at those alphas that one decomposition solves."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._runtime.types import Array
from fastreg._solvers.path_result import PathResult
from fastreg._solvers.result import SolverResult

type ResidualFunction = Callable[[slice], tuple[Array, Array]]
"""For a slice of rows: rows × alphas × targets residuals, and rows × alphas of 1 − leverage."""


@dataclass
class PathSegment:
    indices: Array
    """Of its alphas, in the path's list."""
    coefs: Array
    """Alphas × columns × targets."""
    intercepts: Array
    df: Array
    """The trace of the hat matrix, without the intercept. NaN if the solver does not find it."""
    result: SolverResult | None
    """At the smallest alpha, for its aliased columns and convergence."""

    def count_row_values(self, row_count: int) -> int:
        """The size of one row's intermediate results in leave-one-out."""
        count, column_count, target_count = self.coefs.shape
        return min(row_count, column_count) + count * target_count

    @classmethod
    def from_result(cls, index: int, result: SolverResult, df: float) -> Self:
        coefs, intercepts = result.coef[None], result.intercept[None]
        return cls(np.array([index]), coefs, intercepts, np.array([df]), result)


@dataclass
class SpectralSegment(PathSegment, ABC):
    """A segment with its hat matrix, whose entry (i, j) is a constant + wⱼ·zᵢ·inverse·zⱼ."""

    min_leverage_complement: ClassVar[float]
    """The value of 1 − leverage below which it has lost too many digits."""

    @abstractmethod
    def create_residual_function(self, data: Dataset) -> ResidualFunction: ...

    @abstractmethod
    def compute_sensitivity(self, data: Dataset, rows: Array, combination: Array) -> Array:
        """Rows × alphas: the derivative of ``combination @ coef`` by each row's target."""


def join_segments(segments: list[PathSegment], alphas: Array) -> PathResult:
    """The fits in the order of ``alphas``."""
    first = segments[0]
    coefs, intercepts, df = first.coefs, first.intercepts, first.df
    if not np.array_equal(first.indices, np.arange(len(alphas))):
        coefs, intercepts, df = (
            np.empty((len(alphas), *part.shape[1:])) for part in (coefs, intercepts, df)
        )
        for segment in segments:
            indices = segment.indices
            coefs[indices], intercepts[indices] = segment.coefs, segment.intercepts
            df[indices] = segment.df
    ones = np.ones(intercepts.shape, int)
    return PathResult(alphas, coefs, intercepts, 0.0 * ones, ones, ones > 0, df[:, None] * ones)
