from typing import Any

from fastreg._kernels.coordinate_descent.loss import Loss
from fastreg._runtime.types import Array

class MultinomialLoss(Loss):
    def __init__(
        self, matrix: Any, probabilities: Array, weights: Array | None, rhs: Array
    ) -> None: ...
