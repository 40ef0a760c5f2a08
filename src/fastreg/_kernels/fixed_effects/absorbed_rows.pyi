from collections.abc import Sequence

from fastreg._kernels.rows import Rows
from fastreg._runtime.types import Array

PANEL_WIDTH: int

class FactorTables:
    def __init__(
        self, codes: Sequence[Array], tables: Sequence[Array], grouped_factor: int = -1
    ) -> None: ...

class AbsorbedRows(Rows):
    def __init__(self, source: Rows, origin: Array, mask: Array, effects: FactorTables) -> None: ...

class LevelSums:
    def __init__(
        self, rows: Rows, shift: Array, sums: FactorTables, has_products: bool
    ) -> None: ...
    def add(self, weights: Array | None, start: int, stop: int, out: Array | None) -> None: ...
    def add_scores(
        self, weights: Array | None, start: int, stop: int, combination: Array
    ) -> None: ...
    @property
    def squares(self) -> Array: ...
    @property
    def products(self) -> Array: ...
