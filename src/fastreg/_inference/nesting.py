"""Evidence that two fits have the same rows and nested columns, although neither keeps its rows.

A column's fingerprint is its absolute correlation with y. It does not depend on the column's name,
position, units or origin, or on the order of the rows, and it changes with any row. A least-squares
factor already determines it. A GLM's factor has the weights of its own fit, so a GLM records it:
for many rows in memory, from a subsample, which does depend on their order.
"""

from dataclasses import replace

import numpy as np

from fastreg._design.dense import DenseDesign
from fastreg._inference.inference import Inference
from fastreg._io.source import DataSource
from fastreg._moments.target_correlations import TargetCorrelations
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.newton.warm_start import take_subsample

RTOL = 1e-9

_TARGET_MOMENT_COUNT = 5
_IS_SAMPLED_INDEX = -_TARGET_MOMENT_COUNT - 1
_MAX_UNSAMPLED_ROWS = 50_000  # beyond them, another pass over X would add a tenth to a fit


def compute_fingerprints(source: DataSource, sums: TargetCorrelations | None) -> Array | None:
    """``Inference.column_fingerprints``, from ``sums`` or else a pass. None if they overflow."""
    data = source.dataset
    if is_sampled := sums is None and data is not None and data.n_rows > _MAX_UNSAMPLED_ROWS:
        assert data is not None
        columns = TargetCorrelations.from_data(take_subsample(data))
        sums = TargetCorrelations.from_data(replace(data, X=DenseDesign(data.y)))
    else:
        columns = sums = sums or source.map_reduce(TargetCorrelations.from_data)
    target_moments = sums.total_weight, sums.mean[-1], sums.variance[-1] ** 0.5, *sums.offset_sums
    fingerprints = np.concatenate(
        [np.abs(columns.compute_correlations()), [is_sampled], target_moments]
    )
    return fingerprints if np.isfinite(fingerprints).all() else None


def _compute_target_squares(inference: Inference) -> tuple[Array, Array]:
    """Each least-squares target's sum of squares about its mean, and a bound on its error."""
    whitening = inference.whitening
    total = np.square(inference.effects).sum(axis=0) + inference.deviance
    mean_squares = (not whitening.has_intercept) * whitening.total_weight * inference.target_mean**2
    return total - mean_squares, RTOL * total + 10 * inference.residual_rounding * np.sqrt(total)


def have_same_targets(small: Inference, large: Inference) -> bool:
    """Compares the row counts, and whatever both fits record of y, weights and offsets."""
    if (small.n_samples, small.n_targets) != (large.n_samples, large.n_targets):
        return False
    if not large.is_least_squares:
        first, second = small.column_fingerprints, large.column_fingerprints
        if first is None or second is None:
            return True
        weight, mean, deviation, _, offset_size = moments = second[-_TARGET_MOMENT_COUNT:]
        scales = np.repeat([weight, abs(mean) + deviation, offset_size], [1, 2, 2])
        return bool((np.abs(first[-_TARGET_MOMENT_COUNT:] - moments) <= RTOL * scales).all())
    (squares, error), (other_squares, other_error) = map(_compute_target_squares, (small, large))
    weight, tolerance = large.whitening.total_weight, error + other_error
    mean_tolerance = RTOL * np.sqrt(np.abs(squares) / weight) + 100 * EPS * abs(large.target_mean)
    return bool(
        abs(small.whitening.total_weight - weight) <= RTOL * weight
        and (np.abs(squares - other_squares) <= tolerance).all()
        and (np.abs(small.target_mean - large.target_mean) <= mean_tolerance).all()
    )


def _get_fingerprints(inference: Inference) -> tuple[Array, Array] | None:
    """Each column's fingerprint, and a bound on its error."""
    whitening = inference.column_whitening
    norms = np.sqrt(whitening.sums_of_squares)
    norms[norms == 0] = np.inf
    rounding = 10 * np.maximum(whitening.precision, EPS) * whitening.uncentered_norms / norms
    if not inference.is_least_squares:
        recorded = inference.column_fingerprints
        return None if recorded is None else (recorded[:_IS_SAMPLED_INDEX], RTOL + rounding)
    squares, error = _compute_target_squares(inference)
    products = whitening.compute_column_products(inference.effects)  # of X with y
    if not whitening.has_intercept:
        products -= whitening.total_weight * np.outer(whitening.mean, inference.target_mean)
    is_varied = squares > error
    return (
        (np.abs(products[:, is_varied]) / np.sqrt(squares[is_varied])).sum(axis=1) / norms,
        (error[is_varied] / squares[is_varied]).sum() + rounding * is_varied.sum(),
    )


def _is_sampled(inference: Inference) -> bool:
    recorded = inference.column_fingerprints
    return recorded is not None and bool(recorded[_IS_SAMPLED_INDEX])


def match_columns(small: Inference, large: Inference) -> Array | None:
    """Marks the pairs of a column of each fit that are equal. None without comparable records."""
    first, second = _get_fingerprints(small), _get_fingerprints(large)
    if first is None or second is None or _is_sampled(small) != _is_sampled(large):
        return None
    return np.abs(first[0][:, None] - second[0]) <= first[1][:, None] + second[1]


def spans_constant(inference: Inference) -> bool:
    """Whether the model has an intercept, or columns that add up to one."""
    whitening = inference.column_whitening
    if whitening.has_intercept:
        return True
    (leverage,) = whitening.leverage_form(DenseDesign(whitening.mean[None]))
    return abs(whitening.total_weight * leverage - 1) < RTOL
