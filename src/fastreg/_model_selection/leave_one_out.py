"""Leave-one-out for ridge and least squares: the PRESS residual, e / (1 − leverage)."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._model_selection.formula_folds import find_singleton_rows
from fastreg._model_selection.scores import Scores
from fastreg._runtime.progress import Advance, ignore_progress
from fastreg._runtime.threads import (
    parallel_map,
    partition_range,
    raise_if_cancelled,
    single_threaded_blas,
)
from fastreg._runtime.types import Array
from fastreg._solvers.quadratic.ridge_path.segments import PathSegment, SpectralSegment

_CHUNK_VALUES = 100_000
_MAX_KEPT_ERRORS = 1_000_000


def score_leave_one_out(
    data: Dataset,
    segment: PathSegment,
    refit: Callable[[int, Array], Array],
    by_target: bool,
    keeps_errors: bool,
    advance: Advance = ignore_progress,
) -> list[Scores]:
    """The segment's scores for each target, or for their average.

    ``refit(row, indices)`` gives the squared errors, alphas × targets, that the closed form
    cannot: those of a row that the other rows leave undetermined. ``advance`` counts errors.
    """
    (n, p), count, n_targets = data.X.shape, len(segment.indices), data.y.shape[1]
    shape = (count, n_targets if by_target else 1)
    row_errors = np.empty((n, *shape)) if keeps_errors else None
    compute_errors = _HeldOutErrors(data, segment, refit)
    # Errors are squared again for their spread, so they are first brought near 1.
    scale = float(np.ptp(data.y)) ** 2 or 1.0
    width = segment.count_row_values(n)
    min_rows = min(n, int(data.X.row_value_count)) // 2
    chunk_size = max(64, _CHUNK_VALUES // width // 8 * 8, min_rows)

    def sum_range(row_range: tuple[int, int]) -> Array:
        sums = np.zeros((2, shape[0] * shape[1]))
        for start in range(*row_range, chunk_size):
            raise_if_cancelled()
            rows = slice(start, min(start + chunk_size, row_range[1]))
            errors = compute_errors(rows)
            if errors.shape[1:] != shape:
                errors = errors.mean(axis=2, keepdims=True)
            if row_errors is not None:
                row_errors[rows] = errors
            weights = np.ones(len(errors)) if data.weights is None else data.weights[rows]
            errors = errors.reshape(len(errors), -1)
            errors *= 1 / scale
            sums[0] += weights @ errors
            sums[1] += weights @ np.square(errors, out=errors)
            advance(len(errors) * count)
        return sums

    with single_threaded_blas:
        partial_sums = parallel_map(sum_range, partition_range(n, width * (min(n, p) + 40)))
    mean, square = np.sum(partial_sums, axis=0).reshape(2, *shape) / data.total_weight
    se = np.sqrt((square - mean**2).clip(0) / (n - 1))
    return [
        Scores(
            scale * mean[:, j],
            scale * se[:, j],
            None if row_errors is None else row_errors[:, :, j].T,
        )
        for j in range(shape[1])
    ]


def should_keep_errors(n_rows: int, n_candidates: int) -> bool:
    return n_candidates == 1 or n_rows * n_candidates <= _MAX_KEPT_ERRORS


class _HeldOutErrors:
    """Rows × alphas × targets squared errors, each of the fit without its row."""

    def __init__(
        self, data: Dataset, segment: PathSegment, refit: Callable[[int, Array], Array]
    ) -> None:
        self.data, self.segment, self.refit = data, segment, refit
        if isinstance(segment, SpectralSegment):
            self.compute_residuals = segment.create_residual_function(data)
            self.singleton_levels = list(_iter_singleton_levels(data, segment))
            self.refitted_rows = find_singleton_rows(data).tolist()

    def __call__(self, rows: slice) -> Array:
        segment, refit = self.segment, self.refit
        if not isinstance(segment, SpectralSegment):
            return np.array([refit(row, segment.indices) for row in range(rows.start, rows.stop)])
        residuals, complements = self.compute_residuals(rows)
        is_inaccurate = complements <= segment.min_leverage_complement
        undetermined = np.flatnonzero(is_inaccurate.any(axis=1)) if is_inaccurate.any() else ()
        if len(undetermined):
            complements[is_inaccurate] = 1
        residuals /= complements[:, :, None]
        for i in undetermined:
            if (values := self._compute_singleton_residuals(segment, rows.start + i)) is not None:
                residuals[i, is_inaccurate[i]], is_inaccurate[i] = values[is_inaccurate[i]], False
        corrections = [
            _compute_average_effects(self.data, rows, residuals, *level)
            for level in self.singleton_levels
        ]
        for offsets, effects in corrections:
            residuals[offsets] -= effects
        errors = np.square(residuals, out=residuals)
        for i in undetermined:
            if is_inaccurate[i].any():
                errors[i, is_inaccurate[i]] = refit(
                    rows.start + i, segment.indices[is_inaccurate[i]]
                )
        for row in self.refitted_rows:
            if rows.start <= row < rows.stop:
                errors[row - rows.start] = refit(row, segment.indices)
        return errors

    def _compute_singleton_residuals(self, segment: SpectralSegment, row: int) -> Array | None:
        """The held-out residuals of a row that is the only one with a value in some columns.

        Leaving the row out takes their part of its fitted value to zero, a change of that part's
        sensitivity times the held-out residual. Unlike 1 − leverage, neither of those cancels.
        """
        if segment.result is None or segment.result.aliased is None or segment.result.aliased.any():
            return None
        rows = np.array([row])
        is_singleton = self._is_singleton_column
        values = self.data.X.take(rows).copy_shifted(np.zeros(len(is_singleton)))[0] * is_singleton
        sensitivity = segment.compute_sensitivity(self.data, rows, values).T
        if not sensitivity[0] > 0.5:  # something else accounts for the row's leverage
            return None
        return np.einsum("j,cjt->ct", values, segment.coefs) / sensitivity

    @cached_property
    def _is_singleton_column(self) -> Array:
        return np.ravel((self.data.X.to_matrix() != 0).sum(axis=0) == 1)


def _iter_singleton_levels(
    data: Dataset, segment: SpectralSegment
) -> Iterator[tuple[Array, Array, Array]]:
    """For each categorical column: the rows of singleton levels, the levels' average effect, and
    its sensitivity to those rows.
    """
    if not data.schema.categoricals:
        return
    weights = np.ones(data.n_rows) if data.weights is None else data.weights
    counts, totals = data.X.transposed_dot(np.column_stack([np.ones(data.n_rows), weights])).T
    for feature in data.schema.categoricals:
        is_level = data.schema.input_indices == feature.column
        if (is_singleton := is_level & (counts == 1)).any():
            rows = np.flatnonzero(data.X.dot(is_singleton[:, None].astype(np.float64)))
            fractions = is_level * totals / data.total_weight
            effects = np.einsum("j,cjt->ct", fractions, segment.coefs)
            yield rows, effects, segment.compute_sensitivity(data, rows, fractions)


def _compute_average_effects(
    data: Dataset,
    chunk: slice,
    held_out: Array,
    rows: Array,
    effects: Array,
    sensitivity: Array,
) -> tuple[Array, Array]:
    """Without its row, a singleton level's coefficient is zero instead of the others' average.

    Returns the indices in the chunk of such rows, and that average in the fit without each.
    """
    selected = slice(*rows.searchsorted([chunk.start, chunk.stop]))
    rows, sensitivity = rows[selected], sensitivity[selected]
    offsets = rows - chunk.start
    if not rows.size:
        return offsets, held_out[:0]
    effects = effects - sensitivity[:, :, None] * held_out[offsets]
    weights = np.ones(len(rows)) if data.weights is None else data.weights[rows]
    return offsets, effects / (1 - weights / data.total_weight)[:, None, None]
