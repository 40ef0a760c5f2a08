from enum import IntEnum

from fastreg._runtime.types import Array

class Status(IntEnum):
    OPTIMAL = 0
    TIE_UNRESOLVED = 1
    UNBOUNDED = 2
    RUNNING = 3

class Simplex:
    pivot_count: int
    coef: Array
    exact_residuals: Array
    ray: Array
    def __init__(
        self,
        regressors: Array,
        whitening: Array,
        y: Array,
        weights: Array,
        quantile: float,
        linear: Array,
        tie_break: Array,
        duals: Array,
        residual_rtol: float,
        y_magnitude: float,
        dual_tolerance: float,
    ) -> None: ...
    def select_basis(self, residuals: Array) -> None: ...
    def factorize(self) -> bool: ...
    def run(self, max_pivot_count: int) -> Status: ...

def compute_smoothed_duals(
    residuals: Array,
    scales: Array,
    bandwidth: float,
    quantile: float,
    duals: Array,
    start: int,
    stop: int,
) -> None: ...
def compute_quotients(
    lower: Array,
    upper: Array,
    y: Array,
    rtol: float,
    magnitude: float,
    numerator: float,
    densities: Array,
    is_near: Array,
    start: int,
    stop: int,
) -> None: ...
