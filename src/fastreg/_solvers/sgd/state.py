"""The options of stochastic gradient descent, the state that it resumes from, and its result."""

from dataclasses import dataclass

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._moments.columns import compute_column_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.types import Array
from fastreg._solvers.result import SolverOptions


@dataclass(slots=True, kw_only=True)
class SGDOptions(SolverOptions):
    tol: float | None  # type: ignore[assignment]
    """None runs ``max_iter`` epochs."""
    max_iter: int
    penalty: ElasticNetPenalty
    """Added to the mean loss, because the total weight of a stream is not known."""
    epsilon: float | None
    """The Huber threshold. Infinite for the squared loss; None estimates it from the residuals."""
    schedule: str
    eta0: float
    power_t: float
    batch_size: int
    average_start: int | None
    """The first step that the Polyak-Ruppert average includes."""
    n_iter_no_change: int
    verbose: bool

    @property
    def is_automatic(self) -> bool:
        return self.schedule == "auto"


def compute_dot(a: Array, b: Array) -> float:
    """NumPy's BLAS would start its threads for long vectors."""
    return float(a.dot(b) if len(a) < 10_000 else np.einsum("i,i", a, b))


@dataclass(frozen=True)
class Coefficients:
    coef: Array
    intercept: float

    def predict_at(self, point: Array) -> float:
        return self.intercept + compute_dot(point, self.coef)

    @staticmethod
    def from_point(point: Array, prediction: float, coef: Array) -> Coefficients:
        return Coefficients(coef, prediction - compute_dot(point, coef))


@dataclass(frozen=True)
class RunningMoments:
    """The weighted mean and variance of each column of [X y], over all rows so far."""

    n_samples: int
    total_weight: float
    mean: Array
    variance: Array

    @staticmethod
    def from_data(data: Dataset) -> RunningMoments:
        columns = compute_column_moments(data)
        mean = np.append(columns.mean, columns.y_mean)
        variance = np.append(columns.variance, columns.y_variance)
        return RunningMoments(data.n_rows, data.total_weight, mean, variance)

    def __add__(self, other: RunningMoments) -> RunningMoments:
        total = self.total_weight + other.total_weight
        fraction, delta = other.total_weight / total, other.mean - self.mean
        variance = (1 - fraction) * (self.variance + fraction * delta**2)
        variance += fraction * other.variance
        mean = self.mean + fraction * delta
        return RunningMoments(self.n_samples + other.n_samples, total, mean, variance)


@dataclass(frozen=True)
class SGDState:
    """Everything from which further epochs, or further rows, resume."""

    moments: RunningMoments
    estimate: Coefficients
    iterate: Coefficients
    """The result of the last step. ``estimate`` may be an average of iterates."""
    epsilon: float
    l1_applied: Array
    l1_cumulative: float = 0.0
    n_steps: int = 0
    n_averaged: float = 0.0


@dataclass(frozen=True)
class SGDResult:
    state: SGDState
    loss_history: Array
    """The objective after each epoch."""
    is_worse_than_mean: bool
    relative_gap: float = 0.0
    """If the fit did not converge, a lower bound on its relative distance from the minimum."""
    validation_history: Array | None = None
