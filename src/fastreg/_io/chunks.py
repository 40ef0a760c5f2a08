"""Multi-step passes over a dataset, in chunks that stay in the CPU cache between steps."""

from collections.abc import Callable, Iterator

from fastreg._io.dataset import Dataset
from fastreg._runtime.threads import READ_COST, parallel_map, partition_range, raise_if_cancelled

_CHUNK_VALUES = 500_000
_MAX_DENSE_WORK = 2e9
_SPARSE_CHUNK_ROWS = 250_000  # each chunk allocates a dense Gram matrix


def get_chunk_row_count(n_columns: int) -> int:
    """The number of rows in a dense chunk."""
    work_limit = 256 + int(_MAX_DENSE_WORK / max(n_columns, 1) ** 2)
    return max(_CHUNK_VALUES // (2 + n_columns), min(4096, work_limit))


def map_chunks[Result](
    function: Callable[[Iterator[Dataset]], Result], data: Dataset
) -> list[Result]:
    """``function`` of each thread's chunks, in the order of the rows."""
    design = data.X
    step = _SPARSE_CHUNK_ROWS if design.access != "blocks" else get_chunk_row_count(design.shape[1])

    def iter_datasets(start: int, stop: int) -> Iterator[Dataset]:
        for first in range(start, stop, step):
            raise_if_cancelled()
            yield data.take(slice(first, min(first + step, stop)))

    work = 3 * design.row_work + 10 * READ_COST + design.gram_row_work
    ranges = partition_range(data.n_rows, work)
    return parallel_map(lambda bounds: function(iter_datasets(*bounds)), ranges)
