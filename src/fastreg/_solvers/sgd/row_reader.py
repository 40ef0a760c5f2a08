"""Passing the rows of any design to the stochastic gradient kernel, in an epoch's order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from fastreg._design.base import Design
from fastreg._design.layout import get_contiguous_rows
from fastreg._kernels.sgd.order import WINDOW_ROWS
from fastreg._kernels.sgd.update import SGDKernel
from fastreg._kernels.staging import RUN_ROWS, allocate_aligned, get_staged_width, stage_rows
from fastreg._runtime.memory import require_memory
from fastreg._runtime.threads import iter_chunks, parallel_map
from fastreg._runtime.types import Array

_BUFFER_SIZE = 1_000_000  # two buffers of this many values fit in the last-level cache
_STAGING_TASK_COUNT = 4


class RowReader:
    """Reads contiguous or sparse rows in place, and transposes others into staging buffers."""

    def __init__(self, design: Design, origin: Array) -> None:
        self.n_rows, p = design.shape
        self.mean_row_size: float = p
        self.source: Any
        self.index, self.is_staged = None, False
        self._buffers: list[Array] = []
        if design.access != "blocks":
            self.source = design.to_matrix().tocsr()
            if origin.any():
                ones = sparse.csr_array(np.ones((self.n_rows, 1)))
                self.source = self.source - ones @ sparse.csr_array(origin[None])
            self.mean_row_size = self.source.nnz / self.n_rows
        elif (in_place := get_contiguous_rows(design)) is not None:
            self.source, self.index = in_place
        else:
            self.source, self.is_staged = design.rows, True

    def run_epoch(
        self, kernel: SGDKernel, order: tuple[Array, ...], eval_coef: Array, multiple: int
    ) -> None:
        """The kernel is interrupted only at multiples of ``multiple`` rows."""
        run_steps = partial(kernel.run_steps, order, eval_coef)
        if self.is_staged:
            self._run_staged(run_steps, order[0], multiple)
            return
        for start, stop in iter_chunks(0, self.n_rows, 500 + 30 * self.mean_row_size, multiple):
            run_steps(start, stop, self.source, self.index)

    def _run_staged(self, run_steps: Callable[..., None], runs: Array, multiple: int) -> None:
        """Double buffering: while one thread takes steps on a buffer, the others fill the next."""
        n, width = self.n_rows, get_staged_width(self.source)
        length = max(1, _BUFFER_SIZE // width // WINDOW_ROWS) * WINDOW_ROWS
        length = -(-length // multiple) * multiple
        starts = range(0, n, length)
        if not self._buffers:
            height = min(n + RUN_ROWS, length + 2 * WINDOW_ROWS * bool(length % WINDOW_ROWS))
            count = min(2, len(starts))
            operation = f"Transposing {count * height:,} rows at a time"
            require_memory(count * height * width, operation, "Pass a C-ordered array.")
            self._buffers = [
                allocate_aligned(height * width).reshape(-1, width) for _ in range(count)
            ]
        task_count = _STAGING_TASK_COUNT if len(starts) > 1 else 1
        tasks: list[Callable[[], None]] = []
        for index, start in enumerate(starts):
            buffer, stop = self._buffers[index % 2], min(start + length, n)
            first = start // WINDOW_ROWS * WINDOW_ROWS
            last = min(n, -(-stop // WINDOW_ROWS) * WINDOW_ROWS)
            tasks += [
                partial(stage_rows, self.source, runs, first, last, part, task_count, buffer)
                for part in range(task_count)
            ]
            parallel_map(lambda task: task(), tasks)
            tasks = [partial(run_steps, start, stop, buffer, None)]
        tasks[0]()
