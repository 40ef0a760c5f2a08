"""The check (pinball) loss: ρ(r) = r·quantile for r ≥ 0, and r·(quantile − 1) otherwise."""

import numpy as np

from fastreg._runtime.types import Array


def compute_check_losses(residuals: Array, quantiles: Array) -> Array:
    """ρ of each residual, whose last axis has an entry for each quantile."""
    return residuals * (quantiles - (residuals < 0))


def compute_null_losses(y: Array, weights: Array | None, quantiles: Array) -> Array:
    """Σ w·ρ(y − constant) at the best constant, for each quantile."""
    if weights is None:
        y = np.sort(y)
        indices = np.maximum(np.ceil(quantiles * len(y)).astype(np.intp) - 1, 0)
        weights = np.broadcast_to(1.0, len(y))
    else:
        order = np.argsort(y)
        y, weights = y[order], weights[order]
        totals = np.cumsum(weights)
        indices = np.searchsorted(totals[:-1], quantiles * totals[-1])
    return np.array(
        [
            quantile * np.einsum("i,i", weights[index:], y[index:] - y[index])
            + (1 - quantile) * np.einsum("i,i", weights[:index], y[index] - y[:index])
            for quantile, index in zip(quantiles, indices, strict=True)
        ]
    )
