from fastreg._kernels.loess.kd_tree import KDTree
from fastreg._runtime.types import Array

class Treecode:
    def __init__(
        self,
        tree: KDTree,
        weight: Array,
        y: Array,
        variance: Array,
        origin: Array,
        kernel: int,
        degree: int,
        tolerance: float,
    ) -> None: ...
    def build_quadrature(self, order: int, n_neighbors: float, min_size: int) -> None: ...
    def fit(
        self,
        queries: Array,
        radii: Array,
        excluded_indices: Array | None,
        box_ratio: float,
        out: Array,
    ) -> None: ...
    def compute_hat_rows(self, queries: Array, radii: Array, out: Array) -> None: ...
