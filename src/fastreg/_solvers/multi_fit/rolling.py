"""Least squares or ridge on each window, in parallel over targets and ranges of windows."""

from dataclasses import dataclass

import numpy as np

from fastreg._io.dataset import Dataset
from fastreg._kernels.rolling import WindowScanner, count_queue_values
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import iter_chunks, parallel_map, partition_range
from fastreg._runtime.types import Array
from fastreg._solvers.multi_fit.grouped import SolverSettings, raise_non_finite
from fastreg._solvers.multi_fit.result import STATISTIC_COUNT, FitArrays
from fastreg._solvers.multi_fit.windows import Windows

_FALLBACK_COST = 8  # of a window in double-double, relative to one in a SIMD lane


@dataclass
class RollingResult:
    """Its arrays are indexed by target, then by input row."""

    fits: FitArrays
    predictions: Array
    effective_counts: Array | None
    """Kish's effective sample size, if weights decay. It is 0 for a window with too few rows."""
    undetermined_count: int = 0
    extended_count: int = 0
    """The windows that were solved in double-double."""


def fit_windows(
    data: Dataset, windows: Windows, alpha: float, fit_intercept: bool, allows_missing: bool
) -> RollingResult:
    """With ``allows_missing``, a NaN in y drops its row for that target."""
    row_count, p = data.n_input_rows or data.n_rows, data.X.shape[1]
    target_count = data.y.shape[1]
    work = 400 + 100 * p + 10 * p**2 + p**3 / 2
    ranges = partition_range(target_count * windows.count, work)
    require_memory(
        len(ranges) * count_queue_values(p, windows.max_front_length),
        f"A rolling fit of {p:,} columns",
        "Use fewer columns.",
    )
    result = _create_result(row_count, target_count, p, windows)
    row_indices = windows.order
    if data.row_numbers is not None:
        row_indices = np.full(row_count, -1, np.intp)
        row_indices[data.row_numbers] = np.arange(data.n_rows)
        row_indices = row_indices if windows.order is None else row_indices[windows.order]
    inputs = data.X.rows, data.y, data.weights, allows_missing, windows, row_indices
    settings = SolverSettings(np.full(p, data.X.precision), alpha, fit_intercept)

    def fit_range(bounds: tuple[int, int]) -> WindowScanner:
        scanner = WindowScanner(*inputs, settings.create_solver(), result)
        for chunk in iter_chunks(*bounds, _FALLBACK_COST * work, 8):
            scanner.fit(*chunk)
        return scanner

    for scanner in parallel_map(fit_range, ranges):
        if not scanner.is_finite:
            raise_non_finite(data, allows_missing)
        result.undetermined_count += scanner.undetermined_count
        result.extended_count += scanner.extended_count
    return result


def _create_result(row_count: int, target_count: int, p: int, windows: Windows) -> RollingResult:
    """Only the entries that the kernel does not write are set."""
    shape = target_count, row_count
    fits = FitArrays(np.empty((STATISTIC_COUNT + 2 * p, *shape)), np.zeros(shape, np.int64))
    effective_counts = None if windows.decays is None else np.zeros(shape)
    result = RollingResult(fits, np.empty(shape), effective_counts)
    if windows.count < row_count:
        fits.values.fill(np.nan)
        result.predictions.fill(np.nan)
    stop = 1  # no window precedes the rows at the first time
    if windows.is_tied is not None:
        stop += (
            int(windows.is_tied[1:].argmin()) if not windows.is_tied[1:].all() else windows.count
        )
    result.predictions[:, slice(stop) if windows.order is None else windows.order[:stop]] = np.nan
    return result
