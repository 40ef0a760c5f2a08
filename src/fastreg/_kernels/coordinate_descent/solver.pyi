from collections.abc import Callable

from fastreg._kernels.coordinate_descent.loss import Loss
from fastreg._runtime.types import Array

class CoordinateDescent:
    converged: bool
    has_tie: bool
    is_imprecise: bool
    is_factored: bool
    gap: float
    newton_cost: float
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
        positive: bool,
        max_factored: int,
        max_rank: int,
        poll: Callable[[], None],
    ) -> None: ...
    def set_working_set(self, loss: Loss, working: Array) -> None: ...
    def solve_inexactly(self, l1: float, l2: float, n_rounds: int) -> int: ...
    def solve(
        self, l1: float, l2: float, tol: float, max_iter: int, max_extra_work: float
    ) -> int: ...
    def solve_step(
        self,
        start: Array,
        negative_gradient: Array,
        rhs: Array,
        l1: float,
        l2: float,
        tol: float,
        max_iter: int,
    ) -> float: ...
