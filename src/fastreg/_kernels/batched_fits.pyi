from fastreg._kernels.glm import LossKernel
from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

class BatchedLoss:
    def __init__(
        self,
        kernel: LossKernel | None,
        n_outputs: int,
        y: Array,
        weights: Array | None,
        offsets: Array | None,
        counts: Array,
    ) -> None: ...
    def write_scores(self, values: Array, start: int, stop: int) -> None: ...
    def sum_negative_gradients(
        self, rows: Rows, shift: Array, parameters: Array, start: int, stop: int
    ) -> Array: ...

def mirror_products(upper: Array, size: int) -> Array: ...
