"""The covariance of an M-estimate, in the coordinates that whiten the least-squares design."""

from dataclasses import replace
from functools import partial

import numpy as np

from fastreg._inference.inference import Inference
from fastreg._inference.whitened_products import sum_whitened_products
from fastreg._io.dataset import Dataset
from fastreg._objective.losses.robust import RobustLoss
from fastreg._runtime.matmul import matmul
from fastreg._runtime.types import Array
from fastreg._solvers.robust.residuals import sum_terms
from fastreg._solvers.robust.solver import RobustFit

_MIN_CURVATURE = 1e-8  # relative to that of least squares


def create_m_inference(least_squares: Inference, loss: RobustLoss, fit: RobustFit) -> Inference:
    """Huber's covariance, as ``MASS::summary.rlm``: a multiple of that of least squares."""
    whitening, n, df = least_squares.whitening, least_squares.n_samples, least_squares.df_resid
    squares, dispersion = 0.0, 0.0 if df else np.nan
    if df and not fit.is_exact:
        sums = fit.residuals.map_reduce(
            partial(sum_terms, partial(_compute_terms, loss), fit.scale)
        )
        squares = float(sums[0]) * fit.scale**2
        mean, mean_square = sums[1:] / whitening.total_weight
        with np.errstate(divide="ignore", invalid="ignore"):
            correction = 1 + (n - df) * (mean_square - mean**2) / ((n - 1) * mean**2)
        dispersion = float(squares / df * (correction / mean) ** 2) if mean > 0 else np.nan
    centered_mean = (whitening.origin - fit.point.origin) + whitening.mean_remainder
    return replace(
        least_squares,
        coef=fit.point.coef[:, None],
        target_mean=fit.point.intercept + np.einsum("j,j", centered_mean, fit.point.coef)[None],
        deviance=np.array([squares]),
        pearson_dispersion=dispersion,
    )


def _compute_terms(loss: RobustLoss, u: Array) -> Array:
    """ψ², ψ′ and ψ′²."""
    curvature = loss.compute_curvature(u)
    return np.array([np.square(u * loss.compute_weights(u)), curvature, np.square(curvature)])


def apply_curvature(inference: Inference, loss: RobustLoss, fit: RobustFit) -> Inference:
    """Complete a sandwich with its bread, the inverse of Σ w·ψ′·x·xᵀ."""
    if inference.meat is None:
        return inference
    split = partial(_split_curvature, loss, fit.scale)
    positive, negative = sum_whitened_products(inference.whitening, fit.residuals, split, 2)
    curvatures, vectors = np.linalg.eigh(positive - negative)
    is_flat = curvatures < _MIN_CURVATURE
    bread = matmul(vectors / np.where(is_flat, 1, curvatures), vectors.T)
    directions = inference.unidentified_directions
    if directions is not None or is_flat.any():
        earlier = [] if directions is None else [matmul(bread, directions)]
        spanning = np.hstack([vectors[:, is_flat], *earlier])
        basis, sizes, _ = np.linalg.svd(spanning, full_matrices=False)
        directions = basis[:, sizes > _MIN_CURVATURE**0.5]
    meat = matmul(bread, matmul(inference.meat[0], bread))[None]
    return replace(inference, meat=meat, unidentified_directions=directions)


def _split_curvature(loss: RobustLoss, scale: float, data: Dataset) -> Array:
    """The positive and negative parts of w·ψ′, since cross-products need weights of one sign."""
    curvature = loss.compute_curvature(data.y[:, 0] / scale)
    if data.weights is not None:
        curvature *= data.weights
    return np.maximum([curvature, -curvature], 0)
