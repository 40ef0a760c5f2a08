from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

VECTOR_WIDTH: int

def add_group_sums(
    rows: Rows,
    shift: Array,
    scales: Array,
    tables: list[tuple[Array, Array]],
    coef: Array | None = None,
    weights: Array | None = None,
) -> None: ...
def mark_repeated(keys: Array) -> Array: ...
def sum_windows(values: Array, positions: Array, width: int, start: int, stop: int) -> Array: ...
