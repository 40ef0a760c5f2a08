from typing import Any

from fastreg._runtime.types import Array

class SGDKernel:
    rate: float
    power: float
    damping: float
    l1: float
    l2: float
    epsilon: float
    mean_weight: float
    intercept: float
    intercept_scale: float
    is_clipped: bool
    max_overshoot: float
    n_steps: int
    lazy_interval: int
    average_start: int
    l1_cumulative: float
    intercept_sum: float
    n_summed: float
    eval_intercept: float
    eval_loss: float
    def __init__(
        self,
        y: Array,
        weights: Array | None,
        batch_size: int,
        origin: Array,
        scale: Array,
        coef: Array,
        coef_sum: Array,
        l1_applied: Array,
    ) -> None: ...
    def run_steps(
        self,
        order_arrays: tuple[Array, ...],
        eval_coef: Array,
        start: int,
        stop: int,
        source: Any,
        row_index: Array | None,
    ) -> None: ...
