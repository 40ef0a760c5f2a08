from collections.abc import Callable

from fastreg._kernels.coordinate_descent.loss import Loss
from fastreg._runtime.types import Array

class BlockDescent:
    converged: bool
    gap: float
    rounding: float
    min_pivot_ratio: float
    def __init__(
        self,
        coef: Array,
        squares: Array,
        covariance: Array,
        y_square: float,
        l1_weights: Array,
        l2_weights: Array,
        groups: Array,
        max_factored: int,
        max_rank: int,
        poll: Callable[[], None],
    ) -> None: ...
    def set_working_set(self, loss: Loss, working: Array) -> None: ...
    def invalidate_state(self) -> None: ...
    def solve_inexactly(self, l1: float, l2: float, n_rounds: int) -> int: ...
    def solve(
        self, l1: float, l2: float, tol: float, max_iter: int, max_extra_work: float
    ) -> int: ...
