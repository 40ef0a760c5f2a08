"""The limits of an exhaustive search, whose time can grow exponentially with the columns."""

import math
from itertools import accumulate

from fastreg._runtime.threads import raise_if_cancelled

MAX_SUBSET_COUNT = 2**64
MAX_NARROW_COLUMNS = 64  # up to this many candidates, every size is within MAX_SUBSET_COUNT
MAX_NARROW_OPERATIONS = 2e12  # about 10 minutes on one core
MAX_WIDE_OPERATIONS = 3e10  # about 10 seconds


def check_subset_count(n_features: int, kept_count: int, max_size: int | None) -> None:
    """Raise ValueError, without reading the data, if a search has too many subsets."""
    count = n_features - kept_count
    sizes = range((n_features if max_size is None else min(max_size, n_features)) - kept_count + 1)
    if any(total > MAX_SUBSET_COUNT for total in accumulate(math.comb(count, k) for k in sizes)):
        raise ValueError(
            f"method='exhaustive' is limited to 2**64 subsets, but {count:,} candidate columns "
            f"have more. {_format_remedy(count, kept_count, MAX_WIDE_OPERATIONS)}"
        )


class OperationCounter:
    """The work of one branch and bound on all its threads. Pruning makes it unpredictable.

    ``group_count`` counts the candidate input columns, ``candidate_count`` their design columns.
    """

    def __init__(self, group_count: int, candidate_count: int, kept_count: int) -> None:
        is_narrow = group_count <= MAX_NARROW_COLUMNS
        self.limit = MAX_NARROW_OPERATIONS if is_narrow else MAX_WIDE_OPERATIONS
        self.candidate_count, self.kept_count, self.total = candidate_count, kept_count, 0.0

    def add_operations(self, count: float) -> None:
        raise_if_cancelled()
        self.total += count
        if self.total > self.limit:
            raise ValueError(
                f"method='exhaustive' is limited to {self.limit:.0e} operations, but too many "
                f"subsets of the {self.candidate_count:,} candidate columns fit almost equally "
                f"well. {_format_remedy(self.candidate_count, self.kept_count, self.limit)}"
            )


def _format_remedy(candidate_count: int, kept_count: int, max_operations: float) -> str:
    """Names the largest size at which the tree is within ``max_operations`` without pruning."""
    costs = accumulate(
        8 * math.comb(candidate_count + 1, size + 1) + 100 * math.comb(candidate_count, size - 1)
        for size in range(2, candidate_count + 1)
    )
    sizes = (size for size, cost in enumerate(costs, 1) if cost > max_operations)
    size = next(sizes, candidate_count // 2)
    return f"Set max_features to {kept_count + size} or less, or use method='stepwise'."
