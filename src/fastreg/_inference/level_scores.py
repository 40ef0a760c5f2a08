"""Robust covariances of a fit with an eliminated term.

The other columns' block is the ordinary sandwich of their deviations from the levels' means
(Frisch-Waugh-Lovell). One more pass gives the levels' rows, which are sparse.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.group_sums import add_by_group
from fastreg._inference.autocorrelation import compute_positions, number_rows
from fastreg._inference.identification import find_unidentified_directions, is_nearly_singular
from fastreg._inference.inference import Inference
from fastreg._inference.level_inference import LevelInference
from fastreg._inference.level_meat import LevelMeat
from fastreg._inference.level_whitening import LevelWhitening
from fastreg._inference.sandwich import (
    TIME_COV_TYPES,
    compute_correction,
    compute_squared_scores,
    finish_covariance,
    sum_scores,
)
from fastreg._inference.score_sums import Cells, CellSums, RowScores, intersect_labels
from fastreg._inference.whitened_products import Scorer
from fastreg._io.cluster_columns import get_cluster_names
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels
from fastreg._io.source import DataSource, MemorySource, TransformedSource
from fastreg._moments.moments import compute_factored_moments
from fastreg._objective.penalties.elastic_net import ElasticNetPenalty
from fastreg._runtime.matmul import matmul
from fastreg._runtime.memory import require_memory
from fastreg._runtime.types import Array
from fastreg._solvers.elimination.term import create_mean_table, split_widest_term, subtract_means
from fastreg._solvers.quadratic.direct import solve_direct
from fastreg._solvers.result import SolverOptions

MAX_WINDOW_SUMS = 10_000_000
"""Above this many rows × lags, the levels get no autocorrelation-robust standard errors."""
_NEGLIGIBLE_SUM = 1e-14  # the squares of a whitened sum of scores, relative to the dispersion


@dataclass(frozen=True)
class _Splitter:
    """Gives a batch the columns outside the term, its scores as y, and its levels as labels."""

    whitening: LevelWhitening
    scorer: Scorer
    table: Array | None
    """The means to subtract, if any."""

    def __call__(self, data: Dataset) -> Dataset:
        whitening, term = self.whitening, split_widest_term(data.X)
        assert term is not None
        (scores, weights), design, codes = self.scorer(data), term.others, term.codes
        extras = data.extras | {"level": codes}
        if weights is not None:
            extras["factor_weight"] = weights
        if self.table is not None:
            origin = whitening.origin[whitening.other_columns]
            design = subtract_means(design, origin, self.table, codes)
            extras["effect_leverage"] = np.square(whitening.level_scales)[codes]
        labels = Labels(codes[:0], np.arange(len(whitening.level_weights)))
        labels_by_key = data.input_labels | {"level": labels}
        return replace(data, X=design, y=scores, extras=extras, input_labels=labels_by_key)

    def transform(self, source: DataSource) -> DataSource:
        data = source.dataset
        return TransformedSource(source, self) if data is None else MemorySource(self(data))


def _get_scores(data: Dataset) -> tuple[Array, Array | None]:
    """The ``Scorer`` of a batch from ``_Splitter``."""
    return data.y.copy(), data.extras.get("factor_weight")


def add_level_covariance(
    inference: LevelInference,
    cov_type: str,
    source: DataSource,
    scorer: Scorer,
    max_lag: int | None,
) -> LevelInference:
    """``add_robust_covariance``, with the small-sample factor of the regression on indicators."""
    whitening, rank = inference.whitening, len(inference.whitening.r_factor)
    table = create_mean_table(whitening.fitted_means)
    deviations = _Splitter(whitening, scorer, table).transform(source)
    within = inference.to_plain(whitening=whitening.within)
    # The sums need a coordinate, if only to count and check the clusters or periods.
    summed = within if rank else inference.to_plain(whitening=whitening.add_constant())
    products = sum_scores(summed, cov_type, deviations, _get_scores, max_lag)
    finished = finish_covariance(summed, products, deviations, _get_scores, is_identified=not rank)
    names = {x.name for x in fields(Inference)} - {"whitening"}
    robust = replace(inference, **{name: getattr(finished, name) for name in names})
    assert robust.meat is not None
    if not rank:
        robust.meat, robust.indefinite_meat = robust.meat[:, :0, :0], None

    scale = compute_correction(robust, 0) ** 0.5
    if cov_type == "cluster" or cov_type in TIME_COV_TYPES:
        rows = _collect_rows(robust, deviations)
        parts = [_sum_by_cell(robust, part, target) for target, part in enumerate(rows)]
    else:
        power = {"HC2": 1, "HC3": 2}.get(cov_type, 0)
        sums = deviations.map_reduce(partial(_sum_squared_scores, whitening, within, power))
        parts = [_create_diagonal_part(whitening, x) for x in sums]
    robust.level_meats = tuple(
        LevelMeat(scale**2 * border, signs, scale * x.data, x.indices, x.indptr)
        for border, signs, x in parts
    )

    directions = [np.empty((rank + len(whitening.level_weights), 0))]
    if rank and finished.unidentified_directions is not None:
        padding = (0, len(whitening.level_weights)), (0, 0)
        directions.append(np.pad(finished.unidentified_directions, padding))
    is_identified = (whitening.level_scales > 0) & ~robust.is_unidentified_level.all(axis=1)
    if inference.df_resid and is_identified.any():
        if (data := source.dataset) and cov_type == "driscoll-kraay" and "time" not in data.extras:
            source = MemorySource(number_rows(data))
        columns = _Splitter(whitening, scorer, None).transform(source)
        directions += _find_column_directions(robust, columns, products.clusters)
    robust.unidentified_directions = np.hstack(directions)
    return robust


type _Part = tuple[Array, Array, Any]
"""The border, signs and CSC matrix of a ``LevelMeat``."""


def _sum_squared_scores(
    whitening: LevelWhitening, within: Inference, power: int, data: Dataset
) -> Array:
    """For each target and level, Σ score²·[deviations, 1]."""
    width = data.X.shape[1]
    sums = np.zeros((data.y.shape[1], len(whitening.level_weights), width + 1))
    squares = compute_squared_scores(within, _get_scores, power, data)
    for total, weights in zip(sums, squares, strict=True):
        add_by_group(data.X, np.zeros(width), weights, data.extras["level"], total)
    return sums


def _create_diagonal_part(whitening: LevelWhitening, sums: Array) -> _Part:
    scales = whitening.level_scales
    border = matmul(sums[:, :-1], whitening.within.matrix[:-1]) * scales[:, None]
    return border, np.ones(len(scales)), _create_diagonal(np.sqrt(sums[:, -1]) * scales)


def _create_diagonal(values: Array) -> Any:
    indptr = np.arange(len(values) + 1, dtype=np.int32)
    return sparse.csc_array((values, indptr[:-1], indptr), shape=(len(values),) * 2)


@dataclass(frozen=True)
class _Rows:
    """One target's scores, for each row or each combination of labels in a stream."""

    data: Dataset
    """It has the labels."""
    levels: Array
    level_scores: Array
    design: Design
    multipliers: Array
    matrix: Array
    """The other coordinates' scores are multipliers·design @ matrix."""

    def sum_by_cell(self, cells: Cells) -> Array:
        width = self.design.shape[1]
        description = f"Summing {width:,} columns over {cells.count:,} clusters or periods"
        require_memory(4.0 * cells.count * width, description, "Use fewer columns or clusters.")
        table = np.zeros((cells.count, width + 1))
        add_by_group(self.design, np.zeros(width), self.multipliers, cells.codes, table)
        return table[:, :-1]


def _collect_rows(inference: LevelInference, source: DataSource) -> Iterator[_Rows]:
    if (data := source.dataset) is not None:
        if inference.cov_type != "cluster" and "time" not in data.extras:
            data = number_rows(data)
        matrix = inference.whitening.within.matrix[:-1]
        for scores in np.ascontiguousarray(data.y.T):
            yield _Rows(data, data.extras["level"], scores, data.X, scores, matrix)
        return
    whitening, count = inference.whitening.add_constant(), inference.n_targets
    uses_groups = inference.cov_type == "newey-west"

    def sum_batch(batch: Dataset) -> CellSums:
        keys = get_cluster_names(batch) or ["groups"] * (uses_groups and "groups" in batch.extras)
        keys = [*keys, *{"time"} & batch.extras.keys(), "level"]
        return CellSums.from_rows(RowScores(batch, whitening, _get_scores, count), keys)

    for part in source.map_reduce(sum_batch).to_row_scores(whitening):
        cells, labels = part.data, part.data.get_labels("level")
        scores, matrix = cells.X.to_dense()[:, -1], np.eye(whitening.n_parameters)[:, :-1]
        levels = labels.levels[labels.codes].astype(np.intp)
        yield _Rows(cells, levels, scores, cells.X, np.ones(cells.n_rows), matrix)


def _iter_partitions(inference: Inference, data: Dataset) -> Iterator[tuple[float, Cells, Any]]:
    """The sign and cells of each term of the meat, and any matrix that sums cells by window."""
    if inference.max_lag is None:
        columns = list(map(data.get_labels, get_cluster_names(data)))
        for size in range(1, len(columns) + 1):
            for subset in combinations(columns, size):
                yield -((-1.0) ** size), intersect_labels(subset).drop_empty(), None
        return
    width, is_grouped = inference.max_lag + 1, inference.cov_type == "newey-west"
    positions = compute_positions(data, inference.max_lag, is_grouped)
    starts, codes = np.unique(positions, return_inverse=True)
    ends, windows = np.unique((starts[:, None] + np.arange(width)).ravel(), return_inverse=True)
    arrays = np.full(len(windows), width**-0.5), windows, np.arange(len(starts) + 1) * width
    yield 1.0, Cells(codes, len(starts)), sparse.csc_array(arrays, shape=(len(ends), len(starts)))


def _sum_by_cell(inference: LevelInference, rows: _Rows, target: int) -> _Part:
    scales = inference.whitening.level_scales
    border, signs, matrices = np.zeros((len(scales), rows.design.shape[1])), [], []
    if inference.max_lag is not None and (
        rows.data.n_rows * (inference.max_lag + 1) > MAX_WINDOW_SUMS
        or (inference.cov_type == "newey-west" and inference.n_samples > rows.data.n_rows)
    ):
        return matmul(border, rows.matrix), np.ones(len(scales)), _create_diagonal(scales * np.nan)
    scores = rows.level_scores * scales[rows.levels]
    for sign, cells, windows in _iter_partitions(inference, rows.data):
        entries = scores, (cells.codes, rows.levels)
        sums = sparse.csr_array(entries, shape=(cells.count, len(scales)))
        # Levels that are nested in the cells have no scores, which saves the pass.
        if np.square(sums.data).max() > _NEGLIGIBLE_SUM * inference.dispersion[target]:
            table = rows.sum_by_cell(cells)
            if windows is not None:
                sums, table = (windows @ sums).tocsr(), windows @ table
            border += sign * (sums.T @ table)
        if np.diff(sums.indptr).max() <= 1:
            sums = _create_diagonal(np.sqrt(sums.power(2).sum(axis=0)))
        signs.append(np.full(sums.shape[0], sign))
        matrices.append(sums)
    return matmul(border, rows.matrix), np.concatenate(signs), sparse.vstack(matrices).tocsc()


def _weight_by_factor(data: Dataset) -> Dataset:
    return replace(data, y=data.y[:, :1], weights=data.extras.get("factor_weight"))


def _find_column_directions(
    inference: LevelInference, source: DataSource, clusters: dict[str, Labels]
) -> list[Array]:
    """The unidentified directions among the other columns as they are, and the constant.

    An indicator of one cluster or row is one, although its deviations from the levels' means
    extend over other clusters.
    """
    whitening, others = inference.whitening, inference.whitening.other_columns
    if not others.size:
        return []
    moments = source.map_reduce(lambda data: compute_factored_moments(_weight_by_factor(data)))
    result = solve_direct(moments, ElasticNetPenalty(), SolverOptions(whitening.has_intercept))
    columns = Inference.from_result(result, moments, whitening.has_intercept).whitening
    coef = np.zeros((len(whitening.origin), columns.n_parameters))
    if not coef.size:
        return []
    coef[others], shift = columns.matrix[:-1], whitening.shift[others] - columns.shift
    constants = columns.matrix[-1] + np.einsum("j,jk", shift, coef[others])
    basis = whitening.whiten_coefficients(coef, constants)
    meats = (inference.project_meat(target, basis) for target in range(inference.n_targets))
    if not any(map(is_nearly_singular, meats, inference.dispersion, strict=True)):
        return []
    plain = inference.to_plain(whitening=columns)
    return [matmul(basis, find_unidentified_directions(plain, source, _get_scores, clusters)[1])]
