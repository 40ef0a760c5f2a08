from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

OPERATORS: tuple[str, ...]

class ExpressionRows(Rows):
    def __init__(self, source: Rows, steps: Array, constants: Array, outputs: Array) -> None: ...

def compute_jacobi_matrix(
    x: Array, vector: Array, size: int, min_beta: float, tolerance: float
) -> tuple[Array, Array]: ...
