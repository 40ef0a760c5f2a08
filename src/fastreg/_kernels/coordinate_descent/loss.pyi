from typing import Any

from fastreg._runtime.types import Array

class Loss:
    def compute_states(self, coefs: Array, columns: Array) -> Array: ...

class GramLoss(Loss):
    def __init__(self, gram: Array, rhs: Array, scale: float, slots: Array) -> None: ...

class DenseLoss(Loss):
    def __init__(self, cache: Array, slots: Array, y: Array) -> None: ...
    def fill_gram(
        self, columns: Array, gram: Array, start: int, stop: int, first: int, count: int
    ) -> None: ...

class SparseLoss(Loss):
    def __init__(
        self, matrix: Any, origin: Array, weights: Array, weighted_y: Array, column_size: float
    ) -> None: ...
