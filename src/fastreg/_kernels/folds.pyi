from fastreg._kernels.moments import Accumulator
from fastreg._runtime.types import Array

def generate_fold_labels(first_row: int, count: int, n_folds: int, seed: int) -> Array: ...
def accumulate_by_group(
    accumulators: list[Accumulator], labels: Array, weights: Array | None, start: int, stop: int
) -> Array: ...
