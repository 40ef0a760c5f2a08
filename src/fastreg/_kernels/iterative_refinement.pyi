from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

def compute_residual_products(
    rows: Rows,
    weights: Array | None,
    combination: Array,
    constant: float,
    origin: Array,
    offset: Array,
    start: int,
    stop: int,
) -> Array: ...
def compute_correction(
    r_factor: Array, basis: Array, products: Array, l2: Array | None, coef: Array
) -> tuple[Array, float, float]: ...
