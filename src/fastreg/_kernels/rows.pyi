from collections.abc import Iterable
from typing import Any

from fastreg._runtime.types import Array

class Rows:
    n_rows: int
    n_columns: int
    n_scratch: int
    def read(self, start: int, stop: int, shift: Array, out: Array | None = None) -> Array: ...

class DenseRows(Rows):
    def __init__(self, array: Array) -> None: ...

class SparseRows(Rows):
    def __init__(self, matrix: Any) -> None: ...

class CompositeRows(Rows):
    def __init__(self, parts: Iterable[Rows]) -> None: ...

class RowSubsetRows(Rows):
    def __init__(self, source: Rows, index: Array) -> None: ...

class CenteredRows(Rows):
    def __init__(self, source: Rows, centers: Array) -> None: ...
