from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

class CategoricalRows(Rows):
    def __init__(
        self, labels: Array, table: Array, fractions: Array, multiplier: Rows | None
    ) -> None: ...

def sum_by_label(labels: Array, weights: Array | None, level_count: int) -> Array: ...
def gather_by_code(rows: Rows, table: Array, out: Array, start: int, stop: int) -> None: ...
def scatter_by_code(
    rows: Rows, values: Array, power: int, table: Array, start: int, stop: int
) -> None: ...
def add_cross_tabulations(
    parts: list[Rows],
    offsets: Array,
    dense: Rows,
    shift: Array,
    weights: Array | None,
    with_sparse: Array,
    with_dense: Array,
    low: int,
    high: int,
    start: int,
    stop: int,
) -> None: ...
