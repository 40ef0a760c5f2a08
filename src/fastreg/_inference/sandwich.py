"""Sandwich (Huber-White) covariances: robust to unequal variances, clusters or autocorrelation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations

import numpy as np
from scipy.linalg import eigh

from fastreg._inference.autocorrelation import (
    get_groups,
    number_rows,
    repeat_rows,
    resolve_max_lag,
    sum_lagged_products,
)
from fastreg._inference.frequency_weights import get_counts, score_single_copies
from fastreg._inference.hypothesis_tests import SINGULAR_RTOL
from fastreg._inference.identification import find_unidentified_directions, is_nearly_singular
from fastreg._inference.inference import Inference
from fastreg._inference.influence import compute_residual_variance_fraction
from fastreg._inference.score_sums import (
    CellSums,
    RowScores,
    intersect_labels,
    sum_cell_products,
)
from fastreg._inference.whitened_products import Scorer, sum_whitened_products
from fastreg._io.cluster_columns import get_cluster_names, get_column_name
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels, validate_labels
from fastreg._io.source import DataSource, MemorySource
from fastreg._runtime.matmul import matmul
from fastreg._runtime.threads import call_lapack
from fastreg._runtime.types import Array

TIME_COV_TYPES = ("newey-west", "driscoll-kraay")
COV_TYPES = ("classical", "HC0", "HC1", "HC2", "HC3", "cluster", *TIME_COV_TYPES)

type _ScoreFactory = Callable[[Dataset], RowScores]
type _KeyGetter = Callable[[Dataset], list[str]]


@dataclass(frozen=True)
class ScoreProducts:
    """The middle of a sandwich, before its small-sample factor and any repair."""

    cov_type: str
    meat: Array
    """A matrix for each score, in whitened coordinates."""
    clusters: dict[str, Labels] = field(default_factory=dict)
    """The label columns within whose levels the scores were summed, by their key in ``extras``."""
    max_lag: int | None = None
    n_periods: int | None = None
    one_way_meats: Array | None = None
    """For multi-way clusters, the ``meat`` of each column alone."""


def add_robust_covariance(
    inference: Inference,
    cov_type: str,
    source: DataSource,
    scorer: Scorer,
    max_lag: int | None = None,
    nested_parameter_count: int = 0,
) -> Inference:
    """Makes one pass over the training rows, and a few more if the covariance is singular."""
    if not inference.whitening.n_parameters:
        return inference
    products = sum_scores(inference, cov_type, source, scorer, max_lag)
    # A multi-way sum is often indefinite, but an unidentified direction makes a term singular too.
    is_identified = products.one_way_meats is not None and not any(
        _has_singular_target(meat, inference) for meat in products.one_way_meats
    )
    return finish_covariance(
        inference, products, source, scorer, nested_parameter_count, is_identified
    )


def _has_singular_target(meat: Array, inference: Inference) -> bool:
    return any(map(is_nearly_singular, meat, inference.dispersion, strict=True))


def sum_scores(
    inference: Inference,
    cov_type: str,
    source: DataSource,
    scorer: Scorer,
    max_lag: int | None = None,
    score_count: int | None = None,
) -> ScoreProducts:
    """One pass over the rows. ``scorer`` gives ``score_count`` columns, or one for each target."""
    whitening, count = inference.whitening, score_count or inference.n_targets
    create_scores = partial(RowScores, whitening=whitening, scorer=scorer, count=count)
    if cov_type == "cluster":
        if source.dataset is None:
            return _sum_cluster_scores(
                _sum_cells(inference, source, create_scores, get_cluster_names)
            )
        return _sum_cluster_scores([create_scores(source.dataset)])
    if cov_type == "driscoll-kraay":
        source = _add_default_time(inference, source)
        periods = _sum_cells(inference, source, create_scores, lambda _: ["time"])
        products = _sum_lagged_scores(cov_type, periods, max_lag)
        return replace(products, clusters=periods[0].data.input_labels)
    if cov_type == "newey-west":
        return _sum_lagged_scores(cov_type, _get_series(inference, source, create_scores), max_lag)
    power = {"HC2": 1, "HC3": 2}.get(cov_type, 0)
    compute_weights = partial(compute_squared_scores, inference, scorer, power)
    return ScoreProducts(cov_type, sum_whitened_products(whitening, source, compute_weights, count))


def finish_covariance(
    inference: Inference,
    products: ScoreProducts,
    source: DataSource,
    scorer: Scorer,
    nested_parameter_count: int = 0,
    is_identified: bool = False,
) -> Inference:
    """The inference with this covariance. ``source`` is read only if the covariance is singular.

    ``nested_parameter_count`` absorbed parameters do not count in the small-sample factor.
    ``is_identified`` says that there are no unidentified directions to search for.
    """
    cov_type, clusters = products.cov_type, products.clusters
    robust = replace(
        inference, cov_type=cov_type, max_lag=products.max_lag, n_periods=products.n_periods
    )
    if cov_type == "cluster":
        robust.cluster_names = tuple(map(get_column_name, clusters))
        robust.cluster_counts = tuple(len(labels.levels) for labels in clusters.values())
        robust.n_clusters = min(robust.cluster_counts)
    if unit_count := robust.n_clusters or robust.n_periods:
        robust.cluster_df = unit_count - 1
    meat = robust.meat = products.meat * compute_correction(robust, nested_parameter_count)
    if inference.df_resid and _has_singular_target(meat, inference):
        if cov_type == "driscoll-kraay":
            source = _add_default_time(inference, source)
        within_clusters, robust.unidentified_directions = (
            np.empty((2, meat.shape[1], 0))
            if is_identified
            else find_unidentified_directions(inference, source, scorer, clusters)
        )
        if len(clusters) > 1:
            robust.meat, is_indefinite = _floor_eigenvalues(meat, within_clusters)
            robust.indefinite_meat = meat if is_indefinite else None
    return robust


def compute_correction(inference: Inference, nested_parameter_count: int) -> float:
    """The small-sample factor: fixest's, but sandwich's for a plain GLM with one-way clusters."""
    n, df = inference.n_samples, max(inference.df_resid + nested_parameter_count, 1)
    if inference.cluster_df is None:
        return n / df if inference.cov_type == "HC1" else 1
    is_plain_glm = not (inference.is_least_squares or inference.n_absorbed)
    row_factor = 1 if is_plain_glm and len(inference.cluster_counts) == 1 else (n - 1) / df
    return (inference.cluster_df + 1) / inference.cluster_df * row_factor


def _floor_eigenvalues(meat: Array, unidentified: Array) -> tuple[Array, bool]:
    """The nearest positive semidefinite matrices, and whether any eigenvalue was negative.

    An unidentified direction has no variance, but has covariances. They are removed first, so that
    the negative eigenvalues they cause do not inflate the other variances.
    """
    projector = np.eye(meat.shape[1]) - matmul(unidentified, unidentified.T)
    floored, is_indefinite = np.empty(meat.shape), False
    for matrix, result in zip(meat, floored, strict=True):
        projected = matmul(projector, matmul(matrix, projector))
        eigenvalues, vectors = call_lapack(4 * len(matrix) ** 3, partial(eigh, projected))
        is_indefinite |= bool(eigenvalues[0] < -SINGULAR_RTOL * np.abs(matrix).max())
        result[:] = matmul(vectors * np.maximum(eigenvalues, 0), vectors.T)
    return floored, is_indefinite


def compute_squared_scores(
    inference: Inference, scorer: Scorer, power: int, chunk: Dataset
) -> Array:
    """score² / (1 − leverage)^power, with a row for each target."""
    scores, weights = score_single_copies(inference, scorer, chunk)
    squares = np.square(scores, out=scores).T
    if power:
        leverage = inference.whitening.leverage_form(chunk.X)
        if "effect_leverage" in chunk.extras:  # that of absorbed effects, over the weight
            leverage += chunk.extras["effect_leverage"]
        if weights is not None:
            leverage *= weights
        # A row that is fitted exactly has no residual, and contributes nothing.
        squares /= compute_residual_variance_fraction(inference, leverage, at_zero=np.inf) ** power
    if (counts := get_counts(inference, chunk)) is not None:
        squares *= counts
    return np.ascontiguousarray(squares)


def _sum_cells(
    inference: Inference, source: DataSource, create_scores: _ScoreFactory, get_keys: _KeyGetter
) -> list[RowScores]:
    """The scores summed by some label columns, which brings those of a stream into memory."""
    sums = source.map_reduce(lambda data: CellSums.from_rows(create_scores(data), get_keys(data)))
    return sums.to_row_scores(inference.whitening)


def _sum_cluster_scores(parts: list[RowScores]) -> ScoreProducts:
    """Inclusion-exclusion over the cluster columns (Cameron, Gelbach and Miller)."""
    data = parts[0].data
    columns = {key: validate_labels(data.get_labels(key), key) for key in get_cluster_names(data)}
    for key, labels in columns.items():
        if len(labels.levels) < 2:
            raise ValueError(f"{key} has one label, but a cluster-robust covariance needs many.")
    sizes = range(1, len(columns) + 1)
    subsets = [subset for size in sizes for subset in combinations(columns.values(), size)]
    partitions = list(map(intersect_labels, subsets))
    products = np.concatenate([sum_cell_products(part, partitions) for part in parts], axis=1)
    signs = [1.0 if len(subset) % 2 else -1.0 for subset in subsets]
    meat = np.einsum("i,i...", signs, products)
    one_way_meats = products[: len(columns)] if len(columns) > 1 else None
    return ScoreProducts("cluster", meat, columns, one_way_meats=one_way_meats)


def _sum_lagged_scores(cov_type: str, parts: list[RowScores], max_lag: int | None) -> ScoreProducts:
    period_count = len(parts[0].data.get_labels("time").levels)
    max_lag = resolve_max_lag(max_lag, period_count)
    meat = np.concatenate([sum_lagged_products(part, max_lag) for part in parts])
    return ScoreProducts(cov_type, meat, max_lag=max_lag, n_periods=period_count)


def _add_default_time(inference: Inference, source: DataSource) -> DataSource:
    """For Driscoll-Kraay without ``time``: the i-th row of every group is in period i."""
    if (data := source.dataset) is None or "time" in data.extras:
        return source
    groups = get_groups(data)
    if inference.n_samples > data.n_rows or (groups and np.ptp(np.bincount(groups.codes))):
        raise ValueError(
            "cov_type='driscoll-kraay' needs time, because row order does not determine the "
            "periods of groups with unequal lengths, or of rows with frequency weights."
        )
    return MemorySource(number_rows(data))


def _get_series(
    inference: Inference, source: DataSource, create_scores: _ScoreFactory
) -> list[RowScores]:
    """For Newey-West: the scores in memory, with a ``time`` that is distinct within each group."""

    def get_keys(data: Dataset) -> list[str]:
        return [key for key in ("groups", "time") if key in data.extras]

    if (data := source.dataset) is None:
        parts = _sum_cells(inference, source, create_scores, get_keys)
        distinct_count = parts[0].data.n_rows
    elif "time" in data.extras:
        parts = [create_scores(data)]
        distinct_count = (
            intersect_labels(list(map(data.get_labels, get_keys(data)))).drop_empty().count
        )
    else:
        counts = get_counts(inference, data)
        scores = create_scores(number_rows(data if counts is None else repeat_rows(data, counts)))
        return [replace(scores, scorer=partial(score_single_copies, inference, scores.scorer))]
    if distinct_count < inference.n_samples:
        has_groups = "groups" in parts[0].data.extras
        raise ValueError(
            f"cov_type='newey-west' needs one row for each time{' in each group' * has_groups}, "
            f"but {inference.n_samples - distinct_count:,} of {inference.n_samples:,} rows are "
            f"duplicates. {'Remove them' if has_groups else 'For a panel, pass groups'}, or use "
            "cov_type='driscoll-kraay', which sums the rows of each period."
        )
    return parts
