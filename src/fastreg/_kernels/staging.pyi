from typing import Any

from numpy.typing import NDArray

from fastreg._kernels.rows import Rows

RUN_ROWS: int

def aligned_empty(size: int) -> NDArray[Any]: ...
def aligned(values: NDArray[Any]) -> NDArray[Any]: ...
def staged_width(rows: Rows) -> int: ...
def stage_rows(
    rows: Rows,
    runs: NDArray[Any],
    first: int,
    last: int,
    part: int,
    n_parts: int,
    stage: NDArray[Any],
) -> None: ...
