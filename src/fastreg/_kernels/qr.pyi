from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

def update_qr_with_rows(
    r_factor: Array, rows: Rows, shift: Array, weights: Array | None, start: int, stop: int
) -> None: ...
def update_centered_qr(
    r_factor: Array,
    origin: Array,
    offset: Array,
    total_weight: float,
    rows: Rows,
    weights: Array | None,
) -> bool: ...
def has_small_inverse(r_factor: Array, scales: Array, max_norm: float) -> bool: ...
def solve_r_factor(r_factor: Array, rhs: Array) -> tuple[Array, Array]: ...
