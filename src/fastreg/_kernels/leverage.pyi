from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

def pack_panels(matrix: Array) -> tuple[Array, Array]: ...
def compute_squared_norms(
    rows: Rows, shift: Array, panels: Array, row_counts: Array, out: Array, start: int, stop: int
) -> None: ...
def add_sparse_quadratic_forms(
    data: Array,
    indices: Array,
    indptr: Array,
    dense: Rows,
    shift: Array,
    with_sparse: Array,
    with_dense: Array,
    out: Array,
    start: int,
    stop: int,
) -> None: ...
