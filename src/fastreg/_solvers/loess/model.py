"""LOESS (Cleveland, 1979): the fit, its bisquare robustness iterations, and prediction."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from fastreg._design.base import Design
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.loess.mesh import ErrorBound, Mesh, interpolate_fits, prefers_direct_fit
from fastreg._solvers.loess.neighbors import LocalFitOptions, NeighborSearch
from fastreg._solvers.loess.smoother import (
    FIT,
    LEVERAGE,
    SLOPES,
    VARIANCE,
    Smoother,
    WeightedTargets,
)
from fastreg._solvers.loess.training_data import TrainingData, compute_median

# Slopes, leverages and standard errors are rougher than the fit, and are needed less precisely.
_SECONDARY_TOL_FACTOR = 10
_RESIDUAL_SAMPLE_SIZE = 48  # that estimate the median residual


@dataclass(frozen=True)
class LoessModel:
    training: TrainingData
    options: LocalFitOptions
    robustness: Array | None
    """Each point's weight from the last robustness iteration, if there was one."""
    fitted: Array
    """At the training points, with ``y_center`` subtracted."""
    mesh: Mesh | None
    tol: float | None
    """The interpolation tolerance, relative to sd(y); None where the model is exact."""
    error: float
    """The largest error found in the interpolated fit, relative to sd(y)."""

    @cached_property
    def _smoother(self) -> Smoother:
        """Cached with its tree, so that a later prediction need not read every point."""
        return create_smoother(self.training, self.options, self.robustness)

    @cached_property
    def _variance_smoother(self) -> Smoother:
        targets = create_weighted_targets(self.training, self.robustness, with_variances=True)
        return Smoother(self._smoother.search, targets)

    def __getstate__(self) -> dict[str, Any]:
        """Without the smoothers, whose trees belong to one SIMD level."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def predict(self, X: Array) -> Array:
        queries, smoother = self.training.standardize_queries(X), self._smoother
        values = self.mesh.evaluate(smoother, queries)[0] if self.mesh else smoother.smooth(queries)
        return values[FIT] + self.training.y_center

    def compute_local_coef(self, design: Design) -> Array:
        """The fit and its slopes in the units of X, as n × (1 + p)."""
        fit, outputs = self._predict_outputs(design.to_dense(), SLOPES + design.shape[1])
        return np.column_stack([fit, outputs[SLOPES:].T / self.training.scale])

    def predict_with_variance(self, design: Design) -> Array:
        """The fit and its variance when σ is 1, as n × 2."""
        fit, outputs = self._predict_outputs(design.to_dense(), VARIANCE + 1)
        return np.array([fit, outputs[VARIANCE]]).T

    def _predict_outputs(self, X: Array, n_outputs: int) -> tuple[Array, Array]:
        """The predictions, and the first ``n_outputs`` of their results."""
        if not len(X):
            return np.empty(0), np.empty((n_outputs, 0))
        queries = self.training.standardize_queries(X)
        values = smooth_within_tol(self._variance_smoother, queries, n_outputs, self.tol)[0]
        return self.predict(X) if self.mesh else values[FIT] + self.training.y_center, values


def fit_loess(
    training: TrainingData,
    options: LocalFitOptions,
    robust_iter: int,
    tol: float | None,
    n_outputs: int = 1,
) -> tuple[LoessModel, Array]:
    """The model, and the first ``n_outputs`` of its result at each point."""
    search, robustness = NeighborSearch(training, options), None
    for remaining_passes in range(robust_iter, -1, -1):
        smoother = Smoother(search, create_weighted_targets(training, robustness))
        pass_tol = _compute_robustness_tol(smoother, tol) if remaining_passes else tol
        values, mesh, error = smooth_within_tol(smoother, training.points, n_outputs, pass_tol)
        updated = _compute_robustness_weights(training, values[FIT]) if remaining_passes else None
        if updated is None:
            break
        robustness = updated
    tol = None if mesh is None else pass_tol
    if error > 0:
        error /= float(training.y.std())
    return LoessModel(training, options, robustness, values[FIT], mesh, tol, error), values


def fit_and_predict(
    training: TrainingData, options: LocalFitOptions, robust_iter: int, tol: float | None, X: Array
) -> Array:
    """Predictions from a new model, without fitting at its own points unless that is needed."""
    if robust_iter == 0 and (
        tol is None or prefers_direct_fit(NeighborSearch(training, options), len(training.y))
    ):
        return LoessModel(training, options, None, np.empty(0), None, None, 0.0).predict(X)
    return fit_loess(training, options, robust_iter, tol)[0].predict(X)


def create_smoother(
    training: TrainingData, options: LocalFitOptions, robustness: Array | None
) -> Smoother:
    targets = create_weighted_targets(training, robustness)
    return Smoother(NeighborSearch(training, options), targets)


def create_weighted_targets(
    training: TrainingData, robustness: Array | None, with_variances: bool = False
) -> WeightedTargets:
    """With variances, a result's VARIANCE is the variance of its fit when σ is 1."""
    prior = WeightedTargets(training.y, training.weights, training.weights)
    if robustness is None:
        return prior
    weights = training.weights * robustness
    variances = weights * robustness if with_variances else weights
    return WeightedTargets(training.y, weights, variances, prior)


def smooth_within_tol(
    smoother: Smoother, queries: Array, n_outputs: int, tol: float | None
) -> tuple[Array, Mesh | None, float]:
    """One pass, interpolated within ``tol`` if that is given and saves time."""
    if tol is None or prefers_direct_fit(smoother.search, queries.shape[1]):
        return smoother.smooth(queries, n_outputs), None, 0.0
    error_bound = _create_error_bound(smoother.search.training, smoother.targets, n_outputs, tol)
    return interpolate_fits(smoother, queries, n_outputs, error_bound, tol)


def _compute_robustness_tol(smoother: Smoother, tol: float | None) -> float | None:
    """Robustness weights depend on the error relative to the median residual, not to sd(y)."""
    search, targets = smoother.search, smoother.targets
    if tol is None or prefers_direct_fit(search, search.n_points):
        return tol
    indices = np.random.default_rng(0).integers(search.n_points, size=_RESIDUAL_SAMPLE_SIZE)
    fitted = smoother.smooth(search.training.points[:, indices])[FIT]
    median, deviation = compute_median(np.abs(targets.y[indices] - fitted)), float(targets.y.std())
    # With no scale for the residuals, this pass is the last.
    return tol * median / deviation if 1e-9 * search.training.y_scale < median < deviation else tol


def _create_error_bound(
    training: TrainingData, targets: WeightedTargets, n_outputs: int, tol: float
) -> ErrorBound:
    deviation = targets.y.std()
    if targets.fallback is not None:
        # Outliers that have lost their weight must not loosen the tolerance.
        deviation = min(deviation, targets.y[targets.weights > 0].std())
    absolute, relative = np.zeros((n_outputs, 1)), np.zeros((n_outputs, 1))
    absolute[FIT] = tol * deviation
    relative[LEVERAGE : VARIANCE + 1] = _SECONDARY_TOL_FACTOR * tol
    if n_outputs > SLOPES:
        extent = np.maximum(training.points.std(axis=1), EPS)
        absolute[SLOPES:, 0] = _SECONDARY_TOL_FACTOR * tol * deviation / extent
    return lambda values: absolute + relative * np.abs(values) + 1e-300


def _compute_robustness_weights(training: TrainingData, fitted: Array) -> Array | None:
    """Robustness weights, or None if most residuals are zero, which leaves no scale for them."""
    residuals = training.y - fitted
    np.abs(residuals, out=residuals)
    median_residual = compute_median(residuals)
    if median_residual <= 1e-9 * training.y_scale + EPS * abs(training.y_center):
        return None
    residuals /= 6 * median_residual  # in place, as are the steps to (1 − min(u, 1)²)²
    np.square(np.minimum(residuals, 1, out=residuals), out=residuals)
    return np.square(np.subtract(1, residuals, out=residuals), out=residuals)
