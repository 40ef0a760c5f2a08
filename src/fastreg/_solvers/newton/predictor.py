"""The linear predictor of a fit, or the change that a step makes to it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._io.dataset import Dataset
from fastreg._runtime.types import Array
from fastreg._solvers.result import SolverResult


@dataclass(slots=True)
class LinearPredictor:
    """intercept + (x − origin)·coef. An origin near the rows avoids cancellation.

    For K > 1 outputs, ``coef`` is p × K and ``intercept`` has K entries. One output has no such
    axis, since a float costs small fits much less than an array of one.
    """

    origin: Array
    intercept: Any
    coef: Array

    @staticmethod
    def from_result(result: SolverResult) -> LinearPredictor:
        origin = np.zeros(len(result.coef)) if result.origin is None else result.origin
        if len(result.intercept) > 1:
            return LinearPredictor(origin, result.intercept, result.coef)
        return LinearPredictor(origin, float(result.intercept[0]), result.coef[:, 0])

    def get_matrices(self) -> tuple[Array, Array]:
        """``coef`` and ``intercept`` with shapes (p, K) and (K,), for any K."""
        if self.coef.ndim > 1:
            return self.coef, self.intercept
        return self.coef[:, None], np.array([self.intercept])

    def store_in(self, result: SolverResult) -> SolverResult:
        (result.coef, result.intercept), result.origin = self.get_matrices(), self.origin
        return result

    def add_step(self, step: LinearPredictor, length: float = 1.0) -> LinearPredictor:
        """Both must have the same origin."""
        intercept = self.intercept + length * step.intercept
        return LinearPredictor(self.origin, intercept, self.coef + length * step.coef)

    def evaluate_at(self, x: Array | float) -> Any:
        return self.intercept + np.einsum("j,j...", x - self.origin, self.coef)

    def with_origin(self, origin: Array) -> LinearPredictor:
        return LinearPredictor(origin, self.evaluate_at(origin), self.coef)

    def predict(self, design: Design) -> Array:
        origin = self.origin if self.origin.any() else None
        coef, intercept = self.get_matrices()
        eta = design.dot(coef, origin, np.ascontiguousarray(intercept))
        return eta if self.coef.ndim > 1 else eta[:, 0]

    def predict_with_offset(self, data: Dataset) -> Array:
        eta, offset = self.predict(data.X), data.extras.get("offset")
        return eta if offset is None else np.add(eta, offset, out=eta)


def compute_column_magnitudes(values: Array) -> Array:
    """The largest magnitude in each row of an array that is shaped like ``coef``."""
    return np.abs(values) if values.ndim == 1 else np.abs(values.T, order="C").max(axis=0)
