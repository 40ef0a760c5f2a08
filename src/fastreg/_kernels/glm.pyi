from fastreg._kernels.moments import Accumulator
from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

def write_class_probabilities(
    log_odds: Array, as_logs: bool, out: Array, start: int, stop: int
) -> None: ...

class LossKernel:
    loss: float
    min_weight: float
    def __init__(self, sample_weights: Array | None, offsets: Array | None) -> None: ...
    def write_working_values(
        self, y: Array, values: Array, weights: Array, start: int, stop: int
    ) -> None: ...
    def add_products(
        self, accumulator: Accumulator, coef: Array, intercept: float, start: int, stop: int
    ) -> None: ...
    def minimize(
        self,
        accumulator: Accumulator,
        point: Array,
        l2: Array,
        fit_intercept: bool,
        max_decrement: float,
        rounding: float,
        max_passes: int,
    ) -> int: ...
    def add_negative_gradient(
        self,
        rows: Rows,
        index: Array | None,
        y: Array,
        shift: Array,
        coef: Array,
        intercept: float,
        out: Array,
        start: int,
        stop: int,
    ) -> None: ...
