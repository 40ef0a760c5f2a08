from fastreg._kernels.lane_solver import LaneSolver
from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

class GroupSums:
    def __init__(
        self,
        rows: Rows,
        codes: Array,
        weights: Array | None,
        solver: LaneSolver,
        skips_missing: bool,
        capacity: int,
    ) -> None: ...
    def reset(self, low: int, high: int, has_only_own_rows: bool) -> None: ...
    def add(self, start: int, stop: int) -> None: ...
    def solve(
        self,
        low: int,
        high: int,
        values: Array | None,
        row_counts: Array,
        is_inaccurate: Array,
        extended: Array | None,
    ) -> int: ...
    def add_extended(
        self, start: int, stop: int, is_selected: Array, slots: Array, extended: Array
    ) -> None: ...

def is_sorted(codes: Array) -> bool: ...
def solve_moments(
    solver: LaneSolver,
    extended: Array,
    fits: Array,
    values: Array,
    row_counts: Array,
    is_undetermined: Array,
) -> bool: ...
def merge_moments(total: Array, groups: Array, part: Array, m: int) -> None: ...
def predict_rows(
    rows: Rows, groups: Array, values: Array, out: Array, start: int, stop: int
) -> None: ...
def predict_from_moments(solver: LaneSolver, extended: Array, slots: Array, X: Array) -> Array: ...
