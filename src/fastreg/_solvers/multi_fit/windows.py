"""The order of the rows, and the window that ends at each."""

from dataclasses import dataclass

import numpy as np

from fastreg._io.times import Duration, Times
from fastreg._kernels.fixed_effects.structure import find_sorted_positions
from fastreg._kernels.rolling import find_window_starts
from fastreg._runtime.types import Array


@dataclass
class Windows:
    """Arrays are indexed by position, which is by group, then by time, then by input row."""

    count: int
    """The rows that have a group and a time."""
    order: Array | None
    """The input row at each position, or None if that is the position."""
    group_stops: Array
    length: int
    """The number of rows in a window, unless it has ``starts`` or reaches its group's start."""
    min_count: int
    starts: Array | None = None
    """The first position of each window of a duration. It ends after the rows at its time."""
    is_tied: Array | None = None
    """Whether the previous position has the same group and time, as uint8. None if none has."""
    decays: Array | None = None
    """The factor by which the earlier rows' weights are multiplied on reaching each position."""
    max_front_length: int = 0
    """The most rows in a window that some row has left."""


def create_windows(
    row_count: int,
    group_codes: Array | None,
    times: Times | None,
    window: int | Duration | None,
    halflife: float | Duration | None,
    min_count: int,
) -> Windows:
    """``times`` is required for a Duration. A row with no group (-1) or time is in no window."""
    order, group_stops = _sort_rows(row_count, group_codes, times)
    count = row_count if order is None else len(order)
    windows = Windows(count, order, group_stops, count, min(min_count, count + 1))
    if not count:
        return windows
    if isinstance(window, int) and window < count:
        windows.length = windows.max_front_length = window
    if isinstance(halflife, float):
        windows.decays = np.broadcast_to(0.5 ** (1 / halflife), count)
    if times is None:
        return windows
    values = times.values if order is None else times.values[order]
    is_tied = np.zeros(count, bool)
    np.equal(values[1:], values[:-1], out=is_tied[1:])
    is_tied[group_stops[:-1]] = False
    windows.is_tied = is_tied.view(np.uint8) if is_tied.any() else None
    if isinstance(window, Duration):
        limits = times.subtract_window(values, window)
        windows.starts = find_window_starts(values, limits, group_stops)
        windows.max_front_length = int(np.diff(group_stops, prepend=0).max())
    if isinstance(halflife, Duration):
        gaps = np.maximum(np.diff(values, prepend=values[0]), 0)
        with np.errstate(under="ignore"):
            windows.decays = np.exp2(gaps / -float(times.convert_duration(halflife, "halflife")))
    return windows


def _sort_rows(
    row_count: int, codes: Array | None, times: Times | None
) -> tuple[Array | None, Array]:
    """The order, or None if the rows are in order, and the position after each group."""
    order = None
    if (codes is not None and codes.min() < 0) or (times is not None and times.missing_rows.size):
        is_kept = np.ones(row_count, bool) if codes is None else codes >= 0
        if times is not None:
            is_kept[times.missing_rows] = False
        order = np.flatnonzero(is_kept)
    grouped, stops = _sort_by_group(row_count, codes, order)
    if times is None:
        return grouped, stops
    values = times.values if grouped is None else times.values[grouped]
    is_decrease = values[1:] < values[:-1]
    is_decrease[stops[:-1] - 1] = False
    if not is_decrease.any():
        return grouped, stops
    if order is None:
        return _sort_by_group(row_count, codes, np.argsort(times.values, stable=True))
    return _sort_by_group(row_count, codes, order[np.argsort(times.values[order], stable=True)])


def _sort_by_group(
    row_count: int, codes: Array | None, order: Array | None
) -> tuple[Array | None, Array]:
    """A stable sort of the rows ``order``, unless each group's rows are already consecutive."""
    count = row_count if order is None else len(order)
    if codes is None or not count:
        return order, np.array([count], np.intp)
    codes = codes if order is None else codes[order]
    is_change = codes[1:] != codes[:-1]
    if np.count_nonzero(is_change) <= codes.max():
        stops = np.append(np.flatnonzero(is_change) + 1, count)
        if np.bincount(codes[stops - 1]).max() == 1:
            return order, stops
    sizes = np.bincount(codes)
    stops = np.cumsum(sizes)
    grouped = np.empty(count, np.intp)
    if count > np.iinfo(np.int32).max:
        raise ValueError(
            f"groups has {count:,} unsorted rows, but the limit is 2³¹ - 1. Sort them."
        )
    positions = find_sorted_positions(codes, (stops - sizes).astype(np.int32))
    grouped[positions] = np.arange(count) if order is None else order
    return grouped, stops[sizes > 0]
