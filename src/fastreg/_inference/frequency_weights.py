"""Weights that count rows: a fit then equals the fit to the repeated rows."""

from dataclasses import replace

import numpy as np

from fastreg._inference.inference import Inference
from fastreg._inference.whitened_products import Scorer
from fastreg._io.dataset import Dataset
from fastreg._objective.losses.base import Loss
from fastreg._runtime.types import Array

_MAX_TOTAL_COUNT = 2**53


def check_counts(data: Dataset) -> None:
    """Raise ValueError unless every weight is an integer."""
    weights = data.weights
    if weights is not None and (is_fraction := weights != np.rint(weights)).any():
        first = is_fraction.argmax()
        row = first if data.row_numbers is None else data.row_numbers[first]
        raise ValueError(
            f"weight_type='frequency' needs integer counts, but sample_weight is "
            f"{float(weights[first])!r} at row {row}. For precisions or sampling weights, use "
            "weight_type='precision'."
        )


def apply_frequency_weights(inference: Inference, total_weight: float) -> Inference:
    """The inference of the repeated rows, from that of the same weights as precisions."""
    if not inference.is_weighted:
        return inference
    if total_weight > _MAX_TOTAL_COUNT or not float(total_weight).is_integer():
        raise ValueError(
            "weight_type='frequency' needs integer counts that sum to at most 2**53, but "
            f"sample_weight sums to {float(total_weight)!r}."
        )
    row_count = int(total_weight)
    df_resid = inference.df_resid + (row_count - inference.n_samples)
    dispersion = inference.pearson_dispersion
    if dispersion is not None and df_resid > 0:
        dispersion = dispersion * inference.df_resid / df_resid if inference.df_resid else 0.0
    return replace(
        inference,
        n_samples=row_count,
        df_resid=df_resid,
        log_weight_sum=0.0,
        is_weighted=False,
        has_frequency_weights=True,
        pearson_dispersion=dispersion,
    )


def get_counts(inference: Inference, data: Dataset) -> Array | None:
    """How often each row is repeated. None if every row counts once."""
    return data.weights if inference.has_frequency_weights else None


def score_single_copies(
    inference: Inference, scorer: Scorer, data: Dataset
) -> tuple[Array, Array | None]:
    """A ``Scorer`` for one copy of each repeated row."""
    scores, weights = scorer(data)
    if (counts := get_counts(inference, data)) is None or weights is None:
        return scores, weights
    return scores / counts[:, None], weights / counts


def sum_repeated_constants(loss: Loss, data: Dataset) -> float:
    """The log-likelihood constant of the repeated rows, for a loss whose weights are trials."""
    y = data.y[:, 0]
    counts = np.ones(len(y), np.int64) if data.weights is None else data.weights.astype(np.int64)
    powers = (1 << bit for bit in range(int(counts.max()).bit_length()))
    return sum(power * loss.compute_constants(y[counts & power > 0], None)[1] for power in powers)
