from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

MAX_COLUMNS: int

class RunPass:
    def __init__(
        self,
        rows: Rows,
        shift: Array,
        weights: Array | None,
        starts: Array,
        codes: Array,
        table: Array,
        max_run_length: int,
    ) -> None: ...
    def add_moments(
        self,
        effects: Array | None,
        levels: Array,
        means: Array | None,
        products: Array,
        between: Array,
        start: int,
        stop: int,
    ) -> None: ...
    def add_scores(
        self,
        combinations: Array,
        levels: Array,
        effects: Array,
        products: Array,
        start: int,
        stop: int,
    ) -> None: ...
