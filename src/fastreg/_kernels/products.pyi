from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

def multiply(
    rows: Rows, origin: Array, coef: Array, constant: Array, out: Array, start: int, stop: int
) -> None: ...
def multiply_transposed(
    rows: Rows, origin: Array, values: Array, out: Array, start: int, stop: int
) -> None: ...
