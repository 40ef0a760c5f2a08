from typing import Any

from numpy.typing import NDArray

from fastreg._kernels.rows import Rows

class Accumulator:
    def __init__(self, rows: Rows, shift: NDArray[Any]) -> None: ...
    def add(
        self, weights: NDArray[Any] | None, start: int, stop: int, index: NDArray[Any] | None = None
    ) -> None: ...
    @property
    def products(self) -> NDArray[Any]: ...

def add_sparse_products(
    data: NDArray[Any],
    indices: NDArray[Any],
    indptr: NDArray[Any],
    dense: Rows,
    shift: NDArray[Any],
    weights: NDArray[Any] | None,
    start: int,
    stop: int,
    with_sparse: NDArray[Any],
    with_dense: NDArray[Any],
) -> None: ...
def choose_shift(rows: Rows, weights: NDArray[Any] | None) -> tuple[NDArray[Any], NDArray[Any]]: ...
def centre(sums: NDArray[Any]) -> tuple[float, float]: ...
