from collections.abc import Callable

from fastreg._runtime.types import Array

class HouseholderQR:
    rank: int
    n_reflections: int
    def __init__(
        self,
        matrix: Array,
        scale: Array | float,
        rounding: Array,
        starts: Array,
        check_cancelled: Callable[[], None],
    ) -> None: ...
    @property
    def basis(self) -> Array: ...
    def truncate(self, rank: int) -> None: ...
    def add_group(self, group: int) -> None: ...
    def find_best_group(
        self,
        rss: float,
        sign: int,
        log_penalty: float,
        additive_penalty: float,
        max_added_rank: int,
        is_allowed: Array | None = None,
    ) -> int: ...
    def find_independent_columns(self) -> Array: ...
    def get_rss(self) -> float: ...
    def compute_explained(self, first: int) -> float: ...
    def get_r_factor(self, first: int) -> Array: ...
