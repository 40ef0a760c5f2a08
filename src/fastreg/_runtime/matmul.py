"""Matrix products that share fastreg's threads."""

from contextlib import nullcontext

import numpy as np

from fastreg._runtime.threads import parallel_ranges, single_threaded_blas
from fastreg._runtime.types import Array

_MAX_SINGLE_THREAD_WORK = 2e4  # multiply-adds that BLAS does on one thread anyway


def matmul(left: Array, right: Array) -> Array:
    """``left @ right`` on the pool. NumPy's own threads would spin afterwards."""
    out = np.empty((len(left), right.shape[1]))
    with (
        single_threaded_blas
        if left.size * right.shape[1] > _MAX_SINGLE_THREAD_WORK
        else nullcontext()
    ):
        parallel_ranges(
            lambda a, b: np.matmul(left[a:b], right, out=out[a:b]), len(out), right.size
        )
    return out
