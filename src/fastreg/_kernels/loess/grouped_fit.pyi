from fastreg._kernels.loess.treecode import Treecode
from fastreg._runtime.types import Array

class GroupSolver:
    def __init__(
        self, treecode: Treecode, steps: Array, products: Array, n_outputs: int, mean_weight: float
    ) -> None: ...
    def fit(
        self,
        queries: Array,
        radii: Array,
        windows: Array | None,
        box_ratio: float,
        out: Array,
        start: int,
        stop: int,
    ) -> None: ...
