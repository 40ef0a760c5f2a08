from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

class AdditiveRows(Rows):
    def __init__(
        self,
        source: Rows,
        source_shift: Array,
        codes: Array,
        groups: Array,
        margins: Array,
        width: int,
        segment_count: int,
    ) -> None: ...
    def add_dot(self, coef: Array, out: Array, start: int, stop: int) -> None: ...
    def add_cross_products(
        self,
        y: Array,
        y_shift: float,
        weights: Array | None,
        out: Array,
        spline_sums: Array | None,
        start: int,
        stop: int,
    ) -> None: ...
    def write_quadratic_forms(self, matrix: Array, out: Array, start: int, stop: int) -> None: ...

def compute_ranges(rows: Rows, start: int, stop: int) -> Array: ...
