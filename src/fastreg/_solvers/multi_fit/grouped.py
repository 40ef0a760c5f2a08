"""A least-squares fit for each group, without sorting or copying the rows.

Each thread takes a range of groups and adds their rows to sums about each group's first row. The
fits are solved in SIMD lanes. The rows of those that are ill-conditioned are read again, into
double-double moments.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NoReturn

import numpy as np

from fastreg._design.base import Design
from fastreg._io.dataset import Dataset
from fastreg._kernels.group_fits import (
    GroupSums,
    is_sorted,
    merge_moments,
    predict_from_moments,
    predict_rows,
    solve_moments,
)
from fastreg._kernels.lane_solver import LaneSolver
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import (
    READ_COST,
    iter_chunks,
    parallel_map,
    parallel_ranges,
    partition_range,
)
from fastreg._runtime.types import EPS, Array
from fastreg._solvers.method_selection import choose_group_table_size, divides_group_rows
from fastreg._solvers.multi_fit.result import STATISTIC_COUNT, FitArrays

EXTENDED_COST = 100
"""The work of one multiply-add in double-double arithmetic."""
_SAMPLE_SIZE = 1024  # rows, from which the groups are divided among the threads
_MAX_COPIED_VALUES = 1_000_000


@dataclass(eq=False)
class SolverSettings:
    precision: Array
    """The relative rounding error of each column of X."""
    alpha: float
    fit_intercept: bool

    def create_solver(self) -> LaneSolver:
        return LaneSolver(self.precision, self.alpha, self.fit_intercept)

    @property
    def moment_count(self) -> int:
        """The weight, means and cross-products of one fit. An extended one is two values."""
        return (len(self.precision) + 2) * (len(self.precision) + 3) // 2

    @property
    def solve_work(self) -> float:
        return (len(self.precision) + 4) ** 3 / 3


@dataclass(eq=False)
class UndeterminedFits:
    """The fits that have NaN coefficients. Their moments still determine some predictions."""

    indices: Array
    """Increasing, where fit f is that of group f // k and target f % k."""
    moments: Array
    settings: SolverSettings


def raise_non_finite(data: Dataset, skips_missing: bool) -> NoReturn:
    if skips_missing:
        data = replace(data, y=np.where(np.isnan(data.y), 0, data.y))
    data.raise_non_finite()


class GroupPass:
    """Reads the rows for ``values``, or for the ``extended`` moments of every fit."""

    def __init__(
        self, data: Dataset, codes: Array, group_count: int, settings: SolverSettings, skips: bool
    ) -> None:
        """``skips`` says whether a NaN in y omits the row for that target."""
        self.data, self.codes, self.settings, self.skips_missing = data, codes, settings, skips
        self.input_data = data  # the rows in which an error is located
        self.group_count, self.target_count = group_count, data.y.shape[1]
        self.row_counts = np.empty((self.target_count, group_count), np.int64)
        self.is_inaccurate = np.zeros((group_count, self.target_count), np.uint8)
        self.group_size = self.target_count * settings.moment_count
        self.row_work = data.X.row_work + (READ_COST * self.target_count + 2 * self.group_size)
        self.is_sorted = all(
            parallel_ranges(lambda a, b: is_sorted(codes[a : b + 1]), len(codes), READ_COST)
        )

    def run(self, values: Array | None, extended: Array | None) -> list[tuple[Array, Array]]:
        """Returns the indices and extended moments of the fits whose output is inaccurate."""
        bounds, codes = [0, self.group_count], self.codes
        if (thread_count := len(partition_range(len(codes), self.row_work))) > 1:
            sample = np.sort(codes[:: 1 + len(codes) // _SAMPLE_SIZE])
            quantiles = sample[np.arange(1, thread_count) * len(sample) // thread_count]
            bounds = sorted({*bounds, *quantiles.tolist()})
        results = parallel_map(lambda x: [*self._run_range(*x, values, extended)], pairwise(bounds))
        return [part for result in results for part in result]

    def compute_moments(self) -> Array:
        """The extended moments, with a row for each group and a column for each target."""
        moments = np.empty((self.group_count, self.target_count, 2 * self.settings.moment_count))
        for fits, extended in self.run(None, moments):
            moments.reshape(-1, moments.shape[2])[fits] = extended
        return moments

    def _run_range(
        self, first: int, last: int, values: Array | None, extended: Array | None
    ) -> Iterator[tuple[Array, Array]]:
        data, codes, settings = self.data, self.codes, self.settings
        table_size = choose_group_table_size(len(codes), self.is_sorted)
        capacity = min(max(table_size // self.group_size, 8), last - first)
        solver, rows = settings.create_solver(), data.joined.rows
        sums = GroupSums(rows, codes, data.weights, solver, self.skips_missing, capacity)
        for low in range(first, last, capacity):
            high, row_range = min(low + capacity, last), [0, len(codes)]
            if self.is_sorted and high - low < self.group_count:
                row_range = codes.searchsorted([low, high]).tolist()
            sums.reset(low, high, self.is_sorted or high - low == self.group_count)
            for chunk in iter_chunks(row_range[0], row_range[1], self.row_work):
                sums.add(*chunk)
            inaccurate_count = 0
            for chunk in iter_chunks(low, high, self.target_count * settings.solve_work, 8):
                inaccurate_count += sums.solve(
                    *chunk, values, self.row_counts, self.is_inaccurate, extended
                )
            if inaccurate_count:
                yield self._read_extended(sums, low, high, row_range)

    def _read_extended(
        self, sums: GroupSums, low: int, high: int, row_range: list[int]
    ) -> tuple[Array, Array]:
        is_inaccurate = self.is_inaccurate[low:high]
        fits, slots = np.flatnonzero(is_inaccurate), np.full(is_inaccurate.shape, -1, np.intp)
        slots.flat[fits] = np.arange(len(fits))
        moments = np.zeros((len(fits), 2 * self.settings.moment_count))
        is_selected = (is_inaccurate * (self.row_counts[:, low:high].T > 0)).max(axis=1)
        if is_selected.any():
            for chunk in iter_chunks(row_range[0], row_range[1], EXTENDED_COST * self.group_size):
                sums.add_extended(*chunk, is_selected, slots, moments)
        if not np.isfinite(moments).all():
            raise_non_finite(self.input_data, self.skips_missing)
        return fits + low * self.target_count, moments


def create_values(settings: SolverSettings, row_counts: Array) -> Array:
    return np.empty((STATISTIC_COUNT + 2 * len(settings.precision), *row_counts.shape))


def fit_groups(
    data: Dataset, codes: Array, group_count: int, settings: SolverSettings, skips_missing: bool
) -> tuple[FitArrays, UndeterminedFits]:
    if divides_group_rows(len(codes), group_count, len(settings.precision)):
        return _fit_row_ranges(data, codes, group_count, settings, skips_missing)
    group_pass = GroupPass(data, codes, group_count, settings, skips_missing)
    fits = FitArrays(create_values(settings, group_pass.row_counts), group_pass.row_counts)
    return fits, solve_extended(fits, group_pass.run(fits.values, None), settings)


def create_merging_settings(column_count: int) -> SolverSettings:
    """Those with which a pass tests whether double precision suffices for mergeable moments."""
    return SolverSettings(np.full(column_count, EPS), 0.0, True)


def _fit_row_ranges(
    data: Dataset, codes: Array, group_count: int, settings: SolverSettings, skips_missing: bool
) -> tuple[FitArrays, UndeterminedFits]:
    """For a few large groups: each thread reads a range of rows, and the moments are merged."""
    merging, groups = create_merging_settings(data.X.shape[1]), np.arange(group_count)

    def summarize_range(bounds: tuple[int, int]) -> tuple[Array, Array]:
        rows = slice(*bounds)
        weights = None if data.weights is None else data.weights[rows]
        part = replace(data, X=data.X.take(rows), y=data.y[rows], weights=weights)
        group_pass = GroupPass(part, codes[rows], group_count, merging, skips_missing)
        group_pass.input_data = data
        return group_pass.compute_moments(), group_pass.row_counts

    ranges = partition_range(len(codes), data.X.row_work + READ_COST)
    (moments, row_counts), *others = parallel_map(summarize_range, ranges)
    for other_moments, other_counts in others:
        merge_moments(moments, groups, other_moments, data.X.shape[1] + 1)
        row_counts += other_counts
    return solve_all_moments(moments, row_counts, settings)


def solve_all_moments(
    moments: Array, row_counts: Array, settings: SolverSettings
) -> tuple[FitArrays, UndeterminedFits]:
    fits = FitArrays(create_values(settings, row_counts), row_counts)
    parts = [(np.arange(row_counts.size), moments.reshape(row_counts.size, -1))]
    return fits, solve_extended(fits, parts, settings)


def solve_extended(
    fits: FitArrays, parts: list[tuple[Array, Array]], settings: SolverSettings
) -> UndeterminedFits:
    """Write the results of some fits, whose indices and extended moments are in ``parts``."""
    if not parts:
        moments = np.empty((0, 2 * settings.moment_count))
        return UndeterminedFits(np.empty(0, np.intp), moments, settings)
    indices, moments = parts[0] if len(parts) == 1 else map(np.concat, zip(*parts, strict=True))
    is_undetermined = np.empty(len(indices), np.uint8)

    def solve_range(start: int, stop: int) -> bool:
        span, solver = slice(start, stop), settings.create_solver()
        return solve_moments(
            solver,
            moments[span],
            indices[span],
            fits.values,
            fits.row_counts,
            is_undetermined[span],
        )

    if not all(parallel_ranges(solve_range, len(indices), EXTENDED_COST * settings.solve_work)):
        raise ValueError("X, y or sample_weight has values whose squares overflow. Rescale them.")
    kept = np.flatnonzero(is_undetermined)
    return UndeterminedFits(indices[kept], moments[kept], settings)


def check_moments_size(settings: SolverSettings, fit_count: int) -> None:
    require_memory(
        2 * fit_count * settings.moment_count,
        f"Keeping the moments of {fit_count:,} fits of {len(settings.precision):,} columns",
        "Fit fewer groups or targets at a time.",
    )


def predict_groups(
    design: Design, groups: Array, fits: FitArrays, undetermined: UndeterminedFits
) -> Array:
    """Of shape (n_rows, n_targets). NaN where the group is negative or does not determine it."""
    (row_count, column_count), target_count = design.shape, len(fits.row_counts)
    out, rows = np.empty((row_count, target_count)), design.rows
    parallel_ranges(
        lambda start, stop: predict_rows(rows, groups, fits.values, out, start, stop),
        row_count,
        design.row_work + READ_COST * (column_count + 1) * target_count,
    )
    if not (undetermined.indices.size and column_count):
        return out
    indices, targets = np.nonzero(np.isnan(out))
    requested = groups[indices] * target_count + targets
    slots = undetermined.indices.searchsorted(requested)
    found = np.flatnonzero(undetermined.indices.take(slots, mode="clip") == requested)
    found, settings = found[np.argsort(slots[found])], undetermined.settings

    def predict_range(start: int, stop: int) -> None:
        step, solver = 1 + _MAX_COPIED_VALUES // column_count, settings.create_solver()
        for first in range(start, stop, step):
            chunk = found[first : min(first + step, stop)]
            X = np.ascontiguousarray(design.take(indices[chunk]).to_dense(), np.float64)
            out[indices[chunk], targets[chunk]] = predict_from_moments(
                solver, undetermined.moments, slots[chunk], X
            )

    parallel_ranges(predict_range, len(found), EXTENDED_COST * settings.solve_work)
    return out
