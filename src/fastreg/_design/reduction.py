"""Sums that threads compute in parts and add in a fixed order."""

from collections.abc import Callable, Sequence

import numpy as np

from fastreg._runtime.threads import iter_chunks, parallel_map, partition_range
from fastreg._runtime.types import Array


def sum_partial_results(partial_sums: Sequence[Array]) -> Array:
    """Add the arrays in order, into the first. The caller reports non-finite values."""
    total = partial_sums[0]
    for sums in partial_sums[1:]:
        with np.errstate(invalid="ignore", over="ignore"):
            total += sums
    return total


def parallel_sum(
    add: Callable[[Array, int, int], object],
    shape: tuple[int, ...],
    count: int,
    work_per_item: float,
) -> Array:
    """The total of ``add(sums, start, stop)`` over ``range(count)``. Each thread has its sums."""

    def sum_partition(partition: tuple[int, int]) -> Array:
        sums = np.zeros(shape)
        for chunk in iter_chunks(*partition, work_per_item, 8):
            add(sums, *chunk)
        return sums

    return sum_partial_results(parallel_map(sum_partition, partition_range(count, work_per_item)))
