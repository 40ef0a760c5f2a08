"""Autocorrelation-consistent sums of scores, with Bartlett weights (Newey and West).

Two periods l apart share L + 1 − l of the windows of L + 1 consecutive periods. The weighted sum
of the scores' products is therefore that of the windows' sums, and its cost does not depend on L.
"""

import math
from dataclasses import replace
from datetime import date, timedelta
from numbers import Number

import numpy as np

from fastreg._design.reduction import sum_partial_results
from fastreg._inference.score_sums import RowScores, is_sorted
from fastreg._io.chunks import get_chunk_row_count
from fastreg._io.dataset import Dataset
from fastreg._io.labels import Labels, validate_labels
from fastreg._kernels.score_sums import sum_windows
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import parallel_map, partition_range, raise_if_cancelled
from fastreg._runtime.types import Array


def get_groups(data: Dataset) -> Labels | None:
    has_groups = "groups" in data.extras
    return validate_labels(data.get_labels("groups"), "groups") if has_groups else None


def rank_times(time: Labels) -> Array:
    """Each row's period: the rank of its time among the distinct times."""
    levels = time.levels
    for level in levels if levels.dtype.kind not in "biufmM" else ():
        if not (isinstance(level, Number | date | timedelta) or hasattr(level, "start_time")):
            raise ValueError(
                f"time must hold numbers or dates, but has {level!r}, whose alphabetical order "
                "need not be chronological. Convert it, with pandas.to_datetime for example."
            )
    try:
        order = np.argsort(levels, stable=True)  # a categorical's levels are in declared order
    except TypeError as error:
        raise ValueError(f"time has values that cannot be ordered: {error}.") from None
    return time.codes if is_sorted(order) else np.argsort(order)[time.codes]


def number_rows(data: Dataset) -> Dataset:
    """The rows with a ``time`` that counts them, within each of any ``groups``."""
    codes = np.arange(data.n_rows)
    if (groups := get_groups(data)) is not None:
        sizes = np.bincount(groups.codes)
        positions = codes - np.repeat(np.cumsum(sizes) - sizes, sizes)
        codes[np.argsort(groups.codes, stable=True)] = positions
    labels = {"time": Labels(codes, np.arange(codes.max() + 1))}
    return replace(
        data, extras=data.extras | {"time": codes}, input_labels=data.input_labels | labels
    )


def repeat_rows(data: Dataset, counts: Array) -> Dataset:
    require_memory(
        (6 + data.y.shape[1] + len(data.extras)) * data.total_weight,
        f"Ordering the {data.total_weight:,.0f} rows that sample_weight counts",
        "Use another cov_type.",
    )
    return data.take(np.repeat(np.arange(data.n_rows), counts.astype(np.intp)))


def resolve_max_lag(max_lag: int | None, period_count: int) -> int:
    """The default is ⌊T^¼⌋."""
    if period_count < 2:
        raise ValueError("time has one period, but autocorrelation-robust errors need many.")
    if max_lag is not None and max_lag >= period_count:
        raise ValueError(
            f"max_lag={max_lag} must be less than the number of periods, which is {period_count:,}."
        )
    return math.isqrt(math.isqrt(period_count)) if max_lag is None else int(max_lag)


def compute_positions(data: Dataset, max_lag: int, is_grouped: bool = True) -> Array:
    """Each row's period. Groups are so far apart that no window spans two."""
    time, groups = data.get_labels("time"), get_groups(data) if is_grouped else None
    positions = rank_times(time)
    return positions if groups is None else positions + groups.codes * (len(time.levels) + max_lag)


def sum_lagged_products(scores: RowScores, max_lag: int) -> Array:
    """Σ (1 − lag / (max_lag + 1))·s·sᵀ over the pairs of rows in one group, for each score."""
    data, width = scores.data, max_lag + 1
    positions, order = compute_positions(data, max_lag), None
    if not is_sorted(positions):
        order = np.argsort(positions)
        positions = positions[order]
    row_count, step = data.n_rows, max(get_chunk_row_count(data.X.shape[1]), width)

    def sum_chunk(start: int, stop: int) -> Array:
        """The windows that end from the position of row ``start``, before that of ``stop``."""
        raise_if_cancelled()
        rows = slice(int(np.searchsorted(positions, positions[start] - max_lag)), stop)
        chunk = data.take(rows if order is None else order[rows])
        table = scores.create_table(chunk.n_rows)
        scores.add_to_tables(chunk, [(np.arange(chunk.n_rows), table)])
        ends = positions[start], positions[stop] if stop < row_count else positions[-1] + width
        return scores.compute_products(
            [sum_windows(x, positions[rows], width, *ends) for x in table]
        )

    def sum_partition(bounds: tuple[int, int]) -> Array:
        starts = range(*bounds, step)
        return sum(sum_chunk(start, min(start + step, bounds[1])) for start in starts)  # type: ignore[return-value]

    work = 6 * data.X.row_work + 3 * scores.count * data.X.shape[1] ** 2
    partial_sums = parallel_map(sum_partition, partition_range(row_count, work))
    return sum_partial_results(partial_sums)
