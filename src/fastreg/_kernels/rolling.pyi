from typing import Any

from fastreg._kernels.lane_solver import LaneSolver
from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

def count_queue_values(p: int, max_length: int) -> int: ...
def find_window_starts(times: Array, limits: Array, group_stops: Array) -> Array: ...

class WindowScanner:
    undetermined_count: int
    extended_count: int
    is_finite: bool
    def __init__(
        self,
        rows: Rows,
        y: Array,
        weights: Array | None,
        allows_missing: bool,
        windows: Any,
        row_indices: Array | None,
        solver: LaneSolver,
        result: Any,
    ) -> None: ...
    def fit(self, start: int, stop: int) -> None: ...
