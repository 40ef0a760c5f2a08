from collections.abc import Callable

from fastreg._runtime.types import Array

WORK_PER_CALLBACK: float

class BranchAndBound:
    def __init__(
        self,
        r_factor: Array,
        groups: Array,
        curvatures: Array,
        multipliers: Array,
        additive_penalty: float,
        nullity: int,
        scores: Array,
        members: Array,
        margin_starts: Array,
        margins: Array,
        verify: Callable[[list[int]], float] | None,
        callback: Callable[[], None],
    ) -> None: ...
    def run(self, task_index: int, task_count: int) -> None: ...
