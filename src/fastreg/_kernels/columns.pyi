from typing import Any

from numpy.typing import NDArray

from fastreg._kernels.rows import Rows

class ColumnSums:
    def __init__(self, rows: Rows, index: NDArray[Any] | None, origin: NDArray[Any]) -> None: ...
    def products(self, values: NDArray[Any], start: int, stop: int) -> NDArray[Any]: ...
    def moments(
        self, y: NDArray[Any], y_origin: float, weights: NDArray[Any] | None, start: int, stop: int
    ) -> NDArray[Any]: ...
