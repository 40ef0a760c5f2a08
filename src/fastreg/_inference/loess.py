"""The statistics of a LOESS model, as R's ``loess(statistics="exact")`` defines them.

L is the hat matrix before any robustness iteration, and Q = (I − L)ᵀ(I − L).
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import dsyrk

from fastreg._runtime.types import Array
from fastreg._solvers.loess.model import LoessModel, create_smoother, fit_loess, smooth_within_tol
from fastreg._solvers.loess.neighbors import LocalFitOptions, NeighborSearch
from fastreg._solvers.loess.smoother import FIT, LEVERAGE, VARIANCE, Smoother, WeightedTargets
from fastreg._solvers.loess.training_data import TrainingData, compute_median

_MAX_DENSE_ROWS = 2000  # up to here, tr Q² is computed from the dense hat matrix


@dataclass(frozen=True)
class LoessStatistics:
    trace: float
    """tr L."""
    squared_norm: float
    """tr LᵀL."""
    residual_df: float
    """tr Q."""
    residual_scale: float
    """NaN if the fit passes through every point."""


def compute_statistics(model: LoessModel) -> LoessStatistics:
    training, weights = model.training, model.training.weights
    y = training.y if model.robustness is None else _compute_pseudovalues(model, model.robustness)
    smoother = Smoother(
        NeighborSearch(training, model.options), WeightedTargets(y, weights, weights**2)
    )
    values = smooth_within_tol(smoother, training.points, VARIANCE + 1, model.tol)[0]
    trace = float(np.einsum("i,i", weights, values[LEVERAGE]))
    squared_norm = float(values[VARIANCE].sum())
    residual_df = len(y) - 2 * trace + squared_norm
    if residual_df < 1e-8 * len(y):
        return LoessStatistics(trace, squared_norm, 0.0, math.nan)
    residuals = y - (model.fitted if model.robustness is None else values[FIT])
    scale = math.sqrt(np.einsum("i,i,i", weights, residuals, residuals) / residual_df)
    return LoessStatistics(trace, squared_norm, residual_df, scale)


def _compute_pseudovalues(model: LoessModel, robustness: Array) -> Array:
    """fit + ψ(residual) / mean ψ′, whose non-robust fit has the variance of the robust fit."""
    residuals = model.training.y - model.fitted
    magnitudes = np.abs(residuals) * np.sqrt(model.training.weights)
    limit, slopes = 6 * compute_median(magnitudes), np.sqrt(robustness)
    if limit > 0:
        slopes *= 1 - 5 * (magnitudes / limit) ** 2
    mean_slope = slopes.mean()
    return model.fitted + robustness * residuals / (mean_slope if mean_slope > 0 else 1.0)


def compute_lookup_df(model: LoessModel, statistics: LoessStatistics) -> float:
    """(tr Q)² / tr Q², the degrees of freedom of a fit's t distribution."""
    n = len(model.fitted)
    if statistics.residual_df == 0:
        return 0.0
    if n <= _MAX_DENSE_ROWS:
        hat = create_smoother(model.training, model.options, None).compute_hat_matrix()
        hat.flat[:: n + 1] -= 1
        upper = dsyrk(1.0, hat.T)
        return statistics.residual_df**2 / float(
            2 * np.einsum("ij,ij", upper, upper) - np.einsum("ii,ii", upper, upper)
        )
    # Were L symmetric, tr Q² would be tr (I − L)⁴. For a smoother, tr Lᵏ falls as a power of k.
    trace = statistics.trace
    power = math.log2(min(1.0, statistics.squared_norm / trace))
    fourth = n - trace * (4 - 6 * 2**power + 4 * 3**power - 4**power)
    return statistics.residual_df**2 / max(fourth, statistics.residual_df**2 / n)


def compute_leave_one_out_residuals(
    training: TrainingData, options: LocalFitOptions, robust_iter: int, tol: float | None
) -> tuple[Array, Array]:
    """By training row, the residual of the fit without it and that of the fit with it.

    The radii and the robustness weights are those of the full fit.
    """
    model, values = fit_loess(training, options, robust_iter, tol, LEVERAGE + 1)
    smoother = create_smoother(training, options, model.robustness)
    residuals = training.y - model.fitted
    remainder = 1 - smoother.targets.weights * values[LEVERAGE]
    # At a leverage near 1, the division loses too many digits, so the point is refitted.
    high_leverage = np.flatnonzero(~(remainder > 0.01))
    remainder[high_leverage] = 1
    held_out = residuals / remainder
    if high_leverage.size:
        refits = smoother.fit_leave_one_out(high_leverage)
        held_out[high_leverage] = training.y[high_leverage] - refits
    return training.restore_row_order(held_out), training.restore_row_order(residuals)
