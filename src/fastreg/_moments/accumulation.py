"""The moments of a dataset, or of each group of its rows, from one pass for cross-products."""

import numpy as np

from fastreg._design.reduction import sum_partial_results
from fastreg._io.dataset import Dataset
from fastreg._kernels.folds import accumulate_by_group
from fastreg._kernels.moments import Accumulator, center_cross_products, choose_shift
from fastreg._moments.moments import Moments, create_empty_moments, create_moments
from fastreg._moments.scatter import GRAM_COPIES, UNDERFLOW_THRESHOLD, compute_scatter
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import iter_chunks, parallel_map, partition_range
from fastreg._runtime.types import Array

_MIN_RETAINED_FRACTION = 2.0**-12  # of a group's sum of squares, after centering


def accumulate_moments(data: Dataset) -> Moments:
    """The moments of at least one row. ``compute_factored_moments`` is as accurate as QR."""
    return create_moments(data, *compute_scatter(data))


def accumulate_group_moments(data: Dataset, labels: Array, n_groups: int) -> list[Moments]:
    """The moments of the rows with each label from 0 to n_groups − 1, in one pass."""
    design, weights = data.joined, data.weights
    n, m = design.shape
    require_memory(
        (2 * n_groups + GRAM_COPIES) * m * m,
        f"{n_groups:,} Gram matrices of {m:,} columns",
        "Use fewer folds or columns.",
    )

    def accumulate_group(group: int) -> Moments:
        rows = data.take(np.flatnonzero(labels == group))
        try:
            return accumulate_moments(rows) if rows.n_rows else create_empty_moments(data)
        except ValueError:
            data.check_finite()  # an earlier non-finite value may be in another group
            raise

    if design.access != "blocks" or not n:
        return [accumulate_group(group) for group in range(n_groups)]
    rows = design.rows
    shift, _ = choose_shift(rows, weights)
    labels, work = np.ascontiguousarray(labels, np.intp), design.row_work + m * m / 2

    def sum_partition(partition: tuple[int, int]) -> tuple[list[Array], Array]:
        sums = [Accumulator(rows, shift) for _ in range(n_groups)]
        counts = [
            accumulate_by_group(sums, labels, weights, *chunk)
            for chunk in iter_chunks(*partition, work, 2048)
        ]
        return [accumulator.products for accumulator in sums], np.sum(counts, axis=0)

    products, partial_counts = zip(
        *parallel_map(sum_partition, partition_range(n, work)), strict=True
    )
    counts = np.sum(partial_counts, axis=0)
    log_sums = (
        np.zeros(n_groups) if weights is None else np.bincount(labels, np.log(weights), n_groups)
    )
    groups = []
    for group, partial_sums in enumerate(zip(*products, strict=True)):
        sums = sum_partial_results(partial_sums)
        retained, min_squares = center_cross_products(sums)
        may_underflow = (
            min_squares < UNDERFLOW_THRESHOLD
            and sums[m, :m][sums.diagonal()[:m] < UNDERFLOW_THRESHOLD].any()
        )
        if not counts[group] or not retained >= _MIN_RETAINED_FRACTION or may_underflow:
            groups.append(accumulate_group(group))
            continue
        moments = create_moments(data, shift, sums[m, :m].copy(), sums[:m, :m], is_factored=False)
        moments.n_samples, moments.total_weight = int(counts[group]), float(sums[m, m])
        moments.log_weight_sum, moments.n_dropped = float(log_sums[group]), 0
        groups.append(moments)
    return groups
