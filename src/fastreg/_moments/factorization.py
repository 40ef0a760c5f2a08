"""Moments with a triangular factor that is as accurate as QR, and their update by a few rows."""

from dataclasses import replace

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._kernels.qr import update_centered_qr
from fastreg._moments.deflation import factor_by_deflation, factor_by_householder
from fastreg._moments.moments import Moments, compute_factored_moments, create_moments
from fastreg._moments.scatter import Scatter

_MAX_ROTATED_ROWS = 16


def update_moments(moments: Moments, data: Dataset) -> Moments:
    """``moments + compute_factored_moments(data)``, but a few rows are added by a QR update."""
    _, weight, log_weights = data.weight_summary
    # Rows with more weight than the previous total would move the mean far from its origin.
    is_small = 0 < data.n_rows <= _MAX_ROTATED_ROWS < moments.n_samples
    if not (is_small and weight <= moments.total_weight and data.y.shape[1] == moments.n_targets):
        return moments + compute_factored_moments(data)
    r_factor, offset = np.array(moments.triangle, order="F"), moments.offset.copy()
    rows, previous_weight = data.joined.rows, moments.total_weight
    if not update_centered_qr(
        r_factor, moments.origin, offset, previous_weight, rows, data.weights
    ):
        data.raise_non_finite()
    return Moments(
        moments.n_samples + data.n_rows,
        previous_weight + weight,
        moments.origin,
        offset,
        r_factor,
        True,
        np.maximum(moments.precision, data.joined.precision),
        moments.n_targets,
        moments.schema.merge(previous_weight / (previous_weight + weight), data.schema),
        moments.log_weight_sum + log_weights,
        moments.is_weighted or data.weights is not None,
        moments.n_dropped + data.n_dropped,
    )


def factorize_moments(moments: Moments, data: Dataset) -> Moments:
    """Factor the data's moments, reading the data again for the digits that they have lost."""
    if moments.is_factored:
        return moments
    scatter = Scatter(moments.origin, moments.offset, moments.products, False)
    r_factor = factor_by_deflation(scatter, data)
    if r_factor is None:
        return factorize_householder(moments, data)
    return replace(moments, products=r_factor, is_factored=True)


def factorize_householder(moments: Moments, data: Dataset) -> Moments:
    return create_moments(data, *factor_by_householder(moments.mean, data))
