from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

def write_scores(
    y: Array,
    weights: Array | None,
    values: Array,
    probabilities: Array | None,
    start: int,
    stop: int,
) -> float: ...
def sum_loss_gradient(
    rows: Rows,
    y: Array,
    weights: Array | None,
    shift: Array,
    coef: Array,
    intercept: Array,
    probabilities: Array | None,
    start: int,
    stop: int,
) -> tuple[float, Array]: ...
def allocate_pair_sums(n_classes: int, n_columns: int) -> Array: ...
def add_pair_products(
    rows: Rows,
    shift: Array,
    probabilities: Rows,
    weights: Array | None,
    sums: Array,
    start: int,
    stop: int,
) -> None: ...
def assemble_hessian(sums: Array, n_classes: int, size: int) -> Array: ...
def multiply_row_hessians(
    probabilities: Array, weights: Array | None, values: Array, start: int, stop: int
) -> None: ...

class KroneckerRows(Rows):
    def __init__(self, source: Rows, origin: Array, n_factors: int) -> None: ...
